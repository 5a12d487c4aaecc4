"""Validation and storage of measurements, so that a filter can re-evaluate them at new positions.

`ChannelRegistry` validates a measurement and maps its sensor to a `SensorChannel`. `MeasurementLog`
stores the measurements, packed by channel.

The channel of a user-defined sensor also holds its `FeatureSearch`. The adaptive engine finds a
peak from the gradient at cell centres, or from `Distribution.log_optimistic`. A feature between the
centres has neither, so it is searched for at quadrature nodes, as for a prior function.
"""

import array
import math
import sys
from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from .._utils import checks
from .._utils.arrays import Array
from ..densities.quadrature import (
    DETECTION_NODE_COUNT,
    MIN_NODE_COUNT,
    MIN_RESIDUAL,
    CellGeometry,
    CellSet,
    LatticeRule,
    find_index_ranges,
    find_irregular_cells,
    reduce_over_cells,
    search_cut_cells,
)
from ..distributions.base import Distribution, Measurement
from ..grid import Grid
from ..sensors import (
    Sensor,
    fingerprint_sensor,
    get_distribution,
    is_builtin_sensor,
    sample_measurements,
)

#: A user-defined sensor is validated on a lattice of up to this many positions per axis.
MAX_PROBE_POSITIONS_PER_AXIS = 100
#: A sensor is searched over the whole grid once it has this many measurements.
FULL_SEARCH_MEASUREMENT_COUNT = 3
#: In nats. A cell whose posterior probability is bounded below exp(-this) needs no quadrature.
NEGLIGIBLE_NATS = 20.0
#: If more base cells than this are not negligible, a partial search would dominate the time step.
#: It then covers only those whose posterior probability may exceed `SIGNIFICANT_PROBABILITY`.
MAX_CHEAP_SEARCH_CELLS = 100
SIGNIFICANT_PROBABILITY = 1e-2
#: A cut cell holds an edge between wide regions, and no narrow feature, if this many of the 5 × 5
#: centres around it reach each of its extremes. A strip of one cell's width covers at most five.
MIN_PLATEAU_CENTRES = 6
_STENCIL = np.mgrid[-2:3, -2:3].reshape(2, 1, -1)
#: The test for features that move with the measurement samples one at this many random positions.
#: It is positive if `MIN_TRIAL_DETECTIONS` of them have a feature; one may be a coincidence.
TRIAL_COUNT, MIN_TRIAL_DETECTIONS = 12, 2
#: In nats. A trial has a feature only if its likelihood varies by more within the cell.
MIN_TRIAL_RANGE = 0.5
#: A peak is too narrow if less than `MIN_PEAK_AREA` of the cell is within `PEAK_NATS` of its top,
#: and the lower half of the cell is flat to within `MAX_BACKGROUND_NATS`.
MIN_PEAK_AREA, PEAK_NATS, MAX_BACKGROUND_NATS = 0.1, 2.0, 0.4

#: Base cells: the start and stop row, then the start and stop column.
type Window = tuple[int, int, int, int]
#: Its starts exceed its stops, so that its union with a window is that window.
EMPTY_WINDOW: Window = sys.maxsize, 0, sys.maxsize, 0


class SensorFingerprint(NamedTuple):
    """The `digest` of one measurement's likelihood at `points`, (2, count)."""

    measurement: Array
    points: Array
    digest: bytes


class MovingFeatures(NamedTuple):
    """Features that move with the measurement: peaks that quadrature finds or misses, and zeros."""

    are_integrable: bool = False
    are_too_narrow: bool = False
    have_zeros: bool = False


class FeatureSearch:
    """Finds the base cells in which a user-defined sensor's likelihood is not smooth.

    It tests the distribution's parameters or, if it lists none, the likelihoods of the latest two
    measurements that lay far outside the range of those before them.

    The whole grid is searched for the first sensor of a class, and for one that is used repeatedly.
    That is too slow for a new sensor at every step, which is searched where the target may be and
    where the `first` of its class has narrow features.

    Attributes
    ----------
    narrow_features : CellSet
        The peaks and dips that centres can miss. The margin of one cell is there because a feature
        may extend into a neighbour by too little to be found.
    edges : CellSet
        The other cut cells, whose values the centres around them represent.
    """

    def __init__(
        self, sensor: Sensor, probe: Distribution, grid: Grid, first: FeatureSearch | None
    ) -> None:
        self.grid = grid
        self.narrow_features = CellSet(grid, np.empty(0, dtype=np.intp), margin=1)
        self.edges = CellSet(grid, np.empty(0, dtype=np.intp))
        self._sensor, self._probe, self._first = sensor, probe, first
        self._has_parameters = type(probe).list_parameters is not Distribution.list_parameters
        self._measurement_count = 0
        self._extremes: list[Array] = []
        self._whole_grid = 0, grid.shape[0], 0, grid.shape[1]
        self._has_had_full_search = False
        self._searched: Window | None = None

    @property
    def is_complete(self) -> bool:
        return self._searched == self._whole_grid or self.moving_features.are_integrable

    def register_measurement(self, measurement: Array) -> None:
        """Count a measurement, and restart the search if it may reveal other features."""
        self._measurement_count += 1
        if self._has_parameters:
            return
        if self._extremes:
            if measurement.shape != self._extremes[0].shape:  # the log rejects it
                return
            low, high = np.min(self._extremes, axis=0), np.max(self._extremes, axis=0)
            if not ((measurement < 2 * low - high) | (measurement > 2 * high - low)).any():
                return
        self._extremes.append(measurement)
        self._searched = None

    def choose_window(self, cells: CellGeometry, log_posterior: Array) -> Window | None:
        """Return the next window to search, given a bound on each cell's log posterior, or None."""
        is_repeated = self._measurement_count >= FULL_SEARCH_MEASUREMENT_COUNT
        if (is_repeated or self._first is None) and not self._has_had_full_search:
            return self._whole_grid
        area_fractions = cells[2] * cells[3] / math.prod(self.grid.cell)
        log_posterior = log_posterior - np.log(np.minimum(area_fractions, 1))  # per base cell
        bottom, top, left, right = find_index_ranges(self.grid, cells)
        for threshold in (-NEGLIGIBLE_NATS, math.log(SIGNIFICANT_PROBABILITY)):
            matters = log_posterior > threshold
            if not matters.any():
                return None if self._searched else EMPTY_WINDOW
            rows, columns = matters.any(axis=1, keepdims=True), matters.any(axis=0, keepdims=True)
            window = bottom[rows].min(), top[rows].max(), left[columns].min(), right[columns].max()
            if (window[1] - window[0]) * (window[3] - window[2]) <= MAX_CHEAP_SEARCH_CELLS:
                break
        old = self._searched or EMPTY_WINDOW
        window = (
            min(window[0], old[0]),
            max(window[1], old[1]),
            min(window[2], old[2]),
            max(window[3], old[3]),
        )
        return None if window == old else window

    def search_window(self, window: Window) -> Array:
        """Search the new part of `window`. Return points in new narrow features, (2, count)."""
        pending = np.zeros(self.grid.shape, dtype=bool)
        pending[window[0] : window[1], window[2] : window[3]] = True
        if old := self._searched:
            pending[old[0] : old[1], old[2] : old[3]] = False
        elif self._first is not None:
            pending.flat[self._first.narrow_features.indices] = True
        pending.flat[self.narrow_features.indices] = False
        node_counts = DETECTION_NODE_COUNT, MIN_NODE_COUNT
        cells = np.flatnonzero(pending)
        cut_cells = search_cut_cells(self._find_cut_cells, self.grid, cells, *node_counts)[0]
        narrow, points = search_cut_cells(self._find_narrow, self.grid, cut_cells, *node_counts)
        self.edges = self.edges.add_cells(np.setdiff1d(cut_cells, narrow))
        self.narrow_features = self.narrow_features.add_cells(narrow)
        self._has_had_full_search |= window == self._whole_grid
        self._searched = window
        return points

    @cached_property
    def moving_features(self) -> MovingFeatures:
        """Sample measurements at random positions, and test a cell centred on each position."""
        has_own_bound = type(self._probe).log_optimistic is not Distribution.log_optimistic
        if self._has_parameters or has_own_bound:
            return MovingFeatures()
        rng = np.random.default_rng(0)
        low, high = np.reshape(self.grid.extent, (2, 2)).T
        half_cell = np.array(self.grid.cell) / 2
        positions = low + half_cell + rng.random((TRIAL_COUNT, 2)) * (high - low - 2 * half_cell)
        try:
            samples = sample_measurements(self._sensor, positions, rng)[1]
            measurements = [self._probe.accept(sample) for sample in samples]
        except NotImplementedError, ValueError:  # a distribution that cannot sample has no trials
            return MovingFeatures()

        def run_trials(x: Array, y: Array, rule: LatticeRule) -> tuple[Array, Array, Array]:
            x, y = np.column_stack([x, positions[:, 0]]), np.column_stack([y, positions[:, 1]])
            values = np.zeros(x.shape)
            for index, measurement in enumerate(measurements):
                if measurement is not None:
                    distribution = self._sensor.distribution(x[index], y[index])
                    values[index] = distribution.log_density(measurement)
            return _classify_trials(values, rule)

        sizes = np.broadcast_to(2 * half_cell, positions.shape)
        trials = reduce_over_cells(run_trials, positions.T, sizes.T, DETECTION_NODE_COUNT)
        return MovingFeatures(*(bool(sum(flags) >= MIN_TRIAL_DETECTIONS) for flags in trials))

    def _evaluate_fields(self, x: Array, y: Array) -> list[Array]:
        """Return the fields whose smoothness is tested, each with the shape of `x`."""
        distribution = self._sensor.distribution(x, y)
        fields = distribution.list_parameters()
        fields = fields or [distribution.log_density(value) for value in self._extremes[-2:]]
        return [np.broadcast_to(values, x.shape) for values in fields]

    def _find_cut_cells(self, x: Array, y: Array, rule: LatticeRule) -> tuple[Array, Array]:
        fields = self._evaluate_fields(x, y)
        is_cut = np.any([find_irregular_cells(values, rule) for values in fields], axis=0)
        if self.moving_features.have_zeros:  # they are averaged anew for each measurement
            is_cut &= np.isfinite(np.array(fields)).all(axis=(0, 2))
        return is_cut, fields[0]

    def _find_narrow(self, x: Array, y: Array, rule: LatticeRule) -> tuple[Array, Array]:
        """Flag the cut cells with a maximum or minimum that few centres around them reach."""
        rows, columns = np.array(self.grid.index(x[:, :1], y[:, :1])) + _STENCIL
        is_inside = (rows >= 0) & (rows < self.grid.shape[0])
        is_inside &= (columns >= 0) & (columns < self.grid.shape[1])
        centres = self.grid.xs.take(columns, mode="clip"), self.grid.ys.take(rows, mode="clip")
        required = MIN_PLATEAU_CENTRES * is_inside.mean(axis=1)  # fewer at the boundary
        fields = self._evaluate_fields(x, y)
        is_narrow = np.zeros(len(x), dtype=bool)
        for values, around in zip(fields, self._evaluate_fields(*centres), strict=True):
            for reaches_extreme in (
                around >= values.max(axis=1, keepdims=True) - MIN_RESIDUAL,
                around <= values.min(axis=1, keepdims=True) + MIN_RESIDUAL,
            ):
                is_narrow |= (reaches_extreme & is_inside).sum(axis=1) < required
        return is_narrow, fields[0]


@dataclass(eq=False)
class SensorChannel:
    """A sensor, and what a filter has established about it.

    Attributes
    ----------
    sensor : Sensor
    probe : Distribution
        Its distribution at two corners or on a lattice, to parse measurements and bound densities.
    is_builtin : bool
        Whether its class is in `sensors.py`. It then needs no search for NaN, zeros or features.
    features : FeatureSearch or None
        For a user-defined sensor: where its likelihood has sub-cell features.
    fingerprint : SensorFingerprint or None
        For a user-defined sensor, set once a measurement has passed the check for NaN.
    """

    sensor: Sensor
    probe: Distribution
    is_builtin: bool
    features: FeatureSearch | None = None
    fingerprint: SensorFingerprint | None = None

    def has_sensor_changed(self) -> bool:
        if self.fingerprint is None:
            return False
        measurement, points, digest = self.fingerprint
        return fingerprint_sensor(self.sensor, measurement, points) != digest

    def require_unchanged(self) -> None:
        if self.has_sensor_changed():
            raise checks.build_mutation_error(f"the sensor {type(self.sensor).__name__}")

    def search_features(self, cells: CellGeometry, log_posterior: Array) -> None:
        """Extend the search to the `cells` that matter, and the fingerprint to new features."""
        assert self.features is not None and self.fingerprint is not None
        window = self.features.choose_window(cells, log_posterior)
        if window is None:
            return
        self.require_unchanged()
        new_points = self.features.search_window(window)
        if not new_points.size:
            return
        measurement, points, _ = self.fingerprint
        points = np.hstack([points, new_points])
        digest = fingerprint_sensor(self.sensor, measurement, points)
        self.fingerprint = SensorFingerprint(measurement, points, digest)

    def build_distribution(self, x: Array, y: Array) -> Distribution:
        """Return the sensor's distribution, for measurements that were logged earlier."""
        self.require_unchanged()
        return self.sensor.distribution(x, y)

    @property
    def has_subcell_peaks(self) -> bool:
        """Whether the likelihood has peaks that are too narrow for quadrature to find."""
        return self.features is not None and self.features.moving_features.are_too_narrow


class ChannelRegistry:
    """Validates measurements, and maps each sensor to its channel."""

    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        self._corners = grid.xs[[0, -1]], grid.ys[[0, -1]]
        x, y = (
            centres[:: math.ceil(len(centres) / MAX_PROBE_POSITIONS_PER_AXIS)]
            for centres in (grid.xs, grid.ys)
        )
        self._probe_lattice = x[None, :], y[:, None]
        self._channels: dict[Hashable, SensorChannel] = {}
        self._first_searches: dict[type, FeatureSearch] = {}  # by the sensor's class

    def validate_measurement(
        self, sensor: Sensor, measurement: Measurement
    ) -> tuple[SensorChannel, Array | None]:
        """Return the sensor's channel and a parsed copy of the measurement, None if missing."""
        channel = self._get_or_create_channel(sensor)
        parsed = channel.probe.accept(measurement)
        is_validated = channel.fingerprint is not None and channel.probe.has_full_support
        is_trusted = channel.is_builtin or is_validated
        if parsed is not None and not is_trusted:
            self._validate_likelihood(channel, parsed)
        if parsed is not None and channel.features is not None:
            channel.features.register_measurement(parsed)
        return channel, parsed

    def _get_or_create_channel(self, sensor: Sensor) -> SensorChannel:
        is_builtin = is_builtin_sensor(sensor)
        # A subclass may inherit an equality that ignores its own attributes, so use its identity.
        key = sensor if is_builtin else id(sensor)
        channel = self._channels.get(key)
        if channel is not None and not is_builtin:
            is_same = channel.sensor is sensor  # an unpickled registry has obsolete ids
            channel = channel if is_same and not channel.has_sensor_changed() else None
        if channel is None:
            positions = self._corners if is_builtin else self._probe_lattice
            probe = get_distribution(sensor, *positions)
            channel = self._channels[key] = SensorChannel(sensor, probe, is_builtin)
            if not is_builtin:
                first = self._first_searches.get(type(sensor))
                channel.features = FeatureSearch(sensor, probe, self._grid, first)
                self._first_searches.setdefault(type(sensor), channel.features)
        return channel

    def _validate_likelihood(self, channel: SensorChannel, measurement: Array) -> None:
        """Raise on a NaN or +inf log likelihood now, before the measurement enters the log."""
        x, y, log_likelihood = np.broadcast_arrays(
            *self._probe_lattice, channel.probe.log_density(measurement)
        )
        invalid = ~(log_likelihood < np.inf)
        if invalid.any():
            raise ValueError(
                f"the likelihood of a reading must not be NaN or infinite, but "
                f"{type(channel.sensor).__name__}'s is {log_likelihood[invalid][0]} "
                f"at ({x[invalid][0]:g}, {y[invalid][0]:g})"
            )
        if channel.fingerprint is None:
            # The peak is included because a narrow one may lie between the other points.
            peak = log_likelihood.argmax()
            points = np.column_stack([self._grid.probe_points, (x.flat[peak], y.flat[peak])])
            digest = fingerprint_sensor(channel.sensor, measurement, points)
            channel.fingerprint = SensorFingerprint(measurement, points, digest)


@dataclass
class _ChannelBuffer:
    """One channel's measurements: their `shape` and `size`, log `indices` and packed `values`."""

    shape: tuple[int, ...]
    size: int
    indices: array.array = field(default_factory=lambda: array.array("q"))
    values: array.array = field(default_factory=lambda: array.array("d"))


class MeasurementLog:
    """Measurements in order of arrival. Only the last can be removed, if it proves impossible.

    Attributes
    ----------
    channels : list of SensorChannel
        The channel of each measurement.
    log_likelihood_bound : float
        An upper bound, over all positions, on the joint log likelihood of the measurements.
    """

    def __init__(self) -> None:
        self.channels: list[SensorChannel] = []
        self.log_likelihood_bound = 0.0
        self._buffers: dict[SensorChannel, _ChannelBuffer] = {}

    def __len__(self) -> int:
        return len(self.channels)

    def __copy__(self) -> MeasurementLog:
        clone = MeasurementLog()
        clone.channels = self.channels.copy()
        clone.log_likelihood_bound = self.log_likelihood_bound
        for channel, buffer in self._buffers.items():
            clone._buffers[channel] = _ChannelBuffer(
                buffer.shape, buffer.size, buffer.indices[:], buffer.values[:]
            )
        return clone

    def append(self, channel: SensorChannel, measurement: Array) -> None:
        buffer = self._buffers.get(channel)
        if buffer is None:
            buffer = self._buffers[channel] = _ChannelBuffer(measurement.shape, measurement.size)
        elif measurement.shape != buffer.shape:
            allowed = f"{buffer.shape} as before"
            raise checks.build_error("the reading's shape", allowed, measurement.shape)
        buffer.indices.append(len(self.channels))
        buffer.values.frombytes(measurement.tobytes())
        self.channels.append(channel)
        self.log_likelihood_bound += channel.probe.compute_log_density_bound(measurement)

    def append_or_roll_back(
        self, channel: SensorChannel, measurement: Array, compute_posterior: Callable[[], object]
    ) -> None:
        """Append a measurement, and roll it back if it is impossible.

        Unless the distribution has full support, `compute_posterior` is called immediately. If it
        raises, the measurement is removed and the exception propagates.
        """
        previous_bound = self.log_likelihood_bound
        self.append(channel, measurement)
        if channel.probe.has_full_support:
            return
        try:
            compute_posterior()
        except BaseException:
            buffer = self._buffers[self.channels.pop()]
            buffer.indices.pop()
            del buffer.values[-buffer.size :]
            self.log_likelihood_bound = previous_bound
            raise

    def iter_batches(self, start: int, stop: int) -> Iterator[tuple[SensorChannel, Array]]:
        """Yield the measurements [start:stop] as one stacked array per channel."""
        for channel in dict.fromkeys(self.channels[start:stop]):
            buffer = self._buffers[channel]
            first = bisect_left(buffer.indices, start) * buffer.size
            last = bisect_left(buffer.indices, stop) * buffer.size
            yield channel, np.frombuffer(buffer.values[first:last]).reshape(-1, *buffer.shape)

    def iter_measurements(self, start: int, stop: int) -> Iterator[tuple[SensorChannel, Array]]:
        """Yield the measurements [start:stop] singly, grouped by channel rather than in order."""
        for channel, batch in self.iter_batches(start, stop):
            yield from ((channel, batch[index, ...]) for index in range(len(batch)))


def _classify_trials(log_values: Array, rule: LatticeRule) -> tuple[Array, Array, Array]:
    """Return the fields of `MovingFeatures` for each trial.

    `log_values` is (trials, nodes + 1). The last column is where the measurement was sampled.
    """
    has_zeros = ~np.isfinite(log_values).all(axis=1)
    log_values = np.where(has_zeros[:, None], 0, log_values)
    is_irregular = find_irregular_cells(log_values[:, :-1], rule)
    has_feature = is_irregular & (np.ptp(log_values, axis=1) > MIN_TRIAL_RANGE)
    floor, median, shoulder = np.quantile(log_values, [0.1, 0.5, 1 - MIN_PEAK_AREA], axis=1)
    is_narrow = (log_values[:, -1] > shoulder + PEAK_NATS) & (median < floor + MAX_BACKGROUND_NATS)
    return has_feature & ~is_narrow, is_narrow, has_zeros
