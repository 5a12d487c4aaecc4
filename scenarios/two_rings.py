"""Two distances leave two mirror peaks, until a third ninja listens."""

from typing import Annotated

import ninja_quail as nq


def two_rings(
    sigma: Annotated[float, nq.Knob("measurement noise of a range", 0.005, 5)] = 0.8,
    squawks: Annotated[int, nq.Knob("how many they hear", 1, 500)] = 36,
    third: Annotated[int, nq.Knob("squawks that the third ninja misses", 0, 100)] = 24,
    cell: Annotated[float, nq.Knob("size of the grid's cells", 0.02, 1)] = 0.05,
) -> nq.Scenario:
    return nq.Scenario(
        grid=nq.Grid(x=(0, 10), y=(0, 10), cell=cell),
        quail=(5.5, 7.5),
        sensors=[nq.RangeSensor(at=at, sigma=sigma) for at in [(3, 5), (7, 5), (4, 1)]],
        joins=[0, min(4, squawks // 4), third],
        steps=squawks,
        title="Two rings, two peaks",
    )


if __name__ == "__main__":
    nq.main(two_rings)
