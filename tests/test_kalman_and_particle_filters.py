"""The Kalman and particle filters, against FilterPy and the grid filter."""

import numpy as np
import pytest
from filterpy.kalman import JulierSigmaPoints, KalmanFilter, UnscentedKalmanFilter

import ninja_quail as nq

GRID = nq.Grid(x=(-10, 20), y=(-8, 18), cell=0.1)
MEASUREMENT_COV = np.array([[1.0, 0.4], [0.4, 0.6]])
CHI_SQUARE_95 = 5.9915  # the quantile with 2 degrees of freedom


def evaluate_gaussian_prior(x, y):
    return np.exp(-((x - 4) ** 2 + (y - 6) ** 2) / (2 * 1.5**2))


@pytest.mark.parametrize(
    "motion", [None, nq.RandomWalk(0.3, (0.1, -0.05))], ids=["stationary", "moving"]
)
@pytest.mark.parametrize(
    ("filter_name", "tolerance"), [("kalman", 1e-6), ("grid", 0.01), ("particle", 0.25)]
)
def test_filters_match_filterpy_on_linear_gaussian_model(filter_name, tolerance, motion):
    sensors = [nq.PositionSensor(cov=MEASUREMENT_COV)]
    scenario = nq.Scenario(
        grid=GRID, prior=evaluate_gaussian_prior, sensors=sensors, motion=motion, steps=25
    )
    run = nq.run(scenario, rng=4, filter=filter_name)
    reference = KalmanFilter(2, 2)
    reference.x, reference.P = np.array([4.0, 6.0]), 2.25 * np.eye(2)
    reference.H, reference.R = np.eye(2), MEASUREMENT_COV
    reference.B, reference.Q = np.eye(2), 0.09 * np.eye(2)
    log_evidence = 0
    for step, (belief, (measurement,)) in enumerate(zip(run.beliefs(), run.readings, strict=True)):
        if step and motion:
            reference.predict(np.array(motion.drift))
        reference.update(measurement)
        log_evidence += reference.log_likelihood
        assert belief.mean == pytest.approx(reference.x, abs=tolerance * reference.P[1, 1] ** 0.5)
        assert belief.cov == pytest.approx(reference.P, abs=tolerance * reference.P[0, 0])

    expected_area = np.pi * CHI_SQUARE_95 * np.linalg.det(reference.P) ** 0.5
    expected_entropy = 1 + np.log(expected_area * 2 / CHI_SQUARE_95)
    summary_tolerance = max(tolerance, 0.02)
    assert run.log_evidence == pytest.approx(log_evidence, abs=2 * tolerance)
    assert belief.region(0.95).area == pytest.approx(expected_area, rel=summary_tolerance)
    assert belief.region(0.95).contains(reference.x)
    assert belief.entropy == pytest.approx(expected_entropy, abs=summary_tolerance)
    assert belief.mode == pytest.approx(reference.x, abs=0.15)
    assert belief.probability.sum(axis=0) @ GRID.xs == pytest.approx(belief.mean[0], abs=0.02)


def test_unscented_update_matches_filterpy_on_ranges():
    estimator = nq.KalmanFilter(GRID, evaluate_gaussian_prior)
    reference = UnscentedKalmanFilter(
        2, 1, 1, hx=None, fx=lambda x, dt: x, points=JulierSigmaPoints(2, kappa=1)
    )
    reference.x, reference.P = np.array([4.0, 6.0]), 2.25 * np.eye(2)
    reference.Q = np.zeros((2, 2))
    for station, measurement in [((0, 0), 7.7), ((10, 1), 6.9), ((3, 12), 6.0)]:
        estimator.update(nq.RangeSensor(station, 0.3), measurement)
        reference.predict()
        reference.update(
            np.array([measurement]),
            R=0.09,
            hx=lambda x, station=station: np.hypot(*(x - station))[None],
        )
        assert estimator.belief.mean == pytest.approx(reference.x, abs=1e-6)
        assert estimator.belief.cov == pytest.approx(reference.P, abs=1e-6)


@pytest.mark.parametrize("filter_name", ["kalman", "particle"])
@pytest.mark.parametrize(
    "sensors",
    [
        # The first bearing is near the wrap-around at 0° = 360°.
        [nq.BearingSensor(station, 3) for station in [(4, -8), (18, 6)]],
        [nq.ArrivalSensor([(-9, -7), (19, -7), (19, 17), (-9, 17)], 1e-3)],
    ],
)
def test_approximate_filters_match_grid_filter_on_unimodal_posterior(filter_name, sensors):
    scenario = nq.Scenario(
        grid=GRID, prior=evaluate_gaussian_prior, quail=(4, 6.5), sensors=sensors, steps=10
    )
    run = nq.run(scenario)
    actual, expected = run.again(filter_name).belief, run.belief
    assert actual.mean == pytest.approx(expected.mean, abs=0.25 * expected.sd.max())
    assert actual.sd == pytest.approx(expected.sd, rel=0.15)


@pytest.mark.parametrize(("sigma", "steps"), [(2, 1000), (0.001, 20)])
def test_particle_filter_avoids_impoverishment_on_stationary_target(sigma, steps):
    scenario = nq.Scenario(grid=GRID, quail=(3, 5), sensors=[nq.PositionSensor(sigma)], steps=steps)
    run = nq.run(scenario, filter="particle")
    expected_sd = sigma / steps**0.5
    expected_mean = np.mean(run.readings, axis=0)[0]
    assert run.belief.sd == pytest.approx([expected_sd, expected_sd], rel=0.15)
    assert run.belief.mean == pytest.approx(expected_mean, abs=0.2 * expected_sd)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"sensors": [nq.PositionSensor(1, outliers=0.1)]}, "outliers"),
        ({"sensors": [nq.DetectionSensor((0, 0), 1)]}, "Gaussian"),
        ({"motion": nq.Moves({(0, 1): 1})}, "Moves"),
        ({"grid": nq.Grid((0, 1), (0, 1), 0.1, walls=lambda x, y: x > 0.8)}, "walls"),
    ],
)
def test_kalman_filter_rejects_unsupported_models(overrides, message):
    settings = {"grid": GRID, "sensors": [nq.PositionSensor(1)], "steps": 2} | overrides
    scenario = nq.Scenario(**settings)
    with pytest.raises(ValueError, match=f"Kalman.*{message}"):
        nq.run(scenario, filter="kalman")
