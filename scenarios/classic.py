"""A quail sits still in the bushes and squawks.

The numbers are those of Student Dave's "Bayesian Ninja" tutorial.
"""

from typing import Annotated

import ninja_quail as nq


def classic(
    sigma: Annotated[float, nq.Knob("measurement noise per axis", 0.001, 100)] = 2.0,
    squawks: Annotated[int, nq.Knob("how many he hears", 1, 1000)] = 100,
    cell: Annotated[float, nq.Knob("size of the grid's cells", 0.02, 1)] = 0.05,
    radius: Annotated[float, nq.Knob("radius of the shuriken", 0.01, 2)] = 0.5,
    confidence: Annotated[float | None, "throw once the chance of a hit is this high"] = None,
) -> nq.Scenario:
    return nq.Scenario(
        grid=nq.Grid(x=(0, 10), y=(0, 10), cell=cell),
        quail=(3, 5),
        sensors=[nq.PositionSensor(sigma=sigma)],
        steps=squawks,
        radius=radius,
        confidence=confidence,
    )


if __name__ == "__main__":
    nq.main(classic)
