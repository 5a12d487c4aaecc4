"""Sensor placement by mutual information: a map of it, and the plan "stalk".

The map is sampled on an adaptively refined lattice, with monotone cubic (PCHIP) interpolation in
between. The plan is receding-horizon: at each step it selects, from a few candidates, the goal that
maximizes the discounted information of the measurements on the path to it and at it,

    utility(goal) = Σ_k γ^k I(x; z at the position after k + 1 steps).
"""

import math
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
lazy from scipy.interpolate import pchip_interpolate

from .._utils import checks
from .._utils.arrays import Array, Pair
from ..belief import Belief
from ..grid import Extent
from ..sensors import Sensor, SensorFactory
from .information import InformationEstimator, select_by_quantiles
from .navigation import PathPlanner, advance_along_path, compute_path_length

#: The map and the plan use the square of this many target positions.
MAP_STRATA_PER_AXIS = 12
PLAN_STRATA_PER_AXIS = 8

#: The number of intervals along each axis of the coarsest lattice.
INITIAL_INTERVAL_COUNT = 12
#: The maximum number of lattice cells that are sampled again at each level of refinement.
MAX_REFINED_CELLS = 45
#: A lattice cell is only interpolated if its error estimate is below this fraction of the maximum.
INTERPOLATION_TOLERANCE = 0.004

#: Candidate goals lie at these angles from the direction of the mean, in degrees, and at these
#: distances, in steps.
CANDIDATE_ANGLES = np.array([15, -15, 45, -45, 110, -110])
CANDIDATE_DISTANCES = 1, 3, 8
#: The discount factor γ, and the step indices k of the utility's sum.
DISCOUNT = 0.9
HORIZON = np.arange(60)
#: The information of single measurements captures only part of a path's value, so a candidate
#: replaces the posterior mean as the goal only if its utility is higher by this factor.
MIN_UTILITY_RATIO = 1.1
#: The plan conditions on this many measurements of each other mobile sensor, to spread them out.
MEASUREMENTS_PER_PLACED_SENSOR = 3


def information_map(belief: Belief, ear: SensorFactory) -> Array:
    """Estimate the mutual information of one measurement for every sensor position.

    Parameters
    ----------
    belief : Belief
        The current distribution of the target's position.
    ear : callable
        The sensor factory: ``ear((x, y))`` returns the `Sensor` at that position.

    Returns
    -------
    ndarray of shape ``belief.grid.shape``
        ``information(belief, ear(centre))`` for each cell centre, ``[iy, ix]``, in nats; 0 in
        walls. Most cells are interpolated, so the accuracy is about 10%.
    """
    if not callable(ear):
        raise checks.build_error("ear", "a function that maps a position to a sensor", ear)
    estimator = InformationEstimator(belief, MAP_STRATA_PER_AXIS)
    grid = belief.grid
    values = sample_adaptively(
        lambda position: estimator.estimate_information(ear(position)),
        (grid.xs[0], grid.xs[-1], grid.ys[0], grid.ys[-1]),
        grid.shape,
        estimator.positions,
    )
    return values if grid.walls is None else np.where(grid.walls, 0.0, values)


def choose_informative_goal(
    belief: Belief,
    sensor_factory: SensorFactory,
    planner: PathPlanner,
    step_length: float,
    placed_sensors: Sequence[Sensor],
) -> Array:
    """Return the goal (x, y) of the plan "stalk", given the sensors that have already moved."""
    estimator = InformationEstimator(belief, PLAN_STRATA_PER_AXIS)
    estimator.condition_on_sensors([*placed_sensors] * MEASUREMENTS_PER_PLACED_SENSOR)

    @cache
    def estimate_information_at(x: float, y: float) -> float:
        nats = estimator.estimate_nested_information(sensor_factory((x, y)))
        return max(nats, checks.MIN_MAGNITUDE)

    def compute_utility(goal: Array) -> float:
        """Return the discounted information if the sensor moves to `goal` and stays."""
        path = planner.find_path(goal)
        first_gain = estimate_information_at(*advance_along_path(path, step_length).tolist())
        final_gain = estimate_information_at(*path[-1].tolist())
        # Geometric interpolation: near a target the information grows by a factor in each step.
        remaining_steps = max(compute_path_length(path) / step_length - 1, 1)
        path_fractions = np.minimum(HORIZON / remaining_steps, 1)
        gains = first_gain * (final_gain / first_gain) ** path_fractions
        return float(gains @ DISCOUNT**HORIZON)

    dx, dy = belief.mean - planner.start
    angles = math.atan2(dy, dx) + np.radians(CANDIDATE_ANGLES)
    directions = np.column_stack([np.cos(angles), np.sin(angles)])
    candidates = [
        planner.start + step_count * step_length * direction
        for step_count in CANDIDATE_DISTANCES
        for direction in directions
    ]
    candidates.extend(select_by_quantiles(estimator.pool, 2))  # one in each quarter of the belief
    best_goal = max(candidates, key=compute_utility)
    if compute_utility(best_goal) > MIN_UTILITY_RATIO * compute_utility(belief.mean):
        return best_goal
    return belief.mean


def sample_adaptively(
    function: Callable[[Pair], float],
    extent: Extent,
    shape: tuple[int, int],
    feature_points: Array,
    max_refined_cells: int = MAX_REFINED_CELLS,
) -> Array:
    """Approximate an expensive, nonnegative function on a lattice that spans `extent`, [iy, ix].

    Each level halves the lattice spacing, but evaluates `function` only where its curvature is high
    or near `feature_points`, (count, 2). The other nodes are interpolated.
    """
    xs = np.linspace(*extent[:2], shape[1])
    ys = np.linspace(*extent[2:], shape[0])
    # The current level's nodes, as indices into ys and xs.
    nodes = [
        np.unique(np.linspace(0, count - 1, INITIAL_INTERVAL_COUNT + 1).round().astype(int))
        for count in shape
    ]
    evaluated: dict[tuple[int, int], float] = {}
    values = np.zeros([len(axis_nodes) for axis_nodes in nodes])
    needs_evaluation = np.ones(values.shape, dtype=bool)
    while True:
        for row, column in np.argwhere(needs_evaluation):
            iy, ix = nodes[0][row], nodes[1][column]
            if (iy, ix) not in evaluated:
                evaluated[iy, ix] = function((float(xs[ix]), float(ys[iy])))
            values[row, column] = evaluated[iy, ix]
        if values.shape == shape:
            return np.maximum(values, 0)
        fine_nodes = [np.union1d(coarse, (coarse[1:] + coarse[:-1]) // 2) for coarse in nodes]
        errors = _estimate_interpolation_errors(values, ys[nodes[0]], xs[nodes[1]], feature_points)
        rank_threshold = np.sort(errors, axis=None)[-max_refined_cells:][0]
        is_refined = errors >= max(rank_threshold, INTERPOLATION_TOLERANCE * values.max())
        needs_evaluation = _mark_fine_nodes(is_refined, nodes, fine_nodes)
        values = _interpolate_values(values, nodes, fine_nodes)
        nodes = fine_nodes


def _estimate_interpolation_errors(
    values: Array, ys: Array, xs: Array, feature_points: Array
) -> Array:
    """Estimate each lattice cell's error from second differences and its fraction of features."""
    padded = np.pad(values, 1, mode="reflect", reflect_type="odd")
    curvature = abs(np.diff(padded[1:-1], 2, axis=1)) + abs(np.diff(padded[:, 1:-1], 2, axis=0))
    if curvature.shape[0] > 1:
        curvature = np.maximum(curvature[:-1], curvature[1:])
    if curvature.shape[1] > 1:
        curvature = np.maximum(curvature[:, :-1], curvature[:, 1:])
    edges = [np.r_[-np.inf, coordinates[1:-1], np.inf] for coordinates in (ys, xs)]
    feature_counts = np.histogram2d(feature_points[:, 1], feature_points[:, 0], edges)[0]
    feature_fractions = feature_counts / len(feature_points)
    # The error of linear interpolation at a midpoint is 1/8 of the second difference.
    return curvature / 8 + feature_fractions * max(values.max(), checks.MIN_MAGNITUDE)


def _mark_fine_nodes(cell_mask: Array, nodes: list[Array], fine_nodes: list[Array]) -> Array:
    """Return the mask of the fine nodes inside or on the boundary of the selected lattice cells."""
    mask = cell_mask
    for axis, (coarse, fine) in enumerate(zip(nodes, fine_nodes, strict=True)):
        lower_cells = np.searchsorted(coarse, fine, "left") - 1
        upper_cells = np.searchsorted(coarse, fine, "right") - 1
        mask = mask.take(lower_cells, axis, mode="clip") | mask.take(upper_cells, axis, mode="clip")
    return mask


def _interpolate_values(values: Array, nodes: list[Array], fine_nodes: list[Array]) -> Array:
    for axis, (coarse, fine) in enumerate(zip(nodes, fine_nodes, strict=True)):
        if len(fine) > len(coarse):
            values = pchip_interpolate(coarse, values, fine, axis=axis)
    return values
