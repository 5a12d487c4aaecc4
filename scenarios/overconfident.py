"""The ninja overrates his ears, and his 95% region stops holding the quail.

See it with: --sweep assumed_sigma=0.5,1,2,4 --trials 300
"""

from typing import Annotated

import ninja_quail as nq


def overconfident(
    sigma: Annotated[float, nq.Knob("true measurement noise", 0.01, 20)] = 2.0,
    assumed_sigma: Annotated[float, nq.Knob("assumed measurement noise", 0.01, 20)] = 0.5,
    squawks: Annotated[int, nq.Knob("how many he hears", 1, 1000)] = 50,
) -> nq.Scenario:
    return nq.Scenario(
        grid=nq.Grid(x=(0, 10), y=(0, 10), cell=0.05),
        quail=(3, 5),
        sensors=[nq.PositionSensor(sigma=sigma)],
        assumed=[nq.PositionSensor(sigma=assumed_sigma)],
        steps=squawks,
        title="An overconfident ninja",
    )


if __name__ == "__main__":
    nq.main(overconfident)
