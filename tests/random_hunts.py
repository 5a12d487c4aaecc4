"""Differential test: random runs of `GridFilter` against `PlainFilter` on a fine grid.

Filtered and smoothed beliefs are compared. The test suite runs a few seeds. To run many:
python tests/random_hunts.py FIRST_SEED LAST_SEED
"""

import sys
import time
from dataclasses import replace
from typing import NamedTuple
from unittest import mock

import numpy as np

import ninja_quail as nq
from ninja_quail.bayes import ImpossibleMeasurementError, log_allow_zero, normalize_log_weights
from ninja_quail.densities.grids import MIN_RESOLVED_SIGMA
from ninja_quail.filters import run_filter
from ninja_quail.filters.protocol import FilterInput
from ninja_quail.filters.smoothing import run_smoother
from ninja_quail.prior import Prior
from ninja_quail.transitions import kernels

X_LIMITS, Y_LIMITS = (-1, 5), (2, 6.8)
#: The reference filter's cell sizes, in the order tried. A disagreement that vanishes on a finer
#: grid was the reference's own discretization error.
REFERENCE_CELLS = 0.02, 0.01, 0.005
#: Walls, prior edges and controls are multiples of this, so that the reference can represent them.
ALIGNMENT = REFERENCE_CELLS[0]
#: In nats. With a lower evidence, the posterior depends on mass that underflows in the reference.
MIN_LOG_EVIDENCE = -600
MEAN_TOLERANCE = 0.05  # in standard deviations
SD_TOLERANCE = 0.05  # relative
LOG_EVIDENCE_TOLERANCE = 0.1

# The columns of the table that `summarize_beliefs` returns.
MEAN, SD, LOG_EVIDENCE, RESOLVED = slice(0, 2), slice(2, 4), 4, 5


class UniformNoise(nq.Distribution):
    """A distribution with bounded support, so that its likelihood has hard zeros."""

    def __init__(self, mean, half_width):
        self.mean, self.half_width = mean, half_width

    def log_density(self, reading):
        in_support = abs(reading - self.mean) <= self.half_width
        return np.where(in_support, -np.log(2 * self.half_width), -np.inf)

    def sample(self, rng):
        return self.mean + rng.uniform(-self.half_width, self.half_width, np.shape(self.mean))


class UniformRangeSensor(nq.Sensor):
    def __init__(self, position, half_width):
        self.position, self.half_width = position, half_width

    def distribution(self, x, y):
        return UniformNoise(np.hypot(x - self.position[0], y - self.position[1]), self.half_width)


class RandomRun(NamedTuple):
    filter_input: FilterInput
    well_specified: bool  # whether all measurements were drawn from the model


class Comparison(NamedTuple):
    max_error: float  # over the resolved beliefs, in units of the tolerance
    max_error_location: str
    belief_count: int
    unresolved_count: int
    uncompared_count: int  # beliefs that are too narrow for the reference
    well_specified: bool
    seconds: float


def sample_log_uniform(rng, low, high):
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def sample_position(rng, margin=0.0):
    low = X_LIMITS[0] + margin, Y_LIMITS[0] + margin
    high = X_LIMITS[1] - margin, Y_LIMITS[1] - margin
    return rng.uniform(low, high)


def sample_coarse_grid_node(rng):
    """Return a cell corner of the coarsest grid, whose cell size is 0.4."""
    return np.round(sample_position(rng, 1) / 0.4) * 0.4 + (0.2, 0)


def sample_sensors(rng, outliers, well_specified):
    kinds = ["position", "position", "correlated", "bearing", "range", "arrival", "detection"]
    kind = rng.choice([*kinds, "uniform"] if well_specified and not outliers else kinds)
    sigma = sample_log_uniform(rng, 0.06, 1.5)
    stations = [sample_position(rng, -1) for _ in range(rng.integers(1, 4))]
    if kind == "position":
        return [nq.PositionSensor(sigma, outliers=outliers)]
    if kind == "correlated":
        off_diagonal = rng.uniform(-0.8, 0.8) * 1.5
        cov = sigma**2 * np.array([[1, off_diagonal], [off_diagonal, 2.25]])
        return [nq.PositionSensor(cov=cov, outliers=outliers)]
    if kind == "arrival":
        microphones = [(-1, 2), (5, 2.5), (4, 7), (0, 6)]
        return [nq.ArrivalSensor(microphones, 1.5 * sigma, speed=1, outliers=outliers)]
    sensor_factories = {
        "bearing": lambda at: nq.BearingSensor(at, 3 + 15 * sigma, outliers),
        "range": lambda at: nq.RangeSensor(at, sigma, outliers),
        "detection": lambda at: nq.DetectionSensor(at, 0.5 + 2 * sigma, outliers=outliers),
        "uniform": lambda at: UniformRangeSensor(at, 0.3 + sigma),
    }
    return [sensor_factories[kind](station) for station in stations]


def sample_prior(rng, shape):
    x0, y0 = np.round(sample_position(rng, 0.8) / ALIGNMENT) * ALIGNMENT
    kind = rng.integers(8)
    sigma = sample_log_uniform(rng, 0.04, 1)
    if kind == 0:
        return lambda x, y: np.exp(-((x - x0) ** 2 + (y - y0) ** 2) / (2 * sigma**2))
    if kind == 1:  # a narrow peak on a uniform background
        return lambda x, y: 0.01 + np.exp(-((x - x0) ** 2 + (y - y0) ** 2) / 0.003) * 30
    if kind == 2:
        return lambda x, y: (x < x0) & (y > y0 - 0.6)
    if kind == 3:
        return rng.random(shape) ** 4 * (rng.random(shape) < 0.7)
    return None


def sample_walls(rng):
    x0, y0 = sample_coarse_grid_node(rng)
    shapes = [
        lambda x, y: (abs(x - x0 - 0.2) < 0.2) & (y < y0),
        lambda x, y: np.hypot(x - x0, y - y0) < 0.9,
    ]
    return shapes[rng.integers(2)] if rng.random() < 0.3 else None


def sample_motion_variant(walk, rng):
    """Return `walk` itself, a position-dependent version of it, or `Behaviours` that include it."""
    x0, y0 = sample_coarse_grid_node(rng)
    kind = rng.integers(8)
    attraction = sample_log_uniform(rng, 0.01, 0.1)
    rotation = rng.normal(0, 0.05)
    second_sigma = sample_log_uniform(rng, 0.03, 0.8)

    def compute_drift(x, y):
        dx, dy = x0 - x, y0 - y
        return attraction * dx + rotation * dy, attraction * dy - rotation * dx

    if not walk.sigma or kind > 3 or (kind < 2 and walk.sigma < 0.03):
        return walk
    if kind == 0:
        return nq.RandomWalk(walk.sigma, compute_drift)
    if kind == 1:
        return nq.RandomWalk(
            lambda x, y: walk.sigma * (1 + 0.6 * np.tanh(2 * (x - x0))), walk.drift
        )
    walks = {
        "first": walk,
        "second": nq.RandomWalk(second_sigma),
        "third": nq.RandomWalk(0.1, (0.2, 0)),
    }
    return nq.Behaviours(dict(list(walks.items())[:kind]), sample_log_uniform(rng, 1, 50))


def generate_run(seed):
    rng = np.random.default_rng(seed)
    grid = nq.Grid(X_LIMITS, Y_LIMITS, rng.choice([0.1, 0.2, 0.4]), sample_walls(rng))
    prior = sample_prior(rng, grid.shape)
    step_count = rng.integers(2, 16)
    well_specified = rng.random() < 0.7
    has_outliers = rng.random() < (0.5 if well_specified else 0.9)
    outliers = rng.choice([0.02, 0.1, 0.3]) if has_outliers else 0.0
    sensor_sets = [sample_sensors(rng, outliers, well_specified) for _ in range(rng.integers(1, 3))]

    small_sigma = sample_log_uniform(rng, 0.003, 0.03)
    large_sigmas = [sample_log_uniform(rng, 0.03, 0.6) for _ in range(2)]
    sigma = rng.choice([0, small_sigma, *large_sigmas])
    drift = rng.normal(0, 0.1, 2) if sigma > 0.1 and rng.random() < 0.4 else (0, 0)
    walk = nq.RandomWalk(sigma, drift)
    has_irregular_dt = rng.random() < 0.4 and not any(walk.drift)
    has_control = not sigma or rng.random() < 0.15
    motion_rng = np.random.default_rng([seed, 1])
    motion = sample_motion_variant(walk, motion_rng)
    mode = motion.sample_initial_modes(1, motion_rng) if isinstance(motion, nq.Behaviours) else None

    target, decoy = Prior(grid, prior).sample(2, rng)[:, None]
    decoy_start = rng.integers(step_count) * rng.integers(2)
    decoy_steps = (
        range(0) if well_specified else range(decoy_start, decoy_start + rng.integers(1, 7))
    )
    steps = []
    for index in range(step_count):
        dt = rng.choice([1e-6, 0.01, 0.3, 1, 1, 20]) if has_irregular_dt else 1.0
        control = ALIGNMENT * rng.integers(-6, 7, 2) if has_control else None
        if index and mode is not None:
            target, mode = motion.sample(grid, target, mode, dt, control, rng)
        elif index:
            target = motion.sample(grid, target, dt, control, rng)
        source = (decoy if index in decoy_steps else target).T
        sensors = sensor_sets[rng.integers(len(sensor_sets))] if rng.random() < 0.9 else []
        measurements = [(sensor, sensor.distribution(*source).sample(rng)[0]) for sensor in sensors]
        steps.append(nq.Step(measurements, dt, control))
    return RandomRun(FilterInput(grid, steps, prior, motion), well_specified)


def summarize_beliefs(filter_class, filter_input):
    """Return rows of mean, sd, log evidence and `resolved`: all filtered steps, then smoothed."""
    model = filter_input.grid, filter_input.prior, filter_input.motion
    estimator = filter_class(*model)
    rows = []
    for _ in run_filter(estimator, filter_input):
        belief = estimator.belief
        rows.append([*belief.mean, *belief.sd, estimator.log_evidence, belief.resolved])
    for belief in run_smoother(filter_class(*model), filter_input):
        rows.append([*belief.mean, *belief.sd, 0, belief.resolved])
    return np.array(rows)


def summarize_deterministic_run(filter_input):
    """Return the rows of `summarize_beliefs` for a walk without noise, by following trajectories.

    One starts at each cell centre. A control gathers mass exactly on a wall, which the plain filter
    puts half a cell away: an error that is large if a sensor is as near.
    """
    grid, steps, motion = filter_input.grid, filter_input.steps, filter_input.motion
    weights = Prior(grid, filter_input.prior).probability
    rows, columns = np.nonzero(weights)
    points, weights = np.column_stack([grid.xs[columns], grid.ys[rows]]), weights[rows, columns]

    def summarize_points(points, weights, log_evidence):
        mean = weights @ points
        sd = np.sqrt(weights @ (points - mean) ** 2)
        return [*mean, *sd, log_evidence, (sd > MIN_RESOLVED_SIGMA * np.array(grid.cell)).all()]

    trajectories, filtered, log_evidence = [], [], 0.0
    for index, step in enumerate(steps):
        if index:
            points = motion.sample(grid, points, step.dt, step.control, np.random.default_rng(0))
        for sensor, measurement in step.readings:
            log_likelihood = sensor.distribution(*points.T).log_density(measurement)
            weights, log_total = normalize_log_weights(log_allow_zero(weights) + log_likelihood)
            log_evidence += log_total
        trajectories.append(points)
        filtered.append(summarize_points(points, weights, log_evidence))
    return np.array(filtered + [summarize_points(points, weights, 0) for points in trajectories])


def summarize_reference(filter_input):
    motion = filter_input.motion
    if isinstance(motion, nq.RandomWalk) and motion.sigma == 0:
        return summarize_deterministic_run(filter_input)
    return summarize_beliefs(nq.PlainFilter, filter_input)


def with_substeps_of_grid(grid, motion):
    """Return `motion` with the substep count that it has on `grid`, whatever grid it is used on."""
    if isinstance(motion, nq.Behaviours):
        walks = {name: with_substeps_of_grid(grid, walk) for name, walk in motion.walks.items()}
        return nq.Behaviours(walks, motion.duration)

    class FixedSubstepWalk(nq.RandomWalk):
        def plan_step(self, actual_grid, dt, control):
            step = super().plan_step(actual_grid, dt, control)
            return replace(step, substep_count=motion.plan_step(grid, dt, control).substep_count)

    return motion and FixedSubstepWalk(motion.sigma, motion.drift)


def resample_input(filter_input, cell):
    """Return the same problem on a grid with the cell size `cell`."""
    grid = filter_input.grid
    fine_grid = nq.Grid(X_LIMITS, Y_LIMITS, cell)
    parents = grid.index(fine_grid.xs, fine_grid.ys[:, None])
    walls, prior = (
        values[parents] if isinstance(values, np.ndarray) else values
        for values in (grid.walls, filter_input.prior)
    )
    motion = with_substeps_of_grid(grid, filter_input.motion)
    return FilterInput(nq.Grid(X_LIMITS, Y_LIMITS, cell, walls), filter_input.steps, prior, motion)


def compute_errors(actual, expected):
    """Return errors in units of their tolerances, or 0 unless both beliefs are resolved."""
    sd = abs(expected[:, SD]) + 1e-12
    errors = [
        abs(actual[:, MEAN] - expected[:, MEAN]) / sd / MEAN_TOLERANCE,
        abs(actual[:, SD] / sd - 1) / SD_TOLERANCE,
        abs(actual[:, LOG_EVIDENCE] - expected[:, LOG_EVIDENCE]) / LOG_EVIDENCE_TOLERANCE,
    ]
    return np.column_stack(errors) * (actual[:, RESOLVED] * expected[:, RESOLVED])[:, None]


def compare_with_reference(seed):
    run = generate_run(seed)
    start_time = time.perf_counter()
    actual = summarize_beliefs(nq.GridFilter, run.filter_input)
    seconds = time.perf_counter() - start_time
    coarser = None
    for cell in REFERENCE_CELLS:
        # Misleading measurements can require a jump beyond the plain filter's kernel truncation.
        truncation_sigmas = kernels.KERNEL_SIGMAS if coarser is None else 30
        with mock.patch.object(kernels, "KERNEL_SIGMAS", truncation_sigmas):
            kernels._build_kernel_matrix.cache_clear()
            kernels.build_uniform_walk.cache_clear()
            try:
                expected = summarize_reference(resample_input(run.filter_input, cell))
            except ImpossibleMeasurementError:  # the support is narrower than one reference cell
                if cell == REFERENCE_CELLS[-1]:
                    raise
                continue
        if expected[:, LOG_EVIDENCE].min() < MIN_LOG_EVIDENCE:
            expected[:, RESOLVED] = False
        errors = compute_errors(actual, expected)
        if coarser is not None:
            # Richardson extrapolation: the reference puts a boundary layer half a cell from the
            # wall, which is a first-order error.
            extrapolated = 2 * expected - coarser
            extrapolated[:, RESOLVED] = expected[:, RESOLVED] * coarser[:, RESOLVED]
            errors = np.minimum(errors, compute_errors(actual, extrapolated))
        if errors.max() < 1:
            break
        coarser = expected
    row, column = np.unravel_index(errors.argmax(), errors.shape)
    step_count = len(run.filter_input.steps)
    kind = "smoothed" if row >= step_count else "filtered"
    quantity = ["x", "y", "sd x", "sd y", "evidence"][column]
    return Comparison(
        max_error=errors.max(),
        max_error_location=f"{kind} step {row % step_count}, {quantity}",
        belief_count=len(actual),
        unresolved_count=int((actual[:, RESOLVED] == 0).sum()),
        uncompared_count=int((expected[:, RESOLVED] == 0).sum()),
        well_specified=run.well_specified,
        seconds=seconds,
    )


def report_comparisons(seeds):
    """Print each run that fails, disagrees, is unresolved or is slow, and then the totals."""
    results = []
    for seed in seeds:
        try:
            result = compare_with_reference(seed)
        except Exception as error:
            print(f"seed {seed}: {error!r}", flush=True)
            continue
        results.append(result)
        if result.max_error >= 1 or result.unresolved_count or result.seconds > 5:
            print(f"seed {seed}: {result}", flush=True)
    for well_specified in (True, False):
        group = [result for result in results if result.well_specified == well_specified]
        print(
            f"{len(group)} hunts that {'fit' if well_specified else 'mislead'}:",
            f"{sum(result.max_error >= 1 for result in group)} disagree;",
            f"of {sum(result.belief_count for result in group)} beliefs,",
            f"{sum(result.unresolved_count for result in group)} are unresolved and",
            f"{sum(result.uncompared_count for result in group)} too narrow to compare;",
            f"{sum(result.seconds for result in group):.0f} s",
        )


if __name__ == "__main__":
    report_comparisons(range(int(sys.argv[1]), int(sys.argv[2])))
