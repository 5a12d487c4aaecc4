"""Gaussian and von Mises measurement distributions, with optional outlier mixtures.

All three embed a measurement z in coordinates e(z) where the inlier log density is quadratic:

    log p(z) = log_peak - |e(z) - centre|² / (2 scale²)

e is the identity for `Normal`, a whitening transform for `Normal2D`, and the unit vector of the
bearing for `VonMises`. Without outliers, the mean and scatter of e(z) are therefore sufficient
statistics, and a batch of measurements costs as much to evaluate as one.
"""

import math
from abc import abstractmethod
from collections.abc import Callable
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import ArrayLike
lazy from scipy.special import i0e

from .._utils import checks
from .._utils.arrays import Array, ScalarOrArray
from .base import (
    DEFAULT_OUTLIER_SCALE,
    LOG_TWO_PI,
    Distribution,
    LocationScaleDistribution,
    bound_cell_offsets,
    validate_sigma,
)

#: The components of e(z), each for one measurement or for many.
type Embedding = tuple[ScalarOrArray, ...]

#: Keeps `exp` off its slow path for tiny results. The outlier term is far larger than exp of this.
MIN_INLIER_EXPONENT = -700
#: Above this von Mises concentration, the dot product form of the square loses too many digits.
MAX_DOT_PRODUCT_CONCENTRATION = 1e8
#: Quadrature nodes for the Fisher information of a mixture.
FISHER_NODE_COUNT = 12_001


class RadialDistribution(LocationScaleDistribution):
    """A density that depends only on the distance between `embed_measurements(z)` and `centre`.

    A subclass sets `log_peak`, the inlier log density at distance 0.
    """

    log_peak: ScalarOrArray
    measurement_shape: tuple[int, ...] = ()

    @abstractmethod
    def embed_measurements(self, measurements: Array) -> Embedding:
        """Map one measurement, or an array of them, to the coordinates of `centre`."""

    def log_density(self, reading: ArrayLike, margin: Array | None = None) -> Array:
        embedding = self.embed_measurements(np.asarray(reading, dtype=float))
        return self._evaluate_log_density(embedding, margin)

    def validate_measurement(self, measurement: ArrayLike) -> Array | None:
        values = super().validate_measurement(measurement)
        if values is not None and values.shape != self.measurement_shape:
            allowed = "(x, y)" if self.measurement_shape else "a number"
            raise checks.build_error("reading", allowed, measurement)
        return values

    def compute_log_likelihood(self, measurements: Array) -> Array:
        count = len(measurements)
        if self.outliers or count == 1:
            return super().compute_log_likelihood(measurements)
        # Σ |z - c|² = n |mean z - c|² + Σ |z - mean z|²
        components = [np.asarray(values) for values in self.embed_measurements(measurements)]
        means = tuple(values[0] + (values - values[0]).mean() for values in components)
        scatter = sum(
            ((values - mean) ** 2).sum() for values, mean in zip(components, means, strict=True)
        )
        offset = count * self.log_peak - scatter / (2 * self.scale**2)
        return self._evaluate_quadratic(means, count, offset)

    def compute_log_densities(self, measurements: Array) -> Array:
        batch_shape = (-1,) + (1,) * np.broadcast(*self.centre, self.scale).ndim
        embedding = self.embed_measurements(measurements)
        batch = tuple(np.reshape(component, batch_shape) for component in embedding)
        return self._evaluate_log_density(batch)

    def compute_log_density_bound(self, measurement: Array) -> float:
        return self._max_log_density

    def compute_fisher_displacement(self, other: Distribution) -> list[Array] | None:
        if not isinstance(other, type(self)) or not np.array_equal(self.log_peak, other.log_peak):
            return None  # the noise level also carries information about the position
        inverse_scale = math.sqrt(self._compute_fisher_efficiency()) / self.scale
        return [
            (end - start) * inverse_scale
            for start, end in zip(self.centre, other.centre, strict=True)
        ]

    @cached_property
    def _max_log_density(self) -> float:
        if np.ndim(self.scale):
            return math.inf
        return float(self._evaluate_log_mixture(np.zeros(())) if self.outliers else self.log_peak)

    def _evaluate_log_density(self, embedding: Embedding, margin: Array | None = None) -> Array:
        if not self.outliers and margin is None:
            return self._evaluate_quadratic(embedding, 1, self.log_peak)
        exponent = self._evaluate_quadratic(embedding, 1, 0.0)
        if margin is not None:
            residual_norm = np.sqrt(2 * np.abs(exponent))
            exponent = np.maximum(residual_norm - margin, 0) ** 2 / -2
        return self._evaluate_log_mixture(exponent) if self.outliers else exponent + self.log_peak

    def _evaluate_quadratic(
        self, embedding: Embedding, weight: float, offset: ScalarOrArray
    ) -> Array:
        """Return offset - weight |embedding - centre|² / (2 scale²)."""
        # Components broadcast only in the sum, so separable noise takes one pass over the grid.
        factor = -0.5 * weight / self.scale**2
        total = offset
        for expected, measured in zip(self.centre, embedding, strict=True):
            squared_residual = expected - measured
            squared_residual *= squared_residual
            total = total + squared_residual * factor
        return np.asarray(total)

    def _evaluate_log_mixture(self, exponent: Array) -> Array:
        """Return the log density with outliers, given the inlier exponent -r² / 2, r in sigmas."""
        inlier = (1 - self.outliers) * np.exp(np.maximum(exponent, MIN_INLIER_EXPONENT))
        mixture = inlier + self.outliers * self._evaluate_outlier_density(exponent)
        return self.log_peak + np.log(mixture)

    def _evaluate_outlier_density(self, exponent: Array) -> Array:
        """Return the 1D or 2D Cauchy density, relative to the inlier density's peak."""
        kernel = 1 / (1 - exponent * (2 / self.outlier_scale**2))
        if len(self.centre) == 1:
            return kernel * (math.sqrt(2 / math.pi) / self.outlier_scale)
        return kernel * np.sqrt(kernel) / self.outlier_scale**2

    def _evaluate_radial_profile(self, radii: Array) -> Array:
        """Return the mixture density at `radii`, in sigmas, relative to the inlier peak."""
        exponent = -(radii**2) / 2
        inlier = (1 - self.outliers) * np.exp(exponent)
        return inlier + self.outliers * self._evaluate_outlier_density(exponent)

    def _compute_fisher_efficiency(self) -> float:
        """Return the Fisher information relative to that of Gaussian noise without outliers."""
        if not self.outliers:
            return 1.0
        dimension = len(self.centre)
        radii = np.sinh(np.linspace(0, 12, FISHER_NODE_COUNT))  # in sigmas
        profile = self._evaluate_radial_profile(radii)
        return _integrate_squared_score(radii, profile, radii ** (dimension - 1)) / dimension

    def _compute_residuals(self, measurement: Array) -> tuple[list[Array], ScalarOrArray]:
        pairs = zip(self.embed_measurements(measurement), self.centre, strict=True)
        return [(measured - expected) / self.scale for measured, expected in pairs], self.log_peak


class Normal(RadialDistribution):
    """A scalar measurement with Gaussian noise: z = mean + N(0, sigma²).

    Parameters
    ----------
    mean : array_like
        The expected measurement at each position.
    sigma : float or ndarray
        The standard deviation, in the unit of `mean`. It may vary with position.
    outliers : float, default 0
        The probability that the error is Cauchy instead.
    outlier_scale : float, default 30
        The scale of the Cauchy error, in sigmas.

    Raises
    ------
    ValueError
        If `sigma` is not positive and finite, `outliers` is outside 0 to 0.999, or
        `outlier_scale` is below 5.
    """

    def __init__(
        self,
        mean: ArrayLike,
        sigma: ScalarOrArray,
        outliers: float = 0.0,
        outlier_scale: float = DEFAULT_OUTLIER_SCALE,
    ) -> None:
        sigma = validate_sigma(sigma)
        super().__init__((np.asarray(mean, dtype=float),), sigma, outliers, outlier_scale)
        self.log_peak = -np.log(sigma) - LOG_TWO_PI / 2

    def embed_measurements(self, measurements: Array) -> Embedding:
        return (measurements,)

    def sample(self, rng: np.random.Generator) -> Array:
        shape = np.broadcast(self.centre[0], self.scale).shape
        noise = self._sample_noise(rng, shape, 1)[..., 0]
        return self.centre[0] + self.scale * noise


class PathLossNormal(Normal):
    """A `Normal` whose mean, `compute_mean(*offsets)`, rises without limit towards offset (0, 0).

    Differences between cell centres underestimate that rise, so the cells at the station are
    bounded by the mean there.
    """

    def __init__(
        self,
        offsets: tuple[Array, Array],
        compute_mean: Callable[[Array, Array], Array],
        sigma: float,
        outliers: float,
        outlier_scale: float,
    ) -> None:
        super().__init__(compute_mean(*offsets), sigma, outliers, outlier_scale)
        self._offsets, self._compute_mean = offsets, compute_mean

    def log_optimistic(self, readings: Array) -> Array | None:
        if self.outliers:
            return self.compute_cell_bound(readings)
        return self._raise_station_cells(None, readings)

    def compute_cell_bound(self, measurements: Array) -> Array | None:
        return self._raise_station_cells(super().compute_cell_bound(measurements), measurements)

    def _raise_station_cells(self, bound: Array | None, measurements: Array) -> Array | None:
        cells = self._station_cells
        centre_means = self.centre[0][cells]
        if not (centre_means < measurements.max()).any():
            return bound
        max_mean = self._compute_mean(np.zeros(1), np.zeros(1))
        best_means = np.clip(measurements[:, None], centre_means, max_mean)
        best = Normal(best_means, self.scale, self.outliers, self.outlier_scale)
        maxima = best.log_density(measurements[:, None]).sum(axis=0)
        bound = self.compute_log_likelihood(measurements) if bound is None else bound
        bound[cells] = np.maximum(bound[cells], maxima)
        return bound

    @cached_property
    def _station_cells(self) -> Array:
        """A mask of the cells that may contain the station."""
        nearest_x, nearest_y = bound_cell_offsets(self._offsets)[0]
        return np.asarray((nearest_x == 0) & (nearest_y == 0))


class Normal2D(RadialDistribution):
    """A point measurement with bivariate Gaussian noise: z = (x, y) + N(0, cov).

    Parameters
    ----------
    x, y : ndarray
        The components of the expected measurement at each position. They broadcast together.
    cov : array_like, shape (2, 2)
        The noise covariance, symmetric and positive definite, the same at every position.
    outliers : float, default 0
        The probability that the error is bivariate Cauchy instead, with scale matrix
        `outlier_scale**2 * cov`.
    outlier_scale : float, default 30
        The scale of the Cauchy error, in sigmas.

    Raises
    ------
    ValueError
        If `cov` is not a covariance, `outliers` is outside 0 to 0.999, or `outlier_scale` is
        below 5.
    """

    measurement_shape = (2,)

    def __init__(
        self,
        x: Array,
        y: Array,
        cov: ArrayLike,
        outliers: float = 0.0,
        outlier_scale: float = DEFAULT_OUTLIER_SCALE,
    ) -> None:
        (xx, xy), (_, yy) = checks.require_covariance("cov", cov).tolist()
        self.x, self.y = x, y
        # Cholesky factorization: the y error is `slope` times the x error plus independent noise.
        self.sigma_x = math.sqrt(xx)
        self.slope = xy / xx
        self.sigma_y_given_x = math.sqrt(yy - xy * self.slope)
        super().__init__(self._whiten_point(x, y), 1.0, outliers, outlier_scale)
        self.log_peak = -math.log(self.sigma_x * self.sigma_y_given_x) - LOG_TWO_PI

    def embed_measurements(self, measurements: Array) -> Embedding:
        x, y = measurements.tolist() if measurements.ndim == 1 else measurements.T
        return self._whiten_point(x, y)

    def sample(self, rng: np.random.Generator) -> Array:
        noise = self._sample_noise(rng, np.broadcast(self.x, self.y).shape, 2)
        error_x = self.sigma_x * noise[..., 0]
        error_y = self.slope * error_x + self.sigma_y_given_x * noise[..., 1]
        return np.stack([self.x + error_x, self.y + error_y], axis=-1)

    def _whiten_point[Coordinate: (float, Array)](
        self, x: Coordinate, y: Coordinate
    ) -> tuple[Coordinate, Coordinate]:
        # Without correlation, x and y keep their separate shapes.
        decorrelated_y = y - self.slope * x if self.slope else y
        return x / self.sigma_x, decorrelated_y / self.sigma_y_given_x


class VonMises(RadialDistribution):
    """A compass bearing with von Mises (circular normal) noise.

        p(z) ∝ exp(κ cos(z - bearing)),  κ = 1 / radians(sigma)²

    Measurements are in degrees, clockwise from north (+y), and the density is per degree.

    Parameters
    ----------
    east, north : ndarray
        The vector whose bearing is measured, at each position. They broadcast together. The zero
        vector counts as north.
    sigma : float or ndarray
        The noise in degrees, which is the standard deviation when it is small. It may vary with
        position.
    outliers : float, default 0
        The probability that the measurement is uniform on the circle instead.

    Raises
    ------
    ValueError
        If `sigma` is not positive and finite, or `outliers` is outside 0 to 0.999.

    Notes
    -----
    κ (cos(residual) - 1) is -κ/2 times the squared distance between two unit vectors, so the
    density is evaluated without any trigonometric function per cell.
    """

    def __init__(
        self, east: Array, north: Array, sigma: ScalarOrArray, outliers: float = 0.0
    ) -> None:
        north = north + 1e-100  # gives the zero vector a direction
        inverse_norm = 1 / np.sqrt(east * east + north * north)
        unit_vector = east * inverse_norm, north * inverse_norm
        scale = np.radians(validate_sigma(sigma))
        super().__init__(unit_vector, scale, outliers, DEFAULT_OUTLIER_SCALE)  # the last is unused
        self.log_peak = -np.log(360 * i0e(self.scale**-2))

    def embed_measurements(self, measurements: Array) -> Embedding:
        angle = np.radians(measurements)
        return np.sin(angle), np.cos(angle)

    def sample(self, rng: np.random.Generator) -> Array:
        mean = np.arctan2(*self.centre)
        if np.ndim(self.scale):
            noise = rng.vonmises(0, self.scale**-2, mean.shape)
        else:
            # Unlike rejection sampling, inverting the CDF uses the same draws for every sigma.
            angles, cumulative = _tabulate_von_mises_cdf(float(self.scale))
            noise = np.interp(rng.random(mean.shape) * cumulative[-1], cumulative, angles)
        if self.outliers:
            uniforms = rng.spawn(1)[0].random((*mean.shape, 2))
            is_outlier = uniforms[..., 0] < self.outliers
            noise = np.where(is_outlier, 2 * math.pi * uniforms[..., 1], noise)
        return np.degrees(mean + noise) % 360

    def compute_fisher_displacement(self, other: Distribution) -> list[Array] | None:
        return None if np.ndim(self.scale) else super().compute_fisher_displacement(other)

    def _evaluate_quadratic(
        self, embedding: Embedding, weight: float, offset: ScalarOrArray
    ) -> Array:
        concentration = weight / self.scale**2
        if np.ndim(concentration) or concentration > MAX_DOT_PRODUCT_CONCENTRATION:
            return super()._evaluate_quadratic(embedding, weight, offset)
        # `centre` has norm 1, so the square expands to a dot product, which takes half the passes.
        east, north = self.centre
        sine, cosine = embedding
        east_factor, north_factor = concentration * sine, concentration * cosine
        squared_norms = 1 + sine * sine + cosine * cosine
        constant = offset - concentration * squared_norms / 2
        total = east * east_factor
        total += north * north_factor
        total += constant
        return total

    def _evaluate_outlier_density(self, exponent: Array) -> Array:
        """Return the uniform density on the circle, relative to the inlier density's peak."""
        return np.asarray(np.exp(-self.log_peak) / 360)

    def _compute_fisher_efficiency(self) -> float:
        scale = float(self.scale)
        angles = math.pi * np.linspace(0, 1, FISHER_NODE_COUNT) ** 3  # dense near the peak
        profile = self._evaluate_radial_profile(2 * np.sin(angles / 2) / scale)
        return _integrate_squared_score(angles / scale, profile, np.ones(1))

    def _compute_residuals(self, measurement: Array) -> tuple[list[Array], ScalarOrArray]:
        residual = np.radians(measurement) - np.arctan2(*self.centre)
        wrapped_residual = (residual + math.pi) % (2 * math.pi) - math.pi
        return [wrapped_residual / self.scale], self.log_peak


@lru_cache(maxsize=16)
def _tabulate_von_mises_cdf(scale: float) -> tuple[Array, Array]:
    """Return evenly spaced errors, in radians, and the unnormalized trapezoidal CDF at each."""
    angles = np.linspace(-1, 1, 4001) * min(math.pi, 12 * scale)
    density = np.exp(-2 * (np.sin(angles / 2) / scale) ** 2)
    return angles, np.append(0, np.cumsum(density[1:] + density[:-1]))


def _integrate_squared_score(radii: Array, density: Array, jacobian: Array) -> float:
    """Return E[(d log p / dr)²] = 4 ∫ (d√p / dr)² J dr / ∫ p J dr, by the trapezoidal rule."""
    root_slope = np.gradient(np.sqrt(density), radii)
    weights = np.gradient(radii) * jacobian
    weights[[0, -1]] /= 2
    return float(4 * root_slope**2 @ weights / (density @ weights))
