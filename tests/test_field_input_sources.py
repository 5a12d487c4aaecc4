"""Input from workbooks, station tables and Movebank exports, and with heights and RSSI."""

import zipfile
from datetime import date, datetime, time
from pathlib import Path

import numpy as np
import openpyxl
import pytest
from field_files import (
    STATIONS,
    TARGET,
    build_bearing_rows,
    build_csv,
    get_error_message,
    get_floats,
    parse_csv,
    run_on_file,
)

from ninja_quail import field
from ninja_quail.field.estimation.noise import PathLossModel
from ninja_quail.field.readers import tables
from ninja_quail.field.readers.rows import MeasurementRecord

STATIONS_CSV = build_csv(
    "Mast,x,y", [(f"Mast {index}", *position) for index, position in enumerate(STATIONS)]
)
BEARINGS_CSV = build_csv(
    "Mast,bearing", [(f"mast  {index}", row[2]) for index, row in enumerate(build_bearing_rows())]
)


def write_workbook(name="in.xlsx", **sheets):
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for title, rows in sheets.items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append(row)
    workbook.save(name)
    return workbook


def test_station_table_matches_inline_positions(cli):
    Path("masts.csv").write_text(STATIONS_CSV.replace(",", ";") + "Mast 7;;\n")
    rows, report = run_on_file(
        cli, BEARINGS_CSV + "Mast 9,10\nMast 7,10\n,10\n", "--sigma 2 --stations masts.csv"
    )
    assert rows == run_on_file(cli, build_csv("x,y,bearing", build_bearing_rows()))[0]
    assert "line 5: station 'Mast 9' is not in masts.csv" in report
    assert "line 6: station 'Mast 7' is unusable, by line 5 of masts.csv" in report
    assert "line 7: no station" in report


@pytest.mark.parametrize(
    ("stations", "text", "flags", "expected_message"),
    [
        (
            STATIONS_CSV + "MAST 1,5,5\n",
            BEARINGS_CSV,
            "",
            "line 5 of masts.csv gives station 'MAST 1' a second",
        ),
        (STATIONS_CSV, BEARINGS_CSV.replace("Mast,", "Ort,fix,"), "", "--columns station=NAME"),
        (STATIONS_CSV, BEARINGS_CSV, "--out masts.csv", "is an input"),
        (STATIONS_CSV, BEARINGS_CSV, "--columns x=Ost", "no column 'Ost'"),
        ("Mast,x,y,z\nMast 0,0,0,3\n", "Mast,range\nMast 0,9\n", "", "Give --height"),
        ("Mast,x,y,z (ft)\nA,0,0,3\n", "Mast,range\nA,9\n", "--height 1", "is in ft"),
    ],
)
def test_invalid_station_table_is_rejected(cli, stations, text, flags, expected_message):
    Path("masts.csv").write_text(stations)
    assert expected_message in get_error_message(
        cli, text, f"locate --sigma 2 --stations masts.csv {flags}"
    )
    assert Path("masts.csv").read_text() == stations


def test_workbook_matches_the_equivalent_csv(cli):
    header = ["Frequency", "Date", "Time", "x", "y", "bearing", "Note"]
    cells = [
        [149.02, date(2026, 5, 3), time(6, index), *row]
        for index, row in enumerate(build_bearing_rows())
    ]
    workbook = write_workbook(
        notes=[["Read me"]], spring=[["Title"], [], header, *cells, [None, "=1+1"]]
    )
    for row in (4, 5, 6):
        workbook["spring"].cell(row, 1).number_format = "0.000"
    workbook.save("in.xlsx")
    flags = "--sigma 2 --group Frequency,Date"
    text = build_csv(",".join(header), [("149.020", *row[1:], "") for row in cells])
    status, stdout, report = cli(f"locate in.xlsx {flags}")
    assert (status, parse_csv(stdout)) == (
        0,
        run_on_file(cli, text, flags)[0],
    ) and "sheet 'spring'" in report
    assert parse_csv(stdout)[0]["time"] == "2026-05-03T06:00:00"


def test_workbook_keeps_midnight_times_and_decimal_points(cli):
    times = [datetime(2026, 5, 3, 23, 59), datetime(2026, 5, 4)]
    write_workbook(a=[["time", "x", "y"], [times[0], 1.234, 300], [times[1], 1.236, 300]])
    rows = parse_csv(cli("track in.xlsx --sigma 0.1 --step-sigma 1 --crs local")[1])
    assert [row["time"] for row in rows] == [instant.isoformat() for instant in times]
    assert get_floats(rows[0]) == pytest.approx([1.234, 300], abs=0.01)


def test_two_measurement_sheets_require_the_sheet_option(cli):
    header = ["x", "y", "bearing"]
    write_workbook(
        May=[header, *build_bearing_rows()], June=[header, *build_bearing_rows(target=(300, 100))]
    )
    assert "'May' and 'June'" in cli("locate in.xlsx --sigma 2")[2]
    assert "one of May, June" in cli("locate in.xlsx --sigma 2 --sheet July")[2]
    (row,) = parse_csv(cli("locate in.xlsx --sigma 2 --sheet june")[1])
    assert get_floats(row) == pytest.approx([300, 100], abs=0.5)


def test_corrupt_or_oversized_workbook_is_rejected(cli, monkeypatch):
    Path("in.xlsx").write_text("x,y,bearing")
    assert "cannot be read as a workbook" in cli("locate in.xlsx --sigma 2")[2]
    monkeypatch.setattr(tables, "MAX_UNCOMPRESSED_BYTES", 10**6)
    with zipfile.ZipFile("in.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/worksheets/sheet1.xml", " " * 2 * 10**6)
    assert "has 2 MB, over the limit of 1 MB" in cli("locate in.xlsx --sigma 2")[2]


def test_movebank_export_needs_no_column_options(cli):
    header = (
        "event-id,visible,timestamp,location-long,location-lat,manually-marked-outlier,"
        "sensor-type,individual-local-identifier,utm-easting,utm-northing"
    )
    flags_by_minute = {
        2: ("false", "", "gps"),
        3: ("true", "true", "gps"),
        4: ("true", "", "argos"),
    }
    rows = []
    for name, lon in (("Ada", 10.0), ("Bo", 10.1)):
        for minute in range(7):
            visible, marked, sensor = flags_by_minute.get(minute, ("true", "", "gps"))
            timestamp = f"2026-05-01 06:0{minute}:00.000"
            lat = 50 + (minute in flags_by_minute)
            rows.append((len(rows), visible, timestamp, lon, lat, marked, sensor, name, 5e5, 5e6))
    for command, flags in (("track", "--step-sigma 1"), ("locate", "")):
        output_rows, report = run_on_file(
            cli, build_csv(header, rows), f"--sigma 10 {flags}", command
        )
        ids = [row["individual-local-identifier"] for row in output_rows]
        assert ids == ["Ada"] * 4 + ["Bo"] * 4
        positions = np.array([get_floats(row, ["lon", "lat"]) for row in output_rows])
        assert positions == pytest.approx(np.repeat([(10, 50), (10.1, 50)], 4, axis=0), abs=1e-5)
        assert output_rows[1]["time"] == "2026-05-01T06:01:00Z"
        assert (report.count("marks it as an outlier"), report.count("not GPS")) == (4, 2)


ANCHORS = np.array([(0, 0, 2.8), (6, 0, 2.5), (6, 5, 3.4), (0, 5, 0.1), (3, -1, 2)])


@pytest.mark.parametrize(
    ("kind", "measurement_function", "flags"),
    [
        ("range", lambda distance: distance, "--sigma 0.05"),
        ("arrival", lambda distance: 7 + distance / 343, "--sigma 0.0001"),
        (
            "RSSI (dBm)",
            lambda distance: -45 - 27 * np.log10(distance),
            "--sigma 0.1 --level -45 --exponent 2.7",
        ),
    ],
)
def test_distance_measurements_use_the_slant_range(cli, kind, measurement_function, flags):
    values = measurement_function(np.linalg.norm(ANCHORS - (1.2, 1, 0.3), axis=1))
    text = build_csv(f"x,y,z,{kind}", np.column_stack([ANCHORS, values]))
    ((row,), _) = run_on_file(cli, text, f"{flags} --height 0.3")
    assert get_floats(row) == pytest.approx([1.2, 1], abs=0.005) and row["status"] == "ok"
    assert "Give --height" in get_error_message(cli, text, f"locate {flags}")


def test_z_and_rssi_columns_beside_bearings_are_ignored(cli):
    text = build_csv("x,y,bearing,z,RSSI", [(*row, 5, -70) for row in build_bearing_rows()])
    ((row,), report) = run_on_file(cli, text)
    assert get_floats(row) == pytest.approx(TARGET, abs=0.5) and "ignored: z, RSSI" in report


def simulate_rssi_csv(count, rng, levels, outlier_probability=0.0):
    stations = {
        "a": (0, 0),
        "b": (30, 0),
        "c": (30, 25),
        "d": (0, 25),
        "e": (15, 12),
        "f": (15, 12),
    }
    rows = []
    for fix, true_position in enumerate(rng.uniform((2, 2), (28, 23), (count, 2))):
        for name, level in levels.items():
            rssi = rng.normal(
                level - 26 * np.log10(np.hypot(*(true_position - stations[name]))), 1.5
            )
            rows.append(
                (
                    fix,
                    name,
                    *stations[name],
                    rssi - 25 * (rng.random() < outlier_probability),
                    *true_position,
                )
            )
    return build_csv("fix,station,x,y,rssi,true_x,true_y", rows)


@pytest.mark.slow
def test_calibration_estimates_the_path_loss_exponent_and_levels(cli):
    rng = np.random.default_rng(0)
    levels = {"a": -40, "b": -47, "c": -38, "d": -44, "e": -50, "f": -47}
    trial_levels = {name: levels[name] for name in "abcef"}
    Path("trials.csv").write_text(
        simulate_rssi_csv(60, rng, trial_levels, outlier_probability=0.03)
    )
    Path("in.csv").write_text(simulate_rssi_csv(30, rng, levels))
    results = field.locate("in.csv", calibrate="trials.csv")
    path_loss = results.model.path_loss
    assert path_loss.exponent == pytest.approx(2.6, abs=0.1)
    assert path_loss.levels == pytest.approx(trial_levels, abs=1.5)
    # Station d has no trials, so its sigma includes the spread of the other levels.
    sigmas = {
        records[0].station_name: sensor.sigma
        for sensor, _, records in results.estimates[0].measurements
    }
    assert sigmas["d"] > 2.5 * sigmas["a"] and len(sigmas) == 6
    assert np.mean([estimate.inside95 for estimate in results.estimates]) >= 0.85
    uncalibrated = field.locate("in.csv", sigma=1.5, exponent=2.6, level=levels, fix=3)
    assert uncalibrated.estimates[0].error < 3


@pytest.mark.parametrize(
    ("text", "flags", "expected_message"),
    [
        ("x,y,rssi\n0,0,-60\n", "", "give --level"),
        ("station,x,y,rssi\nA,0,0,-60\nB,9,0,-60\n", "--level A=-40", "station 'B', on line 3"),
        (BEARINGS_CSV.replace("Mast,", "station,"), "", "--stations"),
        (BEARINGS_CSV, "--sheet May", "requires a workbook"),
        ("lon,lat,bearing\n5°3'W,8°20'N,30\n", "", "decimal degrees"),
        ("lon,lat,bearing\n-53 58 48.5,48 20 58,30\n", "", "decimal degrees"),
        ("lon,lat,bearing\n53.98W,48.35N,30\n", "", "a minus for south and west"),
        ("x,y,bearing\n0,0,1°30'\n", "", "decimal degrees"),
        ("lon_deg,lon_min,lat_deg,lat_min,bearing\n5,3,8,20,30\n", "", "minutes of an angle"),
        ("X1,Y1,Az1,X2,Y2,Az2\n0,0,45,9,0,315\n", "", "several bearings on one row"),
        ("x,y,bearing,bearing 2\n0,0,45,47\n", "", "a row of its own"),
        ("x,y,bearing\n0,0,45/47\n", "", "a row of its own"),
    ],
)
def test_unsupported_input_is_rejected_with_advice(cli, text, flags, expected_message):
    assert expected_message in get_error_message(cli, text, f"locate --sigma 2 {flags}")


def test_merged_cells_fill_their_rows_and_hidden_sheets_are_ignored(cli):
    header = ["fix", "x", "y", "bearing"]
    rows = build_bearing_rows(prefix=[None]) + build_bearing_rows(target=(300, 100), prefix=[None])
    workbook = write_workbook(old=[header, *build_bearing_rows(prefix="z")], new=[header, *rows])
    workbook["old"].sheet_state, workbook.active = "hidden", 1
    for name, first_line in (("a", 2), ("b", 5)):
        workbook["new"].cell(first_line, 1).value = name
        workbook["new"].merge_cells(f"A{first_line}:A{first_line + 2}")
    workbook.save("in.xlsx")
    first_row, second_row = parse_csv(cli("locate in.xlsx --sigma 2")[1])
    assert [*get_floats(first_row), *get_floats(second_row)] == pytest.approx(
        [*TARGET, 300, 100], abs=0.5
    )


def test_station_names_are_normalized_and_may_be_na(cli):
    names = {"NA": "NA", "01": 1.0, "b": "B"}
    stations = [
        (name, *position, 9) for name, position in zip(names.values(), STATIONS, strict=True)
    ]
    Path("masts.csv").write_text(build_csv("station,x,y,sigma", stations))
    rows = [(name, row[2]) for name, row in zip(names, build_bearing_rows(), strict=True)]
    ((row,), report) = run_on_file(
        cli, build_csv("station,bearing", rows), "--sigma 2 --stations masts.csv"
    )
    assert (
        row["readings"] == "3" and "stations: station=station, x=x, y=y; ignored: sigma" in report
    )


def build_rssi_trials(distances, rssi_values):
    return [
        MeasurementRecord(0, 0, "rssi", (0, 0), rssi, None, (distance, 0))
        for distance, rssi in zip(distances, rssi_values, strict=True)
    ]


def test_path_loss_fit_is_robust_to_fading_outliers():
    distances = np.geomspace(1, 100, 60)
    rssi_values = np.random.default_rng(0).normal(-40 - 22 * np.log10(distances), 0.5)
    rssi_values[-12::2] -= 30
    path_loss = PathLossModel.from_trials(build_rssi_trials(distances, rssi_values), None)
    assert (path_loss.exponent, path_loss.default_level) == (
        pytest.approx(2.2, abs=0.05),
        pytest.approx(-40, abs=0.5),
    )


@pytest.mark.parametrize(("max_distance", "exponent"), [(10.1, 2), (100, -1)])
def test_undetermined_exponent_is_rejected_unless_fixed(max_distance, exponent):
    distances = np.linspace(10, max_distance, 30)
    rssi_values = np.random.default_rng(1).normal(-40 - 10 * exponent * np.log10(distances), 3)
    with pytest.raises(ValueError, match="give --exponent"):
        PathLossModel.from_trials(build_rssi_trials(distances, rssi_values), None)
    assert PathLossModel.from_trials(build_rssi_trials(distances, rssi_values), 2.0).exponent == 2
