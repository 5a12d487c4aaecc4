"""End-to-end tests of the `locate` and `track` commands on small synthetic files."""

import json
from dataclasses import fields
from pathlib import Path
from typing import get_type_hints

import numpy as np
import pyproj
import pytest
from field_files import get_error_message, get_floats, run_on_file
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.path import Path as Polygon

from ninja_quail import field
from ninja_quail.field.readers.tables import NumberParser
from ninja_quail.field.settings import SettingsKeywords

# Three stations whose bearings intersect at (1300.5, 2400).
VALID_CSV = "fix,x,y,bearing\n007,1000.5,2400,90\n007,1300.5,2000,360\n007,1600.5,2700,225\n"


@pytest.mark.parametrize(
    "text",
    [
        VALID_CSV,
        VALID_CSV.replace(",", ";").replace(".", ","),
        VALID_CSV.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
        VALID_CSV.replace("\n", "\r").encode("utf-8-sig"),
        ("Relevé d'été, Ben’s\n\n" + VALID_CSV.replace("\n", ",\n,,,,\n")).encode("mac_roman"),
        VALID_CSV.replace("fix,x,y,bearing", " GID , EASTING ,Northing (m),Azimuth_deg")
        .replace("225", "225°")
        .encode("cp1252"),
        VALID_CSV.replace("1000.5", '"1,000.5"').replace("2400", '"2,400"') + "007,5,5,NA\n",
        VALID_CSV.replace("1300.5", "１３００．５"),
    ],
)
def test_encodings_delimiters_and_header_variants_give_the_same_fix(cli, text):
    ((row,), _) = run_on_file(cli, text)
    assert (next(iter(row.values())), row["status"], row["readings"]) == ("007", "ok", "3")
    assert get_floats(row) == pytest.approx([1300.5, 2400], abs=0.2)


def test_keywords_and_docstrings_match_the_settings_fields():
    assert get_type_hints(SettingsKeywords) == get_type_hints(field.Settings)
    for function in (field.locate, field.track):
        for setting in fields(field.Settings):
            assert f"\n{setting.name} : " in function.__doc__


@given(st.integers(-(10**9), 10**9), st.sampled_from([",.", ".,", " ,"]), st.booleans())
def test_number_parser_handles_each_locale(hundredths, marks, has_separators):
    text = f"{hundredths / 100:{',' * has_separators}.2f}".translate(str.maketrans(",.", marks))
    assert NumberParser([text], ";").parse("x", text) * 100 == hundredths


def test_each_skipped_row_is_reported_with_its_reason(cli):
    invalid_rows = "007,1,2,378\n007,1,two,3\n,1,2,3\n8,1,2,\n007,1,2,3,4\n007,401000,2400,10\n"
    rows, report = run_on_file(cli, VALID_CSV + invalid_rows)
    assert get_floats(rows[0]) == pytest.approx([1300.5, 2400], abs=0.2)
    assert (rows[1]["fix"], rows[1]["status"]) == ("8", "no_readings")
    reasons = ["bearing 378", "y 'two'", "no fix", "no bearing", "more", "its position"]
    for line_number, reason in enumerate(reasons, start=5):
        assert f"skipped line {line_number}: {reason}" in report
    assert "9 read, 3 used, 6 skipped" in report


@pytest.mark.parametrize(
    ("rows", "flags", "status"),
    [
        ("bearing\n0,0,45", "", "too_few_readings"),
        ("bearing\n0,0,340\n100,0,20", "", "diverging"),
        ("bearing\n0,0,340\n100,0,20", "--outliers 0", "diverging"),
        ("bearing\n0,0,0\n100,0,0", "", "diverging"),
        ("arrival\n0,0,0\n100,0,0.1", "--sigma 0.001", "too_few_readings"),
        ("arrival\n0,0,0", "", "too_few_readings"),
        ("range\n0,0,80\n100,0,70", "--sigma 1", "several_peaks"),
        ("bearing\n0,0,45\n500,0,0\n0,500,90", "--max-range 650", "cut_by_search_area"),
        ("bearing\n0,0,45\n500,0,315", "--max-range 100", "out_of_range"),
        ("bearing\n0,0,45\n500,0,315\n250,600,140", "", "conflicting"),
    ],
)
def test_undetermined_fix_has_a_diagnostic_status(cli, rows, flags, status):
    assert status in run_on_file(cli, f"x,y,{rows}\n", f"--sigma 2 {flags}")[0][0]["status"]


def test_mixed_kinds_with_declination_and_one_outlier(cli):
    times = [
        f"{x},{y},,,{7 + np.hypot(30 - x, 40 - y) / 300},,,0.001"
        for x, y in [(0, 0), (90, 9), (5, 80)]
    ]
    rows = ["30,0,350,,,,,1", "0,0,,50,,,,1", *times, ",,,,,30.2,40,2", "60,40,,70,,,,1"]
    text = "\n".join(["x,y,bearing,range,arrival,fix_x,fix_y,sigma", *rows])
    ((row,), _) = run_on_file(cli, text, "--declination 10 --speed 300")
    assert get_floats(row) == pytest.approx([30, 40], abs=0.05)
    assert (row["status"], row["suspects"], row["suspect_lines"]) == ("ok", "7", "8")


@pytest.mark.parametrize("true_position", [(-53.98, 48.35), (179.99, 78.0)])
def test_geographic_input_uses_true_north_and_exports_geojson(cli, true_position):
    geod = pyproj.Geod(ellps="WGS84")
    stations = [geod.fwd(*true_position, azimuth, 9000) for azimuth in (20, 130, 260)]
    text = "fix,Easting,Northing,bearing\n" + "".join(
        f"=a,{x},{y},{back_azimuth % 360}\n" for x, y, back_azimuth in stations
    )
    ((row,), _) = run_on_file(cli, text, "--sigma 0.1 --crs EPSG:4326")
    assert geod.inv(*get_floats(row, ["lon", "lat"]), *true_position)[2] < 1
    assert row["fix"] == "'=a"
    assert "--crs EPSG:4326" in cli("locate in.csv --sigma 1")[2]
    run_on_file(cli, text.replace("Easting,Northing", "lon,lat"), "--sigma 0.1 --out a.geojson")
    point_feature, region_feature = json.loads(Path("a.geojson").read_text())["features"]
    (ring,) = region_feature["geometry"]["coordinates"]
    assert point_feature["properties"]["fix"] == region_feature["properties"]["fix"] == "=a"
    assert ring[0] == ring[-1] and Polygon(ring).contains_point(
        point_feature["geometry"]["coordinates"]
    )
    area = geod.polygon_area_perimeter(*np.transpose(ring))[0]  # positive if anticlockwise
    assert area == pytest.approx(float(row["area95"]), rel=0.03)


@pytest.mark.parametrize(
    ("text", "command_line", "expected_message"),
    [
        (VALID_CSV, "locate", "--calibrate"),
        (VALID_CSV, "locate --sigma 2 --out ./in.csv", "is an input"),
        (VALID_CSV, "locate --sigma 2 --out a.geojson", "--crs"),
        (VALID_CSV, "locate --sigma 2 --crs EPSG:0", "unknown --crs"),
        (VALID_CSV, "locate --sigma 2 --group Frequency", "no column 'Frequency'"),
        (VALID_CSV, "locate --calibrate in.csv", "true_x"),
        (VALID_CSV, "track --sigma 2", "time"),
        (VALID_CSV.replace("bearing", "Peilung"), "locate --sigma 2", "--columns bearing=NAME"),
        (VALID_CSV.replace("bearing", "range (km)"), "locate --sigma 2", "range (km)"),
        (VALID_CSV.replace(",90", ',"90'), "locate --sigma 2", "line 2: a quotation mark"),
        ("Date,x,y,bearing\n1,0,0,1\n2,5,5,5\n", "locate --sigma 2", "--group Date"),
        ("time,x,y\n01/02/2024,0,0\n02/02/2024,5,5\n", "track --sigma 2", "--dates"),
        ("", "locate --sigma 2", "no header"),
        ("date,time,x,y\n", "track --sigma 2", "no row can be used"),
        ("Animal,Fix,x,y,az\nA,1,0,0,1\nB,1,5,5,5\n", "locate --sigma 2", "--group Animal,Fix"),
        ("x,y,bearing,Far_km\n0,0,1,2\n", "locate --sigma 2 --columns range=Far_km", "is in km"),
        ("time,x,y\n46156.25347,0,0\n46156.5,5,5\n", "track --sigma 2", "day numbers"),
        ("x,y,bearing,range\n-53.98013,48.34954,30,200\n", "locate --sigma 2", "--crs EPSG:4326"),
        ("Time (min),x,y\n0,0,0\n", "track --sigma 2", "is in min"),
        ("time,x,y\n23:50,0,0\n00:10,5,5\n", "track --sigma 2", "midnight"),
        (
            "time,x,y\n"
            + "".join(f"{hour}{minute},0,0\n" for hour in (10, 11) for minute in range(10, 60, 5)),
            "track --sigma 2",
            "seconds or times of day",
        ),
    ],
)
def test_invalid_or_ambiguous_input_is_rejected(cli, text, command_line, expected_message):
    assert expected_message in get_error_message(cli, text, command_line)
    assert Path("in.csv").read_text() == text


@pytest.mark.parametrize(
    ("header", "times"),
    [
        ("time", ["0", "60", "86640"]),
        (
            "Timestamp",
            ["2024-03-12T23:59:00Z", "2024-03-13T01:00:00+01:00", "2024-03-14T00:03:00Z"],
        ),
        ("time", ["12/03/2024 23:59", "13/03/2024 00:00", "14/03/2024 00:03"]),
        ("time", ["3/12/24 11:59 PM", "3/13/24 12:00 AM", "3/14/24 12:03 AM"]),
        ("Date,Time", ["12 Mar 2024,23:59", "13 March 2024,0:00:00", "14-Mar-24,00:03"]),
        ("time", ["2024:03:12 23:59 UTC+2", "2024:03:12 23:00 UTC+1", "2024:03:13 17:03 GMT-5"]),
        ("Date,Time", ["12.03.2024,235900", "13.03.2024,0", "14.03.2024,300"]),
    ],
)
def test_track_matches_the_gaussian_smoother_for_each_time_format(cli, header, times):
    xs, seconds = np.array([500.0, 503, 560]), np.array([0, 60, 86640])
    text = f"{header},x,y\n" + "".join(f"{times[index]},{xs[index]},200\n" for index in (2, 0, 1))
    rows, _ = run_on_file(cli, text, "--sigma 4 --step-sigma 0.3 --outliers 0", "track")
    differences = np.diff(np.eye(3), axis=0)
    cov = np.linalg.inv(
        np.eye(3) / 16 + differences.T @ np.diag(1 / (0.09 * np.diff(seconds))) @ differences
    )
    first_timestamp = "2024-03-12T21:59:00Z" if "UTC+2" in times[0] else "2024-03-12T23:59:00"
    if times[0] == "0":
        assert [row["time"] for row in rows] == times
    else:
        assert rows[0]["time"] == first_timestamp + "Z" * times[0].endswith("Z")
        datetimes = np.array([row["time"].rstrip("Z") for row in rows], dtype="datetime64[s]")
        assert (datetimes - datetimes[0]).astype(int).tolist() == seconds.tolist()
    assert [float(row["x"]) for row in rows] == pytest.approx(cov @ xs / 16, abs=0.15)
    assert [float(row["sd_x"]) for row in rows] == pytest.approx(cov.diagonal() ** 0.5, rel=0.03)


def test_hhmm_times_match_numeric_seconds(cli):
    flags = "--sigma 20 --step-sigma 2"
    compact_rows, numeric_rows = (
        run_on_file(cli, f"time,x,y\n{start},1000,500\n{end},1100,500\n", flags, "track")[0]
        for start, end in [("0955", "1000"), (0, 300)]
    )
    assert [get_floats(row) for row in compact_rows] == [get_floats(row) for row in numeric_rows]


def test_step_sigma_is_estimated_and_figures_are_written(cli):
    rng = np.random.default_rng(0)
    times = np.cumsum(rng.uniform(1, 9, 80))
    path = 300 + np.cumsum(
        rng.normal(0, 2 * np.sqrt(np.diff(times, prepend=0))[:, None], (80, 2)), axis=0
    )
    text = "time,x,y\n" + "".join(
        f"{time},{x},{y}\n" for time, (x, y) in zip(times, rng.normal(path, 3), strict=True)
    )
    _, report = run_on_file(cli, text, "--sigma 3 --out a.gif", "track")
    assert float(report.split("learned step sigma ")[1].split()[0]) == pytest.approx(2, rel=0.25)
    run_on_file(cli, text, "--sigma 3 --step-sigma 2 --out a.png", "track")
    run_on_file(cli, VALID_CSV.replace("007", "$x^$") + "b,0,0,45\n", "--sigma 2 --out b.svg")
    assert "$x^$" in Path("b.svg").read_text()
    assert min(Path(name).stat().st_size for name in ("a.gif", "a.png")) > 20_000
