"""Representations of a 2D probability density: point-mass, Gaussian and weighted particles."""

from .base import Density, Region
from .gaussian import GaussianDensity
from .particles import ParticleDensity
from .point_mass import PointMassDensity
from .queries import compute_total_variation

__all__ = [
    "Density",
    "GaussianDensity",
    "ParticleDensity",
    "PointMassDensity",
    "Region",
    "compute_total_variation",
]
