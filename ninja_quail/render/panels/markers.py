"""The `Panel` base class, the markers that are drawn on it, legends and the colour bar."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.container import Container
from matplotlib.lines import Line2D
from matplotlib.path import Path
from matplotlib.transforms import ScaledTranslation
from numpy.typing import ArrayLike

from ..._utils.arrays import Array
from ...belief import Belief
from ...densities import PointMassDensity
from ...grid import Extent
from ..sensor_geometry import join_curves
from ..theme import HEAT_LEVELS, FigureLike, Style, Theme, apply_font_fallback

MIN_FULL_SCALE_INCHES = 3  # markers shrink in a smaller panel
POINTS_PER_INCH = 72

# Of a particle filter, a regular subsample is drawn, plus the particles of highest weight.
MAX_SUBSAMPLED_PARTICLES = 300
HEAVIEST_PARTICLE_COUNT = 10
# Marker areas in square points: for a particle of mean weight, and the minimum and maximum.
MEAN_PARTICLE_AREA = 2.5
PARTICLE_AREA_LIMITS = 0.5, 40.0

# Cell borders that are closer than this many pixels would merge, so they are subsampled.
MIN_BORDER_SPACING = 1.8
# Line width in points, by minimum cell width in pixels. Thicker borders would hide the belief.
BORDER_LINE_WIDTHS = {0: 0.16, 4: 0.3, 10: 0.5}

# In characters: the length of a legend's row, and what an entry needs besides its label.
MAX_LEGEND_ROW_LENGTH = 140
LEGEND_HANDLE_LENGTH = 6


class Panel:
    """One `Axes` with its `animated_artists`, in z-order, and its `lines`, in legend order."""

    def __init__(self, ax: Axes, theme: Theme) -> None:
        self.ax = ax
        self.theme = theme
        self.animated_artists: list[Artist] = []
        self.lines: list[Line2D] = []
        self.marker_scale = min(1, min(ax.bbox.size) / ax.figure.dpi / MIN_FULL_SCALE_INCHES)

    def register_artist(self, artist: Artist) -> None:
        """Have `artist` redrawn at every frame."""
        self.animated_artists.append(artist)
        self.animated_artists.sort(key=Artist.get_zorder)

    def add_line(self, label: str = "", **style: Any) -> Line2D:
        """Add a line or a set of markers, hidden until `set_points` gives it data.

        It has a legend entry if `label` is not empty. `style` goes to `Axes.plot`.
        """
        (line,) = self.ax.plot([], [], label=label or "_", scalex=False, scaley=False, **style)
        line.set(markersize=line.get_markersize() * self.marker_scale, visible=False)
        line.set_markeredgewidth(line.get_markeredgewidth() * self.marker_scale)
        self.lines.append(line)
        self.register_artist(line)
        return line

    def add_markers(
        self, label: str, colour: str, size: float, marker: str | Path = "o", **style: object
    ) -> Line2D:
        """Call `add_line` with the theme's marker style. `size` is in points."""
        return self.add_line(label, **self.theme.style_markers(colour, size, marker, **style))


def set_points(line: Line2D, points: ArrayLike) -> None:
    """Set a line's data to `points`, (2,) or (count, 2). An empty line is hidden, to save time."""
    x, y = np.asarray(points).reshape(-1, 2).T
    if len(x) or line.get_visible():
        line.set_data(x, y)
        line.set_visible(len(x) > 0)


class PinMarker:
    """A small dot with an icon at the end of a leader line, so as not to occlude the posterior.

    `side` is -1 for an icon to the left of the dot and 1 for one to the right.
    """

    def __init__(
        self, panel: Panel, label: str, colour: str, icon: Path, size: float, side: float
    ) -> None:
        offset_points = np.array([19 * side, 25])
        offset_x, offset_y = offset_points * panel.marker_scale / POINTS_PER_INCH
        translation = ScaledTranslation(offset_x, offset_y, panel.ax.figure.dpi_scale_trans)
        self.icon = panel.add_markers(label, colour, size, icon, zorder=6.2)
        self.icon.set_transform(panel.ax.transData + translation)
        leader_path = Path([np.zeros(2), 0.999 * offset_points])
        leader = panel.add_markers(
            "",
            colour,
            2 * offset_points[1],
            leader_path,
            fillstyle="none",
            markeredgecolor=panel.theme.foreground,
            markeredgewidth=0.8,
            zorder=6,
        )
        dot = panel.add_markers("", colour, 5.5, zorder=7.5)
        self._lines = leader, dot, self.icon

    def set_position(self, position: ArrayLike) -> None:
        """Move the marker. An empty `position` hides it."""
        for line in self._lines:
            set_points(line, position)


class MobileSensorMarkers:
    """The path of each mobile sensor, with a marker at its current position."""

    def __init__(self, panel: Panel, colour: str, label: str = "") -> None:
        self.paths = panel.add_markers(
            label, colour, 3.5, linestyle="-", linewidth=1.5, markeredgewidth=0, zorder=4.2
        )
        self._positions = panel.add_markers("", colour, 12, "^", zorder=5.2)

    def show_paths(self, sensor_paths: Array) -> None:
        """`sensor_paths` is (steps, sensors, 2)."""
        polyline: ArrayLike = (
            join_curves(list(sensor_paths.swapaxes(0, 1))) if sensor_paths.size else []
        )
        set_points(self.paths, polyline)
        set_points(self._positions, sensor_paths[-1:])


class ParticleMarkers:
    """A belief's particles, if it has any, with marker areas proportional to their weights."""

    def __init__(self, panel: Panel, colour: str) -> None:
        self._area_scale = panel.marker_scale**2
        self.scatter = panel.ax.scatter(
            [], [], color=colour, edgecolors=panel.theme.axes_background, linewidths=0.3, zorder=2.2
        )
        panel.register_artist(self.scatter)

    def show_belief(self, belief: Belief) -> None:
        points, weights = belief.points, belief.weights
        self.scatter.set_visible(points is not None)
        if points is None or weights is None:
            return
        subsample = np.arange(0, len(points), 1 + len(points) // MAX_SUBSAMPLED_PARTICLES)
        indices = np.union1d(subsample, np.argsort(weights)[-HEAVIEST_PARTICLE_COUNT:])
        self.scatter.set_offsets(points[indices])
        areas = np.clip(MEAN_PARTICLE_AREA * weights[indices] * len(points), *PARTICLE_AREA_LIMITS)
        self.scatter.set_sizes(areas * self._area_scale)


class CellBorders:
    """The cell borders of a point-mass belief. Gaussian and particle beliefs have none."""

    def __init__(self, panel: Panel) -> None:
        self._ax = panel.ax
        style: Style = {"color": panel.theme.foreground, "alpha": 0.5, "zorder": 1, "snap": False}
        self.lines = [
            panel.add_line(linewidth=line_width, **style)
            for line_width in BORDER_LINE_WIDTHS.values()
        ]

    def show_belief(self, belief: Belief, viewport: Extent) -> None:
        segments, cell_pixels = np.empty((0, 3, 2)), np.empty(0)
        if isinstance(belief.density, PointMassDensity):
            pixel_size = (viewport[1] - viewport[0]) / self._ax.bbox.width
            by_axis = [
                _compute_border_segments(belief.density, axis, viewport, pixel_size)
                for axis in (0, 1)
            ]
            segments, cell_pixels = (np.concatenate(parts) for parts in zip(*by_axis, strict=True))
        line_indices = np.digitize(cell_pixels, list(BORDER_LINE_WIDTHS)[1:])
        for index, line in enumerate(self.lines):
            set_points(line, segments[line_indices == index])


def _compute_border_segments(
    density: PointMassDensity, axis: int, viewport: Extent, pixel_size: float
) -> tuple[Array, Array]:
    """Find the visible cell borders that are perpendicular to `axis` (0 for x, 1 for y).

    Returns their segments, (count, 3, 2), each two end points and a NaN separator, and the width
    in pixels of a cell next to each, (count,).
    """
    edges, widths = _compute_cell_edges(density, axis)
    cross_edges, _ = _compute_cell_edges(density, 1 - axis)
    starts, ends, _ = np.broadcast_arrays(cross_edges[0], cross_edges[-1], edges)
    (view_min, view_max), (cross_min, cross_max) = np.reshape(viewport, (2, 2))[[axis, 1 - axis]]
    interval = np.ceil(MIN_BORDER_SPACING * pixel_size / widths)
    visible = np.arange(len(edges))[:, None] % interval == 0
    visible &= (view_min <= edges) & (edges <= view_max) & (starts < cross_max) & (ends > cross_min)
    coordinates = np.column_stack([edges[visible], edges[visible], np.nan * edges[visible]])
    cross_coordinates = np.column_stack([starts[visible], ends[visible], ends[visible]])
    cross_coordinates = cross_coordinates.clip(cross_min, cross_max)
    xy = [cross_coordinates, coordinates] if axis else [coordinates, cross_coordinates]
    return np.stack(xy, axis=-1), widths[visible] / pixel_size


def _compute_cell_edges(density: PointMassDensity, axis: int) -> tuple[Array, Array]:
    """Return the edges along `axis` and the width of a cell next to each, both (edges, blocks)."""
    centres, widths = np.broadcast_arrays((density.x, density.y)[axis], density.cell_sides[axis])
    edges = np.vstack([centres - widths / 2, centres[-1] + widths[-1] / 2])
    return edges, np.vstack([widths, widths[-1]])


def add_legend(figure: FigureLike, artists: Sequence[Artist | Container], **overrides: Any) -> None:
    """Add a legend of the labelled artists, by default as a row along the bottom.

    `overrides` go to `Figure.legend`.
    """
    handles = [artist for artist in artists if str(artist.get_label())[:1] not in ("", "_")]
    style: Style = {
        "loc": "lower center",
        "ncols": min(len(handles), 12),
        "columnspacing": 1.3,
        "handlelength": 1.4,
        "handletextpad": 0.5,
        "fontsize": 10 if len(handles) < 9 else 9,
    } | overrides
    first_row = handles[: style["ncols"]]
    row_length = sum(len(str(artist.get_label())) + LEGEND_HANDLE_LENGTH for artist in first_row)
    if row_length > MAX_LEGEND_ROW_LENGTH:
        style |= {"ncols": math.ceil(len(handles) / 2), "labelspacing": 0.15, "borderaxespad": 0}
    legend = figure.legend(handles=handles, **style)
    apply_font_fallback(legend.get_texts())
    # A handle copies its artist's visibility, and lines are hidden until they have data.
    for handle in filter(None, legend.legend_handles):
        handle.set_visible(True)


def add_colour_bar(ax: Axes, theme: Theme, label: str = "") -> None:
    """Add the heat map's colour bar, from "low" to "high", to the right of `ax`."""
    left, right = 1.015, 1.045
    bottoms = np.arange(HEAT_LEVELS) / HEAT_LEVELS
    rectangles = [[(left, y), (right, y), (right, 1), (left, 1)] for y in bottoms]
    style: Style = {"facecolors": theme.heat_colours / 255, "antialiaseds": False, "linewidths": 0}
    ax.figure.add_artist(PolyCollection(rectangles, transform=ax.transAxes, **style))
    text_style: Style = {"size": 9, "color": theme.muted, "rotation": 90, "transform": ax.transAxes}
    for y, text, alignment in ((0, "low", "bottom"), (0.5, label, "center"), (1, "high", "top")):
        ax.figure.text(right + 0.012, y, text, va=alignment, **text_style)
