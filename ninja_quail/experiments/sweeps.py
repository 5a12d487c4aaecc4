"""Monte Carlo parameter sweeps, with common random numbers for all values and filters."""

import json
import math
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Unpack

import numpy as np

from .._utils import checks
from .._utils.arrays import Array
from .._utils.execution import Progress, map_parallel, no_progress
from .._utils.output import (
    FilePath,
    NotebookDisplay,
    OutputKeywords,
    Row,
    format_csv,
    validate_output_path,
    write_text,
)
from .._utils.seeds import Seed, create_rng
from ..filters import FilterLike, get_filter_name
from ..hunt import run
from ..scenario import Scenario
from .bounds import compute_rmse_bound
from .knobs import build_scenario, get_knob, normalize_knob_names
lazy from ..render import save_sweep

MAX_TRIALS = 1_000_000
SWEEP_SUFFIXES = ".png", ".svg", ".pdf", ".csv", ".json"
#: The number of trials per parallel task, unless the tasks per value would be out of these bounds.
BATCH_SIZE = 25
MIN_TASKS_PER_VALUE = 4
MAX_TASKS_PER_VALUE = 100


@dataclass(frozen=True)
class Sweep(NotebookDisplay):
    """The result of `sweep`.

    Attributes
    ----------
    knob : str
        The name of the swept parameter.
    rows : list of dict
        One row per value and filter. It has the value under the knob's name, "filter", "trials"
        and these statistics of the last step, where "_error" marks a standard error:

        - "rmse", "rmse_error": the RMS error of the posterior mean.
        - "bound": the Cramér–Rao bound on the RMSE, or None if it has no simple form.
        - "coverage95", "mass95": the empirical and the stated coverage of the 95% region.
        - "hit_rate", "hit_probability": the empirical and the stated rate of hits.
        - "mean_squawks", "mean_squawks_error": the number of steps before the throw.
        - "seconds_per_step", only if there are several filters.
    """

    knob: str
    rows: list[Row]

    def save(self, path: FilePath, **options: Unpack[OutputKeywords]) -> Path:
        """Write the table or a figure.

        Parameters
        ----------
        path : str or path-like
            The suffix selects the table (.csv, .json) or the figure (.png, .svg, .pdf).
        **options
            For a figure: `size`, `title` and `theme`, as for `Hunt.save`.

        Returns
        -------
        pathlib.Path
            The file that was written.
        """
        path = validate_output_path(path, SWEEP_SUFFIXES)
        if path.suffix.lower() == ".csv":
            return write_text(path, format_csv(self.rows))
        if path.suffix.lower() == ".json":
            return write_text(path, json.dumps(self.rows, indent=1))
        return save_sweep(self, path, **options)


class _TrialMetrics(NamedTuple):
    """The metrics of one trial, or their means or standard errors over many trials."""

    squared_error: float
    is_inside_region: float
    region_mass: float
    is_hit: float
    hit_probability: float
    step_count: float
    seconds_per_step: float  # must be last: it is the only metric that is not reproducible


def sweep(
    function: Callable[..., Scenario],
    knob: str,
    values: Iterable[object],
    trials: int = 200,
    *,
    rng: Seed = 0,
    filters: Sequence[FilterLike] | Mapping[str, FilterLike] = ("grid",),
    knobs: Mapping[str, object] | None = None,
    keep_quail: bool = False,
    executor: Executor | None = None,
    progress: Progress = no_progress,
) -> Sweep:
    """Run Monte Carlo trials for each value of a scenario parameter.

    Parameters
    ----------
    function : callable
        A scenario function: keyword parameters with defaults in, a `Scenario` out.
    knob : str
        The name of the parameter to vary.
    values : iterable
        Its values.
    trials : int, default 200
        The number of runs per value and filter, at most 1,000,000.
    rng : int, numpy.random.Generator or None, default 0
        The source of the trials' seeds. All values and filters use the same seeds.
    filters : sequence, or mapping from label to filter, default ("grid",)
        The filters to compare, each a name or a factory as for `run`.
    knobs : mapping of str to value, optional
        Fixed values of other parameters.
    keep_quail : bool, default False
        Keep the scenario's initial target position instead of sampling it from the prior in each
        trial. A scripted path is always kept.
    executor : concurrent.futures.Executor, optional
        By default, new processes on all cores. The results do not depend on it.
    progress : callable, optional
        A wrapper for the loop over tasks, such as ``tqdm``.

    Returns
    -------
    Sweep

    Raises
    ------
    ValueError
        If an argument is invalid or a trial fails. The message names the value and the seed.

    Warns
    -----
    UserWarning
        If all values give identical results.
    """
    knob = get_knob(function, knob).name
    trials = checks.require_integer("trials", trials, 1, MAX_TRIALS)
    knob_values = [value.item() if isinstance(value, np.generic) else value for value in values]
    named_filters = _name_filters(filters)
    if not knob_values or not named_filters:
        raise ValueError(f"a sweep of {knob} needs at least one value and one filter")
    fixed_knobs = normalize_knob_names(function, knobs)
    scenarios = [build_scenario(function, fixed_knobs, knob, value) for value in knob_values]

    seeds = create_rng(rng).choice(2**31, trials, replace=False).tolist()
    batches = _split_into_batches(seeds)
    tasks = [(value, batch) for value in knob_values for batch in batches]
    runner = _TrialRunner(function, fixed_knobs, knob, named_filters, keep_quail)
    shape = len(knob_values), trials, len(named_filters), len(_TrialMetrics._fields)
    metrics = np.concatenate(map_parallel(runner, tasks, executor, progress, "trials"))
    metrics = metrics.reshape(shape)
    reproducible = metrics[..., :-1]
    if len(set(map(repr, knob_values))) > 1 and (reproducible == reproducible[0]).all():
        warnings.warn(_describe_ineffective_knob(knob, scenarios, keep_quail), stacklevel=2)

    rows = []
    for value, scenario, value_metrics in zip(knob_values, scenarios, metrics, strict=True):
        bound = compute_rmse_bound(scenario if keep_quail else scenario.with_random_quail())
        for index, name in enumerate(named_filters):
            statistics = _summarize_trials(value_metrics[:, index], bound, len(named_filters) > 1)
            rows.append({knob: value, "filter": name, **statistics})
    return Sweep(knob, rows)


@dataclass
class _TrialRunner:
    """The function that workers call on each task."""

    function: Callable[..., Scenario]
    fixed_knobs: Mapping[str, object]
    knob: str
    filters: Mapping[str, FilterLike]
    keep_quail: bool

    def __call__(self, task: tuple[object, list[int]]) -> Array:
        """Return the metrics of a (value, seeds) task, (seeds, filters, metrics)."""
        value, seeds = task
        scenario = build_scenario(self.function, self.fixed_knobs, self.knob, value)
        if not self.keep_quail:
            scenario = scenario.with_random_quail()
        metrics = [
            [self._run_trial(scenario, value, seed, name) for name in self.filters]
            for seed in seeds
        ]
        return np.array(metrics)

    def _run_trial(
        self, scenario: Scenario, value: object, seed: int, filter_name: str
    ) -> _TrialMetrics:
        try:
            hunt = run(scenario, rng=seed, filter=self.filters[filter_name])
            summary = hunt.summary()
        except Exception as error:
            trial = f"{self.knob}={value}, seed {seed} and the {filter_name} filter"
            raise ValueError(f"the trial with {trial} failed: {error}") from error
        return _TrialMetrics(
            squared_error=summary["error"] ** 2,
            is_inside_region=summary["inside95"],
            region_mass=summary["mass95"],
            is_hit=summary["hit"],
            hit_probability=summary["hit_probability"],
            step_count=len(hunt),
            seconds_per_step=hunt.seconds / len(hunt),
        )


def _name_filters(
    filters: Sequence[FilterLike] | Mapping[str, FilterLike],
) -> dict[str, FilterLike]:
    """Key each filter by the user's label or by its own name, numbered if it is a duplicate."""
    if isinstance(filters, Mapping):
        for factory in filters.values():
            get_filter_name(factory)  # raises for an unknown filter before any trial starts
        return {str(label): factory for label, factory in filters.items()}
    named_filters: dict[str, FilterLike] = {}
    for factory in [filters] if isinstance(filters, str) or callable(filters) else filters:
        name = get_filter_name(factory)
        if name in named_filters:
            name = f"{name} {len(named_filters) + 1}"
        named_filters[name] = factory
    return named_filters


def _split_into_batches(seeds: list[int]) -> list[list[int]]:
    size = min(BATCH_SIZE, math.ceil(len(seeds) / MIN_TASKS_PER_VALUE))
    size = max(size, len(seeds) // MAX_TASKS_PER_VALUE)
    return [seeds[start : start + size] for start in range(0, len(seeds), size)]


def _describe_ineffective_knob(knob: str, scenarios: Sequence[Scenario], keep_quail: bool) -> str:
    message = f"{knob} changes nothing in this sweep: every value gave identical runs"
    starts = {scenario.quail for scenario in scenarios if scenario.scripted_path is None}
    if keep_quail or len(starts) < 2:
        return message
    return (
        f"{message}. It sets the target's position, but each trial samples that from the prior; "
        "pass keep_quail=True (--keep-quail) to keep the scenario's position"
    )


def _summarize_trials(metrics: Array, bound: float | None, include_time: bool) -> Row:
    """Reduce `metrics`, (trials, metrics), to the statistics of one row."""
    trial_count = len(metrics)
    mean = _TrialMetrics(*metrics.mean(axis=0).tolist())
    standard_error = _TrialMetrics(*(metrics.std(axis=0) / math.sqrt(trial_count)).tolist())
    rmse = math.sqrt(mean.squared_error)
    row = {
        "trials": trial_count,
        "rmse": rmse,
        "rmse_error": standard_error.squared_error / (2 * rmse or 1),  # delta method
        "bound": bound,
        "coverage95": mean.is_inside_region,
        "mass95": mean.region_mass,
        "hit_rate": mean.is_hit,
        "hit_probability": mean.hit_probability,
        "mean_squawks": mean.step_count,
        "mean_squawks_error": standard_error.step_count,
    }
    return row | {"seconds_per_step": mean.seconds_per_step} if include_time else row
