"""The filter's two phases: a static target on a block mesh, a moving one on rectilinear grids.

The first motion step switches from `StaticPhase` to `DynamicPhase`. `separable` has a fast path
for each.
"""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from .._utils.arrays import Array
from .._utils.checkpoints import SMOOTHER_CAPACITY, iter_smoothed_states
from .._utils.execution import limit_blas_threads
from ..densities.queries import interpolate_mode
from ..likelihood.measurement_log import MeasurementLog, SensorChannel
from ..prior import Prior
from .blocks import BaseGrid
from .history import FilterHistory
from .mesh import BlockMesh
from .path_sampling import sample_paths_backwards
from .posterior import GridPosterior, InitialDistribution, MotionStep, PosteriorEstimate, TimeStep
from .reconstruction import compute_mode_probabilities
from .smoothing import SmoothedPosterior, smooth_step
from .viterbi import find_viterbi_path


class ResourceLimits(NamedTuple):
    """Bounds on the memory and work of a moving target's `FilterHistory`.

    Attributes
    ----------
    checkpoint_capacity : float
        Array elements in the stored posteriors.
    history_length : float
        Time steps that can be refiltered.
    work_budget : float
        The initial budget for refiltering, in cell evaluations. The default is about ten seconds.
    """

    checkpoint_capacity: float = 200_000
    history_length: float = 4000
    work_budget: float = 3e7


#: Smoothing needs every time step.
SMOOTHING_LIMITS = ResourceLimits(checkpoint_capacity=SMOOTHER_CAPACITY, history_length=math.inf)


class FilterPhase(ABC):
    """A state of the filter. `update` and `predict` return the next phase, usually `self`."""

    @abstractmethod
    def update(self, channel: SensorChannel, measurement: Array) -> FilterPhase:
        """Log a measurement. `get_posterior` evaluates all new measurements in one batch."""

    @abstractmethod
    def predict(self, motion_step: MotionStep) -> FilterPhase:
        """Start a new time step."""

    @abstractmethod
    def get_posterior(self) -> PosteriorEstimate:
        """Return the filtering posterior, computing it if it is out of date."""

    @abstractmethod
    def smooth(self, backwards: bool) -> Iterator[PosteriorEstimate]:
        """Yield each time step's posterior given all measurements."""

    @abstractmethod
    def sample_paths(self, count: int, rng: np.random.Generator) -> Array:
        """Draw paths given all measurements, (count, time steps, 2)."""

    @abstractmethod
    def find_best_path(self) -> Array:
        """Return the MAP path, (time steps, 2)."""


class StaticPhase(FilterPhase):
    """A target that has not moved: prior × likelihood of all measurements, on a `BlockMesh`."""

    def __init__(self, prior: Prior, limits: ResourceLimits) -> None:
        self.prior = prior
        self.limits = limits
        self.log = MeasurementLog()
        self._mesh: BlockMesh | None = None
        self._cached: tuple[int, PosteriorEstimate] | None = None  # keyed by measurement count

    def __copy__(self) -> StaticPhase:
        duplicate = object.__new__(type(self))
        duplicate.__dict__.update(self.__dict__, log=copy.copy(self.log))
        return duplicate

    def update(self, channel: SensorChannel, measurement: Array) -> FilterPhase:
        self.log.append_or_roll_back(channel, measurement, self.get_posterior)
        return self

    def predict(self, motion_step: MotionStep) -> FilterPhase:
        initial = InitialDistribution(self.prior, behaviours=motion_step.behaviours)
        return DynamicPhase(initial, self.limits, self.log, motion_step).predict(motion_step)

    def get_posterior(self) -> PosteriorEstimate:
        if self._cached is None or self._cached[0] != len(self.log):
            self._cached = len(self.log), self._compute_posterior()
        return self._cached[1]

    def smooth(self, backwards: bool) -> Iterator[PosteriorEstimate]:
        yield self.get_posterior()

    def sample_paths(self, count: int, rng: np.random.Generator) -> Array:
        return self.get_posterior().point_mass.sample(count, rng)[:, None]

    def find_best_path(self) -> Array:
        return interpolate_mode(self.get_posterior().point_mass)[None]

    def _compute_posterior(self) -> PosteriorEstimate:
        # Refine a copy, so that an exception or an interrupt leaves the stored mesh consistent.
        mesh = copy.copy(self._mesh) if self._mesh else BlockMesh(BaseGrid.from_prior(self.prior))
        posterior = mesh.compute_posterior(self.log)
        self._mesh = mesh
        return posterior


class DynamicPhase(FilterPhase):
    """A moving target. `log` holds the measurements that precede `first_motion_step`."""

    def __init__(
        self,
        initial: InitialDistribution,
        limits: ResourceLimits,
        log: MeasurementLog,
        first_motion_step: MotionStep,
    ) -> None:
        sigma = min(walk.sigma for walk in first_motion_step.walks)
        first_step = TimeStep(first_motion_step, sigma, (0, 0), log)
        self._history = FilterHistory(initial, first_step, *limits)

    def __copy__(self) -> DynamicPhase:
        duplicate = object.__new__(DynamicPhase)
        duplicate._history = copy.copy(self._history)
        return duplicate

    def update(self, channel: SensorChannel, measurement: Array) -> FilterPhase:
        self._history.log.append_or_roll_back(channel, measurement, self._history.get_posterior)
        return self

    def predict(self, motion_step: MotionStep) -> FilterPhase:
        self._history.append_step(motion_step)
        return self

    def get_posterior(self) -> PosteriorEstimate:
        posterior = self._history.get_posterior()
        return PosteriorEstimate(
            posterior.point_mass,
            posterior.log_evidence,
            resolved=not posterior.residual_error,
            mode_probabilities=compute_mode_probabilities(posterior.mass),
        )

    def smooth(self, backwards: bool) -> Iterator[PosteriorEstimate]:
        history = self._history
        grid = history.initial.grid
        last = smooth_step(history.get_posterior(), None, grid)

        def run_backward_pass(
            smoothed: SmoothedPosterior, start: int
        ) -> Iterator[SmoothedPosterior]:
            for _, filtered in history.iter_reversed(start):
                if isinstance(filtered, GridPosterior):
                    smoothed = smooth_step(filtered, smoothed, grid)
                    yield smoothed

        states = iter_smoothed_states(
            last, history.last_index, run_backward_pass, attrgetter("element_count"), backwards
        )
        return (state.estimate for state in states)

    @limit_blas_threads
    def sample_paths(self, count: int, rng: np.random.Generator) -> Array:
        return sample_paths_backwards(self._history, count, rng)

    @limit_blas_threads
    def find_best_path(self) -> Array:
        self._history.get_posterior()  # runs error control, which may refine earlier time steps
        return find_viterbi_path(self._history)
