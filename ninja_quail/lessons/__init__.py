"""Small examples of Bayes' rule for teaching. They share `bayes` with the grid filters.

`Joint` shows the likelihood and the posterior as slices of a joint density, `DiscreteFilter` is
the Bayes filter on a finite state space, and `Coin` is Beta-binomial inference.
"""

from .base import Lesson
from .coin import Coin
from .discrete import DiscreteFilter, Joint

__all__ = ["Coin", "DiscreteFilter", "Joint", "Lesson"]
