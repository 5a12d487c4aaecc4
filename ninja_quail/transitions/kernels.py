"""One-dimensional Gaussian transition kernels between cells, with reflecting boundaries.

A substep along one axis is a reflected Brownian motion with mean m and standard deviation σ.
Between walls at 0 and L, without drift, its density is given by the method of images:

    p(x | x′) = Σₖ N(2kL + x; μ, σ²) + N(2kL - x; μ, σ²),   μ = x′ + m.

With drift it is the free Gaussian plus a boundary term for each wall, whose mass is the overshoot:
what the free Gaussian puts behind that wall. With θ = 2m / σ², the term of the wall at 0 is -H′(x),

    H(x) = Σₖ₌₀ exp(θ (x + kL)) Φ(-(x + μ + 2kL) / σ) - Σₖ₌₁ exp(θ kL) Φ((x - μ - 2kL) / σ).

A shift into the wall thus forms an exponential boundary layer of mean thickness 1 / |θ|.

Where σ is at least `MIN_SAMPLED_SIGMA` cells, the Gaussian is sampled at cell centres. For smaller
σ, `build_uniform_walk` (base grid, constant coefficients) uses a moment-matched three-point
stencil, and `compute_transition_band` (any cells) a variance-corrected cell-to-cell integral.
"""

import math
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
lazy from scipy.special import log_ndtr, ndtr

from .._utils.arrays import Array, ScalarOrArray, clamp
from ..densities.grids import UniformGrid
from ..grid import Grid
from ..substeps import WalkStep, is_shift_significant, reflect_into_interval, shorten_mixed_sweep
from .operators import BandedOperator, MatrixBlock, OperatorChain

#: The truncation radius of a kernel on the base grid, in standard deviations.
KERNEL_SIGMAS = 10
#: In standard deviations. Beyond this, a Gaussian underflows.
MAX_KERNEL_SIGMAS = 37
#: In standard deviations. Beyond this, a Gaussian adds nothing significant to a sum.
SIGNIFICANT_SIGMAS = 6
#: In cells. From this sigma up, a sampled Gaussian has the correct mean and variance.
MIN_SAMPLED_SIGMA = 0.71
#: In cells. From this sigma up, the cell width simply adds to the kernel's variance.
MIN_ADDITIVE_VARIANCE_SIGMA = 0.52
#: The most elements in the matrices of one axis operator.
MAX_OPERATOR_ELEMENTS = 100_000_000
#: Source cells per matrix block on the base grid. Narrow blocks skip more zeros, but each costs a
#: function call.
MIN_UNIFORM_BLOCK_WIDTH, MAX_UNIFORM_BLOCK_WIDTH = 48, 256
#: Relative to the kernel's sigma. Narrower cells are widened in integrals, to avoid cancellation.
MIN_INTEGRATION_WIDTH = 1e-4
#: In base cells: the width of the boundary layer that drift forms at a wall without diffusion.
MIN_BOUNDARY_LAYER_WIDTH = 2.0**-12
#: A boundary term is scaled to the overshoot of the discretized kernel by at most this factor. A
#: larger one means that the cells are much wider than the term, which then lies in the first cell.
MAX_OVERSHOOT_RATIO = 2.0

#: The sign of the slope change at each of a trapezoid's four corners.
_CORNER_SIGNS = np.array([1.0, -1, -1, 1])


class CellKernels(NamedTuple):
    """The kernels of one sweep between two walls, with one value per source cell.

    Attributes
    ----------
    starts, ends
        The cell's edges after the shift, which may be behind a wall.
    sigma
        The standard deviation of the noise.
    drift_rate
        θ = 2 shift / sigma², per unit length, or 0 where the plain method of images applies.
    """

    starts: Array
    ends: Array
    sigma: Array
    drift_rate: Array


@lru_cache(maxsize=10)
def build_uniform_walk(
    cells: UniformGrid, step: WalkStep, allow_offset: bool = True
) -> tuple[OperatorChain, UniformGrid]:
    """Build the operator of a constant-coefficient random walk, and return it with its target grid.

    Splitting a sub-cell shift between two cells causes numerical diffusion, which may exceed the
    step's own variance. In that case the grid is translated by the fractional shift instead, until
    the shifts add up to a whole cell. Without `allow_offset`, the last substep undoes that.
    """
    grid = cells.grid
    offset = list(cells.offset)
    operators = []
    build_operator = cache(_build_uniform_axis_operator)
    for remaining_count in range(step.substep_count, 0, -1):
        can_translate = allow_offset or remaining_count > 1
        for axis, cell_size in enumerate(grid.cell):
            sigma, shift = map(float, step.evaluate_substep(axis, 0, 0))
            sigma_cells = sigma / cell_size
            shift_cells = (shift + offset[axis]) / cell_size
            remainder = shift_cells - round(shift_cells)
            numerical_variance = abs(remainder) * (1 - abs(remainder))
            if can_translate and sigma_cells**2 < numerical_variance:
                shift_cells = round(shift_cells)
                offset[axis] = remainder * cell_size
            else:
                offset[axis] = 0.0
            operators.append(build_operator(grid, axis, sigma_cells, shift_cells))
    return OperatorChain(operators), UniformGrid.from_grid(grid, (offset[0], offset[1]))


def _build_uniform_axis_operator(
    grid: Grid, axis: int, sigma: float, shift: float
) -> BandedOperator:
    """Build one substep's operator along x (axis 0) or y. `sigma` and `shift` are in cells."""
    cell_count = grid.shape[1 - axis]
    element_count = cell_count * min(2 * KERNEL_SIGMAS * sigma, cell_count)
    if element_count > MAX_OPERATOR_ELEMENTS:
        raise ValueError(
            f"the transition matrix needs too much memory: {element_count:.2g} elements for a "
            f"sigma of {sigma:,.0f} cells on an axis of {cell_count:,} cells; the limit is "
            f"{MAX_OPERATOR_ELEMENTS:.0e}. Increase cell"
        )
    radius = math.ceil(KERNEL_SIGMAS * sigma + abs(shift)) + 2
    block_width = min(max(MIN_UNIFORM_BLOCK_WIDTH, 2 * radius), MAX_UNIFORM_BLOCK_WIDTH)
    blocks = []
    for first_line, stop_line, open_intervals in grid.open_bands[axis]:
        lines = slice(first_line, stop_line)
        for low, high in open_intervals:
            for start in range(low, high, block_width):
                source_count = min(block_width, high - start)
                # Walls beyond the kernel radius are equivalent, so clamping them reuses matrices.
                walls = max(low - start, -radius), min(high - start, source_count + radius)
                first_target, matrix = _build_kernel_matrix(source_count, *walls, sigma, shift)
                sources = slice(start, start + source_count)
                targets = slice(start + first_target, start + first_target + matrix.shape[1])
                blocks.append(MatrixBlock(lines, sources, targets, matrix))
    return BandedOperator(axis, (cell_count, cell_count), blocks, grid.walls is not None)


@lru_cache(maxsize=128)
def _build_kernel_matrix(
    source_count: int, low: int, high: int, sigma: float, shift: float
) -> tuple[int, Array]:
    """Build the kernel of cells 0 to `source_count`, between walls at `low` and `high`.

    Returns the first target index, and a row-stochastic matrix, (sources, targets).
    """
    sources = np.arange(source_count)[:, None]
    if sigma < MIN_SAMPLED_SIGMA:
        # Sampling so narrow a Gaussian would lose its variance. Three cells can match it exactly.
        mean = shift - round(shift)
        second_moment = max(sigma**2 + mean**2, abs(mean))
        targets = np.clip(sources + round(shift) + [-1, 0, 1], low, high - 1)
        stencil = [(second_moment - mean) / 2, 1 - second_moment, (second_moment + mean) / 2]
        probabilities = np.array(stencil).clip(0)
    else:
        advected = np.broadcast_arrays(sources + shift, sources + shift + 1, sigma, shift)
        kernels = build_cell_kernels(np.array(advected)[..., 0], low, high, 1)
        sigma = float(kernels.sigma[0])
        radius = math.ceil(KERNEL_SIGMAS * sigma)
        means = clamp(kernels.starts[:, None] + 0.5, low - radius, high + radius)
        # A row whose mean is behind a wall must still extend `radius` into the boundary layer.
        below, above = (math.ceil(max(gap, 0)) for gap in (means.max() - high, low - means.min()))
        centres = np.floor(means) + 0.5 + np.arange(-radius - below, radius + above + 1)
        probabilities = np.exp(-0.5 * ((centres - means) / sigma) ** 2)
        probabilities /= probabilities.sum(axis=1, keepdims=True)
        if kernels.drift_rate.any():
            band_edges = np.column_stack([centres - 0.5, centres[:, -1] + 0.5])
            probabilities = _replace_overshoot(probabilities, band_edges, kernels, low, high)
        targets = np.floor(reflect_into_interval(centres, low, high)).astype(int)
    return convert_band_to_dense(targets, np.broadcast_to(probabilities, targets.shape))


def convert_band_to_dense(targets: Array, probabilities: Array) -> tuple[int, Array]:
    """Convert target indices and probabilities, both (sources, bandwidth), to a dense matrix.

    Returns the first target index and the matrix. The probabilities of a repeated target add up.
    """
    first_target = int(targets.min())
    row_count = len(targets)
    column_count = int(targets.max()) + 1 - first_target
    flat_indices = targets + (np.arange(row_count) * column_count - first_target)[:, None]
    entries = np.bincount(flat_indices.ravel(), probabilities.ravel(), row_count * column_count)
    return first_target, entries.reshape(row_count, column_count)


def build_cell_kernels(
    advected: Array, low: ScalarOrArray, high: ScalarOrArray, base_width: float
) -> CellKernels:
    """Return the kernels between `low` and `high` of cells that `advect_cells` has shifted."""
    starts, ends, sigma, shift = advected
    length = np.maximum(high - low, base_width)  # a point in a wall has an empty interval
    if (sigma + abs(shift) > length).any():
        full_shift = shift
        sigma, shift = shorten_mixed_sweep(sigma, shift, length)
        starts, ends = starts + (shift - full_shift), ends + (shift - full_shift)
    has_drift = is_shift_significant(sigma, shift)
    if not has_drift.any():
        return CellKernels(starts, ends, sigma, np.zeros(sigma.shape))
    min_width = MIN_BOUNDARY_LAYER_WIDTH * base_width
    is_deterministic = has_drift & (sigma < min_width)
    if is_deterministic.any():
        clipped = _clip_cells_to_walls(starts, ends, low, high, min_width)
        starts, ends = np.where(is_deterministic, clipped, (starts, ends))
    drift_rate = (has_drift & ~is_deterministic) * 2 * shift / np.maximum(sigma, min_width) ** 2
    return CellKernels(starts, ends, sigma, drift_rate)


def _clip_cells_to_walls(
    starts: Array, ends: Array, low: ScalarOrArray, high: ScalarOrArray, layer_width: float
) -> tuple[Array, Array]:
    """Clip shifted cells to [low, high]. A cell beyond a wall becomes a thin boundary layer."""
    above, below = ends > high, starts < low
    starts_above, starts_within = np.minimum(starts, high - layer_width), np.maximum(starts, low)
    ends_below, ends_within = np.maximum(ends, low + layer_width), np.minimum(ends, high)
    return np.where(above, starts_above, starts_within), np.where(below, ends_below, ends_within)


def compute_kernel_radius(sigma: Array, truncation_sigmas: float, length: ScalarOrArray) -> Array:
    """Return a kernel's truncation radius between walls `length` apart.

    Images beyond that radius are negligible compared with a nearer image of the same cell.
    """
    max_radius = np.hypot(length, SIGNIFICANT_SIGMAS * sigma)
    return np.minimum(truncation_sigmas * sigma, max_radius)


def compute_transition_band(
    kernels: CellKernels,
    edges: Array,
    truncation_sigmas: float,
    conserve_mass: bool,
) -> tuple[Array, Array]:
    """Diffuse the source cells of `kernels` onto the cells between `edges`, which end at walls.

    Returns target indices and their probabilities, both (sources, bandwidth). A target can occur
    repeatedly in a row: directly and by reflection. With `conserve_mass`, each row sums to 1.
    """
    starts, ends, sigma, drift_rate = kernels
    low, high = edges[0], edges[-1]
    length = high - low
    radius = compute_kernel_radius(sigma, truncation_sigmas, length) + 1e-9 * length
    # A cell that is further than `radius` behind a wall overshoots entirely, wherever it is.
    excess = np.maximum(starts - radius - high, 0) + np.minimum(ends + radius - low, 0)
    starts, ends = starts - excess, ends - excess
    band_starts, band_ends = np.minimum(starts, high) - radius, np.maximum(ends, low) + radius
    max_overshoot = max(low - band_starts.min(), band_ends.max() - high, 0)
    edges, original_cells = _add_mirror_images(edges, math.ceil(max_overshoot / length))
    # Source i reaches the targets from firsts[i] to lasts[i] inclusive. Shorter rows are padded.
    firsts, lasts = edges[1:-1].searchsorted([band_starts, band_ends])[..., None]
    targets = firsts + np.arange(int((lasts - firsts).max()) + 1)
    in_band = targets <= lasts
    targets = np.minimum(targets, lasts)
    positive_sigma = np.maximum(sigma, 1e-100)
    probabilities = _evaluate_kernel(starts, ends, edges, targets, in_band, positive_sigma)
    # On nonuniform cells a row sum is off by about 1%, although each sampled entry is correct.
    skip_normalization = (ends - starts < sigma / 2) & (not conserve_mass)
    if skip_normalization.any():
        centres = (starts + ends) / 2
        skip_normalization &= _is_nonuniform_near(centres, edges, SIGNIFICANT_SIGMAS * sigma)
    row_sums = probabilities @ np.ones(probabilities.shape[1])
    probabilities *= (1 / np.where(skip_normalization, 1, row_sums))[:, None]
    rows = np.flatnonzero(drift_rate * ((band_starts < low) | (band_ends > high)))
    if len(rows):
        band_edges = edges.take(np.column_stack([firsts[rows], targets[rows] + 1]))
        near_wall = CellKernels(*(values[rows] for values in kernels))
        probabilities[rows] = _replace_overshoot(
            probabilities[rows], band_edges, near_wall, low, high
        )
    return original_cells.take(targets), probabilities


def _replace_overshoot(
    probabilities: Array, band_edges: Array, kernels: CellKernels, low: float, high: float
) -> Array:
    """Replace the free Gaussian's mass behind each wall by that wall's boundary term.

    `probabilities`, (sources, bandwidth), are those of the cells between `band_edges`, (sources,
    bandwidth + 1), which continue beyond the walls. Each row keeps its sum.
    """
    starts, ends, sigma, drift_rate = kernels
    length = high - low
    margin = 1e-14 * max(abs(low), abs(high))  # mirrored edges have rounding errors
    is_above_low, is_below_high = band_edges > low + margin, band_edges < high - margin
    rows, columns = np.nonzero(is_above_low & is_below_high)
    inner_edges = band_edges[rows, columns]
    # Each wall's term contributes `mass_above` each edge, whose differences are the cells' masses.
    mass_above = np.zeros(band_edges.shape)
    for wall, inwards, nearest_edges, is_behind, is_cell_behind in (
        (low, 1, starts, ~is_above_low, ~is_above_low[:, 1:]),
        (high, -1, ends, ~is_below_high, ~is_below_high[:, :-1]),
    ):
        overshoot = np.vecdot(probabilities, is_cell_behind)
        if not overshoot.any():
            continue
        # A wide cell is represented by the part of it that can overshoot.
        nearest = inwards * (nearest_edges - wall)
        means = nearest + np.minimum(ends - starts, np.maximum(-nearest, 0) + 2 * sigma) / 2
        exact_overshoot = np.maximum(ndtr(-means / sigma), 1e-300)
        scale = np.minimum(overshoot / exact_overshoot, MAX_OVERSHOOT_RATIO)
        edge_indices = np.flatnonzero(overshoot[rows])
        sources = rows[edge_indices]
        distances = inwards * (inner_edges[edge_indices] - wall)
        boundary_mass = _compute_boundary_mass(
            distances, means[sources], sigma[sources], inwards * drift_rate[sources], length
        )
        mass_above[sources, columns[edge_indices]] += inwards * scale[sources] * boundary_mass
        mass_above += is_behind * (inwards * overshoot)[:, None]
    result = probabilities * (is_above_low[:, 1:] & is_below_high[:, :-1])
    result += mass_above[:, :-1] - mass_above[:, 1:]
    # The term of a wall that the shift leaves is partly negative, and discretized differently.
    np.maximum(result, 0, out=result)
    return result * (probabilities.sum(axis=1) / result.sum(axis=1))[:, None]


def _compute_boundary_mass(
    x: Array, means: Array, sigma: Array, drift_rate: Array, length: float
) -> Array:
    """Return H(x) of the module docstring: a boundary term's mass beyond `x` from its wall."""
    mass = _compute_weighted_cdf(drift_rate * x, -(x + means) / sigma)
    max_displacement = sigma * (abs(drift_rate) * sigma / 2 + SIGNIFICANT_SIGMAS)
    image_count = round(max_displacement.max(initial=0) / (2 * length))
    for offset in length * np.arange(1, image_count + 1):
        mass += _compute_weighted_cdf(drift_rate * (x + offset), -(x + means + 2 * offset) / sigma)
        mass -= _compute_weighted_cdf(drift_rate * offset, (x - means - 2 * offset) / sigma)
    return mass


def _compute_weighted_cdf(log_weight: Array, z: Array) -> Array:
    """Return exp(`log_weight`) Φ(z), a probability whose first factor alone may overflow."""
    log_product = np.minimum(log_weight + log_ndtr(z), 0)
    return np.exp(log_product)


def _add_mirror_images(edges: Array, image_count: int) -> tuple[Array, Array]:
    """Extend `edges` by `image_count` images on each side, and map each cell to its original."""
    length = edges[-1] - edges[0]
    cells = np.arange(len(edges) - 1)
    mirrored = edges[0] + (edges[-1] - edges[::-1])
    images = range(-image_count, image_count + 1)
    lower_edges = [(mirrored if image % 2 else edges)[:-1] + image * length for image in images]
    original_cells = [cells[::-1] if image % 2 else cells for image in images]
    extended_edges = np.concatenate([*lower_edges, edges[-1:] + image_count * length])
    return extended_edges, np.concatenate(original_cells)


def _evaluate_kernel(
    starts: Array, ends: Array, edges: Array, targets: Array, in_band: Array, sigma: Array
) -> Array:
    """Return the probability from each source to its row of `targets`; 0 outside `in_band`."""
    source_widths = ends - starts
    source_centres = starts + source_widths / 2
    cell_widths = edges[1:] - edges[:-1]
    target_widths = cell_widths.take(targets)
    displacements = (edges[:-1] + cell_widths / 2).take(targets) - source_centres[:, None]
    # The midpoint rule is accurate between cells that are small compared with sigma.
    max_sampled_width = sigma / MIN_SAMPLED_SIGMA
    if (source_widths <= max_sampled_width).any():
        z = displacements * (1 / sigma)[:, None]
        probabilities = np.exp(-0.5 * np.minimum(z * z, MAX_KERNEL_SIGMAS**2))
        probabilities *= target_widths * in_band
        probabilities *= (1 / (sigma * math.sqrt(2 * math.pi)))[:, None]
    else:
        probabilities = np.zeros(displacements.shape)
    if max(source_widths.max(), cell_widths.max()) > max_sampled_width.min():
        is_wide_source = (source_widths > max_sampled_width)[:, None]
        is_wide_target = target_widths > max_sampled_width[:, None]
        pairs = np.flatnonzero(in_band & (is_wide_source | is_wide_target))
        sources = pairs // displacements.shape[1]
        distances = np.abs(displacements.take(pairs))
        integrals = _integrate_cell_to_cell(
            distances, source_widths[sources], target_widths.take(pairs), sigma[sources]
        )
        probabilities.put(pairs, integrals)
    return probabilities


def _is_nonuniform_near(positions: Array, edges: Array, radius: Array) -> Array:
    """Return whether the cells within `radius` of each position differ in width."""
    widths = edges[1:] - edges[:-1]
    changes = edges[1:-1][np.abs(widths[1:] - widths[:-1]) > 0.01 * widths[1:]]
    return changes.searchsorted(positions + radius) > changes.searchsorted(positions - radius)


def _integrate_cell_to_cell(
    distance: Array, source_width: Array, target_width: Array, sigma: Array
) -> Array:
    """Return the probability that a uniform point of one cell diffuses into one `distance` away.

    Discretization adds variance, so the kernel is narrower than `sigma`: together they add sigma².
    The kernel is symmetric in the two cells, so a uniform density stays uniform.
    """
    rms_width = np.hypot(source_width, target_width) * math.sqrt(0.5)
    # Cells add rms_width² / 6 to the variance of a wide kernel, and slightly less near the limit.
    relative_variance = np.abs((sigma / rms_width) ** 2 - 1 / 6)
    relative_variance += np.exp(-2 * math.pi**2 * np.minimum(relative_variance, 2)) / math.pi**2
    wide_sigma = rms_width * np.sqrt(relative_variance)
    narrow_sigma = math.sqrt(math.pi / 2) * sigma**2 / rms_width
    is_wide = sigma > MIN_ADDITIVE_VARIANCE_SIGMA * rms_width
    kernel_sigma = np.where(is_wide, wide_sigma, narrow_sigma)
    kernel_sigma = np.maximum(kernel_sigma, 1e-30 * rms_width)

    min_width = MIN_INTEGRATION_WIDTH * kernel_sigma
    padded_source = np.maximum(source_width, min_width)
    padded_target = np.maximum(target_width, min_width)
    # The overlap of two cells is a trapezoid in their distance, with corners at ±inner and ±outer.
    outer = (padded_source + padded_target) / 2
    inner = np.abs(padded_source - padded_target) / 2
    overlap = clamp(outer - distance, 0, outer - inner)
    # Convolution with the Gaussian adds the normal loss function φ(z) - z Φ(-z) at each corner.
    to_corners = np.abs([distance - outer, distance - inner, distance + inner, distance + outer])
    z = np.minimum(to_corners / kernel_sigma, MAX_KERNEL_SIGMAS)
    normal_loss = np.exp(-0.5 * z * z) / math.sqrt(2 * math.pi) - z * ndtr(-z)
    smoothed_overlap = np.maximum(overlap + kernel_sigma * (_CORNER_SIGNS @ normal_loss), 0)
    return smoothed_overlap * target_width / (padded_source * padded_target)
