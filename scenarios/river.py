"""A current carries the quail past an island. Ranges cannot tell on which side it went."""

from typing import Annotated

import numpy as np

import ninja_quail as nq

ISLAND_X, ISLAND_Y = 5.0, 5.0
ISLAND_RADIUS = 1.5


def is_island(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return np.hypot(x - ISLAND_X, y - ISLAND_Y) < ISLAND_RADIUS


def river(
    speed: Annotated[float, nq.Knob("of the current, far from the island", 0, 1)] = 0.3,
    step_sigma: Annotated[float, nq.Knob("process noise per step", 0.05, 1)] = 0.3,
    sigma: Annotated[float, nq.Knob("measurement noise of a range", 0.05, 5)] = 0.7,
    squawks: Annotated[int, nq.Knob("how many he hears", 1, 200)] = 25,
    paths: Annotated[int, nq.Knob("posterior sample paths to draw", 0, 200)] = 24,
) -> nq.Scenario:
    def compute_current(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the velocity of the potential flow around a cylinder."""
        offset = x - ISLAND_X + 1j * (y - ISLAND_Y)
        complex_velocity = speed * (1 - (ISLAND_RADIUS / offset) ** 2)
        return complex_velocity.real, -complex_velocity.imag

    return nq.Scenario(
        grid=nq.Grid(x=(0, 10), y=(0, 10), cell=0.125, walls=is_island),
        quail=(1, 5),
        prior=lambda x, y: np.exp(-((x - 1) ** 2 + (y - 5) ** 2) / 0.5),
        sensors=[nq.RangeSensor(at=(0.3, 5), sigma=sigma)],
        motion=nq.RandomWalk(sigma=step_sigma, drift=compute_current),
        steps=squawks,
        paths=paths,
        radius=1.0,
        title="The river: two ways round an island",
    )


if __name__ == "__main__":
    nq.main(river)
