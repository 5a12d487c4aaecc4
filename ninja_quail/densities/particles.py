"""A density represented by weighted particles.

Moments, region probabilities and samples come from the particles directly. Everything else uses a
binned Gaussian kernel density estimate (KDE) with variance-preserving shrinkage. Along each axis,

    p(x) = Σ wᵢ N(x; μ + a (xᵢ - μ), h²),   a = √(1 - h² / σ²),

where h is the bandwidth, and μ and σ are the particles' mean and standard deviation.

Silverman's rule, h = σ n^(-1/6), suits a Gaussian cloud but oversmooths a ring or several modes.
Their particles lie closer together than a Gaussian's, and then h is reduced along each axis by
leave-one-out likelihood cross-validation.
"""

import math
from functools import cached_property

import numpy as np
lazy from scipy.ndimage import gaussian_filter
lazy from scipy.spatial import KDTree

from .._utils import checks
from .._utils.arrays import Array
from ..grid import Grid
from .base import Density, QueryRegion, Region
from .point_mass import PointMassDensity

#: Bins are at most a bandwidth wide, within these limits on their number per axis.
MIN_BINS_PER_AXIS, MAX_BINS_PER_AXIS = 96, 512
#: A cloud whose spacing is at least this fraction of a Gaussian's keeps Silverman's bandwidth.
MIN_SPACING = 0.8
#: With a smaller effective sample size, cross-validation is mostly noise.
MIN_VALIDATION_SIZE = 30
#: These two bound the cost of bandwidth selection: the particles that it uses, and those at which
#: it measures the spacing or the likelihood.
MAX_SUBSAMPLE_SIZE, QUERY_COUNT = 1000, 64
#: Candidate bandwidths fall by √2, down to about one bin at `MAX_BINS_PER_AXIS`.
CANDIDATE_COUNT = 12
#: In nats per held-out point: about the sampling noise of a difference between two candidates.
SCORE_TOLERANCE = 0.02
#: Relative to its density under Silverman's rule. One isolated point must not veto a narrow kernel.
ISOLATED_POINT_FLOOR = 0.01
#: Keeps the product of two kernels a normal single-precision number, which is much faster.
MIN_KERNEL_EXPONENT = -35
#: With a smaller effective sample size, a covariance cannot be estimated.
MIN_EFFECTIVE_SAMPLE_SIZE = 9.5
#: Relative to the mean weight. A lighter particle does not extend the range of the bins.
MIN_RELATIVE_WEIGHT = 1e-3


class ParticleDensity(Density):
    """Particles at `points`, (count, 2), with `weights`, (count,), that sum to 1."""

    points: Array
    weights: Array

    def __init__(self, grid: Grid, points: Array, weights: Array) -> None:
        self.grid = grid
        self.points = checks.make_readonly(points)
        self.weights = checks.make_readonly(weights)

    @property
    def has_enough_particles(self) -> bool:
        return compute_effective_sample_size(self.weights) >= MIN_EFFECTIVE_SAMPLE_SIZE

    @cached_property
    def mean(self) -> Array:
        return self.weights @ self.points

    @cached_property
    def cov(self) -> Array:
        deviations = self.points - self.mean
        return (deviations.T * self.weights) @ deviations

    @property
    def mode(self) -> Array:
        return self.point_mass.mode

    @property
    def entropy(self) -> float:
        return self.point_mass.entropy

    @property
    def element_count(self) -> int:
        return self.point_mass.element_count + 3 * len(self.weights)

    def evaluate_pdf(self, points: Array) -> Array:
        return self.point_mass.evaluate_pdf(points)

    def find_region(self, level: float) -> Region:
        return self.point_mass.find_region(level)

    def integrate_over(self, region: QueryRegion) -> float:
        return float(self.weights @ region.contains(self.points))

    def sample(self, count: int, rng: np.random.Generator) -> Array:
        return self.points[rng.choice(len(self.weights), count, p=self.weights)]

    @cached_property
    def point_mass(self) -> PointMassDensity:
        """The kernel density estimate."""
        sd = np.sqrt(self.cov.diagonal())
        selected_bandwidth = self._select_bandwidth()
        min_bandwidth = 1e4 * np.spacing(abs(self.mean)) + 1e-12  # so bin edges are distinct floats
        bandwidth = np.maximum(selected_bandwidth, min_bandwidth)
        # Shrinking the particles towards their mean cancels the variance that the kernel adds.
        kernel_variance_fraction = (bandwidth / np.maximum(sd, bandwidth)) ** 2
        shrinkage = np.sqrt(np.maximum(1 - kernel_variance_fraction, 0))
        points = self.mean + (self.points - self.mean) * shrinkage

        significant = points[self.weights > MIN_RELATIVE_WEIGHT / len(points)]
        low = significant.min(axis=0) - 3 * bandwidth
        high = significant.max(axis=0) + 3 * bandwidth
        # If no particle is in a wall or outside the grid, the kernel must put no mass there.
        is_confined = self.grid.is_open(*self.points.T).all()
        if is_confined:
            low = np.maximum(low, self.grid.extent[::2])
            high = np.minimum(high, self.grid.extent[1::2])

        needed_counts = np.where(selected_bandwidth > 0, (high - low) / bandwidth, 0)
        bin_counts = np.ceil(needed_counts).clip(MIN_BINS_PER_AXIS, MAX_BINS_PER_AXIS).astype(int)
        bin_size = (high - low) / bin_counts
        bin_range = [(low[1], high[1]), (low[0], high[0])]
        histogram = np.histogram2d(
            points[:, 1], points[:, 0], bin_counts[::-1], bin_range, weights=self.weights
        )[0]
        mass = gaussian_filter(histogram, (bandwidth / bin_size)[::-1])
        x, y = (low[axis] + bin_size[axis] * np.arange(0.5, bin_counts[axis]) for axis in (0, 1))
        if is_confined:
            mass *= self.grid.is_open(x, y[:, None])
        return PointMassDensity.from_single_block(x, y, bin_size, mass / mass.sum())

    def _select_bandwidth(self) -> Array:
        """Return the kernel's standard deviations along x and y: 0 for a discrete distribution."""
        sd = np.sqrt(self.cov.diagonal())
        standardized = (self.points - self.mean) / np.maximum(sd, checks.MIN_MAGNITUDE)
        if _compute_neighbour_spacing(standardized) == 0:  # most particles coincide with many
            return np.zeros(2)
        distinct_points, distinct_weights = _merge_duplicates(standardized, self.weights)
        sample_size = compute_effective_sample_size(distinct_weights)
        silverman_factor = sample_size ** (-1 / 6)
        subsample, weights = _draw_subsample(distinct_points, distinct_weights)
        if sample_size < MIN_VALIDATION_SIZE or _compute_neighbour_spacing(subsample) > MIN_SPACING:
            return sd * silverman_factor
        return sd * silverman_factor * _cross_validate_bandwidth(subsample, weights)


def _compute_neighbour_spacing(points: Array) -> float:
    """Return the median distance to the √count-th neighbour, relative to a standard Gaussian's."""
    count = len(points)
    rank = math.isqrt(count)
    queries = points[:: 1 + count // QUERY_COUNT]
    distances = KDTree(points).query(queries, [rank])[0]
    return float(np.median(distances)) / (2 * math.sqrt(rank / count))


def _merge_duplicates(points: Array, weights: Array) -> tuple[Array, Array]:
    """Add up the weights of equal points, which would predict each other perfectly."""
    x, y = points.T
    _, first_indices, groups = np.unique(x + 1j * y, return_index=True, return_inverse=True)
    order = first_indices.argsort()  # sorted by x, a systematic subsample would be too regular
    return points[first_indices[order]], np.bincount(groups, weights)[order]


def _draw_subsample(points: Array, weights: Array) -> tuple[Array, Array]:
    """Resample systematically. Return the points that were drawn, once each, and their weights."""
    fractions = np.arange(0.5, MAX_SUBSAMPLE_SIZE) / MAX_SUBSAMPLE_SIZE
    indices, multiplicities = np.unique(
        weights.cumsum().searchsorted(fractions), return_counts=True
    )
    return points[indices], multiplicities / MAX_SUBSAMPLE_SIZE


def _cross_validate_bandwidth(points: Array, weights: Array) -> Array:
    """Return the (x, y) factors on Silverman's bandwidth with the best held-out likelihood."""
    silverman_factor = compute_effective_sample_size(weights) ** (-1 / 6)
    factors = 0.5 ** (np.arange(CANDIDATE_COUNT) / 2)
    held_out = weights.cumsum().searchsorted(np.arange(0.5, QUERY_COUNT) / QUERY_COUNT)
    densities = []  # for each held-out point, [factor along x, factor along y]
    for index in held_out:
        squared_distances = ((points - points[index]).T / silverman_factor) ** 2
        exponents = (squared_distances[:, None] / (-2 * factors[:, None] ** 2)).astype(np.float32)
        exponents = np.maximum(exponents, MIN_KERNEL_EXPONENT)
        kernels_x, kernels_y = np.exp(exponents)
        kernels_x *= weights
        kernels_x[:, index] = 0
        densities.append(kernels_x @ kernels_y.T / np.outer(factors, factors))
    candidates = np.array(densities)
    scores = np.log(candidates + ISOLATED_POINT_FLOOR * candidates[:, :1, :1]).mean(axis=0)
    # Of the candidates that tie with the best, the smoothest avoids streaks along one axis.
    tied_factors = factors[np.argwhere(scores >= scores.max() - SCORE_TOLERANCE)]
    return np.array(max(tied_factors.tolist(), key=sorted))


def compute_effective_sample_size(weights: Array) -> float:
    """Return 1 / Σ w² for weights that sum to 1."""
    return float(1 / (weights @ weights))
