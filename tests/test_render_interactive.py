"""The live window, notebook display and notebook widgets."""

import html
import io
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Literal

import matplotlib
import nbformat
import numpy as np
import pytest
from conftest import ROOT
from matplotlib import pyplot
from matplotlib.backend_bases import KeyEvent, MouseEvent
from matplotlib.backends.backend_agg import FigureCanvasAgg
from nbclient import NotebookClient
from ninja_quail.scenarios.classic import classic
from ninja_quail.scenarios.coin import coin
from ninja_quail.scenarios.door import door
from pictures import find_heat_pixels, read_frames, read_pixels

import ninja_quail as nq
from ninja_quail.render.interactive.window import LiveWindow
from ninja_quail.render.theme import DARK, LIGHT

matplotlib.use("agg")


def test_live_window_handles_mouse_events(tmp_path, monkeypatch):
    def build_scenario(sigma: float = 2.0, squawks: int = 20):
        return replace(classic(sigma, squawks), radius=10 - sigma)  # invalid for a large sigma

    def click_widget(widget, fraction=0.5):
        """Click at `fraction` of the widget's width, and return the resulting hunt."""
        x, y = widget.ax.transAxes.transform((fraction, 0.5))
        for name in ("button_press_event", "button_release_event"):
            window.canvas.callbacks.process(name, MouseEvent(name, window.canvas, x, y, button=1))
        return window.state.hunt

    monkeypatch.chdir(tmp_path)
    with DARK.apply_style():
        window = LiveWindow(build_scenario)
        initial_hunt = window.state.hunt
        low_noise_hunt = click_widget(window.sliders["sigma"], 0.25)
        assert window.state.knobs["sigma"] == pytest.approx(0.2 * 100**0.25, rel=0.01)
        residuals = [np.array(hunt.readings) - (3, 5) for hunt in (initial_hunt, low_noise_hunt)]
        assert residuals[1] == pytest.approx(residuals[0] * window.state.knobs["sigma"] / 2)
        assert click_widget(window.sliders["sigma"], 0.95) is low_noise_hunt
        assert "radius must be" in window.message.get_text()
        click_widget(window.sliders["sigma"], 0.4)
        click_widget(window.scrubber, 0.62)
        assert window.display.view.counter == "squawk 13 of 20"
        click_widget(window.buttons["play"])
        assert window.is_playing and not window.message.get_text()
        assert click_widget(window.buttons["new quail"]).truth[0].tolist() != [3, 5]
        click_widget(window.buttons["save GIF"])
        pyplot.close(window.figure)
    assert len(next(read_frames(tmp_path / "outputs" / "build_scenario_live_1.gif"))) == 22


def test_live_window_steps_with_keys_and_toggles_cells():
    def press_keys(*keys):
        """Send the key events, and return the resulting counter text."""
        for key in keys:
            window.canvas.callbacks.process("key_press_event", KeyEvent("", window.canvas, key))
        return window.display.view.counter

    def read_field_pixels():
        return np.array(window.canvas.buffer_rgba())[90:440, 70:430]

    with DARK.apply_style():
        window = LiveWindow(classic, {"squawks": 5, "cell": 0.5})
        assert press_keys("right") == "the throw, after squawk 5"
        assert press_keys("left", "left") == "squawk 4 of 5"
        assert press_keys("home", "left") == "the prior"
        assert press_keys("right", " ") == "squawk 1 of 5" and window.is_playing
        assert press_keys("left") == "the prior" and not window.is_playing
        without_cells = read_field_pixels()
        window.toggle_cells()
        with_cells = read_field_pixels()
        assert press_keys() == "the prior, on 400 cells"
        assert (with_cells != without_cells).any(axis=-1).mean() > 0.05
        window.sliders["cell"].set_val(0)  # the slider is logarithmic, so this is cell=1
        assert press_keys() == "the prior, on 100 cells"
        assert (read_field_pixels() != with_cells).any()
        pyplot.close(window.figure)


def test_live_flag_opens_window_if_toolkit_is_available(cli, monkeypatch):
    face_colours = []
    monkeypatch.setattr(FigureCanvasAgg, "required_interactive_framework", "any")
    monkeypatch.setattr(pyplot, "show", lambda: face_colours.append(pyplot.gcf().get_facecolor()))
    assert cli("run classic --live --squawks 3 --theme light --hide-quail")[0] == 0
    assert face_colours == [(1, 1, 1, 1)] and not pyplot.get_fignums()


def test_notebook_display_matches_saved_files(tmp_path):
    hunt = nq.run(classic(squawks=2))
    page = hunt.save(tmp_path / "a.html", view="bayes").read_text("utf-8")
    assert html.escape(page) in hunt.show(view="bayes")._repr_html_() != hunt._repr_html_()
    assert hunt.show(step=1)._repr_png_() == hunt.save(tmp_path / "a.png", step=1).read_bytes()
    assert "srcdoc" in coin(tosses=3)._repr_html_() and hunt._repr_png_() is None
    with ThreadPoolExecutor(1) as pool:
        sweep = nq.sweep(classic, "sigma", [1, 2], 2, knobs={"squawks": 3}, executor=pool)
    for result in (door(), sweep, nq.learn(classic, "sigma", nq.run(classic()).readings)):
        assert result._repr_png_() == result.save(tmp_path / "a.png").read_bytes()
    assert hunt.belief._repr_png_().startswith(b"\x89PNG")


def test_widgets_rerun_with_same_seed_and_keep_frame_index():
    def build_scenario(
        sigma: float = 2.0, halve_noise: bool = False, side: Literal["left", "right"] = "left"
    ):
        return replace(classic(sigma / (1 + halve_noise), 20), radius=10 - sigma)

    def count_heat_pixels():
        return find_heat_pixels(read_pixels(io.BytesIO(sliders.picture.value)), LIGHT).sum()

    original_rc_params = dict(matplotlib.rcParams)
    sliders = nq.interact(build_scenario, knobs={"sigma": 3.0}, theme="light")
    assert list(sliders.knobs) == ["sigma", "halve_noise", "side"]
    residuals = np.array(sliders.hunt.readings) - (3, 5)
    sliders.scrubber.value = 4
    initial_area = count_heat_pixels()
    sliders.knobs["sigma"].value = 2.4
    sliders.knobs["halve_noise"].value = True
    assert np.array(sliders.hunt.readings) - (3, 5) == pytest.approx(residuals * 0.4)
    assert sliders.scrubber.value == 4 and 0.1 < count_heat_pixels() / initial_area < 0.4
    sliders.knobs["sigma"].value = 20
    assert "radius must be" in sliders.message.value
    assert dict(matplotlib.rcParams) == original_rc_params
    with pytest.raises(ValueError, match="function itself"):
        nq.interact(classic())


@pytest.mark.slow
def test_starter_notebook_runs_and_failed_live_window_preserves_inline_plots(tmp_path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(ROOT / "examples" / "starter.ipynb", 4)
    window_code = """import contextlib, ninja_quail as nq
from ninja_quail.scenarios.classic import classic
with contextlib.suppress(SystemExit):
    nq.main(classic, ["--live"])"""
    plot_code = "from matplotlib import pyplot\npyplot.plot([1, 2]);"
    notebook.cells[:0] = [nbformat.v4.new_code_cell(code) for code in (window_code, plot_code)]
    NotebookClient(notebook, timeout=120, resources={"metadata": {"path": tmp_path}}).execute()
    assert "nq.interact" in notebook.cells[0].outputs[0].text
    assert "image/png" in notebook.cells[1].outputs[0].data
    outputs = [output for cell in notebook.cells[2:] for output in cell.get("outputs", ())]
    for mime_type in ("text/html", "image/png", "application/vnd.jupyter.widget-view+json"):
        assert any(mime_type in output.get("data", {}) for output in outputs), mime_type
