"""Each sensor's density and samples, against geometry, scipy.stats and quadrature."""

import numpy as np
import pytest
from scipy import integrate, stats

import ninja_quail as nq
from ninja_quail.render.sensor_geometry import compute_measurement_curves

GRID = nq.Grid(x=(0, 10), y=(-1, 7), cell=0.1)
MICROPHONES = [(0, 0), (40, 3), (12, 50), (33, 29)]


class HalfPlaneSensor(nq.Sensor):
    def distribution(self, x, y):
        return nq.Bernoulli(x < 4)


def evaluate_density(sensor, position, measurement):
    distribution = sensor.distribution(*np.reshape(position, (2, 1)))
    return float(np.exp(distribution.log_density(measurement))[0])


def draw_samples(sensor, position, count=20_000):
    x, y = np.repeat(np.reshape(position, (2, 1)), count, axis=1).astype(float)
    return sensor.distribution(x, y).sample(np.random.default_rng(0))


def build_scenario(**overrides):
    defaults = {"grid": GRID, "sensors": [nq.PositionSensor(1)], "steps": 3}
    return nq.Scenario(**(defaults | overrides))


@pytest.mark.parametrize(
    ("position", "bearing"), [((2, 9), 0), ((7, 3), 90), ((2, 0), 180), ((1, 4), 315)]
)
def test_bearings_are_von_mises_in_compass_degrees(position, bearing):
    sensor = nq.BearingSensor((2, 3), 20)
    residuals = np.radians((draw_samples(sensor, position) - bearing + 180) % 360 - 180)
    reference = stats.vonmises(np.radians(20) ** -2)
    assert stats.kstest(residuals, reference.cdf).pvalue > 0.001
    expected = reference.pdf(np.radians(25)) * np.pi / 180
    assert evaluate_density(sensor, position, bearing + 25) == pytest.approx(expected)


def test_bearings_wrap_around_north():
    estimator = nq.GridFilter(GRID)
    sensor = nq.BearingSensor((5, 0), 2)
    estimator.update(sensor, 359)
    estimator.update(sensor, 1)
    assert estimator.belief.mean[0] == pytest.approx(5, abs=1e-3)
    assert estimator.belief.mean[1] == pytest.approx(14 / 3, abs=0.02)  # a wedge's centroid


def test_position_noise_has_the_given_covariance():
    cov = [[2, -0.9], [-0.9, 0.7]]
    sensor = nq.PositionSensor(cov=cov)
    assert np.cov(draw_samples(sensor, (1, 2)).T) == pytest.approx(np.array(cov), rel=0.04)
    expected = stats.multivariate_normal.pdf((0, 3), (1, 2), cov)
    assert evaluate_density(sensor, (1, 2), (0, 3)) == pytest.approx(expected)


def test_range_outliers_are_cauchy():
    sensor = nq.RangeSensor((0, 0), 0.5, outliers=0.3, outlier_scale=10)
    inlier, outlier = stats.norm(5, 0.5), stats.cauchy(5, 5)
    samples = draw_samples(sensor, (3, 4))
    assert (
        stats.kstest(samples, lambda r: 0.7 * inlier.cdf(r) + 0.3 * outlier.cdf(r)).pvalue > 0.001
    )
    expected = 0.7 * inlier.pdf(6.2) + 0.3 * outlier.pdf(6.2)
    assert evaluate_density(sensor, (3, 4), 6.2) == pytest.approx(expected)


def test_position_outliers_are_bivariate_cauchy():
    sensor = nq.PositionSensor(2, outliers=0.3, outlier_scale=10)
    inlier = stats.multivariate_normal(cov=4 * np.eye(2))
    outlier = stats.multivariate_t(shape=400 * np.eye(2), df=1)
    expected = 0.7 * inlier.pdf((5, 3)) + 0.3 * outlier.pdf((5, 3))
    assert evaluate_density(sensor, (0, 0), (5, 3)) == pytest.approx(expected)
    errors = np.hypot(*draw_samples(sensor, (0, 0)).T)
    assert np.mean(errors > 20) == pytest.approx(0.3 / 2**0.5, abs=0.01)


def test_bearing_outliers_are_uniform():
    sensor = nq.BearingSensor((0, 0), 1, outliers=0.3)
    assert evaluate_density(sensor, (0, 1), 180) == pytest.approx(0.3 / 360)
    assert np.mean(np.abs(draw_samples(sensor, (0, 1)) - 180) < 90) == pytest.approx(0.15, abs=0.01)


@pytest.mark.parametrize("outliers", [0, 0.1])
@pytest.mark.parametrize(
    "errors",
    [(0.3, -1, 0.8, 0), (0.5, 90, -0.4, 1), (0, 1, 70, 71), (0, np.nan, 40, -55), (1, 4, 7, 0)],
)
def test_arrival_likelihood_marginalizes_the_emission_time(errors, outliers):
    position = 20, 11
    sigma = 0.002
    delays = np.hypot(*np.subtract(MICROPHONES, position).T) / 343
    sensor = nq.ArrivalSensor(MICROPHONES, sigma, outliers=outliers)
    residuals = np.array(errors)[np.isfinite(errors), None] - np.arange(-900, 900, 0.05)
    inlier_density = stats.norm.pdf(residuals)
    outlier_density = stats.cauchy.pdf(residuals, scale=30)
    per_microphone = ((1 - outliers) * inlier_density + outliers * outlier_density) / sigma
    expected = integrate.trapezoid(per_microphone.prod(axis=0), dx=0.05 * sigma)
    actual = evaluate_density(sensor, position, 1234.5 + delays + sigma * np.array(errors))
    assert actual == pytest.approx(expected, rel=0.03 if outliers else 1e-6, abs=1e-250)


def test_non_detection_is_informative_and_a_missing_measurement_is_not():
    estimator = nq.GridFilter(GRID, refine=False)
    sensor = nq.DetectionSensor((3, 2), 2, chance=0.8)
    estimator.update(sensor, None)
    estimator.update(nq.ArrivalSensor(MICROPHONES, 0.01), [np.nan, 1, np.nan, np.nan])
    assert estimator.log_evidence == pytest.approx(0)
    estimator.update(sensor, False)
    likelihood = 1 - 0.8 * 0.5 ** (((GRID.xs - 3) ** 2 + (GRID.ys[:, None] - 2) ** 2) / 4)
    assert estimator.belief.probability == pytest.approx(likelihood / likelihood.sum())
    assert estimator.log_evidence == pytest.approx(np.log(likelihood.mean()))


def test_custom_sensor_with_position_dependent_noise_gives_the_exact_posterior():
    class HeteroscedasticSensor(nq.Sensor):
        def distribution(self, x, y):
            return nq.Normal(x + y, 0.1 + 0.1 * x)

    estimator = nq.GridFilter(GRID, refine=False)
    measurements = [6.1, 5.2, 5.9]
    for measurement in measurements:
        estimator.update(HeteroscedasticSensor(), measurement)
    reference = stats.norm(GRID.xs + GRID.ys[:, None], 0.1 + 0.1 * GRID.xs)
    likelihood = np.prod([reference.pdf(measurement) for measurement in measurements], axis=0)
    assert estimator.belief.probability == pytest.approx(likelihood / likelihood.sum())


@pytest.mark.parametrize("filter_class", [nq.GridFilter, nq.ParticleFilter])
@pytest.mark.parametrize("predict_first", [False, True])
@pytest.mark.parametrize(
    ("sensor", "measurement"),
    [
        (nq.PositionSensor(1), (np.nan, 1)),
        (nq.PositionSensor(1), (np.inf, 1)),
        (nq.PositionSensor(1), 3),
        (nq.PositionSensor(1), "here"),
        (nq.RangeSensor((0, 0), 1), (1, 2)),
        (nq.ArrivalSensor(MICROPHONES, 1), [1, 2]),
        (nq.DetectionSensor((0, 0), 1), 0.5),
        (HalfPlaneSensor(), False),
    ],
)
def test_rejected_measurement_leaves_the_filter_unchanged(
    filter_class, predict_first, sensor, measurement
):
    estimator = filter_class(GRID, motion=nq.RandomWalk(0.1))
    if predict_first:
        estimator.predict()
    estimator.update(HalfPlaneSensor(), True)
    expected_mean = estimator.belief.mean
    expected_log_evidence = estimator.log_evidence
    with pytest.raises(ValueError, match="reading"):
        estimator.update(sensor, measurement)
    estimator.update(HalfPlaneSensor(), True)
    assert estimator.belief.mean == pytest.approx(expected_mean)
    assert estimator.log_evidence == pytest.approx(expected_log_evidence)


def test_filter_copies_its_measurements():
    estimator = nq.GridFilter(GRID)
    measurement = np.array([3.0, 2.0])
    estimator.update(nq.PositionSensor(0.01), measurement)
    measurement[:] = 5
    assert estimator.belief.mean == pytest.approx([3, 2], abs=1e-3)


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: nq.PositionSensor(0), "sigma"),
        (lambda: nq.PositionSensor((1, -1)), "sigma"),
        (lambda: nq.RangeSensor((0, 0), np.nan), "sigma"),
        (lambda: nq.PositionSensor(cov=[[1, 2], [2, 1]]), "cov"),
        (lambda: nq.PositionSensor(cov=[[1, 0.5], [0, 1]]), "cov"),
        (lambda: nq.PositionSensor(1, outliers=1), "outliers"),
        (lambda: nq.ArrivalSensor([(0, 0)], 1), "at"),
        (lambda: nq.ArrivalSensor(np.ones((129, 2)), 1, outliers=0.1), "limit is 128"),
        (lambda: nq.Grid((0, 1), (0, 1), 1e-9), "limit"),
        (lambda: nq.Grid((1, 0), (0, 1), 0.1), "x"),
        (lambda: nq.Grid((0, 1), (0, 1), 0.1, walls=lambda x, y: x < 5), "walls"),
        (lambda: nq.GridFilter(GRID, np.zeros(GRID.shape)), "prior"),
        (lambda: nq.GridFilter(GRID, np.ones(GRID.shape).T), "shape of prior"),
        (lambda: nq.GridFilter(GRID, lambda x, y: y), "prior"),
        (lambda: nq.GridFilter(GRID).predict(dt=-1), "dt"),
        (lambda: nq.RandomWalk(-1), "sigma"),
        (lambda: nq.Moves({(0, 0): 0.5, (1, 0): 0.4}), "sum to 1"),
        (lambda: nq.Moves({(0.5, 0): 1}), "integer offsets"),
        (lambda: build_scenario(quail=(3, 8)), "quail"),
        (lambda: build_scenario(steps=0), "steps"),
        (lambda: build_scenario(dt=[1, 1, 1]), "dt"),
        (lambda: nq.run(build_scenario(), rng=-1), "seed"),
    ],
)
def test_validation_error_names_the_parameter(invalid_call, message):
    with pytest.raises(ValueError, match=message):
        invalid_call()


def test_path_loss_uses_the_slant_range():
    sensor = nq.SignalSensor((1, 1), 3, level=-40, exponent=2.5, height=8)
    reference = stats.norm(-65, 3)  # ground range 6 and height 8 give slant range 10
    assert evaluate_density(sensor, (7, 1), -61) == pytest.approx(reference.pdf(-61))
    assert stats.kstest(draw_samples(sensor, (1, 7)), reference.cdf).pvalue > 0.001


@pytest.mark.parametrize("outliers", [0, 0.05])
def test_signal_sensor_on_a_cell_centre_gives_the_exact_ring(outliers):
    sensor = nq.SignalSensor((4.5, 4.5), 2, level=-40, outliers=outliers)
    estimator = nq.GridFilter(nq.Grid((0, 9), (0, 9), 1))
    estimator.update(sensor, -34)
    offsets = np.arange(0.0025, 9, 0.005) - 4.5
    residuals = -34 + 40 + 20 * np.log10(np.hypot(offsets, offsets[:, None]))
    weights = (1 - outliers) * stats.norm.pdf(residuals, 0, 2)
    weights += outliers * stats.cauchy.pdf(residuals, 0, 60)
    expected_sd = np.sqrt(weights.sum(axis=0) @ offsets**2 / weights.sum())
    assert estimator.belief.resolved
    assert estimator.belief.sd == pytest.approx([expected_sd, expected_sd], rel=0.02)


def test_range_and_arrival_sensors_use_the_slant_range():
    range_sensor = nq.RangeSensor((0, 0), 0.5, height=-12)
    expected = stats.norm.pdf(13.2, 13, 0.5)
    assert evaluate_density(range_sensor, (3, 4), 13.2) == pytest.approx(expected)
    arrival_sensor = nq.ArrivalSensor([(0, 0), (6, 8)], 1e-6, speed=2, height=[12, 0])
    assert np.diff(draw_samples(arrival_sensor, (3, 4), 5)) == pytest.approx((5 - 13) / 2, abs=1e-4)
    with pytest.raises(ValueError, match="one for each microphone"):
        nq.ArrivalSensor(MICROPHONES, 0.1, height=[1, 2])


@pytest.mark.parametrize(
    "sensor",
    [
        nq.RangeSensor((1, 2), 1e-7, height=3),
        nq.SignalSensor((1, 2), 1e-7, -50, 3, height=3),
        nq.ArrivalSensor([(0, 0), (9, 3)], 1e-7, 2),
        nq.ArrivalSensor([(0, 0), (9, 3)], 1e-7, 2, height=[1, 6]),
    ],
)
def test_residual_is_within_one_sigma_along_the_measurement_curve(sensor):
    (measurement,) = draw_samples(sensor, (3, 4), 1)
    curve = compute_measurement_curves([(sensor, measurement)], GRID.extent)
    residuals, _ = sensor.distribution(*curve[np.isfinite(curve[:, 0])].T).linearize(measurement)
    assert residuals.size > 100
    assert np.abs(residuals).max() < 1
