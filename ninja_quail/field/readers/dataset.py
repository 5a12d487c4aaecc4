"""The dataset: the measurement records of one file in groups, with the rows that were skipped."""

import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path

import numpy as np

from ..._utils.arrays import Array
from ..._utils.output import FilePath
from ..geometry.projection import CoordinateSystem, LocalProjection
from ..settings import SLANT_RANGE_KINDS, Settings
from .grouping import GroupKey, LabelColumns, RowGrouping
from .rows import STATION_PREFIX, MeasurementRecord, RowParser, read_station_table
from .schema import InputTable, SkippedRow, read_measurement_table, should_ignore_rssi
from .tables import is_missing
from .times import MAX_TIME_OF_DAY, SECONDS_PER_DAY, TimeParser

#: In seconds. A time that decreases by more within one date has probably passed midnight.
MAX_TIME_DECREASE = 0.75 * SECONDS_PER_DAY


@dataclass
class Dataset:
    """The parsed content of an input file.

    Attributes
    ----------
    time_parser : None if the file has no usable times
    date_problem : why its times cannot be converted to calendar dates, or ""
    row_count : the data rows in the file, including the skipped ones
    groups : the records of each fix or track, in file order and in the file's coordinates.
        Bearings are from true north, or from +y without a CRS.
    notes : report lines on how the file was interpreted
    """

    path: Path
    coordinate_system: CoordinateSystem
    grouping: RowGrouping
    labels: LabelColumns
    time_parser: TimeParser | None
    date_problem: str
    row_count: int
    skipped: list[SkippedRow]
    groups: dict[GroupKey, list[MeasurementRecord]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def records(self) -> list[MeasurementRecord]:
        return [record for group in self.groups.values() for record in group]

    @property
    def has_times(self) -> bool:
        return bool(self.time_parser or self.date_problem)

    def get_ids(self, key: GroupKey) -> dict[str, str]:
        """Return {header: text} of the group columns."""
        return dict(zip(self.grouping.headers, key, strict=True))

    def create_projection(self, records: Sequence[MeasurementRecord]) -> LocalProjection:
        """Return a local projection that is centred among the records."""
        return LocalProjection.from_points(self.coordinate_system, stack_positions(records))


def read_dataset(
    path: FilePath, settings: Settings, is_track: bool, is_trials: bool = False
) -> Dataset:
    """Read a file of fixes, or of tracks if `is_track`. Trials need true positions."""
    stations = read_station_table(settings)
    try:
        table = read_measurement_table(path, stations, settings, is_trials)
        if not is_trials and should_ignore_rssi(table, stations, settings):
            del table.roles["rssi"]
        parser = RowParser(table, stations, settings, is_track, is_trials)
        grouping = RowGrouping(parser, settings, is_trials)
        dataset = Dataset(
            table.path,
            parser.coordinate_system,
            grouping,
            LabelColumns(parser, grouping.indices),
            parser.time_parser,
            parser.date_problem,
            row_count=len(table.rows) + len(table.skipped),
            skipped=list(table.skipped),
        )
        _parse_rows(dataset, parser)
        _georeference_records(dataset, settings)
        dataset.notes += _describe_columns(dataset, parser)
        dataset.notes += _describe_assumptions(dataset, parser, settings)
        dataset.notes += _describe_times(dataset, parser)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    return dataset


def stack_positions(records: Sequence[MeasurementRecord]) -> Array:
    """Return the `position` of each record, (count, 2)."""
    return np.array([record.position for record in records])


def project_records(
    records: Sequence[MeasurementRecord], projection: LocalProjection
) -> list[MeasurementRecord]:
    """Return the records in projected coordinates, with bearings measured from +y."""
    positions, north_bearings = projection.project_with_north(stack_positions(records))
    true_positions = projection.project(
        np.array([record.true_position or record.position for record in records])
    )
    return [
        replace(
            record,
            position=tuple(position),
            value=record.value + north_bearing if record.kind == "bearing" else record.value,
            true_position=record.true_position and tuple(true_position),
        )
        for record, position, north_bearing, true_position in zip(
            records,
            positions.tolist(),
            north_bearings.tolist(),
            true_positions.tolist(),
            strict=True,
        )
    ]


def _parse_rows(dataset: Dataset, parser: RowParser) -> None:
    """Fill `dataset.groups`, and add each invalid row to `dataset.skipped`."""
    row_counts: Counter[GroupKey] = Counter()
    for line, cells in parser.table.rows:
        key = dataset.grouping.get_key(cells)
        try:
            parser.validate_flags(cells)
            if not all(key):
                header = dataset.grouping.headers[key.index("")]
                raise ValueError(f"no {header}; if it is that of the row above, fill it down")
            row_counts[key] += 1
            group = dataset.groups.setdefault(key, [])  # it exists even if all its rows are skipped
            group += parser.parse_row(line, row_counts[key], cells)
        except ValueError as error:
            dataset.skipped.append(SkippedRow(line, str(error)))
    # A row of units, with dashes as its ids, is not a group.
    dataset.groups = {
        key: group
        for key, group in dataset.groups.items()
        if group or not any(map(is_missing, key))
    }
    if not dataset.records:
        detail = "; line {}: {}".format(*min(dataset.skipped)) if dataset.skipped else ""
        if parser.table.source.sheet_name:
            detail += ". If formulas have no cached values, open the workbook and save it again"
        raise ValueError(f"no row can be used{detail}")


def _georeference_records(dataset: Dataset, settings: Settings) -> None:
    """Validate the coordinates against their CRS, and convert the bearings to true north."""
    system, records = dataset.coordinate_system, dataset.records
    if settings.crs is None and not system.is_geographic and _resembles_degrees(dataset):
        x, y = records[0].position
        raise ValueError(
            f"coordinates such as ({x:.10g}, {y:.10g}) look like longitude and latitude. Add --crs "
            "EPSG:4326 if they are, or --crs local if they are lengths"
        )
    positions = stack_positions(records)
    system.validate_area_of_use(positions)
    bearings = np.array([record.value for record in records]) + settings.declination
    if settings.north == "grid":
        bearings = system.convert_grid_bearings(positions, bearings)
    # One iterator for all groups, in the order of `records`.
    corrections = zip(bearings.tolist(), system.are_valid_positions(positions), strict=True)
    for key, group in dataset.groups.items():
        dataset.groups[key] = []
        for record, (bearing, is_valid) in zip(group, corrections, strict=False):
            if is_valid:
                corrected = replace(record, value=bearing) if record.kind == "bearing" else record
                dataset.groups[key].append(corrected)
            else:
                dataset.skipped.append(
                    SkippedRow(record.line, f"the position is outside {system.name}")
                )


def _resembles_degrees(dataset: Dataset) -> bool:
    """Return whether the coordinates are in the range of degrees, with a relatively tiny spread."""
    groups = [stack_positions(group) for group in dataset.groups.values() if group]
    positions = np.concatenate(groups)
    x, y = np.median(np.abs(positions), axis=0)
    spreads = [np.median(np.abs(group - np.median(group, axis=0)).max(axis=1)) for group in groups]
    spread = np.median([value for value in spreads if value] or [np.ptp(positions, axis=0).max()])
    if spread:
        has_angular_scale = spread < min(0.25, max(x, y) / 30)
    else:  # for a single station, the only sign is more than three decimals
        has_angular_scale = round(x, 3) != x or round(y, 3) != y
    return bool(max(x, y) <= 180 and min(x, y) <= 90 and has_angular_scale)


def _describe_columns(dataset: Dataset, parser: RowParser) -> Iterator[str]:
    group_indices, animal_indices = dataset.grouping.indices, dataset.labels.animal_indices
    roles = list(parser.columns.index_by_role.items())
    if parser.time_parser:
        roles += [("time", index) for index in parser.time_parser.indices]
    roles += [("group", index) for index in group_indices]
    if animal_indices != group_indices:
        roles += [("animal", index) for index in animal_indices]
    sheet_name = parser.table.source.sheet_name
    qualifier = f" of sheet {sheet_name!r}" if sheet_name else ""
    yield f"columns{qualifier}: {_format_roles(parser.table, roles)}"
    if parser.stations:
        columns = parser.stations.columns
        roles = [("station", columns.table.roles["station"][0]), *columns.index_by_role.items()]
        yield f"columns of the stations: {_format_roles(columns.table, roles)}"


def _format_roles(table: InputTable, roles: list[tuple[str, int]]) -> str:
    used = {index for _, index in roles}
    ignored = [name for index, name in enumerate(table.header) if name and index not in used]
    assignments = ", ".join(f"{role}={table.header[index]}" for role, index in roles)
    return f"{assignments}; ignored: {', '.join(ignored) or 'none'}"


def _describe_assumptions(dataset: Dataset, parser: RowParser, settings: Settings) -> Iterator[str]:
    """Yield the interpretations that are probably right, but that the user should verify."""
    name_by_key: dict[str, str] = {}
    for name in map(" ".join, dataset.groups):
        key = unicodedata.normalize("NFKC", name).casefold().strip(".")
        if (first_name := name_by_key.setdefault(key, name)) != name:
            yield f"the ids {first_name!r} and {name!r} look alike, but are kept apart"
    if parser.assumes_positions:
        yield "there is no column of a station's readings, so rows are taken as position fixes"
    if parser.stations and parser.columns.has_coordinates(STATION_PREFIX):
        yield "a row's own position is used only where it names no station"
    if settings.height and not parser.has_heights and set(parser.kinds) & set(SLANT_RANGE_KINDS):
        yield "there is no z column, so the stations are taken to be at a height of 0"


def _describe_times(dataset: Dataset, parser: RowParser) -> Iterator[str]:
    if parser.date_problem:
        yield f"times stay as they were written, not ISO 8601: {parser.date_problem}"
    if parser.is_track and parser.time_parser and parser.time_parser.is_numeric:
        yield "the times are plain numbers, so step sigma is per √(their unit), usually √second"
    elif parser.is_track:
        yield from _check_midnight_rollovers(dataset)


def _check_midnight_rollovers(dataset: Dataset) -> Iterator[str]:
    """Yield a note for each apparent rollover of dated times. For undated times it is an error."""
    groups = dataset.groups.values()
    if all(abs(record.time) < MAX_TIME_OF_DAY for record in dataset.records):
        for group in groups:
            dataset.grouping.validate_single_day(group)
    for previous, record in (pair for group in groups for pair in pairwise(group)):
        is_undated = max(abs(previous.time), abs(record.time)) < MAX_TIME_OF_DAY
        is_same_day = previous.time // SECONDS_PER_DAY == record.time // SECONDS_PER_DAY
        if (is_undated or is_same_day) and previous.time - record.time > MAX_TIME_DECREASE:
            message = (
                f"line {record.line}: {record.timestamp} follows {previous.timestamp}, as if "
                "midnight had passed"
            )
            if is_undated:
                raise ValueError(f"{message}: add dates, or sort the rows by time")
            yield f"{message}, but its date is taken as written"
