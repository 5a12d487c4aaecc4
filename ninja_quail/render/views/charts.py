"""Static charts: a parameter sweep, a sensor layout's error bound, and a parameter's posterior."""

from collections.abc import Sequence
from itertools import cycle

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.container import ErrorbarContainer
from matplotlib.ticker import PercentFormatter

from ..._utils import checks
from ..._utils.arrays import Array, Pair
from ...experiments.bounds import error_map
from ...experiments.learning import Learned
from ...experiments.sweeps import Sweep
from ...grid import Grid
from ...sensors import Sensor
from ..animation import StaticFigure
from ..panels.belief import BeliefPanel
from ..panels.markers import add_legend, set_points
from ..sensor_geometry import get_sensor_positions
from ..theme import SERIES_MARKERS, FigureLike, Style, Theme, find_font_families, set_log_ticks

MAX_SWEEP_TICKS = 8
MIN_LOG_AXIS_RATIO = 8  # swept values are on a logarithmic axis if max / min is at least this
ERROR_COLOUR_RANGE = 10  # by default, an error map's colours span this multiple of its minimum


class SweepChart(StaticFigure):
    """RMSE, 95% coverage, hit rate and any stopping time of each filter, against the parameter."""

    def __init__(self, figure: FigureLike, theme: Theme, sweep: Sweep) -> None:
        super().__init__(figure, theme)
        rows = sweep.rows
        filter_names = list(dict.fromkeys(row["filter"] for row in rows))
        self.title = f"{rows[0]['trials']:,} hunts for each value of {sweep.knob}"
        titles = ["Error (rms)", "Quail inside the 95% region", "Shuriken hits"]
        if any(row["mean_squawks_error"] for row in rows):  # runs stop at a confidence threshold
            titles = ["Error (rms)", "Inside the 95% region", "Shuriken hits", "Squawks needed"]
        margins = {"left": 0.065, "right": 0.98, "bottom": 0.2, "top": 0.8, "wspace": 0.33}
        self._axes = figure.subplots(1, len(titles), gridspec_kw=margins)
        error_ax, coverage_ax, hit_ax = self._axes[:3]
        x, tick_labels = _compute_ticks([row[sweep.knob] for row in rows[:: len(filter_names)]])
        order = np.argsort(x)
        self._x = x[order]

        handles = []
        colours = cycle((theme.orange, *theme.rival_colours))
        for name, colour, marker in zip(filter_names, colours, cycle(SERIES_MARKERS)):
            filter_rows = [row for row in rows if row["filter"] == name]
            columns = {
                key: np.array([filter_rows[index][key] for index in order], dtype=object)
                for key in filter_rows[0]
            }
            handle = self._plot_metrics(columns, {"color": colour, "marker": marker})
            handle.set_label(f"{name} filter, ± 1 standard error")
            handles.append(handle)
            # The rates that the filter itself predicts.
            predicted_colour = theme.blue if len(filter_names) == 1 else colour
            style: Style = {"color": predicted_colour, "linestyle": "--", "marker": "_"}
            coverage_ax.plot(self._x, columns["mass95"], **style)
            predicted = hit_ax.plot(self._x, columns["hit_probability"], label="claimed", **style)
        handles += predicted
        if None not in columns["bound"]:
            style = {"color": theme.foreground, "label": "theoretical bound"}
            handles += error_ax.plot(self._x, columns["bound"], ":", **style)

        sorted_labels = [tick_labels[index] for index in order]
        for ax, title in zip(self._axes, titles, strict=True):
            ax.set(title=title, xlabel=sweep.knob)
            self._format_axes(ax, sorted_labels, is_rate=ax in (coverage_ax, hit_ax))
        add_legend(figure, handles, handlelength=2.2, ncols=min(len(handles), 5), fontsize=9)

    def _plot_metrics(self, columns: dict[str, Array], style: Style) -> ErrorbarContainer:
        """Plot one filter's metrics with their standard errors, and return a legend handle."""
        trial_count = columns["trials"][0]
        rates = [columns[key].astype(float) for key in ("coverage95", "hit_rate")]
        metrics = [
            (columns["rmse"], columns["rmse_error"]),
            *((rate, np.sqrt(rate * (1 - rate) / trial_count)) for rate in rates),
            (columns["mean_squawks"], columns["mean_squawks_error"]),
        ]
        containers = [
            ax.errorbar(self._x, values, standard_errors, markersize=5, capsize=3, **style)
            for ax, (values, standard_errors) in zip(self._axes, metrics, strict=False)
        ]
        return containers[0]

    def _format_axes(self, ax: Axes, tick_labels: list[str], is_rate: bool) -> None:
        interval = 1 + len(tick_labels) // MAX_SWEEP_TICKS
        families = find_font_families("".join(tick_labels))
        ax.set_xticks(self._x[::interval], tick_labels[::interval], family=families)
        ax.grid(True)
        ax.margins(x=0.12)
        ax.set_ylim(0, 1.03 if is_rate else 1.1 * ax.get_ylim()[1])
        if is_rate:
            ax.yaxis.set_major_formatter(PercentFormatter(1))


def _compute_ticks(values: list[object]) -> tuple[Array, list[str]]:
    """Return the x position and label of each swept value. Non-numeric ones are evenly spaced."""
    if not all(type(value) in (int, float) for value in values):
        return np.arange(len(values)), [str(value) for value in values]
    numbers = np.array(values, dtype=float)
    is_logarithmic = numbers.min() > 0 and numbers.max() >= MIN_LOG_AXIS_RATIO * numbers.min()
    return np.log(numbers) if is_logarithmic else numbers, [f"{value:g}" for value in numbers]


def plot_error_map(
    ax: Axes, theme: Theme, grid: Grid, sensors: Sequence[Sensor], limits: Pair | None
) -> list[Artist]:
    """Draw `error_map` on a logarithmic, reversed colour map, so that small errors stand out."""
    errors = error_map(grid, sensors)
    if limits is None:
        finite_errors = errors[np.isfinite(errors)]
        min_error = float(finite_errors.min()) if len(finite_errors) else 1.0
        limits = min_error, min_error * ERROR_COLOUR_RANGE
    low, high = checks.require_positive_pair("limits", limits)
    if not low < high:
        raise checks.build_error("limits", "(low, high) with low < high", limits)
    panel = BeliefPanel(ax, theme, grid)
    clipped = np.minimum(errors, 2 * high)
    style: Style = {"origin": "lower", "extent": grid.extent, "zorder": 0.8}
    image = ax.imshow(clipped, cmap=theme.colour_map.reversed(), norm=LogNorm(low, high), **style)
    colour_bar_ax = ax.inset_axes((1.02, 0, 0.04, 1))
    colour_bar = ax.figure.colorbar(image, cax=colour_bar_ax, label="least error (rms)")
    set_log_ticks(colour_bar.ax.yaxis, low, high)
    levels = [
        level
        for level in colour_bar.get_ticks()
        if np.nanmin(clipped) < level < min(high, np.nanmax(clipped))
    ]
    if levels and min(grid.shape) > 1:
        contours = ax.contour(
            grid.xs, grid.ys, clipped, levels, colors=theme.foreground, linewidths=0.6
        )
        ax.clabel(contours, fmt="%g", fontsize=8)
    sensor_markers = panel.add_markers("sensor", theme.blue, 12, "^", zorder=5, clip_on=False)
    set_points(sensor_markers, get_sensor_positions(sensors))
    return [image, sensor_markers]


class LearnedChart(StaticFigure):
    """The posterior of a scenario parameter, with its true value if `truth` is given."""

    def __init__(
        self, figure: FigureLike, theme: Theme, learned: Learned, truth: float | None
    ) -> None:
        super().__init__(figure, theme)
        self.title = f"Learning {learned.knob} from the squawks alone"
        ax = figure.add_axes((0.08, 0.18, 0.89, 0.68))
        ax.grid(True)
        artists = plot_learned(ax, theme, learned)
        if truth is not None:
            label = f"the scenario's value, {truth:g}"
            artists.append(ax.axvline(truth, color=theme.green, linestyle="--", label=label))
        add_legend(figure, artists)


def plot_learned(ax: Axes, theme: Theme, learned: Learned) -> list[Artist]:
    """Plot a parameter's posterior, relative to its peak, with its mode and 90% interval."""
    values = learned.values
    posterior = learned.probability / learned.probability.max()
    low, high = learned.interval(0.9)
    inside = (values >= low) & (values <= high)
    band_style: Style = {"alpha": 0.3, "label": f"90% interval, {low:.3g} to {high:.3g}"}
    artists: list[Artist] = [
        *ax.plot(values, posterior, color=theme.orange, label="posterior"),
        ax.fill_between(values[inside], posterior[inside], color=theme.orange, **band_style),
        ax.axvline(learned.best, color=theme.blue, label=f"best value, {learned.best:.3g}"),
    ]
    ax.set(xlabel=learned.knob, ylabel="posterior, relative to its peak", ylim=(0, 1.05))
    spans_a_decade = values[-1] > 10 * values[0] > 0
    if spans_a_decade and not np.allclose(np.diff(values, 2), 0):
        ax.set_xscale("log")
        set_log_ticks(ax.xaxis, values[0], values[-1])
    return artists
