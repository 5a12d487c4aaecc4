"""Figures and animations. Importing this loads matplotlib, which the core package does not.

A `Hunt` is converted to `FrameData`. A view lays out panels and updates their artists from that
data, frame by frame. A writer encodes the frames in the format of the output file.

- `options`, `theme`: what to show, and in which colours.
- `frame_data`, `sensor_geometry`: the beliefs, ground truth and measurement loci to draw.
- `animation`: the base class of all views, and blitting.
- `panels/`, `views/`: the parts of a figure, and complete figures.
- `writers`: the output formats.
- `interactive/`: the live window and the notebook widgets.

To add a view, write it in `views/`, whose docstring lists the steps, and register it in `VIEWS`
below. To add an output format, follow the steps in the docstring of `writers`.
"""

import io
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Unpack

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes

from .._utils import checks
from .._utils.arrays import Pair
from .._utils.output import FilePath, HuntKeywords, OutputKeywords
from ..belief import Belief
from ..experiments.learning import Learned
from ..experiments.sweeps import Sweep
from ..grid import Grid
from ..hunt import Hunt
from ..lessons import Coin, DiscreteFilter, Joint, Lesson
from ..sensors import Sensor
from .animation import Animation, create_figure
from .frame_data import FrameData, build_aligned_frame_data, build_frame_data
from .options import ViewOptions, split_keywords
from .panels.belief import AutoZoom, BeliefPanel
from .panels.field import FieldPanel
from .panels.time_series import ErrorPanel
from .theme import DARK, FigureLike, Theme, infer_theme
from .views.charts import LearnedChart, SweepChart, plot_error_map, plot_learned
from .views.hunt import BayesView, FlatView, InformationView
from .views.lessons import CoinAnimation, DiscreteChart, JointChart
from .views.side_by_side import SideBySideView
from .views.surface import SurfaceView
from .writers import STILL_SUFFIXES, AnimationFactory, OutputOptions, save_animation, save_player

__all__ = [
    "OutputOptions",
    "ViewOptions",
    "draw_belief",
    "draw_error_map",
    "draw_errors",
    "draw_hunt",
    "draw_learned",
    "save_hunt",
    "save_side_by_side",
    "save_with_slider",
]

# The views of a run, by the value of `view`. Register a new one here.
VIEWS: dict[str, Callable[[FigureLike, Theme, Sequence[FrameData]], Animation]] = {
    "flat": FlatView,
    "bayes": BayesView,
    "surface": SurfaceView,
    "information": InformationView,
}
LESSON_VIEWS: dict[type, Callable[..., Animation]] = {
    Joint: JointChart,
    DiscreteFilter: DiscreteChart,
    Coin: CoinAnimation,
}
# The maximum number of runs in one output file.
MAX_SIDE_BY_SIDE = 15
MAX_SLIDER_VALUES = 50


def save_hunt(
    hunt: Hunt,
    path: FilePath,
    *,
    view: str = "flat",
    rivals: Mapping[str, Hunt] | None = None,
    **options: Unpack[HuntKeywords],
) -> Path:
    """Write a hunt as an animation or a still figure.

    Parameters
    ----------
    hunt : Hunt
    path : str or path-like
        .gif, .mp4 or .html for an animation. .png, .svg or .pdf for its last frame or for `step`.
    view : {"flat", "bayes", "surface", "information"}, default "flat"
        The heat map beside the error; prior × likelihood → posterior; the density as a 3D surface;
        or the expected information gain of a mobile sensor.
    rivals : mapping of str to Hunt, optional
        Other estimators' runs on the same measurements, by label, to draw over this one.
    **options
        The fields of `ViewOptions` (`smooth`, `hide_quail`, `cells`, `paths`, `step`) and of
        `OutputOptions` (`fps`, `size`, `title`, `theme`, `progress`).

    Returns
    -------
    Path
        The file that was written.

    Raises
    ------
    ValueError
        If an option is invalid, or is not supported by the view or by the format.
    TypeError
        If a keyword is unknown.
    """
    view_options, output_keywords = split_keywords(options)
    view_options = _validate_step(view_options, path, len(hunt))
    factory = _create_view_factory(hunt, rivals, view, view_options)
    return save_animation(factory, path, **output_keywords)


def save_with_slider(
    hunts: Mapping[str, Hunt],
    path: FilePath,
    *,
    view: str = "flat",
    rivals: Mapping[str, Mapping[str, Hunt]] | None = None,
    **options: Unpack[HuntKeywords],
) -> Path:
    """Write an HTML player with a slider that selects one of several hunts.

    Parameters
    ----------
    hunts : mapping of str to Hunt
        From 1 to 50 hunts, by their labels on the slider.
    path : str or path-like
        An .html file.
    view : str, default "flat"
        As for `save_hunt`.
    rivals : mapping of str to (mapping of str to Hunt), optional
        The `rivals` of `save_hunt` for each label of `hunts`.
    **options
        As for `save_hunt`, except `step`.

    Returns
    -------
    Path
        The file that was written.
    """
    checks.require_integer("the number of hunts on a slider", len(hunts), 1, MAX_SLIDER_VALUES)
    if Path(path).suffix.lower() != ".html":
        raise checks.build_error("the output's suffix", ".html for a slider", Path(path).suffix)
    view_options, output_keywords = split_keywords(options)
    view_options = _validate_step(view_options, path, step_count=0)  # .html allows no step
    rivals = rivals or {}
    factories = {
        label: _create_view_factory(hunt, rivals.get(label), view, view_options)
        for label, hunt in hunts.items()
    }
    return save_player(factories, OutputOptions(path, **output_keywords))


def save_side_by_side(
    hunts: Mapping[str, Hunt], path: FilePath, **options: Unpack[HuntKeywords]
) -> Path:
    """Write several hunts as one figure, with a panel for each at a common scale.

    Parameters
    ----------
    hunts : mapping of str to Hunt
        From 1 to 15 hunts, by the titles of their panels. Their lengths may differ.
    path, **options
        As for `save_hunt`.

    Returns
    -------
    Path
        The file that was written.
    """
    checks.require_integer("the number of hunts side by side", len(hunts), 1, MAX_SIDE_BY_SIDE)
    view_options, output_keywords = split_keywords(options)
    view_options = _validate_step(view_options, path, max(map(len, hunts.values())))
    runs = build_aligned_frame_data(hunts, view_options)
    return save_animation(
        lambda figure, theme: SideBySideView(figure, theme, runs), path, **output_keywords
    )


def save_sweep(sweep: Sweep, path: FilePath, **options: Unpack[OutputKeywords]) -> Path:
    """Write the chart of a parameter sweep."""
    return save_animation(lambda figure, theme: SweepChart(figure, theme, sweep), path, **options)


def save_learned(
    learned: Learned, path: FilePath, truth: float | None = None, **options: Unpack[OutputKeywords]
) -> Path:
    """Write the chart of a parameter's posterior, with a line at its true value if given."""
    return save_animation(
        lambda figure, theme: LearnedChart(figure, theme, learned, truth), path, **options
    )


def save_lesson(lesson: Lesson, path: FilePath, **options: Unpack[OutputKeywords]) -> Path:
    """Write a lesson with the view that `LESSON_VIEWS` has for its class or nearest base class."""
    view = next(LESSON_VIEWS[base] for base in type(lesson).__mro__ if base in LESSON_VIEWS)
    return save_animation(lambda figure, theme: view(figure, theme, lesson), path, **options)


def draw_belief(ax: Axes, belief: Belief) -> list[Artist]:
    """Draw a belief's heat map, 95% region and mean, zoomed in if it is narrow.

    Parameters
    ----------
    ax : matplotlib.axes.Axes
        The axes to draw on. Their background colour selects the light or the dark theme.
    belief : Belief

    Returns
    -------
    list of Artist
        The artists that show the belief.
    """
    panel = BeliefPanel(ax, infer_theme(ax), belief.grid)
    auto_zoom = AutoZoom(belief.grid)
    auto_zoom.fit_points(np.reshape(belief.region(0.95).bounds, (2, 2)).T)
    panel.set_viewport(auto_zoom.viewport)
    panel.show_belief(belief)
    return panel.animated_artists


def draw_hunt(ax: Axes, hunt: Hunt, step: int = -1) -> list[Artist]:
    """Draw the belief, measurements and ground truth after one time step of a hunt.

    Parameters
    ----------
    ax : matplotlib.axes.Axes
        The axes to draw on. Their background colour selects the light or the dark theme.
    hunt : Hunt
    step : int, default -1
        The zero-based index of the step; a negative one counts from the end. The last step also
        shows the throw. `Hunt.save` counts squawks instead, so its `step` is one higher.

    Returns
    -------
    list of Artist
        The artists that show the step.

    Raises
    ------
    IndexError
        If `step` is out of range.
    """
    step_count = range(len(hunt))[step] + 1
    run = FrameData.from_hunt(hunt, ViewOptions(), frame_steps=[step_count])
    panel = FieldPanel(ax, infer_theme(ax), [run])
    panel.show_frame(0, [run.last_belief], run.throw if step_count == len(hunt) else None)
    return panel.animated_artists


def draw_errors(ax: Axes, hunt: Hunt) -> list[Artist]:
    """Plot the error of the posterior mean and the predicted RMS error against the time step.

    Parameters
    ----------
    ax : matplotlib.axes.Axes
        The axes to draw on. Their background colour selects the light or the dark theme.
    hunt : Hunt
        If it has no ground truth, only the predicted error, √(var x + var y), is drawn.

    Returns
    -------
    list of Artist
        The curves.
    """
    (run,) = build_aligned_frame_data({"": hunt}, ViewOptions())
    panel = ErrorPanel(ax, infer_theme(ax), [run])
    panel.show_frame(len(run.frame_steps) - 1)
    return list(panel.animated_artists)


def draw_error_map(
    ax: Axes, grid: Grid, sensors: Sequence[Sensor], limits: Pair | None = None
) -> list[Artist]:
    """Draw `error_map`, the Cramér-Rao bound on the RMS error, with contours and a colour bar.

    Parameters
    ----------
    ax : matplotlib.axes.Axes
        The axes to draw on. Their background colour selects the light or the dark theme.
    grid : Grid
    sensors : sequence of Sensor
        The layout. Each sensor contributes one measurement.
    limits : (float, float), optional
        The positive errors, in the grid's unit, at the ends of the logarithmic colour scale. Pass
        the same ones to compare layouts. The default is the minimum error and ten times that.

    Returns
    -------
    list of Artist
        The image and the sensor markers.
    """
    return plot_error_map(ax, infer_theme(ax), grid, sensors, limits)


def draw_learned(ax: Axes, learned: Learned) -> list[Artist]:
    """Plot the posterior of a scenario parameter, with its mode and 90% interval.

    Parameters
    ----------
    ax : matplotlib.axes.Axes
        The axes to draw on. Their background colour selects the light or the dark theme.
    learned : Learned
        The result of `learn`.

    Returns
    -------
    list of Artist
        The curve, the interval's band and the line at the mode.
    """
    return plot_learned(ax, infer_theme(ax), learned)


def render_belief_png(belief: Belief) -> bytes:
    """Render a belief for a notebook's display."""
    with DARK.apply_style(), io.BytesIO() as buffer:
        figure = create_figure()
        figure.set_size_inches(4.8, 4.4)
        draw_belief(figure.add_axes((0.17, 0.12, 0.79, 0.83)), belief)
        figure.savefig(buffer, format="png")
        return buffer.getvalue()


def _validate_step(options: ViewOptions, path: FilePath, step_count: int) -> ViewOptions:
    """Check `options.step` against the format and the run's length, and make it a list."""
    if options.step is None:
        return options
    suffix = Path(path).suffix.lower()
    if suffix not in STILL_SUFFIXES:
        allowed = "one of " + ", ".join(STILL_SUFFIXES)
        raise checks.build_error("with step, the output's suffix", allowed, suffix)
    page_steps = options.list_page_steps(step_count)
    if len(page_steps) > 1 and suffix != ".pdf":
        raise checks.build_error("with several values in step, the output's suffix", ".pdf", suffix)
    return replace(options, step=page_steps)


def _create_view_factory(
    hunt: Hunt, rivals: Mapping[str, Hunt] | None, view: str, options: ViewOptions
) -> AnimationFactory:
    """Check that `view` supports `options` and `hunt`, and return the factory of its animation."""
    if view not in VIEWS:
        raise checks.build_error("view", "one of " + ", ".join(VIEWS), view)
    if options.paths and view != "flat":
        raise ValueError(f"paths={options.paths} needs view='flat', got view={view!r}")
    if options.smooth and view == "bayes":
        raise ValueError(
            "view='bayes' shows one measurement update at a time, so it cannot show smoothed "
            "beliefs: omit smooth, or use another view"
        )
    if options.cells and view == "surface":
        raise ValueError("view='surface' cannot show cells: use view='flat' or view='bayes'")
    if view == "information" and not hunt.stands.size:
        raise ValueError(
            "view='information' needs a mobile sensor (a Ninja), as in the scenario stalk; "
            "this hunt has none"
        )
    if view != "flat":
        options = replace(options, paths=0)  # overrides the scenario's default
    return lambda figure, theme: VIEWS[view](figure, theme, build_frame_data(hunt, rivals, options))
