"""A random walk does not depend on how time or space is divided.

The references are closed forms, and finite volumes for the Fokker-Planck equation.
"""

import numpy as np
import pytest
from random_hunts import generate_run, resample_input, summarize_deterministic_run
from scipy.linalg import expm
from scipy.special import ndtr, ndtri

import ninja_quail as nq
from ninja_quail.filters import run_filter

START_SD = 0.1
REFERENCE_CELL_COUNT = 300


def predict_belief(motion, start, dt=1, step_count=1, control=None, cell=0.1, walls=None):
    estimator = nq.GridFilter(nq.Grid((0, 10), (0, 10), cell, walls), motion=motion)
    estimator.update(nq.PositionSensor(START_SD), start)
    for _ in range(step_count):
        estimator.predict(dt, control)
    assert estimator.belief.resolved
    return estimator.belief


def solve_fokker_planck(length, sigma, drift):
    """Return cell centres and the transition matrix, [source, target], over one unit of time."""
    width = length / REFERENCE_CELL_COUNT
    peclet = 2 * drift * width / sigma**2
    upward_rate = drift / width / -np.expm1(-peclet)  # Scharfetter-Gummel fluxes
    rates = upward_rate * np.eye(REFERENCE_CELL_COUNT, k=1)
    rates += upward_rate * np.exp(-peclet) * np.eye(REFERENCE_CELL_COUNT, k=-1)
    centres = (np.arange(REFERENCE_CELL_COUNT) + 0.5) * width
    transition = expm((rates - np.diag(rates.sum(axis=1))) / 2**10)
    for _ in range(10):
        transition = np.maximum(transition, 1e-100)  # subnormal numbers are slow
        transition = transition @ transition
    return centres, transition


def compute_moments(positions, weights=None):
    mean = np.average(positions, weights=weights)
    return mean, np.average((positions - mean) ** 2, weights=weights) ** 0.5


def assert_moments_match(actual, expected):
    assert actual[0] == pytest.approx(expected[0], abs=0.05 * expected[1])
    assert actual[1] == pytest.approx(expected[1], rel=0.05)


@pytest.mark.parametrize(
    ("sigma", "drift", "dt", "step_count"),
    [(0.3, 0.3, 1, 60), (0.3, 0.3, 10, 6), (0.3, 0.3, 60, 1), (0.01, 2, 3, 1), (1, 5, 1e6, 1)],
)
def test_drift_into_a_boundary_gives_an_exponential_layer(sigma, drift, dt, step_count):
    belief = predict_belief(nq.RandomWalk(sigma, (drift, 0)), (8, 5), dt, step_count)
    thickness = sigma**2 / (2 * drift)
    assert_moments_match((10 - belief.mean[0], belief.sd[0]), (thickness, thickness))


@pytest.mark.parametrize("has_wall", [False, True])
@pytest.mark.parametrize("cell", [1, 0.25])
@pytest.mark.parametrize(("dt", "step_count"), [(1, 20), (20, 1)])
def test_drift_into_a_wall_is_independent_of_dt_and_cell(dt, step_count, cell, has_wall):
    walls = (lambda x, y: x < 2) if has_wall else None
    motion = nq.RandomWalk(0.3, (-0.5, 0) if has_wall else lambda x, y: (-0.5 + 0 * x, 0))
    belief = predict_belief(motion, (3, 5), dt, step_count, cell=cell, walls=walls)
    assert_moments_match((belief.mean[0] - 2 * has_wall, belief.sd[0]), (0.09, 0.09))


@pytest.mark.parametrize(
    "seed", [seed if seed < 4 else pytest.param(seed, marks=pytest.mark.slow) for seed in range(24)]
)
def test_all_estimators_follow_the_fokker_planck_equation(seed):
    rng = np.random.default_rng(seed)
    sigma = np.exp(rng.uniform(np.log(0.15), np.log(3)))
    drift = rng.choice([-1, 1]) * sigma**2 * np.exp(rng.uniform(np.log(0.1), np.log(10)))
    start, step_count = rng.uniform(0, 2), rng.choice([1, 1, 2, 9])
    motion, dt = nq.RandomWalk(sigma, (drift, 0)), 1 / step_count
    centres, transition = solve_fokker_planck(2, sigma, drift)
    prior = np.exp(-0.5 * ((centres - start) / START_SD) ** 2)
    expected = compute_moments(centres, prior @ transition)

    grid = nq.Grid((0, 2), (0, 2), rng.choice([0.5, 0.1]))
    points = np.column_stack([rng.choice(centres, 20_000, p=prior / prior.sum())] * 2)
    for _ in range(step_count):
        points = motion.sample(grid, points, dt, None, rng)
    assert_moments_match(compute_moments(points[:, 0]), expected)

    fine_grid = nq.Grid((0, 2), (0, 2), (sigma * min(0.02, 0.05 * sigma / abs(drift)), 2))
    for estimator in nq.GridFilter(grid, motion=motion), nq.PlainFilter(fine_grid, motion=motion):
        estimator.update(nq.PositionSensor(START_SD), (start, 1))
        for _ in range(step_count):
            estimator.predict(dt)
        assert_moments_match((estimator.belief.mean[0], estimator.belief.sd[0]), expected)


@pytest.mark.parametrize(
    ("sigma", "drift", "start", "end"),
    [(0.3, 0.8, 1, 1.95), (0.3, -0.8, 1, 0.05), (0.3, 0.5, 0.1, 0.2), (1.2, 2, 1, 1.5)],
)
def test_sampled_and_best_paths_follow_the_drift_kernel(sigma, drift, start, end):
    start_sd, end_sd = 0.3, 0.1
    centres, transition = solve_fokker_planck(2, sigma, drift)
    joint = transition * np.exp(-0.5 * ((centres - end) / end_sd) ** 2)
    joint *= np.exp(-0.5 * ((centres - start) / start_sd) ** 2)[:, None]
    steps = [
        nq.Step([(nq.PositionSensor(sd), (x, 1))]) for sd, x in ((start_sd, start), (end_sd, end))
    ]
    hunt = nq.replay(nq.Grid((0, 2), (0, 2), 0.1), steps, motion=nq.RandomWalk(sigma, (drift, 0)))
    paths = hunt.paths(4000, rng=0)[..., 0]
    for index in (0, 1):
        expected = compute_moments(centres, joint.sum(axis=1 - index))
        assert_moments_match(compute_moments(paths[:, index]), expected)
    if end in (0.05, 1.95):  # elsewhere no single route to the end point dominates
        expected_path = centres[list(np.unravel_index(joint.argmax(), joint.shape))]
        assert hunt.best_path()[:, 0] == pytest.approx(expected_path, abs=0.04)


def is_in_block(x, y):
    return (abs(x - 5) < 0.5) & (abs(y - 2) < 0.5)


@pytest.mark.parametrize(
    ("sigma", "drift", "control"),
    [(0.01, (0, 0), (6, 6)), (0, (0, 0), (5.93, 4.71)), (0.05, (5.5, 1), (0, 4.3))],
)
def test_shift_that_clears_a_wall_is_a_pure_translation(sigma, drift, control):
    motion = nq.RandomWalk(sigma, drift)
    belief = predict_belief(motion, (2, 2), control=control, cell=0.25, walls=is_in_block)
    expected_mean, expected_sd = np.add(drift, control) + 2, np.hypot(sigma, START_SD)
    for axis in (0, 1):
        actual = belief.mean[axis], belief.sd[axis]
        assert_moments_match(actual, (expected_mean[axis], expected_sd))


def test_sampler_and_plain_filter_follow_the_straight_line_of_a_control():
    grid = nq.Grid((0, 10), (0, 10), 0.25, is_in_block)
    walk, control = nq.RandomWalk(0), (6, 4.75)
    points = walk.sample(grid, np.array([[2.1, 2.1]]), 1, control, np.random.default_rng(0))
    assert points[0] == pytest.approx([8.1, 6.85])
    for motion in walk, nq.Behaviours({"first": walk, "second": walk}, duration=5):
        estimator = nq.PlainFilter(grid, lambda x, y: np.hypot(x - 2.1, y - 2.1) < 0.1, motion)
        estimator.predict(control=control)
        assert estimator.belief.probability[grid.index(8.1, 6.85)] == pytest.approx(1)


@pytest.mark.slow
def test_paths_follow_the_straight_line_of_a_control():
    grid = nq.Grid((0, 10), (0, 10), 0.5, is_in_block)
    sensor = nq.PositionSensor(START_SD)
    steps = [nq.Step([(sensor, (2, 2))]), nq.Step([(sensor, (8.1, 7))], control=(6, 5))]
    hunt = nq.replay(grid, steps, motion=nq.RandomWalk(0.001))
    expected = np.array([[2.05, 2], [8.05, 7]])
    paths = hunt.paths(500, rng=0)
    assert paths.mean(axis=0) == pytest.approx(expected, abs=0.01)
    assert np.diff(paths, axis=1).std(axis=0).max() < 0.01
    assert hunt.best_path() == pytest.approx(expected, abs=0.01)


@pytest.mark.slow
def test_shift_slides_along_a_wall_until_its_end():
    """The line meets the face x = 4.5 at y = 1.75, and slides until y = 2.5, losing 1.5 along x."""
    motion = nq.RandomWalk(0.001)
    estimator = nq.GridFilter(nq.Grid((0, 10), (0, 10), 0.1, is_in_block), motion=motion)
    estimator.update(nq.PositionSensor(0.03), (3, 1))
    estimator.predict(control=(6, 3))
    assert estimator.belief.mean == pytest.approx([7.5, 4], abs=0.1)
    assert estimator.belief.sd == pytest.approx([0.06, 0.03], rel=0.15)


def compute_oscillating_probability(start, edge):
    """Return P(x > edge) after one unit of time, with sigma 0.5 below `edge` and 0.1 above it.

    Once the walk has touched the edge, it is above it with probability 0.5 / (0.5 + 0.1).
    """
    starts = start + START_SD * ndtri(np.arange(0.5, 2000) / 2000)
    touched = 2 * ndtr(-abs(starts - edge) / np.where(starts > edge, 0.1, 0.5))
    return np.mean(touched * 5 / 6 + (1 - touched) * (starts > edge))


@pytest.mark.slow
def test_sampler_resolves_a_jump_of_sigma_on_coarse_cells():
    motion = nq.RandomWalk(lambda x, y: np.where(x > 6, 0.1, 0.5))
    rng = np.random.default_rng(0)
    points = rng.normal((5.8, 5), START_SD, (20_000, 2))
    x = motion.sample(nq.Grid((0, 10), (0, 10), 2), points, 1, None, rng)[:, 0]
    assert np.mean(x > 6) == pytest.approx(compute_oscillating_probability(5.8, 6), abs=0.02)


@pytest.mark.slow
def test_filter_resolves_a_jump_of_sigma_within_a_cell():
    cell, edge = 2, 6.037
    motion = nq.RandomWalk(lambda x, y: np.where(x > edge, 0.1, 0.5))
    belief = predict_belief(motion, (5.9, 5), cell=cell)
    expected = compute_oscillating_probability(5.9, edge)
    assert belief.probability_in(lambda x, y: x > edge) == pytest.approx(expected, abs=0.02)


def test_features_between_cell_centres_set_the_substep_count():
    strip = nq.RandomWalk(lambda x, y: np.where(abs(x - 6.1) < 0.05, 0.1, 0.5))
    smooth = nq.RandomWalk(lambda x, y: 0.3 + 0.2 * np.tanh(2 * (x - 6)))
    for motion, expected_count in (strip, 384), (smooth, 8):
        for cell in (2, 0.1):
            step = motion.plan_step(nq.Grid((0, 10), (0, 10), cell), 1, None)
            assert step.substep_count == expected_count


@pytest.mark.parametrize("cell", [2, 0.1])
def test_jump_of_drift_gives_a_laplace_distribution(cell):
    motion = nq.RandomWalk(0.4, lambda x, y: (np.where(x > 6.03, -0.8, 0.8), 0))
    belief = predict_belief(motion, (5.9, 5), dt=3, cell=cell)
    assert_moments_match((belief.mean[0], belief.sd[0]), (6.03, 2**0.5 * 0.4**2 / (2 * 0.8)))


@pytest.mark.slow
def test_error_control_refines_a_boundary_layer_that_later_measurements_favour():
    """In this run, controls push a little mass against a boundary beside a bearing sensor."""
    filter_input = generate_run(790).filter_input
    expected = summarize_deterministic_run(resample_input(filter_input, 0.02))
    estimator = nq.GridFilter(filter_input.grid, filter_input.prior, filter_input.motion)
    for index in run_filter(estimator, filter_input):
        if index == 11:
            break
    actual = estimator.belief.mean[0], estimator.belief.sd[0]
    assert_moments_match(actual, expected[11, [0, 2]])
