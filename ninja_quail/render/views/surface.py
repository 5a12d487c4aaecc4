"""The posterior density as a 3D surface, beside time series of the means of x and y."""

from collections.abc import Hashable, Sequence

import numpy as np
from matplotlib.collections import QuadMesh
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from mpl_toolkits.mplot3d import Axes3D

from ..._utils.arrays import Array
from ...belief import Belief
from ...grid import Extent
from ...shuriken import Throw
from ..frame_data import FrameData, describe_throw
from ..panels.belief import GAMMA, AutoZoom
from ..panels.markers import add_legend, set_points
from ..panels.time_series import configure_step_axis
from ..theme import HEAT_LEVELS, QUAIL_MARKER, FigureLike, Style, Theme, set_linear_ticks
from .hunt import RunAnimation

FACETS_PER_AXIS = 56
# Hysteresis of the z axis. It is rescaled to at least Z_HEADROOM times the peak density when the
# peak exceeds the axis, or falls below MIN_PEAK_FRACTION of it.
Z_HEADROOM = 1.5
MIN_PEAK_FRACTION = 0.25
TARGET_MARKER_HEIGHT = 1.05  # as a fraction of the z axis, so just above any peak


class SurfaceView(RunAnimation):
    """The first run's posterior as a 3D surface. Rivals are not drawn.

    The facets are projected here and drawn as a 2D mesh, much faster than `plot_surface`.
    """

    def __init__(self, figure: FigureLike, theme: Theme, runs: Sequence[FrameData]) -> None:
        super().__init__(figure, theme, runs[:1])
        run = runs[0]
        self._auto_zoom = AutoZoom(run.grid)
        self._max_density = 0.0  # at the top of the z axis, whose data range is always 0 to 1
        self.ax = add_3d_axes(figure, theme, (0.0, 0.09, 0.54, 0.8), elevation=30, azimuth=-58)
        self.ax.set(xlabel="x", ylabel="y", zlim=(0, 1))
        self.ax.set_zlabel("probability per unit area", labelpad=4)
        style: Style = {"edgecolor": theme.axes_background, "linewidths": 0.25, "antialiased": True}
        vertices = np.zeros((FACETS_PER_AXIS + 1, FACETS_PER_AXIS + 1, 2))
        self.facets = QuadMesh(vertices, transform=self.ax.transData, zorder=2, **style)
        style = theme.style_markers(
            theme.green, 17, QUAIL_MARKER, markevery=[1], linestyle="-", linewidth=1
        )
        self._target = Line2D([], [], transform=self.ax.transData, zorder=3, **style)
        self._target.set_label("_" if run.truth is None else "quail")
        figure.add_artist(self.facets)
        figure.add_artist(self._target)
        self._caption = figure.text(0.975, 0.835, "", size=11, ha="right", color=theme.orange)
        self._mean_charts = [_MeanChart(figure, theme, run, axis) for axis in (0, 1)]
        self.animated_artists += [self.facets, self._target, self._caption]
        self.animated_artists += [line for chart in self._mean_charts for line in chart.lines]
        add_legend(figure, [self._target, *self._mean_charts[0].lines])

    def show_frame(self, frame_index: int, beliefs: Sequence[Belief], throw: Throw | None) -> None:
        run, belief = self.runs[0], beliefs[0]
        focus_points = run.compute_focus_points(frame_index, belief, throw)
        self._auto_zoom.fit_points(focus_points, close_up=throw is not None)
        viewport = self._auto_zoom.viewport
        self.ax.set(xlim=viewport[:2], ylim=viewport[2:])
        for axis in (self.ax.xaxis, self.ax.yaxis):
            has_long_labels = set_linear_ticks(axis, 1.8)
            axis.labelpad = 12 if has_long_labels else 4
        self._update_facets(belief, viewport)
        # The target is a vertical line with its marker on top. It has no points while hidden.
        x, y = run.get_true_path(frame_index, throw)[-1:].repeat(2, axis=0).T
        set_points(
            self._target,
            self._project_points(x, y, np.linspace(0, TARGET_MARKER_HEIGHT, len(x)))[:, :2],
        )
        for chart in self._mean_charts:
            chart.show_frame(frame_index, run.is_truth_visible(throw))
        self._caption.set_text(describe_throw(throw) if throw else "")

    def get_background_key(self) -> Hashable:
        return self._auto_zoom.viewport, self._max_density

    def _update_facets(self, belief: Belief, viewport: Extent) -> None:
        left, right, bottom, top = viewport
        vertex_count = FACETS_PER_AXIS + 1
        mass = belief.point_mass.rasterize(viewport, (vertex_count, vertex_count))
        density = mass * mass.size / ((right - left) * (top - bottom))
        self._rescale_z_axis(density.max())
        xs, ys = np.linspace(left, right, vertex_count), np.linspace(bottom, top, vertex_count)
        x, y = np.meshgrid(xs, ys)
        projected = self._project_points(x, y, density / self._max_density)
        # Painter's algorithm: the farthest row, at the largest y, is drawn first.
        np.asarray(self.facets.get_coordinates())[:] = projected[::-1, :, :2]
        levels = mass / mass.max()
        facet_levels = (levels[:-1, :-1] + levels[:-1, 1:] + levels[1:, :-1] + levels[1:, 1:]) / 4
        corrected_levels = facet_levels[::-1].ravel() ** GAMMA
        colour_indices = (2 + corrected_levels * (HEAT_LEVELS - 2.01)).astype(int)
        self.facets.set_facecolor(self.theme.heat_colours[colour_indices] / 255)

    def _rescale_z_axis(self, peak_density: float) -> None:
        if MIN_PEAK_FRACTION * self._max_density <= peak_density <= self._max_density:
            return
        ticks = MaxNLocator(3, steps=[1, 2, 5, 10]).tick_values(0, Z_HEADROOM * peak_density)
        self._max_density = float(ticks[-1])
        self.ax.set_zticks(np.divide(ticks, self._max_density), [f"{tick:.3g}" for tick in ticks])

    def _project_points(self, x: Array, y: Array, z: Array) -> Array:
        """Apply the perspective projection. Returns screen x, screen y and depth, (..., 3)."""
        homogeneous = np.stack([x, y, z, np.ones_like(z)], axis=-1) @ self.ax.get_proj().T
        return homogeneous[..., :3] / homogeneous[..., 3:]


class _MeanChart:
    """The posterior mean of x (`axis` 0) or y (1) over time, with ±2σ and any ground truth."""

    def __init__(self, figure: FigureLike, theme: Theme, run: FrameData, axis: int) -> None:
        rectangle = 0.655, (0.52, 0.17)[axis], 0.32, 0.29
        ax = figure.add_axes(rectangle, ylabel="xy"[axis], xlabel="squawk" if axis else "")
        configure_step_axis(ax, len(run.steps), run.has_motion)
        self._step_counts = np.array(run.frame_steps[1:])
        self._means = run.means[1:, axis]
        half_widths = 2 * np.sqrt(run.variances[1:, axis])
        self._lower, self._upper = self._means - half_widths, self._means + half_widths
        series = [self._lower, self._upper]
        self._truth_lines: list[Line2D] = []
        if run.true_positions is not None:
            truth = run.true_positions[1:, axis]
            series.append(truth)
            self._truth_lines = ax.plot(self._step_counts, truth, color=theme.green, label="truth")
        margin = 0.05 * np.ptp(series) or 1
        ax.set_ylim(np.min(series) - margin, np.max(series) + margin)
        set_linear_ticks(ax.yaxis, 2.5)
        ax.grid(True)
        label = "± 2 standard deviations"
        (self._band_line,) = ax.plot([], [], "--", color=theme.blue, linewidth=1, label=label)
        (self._mean_line,) = ax.plot([], [], color=theme.foreground, label="mean")
        self.lines = [*self._truth_lines, self._mean_line, self._band_line]  # in legend order

    def show_frame(self, frame_index: int, is_truth_visible: bool) -> None:
        for line in self._truth_lines:
            line.set_visible(is_truth_visible)
        steps = self._step_counts[:frame_index]
        lower, upper = self._lower[:frame_index], self._upper[:frame_index]
        self._mean_line.set_data(steps, self._means[:frame_index])
        self._band_line.set_data(np.r_[steps, np.nan, steps], np.r_[lower, np.nan, upper])


def add_3d_axes(
    figure: FigureLike,
    theme: Theme,
    rectangle: tuple[float, float, float, float],
    elevation: float,
    azimuth: float,
) -> Axes3D:
    """Add themed 3D axes that draw artists by `zorder`, not by depth. Angles are in degrees."""
    ax: Axes3D = figure.add_axes(
        rectangle, projection="3d", computed_zorder=False, facecolor=theme.figure_background
    )
    ax.view_init(elevation, azimuth)
    ax.set_box_aspect((1, 1, 0.7))
    for axis in (ax.xaxis, ax.yaxis, ax.zaxis):
        axis.set_pane_color(theme.axes_background)
        axis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    ax.tick_params(pad=0, labelsize=9)
    ax.set_zticks([])
    return ax
