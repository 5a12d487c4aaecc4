"""A point-mass density: a probability mass mᵢ on each rectangular cell, so p(x) = mᵢ / areaᵢ.

Cells are stored in blocks. All blocks have the same shape, but may differ in cell size. Moments are
sums over cell centres, the highest-density region is found by sorting cells by density, and the
probability of an arbitrary region by quasi-Monte Carlo integration.
"""

import math
from collections.abc import Iterator
from functools import cached_property
from itertools import product

import numpy as np

from .. import bayes
from .._utils.arrays import Array, Pair, Point
from ..grid import Extent, Grid
from .base import Density, QueryRegion, Region

#: In cells. A point this close to a cell edge belongs to the cells on both sides.
EDGE_TOLERANCE = 1e-9
#: In nats, relative to the largest mass. Below it the mass is 0, although its log stays finite.
MIN_RELATIVE_LOG_MASS = -690.0
#: Quasi-Monte Carlo nodes of `integrate_over`. The error falls almost as 1 / this count.
INTEGRATION_NODE_COUNT = 200_000
#: The multiples of this pair, modulo 1, are the R2 low-discrepancy sequence on the unit square.
R2_SEQUENCE_STEP = np.array([0.7548776662466927, 0.5698402909980532])


class PointMassDensity(Density):
    """Mass on blocks of rows × columns cells. The block axis is last, where NumPy is fastest.

    Attributes
    ----------
    x, y : ndarray, shapes (columns, blocks) and (rows, blocks)
        Cell centres.
    cell_size : ndarray, shape (2, blocks)
        The cell width and height of each block.
    mass : ndarray, shape (rows, columns, blocks)
        Cell probabilities, which sum to 1.
    offset : (float, float)
        The translation of the cells from the base grid, caused by drift.
    discrete : bool
        Whether the mass is concentrated at cell centres, rather than uniform within each cell.
    """

    discrete = False

    def __init__(
        self, x: Array, y: Array, cell_size: Array, mass: Array, offset: Pair = (0, 0)
    ) -> None:
        self.x, self.y = x, y
        self.cell_size = cell_size
        self.mass = mass
        self.offset = offset

    @staticmethod
    def from_single_block(x: Array, y: Array, cell_size: Point, mass: Array) -> PointMassDensity:
        """Build a one-block density from 1D cell centres, the cell size and the mass, [iy, ix]."""
        sizes = np.reshape(cell_size, (2, 1))
        return PointMassDensity(x[:, None], y[:, None], sizes, mass[..., None])

    def with_mass(self, mass: Array) -> PointMassDensity:
        """Return a density with the same cells and a different mass."""
        return PointMassDensity(self.x, self.y, self.cell_size, mass, self.offset)

    @property
    def point_mass(self) -> PointMassDensity:
        return self

    @property
    def element_count(self) -> int:
        return self.x.size * len(self.y)

    # Cell geometry

    @property
    def cell_sides(self) -> tuple[Array, Array]:
        """Column widths and row heights, broadcastable to `x` and `y`."""
        return self.cell_size[:1], self.cell_size[1:]

    @cached_property
    def cell_area(self) -> Array:
        """The area of each cell, broadcastable to `mass`."""
        return self.cell_sides[0] * self.cell_sides[1][:, None]

    @property
    def max_cell_side(self) -> Array:
        """The longer side of each cell, broadcastable to `mass`."""
        return np.maximum(self.cell_sides[0], self.cell_sides[1][:, None])

    def get_cell_geometry(self, flat_indices: Array) -> tuple[Array, Array]:
        """Return the centres and sizes, each (count, 2), of the cells at flat indices of `mass`."""
        row, column, block = np.unravel_index(flat_indices, self.mass.shape)
        width = np.broadcast_to(self.cell_sides[0], self.x.shape)[column, block]
        height = np.broadcast_to(self.cell_sides[1], self.y.shape)[row, block]
        centres = np.column_stack([self.x[column, block], self.y[row, block]])
        return centres, np.column_stack([width, height])

    def compute_bounds(self, mask: Array) -> Extent:
        """Return the bounding box of the cells where `mask`, shaped like `mass`, is true."""
        bounds = []
        for axis, centres in enumerate((self.x, self.y)):
            selected = mask.any(axis=axis)
            half_side = self.cell_sides[axis] / 2
            bounds.append(float((centres - half_side)[selected].min()))
            bounds.append(float((centres + half_side)[selected].max()))
        return bounds[0], bounds[1], bounds[2], bounds[3]

    def find_flat_indices(self, points: Array, shift: Point = (0, 0)) -> Array:
        """Return the flat index of the cell that contains each of `points`, (count, 2), or -1.

        `shift`, in cells, is added to the points first. Blocks of one cell size lie on a common
        lattice, so a point's block is looked up by its lattice coordinates.
        """
        flat_indices = np.full(len(points), -1)
        block_shape = np.array([len(self.x), len(self.y)])
        for cell_size, blocks in self._group_blocks_by_cell_size():
            origins = np.column_stack([self.x[0, blocks], self.y[0, blocks]])
            block_keys = _encode_pairs(np.rint((origins - origins[0]) / (cell_size * block_shape)))
            cells = np.floor((points - origins[0]) / cell_size + 0.5 + shift)
            point_keys = _encode_pairs(cells // block_shape)
            order = np.argsort(block_keys)
            ranks = np.minimum(block_keys[order].searchsorted(point_keys), len(order) - 1)
            candidates = order[ranks]
            matched = block_keys[candidates] == point_keys
            column, row = (cells[matched] % block_shape).astype(np.intp).T
            block = blocks[candidates[matched]]
            flat_indices[matched] = np.ravel_multi_index((row, column, block), self.mass.shape)
        return flat_indices

    def _group_blocks_by_cell_size(self) -> Iterator[tuple[Array, Array]]:
        """Yield each cell size, (width, height), with the indices of the blocks that have it."""
        keys = _encode_pairs(self.cell_size.T)
        for key in set(keys.tolist()):
            yield np.array([key.real, key.imag]), np.flatnonzero(keys == key)

    # Summary statistics

    @cached_property
    def marginals(self) -> tuple[Array, Array]:
        """The marginal masses, shaped like `x` and `y`."""
        return self.mass.sum(axis=0), self.mass.sum(axis=1)

    @cached_property
    def mean(self) -> Array:
        marginal_x, marginal_y = self.marginals
        # Summing relative to a nearby point preserves precision at large map coordinates.
        x0, y0 = self.x[0, 0], self.y[0, 0]
        mean_x = x0 + np.vdot(marginal_x, self.x - x0)
        mean_y = y0 + np.vdot(marginal_y, self.y - y0)
        return np.array([mean_x, mean_y])

    @cached_property
    def variance(self) -> Array:
        marginal_x, marginal_y = self.marginals
        dx, dy = self.x - self.mean[0], self.y - self.mean[1]
        return np.array([np.vdot(marginal_x, dx * dx), np.vdot(marginal_y, dy * dy)])

    @cached_property
    def cov(self) -> Array:
        cov_xy = np.einsum("yxp,xp,yp", self.mass, self.x - self.mean[0], self.y - self.mean[1])
        return np.array([[self.variance[0], cov_xy], [cov_xy, self.variance[1]]])

    @cached_property
    def density(self) -> Array:
        """The probability per unit area, shaped like `mass`."""
        return self.mass / self.cell_area

    @cached_property
    def mode_index(self) -> tuple[int, ...]:
        """The (row, column, block) of the cell of highest density."""
        return tuple(map(int, np.unravel_index(self.density.argmax(), self.mass.shape)))

    @property
    def mode(self) -> Array:
        row, column, block = self.mode_index
        return np.array([self.x[column, block], self.y[row, block]])

    @property
    def entropy(self) -> float:
        support = self.mass > 0
        return -float(self.mass[support] @ bayes.log_allow_zero(self.density[support]))

    # Queries

    def evaluate_pdf(self, points: Array) -> Array:
        pdf = np.zeros(len(points))
        for shift in product((-EDGE_TOLERANCE, EDGE_TOLERANCE), repeat=2):
            flat_indices = self.find_flat_indices(points, shift)
            shifted_pdf = np.where(flat_indices < 0, 0, self.density.take(flat_indices))
            pdf = np.maximum(pdf, shifted_pdf)
        return pdf

    def find_region(self, level: float) -> Region:
        threshold = self.bracket_threshold(level)[0] * (1 - 1e-9)  # rounding must not split a tie
        inside = self.density >= threshold
        area = float((inside * self.cell_area).sum())
        mass = min(1.0, float(self.mass[inside].sum()))
        return Region(area, mass, threshold, self.compute_bounds(inside), self)

    def bracket_threshold(self, level: float) -> Pair:
        """Return the densities just inside and just outside the highest-density region."""
        # Cells below this density cannot sum to 1 - level, so they need no sorting.
        min_density = (1 - level) / (self.cell_area.mean() * self.mass.size) / 2
        candidates = self.density > min_density
        density = self.density[candidates]
        order = np.argsort(-density)
        cumulative_mass = self.mass[candidates][order].cumsum()
        last = min(cumulative_mass.searchsorted(level - 1e-12), len(order) - 1)
        outside_density = density[order[last + 1]] if last + 1 < len(order) else 0.0
        return float(density[order[last]]), float(outside_density)

    def integrate_over(self, region: QueryRegion) -> float:
        support = np.flatnonzero(self.mass)
        mass = self.mass.take(support)
        centres, sizes = self.get_cell_geometry(support)
        if self.discrete:
            return float(mass @ region.contains(centres))
        # Cells are clipped to the region's bounding box, so that even a tiny polygon gets nodes.
        low = np.maximum(centres - sizes / 2, region.bounds[::2])
        high = np.minimum(centres + sizes / 2, region.bounds[1::2])
        mass = mass * np.maximum((high - low) / sizes, 0).prod(axis=1)
        if not mass.any():
            return 0.0
        node_counts = np.ceil(mass / mass.sum() * INTEGRATION_NODE_COUNT).astype(np.intp)
        node_cells = np.repeat(np.arange(len(mass)), node_counts)
        unit_nodes = (0.5 + np.arange(len(node_cells))[:, None] * R2_SEQUENCE_STEP) % 1
        inside = region.contains(low[node_cells] + unit_nodes * (high - low)[node_cells])
        return float((mass[node_cells] / node_counts[node_cells]) @ inside)

    def sample(self, count: int, rng: np.random.Generator) -> Array:
        flat_indices = rng.choice(self.mass.size, count, p=self.mass.ravel())
        centres, sizes = self.get_cell_geometry(flat_indices)
        return centres if self.discrete else centres + sizes * (rng.random((count, 2)) - 0.5)

    # Remapping onto other grids

    def rasterize(self, extent: Extent, shape: tuple[int, int]) -> Array:
        """Return the mass in each pixel of an image of `extent`, [iy, ix]."""
        image = np.zeros(shape)
        max_block_mass = self.mass.max(axis=(0, 1))
        for (width, height), blocks in self._group_blocks_by_cell_size():
            if not max_block_mass[blocks].any():
                continue
            selection = slice(None) if len(blocks) == self.cell_size.shape[1] else blocks
            ix, column_count, x_overlaps = _bin_cells(
                self.x[:, selection], width, *extent[:2], shape[1]
            )
            iy, row_count, y_overlaps = _bin_cells(
                self.y[:, selection], height, *extent[2:], shape[0]
            )
            flat_bins = (iy[:, None] * column_count + ix).ravel()
            cell_mass = self.mass[..., selection].ravel()
            flat_mass = np.bincount(flat_bins, cell_mass, row_count * column_count)
            binned = flat_mass.reshape(row_count, -1)
            remapped_x = sum(binned[:, bins] * fractions for bins, fractions in x_overlaps)
            for bins, fractions in y_overlaps:
                image += np.take(remapped_x, bins, axis=0) * fractions[:, None]
        return image

    def project_mass(self, grid: Grid) -> Array:
        """Return the mass in each cell of the base grid, [iy, ix]."""
        base_cells, log_mass = self._assign_to_base_cells(grid)
        log_mass -= log_mass.max()
        # Clamped, because exp is many times slower near underflow.
        clamped = np.maximum(log_mass, MIN_RELATIVE_LOG_MASS)
        mass = np.exp(clamped) * (log_mass > MIN_RELATIVE_LOG_MASS)
        return np.bincount(base_cells, mass, math.prod(grid.shape)).reshape(grid.shape) / mass.sum()

    def project_log_mass(self, grid: Grid) -> Array:
        """Return the log of `project_mass` up to a constant, also where the mass underflows."""
        base_cells, log_mass = self._assign_to_base_cells(grid)
        # A log-sum-exp within each base cell.
        maxima = np.full(math.prod(grid.shape), -np.finfo(float).max)
        np.maximum.at(maxima, base_cells, log_mass)
        sums = np.bincount(base_cells, np.exp(log_mass - maxima[base_cells]), maxima.size)
        return (maxima + bayes.log_allow_zero(sums)).reshape(grid.shape)

    def list_log_mass_blocks(self) -> list[tuple[Array, Array, Array]]:
        """Return (x, y, log mass) of all blocks. A subclass adds those omitted from `mass`."""
        return [(self.x, self.y, bayes.log_allow_zero(self.mass))]

    def _assign_to_base_cells(self, grid: Grid) -> tuple[Array, Array]:
        """Return each cell's flat index in the base grid, and its log mass."""
        base_cells, log_masses = [], []
        for x, y, log_mass in self.list_log_mass_blocks():
            iy, ix = grid.index(x - self.offset[0], y - self.offset[1])
            base_cells.append((iy[:, None] * grid.shape[1] + ix).ravel())
            log_masses.append(log_mass.ravel())
        return np.concatenate(base_cells), np.concatenate(log_masses)


def _bin_cells(
    centres: Array, cell_size: float, low: float, high: float, pixel_count: int
) -> tuple[Array, int, list[tuple[Array, Array]]]:
    """Group cells along one axis into bins of about a pixel, and overlap the bins with the pixels.

    Returns each cell's bin index, the bin count, and up to three pairs (bin index, fraction of that
    bin) of arrays over the pixels. The first and last bin collect the cells outside [low, high].
    """
    pixel_size = (high - low) / pixel_count
    bin_size = cell_size * max(1, math.floor(pixel_size / cell_size + 1e-6))
    cell_edge = centres[0, 0] - cell_size / 2
    origin = cell_edge + math.floor((low - cell_edge) / cell_size + 1e-6) * cell_size - bin_size
    bin_count = math.ceil((high - origin) / bin_size) + 1
    cell_bins = np.clip((centres - origin) / bin_size, 0, bin_count - 1).astype(np.intp)

    pixel_edges = (low - origin + pixel_size * np.arange(pixel_count + 1)) / bin_size  # in bins
    # Snap to bin edges: rounding must not leak mass into the next cell, which may be a wall.
    nearest_edges = np.rint(pixel_edges)
    pixel_edges = np.where(np.abs(pixel_edges - nearest_edges) < 1e-6, nearest_edges, pixel_edges)
    first_bins = pixel_edges[:-1].astype(np.intp)
    overlaps = []
    for bins in (first_bins, first_bins + 1, first_bins + 2):
        overlap = np.minimum(pixel_edges[1:], bins + 1) - np.maximum(pixel_edges[:-1], bins)
        fractions = np.maximum(overlap, 0)
        if fractions.any():
            overlaps.append((np.minimum(bins, bin_count - 1), fractions))
    return cell_bins, bin_count, overlaps


def _encode_pairs(pairs: Array) -> Array:
    """Encode each row of (count, 2) as a complex number, which NumPy can sort and compare."""
    return pairs[:, 0] + 1j * pairs[:, 1]
