"""Estimation of a track's motion model: one random walk, or two with Markov switching.

The switching model has four parameters: the step sigma and the mean dwell time of each mode
(resting, moving). The grid filter needs seconds per likelihood evaluation, so the likelihood is
approximated for hundreds of parameter vectors at once. The measurements are linearized about a
reference path, and filtered by a Gaussian-sum filter of the GPB2 type (second-order generalized
pseudo-Bayesian). It has four components: (resting, moving) × (inlier epoch, outlier epoch). Each
epoch branches every component into all four, and merges the branches by moment matching.
Epochs that mix inliers and outliers are neglected.

The parameters maximize this likelihood times a weak prior. Two modes are selected if they lower
the Bayesian information criterion (BIC):

    log L(two modes) - penalty of the dwell prior - log L(one mode) > (3 / 2) · log(epoch count).
"""

import math
from collections.abc import Callable, Sequence
from itertools import combinations, product
from typing import NamedTuple

import numpy as np

from ..._utils.arrays import Array
from ...distributions.base import DEFAULT_OUTLIER_SCALE, LOG_TWO_PI
from ...experiments.learning import Learned, PeakSamples
from ...motion import Behaviours, RandomWalk
from .noise import SensorMeasurement

#: The smallest step that is tried, as a fraction of the median position error of an epoch.
MIN_STEP_FRACTION = 0.003
#: The spacing of the initial grid search in log(step sigma), for one mode and for two.
ONE_MODE_SPACING = 0.25
TWO_MODE_SPACING = 1.2
#: The pattern search ends when its step in the log parameters is below this tolerance.
SEARCH_STEP_TOLERANCE = 0.2
MAX_SEARCH_ITERATIONS = 12
#: The log-normal prior of a dwell time: its median in median time steps, and its log sigma.
PRIOR_DWELL_STEPS = 10
PRIOR_LOG_DWELL_SIGMA = 2.0
#: Measurements cannot distinguish a tiny step from none, so the prior favours a larger resting
#: sigma, by this many nats per factor of e.
PRIOR_LOG_SIGMA_SLOPE = 0.5
#: Step sigmas that differ by a smaller factor give practically the same track.
MAX_SIMILAR_SIGMA_RATIO = 1.4
#: The search spans at least this range of log(step sigma), however precise the measurements are.
MIN_LOG_SIGMA_RANGE = 5
#: In nats. The pattern search halves its step when an iteration gains less.
MIN_SEARCH_GAIN = 1
#: Keeps the log of a probability finite.
MIN_PROBABILITY = 1e-300
#: Keeps `exp` off its slow path for tiny results.
MIN_RELATIVE_LOG_WEIGHT = -100


class LinearizedEpoch(NamedTuple):
    """The whitened measurements of an epoch: residuals = jacobian @ (position - reference) + noise.

    A QR decomposition reduces them to at most two rows, which are a sufficient statistic.

    Attributes
    ----------
    dt : time since the previous epoch
    reference : the linearization point, (2,)
    jacobian : shape (at most 2, 2)
    residuals : shape (at most 2,)
    residual_sum_of_squares : the part that no position can explain
    dimension : the number of scalar measurements before the reduction
    log_inlier_probability, log_outlier_probability : that all measurements are inliers, or outliers
    """

    dt: float
    reference: Array
    jacobian: Array
    residuals: Array
    residual_sum_of_squares: float
    dimension: int
    log_inlier_probability: float
    log_outlier_probability: float

    @classmethod
    def from_measurements(
        cls,
        dt: float,
        measurements: Sequence[SensorMeasurement],
        reference: Array,
        difference_step: float,
    ) -> LinearizedEpoch:
        """Linearize about `reference` by forward differences."""
        x, y = reference[:, None] + difference_step * np.array([[0, 1, 0], [0, 0, 1]])
        blocks = (measurement.compute_residuals(x, y) for measurement in measurements)
        samples = np.vstack([np.empty((0, 3)), *blocks])
        rotation, jacobian = np.linalg.qr((samples[:, :1] - samples[:, 1:]) / difference_step)
        residuals = samples[:, 0]
        reduced = rotation.T @ residuals
        sum_of_squares = max(float(residuals @ residuals - reduced @ reduced), 0)
        outlier_probabilities = np.array(
            [sensor.outliers for sensor, _, records in measurements for _ in records]
        )
        log_inlier = np.log1p(-outlier_probabilities).sum()
        floored_probabilities = np.maximum(outlier_probabilities, MIN_PROBABILITY)
        log_outlier = np.log(floored_probabilities).sum()
        dimension = len(samples)
        return cls(
            dt, reference, jacobian, reduced, sum_of_squares, dimension, log_inlier, log_outlier
        )


class EpochSwitchingBehaviours(Behaviours):
    """Switches mode once per epoch, however long the gap, as `compute_log_likelihoods` assumes.

    The smoother must apply the model for which the sigmas and the dwell times were estimated.
    """

    def count_intervals(self, dt: float) -> int:
        return 1


class MotionEstimate(NamedTuple):
    """A fitted motion model.

    Attributes
    ----------
    step_sigmas : resting and moving; they are equal for one mode
    note_template : the line for the report, with {} for each of `dwell_times`
    """

    motion: RandomWalk | Behaviours
    step_sigmas: tuple[float, float]
    note_template: str
    dwell_times: tuple[float, ...] = ()

    def format_note(self, in_seconds: bool) -> str:
        """Return the line for the report. Numeric times have an unknown unit, not seconds."""
        durations = (
            _format_duration(dwell_time) if in_seconds else f"{float(f'{dwell_time:.3g}'):,g}"
            for dwell_time in self.dwell_times
        )
        return self.note_template.format(*durations)

    def is_similar(self, estimate: MotionEstimate) -> bool:
        ratios = np.divide(self.step_sigmas, estimate.step_sigmas)
        log_ratios = np.log(ratios)
        return bool(np.abs(log_ratios).max() < math.log(MAX_SIMILAR_SIGMA_RATIO))


class _GaussianMixture(NamedTuple):
    """The log weight, mean (x, y) and covariance (xx, xy, yy) of each component."""

    log_weight: Array
    x: Array
    y: Array
    xx: Array
    xy: Array
    yy: Array


def estimate_motion(epochs: Sequence[LinearizedEpoch], area_width: float) -> MotionEstimate:
    """Fit one mode and two modes, and select by BIC. `area_width` is that of the search area."""
    median_dt = float(np.median([epoch.dt for epoch in epochs[1:]]))
    # The norm of a whitened Jacobian is about 1 / position error.
    precision = np.median([np.linalg.norm(epoch.jacobian) for epoch in epochs if epoch.dimension])
    max_log_sigma = math.log(area_width / math.sqrt(median_dt))  # one step crosses the whole area
    min_sigma = MIN_STEP_FRACTION / max(precision, 1 / area_width) / math.sqrt(median_dt)
    min_log_sigma = min(math.log(min_sigma), max_log_sigma - MIN_LOG_SIGMA_RANGE)
    prior_log_dwell = math.log(PRIOR_DWELL_STEPS * median_dt)

    def compute_log_posterior(log_parameters: Array) -> Array:
        dwell_scores = (log_parameters[:, 2:] - prior_log_dwell) / PRIOR_LOG_DWELL_SIGMA
        dwell_penalty = np.square(dwell_scores).sum(axis=1) / 2
        log_prior = PRIOR_LOG_SIGMA_SLOPE * log_parameters[:, 0] - dwell_penalty
        return compute_log_likelihoods(epochs, np.exp(log_parameters), area_width) + log_prior

    # One mode is the special case of two equal sigmas.
    log_sigmas = np.arange(min_log_sigma, max_log_sigma, ONE_MODE_SPACING)
    log_dwells = np.full((len(log_sigmas), 2), prior_log_dwell)
    one_mode_scores = compute_log_posterior(np.column_stack([log_sigmas, log_sigmas, log_dwells]))

    sigma_pairs = combinations(np.arange(min_log_sigma, max_log_sigma, TWO_MODE_SPACING), 2)
    candidates = np.array([(*pair, prior_log_dwell, prior_log_dwell) for pair in sigma_pairs])
    min_log_dwell = math.log(median_dt)  # a dwell lasts at least one time step
    lower_bounds = [min_log_sigma, min_log_sigma, min_log_dwell, min_log_dwell]
    upper_bounds = [max_log_sigma, max_log_sigma, np.inf, np.inf]
    optimum, two_mode_score = _maximize_by_pattern_search(
        compute_log_posterior, candidates, lower_bounds, upper_bounds
    )

    # The comparison excludes the prior on sigma.
    one_mode_fit = (one_mode_scores - PRIOR_LOG_SIGMA_SLOPE * log_sigmas).max()
    two_mode_fit = two_mode_score - PRIOR_LOG_SIGMA_SLOPE * optimum[0]
    bic_penalty = 3 / 2 * math.log(len(epochs))  # for three more parameters
    if two_mode_fit - one_mode_fit > bic_penalty:
        return _build_two_mode_estimate(optimum)
    return _build_one_mode_estimate(PeakSamples(log_sigmas, one_mode_scores))


def compute_log_likelihoods(
    epochs: Sequence[LinearizedEpoch], parameters: Array, initial_sigma: float
) -> Array:
    """Return the Gaussian-sum log likelihood of each row of `parameters`, (count, 4).

    A row holds the step sigmas of the two modes, then their mean dwell times. `initial_sigma` is
    the standard deviation of the prior around the first reference point.
    """
    variance_rates = parameters[:, None, :2] ** 2
    dwell_times = parameters[:, 2:]
    stationary = dwell_times / dwell_times.sum(axis=1, keepdims=True)
    total_rate = (1 / dwell_times).sum(axis=1)[:, None, None]
    # Arrays are [candidate, component], and after prediction [candidate, component, next mode].
    is_same_mode = np.eye(2).repeat(2, axis=0)
    ones = np.ones((len(parameters), 4))
    initial_moments = *epochs[0].reference, initial_sigma**2, 0, initial_sigma**2
    initial_log_weight = np.log(stationary / 2).repeat(2, axis=1)
    mixture = _GaussianMixture(initial_log_weight, *(value * ones for value in initial_moments))
    for epoch in epochs:
        log_weight, x, y, xx, xy, yy = (values[..., None] for values in mixture)
        # The transition probabilities of a two-state continuous-time Markov chain.
        decay = np.expm1(-total_rate * epoch.dt)
        switching = is_same_mode + (is_same_mode - stationary[:, None]) * decay
        variance = variance_rates * epoch.dt
        log_weight = log_weight + np.log(switching + MIN_PROBABILITY)
        predicted = _GaussianMixture(log_weight, x, y, xx + variance, xy, yy + variance)
        mixture = _merge_branches(
            _update_inlier(predicted, epoch), _update_outlier(predicted, epoch)
        )
    return np.logaddexp.reduce(mixture.log_weight, axis=1)


def _update_inlier(mixture: _GaussianMixture, epoch: LinearizedEpoch) -> _GaussianMixture:
    """Apply the Kalman update sequentially, one scalar measurement at a time."""
    log_weight, x, y, xx, xy, yy = mixture
    log_normalizer = (epoch.residual_sum_of_squares + epoch.dimension * LOG_TWO_PI) / 2
    log_weight = log_weight + (epoch.log_inlier_probability - log_normalizer)
    reference_x, reference_y = epoch.reference
    rows = zip(epoch.jacobian.tolist(), epoch.residuals.tolist(), strict=True)
    for (slope_x, slope_y), residual in rows:
        innovation = residual - slope_x * (x - reference_x) - slope_y * (y - reference_y)
        cross_x = slope_x * xx + slope_y * xy  # covariance of the state with the measurement
        cross_y = slope_x * xy + slope_y * yy
        variance = 1 + np.maximum(slope_x * cross_x + slope_y * cross_y, 0)  # of the innovation
        log_weight = log_weight - (innovation**2 / variance + np.log(variance)) / 2
        x = x + cross_x * innovation / variance
        y = y + cross_y * innovation / variance
        # P - K S Kᵀ cancels catastrophically when a precise measurement follows a long step.
        determinant = np.maximum(xx * yy - xy**2, 0)
        xx = (xx + determinant * slope_y**2) / variance
        xy = (xy - determinant * slope_x * slope_y) / variance
        yy = (yy + determinant * slope_x**2) / variance
    return _GaussianMixture(log_weight, x, y, xx, xy, yy)


def _update_outlier(mixture: _GaussianMixture, epoch: LinearizedEpoch) -> _GaussianMixture:
    """Weight by the multivariate Cauchy density of the innovations. The state is unchanged."""
    reference_x, reference_y = epoch.reference
    sum_of_squares = np.array(epoch.residual_sum_of_squares)
    rows = zip(epoch.jacobian.tolist(), epoch.residuals.tolist(), strict=True)
    for (slope_x, slope_y), residual in rows:
        predicted = slope_x * (mixture.x - reference_x) + slope_y * (mixture.y - reference_y)
        sum_of_squares = sum_of_squares + (residual - predicted) ** 2
    exponent = (1 + epoch.dimension) / 2
    log_peak = (
        math.lgamma(exponent)
        - exponent * math.log(math.pi)
        - epoch.dimension * math.log(DEFAULT_OUTLIER_SCALE)
    )
    log_density = log_peak - exponent * np.log1p(sum_of_squares / DEFAULT_OUTLIER_SCALE**2)
    log_weight = mixture.log_weight + epoch.log_outlier_probability + log_density
    return mixture._replace(log_weight=log_weight)


def _merge_branches(inlier: _GaussianMixture, outlier: _GaussianMixture) -> _GaussianMixture:
    """Merge over the previous component by moment matching, leaving four components."""
    branches = np.empty((6, *inlier.log_weight.shape, 2))
    for values, inlier_values, outlier_values in zip(branches, inlier, outlier, strict=True):
        values[..., 0], values[..., 1] = inlier_values, outlier_values
    log_weight, x, y, xx, xy, yy = branches.reshape(6, -1, 4, 4)  # [candidate, previous, next]
    max_log_weight = log_weight.max(axis=1, keepdims=True)
    relative_log_weight = np.maximum(log_weight - max_log_weight, MIN_RELATIVE_LOG_WEIGHT)
    weights = np.exp(relative_log_weight)
    total_weight = weights.sum(axis=1, keepdims=True)

    def compute_mean(values: Array) -> Array:
        return np.einsum("mbk,mbk->mk", weights, values) / total_weight[:, 0]

    mean_x, mean_y = compute_mean(x), compute_mean(y)
    dx, dy = x - mean_x[:, None], y - mean_y[:, None]
    covariance = compute_mean(xx + dx * dx), compute_mean(xy + dx * dy), compute_mean(yy + dy * dy)
    merged_log_weight = (max_log_weight + np.log(total_weight))[:, 0]
    return _GaussianMixture(merged_log_weight, mean_x, mean_y, *covariance)


def _maximize_by_pattern_search(
    objective: Callable[[Array], Array],
    candidates: Array,
    lower_bounds: list[float],
    upper_bounds: list[float],
) -> tuple[Array, float]:
    """Return the best point and its value, starting from the best of `candidates`, (count, 4).

    Each iteration evaluates the 3⁴ stencil in one call. A gain below 1 halves the step.
    """
    stencil = np.array(list(product((0, -1, 1), repeat=4)))  # row 0 is the centre
    step = TWO_MODE_SPACING / 2
    best = candidates[objective(candidates).argmax()]
    for _ in range(MAX_SEARCH_ITERATIONS):
        points = np.clip(best + step * stencil, lower_bounds, upper_bounds)
        values = objective(points)
        best = points[values.argmax()]
        if values.max() < values[0] + MIN_SEARCH_GAIN:
            step /= 2
        if step < SEARCH_STEP_TOLERANCE:
            break
    return best, float(values.max())


def _build_two_mode_estimate(log_parameters: Array) -> MotionEstimate:
    if not log_parameters[0] < log_parameters[1]:  # the mode with the smaller sigma is "resting"
        log_parameters = log_parameters[[1, 0, 3, 2]]
    resting_sigma, moving_sigma, resting_dwell, moving_dwell = np.exp(log_parameters).tolist()
    note = (
        f"learned two behaviours: resting with step sigma {resting_sigma:.3g}, for {{}} at a "
        f"time on average, and moving with {moving_sigma:.3g}, for {{}}"
    )
    walks = {"resting": RandomWalk(resting_sigma), "moving": RandomWalk(moving_sigma)}
    motion = EpochSwitchingBehaviours(walks, {"resting": resting_dwell, "moving": moving_dwell})
    step_sigmas = resting_sigma, moving_sigma
    return MotionEstimate(motion, step_sigmas, note, (resting_dwell, moving_dwell))


def _build_one_mode_estimate(samples: PeakSamples) -> MotionEstimate:
    posterior = Learned.from_peak("step_sigma", samples, logarithmic=True)
    low, high = posterior.interval(0.9)
    sigma = min(max(posterior.best, low), high)  # a skewed posterior may peak outside its interval
    note = f"learned step sigma {sigma:.3g} (90%: {low:.3g} to {high:.3g}); one walk fits best"
    return MotionEstimate(RandomWalk(sigma), (sigma, sigma), note)


def _format_duration(seconds: float) -> str:
    for unit, unit_seconds in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:.3g} {unit}"
    return f"{seconds:.3g} seconds"
