"""Regenerate every figure in outputs/gallery: python docs/gallery.py, from the project's root."""

import re
from pathlib import Path

import ninja_quail as nq
from ninja_quail.cli import run_command
from ninja_quail.render.animation import create_figure
from ninja_quail.render.panels.belief import BeliefPanel
from ninja_quail.render.theme import DARK

GALLERY_DIRECTORY = "outputs/gallery"
ANIMATED_SCENARIOS = (
    "classic habitat wandering triangulation two_rings microphones mockingbird maze coin "
    "startled river stalk search"
)
LOCATE_FOXES = (
    "locate examples/foxes.xlsx --stations examples/foxes.xlsx --crs EPSG:32633 --theme light "
    "--area examples/island.geojson"
)
# {file name: command line}
COMMAND_LINES = {f"{name}.gif": f"run {name}" for name in ANIMATED_SCENARIOS.split()} | {
    "slide.png": "run classic --theme light --step 5 --hide-quail",
    "cells.gif": "run two_rings --cells --sigma 0.05 --cell 0.5",
    "information.png": "run stalk --ear range --view information --step 8",
    "joint.png": "run joint",
    "door.png": "run door",
    "bayes.gif": "run classic --view bayes --squawks 20 --fps 1.5 --seed 3",
    "bayes_moving.gif": "run wandering --view bayes --squawks 20 --step-sigma 0.6 --fps 1.5",
    "surface.gif": "run classic --view surface",
    "sweep.gif": "run classic --sweep sigma=0.5,1,2,4",
    "overconfident.png": "run overconfident --sweep assumed_sigma=0.5,1,2,4 --trials 500",
    "learn.png": "run wandering --learn step_sigma --squawks 200",
    "foxes.png": f"{LOCATE_FOXES} --calibrate examples/foxes.xlsx",
    "fix.png": f"{LOCATE_FOXES} --sigma 3 --fix 21",
}


def save_mesh_figure(path):
    """Draw the active blocks after two precise ranges: over the domain, and around one peak."""
    estimator = nq.GridFilter(nq.Grid(x=(0, 10), y=(0, 8), cell=0.25))
    for sensor_position, measurement in [((3, 3), 3.0), ((7, 4), 2.5)]:
        estimator.update(nq.RangeSensor(sensor_position, 0.04), measurement)
    belief = estimator.belief
    x, y = belief.mode
    viewports = (0, 10, 0, 8), (x - 0.5, x + 0.5, y - 0.4, y + 0.4)
    titles = "Two sharp ranges, and the cells in use", "One peak. The user's cells are 0.25 wide"
    with DARK.apply_style():
        figure = create_figure((960, 420))
        for left, viewport, title in zip((0.06, 0.55), viewports, titles, strict=True):
            ax = figure.add_axes((left, 0.12, 0.42, 0.78), title=title)
            panel = BeliefPanel(ax, DARK, belief.grid, cells=True)
            panel.set_viewport(viewport)
            panel.show_belief(belief)
        figure.savefig(path)


def save_layouts_figure(path):
    """Run the last example in docs/walking.md, with its output redirected to `path`."""
    page = Path("docs/walking.md").read_text("utf-8")
    code = re.findall(r"```python\n(.*?)```", page, re.S)[-1]
    exec(code.replace("layouts.png", path), {})


if __name__ == "__main__":
    save_layouts_figure(f"{GALLERY_DIRECTORY}/layouts.png")
    save_mesh_figure(f"{GALLERY_DIRECTORY}/cells.png")
    for file_name, command_line in COMMAND_LINES.items():
        run_command([*command_line.split(), "--out", f"{GALLERY_DIRECTORY}/{file_name}"])
