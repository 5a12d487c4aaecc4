"""Output: path validation, atomic file writes, CSV formatting and notebook display."""

import csv
import html
import io
import math
import os
import re
import signal
import stat
import sys
import tempfile
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict, Unpack, cast

from .checks import build_error
from .execution import Progress

type FilePath = str | os.PathLike[str]
#: A table row: {column name: number, string or None}.
type Row = dict[str, Any]

_FORMULA_PREFIXES = "=", "+", "-", "@"
_DECIMAL_NUMBER = re.compile(r"[-+]?\d+(\.\d+)?")
_DISPLAY_HINT = "a notebook shows it; elsewhere use save(path)"


class OutputKeywords(TypedDict, total=False):
    """Keywords of every `save` that writes a figure. `render.OutputOptions` has the defaults."""

    fps: float
    size: tuple[int, int]
    title: str | None
    theme: str
    progress: Progress


class ViewKeywords(TypedDict, total=False):
    """Keywords that select what a figure of a run shows. `render.ViewOptions` has the defaults."""

    smooth: bool
    hide_quail: bool
    cells: bool
    paths: int | None
    step: int | Iterable[int] | str | None


class HuntKeywords(OutputKeywords, ViewKeywords, total=False):
    """All keywords of a figure of a run, except `view` and `rivals`."""


def validate_output_path(path: FilePath, suffixes: Sequence[str]) -> Path:
    """Check the suffix and write access before a long computation, and create the directory."""
    path = Path(path).expanduser()
    if path.suffix.lower() not in suffixes:
        raise build_error("the output's suffix", "one of " + ", ".join(suffixes), path.suffix)
    try:
        if path.is_dir() or (path.exists() and not os.access(path, os.W_OK)):
            raise OSError(0, "it is a directory or is read-only")
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise ValueError(f"cannot write {path}: {error.strerror}") from None
    return path


def write_text(path: Path, text: str) -> Path:
    """Write UTF-8 atomically. A non-ASCII CSV gets the byte order mark that Excel requires."""
    needs_bom = path.suffix.lower() == ".csv" and not text.isascii()
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8-sig" if needs_bom else "utf-8", newline="")
    return path


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write, which replaces `path` only if the block succeeds."""
    target = path.resolve()
    try:
        with (
            _exit_on_sigterm(),
            tempfile.TemporaryDirectory(prefix=".draft-", dir=target.parent) as directory,
        ):
            temporary_path = Path(directory) / f"draft{target.suffix.lower()}"
            yield temporary_path
            if target.exists():
                _copy_permissions(target, temporary_path)
            temporary_path.replace(target)
    except OSError as error:
        # The error names no file, or the temporary one. Any other file is not ours to report.
        if error.filename is None or ".draft-" in str(error.filename):
            raise OSError(error.errno, f"cannot write {path}: {error.strerror or error}") from error
        raise


@contextmanager
def _exit_on_sigterm() -> Iterator[None]:
    """Turn SIGTERM into SystemExit, so that cleanup runs, unless a handler is installed."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, lambda signal_number, _: sys.exit(128 + signal_number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _copy_permissions(source: Path, destination: Path) -> None:
    """Copy mode, group and owner where permitted, without granting access to anyone new."""
    source_stat = source.stat()
    mode = stat.S_IMODE(source_stat.st_mode)
    if destination.stat().st_gid != source_stat.st_gid:
        try:
            os.chown(destination, -1, source_stat.st_gid)
        except PermissionError:
            mode &= ~stat.S_IRWXG  # the group's permissions must not pass to a different group
    if destination.stat().st_uid != source_stat.st_uid:
        with suppress(PermissionError):  # only a privileged user can change the owner
            os.chown(destination, source_stat.st_uid, -1)
    destination.chmod(mode)


def format_csv(rows: Sequence[Mapping[str, object]]) -> str:
    """Format rows as CSV with a header. Columns are in order of first appearance."""
    columns = list(dict.fromkeys(column for row in rows for column in row))
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerow(map(_format_csv_field, columns))
    writer.writerows([_format_csv_field(row.get(column)) for column in columns] for row in rows)
    return buffer.getvalue()


def _format_csv_field(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.12g}" if math.isfinite(value) else ""
    # Prevent CSV injection: a spreadsheet evaluates text that starts like a formula.
    if isinstance(value, str) and value.lstrip().startswith(_FORMULA_PREFIXES):
        return value if _DECIMAL_NUMBER.fullmatch(value) else "'" + value
    return value


@dataclass(frozen=True, repr=False)
class ImageOutput:
    """A still image for display in a notebook."""

    png: bytes

    def _repr_png_(self) -> bytes:
        return self.png

    def __repr__(self) -> str:
        return f"<picture: {_DISPLAY_HINT}>"


@dataclass(frozen=True, repr=False)
class PlayerOutput:
    """The HTML animation player, for display in a notebook."""

    page: str

    def _repr_html_(self) -> str:
        # An iframe isolates the page's styles, element ids and key bindings from the notebook's.
        style = "width: 100%; max-width: 980px; aspect-ratio: 980 / 620; min-height: 340px"
        attributes = f'title="player" sandbox="allow-scripts" style="{style}; border: 0"'
        return f'<iframe {attributes} srcdoc="{html.escape(self.page)}"></iframe>'

    def __repr__(self) -> str:
        return f"<player: {_DISPLAY_HINT}>"


class NotebookDisplay(ABC):
    """Mixin that derives IPython's rich display, and `show`, from a `save` method."""

    @abstractmethod
    def save(self, path: FilePath, **options: Unpack[OutputKeywords]) -> Path:
        """Write the figure in the format given by the suffix of `path`, and return the path."""

    def show(self, **options: Unpack[OutputKeywords]) -> ImageOutput | PlayerOutput:
        """Render the figure for a notebook.

        Parameters
        ----------
        **options
            Any keyword arguments of `save`.

        Returns
        -------
        ImageOutput or PlayerOutput
            A still image or an animation player. Make it the last expression of a notebook cell,
            or pass it to `IPython.display.display`.
        """
        with tempfile.TemporaryDirectory() as directory:
            if self._is_animated(options):
                page_path = self.save(Path(directory, "a.html"), **options)
                return PlayerOutput(page_path.read_text("utf-8"))
            image_path = self.save(Path(directory, "a.png"), **options)
            return ImageOutput(image_path.read_bytes())

    def _is_animated(self, options: Mapping[str, object]) -> bool:
        """Whether `show(**options)` returns a player and not a still image."""
        return False

    def _repr_html_(self) -> str | None:
        return cast(PlayerOutput, self.show())._repr_html_() if self._is_animated({}) else None

    def _repr_png_(self) -> bytes | None:
        return None if self._is_animated({}) else cast(ImageOutput, self.show()).png
