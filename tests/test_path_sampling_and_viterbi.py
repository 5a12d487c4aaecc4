"""Backward sampling and the Viterbi path, against enumeration and the Gaussian closed form."""

import itertools
import tracemalloc

import numpy as np
import pytest
from scipy import stats

import ninja_quail as nq
from ninja_quail.adaptive import path_sampling, viterbi
from ninja_quail.filters import smoothing

WALLS = np.array([[0, 0, 0], [0, 1, 0], [0, 1, 0]], dtype=bool)
SMALL_GRID = nq.Grid((2, 5), (-1, 2), 1, WALLS)
OPEN_ROWS, OPEN_COLUMNS = np.nonzero(~WALLS)
OPEN_CENTRES = np.column_stack([SMALL_GRID.xs[OPEN_COLUMNS], SMALL_GRID.ys[OPEN_ROWS]])
SLOW_WALK, FAST_WALK = nq.RandomWalk(0.3), nq.RandomWalk(0.9, (0.7, -0.3))


def compute_transition_matrix(motion):
    """Return [source, target] over the open cells, by one prediction from each."""
    rows = []
    for centre in OPEN_CENTRES:
        prior = np.zeros(SMALL_GRID.shape)
        prior[SMALL_GRID.index(*centre)] = 1
        estimator = nq.GridFilter(SMALL_GRID, prior, motion, refine=False)
        estimator.predict()
        rows.append(estimator.belief.probability[~WALLS])
    return np.array(rows)


def build_linear_gaussian_run(sensor_sigma, walk_sigma, is_separable, step_count=12):
    """Return a run, and its path's exact mean, (steps, 2), and covariance, (steps, 2, steps, 2)."""
    rng = np.random.default_rng(1)
    drift = 0.13, -0.07
    cov_xy = 0 if is_separable else 0.9
    noise_cov = sensor_sigma**2 * np.array([[1, cov_xy], [cov_xy, 1.6]])
    dts = rng.uniform(1, 2, step_count - 1)
    controls = rng.normal(0, 0.3, (step_count - 1, 2))
    shifts = np.outer(dts, drift) + controls
    truth = np.cumsum([(3, 126), *rng.normal(shifts, walk_sigma)], axis=0)
    measurements = truth + rng.multivariate_normal((0, 0), noise_cov, step_count)
    sensor = nq.PositionSensor(cov=noise_cov)
    steps = [
        nq.Step([(sensor, measurement)], dt, control)
        for measurement, dt, control in zip(measurements, [1, *dts], [None, *controls], strict=True)
    ]
    grid = nq.Grid((-25, 35), (100, 150), 0.25)
    run = nq.replay(grid, steps, motion=nq.RandomWalk(walk_sigma, drift))

    # Batch least squares in information form.
    measurement_precision = np.kron(np.eye(step_count), np.linalg.inv(noise_cov))
    difference = np.kron(np.diff(np.eye(step_count), axis=0), np.eye(2))
    weighted_difference = difference.T / (max(walk_sigma, 1e-5) ** 2 * dts.repeat(2))
    precision = measurement_precision + weighted_difference @ difference
    information = (
        measurement_precision @ measurements.ravel() + weighted_difference @ shifts.ravel()
    )
    mean, cov = np.linalg.solve(precision, information), np.linalg.inv(precision)
    return run, mean.reshape(-1, 2), cov.reshape(step_count, 2, step_count, 2)


def compute_rotating_drift(x, y):
    return 0.1 * (2 - y), 0.1 * (x - 3)


@pytest.mark.parametrize("seed", [0, 1, 2])
@pytest.mark.parametrize(
    "motion",
    [
        FAST_WALK,
        nq.RandomWalk(1.6),
        nq.RandomWalk(lambda x, y: x / 5, lambda x, y: (0.2 * y, 0)),
        nq.Moves({(1, 0): 0.25, (-2, 0): 0.25, (0, 1): 0.3, (0, -1): 0.2}, wrap=True),
        nq.Behaviours({"rest": SLOW_WALK, "run": FAST_WALK}, {"rest": 3, "run": 2}),
    ],
    ids=["one substep", "many substeps", "position-dependent", "moves", "behaviours"],
)
def test_sampled_and_viterbi_paths_match_enumeration(motion, seed):
    rng = np.random.default_rng(seed)
    sensor = nq.RangeSensor((1, 0), 0.8)
    prior = rng.random(SMALL_GRID.shape)
    ranges = rng.uniform(1.5, 4, 4)
    initial, positions = prior[~WALLS], OPEN_CENTRES
    if isinstance(motion, nq.Behaviours):
        matrices = [compute_transition_matrix(walk) for walk in (SLOW_WALK, FAST_WALK)]
        switching = motion.compute_switching_matrix(1)
        transition = np.block([[switching[i, j] * matrices[j] for j in (0, 1)] for i in (0, 1)])
        initial, positions = np.outer([3, 2], initial).ravel(), np.tile(OPEN_CENTRES, (2, 1))
    else:
        transition = compute_transition_matrix(motion)
    all_paths = np.array(list(itertools.product(range(len(transition)), repeat=4)))
    likelihoods = stats.norm.pdf(ranges[:, None], np.hypot(*(positions - sensor.at).T), 0.8)
    weights = initial[all_paths[:, 0]] * transition[all_paths[:, :-1], all_paths[:, 1:]].prod(1)
    weights *= likelihoods[range(4), all_paths].prod(axis=1)

    steps = [nq.Step([(sensor, measurement)]) for measurement in ranges]
    run = nq.replay(SMALL_GRID, steps, prior, motion, refine=False)
    assert run.best_path() == pytest.approx(positions[all_paths[weights.argmax()]])

    # A path through the 7 open cells is encoded as a base-7 number.
    sample_count, digit_weights = 40_000, 7 ** np.arange(4)
    samples = run.paths(sample_count, rng=0)
    sampled_cells = np.abs(samples[:, :, None] - OPEN_CENTRES).sum(axis=-1).argmin(axis=-1)
    expected = np.bincount(all_paths % 7 @ digit_weights, weights / weights.sum(), 7**4)
    frequencies = np.bincount(sampled_cells @ digit_weights, minlength=7**4) / sample_count
    tolerance = 5 * np.sqrt(expected / sample_count) + 2 * (expected > 0) / sample_count
    assert (abs(frequencies - expected) <= tolerance).all()


@pytest.mark.parametrize("is_separable", [True, False])
@pytest.mark.parametrize(
    ("sensor_sigma", "walk_sigma"), [(1, 0.4), (0.02, 0.5), (1, 0.01), (0.5, 0)]
)
@pytest.mark.slow
def test_sampled_and_viterbi_paths_match_gaussian_closed_form(
    sensor_sigma, walk_sigma, is_separable
):
    run, mean, cov = build_linear_gaussian_run(sensor_sigma, walk_sigma, is_separable)
    sd = np.sqrt(np.einsum("iaia->ia", cov))
    samples = run.paths(4000, rng=0)
    assert (abs(run.best_path() - mean) < 0.02 * sd).all()
    assert (abs(samples.mean(axis=0) - mean) < 0.07 * sd).all()
    assert samples.std(axis=0) == pytest.approx(sd, rel=0.06)
    # The variance of the increments determines a path's length.
    difference = np.diff(np.eye(12), axis=0)
    increment_sd = np.einsum("ti,iaja,tj->ta", difference, cov, difference) ** 0.5
    assert np.diff(samples, axis=1).std(axis=0) == pytest.approx(increment_sd, rel=0.06, abs=2e-5)


@pytest.mark.parametrize("displacement", [-45, 45])
def test_sampled_paths_are_accurate_in_kernel_tail(displacement):
    sensor = nq.PositionSensor(0.3)
    steps = [nq.Step([(sensor, (0, 0))]), nq.Step([(sensor, (displacement, 0))])]
    run = nq.replay(nq.Grid((-60, 60), (-9, 9), 0.5), steps, motion=nq.RandomWalk(3))
    samples = run.paths(2000, rng=0)
    assert samples[:, 0, 0].mean() == pytest.approx(displacement * 0.09 / 9.18, abs=0.03)


@pytest.mark.parametrize("control_x", [-6, 6])
def test_control_into_boundary_preserves_distribution_of_start(control_x):
    steps = [nq.Step([(nq.PositionSensor(0.1), (5, 4))]), nq.Step([], control=(control_x, 0))]
    run = nq.replay(nq.Grid((0, 10), (0, 8), 0.2), steps)
    start_x, end_x = run.paths(1000, rng=0)[..., 0].T
    assert end_x == pytest.approx(10 * (control_x > 0), abs=1e-3)
    assert (start_x.mean(), start_x.std()) == pytest.approx((5, 0.1), abs=0.015)
    assert run.best_path()[0] == pytest.approx([5, 4], abs=0.05)


def test_log_interval_probability_does_not_underflow():
    lower, upper = np.array([50.0, -60]), np.array([60.0, -50])
    log_probability = path_sampling._compute_log_interval_probability(lower, upper)
    assert log_probability == pytest.approx([stats.norm.logsf(50)] * 2)


def test_paths_of_stationary_target_are_constant():
    measurements = [(3.1, 4.82), (3.4, 5.3), (2.93, 5)]
    steps = [nq.Step([(nq.PositionSensor(0.5), measurement)]) for measurement in measurements]
    run = nq.replay(nq.Grid((0, 10), (0, 8), 0.2), steps)
    samples = run.paths(3000, rng=0)
    expected_path = np.tile(np.mean(measurements, axis=0), (3, 1))
    assert run.best_path() == pytest.approx(expected_path, abs=1e-3)
    assert not np.diff(samples, axis=1).any()
    assert samples[:, 0].std(axis=0) == pytest.approx([0.5 / 3**0.5] * 2, rel=0.05)
    assert (run.paths(5, rng=1) == run.paths(5, rng=1)).all()
    assert run.paths(0).shape == (0, 3, 2)


@pytest.mark.parametrize(
    "motion",
    [
        nq.RandomWalk(0.5),
        nq.RandomWalk(0.4, compute_rotating_drift),
        nq.Behaviours({"rest": nq.RandomWalk(0.02), "run": nq.RandomWalk(0.6)}, 3),
    ],
    ids=["walk", "position-dependent", "behaviours"],
)
@pytest.mark.slow
def test_paths_avoid_walls_and_match_smoothed_marginals(motion):
    grid = nq.Grid((0, 6), (0, 4), 0.2, walls=lambda x, y: (abs(x - 3.1) < 0.1) & (y < 3))
    sensor = nq.PositionSensor(0.2)
    steps = [nq.Step([(sensor, (2.6, 1.5))]), *[nq.Step([])] * 5, nq.Step([(sensor, (3.7, 1.5))])]
    run = nq.replay(grid, steps, motion=motion)
    samples, best_path = run.paths(1500, rng=0), run.best_path()
    assert grid.is_open(*samples.T).all() and grid.is_open(*best_path.T).all()
    for positions, belief in zip(samples.swapaxes(0, 1), run.beliefs(smoothed=True), strict=True):
        assert (abs(positions.mean(axis=0) - belief.mean) < 0.1 * belief.sd).all()
        assert positions.std(axis=0) == pytest.approx(belief.sd, rel=0.08)


def test_viterbi_path_around_wall_is_shortest_path_at_constant_speed():
    grid = nq.Grid((0, 6), (0, 4), 0.1, walls=lambda x, y: (abs(x - 3) < 0.1) & (y < 3))
    sensor = nq.PositionSensor(0.01)
    steps = [nq.Step([(sensor, (1.4, 1))]), *[nq.Step([])] * 7, nq.Step([(sensor, (4.6, 1))])]
    best_path = nq.replay(grid, steps, motion=nq.RandomWalk(0.5)).best_path()
    vertices = np.array([(1.4, 1), (2.9, 3), (3.1, 3), (4.6, 1)])
    arc_lengths = [0, 2.5, 2.7, 5.2]
    expected = [np.interp(np.linspace(0, 5.2, 9), arc_lengths, values) for values in vertices.T]
    assert best_path == pytest.approx(np.transpose(expected), abs=0.15)


def test_paths_stay_in_one_connected_component():
    rows, columns = np.indices((16, 24))
    grid = nq.Grid((0, 6), (0, 4), 0.25, walls=columns - rows == 4)
    sensor = nq.PositionSensor(0.4)
    steps = [nq.Step([(sensor, measurement)]) for measurement in [(2, 2), (3.5, 1.5)] * 3]
    run = nq.replay(grid, steps, motion=nq.RandomWalk(0.5))
    paths = np.concatenate([run.paths(500, rng=0), run.best_path()[None]])
    sides = np.sign(columns - rows - 4)[grid.index(*paths.T)]
    assert (sides == sides[0]).all() and set(sides[0]) == {-1, 1}


def test_paths_resolve_ring_thinner_than_cells():
    range_sensor, position_sensor = nq.RangeSensor((5, 4), 0.002), nq.PositionSensor(0.5)
    steps = [nq.Step([(range_sensor, 2)]), nq.Step([(position_sensor, (7, 5))])]
    run = nq.replay(nq.Grid((0, 10), (0, 8), 0.2), steps, motion=nq.RandomWalk(0.4))
    residuals = np.hypot(*(run.paths(2000, rng=0)[:, 0] - range_sensor.at).T) - 2
    assert (residuals.mean(), residuals.std()) == pytest.approx((0, 0.002), abs=2e-4)
    expected_start = range_sensor.at + np.array([4, 2]) / 5**0.5
    assert run.best_path()[0] == pytest.approx(expected_start, abs=0.15)


def test_viterbi_path_follows_mode_switches():
    motion = nq.Behaviours({"rest": nq.RandomWalk(0.01), "run": nq.RandomWalk(25)}, 5)
    measurements = np.array([(0, 0.05), (0.05, 0), (-0.05, -0.05), (30, 9), (30.06, 9.04)])
    steps = [nq.Step([(nq.PositionSensor(0.05), measurement)]) for measurement in measurements]
    best_path = nq.replay(nq.Grid((-90, 120), (-80, 100), 1), steps, motion=motion).best_path()
    difference = np.diff(np.eye(5), axis=0)
    motion_precision = difference.T / np.square([0.01, 0.01, 25, 0.01]) @ difference
    expected = np.linalg.solve(np.eye(5) + 0.05**2 * motion_precision, measurements)
    assert best_path == pytest.approx(expected, abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("refine", [True, False])
def test_checkpointing_reduces_memory_without_changing_paths(refine, monkeypatch):
    grid = nq.Grid((0, 10), (0, 8), 0.2)
    sensors = [nq.BearingSensor(station, 20) for station in [(0, 0), (9, 0)]]
    scenario = nq.Scenario(
        grid=grid, sensors=sensors, motion=nq.RandomWalk(0.3), steps=120, refine=refine
    )
    run = nq.run(scenario)

    def compute_paths_and_peak_memory():
        tracemalloc.start()
        samples, best_path = run.paths(3, rng=0), run.best_path()
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return np.vstack([samples, best_path[None]]), peak_bytes

    expected_paths, default_bytes = compute_paths_and_peak_memory()
    for module in (viterbi, path_sampling, smoothing):
        monkeypatch.setattr(module, "SMOOTHER_CAPACITY", 0)
    limits = smoothing.SMOOTHING_LIMITS._replace(checkpoint_capacity=0)
    monkeypatch.setattr(smoothing, "SMOOTHING_LIMITS", limits)
    paths, checkpointed_bytes = compute_paths_and_peak_memory()
    assert paths == pytest.approx(expected_paths)
    assert checkpointed_bytes < 0.8 * default_bytes


def test_unsupported_path_requests_raise():
    grid = nq.Grid((0, 10), (0, 8), 0.1, walls=lambda x, y: x + y < 1)
    steps = [nq.Step([(nq.PositionSensor(1), (4, 4))])] * 2
    run = nq.replay(grid, steps, motion=nq.RandomWalk(0.3), filter="plain")
    with pytest.raises(ValueError, match="at most 2,500 cells"):
        run.best_path()
    with pytest.raises(ValueError, match="count must be an integer"):
        run.paths(-1)
    with pytest.raises(ValueError, match="only the grid and plain filters can compute paths"):
        run.again("particle").paths(1)
