"""The flags of a scenario, which are its knobs and the built-in flags, and their parsing."""

import argparse
import inspect
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from .._utils import checks
from .._utils.output import OutputKeywords, ViewKeywords
from ..experiments.knobs import KnobParameter, get_knob, inspect_knobs
from ..lessons import Lesson
from .terminal import CommandParser, format_value

#: A function with the signature of `ArgumentParser.add_argument`.
type AddArgument = Callable[..., object]

#: The flags that `parse_view_options` reads.
VIEW_FLAGS = "smooth", "step", "hide_quail", "cells"
_METAVARS = {bool: "true|false", int: "N", float: "X", tuple: "A,B", str: "TEXT"}


def build_scenario_parser(function: Callable[..., object], program_name: str) -> CommandParser:
    """Build the parser for a scenario function. Its docstring, or its module's, is the help."""
    description = inspect.getdoc(function) or getattr(function, "__globals__", {}).get("__doc__")
    parser = CommandParser(prog=program_name, description=(description or "").replace("%(", "%%("))
    knobs = inspect_knobs(function)
    knob_group = parser.add_argument_group("knobs")
    for parameter in knobs.values():
        _add_knob_flag(knob_group, parameter)
    return_type = inspect.signature(function, eval_str=True).return_annotation
    is_lesson = isinstance(return_type, type) and issubclass(return_type, Lesson)
    output_group = parser.add_argument_group("output")
    run_group = parser.add_argument_group("views and experiments")

    def add_flag(group: argparse._ArgumentGroup, flag: str, help: str, **kwargs: Any) -> None:
        """Add a built-in flag, unless a knob replaces it. A lesson's help lists only the output."""
        name = flag.removeprefix("--").replace("-", "_")
        if name in knobs:
            parser.set_defaults(**{name: None})
        else:
            is_listed = group is output_group or not is_lesson
            group.add_argument(flag, help=help if is_listed else argparse.SUPPRESS, **kwargs)

    add_output = partial(add_flag, output_group)
    default_path = f"outputs/{program_name}{return_type.default_suffix if is_lesson else '.gif'}"
    formats = ".gif, .mp4, .png, .svg, .pdf, or .html for a player"
    formats += "" if is_lesson else "; .csv for a table of steps"
    add_output("--seed", "of the random draws (default 0)", type=int, default=0, metavar="N")
    add_output("--out", f"{formats} (default {default_path})", metavar="FILE")
    add_output("--json", "print the results as JSON", action="store_true")
    add_figure_flags(add_output)
    _add_run_flags(partial(add_flag, run_group))
    exclusive_group = run_group if is_lesson else run_group.add_mutually_exclusive_group()
    _add_experiment_flags(partial(add_flag, exclusive_group))
    return parser


def add_figure_flags(add: AddArgument) -> None:
    """Add the flags that `parse_output_options` reads."""
    add("--theme", help="dark (the default), or light for slides and print", metavar="NAME")
    add("--fps", type=float, help="frames per second (default 10)")
    add("--size", metavar="WxH", help="in pixels (default 960x540)")
    add("--title", help="the figure's title")


def parse_output_options(flags: argparse.Namespace) -> OutputKeywords:
    """Return those of `fps`, `size`, `title` and `theme` that were specified."""
    options: OutputKeywords = {}
    if flags.fps is not None:
        options["fps"] = flags.fps
    if flags.size is not None:
        match = re.fullmatch(r"(\d+)\s*[xX×,]\s*(\d+)", flags.size)
        if not match:
            raise checks.build_error("--size", "like 960x540", flags.size)
        options["size"] = int(match[1]), int(match[2])
    if flags.title is not None:
        options["title"] = flags.title
    if flags.theme is not None:
        options["theme"] = flags.theme
    return options


def parse_view_options(flags: argparse.Namespace) -> ViewKeywords:
    """Return those of `VIEW_FLAGS` that were specified. `step` is "all" or a sorted list."""
    options: ViewKeywords = {}
    if flags.smooth:
        options["smooth"] = True
    if flags.step == "all":
        options["step"] = "all"
    elif flags.step is not None:
        if not re.fullmatch(r"\s*-?\d+\s*(,\s*-?\d+\s*)*", flags.step):
            raise checks.build_error("--step", "like 5, or 0,1,5, or all", flags.step)
        options["step"] = sorted(set(map(int, flags.step.split(","))))
    if flags.hide_quail:
        options["hide_quail"] = True
    if flags.cells:
        options["cells"] = True
    return options


def parse_knob_values(
    function: Callable[..., object], flags: argparse.Namespace
) -> dict[str, object]:
    """Return the values of the knobs that were specified."""
    return {
        name: parameter.parse_value(text)
        for name, parameter in inspect_knobs(function).items()
        if (text := getattr(flags, _get_knob_dest(parameter))) is not None
    }


def parse_sweep(function: Callable[..., object], text: str) -> tuple[str, list[object]]:
    """Parse "KNOB=A,B,C" into the knob's name and its values."""
    name, _, value_list = text.partition("=")
    parameter = get_knob(function, name.strip())
    value_texts = [part.strip() for part in value_list.split(",")]
    if not all(value_texts) or parameter.value_type is tuple:
        allowed = f"like {parameter.name}=1,2,4, on a single-valued knob"
        raise checks.build_error("--sweep", allowed, text)
    return parameter.name, [parameter.parse_value(value_text) for value_text in value_texts]


def _add_run_flags(add: AddArgument) -> None:
    views = ["flat", "bayes", "surface", "information"]
    step_help = "a still after N squawks; 0 is the prior. A list, or all, makes PDF pages"
    add("--view", "what to draw (default flat)", choices=views)
    add("--step", step_help, metavar="N")
    add("--hide-quail", "hide the true position until the throw", action="store_true")
    add("--cells", "draw the cells that the filter works on", action="store_true")
    add("--smooth", "smoothing: show each step given all squawks", action="store_true")
    add("--filters", "any of grid, plain, kalman, particle", default="grid", metavar="A,B")
    add("--trials", "with --sweep: hunts per value, for a table", type=int, metavar="N")
    add("--keep-quail", "with --trials: do not redraw the quail", action="store_true")


def _add_experiment_flags(add: AddArgument) -> None:
    add("--sweep", "run each value with the same seed; in .html, a slider", metavar="KNOB=A,B,C")
    add("--learn", "infer a knob from the hunt's readings", metavar="KNOB")
    add("--live", "open a window with a slider for each knob", action="store_true")


def _add_knob_flag(group: argparse._ArgumentGroup, parameter: KnobParameter) -> None:
    """Add --knob-name, and as hidden flags --knob_name and, for a bool, --no-knob-name."""
    flag_name = parameter.name.replace("_", "-")
    dest = _get_knob_dest(parameter)
    default = "none" if parameter.default is None else format_value(parameter.default)
    help_text = f"{parameter.knob.help} (default {default.replace(', ', ',')})"
    help_text = help_text.strip().replace("%", "%%")
    metavar = "|".join(map(str, parameter.choices)) or _METAVARS[parameter.value_type]
    add: AddArgument = partial(group.add_argument, dest=dest)
    if parameter.value_type is bool:
        add(f"--{flag_name}", nargs="?", const="true", help=help_text, metavar=metavar)
        add(f"--no-{flag_name}", action="store_const", const="false", help=argparse.SUPPRESS)
    else:
        add(f"--{flag_name}", help=help_text, metavar=metavar)
    if flag_name != parameter.name:
        add(f"--{parameter.name}", help=argparse.SUPPRESS)


def _get_knob_dest(parameter: KnobParameter) -> str:
    """Return the knob's namespace attribute. The space avoids collisions with built-in flags."""
    return f"knob {parameter.name}"
