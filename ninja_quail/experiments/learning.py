"""Bayesian estimation of one scenario parameter θ from the marginal likelihood,

    p(θ | z_1..z_n) ∝ p(θ) Π_k p(z_k | z_1..z_k-1, θ),

where the product is the grid filter's evidence. Each evaluation runs the filter, so the log
evidence is sampled sparsely: a coarse scan, bisection around each local maximum that may be the
global one, and cubic interpolation in between. The search's argument is log θ or θ itself, and the
prior is uniform in it.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Unpack

import numpy as np
lazy from scipy.interpolate import CubicSpline, PchipInterpolator

from .. import bayes
from .._utils import checks
from .._utils.arrays import Array, Pair
from .._utils.output import FilePath, NotebookDisplay, OutputKeywords
from ..adaptive import AdaptiveFilter, ResourceLimits
from ..distributions.base import Measurement
from ..filters import GridFilter, create_filter, run_filter
from ..filters.protocol import FilterInput
from ..scenario import Scenario
from .knobs import KnobParameter, build_scenario, get_knob, normalize_knob_names
lazy from ..render import save_learned

#: In nats. Arguments with a log evidence this far below the maximum are negligible.
LOG_RANGE = 9.0
#: A peak is bisected until this many samples lie within `LOG_RANGE` of its top.
MIN_PEAK_SAMPLES = 5
#: The edge of the support (a log evidence of -inf) is located to this fraction of the peak's width.
SUPPORT_EDGE_TOLERANCE = 0.01
#: In nats. An end of the range that is this close to the maximum may itself be the maximum.
BOUNDARY_TOLERANCE = 0.01
#: In nats. A log evidence that varies by less does not depend on the parameter.
MIN_LOG_EVIDENCE_RANGE = 1e-9
#: Without bounds, the scan covers the first factor in each direction from the knob's value. While
#: the evidence still rises at an end, the range is extended up to the second factor.
INITIAL_RANGE_FACTOR = 1e3
MAX_RANGE_FACTOR = 1e12
#: The number of evenly spaced values in the scan of a linear range.
LINEAR_SCAN_SIZE = 17
#: The minimum distance between two samples, relative to the parameter's scale.
MIN_RELATIVE_SPACING = 1e-6


@dataclass(frozen=True)
class Learned(NotebookDisplay):
    """The posterior distribution of a scenario parameter, from `learn`.

    The prior is uniform in the parameter's logarithm or, if the parameter can be zero or negative,
    in the parameter itself.

    Attributes
    ----------
    knob : str
        The parameter's name.
    values : ndarray of shape (count,)
        Increasing parameter values, evenly spaced on the scale of the prior.
    probability : ndarray of shape (count,)
        The posterior probability of each value. It sums to 1.
    """

    knob: str
    values: Array
    probability: Array

    @classmethod
    def from_peak(cls, knob: str, peak: PeakSamples, logarithmic: bool) -> Learned:
        """Normalize samples of the log evidence, whose arguments may be logarithms of values."""
        finite_values = peak.values[np.isfinite(peak.values)]
        if not len(finite_values):
            raise ValueError(f"the readings are impossible with every {knob} that was tried")
        if np.ptp(finite_values) < MIN_LOG_EVIDENCE_RANGE:
            raise ValueError(f"{knob} does not change the evidence, so it cannot be learned")
        arguments, log_evidence = peak.interpolate_peak()
        probability, _ = bayes.normalize_log_weights(log_evidence)
        return cls(knob, np.exp(arguments) if logarithmic else arguments, probability)

    @property
    def best(self) -> float:
        """The value of maximum marginal likelihood."""
        return float(self.values[self.probability.argmax()])

    def interval(self, level: float = 0.9) -> Pair:
        """Compute an equal-tailed credible interval.

        Parameters
        ----------
        level : float, default 0.9
            The probability inside the interval, from 0 to 1.

        Returns
        -------
        (low, high)
        """
        tail = (1 - checks.require_number("level", level, 0, 1)) / 2
        midpoint_cdf = self.probability.cumsum() - self.probability / 2
        low, high = np.interp([tail, 1 - tail], midpoint_cdf, self.values).tolist()
        return low, high

    def save(
        self, path: FilePath, *, truth: float | None = None, **options: Unpack[OutputKeywords]
    ) -> Path:
        """Plot the posterior.

        Parameters
        ----------
        path : str or path-like
            A .png, .svg or .pdf file.
        truth : float, optional
            The true value, to mark in the plot.
        **options
            `size`, `title` and `theme`, as for `Hunt.save`.

        Returns
        -------
        pathlib.Path
            The file that was written.
        """
        return save_learned(self, path, truth=truth, **options)

    def __repr__(self) -> str:
        low, high = self.interval()
        return f"Learned({self.knob}={self.best:.4g}, 90% interval {low:.4g} to {high:.4g})"


def learn(
    function: Callable[..., Scenario],
    knob: str,
    readings: Sequence[Sequence[Measurement]],
    *,
    knobs: Mapping[str, object] | None = None,
    bounds: Pair | None = None,
) -> Learned:
    """Estimate a scenario parameter from measurements, by the grid filter's marginal likelihood.

    Parameters
    ----------
    function : callable
        A scenario function. A value for which it raises `ValueError` has zero probability.
    knob : str
        The name of a float parameter of `function`.
    readings : sequence of sequences
        The measurements, ``[step][sensor]``, like `Hunt.readings`. With a mobile sensor they must
        be that attribute itself, which also holds the sensor's positions.
    knobs : mapping of str to value, optional
        Fixed values of other parameters. A value for `knob` is the centre of the search.
    bounds : (low, high), optional
        The search range. By default a factor of 1,000 in each direction from the parameter's
        value, extended up to a factor of 1e12 while the evidence rises.

    Returns
    -------
    Learned

    Raises
    ------
    ValueError
        If the evidence does not depend on the parameter, is zero for all values, is highest at an
        end of the range or of the valid values, or is unresolved at its maximum.
    """
    parameter = get_knob(function, knob)
    fixed_knobs = normalize_knob_names(function, knobs)
    if parameter.value_type is not float:
        type_name = parameter.value_type.__name__
        raise ValueError(f"only a float knob can be learned, but {knob} has the type {type_name}")
    initial_value = fixed_knobs.get(parameter.name, parameter.default)
    if initial_value is None:
        initial_value = parameter.knob.high or 1.0
    start = checks.require_number(knob, initial_value)

    def build_with_value(value: float) -> Scenario:
        return build_scenario(function, fixed_knobs, parameter.name, value)

    build_with_value(start)  # raises if the fixed knobs are invalid
    evidence = _EvidenceCache(build_with_value, readings)
    search = _ParameterSearch(parameter, start, bounds, evidence)
    peak = search.sample_evidence()
    while evidence.refine_best(map(search.to_value, peak.arguments[peak.significant_indices])):
        peak = search.sample_evidence()
    learned = Learned.from_peak(parameter.name, peak, search.is_logarithmic)
    if (boundary := peak.boundary_maximum) is not None:
        advice = "widen bounds" if bounds else "the readings set no limit on that side"
        raise ValueError(
            f"the evidence still rises towards {parameter.name}={search.to_value(boundary):.3g}, "
            f"which is the end of the range: {advice}"
        )
    return learned


class _EvidenceCache:
    """The memoized log evidence of parameter values.

    A value that fits badly makes the adaptive filter refilter earlier steps many times, only to
    confirm a negligible evidence. So the first evaluation disables refiltering. If a belief is then
    unresolved, the result is an overestimate, which `refine_best` corrects where it matters.
    """

    def __init__(
        self,
        scenario_factory: Callable[[float], Scenario],
        measurements: Sequence[Sequence[Measurement]],
    ) -> None:
        self._scenario_factory = scenario_factory
        self._measurements = measurements
        self._log_evidence: dict[float, float] = {}
        self._overestimated: set[float] = set()

    def get_log_evidence(self, value: float) -> float:
        if value not in self._log_evidence:
            self._log_evidence[value], is_resolved = self._run_filter(value, allow_refilter=False)
            if not is_resolved:
                self._overestimated.add(value)
        return self._log_evidence[value]

    def refine_best(self, values: Iterable[float]) -> bool:
        """Recompute the highest overestimate among `values`. Return False if there is none."""
        candidates = self._overestimated.intersection(values)
        if not candidates:
            return False
        value = max(candidates, key=self.get_log_evidence)
        self._log_evidence[value], is_resolved = self._run_filter(value, allow_refilter=True)
        self._overestimated.remove(value)
        if not is_resolved and self._log_evidence[value] >= max(self._log_evidence.values()):
            raise ValueError(
                f"the best value, {value:.3g}, leaves the belief unresolved, so its evidence is "
                "unknown: the readings fit the scenario too badly (allow for outliers)"
            )
        return True

    def _run_filter(self, value: float, allow_refilter: bool) -> tuple[float, bool]:
        """Return the log evidence, and whether all beliefs that it depends on are resolved."""
        try:
            scenario = self._scenario_factory(value)
        except ValueError:
            return -math.inf, True
        filter_input = scenario.build_filter_input(self._measurements)
        estimator = create_filter("grid", filter_input)
        if (
            not allow_refilter
            and isinstance(estimator, GridFilter)
            and isinstance(estimator.engine, AdaptiveFilter)
        ):
            estimator = _create_single_pass_filter(filter_input)
        is_resolved = True
        try:
            for _ in run_filter(estimator, filter_input):
                if is_resolved and filter_input.has_motion:
                    is_resolved = estimator.belief.resolved
        except bayes.ImpossibleMeasurementError:
            return -math.inf, True
        return estimator.log_evidence, is_resolved and estimator.belief.resolved


def _create_single_pass_filter(filter_input: FilterInput) -> AdaptiveFilter:
    """Create an adaptive filter that never refilters earlier steps."""
    limits = ResourceLimits(history_length=1, work_budget=0)
    return AdaptiveFilter(filter_input.grid, filter_input.prior, filter_input.motion, limits)


class _ParameterSearch:
    """Chooses the scale, the initial scan and the range extensions for `_sample_peak`."""

    def __init__(
        self, parameter: KnobParameter, start: float, bounds: Pair | None, evidence: _EvidenceCache
    ) -> None:
        self._evidence = evidence
        self._knob = parameter.knob
        self._can_extend = bounds is None
        self._scale = abs(start) or abs(parameter.knob.high or 1.0)
        if bounds is None:
            upper = self._scale * INITIAL_RANGE_FACTOR
            lower = -upper if self._can_be_negative(start) else self._scale / INITIAL_RANGE_FACTOR
            bounds = lower, upper
        low, high = checks.require_pair("bounds", bounds)
        if not low < high:
            raise checks.build_error("bounds", "(low, high) with low < high", bounds)
        self._bounds = low, high
        self.is_logarithmic = low > 0

    def to_value(self, argument: float) -> float:
        """Convert a search argument to a parameter value."""
        return math.exp(argument) if self.is_logarithmic else float(argument)

    def sample_evidence(self) -> PeakSamples:
        min_spacing = MIN_RELATIVE_SPACING
        if not self.is_logarithmic:
            min_spacing *= min(self._scale, np.ptp(self._bounds))
        return _sample_peak(
            lambda argument: self._evidence.get_log_evidence(self.to_value(argument)),
            self._list_scan_arguments(),
            self._extend_range,
            min_spacing,
        )

    def _can_be_negative(self, start: float) -> bool:
        if self._knob.low is not None or start < 0:
            return min(start, self._knob.low or 0) < 0
        # A parameter that is only squared accepts negative values, but they are redundant.
        at_negative = self._evidence.get_log_evidence(-self._scale)
        at_positive = self._evidence.get_log_evidence(self._scale)
        return at_negative > -math.inf and at_negative != at_positive

    def _list_scan_arguments(self) -> list[float]:
        low, high = self._bounds
        if self.is_logarithmic:
            log_low, log_high = math.log(low), math.log(high)
            count = max(math.ceil(log_high - log_low) + 1, 5)
            return np.linspace(log_low, log_high, count).tolist()
        # Evenly spaced over the slider or the bounds, and geometrically spaced with either sign.
        slider_range = self._knob.low or -2 * self._scale, self._knob.high or 2 * self._scale
        linear_range = slider_range if self._can_extend else self._bounds
        magnitudes = self._scale * np.geomspace(4, INITIAL_RANGE_FACTOR, 6)
        linear = np.linspace(*linear_range, LINEAR_SCAN_SIZE)
        arguments = np.concatenate([linear, magnitudes, -magnitudes])
        return np.unique(arguments[(low <= arguments) & (arguments <= high)]).tolist()

    def _extend_range(self, peak: PeakSamples) -> list[float]:
        """Return an argument beyond the end at which the evidence still rises, if there is one."""
        boundary = peak.boundary_maximum
        if not self._can_extend or boundary is None or boundary not in peak.arguments[[0, -1]]:
            return []
        if self.is_logarithmic:
            argument = boundary - 2 if boundary == peak.arguments[0] else boundary + 2
        else:
            argument = 4 * boundary
        factor = abs(self.to_value(argument)) / self._scale
        return [argument] if 1 / MAX_RANGE_FACTOR < factor < MAX_RANGE_FACTOR else []


class PeakSamples(NamedTuple):
    """Samples of a log density of one variable: increasing arguments, and values or -inf."""

    arguments: Array
    values: Array

    @property
    def significant_indices(self) -> Array:
        """The indices of the samples within `LOG_RANGE` of the maximum."""
        return np.flatnonzero(self.values > self.values.max() - LOG_RANGE)

    @property
    def boundary_maximum(self) -> float | None:
        """The argument of the first or last finite sample, if that attains the maximum."""
        for index in np.flatnonzero(np.isfinite(self.values))[[0, -1]]:
            if self.values[index] > self.values.max() - BOUNDARY_TOLERANCE:
                return float(self.arguments[index])
        return None

    def interpolate_peak(self) -> tuple[Array, Array]:
        """Return evenly spaced arguments across the significant range, and interpolated values."""
        significant = self.significant_indices
        first, last = significant[0], significant[-1]
        window = slice(max(first - 2, 0), last + 3)
        is_finite = np.isfinite(self.values[window])
        arguments = self.arguments[window][is_finite]
        values = self.values[window][is_finite]
        # A spline is best for one smooth peak, but would oscillate in the valley between two.
        is_unimodal = len(significant) == last + 1 - first
        interpolant = (CubicSpline if is_unimodal else PchipInterpolator)(arguments, values)
        low = max(self.arguments[max(first - 1, 0)], arguments[0])
        high = min(self.arguments[: last + 2][-1], arguments[-1])
        scan = np.linspace(low, high, 4001)
        scan_values = interpolant(scan)
        support = scan[scan_values > scan_values.max() - LOG_RANGE]
        peak_arguments = np.linspace(support[0], support[-1], 1001)
        return peak_arguments, interpolant(peak_arguments)


def _sample_peak(
    log_density: Callable[[float], float],
    scan_arguments: Iterable[float],
    extend_range: Callable[[PeakSamples], list[float]],
    min_spacing: float,
) -> PeakSamples:
    """Evaluate the scan, then extend the range, then bisect around the maxima to `min_spacing`."""
    samples: dict[float, float] = {}
    pending = list(scan_arguments)
    while True:
        samples |= {argument: log_density(argument) for argument in pending}
        peak = PeakSamples(*np.array(sorted(samples.items())).T)
        if not len(peak.significant_indices):
            return peak
        extensions = [argument for argument in extend_range(peak) if argument not in samples]
        pending = extensions or _list_bisection_points(peak, min_spacing)
        if not pending:
            return peak


def _list_bisection_points(peak: PeakSamples, min_spacing: float) -> list[float]:
    """Return the midpoints of intervals that may hide a higher maximum or undersample a peak."""
    arguments, values = peak
    spacings = np.diff(arguments)
    needs_bisection = np.zeros(len(spacings), dtype=bool)
    threshold = values.max() - LOG_RANGE
    for index in _find_local_maxima(values):
        # Between its neighbours, a peak rises by no more than it falls to the lower of them.
        neighbourhood = values[max(index - 1, 0) : index + 2]
        upper_bound = 2 * values[index] - neighbourhood[np.isfinite(neighbourhood)].min()
        if upper_bound < threshold:
            continue
        negligible = np.flatnonzero(values <= values[index] - LOG_RANGE)
        first = int(negligible[negligible < index].max(initial=-1)) + 1
        last = int(negligible[negligible > index].min(initial=len(arguments))) - 1
        intervals = slice(max(first - 1, 0), last + 1)
        if last + 1 - first < MIN_PEAK_SAMPLES:
            needs_bisection[intervals] = True
        else:
            peak_width = arguments[last] - arguments[first]
            is_support_edge = np.diff(np.isinf(values))
            is_wide_edge = is_support_edge & (spacings > SUPPORT_EDGE_TOLERANCE * peak_width)
            needs_bisection[intervals] |= is_wide_edge[intervals]
    midpoints = arguments[:-1] + spacings / 2
    return midpoints[needs_bisection & (spacings > 1.5 * min_spacing)].tolist()


def _find_local_maxima(values: Array) -> Array:
    padded = np.concatenate([[-np.inf], values, [-np.inf]])
    return np.flatnonzero((values > padded[:-2]) & (values >= padded[2:]))
