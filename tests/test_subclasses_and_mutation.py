"""A subclass's overrides are honoured, and a mutated input never changes a result silently."""

import inspect
import pickle
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
from scipy import stats

import ninja_quail as nq

GRID = nq.Grid((-1, 9), (2, 9), 0.1)
STATIONS, TARGET = [(1, 3), (8, 2), (5, 9)], np.array([3.0, 4.0])
FILTER_CLASSES = [nq.GridFilter, nq.PlainFilter, nq.KalmanFilter, nq.ParticleFilter]
MUTATION_MESSAGE = "has changed since the filter received it"


class OffsetSensor(nq.PositionSensor):
    """It inherits an equality that ignores `x_offset`."""

    def __init__(self, sigma, x_offset):
        super().__init__(sigma)
        self.x_offset = x_offset

    def distribution(self, x, y):
        return super().distribution(x + self.x_offset, y)


class LaplaceMixin:
    def log_density(self, reading):
        return stats.laplace.logpdf(reading, self.centre[0], self.scale)


class MixedLaplace(LaplaceMixin, nq.Normal):
    pass


class DirectLaplace(nq.Normal):
    log_density = LaplaceMixin.log_density


class InheritedLaplace(DirectLaplace):
    pass


class SwappedBernoulli(nq.Bernoulli):
    def log_density(self, reading):
        return super().log_density(not reading)


class FunctionSensor(nq.Sensor):
    def __init__(self, function):
        self.function = function

    def distribution(self, x, y):
        return self.function(x, y)


class DistanceSensor(nq.Sensor):
    def __init__(self, at):
        self.at = at

    def distribution(self, x, y):
        return nq.Normal(np.hypot(x - self.at[0], y - self.at[1]), 0.1)


@dataclass(frozen=True)
class FrozenDistanceSensor(nq.Sensor):
    at: object
    distribution = DistanceSensor.distribution


@pytest.mark.parametrize("filter_name", ["grid", "kalman", "particle"])
def test_subclass_instances_that_compare_equal_are_not_pooled(filter_name):
    readings = [(OffsetSensor(0.5, 2), (6, 5)), (OffsetSensor(0.5, -2), (2, 5))]
    hunt = nq.replay(GRID, [nq.Step(readings)], filter=filter_name)
    assert hunt.belief.mean == pytest.approx((4, 5), abs=0.05)


@pytest.mark.parametrize("distribution_class", [MixedLaplace, DirectLaplace, InheritedLaplace])
@pytest.mark.parametrize("motion", [None, nq.RandomWalk(1e-4)])
def test_overridden_log_density_is_used_for_batches(distribution_class, motion):
    values = [3, 3.1, 2.9, 3, 8]
    sensor = FunctionSensor(lambda x, y: distribution_class(x + 0 * y, 0.3))
    steps = [nq.Step([(sensor, value) for value in values]), nq.Step([])]
    belief = nq.replay(GRID, steps, motion=motion).belief
    x = np.linspace(-1, 9, 100_001)
    weights = np.exp(-sum(abs(x - value) for value in values) / 0.3)
    mean = np.average(x, weights=weights)
    sd = np.sqrt(np.average((x - mean) ** 2, weights=weights))
    assert belief.mean[0] == pytest.approx(mean, abs=0.05 * sd)
    assert belief.sd[0] == pytest.approx(sd, rel=0.05)


def test_kalman_filter_rejects_an_overridden_gaussian():
    with pytest.raises(ValueError, match="needs Gaussian noise, not DirectLaplace"):
        nq.KalmanFilter(GRID).update(FunctionSensor(lambda x, y: DirectLaplace(x, 0.3)), 3)


def test_override_may_call_the_inherited_density():
    sensor = FunctionSensor(lambda x, y: SwappedBernoulli(np.where(x < 4, 0.9, 0.1) + 0 * y))
    belief = nq.replay(GRID, [nq.Step([(sensor, True)] * 2)]).belief
    assert belief.probability_in(lambda x, y: x > 4) == pytest.approx(81 / 82, abs=0.002)


@pytest.mark.parametrize("sensor_class", [DistanceSensor, FrozenDistanceSensor])
@pytest.mark.parametrize("container", [np.array, list])
def test_sensor_keeps_its_own_copy_of_a_reused_buffer(sensor_class, container):
    position, readings = container([0.0, 0.0]), []
    for station in STATIONS:
        position[:] = station
        readings.append((sensor_class(position), np.linalg.norm(TARGET - station)))
    assert nq.replay(GRID, [nq.Step(readings)]).belief.mean == pytest.approx(TARGET, abs=0.02)


@pytest.mark.parametrize("motion", [None, nq.RandomWalk(0.01)])
def test_changed_sensor_closure_is_an_error_when_it_is_needed_again(motion):
    estimator = nq.GridFilter(GRID, motion=motion)
    sensor = FunctionSensor(lambda x, y: DistanceSensor(station).distribution(x, y))
    with pytest.raises(ValueError, match=f"FunctionSensor {MUTATION_MESSAGE}"):
        for station in STATIONS:
            estimator.update(sensor, np.linalg.norm(TARGET - station))
        estimator.predict()
        _ = estimator.belief


def test_change_of_a_narrow_likelihood_between_the_probe_points_is_detected():
    centre = np.array([4.05, 5.05])
    trap = FunctionSensor(
        lambda x, y: nq.Bernoulli(np.where(np.hypot(x - centre[0], y - centre[1]) < 0.07, 0.9, 0.1))
    )
    estimator = nq.GridFilter(GRID)
    estimator.update(trap, True)
    centre += 1
    with pytest.raises(ValueError, match=MUTATION_MESSAGE):
        estimator.update(nq.PositionSensor(0.01), (4.05, 5.05))
        _ = estimator.belief


def test_kalman_filter_follows_a_changing_sensor():
    estimator = nq.KalmanFilter(GRID)
    sensor = FunctionSensor(lambda x, y: nq.Normal((x, y)[axis], 0.01))
    for axis in (0, 1):
        estimator.update(sensor, TARGET[axis])
    assert estimator.belief.mean == pytest.approx(TARGET, abs=0.001)


@pytest.mark.parametrize("radius", [3, 0.07])
def test_changed_prior_closure_is_an_error(radius):
    centre = np.array([4.05, 5.05])
    estimator = nq.GridFilter(GRID, lambda x, y: np.hypot(x - centre[0], y - centre[1]) < radius)
    centre += 1
    estimator.update(nq.PositionSensor(1), (4, 5))
    with pytest.raises(ValueError, match=f"prior {MUTATION_MESSAGE}"):
        _ = estimator.belief


def build_scenario(kind, parameters):
    """A scenario in which the input `kind` depends on `parameters[0]`."""
    inputs = {
        "prior": {"prior": lambda x, y: np.exp(-((x - 4 * parameters[0]) ** 2) - (y - 5) ** 2)},
        "sigma": {"motion": nq.RandomWalk(lambda x, y: parameters[0] * (0.2 + x / 100))},
        "drift": {"motion": nq.RandomWalk(0.3, lambda x, y: (parameters[0] * y / 50, 0))},
        "sensor": {"sensors": [FunctionSensor(lambda x, y: nq.Normal(x + y, parameters[0]))]},
        "ear": {"sensors": [nq.Ninja(lambda at: nq.RangeSensor(at, parameters[0]), (0, 3), 1)]},
    }
    defaults = {"sensors": [nq.PositionSensor(1)], "motion": nq.RandomWalk(0.1)}
    return nq.Scenario(grid=GRID, quail=(4, 5), steps=3, **defaults | inputs[kind])


@pytest.mark.parametrize("kind", ["prior", "sigma", "drift", "sensor", "ear"])
def test_hunt_refuses_to_recompute_with_a_changed_input(kind):
    parameters = [1.0]
    scenario = build_scenario(kind, parameters)
    hunt = nq.run(scenario)
    parameters[0] = 1.5
    for recompute in (hunt.beliefs, hunt.best_path, lambda: hunt.again("plain")):
        with pytest.raises(ValueError, match=MUTATION_MESSAGE):
            recompute()
    # A new run uses the new value, and no cache of the old one.
    expected = nq.run(build_scenario(kind, [1.5]))
    assert nq.run(scenario).summary() == expected.summary()


def test_motion_function_changed_between_predict_and_belief_is_an_error():
    sigma = [0.2]
    estimator = nq.GridFilter(GRID, motion=nq.RandomWalk(lambda x, y: sigma[0] + x / 100))
    estimator.update(nq.PositionSensor(0.2), (4, 5))
    estimator.predict()
    sigma[0] = 1
    with pytest.raises(ValueError, match=MUTATION_MESSAGE):
        _ = estimator.belief


@pytest.mark.parametrize("filter_class", FILTER_CLASSES)
@pytest.mark.parametrize("name", ["motion", "grid"])
def test_model_of_a_filter_cannot_be_replaced(filter_class, name):
    estimator = filter_class(GRID, motion=nq.RandomWalk(0.1))
    replacements = {"motion": nq.RandomWalk(2), "grid": nq.Grid((0, 1), (0, 1), 0.1)}
    with pytest.raises(AttributeError, match=f"the {name} of a .* cannot change"):
        setattr(estimator, name, replacements[name])


def test_unchanged_custom_sensor_survives_pickling():
    hunt = nq.replay(GRID, [nq.Step([(DistanceSensor(at), 3)]) for at in STATIONS])
    assert pickle.loads(pickle.dumps(hunt)).means == pytest.approx(hunt.means)


def test_help_shows_the_parameters_of_a_sensor():
    assert list(inspect.signature(nq.BearingSensor).parameters) == ["at", "sigma", "outliers"]


@pytest.mark.parametrize("filter_class", [nq.GridFilter, nq.PlainFilter])
@pytest.mark.parametrize("wrap", [partial, lambda base: type("Subclass", (base,), {})])
def test_wrapped_filter_keeps_a_discrete_state_space(filter_class, wrap):
    steps = [nq.Step([(nq.PositionSensor(0.001), (3.02, 4.08))])]
    belief = nq.replay(GRID, steps, filter=wrap(filter_class), refine=False).belief
    assert belief.resolved and belief.mean == pytest.approx((3.05, 4.05))
