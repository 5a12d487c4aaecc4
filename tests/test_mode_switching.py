"""The Markov switching model `Behaviours`, against the exact Gaussian mixture posterior."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import ninja_quail as nq
from ninja_quail._utils.seeds import RandomStreams
from ninja_quail.filters import run_filter
from ninja_quail.filters.protocol import FilterInput

GRID = nq.Grid((0, 10), (-3, 5), 0.2)
WALKS = {"rest": nq.RandomWalk(0.05), "run": nq.RandomWalk(0.6, (0.2, 0))}


def compute_reference_switching_matrix(dwell_times, dt):
    """Approximate the matrix exponential by 2³⁰ Euler steps."""
    mode_count = len(dwell_times)
    exit_probability = dt / 2**30 / np.array(dwell_times)[:, None]
    euler_step = np.where(
        np.eye(mode_count), 1 - exit_probability, exit_probability / (mode_count - 1)
    )
    return np.linalg.matrix_power(euler_step, 2**30)


def compute_exact_posterior(motion, measurements, sensor_sigma, dts):
    """Enumerate all mode sequences, each of which gives a Gaussian posterior.

    Returns each step's smoothed (mean, sd, mode probabilities), and the log evidence.
    """
    walks, dwell_times = list(motion.walks.values()), list(motion.duration.values())
    step_count = len(measurements)
    difference = np.diff(np.eye(step_count), axis=0)
    switching_matrices = [compute_reference_switching_matrix(dwell_times, dt) for dt in dts]
    components = []
    for modes in itertools.product(range(len(walks)), repeat=step_count):
        step_variances = np.array([walks[mode].sigma ** 2 for mode in modes[1:]]) * dts
        shifts = np.reshape([walks[mode].drift for mode in modes[1:]], (-1, 2)) * np.c_[dts]
        weighted_difference = difference.T / step_variances
        cov = np.linalg.inv(np.eye(step_count) / sensor_sigma**2 + weighted_difference @ difference)
        mean = cov @ (measurements / sensor_sigma**2 + weighted_difference @ shifts)
        switches = zip(switching_matrices, itertools.pairwise(modes), strict=True)
        log_weight = np.log(dwell_times[modes[0]] / sum(dwell_times))
        log_weight += sum(np.log(matrix[switch]) for matrix, switch in switches)
        if step_count > 1:
            residual_cov = np.diag(step_variances) + sensor_sigma**2 * difference @ difference.T
            residuals = (difference @ measurements - shifts).T
            log_weight += stats.multivariate_normal(cov=residual_cov).logpdf(residuals).sum()
        one_hot_modes = np.eye(len(walks))[list(modes)]
        components.append((log_weight, mean, cov.diagonal()[:, None], one_hot_modes))

    log_weights, means, variances, mode_indicators = map(np.array, zip(*components, strict=True))
    log_evidence = np.logaddexp.reduce(log_weights)
    weights = np.exp(log_weights - log_evidence)
    mean = np.tensordot(weights, means, 1)
    sd = np.sqrt(np.tensordot(weights, variances + (means - mean) ** 2, 1))
    mode_probabilities = np.tensordot(weights, mode_indicators, 1)
    return list(zip(mean, sd, mode_probabilities, strict=True)), log_evidence


def assert_belief_matches(belief, mean, sd, mode_probabilities):
    assert belief.resolved
    assert (abs(belief.mean - mean) < 0.03 * sd).all()
    assert belief.sd == pytest.approx(sd, rel=0.03)
    assert list(belief.behaviours.values()) == pytest.approx(mode_probabilities, abs=0.01)


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize(
    ("walk_parameters", "sensor_sigma"),
    [
        ([(0.01, (0, 0)), (25, (0, 0))], 0.05),
        ([(0.01, (0, 0)), (25, (0, 0))], 3),
        ([(0.2, (0, 0)), (0.6, (0, 0))], 0.3),
        ([(0.05, (0, 0)), (0.3, (1, 0)), (0.3, (-0.5, 0.8))], 0.5),
    ],
)
def test_filter_and_smoother_match_exact_gaussian_mixture(walk_parameters, sensor_sigma, seed):
    rng = np.random.default_rng(seed)
    grid = nq.Grid((-300, 340), (700, 1300), 2.5)
    walks = {
        name: nq.RandomWalk(*parameters)
        for name, parameters in zip("abc", walk_parameters, strict=False)
    }
    motion = nq.Behaviours(walks, dict(zip(walks, [4, 2, 3], strict=False)))
    dts = rng.uniform(0.5, 2, 5)
    true_modes = [0, 1, 1, 0, len(walks) - 1][:: 1 - 2 * seed]
    displacements = []
    for mode, dt in zip(true_modes, dts, strict=True):
        sigma, drift = walk_parameters[mode]
        displacements.append(rng.normal(np.multiply(drift, dt), sigma * dt**0.5))
    measurements = rng.normal(np.cumsum([(20, 1000), *displacements], axis=0), sensor_sigma)
    sensor = nq.PositionSensor(sensor_sigma)
    steps = [
        nq.Step([(sensor, measurement)], dt)
        for measurement, dt in zip(measurements, [1, *dts], strict=True)
    ]

    estimator = nq.GridFilter(grid, motion=motion)
    for index in run_filter(estimator, FilterInput(grid, steps)):
        exact, log_evidence = compute_exact_posterior(
            motion, measurements[: index + 1], sensor_sigma, dts[:index]
        )
        assert_belief_matches(estimator.belief, *exact[-1])
        assert estimator.log_evidence == pytest.approx(log_evidence - np.log(640 * 600), abs=0.05)
    for belief, expected in zip(nq.smooth(grid, steps, motion=motion), exact, strict=True):
        assert_belief_matches(belief, *expected)


@pytest.mark.parametrize(
    ("filter_spec", "tolerance"),
    [("plain", 0.02), (lambda *model: nq.ParticleFilter(*model, particles=40_000), 0.05)],
)
def test_plain_and_particle_filters_match_grid_filter(filter_spec, tolerance):
    grid = nq.Grid(GRID.x, GRID.y, 0.05)
    sensors = [nq.RangeSensor(station, 0.4) for station in [(0, 0), (4, 6)]]
    motion = nq.Behaviours(WALKS, 4)
    scenario = nq.Scenario(grid=grid, quail=(4, 0), sensors=sensors, motion=motion, steps=8)
    run = nq.run(scenario, rng=1)
    for expected, actual in zip(run.beliefs(), run.again(filter_spec).beliefs(), strict=True):
        assert actual.behaviours == pytest.approx(expected.behaviours, abs=tolerance)
        assert (abs(actual.mean - expected.mean) < 2 * tolerance * expected.sd).all()
    with pytest.raises(ValueError, match="a Kalman filter cannot represent Behaviours"):
        run.again("kalman")


def test_mode_probabilities_are_correct_after_thin_ring_likelihood():
    motion = nq.Behaviours({"stroll": nq.RandomWalk(0.3), "run": nq.RandomWalk(1)}, 3)
    steps = [
        nq.Step([(nq.PositionSensor(0.1), (5, 1))]),
        nq.Step([(nq.RangeSensor((4, 0), 0.002), 2)]),
    ]
    likelihoods = [stats.rice(2**0.5 / sd, scale=sd).pdf(2) for sd in np.hypot([0.3, 1], 0.1)]
    belief = nq.replay(GRID, steps, motion=motion).belief
    assert belief.resolved
    assert belief.behaviours["run"] == pytest.approx(likelihoods[1] / sum(likelihoods), abs=0.01)


@given(st.lists(st.floats(0.1, 100), min_size=2, max_size=9), st.floats(0.01, 1000))
def test_switching_matrix_is_exact_and_preserves_stationary_distribution(dwell_times, dt):
    walks = dict.fromkeys(range(len(dwell_times)), WALKS["rest"])
    motion = nq.Behaviours(walks, dict(enumerate(dwell_times)))
    matrix, stationary = motion.compute_switching_matrix(dt), motion.stationary_probabilities
    assert matrix == pytest.approx(compute_reference_switching_matrix(dwell_times, dt), abs=1e-4)
    assert stationary @ matrix == pytest.approx(stationary)


@pytest.mark.parametrize("refine", [True, False])
def test_simulated_modes_have_specified_dwell_times(refine):
    walks = {"rest": nq.RandomWalk(0), "run": nq.RandomWalk(2)}
    scenario = nq.Scenario(
        grid=nq.Grid(GRID.x, GRID.y, 1),
        sensors=[nq.PositionSensor(1)],
        motion=nq.Behaviours(walks, {"rest": 12, "run": 4}),
        steps=3000,
        refine=refine,
        confidence=0,
    )
    path, mode_names = nq.world.World(scenario, RandomStreams(0)).truth
    is_resting = np.array(mode_names) == "rest"
    exit_frequency = 1 - is_resting[1:][is_resting[:-1]].mean()
    assert is_resting.mean() == pytest.approx(0.75, abs=0.04)
    assert exit_frequency == pytest.approx((1 - np.exp(-1 / 3)) / 4, abs=0.012)
    assert not np.diff(path, axis=0)[is_resting[1:]].any()


def test_heading_modes_have_lower_rmse_than_random_walk_on_straight_path():
    heading_walks = {
        angle: nq.RandomWalk(0.15, (0.5 * np.cos(angle), 0.5 * np.sin(angle)))
        for angle in np.radians(np.arange(0, 360, 45))
    }
    path = np.linspace((2, 2), (13.6, 10.7), 30)  # not parallel to any heading

    def compute_rmse(motion):
        grid = nq.Grid((0, 16), (0, 14), 0.25)
        sensors = [nq.PositionSensor(1)]
        scenario = nq.Scenario(grid=grid, quail=path, sensors=sensors, assumed_motion=motion)
        return np.sqrt(np.mean([(nq.run(scenario, rng=seed).means - path) ** 2 for seed in (0, 1)]))

    min_walk_rmse = min(compute_rmse(nq.RandomWalk(sigma)) for sigma in (0.4, 0.55, 0.7, 0.9, 1.2))
    assert compute_rmse(nq.Behaviours(heading_walks, 30)) < 0.85 * min_walk_rmse


def test_rows_and_summary_report_mode_probabilities():
    motion = nq.Behaviours(WALKS, [9, 3])
    run = nq.run(nq.Scenario(grid=GRID, sensors=[nq.PositionSensor(0.3)], motion=motion, steps=4))
    assert (run.rows()[0]["chance_rest"], run.rows()[0]["chance_run"]) == (0.75, 0.25)
    assert run.summary()["behaviours"]["run"] == pytest.approx(run.rows()[-1]["chance_run"])
    assert nq.GridFilter(GRID).belief.behaviours == {}


@pytest.mark.parametrize(
    ("walks", "duration", "message"),
    [
        (WALKS, 0, "duration must be a positive"),
        (WALKS, {"rest": 1, "run": np.nan}, r"duration\['run'\] must be a positive"),
        (WALKS, {"rest": 1}, "one for each of 'rest', 'run'"),
        (WALKS, [1, 2, 3], "one for each of 'rest', 'run'"),
        ({}, 1, "the number of behaviours"),
        (
            dict.fromkeys(range(33), WALKS["run"]),
            1,
            "behaviours must be an integer from 1 to 32",
        ),
        ({"hop": nq.Moves({(0, 0): 1})}, 1, "the behaviour 'hop' must be a plain RandomWalk"),
        (list(WALKS.values()), 1, "{name: RandomWalk}"),
    ],
)
def test_invalid_behaviours_raise(walks, duration, message):
    with pytest.raises(ValueError, match=message):
        nq.Behaviours(walks, duration)
