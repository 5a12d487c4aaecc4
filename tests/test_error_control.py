"""A resolved belief is accurate: cases in which a grid filter can diverge, against references."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from random_hunts import UniformNoise, UniformRangeSensor, compare_with_reference
from scipy import ndimage, special, stats
from test_motion import run_reference_kalman

import ninja_quail as nq
from ninja_quail.adaptive import AdaptiveFilter, ResourceLimits
from ninja_quail.filters import run_filter
from ninja_quail.filters.protocol import FilterInput
from ninja_quail.prior import Prior

GRID = nq.Grid((0, 10), (0, 8), 0.1)


def assert_resolved_and_accurate(belief, mean, sd):
    assert belief.resolved
    assert (np.abs(belief.mean - mean) < 0.05 * np.asarray(sd)).all()
    assert belief.sd == pytest.approx(np.broadcast_to(sd, 2), rel=0.05)


def compute_mean_and_sd(weights, x, y):
    x_marginal, y_marginal = (
        weights.sum(axis=0) / weights.sum(),
        weights.sum(axis=1) / weights.sum(),
    )
    mean = np.array([x_marginal @ x, y_marginal @ y])
    return mean, np.sqrt([x_marginal @ (x - mean[0]) ** 2, y_marginal @ (y - mean[1]) ** 2])


# Seed 200 has a discontinuous prior and very small process noise. In seed 341, the support
# boundaries of two likelihoods cut the same distant cells.
@pytest.mark.parametrize("seed", [*range(16), 200, 341])
@pytest.mark.slow
def test_random_run_matches_plain_filter(seed):
    comparison = compare_with_reference(seed)
    assert comparison.max_error < 1, comparison.max_error_location
    assert not (comparison.well_specified and comparison.unresolved_count)


def test_posterior_leaves_six_misleading_measurements_at_correct_step():
    x, y = np.arange(0.01, 10, 0.02), np.arange(0.01, 8, 0.02)
    expected = np.full((len(y), len(x)), 1 / (len(x) * len(y)))
    expected_log_evidence = 0
    sensor = nq.PositionSensor(0.1, outliers=0.05)
    positions = [(2, 2)] * 6 + [(8, 7)] * 12
    steps = [nq.Step([(sensor, position)]) for position in positions]
    estimator = nq.GridFilter(GRID, motion=nq.RandomWalk(0.02))
    for index in run_filter(estimator, FilterInput(GRID, steps)):
        expected = ndimage.gaussian_filter(expected, 1, truncate=12) if index else expected
        x0, y0 = positions[index]
        squared_residual = ((x - x0) ** 2 + (y[:, None] - y0) ** 2) / 0.01
        inlier = 0.95 * np.exp(-squared_residual / 2)
        outlier = 0.05 / 900 / (1 + squared_residual / 900) ** 1.5
        expected *= (inlier + outlier) / (0.02 * np.pi)
        expected_log_evidence += np.log(expected.sum())
        expected /= expected.sum()
        assert_resolved_and_accurate(estimator.belief, *compute_mean_and_sd(expected, x, y))
        assert estimator.log_evidence == pytest.approx(expected_log_evidence, abs=0.1)
    assert estimator.belief.mean == pytest.approx([8, 7], abs=0.01)


@pytest.mark.parametrize(("decoy_count", "sigma"), [(4, 0), (5, 1e-7), (55, 0)])
@pytest.mark.slow
def test_controlled_target_matches_static_target_in_moving_frame(decoy_count, sigma):
    # After 55 misleading measurements, the probability of the true position underflows a float.
    def prior(x, y):
        return (x < 8) & (y > 1)

    rng = np.random.default_rng(decoy_count)
    control = np.array([0.0123, -0.004])
    sensor = nq.PositionSensor(0.05, outliers=0.05)
    moving = nq.GridFilter(GRID, prior, nq.RandomWalk(sigma))
    static = nq.GridFilter(GRID, prior)
    for index, position in enumerate([(2, 3)] * decoy_count + [(6, 6.5)] * (decoy_count + 4)):
        measurement = rng.normal(position, 0.05)
        if index:
            moving.predict(control=control)
        moving.update(sensor, measurement + index * control)
        static.update(sensor, measurement)
        if index >= 2 * decoy_count - 3:
            expected_mean = static.belief.mean + index * control
            assert_resolved_and_accurate(moving.belief, expected_mean, static.belief.sd)
            assert moving.log_evidence == pytest.approx(static.log_evidence, abs=0.1)
    assert static.belief.mean == pytest.approx([6, 6.5], abs=0.1)


def test_suppressed_mirror_mode_recovers_under_precise_ranges():
    grid = nq.Grid((0, 6), (0, 5), 0.1)
    walk = nq.RandomWalk(0.03)
    ranges = [(nq.RangeSensor(station, 0.05), np.hypot(1, 1.5)) for station in [(2, 2.5), (4, 2.5)]]
    bearing_sensor = nq.BearingSensor((3, 2.5), 3, outliers=0.01)
    steps = [nq.Step([*ranges, (bearing_sensor, bearing)]) for bearing in [0] * 8 + [180] * 10]
    adaptive = nq.replay(grid, steps, motion=walk)
    reference = nq.replay(nq.Grid(grid.x, grid.y, 0.02), steps, motion=walk, filter="plain")
    for belief, expected in zip(adaptive.beliefs(), reference.beliefs(), strict=True):
        assert_resolved_and_accurate(belief, expected.mean, expected.sd)
    assert adaptive.belief.mean[1] == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("outliers", [0, 0.05])
def test_precise_distant_fixes_are_resolved_on_large_domain(outliers):
    rng = np.random.default_rng(1)
    sensor = nq.PositionSensor(30, outliers=outliers)
    grid = nq.Grid((-1e6, 1e6), (4e6, 6e6), 30_000)
    fixes = np.cumsum([(0, 5e6), *rng.normal(0, 75_000, (7, 2))], axis=0)
    steps = [nq.Step([(sensor, fix)]) for fix in fixes]
    run = nq.replay(grid, steps, motion=nq.RandomWalk(75_000))
    for belief, fix in zip(run.beliefs(smoothed=True), fixes, strict=True):
        # The process noise is so large that the posterior has the shape of the likelihood.
        mass = belief.probability_in(lambda x, y, fix=fix: np.hypot(x - fix[0], y - fix[1]) < 45)
        assert mass == pytest.approx((1 - outliers) * (1 - np.exp(-1.125)), abs=0.01)
        assert belief.resolved and belief.point_mass.mass.size < 200_000
        assert belief.mode == pytest.approx(fix, abs=15)


@given(st.integers(0, 10**6), st.booleans())
def test_smoother_matches_joint_gaussian_for_any_sigmas_and_intervals(seed, separable):
    rng = np.random.default_rng(seed)
    grid = nq.Grid((-400, 400), (-300, 500), 4)
    sigmas = 10 ** rng.uniform(-2.5, 0.7, 6)
    dts = 10 ** rng.uniform(-6, 4, 5)
    path = np.cumsum([(3, 80), *rng.normal(0, 0.3 * np.sqrt(dts)[:, None], (5, 2))], axis=0)
    measurements = rng.normal(path, sigmas[:, None])
    # The positions are jointly Gaussian given the measurements: invert their precision matrix.
    precision = np.diag(sigmas**-2)
    for index, dt in enumerate(dts):
        pair = slice(index, index + 2)
        precision[pair, pair] += np.array([[1, -1], [-1, 1]]) / (0.09 * dt)
    cov = np.linalg.inv(precision)
    means = path[0] + cov @ ((measurements - path[0]) / sigmas[:, None] ** 2)
    steps = [
        nq.Step([(nq.PositionSensor(sigma), measurement)], dt)
        for sigma, measurement, dt in zip(sigmas, measurements, [1, *dts], strict=True)
    ]
    prior = None if separable else np.ones(grid.shape)
    for index, belief in enumerate(nq.smooth(grid, steps, prior, nq.RandomWalk(0.3))):
        assert_resolved_and_accurate(belief, means[index], cov[index, index] ** 0.5)


def iter_step_response(estimator, count):
    """Yield each belief with the Kalman mean and sd, for measurements with a step change."""
    positions = np.array([(2.0, 4)] * 15 + [(6.0, 4)] * (count - 15))
    filtered = run_reference_kalman(positions, 0.4, 0.05, [0] * (count - 1), [1] * (count - 1))[0]
    steps = [nq.Step([(nq.PositionSensor(0.4), position)]) for position in positions]
    for index in run_filter(estimator, FilterInput(GRID, steps)):
        yield estimator.belief, filtered[index][0], filtered[index][1] ** 0.5


def test_step_response_matches_kalman_filter():
    for belief, mean, sd in iter_step_response(nq.GridFilter(GRID, motion=nq.RandomWalk(0.05)), 40):
        assert_resolved_and_accurate(belief, mean, sd)


@pytest.mark.parametrize(
    "limits",
    [ResourceLimits(work_budget=0), ResourceLimits(history_length=1, checkpoint_capacity=0)],
)
def test_step_response_without_refiltering_is_unresolved_until_error_decays(limits):
    results = list(iter_step_response(AdaptiveFilter(GRID, None, nq.RandomWalk(0.05), limits), 150))
    for belief, mean, sd in results:
        if belief.resolved:
            assert_resolved_and_accurate(belief, mean, sd)
    assert results[10][0].resolved and not results[25][0].resolved and results[-1][0].resolved


def test_summary_and_every_view_report_unresolved_beliefs(cli, tmp_path):
    for view in ("flat", "bayes", "surface"):
        command = f"run classic --sigma 0.001 --squawks 3 --filters plain --view {view} --out a.svg"
        assert "unresolved" in cli(command)[1] and "unresolved" in (tmp_path / "a.svg").read_text()
    assert "unresolved" not in cli("run classic --squawks 3 --out a.svg")[1]
    assert "unresolved" not in (tmp_path / "a.svg").read_text()


@given(st.floats(3, 6), st.sampled_from([0.1, 0.5]), st.floats(-2, 4), st.floats(-3.5, -1))
def test_prior_discontinuity_at_any_position_gives_truncated_normal(edge, cell, z_score, exponent):
    sigma = 10**exponent
    estimator = nq.GridFilter(nq.Grid(GRID.x, GRID.y, cell), lambda x, y: x < edge)
    estimator.update(nq.PositionSensor(sigma), (edge + z_score * sigma, 4))
    expected = stats.truncnorm(-np.inf, -z_score, edge + z_score * sigma, sigma)
    assert_resolved_and_accurate(estimator.belief, (expected.mean(), 4), (expected.std(), sigma))
    expected_log_evidence = stats.norm.logcdf(-z_score) - np.log(8 * edge)
    assert estimator.log_evidence == pytest.approx(expected_log_evidence, abs=0.1)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", ["gaussian", "square", "strip"])
def test_prior_features_of_one_tenth_of_a_cell_keep_their_mass(kind, seed):
    x0, y0 = np.random.default_rng(seed).uniform(2, 6, 2)
    grid = nq.Grid((0, 10), (0, 8), 0.2)
    feature = {
        "gaussian": lambda x, y: stats.norm.pdf(x, x0, 0.02) * stats.norm.pdf(y, y0, 0.02),
        "square": lambda x, y: (np.maximum(abs(x - x0), abs(y - y0)) < 0.01) / 0.02**2,
        "strip": lambda x, y: (abs(y - y0) < 0.01) / (0.02 * 10),
    }[kind]

    def prior(x, y):
        return feature(x, y) + 1 / 80

    def is_near_feature(x, y):
        return abs(y - y0) < 0.1

    static = nq.GridFilter(grid, prior)
    moving = nq.GridFilter(grid, prior, nq.RandomWalk(0.01))
    moving.predict()
    for estimator in (static, moving):
        assert estimator.belief.probability_in(is_near_feature) == pytest.approx(0.5125, abs=0.015)
    samples = Prior(grid, prior).sample(4000, np.random.default_rng(0))
    assert is_near_feature(*samples.T).mean() == pytest.approx(0.5125, abs=0.04)


@pytest.mark.parametrize("sigma", [0, 1e-6, 0.01, 0.4])
def test_single_cell_prior_is_uniform_within_cell_under_prediction(sigma):
    prior = np.zeros((9, 10))
    prior[4, 4] = 1
    estimator = nq.GridFilter(nq.Grid((0, 10), (0, 9), 1), prior, nq.RandomWalk(sigma))
    estimator.predict(control=(0.3, 0))
    assert_resolved_and_accurate(estimator.belief, (4.8, 4.5), np.sqrt(1 / 12 + sigma**2))
    estimator.update(nq.PositionSensor(0.05), (5.3, 4.5))
    total_sigma = np.hypot(sigma, 0.05)
    axis_evidences = [
        special.ndtr(np.array([upper, lower]) / total_sigma) @ [1, -1]
        for upper, lower in [(1, 0), (0.5, -0.5)]
    ]
    assert estimator.log_evidence == pytest.approx(np.log(axis_evidences).sum(), abs=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("half_width", "motion"), [(0.2, None), (0.004, None), (0.1, nq.RandomWalk(0.02))]
)
def test_bounded_support_sensor_accepts_its_own_samples(half_width, motion):
    sensors = [UniformRangeSensor(station, half_width) for station in [(1, 1), (9, 2), (5, 7)]]
    scenario = nq.Scenario(
        grid=nq.Grid((0, 10), (0, 8), 0.2), sensors=sensors, motion=motion, steps=12
    )
    for seed in range(3):
        run = nq.run(scenario, rng=seed)
        assert run.belief.resolved and run.belief.region(0.9999).contains(run.truth[-1])


def test_subcell_intersection_of_bounded_supports_is_found():
    class LinearSensor(nq.Sensor):
        def __init__(self, slope):
            self.slope = slope

        def distribution(self, x, y):
            return UniformNoise(y + self.slope * x, 0.3)

    estimator = nq.GridFilter(GRID)
    # The four supports intersect in a rotated square with diagonals of 0.002.
    for (slope, centre), sign in itertools.product([(1, 9.013), (-1, -1.007)], [-1, 1]):
        estimator.update(LinearSensor(slope), centre + sign * 0.299)
    assert_resolved_and_accurate(estimator.belief, (5.01, 4.003), 0.002 / 24**0.5)
    assert estimator.log_evidence == pytest.approx(np.log(0.002**2 / 2 / 80 / 0.6**4), abs=0.1)
    with pytest.raises(ValueError, match="impossible"):
        estimator.update(LinearSensor(1), 9.013 + 0.302)
