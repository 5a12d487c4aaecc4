"""Parsing of dates and times. A column is parsed with the one format that fits all of its cells.

For `locate`, which needs no times, the error messages of this module appear in the report.
"""

import re
from collections.abc import Callable, Collection, Mapping
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from functools import partial
from typing import NamedTuple

from ..settings import Settings
from .schema import InputTable, is_movebank_export
from .tables import NumberParser, has_digits, is_number

SECONDS_PER_DAY = 86_400
#: In seconds. A smaller value is a time of day, possibly shifted by a zone, and not a Unix time.
MAX_TIME_OF_DAY = 2 * SECONDS_PER_DAY
#: Two-digit years up to this one are 20xx, and later ones 19xx.
TWO_DIGIT_YEAR_PIVOT = 68

_MONTHS = "january february march april may june july august september october november december"
_ZONE = (
    r"(?P<zone>Z|UTC|GMT|(?:UTC|GMT)? ?"
    r"(?P<sign>[-+])(?P<offset_hours>\d\d?):?(?P<offset_minutes>[0-5]\d)?)"
)
_TIME_OF_DAY = (
    r"(?P<hour>\d\d?)[:h](?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d(?:[.,]\d+)?))?"
    rf"(?: ?(?P<meridiem>[ap])\.?m\.?)?(?: ?{_ZONE})?"
)
_DAY = r"(?P<day>\d\d?)"
_MONTH = r"(?P<month>\d\d?)"
_MONTH_NAME = r"(?P<month>[a-z]{3,9})\.?"
_YEAR = r"(?P<year>\d{4}|\d\d)"
#: Date patterns, each with its value of --dates if it is ambiguous. A time of day may follow.
_DATE_PATTERNS = [
    (rf"(?P<year>\d{{4}})[-/.:]{_MONTH}[-/.:]{_DAY}", None),
    (r"(?P<year>\d{4})(?P<month>\d\d)(?P<day>\d\d)", None),
    (rf"{_DAY}\.?[- /]?{_MONTH_NAME}[- /]?{_YEAR}", None),
    (rf"{_MONTH_NAME} {_DAY},? {_YEAR}", None),
    (rf"{_DAY}[-/.]{_MONTH}[-/.]{_YEAR}", "dmy"),
    (rf"{_MONTH}[-/]{_DAY}[-/]{_YEAR}", "mdy"),
    (rf"(?P<year>\d\d)-{_MONTH}-{_DAY}", "ymd"),
]
#: Such as 202605140605.
_COMPACT_DATETIME = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])([0-5]\d){0,3}")

#: For each text of a column: seconds since 1970, since midnight, or since an arbitrary origin.
type SecondsByText = dict[str, Decimal]
#: Converts a text to seconds, or raises ValueError.
type TimeConverter = Callable[[str], Decimal]


class ParsedTimes(NamedTuple):
    """The times of a column."""

    seconds: SecondsByText
    has_zone: bool = False  # if so, `seconds` are in UTC
    ambiguity: str = ""  # if not empty, why only the differences of `seconds` are certain


class TimeParser:
    """Parses the date and time of a row, from one column or two.

    Attributes
    ----------
    indices : those of the date and time columns
    is_numeric : whether the times are plain numbers, of unknown unit and origin
    ambiguity : why the calendar dates are uncertain, or ""
    has_dates : whether the times are unambiguous calendar times
    has_zone : whether the times are known to be UTC
    """

    def __init__(
        self,
        table: InputTable,
        date_index: int | None,
        time_index: int | None,
        number_parser: NumberParser,
        settings: Settings,
    ) -> None:
        self.indices = [index for index in (date_index, time_index) if index is not None]
        if not self.indices:
            raise ValueError("there is no time column: name it with --columns time=NAME")
        self._number_parser = number_parser
        self._components = _parse_components(table, date_index, time_index, settings)
        columns = [times for _, times in self._components]
        seconds = [value for times in columns for value in times.seconds.values()]
        self.is_numeric = not self._components
        self.ambiguity = "".join(times.ambiguity for times in columns)
        has_unix_times = any(abs(value) > MAX_TIME_OF_DAY for value in seconds)
        self.has_dates = has_unix_times and not self.ambiguity
        self.has_zone = any(times.has_zone for times in columns) or is_movebank_export(table.header)
        has_time_of_day = any(value % SECONDS_PER_DAY for value in seconds)
        self._is_date_only = self.has_dates and not self.has_zone and not has_time_of_day
        # All rows get the same precision, since some programs infer the format from the first.
        self._timespec = "microseconds"
        for timespec, unit in (("milliseconds", Decimal("0.001")), ("seconds", Decimal(1))):
            if not any(value % unit for value in seconds):
                self._timespec = timespec

    def parse(self, cells: list[str]) -> tuple[float, str]:
        """Return seconds and an ISO 8601 timestamp. Numbers and ambiguous times keep their text."""
        if not all(has_digits(cells[index]) for index in self.indices):
            raise ValueError("no time")
        text = _join_cells(cells, self.indices)
        if self.is_numeric:
            return float(self._number_parser.parse("time", text)), text
        terms = (times.seconds[_join_cells(cells, indices)] for indices, times in self._components)
        seconds = float(sum(terms))
        return seconds, text if self.ambiguity else self._format_iso(convert_unix_time(seconds))

    def _format_iso(self, instant: datetime) -> str:
        if self._is_date_only:
            return instant.date().isoformat()
        value = instant if self.has_dates else instant.time()
        return value.isoformat(timespec=self._timespec) + ("Z" if self.has_zone else "")


def parse_timestamps(
    line_by_text: Mapping[str, int], date_order: str | None, time_format: str | None
) -> ParsedTimes:
    """Parse dates, times of day or both. `date_order` is --dates; `time_format` is for strptime."""
    attempts = {
        name: _convert_until_mismatch(converter, line_by_text)
        for name, converter in _build_converters(date_order, time_format).items()
    }
    complete = {
        name: seconds for name, seconds in attempts.items() if len(seconds) == len(line_by_text)
    }
    if not complete:
        longest_attempt = max(attempts.values(), key=len)
        raise ValueError(_describe_mismatch(line_by_text, longest_attempt, date_order, time_format))
    seconds, *alternatives = complete.values()
    ambiguity = ""
    if any(alternative != seconds for alternative in alternatives):
        choices = " or ".join(f"--dates {name}" for name in complete)
        ambiguity = f"dates such as {next(iter(line_by_text))} fit two orders: say {choices}"
    # An ambiguity is tolerable only if it shifts all times equally.
    for alternative in alternatives:
        if len({seconds[text] - alternative[text] for text in line_by_text}) > 1:
            raise ValueError(ambiguity)
    if time_format is None:
        return ParsedTimes(seconds, _have_zones(line_by_text), ambiguity)
    ambiguity = "" if re.search("%[YyGcx]", time_format) else "--time-format has no year"
    return ParsedTimes(seconds, "%z" in time_format, ambiguity)


def convert_unix_time(seconds: float) -> datetime:
    """Return the naive datetime that is `seconds` after the start of 1970."""
    return datetime(1970, 1, 1) + timedelta(seconds=seconds)


def _join_cells(cells: list[str], indices: list[int]) -> str:
    return " ".join(cells[index] for index in indices)


def _parse_components(
    table: InputTable, date_index: int | None, time_index: int | None, settings: Settings
) -> list[tuple[list[int], ParsedTimes]]:
    """Return the (column indices, times) whose sum is a row's time; none for numeric times."""
    date_order, time_format = settings.dates, settings.time_format
    if time_format is not None or time_index is None:
        indices = [index for index in (date_index, time_index) if index is not None]
        return [(indices, parse_timestamps(table.collect_texts(indices), date_order, time_format))]
    has_date_column = date_index is not None
    times = _parse_time_column(table.collect_texts([time_index]), has_date_column, date_order)
    if times is None:
        return []
    # The date column is ignored if the times include their dates.
    if date_index is None or max(times.seconds.values(), default=0) >= MAX_TIME_OF_DAY:
        return [([time_index], times)]
    dates = parse_timestamps(table.collect_texts([date_index]), date_order, None)
    midnights = {text: value - value % SECONDS_PER_DAY for text, value in dates.seconds.items()}
    days = ParsedTimes(midnights, ambiguity=dates.ambiguity)
    return [([time_index], times), ([date_index], days)]


def _parse_time_column(
    line_by_text: Mapping[str, int], has_date_column: bool, date_order: str | None
) -> ParsedTimes | None:
    """Parse a time column without --time-format. Return None if it holds plain numbers."""
    if not line_by_text:
        return ParsedTimes({})
    if _are_compact_times(line_by_text, has_date_column):
        width = 4 if max(map(len, line_by_text)) <= 4 else 6
        expanded = {text: ":".join(re.findall("..", text.zfill(width))) for text in line_by_text}
        line_by_expanded = {expanded[text]: line for text, line in line_by_text.items()}
        seconds = parse_timestamps(line_by_expanded, date_order, None).seconds
        return ParsedTimes({text: seconds[expanded[text]] for text in expanded})
    numbers = [text for text in line_by_text if is_number(text)]
    if has_date_column or 2 * len(numbers) <= len(line_by_text):
        return parse_timestamps(line_by_text, date_order, None)
    example = numbers[0]
    if all(map(_COMPACT_DATETIME.fullmatch, numbers)):
        raise ValueError(
            f"times such as {example} may be seconds or dates: write them like {example}.0, or "
            f"give --time-format {'%Y%m%d%H%M%S'[: len(example) - 2]}"
        )
    are_serial_dates = all(re.fullmatch(r"[45]\d{4}([.,]\d+)?", text) for text in numbers)
    if are_serial_dates and any(re.search(r"[.,]\d{5}", text) for text in numbers):
        raise ValueError(
            f"times such as {example} look like a spreadsheet's day numbers: format them as "
            "dates or, if they are seconds, round them to four decimals"
        )
    return None


def _are_compact_times(texts: Collection[str], has_date_column: bool) -> bool:
    """Return whether the texts are HHMM or HHMMSS, or raise ValueError if that is ambiguous.

    A leading zero (0950) or a date column decides it. Otherwise 1055, 1100 may also be seconds.
    """
    if has_date_column:
        if all(re.fullmatch(r"\d\d?", text) for text in texts) and any(map(int, texts)):
            raise ValueError(
                f"times such as {max(texts)} may be hours: write them like {max(texts)}:00"
            )
        return all(re.fullmatch(r"\d{1,6}", text) for text in texts)
    if not all(re.fullmatch(r"([01]?\d|2[0-3])([0-5]\d){1,2}", text) for text in texts):
        return False
    if any(text[0] == "0" and len(text) % 2 == 0 for text in texts):
        return True
    prefixes = {text[:-2] for text in texts}
    if len(texts) > 7 and len(prefixes) > 1 and any(int(text) % 50 for text in texts):
        raise ValueError(
            f"times such as {min(texts)} may be seconds or times of day: write them like "
            f"{min(texts)}.0 or like 09:50"
        )
    return False


def _build_converters(date_order: str | None, time_format: str | None) -> dict[str, TimeConverter]:
    """Return the candidate formats. The key of an ambiguous date format is its --dates value."""
    if time_format is not None:
        return {"strptime": partial(_convert_with_strptime, time_format)}
    patterns = {"time of day": _TIME_OF_DAY}
    for index, (date_pattern, order) in enumerate(_DATE_PATTERNS):
        if None in (order, date_order) or order == date_order:
            patterns[order or str(index)] = rf"{date_pattern}(?:(?:T|,? +){_TIME_OF_DAY})?"
    return {
        name: partial(_convert_with_regex, re.compile(pattern, re.I))
        for name, pattern in patterns.items()
    }


def _convert_until_mismatch(converter: TimeConverter, texts: Collection[str]) -> SecondsByText:
    seconds = {}
    for text in texts:
        try:
            seconds[text] = converter(" ".join(text.split()))
        except ValueError:
            break
    return seconds


def _describe_mismatch(
    line_by_text: Mapping[str, int],
    converted: SecondsByText,
    date_order: str | None,
    time_format: str | None,
) -> str:
    text = next(text for text in line_by_text if text not in converted)
    line = line_by_text[text]
    if time_format is not None:
        return f"line {line}: {text!r} does not fit --time-format {time_format}"
    example = f" like {next(iter(converted))!r}" if converted else ""
    option = f" with --dates {date_order}" if date_order else ""
    return (
        f"line {line}: {text!r} is not a date or time{example}{option}. Spell all alike, or "
        "give --time-format, such as '%d/%m/%Y %H:%M'"
    )


def _have_zones(line_by_text: Mapping[str, int]) -> bool:
    """Return whether the times have a zone, or raise ValueError if only some do."""
    matches = ((text, re.search(rf"{_TIME_OF_DAY}$", text, re.I)) for text in line_by_text)
    examples = {bool(match["zone"]): text for text, match in matches if match}
    if len(examples) > 1:
        naive, aware = examples[False], examples[True]
        raise ValueError(
            f"line {line_by_text[naive]}: {naive!r} has no time zone, but {aware!r} "
            "has one: give all of them one, or none"
        )
    return True in examples


def _convert_with_regex(pattern: re.Pattern[str], text: str) -> Decimal:
    match = pattern.fullmatch(text)
    if match is None:
        raise ValueError(text)
    fields = match.groupdict()
    hour = int(fields["hour"] or 0)
    if hour > (12 if fields["meridiem"] else 23):
        raise ValueError(text)
    if fields["meridiem"]:
        hour = hour % 12 + 12 * (fields["meridiem"].lower() == "p")
    utc_offset = 60 * int(fields["offset_hours"] or 0) + int(fields["offset_minutes"] or 0)
    if fields["sign"] == "-":
        utc_offset = -utc_offset
    minutes = 60 * hour + int(fields["minute"] or 0) - utc_offset
    seconds = Decimal((fields["second"] or "0").replace(",", "."))
    days = _count_days(fields["year"], fields["month"], fields["day"]) if "year" in fields else 0
    return SECONDS_PER_DAY * days + 60 * minutes + seconds


def _count_days(year: str, month: str, day: str) -> int:
    """Return the days since 1970. `month` is a number or the start of an English name."""
    full_year = int(year)
    if len(year) != 4:
        full_year += 2000 if full_year <= TWO_DIGIT_YEAR_PIVOT else 1900
    names = enumerate(_MONTHS.split(), start=1)
    matching_months = (number for number, name in names if name.startswith(month.lower()))
    month_number = int(month) if month.isdigit() else next(matching_months, 0)
    return (date(full_year, month_number, int(day)) - date(1970, 1, 1)).days


def _convert_with_strptime(time_format: str, text: str) -> Decimal:
    try:
        instant = datetime.strptime(text, time_format)
    except re.error:  # such as a repeated directive
        raise ValueError(text) from None
    return Decimal(str(instant.replace(tzinfo=instant.tzinfo or UTC).timestamp()))
