"""Steps of `Behaviours` that span many dwell times, against the continuous-time process."""

import copy
from dataclasses import dataclass

import numpy as np
import pytest
from scipy import sparse
from scipy.linalg import expm
from scipy.sparse.linalg import spsolve

import ninja_quail as nq
from ninja_quail._utils.seeds import RandomStreams
from ninja_quail.field.estimation.motion import LinearizedEpoch, estimate_motion
from ninja_quail.motion import divide_step

GRID = nq.Grid((0, 10), (0, 10), 0.1)
FILTERS = {
    "grid": nq.GridFilter,
    "plain": nq.PlainFilter,
    "particle": lambda grid, motion: nq.ParticleFilter(grid, None, motion, 5000, rng=0),
}
#: (dwell times, drifts along x, sigmas)
TELEGRAPH = (1, 1), (0.1, -0.1), (0.1, 0.1)
SHORT_FLIGHTS = (50, 1), (0, 0.2), (0.03, 0.3)


def build_motion(dwell_times, drifts, sigmas):
    walks = [nq.RandomWalk(sigma, (drift, 0)) for sigma, drift in zip(sigmas, drifts, strict=True)]
    return nq.Behaviours(dict(enumerate(walks)), list(dwell_times))


def compute_exact_moments(dwell_times, drifts, sigmas, dt):
    """Solve the moment equations of the displacement along x.

    Returns the mean, the sd and the final mode probabilities, for each initial mode and, last, for
    the stationary distribution.
    """
    dwell_times, mode_count = np.array(dwell_times), len(dwell_times)
    rates = np.where(np.eye(mode_count), -1, 1 / (mode_count - 1)) / dwell_times[:, None]
    stationary = dwell_times / dwell_times.sum()
    mean_drift = stationary @ drifts
    deviations, zeros = np.diag(drifts - mean_drift), np.zeros_like(rates)
    variances = np.diag(np.square(sigmas))
    system = np.block(
        [[rates, deviations, variances], [zeros, rates, 2 * deviations], [zeros, zeros, rates]]
    )
    solution = np.vstack([np.eye(mode_count), stationary]) @ expm(system * dt)[:mode_count]
    probabilities, first, second = np.split(solution, 3, axis=1)
    mean = first.sum(axis=1)
    return mean + mean_drift * dt, np.sqrt(second.sum(axis=1) - mean**2), probabilities


def compute_discretized_moments(motion, dt):
    """Return the same quantities for the subintervals, by recursion."""
    probabilities = np.vstack([np.eye(len(motion.walks)), motion.stationary_probabilities])
    first = second = np.zeros_like(probabilities)
    for node, sub_dt, _ in divide_step(motion, GRID, dt, None):
        switching = node.compute_switching_matrix(sub_dt)
        shifts = np.array([walk.drift[0] * sub_dt for walk in node.walks.values()])
        variances = np.array([walk.sigma**2 * sub_dt for walk in node.walks.values()])
        probabilities, first = probabilities @ switching, first @ switching
        second = second @ switching + 2 * first * shifts + probabilities * (shifts**2 + variances)
        first = first + probabilities * shifts
    mean = first.sum(axis=1)
    return mean, np.sqrt(second.sum(axis=1) - mean**2), probabilities


def predict_from_point(filter_name, grid, motion, start, start_sigma, dt, control=None):
    estimator = FILTERS[filter_name](grid, motion=motion)
    estimator.update(nq.PositionSensor(start_sigma), start)
    estimator.predict(dt, control)
    return estimator.belief


def test_random_models_have_continuous_time_moments_from_every_initial_mode():
    rng = np.random.default_rng(0)
    for _ in range(150):
        mode_count = rng.choice([2, 2, 3, 4, 8])
        dwell_times = 10 ** rng.uniform(0, rng.choice([0, 1, 2, 4, 6]), mode_count)
        dt = dwell_times.min() * 10 ** rng.uniform(0, rng.choice([0.5, 2, 6]))
        drifts = rng.normal(0, 10 ** rng.uniform(-2, 1, mode_count)) * rng.integers(2)
        sigmas = 10 ** rng.uniform(-3, rng.choice([-2, 1]), mode_count)
        mean, sd, probabilities = compute_exact_moments(dwell_times, drifts, sigmas, dt)
        actual = compute_discretized_moments(build_motion(dwell_times, drifts, sigmas), dt)
        assert (abs(actual[0] - mean) < 0.02 * sd).all()
        assert actual[1] == pytest.approx(sd, rel=0.06)
        assert actual[2] == pytest.approx(probabilities, abs=0.01)


def test_mode_probabilities_are_accurate_just_beyond_the_shortest_duration():
    _, _, expected = compute_exact_moments(*TELEGRAPH, 1.001)
    _, _, actual = compute_discretized_moments(build_motion(*TELEGRAPH), 1.001)
    assert actual == pytest.approx(expected, abs=0.004)


def test_step_up_to_the_shortest_duration_or_with_one_mode_is_undivided():
    for motion, dt in [(build_motion(*SHORT_FLIGHTS), 1), (build_motion([1], [0], [1]), 100)]:
        assert divide_step(motion, GRID, dt, (1, 2)) == [(motion, dt, (1, 2))]


def test_subinterval_count_is_bounded():
    without_drift = build_motion((50, 1), (0, 0), (0.03, 0.3))
    assert {len(divide_step(without_drift, GRID, dt, None)) for dt in (1e2, 1e6, 1e12)} == {49}
    motion = build_motion(*SHORT_FLIGHTS)
    counts = [len(divide_step(motion, GRID, dt, None)) for dt in (1e6, 1e12)]
    assert counts[0] == counts[1] <= 7 * 49


@pytest.mark.parametrize("dt", [2e4, 1e6])
def test_opposite_drifts_do_not_accumulate_at_boundaries(dt):
    motion = build_motion((1, 1), (0.1, -0.1), (0.005, 0.005))
    belief = predict_from_point("particle", GRID, motion, (2, 5), 0.1, dt)
    assert belief.mean[0] == pytest.approx(5, abs=0.14)
    assert belief.sd[0] == pytest.approx(10 / 12**0.5, rel=0.05)


def compute_stationary_sd(drifts, sigma, length, cell_count=2000):
    """Solve the stationary Fokker-Planck equation of two modes that switch at rate 1."""
    width = length / cell_count
    generators = []
    for drift in drifts:
        up, down = (sigma**2 / 2 / width**2 + sign * drift / 2 / width for sign in (1, -1))
        jumps = sparse.diags([up, down], [1, -1], (cell_count, cell_count))
        generators.append(jumps - sparse.diags(np.ravel(jumps.sum(axis=1))))
    switching = sparse.kron([[-1, 1], [1, -1]], sparse.eye(cell_count))
    balance = (sparse.block_diag(generators) + switching).T.tocsc()
    mass = np.append(spsolve(balance[:-1, :-1], -balance[:-1, -1].toarray()), 1)
    x = np.tile((np.arange(cell_count) + 0.5) * width, 2)
    return np.sqrt(np.cov(x, aweights=mass, ddof=0))


def test_mean_drift_into_boundary_gives_stationary_layer():
    motion = build_motion((1, 1), (0.11, -0.09), (0.1, 0.1))
    belief = predict_from_point("plain", nq.Grid((0, 10), (0, 1), 0.05), motion, (2, 0.5), 0.1, 1e6)
    # The sd is 5.1% too small here. A long step promises 10%.
    assert belief.sd[0] == pytest.approx(compute_stationary_sd((0.11, -0.09), 0.1, 10), rel=0.1)


def test_substep_limit_of_position_dependent_walk_applies_to_the_whole_step():
    walks = {0: nq.RandomWalk(0.1, lambda x, y: (5 - x, 5 - y)), 1: nq.RandomWalk(0.4)}
    with pytest.raises(ValueError, match="dt=10000 needs"):
        divide_step(nq.Behaviours(walks, 1), GRID, 10_000, None)


def test_subclasses_work_in_long_steps():
    @dataclass(frozen=True)
    class Labelled(nq.Behaviours):
        label: str

    class Alternating(nq.Behaviours):
        def compute_switching_matrix(self, dt):
            return 1 - np.eye(2)

    walks = build_motion(*TELEGRAPH).walks
    assert len(divide_step(Labelled(walks, 1, "hare"), GRID, 10, None)) == 21
    assert len(divide_step(Alternating(walks, 1), GRID, 10, None)) == 1


@pytest.mark.parametrize("filter_name", FILTERS)
@pytest.mark.parametrize(
    ("model", "dt"), [(TELEGRAPH, 20), (TELEGRAPH, 1e6), (SHORT_FLIGHTS, 1000)]
)
def test_prediction_has_continuous_time_moments(filter_name, model, dt):
    mean, sd, probabilities = (values[-1] for values in compute_exact_moments(*model, dt))
    grid = nq.Grid((-6 * sd, 10 * sd), (-5 * sd, 5 * sd), sd / 12)
    motion, control = build_motion(*model), (sd / 2, 0)
    belief = predict_from_point(filter_name, grid, motion, (0, 0), sd / 5, dt, control)
    assert belief.resolved
    assert belief.mean[0] == pytest.approx(mean + sd / 2, abs=0.05 * sd)
    assert belief.sd[0] == pytest.approx(np.hypot(sd, sd / 5), rel=0.05)
    assert list(belief.behaviours.values()) == pytest.approx(probabilities, abs=0.02)


@pytest.mark.parametrize(("cell", "is_accurate"), [(0.1, False), (0.05, True)])
def test_plain_filter_is_unresolved_if_subcell_shifts_widen_the_belief(cell, is_accurate):
    model = (1, 1), (0.1, -0.1), (0.02, 0.02)
    expected_sd = np.hypot(compute_exact_moments(*model, 20)[1][-1], 0.15)
    grid = nq.Grid((-3, 3), (-1, 1), cell)
    belief = predict_from_point("plain", grid, build_motion(*model), (0, 0), 0.15, 20)
    assert belief.resolved == is_accurate
    assert (belief.sd[0] < 1.05 * expected_sd) == is_accurate


def test_rare_flights_keep_their_frequency_and_length():
    motion = build_motion((1e4, 1), (0, 0), (0, 0.3))
    points, modes = np.full((20_000, 2), 5.0), np.zeros(20_000, dtype=int)
    points, _ = motion.sample(GRID, points, modes, 2000, None, np.random.default_rng(0))
    assert np.mean(points[:, 0] == 5) == pytest.approx(np.exp(-0.2), abs=0.04)
    assert points.std() == pytest.approx(0.3 * 0.2**0.5, rel=0.05)


def test_position_dependent_walks_are_rescaled_like_constant_ones():
    walks = {
        0: nq.RandomWalk(0.03),
        1: nq.RandomWalk(lambda x, y: 0.3, lambda x, y: (np.full_like(x, 0.2), 0)),
    }
    points, modes = np.full((5, 2), 5.0), np.zeros(5, dtype=int)
    expected, actual = (
        motion.sample(GRID, points, modes, 100, None, np.random.default_rng(0))[0]
        for motion in (build_motion(*SHORT_FLIGHTS), nq.Behaviours(walks, [50, 1]))
    )
    assert actual == pytest.approx(expected)


@pytest.mark.slow
@pytest.mark.parametrize("refine", [True, False])
def test_simulator_has_continuous_time_spread(refine):
    model = (1, 1), (0, 0), (0.1, 0.3)
    scenario = nq.Scenario(
        grid=nq.Grid((0, 40), (0, 40), 0.5),
        quail=(20, 20),
        sensors=[nq.PositionSensor(1)],
        motion=build_motion(*model),
        steps=150,
        dt=10,
        refine=refine,
    )
    path, mode_names = nq.world.World(scenario, RandomStreams(0)).truth
    # With one switch per step, the ratio would be 3, because the last mode would last all of dt.
    distances = np.hypot(*np.diff(path, axis=0).T)
    is_fast = np.array(mode_names[1:]) == 1
    assert distances[is_fast].mean() < 1.5 * distances[~is_fast].mean()


@pytest.mark.parametrize("refine", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_smoother_and_paths_give_one_result_per_step(refine):
    # Equal walks make the model linear and Gaussian, whatever the mode.
    motion = build_motion((1, 3), (0.1, 0.1), (0.2, 0.2))
    dts, measured_x = np.array([3, 0, 0.5, 2.5]), np.array([3, 4, 4.2, 4.1, 5.5])
    times = np.cumsum([0, *dts])
    prior_covariance = 1e4 + 0.04 * np.minimum.outer(times, times)
    gain = prior_covariance @ np.linalg.inv(prior_covariance + 0.09 * np.eye(5))
    mean = 0.1 * times + gain @ (measured_x - 0.1 * times)
    sd = np.sqrt(0.09 * gain.diagonal())

    grid = nq.Grid((1.5, 7), (-1.5, 1.5), 0.05)
    sensor = nq.PositionSensor(0.3)
    steps = [nq.Step([(sensor, (x, 0))], dt) for x, dt in zip(measured_x, [1, *dts], strict=True)]
    hunt = nq.replay(grid, steps, motion=motion, refine=refine)
    backwards = list(nq.smooth(grid, steps, motion=motion, refine=refine, backwards=True))
    for beliefs in (list(hunt.beliefs(smoothed=True)), backwards[::-1]):
        assert [belief.mean[0] for belief in beliefs] == pytest.approx(mean, abs=0.05 * sd.min())
        assert [belief.sd[0] for belief in beliefs] == pytest.approx(sd, rel=0.05)
    paths = hunt.paths(60, rng=0)
    assert paths[..., 0].mean(axis=0) == pytest.approx(mean, abs=0.4 * sd.max())
    assert hunt.best_path()[:, 0] == pytest.approx(mean, abs=0.15 if not refine else 0.01)


def test_path_count_limit_includes_subintervals():
    steps = [nq.Step([], 100)] * 2
    hunt = nq.replay(GRID, steps, motion=build_motion(*TELEGRAPH))
    with pytest.raises(ValueError, match="count must be an integer from 0 to 1,000,000"):
        hunt.paths(2_000_000)


@pytest.mark.parametrize("filter_name", ["grid", "plain"])
def test_error_within_a_step_leaves_the_filter_unchanged(filter_name):
    class LimitedWalk(nq.RandomWalk):
        def plan_step(self, grid, dt, control):
            if dt > 0.4:  # true for the inner subintervals, but not for the first
                raise ValueError("dt must be at most 0.4")
            return super().plan_step(grid, dt, control)

    motion = nq.Behaviours({0: LimitedWalk(1), 1: nq.RandomWalk(0.5)}, 1)
    estimator = FILTERS[filter_name](GRID, motion=motion)
    estimator.update(nq.PositionSensor(0.2), (5, 5))
    estimator.predict(0.1)
    untouched = copy.copy(estimator)
    with pytest.raises(ValueError, match="dt must be at most"):
        estimator.predict(5)
    for instance in (estimator, untouched):
        instance.predict(0.1)
    assert estimator.belief.sd == pytest.approx(untouched.belief.sd)


def test_motion_learned_by_track_switches_once_per_epoch():
    rng = np.random.default_rng(0)
    step_sigmas = np.repeat([0.1, 30, 0.1, 30], 10)[:, None]
    positions = np.cumsum(rng.normal(0, step_sigmas, (40, 2)), axis=0)
    epochs = [
        LinearizedEpoch(1.0, position, np.eye(2), np.zeros(2), 0, 2, 0, -50)
        for position in positions
    ]
    motion = estimate_motion(epochs, 1000).motion
    assert isinstance(motion, nq.Behaviours)
    assert len(divide_step(motion, GRID, 1e6, None)) == 1


def test_subintervals_leave_the_log_evidence_unchanged():
    estimator = nq.GridFilter(GRID, motion=build_motion((2, 2), (0, 0.2), (0.1, 0.1)))
    estimator.update(nq.PositionSensor(0.05), (8, 5))
    estimator.predict(20)
    assert estimator.log_evidence == pytest.approx(-np.log(100), abs=1e-4)
