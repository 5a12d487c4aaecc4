"""One localization problem, solved by this package, NumPy, FilterPy, bayesloop and Stone Soup.

Each `run_…` function returns the posterior mean at every step, (steps, 2).
"""

import contextlib
import io
from collections import deque
from dataclasses import dataclass
from datetime import datetime, timedelta

import numpy as np
from scipy import ndimage

import ninja_quail as nq

DOMAIN_SIZE = 100.0
SENSOR_POSITIONS = np.array([(5.0, 8.0), (93.0, 20.0), (40.0, 96.0), (90.0, 85.0)])
# The `sigma` of each kind of sensor, or the `reach` of a detector.
SENSOR_PARAMETERS = {
    "position": 5.0,
    "bearing": 6.0,
    "range": 5.0,
    "arrival": 0.015,
    "detection": 45.0,
}
# The defaults of `ArrivalSensor` and `DetectionSensor`.
SPEED_OF_SOUND = 343
PEAK_DETECTION_PROBABILITY = 0.95


@dataclass
class Problem:
    """A simulated run with one measurement per step, from the sensors in round-robin order."""

    sensor_kind: str
    cells_per_axis: int
    process_sigma: float
    step_count: int

    def __post_init__(self):
        self.sensors = build_sensors(self.sensor_kind)
        cell_size = DOMAIN_SIZE / self.cells_per_axis
        self.grid = nq.Grid(x=(0, DOMAIN_SIZE), y=(0, DOMAIN_SIZE), cell=cell_size)
        self.motion = nq.RandomWalk(self.process_sigma) if self.process_sigma else None
        scenario = nq.Scenario(
            grid=self.grid,
            sensors=self.sensors,
            motion=self.motion,
            quail=(44, 53),
            steps=self.step_count,
        )
        all_measurements = nq.run(scenario, rng=self.cells_per_axis).readings
        self.sensor_indices = [step % len(self.sensors) for step in range(self.step_count)]
        self.measurements = [
            all_measurements[step][index] for step, index in enumerate(self.sensor_indices)
        ]

    def compute_likelihood(self, step, x, y):
        """Return the unnormalized likelihood of a step's measurement, by the textbook formula."""
        measurement = self.measurements[step]
        sigma = reach = SENSOR_PARAMETERS[self.sensor_kind]
        sensor_x, sensor_y = SENSOR_POSITIONS[self.sensor_indices[step]]
        if self.sensor_kind == "position":
            return np.exp(-0.5 / sigma**2 * ((x - measurement[0]) ** 2 + (y - measurement[1]) ** 2))
        if self.sensor_kind == "bearing":
            residual = np.arctan2(x - sensor_x, y - sensor_y) - np.radians(measurement)
            return np.exp((np.cos(residual) - 1) / np.radians(sigma) ** 2)
        if self.sensor_kind == "arrival":
            emission_times = [
                arrival_time - np.sqrt((x - at[0]) ** 2 + (y - at[1]) ** 2) / SPEED_OF_SOUND
                for arrival_time, at in zip(measurement, SENSOR_POSITIONS, strict=True)
            ]
            return np.exp(-0.5 * len(SENSOR_POSITIONS) / sigma**2 * np.var(emission_times, axis=0))
        squared_distance = (x - sensor_x) ** 2 + (y - sensor_y) ** 2
        if self.sensor_kind == "range":
            return np.exp(-0.5 / sigma**2 * (np.sqrt(squared_distance) - measurement) ** 2)
        detection_probability = PEAK_DETECTION_PROBABILITY * np.exp2(-squared_distance / reach**2)
        return detection_probability if measurement else 1 - detection_probability

    def iter_measurements(self):
        """Yield (sensor, measurement) for each step."""
        for index, measurement in zip(self.sensor_indices, self.measurements, strict=True):
            yield self.sensors[index], measurement


def build_sensors(sensor_kind):
    parameter = SENSOR_PARAMETERS[sensor_kind]
    if sensor_kind == "position":
        return [nq.PositionSensor(parameter)]
    if sensor_kind == "arrival":
        return [nq.ArrivalSensor(SENSOR_POSITIONS, parameter)]
    sensor_class = {
        "bearing": nq.BearingSensor,
        "range": nq.RangeSensor,
        "detection": nq.DetectionSensor,
    }[sensor_kind]
    return [sensor_class(position, parameter) for position in SENSOR_POSITIONS]


def iter_grid_beliefs(problem):
    estimator = nq.GridFilter(problem.grid, motion=problem.motion)
    for step, (sensor, measurement) in enumerate(problem.iter_measurements()):
        if step and problem.motion:
            estimator.predict()
        estimator.update(sensor, measurement)
        yield estimator.belief


def run_grid_filter(problem):
    return [belief.mean for belief in iter_grid_beliefs(problem)]


def compute_grid_probabilities(problem):
    """Read the whole `.probability` array at every step, and return the last."""
    return deque((belief.probability for belief in iter_grid_beliefs(problem)), maxlen=1)[0]


def run_grid_smoother(problem):
    steps = [nq.Step([pair]) for pair in problem.iter_measurements()]
    return [belief.mean for belief in nq.smooth(problem.grid, steps, motion=problem.motion)]


def iter_numpy_beliefs(problem):
    """Yield the cell probabilities, [iy, ix], of a histogram filter in plain NumPy."""
    x, y = np.meshgrid(problem.grid.xs, problem.grid.ys)
    belief = np.ones_like(x)
    for step in range(problem.step_count):
        if step and problem.motion:
            belief = ndimage.gaussian_filter(belief, problem.process_sigma / problem.grid.cell[0])
        belief *= problem.compute_likelihood(step, x, y)
        belief /= belief.sum()
        yield belief


def run_numpy_filter(problem):
    return [
        [problem.grid.xs @ belief.sum(axis=axis) for axis in (0, 1)]
        for belief in iter_numpy_beliefs(problem)
    ]


def compute_numpy_probabilities(problem):
    """Return the cell probabilities at the last step."""
    return deque(iter_numpy_beliefs(problem), maxlen=1)[0]


def run_filterpy_filter(problem):
    """FilterPy's discrete Bayes filter is 1D, so prediction flattens the grid along each axis."""
    from filterpy.discrete_bayes import predict, update

    centres = problem.grid.xs
    x, y = (coordinate.ravel() for coordinate in np.meshgrid(centres, centres))
    sigma_in_cells = problem.process_sigma / problem.grid.cell[0]
    radius = round(4 * sigma_in_cells)
    kernel = np.exp(-0.5 * (np.arange(-radius, radius + 1) / (sigma_in_cells or 1)) ** 2)
    shape = problem.grid.shape
    belief = np.ones_like(x)
    means = []
    for step in range(problem.step_count):
        if step and problem.motion:
            for _axis in range(2):
                belief = predict(belief, 0, kernel / kernel.sum()).reshape(shape).T.ravel()
        belief = update(problem.compute_likelihood(step, x, y), belief)
        means.append([belief @ x, belief @ y])
    return means


def run_bayesloop_filter(problem, smooth=False):
    import bayesloop as bl

    def compute_likelihood(data, x, y):
        return problem.compute_likelihood(int(data), x, y)

    centres = problem.grid.xs
    with contextlib.redirect_stdout(io.StringIO()):
        study = bl.Study()
        study.load_data(np.arange(problem.step_count))
        study.set(bl.om.NumPy(compute_likelihood, "x", centres, "y", centres))
        walks = [
            bl.tm.GaussianRandomWalk(f"step_{axis}", problem.process_sigma, target=axis)
            for axis in "xy"
        ]
        study.set(bl.tm.CombinedTransitionModel(*walks) if problem.motion else bl.tm.Static())
        study.fit(
            forward_only=not smooth, silent=True, cache_likelihoods="auto" if smooth else False
        )
    return np.transpose(study.posterior_mean_values)


def run_bayesloop_smoother(problem):
    return run_bayesloop_filter(problem, smooth=True)


def run_stone_soup_filter(problem):
    """Stone Soup's point-mass filter, for positions. It needs an odd number of points per axis."""
    from stonesoup.models.measurement.linear import LinearGaussian
    from stonesoup.models.transition import linear
    from stonesoup.predictor.pointmass import PointMassPredictor
    from stonesoup.types.array import StateVectors
    from stonesoup.types.detection import Detection
    from stonesoup.types.hypothesis import SingleHypothesis
    from stonesoup.types.state import PointMassState
    from stonesoup.updater.pointmass import PointMassUpdater

    point_count = problem.cells_per_axis - 1
    spacing = DOMAIN_SIZE / point_count
    offsets = (np.arange(point_count) - point_count // 2) * DOMAIN_SIZE / point_count
    centre = np.full((2, 1), DOMAIN_SIZE / 2)
    timestamp = datetime(2000, 1, 1)
    state = PointMassState(
        StateVectors(np.reshape(np.meshgrid(offsets, offsets, indexing="ij"), (2, -1)) + centre),
        weight=np.full(point_count**2, DOMAIN_SIZE**-2),
        grid_delta=np.array([spacing, spacing]),
        grid_dim=[offsets, offsets],
        center=centre,
        eigVec=np.eye(2),
        Npa=np.array([point_count, point_count]),
        timestamp=timestamp,
    )
    measurement_model = LinearGaussian(2, (0, 1), SENSOR_PARAMETERS["position"] ** 2 * np.eye(2))
    transition_model = linear.CombinedLinearGaussianTransitionModel(
        [linear.RandomWalk(problem.process_sigma**2)] * 2
    )
    predictor = PointMassPredictor(transition_model)
    updater = PointMassUpdater(measurement_model)
    means = []
    for step, measurement in enumerate(problem.measurements):
        if step and problem.motion:
            timestamp += timedelta(seconds=1)
            state = predictor.predict(state, timestamp)
        detection = Detection(measurement, timestamp, measurement_model=measurement_model)
        state = updater.update(SingleHypothesis(state, detection))
        means.append(np.ravel(state.mean))
    return means
