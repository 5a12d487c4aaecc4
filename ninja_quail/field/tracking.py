"""`track`: fixed-interval smoothing of a moving target, with one estimate per epoch.

The grid smoother computes p(position at an epoch | all measurements of the track). The motion
model is a random walk with a given step sigma, or is estimated from the track by
`estimation.motion`. That estimate linearizes the measurements about a reference path, so it is
repeated with the smoothed path until the step sigmas converge.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import NamedTuple, Unpack

import numpy as np

from .._utils import checks
from .._utils.arrays import Array
from .._utils.execution import Progress, is_worth_parallelizing, map_parallel, no_progress
from .._utils.output import FilePath
from ..belief import Belief
from ..densities.queries import interpolate_mode
from ..filters import smooth
from ..filters.protocol import Step
from ..motion import Motion, RandomWalk
from .estimation.calibration import (
    calibrate_sigma_factor,
    compute_nonconformity,
    fit_noise,
    format_calibration_report,
)
from .estimation.estimate import (
    MAX_STORED_BELIEFS,
    Estimate,
    MeasurementSet,
    count_constraints,
    summarize_posterior,
)
from .estimation.motion import LinearizedEpoch, MotionEstimate, estimate_motion
from .estimation.noise import MeasurementModel, average_repeats
from .estimation.search_area import build_track_search_area
from .geometry.projection import LocalProjection
from .locating import MAX_PROJECTION_ERROR, compute_fix_posterior, load_inputs
from .readers.dataset import Dataset, project_records, read_dataset
from .readers.grouping import GroupKey, match_fix_name
from .readers.rows import MeasurementRecord
from .settings import Settings, SettingsKeywords, append_settings_docstring
from .writers.results import Results

#: The motion of a long track is estimated from this many segments of this many epochs.
TRAINING_SEGMENT_COUNT = 10
TRAINING_SEGMENT_LENGTH = 60
#: For the initial path, up to this many underdetermined epochs are solved as one fix.
MAX_MERGED_EPOCHS = 6
#: The bin width for log(dt). The step sigmas within a bin differ by at most half of this fraction.
LOG_DT_BIN_WIDTH = 0.02
#: The finite-difference step, as a fraction of the search area's width.
DIFFERENCE_STEP_FRACTION = 1e-7
#: This many consecutive epochs with mostly outliers may be a movement that the segments missed.
MIN_LOST_EPOCHS = 5
MAX_MOTION_REFITS = 2
#: At most about this many epochs are used for calibration.
MAX_CALIBRATION_EPOCHS = 1500
#: Tracks within this distance of the dataset's centre share a projection, and so an animation.
MAX_SHARED_PROJECTION_METRES = 50_000
#: An approximate lower bound on the time to process an epoch.
MIN_SECONDS_PER_EPOCH = 0.005
#: An epoch is "outside_area" if the domain has less probability, which is about three sigmas.
MIN_DOMAIN_PROBABILITY = 0.001

#: The motion, if it was estimated, and the estimate of each epoch.
type _TrackResult = tuple[MotionEstimate | None, list[Estimate]]


class _TrackTask(NamedTuple):
    """One track. Its records are in projected coordinates and in time order.

    One epoch in `belief_interval` stores its belief, unless --fix selects only `selected_name`.
    """

    ids: dict[str, str]
    records: Sequence[MeasurementRecord]
    projection: LocalProjection
    belief_interval: int
    selected_name: str | None


@append_settings_docstring
def track(
    path: FilePath,
    *,
    step_sigma: float | None = None,
    executor: Executor | None = None,
    progress: Progress = no_progress,
    **settings: Unpack[SettingsKeywords],
) -> Results:
    """Estimate the trajectory of each moving target in a file, by smoothing.

    Parameters
    ----------
    path : path
        A CSV file or .xlsx workbook with one timed measurement per row: a bearing, range, arrival
        time, RSSI or position. docs/field.md lists the columns.
    step_sigma : float, optional
        Process noise of a random walk: the standard deviation per axis after one second, or one
        unit of a numeric time. By default, one random walk or two that switch (resting and
        moving) are estimated for each track.
    executor : concurrent.futures.Executor, optional
        Runs the tracks in parallel. By default, several long tracks use all cores. The results are
        the same.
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
        One `Estimate` per distinct time of each track, given all measurements of that track.

    Raises
    ------
    ValueError
        If a setting is invalid, the noise is unknown, the file is unreadable or ambiguous, or a
        track is too wide for one local projection.
    """
    options = Settings(**settings)
    walk = None
    if step_sigma is not None:
        walk = RandomWalk(checks.require_number("step_sigma", step_sigma, 0))
    dataset, model, notes = load_inputs(path, options, True, _calibrate_on_tracks)
    tasks = _build_tasks(dataset, options.fix)
    # The longest track occupies one core regardless, so only the others gain from parallelism.
    parallel_epoch_count = sum(sorted(_count_epochs(task.records) for task in tasks)[:-1])
    run_task = partial(_run_task, model, walk)
    if executor or is_worth_parallelizing(2 * parallel_epoch_count * MIN_SECONDS_PER_EPOCH):
        tracks = map_parallel(partial(run_task, no_progress), tasks, executor, progress, "animals")
    else:
        tracks = [run_task(progress, task) for task in tasks]

    selected_estimates = []
    for task, (motion_estimate, estimates) in zip(tasks, tracks, strict=True):
        if any(record.kind != "position" for record in task.records):
            dataset.grouping.validate_single_target(_convert_to_position_records(estimates))
        notes += _describe_track(dataset, task, motion_estimate, estimates)
        animal = dataset.labels.get_animal_id(task.records)
        for estimate in estimates:
            estimate.animal = animal
            estimate.plane = task.projection  # a worker process returns a copy
            if task.selected_name in (None, estimate.name):
                selected_estimates.append(estimate)
    return Results(dataset, model, notes, is_track=True, estimates=selected_estimates)


class TrackSmoother:
    """The projected records of one track as `epochs`, for smoothing and motion estimation."""

    def __init__(
        self,
        records: Sequence[MeasurementRecord],
        projection: LocalProjection,
        model: MeasurementModel,
    ) -> None:
        groups = [average_repeats(group, model) for group in _group_by_time(records)]
        self.model = model
        self.projection = projection
        self.records = [record for group in groups for record in group]
        self._times = np.array([group[0].time for group in groups])
        self._area = build_track_search_area(self.records, projection, model)
        self._area_width = max(np.ptp(np.reshape(self._area.grid.extent, (2, 2)), axis=1))
        self.epochs = [
            MeasurementSet(projection, self._area, group, model.build_measurements(group))
            for group in groups
        ]

    @property
    def is_linear(self) -> bool:
        """Whether all measurements are positions, for which linearization is exact."""
        return all(record.kind == "position" for record in self.records)

    def iter_beliefs_reversed(self, motion: Motion) -> Iterator[Belief]:
        """Return the smoothed beliefs, from the last epoch to the first."""
        time_steps = self.compute_time_steps(np.arange(len(self.epochs)))
        steps = [
            Step([(sensor, value) for sensor, value, _ in epoch.measurements], dt)
            for epoch, dt in zip(self.epochs, time_steps, strict=True)
        ]
        return smooth(self._area.grid, steps, motion=motion, backwards=True)

    def compute_time_steps(self, indices: Array) -> list[float]:
        """Return the dt before each selected epoch, starting with 0.

        Similar values are replaced by their mean, so that the filter can reuse its transitions.
        """
        time_steps = np.diff(self._times[indices])
        scaled_logs = np.log(time_steps) / LOG_DT_BIN_WIDTH
        _, bins = np.unique(np.rint(scaled_logs), return_inverse=True)
        bin_means = np.bincount(bins, time_steps) / np.bincount(bins)
        return [0.0, *bin_means[bins].tolist()]

    def select_training_epochs(self) -> Array:
        """Return the indices for motion estimation: all, unless the initial path is expensive."""
        epoch_count = len(self.epochs)
        if epoch_count <= TRAINING_SEGMENT_COUNT * TRAINING_SEGMENT_LENGTH or self.is_linear:
            return np.arange(epoch_count)
        last_start = epoch_count - TRAINING_SEGMENT_LENGTH
        starts = np.linspace(0, last_start, TRAINING_SEGMENT_COUNT).astype(int)
        return (starts[:, None] + np.arange(TRAINING_SEGMENT_LENGTH)).ravel()

    def compute_initial_path(self, indices: Array) -> Array:
        """Return a static fix for each selected epoch, merging neighbours until overdetermined."""
        if self.is_linear:
            return np.array([self.epochs[index].records[0].position for index in indices])
        path: list[Array] = []
        pending: list[MeasurementSet] = []
        for index, next_index in zip(indices, [*indices[1:], -1], strict=True):
            pending.append(self.epochs[index])
            records = [record for epoch in pending for record in epoch.records]
            ends_segment = next_index != index + 1
            if count_constraints(records) > 2 or len(pending) == MAX_MERGED_EPOCHS or ends_segment:
                measurements = [item for epoch in pending for item in epoch.measurements]
                belief = compute_fix_posterior(self._area, measurements)
                path += [interpolate_mode(belief.point_mass)] * len(pending)
                pending = []
        return np.array(path)

    def fit_motion(self, indices: Array, reference_path: Array) -> MotionEstimate:
        """Estimate the motion from the selected epochs, linearized about `reference_path`."""
        if len(indices) < 3 or not any(epoch.measurements for epoch in self.epochs):
            raise ValueError(
                "estimating the motion needs at least 3 epochs and a usable measurement, got "
                f"{len(indices)} epochs: give --step-sigma"
            )
        difference_step = DIFFERENCE_STEP_FRACTION * self._area_width
        time_steps = self.compute_time_steps(indices)
        linearized = []
        for index, dt, reference in zip(indices, time_steps, reference_path, strict=True):
            _, _, records, measurements = self.epochs[index]
            # The Gaussian sum models only all-outlier epochs, so a minority of outliers is removed.
            outliers = self.model.find_outliers(measurements, reference) if len(records) > 2 else []
            if 0 < 2 * len(outliers) < len(records):
                inliers = [record for record in records if record not in outliers]
                measurements = self.model.build_measurements(inliers)
            linearized.append(
                LinearizedEpoch.from_measurements(dt, measurements, reference, difference_step)
            )
        return estimate_motion(linearized, self._area_width)


def _build_tasks(dataset: Dataset, epoch_name: str | None) -> list[_TrackTask]:
    projections = _choose_projections(dataset)
    groups = dataset.groups
    belief_interval = math.ceil(sum(map(_count_epochs, groups.values())) / MAX_STORED_BELIEFS)
    if epoch_name is not None:
        key_by_name = {
            " ".join([*key, record.timestamp]): key
            for key, group in groups.items()
            for record in group
        }
        epoch_name = match_fix_name(epoch_name, list(key_by_name))
        groups = {key_by_name[epoch_name]: groups[key_by_name[epoch_name]]}
    tasks = []
    for key, group in groups.items():
        projection = projections[key]
        records = project_records(group, projection) if group else []
        records.sort(key=lambda record: record.time)
        positions = [record for record in records if record.kind == "position"]
        dataset.grouping.validate_single_target(positions)
        ids = dataset.get_ids(key)
        tasks.append(_TrackTask(ids, records, projection, belief_interval, epoch_name))
    return tasks


def _choose_projections(dataset: Dataset) -> dict[GroupKey, LocalProjection]:
    """Return a projection per track: a shared one, except for distant tracks."""
    shared = dataset.create_projection(dataset.records)
    projections = dict.fromkeys(dataset.groups, shared)
    for key, group in dataset.groups.items():
        if group and dataset.coordinate_system.crs:
            centred = dataset.create_projection(group)
            if shared.compute_centre_distance(centred) > MAX_SHARED_PROJECTION_METRES:
                projections[key] = centred
    return projections


def _run_task(
    model: MeasurementModel, walk: RandomWalk | None, progress: Progress, task: _TrackTask
) -> _TrackResult:
    if not task.records:
        return None, [Estimate(task.ids | {"time": ""}, ["no_readings"])]
    smoother = TrackSmoother(task.records, task.projection, model)
    smooth_track = partial(_smooth_track, task, smoother, progress)
    if walk is None:
        return _fit_motion_and_smooth(smoother, smooth_track)
    return None, smooth_track(walk)


def _fit_motion_and_smooth(
    smoother: TrackSmoother, smooth_track: Callable[[Motion], list[Estimate]]
) -> _TrackResult:
    """Alternate between estimating the motion and smoothing, which improves the reference path."""
    indices = smoother.select_training_epochs()
    motion_estimate = smoother.fit_motion(indices, smoother.compute_initial_path(indices))
    estimates = smooth_track(motion_estimate.motion)
    for _ in range(0 if smoother.is_linear else MAX_MOTION_REFITS):
        if _is_track_lost(estimates):
            indices = np.arange(len(estimates))
        points = np.array([estimates[index].point for index in indices])
        refitted = smoother.fit_motion(indices, smoother.projection.project(points))
        if refitted.is_similar(motion_estimate):
            break
        motion_estimate = refitted
        estimates = smooth_track(motion_estimate.motion)
    return motion_estimate, estimates


def _smooth_track(
    task: _TrackTask, smoother: TrackSmoother, progress: Progress, motion: Motion
) -> list[Estimate]:
    """Return an estimate per epoch, in time order."""
    model, epochs = smoother.model, smoother.epochs
    is_underdetermined = count_constraints(smoother.records) < 2
    beliefs = progress(smoother.iter_beliefs_reversed(motion), total=len(epochs), desc="smoothing")
    estimates: list[Estimate] = []
    for epoch, belief in zip(epochs[::-1], beliefs, strict=True):
        estimate = _summarize_epoch(task.ids, epoch, model, belief)
        inliers = [record for record in epoch.records if record not in estimate.outliers]
        # A single inlier arrival time is no constraint, so it does not count as support.
        if estimate.outliers and not count_constraints(inliers):
            estimate.problems.insert(0, "overruled")
        if is_underdetermined:
            estimate.problems.append("too_few_readings")
        error = model.compute_projection_error(inliers, epoch.projection, belief.mode)
        if error > MAX_PROJECTION_ERROR:
            raise ValueError(
                f"the track is too wide for one local projection, whose error on line "
                f"{epoch.records[0].line} is {error:.3g} sigma; the limit is "
                f"{MAX_PROJECTION_ERROR:.2g}. Split the track, or use locate"
            )
        if task.selected_name:
            stores_belief = estimate.name == task.selected_name
        else:
            stores_belief = len(estimates) % task.belief_interval == 0
        if not stores_belief:
            estimate.belief = None
        estimates.append(estimate)
    return estimates[::-1]


def _summarize_epoch(
    ids: dict[str, str], epoch: MeasurementSet, model: MeasurementModel, belief: Belief
) -> Estimate:
    domain_probability = 1.0
    if epoch.area.domain:
        belief, domain_probability = epoch.area.domain.restrict_belief(belief)
    estimate = summarize_posterior(ids | {"time": epoch.records[0].timestamp}, epoch, model, belief)
    if domain_probability < MIN_DOMAIN_PROBABILITY:
        estimate.problems.append("outside_area")
    return estimate


def _describe_track(
    dataset: Dataset,
    task: _TrackTask,
    motion_estimate: MotionEstimate | None,
    estimates: list[Estimate],
) -> list[str]:
    """Return the report lines of a track, each prefixed by its ids."""
    notes = []
    if motion_estimate:
        has_numeric_times = dataset.time_parser and dataset.time_parser.is_numeric
        notes.append(motion_estimate.format_note(in_seconds=not has_numeric_times))
    area = estimates[0].walled_area
    is_disconnected = area and area.domain and area.domain.polygon_count > 1
    if is_disconnected and any(estimate.suspects for estimate in estimates):
        notes.append(
            "the track cannot cross between the parts of --area: if the animal did, join them"
        )
    return [" ".join([*task.ids.values(), note]) for note in notes]


def _is_track_lost(estimates: Sequence[Estimate]) -> bool:
    runs = groupby(estimates, lambda estimate: 2 * len(estimate.suspects) > len(estimate.readings))
    return any(is_rejected and len(list(run)) >= MIN_LOST_EPOCHS for is_rejected, run in runs)


def _convert_to_position_records(estimates: Sequence[Estimate]) -> list[MeasurementRecord]:
    """Return the first record of each epoch, with the estimate as its position."""
    return [
        replace(estimate.readings[0], position=estimate.point)
        for estimate in estimates
        if estimate.point
    ]


def _group_by_time(records: Sequence[MeasurementRecord]) -> list[list[MeasurementRecord]]:
    ordered = sorted(records, key=lambda record: record.time)
    return [list(group) for _, group in groupby(ordered, lambda record: record.time)]


def _count_epochs(records: Sequence[MeasurementRecord]) -> int:
    return len({record.time for record in records})


def _calibrate_on_tracks(model: MeasurementModel) -> tuple[MeasurementModel, list[str]]:
    """Calibrate with each epoch as a trial."""
    settings = model.settings
    dataset = read_dataset(settings.calibrate or "", settings, is_track=True, is_trials=True)
    projections = _choose_projections(dataset)
    epochs_by_key = {
        key: _group_by_time(project_records(group, projections[key]))
        for key, group in dataset.groups.items()
        if group
    }
    model = fit_noise(model, [epoch for epochs in epochs_by_key.values() for epoch in epochs])
    max_length = max(3, MAX_CALIBRATION_EPOCHS // len(epochs_by_key))
    tracks: list[tuple[list[MeasurementRecord], LocalProjection, Motion]] = []
    for key, epochs in epochs_by_key.items():
        records = [record for epoch in epochs[:max_length] for record in epoch]
        motion: Motion = RandomWalk(0)
        if len(epochs) > 2:
            smoother = TrackSmoother(records, projections[key], model)
            true_path = np.array([epoch.true_position for epoch in smoother.epochs])
            motion = smoother.fit_motion(np.arange(len(true_path)), true_path).motion
        tracks.append((records, projections[key], motion))

    def compute_scores(candidate: MeasurementModel) -> list[float]:
        scores = []
        for records, projection, motion in tracks:
            smoother = TrackSmoother(records, projection, candidate)
            beliefs = smoother.iter_beliefs_reversed(motion)
            for epoch, belief in zip(smoother.epochs[::-1], beliefs, strict=True):
                scores.append(compute_nonconformity(belief, epoch.true_position or ()))
        return scores

    model = calibrate_sigma_factor(model, compute_scores)
    trial_count = sum(len(epochs[:max_length]) for epochs in epochs_by_key.values())
    return model, format_calibration_report(model, dataset, trial_count)
