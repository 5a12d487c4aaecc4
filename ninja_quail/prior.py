"""The prior density of the target's initial position."""

from functools import cached_property

import numpy as np

from . import bayes
from ._utils import checks
from ._utils.arrays import Array
from .densities.quadrature import CellAverage, PriorQuadrature
from .grid import Grid, ScalarField, validate_grid

#: None for a uniform prior, a weight per cell, or a function of arrays x and y.
type PriorLike = ScalarField | None


class Prior:
    """A normalized prior density on a grid, zero inside walls.

    An array prior is constant within each cell. A function prior may have discontinuities and
    features within a cell, so its cell weights come from `quadrature`, which is None otherwise.
    """

    def __init__(self, grid: Grid, weights: PriorLike = None) -> None:
        self.grid = validate_grid(grid)
        self.is_uniform = weights is None and grid.walls is None
        cell_weights = np.broadcast_to(1.0, grid.shape)
        if weights is not None:
            cell_weights = grid.tabulate("prior", weights, masked=0)
            checks.require_weights("prior", cell_weights)
        if grid.walls is not None:
            cell_weights = np.where(grid.walls, 0.0, cell_weights)
        self.quadrature: PriorQuadrature | None = None
        if callable(weights):
            self.quadrature = PriorQuadrature.get_or_build(weights, grid, cell_weights)
            cell_weights = self.quadrature.cell_weights
        self._cell_weights = cell_weights
        self._max_weight = 1.0 if self.is_uniform else cell_weights.max()
        if self._max_weight == 0:
            raise ValueError("prior must be positive in some open cell, but it is zero in all")
        total = cell_weights.size if self.is_uniform else (cell_weights / self._max_weight).sum()
        self._log_normalizer = np.log(total * grid.cell[0] * grid.cell[1])

    @cached_property
    def probability(self) -> Array:
        """The probability of each cell, [iy, ix]."""
        scaled_weights = self._cell_weights / self._max_weight
        return scaled_weights / scaled_weights.sum()

    def log_density(self, x: Array, y: Array) -> Array:
        """Evaluate the log probability per unit area at points inside the grid."""
        if self.is_uniform:
            return np.asarray(-self._log_normalizer)
        if self.quadrature is None:
            return self._convert_to_log_density(self._cell_weights[self.grid.index(x, y)])
        self._require_unchanged(self.quadrature)
        return self._convert_to_log_density(self.quadrature.evaluate_points(x, y))

    def average_log_density(self, x: Array, y: Array, width: Array, height: Array) -> CellAverage:
        """Return the log of the mean density over cells centred at (x, y), none above grid size."""
        if self.quadrature is None:
            return CellAverage(self.log_density(x, y), None)
        self._require_unchanged(self.quadrature)
        weights, cut_cells = self.quadrature.average_cells(x, y, width, height)
        return CellAverage(self._convert_to_log_density(weights), cut_cells)

    def sample(self, count: int, rng: np.random.Generator) -> Array:
        """Draw positions, (count, 2): a cell by inverting the CDF, then a point within it."""
        grid = self.grid
        uniforms = rng.random((count, 3))
        if self.is_uniform:
            cell_indices = (uniforms[:, 0] * self._cell_weights.size).astype(int)
        else:
            cumulative = self.probability.cumsum()
            cell_indices = cumulative.searchsorted(uniforms[:, 0] * cumulative[-1], side="right")
        iy, ix = np.unravel_index(cell_indices, grid.shape)
        centres = np.column_stack([grid.xs[ix], grid.ys[iy]])
        points = centres + (uniforms[:, 1:] - 0.5) * grid.cell
        if self.quadrature is None:
            return points
        return self.quadrature.resample_within_cells(centres, points, rng)

    def _require_unchanged(self, quadrature: PriorQuadrature) -> None:
        if quadrature.has_function_changed():
            raise checks.build_mutation_error("the function prior")

    def _convert_to_log_density(self, weights: Array) -> Array:
        return bayes.log_allow_zero(weights / self._max_weight) - self._log_normalizer


def freeze_prior(weights: PriorLike) -> PriorLike:
    """Return a read-only copy of an array prior, so that the caller cannot change it later."""
    if weights is None or callable(weights):
        return weights
    return checks.make_readonly(checks.require_array("prior", weights, masked=0))
