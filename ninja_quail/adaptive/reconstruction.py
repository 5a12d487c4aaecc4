"""Minmod-limited piecewise-parabolic reconstruction of a log density between cell centres.

Along an axis, at offset u from the centre of cell i,

    log p(u) = log p_i + slope_i · u + curvature_i · u² / 2
    curvature_i = minmod(c_i-1, c_i, c_i+1)
    slope_i = minmod(left estimate, right estimate)

where c is the second divided difference, and each estimate is a one-sided difference corrected for
the curvature. The result is exact for a Gaussian. At a discontinuity minmod selects the smoother
side, which prevents overshoot.

Arrays are [iy, ix] or [mode, iy, ix], and each motion mode is reconstructed separately. The module
ends with the array helpers for that layout.
"""

from types import EllipsisType
from typing import NamedTuple

import numpy as np

from .._utils.arrays import Array, clamp
from ..densities.grids import GridAxes, GridAxis
from ..densities.quadrature import CellAverage

#: In nats per cell².
MAX_CURVATURE = 1.0
#: In nats per cell: the limit on a slope that is estimated from one side only.
MAX_ONE_SIDED_SLOPE = 1.0
#: In nats. A cell with a larger slope mismatch is reconstructed as a constant.
MAX_SLOPE_MISMATCH = 0.25


class _AxisSubset(NamedTuple):
    """Selected cells of a `GridAxis`."""

    centres: Array
    widths: Array


class LimitedParabolas(NamedTuple):
    """The reconstruction of each cell along one axis.

    Attributes
    ----------
    slope, curvature
        The first and second derivatives of the log density at the centre.
    mismatch
        In nats: the disagreement of the two slope estimates, a smoothness indicator. It is NaN next
        to a cell of zero mass and at the domain boundary.
    """

    slope: Array
    curvature: Array
    mismatch: Array

    @classmethod
    def fit(
        cls, log_density: Array, grid_axis: GridAxis | _AxisSubset, axis: int
    ) -> LimitedParabolas:
        left_slope, right_slope, curvature = _estimate_derivatives(log_density, grid_axis, axis)
        widths = _reshape_to_first_axis(grid_axis.widths, curvature)
        mismatch = np.abs(right_slope - left_slope) * (widths / 4)
        max_slope = np.where(np.isnan(mismatch), MAX_ONE_SIDED_SLOPE / widths, np.inf)
        slope = _limit_magnitude(apply_minmod(left_slope, right_slope), max_slope)
        is_irregular = mismatch > MAX_SLOPE_MISMATCH
        slope[is_irregular] = curvature[is_irregular] = 0
        return cls(
            *(_swap_with_first_axis(values, axis) for values in (slope, curvature, mismatch))
        )

    @classmethod
    def fit_lines(
        cls, log_density: Array, grid_axis: GridAxis, axis: int, indices: Array
    ) -> LimitedParabolas:
        """Fit only the columns (axis 0) or rows with the ascending `indices`."""
        stencil = np.unique(np.clip(indices[:, None] + np.arange(-2, 3), 0, len(grid_axis) - 1))
        subset = _AxisSubset(grid_axis.centres[stencil], grid_axis.widths[stencil])
        parabolas = cls.fit(log_density.take(stencil, axis=-1 - axis), subset, axis)
        selected = stencil.searchsorted(indices)
        return cls(*(values.take(selected, axis=-1 - axis) for values in parabolas))


class LogInterpolant:
    """Evaluates a log density, given at cell centres [iy, ix], at any point. Outside it is -inf."""

    def __init__(self, axes: GridAxes, log_density: Array) -> None:
        self._axes = axes
        self._log_density = log_density
        self._parabolas = [LimitedParabolas.fit(log_density, axes[axis], axis) for axis in (0, 1)]

    def __call__(self, x: Array, y: Array) -> Array:
        columns, rows = self._axes[0].find_cells(x), self._axes[1].find_cells(y)
        flat_index = rows * len(self._axes[0]) + columns
        values = self._log_density.take(flat_index)
        for grid_axis, coordinates, cells, (slope, curvature, _) in zip(
            self._axes, (x, y), (columns, rows), self._parabolas, strict=True
        ):
            offset = coordinates - grid_axis.centres[cells]
            values += offset * (slope.take(flat_index) + curvature.take(flat_index) * offset / 2)
            outside = np.abs(offset) > grid_axis.widths[cells] / 2
            values[np.broadcast_to(outside, values.shape)] = -np.inf
        return values

    def average_cells(self, x: Array, y: Array, width: Array, height: Array) -> CellAverage:
        """Approximate cell averages by the midpoint rule."""
        return CellAverage(self(x, y), None)


def fit_half_cell_parabolas(lines: Array, grid_axis: GridAxis) -> tuple[Array, Array]:
    """For `lines`, (count, cells), return a slope per half cell, (2, ...), and a shared curvature.

    Unlike in `LimitedParabolas`, each half extrapolates to its neighbour's centre value. That
    leaves no jump between cells for a maximization to exploit.
    """
    left_slope, right_slope, curvature = _estimate_derivatives(lines, grid_axis, 0, concave=True)
    slopes = np.array([left_slope, right_slope])
    max_slope = MAX_ONE_SIDED_SLOPE / grid_axis.widths[:, None]
    opposite_slopes = _limit_magnitude(slopes[::-1].copy(), max_slope)
    return np.where(np.isnan(slopes), opposite_slopes, slopes).swapaxes(1, 2), curvature.T


def compute_cell_slopes(log_density: Array, grid_axis: GridAxis, axis: int) -> tuple[Array, Array]:
    """Return |slope| in nats per cell along `axis`, and a mask of the local maxima.

    A slope is the minmod of three consecutive differences, so only monotone runs count. That
    ignores a wall's shadow or a boundary layer, which no refinement would smooth. A cell takes the
    steepest run that includes it, which detects a peak between two equal cells.
    """
    gradients = _compute_edge_gradients(log_density, grid_axis, axis)[0]
    is_maximum = ~((gradients[:-1] < 0) | (gradients[1:] > 0))
    first, second, third = gradients[:-2], gradients[1:-1], gradients[2:]  # NaN next to zero mass
    lower, higher = np.minimum(first, second), np.maximum(first, second)
    rising, falling = np.minimum(lower, third), np.maximum(higher, third)
    monotone_slope = np.fmax(rising, -falling)
    run_slopes = np.zeros_like(gradients, shape=(len(gradients) + 2, *gradients.shape[1:]))
    np.fmax(monotone_slope, 0, out=run_slopes[2:-2])
    pair_maxima = np.maximum(run_slopes[:-1], run_slopes[1:])
    slopes = np.maximum(pair_maxima[:-2], pair_maxima[2:])  # a run spans four cells
    slopes *= _reshape_to_first_axis(grid_axis.widths, gradients)
    return _swap_with_first_axis(slopes, axis), _swap_with_first_axis(is_maximum, axis)


def prolong_log_mass(log_mass: Array, coarse: GridAxis, fine: GridAxis, axis: int) -> Array:
    """Interpolate log masses along `axis` from `coarse` to `fine`, which subdivides it."""
    if fine is coarse:
        return log_mass
    log_density = log_mass - orient_along_axis(coarse.log_widths, axis)
    parents = coarse.find_cells(fine.centres)
    prolonged = log_density.take(parents, axis=-1 - axis) + orient_along_axis(fine.log_widths, axis)
    children = np.flatnonzero(fine.widths < coarse.widths[parents])
    slope, curvature, _ = LimitedParabolas.fit_lines(log_density, coarse, axis, parents[children])
    offset = orient_along_axis(fine.centres[children] - coarse.centres[parents[children]], axis)
    prolonged[index_lines(children, axis)] += offset * (slope + curvature * offset / 2)
    return prolonged


def apply_minmod(left: Array, right: Array) -> Array:
    """Return the argument nearer to zero, or zero if their signs differ. A NaN is ignored."""
    lower, higher = np.fmin(left, right), np.fmax(left, right)
    return np.maximum(lower, 0) + np.minimum(higher, 0)


def _estimate_derivatives(
    log_density: Array, grid_axis: GridAxis | _AxisSubset, axis: int, *, concave: bool = False
) -> tuple[Array, Array, Array]:
    """Return each cell's left and right slope estimates and limited curvature, with `axis` first.

    With `concave`, positive curvatures are replaced by zero.
    """
    gradients, spacing = _compute_edge_gradients(log_density, grid_axis, axis)
    left, right = gradients[:-1], gradients[1:]
    unlimited = _pad_first_axis((right - left) / ((spacing[:-1] + spacing[1:]) / 2))
    curvature = apply_minmod(apply_minmod(unlimited[:-2], unlimited[2:]), unlimited[1:-1])
    widths = _reshape_to_first_axis(grid_axis.widths, left)
    curvature = _limit_magnitude(curvature, MAX_CURVATURE / widths**2)
    if concave:
        curvature = np.minimum(curvature, 0)
    return left + curvature * spacing[:-1] / 2, right - curvature * spacing[1:] / 2, curvature


def _compute_edge_gradients(
    log_density: Array, grid_axis: GridAxis | _AxisSubset, axis: int
) -> tuple[Array, Array]:
    """Return the gradient and the centre spacing at each cell edge, with `axis` first.

    The gradient is NaN at the domain boundary and next to a cell of zero mass.
    """
    lines = _swap_with_first_axis(log_density, axis).copy(order="K")
    lines[lines == -np.inf] = np.nan
    spacing = _reshape_to_first_axis(grid_axis.centres[1:] - grid_axis.centres[:-1], lines)
    spacing = _pad_first_axis(spacing, grid_axis.widths[0])
    return _pad_first_axis((lines[1:] - lines[:-1]) / spacing[1:-1]), spacing


def _limit_magnitude(values: Array, limit: Array) -> Array:
    """Replace NaN by 0 in place, and return `values` clamped to ±`limit`."""
    values[np.isnan(values)] = 0
    return clamp(values, -limit, limit)


def _pad_first_axis(values: Array, fill_value: float = np.nan) -> Array:
    padded = np.empty_like(values, shape=(len(values) + 2, *values.shape[1:]))
    padded[0] = padded[-1] = fill_value
    padded[1:-1] = values
    return padded


def _swap_with_first_axis(values: Array, axis: int) -> Array:
    return values.swapaxes(0, -1 - axis)


def _reshape_to_first_axis(vector: Array, template: Array) -> Array:
    """Reshape `vector` to broadcast along the first axis of `template`."""
    return vector.reshape(-1, *[1] * (template.ndim - 1))


def index_lines(indices: Array, axis: int) -> tuple[EllipsisType | Array | slice, ...]:
    """Return the index expression that selects columns (axis 0) or rows."""
    return (..., indices, slice(None)) if axis else (..., indices)


def orient_along_axis(vector: Array, axis: int) -> Array:
    """Reshape one value per column (axis 0) or row to broadcast to [iy, ix]."""
    return vector[:, None] if axis else vector[None, :]


def sum_modes(values: Array) -> Array:
    """Sum over any motion modes, giving [iy, ix]."""
    return values if values.ndim == 2 else values.sum(axis=0)


def compute_marginal(values: Array, axis: int) -> Array:
    """Return the sum in each column (axis 0) or row, over all motion modes."""
    return sum_modes(values).sum(axis=axis)


def compute_mode_probabilities(mass: Array) -> Array | None:
    """Return the probability of each motion mode, or None if `mass` has no mode axis."""
    return None if mass.ndim == 2 else mass.sum(axis=(1, 2))
