"""The domain: a rectangle divided into equal cells, with an optional occupancy mask of walls.

Motion is applied along one axis at a time, so the mask is also run-length encoded. An open
interval is a maximal run of open cells in one line (a row or a column), and a band is a group of
adjacent lines with identical intervals.
"""

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from ._utils import checks
from ._utils.arrays import Array, Pair, ScalarOrArray, clamp

#: (left, right, bottom, top).
type Extent = tuple[float, float, float, float]
#: One value per cell, [iy, ix], or a function of arrays x and y.
type ScalarField = ArrayLike | Callable[[Array, Array], ArrayLike]
#: (start line, stop line, [(start cell, stop cell) of each open interval]). Stops are exclusive.
type Band = tuple[int, int, list[tuple[int, int]]]

MAX_CELLS = 25_000_000
#: In cells. Keeps rounding error in length / cell from adding a row or a column.
CELL_COUNT_TOLERANCE = 1e-6
#: A wall function is sampled at this spacing, in parts of a cell, between adjacent cell centres.
WALL_SAMPLES_PER_CELL = 64
#: The most samples of a wall function. Grids of over 250 × 250 cells get fewer per cell.
MAX_WALL_SAMPLES = 8_000_000
#: Enough to see that a user's function has changed, and few enough to check at every step.
PROBE_POINT_COUNT = 256


class Grid:
    """A rectangular domain divided into equal cells, some of which may be walls.

    Points are (x, y). Arrays are indexed [iy, ix], with y increasing upwards. Lengths are in any
    one unit.

    Parameters
    ----------
    x, y : (float, float)
        The outer edges along each axis, (low, high).
    cell : float or (float, float)
        The cell size, for both axes or for each. It is reduced slightly if it does not divide the
        domain. `GridFilter` refines cells where it needs to.
    walls : array_like of bool, shape (ny, nx), or callable, optional
        The occupancy mask: True for a wall. With a function of arrays x and y, a cell is a wall
        if its centre is in one. A wall that passes between two open centres, and is at least 1/64
        of a cell thick, fills the nearer cell. Walls block motion but not measurements.

    Attributes
    ----------
    x, y : (float, float)
        The outer edges.
    cell : (float, float)
        The actual cell width and height.
    shape : (int, int)
        (ny, nx).
    xs, ys : ndarray, shapes (nx,) and (ny,)
        The cell centres.
    origin : (float, float)
        The lower left corner.
    extent : (float, float, float, float)
        (left, right, bottom, top).
    walls : ndarray of bool, shape (ny, nx), or None
        None if no cell is a wall.

    Raises
    ------
    ValueError
        If low >= high, there are more than 25,000,000 cells, or every cell is a wall.
    """

    def __init__(
        self,
        x: ArrayLike,
        y: ArrayLike,
        cell: ArrayLike,
        walls: ScalarField | None = None,
    ) -> None:
        self.x = checks.require_pair("x", x)
        self.y = checks.require_pair("y", y)
        max_width, max_height = checks.require_positive_pair("cell", cell)
        column_count = _count_cells("x", self.x, max_width)
        row_count = _count_cells("y", self.y, max_height)
        if column_count * row_count > MAX_CELLS:
            raise ValueError(
                f"cell={cell!r} gives {column_count * row_count:.3g} cells and the limit is "
                f"{MAX_CELLS:,}: use larger cells (the grid filter refines them adaptively)"
            )
        self.shape = row_count, column_count
        self.origin: Pair = self.x[0], self.y[0]
        self.extent: Extent = (*self.x, *self.y)
        width = (self.x[1] - self.x[0]) / column_count
        height = (self.y[1] - self.y[0]) / row_count
        self.cell: Pair = width, height
        self.xs = checks.make_readonly(self.x[0] + (np.arange(column_count) + 0.5) * width)
        self.ys = checks.make_readonly(self.y[0] + (np.arange(row_count) + 0.5) * height)
        self._free_cell_counts: dict[tuple[int, bool, bool], Array] = {}
        self.walls: Array | None = None
        if walls is not None:
            is_wall = self.tabulate("walls", walls) != 0
            if callable(walls):
                is_wall |= self._find_thin_walls(walls, ~is_wall)
            if is_wall.all():
                raise ValueError("walls must leave at least one cell open, but they cover the grid")
            self.walls = checks.make_readonly(is_wall) if is_wall.any() else None

    def __repr__(self) -> str:
        return f"Grid(x={self.x}, y={self.y}, cell={self.cell})"

    def index(self, x: ArrayLike, y: ArrayLike) -> tuple[Array, Array]:
        """Find the cells that contain the given points.

        Parameters
        ----------
        x, y : array_like
            Coordinates. A point outside the grid maps to the nearest cell.

        Returns
        -------
        iy, ix : ndarray of int
            Row and column indices, with the shapes of `y` and `x`.
        """
        ix = clamp((np.asarray(x) - self.x[0]) / self.cell[0], 0, self.shape[1] - 1)
        iy = clamp((np.asarray(y) - self.y[0]) / self.cell[1], 0, self.shape[0] - 1)
        return iy.astype(np.intp), ix.astype(np.intp)

    def is_open(self, x: ScalarOrArray, y: ScalarOrArray) -> Array:
        """Whether each point is inside the grid and not in a wall."""
        inside = np.asarray(
            (self.x[0] <= x) & (x <= self.x[1]) & (self.y[0] <= y) & (y <= self.y[1])
        )
        return inside if self.walls is None else inside & ~self.walls[self.index(x, y)]

    def tabulate(self, name: str, values: ScalarField, masked: float = math.nan) -> Array:
        """Convert an array, or a function of the cell centres, to floats, [iy, ix].

        Masked entries become `masked`. `name` is the parameter's name for error messages.
        """
        if callable(values):
            values = values(*np.meshgrid(self.xs, self.ys))
            values = np.full(self.shape, values) if np.ndim(values) == 0 else values
        table = checks.require_array(name, values, masked)
        if table.shape != self.shape:
            allowed = f"(ny, nx) = {self.shape}"
            raise checks.build_error(f"the shape of {name}", allowed, table.shape)
        return table

    def find_open_interval(
        self, axis: int, x: Array, y: Array
    ) -> tuple[ScalarOrArray, ScalarOrArray]:
        """Return the nearest wall or edge below and above each point, along x (axis 0) or y."""
        if self.walls is None:
            return (self.x, self.y)[axis]
        row, column = self.index(x, y)
        by_row, by_column = self._interval_bounds
        bounds = by_column[:, column, row] if axis else by_row[:, row, column]
        low, high = self.origin[axis] + bounds * self.cell[axis]
        return low, high

    def count_free_cells(self, axis: int, forwards: bool, wrap: bool) -> Array:
        """Count the open cells ahead of each cell, [iy, ix], along x (axis 0) or y.

        `forwards` is the direction of increasing coordinate. `wrap` makes the boundary periodic.
        """
        key = axis, forwards, wrap
        if key not in self._free_cell_counts:
            walls = np.zeros(self.shape, dtype=bool) if self.walls is None else self.walls
            lines = walls.T if axis else walls
            direction = np.s_[:, :: 1 if forwards else -1]
            counts = _count_free_cells_ahead(lines[direction], wrap)[direction]
            self._free_cell_counts[key] = np.ascontiguousarray(counts.T if axis else counts)
        return self._free_cell_counts[key]

    @cached_property
    def open_bands(self) -> list[list[Band]]:
        """The bands of rows (for motion along x), then the bands of columns (along y)."""
        if self.walls is None:
            row_count, column_count = self.shape
            return [[(0, row_count, [(0, column_count)])], [(0, column_count, [(0, row_count)])]]
        return [_find_open_bands(self.walls), _find_open_bands(self.walls.T)]

    @cached_property
    def narrowest_passage(self) -> float:
        """The length of the shortest open interval, along x or y."""
        return min(
            (stop - start) * cell_size
            for cell_size, bands in zip(self.cell, self.open_bands, strict=True)
            for _, _, intervals in bands
            for start, stop in intervals
        )

    @cached_property
    def wall_faces(self) -> tuple[Array, Array]:
        """The x, then the y, of every cell edge at which a wall or the grid begins or ends."""
        row_bands, column_bands = self.open_bands
        x = self.origin[0] + self.cell[0] * np.array([start for start, _, _ in column_bands])
        y = self.origin[1] + self.cell[1] * np.array([start for start, _, _ in row_bands])
        return np.append(x, self.x[1]), np.append(y, self.y[1])

    @cached_property
    def probe_points(self) -> Array:
        """Centres of open cells, (2, count), spread over the grid by a golden-ratio sequence."""
        fractions = np.arange(PROBE_POINT_COUNT) * (math.sqrt(5) - 1) / 2 % 1
        if self.walls is None:
            cells = (fractions * math.prod(self.shape)).astype(int)
        else:
            open_cells = np.flatnonzero(~self.walls)
            cells = open_cells[(fractions * len(open_cells)).astype(int)]
        rows, columns = np.unravel_index(cells, self.shape)
        return checks.make_readonly(np.array([self.xs[columns], self.ys[rows]]))

    def _find_thin_walls(self, walls: Callable[[Array, Array], ArrayLike], is_open: Array) -> Array:
        """Mark one cell of each pair of adjacent open cells that has a wall between its centres."""
        half_count = min(WALL_SAMPLES_PER_CELL, MAX_WALL_SAMPLES // (2 * is_open.size)) // 2
        fractions = np.linspace(0, 1, 2 * max(half_count, 1) + 1)[1:-1]
        is_thin_wall = np.zeros(self.shape, dtype=bool)
        neighbours: list[tuple[tuple[slice, slice], ...]] = [
            (np.s_[:, :-1], np.s_[:, 1:]),
            (np.s_[:-1, :], np.s_[1:, :]),
        ]
        for axis, (lower_cells, upper_cells) in enumerate(neighbours):
            is_connected = is_open[lower_cells] & is_open[upper_cells]
            for fraction in fractions:
                coordinates = [self.xs.copy(), self.ys.copy()]
                coordinates[axis][:-1] += fraction * self.cell[axis]
                values = checks.require_array("walls", walls(*np.meshgrid(*coordinates)))
                in_wall = np.broadcast_to(values != 0, self.shape)
                is_separated = is_connected & in_wall[lower_cells]
                is_thin_wall[lower_cells if fraction <= 0.5 else upper_cells] |= is_separated
                is_connected &= ~is_separated
        return is_thin_wall

    @cached_property
    def _interval_bounds(self) -> tuple[Array, Array]:
        """Each cell's open interval along x, (2, ny, nx), and along y, (2, nx, ny)."""
        row_bands, column_bands = self.open_bands
        return (
            _tabulate_interval_bounds(row_bands, self.shape),
            _tabulate_interval_bounds(column_bands, self.shape[::-1]),
        )


def validate_grid(grid: Grid) -> Grid:
    if not isinstance(grid, Grid):
        raise checks.build_error("grid", "a Grid", grid)
    return grid


def _count_cells(name: str, edges: Pair, max_cell_size: float) -> int:
    low, high = edges
    if not low < high:
        raise checks.build_error(name, "(low, high) with low < high", edges)
    return max(1, math.ceil((high - low) / max_cell_size - CELL_COUNT_TOLERANCE))


def _find_open_bands(walls: Array) -> list[Band]:
    """Run-length encode the rows of a wall mask."""
    changed_rows = (np.flatnonzero((walls[1:] != walls[:-1]).any(axis=1)) + 1).tolist()
    bands = []
    for start_row, stop_row in zip([0, *changed_rows], [*changed_rows, len(walls)], strict=True):
        bounds = np.flatnonzero(np.diff(walls[start_row], prepend=True, append=True)).tolist()
        intervals = list(zip(bounds[::2], bounds[1::2], strict=True))
        bands.append((start_row, stop_row, intervals))
    return bands


def _tabulate_interval_bounds(bands: list[Band], shape: tuple[int, ...]) -> Array:
    """Return the start and stop index of each cell's open interval, (2, lines, cells per line)."""
    bounds = np.zeros((2, *shape), dtype=np.int32)
    for start_line, stop_line, intervals in bands:
        for start, stop in intervals:
            bounds[0, start_line:stop_line, start:stop] = start
            bounds[1, start_line:stop_line, start:stop] = stop
    return bounds


def _count_free_cells_ahead(walls: Array, wrap: bool) -> Array:
    """Count the consecutive open cells to the right of each cell. `wrap` makes rows periodic."""
    column_count = walls.shape[1]
    # Each row is followed by a copy of itself, or by walls. Column i then describes cell i + 1.
    ahead = np.hstack([walls, walls if wrap else np.ones_like(walls)])[:, 1:]
    columns = np.arange(ahead.shape[1], dtype=np.int32)
    wall_columns = np.where(ahead, columns, np.iinfo(np.int32).max)
    next_wall = np.minimum.accumulate(wall_columns[:, ::-1], axis=1)[:, ::-1]
    return next_wall[:, :column_count] - np.arange(column_count, dtype=np.int32)
