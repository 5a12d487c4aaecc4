"""Terminal output: one-line errors and exit statuses, progress bars, and text tables."""

import argparse
import io
import os
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

lazy from tqdm import tqdm

EXIT_INVALID_INPUT = 2
# By the shell's convention, 128 plus the number of the signal.
EXIT_INTERRUPTED = 130
EXIT_BROKEN_PIPE = 141


class CommandParser(argparse.ArgumentParser):
    """A parser that accepts no abbreviated flags, and raises ValueError instead of exiting."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs["allow_abbrev"] = False
        super().__init__(*args, **kwargs)

    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message} (see --help)")


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Exit without a traceback on invalid input, an interrupt or a closed pipe."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # ids and file names may be non-ASCII
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:  # as in `ninja-quail locate ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(EXIT_BROKEN_PIPE)
    except (ValueError, OSError) as error:
        print_stderr("error: " + " ".join(str(error).split()))
        sys.exit(EXIT_INVALID_INPUT)
    except KeyboardInterrupt:
        print_stderr("interrupted")
        sys.exit(EXIT_INTERRUPTED)


def print_stderr(message: str) -> None:
    print(message, file=sys.stderr)


@contextmanager
def print_warnings_as_notes() -> Iterator[None]:
    """Print each warning as one line, without its source location."""
    with warnings.catch_warnings(record=True) as caught_warnings:
        warnings.simplefilter("always", UserWarning)
        yield
    for warning in caught_warnings:
        print_stderr(f"note: {warning.message}")


def show_progress[Item](
    items: Iterable[Item], /, *, desc: str, total: int | None = None
) -> Iterable[Item]:
    """Show a progress bar after one second, if standard error is a terminal."""
    if not sys.stderr.isatty():
        return items
    return tqdm(items, delay=1, leave=False, desc=desc, total=total)


def format_value(value: object, significant_digits: int = 4) -> str:
    if isinstance(value, list | tuple):
        return ", ".join(map(format_value, value))
    if isinstance(value, float):
        rounded = float(f"{value:.{significant_digits}g}")
        return f"{rounded:.12g}"  # 34400, not 3.44e+04
    return "-" if value is None else str(value)


def format_table(rows: Sequence[Mapping[str, object]]) -> str:
    """Format rows with identical keys as right-aligned columns under a header."""
    lines = [list(rows[0]), *([format_value(value) for value in row.values()] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.rjust, line, widths, strict=True)) for line in lines)
