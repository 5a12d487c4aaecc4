"""Quail like thickets, and the wind smears the sound: a prior, and correlated noise."""

from typing import Annotated

import numpy as np

import ninja_quail as nq


def compute_thicket_prior(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the unnormalized prior density: a constant, plus a Gaussian for each bush."""
    bushes = [(2.5, 7.5, 0.9), (4, 3, 1.1), (7, 5.5, 0.8), (8, 2, 0.7)]  # x, y, sigma
    cover = [
        np.exp(-((x - bush_x) ** 2 + (y - bush_y) ** 2) / (2 * sigma**2))
        for bush_x, bush_y, sigma in bushes
    ]
    return 0.01 + np.sum(cover, axis=0)


def habitat(
    sigma_x: Annotated[float, nq.Knob("measurement noise along x", 0.01, 30)] = 6.0,
    sigma_y: Annotated[float, nq.Knob("measurement noise along y", 0.01, 30)] = 3.5,
    correlation: Annotated[float, nq.Knob("of the x and y errors", -0.99, 0.99)] = 0.7,
    squawks: Annotated[int, nq.Knob("the most that he waits for", 1, 1000)] = 150,
    confidence: Annotated[float, nq.Knob("throw once a hit is this likely", 0, 1)] = 0.7,
) -> nq.Scenario:
    if min(sigma_x, sigma_y) <= 0:
        raise ValueError(f"sigma_x and sigma_y must be positive, got {sigma_x} and {sigma_y}")
    cov_xy = correlation * sigma_x * sigma_y
    return nq.Scenario(
        grid=nq.Grid(x=(0, 10), y=(0, 10), cell=0.05),
        prior=compute_thicket_prior,
        sensors=[nq.PositionSensor(cov=[[sigma_x**2, cov_xy], [cov_xy, sigma_y**2]])],
        steps=squawks,
        radius=0.8,
        confidence=confidence,
        title="A prior: quail like thickets",
    )


if __name__ == "__main__":
    nq.main(habitat)
