"""Block-structured adaptive mesh refinement (AMR) of a static posterior.

    log m_i = log prior_i + Σ_k log p(z_k | x_i)

A block whose refinement indicator (`blocks`) exceeds its tolerance is bisected, and its children
evaluate the measurement log again. A block of negligible mass becomes inactive. It is skipped until
an upper bound on its mass shows that it may matter again, and then evaluates the measurements that
it missed. No block is discarded.

`update_on_mesh` applies the same method to one time step of a moving target whose posterior is a
thin ridge. A rectilinear grid needs small cells in every row and column that an oblique ridge
crosses; a mesh needs them only along the ridge. The next motion step blurs the ridge, so the
rectilinear grid needs only its mass per cell.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .. import bayes
from .._utils.arrays import Array
from ..densities import PointMassDensity
from ..densities.grids import GridAxis
from ..likelihood.measurement_log import MeasurementLog
from .blocks import (
    BLOCK_SIDE,
    CELLS_PER_BLOCK,
    BaseGrid,
    BlockBounds,
    BlockIndicator,
    MeshBlocks,
    bound_log_likelihood,
    compute_block_slopes,
)
from .posterior import CellMasses, GridPosterior, GridPrediction, PosteriorEstimate, RectilinearGrid
from .reconstruction import LogInterpolant, compute_marginal

#: The most active cells that refinement may add to those of the base grid.
MAX_ADDED_CELLS = 400_000
#: In nats below the largest cell mass. The hysteresis keeps a block inactive for many measurements.
DEACTIVATION_NATS = 50.0
ACTIVATION_NATS = 28.0
#: Regrouping blocks is expensive, so it is deferred until this fraction of them is negligible.
MIN_DEACTIVATION_FRACTION = 0.25
#: Inactive blocks are grouped by their distance below the peak, in bins with this ratio, so that
#: less probable blocks stay inactive longer.
INACTIVE_GROUP_RATIO = 4
#: The minimum cell width in floating-point ULPs. A narrower cell's centre would be inaccurate.
MIN_CELL_ULPS = 16
#: In nats. The last accepted indicator stays valid while the `_PeakSignature` changes by less.
MAX_PEAK_DROP = 4
MAX_LOG_WIDTH_CHANGE = 0.25
#: In nats. Blocks this close to their tolerance are split too, to keep cell sizes uniform.
SPLIT_MARGIN = 1
#: In nats. A split is deferred if its log error ratio is this far below half the largest one.
DEFERRAL_MARGIN = 6
#: The posterior is unresolved if blocks that need a split but cannot get one may hold this mass.
UNRESOLVED_MASS_TOLERANCE = 1e-2
#: `update_on_mesh` omits rows and columns with less mass. The limit is this low because the
#: rectilinear grid overestimates a ridge's mass.
MIN_MESHED_LINE_MASS = 1e-13


class _PeakSignature(NamedTuple):
    """Two scalars that change when measurements contradict or sharpen the posterior."""

    peak_deficit: float  # log likelihood bound - log peak mass
    log_width: float  # log(total mass / peak mass)

    def is_close_to(self, previous: _PeakSignature) -> bool:
        same_width = abs(self.log_width - previous.log_width) < MAX_LOG_WIDTH_CHANGE
        return same_width and self.peak_deficit < previous.peak_deficit + MAX_PEAK_DROP


@dataclass(eq=False)
class _InactiveGroup:
    """Inactive blocks. `bound_offset` + the log's likelihood bound limits their cells' log mass."""

    blocks: MeshBlocks
    bound_offset: float
    cached: tuple[MeasurementLog, MeshBlocks] | None = None

    def evaluate_blocks(self, log: MeasurementLog, stop: int) -> MeshBlocks:
        """Return the blocks with `stop` measurements included, resuming from the previous call."""
        cached_log, cached_blocks = self.cached or (log, self.blocks)
        can_resume = cached_log is log and cached_blocks.measurement_count <= stop
        blocks = cached_blocks if can_resume else self.blocks
        blocks = blocks.apply_measurements(log, stop, are_negligible=True)
        self.cached = log, blocks
        return blocks


class _MeshDensity(PointMassDensity):
    """The density on the active blocks. Only a query of log mass evaluates the inactive ones."""

    log_mass: Array
    inactive_groups: tuple[_InactiveGroup, ...]
    log: MeasurementLog
    measurement_count: int  # the prefix of `log` that this density is conditioned on

    @property
    def element_count(self) -> int:
        inactive_count = sum(len(group.blocks) for group in self.inactive_groups)
        return 2 * (self.mass.size + CELLS_PER_BLOCK * inactive_count)

    def list_log_mass_blocks(self) -> list[tuple[Array, Array, Array]]:
        pieces = [(self.x, self.y, self.log_mass)]
        for group in self.inactive_groups:
            blocks = group.evaluate_blocks(self.log, self.measurement_count)
            pieces.append((*blocks.centres, blocks.compute_log_mass()))
        return pieces


class BlockMesh:
    """An adaptive mesh. Its attributes are rebound, never mutated, so a copy is independent."""

    def __init__(self, base: BaseGrid, blocks: MeshBlocks | None = None) -> None:
        self.base = base
        self._active = MeshBlocks.from_base_grid(base) if blocks is None else blocks
        self._inactive_groups: tuple[_InactiveGroup, ...] = ()
        self._max_bound_offset = -math.inf  # over the inactive groups
        self._accepted_signature: _PeakSignature | None = None
        self._max_blocks = len(self._active) + MAX_ADDED_CELLS // CELLS_PER_BLOCK
        self._base_cell = np.array(base.cell)[:, None]
        domain_size = self._base_cell * np.array(base.shape[::-1])[:, None]
        max_coordinate = np.abs(base.origin)[:, None] + domain_size
        self._min_scale = MIN_CELL_ULPS * np.spacing(max_coordinate) / self._base_cell

    def compute_posterior(self, log: MeasurementLog) -> PosteriorEstimate:
        """Include the new measurements of `log`, then split blocks until all are resolved."""
        has_increments = self._active.measurement_count > 0
        self._active = self._active.apply_measurements(log, len(log))
        while True:
            log_mass, log_peak = self._reactivate_blocks(log)
            if log_peak == -math.inf:
                self._search_for_support(log)
                continue
            if self._accepted_signature and self._active.is_smooth:
                density, log_total = self._build_density(log, log_mass)
                signature = _PeakSignature(
                    log.log_likelihood_bound - log_peak, log_total - log_peak
                )
                if signature.is_close_to(self._accepted_signature):
                    return PosteriorEstimate(density, log_total, resolved=True)
            indicator = self._build_indicator(log, log_mass, log_peak)
            log_ratios = indicator.compute_log_error_ratios()
            if has_increments and self._reevaluate_cut_blocks(log, log_ratios):
                has_increments = False
            elif log_ratios.max() <= 0 or not self._split_blocks(log, log_ratios):
                return self._finalize_posterior(log, indicator, log_ratios.max(axis=0) > 0)

    def _reactivate_blocks(self, log: MeasurementLog) -> tuple[Array, float]:
        """Activate the blocks that may matter again. Return all active log masses and their max."""
        while True:
            log_mass = self._active.compute_log_mass()
            log_peak = float(log_mass.max())
            inactive_bound = _bound_inactive_log_mass(self._max_bound_offset, log)
            if not self._inactive_groups or inactive_bound < log_peak - ACTIVATION_NATS:
                return log_mass, log_peak
            # Activating all groups within the hysteresis band avoids a repeat at the next update.
            remaining = tuple(
                group
                for group in self._inactive_groups
                if _bound_inactive_log_mass(group.bound_offset, log) < log_peak - DEACTIVATION_NATS
            )
            activated = [
                group.blocks.apply_measurements(log, len(log), are_negligible=True)
                for group in self._inactive_groups
                if group not in remaining
            ]
            self._inactive_groups = remaining
            offsets = (group.bound_offset for group in remaining)
            self._max_bound_offset = max(offsets, default=-math.inf)
            self._active = MeshBlocks.concatenate([self._active, *activated])
            self._accepted_signature = None

    def _reevaluate_cut_blocks(self, log: MeasurementLog, log_ratios: Array) -> bool:
        """Evaluate all of `log` at once in the cut blocks that would be split. Return if any are.

        The sum of successive bounds grows with each measurement that favours the other side of an
        edge. It would split the blocks there without limit, while the joint bound does not.
        """
        blocks = self._active
        if blocks.cut_cells is None or blocks.subcell_excess is None or log_ratios.max() <= 0:
            return False
        has_bound = (blocks.cut_cells & (blocks.subcell_excess > 0)).any(axis=(0, 1))
        stale = has_bound & (log_ratios.max(axis=0) > -SPLIT_MARGIN)
        if not stale.any():
            return False
        fresh = MeshBlocks.from_corners(self.base, blocks.corner[:, stale], blocks.scale[:, stale])
        fresh = fresh.apply_measurements(log, len(log), are_negligible=blocks.is_diffuse(stale))
        self._active = MeshBlocks.concatenate([blocks.select_blocks(~stale), fresh])
        self._accepted_signature = None
        return True

    def _search_for_support(self, log: MeasurementLog) -> None:
        """All cells have zero likelihood: split them, in case the quadrature missed a sliver."""
        has_prior_mass = (self._active.log_prior > -np.inf).any(axis=(0, 1))
        if not self._split_blocks(log, np.where([has_prior_mass, has_prior_mass], 1.0, -np.inf)):
            raise bayes.ImpossibleMeasurementError

    def _build_indicator(
        self, log: MeasurementLog, log_mass: Array, log_peak: float
    ) -> BlockIndicator:
        """Deactivate negligible blocks, and return the indicator of the others."""
        include_prior = self.base.has_subcell_detail
        likelihood_bound = log.log_likelihood_bound
        bounds = BlockBounds.from_blocks(self._active, log_mass, include_prior)
        if likelihood_bound < math.inf:
            negligible = bounds.max_log_mass < log_peak - DEACTIVATION_NATS
        else:  # an unbounded likelihood can make any block of nonzero mass matter
            negligible = bounds.max_log_mass == -np.inf
        if np.count_nonzero(negligible) >= MIN_DEACTIVATION_FRACTION * len(negligible):
            self._deactivate_blocks(negligible, bounds.max_log_mass, log_peak, likelihood_bound)
            log_mass = log_mass.compress(~negligible, axis=-1)
            bounds = BlockBounds(bounds.log_range[~negligible], bounds.max_log_mass[~negligible])
        density, log_total = self._build_density(log, log_mass)
        return BlockIndicator(
            self._active, bounds, density, log_peak, log_total, likelihood_bound, include_prior
        )

    def _deactivate_blocks(
        self, negligible: Array, max_log_mass: Array, log_peak: float, log_likelihood_bound: float
    ) -> None:
        deficits = np.clip(log_peak - max_log_mass, DEACTIVATION_NATS, 1e6)
        bins = np.floor(np.log(deficits / DEACTIVATION_NATS) / math.log(INACTIVE_GROUP_RATIO))
        for bin_index in set(bins[negligible].tolist()):
            in_bin = negligible & (bins == bin_index)
            bound_offset = float(max_log_mass[in_bin].max()) - log_likelihood_bound
            group = _InactiveGroup(self._active.select_blocks(in_bin), bound_offset)
            self._inactive_groups = (*self._inactive_groups, group)
            self._max_bound_offset = max(self._max_bound_offset, bound_offset)
        self._active = self._active.select_blocks(~negligible)

    def _split_blocks(self, log: MeasurementLog, log_ratios: Array) -> bool:
        """Bisect the worst blocks. Return False if the cell limit or float precision forbids it."""
        blocks = self._active
        log_ratios = np.where(blocks.scale > self._min_scale, log_ratios, -np.inf)
        # The worst go first, because their children may show that the others are negligible.
        splits = log_ratios > max(log_ratios.max() / 2 - DEFERRAL_MARGIN, -SPLIT_MARGIN)
        added_count = (2 ** splits.sum(axis=0) - 1).sum()
        if log_ratios.max() <= 0 or len(blocks) + added_count > self._max_blocks:
            return False
        has_custom_sensor = any(channel.features for channel in set(log.channels))
        is_diffuse = has_custom_sensor and blocks.is_diffuse(splits[0] | splits[1])
        children = blocks.create_children(self.base, splits)
        children = children.apply_measurements(log, len(log), are_negligible=is_diffuse)
        unsplit = blocks.select_blocks(~(splits[0] | splits[1]))
        self._active = MeshBlocks.concatenate([unsplit, children])
        self._accepted_signature = None
        return True

    def _finalize_posterior(
        self, log: MeasurementLog, indicator: BlockIndicator, too_coarse: Array
    ) -> PosteriorEstimate:
        """Return the posterior, given that the `too_coarse` blocks cannot be split."""
        blocks, log_peak, log_total = indicator.blocks, indicator.log_peak, indicator.log_total
        log_tolerance = log_total + math.log(UNRESOLVED_MASS_TOLERANCE / len(blocks))
        if not (too_coarse & (indicator.bounds.max_log_mass > log_tolerance)).any():
            peak_deficit = log.log_likelihood_bound - log_peak
            self._accepted_signature = _PeakSignature(peak_deficit, log_total - log_peak)
            return PosteriorEstimate(indicator.density, log_total, resolved=True)
        # Conservative fallback: every cell that a ridge may cross gets the ridge's likelihood.
        ridge_level = blocks.log_likelihood.max(where=blocks.log_prior > -np.inf, initial=-np.inf)
        cell_bound = bound_log_likelihood(blocks, compute_block_slopes(blocks.log_likelihood))
        cell_bound = np.minimum(cell_bound, ridge_level)
        widened = blocks.log_prior + np.where(too_coarse, cell_bound, blocks.log_likelihood)
        self._accepted_signature = None
        return PosteriorEstimate(self._build_density(log, widened)[0], log_total, resolved=False)

    def _build_density(
        self, log: MeasurementLog, log_mass: Array
    ) -> tuple[PointMassDensity, float]:
        """Return the normalized density on the active blocks, and the log normalizer."""
        mass, log_total = bayes.normalize_log_weights(log_mass)
        x, y = self._active.centres
        density = _MeshDensity(x, y, self._active.scale * self._base_cell, mass)
        density.log_mass = log_mass
        density.inactive_groups = self._inactive_groups
        density.log = log
        density.measurement_count = len(log)
        return density, log_total


def _bound_inactive_log_mass(bound_offset: float, log: MeasurementLog) -> float:
    """Return an upper bound on an inactive cell's log mass. Zero mass stays zero."""
    return bound_offset if bound_offset == -math.inf else bound_offset + log.log_likelihood_bound


def update_on_mesh(
    posterior: GridPosterior, prediction: GridPrediction, log: MeasurementLog
) -> tuple[PosteriorEstimate, CellMasses, Array]:
    """Repeat the measurement update of `posterior` on a mesh, with `prediction` as the prior.

    Return the mesh's result, its masses on the grid of `posterior`, and a mask [iy, ix] of the
    cells for which the mesh gave no mass.
    """
    grid = posterior.grid
    meshed_lines = [
        compute_marginal(posterior.mass, axis) > MIN_MESHED_LINE_MASS for axis in (0, 1)
    ]
    predicted = prediction.masses.sum_modes()
    base_axes = map(_fit_uniform_axis, grid.axes, meshed_lines, strict=True)
    origin, cell, cell_counts = zip(*base_axes, strict=True)
    interpolant = LogInterpolant(grid.axes, predicted.log_mass - grid.log_area)
    base = BaseGrid(origin, cell, cell_counts[::-1], interpolant.average_cells)
    estimate = BlockMesh(base, _refine_to_match(grid, meshed_lines, base)).compute_posterior(log)

    mass = _deposit_mass(estimate.point_mass, grid, predicted.mass > 0)
    unmeshed = ~(meshed_lines[0] & meshed_lines[1][:, None]) | (mass < np.exp(-ACTIVATION_NATS))
    # Unmeshed cells keep the grid's overestimate, capped at the most that the mesh allows.
    renormalized = posterior.masses.log_mass + (posterior.log_evidence - estimate.log_evidence)
    log_mass_bound = np.minimum(renormalized, -ACTIVATION_NATS)
    # The likelihood depends only on position, so the modes keep their predicted ratios in a cell.
    finite_log_mass = np.maximum(predicted.log_mass, -np.finfo(float).max)
    log_mode_fractions = prediction.masses.log_mass - finite_log_mass
    log_mass = np.where(unmeshed, log_mass_bound, bayes.log_allow_zero(mass) + log_mode_fractions)
    return estimate, CellMasses.from_log_mass(log_mass), unmeshed


def _fit_uniform_axis(grid_axis: GridAxis, mask: Array) -> tuple[float, float, int]:
    """Return the start, size and count of uniform cells that cover the cells in `mask`."""
    widest = int(np.argmax(grid_axis.widths * mask))
    size = grid_axis.widths[widest]
    first, last = np.flatnonzero(mask)[[0, -1]]
    cells_below = np.ceil((grid_axis.edges[widest] - grid_axis.edges[first]) / size - 1e-6)
    start = grid_axis.edges[widest] - cells_below * size
    return start, size, int(np.ceil((grid_axis.edges[last + 1] - start) / size - 1e-6))


def _refine_to_match(
    grid: RectilinearGrid, meshed_lines: list[Array], base: BaseGrid
) -> MeshBlocks:
    """Return blocks that are nowhere coarser than `grid`, whose cells may hold narrow peaks."""
    blocks = MeshBlocks.from_base_grid(base)
    while True:
        splits: Array = np.zeros(blocks.scale.shape, dtype=bool)
        for axis, grid_axis in enumerate(grid.axes):
            sizes = blocks.scale[axis] * base.cell[axis]
            starts = base.origin[axis] + blocks.corner[axis] * base.cell[axis]
            for size in np.unique(sizes):
                finer_centres = grid_axis.centres[
                    meshed_lines[axis] & (grid_axis.widths < size / 1.5)
                ]
                stops = starts + BLOCK_SIDE * size
                has_finer = finer_centres.searchsorted(stops) > finer_centres.searchsorted(starts)
                splits[axis] |= has_finer & (sizes == size)
        if not splits.any():
            return blocks
        unsplit = blocks.select_blocks(~(splits[0] | splits[1]))
        blocks = MeshBlocks.concatenate([unsplit, blocks.create_children(base, splits)])


def _deposit_mass(density: PointMassDensity, grid: RectilinearGrid, support: Array) -> Array:
    """Transfer `density` to `grid` by bilinear (cloud-in-cell) weights, which preserve the mean."""
    x_axis, y_axis = grid.axes
    column, x_fraction = _locate_between_centres(x_axis, density.x)
    row, y_fraction = _locate_between_centres(y_axis, density.y)
    y_fraction = y_fraction[:, None]
    column_count = grid.shape[1]
    corner = row[:, None] * column_count + column
    # Next to a wall, all mass goes to the nearest centre, so that none enters or crosses the wall.
    corner_offsets = 0, 1, column_count, column_count + 1
    is_interior = np.logical_and.reduce(
        [support.take(corner + offset) for offset in corner_offsets]
    )
    nearest = y_axis.find_cells(density.y)[:, None] * column_count + x_axis.find_cells(density.x)
    mass = np.bincount(nearest.ravel(), (density.mass * ~is_interior).ravel(), grid.size)
    for row_offset, y_weight in enumerate((1 - y_fraction, y_fraction)):
        for column_offset, x_weight in enumerate((1 - x_fraction, x_fraction)):
            deposits = density.mass * is_interior * (y_weight * x_weight)
            cells = corner + row_offset * column_count + column_offset
            mass += np.bincount(cells.ravel(), deposits.ravel(), grid.size)
    return mass.reshape(grid.shape)


def _locate_between_centres(grid_axis: GridAxis, coordinates: Array) -> tuple[Array, Array]:
    """Return the index of the centre below each coordinate, and the fraction towards the next."""
    fractional_index = np.interp(coordinates, grid_axis.centres, np.arange(len(grid_axis)))
    index = np.minimum(fractional_index.astype(np.intp), len(grid_axis) - 2)
    return index, fractional_index - index
