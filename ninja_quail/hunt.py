"""Runs of a filter: `run` on a simulated scenario, `replay` on recorded data, and their result."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypedDict, Unpack, cast

import numpy as np
from numpy.typing import ArrayLike

from . import shuriken
from ._utils import checks
from ._utils.arrays import Array
from ._utils.execution import Progress, no_progress
from ._utils.output import (
    FilePath,
    HuntKeywords,
    ImageOutput,
    NotebookDisplay,
    OutputKeywords,
    PlayerOutput,
    Row,
    format_csv,
    validate_output_path,
    write_text,
)
from ._utils.seeds import FILTER_STREAM, RandomStreams, Seed, create_rng
from .belief import Belief
from .distributions.base import Measurement
from .filters import (
    Filter,
    FilterLike,
    GridFilter,
    PlainFilter,
    create_filter,
    get_filter_name,
    run_filter,
)
from .filters.protocol import FilterInput, Step, validate_steps
from .filters.smoothing import find_best_path, run_smoother, sample_paths
from .grid import Grid, validate_grid
from .motion import Motion
from .prior import PriorLike, freeze_prior
from .report import build_step_rows
from .scenario import DEFAULT_TITLE, Scenario, resolve_radius
from .shuriken import Throw
from .world import SimulatedMeasurements, World
lazy from .render import save_hunt

HUNT_SUFFIXES = ".gif", ".mp4", ".html", ".png", ".svg", ".pdf", ".csv"


class HuntSaveKeywords(HuntKeywords, total=False):
    """The keywords of `Hunt.save` and `Hunt.show`, except `rivals`."""

    view: str


class _FilterResult(TypedDict):
    """The fields of `Hunt` that its filter determines."""

    belief: Belief
    log_evidence: float | None
    throw: Throw
    seconds: float
    model_fingerprints: Mapping[str, object]


def run(
    scenario: Scenario,
    *,
    rng: Seed = 0,
    filter: FilterLike = "grid",
    progress: Progress = no_progress,
) -> Hunt:
    """Simulate a scenario and filter its measurements.

    Parameters
    ----------
    scenario : Scenario
        The target, the sensors and the estimator's assumptions.
    rng : int, numpy.random.Generator or None, default 0
        The seed. Equal integers give equal runs; None gives a new run each time.
    filter : str or callable, default "grid"
        "grid", "plain", "kalman", "particle", or a factory ``filter(grid, prior, motion)``.
    progress : callable, optional
        A wrapper for the loop over steps, such as ``tqdm``.

    Returns
    -------
    Hunt
        It has fewer than ``scenario.steps`` steps if ``scenario.confidence`` is reached.
    """
    if not isinstance(scenario, Scenario):
        allowed = "a Scenario (call a scenario function first)"
        raise checks.build_error("scenario", allowed, scenario)
    return _run_simulation(scenario, RandomStreams(rng), filter, progress)


def replay(
    grid: Grid,
    steps: Iterable[Step],
    prior: PriorLike = None,
    motion: Motion | None = None,
    truth: ArrayLike | None = None,
    filter: FilterLike = "grid",
    *,
    refine: bool = True,
    radius: float | None = None,
    rng: Seed = 0,
    progress: Progress = no_progress,
) -> Hunt:
    """Filter recorded measurements.

    Parameters
    ----------
    grid : Grid
        The domain, its cells and its walls.
    steps : iterable of Step
        Each step's move and (sensor, reading) pairs; they are copied. The first move is ignored.
    prior : array_like [iy, ix] or function of (x, y), optional
        The density of the initial position, not necessarily normalized. Uniform by default.
    motion : RandomWalk, Behaviours or Moves, optional
        The motion model. By default the target is stationary.
    truth : (x, y) or array_like of shape (steps, 2), optional
        The true position, for errors and figures. The filter does not see it.
    filter : str or callable, default "grid"
        "grid", "plain", "kalman", "particle", or a factory ``filter(grid, prior, motion)``.
    refine : bool, default True
        False restricts the target to cell centres, for a discrete state space.
    radius : float, optional
        The radius of the final `Throw`. By default 1/20 of the grid's shorter side.
    rng : int, numpy.random.Generator or None, default 0
        The seed of a filter that draws random numbers.
    progress : callable, optional
        A wrapper for the loop over steps, such as ``tqdm``.

    Returns
    -------
    Hunt
    """
    valid_steps = validate_steps(validate_grid(grid), steps)
    has_motion = motion is not None or any(step.control is not None for step in valid_steps)
    filter_input = FilterInput(grid, valid_steps, freeze_prior(prior), motion, refine, has_motion)
    streams = RandomStreams(rng)
    true_path = None if truth is None else _require_true_path(truth, len(valid_steps))
    radius = resolve_radius(grid, radius)
    _, result = _filter_and_throw(filter_input, true_path, filter, streams, radius, progress)
    measurements = [[value for _, value in step.readings] for step in valid_steps]
    return Hunt(filter_input, measurements, true_path, filter, streams, **result)


@dataclass(frozen=True, eq=False, repr=False)
class Hunt(NotebookDisplay):
    """The result of one run of a filter, from `run` or `replay`.

    It stores the measurements and the final posterior, and recomputes earlier posteriors on
    demand. ``len(hunt)`` is the number of time steps.

    Attributes
    ----------
    belief : Belief
        The posterior after the last step.
    log_evidence : float or None
        The log marginal likelihood of all measurements. None if a custom filter has none.
    throw : Throw
        The disc of highest posterior probability, and whether it contains the target.
    readings : sequence of sequences
        The measurements, ``[step][sensor]``. None marks a missing one.
    truth : ndarray of shape (steps, 2) or None
        The target's true path, if known.
    true_behaviours : sequence of str or None
        The true mode at each step, if the simulated motion is `Behaviours`.
    seconds : float
        The wall-clock time of filtering and planning.
    scenario : Scenario or None
        The simulated scenario. None for a replay.
    filter : str or callable
        The filter's name or factory.
    title : str
        The default title of figures.
    filter_input, random_streams
        The models, steps and seeds from which the filter is rerun.
    """

    filter_input: FilterInput
    readings: Sequence[Sequence[Measurement]]
    truth: Array | None
    filter: FilterLike
    random_streams: RandomStreams
    belief: Belief
    log_evidence: float | None
    throw: Throw
    seconds: float
    model_fingerprints: Mapping[str, object]
    title: str = DEFAULT_TITLE
    scenario: Scenario | None = None
    true_behaviours: Sequence[str] | None = None

    def beliefs(
        self, steps: Iterable[int] | None = None, smoothed: bool = False
    ) -> Iterator[Belief]:
        """Rerun the filter and iterate over the posterior of each step.

        Parameters
        ----------
        steps : iterable of int, optional
            Step indices, from 0; negative ones count from the end. By default all.
        smoothed : bool, default False
            Condition on all measurements (fixed-interval smoothing), not only on those up to the
            step. This needs the grid or the plain filter.

        Returns
        -------
        iterator of Belief
            One per distinct step, in increasing order.
        """
        selected = self._normalize_step_indices(steps)
        estimator = self._create_estimator()
        if smoothed:
            beliefs = enumerate(run_smoother(estimator, self.filter_input))
            return (belief for index, belief in beliefs if index in selected)
        indices = (index for index in run_filter(estimator, self.filter_input) if index in selected)
        return (self.belief if index == len(self) - 1 else estimator.belief for index in indices)

    def priors(self, steps: Iterable[int] | None = None) -> Iterator[Belief]:
        """Rerun the filter and iterate over the predicted belief of each step.

        Parameters
        ----------
        steps : iterable of int, optional
            Step indices, as for `beliefs`.

        Returns
        -------
        iterator of Belief
            The belief after the step's move, if any, and before its measurements.
        """
        selected = self._normalize_step_indices(steps)
        estimator = self._create_estimator()
        indices = run_filter(estimator, self.filter_input, before_updates=True)
        return (estimator.belief for index in indices if index in selected)

    def paths(self, count: int, *, rng: Seed = None) -> Array:
        """Sample paths from the joint posterior, by forward filtering and backward sampling.

        Parameters
        ----------
        count : int
            The number of paths.
        rng : int, numpy.random.Generator or None, optional
            The seed.

        Returns
        -------
        ndarray of shape (count, steps, 2)

        Raises
        ------
        ValueError
            Unless `supports_smoothing` is true.
        """
        return sample_paths(self._create_estimator(), self.filter_input, count, create_rng(rng))

    def best_path(self) -> Array:
        """Find the maximum a posteriori path, by the Viterbi algorithm.

        Returns
        -------
        ndarray of shape (steps, 2)

        Raises
        ------
        ValueError
            Unless `supports_smoothing` is true.
        """
        return find_best_path(self._create_estimator(), self.filter_input)

    @property
    def supports_smoothing(self) -> bool:
        """Whether the filter supports smoothing and paths, as the grid and plain filters do."""
        return isinstance(self._create_estimator(), GridFilter | PlainFilter)

    @cached_property
    def means(self) -> Array:
        """The filtered posterior mean of each step, shape (steps, 2)."""
        means = np.fromiter((belief.mean for belief in self.beliefs()), (float, 2), len(self))
        return checks.make_readonly(means)

    @cached_property
    def stands(self) -> Array:
        """The position of each mobile sensor at each step, shape (steps, mobile sensors, 2)."""
        sensor_paths = []
        if isinstance(self.readings, SimulatedMeasurements):
            sensor_paths = list(self.readings.sensor_positions.values())
        by_sensor = np.reshape(sensor_paths, (len(sensor_paths), len(self), 2))
        return checks.make_readonly(by_sensor.swapaxes(0, 1))

    @property
    def error(self) -> float | None:
        """The distance from the final posterior mean to the target. None without `truth`."""
        return None if self.truth is None else math.dist(self.belief.mean, self.truth[-1])

    @cached_property
    def rivals(self) -> dict[str, Hunt]:
        """The run of each of `Scenario.rivals`, by name, with the same truth and step count."""
        if self.scenario is None:
            return {}
        return {name: self._run_rival(self.scenario, name) for name in self.scenario.rivals}

    def again(self, filter: FilterLike) -> Hunt:
        """Process the same measurements with another filter.

        Parameters
        ----------
        filter : str or callable
            A name or a factory, as for `run`.

        Returns
        -------
        Hunt
            With the same truth and measurements, and no rivals.
        """
        return self._refilter(self.filter_input, filter)

    def summary(self) -> dict[str, Any]:
        """Summarize the last step in JSON-compatible values.

        Returns
        -------
        dict
            "filter" and "squawks" (the step count); the posterior's "mean", "cov", "resolved" and,
            with `Behaviours`, "behaviours"; the 95% region's "area95" and "mass95";
            "log_evidence"; the throw's "aim", "radius" and "hit_probability"; and "truth",
            "error", "inside95" and "hit", which are None without ground truth.
        """
        region = self.belief.region(0.95)
        target = None if self.truth is None else self.truth[-1]
        return {
            "filter": get_filter_name(self.filter),
            "squawks": len(self),
            "truth": None if target is None else target.tolist(),
            "mean": self.belief.mean.tolist(),
            "cov": self.belief.cov.tolist(),
            "error": self.error,
            "area95": region.area,
            "mass95": region.mass,
            "inside95": None if target is None else region.contains(target),
            "resolved": self.belief.resolved,
            **({"behaviours": dict(self.belief.behaviours)} if self.belief.behaviours else {}),
            "log_evidence": self.log_evidence,
            "aim": list(self.throw.aim),
            "radius": self.throw.radius,
            "hit": self.throw.hit,
            "hit_probability": self.throw.probability,
        }

    def rows(self, smoothed: bool = False) -> list[Row]:
        """Tabulate the estimate, the truth if known, and the measurements of each step.

        Parameters
        ----------
        smoothed : bool, default False
            Use smoothed instead of filtered posteriors.

        Returns
        -------
        list of dict
            One row per step, with the columns of the .csv file that `save` writes.
        """
        beliefs = self.beliefs(smoothed=smoothed)
        return build_step_rows(self.filter_input.steps, beliefs, self.truth, self.stands)

    def save(
        self,
        path: FilePath,
        *,
        rivals: Mapping[str, Hunt] | None = None,
        **options: Unpack[HuntSaveKeywords],
    ) -> Path:
        """Write an animation, a figure or the table of steps.

        Parameters
        ----------
        path : str or path-like
            The suffix selects an animation (.gif, .mp4, .html), a figure (.png, .svg, .pdf) or
            the table (.csv), which accepts only `rivals`, `smooth` and `progress`.
        rivals : mapping of str to Hunt, optional
            Further runs of the same length to include, by label.
        view : {"flat", "bayes", "surface", "information"}, default "flat"
            A heat map; prior, likelihood and posterior; a 3D surface; or the information map.
        smooth : bool, default False
            Use smoothed instead of filtered posteriors.
        step : int, iterable of int or "all", optional
            Draw the belief after this many steps; 0 is the prior. Several need a .pdf file.
        paths : int, optional
            The number of posterior sample paths to draw. By default `Scenario.paths`.
        hide_quail : bool, default False
            Hide the ground truth until the throw.
        cells : bool, default False
            Draw the filter's cells.
        fps : float, default 10
            Frames per second.
        size : (width, height), default (960, 540)
            In pixels.
        title : str, optional
            By default `Hunt.title`.
        theme : {"dark", "light"}, default "dark"
        progress : callable, optional
            A wrapper for the loop over frames, such as ``tqdm``.

        Returns
        -------
        pathlib.Path
            The file that was written.
        """
        path = validate_output_path(path, HUNT_SUFFIXES)
        if path.suffix.lower() != ".csv":
            return save_hunt(self, path, rivals=rivals, **options)
        if unsupported := options.keys() - {"smooth", "progress"}:
            raise ValueError(f"a table takes only smooth and rivals, got {', '.join(unsupported)}")
        named_hunts = self.list_with_rivals(rivals)
        rows = [
            {"who": name} | row if len(named_hunts) > 1 else row
            for name, hunt in named_hunts
            for row in hunt.rows(options.get("smooth", False))
        ]
        return write_text(path, format_csv(rows))

    def show(
        self, *, rivals: Mapping[str, Hunt] | None = None, **options: Unpack[HuntSaveKeywords]
    ) -> ImageOutput | PlayerOutput:
        """Render the run for a notebook. Make it a cell's last line, or pass it to ``display``.

        Parameters
        ----------
        rivals, **options
            As for `save`.

        Returns
        -------
        object
            It displays as an animation player or, with `step`, as an image.
        """
        # The base method forwards all keywords to `save`, but declares only the common ones.
        return super().show(**cast(OutputKeywords, {**options, "rivals": rivals}))

    def list_with_rivals(self, rivals: Mapping[str, Hunt] | None = None) -> list[tuple[str, Hunt]]:
        """Return (label, run) for this run, for the scenario's rivals and for `rivals`."""
        rivals = {} if rivals is None else rivals
        if not isinstance(rivals, Mapping) or not all(
            isinstance(rival, Hunt) and len(rival) == len(self) for rival in rivals.values()
        ):
            allowed = f"{{name: hunt}}, each with {len(self)} steps"
            raise checks.build_error("rivals", allowed, rivals)
        label = get_filter_name(self.filter) if rivals else "the ninja"
        return [(label, self), *{**self.rivals, **rivals}.items()]

    def __len__(self) -> int:
        return len(self.filter_input.steps)

    def __repr__(self) -> str:
        if self.truth is None:
            return f"Hunt({len(self)} squawks, {self.belief})"
        return f"Hunt({len(self)} squawks, error={self.error:.3g}, hit={self.throw.hit})"

    def _is_animated(self, options: Mapping[str, object]) -> bool:
        return options.get("step") is None

    def _normalize_step_indices(self, steps: Iterable[int] | None) -> range | set[int]:
        all_indices = range(len(self))
        if steps is None:
            return all_indices
        return {
            all_indices[checks.require_integer("a step index", index, -len(self), len(self) - 1)]
            for index in steps
        }

    def _require_unchanged_models(self) -> None:
        for name, fingerprint in self.filter_input.fingerprint_models(len(self)).items():
            if fingerprint != self.model_fingerprints[name]:
                raise checks.build_mutation_error(name)

    def _create_estimator(self) -> Filter:
        self._require_unchanged_models()
        rng = self.random_streams.create_generator(FILTER_STREAM)
        return create_filter(self.filter, self.filter_input, rng)

    def _run_rival(self, scenario: Scenario, name: str) -> Hunt:
        if scenario.has_own_plan(name):
            self._require_unchanged_models()
            return _run_simulation(
                scenario, self.random_streams, self.filter, rival=name, fixed_step_count=len(self)
            )
        return self._refilter(scenario.build_filter_input(self.readings, name), self.filter)

    def _refilter(self, filter_input: FilterInput, filter: FilterLike) -> Hunt:
        self._require_unchanged_models()
        _, result = _filter_and_throw(
            filter_input, self.truth, filter, self.random_streams, self.throw.radius
        )
        scenario = None if self.scenario is None else replace(self.scenario, rivals={})
        return replace(self, filter_input=filter_input, filter=filter, scenario=scenario, **result)


def _run_simulation(
    scenario: Scenario,
    streams: RandomStreams,
    filter: FilterLike,
    progress: Progress = no_progress,
    rival: str | None = None,
    fixed_step_count: int | None = None,
) -> Hunt:
    """Run the main estimator or, for `fixed_step_count` steps, a rival with its own plan."""
    world = World(scenario, streams, rival)
    radius = resolve_radius(scenario.grid, scenario.radius)
    max_step_count = scenario.steps if fixed_step_count is None else fixed_step_count
    confidence = scenario.confidence if fixed_step_count is None else None

    def prepare_next_step(step_count: int, estimator: Filter) -> bool:
        """Return False to stop. This is the only feedback from a belief to the measurements."""
        if step_count == max_step_count:
            return False
        if confidence is not None and shuriken.is_confident(estimator.belief, radius, confidence):
            return False
        if world.has_mobile_sensors:
            world.advance(step_count, estimator.belief)
        return True

    true_path, mode_names = world.truth
    filter_input = scenario.build_filter_input(world.measurements, rival)
    step_count, result = _filter_and_throw(
        filter_input, true_path, filter, streams, radius, progress, prepare_next_step
    )
    measurements = world.measurements.truncate_steps(step_count)
    return Hunt(
        filter_input=scenario.build_filter_input(measurements, rival),
        readings=measurements,
        truth=true_path[:step_count],
        filter=filter,
        random_streams=streams,
        title=scenario.title,
        scenario=scenario if rival is None else replace(scenario, rivals={}),
        true_behaviours=None if mode_names is None else mode_names[:step_count],
        **result,
    )


def _filter_and_throw(
    filter_input: FilterInput,
    true_path: Array | None,
    filter: FilterLike,
    streams: RandomStreams,
    radius: float,
    progress: Progress = no_progress,
    prepare_next_step: Callable[[int, Filter], bool] | None = None,
) -> tuple[int, _FilterResult]:
    """Filter until the steps end or `prepare_next_step` is False. Also return the step count."""
    start_time = time.perf_counter()
    estimator = create_filter(filter, filter_input, streams.create_generator(FILTER_STREAM))
    step_count = 0
    step_indices = run_filter(estimator, filter_input)
    for _ in progress(step_indices, total=len(filter_input.steps), desc="hunting"):
        step_count += 1
        if prepare_next_step and not prepare_next_step(step_count, estimator):
            break
    belief = estimator.belief  # evaluated lazily, so it counts towards the time
    seconds = time.perf_counter() - start_time
    centre, hit_probability = shuriken.aim(belief, radius)
    hit = None if true_path is None else math.dist(centre, true_path[step_count - 1]) <= radius
    return step_count, _FilterResult(
        belief=belief,
        log_evidence=getattr(estimator, "log_evidence", None),
        throw=Throw(centre, radius, hit_probability, hit),
        seconds=seconds,
        model_fingerprints=filter_input.fingerprint_models(step_count),
    )


def _require_true_path(truth: ArrayLike, step_count: int) -> Array:
    """Return `truth` as a read-only (step_count, 2) array, repeating a single point."""
    points = checks.require_array("truth", truth)
    if points.ndim < 2:
        points = np.tile(checks.require_pair("truth", truth), (step_count, 1))
    path = checks.require_points("truth", points)
    if len(path) != step_count:
        allowed = f"{step_count}, one (x, y) per step"
        raise checks.build_error("the length of truth", allowed, len(path))
    return checks.make_readonly(path)
