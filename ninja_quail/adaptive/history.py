"""The filter history, and a-posteriori error control by adjoint error attribution.

No grid can anticipate which low-probability regions later measurements will favour. So cells are
fine only where the target is probable now, and mass that passes through coarse cells counts as
error (`prediction`). When the error estimate exceeds `ERROR_TOLERANCE`, the weight
w = mass · leverage is propagated backwards through the adjoint of each transition T:

    w_k = m_k · Tᵀ(w_k+1 / m⁻_k+1)
    error due to time step k = Σ w_k · τ_k

where m is the filtered mass, m⁻ the predicted mass and τ the local error. Lines with a large share
of the error are refined. If weight came from the probability floor, the floor is lowered. Then the
affected time steps are refiltered, within a work budget.
"""

import copy
import math
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import NamedTuple

import numpy as np

from .._utils.arrays import Array
from .._utils.checkpoints import CheckpointStore
from .._utils.execution import limit_blas_threads
from ..densities.grids import (
    GRADING_CELLS,
    NO_REQUESTS,
    GridAxes,
    GridAxis,
    RefinementRequests,
    shift_requests,
    widen_requests,
)
from ..grid import Grid
from ..likelihood.measurement_log import MeasurementLog
from ..transitions.kernels import MIN_BOUNDARY_LAYER_WIDTH
from .indicator import GridIndicator, measure_subcell_peaks
from .posterior import GridPosterior, InitialDistribution, MotionStep, TimeStep
from .prediction import (
    GridPredictor,
    estimate_local_error,
    estimate_prolongation_error,
    restrict_mass,
)
from .reconstruction import compute_marginal
from .solver import MAX_CHEAP_GRID_CELLS, MAX_RESIDUAL_ERROR, StepSource, replay_step, solve_step

#: A posterior is resolved while its error estimate is at most this.
ERROR_TOLERANCE = 0.015
#: The backward pass stops when the unattributed error is below this fraction of the tolerance.
MAX_UNATTRIBUTED_FRACTION = 0.2
#: A line with more adjoint weight is not coarsened when its time step is refiltered.
MIN_ADJOINT_WEIGHT = 1e-5
#: Time steps and lines with less than this fraction of an equal share of the error are not refined.
MARKING_FRACTION = 0.1
#: A line is divided in four if its error exceeds this fraction of its weight, and otherwise in two.
MAX_BISECTION_ERROR = 0.3
#: A line with this adjoint weight is divided into `LAYER_SUBDIVISIONS` parts if it holds a thinner
#: boundary layer. The layer is misplaced by half a cell, and has no slope that would show it.
MIN_LAYER_WEIGHT = 0.02
LAYER_SUBDIVISIONS = 8
#: The log range grows by this factor at a time, up to `MAX_LOG_RANGE` nats.
LOG_RANGE_GROWTH = 4
MAX_LOG_RANGE = 12_800
#: Each ordinary filter step adds this multiple of its own cost to the work budget.
WORK_BUDGET_RATE = 3
#: The most rounds of attribution and refiltering for one posterior.
MAX_REFILTER_ROUNDS = 40
#: Later time steps inherit the requests and the log range, for this many refiltered spans.
REQUEST_LIFETIME_FACTOR = 2

_NO_LINE_ERRORS = np.zeros(1)


class _AxisError(NamedTuple):
    """The error attributed to the columns or rows of one time step.

    Attributes
    ----------
    weights, errors
        Each line's adjoint weight, and its error other than `prolongation_errors`.
    prolongation_errors
        Each line's error from being subdivided by interpolation in the next time step.
    prolongation_requests
        The cell sizes that would have made that subdivision unnecessary.
    layer_requests
        The cell sizes that the step's boundary layers need.
    """

    step_index: int
    axis: int
    grid_axis: GridAxis
    weights: Array
    errors: Array
    layer_requests: RefinementRequests
    prolongation_errors: Array = _NO_LINE_ERRORS
    prolongation_requests: RefinementRequests = NO_REQUESTS


class _ErrorAttribution(NamedTuple):
    """The result of one backward pass.

    Attributes
    ----------
    floor_steps
        The indices of the time steps in which weight came from the probability floor.
    unattributed_error
        The error that predates the oldest posterior visited.
    work
        The cost of the pass, in cell evaluations.
    """

    axis_errors: list[_AxisError]
    floor_steps: list[int]
    unattributed_error: float
    work: int

    @property
    def total_error(self) -> float:
        """The attributed error. Each of `floor_steps` counts as 1."""
        discretization_error = sum(
            float(entry.errors.sum() + entry.prolongation_errors.sum())
            for entry in self.axis_errors
        )
        return discretization_error + len(self.floor_steps)


class FilterHistory:
    """A moving target's time steps, with checkpoints of their posteriors for refiltering.

    Time steps are indexed from 0, and the checkpoint at -1 is `initial`. Only the last time step's
    log can still grow. See `ResourceLimits` for the last three parameters.
    """

    def __init__(
        self,
        initial: InitialDistribution,
        first_step: TimeStep,
        checkpoint_capacity: float,
        history_length: float,
        work_budget: float,
    ) -> None:
        self.initial = initial
        self.last_index = 0
        self.steps = {0: first_step}
        self._solved_axes: dict[int, GridAxes] = {}  # the final grid of each time step
        self._checkpoints: CheckpointStore[StepSource] = CheckpointStore(
            checkpoint_capacity, _count_elements
        )
        self._checkpoints.put(-1, initial)
        self._history_length = history_length
        self._work_budget = work_budget
        self._work_budget_rate = WORK_BUDGET_RATE if work_budget else 0
        self._requests_expiry_index = 0
        self._cached: tuple[int, GridPosterior] | None = None  # keyed by measurement count

    def __copy__(self) -> FilterHistory:
        duplicate = object.__new__(FilterHistory)
        duplicate.__dict__.update(
            self.__dict__,
            steps=self.steps.copy(),
            _checkpoints=copy.copy(self._checkpoints),
            _solved_axes=self._solved_axes.copy(),
        )
        last_step = self.steps[self.last_index]
        duplicate.steps[self.last_index] = last_step._replace(log=copy.copy(last_step.log))
        return duplicate

    @property
    def log(self) -> MeasurementLog:
        """The measurements of the last time step."""
        return self.steps[self.last_index].log

    def append_step(self, motion_step: MotionStep) -> None:
        """Complete the last time step, and start one that begins with `motion_step`."""
        posterior = self.get_posterior()
        needs_position = motion_step.is_position_dependent
        position = tuple(posterior.point_mass.mode.tolist()) if needs_position else (0, 0)
        sigma, shift = motion_step.find_narrowest_kernel(position)
        self._checkpoints.put(self.last_index, posterior)
        step = TimeStep(motion_step, sigma, shift, MeasurementLog(), position)
        if self.last_index < self._requests_expiry_index:
            previous = self.steps[self.last_index]
            x_requests, y_requests = map(shift_requests, previous.requests, shift, strict=True)
            # Without a shift the same object is kept, which lets the solver reuse the grid.
            requests = (x_requests, y_requests) if any(shift) else previous.requests
            step = step._replace(requests=requests, log_range=previous.log_range)
        self.last_index += 1
        self._cached = None
        self.steps[self.last_index] = step
        if len(self.steps) > 2 * self._history_length:
            self._discard_old_steps()

    def get_posterior(self) -> GridPosterior:
        """Return the last time step's posterior, computing it with error control if necessary."""
        if self._cached is None or self._cached[0] != len(self.log):
            posterior = self._filter_from_checkpoint()
            self._work_budget += self._work_budget_rate * min(posterior.work, MAX_CHEAP_GRID_CELLS)
            if posterior.error_estimate > ERROR_TOLERANCE:
                posterior = self._reduce_error(posterior)
            self._cached = len(self.log), posterior
        return self._cached[1]

    def iter_reversed(self, start: int) -> Iterator[tuple[int, StepSource]]:
        """Yield (index, posterior) from the completed time step `start` down to the oldest."""
        return self._checkpoints.iter_reversed(start, self.replay_steps)

    def replay_steps(self, source: StepSource, start: int, last: int) -> Iterator[GridPosterior]:
        """Yield the posteriors of time steps `start` + 1 to `last`, given `source` at `start`."""
        for index in range(start + 1, last + 1):
            source = replay_step(source, self.steps[index], self.initial, self._solved_axes[index])
            yield source

    @limit_blas_threads
    def _reduce_error(self, posterior: GridPosterior) -> GridPosterior:
        """Refine and refilter earlier steps until the error estimate is at most `ERROR_TOLERANCE`.

        If that fails or the work budget runs out, the posterior gets a residual error.
        """
        last_index = self.last_index
        residual_error = MAX_RESIDUAL_ERROR
        for _ in range(MAX_REFILTER_ROUNDS):
            if self._work_budget <= 0 or posterior.residual_error:
                break
            posteriors = chain([(last_index, posterior)], self.iter_reversed(last_index - 1))
            attribution = _attribute_error(posteriors, self.steps, self.initial.grid)
            self._work_budget -= attribution.work
            if attribution.unattributed_error > ERROR_TOLERANCE:
                break
            if attribution.total_error < ERROR_TOLERANCE:  # a reused indicator overestimated it
                residual_error = 0.0
                break
            refined_steps = _refine_steps(attribution, self.steps)
            first_refined = min(refined_steps)
            self._checkpoints.retain_range(-math.inf, first_refined - 1)
            self.steps |= refined_steps
            lifetime = REQUEST_LIFETIME_FACTOR * (last_index - first_refined)
            self._requests_expiry_index = last_index + lifetime
            posterior = self._filter_from_checkpoint()
            if posterior.error_estimate <= ERROR_TOLERANCE:
                return posterior
        self.steps[last_index] = self.steps[last_index]._replace(
            final_residual_error=residual_error
        )
        return self._filter_from_checkpoint()

    @limit_blas_threads
    def _filter_from_checkpoint(self) -> GridPosterior:
        """Solve all time steps after the latest checkpoint, and return the last posterior."""
        start = self._checkpoints.find_latest_index(self.last_index - 1)
        source = self._checkpoints[start]
        for index in range(start + 1, self.last_index):
            source = self._solve_step(source, index)
            self._checkpoints.put(index, source)
            self._work_budget -= source.work
        return self._solve_step(source, self.last_index)

    def _solve_step(self, source: StepSource, index: int) -> GridPosterior:
        posterior = solve_step(source, self.steps[index], self.initial)
        self._solved_axes[index] = posterior.grid.axes
        return posterior

    def _discard_old_steps(self) -> None:
        oldest = self._checkpoints.find_latest_index(int(self.last_index - self._history_length))
        self._checkpoints.retain_range(oldest, math.inf)
        self.steps = {index: step for index, step in self.steps.items() if index > oldest}
        self._solved_axes = {
            index: axes for index, axes in self._solved_axes.items() if index > oldest
        }


def _count_elements(checkpoint: StepSource) -> int:
    return checkpoint.element_count if isinstance(checkpoint, GridPosterior) else 0


def _attribute_error(
    posteriors: Iterable[tuple[int, StepSource]], steps: Mapping[int, TimeStep], user_grid: Grid
) -> _ErrorAttribution:
    """Propagate the weight of the first of `posteriors` back through the others, newest first."""
    axis_errors: list[_AxisError] = []
    floor_steps: list[int] = []
    work = 0
    unattributed_error = 0.0
    predictor: GridPredictor | None = None  # from `posterior` to the next time step
    weight = np.empty(0)
    for index, posterior in posteriors:
        if isinstance(posterior, InitialDistribution):
            return _ErrorAttribution(axis_errors, floor_steps, 0.0, work)
        next_weight = weight
        if predictor is None:
            weight = posterior.mass * posterior.indicator.leverage
            weight /= weight.sum()
        else:
            weight = _backpropagate_weight(posterior, predictor, next_weight)
            floor_weight = next_weight.sum() - weight.sum()
            if floor_weight > MARKING_FRACTION * ERROR_TOLERANCE:
                floor_steps.append(index + 1)
        if index in steps:
            axis_errors += _compute_axis_errors(
                index, posterior, steps[index], weight, predictor, next_weight, user_grid
            )
        work += 2 * posterior.grid.size + posterior.work
        unattributed_error = float((weight * posterior.error_fraction).sum())
        predictor = posterior.predictor
        if unattributed_error < MAX_UNATTRIBUTED_FRACTION * ERROR_TOLERANCE:
            break
    return _ErrorAttribution(axis_errors, floor_steps, unattributed_error, work)


def _backpropagate_weight(
    posterior: GridPosterior, predictor: GridPredictor, next_weight: Array
) -> Array:
    predicted = predictor.predict_masses(posterior.masses)
    weight = predictor.smooth_masses(posterior.masses, predicted, next_weight)
    return restrict_mass(weight, predictor.refined_source, predictor.source)


def _compute_axis_errors(
    index: int,
    posterior: GridPosterior,
    step: TimeStep,
    weight: Array,
    predictor: GridPredictor | None,
    next_weight: Array,
    user_grid: Grid,
) -> list[_AxisError]:
    """Return Σ weight · local error per line, for each active axis of time step `index`."""
    is_reused = posterior.indicator_age > 0
    indicator = GridIndicator(posterior, step, user_grid) if is_reused else posterior.indicator
    axis_errors = []
    for axis in posterior.grid.active_axes:
        local_error: Array = np.zeros(())
        if predictor:
            local_error = estimate_local_error(predictor, posterior, indicator, axis)
        if posterior.subcell_peaks is not None:
            has_peak = measure_subcell_peaks(posterior, step.log, axis) > 0
            local_error = np.maximum(local_error, has_peak)
        errors = compute_marginal(weight * local_error, axis)
        weights = compute_marginal(weight, axis)
        grid_axis = posterior.grid.axes[axis]
        layer_requests = _request_layer_cells(user_grid, axis, grid_axis, step, weights)
        entry = _AxisError(index, axis, grid_axis, weights, errors, layer_requests)
        if predictor and predictor.is_source_refined(axis):
            target_lines = compute_marginal(next_weight, axis) > MIN_ADJOINT_WEIGHT
            cell_errors = estimate_prolongation_error(predictor, posterior, axis)
            prolongation_errors = compute_marginal(weight * cell_errors, axis)
            entry = entry._replace(
                errors=np.maximum(errors - prolongation_errors, 0),
                prolongation_errors=prolongation_errors,
                prolongation_requests=predictor.target[axis].request_current_sizes(target_lines),
            )
        axis_errors.append(entry)
    return axis_errors


def _request_layer_cells(
    user_grid: Grid, axis: int, grid_axis: GridAxis, step: TimeStep, weights: Array
) -> RefinementRequests:
    """Request finer cells where the shift of `step` pushes adjoint weight against a wall."""
    shift = step.shift[axis]
    if not shift:
        return NO_REQUESTS
    min_thickness = MIN_BOUNDARY_LAYER_WIDTH * user_grid.cell[axis]
    thickness = max(step.sigma**2 / (2 * abs(shift)), min_thickness)
    leading_edges = grid_axis.edges[1:] if shift > 0 else grid_axis.edges[:-1]
    at_wall = np.isin(leading_edges, user_grid.wall_faces[axis])
    lines = at_wall & (weights > MIN_LAYER_WEIGHT) & (grid_axis.widths > 2 * thickness)
    sizes = np.maximum(grid_axis.widths[lines] / LAYER_SUBDIVISIONS, thickness)
    return np.column_stack([leading_edges[lines] - sizes, leading_edges[lines] + sizes, sizes])


def _refine_steps(
    attribution: _ErrorAttribution, steps: Mapping[int, TimeStep]
) -> dict[int, TimeStep]:
    """Return replacements for the time steps that need new requests or a lower floor."""
    error = max(attribution.total_error - len(attribution.floor_steps), ERROR_TOLERANCE)
    min_error = MARKING_FRACTION * error / max(len(attribution.axis_errors), 1)
    new_requests: dict[int, tuple[list[RefinementRequests], list[RefinementRequests]]] = {}
    for axis_error in attribution.axis_errors:
        for index, requests in _iter_requests(axis_error, min_error, steps):
            new_requests.setdefault(index, ([], []))[axis_error.axis].append(requests)
    refined_steps = {}
    for index, by_axis in new_requests.items():
        x_requests, y_requests = (
            _prune_requests(np.vstack([steps[index].requests[axis], *by_axis[axis]]))
            for axis in (0, 1)
        )
        refined_steps[index] = steps[index]._replace(requests=(x_requests, y_requests))
    if attribution.floor_steps:
        refined_steps |= _lower_floor(attribution.floor_steps, {**steps, **refined_steps})
    return refined_steps


def _iter_requests(
    axis_error: _AxisError, min_error: float, steps: Mapping[int, TimeStep]
) -> Iterator[tuple[int, RefinementRequests]]:
    """Yield (time step index, requests) that reduce `axis_error`, if it exceeds `min_error`."""
    index, grid_axis, errors = axis_error.step_index, axis_error.grid_axis, axis_error.errors
    # Refiltering must not lose the resolution that the weight already has.
    yield index, grid_axis.request_current_sizes(axis_error.weights > MIN_ADJOINT_WEIGHT)
    yield index, axis_error.layer_requests
    if errors.sum() > min_error:
        subdivisions = np.where(errors > MAX_BISECTION_ERROR * axis_error.weights, 4, 2)
        marked = errors > MARKING_FRACTION**2 * errors.max()
        finer = widen_requests(
            grid_axis.request_current_sizes(marked, subdivisions), 2 * GRADING_CELLS
        )
        yield index, finer
        if index + 1 in steps:  # the cause may be that the next time step merged these cells
            yield index + 1, shift_requests(finer, steps[index + 1].shift[axis_error.axis])
    if axis_error.prolongation_errors.sum() > min_error:
        yield from _backpropagate_requests(axis_error, steps)


def _backpropagate_requests(
    axis_error: _AxisError, steps: Mapping[int, TimeStep]
) -> Iterator[tuple[int, RefinementRequests]]:
    """Yield requests that give earlier time steps the cells that prolongation had to interpolate.

    They reach back until the accumulated process noise blurs the coarse cells.
    """
    requests = axis_error.prolongation_requests
    coarse_width = float(axis_error.grid_axis.widths[axis_error.prolongation_errors.argmax()])
    index = axis_error.step_index
    variance = 0.0
    while index in steps:
        next_step = steps[index + 1]
        requests = shift_requests(requests, -next_step.shift[axis_error.axis])
        variance += next_step.sigma**2
        sigma = variance**0.5
        low, high, size = requests.T
        yield (
            index,
            np.column_stack([low - 4 * sigma, high + 4 * sigma, np.maximum(size, sigma / 2)]),
        )
        if sigma / 2 > coarse_width:
            return
        index -= 1


def _lower_floor(floor_steps: list[int], steps: Mapping[int, TimeStep]) -> dict[int, TimeStep]:
    """Return the time steps from well before `floor_steps` onwards, with a larger log range."""
    old_log_range = max(steps[index].log_range for index in floor_steps)
    log_range = min(LOG_RANGE_GROWTH * old_log_range, MAX_LOG_RANGE)
    # The mass may have been below the floor for many time steps: it falls by a few nats in each.
    lookback = max(LOG_RANGE_GROWTH * (max(steps) - min(floor_steps)), int(log_range / 2))
    first_index = max(min(floor_steps) - lookback, min(steps))
    return {
        index: steps[index]._replace(log_range=max(log_range, steps[index].log_range))
        for index in range(first_index, max(steps) + 1)
    }


def _prune_requests(requests: RefinementRequests) -> RefinementRequests:
    """Remove the requests that another request implies."""
    requests = np.unique(requests, axis=0)
    low, high, size = requests.T
    implied_by = (low <= low[:, None]) & (high >= high[:, None]) & (size <= size[:, None])
    return requests[implied_by.sum(axis=1) == 1]
