"""The simulator: samples the target's true path and each sensor's measurements.

No other module generates ground truth. The path, each sensor and the planners use separate random
streams, so that changing one parameter of a scenario leaves the other draws unchanged.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, overload

import numpy as np

from ._utils import checks
from ._utils.arrays import Array, Pair
from ._utils.seeds import PATH_STREAM, PLAN_STREAM, SENSOR_STREAM, RandomStreams, use_default_seed
from .belief import Belief
from .densities.grids import UniformGrid
from .distributions.base import Measurement
from .motion import (
    Behaviours,
    Motion,
    Moves,
    divide_step,
    get_walks,
    overrides_sample,
    validate_motion,
)
from .ninja import MobileSensorState, Ninja, get_sensor_factory
from .prior import Prior
from .scenario import Scenario
from .sensors import Sensor, SensorFactory, sample_measurements
from .transitions import build_transition

# Substreams of PATH_STREAM.
INITIAL_POSITION_SUBSTREAM = 1
INITIAL_MODE_SUBSTREAM = 2


class GroundTruth(NamedTuple):
    path: Array  # the target's position at each step, (steps, 2)
    mode_names: list[str] | None = None  # with `Behaviours`: the mode on reaching each position


class _MobileSensor(NamedTuple):
    state: MobileSensorState
    true_factory: SensorFactory
    rng: np.random.Generator
    measurements: list[Measurement]


class World:
    """The ground truth and the measurements of one run.

    The measurements of fixed sensors are sampled at construction. Those of a mobile sensor depend
    on its planned positions, so `advance` adds them step by step.
    """

    def __init__(
        self, scenario: Scenario, streams: RandomStreams, rival: str | None = None
    ) -> None:
        if scenario.scripted_path is None:
            self.truth = _simulate_target(scenario, streams)
        else:
            self.truth = GroundTruth(scenario.scripted_path)
        checks.make_readonly(self.truth.path)
        self._scenario = scenario
        self._plan_rng = streams.create_generator(PLAN_STREAM)
        self._mobile_sensors: list[_MobileSensor] = []

        has_own_plan = rival is not None and scenario.has_own_plan(rival)
        by_sensor: list[Array | list[Measurement]] = []
        sensor_positions = {}
        sensor_pairs = zip(scenario.sensors, scenario.get_assumed_sensors(rival), strict=True)
        for index, (true_sensor, assumed) in enumerate(sensor_pairs):
            rng = streams.create_generator(SENSOR_STREAM, index)
            if isinstance(true_sensor, Ninja):
                ninja = assumed if has_own_plan and isinstance(assumed, Ninja) else true_sensor
                state = MobileSensorState(ninja, get_sensor_factory(assumed), scenario.grid)
                mobile_sensor = _MobileSensor(state, true_sensor.ear, rng, [])
                self._mobile_sensors.append(mobile_sensor)
                by_sensor.append(mobile_sensor.measurements)
                sensor_positions[index] = state.positions
            else:
                _, values = sample_measurements(true_sensor, self.truth.path, rng)
                by_sensor.append(checks.make_readonly(values))
        first_steps = scenario.joins or [0] * len(by_sensor)
        self.measurements = SimulatedMeasurements(
            by_sensor, first_steps, scenario.steps, sensor_positions
        )
        self._sample_mobile_measurements(0)

    @property
    def has_mobile_sensors(self) -> bool:
        return bool(self._mobile_sensors)

    def advance(self, step_index: int, belief: Belief) -> None:
        """Move each mobile sensor by its plan for `belief`, and sample the step's measurements."""
        dt, _ = self._scenario.get_move(step_index)
        placed_sensors: list[Sensor] = []
        with use_default_seed(self._plan_rng):  # a user's plan may sample the belief
            for mobile_sensor in self._mobile_sensors:
                placed_sensors.append(mobile_sensor.state.advance(belief, dt, placed_sensors))
        self._sample_mobile_measurements(step_index)

    def _sample_mobile_measurements(self, step_index: int) -> None:
        target = self.truth.path[step_index : step_index + 1]
        for state, true_factory, rng, measurements in self._mobile_sensors:
            _, values = sample_measurements(true_factory(state.positions[step_index]), target, rng)
            measurements.append(checks.make_readonly(values)[0])


@dataclass(frozen=True)
class SimulatedMeasurements(Sequence[list[Measurement]]):
    """For each step, a list with one measurement per sensor; None before a sensor's first step."""

    by_sensor: list[Array | list[Measurement]]
    first_steps: Sequence[int]
    step_count: int
    #: Of mobile sensors, [sensor index][step]. `Scenario.build_filter_input` reads it by getattr.
    sensor_positions: Mapping[int, list[Pair]]

    def __len__(self) -> int:
        return self.step_count

    @overload
    def __getitem__(self, key: int) -> list[Measurement]: ...

    @overload
    def __getitem__(self, key: slice) -> list[list[Measurement]]: ...

    def __getitem__(self, key: int | slice) -> list[Measurement] | list[list[Measurement]]:
        if isinstance(key, slice):
            return [self[index] for index in range(len(self))[key]]
        index = range(len(self))[key]
        pairs = zip(self.by_sensor, self.first_steps, strict=True)
        return [values[index] if index >= first_step else None for values, first_step in pairs]

    def truncate_steps(self, step_count: int) -> SimulatedMeasurements:
        """Return the first `step_count` steps."""
        by_sensor = [values[:step_count] for values in self.by_sensor]
        positions = {index: path[:step_count] for index, path in self.sensor_positions.items()}
        return SimulatedMeasurements(by_sensor, self.first_steps, step_count, positions)


def _simulate_target(scenario: Scenario, streams: RandomStreams) -> GroundTruth:
    grid = scenario.grid
    motion = validate_motion(scenario.motion, grid)
    if scenario.quail is None:
        start_rng = streams.create_generator(PATH_STREAM, INITIAL_POSITION_SUBSTREAM)
        start = Prior(grid, scenario.prior).sample(1, start_rng)
    else:
        start = np.array([scenario.quail])
    if isinstance(motion, Moves) or not scenario.refine:
        iy, ix = grid.index(*start.T)
        start = np.column_stack([grid.xs[ix], grid.ys[iy]])
    path = start.repeat(scenario.steps, axis=0)
    if scenario.motion is None and scenario.controls is None:
        return GroundTruth(path)

    mode_indices = np.zeros(scenario.steps, dtype=int)
    if isinstance(motion, Behaviours):
        mode_rng = streams.create_generator(PATH_STREAM, INITIAL_MODE_SUBSTREAM)
        mode_indices[:1] = motion.sample_initial_modes(1, mode_rng)
    path_rng = streams.create_generator(PATH_STREAM)
    if scenario.refine or isinstance(motion, Moves) or overrides_sample(motion):
        _sample_path_from_motion(scenario, motion, path, mode_indices, path_rng)
    else:
        _sample_path_on_cells(scenario, motion, path, mode_indices, path_rng)
    if not isinstance(motion, Behaviours):
        return GroundTruth(path)
    mode_names = list(motion.walks)
    return GroundTruth(path, [mode_names[index] for index in mode_indices])


def _sample_path_from_motion(
    scenario: Scenario, motion: Motion, path: Array, mode_indices: Array, rng: np.random.Generator
) -> None:
    """Fill `path[1:]` and `mode_indices[1:]` in place with draws from `motion.sample`."""
    for step_index in range(1, scenario.steps):
        previous = slice(step_index - 1, step_index)
        current = slice(step_index, step_index + 1)
        dt, control = scenario.get_move(step_index)
        if isinstance(motion, Behaviours):
            path[current], mode_indices[current] = motion.sample(
                scenario.grid, path[previous], mode_indices[previous], dt, control, rng
            )
        else:
            path[current] = motion.sample(scenario.grid, path[previous], dt, control, rng)


def _sample_path_on_cells(
    scenario: Scenario, motion: Motion, path: Array, mode_indices: Array, rng: np.random.Generator
) -> None:
    """Fill the same arrays from the Markov chain on cells that `PlainFilter` predicts with."""
    grid = scenario.grid
    cells = UniformGrid.from_grid(grid)
    state_shape = len(get_walks(motion)), *grid.shape
    state: tuple[Array | np.intp, ...] = mode_indices[0], *grid.index(*path[0])
    for step_index in range(1, scenario.steps):
        probabilities: Array = np.zeros(state_shape)
        probabilities[state] = 1
        for subinterval in divide_step(motion, grid, *scenario.get_move(step_index)):
            transition, cells = build_transition(cells, *subinterval)
            probabilities = transition.apply(probabilities)
        probabilities = probabilities.ravel()
        flat_index = rng.choice(probabilities.size, p=probabilities / probabilities.sum())
        state = np.unravel_index(flat_index, state_shape)
        mode_indices[step_index], iy, ix = state
        path[step_index] = cells.centres[0][ix], cells.centres[1][iy]
