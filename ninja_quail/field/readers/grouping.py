"""Grouping of rows into fixes or tracks, and the label columns that describe each group.

Merging two groups would silently give a wrong estimate. So unless --group is given, any sign that
an unused column distinguishes groups raises an error that asks for it.
"""

import difflib
import math
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise

from ..settings import Settings
from .rows import MeasurementRecord, RowParser, normalize_name
from .schema import ANIMAL_ID_HEADERS, get_movebank_group, is_movebank_export, normalize_header
from .tables import is_missing
from .times import SECONDS_PER_DAY

#: Headers that identify a day, but not in a form that can be parsed as a date.
DAY_HEADERS = ["year", "month", "day", "jday", "julian", "julianday", "doy", "yday"]
#: Positions belong to several targets if splitting them shortens the path by more than this factor.
MAX_PATH_LENGTH_RATIO = 5

#: The texts of the group columns.
type GroupKey = tuple[str, ...]


class RowGrouping:
    """The columns that identify a fix or a track, by their `indices` and `headers`."""

    def __init__(self, parser: RowParser, settings: Settings, is_trials: bool) -> None:
        table, is_track = parser.table, parser.is_track
        self._table = table
        self._cells_by_line = dict(table.rows)
        self._group_noun = "track" if is_track else "fix"
        group = settings.group
        if not group and is_movebank_export(table.header):
            group = get_movebank_group(table.header, is_track)
        fix_index = None if is_track else table.get_role_index("fix")
        self.indices = [] if fix_index is None else [fix_index]
        # Trials may have a fix column instead of the --group columns.
        if group and (not is_trials or all(map(table.has_header, group))):
            self.indices = [table.get_header_index(name) for name in group if name != "none"]
        self.headers = [table.header[index] for index in self.indices]

        # The unused columns, which may also distinguish groups. An explicit --group rules that out.
        self._candidate_indices: list[int] = []
        if not (group or is_trials):
            time_indices = parser.time_parser.indices if parser.time_parser and is_track else []
            used = {*parser.columns.index_by_role.values(), *self.indices, *time_indices}
            self._candidate_indices = sorted(set(range(len(table.header))) - used)
        self._validate_id_columns(is_track)
        if self._candidate_indices and not is_track:
            self._validate_fix_durations(parser)

    def get_key(self, cells: list[str]) -> GroupKey:
        return tuple(cells[index] for index in self.indices)

    def iter_partitions(
        self, records: Sequence[MeasurementRecord]
    ) -> Iterator[tuple[str, list[list[MeasurementRecord]]]]:
        """Yield (header, subsets) for each unused column with several subsets of 2 or more."""
        for index in self._candidate_indices:
            records_by_text: dict[str, list[MeasurementRecord]] = {}
            for record in records:
                text = self._cells_by_line[record.line][index]
                records_by_text.setdefault(text, []).append(record)
            subsets = [
                subset
                for text, subset in records_by_text.items()
                if len(subset) > 1 and not is_missing(text)
            ]
            if len(subsets) > 1:
                yield self._table.header[index], subsets

    def build_ambiguity_error(self, header: str, symptom: str) -> ValueError:
        """Return the error that asks whether the column `header` distinguishes groups."""
        return ValueError(
            f"{symptom}. Use --group {','.join([header, *self.headers])} if it separates "
            f"groups, or --group {','.join(self.headers) or 'none'} if the rows are one "
            f"{self._group_noun}"
        )

    def validate_single_target(self, positions: Sequence[MeasurementRecord]) -> None:
        """Reject time-ordered positions that alternate between the subsets of an unused column."""
        for header, subsets in self.iter_partitions(positions):
            subset_by_line = {
                record.line: index for index, subset in enumerate(subsets) for record in subset
            }
            path = [record for record in positions if record.line in subset_by_line]
            switch_count = sum(
                subset_by_line[start.line] != subset_by_line[end.line]
                for start, end in pairwise(path)
            )
            split_length = sum(map(_compute_path_length, subsets))
            is_too_long = _compute_path_length(path) > MAX_PATH_LENGTH_RATIO * split_length
            # A bird with two roosts also alternates, but at few of its fixes.
            if 3 * switch_count > len(path) and is_too_long:
                symptom = f"the track alternates between distant positions as {header} changes"
                raise self.build_ambiguity_error(header, symptom)

    def validate_single_day(self, track: Sequence[MeasurementRecord]) -> None:
        """Reject a track with undated times, in file order, if a column seems to count days."""
        rows = [self._cells_by_line[record.line] for record in track]
        time_decreases = any(later.time < earlier.time for earlier, later in pairwise(track))
        for header in self._table.unassigned_headers:
            index = self._table.header.index(header)
            texts = [cells[index] for cells in rows]
            if len(set(texts)) <= 1:
                continue
            is_counter = all(map(str.isdigit, texts)) and texts == sorted(texts, key=int)
            if header.casefold() in DAY_HEADERS or (time_decreases and is_counter):
                raise ValueError(
                    f"the times have no date, but column {header} may count days. Add a date "
                    f"column, or give --columns date={header} with a --time-format; otherwise sort "
                    "the rows by time and rename that column"
                )

    def _validate_id_columns(self, is_track: bool) -> None:
        """Reject a group in which an animal id varies, or for a fix also a day column."""
        table = self._table
        id_headers = ANIMAL_ID_HEADERS + ([] if is_track else DAY_HEADERS)
        for index in self._candidate_indices:
            has_animal_role = index in table.roles.get("animal", [])
            if has_animal_role or normalize_header(table.header[index]) in id_headers:
                self._validate_constant(index, [cells[index] for _, cells in table.rows])

    def _validate_fix_durations(self, parser: RowParser) -> None:
        """Reject a fix whose rows are a day or more apart."""
        table = self._table
        indices = [*table.roles.get("date", []), *table.roles.get("time", [])]
        if not indices:
            return
        index = indices[0]
        if parser.time_parser is None:  # the times cannot be parsed, so compare the dates as text
            pattern = r"^.+?(?=[ T]\d+:|$)" if "date" in table.roles else r"\d+[-/.]\w+[-/.]\d+"
            dates = [" ".join(re.findall(pattern, cells[index])) for _, cells in table.rows]
            self._validate_constant(index, dates)
            return
        parsed = ((self.get_key(cells), *parser.parse_time(cells)) for _, cells in table.rows)
        times = sorted((key, time, timestamp) for key, time, timestamp in parsed if timestamp)
        start_by_key = {key: (time, timestamp) for key, time, timestamp in reversed(times)}
        for key, time, timestamp in times:
            start_time, start_timestamp = start_by_key[key]
            if time - start_time >= SECONDS_PER_DAY:
                symptom = f"rows of one fix are days apart, from {start_timestamp} to {timestamp}"
                raise self.build_ambiguity_error(table.header[index], symptom)

    def _validate_constant(self, index: int, texts: list[str]) -> None:
        """Reject a column whose non-empty `texts`, one per row, vary within a group."""
        text_by_key: dict[GroupKey, str] = {}
        for (_, cells), text in zip(self._table.rows, texts, strict=True):
            if text and text_by_key.setdefault(self.get_key(cells), text) != text:
                header = self._table.header[index]
                symptom = f"column {header} varies within one {self._group_noun}"
                raise self.build_ambiguity_error(header, symptom)


class LabelColumns:
    """The columns that are copied to the results, such as the animal, the crew or the weather.

    `animal_indices` are the columns that identify the animal.
    """

    def __init__(self, parser: RowParser, group_indices: list[int]) -> None:
        table = parser.table
        self._header = table.header
        self._cells_by_line = dict(table.rows)
        excluded = {
            index
            for role, index in parser.columns.index_by_role.items()
            if not role.startswith(("true_", "station"))
        }
        # The results have their own `time` column.
        time_indices = table.roles.get("time", [])
        excluded |= {index for index in time_indices if table.header[index].casefold() == "time"}
        excluded |= set(group_indices)
        self._label_indices = [
            index for index, name in enumerate(table.header) if name and index not in excluded
        ]
        self.animal_indices = _find_animal_columns(parser, group_indices)

    def get_animal_id(self, records: Sequence[MeasurementRecord]) -> str:
        texts = (self._get_constant_text(index, records) for index in self.animal_indices)
        return " ".join(texts).strip()

    def collect_labels(
        self, fixes: Sequence[Sequence[MeasurementRecord]]
    ) -> list[list[tuple[str, str]]]:
        """Return the (header, text) pairs of each fix. A text that varies within the fix is "".

        A column that varies within every multi-row fix describes rows, and is omitted.
        """
        multirow_fixes = [fix for fix in fixes if len({record.line for record in fix}) > 1] or fixes
        indices = [
            index
            for index in self._label_indices
            if any(self._get_constant_text(index, fix) for fix in multirow_fixes)
        ]
        return [
            [(self._header[index], self._get_constant_text(index, fix)) for index in indices]
            for fix in fixes
        ]

    def _get_constant_text(self, index: int, records: Sequence[MeasurementRecord]) -> str:
        """Blanks are ignored, since often only the first row of a fix is filled in."""
        texts = {self._cells_by_line[record.line][index] for record in records}
        present = [text for text in texts if not is_missing(text)]
        return present[0] if len(present) == 1 else ""


def match_fix_name(requested: object, names: Sequence[str]) -> str:
    """Return the name that --fix selects. Commas may separate the parts of a name."""
    text = str(requested)
    if text in names:
        return text
    name_by_key = {_normalize_fix_name(name): name for name in names}
    if (key := _normalize_fix_name(text)) in name_by_key:
        return name_by_key[key]
    examples = ", ".join(map(repr, difflib.get_close_matches(text, names, cutoff=0)))
    raise ValueError(f"--fix must be the name of a fix, such as {examples}, got {text!r}")


def _normalize_fix_name(name: str) -> str:
    """Also removes commas, and the "T", zero fraction and "Z" of an ISO 8601 time."""
    return normalize_name(re.sub(r",|(?<=\d)T(?=\d)|(?<=:\d\d)(\.0+)?Z?$", " ", name))


def _find_animal_columns(parser: RowParser, group_indices: list[int]) -> list[int]:
    table = parser.table
    if parser.is_track and group_indices:
        return group_indices
    if "animal" in table.roles:
        return table.roles["animal"]
    keys = list(map(normalize_header, table.header))
    for candidates in (group_indices, range(len(keys))):
        matches = [index for key in ANIMAL_ID_HEADERS for index in candidates if keys[index] == key]
        if matches:
            return matches[:1]
    # In a group such as Bird,Date, the column without a role identifies the animal.
    unassigned_headers = table.unassigned_headers
    unassigned = [index for index in group_indices if table.header[index] in unassigned_headers]
    return unassigned[:1] if len(unassigned) < len(group_indices) else []


def _compute_path_length(path: Sequence[MeasurementRecord]) -> float:
    return sum(math.dist(start.position, end.position) for start, end in pairwise(path))
