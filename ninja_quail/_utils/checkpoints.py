"""Checkpointing: bounded-memory reverse iteration over the states of a sequential computation.

Only some states are stored. The others are recomputed from the nearest earlier checkpoint,
recursively if they do not fit either. Backward passes (smoothing, path sampling, Viterbi) use this
to trade time for memory.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice

#: `recompute(state, start, stop)` yields states `start + 1` to `stop` inclusive from state `start`.
type Recompute[State] = Callable[[State, int, int], Iterable[State]]

#: Capacity of each of a smoother's stores, in array elements: 100 MB of float64.
SMOOTHER_CAPACITY = 12_500_000
#: Thinning starts only above this many checkpoints and stops at it, whatever their size.
MIN_CHECKPOINTS = 24
#: Thinning aims at this fraction of the capacity.
TARGET_LOAD_FACTOR = 0.7


class CheckpointStore[State]:
    """States by index, thinned so that their total `get_size(state)` stays within `capacity`.

    All states are stored while they fit. After that, the store retains every second, every fourth
    and so on, plus recent states at a spacing that grows with their age.
    """

    def __init__(self, capacity: float, get_size: Callable[[State], int]) -> None:
        self._capacity = capacity
        self._get_size = get_size
        self._states: dict[int, State] = {}  # in ascending order of index
        self._total_size = 0
        self._spacing = 1
        self._max_count_before_thinning = MIN_CHECKPOINTS

    def __copy__(self) -> CheckpointStore[State]:
        duplicate: CheckpointStore[State] = CheckpointStore(self._capacity, self._get_size)
        duplicate.__dict__.update(self.__dict__, _states=self._states.copy())
        return duplicate

    def __getitem__(self, index: int) -> State:
        return self._states[index]

    def put(self, index: int, state: State) -> None:
        """Add a state. `index` must exceed every stored index."""
        self._states[index] = state
        self._total_size += self._get_size(state)
        is_over_capacity = self._total_size > self._capacity
        if is_over_capacity and len(self._states) > self._max_count_before_thinning:
            self._thin_checkpoints(index)

    def find_latest_index(self, index: int) -> int:
        """Return the largest stored index that is at most `index`, or else the smallest one."""
        first_index = next(iter(self._states))
        return next((key for key in reversed(self._states) if key <= index), first_index)

    def retain_range(self, first: float, last: float) -> None:
        """Discard the states whose index is outside [first, last]."""
        self._retain_indices(index for index in self._states if first <= index <= last)

    def iter_reversed(self, last: int, recompute: Recompute[State]) -> Iterator[tuple[int, State]]:
        """Yield (index, state) from index `last` down to the first, recomputing missing states."""
        for start in [index for index in reversed(self._states) if index <= last]:
            if start == last:
                yield start, self._states[start]
            else:
                segment: CheckpointStore[State] = CheckpointStore(self._capacity, self._get_size)
                segment.put(start, self._states[start])
                later_states = recompute(self._states[start], start, last)
                for index, state in enumerate(later_states, start + 1):
                    segment.put(index, state)
                yield from segment.iter_reversed(last, recompute)
            last = start - 1

    def _thin_checkpoints(self, newest_index: int) -> None:
        first_index = next(iter(self._states))

        def is_retained(index: int) -> bool:
            # The spacing of recent states is a power of two of about half their age.
            age = newest_index - index
            age_spacing = 1 << max(age.bit_length() - 2, 0)
            return index == first_index or index % min(self._spacing, age_spacing) == 0

        while True:
            self._retain_indices(filter(is_retained, self._states))
            if (
                self._total_size <= TARGET_LOAD_FACTOR * self._capacity
                or len(self._states) <= MIN_CHECKPOINTS
                or self._spacing > newest_index - first_index
            ):
                break
            self._spacing *= 2
        self._max_count_before_thinning = len(self._states) + 1

    def _retain_indices(self, indices: Iterable[int]) -> None:
        self._states = {index: self._states[index] for index in indices}
        self._total_size = sum(map(self._get_size, self._states.values()))


def iter_smoothed_states[State](
    last_state: State,
    last_index: int,
    iter_backward_pass: Callable[[State, int], Iterator[State]],
    get_size: Callable[[State], int],
    backwards: bool,
) -> Iterator[State]:
    """Yield smoothed states 0 to `last_index`, in order or `backwards`, in bounded memory.

    A smoother computes them in descending order: `iter_backward_pass(next_state, index)` yields
    states `index` down to 0, where `next_state` is state `index + 1`.
    """
    states = chain([last_state], iter_backward_pass(last_state, last_index - 1))
    if backwards:
        return states
    # Negated indices ascend, so a store can reverse the backward pass.
    store: CheckpointStore[State] = CheckpointStore(SMOOTHER_CAPACITY, get_size)
    for negated_index, state in enumerate(states, -last_index):
        store.put(negated_index, state)

    def recompute_states(next_state: State, start: int, stop: int) -> Iterator[State]:
        return islice(iter_backward_pass(next_state, -start - 1), stop - start)

    return (state for _, state in store.iter_reversed(0, recompute_states))
