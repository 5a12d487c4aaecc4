"""`Belief` constructors, and its moments and queries in every representation."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import ninja_quail as nq
from ninja_quail.densities.grids import GridAxis

GRID = nq.Grid((0, 10), (-1, 7), 0.1)
MEAN = np.array([3.02, 4.4])
COV = np.array([[0.09, -0.03], [-0.03, 0.04]])


def compute_belief(sensor, measurement, grid=GRID, create_filter=nq.GridFilter):
    estimator = create_filter(grid)
    estimator.update(sensor, measurement)
    return estimator.belief


def build_gaussian(representation="gaussian"):
    """Build the belief N(MEAN, COV) in the given representation."""
    reference = stats.multivariate_normal(MEAN, COV)
    if representation == "array":
        fine_grid = nq.Grid(GRID.x, GRID.y, 0.04)
        centres = np.dstack(np.meshgrid(fine_grid.xs, fine_grid.ys))
        return nq.Belief.from_array(fine_grid, 7 * reference.pdf(centres))
    if representation == "points":
        return nq.Belief.from_points(GRID, reference.rvs(100_000, random_state=0))
    if representation == "gaussian":
        return nq.Belief.from_gaussian(GRID, MEAN, COV)
    return compute_belief(nq.PositionSensor(cov=COV), MEAN)


@pytest.mark.parametrize("representation", ["array", "points", "gaussian", "filter"])
def test_queries_match_the_gaussian_in_every_representation(representation):
    belief = build_gaussian(representation)
    rng = np.random.default_rng(1)
    samples = belief.sample(50_000, rng=rng)
    for mean, cov in ((belief.mean, belief.cov), (samples.mean(axis=0), np.cov(samples.T))):
        assert mean == pytest.approx(MEAN, abs=0.005)
        assert cov == pytest.approx(COV, abs=0.002)
    assert np.array_equal(belief.sample(5, rng=2), belief.sample(5, rng=2))
    expected = stats.norm.cdf(7.6, MEAN.sum(), COV.sum() ** 0.5)
    assert belief.probability_in(lambda x, y: x + y < 7.6) == pytest.approx(expected, abs=0.004)
    triangle = [(-20, -20), (27.6, -20), (-20, 27.6)]
    assert belief.probability_in(triangle) == pytest.approx(expected, abs=0.004)
    region = belief.region(0.8)
    inside = region.contains(rng.multivariate_normal(MEAN, COV, 20_000))
    assert inside.dtype == bool
    assert inside.mean() == pytest.approx(0.8, abs=0.015)
    assert region.contains(MEAN) is True
    assert region.contains((9, 0)) is False
    assert region.contains(np.empty((0, 2))).shape == (0,)
    tolerance = 0.03 if representation == "points" else 0.005
    assert belief.distance(build_gaussian("filter")) < tolerance


@pytest.mark.parametrize("origin", [0, 5_400_000])
def test_queries_use_the_refined_cells(origin):
    grid = nq.Grid((origin, origin + 10), (0, 8), 0.1)
    belief = compute_belief(nq.PositionSensor(0.01), (origin + 3.02, 5), grid)
    assert belief.probability_in(lambda x, y: x < origin + 3.03) == pytest.approx(0.8413, abs=0.002)
    assert belief.sample(20_000, rng=0).std(axis=0) == pytest.approx([0.01, 0.01], rel=0.02)
    points = [(origin + 3.04, 5), (origin + 3.05, 5)]
    assert belief.region().contains(points).tolist() == [True, False]


def test_probability_in_sub_cell_distant_and_concave_polygons():
    belief = compute_belief(nq.PositionSensor(0.5), (5, 3))
    marginal = stats.norm(0, 0.5)

    def integrate_box(left, right, bottom, top):
        return (np.diff(marginal.cdf([left, right])) * np.diff(marginal.cdf([bottom, top])))[0]

    for left, right, bottom, top in [(0.01, 0.0101, 0.02, 0.0203), (2, 3, -1, 1), (9, 10, 0, 1)]:
        vertices = np.add([(left, bottom), (right, bottom), (right, top), (left, top)], (5, 3))
        expected = integrate_box(left, right, bottom, top)
        assert belief.probability_in(vertices) == pytest.approx(expected, rel=0.04, abs=1e-30)
    l_shape = np.add([(-1, -1), (1, -1), (1, 0), (0, 0), (0, 1), (-1, 1)], (5, 3))
    expected = 0.75 * integrate_box(-1, 1, -1, 1)
    assert belief.probability_in(l_shape[::-1]) == pytest.approx(expected, abs=0.002)


def test_samples_and_credible_region_resolve_a_thin_ring():
    belief = compute_belief(nq.RangeSensor((5, 3), 0.01), 2)
    samples = belief.sample(20_000, rng=0)
    assert np.hypot(*(samples - (5, 3)).T).std() == pytest.approx(0.01, rel=0.04)
    assert belief.region(0.9).contains(samples).mean() == pytest.approx(0.9, abs=0.01)


@pytest.mark.parametrize("sigma", [0.001, 0.4])
@pytest.mark.parametrize("separation_sigmas", [0, 0.3, 2, 9])
def test_total_variation_between_gaussians_matches_the_closed_form(sigma, separation_sigmas):
    grid = nq.Grid((0, 12), (0, 8), 0.1)
    sensor = nq.PositionSensor(sigma)
    belief = compute_belief(sensor, (4.013, 4), grid)
    expected = 2 * stats.norm.cdf(separation_sigmas / 2) - 1
    shifted_mean = 4.013 + separation_sigmas * sigma, 4
    for create_filter in (nq.GridFilter, lambda grid: nq.GridFilter(grid, np.ones(grid.shape))):
        shifted = compute_belief(sensor, shifted_mean, grid, create_filter)
        assert belief.distance(shifted) == pytest.approx(expected, abs=0.01)
        assert shifted.distance(belief) == pytest.approx(belief.distance(shifted))


def test_total_variation_detects_an_under_resolved_plain_filter():
    def compute_distance(sigma):
        sensor = nq.PositionSensor(sigma)
        plain_belief = compute_belief(sensor, (3.05, 4.05), create_filter=nq.PlainFilter)
        return plain_belief.distance(compute_belief(sensor, (3.05, 4.05)))

    assert compute_distance(0.3) < 0.01
    assert compute_distance(0.001) > 0.99


@given(st.integers(0, 999))
def test_total_variation_between_arrays_is_half_the_l1_distance(seed):
    grid = nq.Grid((0, 5), (2, 5), 1)
    p, q = np.random.default_rng(seed).dirichlet(np.full(15, 0.3), 2).reshape(2, 3, 5)
    actual = nq.Belief.from_array(grid, p).distance(nq.Belief.from_array(grid, q))
    assert actual == pytest.approx(np.abs(p - q).sum() / 2)


def test_constructors_copy_their_input():
    weights = np.ones(GRID.shape)
    points = np.array([[1.0, 2], [3, 4]])
    array_belief = nq.Belief.from_array(GRID, weights)
    particle_belief = nq.Belief.from_points(GRID, points, [3, 1])
    weights[:, :50] = 0
    points[:] = 9
    assert [*array_belief.mean, *particle_belief.mean] == pytest.approx([5, 3, 1.5, 2.5])
    assert not particle_belief.resolved


@pytest.mark.parametrize("points", [[(3, 4)], [(3, 4)] * 50, [(30, 40), (31, 42), (32, 41)]])
def test_aim_accepts_single_coincident_and_out_of_grid_particles(points):
    aim_point, probability = nq.aim(nq.Belief.from_points(GRID, points), 5)
    assert probability > 0.99
    assert aim_point == pytest.approx(np.mean(points, axis=0), abs=1)


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: nq.Belief.from_array(GRID, np.ones(GRID.shape).T), "shape of weights"),
        (lambda: nq.Belief.from_array(GRID, np.zeros(GRID.shape)), "weights must be positive"),
        (lambda: nq.Belief.from_array(GRID, np.full(GRID.shape, np.nan)), "weights must be finite"),
        (lambda: nq.Belief.from_array(None, [[1]]), "grid"),
        (lambda: nq.Belief.from_gaussian(GRID, (1, 2), [[1, 2], [2, 1]]), "cov"),
        (lambda: nq.Belief.from_gaussian(GRID, (1, np.inf), COV), "mean"),
        (lambda: nq.Belief.from_points(GRID, np.ones((2, 5))), "shape of points"),
        (lambda: nq.Belief.from_points(GRID, np.ones((0, 2))), "points"),
        (lambda: nq.Belief.from_points(GRID, [(1, 1), (np.nan, 1)]), r"points\[1\]"),
        (lambda: nq.Belief.from_points(GRID, [(1, 1)], [1, 1]), "shape of weights"),
        (lambda: nq.Belief.from_points(GRID, [(1, 1)], [-1]), "weights"),
        (lambda: build_gaussian().sample(-1), "count"),
        (lambda: build_gaussian().distance(3), "other"),
        (lambda: build_gaussian().probability_in([(0, 0), (1, 1)]), "three or more"),
        (lambda: build_gaussian().probability_in(lambda x, y: x - 3), "True or False"),
        (lambda: build_gaussian().region().contains(np.ones((2, 3))), "shape of points"),
    ],
)
def test_validation_error_names_the_parameter(invalid_call, message):
    with pytest.raises(ValueError, match=message):
        invalid_call()


@given(
    st.lists(st.floats(0.01, 3), min_size=1, max_size=9),
    st.floats(-2, 5),
    st.floats(0.05, 4),
    st.sampled_from([0, 1]),
)
def test_remapping_distributes_mass_by_cell_overlap(source_widths, start, target_width, axis):
    source_edges = np.cumsum([0, *source_widths])
    target_edges = start + target_width * np.arange(7)
    mass = np.random.default_rng(0).random((len(source_widths), 3))
    overlap_high = np.minimum(source_edges[1:], target_edges[1:, None])
    overlap_low = np.maximum(source_edges[:-1], target_edges[:-1, None])
    expected = np.maximum(overlap_high - overlap_low, 0) / source_widths @ mass
    remapped = GridAxis(source_edges).remap_mass(mass if axis else mass.T, target_edges, axis)
    assert (remapped if axis else remapped.T) == pytest.approx(expected, abs=1e-7)


@pytest.mark.parametrize("motion", [None, nq.RandomWalk(0.1)])
@pytest.mark.parametrize("sensor", [nq.PositionSensor(0.7), nq.RangeSensor((1, 2), 0.4)])
def test_probability_and_log_probability_agree_in_the_tails(sensor, motion):
    grid = nq.Grid((0, 9), (-1, 6), 0.25)
    scenario = nq.Scenario(grid=grid, quail=(4, 3), sensors=[sensor], motion=motion, steps=9)
    for belief in nq.run(scenario).beliefs():
        expected = np.exp(belief.log_probability)
        assert belief.probability == pytest.approx(expected, rel=1e-9, abs=1e-280)
