"""The notebook front end: the flat view with an ipywidgets control for each knob."""

import io
import math
from typing import Any

import ipywidgets as widgets
import numpy as np
from PIL import Image

from ...experiments.knobs import KnobParameter
from ...hunt import Hunt
from ..animation import DEFAULT_SIZE, create_figure
from ..theme import Theme
from ..writers import DEFAULT_FPS
from .state import VALIDATION_ERRORS, InteractiveDisplay, InteractiveState

FLOAT_SLIDER_STEPS = 200
UNTRUNCATED_LABEL_STYLE = {"description_width": "initial"}


class Sliders(widgets.VBox):
    """The widget that `interact` returns. Changing a control reruns the scenario.

    Attributes
    ----------
    hunt : Hunt
        The run that is shown.
    knobs : dict of str to widget
        The control of each number, boolean and choice among the scenario's parameters.
    picture : ipywidgets.Image
        The current frame, as a PNG.
    scrubber : ipywidgets.IntSlider
        The frame index.
    cells : ipywidgets.Checkbox
        Whether the filter's cells are drawn.
    new_quail : ipywidgets.Button
        Advances the seed, and samples the target's start from the prior.
    message : ipywidgets.Label
        The error message, if the current knob values are invalid.
    """

    def __init__(self, state: InteractiveState, theme: Theme, title: str | None) -> None:
        self._state = state
        self._theme = theme
        with theme.apply_style():
            self._display = InteractiveDisplay(create_figure(), theme, title)
        width = f"{DEFAULT_SIZE[0]}px"
        self.picture = widgets.Image(format="png", layout={"max_width": "100%", "width": width})
        self.message = widgets.Label()  # a Label does not interpret its text as HTML
        self.scrubber = widgets.IntSlider(readout=False, layout={"flex": "1"})
        play = widgets.Play(interval=round(1000 / DEFAULT_FPS), show_repeat=False)
        self.cells = widgets.Checkbox(
            state.options.cells, description="cells", indent=False, layout={"width": "auto"}
        )
        self.new_quail = widgets.Button(description="new quail")
        self.knobs = {
            name: widget
            for name, parameter in state.parameters.items()
            if (widget := _create_widget(parameter, state.knobs[name])) is not None
        }
        rows = [play, self.scrubber, self.cells, self.new_quail], list(self.knobs.values())
        row_layout = {"flex_flow": "row wrap", "max_width": width}
        super().__init__(
            [self.picture, *(widgets.HBox(row, layout=row_layout) for row in rows), self.message]
        )

        self._load_runs(seek_to_end=not state.options.hide_quail)
        for trait in ("max", "value"):
            widgets.link((self.scrubber, trait), (play, trait))
        for widget in (*self.knobs.values(), self.cells):
            widget.observe(lambda _: self._rerun_scenario(), "value")
        self.new_quail.on_click(self._resample_target)

    @property
    def hunt(self) -> Hunt:
        """The run that is shown."""
        return self._state.hunt

    def _resample_target(self, _button: object) -> None:
        self._state.resample_target()
        self._rerun_scenario()

    def _rerun_scenario(self) -> None:
        self._state.knobs |= {name: widget.value for name, widget in self.knobs.items()}
        self._state.set_cells_visible(self.cells.value)
        try:
            self._state.run_scenario()
        except VALIDATION_ERRORS as error:
            self.message.value = str(error)
        else:
            self.message.value = ""
            self.scrubber.unobserve(self._show_current_frame, "value")
            self._load_runs(seek_to_end=self.scrubber.value == self.scrubber.max)

    def _load_runs(self, seek_to_end: bool) -> None:
        """Show the new runs. The scrubber is observed only afterwards, to draw just one frame."""
        with self._theme.apply_style():
            self._display.load_runs(self._state.runs)
        self.scrubber.max = self._display.view.frame_count - 1
        if seek_to_end:
            self.scrubber.value = self.scrubber.max
        self._show_current_frame()
        self.scrubber.observe(self._show_current_frame, "value")

    def _show_current_frame(self, _change: object = None) -> None:
        with self._theme.apply_style():
            self._display.seek_frame(self.scrubber.value)
            self._display.draw_frame()
        rgba = np.asarray(self._display.blitter.canvas.buffer_rgba())
        with io.BytesIO() as buffer:
            Image.fromarray(rgba).convert("RGB").save(buffer, "png", compress_level=1)
            self.picture.value = buffer.getvalue()


def _create_widget(parameter: KnobParameter, value: Any) -> widgets.ValueWidget | None:
    """Return the control for a knob, or None if none is suitable, as for text or a None value."""
    if value is None:
        return None
    traits = {
        "value": value,
        "description": parameter.name,
        "tooltip": parameter.knob.help,
        "style": UNTRUNCATED_LABEL_STYLE,
    }
    if parameter.choices:
        return widgets.Dropdown(options=parameter.choices, **traits)
    if parameter.value_type is bool:
        return widgets.Checkbox(**traits)
    if parameter.value_type not in (int, float):
        return None
    low, high, is_logarithmic = parameter.compute_slider_range(value)
    traits["continuous_update"] = False  # slow reruns would queue up during a drag
    if parameter.value_type is int:
        return widgets.IntSlider(min=low, max=high, **traits)
    if is_logarithmic:
        low, high = math.log10(low), math.log10(high)
    slider_type = widgets.FloatLogSlider if is_logarithmic else widgets.FloatSlider
    step = (high - low) / FLOAT_SLIDER_STEPS
    return slider_type(min=low, max=high, step=step, readout_format=".3g", **traits)
