"""Fixed-interval smoothing, path sampling and the most probable path, given all measurements.

Each runs a filter forwards and then recurses backwards, from the next state x′ to the state x:

- the forward-backward smoother,
  p(x | all) = p(x | past) Σ p(x′ | x) p(x′ | all) / p(x′ | past);
- forward filtering, backward sampling, x ~ p(x | x′, all) ∝ p(x′ | x) p(x | past);
- the Viterbi algorithm, which is the same with a maximum in place of each sum and each draw.

Here "past" is the measurements up to and including those of x. The recursions run over stationary
segments: runs of time steps with no motion between them. This module implements them for the plain
filter, and delegates to `AdaptiveFilter` for refined grids.
"""

import copy
import math
from collections.abc import Callable, Iterable, Iterator
from itertools import islice

import numpy as np

from .. import bayes
from .._utils import checks
from .._utils.arrays import Array
from .._utils.checkpoints import SMOOTHER_CAPACITY, CheckpointStore, iter_smoothed_states
from ..adaptive import SMOOTHING_LIMITS, AdaptiveFilter, ResourceLimits
from ..belief import Belief
from ..grid import Grid
from ..motion import Motion, is_identity_step, validate_tractable_motion
from ..prior import PriorLike, freeze_prior
from ..transitions import Transition
from .grid import GridFilter
from .plain import PlainFilter
from .protocol import Filter, FilterInput, Step, run_filter

#: The most positions in all the paths of one `sample_paths` call: 800 MB.
MAX_PATH_POSITIONS = 50_000_000
#: A floor on the predicted probability in the smoother's ratio, to avoid division by zero.
MIN_PREDICTED_PROBABILITY = 1e-300

#: Given log weights and a count, selects that many flat indices.
type StateSelector = Callable[[Array, int], Array]


def smooth(
    grid: Grid,
    steps: Iterable[Step],
    prior: PriorLike = None,
    motion: Motion | None = None,
    refine: bool = True,
    *,
    backwards: bool = False,
) -> Iterator[Belief]:
    """Compute the belief at each step given all measurements, by the forward-backward smoother.

    Parameters
    ----------
    grid : Grid
        The domain, its base cells and its walls.
    steps : iterable of Step
        The measurements, elapsed time and control of each time step.
    prior : array_like or callable, optional
        Unnormalized weights [iy, ix], or a function of arrays x and y. The default is uniform.
    motion : RandomWalk, Behaviours or Moves, optional
        The motion model. By default the target moves only by the steps' controls.
    refine : bool, default True
        False restricts the target to cell centres, as in `GridFilter`.
    backwards : bool, default False
        Yield the last step first, which saves one recomputation pass on a long sequence.

    Returns
    -------
    iterator of Belief
        One smoothed belief per step. The computation starts when the first is requested.
    """
    filter_input = FilterInput(grid, list(steps), freeze_prior(prior), motion, refine)
    return run_smoother(GridFilter(grid, prior, motion, refine), filter_input, backwards)


def run_smoother(
    estimator: Filter, filter_input: FilterInput, backwards: bool = False
) -> Iterator[Belief]:
    """Yield each step's smoothed belief, by the method of the unused filter `estimator`."""
    plain_filter = _get_plain_engine(estimator, "smooth")
    if not filter_input.steps:
        return
    segments = _StationarySegments(filter_input)
    if plain_filter is None:
        beliefs = _run_adaptive_filter(filter_input, SMOOTHING_LIMITS).smooth(backwards)
    else:
        beliefs = _smooth_plain_history(_PlainFilterHistory(plain_filter, segments), backwards)
    step_counts = segments.step_counts[::-1] if backwards else segments.step_counts
    for belief, step_count in zip(beliefs, step_counts, strict=True):
        yield from [belief] * step_count


def sample_paths(
    estimator: Filter, filter_input: FilterInput, count: int, rng: np.random.Generator
) -> Array:
    """Sample posterior paths, (count, steps, 2), by the method of the unused filter `estimator`."""
    step_count = len(filter_input.steps)
    count = checks.require_integer("count", count, 0, MAX_PATH_POSITIONS // step_count)
    plain_filter = _get_plain_engine(estimator, "compute paths")
    segments = _StationarySegments(filter_input)

    def sample_states(log_weights: Array, count: int) -> Array:
        probabilities, _ = bayes.normalize_log_weights(log_weights)
        return rng.choice(log_weights.size, count, p=probabilities.ravel())

    if plain_filter is None:
        engine = _run_adaptive_filter(filter_input, SMOOTHING_LIMITS)
        # The engine also samples a position for each subinterval.
        checks.require_integer("count", count, 0, MAX_PATH_POSITIONS // engine.time_step_count)
        paths = engine.sample_paths(count, rng)
    else:
        paths = _backtrack_paths(_PlainFilterHistory(plain_filter, segments), count, sample_states)
    if len(segments.last_steps) == step_count:
        return paths
    return paths.repeat(segments.step_counts, axis=1)


def find_best_path(estimator: Filter, filter_input: FilterInput) -> Array:
    """Return the Viterbi path, (steps, 2), by the method of the unused filter `estimator`."""
    plain_filter = _get_plain_engine(estimator, "compute paths")
    segments = _StationarySegments(filter_input)
    if plain_filter is None:
        limits = ResourceLimits(history_length=math.inf)
        path = _run_adaptive_filter(filter_input, limits).find_best_path()
    else:
        viterbi = _ViterbiFilter(filter_input.grid, filter_input.prior, filter_input.motion)
        history = _PlainFilterHistory(viterbi, segments)
        path = _backtrack_paths(history, 1, lambda scores, _: np.array([scores.argmax()]))[0]
    return path.repeat(segments.step_counts, axis=0)


def _get_plain_engine(estimator: Filter, operation: str) -> PlainFilter | None:
    """Return the plain filter that implements `estimator`, or None if the adaptive engine does."""
    engine = estimator.engine if isinstance(estimator, GridFilter) else estimator
    if not isinstance(engine, AdaptiveFilter | PlainFilter):
        name = type(estimator).__name__
        raise ValueError(f"only the grid and plain filters can {operation}, got {name}")
    return engine if isinstance(engine, PlainFilter) else None


def _run_adaptive_filter(filter_input: FilterInput, limits: ResourceLimits) -> AdaptiveFilter:
    """Return an adaptive filter that has processed every step."""
    estimator = AdaptiveFilter(filter_input.grid, filter_input.prior, filter_input.motion, limits)
    for _ in run_filter(estimator, filter_input):
        pass
    return estimator


class _StationarySegments:
    """The index of the last step of each stationary segment, and its number of steps."""

    def __init__(self, filter_input: FilterInput) -> None:
        self.filter_input = filter_input
        motion = validate_tractable_motion(filter_input.motion, filter_input.grid)
        next_steps = islice(filter_input.steps, 1, None) if filter_input.has_motion else ()
        self.last_steps = [
            index
            for index, next_step in enumerate(next_steps)
            if not is_identity_step(motion, next_step.dt, next_step.control)
        ]
        self.last_steps.append(len(filter_input.steps) - 1)
        self.step_counts: list[int] = np.diff(self.last_steps, prepend=-1).tolist()


class _PlainFilterHistory:
    """A plain filter's state at the end of each segment, checkpointed to bound memory use."""

    def __init__(self, initial: PlainFilter, segments: _StationarySegments) -> None:
        self._segments = segments
        self.last_index = len(segments.last_steps) - 1
        self._checkpoints: CheckpointStore[PlainFilter] = CheckpointStore(
            SMOOTHER_CAPACITY, _count_elements
        )
        for index, state in enumerate(self._run_forwards(initial, -1, self.last_index)):
            self._checkpoints.put(index, state)

    def iter_reversed(self, start: int) -> Iterator[PlainFilter]:
        """Yield the states from segment `start` down to 0."""
        return (state for _, state in self._checkpoints.iter_reversed(start, self._run_forwards))

    def _run_forwards(self, state: PlainFilter, index: int, last: int) -> Iterator[PlainFilter]:
        """Given the `state` of segment `index`, yield those of the later segments up to `last`."""
        estimator = copy.copy(state)
        last_steps = self._segments.last_steps
        output_steps = set(last_steps[index + 1 : last + 1])
        first_step = last_steps[index] + 1 if index >= 0 else 0
        steps = run_filter(estimator, self._segments.filter_input, first_step)
        states = (copy.copy(estimator) for step in steps if step in output_steps)
        return islice(states, len(output_steps))


class _ViterbiFilter(PlainFilter):
    """The max-product forward pass: each cell holds the score of the best path that ends there."""

    def _propagate(self, transition: Transition, log_probability: Array) -> Array:
        return transition.apply_max_product(log_probability)


def _count_elements(state: PlainFilter) -> int:
    transitions = set(state.last_transitions)
    return state.log_probability.size + sum(transition.element_count for transition in transitions)


def _smooth_plain_history(history: _PlainFilterHistory, backwards: bool) -> Iterator[Belief]:
    def run_backward_pass(smoothed: PlainFilter, start: int) -> Iterator[PlainFilter]:
        for filtered in history.iter_reversed(start):
            smoothed = _smooth_segment(filtered, smoothed)
            yield smoothed

    final_state = next(history.iter_reversed(history.last_index))
    states = iter_smoothed_states(
        final_state, history.last_index, run_backward_pass, _count_elements, backwards
    )
    return (state.belief for state in states)


def _smooth_segment(filtered: PlainFilter, next_smoothed: PlainFilter) -> PlainFilter:
    """Take one step of the smoother's backward recursion."""
    predicted = np.exp(filtered.log_probability)
    for transition in next_smoothed.last_transitions:
        predicted = transition.apply(predicted)
    ratio = np.exp(next_smoothed.log_probability) / np.maximum(predicted, MIN_PREDICTED_PROBABILITY)
    for transition in reversed(next_smoothed.last_transitions):
        ratio = transition.apply_adjoint(ratio)
    log_joint = filtered.log_probability + bayes.log_allow_zero(ratio)
    smoothed = copy.copy(filtered)
    smoothed.log_probability = log_joint - bayes.log_sum_exp(log_joint)
    return smoothed


def _backtrack_paths(
    history: _PlainFilterHistory, count: int, select_states: StateSelector
) -> Array:
    """Select a cell centre per segment, last to first, and return them as (count, segments, 2).

    A state is a flat index into `log_probability`: a cell and, with `Behaviours`, a mode.
    """
    last_index = history.last_index
    paths = np.empty((count, last_index + 1, 2))
    transitions: list[Transition] = []  # from the current segment to the next
    indices = range(last_index, -1, -1)
    for index, filtered in zip(indices, history.iter_reversed(last_index), strict=True):
        if index == last_index:
            states = select_states(filtered.log_probability, count)
        for transition, log_probability in _iter_subintervals_reversed(filtered, transitions):
            next_states = states.copy()
            for next_state in np.unique(next_states):
                indicator = np.zeros(log_probability.shape)
                indicator.flat[next_state] = 1
                log_transition = bayes.log_allow_zero(transition.apply_adjoint(indicator))
                log_weights = log_probability + log_transition  # p(x | past) p(x′ | x)
                on_path = next_states == next_state
                states[on_path] = select_states(log_weights, int(on_path.sum()))
        rows, columns = np.unravel_index(states, filtered.log_probability.shape)[-2:]
        x, y = filtered.cells.centres
        paths[:, index] = np.column_stack([x[columns], y[rows]])
        transitions = filtered.last_transitions
    return paths


def _iter_subintervals_reversed(
    filtered: PlainFilter, transitions: list[Transition]
) -> Iterator[tuple[Transition, Array]]:
    """Yield the `transitions` that follow `filtered`, last first, each with its log input."""

    def run_forwards(log_probability: Array, start: int, stop: int) -> Iterator[Array]:
        for transition in transitions[start:stop]:
            log_probability = filtered._propagate(transition, log_probability)
            yield log_probability

    if transitions:
        checkpoints: CheckpointStore[Array] = CheckpointStore(SMOOTHER_CAPACITY, np.size)
        checkpoints.put(0, filtered.log_probability)
        for index, log_input in checkpoints.iter_reversed(len(transitions) - 1, run_forwards):
            yield transitions[index], log_input
