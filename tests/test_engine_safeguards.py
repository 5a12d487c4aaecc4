"""Each test fails if one numerical safeguard of the adaptive engine is removed."""

import numpy as np
import pytest
from random_hunts import UniformNoise, UniformRangeSensor

import ninja_quail as nq

GRID = nq.Grid((0, 10), (0, 8), 0.1)


def test_subcell_peak_on_outlier_floor_is_found_for_moving_target():
    # The outlier component is so wide that the likelihood has no slope at the cell centres.
    estimator = nq.GridFilter(GRID, motion=nq.RandomWalk(0.6))
    estimator.update(nq.PositionSensor(0.8), (5, 4))
    estimator.predict()
    estimator.update(nq.PositionSensor(0.001, outliers=0.1, outlier_scale=1e6), (5.4, 4.3))
    assert estimator.belief.mean == pytest.approx([5.4, 4.3], abs=1e-4)


@pytest.mark.slow
def test_prediction_beyond_cell_limit_is_unresolved():
    # A narrow kernel along the whole of a thin ring needs more cells than the limit allows.
    estimator = nq.GridFilter(GRID, motion=nq.RandomWalk(1e-4))
    estimator.update(nq.RangeSensor((5, 4), 0.0015), 3)
    assert estimator.belief.resolved
    estimator.predict()
    assert not estimator.belief.resolved


@pytest.mark.slow
def test_error_control_requests_take_priority_over_low_mass_ridges():
    # If two arrival times are outliers, the target may be anywhere on a hyperbola 5 km long.
    stations = np.array([(-500, -400), (900, -500), (200, 800), (-400, 600)])
    sensor = nq.ArrivalSensor(stations, 0.005, outliers=0.05)
    grid = nq.Grid((-6.3e3, 6.7e3), (-6.3e3, 6.6e3), 203)
    steps = [
        nq.Step([(sensor, np.hypot(*(stations - target).T) / 343)])
        for target in [(18, 21), (11, 29)]
    ]
    belief = nq.replay(grid, steps, motion=nq.RandomWalk(15)).belief
    assert belief.resolved and belief.mean == pytest.approx([11, 29], abs=0.5)


def test_drift_into_boundary_triggers_refinement():
    # The posterior spans the domain from the start, so the same grid is reused for many steps.
    walk = nq.RandomWalk(0.02, (0.1, 0))
    rng = np.random.default_rng(0)
    particles = rng.normal((5, 4), (1, 0), (40_000, 2))
    estimator = nq.GridFilter(GRID, motion=walk)
    estimator.update(nq.PositionSensor(1), (5, 4))
    for _ in range(56):
        estimator.predict()
        particles = walk.sample(GRID, particles, 1, None, rng)
    assert estimator.belief.mean[0] == pytest.approx(particles[:, 0].mean(), abs=0.008)


def test_distant_low_mass_mode_is_refined_for_its_variance_contribution():
    minor_mass, major_sd, minor_sd = 1.14e-5, 0.02, 0.0237

    class BimodalSensor(nq.Sensor):
        def distribution(self, x, y):
            major_chi2 = (np.hypot(x - 1, y - 4) / major_sd) ** 2
            minor_chi2 = (np.hypot(x - 8.25, y - 4.3) / minor_sd) ** 2
            minor_chi2 -= 2 * np.log(minor_mass * (major_sd / minor_sd) ** 2)
            return nq.Normal(np.sqrt(np.minimum(major_chi2, minor_chi2)), 1.0)

    estimator = nq.GridFilter(GRID)
    estimator.update(BimodalSensor(), 0)
    expected = np.sqrt(major_sd**2 + minor_mass * 7.25**2)
    assert estimator.belief.sd[0] == pytest.approx(expected, rel=0.003)


def test_single_cell_posterior_has_variance_of_uniform_cell():
    prior = np.zeros(GRID.shape)
    prior[40, 50] = 1
    estimator = nq.GridFilter(GRID, prior)
    estimator.update(nq.PositionSensor(50), (5, 4))
    assert estimator.belief.sd == pytest.approx([0.1 / 12**0.5] * 2, rel=0.02)


def test_reconstruction_does_not_overshoot_at_discontinuity():
    # A narrow kernel leaves a plateau with steep edges, where an unlimited parabola overshoots.
    prior = np.zeros(GRID.shape)
    prior[40, 50:52] = 1
    estimator = nq.GridFilter(GRID, prior, nq.RandomWalk(0.005))
    estimator.predict()
    estimator.update(nq.PositionSensor(0.003), (5.09, 4.05))
    assert estimator.log_evidence == pytest.approx(-np.log(0.2 * 0.1), abs=0.3)


def test_jump_beyond_kernel_truncation_is_unresolved_or_exact():
    estimator = nq.GridFilter(GRID, motion=nq.RandomWalk(0.01))
    estimator.update(nq.PositionSensor(0.001), (2, 4))
    estimator.predict()
    # The exact posterior is 45 sigmas from both the prediction and the measurement.
    estimator.update(nq.PositionSensor(0.01), (2.9, 4))
    belief = estimator.belief
    assert not belief.resolved or belief.mean[0] == pytest.approx(2.452, abs=0.001)


def test_prior_feature_across_cell_edge_contributes_to_both_cells():
    def prior(x, y):  # half the mass is in a square, a fifth of which is at x > 5
        return (np.maximum(abs(x - 4.997), abs(y - 4.032)) < 0.005) / 0.01**2 + 1 / 80

    probability = nq.GridFilter(GRID, prior).belief.probability
    assert probability[40, 49:51] == pytest.approx([0.4, 0.1], abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("motion", [None, nq.RandomWalk(0.05)])
@pytest.mark.parametrize("half_width", [5e-4, 1e-5])
def test_support_between_quadrature_nodes_is_retained(half_width, motion):
    estimator = nq.GridFilter(GRID, motion=motion)
    target = np.array([4.321, 2.456])
    if motion:
        estimator.predict()
    first, second = [
        (UniformRangeSensor(station, half_width), np.hypot(*(target - station)))
        for station in [(3, 4), (7, 4)]
    ]
    estimator.update(*first)
    expected = np.log(2 * np.pi * first[1] / 80)
    assert estimator.belief.resolved == (half_width > 1e-4)
    assert not estimator.belief.resolved or estimator.log_evidence == pytest.approx(
        expected, abs=0.1
    )
    estimator.update(*second)  # leaves the target and its mirror image
    assert estimator.belief.resolved
    assert estimator.belief.mean == pytest.approx([4.321, 4], abs=0.05)


def test_angle_wraparound_is_not_mistaken_for_support():
    class UniformBearingSensor(nq.Sensor):
        def distribution(self, x, y):
            return UniformNoise(np.degrees(np.arctan2(x - 5.03, y - 0.5)) % 360, 2)

    estimator = nq.GridFilter(GRID)
    estimator.update(UniformBearingSensor(), 100)
    assert estimator.belief.resolved and estimator.belief.probability_in(lambda x, y: y > 1) == 0


def test_subcell_peak_of_custom_distribution_is_found_for_moving_target():
    class NarrowGaussian(nq.Distribution):
        def __init__(self, x, y):
            self.x, self.y = x, y

        def log_density(self, reading):
            return -((self.x - reading[0]) ** 2 + (self.y - reading[1]) ** 2) / (2 * 0.002**2)

        def sample(self, rng):
            return rng.normal(np.stack(np.broadcast_arrays(self.x, self.y), axis=-1), 0.002)

    class CustomPositionSensor(nq.Sensor):
        def distribution(self, x, y):
            return NarrowGaussian(x, y)

    estimator = nq.GridFilter(GRID, motion=nq.RandomWalk(0.5))
    for measurement in [(5.013, 4.071), (5.4, 4.4), (4.777, 3.9)]:
        estimator.update(CustomPositionSensor(), measurement)
        assert estimator.belief.mean == pytest.approx(measurement, abs=1e-4)
        assert estimator.belief.sd == pytest.approx([0.002] * 2, rel=0.05)
        estimator.predict()


class GaussianWithFloor(nq.Distribution):
    def __init__(self, mean, sigma, log_floor):
        self.mean, self.sigma, self.log_floor = mean, sigma, log_floor

    def log_density(self, reading):
        log_peak = -0.5 * ((reading - self.mean) / self.sigma) ** 2 - np.log(2.5 * self.sigma)
        return np.logaddexp(log_peak, self.log_floor)

    def sample(self, rng):
        return rng.normal(self.mean, self.sigma)


@pytest.mark.parametrize(
    ("sigma", "log_floor", "expected_resolved"),
    [(0.002, -5, False), (0.002, -np.inf, True), (0.3, -5, True)],
)
@pytest.mark.parametrize("motion", [None, nq.RandomWalk(0.1)])
def test_custom_subcell_peak_on_flat_floor_is_unresolved(
    sigma, log_floor, expected_resolved, motion
):
    class EastingSensor(nq.Sensor):
        def distribution(self, x, y):
            return GaussianWithFloor(x + 0 * y, sigma, log_floor)

    estimator = nq.GridFilter(nq.Grid((0, 9), (0, 7), 0.1), motion=motion)
    estimator.predict()
    estimator.update(EastingSensor(), 3.01)
    assert estimator.belief.resolved == expected_resolved
