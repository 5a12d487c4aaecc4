"""`main`: the command-line program of one scenario function."""

import argparse
import json
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stdout
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple, cast

from .._utils import checks
from .._utils.output import HuntKeywords, OutputKeywords, Row, validate_output_path
from ..experiments.knobs import build_scenario, get_knob, get_seed_keywords
from ..experiments.learning import learn
from ..experiments.sweeps import SWEEP_SUFFIXES, sweep
from ..filters import get_filter_name
from ..hunt import HUNT_SUFFIXES, Hunt, HuntSaveKeywords, run
from ..lessons import Lesson
from ..scenario import Scenario
from .flags import (
    VIEW_FLAGS,
    build_scenario_parser,
    parse_knob_values,
    parse_output_options,
    parse_sweep,
    parse_view_options,
)
from .terminal import (
    exit_on_error,
    format_table,
    format_value,
    print_stderr,
    print_warnings_as_notes,
    show_progress,
)
lazy from .. import render
lazy from ..render import OutputOptions
lazy from ..render.interactive.window import show_live_window

#: The function of each call of `main`. `ninja-quail run` detects by it whether a script called it.
MAIN_CALLS: list[Callable[..., object]] = []


class _CommandResult(NamedTuple):
    json_value: object  # printed with --json
    text: str  # printed otherwise


def main(function: Callable[..., Scenario | Lesson], argv: Sequence[str] | None = None) -> None:
    """Run a scenario function as a program: parse flags, write the output and print a summary.

    Parameters
    ----------
    function : callable
        It returns a `Scenario` or a lesson. Each parameter with a default becomes a flag (see
        `Knob`), except `rng`, which receives the seed. ``--help`` lists all flags.
    argv : sequence of str, optional
        The arguments. By default ``sys.argv[1:]``.

    Raises
    ------
    SystemExit
        With status 2, after one line on standard error, if the input is invalid.
    """
    MAIN_CALLS.append(function)
    with exit_on_error():
        if not callable(function):
            allowed = "a function that returns a Scenario"
            raise checks.build_error("the argument of main", allowed, function)
        script = Path(getattr(function, "__globals__", {}).get("__file__", ""))
        name = script.stem or getattr(function, "__name__", "hunt")
        flags = build_scenario_parser(function, name).parse_args(argv)
        command = _ScenarioCommand(function, name, flags)
        # Output of the scenario function must not corrupt the JSON.
        with redirect_stdout(sys.stderr if flags.json else sys.stdout):
            result = command.execute()
        if flags.json:
            print(json.dumps(result.json_value))
        elif result.text:
            print(result.text)


class _ScenarioCommand:
    """One invocation of `main`. Each `_run_*` method implements one mode of the program."""

    def __init__(self, function: Callable[..., Any], name: str, flags: argparse.Namespace) -> None:
        self.function = function
        self.name = name
        self.flags = flags
        self.knobs = parse_knob_values(function, flags)
        self.output_options = parse_output_options(flags)
        self.view_options = parse_view_options(flags)
        checks.require_integer("--seed", flags.seed, 0, 2**128)
        filter_names = (get_filter_name(part.strip()) for part in flags.filters.split(","))
        self.filters = list(dict.fromkeys(filter_names))

    def execute(self) -> _CommandResult:
        flags = self.flags
        scenario = self.function(**self.knobs, **get_seed_keywords(self.function, flags.seed))
        if isinstance(scenario, Lesson):
            return self._run_lesson(scenario)
        if not isinstance(scenario, Scenario):
            raise checks.build_error(f"the result of {self.name}", "a Scenario", scenario)
        if flags.sweep:
            knob, values = parse_sweep(self.function, flags.sweep)
            if flags.trials is None:
                return self._run_each_value(knob, values)
            return self._run_trials(knob, values)
        self._reject_flags("a single run: add --sweep KNOB=A,B,C", "trials", "keep_quail")
        if flags.learn:
            return self._run_learning(scenario)
        return self._run_live_window() if flags.live else self._run_single(scenario)

    def _run_single(self, scenario: Scenario) -> _CommandResult:
        flags = self.flags
        options: HuntSaveKeywords = {**self.view_options, **self.output_options}
        if flags.out:
            path = validate_output_path(flags.out, HUNT_SUFFIXES)
        if self._output_suffix == ".csv":
            self._reject_flags("a table of steps", "view", *(options.keys() - {"smooth"}))
        else:
            path = self._resolve_figure_path(".gif")
            options["view"] = flags.view or "flat"
            options["progress"] = show_progress
        hunt = run(scenario, rng=flags.seed, filter=self.filters[0], progress=show_progress)
        filter_rivals = self._run_other_filters(hunt)
        hunt.save(path, rivals=filter_rivals, **options)
        summary = hunt.summary() | {"output": str(path)}
        text = _format_summary(hunt)
        if rivals := hunt.rivals | filter_rivals:
            summary["rivals"] = {name: rival.summary() for name, rival in rivals.items()}
            text += "\n" + _format_comparison("who", {get_filter_name(hunt.filter): hunt} | rivals)
        return _CommandResult(summary, f"{text}\nWrote {path}")

    def _run_each_value(self, knob: str, values: list[object]) -> _CommandResult:
        """Run once per value. An .html file gets a slider; other formats are side by side."""
        has_slider = self._output_suffix == ".html"
        filters = self.filters[:1] if has_slider else self.filters
        max_run_count = render.MAX_SLIDER_VALUES if has_slider else render.MAX_SIDE_BY_SIDE
        run_count = len(values) * len(filters)
        checks.require_integer("without --trials, the number of hunts", run_count, 1, max_run_count)
        if not has_slider:
            self._reject_flags("hunts side by side", "view")
        path = self._resolve_figure_path(".gif", "_sweep")
        scenarios = [build_scenario(self.function, self.knobs, knob, value) for value in values]
        hunts = {}
        summaries = []
        for filter_name, (value, scenario) in product(filters, zip(values, scenarios, strict=True)):
            label = f"{knob} = {value:g}" if type(value) is float else f"{knob} = {value}"
            hunt = run(scenario, rng=self.flags.seed, filter=filter_name, progress=show_progress)
            hunts[f"{label}, {filter_name}" if len(filters) > 1 else label] = hunt
            summaries.append({knob: value, **hunt.summary(), "output": str(path)})
        if len(values) > 1 and _are_equal_except(summaries[: len(values)], knob):
            print_stderr(
                f"note: {knob} changes nothing in this sweep: every value gave an identical run"
            )
        options: HuntKeywords = {**self.view_options, **self.output_options}
        options["progress"] = show_progress
        if has_slider:
            rivals = {label: self._run_other_filters(hunt) for label, hunt in hunts.items()}
            view = self.flags.view or "flat"
            render.save_with_slider(hunts, path, view=view, rivals=rivals, **options)
        else:
            render.save_side_by_side(hunts, path, **options)
        return _CommandResult(summaries, f"{_format_comparison('hunt', hunts)}\nWrote {path}")

    def _run_trials(self, knob: str, values: list[object]) -> _CommandResult:
        flags = self.flags
        self._reject_flags("a sweep with trials", "view", *VIEW_FLAGS)
        default_path = Path("outputs", f"{self.name}_sweep.png")
        path = validate_output_path(flags.out or default_path, SWEEP_SUFFIXES)
        if path.suffix.lower() not in (".csv", ".json"):
            self._resolve_figure_path(".png", "_sweep")  # validates the figure's options
        with print_warnings_as_notes():
            result = sweep(
                self.function,
                knob,
                values,
                flags.trials,
                rng=flags.seed,
                filters=self.filters,
                knobs=self.knobs,
                keep_quail=flags.keep_quail,
                progress=show_progress,
            )
        result.save(path, **self.output_options)
        return _CommandResult(result.rows, f"{format_table(result.rows)}\nWrote {path}")

    def _run_learning(self, scenario: Scenario) -> _CommandResult:
        self._reject_flags("learning a knob", "view", *VIEW_FLAGS, "filters")
        knob = get_knob(self.function, self.flags.learn)
        path = self._resolve_figure_path(".png", "_learn")
        measurements = run(scenario, rng=self.flags.seed, progress=show_progress).readings
        learned = learn(self.function, knob.name, measurements, knobs=self.knobs)
        true_value = cast(float | None, self.knobs.get(knob.name, knob.default))
        learned.save(path, truth=true_value, **self.output_options)
        low, high = learned.interval(0.9)
        summary = {
            "knob": knob.name,
            "best": learned.best,
            "interval90": [low, high],
            "output": str(path),
        }
        interval = f"{format_value(low, 3)} to {format_value(high, 3)}"
        text = f"{knob.name} is about {format_value(learned.best, 3)}; with 90% chance, {interval}."
        return _CommandResult(summary, f"{text}\nWrote {path}")

    def _run_live_window(self) -> _CommandResult:
        self._reject_flags("the live window", "view", "json", "step")
        options: HuntKeywords = {**self.view_options, **self.output_options}
        show_live_window(
            self.function,
            knobs=self.knobs,
            seed=self.flags.seed,
            filters=self.filters,
            out=self._resolve_figure_path(".gif") if self.flags.out else None,
            **options,
        )
        return _CommandResult(None, "")

    def _run_lesson(self, lesson: Lesson) -> _CommandResult:
        experiment_flags = "filters", "sweep", "trials", "learn", "live", "keep_quail"
        self._reject_flags("a lesson", "view", *VIEW_FLAGS, *experiment_flags)
        options: OutputKeywords = {**self.output_options, "progress": show_progress}
        path = lesson.save(self._resolve_figure_path(lesson.default_suffix), **options)
        summary = lesson.summary()
        lines = [f"{name:18}{format_value(value)}" for name, value in summary.items()]
        return _CommandResult(summary | {"output": str(path)}, "\n".join([*lines, f"Wrote {path}"]))

    def _run_other_filters(self, hunt: Hunt) -> dict[str, Hunt]:
        return {name: hunt.again(name) for name in self.filters[1:]}

    def _reject_flags(self, mode_description: str, *names: str) -> None:
        """Raise ValueError if one of the named flags differs from its default."""
        for name in names:
            value = getattr(self.flags, name)
            if value is not None and value is not False and (name, value) != ("filters", "grid"):
                raise ValueError(f"--{name.replace('_', '-')} does not apply to {mode_description}")

    def _resolve_figure_path(self, default_suffix: str, stem_suffix: str = "") -> Path:
        """Return --out or the default path, and validate it and the options before a long run."""
        steps = self.view_options.get("step")
        if isinstance(steps, list) and len(steps) == 1:
            default_suffix = f"_step{steps[0]}.png"
        elif steps:
            default_suffix = "_steps.pdf"
        default_path = Path("outputs", self.name + stem_suffix + default_suffix)
        return OutputOptions(self.flags.out or default_path, **self.output_options).path

    @property
    def _output_suffix(self) -> str:
        return Path(self.flags.out or "").suffix.lower()


def _are_equal_except(rows: list[Row], ignored_key: str) -> bool:
    trimmed = [{key: value for key, value in row.items() if key != ignored_key} for row in rows]
    return all(row == trimmed[0] for row in trimmed)


def _format_summary(hunt: Hunt) -> str:
    summary = hunt.summary()
    sd_x, sd_y = hunt.belief.sd
    # A belief in a single cell has zero variance, so the cell size bounds the precision.
    precision = max(min(sd_x, sd_y), float(hunt.belief.point_mass.cell_size.min()) / 10)
    decimals = min(max(1 - math.floor(math.log10(precision)), 0), 12)

    def format_point(key: str) -> str:
        x, y = summary[key]
        return f"({x:.{decimals}f}, {y:.{decimals}f})"

    side = "inside" if summary["inside95"] else "outside"
    outcome = "hits" if hunt.throw.hit else "misses"
    lines = [
        f"After {len(hunt):,} squawk{'s' * (len(hunt) > 1)} the ninja puts the quail at "
        f"{format_point('mean')}, give or take ({format_value(sd_x, 2)}, {format_value(sd_y, 2)}).",
        f"It is at {format_point('truth')}: {format_value(summary['error'], 2)} away, "
        f"{side} his 95% region of area {format_value(summary['area95'], 3)}.",
        f"He throws at {format_point('aim')} with a {hunt.throw.probability:.1%} chance, "
        f"and {outcome}.",
    ]
    if not hunt.belief.resolved:
        lines.append(
            "The belief is unresolved, so it may be wrong: it is too fine for the filter's cells "
            "or particles, or the readings fit the model too badly to be followed."
        )
    return "\n".join(lines)


def _format_comparison(label_column: str, hunts: Mapping[str, Hunt]) -> str:
    columns = "error", "area95", "inside95", "hit", "hit_probability", "resolved"
    rows = []
    for label, hunt in hunts.items():
        summary = hunt.summary()
        row = {label_column: label, **{column: summary[column] for column in columns}}
        rows.append(row | {"seconds_per_step": hunt.seconds / len(hunt)})
    return format_table(rows)
