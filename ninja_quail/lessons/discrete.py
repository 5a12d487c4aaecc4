"""Two lessons that apply Bayes' rule to a finite table of probabilities.

`DiscreteFilter` is the Bayes filter on a finite state space (the forward algorithm of a hidden
Markov model):

    predict:  P(x) = Σ P(x | u, x′) P(x′)
    update:   P(x | z) = η P(z | x) P(x)

`Joint` tabulates two slices of a one-dimensional Gaussian model, P(H, D) = P(H) P(D | H).
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .. import bayes
from .._utils import checks
from .._utils.arrays import Array, ScalarOrArray
from ..distributions.normal import Normal
from .base import Lesson

#: It keeps the normalizer η finite: exp overflows above 709.
MAX_LOG_NORMALIZER = 700
#: A slice of the joint density has this many points, and spans this many sigmas on each side.
SLICE_POINT_COUNT = 801
SLICE_SIGMAS = 8
#: The posterior's slice is narrowed this many times, to the points above this fraction of its peak.
ZOOM_ITERATIONS = 8
MIN_RELATIVE_MASS = 1e-14


class Event(NamedTuple):
    """One update or prediction of a `DiscreteFilter`."""

    label: str
    prior: Array
    model: Array  # an update's likelihood, (states,), or a transition matrix, (states, states)
    normalizer: float | None  # an update's η; None for a prediction
    posterior: Array


class DiscreteFilter(Lesson):
    """The Bayes filter on a finite set of named states. It records every step for its figure.

    Parameters
    ----------
    states : sequence of str
        The distinct names of the states.
    prior : array_like of shape (states,), optional
        Probabilities that sum to 1. Uniform by default.

    Attributes
    ----------
    belief : ndarray of shape (states,)
        The current probabilities.
    events : list of Event
        The updates and predictions so far.
    """

    def __init__(self, states: Sequence[str], prior: ArrayLike | None = None) -> None:
        self.states = [str(state) for state in states]
        state_count = len(self.states)
        if not state_count or len(set(self.states)) < state_count:
            raise checks.build_error("states", "one or more distinct names", states)
        if prior is None:
            prior = np.full(state_count, 1 / state_count)
        probabilities = checks.require_probabilities("prior", prior)
        self.prior = self._require_one_per_state("prior", probabilities)
        self.belief = self.prior
        self.events: list[Event] = []

    def update(self, likelihood: ArrayLike, label: str = "a reading") -> None:
        """Apply a measurement update: P(x | z) = η P(z | x) P(x).

        Parameters
        ----------
        likelihood : array_like of shape (states,)
            P(z | x) for each state, finite and not negative.
        label : str, default "a reading"
            The step's name in the summary and the figure.

        Raises
        ------
        ValueError
            If `likelihood` is invalid, or is zero in every state that has probability.
        """
        values = checks.require_array("likelihood", likelihood)
        self._require_one_per_state("likelihood", values)
        if not (np.isfinite(values) & (values >= 0)).all():
            raise checks.build_error("likelihood", "finite and not negative", values)
        posterior, log_evidence = bayes.compute_posterior(self.belief, bayes.log_allow_zero(values))
        normalizer = math.exp(min(-log_evidence, MAX_LOG_NORMALIZER))
        self._record_event(label, values, normalizer, posterior)

    def predict(self, table: Sequence[Sequence[float]] | Array, label: str = "an action") -> None:
        """Apply a prediction step: P(x) = Σ P(x | u, x′) P(x′).

        Parameters
        ----------
        table : array_like of shape (states, states)
            The transition matrix: ``table[i][j]`` is the probability of moving from state i to
            state j. Each row sums to 1.
        label : str, default "an action"
            The step's name in the summary and the figure.
        """
        rows = checks.require_array("table", table)
        if rows.shape != (len(self.states),) * 2:
            raise checks.build_error("table", "one row and one column per state", rows)
        transition_matrix = np.array(
            [checks.require_probabilities("each row of the table", row) for row in rows]
        )
        self._record_event(label, transition_matrix, None, self.belief @ transition_matrix)

    def summary(self) -> dict[str, Any]:
        """Summarize all steps in JSON-compatible values.

        Returns
        -------
        dict
            "steps", the labels; for each state "p_NAME", its prior probability and that after each
            step; and "eta", each update's normalizer, with None for a prediction.
        """
        history = np.array([self.prior, *(event.posterior for event in self.events)])
        return {
            "steps": [event.label for event in self.events],
            **{f"p_{name}": history[:, index].tolist() for index, name in enumerate(self.states)},
            "eta": [event.normalizer for event in self.events],
        }

    def _require_one_per_state(self, name: str, values: Array) -> Array:
        if values.shape != (len(self.states),):
            raise checks.build_error(name, f"one number for each of {self.states}", values)
        return values

    def _record_event(
        self, label: str, model: Array, normalizer: float | None, posterior: Array
    ) -> None:
        self.events = [*self.events, Event(label, self.belief, model, normalizer, posterior)]
        self.belief = posterior


class Joint(Lesson):
    """The likelihood and the posterior as normalized slices of the joint density P(H, D).

    The position is H ~ Normal(centre, spread), and the measurement D | H ~ Normal(H, sigma).

    Parameters
    ----------
    centre, spread : float
        The mean and the standard deviation of the prior.
    sigma : float
        The standard deviation of the measurement noise.
    fixed : float
        The position H of the likelihood's slice.
    heard : float
        The measurement D of the posterior's slice.

    Attributes
    ----------
    measurements, likelihood : ndarray of shape (801,)
        Values of D, and the density P(D | H = fixed) at them.
    positions, posterior : ndarray of shape (801,)
        Values of H, and the density P(H | D = heard) at them.
    evidence : float
        The marginal density P(D = heard).
    """

    def __init__(self, centre: float, spread: float, sigma: float, fixed: float, heard: float):
        self.centre = checks.require_number("centre", centre)
        self.spread = checks.require_positive("spread", spread)
        self.sigma = checks.require_positive("sigma", sigma)
        self.fixed = checks.require_number("fixed", fixed)
        self.heard = checks.require_number("heard", heard)

        # Along D at a fixed H, the joint density is P(H) times the likelihood.
        z_scores = np.linspace(-SLICE_SIGMAS, SLICE_SIGMAS, SLICE_POINT_COUNT)
        self.measurements = self.fixed + self.sigma * z_scores
        mass, _ = bayes.normalize_log_weights(self.log_density(self.fixed, self.measurements))
        self.likelihood = mass / _compute_spacing(self.measurements)

        # Along H at the observed D, it is P(D) times the posterior. Zoom in on its support.
        margin = SLICE_SIGMAS * min(self.spread, self.sigma)
        low = min(self.centre, self.heard) - margin
        high = max(self.centre, self.heard) + margin
        for _ in range(ZOOM_ITERATIONS):
            self.positions = np.linspace(low, high, SLICE_POINT_COUNT)
            log_joint = self.log_density(self.positions, self.heard)
            mass, log_total = bayes.normalize_log_weights(log_joint)
            spacing = _compute_spacing(self.positions)
            support = self.positions[mass >= MIN_RELATIVE_MASS * mass.max()]
            low, high = support[0] - spacing, support[-1] + spacing
        self.posterior = mass / spacing
        self.evidence = math.exp(log_total) * spacing

    def log_density(self, position: ScalarOrArray, measurement: ScalarOrArray) -> Array:
        """Return log P(H, D) = log P(H) + log P(D | H). The arguments broadcast."""
        log_prior = Normal(self.centre, self.spread).log_density(position)
        return log_prior + Normal(position, self.sigma).log_density(measurement)

    def summary(self) -> dict[str, Any]:
        """Summarize the two slices.

        Returns
        -------
        dict of str to float
            "evidence", "likelihood_mean", "likelihood_sd", "posterior_mean" and "posterior_sd".
        """
        summary = {"evidence": self.evidence}
        slices = (
            ("likelihood", self.measurements, self.likelihood),
            ("posterior", self.positions, self.posterior),
        )
        for name, points, density in slices:
            mean = float(np.average(points, weights=density))
            summary[f"{name}_mean"] = mean
            summary[f"{name}_sd"] = math.sqrt(np.average((points - mean) ** 2, weights=density))
        return summary


def _compute_spacing(points: Array) -> float:
    return float(points[-1] - points[0]) / (len(points) - 1)
