"""The interface of a lesson, which the command line and notebooks use."""

from abc import abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Unpack

from .._utils.output import FilePath, NotebookDisplay, OutputKeywords
lazy from ..render import save_lesson


class Lesson(NotebookDisplay):
    """A teaching example with a summary and a figure.

    A scenario function may return one instead of a `Scenario`.

    Attributes
    ----------
    default_suffix : str
        The default output format: ".png", or ".gif" for an animated lesson.
    """

    default_suffix = ".png"

    @abstractmethod
    def summary(self) -> dict[str, Any]:
        """Return the results as JSON-compatible values."""

    def save(self, path: FilePath, **options: Unpack[OutputKeywords]) -> Path:
        """Write the lesson's figure or animation.

        Parameters
        ----------
        path : str or path-like
            The suffix selects the format: .png, .svg, .pdf, .gif, .mp4 or .html.
        **options
            `fps`, `size`, `title`, `theme` and `progress`, as for `Hunt.save`.

        Returns
        -------
        pathlib.Path
            The file that was written.
        """
        return save_lesson(self, path, **options)

    def _is_animated(self, options: Mapping[str, object]) -> bool:
        return self.default_suffix == ".gif"
