"""The state and the display that the live window and the notebook widgets share."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

from matplotlib.artist import Artist
from matplotlib.backends.backend_agg import FigureCanvasAgg

from ..._utils import checks
from ...experiments.knobs import get_seed_keywords, inspect_knobs, normalize_knob_names
from ...filters import FilterLike, get_filter_name
from ...hunt import run
from ...scenario import Scenario
from ..animation import Blitter, Header
from ..frame_data import FrameData, build_frame_data
from ..options import ViewOptions
from ..sensor_geometry import get_sensor_name
from ..theme import FigureLike, Theme
from ..views.hunt import FlatView

# What an invalid knob value may raise. A front end then keeps its last frame and shows the message.
VALIDATION_ERRORS = ValueError, ArithmeticError


class InteractiveState:
    """A scenario function, its current knob values, and the run that they produce.

    Every rerun uses `seed`, so runs differ only by their knobs (common random numbers). The first
    of `filters` is the primary estimator, and the others are its rivals.
    """

    def __init__(
        self,
        function: Callable[..., Scenario],
        knobs: Mapping[str, object] | None,
        seed: int,
        filters: Sequence[FilterLike],
        options: ViewOptions,
    ) -> None:
        self.function = function
        self.seed = seed
        self.filters = filters
        self.options = options
        self.parameters = inspect_knobs(function)
        defaults = {name: parameter.default for name, parameter in self.parameters.items()}
        self.knobs: dict[str, Any] = defaults | normalize_knob_names(function, knobs)
        self._has_random_start = False
        self.run_scenario()

    def run_scenario(self) -> None:
        """Recompute `hunt`, `rivals` and `runs`. They are unchanged if this raises."""
        scenario = self.function(**self.knobs, **get_seed_keywords(self.function, self.seed))
        if not isinstance(scenario, Scenario):
            raise checks.build_error("the scenario function's result", "a Scenario", scenario)
        if self._has_random_start:
            scenario = scenario.with_random_quail()
        hunt = run(scenario, rng=self.seed, filter=self.filters[0])
        rivals = {get_filter_name(rival): hunt.again(rival) for rival in self.filters[1:]}
        self.runs = build_frame_data(hunt, rivals, self.options)
        self.hunt = hunt
        self.rivals = rivals

    def resample_target(self) -> None:
        """Make the next run use the next seed, and sample the target's start from the prior."""
        self.seed += 1
        self._has_random_start = True

    def set_cells_visible(self, is_visible: bool) -> None:
        self.options = replace(self.options, cells=is_visible)


class InteractiveDisplay:
    """A `FlatView` with its header and blitter. It is rebuilt only when its layout changes."""

    view: FlatView

    def __init__(self, figure: FigureLike, theme: Theme, title: str | None) -> None:
        self._figure = figure
        self._theme = theme
        self._title = title
        self._layout_key: Hashable = None
        # The canvas of each supported GUI toolkit derives from Agg's.
        self.blitter = Blitter(cast(FigureCanvasAgg, figure.canvas))

    def load_runs(self, runs: Sequence[FrameData]) -> None:
        layout_key = _compute_layout_key(runs)
        if layout_key == self._layout_key:
            self.view.load_runs(runs)
            return
        self._figure.clear()
        self.view = FlatView(self._figure, self._theme, runs)
        self._header = Header(self.view, self._title)
        self._layout_key = layout_key
        self.blitter.invalidate_background()

    def seek_frame(self, frame_index: int) -> None:
        """Update the artists for a frame, without drawing them."""
        next(self.view.iter_frames(frame_index))
        self._header.update_text()

    def draw_frame(self, control_artists: Sequence[Artist] = ()) -> None:
        artists = [*self.view.animated_artists, *self._header.animated_artists, *control_artists]
        self.blitter.draw_frame(artists, self.view.get_background_key())


def _compute_layout_key(runs: Sequence[FrameData]) -> Hashable:
    """Return everything about the runs that determines a view's artists, legends and background."""
    primary = runs[0]
    walls = primary.grid.walls
    return (
        primary.grid.extent,
        None if walls is None else walls.tobytes(),
        primary.is_discrete,
        primary.has_motion,
        primary.drift_field is None,
        frozenset(map(get_sensor_name, primary.sensors)),
        tuple(frame_data.label for frame_data in runs),
        tuple(primary.last_belief.behaviours),
        primary.sample_paths is None,
        primary.sensor_paths.shape[1],
        primary.title,
        primary.options,
    )
