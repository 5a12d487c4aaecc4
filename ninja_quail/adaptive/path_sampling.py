"""Backward sampling of whole paths (forward filtering, backward sampling; FFBS).

The last position is drawn from the last posterior, and each earlier one from

    p(x_k | x_k+1, z_1:N) ∝ p(x_k+1 | x_k) p(x_k | z_1:k)

The same rule is applied to each axis sweep within a time step. Positions are continuous, because a
step can be far smaller than any cell. Reflecting walls are handled by the method of images,
with the weights and boundary layers that drift adds (`transitions.kernels`).
`viterbi` shares `find_predecessors` and `project_onto_ridge`.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
lazy from scipy.spatial import KDTree
lazy from scipy.special import erfcx, log_ndtr, ndtri_exp

from .. import bayes
from .._utils.arrays import Array
from .._utils.checkpoints import SMOOTHER_CAPACITY, CheckpointStore
from .._utils.seeds import sample_categorical
from ..densities.grids import RectilinearDensity
from ..grid import Grid
from ..substeps import WalkStep
from ..transitions.builders import AxisSweep, RectilinearTransition, advect_cells
from ..transitions.kernels import (
    KERNEL_SIGMAS,
    MIN_BOUNDARY_LAYER_WIDTH,
    build_cell_kernels,
    compute_kernel_radius,
)
from ..transitions.operators import SwitchingOperator
from .history import FilterHistory
from .posterior import CellMasses, GridPosterior
from .prediction import GridPredictor
from .reconstruction import sum_modes

#: In user cells: the lower bound on sigma, so that a deterministic step has a density too.
MIN_SIGMA_IN_CELLS = 1e-7
#: A ridge crosses a grid cell if the mesh puts this fraction of the cell's mass in it.
MIN_RIDGE_MASS_FRACTION = 0.05
#: Paths that are sampled together, which bounds the memory.
PATH_BATCH_SIZE = 2000
#: The log mass of an empty cell, so that a predecessor exists even if the filter lost the target.
MIN_LOG_MASS = -1e6


class PredecessorCells(NamedTuple):
    """For each point, along the last array axis: the cells from which a sweep can reach it.

    Attributes
    ----------
    cells, is_valid
        Cell indices, padded to equal length by repeating the last one. Padding is not valid.
    starts, ends, sigma, drift_rate
        Each cell's kernel, as in `CellKernels`.
    low, high
        The walls or domain boundaries on either side of the point.
    """

    cells: Array
    is_valid: Array
    starts: Array
    ends: Array
    sigma: Array
    drift_rate: Array
    low: Array
    high: Array


class _KernelTerms(NamedTuple):
    """A kernel as a mixture over the origin. The arrays are (terms, points, cells).

    In the standardized origin z, the first `image_count` terms are proportional to φ(z), and the
    others, the boundary layers, to Φ(z). Each cell extends from z = `lower` to `upper`, and
    `log_weight` is the term's integral over it.
    """

    log_weight: Array
    lower: Array
    upper: Array
    image_count: int


def sample_paths_backwards(history: FilterHistory, count: int, rng: np.random.Generator) -> Array:
    """Draw `count` paths given all measurements, (count, time steps, 2)."""
    paths = np.empty((count, history.last_index + 1, 2))
    last = history.get_posterior()
    flat_indices = rng.choice(last.mass.size, count, p=last.mass.ravel() / last.mass.sum())
    modes, cells = np.divmod(flat_indices, last.grid.size)
    geometry = RectilinearDensity(last.grid.axes, last.grid.log_area)  # its mass is not used
    centres, sizes = geometry.get_cell_geometry(cells)
    paths[:, -1] = project_onto_ridge(last, centres + sizes * (rng.random((count, 2)) - 0.5), rng)
    predictor = last.predictor
    for index, posterior in history.iter_reversed(history.last_index - 1):
        if isinstance(posterior, GridPosterior):
            assert predictor is not None
            points, modes = _sample_previous_states(
                predictor, posterior, paths[:, index + 1], modes, rng
            )
            paths[:, index] = project_onto_ridge(posterior, points, rng)
            predictor = posterior.predictor
    return paths


def find_predecessors(
    user_grid: Grid,
    walk: WalkStep,
    truncation_sigmas: float,
    sweep: AxisSweep,
    axial: Array,
    transverse: Array,
) -> PredecessorCells:
    """Return the predecessors of points at `axial` on the sweep's axis, `transverse` across it."""
    axis = sweep.axis
    source = sweep.source[axis]
    axial, transverse = axial[..., None], transverse[..., None]
    x, y = (transverse, axial) if axis else (axial, transverse)
    low, high = map(np.asarray, user_grid.find_open_interval(axis, x, y))
    max_sigma, max_shift = walk.get_largest_substep(axis)
    margin = source.widths.min() / 2
    constant_shift = walk.shift[axis] / walk.substep_count
    radius = truncation_sigmas * max_sigma + 1.5 * (max_shift - abs(constant_shift)) + margin
    # A point in a boundary layer can also come from anywhere between it and its direct origin.
    layer_range = radius + KERNEL_SIGMAS * max_sigma
    layer_range += MIN_BOUNDARY_LAYER_WIDTH * user_grid.cell[axis]
    gap = high - axial if constant_shift > 0 else axial - low
    direct_origin = axial - constant_shift
    origins = direct_origin, np.where(gap < layer_range, axial, direct_origin)
    first, last = (
        source.find_cells(np.clip(bound, low + margin, high - margin))
        for bound in (np.minimum(*origins) - radius, np.maximum(*origins) + radius)
    )
    cells = first + np.arange(int((last - first).max()) + 1)
    is_valid = cells <= last
    cells = np.minimum(cells, last)
    advected = advect_cells(walk, axis, source, cells, transverse)
    starts, ends, sigma, drift_rate = build_cell_kernels(advected, low, high, user_grid.cell[axis])
    sigma = np.maximum(sigma, MIN_SIGMA_IN_CELLS * user_grid.cell[axis])
    return PredecessorCells(cells, is_valid, starts, ends, sigma, drift_rate, low, high)


def project_onto_ridge(
    posterior: GridPosterior, points: Array, rng: np.random.Generator | None
) -> Array:
    """Move `points`, (count, 2), by up to about one grid cell onto the mesh density, if any.

    The grid is too coarse to resolve such a ridge. Each point is redrawn within the nearest grid
    cell that the ridge crosses or, without `rng`, moved to the densest mesh cell there.
    """
    ridge = posterior.mesh_density
    if ridge is None:
        return points
    x_axis, y_axis = posterior.grid.axes
    mesh_cells = np.flatnonzero(ridge.mass)
    mass = ridge.mass.take(mesh_cells)
    centres, sizes = ridge.get_cell_geometry(mesh_cells)
    parents = y_axis.find_cells(centres[:, 1]) * len(x_axis) + x_axis.find_cells(centres[:, 0])
    parent_mass = np.bincount(parents, mass, posterior.grid.size)
    crossed = np.flatnonzero(
        parent_mass > MIN_RIDGE_MASS_FRACTION * sum_modes(posterior.mass).ravel()
    )
    point_cells = np.column_stack(
        [y_axis.find_cells(points[:, 1]), x_axis.find_cells(points[:, 0])]
    )
    distances, nearest = KDTree(np.column_stack(np.divmod(crossed, len(x_axis)))).query(point_cells)
    # Sort the mesh cells by parent, densest last. The fractions within each parent sum to 1.
    order = np.lexsort((mass / sizes.prod(axis=1), parents))
    cumulative = (mass / parent_mass[parents])[order].cumsum()
    densest = parents[order].searchsorted(crossed[nearest], side="right") - 1
    if rng is None:
        projected = centres[order[densest]]
    else:
        selected = order[
            cumulative.searchsorted(cumulative[densest] - 0.999 * rng.random(len(points)))
        ]
        projected = centres[selected] + sizes[selected] * (rng.random(points.shape) - 0.5)
    return np.where(distances[:, None] < 2, projected, points)


def _sample_previous_states(
    predictor: GridPredictor,
    posterior: GridPosterior,
    points: Array,
    modes: Array,
    rng: np.random.Generator,
) -> tuple[Array, Array]:
    """Draw each path's position and mode index before `predictor`, given those after it."""
    points = points.copy()
    inputs = zip(predictor.transitions, predictor.mix_modes(posterior.masses), strict=True)
    for mode, (transition, masses) in enumerate(inputs):
        path_indices = np.flatnonzero(modes == mode)
        if not len(path_indices):
            continue
        batches = np.array_split(path_indices, math.ceil(len(path_indices) / PATH_BATCH_SIZE))
        for sweep, log_mass in _iter_sweeps_reversed(predictor, transition, masses):
            for batch in batches:
                origins = _sample_sweep_origins(transition, sweep, log_mass, points[batch], rng)
                points[batch, sweep.axis] = origins
    if isinstance(predictor.operator, SwitchingOperator):
        x_axis, y_axis = predictor.refined_source
        columns, rows = x_axis.find_cells(points[:, 0]), y_axis.find_cells(points[:, 1])
        log_mass = predictor.prolong_to_refined(posterior.masses).log_mass[:, rows, columns]
        log_mass = np.maximum(log_mass, MIN_LOG_MASS)
        switching = predictor.operator.switching_matrix[:, modes]
        modes = sample_categorical((np.exp(log_mass - log_mass.max(axis=0)) * switching).T, rng)
    return points, modes


def _iter_sweeps_reversed(
    predictor: GridPredictor, transition: RectilinearTransition, input_masses: CellMasses
) -> Iterator[tuple[AxisSweep, Array]]:
    """Yield each sweep of `transition`, last first, with the log masses that enter it."""

    def apply_sweeps(masses: CellMasses, start: int, stop: int) -> Iterator[CellMasses]:
        for operator in transition.operators[start:stop]:
            masses = predictor.apply_operator(operator.apply, masses)
            yield masses

    checkpoints: CheckpointStore[CellMasses] = CheckpointStore(
        SMOOTHER_CAPACITY / 10, lambda masses: masses.mass.size
    )
    checkpoints.put(0, input_masses)
    for index, masses in checkpoints.iter_reversed(len(transition.operators) - 1, apply_sweeps):
        yield transition.sweeps[index], masses.log_mass


def _sample_sweep_origins(
    transition: RectilinearTransition,
    sweep: AxisSweep,
    log_mass: Array,
    points: Array,
    rng: np.random.Generator,
) -> Array:
    """Draw each point's coordinate before `sweep`. Mass is uniform within each source cell."""
    source = sweep.source[sweep.axis]
    axial, transverse = points[:, sweep.axis], points[:, 1 - sweep.axis]
    truncation_sigmas = transition.truncation_sigmas
    predecessors = find_predecessors(
        transition.grid, transition.step, truncation_sigmas, sweep, axial, transverse
    )
    cells = predecessors.cells
    lines = sweep.source[1 - sweep.axis].find_cells(transverse)[:, None]
    cell_log_mass = log_mass[cells, lines] if sweep.axis else log_mass[lines, cells]
    terms = _expand_kernel(axial[:, None], predecessors, truncation_sigmas)
    log_weight = terms.log_weight - np.log(predecessors.ends - predecessors.starts)
    log_weight += np.where(predecessors.is_valid, np.maximum(cell_log_mass, MIN_LOG_MASS), -np.inf)
    by_point = log_weight.swapaxes(0, 1).reshape(len(axial), -1)
    flat_indices = sample_categorical(np.exp(by_point - by_point.max(axis=1)[:, None]), rng)
    term_indices, cell_indices = np.divmod(flat_indices, cells.shape[1])
    selected = term_indices, np.arange(len(axial)), cell_indices
    lower, upper = terms.lower[selected], terms.upper[selected]
    fractions = _sample_truncated_normal(lower, upper, rng)
    in_layer = term_indices >= terms.image_count
    if in_layer.any():
        is_upwards = predecessors.drift_rate[selected[1:]] > 0
        layer_fractions = _sample_truncated_cdf(lower[in_layer], upper[in_layer], rng)
        fractions[in_layer] = np.where(is_upwards[in_layer], layer_fractions, 1 - layer_fractions)
    origin_cells = cells[selected[1:]]
    return source.edges[origin_cells] + source.widths[origin_cells] * fractions


def _expand_kernel(
    axial: Array, predecessors: PredecessorCells, truncation_sigmas: float
) -> _KernelTerms:
    """Expand the density at `axial`, (points, 1), in terms that are simple in the shifted origin u.

    Each mirror image v of a point x contributes w N(v; u, σ²), with w = exp(θ (x - v) / 2). After
    an odd number of reflections it also contributes ±θ w Φ(±(u - v) / σ), with + if v is above x.
    """
    _, _, starts, ends, sigma, drift_rate, low, high = predecessors
    radius = compute_kernel_radius(sigma, truncation_sigmas, high - low)
    max_shift = np.max(abs(drift_rate) * sigma**2) / 2
    reflections, images = _compute_mirror_images(axial, low, high, float(radius.max() + max_shift))
    lower, upper = (starts - images) / sigma, (ends - images) / sigma
    log_weight = _compute_log_interval_probability(lower, upper)
    is_odd = reflections % 2 == 1
    if not (drift_rate.any() and is_odd.any()):
        return _KernelTerms(log_weight, lower, upper, len(images))
    log_image_weight = drift_rate * (axial - images) / 2
    log_weight += log_image_weight
    sides = np.sign(reflections[is_odd])[:, None, None]
    layer_lower, layer_upper = np.sort([sides * lower[is_odd], sides * upper[is_odd]], axis=0)
    log_layer_weight = log_image_weight[is_odd] + bayes.log_allow_zero(abs(drift_rate) * sigma)
    log_layer_weight += _compute_log_cdf_integral(layer_lower, layer_upper)
    # The terms of the wall that the shift leaves are negative. They scale down the cell's others.
    is_positive = sides * drift_rate > 0
    log_weight = np.concatenate([log_weight, np.where(is_positive, log_layer_weight, -np.inf)])
    log_scale = log_weight.max(axis=0)
    negative = np.exp(np.where(is_positive, -np.inf, log_layer_weight - log_scale)).sum(axis=0)
    positive = np.exp(log_weight - log_scale).sum(axis=0)
    log_weight += np.log(np.maximum(1 - negative / positive, 1e-12))
    lower, upper = np.concatenate([lower, layer_lower]), np.concatenate([upper, layer_upper])
    return _KernelTerms(log_weight, lower, upper, len(images))


def _compute_mirror_images(
    axial: Array, low: Array, high: Array, radius: float
) -> tuple[Array, Array]:
    """Return the signed reflection counts and the images of `axial`, up to `radius` past a wall."""
    interval_length = high - low
    max_reflections = math.ceil(radius / interval_length.min())
    reflections = np.arange(-max_reflections, max_reflections + 1)[:, None, None]
    images = np.where(reflections % 2, low + high - axial, axial) + reflections * interval_length
    is_near = ((low - radius < images) & (images < high + radius)).any(axis=(1, 2))
    return reflections[is_near, 0, 0], images[is_near]


def _compute_log_cdf_integral(lower: Array, upper: Array) -> Array:
    """Return log ∫ Φ(z) dz from `lower` to `upper`. The antiderivative is z Φ(z) + φ(z)."""
    z = np.array([lower, upper])
    distance = np.abs(z)
    mills_ratio = math.sqrt(math.pi / 2) * erfcx(distance / math.sqrt(2))
    # The bound 1 / (z² + 3) replaces the difference where that is lost to rounding.
    loss_ratio = np.maximum(1 - distance * mills_ratio, 1 / (z * z + 3))
    log_loss = np.log(loss_ratio / math.sqrt(2 * math.pi)) - z * z / 2
    log_start, log_end = np.logaddexp(bayes.log_allow_zero(np.maximum(z, 0)), log_loss)
    return _subtract_logs(log_end, log_start)


def _subtract_logs(log_larger: Array, log_smaller: Array) -> Array:
    """Return log(exp(`log_larger`) - exp(`log_smaller`)), which is kept finite."""
    fraction = -np.expm1(log_smaller - log_larger)
    return log_larger + np.log(np.maximum(fraction, 1e-300))


def _compute_log_cdf_bounds(lower: Array, upper: Array) -> tuple[Array, Array, Array]:
    """Return log Φ at both bounds, and whether they were mirrored to avoid Φ's rounding near 1."""
    mirrored = lower + upper > 0
    start, end = np.where(mirrored, -upper, lower), np.where(mirrored, -lower, upper)
    return log_ndtr(start), log_ndtr(end), mirrored


def _compute_log_interval_probability(lower: Array, upper: Array) -> Array:
    """Return log(Φ(upper) - Φ(lower)), accurately in both tails."""
    log_start, log_end, _ = _compute_log_cdf_bounds(lower, upper)
    return _subtract_logs(log_end, log_start)


def _sample_truncated_normal(lower: Array, upper: Array, rng: np.random.Generator) -> Array:
    """Draw standard normals on [lower, upper] by inverse CDF, as fractions of that interval."""
    log_start, log_end, mirrored = _compute_log_cdf_bounds(lower, upper)
    uniform = rng.random(len(lower))
    samples = ndtri_exp(log_end + np.log1p(uniform * np.expm1(log_start - log_end)))
    fractions = (np.where(mirrored, -samples, samples) - lower) / (upper - lower)
    return np.clip(fractions, 1e-6, 1 - 1e-6)  # a point on a wall face could round into the wall


def _sample_truncated_cdf(lower: Array, upper: Array, rng: np.random.Generator) -> Array:
    """Draw from a density of about Φ(z) on [lower, upper], as fractions of that interval.

    Φ(z) is the probability that z exceeds a standard normal threshold, so z is uniform above one.
    """
    threshold = ndtri_exp(log_ndtr(upper) - rng.standard_exponential(len(upper)))
    min_fractions = np.maximum((threshold - lower) / (upper - lower), 0)
    return np.clip(1 - (1 - min_fractions) * rng.random(len(upper)), 1e-6, 1 - 1e-6)
