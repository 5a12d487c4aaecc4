"""The schema of an input table: its header row, and the role and unit of each column.

This module also selects the worksheet or delimiter whose header fits best, and recognizes exports
from Movebank, the archive of animal tracks.
"""

import math
import re
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ..._utils import checks
from ..._utils.output import FilePath
from ..settings import STATION_KINDS, Settings
from .tables import (
    DECIMAL_DEGREES_ADVICE,
    NumberedRow,
    RawTable,
    has_digits,
    is_missing,
    read_raw_tables,
)

#: The recognized headers of each column role, as `normalize_header` returns them.
HEADERS_BY_ROLE = {
    "x": "x easting east utmx utme utmeasting",
    "y": "y northing north utmy utmn utmnorthing",
    "lon": "lon long lng longitude locationlong",
    "lat": "lat latitude locationlat",
    "z": "z",
    "station": "station stationid receiver receiverid tower node nodeid anchor microphone",
    "bearing": "bearing azimuth azi az",
    "range": "range distance",
    "arrival": "arrival arrivaltime toa",
    "rssi": "rssi signalstrength",
    "fix_x": "fixx",
    "fix_y": "fixy",
    "fix_lon": "fixlon",
    "fix_lat": "fixlat",
    "sigma": "sigma",
    "fix": "fix fixid gid",
    "animal": "",  # see `ANIMAL_ID_HEADERS`, of which a file may have several
    "time": "time timestamp datetime t",
    "date": "date",
    "true_x": "truex trueeasting",
    "true_y": "truey truenorthing",
    "true_lon": "truelon truelong truelongitude",
    "true_lat": "truelat truelatitude",
}
ROLE_BY_HEADER = {key: role for role, keys in HEADERS_BY_ROLE.items() for key in keys.split()}
#: Headers that identify an animal, the most reliable first.
ANIMAL_ID_HEADERS = [
    "individuallocalidentifier",
    "individual",
    "animal",
    "animalid",
    "frequency",
    "freq",
    "tag",
    "eartag",
    "collar",
    "taglocalidentifier",
]
LENGTH_ROLES = "x", "y", "z", "range", "fix_x", "fix_y", "true_x", "true_y"
#: The units of length that a header may end in.
METRES_PER_UNIT = {
    "m": 1,
    "metres": 1,
    "meters": 1,
    "km": 1e3,
    "cm": 0.01,
    "mm": 0.001,
    "yd": 0.9144,
    "ft": 0.3048,
    "feet": 0.3048,
    "mi": 1609.344,
    "miles": 1609.344,
}
#: The header must be among this many non-blank rows. Those before it are titles.
MAX_HEADER_SEARCH_ROWS = 100

_DEFAULT_UNITS = "deg|degrees|dd|°|s|sec|seconds|utc|db|dbm"
_OTHER_UNITS = "|".join(METRES_PER_UNIT) + "|ms|us|µs|min|minutes|h|hours|days|rad|radians|mils|gon"
_UNIT_SUFFIX = re.compile(rf"[\s_(\[]+(?:{_DEFAULT_UNITS}|({_OTHER_UNITS}))[)\]]?$")
#: A bearing header with an optional ordinal, such as Az1, bearing_b or "2nd bearing".
_NUMBERED_BEARING = re.compile(r"(\d+(st|nd|rd|th)?)?(bearing|azimuth|azi|az)(\d+|[a-d])?")
#: A header for the minutes of an angle, such as lat_min or LonMinutes.
_ARC_MINUTES = re.compile(r"(lat|latitude|lon|long|longitude|bearing|azimuth)(min|mins|minutes)")

#: The --columns that a Movebank export implies. Its UTM columns repeat the target's position, so
#: they must not be read as a station's.
_MOVEBANK_COLUMNS = {
    "fix_lon": "location-long",
    "fix_lat": "location-lat",
    "x": "none",
    "y": "none",
    "time": "timestamp",
    "rssi": "none",
}
_MOVEBANK_ID_HEADERS = "individuallocalidentifier", "taglocalidentifier"
_MOVEBANK_OUTLIER_FLAGS = "manuallymarkedoutlier", "algorithmmarkedoutlier", "importmarkedoutlier"
_TRUE_TEXTS = "true", "t", "1"
_FALSE_TEXTS = "false", "f", "0"

#: The indices of the columns that have each role.
type ColumnRoles = dict[str, list[int]]
#: Scores how well a header with these roles fits the expected table. Higher is better; 0 rejects.
type HeaderScorer = Callable[[ColumnRoles], int]


class SkippedRow(NamedTuple):
    """An input row that was not used.

    Attributes
    ----------
    line : int
        Its line number in the file, from 1.
    reason : str
        Why it was skipped.
    """

    line: int
    reason: str


class _HeaderMatch(NamedTuple):
    score: int
    source: RawTable
    header: list[str]
    columns: Mapping[str, str]  # --columns, with those that a Movebank export implies


@dataclass
class InputTable:
    """A table with a header, and a role for each recognized column.

    Attributes
    ----------
    rows : the rows below the header, padded to its length
    skipped : the rows that do not fit the header
    overridden_columns : the columns whose default role is assigned or disabled by --columns
    """

    path: Path
    source: RawTable
    header: list[str]
    rows: list[NumberedRow]
    skipped: list[SkippedRow]
    roles: ColumnRoles
    overridden_columns: set[int]

    @property
    def unassigned_headers(self) -> list[str]:
        """The headers that have no role, or only the role "station"."""
        assigned = self.overridden_columns | {
            index for role, indices in self.roles.items() if role != "station" for index in indices
        }
        return [name for index, name in enumerate(self.header) if name and index not in assigned]

    @property
    def metres_per_unit(self) -> float:
        """The unit of x and y according to their header; 1 if it states none."""
        indices = self.roles.get("x") or self.roles.get("fix_x")
        if not indices:
            return 1
        return METRES_PER_UNIT.get(parse_unit(self.header[indices[0]]) or "m", 1)

    def get_role_index(self, role: str) -> int | None:
        """Return the index of the column with this role. Several such columns are an error."""
        indices = self.roles.get(role, [])
        if len(indices) > 1:
            names = " and ".join(repr(self.header[index]) for index in indices)
            raise ValueError(f"{names} could each be the {role}: choose with --columns {role}=NAME")
        return indices[0] if indices else None

    def has_header(self, name: str) -> bool:
        """Return whether a column has this header. "none" always counts as present."""
        return name == "none" or normalize_header(name) in map(normalize_header, self.header)

    def get_header_index(self, name: str) -> int:
        """Return the index of the column with this header. An exact match is preferred."""
        if name in self.header:
            return self.header.index(name)
        keys = list(map(normalize_header, self.header))
        if normalize_header(name) not in keys:
            raise ValueError(f"there is no column {name!r}; the header is {', '.join(self.header)}")
        return keys.index(normalize_header(name))

    def collect_texts(self, indices: list[int]) -> dict[str, int]:
        """Return each distinct text of these columns, joined by spaces, with its first line.

        Cells without a digit are ignored, such as a blank, a unit or "Total".
        """
        line_by_text: dict[str, int] = {}
        for line, cells in self.rows:
            if all(has_digits(cells[index]) for index in indices):
                line_by_text.setdefault(" ".join(cells[index] for index in indices), line)
        return line_by_text

    def validate_units(self, roles: Iterable[str], metres_per_unit: float) -> None:
        """Reject a header such as "range (km)" if the unit differs. Values are never converted."""
        headers = [
            (role, self.header[index]) for role in roles for index in self.roles.get(role, [])
        ]
        for role, header in headers:
            if (unit := parse_unit(header)) is None:
                continue
            matches = math.isclose(METRES_PER_UNIT.get(unit, 0), metres_per_unit, rel_tol=1e-4)
            if not (matches and role in (*LENGTH_ROLES, "sigma")):
                expected = (
                    "the unit of its measurement" if role == "sigma" else "degrees or seconds"
                )
                if role in LENGTH_ROLES:
                    expected = f"the unit of x and y, {metres_per_unit:.4g} m"
                raise ValueError(f"column {header!r} is in {unit}: convert it to {expected}")


def read_measurement_table(
    path: FilePath, stations: InputTable | None, settings: Settings, is_trials: bool
) -> InputTable:
    """Read the table of measurements, or of calibration trials if `is_trials`."""
    columns = dict(settings.columns)
    if stations:  # the join column probably has the same header in both tables
        columns.setdefault("station", stations.header[stations.roles["station"][0]])
    score_header = partial(_score_measurement_header, stations is not None, is_trials)
    sheet_name = None if is_trials else settings.sheet
    table = read_input_table(Path(path).expanduser(), columns, score_header, sheet_name)
    for name in settings.columns.values():
        if not (is_trials or table.has_header(name) or (stations and stations.has_header(name))):
            table.get_header_index(name)  # raises ValueError
    return table


def read_input_table(
    path: Path,
    columns: Mapping[str, str],
    score_header: HeaderScorer,
    sheet_name: str | None = None,
) -> InputTable:
    """Read the named worksheet, or the table with the best header. `columns` is {role: header}."""
    for role in columns:
        if role not in HEADERS_BY_ROLE:
            allowed = "one of " + ", ".join(HEADERS_BY_ROLE)
            raise checks.build_error("a role in --columns", allowed, role)
    matches = []
    for source in _select_sheets(read_raw_tables(path), sheet_name):
        if match := _find_header(source, columns, score_header):
            matches.append(match)
            if source.delimiter:  # the remaining tables are the same text with other delimiters
                break
    _, source, header, columns = _select_best_match(matches)
    rows, skipped = _align_rows(header, list(source.rows), is_text=source.delimiter is not None)
    overridden_columns = {
        index
        for index, name in enumerate(header)
        if ROLE_BY_HEADER.get(normalize_header(name)) in columns
    }
    roles = _assign_roles(header, columns)
    return InputTable(path, source, header, rows, skipped, roles, overridden_columns)


def should_ignore_rssi(table: InputTable, stations: InputTable | None, settings: Settings) -> bool:
    """Return whether RSSI is only recorded beside other measurements, with no model to use it."""
    other_kinds = table.roles.keys() & {*STATION_KINDS, "fix_x", "fix_lon"} - {"rssi"}
    if "rssi" not in table.roles or not other_kinds:
        return False
    if settings.calibrate:
        trials = read_measurement_table(settings.calibrate, stations, settings, is_trials=True)
        return "rssi" not in trials.roles
    has_rssi_sigma = isinstance(settings.sigma, Mapping) and "rssi" in settings.sigma
    return settings.level is None and not has_rssi_sigma and "rssi" not in settings.columns


def has_position_roles(roles: ColumnRoles) -> bool:
    pairs = ("x", "y"), ("lon", "lat"), ("fix_x", "fix_y"), ("fix_lon", "fix_lat")
    return any(x_role in roles and y_role in roles for x_role, y_role in pairs)


def normalize_header(header: str) -> str:
    """Return the letters and digits of a header, case-folded and without its unit."""
    return "".join(filter(str.isalnum, _UNIT_SUFFIX.sub("", header.strip().casefold())))


def parse_unit(header: str) -> str | None:
    """Return the unit that ends a header, unless it is degrees, seconds or decibels."""
    match = _UNIT_SUFFIX.search(header.strip().casefold())
    return match[1] if match else None


def is_movebank_export(header: Sequence[str]) -> bool:
    keys = set(map(normalize_header, header))
    has_id = bool(keys & {*_MOVEBANK_ID_HEADERS, "eventid"})
    has_station_measurements = any(
        ROLE_BY_HEADER.get(key) in STATION_KINDS for key in keys - {"rssi", "signalstrength"}
    )
    has_locations = keys >= {"timestamp", "locationlong", "locationlat"}
    return has_id and has_locations and not has_station_measurements


def get_movebank_group(header: Sequence[str], is_track: bool) -> list[str]:
    """Return the implied --group: an individual is a track, and each of its timestamps a fix."""
    keys = list(map(normalize_header, header))
    id_headers = [key for key in _MOVEBANK_ID_HEADERS if key in keys][:1]
    return (id_headers if is_track else [*id_headers, "timestamp"]) or ["none"]


def validate_movebank_row(cells: Mapping[str, str]) -> None:
    """Reject a row, {normalized header: text}, that is flagged as an outlier or is not from GPS."""

    def has_value(key: str, texts: Sequence[str]) -> bool:
        return cells.get(key, "").casefold() in texts

    is_flagged = any(has_value(flag, _TRUE_TEXTS) for flag in _MOVEBANK_OUTLIER_FLAGS)
    is_outlier = is_flagged and not has_value("manuallymarkedvalid", _TRUE_TEXTS)
    if is_outlier or has_value("visible", _FALSE_TEXTS):
        raise ValueError("Movebank marks it as an outlier")
    # Argos and light-level positions have errors of kilometres, so they cannot share a GPS sigma.
    if (sensor := cells.get("sensortype", "")) and sensor.casefold() not in ("gps", "gnss"):
        raise ValueError(f"it is from the sensor {sensor!r}, not GPS")


def _score_measurement_header(has_station_table: bool, is_trials: bool, roles: ColumnRoles) -> int:
    """Rank the sheets of a workbook, which may hold measurements, trials and stations."""
    has_measurements = any(kind in roles for kind in STATION_KINDS)
    can_join = has_measurements and (has_station_table or "station" in roles) and len(roles) > 1
    if not (has_position_roles(roles) or can_join):
        return 0
    has_true_positions = "true_x" in roles or "true_lon" in roles
    return 1 + 2 * (has_measurements or "time" in roles) + (has_true_positions == is_trials)


def _select_sheets(sources: list[RawTable], sheet_name: str | None) -> list[RawTable]:
    if sheet_name is None:
        return [source for source in sources if not source.is_hidden]
    if sources[0].sheet_name is None:
        raise ValueError(f"--sheet {sheet_name!r} requires a workbook, but this is a text file")
    selected = [
        source
        for source in sources
        if str(source.sheet_name).strip().casefold() == sheet_name.casefold()
    ]
    if not selected:
        allowed = "one of " + ", ".join(str(source.sheet_name) for source in sources)
        raise checks.build_error("--sheet", allowed, sheet_name)
    return selected


def _find_header(
    source: RawTable, user_columns: Mapping[str, str], score_header: HeaderScorer
) -> _HeaderMatch | None:
    """Consume `source.rows` up to and including the first row with a nonzero score."""
    for _, cells in islice(source.rows, MAX_HEADER_SEARCH_ROWS):
        columns = (_MOVEBANK_COLUMNS if is_movebank_export(cells) else {}) | dict(user_columns)
        _validate_layout(cells, columns)
        if score := score_header(_assign_roles(cells, columns)):
            return _HeaderMatch(score, source, cells, columns)
    return None


def _select_best_match(matches: list[_HeaderMatch]) -> _HeaderMatch:
    if not matches:
        raise ValueError(
            "no header row has x and y, Easting and Northing, or lon and lat, delimited by commas, "
            "semicolons or tabs: use --columns x=NAME,y=NAME or lon=NAME,lat=NAME. With "
            "--stations, a measurement column such as bearing is enough"
        )
    best_score = max(match.score for match in matches)
    best_matches = [match for match in matches if match.score == best_score]
    if len(best_matches) > 1:
        names = " and ".join(repr(match.source.sheet_name) for match in best_matches)
        raise ValueError(
            f"the sheets {names} match equally well: select the measurements with --sheet, or "
            "save the stations or trials as a separate file"
        )
    return best_matches[0]


def _assign_roles(header: list[str], columns: Mapping[str, str]) -> ColumnRoles:
    """Assign roles by the default headers, overridden by `columns`, {role: header}.

    An override whose header is absent has no effect, since it may refer to the station table.
    """
    keys = list(map(normalize_header, header))
    requested = {role: normalize_header(name) for role, name in columns.items() if name != "none"}
    overrides = {role: key for role, key in requested.items() if key in keys}
    replaced_roles = {*overrides, *(role for role, name in columns.items() if name == "none")}
    role_by_key = {key: role for key, role in ROLE_BY_HEADER.items() if role not in replaced_roles}
    role_by_key |= {key: role for role, key in overrides.items()}
    roles: ColumnRoles = {}
    for index, key in enumerate(keys):
        if key in role_by_key:
            roles.setdefault(role_by_key[key], []).append(index)
    return roles


def _validate_layout(header: list[str], columns: Mapping[str, str]) -> None:
    """Reject the layouts in which part of each measurement would be ignored."""
    bearings = [name for name in header if _NUMBERED_BEARING.fullmatch(normalize_header(name))]
    if len(bearings) > 1 and "bearing" not in columns:
        raise ValueError(
            f"columns {' and '.join(map(repr, bearings[:2]))} put several bearings on one row. "
            "Give each bearing a row of its own, with its station position and fix id, or select "
            "one column with --columns bearing=NAME"
        )
    for name in header:
        if _ARC_MINUTES.fullmatch("".join(filter(str.isalnum, name.casefold()))):
            raise ValueError(
                f"column {name!r} holds the minutes of an angle: {DECIMAL_DEGREES_ADVICE}"
            )


def _align_rows(
    header: list[str], rows: list[NumberedRow], is_text: bool
) -> tuple[list[NumberedRow], list[SkippedRow]]:
    """Return the rows that fit the header, padded with blanks, and those that do not.

    Only a text file can have a missing or extra delimiter. Workbook cells are always aligned.
    """
    width = len(header)
    padded_rows = [(cells + [""] * width)[:width] for _, cells in rows]
    column_types = [
        statistics.mode(map(_classify_cell, column)) for column in zip(*padded_rows, strict=True)
    ]
    aligned, skipped = [], []
    for (line, cells), padded_cells in zip(rows, padded_rows, strict=True):
        if padded_cells == header:
            skipped.append(SkippedRow(line, "the header again"))
        elif is_text and len(cells) < width and _is_misaligned(cells, column_types):
            skipped.append(SkippedRow(line, "fewer cells than the header has"))
        elif is_text and any(cells[width:]):
            skipped.append(SkippedRow(line, "more cells than the header has"))
        else:
            aligned.append((line, padded_cells))
    return aligned, skipped


def _is_misaligned(cells: list[str], column_types: list[str]) -> bool:
    """Return whether a short row lacks a delimiter, and not just trailing text such as a note."""
    return "number" in column_types[len(cells) :] or any(
        {_classify_cell(cell), column_type} == {"number", "text"}
        for cell, column_type in zip(cells, column_types, strict=False)
    )


def _classify_cell(cell: str) -> str:
    if is_missing(cell):
        return "blank"
    return "text" if cell[0].isalpha() else "number"
