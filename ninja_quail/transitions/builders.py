"""Assembly of transition operators from motion models, by dimensional operator splitting.

A random walk's step is divided into n substeps, each a sweep along x and then along y:

    T = (T_y T_x)ⁿ.

Each sweep advects the cells and diffuses them within the open intervals between walls.
`build_transition` builds T for any motion model on the base grid. `RectilinearTransition` builds it
for a random walk from one rectilinear grid to another, for the adaptive engine.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import lru_cache
from threading import Lock
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache, cached
lazy from scipy.sparse import csc_array

from .. import bayes
from .._utils import checks
from .._utils.arrays import Array, Pair
from ..densities.grids import NO_REQUESTS, GridAxes, GridAxis, UniformGrid, shift_requests
from ..grid import Grid
from ..motion import Behaviours, Control, Motion, Moves, get_walks
from ..prior import Prior, PriorLike
from ..substeps import EDGE_INSET, WalkStep
from .kernels import (
    KERNEL_SIGMAS,
    MAX_OPERATOR_ELEMENTS,
    MIN_SAMPLED_SIGMA,
    build_cell_kernels,
    build_uniform_walk,
    compute_transition_band,
    convert_band_to_dense,
)
from .operators import (
    AxisOperator,
    BandedOperator,
    DiscreteMoveOperator,
    MatrixBlock,
    OperatorChain,
    SparseOperator,
    SwitchingOperator,
)

#: The most cells in the grid between substeps, unless the source or target has nearly as many.
MAX_SUBSTEP_CELLS = 250_000
#: The most cells of that grid along the distance that one step covers.
MAX_CELLS_PER_STEP = 4000
#: Nonuniform cells must be this many times finer than uniform ones, or substep errors accumulate.
NONUNIFORM_REFINEMENT_FACTOR = 4
#: The grid between substeps has this many cells per thickness of a boundary layer.
CELLS_PER_LAYER = 1.5
#: In substep sigmas. The next substep forms a thinner layer anew, whatever its previous shape.
MIN_RESOLVED_LAYER_SIGMAS = 0.25
#: Up to this shift · cell / sigma², remapping a shift adds little to the kernel's variance.
MAX_CELL_PECLET_NUMBER = 1.0
#: In sigmas of the whole step: cells this small suffice for any number of substeps, unless a large
#: shift would diffuse on them.
MAX_SUBSTEP_CELL_SIGMAS = 0.35
#: The fewest source cells per matrix block. Narrow blocks skip more zeros, but each costs a call.
MIN_BLOCK_WIDTH = 32
#: The cost of that call, in multiplications.
CALL_OVERHEAD = 200_000
#: A sparse operator is built for this many source cells at a time, to limit memory use.
SPARSE_BATCH_SIZE = 4000
#: In array elements (80 MB). Operators are expensive to build, and rendering refilters a run.
OPERATOR_CACHE_CAPACITY = 10_000_000
#: In array elements: the memory of a cache entry's key and Python objects.
CACHE_ENTRY_OVERHEAD = 2000

#: The operator of one motion step. `operators` describes its methods.
type Transition = OperatorChain | DiscreteMoveOperator | SwitchingOperator
#: An open interval between walls, as its source cells and its target cells along the sweep axis.
type IntervalCells = tuple[range, range]


class AxisSweep(NamedTuple):
    """One sweep along x (`axis` 0) or y. The grids `source` and `target` differ only along it."""

    axis: int
    source: GridAxes
    target: GridAxes


def build_transition(
    cells: UniformGrid, motion: Motion, dt: float, control: Control
) -> tuple[Transition, UniformGrid]:
    """Return one step's operator on the base grid, and its target cells, which drift may offset."""
    grid = cells.grid
    if isinstance(motion, Moves):
        return DiscreteMoveOperator(grid, motion, dt, control), cells
    steps = [walk.plan_step(grid, dt, control) for walk in get_walks(motion)]
    if isinstance(motion, Behaviours):
        switching_matrix = motion.compute_switching_matrix(dt)
        mode_operators = [_build_fixed_grid_walk(grid, step) for step in steps]
        return SwitchingOperator(switching_matrix, mode_operators), cells
    if steps[0].coefficients:
        return _build_fixed_grid_walk(grid, steps[0]), cells
    return build_uniform_walk(cells, steps[0])


def compute_log_prior(grid: Grid, prior: PriorLike, motion: Motion) -> Array:
    """Return the initial log probabilities: [iy, ix] or, with `Behaviours`, [mode, iy, ix]."""
    probability = Prior(grid, prior).probability
    if isinstance(motion, Behaviours):
        probability = motion.stationary_probabilities[:, None, None] * probability
    return bayes.log_allow_zero(probability)


@lru_cache(maxsize=10)
def _build_fixed_grid_walk(grid: Grid, step: WalkStep) -> OperatorChain:
    """Build a random walk's operator on the base grid, without offsetting the cells."""
    if step.coefficients is None:
        return build_uniform_walk(UniformGrid.from_grid(grid), step, allow_offset=False)[0]
    row_count, column_count = grid.shape
    x_axis = GridAxis(np.linspace(*grid.x, column_count + 1))
    y_axis = GridAxis(np.linspace(*grid.y, row_count + 1))
    sweeps = [AxisSweep(axis, (x_axis, y_axis), (x_axis, y_axis)) for axis in (0, 1)]
    operators = [_build_axis_operator(grid, sweep, step, KERNEL_SIGMAS) for sweep in sweeps]
    return OperatorChain(operators * step.substep_count)


class RectilinearTransition(OperatorChain):
    """A random walk's step from the rectilinear grid `source` to `target`.

    `focus` is a probable position, where position-dependent coefficients are evaluated in order to
    size the cells. The kernel is truncated at `truncation_sigmas` standard deviations.

    Attributes
    ----------
    translation : (float, float)
        The distance by which the grid between substeps translates during the whole step.
    substep_grids : list of GridAxes
        The grid that holds the density after each substep. The last one is `target`.
    sweeps : list of AxisSweep
        The axis and grids of each of `operators`.
    """

    def __init__(
        self,
        grid: Grid,
        source: GridAxes,
        target: GridAxes,
        step: WalkStep,
        focus: Pair,
        truncation_sigmas: float,
    ) -> None:
        if step.coefficients is not None and step.coefficients.has_function_changed():
            raise checks.build_mutation_error("the motion's sigma or drift function")
        self.grid = grid
        self.step = step
        self.truncation_sigmas = truncation_sigmas
        self.translation = _choose_translation(grid, step)
        self.substep_grids = [target]
        if step.substep_count > 1:
            self.substep_grids[:0] = self._build_substep_grids(source, target, focus)
        self.sweeps = list(iter_axis_sweeps(source, self.substep_grids))
        operators = {
            sweep: _get_or_build_axis_operator(grid, sweep, step, truncation_sigmas)
            for sweep in set(self.sweeps)
        }
        super().__init__([operators[sweep] for sweep in self.sweeps])

    def _build_substep_grids(
        self, source: GridAxes, target: GridAxes, focus: Pair
    ) -> list[GridAxes]:
        """Build the grids between substeps, coarsened until each is within the cell limit."""
        grid, step = self.grid, self.step
        sigma, shift = step.evaluate_step(*focus)
        remapped_shift = np.abs(np.array(shift) - self.translation)
        max_cells = max(MAX_SUBSTEP_CELLS, *(2 * len(x) * len(y) for x, y in (source, target)))
        step_range = max(
            self.truncation_sigmas * float(sigma), float(remapped_shift.max()), min(grid.cell)
        )
        min_size = step_range / MAX_CELLS_PER_STEP
        while True:
            x_axes, y_axes = (
                self._build_substep_axes(axis, source, target, focus, min_size) for axis in (0, 1)
            )
            if max(map(len, x_axes)) * max(map(len, y_axes)) <= max_cells:
                return list(zip(x_axes, y_axes, strict=True))
            min_size *= 2

    def _build_substep_axes(
        self, axis: int, source: GridAxes, target: GridAxes, focus: Pair, min_size: float
    ) -> list[GridAxis]:
        """Build x (axis 0) or y of the grid after each substep but the last.

        Within the step's range of the source and target cells it is as fine as they are, but no
        finer than a substep needs, or than `min_size`.
        """
        grid, step, translation = self.grid, self.step, self.translation[axis]
        step_sigma, step_shift = step.evaluate_step(*focus)
        focus_sigma, shift = float(step_sigma), float(step_shift[axis])
        max_shift = step.get_largest_substep(axis)[1] * step.substep_count
        source_sizes, target_sizes = (
            grid_axis.request_current_sizes(np.ones(len(grid_axis), dtype=bool))
            for grid_axis in (source[axis], target[axis])
        )

        def request_step_range(current: Array) -> Array:
            requests = []
            for sigma in {
                step.sigma,
                focus_sigma,
            }:  # the global minimum, and the value at the focus
                needed_size = sigma / math.sqrt(step.substep_count) / MIN_SAMPLED_SIGMA
                if step.coefficients is not None:
                    # Very short substeps on cells that resolve the step are a finite-volume scheme.
                    relative_size = (
                        MAX_SUBSTEP_CELL_SIGMAS * sigma / max(sigma, max_shift / 2, 1e-300)
                    )
                    needed_size = max(needed_size, relative_size * sigma)
                # Coefficients may vary between base cells, and walls make larger cells nonuniform.
                max_size = max(
                    grid.cell[axis],
                    0 if step.coefficients else needed_size / NONUNIFORM_REFINEMENT_FACTOR,
                )
                margin = self.truncation_sigmas * sigma + 2 * abs(shift - translation)
                sizes = np.maximum(current[:, 2], max(min(needed_size, max_size), min_size))
                lows, highs = current[:, 0] - margin, current[:, 1] + margin
                requests.append(np.column_stack([lows, highs, sizes]))
            return np.vstack(requests)

        both_sizes = np.vstack([source_sizes, shift_requests(target_sizes, -translation)])
        moving = request_step_range(both_sizes)
        # Mass that a wall has stopped does not translate.
        fixed = NO_REQUESTS
        if shift:
            # A boundary layer is the same after every substep, so it needs its cells throughout.
            min_thickness = MIN_RESOLVED_LAYER_SIGMAS * focus_sigma / math.sqrt(step.substep_count)
            thickness = max(focus_sigma**2 / (2 * abs(shift)), min_thickness)
            layer_size = max(thickness / CELLS_PER_LAYER, min_size)
            fixed = _request_cells_at_walls(
                grid.wall_faces[axis], np.vstack([source_sizes, target_sizes]), layer_size
            )
        if step.coefficients is not None:
            # A jump acts at the nearest cell edge, so it needs the cells that the target has there.
            edges, line_positions = target[axis].edges, target[1 - axis].centres
            has_jump = step.coefficients.find_jumps(axis, edges, line_positions).any(axis=0)
            at_jumps = target[axis].request_current_sizes(has_jump)
            fixed = np.vstack([fixed, np.maximum(at_jumps, [-np.inf, -np.inf, min_size])])
        if not translation:
            requests = np.vstack([moving, fixed])
            return [GridAxis.from_requests(grid, axis, requests)] * (step.substep_count - 1)
        return [
            GridAxis.from_requests(
                grid,
                axis,
                np.vstack([shift_requests(moving, offset), fixed]),
                source[axis].offset + offset,
            )
            for offset in np.linspace(0, translation, step.substep_count + 1)[1:-1].tolist()
        ]


def _choose_translation(grid: Grid, step: WalkStep) -> Pair:
    """Return the part of the shift that moves the grid between substeps, and not the mass on it.

    Remapping a shift between fixed cells in every substep diffuses more than a narrow kernel does.
    Translation needs a new operator for each substep, so it is used only where it prevents that.
    """
    translation = [0.0, 0.0]
    for axis, cell_size in enumerate(grid.cell):
        sigma, max_shift = step.get_largest_substep(axis)
        shift = abs(step.shift[axis]) / step.substep_count
        is_diffusive = shift * cell_size > MAX_CELL_PECLET_NUMBER * sigma**2
        is_undersampled = sigma < MIN_SAMPLED_SIGMA * cell_size
        # A position-dependent drift is remapped in any case.
        is_mostly_constant = 2 * shift > max_shift
        if step.substep_count > 1 and is_diffusive and is_undersampled and is_mostly_constant:
            translation[axis] = step.shift[axis]
    return translation[0], translation[1]


def _request_cells_at_walls(faces: Array, requests: Array, min_size: float) -> Array:
    """Return those of `requests` that adjoin one of the wall `faces`, limited to `min_size`."""
    firsts, stops = faces.searchsorted([requests[:, 0] - min_size, requests[:, 1] + min_size])
    return np.maximum(requests[stops > firsts], [-np.inf, -np.inf, min_size])


def iter_axis_sweeps(source: GridAxes, substep_grids: Sequence[GridAxes]) -> Iterator[AxisSweep]:
    """Yield the sweeps from `source` through `substep_grids`. An axis with one cell is unused."""
    current = source
    for substep_target in substep_grids:
        for axis in (0, 1):
            if len(source[axis]) > 1:
                swept = (current[0], substep_target[1]) if axis else (substep_target[0], current[1])
                yield AxisSweep(axis, current, swept)
                current = swept


def _build_cache_key(
    grid: Grid, sweep: AxisSweep, step: WalkStep, truncation_sigmas: float
) -> Hashable:
    axis, source, target = sweep
    edges = source[0].cache_key, source[1].cache_key, target[axis].cache_key
    return grid, step, truncation_sigmas, axis, edges


def _get_cache_entry_size(operator: AxisOperator) -> int:
    return operator.element_count + CACHE_ENTRY_OVERHEAD


@cached(LRUCache(OPERATOR_CACHE_CAPACITY, _get_cache_entry_size), _build_cache_key, lock=Lock())
def _get_or_build_axis_operator(
    grid: Grid, sweep: AxisSweep, step: WalkStep, truncation_sigmas: float
) -> AxisOperator:
    """Memoize `_build_axis_operator`. An operator larger than the cache is returned uncached."""
    return _build_axis_operator(grid, sweep, step, truncation_sigmas)


def _build_axis_operator(
    grid: Grid, sweep: AxisSweep, step: WalkStep, truncation_sigmas: float
) -> AxisOperator:
    """Build one sweep's operator: banded if all lines have the same coefficients, else sparse."""
    axis, source, target = sweep
    source_axis, target_axis, line_axis = source[axis], target[axis], source[1 - axis]
    intervals = _group_lines_by_interval(grid, sweep)
    # Over many substeps, even a slight loss of mass would accumulate.
    conserve_mass = step.substep_count > 1 and source_axis.cache_key == target_axis.cache_key

    def compute_band(advected_cells: Array, targets: range) -> tuple[Array, Array]:
        edges = target_axis.edges[targets.start : targets.stop + 1]
        kernels = build_cell_kernels(advected_cells, edges[0], edges[-1], grid.cell[axis])
        return compute_transition_band(kernels, edges, truncation_sigmas, conserve_mass)

    all_cells = np.arange(len(source_axis))[None]
    # The shape is (4, lines, cells), or (4, 1, cells) with constant coefficients.
    advected = advect_cells(step, axis, source_axis, all_cells, line_axis.centres[:, None])
    if len(advected[0]) > 1 and (advected != advected[:, :1]).any():
        return _build_sparse_operator(sweep, intervals, advected, compute_band)

    blocks = []
    for (sources, targets), line_groups in intervals.items():
        band_targets, probabilities = compute_band(advected[:, 0, _to_slice(sources)], targets)
        for rows in _split_into_blocks(len(sources), band_targets.shape[1], len(line_axis)):
            first_target, matrix = convert_band_to_dense(band_targets[rows], probabilities[rows])
            block_sources = _to_slice(sources[rows])
            block_targets = _to_slice(targets[first_target : first_target + matrix.shape[1]])
            blocks += [
                MatrixBlock(_to_slice(lines), block_sources, block_targets, matrix)
                for lines in line_groups
            ]
    cell_counts = len(source_axis), len(target_axis)
    return BandedOperator(axis, cell_counts, blocks, has_walls=grid.walls is not None)


def advect_cells(
    step: WalkStep, axis: int, grid_axis: GridAxis, cells: Array, line_positions: Array
) -> Array:
    """Shift the edges of `cells` by one substep's drift, which may stretch them.

    `line_positions` are their coordinates on the other axis. Returns the new start, the new end,
    and the substep's sigma and shift of each cell, (4, ...).
    """
    starts, ends = grid_axis.edges[cells], grid_axis.edges[cells + 1]
    if step.coefficients is None:
        sigma, shift = step.evaluate_substep(axis, 0, 0)
        ones = np.ones(starts.shape)
        return np.array([starts + shift, ends + shift, sigma * ones, shift * ones])
    inset = EDGE_INSET * (ends - starts)
    positions = np.array([starts + inset, (starts + ends) / 2, ends - inset])
    x, y = (line_positions, positions) if axis else (positions, line_positions)
    sigmas, shifts = map(np.asarray, step.evaluate_substep(axis, x, y))
    shifted_starts, shifted_ends = starts + shifts[0], ends + shifts[2]
    starts = np.minimum(shifted_starts, shifted_ends)
    ends = np.maximum(shifted_starts, shifted_ends)
    return np.array([starts, np.maximum(ends, starts + inset), sigmas[1], shifts[1]])


def _group_lines_by_interval(grid: Grid, sweep: AxisSweep) -> dict[IntervalCells, list[range]]:
    """Map each open interval along the sweep axis to the ranges of adjacent lines that have it."""
    axis, source, target = sweep

    def find_cell_range(axes: GridAxes, dimension: int, start: int, stop: int) -> range:
        """Return the cells of `axes[dimension]` that lie in the base cells [start:stop]."""
        if grid.walls is None:
            return range(len(axes[dimension]))
        origin, base_width = grid.origin[dimension], grid.cell[dimension]
        bounds = [origin + base_width * start, origin + base_width * stop]
        return range(*axes[dimension].centres.searchsorted(bounds))

    intervals: dict[IntervalCells, list[range]] = {}
    for first_line, stop_line, open_intervals in grid.open_bands[axis]:
        lines = find_cell_range(source, 1 - axis, first_line, stop_line)
        for low, high in open_intervals:
            sources = find_cell_range(source, axis, low, high)
            targets = find_cell_range(target, axis, low, high)
            intervals.setdefault((sources, targets), []).append(lines)
    return intervals


def _split_into_blocks(source_count: int, bandwidth: int, line_count: int) -> Iterator[slice]:
    """Yield the source cells of each matrix block. A small matrix is a single block."""
    width = max(MIN_BLOCK_WIDTH, 3 * bandwidth // 4)
    if source_count < 2 * width + bandwidth or line_count * source_count**2 < CALL_OVERHEAD:
        width = source_count
    return (slice(start, start + width) for start in range(0, source_count, width))


def _build_sparse_operator(
    sweep: AxisSweep,
    intervals: dict[IntervalCells, list[range]],
    advected: Array,
    compute_band: Callable[[Array, range], tuple[Array, Array]],
) -> SparseOperator:
    """Assemble a sweep whose coefficients differ between lines, from coordinate-format triplets."""
    source_shape, target_shape = ((len(y), len(x)) for x, y in (sweep.source, sweep.target))

    def ravel_indices(lines: Array, cells: Array, shape: tuple[int, int]) -> Array:
        iy, ix = (cells, lines) if sweep.axis else (lines, cells)
        return (iy * shape[1] + ix).astype(np.int32)

    triplets = []
    nonzero_count = 0
    for (sources, targets), line_groups in intervals.items():
        cell_grid, line_grid = np.meshgrid(sources, np.concatenate(line_groups))
        for start in range(0, cell_grid.size, SPARSE_BATCH_SIZE):
            batch = slice(start, start + SPARSE_BATCH_SIZE)
            cells, lines = cell_grid.ravel()[batch], line_grid.ravel()[batch]
            band_targets, probabilities = compute_band(advected[:, lines, cells], targets)
            band_rows, band_columns = np.nonzero(probabilities)
            target_cells = targets.start + band_targets[band_rows, band_columns]
            rows = ravel_indices(lines[band_rows], target_cells, target_shape)
            columns = ravel_indices(lines, cells, source_shape)[band_rows]
            triplets.append((probabilities[band_rows, band_columns], rows, columns))
            nonzero_count += len(band_rows)
            if nonzero_count > MAX_OPERATOR_ELEMENTS:
                raise ValueError(
                    "the transition matrix of this position-dependent walk needs too much memory: "
                    f"over {MAX_OPERATOR_ELEMENTS:.0e} nonzero elements for "
                    f"{math.prod(source_shape):,} cells. Increase cell"
                )
    values, rows, columns = map(np.concatenate, zip(*triplets, strict=True))
    matrix = csc_array((values, (rows, columns)), (np.prod(target_shape), np.prod(source_shape)))
    return SparseOperator(matrix, source_shape, target_shape)


def _to_slice(cells: range) -> slice:
    return slice(cells.start, cells.stop)
