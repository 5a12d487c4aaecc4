"""Reproducible random number generation: seeds, independent streams and categorical sampling."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from .arrays import Array
from .checks import build_error

type Seed = int | np.random.SeedSequence | np.random.Generator | None

#: Identifiers of a run's random streams.
PATH_STREAM, SENSOR_STREAM, FILTER_STREAM, RENDER_STREAM, PLAN_STREAM = range(5)

_default_seed: ContextVar[Seed] = ContextVar("default_seed", default=None)


class RandomStreams:
    """Independent random streams from one seed.

    The true path, each sensor and the filter draw from separate streams, so changing a parameter
    of one leaves the draws of the others unchanged (common random numbers).
    """

    def __init__(self, rng: Seed) -> None:
        self._entropy = create_rng(rng).integers(2**63, size=2).tolist()

    def create_generator(self, stream: int, index: int = 0) -> np.random.Generator:
        """Return a generator at the start of substream `index` (such as a sensor's) of `stream`."""
        sequence = np.random.SeedSequence(self._entropy, spawn_key=(stream, index))
        return np.random.default_rng(sequence)


def create_rng(rng: Seed) -> np.random.Generator:
    """Return a generator for a seed. None means the `use_default_seed` value, or fresh entropy."""
    try:
        return np.random.default_rng(_default_seed.get() if rng is None else rng)
    except TypeError, ValueError:
        raise build_error("the seed", "a non-negative integer or a Generator", rng) from None


@contextmanager
def use_default_seed(rng: Seed) -> Iterator[None]:
    """Within the block, `create_rng(None)` uses `rng`, also for objects that user code creates."""
    token = _default_seed.set(rng)
    try:
        yield
    finally:
        _default_seed.reset(token)


def sample_categorical(weights: Array, rng: np.random.Generator) -> Array:
    """Draw one category index per row of unnormalized `weights`, (count, categories)."""
    cumulative = weights.cumsum(axis=1)
    thresholds = cumulative[:, -1:] * rng.random((len(weights), 1))
    return (cumulative <= thresholds).sum(axis=1)
