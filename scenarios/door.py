"""Lesson: is the door open? The discrete Bayes filter, with two readings and an action."""

from typing import Annotated

import ninja_quail as nq


def door(
    prior: Annotated[float, "P(open) at the start"] = 0.5,
    first: Annotated[tuple[float, float], "P(first reading | open), and | closed"] = (0.6, 0.3),
    second: Annotated[tuple[float, float], "the same for the second reading"] = (0.5, 0.6),
    close: Annotated[float, "the probability that closing an open door works"] = 0.9,
) -> nq.lessons.DiscreteFilter:
    door_filter = nq.lessons.DiscreteFilter(["open", "closed"], [prior, 1 - prior])
    door_filter.update(first, "first reading")
    door_filter.update(second, "second reading")
    door_filter.predict([[1 - close, close], [0, 1]], "action: close it")
    return door_filter


if __name__ == "__main__":
    nq.main(door)
