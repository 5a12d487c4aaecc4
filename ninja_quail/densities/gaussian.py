"""A bivariate Gaussian density, with closed-form summaries.

p(x) = exp(-d²/2) / (2π √|Σ|), where d² = (x - μ)ᵀ Σ⁻¹ (x - μ) is the squared Mahalanobis distance.
The highest-density region at level α is the ellipse d² ≤ -2 log(1 - α).
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from .. import bayes
from .._utils.arrays import Array
from .base import Density, QueryRegion, Region
from .point_mass import PointMassDensity

#: Rendering and the disc search need cells. They extend this many standard deviations each way.
DISCRETIZATION_SIGMAS = 6
#: Cells per conditional standard deviation: of x given y, and of y given x.
CELLS_PER_SIGMA = 10
#: At this limit, a strongly correlated Gaussian gets fewer than `CELLS_PER_SIGMA`.
MAX_CELLS_PER_AXIS = 1000


@dataclass(frozen=True, eq=False)
class GaussianDensity(Density):
    """A Gaussian with mean `centre`, (2,), and covariance matrix `covariance`, (2, 2)."""

    centre: Array
    covariance: Array

    @property
    def mean(self) -> Array:
        return self.centre

    @property
    def cov(self) -> Array:
        return self.covariance

    @property
    def mode(self) -> Array:
        return self.centre

    @property
    def entropy(self) -> float:
        return 1 - math.log(self._peak_density)

    @property
    def element_count(self) -> int:
        return self._cells_per_axis**2

    @cached_property
    def point_mass(self) -> PointMassDensity:
        half_count = self._cells_per_axis // 2
        cell_size = self._sd * DISCRETIZATION_SIGMAS / half_count
        x, y = self.centre[:, None] + cell_size[:, None] * np.arange(-half_count, half_count + 1)
        log_weights = -self._compute_squared_mahalanobis(x, y[:, None]) / 2
        mass, _ = bayes.normalize_log_weights(log_weights)
        return PointMassDensity.from_single_block(x, y, cell_size, mass)

    def evaluate_pdf(self, points: Array) -> Array:
        return self._peak_density * np.exp(-self._compute_squared_mahalanobis(*points.T) / 2)

    def find_region(self, level: float) -> Region:
        squared_radius = -2 * math.log1p(-level)  # the χ² quantile with 2 degrees of freedom
        half_sides = self._sd * math.sqrt(squared_radius)
        left, bottom = self.centre - half_sides
        right, top = self.centre + half_sides
        area = squared_radius / 2 / self._peak_density
        threshold = self._peak_density * (1 - level)
        return Region(area, level, threshold, (left, right, bottom, top), self)

    def integrate_over(self, region: QueryRegion) -> float:
        return self.point_mass.integrate_over(region)

    def sample(self, count: int, rng: np.random.Generator) -> Array:
        return self.centre + rng.standard_normal((count, 2)) @ np.linalg.cholesky(self.covariance).T

    @property
    def _sd(self) -> Array:
        return np.sqrt(self.covariance.diagonal())

    @property
    def _peak_density(self) -> float:
        return 1 / (2 * math.pi * math.sqrt(np.linalg.det(self.covariance)))

    @property
    def _cells_per_axis(self) -> int:
        correlation = self.covariance[0, 1] / self._sd.prod()
        conditional_sd_ratio = math.sqrt(max(1 - correlation**2, 1e-12))
        half_count = DISCRETIZATION_SIGMAS * CELLS_PER_SIGMA / conditional_sd_ratio
        return 2 * round(min(half_count, MAX_CELLS_PER_AXIS / 2)) + 1

    def _compute_squared_mahalanobis(self, x: Array, y: Array) -> Array:
        (xx, xy), (_, yy) = np.linalg.inv(self.covariance)
        dx, dy = x - self.centre[0], y - self.centre[1]
        return xx * dx * dx + 2 * xy * dx * dy + yy * dy * dy
