"""Motion (transition) models: a reflected diffusion, Markov switching, and discrete moves.

The simulator and the particle filter call a model's `sample`. The grid filters apply the same
model as a transition operator, which `transitions/` builds. `substeps.py` discretizes the
diffusion in time.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
lazy from scipy.linalg import expm

from ._utils import checks
from ._utils.arrays import Array, Pair, Point
from ._utils.seeds import sample_categorical
from .grid import MAX_CELLS, Grid, validate_grid
from .substeps import CoefficientField, WalkStep, plan_constant_step, plan_varying_step

#: {(cells along x, cells along y): probability}.
type MoveTable = Mapping[tuple[int, int], float]
#: The control input: a known displacement (x, y) or None, or any input to a `Moves` function.
type Control = object

MAX_BEHAVIOURS = 32
#: After this many of the longest mean dwell times, the mode is independent of the previous one.
MIXING_DWELL_TIMES = 50
#: A divided step resolves each dwell time by this many intervals. With fewer, the displacement
#: during one visit to a mode varies too little.
INTERVALS_PER_DWELL_TIME = 2
#: With fewer intervals, the mode probabilities after a divided step are inaccurate.
MIN_INTERVALS = 4
#: Bounds the cost of a step. The error of lengthening dwell times is about modes / intervals.
MAX_INTERVALS_PER_MODE = 24
#: A very long step ends with this many segments per relaxation time of the position, each shorter
#: than the previous by this ratio. Each halves the mass that the drift leaves at a boundary.
SEGMENTS_PER_SCALE, SEGMENT_RATIO = 3, 4
#: They are omitted if switching between drifts adds less than this fraction to the process noise.
NEGLIGIBLE_SWITCHING_VARIANCE = 0.1
#: In cells. A control for `Moves` may differ from an integer number of cells by this much.
CONTROL_CELL_TOLERANCE = 1e-6


@dataclass(frozen=True)
class RandomWalk:
    """A diffusion (Brownian motion with drift) that reflects at walls and at the grid's edges.

        dX = drift(X) dt + sigma(X) dW    (Itô)

    With constant coefficients and away from boundaries, a step displaces the target by
    `drift * dt + control` and adds Gaussian process noise of variance `sigma**2 * dt` per axis.
    The control acts as a constant velocity during the step. Where it or the drift pushes against
    a boundary with speed v, the target stays within about `sigma**2 / (2 * v)` of it.

    Parameters
    ----------
    sigma : float or callable
        The process noise: the standard deviation per axis after one unit of time, at least 0.
    drift : (float, float) or callable, default (0, 0)
        The velocity along x and y.

    Notes
    -----
    Either parameter may be a function of arrays x and y; that for `drift` returns a pair. It must
    return finite values. A filter raises ValueError if it needs an earlier step of a function that
    has changed since. The function is never evaluated inside a wall.
    """

    sigma: float | Callable[[Array, Array], ArrayLike]
    drift: Point | Callable[[Array, Array], tuple[ArrayLike, ArrayLike]] = (0.0, 0.0)

    def __post_init__(self) -> None:
        if not callable(self.sigma):
            checks.set_fields(self, sigma=checks.require_number("sigma", self.sigma, 0))
        if not callable(self.drift):
            checks.set_fields(self, drift=checks.require_pair("drift", self.drift))

    @property
    def is_position_dependent(self) -> bool:
        """Whether `sigma` or `drift` is a function of position."""
        return callable(self.sigma) or callable(self.drift)

    def sample(
        self, grid: Grid, points: Array, dt: float, control: Control, rng: np.random.Generator
    ) -> Array:
        """Draw the next position of each point.

        A subclass that overrides this works only in the simulator and the particle filter.

        Parameters
        ----------
        grid : Grid
        points : ndarray, shape (count, 2)
            The current positions.
        dt : float
            The time step, at least 0.
        control : (float, float) or None
            A known displacement.
        rng : numpy.random.Generator

        Returns
        -------
        ndarray, shape (count, 2)
        """
        return self.plan_step(grid, dt, control).sample(grid, points, rng)

    def plan_step(self, grid: Grid, dt: float, control: Control) -> WalkStep:
        """Divide a step into substeps. The simulator and all filters use this discretization."""
        dt, displacement = _validate_step(dt, control)
        if callable(self.sigma) or callable(self.drift):
            return plan_varying_step(self.get_coefficient_field(grid), dt, displacement)
        return plan_constant_step(
            grid, self.sigma, (self.drift[0], self.drift[1]), dt, displacement
        )

    def get_coefficient_field(self, grid: Grid) -> CoefficientField:
        """Return the coefficients on `grid`. The most recent result is reused while it holds."""
        coefficients: CoefficientField | None = getattr(self, "_coefficient_field", None)
        if (
            coefficients is None
            or coefficients.grid is not grid
            or coefficients.has_function_changed()
        ):
            coefficients = CoefficientField(grid, self._evaluate_coefficients)
            checks.set_fields(self, _coefficient_field=coefficients)
        return coefficients

    def _evaluate_coefficients(self, x: Array, y: Array) -> tuple[Array, Array, Array]:
        sigma = self.sigma(x, y) if callable(self.sigma) else self.sigma
        drift = self.drift(x, y) if callable(self.drift) else self.drift
        try:
            drift_x, drift_y = drift
        except TypeError, ValueError:
            allowed = "a pair: along x, along y"
            raise checks.build_error("the result of drift", allowed, drift) from None
        return (
            checks.require_function_values("sigma", sigma, x, y, low=0),
            checks.require_function_values("drift", drift_x, x, y),
            checks.require_function_values("drift", drift_y, x, y),
        )


@dataclass(frozen=True, eq=False)
class Behaviours:
    """A Markov-switching (jump Markov, or multiple-model) motion model over random walks.

    The mode, or behaviour, is a continuous-time Markov chain. The target leaves mode i at rate
    1 / duration[i] for any other mode with equal probability, and starts in the stationary
    distribution. A step no longer than the shortest duration switches mode with the exact matrix
    expm(Q dt), where Q holds those rates, and then follows the new mode's walk for all of dt. A
    longer step is divided into subintervals that each switch and then walk, so that its mean and
    covariance are those of continuous time. `Belief.behaviours` gives the mode probabilities.

    Parameters
    ----------
    walks : mapping of str to RandomWalk
        {name: walk} for 1 to 32 modes. The walks must not override `sample`.
    duration : float, sequence of float, or mapping of str to float
        The mean dwell time, in the unit of dt: one for all modes, or one for each, by name or in
        the order of `walks`.
    """

    walks: Mapping[str, RandomWalk]
    duration: float | Sequence[float] | Mapping[str, float]

    def __post_init__(self) -> None:
        if not isinstance(self.walks, Mapping):
            raise checks.build_error("behaviours", "{name: RandomWalk}", self.walks)
        checks.require_integer("the number of behaviours", len(self.walks), 1, MAX_BEHAVIOURS)
        for name, walk in self.walks.items():
            if not isinstance(walk, RandomWalk) or overrides_sample(walk):
                raise checks.build_error(f"the behaviour {name!r}", "a plain RandomWalk", walk)
        checks.set_fields(self, walks=dict(self.walks), duration=self._validate_duration())

    @cached_property
    def stationary_probabilities(self) -> Array:
        """The long-run fraction of time in each mode, shape (modes,)."""
        return checks.make_readonly(self._dwell_times / self._dwell_times.sum())

    def compute_switching_matrix(self, dt: float) -> Array:
        """Compute the mode transition probabilities over `dt`, [mode before, mode after]."""
        rate_matrix = _build_rate_matrix(self._dwell_times)
        capped_dt = min(dt, MIXING_DWELL_TIMES * self._dwell_times.max())
        probabilities = np.maximum(expm(rate_matrix * capped_dt), 0)
        return probabilities / probabilities.sum(axis=1, keepdims=True)

    def count_intervals(self, dt: float) -> int:
        """Count the equal intervals over which a step of `dt` switches. 1 means undivided."""
        mode_count = len(self.walks)
        dwell_count = dt / float(self._dwell_times.min())
        # A subclass's own switching matrix defines the whole step.
        is_custom = type(self).compute_switching_matrix is not Behaviours.compute_switching_matrix
        if dwell_count <= 1 or mode_count == 1 or is_custom:
            return 1
        count = min(INTERVALS_PER_DWELL_TIME * dwell_count, MAX_INTERVALS_PER_MODE * mode_count)
        return max(math.ceil(count), MIN_INTERVALS)

    def sample_initial_modes(self, count: int, rng: np.random.Generator) -> Array:
        """Draw `count` mode indices from the stationary distribution."""
        weights = np.broadcast_to(self.stationary_probabilities, (count, len(self.walks)))
        return sample_categorical(weights, rng)

    def sample(
        self,
        grid: Grid,
        points: Array,
        modes: Array,
        dt: float,
        control: Control,
        rng: np.random.Generator,
    ) -> tuple[Array, Array]:
        """Draw the next mode and the next position of each point.

        Parameters
        ----------
        grid, points, dt, control, rng
            As for `RandomWalk.sample`.
        modes : ndarray of int, shape (count,)
            The current mode of each point, as an index into `walks`.

        Returns
        -------
        points : ndarray, shape (count, 2)
        modes : ndarray of int, shape (count,)
        """
        points = points.copy()
        for motion, sub_dt, sub_control in divide_step(self, grid, dt, control):
            assert isinstance(motion, Behaviours)
            modes = sample_categorical(motion.compute_switching_matrix(sub_dt)[modes], rng)
            for mode_index, walk in enumerate(motion.walks.values()):
                in_mode = modes == mode_index
                if in_mode.any():
                    points[in_mode] = walk.sample(grid, points[in_mode], sub_dt, sub_control, rng)
        return points, modes

    def _validate_duration(self) -> dict[str, float]:
        """Return {name: mean dwell time}, in the order of `walks`."""
        duration = self.duration
        names = list(self.walks)
        if not np.iterable(duration):
            return dict.fromkeys(names, checks.require_positive("duration", duration))
        by_name = duration if isinstance(duration, Mapping) else dict(zip_longest(names, duration))
        if by_name.keys() != set(names):
            allowed = f"one number, or one for each of {', '.join(map(repr, names))}"
            raise checks.build_error("duration", allowed, duration)
        return {
            name: checks.require_positive(f"duration[{name!r}]", by_name[name]) for name in names
        }

    @cached_property
    def _dwell_times(self) -> Array:
        assert isinstance(self.duration, Mapping)
        return np.array(list(self.duration.values()))

    @cached_property
    def _hashable_copy(self) -> Behaviours:
        """For a cache key: a dataclass subclass would hash the dict `walks`, and fail."""
        return Behaviours(self.walks, self.duration)


@dataclass(frozen=True, eq=False)
class Moves:
    """A discrete motion model on the grid's cells, as in a histogram (discrete Bayes) filter.

    Each step draws one move from a table, and needs dt = 1. The move goes along x and then along
    y. If a wall or an edge blocks it, the target stays in its cell.

    Parameters
    ----------
    table : mapping or callable
        {(cells along x, cells along y): probability}, with integer offsets and probabilities that
        sum to 1. The control, a displacement that must be a multiple of the cell size, is added to
        each move. Alternatively, a function that maps any control to such a table.
    wrap : bool, default False
        Whether the boundaries are periodic, so that opposite edges are joined.
    """

    table: MoveTable | Callable[[Any], MoveTable]
    wrap: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.wrap, bool | np.bool | int):
            raise checks.build_error("wrap", "True or False", self.wrap)
        if not callable(self.table):
            moves, probabilities = _parse_move_table(self.table)
            table = dict(zip(map(tuple, moves.tolist()), probabilities, strict=True))
            checks.set_fields(self, table=table)

    def sample(
        self, grid: Grid, points: Array, dt: float, control: Control, rng: np.random.Generator
    ) -> Array:
        """Draw the next position of each point, which is always a cell centre.

        Parameters
        ----------
        grid, points, rng
            As for `RandomWalk.sample`.
        dt : float
            Must be 1.
        control : object
            A displacement or None, or the argument of `table` if that is a function.

        Returns
        -------
        ndarray, shape (count, 2)
        """
        moves, probabilities = self.get_moves(grid, dt, control)
        move_indices = rng.choice(len(probabilities), len(points), p=probabilities)
        iy, ix = grid.index(*points.T)
        can_move = np.zeros(len(points), dtype=bool)
        for index in np.unique(move_indices):
            can_move |= (move_indices == index) & self.is_unblocked(grid, moves[index])[iy, ix]
        offset_x, offset_y = np.where(can_move, moves[move_indices].T, 0)
        x = grid.xs.take(ix + offset_x, mode="wrap")
        y = grid.ys.take(iy + offset_y, mode="wrap")
        return np.column_stack([x, y])

    def get_moves(self, grid: Grid, dt: float, control: Control) -> tuple[Array, Array]:
        """Return one step's moves in cells, (count, 2), control included, and probabilities."""
        if dt != 1:
            raise checks.build_error("dt", "1 with a table of Moves", dt)
        if callable(self.table):
            return _parse_move_table(self.table(control))
        moves, probabilities = _parse_move_table(self.table)
        control_cells = np.divide(_validate_control(control), grid.cell)
        rounded_cells = np.rint(control_cells)
        if np.abs(control_cells - rounded_cells).max() > CONTROL_CELL_TOLERANCE:
            allowed = f"an integer multiple of the cell size {grid.cell}"
            raise checks.build_error("control", allowed, control)
        return moves + rounded_cells.astype(int), probabilities

    def is_unblocked(self, grid: Grid, move: Array) -> Array:
        """Whether `move` is possible from each cell. The result broadcasts to [iy, ix]."""
        offset_x, offset_y = move.tolist()
        free_along_x = grid.count_free_cells(0, offset_x > 0, self.wrap) >= abs(offset_x)
        free_along_y = grid.count_free_cells(1, offset_y > 0, self.wrap) >= abs(offset_y)
        # The y segment starts in the column where the x segment ends.
        return free_along_x & np.roll(free_along_y, -offset_x, axis=1)


#: Not a `type` alias, because `isinstance` needs the union itself.
Motion = RandomWalk | Behaviours | Moves


class Subinterval(NamedTuple):
    """A part of a step in which the mode switches at most once, before the walk."""

    motion: Motion
    dt: float
    control: Control


@dataclass(frozen=True, eq=False)
class SubintervalMotion(Behaviours):
    """The motion of one subinterval, whose switching matrix is given."""

    switching_matrix: Array

    def compute_switching_matrix(self, dt: float) -> Array:
        return self.switching_matrix


def divide_step(motion: Motion, grid: Grid, dt: float, control: Control) -> list[Subinterval]:
    """Return a step's subintervals in order. The simulator and all filters apply these.

    Only a long step of `Behaviours` has several: one for each node of the trapezoidal rule.
    """
    if not isinstance(motion, Behaviours):
        return [Subinterval(motion, dt, control)]
    dt, (control_x, control_y) = _validate_step(dt, control)
    if motion.count_intervals(dt) == 1:
        return [Subinterval(motion, dt, control)]
    for walk in motion.walks.values():
        if walk.is_position_dependent:
            walk.plan_step(grid, dt, control)  # raises if the whole step needs too many substeps
    final_segments = _plan_final_segments(motion, grid, dt)
    return [
        Subinterval(node, sub_dt, (control_x * sub_dt / dt, control_y * sub_dt / dt))
        for segment_dt in (dt - sum(final_segments), *final_segments)
        for node, sub_dt in _discretize_switching(motion._hashable_copy, segment_dt)
    ]


def _plan_final_segments(motion: Behaviours, grid: Grid, dt: float) -> list[float]:
    """Return the decreasing lengths of the segments that end a step, each discretized separately.

    Drift stops at a boundary, so lengthened dwell times leave too much mass there. The position
    forgets that within its relaxation time, so shorter intervals are needed only at the end. With
    the long-run variance rate D of an axis, that time is length² / D between boundaries, and about
    4 D / (mean drift)² against one. The number of segments does not grow with `dt`.
    """
    mode_count = len(motion.walks)
    dwell_times, stationary = motion._dwell_times, motion.stationary_probabilities
    resolved_dt = dwell_times.min() * MAX_INTERVALS_PER_MODE * mode_count / INTERVALS_PER_DWELL_TIME
    if dt < 2 * resolved_dt:
        return []
    coefficients = _evaluate_walks(list(motion.walks.values()), *grid.probe_points)
    noise_rate = np.mean(stationary @ coefficients[:, 0] ** 2)
    relaxation_times = []
    for axis, (low, high) in enumerate((grid.x, grid.y)):
        drifts = coefficients[:, 1 + axis]  # [mode, probe point]
        mean_drifts = stationary @ drifts
        squared_runs = np.mean(dwell_times**2 @ (drifts - mean_drifts) ** 2)
        switching_rate = 2 * (1 - 1 / mode_count) * squared_runs / dwell_times.sum()
        if switching_rate <= NEGLIGIBLE_SWITCHING_VARIANCE * noise_rate:
            continue
        variance_rate = noise_rate + switching_rate
        lengths = [high - low] if grid.walls is None else [high - low, grid.narrowest_passage]
        relaxation_times += [length**2 / variance_rate for length in lengths]
        mean_speed = np.abs(mean_drifts).mean()
        if mean_speed * dt > min(lengths) / SEGMENT_RATIO:  # the mean drift may reach a boundary
            relaxation_times.append(4 * variance_rate / mean_speed**2)
    # Lengths are rounded to resolved_dt · SEGMENT_RATIO^level, so that similar times share them.
    top_levels = {round(math.log(time / resolved_dt, SEGMENT_RATIO)) for time in relaxation_times}
    levels = {max(top - offset, 0) for top in top_levels for offset in range(SEGMENTS_PER_SCALE)}
    segments = [float(resolved_dt * SEGMENT_RATIO**level) for level in sorted(levels, reverse=True)]
    return [segment_dt for segment_dt in segments if 2 * segment_dt <= dt]


@lru_cache(maxsize=32)  # the grid filters reuse an operator only for the identical motion
def _discretize_switching(motion: Behaviours, dt: float) -> list[tuple[Behaviours, float]]:
    """Return the motion and the duration of each subinterval of a segment of length `dt`.

    The walks are integrated over equal intervals of length h by the trapezoidal rule. Between
    nodes, the mode switches by the Crank-Nicolson matrix

        P = (I - Q h / 2)⁻¹ (I + Q h / 2)

    This pair has the exact long-run mean and covariance, whereas expm(Q h) overestimates the
    variance. Dwell times τ that h cannot resolve are lengthened to τ′. That changes the stationary
    distribution from π to π′, and makes visits rarer by c = Σ τ′ / Σ τ. Each walk compensates with

        sigma′² = (π / π′) sigma²
        drift′ = mean drift + (π / π′) (drift - mean drift) / √c

    which preserves the long-run mean and covariance. While c is near 1, as for short flights
    between long rests, it also preserves the number of visits and the displacement during each.
    The first node corrects the mean given the initial mode, and the last switch restores π.
    """
    count = motion.count_intervals(dt)
    interval = dt / count
    identity = np.eye(len(motion.walks))
    dwell_times = motion._dwell_times
    resolved_dwell_times = np.maximum(dwell_times, INTERVALS_PER_DWELL_TIME * interval)
    half_step = _build_rate_matrix(resolved_dwell_times) * (interval / 2)
    switching = np.maximum(np.linalg.solve(identity - half_step, identity + half_step), 0)
    first_walks = walks = motion.walks
    last_switching = switching
    if not np.allclose(resolved_dwell_times / dwell_times, 1):
        stationary = motion.stationary_probabilities
        resolved_stationary = resolved_dwell_times / resolved_dwell_times.sum()
        last_switching = switching @ _build_coupling_matrix(resolved_stationary, stationary)
        variance_factors = stationary / resolved_stationary
        slowdown = resolved_dwell_times.sum() / dwell_times.sum()
        deviation_factors = variance_factors[:, None] / math.sqrt(slowdown)
        drift_weights = stationary + deviation_factors * (identity - stationary)
        walks = _combine_walks(motion, variance_factors, drift_weights)

        # In intervals: the expected time in each mode after the first node, [initial mode, mode].
        occupancy = last_switching / 2
        for _ in range(count - 1):
            occupancy = switching @ (identity + occupancy)
        remainder = count * _compute_occupancy(motion, dt) - occupancy @ drift_weights
        first_walks = _combine_walks(motion, variance_factors, 2 * remainder)
    return [
        (SubintervalMotion(first_walks, motion.duration, identity), interval / 2),
        *[(SubintervalMotion(walks, motion.duration, switching), interval)] * (count - 1),
        (SubintervalMotion(walks, motion.duration, last_switching), interval / 2),
    ]


def _build_rate_matrix(dwell_times: Array) -> Array:
    """Return the generator Q, [mode before, mode after]."""
    mode_count = len(dwell_times)
    exit_rates = 1 / dwell_times
    rate_matrix = exit_rates[:, None] * (1 - np.eye(mode_count)) / max(mode_count - 1, 1)
    return rate_matrix - np.diag(rate_matrix.sum(axis=1))


def _build_coupling_matrix(source: Array, target: Array) -> Array:
    """Return the matrix that maps the distribution `source` to `target` with fewest switches."""
    stay_probabilities = np.minimum(target / source, 1)
    deficit = np.maximum(target - source, 0)
    destinations = deficit / deficit.sum() if deficit.any() else target
    return np.diag(stay_probabilities) + np.outer(1 - stay_probabilities, destinations)


def _compute_occupancy(motion: Behaviours, dt: float) -> Array:
    """Compute the expected fraction of `dt` in each mode, [initial mode, mode].

    The integral of expm(Q t) is a block of a larger matrix exponential (Van Loan's method).
    """
    mode_count = len(motion.walks)
    capped_dt = min(dt, MIXING_DWELL_TIMES * motion._dwell_times.max())
    augmented = np.eye(2 * mode_count, k=mode_count)
    augmented[:mode_count, :mode_count] = _build_rate_matrix(motion._dwell_times) * capped_dt
    transient = expm(augmented)[:mode_count, mode_count:]
    transient /= transient.sum(axis=1, keepdims=True)
    stationary = motion.stationary_probabilities
    return stationary + (transient - stationary) * (capped_dt / dt)


def _combine_walks(
    motion: Behaviours, variance_factors: Array, drift_weights: Array
) -> dict[str, RandomWalk]:
    """Scale each mode's variance, and replace the drifts by `drift_weights` @ drifts."""
    drifts = [walk.drift for walk in motion.walks.values()]
    is_drift_constant = not any(map(callable, drifts))
    walks = {}
    for index, (name, walk) in enumerate(motion.walks.items()):
        factor, weights = math.sqrt(variance_factors[index]), drift_weights[index]
        sigma = walk.sigma
        walks[name] = RandomWalk(
            partial(_scale_sigma, factor, sigma) if callable(sigma) else factor * sigma,
            weights @ np.array(drifts)
            if is_drift_constant
            else partial(_mix_drifts, weights, list(motion.walks.values())),
        )
    return walks


def _scale_sigma(
    factor: float, sigma: Callable[[Array, Array], ArrayLike], x: Array, y: Array
) -> Array:
    return factor * np.asarray(sigma(x, y))


def _mix_drifts(weights: Array, walks: list[RandomWalk], x: Array, y: Array) -> tuple[Array, Array]:
    _, drift_x, drift_y = np.tensordot(weights, _evaluate_walks(walks, x, y), 1)
    return drift_x, drift_y


def _evaluate_walks(walks: list[RandomWalk], x: Array, y: Array) -> Array:
    """Return (sigma, drift along x, drift along y) of each walk, shape (walks, 3, ...)."""
    coefficients = [np.broadcast_arrays(x, *walk._evaluate_coefficients(x, y)) for walk in walks]
    return np.array(coefficients)[:, 1:]


def get_walks(motion: Motion) -> list[RandomWalk]:
    """Return the walk of each mode. `Moves` has none."""
    if isinstance(motion, Behaviours):
        return list(motion.walks.values())
    return [motion] if isinstance(motion, RandomWalk) else []


def name_mode_probabilities(motion: Motion, weights: Array | None = None) -> dict[str, float]:
    """Return {mode name: probability} from `weights`, by default the stationary distribution."""
    if not isinstance(motion, Behaviours):
        return {}
    weights = motion.stationary_probabilities if weights is None else weights
    return dict(zip(motion.walks, (weights / weights.sum()).tolist(), strict=True))


def overrides_sample(motion: Motion) -> bool:
    """Whether a subclass overrides `sample`, so that the transition density is unknown."""
    return type(motion).sample not in (RandomWalk.sample, Behaviours.sample, Moves.sample)


def is_identity_step(motion: Motion, dt: float, control: Control) -> bool:
    """Whether this step is known to leave the target's state unchanged."""
    if isinstance(motion, Moves) or overrides_sample(motion):
        return False
    dt, displacement = _validate_step(dt, control)
    is_static = isinstance(motion, RandomWalk) and (motion.sigma, motion.drift) == (0, (0, 0))
    return (is_static or dt == 0) and displacement == (0, 0)


def validate_motion(motion: object, grid: Grid, name: str = "motion") -> Motion:
    """Validate a motion model. None becomes `RandomWalk(0)`, which only controls move."""
    if motion is None:
        return RandomWalk(0)
    if not isinstance(motion, Motion):
        raise checks.build_error(name, "a RandomWalk, Behaviours, Moves or None", motion)
    for walk in get_walks(motion):
        if walk.is_position_dependent:
            walk.get_coefficient_field(validate_grid(grid))  # raises for invalid function values
    return motion


def validate_tractable_motion(motion: object, grid: Grid) -> Motion:
    """Like `validate_motion`, for a filter that needs the transition density and not samples."""
    model = validate_motion(motion, grid)
    if overrides_sample(model):
        raise ValueError(
            f"motion {type(motion).__name__} overrides sample, which only the particle filter "
            "supports: use that filter, or give the scenario an assumed_motion"
        )
    return model


def _validate_step(dt: float, control: Control) -> tuple[float, Pair]:
    displacement = _validate_control(control)
    return checks.require_number("dt", dt, 0), displacement


def _validate_control(control: Control) -> Pair:
    return (0, 0) if control is None else checks.require_pair("control", control)


def _parse_move_table(table: MoveTable) -> tuple[Array, Array]:
    """Return the integer moves, (count, 2), and their probabilities, (count,)."""
    allowed = "a table {(cells along x, cells along y): probability} with integer offsets"
    if not isinstance(table, Mapping):
        raise checks.build_error("moves", allowed, table)
    moves = checks.require_array("moves", list(table))
    if moves.shape != (len(table), 2) or (moves != np.rint(moves)).any():
        raise checks.build_error("moves", allowed, table)
    if np.abs(moves).max() > MAX_CELLS:
        raise checks.build_error("moves", f"offsets of at most {MAX_CELLS:,} cells", table)
    probabilities = checks.require_probabilities("table.values()", list(table.values()))
    return moves.astype(int), probabilities
