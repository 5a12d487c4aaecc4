"""Cell averages by Fibonacci-lattice quadrature, where the midpoint rule is not accurate enough.

With consecutive Fibonacci numbers m < n, the nodes in the unit square are

    ((i + ½) / n, ((i m mod n) + ½) / n),   i = 0 … n - 1,

so no two have the same x or y. They have equal weights, and the four corners are added with a small
weight. A cut cell is one in which a low-order polynomial does not fit the function's log.

Priors and likelihoods are treated alike: `search_cut_cells` finds the cut cells of the base grid
once, and `reduce_over_cells` then integrates over whichever cells overlap them. `PriorQuadrature`
does so for a prior that is a function of x and y, and `likelihood` for a user-defined sensor.
"""

import hashlib
import inspect
import io
import pickle
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .._utils import checks
from .._utils.arrays import Array, clamp
from .._utils.seeds import sample_categorical
from ..grid import Grid

FIBONACCI_NUMBERS = [round(((1 + 5**0.5) / 2) ** index / 5**0.5) for index in range(2, 25)]
#: Any straight boundary through a cell cuts off a corner, so each corner gets this small weight.
CORNER_WEIGHT = 1e-3
#: In cells, from the centre. Just inside, so that a boundary along a cell edge cuts off no corner.
CORNER_OFFSET = 0.5 - 1e-7
#: Nodes per function call: few enough to stay in the CPU cache.
NODES_PER_BATCH = 16_384
#: In nats. A cell is cut if the log deviates this much from bilinear interpolation of the corners.
MAX_LOG_DEVIATION = 0.2
#: A likelihood is raised to the power of many measurements, so its test is relative: a cell is cut
#: if a cubic misses by this fraction of the range, as for a Gaussian bump narrower than a cell.
MAX_RELATIVE_RESIDUAL = 3e-3
#: In nats or sigmas. Smaller residuals need about a million measurements to matter.
MIN_RESIDUAL = 1e-3
#: The most nodes in cut cells at which a function is compared with its earlier values.
MAX_FEATURE_POINTS = 256

#: Nodes per cell in the search for cut cells. They detect a feature a tenth of a cell wide.
DETECTION_NODE_COUNT = 144
#: Nodes for the average over a whole cut cell.
CUT_CELL_NODE_COUNT = 987
#: The fewest nodes for the average over a small part of a cut cell.
MIN_NODE_COUNT = 13
#: If few cells are cut, they divide this many nodes, so that a small feature gets hundreds.
CUT_CELL_NODE_BUDGET = 300_000
#: Nodes per cell on the boundary of an `IndicatorPrior`. The cell corners locate that boundary.
INDICATOR_NODE_COUNT = 34
#: In nodes. A sliver of a cell that contains no node counts as this fraction of one.
SLIVER_NODE_FRACTION = 0.25
#: The most nodes in one pass over the grid. Large grids get fewer nodes per cell.
MAX_TOTAL_NODES = 6_000_000
#: Metropolis steps that make a sample follow the prior within its cell.
METROPOLIS_STEPS = 8

type WeightFunction = Callable[[Array, Array], ArrayLike]
#: The x, y, width and height of a lattice of cells. They broadcast to [iy, ix, ...].
type CellGeometry = tuple[Array, Array, Array, Array]
#: Maps the x and y of nodes, (cells, nodes), to arrays with one entry per cell.
type CellReducer = Callable[[Array, Array, LatticeRule], Sequence[Array]]
#: Maps the same to a mask of the cut cells, and the values that were tested, (cells, nodes).
type CellClassifier = Callable[[Array, Array, LatticeRule], tuple[Array, Array]]

#: The search for cut cells is slow, and every run of a sweep needs the same result.
_quadrature_cache: deque[tuple[bytes | None, PriorQuadrature]] = deque(maxlen=2)


class CellAverage(NamedTuple):
    """A function's `mean` over each cell, and a mask of the `cut_cells` (None if none is cut)."""

    mean: Array
    cut_cells: Array | None


class LatticeRule(NamedTuple):
    """Node `offsets` from the centre in cells, (2, nodes), corners last, and their `weights`.

    `cubic_basis`, (nodes, 10), is an orthonormal basis of the cubic polynomials at the nodes.
    """

    offsets: Array
    weights: Array
    cubic_basis: Array


@dataclass(frozen=True)
class IndicatorPrior:
    """A prior that is 1 where `contains(x, y)` and 0 elsewhere, and needs no dense search.

    Either the shape is large and convex, or `find_cut_cells(x, y, width, height)` returns a mask of
    the cells that its boundary intersects.
    """

    contains: WeightFunction
    find_cut_cells: Callable[[Array, Array, Array, Array], Array] | None = None

    def __call__(self, x: Array, y: Array) -> ArrayLike:
        return self.contains(x, y)


class CellSet:
    """Base cells, given by flat `indices`, with a fast test of which other cells overlap them.

    The set is dilated by `margin` cells.
    """

    def __init__(self, grid: Grid, indices: Array, margin: int = 0) -> None:
        self.grid, self.indices, self._margin = grid, indices, margin

    def add_cells(self, indices: Array) -> CellSet:
        if not len(indices):
            return self
        return CellSet(self.grid, np.union1d(self.indices, indices), self._margin)

    def find_overlapping_cells(self, cells: CellGeometry) -> Array | None:
        """Return a mask of the `cells` that overlap the set, or None if none does."""
        if not len(self.indices):
            return None
        first_row, first_column, table = self._summed_area_table
        bottom, top, left, right = find_index_ranges(self.grid, cells)
        bottom = clamp(bottom - (first_row + self._margin), 0, table.shape[0] - 1)
        top = clamp(top - (first_row - self._margin), 0, table.shape[0] - 1)
        left = clamp(left - (first_column + self._margin), 0, table.shape[1] - 1)
        right = clamp(right - (first_column - self._margin), 0, table.shape[1] - 1)
        if not ((top > bottom).any(axis=0) & (right > left).any(axis=1)).any():
            return None
        overlaps = table[top, right] - table[bottom, right] > table[top, left] - table[bottom, left]
        return overlaps if overlaps.any() else None

    @cached_property
    def _summed_area_table(self) -> tuple[int, int, Array]:
        """The first row and column of the set's bounding box, and the table over that box."""
        rows, columns = np.unravel_index(self.indices, self.grid.shape)
        counts = np.zeros((np.ptp(rows) + 2, np.ptp(columns) + 2), dtype=np.int32)
        counts[rows - rows.min() + 1, columns - columns.min() + 1] = 1
        return int(rows.min()), int(columns.min()), counts.cumsum(axis=0).cumsum(axis=1)


class PriorQuadrature:
    """A prior function of x and y, integrated over the cells of the base grid.

    Attributes
    ----------
    centre_values : ndarray, [iy, ix]
        The function at the cell centres.
    cut_cells : ndarray of bool, [iy, ix]
        The cells that the centre value does not represent.
    cell_weights : ndarray, [iy, ix]
        The cell average in cut cells, and the centre value elsewhere. It is not normalized.
    """

    def __init__(self, function: WeightFunction, grid: Grid, centre_values: Array) -> None:
        self.function = function
        self.grid = grid
        self.centre_values = centre_values
        self._probe_points = grid.probe_points  # the search adds points in its features
        open_cells = np.ones(grid.shape, dtype=bool) if grid.walls is None else ~grid.walls
        base_cells = grid.xs[None], grid.ys[:, None], *np.array(grid.cell)
        self._find_cut_cells = (
            function.find_cut_cells if isinstance(function, IndicatorPrior) else None
        )
        if self._find_cut_cells:
            self._nodes_per_cell = INDICATOR_NODE_COUNT
            self.cut_cells = self._find_cut_cells(*base_cells)
        elif isinstance(function, IndicatorPrior):
            self._nodes_per_cell = INDICATOR_NODE_COUNT
            self.cut_cells = self._detect_cut_cells(open_cells, 2)
        else:
            self.cut_cells = self._detect_cut_cells(open_cells, DETECTION_NODE_COUNT)
            # A small feature may extend into a neighbour by too little for the first pass.
            candidates = open_cells & _dilate_mask(self.cut_cells)
            budget_per_cell = CUT_CELL_NODE_BUDGET // max(int(candidates.sum()), 1)
            self._nodes_per_cell = max(CUT_CELL_NODE_COUNT, budget_per_cell)
            self.cut_cells |= self._detect_cut_cells(candidates, self._nodes_per_cell)
        self.cell_weights = self.average_cells(*base_cells).mean
        # The peak is included because a narrow one may lie between the other points.
        row, column = np.unravel_index(self.cell_weights.argmax(), grid.shape)
        self._probe_points = np.column_stack([self._probe_points, (grid.xs[column], grid.ys[row])])
        self._fingerprint = self._compute_fingerprint()

    @classmethod
    def get_or_build(
        cls, function: WeightFunction, grid: Grid, centre_values: Array
    ) -> PriorQuadrature:
        """Reuse a cached instance if the function, its variables and its values are the same."""
        variables = _snapshot_variables(function)
        for cached_variables, cached in list(_quadrature_cache):
            is_same_prior = cached.function is function and cached.grid.extent == grid.extent
            is_same_prior &= variables is not None and variables == cached_variables
            has_same_centres = is_same_prior and np.array_equal(cached.centre_values, centre_values)
            if has_same_centres and not cached.has_function_changed():
                return cached
        quadrature = cls(function, grid, centre_values)
        _quadrature_cache.append((variables, quadrature))
        return quadrature

    def has_function_changed(self) -> bool:
        return self._compute_fingerprint() != self._fingerprint

    def _compute_fingerprint(self) -> bytes:
        return checks.compute_fingerprint(self.function(*self._probe_points.copy()))

    def evaluate_points(self, x: Array, y: Array) -> Array:
        """Return the prior weight at points: zero in walls and outside the grid."""
        x, y = (np.array(values) for values in np.broadcast_arrays(x, y))
        return self._evaluate_function(x, y) * self.grid.is_open(x, y)

    def average_cells(self, x: Array, y: Array, width: Array, height: Array) -> CellAverage:
        """Return the mean prior weight of cells that are no larger than the base cells."""
        weights = self.evaluate_points(x, y)
        candidates = self.cut_cells[self.grid.index(x, y)]
        if not candidates.any():
            return CellAverage(weights, None)
        geometry = np.broadcast_arrays(x, y, width, height)
        cells = np.array([values[candidates] for values in geometry])
        area_fraction = (cells[2] * cells[3]).max() / np.prod(self.grid.cell)
        node_count = max(self._nodes_per_cell * area_fraction + 1, MIN_NODE_COUNT)
        node_count = min(node_count, MAX_TOTAL_NODES / candidates.sum())
        means, is_cut = average_over_cells(
            self._evaluate_function, cells[:2], cells[2:], node_count
        )
        if self._find_cut_cells:  # a sliver between the nodes must not get zero weight
            is_cut = self._find_cut_cells(*cells)
            means = np.maximum(means, SLIVER_NODE_FRACTION / node_count)
        cut_cells = candidates.copy()
        cut_cells[candidates] = is_cut
        weights[cut_cells] = means[is_cut]
        return CellAverage(weights, cut_cells)

    def resample_within_cells(
        self, centres: Array, points: Array, rng: np.random.Generator
    ) -> Array:
        """Turn uniform samples within base cells into samples of the prior, by Metropolis steps.

        `points` and the `centres` of their cells are (count, 2).
        """
        is_cut = self.cut_cells[self.grid.index(*centres.T)]
        cell_size = np.array(self.grid.cell)
        points[is_cut] = self._sample_nodes(centres[is_cut], rng)
        # A sampled node already follows the prior, and only needs jitter to leave the lattice.
        proposal_centres = np.where(is_cut[:, None], points, centres)
        proposal_sizes = np.where(is_cut[:, None], cell_size / CUT_CELL_NODE_COUNT**0.5, cell_size)
        for _ in range(METROPOLIS_STEPS):
            proposals = proposal_centres + (rng.random(points.shape) - 0.5) * proposal_sizes
            proposals = np.clip(proposals, centres - cell_size / 2, centres + cell_size / 2)
            current_weights = self.evaluate_points(*points.T)
            thresholds = current_weights * np.exp(-rng.exponential(size=len(points)))
            accepted = self.evaluate_points(*proposals.T) > thresholds
            points = np.where(accepted[:, None], proposals, points)
        return points

    def _detect_cut_cells(self, candidates: Array, node_count: int) -> Array:
        """Return the cut cells among the mask `candidates`, using up to `node_count` nodes each."""

        def classify(x: Array, y: Array, rule: LatticeRule) -> tuple[Array, Array]:
            values = self._evaluate_function(x, y)
            return _classify_cut_cells(values, rule.offsets), values

        cells = np.flatnonzero(candidates)
        cells, points = search_cut_cells(classify, self.grid, cells, node_count)
        self._probe_points = np.hstack([self._probe_points, points])
        cut_cells = np.zeros_like(candidates)
        cut_cells.flat[cells] = True
        return cut_cells

    def _sample_nodes(self, centres: Array, rng: np.random.Generator) -> Array:
        """Draw one quadrature node per cell, with probability proportional to the prior."""

        def sample(x: Array, y: Array, rule: LatticeRule) -> tuple[Array, Array]:
            nodes = sample_categorical(self._evaluate_function(x, y) * rule.weights, rng)
            return x[range(len(x)), nodes], y[range(len(x)), nodes]

        if not len(centres):
            return centres
        sizes = np.broadcast_to(self.grid.cell, centres.shape)
        return np.column_stack(reduce_over_cells(sample, centres.T, sizes.T, CUT_CELL_NODE_COUNT))

    def _evaluate_function(self, x: Array, y: Array) -> Array:
        values = checks.require_array("prior", self.function(x, y), masked=0)
        return np.broadcast_to(checks.require_weights("prior", values), x.shape)


def _snapshot_variables(function: WeightFunction) -> bytes | None:
    """Digest the variables that `function` can read, or return None if they cannot be pickled.

    Its values alone would not show a new feature between the points at which they are compared.
    """
    if isinstance(function, IndicatorPrior):  # it has no features between the cell corners
        return b""
    visited: set[FunctionType] = set()

    class VariablePickler(pickle.Pickler):
        def reducer_override(self, value: object) -> Any:
            if isinstance(value, ModuleType):
                return str, (value.__name__,)
            if not isinstance(value, FunctionType):
                return NotImplemented
            if value in visited or "site-packages" in value.__code__.co_filename:
                return int, (id(value),)
            visited.add(value)
            nonlocals, module_globals, *_ = inspect.getclosurevars(value)
            return list, ([nonlocals, module_globals, value.__defaults__, value.__kwdefaults__],)

    buffer = io.BytesIO()
    try:
        VariablePickler(buffer).dump(function)
    except Exception:  # pickling runs arbitrary code, and a failure only costs a new search
        return None
    return hashlib.blake2b(buffer.getbuffer()).digest()


def find_index_ranges(grid: Grid, cells: CellGeometry) -> list[Array]:
    """Return the start and stop row, then column, of the base cells that each cell covers."""
    x, y, width, height = cells
    half_width, half_height = CORNER_OFFSET * width, CORNER_OFFSET * height
    bottom, left = grid.index(x - half_width, y - half_height)
    top, right = grid.index(x + half_width, y + half_height)
    return [bottom, top + 1, left, right + 1]


def search_cut_cells(
    classify: CellClassifier, grid: Grid, cells: Array, node_count: float, min_nodes: int = 0
) -> tuple[Array, Array]:
    """Return the cut cells among the flat indices `cells`, and extreme nodes in them, (2, count).

    Each cell gets `node_count` nodes, or down to `min_nodes` to stay within `MAX_TOTAL_NODES`.
    """

    def inspect(x: Array, y: Array, rule: LatticeRule) -> tuple[Array, Array, Array]:
        is_cut, values = classify(x, y, rule)
        extremes = np.column_stack([values[is_cut].argmin(axis=1), values[is_cut].argmax(axis=1)])
        nodes = np.flatnonzero(is_cut)[:, None], extremes
        return is_cut, x[nodes].ravel(), y[nodes].ravel()

    if not len(cells):
        return cells, np.empty((2, 0))
    rows, columns = np.unravel_index(cells, grid.shape)
    centres = np.array([grid.xs[columns], grid.ys[rows]])
    sizes = np.broadcast_to(np.reshape(grid.cell, (2, 1)), centres.shape)
    max_nodes = max(min(node_count, MAX_TOTAL_NODES / len(cells)), min_nodes)
    is_cut, x, y = reduce_over_cells(inspect, centres, sizes, max_nodes)
    stride = len(x) // MAX_FEATURE_POINTS + 1
    return cells[is_cut], np.array([x[::stride], y[::stride]])


def average_over_cells(
    function: Callable[[Array, Array], Array], centres: Array, sizes: Array, max_nodes: float
) -> list[Array]:
    """Return each cell's mean, and whether it is cut. `centres` and `sizes` are (2, count)."""

    def average(x: Array, y: Array, rule: LatticeRule) -> tuple[Array, Array]:
        values = function(x, y)
        return values @ rule.weights, _classify_cut_cells(values, rule.offsets)

    return reduce_over_cells(average, centres, sizes, max_nodes)


def reduce_over_cells(
    reducer: CellReducer, centres: Array, sizes: Array, max_nodes: float
) -> list[Array]:
    """Apply `reducer` to the nodes of one or more cells, in batches, and join its results."""
    rule = _build_lattice_rule(max(bisect_right(FIBONACCI_NUMBERS, max_nodes) - 1, 1))
    batch_size = max(NODES_PER_BATCH // len(rule.weights), 1)
    results = []
    for start in range(0, centres.shape[1], batch_size):
        batch = np.s_[:, start : start + batch_size, None]
        nodes = sizes[batch] * rule.offsets[:, None, :]
        nodes += centres[batch]
        results.append(reducer(nodes[0], nodes[1], rule))
    return [np.concatenate(arrays) for arrays in zip(*results, strict=True)]


def find_irregular_cells(values: Array, rule: LatticeRule) -> Array:
    """Flag the cells in which no cubic fits `values`, (cells, nodes), which may be infinite."""
    maxima, minima = values.max(axis=1), values.min(axis=1)
    with np.errstate(invalid="ignore", over="ignore"):
        residuals = (values @ rule.cubic_basis) @ rule.cubic_basis.T
        residuals -= values
        tolerances = np.maximum(MAX_RELATIVE_RESIDUAL * (maxima - minima), MIN_RESIDUAL)
        is_fitted = np.abs(residuals, out=residuals).max(axis=1) < tolerances
    return np.asarray(~is_fitted & (minima < maxima))


@cache
def _build_lattice_rule(fibonacci_index: int) -> LatticeRule:
    count = FIBONACCI_NUMBERS[fibonacci_index]
    generator = FIBONACCI_NUMBERS[fibonacci_index - 1]
    lattice = (np.outer([1, generator], np.arange(count)) % count + 0.5) / count - 0.5
    corners = CORNER_OFFSET * np.array([[-1, 1, -1, 1], [-1, -1, 1, 1]])
    weights = np.append(np.full(count, (1 - 4 * CORNER_WEIGHT) / count), [CORNER_WEIGHT] * 4)
    u, v = offsets = np.hstack([lattice, corners])
    monomials = np.array([u**i * v**j for i in range(4) for j in range(4 - i)])
    return LatticeRule(offsets, weights, np.linalg.qr(monomials.T).Q)


def _classify_cut_cells(values: Array, node_offsets: Array) -> Array:
    """Flag the cut cells in `values`, (cells, nodes). A steep but log-linear slope is not cut."""
    minima, maxima = values.min(axis=1), values.max(axis=1)
    is_cut = minima < maxima * np.exp(-MAX_LOG_DEVIATION)
    may_be_smooth = is_cut & (minima > 0)
    u, v = node_offsets + 0.5
    bilinear_basis = np.array([(1 - u) * (1 - v), u * (1 - v), (1 - u) * v, u * v])
    log_values = np.log(values[may_be_smooth])
    deviations = np.abs(log_values - log_values[:, -4:] @ bilinear_basis)
    is_cut[may_be_smooth] = deviations.max(axis=1) > MAX_LOG_DEVIATION
    return is_cut


def _dilate_mask(mask: Array) -> Array:
    """Return the binary dilation of `mask` by a 3 × 3 square."""
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(mask, 1), (3, 3))
    return np.asarray(windows.any(axis=(2, 3)))
