"""The quail wanders and drifts, so old squawks fade and the uncertainty levels off."""

from typing import Annotated

import ninja_quail as nq


def wandering(
    sigma: Annotated[float, nq.Knob("measurement noise per axis", 0.01, 10)] = 1.0,
    step_sigma: Annotated[float, nq.Knob("process noise per step", 0.005, 2)] = 0.2,
    drift: Annotated[float, nq.Knob("steady shift along x per step", -0.3, 0.3)] = 0.08,
    squawks: Annotated[int, nq.Knob("how many he hears", 1, 500)] = 70,
) -> nq.Scenario:
    return nq.Scenario(
        grid=nq.Grid(x=(0, 10), y=(0, 10), cell=0.05),
        quail=(1.5, 4),
        sensors=[nq.PositionSensor(sigma=sigma)],
        motion=nq.RandomWalk(sigma=step_sigma, drift=(drift, drift / 3)),
        steps=squawks,
        title="A wandering quail",
    )


if __name__ == "__main__":
    nq.main(wandering)
