"""A bootstrap particle filter with systematic resampling, tempering and resample-move.

The prediction samples xᵢ ~ p(x | xᵢ′), and the update reweights, wᵢ ∝ wᵢ p(z | xᵢ). Particles are
resampled when the effective sample size (ESS), 1 / Σ wᵢ², is low.

Until the target first moves there is no process noise, so resampling alone would cause sample
impoverishment. A precise measurement is then applied in stages, p(z | x)^β with β rising to 1
(likelihood tempering), and Metropolis steps follow each resampling (resample-move).
"""

import copy
import math
from collections.abc import Callable

import numpy as np

from .. import bayes
from .._utils import checks
from .._utils.arrays import Array
from .._utils.seeds import Seed, create_rng
from ..belief import Belief
from ..densities.particles import ParticleDensity, compute_effective_sample_size
from ..distributions.base import Measurement
from ..grid import Grid
from ..likelihood.evaluation import PointEvaluator
from ..likelihood.measurement_log import ChannelRegistry, MeasurementLog
from ..motion import (
    Behaviours,
    Control,
    Motion,
    Moves,
    get_walks,
    is_identity_step,
    name_mode_probabilities,
    validate_motion,
)
from ..prior import Prior, PriorLike
from ..sensors import Sensor
from .protocol import FixedModel

MAX_PARTICLES = 10_000_000
#: Particles are resampled when the ESS is below this fraction of their count.
RESAMPLING_ESS_FRACTION = 0.5
#: A tempering increment is halved until it leaves this ESS fraction, at most this many times.
TEMPERING_ESS_FRACTION, MAX_TEMPERING_HALVINGS = 0.25, 60
METROPOLIS_STEPS = 5


class ParticleFilter(FixedModel):
    """A bootstrap particle filter, with the same sensor and motion models as the grid filter.

    It uses systematic resampling. Until the target first moves, precise measurements are tempered
    and Metropolis steps keep the particles distinct.

    Parameters
    ----------
    grid : Grid
        The domain and its walls.
    prior : array_like or callable, optional
        Unnormalized weights [iy, ix], or a function of arrays x and y. The default is uniform.
    motion : RandomWalk, Behaviours or Moves, optional
        The motion model, which may override `sample`. By default the target moves only by
        `control`.
    particles : int, default 2000
        The number of particles, from 10 to 10,000,000.
    rng : int or numpy.random.Generator, optional
        The source of random numbers. By default it is the run's seed, or fresh outside a run.

    Attributes
    ----------
    log_evidence : float
        An estimate of the log marginal likelihood of all measurements so far.
    """

    def __init__(
        self,
        grid: Grid,
        prior: PriorLike = None,
        motion: Motion | None = None,
        particles: int = 2000,
        *,
        rng: Seed = None,
    ) -> None:
        count = checks.require_integer("particles", particles, 10, MAX_PARTICLES)
        self.grid = grid
        self.motion = validate_motion(motion, grid)
        self.log_evidence = 0.0
        self._rng = create_rng(rng)
        self._prior = Prior(grid, prior)
        self._channels = ChannelRegistry(grid)
        self._points = self._prior.sample(count, self._rng)
        self._weights = np.full(count, 1 / count)
        # The measurements that define the Metropolis target density. None after the first motion.
        self._log: MeasurementLog | None = MeasurementLog()
        # Each particle's mode index. None without `Behaviours`, and before the first motion.
        self._modes: Array | None = None
        if isinstance(motion, Moves):
            iy, ix = grid.index(*self._points.T)
            self._points = np.column_stack([grid.xs[ix], grid.ys[iy]])
            self._log = None

    def predict(self, dt: float = 1.0, control: Control = None) -> None:
        """Resample if the weights are degenerate, then sample each particle's motion.

        Parameters
        ----------
        dt : float, default 1.0
            The elapsed time, in the motion model's time unit.
        control : (float, float), optional
            A known displacement (dx, dy), added to the motion.
        """
        if is_identity_step(self.motion, dt, control):
            return
        motion, rng = self.motion, self._rng
        weights = self._weights
        ancestors = np.arange(len(weights))
        if _is_degenerate(weights):
            ancestors, weights = self._resample_systematic(weights)
        points = self._points[ancestors]
        if isinstance(motion, Behaviours):
            if self._modes is None:
                modes = motion.sample_initial_modes(len(ancestors), rng)
            else:
                modes = self._modes[ancestors]
            self._points, self._modes = motion.sample(self.grid, points, modes, dt, control, rng)
        else:
            self._points = motion.sample(self.grid, points, dt, control, rng)
        self._weights = weights
        self._log = None

    def update(self, sensor: Sensor, reading: Measurement) -> None:
        """Reweight the particles by the likelihood of a measurement.

        Parameters
        ----------
        sensor : Sensor
            The measurement model.
        reading : array_like or None
            The measurement, in the sensor's shape and unit. None or a masked value is ignored.

        Raises
        ------
        ValueError
            If `reading` is invalid, or impossible at every particle. The belief is then unchanged.
        """
        channel, measurement = self._channels.validate_measurement(sensor, reading)
        if measurement is None:
            return

        def compute_log_likelihood(points: Array) -> Array:
            values = channel.sensor.distribution(*points.T).log_density(measurement)
            return np.broadcast_to(values, len(points))

        points, weights, log_evidence = self._points, self._weights, self.log_evidence
        exponent = 0.0  # β: how much of the likelihood has been applied
        while exponent < 1:
            log_likelihood = compute_log_likelihood(points)
            increment = 1 - exponent
            updated, log_normalizer = bayes.compute_posterior(weights, increment * log_likelihood)
            needs_move = self._log is not None and _is_degenerate(updated)
            for _ in range(MAX_TEMPERING_HALVINGS if needs_move else 0):
                is_small_enough = not _is_degenerate(updated, TEMPERING_ESS_FRACTION)
                if is_small_enough or np.isinf(log_likelihood).any():
                    break
                increment /= 2
                updated, log_normalizer = bayes.compute_posterior(
                    weights, increment * log_likelihood
                )
            weights = updated
            log_evidence += log_normalizer
            exponent = 1.0 if increment == 1 - exponent else exponent + increment
            if needs_move:
                ancestors, weights = self._resample_systematic(weights)
                points = self._move_particles(points[ancestors], compute_log_likelihood, exponent)
        if self._log is not None:
            self._log.append(channel, measurement)
        self._points, self._weights, self.log_evidence = points, weights, log_evidence

    @property
    def belief(self) -> Belief:
        """The current weighted particles, as a snapshot that later calls do not change."""
        density = ParticleDensity(self.grid, self._points, self._weights)
        mode_probabilities = None
        if self._modes is not None:
            mode_count = len(get_walks(self.motion))
            mode_probabilities = np.bincount(self._modes, self._weights, mode_count)
        behaviours = name_mode_probabilities(self.motion, mode_probabilities)
        return Belief(self.grid, density, density.has_enough_particles, behaviours)

    def __copy__(self) -> ParticleFilter:
        clone = object.__new__(type(self))
        clone.__dict__.update(self.__dict__)
        clone._rng = copy.deepcopy(self._rng)
        clone._log = copy.copy(self._log)
        return clone

    def _resample_systematic(self, weights: Array) -> tuple[Array, Array]:
        """Return the ancestor index of each new particle, and the new uniform weights."""
        count = len(weights)
        cumulative = weights.cumsum()
        quantiles = (self._rng.random() + np.arange(count)) * (cumulative[-1] / count)
        return cumulative.searchsorted(quantiles), np.full(count, 1 / count)

    def _move_particles(
        self, points: Array, compute_log_likelihood: Callable[[Array], Array], exponent: float
    ) -> Array:
        """Take Metropolis steps that preserve prior × logged likelihoods × likelihood^exponent."""
        log, rng = self._log, self._rng
        assert log is not None

        def compute_log_posterior(positions: Array) -> Array:
            logged = PointEvaluator(*positions.T).evaluate_measurements(log).values
            log_prior = self._prior.log_density(*positions.T)
            return log_prior + logged + exponent * compute_log_likelihood(positions)

        count = len(points)
        log_posterior = compute_log_posterior(points)
        for _ in range(METROPOLIS_STEPS):
            # Differential-evolution proposals adapt to the shape and scales of the particle set.
            differences = points[rng.permutation(count)] - points[rng.permutation(count)]
            scales = np.exp(rng.uniform(math.log(0.1), 0.5, (count, 1)))
            proposals = points + differences * scales
            proposals = np.where(self.grid.is_open(*proposals.T)[:, None], proposals, points)
            proposal_log_posterior = compute_log_posterior(proposals)
            accepted = proposal_log_posterior > log_posterior - rng.exponential(size=count)
            points = np.where(accepted[:, None], proposals, points)
            log_posterior = np.where(accepted, proposal_log_posterior, log_posterior)
        return points


def _is_degenerate(weights: Array, min_ess_fraction: float = RESAMPLING_ESS_FRACTION) -> bool:
    return compute_effective_sample_size(weights) < min_ess_fraction * len(weights)
