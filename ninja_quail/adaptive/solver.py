"""One time step of the rectilinear point-mass filter, as a solve-estimate-refine loop.

    1. predict:   m⁻ = T m + floor                 (`prediction`)
    2. update:    m ∝ m⁻ · p(z | x)
    3. estimate:  evaluate the refinement indicator (`indicator`)
    4. refine:    if the grid is too coarse, build a finer one and go to 1

In two dimensions, if the cell limit prevents refinement or a thin ridge makes it too expensive, the
update is repeated on a block mesh (`mesh`).
"""

import math

import numpy as np

from .. import bayes
from .._utils.execution import limit_blas_threads
from ..densities.grids import GridAxes, GridAxis, shift_requests
from ..grid import Grid
from ..likelihood.evaluation import LogLikelihood, add_optional
from ..motion import SubintervalMotion
from ..transitions.kernels import MAX_KERNEL_SIGMAS, MIN_SAMPLED_SIGMA
from .indicator import MIN_SIGNIFICANT_WEIGHT, GridIndicator
from .mesh import update_on_mesh
from .posterior import (
    MAX_LINEAR_LOG_RANGE,
    ZERO_ERROR,
    CellMasses,
    GridPosterior,
    GridPrediction,
    GridRequests,
    InitialDistribution,
    RectilinearGrid,
    TimeStep,
)
from .prediction import RIDGE_BLUR_RATIO, GridPredictor
from .reconstruction import compute_marginal, sum_modes

#: A ridge is left to a block mesh if resolving it takes more than `MAX_CHEAP_GRID_CELLS` cells and
#: more than `MAX_RIDGE_COST_RATIO` times the cells that are needed without it.
MAX_CHEAP_GRID_CELLS = 60_000
MAX_RIDGE_COST_RATIO = 2
#: The most cells in a grid, unless the user's grid has nearly as many.
MAX_GRID_CELLS = 1_500_000
#: An adequate grid is replaced only by one with at most this fraction of its cells.
MAX_COARSENED_FRACTION = 0.75
#: In nats. A cell whose log likelihood may exceed its centre value by more has a sub-cell peak.
MAX_SUBCELL_EXCESS = 1.0
#: In nats. A posterior further down the prediction's tail may lie beyond the kernel's truncation.
MAX_TAIL_NATS = MAX_KERNEL_SIGMAS**2 / 2 - 50
#: The residual error of a posterior that may be arbitrarily wrong. This much forgetting removes an
#: error of 1,000 standard deviations.
MAX_RESIDUAL_ERROR = 10.0
#: The most cells on which a sliver of support between hard zeros is searched for.
MAX_SEARCH_CELLS = 400_000
#: Limits of `_refine_without_prediction`. A likelihood that needs more cells is a ridge.
MAX_PROVISIONAL_REFINEMENTS = 10
MAX_PROVISIONAL_CELLS = 200_000
#: The fixed cost of one iteration, in cell evaluations.
ITERATION_OVERHEAD = 4000
#: The factor by which quadrature over cut cells raises the cost of an iteration.
QUADRATURE_COST_FACTOR = 4

#: What a time step starts from.
type StepSource = GridPosterior | InitialDistribution


def solve_step(source: StepSource, step: TimeStep, initial: InitialDistribution) -> GridPosterior:
    """Return the posterior after `step`. It is a deterministic function of `source` and `step`."""
    user_grid = initial.grid
    grid = _choose_first_grid(source, step, user_grid)
    work = 0
    requests: GridRequests | None = None
    has_reset_requests = False
    while True:
        work += grid.size + ITERATION_OVERHEAD
        prediction = _predict_on_grid(source, step, grid, initial)
        posterior = _apply_measurements(prediction, step, grid)
        if posterior is not None and _update_and_check_indicator(
            posterior, source, step, user_grid
        ):
            break
        # Requests accumulate and are reset at most once, so the loop terminates.
        new_requests = (
            posterior.indicator.build_requests()
            if posterior
            else _request_support_search(prediction, grid)
        )
        requests = _merge_requests(requests, new_requests)
        if posterior is not None and _is_mostly_subcell(posterior):
            new_requests = _refine_without_prediction(posterior, prediction, step, user_grid)
            requests = _merge_requests(requests, new_requests)
        axes = _build_axes(user_grid, grid.axes, requests, step)
        if axes == grid.axes and posterior is not None and not has_reset_requests:
            # Requests from coarser grids may be what exceeds the limit. The latest are more exact.
            requests = posterior.indicator.build_requests()
            has_reset_requests = True
            axes = _build_axes(user_grid, grid.axes, requests, step)
        if axes != grid.axes:
            grid = RectilinearGrid(axes, step.requests)
        elif posterior is None:
            raise bayes.ImpossibleMeasurementError
        else:
            _fall_back_to_mesh(posterior, prediction, step)
            break
    return _finalize_posterior(posterior, source, step, prediction, work)


@limit_blas_threads
def replay_step(
    source: StepSource, step: TimeStep, initial: InitialDistribution, axes: GridAxes
) -> GridPosterior:
    """Reproduce the result of `solve_step` in one iteration, from the `axes` that it ended on."""
    if isinstance(source, GridPosterior) and source.grid.axes is axes:
        grid = source.grid
    else:
        grid = RectilinearGrid(axes, step.requests)
    prediction = _predict_on_grid(source, step, grid, initial)
    posterior = _apply_measurements(prediction, step, grid)
    assert posterior is not None
    if not _update_and_check_indicator(posterior, source, step, initial.grid):
        _fall_back_to_mesh(posterior, prediction, step)
    return _finalize_posterior(posterior, source, step, prediction, grid.size + ITERATION_OVERHEAD)


def _predict_on_grid(
    source: StepSource, step: TimeStep, grid: RectilinearGrid, initial: InitialDistribution
) -> GridPrediction:
    if isinstance(source, InitialDistribution):
        return source.discretize_prior(grid)
    predictor = source.predictor
    if predictor is None or not predictor.is_reusable(source.grid.axes, grid.axes, step):
        predictor = GridPredictor(initial, source.grid.axes, grid.axes, step)
    prediction = predictor.predict(source)
    if source.likelihood_cut_cells is None:
        return prediction
    return prediction._replace(
        likelihood_cut_cells=predictor.advect_mask(source.likelihood_cut_cells)
    )


def _apply_measurements(
    prediction: GridPrediction, step: TimeStep, grid: RectilinearGrid
) -> GridPosterior | None:
    """Run the measurement update. Return None if every cell has zero posterior mass."""
    likelihood = grid.evaluator.evaluate_measurements(
        step.log, get_log_mass=lambda: prediction.masses.sum_modes().log_mass
    )
    if prediction.likelihood_cut_cells is not None:
        inherited = LogLikelihood(np.zeros(()), None, prediction.likelihood_cut_cells)
        likelihood = likelihood.combine_conservatively(inherited)
    log_likelihood, subcell_excess, likelihood_cut_cells = likelihood
    error_fraction = prediction.error_fraction
    peaks = None
    if subcell_excess is not None:
        # Use the upper bound: an overestimate raises the error estimate early and not too late.
        peaks = np.greater(subcell_excess, MAX_SUBCELL_EXCESS, out=np.empty(grid.shape, dtype=bool))
        log_likelihood = log_likelihood + subcell_excess * peaks
        error_fraction = np.maximum(error_fraction, peaks)
    try:
        masses, log_evidence = prediction.masses.apply_likelihood(log_likelihood)
    except bayes.ImpossibleMeasurementError:
        return None
    return GridPosterior(
        grid,
        masses,
        error_fraction,
        log_evidence,
        prediction.predictor,
        subcell_peaks=peaks,
        cut_cells=add_optional(prediction.cut_cells, likelihood_cut_cells),
        likelihood_cut_cells=likelihood_cut_cells,
    )


def _update_and_check_indicator(
    posterior: GridPosterior, source: StepSource, step: TimeStep, user_grid: Grid
) -> bool:
    """Set the indicator and error estimate of `posterior`. Return whether its grid is adequate."""
    if isinstance(source, GridPosterior) and source.grid is posterior.grid:
        posterior.error_estimate = source.indicator.estimate_error(posterior)
        if source.indicator.is_reusable(source, posterior):
            posterior.indicator = source.indicator
            posterior.indicator_age = source.indicator_age + 1
            return True
    posterior.indicator = GridIndicator(posterior, step, user_grid)
    posterior.error_estimate = posterior.indicator.estimate_error(posterior)
    return not posterior.indicator.needs_refinement


def _fall_back_to_mesh(
    posterior: GridPosterior, prediction: GridPrediction, step: TimeStep
) -> None:
    """Correct `posterior` in place when its grid is too coarse and cannot be refined."""
    if len(posterior.grid.active_axes) < 2:
        posterior.residual_error = MAX_RESIDUAL_ERROR
        return
    estimate, posterior.masses, unmeshed = update_on_mesh(posterior, prediction, step.log)
    posterior.error_fraction = np.maximum(prediction.error_fraction, unmeshed)
    posterior.subcell_peaks = None
    posterior.log_evidence = estimate.log_evidence
    posterior.mesh_density = estimate.point_mass
    posterior.error_estimate = posterior.indicator.estimate_error(posterior)
    posterior.residual_error = 0.0 if estimate.resolved else MAX_RESIDUAL_ERROR


def _finalize_posterior(
    posterior: GridPosterior,
    source: StepSource,
    step: TimeStep,
    prediction: GridPrediction,
    work: int,
) -> GridPosterior:
    """Accumulate the evidence and the residual error from `source`, and record the costs."""
    in_log_domain = step.log_range > MAX_LINEAR_LOG_RANGE
    if in_log_domain and step.sigma and _is_beyond_truncation(posterior, prediction):
        posterior.residual_error = MAX_RESIDUAL_ERROR
    cell_count = posterior.grid.size
    mesh_elements = posterior.mesh_density.element_count if posterior.mesh_density else 0
    cost_factor = 1 if posterior.likelihood_cut_cells is None else QUADRATURE_COST_FACTOR
    cost_factor *= 1 + 2 * int(step.log_range / MAX_LINEAR_LOG_RANGE)  # a pass per log-domain band
    posterior.work = (work + 3 * mesh_elements) * cost_factor
    posterior.element_count = 2 * cell_count + mesh_elements
    if isinstance(source, GridPosterior) and posterior.predictor is not None:
        if not len(step.log) and isinstance(step.motion_step.behaviours, SubintervalMotion):
            posterior.log_evidence = 0.0  # the error in the total mass would accumulate over a gap
        posterior.log_evidence += source.log_evidence
        if source.residual_error:
            inherited = source.residual_error - posterior.predictor.compute_forgetting_rate(source)
            posterior.residual_error = max(posterior.residual_error, inherited, 0.0)
        if posterior.predictor is not source.predictor:
            posterior.element_count += posterior.predictor.element_count + cell_count
        if not posterior.indicator_age:  # a new indicator, and often new cached sensor geometry
            posterior.element_count += 10 * cell_count
    if step.final_residual_error is not None:
        # The residual error replaces the error fraction of all cells with significant weight.
        weight = posterior.mass * posterior.indicator.leverage
        insignificant = weight < MIN_SIGNIFICANT_WEIGHT * posterior.mass.max()
        posterior.error_fraction = posterior.error_fraction * insignificant
        posterior.error_estimate = posterior.indicator.estimate_error(posterior)
        posterior.residual_error = max(posterior.residual_error, step.final_residual_error)
    return posterior


def _is_beyond_truncation(posterior: GridPosterior, prediction: GridPrediction) -> bool:
    """Return whether the posterior mean of the predicted log mass is below -`MAX_TAIL_NATS`."""
    significant = posterior.mass > MIN_SIGNIFICANT_WEIGHT
    mean_log_mass = posterior.mass[significant] @ prediction.masses.log_mass[significant]
    return bool(mean_log_mass < -MAX_TAIL_NATS)


def _choose_first_grid(source: StepSource, step: TimeStep, user_grid: Grid) -> RectilinearGrid:
    """Reuse the grid of `source`, unless it is over-refined, must translate or has new requests."""
    if isinstance(source, InitialDistribution):
        axes = _build_axes(
            user_grid, source.placeholder_axes, source.build_initial_requests(), step
        )
        return RectilinearGrid(axes, step.requests)
    grid, indicator = source.grid, source.indicator
    translation = [0.0, 0.0]
    for axis in grid.active_axes:
        # Remapping a shift between fixed cells would diffuse more than a narrow kernel does.
        if indicator.axis_indicators[axis].peak_width > step.sigma / MIN_SAMPLED_SIGMA:
            translation[axis] = step.shift[axis]
    is_reusable = not any(translation) and step.requests is grid.requests
    if is_reusable and (source.indicator_age or not indicator.is_over_refined):
        return grid
    x_requests, y_requests = map(
        shift_requests, indicator.build_requests(), step.shift, strict=True
    )
    axes = _build_axes(user_grid, grid.axes, (x_requests, y_requests), step, translation)
    if is_reusable and _count_cells(axes) > MAX_COARSENED_FRACTION * grid.size:
        return grid
    return RectilinearGrid(axes, step.requests)


def _build_axes(
    user_grid: Grid,
    old_axes: GridAxes,
    requests: GridRequests,
    step: TimeStep,
    translation: list[float] | None = None,
) -> GridAxes:
    """Return axes that satisfy `requests` and `step.requests` as far as the cell limit allows.

    An axis whose edges are unchanged is returned as the same object.
    """

    def build_axis(axis: int, min_requested_size: float, min_size: float) -> GridAxis:
        # `min_requested_size` limits only `requests`; `min_size` also limits `step.requests`.
        old_axis = old_axes[axis]
        if len(old_axis) == 1:
            return old_axis
        limited = np.maximum(requests[axis], [-np.inf, -np.inf, min_requested_size])
        combined = np.maximum(
            np.vstack([limited, step.requests[axis]]), [-np.inf, -np.inf, min_size]
        )
        offset = old_axis.offset + (translation[axis] if translation else 0)
        new_axis = GridAxis.from_requests(user_grid, axis, combined, offset)
        return old_axis if np.array_equal(new_axis.edges, old_axis.edges) else new_axis

    axes = build_axis(0, 0, 0), build_axis(1, 0, 0)
    if _count_cells(axes) <= MAX_CHEAP_GRID_CELLS:
        return axes
    # The next motion step blurs features much finer than its sigma, so only their mass matters.
    min_sizes = [min(step.sigma / RIDGE_BLUR_RATIO, cell) for cell in user_grid.cell]
    coarser = build_axis(0, min_sizes[0], 0), build_axis(1, min_sizes[1], 0)
    max_cells = max(MAX_GRID_CELLS, 1.5 * math.prod(user_grid.shape))
    if _count_cells(axes) <= min(MAX_RIDGE_COST_RATIO * _count_cells(coarser), max_cells):
        return axes
    # The requests of error control are known to matter, so they are coarsened last.
    for coarsen_step_requests in (False, True):
        finest = min(float(grid_axis.widths.min()) for grid_axis in coarser)
        while _count_cells(coarser) > max_cells and finest < max(user_grid.cell):
            finest *= 2
            min_sizes = [max(size, finest) for size in min_sizes]
            min_size = finest if coarsen_step_requests else 0
            coarser = build_axis(0, min_sizes[0], min_size), build_axis(1, min_sizes[1], min_size)
    return coarser


def _count_cells(axes: GridAxes) -> int:
    return len(axes[0]) * len(axes[1])


def _is_mostly_subcell(posterior: GridPosterior) -> bool:
    """Return whether more than half the mass is in cells with sub-cell peaks."""
    peaks = posterior.subcell_peaks
    return peaks is not None and bool(np.vdot(sum_modes(posterior.mass), peaks) > 0.5)


def _refine_without_prediction(
    posterior: GridPosterior, prediction: GridPrediction, step: TimeStep, user_grid: Grid
) -> GridRequests:
    """Return the requests for a likelihood so narrow that it needs several refinements.

    Predicting on each interim grid would dominate the cost, so the density of `prediction` is
    resampled as piecewise constant.
    """
    coarse = posterior.grid
    requests = posterior.indicator.build_requests()
    log_density = prediction.masses.sum_modes().log_mass - coarse.log_area
    for _ in range(MAX_PROVISIONAL_REFINEMENTS):
        grid = RectilinearGrid(_build_axes(user_grid, posterior.grid.axes, requests, step))
        if grid.size > MAX_PROVISIONAL_CELLS or grid.axes == posterior.grid.axes:
            break
        columns, rows = (coarse.axes[axis].find_cells(grid.axes[axis].centres) for axis in (0, 1))
        resampled = CellMasses.from_log_mass(log_density[rows][:, columns] + grid.log_area)
        refined = _apply_measurements(GridPrediction(resampled, ZERO_ERROR), step, grid)
        if refined is None:
            break
        posterior = refined
        indicator = GridIndicator(posterior, step, user_grid)
        requests = indicator.build_requests()
        if not indicator.needs_refinement:
            break
    return requests


def _request_support_search(prediction: GridPrediction, grid: RectilinearGrid) -> GridRequests:
    """All cells have zero likelihood: bisect them, in case the quadrature missed a sliver."""
    if grid.size > MAX_SEARCH_CELLS:
        raise bayes.ImpossibleMeasurementError
    mass = prediction.masses.mass
    x_requests, y_requests = (
        grid_axis.request_sizes(compute_marginal(mass, axis) > 0, grid_axis.widths / 2)
        for axis, grid_axis in enumerate(grid.axes)
    )
    return x_requests, y_requests


def _merge_requests(old: GridRequests | None, new: GridRequests) -> GridRequests:
    return new if old is None else (np.vstack([old[0], new[0]]), np.vstack([old[1], new[1]]))
