"""Bayes' rule on an array of hypotheses: P(H | D) = P(D | H) P(H) / P(D).

Likelihoods are passed as logarithms and shifted by their maximum before exponentiation (the
log-sum-exp trick), because a product of many small numbers would underflow.
"""

import math

import numpy as np

from ._utils.arrays import Array

NON_FINITE_LIKELIHOOD_MESSAGE = "the likelihood of a reading must not be NaN or infinite"

#: If prior × scaled likelihood sums to at least this, no significant term has underflowed.
_MIN_LINEAR_TOTAL = 1e-100


class ImpossibleMeasurementError(ValueError):
    """The measurement has zero likelihood under every hypothesis of nonzero probability."""

    def __str__(self) -> str:
        return "this reading is impossible in every state that the belief allows"


def compute_posterior(prior: Array, log_likelihood: Array) -> tuple[Array, float]:
    """Return the posterior P(H | D) and the log evidence, log P(D)."""
    peak = _find_finite_maximum(log_likelihood)
    # The likelihood, scaled to a peak of 1, times the prior. In-place operations save time.
    joint = np.subtract(log_likelihood, peak, out=np.empty(prior.shape))
    np.exp(joint, out=joint)
    joint *= prior
    total = float(joint.sum())
    if total < _MIN_LINEAR_TOTAL:  # prior and likelihood barely overlap: multiply in log space
        return normalize_log_weights(log_allow_zero(prior) + log_likelihood)
    joint *= 1 / total
    return joint, peak + math.log(total)


def normalize_log_weights(log_weights: Array) -> tuple[Array, float]:
    """Return the probabilities for log weights of any magnitude, and log Σ exp(log_weights)."""
    peak = _find_finite_maximum(log_weights)
    weights = log_weights - peak
    np.exp(weights, out=weights)
    total = float(weights.sum())
    weights *= 1 / total
    return weights, peak + math.log(total)


def log_sum_exp(log_weights: Array) -> float:
    """Return log Σ exp(log_weights)."""
    return normalize_log_weights(log_weights)[1]


def log_allow_zero(probability: Array) -> Array:
    """Return the logarithm, with log 0 = -inf and no warning."""
    with np.errstate(divide="ignore"):
        return np.log(probability)


def _find_finite_maximum(log_weights: Array) -> float:
    peak = float(log_weights.max())
    if not math.isfinite(peak):
        raise ImpossibleMeasurementError if peak < 0 else ValueError(NON_FINITE_LIKELIHOOD_MESSAGE)
    return peak
