"""Input validation.

Each `require_*(name, value, ...)` returns `value` converted to a built-in type or a float array,
or raises a `ValueError` that names the parameter, what is allowed and the value received.
"""

import hashlib
import math
import reprlib
from collections.abc import Iterable

import numpy as np

from .arrays import Array, Pair

#: Bounds on input magnitudes, such that the square of any ratio of two inputs fits in a float.
MIN_MAGNITUDE, MAX_MAGNITUDE = 1e-50, 1e50
#: Largest accepted |sum - 1| of a probability vector.
PROBABILITY_SUM_TOLERANCE = 1e-6
#: Largest accepted squared correlation of a covariance matrix, which must not be singular.
MAX_SQUARED_CORRELATION = 1 - 1e-14
#: Largest accepted asymmetry of a covariance matrix, relative to sigma_x * sigma_y.
SYMMETRY_TOLERANCE = 1e-9


def build_error(name: str, allowed: str, value: object) -> ValueError:
    """Build the one-line error "`name` must be `allowed`, got `value`"."""
    builtin_value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    return ValueError(f"{name} must be {allowed}, got {reprlib.repr(builtin_value)}")


def require_number(
    name: str, value: object, low: float = -MAX_MAGNITUDE, high: float = MAX_MAGNITUDE
) -> float:
    """Require a finite number in [low, high]."""
    result = _convert_to_float(value)
    if not low <= result <= high:
        allowed = "a finite number"
        if low > -MAX_MAGNITUDE:
            allowed += f" from {low:g} " + (f"to {high:g}" if high < MAX_MAGNITUDE else "up")
        raise build_error(name, allowed, value)
    return result


def require_positive(name: str, value: object) -> float:
    """Require a number in [MIN_MAGNITUDE, MAX_MAGNITUDE]."""
    result = _convert_to_float(value)
    if not MIN_MAGNITUDE <= result <= MAX_MAGNITUDE:
        raise build_error(name, "a positive, finite number", value)
    return result


def require_integer(name: str, value: object, low: int, high: int) -> int:
    """Require an integer in [low, high]. An integral float is accepted."""
    result = _convert_to_float(value)
    if not (low <= result <= high and result.is_integer()):
        raise build_error(name, f"an integer from {low:,} to {high:,}", value)
    return int(result)


def require_pair(name: str, value: object) -> Pair:
    """Require two finite numbers."""
    try:
        first, second = map(_convert_to_float, value)  # type: ignore[call-overload]
    except TypeError, ValueError:
        first = second = math.nan
    if isinstance(value, str) or not (abs(first) <= MAX_MAGNITUDE and abs(second) <= MAX_MAGNITUDE):
        raise build_error(name, "a pair of finite numbers", value)
    return first, second


def require_positive_pair(name: str, value: object) -> Pair:
    """Require one positive number for both axes, or one per axis."""
    first, second = require_pair(name, value) if np.iterable(value) else (value, value)
    return require_positive(name, first), require_positive(name, second)


def require_array(name: str, value: object, masked: float = math.nan) -> Array:
    """Require an array-like of numbers. Return a float copy, masked entries set to `masked`."""
    try:
        if isinstance(value, np.ma.MaskedArray):
            return np.array(np.ma.filled(value.astype(float), masked))
        return np.array(value, dtype=float)
    except TypeError, ValueError:
        raise build_error(name, "an array of numbers", value) from None


def require_function_values(
    name: str, result: object, x: Array, y: Array, low: float = -MAX_MAGNITUDE
) -> Array:
    """Require that `result`, a user function's value at (x, y), is finite and at least `low`."""
    values = require_array(f"the result of {name}", result)
    if values.shape not in ((), x.shape):
        raise build_error(f"the shape of {name}'s result", f"{x.shape}, like x and y", values.shape)
    values = np.broadcast_to(values, x.shape)
    invalid = ~((low <= values) & (values <= MAX_MAGNITUDE))
    if invalid.any():
        name_at_position = f"{name} at ({x[invalid][0]:g}, {y[invalid][0]:g})"
        require_number(name_at_position, values[invalid][0], low)  # raises
    return values


def require_points(name: str, value: object) -> Array:
    """Require finite points, (count, 2)."""
    result = require_array(name, value)
    if result.ndim != 2 or result.shape[1] != 2:
        raise build_error(
            f"the shape of {name}", "(count, 2): one (x, y) on each row", result.shape
        )
    invalid = ~(np.abs(result) <= MAX_MAGNITUDE).all(axis=1)
    if invalid.any():
        index = invalid.argmax()
        raise build_error(f"{name}[{index}]", "a pair of finite numbers", result[index])
    return result


def require_weights(name: str, values: Array) -> Array:
    """Require finite, non-negative values. Return the same array."""
    invalid = ~(np.isfinite(values) & (values >= 0))
    if invalid.any():
        raise build_error(name, "finite and non-negative everywhere", values[invalid][0])
    return values


def normalize_weights(name: str, values: Array) -> Array:
    """Require weights that are not all zero, and scale them to sum to 1."""
    if not require_weights(name, values).any():
        raise ValueError(f"{name} must be positive somewhere, but they are zero everywhere")
    scaled = values / values.max()  # the sum of large weights could overflow
    return scaled / scaled.sum()


def require_probabilities(name: str, value: object) -> Array:
    """Require a vector of non-negative numbers that sum to 1. Return it renormalized."""
    result = require_array(name, value)
    is_nonnegative_vector = result.ndim == 1 and (result >= 0).all()
    if not (is_nonnegative_vector and abs(result.sum() - 1) < PROBABILITY_SUM_TOLERANCE):
        raise build_error(name, "probabilities that sum to 1", result)
    return result / result.sum()


def require_covariance(name: str, value: object) -> Array:
    """Require a symmetric, positive definite 2 × 2 matrix."""
    cov = require_array(name, value)
    if cov.shape == (2, 2) and np.isfinite(cov).all():
        (xx, xy), (yx, yy) = cov.tolist()
        is_definite = xx > 0 and xy**2 < xx * yy * MAX_SQUARED_CORRELATION
        if is_definite and abs(xy - yx) <= SYMMETRY_TOLERANCE * math.sqrt(xx * yy):
            return cov
    raise build_error(name, "a symmetric, positive definite 2 × 2 matrix", cov)


def is_masked(value: object) -> bool:
    """Whether `value` is a masked array with a masked entry, or a list or tuple that holds one."""
    items: Iterable[object] = value if isinstance(value, list | tuple) else [value]
    return any(isinstance(item, np.ma.MaskedArray) and np.ma.is_masked(item) for item in items)


def make_readonly(values: Array) -> Array:
    """Make `values` read-only in place, and return it."""
    values.setflags(write=False)
    return values


def set_fields(instance: object, **fields: object) -> None:
    """Set attributes of a frozen dataclass, such as validated fields in `__post_init__`."""
    for name, value in fields.items():
        object.__setattr__(instance, name, value)


def _convert_to_float(value: object) -> float:
    """Return NaN, which fails every range check, for anything but an unmasked scalar."""
    if isinstance(value, np.ndarray) and (value.ndim or is_masked(value)):
        return math.nan
    try:
        return float(value)  # type: ignore[arg-type]
    except TypeError, ValueError, OverflowError:
        return math.nan


def compute_fingerprint(values: object) -> bytes:
    """Summarize a user function's result, to detect later that the function has changed.

    Single precision ignores rounding differences, as between machines that share a pickle.
    """
    with np.errstate(over="ignore", under="ignore"):
        single = require_array("the function's result", values).astype(np.float32)
    return hashlib.blake2b(single.tobytes(), digest_size=16).digest()


def build_mutation_error(name: str) -> ValueError:
    return ValueError(
        f"{name} has changed since the filter received it, so earlier results cannot be "
        "recomputed: bind each variable that it uses, as in `lambda x, y, a=a: ...`, and do not "
        "modify its arrays"
    )
