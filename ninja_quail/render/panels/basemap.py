"""The base map of field results: graticule, scale bar, north arrow, stations and domain mask."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import PathPatch
from matplotlib.path import Path
from matplotlib.ticker import MaxNLocator

from ..._utils.arrays import Array, Pair
from ...grid import Extent, Grid
from ..theme import FigureLike, Style, Theme, find_font_families
from .belief import BeliefPanel
from .markers import set_points

# The exterior ring, (points, 2), followed by the holes.
type Polygon = Sequence[Array]

# The map's axes, in figure fractions. The legend is to their right.
MAP_LEFT, MAP_BOTTOM, MAP_WIDTH, MAP_HEIGHT = 0.075, 0.105, 0.665, 0.765
MARGIN_FACTOR = 1.22  # the viewport's size relative to the focus points' bounding box
MAX_SCALE_BAR_FRACTION = 0.22  # of the map's width. The bar is the longest round length that fits
MAX_LARGE_SENSOR_MARKERS = 40
MAX_LABELLED_STATIONS = 16
GRATICULE_SAMPLES = 200  # along each edge of the map
# A tick farther than this fraction of an edge from its midpoint would have an overflowing label.
MAX_TICK_OFFSET = 0.44


class Georeference(NamedTuple):
    """The relation of the map's plane to the input's coordinate reference system (CRS).

    Attributes
    ----------
    axis_names
        The labels of the x and y axes.
    unit
        The unit of length on the plane.
    is_geographic
        Whether the CRS is longitude and latitude in degrees.
    unproject
        Maps points on the plane, (count, 2), to the CRS.
    compute_north_bearing
        Maps points on the plane, (count, 2), to the bearing of north there, in degrees clockwise
        from the plane's y axis.
    """

    axis_names: tuple[str, str]
    unit: str
    is_geographic: bool
    unproject: Callable[[Array], Array]
    compute_north_bearing: Callable[[Array], Array]


@dataclass(frozen=True)
class Basemap:
    """The content of a map that does not change between frames. Positions are on its plane.

    Attributes
    ----------
    focus_points
        The points that the viewport must contain, (count, 2).
    sensor_positions
        All sensor positions, (count, 2).
    stations
        The positions of the named sensors.
    georeference
        None if the input has no CRS.
    get_domain
        Returns the polygons within a viewport in which the target can be. None if unrestricted.
    """

    focus_points: Array
    sensor_positions: Array
    stations: Mapping[str, Array]
    georeference: Georeference | None
    get_domain: Callable[[Extent], Sequence[Polygon]] | None

    def build_grid(self, aspect: Array) -> Grid:
        """Return a grid around `focus_points` whose width and height are in the ratio `aspect`."""
        centre = (self.focus_points.min(axis=0) + self.focus_points.max(axis=0)) / 2
        scale = (np.ptp(self.focus_points, axis=0) / aspect).max()
        half_size = MARGIN_FACTOR / 2 * scale * aspect
        x, y = np.transpose([centre - half_size, centre + half_size])
        return Grid(x, y, half_size)

    def create_panel(self, figure: FigureLike, theme: Theme) -> BeliefPanel:
        """Add the map's axes to `figure`, and draw the base map on them."""
        ax = figure.add_axes((MAP_LEFT, MAP_BOTTOM, MAP_WIDTH, MAP_HEIGHT))
        panel = BeliefPanel(ax, theme, self.build_grid(np.array(ax.bbox.size)))
        ax.tick_params(length=3, color=theme.muted)
        if self.georeference:
            _draw_graticule(ax, panel.viewport, self.georeference)
        if self.get_domain:
            _shade_outside_domain(panel, self.get_domain(panel.viewport))
        _draw_scale_bar(panel, self.georeference.unit if self.georeference else "")
        _draw_north_arrow(panel, self.georeference)
        self._draw_sensors(panel)
        return panel

    def _draw_sensors(self, panel: BeliefPanel) -> None:
        theme = panel.theme
        if len(self.sensor_positions) <= MAX_LARGE_SENSOR_MARKERS:
            style = theme.style_markers(theme.muted, 8, "^", zorder=5)
        else:
            style = theme.style_markers(theme.muted, 3.5, "^", zorder=0.95, markeredgewidth=0)
        add_static_points(panel, "listener", self.sensor_positions, style)
        if len(self.stations) > MAX_LABELLED_STATIONS:
            return
        text_style: Style = {"textcoords": "offset points", "ha": "center", "va": "top", "size": 8}
        text_style |= {"color": theme.text, "zorder": 5}
        for name, (x, y) in self.stations.items():
            families = find_font_families(name)
            label = panel.ax.annotate(name, (x, y), (0, -8), family=families, **text_style)
            panel.register_artist(label)


def add_static_points(
    panel: BeliefPanel, label: str, points: Array | Sequence[Array], style: Style
) -> None:
    """Add a line or markers with fixed data. They have a legend entry only if there are any."""
    set_points(panel.add_line(label if len(points) else "", **style), np.array(points))


def style_text_box(theme: Theme) -> Style:
    """Return the `bbox` style that keeps text legible over the map."""
    colour = theme.axes_background
    return {"facecolor": colour, "alpha": 0.65, "linewidth": 0, "boxstyle": "round,pad=0.12"}


def build_polygon_path(polygons: Sequence[Polygon]) -> Path:
    """Return a compound path. Exteriors wind anticlockwise and holes clockwise, so stay empty."""
    paths = []
    for rings in polygons:
        for index, ring in enumerate(rings):
            x, y = (ring - ring[0]).T
            is_anticlockwise = x[:-1] @ y[1:] > x[1:] @ y[:-1]  # the shoelace formula's sign
            is_exterior = index == 0
            paths.append(Path(ring if is_anticlockwise == is_exterior else ring[::-1], closed=True))
    return Path.make_compound_path(*paths)


def _shade_outside_domain(panel: BeliefPanel, domain: Sequence[Polygon]) -> None:
    """Cover the viewport with a mask in which the domain is a hole."""
    theme = panel.theme
    x, y = np.reshape(panel.viewport, (2, 2))
    clockwise_border = Path(np.column_stack([x[[0, 0, 1, 1, 0]], y[[0, 1, 1, 0, 0]]]), closed=True)
    mask_path = Path.make_compound_path(clockwise_border, build_polygon_path(domain))
    mask = PathPatch(mask_path, fc=theme.border, ec=theme.wall, linewidth=0.6, zorder=0.9)
    panel.ax.add_artist(mask)
    panel.register_artist(mask)  # it is above the heat map, which is redrawn at every frame
    panel.add_markers("outside the area", theme.border, 10, "s", markeredgecolor=theme.wall)


def _draw_graticule(ax: Axes, viewport: Extent, georeference: Georeference) -> None:
    """Put ticks where round values of the CRS coordinates cross the bottom and left edges."""
    ax.set(xlabel=georeference.axis_names[0], ylabel=georeference.axis_names[1])
    for axis_index, axis in enumerate((ax.xaxis, ax.yaxis)):
        low, high = viewport[2 * axis_index], viewport[2 * axis_index + 1]
        positions = np.linspace(low, high, GRATICULE_SAMPLES)
        edge_points = np.tile(np.array(viewport[::2], dtype=float), (GRATICULE_SAMPLES, 1))
        edge_points[:, axis_index] = positions
        values = georeference.unproject(edge_points)[:, axis_index]
        is_longitude = georeference.is_geographic and axis_index == 0
        values = np.unwrap(values, period=360) if is_longitude else values
        if not np.isfinite(values).all():  # outside the projection's domain
            axis.set_ticks([])
            continue
        round_values = MaxNLocator(6, steps=[1, 2, 5, 10]).tick_values(min(values), max(values))
        interval = round_values[1] - round_values[0]
        # Near a pole the values are not monotonic, so one of them may be crossed twice.
        crossings = np.flatnonzero(np.diff(values // interval))
        crossings = crossings[np.abs(crossings / GRATICULE_SAMPLES - 0.5) < MAX_TICK_OFFSET]
        before, after = values[crossings], values[crossings + 1]
        tick_values = np.maximum(before, after) // interval * interval
        fractions = (tick_values - before) / (after - before)
        tick_positions = positions[crossings] + fractions * (positions[1] - positions[0])
        tick_values = 180 - (180 - tick_values) % 360 if is_longitude else tick_values
        decimals = max(-math.floor(math.log10(interval) + 1e-6), 0)
        unit = "°" if georeference.is_geographic else ""
        labels = [f"{value:.{decimals}f}{unit}".replace("-", "−") for value in tick_values]
        axis.set_ticks(tick_positions, labels)
    ax.tick_params(axis="y", labelrotation=90)
    for label in ax.get_yticklabels():
        label.set_verticalalignment("center")


def _draw_scale_bar(panel: BeliefPanel, unit: str) -> None:
    width = panel.viewport[1] - panel.viewport[0]
    max_length = MAX_SCALE_BAR_FRACTION * width
    magnitude = 10.0 ** math.floor(math.log10(max_length))
    length = max(digit * magnitude for digit in (1, 2, 5) if digit * magnitude <= max_length)
    use_kilometres = unit == "m" and length >= 1000
    text = f"{length / 1000:,g} km" if use_kilometres else f"{length:,g} {unit}".strip()
    left = 0.03
    right = left + length / width
    style: Style = {"linewidth": 1.5, "marker": "|", "markersize": 7, "markeredgewidth": 1.5}
    bar = panel.add_line(
        color=panel.theme.text, transform=panel.ax.transAxes, zorder=9, gid="scale bar", **style
    )
    set_points(bar, [(left, 0.035), (right, 0.035)])
    _add_label(panel, text, ((left + right) / 2, 0.06))


def _draw_north_arrow(panel: BeliefPanel, georeference: Georeference | None) -> None:
    ax = panel.ax
    axes_position = 0.96, 0.89
    map_position = ax.transLimits.inverted().transform([axes_position])
    angle = np.radians(georeference.compute_north_bearing(map_position)[0]) if georeference else 0.0
    # It turns row vectors clockwise.
    rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    vertices = np.array([(0, 1), (0.42, -1), (0, -0.55), (-0.42, -1), (0, 1)]) @ rotation
    style: Style = {"transform": ax.transAxes, "zorder": 9, "gid": "north arrow"}
    arrow = panel.add_markers("", panel.theme.text, 20, Path(vertices, closed=True), **style)
    set_points(arrow, axes_position)
    _add_label(panel, "N", (axes_position[0], 0.935))


def _add_label(panel: BeliefPanel, text: str, axes_position: Pair) -> None:
    style: Style = {"ha": "center", "size": 10, "zorder": 9, "bbox": style_text_box(panel.theme)}
    label = panel.ax.text(*axes_position, text, transform=panel.ax.transAxes, **style)
    panel.register_artist(label)
