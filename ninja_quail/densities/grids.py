"""Uniform and rectilinear grids derived from the base grid, and point-mass densities on them.

The base grid is the user's `Grid`. A `UniformGrid` is a window of it, optionally subdivided. A
rectilinear (tensor-product) grid is a pair of `GridAxis`. Each is a graded dyadic partition: its
cell widths are the base width × 2^level, and are small only where refinement was requested. Mass
moves between partitions by conservative remapping, m′ⱼ = Σᵢ mᵢ |cellᵢ ∩ cell′ⱼ| / |cellᵢ|.
"""

import math
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from .. import bayes
from .._utils.arrays import Array, Pair, Point, clamp
from ..grid import Extent, Grid
from .point_mass import PointMassDensity

#: In cells. With a smaller standard deviation, cell centres get the mean and variance wrong.
MIN_RESOLVED_SIGMA = 0.6
#: Finer cells are surrounded by at least this many of the next level, so widths change gradually.
GRADING_CELLS = 2
#: In cells. A requested interval may exceed a cell edge by this much without adding a cell.
ROUNDING_TOLERANCE = 1e-6
#: The coarsest level has at least this many cells along the axis.
MIN_CELLS_PER_AXIS = 8
#: In cells. An edge closer than this to a wall face is dropped, to avoid sliver cells.
MIN_WALL_CLEARANCE = 0.3
#: In units in the last place of the coordinates. A narrower cell would have an inaccurate width.
MIN_CELL_ULPS = 256
#: A request to keep a cell's width is multiplied by this, so that rounding does not halve the cell.
WIDTH_REQUEST_MARGIN = 1.2

#: Rows of (low, high, size): no cell between low and high may be wider than size.
type RefinementRequests = Array
#: A rectilinear grid: its x axis and its y axis.
type GridAxes = tuple[GridAxis, GridAxis]

NO_REQUESTS: RefinementRequests = np.empty((0, 3))


class UniformGrid(NamedTuple):
    """A rectangle of equal cells: those of the base grid, or a power of two finer.

    Attributes
    ----------
    grid : Grid
        The base grid.
    subdivision : (int, int)
        Cells per base cell, along x and y.
    start, cell_counts : (int, int)
        The index of the first cell and the number of cells along x and y, after subdivision.
    offset : (float, float)
        The translation of the cells from the base grid, caused by drift.
    """

    grid: Grid
    subdivision: tuple[int, int]
    start: tuple[int, int]
    cell_counts: tuple[int, int]
    offset: Pair = (0.0, 0.0)

    @classmethod
    def from_grid(cls, grid: Grid, offset: Pair = (0.0, 0.0)) -> UniformGrid:
        """Return the whole base grid, translated by `offset`."""
        return cls(grid, (1, 1), (0, 0), grid.shape[::-1], offset)

    @property
    def cell(self) -> Pair:
        """The cell width and height."""
        return self.grid.cell[0] / self.subdivision[0], self.grid.cell[1] / self.subdivision[1]

    @property
    def extent(self) -> Extent:
        width, height = self.cell
        left = self.grid.origin[0] + self.offset[0] + self.start[0] * width
        bottom = self.grid.origin[1] + self.offset[1] + self.start[1] * height
        right = left + self.cell_counts[0] * width
        top = bottom + self.cell_counts[1] * height
        return left, right, bottom, top

    @property
    def centres(self) -> tuple[Array, Array]:
        """The x of each column and the y of each row."""
        return _compute_centres(
            self.grid.origin, self.offset, self.start, self.cell_counts, self.cell
        )


class GridAxis:
    """A partition of one axis of the domain into cells.

    Cell widths are the base width times a power of two, except next to walls. `offset` is the
    translation of the edges from the base grid, caused by drift. Wall faces are not translated.
    """

    def __init__(self, edges: Array, offset: float = 0.0) -> None:
        self.edges = edges
        self.offset = offset
        self.widths = edges[1:] - edges[:-1]
        self.centres = edges[:-1] + self.widths / 2

    @classmethod
    def from_requests(
        cls, grid: Grid, axis: int, requests: RefinementRequests, offset: float = 0.0
    ) -> GridAxis:
        """Build the coarsest graded partition of x (axis 0) or y that satisfies `requests`."""
        base_width = grid.cell[axis]
        origin = grid.origin[axis] + offset
        wall_faces = grid.wall_faces[axis]
        domain = (wall_faces[[0, -1]] - origin) / base_width
        max_level = math.floor(math.log2((domain[1] - domain[0]) / MIN_CELLS_PER_AXIS) + 1e-9)

        sizes = np.maximum(requests[:, 2], get_min_cell_size(grid, axis))
        levels = np.floor(np.log2(sizes / base_width) + 1e-9).astype(int)
        levels = np.minimum(levels, max_level)
        lows, highs = ((requests[:, :2].T - origin) / base_width).tolist()
        intervals_by_level = {max_level: [(domain[0], domain[1])]}
        for level, low, high in zip(levels.tolist(), lows, highs, strict=True):
            intervals_by_level.setdefault(level, []).append((low, high))

        edges = origin + base_width * _build_dyadic_edges(intervals_by_level, *domain.tolist())
        return cls(_merge_wall_faces(edges, wall_faces), offset)

    def __len__(self) -> int:
        return len(self.widths)

    @cached_property
    def cache_key(self) -> bytes:
        """A hashable value that is equal for axes with equal edges."""
        return self.edges.tobytes()

    @cached_property
    def log_widths(self) -> Array:
        return np.log(self.widths)

    @cached_property
    def nominal_widths(self) -> Array:
        """The cell widths without the trimming or stretching at walls: a 3-point median filter."""
        padded = np.concatenate([self.widths[1:2], self.widths, self.widths[-2:-1]])
        if len(padded) < 3:
            return self.widths
        left, right = padded[:-2], padded[2:]
        narrower, wider = np.minimum(left, right), np.maximum(left, right)
        return clamp(self.widths, narrower, wider)

    def find_cells(self, positions: Array) -> Array:
        """Return the index of the cell that contains each position, or of the nearest cell."""
        return self.edges[1:-1].searchsorted(positions, side="right")

    def request_sizes(self, mask: Array, sizes: Array) -> RefinementRequests:
        """Request `sizes` for the cells in `mask`. Adjacent cells of one level form one request."""
        cells = np.flatnonzero(mask)
        if not len(cells):
            return NO_REQUESTS
        levels = np.floor(np.log2(sizes[cells] / self.widths.min()) + 1e-9)
        breaks = np.flatnonzero((cells[1:] - cells[:-1] > 1) | (levels[1:] != levels[:-1]))
        firsts, lasts = np.append(0, breaks + 1), np.append(breaks, -1)
        min_sizes = np.minimum.reduceat(sizes[cells], firsts)
        return np.array([self.edges[cells[firsts]], self.edges[cells[lasts] + 1], min_sizes]).T

    def request_current_sizes(
        self, mask: Array, subdivision: Array | int = 1
    ) -> RefinementRequests:
        """Request the current widths, divided by `subdivision`, for the cells in `mask`."""
        return self.request_sizes(mask, self.nominal_widths * WIDTH_REQUEST_MARGIN / subdivision)

    def insert_edges(self, positions: Array) -> GridAxis:
        """Return this axis with more edges, except any within rounding error of an existing one."""
        cells = self.find_cells(positions)
        gaps = np.minimum(positions - self.edges[cells], self.edges[cells + 1] - positions)
        tolerance = np.maximum(1e-9 * self.widths[cells], 8 * np.spacing(abs(positions)))
        new_edges = positions[gaps > tolerance]
        return GridAxis(np.union1d(self.edges, new_edges), self.offset) if len(new_edges) else self

    def coarsen_mass(self, mass: Array, finer: GridAxis, axis: int) -> Array:
        """Sum `mass`, [..., iy, ix], along x (axis 0) or y from a refinement of this axis."""
        if finer is self:
            return mass
        return np.add.reduceat(mass, finer.edges.searchsorted(self.edges[:-1]), axis=-1 - axis)

    def remap_mass(self, mass: Array, edges: Array, axis: int) -> Array:
        """Remap `mass`, [iy, ix], by overlap onto the cells between `edges` of x (axis 0) or y."""
        edges = clamp(edges, self.edges[0], self.edges[-1])
        # Rounding must not leak mass into the next cell, which may be a wall.
        tolerance = 1e-9 * self.widths.min() + 8 * np.spacing(np.abs(edges).max())
        firsts = self.find_cells(edges[:-1] + tolerance)
        lasts = np.maximum(firsts, self.find_cells(edges[1:] - tolerance))
        rows = mass if axis else mass.T
        # A new cell gets a fraction of its first and last old cells, and all of those between.
        first_overlap = np.minimum(edges[1:], self.edges[firsts + 1]) - edges[:-1]
        remapped = rows[firsts] * (first_overlap / self.widths[firsts])[:, None]
        spanning = np.flatnonzero(lasts > firsts)
        if len(spanning):
            firsts, lasts = firsts[spanning], lasts[spanning]
            last_fraction = (edges[spanning + 1] - self.edges[lasts]) / self.widths[lasts]
            interior = np.add.reduceat(rows, np.column_stack([firsts + 1, lasts]).ravel())[::2]
            interior[lasts == firsts + 1] = 0
            remapped[spanning] += interior + rows[lasts] * last_fraction[:, None]
        return remapped if axis else remapped.T


class BaseGridDensity(PointMassDensity):
    """The plain filter's density: a log probability for each cell of the base grid.

    If `log_mass` is [mode, iy, ix] rather than [iy, ix], the modes are marginalized out and
    `mode_probabilities` holds their probabilities. Otherwise that is None.
    """

    def __init__(self, cells: UniformGrid, log_mass: Array, discrete: bool) -> None:
        self.mode_probabilities: Array | None = None
        if log_mass.ndim == 3:
            self.mode_probabilities = np.exp(log_mass).sum(axis=(1, 2))
            log_mass = np.logaddexp.reduce(log_mass)
        x, y = cells.centres
        cell_size = np.reshape(cells.cell, (2, 1))
        mass = np.exp(log_mass)[..., None]
        super().__init__(x[:, None], y[:, None], cell_size, mass, cells.offset)
        self.discrete = discrete
        self._log_mass = log_mass

    @property
    def is_underresolved(self) -> bool:
        """Whether the standard deviation along x or y is below `MIN_RESOLVED_SIGMA` cells."""
        return bool((np.sqrt(self.variance) < MIN_RESOLVED_SIGMA * self.cell_size[:, 0]).any())

    def project_mass(self, grid: Grid) -> Array:
        return self.mass[..., 0] / self.mass.sum()

    def project_log_mass(self, grid: Grid) -> Array:
        return self._log_mass


class RectilinearDensity(PointMassDensity):
    """A single block with per-column widths and per-row heights. `mass_2d` is [iy, ix]."""

    def __init__(self, axes: GridAxes, mass_2d: Array) -> None:
        self.set_axes(axes)
        self.mass_2d = mass_2d
        self.mass = mass_2d[..., None]

    def set_axes(self, axes: GridAxes) -> None:
        self.axes = axes
        self.offset = (0, 0)
        self.x, self.y = axes[0].centres[:, None], axes[1].centres[:, None]

    def with_mass(self, mass: Array) -> RectilinearDensity:
        return RectilinearDensity(self.axes, mass[..., 0])

    @property
    def cell_sides(self) -> tuple[Array, Array]:
        return self.axes[0].widths[:, None], self.axes[1].widths[:, None]

    @cached_property
    def cell_size(self) -> Array:  # type: ignore[override]
        """The width of the column and the height of the row with the most mass, (2, 1)."""
        pairs = zip(self.cell_sides, self.marginals, strict=True)
        return np.array([sides[marginal.argmax()] for sides, marginal in pairs])

    def find_flat_indices(self, points: Array, shift: Point = (0, 0)) -> Array:
        indices = []
        inside = np.ones(len(points), dtype=bool)
        for grid_axis, positions, fraction in zip(self.axes, points.T, shift, strict=True):
            shifted = positions + fraction * grid_axis.widths[grid_axis.find_cells(positions)]
            inside &= (grid_axis.edges[0] <= shifted) & (shifted <= grid_axis.edges[-1])
            indices.append(grid_axis.find_cells(shifted))
        return np.where(inside, indices[1] * len(self.x) + indices[0], -1)

    def rasterize(self, extent: Extent, shape: tuple[int, int]) -> Array:
        x_edges = np.linspace(*extent[:2], shape[1] + 1)
        y_edges = np.linspace(*extent[2:], shape[0] + 1)
        remapped_x = self.axes[0].remap_mass(self.mass_2d, x_edges, 0)
        return self.axes[1].remap_mass(remapped_x, y_edges, 1)

    def project_mass(self, grid: Grid) -> Array:
        return self.rasterize(grid.extent, grid.shape)

    def project_log_mass(self, grid: Grid) -> Array:
        return bayes.log_allow_zero(self.project_mass(grid))


def get_min_cell_size(grid: Grid, axis: int) -> float:
    """Return the smallest cell width that floats represent accurately along x (axis 0) or y."""
    max_coordinate = max(map(abs, grid.extent[2 * axis : 2 * axis + 2]))
    return MIN_CELL_ULPS * float(np.spacing(max_coordinate))


def widen_requests(requests: RefinementRequests, cell_count: float) -> RefinementRequests:
    """Extend each request at both ends by `cell_count` times its requested size."""
    return requests + requests[:, 2:] * np.array([-cell_count, cell_count, 0])


def shift_requests(requests: RefinementRequests, shift: float) -> RefinementRequests:
    return requests + np.array([shift, shift, 0]) if shift else requests


@lru_cache(maxsize=16)
def _compute_centres(
    origin: Pair, offset: Pair, start: Pair, counts: Pair, cell: Pair
) -> tuple[Array, Array]:
    x, y = (
        origin[axis] + offset[axis] + (start[axis] + np.arange(0.5, counts[axis])) * cell[axis]
        for axis in (0, 1)
    )
    return x, y


def _build_dyadic_edges(
    intervals_by_level: dict[int, list[Pair]], low: float, high: float
) -> Array:
    """Return edges at multiples of 2^level within each level's intervals, all in base cells."""
    edges = []
    finer_intervals: list[Pair] = []
    for level in range(min(intervals_by_level), max(intervals_by_level) + 1):
        width = 2.0**level
        margin = GRADING_CELLS * width
        grading_intervals = [(start - margin, stop + margin) for start, stop in finer_intervals]
        merged: list[list[int]] = []
        for start, stop in sorted(grading_intervals + intervals_by_level.get(level, [])):
            # Round outwards to whole cells of the next level, so that the levels nest.
            first = math.floor(max(start, low) / (2 * width) + ROUNDING_TOLERANCE) * 2
            last = math.ceil(min(stop, high) / (2 * width) - ROUNDING_TOLERANCE) * 2
            if merged and first <= merged[-1][1]:
                merged[-1][1] = max(last, merged[-1][1])
            elif first < last:
                merged.append([first, last])
        edges += [np.arange(first, last + 1) * width for first, last in merged]
        finer_intervals = [(first * width, last * width) for first, last in merged]
    return np.unique(np.concatenate(edges))


def _merge_wall_faces(edges: Array, wall_faces: Array) -> Array:
    """Add the wall faces to `edges`, and drop edges outside the domain or too close to a face."""
    widths = np.diff(edges)
    adjacent_width = np.minimum(np.append(widths, np.inf), np.append(np.inf, widths))
    next_face = np.clip(wall_faces.searchsorted(edges), 1, len(wall_faces) - 1)
    clearance = np.minimum(edges - wall_faces[next_face - 1], wall_faces[next_face] - edges)
    return np.sort(np.append(edges[clearance > MIN_WALL_CLEARANCE * adjacent_width], wall_faces))
