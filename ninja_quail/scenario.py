"""`Scenario`: the validated description of a simulation and of the estimator's assumptions."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import cast

import numpy as np

from ._utils import checks
from ._utils.arrays import Array, Pair, Point
from .distributions.base import Measurement
from .filters.protocol import MAX_STEPS, FilterInput, Step
from .grid import Grid
from .motion import Control, Motion, validate_motion
from .ninja import Ninja, SensorSpec, get_sensor_factory
from .prior import Prior, PriorLike, freeze_prior
from .sensors import Sensor

DEFAULT_TITLE = "The ninja and the quail"
MAX_SHOWN_PATHS = 500


@dataclass(frozen=True, kw_only=True, eq=False)
class Scenario:
    """Everything that defines a simulated run, except its random seed.

    In each time step the target moves and then every sensor measures it. The first step has no
    move. All parameters are keyword-only, and lengths are in the unit of `grid`.

    Parameters
    ----------
    grid : Grid
        The domain, its cells and its walls.
    sensors : sequence of Sensor or Ninja
        The true sensors, fixed or mobile.
    steps : int
        The number of time steps. Required unless `quail` is a path.
    quail : (x, y) or array_like of shape (steps, 2), optional
        The target's initial position, or its whole scripted path. With a path, `motion` and
        `controls` apply only to the estimator. By default the start is sampled from `prior`.
    prior : array_like [iy, ix] or function of (x, y), optional
        The density of the initial position, not necessarily normalized. Uniform by default.
    motion : RandomWalk, Behaviours or Moves, optional
        The true motion model. By default the target is stationary.
    dt : float or sequence of float, default 1.0
        The duration of every move, or of each of the ``steps - 1`` moves.
    controls : sequence, optional
        The known control input of each of the ``steps - 1`` moves.
    assumed : sequence, optional
        The estimator's sensor models, one per entry of `sensors`, if they differ from the true
        ones. The entry for a `Ninja` is a `Ninja` or a function from a position to a sensor.
    assumed_motion : RandomWalk, Behaviours or Moves, optional
        The estimator's motion model, if it differs from `motion`.
    rivals : mapping of str to sensors or motion, optional
        Further estimators, by name. Each replaces `assumed` or `assumed_motion` and gets the same
        measurements. A rival that lists a `Ninja` plans that sensor's path itself.
    joins : sequence of int, optional
        For each sensor, the number of initial steps without a measurement.
    radius : float, optional
        The radius of the final `Throw`. By default 1/20 of the grid's shorter side.
    confidence : float, optional
        Stop as soon as the hit probability reaches this value. By default all steps are run.
    refine : bool, default True
        False restricts the target to cell centres, for a discrete state space.
    paths : int, default 0
        The number of posterior sample paths that figures show, at most 500.
    title : str, optional
        The title of figures.

    Raises
    ------
    ValueError
        If a parameter is invalid, or inconsistent with `grid`, `sensors` or `steps`.
    """

    grid: Grid
    sensors: Sequence[Sensor | Ninja]
    steps: int = 0
    quail: Point | Sequence[Point] | None = None
    prior: PriorLike = None
    motion: Motion | None = None
    dt: float | Sequence[float] = 1.0
    controls: Sequence[Control] | None = None
    assumed: Sequence[SensorSpec] | None = None
    assumed_motion: Motion | None = None
    rivals: Mapping[str, Sequence[SensorSpec] | Motion] = field(default_factory=dict)
    joins: Sequence[int] | None = None
    radius: float | None = None
    confidence: float | None = None
    refine: bool = True
    paths: int = 0
    title: str = DEFAULT_TITLE

    def __post_init__(self) -> None:
        checks.set_fields(self, prior=freeze_prior(self.prior))
        Prior(self.grid, self.prior)  # raises for an invalid prior
        self._validate_target()
        self._validate_sensors()
        self._validate_moves()
        radius = resolve_radius(self.grid, self.radius)
        path_count = checks.require_integer("paths", self.paths, 0, MAX_SHOWN_PATHS)
        checks.set_fields(self, radius=radius, paths=path_count)
        if self.confidence is not None:
            confidence = checks.require_number("confidence", self.confidence, 0, 1)
            checks.set_fields(self, confidence=confidence)

    @property
    def scripted_path(self) -> Array | None:
        """The target's path, (steps, 2), or None if `quail` is only an initial position."""
        # Validation stores a path as an array and an initial position as a tuple.
        return self.quail if isinstance(self.quail, np.ndarray) else None

    def with_random_quail(self) -> Scenario:
        """Return the scenario with its start sampled from the prior. A scripted path is kept."""
        return replace(self, quail=None) if self.scripted_path is None else self

    def get_move(self, step_index: int) -> tuple[float, Control]:
        """Return (dt, control) of the move before the measurements of a step, counted from 0."""
        if step_index == 0:
            return 1.0, None
        dt = self.dt if isinstance(self.dt, float) else self.dt[step_index - 1]
        control = None if self.controls is None else self.controls[step_index - 1]
        return dt, control

    def get_assumed_sensors(self, rival: str | None = None) -> Sequence[SensorSpec]:
        """Return the sensor models of the main estimator, or of the named rival."""
        rival_model = None if rival is None else self.rivals[rival]
        if rival_model is None or isinstance(rival_model, Motion):
            return self.assumed or self.sensors
        return rival_model

    def get_assumed_motion(self, rival: str | None = None) -> Motion | None:
        """Return the motion model of the main estimator, or of the named rival."""
        rival_model = None if rival is None else self.rivals[rival]
        if isinstance(rival_model, Motion):
            return rival_model
        return self.assumed_motion or self.motion

    def has_own_plan(self, rival: str) -> bool:
        """Return whether the named rival chooses the positions of its mobile sensors itself."""
        rival_model = self.rivals[rival]
        if isinstance(rival_model, Motion):
            return False
        return any(isinstance(sensor, Ninja) for sensor in rival_model)

    def build_filter_input(
        self, measurements: Sequence[Sequence[Measurement]], rival: str | None = None
    ) -> FilterInput:
        """Pair measurements, [step][sensor], with the models of the main estimator or a rival."""
        motion = self.get_assumed_motion(rival)
        has_motion = motion is not None or self.controls is not None
        # Only `world.SimulatedMeasurements` has this attribute; a user's list does not.
        sensor_positions = getattr(measurements, "sensor_positions", {})
        if len(sensor_positions) != sum(isinstance(sensor, Ninja) for sensor in self.sensors):
            allowed = "hunt.readings, which holds the sensor positions (otherwise use replay)"
            raise checks.build_error("with a Ninja among sensors, readings", allowed, measurements)
        steps = _LazySteps(self, self.get_assumed_sensors(rival), measurements, sensor_positions)
        return FilterInput(self.grid, steps, self.prior, motion, self.refine, has_motion)

    def _validate_target(self) -> None:
        step_count = self.steps
        positions = np.empty((0, 2))
        if self.quail is not None and checks.require_array("quail", self.quail).ndim < 2:
            checks.set_fields(self, quail=checks.require_pair("quail", self.quail))
            positions = np.array([self.quail])
        elif self.quail is not None:
            positions = checks.make_readonly(checks.require_points("quail", self.quail))
            checks.set_fields(self, quail=positions)
            step_count = step_count or len(positions)
            if len(positions) != step_count:
                allowed = f"steps = {step_count}"
                raise checks.build_error("the length of quail's path", allowed, len(positions))
        step_count = checks.require_integer("the number of steps", step_count, 1, MAX_STEPS)
        checks.set_fields(self, steps=step_count)
        is_blocked = ~self.grid.is_open(*positions.T)
        if is_blocked.any():
            name = "quail" if self.scripted_path is None else f"quail[{is_blocked.argmax()}]"
            position = tuple(positions[is_blocked][0].tolist())
            raise checks.build_error(name, self._describe_free_space(), position)

    def _validate_sensors(self) -> None:
        sensors = tuple(self.sensors) if np.iterable(self.sensors) else ()
        if not sensors or not all(_is_sensor(item) or isinstance(item, Ninja) for item in sensors):
            allowed = "a list of one or more Sensor or Ninja instances"
            raise checks.build_error("sensors", allowed, self.sensors)
        checks.set_fields(self, sensors=sensors)
        self._validate_initial_positions("sensors", sensors)
        if self.assumed is not None:
            checks.set_fields(self, assumed=self._require_sensor_models("assumed", self.assumed))
        if not isinstance(self.rivals, Mapping):
            raise checks.build_error("rivals", "{name: sensors} or {name: motion}", self.rivals)
        checks.set_fields(self, rivals={name: self._require_rival(name) for name in self.rivals})
        if self.joins is not None:
            if np.shape(self.joins) != (len(sensors),):
                allowed = f"{len(sensors)} numbers, one per sensor"
                raise checks.build_error("joins", allowed, self.joins)
            joins = [checks.require_integer("joins", step, 0, MAX_STEPS) for step in self.joins]
            checks.set_fields(self, joins=joins)

    def _validate_moves(self) -> None:
        validate_motion(self.motion, self.grid)
        validate_motion(self.assumed_motion, self.grid, "assumed_motion")
        if np.iterable(self.dt):
            durations = self._require_one_per_move("dt", self.dt)
            checks.set_fields(self, dt=[checks.require_number("dt", dt, 0) for dt in durations])
        else:
            checks.set_fields(self, dt=checks.require_number("dt", self.dt, 0))
        if self.controls is not None:
            # The rows of an array are views, which would change with the caller's array.
            controls = map(copy.copy, self._require_one_per_move("controls", self.controls))
            checks.set_fields(self, controls=list(controls))

    def _validate_initial_positions(self, name: str, sensors: Sequence[SensorSpec]) -> None:
        for index, sensor in enumerate(sensors):
            if isinstance(sensor, Ninja) and not self.grid.is_open(*sensor.at):
                subject = f"{name}[{index}].at, the position at step 1,"
                raise checks.build_error(subject, self._describe_free_space(), sensor.at)

    def _require_rival(self, name: str) -> Sequence[SensorSpec] | Motion:
        rival_model = self.rivals[name]
        subject = f"rivals[{name!r}]"
        if isinstance(rival_model, Motion):
            return validate_motion(rival_model, self.grid, subject)
        return self._require_sensor_models(subject, rival_model)

    def _require_sensor_models(
        self, name: str, assumed: Sequence[SensorSpec]
    ) -> tuple[SensorSpec, ...]:
        """Return `assumed` as a tuple, if it has a model of the right kind for each true sensor."""
        models = tuple(assumed) if np.iterable(assumed) else ()
        if not models:
            raise checks.build_error(name, "a list of one or more sensors", assumed)
        if len(models) != len(self.sensors):
            allowed = f"{len(self.sensors)}, like sensors"
            raise checks.build_error(f"the length of {name}", allowed, len(models))
        for index, (model, true_sensor) in enumerate(zip(models, self.sensors, strict=True)):
            if isinstance(true_sensor, Ninja):
                is_valid = isinstance(model, Ninja) or callable(model)
                allowed = f"a Ninja or a function of a position, since sensors[{index}] is a Ninja"
            else:
                is_valid = _is_sensor(model)
                allowed = f"a sensor, like sensors[{index}]"
            if not is_valid:
                raise checks.build_error(f"{name}[{index}]", allowed, model)
        self._validate_initial_positions(name, models)
        return models

    def _require_one_per_move[Item](self, name: str, values: Iterable[Item]) -> list[Item]:
        if not np.iterable(values):
            raise checks.build_error(name, "a list with one entry per move", values)
        entries = list(values)
        if len(entries) != self.steps - 1:
            allowed = f"steps - 1 = {self.steps - 1}, one per move"
            raise checks.build_error(f"the length of {name}", allowed, len(entries))
        return entries

    def _describe_free_space(self) -> str:
        return f"inside the grid, x {self.grid.x} and y {self.grid.y}, and outside its walls"


def resolve_radius(grid: Grid, radius: float | None) -> float:
    """Return the validated radius of a throw; for None, 1/20 of the grid's shorter side."""
    if radius is None:
        return min(grid.x[1] - grid.x[0], grid.y[1] - grid.y[0]) / 20
    return checks.require_positive("radius", radius)


@dataclass(frozen=True)
class _LazySteps(Sequence[Step]):
    """Builds each `Step` on access, since a run may have a million of them."""

    scenario: Scenario
    sensors: Sequence[SensorSpec]
    measurements: Sequence[Sequence[Measurement]]
    sensor_positions: Mapping[int, Sequence[Pair]]  # of mobile sensors, [sensor index][step]

    def __len__(self) -> int:
        return len(self.measurements)

    def __getitem__(self, step_index: int) -> Step:  # type: ignore[override]
        measurements = self.measurements[step_index]
        if not np.iterable(measurements) or len(measurements) != len(self.sensors):
            allowed = f"a list with one reading per sensor, {len(self.sensors)} in all"
            raise checks.build_error(f"readings[{step_index}]", allowed, measurements)
        sensors = list(self.sensors)
        for index, positions in self.sensor_positions.items():
            sensors[index] = get_sensor_factory(sensors[index])(positions[step_index])
        pairs = list(zip(cast(list[Sensor], sensors), measurements, strict=True))
        nonnegative_index = range(len(self))[step_index]
        return Step(pairs, *self.scenario.get_move(nonnegative_index))


def _is_sensor(candidate: object) -> bool:
    return hasattr(candidate, "distribution") and not isinstance(candidate, type)
