"""The measurement distribution interface, the location-scale base class, and Bernoulli.

A `Distribution` is p(z | x, y), the density of a measurement z, for an array of candidate target
positions. The simulator samples from it and the filters evaluate it as the likelihood. Its
parameters are arrays that broadcast together, with one entry per position.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property, reduce

import numpy as np
from numpy.typing import ArrayLike

from .. import bayes
from .._utils import checks
from .._utils.arrays import Array, ScalarOrArray

#: A number or an array of numbers. None or a masked value is a missing measurement.
type Measurement = ArrayLike | None

#: Scale of the Cauchy outlier component, in sigmas.
DEFAULT_OUTLIER_SCALE = 30.0
MIN_OUTLIER_SCALE, MAX_OUTLIER_SCALE = 5, 1e12
MAX_OUTLIER_PROBABILITY = 0.999
LOG_TWO_PI = math.log(2 * math.pi)
#: A cell extends at most this fraction of the distance to the next centre, which may be that of a
#: cell a third as wide.
MAX_CELL_EXTENT = 0.75
#: In reaches. Further from a detector, its likelihood is flat or has a slope that leads to it.
DETECTION_PEAK_RADIUS = 4
#: In nats. The excess that is reported for a dip within a cell: enough to request refinement.
DIP_EXCESS = 1.1
#: Added to the probabilities in the log odds, so that rounding errors do not look like features.
MIN_TRUE_CHANCE, MIN_FALSE_CHANCE = 1e-300, 1e-11

#: The members of `Distribution` whose overrides rely on the formula of `log_density`.
_DENSITY_SHORTCUTS = (
    "has_full_support",
    "log_optimistic",
    "compute_log_likelihood",
    "compute_log_densities",
    "compute_log_density_bound",
    "compute_cell_bound",
    "get_sigmas_per_cell",
    "list_parameters",
    "compute_fisher_displacement",
    "linearize",
)


class Distribution(ABC):
    """The distribution of a measurement, p(z | x, y), for an array of target positions.

    A subclass must implement `log_density` and `sample`. It should also implement `log_optimistic`
    if its density has a peak narrower than a tenth of a grid cell on a flat background. The other
    methods have defaults; overriding them makes filters faster or enables the Kalman filter. A
    subclass that replaces an inherited `log_density` does not inherit those overrides.

    Attributes
    ----------
    has_full_support : bool, default False
        Whether the density is positive for every measurement and position. No measurement can then
        be impossible, so a filter may defer its evaluation.
    """

    has_full_support = False

    def __init_subclass__(cls) -> None:
        """Restore the default of each shortcut that a user's `log_density` has made obsolete."""

        def find_definition(name: str) -> int:
            return next(index for index, base in enumerate(cls.__mro__) if name in vars(base))

        density_index = find_definition("log_density")
        if cls.__mro__[density_index].__module__.startswith(f"{__package__}."):
            return
        for name in _DENSITY_SHORTCUTS:
            if find_definition(name) > density_index:
                setattr(cls, name, vars(Distribution)[name])

    @abstractmethod
    def log_density(self, reading: Array) -> Array:
        """Evaluate log p(reading | x, y).

        Parameters
        ----------
        reading : ndarray
            One measurement.

        Returns
        -------
        ndarray
            One value per position: -inf where the measurement is impossible, and never NaN.
        """

    @abstractmethod
    def sample(self, rng: np.random.Generator) -> Array:
        """Draw one measurement per position.

        Parameters
        ----------
        rng : numpy.random.Generator

        Returns
        -------
        ndarray, shape (*positions, *measurement)
        """

    def log_optimistic(self, readings: Array) -> Array | None:
        """Bound the log likelihood from above within each cell, to expose sub-cell peaks.

        The positions are then the cell centres of a rectilinear grid, [iy, ix, ...].

        Parameters
        ----------
        readings : ndarray, shape (count, *measurement)
            Independent measurements.

        Returns
        -------
        ndarray or None
            The maximum of their summed log density in each cell. None, the default, if the values
            at the centres suffice: they do unless a sharp peak on a flat background can lie
            between them.
        """
        return None

    def accept(self, measurement: Measurement) -> Array | None:
        """Return None for a missing measurement, or else the result of `validate_measurement`."""
        if measurement is None or checks.is_masked(measurement):
            return None
        return self.validate_measurement(measurement)

    def validate_measurement(self, measurement: ArrayLike) -> Array | None:
        """Return a float copy, or None if it holds no information. Raise ValueError if invalid."""
        values = checks.require_array("reading", measurement)
        if not all(abs(value) <= checks.MAX_MAGNITUDE for value in values.ravel().tolist()):
            raise checks.build_error("reading", "finite, or None if it is missing", measurement)
        return values

    def compute_log_likelihood(self, measurements: Array) -> Array:
        """Sum `log_density` over independent measurements, (count, *measurement)."""
        total = self.log_density(measurements[0])
        for measurement in measurements[1:]:
            total = total + self.log_density(measurement)
        return total

    def compute_log_densities(self, measurements: Array) -> Array:
        """Evaluate `log_density` for each measurement. The result is (count, *positions)."""
        return np.array([self.log_density(measurement) for measurement in measurements])

    def compute_log_density_bound(self, measurement: Array) -> float:
        """Bound `log_density` from above over all positions, not only those of this instance."""
        return math.inf

    def compute_cell_bound(self, measurements: Array) -> Array | None:
        """Like `log_optimistic`, but also for peaks that gradients between centres would reveal."""
        return self.log_optimistic(measurements)

    def get_sigmas_per_cell(self) -> dict[int, Array]:
        """Return {array axis: change of the expected measurement across each cell, in sigmas}."""
        return {}

    def list_parameters(self) -> list[Array] | None:
        """Return fields, in nats or sigmas, that are smooth only where every likelihood is.

        None means that sub-cell features must be searched for in particular measurements.
        """
        return None

    def compute_fisher_displacement(self, other: Distribution) -> list[Array] | None:
        """Compute the displacement to `other`, at nearby positions, in the Fisher metric.

        For a position offset d and Fisher information J, the squares of the returned components
        sum to dᵀ J d. None means that J must be estimated by Monte Carlo.
        """
        return None

    def linearize(self, measurement: Array) -> tuple[Array, float]:
        """Return whitened residuals r, (dimension, positions), and c in log p = c - |r|² / 2."""
        raise ValueError(f"a Kalman filter needs Gaussian noise, not {type(self).__name__}")


class LocationScaleDistribution(Distribution):
    """Additive noise around an expected measurement, with an outlier mixture.

        p(z) = (1 - outliers) Normal(z; centre, scale) + outliers Cauchy(z; centre, k scale)

    with k = `outlier_scale`. `centre` holds one array per component of the expected measurement,
    in coordinates where the inlier noise is isotropic with standard deviation `scale`.
    """

    has_full_support = True

    def __init__(
        self, centre: tuple[Array, ...], scale: ScalarOrArray, outliers: float, outlier_scale: float
    ) -> None:
        self.centre = centre
        self.scale = scale
        self.outliers = validate_outliers(outliers)
        self.outlier_scale = validate_outlier_scale(outlier_scale)

    @abstractmethod
    def log_density(self, reading: Array, margin: Array | None = None) -> Array:
        """Evaluate log p(reading | x, y), with the residual's norm reduced by `margin` sigmas."""

    def log_optimistic(self, readings: Array) -> Array | None:
        return self.compute_cell_bound(readings) if self.outliers else None

    def compute_cell_bound(self, measurements: Array) -> Array | None:
        margin = self._cell_margin
        if margin is None:
            return None
        bounds = (self.log_density(measurement, margin) for measurement in measurements)
        return reduce(np.add, bounds)

    def get_sigmas_per_cell(self) -> dict[int, Array]:
        return self._sigmas_per_cell

    def list_parameters(self) -> list[Array] | None:
        centre = [component / self.scale for component in self.centre]
        log_scale = np.asarray(np.log(self.scale))
        return [*centre, log_scale] if log_scale.ndim else centre

    def linearize(self, measurement: Array) -> tuple[Array, float]:
        if self.outliers:
            raise ValueError(
                f"a Kalman filter needs Gaussian noise, so outliers must be 0, got {self.outliers}"
            )
        residuals, log_peak = self._compute_residuals(measurement)
        return np.array(np.broadcast_arrays(*residuals)), float(np.ravel(log_peak)[0])

    @abstractmethod
    def _compute_residuals(
        self, measurement: Array
    ) -> tuple[Sequence[Array] | Array, ScalarOrArray]:
        """Return the residual's components, in sigmas, and the log density at zero residual."""

    @cached_property
    def _sigmas_per_cell(self) -> dict[int, Array]:
        changes = measure_cell_changes(self.centre)
        return {axis: change / self.scale for axis, change in changes.items()}

    @cached_property
    def _cell_margin(self) -> Array | None:
        """The change of `centre` from a cell's centre to its corner, in sigmas, minus 0.5.

        The values at the centres already resolve half a sigma. None if no cell needs a margin.
        """
        sigmas_per_axis = self._sigmas_per_cell.values()
        if sum(float(sigmas.max()) for sigmas in sigmas_per_axis) <= 1:
            return None
        return np.maximum(reduce(np.add, sigmas_per_axis) / 2 - 0.5, 0)

    def _sample_noise(
        self, rng: np.random.Generator, shape: tuple[int, ...], dimension: int
    ) -> Array:
        """Draw errors in sigmas, (*shape, dimension). Inlier draws do not depend on `outliers`."""
        noise = rng.standard_normal((*shape, dimension))
        if self.outliers:
            selection_rng, scale_rng = rng.spawn(2)
            # A normal vector divided by an independent |normal| is multivariate Cauchy.
            cauchy_factor = self.outlier_scale / np.abs(scale_rng.standard_normal((*shape, 1)))
            is_outlier = selection_rng.random((*shape, 1)) < self.outliers
            noise *= np.where(is_outlier, cauchy_factor, 1)
        return noise


class Bernoulli(Distribution):
    """A binary measurement: True with probability `chance`, otherwise False.

    Parameters
    ----------
    chance : array_like
        The probability of True at each position, from 0 to 1.
    log_chance : ndarray, optional
        log(chance), for positions where `chance` underflows. Pass it only if the exact probability
        is never 0 or 1: it declares that the distribution has full support.

    Raises
    ------
    ValueError
        If `chance` is outside [0, 1].
    """

    def __init__(self, chance: ArrayLike, log_chance: Array | None = None) -> None:
        if log_chance is not None:
            self._log_probability_true = log_chance
            self.has_full_support = True
        self.chance = checks.require_array("chance", chance)
        invalid = ~((self.chance >= 0) & (self.chance <= 1))
        if invalid.any():
            raise checks.build_error("chance", "from 0 to 1", self.chance[invalid][0])

    def log_density(self, reading: Array | bool) -> Array:
        return self._log_probability_true if reading else self._log_probability_false

    def sample(self, rng: np.random.Generator) -> Array:
        return rng.random(self.chance.shape) < self.chance

    def validate_measurement(self, measurement: ArrayLike) -> Array | None:
        if np.ndim(measurement) or measurement not in (0, 1):
            raise checks.build_error("reading", "True or False", measurement)
        return super().validate_measurement(measurement)

    def compute_log_likelihood(self, measurements: Array) -> Array:
        if len(measurements) == 1:
            return self.log_density(measurements[0])
        true_count = measurements.sum()
        counts = {True: true_count, False: len(measurements) - true_count}
        # An outcome that never occurred is skipped, because 0 × -inf is NaN.
        terms = (self.log_density(outcome) * count for outcome, count in counts.items() if count)
        return sum(terms, np.zeros(()))

    def compute_log_density_bound(self, measurement: Array) -> float:
        return 0.0

    def list_parameters(self) -> list[Array] | None:
        return [np.log((self.chance + MIN_TRUE_CHANCE) / (1 + MIN_FALSE_CHANCE - self.chance))]

    def compute_fisher_displacement(self, other: Distribution) -> list[Array]:
        # The Fisher metric is Euclidean in the coordinates 2 √p of the outcomes' probabilities.
        return [
            2 * (np.exp(other.log_density(outcome) / 2) - np.exp(self.log_density(outcome) / 2))
            for outcome in (np.array(1), np.array(0))
        ]

    @cached_property
    def _log_probability_true(self) -> Array:
        return bayes.log_allow_zero(self.chance)

    @cached_property
    def _log_probability_false(self) -> Array:
        return bayes.log_allow_zero(1 - self.chance)


class HalfNormalDetection(Bernoulli):
    """A detection with P(True) = (1 - outliers) chance 2^-(u² + v²) + outliers / 2.

    `offsets` is (u, v), the position relative to the detector in reaches. The likelihood's peak or
    dip at the detector can lie between cell centres, so cells wider than a reach get a bound.
    """

    def __init__(self, offsets: tuple[Array, Array], chance: float, outliers: float) -> None:
        self._offsets, self._peak_chance, self._outliers = offsets, chance, outliers
        squared_u, squared_v = offsets[0] ** 2, offsets[1] ** 2
        probability = (1 - outliers) * chance * np.exp2(-squared_u) * np.exp2(-squared_v)
        if outliers or not chance:
            super().__init__(probability + outliers / 2)
        else:  # at long range the probability underflows, but its logarithm does not
            super().__init__(probability, np.log(chance) - np.log(2) * (squared_u + squared_v))

    def log_optimistic(self, readings: Array) -> Array | None:
        if self._coarse_cells is None:
            return None
        cells, nearest, farthest = self._coarse_cells
        near, far = (end.compute_log_likelihood(readings) for end in (nearest, farthest))
        # The log likelihood is concave in P(True), with its maximum at the observed frequency.
        frequency = readings.mean()
        interior = Bernoulli(frequency).compute_log_likelihood(readings)
        has_interior_peak = (farthest.chance < frequency) & (frequency < nearest.chance)
        maxima = np.where(has_interior_peak, interior, np.maximum(near, far))
        bound = self.compute_log_likelihood(readings).copy()
        dips = np.minimum(maxima - np.minimum(near, far), DIP_EXCESS)
        bound[cells] = np.maximum(maxima, bound[cells] + dips)
        return bound

    def get_sigmas_per_cell(self) -> dict[int, Array]:
        return self._reaches_per_cell

    @cached_property
    def _reaches_per_cell(self) -> dict[int, Array]:
        return measure_cell_changes(self._offsets)

    @cached_property
    def _coarse_cells(self) -> tuple[Array, Bernoulli, Bernoulli] | None:
        """A mask of the cells that need a bound, and their nearest and farthest points' models."""
        if all(reaches.max() <= 1 for reaches in self._reaches_per_cell.values()):
            return None
        nearest, farthest = bound_cell_offsets(self._offsets)
        is_near = nearest[0] ** 2 + nearest[1] ** 2 < DETECTION_PEAK_RADIUS**2
        cells = is_near & (reduce(np.maximum, self._reaches_per_cell.values()) > 1)
        if not cells.any():
            return None
        near, far = (
            HalfNormalDetection(_select_cells(offsets, cells), self._peak_chance, self._outliers)
            for offsets in (nearest, farthest)
        )
        return cells, near, far


def measure_cell_changes(components: Sequence[Array]) -> dict[int, Array]:
    """Return {array axis: the larger of a vector's changes from a cell to its two neighbours}."""
    changes_by_axis = {}
    for axis in (0, 1):
        squared_changes = [
            np.diff(component, axis=axis) ** 2
            for component in components
            if np.ndim(component) > 1 and component.shape[axis] > 1
        ]
        if squared_changes:
            changes = np.sqrt(reduce(np.add, squared_changes)).swapaxes(0, axis)
            interior = np.maximum(changes[1:], changes[:-1])
            per_cell = np.concatenate([changes[:1], interior, changes[-1:]])
            changes_by_axis[axis] = per_cell.swapaxes(0, axis)
    return changes_by_axis


def bound_cell_offsets(offsets: Sequence[Array]) -> tuple[list[Array], list[Array]]:
    """Bound each component's magnitude within each cell from below and above, given the centres."""
    lower, upper = [], []
    for offset in offsets:
        extent = MAX_CELL_EXTENT * sum(measure_cell_changes([offset]).values())
        lower.append(np.maximum(np.abs(offset) - extent, 0))
        upper.append(np.abs(offset) + extent)
    return lower, upper


def _select_cells(pair: Sequence[Array], cells: Array) -> tuple[Array, Array]:
    """Index two arrays that broadcast to the shape of the mask `cells`."""
    first, second = (np.broadcast_to(values, cells.shape)[cells] for values in pair)
    return first, second


def validate_sigma(sigma: ScalarOrArray) -> ScalarOrArray:
    """Require a positive, finite standard deviation: one number, or one per position."""
    if isinstance(sigma, float) and 0 < sigma < math.inf:
        return sigma
    values = checks.require_array("sigma", sigma)
    is_valid = (values > 0) & (values < math.inf)
    if not is_valid.all():
        raise checks.build_error("sigma", "positive and finite", values[~is_valid][0])
    return values if values.ndim else float(values)


def validate_outliers(outliers: float) -> float:
    return checks.require_number("outliers", outliers, 0, MAX_OUTLIER_PROBABILITY)


def validate_outlier_scale(scale: float) -> float:
    return checks.require_number("outlier_scale", scale, MIN_OUTLIER_SCALE, MAX_OUTLIER_SCALE)
