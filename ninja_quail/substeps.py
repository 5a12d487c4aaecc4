"""Time stepping of a reflected diffusion: Euler-Maruyama substeps with dimensional splitting.

A step of dX = drift(X) dt + sigma(X) dW is divided into equal substeps of duration h. Each substep
sweeps along x and then along y. On the open interval [low, high] between walls or edges, a sweep is
a reflected Brownian motion with the coefficients frozen at its start:

    x ← x + shift + sigma √h ε + (push from low) - (push from high),  ε ~ N(0, 1)

Here shift is the substep's part of the drift and the control, and each push is the least that keeps
the whole path inside (the Skorokhod map). With constant coefficients and no walls, one substep is
exact. More are needed to turn corners and to follow coefficients that vary. The simulator samples
this scheme (`WalkStep.sample`), and `transitions/` builds its transition operators.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import numpy as np
lazy from scipy.special import ndtri

from ._utils import checks
from ._utils.arrays import Array, Pair, ScalarOrArray, clamp
from .grid import Grid

#: Maps points (x, y) to (sigma, drift along x, drift along y).
type CoefficientFunction = Callable[[Array, Array], tuple[Array, Array, Array]]

#: A substep's sigma need not be below this many cells: walls have no finer detail, and from this
#: width up a Gaussian sampled at the cell centres is accurate.
MIN_SUBSTEP_SIGMA_CELLS = 0.72
#: Largest substep sigma relative to the narrowest passage. Larger ones diffuse along it too slowly.
MAX_SIGMA_TO_PASSAGE_RATIO = 0.25
#: Largest substep sigma relative to the step's. Larger ones leave a sharp edge behind a wall's end.
MAX_SIGMA_TO_STEP_RATIO = 0.125
#: In cells: the furthest that the sweeps of a substep may stray from its shift's straight line.
#: A larger sigma conceals a larger staircase, of up to one cell.
MAX_STAIRCASE_CELLS = 0.5
#: Largest relative changes of the drift and of sigma within one substep.
MAX_DRIFT_CHANGE, MAX_SIGMA_CHANGE = 0.04, 0.15
#: Substeps for a discontinuous sigma, times the square of its relative range. The probability of
#: either side is off by about a quarter of that range / √count.
SIGMA_JUMP_SUBSTEPS = 600
#: Largest substep shift relative to its sigma at a discontinuous drift, where the density changes
#: over a length of sigma² / (2 shift), and the bounds on the substep count that this gives.
MAX_JUMP_SHIFT_TO_SIGMA_RATIO = 0.2
MIN_DRIFT_JUMP_SUBSTEPS, MAX_DRIFT_JUMP_SUBSTEPS = 16, 600
#: A larger change across one cell is a discontinuity. It is relative to the local sigma, or to the
#: largest drift.
MIN_RELATIVE_JUMP = 0.25
#: In cells. The coefficients of a cell edge are evaluated this far inside, as it may touch a wall.
EDGE_INSET = 1e-3
#: A long step resolves the coefficients as if the grid had at least this many cells per axis.
MIN_RESOLVED_CELLS = 100
#: The coefficients are sampled at no fewer points per axis, whatever the cell size.
MIN_COEFFICIENT_SAMPLES = 256
#: The steepest pairs of adjacent samples are bisected, so a discontinuity shows a very large slope.
BISECTED_PAIR_COUNT, BISECTION_ROUNDS = 32, 16
#: Slightly off centre, because a function may be undefined exactly at a round coordinate.
BISECTION_FRACTION = 0.4871
#: The substep count for walls is capped at this, so substeps lengthen beyond it. So is the part of
#: the count for coefficients that the cell size does not call for.
MAX_WALL_SUBSTEPS = 2_000
#: A step whose varying coefficients need more substeps than this is an error.
MAX_COEFFICIENT_SUBSTEPS = 20_000
#: A sweep ends in the stationary distribution if its sigma is this many interval lengths, or if its
#: shift is both this many interval lengths and `MIXING_SHIFT_SIGMAS` sigmas.
MIXING_LENGTHS = 2.0
MIXING_SHIFT_SIGMAS = 12.0
#: In sigmas. Up to this shift, mirroring the end point at the walls is as good as the Skorokhod
#: map: the error is of second order in the shift.
MAX_MIRRORED_SHIFT = 0.05
#: A path rarely touches both ends of an interval that is this many sigmas longer than its shift.
SINGLE_WALL_SIGMAS = 3.0
#: Keeps rounding error from changing a substep count that is exactly an integer.
SUBSTEP_COUNT_TOLERANCE = 1e-9
#: Samples stay this many cells from a wall, because a point on its face could round into it.
WALL_MARGIN_CELLS = 1e-6
#: In sigmas. A Brownian bridge whose ends are this far from a wall almost never touches it.
BRIDGE_RANGE_SIGMAS = 4.0
#: Floor on uniform draws, because the normal quantile of 0 is -inf.
MIN_UNIFORM_DRAW = 2.0**-54


@dataclass(frozen=True, slots=True)
class WalkStep:
    """One time step of a `RandomWalk`, divided into `substep_count` equal substeps.

    `sigma` and `shift` are the standard deviation and the displacement of the whole step. With
    position-dependent `coefficients`, they are only the minimum sigma and the control, and the
    local values come from `coefficients` and `dt`.
    """

    sigma: float
    shift: Pair
    substep_count: int = 1
    coefficients: CoefficientField | None = None
    dt: float = 1.0

    def evaluate_step(
        self, x: ScalarOrArray, y: ScalarOrArray
    ) -> tuple[ScalarOrArray, tuple[ScalarOrArray, ScalarOrArray]]:
        """Return the whole step's sigma and shift, with the coefficients frozen at (x, y)."""
        if self.coefficients is None:
            return self.sigma, self.shift
        sigma, drift_x, drift_y = self.coefficients.evaluate(x, y)
        shift = drift_x * self.dt + self.shift[0], drift_y * self.dt + self.shift[1]
        return sigma * math.sqrt(self.dt), shift

    def evaluate_substep(
        self, axis: int, x: ScalarOrArray, y: ScalarOrArray
    ) -> tuple[ScalarOrArray, ScalarOrArray]:
        """Return the sigma and shift of one sweep along x (axis 0) or y, starting at (x, y)."""
        sigma, shift = self.evaluate_step(x, y)
        return sigma / math.sqrt(self.substep_count), shift[axis] / self.substep_count

    def get_largest_substep(self, axis: int) -> Pair:
        """Return the approximate maxima, over the grid, of a sweep's sigma and absolute shift."""
        sigma = self.sigma
        shift = abs(self.shift[axis])
        if self.coefficients is not None:
            sigma = self.coefficients.max_sigma * math.sqrt(self.dt)
            shift += self.coefficients.max_drift[axis] * self.dt
        return sigma / math.sqrt(self.substep_count), shift / self.substep_count

    def count_wall_substeps(self, grid: Grid) -> int:
        """Count the substeps that the noise and the shift need in order to resolve the walls."""
        if grid.walls is None:
            return 1
        sigma = self.get_largest_substep(0)[0] * math.sqrt(self.substep_count)
        max_substep_sigma = min(
            MAX_SIGMA_TO_PASSAGE_RATIO * grid.narrowest_passage, MAX_SIGMA_TO_STEP_RATIO * sigma
        )
        substep_sigma = max(max_substep_sigma, MIN_SUBSTEP_SIGMA_CELLS * min(grid.cell))
        diffusion_count = math.floor((sigma / substep_sigma) ** 2 + SUBSTEP_COUNT_TOLERANCE)
        return max(min(diffusion_count, MAX_WALL_SUBSTEPS), self.count_shift_substeps(grid))

    def count_shift_substeps(self, grid: Grid) -> int:
        """Count the substeps with which the shift follows its straight line among walls.

        The sweeps form a staircase, which strays from the line by the smaller of a substep's two
        shifts.
        """
        if grid.walls is None:
            return 1
        shifts = [self.get_largest_substep(axis)[1] * self.substep_count for axis in (0, 1)]
        shift_cells = min(shifts[0] / grid.cell[0], shifts[1] / grid.cell[1])
        staircase_cells = min(max(self.sigma / max(grid.cell), MAX_STAIRCASE_CELLS), 1)
        count = math.ceil(shift_cells / staircase_cells - SUBSTEP_COUNT_TOLERANCE)
        return min(max(count, 1), MAX_WALL_SUBSTEPS)

    def sample(self, grid: Grid, points: Array, rng: np.random.Generator) -> Array:
        """Draw the position of each of `points`, (count, 2), after the step.

        The total noise is drawn first and divided among the substeps by a Brownian bridge, so one
        seed gives a similar path for any substep count.
        """
        uniforms = rng.random((2, len(points)))
        total_noise = ndtri(np.maximum(uniforms, MIN_UNIFORM_DRAW))
        # The bridge is seeded from those draws, so `rng` advances equally for any substep count.
        bridge_seed = uniforms[:, :1].ravel().view(np.uint64)
        get_bridge_rng = cache(lambda: np.random.default_rng(bridge_seed))
        get_wall_rng = cache(lambda: get_bridge_rng().spawn(1)[0])
        coordinates = list(points.T)
        for noise in _iter_bridge_increments(total_noise, self.substep_count, get_bridge_rng):
            for axis in (0, 1):
                sigma, shift = self.evaluate_substep(axis, *coordinates)
                low, high = grid.find_open_interval(axis, *coordinates)
                sweep = _Sweep(coordinates[axis], noise[axis], sigma, shift, low, high)
                reflected = _sample_sweep(sweep, get_wall_rng)
                margin = grid.cell[axis] * WALL_MARGIN_CELLS
                coordinates[axis] = clamp(reflected, low + margin, high - margin)
        return np.column_stack(coordinates)


class CoefficientField:
    """The position-dependent sigma and drift of a walk on one grid, per unit time.

    Their extremes and gradients are measured on a lattice that subdivides the open cells.
    """

    def __init__(self, grid: Grid, function: CoefficientFunction) -> None:
        self.grid = grid
        self._function = function
        self.evaluate(grid.xs, grid.ys[:, None])  # an error names a cell centre, if possible
        x, y = np.meshgrid(_build_sample_positions(grid, 0), _build_sample_positions(grid, 1))
        samples = np.where(grid.is_open(x, y), self.evaluate(x, y), np.nan)
        sigma, drift_x, drift_y = samples
        self.min_sigma = float(np.nanmin(sigma))
        self.max_sigma = float(np.nanmax(sigma))
        self.max_drift: Pair = float(np.nanmax(abs(drift_x))), float(np.nanmax(abs(drift_y)))
        points = np.array([x, y])
        slopes = [self._find_max_slope(index, points, samples[index]) for index in range(3)]
        self._max_sigma_slope, self._max_drift_slope = slopes[0], max(slopes[1:])
        self._fingerprint = self.compute_fingerprint()

    def compute_fingerprint(self) -> bytes:
        coefficients = self._function(*self.grid.probe_points.copy())
        return checks.compute_fingerprint(coefficients)

    def has_function_changed(self) -> bool:
        return self.compute_fingerprint() != self._fingerprint

    def evaluate(self, x: ScalarOrArray, y: ScalarOrArray) -> Array:
        """Return (sigma, drift along x, drift along y), shape (3, ...).

        They are 0 in walls and outside the grid, where the user's functions are never called.
        """
        x, y = np.broadcast_arrays(x, y)
        is_open = self.grid.is_open(x, y)
        coefficients = np.zeros((3, *x.shape))
        open_values = self._function(x[is_open], y[is_open])
        for coefficient, values in zip(coefficients.reshape(3, -1), open_values, strict=True):
            coefficient[is_open.ravel()] = values
        return coefficients

    def count_substeps(self, dt: float) -> int:
        """Count the substeps that resolve the coefficients' variation.

        A coefficient changes little within a substep, unless it is so steep that it acts as a
        discontinuity, which needs fewer substeps than its slope suggests.
        """
        if not dt:
            return 0
        grid = self.grid
        sigma, shift = self.max_sigma * math.sqrt(dt), max(self.max_drift) * dt
        min_sigma = max(self.min_sigma * math.sqrt(dt), 1e-100)
        relative_range = 1 - self.min_sigma / self.max_sigma if self.max_sigma else 0
        sigma_jump_count = SIGMA_JUMP_SUBSTEPS * relative_range**2
        drift_jump_count = min(
            max(
                (shift / (MAX_JUMP_SHIFT_TO_SIGMA_RATIO * min_sigma)) ** 2, MIN_DRIFT_JUMP_SUBSTEPS
            ),
            MAX_DRIFT_JUMP_SUBSTEPS,
        )
        max_cell_size = max(grid.x[1] - grid.x[0], grid.y[1] - grid.y[0]) / MIN_RESOLVED_CELLS
        for cell_size, max_count in (max_cell_size, MAX_WALL_SUBSTEPS), (min(grid.cell), math.inf):
            diffusion_count = (sigma / (MIN_SUBSTEP_SIGMA_CELLS * cell_size)) ** 2
            sigma_jump_count = max(sigma_jump_count, min(diffusion_count, max_count))
            drift_jump_count = max(drift_jump_count, min(2 * shift / cell_size, max_count))
        sigma_count = min(dt * (self._max_sigma_slope / MAX_SIGMA_CHANGE) ** 2, sigma_jump_count)
        drift_count = min(dt * self._max_drift_slope / MAX_DRIFT_CHANGE, drift_jump_count)
        count = math.ceil(max(sigma_count, drift_count) - SUBSTEP_COUNT_TOLERANCE)
        if count > MAX_COEFFICIENT_SUBSTEPS:
            raise ValueError(
                f"dt={dt:g} needs {count:,} substeps to resolve sigma and drift, and the limit is "
                f"{MAX_COEFFICIENT_SUBSTEPS:,}: use a shorter dt, smoother functions or larger "
                "cells"
            )
        return count

    def find_jumps(self, axis: int, edges: Array, line_positions: Array) -> Array:
        """Return whether a coefficient jumps within each cell between `edges` of x (axis 0) or y.

        The result is (lines, cells), for the lines at `line_positions` on the other axis, or
        (1, cells) if the coefficients are too smooth for any cell to have a jump.
        """
        widths = np.diff(edges)
        min_drift_jump = MIN_RELATIVE_JUMP * max(self.max_drift)
        may_jump = self._max_sigma_slope * widths > MIN_RELATIVE_JUMP * self.min_sigma
        cells = np.flatnonzero(may_jump | (self._max_drift_slope * widths > min_drift_jump))
        has_jump = np.zeros((len(line_positions) if len(cells) else 1, len(widths)), dtype=bool)
        if len(cells):
            inset = EDGE_INSET * widths[cells]
            ends = np.array([edges[cells] + inset, edges[cells + 1] - inset])[:, None]
            x, y = (line_positions[:, None], ends) if axis else (ends, line_positions[:, None])
            values = self.evaluate(x, y)
            sigma_change, *drift_changes = abs(values[:, 1] - values[:, 0])
            has_sigma_jump = sigma_change > MIN_RELATIVE_JUMP * values[0].max(axis=0)
            has_jump[:, cells] = has_sigma_jump | (drift_changes[axis] > min_drift_jump)
        return has_jump

    def _find_max_slope(self, index: int, points: Array, values: Array) -> float:
        """Return the largest absolute slope of coefficient `index` along x or y.

        `values`, [iy, ix], are its samples at `points`, (2, ny, nx), and NaN in walls.
        """
        max_slope = 0.0
        for lower, upper in (
            (np.s_[..., :-1], np.s_[..., 1:]),
            (np.s_[..., :-1, :], np.s_[..., 1:, :]),
        ):
            changes = np.nan_to_num(abs(values[upper] - values[lower]))
            if not changes.any():
                continue
            pair_count = min(BISECTED_PAIR_COUNT, int(np.count_nonzero(changes)))
            steepest = np.argpartition(-changes, pair_count - 1, axis=None)[:pair_count]
            rows, columns = np.unravel_index(steepest, changes.shape)
            # Each end of a pair is (x, y, value).
            start, end = (
                np.vstack([points[side][:, rows, columns], values[side][rows, columns]])
                for side in (lower, upper)
            )
            for _ in range(BISECTION_ROUNDS):
                middle = start + BISECTION_FRACTION * (end - start)
                middle[2] = self.evaluate(middle[0], middle[1])[index]
                lower_slope = abs(middle[2] - start[2]) / BISECTION_FRACTION
                is_lower_steeper = lower_slope > abs(end[2] - middle[2]) / (1 - BISECTION_FRACTION)
                start, end = np.where(is_lower_steeper, [start, middle], [middle, end])
            step_x, step_y, change = abs(end - start)
            max_slope = max(max_slope, float(np.max(change / np.maximum(step_x + step_y, 1e-300))))
        return max_slope


def _build_sample_positions(grid: Grid, axis: int) -> Array:
    """Return the centres of equal parts of the cells along x (axis 0) or y."""
    cell_count = grid.shape[1 - axis]
    subdivision = math.ceil(MIN_COEFFICIENT_SAMPLES / cell_count)
    centres = np.arange(0.5, cell_count * subdivision) / subdivision
    return grid.origin[axis] + grid.cell[axis] * centres


def plan_constant_step(grid: Grid, sigma: float, drift: Pair, dt: float, control: Pair) -> WalkStep:
    """Divide a step of a walk with constant coefficients, given per unit time, into substeps."""
    step_sigma = sigma * math.sqrt(dt)
    shift = drift[0] * dt + control[0], drift[1] * dt + control[1]
    step = WalkStep(step_sigma, shift)
    return replace(step, substep_count=step.count_wall_substeps(grid))


def plan_varying_step(coefficients: CoefficientField, dt: float, control: Pair) -> WalkStep:
    """Divide a step of a walk with position-dependent coefficients into substeps."""
    step = WalkStep(coefficients.min_sigma * math.sqrt(dt), control, 1, coefficients, dt)
    wall_count = step.count_wall_substeps(coefficients.grid)
    return replace(step, substep_count=max(wall_count, coefficients.count_substeps(dt)))


def is_shift_significant(sigma: ScalarOrArray, shift: ScalarOrArray) -> Array:
    """Return whether a sweep's shift is too large for its end point to be mirrored at the walls."""
    return np.asarray(np.abs(shift) > MAX_MIRRORED_SHIFT * sigma)


def shorten_mixed_sweep(sigma: Array, shift: Array, length: ScalarOrArray) -> tuple[Array, Array]:
    """Return a sweep's sigma and shift, up to the time at which it has become stationary.

    Between walls `length` apart, the rest of the sweep does not change the distribution.
    """
    mixing_length = MIXING_LENGTHS * length
    distance = np.maximum(abs(shift), mixing_length)
    diffusion_fraction = (mixing_length / np.maximum(sigma, mixing_length)) ** 2
    drift_fraction = np.maximum(
        mixing_length / distance, (MIXING_SHIFT_SIGMAS * sigma / distance) ** 2
    )
    time_fraction = np.minimum(diffusion_fraction, drift_fraction)
    return sigma * np.sqrt(time_fraction), shift * time_fraction


class _Sweep(NamedTuple):
    """Points at `start` that move by `shift` + `sigma` · `noise`, between `low` and `high`."""

    start: Array
    noise: Array
    sigma: ScalarOrArray
    shift: ScalarOrArray
    low: ScalarOrArray
    high: ScalarOrArray


def _iter_bridge_increments(
    total_noise: Array, count: int, get_rng: Callable[[], np.random.Generator]
) -> Iterator[Array]:
    """Yield `count` independent standard normal arrays whose sum is `total_noise` · √count."""
    remaining_noise = total_noise * math.sqrt(count)
    for remaining_count in range(count, 0, -1):
        noise = remaining_noise / remaining_count
        if remaining_count > 1:
            noise += get_rng().normal(0, math.sqrt(1 - 1 / remaining_count), noise.shape)
        remaining_noise -= noise
        yield noise


def _sample_sweep(sweep: _Sweep, get_rng: Callable[[], np.random.Generator]) -> Array:
    """Return the end points of `sweep`, shape (count,)."""
    start, noise, sigma, shift, low, high = sweep
    free_end = start + shift + sigma * noise
    radius = BRIDGE_RANGE_SIGMAS * sigma
    is_near_low = np.minimum(start, free_end) - radius < low
    is_near_wall = is_near_low | (np.maximum(start, free_end) + radius > high)
    if not is_near_wall.any():
        return free_end
    end = reflect_into_interval(free_end, low, high)
    is_pushed = is_near_wall & is_shift_significant(sigma, shift)
    if is_pushed.any():
        pushed = _Sweep(*(values[is_pushed] for values in np.broadcast_arrays(*sweep)))
        end[is_pushed] = _apply_skorokhod_map(pushed, get_rng())
    return end


def _apply_skorokhod_map(sweep: _Sweep, rng: np.random.Generator) -> Array:
    """Return the end points of `sweep`, each pushed back by its path's overshoot of a wall.

    The path is divided into segments that rarely touch both walls. Given a segment's displacement
    d and variance v, its extrema are those of a Brownian bridge: (d ± √(d² - 2 v log U)) / 2.
    """
    position, low, high = sweep.start, sweep.low, sweep.high
    length = high - low
    sigma, shift = shorten_mixed_sweep(np.asarray(sweep.sigma), np.asarray(sweep.shift), length)
    # The root of shift / count + SINGLE_WALL_SIGMAS · sigma / √count = length.
    half_spread = SINGLE_WALL_SIGMAS * sigma / length / 2
    root_count = half_spread + np.sqrt(half_spread**2 + abs(shift) / length)
    count = max(math.ceil(root_count.max() ** 2), 1)
    sigma, shift = sigma / math.sqrt(count), shift / count
    for noise in _iter_bridge_increments(sweep.noise, count, lambda: rng):
        displacement = shift + sigma * noise
        spread = np.sqrt(displacement**2 + 2 * sigma**2 * rng.standard_exponential(len(noise)))
        midpoint = position + displacement / 2
        push_from_low = np.maximum(low - midpoint + spread / 2, 0)
        push_from_high = np.maximum(midpoint + spread / 2 - high, 0)
        position = clamp(position + displacement + push_from_low - push_from_high, low, high)
    return position


def reflect_into_interval(coordinates: Array, low: ScalarOrArray, high: ScalarOrArray) -> Array:
    """Reflect coordinates at `low` and `high` repeatedly until they lie between them."""
    period = 2 * (high - low)
    phase = (coordinates - low) % period
    reflected = low + np.minimum(phase, period - phase)
    return np.where((coordinates < low) | (coordinates > high), reflected, coordinates)
