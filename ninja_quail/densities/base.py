"""The interface of all density representations, and the regions that its methods take and return.

The highest-density region (HDR) at level α is {x : p(x) ≥ t}, for the largest threshold t at which
that set has probability α or more.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike
lazy from matplotlib.path import Path

from .._utils import checks
from .._utils.arrays import Array
from ..grid import Extent
lazy from .point_mass import PointMassDensity

#: Polygon vertices, (count, 2), or a predicate of arrays x and y.
type RegionLike = ArrayLike | Callable[[Array, Array], ArrayLike]


class Density(ABC):
    """A probability density of a 2D position. `Belief` documents the summary properties.

    `points` and `weights` are None except in a particle representation.
    """

    points: Array | None = None
    weights: Array | None = None

    @property
    @abstractmethod
    def mean(self) -> Array: ...

    @property
    @abstractmethod
    def cov(self) -> Array: ...

    @property
    @abstractmethod
    def mode(self) -> Array: ...

    @property
    @abstractmethod
    def entropy(self) -> float: ...

    @property
    @abstractmethod
    def point_mass(self) -> PointMassDensity:
        """The density discretized as mass on cells."""

    @property
    @abstractmethod
    def element_count(self) -> int:
        """The number of array elements stored once `point_mass` has been computed."""

    @abstractmethod
    def evaluate_pdf(self, points: Array) -> Array:
        """Return the probability per unit area at each of `points`, (count, 2)."""

    @abstractmethod
    def find_region(self, level: float) -> Region:
        """Return the highest-density region with probability `level`."""

    @abstractmethod
    def integrate_over(self, region: QueryRegion) -> float:
        """Return the probability of `region`."""

    @abstractmethod
    def sample(self, count: int, rng: np.random.Generator) -> Array:
        """Draw positions, (count, 2)."""


@dataclass(frozen=True)
class Region:
    """A highest-density region: the smallest area that has a given probability.

    `Belief.region` returns it.

    Attributes
    ----------
    area : float
        Its area, in squared grid units.
    mass : float
        Its probability. The region consists of whole cells, ties included, so this can exceed the
        requested level.
    threshold : float
        The region is the set of positions whose probability per unit area is at least this.
    bounds : tuple of float
        Its bounding box, (left, right, bottom, top).
    density : Density
        The density that it was computed from.
    """

    area: float
    mass: float
    threshold: float
    bounds: Extent
    density: Density = field(repr=False, compare=False)

    def contains(self, point: ArrayLike) -> bool | Array:
        """Test whether positions lie in the region.

        Parameters
        ----------
        point : array_like, shape (2,) or (count, 2)
            One position (x, y), or one per row.

        Returns
        -------
        bool or ndarray of bool, shape (count,)
            A bool for one position, an array for several.

        Raises
        ------
        ValueError
            If `point` has another shape or is not finite.
        """
        coordinates = checks.require_array("point", point)
        if coordinates.ndim > 1:
            points = checks.require_points("points", coordinates)
            return self.density.evaluate_pdf(points) >= self.threshold
        points = np.array([checks.require_pair("point", point)])
        return bool(self.density.evaluate_pdf(points)[0] >= self.threshold)


class QueryRegion:
    """A validated domain of integration: a polygon, or the set where a predicate is true.

    `bounds` is its bounding box, which is infinite for a predicate.
    """

    def __init__(self, where: RegionLike) -> None:
        self._predicate = where if callable(where) else None
        self.bounds: Extent = (-np.inf, np.inf, -np.inf, np.inf)
        if not callable(where):
            self._vertices = checks.require_points("where", where)
            if len(self._vertices) < 3:
                raise checks.build_error("where", "three or more vertices, or a function", where)
            left, bottom = self._vertices.min(axis=0)
            right, top = self._vertices.max(axis=0)
            self.bounds = left, right, bottom, top

    def contains(self, points: Array) -> Array:
        """Return a bool for each of `points`, (count, 2)."""
        if self._predicate is None:
            return Path(self._vertices).contains_points(points)
        result = checks.require_array("the result of where", self._predicate(*points.T.copy()))
        if result.shape not in ((), (len(points),)):
            allowed = f"({len(points)},), like x and y"
            raise checks.build_error("the shape of where's result", allowed, result.shape)
        non_boolean = (result != 0) & (result != 1)
        if non_boolean.any():
            raise checks.build_error("the result of where", "True or False", result[non_boolean][0])
        return np.broadcast_to(result == 1, len(points))
