"""The adaptive point-mass filter's interface: input validation, and dispatch to the current phase.

    predict:  p(x_k | z_1:k-1) = ∫ p(x_k | x_k-1) p(x_k-1 | z_1:k-1) dx_k-1
    update:   p(x_k | z_1:k) ∝ p(z_k | x_k) p(x_k | z_1:k-1)

A time step k is one motion step and the measurements z_k up to the next. The recursion itself is
in the `FilterPhase` classes. Each subinterval of a long step of `Behaviours` is a time step for
them. All but the last are hidden: they have no measurements, and the results omit them.
"""

import copy
from collections.abc import Iterator
from functools import cached_property
from itertools import compress

import numpy as np

from .._utils.arrays import Array
from ..belief import Belief
from ..distributions.base import Measurement
from ..grid import Grid
from ..likelihood.measurement_log import ChannelRegistry
from ..motion import (
    Control,
    divide_step,
    is_identity_step,
    name_mode_probabilities,
    validate_tractable_motion,
)
from ..prior import Prior, PriorLike
from ..sensors import Sensor
from .phases import ResourceLimits, StaticPhase
from .posterior import MotionStep, PosteriorEstimate
from .separable import create_initial_phase


class AdaptiveFilter:
    """A point-mass filter that refines its cells until the posterior is resolved.

    Parameters
    ----------
    grid, prior, motion
        As for `GridFilter`.
    limits : ResourceLimits, optional
        Bounds on memory and work for a moving target. The default suits filtering.
    """

    def __init__(
        self, grid: Grid, prior: PriorLike, motion: object, limits: ResourceLimits | None = None
    ) -> None:
        self.grid = grid
        self._prior = Prior(grid, prior)
        self.motion = validate_tractable_motion(motion, grid)
        self._channels = ChannelRegistry(grid)
        self._phase = create_initial_phase(self._prior, limits or ResourceLimits())
        self._belief: Belief | None = None
        self._may_miss_subcell_peak = False
        self.time_step_count = 1  # including the hidden ones
        self._hidden_steps: tuple[slice, ...] = ()

    def __copy__(self) -> AdaptiveFilter:
        duplicate = object.__new__(AdaptiveFilter)
        duplicate.__dict__.update(self.__dict__, _phase=copy.copy(self._phase))
        return duplicate

    def predict(self, dt: float = 1.0, control: Control = None) -> None:
        """Start a new time step, unless the motion over `dt` with `control` is the identity."""
        if is_identity_step(self.motion, dt, control):
            return
        subintervals = divide_step(self.motion, self.grid, dt, control)
        is_divided = len(subintervals) > 1
        # An exception or an interrupt must not leave the filter in the middle of the step.
        phase = copy.copy(self._phase) if is_divided else self._phase
        for subinterval in subintervals:
            phase = phase.predict(MotionStep.from_motion(self.grid, *subinterval))
        first_index = self.time_step_count
        self._phase, self._belief = phase, None
        self.time_step_count += len(subintervals)
        if is_divided:
            self._hidden_steps += (slice(first_index, self.time_step_count - 1),)

    def update(self, sensor: Sensor, reading: Measurement) -> None:
        """Validate and log a measurement. Its likelihood is evaluated when a result is needed."""
        channel, measurement = self._channels.validate_measurement(sensor, reading)
        if measurement is not None:
            has_subcell_peaks = channel.has_subcell_peaks  # first, because it calls user code
            self._phase = self._phase.update(channel, measurement)
            self._belief = None
            self._may_miss_subcell_peak |= has_subcell_peaks

    @property
    def belief(self) -> Belief:
        """The filtering posterior p(x_k | z_1:k)."""
        if self._belief is None:
            self._belief = self._build_belief(self._phase.get_posterior())
        return self._belief

    @property
    def log_evidence(self) -> float:
        """The log marginal likelihood, log p(z_1:k)."""
        return self._phase.get_posterior().log_evidence - self._log_prior_mass

    def smooth(self, backwards: bool) -> Iterator[Belief]:
        """Yield each time step's belief given all measurements. Requires `SMOOTHING_LIMITS`."""
        is_visible = self._find_visible_steps()[:: -1 if backwards else 1]
        return map(self._build_belief, compress(self._phase.smooth(backwards), is_visible))

    def sample_paths(self, count: int, rng: np.random.Generator) -> Array:
        """Draw posterior paths, (count, time steps, 2). Requires `SMOOTHING_LIMITS`."""
        paths = self._phase.sample_paths(count, rng)
        return paths[:, self._find_visible_steps()] if self._hidden_steps else paths

    def find_best_path(self) -> Array:
        """Return the MAP path, (time steps, 2). Requires an infinite `history_length`."""
        return self._phase.find_best_path()[self._find_visible_steps()]

    def _find_visible_steps(self) -> Array:
        is_visible = np.ones(self.time_step_count, dtype=bool)
        for hidden in self._hidden_steps:
            is_visible[hidden] = False
        return is_visible

    def _build_belief(self, posterior: PosteriorEstimate) -> Belief:
        behaviours = name_mode_probabilities(self.motion, posterior.mode_probabilities)
        resolved = posterior.resolved and not self._may_miss_subcell_peak
        return Belief(self.grid, posterior.point_mass, resolved, behaviours)

    @cached_property
    def _log_prior_mass(self) -> float:
        """Zero, unless refinement shows that the prior as normalized on `grid` has another mass."""
        if self._prior.quadrature is None:
            return 0.0
        return StaticPhase(self._prior, ResourceLimits()).get_posterior().log_evidence
