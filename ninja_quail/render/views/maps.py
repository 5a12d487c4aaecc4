"""Field results on a base map: one estimate per frame, or an overview of all estimates."""

import math
import re
from collections.abc import Sequence
from itertools import cycle
from typing import NamedTuple

import numpy as np
from matplotlib.collections import PathCollection
from matplotlib.colors import to_rgba
from matplotlib.lines import Line2D
from matplotlib.path import Path
from matplotlib.transforms import Bbox

from ..._utils.arrays import Array
from ...belief import Belief
from ...grid import Extent
from ...shuriken import Throw
from ..animation import StaticFigure
from ..frame_data import FrameData
from ..panels.basemap import (
    MAP_BOTTOM,
    MAP_HEIGHT,
    MAP_LEFT,
    MAP_WIDTH,
    Basemap,
    Polygon,
    add_static_points,
    build_polygon_path,
    style_text_box,
)
from ..panels.markers import add_colour_bar, add_legend, set_points
from ..sensor_geometry import compute_measurement_curves, join_curves
from ..theme import FigureLike, Style, Theme, apply_font_fallback, find_font_families
from .hunt import RunAnimation

MAX_VISIBLE_TRACK_STEPS = 400  # earlier steps of a track that an animation keeps visible

# Up to this many estimates get a label, a large marker and, if unreliable, a dotted region.
MAX_LABELLED_ESTIMATES = 25
# The opacity of one region, and about that of all the regions that overlap a typical estimate.
MAX_REGION_OPACITY = 0.3
MAX_TOTAL_OPACITY = 0.5
MAX_REGION_OVERLAP = 8  # if more regions overlap a typical estimate, they are subsampled
MAX_OVERLAP_SAMPLES = 50  # estimates at which the overlap is counted

OVERVIEW_LEGEND_GAP = 0.012  # from the map to its legends, as a fraction of the figure's width
MAX_LEGEND_ROWS = 15  # in each of at most two columns of animals
MAX_ANIMAL_LABEL_LENGTH = 26  # characters, in a legend of one column
# These keep animals distinguishable in greyscale. "x" is reserved for unreliable estimates.
ANIMAL_MARKERS = "osDvPph*"


class MapEstimate(NamedTuple):
    """One fix, or one epoch of a track, on the map's plane.

    Attributes
    ----------
    point
        The position estimate, (2,).
    segment
        The track's vertices since the previous epoch, ending at `point`, (count, 2).
    animal, name, status
        The animal's id, the name of the fix or epoch, and its status text.
    is_reliable
        False if the status reports a problem.
    region
        The 95% region.
    second_mode
        The posterior's second mode, if it has one, (0 or 1, 2).
    suspects
        For each sensor, whether all of its measurements are probable outliers.
    suspect_positions
        The positions at which probable outliers were measured, (count, 2).
    """

    point: Array
    segment: Array
    animal: str
    name: str
    status: str
    is_reliable: bool
    region: Sequence[Polygon]
    second_mode: Array
    outlier_flags: Sequence[bool]
    outlier_positions: Array


class MeasurementCurves(NamedTuple):
    """The loci of one estimate's measurements. Each is (points, 2), with NaN between curves."""

    inliers: Array
    outliers: Array


class MapView(RunAnimation):
    """Each frame's heat map and measurements, and the track so far. One estimate per step."""

    def __init__(
        self,
        figure: FigureLike,
        theme: Theme,
        run: FrameData,
        estimates: Sequence[MapEstimate],
        basemap: Basemap,
    ) -> None:
        super().__init__(figure, theme, [run])
        self._estimates = estimates
        panel = self.panel = basemap.create_panel(figure, theme)
        panel.mean.set_label("estimate")  # of a bimodal posterior, it is the more probable mode
        label = "second place" if any(len(estimate.second_mode) for estimate in estimates) else ""
        self._second_mode = panel.add_markers(label, theme.green, 8, "X", zorder=7)
        label = "track" if run.has_motion else ""
        self._track = panel.add_line(label, color=theme.green, linewidth=1, zorder=2)
        self._inlier_curves = panel.add_line("reading", color=theme.blue, linewidth=1, zorder=2.5)
        self._outlier_curves = panel.add_line(color=theme.red, ls="--", linewidth=1, zorder=2.5)
        self._measured_positions = panel.add_markers("", theme.blue, 6, zorder=5)
        has_outliers = any(len(estimate.outlier_positions) for estimate in estimates)
        label = "suspect" if has_outliers else ""
        self.outlier_markers = panel.add_line(label, **_style_outlier_markers(theme))
        self.animated_artists += panel.animated_artists
        add_colour_bar(panel.ax, theme, "chance of each place")
        add_legend(figure, panel.lines, **_style_side_legend(0.065))

    def show_frame(self, frame_index: int, beliefs: Sequence[Belief], throw: Throw | None) -> None:
        run = self.runs[0]
        step_count = run.frame_steps[frame_index]
        step_index = step_count - 1
        estimate = self._estimates[step_index]
        self.panel.show_belief(beliefs[0])
        set_points(self.panel.mean, estimate.point)
        set_points(self._second_mode, estimate.second_mode)
        recent = self._estimates[max(step_index - MAX_VISIBLE_TRACK_STEPS, 0) : step_count]
        segments = [epoch.segment for epoch in recent if epoch.animal == estimate.animal]
        set_points(self._track, np.vstack(segments))
        flagged = list(zip(run.steps[step_index].readings, estimate.outlier_flags, strict=True))
        inliers = [measurement for measurement, is_outlier in flagged if not is_outlier]
        outliers = [measurement for measurement, is_outlier in flagged if is_outlier]
        set_points(self._inlier_curves, compute_measurement_curves(inliers, self.panel.viewport))
        set_points(self._outlier_curves, compute_measurement_curves(outliers, self.panel.viewport))
        set_points(self._measured_positions, run.get_measured_positions(step_count))
        set_points(self.outlier_markers, estimate.outlier_positions)
        if len(self._estimates) == 1:  # the subtitle has space for a long status
            self.subtitle = f"fix {estimate.name}: {estimate.status}"
            self.counter = ""
        else:
            self.counter = f"{estimate.name}: {estimate.status}"


class OverviewMap(StaticFigure):
    """All estimates with their 95% regions, coloured by animal.

    `curves` has one entry per estimate, or is empty. With `is_track`, each animal's estimates are
    joined by a line.
    """

    def __init__(
        self,
        figure: FigureLike,
        theme: Theme,
        title: str,
        basemap: Basemap,
        estimates: Sequence[MapEstimate],
        curves: Sequence[MeasurementCurves],
        is_track: bool,
    ) -> None:
        super().__init__(figure, theme)
        self.title = title
        self.panel = basemap.create_panel(figure, theme)
        self.panel.mean.set_label("_")
        self.panel.region.set_label("_")
        self._estimates = estimates
        self._is_track = is_track
        self._is_sparse = len(estimates) <= MAX_LABELLED_ESTIMATES
        log_counts = np.log([MAX_LABELLED_ESTIMATES, 1000])
        self._marker_size = float(np.interp(math.log(len(estimates)), log_counts, [6.5, 2.5]))
        by_animal: dict[str, list[MapEstimate]] = {}
        for estimate in sorted(estimates, key=lambda item: _build_natural_sort_key(item.animal)):
            by_animal.setdefault(estimate.animal, []).append(estimate)
        colours = theme.choose_distinct_colours(len(by_animal))
        self._colours = dict(zip(by_animal, colours, strict=True))

        region_interval = self._draw_regions()
        self._add_legend_entries(has_curves=bool(curves))
        animal_handles = [
            self._draw_animal(animal, by_animal[animal], marker)
            for animal, marker in zip(by_animal, cycle(ANIMAL_MARKERS))
        ]
        self._draw_measurement_curves(curves)
        self._draw_warning_markers()
        if self._is_sparse and not is_track:
            self._draw_labels()
        self.subtitle = _format_counts(estimates, len(by_animal), is_track, self.panel.viewport)
        if region_interval > 1:
            self.subtitle += f"  ·  1 region in {region_interval:,} is drawn"
        add_legend(figure, self.panel.lines, **_style_side_legend(OVERVIEW_LEGEND_GAP))
        if any(by_animal) and len(by_animal) <= 2 * MAX_LEGEND_ROWS:
            self._add_animal_legend(list(by_animal), animal_handles)

    def _draw_regions(self) -> int:
        """Draw every n-th region, more transparent the more they overlap, and return n."""
        reliable = [estimate for estimate in self._estimates if estimate.is_reliable]
        overlap = _compute_median_overlap(reliable)
        interval = math.ceil(overlap / MAX_REGION_OVERLAP)
        opacity = min(MAX_REGION_OPACITY, MAX_TOTAL_OPACITY * interval / overlap)
        subsample = reliable[::interval]
        colours = [self._colours[estimate.animal] for estimate in subsample]
        regions = PathCollection(
            [build_polygon_path(estimate.region) for estimate in subsample],
            facecolors=[to_rgba(colour, opacity) for colour in colours],
            edgecolors=colours,
            linewidths=0.6 if self._is_sparse else 0,
            zorder=1,
        )
        self.panel.ax.add_collection(regions, autolim=False)
        for estimate in self._estimates if self._is_sparse else ():
            outline = join_curves([ring for polygon in estimate.region for ring in polygon])
            colour = self._colours[estimate.animal]
            style: Style = {"color": colour, "linestyle": ":", "linewidth": 0.8}
            add_static_points(self.panel, "", [] if estimate.is_reliable else outline, style)
        return interval

    def _add_legend_entries(self, has_curves: bool) -> None:
        """Add empty proxy artists for the markers that all animals share."""
        panel, theme = self.panel, self.theme
        colour = theme.muted if len(self._colours) > 1 else next(iter(self._colours.values()))
        panel.add_markers("estimate", colour, 6.5, linestyle="-" if self._is_track else "")
        fill_colour = to_rgba(colour, MAX_REGION_OPACITY)
        panel.add_markers(
            "95% region", colour, 12, markerfacecolor=fill_colour, markeredgecolor=colour
        )
        if self._is_track:
            panel.add_markers(
                "end of the track", colour, 9, markeredgecolor=theme.foreground, markeredgewidth=1.5
            )
        if has_curves:
            panel.add_line("reading", color=colour, linewidth=0.7)

    def _draw_animal(self, animal: str, estimates: Sequence[MapEstimate], marker: str) -> Line2D:
        """Draw one animal's reliable estimates and any track, and return its legend handle."""
        theme, colour = self.theme, self._colours[animal]
        edge_width = 0.7 if self._is_sparse else 0 if self._is_track else 0.3
        style = theme.style_markers(
            colour, self._marker_size, marker, markeredgewidth=edge_width, zorder=6
        )
        points = [estimate.point for estimate in estimates if estimate.is_reliable]
        add_static_points(self.panel, "", points, style)
        if self._is_track:
            track = np.vstack([estimate.segment for estimate in estimates])
            add_static_points(self.panel, "", track, {"color": colour, "linewidth": 1, "zorder": 4})
            end_style = theme.style_markers(
                colour, 9, marker, markeredgecolor=theme.foreground, markeredgewidth=1.5, zorder=7
            )
            add_static_points(self.panel, "", track[-1:], end_style)
        return Line2D([], [], **theme.style_markers(colour, 7, marker))

    def _draw_measurement_curves(self, curves: Sequence[MeasurementCurves]) -> None:
        outlier_style: Style = {"color": self.theme.red, "linewidth": 0.7, "linestyle": "--"}
        for estimate, (inliers, outliers) in zip(self._estimates, curves, strict=False):
            style: Style = {"color": self._colours[estimate.animal], "linewidth": 0.7, "zorder": 2}
            add_static_points(self.panel, "", inliers, style)
            add_static_points(self.panel, "", outliers, style | outlier_style)
        if any(np.isfinite(outliers).any() for _, outliers in curves):
            self.panel.add_line("suspect reading", **outlier_style)

    def _draw_warning_markers(self) -> None:
        """Circle each estimate that has an outlier, and draw unreliable ones as crosses."""
        size = self._marker_size
        points = [estimate.point for estimate in self._estimates if estimate.outlier_positions.size]
        style = _style_outlier_markers(self.theme, 2.1 * size)
        add_static_points(self.panel, "has a suspect reading", points, style)
        unreliable = [estimate for estimate in self._estimates if not estimate.is_reliable]
        style = {"marker": "x", "markersize": size + 1, "markeredgewidth": size / 4, "zorder": 6.2}
        for animal, colour in self._colours.items():
            points = [estimate.point for estimate in unreliable if estimate.animal == animal]
            add_static_points(self.panel, "", points, style | {"color": colour, "linestyle": ""})
        if unreliable:
            self.panel.add_line(
                "in doubt: see its status",
                color=self.theme.muted,
                linestyle=":" if self._is_sparse else "",
                marker="x",
                markeredgewidth=1.5,
            )

    def _draw_labels(self) -> None:
        """Label each estimate with its name, unless that would overlap an earlier label."""
        ax = self.panel.ax
        label_boxes: list[Bbox] = []
        style: Style = {"textcoords": "offset points", "size": 8.5, "zorder": 8}
        style["bbox"] = style_text_box(self.theme)
        for estimate in self._estimates:
            x, y = estimate.point
            families = find_font_families(estimate.name)
            label = ax.annotate(estimate.name, (x, y), (8, 7), family=families, **style)
            if label.get_window_extent().x1 > ax.bbox.x1:
                label.set(ha="right", position=(-8, 7))
            box = label.get_window_extent()
            if box.count_overlaps(label_boxes):
                label.remove()
            else:
                label_boxes.append(box)

    def _add_animal_legend(self, animals: Sequence[str], handles: Sequence[Line2D]) -> None:
        column_count = 1 if len(animals) <= MAX_LEGEND_ROWS else 2
        max_length = MAX_ANIMAL_LABEL_LENGTH // column_count - 2 * (column_count - 1)
        # Long ids differ more often in their suffixes, so the prefix is truncated.
        labels = [
            name if len(name) <= max_length else "…" + name[1 - max_length :] for name in animals
        ]
        legend = self.figure.legend(
            handles,
            [" "] * len(handles),
            loc="lower left",
            bbox_to_anchor=(MAP_LEFT + MAP_WIDTH + OVERVIEW_LEGEND_GAP, MAP_BOTTOM - 0.06),
            borderaxespad=0,
            ncols=column_count,
            fontsize=8.5,
            handlelength=1.4,
            labelspacing=0.3,
            columnspacing=0.6,
        )
        # The text is set afterwards, because matplotlib omits a label that starts with "_".
        for text, label in zip(legend.get_texts(), labels, strict=True):
            text.set_text(label or "unnamed")
        apply_font_fallback(legend.get_texts())


def _style_outlier_markers(theme: Theme, size: float = 14) -> Style:
    return theme.style_markers(
        theme.red,
        size,
        zorder=6.5,
        markerfacecolor="none",
        markeredgecolor=theme.red,
        markeredgewidth=size / 10,
    )


def _style_side_legend(gap: float) -> Style:
    """Return the keywords of a legend `gap`, a fraction of the figure's width, right of the map."""
    anchor = MAP_LEFT + MAP_WIDTH + gap, MAP_BOTTOM + MAP_HEIGHT
    position: Style = {"loc": "upper left", "bbox_to_anchor": anchor, "borderaxespad": 0}
    return position | {"ncols": 1, "fontsize": 9}


def _build_natural_sort_key(name: str) -> str:
    """Pad integers with zeros, so that "fox 9" sorts before "fox 10"."""
    return re.sub(r"(?<![.\d])\d+", lambda match: match[0].zfill(20), name)


def _compute_median_overlap(estimates: Sequence[MapEstimate]) -> float:
    """Return the median number of regions that contain an estimate's point, at least 1."""
    if not estimates:
        return 1
    subsample = estimates[:: 1 + len(estimates) // MAX_OVERLAP_SAMPLES]
    points = np.reshape([estimate.point for estimate in subsample], (-1, 2))
    exteriors = (Path(polygon[0]) for estimate in estimates for polygon in estimate.region)
    counts = sum((path.contains_points(points) for path in exteriors), np.zeros(len(points)))
    return max(float(np.median(counts)), 1)


def _format_counts(
    estimates: Sequence[MapEstimate], animal_count: int, is_track: bool, viewport: Extent
) -> str:
    points = np.array([estimate.point for estimate in estimates])
    is_outside = ((points < viewport[::2]) | (points > viewport[1::2])).any(axis=1)
    outside_count = int(is_outside.sum())
    unreliable_count = sum(not estimate.is_reliable for estimate in estimates)
    phrases = [f"{len(estimates):,} {'moments' if is_track else 'fixes'}"]
    if animal_count > 1:
        phrases.append(f"{animal_count:,} animals")
    if unreliable_count:
        phrases.append(f"{unreliable_count:,} in doubt")
    if outside_count:
        phrases.append(f"{outside_count:,} beyond the map")
    return "  ·  ".join(phrases)
