"""The data types of the rectilinear point-mass filter, and its initial distribution.

A `TimeStep` holds the input of one filter step, and a `GridPosterior` its output: the mass m of
each cell of a `RectilinearGrid`, and the fraction e of that mass that may be in error.

Arrays over cells are [iy, ix] or, with `Behaviours`, [mode, iy, ix]. Axis 0 is x and axis 1 is y.
A line is a column (axis 0) or a row (axis 1).
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
lazy from scipy.ndimage import label

from .. import bayes
from .._utils.arrays import Array, Pair
from ..densities import PointMassDensity
from ..densities.grids import (
    NO_REQUESTS,
    GridAxes,
    GridAxis,
    RectilinearDensity,
    RefinementRequests,
)
from ..grid import Grid
from ..likelihood.evaluation import CellEvaluator
from ..likelihood.measurement_log import MeasurementLog
from ..motion import Behaviours, Control, Motion, get_walks
from ..prior import Prior
from ..substeps import WalkStep
from .reconstruction import LimitedParabolas, sum_modes
lazy from .indicator import GridIndicator
lazy from .prediction import GridPredictor

#: In nats: the initial `TimeStep.log_range`. It is ten standard deviations of a Gaussian.
DEFAULT_LOG_RANGE = 50.0
#: In nats. Floats span about 700 nats, so a log range up to this needs no log-domain arithmetic.
MAX_LINEAR_LOG_RANGE = 500.0
#: In nats. A prior cell with a larger slope mismatch contains or adjoins a discontinuity.
MAX_SMOOTH_MISMATCH = 0.1
#: The most cells per axis in the first trial grid.
MAX_INITIAL_CELLS_PER_AXIS = 64

#: An error fraction of zero in every cell. It is recognized by `ndim == 0`.
ZERO_ERROR: Array = np.zeros(())

type GridRequests = tuple[RefinementRequests, RefinementRequests]  # along x, along y


class PosteriorEstimate(NamedTuple):
    """A posterior as every phase of the filter reports it.

    Attributes
    ----------
    point_mass
        The density of the position.
    log_evidence
        The log normalizer: of all measurements for a phase, of its own log for a `BlockMesh`.
    resolved
        Whether the discretization error is within tolerance.
    mode_probabilities
        The probability of each motion mode, once a target with `Behaviours` has moved.
    """

    point_mass: PointMassDensity
    log_evidence: float
    resolved: bool
    mode_probabilities: Array | None = None


class MotionStep(NamedTuple):
    """The motion over one time step, independent of any discretization.

    With `behaviours`, the mode first switches over `dt`. Then the mode's entry in `walks` applies.
    """

    walks: tuple[WalkStep, ...]
    behaviours: Behaviours | None = None
    dt: float = 0.0

    @classmethod
    def from_motion(cls, grid: Grid, motion: Motion, dt: float, control: Control) -> MotionStep:
        walks = tuple(walk.plan_step(grid, dt, control) for walk in get_walks(motion))
        return cls(walks, motion, dt) if isinstance(motion, Behaviours) else cls(walks)

    @classmethod
    def from_gaussian(cls, sigma: float, shift: Pair) -> MotionStep:
        return cls((WalkStep(sigma, shift),))

    @property
    def is_single_gaussian(self) -> bool:
        """Whether it is one Gaussian substep with one mode and constant coefficients."""
        walk = self.walks[0]
        return self.behaviours is None and walk.substep_count == 1 and not walk.coefficients

    @property
    def is_position_dependent(self) -> bool:
        return any(walk.coefficients for walk in self.walks)

    def find_narrowest_kernel(self, position: Pair) -> tuple[float, Pair]:
        """Return the smallest sigma of any mode at `position`, and the shift of that mode."""
        if self.is_single_gaussian:
            return self.walks[0].sigma, self.walks[0].shift
        kernels = (walk.evaluate_step(*position) for walk in self.walks)
        sigmas, shifts = map(np.array, zip(*kernels, strict=True))
        shift_x, shift_y = shifts[sigmas == sigmas.min()].mean(axis=0).tolist()
        return float(sigmas.min()), (shift_x, shift_y)


class TimeStep(NamedTuple):
    """A motion step, the measurements up to the next one, and the settings of error control.

    Attributes
    ----------
    motion_step
        Time step 0 has no motion, and holds that of time step 1.
    sigma, shift
        The narrowest kernel of `motion_step` at `reference_position`. The grid is built for it.
    log
        The measurements.
    reference_position
        The previous posterior's MAP position, if the motion depends on position.
    requests
        The refinement that error control has requested.
    log_range
        In nats. The prediction adds a probability floor of exp(-log_range) to every reachable
        cell, all of it counted as error. Smaller masses are not tracked.
    final_residual_error
        Set when error control has stopped working on this step: the residual error, possibly 0.
    """

    motion_step: MotionStep
    sigma: float
    shift: Pair
    log: MeasurementLog
    reference_position: Pair = (0, 0)
    requests: GridRequests = (NO_REQUESTS, NO_REQUESTS)
    log_range: float = DEFAULT_LOG_RANGE
    final_residual_error: float | None = None


class RectilinearGrid:
    """A tensor product of two nonuniform axes. An axis with one cell is inactive.

    `requests` are those of the time step that the grid was built for.
    """

    def __init__(self, axes: GridAxes, requests: GridRequests | None = None) -> None:
        x_axis, y_axis = axes
        self.axes = axes
        self.requests = requests
        self.shape = len(y_axis), len(x_axis)
        self.size = len(y_axis) * len(x_axis)
        self.active_axes = [axis for axis in (0, 1) if len(axes[axis]) > 1]
        x, y = x_axis.centres[None], y_axis.centres[:, None]
        self.evaluator = CellEvaluator(
            x, y, x_axis.widths[None], y_axis.widths[:, None], conservative=True
        )

    @cached_property
    def log_area(self) -> Array:
        return self.axes[0].log_widths + self.axes[1].log_widths[:, None]


class CellMasses:
    """The probability mass of each cell. Logarithms are stored only if `mass` may underflow."""

    __slots__ = ("_log_mass", "mass")

    def __init__(self, mass: Array, log_mass: Array | None = None) -> None:
        self.mass = mass
        self._log_mass = log_mass

    @classmethod
    def from_log_mass(cls, log_mass: Array) -> CellMasses:
        return cls(np.exp(log_mass), log_mass)

    @property
    def log_mass(self) -> Array:
        return bayes.log_allow_zero(self.mass) if self._log_mass is None else self._log_mass

    def sum_modes(self) -> CellMasses:
        """Marginalize over any motion modes."""
        if self.mass.ndim == 2:
            return self
        return CellMasses.from_log_mass(np.logaddexp.reduce(self.log_mass))

    def apply_likelihood(self, log_likelihood: Array) -> tuple[CellMasses, float]:
        """Apply Bayes' rule. Return the normalized product and the log normalizer."""
        if self._log_mass is None:
            mass, log_total = bayes.compute_posterior(self.mass, log_likelihood)
            return CellMasses(mass), log_total
        log_joint = self._log_mass + log_likelihood
        mass, log_total = bayes.normalize_log_weights(log_joint)
        return CellMasses(mass, log_joint - log_total), log_total


class GridPrediction(NamedTuple):
    """The distribution before a time step's measurements. The fields match `GridPosterior`'s."""

    masses: CellMasses
    error_fraction: Array
    predictor: GridPredictor | None = None
    cut_cells: Array | None = None
    likelihood_cut_cells: Array | None = None


@dataclass(eq=False, slots=True)
class GridPosterior:
    """The filtering posterior of one time step. It is not modified after `solver` returns it.

    Attributes
    ----------
    grid, masses
        The cells and their masses, which sum to 1.
    error_fraction
        The fraction of each cell's mass that came through under-resolved cells or from the
        probability floor. It propagates with the mass, so it shows when such mass starts to matter.
    log_evidence
        The log marginal likelihood of all measurements so far.
    predictor
        The prediction step that led here; None in time step 0.
    subcell_peaks
        The cells that are too large for the likelihood. They hold an upper bound on their mass.
    cut_cells
        The cells that contain a discontinuity. Their mass is correct but not uniform within them.
    likelihood_cut_cells
        The cut cells that are due to hard zeros of a likelihood.
    indicator, indicator_age
        The refinement indicator, and how many time steps ago it was computed.
    mesh_density
        The posterior on a block mesh, if it is a ridge too thin for any affordable grid.
    error_estimate
        The leverage-weighted mean of `error_fraction` under the posterior.
    residual_error
        If error control failed: the sum of forgetting rates that must still accumulate before the
        posterior is resolved again.
    work
        The cost of computing it, in cell evaluations.
    element_count
        The array elements that it keeps in memory.
    """

    grid: RectilinearGrid
    masses: CellMasses
    error_fraction: Array
    log_evidence: float
    predictor: GridPredictor | None
    subcell_peaks: Array | None = None
    cut_cells: Array | None = None
    likelihood_cut_cells: Array | None = None
    indicator: GridIndicator = None  # type: ignore[assignment]
    indicator_age: int = 0
    mesh_density: PointMassDensity | None = None
    error_estimate: float = 0.0
    residual_error: float = 0.0
    work: int = 0
    element_count: int = 0

    @property
    def mass(self) -> Array:
        return self.masses.mass

    @property
    def point_mass(self) -> PointMassDensity:
        return self.mesh_density or RectilinearDensity(self.grid.axes, sum_modes(self.masses.mass))

    def compute_log_density(self) -> Array:
        return self.masses.log_mass - self.grid.log_area


class InitialDistribution:
    """The prior of time step 0, which can be discretized on any rectilinear grid.

    `active_axes` are the coordinates that are estimated. Motion modes start in their stationary
    distribution. `grid` is the user's grid.
    """

    def __init__(
        self,
        prior: Prior,
        active_axes: tuple[int, ...] = (0, 1),
        behaviours: Behaviours | None = None,
    ) -> None:
        self.prior = prior
        self.grid = prior.grid
        self.active_axes = active_axes
        self._log_mode_probabilities = (
            0.0
            if behaviours is None
            else np.log(behaviours.stationary_probabilities)[:, None, None]
        )
        x_axis, y_axis = (
            GridAxis(np.linspace(*limits, 3 if axis in active_axes else 2))
            for axis, limits in enumerate((self.grid.x, self.grid.y))
        )
        # Two cells mark an active axis, and one cell an inactive axis.
        self.placeholder_axes: GridAxes = x_axis, y_axis

    def build_initial_requests(self) -> GridRequests:
        """Return the requests for the first trial grid."""
        x_requests, y_requests = (
            np.array([[low, high, max(cell, 2 * (high - low) / MAX_INITIAL_CELLS_PER_AXIS)]])
            for (low, high), cell in zip((self.grid.x, self.grid.y), self.grid.cell, strict=True)
        )
        return x_requests, y_requests

    def find_reachable_cells(self, axes: GridAxes) -> Array | float:
        """Return 1 for the cells that the target can ever reach and 0 for the others, [iy, ix]."""
        if self.grid.walls is None:
            return 1.0
        rows, columns = self.grid.index(axes[0].centres, axes[1].centres)
        return self._reachable_user_cells[rows][:, columns]

    @cached_property
    def _reachable_user_cells(self) -> Array:
        assert self.grid.walls is not None
        components = label(~self.grid.walls)[0]
        return np.isin(components, components[self.prior.probability > 0])

    def discretize_prior(self, grid: RectilinearGrid) -> GridPrediction:
        """Integrate the prior over the cells of `grid`."""
        user_grid = self.grid
        if self.prior.is_uniform:
            log_mass = grid.log_area - np.log(np.diff(user_grid.x) * np.diff(user_grid.y))
            masses = CellMasses.from_log_mass(log_mass + self._log_mode_probabilities)
            return GridPrediction(masses, ZERO_ERROR)
        # A cell that is larger than the user's cells is the sum of those that it contains.
        fine_x, fine_y = (
            grid_axis.insert_edges(
                user_grid.origin[axis] + user_grid.cell[axis] * np.arange(user_grid.shape[1 - axis])
            )
            for axis, grid_axis in enumerate(grid.axes)
        )
        x, y = fine_x.centres[None], fine_y.centres[:, None]
        width, height = fine_x.widths[None], fine_y.widths[:, None]
        log_density = self.prior.average_log_density(x, y, width, height).mean
        mass = grid.axes[0].coarsen_mass(np.exp(log_density) * width * height, fine_x, 0)
        log_mass = bayes.log_allow_zero(grid.axes[1].coarsen_mass(mass, fine_y, 1))
        masses = CellMasses.from_log_mass(log_mass + self._log_mode_probabilities)
        return GridPrediction(masses, ZERO_ERROR, cut_cells=self._find_cut_cells(grid, log_mass))

    def _find_cut_cells(self, grid: RectilinearGrid, log_mass: Array) -> Array:
        cells = grid.evaluator
        log_density = log_mass - grid.log_area
        # A wall face is always a cell edge, but the prior's support can end anywhere.
        log_floor = log_density.min(where=log_density > -np.inf, initial=0) - 1
        is_open = self.grid.is_open(cells.x, cells.y)
        log_density = np.where(is_open, np.maximum(log_density, log_floor), -np.inf)
        mismatches = [
            LimitedParabolas.fit(log_density, grid.axes[axis], axis).mismatch for axis in (0, 1)
        ]
        cut_cells = np.fmax(*mismatches) > MAX_SMOOTH_MISMATCH
        if self.prior.quadrature is None:  # an array prior is constant within each user cell
            width, height = self.grid.cell
            cut_cells &= (cells.width > 1.01 * width) | (cells.height > 1.01 * height)
        return cut_cells
