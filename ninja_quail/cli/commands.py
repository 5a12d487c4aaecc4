"""The `ninja-quail` command and its subcommands: `list`, `run`, `locate` and `track`."""

import argparse
import ast
import runpy
import sys
from collections.abc import Callable, Sequence
from dataclasses import fields
from pathlib import Path

from .. import scenarios
from .._utils import checks
from .._utils.execution import limit_blas_threads
from .._utils.output import format_csv
from .flags import AddArgument, add_figure_flags, parse_output_options
from .run import MAIN_CALLS, main
from .terminal import CommandParser, exit_on_error, print_stderr, show_progress
lazy from .. import field

#: The subcommands for files of field data, with their help text.
FIELD_COMMANDS = {
    "locate": "find an animal for each fix in a file of readings",
    "track": "follow an animal through time-stamped readings",
}


@limit_blas_threads
def run_command(argv: Sequence[str] | None = None) -> None:
    """Run the `ninja-quail` command with `argv`, by default ``sys.argv[1:]``."""
    argv = list(sys.argv[1:] if argv is None else argv)
    parser = _build_parser()
    with exit_on_error():
        # The scenario's own parser reads the arguments after its name.
        flags = parser.parse_args(argv[:2] if argv[:1] == ["run"] else argv)
        if flags.command == "run":
            _run_script(flags.scenario, argv[2:])
        elif flags.command == "list":
            _print_bundled_scenarios()
        elif flags.command in FIELD_COMMANDS:
            _run_field_command(flags)
        else:
            parser.print_help()


def _build_parser() -> CommandParser:
    parser = CommandParser(prog="ninja-quail", description="Bayesian localization on a grid.")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND")
    subparsers.add_parser("list", help="list the bundled scenarios and lessons")
    run_help = "run a scenario; `run NAME --help` lists its flags"
    run_parser = subparsers.add_parser("run", help=run_help)
    run_parser.add_argument("scenario", metavar="NAME_OR_SCRIPT", help="then that scenario's flags")
    for name, description in FIELD_COMMANDS.items():
        field_parser = subparsers.add_parser(name, help=description, description=description)
        _add_field_arguments(field_parser, is_tracking=name == "track")
    return parser


def _find_bundled_scripts() -> dict[str, Path]:
    (directory,) = scenarios.__path__
    return {script.stem: script for script in sorted(Path(directory).glob("[!_]*.py"))}


def _print_bundled_scenarios() -> None:
    for name, script in _find_bundled_scripts().items():
        docstring = ast.get_docstring(ast.parse(script.read_bytes())) or name
        print(f"{name:15}{docstring.splitlines()[0]}")


def _run_script(name: str, arguments: list[str]) -> None:
    """Run a script as `__main__`. Unless it calls `main`, call that on its namesake function."""
    bundled_scripts = _find_bundled_scripts()
    script = bundled_scripts.get(name, Path(name))
    if not script.is_file():
        names = ", ".join(bundled_scripts)
        raise ValueError(f"unknown scenario {name!r}: give a .py script or one of {names}")
    original_argv, original_path = sys.argv, sys.path
    main_call_count = len(MAIN_CALLS)
    sys.argv = [str(script), *arguments]
    sys.path = [str(script.resolve().parent), *sys.path]
    try:
        namespace = runpy.run_path(str(script), run_name="__main__")
        if len(MAIN_CALLS) == main_call_count:
            if not callable(namespace.get(script.stem)):
                raise ValueError(f"{script} must call nq.main(function), or define {script.stem}()")
            main(namespace[script.stem])
    finally:
        sys.argv, sys.path = original_argv, original_path


def _run_field_command(flags: argparse.Namespace) -> None:
    try:
        settings_type = field.Settings  # the first use resolves the lazy import
    except ModuleNotFoundError as error:
        advice = 'install the extra "field": in a clone, pip install ".[field]"'
        raise ValueError(f"{flags.command} needs {error.name}; {advice}") from None
    is_tracking = flags.command == "track"
    options = parse_output_options(flags)
    settings = {setting.name: getattr(flags, setting.name) for setting in fields(settings_type)}
    settings["columns"] = _parse_assignments("--columns", flags.columns) if flags.columns else {}
    settings["sigma"] = _parse_numbers("sigma", flags.sigma, checks.require_positive)
    settings["level"] = _parse_numbers("level", flags.level, checks.require_number)
    field.validate_output(
        flags.out, flags.file, settings_type(**settings), is_tracking, flags.format, **options
    )
    if is_tracking:
        results = field.track(
            flags.file, step_sigma=flags.step_sigma, progress=show_progress, **settings
        )
    else:
        results = field.locate(flags.file, progress=show_progress, **settings)
    if flags.out:
        options["progress"] = show_progress
        results.save(flags.out, format=flags.format, **options)
    else:
        sys.stdout.write(format_csv(results.rows(flags.format)))
    report_lines = results.report(flags.format) + ([f"Wrote {flags.out}"] if flags.out else [])
    print_stderr("\n".join(report_lines))


def _add_field_arguments(parser: argparse.ArgumentParser, is_tracking: bool) -> None:
    parser.add_argument(
        "file",
        metavar="FILE",
        help="a .csv or .xlsx with a reading on each row: a bearing, range, arrival or rssi",
    )
    _add_file_flags(parser.add_argument_group("the file").add_argument, is_tracking)
    _add_model_flags(parser.add_argument_group("the model").add_argument, is_tracking)
    _add_output_flags(parser.add_argument_group("the output").add_argument, is_tracking)


def _add_file_flags(add: AddArgument, is_tracking: bool) -> None:
    group_kind = "animal" if is_tracking else "fix"
    add("--sheet", metavar="NAME", help="of a workbook, if several hold readings")
    add("--stations", metavar="FILE", help="a table of station names and positions")
    add("--group", metavar="COL,COL", help=f"the columns that tell one {group_kind} from another")
    add("--columns", metavar="ROLE=NAME,...", help="such as bearing=Direction,range=none")
    add("--crs", help="of the coordinates: EPSG:4326 for degrees, EPSG:32622, ..., or local")
    add("--declination", type=float, default=0.0, metavar="DEGREES", help="east is positive")
    add("--north", choices=["true", "grid"], default="true", help="of bearings, with --crs")
    add("--dates", choices=["dmy", "mdy", "ymd"], help="where the dates do not show their order")
    add("--time-format", metavar="PATTERN", help="for strptime, such as '%%d/%%m/%%Y %%H:%%M'")


def _add_model_flags(add: AddArgument, is_tracking: bool) -> None:
    add("--sigma", metavar="S", help="noise in the reading's unit; per kind: bearing=3,range=10")
    add("--calibrate", metavar="TRIALS", help="learn the noise from a file with true_x, true_y")
    add("--outliers", type=float, metavar="FRACTION", help="outlier probability (default 0.05)")
    add("--level", metavar="DB", help="RSSI at a distance of 1; per station: A=-41,B=-44")
    add("--exponent", type=float, metavar="N", help="the path loss exponent (default 2)")
    add("--speed", type=float, help="of sound, in the unit of x and y (default 343 m/s)")
    add("--height", type=float, metavar="Z", help="the animal's, on the scale of the column z")
    add("--max-range", type=float, metavar="R", help="a sensor's maximum detection range")
    add("--area", metavar="FILE", help="GeoJSON polygons of where the animal can be")
    if is_tracking:
        help_text = "process noise per √second (default: learn resting and moving modes)"
        add("--step-sigma", type=float, metavar="Q", help=help_text)


def _add_output_flags(add: AddArgument, is_tracking: bool) -> None:
    animation_formats = ", or an animation as .gif, .mp4 or .html" if is_tracking else ""
    formats = f".csv, .geojson, a map as .png, .svg or .pdf{animation_formats} (default: print CSV)"
    add("--out", metavar="FILE", help=formats)
    add("--format", choices=["movebank"], help="the table as the R package ctmm imports it")
    add("--fix", metavar="ID", help="only this one; as a figure, its heat map and its readings")
    add_figure_flags(add)


def _parse_numbers(
    name: str, text: str | None, validate: Callable[[str, str], float]
) -> float | dict[str, float] | None:
    """Parse one number, or "NAME=NUMBER,NAME=NUMBER"."""
    if text is None:
        return None
    if "=" not in text:
        return validate(name, text)
    assignments = _parse_assignments(f"--{name}", text)
    return {key: validate(name, value) for key, value in assignments.items()}


def _parse_assignments(flag: str, text: str) -> dict[str, str]:
    """Parse "NAME=VALUE,NAME=VALUE", with the names in lower case."""
    pairs = [[side.strip() for side in part.split("=", 1)] for part in text.split(",")]
    if not all(len(pair) == 2 and all(pair) for pair in pairs):
        raise checks.build_error(flag, "like NAME=VALUE,NAME=VALUE", text)
    return {name.lower(): value for name, value in pairs}
