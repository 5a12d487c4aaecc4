"""A belief as a heat map with its 95% region and mean, and a viewport that zooms in on it."""

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backend_bases import RendererBase
from matplotlib.colors import ListedColormap
from PIL import Image

from ..._utils.arrays import Array
from ...belief import Belief
from ...densities.queries import Raster
from ...grid import Extent, Grid
from ..theme import HEAT_LEVELS, Style, Theme, set_linear_ticks
from .markers import CellBorders, Panel, ParticleMarkers, set_points

GAMMA = 0.6  # exponent of the heat map's gamma correction, which makes a peak's tails visible
MIN_CLOSE_UP_FRACTION = 0.27  # of the viewport that the focus points span in a close-up
# If every component of the 95% region is smaller than the viewport's width divided by
# HALO_SIZE_DIVISOR, each gets a halo, unless there are more than MAX_HALOS.
HALO_SIZE_DIVISOR = 70
MAX_HALOS = 8


class BeliefPanel(Panel):
    """A grid with its walls, and a belief on it: heat map, 95% region, mean and any particles.

    `interpolate` selects bilinear or nearest-neighbour resampling of the heat map. `cells` adds
    the borders of the belief's cells.
    """

    def __init__(
        self, ax: Axes, theme: Theme, grid: Grid, interpolate: bool = True, cells: bool = False
    ) -> None:
        super().__init__(ax, theme)
        self.viewport: Extent = (0, 0, 0, 0)
        self._draw_background(grid)
        self.set_viewport(grid.extent)
        self.heat_map = HeatMap(ax, theme, grid, interpolate)
        self.register_artist(self.heat_map)
        self.cell_borders = CellBorders(self) if cells else None
        self.particles = ParticleMarkers(self, theme.foreground)
        self.region = self.add_line("95% region", color=theme.foreground, linewidth=1.1, zorder=3)
        halo_style: Style = {
            "markeredgewidth": 2,
            "markerfacecolor": "none",
            "markeredgecolor": theme.heat_colours[-9] / 255,
        }
        self.halos = self.add_markers("", theme.foreground, 20, zorder=4.5, **halo_style)
        self.mean = self.add_markers("mean", theme.foreground, 7, "P", zorder=7)

    def set_viewport(self, viewport: Extent) -> None:
        """Set the axis limits to (left, right, bottom, top), with ticks that fit."""
        if viewport == self.viewport:
            return
        self.viewport = viewport
        self.ax.set(xlim=viewport[:2], ylim=viewport[2:])
        self.ax.apply_aspect()
        width_inches, height_inches = np.array(self.ax.bbox.size) / self.ax.figure.dpi
        set_linear_ticks(self.ax.xaxis, width_inches)
        has_long_labels = set_linear_ticks(self.ax.yaxis, height_inches)
        self.ax.tick_params(axis="y", labelrotation=90 if has_long_labels else 0)
        for label in self.ax.get_yticklabels():
            label.set_verticalalignment("center")

    def rasterize_belief(self, belief: Belief) -> Raster:
        return Raster(belief.point_mass, self.viewport, self.ax.bbox.width)

    def show_belief(self, belief: Belief) -> None:
        """Update the artists for `belief`. Call `set_viewport` first."""
        self.heat_map.raster = self.rasterize_belief(belief)
        outline = self.heat_map.raster.trace_outline()
        set_points(self.region, outline)
        self._show_halos(outline)
        set_points(self.mean, belief.mean)
        self.particles.show_belief(belief)
        if self.cell_borders:
            self.cell_borders.show_belief(belief, self.viewport)

    def clear_artists(self) -> None:
        """Show only the background and the walls."""
        self.heat_map.raster = None
        for artist in self.animated_artists:
            artist.set_visible(artist is self.heat_map)

    def _draw_background(self, grid: Grid) -> None:
        ax, theme = self.ax, self.theme
        if grid.walls is not None:
            colour_map = ListedColormap(["none", theme.wall])
            style: Style = {"origin": "lower", "interpolation": "nearest", "zorder": 0.9}
            ax.imshow(grid.walls, cmap=colour_map, extent=grid.extent, **style)
        ax.set(aspect="equal", xlabel="x", ylabel="y")
        # If the theme has only one background colour, the axes keep their own face colour.
        is_filled = theme.axes_background != theme.figure_background
        if is_filled:
            ax.set_facecolor(theme.figure_background)
        x, y = np.take(grid.x, [0, 1, 1, 0]), np.take(grid.y, [0, 0, 1, 1])
        colours: Style = {"facecolor": theme.axes_background, "edgecolor": theme.border}
        ax.fill(x, y, fill=is_filled, linewidth=0.8, zorder=0.1, **colours)

    def _show_halos(self, outline: Array) -> None:
        """Circle the components of a region that is too small to see. NaN rows separate them."""
        separators = np.flatnonzero(np.isnan(outline[:, 0]))
        starts = np.append(0, separators)[: len(outline)]
        low, high = np.fmin.reduceat(outline, starts), np.fmax.reduceat(outline, starts)
        max_size = (self.viewport[1] - self.viewport[0]) / HALO_SIZE_DIVISOR
        is_small = (high - low).max(axis=1) < max_size
        needs_halos = is_small.all() and len(is_small) <= MAX_HALOS
        set_points(self.halos, (low + high) / 2 if needs_halos else [])


class HeatMap(Artist):
    """Maps `raster` through a colour lookup table directly to the pixels that it covers.

    `imshow` takes ten times as long for the same image.
    """

    zorder = 0.8

    def __init__(self, ax: Axes, theme: Theme, grid: Grid, interpolate: bool = True) -> None:
        super().__init__()
        self.raster: Raster | None = None
        self._ax = ax
        self._grid = grid
        self._resampling = Image.Resampling.BILINEAR if interpolate else Image.Resampling.NEAREST
        alpha = np.append(0, np.full(HEAT_LEVELS - 1, 255))  # the lowest level is transparent
        rgba = np.column_stack([theme.heat_colours, alpha]).astype(np.uint8)
        # From an 8-bit intensity to packed RGBA.
        self._lookup_table = rgba.view(np.uint32)[np.arange(256) * HEAT_LEVELS // 256, 0]
        ax.add_artist(self)

    def draw(self, renderer: RendererBase) -> None:
        raster = self.raster
        if raster is None or not self.get_visible() or not raster.mass.any():
            return
        # Clip the raster's bounding box to the axes, in device pixels.
        magnification = renderer.get_image_magnification()
        corners = self._ax.transData.transform(np.reshape(raster.extent, (2, 2)).T) * magnification
        axes_low, axes_high = self._ax.bbox.get_points() * magnification
        low = np.maximum(corners[0], axes_low).round().astype(int)
        high = np.minimum(corners[1], axes_high).round().astype(int)
        if (high <= low).any():
            return
        fractions = np.clip((np.array([low, high]) - corners[0]) / (corners[1] - corners[0]), 0, 1)
        source_box = (fractions * raster.mass.shape[::-1]).ravel().tolist()

        levels = (raster.mass / raster.mass.max()).astype(np.float32) ** np.float32(GAMMA)
        max_intensity = 255 - 140 * levels.min()  # a flat belief has no peak, so it is dimmed
        image = Image.fromarray((levels * max_intensity).astype(np.uint8))
        resized = image.resize(tuple(high - low), self._resampling, tuple(source_box))
        pixels = self._lookup_table.take(np.asarray(resized))
        self._mask_walls(pixels, low / magnification, high / magnification)

        context = renderer.new_gc()
        rgba = pixels.view(np.uint8).reshape(*pixels.shape, 4)
        renderer.draw_image(context, low[0] / magnification, low[1] / magnification, rgba)
        context.restore()

    def _mask_walls(self, pixels: Array, low: Array, high: Array) -> None:
        """Clear the pixels over walls, in place. `low` and `high` are in display coordinates."""
        if self._grid.walls is None:
            return
        (left, bottom), (right, top) = self._ax.transData.inverted().transform([low, high])
        height, width = pixels.shape
        x = left + (right - left) * np.arange(0.5, width) / width
        y = bottom + (top - bottom) * np.arange(0.5, height) / height
        iy, ix = self._grid.index(x, y)
        pixels[self._grid.walls[iy][:, ix]] = 0


class AutoZoom:
    """Chooses a viewport that keeps the belief visible, however narrow it becomes.

    It has hysteresis, because a steady viewport is easier to read. The viewport changes only when
    the focus points leave it or span less than `min_fraction` of it. They then span twice
    `min_fraction`, or the whole grid is shown.
    """

    def __init__(self, grid: Grid, min_fraction: float = 1 / 8) -> None:
        self._min_fraction = min_fraction
        # Boxes are [[left, bottom], [right, top]].
        grid_box = np.reshape(grid.extent, (2, 2)).T
        grid_size = grid_box[1] - grid_box[0]
        self._full_size = np.maximum(grid_size, 0.5 * grid_size[::-1])  # aspect ratio up to 2:1
        self._full_box = grid_box.mean(axis=0) + np.outer([-0.5, 0.5], self._full_size)
        self._box = self._full_box

    @property
    def viewport(self) -> Extent:
        (left, bottom), (right, top) = self._box.tolist()
        return left, right, bottom, top

    @property
    def is_zoomed(self) -> bool:
        return self._box is not self._full_box

    def fit_points(self, points: Array, close_up: bool = False) -> None:
        """Update the viewport for the bounding box of `points`, (count, 2)."""
        min_fraction = max(self._min_fraction, MIN_CLOSE_UP_FRACTION if close_up else 0)
        focus_box = np.clip([points.min(axis=0), points.max(axis=0)], *self._full_box)
        # Both are fractions of the full viewport.
        focus_fraction = ((focus_box[1] - focus_box[0]) / self._full_size).max()
        visible_fraction = (self._box[1, 0] - self._box[0, 0]) / self._full_size[0]
        is_inside = (focus_box[0] >= self._box[0]).all() and (focus_box[1] <= self._box[1]).all()
        if is_inside and focus_fraction >= min_fraction * visible_fraction:
            return
        if focus_fraction >= min_fraction:
            self._box = self._full_box
            return
        half_size = self._full_size * focus_fraction / min_fraction / 4
        float_resolution = np.spacing(abs(focus_box).max())
        half_size = np.maximum(half_size, 1e3 * float_resolution)
        centre = np.clip(
            focus_box.mean(axis=0), self._full_box[0] + half_size, self._full_box[1] - half_size
        )
        self._box = np.array([centre - half_size, centre + half_size])
