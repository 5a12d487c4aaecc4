"""Public field data with known answers. docs/field.md credits its authors."""

import csv
import math

import numpy as np
import pyproj
import pytest

from ninja_quail import field

pytestmark = pytest.mark.slow


def test_hare_collars_are_covered_with_cross_validated_calibration(data):
    halves = [data / "hare" / f"trials_{half}.csv" for half in "ab"]
    runs = [
        field.locate(path, calibrate=trials, max_range=750)
        for path, trials in (halves, halves[::-1])
    ]
    fixes = runs[0].estimates + runs[1].estimates
    assert len(fixes) == 46
    assert sum(fix.inside95 for fix in fixes) >= 43
    assert np.median([fix.area95 for fix in fixes]) <= 300_000
    assert np.median([fix.error for fix in fixes]) <= 115


def test_petrel_track_matches_every_gps_fix(data):
    path = data / "petrel" / "SnowPetrelExample.csv"
    columns = {"fix_lon": "LON", "fix_lat": "LAT"}
    epochs = field.track(path, sigma=30, columns=columns, group="BIRDID").estimates
    rows = list(csv.DictReader(path.read_text().splitlines()))
    geod = pyproj.Geod(ellps="WGS84")
    for epoch, row in zip(epochs, rows, strict=True):
        assert epoch.status == "ok"
        assert geod.inv(*epoch.point, float(row["LON"]), float(row["LAT"]))[2] < 30


def test_lenth_bearings_reproduce_the_published_fixes(data, tmp_path):
    path = data / "lenth" / "bearings.csv"
    path_without_outlier = tmp_path / "seven.csv"
    lines = path.read_text().splitlines()
    path_without_outlier.write_text("\n".join(lines[:6] + lines[7:]))
    (fix,) = field.locate(path, sigma=3).estimates
    assert math.dist(fix.point, (7.21, 1.97)) < 0.05
    assert [record.row_number for record in fix.suspects] == [6]
    for source, published in [(path, (5.87, 1.13)), (path_without_outlier, (7.23, 1.98))]:
        (fix,) = field.locate(source, sigma=3, outliers=0).estimates
        assert math.dist(fix.point, published) < 0.02


def test_warbler_tdoa_errors_are_small(data):
    results = field.locate(data / "warbler" / "arrivals.csv", sigma=0.001, speed=345)
    errors = [fix.error for fix in results.estimates]
    assert len(errors) == 20 and np.median(errors) <= 0.4 and max(errors) <= 3


def test_labyrinth_robot_range_track_is_accurate_and_calibrated(data):
    directory = data / "labyrinth"
    epochs = field.track(directory / "run.csv", calibrate=directory / "trials.csv").estimates
    assert len(epochs) == 5773
    assert np.median([epoch.error for epoch in epochs]) <= 0.07
    assert np.mean([epoch.inside95 for epoch in epochs]) >= 0.9


def test_office_beacon_rssi_track_is_accurate_and_calibrated(data):
    stations, trials, run = (
        data / "beacon" / f"{name}.csv" for name in ("stations", "trials", "run")
    )
    epochs = field.track(run, stations=stations, calibrate=trials, height=1.8).estimates
    assert np.median([epoch.error for epoch in epochs]) <= 1.4
    assert np.mean([epoch.inside95 for epoch in epochs]) >= 0.9


@pytest.mark.parametrize(
    ("name", "flags", "fix_count", "row_count", "skipped_count"),
    [
        ("VHF_CleanData_2017.csv", "", 174, 718, 57),
        ("TelemetryPoints_VHF_2019.csv", "--crs EPSG:4326 --max-range 750", 682, 2046, 1),
        ("BS_ErrorReduction.csv", "", 23, 76, 1),
    ],
)
def test_raw_hare_files_account_for_every_row(
    cli, data, name, flags, fix_count, row_count, skipped_count
):
    status, stdout, report = cli(
        f"locate --sigma 15 --group Frequency,Date {flags}", data / "hare" / name
    )
    rows = list(csv.DictReader(stdout.splitlines()))
    assert (status, len(rows), report.count("skipped line")) == (0, fix_count, skipped_count)
    assert sum(int(row["readings"]) for row in rows) == row_count - skipped_count
    if "--max-range" in flags:
        assert sum(row["status"] == "ok" for row in rows) > 0.95 * fix_count
