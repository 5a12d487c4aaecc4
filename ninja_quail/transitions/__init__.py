"""The Chapman-Kolmogorov prediction p(x) = Σ p(x | x′) p(x′) as a linear operator on cells.

`operators` applies it, `kernels` computes the probabilities p(x | x′), and `builders` assembles
operators from a motion model: on the base grid, or between the adaptive engine's rectilinear grids.
"""

from .builders import Transition, build_transition, compute_log_prior

__all__ = ["Transition", "build_transition", "compute_log_prior"]
