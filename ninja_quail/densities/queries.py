"""Numerical queries on point-mass densities.

- `interpolate_mode`: the sub-cell mode, by one Newton step x - H⁻¹ g on the log density.
- `compute_total_variation`: ½ ∫ |p - q| between densities on different cells, with a slope-limited
  piecewise-linear reconstruction of the coarser one.
- `find_best_disc`: the disc of maximum probability, argmax (p ∗ disc), by a coarse-to-fine search
  with FFT convolution.
- `Raster`: uniform bins, and the contour of the 95% highest-density region by marching squares.
"""

import math
from functools import cache, cached_property
from typing import NamedTuple

import contourpy
import numpy as np

from .._utils.arrays import Array
from ..grid import Extent
from .point_mass import PointMassDensity

#: In cells, from the centre: where total variation tests whether the other density covers a cell.
COVERAGE_TEST_OFFSET = 0.45

#: Relative to the largest cell mass. Lighter cells do not extend the coarse disc search.
MIN_SEARCH_MASS = 1e-4
#: Pixels across the whole density in the coarse disc search.
COARSE_SEARCH_PIXELS = 160
#: Pixels per radius in the fine disc search.
FINE_PIXELS_PER_RADIUS = 20
#: If rasterization changed a disc's probability by more than this, its centre is also inaccurate.
DISC_PROBABILITY_TOLERANCE = 0.005
#: The stencil of the pattern search. The zero step is first, so that it wins ties.
_SEARCH_DIRECTIONS = np.array([(x, y) for x in (0, -1, 1) for y in (0, -1, 1)])

CONTOUR_LEVEL = 0.95
#: Relative to the highest density. Anything lower is rendered black.
MIN_VISIBLE_DENSITY = 1e-3
#: Relative to the highest density. Cells with a lower density do not determine the bin size.
MIN_BIN_SIZING_DENSITY = 0.04
#: The most mass that may lie outside the bins.
MAX_OMITTED_MASS = 0.002
#: A raster is upsampled, so that its bins are drawn as rectangles, if one bin has more than this
#: mass and there are fewer than this many bins.
UPSAMPLING_MIN_MASS, UPSAMPLING_MAX_BINS = 0.3, 1000


class Disc(NamedTuple):
    """The `centre` (x, y) of a disc, and the `probability` inside it."""

    centre: Array
    probability: float


def interpolate_mode(point_mass: PointMassDensity) -> Array:
    """Return the mode (x, y) from a quadratic fit to the log density of 3 × 3 cells around it.

    Falls back on the centre of the densest cell if the fit has no maximum nearby.
    """
    row, column, block = point_mass.mode_index
    row_count, column_count, _ = point_mass.mass.shape
    if min(row_count, column_count) < 3:
        return point_mass.mode
    row = min(max(row, 1), row_count - 2)
    column = min(max(column, 1), column_count - 2)
    rows, columns = slice(row - 1, row + 2), slice(column - 1, column + 2)
    x, y = point_mass.x[columns, block], point_mass.y[rows, block]
    density = point_mass.density[rows, columns, block]
    if density.min() > 0:
        log_density = np.log(density)
        d_dx, d2_dx2 = _build_difference_stencils(x)
        d_dy, d2_dy2 = _build_difference_stencils(y)
        gradient = [log_density[1] @ d_dx, d_dy @ log_density[:, 1]]
        mixed = d_dy @ log_density @ d_dx
        hessian = np.array([[log_density[1] @ d2_dx2, mixed], [mixed, d2_dy2 @ log_density[:, 1]]])
        if hessian[0, 0] < 0 and np.linalg.det(hessian) > 1e-18:
            newton_step = -np.linalg.solve(hessian, gradient)  # in cells
            if np.abs(newton_step).max() < 2:
                return np.array([x[1], y[1]]) + newton_step * [np.ptp(x) / 2, np.ptp(y) / 2]
    return point_mass.mode


def _build_difference_stencils(nodes: Array) -> tuple[Array, Array]:
    """Return first- and second-derivative weights at the middle of 3 nodes, per mean spacing."""
    left_spacing, right_spacing = np.diff(nodes) / (np.ptp(nodes) / 2)
    backward = np.array([-1, 1, 0]) / left_spacing
    forward = np.array([0, -1, 1]) / right_spacing
    return (backward * right_spacing + forward * left_spacing) / 2, forward - backward


def compute_total_variation(p: PointMassDensity, q: PointMassDensity) -> float:
    """Return ½ ∫ |p - q|, integrated everywhere on the cells of the locally finer density."""
    difference, total = _integrate_on_finer_cells(p, q) + _integrate_on_finer_cells(q, p)
    # The total is 2, except where the two sets of cells overlap slightly or leave a gap.
    return float(difference / total)


def _integrate_on_finer_cells(p: PointMassDensity, q: PointMassDensity) -> Array:
    """Return ∫ |p - q| and ∫ (p + q) over the cells of `p` that are finer than those of `q`.

    Cells of equal area count half.
    """
    centres, sizes = p.get_cell_geometry(np.arange(p.mass.size))
    areas = sizes.prod(axis=1)
    q_indices = q.find_flat_indices(centres)
    # If q reaches neither of two opposite corners, it is too small to count as covering the cell.
    covers_lower, covers_upper = (
        q.find_flat_indices(centres + sign * COVERAGE_TEST_OFFSET * sizes) >= 0 for sign in (-1, 1)
    )
    covered = (q_indices >= 0) & (covers_lower | covers_upper)
    q_cells = q_indices[covered]
    q_centres, q_sizes = q.get_cell_geometry(q_cells)
    q_areas = np.full(len(areas), np.inf)
    q_areas[covered] = q_sizes.prod(axis=1)

    # The steps of a piecewise-constant q would count as a difference from a smooth p.
    offsets = (centres[covered] - q_centres) / q_sizes
    slopes = np.column_stack(
        [_compute_limited_slopes(q.density, axis).take(q_cells) for axis in (1, 0)]
    )
    q_density = q.density.take(q_cells) + (offsets * slopes).sum(axis=1)
    q_mass = np.zeros(len(areas))
    q_mass[covered] = np.maximum(q_density, 0) * areas[covered]

    weights = np.where(np.isclose(areas, q_areas, atol=0), 0.5, areas < q_areas)
    p_mass = p.mass.ravel()
    return np.array([weights @ np.abs(p_mass - q_mass), weights @ (p_mass + q_mass)])


def _compute_limited_slopes(density: Array, axis: int) -> Array:
    """Return the change across each cell along an array axis, by the monotonized central limiter.

    It is zero at an extremum and next to a step.
    """
    if density.shape[axis] < 3:
        return np.zeros(density.shape)
    differences = np.diff(np.moveaxis(density, axis, 0), axis=0)
    backward = np.concatenate([differences[:1], differences])
    forward = np.concatenate([differences, differences[-1:]])
    limit = np.where(backward * forward > 0, 2 * np.minimum(abs(backward), abs(forward)), 0)
    return np.moveaxis(np.clip((backward + forward) / 2, -limit, limit), 0, axis)


def find_best_disc(point_mass: PointMassDensity, radius: float) -> Disc:
    """Return the disc of the given `radius` that contains the most probability."""
    significant = point_mass.mass > MIN_SEARCH_MASS * point_mass.mass.max()
    left, right, bottom, top = point_mass.compute_bounds(significant)
    centre = np.array([left + right, bottom + top]) / 2
    span = max(right - left, top - bottom)
    coarse_pixel = max(radius / 4, span / COARSE_SEARCH_PIXELS)
    max_offset = math.ceil(span / coarse_pixel / 2)
    starts = [_search_disc_on_pixels(point_mass, centre, coarse_pixel, max_offset, radius).centre]
    if math.dist(starts[0], point_mass.mode) > radius / 2:  # coarse pixels can miss a sharp peak
        starts.append(point_mass.mode)

    fine_pixel = radius / FINE_PIXELS_PER_RADIUS
    candidates = [
        _search_disc_on_pixels(point_mass, start, fine_pixel, FINE_PIXELS_PER_RADIUS // 2, radius)
        for start in starts
    ]
    candidates = [_refine_disc(point_mass, disc, radius) for disc in candidates]
    return max(candidates, key=lambda disc: round(disc.probability, 9))


def _search_disc_on_pixels(
    point_mass: PointMassDensity, centre: Array, pixel_size: float, max_offset: int, radius: float
) -> Disc:
    """Maximize the density convolved with a disc, within `max_offset` pixels of `centre`."""
    kernel = _build_disc_kernel(round(radius / pixel_size, 2))
    pixel_count = 2 * max_offset + len(kernel)
    x, y = centre
    half_side = pixel_count * pixel_size / 2
    extent = x - half_side, x + half_side, y - half_side, y + half_side
    mass = point_mass.rasterize(extent, (pixel_count, pixel_count))

    fft_shape = (pixel_count + -pixel_count % 16,) * 2  # the FFT is fast at multiples of 16
    spectrum = np.fft.rfft2(mass, fft_shape) * np.fft.rfft2(kernel, fft_shape)
    valid = slice(len(kernel) - 1, pixel_count)
    probabilities = np.fft.irfft2(spectrum, fft_shape)[valid, valid]

    max_probability = probabilities.max()
    maximizers = np.argwhere(probabilities >= max_probability - 1e-9 * abs(max_probability))
    centres = centre + (maximizers[:, ::-1] - max_offset) * pixel_size
    # Many discs cover a density that is much smaller than they are: take the nearest to the mean.
    nearest = np.hypot(*(centres - point_mass.mean).T).argmin()
    is_mean_optimal = (
        max_probability > 1 - 1e-9 and math.dist(centres[nearest], point_mass.mean) < pixel_size
    )
    probability = float(probabilities[tuple(maximizers[nearest])])
    return Disc(point_mass.mean if is_mean_optimal else centres[nearest], probability)


def _refine_disc(point_mass: PointMassDensity, disc: Disc, radius: float) -> Disc:
    """Integrate sub-pixel cells directly, and correct the centre by a pattern search.

    Rasterization blurs a thin ridge that lies along the disc's boundary.
    """
    cell_sides = point_mass.max_cell_side
    pixel_size = radius / FINE_PIXELS_PER_RADIUS
    is_subpixel = cell_sides < pixel_size
    if not is_subpixel.any():
        return disc
    x, y = np.broadcast_arrays(
        point_mass.x - disc.centre[0], point_mass.y[:, None] - disc.centre[1]
    )
    distances = np.hypot(x, y)
    mass = point_mass.mass * is_subpixel
    interior_mass = float(mass[distances <= radius - 3 * pixel_size].sum())
    if not is_subpixel.all():
        large_cells = point_mass.with_mass(point_mass.mass - mass)
        large_cell_disc = _search_disc_on_pixels(large_cells, disc.centre, pixel_size, 0, radius)
        interior_mass += large_cell_disc.probability
    on_boundary = (np.abs(distances - radius) < 3 * pixel_size) & (mass > 0)
    x, y, mass = x[on_boundary], y[on_boundary], mass[on_boundary]
    cell_sides = np.broadcast_to(cell_sides, on_boundary.shape)[on_boundary]

    def compute_probability(shift: Array) -> float:
        signed_distance = radius - np.hypot(x - shift[0], y - shift[1])
        return interior_mass + float(mass @ np.clip(signed_distance / cell_sides + 0.5, 0, 1))

    best_shift = np.zeros(2)
    if abs(compute_probability(best_shift) - disc.probability) > DISC_PROBABILITY_TOLERANCE:
        for step_size in pixel_size / 2.0 ** np.arange(6):
            best_shift = max(best_shift + step_size * _SEARCH_DIRECTIONS, key=compute_probability)
    return Disc(disc.centre + best_shift, compute_probability(best_shift))


@cache
def _build_disc_kernel(radius: float) -> Array:
    """Return the fraction of each pixel that a disc of `radius` pixels covers."""
    offsets = np.arange(-math.ceil(radius), math.ceil(radius) + 1)
    return np.clip(radius + 0.5 - np.hypot(offsets, offsets[:, None]), 0, 1)


class Raster:
    """The part of a density that is visible in `viewport`, on uniform bins.

    A bin is one cell or about two pixels, whichever is larger, at `pixel_count` pixels across the
    viewport. `mass`, [iy, ix], is the mass of each bin, and `extent` their bounding box.
    """

    def __init__(self, point_mass: PointMassDensity, viewport: Extent, pixel_count: float) -> None:
        self._point_mass = point_mass
        max_density = point_mass.density.max()
        visible = point_mass.density > MIN_VISIBLE_DENSITY * max_density
        significant = point_mass.mass > MAX_OMITTED_MASS / point_mass.mass.size
        bounds = point_mass.compute_bounds(visible | significant)
        sizing_cells = point_mass.density > MIN_BIN_SIZING_DENSITY * max_density
        extent, bin_counts = [], []
        for axis in (0, 1):
            low, high = bounds[2 * axis : 2 * axis + 2]
            view_low, view_high = viewport[2 * axis : 2 * axis + 2]
            cell_size = float((point_mass.cell_sides[axis] * sizing_cells.any(axis=axis)).max())
            # A bin is a whole number of cells, or aliasing would show as stripes.
            cells_per_bin = max(1, round(2 * (view_high - view_low) / pixel_count / cell_size))
            bin_size = cell_size * cells_per_bin
            start = max(math.floor((view_low - low) / bin_size) - 1, 0)
            stop = math.ceil((min(high, view_high + bin_size) - low) / bin_size - 1e-6)
            bin_counts.append(max(stop - start, 1))
            extent += [low + start * bin_size, low + (start + bin_counts[-1]) * bin_size]
        self.extent: Extent = extent[0], extent[1], extent[2], extent[3]
        self.mass = point_mass.rasterize(self.extent, (bin_counts[1], bin_counts[0]))
        if self.mass.max() > UPSAMPLING_MIN_MASS and self.mass.size < UPSAMPLING_MAX_BINS:
            self.mass = np.kron(self.mass, np.full((8, 8), 1 / 64))

    @cached_property
    def threshold(self) -> float:
        """The mass of a bin on the boundary of the 95% highest-density region."""
        if self.mass.sum() < CONTOUR_LEVEL:  # part of the region is outside the viewport
            left, right, bottom, top = self.extent
            bin_area = (right - left) * (top - bottom) / self.mass.size
            return self._point_mass.bracket_threshold(CONTOUR_LEVEL)[0] * bin_area
        # Binning lowers the density of a ridge thinner than a bin, so the bins are sorted anew.
        row_count, column_count = self.mass.shape
        bins = PointMassDensity.from_single_block(
            np.arange(column_count), np.arange(row_count), (1, 1), self.mass
        )
        return sum(bins.bracket_threshold(CONTOUR_LEVEL)) / 2 * (1 - 1e-6)

    def trace_outline(self) -> Array:
        """Return the 95% region's boundary, (points, 2), with NaN between closed curves."""
        curves = self._create_contour_generator().lines(self.threshold)[0][0]
        return np.empty((0, 2)) if curves is None else np.asarray(curves)

    def trace_polygons(self) -> list[list[Array]]:
        """Return the 95% region's polygons: each an anticlockwise ring, (points, 2), then holes."""
        polygons = zip(*self._create_contour_generator().filled(self.threshold, 2.0), strict=True)
        return [np.split(points, ring_offsets[1:-1]) for points, ring_offsets in polygons]

    def _create_contour_generator(self) -> contourpy.ContourGenerator:
        left, right, bottom, top = self.extent
        row_count, column_count = self.mass.shape
        padded = np.zeros((row_count + 2, column_count + 2))
        padded[1:-1, 1:-1] = self.mass
        # The zero padding lies exactly on the edge, so contours close along the domain boundary.
        columns = np.clip(np.arange(-0.5, column_count + 1), 0, column_count)
        rows = np.clip(np.arange(-0.5, row_count + 1), 0, row_count)
        x = left + columns * (right - left) / column_count
        y = bottom + rows * (top - bottom) / row_count
        return contourpy.contour_generator(
            x, y, padded, line_type="ChunkCombinedNan", fill_type="OuterOffset"
        )
