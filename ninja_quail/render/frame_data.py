"""`FrameData`, the input of every view of a run, and the captions that describe the run.

Frame data is a sequence of time steps with their beliefs and, if known, the ground truth. A
simulation, a replay and a field track are all converted to it.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from .._utils import checks
from .._utils.arrays import Array
from .._utils.seeds import FILTER_STREAM, RENDER_STREAM
from ..belief import Belief
from ..distributions.base import Measurement
from ..filters import create_filter
from ..filters.protocol import Step
from ..grid import Grid
from ..hunt import Hunt
from ..motion import Behaviours, Motion, RandomWalk
from ..ninja import Ninja, get_sensor_factory
from ..scenario import MAX_SHOWN_PATHS
from ..sensors import PositionSensor, Sensor, SensorFactory
from ..shuriken import Throw
from ..substeps import CoefficientField
from .options import ViewOptions, select_frame_steps
from .sensor_geometry import get_sensor_name

# Yields the belief after each of the given increasing step counts.
type BeliefSource = Callable[[Sequence[int]], Iterator[Belief]]

# The viewport contains this many recent positions of a moving target, and of a mobile sensor.
RECENT_TARGET_STEPS = 12
RECENT_SENSOR_STEPS = 3
MAX_MEASUREMENT_STEPS = 400  # whose position measurements stay visible, for a stationary target
MAX_PATH_POINTS = 2000
MAX_CACHED_ELEMENTS = 2_000_000  # total over the cached beliefs. Later beliefs are recomputed
REGION_SIGMAS = 2.45  # radius of a 2D Gaussian's 95% region
# A throw radius of at least this multiple of the region's need not fit in the viewport.
MAX_THROW_RADIUS_RATIO = 2.0

# A replay's sensors may differ at every step. The subtitle describes a sample of this many steps.
MAX_DESCRIBED_STEPS = 200
MAX_SUBTITLE_LENGTH = 100  # characters
OMITTED_PARAMETERS = "outlier_scale", "speed"  # of sensors, to keep the subtitle short
SIGMA_UNITS = {"bearing": "°", "time difference": " s", "signal": " dB"}


class _BeliefSummary(NamedTuple):
    """The results of one pass over the beliefs of all frames."""

    means: Array  # (frames, 2)
    variances: Array  # (frames, 2)
    resolved: list[bool]
    mode_probabilities: Array  # (frames, modes)
    cached_beliefs: list[Belief]  # of the first frames
    last_belief: Belief


@dataclass(frozen=True, eq=False)
class FrameData:
    """Everything that a view draws of one run.

    A frame shows the belief after `step_count` time steps. So a `step_count` of 0 is the prior,
    and a frame's latest measurements are those of `steps[step_count - 1]`.

    Attributes
    ----------
    grid, steps
        The filter's grid and input.
    frame_steps
        The `step_count` of each frame, increasing.
    get_beliefs, get_priors
        The sources of the posteriors, and of the beliefs just before the latest measurements.
    truth
        The target's true positions, (steps, 2).
    throw
        The throw that ends the run. It gets one more frame.
    has_motion, is_discrete
        Whether the target moves, and whether it is restricted to cell centres.
    title, model_descriptions, label
        The figure's title, the phrases of its subtitle, and this run's name among others.
    true_behaviours
        The name of the true mode at each step.
    drift_field
        The motion model's coefficients, if its drift depends on position.
    sample_paths
        Paths drawn from the posterior given all measurements, (paths, steps, 2).
    sensor_paths, sensor_factory
        The mobile sensors' positions, (steps, sensors, 2), and the factory of the first one.
    options
        What the user chose to show.
    page_steps
        The members of `frame_steps` that a still format shows. If empty, it shows the last frame.
    """

    grid: Grid
    steps: Sequence[Step]
    frame_steps: Sequence[int]
    get_beliefs: BeliefSource
    get_priors: BeliefSource | None = None
    truth: Array | None = None
    throw: Throw | None = None
    has_motion: bool = False
    is_discrete: bool = False
    title: str = ""
    model_descriptions: Sequence[str] = ()
    label: str = ""
    true_behaviours: Sequence[str] | None = None
    drift_field: CoefficientField | None = None
    sample_paths: Array | None = None
    sensor_paths: Array = field(default_factory=lambda: np.empty((1, 0, 2)))
    sensor_factory: SensorFactory | None = None
    options: ViewOptions = field(default_factory=ViewOptions)
    page_steps: Sequence[int] = ()
    _position_cache: dict[int, list[Array]] = field(default_factory=dict, init=False)

    @classmethod
    def from_hunt(
        cls,
        hunt: Hunt,
        options: ViewOptions,
        frame_steps: Sequence[int],
        page_steps: Sequence[int] = (),
        label: str = "",
    ) -> FrameData:
        get_posteriors = partial(hunt.beliefs, smoothed=options.smooth)
        sample_paths = None
        if options.paths:
            rng = hunt.random_streams.create_generator(RENDER_STREAM)
            sample_paths = hunt.paths(options.paths, rng=rng)
        return cls(
            grid=hunt.filter_input.grid,
            steps=hunt.filter_input.steps,
            frame_steps=frame_steps,
            get_beliefs=partial(_iter_beliefs_by_step_count, hunt, get_posteriors),
            get_priors=partial(_iter_beliefs_by_step_count, hunt, hunt.priors),
            truth=hunt.truth,
            throw=None if hunt.truth is None else hunt.throw,
            has_motion=_has_motion(hunt),
            is_discrete=not hunt.filter_input.refine,
            title=f"{hunt.title}, in hindsight" if options.smooth else hunt.title,
            model_descriptions=describe_models(hunt),
            label=label,
            true_behaviours=hunt.true_behaviours,
            drift_field=_get_drift_field(hunt),
            sample_paths=sample_paths,
            sensor_paths=hunt.stands,
            sensor_factory=_get_first_sensor_factory(hunt),
            options=options,
            page_steps=page_steps,
        )

    @property
    def means(self) -> Array:
        """The posterior means, (frames, 2)."""
        return self._summary.means

    @property
    def variances(self) -> Array:
        """The posterior variances of x and y, (frames, 2)."""
        return self._summary.variances

    @property
    def mode_probabilities(self) -> Array:
        """The probability of each behaviour, (frames, modes)."""
        return self._summary.mode_probabilities

    @property
    def last_belief(self) -> Belief:
        return self._summary.last_belief

    @cached_property
    def true_positions(self) -> Array | None:
        """The target at each frame, (frames, 2). It does not move before the first measurement."""
        return None if self.truth is None else self.truth[np.maximum(self.frame_steps, 1) - 1]

    @cached_property
    def errors(self) -> Array | None:
        """The distance from the posterior mean to the target, (frames,)."""
        if self.true_positions is None:
            return None
        return np.hypot(*(self.means - self.true_positions).T)

    @cached_property
    def predicted_rmse(self) -> Array:
        """The RMS error that the estimator predicts, √(var x + var y), (frames,)."""
        return np.sqrt(self.variances.sum(axis=1))

    @cached_property
    def sensors(self) -> list[Sensor]:
        """The distinct sensor objects of the steps that have a frame."""
        sensors_by_id = {
            id(sensor): sensor
            for step_count in self.frame_steps
            for sensor, _ in self.get_measurements(step_count)
        }
        return list(sensors_by_id.values())

    def is_resolved(self, frame_index: int) -> bool:
        """Whether a frame's belief is resolved. An index past the end means the last frame."""
        return self._summary.resolved[min(frame_index, len(self.frame_steps) - 1)]

    def iter_beliefs(self, start: int) -> Iterator[Belief]:
        """Yield the belief of each frame from index `start` on."""
        cached_beliefs = self._summary.cached_beliefs
        yield from cached_beliefs[start:]
        uncached_steps = self.frame_steps[max(start, len(cached_beliefs)) :]
        if len(uncached_steps) > 1:
            yield from self.get_beliefs(uncached_steps)
        elif uncached_steps:
            yield self.last_belief

    def is_truth_visible(self, throw: Throw | None) -> bool:
        """Whether a frame may show the ground truth. `throw` is None except in the throw frame."""
        return self.truth is not None and (throw is not None or not self.options.hide_quail)

    def get_true_path(self, frame_index: int, throw: Throw | None) -> Array:
        """Return the target's positions so far, (count, 2): none while the truth is hidden."""
        if self.truth is None or not self.is_truth_visible(throw):
            return np.empty((0, 2))
        return self.truth[: max(self.frame_steps[frame_index], 1)]

    def get_sensor_paths(self, frame_index: int) -> Array:
        """Return the mobile sensors' positions so far, (count, sensors, 2)."""
        return self.sensor_paths[: max(self.frame_steps[frame_index], 1)]

    def get_sample_paths(self, frame_index: int) -> list[Array]:
        """Return the sample paths so far, each (count, 2).

        They are conditioned on all measurements, so only a smoothed run shows them before the end.
        """
        step_count = self.frame_steps[frame_index]
        are_visible = step_count == len(self.steps) or (step_count > 0 and self.options.smooth)
        if self.sample_paths is None or not are_visible:
            return []
        return [decimate_path(path[:step_count]) for path in self.sample_paths]

    def compute_focus_points(self, frame_index: int, belief: Belief, throw: Throw | None) -> Array:
        """Return the points that the viewport must contain, (count, 2)."""
        # A cheap approximation of the 95% region's bounding box.
        half_size = np.maximum(REGION_SIGMAS * belief.sd, belief.point_mass.cell_size.min(axis=1))
        corners = [belief.mean - half_size, belief.mean + half_size]
        if throw is not None and throw.radius < MAX_THROW_RADIUS_RATIO * half_size.max():
            corners += [np.subtract(throw.aim, throw.radius), np.add(throw.aim, throw.radius)]
        target_positions = self.get_true_path(frame_index, throw)[-RECENT_TARGET_STEPS:]
        sensor_positions = self.get_sensor_paths(frame_index)[-RECENT_SENSOR_STEPS:]
        sample_paths = self.get_sample_paths(frame_index)
        return np.vstack([*corners, target_positions, *sensor_positions, *sample_paths])

    def get_measurements(self, step_count: int) -> list[tuple[Sensor, Measurement]]:
        """Return the measurements of the last of `step_count` steps, without the missing ones."""
        measurements = self.steps[step_count - 1].readings if step_count else ()
        return [
            (sensor, value)
            for sensor, value in measurements
            if value is not None and not checks.is_masked(value)
        ]

    def get_measured_positions(self, step_count: int) -> list[Array]:
        """Return those of `get_measurements` that come from position sensors, each (2,)."""
        if step_count not in self._position_cache:
            self._position_cache[step_count] = [
                np.asarray(value)
                for sensor, value in self.get_measurements(step_count)
                if isinstance(sensor, PositionSensor)
            ]
        return self._position_cache[step_count]

    def get_recent_measured_positions(self, step_count: int) -> list[Array]:
        """Return the position measurements of this step and the earlier ones that stay visible."""
        history_length = RECENT_TARGET_STEPS if self.has_motion else MAX_MEASUREMENT_STEPS - 1
        step_counts = range(max(step_count - history_length, 0), step_count + 1)
        return [point for count in step_counts for point in self.get_measured_positions(count)]

    @cached_property
    def _summary(self) -> _BeliefSummary:
        means, variances, resolved, mode_probabilities, cached_beliefs = [], [], [], [], []
        element_count = 0
        for belief in self.get_beliefs(self.frame_steps):
            means.append(belief.mean)
            variances.append(belief.sd**2)
            resolved.append(belief.resolved)
            mode_probabilities.append(list(belief.behaviours.values()))
            element_count += belief.density.element_count
            if element_count <= MAX_CACHED_ELEMENTS:
                cached_beliefs.append(belief)
        return _BeliefSummary(
            np.array(means),
            np.array(variances),
            resolved,
            np.array(mode_probabilities),
            cached_beliefs,
            last_belief=belief,
        )


def build_frame_data(
    hunt: Hunt, rivals: Mapping[str, Hunt] | None, options: ViewOptions
) -> list[FrameData]:
    """Return the frame data of `hunt`, then of its scenario's rivals, then of `rivals`."""
    path_count = options.paths
    if path_count is None:
        path_count = hunt.scenario.paths if hunt.scenario and hunt.supports_smoothing else 0
    path_count = checks.require_integer("paths", path_count, 0, MAX_SHOWN_PATHS)
    frame_steps, page_steps = _select_steps(hunt, options)
    runs = []
    for index, (label, labelled_hunt) in enumerate(hunt.list_with_rivals(rivals)):
        run_options = replace(options, paths=path_count if index == 0 else 0)
        runs.append(FrameData.from_hunt(labelled_hunt, run_options, frame_steps, page_steps, label))
    return runs


def build_aligned_frame_data(hunts: Mapping[str, Hunt], options: ViewOptions) -> list[FrameData]:
    """Return the frame data of each hunt, with frames at the same steps until that hunt ends."""
    frame_steps, page_steps = _select_steps(max(hunts.values(), key=len), options)
    runs = []
    for label, hunt in hunts.items():
        clipped_steps = sorted({min(step_count, len(hunt)) for step_count in frame_steps})
        runs.append(FrameData.from_hunt(hunt, options, clipped_steps, page_steps, label))
    return runs


def decimate_path(path: Array) -> Array:
    """Return at most `MAX_PATH_POINTS` points of a path, reversed so as to include the last."""
    return path[:: -(1 + len(path) // MAX_PATH_POINTS)]


def _select_steps(hunt: Hunt, options: ViewOptions) -> tuple[list[int], list[int]]:
    """Return `frame_steps` and `page_steps`."""
    page_steps = options.list_page_steps(len(hunt))
    return sorted({*select_frame_steps(len(hunt), _has_motion(hunt)), *page_steps}), page_steps


def _has_motion(hunt: Hunt) -> bool:
    """Whether the target moves, in the filter's model or in the ground truth."""
    truth = hunt.truth
    return hunt.filter_input.has_motion or (truth is not None and bool((truth != truth[0]).any()))


def _iter_beliefs_by_step_count(
    hunt: Hunt, get_by_index: Callable[[Sequence[int]], Iterator[Belief]], counts: Sequence[int]
) -> Iterator[Belief]:
    """Adapt a method that takes zero-based step indices, and so has no prior, to step counts."""
    if counts[0] == 0:
        # A user-defined filter may have no belief before its first measurement.
        filter_name = hunt.filter if isinstance(hunt.filter, str) else "grid"
        rng = hunt.random_streams.create_generator(FILTER_STREAM)
        yield create_filter(filter_name, hunt.filter_input, rng).belief
    yield from get_by_index([count - 1 for count in counts if count])


def _get_first_sensor_factory(hunt: Hunt) -> SensorFactory | None:
    """Return the sensor factory that the estimator assumes for the first mobile sensor."""
    if hunt.scenario is None:
        return None
    assumed_sensors = hunt.scenario.get_assumed_sensors()
    for true_sensor, assumed_sensor in zip(hunt.scenario.sensors, assumed_sensors, strict=True):
        if isinstance(true_sensor, Ninja):
            return get_sensor_factory(assumed_sensor)
    return None


def _get_drift_field(hunt: Hunt) -> CoefficientField | None:
    """Return the position-dependent drift of the true motion model, or else of the assumed one."""
    motion = (hunt.scenario and hunt.scenario.motion) or hunt.filter_input.motion
    if isinstance(motion, RandomWalk) and callable(motion.drift):
        return motion.get_coefficient_field(hunt.filter_input.grid)
    return None


# Captions


def describe_models(hunt: Hunt) -> list[str]:
    """Return a phrase for each true sensor and motion model, then for each mismatched one."""
    steps = hunt.filter_input.steps
    sampled_indices = range(0, len(steps), 1 + len(steps) // MAX_DESCRIBED_STEPS)
    assumed_sensors = (sensor for index in sampled_indices for sensor, _ in steps[index].readings)
    assumed_phrases = _describe_sensors_and_motion(assumed_sensors, hunt.filter_input.motion)
    scenario = hunt.scenario
    if scenario is None:
        return assumed_phrases
    true_sensors = (
        spec.ear(checks.require_pair("at", spec.at)) if isinstance(spec, Ninja) else spec
        for spec in scenario.sensors
    )
    true_phrases = _describe_sensors_and_motion(true_sensors, scenario.motion)
    speeds = {spec.speed for spec in scenario.sensors if isinstance(spec, Ninja)}
    if speeds and scenario.assumed is None and scenario.assumed_motion is None:
        true_phrases = assumed_phrases  # a mobile sensor's parameters may vary along its path
    speed_phrases = [_format_parameter("", "speed", speeds)] if speeds else []
    mismatches = [
        f"he assumes {phrase}" for phrase in assumed_phrases if phrase not in true_phrases
    ]
    return true_phrases + speed_phrases + mismatches


def format_subtitle(phrases: Sequence[str]) -> str:
    """Join phrases into one line, truncated to `MAX_SUBTITLE_LENGTH`."""
    line = "  ·  ".join(phrases)
    return line if len(line) <= MAX_SUBTITLE_LENGTH else line[: MAX_SUBTITLE_LENGTH - 1] + "…"


def describe_throw(throw: Throw) -> str:
    outcome = "Hit!" if throw.hit else "Missed."
    return f"{outcome} The ninja put his chance at {format_percentage(throw.probability)}."


def format_two_digits(value: float) -> str:
    """Format a non-negative value with two significant digits."""
    return f"{value:#.2g}" if value < 9.95 else f"{float(f'{value:.2g}'):,.0f}"


def format_percentage(probability: float) -> str:
    if probability > 0.99:
        return "over 99%"
    return "under 1%" if probability < 0.01 else f"{probability:.0%}"


def _describe_sensors_and_motion(sensors: Iterable[Sensor], motion: Motion | None) -> list[str]:
    parameters_by_sensor: dict[str, dict[str, set[float]]] = {}
    for sensor in {id(sensor): sensor for sensor in sensors}.values():
        parameters = parameters_by_sensor.setdefault(get_sensor_name(sensor), {})
        for name, value in _get_numeric_parameters(sensor).items():
            parameters.setdefault(name, set()).add(value)
    phrases = []
    for sensor_name, parameters in parameters_by_sensor.items():
        nonzero = [
            _format_parameter(sensor_name, name, values)
            for name, values in parameters.items()
            if any(values)
        ]
        phrases.append(f"{sensor_name} {', '.join(nonzero)}")
    if isinstance(motion, Behaviours):
        modes = (f"{name} {_format_process_noise(walk)}" for name, walk in motion.walks.items())
        phrases.append(", ".join(modes))
    elif isinstance(motion, RandomWalk):
        phrases.append(f"steps {_format_process_noise(motion)}")
    return [phrase.strip() for phrase in phrases]


def _get_numeric_parameters(sensor: Sensor) -> dict[str, float]:
    """Return a sensor's public numeric attributes, which also covers user-defined sensors."""
    parameters = {
        name: float(value)
        for name, value in getattr(sensor, "__dict__", {}).items()
        if isinstance(value, float | int)
        and name not in OMITTED_PARAMETERS
        and not name.startswith("_")
    }
    if isinstance(sensor, PositionSensor) and "sigma" not in parameters:
        sigma_x, sigma_y = np.sqrt(sensor.covariance.diagonal()).tolist()
        correlation = sensor.covariance[0, 1] / (sigma_x * sigma_y)
        return {"σx": sigma_x, "σy": sigma_y, "correlation": correlation} | parameters
    return parameters


def _format_parameter(sensor_name: str, name: str, values: set[float]) -> str:
    """Format a parameter's value or range of values, such as "σ = 3 to 8°"."""
    unit = SIGMA_UNITS.get(sensor_name, "") if name == "sigma" else ""
    limits = dict.fromkeys(_format_three_digits(value) for value in (min(values), max(values)))
    return f"{'σ' if name == 'sigma' else name} = {' to '.join(limits)}{unit}"


def _format_process_noise(walk: RandomWalk) -> str:
    return "σ varies" if callable(walk.sigma) else f"σ = {_format_three_digits(walk.sigma)}"


def _format_three_digits(value: float) -> str:
    return f"{float(f'{value:.3g}'):g}"
