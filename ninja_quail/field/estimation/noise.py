"""The measurement model: from measurement records to sensors, and detection of outliers.

Each kind of measurement follows

    measurement = bias + scale · h(position) + noise,

where h is the sensor's measurement function, and the noise is Gaussian with standard deviation
sigma or, with probability `outliers`, Cauchy. Arrival times share one TDOA sensor. RSSI follows the
log-distance path-loss model,

    rssi = level - 10 · exponent · log10(distance).

Repeats, which are measurements of one kind from nearly the same position, share most of their
error: a compass has the same offset however often it is read. So they are replaced by their
inverse-variance weighted mean, which counts as one measurement.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ..._utils.arrays import Array, ScalarOrArray
from ...sensors import (
    MIN_SIGNAL_DISTANCE,
    ArrivalSensor,
    BearingSensor,
    PositionSensor,
    RangeSensor,
    SignalSensor,
)
from ..geometry.domain import Domain
from ..geometry.projection import LocalProjection, wrap_degrees
from ..readers.dataset import stack_positions
from ..readers.rows import MeasurementRecord, normalize_name
from ..settings import MEASUREMENT_KINDS, SPEED_OF_SOUND, Settings

DEFAULT_OUTLIER_PROBABILITY = 0.05
#: In sigmas: a larger residual is flagged as an outlier. The norm of a 2D position residual exceeds
#: 3.44 as rarely as a scalar residual exceeds 3.
MAX_RESIDUAL = 3.0
MAX_POSITION_RESIDUAL = 3.44
#: Gaussian sigma per median absolute deviation.
MAD_TO_SIGMA = 1.48

FREE_SPACE_EXPONENT = 2.0
#: A station with fewer RSSI measurements in the trials gets no level of its own.
MIN_MEASUREMENTS_PER_LEVEL = 8
#: The path-loss fit uses the Huber loss, with this threshold in sigmas, and iterative reweighting.
HUBER_THRESHOLD = 1.5
HUBER_ITERATIONS = 20
MAX_EXPONENT_STANDARD_ERROR = 0.5

#: The repeat radius, as a fraction of the distance to the target.
REPEAT_RADIUS_FRACTION = 0.05
#: A repeat that disagrees with the majority is rejected if it was taken among them, or within this
#: fraction of the repeat radius.
REJECTION_RADIUS_FRACTION = 0.1
#: In sigmas. Microphones are distinct if the travel time between them is longer.
MAX_REPEAT_DELAY = 0.1


@dataclass(frozen=True)
class PathLossModel:
    """The log-distance path-loss model. A level is the RSSI in dB at a distance of 1.

    `levels` are by station key. Any other station has `default_level`, with the standard deviation
    `default_level_sigma`.
    """

    exponent: float = FREE_SPACE_EXPONENT
    levels: Mapping[str, float] = field(default_factory=dict)
    default_level: float | None = None
    default_level_sigma: float = 0.0

    @classmethod
    def from_settings(cls, settings: Settings) -> PathLossModel:
        exponent = settings.exponent or FREE_SPACE_EXPONENT
        if isinstance(settings.level, Mapping):
            levels = {normalize_name(str(name)): level for name, level in settings.level.items()}
            return cls(exponent, levels)
        return cls(exponent, default_level=settings.level)

    @classmethod
    def from_trials(
        cls, trials: Sequence[MeasurementRecord], fixed_exponent: float | None
    ) -> PathLossModel:
        """Fit one exponent, unless it is fixed, and a level per station, by Huber regression."""
        keys, key_indices, counts = np.unique(
            [trial.station_key for trial in trials], return_inverse=True, return_counts=True
        )
        has_level = counts >= MIN_MEASUREMENTS_PER_LEVEL
        # Stations with their own level are indexed from 1. All others share index 0.
        level_indices = (has_level.cumsum() * has_level)[key_indices]
        rssi = np.array([trial.value for trial in trials])
        unit_losses = _compute_unit_losses(trials)
        exponent, levels = _fit_path_loss(unit_losses, rssi, level_indices, fixed_exponent)
        if not has_level.any():
            return cls(exponent, default_level=float(levels[0]))
        station_levels = levels[1:].tolist()
        level_by_key = dict(zip(keys[has_level].tolist(), station_levels, strict=True))
        mean_level, level_sigma = float(np.mean(station_levels)), float(np.std(station_levels))
        return cls(exponent, level_by_key, mean_level, level_sigma)

    def get_level(self, record: MeasurementRecord) -> float:
        level = self.levels.get(record.station_key, self.default_level)
        if level is None:
            name = record.station_name or record.station_key
            raise ValueError(
                f"the RSSI level of station {name!r}, on line {record.line}, is unknown: give "
                "--level, the RSSI at a distance of 1, or --calibrate with RSSI trials"
            )
        return level

    def get_level_sigma(self, record: MeasurementRecord) -> float:
        return 0.0 if record.station_key in self.levels else self.default_level_sigma

    def estimate_distance(self, record: MeasurementRecord) -> float:
        """Return the distance at which the expected RSSI equals the measured one."""
        sensor = SignalSensor(record.position, 1, self.get_level(record), self.exponent)
        return sensor.invert_path_loss(record.value)

    def compute_residuals(self, trials: Sequence[MeasurementRecord]) -> Array:
        """Return measured minus expected RSSI, in dB."""
        relative_rssi = np.array([trial.value - self.get_level(trial) for trial in trials])
        return relative_rssi + self.exponent * _compute_unit_losses(trials)

    def __str__(self) -> str:
        levels = ",".join(f"{name}={level:.1f}" for name, level in self.levels.items())
        return f"exponent {self.exponent:.3g}, level {levels or f'{self.default_level:.1f}'}"


@dataclass(frozen=True)
class NoiseParameters:
    """The parameters of the module's measurement equation, for one kind of measurement.

    `repeat_sigma` is the part of `sigma` that is independent between repeats. They share the rest.
    """

    sigma: float
    outliers: float
    bias: ScalarOrArray = 0.0
    scale: float = 1.0
    repeat_sigma: float = 0.0

    def compute_sigma_of_mean(self, repeat_count: int) -> float:
        return math.sqrt(self.sigma**2 - self.repeat_sigma**2 * (1 - 1 / repeat_count))


class SensorMeasurement(NamedTuple):
    """A sensor, its bias-corrected measurement, and the records that they were built from."""

    sensor: PositionSensor | BearingSensor | RangeSensor | SignalSensor | ArrivalSensor
    value: ArrayLike
    records: list[MeasurementRecord]

    def compute_residuals(self, x: Array, y: Array) -> Array:
        """Return the residuals in sigmas for a target at each point: (components, points)."""
        inlier_sensor = replace(self.sensor, outliers=0.0)
        return inlier_sensor.distribution(x, y).linearize(np.asarray(self.value))[0]


@dataclass(frozen=True)
class MeasurementModel:
    """The noise of each kind of measurement, calibrated or as stated, and the target's domain.

    Attributes
    ----------
    speed : propagation speed, in the unit of length per second
    calibrated_noise : by kind; it takes precedence over `settings` and the sigma column
    sigma_factor : multiplies each sigma, so that the 95% regions have 95% coverage
    displacement_sigma : standard deviation of a position error that is common to a whole fix,
        for the same purpose
    """

    settings: Settings
    speed: float = SPEED_OF_SOUND
    path_loss: PathLossModel = field(default_factory=PathLossModel)
    calibrated_noise: Mapping[str, NoiseParameters] = field(default_factory=dict)
    sigma_factor: float = 1.0
    displacement_sigma: float = 0.0
    domain: Domain | None = None

    @classmethod
    def from_settings(cls, settings: Settings, metres_per_unit: float) -> MeasurementModel:
        """Return the uncalibrated model."""
        speed = settings.get_speed(metres_per_unit)
        return cls(settings, speed, PathLossModel.from_settings(settings))

    def validate_records(self, records: Sequence[MeasurementRecord]) -> None:
        """Raise ValueError if a record lacks a noise parameter, before any expensive work."""
        kinds = sorted({record.kind for record in records if record.sigma is None})
        if len(kinds) > 1 and isinstance(self.settings.sigma, int | float):
            raise ValueError(
                f"--sigma {self.settings.sigma:g} cannot apply to both {kinds[0]} and {kinds[1]} "
                f"measurements: give --sigma {','.join(f'{kind}=S' for kind in kinds)}, or disable "
                f"a kind with --columns {kinds[-1]}=none"
            )
        for record in records:
            self.get_noise(record)
            if record.kind == "rssi":
                self.path_loss.get_level(record)

    def get_noise(self, record: MeasurementRecord) -> NoiseParameters:
        if record.kind in self.calibrated_noise:
            return self.calibrated_noise[record.kind]
        sigma = record.sigma or self.settings.get_sigma(record.kind)
        if sigma is None:
            raise ValueError(
                f"the sigma of the {record.kind} on line {record.line} is unknown: give --sigma, "
                f"a sigma column, or --calibrate with {record.kind} trials at known positions"
            )
        outliers = self.settings.outliers
        return NoiseParameters(sigma, DEFAULT_OUTLIER_PROBABILITY if outliers is None else outliers)

    def compute_sigma(self, record: MeasurementRecord) -> float:
        """Return the sigma of the record's sensor."""
        noise = self.get_noise(record)
        sigma = noise.compute_sigma_of_mean(len(record.repeats) or 1) / noise.scale
        if record.kind == "rssi":
            sigma = math.hypot(sigma, self.path_loss.get_level_sigma(record))
        return self.sigma_factor * sigma

    def build_measurements(self, records: Sequence[MeasurementRecord]) -> list[SensorMeasurement]:
        """Return one measurement per record, except that arrival times form a single one."""
        measurements = [
            self._build_measurement(record) for record in records if record.kind != "arrival"
        ]
        arrivals = [record for record in records if record.kind == "arrival"]
        if len(arrivals) > 1:
            sensor = ArrivalSensor(
                [record.position for record in arrivals],
                max(map(self.compute_sigma, arrivals)),
                self.speed,
                self.get_noise(arrivals[0]).outliers,
                height=[record.height for record in arrivals],
            )
            times = [record.rebase_value(arrivals[0]) for record in arrivals]
            measurements.append(SensorMeasurement(sensor, times, arrivals))
        return measurements

    def find_outliers(
        self, measurements: Sequence[SensorMeasurement], position: Array
    ) -> list[MeasurementRecord]:
        """Return the records whose residual at `position` exceeds `MAX_RESIDUAL`."""
        outliers = []
        for measurement in measurements:
            residuals = measurement.compute_residuals(*position[:, None])[:, 0]
            # A factor below 1 only offsets a displacement, and must not tighten this test.
            residuals = residuals * min(self.sigma_factor, 1)
            if isinstance(measurement.sensor, PositionSensor):
                norms = np.hypot(residuals[:1], residuals[1:])
                residuals = norms * MAX_RESIDUAL / MAX_POSITION_RESIDUAL
            elif isinstance(measurement.sensor, ArrivalSensor):
                # Take the emission time from the microphone that most others agree with.
                differences = residuals - residuals[:, None]
                squares = np.minimum(differences**2, 100)
                agreement = np.exp(-squares / 2).sum(axis=1)
                residuals = differences[agreement.argmax()]
            pairs = zip(measurement.records, residuals, strict=True)
            outliers += [record for record, residual in pairs if abs(residual) > MAX_RESIDUAL]
        return outliers

    def compute_projection_error(
        self, records: Sequence[MeasurementRecord], projection: LocalProjection, position: Array
    ) -> float:
        """Return the largest distortion of these measurements of `position`, in sigmas."""
        # A position has no path to distort, and RSSI measures distance too coarsely to matter.
        affected = [record for record in records if record.kind not in ("position", "rssi")]
        if not affected:
            return 0.0
        stations = stack_positions(affected)
        bearing_errors, distance_errors = projection.compute_distortion(stations, position)
        errors_by_kind = {
            "bearing": bearing_errors,
            "range": distance_errors,
            "arrival": distance_errors / self.speed,
        }
        return max(
            errors_by_kind[record.kind][index] / self.compute_sigma(record)
            for index, record in enumerate(affected)
        )

    def _build_measurement(self, record: MeasurementRecord) -> SensorMeasurement:
        noise = self.get_noise(record)
        sigma = self.compute_sigma(record)
        position, outliers = record.position, noise.outliers
        if record.kind == "position":
            corrected = np.subtract(position, noise.bias)
            return SensorMeasurement(PositionSensor(sigma, outliers=outliers), corrected, [record])
        sensor: BearingSensor | RangeSensor | SignalSensor
        if record.kind == "bearing":
            sensor = BearingSensor(position, sigma, outliers)
        elif record.kind == "range":
            sensor = RangeSensor(position, sigma, outliers, height=record.height)
        else:
            level, exponent = self.path_loss.get_level(record), self.path_loss.exponent
            sensor = SignalSensor(position, sigma, level, exponent, record.height, outliers)
        return SensorMeasurement(sensor, (record.value - noise.bias) / noise.scale, [record])


def _compute_unit_losses(trials: Sequence[MeasurementRecord]) -> Array:
    """Return the path loss in dB over each true slant range, for an exponent of 1."""
    distances = [
        math.hypot(math.dist(trial.position, trial.true_position or ()), trial.height)
        for trial in trials
    ]
    clamped_distances = np.maximum(distances, MIN_SIGNAL_DISTANCE)
    return 10 * np.log10(clamped_distances)


def _fit_path_loss(
    unit_losses: Array, rssi: Array, level_indices: Array, fixed_exponent: float | None
) -> tuple[float, Array]:
    """Fit rssi = levels[level_indices] - exponent · unit_losses. Return (exponent, levels)."""
    weights = np.ones(len(unit_losses))

    def compute_station_means(values: Array) -> Array:
        total_weights = np.maximum(np.bincount(level_indices, weights), 1e-300)
        return np.bincount(level_indices, weights * values) / total_weights

    for _ in range(HUBER_ITERATIONS):
        centred_losses = unit_losses - compute_station_means(unit_losses)[level_indices]
        sum_of_squares = max(weights @ centred_losses**2, 1e-12)
        exponent = fixed_exponent or -float(weights @ (centred_losses * rssi) / sum_of_squares)
        implied_levels = rssi + exponent * unit_losses
        levels = compute_station_means(implied_levels)
        residuals = np.abs(implied_levels - levels[level_indices])
        sigma = max(MAD_TO_SIGMA * float(np.median(residuals)), 1e-9)
        weights = HUBER_THRESHOLD * sigma / np.maximum(residuals, HUBER_THRESHOLD * sigma)
    standard_error = sigma / math.sqrt(sum_of_squares)
    if not fixed_exponent and (exponent <= 0 or standard_error > MAX_EXPONENT_STANDARD_ERROR):
        raise ValueError(
            f"the trials give a path-loss exponent of {exponent:.3g} ± {standard_error:.2g}, which "
            f"must be positive and within ± {MAX_EXPONENT_STANDARD_ERROR}: add trials over a wider "
            "range of distances from each station, or give --exponent"
        )
    return exponent, levels


def average_repeats(
    records: Sequence[MeasurementRecord], model: MeasurementModel
) -> list[MeasurementRecord]:
    """Return the records of one fix or epoch, with each cluster of repeats replaced by its mean."""
    if len(records) < 2:
        return list(records)
    station_spread = float(np.hypot(*np.ptp(stack_positions(records), axis=0)))
    averages = []
    for kind in MEASUREMENT_KINDS:
        if same_kind := [record for record in records if record.kind == kind]:
            averages += _RepeatClustering(same_kind, model, station_spread).compute_averages()
    return sorted(averages, key=lambda record: record.line)


def expand_repeats(records: Sequence[MeasurementRecord]) -> list[MeasurementRecord]:
    """Replace each average by the records that it includes."""
    return [repeat for record in records for repeat in record.repeats or [record]]


def compute_differences(
    records: Sequence[MeasurementRecord], reference: MeasurementRecord
) -> Array:
    """Return each measurement minus a reference of the same kind: (count, components)."""
    if reference.kind == "position":
        return np.subtract([record.position for record in records], reference.position)
    values = np.array([[record.rebase_value(reference)] for record in records])
    differences = values - reference.value
    return wrap_degrees(differences) if reference.kind == "bearing" else differences


class _RepeatClustering:
    """Greedy clustering of the records of one kind, by station position and by value."""

    def __init__(
        self, records: list[MeasurementRecord], model: MeasurementModel, station_spread: float
    ) -> None:
        self._records = records
        self._kind = records[0].kind
        self._positions = np.array([(*record.position, record.height) for record in records])
        self._station_keys = np.array([record.station_key for record in records])
        self._values = compute_differences(records, records[0])
        self._sigmas = np.array([model.get_noise(record).sigma for record in records])
        # Only a range gives the distance to the target. For bearings, the spread stands in for it.
        radius_by_kind: dict[str, ScalarOrArray] = {
            "bearing": REPEAT_RADIUS_FRACTION * station_spread,
            "range": REPEAT_RADIUS_FRACTION * np.array([record.value for record in records]),
            "arrival": MAX_REPEAT_DELAY * model.speed * self._sigmas,
            "rssi": 0.0,
            "position": np.inf,
        }
        self._repeat_radii = np.broadcast_to(radius_by_kind[self._kind], len(records))

    def compute_averages(self) -> list[MeasurementRecord]:
        """Return one record per cluster. Records with the most repeats become centres first."""
        repeat_counts = [self._find_repeats(index)[0].sum() for index in range(len(self._records))]
        is_unassigned = np.ones(len(repeat_counts), dtype=bool)
        averages = []
        for centre in np.argsort(np.negative(repeat_counts), kind="stable"):
            if not is_unassigned[centre]:
                continue
            is_repeat, distances = self._find_repeats(centre)
            is_member = is_repeat & is_unassigned
            rejection_radius = max(
                1.5 * distances[is_member].max(),
                REJECTION_RADIUS_FRACTION * self._repeat_radii[centre],
            )
            is_rejected = is_unassigned & (distances <= rejection_radius) & ~is_member
            is_rejected &= is_member.sum() > is_rejected.sum()  # only a majority can reject
            averages.append(self._average_cluster(centre, is_member, is_rejected))
            is_unassigned &= ~(is_member | is_rejected)
        return averages

    def _find_repeats(self, centre: int) -> tuple[Array, Array]:
        """Return which records are near record `centre` and agree with it, and their distances."""
        distances = np.linalg.norm(self._positions - self._positions[centre], axis=1)
        if self._kind == "rssi":  # two antennas on one mast have separate levels
            distances[self._station_keys != self._station_keys[centre]] = np.inf
        tolerances = MAX_RESIDUAL * np.hypot(self._sigmas, self._sigmas[centre])
        agrees = np.linalg.norm(self._compute_offsets(centre), axis=1) <= tolerances
        return agrees & (distances <= self._repeat_radii[centre]), distances

    def _compute_offsets(self, centre: int) -> Array:
        offsets = self._values - self._values[centre]
        return wrap_degrees(offsets) if self._kind == "bearing" else offsets

    def _average_cluster(
        self, centre: int, is_member: Array, is_rejected: Array
    ) -> MeasurementRecord:
        record = self._records[centre]
        if is_member.sum() == 1:
            return record
        weights = is_member / self._sigmas**2
        x, y, height = np.average(self._positions, axis=0, weights=weights).tolist()
        mean_offset = 0.0
        if self._kind != "position":
            mean_offset = float(np.average(self._compute_offsets(centre)[:, 0], weights=weights))
        return replace(
            record,
            position=(x, y),
            height=height,
            value=record.value + mean_offset,
            sigma=self._records[int(weights.argmax())].sigma,
            repeats=tuple(self._records[index] for index in np.flatnonzero(is_member)),
            rejected_repeats=tuple(self._records[index] for index in np.flatnonzero(is_rejected)),
        )
