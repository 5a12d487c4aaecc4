"""An unscented Kalman filter (UKF), with the measurement update in information form.

The state is whitened by the Cholesky factor L of its covariance P, and the residuals by the sensor
noise. Statistical linear regression over the sigma points gives the innovation ν, the observation
matrix H, and R = I + the covariance of the linearization error. Then

    C = (I + Hᵀ R⁻¹ H)⁻¹,   mean ← mean + L C Hᵀ R⁻¹ ν,   P ← L C Lᵀ.

The prediction is linear: mean ← mean + drift dt + control, and P ← P + σ² dt I.
"""

import math

import numpy as np

from .. import bayes
from .._utils.arrays import Array
from ..belief import Belief
from ..densities import GaussianDensity
from ..distributions.base import Measurement
from ..grid import Grid
from ..likelihood.measurement_log import ChannelRegistry
from ..motion import Control, Motion, RandomWalk, validate_tractable_motion
from ..prior import Prior, PriorLike
from ..sensors import Sensor
from .protocol import FixedModel

#: Julier's sigma points with κ = 1, which match a Gaussian's fourth moment along each axis.
SIGMA_POINTS = math.sqrt(3) * np.array([[0, 1, 0, -1, 0], [0, 0, 1, 0, -1]])
SIGMA_WEIGHTS = np.array([2, 1, 1, 1, 1]) / 6


class KalmanFilter(FixedModel):
    """An unscented Kalman filter, with the same sensor and motion models as the grid filter.

    Parameters
    ----------
    grid : Grid
        The domain of the prior. It must have no walls, and the filter ignores its boundary.
    prior : array_like or callable, optional
        Unnormalized weights [iy, ix], or a function of arrays x and y. The default is uniform. The
        initial Gaussian has its mean and covariance.
    motion : RandomWalk, optional
        A walk with constant sigma and drift. By default the target moves only by `control`.

    Attributes
    ----------
    log_evidence : float
        The log marginal likelihood of all measurements so far, under the Gaussian approximation.

    Raises
    ------
    ValueError
        If `grid` has walls, or `motion` is any other model.
    """

    def __init__(self, grid: Grid, prior: PriorLike = None, motion: Motion | None = None) -> None:
        walk = validate_tractable_motion(motion, grid)
        if not isinstance(walk, RandomWalk):
            raise _build_unsupported_error(type(walk).__name__)
        if walk.is_position_dependent:
            raise _build_unsupported_error("a position-dependent walk")
        if grid.walls is not None:
            raise _build_unsupported_error("walls")
        self.grid = grid
        self.motion = walk
        self.log_evidence = 0.0
        self._channels = ChannelRegistry(grid)
        self._mean, self._cov = _compute_prior_moments(grid, prior)

    def predict(self, dt: float = 1.0, control: Control = None) -> None:
        """Shift the mean by the drift and the control, and add the process noise.

        Parameters
        ----------
        dt : float, default 1.0
            The elapsed time, in the motion model's time unit.
        control : (float, float), optional
            A known displacement (dx, dy), added to the motion.
        """
        step = self.motion.plan_step(self.grid, dt, control)
        self._mean = self._mean + step.shift
        self._cov = self._cov + step.sigma**2 * np.eye(2)

    def update(self, sensor: Sensor, reading: Measurement) -> None:
        """Condition the belief on a measurement, by the unscented transform.

        Parameters
        ----------
        sensor : Sensor
            The measurement model. Its noise must be Gaussian: no outliers and no detections.
        reading : array_like or None
            The measurement, in the sensor's shape and unit. None or a masked value is ignored.

        Raises
        ------
        ValueError
            If `sensor` is unsupported or `reading` is invalid. The filter is then unchanged.
        """
        channel, measurement = self._channels.validate_measurement(sensor, reading)
        if measurement is None:
            return
        cholesky = np.linalg.cholesky(self._cov)
        positions = self._mean[:, None] + cholesky @ SIGMA_POINTS
        residuals, log_normalizer = channel.sensor.distribution(*positions).linearize(measurement)
        if not np.isfinite(residuals).all():
            raise ValueError(bayes.NON_FINITE_LIKELIHOOD_MESSAGE)

        # Statistical linear regression. After whitening, the state and noise covariances are I.
        innovation = residuals @ SIGMA_WEIGHTS
        deviations = innovation[:, None] - residuals
        observation_matrix = (deviations * SIGMA_WEIGHTS) @ SIGMA_POINTS.T
        fit_errors = deviations - observation_matrix @ SIGMA_POINTS
        noise_cov = np.eye(len(innovation)) + (fit_errors * SIGMA_WEIGHTS) @ fit_errors.T

        # The information form stays positive definite however precise the measurement is.
        weighted_transpose = np.linalg.solve(noise_cov, observation_matrix).T  # Hᵀ R⁻¹
        whitened_cov = np.linalg.inv(np.eye(2) + weighted_transpose @ observation_matrix)
        correction = whitened_cov @ weighted_transpose @ innovation

        # νᵀ S⁻¹ ν and log |S|, without forming the innovation covariance S = H Hᵀ + R.
        postfit = innovation - observation_matrix @ correction
        squared_distance = postfit @ np.linalg.solve(noise_cov, postfit) + correction @ correction
        log_determinant = np.linalg.slogdet(noise_cov)[1] - np.linalg.slogdet(whitened_cov)[1]
        self.log_evidence += float(log_normalizer - (squared_distance + log_determinant) / 2)
        self._mean = self._mean + cholesky @ correction
        self._cov = cholesky @ whitened_cov @ cholesky.T

    @property
    def belief(self) -> Belief:
        """The current Gaussian posterior, as a snapshot that later calls do not change."""
        return Belief(self.grid, GaussianDensity(self._mean, self._cov))


def _compute_prior_moments(grid: Grid, prior: PriorLike) -> tuple[Array, Array]:
    """Return the prior's mean, (2,), and covariance, (2, 2)."""
    mass = Prior(grid, prior).probability
    marginal_x, marginal_y = mass.sum(axis=0), mass.sum(axis=1)
    mean = np.array([marginal_x @ grid.xs, marginal_y @ grid.ys])
    dx, dy = grid.xs - mean[0], grid.ys - mean[1]
    cov_xy = dy @ mass @ dx
    cov = np.array([[marginal_x @ dx**2, cov_xy], [cov_xy, marginal_y @ dy**2]])
    # An array is uniform within each cell. A function's centre values already give its variance.
    cov += np.diag(np.square(grid.cell)) * (1e-9 if callable(prior) else 1 / 12)
    return mean, cov


def _build_unsupported_error(feature: str) -> ValueError:
    return ValueError(f"a Kalman filter cannot represent {feature}; use grid or particle")
