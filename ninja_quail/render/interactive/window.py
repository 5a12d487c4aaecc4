"""The live window: the flat view with playback controls and a slider for each numeric knob."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any, Unpack, cast

import matplotlib.pyplot as plt
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backend_bases import Event, KeyEvent
from matplotlib.figure import SubFigure
from matplotlib.widgets import Button, Slider

from ..._utils import checks
from ..._utils.output import HuntKeywords
from ...experiments.knobs import KnobParameter
from ...filters import FilterLike
from ...scenario import Scenario
from .. import save_hunt
from ..options import split_keywords
from ..theme import Style, find_font_families, get_theme
from ..writers import DEFAULT_FPS, MAX_FPS, MIN_FPS
from .state import VALIDATION_ERRORS, InteractiveDisplay, InteractiveState

# In inches.
DISPLAY_WIDTH, DISPLAY_HEIGHT = 9.6, 5.4
CONTROL_ROW_HEIGHT = 0.3
# Matplotlib's default key bindings for these actions would corrupt the figure.
DISABLED_KEYMAPS = "xscale", "yscale", "grid", "grid_minor"
FRAME_OFFSETS_BY_KEY = {"left": -1, "right": 1, "home": -math.inf, "end": math.inf}


def show_live_window(
    function: Callable[..., Scenario],
    *,
    knobs: Mapping[str, object] | None = None,
    seed: int = 0,
    filters: Sequence[FilterLike] = ("grid",),
    out: Path | None = None,
    **options: Unpack[HuntKeywords],
) -> None:
    """Open a `LiveWindow` with these arguments, and block until it is closed."""
    # The first figure initializes pyplot's backend, which may set rcParams, as a notebook's does.
    # Inside the theme's context they would be reverted, and the notebook's plots would not show.
    probe_figure = plt.figure()
    toolkit = probe_figure.canvas.required_interactive_framework
    plt.close(probe_figure)
    if not toolkit:
        raise ValueError(
            "--live needs a display and a window toolkit such as Tk; found none. "
            "In a notebook, use nq.interact"
        )
    with get_theme(options.get("theme", "dark")).apply_style():
        empty_keymaps: dict[Any, Any] = {f"keymap.{name}": [] for name in DISABLED_KEYMAPS}
        plt.rcParams.update(empty_keymaps)
        window = LiveWindow(function, knobs, seed, filters, out, **options)
        plt.show()
        plt.close(window.figure)


class LiveWindow:
    """The matplotlib front end of an `InteractiveState`, which takes the first four arguments.

    The save button passes `options` to `save_hunt`. It writes `out` or, by default, a new file in
    `outputs/`.
    """

    def __init__(
        self,
        function: Callable[..., Scenario],
        knobs: Mapping[str, object] | None = None,
        seed: int = 0,
        filters: Sequence[FilterLike] = ("grid",),
        out: Path | None = None,
        **options: Unpack[HuntKeywords],
    ) -> None:
        # `OutputOptions` needs the path, so it is not built until the user saves.
        view_options, self._output_keywords = split_keywords(options)
        self._output_path = out
        self.state = InteractiveState(function, knobs, seed, filters, view_options)
        self.is_playing = False
        self._theme = get_theme(options.get("theme", "dark"))
        numeric_parameters = [
            parameter
            for name, parameter in self.state.parameters.items()
            if parameter.value_type in (int, float) and self.state.knobs[name] is not None
        ]
        # Two sliders per row, and space for the buttons and the message.
        self._row_count = math.ceil(len(numeric_parameters) / 2) + 2.6
        heights = DISPLAY_HEIGHT, CONTROL_ROW_HEIGHT * self._row_count
        self.figure = plt.figure("Ninja Quail", figsize=(DISPLAY_WIDTH, sum(heights)), dpi=100)
        self.canvas = self.figure.canvas
        subfigures = cast(Sequence[SubFigure], self.figure.subfigures(2, 1, height_ratios=heights))
        display_figure, self._control_figure = subfigures
        self.display = InteractiveDisplay(display_figure, self._theme, options.get("title"))
        self._control_artists: list[Artist] = []
        self._add_controls(numeric_parameters)
        fps = checks.require_number("fps", options.get("fps", DEFAULT_FPS), MIN_FPS, MAX_FPS)
        self._timer = self.canvas.new_timer(int(1000 / fps))
        self._timer.add_callback(self._advance_playback)
        blitter = self.display.blitter
        self.canvas.mpl_connect("key_press_event", self._handle_key_press)
        self.canvas.mpl_connect("resize_event", lambda _: blitter.invalidate_background())
        self.canvas.mpl_connect("close_event", lambda _: self._timer.stop())
        self._load_runs()

    def toggle_playback(self) -> None:
        """Play or pause. Playing from the last frame starts again at the first."""
        self._set_playing(not self.is_playing)
        must_rewind = self.is_playing and self.scrubber.val == 1
        self.scrubber.set_val(0 if must_rewind else self.scrubber.val)

    def step_frames(self, offset: float) -> None:
        """Pause, and move by `offset` frames, which may be infinite."""
        self._set_playing(False)
        self._seek_frame(self._frame_index + offset)

    def toggle_cells(self) -> None:
        self.state.set_cells_visible(not self.state.options.cells)
        self.rerun_scenario()

    def resample_target(self) -> None:
        self.state.resample_target()
        self.rerun_scenario()

    def rerun_scenario(self) -> None:
        try:
            self.state.run_scenario()
        except VALIDATION_ERRORS as error:
            self._show_message(str(error))
        else:
            self.message.set_text("")
            self._load_runs()

    def save_run(self) -> None:
        state = self.state
        name = state.function.__name__
        candidates = (Path("outputs", f"{name}_live_{index}.gif") for index in count(1))
        path = self._output_path or next(path for path in candidates if not path.exists())
        keywords = cast(HuntKeywords, {**vars(state.options), **self._output_keywords})
        self._show_message(f"saving {path} …")
        try:
            saved_path = save_hunt(state.hunt, path, rivals=state.rivals, **keywords)
            self._show_message(f"saved {saved_path}")
        except (ValueError, OSError) as error:
            self._show_message(str(error))

    @property
    def _frame_index(self) -> int:
        """The scrubber's value is a fraction, so that it survives a change of `frame_count`."""
        return round(self.scrubber.val * (self.display.view.frame_count - 1))

    def _seek_frame(self, frame_index: float) -> None:
        fraction = frame_index / (self.display.view.frame_count - 1)
        self.scrubber.set_val(min(max(fraction, 0), 1))

    def _handle_key_press(self, event: Event) -> None:
        key = cast(KeyEvent, event).key
        if key in FRAME_OFFSETS_BY_KEY:
            self.step_frames(FRAME_OFFSETS_BY_KEY[key])
        elif key == " ":
            self.toggle_playback()

    def _set_playing(self, is_playing: bool) -> None:
        self.is_playing = is_playing
        self.buttons["play"].label.set_text("pause" if is_playing else "play")
        if is_playing:
            self._timer.start()
        else:
            self._timer.stop()

    def _advance_playback(self) -> None:
        if self.scrubber.val == 1:
            self.toggle_playback()
        else:
            self._seek_frame(self._frame_index + 1)

    def _load_runs(self) -> None:
        label = "hide cells" if self.state.options.cells else "show cells"
        self.buttons["cells"].label.set_text(label)
        self.display.load_runs(self.state.runs)
        self._show_current_frame()

    def _show_current_frame(self) -> None:
        self.display.seek_frame(self._frame_index)
        self._redraw_canvas()

    def _show_message(self, text: str) -> None:
        self.message.set(text=text, family=find_font_families(text))
        self._redraw_canvas()

    def _redraw_canvas(self) -> None:
        self.display.draw_frame(self._control_artists)
        self.canvas.blit()

    def _add_controls(self, parameters: Sequence[KnobParameter]) -> None:
        self.sliders: dict[str, Slider] = {}
        for index, parameter in enumerate(parameters):
            row, column = divmod(index, 2)
            ax = self._add_control_axes(0.14 + 0.49 * column, 1.4 + row, 0.27)
            self.sliders[parameter.name] = self._add_knob_slider(ax, parameter)
        # The last frame would reveal a hidden target.
        initial_fraction = 0 if self.state.options.hide_quail else 1
        scrubber_ax = self._add_control_axes(0.225, 0.1, 0.39)
        self.scrubber = self._add_slider(scrubber_ax, "", 0, 1, initial_fraction)
        self.scrubber.valtext.set_visible(False)
        self.scrubber.on_changed(lambda _: self._show_current_frame())
        self.buttons = {
            "back": self._add_button("←", 0.02, 0.045, lambda: self.step_frames(-1)),
            "play": self._add_button("play", 0.072, 0.08, self.toggle_playback),
            "next": self._add_button("→", 0.159, 0.045, lambda: self.step_frames(1)),
            "cells": self._add_button("", 0.64, 0.107, self.toggle_cells),
            "new quail": self._add_button("new quail", 0.754, 0.107, self.resample_target),
            "save GIF": self._add_button("save GIF", 0.868, 0.107, self.save_run),
        }
        self.message = self._control_figure.text(
            0.02, 0.4 / self._row_count, "", color=self._theme.orange, size=10
        )
        changing_labels = self.buttons["play"].label, self.buttons["cells"].label
        self._control_artists += [self.message, *changing_labels]

    def _add_control_axes(self, left: float, row: float, width: float, height: float = 0.6) -> Axes:
        """`left` and `width` are figure fractions. `row`, from the top, and `height` are rows."""
        bottom = 1 - (row + 0.5 + height / 2) / self._row_count
        return self._control_figure.add_axes((left, bottom, width, height / self._row_count))

    def _add_button(
        self, label: str, left: float, width: float, callback: Callable[[], None]
    ) -> Button:
        style: Style = {"color": self._theme.border, "hovercolor": self._theme.border}
        ax = self._add_control_axes(left, 0.1, width, 0.95)
        button = Button(ax, label, useblit=False, **style)
        button.on_clicked(lambda _: callback())
        return button

    def _add_slider(self, ax: Axes, label: str, low: float, high: float, value: float) -> Slider:
        style: Style = {"color": self._theme.blue, "track_color": self._theme.border}
        slider = Slider(ax, label, low, high, valinit=value, initcolor="none", **style)
        slider.drawon = False  # the blitter draws it, much faster
        self._control_artists += [slider.poly, *ax.lines, slider.valtext]
        return slider

    def _add_knob_slider(self, ax: Axes, parameter: KnobParameter) -> Slider:
        knobs, name = self.state.knobs, parameter.name
        low, high, is_logarithmic = parameter.compute_slider_range(knobs[name])
        transform: Callable[[float], float] = math.log10 if is_logarithmic else float
        slider = self._add_slider(ax, name, transform(low), transform(high), transform(knobs[name]))
        slider.valtext.set_text(f"{knobs[name]:g}")

        def handle_change(slider_value: float) -> None:
            value = 10**slider_value if is_logarithmic else slider_value
            knobs[name] = round(value) if parameter.value_type is int else float(f"{value:.3g}")
            slider.valtext.set_text(f"{knobs[name]:g}")
            self.rerun_scenario()

        slider.on_changed(handle_change)
        return slider
