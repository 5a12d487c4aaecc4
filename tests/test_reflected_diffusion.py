"""A random walk among walls, against the heat equation solved on a finer grid."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from scipy.sparse.linalg import expm_multiply

import ninja_quail as nq
from ninja_quail.adaptive import AdaptiveFilter, ResourceLimits
from ninja_quail.transitions import builders


def build_single_cell_prior(grid, x, y):
    prior = np.zeros(grid.shape)
    prior[grid.index(x, y)] = 1
    return prior


def build_island_grid():
    return nq.Grid((0, 10), (0, 8.3), 0.1, walls=lambda x, y: np.hypot(x - 2.2, y - 2.1) < 1.3)


def solve_heat_equation(grid, mass, sigma, subdivision=3):
    """Diffuse `mass` with zero-flux walls, by finite volumes on subdivided cells."""
    subcells = np.ones((subdivision, subdivision))
    is_open = np.kron(~grid.walls, subcells) > 0
    index = np.arange(is_open.size).reshape(is_open.shape)
    linked_x = is_open[:, :-1] & is_open[:, 1:]
    linked_y = is_open[:-1] & is_open[1:]
    sources = np.concatenate([index[:, :-1][linked_x], index[:-1][linked_y]])
    targets = np.concatenate([index[:, 1:][linked_x], index[1:][linked_y]])
    adjacency = sparse.coo_matrix((np.ones(len(sources)), (sources, targets)), (is_open.size,) * 2)
    laplacian = sparse.csgraph.laplacian((adjacency + adjacency.T).tocsr())
    rates = laplacian * -((sigma * subdivision) ** 2)
    initial = np.kron(mass, subcells).ravel() / subdivision**2
    final = expm_multiply(rates.tocsr() / (2 * grid.cell[0] ** 2), initial)
    return final.reshape(grid.shape[0], subdivision, -1, subdivision).sum(axis=(1, 3))


@given(
    seed=st.integers(0, 10**6),
    sigma=st.sampled_from([0.01, 0.15, 0.3, 0.8]),
    filter_class=st.sampled_from([nq.GridFilter, nq.PlainFilter]),
)
def test_uniform_belief_is_stationary_among_random_walls(seed, sigma, filter_class):
    rng = np.random.default_rng(seed)
    walls = rng.random((11, 14)) < rng.choice([0, 0.05, 0.4])
    grid = nq.Grid((1, 4.5), (-2, 1.3), (0.25, 0.3), walls)
    estimator = filter_class(grid, motion=nq.RandomWalk(sigma))
    for dt in (1, 0.1, 1):
        estimator.predict(dt)
    assert estimator.belief.probability * (~walls).sum() == pytest.approx(1.0 * ~walls, abs=1e-3)


@pytest.mark.parametrize("sigma", [2, 4])
def test_uniform_belief_is_stationary_over_many_long_substeps(sigma):
    grid = build_island_grid()
    estimator = nq.GridFilter(grid, motion=nq.RandomWalk(sigma))
    estimator.predict()
    probabilities = estimator.belief.probability[~grid.walls]
    assert probabilities * len(probabilities) == pytest.approx(1, abs=0.005)
    assert estimator.log_evidence == pytest.approx(0, abs=1e-3)


def test_mass_is_conserved_over_many_substeps_on_non_uniform_cells(monkeypatch):
    monkeypatch.setattr(
        builders, "NONUNIFORM_REFINEMENT_FACTOR", 1
    )  # as when the cell budget forces coarse cells
    estimator = nq.GridFilter(build_island_grid(), motion=nq.RandomWalk(4))
    estimator.predict()
    assert estimator.log_evidence == pytest.approx(0, abs=0.01)


@pytest.mark.parametrize("filter_class", [nq.GridFilter, nq.PlainFilter])
@pytest.mark.parametrize(("columns_per_row", "width"), [(1, 2), (1, 3), (1, 7), (2, 4)])
@pytest.mark.slow
def test_diffusion_along_a_corridor_is_independent_of_the_time_step(
    columns_per_row, width, filter_class
):
    rows, columns = np.indices((44, 44))
    offset = (columns - 22) - columns_per_row * (rows - 22)
    grid = nq.Grid((0, 22), (0, 22), 0.5, walls=(offset < 0) | (offset >= width))
    prior = build_single_cell_prior(grid, 11.2, 11.2)
    direction = np.array([columns_per_row, 1]) / np.hypot(columns_per_row, 1)

    def compute_corridor_sd(belief):
        return (direction @ belief.cov @ direction) ** 0.5

    sds = []
    for step_count in (1, 7, 40, 200):
        estimator = filter_class(grid, prior, nq.RandomWalk(1))
        for _ in range(step_count):
            estimator.predict(dt=8 / step_count)
        sds.append(compute_corridor_sd(estimator.belief))
    assert max(sds) < 1.1 * min(sds)
    reference = nq.Belief.from_array(grid, solve_heat_equation(grid, prior, 8**0.5).clip(0))
    assert sds == pytest.approx([compute_corridor_sd(reference)] * 4, rel=0.15)


@pytest.mark.parametrize("sigma", [0.45, 1.2])
def test_diffusion_around_the_end_of_a_wall_matches_the_heat_equation(sigma):
    grid = nq.Grid((0, 6), (0, 5), 0.1, walls=lambda x, y: (abs(x - 3.3) < 0.1) & (y < 3.2))
    prior = build_single_cell_prior(grid, 3.05, 2.85)
    estimator = nq.GridFilter(grid, prior, nq.RandomWalk(sigma))
    estimator.predict()
    actual = estimator.belief.probability
    expected = solve_heat_equation(grid, prior, sigma, subdivision=2)
    assert abs(actual - expected).sum() / 2 < 0.015
    behind_wall = np.s_[:32, 34:]
    assert actual[behind_wall].sum() == pytest.approx(expected[behind_wall].sum(), rel=0.2)


@pytest.mark.slow
@given(
    sigma=st.sampled_from([0, 0.01, 0.1, 0.3, 1]),
    drift=st.tuples(st.floats(-20, 20), st.floats(-1, 1)),
    slope=st.sampled_from([0, 1]),
    has_measurement=st.booleans(),
)
def test_probability_is_conserved_and_never_crosses_a_thin_wall(
    sigma, drift, slope, has_measurement
):
    rows, columns = np.indices((16, 30))
    wall_offset = columns - 12 - slope * rows
    grid = nq.Grid(x=(0, 7.5), y=(0, 4), cell=0.25, walls=wall_offset == 0)
    walk = nq.RandomWalk(sigma, drift)
    # The property holds on any cells, so the work budget for refiltering can be minimal.
    estimator = AdaptiveFilter(grid, wall_offset < 0, walk, ResourceLimits(work_budget=1))
    points = np.full((200, 2), 2.9)
    for seed in range(3):
        estimator.update(nq.PositionSensor(0.02), (3.5, 0.2) if has_measurement else None)
        estimator.predict()
        points = walk.sample(grid, points, 1, None, np.random.default_rng(seed))
        assert estimator.belief.point_mass.mass.sum() == pytest.approx(1, abs=1e-9)
        assert estimator.belief.point_mass.mass.min() >= 0
        assert not estimator.belief.probability[wall_offset >= 0].any()
        assert (wall_offset[grid.index(*points.T)] < 0).all()


@pytest.mark.parametrize("has_wall", [False, True])
def test_step_larger_than_the_grid_is_uniform_on_the_connected_component(has_wall):
    grid = nq.Grid((0, 4), (0, 3), 0.25, walls=lambda x, y: has_wall & (abs(x - y - 1) < 0.1))
    estimator = nq.GridFilter(grid, build_single_cell_prior(grid, 0.6, 2.1), nq.RandomWalk(50))
    estimator.predict()
    component = (grid.xs - grid.ys[:, None] < 0.9) | (not has_wall)
    assert estimator.belief.probability == pytest.approx(component / component.sum(), rel=0.001)


def test_sampler_and_filter_agree_on_the_flux_through_a_gap():
    grid = nq.Grid((0, 6), (0, 4), 0.1, walls=lambda x, y: (abs(x - 3.05) < 0.03) & (y > 0.8))
    motion = nq.RandomWalk(0.5, (0.2, -0.1))
    rng = np.random.default_rng(0)
    estimator = nq.GridFilter(grid, build_single_cell_prior(grid, 2.05, 2.05), motion)
    points = np.full((20_000, 2), 2.05)
    for _ in range(8):
        estimator.predict()
        points = motion.sample(grid, points, 1, None, rng)
    mass_beyond_wall = estimator.belief.probability[:, grid.xs > 3.1].sum()
    assert grid.is_open(*points.T).all()
    assert mass_beyond_wall > 0.1
    assert mass_beyond_wall == pytest.approx(np.mean(points[:, 0] > 3.1), abs=0.01)
    assert estimator.belief.mean == pytest.approx(points.mean(axis=0), abs=0.02)


def test_drift_advects_samples_along_a_diagonal_corridor():
    rows, columns = np.indices((40, 40))
    grid = nq.Grid((0, 40), (0, 40), 1, walls=abs(rows - columns) > 1)
    motion = nq.RandomWalk(0, (20, 20))
    points = motion.sample(grid, np.full((1, 2), 5.5), 1, None, np.random.default_rng(0))
    assert points[0] == pytest.approx([25.5, 25.5], abs=1)


def test_distant_wall_does_not_change_the_seeded_path():
    walk = nq.RandomWalk(0.3)
    open_grid = nq.Grid((0, 20), (0, 20), 0.2)
    walled_grid = nq.Grid((0, 20), (0, 20), 0.2, walls=lambda x, y: x + y < 1)

    def simulate_path(grid):
        sensors = [nq.PositionSensor(1)]
        scenario = nq.Scenario(grid=grid, quail=(10, 10), sensors=sensors, motion=walk, steps=6)
        return nq.run(scenario).truth

    assert walk.plan_step(walled_grid, 1, None).substep_count > 1
    assert simulate_path(walled_grid) == pytest.approx(simulate_path(open_grid))


@given(
    angle=st.floats(0, np.pi),
    offset=st.floats(-1, 1),
    half_thickness=st.floats(0.003, 0.1),
    cell=st.sampled_from([0.2, 0.25, 0.3]),
)
def test_wall_function_thinner_than_a_cell_blocks_motion(angle, offset, half_thickness, cell):
    def compute_signed_distance(x, y):
        return (x - 4) * np.cos(angle) + (y - 3) * np.sin(angle) - offset

    grid = nq.Grid(
        (0, 8), (0, 6), cell, lambda x, y: abs(compute_signed_distance(x, y)) < half_thickness
    )
    distance = compute_signed_distance(grid.xs, grid.ys[:, None])
    estimator = nq.PlainFilter(grid, distance < -cell, nq.RandomWalk(1))
    estimator.predict(dt=4)
    assert estimator.belief.probability[distance > cell].sum() == 0
    assert abs(distance[grid.walls]).max() < half_thickness + cell / 2 + 1e-9


def test_wall_function_that_is_constant_on_cells_keeps_its_mask():
    mask = np.random.default_rng(0).random((6, 9)) < 0.4
    grid = nq.Grid((0, 9), (0, 6), 1, lambda x, y: mask[y.astype(int), x.astype(int)])
    assert np.array_equal(grid.walls, mask)
