"""A random walk whose sigma and drift depend on position, against closed forms and simulation."""

import pickle

import numpy as np
import pytest

import ninja_quail as nq

GRID = nq.Grid((-3, 7), (10, 18), 0.2)
CENTRE = np.array([2.1, 13.7])


def make_mean_reverting_drift(rate):
    """Return the drift of an Ornstein-Uhlenbeck process around `CENTRE`."""
    return lambda x, y: (rate * (CENTRE[0] - x), rate * (CENTRE[1] - y))


def compute_rotating_drift(x, y):
    return 0.3 * (CENTRE[1] - y), 0.3 * (x - CENTRE[0])


def compute_piecewise_sigma(x, y):
    return np.where(x > 3, 0.15, 0.5)


def compute_sqrt_sigma(x, y):
    """Return a sigma that is undefined for negative x."""
    return 0.1 * np.sqrt(x + 1e-9)


@pytest.mark.parametrize(
    ("sigma", "rate", "dt"),
    [(0.4, 0.1, 1), (0.4, 0.1, 30), (1, 1, 1), (0.5, 0.3, 0.2), (0.02, 0.5, 1), (0.05, 0.02, 4)],
)
def test_ornstein_uhlenbeck_process_converges_to_stationary_distribution(sigma, rate, dt):
    walk = nq.RandomWalk(sigma, make_mean_reverting_drift(rate))
    rng = np.random.default_rng(0)
    stationary_sd = sigma / (2 * rate) ** 0.5
    points = rng.normal(CENTRE + stationary_sd, 0.01, (20_000, 2))
    estimator = nq.GridFilter(GRID, motion=walk)
    estimator.update(nq.PositionSensor(stationary_sd / 2), CENTRE + stationary_sd)
    for _ in range(round(5 / rate / dt)):
        estimator.predict(dt)
        points = walk.sample(GRID, points, dt, None, rng)
    assert estimator.belief.resolved
    assert estimator.belief.sd == pytest.approx([stationary_sd] * 2, rel=0.03)
    assert points.std(axis=0) == pytest.approx([stationary_sd] * 2, rel=0.03)
    assert estimator.belief.mean == pytest.approx(CENTRE, abs=0.03 * stationary_sd)


@pytest.mark.parametrize("sensor_sigma", [1, 0.1, 0.005])
def test_ornstein_uhlenbeck_tracking_matches_kalman_recursion(sensor_sigma):
    rate, sigma = 0.2, 0.3
    scenario = nq.Scenario(
        grid=GRID,
        quail=(3, 14),
        sensors=[nq.PositionSensor(sensor_sigma)],
        motion=nq.RandomWalk(sigma, make_mean_reverting_drift(rate)),
        steps=8,
    )
    run = nq.run(scenario)
    decay = np.exp(-rate)
    mean, variance = run.readings[0][0], sensor_sigma**2
    for (measurement,), belief in list(zip(run.readings, run.beliefs(), strict=True))[1:]:
        mean = CENTRE + decay * (mean - CENTRE)
        variance = decay**2 * variance + sigma**2 / (2 * rate) * (1 - decay**2)
        gain = variance / (variance + sensor_sigma**2)
        mean, variance = mean + gain * (measurement - mean), (1 - gain) * variance
        assert belief.resolved
        assert belief.mean == pytest.approx(mean, abs=0.05 * variance**0.5)
        assert belief.sd == pytest.approx([variance**0.5] * 2, rel=0.03)


@pytest.mark.parametrize("filter_class", [nq.GridFilter, nq.PlainFilter])
def test_stationary_density_is_inversely_proportional_to_variance(filter_class):
    walk = nq.RandomWalk(compute_piecewise_sigma)
    estimator = filter_class(nq.Grid((0, 6), (0, 1), 0.1), motion=walk)
    for _ in range(12):
        estimator.predict(dt=30)
    variance_ratio = (0.5 / 0.15) ** 2
    probability = estimator.belief.probability_in(lambda x, y: x > 3)
    assert probability == pytest.approx(variance_ratio / (1 + variance_ratio), abs=0.015)


@pytest.mark.slow
@pytest.mark.parametrize(
    "walk",
    [nq.RandomWalk(0.2, compute_rotating_drift), nq.RandomWalk(compute_piecewise_sigma, (0.2, 0))],
    ids=["rotating drift", "piecewise sigma"],
)
def test_prediction_matches_simulation_around_obstacle(walk):
    grid = nq.Grid(GRID.x, GRID.y, 0.2, walls=lambda x, y: np.hypot(x - 2.6, y - 15.6) < 0.7)
    rng = np.random.default_rng(0)
    estimator = nq.GridFilter(grid, motion=walk)
    estimator.update(nq.PositionSensor(0.2), (3.4, 14))
    points = rng.normal((3.4, 14), 0.2, (30_000, 2))
    for _ in range(5):
        estimator.predict(control=(-0.1, 0.05))
        points = walk.sample(grid, points, 1, (-0.1, 0.05), rng)
    assert estimator.belief.resolved
    assert (abs(estimator.belief.mean - points.mean(axis=0)) < 0.04 * points.std(axis=0)).all()
    assert estimator.belief.sd == pytest.approx(points.std(axis=0), rel=0.03)


def test_sigma_feature_inside_coarse_cells_is_resolved_after_nearby_measurement():
    def evaluate_prior(x, y):
        return 1e-14 + np.exp(-((x - 0.5) ** 2 + (y - 0.5) ** 2) / 0.02)

    walk = nq.RandomWalk(lambda x, y: np.where(abs(x - 8.2) < 0.1, 0.05, 0.15))
    steps = [nq.Step([]), nq.Step([(nq.PositionSensor(0.4), (8.3, 0.5))], dt=4)]
    grid = nq.Grid((0, 10), (0, 1), 0.05)
    actual, expected = (
        nq.replay(grid, steps, evaluate_prior, walk, filter=filter_name).belief
        for filter_name in ("grid", "plain")
    )
    assert actual.resolved and actual.distance(expected) < 0.03


def test_coefficient_may_be_undefined_in_walls_and_filter_is_picklable():
    grid = nq.Grid(GRID.x, GRID.y, 0.5, walls=lambda x, y: x < 0)
    estimator = nq.GridFilter(grid, motion=nq.RandomWalk(compute_sqrt_sigma))
    estimator.predict()
    assert pickle.loads(pickle.dumps(estimator)).belief.mean == pytest.approx(estimator.belief.mean)


@pytest.mark.parametrize(
    ("walk", "message"),
    [
        (nq.RandomWalk(lambda x, y: x), r"sigma at \(-2.9, 10.1\) must be a finite number from 0"),
        (nq.RandomWalk(lambda x, y: np.where(x > 6, np.nan, 1)), r"sigma at \(6.1, .* got nan"),
        (nq.RandomWalk(lambda x, y: [1, 2]), "the shape of sigma's result"),
        (nq.RandomWalk(1, lambda x, y: x), "the result of drift must be a pair"),
        (nq.RandomWalk(1, lambda x, y: (0, np.inf)), "drift at .* must be a finite number"),
    ],
)
def test_invalid_coefficient_function_raises_at_construction(walk, message):
    for filter_class in (nq.GridFilter, nq.PlainFilter, nq.ParticleFilter):
        with pytest.raises(ValueError, match=message):
            filter_class(GRID, motion=walk)
    with pytest.raises(ValueError, match=message):
        nq.Scenario(grid=GRID, sensors=[nq.PositionSensor(1)], motion=walk, steps=2)


def test_kalman_filter_and_excessive_substep_count_raise():
    with pytest.raises(ValueError, match="cannot represent a position-dependent walk"):
        nq.KalmanFilter(GRID, motion=nq.RandomWalk(compute_piecewise_sigma))
    with pytest.raises(ValueError, match="use a shorter dt"):
        nq.GridFilter(GRID, motion=nq.RandomWalk(1, make_mean_reverting_drift(1))).predict(dt=1e6)
