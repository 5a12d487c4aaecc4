"""The plain filter against direct computation, and as the reference for the adaptive engine."""

import inspect
import re
import textwrap
import tracemalloc

import numpy as np
import pytest
from conftest import ROOT
from hypothesis import given
from hypothesis import strategies as st
from random_hunts import with_substeps_of_grid
from scipy import stats

import ninja_quail as nq

GRID = nq.Grid((1, 9), (-2, 4), 0.2)
SENSORS = {
    "position": [nq.PositionSensor((0.15, 0.4))],
    "outliers": [nq.PositionSensor(0.2, outliers=0.2)],
    "bearing": [nq.BearingSensor(station, 4) for station in [(0, -3), (10, -1)]],
    "range": [nq.RangeSensor(station, 0.2) for station in [(0, 0), (6, 5)]],
    "arrival": [nq.ArrivalSensor([(0, 0), (9, -2), (5, 5)], 5e-4)],
    "detection": [nq.DetectionSensor(station, 2) for station in [(3, 0), (7, 2)]],
}


def test_update_is_normalized_product_of_prior_and_likelihood():
    prior = np.random.default_rng(0).random(GRID.shape)
    estimator = nq.PlainFilter(GRID, prior)
    estimator.update(nq.RangeSensor((2, 1), 0.7), 3.1)
    likelihood = stats.norm.pdf(3.1, np.hypot(GRID.xs - 2, GRID.ys[:, None] - 1), 0.7)
    joint = prior / prior.sum() * likelihood
    assert estimator.belief.probability == pytest.approx(joint / joint.sum())
    assert estimator.log_evidence == pytest.approx(np.log(joint.sum()))


@pytest.mark.parametrize(
    "motion", [None, nq.RandomWalk(0.25, (0.1, 0))], ids=["stationary", "moving"]
)
@pytest.mark.parametrize("sensor_type", SENSORS)
def test_adaptive_engine_matches_plain_filter_on_fine_grid(sensor_type, motion):
    def is_wall(x, y):
        return (abs(x - 5.1) < 0.1) & (y < 1)

    coarse_grid, fine_grid = (nq.Grid(GRID.x, GRID.y, cell, is_wall) for cell in (0.2, 0.025))
    scenario = nq.Scenario(grid=coarse_grid, sensors=SENSORS[sensor_type], motion=motion, steps=4)
    run = nq.run(scenario, rng=3)
    fine_motion = with_substeps_of_grid(coarse_grid, motion)
    reference = nq.replay(fine_grid, run.filter_input.steps, motion=fine_motion, filter="plain")
    assert run.log_evidence == pytest.approx(reference.log_evidence, abs=0.05)
    for smoothed in (False, True):
        pairs = zip(run.beliefs(None, smoothed), reference.beliefs(None, smoothed), strict=True)
        for actual, expected in pairs:
            assert actual.resolved and expected.resolved
            assert (abs(actual.mean - expected.mean) < 0.03 * expected.sd).all()
            assert actual.sd == pytest.approx(expected.sd, rel=0.03)


def test_subcell_sigma_collapses_belief_and_marks_it_unresolved():
    estimator = nq.PlainFilter(GRID)
    estimator.update(nq.PositionSensor(0.001), (3.02, 1.13))
    assert estimator.belief.mean == pytest.approx([3.1, 1.1])
    assert estimator.belief.sd.max() < 1e-9 and not estimator.belief.resolved


def test_discrete_state_space_uses_plain_filter_and_is_resolved_in_one_cell():
    for estimator in (
        nq.GridFilter(GRID, refine=False),
        nq.GridFilter(GRID, None, nq.Moves({(0, 0): 1})),
    ):
        estimator.update(nq.PositionSensor(0.001), (3.02, 1.13))
        assert isinstance(estimator.engine, nq.PlainFilter) and estimator.belief.resolved
        assert estimator.belief.sample(3, rng=0) == pytest.approx(np.tile([3.1, 1.1], (3, 1)))


def test_tutorial_quotes_source_of_update():
    quoted = re.findall(r"```py\n(.*?)```", (ROOT / "docs/tutorial.md").read_text("utf-8"), re.S)
    assert quoted == [textwrap.dedent(inspect.getsource(nq.PlainFilter.update))]


@given(st.integers(0, 999), st.booleans(), st.sampled_from([0, 0.25]))
def test_discrete_moves_match_cell_by_cell_reference(seed, wrap, wall_fraction):
    rng = np.random.default_rng(seed)
    walls = rng.random((4, 5)) < wall_fraction
    grid = nq.Grid((0, 5), (0, 4), 1, walls)
    moves = {tuple(move) for move in rng.integers(-6, 7, (5, 2))}

    def find_destination(x, y, move):
        position = [x, y]
        for axis, cell_count in enumerate((5, 4)):
            for _ in range(abs(move[axis])):
                position[axis] += np.sign(move[axis])
                is_inside = wrap or 0 <= position[axis] < cell_count
                if not is_inside or walls[position[1] % 4, position[0] % 5]:
                    return y, x
        return position[1] % 4, position[0] % 5

    prior = rng.random((4, 5)) * ~walls
    expected = np.zeros((4, 5))
    for (y, x), probability in np.ndenumerate(prior / prior.sum()):
        for move in moves:
            expected[find_destination(x, y, move)] += probability / len(moves)
    motion = nq.Moves(dict.fromkeys(moves, 1 / len(moves)), wrap)
    estimator = nq.PlainFilter(grid, prior, motion)
    samples = motion.sample(grid, estimator.belief.sample(5000, rng=rng), 1, None, rng)
    estimator.predict()
    assert estimator.belief.probability == pytest.approx(expected)
    frequencies = np.histogram2d(*samples.T, (range(6), range(5)))[0].T / 5000
    assert frequencies == pytest.approx(expected, abs=0.03)


def test_memory_use_does_not_grow_with_move_count():
    motion = nq.Moves({(dx, dy): 1 / 441 for dx in range(-10, 11) for dy in range(-10, 11)})
    estimator = nq.GridFilter(nq.Grid((0, 200), (0, 200), 1), motion=motion)
    tracemalloc.start()
    estimator.predict()
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    belief_bytes = 8 * 200**2
    assert peak_bytes < 15 * belief_bytes
    assert estimator.belief.mean == pytest.approx([100, 100])
