"""Cramér–Rao lower bounds on the position error, for a sensor layout and for a scenario.

For an unbiased estimator, RMSE >= √trace(J⁻¹), with the Fisher information

    J(x) = Σ over sensors of E[∇log p(z | x) ∇log p(z | x)ᵀ].

Gradients are central differences. The expectation is the distribution's closed form, if it has
one, and is otherwise estimated by self-normalized importance sampling.
"""

import math
from collections.abc import Sequence

import numpy as np

from .._utils import checks
from .._utils.arrays import Array
from ..grid import Grid, validate_grid
from ..motion import RandomWalk, overrides_sample
from ..ninja import Ninja
from ..planning.information import LatinHypercubeGenerator
from ..scenario import Scenario
from ..sensors import PositionSensor, Sensor, get_distribution, sample_measurements

#: The step of the central differences, as a fraction of the grid's longer side.
RELATIVE_DIFFERENCE_STEP = 1e-6
#: An eigenvalue of J below this fraction of the larger one is rounding error.
MIN_EIGENVALUE_RATIO = 1e-14
#: Without a closed form, a group of nearby positions shares this many sampled measurements. It is
#: bisected until the effective sample size at each position is above the minimum.
SAMPLE_COUNT = 512
MIN_EFFECTIVE_SAMPLE_SIZE = 100
#: In positions. It bounds the memory.
MAX_GROUP_SIZE = 2048
#: It keeps the importance weights and their squares finite.
MAX_LOG_WEIGHT = math.log(SAMPLE_COUNT) + 50
#: The midpoint rule averages the bound over a random target position with this many nodes per axis.
QUADRATURE_NODES_PER_AXIS = 64


def error_map(grid: Grid, sensors: Sequence[Sensor]) -> Array:
    """Compute the Cramér–Rao bound on the RMS position error for a target in each cell.

    Parameters
    ----------
    grid : Grid
        The bound is evaluated at its cell centres.
    sensors : sequence of Sensor
        Each takes one measurement. For n measurements each, divide the result by √n.

    Returns
    -------
    ndarray of shape ``grid.shape``
        The bound, ``[iy, ix]``, in the unit of the grid. It is infinite where the Fisher
        information is singular, and NaN in walls. It is a local bound, which ignores distant
        ambiguities such as the mirror solution of two ranges.
    """
    x, y = np.meshgrid(validate_grid(grid).xs, grid.ys)
    is_open = grid.is_open(x, y)
    positions = np.column_stack([x[is_open], y[is_open]])
    variances = _compute_principal_variances(compute_fisher_information(grid, sensors, positions))
    errors = np.full(grid.shape, np.nan)
    errors[is_open] = np.sqrt(variances.sum(axis=1))
    return errors


def compute_rmse_bound(scenario: Scenario) -> float | None:
    """Return the Cramér–Rao bound on the final RMSE, or None if it has no simple form."""
    sensors = [sensor for sensor in scenario.sensors if not isinstance(sensor, Ninja)]
    grid = scenario.grid
    unsupported = scenario.prior, grid.walls, scenario.confidence, scenario.scripted_path
    if len(sensors) < len(scenario.sensors) or any(value is not None for value in unsupported):
        return None
    first_steps = scenario.joins or [0] * len(sensors)
    positions = _list_target_positions(scenario)
    per_sensor = [compute_fisher_information(grid, [sensor], positions) for sensor in sensors]
    is_linear = all(type(sensor) is PositionSensor for sensor in sensors)  # so J is constant
    if scenario.motion is None and (is_linear or scenario.controls is None):
        measurement_counts = np.maximum(scenario.steps - np.array(first_steps), 0)
        variances = _compute_principal_variances(np.tensordot(measurement_counts, per_sensor, 1))
    elif is_linear and not any(first_steps) and _has_linear_gaussian_motion(scenario):
        measurement_variances = _compute_principal_variances(np.sum(per_sensor, axis=0)[:1])
        variances = _iterate_riccati_equation(scenario, measurement_variances)
    else:
        return None
    if not is_linear:
        # Where J is singular, as between two bearing sensors, the uniform prior still applies.
        variances = np.minimum(variances, _get_longer_side(grid) ** 2 / 12)
    rmse = math.sqrt(variances.sum(axis=1).mean())
    return rmse if math.isfinite(rmse) else None


def compute_fisher_information(grid: Grid, sensors: Sequence[Sensor], positions: Array) -> Array:
    """Return J, (count, 2, 2), of one measurement per sensor at target `positions`, (count, 2)."""
    if not np.iterable(sensors) or not len(sensors := list(sensors)):
        raise checks.build_error("sensors", "a list of one or more sensors", sensors)
    step = RELATIVE_DIFFERENCE_STEP * _get_longer_side(grid)
    per_sensor = (_compute_sensor_information(sensor, positions, step) for sensor in sensors)
    return sum(per_sensor, np.zeros((len(positions), 2, 2)))


def _compute_sensor_information(sensor: Sensor, positions: Array, step: float) -> Array:
    derivatives = []  # [axis][component][position]
    for axis, offset in enumerate(np.eye(2) * step):
        lower, upper = positions - offset, positions + offset
        lower_distribution = get_distribution(sensor, *lower.T.copy())
        upper_distribution = get_distribution(sensor, *upper.T.copy())
        components = lower_distribution.compute_fisher_displacement(upper_distribution)
        if components is None:
            return _estimate_information_by_sampling(sensor, positions, step)
        derivatives.append([component / (upper - lower)[:, axis] for component in components])
    return np.einsum("ikp,jkp->pij", derivatives, derivatives)


def _estimate_information_by_sampling(sensor: Sensor, positions: Array, step: float) -> Array:
    """Estimate J as the importance-weighted mean outer product of the score, ∇log p(z | x)."""
    if len(positions) <= MAX_GROUP_SIZE:
        source_indices = np.linspace(0, len(positions), SAMPLE_COUNT, endpoint=False).astype(int)
        rng = LatinHypercubeGenerator(np.random.PCG64(0))
        proposal, measurements = sample_measurements(sensor, positions[source_indices], rng)
        measurements = measurements.astype(float)

        def compute_log_likelihoods(points: Array) -> Array:
            values = get_distribution(sensor, *points.T.copy()).compute_log_densities(measurements)
            return np.broadcast_to(values.reshape(SAMPLE_COUNT, -1), (SAMPLE_COUNT, len(points)))

        # The proposal density is the equal mixture of the distributions at the source positions.
        log_components = proposal.compute_log_densities(measurements).reshape(SAMPLE_COUNT, -1)
        log_max = log_components.max(axis=1, keepdims=True)
        scaled_mixture = np.exp(log_components - log_max).mean(axis=1, keepdims=True)
        log_weights = compute_log_likelihoods(positions) - (log_max + np.log(scaled_mixture))
        weights = np.exp(np.minimum(log_weights, MAX_LOG_WEIGHT))
        weight_sums = weights.sum(axis=0)
        has_enough_samples = weight_sums**2 > MIN_EFFECTIVE_SAMPLE_SIZE * (weights**2).sum(axis=0)
        if has_enough_samples.all() or len(positions) == 1:
            with np.errstate(invalid="ignore"):  # an impossible measurement has no gradient
                differences = [
                    compute_log_likelihoods(positions + offset)
                    - compute_log_likelihoods(positions - offset)
                    for offset in np.eye(2) * step
                ]
            scores = np.nan_to_num(differences, nan=0, posinf=0, neginf=0) / (2 * step)
            return np.einsum("irp,jrp,rp->pij", scores, scores, weights / weight_sums)
    information = np.empty((len(positions), 2, 2))
    longer_axis = np.ptp(positions, axis=0).argmax()
    for half in np.array_split(np.argsort(positions[:, longer_axis]), 2):
        information[half] = _estimate_information_by_sampling(sensor, positions[half], step)
    return information


def _compute_principal_variances(information: Array) -> Array:
    """Return the eigenvalues of J⁻¹, (count, 2); infinite along a singular direction."""
    eigenvalues = np.linalg.eigvalsh(information)
    threshold = np.maximum(MIN_EIGENVALUE_RATIO * eigenvalues[:, 1:], np.finfo(float).tiny)
    variances = np.full_like(eigenvalues, math.inf)
    return np.divide(1, eigenvalues, out=variances, where=eigenvalues > threshold)


def _iterate_riccati_equation(scenario: Scenario, measurement_variances: Array) -> Array:
    """Return the Kalman filter's final principal variances, P ← 1 / (1 / (P + Q) + 1 / R).

    Isotropic process noise keeps the principal axes independent.
    """
    assert isinstance(scenario.motion, RandomWalk)
    variances = measurement_variances
    for step_index in range(1, scenario.steps):
        sigma = scenario.motion.plan_step(scenario.grid, *scenario.get_move(step_index)).sigma
        variances = 1 / (1 / (variances + sigma**2) + 1 / measurement_variances)
    return variances


def _has_linear_gaussian_motion(scenario: Scenario) -> bool:
    motion = scenario.motion
    return (
        isinstance(motion, RandomWalk)
        and not motion.is_position_dependent
        and not overrides_sample(motion)
    )


def _list_target_positions(scenario: Scenario) -> Array:
    """Return the target's position or, if it is random, quadrature nodes, (count, 2)."""
    if scenario.quail is not None:
        return np.array([scenario.quail])
    fractions = np.arange(0.5, QUADRATURE_NODES_PER_AXIS) / QUADRATURE_NODES_PER_AXIS
    x, y = (low + (high - low) * fractions for low, high in (scenario.grid.x, scenario.grid.y))
    return np.stack(np.meshgrid(x, y), axis=-1).reshape(-1, 2)


def _get_longer_side(grid: Grid) -> float:
    return max(grid.x[1] - grid.x[0], grid.y[1] - grid.y[0])
