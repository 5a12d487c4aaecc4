"""The textbook Bayes filter on a fixed grid: a point-mass (histogram) filter.

`predict` is the Chapman-Kolmogorov equation, and `update` is Bayes' rule. Read this first.
`GridFilter` gives the result that this gives on very fine cells, but faster.
"""

import numpy as np

from .. import bayes
from .._utils.arrays import Array
from ..belief import Belief
from ..densities.grids import BaseGridDensity, UniformGrid
from ..distributions.base import Measurement
from ..grid import Grid, validate_grid
from ..motion import (
    Control,
    Motion,
    Moves,
    divide_step,
    is_identity_step,
    name_mode_probabilities,
    validate_tractable_motion,
)
from ..prior import PriorLike
from ..sensors import Sensor, get_distribution
from ..transitions import Transition, build_transition, compute_log_prior
from ..transitions.operators import has_numerical_diffusion
from .protocol import FixedModel


class PlainFilter(FixedModel):
    """A point-mass filter with one hypothesis at the centre of each cell.

    `predict(dt, control)` takes the elapsed time and an optional known displacement (dx, dy).
    `update(sensor, reading)` takes a measurement model and its measurement, or None if missing.

    Parameters
    ----------
    grid : Grid
        The domain, its cells and its walls.
    prior : array_like or callable, optional
        Unnormalized weights [iy, ix], or a function of arrays x and y. The default is uniform.
    motion : RandomWalk, Behaviours or Moves, optional
        The motion model. By default the target moves only by `control`.
    discrete : bool, default False
        Whether the target is restricted to cell centres, as it is with `Moves`. If not, a belief
        that has narrowed to about one cell is not `resolved`.

    Attributes
    ----------
    log_probability : ndarray
        The log probability of each cell: [iy, ix] or, with `Behaviours`, [mode, iy, ix].
    log_evidence : float
        The log marginal likelihood of all measurements so far.
    """

    def __init__(
        self,
        grid: Grid,
        prior: PriorLike = None,
        motion: Motion | None = None,
        *,
        discrete: bool = False,
    ) -> None:
        self.grid = validate_grid(grid)
        self.motion = validate_tractable_motion(motion, grid)
        self.discrete = discrete or isinstance(motion, Moves)
        self.cells = UniformGrid.from_grid(grid)  # drift may offset them by a fraction of a cell
        self.log_probability = compute_log_prior(grid, prior, self.motion)
        self.log_evidence = 0.0
        self.last_transitions: list[Transition] = []  # the smoother applies their adjoints
        self._is_too_diffuse = False

    def predict(self, dt: float = 1.0, control: Control = None) -> None:
        """P(x) = Σ P(x | x′) P(x′), summed over the previous positions x′."""
        if is_identity_step(self.motion, dt, control):
            return
        subintervals = divide_step(self.motion, self.grid, dt, control)  # usually one
        cells, log_probability, transitions = self.cells, self.log_probability, []
        for subinterval in subintervals:
            transition, cells = build_transition(cells, *subinterval)
            log_probability = self._propagate(transition, log_probability)
            transitions.append(transition)
        self.cells, self.log_probability = cells, log_probability
        self.last_transitions = transitions
        self._is_too_diffuse = not self.discrete and has_numerical_diffusion(
            self.grid, subintervals, log_probability
        )

    def _propagate(self, transition: Transition, log_probability: Array) -> Array:
        previous = np.exp(log_probability)  # P(x′)
        predicted = transition.apply(previous)  # the sum, as a product with the matrix P(x | x′)
        return bayes.log_allow_zero(predicted)

    def update(self, sensor: Sensor, reading: Measurement) -> None:
        """P(H | D) = P(D | H) P(H) / P(D). In logarithms, the product is a sum."""
        x, y = self.cells.centres
        distribution = get_distribution(sensor, x[None, :], y[:, None])
        measurement = distribution.accept(reading)
        if measurement is None:  # a missing measurement carries no information
            return
        log_likelihood = distribution.log_density(measurement)  # P(D | H), for every cell
        log_joint = self.log_probability + log_likelihood  # prior × likelihood
        log_total = bayes.log_sum_exp(log_joint)  # P(D)
        self.log_probability = log_joint - log_total  # the posterior
        self.log_evidence += log_total

    @property
    def belief(self) -> Belief:
        """The current posterior, as a snapshot that later calls do not change."""
        density = BaseGridDensity(self.cells, self.log_probability, self.discrete)
        resolved = self.discrete or not (density.is_underresolved or self._is_too_diffuse)
        behaviours = name_mode_probabilities(self.motion, density.mode_probabilities)
        return Belief(self.grid, density, resolved, behaviours)
