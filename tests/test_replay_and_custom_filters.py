"""Replay of recorded measurements, custom filters, scripted paths and the table of steps."""

import csv
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from ninja_quail.scenarios.classic import classic
from ninja_quail.scenarios.mockingbird import mockingbird
from ninja_quail.scenarios.wandering import wandering
from PIL import Image

import ninja_quail as nq
from ninja_quail import render
from ninja_quail.filters import run_filter
from ninja_quail.filters.protocol import FilterInput

GRID = nq.Grid((0, 10), (0, 8), 0.1)
WALK = nq.RandomWalk(0.3)
STEPS = [
    nq.Step([(nq.BearingSensor((1, 1), 5), 40)]),
    nq.Step([], dt=0.5),
    nq.Step([(nq.RangeSensor((8, 2), 0.3), 5.0), (nq.PositionSensor(1), (4, 5))], control=(0.2, 0)),
    nq.Step([(nq.DetectionSensor((4, 4), 2), True), (nq.PositionSensor(1), None)], dt=2),
]


def read_csv_rows(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def test_replay_matches_manual_predict_and_update():
    estimator = nq.GridFilter(GRID, motion=WALK)
    means = []
    for index, (pairs, dt, control) in enumerate(STEPS):
        if index:
            estimator.predict(dt, control)
        for pair in pairs:
            estimator.update(*pair)
        means.append(estimator.belief.mean)
    hunt = nq.replay(GRID, iter(STEPS), motion=WALK)
    assert hunt.means == pytest.approx(np.array(means), abs=1e-3)
    assert hunt.log_evidence == pytest.approx(estimator.log_evidence, abs=1e-3)
    assert hunt.readings[2][0] == 5 and len(hunt) == 4
    assert (hunt.truth, hunt.error, hunt.throw.hit, hunt.summary()["inside95"]) == (None,) * 4
    smoothed = next(nq.smooth(GRID, STEPS, motion=WALK))
    assert next(hunt.beliefs(smoothed=True)).mean == pytest.approx(smoothed.mean)


def test_replay_of_simulation_reproduces_summary_and_animation(tmp_path):
    scenario = classic(squawks=4)
    hunt = nq.run(scenario)
    steps = [nq.Step([(scenario.sensors[0], reading)]) for (reading,) in hunt.readings]
    replayed = nq.replay(scenario.grid, steps, truth=(3, 5))
    assert replayed.summary() == hunt.summary()
    assert (
        replayed.save(tmp_path / "a.gif").read_bytes() == hunt.save(tmp_path / "b.gif").read_bytes()
    )


def test_replay_copies_measurements():
    reading = np.array([3.0, 4.0])
    hunt = nq.replay(GRID, [nq.Step([(nq.PositionSensor(0.1), reading)])] * 2)
    reading[:] = 0
    assert hunt.means[0] == pytest.approx([3, 4], abs=1e-3)


@pytest.mark.parametrize("options", [{}, {"view": "bayes"}, {"view": "surface"}, {"smooth": True}])
def test_figure_without_ground_truth_omits_target_error_and_throw(tmp_path, options):
    hunt = nq.replay(GRID, STEPS, motion=WALK)
    truth_labels = "<!-- quail", "error", "truth", "his chance"
    with Image.open(hunt.save(tmp_path / "a.gif", **options)) as gif:
        assert gif.n_frames == 5
    svg = hunt.save(tmp_path / "a.svg", **options).read_text("utf-8")
    assert [label for label in (*truth_labels, "shuriken") if label in svg] == []
    with_truth = nq.replay(GRID, STEPS, motion=WALK, truth=[(4, 4.5)] * 4)
    svg = with_truth.save(tmp_path / "b.svg", **options).read_text("utf-8")
    assert truth_labels[0] in svg and truth_labels[-1] in svg


def test_replays_render_side_by_side_and_with_rivals(tmp_path):
    hunt = nq.replay(GRID, STEPS, motion=WALK)
    path = render.save_side_by_side(
        {"all": hunt, "half": nq.replay(GRID, STEPS[:2])}, tmp_path / "a.gif"
    )
    with Image.open(path) as gif:
        assert gif.n_frames == 5
    path = hunt.save(tmp_path / "a.svg", rivals={"custom": hunt.again("particle")})
    assert "stated uncertainty: custom" in path.read_text("utf-8")


@pytest.mark.parametrize(
    ("steps", "options", "message"),
    [
        ([], {}, "number of steps"),
        ([[(nq.PositionSensor(1), (1, 1))]], {}, r"steps\[0\] must be a Step"),
        ([nq.Step((nq.PositionSensor(1), (1, 1)))], {}, "pairs"),
        ([STEPS[0], nq.Step([(nq.PositionSensor(1), 3)])], {}, r"steps\[1\]: reading must be"),
        ([nq.Step([((1, 1), nq.PositionSensor(1))])], {}, "sensor must be"),
        ([STEPS[0], nq.Step([], dt=-1)], {}, r"steps\[1\].dt"),
        (STEPS, {"truth": [(1, 1)] * 3}, "length of truth"),
        (STEPS, {"filter": "magic"}, "filter must be"),
    ],
)
def test_invalid_replay_argument_is_named_in_error(steps, options, message):
    with pytest.raises(ValueError, match=message):
        nq.replay(GRID, steps, **options)


class MeanFilter:
    """A minimal filter for a stationary target: the mean of the position measurements."""

    def __init__(self, grid, prior, motion):
        self.grid, self.measurements = grid, []

    def update(self, sensor, reading):
        self.measurements.append(reading)
        self.cov = sensor.covariance / len(self.measurements)

    @property
    def belief(self):
        return nq.Belief.from_gaussian(self.grid, np.mean(self.measurements, axis=0), self.cov)


def test_custom_filter_is_animated_and_swept_under_its_name(tmp_path):
    hunt = nq.run(classic(sigma=0.5, squawks=6), filter=MeanFilter)
    assert hunt.belief.distance(hunt.again("grid").belief) < 0.005
    assert (hunt.summary()["filter"], hunt.log_evidence) == ("MeanFilter", None)
    with Image.open(hunt.save(tmp_path / "a.gif")) as gif:
        assert gif.n_frames == 8
    with ThreadPoolExecutor(1) as executor:
        settings = {"filters": {"exact": "grid", "custom": MeanFilter}, "executor": executor}
        exact_row, custom_row = nq.sweep(classic, "sigma", [0.01], 5, **settings).rows
    assert (exact_row["filter"], custom_row["filter"]) == ("exact", "custom")
    assert custom_row["rmse"] == pytest.approx(exact_row["rmse"], rel=0.01)


def test_invalid_belief_type_error_suggests_constructor():
    class ArrayBeliefFilter(MeanFilter):
        belief = np.ones((2, 2))

    with pytest.raises(ValueError, match=r"Belief\.from_array"):
        nq.run(classic(squawks=1), filter=ArrayBeliefFilter)


class RandomizedFilter(MeanFilter):
    def __init__(self, grid, prior, motion, rng=None):
        super().__init__(grid, prior, motion)
        self.measurements = [np.random.default_rng(rng).uniform(4, 6, 2)]


@pytest.mark.parametrize(
    "filter_factory",
    [
        partial(nq.ParticleFilter, particles=200),
        lambda *model: nq.ParticleFilter(*model, 200),
        RandomizedFilter,
    ],
)
def test_run_seed_reaches_every_kind_of_filter_factory(filter_factory):
    steps = [nq.Step([(nq.PositionSensor(1), (5, 4))])] * 2
    means = [
        nq.replay(GRID, steps, filter=filter_factory, rng=seed).means.tolist() for seed in (1, 1, 2)
    ]
    assert means[0] == means[1] != means[2]


def test_explicit_filter_seed_overrides_run_seed():
    filter_factory = partial(nq.ParticleFilter, rng=7)
    steps = [nq.Step([(nq.PositionSensor(1), (5, 4))])]
    first, second = (nq.replay(GRID, steps, filter=filter_factory, rng=seed) for seed in (1, 2))
    assert np.array_equal(first.belief.points, second.belief.points)


def test_scripted_path_is_filtered_with_assumed_motion():
    path = np.linspace((1, 1), (9, 7), 30)
    sensor = nq.PositionSensor(0.2)
    hunt = nq.run(nq.Scenario(grid=GRID, sensors=[sensor], quail=path, assumed_motion=WALK))
    assert np.array_equal(hunt.truth, path)
    assert np.std(np.array(hunt.readings)[:, 0] - path) == pytest.approx(0.2, rel=0.25)
    steps = [nq.Step([(sensor, reading)]) for (reading,) in hunt.readings]
    assert hunt.log_evidence == nq.replay(GRID, steps, motion=WALK).log_evidence
    for overrides, message in [({"steps": 5}, "length"), ({"quail": path + 2}, r"quail\[25\]")]:
        with pytest.raises(ValueError, match=message):
            nq.Scenario(**{"grid": GRID, "sensors": [sensor], "quail": path} | overrides)


def test_assumed_motion_changes_estimator_but_not_ground_truth():
    settings = {"grid": GRID, "sensors": [nq.PositionSensor(0.2)], "motion": WALK, "steps": 25}
    matched = nq.run(nq.Scenario(**settings, quail=(5, 4)))
    mismatched = nq.run(nq.Scenario(**settings, quail=(5, 4), assumed_motion=nq.RandomWalk(0)))
    assert np.array_equal(matched.truth, mismatched.truth)
    assert mismatched.belief.mean == pytest.approx(np.mean(matched.readings, axis=0)[0], abs=1e-3)


def test_step_table_contains_estimates_truth_and_measurements(cli):
    assert cli("run wandering --squawks 5 --out steps.csv")[0] == 0
    hunt = nq.run(wandering(squawks=5))
    rows = read_csv_rows("steps.csv")
    values = [
        [row[name] for name in ("x", "y", "true_x", "true_y", "reading1_x", "reading1_y")]
        for row in rows
    ]
    expected = np.hstack([hunt.means, hunt.truth, np.array(hunt.readings)[:, 0]])
    assert np.array(values, dtype=float) == pytest.approx(expected)
    assert [row["step"] for row in rows] == list("12345")
    cli("run wandering --squawks 5 --smooth --filters grid,plain --out both.csv")
    assert [row["who"] for row in read_csv_rows("both.csv")] == ["grid"] * 5 + ["plain"] * 5
    assert float(read_csv_rows("both.csv")[0]["x"]) == pytest.approx(
        next(hunt.beliefs(smoothed=True)).mean[0]
    )
    rows = read_csv_rows(nq.replay(GRID, STEPS, motion=WALK).save("log.csv"))
    assert [row["time"] for row in rows] == ["0", "0.5", "1.5", "3.5"] and "error" not in rows[0]


@pytest.mark.parametrize(
    "scenario", [classic(0.01, 3), mockingbird(squawks=3), wandering(squawks=3)]
)
def test_hunt_survives_pickle_round_trip(scenario):
    hunt = nq.run(scenario)
    restored = pickle.loads(pickle.dumps(hunt))
    assert restored.summary() == hunt.summary()
    assert np.array_equal(restored.means, hunt.means)
    assert np.array_equal(restored.belief.log_probability, hunt.belief.log_probability)


def test_replay_copies_reused_buffer_and_prior():
    grid = nq.Grid((0, 10), (0, 8), 0.1)
    sensor = nq.PositionSensor(0.5)
    buffer = np.zeros(2)
    prior = np.ones(grid.shape)

    def generate_steps():
        for x in (3, 4, 8):
            buffer[:] = x, 4
            yield nq.Step([(sensor, buffer)])

    hunt = nq.replay(grid, generate_steps(), prior)
    prior[:, 20:] = 0
    assert hunt.means[:, 0] == pytest.approx([3, 3.5, 5], abs=0.01)


def test_distance_and_aim_of_discrete_belief_use_cell_centres():
    grid = nq.Grid((0, 4), (0, 3), 1)
    prior = np.zeros((3, 4))
    prior[1, 1], prior[2, 3] = 0.7, 0.3
    belief = nq.GridFilter(grid, prior, refine=False).belief
    assert belief.distance(nq.Belief.from_array(grid, prior > 0)) == pytest.approx(0.2)
    centre, probability = nq.aim(belief, 0.1)
    assert probability == pytest.approx(0.7, abs=1e-3) and np.hypot(*np.subtract(centre, 1.5)) < 0.1


def test_step_table_names_sensors_and_rejects_figure_options(tmp_path):
    bearing_sensor, range_sensor = nq.BearingSensor((1, 1), 5), nq.RangeSensor((9, 1), 0.3)
    steps = [nq.Step([(bearing_sensor, 45)]), nq.Step([(range_sensor, 5), (bearing_sensor, 44)])]
    hunt = nq.replay(nq.Grid((0, 10), (0, 8), 0.1), steps)
    assert [(row["sensor1"], row["reading1"], row["reading2"]) for row in hunt.rows()] == [
        ("BearingSensor", 45, None),
        ("RangeSensor", 5, 44),
    ]
    for file_name, options, message in [
        ("a.csv", {"view": "bayes"}, "only smooth and rivals"),
        ("a.csv", {"rivals": [hunt]}, "rivals"),
        ("a.txt", {}, r"\.csv"),
    ]:
        with pytest.raises(ValueError, match=message):
            hunt.save(tmp_path / file_name, **options)
    assert not list(tmp_path.iterdir())


def test_scenario_copies_controls_and_rejects_invalid_fields():
    controls = np.full((3, 2), 0.5)
    grid = nq.Grid((0, 9), (0, 7), 0.5)
    settings = {"grid": grid, "quail": (2, 2), "sensors": [nq.PositionSensor(1)], "steps": 4}
    hunt = nq.run(nq.Scenario(**settings, controls=controls))
    controls += 1
    assert hunt.again("grid").belief.mean == pytest.approx(hunt.belief.mean)
    for invalid_field in ({"controls": 5}, {"rivals": [[]]}, {"sensors": [nq.PositionSensor]}):
        with pytest.raises(ValueError, match=next(iter(invalid_field))):
            nq.Scenario(**settings | invalid_field)
    with pytest.raises(ValueError, match="from -4 to 3"):
        hunt.beliefs([4])


def test_masked_measurement_is_not_passed_to_custom_filter():
    class RecordingFilter(list):
        def update(self, sensor, reading):
            self.append(reading)

    steps = [nq.Step([(None, np.ma.masked), (None, 2.0), (None, np.ma.masked_all(2))])]
    recorder = RecordingFilter()
    list(run_filter(recorder, FilterInput(nq.Grid((0, 1), (0, 1), 1), steps)))
    assert recorder == [2.0]
