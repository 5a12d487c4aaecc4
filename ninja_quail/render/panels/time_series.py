"""Time series of a run: the estimation error, and the probability of each behaviour mode."""

import math
from collections.abc import Sequence
from itertools import chain, cycle, pairwise
from typing import NamedTuple

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from ..._utils.arrays import Array, Pair
from ..frame_data import FrameData
from ..options import MAX_FRAMES
from ..theme import SERIES_MARKERS, Style, Theme, apply_font_fallback, set_log_ticks

# The y range of the strip of true modes, above the probabilities, which span 0 to 1.
TRUTH_STRIP_BOTTOM, TRUTH_STRIP_TOP = 1.08, 1.26


class _ErrorCurve(NamedTuple):
    step_counts: Array
    values: Array
    depends_on_truth: bool


class _ColouredRectangle(NamedTuple):
    vertices: list[Pair]
    colour: str


class ErrorPanel:
    """The predicted RMS error of each run and, given ground truth, its actual error.

    By default the first run is highlighted and the top is left free for a legend. With
    `equal_rank`, all runs are styled alike and no space is left.
    """

    def __init__(
        self, ax: Axes, theme: Theme, runs: Sequence[FrameData], equal_rank: bool = False
    ) -> None:
        self.ax = ax
        self.limits: tuple[float, ...] = ()  # the maximum step count, and the y range
        self.animated_artists: list[Line2D] = []
        legend_inches = 0 if equal_rank else 0.38 + 0.22 * min(len(runs), 5)
        self._fraction_below_legend = max(1 - legend_inches * ax.figure.dpi / ax.bbox.height, 0.5)
        ax.set(yscale="log", xlabel="squawk", ylabel="distance")
        ax.grid(True)
        primary_then_rivals = chain([theme.orange], cycle(theme.rival_colours))
        colours = cycle(theme.series_colours) if equal_rank else primary_then_rivals
        has_rivals = len(runs) > 1
        for run, colour, marker in zip(runs, colours, cycle(SERIES_MARKERS)):
            is_primary = run is runs[0]
            end_marker: Style = {"markevery": [-1], "marker": marker, "markersize": 5}
            predicted_label = "stated uncertainty (rms)" if is_primary else "_"
            if run.errors is not None:
                label = f"error: {run.label}" if has_rivals else "error of the mean"
                self.animated_artists += ax.plot([], [], color=colour, label=label, **end_marker)
                end_marker = {}
            elif has_rivals:
                predicted_label = f"stated uncertainty: {run.label}"
            predicted_colour = theme.blue if is_primary and not equal_rank else colour
            self.animated_artists += ax.plot(
                [], [], "--", color=predicted_colour, label=predicted_label, **end_marker
            )
        self.load_runs(runs)

    def load_runs(self, runs: Sequence[FrameData]) -> None:
        """Replace the data, and fit the axes to it."""
        # The prior is omitted: it would stretch the y axis, and a logarithmic x axis has no 0.
        self._curves = [
            _ErrorCurve(np.array(run.frame_steps[1:]), values[1:], values is run.errors)
            for run in runs
            for values in (run.errors, run.predicted_rmse)
            if values is not None
        ]
        low, high = self._compute_y_range(runs)
        self._y_min = low * 0.9
        max_step_count = max(len(run.steps) for run in runs)
        limits = max_step_count, self._y_min, high
        if limits != self.limits:
            self.limits = limits
            configure_step_axis(self.ax, max_step_count, runs[0].has_motion)
            self.ax.set_ylim(self._y_min, high)
            is_short = self.ax.bbox.height < 1.5 * self.ax.figure.dpi
            set_log_ticks(self.ax.yaxis, low, high, sparse=is_short)

    def show_frame(self, frame_index: int, is_truth_visible: bool = True) -> None:
        for line, curve in zip(self.animated_artists, self._curves, strict=True):
            values = np.maximum(curve.values[:frame_index], self._y_min)
            line.set_data(curve.step_counts[:frame_index], values)
            line.set_visible(frame_index > 0 and (is_truth_visible or not curve.depends_on_truth))

    def _compute_y_range(self, runs: Sequence[FrameData]) -> Pair:
        """Return the limits of the y axis, rounded outwards to half decades."""
        series = [curve.values for curve in self._curves]
        max_value = max(*(values.max() for values in series), 1e-12)

        def find_min_positive(values: Array) -> float:
            return values.min(where=values > 0, initial=max_value)

        # Neither an error that is near 0 by chance nor a collapsed belief may stretch the axis.
        min_predicted = min(find_min_positive(run.predicted_rmse) for run in runs)
        median_errors = [np.median(run.errors[1:]) for run in runs if run.errors is not None]
        low = max(
            min(map(find_min_positive, series)),
            min_predicted / 30,
            max_value * 1e-9,
            min(median_errors, default=0) / 1000,
        )
        # The last two thirds of each curve stay below the legend in the top right corner.
        late_max = max(low, *(values[len(values) // 3 :].max() for values in series))
        high = max(2 * max_value, low * (late_max / low) ** (1 / self._fraction_below_legend))
        low_exponent = math.floor(2 * math.log10(low)) / 2
        high_exponent = math.ceil(2 * math.log10(high)) / 2
        return 10**low_exponent, 10**high_exponent


class ModeProbabilityPanel:
    """A stacked bar chart of the mode probabilities, below a strip of the true modes if known."""

    def __init__(self, ax: Axes, theme: Theme, run: FrameData) -> None:
        self.ax = ax
        names = list(run.last_belief.behaviours)
        self._colours = dict(zip(names, cycle(theme.fill_colours)))
        self._bars = PolyCollection([], linewidths=0, antialiaseds=False, zorder=2)
        ax.add_collection(self._bars)
        self.animated_artists: list[Artist] = [self._bars]
        has_truth = bool(set(run.true_behaviours or ()) & set(names))
        ticks: dict[float, str] = {0: "0", 1: "100%"}
        if has_truth:
            ticks[(TRUTH_STRIP_BOTTOM + TRUTH_STRIP_TOP) / 2 + 0.05] = "truth"
        ax.set(xlabel="squawk", ylim=(0, TRUTH_STRIP_TOP if has_truth else 1))
        ax.set_yticks(list(ticks), list(ticks.values()), size=8.5)
        self.load_run(run)
        if len(names) <= len(theme.fill_colours):  # with more modes, the colours repeat
            legend = ax.legend(
                [Patch(color=colour) for colour in self._colours.values()],
                [f"chance of {names[0]}", *map(str, names[1:])],
                loc="lower left",
                bbox_to_anchor=(0, 1),
                ncols=4,
                fontsize=9,
                handlelength=1,
                borderpad=0,
                columnspacing=1,
                labelspacing=0,
            )
            apply_font_fallback(legend.get_texts())

    def load_run(self, run: FrameData) -> None:
        """Precompute a column of rectangles for each frame: one per mode, and one for the truth."""
        configure_step_axis(self.ax, len(run.steps), run.has_motion)
        self._probability_columns: list[list[_ColouredRectangle]] = []
        self._truth_columns: list[list[_ColouredRectangle]] = []
        for frame_index, (left, right) in enumerate(pairwise(run.frame_steps), start=1):
            tops = np.cumsum(run.mode_probabilities[frame_index])
            bars = zip([0, *tops], tops, self._colours.values(), strict=False)
            self._probability_columns.append([_build_rectangle(left, right, *bar) for bar in bars])
            true_mode = run.true_behaviours and run.true_behaviours[right - 1]
            self._truth_columns.append(
                [
                    _build_rectangle(left, right, TRUTH_STRIP_BOTTOM, TRUTH_STRIP_TOP, colour)
                    for name, colour in self._colours.items()
                    if name == true_mode
                ]
            )

    def show_frame(self, frame_index: int, is_truth_visible: bool) -> None:
        truth_columns = self._truth_columns[:frame_index] if is_truth_visible else []
        rectangles = list(chain(*truth_columns, *self._probability_columns[:frame_index]))
        self._bars.set_verts([rectangle.vertices for rectangle in rectangles])
        self._bars.set_facecolor([rectangle.colour for rectangle in rectangles])


def configure_step_axis(ax: Axes, step_count: int, has_motion: bool) -> None:
    """Set the x axis to the time steps. It is logarithmic if the frames are spaced that way."""
    if step_count > MAX_FRAMES and not has_motion:
        ax.set(xscale="log", xlim=(1, step_count * 1.1))
        set_log_ticks(ax.xaxis, 1, step_count * 10)
    else:
        ax.set(xscale="linear", xlim=(0, step_count * 1.02 + 0.1))
        ax.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))


def _build_rectangle(
    left: float, right: float, bottom: float, top: float, colour: str
) -> _ColouredRectangle:
    return _ColouredRectangle([(left, bottom), (right, bottom), (right, top), (left, top)], colour)
