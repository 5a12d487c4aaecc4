"""Path planning around walls, by Dijkstra's algorithm on the 8-connected graph of free cells.

A line-of-sight test replaces the start of the shortest path by one straight segment.
"""

import math
from functools import cached_property, lru_cache
from itertools import product

import numpy as np
lazy from scipy.sparse import csr_matrix
lazy from scipy.sparse.csgraph import dijkstra

from .._utils.arrays import Array
from ..grid import Grid

#: In cells. It prevents a path from passing between two wall cells that touch at a corner.
WALL_CLEARANCE = 1e-6


class PathPlanner:
    """Plans paths from one start. A path is a polyline, (vertices, 2), that begins at `start`."""

    def __init__(self, grid: Grid, start: Array) -> None:
        self._grid = grid
        self.start = start

    def find_path(self, goal: Array) -> Array:
        """Return a path to `goal` or, if that is unreachable, to the nearest reachable position."""
        grid = self._grid
        goal = np.clip(goal, grid.extent[::2], grid.extent[1::2])
        if grid.walls is None or self._has_line_of_sight(goal):
            return np.array([self.start, goal])
        distances, predecessors = self._shortest_path_tree
        goal_cell = int(np.ravel_multi_index(grid.index(*goal), grid.shape))
        is_reachable = np.isfinite(distances[goal_cell])
        if not is_reachable:
            goal_distances = np.hypot(grid.xs - goal[0], grid.ys[:, None] - goal[1]).ravel()
            goal_cell = int(np.where(np.isfinite(distances), goal_distances, np.inf).argmin())
        cells = [goal_cell]
        while predecessors[cells[-1]] >= 0:
            cells.append(predecessors[cells[-1]])
        iy, ix = np.unravel_index(cells[::-1], grid.shape)
        vertices = np.column_stack([grid.xs[ix], grid.ys[iy]])
        if is_reachable:
            vertices = np.vstack([vertices, goal])
        return np.vstack([self.start, vertices[self._find_last_visible(vertices) :]])

    def is_at_goal(self, goal: Array) -> bool:
        """Return whether `start` is already the end of the path to `goal`."""
        tolerance = WALL_CLEARANCE * min(self._grid.cell)
        return math.dist(self.find_path(goal)[-1], self.start) <= tolerance

    def _find_last_visible(self, vertices: Array) -> int:
        """Bisect for the last vertex in line of sight. Vertex 0, in the start's cell, always is."""
        visible, occluded = 0, len(vertices)
        while occluded - visible > 1:
            middle = (visible + occluded) // 2
            if self._has_line_of_sight(vertices[middle]):
                visible = middle
            else:
                occluded = middle
        return visible

    def _has_line_of_sight(self, goal: Array) -> bool:
        """Return whether all cells are free where the segment to `goal` crosses a cell edge."""
        grid, start = self._grid, self.start
        assert grid.walls is not None
        endpoints = (np.array([start, goal]) - grid.origin) / grid.cell  # in cells
        fractions = [np.ones(1)]
        for first, last in endpoints.T:
            edges = np.arange(math.floor(min(first, last)) + 1, max(first, last))
            fractions.append((edges - first) / (last - first))
        crossings = start + np.concatenate(fractions)[:, None] * (goal - start)
        offsets = WALL_CLEARANCE * np.multiply(grid.cell, list(product((-1, 1), repeat=2)))
        probes = crossings[:, None] + offsets
        return not grid.walls[grid.index(*probes.T)].any()

    @cached_property
    def _shortest_path_tree(self) -> tuple[Array, Array]:
        """The distance from the start's cell and the predecessor of each cell, by flat index."""
        start_cell = np.ravel_multi_index(self._grid.index(*self.start), self._grid.shape)
        return dijkstra(_build_cell_graph(self._grid), indices=start_cell, return_predecessors=True)


def compute_path_length(path: Array) -> float:
    return float(np.hypot(*np.diff(path, axis=0).T).sum())


def advance_along_path(path: Array, max_distance: float) -> Array:
    """Return the position after one straight move, which stops at the next vertex at the latest."""
    start, vertex = path[:2]
    segment_length = math.dist(start, vertex)
    if segment_length <= max_distance:
        return vertex
    return start + (vertex - start) * (max_distance / segment_length)


@lru_cache(maxsize=1)
def _build_cell_graph(grid: Grid) -> csr_matrix:
    """Build the distance matrix of adjacent free cells. A diagonal may not cut a wall's corner."""
    assert grid.walls is not None
    row_count, column_count = grid.shape
    padded_free = np.pad(~grid.walls, 1)

    def is_free_at(dy: int, dx: int) -> Array:
        return padded_free[1 + dy : 1 + dy + row_count, 1 + dx : 1 + dx + column_count]

    edges = []
    for dy, dx in set(product((-1, 0, 1), repeat=2)) - {(0, 0)}:
        has_edge = is_free_at(0, 0) & is_free_at(dy, 0) & is_free_at(0, dx) & is_free_at(dy, dx)
        cells = np.flatnonzero(has_edge)
        length = math.hypot(dx * grid.cell[0], dy * grid.cell[1])
        edges.append((np.full(len(cells), length), cells, cells + dy * column_count + dx))
    lengths, sources, targets = map(np.concatenate, zip(*edges, strict=True))
    return csr_matrix((lengths, (sources, targets)), shape=(row_count * column_count,) * 2)
