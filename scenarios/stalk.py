"""One ninja takes bearings and picks his own way. Another walks straight at the mean.

Settle it with: --sweep plan=stalk,homing --trials 200
"""

from dataclasses import replace
from typing import Annotated, Literal

import ninja_quail as nq


def stalk(
    sigma: Annotated[float, nq.Knob("noise of a bearing, in degrees", 0.5, 60)] = 15.0,
    speed: Annotated[float, nq.Knob("how far he walks between squawks", 0.02, 3)] = 0.4,
    plan: Annotated[Literal["stalk", "homing"], "how he picks his way"] = "stalk",
    ear: Annotated[Literal["bearing", "range", "detection"], "what he hears"] = "bearing",
    squawks: Annotated[int, nq.Knob("the most that he waits for", 1, 1000)] = 500,
    radius: Annotated[float, nq.Knob("radius of the shuriken", 0.02, 2)] = 0.3,
    confidence: Annotated[float, nq.Knob("throw once a hit is this likely", 0, 1)] = 0.9,
) -> nq.Scenario:
    def create_sensor(at: tuple[float, float]) -> nq.Sensor:
        if ear == "bearing":
            return nq.BearingSensor(at, sigma)
        return nq.RangeSensor(at, 0.5) if ear == "range" else nq.DetectionSensor(at, 1.5)

    ninja = nq.Ninja(create_sensor, at=(0.5, 0.5), speed=speed, plan=plan)
    rival_plan = "homing" if plan == "stalk" else "stalk"
    return nq.Scenario(
        grid=nq.Grid(x=(0, 10), y=(0, 10), cell=0.05),
        quail=(6.5, 7.5),
        sensors=[ninja],
        rivals={rival_plan: [replace(ninja, plan=rival_plan)]},
        steps=squawks,
        radius=radius,
        confidence=confidence,
        title="A ninja who walks",
    )


if __name__ == "__main__":
    nq.main(stalk)
