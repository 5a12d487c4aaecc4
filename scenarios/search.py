"""He only hears the quail or does not, so his silences sweep the field clean."""

from functools import partial
from typing import Annotated, Literal

import ninja_quail as nq


def search(
    reach: Annotated[float, nq.Knob("how far off he hears half of the squawks", 0.2, 6)] = 1.5,
    speed: Annotated[float, nq.Knob("how far he walks between squawks", 0.05, 3)] = 0.7,
    plan: Annotated[Literal["stalk", "homing"], "how he picks his way"] = "stalk",
    squawks: Annotated[int, nq.Knob("the most that he waits for", 1, 1000)] = 300,
    radius: Annotated[float, nq.Knob("radius of the shuriken", 0.1, 2)] = 0.8,
    confidence: Annotated[float, nq.Knob("throw once a hit is this likely", 0, 1)] = 0.9,
) -> nq.Scenario:
    sensor_factory = partial(nq.DetectionSensor, reach=reach)
    return nq.Scenario(
        grid=nq.Grid(x=(0, 10), y=(0, 10), cell=0.1),
        quail=(8.5, 1.5),
        sensors=[nq.Ninja(sensor_factory, at=(0.5, 0.5), speed=speed, plan=plan)],
        steps=squawks,
        radius=radius,
        confidence=confidence,
        title="A search: silence is evidence",
    )


if __name__ == "__main__":
    nq.main(search)
