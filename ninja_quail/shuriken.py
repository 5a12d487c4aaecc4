"""The final decision of a run: the Bayes estimate under a 0-1 loss with a tolerance radius r,

aim = argmax over c of P(|x - c| <= r | measurements).
"""

import math
from dataclasses import dataclass

from ._utils import checks
from ._utils.arrays import Pair
from .belief import Belief
from .densities import PointMassDensity
from .densities.queries import find_best_disc

#: The mass at a discrete belief's cell centre is spread over a square this wide, in radii.
DISCRETE_CELL_WIDTH = 1e-4


@dataclass(frozen=True)
class Throw:
    """The disc of highest posterior probability at the end of a run.

    Attributes
    ----------
    aim : (x, y)
        The centre of the disc.
    radius : float
        Its radius, in the unit of the grid.
    probability : float
        The posterior probability that it contains the target.
    hit : bool or None
        Whether it contains the true position. None without ground truth.
    """

    aim: Pair
    radius: float
    probability: float
    hit: bool | None


def aim(belief: Belief, radius: float) -> tuple[Pair, float]:
    """Find the disc of a given radius that contains the most probability.

    Parameters
    ----------
    belief : Belief
        The distribution of the target's position.
    radius : float
        The radius of the disc, in the unit of the grid. Positive.

    Returns
    -------
    centre : (x, y)
        The centre of the best disc.
    probability : float
        The probability that it contains the target.
    """
    radius = checks.require_positive("radius", radius)
    (x, y), probability = find_best_disc(_get_point_mass(belief, radius), radius)
    return (float(x), float(y)), min(probability, 1.0)


def is_confident(belief: Belief, radius: float, min_probability: float) -> bool:
    """Return whether the best disc contains at least `min_probability`."""
    # Peak density times area is much cheaper to compute than the best disc.
    upper_bound = _get_point_mass(belief, radius).density.max() * math.pi * radius**2
    return upper_bound >= min_probability and aim(belief, radius)[1] >= min_probability


def _get_point_mass(belief: Belief, radius: float) -> PointMassDensity:
    """Return the belief's cells, shrunk to their centres if the state space is discrete."""
    if not isinstance(belief, Belief):
        allowed = "a Belief, such as Belief.from_array(grid, weights) returns"
        raise checks.build_error("a filter's belief", allowed, belief)
    point_mass = belief.point_mass
    if not point_mass.discrete:
        return point_mass
    cell_size = [DISCRETE_CELL_WIDTH * radius] * 2
    return PointMassDensity.from_single_block(
        point_mass.x[:, 0], point_mass.y[:, 0], cell_size, point_mass.mass[..., 0]
    )
