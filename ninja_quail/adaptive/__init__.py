"""The engine behind `GridFilter`: a point-mass Bayes filter with adaptive grid refinement.

Start with `engine`. docs/engine.md explains the methods and gives a reading order.
"""

from .engine import AdaptiveFilter
from .phases import SMOOTHING_LIMITS, ResourceLimits

__all__ = ["SMOOTHING_LIMITS", "AdaptiveFilter", "ResourceLimits"]
