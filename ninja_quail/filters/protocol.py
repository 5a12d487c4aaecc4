"""The filter interface, a filter's input, and the predict-update loop that connects them."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple, Protocol

import numpy as np

from .._utils import checks
from .._utils.arrays import Array
from ..belief import Belief
from ..distributions.base import Measurement
from ..grid import Grid
from ..motion import Control, Motion, get_walks
from ..prior import PriorLike
from ..sensors import Sensor, fingerprint_sensor, get_distribution, is_builtin_sensor

MAX_STEPS = 1_000_000


class Filter(Protocol):
    """The interface of a recursive Bayesian estimator.

    A user-defined filter needs `update` and `belief`, and `predict` if the target moves. It is
    constructed with the arguments (grid, prior, motion).
    """

    def predict(self, dt: float = 1.0, control: Control = None) -> None:
        """Propagate the belief through the motion model (the time update).

        Parameters
        ----------
        dt : float, default 1.0
            The elapsed time, in the motion model's time unit.
        control : (float, float), optional
            A known displacement (dx, dy), added to the motion.
        """

    def update(self, sensor: Sensor, reading: Measurement) -> None:
        """Condition the belief on a measurement (the measurement update).

        Parameters
        ----------
        sensor : Sensor
            The measurement model.
        reading : array_like or None
            The measurement, in the sensor's shape and unit. None or a masked value is ignored.

        Raises
        ------
        ValueError
            If `reading` is invalid or impossible. The filter is then unchanged.
        """

    @property
    def belief(self) -> Belief:
        """The current posterior, as a snapshot that later calls do not change."""

    @property
    def log_evidence(self) -> float:
        """The log marginal likelihood of all measurements so far. A user's filter may omit it."""


class FixedModel:
    """Base of the built-in filters, whose state is valid only for the model they started with."""

    def __setattr__(self, name: str, value: object) -> None:
        if name in ("grid", "motion") and vars(self).get(name, value) is not value:
            raise AttributeError(
                f"the {name} of a {type(self).__name__} cannot change: create a new filter, with "
                "prior=belief.probability to continue from this one"
            )
        super().__setattr__(name, value)


class Step(NamedTuple):
    """One time step: a prediction, then any number of measurement updates.

    The first step of a sequence has no prediction, so its `dt` and `control` are ignored.

    Parameters
    ----------
    readings : sequence of (Sensor, array_like or None)
        The (sensor, measurement) pairs. None is a missing measurement.
    dt : float, default 1.0
        The time since the previous step, in the motion model's time unit.
    control : (float, float), optional
        A known displacement (dx, dy) since the previous step.
    """

    readings: Sequence[tuple[Sensor, Measurement]]
    dt: float = 1.0
    control: Control = None


@dataclass(frozen=True, eq=False)
class FilterInput:
    """The model and the measurements, without ground truth.

    A simulation, a user's log and a field file are all converted to this.

    Attributes
    ----------
    grid, steps, prior, motion
        The domain, the time steps, the initial distribution and the motion model.
    refine : bool
        False restricts the target to cell centres, for a discrete state space.
    has_motion : bool
        False if there is neither a motion model nor a control, so `predict` is never called.
    """

    grid: Grid
    steps: Sequence[Step]
    prior: PriorLike = None
    motion: Motion | None = None
    refine: bool = True
    has_motion: bool = True

    def fingerprint_models(self, step_count: int) -> dict[str, object]:
        """Return {description: fingerprint} for the inputs that user code could change later."""
        fingerprints: dict[str, object] = {}
        if callable(self.prior):
            cell_weights = self.grid.tabulate("prior", self.prior, masked=0)
            fingerprints["the function prior"] = checks.compute_fingerprint(cell_weights)
        walks = [] if self.motion is None else get_walks(self.motion)
        fingerprints["the motion's sigma or drift function"] = [
            walk.get_coefficient_field(self.grid).compute_fingerprint()
            for walk in walks
            if walk.is_position_dependent
        ]
        # Checking every step would cost as much as a stationary target's whole run.
        for index in {0, step_count // 2, step_count - 1}:
            fingerprints[f"a sensor of step {index + 1}"] = [
                self._fingerprint_sensor(*pair) for pair in self.steps[index].readings
            ]
        return fingerprints

    def _fingerprint_sensor(self, sensor: Sensor, measurement: Measurement) -> object:
        if is_builtin_sensor(sensor):
            return sensor  # a mobile sensor's factory may return another one later
        points = self.grid.probe_points
        parsed = get_distribution(sensor, *points.copy()).accept(measurement)
        return None if parsed is None else fingerprint_sensor(sensor, parsed, points)


def run_filter(
    estimator: Filter, filter_input: FilterInput, start: int = 0, *, before_updates: bool = False
) -> Iterator[int]:
    """Run the predict-update loop from step index `start`, and yield each step's index.

    The index is yielded after the step's updates or, with `before_updates`, between its prediction
    and its updates.
    """
    for index in range(start, len(filter_input.steps)):
        measurements, dt, control = filter_input.steps[index]
        if index and filter_input.has_motion:
            estimator.predict(dt, control)
        if before_updates:
            yield index
        for sensor, measurement in measurements:
            if not _is_missing(measurement):
                estimator.update(sensor, measurement)
        if not before_updates:
            yield index


def validate_steps(grid: Grid, steps: Iterable[Step]) -> list[Step]:
    """Return a validated copy of a user's steps, unaffected by later changes to the originals."""
    if not np.iterable(steps):
        raise checks.build_error("steps", "a list of Step", steps)
    # Each step is copied as it arrives, because a generator may reuse one array.
    validated = [
        _validate_step(grid, index, step) for index, step in enumerate(islice(steps, MAX_STEPS + 1))
    ]
    checks.require_integer("the number of steps", len(validated), 1, MAX_STEPS)
    return validated


def _validate_step(grid: Grid, index: int, step: Step) -> Step:
    name = f"steps[{index}]"
    if not isinstance(step, Step):
        raise checks.build_error(name, "a Step([(sensor, reading), ...])", step)
    try:
        pairs = [(sensor, measurement) for sensor, measurement in step.readings]
    except TypeError, ValueError:
        allowed = "a list of (sensor, reading) pairs"
        raise checks.build_error(f"{name}.readings", allowed, step.readings) from None
    x, y = grid.xs[:1], grid.ys[:1]  # the format of a measurement is the same at every position
    parsed_pairs = []
    try:
        for sensor, measurement in pairs:
            parsed = get_distribution(sensor, x, y).accept(measurement)
            parsed_pairs.append((sensor, _freeze_measurement(parsed)))
    except ValueError as error:
        raise ValueError(f"in {name}: {error}") from None
    if index == 0:  # the first step has no prediction
        return Step(parsed_pairs)
    dt = checks.require_number(f"{name}.dt", step.dt, 0)
    return Step(parsed_pairs, dt, copy.copy(step.control))


def _freeze_measurement(measurement: Array | None) -> Measurement:
    """Return a scalar for a 0-d array, and otherwise a read-only array."""
    return None if measurement is None else checks.make_readonly(measurement)[()]


def _is_missing(measurement: Measurement) -> bool:
    is_fully_masked = isinstance(measurement, np.ma.MaskedArray) and not measurement.count()
    return measurement is None or is_fully_masked
