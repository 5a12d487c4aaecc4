"""Delimited text files and workbooks as rows of text, and locale-aware parsing of numbers."""

import csv
import io
import re
import unicodedata
import warnings
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import datetime, time
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

import ftfy
lazy import openpyxl
lazy from openpyxl.utils import range_boundaries
lazy from openpyxl.worksheet._read_only import ReadOnlyWorksheet

MAX_FILE_BYTES = 50_000_000
#: A workbook is a zip archive. This is about four million cells.
MAX_UNCOMPRESSED_BYTES = 200_000_000
#: Further columns are ignored, since one stray cell there would lengthen every row.
MAX_COLUMNS = 1000
WORKBOOK_SUFFIXES = ".xlsx", ".xlsm"
DELIMITERS = ",;\t|"
DECIMAL_DEGREES_ADVICE = (
    "write one column of decimal degrees, which are degrees + minutes / 60 + seconds / 3600, "
    "with a minus for south and west"
)

_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none", "nd", "-", "--", "–", "—", "?", "."}
_NUMBER_TRANSLATION = str.maketrans({"−": "-"} | dict.fromkeys("°º'’\u00a0\u202f\u2009"))
#: Such as 1,234, whose mark may be a decimal mark or a thousands separator.
_AMBIGUOUS_NUMBER = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
#: By decimal mark.
_NUMBER_PATTERNS = {
    mark: re.compile(
        rf"[-+]?([1-9]\d{{0,2}}([{separator} ]\d{{3}})+|\d*)([{mark}]\d*)?([eE][-+]?\d\d?)?"
    )
    for mark, separator in (".,", ",.")
}
#: Such as 48°20'58", 48 20 58.3, 48:20:58, 48d20m, N48.35 or 48.35W.
_SEXAGESIMAL = re.compile(
    r"[-+NSEW]? ?\d{1,3} ?([°ºd:] ?| )\d\d?([.,]\d+)?([^\d.,].*)?|[NSEW] ?\d.*|.*\d\W*[NSEW]"
)

#: The line number, from 1, and the cells.
type NumberedRow = tuple[int, list[str]]


class RawTable(NamedTuple):
    """The non-blank rows of one worksheet, or of a text file split at one delimiter."""

    rows: Iterator[NumberedRow]
    sheet_name: str | None = None
    delimiter: str | None = None
    is_hidden: bool = False


def read_raw_tables(path: Path) -> list[RawTable]:
    """Return one table per worksheet, or per candidate delimiter. Rows are parsed lazily."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"the file exceeds the limit of {MAX_FILE_BYTES // 10**6} MB: split it")
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        return _read_workbook(path)
    text = ftfy.guess_bytes(path.read_bytes())[0].removeprefix("\ufeff")
    if "\0" in text:
        raise ValueError("the file is binary, not text: save it as CSV or .xlsx")
    text = unicodedata.normalize("NFC", text)
    return [
        RawTable(_iter_text_rows(text, delimiter), delimiter=delimiter) for delimiter in DELIMITERS
    ]


def _iter_text_rows(text: str, delimiter: str) -> Iterator[NumberedRow]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            # An unclosed quote would silently merge the following rows into one cell.
            if reader.line_num > line and any(
                continuation.count(delimiter) >= max(len(row) - 1, 2)
                for cell in row
                for continuation in cell.splitlines()[1:]
            ):
                raise csv.Error("a quotation mark is never closed")
            if any(cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"line {line}: {error}") from None


def _read_workbook(path: Path) -> list[RawTable]:
    archive = io.BytesIO(path.read_bytes())
    with _convert_workbook_errors():
        size = sum(member.file_size for member in zipfile.ZipFile(archive).infolist())
    if size > MAX_UNCOMPRESSED_BYTES:
        raise ValueError(
            f"the uncompressed workbook has {size / 10**6:,.0f} MB, over the limit of "
            f"{MAX_UNCOMPRESSED_BYTES // 10**6} MB: split it"
        )
    with _convert_workbook_errors():
        workbook = openpyxl.load_workbook(archive, read_only=True, data_only=True)
    return [
        RawTable(_iter_sheet_rows(sheet), sheet.title, is_hidden=sheet.sheet_state != "visible")
        for sheet in workbook.worksheets
    ]


@contextmanager
def _convert_workbook_errors() -> Iterator[None]:
    """openpyxl warns about unsupported styles, and has no one exception type for corrupt files."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except Exception as error:
        raise ValueError(
            f"the file cannot be read as a workbook ({error}): save it as .xlsx, with no password"
        ) from None


def _iter_sheet_rows(sheet: ReadOnlyWorksheet) -> Iterator[NumberedRow]:
    """Yield the non-blank rows. The text of a merged cell is repeated on each of its rows."""
    sheet.reset_dimensions()  # some programs write wrong dimensions
    rows = enumerate(sheet.iter_rows(), start=1)
    with _convert_workbook_errors():
        merged_cells = _read_merged_cells(sheet)
    active_merges: dict[int, tuple[int, str]] = {}  # column index: (last line, text)
    while True:
        with _convert_workbook_errors():
            line, row = next(rows, (0, ()))
        if not line:
            return
        cells = [_format_cell(cell.value, cell.number_format) for cell in row[:MAX_COLUMNS]]
        active_merges = {
            column: (last_line, text)
            for column, (last_line, text) in active_merges.items()
            if last_line >= line
        }
        if any(cells):
            for column, (_, text) in active_merges.items():
                cells += [""] * (column + 1 - len(cells))
                cells[column] = text
        active_merges |= {
            column: (last_line, cells[column])
            for column, last_line in merged_cells.get(line, [])
            if column < len(cells)
        }
        if any(cells):
            yield line, cells


def _read_merged_cells(sheet: ReadOnlyWorksheet) -> dict[int, list[tuple[int, int]]]:
    """Return (column index, last line) of each merged cell, by its first line.

    This reads the XML, because openpyxl reports merges only outside read-only mode, which can
    take gigabytes of memory.
    """
    merged_cells: dict[int, list[tuple[int, int]]] = {}
    with sheet._get_source() as source:
        for cell_range in re.findall(rb'mergeCell ref="(\w+:\w+)"', source.read()):
            column, first_line, _, last_line = range_boundaries(cell_range.decode())
            merged_cells.setdefault(first_line, []).append((column - 1, last_line))
    return merged_cells


def _format_cell(value: object, number_format: str | None) -> str:
    """Format a cell as in a CSV export, but with full precision and ISO dates."""
    if value is None:
        return ""
    number_format = number_format or ""
    if isinstance(value, datetime) and value.time() == time() and "h" not in number_format.lower():
        return str(value.date())
    # A workbook stores ids such as 007 and 149.020 as numbers with the formats 000 and 0.000.
    if isinstance(value, int | float) and (zeros := re.fullmatch(r"0+(?:\.(0+))?", number_format)):
        padded = f"{value:0{len(zeros[0])}.{len(zeros[1] or '')}f}"
        if float(padded) == value:
            return padded
    return unicodedata.normalize("NFC", str(value)).strip()


class NumberParser:
    """Parses the numbers of one file. Its unambiguous cells decide how 1,234 is read.

    `delimiter` is None for a workbook, whose numeric cells always have a decimal point.
    """

    def __init__(self, cells: Iterable[str], delimiter: str | None) -> None:
        texts = {_normalize_number(text) for text in cells}
        ambiguous = {text for text in texts if _AMBIGUOUS_NUMBER.fullmatch(text)}
        possible_marks = map(_find_decimal_marks, texts - ambiguous)
        marks = {candidates[0] for candidates in possible_marks if len(candidates) == 1}
        if delimiter is None:
            marks.add(".")
        ambiguous_marks = {text[-4] for text in ambiguous}
        if not marks and (delimiter == "," or "," not in ambiguous_marks):
            marks = {"."}
        elif not marks and delimiter == ";":
            marks = {","}
        fallback_mark = "." if delimiter == "," else None
        self._decimal_mark = marks.pop() if len(marks) == 1 else fallback_mark

    def parse(self, header: str, text: str) -> Decimal:
        """Return the exact value of a cell. `header` is for the error message."""
        normalized = _normalize_number(text)
        is_ambiguous = _AMBIGUOUS_NUMBER.fullmatch(normalized)
        marks = [self._decimal_mark] if is_ambiguous else _find_decimal_marks(normalized)
        if marks == [None]:
            raise ValueError(
                f"{header} {text!r} may have a decimal or a thousands mark: add a digit"
            )
        if not marks:
            raise ValueError(f"{header} {text!r} is not a number")
        separators = "[, ]" if marks[0] == "." else "[. ]"
        return Decimal(re.sub(separators, "", normalized).replace(",", "."))


def is_number(text: str) -> bool:
    """Return whether `text` is a number with either decimal mark."""
    return bool(_find_decimal_marks(_normalize_number(text)))


def is_sexagesimal(text: str) -> bool:
    """Return whether an angle has minutes or seconds, or a compass letter as its sign."""
    return bool(_SEXAGESIMAL.fullmatch(text))


def is_missing(text: str) -> bool:
    return text.casefold() in _MISSING


def has_digits(text: str) -> bool:
    return any(map(str.isdigit, text))


def _normalize_number(text: str) -> str:
    """Remove degree signs and thin spaces, and convert full-width digits to ASCII."""
    return unicodedata.normalize("NFKC", text.translate(_NUMBER_TRANSLATION)).strip()


def _find_decimal_marks(text: str) -> list[str]:
    """Return the decimal marks with which `text` is a valid number."""
    if not re.match(r"[-+]?[.,]?\d", text):
        return []
    return [mark for mark, pattern in _NUMBER_PATTERNS.items() if pattern.fullmatch(text)]
