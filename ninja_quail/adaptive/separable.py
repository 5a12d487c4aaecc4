"""A fast path for separable posteriors: p(x, y) = p(x) p(y), as two one-dimensional filters.

The posterior factorizes for a uniform prior without walls, one Gaussian walk with constant
coefficients, and position measurements with uncorrelated noise and no outliers. The cost is then
O(rows + columns) and not O(rows · columns). The two phases here replace those of `phases`, and
switch to them at the first other input. Only `create_initial_phase` is used outside this module,
and it could always return `StaticPhase` without changing any result beyond the tolerances.
"""

import array
import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from .. import bayes
from .._utils.arrays import Array
from ..densities.grids import GridAxes, GridAxis, RectilinearDensity, UniformGrid
from ..distributions.normal import Normal
from ..grid import Extent, Grid
from ..likelihood.evaluation import PointEvaluator
from ..likelihood.measurement_log import MeasurementLog, SensorChannel
from ..prior import Prior
from ..sensors import PositionSensor, Sensor
from .mesh import ACTIVATION_NATS, DEACTIVATION_NATS, MIN_CELL_ULPS
from .phases import DynamicPhase, FilterPhase, ResourceLimits, StaticPhase
from .posterior import InitialDistribution, MotionStep, PosteriorEstimate

#: The most mass in one cell of a marginal. It gives four cells per standard deviation.
MAX_MARGINAL_CELL_MASS = 0.1
#: A window that is more than `MAX_WINDOW_PEAK_WIDTHS` times as long as its peak is wide is trimmed,
#: if that leaves less than `MAX_TRIMMED_FRACTION` of its cells.
MAX_WINDOW_PEAK_WIDTHS = 14
MAX_TRIMMED_FRACTION = 0.7

type _Factors = tuple[Array, Array]  # along x, along y


def create_initial_phase(prior: Prior, limits: ResourceLimits) -> FilterPhase:
    """Return the separable phase if `prior` allows it, and otherwise the general one."""
    return _SeparableStaticPhase(prior, limits) if prior.is_uniform else StaticPhase(prior, limits)


@lru_cache(maxsize=32)
def _is_separable(channel: SensorChannel) -> bool:
    sensor = channel.sensor
    return type(sensor) is PositionSensor and not sensor.outliers and not sensor.covariance[0, 1]


class _SeparableStaticPhase(StaticPhase):
    """Each marginal is unimodal, so one window of uniform cells around its peak suffices."""

    _window: UniformGrid
    _log_factors: _Factors
    _measurement_count: int  # included in `_log_factors`

    def __init__(self, prior: Prior, limits: ResourceLimits) -> None:
        super().__init__(prior, limits)
        self.grid = prior.grid
        self._is_separable = True
        self._reset_window(UniformGrid.from_grid(prior.grid))

    def update(self, channel: SensorChannel, measurement: Array) -> FilterPhase:
        self._is_separable = self._is_separable and _is_separable(channel)
        return super().update(channel, measurement)

    def predict(self, motion_step: MotionStep) -> FilterPhase:
        if not (self._is_separable and motion_step.is_single_gaussian):
            return super().predict(motion_step)
        phase = _SeparableDynamicPhase(self.prior, self.limits, self.log, motion_step)
        return phase.predict(motion_step)

    def _compute_posterior(self) -> PosteriorEstimate:
        while self._is_separable:
            window = self._window
            self._apply_new_measurements()
            x_mass, x_log_total = bayes.normalize_log_weights(self._log_factors[0])
            y_mass, y_log_total = bayes.normalize_log_weights(self._log_factors[1])
            axis_windows = self._choose_axis_window(0, x_mass), self._choose_axis_window(1, y_mass)
            new_window = UniformGrid(self.grid, *zip(*axis_windows, strict=True))
            if new_window == window:
                density = _WindowedProductDensity(_build_window_axes(window), (x_mass, y_mass))
                density.window = window
                density.log_factors = self._log_factors
                density.log = self.log
                density.measurement_count = self._measurement_count
                domain_cells = math.prod(self.grid.shape) * math.prod(window.subdivision)
                log_evidence = x_log_total + y_log_total - math.log(domain_cells)
                return PosteriorEstimate(density, log_evidence, resolved=True)
            min_cell = MIN_CELL_ULPS * np.spacing(np.abs(new_window.extent))
            if (np.repeat(new_window.cell, 2) < min_cell).any():
                break  # the mesh handles a peak that is narrower than float precision
            self._reset_window(new_window)
        return super()._compute_posterior()

    def _reset_window(self, window: UniformGrid) -> None:
        self._window = window
        self._measurement_count = 0
        self._log_factors = np.zeros(window.cell_counts[0]), np.zeros(window.cell_counts[1])

    def _apply_new_measurements(self) -> None:
        if self._measurement_count < len(self.log):
            evaluator = _get_window_evaluator(self._window)
            log_x, log_y = evaluator.evaluate_factors(self.log, self._measurement_count)
            self._log_factors = self._log_factors[0] + log_x, self._log_factors[1] + log_y
            self._measurement_count = len(self.log)

    def _choose_axis_window(self, axis: int, mass: Array) -> tuple[int, int, int]:
        """Return the subdivision, start and cell count that the marginal `mass` needs."""
        log_factor = self._log_factors[axis]
        user_cell_count = self.grid.shape[1 - axis]
        subdivision = self._window.subdivision[axis]
        start = self._window.start[axis]
        cell_count = self._window.cell_counts[axis]
        peak_index = int(mass.argmax())
        log_peak, peak_mass = float(log_factor[peak_index]), float(mass[peak_index])
        max_edge_value = log_peak - ACTIVATION_NATS
        truncated_below = start > 0 and log_factor[0] > max_edge_value
        ends_inside = start + cell_count < user_cell_count * subdivision
        truncated_above = ends_inside and log_factor[-1] > max_edge_value
        if truncated_below or truncated_above:  # the peak has moved: restart on the whole domain
            return 1, 0, user_cell_count
        if peak_mass > MAX_MARGINAL_CELL_MASS or cell_count * peak_mass > MAX_WINDOW_PEAK_WIDTHS:
            significant = np.flatnonzero(log_factor > log_peak - DEACTIVATION_NATS)
            low = max(int(significant[0]) - 1, 0)
            high = min(int(significant[-1]) + 2, cell_count)
            if peak_mass > MAX_MARGINAL_CELL_MASS:
                return 2 * subdivision, 2 * (start + low), 2 * (high - low)
            if high - low < MAX_TRIMMED_FRACTION * cell_count:
                return subdivision, start + low, high - low
        return subdivision, start, cell_count


class _SeparableDynamicPhase(FilterPhase):
    """One `DynamicPhase` for x and one for y, each on a domain that is one cell high."""

    def __init__(
        self,
        prior: Prior,
        limits: ResourceLimits,
        log: MeasurementLog,
        first_motion_step: MotionStep,
    ) -> None:
        self.prior = prior
        self.limits = limits
        grid = prior.grid
        self._axis_phases: list[DynamicPhase] = []
        for bounds, cell in zip((grid.x, grid.y), grid.cell, strict=True):
            initial = InitialDistribution(Prior(Grid(bounds, (0, 1), (cell, 1))), active_axes=(0,))
            self._axis_phases.append(
                DynamicPhase(initial, limits, MeasurementLog(), first_motion_step)
            )
        # All input is recorded compactly for `_replay_in_2d`.
        self._log = MeasurementLog()
        self._motion_records = array.array("d")  # per step: measurement count, sigma, shift x, y
        for channel, measurement in log.iter_measurements(0, len(log)):
            self.update(channel, measurement)

    def __copy__(self) -> _SeparableDynamicPhase:
        duplicate = object.__new__(_SeparableDynamicPhase)
        duplicate.__dict__.update(
            self.__dict__,
            _axis_phases=list(map(copy.copy, self._axis_phases)),
            _log=copy.copy(self._log),
            _motion_records=self._motion_records[:],
        )
        return duplicate

    def update(self, channel: SensorChannel, measurement: Array) -> FilterPhase:
        if not _is_separable(channel):
            return self._replay_in_2d().update(channel, measurement)
        self._log.append(channel, measurement)
        for axis, axis_channel in enumerate(_get_axis_channels(channel.sensor)):
            self._axis_phases[axis].update(axis_channel, measurement[axis, ...])
        return self

    def predict(self, motion_step: MotionStep) -> FilterPhase:
        walk = motion_step.walks[0]
        for phase, axis_shift in zip(self._axis_phases, walk.shift, strict=True):
            phase.predict(MotionStep.from_gaussian(walk.sigma, (axis_shift, 0)))
        self._motion_records.extend((len(self._log), walk.sigma, *walk.shift))
        return self

    def get_posterior(self) -> PosteriorEstimate:
        x_phase, y_phase = self._axis_phases
        return _multiply_marginals(x_phase.get_posterior(), y_phase.get_posterior())

    def smooth(self, backwards: bool) -> Iterator[PosteriorEstimate]:
        x_phase, y_phase = self._axis_phases
        return map(
            _multiply_marginals, x_phase.smooth(backwards), y_phase.smooth(backwards), strict=True
        )

    def sample_paths(self, count: int, rng: np.random.Generator) -> Array:
        x_phase, y_phase = self._axis_phases
        paths = x_phase.sample_paths(count, rng)
        paths[..., 1] = y_phase.sample_paths(count, rng)[..., 0]
        return paths

    def find_best_path(self) -> Array:
        return np.column_stack([phase.find_best_path()[:, 0] for phase in self._axis_phases])

    def _replay_in_2d(self) -> FilterPhase:
        """Return a general phase that has processed the same input."""
        phase: FilterPhase = StaticPhase(self.prior, self.limits)
        motion_records = np.reshape(self._motion_records, (-1, 4)).tolist()
        start = 0
        for stop, *kernel in [*motion_records, [len(self._log)]]:
            for channel, measurement in self._log.iter_measurements(start, int(stop)):
                phase = phase.update(channel, measurement)
            start = int(stop)
            if kernel:
                sigma, shift_x, shift_y = kernel
                phase = phase.predict(MotionStep.from_gaussian(sigma, (shift_x, shift_y)))
        return phase


class _ProductDensity(RectilinearDensity):
    """The outer product of two marginals. The two-dimensional array is built only on demand."""

    def __init__(self, axes: GridAxes, factors: _Factors) -> None:
        self.set_axes(axes)
        self.factors = factors
        self.marginals = factors[0][:, None], factors[1][:, None]

    @cached_property
    def mass_2d(self) -> Array:  # type: ignore[override]
        return np.outer(*self.factors[::-1])

    @cached_property
    def mass(self) -> Array:  # type: ignore[override]
        return self.mass_2d[..., None]

    @cached_property
    def cov(self) -> Array:
        return np.diag(self.variance)

    def rasterize(self, extent: Extent, shape: tuple[int, int]) -> Array:
        x_mass, y_mass = (
            grid_axis.remap_mass(factor[:, None], np.linspace(*bounds, cell_count + 1), 1)
            for grid_axis, factor, bounds, cell_count in zip(
                self.axes, self.factors, (extent[:2], extent[2:]), shape[::-1], strict=True
            )
        )
        return y_mass * x_mass.T


class _WindowedProductDensity(_ProductDensity):
    """A static target's product density. Cells outside `window` are evaluated on demand."""

    window: UniformGrid
    log_factors: _Factors
    log: MeasurementLog
    measurement_count: int  # the prefix of `log` that this density is conditioned on

    def project_mass(self, grid: Grid) -> Array:
        x_mass, y_mass = (
            bayes.normalize_log_weights(factor)[0] for factor in self._iter_log_marginals()
        )
        return y_mass[:, None] * x_mass

    def project_log_mass(self, grid: Grid) -> Array:
        log_x, log_y = self._iter_log_marginals()
        return log_y[:, None] + log_x

    def _iter_log_marginals(self) -> Iterator[Array]:
        """Yield the log mass of the user's columns and then of their rows, up to a constant."""
        window = self.window
        factors = _get_domain_evaluator(window).evaluate_factors(
            self.log, 0, self.measurement_count
        )
        for axis, log_likelihood in enumerate(factors):
            log_factor, subdivision = self.log_factors[axis], window.subdivision[axis]
            # User cells are evaluated at their centres, relative to the window's first cell.
            offset = log_factor[0] - log_likelihood[-1] + math.log(subdivision)
            log_marginal = log_likelihood[:-1] + offset
            # User cells that the window covers are the sums of its cells instead.
            parents = (window.start[axis] + np.arange(len(log_factor))) // subdivision
            covered = np.arange(parents[0], parents[-1] + 1)
            log_marginal[covered] = np.logaddexp.reduceat(log_factor, parents.searchsorted(covered))
            yield log_marginal - log_marginal.max()


class _FactorEvaluator:
    """Evaluates a separable likelihood on one row and one column, which determine it everywhere."""

    def __init__(self, x: Array, y: Array) -> None:
        row_y, column_x = np.full_like(x, y[len(y) // 2]), np.full_like(y, x[len(x) // 2])
        self._row_length = len(x)
        self._points = PointEvaluator(np.append(x, column_x), np.append(row_y, y))

    def evaluate_factors(
        self, log: MeasurementLog, start: int, stop: int | None = None
    ) -> _Factors:
        """Return two vectors whose outer sum is the log likelihood of `log[start:stop]`."""
        values = self._points.evaluate_measurements(log, start, stop).values
        if not values.ndim:  # no measurements
            values = np.zeros(self._points.x.shape)
        row, column = values[: self._row_length], values[self._row_length :]
        return row, column - row[self._row_length // 2]


@lru_cache(maxsize=4)
def _get_window_evaluator(window: UniformGrid) -> _FactorEvaluator:
    return _FactorEvaluator(*window.centres)


@lru_cache(maxsize=4)
def _get_domain_evaluator(window: UniformGrid) -> _FactorEvaluator:
    """Return an evaluator at the user's columns and rows, each followed by the window's first."""
    x, y = window.centres
    return _FactorEvaluator(np.append(window.grid.xs, x[0]), np.append(window.grid.ys, y[0]))


@lru_cache(maxsize=4)
def _build_window_axes(window: UniformGrid) -> GridAxes:
    left, right, bottom, top = window.extent
    column_count, row_count = window.cell_counts
    x_edges = np.linspace(left, right, column_count + 1)
    y_edges = np.linspace(bottom, top, row_count + 1)
    return GridAxis(x_edges), GridAxis(y_edges)


@dataclass(frozen=True)
class _CoordinateSensor(Sensor):
    """Measures x with Gaussian noise."""

    sigma: float

    def distribution(self, x: Array, y: Array) -> Normal:
        return _UnimodalNormal(x, self.sigma)


class _UnimodalNormal(Normal):
    """Skips the sub-cell bound: a unimodal marginal has no second peak for the grid to miss."""

    def compute_cell_bound(self, measurements: Array) -> None:
        return None


@lru_cache(maxsize=32)
def _get_axis_channels(sensor: PositionSensor) -> list[SensorChannel]:
    """Return one channel for the x component of the measurements of `sensor`, and one for y."""
    axis_sensors = map(_CoordinateSensor, np.sqrt(sensor.covariance.diagonal()).tolist())
    return [
        SensorChannel(
            axis_sensor, axis_sensor.distribution(np.zeros(1), np.zeros(1)), is_builtin=True
        )
        for axis_sensor in axis_sensors
    ]


def _multiply_marginals(
    x_estimate: PosteriorEstimate, y_estimate: PosteriorEstimate
) -> PosteriorEstimate:
    x_density, y_density = x_estimate.point_mass, y_estimate.point_mass
    assert isinstance(x_density, RectilinearDensity) and isinstance(y_density, RectilinearDensity)
    axes = x_density.axes[0], y_density.axes[0]
    density = _ProductDensity(axes, (x_density.mass_2d[0], y_density.mass_2d[0]))
    log_evidence = x_estimate.log_evidence + y_estimate.log_evidence
    return PosteriorEstimate(density, log_evidence, x_estimate.resolved and y_estimate.resolved)
