"""Ninjas in a maze only hear the quail or do not. Walls and silence are evidence too."""

from typing import Annotated

import numpy as np

import ninja_quail as nq


def is_hedge(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    vertical = (abs(x - 3.3) < 0.1) & (y < 7.2) | (abs(x - 6.7) < 0.1) & (y > 2.8)
    horizontal = (abs(y - 5.1) < 0.1) & ((x < 1.6) | (x > 8.4))
    return vertical | horizontal


def maze(
    reach: Annotated[float, nq.Knob("distance at which detections halve", 0.2, 5)] = 1.3,
    step_sigma: Annotated[float, nq.Knob("process noise per step", 0.02, 2)] = 0.45,
    squawks: Annotated[int, nq.Knob("how many there are", 1, 500)] = 70,
) -> nq.Scenario:
    stations = [(1.6, 2.2), (2.5, 8.3), (5, 6), (5, 1.6), (8.3, 2.5), (8.3, 8)]
    return nq.Scenario(
        grid=nq.Grid(x=(0, 10), y=(0, 10), cell=0.1, walls=is_hedge),
        quail=(4.5, 8.5),
        sensors=[nq.DetectionSensor(at=at, reach=reach) for at in stations],
        motion=nq.RandomWalk(sigma=step_sigma),
        steps=squawks,
        radius=1.0,
        title="The maze: walls and silence",
    )


if __name__ == "__main__":
    nq.main(maze)
