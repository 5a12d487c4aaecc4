"""Prediction and smoothing, against path enumeration, the Kalman filter and a published example."""

import itertools

import numpy as np
import pytest
from scipy import stats

import ninja_quail as nq
from ninja_quail._utils import checkpoints
from ninja_quail.filters import run_filter, smoothing
from ninja_quail.filters.protocol import FilterInput


def build_single_cell_prior(grid, x, y):
    prior = np.zeros(grid.shape)
    prior[grid.index(x, y)] = 1
    return prior


def run_reference_kalman(measurements, sigma, step_sigma, shifts, dts):
    """Run a Kalman filter and a Rauch-Tung-Striebel smoother from a flat prior.

    Return the filtered and the smoothed (mean, variance) of each step, and the log evidence of
    all measurements after the first.
    """
    filtered = [(measurements[0], sigma**2)]
    predicted = []
    log_evidence = 0
    for measurement, shift, dt in zip(measurements[1:], shifts, dts, strict=True):
        mean = filtered[-1][0] + shift
        variance = filtered[-1][1] + step_sigma**2 * dt
        predicted.append((mean, variance))
        log_evidence += stats.norm.logpdf(measurement, mean, np.sqrt(variance + sigma**2)).sum()
        gain = variance / (variance + sigma**2)
        filtered.append((mean + gain * (measurement - mean), (1 - gain) * variance))
    smoothed = [filtered[-1]]
    for (mean, variance), prediction in zip(filtered[-2::-1], predicted[::-1], strict=True):
        predicted_mean, predicted_variance = prediction
        next_mean, next_variance = smoothed[-1]
        gain = variance / predicted_variance
        smoothed_mean = mean + gain * (next_mean - predicted_mean)
        smoothed_variance = variance + gain**2 * (next_variance - predicted_variance)
        smoothed.append((smoothed_mean, smoothed_variance))
    return filtered, smoothed[::-1], log_evidence


def assert_gaussian(belief, mean, variance, tolerance=0.02):
    assert np.abs(belief.mean - mean).max() < tolerance * variance**0.5
    assert belief.sd == pytest.approx([variance**0.5] * 2, rel=tolerance)


@pytest.mark.parametrize("separable", [True, False])  # an array prior disables the separable path
@pytest.mark.parametrize("innovation_sigmas", [0, 8])
@pytest.mark.parametrize(
    ("sigma", "step_sigma"),
    [
        (1.5, 0.25),
        (0.5, 0.25),
        (1, 1),
        (0.2, 0.3),
        (0.1, 0.25),
        (0.02, 0.5),
        (0.002, 0.25),
        (0.01, 0.01),
    ],
)
def test_random_walk_matches_the_kalman_filter(sigma, step_sigma, innovation_sigmas, separable):
    rng = np.random.default_rng(3)
    grid = nq.Grid(x=(-25, 35), y=(100, 150), cell=0.25)
    drift = 0.13, -0.07
    dts = rng.uniform(1, 2, 15)
    controls = rng.normal(0, 0.3, (15, 2))
    shifts = np.outer(dts, drift) + controls
    path = np.cumsum([(3, 126), *(shifts + step_sigma * rng.normal(size=(15, 2)))], axis=0)
    measurements = rng.normal(path, sigma)
    if innovation_sigmas:
        mean, variance = run_reference_kalman(measurements, sigma, step_sigma, shifts, dts)[0][9]
        innovation_sd = np.sqrt(variance + step_sigma**2 * dts[9] + sigma**2)
        measurements[10] = mean + shifts[9] + (innovation_sigmas * innovation_sd, 0)
    filtered, smoothed, log_evidence = run_reference_kalman(
        measurements, sigma, step_sigma, shifts, dts
    )
    motion = nq.RandomWalk(step_sigma, drift)
    sensor = nq.PositionSensor(sigma)
    steps = [
        nq.Step([(sensor, measurement)], dt, control)
        for measurement, dt, control in zip(measurements, [1, *dts], [None, *controls], strict=True)
    ]
    prior = None if separable else np.ones(grid.shape)
    estimator = nq.GridFilter(grid, prior, motion)
    for index in run_filter(estimator, FilterInput(grid, steps)):
        assert_gaussian(estimator.belief, *filtered[index])
    assert estimator.log_evidence == pytest.approx(log_evidence - np.log(60 * 50), abs=0.1)
    for belief, expected in zip(nq.smooth(grid, steps, prior, motion), smoothed, strict=True):
        assert_gaussian(belief, *expected, tolerance=0.03)


def test_constant_drift_matches_the_kalman_filter_as_the_refined_region_moves():
    grid = nq.Grid(x=(0, 100), y=(0, 80), cell=0.25)
    sensors = [nq.PositionSensor(1)]
    motion = nq.RandomWalk(0.3, (0.4, -0.2))
    hunt = nq.run(nq.Scenario(grid=grid, quail=(15, 60), sensors=sensors, motion=motion, steps=150))
    measurements = np.array(hunt.readings)[:, 0]
    shifts = [np.array(motion.drift)] * 149
    filtered, _, _ = run_reference_kalman(measurements, 1, 0.3, shifts, [1] * 149)
    for belief, expected in zip(hunt.beliefs(), filtered, strict=True):
        assert_gaussian(belief, *expected, tolerance=0.005)


def test_filter_smoother_and_evidence_match_path_enumeration():
    walls = np.array([[0, 0, 0, 0], [0, 1, 0, 0], [0, 1, 0, 0]], dtype=bool)
    grid = nq.Grid(x=(2, 6), y=(-1, 2), cell=1, walls=walls)
    drift = 0.04, -0.03  # small enough for the method of images
    sigma = 0.9
    cells = list(zip(*np.nonzero(~walls), strict=True))

    def compute_sweep_probability(line_walls, start, end, shift):
        """P(cell `end` | cell `start`) along one line, by the method of images."""
        reachable = [
            index
            for index in range(len(line_walls))
            if not line_walls[min(index, start) : max(index, start) + 1].any()
        ]
        low, high = reachable[0] - 0.5, reachable[-1] + 0.5
        periods = 2 * (high - low) * np.arange(-9, 10)[:, None]
        # Images after an even, then an odd, number of reflections.
        images = np.array([periods + reachable, periods + 2 * low - np.array(reachable)])
        weights = stats.norm.pdf(images, start + shift, sigma).sum(axis=(0, 1))
        return weights[reachable.index(end)] / weights.sum() if end in reachable else 0

    def compute_transition_probability(y, x, to_y, to_x):
        along_x = compute_sweep_probability(walls[y], x, to_x, drift[0])
        return along_x and along_x * compute_sweep_probability(walls[:, to_x], y, to_y, drift[1])

    transition = np.array(
        [[compute_transition_probability(*start, *end) for end in cells] for start in cells]
    )
    prior = np.arange(1.0, 13).reshape(3, 4)
    sensor = nq.RangeSensor((1, 0), 0.8)
    ranges = [1.7, 3.9, 2.6, 4.4]
    cell_ranges = [np.hypot(2.5 + x - 1, -0.5 + y) for y, x in cells]
    likelihood = stats.norm.pdf(np.array(ranges)[:, None], cell_ranges, 0.8)

    def enumerate_paths(step_count):
        """Return each step's marginal, and the evidence, given the first `step_count` ranges."""
        paths = np.array(list(itertools.product(range(len(cells)), repeat=step_count)))
        weights = (
            (prior[~walls] / prior[~walls].sum())[paths[:, 0]]
            * transition[paths[:, :-1], paths[:, 1:]].prod(axis=1)
            * likelihood[range(step_count), paths].prod(axis=1)
        )
        evidence = weights.sum()
        return [np.bincount(states, weights) / evidence for states in paths.T], evidence

    motion = nq.RandomWalk(sigma, drift)
    estimator = nq.GridFilter(grid, prior, motion, refine=False)
    steps = [nq.Step([(sensor, measurement)]) for measurement in ranges]
    for index in run_filter(estimator, FilterInput(grid, steps)):
        marginals, evidence = enumerate_paths(index + 1)
        assert estimator.belief.probability[~walls] == pytest.approx(marginals[-1], abs=1e-12)
        assert estimator.log_evidence == pytest.approx(np.log(evidence))
    smoothed = nq.smooth(grid, steps, prior, motion, refine=False)
    for belief, expected in zip(smoothed, marginals, strict=True):
        assert belief.probability[~walls] == pytest.approx(expected, abs=1e-12)


def test_smoothing_is_independent_of_checkpoint_capacity(monkeypatch):
    grid = nq.Grid(x=(0, 10), y=(0, 8), cell=0.2)
    motion = nq.RandomWalk(0.3)
    sensor = nq.PositionSensor(0.4)
    rng = np.random.default_rng(0)
    steps = [nq.Step([(sensor, rng.normal(4, 0.5, 2))], dt) for dt in rng.integers(0, 3, 40)]

    def compute_smoothed_means(backwards=False):
        beliefs = nq.smooth(grid, steps, motion=motion, backwards=backwards)
        return np.array([belief.mean for belief in beliefs])

    expected = compute_smoothed_means()
    limits = smoothing.SMOOTHING_LIMITS._replace(checkpoint_capacity=0)
    monkeypatch.setattr(smoothing, "SMOOTHING_LIMITS", limits)
    monkeypatch.setattr(checkpoints, "SMOOTHER_CAPACITY", 0)
    assert compute_smoothed_means() == pytest.approx(expected)
    assert compute_smoothed_means(backwards=True)[::-1] == pytest.approx(expected)


def test_filter_recovers_from_a_kidnapped_target():
    estimator = nq.GridFilter(nq.Grid((0, 10), (0, 10), 0.05), motion=nq.RandomWalk(0.2))
    for measurement in [(1, 1)] * 20 + [(9, 9)] * 20:
        estimator.predict()
        estimator.update(nq.PositionSensor(0.5), measurement)
        assert np.isfinite([*estimator.belief.mean, estimator.log_evidence]).all()
    assert estimator.belief.mean == pytest.approx([9, 9], abs=0.1)


@pytest.mark.parametrize("refine", [True, False])
@pytest.mark.parametrize(
    ("sigma", "drift"), [(0.2, 0), (0, 0.13), (0.2, 0.13), (0.6, -0.13), (0.75, 0.13)]
)
@pytest.mark.slow
def test_sub_cell_steps_accumulate_the_exact_mean_and_variance(sigma, drift, refine):
    grid = nq.Grid(x=(0, 150), y=(0, 140), cell=0.5)
    motion = nq.RandomWalk(0.5 * sigma, (0.5 * drift, 0))
    estimator = nq.GridFilter(grid, build_single_cell_prior(grid, 75.25, 70.25), motion, refine)
    for _ in range(400):
        estimator.predict()
    assert estimator.belief.mean == pytest.approx([75.25 + 200 * drift, 70.25], abs=0.02)
    # An array prior is uniform within a cell, but without refinement a cell is a point.
    prior_variance = 0.5**2 / 12 if refine else 0
    expected_variance = prior_variance + 100 * sigma**2
    assert estimator.belief.sd**2 == pytest.approx([expected_variance] * 2, rel=0.005, abs=1e-9)


def test_histogram_filter_matches_the_udacity_cs373_example():
    is_green = np.array(
        [[cell == "G" for cell in row] for row in ["RGGRR", "RRGRR", "RRGGR", "RRRRR"]]
    )
    grid = nq.Grid(x=(0, 5), y=(0, 4), cell=1)

    class ColourSensor(nq.Sensor):
        def distribution(self, x, y):
            return nq.Bernoulli(np.where(is_green[grid.index(x, y)], 0.7, 0.3))

    motion = nq.Moves(lambda move: {(0, 0): 0.2, move: 0.8} if any(move) else {move: 1}, wrap=True)
    estimator = nq.GridFilter(grid, motion=motion)
    for row, column in [(0, 0), (0, 1), (1, 0), (1, 0), (0, 1)]:
        estimator.predict(control=(column, row))
        estimator.update(ColourSensor(), True)
    published = [0.00739, 0.00894, 0.11272, 0.35350, 0.04065]
    assert estimator.belief.probability[2] == pytest.approx(published, abs=2e-5)


def test_walls_block_discrete_moves_in_prediction_and_smoothing():
    grid = nq.Grid(x=(0, 5), y=(0, 1), cell=1, walls=[[0, 0, 0, 1, 0]])
    motion = nq.Moves({(2, 0): 0.75, (-1, 0): 0.25})
    prior = [[1, 0, 1, 0, 0]]
    estimator = nq.GridFilter(grid, prior, motion)
    estimator.predict()
    assert estimator.belief.probability[0] == pytest.approx([0.125, 0.125, 0.75, 0, 0])
    steps = [nq.Step([]), nq.Step([(nq.PositionSensor(0.01), (1.5, 0.5))])]
    assert next(nq.smooth(grid, steps, prior, motion)).mean == pytest.approx([2.5, 0.5])


@pytest.mark.parametrize(("control", "expected_mean"), [((3, 3), (5, 5)), ((9, 1), (8, 3))])
def test_large_control_preserves_a_narrow_belief_and_stops_at_walls(control, expected_mean):
    estimator = nq.GridFilter(nq.Grid((0, 10), (0, 10), 0.1, walls=lambda x, y: (x > 8) & (y < 9)))
    estimator.update(nq.PositionSensor(1e-4), (2, 2))
    estimator.predict(control=control)
    assert estimator.belief.resolved
    assert estimator.belief.mean == pytest.approx(expected_mean, abs=1e-4)
    assert estimator.belief.sd[1] == pytest.approx(1e-4, rel=0.02)


def test_drift_into_a_boundary_gives_an_exponential_boundary_layer():
    estimator = nq.GridFilter(nq.Grid((0, 10), (0, 10), 0.1), motion=nq.RandomWalk(0.02, (0.33, 0)))
    estimator.update(nq.PositionSensor(0.5), (8, 5))
    for _ in range(30):
        estimator.predict()
    reference = stats.expon(scale=0.02**2 / (2 * 0.33))
    assert 10 - estimator.belief.mean[0] == pytest.approx(reference.mean(), rel=0.03)
    assert estimator.belief.sd[0] == pytest.approx(reference.std(), rel=0.03)


def test_smoother_refines_beyond_the_filtered_cells():
    grid = nq.Grid((0, 10), (0, 8), 0.25)
    steps = [nq.Step([(nq.PositionSensor(sigma), (3.07, 5.2))]) for sigma in (5, 0.01)]
    first_belief, _ = nq.smooth(grid, steps, motion=nq.RandomWalk(0.01))
    assert first_belief.resolved
    assert_gaussian(first_belief, (3.07, 5.2), 2e-4)
    assert first_belief.region().area == pytest.approx(np.pi * 5.9915 * 2e-4, rel=0.05)


def test_smoother_resolves_a_thin_ring_within_coarse_filtered_cells():
    grid = nq.Grid((0, 10), (0, 8), (0.8, 0.5))
    sensor = nq.RangeSensor((3, 0), 0.02, outliers=0.1)
    steps = [nq.Step([(sensor, measurement)]) for measurement in (3, 4.2, 4.2, 4.2, 4.2)]
    region = next(nq.smooth(grid, steps, motion=nq.RandomWalk(0.005))).region(0.99)
    for angle in np.linspace(0.2, 2, 30):
        assert region.contains((3 + 4.2 * np.cos(angle), 4.2 * np.sin(angle)))
    assert region.area < 3
