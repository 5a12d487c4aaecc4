"""Lesson: the likelihood and the posterior are two slices of the joint density P(H, D)."""

from typing import Annotated

import ninja_quail as nq


def joint(
    centre: Annotated[float, "the prior mean of the quail's position"] = 5.0,
    spread: Annotated[float, "the prior's standard deviation"] = 1.5,
    sigma: Annotated[float, "measurement noise of the squawk"] = 1.2,
    fixed: Annotated[float, "the position H of the blue slice"] = 4.0,
    heard: Annotated[float, "the squawk D of the red slice"] = 6.5,
) -> nq.lessons.Joint:
    return nq.lessons.Joint(centre, spread, sigma, fixed, heard)


if __name__ == "__main__":
    nq.main(joint)
