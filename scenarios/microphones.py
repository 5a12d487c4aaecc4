"""Four microphones time each squawk, though nobody knows when it was uttered."""

from typing import Annotated

import ninja_quail as nq


def microphones(
    sigma: Annotated[float, nq.Knob("arrival time noise, in seconds", 0.0001, 0.1)] = 0.025,
    outliers: Annotated[float, nq.Knob("fraction of outlier times", 0, 0.5)] = 0.0,
    squawks: Annotated[int, nq.Knob("how many they hear", 1, 500)] = 30,
) -> nq.Scenario:
    positions = [(20, 20), (65, 15), (70, 60), (15, 65)]  # in metres
    return nq.Scenario(
        grid=nq.Grid(x=(0, 100), y=(0, 100), cell=0.5),
        quail=(58, 72),
        sensors=[nq.ArrivalSensor(at=positions, sigma=sigma, outliers=outliers)],
        steps=squawks,
        title="Microphones: only time differences count",
    )


if __name__ == "__main__":
    nq.main(microphones)
