"""Options that select what a figure of a run shows, and which time steps get a frame."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import cast

import numpy as np

from .._utils import checks
from .._utils.arrays import Array
from .._utils.output import HuntKeywords, OutputKeywords, ViewKeywords

MAX_FRAMES = 200  # time steps in an animation, besides the prior
MAX_PAGES = 1000  # pages in a PDF


@dataclass(frozen=True)
class ViewOptions:
    """What a figure of a hunt shows. `Hunt.save` takes these fields as keywords.

    Parameters
    ----------
    smooth : bool, default False
        Show smoothed beliefs, which are conditioned on all measurements, not filtered ones.
    hide_quail : bool, default False
        Hide the ground truth, and the error from it, until the throw.
    cells : bool, default False
        Draw the borders of the filter's cells.
    paths : int, optional
        Number of posterior sample paths to draw. The default is the scenario's `paths`.
    step : int, iterable of int or "all", optional
        For a still format: the number of time steps after which to draw the belief, where 0 is
        the prior. Several steps give a PDF with a page for each. The default is the last frame.
    """

    smooth: bool = False
    hide_quail: bool = False
    cells: bool = False
    paths: int | None = None
    step: int | Iterable[int] | str | None = None

    def list_page_steps(self, step_count: int) -> list[int]:
        """Validate `step` for a run of `step_count` time steps, and return it as a sorted list."""
        if self.step is None:
            return []
        requested: Iterable[object] = [self.step]
        if isinstance(self.step, str):
            requested = range(step_count + 1) if self.step == "all" else requested
        elif np.iterable(self.step):
            requested = self.step
        steps = sorted({checks.require_integer("step", step, 0, step_count) for step in requested})
        checks.require_integer("the number of values in step", len(steps), 1, MAX_PAGES)
        return steps


def split_keywords(keywords: HuntKeywords) -> tuple[ViewOptions, OutputKeywords]:
    """Build the `ViewOptions`, and return them with the keywords that remain.

    An unknown keyword is among the latter, so `OutputOptions` rejects it.
    """
    view_names = {field.name for field in fields(ViewOptions)}
    view_keywords = {name: value for name, value in keywords.items() if name in view_names}
    remaining = {name: value for name, value in keywords.items() if name not in view_names}
    return ViewOptions(**cast(ViewKeywords, view_keywords)), cast(OutputKeywords, remaining)


def select_frame_steps(step_count: int, has_motion: bool) -> list[int]:
    """Return 0, for the prior, and at most `MAX_FRAMES` increasing steps up to `step_count`.

    For a stationary target they are spaced geometrically, as its belief changes most early on.
    """
    if step_count <= MAX_FRAMES:
        return list(range(step_count + 1))
    unrounded: Array
    if has_motion:
        unrounded = np.linspace(1, step_count, MAX_FRAMES)
    else:
        unrounded = np.geomspace(1, step_count, MAX_FRAMES)
    steps = np.rint(unrounded).astype(int)
    # Rounding makes the first geometric steps coincide. The lower bound separates them.
    return [0, *np.maximum(steps, np.arange(1, MAX_FRAMES + 1)).tolist()]
