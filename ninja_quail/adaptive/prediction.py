"""The prediction step (Chapman-Kolmogorov) between rectilinear grids, and its local error.

With the transition operator T and the probability floor f = exp(-log_range), the mass m and its
error fraction e propagate as

    m⁻ = T m + f
    e⁻ m⁻ = T (m · (e + τ)) + f

The local error τ is the fraction of a cell's mass that the discretized T may misplace. For a cell
across which the log density changes by s nats, it is the sum over both axes of

    τ = diffusion · s² + kurtosis · s⁴ + terms for spikes, cut cells and prolongation

The adjoint Tᵀ gives the backward pass of the smoother and of error attribution.
"""

import math
from collections.abc import Callable
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np

from .. import bayes
from .._utils.arrays import Array, ScalarOrArray
from ..densities.grids import GridAxes, GridAxis
from ..transitions.builders import RectilinearTransition
from ..transitions.kernels import MAX_KERNEL_SIGMAS, MIN_SAMPLED_SIGMA
from ..transitions.operators import SwitchingOperator
from .indicator import GridIndicator
from .posterior import (
    MAX_LINEAR_LOG_RANGE,
    ZERO_ERROR,
    CellMasses,
    GridPosterior,
    GridPrediction,
    InitialDistribution,
    TimeStep,
)
from .reconstruction import (
    LimitedParabolas,
    compute_mode_probabilities,
    index_lines,
    orient_along_axis,
    prolong_log_mass,
)

#: A source cell is subdivided before the step if it maps to cells that are smaller by this factor.
MAX_SOURCE_WIDTH_RATIO = 1.5
#: In nats. Kernels are truncated this far below the floor, which then covers the truncated mass.
TRUNCATION_MARGIN = 5
#: In nats below the floor: an offset that keeps products out of the slow subnormal range.
SUBNORMAL_GUARD_MARGIN = 50
#: Bounds on the decay per step of error that all cells share. Small errors have no common sign, so
#: they do not accumulate.
MIN_ERROR_DECAY = 0.02
MAX_ERROR_DECAY = 0.3
#: Smaller error fractions are not propagated.
NEGLIGIBLE_ERROR = 1e-6
#: In nats. The log-domain backward pass ignores smoothed mass that is further below its peak.
MAX_BACKWARD_LOG_RANGE = 100
#: The local error of subdividing a cell next to a wall or zero mass, where its shape is unknown.
BOUNDARY_PROLONGATION_ERROR = 0.25
#: The distribution of mass within a cell is irrelevant once the kernel's sigma is this many cell
#: widths: for a cut cell, and for a cell that holds a ridge.
CUT_CELL_BLUR_RATIO = 2
RIDGE_BLUR_RATIO = 3
#: It is also irrelevant for a cut cell that is this many sigmas wide, which moves as a whole.
RIGID_CELL_RATIO = 2


class _ErrorCoefficients(NamedTuple):
    """The local error of one walk's discretized step, per unit of each feature of a cell."""

    diffusion: Array  # per squared slope
    kurtosis: Array  # per fourth power of the slope
    cut_cell: Array
    ridge: Array


class GridPredictor:
    """A time step's transition from `source` to `target`, reused while they and the motion match.

    Attributes
    ----------
    refined_source
        `source`, subdivided where the kernel is too narrow to smooth a cell over `target`'s cells.
    transitions
        The transition of each motion mode, from `refined_source` to `target`.
    operator
        The whole step, including any mode switching.
    """

    def __init__(
        self, initial: InitialDistribution, source: GridAxes, target: GridAxes, step: TimeStep
    ) -> None:
        self.initial = initial
        self.source, self.target = source, target
        self._step = step
        self._log_range = step.log_range
        walks, behaviours, dt = step.motion_step
        position = step.reference_position
        self._reference_kernels = [walk.evaluate_step(*position) for walk in walks]  # sigma, shift
        self.refined_source: GridAxes = self._refine_source_axis(0), self._refine_source_axis(1)
        truncation_sigmas = min(
            math.sqrt(2 * (step.log_range + TRUNCATION_MARGIN)), MAX_KERNEL_SIGMAS
        )
        self.transitions = [
            RectilinearTransition(
                initial.grid, self.refined_source, target, walk, position, truncation_sigmas
            )
            for walk in walks
        ]
        self.operator: RectilinearTransition | SwitchingOperator = self.transitions[0]
        if behaviours is not None:
            switching_matrix = behaviours.compute_switching_matrix(dt)
            self.operator = SwitchingOperator(switching_matrix, self.transitions)
        self.element_count = self.operator.element_count
        self._cached_local_error: tuple[GridIndicator, Array] | None = None

    def is_reusable(self, source: GridAxes, target: GridAxes, step: TimeStep) -> bool:
        same_step = (step.motion_step, step.log_range) == (self._step.motion_step, self._log_range)
        return same_step and (source, target) == (self.source, self.target)

    def with_axes(self, source: GridAxes, target: GridAxes) -> GridPredictor:
        """Return the predictor of the same time step between other grids."""
        if (source, target) == (self.source, self.target):
            return self
        return GridPredictor(self.initial, source, target, self._step)

    def predict(self, posterior: GridPosterior) -> GridPrediction:
        """Propagate the mass and its error fraction to `target`."""
        error_fraction = self._compute_source_error(posterior)
        if self._log_range > MAX_LINEAR_LOG_RANGE:
            log_mass = self.prolong_to_refined(posterior.masses).log_mass
            factors = np.array(np.broadcast_arrays(np.ones(log_mass.shape), error_fraction))
            propagated = _apply_in_log_domain(self.operator.apply, log_mass, factors)
            log_mass, log_error_mass = np.logaddexp(propagated, self._log_floor)
            error_fraction = np.exp(log_error_mass - np.maximum(log_mass, -np.finfo(float).max))
            return GridPrediction(CellMasses.from_log_mass(log_mass), error_fraction, self)
        if error_fraction.ndim == 0:
            masses = self.predict_masses(posterior.masses)
            if masses.mass.min() * NEGLIGIBLE_ERROR > math.exp(-self._log_range):
                return GridPrediction(masses, ZERO_ERROR, self)  # the floor is negligible too
            return GridPrediction(masses, self._floor / self._make_nonzero(masses.mass), self)
        mass = self.prolong_to_refined(posterior.masses).mass
        stacked = np.empty((2, *mass.shape))  # mass and error mass share one operator call
        np.add(mass, self._subnormal_guard, out=stacked[0])
        np.multiply(stacked[0], error_fraction, out=stacked[1])
        stacked = self.operator.apply(stacked)
        stacked += self._floor
        mass, error_mass = stacked
        return GridPrediction(CellMasses(mass), error_mass / self._make_nonzero(mass), self)

    def predict_masses(self, filtered: CellMasses) -> CellMasses:
        """Propagate only the mass to `target`."""
        filtered = self.prolong_to_refined(filtered)
        if self._log_range <= MAX_LINEAR_LOG_RANGE:
            return CellMasses(
                self.operator.apply(filtered.mass + self._subnormal_guard) + self._floor
            )
        propagated = _apply_in_log_domain(self.operator.apply, filtered.log_mass)
        return CellMasses.from_log_mass(np.logaddexp(propagated, self._log_floor))

    def mix_modes(self, filtered: CellMasses) -> list[CellMasses]:
        """Return the input of each of `transitions`: the masses after mode switching."""
        masses = self.prolong_to_refined(filtered)
        if self._log_range <= MAX_LINEAR_LOG_RANGE:
            masses = CellMasses(masses.mass + self._subnormal_guard)
        if isinstance(self.operator, RectilinearTransition):
            return [masses]
        masses = self.apply_operator(self.operator.mix_modes, masses)
        return list(map(CellMasses, masses.mass, masses.log_mass, strict=True))

    def apply_operator(
        self, linear_map: Callable[[Array], Array], masses: CellMasses
    ) -> CellMasses:
        """Apply one factor of the transition, in the log domain if the log range requires it."""
        if self._log_range <= MAX_LINEAR_LOG_RANGE:
            return CellMasses(linear_map(masses.mass))
        return CellMasses.from_log_mass(_apply_in_log_domain(linear_map, masses.log_mass))

    def smooth_masses(
        self, filtered: CellMasses, predicted: CellMasses, next_smoothed: Array
    ) -> Array:
        """Return filtered · Tᵀ(next_smoothed / predicted), on `refined_source`.

        `predicted` and `next_smoothed` are on `target`. The result sums to less than
        `next_smoothed` by the part that came from the probability floor.
        """
        filtered = self.prolong_to_refined(filtered)
        apply_adjoint = self.operator.apply_adjoint
        if self._log_range <= MAX_LINEAR_LOG_RANGE:
            return filtered.mass * apply_adjoint(next_smoothed / (predicted.mass + 1e-300))
        min_mass = next_smoothed.max() * math.exp(-MAX_BACKWARD_LOG_RANGE)
        included = (predicted.log_mass > -np.inf) & (next_smoothed > min_mass)
        log_ratio = np.full(next_smoothed.shape, -np.inf)
        log_ratio[included] = np.log(next_smoothed[included]) - predicted.log_mass[included]
        return np.exp(filtered.log_mass + _apply_in_log_domain(apply_adjoint, log_ratio))

    def prolong_to_refined(self, masses: CellMasses) -> CellMasses:
        return prolong_masses(masses, self.source, self.refined_source)

    def is_source_refined(self, axis: int) -> bool:
        return self.refined_source[axis] is not self.source[axis]

    def advect_mask(self, mask: Array) -> Array | None:
        """Shift a mask from `source` to `target`, keeping the cells that the kernel cannot blur."""
        for axis in (0, 1):
            source, target = self.source[axis], self.target[axis]
            cells = source.find_cells(target.centres - self._step.shift[axis])
            unblurred = source.widths[cells] > self._step.sigma / MIN_SAMPLED_SIGMA
            # A subdivided cell is accounted for by its prolongation error instead.
            undivided = (
                source.nominal_widths[cells] <= MAX_SOURCE_WIDTH_RATIO * target.nominal_widths
            )
            mask = mask.take(cells, axis=1 - axis) & orient_along_axis(unblurred & undivided, axis)
        return mask if mask.any() else None

    def compute_forgetting_rate(self, posterior: GridPosterior) -> float:
        """Return Q / (Q + P): the fraction of an error in `posterior` that this step removes."""
        probabilities = compute_mode_probabilities(posterior.mass)
        variances = [sigma**2 for sigma, _ in self._reference_kernels]
        process_variance = float(
            variances[0] if probabilities is None else probabilities @ variances
        )
        return process_variance / (process_variance + posterior.indicator.max_variance)

    def _compute_source_error(self, posterior: GridPosterior) -> Array:
        """Return the posterior's error fraction plus the local error, on `refined_source`."""
        local_error = self._get_local_error(posterior)
        if local_error.ndim == 0 and posterior.error_fraction.max() < NEGLIGIBLE_ERROR:
            return ZERO_ERROR
        error = posterior.error_fraction + local_error
        rate = min(max(self.compute_forgetting_rate(posterior), MIN_ERROR_DECAY), MAX_ERROR_DECAY)
        decay = posterior.error_estimate * rate
        if decay > NEGLIGIBLE_ERROR:
            np.maximum(error - decay, 0, out=error)
        np.minimum(error, 1, out=error)
        for axis in (0, 1):
            if self.is_source_refined(axis):
                parents = self.source[axis].find_cells(self.refined_source[axis].centres)
                error = error.take(parents, axis=-1 - axis)
        return error

    def _get_local_error(self, posterior: GridPosterior) -> Array:
        """Return the local error summed over the axes. It is cached per refinement indicator."""
        indicator, cached = posterior.indicator, self._cached_local_error
        if cached is None or cached[0] is not indicator:
            axes = self.initial.active_axes
            error = sum(estimate_local_error(self, posterior, indicator, axis) for axis in axes)
            cached = indicator, np.asarray(error) if np.any(error) else ZERO_ERROR
            self._cached_local_error = cached
        return cached[1]

    @cached_property
    def _floor(self) -> Array | float:
        return self.initial.find_reachable_cells(self.target) * math.exp(-self._log_range)

    @cached_property
    def _log_floor(self) -> Array:
        reachable = np.asarray(self.initial.find_reachable_cells(self.target), dtype=float)
        return bayes.log_allow_zero(reachable) - self._log_range

    @cached_property
    def _subnormal_guard(self) -> Array | float:
        reachable = self.initial.find_reachable_cells(self.refined_source)
        return reachable * math.exp(-self._log_range - SUBNORMAL_GUARD_MARGIN)

    def _make_nonzero(self, predicted: Array) -> Array:
        """Return a safe divisor. Only walls and the cells that they enclose have no floor."""
        return predicted if self.initial.grid.walls is None else predicted + 1e-300

    def _refine_source_axis(self, axis: int) -> GridAxis:
        source, target = self.source[axis], self.target[axis]
        if source is target:
            return source
        target_widths = np.minimum(target.nominal_widths[:-1], target.nominal_widths[1:])
        new_edges = []
        for sigma, shift in self._reference_kernels:
            preimages = target.edges[1:-1] - shift[axis]
            widths = source.nominal_widths[source.find_cells(preimages)]
            unblurred = widths > sigma / MIN_SAMPLED_SIGMA
            new_edges.append(
                preimages[unblurred & (widths > MAX_SOURCE_WIDTH_RATIO * target_widths)]
            )
        return source.insert_edges(np.concatenate(new_edges))


def prolong_masses(masses: CellMasses, coarse: GridAxes, fine: GridAxes) -> CellMasses:
    """Interpolate `masses` from `coarse` to `fine`, which subdivides it."""
    if fine == coarse:
        return masses
    log_mass = prolong_log_mass(masses.log_mass, coarse[0], fine[0], 0)
    return CellMasses.from_log_mass(prolong_log_mass(log_mass, coarse[1], fine[1], 1))


def restrict_mass(mass: Array, fine: GridAxes, coarse: GridAxes) -> Array:
    """Sum `mass` from `fine` onto `coarse`, which `fine` subdivides."""
    return coarse[1].coarsen_mass(coarse[0].coarsen_mass(mass, fine[0], 0), fine[1], 1)


def estimate_local_error(
    predictor: GridPredictor, posterior: GridPosterior, indicator: GridIndicator, axis: int
) -> Array:
    """Return each source cell's local error along `axis`, for the worst motion mode."""
    per_mode = [
        _compute_error_coefficients(transition, predictor, axis)
        for transition in predictor.transitions
    ]
    worst = _ErrorCoefficients(
        *(reduce(np.maximum, values) for values in zip(*per_mode, strict=True))
    )
    if posterior.mesh_density is not None:  # the cells hold a ridge, so slopes are meaningless
        return np.broadcast_to(worst.ridge, posterior.grid.shape)
    error = indicator.axis_indicators[axis].spikes.astype(float)
    if worst.diffusion.any() or worst.kurtosis.any():
        squared_slopes = indicator.axis_indicators[axis].squared_slopes
        error += squared_slopes * (worst.diffusion + worst.kurtosis * squared_slopes)
    if posterior.cut_cells is not None:
        error += posterior.cut_cells * worst.cut_cell
    if predictor.is_source_refined(axis):
        error += estimate_prolongation_error(predictor, posterior, axis)
    return np.minimum(error, 1)


def estimate_prolongation_error(
    predictor: GridPredictor, posterior: GridPosterior, axis: int
) -> Array:
    """Return the part of the local error that is due to interpolation within subdivided cells."""
    source = predictor.source[axis]
    child_counts = np.diff(predictor.refined_source[axis].edges.searchsorted(source.edges))
    subdivided = np.flatnonzero(child_counts > 1)
    log_density = posterior.compute_log_density()
    mismatch = LimitedParabolas.fit_lines(log_density, source, axis, subdivided).mismatch
    error = np.zeros(posterior.mass.shape)
    lines = index_lines(subdivided, axis)
    error[lines] = np.where(
        np.isnan(mismatch), BOUNDARY_PROLONGATION_ERROR, np.minimum(mismatch, 1)
    )
    if posterior.likelihood_cut_cells is not None:
        with_cut_cells = np.maximum(error[lines], posterior.likelihood_cut_cells[lines])
        error[lines] = with_cut_cells
    return error


def _compute_error_coefficients(
    transition: RectilinearTransition, predictor: GridPredictor, axis: int
) -> _ErrorCoefficients:
    source = predictor.source[axis]
    substep_count = transition.step.substep_count
    x, y = predictor.source[0].centres[None], predictor.source[1].centres[:, None]
    sigma, shift = transition.step.evaluate_step(x, y)
    widths = orient_along_axis(source.widths, axis)
    sigma_in_cells = np.maximum(sigma, 1e-100) / widths
    undersampled = sigma_in_cells < MIN_SAMPLED_SIGMA * math.sqrt(substep_count)  # per substep
    diffusion = kurtosis = ZERO_ERROR
    if undersampled.any():
        # A kernel on cells wider than itself has the correct variance but heavier tails, which
        # matter on steep slopes. Misaligned cell edges add variance, which matters sooner.
        kurtosis = undersampled * np.minimum(sigma_in_cells, 1) ** 2 / 24
        # Grids that translate with the shift leave a single remapping, onto the target.
        remap_count = 1 if transition.translation[axis] else substep_count
        remap_target = transition.substep_grids[-remap_count][axis]
        remap_variance = _compute_numerical_diffusion(
            source, remap_target, shift[axis] / remap_count, axis
        )
        variance = remap_count * remap_variance
        if transition.step.coefficients is not None and remap_count > 1:
            # Only the first substep remaps the source. The others add the variance of an upwind
            # scheme, |shift| · width, of which the kernel absorbs all but the Péclet number.
            substep_widths = remap_target.widths[remap_target.find_cells(source.centres)]
            upwind_variance = abs(shift[axis]) * orient_along_axis(substep_widths, axis)
            peclet_number = np.minimum(upwind_variance / np.maximum(sigma, 1e-100) ** 2, 1)
            variance = np.minimum(variance, remap_variance + upwind_variance * peclet_number)
        diffusion = undersampled * variance / widths**2 / 2
    # The error of placing a cell's mass at its centre when it may be anywhere in the cell.
    width_in_sigmas = np.minimum(1 / sigma_in_cells, RIGID_CELL_RATIO)
    centring_error = width_in_sigmas**2 / 8
    is_cut_significant = (width_in_sigmas > 1.01 / CUT_CELL_BLUR_RATIO) & (
        width_in_sigmas < RIGID_CELL_RATIO
    )
    is_ridge_significant = width_in_sigmas > 1.01 / RIDGE_BLUR_RATIO
    ridge = centring_error * is_ridge_significant + (sigma_in_cells < MIN_SAMPLED_SIGMA)
    return _ErrorCoefficients(diffusion, kurtosis, centring_error * is_cut_significant, ridge)


def _compute_numerical_diffusion(
    source: GridAxis, target: GridAxis, shift: ScalarOrArray, axis: int
) -> Array:
    """Return the variance that each cell gains because its shifted edges miss those of `target`."""
    if source is target and not np.any(shift):
        return np.zeros(())
    variance: Array = np.zeros(())
    for edges in (source.edges[:-1], source.edges[1:]):
        shifted = orient_along_axis(edges, axis) + shift
        cells = target.find_cells(shifted)
        misalignment = (shifted - target.edges[cells]) * (target.edges[cells + 1] - shifted)
        variance = variance + np.maximum(misalignment, 0) / 2
    return variance


def _apply_in_log_domain(
    linear_map: Callable[[Array], Array], log_values: Array, factors: Array | float = 1.0
) -> Array:
    """Return log(linear_map(exp(log_values) · factors)) for any dynamic range.

    The values are processed in bands of `MAX_LINEAR_LOG_RANGE` nats, each with its own scale.
    """
    log_total = None
    log_scale = float(log_values.max())
    while log_scale > -np.inf:
        in_band = log_values >= log_scale - MAX_LINEAR_LOG_RANGE
        values = np.exp(log_values - log_scale, out=np.zeros(log_values.shape), where=in_band)
        log_band = bayes.log_allow_zero(linear_map(values * factors)) + log_scale
        log_total = log_band if log_total is None else np.logaddexp(log_total, log_band)
        log_values = np.where(in_band, -np.inf, log_values)
        log_scale = float(log_values.max())
    assert log_total is not None
    return log_total
