"""The log likelihood of logged measurements, Σₖ log p(zₖ | x), at points or over cells.

A cell normally takes the value at its centre (the midpoint rule). The likelihood of a user-defined
sensor is instead averaged by Fibonacci-lattice quadrature over each cut cell: one that holds a
sub-cell feature, or the boundary of the support. The midpoint rule would miss a peak or a sliver of
support between the centres, which may contain the target.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from .. import bayes
from .._utils.arrays import Array
from ..densities.quadrature import (
    DETECTION_NODE_COUNT,
    CellSet,
    LatticeRule,
    find_irregular_cells,
    reduce_over_cells,
)
from ..distributions.base import Distribution
from ..sensors import Sensor
from .measurement_log import NEGLIGIBLE_NATS, FeatureSearch, MeasurementLog, SensorChannel

#: An evaluator caches distributions for at most this many sensors, and positions over all sensors.
MAX_CACHED_SENSORS, MAX_CACHED_POSITIONS = 32, 4_200_000
#: In nats: the assumed excess of the cell average of a product over the product of two averages.
DOUBLE_CUT_EXCESS = 1.1
#: Quadrature nodes per cell for a likelihood with bounded support, besides the four corners.
SUPPORT_NODE_COUNT = 13
#: Measurements sampled across a cell are discontinuous, as a bearing is at north, if one gap
#: between them reaches this fraction of their range.
MAX_CONTINUOUS_GAP = 0.5
#: A cell of at most this size, in base cells, needs only `SMALL_CELL_NODE_COUNT` nodes to be
#: sampled as densely as in the search for features.
MAX_SMALL_CELL_SIZE, SMALL_CELL_NODE_COUNT = 0.3, 21
#: In base cells. The nodes of a larger cell could miss a feature, so it gets a bound instead.
MAX_INTEGRATED_CELL_SIZE = 1.01
#: An average that fewer nodes dominate is unreliable, and would hide the slope towards the peak.
MIN_EFFECTIVE_NODES = 1.5
#: In nats. A cut cell has a sub-cell peak if its maximum exceeds all neighbouring cells by more.
MAX_EDGE_EXCESS = 1.0
#: At an edge between wide regions, the midpoint rule suffices for cells with less probability.
MIN_EDGE_CELL_PROBABILITY = 2e-3


class LogLikelihood(NamedTuple):
    """A log likelihood at points or over cells.

    Attributes
    ----------
    values : ndarray
        The log likelihood at each position.
    subcell_excess : ndarray or None
        How much higher it may be elsewhere in each cell, in nats. None if the centres suffice.
    cut_cells : ndarray of bool or None
        The cells with a feature or the boundary of the support. Their values are cell averages.
    """

    values: Array
    subcell_excess: Array | None = None
    cut_cells: Array | None = None

    def combine(self, other: LogLikelihood) -> LogLikelihood:
        """Return the joint log likelihood of independent measurements."""
        return LogLikelihood(
            self.values + other.values,
            add_optional(self.subcell_excess, other.subcell_excess),
            add_optional(self.cut_cells, other.cut_cells),
        )

    def combine_conservatively(self, other: LogLikelihood) -> LogLikelihood:
        """Like `combine`, with an excess in cells cut by both, where the overlap is unknown."""
        joint = self.combine(other)
        if self.cut_cells is None or other.cut_cells is None:
            return joint
        excess = DOUBLE_CUT_EXCESS * (self.cut_cells & other.cut_cells)
        return joint._replace(subcell_excess=add_optional(joint.subcell_excess, excess))


@dataclass
class _Update:
    """One channel's `measurements`, and their log likelihood `term` at the centres of the cells.

    The cells have the given `shape`. Their log mass is `get_log_mass()` plus the `previous` terms.
    """

    channel: SensorChannel
    measurements: Array
    term: LogLikelihood
    previous: LogLikelihood | None
    get_log_mass: Callable[[], Array] | None
    shape: tuple[int, ...]

    @cached_property
    def ceiling(self) -> float:
        """A bound on the log likelihood anywhere; only an estimate for an unbounded density."""
        bound = sum(map(self.channel.probe.compute_log_density_bound, self.measurements))
        return bound if bound < math.inf else max(float(self.term.values.max()), 0)

    @property
    def log_posterior(self) -> Array:
        return self._log_weights + self.term.values

    @property
    def log_posterior_bound(self) -> Array:
        """The log posterior probability that each cell would have with the `ceiling`."""
        return self._log_weights + self.ceiling

    @cached_property
    def _log_weights(self) -> Array:
        """The log of each cell's mass divided by the evidence."""
        log_mass = np.zeros(self.shape) + (0 if self.get_log_mass is None else self.get_log_mass())
        if self.previous is not None:
            log_mass += self.previous.values
        try:
            return log_mass - bayes.log_sum_exp(log_mass + self.term.values)
        except bayes.ImpossibleMeasurementError:  # the support may lie between any centres
            return np.where(log_mass > -np.inf, 0, log_mass)


class PointEvaluator:
    """Evaluates likelihoods at fixed points, and caches each sensor's distribution there."""

    def __init__(self, x: Array, y: Array) -> None:
        self.x, self.y = x, y
        self._distributions: dict[SensorChannel, Distribution] = {}

    def evaluate_measurements(
        self, log: MeasurementLog, start: int = 0, stop: int | None = None
    ) -> LogLikelihood:
        """Return the joint log likelihood of the measurements [start:stop]."""
        joint = None
        for channel, measurements in log.iter_batches(start, len(log) if stop is None else stop):
            term = self._evaluate_batch(channel, measurements)
            joint = term if joint is None else joint.combine(term)
        return joint or LogLikelihood(np.zeros(()))

    def get_distribution(self, channel: SensorChannel) -> Distribution:
        distribution = self._distributions.get(channel)
        if distribution is None:
            distribution = channel.build_distribution(self.x, self.y)
            position_count = np.broadcast(self.x, self.y).size
            capacity = min(MAX_CACHED_SENSORS, MAX_CACHED_POSITIONS // position_count)
            if len(self._distributions) < capacity:
                self._distributions[channel] = distribution
        return distribution

    def _evaluate_batch(self, channel: SensorChannel, measurements: Array) -> LogLikelihood:
        values = self.get_distribution(channel).compute_log_likelihood(measurements)
        return LogLikelihood(values if channel.is_builtin else _exclude_invalid(values))


class CellEvaluator(PointEvaluator):
    """Evaluates likelihoods over a lattice of cells, [iy, ix, ...], given their centres and sizes.

    With `conservative`, every cell that is too large for a sensor gets a `subcell_excess`. Without
    it, the caller is responsible for the peaks that the gradient between centres reveals.
    """

    def __init__(
        self, x: Array, y: Array, width: Array, height: Array, *, conservative: bool = False
    ) -> None:
        super().__init__(x, y)
        self.width, self.height = width, height
        self._geometry = x, y, width, height
        self._is_conservative = conservative
        self._overlaps: dict[CellSet, Array | None] = {}

    def evaluate_measurements(
        self,
        log: MeasurementLog,
        start: int = 0,
        stop: int | None = None,
        get_log_mass: Callable[[], Array] | None = None,
    ) -> LogLikelihood:
        """Return the joint log likelihood of the measurements [start:stop].

        `get_log_mass` returns the cells' log mass before them, which directs the work on sub-cell
        features to the cells that matter. By default the mass is uniform.
        """
        combine = (
            LogLikelihood.combine_conservatively if self._is_conservative else LogLikelihood.combine
        )
        joint: LogLikelihood | None = None
        for channel, measurements in log.iter_batches(start, len(log) if stop is None else stop):
            term = self._evaluate_batch(channel, measurements)
            if channel.features is not None:
                shape = np.broadcast(*self._geometry).shape
                update = _Update(channel, measurements, term, joint, get_log_mass, shape)
                term = self._resolve_features(update)
            joint = term if joint is None else combine(joint, term)
        return joint or LogLikelihood(np.zeros(()))

    def _evaluate_batch(self, channel: SensorChannel, measurements: Array) -> LogLikelihood:
        distribution = self.get_distribution(channel)
        values = distribution.compute_log_likelihood(measurements)
        if self._is_conservative:
            bound = distribution.compute_cell_bound(measurements)
        else:
            bound = distribution.log_optimistic(measurements)
        if channel.is_builtin:
            return LogLikelihood(values, None if bound is None else bound - values)

        values = _exclude_invalid(values)
        if not channel.probe.has_full_support:
            if values.min() == -np.inf:
                return self._average_support(channel, measurements, values)
            if bound is None and self._is_conservative:
                shape = np.broadcast(self.x, self.y).shape
                bound = _estimate_bound_from_curvature(np.broadcast_to(values, shape))
        if bound is None:
            return LogLikelihood(values)
        with np.errstate(invalid="ignore"):
            return LogLikelihood(values, np.nan_to_num(bound - values, posinf=0))

    def _resolve_features(self, update: _Update) -> LogLikelihood:
        """Return the term of `update`, corrected in the cells that overlap sub-cell features."""
        channel, term, search = update.channel, update.term, update.channel.features
        assert search is not None
        if not search.is_complete:
            channel.search_features(self._geometry, update.log_posterior_bound)
        narrow, edges = self._find_feature_cells(update, search)
        if narrow is None and edges is None:
            return term
        narrow = np.zeros(update.shape, dtype=bool) if narrow is None else narrow
        sizes = np.maximum(self.width / search.grid.cell[0], self.height / search.grid.cell[1])
        is_bounded = narrow & (sizes > MAX_INTEGRATED_CELL_SIZE)
        if self._is_conservative:  # unlike a mesh, a rectilinear grid has no inactive cells
            is_bounded |= narrow & (update.log_posterior_bound < -NEGLIGIBLE_NATS)
        selected = (narrow if edges is None else narrow | edges) & ~is_bounded
        values, maxima, is_cut = self._integrate_cells(update, selected, sizes)
        if self._is_conservative and selected.any():
            # Refinement can expose a peak, but never removes the high side of an edge.
            narrow = narrow & (maxima > _dilate_values(values) + MAX_EDGE_EXCESS)
        maxima = np.where(is_bounded, update.ceiling, maxima)
        has_excess = (narrow | is_bounded) & (maxima > values) & (values > -np.inf)
        excess = np.subtract(maxima, values, out=np.zeros(update.shape), where=has_excess)
        if term.subcell_excess is not None:
            is_obsolete = is_cut & (term.cut_cells is None)  # it was relative to the centre value
            excess = np.where(is_obsolete, excess, np.maximum(excess, term.subcell_excess))
        cut_cells = add_optional(term.cut_cells, is_cut if is_cut.any() else None)
        return LogLikelihood(values, excess if excess.any() else None, cut_cells)

    def _find_feature_cells(
        self, update: _Update, search: FeatureSearch
    ) -> tuple[Array | None, Array | None]:
        """Return masks of the cells at narrow features, and of the probable cells at edges."""
        if search.moving_features.are_integrable:
            return np.ones(update.shape, dtype=bool), None
        edges = self._get_overlap(search.edges)
        if edges is not None:
            edges = edges & (
                _dilate_values(update.log_posterior) > math.log(MIN_EDGE_CELL_PROBABILITY)
            )
            edges = edges if edges.any() else None
        return self._get_overlap(search.narrow_features), edges

    def _get_overlap(self, cell_set: CellSet) -> Array | None:
        if cell_set in self._overlaps:
            return self._overlaps[cell_set]
        overlap = cell_set.find_overlapping_cells(self._geometry)
        if len(cell_set.indices) and len(self._overlaps) < MAX_CACHED_SENSORS:
            self._overlaps[cell_set] = overlap
        return overlap

    def _integrate_cells(
        self, update: _Update, selected: Array, sizes: Array
    ) -> tuple[Array, Array, Array]:
        """Integrate over the `selected` cells, whose longer sides in base cells are `sizes`.

        Return all cells' log likelihoods, their maxima, and a mask of those that are averages.
        """
        values = np.broadcast_to(update.term.values, update.shape).copy()
        maxima, is_cut = values.copy(), np.zeros(update.shape, dtype=bool)
        integrate = partial(_integrate_likelihood, update.channel.sensor, update.measurements)
        if selected.any():
            update.channel.require_unchanged()
        for cells, node_count in (
            (selected & (sizes <= MAX_SMALL_CELL_SIZE), SMALL_CELL_NODE_COUNT),
            (selected & (sizes > MAX_SMALL_CELL_SIZE), DETECTION_NODE_COUNT),
        ):
            if cells.any():
                geometry = np.array([side[cells] for side in np.broadcast_arrays(*self._geometry)])
                means, peaks, is_irregular, is_reliable = reduce_over_cells(
                    integrate, geometry[:2], geometry[2:], node_count
                )
                centre_values = values[cells]
                is_cut[cells] = is_irregular & (is_reliable | (centre_values == -np.inf))
                values[cells] = np.where(is_cut[cells], means, centre_values)
                maxima[cells] = np.where(is_irregular, peaks, centre_values)
        return values, maxima, is_cut

    def _average_support(
        self, channel: SensorChannel, measurements: Array, centre_values: Array
    ) -> LogLikelihood:
        """Replace `centre_values` with averages in the cells where the likelihood has zeros."""
        geometry = np.broadcast_arrays(*self._geometry)
        cells = np.reshape(geometry, (4, -1))
        average = partial(_average_support, channel.sensor, measurements, np.random.default_rng(0))
        averages = reduce_over_cells(average, cells[:2], cells[2:], SUPPORT_NODE_COUNT)
        log_means, excess, has_zero = (array.reshape(geometry[0].shape) for array in averages)
        has_zero = has_zero | (centre_values == -np.inf)
        values = np.where(has_zero, log_means, centre_values)
        cut_cells = has_zero & (log_means > -np.inf)
        return LogLikelihood(values, excess if excess.any() else None, cut_cells)


def add_optional(left: Array | None, right: Array | None) -> Array | None:
    """Add two arrays (for booleans, their union), with None as the identity."""
    if left is None:
        return right
    return left if right is None else left + right


def _exclude_invalid(log_likelihood: Array) -> Array:
    """Map NaN and +inf to -inf, so that a position that validation missed cannot corrupt sums."""
    return np.where(log_likelihood < np.inf, log_likelihood, -np.inf)


def _estimate_bound_from_curvature(log_likelihood: Array) -> Array:
    """Estimate the maximum within each cell from second differences between the centres.

    This is exact for a Gaussian peak of any width, which no affordable set of nodes would locate.
    """
    bound = log_likelihood.copy()
    for values, raised in ((log_likelihood, bound), (log_likelihood.T, bound.T)):
        with np.errstate(invalid="ignore"):
            raised[1:-1] += np.fmax(values[1:-1] - (values[:-2] + values[2:]) / 2, 0)
    return np.minimum(bound, log_likelihood.max())


def _dilate_values(values: Array) -> Array:
    """Return the maximum of `values`, [iy, ix, ...], over each cell's 3 × 3 neighbourhood."""
    for _ in range(2):
        padded = np.concatenate([values[:1], values, values[-1:]])
        values = np.maximum(np.maximum(padded[:-2], padded[2:]), values).swapaxes(0, 1)
    return values


def _average_log_values(log_values: Array, rule: LatticeRule) -> tuple[Array, Array]:
    """Return the log of each cell's mean, and its maximum, given `log_values`, (cells, nodes)."""
    maxima = np.maximum(log_values.max(axis=1), -np.finfo(float).max)
    scaled = np.exp(log_values - maxima[:, None])
    return maxima + bayes.log_allow_zero(scaled @ rule.weights), maxima


def _integrate_likelihood(
    sensor: Sensor, measurements: Array, x: Array, y: Array, rule: LatticeRule
) -> tuple[Array, Array, Array, Array]:
    """Return each cell's log mean and maximum, and masks of irregular cells and reliable means."""
    log_values = _exclude_invalid(sensor.distribution(x, y).compute_log_likelihood(measurements))
    log_values = np.broadcast_to(log_values, x.shape)
    log_means, maxima = _average_log_values(log_values, rule)
    is_reliable = log_means > maxima + math.log(MIN_EFFECTIVE_NODES * rule.weights[0])
    return log_means, maxima, find_irregular_cells(log_values, rule), is_reliable


def _average_support(
    sensor: Sensor,
    measurements: Array,
    rng: np.random.Generator,
    x: Array,
    y: Array,
    rule: LatticeRule,
) -> tuple[Array, Array, Array]:
    """Average a likelihood with bounded support over cells with the nodes (x, y).

    Returns, per cell: the log of the average, the sub-cell excess of slivers that contain no node,
    and whether the likelihood is zero at some node. Distinct measurements are averaged separately,
    so a cell keeps a nonzero likelihood as long as each of them allows some part of it.
    """
    distribution = sensor.distribution(x, y)
    samples = _NodeSamples(distribution.sample(rng), x.shape, measurements.shape[1:])
    log_joint, excess = np.zeros((2, len(x)))
    has_zero = np.zeros(len(x), dtype=bool)
    distinct, counts = np.unique(measurements, axis=0, return_counts=True)
    for measurement, count in zip(distinct, counts, strict=True):
        log_density = _exclude_invalid(distribution.log_density(measurement))
        node_values = count * np.broadcast_to(log_density, x.shape)
        log_mean = _average_log_values(node_values, rule)[0]
        # A sliver of support between the nodes counts as one node, until finer cells find it.
        slivers = samples.find_bracketing_cells(measurement, candidates=log_mean == -np.inf)
        if len(slivers):
            first_node = np.s_[slivers[0], :1]
            typical = _sample_log_density(sensor, x[first_node], y[first_node], rng)
            log_mean[slivers] = count * typical - math.log(SUPPORT_NODE_COUNT)
            excess[slivers] += math.log(SUPPORT_NODE_COUNT)
        log_joint += log_mean
        has_zero |= node_values.min(axis=1) == -np.inf
    return log_joint, excess, has_zero


class _NodeSamples:
    """One sampled measurement per quadrature node, stored as (nodes, cells, components)."""

    def __init__(
        self, samples: Array, node_shape: tuple[int, ...], measurement_shape: tuple[int, ...]
    ) -> None:
        samples = np.broadcast_to(np.asarray(samples, dtype=float), node_shape + measurement_shape)
        self._samples = samples.reshape(*node_shape, -1).swapaxes(0, 1).copy()
        self._minima, self._maxima = self._samples.min(axis=0), self._samples.max(axis=0)

    def find_bracketing_cells(self, measurement: Array, candidates: Array) -> Array:
        """Return the candidate cells whose samples bracket `measurement` without a discontinuity.

        Such a cell is assumed to contain a position that produces the measurement.
        """
        components = measurement.ravel()
        is_bracketed = (self._minima < components) & (components < self._maxima)
        cells = np.flatnonzero(candidates & is_bracketed.all(axis=1))
        max_gaps = np.diff(np.sort(self._samples[:, cells], axis=0), axis=0).max(axis=0)
        ranges = self._maxima[cells] - self._minima[cells]
        return cells[(max_gaps < MAX_CONTINUOUS_GAP * ranges).all(axis=1)]


def _sample_log_density(sensor: Sensor, x: Array, y: Array, rng: np.random.Generator) -> float:
    """Return the log density of a measurement sampled at (x, y): a typical value in the support."""
    distribution = sensor.distribution(x, y)
    return float(np.max(_exclude_invalid(distribution.log_density(distribution.sample(rng)[0]))))
