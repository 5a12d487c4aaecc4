"""Recursive Bayesian estimators behind one protocol, and their smoothers. Read `plain` first."""

from .factory import FilterLike, create_filter, get_filter_name
from .grid import GridFilter
from .kalman import KalmanFilter
from .particle import ParticleFilter
from .plain import PlainFilter
from .protocol import Filter, run_filter
from .smoothing import smooth

__all__ = [
    "Filter",
    "FilterLike",
    "GridFilter",
    "KalmanFilter",
    "ParticleFilter",
    "PlainFilter",
    "create_filter",
    "get_filter_name",
    "run_filter",
    "smooth",
]
