"""Estimation of switching motion by `track`, and its Gaussian-sum likelihood."""

import numpy as np
import pytest
from field_files import TARGET, build_bearing_rows, build_csv, get_floats, run_on_file

import ninja_quail as nq
from ninja_quail.field import Settings
from ninja_quail.field.estimation.motion import LinearizedEpoch, compute_log_likelihoods
from ninja_quail.field.estimation.noise import MeasurementModel, SensorMeasurement
from ninja_quail.field.geometry.projection import CoordinateSystem, LocalProjection
from ninja_quail.field.readers.rows import MeasurementRecord
from ninja_quail.field.tracking import TrackSmoother


@pytest.mark.parametrize("jump_length", [700, 90_000])
def test_jump_between_stationary_segments_is_tracked(cli, jump_length):
    rng = np.random.default_rng(0)
    true_path = np.repeat([(0, 0), (0.6 * jump_length, -0.8 * jump_length)], [14, 7], axis=0)
    fixes = rng.normal(true_path, 10)
    fixes[5] += (3000, 0)  # an outlier, which the neighbouring fixes contradict
    rows, report = run_on_file(
        cli, build_csv("time,x,y", np.c_[np.arange(21) * 900, fixes]), "--sigma 10", "track"
    )
    assert "learned two behaviours" in report and "0 skipped" in report
    assert np.array([get_floats(row) for row in rows[7:]]) == pytest.approx(true_path[7:], abs=12)
    assert [round(float(row["chance_moving"])) for row in rows[7:]] == [0] * 7 + [1] + [0] * 6
    assert [row["status"] for row in rows[7:]] == ["ok"] * 14 and rows[5]["status"] != "ok"


def test_moving_mode_is_estimated_from_bearings(cli):
    rng = np.random.default_rng(1)
    true_path = np.repeat([TARGET, (150, 200), (500, 150)], 6, axis=0)
    rows = [
        (60 * time, x, y, value + rng.normal(0, 1))
        for time, target in enumerate(true_path)
        for x, y, value in build_bearing_rows(target=target)
    ]
    rows, _ = run_on_file(cli, build_csv("time,x,y,bearing", rows), "--sigma 1", "track")
    assert np.array([get_floats(row) for row in rows]) == pytest.approx(true_path, abs=15)
    assert [index for index, row in enumerate(rows) if float(row["chance_moving"]) > 0.5] == [6, 12]


def test_epoch_of_only_outliers_is_overruled(cli):
    text = build_csv("time,x,y", [(900 * time, 700 * (time == 4), 0) for time in range(9)])
    rows, report = run_on_file(cli, text, "--sigma 10 --step-sigma 3", "track")
    assert [row["status"] for row in rows] == ["ok"] * 4 + ["overruled"] + ["ok"] * 4
    assert "overruled: " in report and rows[0]["chance_moving"] == ""


def test_gaussian_sum_likelihood_ratios_match_the_grid_filter():
    rng = np.random.default_rng(0)
    grid = nq.Grid((-200, 200), (-200, 200), 5)
    step_sigmas = [[0.3]] * 5 + [[9]] * 3 + [[0.3]] * 4
    true_path = np.cumsum(rng.normal(0, step_sigmas, (12, 2)), axis=0)
    measurements = rng.normal(true_path, 2)
    measurements[2] += 40
    sensor = nq.PositionSensor(2, outliers=0.05)
    parameters = np.array([(0.3, 9, 8, 3), (1, 20, 3, 3), (4, 4, 5, 5)])
    epochs = [
        LinearizedEpoch.from_measurements(
            1.0 * bool(index), [SensorMeasurement(sensor, value, [None])], value, 1e-4
        )
        for index, value in enumerate(measurements)
    ]
    exact = []
    for resting_sigma, moving_sigma, *dwell_times in parameters:
        motion = nq.Behaviours(
            {0: nq.RandomWalk(resting_sigma), 1: nq.RandomWalk(moving_sigma)},
            dict(enumerate(dwell_times)),
        )
        steps = [nq.Step([(sensor, value)]) for value in measurements]
        exact.append(nq.replay(grid, steps, motion=motion).log_evidence)
    assert np.diff(compute_log_likelihoods(epochs, parameters, 400)) == pytest.approx(
        np.diff(exact), abs=1
    )


def test_similar_time_steps_are_binned_within_two_percent():
    time_steps = np.random.default_rng(0).normal(1, 0.01, 200) * np.tile([60, 3600], 100)
    records = [
        MeasurementRecord(0, 0, "position", (9, 9), 0, 5, None, time)
        for time in time_steps.cumsum()
    ]
    smoother = TrackSmoother(
        records, LocalProjection(CoordinateSystem(None), np.zeros(2)), MeasurementModel(Settings())
    )
    binned = smoother.compute_time_steps(np.arange(200))[1:]
    assert binned == pytest.approx(time_steps[1:], rel=0.02) and len(set(binned)) < 12
    assert sum(binned) == pytest.approx(time_steps[1:].sum())
