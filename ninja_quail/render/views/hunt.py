"""The base class of all views of a run, and the flat, Bayes and information views."""

from abc import abstractmethod
from collections.abc import Hashable, Iterator, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.text import Text

from ..._utils.arrays import Array
from ...belief import Belief
from ...densities import PointMassDensity
from ...filters import GridFilter
from ...filters.protocol import MAX_STEPS
from ...grid import Grid
from ...planning.information import InformationEstimator
from ...planning.placement import sample_adaptively
from ...shuriken import Throw
from ..animation import Animation, CachedText, add_cached_text
from ..frame_data import FrameData, describe_throw, format_subtitle, format_two_digits
from ..panels.belief import BeliefPanel
from ..panels.field import FieldPanel
from ..panels.markers import MobileSensorMarkers, add_colour_bar, add_legend, set_points
from ..panels.time_series import ErrorPanel, ModeProbabilityPanel
from ..theme import FigureLike, Style, Theme, apply_font_fallback

UNRESOLVED_WARNING = "unresolved, so it may be wrong"
THROW_TIMELINE_POSITION = MAX_STEPS + 1  # after every time step

# The minimap's offset from the lower left corner, and its side, in axes fractions.
MINIMAP_MARGIN, MINIMAP_SIZE = 0.02, 0.17

# The Bayes view's three panels, in figure fractions, and their headings.
BAYES_LEFTS, BAYES_BOTTOM, BAYES_WIDTH, BAYES_HEIGHT = (0.05, 0.372, 0.694), 0.265, 0.26, 0.463
BAYES_HEADINGS = (
    ("Prior", "P(H)", "what he believed"),
    ("Likelihood", "P(D | H)", "what this squawk says"),
    ("Posterior", "P(H | D)", "what he believes now"),
)

# The information view computes a map for every frame, so it is coarser than `information_map`.
INFORMATION_MAP_PIXELS = 49  # along each axis
INFORMATION_SAMPLES_PER_AXIS = 10  # its square is the number of target positions
MAX_INFORMATION_REFINEMENTS = 10  # cells that the adaptive sampler subdivides per pass


class RunAnimation(Animation):
    """One frame for each of `frame_steps`, and one more for any throw.

    The first of `runs` is the primary one, which determines the frames and the header.
    Subclasses implement `show_frame`.
    """

    def __init__(self, figure: FigureLike, theme: Theme, runs: Sequence[FrameData]) -> None:
        super().__init__(figure, theme)
        self.runs = runs
        self.title = runs[0].title
        self.subtitle = format_subtitle(runs[0].model_descriptions)

    @property
    def frame_count(self) -> int:
        return len(self.runs[0].frame_steps) + (self.runs[0].throw is not None)

    @property
    def visible_runs(self) -> Sequence[FrameData]:
        """The runs whose unresolved beliefs raise the header's warning."""
        return self.runs

    @abstractmethod
    def show_frame(self, frame_index: int, beliefs: Sequence[Belief], throw: Throw | None) -> None:
        """Update the artists.

        `frame_index` indexes `frame_steps`, and `beliefs` comes from `iter_beliefs`. The throw
        frame repeats the last index, and is the only one with a `throw`.
        """

    def iter_beliefs(self, start: int) -> Iterator[Sequence[Belief]]:
        """Yield the beliefs of each frame from index `start` on: by default, one per run."""
        return zip(*(run.iter_beliefs(start) for run in self.runs), strict=True)

    def iter_frames(self, start: int) -> Iterator[None]:
        run = self.runs[0]
        last_index = len(run.frame_steps) - 1
        first_index = min(start, last_index)  # the throw frame needs the last beliefs
        for frame_index, beliefs in enumerate(self.iter_beliefs(first_index), start=first_index):
            if frame_index >= start:
                self._set_frame(frame_index, beliefs, None)
                yield
        if run.throw is not None:
            self._set_frame(last_index, beliefs, run.throw)
            yield

    def iter_pages(self) -> Iterator[None]:
        run = self.runs[0]
        if not run.page_steps:
            yield from super().iter_pages()
            return
        first_index = run.frame_steps.index(run.page_steps[0])
        last_index = run.frame_steps.index(run.page_steps[-1])
        frame_indices = range(first_index, last_index + 1)
        for frame_index, beliefs in zip(
            frame_indices, self.iter_beliefs(first_index), strict=False
        ):
            if run.frame_steps[frame_index] in run.page_steps:
                self._set_frame(frame_index, beliefs, None)
                yield

    def _set_frame(self, frame_index: int, beliefs: Sequence[Belief], throw: Throw | None) -> None:
        run = self.runs[0]
        step_count = run.frame_steps[frame_index]
        self.timeline_position = THROW_TIMELINE_POSITION if throw else step_count
        if throw:
            self.counter = f"the throw, after squawk {step_count:,}"
        elif step_count:
            self.counter = f"squawk {step_count:,} of {len(run.steps):,}"
        else:
            self.counter = "the prior"
        self.warning = self._format_warning(frame_index)
        self.show_frame(frame_index, beliefs, throw)

    def _format_warning(self, frame_index: int) -> str:
        labels = [run.label for run in self.visible_runs if not run.is_resolved(frame_index)]
        if not labels:
            return ""
        if len(self.visible_runs) == 1:
            return UNRESOLVED_WARNING
        return f"{UNRESOLVED_WARNING}: {', '.join(labels)}"


class FlatView(RunAnimation):
    """The default view: the field beside the error and any mode probabilities over time."""

    def __init__(self, figure: FigureLike, theme: Theme, runs: Sequence[FrameData]) -> None:
        super().__init__(figure, theme, runs)
        self.field = FieldPanel(figure.add_axes((0.065, 0.16, 0.41, 0.695)), theme, runs)
        has_modes = bool(runs[0].last_belief.behaviours)
        error_bottom = 0.42 if has_modes else 0.16
        error_ax = figure.add_axes((0.605, error_bottom, 0.37, 0.785 - error_bottom))
        self.error_panel = ErrorPanel(error_ax, theme, runs)
        self.mode_panel = None
        if has_modes:
            mode_ax = figure.add_axes((0.605, 0.16, 0.37, 0.17))
            self.mode_panel = ModeProbabilityPanel(mode_ax, theme, runs[0])
            error_ax.set_xlabel("")
            error_ax.tick_params(labelbottom=False)
            self.animated_artists += self.mode_panel.animated_artists
        error_legend = error_ax.legend(loc="upper right", fontsize=9.5, labelspacing=0.3)
        apply_font_fallback(error_legend.get_texts())
        add_legend(figure, self.field.lines)
        add_colour_bar(self.field.ax, theme, "probability density")
        self._status = add_cached_text(figure, 0.975, 0.82, size=12, ha="right")
        self._minimap = _Minimap(self.field)
        self.animated_artists += [
            *self.field.animated_artists,
            *self._minimap.animated_artists,
            *self.error_panel.animated_artists,
            self._status,
        ]

    def load_runs(self, runs: Sequence[FrameData]) -> None:
        """Replace the runs with ones that need the same artists and legends."""
        self.runs = self.field.runs = runs
        self.subtitle = format_subtitle(runs[0].model_descriptions)
        self.error_panel.load_runs(runs)
        if self.mode_panel:
            self.mode_panel.load_run(runs[0])

    def show_frame(self, frame_index: int, beliefs: Sequence[Belief], throw: Throw | None) -> None:
        self.field.show_frame(frame_index, beliefs, throw)
        density = beliefs[0].density
        if self.field.cell_borders and not throw and isinstance(density, PointMassDensity):
            self.counter += f", on {density.element_count:,} cells"
        self._minimap.update_artists()
        is_truth_visible = self.runs[0].is_truth_visible(throw)
        self.error_panel.show_frame(frame_index, is_truth_visible)
        if self.mode_panel:
            self.mode_panel.show_frame(frame_index, is_truth_visible)
        if throw:
            self._status.set_text(describe_throw(throw))
        else:
            self._status.set_text(self._format_errors(frame_index, is_truth_visible))
        self._status.set_color(self.theme.orange if throw else self.theme.text)

    def get_background_key(self) -> Hashable:
        return self.field.viewport, self.error_panel.limits

    def _format_errors(self, frame_index: int, is_truth_visible: bool) -> str:
        run = self.runs[0]
        predicted = f"stated uncertainty {format_two_digits(run.predicted_rmse[frame_index])}"
        if run.errors is None or not is_truth_visible:
            return predicted
        return f"error {format_two_digits(run.errors[frame_index])}    {predicted}"


class _Minimap:
    """An inset of the whole grid with the viewport outlined. It is visible only when zoomed in."""

    def __init__(self, field: FieldPanel) -> None:
        self._field = field
        self._full_box = np.reshape(field.auto_zoom.viewport, (2, 2)).T
        ax, theme = field.ax, field.theme
        style: Style = {"transform": ax.transAxes, "zorder": 9}
        x, y = MINIMAP_MARGIN + MINIMAP_SIZE * np.array([[0, 1, 1, 0], [0, 0, 1, 1]])
        (border,) = ax.fill(x, y, facecolor=theme.figure_background, edgecolor=theme.muted, **style)
        (self._sensors,) = ax.plot([], [], **theme.style_markers(theme.blue, 5, "^"), **style)
        (self._outline,) = ax.plot([], [], color=theme.foreground, linewidth=1.2, **style)
        self._zoom_label = CachedText(
            MINIMAP_MARGIN, MINIMAP_SIZE + 0.035, size=9, color=theme.muted, **style
        )
        ax.add_artist(self._zoom_label)
        self.animated_artists = [border, self._sensors, self._outline, self._zoom_label]

    def update_artists(self) -> None:
        auto_zoom = self._field.auto_zoom
        for artist in self.animated_artists:
            artist.set_visible(auto_zoom.is_zoomed)
        if not auto_zoom.is_zoomed:
            return
        sensors = self._map_to_inset(np.asarray(self._field.measurements.sensors.get_xydata()))
        self._sensors.set_data(*np.clip(sensors, MINIMAP_MARGIN, MINIMAP_MARGIN + MINIMAP_SIZE).T)
        low, high = self._map_to_inset(np.reshape(auto_zoom.viewport, (2, 2)).T)
        width = high[0] - low[0]
        zoom = float(f"{MINIMAP_SIZE / width:.2g}")
        self._zoom_label.set_text(f"zoom ×{zoom:,g}")
        square = np.array([[-1, 1, 1, -1, -1], [-1, -1, 1, 1, -1]])
        self._outline.set_data((low + high)[:, None] / 2 + square * max(width / 2, 0.004))

    def _map_to_inset(self, points: Array) -> Array:
        """Convert data coordinates, (count, 2), to axes fractions within the inset."""
        low, high = self._full_box
        return MINIMAP_MARGIN + MINIMAP_SIZE * (points - low) / (high - low)


class BayesView(RunAnimation):
    """The measurement update at each step, as three panels: prior × likelihood → posterior."""

    def __init__(self, figure: FigureLike, theme: Theme, runs: Sequence[FrameData]) -> None:
        super().__init__(figure, theme, runs[:1])
        run = runs[0]
        axes = [
            figure.add_axes((left, BAYES_BOTTOM, BAYES_WIDTH, BAYES_HEIGHT)) for left in BAYES_LEFTS
        ]
        self.prior = BeliefPanel(axes[0], theme, run.grid, not run.is_discrete, run.options.cells)
        self.likelihood = FieldPanel(axes[1], theme, self.runs)
        self.posterior = FieldPanel(axes[2], theme, self.runs)
        self._prior_region = self.posterior.add_line(
            "prior's region", color=theme.muted, linewidth=1, linestyle=(0, (3, 2)), zorder=2.8
        )
        self._draw_headings(axes)
        self._default_caption = (
            "the quail moves, and the posterior spreads into the next prior"
            if run.has_motion
            else "the posterior becomes the next prior"
        )
        self._caption = self._draw_recursion_arrow()
        measurements = self.likelihood.measurements
        legend_lines = [
            measurements.latest,
            measurements.off_screen,
            measurements.curves,
            measurements.stipple,
            measurements.sensors,
            self.posterior.region,
            self._prior_region,
            self.posterior.mean,
            self.posterior.mobile_sensors.paths,
            self.posterior.target.icon,
            self.posterior.throw_marker.icon,
        ]
        add_legend(figure, legend_lines)
        add_colour_bar(self.posterior.ax, theme)
        for panel in (self.prior, self.likelihood, self.posterior):
            self.animated_artists += panel.animated_artists

    def iter_beliefs(self, start: int) -> Iterator[Sequence[Belief]]:
        """Yield (prior, normalized likelihood, posterior) for each frame."""
        run = self.runs[0]
        assert run.get_priors is not None
        frame_steps = run.frame_steps[start:]
        grid_without_walls = Grid(run.grid.x, run.grid.y, run.grid.cell)
        for step_count, prior, posterior in zip(
            frame_steps, run.get_priors(frame_steps), run.iter_beliefs(start), strict=True
        ):
            # With a uniform prior, the posterior is proportional to the likelihood.
            estimator = GridFilter(grid_without_walls, refine=not run.is_discrete)
            for sensor, measurement in run.get_measurements(step_count):
                estimator.update(sensor, measurement)
            yield prior, estimator.belief, posterior

    def show_frame(self, frame_index: int, beliefs: Sequence[Belief], throw: Throw | None) -> None:
        prior, likelihood, posterior = beliefs
        run = self.runs[0]
        step_count = run.frame_steps[frame_index]
        self.posterior.show_frame(frame_index, [posterior], throw)
        self.posterior.measurements.hide_measurements()
        viewport = self.posterior.viewport

        self.prior.set_viewport(viewport)
        self.prior.show_belief(prior)
        set_points(self._prior_region, np.asarray(self.prior.region.get_xydata()))

        self.likelihood.set_viewport(viewport)
        raster = self.likelihood.rasterize_belief(likelihood) if step_count else None
        self.likelihood.heat_map.raster = raster
        self.likelihood.measurements.show_step(run, step_count, viewport)
        self.likelihood.measurements.history.set_visible(False)

        if not step_count:
            self.posterior.clear_artists()
        self._caption.set_text(describe_throw(throw) if throw else self._default_caption)

    def get_background_key(self) -> Hashable:
        return self.posterior.viewport, self._caption.get_text()

    def _draw_headings(self, axes: Sequence[Axes]) -> None:
        """Draw each panel's heading and axis labels, and the operators between the panels."""
        figure, muted = self.figure, self.theme.muted
        for ax, left, (name, formula, gloss) in zip(axes, BAYES_LEFTS, BAYES_HEADINGS, strict=True):
            centre = left + BAYES_WIDTH / 2
            figure.text(centre, 0.805, f"{name}  {formula}", size=14, ha="center")
            figure.text(centre, 0.758, gloss, size=10.5, ha="center", color=muted)
            ax.tick_params(labelsize=8.5, labelleft=ax is axes[0])
            ax.set_ylabel("y" if ax is axes[0] else "", labelpad=0)
            ax.set_xlabel("x", labelpad=-1)
        operator_y = BAYES_BOTTOM + BAYES_HEIGHT / 2
        for left, operator in zip(BAYES_LEFTS[1:], "×→", strict=True):
            figure.text(left - 0.031, operator_y, operator, size=30, ha="center", va="center")
        figure.text(BAYES_LEFTS[2] - 0.031, 0.44, "÷ P(D)", size=9.5, ha="center", color=muted)

    def _draw_recursion_arrow(self) -> Text:
        """Draw an arrow from the posterior back to the prior, and return its caption."""
        figure, theme = self.figure, self.theme
        prior_x, likelihood_x, posterior_x = (left + BAYES_WIDTH / 2 for left in BAYES_LEFTS)
        x, y = [posterior_x, posterior_x, prior_x, prior_x], [0.185, 0.14, 0.14, 0.18]
        style: Style = {"marker": "^", "markevery": [3], "markersize": 8, "linewidth": 1.6}
        arrow = Line2D(x, y, color=theme.orange, transform=figure.transSubfigure, **style)
        figure.add_artist(arrow)
        box = {"facecolor": theme.figure_background, "edgecolor": "none", "pad": 6}
        style = {"size": 11.5, "color": theme.orange, "ha": "center", "va": "center", "bbox": box}
        return figure.text(likelihood_x, 0.14, self._default_caption, **style)


class InformationView(RunAnimation):
    """The belief, beside the expected information gain of a mobile sensor at each position."""

    def __init__(self, figure: FigureLike, theme: Theme, runs: Sequence[FrameData]) -> None:
        super().__init__(figure, theme, runs)
        grid = runs[0].grid
        field_ax, map_ax = (figure.add_axes((left, 0.16, 0.38, 0.66)) for left in (0.06, 0.555))
        self.field = FieldPanel(field_ax, theme, runs)
        self._map_panel = BeliefPanel(map_ax, theme, grid)
        style: Style = {"origin": "lower", "interpolation": "bilinear", "zorder": 0.8}
        self._image = map_ax.imshow(
            [[0]], cmap=theme.colour_map, vmin=0, vmax=1, extent=grid.extent, **style
        )
        for image in map_ax.images:  # including the walls, which the map would otherwise cover
            self._map_panel.register_artist(image)
        self._mobile_sensors = MobileSensorMarkers(self._map_panel, theme.blue)
        add_colour_bar(field_ax, theme, "probability density")
        add_colour_bar(map_ax, theme, "information")
        self._field_caption = add_cached_text(figure, 0.25, 0.84, size=11, ha="center")
        self._map_caption = add_cached_text(figure, 0.745, 0.84, size=11, ha="center")
        add_legend(figure, self.field.lines)
        self.animated_artists += [
            *self.field.animated_artists,
            *self._map_panel.animated_artists,
            self._field_caption,
            self._map_caption,
        ]

    def show_frame(self, frame_index: int, beliefs: Sequence[Belief], throw: Throw | None) -> None:
        self.field.show_frame(frame_index, beliefs, throw)
        nats = self._compute_information_map(beliefs[0])
        self._image.set_data(nats / (nats.max() or 1))
        self._mobile_sensors.show_paths(self.runs[0].get_sensor_paths(frame_index))
        set_points(self._map_panel.mean, beliefs[0].mean)
        field_caption = describe_throw(throw) if throw else "Where he thinks that it is"
        self._field_caption.set_text(field_caption)
        max_nats = format_two_digits(nats.max())
        self._map_caption.set_text(f"What a reading would teach: up to {max_nats} nats")

    def get_background_key(self) -> Hashable:
        return self.field.viewport

    def _compute_information_map(self, belief: Belief) -> Array:
        """Return the expected information gain in nats at each pixel centre, [iy, ix]."""
        create_sensor = self.runs[0].sensor_factory
        assert create_sensor is not None
        estimator = InformationEstimator(belief, INFORMATION_SAMPLES_PER_AXIS)
        left, right, bottom, top = self.runs[0].grid.extent
        half_width = (right - left) / (2 * INFORMATION_MAP_PIXELS)
        half_height = (top - bottom) / (2 * INFORMATION_MAP_PIXELS)
        return sample_adaptively(
            lambda position: estimator.estimate_information(create_sensor(position)),
            (left + half_width, right - half_width, bottom + half_height, top - half_height),
            (INFORMATION_MAP_PIXELS, INFORMATION_MAP_PIXELS),
            estimator.positions,
            MAX_INFORMATION_REFINEMENTS,
        )
