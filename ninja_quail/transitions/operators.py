"""Transition operators: the linear map T of one motion step, with T[x, x′] = p(x | x′).

Operators have these methods:

- `apply`: the Chapman-Kolmogorov prediction, (T m)(x) = Σ p(x | x′) m(x′).
- `apply_adjoint`: the conditional expectation, (Tᵀ f)(x′) = Σ p(x | x′) f(x), for smoothing.
- `apply_max_product`: the Viterbi recursion in logs, max over x′ of log p(x | x′) + score(x′).
  A `SparseOperator` has it only as part of an `OperatorChain`.

Arrays are [..., iy, ix] or, for a `SwitchingOperator`, [..., mode, iy, ix]. `element_count` is an
operator's memory use, in array elements. A line is a row for motion along x, and a column along y.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
lazy from scipy.sparse import csc_array

from .. import bayes
from .._utils.arrays import Array
from .._utils.execution import limit_blas_threads
from ..densities.point_mass import PointMassDensity
from ..grid import Grid
from ..motion import Control, Moves, Subinterval, get_walks

#: The most cells for which `OperatorChain.apply_max_product` builds the dense transition matrix.
MAX_DENSE_CELLS = 2500
#: Subintervals that add this fraction of a prediction's variance widen its sd by 10%.
MAX_NUMERICAL_DIFFUSION = 0.17

#: Moves mass along one axis.
type AxisOperator = BandedOperator | SparseOperator


class MatrixBlock(NamedTuple):
    """In each of `lines`, `matrix`, (sources, targets), maps the cells `sources` to `targets`."""

    lines: slice
    sources: slice
    targets: slice
    matrix: Array


class BandedOperator:
    """A banded operator along x (axis 0) or y, stored as dense blocks that adjacent lines reuse.

    `cell_counts` are the numbers of source and target cells along the axis. An FFT convolution
    would be less code, but it loses the tails to round-off and cannot represent walls.
    """

    def __init__(
        self, axis: int, cell_counts: tuple[int, int], blocks: list[MatrixBlock], has_walls: bool
    ) -> None:
        self.axis = axis
        self._source_count, self._target_count = cell_counts
        self._blocks = blocks
        is_dense = not has_walls and [block.matrix.shape for block in blocks] == [cell_counts]
        self._dense_matrix = blocks[0].matrix if is_dense else None
        self.element_count = sum({id(block.matrix): block.matrix.size for block in blocks}.values())

    def apply(self, mass: Array) -> Array:
        if self._dense_matrix is not None:
            return self._multiply(mass, self._dense_matrix)
        result = self._allocate_result(mass, self._target_count)
        for lines, sources, targets, matrix in self._blocks:
            product = self._multiply(self._get_view(mass, lines, sources), matrix)
            self._get_view(result, lines, targets)[...] += product
        return result

    def apply_adjoint(self, values: Array) -> Array:
        if self._dense_matrix is not None:
            return self._multiply(values, self._dense_matrix.T)
        result = self._allocate_result(values, self._source_count)
        for lines, sources, targets, matrix in self._blocks:
            product = self._multiply(self._get_view(values, lines, targets), matrix.T)
            self._get_view(result, lines, sources)[...] += product
        return result

    def apply_max_product(self, scores: Array) -> Array:
        result = self._allocate_result(scores, self._target_count) - np.inf
        for lines, sources, targets, matrix in self._blocks:
            source_scores = self._get_view(scores, lines, sources)
            target_scores = self._get_view(result, lines, targets)
            # Orient the views as [source, line] and [line, target].
            if self.axis:
                target_scores = target_scores.T
            else:
                source_scores = source_scores.T
            log_matrix = bayes.log_allow_zero(matrix)
            for line_scores, log_row in zip(source_scores, log_matrix, strict=True):
                np.maximum(target_scores, line_scores[:, None] + log_row, out=target_scores)
        return result

    def _multiply(self, values: Array, matrix: Array) -> Array:
        return matrix.T @ values if self.axis else values @ matrix

    def _get_view(self, values: Array, lines: slice, cells: slice) -> Array:
        return values[..., cells, lines] if self.axis else values[..., lines, cells]

    def _allocate_result(self, values: Array, cell_count: int) -> Array:
        shape = list(values.shape)
        shape[-1 - self.axis] = cell_count
        return np.zeros(shape)


class SparseOperator:
    """An axis operator that differs between lines: one sparse matrix, [target, source]."""

    def __init__(
        self, matrix: csc_array, source_shape: tuple[int, int], target_shape: tuple[int, int]
    ) -> None:
        self._matrix = matrix
        self._source_shape, self._target_shape = source_shape, target_shape
        self.element_count = 2 * matrix.nnz

    def apply(self, mass: Array) -> Array:
        vectors = mass.reshape(-1, self._matrix.shape[1])
        products = [self._matrix @ vector for vector in vectors]
        return np.reshape(products, mass.shape[:-2] + self._target_shape)

    def apply_adjoint(self, values: Array) -> Array:
        vectors = values.reshape(-1, self._matrix.shape[0])
        products = [self._matrix.T @ vector for vector in vectors]
        return np.reshape(products, values.shape[:-2] + self._source_shape)


class OperatorChain:
    """A composition of axis operators, applied first to last. An operator may occur repeatedly."""

    def __init__(self, operators: Sequence[AxisOperator]) -> None:
        self.operators = operators
        self.element_count = sum(operator.element_count for operator in set(operators))
        self._dense_log_matrix: Array | None = None  # [source cell, iy, ix]

    @limit_blas_threads
    def apply(self, mass: Array) -> Array:
        for operator in self.operators:
            mass = operator.apply(mass)
        return mass

    @limit_blas_threads
    def apply_adjoint(self, values: Array) -> Array:
        for operator in reversed(self.operators):
            values = operator.apply_adjoint(values)
        return values

    def apply_max_product(self, scores: Array) -> Array:
        match self.operators:
            case [BandedOperator() as along_x, BandedOperator() as along_y]:
                # A single substep has one route between two cells, so the maximum factorizes.
                return along_y.apply_max_product(along_x.apply_max_product(scores))
        if scores.size > MAX_DENSE_CELLS:
            raise ValueError(
                f"the best path of this walk on an unrefined grid allows at most "
                f"{MAX_DENSE_CELLS:,} cells, got {scores.size:,}. Increase cell, or use the grid "
                "filter with refine=True"
            )
        if self._dense_log_matrix is None:
            unit_masses = np.eye(scores.size).reshape(-1, *scores.shape)
            self._dense_log_matrix = bayes.log_allow_zero(self.apply(unit_masses))
        return (scores.reshape(-1, 1, 1) + self._dense_log_matrix).max(axis=0)


class SwitchingOperator:
    """The step of a Markov switching model (`Behaviours`): mix the modes, then move each mode.

    `switching_matrix` is [previous mode, next mode]. Because mixing comes first, each of
    `mode_operators` is applied once, however many modes switch into it.
    """

    def __init__(self, switching_matrix: Array, mode_operators: Sequence[OperatorChain]) -> None:
        self.switching_matrix = switching_matrix
        self.mode_operators = mode_operators
        self.element_count = sum(operator.element_count for operator in mode_operators)

    def apply(self, mass: Array) -> Array:
        mixed = self.mix_modes(mass)
        moved = [
            operator.apply(mixed[..., mode, :, :])
            for mode, operator in enumerate(self.mode_operators)
        ]
        return np.stack(moved, axis=-3)

    def apply_adjoint(self, values: Array) -> Array:
        expectations = [
            operator.apply_adjoint(values[..., mode, :, :])
            for mode, operator in enumerate(self.mode_operators)
        ]
        return _multiply_along_modes(self.switching_matrix, np.stack(expectations, axis=-3))

    def apply_max_product(self, scores: Array) -> Array:
        pairs = zip(self.mode_operators, self.mix_modes_max_product(scores), strict=True)
        return np.array([operator.apply_max_product(mixed) for operator, mixed in pairs])

    def mix_modes(self, mass: Array) -> Array:
        """Return the mass after the mode switch and before the motion."""
        return _multiply_along_modes(self.switching_matrix.T, mass)

    def mix_modes_max_product(self, scores: Array) -> Array:
        """Like `mix_modes`, with a maximum instead of the sum, on log scores [mode, iy, ix]."""
        log_columns = bayes.log_allow_zero(self.switching_matrix).T[..., None, None]
        return np.array([(scores + log_column).max(axis=0) for log_column in log_columns])


class DiscreteMoveOperator:
    """The step of a table of `Moves` on the base grid. A blocked move leaves its mass in place.

    Moves are applied one at a time, so memory use does not grow with the size of the table.
    """

    element_count = 0

    def __init__(self, grid: Grid, motion: Moves, dt: float, control: Control) -> None:
        self._grid = grid
        self._motion = motion
        self._moves, self._probabilities = motion.get_moves(grid, dt, control)

    def apply(self, mass: Array) -> Array:
        result = np.zeros(mass.shape)
        for move, probability in zip(self._moves, self._probabilities, strict=True):
            staying = probability * mass
            leaving = staying * self._motion.is_unblocked(self._grid, move)
            staying -= leaving
            result += staying
            result += np.roll(leaving, move, axis=(-1, -2))
        return result

    def apply_adjoint(self, values: Array) -> Array:
        result = np.zeros(values.shape)
        for move, probability in zip(self._moves, self._probabilities, strict=True):
            target_values = np.roll(values, -move, axis=(-1, -2))
            is_unblocked = self._motion.is_unblocked(self._grid, move)
            result += probability * np.where(is_unblocked, target_values, values)
        return result

    def apply_max_product(self, scores: Array) -> Array:
        # Moves that end in the same cell are one transition, so their probabilities add first.
        indices_by_shift: dict[tuple[int, ...], list[int]] = {}
        for index, move in enumerate(self._moves % scores.shape[::-1]):
            indices_by_shift.setdefault(tuple(move), []).append(index)
        result = np.full(scores.shape, -np.inf)
        stay_probability = np.zeros(scores.shape)
        for shift, indices in indices_by_shift.items():
            leave_probability = np.zeros(scores.shape)
            moves = zip(self._moves[indices], self._probabilities[indices], strict=True)
            for move, probability in moves:
                leaves = self._motion.is_unblocked(self._grid, move) & any(shift)
                leave_probability += probability * leaves
                stay_probability += probability * ~leaves
            shifted = np.roll(scores + bayes.log_allow_zero(leave_probability), shift, axis=(1, 0))
            result = np.maximum(result, shifted)
        return np.maximum(result, scores + bayes.log_allow_zero(stay_probability))


def has_numerical_diffusion(grid: Grid, subintervals: list[Subinterval], log_mass: Array) -> bool:
    """Whether fixed cells have widened a divided step's prediction, [mode, iy, ix], too much.

    A shift by a fraction f of a cell has a variance of at least f (1 - f) cells², which may exceed
    that of the process noise. The excess is averaged over the predicted mass.
    """
    if len(subintervals) == 1:
        return False
    mass = np.exp(log_mass)
    excess = np.zeros(2)
    for motion, dt, control in subintervals:
        for walk, mode_mass in zip(get_walks(motion), mass, strict=True):
            step = walk.plan_step(grid, dt, control)
            for axis, cell_size in enumerate(grid.cell):
                sigma, shift = step.evaluate_substep(axis, grid.xs, grid.ys[:, None])
                remainder = shift % cell_size
                substep_excess = np.maximum(remainder * (cell_size - remainder) - sigma**2, 0)
                excess[axis] += step.substep_count * (mode_mass * substep_excess).sum()
    density = PointMassDensity.from_single_block(grid.xs, grid.ys, grid.cell, mass.sum(axis=0))
    return bool((excess > MAX_NUMERICAL_DIFFUSION * density.variance).any())


@limit_blas_threads
def _multiply_along_modes(matrix: Array, values: Array) -> Array:
    return (matrix @ values.reshape(*values.shape[:-2], -1)).reshape(values.shape)
