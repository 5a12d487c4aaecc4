"""Type aliases for arrays and points, and a fast clamp."""

from collections.abc import Sequence
from typing import Any

import numpy as np

#: With the default shape, `tuple[Any, ...]`, mypy takes much longer on NumPy overloads.
type Array = np.ndarray[Any, np.dtype[Any]]
type Pair = tuple[float, float]
#: (x, y) as accepted by the public API.
type Point = Sequence[float] | Array
#: One value for all positions, or one per position.
type ScalarOrArray = float | Array


def clamp(values: ScalarOrArray, low: ScalarOrArray, high: ScalarOrArray) -> Array:
    """Limit `values` to [low, high]. Faster than `np.clip` on small arrays."""
    # Not nested, because mypy would try every pair of the two ufuncs' many overloads.
    raised = np.maximum(values, low)
    return np.minimum(raised, high)
