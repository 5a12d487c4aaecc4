"""Lesson: a coin's bias, on a grid, in closed form and by Metropolis sampling."""

from typing import Annotated

import ninja_quail as nq


def coin(
    theta: Annotated[float, "the coin's true probability of heads"] = 0.35,
    tosses: Annotated[int, "number of tosses"] = 100,
    alpha: Annotated[float, "the Beta prior's weight on heads"] = 1.0,
    beta: Annotated[float, "the Beta prior's weight on tails"] = 1.0,
    heads: Annotated[int | None, "your own count, in place of simulated tosses"] = None,
    tails: Annotated[int | None, "your own count; else the rest of the tosses"] = None,
    *,
    rng: int = 0,
) -> nq.lessons.Coin:
    return nq.lessons.Coin(theta, tosses, alpha, beta, heads, tails, rng=rng)


if __name__ == "__main__":
    nq.main(coin)
