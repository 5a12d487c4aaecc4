"""Calibration of the measurement model on trials with known positions, in two stages.

1. The bias, scale, sigma and outlier probability of each kind of measurement are fitted by maximum
   a posteriori estimation with weak priors.
2. Errors within a fix are correlated, so regions are too small even with the right noise. Conformal
   calibration corrects that. A new fix is exchangeable with the n trials, so regions that are
   scaled to contain k of them contain it with probability k / (n + 1), and

       k = ⌈0.95 · (n + 1)⌉

   gives 95% coverage. Tracks are scaled by a factor on sigma. Fixes also get a Gaussian
   displacement that is common to all their measurements.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.ndimage import gaussian_filter
lazy from scipy.optimize import minimize

from ..._utils.arrays import Array, Point
from ...belief import Belief
from ...densities import PointMassDensity
from ...distributions.arrival_times import ArrivalTimes
from ...distributions.normal import Normal, Normal2D, VonMises
from ..readers.dataset import Dataset
from ..readers.rows import MeasurementRecord
from ..settings import MEASUREMENT_KINDS
from .estimate import REGION_PROBABILITY, MeasurementSet, contains_point, trace_region
from .noise import (
    DEFAULT_OUTLIER_PROBABILITY,
    MAD_TO_SIGMA,
    MeasurementModel,
    NoiseParameters,
    PathLossModel,
    average_repeats,
    compute_differences,
)
from .search_area import SearchArea

MIN_MEASUREMENTS_PER_KIND = 8
#: The standard deviation of the Gaussian prior on the scale of ranges, around 1.
PRIOR_SCALE_SIGMA = 0.2
#: With fewer trials, k exceeds n: even covering all of them does not give 95%.
MIN_TRIAL_COUNT = 19
#: The range of the sigma factor, and the ratio between the factors that are tried for fixes.
MIN_SIGMA_FACTOR = 0.49
MAX_SIGMA_FACTOR = 8.0
SIGMA_FACTOR_STEP = math.sqrt(2)
#: The sigma factor of a track, and the displacement of a fix, are found to within this ratio.
SEARCH_RATIO_TOLERANCE = 1.05
#: The initial and the smallest estimate of d log(region size) / d log(sigma factor) for a track.
INITIAL_SLOPE = 0.7
MIN_SLOPE = 0.2
#: A displacement is convolved on bins of this fraction of its sigma, up to a count per side.
BIN_SIZE_FRACTION = 0.2
MAX_BINS_PER_SIDE = 200
#: The first and the largest displacement sigma that is tried, in median region widths.
INITIAL_DISPLACEMENT_WIDTHS = 0.15
MAX_DISPLACEMENT_WIDTHS = 30

#: The records of each trial, which share a true position and a time.
type TrialRecords = Sequence[Sequence[MeasurementRecord]]
type SolvedTrial = tuple[MeasurementSet, Belief]


def fit_noise(model: MeasurementModel, trials: TrialRecords) -> MeasurementModel:
    """Return the model with the path loss and the noise of each kind fitted to `trials`."""
    rssi_records = [record for trial in trials for record in trial if record.kind == "rssi"]
    if len(rssi_records) >= MIN_MEASUREMENTS_PER_KIND:
        path_loss = PathLossModel.from_trials(rssi_records, model.settings.exponent)
        model = replace(model, path_loss=path_loss)
    # Detecting repeats needs a preliminary sigma.
    preliminary_model = replace(model, calibrated_noise=_fit_all_kinds(model, trials))
    averaged_trials = [average_repeats(trial, preliminary_model) for trial in trials]
    averages = [record for trial in averaged_trials for record in trial]
    if not any(record.repeats for record in averages):
        return preliminary_model
    noise_by_kind = {
        kind: _add_repeat_variance(noise, [record for record in averages if record.kind == kind])
        for kind, noise in _fit_all_kinds(model, averaged_trials).items()
    }
    return replace(model, calibrated_noise=noise_by_kind)


def format_calibration_report(
    model: MeasurementModel, trials: Dataset, trial_count: int
) -> list[str]:
    """Return the report lines. `trial_count` is the n of the conformal calibration."""
    file_name = trials.path.name
    lines = [f"skipped line {line} of {file_name}: {reason}" for line, reason in trials.skipped]
    for kind, noise in model.calibrated_noise.items():
        bias = ", ".join(f"{value:.4g}" for value in np.ravel(noise.bias))
        terms = [] if kind in ("arrival", "rssi") else [f"bias {bias}"]
        if kind == "rssi":
            terms.append(str(model.path_loss))
        if kind == "range":
            terms.append(f"scale {noise.scale:.4g}")
        terms += [f"sigma {noise.sigma:.4g}", f"outliers {noise.outliers:.1%}"]
        if noise.repeat_sigma:
            effective_count = (noise.sigma / noise.compute_sigma_of_mean(10)) ** 2
            terms.append(f"ten repeats are worth {effective_count:.2g}")
        lines.append(f"calibrated {'signal' if kind == 'rssi' else kind}s: {', '.join(terms)}")
    scaling = f"each sigma times {model.sigma_factor:.3g}"
    if model.displacement_sigma:
        scaling += f", and a shared displacement of {model.displacement_sigma:.3g}"
    lines.append(f"regions are sized on {trial_count} trials: {scaling}")
    if trial_count < MIN_TRIAL_COUNT:
        lines.append(
            f"{trial_count} trials are too few to promise 95%, and vouch for only "
            f"{trial_count / (trial_count + 1):.0%}: at least {MIN_TRIAL_COUNT} are needed"
        )
    return lines


# Stage 1: noise parameters


def _fit_all_kinds(model: MeasurementModel, trials: TrialRecords) -> dict[str, NoiseParameters]:
    noise_by_kind = {}
    for kind in MEASUREMENT_KINDS:
        min_size = 2 if kind == "arrival" else 1  # a single arrival time has no information
        groups = [[record for record in trial if record.kind == kind] for trial in trials]
        groups = [group for group in groups if len(group) >= min_size]
        if 0 < (count := sum(map(len, groups))) < MIN_MEASUREMENTS_PER_KIND:
            raise ValueError(
                f"--calibrate needs at least {MIN_MEASUREMENTS_PER_KIND} {kind} measurements, with "
                f"repeats counted once, got {count}. 95% coverage needs {MIN_TRIAL_COUNT} trials"
            )
        if groups:
            noise_by_kind[kind] = _fit_kind(kind, groups, model)
    return noise_by_kind


def _fit_kind(kind: str, trials: TrialRecords, model: MeasurementModel) -> NoiseParameters:
    likelihood = _TrialLikelihood(kind, trials, model)
    residuals = likelihood.residuals
    mean_distance = likelihood.distances.mean()
    median = np.median(residuals, axis=0)
    robust_sigma = MAD_TO_SIGMA * np.median(np.abs(residuals - median)) or np.std(residuals)
    if robust_sigma < 1e-12:
        raise ValueError(f"the {kind} residuals of --calibrate are all equal, so sigma would be 0")

    def decode_parameters(parameters: Array) -> NoiseParameters:
        """Decode (log sigma, outlier logit, bias, second bias component or scale).

        They are in units of `robust_sigma`, so that the optimizer is independent of the unit.
        """
        sigma = robust_sigma * math.exp(parameters[0])
        outliers = model.settings.outliers
        if outliers is None:
            outliers = 0.5 / (1 + math.exp(2 - parameters[1]))
        if kind == "rssi":  # the levels absorb any bias
            return NoiseParameters(sigma, outliers)
        bias = median + robust_sigma * (parameters[2:] if kind == "position" else parameters[2])
        scale_error = robust_sigma * parameters[3] / mean_distance if kind == "range" else 0.0
        return NoiseParameters(sigma, outliers, bias - scale_error * mean_distance, 1 + scale_error)

    def compute_negative_log_posterior(parameters: Array) -> float:
        noise = decode_parameters(parameters)
        log_likelihood = likelihood.compute_log_densities(noise).sum()
        # A beta prior, worth one outlier in 20 more measurements: a few trials without outliers do
        # not show that there are none.
        log_outlier_prior = 0.0
        if outliers := noise.outliers:
            inlier_count = 1 / DEFAULT_OUTLIER_PROBABILITY - 1
            log_outlier_prior = math.log(outliers) + inlier_count * math.log1p(-outliers)
        # These fix the parameters that the trials do not determine.
        ridge_penalty = 1e-3 * parameters @ parameters
        scale_penalty = ((noise.scale - 1) / PRIOR_SCALE_SIGMA) ** 2 / 2
        return float(ridge_penalty + scale_penalty - log_outlier_prior - log_likelihood)

    bounds = [(-5, 5), (-8, 8), (-50, 50), (-50, 50)]
    result = minimize(compute_negative_log_posterior, np.zeros(4), method="L-BFGS-B", bounds=bounds)
    return decode_parameters(result.x)


class _TrialLikelihood:
    """The likelihood of one kind of measurement. `distances` are the true slant ranges."""

    def __init__(self, kind: str, trials: TrialRecords, model: MeasurementModel) -> None:
        records = [record for trial in trials for record in trial]
        self._kind = kind
        self._model = model
        self._records = records
        self._offsets = np.array(
            [np.array(record.true_position) - record.position for record in records]
        )
        self._values = np.array(
            [record.rebase_value(trial[0]) for trial in trials for record in trial]
        )
        self._split_indices = np.cumsum([len(trial) for trial in trials])[:-1]
        horizontal_distances = np.hypot(*self._offsets.T)
        self.distances = np.hypot(horizontal_distances, [record.height for record in records])

    @cached_property
    def residuals(self) -> Array:
        """Measured minus true values: (count,), or (count, 2) for positions."""
        if self._kind == "bearing":  # unwrapped around their circular mean
            errors = np.radians(self._values) - np.arctan2(*self._offsets.T)
            circular_mean = np.angle(np.exp(1j * errors).sum())
            deviations = np.angle(np.exp(1j * (errors - circular_mean)))
            return np.degrees(circular_mean + deviations)
        if self._kind == "arrival":
            emission_times = self._values - self.distances / self._model.speed
            trials = np.split(emission_times, self._split_indices)
            return np.concatenate([times - np.median(times) for times in trials])
        if self._kind == "rssi":
            return self._model.path_loss.compute_residuals(self._records)
        return self._values - self.distances if self._kind == "range" else -self._offsets

    def compute_log_densities(self, noise: NoiseParameters) -> Array:
        dx, dy = self._offsets.T
        sigma, outliers = noise.sigma, noise.outliers
        if self._kind == "bearing":
            return VonMises(dx, dy, sigma, outliers).log_density(self._values - noise.bias)
        if self._kind == "range":
            expected = noise.bias + noise.scale * self.distances
            return Normal(expected, sigma, outliers).log_density(self._values)
        if self._kind == "rssi":
            return Normal(0, sigma, outliers).log_density(self.residuals)
        if self._kind == "position":
            return Normal2D(dx, dy, sigma**2 * np.eye(2), outliers).log_density(-noise.bias)
        trial_delays = np.split(self.distances / self._model.speed, self._split_indices)
        trial_times = np.split(self._values, self._split_indices)
        return np.concatenate(
            [
                ArrivalTimes(list(delays[:, None]), sigma, outliers).log_density(times)
                for delays, times in zip(trial_delays, trial_times, strict=True)
            ]
        )


def _add_repeat_variance(
    noise: NoiseParameters, averages: Sequence[MeasurementRecord]
) -> NoiseParameters:
    """Convert the noise of averages to that of single measurements, by variance components."""
    clusters = [compute_differences(mean.repeats, mean) for mean in averages if mean.repeats]
    if not clusters:
        return noise
    degrees_of_freedom = sum(deviations.size - deviations.shape[1] for deviations in clusters)
    sum_of_squares = sum(np.square(deviations).sum() for deviations in clusters)
    repeat_sigma = math.sqrt(sum_of_squares / degrees_of_freedom)
    mean_inverse_count = np.mean([1 / (len(mean.repeats) or 1) for mean in averages])
    shared_variance = max(noise.sigma**2 - repeat_sigma**2 * mean_inverse_count, 0)
    sigma = math.sqrt(shared_variance + repeat_sigma**2)
    return replace(noise, sigma=sigma, repeat_sigma=repeat_sigma)


# Stage 2: conformal scaling of the regions


class _RegionScaling(NamedTuple):
    median_area: float
    sigma_factor: float
    displacement_sigma: float


def count_allowed_misses(trial_count: int) -> int:
    """Return n - k: how many trials may be outside their regions."""
    return max(trial_count - math.ceil(REGION_PROBABILITY * (trial_count + 1) - 1e-9), 0)


def compute_nonconformity(belief: Belief, true_position: Point) -> float:
    """Return a score that is 0 at the posterior's peak and 1 on the boundary of its 95% region.

    For a Gaussian, it is the factor by which the region must be scaled to reach the truth.
    """
    density = belief.point_mass
    boundary_density = belief.region(REGION_PROBABILITY).threshold
    peak_density = density.density.max()
    true_density = max(density.evaluate_pdf(np.array([true_position]))[0], 1e-300)
    log_ratio = math.log(peak_density / true_density)
    return math.sqrt(log_ratio / math.log(peak_density / boundary_density))


def calibrate_sigma_factor(
    model: MeasurementModel, compute_scores: Callable[[MeasurementModel], list[float]]
) -> MeasurementModel:
    """Return the model with about the smallest sigma factor, from 1, that gives 95% coverage.

    `compute_scores` returns the nonconformity of each trial. It filters all of them, so the root of
    log(k-th smallest score) is found by a bracketed secant method, in log(sigma factor).
    """
    low, high = 0.0, math.log(MAX_SIGMA_FACTOR)
    tolerance = math.log(SEARCH_RATIO_TOLERANCE)
    log_factor = 0.0
    slope = INITIAL_SLOPE
    previous: tuple[float, float] | None = None
    while True:
        scores = sorted(compute_scores(replace(model, sigma_factor=math.exp(log_factor))))
        log_score = math.log(max(scores[-1 - count_allowed_misses(len(scores))], 1e-9))
        if log_score > 0:
            low = log_factor
        else:
            high = log_factor
        if previous:  # a region grows at most in proportion to sigma, and usually less
            previous_log_factor, previous_log_score = previous
            secant = (previous_log_score - log_score) / (log_factor - previous_log_factor)
            slope = _clamp(secant, MIN_SLOPE, 1)
        if -tolerance * slope <= log_score <= 0 or high - low <= tolerance:
            return replace(model, sigma_factor=math.exp(high))
        proposal = log_factor + log_score / slope + tolerance / 2  # overshoots, to reach coverage
        margin = min((high - low) / 8, tolerance)  # shrinks the bracket even if the slope is wrong
        previous = log_factor, log_score
        log_factor = _clamp(proposal, low + margin, high - margin)


def calibrate_sigma_factor_and_displacement(
    model: MeasurementModel, solve_trials: Callable[[MeasurementModel], list[SolvedTrial]]
) -> MeasurementModel:
    """Return the model that gives 95% coverage with about the smallest median region area."""

    def evaluate_factor(sigma_factor: float) -> _RegionScaling:
        trials = solve_trials(replace(model, sigma_factor=sigma_factor))
        displacement_sigma, area = _find_min_displacement(trials)
        # A few trials may be accurate by chance, so they cannot justify a smaller sigma.
        is_allowed = sigma_factor >= 1 or len(trials) >= MIN_TRIAL_COUNT
        return _RegionScaling(area if is_allowed else math.inf, sigma_factor, displacement_sigma)

    best = evaluate_factor(1.0)
    # A displacement explains part of each measurement's error, so the factor may be below 1.
    steps = (SIGMA_FACTOR_STEP, 1 / SIGMA_FACTOR_STEP) if best.displacement_sigma else ()
    max_factor = MAX_SIGMA_FACTOR * SEARCH_RATIO_TOLERANCE
    for step in steps:
        while MIN_SIGMA_FACTOR < best.sigma_factor * step < max_factor:
            candidate = evaluate_factor(best.sigma_factor * step)
            if candidate.median_area >= best.median_area and math.isfinite(best.median_area):
                break
            best = candidate
        if best.sigma_factor != 1:
            break
    return replace(
        model, sigma_factor=best.sigma_factor, displacement_sigma=best.displacement_sigma
    )


def apply_displacement(belief: Belief, area: SearchArea, sigma: float) -> Belief:
    """Convolve a belief with an isotropic Gaussian. Return `belief` if that has no effect."""
    if not sigma:
        return belief
    bounds = np.reshape(belief.region(0.995).bounds, (2, 2))
    low, high = bounds[:, 0] - 4 * sigma, bounds[:, 1] + 4 * sigma
    bin_size = max(BIN_SIZE_FRACTION * sigma, (high - low).max() / MAX_BINS_PER_SIDE)
    if bin_size > sigma:  # negligible beside the region's size
        return belief
    bin_counts = np.ceil((high - low) / bin_size).astype(int)
    x, y = (low[axis] + bin_size * np.arange(0.5, bin_counts[axis]) for axis in (0, 1))
    extent = low[0], x[-1] + bin_size / 2, low[1], y[-1] + bin_size / 2
    mass = belief.point_mass.rasterize(extent, (len(y), len(x)))
    mass = gaussian_filter(mass, sigma / bin_size, mode="constant")
    if area.is_user_bound or area.domain:
        mass_inside = mass * area.contains(x, y[:, None])
        if mass_inside.any():
            mass = mass_inside
    density = PointMassDensity.from_single_block(x, y, (bin_size, bin_size), mass / mass.sum())
    return Belief(belief.grid, density, belief.resolved)


def _find_min_displacement(trials: Sequence[SolvedTrial]) -> tuple[float, float]:
    """Return the smallest displacement sigma with 95% coverage, and the median region area.

    The search doubles and then bisects. The area is infinite if no displacement is large enough.
    """

    def find_misses(candidates: Sequence[SolvedTrial], sigma: float) -> list[SolvedTrial]:
        return [trial for trial in candidates if not _is_covered(*trial, sigma)]

    def compute_median_area(sigma: float) -> float:
        beliefs = (apply_displacement(belief, inputs.area, sigma) for inputs, belief in trials)
        return float(np.median([belief.region().area for belief in beliefs]))

    if not trials:
        return 0.0, 0.0
    median_width = math.sqrt(compute_median_area(0))
    initial_sigma = INITIAL_DISPLACEMENT_WIDTHS * median_width
    max_misses = count_allowed_misses(len(trials))
    sigma = 0.0
    misses = find_misses(trials, 0)
    while len(misses) > max_misses:
        # A larger sigma rarely loses a covered trial, so only the misses are tested until the end.
        low, high = sigma, max(2 * sigma, initial_sigma)
        while len(remaining_misses := find_misses(misses, high)) > max_misses:
            low, high = high, 2 * high
            misses = remaining_misses
            if high > MAX_DISPLACEMENT_WIDTHS * median_width:
                return high, math.inf
        while high - low > (SEARCH_RATIO_TOLERANCE - 1) * max(high, initial_sigma):
            midpoint = (low + high) / 2
            is_too_small = len(find_misses(misses, midpoint)) > max_misses
            low, high = (midpoint, high) if is_too_small else (low, midpoint)
        sigma = high
        misses = find_misses(trials, sigma)
    return sigma, compute_median_area(sigma)


def _is_covered(inputs: MeasurementSet, belief: Belief, displacement_sigma: float) -> bool:
    belief = apply_displacement(belief, inputs.area, displacement_sigma)
    polygons = trace_region(belief.point_mass, belief.region(REGION_PROBABILITY))
    return contains_point(polygons, inputs.true_position or (0, 0))


def _clamp(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)
