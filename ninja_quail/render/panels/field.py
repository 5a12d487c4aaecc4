"""A run on its grid: the belief, measurements, sensors, ground truth, rivals and throw."""

from collections.abc import Sequence
from itertools import cycle

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from ..._utils.arrays import Array
from ...belief import Belief
from ...densities.queries import Raster
from ...distributions.base import Measurement
from ...grid import Extent, Grid
from ...sensors import PositionSensor, Sensor
from ...shuriken import Throw
from ...substeps import CoefficientField
from ..frame_data import FrameData, decimate_path
from ..sensor_geometry import (
    compute_likelihood_region,
    compute_measurement_curves,
    get_sensor_name,
    get_sensor_positions,
    has_closed_form_locus,
    join_curves,
    trace_circle,
)
from ..theme import QUAIL_MARKER, SERIES_DASHES, SHURIKEN_MARKER, Style, Theme
from .belief import AutoZoom, BeliefPanel
from .markers import MobileSensorMarkers, Panel, ParticleMarkers, PinMarker, set_points

MAX_LIKELIHOOD_REGIONS = 4  # per step, for the measurements that have no closed-form locus

# The quiver plot of the drift field.
ARROWS_PER_ROW = 15
MAX_ARROW_FRACTION = 0.8  # of the spacing between arrows
ARROWHEAD_FRACTION = 0.3  # of its arrow's length
ARROWHEAD_ROTATION = np.exp(2.7j)  # from the shaft to one side of the head, as a complex factor


class FieldPanel(BeliefPanel):
    """The first of `runs` in full, with the others drawn over it as rivals."""

    def __init__(self, ax: Axes, theme: Theme, runs: Sequence[FrameData]) -> None:
        run = runs[0]
        super().__init__(ax, theme, run.grid, not run.is_discrete, run.options.cells)
        self.runs = runs
        self.auto_zoom = AutoZoom(run.grid)

        # Artists are created in legend order, and are labelled only if this run uses them.
        has_truth = run.truth is not None
        thin: Style = {"linewidth": 1, "zorder": 2}
        hairline: Style = {"linewidth": 0.7, "zorder": 1.5}
        label = _select_label("particles, sized by weight", run.last_belief.points is not None)
        self.add_markers(label, theme.foreground, 4)  # only a legend entry
        label = _select_label("quail", has_truth)
        self.target = PinMarker(self, label, theme.green, QUAIL_MARKER, 19, side=-1)
        label = _select_label("its trail", has_truth and run.has_motion)
        self.true_path = self.add_line(label, color=theme.green, **thin)
        label = _select_label("means so far", run.has_motion and not has_truth)
        self.estimated_path = self.add_line(label, color=theme.muted, **thin)
        label = _select_label("current", run.drift_field is not None)
        self.drift_arrows = self.add_line(label, color=theme.wall, **hairline)
        label = _select_label("possible paths", run.sample_paths is not None)
        self.sample_paths = self.add_line(label, color=theme.yellow, alpha=0.55, **hairline)
        self.measurements = MeasurementMarkers(self, run)
        label = _select_label("his way", run.sensor_paths.size > 0)
        self.mobile_sensors = MobileSensorMarkers(self, theme.blue, label)
        self.throw_circle = self.add_line(color=theme.orange, linewidth=1.8, zorder=5.5)
        label = _select_label("shuriken", run.throw is not None and not run.page_steps)
        self.throw_marker = PinMarker(self, label, theme.orange, SHURIKEN_MARKER, 22, side=1)
        self._rivals = [
            _RivalOverlay(self, rival, colour, dashes)
            for rival, colour, dashes in zip(
                runs[1:], cycle(theme.rival_colours), cycle(SERIES_DASHES)
            )
        ]

    def show_frame(
        self,
        frame_index: int,
        beliefs: Sequence[Belief],
        throw: Throw | None,
        focus_points: Array | None = None,
    ) -> None:
        """Update the artists. `beliefs` has one entry per run.

        `focus_points`, (count, 2), replaces the points that the viewport would otherwise follow.
        """
        run, *rivals = self.runs
        belief, *rival_beliefs = beliefs
        close_up = throw is not None and focus_points is None
        if focus_points is None:
            focus_points = np.vstack(
                [
                    run.compute_focus_points(frame_index, belief, throw),
                    *(rival_belief.mean for rival_belief in rival_beliefs),
                    *(rival.get_sensor_paths(frame_index)[-1] for rival in rivals),
                ]
            )
        self.auto_zoom.fit_points(focus_points, close_up)
        self.set_viewport(self.auto_zoom.viewport)
        self.show_belief(belief)
        self.measurements.show_step(run, run.frame_steps[frame_index], self.viewport)
        arrows: ArrayLike = (
            _trace_drift_arrows(run.drift_field, self.viewport) if run.drift_field else []
        )
        set_points(self.drift_arrows, arrows)
        self._show_paths(run, frame_index, throw)
        for overlay, rival, rival_belief in zip(self._rivals, rivals, rival_beliefs, strict=True):
            sensor_paths = rival.get_sensor_paths(frame_index)
            is_duplicate = np.array_equal(rival.sensor_paths, run.sensor_paths)
            overlay.show_belief(rival_belief, sensor_paths[:0] if is_duplicate else sensor_paths)
        self.throw_marker.set_position(throw.aim if throw else [])
        circle: ArrayLike = trace_circle(throw.aim, throw.radius, belief.mean) if throw else []
        set_points(self.throw_circle, circle)

    def _show_paths(self, run: FrameData, frame_index: int, throw: Throw | None) -> None:
        sample_paths = run.get_sample_paths(frame_index)
        set_points(self.sample_paths, join_curves(sample_paths) if sample_paths else [])
        true_path = run.get_true_path(frame_index, throw)
        self.target.set_position(true_path[-1:])
        set_points(self.true_path, decimate_path(true_path) if run.has_motion else [])
        shows_means = run.has_motion and run.truth is None
        set_points(self.estimated_path, run.means[1 : frame_index + 1] if shows_means else [])
        self.mobile_sensors.show_paths(run.get_sensor_paths(frame_index))


class MeasurementMarkers:
    """A time step's measurements and sensor positions, and the recent position measurements."""

    def __init__(self, panel: Panel, run: FrameData) -> None:
        colour = panel.theme.blue
        sensor_names = dict.fromkeys(
            get_sensor_name(sensor) for sensor in run.sensors if has_closed_form_locus(sensor)
        )
        has_points = "position" in sensor_names
        curve_names = [name for name in sensor_names if name != "position"]
        has_regions = not all(map(has_closed_form_locus, run.sensors))
        has_stations = any(hasattr(sensor, "at") for sensor in run.sensors)

        label = _select_label("squawks", has_points)
        self.history = panel.add_markers(label, colour, 3.5, markeredgewidth=0, zorder=2)
        style: Style = {"markeredgecolor": panel.theme.foreground, "markeredgewidth": 1.3}
        style |= {"zorder": 5, "clip_on": False}
        label = _select_label("newest squawk", has_points)
        self.latest = panel.add_markers(label, colour, 9, **style)
        label = _select_label("out of view", has_points)
        self.off_screen = panel.add_markers(label, colour, 9, **style, markerfacecolor="none")
        label = "readings" if len(curve_names) > 1 else "".join(curve_names)
        self.curves = panel.add_line(label, color=colour, linewidth=1, zorder=2.5)
        label = _select_label("fits the reading", has_regions)
        self.stipple = panel.add_markers(label, colour, 1.8, markeredgewidth=0, zorder=2.5)
        label = _select_label("ninja", has_stations or run.sensor_paths.size > 0)
        self.sensors = panel.add_markers(label, colour, 11, "^", zorder=5)

    def show_step(self, run: FrameData, step_count: int, viewport: Extent) -> None:
        set_points(self.history, run.get_recent_measured_positions(step_count))
        # A measurement outside the viewport is drawn on its border, as a hollow marker.
        latest = np.reshape(run.get_measured_positions(step_count), (-1, 2))
        clipped = np.clip(latest, viewport[::2], viewport[1::2])
        is_inside = (clipped == latest).all(axis=1)
        set_points(self.latest, clipped[is_inside])
        set_points(self.off_screen, clipped[~is_inside])
        non_position_measurements = [
            (sensor, value)
            for sensor, value in run.get_measurements(step_count)
            if not isinstance(sensor, PositionSensor)
        ]
        self._show_loci(non_position_measurements, run.grid, viewport)
        # The prior's frame shows the sensors of the first step.
        measurements = run.get_measurements(max(step_count, 1))
        stations = [sensor for sensor, _ in measurements if hasattr(sensor, "at")]
        set_points(self.sensors, get_sensor_positions(stations) if stations else [])

    def hide_measurements(self) -> None:
        """Hide everything except the sensor positions."""
        for line in (self.history, self.latest, self.off_screen, self.curves, self.stipple):
            line.set_visible(False)

    def _show_loci(
        self, measurements: Sequence[tuple[Sensor, Measurement]], grid: Grid, viewport: Extent
    ) -> None:
        if not measurements:
            set_points(self.curves, [])
            set_points(self.stipple, [])
            return
        without_locus = [pair for pair in measurements if not has_closed_form_locus(pair[0])]
        regions = [
            compute_likelihood_region(sensor, value, grid, viewport)
            for sensor, value in without_locus[:MAX_LIKELIHOOD_REGIONS]
        ]
        curves = compute_measurement_curves(measurements, viewport)
        set_points(self.curves, np.vstack([curves, *(contour for contour, _ in regions)]))
        set_points(self.stipple, np.vstack([stipple for _, stipple in regions]) if regions else [])


class _RivalOverlay:
    """Another estimator's mean and mobile sensors, with its 95% region or else its particles."""

    def __init__(self, panel: BeliefPanel, run: FrameData, colour: str, dashes: object) -> None:
        self._panel = panel
        self._mobile_sensors = MobileSensorMarkers(panel, colour)
        if run.last_belief.points is None:
            style: Style = {"color": colour, "linewidth": 1.5, "linestyle": dashes, "zorder": 4}
            self._region = panel.add_line(run.label, **style)
        else:
            self._region = panel.add_markers(f"{run.label}, sized by weight", colour, 4)
        self._mean = panel.add_markers("", colour, 7, "X", zorder=6.5)
        self._particles = ParticleMarkers(panel, colour)

    def show_belief(self, belief: Belief, sensor_paths: Array) -> None:
        self._mobile_sensors.show_paths(sensor_paths)
        set_points(self._mean, belief.mean)
        self._particles.show_belief(belief)
        if belief.points is None:
            raster = Raster(belief.point_mass, self._panel.viewport, 4 * self._panel.ax.bbox.width)
            set_points(self._region, raster.trace_outline())


def _select_label(label: str, is_used: bool) -> str:
    """Return `label`, or the empty label that keeps an unused artist out of the legend."""
    return label if is_used else ""


def _trace_drift_arrows(drift_field: CoefficientField, viewport: Extent) -> Array:
    """Return a quiver plot as one polyline, (points, 2), with NaN between the arrows.

    Arrow lengths are relative to the maximum drift on the whole grid.
    """
    left, right, bottom, top = viewport
    spacing = (right - left) / ARROWS_PER_ROW
    xs = np.arange(left + spacing / 2, right, spacing)
    ys = np.arange(bottom + spacing / 2, top, spacing)
    x, y = np.meshgrid(xs, ys)
    _, drift_x, drift_y = drift_field.evaluate(x, y)
    has_drift = (drift_x != 0) | (drift_y != 0)
    scale = MAX_ARROW_FRACTION * spacing / (max(drift_field.max_drift) or 1)
    # Vectors are complex numbers x + iy.
    shafts = (drift_x + 1j * drift_y)[has_drift] * scale
    tips = (x + 1j * y)[has_drift] + shafts / 2
    head_left = tips + shafts * ARROWHEAD_FRACTION * ARROWHEAD_ROTATION
    head_right = tips + shafts * ARROWHEAD_FRACTION * ARROWHEAD_ROTATION.conjugate()
    vertices = np.column_stack([tips - shafts, tips, head_left, tips, head_right, tips * np.nan])
    return np.column_stack([vertices.real.ravel(), vertices.imag.ravel()])
