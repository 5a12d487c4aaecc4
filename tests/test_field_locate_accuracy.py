"""Accuracy of `locate` with repeats, distant stations, ambiguous geometry and different CRSs."""

import numpy as np
import pyproj
import pytest
from field_files import (
    STATIONS,
    TARGET,
    build_bearing_rows,
    build_csv,
    get_error_message,
    get_floats,
    run_on_file,
)

from ninja_quail.field.estimation.estimate import STATUS_ADVICE

GEOD = pyproj.Geod(ellps="WGS84")


def test_repeats_are_averaged_and_a_minority_is_rejected(cli):
    rng = np.random.default_rng(0)
    single_rows = [
        (x, y, value + shared_error)
        for (x, y, value), shared_error in zip(build_bearing_rows(), (4, -3, 4), strict=True)
    ]
    repeated_rows = [
        (*rng.normal((x, y), 1), rng.normal(value, 0.4)) for x, y, value in single_rows * 12
    ]
    ((single,), _) = run_on_file(cli, build_csv("x,y,bearing", single_rows), "--sigma 4")
    ((averaged,), _) = run_on_file(
        cli, build_csv("x,y,bearing", [*repeated_rows, (0, 0, 200)]), "--sigma 4"
    )
    assert get_floats(averaged) == pytest.approx(get_floats(single), abs=3)
    assert float(averaged["area95"]) == pytest.approx(float(single["area95"]), rel=0.05)
    assert (averaged["status"], averaged["readings"], averaged["suspects"]) == ("ok", "37", "37")


def test_close_stations_around_the_target_are_not_repeats(cli):
    rows = build_bearing_rows([(0, 0), (40, 0), (20, 35), (3000, 0)], (20, 12))
    ((row,), _) = run_on_file(cli, build_csv("x,y,bearing", rows), "--sigma 2")
    assert get_floats(row) == pytest.approx([20, 12], abs=0.2) and not row["suspects"]


@pytest.mark.parametrize("nearby_stations", [[(2, 3)], [(2, 3), (-1, 2), (4, -2)]])
def test_distant_station_is_kept_when_the_others_are_repeats(cli, nearby_stations):
    ((row,), report) = run_on_file(
        cli, build_csv("x,y,bearing", build_bearing_rows([*STATIONS[:2], *nearby_stations]))
    )
    assert get_floats(row) == pytest.approx(TARGET, abs=3) and "0 skipped" in report


def test_distant_consistent_station_is_kept(cli):
    ((row,), report) = run_on_file(
        cli, build_csv("x,y,bearing", build_bearing_rows([*STATIONS, (2e5, 9e4)]))
    )
    assert get_floats(row) == pytest.approx(TARGET, abs=1) and "0 skipped" in report


def test_search_area_expands_to_a_distant_intersection(cli):
    rows = build_bearing_rows([(0, 0), (150, 20)], (-900, 4000))
    ((row,), _) = run_on_file(cli, build_csv("x,y,bearing", rows), "--sigma 0.05")
    assert get_floats(row) == pytest.approx([-900, 4000], abs=2)
    microphones = [(0, 0), (30, 2), (28, 31), (-3, 25), (12, 14)]
    rows = [
        (*microphone, np.hypot(260 - microphone[0], 60 - microphone[1]) / 343)
        for microphone in microphones
    ]
    ((row,), _) = run_on_file(cli, build_csv("x,y,arrival", rows), "--sigma 2e-4")
    assert get_floats(row) == pytest.approx([260, 60], abs=3)
    assert "unresolved" not in row["status"]


def test_second_peak_is_reported_with_its_probability(cli):
    ((row,), _) = run_on_file(cli, "x,y,range\n0,0,50\n60,0,50\n", "--sigma 0.5 --outliers 0")
    positions = sorted(
        [get_floats(row), get_floats(row, ["second_x", "second_y"])], key=lambda xy: xy[1]
    )
    assert np.array(positions) == pytest.approx(np.array([(30, -40), (30, 40)]), abs=0.05)
    assert float(row["second_chance"]) == pytest.approx(0.5, abs=0.02)

    microphones = np.array([(0, 0), (50, 0), (0, 45)])
    times = np.hypot(*(microphones - (-20, -11)).T) / 343
    ((row,), _) = run_on_file(
        cli, build_csv("x,y,toa", np.c_[microphones, times]), "--sigma 0.0002"
    )
    second_times = np.hypot(*(microphones - get_floats(row, ["second_x", "second_y"])).T) / 343
    assert "several_peaks" in row["status"] and get_floats(row) == pytest.approx(
        [-20, -11], abs=0.1
    )
    assert np.ptp(second_times - times) < 1e-4 and second_times[0] < times[0] / 2


def test_max_range_may_truncate_the_region_and_each_problem_gets_advice(cli):
    text = build_csv("fix,x,y,bearing", [*build_bearing_rows(prefix="a"), ("b", 0, 0, 45)])
    (overdetermined, single_bearing), report = run_on_file(cli, text, "--sigma 15 --max-range 760")
    assert overdetermined["status"] == "ok"
    prefixes = [report_line.split(":")[0] for report_line in report.splitlines()]
    advised_problems = [prefix for prefix in prefixes if prefix in STATUS_ADVICE]
    assert advised_problems == single_bearing["status"].split("+")


@pytest.mark.parametrize("kind", ["bearing", "range", "arrival"])
def test_estimate_is_independent_of_the_crs(cli, kind):
    target = (-73.7, 40.8)
    summaries = []
    geodesics = [(20, 900), (130, 1400), (250, 1100), (320, 700)]
    for crs, metres_per_unit in [(4326, 1), (32618, 1), (3857, 1), (2263, 0.3048006)]:
        transformer = pyproj.Transformer.from_crs(4326, crs, always_xy=True)
        rows = []
        for (azimuth, distance), error in zip(geodesics, (0.8, -0.5, 0.3, 0.9), strict=True):
            lon, lat, back_azimuth = GEOD.fwd(*target, azimuth, distance)
            values = {
                "bearing": back_azimuth % 360 + error,
                "range": (distance + 5 * error) / metres_per_unit,
            }
            rows.append(
                (*transformer.transform(lon, lat), values.get(kind, distance / 343 + error / 100))
            )
        sigma = {"bearing": 1, "range": 5 / metres_per_unit, "arrival": 0.01}[kind]
        ((row,), _) = run_on_file(
            cli, build_csv(f"x,y,{kind}", rows), f"--sigma {sigma} --crs EPSG:{crs}"
        )
        position = transformer.transform(*map(float, list(row.values())[1:3]), direction="INVERSE")
        summaries.append(
            (
                GEOD.inv(*target, *position)[2],
                float(row["sd_x"]) * metres_per_unit,
                float(row["area95"]) * metres_per_unit**2,
            )
        )
    assert np.array(summaries) == pytest.approx(np.array(summaries[:1] * 4), rel=0.02)
    assert summaries[0][0] < 15


def test_bearings_from_grid_north_are_converted(cli):
    stations, target = np.array(STATIONS) * 10 + (200_000, 7e6), (204_500, 7_005_200)
    text, flags = (
        build_csv("x,y,bearing", build_bearing_rows(stations, target)),
        "--sigma 1 --crs EPSG:32633",
    )
    assert get_floats(run_on_file(cli, text, flags + " --north grid")[0][0]) == pytest.approx(
        target, abs=1
    )
    assert run_on_file(cli, text, flags)[0][0]["suspects"]  # true north is 5° away there


def test_ocean_scale_fix_is_accurate_but_rejected_as_a_track(cli):
    target, stations = (172, -38), [(150, -33), (-170, -14), (-176, -60), (166, -20)]
    rows = [(*station, GEOD.inv(*station, *target)[0] % 360) for station in stations]
    ((row,), _) = run_on_file(cli, build_csv("lon,lat,bearing", rows), "--sigma 0.1")
    assert GEOD.inv(*target, *get_floats(row, ["lon", "lat"]))[2] < 200 and row["status"] == "ok"
    text = build_csv("time,lon,lat,bearing", [(0, *row) for row in rows])
    assert "too wide" in get_error_message(cli, text, "track --sigma 0.1 --step-sigma 1")
