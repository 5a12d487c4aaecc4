"""Likelihood features that are narrower than a cell, against dense quadrature on graded nodes."""

import numpy as np
import pytest
from scipy import special, stats

import ninja_quail as nq
from ninja_quail.prior import Prior

SIDE = 10
MOTION_SIGMA = 0.4


def build_grid(cell):
    return nq.Grid((0, SIDE), (0, SIDE), cell)


def build_edges(centre, width):
    """Cell edges that are dense within `width` of `centre` and widen geometrically beyond."""
    offsets = np.append(np.linspace(0, width, 70), np.geomspace(width, SIDE, 100))
    edges = np.concatenate([centre - offsets, centre + offsets, np.linspace(0, SIDE, 101)])
    return np.unique(edges.clip(0, SIDE).round(12))


def compute_reference(log_likelihoods, centre, width, sigma):
    """Run the forward-backward algorithm for a reflected walk, one log likelihood per step.

    Return the last filtered and the first smoothed (mean, sd), and the log evidence.
    """
    edges = [build_edges(coordinate, width) for coordinate in centre]
    x, y = nodes = [(axis[1:] + axis[:-1]) / 2 for axis in edges]
    kernels = [
        sum(
            np.diff(special.ndtr((axis[:, None] - image) / sigma), axis=0)
            for image in (points, -points, 2 * SIDE - points)
        )
        if sigma
        else np.eye(len(points))
        for axis, points in zip(edges, nodes, strict=True)
    ]
    logs = [function(x[None], y[:, None]) + np.zeros((len(y), 1)) for function in log_likelihoods]
    likelihoods = [np.exp(values - values.max()) for values in logs]
    first = forward = np.outer(np.diff(edges[1]), np.diff(edges[0])) / SIDE**2 * likelihoods[0]
    backward = np.ones(first.shape)
    for later, earlier in zip(likelihoods[1:], likelihoods[:0:-1], strict=True):
        forward = kernels[1] @ forward @ kernels[0].T * later
        backward = kernels[1].T @ (backward * earlier) @ kernels[0]

    def compute_moments(mass):
        marginals = [mass.sum(axis=axis) / mass.sum() for axis in (0, 1)]
        mean = np.array([marginals[0] @ x, marginals[1] @ y])
        variance = [marginals[axis] @ (nodes[axis] - mean[axis]) ** 2 for axis in (0, 1)]
        return mean, np.sqrt(variance)

    log_evidence = np.log(forward.sum()) + sum(values.max() for values in logs)
    return compute_moments(forward), compute_moments(first * backward), log_evidence


def assert_moments(belief, expected):
    mean, sd = expected
    assert belief.resolved
    assert (belief.mean - mean) / sd == pytest.approx([0, 0], abs=0.05)
    assert belief.sd == pytest.approx(sd, rel=0.05)


def assert_exact(sensor, log_density, readings, centre, width, cell, sigma, fix=None):
    """Compare filter and smoother with the reference. `readings` holds a list for each step.

    `fix` is the (position, sigma) of a position measurement that precedes the others.
    """

    def build_log_likelihood(index):
        def evaluate(x, y):
            total = sum((log_density(x, y, value) for value in readings[index]), 0 * x)
            if fix and index == 0:
                total = total + stats.norm.logpdf(x, fix[0][0], fix[1])
                total = total + stats.norm.logpdf(y, fix[0][1], fix[1])
            return total

        return evaluate

    functions = [build_log_likelihood(index) for index in range(len(readings))]
    filtered, smoothed, log_evidence = compute_reference(functions, centre, width, sigma)
    steps = [[(sensor, value) for value in values] for values in readings]
    if fix:
        steps[0].insert(0, (nq.PositionSensor(fix[1]), fix[0]))
    grid, motion = build_grid(cell), nq.RandomWalk(sigma) if sigma else None
    estimator = nq.GridFilter(grid, motion=motion)
    for index, step in enumerate(steps):
        if index:
            estimator.predict()
        for measurement in step:
            estimator.update(*measurement)
        _ = estimator.belief
    assert_moments(estimator.belief, filtered)
    assert estimator.log_evidence == pytest.approx(log_evidence, abs=0.1)
    assert_moments(next(iter(nq.smooth(grid, list(map(nq.Step, steps)), motion=motion))), smoothed)


def build_detector(at, reach, outliers, chance=0.95):
    def log_density(x, y, value):
        inlier = chance * 2 ** -(((x - at[0]) ** 2 + (y - at[1]) ** 2) / reach**2)
        probability = (1 - outliers) * inlier + outliers / 2
        return np.log(np.maximum(probability if value else 1 - probability, 1e-300))

    return nq.DetectionSensor(at, reach, chance, outliers), log_density


def build_receiver(at, sigma, outliers):
    def log_density(x, y, value):
        residual = value + 20 * np.log10(np.hypot(x - at[0], y - at[1]))
        inlier = np.log1p(-outliers) + stats.norm.logpdf(residual, 0, sigma)
        if not outliers:
            return inlier
        return np.logaddexp(inlier, np.log(outliers) + stats.cauchy.logpdf(residual, 0, 30 * sigma))

    return nq.SignalSensor(at, sigma, level=0, outliers=outliers), log_density


@pytest.mark.parametrize("sigma", [0, MOTION_SIGMA])
@pytest.mark.parametrize(
    ("at", "reach", "values"),
    [((5, 5), 0.05, [True] * 5), ((9.99, 0.02), 0.002, [True] * 7 + [False] * 2)],
)
def test_short_reach_detector_with_outliers_is_exact(at, reach, values, sigma):
    assert_exact(*build_detector(at, reach, 0.02), [values, [True]], at, 3 * reach, 0.2, sigma)


@pytest.mark.parametrize(
    "motion", [None, pytest.param(nq.RandomWalk(0.01), marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("offset", [0, 0.25])
def test_dips_of_many_non_detections_are_integrated(offset, motion):
    estimator = nq.GridFilter(nq.Grid((0, 8), (0, 8), 0.5), motion=motion)
    for x, y in np.ndindex(7, 7):
        for _ in range(10):
            estimator.update(nq.DetectionSensor((x + 1 + offset, y + 1 + offset), 0.1), False)
    estimator.predict()
    radii = np.linspace(0, 0.5, 5001)
    removed = 1 - (1 - 0.95 * 2 ** -((radii / 0.1) ** 2)) ** 10
    expected = np.log1p(-49 / 64 * np.trapezoid(2 * np.pi * radii * removed, radii))
    assert estimator.log_evidence == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("sigma", [0, pytest.param(MOTION_SIGMA, marks=pytest.mark.slow)])
def test_strong_signal_with_outliers_is_located_at_the_station(sigma):
    at = (5.03, 4.9)
    assert_exact(*build_receiver(at, 2, 0.05), [[60, 61, 59, 60], []], at, 0.002, 0.5, sigma)


def draw_case(seed):
    """Return a generator, and a random feature position, cell size, motion sigma and fix."""
    rng = np.random.default_rng(seed)
    at = rng.uniform(0, SIDE, 2).round(rng.choice([0, 1, 3]))
    fix = (at + rng.normal(0, 0.7, 2), rng.uniform(0.3, 1.5)) if rng.random() < 0.5 else None
    return rng, tuple(at), rng.choice([0.2, 0.5, 1]), rng.choice([0, 0.15, MOTION_SIGMA]), fix


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_random_builtin_sensor_is_exact(seed):
    rng, at, cell, sigma, fix = draw_case(seed)
    width, outliers = cell * 10 ** rng.uniform(-2.5, 0), rng.choice([0, 0.01, 0.2])
    counts = rng.integers(1, 6, 3)
    if seed % 2:
        model = build_detector(at, width / 3, outliers, rng.uniform(0.5, 1))
        readings = [list(rng.random(count) < rng.choice([0, 0.7, 1])) for count in counts]
    else:
        model = build_receiver(at, 3, outliers)
        readings = [list(rng.normal(-20 * np.log10(width / 2), 3, count)) for count in counts]
    assert_exact(*model, readings, at, width, cell, sigma, fix)


class FunctionSensor(nq.Sensor):
    def __init__(self, function):
        self.function = function

    def distribution(self, x, y):
        return self.function(x, y)


class Poisson(nq.Distribution):
    def __init__(self, rate):
        self.rate = rate

    def log_density(self, reading):
        return reading * np.log(self.rate) - self.rate - special.gammaln(reading + 1)

    def sample(self, rng):
        return rng.poisson(self.rate)


class NormalWithFloor(nq.Distribution):
    """A narrow peak that moves with the measurement, on a flat background."""

    def __init__(self, x, y, sigma):
        self.x, self.y, self.sigma = x, y, sigma

    def log_density(self, reading):
        squared = ((self.x - reading[0]) ** 2 + (self.y - reading[1]) ** 2) / self.sigma**2
        return np.log(0.7 * np.exp(-squared / 2) / (2 * np.pi * self.sigma**2) + 0.3 / SIDE**2)

    def sample(self, rng):
        return rng.normal(np.stack(np.broadcast_arrays(self.x, self.y), axis=-1), self.sigma)


def build_custom_sensor(kind, at, radius, inside=0.9, outside=0.01):
    """Return a sensor with one feature of the given `radius` at `at`, and its log density."""

    def compute_level(x, y):
        dx, dy = (x - at[0]) / radius, (y - at[1]) / radius
        distance = np.maximum(abs(dx), abs(dy)) if kind == "square" else np.hypot(dx, dy)
        profile = distance < 1 if kind in ("trap", "square") else np.exp(-(distance**2))
        return outside + (inside - outside) * profile

    def build_distribution(x, y):
        if kind == "plume":
            return nq.Normal(10 * compute_level(x, y), 1.0)
        return (Poisson if kind == "count" else nq.Bernoulli)(compute_level(x, y))

    def log_density(x, y, value):
        level = compute_level(x, y)
        if kind == "plume":
            return stats.norm.logpdf(value, 10 * level)
        if kind == "count":
            return special.xlogy(value, level) - level - special.gammaln(value + 1)
        return special.xlogy(1, level if value else 1 - level)

    return FunctionSensor(build_distribution), log_density


@pytest.mark.parametrize("sigma", [0, pytest.param(MOTION_SIGMA, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("kind", "radius", "readings"),
    [
        ("trap", 0.05, [[True], [True], [True]]),
        ("square", 0.3, [[True], [True, False]]),
        ("plume", 0.05, [[9.0] * 5, [7.0]]),
        ("count", 0.1, [[0], [3], [0]]),
    ],
)
def test_subcell_feature_of_custom_sensor_is_exact(kind, radius, readings, sigma):
    at = (5.02, 4.87)
    width = radius * (1 if kind in ("trap", "square") else 3)
    assert_exact(*build_custom_sensor(kind, at, radius), readings, at, width, 1, sigma)


@pytest.mark.slow
def test_weak_trap_accumulates_over_new_sensor_instances():
    estimator = nq.GridFilter(build_grid(0.2))
    for _ in range(20):
        estimator.update(build_custom_sensor("trap", (5, 5), 0.02, 0.6, 0.3)[0], True)
    odds = np.pi * 0.02**2 * 2**20 / SIDE**2
    inside = estimator.belief.probability_in(lambda x, y: np.hypot(x - 5, y - 5) < 0.1)
    assert inside == pytest.approx(odds / (1 + odds), abs=0.02)


@pytest.mark.parametrize(("inside", "outside", "count"), [(0.9, 1e-7, 1), (0.6, 0.3, 20)])
def test_trap_is_found_after_a_smooth_sensor_of_the_same_class(inside, outside, count):
    estimator = nq.GridFilter(build_grid(0.2))
    estimator.update(FunctionSensor(lambda x, y: nq.Bernoulli(0.5 + 0 * x)), True)
    sensor = build_custom_sensor("trap", (5, 5), 0.02, inside, outside)[0]
    for _ in range(count):
        estimator.update(sensor, True)
    odds = np.pi * 0.02**2 * (inside / outside) ** count / SIDE**2
    probability = estimator.belief.probability_in(lambda x, y: np.hypot(x - 5, y - 5) < 0.1)
    assert probability == pytest.approx(odds / (1 + odds), abs=0.02)


def test_extreme_measurement_restarts_the_search():
    at = (5.02, 4.87)
    model = build_custom_sensor("count", at, 0.05, 5e-4, 1e-7)  # a count of 0 shows no feature
    assert_exact(*model, [[0], [2]], at, 0.15, 1, 0)


@pytest.mark.parametrize("sigma", [0, pytest.param(MOTION_SIGMA, marks=pytest.mark.slow)])
def test_peak_that_moves_with_the_measurement_is_exact(sigma):
    sensor = FunctionSensor(lambda x, y: NormalWithFloor(x, y, 0.07))
    readings = [[(2.0, 7.0)], [(5.0, 4.0)], [(5.05, 4.0)]]

    def log_density(x, y, value):
        return NormalWithFloor(x, y, 0.07).log_density(value)

    assert_exact(sensor, log_density, readings, (5, 4), 0.3, 0.5, sigma)


def test_peak_that_moves_and_is_narrower_than_the_nodes_is_unresolved():
    estimator = nq.GridFilter(build_grid(0.5))
    estimator.update(FunctionSensor(lambda x, y: NormalWithFloor(x, y, 0.002)), (5.0, 4.0))
    assert not estimator.belief.resolved


def test_edge_through_a_narrow_posterior_is_integrated():
    estimator = nq.GridFilter(build_grid(0.5))
    estimator.update(nq.PositionSensor(2), (5, 5))
    sensor = FunctionSensor(lambda x, y: nq.Bernoulli(np.where(x > 5.12, 0.9, 0.01) + 0 * y))
    previous = estimator.log_evidence
    estimator.update(sensor, True)
    above = stats.truncnorm.sf(5.12, -2.5, 2.5, 5, 2)
    assert estimator.log_evidence - previous == pytest.approx(np.log(0.01 + 0.89 * above), abs=0.02)


@pytest.mark.slow
def test_sharp_custom_distribution_keeps_both_peaks_of_a_moving_target():
    class FoldedNormal(NormalWithFloor):
        def log_density(self, reading):
            squared = (abs(self.x - 4.987) - reading[0]) ** 2 + (self.y - reading[1]) ** 2
            return -squared / (2 * self.sigma**2)

    estimator = nq.GridFilter(build_grid(0.2), motion=nq.RandomWalk(0.5))
    estimator.predict()
    estimator.update(FunctionSensor(lambda x, y: FoldedNormal(x, y, 0.001)), (2.11, 4.0))
    assert estimator.belief.probability_in(lambda x, y: x > 5) == pytest.approx(0.5, abs=0.02)


def test_new_smooth_sensors_are_searched_only_where_the_target_may_be():
    position_counts = []

    def build_distribution(x, y):
        position_counts.append(np.broadcast(x, y).size)
        return nq.Normal(x + y, 1.0)

    estimator = nq.GridFilter(build_grid(0.1), motion=nq.RandomWalk(0.1))
    for _ in range(3):
        position_counts.clear()
        estimator.predict()
        estimator.update(nq.PositionSensor(0.3), (5, 5))
        estimator.update(FunctionSensor(build_distribution), 10)
        _ = estimator.belief
    assert sum(position_counts) < 100_000  # the whole grid has 1,480,000 nodes


@pytest.mark.slow
def test_contradicting_measurements_do_not_refine_a_trap_without_limit():
    sensor = build_custom_sensor("trap", (5.02, 4.87), 0.3, 0.8, 0.05)[0]
    estimator = nq.GridFilter(build_grid(1))
    for index in range(60):
        estimator.update(sensor, index % 4 < 3)
    assert estimator.belief.resolved and estimator.belief.point_mass.mass.size < 40_000


def test_trap_that_moves_between_the_centres_is_an_error():
    at = [5.02, 4.87]
    sensor = build_custom_sensor("trap", at, 0.1)[0]
    estimator = nq.GridFilter(build_grid(1))
    estimator.update(sensor, True)
    at[0] += 1
    with pytest.raises(ValueError, match="has changed since the filter received it"):
        estimator.update(nq.PositionSensor(0.01), (5.02, 4.87))
        _ = estimator.belief


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_random_custom_sensor_is_exact(seed):
    rng, at, cell, sigma, fix = draw_case(seed)
    kind = ["trap", "square", "plume", "count"][seed % 4]
    radius = cell * 10 ** rng.uniform(-1.25, 0)
    inside, outside = rng.choice([(0.9, 0.01), (0.9, 0.3), (0.5, 0), (0.05, 0.8)])
    outside = max(outside, 1e-4) if kind == "count" else outside
    counts = rng.integers(1, 5, 3)
    if kind == "plume":
        readings = [list(rng.normal(inside * rng.uniform(4, 10), 1, count)) for count in counts]
    elif kind == "count":
        readings = [list(rng.poisson(inside, count)) for count in counts]
    else:
        readings = [list(rng.random(count) < inside) for count in counts]
    model = build_custom_sensor(kind, at, radius, inside, outside)
    # The reference has 69 cells across `width`, so the square's sides lie on its cell edges.
    assert_exact(*model, readings, at, radius * (1 if seed % 4 < 2 else 3), cell, sigma, fix)


@pytest.mark.parametrize("first_x", [3.02, -5], ids=["moved", "new"])
def test_prior_search_is_repeated_after_a_closure_variable_changes(first_x):
    spot = {"x": first_x}

    def compute_prior(x, y):
        return 1 + 1e7 * (np.hypot(x - spot["x"], y - 4.87) < 0.1)

    grid = build_grid(1)
    assert nq.GridFilter(grid, compute_prior).belief.resolved
    spot["x"] = 7.02
    assert nq.GridFilter(grid, compute_prior).belief.mean == pytest.approx((7.02, 4.87), abs=0.005)


def test_prior_search_is_reused_for_an_unchanged_function():
    grid, centre = build_grid(1), np.array([5.0, 5.0])

    def compute_prior(x, y):
        return np.hypot(x - centre[0], y - centre[1]) < 2

    assert Prior(grid, compute_prior).quadrature is Prior(grid, compute_prior).quadrature


def test_prior_feature_that_moves_between_the_centres_is_an_error():
    at = [3.02, 4.87]
    estimator = nq.GridFilter(
        build_grid(1), lambda x, y: 1 + 1e7 * (np.hypot(x - at[0], y - at[1]) < 0.1)
    )
    at[0] += 1
    with pytest.raises(ValueError, match="prior has changed"):
        _ = estimator.belief
