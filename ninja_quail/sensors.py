"""Sensor (measurement) models: the distribution p(z | x, y) of z given the target's position.

The simulator samples from that distribution, and every filter evaluates it as the likelihood.

To add a sensor, subclass `Sensor` and implement `distribution(x, y)`. Every figure and filter then
supports it, though the Kalman filter needs Gaussian noise. A new built-in sensor is a frozen
dataclass in this module. The filters assume that the likelihood of a class defined here is never
NaN, has no hard zeros to average over, and reports its sub-cell peaks, so they skip those checks
(`SensorChannel.is_builtin`). It also touches:

- `__init__.py`, to export it, and `docs/models.md`;
- `distributions/`, if it needs a new noise model;
- `render/sensor_geometry.py`, for its label and the curve drawn for a measurement (otherwise a
  likelihood contour is drawn), and `render/frame_data.py`, for the unit of its `sigma`;
- `report.py`, if the components of a measurement need named table columns;
- `field/settings.py`, `field/readers/` and `field/estimation/`, if data files can contain it.
"""

import copy
import inspect
import math
from abc import ABCMeta, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Real

import numpy as np
from numpy.typing import ArrayLike

from ._utils import checks
from ._utils.arrays import Array, Pair, Point
from .distributions.arrival_times import ArrivalTimes
from .distributions.base import (
    DEFAULT_OUTLIER_SCALE,
    Distribution,
    HalfNormalDetection,
    validate_outlier_scale,
    validate_outliers,
)
from .distributions.normal import Normal, Normal2D, PathLossNormal, VonMises

#: Builds the sensor for a sensor position (x, y).
type SensorFactory = Callable[[Pair], Sensor]

MAX_MICROPHONES = 500
#: With outliers, the cost of the likelihood is quadratic in the number of microphones.
MAX_MICROPHONES_WITH_OUTLIERS = 128
#: Floor on the distance in the path loss model, which diverges at the sensor position.
MIN_SIGNAL_DISTANCE = 1e-9
#: A larger array attribute, such as a raster, stays shared among sensors instead of being copied.
MAX_COPIED_ELEMENTS = 10_000


class _SensorType(ABCMeta):
    """Gives a new sensor its own copy of each array or list of numbers that it has stored.

    The copy is made after `__init__`, which may still be filling the original.
    """

    @property
    def __signature__(cls) -> inspect.Signature:
        """The constructor's, which `help` would otherwise take from `__call__`."""
        constructor = inspect.signature(inspect.getattr_static(cls, "__init__"))
        return constructor.replace(parameters=list(constructor.parameters.values())[1:])

    def __call__[Instance](cls: type[Instance], *args: object, **kwargs: object) -> Instance:
        sensor: Instance = type.__call__(cls, *args, **kwargs)
        attributes = vars(sensor)
        for name, value in attributes.items():
            if _is_small_numeric_container(value):
                attributes[name] = copy.deepcopy(value)
        return sensor


class Sensor(metaclass=_SensorType):
    """Base class of measurement models. A subclass implements `distribution`.

    A sensor is immutable, because filters evaluate past measurements again: each attribute can be
    set only once, and arrays and lists of up to 10,000 numbers are copied. A filter raises
    ValueError if it needs a sensor that has changed in another way.

    If it has an attribute `at`, figures mark that position.

    Examples
    --------
    >>> class Loudness(Sensor):
    ...     def __init__(self, at):
    ...         self.at = at
    ...
    ...     def distribution(self, x, y):
    ...         squared_distance = (x - self.at[0]) ** 2 + (y - self.at[1]) ** 2
    ...         return Normal(80 - 10 * np.log10(1 + squared_distance), sigma=1.0)
    """

    @abstractmethod
    def distribution(self, x: Array, y: Array) -> Distribution:
        """Build the measurement distribution p(z | x, y).

        Parameters
        ----------
        x, y : ndarray
            Candidate target positions. The two arrays broadcast together.

        Returns
        -------
        Distribution
            Its parameters have one entry per position.
        """

    def __setattr__(self, name: str, value: object) -> None:
        if name in self.__dict__:
            raise AttributeError(f"a sensor is immutable: make a new one to change {name}")
        super().__setattr__(name, value)


@dataclass(frozen=True)
class PositionSensor(Sensor):
    """A direct position measurement, such as a GPS fix: z = (x, y) + N(0, covariance).

    Parameters
    ----------
    sigma : float or (float, float), optional
        The noise standard deviation, for both axes or for each.
    cov : array_like, shape (2, 2), optional
        The noise covariance. Pass exactly one of `sigma` and `cov`.
    outliers : float, default 0
        The probability of an outlier, 0 to 0.999. Its error is bivariate Cauchy.
    outlier_scale : float, default 30
        The scale of the Cauchy error, in sigmas, at least 5.
    """

    sigma: float | Point | None = None
    cov: ArrayLike | None = None
    outliers: float = 0.0
    outlier_scale: float = DEFAULT_OUTLIER_SCALE

    def __post_init__(self) -> None:
        if (self.sigma is None) == (self.cov is None):
            raise ValueError("a PositionSensor needs either sigma or cov, and not both")
        if self.cov is None:
            sigmas = checks.require_positive_pair("sigma", self.sigma)
            checks.set_fields(self, sigma=sigmas if np.iterable(self.sigma) else sigmas[0])
        else:
            rows = checks.require_covariance("cov", self.cov).tolist()
            checks.set_fields(self, cov=tuple(map(tuple, rows)))
        checks.set_fields(
            self,
            outliers=validate_outliers(self.outliers),
            outlier_scale=validate_outlier_scale(self.outlier_scale),
        )

    @cached_property
    def covariance(self) -> Array:
        """The noise covariance, shape (2, 2), whether `sigma` or `cov` was passed."""
        if self.sigma is None:
            return checks.make_readonly(np.array(self.cov))
        return checks.make_readonly(np.eye(2) * np.square(self.sigma))

    def distribution(self, x: Array, y: Array) -> Distribution:
        return Normal2D(x, y, self.covariance, self.outliers, self.outlier_scale)


@dataclass(frozen=True)
class BearingSensor(Sensor):
    """A bearing, or angle of arrival (AOA), with von Mises noise.

        z = atan2(x - at[0], y - at[1]) + noise

    The measurement is in compass degrees, clockwise from +y, from the sensor to the target.

    Parameters
    ----------
    at : (float, float)
        The sensor position.
    sigma : float
        The noise in degrees. The von Mises concentration is 1 / radians(sigma)².
    outliers : float, default 0
        The probability of an outlier, 0 to 0.999. It is uniform on the circle.
    """

    at: Point
    sigma: float
    outliers: float = 0.0

    def __post_init__(self) -> None:
        checks.set_fields(
            self,
            at=checks.require_pair("at", self.at),
            sigma=checks.require_positive("sigma", self.sigma),
            outliers=validate_outliers(self.outliers),
        )

    def distribution(self, x: Array, y: Array) -> Distribution:
        return VonMises(x - self.at[0], y - self.at[1], self.sigma, self.outliers)


@dataclass(frozen=True)
class RangeSensor(Sensor):
    """A range measurement, as used in trilateration: z = distance + N(0, sigma²).

    The distance is the slant range, √(|(x, y) - at|² + height²).

    Parameters
    ----------
    at : (float, float)
        The sensor position.
    sigma : float
        The noise standard deviation, in the grid's unit of length.
    outliers : float, default 0
        The probability of an outlier, 0 to 0.999. Its error is Cauchy.
    outlier_scale : float, default 30
        The scale of the Cauchy error, in sigmas, at least 5.
    height : float, default 0
        The sensor's height above the target.
    """

    at: Point
    sigma: float
    outliers: float = 0.0
    outlier_scale: float = DEFAULT_OUTLIER_SCALE
    height: float = 0.0

    def __post_init__(self) -> None:
        checks.set_fields(
            self,
            at=checks.require_pair("at", self.at),
            sigma=checks.require_positive("sigma", self.sigma),
            outliers=validate_outliers(self.outliers),
            outlier_scale=validate_outlier_scale(self.outlier_scale),
            height=checks.require_number("height", self.height),
        )

    def distribution(self, x: Array, y: Array) -> Distribution:
        distance = _compute_slant_range(self.at, self.height, x, y)
        return Normal(distance, self.sigma, self.outliers, self.outlier_scale)


@dataclass(frozen=True)
class SignalSensor(Sensor):
    """Received signal strength (RSSI) in dB: log-distance path loss with log-normal shadowing.

        z = level - 10 exponent log10(distance) + N(0, sigma²)

    The distance is the slant range, √(|(x, y) - at|² + height²).

    Parameters
    ----------
    at : (float, float)
        The receiver position.
    sigma : float
        The noise standard deviation, in dB.
    level : float
        The signal strength at a distance of 1, in dB.
    exponent : float, default 2
        The path loss exponent, which is 2 in free space.
    height : float, default 0
        The receiver's height above the target.
    outliers : float, default 0
        The probability of an outlier, 0 to 0.999. Its error is Cauchy.
    outlier_scale : float, default 30
        The scale of the Cauchy error, in sigmas, at least 5.
    """

    at: Point
    sigma: float
    level: float
    exponent: float = 2.0
    height: float = 0.0
    outliers: float = 0.0
    outlier_scale: float = DEFAULT_OUTLIER_SCALE

    def __post_init__(self) -> None:
        checks.set_fields(
            self,
            at=checks.require_pair("at", self.at),
            sigma=checks.require_positive("sigma", self.sigma),
            level=checks.require_number("level", self.level),
            exponent=checks.require_positive("exponent", self.exponent),
            height=checks.require_number("height", self.height),
            outliers=validate_outliers(self.outliers),
            outlier_scale=validate_outlier_scale(self.outlier_scale),
        )

    def distribution(self, x: Array, y: Array) -> Distribution:
        offsets = x - self.at[0], y - self.at[1]
        noise = self.sigma, self.outliers, self.outlier_scale
        return PathLossNormal(offsets, self._compute_strength, *noise)

    def _compute_strength(self, dx: Array, dy: Array) -> Array:
        distance = _compute_slant_range((0, 0), self.height, dx, dy)
        distance = np.maximum(distance, MIN_SIGNAL_DISTANCE)
        return self.level - 10 * self.exponent * np.log10(distance)

    def invert_path_loss(self, strength: float) -> float:
        """Return the slant range at which the expected measurement is `strength`, in dB."""
        log10_distance = (self.level - strength) / (10 * self.exponent)
        return 10 ** min(log10_distance, math.log10(checks.MAX_MAGNITUDE))


@dataclass(frozen=True)
class ArrivalSensor(Sensor):
    """Time difference of arrival (TDOA) at a microphone array, as used in multilateration.

        z[i] = t₀ + distance[i] / speed + N(0, sigma²)

    The measurement is one arrival time per microphone, in seconds, with NaN or a mask where a
    microphone detected nothing. The unknown emission time t₀ is marginalized out, so fewer than
    two times count as a missing measurement. Distances are slant ranges.

    Parameters
    ----------
    at : array_like, shape (count, 2)
        The positions of 2 to 500 microphones, or at most 128 with outliers.
    sigma : float
        The standard deviation of each arrival time, in seconds.
    speed : float, default 343
        The propagation speed, in length units per second. The default is sound in air, in m/s.
    outliers : float, default 0
        The probability of an outlier, 0 to 0.999, independently for each microphone. Its error is
        Cauchy.
    outlier_scale : float, default 30
        The scale of the Cauchy error, in sigmas, at least 5.
    height : float or array_like of shape (count,), default 0
        The microphones' height above the target: one for all, or one for each.
    """

    at: Sequence[Point] | Array
    sigma: float
    speed: float = 343.0
    outliers: float = 0.0
    outlier_scale: float = DEFAULT_OUTLIER_SCALE
    height: float | Sequence[float] | Array = 0.0

    def __post_init__(self) -> None:
        positions = checks.require_array("at", self.at)
        if positions.ndim != 2 or not 2 <= len(positions) <= MAX_MICROPHONES:
            allowed = f"a list of 2 to {MAX_MICROPHONES} points (x, y)"
            raise checks.build_error("at", allowed, self.at)
        if self.outliers and len(positions) > MAX_MICROPHONES_WITH_OUTLIERS:
            raise ValueError(
                f"with outliers the limit is {MAX_MICROPHONES_WITH_OUTLIERS} microphones, got "
                f"{len(positions)}: keep those nearest to the source, or set outliers to 0"
            )
        height_array = checks.require_array("height", self.height)
        if height_array.shape not in ((), (len(positions),)):
            allowed = "one number, or one for each microphone"
            raise checks.build_error("height", allowed, self.height)
        heights = tuple(checks.require_number("height", height) for height in height_array.ravel())
        checks.set_fields(
            self,
            at=tuple(checks.require_pair("each of at", position) for position in positions),
            height=heights if height_array.ndim else heights[0],
            sigma=checks.require_positive("sigma", self.sigma),
            speed=checks.require_positive("speed", self.speed),
            outliers=validate_outliers(self.outliers),
            outlier_scale=validate_outlier_scale(self.outlier_scale),
        )

    @property
    def heights(self) -> Array:
        """The height of each microphone, shape (count,)."""
        return np.broadcast_to(self.height, len(self.at))

    def distribution(self, x: Array, y: Array) -> Distribution:
        delays = [
            _compute_slant_range(position, height, x, y) / self.speed
            for position, height in zip(self.at, self.heights.tolist(), strict=True)
        ]
        return ArrivalTimes(delays, self.sigma, self.outliers, self.outlier_scale)


@dataclass(frozen=True)
class DetectionSensor(Sensor):
    """A binary proximity detector with a half-normal detection function.

        P(z = True) = chance × 2^-((distance / reach)²)

    False, a non-detection, is informative too. None is a missing measurement.

    Parameters
    ----------
    at : (float, float)
        The sensor position.
    reach : float
        The distance at which the detection probability is half of `chance`.
    chance : float, default 0.95
        The detection probability at distance 0.
    outliers : float, default 0
        The probability of an outlier, 0 to 0.999. It is True or False with equal probability.
    """

    at: Point
    reach: float
    chance: float = 0.95
    outliers: float = 0.0

    def __post_init__(self) -> None:
        checks.set_fields(
            self,
            at=checks.require_pair("at", self.at),
            reach=checks.require_positive("reach", self.reach),
            chance=checks.require_number("chance", self.chance, 0, 1),
            outliers=validate_outliers(self.outliers),
        )

    def distribution(self, x: Array, y: Array) -> Distribution:
        offsets = (x - self.at[0]) / self.reach, (y - self.at[1]) / self.reach
        return HalfNormalDetection(offsets, self.chance, self.outliers)


def get_distribution(sensor: Sensor, x: Array, y: Array) -> Distribution:
    """Call `sensor.distribution(x, y)`, validating the sensor and the type of the result."""
    if not hasattr(sensor, "distribution"):
        raise checks.build_error("sensor", "a Sensor, with a distribution method", sensor)
    distribution = sensor.distribution(x, y)
    if not isinstance(distribution, Distribution):
        name = f"the result of {type(sensor).__name__}.distribution"
        raise checks.build_error(name, "a Distribution, such as Normal(mean, sigma)", distribution)
    return distribution


def sample_measurements(
    sensor: Sensor, positions: Array, rng: np.random.Generator
) -> tuple[Distribution, Array]:
    """Return the distribution at target `positions`, (count, 2), and one measurement for each."""
    distribution = get_distribution(sensor, *positions.T.copy())
    measurements = np.asanyarray(distribution.sample(rng))
    if measurements.shape[:1] != (len(positions),):
        name = f"the shape of {type(sensor).__name__}'s sample"
        allowed = f"({len(positions)}, ...), one per position"
        raise checks.build_error(name, allowed, measurements.shape)
    return distribution, measurements


def _compute_slant_range(at: Point, height: float, x: Array, y: Array) -> Array:
    return np.sqrt((x - at[0]) ** 2 + ((y - at[1]) ** 2 + height**2))


def is_builtin_sensor(sensor: Sensor) -> bool:
    """Whether the class is defined here. Such a sensor is immutable, and compares by value."""
    return type(sensor).__module__ == __name__


def fingerprint_sensor(sensor: Sensor, measurement: Array, points: Array) -> bytes:
    """Fingerprint the likelihood of a parsed measurement at `points`, (2, count)."""
    distribution = get_distribution(sensor, *points.copy())
    return checks.compute_fingerprint(distribution.log_density(measurement))


def _is_small_numeric_container(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return value.size <= MAX_COPIED_ELEMENTS
    if not isinstance(value, list) or not 0 < len(value) <= MAX_COPIED_ELEMENTS:
        return False
    return all(
        isinstance(item, Real | tuple) or _is_small_numeric_container(item) for item in value
    )
