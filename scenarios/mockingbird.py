"""A mockingbird fakes some squawks. A wary ninja allows for that; a trusting one does not."""

from typing import Annotated

import ninja_quail as nq


def mockingbird(
    sigma: Annotated[float, nq.Knob("measurement noise of a true squawk", 0.01, 5)] = 0.8,
    outliers: Annotated[float, nq.Knob("fraction of faked squawks (outliers)", 0, 0.9)] = 0.3,
    squawks: Annotated[int, nq.Knob("how many they hear", 1, 500)] = 50,
) -> nq.Scenario:
    return nq.Scenario(
        grid=nq.Grid(x=(0, 10), y=(0, 10), cell=0.05),
        quail=(4, 6),
        sensors=[nq.PositionSensor(sigma=sigma, outliers=outliers, outlier_scale=6)],
        rivals={"trusting ninja": [nq.PositionSensor(sigma=sigma)]},
        steps=squawks,
        title="The mockingbird: wary against trusting",
    )


if __name__ == "__main__":
    nq.main(mockingbird)
