"""Each ninja hears only a direction. One wedge becomes a spot where others cross it."""

from typing import Annotated

import ninja_quail as nq


def triangulation(
    sigma: Annotated[float, nq.Knob("noise of a bearing, in degrees", 0.1, 60)] = 15.0,
    squawks: Annotated[int, nq.Knob("how many they hear", 1, 500)] = 40,
) -> nq.Scenario:
    return nq.Scenario(
        grid=nq.Grid(x=(0, 10), y=(0, 10), cell=0.05),
        quail=(6, 6.5),
        sensors=[nq.BearingSensor(at=at, sigma=sigma) for at in [(1, 1), (9, 1.5), (0.8, 8.5)]],
        joins=[0, squawks // 4, squawks // 2],
        steps=squawks,
        title="Triangulation: wedges that cross",
    )


if __name__ == "__main__":
    nq.main(triangulation)
