"""The refinement indicator of a rectilinear grid: the width that each column and row needs.

A cell's weight is w = mass · leverage, where the leverage grows with the squared distance from the
mean. A line (column or row) of width h, weight W and weighted mean squared slope s², with s in nats
per cell, needs the width

    h_required = h · sqrt(s²_max / s²)
    s²_max = MAX_PEAK_SQUARED_SLOPE · (1 + SLOPE_ALLOWANCE · log(W_max / W))

Limits on the mass per line, on sub-cell peaks and on jumps of sigma or drift can reduce that
further. The result is a set of refinement requests. An indicator is reused in later time steps
while the posterior keeps its shape.
"""

import numpy as np

from .._utils.arrays import Array, clamp
from ..densities.grids import NO_REQUESTS, RefinementRequests, widen_requests
from ..grid import Grid
from ..likelihood.measurement_log import MeasurementLog
from ..substeps import CoefficientField
from ..transitions.kernels import MIN_SAMPLED_SIGMA
from .posterior import GridPosterior, GridRequests, TimeStep
from .reconstruction import compute_cell_slopes, compute_marginal, orient_along_axis, sum_modes

#: A line with more weight is significant: it gets the width that it needs.
MIN_SIGNIFICANT_WEIGHT = 1e-8
#: The total weight allowed in lines that are too wide, so that the posterior can move some distance
#: before it needs a new grid.
COARSE_WEIGHT_TOLERANCE = 2e-3
#: A coarse line with less weight is monitored, in case the posterior moves into it.
MAX_MONITORED_WEIGHT = 1e-4
#: The mean squared slope per cell at a peak that has two cells per standard deviation.
MAX_PEAK_SQUARED_SLOPE = 0.375
#: The relative increase of that limit per nat below the peak, as a Gaussian needs.
SLOPE_ALLOWANCE = 1.2
#: This mass per line also gives two cells per standard deviation. Cut cells need more resolution.
MAX_LINE_MASS = 0.2
MAX_LINE_MASS_WITH_CUT_CELLS = 0.08
#: A kernel narrower than the cells is less accurate, so it gets cells finer by up to this factor.
NARROW_KERNEL_REFINEMENT = 1.5
#: `Belief.probability` is reported on the user's cells, so a line is no wider than a user cell if
#: that cell would hold this weight. Next to a wall it may be wider by up to `MAX_WALL_STRETCH`.
MIN_REPORTED_WEIGHT = 3e-6
MAX_WALL_STRETCH = 1.7
#: In nats per cell. A local maximum with a steeper slope is a spike, whose mass is inaccurate.
MAX_RESOLVED_SLOPE = 3.0
#: The total weight allowed in spikes and sub-cell peaks. Above it, each line that holds more than
#: `SUBCELL_LINE_TOLERANCE` of that weight is subdivided.
SUBCELL_WEIGHT_TOLERANCE = 4e-3
SUBCELL_LINE_TOLERANCE = 5e-5
#: The most mass in those cells of a line within which the motion's sigma or drift jumps. Up to
#: half of this mass moves as if it were on the other side.
MAX_JUMP_MASS = 0.015
#: New cells are smaller than needed by this factor, so that they stay adequate for several steps.
SAFETY_FACTOR = 0.85
#: Slopes on unsuitable cells are inaccurate, so a width changes by at most this factor at a time.
MAX_WIDTH_RATIO = 4
#: The most parts into which a sub-cell peak's cell is divided at a time. Sub-cell peaks in
#: `MIN_RIDGE_LINES` lines indicate a ridge, for which the limit is squared to save iterations.
MAX_SUBDIVISIONS = 8
MIN_RIDGE_LINES = 12
#: Each request extends this many cells beyond the need, so that the grid lasts. In one dimension
#: cells cost almost nothing and rebuilding the grid dominates.
BUFFER_CELLS_2D = 3
BUFFER_CELLS_1D = 25
#: Cells wider than the kernel are merged only if at least this many lines are significant.
MIN_LINES_FOR_MERGING = 500
#: An axis is rebuilt if less than this fraction of its lines would suffice, counting `TAIL_LINES`
#: for the tails.
MIN_LINE_UTILIZATION = 0.8
TAIL_LINES = 12
#: An indicator is reused while the largest cell mass changes by less than this factor, for at most
#: `MAX_INDICATOR_AGE` time steps.
MAX_PEAK_MASS_RATIO = 1.4
MAX_INDICATOR_AGE = 25
#: In nats. Closer to the probability floor than this, the floor determines the density's shape.
FLOOR_MARGIN = 5


class GridIndicator:
    """The refinement indicator of a posterior along each active axis.

    Attributes
    ----------
    leverage
        [iy, ix]: the factor that turns a cell's mass into its weight.
    max_variance
        The larger of the posterior's variances along x and y.
    axis_indicators
        The `AxisIndicator` of each active axis.
    """

    def __init__(self, posterior: GridPosterior, step: TimeStep, user_grid: Grid) -> None:
        self.leverage, self.max_variance = _compute_leverage(posterior)
        self._peak_mass = _compute_peak_mass(posterior)
        log_mass = posterior.masses.log_mass
        log_density = log_mass - posterior.grid.log_area
        weight = posterior.mass * self.leverage
        # Neither the drop to the floor nor a cut cell's average is a slope of the posterior.
        log_density[log_mass < FLOOR_MARGIN - step.log_range] = np.nan
        if posterior.likelihood_cut_cells is not None:
            log_density[..., posterior.likelihood_cut_cells] = np.nan
        self.axis_indicators = {
            axis: AxisIndicator(posterior, step, axis, log_density, weight, user_grid.cell[axis])
            for axis in posterior.grid.active_axes
        }
        monitored = np.zeros((1, 1), dtype=bool)
        for axis, indicator in self.axis_indicators.items():
            monitored = monitored | orient_along_axis(indicator.monitored_lines, axis)
        self._monitored_leverage = self.leverage * monitored if monitored.any() else None

    @property
    def needs_refinement(self) -> bool:
        return any(indicator.needs_refinement for indicator in self.axis_indicators.values())

    @property
    def is_over_refined(self) -> bool:
        return any(indicator.is_over_refined for indicator in self.axis_indicators.values())

    def build_requests(self) -> GridRequests:
        x_requests, y_requests = (
            self.axis_indicators[axis].build_requests()
            if axis in self.axis_indicators
            else NO_REQUESTS
            for axis in (0, 1)
        )
        return x_requests, y_requests

    def estimate_error(self, posterior: GridPosterior) -> float:
        """Return the error estimate Σ mass · leverage · error fraction."""
        if posterior.error_fraction.ndim == 0:
            return 0.0
        return float(np.vdot(sum_modes(posterior.mass * posterior.error_fraction), self.leverage))

    def is_reusable(self, previous: GridPosterior, posterior: GridPosterior) -> bool:
        """Return whether this indicator of `previous` also holds for `posterior`, on its grid."""
        if (
            previous.indicator_age >= MAX_INDICATOR_AGE
            or previous.mesh_density is not None
            or posterior.likelihood_cut_cells is not None
        ):
            return False
        peak_mass_ratio = _compute_peak_mass(posterior) / self._peak_mass
        if not 1 / MAX_PEAK_MASS_RATIO < peak_mass_ratio < MAX_PEAK_MASS_RATIO:
            return False
        # Sub-cell peaks count as error, so this detects a likelihood too narrow for the cells.
        if posterior.error_estimate > previous.error_estimate + SUBCELL_WEIGHT_TOLERANCE:
            return False
        if self._monitored_leverage is None:
            return True
        monitored_weight = np.vdot(sum_modes(posterior.mass), self._monitored_leverage)
        return bool(monitored_weight < COARSE_WEIGHT_TOLERANCE)


class AxisIndicator:
    """The required width of each column (axis 0) or row.

    `weight` is each cell's mass times its leverage, and `user_cell` the user's cell size.

    Attributes
    ----------
    squared_slopes, spikes
        For each cell: the squared change of the log density across it, and whether it is a spike.
    peak_width
        The width of the line with the most mass.
    monitored_lines
        The coarse lines of low weight.
    needs_refinement
        Whether the current cells are too coarse.
    """

    def __init__(
        self,
        posterior: GridPosterior,
        step: TimeStep,
        axis: int,
        log_density: Array,
        weight: Array,
        user_cell: float,
    ) -> None:
        self._grid_axis = posterior.grid.axes[axis]
        self._axis = axis
        self._buffer_cells = (
            BUFFER_CELLS_2D if len(posterior.grid.active_axes) == 2 else BUFFER_CELLS_1D
        )
        slopes, is_maximum = compute_cell_slopes(log_density, self._grid_axis, axis)
        self.squared_slopes = slopes * slopes
        self.spikes = is_maximum & (slopes > MAX_RESOLVED_SLOPE)

        line_mass = compute_marginal(posterior.mass, axis)
        line_weight = compute_marginal(weight, axis) + 1e-300
        widths = self._grid_axis.nominal_widths
        kernel_width = step.sigma / MIN_SAMPLED_SIGMA  # the widest cell that samples the kernel
        self.peak_width = float(widths[line_mass.argmax()])
        is_coarse = widths > min(self.peak_width * 1.2, kernel_width)
        self.monitored_lines = is_coarse & (line_weight < MAX_MONITORED_WEIGHT)

        has_cut_cells = posterior.likelihood_cut_cells is not None
        max_line_mass = MAX_LINE_MASS_WITH_CUT_CELLS if has_cut_cells else MAX_LINE_MASS
        mass_limited = widths * max_line_mass / (line_mass + 1e-9)
        required = np.minimum(self._compute_slope_limited_widths(weight, line_weight), mass_limited)
        required = clamp(kernel_width, required / NARROW_KERNEL_REFINEMENT, required)
        too_wide = (required < widths) | (widths > MAX_WALL_STRETCH * user_cell)
        self.needs_refinement = bool(line_weight @ too_wide > COARSE_WEIGHT_TOLERANCE)

        required = clamp(
            SAFETY_FACTOR * required, widths / MAX_WIDTH_RATIO, widths * MAX_WIDTH_RATIO
        )
        is_reported = line_weight * user_cell > MIN_REPORTED_WEIGHT * widths
        self._required_widths = np.where(is_reported, np.minimum(required, user_cell), required)
        self._refine_subcell_features(posterior, step.log, weight)
        for walk in step.motion_step.walks:
            if walk.coefficients is not None:
                self._refine_coefficient_jumps(posterior, walk.coefficients)

        self._significant_lines = line_weight > MIN_SIGNIFICANT_WEIGHT
        # Detail that the kernel has not smoothed may be needed later, and merging would lose it.
        has_few_lines = self._significant_lines.sum() < MIN_LINES_FOR_MERGING
        self._preserved_lines = self._significant_lines & (widths > kernel_width) & has_few_lines

    @property
    def is_over_refined(self) -> bool:
        """Whether the axis has many more lines than it needs."""
        levels = np.ceil(np.log2(self._grid_axis.nominal_widths / self._required_widths) - 1e-6)
        significant_count = np.maximum(2**levels, self._preserved_lines) @ self._significant_lines
        required_count = significant_count + TAIL_LINES + 2 * self._buffer_cells
        return bool(required_count < MIN_LINE_UTILIZATION * len(self._grid_axis))

    def build_requests(self) -> RefinementRequests:
        required = self._grid_axis.request_sizes(self._significant_lines, self._required_widths)
        preserved = self._grid_axis.request_current_sizes(self._preserved_lines)
        return np.vstack([widen_requests(required, self._buffer_cells), preserved])

    def _compute_slope_limited_widths(self, weight: Array, line_weight: Array) -> Array:
        mean_squared_slope = (
            compute_marginal(weight * self.squared_slopes, self._axis) / line_weight
        )
        nats_below_peak = np.log(line_weight.max() / line_weight)
        max_squared_slope = MAX_PEAK_SQUARED_SLOPE * (1 + SLOPE_ALLOWANCE * nats_below_peak)
        return self._grid_axis.widths * np.sqrt(max_squared_slope / (mean_squared_slope + 1e-9))

    def _refine_coefficient_jumps(
        self, posterior: GridPosterior, coefficients: CoefficientField
    ) -> None:
        """Reduce the required widths of lines with much mass in cells where a coefficient jumps."""
        axis, grid_axis = self._axis, self._grid_axis
        line_positions = posterior.grid.axes[1 - axis].centres
        has_jump = coefficients.find_jumps(axis, grid_axis.edges, line_positions)
        if not has_jump.any():
            return
        jump_mass = compute_marginal(posterior.mass * (has_jump.T if axis else has_jump), axis)
        max_widths = grid_axis.nominal_widths * MAX_JUMP_MASS / (jump_mass + 1e-9)
        self._required_widths = np.minimum(self._required_widths, SAFETY_FACTOR * max_widths)
        self.monitored_lines |= has_jump.any(axis=0)
        self.needs_refinement |= bool(jump_mass.max() > MAX_JUMP_MASS)

    def _refine_subcell_features(
        self, posterior: GridPosterior, log: MeasurementLog, weight: Array
    ) -> None:
        """Reduce the required widths if spikes and sub-cell peaks hold too much weight."""
        axis = self._axis
        subdivisions = np.array(2)
        unresolved_weight = compute_marginal(weight * self.spikes, axis)
        weight = sum_modes(weight)
        peaks = posterior.subcell_peaks
        if peaks is not None and np.vdot(weight, peaks) > SUBCELL_WEIGHT_TOLERANCE / 2:
            sigmas_per_cell = measure_subcell_peaks(posterior, log, axis)
            peak_weight = (weight * (sigmas_per_cell > 0)).sum(axis=axis)
            is_ridge = (peak_weight > SUBCELL_WEIGHT_TOLERANCE).sum() >= MIN_RIDGE_LINES
            max_subdivisions = MAX_SUBDIVISIONS**2 if is_ridge else MAX_SUBDIVISIONS
            half_sigmas = 2 * (weight * sigmas_per_cell).sum(axis=axis) / (peak_weight + 1e-300)
            subdivisions = np.clip(half_sigmas, 2, max_subdivisions)
            unresolved_weight += peak_weight
        if unresolved_weight.sum() > SUBCELL_WEIGHT_TOLERANCE:
            finer = np.minimum(self._required_widths, self._grid_axis.nominal_widths / subdivisions)
            is_unresolved = unresolved_weight > SUBCELL_LINE_TOLERANCE
            self._required_widths = np.where(is_unresolved, finer, self._required_widths)
            self.needs_refinement = True


def measure_subcell_peaks(posterior: GridPosterior, log: MeasurementLog, axis: int) -> Array:
    """Return a cell's length along `axis` in sensor sigmas if it has a sub-cell peak, or else 0."""
    assert posterior.subcell_peaks is not None
    sigmas_per_cell = np.zeros(())
    for channel in set(log.channels):
        by_array_axis = posterior.grid.evaluator.get_distribution(channel).get_sigmas_per_cell()
        # A user-defined distribution does not report this, so both axes count as too coarse.
        length = by_array_axis.get(1 - axis, 0) if by_array_axis else 2 * (not channel.is_builtin)
        sigmas_per_cell = np.maximum(sigmas_per_cell, length)
    return np.where(posterior.subcell_peaks & (sigmas_per_cell > 0.5), sigmas_per_cell, 0)


def _compute_peak_mass(posterior: GridPosterior) -> float:
    return float(sum_modes(posterior.mass).max())


def _compute_leverage(posterior: GridPosterior) -> tuple[Array, float]:
    """Return the leverage (1 + Σ (x - mean)² / variance) / (1 + dimensions) and the max variance.

    Distant mass counts more, as it does in the variance. The posterior mean of the leverage is 1.
    """
    leverage = np.ones((1, 1))
    max_variance = 0.0
    for axis in posterior.grid.active_axes:
        grid_axis = posterior.grid.axes[axis]
        marginal = compute_marginal(posterior.mass, axis)
        squared_deviations = np.square(grid_axis.centres - marginal @ grid_axis.centres)
        variance = float(marginal @ (squared_deviations + grid_axis.widths**2 / 12))
        leverage = leverage + orient_along_axis(squared_deviations / variance, axis)
        max_variance = max(max_variance, variance)
    return leverage / (1 + len(posterior.grid.active_axes)), max_variance
