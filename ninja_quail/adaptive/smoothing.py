"""One backward step of the forward-backward (fixed-interval) smoother, on adaptive grids.

    p(x_k | z_1:N) = p(x_k | z_1:k) ∫ p(x_k+1 | x_k) p(x_k+1 | z_1:N) / p(x_k+1 | z_1:k) dx_k+1

Error control has already refined the regions that later measurements favour. If the smoothed
density is still too narrow for its cells, they are bisected and the step is repeated.
"""

from typing import NamedTuple

import numpy as np

from .. import bayes
from .._utils.arrays import Array
from .._utils.execution import limit_blas_threads
from ..densities import PointMassDensity
from ..densities.grids import GridAxes, GridAxis, RectilinearDensity, get_min_cell_size
from ..grid import Grid
from .history import ERROR_TOLERANCE
from .indicator import MAX_RESOLVED_SLOPE, MIN_SIGNIFICANT_WEIGHT
from .posterior import CellMasses, GridPosterior, PosteriorEstimate
from .prediction import GridPredictor, prolong_masses, restrict_mass
from .reconstruction import (
    LogInterpolant,
    compute_cell_slopes,
    compute_marginal,
    compute_mode_probabilities,
    sum_modes,
)
from .solver import MAX_GRID_CELLS

#: A smoothed posterior with more mass in one line is recomputed on finer cells.
MAX_SMOOTHED_LINE_MASS = 0.3
#: Looser than the filter's tolerance, because the filter has removed the error that came to matter.
SMOOTHED_ERROR_TOLERANCE = 3 * ERROR_TOLERANCE
#: If the backward step gives less mass, all the next step's mass came from the probability floor.
MIN_BACKWARD_MASS = 1e-200
#: In (nats per cell)². Subdivided cells are merged again if their mean squared slope stays below.
MAX_MERGED_SQUARED_SLOPE = 0.5


class SmoothedPosterior(NamedTuple):
    """One time step's posterior given all measurements.

    Attributes
    ----------
    axes, mass, point_mass
        The grid, the mass of each cell and mode, and the density of the position.
    predictor
        The prediction step that led to this time step.
    residual_error
        From failed error control in this time step or a later one.
    """

    axes: GridAxes
    mass: Array
    point_mass: PointMassDensity
    predictor: GridPredictor | None
    residual_error: float
    resolved: bool

    @classmethod
    def from_filtered(
        cls, filtered: GridPosterior, residual_error: float, resolved: bool
    ) -> SmoothedPosterior:
        axes, density = filtered.grid.axes, filtered.point_mass
        return cls(axes, filtered.mass, density, filtered.predictor, residual_error, resolved)

    @property
    def element_count(self) -> int:
        return self.point_mass.element_count

    @property
    def estimate(self) -> PosteriorEstimate:
        mode_probabilities = compute_mode_probabilities(self.mass)
        return PosteriorEstimate(self.point_mass, 0.0, self.resolved, mode_probabilities)


@limit_blas_threads
def smooth_step(
    filtered: GridPosterior, next_smoothed: SmoothedPosterior | None, user_grid: Grid
) -> SmoothedPosterior:
    """Smooth one time step. `next_smoothed` is None for the last time step."""
    residual_error = filtered.residual_error
    if next_smoothed is None:
        return SmoothedPosterior.from_filtered(filtered, residual_error, not residual_error)
    forward = next_smoothed.predictor
    assert forward is not None
    # Where the next step's cells were subdivided, its prediction is prolonged in the same way, so
    # that the interpolation error cancels in their ratio.
    predicted = prolong_masses(
        forward.predict_masses(filtered.masses), forward.target, next_smoothed.axes
    )
    predictor = forward.with_axes(filtered.grid.axes, next_smoothed.axes)
    mass = predictor.smooth_masses(filtered.masses, predicted, next_smoothed.mass)
    if not mass.sum() > MIN_BACKWARD_MASS:
        residual_error = max(next_smoothed.residual_error, residual_error)
        return SmoothedPosterior.from_filtered(filtered, residual_error, resolved=False)
    mass /= mass.sum()
    axes = predictor.refined_source
    if filtered.mesh_density is None:
        mass, axes = _adapt_grid(filtered, predictor, predicted, next_smoothed, mass, user_grid)
    restricted = restrict_mass(mass, axes, filtered.grid.axes)
    density = (
        RectilinearDensity(axes, sum_modes(mass))
        if filtered.mesh_density is None
        else _reweight_mesh_density(filtered, sum_modes(restricted))
    )
    inherited_error = next_smoothed.residual_error - predictor.compute_forgetting_rate(filtered)
    residual_error = max(residual_error, inherited_error, 0.0)
    resolved = not residual_error and bool(
        (restricted * filtered.error_fraction).sum() < SMOOTHED_ERROR_TOLERANCE
    )
    return SmoothedPosterior(axes, mass, density, filtered.predictor, residual_error, resolved)


def _adapt_grid(
    filtered: GridPosterior,
    predictor: GridPredictor,
    predicted: CellMasses,
    next_smoothed: SmoothedPosterior,
    mass: Array,
    user_grid: Grid,
) -> tuple[Array, GridAxes]:
    """Bisect cells while the smoothed `mass` is too narrow for them, or undo needless splits."""
    filter_axes = filtered.grid.axes
    axes = predictor.refined_source
    while True:
        x_axis, y_axis = (
            _bisect_axis(
                axes[axis], compute_marginal(mass, axis), get_min_cell_size(user_grid, axis)
            )
            for axis in (0, 1)
        )
        if (x_axis, y_axis) == axes or len(x_axis) * len(y_axis) > MAX_GRID_CELLS:
            break
        predictor = predictor.with_axes((x_axis, y_axis), next_smoothed.axes)
        prolonged = prolong_masses(filtered.masses, filter_axes, predictor.source)
        mass = predictor.smooth_masses(prolonged, predicted, next_smoothed.mass)
        mass /= mass.sum()
        axes = predictor.refined_source
    if axes != filter_axes and _can_coarsen(mass, axes, filter_axes):
        return restrict_mass(mass, axes, filter_axes), filter_axes
    return mass, axes


def _bisect_axis(grid_axis: GridAxis, marginal: Array, min_width: float) -> GridAxis:
    """Bisect all significant lines if any line wider than `min_width` has too much mass."""
    divisible_mass = marginal[grid_axis.widths > min_width]
    if len(grid_axis) == 1 or not (divisible_mass > MAX_SMOOTHED_LINE_MASS).any():
        return grid_axis
    return grid_axis.insert_edges(grid_axis.centres[marginal > MIN_SIGNIFICANT_WEIGHT])


def _can_coarsen(mass: Array, fine: GridAxes, coarse: GridAxes) -> bool:
    """Return whether `mass`, given on `fine`, would be resolved on `coarse`."""
    log_density = bayes.log_allow_zero(mass) - fine[0].log_widths - fine[1].log_widths[:, None]
    for axis, fine_axis in enumerate(fine):
        if fine_axis is coarse[axis]:
            continue
        parents = coarse[axis].find_cells(fine_axis.centres)
        width_ratios = coarse[axis].widths[parents] / fine_axis.widths
        slopes = np.minimum(
            compute_cell_slopes(log_density, fine_axis, axis)[0], MAX_RESOLVED_SLOPE
        )
        mean_squared_slope = compute_marginal(mass * slopes**2, axis) @ width_ratios**2
        max_line_mass = np.bincount(parents, compute_marginal(mass, axis)).max()
        if mean_squared_slope > MAX_MERGED_SQUARED_SLOPE or max_line_mass > MAX_SMOOTHED_LINE_MASS:
            return False
    return True


def _reweight_mesh_density(filtered: GridPosterior, smoothed_mass: Array) -> PointMassDensity:
    """Multiply a ridge's mesh density by smoothed / filtered, interpolated from the grid."""
    density = filtered.point_mass
    filtered_masses = filtered.masses.sum_modes()
    log_ratio = np.subtract(
        bayes.log_allow_zero(smoothed_mass),
        filtered_masses.log_mass,
        out=np.full(smoothed_mass.shape, -np.inf),
        where=(smoothed_mass > 0) & (filtered_masses.mass > 0),
    )
    mesh_log_ratio = LogInterpolant(filtered.grid.axes, log_ratio)(density.x, density.y[:, None])
    log_mass = bayes.log_allow_zero(density.mass) + mesh_log_ratio
    return density.with_mass(bayes.normalize_log_weights(log_mass)[0])
