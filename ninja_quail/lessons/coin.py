"""Beta-binomial inference of a coin's probability of heads, θ:

    p(θ | data) ∝ θ^(α + heads - 1) (1 - θ)^(β + tails - 1).

The posterior is computed on a grid, in closed form, and by random-walk Metropolis sampling.
"""

import math
from typing import Any

import numpy as np
lazy from scipy.special import expit, log_expit, logit, polygamma

from .. import bayes
from .._utils import checks
from .._utils.arrays import Array, Pair
from .._utils.seeds import Seed, create_rng
from .base import Lesson

MAX_TOSSES = 100_000_000
#: The maximum number of intermediate counts that are kept for the animation.
MAX_HISTORY_LENGTH = 150
MIN_CELL_COUNT = 2000
METROPOLIS_SAMPLE_COUNT = 2000
#: In posterior standard deviations: the optimal proposal scale for a one-dimensional Gaussian.
PROPOSAL_SCALE = 2.4
#: The Monte Carlo standard error is estimated from this many batch means.
BATCH_COUNT = 20


class Coin(Lesson):
    """The posterior of a coin's probability of heads, under a Beta prior.

    Parameters
    ----------
    theta : float
        The true probability of heads, for simulated tosses. Ignored if a count is given.
    tosses : int
        The number of tosses, at most 100,000,000. Ignored if both counts are given.
    alpha, beta : float, default 1.0
        The parameters of the Beta prior, at least 0.01.
    heads, tails : int, optional
        Observed counts instead of simulated ones. If one is given, the other is the remainder.
    rng : int, numpy.random.Generator or None, default 0
        The seed of the tosses and of the sampler.

    Attributes
    ----------
    thetas, probability : ndarray of shape (cells,)
        The centre and the posterior probability of each grid cell.
    edges : ndarray of shape (cells + 1,)
        The edges of the cells.
    beta_parameters : (float, float)
        The parameters of the exact Beta posterior.
    metropolis_samples : ndarray of shape (2000,)
        The Markov chain of θ.
    acceptance_rate : float
        The fraction of accepted proposals.
    count_history : list of (heads, tails)
        Cumulative counts from (0, 0) to the totals, for the animation.
    """

    default_suffix = ".gif"

    def __init__(
        self,
        theta: float,
        tosses: int,
        alpha: float = 1.0,
        beta: float = 1.0,
        heads: int | None = None,
        tails: int | None = None,
        *,
        rng: Seed = 0,
    ) -> None:
        is_simulated = heads is None and tails is None
        self.theta = checks.require_number("theta", theta, 0, 1) if is_simulated else None
        self.alpha = checks.require_number("alpha", alpha, 0.01, MAX_TOSSES)
        self.beta = checks.require_number("beta", beta, 0.01, MAX_TOSSES)
        observed_heads = checks.require_integer("heads", heads or 0, 0, MAX_TOSSES)
        observed_tails = checks.require_integer("tails", tails or 0, 0, MAX_TOSSES)
        observed_count = observed_heads + observed_tails
        toss_count = tosses if heads is None or tails is None else observed_count
        if 0 <= toss_count < observed_count:
            allowed = f"at most tosses = {tosses}, unless both heads and tails are given"
            raise checks.build_error("tails" if heads is None else "heads", allowed, observed_count)
        self.tosses = checks.require_integer("tosses", toss_count, 0, MAX_TOSSES)
        toss_rng, sampler_rng = create_rng(rng).spawn(2)
        if self.theta is not None:
            self.heads = int(toss_rng.binomial(self.tosses, self.theta))
        else:
            self.heads = self.tosses - observed_tails if heads is None else observed_heads
        self.tails = self.tosses - self.heads
        self.count_history = self._sample_count_history(toss_rng)

        # The grid is uniform in φ, where θ = sin² φ. This arcsine transform stabilizes the
        # variance, so a posterior is equally many cells wide at any θ.
        cell_count = max(MIN_CELL_COUNT, 20 * math.isqrt(self.tosses + int(self.alpha + self.beta)))
        midpoints = np.arange(0.5, cell_count)  # φ, in cells
        self.thetas = np.sin(midpoints * (math.pi / 2 / cell_count)) ** 2
        self.edges = np.sin(np.linspace(0, math.pi / 2, cell_count + 1)) ** 2
        self._log_theta = np.log(self.thetas)  # reversed, it is log(1 - θ)
        log_heads_factor = self._compute_log_prior_factor(self.alpha, midpoints)
        log_tails_factor = self._compute_log_prior_factor(self.beta, midpoints)[::-1]
        self._log_prior = log_heads_factor + log_tails_factor
        self.probability = self.compute_posterior(self.heads, self.tails)

        self.beta_parameters = self.alpha + self.heads, self.beta + self.tails
        self.metropolis_samples, self.acceptance_rate = self._run_metropolis(sampler_rng)

    def compute_posterior(self, heads: int, tails: int) -> Array:
        """Return each cell's probability: prior × θ^heads (1 - θ)^tails, normalized."""
        log_likelihood = heads * self._log_theta + tails * self._log_theta[::-1]
        return bayes.normalize_log_weights(self._log_prior + log_likelihood)[0]

    def compute_interval(self, probability: Array) -> Pair:
        """Return the equal-tailed 95% credible interval of cell probabilities."""
        low, high = np.interp([0.025, 0.975], np.append(0, probability.cumsum()), self.edges)
        return float(low), float(high)

    def compute_mle_and_map(self, heads: int, tails: int) -> tuple[float | None, float | None]:
        """Return the maximum likelihood and MAP estimates; None where the maximum is not unique."""
        mle = heads / (heads + tails) if heads + tails else None
        heads_exponent = self.alpha + heads - 1
        tails_exponent = self.beta + tails - 1
        if min(heads_exponent, tails_exponent) > 0:
            return mle, heads_exponent / (heads_exponent + tails_exponent)
        if heads_exponent == tails_exponent:
            return mle, None
        return mle, float(heads_exponent > tails_exponent)

    def summary(self) -> dict[str, Any]:
        """Summarize the posterior in JSON-compatible values.

        Returns
        -------
        dict
            "heads" and "tails"; the posterior mean as "grid_mean", "exact_mean" and
            "metropolis_mean"; the sampler's standard error, "metropolis_error", and
            "acceptance_rate"; "mle", "map" and "interval95".
        """
        mle, map_estimate = self.compute_mle_and_map(self.heads, self.tails)
        batch_means = self.metropolis_samples.reshape(BATCH_COUNT, -1).mean(axis=1)
        return {
            "heads": self.heads,
            "tails": self.tails,
            "grid_mean": float(self.probability @ self.thetas),
            "exact_mean": self.beta_parameters[0] / sum(self.beta_parameters),
            "metropolis_mean": float(self.metropolis_samples.mean()),
            "metropolis_error": float(batch_means.std(ddof=1) / math.sqrt(BATCH_COUNT)),
            "acceptance_rate": self.acceptance_rate,
            "mle": mle,
            "map": map_estimate,
            "interval95": list(self.compute_interval(self.probability)),
        }

    def _compute_log_prior_factor(self, shape_parameter: float, midpoints: Array) -> Array:
        """Return the log cell average of θ^(shape_parameter - 1/2), a factor of the prior in φ."""
        log_factor = (shape_parameter - 0.5) * self._log_theta
        if shape_parameter < 1:  # the midpoint rule fails at the singularity at θ = 0
            power = 2 * shape_parameter
            integral = ((midpoints + 0.5) ** power - (midpoints - 0.5) ** power) / power
            log_factor += np.log(integral / midpoints ** (power - 1))
        return log_factor

    def _sample_count_history(self, rng: np.random.Generator) -> list[tuple[int, int]]:
        """Sample the counts of a random toss order, at geometrically spaced numbers of tosses."""
        length = min(self.tosses, MAX_HISTORY_LENGTH)
        geometric_counts = np.geomspace(1, self.tosses or 1, length)
        toss_counts = np.maximum(geometric_counts, np.arange(1, length + 1))
        history = [(0, 0)]
        for toss_count in np.rint(toss_counts).astype(int).tolist():
            heads, tails = history[-1]
            new_tosses = toss_count - heads - tails
            new_heads = int(rng.hypergeometric(self.heads - heads, self.tails - tails, new_tosses))
            history.append((heads + new_heads, tails + new_tosses - new_heads))
        return history

    def _run_metropolis(self, rng: np.random.Generator) -> tuple[Array, float]:
        """Return samples of θ and the acceptance rate. The state is logit θ, which is unbounded."""
        alpha, beta = self.beta_parameters
        _, map_estimate = self.compute_mle_and_map(self.heads, self.tails)
        if map_estimate is not None and 0 < map_estimate < 1:
            state = logit(map_estimate)
        else:
            state = logit(alpha / (alpha + beta))
        logit_sd = math.sqrt(polygamma(1, alpha) + polygamma(1, beta))
        increments = PROPOSAL_SCALE * logit_sd * rng.normal(size=METROPOLIS_SAMPLE_COUNT)
        log_uniforms = -rng.exponential(size=METROPOLIS_SAMPLE_COUNT)
        chain = []
        accepted_count = 0
        for increment, log_uniform in zip(increments, log_uniforms, strict=True):
            chain.append(state)
            proposal = state + increment
            heads_log_ratio = alpha * (log_expit(proposal) - log_expit(state))
            tails_log_ratio = beta * (log_expit(-proposal) - log_expit(-state))
            if heads_log_ratio + tails_log_ratio > log_uniform:
                state = proposal
                accepted_count += 1
        return expit(chain), accepted_count / METROPOLIS_SAMPLE_COUNT
