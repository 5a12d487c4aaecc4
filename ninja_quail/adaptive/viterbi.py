"""The maximum a posteriori (MAP) path by the Viterbi algorithm, with continuous positions.

    δ_k(x) = log p(z_k | x) + max_x′ [δ_k-1(x′) + log p(x | x′)]

The score δ is stored at cell centres. Between them it is interpolated by parabolas, and the maximum
over x′ is taken in closed form on each half cell. That makes the result exact for Gaussians,
however small the steps are relative to the cells. Backtracking repeats the maximization for a
single point, so no backpointers are stored.

A sweep reaches a point either directly or through the boundary layer of the wall that its shift
pushes against (`transitions.kernels`). These count as separate paths.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
lazy from scipy.special import log_ndtr

from .. import bayes
from .._utils.arrays import Array
from .._utils.checkpoints import SMOOTHER_CAPACITY, CheckpointStore
from ..densities.grids import GridAxes, GridAxis
from ..transitions.builders import AxisSweep, RectilinearTransition, iter_axis_sweeps
from ..transitions.operators import SwitchingOperator
from .history import FilterHistory
from .path_sampling import PredecessorCells, find_predecessors, project_onto_ridge
from .posterior import GridPosterior, InitialDistribution
from .prediction import GridPredictor
from .reconstruction import LimitedParabolas, LogInterpolant, fit_half_cell_parabolas

#: Rounds of coordinate ascent, along x and then y, that locate the path's last position.
COORDINATE_ASCENT_ROUNDS = 12

#: The four half cells between a centre and its neighbours' centres: each one's cell offset, and
#: whether it is that cell's upper half.
_HALF_CELL_OFFSETS = np.array([-1, 0, 0, 1])
_IS_UPPER_HALF = np.array([1, 0, 1, 0])
#: In cells, from the centre. A point on a wall face could round into the wall.
_MAX_OFFSET = 0.5 - 1e-9


class _ViterbiState(NamedTuple):
    posterior: GridPosterior
    score: Array  # [mode, iy, ix], with one mode for a single walk


class _LogKernel(NamedTuple):
    """log p = `log_peak` - (d / sigma)² / 2, where d = `displacement` - the origin's offset.

    Where `flat_side` is 1 or -1, d counts as 0 for all offsets beyond `displacement` on that side.
    """

    log_peak: Array
    displacement: Array
    flat_side: Array

    def evaluate(self, offset: Array | float, sigma: Array) -> Array:
        distance = self.displacement - offset
        return self.log_peak - (self.flat_side * distance >= 0) * (distance / sigma) ** 2 / 2


class _SweepKernel(NamedTuple):
    """The log kernel from each of `predecessors`, and its value at their centres."""

    predecessors: PredecessorCells
    log_kernel: _LogKernel
    centre_values: Array


type _ViterbiSource = _ViterbiState | InitialDistribution


def find_viterbi_path(history: FilterHistory) -> Array:
    """Return the MAP path, (time steps, 2)."""

    def run_forward_pass(state: _ViterbiSource, start: int, last: int) -> Iterator[_ViterbiState]:
        source = state if isinstance(state, InitialDistribution) else state.posterior
        for index, posterior in enumerate(history.replay_steps(source, start, last), start + 1):
            score = _predict_score(state, posterior)
            likelihood = posterior.grid.evaluator.evaluate_measurements(history.steps[index].log)
            # A ridge passes between the centres, so its cells use their upper bound.
            excess = likelihood.subcell_excess
            ridge_excess = excess if posterior.mesh_density and excess is not None else 0
            score = score + likelihood.values + ridge_excess
            state = _ViterbiState(posterior, score - score.max())
            yield state

    checkpoints: CheckpointStore[_ViterbiSource] = CheckpointStore(
        SMOOTHER_CAPACITY, _count_elements
    )
    checkpoints.put(-1, history.initial)
    path = np.empty((history.last_index + 1, 2))
    predictor = None  # from `state` to the next time step
    for index, state in checkpoints.iter_reversed(history.last_index, run_forward_pass):
        if isinstance(state, _ViterbiState):
            if predictor is None:
                point, mode = _find_final_state(state)
            else:
                point, mode = _backtrack_step(predictor, state.score, path[index + 1], mode)
            path[index] = project_onto_ridge(state.posterior, point[None], None)[0]
            predictor = state.posterior.predictor
    return path


def _count_elements(state: _ViterbiSource) -> int:
    if isinstance(state, InitialDistribution):
        return 0
    return state.posterior.element_count + state.score.size


def _predict_score(previous: _ViterbiSource, posterior: GridPosterior) -> Array:
    """Return the score on the grid of `posterior` before its measurements, [mode, iy, ix]."""
    grid, predictor = posterior.grid, posterior.predictor
    if isinstance(previous, InitialDistribution):
        log_density = previous.discretize_prior(grid).masses.log_mass - grid.log_area
        return log_density.reshape(-1, *grid.shape)
    assert predictor is not None
    scores = _switch_modes(predictor, previous.score)
    return np.array(
        [
            _MaxProductWalk(predictor, transition).propagate_score(score)[-1]
            for transition, score in zip(predictor.transitions, scores, strict=True)
        ]
    )


def _switch_modes(predictor: GridPredictor, score: Array) -> Array:
    if isinstance(predictor.operator, SwitchingOperator):
        return predictor.operator.mix_modes_max_product(score)
    return score


def _find_final_state(state: _ViterbiState) -> tuple[Array, int]:
    """Return the position and the mode index that maximize the score."""
    grid = state.posterior.grid
    mode, row, column = map(int, np.unravel_index(state.score.argmax(), state.score.shape))
    point = np.array([grid.axes[0].centres[column], grid.axes[1].centres[row]])
    for axis in grid.active_axes * COORDINATE_ASCENT_ROUNDS:
        grid_axis = grid.axes[axis]
        line = _interpolate_line(grid.axes, state.score[mode], axis, point)
        cell = int(line.argmax())
        slope, curvature, _ = (
            values[0, cell] for values in LimitedParabolas.fit(line, grid_axis, 0)
        )
        max_offset = _MAX_OFFSET * grid_axis.widths[cell]
        offset = np.clip(slope / max(-curvature, 1e-100), -max_offset, max_offset)
        point[axis] = grid_axis.centres[cell] + offset
    return point, mode


def _backtrack_step(
    predictor: GridPredictor, score: Array, point: Array, mode: int
) -> tuple[Array, int]:
    """Return the best position and mode index before `predictor`, given those after it."""
    walk = _MaxProductWalk(predictor, predictor.transitions[mode])
    point = walk.backtrack_point(_switch_modes(predictor, score)[mode], point)
    if isinstance(predictor.operator, SwitchingOperator):
        mode_scores = [
            LogInterpolant(predictor.source, mode_score)(*point[:, None])[0] for mode_score in score
        ]
        log_switching = bayes.log_allow_zero(predictor.operator.switching_matrix[:, mode])
        mode = int(np.argmax(mode_scores + log_switching))
    return point, mode


class _MaxProductWalk:
    """One mode's transition with a maximum in place of each sum, one axis sweep at a time."""

    def __init__(self, predictor: GridPredictor, transition: RectilinearTransition) -> None:
        walk = transition.step
        # A MAP path does not zigzag, so it needs far fewer substeps to get round walls.
        min_substeps = walk.coefficients.count_substeps(walk.dt) if walk.coefficients else 1
        min_substeps = max(min_substeps, walk.count_shift_substeps(transition.grid))
        substep_count = max(math.ceil(math.sqrt(walk.substep_count)), min_substeps)
        self._transition = transition
        self._walk = replace(walk, substep_count=substep_count)
        substep_grids = [
            transition.substep_grids[math.ceil(index * walk.substep_count / substep_count) - 1]
            for index in range(1, substep_count + 1)
        ]
        self._sweeps = list(iter_axis_sweeps(predictor.source, substep_grids))

    def propagate_score(self, score: Array, stop: int | None = None) -> list[Array]:
        """Return `score`, [iy, ix], followed by the score after each sweep before index `stop`."""
        scores = [score]
        kernels: dict[AxisSweep, _SweepKernel] = {}
        for sweep in self._sweeps[:stop]:
            axis, target = sweep.axis, sweep.target
            axial, transverse = target[axis].centres[None], target[1 - axis].centres[:, None]
            if sweep not in kernels:
                if len(kernels) > 1:  # only the last sweep along each axis can recur
                    del kernels[next(iter(kernels))]
                kernels[sweep] = self._build_kernel(sweep, axial, transverse)
            lines = scores[-1].T if axis else scores[-1]
            maxima, _ = self._maximize_sweep(lines, sweep.source[axis], kernels[sweep])
            is_open = self._transition.grid.is_open(target[0].centres, target[1].centres[:, None])
            scores.append(np.where(is_open, maxima.T if axis else maxima, -np.inf))
        return scores

    def backtrack_point(self, score: Array, point: Array) -> Array:
        """Return the start of the best path to `point`, given the `score` before the walk."""
        point = point.copy()
        input_scores = self.propagate_score(score, -1)
        for sweep, input_score in zip(self._sweeps[::-1], input_scores[::-1], strict=True):
            axis = sweep.axis
            axial, transverse = point[[axis, 1 - axis], None, None]
            line = _interpolate_line(sweep.source, input_score, axis, point)
            kernel = self._build_kernel(sweep, axial, transverse)
            _, origin = self._maximize_sweep(line, sweep.source[axis], kernel)
            point[axis] = origin.item()
        return point

    def _build_kernel(self, sweep: AxisSweep, axial: Array, transverse: Array) -> _SweepKernel:
        # A MAP path divides its displacement equally among the substeps.
        transition, walk = self._transition, self._walk
        truncation_sigmas = transition.truncation_sigmas / math.sqrt(walk.substep_count) + 1
        predecessors = find_predecessors(
            transition.grid, walk, truncation_sigmas, sweep, axial, transverse
        )
        log_kernel = self._select_log_kernel(predecessors, axial[..., None])
        return _SweepKernel(predecessors, log_kernel, log_kernel.evaluate(0.0, predecessors.sigma))

    def _select_log_kernel(self, predecessors: PredecessorCells, axial: Array) -> _LogKernel:
        """Return the more probable route from each cell to `axial`: direct, or by the layer."""
        _, _, starts, ends, sigma, drift_rate, low, high = predecessors
        centres = (starts + ends) / 2
        # A normalizer counts once per time step, whatever the number of substeps.
        substep_count = self._walk.substep_count
        log_normalizer = -np.log(sigma * math.sqrt(2 * math.pi * substep_count)) / substep_count
        displacement = axial - centres
        direct = _LogKernel(log_normalizer, displacement, np.zeros(displacement.shape))
        if not drift_rate.any():
            return direct
        # At a distance g from the wall, the layer's density is |θ| exp(-|θ| g) Φ(z).
        side = np.sign(drift_rate)
        gap = np.where(side > 0, high - axial, axial - low)
        image_displacement = displacement + 2 * side * gap
        z = -side * image_displacement / sigma
        log_prefactor = bayes.log_allow_zero(abs(drift_rate)) + log_ndtr(z)
        log_prefactor += np.minimum(z, 0) ** 2 / 2
        log_peak = log_prefactor / substep_count - abs(drift_rate) * gap
        layer = _LogKernel(log_peak, image_displacement, side)
        is_layer = layer.evaluate(0.0, sigma) > direct.evaluate(0.0, sigma)
        return _LogKernel(*(np.where(is_layer, *pair) for pair in zip(layer, direct, strict=True)))

    def _maximize_sweep(
        self, lines: Array, source: GridAxis, sweep_kernel: _SweepKernel
    ) -> tuple[Array, Array]:
        """For the kernel's end points on each of `lines`, return the best score and its origin."""
        predecessors, kernel, centre_values = sweep_kernel
        rows = np.arange(len(lines))[:, None, None]
        cells, sigma = predecessors.cells, predecessors.sigma
        centre_scores = lines[rows, cells] + centre_values

        # The best origin is in one of the four half cells around the best centre.
        best_centre = centre_scores.argmax(axis=-1)[..., None]
        candidates = np.clip(best_centre + _HALF_CELL_OFFSETS, 0, cells.shape[-1] - 1)
        shifted_widths = predecessors.ends - predecessors.starts
        cells, sigma, shifted_widths, *kernel_fields = (
            np.take_along_axis(values, candidates, axis=-1)
            for values in (cells, sigma, shifted_widths, *kernel)
        )
        kernel = _LogKernel(*kernel_fields)
        displacement = kernel.displacement
        slopes, curvatures = fit_half_cell_parabolas(lines, source)
        slope, curvature = slopes[_IS_UPPER_HALF, rows, cells], curvatures[rows, cells]
        widths = source.widths[cells]

        # Maximize the sum of two parabolas: the score and the log kernel.
        stretch = shifted_widths / widths
        offset = (slope * sigma**2 + stretch * displacement) / (stretch**2 - curvature * sigma**2)
        if kernel.flat_side.any():
            score_peak = slope / np.maximum(-curvature, 1e-100)
            is_flat = kernel.flat_side * (displacement - stretch * score_peak) < 0
            offset = np.where(is_flat, score_peak, offset)
        min_offset = (_IS_UPPER_HALF - 1) * _MAX_OFFSET * widths
        offset = np.clip(offset, min_offset, _IS_UPPER_HALF * _MAX_OFFSET * widths)
        scores = lines[rows, cells] + offset * (slope + curvature * offset / 2)
        scores += kernel.evaluate(stretch * offset, sigma)
        best = scores.argmax(axis=-1)[..., None]
        origins = np.take_along_axis(source.centres[cells] + offset, best, axis=-1)
        return scores.max(axis=-1), origins[..., 0]


def _interpolate_line(axes: GridAxes, score: Array, axis: int, point: Array) -> Array:
    """Return the score at the centres along `axis` on the line through `point`, (1, cells)."""
    axial = axes[axis].centres
    transverse = np.full_like(axial, point[1 - axis])
    x, y = (transverse, axial) if axis else (axial, transverse)
    return LogInterpolant(axes, score)(x, y)[None]
