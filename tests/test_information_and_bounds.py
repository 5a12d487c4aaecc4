"""Mutual information and Cramér–Rao bounds, against closed forms and numerical integrals."""

import math
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure
from scipy import integrate, special, stats

import ninja_quail as nq
from ninja_quail import render

GRID = nq.Grid(x=(10, 22), y=(-3, 5), cell=0.1)
COV = np.array([[0.9, -0.4], [-0.4, 0.5]])
GAUSSIAN_BELIEF = nq.Belief.from_gaussian(GRID, (15, 1), COV)
STATIONS = np.array([(11.0, -2.05), (20.0, -2.05), (16.33, 4.41)])


class LinearSensor(nq.Sensor):
    """Measures x + y / 2, with the distribution that `noise` returns for that mean."""

    def __init__(self, noise):
        self.noise = noise

    def distribution(self, x, y):
        return self.noise(x + 0.5 * y)


class Laplace(nq.Distribution):
    def __init__(self, centre, scale=0.3):
        self.centre, self.scale = centre, scale

    def log_density(self, reading):
        return -abs(reading - self.centre) / self.scale - math.log(2 * self.scale)

    def sample(self, rng):
        return rng.laplace(self.centre, self.scale)


def compute_binary_entropy(probability):
    return special.entr(probability) + special.entr(1 - probability)


@pytest.mark.parametrize("sigma", [100, 2, 0.4, 0.08, 0.01, 1e-5])
@pytest.mark.slow
def test_gaussian_information_matches_closed_form(sigma):
    expected_2d = np.linalg.slogdet(np.eye(2) + COV / sigma**2)[1] / 2
    assert nq.information(GAUSSIAN_BELIEF, nq.PositionSensor(sigma)) == pytest.approx(
        expected_2d, rel=0.03
    )
    expected_1d = math.log1p(COV @ (1, 0.5) @ (1, 0.5) / sigma**2) / 2
    sensor = LinearSensor(lambda mean: nq.Normal(mean, sigma))
    assert nq.information(GAUSSIAN_BELIEF, sensor) == pytest.approx(expected_1d, rel=0.03)
    assert nq.information(GAUSSIAN_BELIEF, sensor) == nq.information(GAUSSIAN_BELIEF, sensor)


@given(st.floats(-3, 1), st.floats(-3, 1.5), st.sampled_from([0.05, 0.5]))
def test_information_of_filtered_belief_matches_closed_form(log10_belief_sd, log10_sigma, cell):
    estimator = nq.GridFilter(nq.Grid((-60, 70), (-65, 60), 20 * cell))
    estimator.update(nq.PositionSensor(10**log10_belief_sd), (3, -2))
    sensor = LinearSensor(lambda mean: nq.Normal(mean, 10**log10_sigma))
    expected = math.log1p(1.25 * 100 ** (log10_belief_sd - log10_sigma)) / 2
    assert nq.information(estimator.belief, sensor) == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize(("offset", "reach"), [(0, 1), (2, 0.1), (5, 1), (1, 40)])
def test_binary_information_is_entropy_minus_conditional_entropy(offset, reach):
    x, y = np.meshgrid(np.linspace(8, 22, 1401), np.linspace(-5, 7, 1201))
    mass = stats.multivariate_normal((15, 1), COV).pdf(np.dstack([x, y])) * 1e-4
    probability = 0.95 * 2 ** -(((x - 15 - offset) ** 2 + (y - 1) ** 2) / reach**2)
    expected = (
        compute_binary_entropy((mass * probability).sum())
        - (mass * compute_binary_entropy(probability)).sum()
    )
    sensor = nq.DetectionSensor((15 + offset, 1), reach)
    assert nq.information(GAUSSIAN_BELIEF, sensor) == pytest.approx(expected, rel=0.03)


def test_information_supports_custom_distribution():
    sd = math.sqrt(COV @ (1, 0.5) @ (1, 0.5))
    z = np.linspace(-9, 9, 3601)
    density = np.convolve(stats.norm.pdf(z, 0, sd), stats.laplace.pdf(z, 0, 0.3))
    expected = special.entr(density * 0.005).sum() * 0.005 - stats.laplace.entropy(0, 0.3)
    assert nq.information(GAUSSIAN_BELIEF, LinearSensor(Laplace)) == pytest.approx(
        expected, rel=0.03
    )


def test_precise_tdoa_information_matches_fisher_asymptote():
    sensor = nq.ArrivalSensor([(0, -20), (40, -15), (30, 25), (-5, 20)], sigma=1e-7)
    positions = GAUSSIAN_BELIEF.sample(2000, rng=0)
    fisher = nq.experiments.bounds.compute_fisher_information(GRID, [sensor], positions)
    expected = np.linalg.slogdet(COV @ fisher)[1].mean() / 2
    assert nq.information(GAUSSIAN_BELIEF, sensor) == pytest.approx(expected, rel=0.01)


def test_information_of_discrete_belief_is_bounded_by_its_entropy():
    belief = nq.GridFilter(nq.Grid((0, 30), (0, 20), 1), refine=False).belief
    assert nq.information(belief, nq.PositionSensor(1e-4)) == pytest.approx(math.log(600), rel=0.02)
    assert nq.information(
        belief, LinearSensor(lambda mean: nq.Normal(0 * mean, 1))
    ) == pytest.approx(0)


@pytest.mark.parametrize("sd", [2, 0.15])
def test_information_map_matches_pointwise_information(sd):
    grid = nq.Grid((10, 22), (-3, 5), 0.05, walls=lambda x, y: x > 21)
    estimator = nq.GridFilter(grid)
    sensor_factory = partial(nq.BearingSensor, sigma=12)
    estimator.update(nq.PositionSensor(sd), (13.3, 2.7))
    nats = nq.information_map(estimator.belief, sensor_factory)
    assert nats.shape == grid.shape and not nats[grid.walls].any()
    for point in [(13.3, 2.7), (13.6, 2.6), (12.5, 3.4), (16, 0), (20, -2.9)]:
        iy, ix = grid.index(*point)
        expected = nq.information(estimator.belief, sensor_factory((grid.xs[ix], grid.ys[iy])))
        assert nats[iy, ix] == pytest.approx(expected, rel=0.1)


def test_information_map_supports_single_row_grid():
    belief = nq.GridFilter(nq.Grid((0, 9), (0, 1), 1)).belief
    (row,) = nq.information_map(belief, partial(nq.RangeSensor, sigma=1))
    assert row.argmin() == 4 and row == pytest.approx(row[::-1], rel=0.06)


def compute_rmse_bound(jacobians):
    """Return the bound from the whitened measurement Jacobians, (measurements, iy, ix, 2)."""
    information = np.einsum("k...i,k...j->...ij", jacobians, jacobians)
    return np.sqrt(np.trace(np.linalg.inv(information), axis1=-2, axis2=-1))


def test_error_map_matches_analytic_jacobians():
    grid = nq.Grid((10, 22), (-3, 5), 0.5)
    offsets = np.dstack(np.meshgrid(grid.xs, grid.ys)) - STATIONS[:, None, None]
    distances = np.linalg.norm(offsets, axis=-1, keepdims=True)
    range_errors = nq.error_map(grid, [nq.RangeSensor(station, 0.3) for station in STATIONS])
    assert range_errors == pytest.approx(compute_rmse_bound(offsets / distances / 0.3), rel=1e-6)
    for sigma in (0.01, 40):
        kappa = math.radians(sigma) ** -2
        root_information = math.sqrt(kappa * special.i1e(kappa) / special.i0e(kappa))
        bearing_errors = nq.error_map(
            grid, [nq.BearingSensor(station, sigma) for station in STATIONS]
        )
        assert bearing_errors == pytest.approx(
            compute_rmse_bound(offsets[..., ::-1] * (1, -1) / distances**2 * root_information),
            rel=1e-3,
        )
    delay_jacobians = offsets / distances / 343 / 1e-3
    arrival_errors = nq.error_map(grid, [nq.ArrivalSensor(STATIONS, 1e-3)])
    assert arrival_errors == pytest.approx(
        compute_rmse_bound(delay_jacobians - delay_jacobians.mean(axis=0)), rel=1e-5
    )
    probability = 0.95 * 2 ** -((distances / 5) ** 2)
    jacobians = offsets * 2 * math.log(2) / 25 * np.sqrt(probability / (1 - probability))
    detection_errors = nq.error_map(grid, [nq.DetectionSensor(station, 5) for station in STATIONS])
    assert detection_errors == pytest.approx(compute_rmse_bound(jacobians), rel=1e-5)


def test_error_map_is_infinite_where_fisher_information_is_singular():
    errors = nq.error_map(GRID, [nq.BearingSensor(station, 5) for station in STATIONS[:2]])
    assert np.array_equal(np.isinf(errors).any(axis=1), np.isinf(errors).all(axis=1))
    assert GRID.ys[np.isinf(errors[:, 0])] == pytest.approx([-2.05])
    for single_sensor in (nq.RangeSensor(STATIONS[2], 1), nq.ArrivalSensor(STATIONS[:2], 1e-3)):
        assert np.isinf(nq.error_map(GRID, [single_sensor])).all()
    image, _ = render.draw_error_map(Figure().add_subplot(), GRID, [single_sensor])
    assert image.get_array().shape == GRID.shape


def test_error_map_matches_integrals_for_outliers_and_custom_noise():
    def compute_density(residual):
        return 0.7 * stats.norm.pdf(residual) + 0.3 * stats.cauchy.pdf(residual, 0, 30)

    def compute_fisher_integrand(residual):
        return (
            (compute_density(residual + 1e-5) - compute_density(residual - 1e-5)) / 2e-5
        ) ** 2 / compute_density(residual)

    grid = nq.Grid((10, 22), (-3, 5), 1)
    relative_information = 2 * integrate.quad(compute_fisher_integrand, 0, 200, points=[5])[0]
    gaussian_range_errors, outlier_range_errors = (
        nq.error_map(grid, [nq.RangeSensor(at, 1, fraction) for at in STATIONS])
        for fraction in (0, 0.3)
    )
    assert outlier_range_errors == pytest.approx(
        gaussian_range_errors / math.sqrt(relative_information), rel=1e-3
    )
    distant_sensor = nq.RangeSensor((500, -2000), 0.3)
    # The Fisher information of Laplace noise is 1 / scale², like that of Gaussian noise.
    laplace_errors = nq.error_map(grid, [LinearSensor(Laplace), distant_sensor])
    gaussian_errors = nq.error_map(
        grid, [LinearSensor(lambda mean: nq.Normal(mean, 0.3)), distant_sensor]
    )
    assert laplace_errors == pytest.approx(gaussian_errors, rel=0.02)


def test_position_dependent_noise_adds_fisher_information():
    grid = nq.Grid((1, 4), (0, 1), 1)
    y_sensor = nq.PositionSensor((1e6, 1e-4))

    class HeteroscedasticSensor(nq.Sensor):
        def distribution(self, x, y):
            return nq.Normal(x + 0 * y, x + 0 * y)

    assert nq.error_map(grid, [HeteroscedasticSensor(), y_sensor])[0] == pytest.approx(
        grid.xs / 3**0.5, rel=0.1
    )


@pytest.mark.parametrize("sensor_type", ["bearing", "range", "arrival"])
def test_sweep_attains_cramer_rao_bound_of_sensor_layout(sensor_type):
    def build_scenario(scale: float = 1.0):
        sensors = {
            "bearing": [nq.BearingSensor(station, scale) for station in STATIONS],
            "range": [nq.RangeSensor(station, scale / 10) for station in STATIONS],
            "arrival": [nq.ArrivalSensor(STATIONS, scale / 3430)],
        }
        return nq.Scenario(
            grid=nq.Grid((12, 19), (-1, 3), 0.1), sensors=sensors[sensor_type], steps=4
        )

    with ThreadPoolExecutor(1) as executor:
        (row,) = nq.sweep(build_scenario, "scale", [1], 60, executor=executor).rows
    errors = nq.error_map(build_scenario().grid, build_scenario().sensors)
    assert row["bound"] == pytest.approx(np.sqrt((errors**2).mean() / 4), rel=0.01)
    assert row["rmse"] == pytest.approx(row["bound"], abs=3 * row["rmse_error"])
