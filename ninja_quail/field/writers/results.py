"""`Results`, and its output formats: the plain table, Movebank columns for ctmm, and GeoJSON."""

import json
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import shapely
from shapely.geometry import mapping
from shapely.geometry.polygon import orient

from ..._utils import checks
from ..._utils.arrays import Array
from ..._utils.output import (
    FilePath,
    OutputKeywords,
    Row,
    format_csv,
    validate_output_path,
    write_text,
)
from ..estimation.estimate import STATUS_ADVICE, Estimate
from ..estimation.noise import MeasurementModel
from ..geometry.domain import extract_polygons
from ..geometry.projection import CoordinateSystem
from ..readers.dataset import Dataset, read_dataset
from ..readers.schema import SkippedRow
from ..readers.times import convert_unix_time
from ..settings import Settings
lazy from ...render import OutputOptions
lazy from .maps import save_figure

DATA_SUFFIXES = ".csv", ".geojson"
MAP_SUFFIXES = ".png", ".svg", ".pdf"
ANIMATION_SUFFIXES = ".gif", ".mp4", ".html"
#: Only some rows or features have these keys. An input column with one is renamed in all of them.
RESERVED_COLUMNS = "error", "inside95", "fix", "kind", "feature"
#: ctmm follows the Argos convention, in which a semi-axis is this many standard deviations.
SEMI_AXIS_SIGMAS = math.sqrt(2)
#: Of a degree, which is about 0.1 mm.
COORDINATE_DECIMALS = 9


@dataclass
class Results:
    """The output of `locate` or `track`.

    Attributes
    ----------
    dataset : Dataset
        The parsed input file.
    model : MeasurementModel
        The measurement model that was used, after any calibration.
    notes : list of str
        The report lines about calibration and the estimated motion.
    is_track : bool
        Whether the estimates are epochs of tracks, and not independent fixes.
    estimates : list of Estimate
        One per fix, in file order; or one per epoch, by track and then by time.
    """

    dataset: Dataset
    model: MeasurementModel
    notes: list[str]
    is_track: bool
    estimates: list[Estimate]

    @property
    def skipped(self) -> list[SkippedRow]:
        """The input rows that were not used, as (line, reason), in file order."""
        return sorted(set(self.dataset.skipped))

    def rows(self, format: str | None = None) -> list[Row]:
        """Return the table of results.

        Parameters
        ----------
        format : {None, "movebank"}, default None
            None gives the plain table. "movebank" gives the fixes with status "ok", with error
            ellipses in metres, as the R package ctmm imports them.

        Returns
        -------
        list of dict
            One {column: value} per fix or epoch. docs/field.md describes the columns.

        Raises
        ------
        ValueError
            For "movebank", if there is no CRS, no dates, or no fix with status "ok".
        """
        if format not in (None, "movebank"):
            raise checks.build_error("format", "movebank, or None for the plain table", format)
        if format:
            return _build_movebank_rows(self.estimates, self.dataset)
        fixes = [estimate.readings for estimate in self.estimates]
        all_labels = self.dataset.labels.collect_labels(fixes)
        return [
            _build_plain_row(estimate, labels, self.dataset, self.is_track)
            for estimate, labels in zip(self.estimates, all_labels, strict=True)
        ]

    def report(self, format: str | None = None) -> list[str]:
        """Return the lines that account for every input row and every estimate.

        Parameters
        ----------
        format : {None, "movebank"}, default None
            With "movebank", also list the fixes that this format omits.

        Returns
        -------
        list of str
            Skipped rows, the columns used, notes, counts by status, and advice for each problem.
        """
        status_counts = Counter(estimate.status for estimate in self.estimates).most_common()
        statuses = ", ".join(f"{count:,} {status}" for status, count in status_counts)
        problems = {problem for estimate in self.estimates for problem in estimate.problems}
        skipped, row_count = self.skipped, self.dataset.row_count
        used_count = row_count - len(skipped)
        return [
            *(f"skipped line {line}: {reason}" for line, reason in skipped),
            *self.dataset.notes,
            *self.notes,
            f"rows: {row_count:,} read, {used_count:,} used, {len(skipped):,} skipped",
            f"{'moments' if self.is_track else 'fixes'}: {len(self.estimates):,} ({statuses})",
            *(f"{name}: {advice}" for name, advice in STATUS_ADVICE.items() if name in problems),
            *(_report_movebank_omissions(self.estimates, self.dataset) if format else ()),
        ]

    def geojson(self) -> dict[str, Any]:
        """Return the located estimates as GeoJSON (RFC 7946).

        Returns
        -------
        dict
            A FeatureCollection with a point and a 95% region per estimate, in WGS 84. Both have
            the estimate's row as their properties.

        Raises
        ------
        ValueError
            If the input has no CRS.
        """
        _require_crs(self.dataset, "GeoJSON")
        system = self.dataset.coordinate_system
        features = [
            feature
            for estimate, row in zip(self.estimates, self.rows(), strict=True)
            if estimate.point is not None
            for feature in _build_features(estimate, row, system)
        ]
        return {"type": "FeatureCollection", "features": features}

    def save(
        self, path: FilePath, *, format: str | None = None, **options: Unpack[OutputKeywords]
    ) -> Path:
        """Write the results to a file, whose suffix selects the output.

        Parameters
        ----------
        path : path
            A table (.csv), GeoJSON (.geojson), a map (.png, .svg, .pdf) or, for a track, an
            animation (.gif, .mp4, .html).
        format : {None, "movebank"}, default None
            The columns of a .csv, as for `rows`.
        **options
            For a map or an animation: `size`, (width, height) in pixels; `title`; `theme`, "dark"
            (default) or "light"; `fps`, frames per second; and `progress`, a wrapper like tqdm.

        Returns
        -------
        pathlib.Path
            The file that was written.

        Raises
        ------
        ValueError
            If the suffix is not supported, or `path` is an input file or is not writable.
        """
        path = _validate_path(path, self.dataset.path, self.model.settings, self.is_track, format)
        if path.suffix.lower() == ".csv":
            return write_text(path, format_csv(self.rows(format)))
        if path.suffix.lower() == ".geojson":
            return write_text(path, json.dumps(self.geojson(), allow_nan=False))
        input_name = self.dataset.path.name
        domain = self.model.domain
        return save_figure(self.estimates, domain, self.is_track, input_name, path, **options)


def validate_output(
    path: FilePath | None,
    input_path: FilePath,
    settings: Settings,
    is_track: bool,
    format: str | None = None,
    **options: Unpack[OutputKeywords],
) -> None:
    """Check the arguments of `Results.save` before the expensive estimation starts.

    Parameters
    ----------
    path : path or None
        The output file. None stands for a table that is printed.
    input_path : path
        The file of measurements. It is read if the output needs a CRS or dates.
    settings : Settings
        The settings for that file.
    is_track : bool
        True for `track`, and False for `locate`.
    format, **options
        As for `Results.save`.

    Raises
    ------
    ValueError
        If `Results.save` would reject the arguments.
    """
    suffix = ".csv"
    if path:
        suffix = _validate_path(path, input_path, settings, is_track, format).suffix.lower()
    if path and suffix not in DATA_SUFFIXES:
        OutputOptions(path, **options)
    elif format:
        _validate_movebank_dataset(read_dataset(input_path, settings, is_track))
    elif suffix == ".geojson":
        _require_crs(read_dataset(input_path, settings, is_track), "GeoJSON")


def _validate_path(
    path: FilePath, input_path: FilePath, settings: Settings, is_track: bool, format: str | None
) -> Path:
    output_path = Path(path).expanduser()
    for source in (Path(name).expanduser() for name in (input_path, *settings.input_paths)):
        if output_path.exists() and source.exists() and output_path.samefile(source):
            raise ValueError(f"the output {path} is an input file: choose another path")
    suffixes = DATA_SUFFIXES + MAP_SUFFIXES + (ANIMATION_SUFFIXES if is_track else ())
    return validate_output_path(output_path, [".csv"] if format else suffixes)


def _require_crs(dataset: Dataset, output_name: str) -> None:
    if dataset.coordinate_system.crs is None:
        raise ValueError(
            f"{output_name} needs the coordinate reference system of x and y: add --crs, such as "
            "--crs EPSG:32622"
        )


# The plain table


def _build_plain_row(
    estimate: Estimate, labels: Sequence[tuple[str, str]], dataset: Dataset, is_track: bool
) -> Row:
    """Return the ids, the results, and then the `labels`, (header, text), from the input."""
    x_name, y_name = ("lon", "lat") if dataset.coordinate_system.is_geographic else ("x", "y")
    x, y = estimate.point or (None, None)
    sd_x, sd_y = estimate.sd or (None, None)
    (second_x, second_y), second_probability = estimate.second or ((None, None), None)
    row: Row = {
        x_name: x,
        y_name: y,
        "sd_x": _round_significant(sd_x),
        "sd_y": _round_significant(sd_y),
        "area95": _round_significant(estimate.area95),
        "status": estimate.status,
        "readings": len(estimate.readings),
        "suspects": " ".join(str(record.row_number) for record in estimate.suspects),
        "suspect_lines": " ".join(str(record.line) for record in estimate.suspects),
    }
    if estimate.error is not None:
        row |= {"error": _round_significant(estimate.error), "inside95": estimate.inside95}
    row |= {f"second_{x_name}": second_x, f"second_{y_name}": second_y}
    row["second_chance"] = _round_significant(second_probability)
    if is_track:
        probability = estimate.chance_moving
        row["chance_moving"] = None if probability is None else round(probability, 4)
    row["cov_xy"] = _round_significant(None if estimate.cov is None else estimate.cov[0, 1])
    ids = {f"{name}_id" if name in row else name: text for name, text in estimate.ids.items()}
    row = ids | row
    if dataset.has_times:
        earliest_record = estimate.earliest_record
        row["time"] = earliest_record.timestamp if earliest_record else ""
    for name, text in labels:
        while name in row or name in RESERVED_COLUMNS:
            name += "_in"
        row[name] = text
    return row


def _round_significant(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.5g}")


# Movebank columns, with error ellipses for the R package ctmm


def _validate_movebank_dataset(dataset: Dataset) -> None:
    _require_crs(dataset, "--format movebank")
    if dataset.time_parser is None or not dataset.time_parser.has_dates:
        detail = dataset.date_problem or "assign their columns with --columns date=NAME,time=NAME"
        raise ValueError(f"--format movebank needs dates and times: {detail}")


def _build_movebank_rows(estimates: Sequence[Estimate], dataset: Dataset) -> list[Row]:
    """Return the reliable estimates, sorted by animal and time."""
    _validate_movebank_dataset(dataset)
    rows = [
        _build_movebank_row(estimate, dataset)
        for estimate in estimates
        if not _get_omission_reason(estimate)
    ]
    if not rows:
        raise ValueError(
            "--format movebank needs a fix that has a time and the status ok, but there is none: "
            "see the statuses in the plain table"
        )
    return sorted(rows, key=lambda row: (row["individual-local-identifier"], row["timestamp"]))


def _build_movebank_row(estimate: Estimate, dataset: Dataset) -> Row:
    earliest_record = estimate.earliest_record
    assert estimate.cov is not None and earliest_record is not None
    system = dataset.coordinate_system
    lon, lat = system.to_wgs84(np.array([estimate.point]))[0].tolist()
    variances, eigenvectors = np.linalg.eigh(estimate.cov)
    semi_minor, semi_major = SEMI_AXIS_SIGMAS * np.sqrt(variances) * system.metres_per_unit
    east, north = eigenvectors[:, 1]
    return {
        "individual-local-identifier": estimate.animal or dataset.path.stem,
        "timestamp": convert_unix_time(earliest_record.time).isoformat(" ", "milliseconds"),
        "location-long": round(lon, COORDINATE_DECIMALS),
        "location-lat": round(lat, COORDINATE_DECIMALS),
        "argos:semi-major": _round_significant(semi_major),
        "argos:semi-minor": _round_significant(semi_minor),
        "argos:orientation": round(math.degrees(math.atan2(east, north)), 2) % 180,
    }


def _report_movebank_omissions(estimates: Sequence[Estimate], dataset: Dataset) -> list[str]:
    lines = [
        f"left out {estimate.name}: {reason}"
        for estimate in estimates
        if (reason := _get_omission_reason(estimate))
    ]
    lines.append(f"movebank: {len(estimates) - len(lines):,} written, {len(lines):,} left out")
    if not all(estimate.animal for estimate in estimates if estimate.readings):
        lines.append(
            f"where no animal is named, it is called {dataset.path.stem!r}: if there are several, "
            "give their column with --columns animal=NAME"
        )
    if dataset.time_parser and not dataset.time_parser.has_zone:
        lines.append("the times have no zone, and ctmm will take them for UTC")
    return lines


def _get_omission_reason(estimate: Estimate) -> str:
    """Return why the Movebank format omits an estimate, or ""."""
    if estimate.problems:
        return estimate.status
    return "" if estimate.earliest_record else "it has no time"


# GeoJSON


def _build_features(estimate: Estimate, row: Row, system: CoordinateSystem) -> list[dict[str, Any]]:
    """Return the point feature and the region feature of a located estimate."""
    lon, lat = system.to_wgs84(np.array([estimate.point]))[0]
    if not np.isfinite([lon, lat]).all():
        raise ValueError(f"the estimate {estimate.point} is outside {system.crs}: check --crs")
    polygons = [
        part
        for rings in estimate.polygons
        for part in split_at_antimeridian([system.to_wgs84(ring) for ring in rings])
    ]
    point = shapely.Point((lon + 180) % 360 - 180, lat)
    region = polygons[0] if len(polygons) == 1 else shapely.MultiPolygon(polygons)
    features = []
    for kind, name, geometry in (("place", "estimate", point), ("region", "region95", region)):
        rounded = shapely.transform(geometry, lambda points: points.round(COORDINATE_DECIMALS))
        properties = row | {"fix": estimate.name, "kind": kind, "feature": name}
        features.append({"type": "Feature", "geometry": mapping(rounded), "properties": properties})
    return features


def split_at_antimeridian(rings: Sequence[Array]) -> list[shapely.Polygon]:
    """Convert a (lon, lat) ring and its holes to anticlockwise polygons within ±180°."""
    exterior, *holes = (
        shapely.union_all(_wrap_ring(ring), grid_size=10**-COORDINATE_DECIMALS) for ring in rings
    )
    geometry = exterior.difference(shapely.union_all(holes))
    return [orient(polygon) for polygon in extract_polygons(geometry)]


def _wrap_ring(ring: Array) -> list[shapely.Polygon]:
    """Return the parts of a ring's interior, each shifted by a multiple of 360° into ±180°."""
    lon = np.unwrap(ring[:, 0], period=360)
    lat = ring[:, 1]
    if abs(lon[-1] - lon[0]) > 180:  # the ring encloses a pole, which is a whole edge of the map
        pole = np.copysign(90, lat[0])
        lon, lat = np.append(lon, lon[[-1, 0]]), np.append(lat, [pole, pole])
    world = shapely.box(-180, -90, 180, 90)
    turns = np.arange(np.rint(lon.min() / 360), np.rint(lon.max() / 360) + 1)
    copies = (shapely.Polygon(np.column_stack([lon - 360 * turn, lat])) for turn in turns)
    return [part for copy in copies for part in extract_polygons(shapely.make_valid(copy) & world)]
