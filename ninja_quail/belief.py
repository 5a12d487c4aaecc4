"""`Belief`: the posterior over the target's position, with its moments and queries.

It is the public interface to the representations in `densities/`: point-mass, Gaussian, particle.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from . import bayes
from ._utils import checks
from ._utils.arrays import Array, Point
from ._utils.seeds import Seed, create_rng
from .densities import (
    Density,
    GaussianDensity,
    ParticleDensity,
    PointMassDensity,
    Region,
    compute_total_variation,
)
from .densities.base import QueryRegion, RegionLike
from .grid import Grid, validate_grid
lazy from .render import render_belief_png

MAX_SAMPLES = 100_000_000


@dataclass(frozen=True, eq=False, repr=False)
class Belief:
    """An immutable probability density over the target's position.

    Filters return one as `.belief`. To build one, use `from_array`, `from_gaussian` or
    `from_points`. Moments and queries use the filter's own representation, such as its refined
    cells, so they are more accurate than sums over `probability`.

    Attributes
    ----------
    grid : Grid
        The domain, and the cells of `probability`.
    density : Density
        The internal representation: point-mass, Gaussian or particle.
    resolved : bool
        False if the belief may be inaccurate: the filter had too few cells or particles, or could
        not follow measurements that contradict its model too strongly.
    behaviours : mapping of str to float
        {name: probability} of each mode of a `Behaviours` motion model. Otherwise empty.
    """

    grid: Grid
    density: Density
    resolved: bool = True
    behaviours: Mapping[str, float] = field(default_factory=dict)

    @classmethod
    def from_array(cls, grid: Grid, weights: ArrayLike) -> Belief:
        """Build a point-mass belief from one weight per cell.

        Parameters
        ----------
        grid : Grid
        weights : array_like, shape (ny, nx)
            Finite, non-negative and not all zero. They need not sum to 1. Masked entries are 0.

        Returns
        -------
        Belief
        """
        cell_weights = validate_grid(grid).tabulate("weights", weights, masked=0)
        mass = checks.normalize_weights("weights", cell_weights)
        return cls(grid, PointMassDensity.from_single_block(grid.xs, grid.ys, grid.cell, mass))

    @classmethod
    def from_gaussian(cls, grid: Grid, mean: Point, cov: ArrayLike) -> Belief:
        """Build a Gaussian belief. It is not truncated at the grid's edges or walls.

        Parameters
        ----------
        grid : Grid
        mean : (float, float)
            (x, y).
        cov : array_like, shape (2, 2)
            The covariance, symmetric and positive definite.

        Returns
        -------
        Belief
        """
        centre = np.array(checks.require_pair("mean", mean))
        validate_grid(grid)
        return cls(grid, GaussianDensity(centre, checks.require_covariance("cov", cov)))

    @classmethod
    def from_points(cls, grid: Grid, points: ArrayLike, weights: ArrayLike | None = None) -> Belief:
        """Build a belief from weighted particles.

        Parameters
        ----------
        grid : Grid
        points : array_like, shape (count, 2)
            The particles' positions.
        weights : array_like, shape (count,), optional
            Finite, non-negative and not all zero. They need not sum to 1. Equal by default.

        Returns
        -------
        Belief
            It is unresolved if the effective sample size is below about 10.
        """
        positions = checks.require_points("points", points)
        count = checks.require_integer("the number of points", len(positions), 1, MAX_SAMPLES)
        weights = np.ones(count) if weights is None else checks.require_array("weights", weights)
        if weights.shape != (count,):
            allowed = f"({count},): one for each point"
            raise checks.build_error("the shape of weights", allowed, weights.shape)
        validate_grid(grid)
        density = ParticleDensity(grid, positions, checks.normalize_weights("weights", weights))
        return cls(grid, density, density.has_enough_particles)

    @property
    def mean(self) -> Array:
        """The mean position (x, y), shape (2,)."""
        return self.density.mean.copy()

    @property
    def cov(self) -> Array:
        """The covariance of x and y, shape (2, 2)."""
        return self.density.cov.copy()

    @property
    def sd(self) -> Array:
        """The standard deviations of x and y, shape (2,)."""
        return np.sqrt(self.density.cov.diagonal())

    @property
    def mode(self) -> Array:
        """The maximum a posteriori (MAP) position, shape (2,): the centre of the densest cell."""
        return self.density.mode.copy()

    @property
    def entropy(self) -> float:
        """The differential entropy in nats. It is log(area) for a uniform density on an area."""
        return self.density.entropy

    @cached_property
    def probability(self) -> Array:
        """The probability of each cell of `grid`, shape (ny, nx), read-only."""
        return checks.make_readonly(self.point_mass.project_mass(self.grid))

    @cached_property
    def log_probability(self) -> Array:
        """The log probability of each cell of `grid`, shape (ny, nx), read-only."""
        log_mass = self.point_mass.project_log_mass(self.grid)
        log_mass = log_mass - log_mass.max()  # a large offset would round away the normalizer
        return checks.make_readonly(log_mass - bayes.log_sum_exp(log_mass))

    @property
    def point_mass(self) -> PointMassDensity:
        """The belief as probability mass on cells, which may be finer than those of `grid`."""
        return self.density.point_mass

    @property
    def points(self) -> Array | None:
        """The particles, shape (count, 2), or None if this is not a particle belief."""
        return self.density.points

    @property
    def weights(self) -> Array | None:
        """The particles' normalized weights, shape (count,), or None without particles."""
        return self.density.weights

    def region(self, level: float = 0.95) -> Region:
        """Find the highest-density credible region: the smallest with probability `level`.

        Parameters
        ----------
        level : float, default 0.95
            The probability, strictly between 0 and 1.

        Returns
        -------
        Region
            It has `area`, `mass`, `bounds` and `contains(points)`. It consists of whole cells, so
            `mass` can exceed `level`.
        """
        if not 0 < checks.require_number("level", level) < 1:
            raise checks.build_error("level", "between 0 and 1, such as 0.95", level)
        return self.density.find_region(float(level))

    def probability_in(self, where: RegionLike) -> float:
        """Integrate the density over a region.

        Parameters
        ----------
        where : array_like, shape (count, 2), or callable
            Three or more vertices of a polygon, or a function `f(x, y)` that is true inside the
            region. The function receives arrays, so combine conditions with `&` and `|`.

        Returns
        -------
        float
            The probability that the target is in the region.
        """
        return min(self.density.integrate_over(QueryRegion(where)), 1.0)

    def sample(self, count: int, *, rng: Seed = None) -> Array:
        """Draw positions from the belief.

        Parameters
        ----------
        count : int
            From 0 to 100,000,000.
        rng : int, numpy.random.Generator or None, default None
            A seed or a generator. None uses a fresh seed.

        Returns
        -------
        ndarray, shape (count, 2)
        """
        count = checks.require_integer("count", count, 0, MAX_SAMPLES)
        return self.density.sample(count, create_rng(rng))

    def distance(self, other: Belief) -> float:
        """Compute the total variation distance, ½ ∫ |p - q|.

        Parameters
        ----------
        other : Belief
            It may have a different grid or representation.

        Returns
        -------
        float
            The largest difference between the two beliefs' probabilities of any region, 0 to 1.
        """
        if not isinstance(other, Belief):
            raise checks.build_error("other", "a Belief", other)
        same_cells = (self.grid.extent, self.grid.shape) == (other.grid.extent, other.grid.shape)
        if same_cells and (self.point_mass.discrete or other.point_mass.discrete):
            # A discrete belief has no structure within a cell, so only cell totals are compared.
            return float(np.abs(self.probability - other.probability).sum() / 2)
        return compute_total_variation(self.point_mass, other.point_mass)

    def __repr__(self) -> str:
        x, y = self.mean
        sd_x, sd_y = self.sd
        suffix = "" if self.resolved else ", resolved=False"
        return f"Belief(mean=({x:.10g}, {y:.10g}), sd=({sd_x:.3g}, {sd_y:.3g}){suffix})"

    def _repr_png_(self) -> bytes:
        return render_belief_png(self)
