"""The mutual information between the target's position x and one more measurement z,

    I(x; z) = E[log p(z | x) - log p(z)] = H(z) - H(z | x),

by nested quasi-Monte Carlo: sample N positions from the belief and a measurement at each, and
average the Kullback-Leibler divergence from the positions' prior weights to their posterior
weights. This needs only the sensor's distribution, but it cannot exceed log N. Near that limit,
H(z) of a scalar measurement comes from the m-spacing entropy estimator, and p(z) of a vector from
multiple importance sampling. The two outcomes of a binary measurement are summed, not sampled.

All samples are stratified, so that few suffice, and deterministic, so that two sensors are
compared on common random numbers.
"""

import math
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
lazy from scipy.special import digamma, ndtri

from .. import bayes
from .._utils import checks
from .._utils.arrays import Array
from ..belief import Belief
from ..densities import PointMassDensity
from ..densities.point_mass import R2_SEQUENCE_STEP
from ..distributions.base import Distribution
from ..sensors import Sensor, get_distribution, sample_measurements

#: The fractional parts of its multiples have low discrepancy and do not alias with a row of cells.
GOLDEN_RATIO_STEP = (math.sqrt(5) - 1) / 2
#: `information` uses the square of this many positions.
STRATA_PER_AXIS = 48
#: The positions are selected from a pool that is this many times as large.
POOL_FACTOR = 16
#: A binary measurement is cheap to evaluate, so it uses this many times as many positions.
BINARY_SAMPLE_FACTOR = 96
#: The nested estimate is biased low if a measurement leaves fewer effective positions than this.
MIN_EFFECTIVE_POSITIONS = 30
#: The local importance sample is a spiral of this many points, whose radii fall from the belief's
#: diameter to this fraction of it.
SPIRAL_POINT_COUNT = 320
MIN_SPIRAL_FRACTION = 1e-9
#: The m of the m-spacing entropy estimator.
SPACING_ORDER = 2
#: The floor of a log likelihood relative to the maximum. Its weight is negligible.
MIN_RELATIVE_LOG_LIKELIHOOD = -80.0


def information(belief: Belief, sensor: Sensor) -> float:
    """Estimate the mutual information between the target's position and one measurement.

    Parameters
    ----------
    belief : Belief
        The current distribution of the position.
    sensor : Sensor
        The sensor that would take the measurement.

    Returns
    -------
    float
        The expected reduction of the belief's entropy, in nats. It is deterministic, and within
        3% of the closed forms for Gaussian and binary measurements.
    """
    return InformationEstimator(belief, STRATA_PER_AXIS).estimate_information(sensor)


class InformationEstimator:
    """Estimates the mutual information of any number of sensors on one sample of a belief.

    `positions` is that sample, (strata_per_axis², 2), and `pool` the larger one that it comes from.
    """

    def __init__(self, belief: Belief, strata_per_axis: int) -> None:
        if not isinstance(belief, Belief):
            raise checks.build_error("belief", "a Belief, such as hunt.belief", belief)
        self._point_mass = belief.point_mass
        self._strata_per_axis = strata_per_axis
        count = strata_per_axis**2
        self.pool, _ = _sample_stratified(
            self._point_mass, self._point_mass.mass, POOL_FACTOR * count
        )
        self.positions = select_by_quantiles(self.pool, strata_per_axis)
        # The prior weights of the positions: one row, or after conditioning one per true position.
        self._weights = np.full((1, count), 1 / count)

    def condition_on_sensors(self, sensors: Sequence[Sensor]) -> None:
        """Make `estimate_nested_information` conditional on one measurement of each sensor."""
        count = len(self.positions)
        log_likelihoods = np.zeros((1, count))
        for seed, sensor in enumerate(sensors, start=1):
            distribution, measurements = _simulate_measurements(sensor, self.positions, seed)
            log_likelihoods = log_likelihoods + _compute_log_likelihoods(
                distribution, measurements, count
            )
        weights = np.exp(_subtract_row_maxima(log_likelihoods))
        self._weights = weights / weights.sum(axis=1, keepdims=True)

    def estimate_nested_information(self, sensor: Sensor) -> float:
        """Return the nested estimate alone, in nats: fast, but at most log(len(positions))."""
        distribution, measurements = _simulate_measurements(sensor, self.positions)
        if measurements.dtype == bool:
            return _compute_binary_information(distribution, self._weights)
        log_likelihoods = _compute_log_likelihoods(distribution, measurements, len(measurements))
        return _compute_mean_divergence(log_likelihoods, self._weights)

    def estimate_information(self, sensor: Sensor) -> float:
        """Return the information in nats, from the estimator that suits the measurement."""
        distribution, measurements = _simulate_measurements(sensor, self.positions)
        if measurements.dtype == bool:
            positions, weights = self._heavy_tailed_sample
            distribution = get_distribution(sensor, *positions.T.copy())
            return _compute_binary_information(distribution, weights[None])
        log_likelihoods = _compute_log_likelihoods(distribution, measurements, len(measurements))
        nested_estimate = _compute_mean_divergence(log_likelihoods, self._weights)
        if nested_estimate < math.log(len(measurements) / MIN_EFFECTIVE_POSITIONS):
            return nested_estimate
        if measurements.ndim == 1:
            conditional_entropy = -float(log_likelihoods.diagonal().mean())
            estimate = self._estimate_measurement_entropy(sensor) - conditional_entropy
        else:
            estimate = self._estimate_by_importance_sampling(sensor)
        if self._point_mass.discrete:  # the entropy of a discrete state bounds the information
            mass = self._point_mass.mass[self._point_mass.mass > 0]
            estimate = min(estimate, -float(mass @ np.log(mass)))
        return estimate if math.isfinite(estimate) else nested_estimate

    @cached_property
    def _heavy_tailed_sample(self) -> tuple[Array, Array]:
        """Positions from √mass, with importance weights: a rare detection may come from a tail."""
        root_mass = np.sqrt(self._point_mass.mass)
        count = BINARY_SAMPLE_FACTOR * len(self.positions)
        positions, cell_indices = _sample_stratified(self._point_mass, root_mass, count)
        weights = root_mass.take(cell_indices)
        return positions, weights / weights.sum()

    @cached_property
    def _independent_positions(self) -> Array:
        return self._point_mass.sample(len(self.pool), np.random.default_rng(0))

    def _estimate_measurement_entropy(self, sensor: Sensor) -> float:
        """Estimate H(z) of a scalar from m-spacings. Ties, as among integers, give -inf."""
        _, measurements = _simulate_measurements(sensor, self._independent_positions)
        ordered = np.sort(measurements).astype(float)
        spacings = ordered[SPACING_ORDER:] - ordered[:-SPACING_ORDER]
        mean_log_spacing = bayes.log_allow_zero(spacings).mean()
        return float(mean_log_spacing + digamma(len(ordered) + 1) - digamma(SPACING_ORDER))

    def _estimate_by_importance_sampling(self, sensor: Sensor) -> float:
        """Estimate E[log p(z | x) - log p(z)], with p(z) from multiple importance sampling.

        One proposal is the pool. The other is a log-uniform spiral around the true position, where
        the pool is too sparse. A point is weighted by their summed density (balance heuristic).
        """
        pool = self.pool
        true_positions = select_by_quantiles(pool, self._strata_per_axis // 3)
        diameter = float(np.hypot(*np.ptp(pool, axis=0)))
        spirals = true_positions[:, None] + _build_spiral(diameter)
        pool_density = self._point_mass.evaluate_pdf(pool)
        spiral_densities = self._point_mass.evaluate_pdf(spirals.reshape(-1, 2))
        spiral_densities = spiral_densities.reshape(len(true_positions), -1)
        _, measurements = _simulate_measurements(sensor, true_positions)
        log_ratios = []
        for position, measurement, spiral, spiral_density in zip(
            true_positions, measurements, spirals, spiral_densities, strict=True
        ):
            in_support = spiral_density > 0
            points = np.vstack([pool, spiral[in_support]])
            prior_density = np.append(pool_density, spiral_density[in_support])
            squared_radii = ((points - position) ** 2).sum(axis=1)
            squared_radii = np.maximum(squared_radii, (diameter * MIN_SPIRAL_FRACTION) ** 2)
            spiral_normalizer = -2 * math.pi * math.log(MIN_SPIRAL_FRACTION) * squared_radii
            proposal_density = len(pool) * prior_density + SPIRAL_POINT_COUNT / spiral_normalizer
            log_weights = bayes.log_allow_zero(prior_density / proposal_density)
            # Index 0 is the true position.
            distribution = get_distribution(sensor, *np.vstack([position, points]).T.copy())
            (log_likelihoods,) = _compute_log_likelihoods(
                distribution, measurement[None], len(points) + 1
            )
            log_evidence = bayes.log_sum_exp(log_likelihoods[1:] + log_weights)
            log_ratios.append(log_likelihoods[0] - log_evidence)
        return float(np.mean(log_ratios))


def _simulate_measurements(
    sensor: Sensor, positions: Array, seed: int = 0
) -> tuple[Distribution, Array]:
    """Return the sensor's distribution at `positions`, and one stratified measurement at each."""
    return sample_measurements(sensor, positions, LatinHypercubeGenerator(np.random.PCG64(seed)))


def _compute_log_likelihoods(
    distribution: Distribution, measurements: Array, position_count: int
) -> Array:
    """Return log p(z | x), (measurements, positions)."""
    log_likelihoods = distribution.compute_log_densities(measurements.astype(float))
    log_likelihoods = log_likelihoods.reshape(len(measurements), -1)
    if not log_likelihoods.max() < math.inf:
        raise ValueError(bayes.NON_FINITE_LIKELIHOOD_MESSAGE)
    return np.broadcast_to(log_likelihoods, (len(measurements), position_count))


def _subtract_row_maxima(log_likelihoods: Array) -> Array:
    relative = log_likelihoods - log_likelihoods.max(axis=1, keepdims=True)
    return np.maximum(relative, MIN_RELATIVE_LOG_LIKELIHOOD)


def _compute_mean_divergence(log_likelihoods: Array, weights: Array) -> float:
    """Return KL(posterior || prior) of the positions' weights, averaged over the measurements."""
    relative = _subtract_row_maxima(log_likelihoods)
    joint = np.exp(relative) * weights
    evidence = joint.sum(axis=1)
    divergences = np.einsum("ij,ij->i", joint, relative) / evidence - np.log(evidence)
    return max(float(divergences.mean()), 0.0)


def _compute_binary_information(distribution: Distribution, weights: Array) -> float:
    """Return H(z) - H(z | x) for z in {0, 1}, averaged over the rows of `weights`."""
    log_likelihoods = _compute_log_likelihoods(distribution, np.array([0, 1]), weights.shape[1])
    log_likelihoods = np.maximum(log_likelihoods, -checks.MAX_MAGNITUDE)  # 0 · -inf would be NaN
    likelihoods = np.exp(log_likelihoods)
    marginals = np.maximum(weights @ likelihoods.T, np.finfo(float).tiny)
    entropy = -(marginals * np.log(marginals)).sum(axis=1)
    conditional_entropy = -weights @ (likelihoods * log_likelihoods).sum(axis=0)
    return max(float((entropy - conditional_entropy).mean()), 0.0)


def _build_spiral(max_radius: float) -> Array:
    """Return offsets with log-uniform radii and golden-angle steps, (SPIRAL_POINT_COUNT, 2)."""
    indices = np.arange(0.5, SPIRAL_POINT_COUNT)
    radii = max_radius * MIN_SPIRAL_FRACTION ** (indices / SPIRAL_POINT_COUNT)
    offsets = radii * np.exp(2j * math.pi * GOLDEN_RATIO_STEP * indices)
    return np.column_stack([offsets.real, offsets.imag])


def _sample_stratified(
    point_mass: PointMassDensity, weights: Array, count: int
) -> tuple[Array, Array]:
    """Sample cells by stratified inversion of `weights`: points, (count, 2), and flat indices."""
    indices = np.arange(count)
    cumulative = weights.ravel().cumsum()
    quantiles = (indices + (0.5 + GOLDEN_RATIO_STEP * indices) % 1) / count
    cell_indices = cumulative.searchsorted(quantiles * cumulative[-1])
    centres, sizes = point_mass.get_cell_geometry(cell_indices)
    offsets = (0.5 + indices[:, None] * R2_SEQUENCE_STEP) % 1 - 0.5  # in cells
    # Uniform offsets would add size² / 12 to the variance. A tilt towards the mean cancels that.
    tilt = sizes * (point_mass.mean - centres) / np.maximum(4 * point_mass.variance, sizes**2)
    offsets += np.clip(tilt, -1, 1) * (0.25 - offsets**2)
    points = centres if point_mass.discrete else centres + sizes * offsets
    return points, cell_indices


def select_by_quantiles(points: Array, strata_per_axis: int) -> Array:
    """Split points into equal strata by x, then by y, and select one from each, (strata, 2)."""
    stratum_count = strata_per_axis**2
    stratum_size = len(points) // stratum_count
    points = points[np.linspace(0, len(points) - 1, stratum_size * stratum_count).astype(int)]
    strips = points[np.argsort(points[:, 0])].reshape(strata_per_axis, -1, 2)
    y_order = np.argsort(strips[..., 1])[..., None]
    strata = np.take_along_axis(strips, y_order, axis=1).reshape(stratum_count, stratum_size, 2)
    # Always selecting the median of a stratum would omit the tails.
    indices = np.arange(stratum_count)
    ranks = ((0.5 + GOLDEN_RATIO_STEP * indices) % 1 * stratum_size).astype(int)
    return strata[indices, ranks]


class LatinHypercubeGenerator(np.random.Generator):
    """Its uniform and Gaussian draws of shape (n, ...) are n quantiles, permuted in each column.

    The methods use `Any` because they override many NumPy overloads at once.
    """

    def random(self, size: Any = None, *_: Any, **__: Any) -> Any:
        shape = np.empty(size or ()).shape
        if not shape:
            return super().random()
        uniform_quantiles, _normal_quantiles = _compute_quantiles(shape[0])
        return self._permute_columns(uniform_quantiles, shape)

    def standard_normal(self, size: Any = None, *_: Any, **__: Any) -> Any:
        shape = np.empty(size or ()).shape
        if not shape:
            return super().normal()
        _uniform_quantiles, normal_quantiles = _compute_quantiles(shape[0])
        return self._permute_columns(normal_quantiles, shape)

    def normal(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
        return loc + scale * self.standard_normal(size or np.broadcast(loc, scale).shape)

    def _permute_columns(self, values: Array, shape: tuple[int, ...]) -> Array:
        return self.permuted(np.broadcast_to(values, shape[::-1]), axis=-1).T


@lru_cache(maxsize=8)
def _compute_quantiles(count: int) -> tuple[Array, Array]:
    """Return midpoint quantiles of U(0, 1), and those of N(0, 1) rescaled to unit variance."""
    uniform = np.arange(0.5, count) / count
    normal = ndtri(uniform)
    return uniform, normal / (normal.std() or 1)
