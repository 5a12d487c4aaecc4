"""Mobile sensors (active sensing). A plan uses only the belief, never the ground truth."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
from numpy.typing import ArrayLike

from ._utils import checks
from ._utils.arrays import Array, Pair, Point
from .belief import Belief
from .grid import Grid
from .planning.navigation import PathPlanner, advance_along_path
from .planning.placement import choose_informative_goal
from .sensors import Sensor, SensorFactory, get_distribution

#: Maps the belief and the sensor's position to a goal position.
type Plan = Callable[[Belief, Pair], ArrayLike]
#: An entry of `Scenario.assumed` or of a rival. A factory is valid only in place of a `Ninja`.
type SensorSpec = Sensor | Ninja | SensorFactory

BUILTIN_PLANS = "stalk", "homing"


@dataclass(frozen=True, eq=False)
class Ninja:
    """A mobile sensor, for `Scenario.sensors`.

    Before each measurement but the first, it moves in a straight line by at most ``speed * dt``
    along a path to its goal. The path stays inside the grid and avoids walls.

    Parameters
    ----------
    ear : callable
        The sensor factory: ``ear((x, y))`` returns the `Sensor` at that position.
    at : (x, y)
        The position of the first measurement.
    speed : float
        The maximum distance per unit of time. Positive.
    plan : str, array_like of shape (count, 2) or callable, default "stalk"
        How the goal is chosen. "stalk" maximizes the discounted mutual information of future
        measurements. "homing" takes the posterior mean. Waypoints are visited in order, with a
        measurement at each, and the sensor stays at the last. A function ``plan(belief, at)``
        returns the goal, given the current belief and position.

    Raises
    ------
    ValueError
        If a parameter is invalid, or `ear` does not return a sensor.
    """

    ear: SensorFactory
    at: Point
    speed: float
    plan: str | Sequence[Point] | Array | Plan = "stalk"

    def __post_init__(self) -> None:
        if not callable(self.ear):
            allowed = "a function of a position, such as lambda at: BearingSensor(at, 10)"
            raise checks.build_error("ear", allowed, self.ear)
        position = checks.require_pair("at", self.at)
        speed = checks.require_positive("speed", self.speed)
        checks.set_fields(self, at=position, speed=speed)
        # Raises if the factory's result is not a sensor. The offset avoids a singularity at `at`.
        get_distribution(self.ear(position), *np.transpose([position]) + 1)
        if isinstance(self.plan, str) and self.plan not in BUILTIN_PLANS:
            names = ", ".join(BUILTIN_PLANS)
            allowed = f"{names}, a list of waypoints, or a function of (belief, at)"
            raise checks.build_error("plan", allowed, self.plan)
        if not isinstance(self.plan, str) and not callable(self.plan):
            waypoints = checks.require_points("the waypoints of plan", self.plan)
            if not len(waypoints):
                raise checks.build_error("the number of waypoints", "at least 1", 0)
            checks.set_fields(self, plan=checks.make_readonly(waypoints))


def get_sensor_factory(spec: SensorSpec) -> SensorFactory:
    """Return the factory of a `Ninja`, or `spec` itself if it already is a factory."""
    return spec.ear if isinstance(spec, Ninja) else cast(SensorFactory, spec)


class MobileSensorState:
    """The mutable state of one `Ninja` in one run. It plans with the assumed sensor model."""

    def __init__(self, ninja: Ninja, assumed_factory: SensorFactory, grid: Grid) -> None:
        self._ninja = ninja
        self._assumed_factory = assumed_factory
        self._grid = grid
        self._waypoint_index = 0
        self.positions: list[Pair] = [checks.require_pair("at", ninja.at)]  # one per step so far

    def advance(self, belief: Belief, dt: float, placed_sensors: Sequence[Sensor] = ()) -> Sensor:
        """Move to the next measurement position, and return the assumed sensor at it.

        `placed_sensors` are the other mobile sensors that have already moved in this step.
        """
        planner = PathPlanner(self._grid, np.array(self.positions[-1]))
        step_length = self._ninja.speed * dt
        if step_length:
            goal = self._choose_goal(belief, planner, step_length, placed_sensors)
        else:
            goal = planner.start
        x, y = advance_along_path(planner.find_path(goal), step_length).tolist()
        self.positions.append((x, y))
        return self._assumed_factory((x, y))

    def _choose_goal(
        self,
        belief: Belief,
        planner: PathPlanner,
        step_length: float,
        placed_sensors: Sequence[Sensor],
    ) -> Array:
        plan = self._ninja.plan
        if isinstance(plan, str):
            if plan == "homing":
                return belief.mean
            return choose_informative_goal(
                belief, self._assumed_factory, planner, step_length, placed_sensors
            )
        if callable(plan):
            name = f"the plan's point for step {len(self.positions) + 1}"
            return np.array(checks.require_pair(name, plan(belief, self.positions[-1])))
        # An unreachable waypoint counts as visited at the nearest reachable position.
        waypoints = np.asarray(plan)
        last_index = len(waypoints) - 1
        while self._waypoint_index < last_index and planner.is_at_goal(
            waypoints[self._waypoint_index]
        ):
            self._waypoint_index += 1
        return waypoints[self._waypoint_index]
