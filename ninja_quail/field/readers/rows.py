"""Conversion of table rows to measurement records, with station positions joined by name."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ..._utils.arrays import Pair
from ..geometry.projection import CoordinateSystem
from ..settings import MEASUREMENT_UNITS, SLANT_RANGE_KINDS, STATION_KINDS, Settings
from .schema import (
    ColumnRoles,
    InputTable,
    has_position_roles,
    is_movebank_export,
    normalize_header,
    read_input_table,
    validate_movebank_row,
)
from .tables import DECIMAL_DEGREES_ADVICE, NumberParser, is_missing, is_number, is_sexagesimal
from .times import SecondsByText, TimeParser, parse_timestamps

MAX_CELL_MAGNITUDE = 1e15
#: The prefixes of the coordinate roles: of the station, a position measurement, and the truth.
STATION_PREFIX, FIX_PREFIX, TRUE_PREFIX = "", "fix_", "true_"

_VALUE_RANGES = {
    "bearing": (-180, 360),
    "range": (0, MAX_CELL_MAGNITUDE),
    "sigma": (0, MAX_CELL_MAGNITUDE),
}
#: Such as 45/47.
_MULTIPLE_BEARINGS = re.compile(r"[\d.]+°?( ?([/;&|]|, ) ?[\d.]+°?)+")


@dataclass(frozen=True)
class MeasurementRecord:
    """One measurement from an input row, or the average of repeated measurements.

    Attributes
    ----------
    line : line number in the file, from 1
    row_number : number of the row within its group, from 1
    kind : one of `MEASUREMENT_KINDS`
    position : of the station; for the kind "position", the measured position
    value : 0 for the kind "position"; for "arrival", the seconds after `whole_seconds`
    sigma : from the row's sigma column, if any
    true_position : of the target, if the row gives it
    time : in seconds
    timestamp : the time as the results show it, or ""
    whole_seconds : integer part of an arrival time, kept apart to preserve nanoseconds in `value`
    height : of the station above the target
    station_name : as written, or ""
    station_key : the normalized name, or the position of an unnamed station
    repeats : for an average, the records that it includes
    rejected_repeats : for an average, the minority of repeats that disagreed with it
    """

    line: int
    row_number: int
    kind: str
    position: Pair
    value: float
    sigma: float | None
    true_position: Pair | None
    time: float = 0.0
    timestamp: str = ""
    whole_seconds: int = 0
    height: float = 0.0
    station_name: str = ""
    station_key: str = ""
    repeats: tuple[MeasurementRecord, ...] = ()
    rejected_repeats: tuple[MeasurementRecord, ...] = ()

    def rebase_value(self, reference: MeasurementRecord) -> float:
        """Return the value relative to `reference.whole_seconds`. Only arrival times change."""
        return (self.whole_seconds - reference.whole_seconds) + self.value


class StationLocation(NamedTuple):
    position: Pair
    z: float | None  # None if the table has no z column


class ColumnParser:
    """Parses the coordinate columns of a table, and the numeric columns with the given `roles`.

    `axes` is ("x", "y") or ("lon", "lat"). `index_by_role` holds the columns in use.
    """

    def __init__(
        self,
        table: InputTable,
        coordinate_system: CoordinateSystem,
        axes: tuple[str, str],
        roles: Iterable[str],
    ) -> None:
        self.table = table
        self.axes = axes
        self._is_geographic = coordinate_system.is_geographic
        prefixes = STATION_PREFIX, FIX_PREFIX, TRUE_PREFIX
        coordinate_roles = [prefix + axis for prefix in prefixes for axis in axes]
        indices = {role: table.get_role_index(role) for role in (*coordinate_roles, *roles)}
        self.index_by_role = {role: index for role, index in indices.items() if index is not None}
        numeric_indices = [*self.index_by_role.values(), *table.roles.get("time", [])]
        texts = (text for index in numeric_indices for text in table.collect_texts([index]))
        self.number_parser = NumberParser(texts, table.source.delimiter)

    def has_coordinates(self, prefix: str) -> bool:
        return all(prefix + axis in self.index_by_role for axis in self.axes)

    def get_header(self, role: str) -> str:
        return self.table.header[self.index_by_role[role]]

    def get_text(self, cells: list[str], role: str) -> str:
        return cells[self.index_by_role[role]] if role in self.index_by_role else ""

    def parse_number(
        self, cells: list[str], role: str, max_magnitude: float = MAX_CELL_MAGNITUDE
    ) -> Decimal | None:
        """Return the value of a cell after a range check, or None if it is missing."""
        text = self.get_text(cells, role)
        if is_missing(text):
            return None
        header = self.get_header(role)
        if (role == "bearing" or role.endswith(self.axes)) and is_sexagesimal(text):
            raise ValueError(f"{header} {text} is not a plain number: {DECIMAL_DEGREES_ADVICE}")
        if role == "bearing" and _MULTIPLE_BEARINGS.fullmatch(text):
            raise ValueError(f"{header} {text} is several bearings: give each a row of its own")
        value = self.number_parser.parse(header, text)
        low, high = _VALUE_RANGES.get(role, (-max_magnitude, max_magnitude))
        if not low <= value <= high:
            violation = f"above {high:g}" if value > high else f"below {low:g}"
            may_be_longitude = max_magnitude == 90 and abs(value) <= 180
            hint = ": are longitude and latitude swapped?" if may_be_longitude else ""
            raise ValueError(f"{header} {text} is {violation}{hint}")
        return value

    def parse_point(self, cells: list[str], prefix: str) -> Pair | None:
        max_x, max_y = (360, 90) if self._is_geographic else (MAX_CELL_MAGNITUDE,) * 2
        x_axis, y_axis = self.axes
        x = self.parse_number(cells, prefix + x_axis, max_x)
        y = self.parse_number(cells, prefix + y_axis, max_y)
        return None if x is None or y is None else (float(x), float(y))

    def parse_station_location(self, cells: list[str]) -> StationLocation:
        position = self.parse_point(cells, STATION_PREFIX)
        z = self.parse_number(cells, "z")
        if position is None:
            raise ValueError("no position for the station")
        if z is None and "z" in self.index_by_role:
            raise ValueError("no z for the station")
        return StationLocation(position, None if z is None else float(z))


class StationTable:
    """The locations in a --stations table, by name. An invalid row fails only when looked up."""

    def __init__(self, columns: ColumnParser) -> None:
        table = columns.table
        self.columns = columns
        self._file_name = table.path.name
        self._locations: dict[str, StationLocation] = {}
        self._errors: dict[str, str] = {}
        for line, cells in table.rows:
            name = cells[table.roles["station"][0]]
            key = normalize_name(name)
            try:
                location = columns.parse_station_location(cells)
            except ValueError as error:
                self._errors[key] = f"line {line} of {self._file_name}: {error}"
                continue
            if name and self._locations.setdefault(key, location) != location:
                raise ValueError(
                    f"line {line} of {self._file_name} gives station {name!r} a second position: "
                    "if the station was moved, use a distinct name for each position"
                )

    def __contains__(self, name: str) -> bool:
        return normalize_name(name) in self._locations

    def __getitem__(self, name: str) -> StationLocation:
        key = normalize_name(name)
        if key in self._locations:
            return self._locations[key]
        if key in self._errors:
            raise ValueError(f"station {name!r} is unusable, by {self._errors[key]}")
        raise ValueError(f"station {name!r} is not in {self._file_name}")


class RowParser:
    """Converts the rows of `table` to records. `stations` is the --stations table, if any.

    Attributes
    ----------
    kinds : the `STATION_KINDS` that the table has columns for
    assumes_positions : whether x and y are read as position measurements, for lack of others
    time_parser : None if the table has no usable times, which only a track requires
    date_problem : why the times cannot be converted to calendar dates, or ""
    """

    def __init__(
        self,
        table: InputTable,
        stations: InputTable | None,
        settings: Settings,
        is_track: bool,
        is_trials: bool,
    ) -> None:
        self.table = table
        self.is_track = is_track
        self._is_trials = is_trials
        self._settings = settings
        system, axes = _infer_coordinate_system(stations or table, settings.crs)
        self.coordinate_system = system
        self.kinds = [kind for kind in STATION_KINDS if kind in table.roles]
        height_roles = ["z"] if set(self.kinds) & set(SLANT_RANGE_KINDS) else []
        self.columns = ColumnParser(table, system, axes, [*self.kinds, "sigma", *height_roles])
        self.stations: StationTable | None = None
        if stations:
            self.stations = StationTable(ColumnParser(stations, system, axes, height_roles))
        if is_trials and not self.columns.has_coordinates(TRUE_PREFIX):
            raise ValueError("--calibrate needs the columns true_{} and true_{}".format(*axes))
        self.assumes_positions = not self.kinds and not self.columns.has_coordinates(FIX_PREFIX)
        if self.assumes_positions:
            self._use_coordinates_as_measurements()
        if self.kinds:
            self._configure_stations()
        self._validate_units(stations)
        self._arrival_timestamps = self._parse_arrival_timestamps()
        self.time_parser, self.date_problem = self._create_time_parser()
        self._movebank_keys = None
        if is_movebank_export(table.header):
            self._movebank_keys = list(map(normalize_header, table.header))

    @property
    def has_heights(self) -> bool:
        parsers = [self.columns, self.stations.columns] if self.stations else [self.columns]
        return any("z" in parser.index_by_role for parser in parsers)

    def validate_flags(self, cells: list[str]) -> None:
        """Reject a row that the file flags as invalid. It must not create even an empty fix."""
        if self._movebank_keys:
            validate_movebank_row(dict(zip(self._movebank_keys, cells, strict=True)))

    def parse_row(self, line: int, row_number: int, cells: list[str]) -> list[MeasurementRecord]:
        """Return a record for each kind of measurement in a row."""
        measured_position = self.columns.parse_point(cells, FIX_PREFIX)
        values = self._parse_values(cells)
        kinds = [*values, "position"] if measured_position else [*values]
        if not kinds:
            headers = map(self.columns.get_header, self.kinds)
            raise ValueError("no " + (" or ".join(headers) or "position"))
        station_position, height, name = self._parse_station(cells) if values else ((0, 0), 0, "")
        sigma = self._parse_sigma(cells, kinds)
        true_position = self._parse_true_position(cells)
        time, timestamp = self.parse_time(cells)
        create_record = partial(
            MeasurementRecord,
            line,
            row_number,
            sigma=sigma,
            true_position=true_position,
            time=time,
            timestamp=timestamp,
        )
        records = []
        for kind, value in values.items():
            whole_seconds = int(value) if kind == "arrival" else 0
            record = create_record(
                kind,
                station_position,
                float(value - whole_seconds),
                whole_seconds=whole_seconds,
                height=height,
                station_name=name,
                station_key=normalize_name(name) or "{:.12g} {:.12g}".format(*station_position),
            )
            records.append(record)
        if measured_position:
            records.append(create_record("position", measured_position, 0.0))
        return records

    def parse_time(self, cells: list[str]) -> tuple[float, str]:
        """Return seconds and a timestamp. Only a track requires them on every row."""
        if self.time_parser is None:
            roles = self.table.roles
            indices = [*roles.get("date", [])[:1], *roles.get("time", [])[:1]]
            return 0.0, " ".join(cells[index] for index in indices).strip()
        try:
            return self.time_parser.parse(cells)
        except ValueError:
            if self.is_track:
                raise
            return 0.0, ""

    def _parse_values(self, cells: list[str]) -> dict[str, Decimal]:
        """Return the station's measurements, by kind."""
        values = {}
        for kind in self.kinds:
            value = None
            if kind == "arrival":
                value = self._arrival_timestamps.get(self.columns.get_text(cells, kind))
            if value is None:
                value = self.columns.parse_number(cells, kind)
            if value is not None:
                values[kind] = value
        return values

    def _parse_station(self, cells: list[str]) -> tuple[Pair, float, str]:
        """Return the station's position, its height above the target, and its name."""
        name = self.columns.get_text(cells, "station")
        # A station may be named "NA".
        if is_missing(name) and not (self.stations and name in self.stations):
            name = ""
        if self.stations and name:
            position, z = self.stations[name]
        elif self.columns.has_coordinates(STATION_PREFIX):
            position, z = self.columns.parse_station_location(cells)
        else:
            raise ValueError("no station")
        height = (z or 0) - (self._settings.height or 0)
        return position, height, name

    def _parse_sigma(self, cells: list[str], kinds: list[str]) -> float | None:
        sigma = self.columns.parse_number(cells, "sigma")
        if sigma == 0:
            raise ValueError("its sigma is zero")
        if sigma and len({MEASUREMENT_UNITS[kind] for kind in kinds}) > 1:
            raise ValueError("its one sigma cannot serve readings in two units: give each a row")
        return float(sigma) if sigma else None

    def _parse_true_position(self, cells: list[str]) -> Pair | None:
        try:
            true_position = self.columns.parse_point(cells, TRUE_PREFIX)
        except ValueError:  # outside trials it is only for scoring, so the row remains usable
            true_position = None
        if self._is_trials and true_position is None:
            raise ValueError("no true position")
        return true_position

    def _use_coordinates_as_measurements(self) -> None:
        """Read x and y as the target's position, unless an unknown column may be a measurement."""
        group_headers = {name.casefold() for name in self._settings.group or ()}
        unknown_headers = [
            name for name in self.table.unassigned_headers if name.casefold() not in group_headers
        ]
        message = (
            f"there is no bearing, range, arrival or rssi column among "
            f"{', '.join(unknown_headers)}: assign one with --columns bearing=NAME"
        )
        if self.stations:
            raise ValueError(message)
        axes = self.columns.axes
        if unknown_headers:
            pairs = ",".join(f"fix_{axis}={self.columns.get_header(axis)}" for axis in axes)
            raise ValueError(
                f"{message}. If the rows are positions of the animal, add --columns {pairs}, and "
                "--group NAME for a column that identifies the animal"
            )
        index_by_role = self.columns.index_by_role
        for axis in axes:
            index_by_role[FIX_PREFIX + axis] = index_by_role.pop(axis)

    def _configure_stations(self) -> None:
        # RSSI levels are per station, so they need the names even if the rows have positions.
        needs_names = self.stations or "rssi" in self.kinds
        station_index = self.table.get_role_index("station") if needs_names else None
        # Trials may use stations that are not in the station table.
        is_self_contained = self._is_trials and self.columns.has_coordinates(STATION_PREFIX)
        if station_index is not None:
            self.columns.index_by_role["station"] = station_index
        elif self.stations and not is_self_contained:
            raise ValueError(
                "--stations needs a column of station names: assign it with --columns station=NAME"
            )
        if self.has_heights and self._settings.height is None:
            raise ValueError(
                "the stations have a z column, but the animal's height is unknown. Give --height "
                "on the same scale, or --columns z=none to use horizontal distances"
            )

    def _validate_units(self, stations: InputTable | None) -> None:
        system = self.coordinate_system
        metres_per_unit = (system if system.crs else stations or self.table).metres_per_unit
        time_roles = ["time", "date"] if self.is_track else []
        roles = [*self.columns.index_by_role.keys() - {"station"}, *time_roles]
        self.table.validate_units(roles, metres_per_unit)
        if self.stations:
            columns = self.stations.columns
            columns.table.validate_units(columns.index_by_role, metres_per_unit)

    def _parse_arrival_timestamps(self) -> SecondsByText:
        """Parse the arrival column as timestamps. Return {} if it mostly holds plain seconds."""
        index = self.columns.index_by_role.get("arrival")
        line_by_text = {} if index is None else self.table.collect_texts([index])
        if 2 * sum(map(is_number, line_by_text)) >= len(line_by_text):
            return {}
        time_format = None if self.is_track else self._settings.time_format
        return parse_timestamps(line_by_text, self._settings.dates, time_format).seconds

    def _create_time_parser(self) -> tuple[TimeParser | None, str]:
        """Return `time_parser` and `date_problem`. Invalid times are an error only for a track."""
        try:
            date_index = self.table.get_role_index("date")
            time_index = self.table.get_role_index("time")
            if time_index is None and self._arrival_timestamps and not self.is_track:
                time_index = self.columns.index_by_role["arrival"]
            if date_index is None and time_index is None and not self.is_track:
                return None, ""
            number_parser = self.columns.number_parser
            parser = TimeParser(self.table, date_index, time_index, number_parser, self._settings)
            return parser, parser.ambiguity
        except ValueError as error:
            if self.is_track:
                raise
            return None, str(error)


def read_station_table(settings: Settings) -> InputTable | None:
    """Read --stations. Names are in the "station" column, or else in the first without a role."""
    if settings.stations is None:
        return None
    try:
        path = Path(settings.stations).expanduser()
        table = read_input_table(path, settings.columns, _score_station_header)
        if table.get_role_index("station") is None:
            if not table.unassigned_headers:
                raise ValueError("the --stations table needs a column of station names")
            table.roles["station"] = [table.get_header_index(table.unassigned_headers[0])]
    except ValueError as error:
        raise ValueError(f"{settings.stations}: {error}") from None
    return table


def normalize_name(name: str) -> str:
    """Normalize case, whitespace, and the zeros that programs add to or drop from integer ids."""
    normalized = " ".join(unicodedata.normalize("NFKC", name).casefold().split())
    integer_match = re.fullmatch(r"0*(\d+)(\.0+)?", normalized)
    return integer_match[1] if integer_match else normalized


def _score_station_header(roles: ColumnRoles) -> int:
    has_measurements = any(role in roles for role in (*STATION_KINDS, "time", "fix"))
    return has_position_roles(roles) * (1 + ("station" in roles) + 2 * (not has_measurements))


def _infer_coordinate_system(
    table: InputTable, crs: str | None
) -> tuple[CoordinateSystem, tuple[str, str]]:
    """Return the coordinate system, and the roles of its two axes."""
    if not has_position_roles(table.roles):
        raise ValueError(
            "there are no columns x and y, or lon and lat: give the station positions with "
            "--stations, or assign the columns with --columns x=NAME,y=NAME"
        )
    has_longitude = any(role in table.roles for role in ("lon", "fix_lon"))
    system = CoordinateSystem(crs or ("EPSG:4326" if has_longitude else None))
    if has_longitude and system.is_geographic:
        return system, ("lon", "lat")
    if not any(role in table.roles for role in ("x", "fix_x")):
        raise ValueError(f"--crs must be geographic for the columns lon and lat, got {crs}")
    return system, ("x", "y")
