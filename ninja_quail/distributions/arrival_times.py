"""The time difference of arrival (TDOA) likelihood, with the emission time marginalized out.

Microphone i measures t_i = t₀ + delay_i + noise_i. The emission time t₀ has a flat prior, so

    p(t | x, y) = ∫ Π_i p_noise(t_i - delay_i - t₀) dt₀

depends only on time differences. For Gaussian noise it has a closed form in the scatter of the
per-microphone estimates t_i - delay_i of t₀. With outliers, it is approximated by a sum over sets
of inliers.
"""

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np
from numpy.typing import ArrayLike

from .._utils import checks
from .._utils.arrays import Array
from .base import (
    DEFAULT_OUTLIER_SCALE,
    LOG_TWO_PI,
    Distribution,
    LocationScaleDistribution,
    Measurement,
)
from .normal import Normal

#: Array elements processed at once: few enough to stay in the CPU cache.
CHUNK_SIZE = 65_536
#: In the mixture's log-sum-exp, terms are clipped to this many nats relative to the largest.
MIN_RELATIVE_LOG_TERM = -50


class ArrivalTimes(LocationScaleDistribution):
    """Arrival times in seconds, (microphones,), with NaN where a microphone detected nothing.

    `delays` holds each microphone's propagation delay at every position, and `sigma` is the timing
    noise, both in seconds. Each microphone is an outlier independently.
    """

    def __init__(
        self,
        delays: Sequence[Array],
        sigma: float,
        outliers: float = 0.0,
        outlier_scale: float = DEFAULT_OUTLIER_SCALE,
    ) -> None:
        # The common delay carries no information, so it must not count in `get_sigmas_per_cell`.
        self._mean_delay = reduce(np.add, delays) / len(delays)
        relative_delays = tuple(delay - self._mean_delay for delay in delays)
        super().__init__(relative_delays, sigma, outliers, outlier_scale)

    def log_density(self, reading: Array, margin: Array | None = None) -> Array:
        if not self.outliers:
            residuals, log_peak = self._compute_residuals(reading)
            scatter = np.einsum("i...,i...->...", residuals, residuals)
            if margin is not None:
                scatter = _shrink_scatter(scatter, margin)
            return log_peak - scatter / 2
        emission_times = self._estimate_emission_times(reading)
        count = len(emission_times)
        position_shape = emission_times.shape[1:]
        emission_times = emission_times.reshape(count, -1)
        margins = None if margin is None else np.broadcast_to(margin, position_shape).ravel()
        chunk_length = max(1, CHUNK_SIZE // count)
        log_chunks = []
        for start in range(0, emission_times.shape[1], chunk_length):
            chunk = slice(start, start + chunk_length)
            chunk_margins = None if margins is None else margins[chunk]
            log_chunks.append(self._evaluate_log_mixture(emission_times[:, chunk], chunk_margins))
        log_mixture = np.concatenate(log_chunks).reshape(position_shape)
        return log_mixture - (count - 1) * math.log(self.scale)

    def sample(self, rng: np.random.Generator) -> Array:
        delays = np.stack([delay + self._mean_delay for delay in self.centre], axis=-1)
        emission_time = rng.spawn(1)[0].random((*delays.shape[:-1], 1))
        noise = self._sample_noise(rng, delays.shape, 1)[..., 0]
        return emission_time + delays + self.scale * noise

    def accept(self, measurement: Measurement) -> Array | None:
        """Treat a masked time as missing for that microphone only."""
        if measurement is None or measurement is np.ma.masked:
            return None
        if isinstance(measurement, list | tuple):
            measurement = [math.nan if checks.is_masked(time) else time for time in measurement]
        return self.validate_measurement(measurement)

    def validate_measurement(self, measurement: ArrayLike) -> Array | None:
        times = checks.require_array("reading", measurement)
        if times.shape != (len(self.centre),) or (np.abs(times) > checks.MAX_MAGNITUDE).any():
            allowed = f"{len(self.centre)} times, one per microphone (NaN for a missing time)"
            raise checks.build_error("reading", allowed, measurement)
        # A single time gives no time difference.
        return times if np.isfinite(times).sum() > 1 else None

    def compute_log_density_bound(self, measurement: Array) -> float:
        count = int(np.isfinite(measurement).sum())
        return self._compute_log_peak(count, bound_outliers=self.outliers > 0)

    def compute_fisher_displacement(self, other: Distribution) -> list[Array] | None:
        if not isinstance(other, ArrivalTimes):
            return None
        # With the mean delay removed, the times act as independent scalar measurements.
        start, end = (
            Normal(np.array(times.centre), times.scale, times.outliers, times.outlier_scale)
            for times in (self, other)
        )
        displacement = start.compute_fisher_displacement(end)
        return displacement and list(displacement[0])

    def _estimate_emission_times(self, measurement: ArrayLike) -> Array:
        """Return (t_i - delay_i) / sigma, up to a common offset: (finite times, *positions)."""
        times = np.asarray(measurement, dtype=float)
        microphones = np.flatnonzero(np.isfinite(times))
        emission_times = np.empty((len(microphones), *self.centre[0].shape))
        for row, microphone in enumerate(microphones):
            relative_time = times[microphone] - times[microphones[0]]
            np.subtract(relative_time, self.centre[microphone], out=emission_times[row, ...])
        emission_times *= 1 / self.scale
        return emission_times

    def _compute_log_peak(self, count: int, bound_outliers: bool = False) -> float:
        """Return the peak Gaussian log density of `count` times, or a bound for the mixture."""
        per_microphone = -LOG_TWO_PI / 2 - math.log(self.scale)
        return (count - 1) * per_microphone - (0 if bound_outliers else math.log(count) / 2)

    def _compute_residuals(self, measurement: Array) -> tuple[Array, float]:
        residuals = self._estimate_emission_times(measurement)
        residuals -= residuals.mean(axis=0)
        return residuals, self._compute_log_peak(len(residuals))

    def _evaluate_log_mixture(self, emission_times: Array, margin: Array | None) -> Array:
        """Sum over inlier sets. `emission_times` is (microphones, positions), in sigmas.

        For each set the integral over t₀ is Gaussian, because the outlier density is nearly
        constant across the inliers' peak. Only sets that are contiguous in sorted order are summed.
        The omitted sets hold a fraction of about `outliers / outlier_scale` per microphone.
        """
        sorted_times = np.sort(emission_times, axis=0)
        count = len(sorted_times)
        outliers = self.outliers
        log_outlier_peak = math.log(outliers / (math.pi * self.outlier_scale))
        log_kernels = _sum_log_cauchy_kernels(sorted_times / self.outlier_scale)
        # The term with no inlier has nearly the shape of those with one, and is merged into them.
        log_single_weight = math.log(1 - outliers + outliers / count)
        log_terms = [log_kernels + (count - 1) * log_outlier_peak + log_single_weight]
        # Welford's update extends the mean and scatter of every window by one microphone.
        mean = sorted_times
        scatter = np.zeros_like(sorted_times)
        for inlier_count in range(2, count + 1):
            deviation = sorted_times[inlier_count - 1 :] - mean[:-1]
            mean = mean[:-1] + deviation / inlier_count
            scatter = scatter[:-1] + deviation * deviation * (1 - 1 / inlier_count)
            effective_scatter = scatter
            if margin is not None:
                window_margin = margin * min(1, math.sqrt(2 * inlier_count / count))
                effective_scatter = _shrink_scatter(scatter, window_margin)
            log_weight = (count - inlier_count) * log_outlier_peak
            log_weight += inlier_count * math.log1p(-outliers)
            log_weight -= ((inlier_count - 1) * LOG_TWO_PI + math.log(inlier_count)) / 2
            log_kernels_at_median = log_kernels[inlier_count // 2 :][: len(mean)]
            log_terms.append(log_kernels_at_median + log_weight - effective_scatter / 2)
        peak = np.max([term.max(axis=0) for term in log_terms], axis=0)
        relative_terms = (np.maximum(term - peak, MIN_RELATIVE_LOG_TERM) for term in log_terms)
        total = sum(np.exp(term).sum(axis=0) for term in relative_terms)
        return peak + np.log(total)


def _sum_log_cauchy_kernels(values: Array) -> Array:
    """Return -Σ_j log(1 + (values[i] - values[j])²) for each i along the first axis."""
    total = np.zeros_like(values)
    for lag in range(1, len(values)):
        term = np.log1p((values[lag:] - values[:-lag]) ** 2)
        total[lag:] -= term
        total[:-lag] -= term
    return total


def _shrink_scatter(scatter: Array, margin: Array) -> Array:
    """Return the sum of squared residuals after reducing their norm by `margin`, down to 0."""
    return np.maximum(np.sqrt(scatter) - margin, 0) ** 2
