"""Mobile sensors: plans, path planning around walls, rivals and input validation."""

import csv
import pickle
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ninja_quail.scenarios.stalk import stalk
from pictures import read_frames

import ninja_quail as nq
from ninja_quail import render

OPEN_GRID = nq.Grid((10, 22), (-3, 5), 0.2)
WALLED_GRID = nq.Grid((10, 22), (-3, 5), 0.2, walls=lambda x, y: (abs(x - 16) < 0.2) & (y < 3))
BEARING_FACTORY = partial(nq.BearingSensor, sigma=10)
RANGE_FACTORY = partial(nq.RangeSensor, sigma=0.5)


def run_with_sensors(*sensors, grid=OPEN_GRID, rng=0, **overrides):
    return nq.run(
        nq.Scenario(**{"grid": grid, "sensors": sensors, "steps": 8} | overrides), rng=rng
    )


def test_sensor_measures_at_start_and_at_each_waypoint():
    ninja = nq.Ninja(BEARING_FACTORY, (11, 0), 2, [(14, 4), (14, 4), (14, 3), (30, 3)])
    hunt = run_with_sensors(ninja, dt=[1, 0, 0.5, 3, 1, 1, 9])
    expected = [(11, 0), (12.2, 1.6), (12.2, 1.6), (12.8, 2.4), (14, 4), (14, 3), (16, 3), (22, 3)]
    assert hunt.stands[:, 0] == pytest.approx(np.array(expected))
    filter_positions = [step.readings[0][0].at for step in hunt.filter_input.steps]
    assert filter_positions == list(map(tuple, hunt.stands[:, 0]))


def test_custom_plan_receives_current_belief_and_posterior_is_exact():
    plan_calls = []

    def head_for_mode(belief, at):
        plan_calls.append((belief.mean, at))
        return belief.mode

    fixed_sensor = nq.RangeSensor((21, 4), 1.0)
    hunt = run_with_sensors(
        fixed_sensor, nq.Ninja(RANGE_FACTORY, (11, 0), 0.7, head_for_mode), quail=(17, 1)
    )
    assert np.array([mean for mean, _ in plan_calls]) == pytest.approx(hunt.means[:-1])
    assert np.array([at for _, at in plan_calls]) == pytest.approx(hunt.stands[:-1, 0])
    x, y = np.meshgrid(np.arange(10.01, 22, 0.02), np.arange(-2.99, 5, 0.02))
    chi_square = sum(
        (np.hypot(x - 21, y - 4) - fixed_range) ** 2
        + (np.hypot(x - position[0], y - position[1]) - mobile_range) ** 2 / 0.25
        for (fixed_range, mobile_range), (position,) in zip(hunt.readings, hunt.stands, strict=True)
    )
    mean = [np.average(axis, weights=np.exp(-chi_square / 2)) for axis in (x, y)]
    assert hunt.belief.mean == pytest.approx(mean, abs=0.02 * hunt.belief.sd.min())


def test_path_around_wall_is_nearly_shortest():
    hunt = run_with_sensors(
        nq.Ninja(RANGE_FACTORY, (12, -2), 0.25, [(20, -2)]), grid=WALLED_GRID, steps=62
    )
    path_length = np.hypot(*np.diff(hunt.stands[:, 0], axis=0).T).sum()
    shortest_length = 2 * np.hypot(3.8, 5) + 0.4
    assert (
        hunt.stands[-1, 0].tolist() == [20, -2]
        and shortest_length < path_length < 1.05 * shortest_length
    )


@given(st.integers(0, 10**6), st.floats(0.2, 20), st.sampled_from(["stalk", "homing", "random"]))
def test_sensor_respects_speed_limit_and_walls(seed, speed, plan):
    rng = np.random.default_rng(seed)
    walls = rng.random((8, 12)) < 0.35
    walls[4, 5] = False
    grid = nq.Grid((10, 22), (-3, 5), 1, walls)
    plan = (lambda belief, at: rng.normal(at, 9)) if plan == "random" else plan
    positions = run_with_sensors(
        nq.Ninja(RANGE_FACTORY, (15.5, 1.5), speed, plan), grid=grid, rng=seed
    ).stands[:, 0]
    assert np.hypot(*np.diff(positions, axis=0).T).max() <= speed * (1 + 1e-9)
    segment_points = positions[:-1] + np.linspace(0, 1, 500)[:, None, None] * np.diff(
        positions, axis=0
    )
    assert grid.is_open(*np.clip(segment_points, (10, -3), (22, 5)).T).all()
    assert grid.is_open(*positions.T).all()


def test_sensor_cannot_pass_between_diagonally_adjacent_walls():
    grid = nq.Grid((0, 4), (0, 4), 1, np.eye(4)[::-1])
    positions = run_with_sensors(
        nq.Ninja(RANGE_FACTORY, (0.5, 0.5), 9, [(3.5, 3.5)]), grid=grid
    ).stands[:, 0]
    assert (positions.sum(axis=1) < 4).all() and positions[-1].sum() == 3


def test_plan_does_not_depend_on_ground_truth():
    uninformative_factory = partial(nq.DetectionSensor, reach=0.01)
    first, second = (
        run_with_sensors(nq.Ninja(uninformative_factory, (11, 0), 1), quail=at)
        for at in [(21, 4), (13, -2)]
    )
    assert np.array_equal(first.stands, second.stands) and np.ptp(first.stands) > 3


def test_two_sensors_with_the_same_start_separate():
    ninja = nq.Ninja(RANGE_FACTORY, (11, 0), 0.5)
    positions = run_with_sensors(ninja, ninja, steps=12, quail=(17, 1)).stands
    assert np.hypot(*(positions[:, 0] - positions[:, 1]).T).max() > 2


def test_rival_shares_sensor_path_unless_it_has_own_plan():
    ninja = nq.Ninja(RANGE_FACTORY, (11, 0), 0.5)
    rivals = {
        "overconfident": [partial(nq.RangeSensor, sigma=0.1)],
        "homing": [replace(ninja, plan="homing")],
    }
    hunt = run_with_sensors(ninja, rivals=rivals, motion=nq.RandomWalk(0.1))
    overconfident, homing = hunt.rivals.values()
    assert (
        np.array_equal(overconfident.stands, hunt.stands)
        and overconfident.belief.entropy < hunt.belief.entropy
    )
    standalone = run_with_sensors(replace(ninja, plan="homing"), motion=nq.RandomWalk(0.1))
    assert np.array_equal(homing.stands, standalone.stands) and np.array_equal(
        homing.truth, hunt.truth
    )
    assert abs(homing.stands - hunt.stands).max() > 1
    assert hunt.again("particle").belief.distance(hunt.belief) < 0.25
    assert np.array_equal(pickle.loads(pickle.dumps(hunt)).means, hunt.means)


def test_learn_needs_readings_with_sensor_positions():
    def build_scenario(sigma: float = 0.5):
        ninja = nq.Ninja(partial(nq.RangeSensor, sigma=sigma), (11, 0), 0.5, [(11, 4), (21, 4)])
        return nq.Scenario(grid=OPEN_GRID, sensors=[ninja], quail=(17, 1), steps=30)

    readings = nq.run(build_scenario()).readings
    low, high = nq.learn(build_scenario, "sigma", readings, bounds=(0.1, 3)).interval(0.99)
    assert low < 0.5 < high < 2.5 * low
    with pytest.raises(ValueError, match="holds the sensor positions"):
        nq.learn(build_scenario, "sigma", list(readings))


@pytest.mark.parametrize("view", render.VIEWS)
def test_every_view_renders_mobile_sensor(tmp_path, view):
    hunt = nq.run(stalk(squawks=3))
    path = hunt.save(tmp_path / "a.gif", view=view, smooth=view == "flat")
    assert len(next(read_frames(path))) == 5


def test_cli_tables_include_mobile_sensor_columns(cli):
    assert cli("run stalk --squawks 3 --out a.csv")[0] == 0
    with Path("a.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [row["who"] for row in rows[::3]] == ["the ninja", "homing"]
    assert rows[0]["ninja1_x"] == "0.5"
    assert "mean_squawks" in cli("run stalk --squawks 3 --sweep plan=stalk,homing --trials 2")[1]
    assert "needs a mobile sensor" in cli("run classic --view information")[2]


@pytest.mark.parametrize("point", [None, (1, np.nan), (1, 2, 3), "north"])
def test_invalid_plan_result_reports_its_step(point):
    points = iter([(12, 0), (13, 0), point])
    with pytest.raises(ValueError, match="point for step 4 must be"):
        run_with_sensors(nq.Ninja(RANGE_FACTORY, (11, 0), 1, lambda belief, at: next(points)))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"speed": 0}, "speed.*positive"),
        ({"at": (16, 0)}, r"sensors\[0\].at.*step 1.*outside its walls"),
        ({"plan": "dance"}, "stalk, homing"),
        ({"plan": [(1, np.nan)]}, "waypoints"),
        ({"ear": nq.RangeSensor((0, 0), 1)}, "ear must be a function"),
        ({"ear": lambda at: 3}, "a Sensor"),
    ],
)
def test_invalid_ninja_is_rejected(overrides, message):
    with pytest.raises(ValueError, match=message):
        run_with_sensors(
            nq.Ninja(**{"ear": RANGE_FACTORY, "at": (11, 0), "speed": 1} | overrides),
            grid=WALLED_GRID,
        )


@pytest.mark.slow
@pytest.mark.parametrize(("sensor_type", "max_step_count"), [("bearing", 22), ("range", 35)])
def test_stalk_plan_is_fast_and_calibrated(sensor_type, max_step_count):
    stalk_row, homing_row = nq.sweep(
        stalk, "plan", ["stalk", "homing"], 60, knobs={"ear": sensor_type, "squawks": 60}
    ).rows
    assert stalk_row["mean_squawks"] < min(max_step_count, 1.05 * homing_row["mean_squawks"])
    assert stalk_row["hit_rate"] == pytest.approx(stalk_row["hit_probability"], abs=0.1)


def test_belief_sampling_in_plan_uses_run_seed():
    ninja = nq.Ninja(
        lambda at: nq.RangeSensor(at, 1), (1, 1), 1, lambda belief, at: belief.sample(1)[0]
    )
    scenario = nq.Scenario(grid=nq.Grid((0, 9), (0, 7), 0.5), sensors=[ninja], steps=5)
    first, same_seed, different_seed = (
        nq.run(scenario, rng=seed).stands.tolist() for seed in (1, 1, 2)
    )
    assert first == same_seed != different_seed
