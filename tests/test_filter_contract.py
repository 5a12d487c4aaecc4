"""What all filters guarantee: copying, missing measurements, and user-defined models."""

import copy
import pickle
from functools import partial

import numpy as np
import pytest

import ninja_quail as nq
from ninja_quail.likelihood import measurement_log

GRID = nq.Grid((1, 9), (-2, 4), 0.2)
SENSOR = nq.PositionSensor(0.3)
FILTERS = [nq.GridFilter, nq.PlainFilter, nq.KalmanFilter, partial(nq.ParticleFilter, rng=0)]


class PartlyUndefinedSensor(nq.Sensor):
    """A range sensor at (5, 1) whose expected measurement is NaN within `radius`."""

    def __init__(self, radius):
        self.radius = radius

    def distribution(self, x, y):
        distance = np.hypot(x - 5, y - 1)
        return nq.Normal(np.where(distance < self.radius, np.nan, distance), 0.05)


class HomingWalk(nq.RandomWalk):
    """Halves the distance to (8, 3) at every step."""

    def sample(self, grid, points, dt, control, rng):
        return (points + np.array([8, 3])) / 2


def copy_by_pickling(value):
    return pickle.loads(pickle.dumps(value))


def get_mean_and_evidence(estimator):
    return [*estimator.belief.mean, estimator.log_evidence]


@pytest.mark.parametrize("has_moved", [False, True])
@pytest.mark.parametrize("prior", [None, np.ones(GRID.shape)], ids=["uniform", "array"])
@pytest.mark.parametrize("create_filter", FILTERS)
@pytest.mark.parametrize("make_copy", [copy.copy, copy.deepcopy, copy_by_pickling])
def test_copy_is_independent_of_original(make_copy, create_filter, prior, has_moved):
    def filter_measurements(*measurements):
        estimator = create_filter(GRID, prior, nq.RandomWalk(0.2))
        if has_moved:
            estimator.predict()
        for measurement in measurements:
            estimator.update(SENSOR, measurement)
            assert estimator.belief.resolved
        return estimator

    original = filter_measurements((3, 1))
    copied_belief, copied_filter = make_copy(original.belief), make_copy(original)
    for estimator, measurement in ((copied_filter, (4, 1)), (original, (3, 2))):
        estimator.update(SENSOR, measurement)
        expected = filter_measurements((3, 1), measurement)
        assert estimator.belief.probability == pytest.approx(expected.belief.probability)
        assert estimator.log_evidence == pytest.approx(expected.log_evidence)
    expected_belief = filter_measurements((3, 1)).belief
    assert copied_belief.log_probability == pytest.approx(expected_belief.log_probability)


@pytest.mark.parametrize("create_filter", FILTERS)
def test_masked_measurement_is_treated_as_missing(create_filter):
    rows = np.ma.array([[5, 1], [0, 0], [5.2, 1], [8, 3]], mask=[[0, 0], [1, 1], [0, 0], [1, 0]])
    estimator, reference = create_filter(GRID), create_filter(GRID)
    for measurement in [*rows, *zip(*rows.T, strict=True)]:
        estimator.update(SENSOR, measurement)
    estimator.update(nq.RangeSensor((0, 0), 1), np.ma.masked)
    estimator.update(nq.DetectionSensor((0, 0), 1), np.ma.masked)
    for measurement in [(5, 1), (5.2, 1)] * 2:
        reference.update(SENSOR, measurement)
    assert get_mean_and_evidence(estimator) == get_mean_and_evidence(reference)


def test_masked_arrival_time_excludes_only_its_microphone():
    sensor = nq.ArrivalSensor([(0, 0), (9, -2), (5, 5), (1, 4)], 1e-3)
    times = np.ma.array([0.01, 0.02, 0.015, 9], mask=[0, 0, 0, 1])
    means = []
    for measurement in (times, list(times), times.filled(np.nan)):
        estimator = nq.GridFilter(GRID)
        estimator.update(sensor, measurement)
        means.append(estimator.belief.mean.tolist())
    assert means[0] == means[1] == means[2]


@pytest.mark.parametrize("create_filter", FILTERS)
def test_nan_likelihood_raises_and_leaves_filter_unchanged(create_filter):
    estimator, reference = create_filter(GRID), create_filter(GRID)
    for _ in range(2):
        with pytest.raises(ValueError, match="NaN"):
            estimator.update(PartlyUndefinedSensor(1), 2)
    estimator.update(SENSOR, (3, 1))
    reference.update(SENSOR, (3, 1))
    assert get_mean_and_evidence(estimator) == get_mean_and_evidence(reference)


def test_nan_likelihood_between_cell_centres_counts_as_zero():
    estimator = nq.GridFilter(GRID)
    estimator.update(PartlyUndefinedSensor(0.03), 0)
    assert estimator.belief.mean == pytest.approx([5, 1], abs=1e-3)
    assert estimator.belief.probability_in(lambda x, y: np.hypot(x - 5, y - 1) < 0.015) == 0


@pytest.mark.parametrize("create_filter", FILTERS)
def test_only_adaptive_engine_tests_for_subcell_peaks_and_only_once(create_filter, monkeypatch):
    calls = []

    search_window = measurement_log.FeatureSearch.search_window

    def record_call(*arguments):
        calls.append(arguments)
        return search_window(*arguments)

    monkeypatch.setattr(measurement_log.FeatureSearch, "search_window", record_call)
    estimator, user_sensor = create_filter(GRID), PartlyUndefinedSensor(0)
    for sensor, measurement in [(SENSOR, (3, 1)), (user_sensor, 2), (user_sensor, 2)]:
        estimator.update(sensor, measurement)
        _ = estimator.belief
    assert len(calls) == (1 if create_filter is nq.GridFilter else 0)


@pytest.mark.parametrize("refine", [True, False])
def test_motion_that_overrides_sample_is_supported_only_by_particle_filter(refine):
    settings = {
        "grid": GRID,
        "sensors": [SENSOR],
        "motion": HomingWalk(0),
        "steps": 12,
        "refine": refine,
    }
    for filter_name in ("grid", "plain", "kalman"):
        with pytest.raises(ValueError, match="HomingWalk overrides sample"):
            nq.run(nq.Scenario(**settings), filter=filter_name)
    run = nq.run(nq.Scenario(**settings), filter="particle")
    assert [*run.truth[-1], *run.belief.mean] == pytest.approx([8, 3, 8, 3], abs=0.01)
    assert nq.run(nq.Scenario(**settings, assumed_motion=nq.RandomWalk(1))).error < 1
