"""The blocks of the adaptive mesh (8 × 8 cells each) and their gradient-based refinement indicator.

For a cell of mass m across which the log likelihood changes by s nats along an axis,

    η = m · min(s², 1)

A block is split along that axis if its largest η exceeds a fraction of the total mass. The
posterior covariance would be a poor indicator, because a thin ring or two narrow peaks have a large
covariance.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .. import bayes
from .._utils.arrays import Array, Pair
from ..densities import PointMassDensity
from ..densities.quadrature import CellAverage
from ..likelihood.evaluation import CellEvaluator, LogLikelihood
from ..likelihood.measurement_log import SIGNIFICANT_PROBABILITY, MeasurementLog
from ..prior import Prior

BLOCK_SIDE = 8
CELLS_PER_BLOCK = BLOCK_SIDE * BLOCK_SIDE

#: Limit on η as a fraction of the total mass. It gives about four cells per standard deviation of
#: a peak.
TOTAL_MASS_TOLERANCE = 8e-4
#: Limit on η as a fraction of the largest cell mass. It gives 1.5 cells across a long ridge.
PEAK_MASS_TOLERANCE = 1.0
#: Regardless of η, a block with more than `SIGNIFICANT_BLOCK_MASS` needs `MIN_CELLS_PER_SD` cells
#: per standard deviation of the posterior.
SIGNIFICANT_BLOCK_MASS = 0.01
MIN_CELLS_PER_SD = 3.5
#: A peak spans three cells, so a block's log range divided by this bounds its slopes.
MIN_CELLS_PER_PEAK = 3
#: Between cell centres, a smooth peak rises by at most this fraction of the block's log range.
MAX_OVERSHOOT = 1 / 8
#: Slopes are not extrapolated in cells below this fraction of the highest-mass cell's area.
MIN_RELATIVE_AREA = 1e-4
#: Splitting along an axis is deferred while the other axis is steeper by this factor plus this
#: many nats per cell.
MAX_ANISOTROPY = 4
#: The squared slope that is assigned to a cut cell, which a discontinuity passes through.
CUT_CELL_SQUARED_SLOPE = 0.5
#: Errors in slivers between hard zeros share a sign. Their sum may equal that of this many cells.
SLIVER_ERROR_CELLS = 100

_CELL_CENTRES = np.arange(BLOCK_SIDE)[:, None] + 0.5
#: For each cell in a block's row or column, the two of the six interior slopes that it uses.
_LEFT_STENCIL = np.array([0, 0, 0, 1, 2, 3, 4, 4])
_RIGHT_STENCIL = np.array([1, 1, 2, 3, 4, 5, 5, 5])


class BaseGrid(NamedTuple):
    """The uniform grid at refinement level 0, and the prior on it.

    Attributes
    ----------
    origin, cell, shape
        The lower left corner, the cell size, and (rows, columns).
    average_log_density
        Maps cells' x, y, width and height to the log of their mean prior density.
    has_subcell_detail
        Whether the prior can vary within a cell, as a prior function can.
    """

    origin: Pair
    cell: Pair
    shape: tuple[int, int]
    average_log_density: Callable[[Array, Array, Array, Array], CellAverage]
    has_subcell_detail: bool = False

    @classmethod
    def from_prior(cls, prior: Prior) -> BaseGrid:
        grid = prior.grid
        has_subcell_detail = prior.quadrature is not None
        return cls(
            grid.origin, grid.cell, grid.shape, prior.average_log_density, has_subcell_detail
        )


@dataclass(frozen=True)
class MeshBlocks:
    """`count` blocks. Arrays over cells broadcast to (BLOCK_SIDE, BLOCK_SIDE, count).

    Attributes
    ----------
    corner, scale
        (2, count): the lower left corner and the cell size (a power of two), in base grid cells.
    evaluator
        Evaluates likelihoods on the cells.
    log_prior, log_likelihood
        Each cell's log prior mass, and the log likelihood at its centre.
    subcell_excess
        How much higher the log likelihood may be elsewhere in the cell.
    cut_cells
        The cells that contain a discontinuity of the prior or the likelihood.
    measurement_count
        How many measurements of the log `log_likelihood` includes.
    """

    corner: Array
    scale: Array
    evaluator: CellEvaluator
    log_prior: Array
    log_likelihood: Array
    subcell_excess: Array | None
    cut_cells: Array | None
    measurement_count: int

    @classmethod
    def from_base_grid(cls, base: BaseGrid) -> MeshBlocks:
        """Cover `base` with blocks that include no measurements."""
        # Slopes need a full row of cells, so an axis shorter than a block starts out refined.
        cell_counts = np.array(base.shape[::-1])
        scale = np.minimum(2 ** np.floor(np.log2(cell_counts / BLOCK_SIDE)), 1)
        columns, rows = (
            np.arange(0, cell_counts[axis], BLOCK_SIDE * scale[axis]) for axis in (0, 1)
        )
        corner = np.array([np.tile(columns, len(rows)), rows.repeat(len(columns))])
        return cls.from_corners(base, corner, np.ones_like(corner) * scale[:, None])

    @classmethod
    def from_corners(cls, base: BaseGrid, corner: Array, scale: Array) -> MeshBlocks:
        """Create blocks that include no measurements."""
        centres, outside = [], []
        for axis, cell_count in enumerate(base.shape[::-1]):
            offsets = corner[axis] + _CELL_CENTRES * scale[axis]
            outside.append(offsets > cell_count)
            # Cells outside the domain have no mass. Moving their centres inside keeps the slopes
            # meaningful, and user functions are never evaluated outside the domain.
            offsets = np.where(
                outside[-1], (offsets - BLOCK_SIDE * scale[axis]) % cell_count, offsets
            )
            centres.append(base.origin[axis] + offsets * base.cell[axis])
        width, height = scale * np.array(base.cell)[:, None]
        evaluator = CellEvaluator(centres[0][None], centres[1][:, None], width, height)
        log_density, cut_cells = base.average_log_density(evaluator.x, evaluator.y, width, height)
        log_prior = log_density + np.log(width * height)[None, None]
        if outside[0].any() or outside[1].any():
            log_prior = np.where(outside[0] | outside[1][:, None], -np.inf, log_prior)
        log_likelihood = _broadcast_to_cells(np.zeros(()), len(width))
        return cls(corner, scale, evaluator, log_prior, log_likelihood, None, cut_cells, 0)

    @classmethod
    def concatenate(cls, parts: Sequence[MeshBlocks]) -> MeshBlocks:
        """Join `parts`, which must include the same measurements."""
        evaluators = [part.evaluator for part in parts]
        geometries = ((cells.x, cells.y, cells.width, cells.height) for cells in evaluators)
        return cls(
            _concatenate_arrays([part.corner for part in parts]),
            _concatenate_arrays([part.scale for part in parts]),
            CellEvaluator(*map(_concatenate_arrays, zip(*geometries, strict=True))),
            _concatenate_arrays([part.log_prior for part in parts]),
            _concatenate_arrays([part.log_likelihood for part in parts]),
            _concatenate_optional([part.subcell_excess for part in parts], parts),
            _concatenate_optional([part.cut_cells for part in parts], parts),
            parts[0].measurement_count,
        )

    def __len__(self) -> int:
        return self.corner.shape[1]

    @property
    def centres(self) -> tuple[Array, Array]:
        """The x of each column and the y of each row, both (BLOCK_SIDE, count)."""
        return self.evaluator.x[0], self.evaluator.y[:, 0]

    @property
    def is_smooth(self) -> bool:
        """Whether there are neither sub-cell peaks nor cut cells."""
        return self.subcell_excess is None and self.cut_cells is None

    def compute_log_mass(self) -> Array:
        """Return each cell's unnormalized log posterior mass."""
        return self.log_prior + self.log_likelihood

    def is_diffuse(self, mask: Array) -> bool:
        """Whether the blocks in `mask` have under `SIGNIFICANT_PROBABILITY` per base cell."""
        log_mass = self.compute_log_mass()
        if log_mass.max() == -np.inf:
            return False
        peak_mass = bayes.normalize_log_weights(log_mass)[0].max(axis=(0, 1))
        return bool((peak_mass < SIGNIFICANT_PROBABILITY * self.scale.prod(axis=0))[mask].all())

    def select_blocks(self, mask: Array) -> MeshBlocks:
        """Return the blocks where `mask`, (count,), is true."""
        indices = np.flatnonzero(mask)

        def take(values: Array) -> Array:
            return values.take(indices, axis=-1)

        def take_optional(values: Array | None) -> Array | None:
            selected = None if values is None else take(values)
            return selected if selected is not None and selected.any() else None

        cells = self.evaluator
        return MeshBlocks(
            take(self.corner),
            take(self.scale),
            CellEvaluator(take(cells.x), take(cells.y), take(cells.width), take(cells.height)),
            take(self.log_prior),
            take(self.log_likelihood),
            take_optional(self.subcell_excess),
            take_optional(self.cut_cells),
            self.measurement_count,
        )

    def apply_measurements(
        self, log: MeasurementLog, stop: int, *, are_negligible: bool = False
    ) -> MeshBlocks:
        """Return these blocks with the first `stop` measurements of `log` included.

        Blocks that `are_negligible` do not extend a search for sub-cell features.
        """
        if self.measurement_count == stop:
            return self
        previous = LogLikelihood(self.log_likelihood, self.subcell_excess, self.cut_cells)
        get_log_mass = (lambda: np.array(-np.inf)) if are_negligible else self.compute_log_mass
        increment = self.evaluator.evaluate_measurements(
            log, self.measurement_count, stop, get_log_mass
        )
        values, excess, cut_cells = previous.combine(increment)
        excess = None if excess is None else _broadcast_to_cells(excess, len(self))
        return MeshBlocks(
            self.corner, self.scale, self.evaluator, self.log_prior, values, excess, cut_cells, stop
        )

    def create_children(self, base: BaseGrid, splits: Array) -> MeshBlocks:
        """Return the children of the blocks that `splits`, (2, count), bisects in x, y or both."""
        is_split = splits.any(axis=0)
        corner, splits = self.corner[:, is_split], splits[:, is_split]
        scale = self.scale[:, is_split] / (1 + splits)
        for axis in (0, 1):
            is_bisected = splits[axis]
            upper_corner = corner[:, is_bisected]
            upper_corner[axis] += BLOCK_SIDE * scale[axis, is_bisected]
            corner = np.hstack([corner, upper_corner])
            scale = np.hstack([scale, scale[:, is_bisected]])
            splits = np.hstack([splits, splits[:, is_bisected]])
        inside = (corner[0] < base.shape[1]) & (corner[1] < base.shape[0])
        return MeshBlocks.from_corners(base, corner[:, inside], scale[:, inside])


class BlockBounds(NamedTuple):
    """Cheap bounds, (count,), that accept most blocks without computing their slopes.

    Attributes
    ----------
    log_range
        The range of the log density within the block.
    max_log_mass
        An upper bound on the true log mass of any of its cells.
    """

    log_range: Array
    max_log_mass: Array

    @classmethod
    def from_blocks(cls, blocks: MeshBlocks, log_mass: Array, include_prior: bool) -> BlockBounds:
        log_range = _compute_log_range(blocks.log_likelihood)
        if include_prior:
            log_range += _compute_log_range(blocks.log_prior)
        upper = log_mass if blocks.subcell_excess is None else log_mass + blocks.subcell_excess
        block_maxima = upper.reshape(CELLS_PER_BLOCK, -1).max(axis=0)
        return cls(log_range, block_maxima + MAX_OVERSHOOT * log_range)


class BlockIndicator(NamedTuple):
    """The refinement indicator of some blocks.

    Attributes
    ----------
    blocks, bounds, density
        The blocks, their bounds, and the normalized posterior on them.
    log_peak, log_total
        The largest unnormalized cell mass and the sum of all, as logarithms.
    log_likelihood_bound
        A global upper bound on the log likelihood.
    include_prior
        Whether the prior's slopes count as well as the likelihood's.
    """

    blocks: MeshBlocks
    bounds: BlockBounds
    density: PointMassDensity
    log_peak: float
    log_total: float
    log_likelihood_bound: float
    include_prior: bool

    def compute_log_error_ratios(self) -> Array:
        """Return log(η / tolerance) along x and y, (2, count). A positive value needs a split."""
        log_tolerances = self._compute_log_tolerances()
        log_ratios = np.full(self.blocks.scale.shape, -np.inf)
        max_squared_slope = np.minimum(self.bounds.log_range / MIN_CELLS_PER_PEAK, 1) ** 2
        log_slope_bound = np.log(max_squared_slope + 1e-300) if self.blocks.is_smooth else 0.0
        candidates = self.bounds.max_log_mass + log_slope_bound > log_tolerances
        if candidates.any():
            candidate_ratios = self._compute_log_errors(candidates) - log_tolerances[candidates]
            log_ratios[:, candidates] = candidate_ratios
        too_wide = self._find_cells_wider_than_posterior()
        np.maximum(log_ratios, 1, out=log_ratios, where=too_wide)
        return log_ratios

    def _compute_log_tolerances(self) -> Array:
        """Return the log of the limit on η in each block, (count,)."""
        density = self.density
        # Mass far from the mean contributes more to the variance, so its tolerance is lower.
        # Column 3 and row 3 are at the middle of a block.
        dx, dy = density.x[3] - density.mean[0], density.y[3] - density.mean[1]
        squared_half_diagonal = (BLOCK_SIDE // 2) ** 2 * (density.cell_size**2).sum(axis=0)
        leverage = np.maximum((dx**2 + dy**2) / (density.variance.sum() + squared_half_diagonal), 1)
        relative_to_total = self.log_total + np.log(TOTAL_MASS_TOLERANCE / leverage)
        return np.minimum(relative_to_total, self.log_peak + math.log(PEAK_MASS_TOLERANCE))

    def _compute_log_errors(self, candidates: Array) -> Array:
        """Return the log of the largest η in each candidate block along x and y, (2, selected)."""
        blocks = self.blocks.select_blocks(candidates)
        excess, cut_cells = blocks.subcell_excess, blocks.cut_cells
        slopes = compute_block_slopes(_mask_cut_cells(blocks.log_likelihood, cut_cells))
        error = slopes**2 if excess is None else slopes**2 + excess
        # Around a bearing sensor, slopes are steep at every scale without indicating a peak.
        areas = self.density.cell_area[0, 0]
        peak_area = areas[self.density.mass.argmax() % len(areas)]
        extrapolate = areas[candidates] > MIN_RELATIVE_AREA * peak_area
        cell_bound = bound_log_likelihood(blocks, slopes * extrapolate)
        cell_bound = np.minimum(cell_bound, self.log_likelihood_bound)
        if self.include_prior:
            prior_slopes = compute_block_slopes(_mask_cut_cells(blocks.log_prior, cut_cells))
            error = error + prior_slopes**2
            cell_bound = cell_bound + (prior_slopes[0] + prior_slopes[1]) * extrapolate / 2
        if cut_cells is not None:
            error = np.maximum(error, CUT_CELL_SQUARED_SLOPE * cut_cells)
        log_error = np.log(np.clip(error, 1e-300, 1)) + (blocks.log_prior + cell_bound)
        if cut_cells is not None and excess is not None:
            slivers = cut_cells & (excess > 0)
            log_error += slivers * math.log(1 + slivers.sum() / SLIVER_ERROR_CELLS)
        max_log_error = log_error.reshape(2, CELLS_PER_BLOCK, -1).max(axis=1)
        # At a boundary, one axis can be a million times steeper. It is split first, because the
        # errors along the other axis are meaningless until it is resolved.
        max_slope = slopes.reshape(2, CELLS_PER_BLOCK, -1).max(axis=1)
        deferred = max_slope[::-1] > MAX_ANISOTROPY * (1 + max_slope)
        return np.where(deferred, -np.inf, max_log_error)

    def _find_cells_wider_than_posterior(self) -> Array:
        """(2, count). Slopes miss a posterior that a prior or a wall confines to a few cells."""
        density = self.density
        too_wide = (density.cell_size * MIN_CELLS_PER_SD) ** 2 > density.variance[:, None]
        return too_wide & (density.marginals[0].sum(axis=0) > SIGNIFICANT_BLOCK_MASS)


def bound_log_likelihood(blocks: MeshBlocks, slopes: Array) -> Array:
    """Return an upper bound on the log likelihood within each cell."""
    bound = blocks.log_likelihood + (slopes[0] + slopes[1]) / 2
    return bound if blocks.subcell_excess is None else bound + blocks.subcell_excess


def compute_block_slopes(log_values: Array) -> Array:
    """Return |slope| in nats per cell along x and y, (2, BLOCK_SIDE, BLOCK_SIDE, count).

    An interior slope is the smaller of two adjacent differences. That ignores an isolated jump,
    such as a border on a map, which no refinement would smooth. A cell takes the steeper of its
    neighbours' slopes, which detects a peak between two equal cells.
    """
    slopes = np.empty((2, *log_values.shape))
    along_x = slopes[0].swapaxes(0, 1), log_values.swapaxes(0, 1)
    along_y = slopes[1], log_values
    for axis_slopes, lines in (along_x, along_y):
        with np.errstate(invalid="ignore"):
            differences = np.abs(lines[1:] - lines[:-1])
            interior = np.fmin(differences[1:], differences[:-1])
        interior[~(interior < np.inf)] = 0
        np.maximum(interior[_LEFT_STENCIL], interior[_RIGHT_STENCIL], out=axis_slopes)
    return slopes


def _mask_cut_cells(log_values: Array, cut_cells: Array | None) -> Array:
    """Set cut cells to NaN, because their averages would look like steep slopes."""
    return log_values if cut_cells is None else np.where(cut_cells, np.nan, log_values)


def _compute_log_range(log_values: Array) -> Array:
    """Return max - min of `log_values` within each block, ignoring -inf."""
    values = log_values.reshape(CELLS_PER_BLOCK, -1)
    low, high = values.min(axis=0), values.max(axis=0)
    if low.min() == -np.inf:
        low = values.min(axis=0, where=values > -np.inf, initial=np.inf)
    return np.maximum(high - low, 0)


def _concatenate_arrays(arrays: Sequence[Array]) -> Array:
    """Concatenate along the last axis, broadcasting the other axes."""
    shape = np.broadcast_shapes(*(values.shape[:-1] for values in arrays))
    broadcast = [np.broadcast_to(values, (*shape, values.shape[-1])) for values in arrays]
    return np.concatenate(broadcast, axis=-1)


def _concatenate_optional(arrays: list[Array | None], parts: Sequence[MeshBlocks]) -> Array | None:
    """Concatenate with zeros in place of None, or return None if all `arrays` are None."""
    if all(values is None for values in arrays):
        return None
    pairs = zip(arrays, parts, strict=True)
    filled = [np.zeros(len(part), bool) if values is None else values for values, part in pairs]
    return _concatenate_arrays(filled)


def _broadcast_to_cells(values: Array, block_count: int) -> Array:
    return np.broadcast_to(values, (BLOCK_SIDE, BLOCK_SIDE, block_count))
