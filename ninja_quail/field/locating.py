"""`locate`: the Bayesian position estimate of a stationary target, for each fix in a file.

For each fix, the grid filter evaluates

    p(position | measurements) ∝ 1[position in search area] · ∏ p(measurement | position).

The search area is expanded while the measurements point beyond it, and the local projection is
re-centred on the estimate until its distortion is negligible.
"""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain, combinations
from typing import NamedTuple, Unpack

import numpy as np

from .._utils.arrays import Array
from .._utils.execution import Progress, is_worth_parallelizing, map_parallel, no_progress
from .._utils.output import FilePath
from ..belief import Belief
from ..densities.queries import interpolate_mode
from ..filters import GridFilter
from .estimation.calibration import (
    SolvedTrial,
    apply_displacement,
    calibrate_sigma_factor_and_displacement,
    fit_noise,
    format_calibration_report,
)
from .estimation.estimate import (
    MAX_STORED_BELIEFS,
    REGION_PROBABILITY,
    Estimate,
    MeasurementSet,
    count_constraints,
    diagnose_measurements,
    is_region_truncated,
    summarize_posterior,
)
from .estimation.noise import MeasurementModel, SensorMeasurement, average_repeats
from .estimation.search_area import SearchArea, build_fix_search_area, compute_measurement_radius
from .geometry.domain import read_domain
from .geometry.projection import CoordinateSystem, LocalProjection
from .readers.dataset import Dataset, project_records, read_dataset, stack_positions
from .readers.grouping import match_fix_name
from .readers.rows import MeasurementRecord
from .readers.schema import SkippedRow
from .settings import Settings, SettingsKeywords, append_settings_docstring
from .writers.results import Results

#: In sigmas. The projection is re-centred on the estimate until its error is below the tolerance.
#: A fix or track is rejected if the error still exceeds the maximum.
PROJECTION_ERROR_TOLERANCE = 0.02
MAX_PROJECTION_ERROR = 1 / 3
MAX_PROJECTION_ITERATIONS = 6
#: The default search area is scaled by this factor while the measurements point beyond it.
AREA_EXPANSION_FACTOR = 5
MAX_AREA_EXPANSIONS = 3
#: They do if they conflict, or if the estimate's clearance is below this fraction of its width.
MIN_CLEARANCE_FRACTION = 0.1
#: A position that is further from the others than this many typical spacings may be mistyped.
MAX_SPACING_RATIO = 100
#: The typical spacing is this quantile of the pairwise distances. It is low, because one mistyped
#: position among three affects two of the three distances.
SPACING_QUANTILE = 0.3
MAX_SPACING_SAMPLES = 200
#: Of the subsets into which a column splits a fix, at most this many are solved.
MAX_TESTED_SUBSETS = 4
#: At most this many fixes are used for the conformal calibration.
MAX_CALIBRATION_TRIALS = 300
#: This many fixes are timed, after the first, to decide whether to use worker processes.
TIMING_SAMPLE_SIZE = 2
#: The remaining fixes are divided into about this many batches.
BATCH_COUNT = 64

#: Takes the uncalibrated model, and returns the calibrated one and its report lines.
type Calibrator = Callable[[MeasurementModel], tuple[MeasurementModel, list[str]]]
#: An estimate, and the rows that were dropped from it as mistyped.
type _FixResult = tuple[Estimate, list[SkippedRow]]


class _FixTask(NamedTuple):
    ids: dict[str, str]
    records: Sequence[MeasurementRecord]
    stores_belief: bool


@dataclass
class _FixSolution:
    """The posterior of a fix or, if there is none, the status `problem` that explains why."""

    inputs: MeasurementSet | None = None
    belief: Belief | None = None
    problem: str = ""
    mistyped_rows: list[SkippedRow] = field(default_factory=list)

    @cached_property
    def position(self) -> Array:
        """The MAP position, in projected coordinates."""
        assert self.belief is not None
        return interpolate_mode(self.belief.point_mass)

    def find_outliers(self, model: MeasurementModel, position: Array) -> list[MeasurementRecord]:
        return model.find_outliers(self.inputs.measurements, position) if self.inputs else []

    def find_problems(self, model: MeasurementModel) -> list[str]:
        """Return the problems of the measurements, without those of the posterior's shape."""
        if self.inputs is None:
            return [self.problem]
        return diagnose_measurements(self.inputs.records, self.find_outliers(model, self.position))


@append_settings_docstring
def locate(
    path: FilePath,
    *,
    executor: Executor | None = None,
    progress: Progress = no_progress,
    **settings: Unpack[SettingsKeywords],
) -> Results:
    """Estimate the position of a stationary target for each fix in a file.

    Parameters
    ----------
    path : path
        A CSV file or .xlsx workbook with one measurement per row: a bearing, range, arrival time,
        RSSI or position. docs/field.md lists the columns.
    executor : concurrent.futures.Executor, optional
        Runs the fixes in parallel. By default, a long job uses all cores. The results are the same.
    progress : callable, optional
        Wraps an iterable to show progress, like tqdm. By default, none is shown.
    **settings
        The fields of `Settings`: `sigma`, `calibrate`, `outliers`, `level`, `exponent`, `height`,
        `stations`, `sheet`, `area`, `fix`, `group`, `max_range`, `crs`, `declination`, `north`,
        `speed`, `columns`, `dates` and `time_format`. Lengths are in the unit of x and y, or in
        metres with lon and lat.

    Returns
    -------
    Results
        One `Estimate` per fix, in file order. A fix that cannot be located says why in its status.

    Raises
    ------
    ValueError
        If a setting is invalid, the noise is unknown, or the file is unreadable or ambiguous.
    """
    dataset, model, notes = load_inputs(path, Settings(**settings), False, _calibrate_on_fixes)
    tasks = _build_tasks(dataset, model.settings.fix)
    fix_results = _run_tasks(tasks, dataset.coordinate_system, model, executor, progress)
    for task, (estimate, mistyped_rows) in zip(tasks, fix_results, strict=True):
        if task.records and (estimate.suspects or estimate.problems or mistyped_rows):
            _validate_single_target(dataset, task.records, model)
        estimate.animal = dataset.labels.get_animal_id(task.records)
        dataset.skipped += mistyped_rows
    estimates = [estimate for estimate, _ in fix_results]
    return Results(dataset, model, notes, is_track=False, estimates=estimates)


def load_inputs(
    path: FilePath, settings: Settings, is_track: bool, calibrate_model: Calibrator
) -> tuple[Dataset, MeasurementModel, list[str]]:
    """Return the dataset, its validated model, and the report lines of any calibration."""
    dataset = read_dataset(path, settings, is_track)
    records = dataset.records
    model = MeasurementModel.from_settings(settings, dataset.coordinate_system.metres_per_unit)
    domain = None
    if settings.area:
        projection = dataset.create_projection(records)
        domain = read_domain(settings.area, projection, stack_positions(records))
    notes: list[str] = []
    if settings.calibrate:  # without the domain, since the trials may be from another site
        model, notes = calibrate_model(model)
    model.validate_records(records)
    return dataset, replace(model, domain=domain), notes


def compute_fix_posterior(area: SearchArea, measurements: Sequence[SensorMeasurement]) -> Belief:
    estimator = GridFilter(area.grid, area.prior)
    for sensor, value, _ in measurements:
        estimator.update(sensor, value)
    return estimator.belief


def _build_tasks(dataset: Dataset, fix_name: str | None) -> list[_FixTask]:
    fixes = [(dataset.get_ids(key) or {"fix": "1"}, group) for key, group in dataset.groups.items()]
    if fix_name is not None:
        names = [" ".join(ids.values()) for ids, _ in fixes]
        fixes = [fixes[names.index(match_fix_name(fix_name, names))]]
    belief_interval = math.ceil(len(fixes) / MAX_STORED_BELIEFS)
    return [
        _FixTask(ids, records, stores_belief=index % belief_interval == 0)
        for index, (ids, records) in enumerate(fixes)
    ]


def _run_tasks(
    tasks: list[_FixTask],
    system: CoordinateSystem,
    model: MeasurementModel,
    executor: Executor | None,
    progress: Progress,
) -> list[_FixResult]:
    run_batch = partial(_run_batch, system, model)
    results = run_batch(tasks[:1])  # not timed, since it includes lazy imports
    start_time = time.perf_counter()
    results += run_batch(tasks[1 : 1 + TIMING_SAMPLE_SIZE])
    seconds_per_fix = (time.perf_counter() - start_time) / TIMING_SAMPLE_SIZE
    pending = tasks[len(results) :]
    batch_size = 1 + len(pending) // BATCH_COUNT
    batches = [pending[start : start + batch_size] for start in range(0, len(pending), batch_size)]
    if executor or is_worth_parallelizing(seconds_per_fix * len(pending)):
        return [*results, *chain(*map_parallel(run_batch, batches, executor, progress, "fixes"))]
    return [*results, *chain(*map(run_batch, progress(batches, desc="fixes")))]


def _run_batch(
    system: CoordinateSystem, model: MeasurementModel, tasks: Sequence[_FixTask]
) -> list[_FixResult]:
    return [_estimate_fix(task, system, model) for task in tasks]


def _estimate_fix(task: _FixTask, system: CoordinateSystem, model: MeasurementModel) -> _FixResult:
    ids, records, stores_belief = task
    if not records:
        return Estimate(ids, ["no_readings"]), []
    solution = _solve_fix(system, records, model)
    inputs, belief, mistyped_rows = solution.inputs, solution.belief, solution.mistyped_rows
    if inputs is None or belief is None:
        return Estimate(ids, [solution.problem], _drop_rows(records, mistyped_rows)), mistyped_rows
    displaced = apply_displacement(belief, inputs.area, model.displacement_sigma)
    estimate = summarize_posterior(
        ids, inputs, model, belief, None if displaced is belief else displaced
    )
    estimate.problems[:0] = diagnose_measurements(inputs.records, estimate.outliers)
    if estimate.outliers and model.domain and _is_consistent_without_domain(system, records, model):
        estimate.problems.insert(0, "outside_area")
    if not stores_belief:
        estimate.belief = None
    return estimate, mistyped_rows


def _solve_fix(
    system: CoordinateSystem, records: Sequence[MeasurementRecord], model: MeasurementModel
) -> _FixSolution:
    """Solve records that are in the file's coordinates, re-centring the projection as needed."""
    projection = LocalProjection.from_points(system, stack_positions(records))
    if model.domain:
        projection = model.domain.choose_projection(projection)
    mistyped_rows = _find_mistyped_rows(project_records(records, projection), projection, model)
    records = _drop_rows(records, mistyped_rows)
    for _ in range(MAX_PROJECTION_ITERATIONS):
        solution = _solve_projected(project_records(records, projection), projection, model)
        solution.mistyped_rows = mistyped_rows
        if solution.inputs is None or solution.belief is None:
            return solution
        position = solution.position
        error = model.compute_projection_error(solution.inputs.records, projection, position)
        if error < PROJECTION_ERROR_TOLERANCE:
            break
        projection = LocalProjection(system, projection.restore(position[None])[0])
    if error < MAX_PROJECTION_ERROR:
        return solution
    return _FixSolution(problem="too_wide", mistyped_rows=mistyped_rows)


def _solve_projected(
    records: Sequence[MeasurementRecord], projection: LocalProjection, model: MeasurementModel
) -> _FixSolution:
    """Solve records that are in projected coordinates, expanding the search area as needed."""
    records = average_repeats(records, model)
    area = build_fix_search_area(records, model)
    measurements = model.build_measurements(records)
    if area is None or not measurements:
        return _FixSolution(problem="out_of_range" if measurements else "too_few_readings")

    def solve_in_area(area: SearchArea) -> _FixSolution:
        restricted_area = area.intersect_domain(model.domain, projection)
        if restricted_area is None:
            return _FixSolution(problem="outside_area")
        inputs = MeasurementSet(projection, restricted_area, records, measurements)
        return _FixSolution(inputs, compute_fix_posterior(restricted_area, measurements))

    initial_solution = solve_in_area(area)
    if area.is_user_bound or not _needs_larger_area(initial_solution, model):
        return initial_solution
    for _ in range(MAX_AREA_EXPANSIONS):
        area = area.scale_box(AREA_EXPANSION_FACTOR)
        solution = solve_in_area(area)
        if not _needs_larger_area(solution, model):
            return solution
    return initial_solution  # the measurements indicate no position in any area


def _needs_larger_area(solution: _FixSolution, model: MeasurementModel) -> bool:
    if solution.inputs is None:
        return True
    problems = solution.find_problems(model)
    area = solution.inputs.area
    min_clearance = MIN_CLEARANCE_FRACTION * area.size.min()
    is_near_boundary = area.compute_clearance(*solution.position) < min_clearance
    return problems == ["conflicting"] or (is_near_boundary and not problems)


def _is_consistent_without_domain(
    system: CoordinateSystem, records: Sequence[MeasurementRecord], model: MeasurementModel
) -> bool:
    """Return whether all records agree on one position, if that may be outside --area."""
    solution = _solve_fix(system, records, replace(model, domain=None))
    return not (solution.find_problems(model) or solution.find_outliers(model, solution.position))


def _drop_rows(
    records: Sequence[MeasurementRecord], rows: Sequence[SkippedRow]
) -> list[MeasurementRecord]:
    lines = {row.line for row in rows}
    return [record for record in records if record.line not in lines]


def _find_mistyped_rows(
    records: Sequence[MeasurementRecord], projection: LocalProjection, model: MeasurementModel
) -> list[SkippedRow]:
    """Return the rows whose position is far from the others and inconsistent with them."""
    positions = np.array(sorted({record.position for record in records}))
    if len(positions) < 3:
        return []
    medoid, spacing = _compute_medoid_and_spacing(positions)
    max_range = model.settings.max_range
    if max_range is None:
        radius = compute_measurement_radius(records, model)
        max_distance = MAX_SPACING_RATIO * max(spacing, radius / 10)
        reason = "and they contradict it"
    else:  # two stations that detect one target are at most twice the range apart
        max_distance = 2 * max_range
        reason = "too far for --max-range"
    distant = [record for record in records if math.dist(record.position, medoid) > max_distance]
    if distant and max_range is None:
        nearby = [record for record in records if record not in distant]
        distant = _select_contradicted(distant, nearby, projection, model)
    return [
        SkippedRow(
            record.line,
            f"its position is {math.dist(record.position, medoid):,.0f} from the others, {reason}",
        )
        for record in distant
    ]


def _compute_medoid_and_spacing(positions: Array) -> tuple[Array, float]:
    """Return the position with the least median distance to all, and a robust typical spacing."""
    sample = positions[:: 1 + len(positions) // MAX_SPACING_SAMPLES]
    distances = np.linalg.norm(sample - sample[:, None], axis=-1)
    pair_distances = distances[np.triu_indices(len(sample), 1)]
    spacing = np.quantile(pair_distances, SPACING_QUANTILE, method="lower")
    return sample[np.median(distances, axis=1).argmin()], float(spacing)


def _select_contradicted(
    distant: list[MeasurementRecord],
    nearby: list[MeasurementRecord],
    projection: LocalProjection,
    model: MeasurementModel,
) -> list[MeasurementRecord]:
    """Return the `distant` records that are outliers at a position that `nearby` determines."""
    solution = _solve_projected(nearby, projection, model)
    inputs, belief = solution.inputs, solution.belief
    # Any two lines of position intersect, so it takes three to contradict another.
    if inputs is None or belief is None or count_constraints(inputs.records) < 3:
        return []
    if solution.find_problems(model):
        return []
    if is_region_truncated(belief, belief.region(REGION_PROBABILITY), inputs.area):
        return []
    measurements = model.build_measurements([*inputs.records, *distant])
    outliers = model.find_outliers(measurements, solution.position)
    return [record for record in distant if record in outliers]


def _validate_single_target(
    dataset: Dataset, records: Sequence[MeasurementRecord], model: MeasurementModel
) -> None:
    """Raise ValueError if an unused column splits a fix into subsets with different positions."""
    projection = dataset.create_projection(records)
    for header, subsets in dataset.grouping.iter_partitions(project_records(records, projection)):
        if _have_distinct_positions(subsets, projection, model):
            symptom = (
                f"{dataset.path}: column {header} splits the fix on line {records[0].line} into "
                "subsets with different positions"
            )
            raise dataset.grouping.build_ambiguity_error(header, symptom)


def _have_distinct_positions(
    subsets: Sequence[Sequence[MeasurementRecord]],
    projection: LocalProjection,
    model: MeasurementModel,
) -> bool:
    """Return whether two self-consistent subsets are mostly outliers at each other's position."""
    solutions = (
        _solve_projected(subset, projection, model) for subset in subsets[:MAX_TESTED_SUBSETS]
    )
    consistent = [solution for solution in solutions if not solution.find_problems(model)]

    def rejects_position(solution: _FixSolution, position: Array) -> bool:
        outliers = solution.find_outliers(model, position)
        return solution.inputs is not None and 2 * len(outliers) > len(solution.inputs.records)

    return any(
        rejects_position(first, second.position) and rejects_position(second, first.position)
        for first, second in combinations(consistent, 2)
    )


def _calibrate_on_fixes(model: MeasurementModel) -> tuple[MeasurementModel, list[str]]:
    settings = model.settings
    dataset = read_dataset(settings.calibrate or "", settings, is_track=False, is_trials=True)
    records_by_trial: dict[object, list[MeasurementRecord]] = defaultdict(list)
    for key, group in dataset.groups.items():
        for record in group:
            records_by_trial[key, record.true_position].append(record)
    trials = list(records_by_trial.values())
    projected = [project_records(trial, dataset.create_projection(trial)) for trial in trials]
    model = fit_noise(model, projected)
    sampled_trials = trials[:: math.ceil(len(trials) / MAX_CALIBRATION_TRIALS)]
    trial_counts = []

    def solve_trials(candidate: MeasurementModel) -> list[SolvedTrial]:
        solved = []
        for trial in sampled_trials:
            solution = _solve_fix(dataset.coordinate_system, trial, candidate)
            inputs, belief = solution.inputs, solution.belief
            if inputs is None or belief is None:
                continue
            # No scaling can cover a true position beyond --max-range, so such a trial is excluded.
            if not inputs.area.is_user_bound or inputs.area.contains(
                *np.array(inputs.true_position)
            ):
                solved.append((inputs, belief))
        trial_counts.append(len(solved))
        return solved

    model = calibrate_sigma_factor_and_displacement(model, solve_trials)
    return model, format_calibration_report(model, dataset, trial_counts[0])
