"""Several runs as small multiples at one scale, with a shared error chart."""

import math
from collections.abc import Hashable, Iterator, Sequence
from itertools import chain, cycle, islice, repeat

import numpy as np
from matplotlib.lines import Line2D

from ...belief import Belief
from ...shuriken import Throw
from ..animation import CachedText, add_cached_text
from ..frame_data import FrameData, format_percentage, format_subtitle, format_two_digits
from ..panels.belief import AutoZoom
from ..panels.field import FieldPanel
from ..panels.markers import add_legend
from ..panels.time_series import ErrorPanel
from ..theme import SERIES_MARKERS, FigureLike, Theme, find_font_families
from .hunt import RunAnimation

# Left, bottom, width and height, in figure fractions.
type Rectangle = tuple[float, float, float, float]

CONTENT_AREA = 0.02, 0.075, 0.96, 0.795  # the rectangle that holds all panels
# Margins of each field panel in inches: for the y ticks, the x ticks and caption, and the title.
LEFT_MARGIN, BOTTOM_MARGIN, TOP_MARGIN = 0.45, 0.5, 0.3
# The error chart is omitted unless this much width or this much height is left, in inches.
MIN_CHART_WIDTH, MIN_CHART_HEIGHT = 2.2, 1.25
MARKER_GLYPHS = dict(zip(SERIES_MARKERS, "●✖■◆▼▲✚", strict=True)) | {"": ""}


class SideBySideView(RunAnimation):
    """A field panel for each run, and an error chart in any space that is left.

    The longest run is the primary one. A shorter run stays on its last frame.
    """

    def __init__(self, figure: FigureLike, theme: Theme, runs: Sequence[FrameData]) -> None:
        super().__init__(figure, theme, [max(runs, key=lambda run: len(run.steps))])
        self._all_runs = runs
        shared_descriptions = [
            phrase
            for phrase in runs[0].model_descriptions
            if all(phrase in run.model_descriptions for run in runs)
        ]
        self.subtitle = format_subtitle(shared_descriptions)
        left, right, bottom, top = AutoZoom(runs[0].grid).viewport
        aspect = (right - left) / (top - bottom)
        rectangles, chart_rectangle = _compute_layout(figure, len(runs), aspect)
        self._panels: list[FieldPanel] = []
        self._captions: list[CachedText] = []
        for run, rectangle, colour, marker in zip(
            runs, rectangles, cycle(theme.series_colours), cycle(SERIES_MARKERS)
        ):
            if chart_rectangle:
                self._add_panel(run, rectangle, colour, marker)
            else:
                self._add_panel(run, rectangle, theme.text, "")
        legend_lines = list(self._panels[0].lines)
        self._error_panel = None
        if chart_rectangle:
            ax = figure.add_axes(chart_rectangle)
            self._error_panel = ErrorPanel(ax, theme, runs, equal_rank=True)
            ax.set_xlabel("squawk", labelpad=0)
            ax.set_ylabel("stated error" if runs[0].errors is None else "error")
            self.animated_artists += self._error_panel.animated_artists
            legend_lines.append(Line2D([], [], color=theme.muted, ls="--", label="stated error"))
        add_legend(figure, legend_lines, markerscale=0.8 / self._panels[0].marker_scale)

    @property
    def visible_runs(self) -> Sequence[FrameData]:
        return self._all_runs

    def iter_beliefs(self, start: int) -> Iterator[Sequence[Belief]]:
        padded = [chain(run.iter_beliefs(start), repeat(run.last_belief)) for run in self._all_runs]
        return islice(zip(*padded, strict=False), len(self.runs[0].frame_steps) - start)

    def show_frame(self, frame_index: int, beliefs: Sequence[Belief], throw: Throw | None) -> None:
        runs = self._all_runs
        indices = [min(frame_index, len(run.frame_steps) - 1) for run in runs]
        throws = [
            # A run that has ended shows its throw early, unless that reveals a hidden target.
            run.throw if throw or (index < frame_index and run.is_truth_visible(None)) else None
            for run, index in zip(runs, indices, strict=True)
        ]
        # All panels follow the same points, because runs are comparable only at one scale.
        focus_points = np.vstack(
            list(map(FrameData.compute_focus_points, runs, indices, beliefs, throws, strict=True))
        )
        for panel, caption, run, index, belief, run_throw in zip(
            self._panels, self._captions, runs, indices, beliefs, throws, strict=True
        ):
            panel.show_frame(index, [belief], run_throw, focus_points)
            caption.set_text(_format_caption(run, index, run_throw))
        if self._error_panel:
            self._error_panel.show_frame(frame_index, self.runs[0].is_truth_visible(throw))

    def get_background_key(self) -> Hashable:
        return tuple(panel.viewport for panel in self._panels)

    def _add_panel(self, run: FrameData, rectangle: Rectangle, colour: str, marker: str) -> None:
        """Add a field panel whose title has the colour and marker of the run's error curve."""
        figure = self.figure
        ax = figure.add_axes(rectangle)
        panel = FieldPanel(ax, self.theme, [run])
        panel.auto_zoom = AutoZoom(run.grid, min_fraction=0.35)
        font_size = float(np.clip(5 * (ax.bbox.width / figure.dpi + LEFT_MARGIN), 6.5, 10.5))
        title = f"{MARKER_GLYPHS[marker]} {run.label}".strip()
        families = find_font_families(title)
        ax.set_title(title, loc="center", size=font_size + 2, color=colour, family=families)
        ax.set(xlabel="", ylabel="")
        ax.tick_params(labelsize=8)
        left, bottom, width, _ = rectangle
        caption_y = bottom - 0.83 * BOTTOM_MARGIN * figure.dpi / figure.bbox.height
        caption = add_cached_text(figure, left + width / 2, caption_y, size=font_size, ha="center")
        self._panels.append(panel)
        self._captions.append(caption)
        self.animated_artists += [*panel.animated_artists, caption]


def _compute_layout(
    figure: FigureLike, panel_count: int, aspect: float
) -> tuple[list[Rectangle], Rectangle | None]:
    """Return the largest panels that fit, and the chart's rectangle if there is space for one.

    `aspect` is a panel's width divided by its height. Local lengths are in inches.
    """
    figure_inches = np.tile(figure.bbox.size, 2) / figure.dpi
    left, bottom, width, height = CONTENT_AREA * figure_inches

    def compute_panel_height(row_count: int) -> float:
        max_height = height / row_count - BOTTOM_MARGIN - TOP_MARGIN
        max_width = width / math.ceil(panel_count / row_count) - LEFT_MARGIN
        return min(max_height, max_width / aspect)

    row_count = max(range(1, panel_count + 1), key=compute_panel_height)
    column_count = math.ceil(panel_count / row_count)
    panel_height = compute_panel_height(row_count)
    panel_width = panel_height * aspect
    used_width = column_count * (panel_width + LEFT_MARGIN)
    used_height = row_count * (panel_height + BOTTOM_MARGIN + TOP_MARGIN)
    chart = None
    if width - used_width >= MIN_CHART_WIDTH:  # to the right of the panels
        chart_size = width - used_width - 0.9, height - BOTTOM_MARGIN - TOP_MARGIN
        chart = left + used_width + 0.85, bottom + BOTTOM_MARGIN, *chart_size
        width = used_width
    elif height - used_height >= MIN_CHART_HEIGHT:  # below them
        chart = left + 0.6, bottom + 0.42, width - 0.65, height - used_height - 0.47
        bottom = bottom + height - used_height
        height = used_height
    rectangles = []
    for index in range(panel_count):
        row, column = divmod(index, column_count)
        centre_x = left + (column + 0.5) * width / column_count
        centre_y = bottom + (row_count - row - 0.5) * height / row_count
        x = centre_x + (0.7 * LEFT_MARGIN - panel_width) / 2
        y = centre_y + (BOTTOM_MARGIN - TOP_MARGIN - panel_height) / 2
        rectangles.append(tuple((x, y, panel_width, panel_height) / figure_inches))
    return rectangles, None if chart is None else tuple(chart / figure_inches)


def _format_caption(run: FrameData, frame_index: int, throw: Throw | None) -> str:
    if run.errors is None or not run.is_truth_visible(throw):
        return f"stated {format_two_digits(run.predicted_rmse[frame_index])}"
    caption = f"error {format_two_digits(run.errors[frame_index])}"
    if throw:
        caption += f": {'hit' if throw.hit else 'miss'} ({format_percentage(throw.probability)})"
    return caption
