"""The quail rests, then bolts. A ninja who knows that is sharp at rest and keeps up in flight."""

from typing import Annotated

import ninja_quail as nq

RESTING_SIGMA = 0.03


def startled(
    sigma: Annotated[float, nq.Knob("measurement noise per axis", 0.01, 5)] = 0.4,
    bolt: Annotated[float, nq.Knob("process noise per step when it bolts", 0.05, 5)] = 1.5,
    rest: Annotated[float, nq.Knob("mean dwell time at rest", 1, 100)] = 15.0,
    squawks: Annotated[int, nq.Knob("how many they hear", 1, 500)] = 42,
) -> nq.Scenario:
    walks = {"resting": nq.RandomWalk(RESTING_SIGMA), "bolting": nq.RandomWalk(bolt)}
    behaviours = nq.Behaviours(walks, duration={"resting": rest, "bolting": 2})
    # The rival's single walk has the quail's long-run variance per step.
    mean_variance = behaviours.stationary_probabilities @ [RESTING_SIGMA**2, bolt**2]
    average_walk = nq.RandomWalk(mean_variance**0.5)
    return nq.Scenario(
        grid=nq.Grid(x=(0, 10), y=(0, 10), cell=0.1),
        quail=(5, 5),
        sensors=[nq.PositionSensor(sigma=sigma)],
        motion=behaviours,
        rivals={"one-walk ninja": average_walk},
        steps=squawks,
        title="A startled quail: it rests, then bolts",
    )


if __name__ == "__main__":
    nq.main(startled)
