"""Monte Carlo calibration: credible regions cover and throws hit at their stated probabilities."""

import numpy as np
import pytest
from ninja_quail.scenarios.river import river
from ninja_quail.scenarios.startled import startled

import ninja_quail as nq

pytestmark = pytest.mark.slow

OPEN_GRID = nq.Grid(x=(0, 10), y=(-1, 7), cell=0.2)
WALLED_GRID = nq.Grid(
    x=(0, 10), y=(-1, 7), cell=0.2, walls=lambda x, y: (abs(x - 5.1) < 0.1) & (y < 5)
)
STATIONS = [(0, 0), (10, 1), (4, 7)]
SENSORS = {
    "position": [nq.PositionSensor((0.3, 0.6), outliers=0.2)],
    "bearing": [nq.BearingSensor(station, 3) for station in STATIONS[:2]],
    "range": [nq.RangeSensor(station, 0.15) for station in STATIONS[:2]],
    "arrival": [nq.ArrivalSensor([*STATIONS, (9, 6)], 1e-3, outliers=0.1)],
    "detection": [nq.DetectionSensor(station, 4) for station in STATIONS],
}


def assert_calibrated(run_count, **settings):
    """Assert that the cover and hit counts are within 3.3 standard errors of their expectations."""
    scenario = nq.Scenario(**settings)
    outcomes, probabilities = [], []
    for seed in range(run_count):
        run = nq.run(scenario, rng=seed)
        region = run.belief.region(0.95)
        outcomes.append([region.contains(run.truth[-1]), run.throw.hit])
        probabilities.append([region.mass, run.throw.probability])
    probabilities = np.array(probabilities)
    assert probabilities[:, 0].mean() < 0.96
    standard_errors = np.sqrt((probabilities * (1 - probabilities)).sum(axis=0))
    deviations = np.abs(np.sum(outcomes, axis=0) - probabilities.sum(axis=0))
    assert (deviations < 3.3 * standard_errors).all()


@pytest.mark.parametrize(("sigma", "radius"), [(2, 0.8), (0.001, 0.0004)])
def test_static_target_is_calibrated_over_1000_runs(sigma, radius):
    sensors = [nq.PositionSensor(sigma)]
    assert_calibrated(1000, grid=OPEN_GRID, sensors=sensors, steps=10, radius=radius)


@pytest.mark.parametrize("motion", [None, nq.RandomWalk(0.4, (0.2, 0))], ids=["static", "moving"])
@pytest.mark.parametrize("kind", SENSORS)
def test_each_sensor_type_is_calibrated(kind, motion):
    assert_calibrated(150, grid=WALLED_GRID, sensors=SENSORS[kind], steps=3, motion=motion)


@pytest.mark.parametrize(("sigma", "step_sigma"), [(0.003, 0.3), (0.01, 0.01)])
def test_precise_measurements_of_moving_target_are_calibrated(sigma, step_sigma):
    motion = nq.RandomWalk(step_sigma, (0.03, 0))
    sensors = [nq.PositionSensor(sigma)]
    assert_calibrated(300, grid=OPEN_GRID, sensors=sensors, steps=3, motion=motion, radius=sigma)


def test_prior_function_with_early_stopping_is_calibrated():
    def prior(x, y):
        return np.exp(np.sin(3 * x) + np.cos(2 * y))

    sensors = [nq.PositionSensor(1.5)]
    assert_calibrated(
        150, grid=OPEN_GRID, prior=prior, sensors=sensors, steps=30, confidence=0.5, radius=0.7
    )


@pytest.mark.parametrize("step_sigma", [0, 0.02])
def test_drift_into_walls_with_small_process_noise_is_calibrated(step_sigma):
    motion = nq.RandomWalk(step_sigma, (0.73, 0))
    sensors = [nq.PositionSensor(0.5)]
    assert_calibrated(100, grid=WALLED_GRID, sensors=sensors, steps=6, motion=motion)


def test_discrete_world_uses_same_transition_as_filter():
    model = {"grid": nq.Grid((0, 10), (0, 8), 1), "motion": nq.RandomWalk(0.3, (0.13, 0.4))}
    scenario = nq.Scenario(**model, sensors=[nq.PositionSensor(0.1)], steps=30, refine=False)
    run = nq.run(scenario)
    assert run.means == pytest.approx(run.truth, abs=1e-3)
    assert np.ptp(run.truth[:, 1]) > 0


@pytest.mark.parametrize(
    "scenario", [startled(squawks=6), river(squawks=12)], ids=["startled", "river"]
)
def test_mode_switching_and_position_dependent_scenarios_are_calibrated(scenario):
    assert_calibrated(40, **{**vars(scenario), "quail": None})
