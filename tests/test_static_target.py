"""The posterior of a static target, against closed forms and brute-force quadrature."""

from itertools import repeat

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage, stats

import ninja_quail as nq

GRID = nq.Grid(x=(0, 10), y=(0, 10), cell=0.05)


def run_updates(grid, measurements, query_each=False, **options):
    """Return a filter updated with (sensor, value) pairs. `query_each` refines after each one."""
    estimator = nq.GridFilter(grid, **options)
    for sensor, value in measurements:
        estimator.update(sensor, value)
        if query_each:
            assert np.isfinite(estimator.belief.mean).all()
    return estimator


def integrate_truncated_gaussian(centre, sd, low, high):
    """Return the mean, sd and log mean value of exp(-z²/2) on [low, high], by the midpoint rule."""
    mode = np.clip(centre, low, high)
    gap = mode - centre
    radius = min(12 * sd, 60 * sd**2 / abs(gap) if gap else np.inf)
    edges = np.linspace(max(low - mode, -radius), min(high - mode, radius), 20001)
    nodes = (edges[1:] + edges[:-1]) / 2
    weight = np.exp(-nodes * (nodes + 2 * gap) / (2 * sd**2))
    mean = np.average(nodes, weights=weight)
    log_mean = np.log(weight.sum() * (edges[1] - edges[0]) / (high - low)) - gap**2 / (2 * sd**2)
    return mode + mean, np.sqrt(np.average((nodes - mean) ** 2, weights=weight)), log_mean


def assert_both_solvers_match_closed_form(grid, sigma, positions, query_each=False):
    """`prior=None` selects the separable fast path, and a constant array the block mesh."""
    for prior in (None, np.ones(grid.shape)):
        measurements = list(zip(repeat(nq.PositionSensor(sigma)), positions))
        estimator = run_updates(grid, measurements, query_each, prior=prior)
        assert_matches_closed_form(estimator, np.broadcast_to(sigma, 2), positions)


def assert_matches_closed_form(estimator, sigma, positions):
    grid = estimator.grid
    offsets = np.subtract(positions, grid.origin)
    lengths = np.diff([grid.x, grid.y])[:, 0]
    standard_error = sigma / len(positions) ** 0.5
    per_axis = [
        integrate_truncated_gaussian(
            offsets[:, axis].mean(), standard_error[axis], 0, lengths[axis]
        )
        for axis in (0, 1)
    ]
    mean, sd, log_mean = np.transpose(per_axis)
    belief = estimator.belief
    assert belief.resolved
    assert np.abs((belief.mean - grid.origin - mean) / sd).max() < 0.02
    assert belief.sd == pytest.approx(sd, rel=0.02)
    expected = log_mean.sum() + stats.norm.logpdf(offsets, offsets.mean(axis=0), sigma).sum()
    assert estimator.log_evidence == pytest.approx(expected, abs=0.02, rel=1e-9)
    assert belief.probability.shape == grid.shape
    assert belief.probability.sum() == pytest.approx(1)


@pytest.mark.parametrize("origin", [(0, 0), (500_000, 5_400_000)])
@pytest.mark.parametrize("count", [1, 100, 100_000])
@pytest.mark.parametrize("sigma", [0.001, 0.05, 2, 100])
def test_gaussian_posterior_matches_closed_form(sigma, count, origin):
    grid = nq.Grid(x=(origin[0], origin[0] + 10), y=(origin[1], origin[1] + 8), cell=0.05)
    positions = np.random.default_rng(count).normal(np.add(origin, (3, 5)), sigma, (count, 2))
    assert_both_solvers_match_closed_form(grid, sigma, positions)


@given(
    exponents=st.tuples(st.floats(-3, 2), st.floats(-3, 2)),
    count=st.integers(1, 80),
    target=st.tuples(st.floats(-4, 8), st.floats(1, 10)),
    cell=st.sampled_from([0.1, 0.37, 1.0, 4.0, 20.0]),
    query_each=st.booleans(),
)
def test_closed_form_holds_inside_and_outside_domain(exponents, count, target, cell, query_each):
    sigma = 10.0 ** np.array(exponents)
    positions = np.random.default_rng(count).normal(target, sigma, (count, 2))
    grid = nq.Grid(x=(-3, 7), y=(2, 9), cell=cell)
    assert_both_solvers_match_closed_form(grid, sigma, positions, query_each)


@pytest.mark.parametrize("query_each", [False, True])
def test_posterior_recovers_when_later_measurements_contradict_earlier_ones(query_each):
    positions = [(2, 4)] * 3 + [(4, 6)] * 9  # their mean is (3.5, 5.5)
    assert_both_solvers_match_closed_form(GRID, 0.05, positions, query_each)


@pytest.mark.parametrize("sigma", [(0.02, 1), (3, 0.3)])
def test_separable_path_matches_mesh_in_tails_and_after_nonseparable_update(sigma):
    grid = nq.Grid(x=(-3, 7), y=(2, 9), cell=0.05)
    measurements = [(nq.PositionSensor(sigma), (1.13, 8.5))]
    for extra in ([], [(nq.RangeSensor((0, 0), 0.5), 8)]):
        separable, mesh = (
            run_updates(grid, measurements + extra, query_each=True, prior=prior)
            for prior in (None, np.ones(grid.shape))
        )
        actual, expected = separable.belief, mesh.belief
        assert actual.probability == pytest.approx(expected.probability, rel=0.03, abs=1e-5)
        assert actual.log_probability == pytest.approx(expected.log_probability, rel=0.2)
        assert separable.log_evidence == pytest.approx(mesh.log_evidence, abs=0.01)


@pytest.mark.parametrize(("sigma", "count"), [(2, 100), (2, 10), (0.05, 20), (0.001, 1)])
def test_closed_form_holds_with_one_distant_measurement(sigma, count):
    positions = np.random.default_rng(1).normal((3, 5), sigma, (count, 2))
    positions[count // 2] = 300, 5
    assert_both_solvers_match_closed_form(GRID, sigma, positions, query_each=True)


def test_summaries_match_correlated_gaussian():
    cov = np.array([[4.0, -1.7], [-1.7, 1.0]]) * 1e-4
    belief = run_updates(GRID, [(nq.PositionSensor(cov=cov), (7.01, 2.3))]).belief
    assert belief.cov == pytest.approx(cov, rel=0.01)
    assert belief.mode == pytest.approx([7.01, 2.3], abs=0.004)
    assert belief.entropy == pytest.approx(stats.multivariate_normal(cov=cov).entropy(), abs=0.01)
    region = belief.region(0.9)
    expected_area = np.pi * stats.chi2.ppf(0.9, 2) * np.linalg.det(cov) ** 0.5
    assert region.area == pytest.approx(expected_area, rel=0.02)
    assert 0.9 <= region.mass < 0.905
    assert region.contains((7.03, 2.29)) and not region.contains((7.03, 2.31))


def test_unrefined_log_probability_is_exact_and_beliefs_are_immutable():
    grid = nq.Grid(x=(1, 8), y=(-2, 3), cell=(0.25, 0.1))
    sensor = nq.PositionSensor(0.03)
    prior = np.random.default_rng(0).random(grid.shape)
    estimator = run_updates(grid, [(sensor, (2, 1))], prior=prior, refine=False)
    first_belief = estimator.belief
    estimator.update(sensor, (7, -1))
    for belief, positions in [(estimator.belief, [(2, 1), (7, -1)]), (first_belief, [(2, 1)])]:
        expected = np.log(prior)
        for x, y in positions:
            expected += (
                stats.norm.logpdf(grid.xs, x, 0.03) + stats.norm.logpdf(grid.ys, y, 0.03)[:, None]
            )
        expected -= np.logaddexp.reduce(expected, axis=None)
        assert belief.log_probability == pytest.approx(expected, abs=1e-7)
    with pytest.raises(AttributeError):
        first_belief.resolved = False
    with pytest.raises(ValueError, match="read-only"):
        first_belief.probability[0, 0] = 1


@pytest.mark.parametrize(("prior_sd", "sigma"), [(0.5, 0.001), (0.5, 1), (0.01, 1)])
def test_gaussian_prior_function_gives_conjugate_posterior(prior_sd, sigma):
    def prior(x, y):
        return np.exp(-((x - 6.02) ** 2 + (y - 4) ** 2) / (2 * prior_sd**2))

    estimator = run_updates(GRID, [(nq.PositionSensor(sigma), (6.5, 3.2))], prior=prior)
    gain = prior_sd**2 / (prior_sd**2 + sigma**2)
    sd = sigma * gain**0.5
    expected_mean = [6.02 + 0.48 * gain, 4 - 0.8 * gain]
    assert estimator.belief.mean == pytest.approx(expected_mean, abs=0.02 * sd)
    assert estimator.belief.sd == pytest.approx([sd, sd], rel=0.02)
    expected_log_evidence = stats.norm.logpdf([0.48, 0.8], 0, np.hypot(prior_sd, sigma)).sum()
    assert estimator.log_evidence == pytest.approx(expected_log_evidence, abs=0.02)


@pytest.mark.parametrize("sigma", [0.3, 0.01, 0.0005])
@pytest.mark.parametrize("outliers", [0, 0.001])
def test_two_ranges_give_two_equal_modes(sigma, outliers):
    stations = np.array([(3.013, 4.1), (6.4, 5.77)])
    target = np.array([4.1, 7.3])
    measurements = [
        (nq.RangeSensor(station, sigma, outliers), np.hypot(*(target - station)))
        for station in stations
    ]
    belief = run_updates(GRID, measurements).belief
    dx, dy = stations[1] - stations[0]
    x, y = GRID.xs - stations[0, 0], GRID.ys[:, None] - stations[0, 1]
    assert belief.probability[dx * y > dy * x].sum() == pytest.approx(0.5, abs=0.005)
    baseline = np.array([dx, dy]) / np.hypot(dx, dy)
    mirror_image = 2 * (stations[0] + baseline * (baseline @ (target - stations[0]))) - target
    region = belief.region()
    assert region.contains(target) and region.contains(mirror_image)
    assert not region.contains((target + mirror_image) / 2)
    assert ndimage.label(belief.probability > 0.05 * belief.probability.max())[1] == 2


def test_precise_bearings_match_brute_force_grid():
    bearings = {(0.5, 1): 47.31, (9, 0.3): 329.9, (4, 9.6): 151.7}  # by station
    measurements = [(nq.BearingSensor(station, 0.1), value) for station, value in bearings.items()]
    belief = run_updates(GRID, measurements).belief
    x, y = np.meshgrid(np.arange(5, 7, 0.002), np.arange(5, 7, 0.002))
    log_likelihood = sum(
        np.cos(np.arctan2(x - x0, y - y0) - np.radians(bearing)) / np.radians(0.1) ** 2
        for (x0, y0), bearing in bearings.items()
    )
    weight = np.exp(log_likelihood - log_likelihood.max()).ravel()
    points = np.array([x.ravel(), y.ravel()])
    cov = np.cov(points, aweights=weight, ddof=0)
    assert belief.resolved
    assert belief.mean == pytest.approx(points @ weight / weight.sum(), abs=0.02 * cov[0, 0] ** 0.5)
    assert belief.cov == pytest.approx(cov, abs=0.02 * cov[0, 0])


@pytest.mark.parametrize("seed", range(8))
def test_precise_ranges_with_one_outlier_give_correct_mode(seed):
    rng = np.random.default_rng(seed)
    stations = np.array([(0, 0), (10, 1), (9, 10), (1, 8)])
    target = rng.uniform(1, 9, 2)
    ranges = np.hypot(*(target - stations).T) + rng.normal(0, 0.001, 4)
    ranges[seed % 4] += 1.5
    sensors = [nq.RangeSensor(station, 0.001, 0.1) for station in stations]
    belief = run_updates(GRID, zip(sensors, ranges, strict=True)).belief
    assert belief.mode == pytest.approx(target, abs=0.02)


def test_ring_beyond_cell_limit_is_widened_and_unresolved_until_localized():
    estimator = run_updates(GRID, [(nq.RangeSensor((5, 5), 1e-6), 3)])
    belief = estimator.belief
    region = belief.region()
    ring = [(5 + 3 * np.cos(angle), 5 + 3 * np.sin(angle)) for angle in np.linspace(0, 6, 40)]
    assert not belief.resolved
    assert region.area > 2 * np.pi * 3 * 4e-6
    assert np.mean([region.contains(point) for point in ring]) >= 0.9
    assert belief.sd == pytest.approx([3 / 2**0.5] * 2, rel=0.03)
    estimator.update(nq.BearingSensor((5, 5), 1e-4), 90)
    assert estimator.belief.resolved
    assert estimator.belief.sd == pytest.approx([1e-6, 3 * np.radians(1e-4)], rel=0.02)


@given(st.permutations(range(4)), st.booleans())
def test_posterior_is_independent_of_measurement_order(order, query_each):
    grid = nq.Grid(x=(0, 10), y=(1, 7), cell=0.2)
    measurements = [
        (nq.PositionSensor(1, outliers=0.2), (9, 2)),
        (nq.BearingSensor((1, 1), 0.5), 50),
        (nq.RangeSensor((8, 6), 0.05), 3.5),
        (nq.DetectionSensor((5, 5), 2), False),
    ]
    expected = run_updates(grid, measurements)
    actual = run_updates(grid, [measurements[index] for index in order], query_each)
    tolerance = 0.02 * expected.belief.sd.min()
    assert actual.belief.mean == pytest.approx(expected.belief.mean, abs=tolerance)
    assert actual.log_evidence == pytest.approx(expected.log_evidence, abs=0.02)


@pytest.mark.parametrize(("sigma", "radius"), [(0.2, 0.5), (1, 0.01), (0.001, 0.001), (0.001, 2)])
def test_aim_probability_matches_rayleigh_cdf(sigma, radius):
    belief = run_updates(GRID, [(nq.PositionSensor(sigma), (4.31, 5.5))]).belief
    point, probability = nq.aim(belief, radius)
    assert probability == pytest.approx(1 - np.exp(-(radius**2) / (2 * sigma**2)), rel=0.01)
    assert point == pytest.approx((4.31, 5.5), abs=0.2 * sigma)


def test_aim_maximizes_enclosed_mass_rather_than_choosing_mean_or_mode():
    def prior(x, y):
        return stats.norm.pdf(y, 5, 0.2) * (
            0.6 * stats.norm.pdf(x, 2, 0.3) + 0.4 * stats.norm.pdf(x, 8, 0.1)
        )

    point, probability = nq.aim(nq.GridFilter(GRID, prior).belief, 1.5)
    assert point[0] == pytest.approx(2, abs=0.3)
    assert probability == pytest.approx(0.6, abs=0.002)


def test_aim_encloses_thin_ring_slightly_smaller_than_radius():
    belief = run_updates(GRID, [(nq.RangeSensor((5.02, 4), 0.005), 2)]).belief
    point, probability = nq.aim(belief, 2.02)
    assert point == pytest.approx((5.02, 4), abs=0.01)
    assert probability > 0.995


def test_detection_far_beyond_reach_has_nonzero_likelihood():
    measurements = [(nq.DetectionSensor(station, 0.1), True) for station in [(1, 5), (9, 5)]]
    sd = 0.1 / np.sqrt(4 * np.log(2))
    belief = run_updates(GRID, measurements).belief
    assert [*belief.mean, *belief.sd] == pytest.approx([5, 5, sd, sd], rel=0.01)
