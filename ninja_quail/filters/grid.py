"""The default filter: a point-mass filter with adaptive grid refinement.

It computes the recursion of `plain` in the limit of small cells. The `adaptive` package does the
refinement and the error control.
"""

import copy

from ..adaptive import AdaptiveFilter
from ..belief import Belief
from ..distributions.base import Measurement
from ..grid import Grid
from ..motion import Control, Motion, Moves
from ..prior import PriorLike
from ..sensors import Sensor
from .plain import PlainFilter
from .protocol import FixedModel


class GridFilter(FixedModel):
    """A point-mass filter whose cells are refined until they resolve the posterior.

    Parameters
    ----------
    grid : Grid
        The domain, its base cells and its walls.
    prior : array_like or callable, optional
        Unnormalized weights [iy, ix], or a function of arrays x and y. The default is uniform.
    motion : RandomWalk, Behaviours or Moves, optional
        The motion model. By default the target moves only by `control`.
    refine : bool, default True
        False restricts the target to cell centres, for a discrete state space; `Moves` implies
        that. There is then nothing to refine, and the plain filter is exact.

    Attributes
    ----------
    engine : AdaptiveFilter or PlainFilter
        The implementation that the methods delegate to.
    """

    def __init__(
        self,
        grid: Grid,
        prior: PriorLike = None,
        motion: Motion | None = None,
        refine: bool = True,
    ) -> None:
        self.grid = grid
        self.motion = motion
        self.engine: AdaptiveFilter | PlainFilter
        if refine and not isinstance(motion, Moves):
            self.engine = AdaptiveFilter(grid, prior, motion)
        else:
            self.engine = PlainFilter(grid, prior, motion, discrete=True)

    def predict(self, dt: float = 1.0, control: Control = None) -> None:
        """Propagate the belief through the motion model (the time update).

        Parameters
        ----------
        dt : float, default 1.0
            The elapsed time, in the motion model's time unit.
        control : (float, float), optional
            A known displacement (dx, dy), added to the motion.
        """
        self.engine.predict(dt, control)

    def update(self, sensor: Sensor, reading: Measurement) -> None:
        """Condition the belief on a measurement (the measurement update).

        Parameters
        ----------
        sensor : Sensor
            The measurement model.
        reading : array_like or None
            The measurement, in the sensor's shape and unit. None or a masked value is ignored.

        Raises
        ------
        ValueError
            If `reading` is invalid or impossible. The filter is then unchanged.
        """
        self.engine.update(sensor, reading)

    @property
    def belief(self) -> Belief:
        """The current posterior, as a snapshot that later calls do not change."""
        return self.engine.belief

    @property
    def log_evidence(self) -> float:
        """The log marginal likelihood of all measurements so far."""
        return self.engine.log_evidence

    def __copy__(self) -> GridFilter:
        clone = object.__new__(type(self))
        clone.__dict__.update(self.__dict__, engine=copy.copy(self.engine))
        return clone
