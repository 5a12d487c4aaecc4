"""Input that could be misinterpreted: it is parsed correctly, or rejected as ambiguous."""

from datetime import datetime, timedelta
from decimal import Decimal

import numpy as np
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
from hypothesis import given
from hypothesis import strategies as st

from ninja_quail.field.readers.times import parse_timestamps


def test_arrival_times_keep_nanosecond_precision(cli):
    stations = np.array([(0, 0), (6000, 500), (5500, 7000), (-800, 6200)])
    delays = [
        Decimal(f"{distance / 3e8:.9f}") for distance in np.hypot(*(stations - (2000, 3000)).T)
    ]
    for times in (
        [1_790_000_000 + Decimal("0.999985") + delay for delay in delays],
        [f"2026-09-21T14:13:{20 + delay}Z" for delay in delays],
    ):
        text = build_csv(
            "x,y,toa", [(*station, time) for station, time in zip(stations, times, strict=True)]
        )
        ((row,), _) = run_on_file(cli, text, "--sigma 1e-8 --speed 3e8")
        assert get_floats(row) == pytest.approx([2000, 3000], abs=0.5)


def test_columns_are_reported_and_a_role_can_be_disabled(cli):
    text = build_csv(
        "GID,East,North,Az,Distance,Wind",
        [(*row, 0.7, 2) for row in build_bearing_rows(prefix="1")],
    )
    assert "--sigma bearing=S,range=S" in get_error_message(cli, text, "locate --sigma 3")
    ((row,), report) = run_on_file(cli, text, "--sigma 3 --columns range=none")
    assert get_floats(row) == pytest.approx(TARGET, abs=0.5)
    assert "columns: x=East, y=North, bearing=Az, group=GID; ignored: Distance, Wind" in report


def test_unused_column_that_separates_targets_requires_group(cli):
    rows = build_bearing_rows(prefix="a") + build_bearing_rows(
        STATIONS[1:], (-300, 200), prefix="b"
    )
    text = build_csv("Sender,x,y,bearing", rows)
    assert "--group Sender if" in get_error_message(cli, text, "locate --sigma 2")
    assert len(run_on_file(cli, text, "--sigma 2 --group Sender")[0]) == 2
    # One outlier is not a second target.
    rows = [*build_bearing_rows(prefix="a")[:2], ("b", *STATIONS[2], 137.4), ("b", 900, 900, 260)]
    assert run_on_file(cli, build_csv("Crew,x,y,bearing", rows))[0][0]["suspects"] == "4"

    rows = [(time, "ab"[time % 2], 500 + 900 * (time % 2) + time, 700) for time in range(12)]
    text = build_csv("time,Bird,fix_x,fix_y", rows)
    assert "--group Bird if" in get_error_message(cli, text, "track --sigma 2")


def test_alternating_targets_in_a_bearing_track_require_group(cli):
    rows = [
        (time, *row)
        for time in range(8)
        for row in build_bearing_rows(target=[TARGET, (200, 100)][time % 2], prefix="ab"[time % 2])
    ]
    text = build_csv("time,Name,x,y,bearing", rows)
    assert "--group Name if" in get_error_message(cli, text, "track --sigma 2 --step-sigma 300")


def test_fix_may_span_midnight_but_not_days(cli):
    def build_fix(*timestamps):
        rows = [
            (timestamp, *row)
            for timestamp, row in zip(timestamps, build_bearing_rows(), strict=True)
        ]
        return build_csv("Timestamp,x,y,bearing", rows)

    text = build_fix("2026-05-01 06:00", "2026-05-01 06:10", "2026-05-04 06:00")
    assert "days apart" in get_error_message(cli, text, "locate --sigma 2")
    text = build_fix("2026-05-01 23:50", "2026-05-01 23:59", "2026-05-02 00:10")
    assert len(run_on_file(cli, text)[0]) == 1


def test_short_row_is_skipped_unless_it_only_omits_trailing_text(cli):
    header = "Crew,GID,Time,x,y,bearing,Signal"
    rows = build_bearing_rows(prefix=("al", 1, "0600"))
    text = build_csv(header, [(*row, 3) for row in rows]).replace("al,1,0600,100", "al 1,0620,100")
    ((row,), report) = run_on_file(cli, text)
    assert row["GID"] == "1" and "skipped line 4: fewer cells" in report
    text = build_csv(
        "x,y,bearing,Note",
        [
            (*build_bearing_rows()[0], "windy"),
            (*build_bearing_rows()[1], "faint"),
            build_bearing_rows()[2],
        ],
    )
    assert run_on_file(cli, text)[0][0]["readings"] == "3"


@pytest.mark.parametrize("name", ["№1", "שועל", "é", "狐"])
def test_utf8_ids_are_preserved(cli, name):
    rows = [(name, x, y, f"{value:.0f}°") for x, y, value in build_bearing_rows()]
    assert run_on_file(cli, build_csv("fix,x,y,bearing", rows))[0][0]["fix"] == name


SWAPPED_UTM_CSV = build_csv(
    "x,y,bearing", build_bearing_rows(np.add(STATIONS, (7_670_000, 320_000)))
)


@pytest.mark.parametrize(
    ("text", "command_line", "expected_message"),
    [
        (SWAPPED_UTM_CSV, "locate --crs EPSG:32740", "x and y seem to be swapped"),
        (SWAPPED_UTM_CSV, "locate --crs EPSG:27700", "far outside the area of EPSG:27700"),
        (SWAPPED_UTM_CSV, "locate --crs EPSG:4978", "is not horizontal"),
        (SWAPPED_UTM_CSV, "locate --crs EPSG:5703", "is not horizontal"),
        ("x,y,range (m)\n1e6,2e5,9\n", "locate --crs EPSG:2263", "'range (m)' is in m"),
        ("x (ft),y (ft),range (m)\n1e6,2e5,9\n", "locate", "'range (m)' is in m"),
        ("x,y,toa\n1e6,2e5,9\n", "locate --crs EPSG:2263 --speed 340", "give 1115.5"),
        ("x,y,bearing,range,sigma\n0,0,9,9,3\n", "locate", "two units"),
        (
            "time,x,y\n26-05-30 10:00,0,0\n26-06-01 10:00,5,5\n",
            "track",
            "--dates dmy or --dates ymd",
        ),
        ("time,x,y\n05/12/2026,0,0\n05/13/2026,5,5\n", "track --dates dmy", "line 3: '05/13/2026'"),
        ("date,time,x,y\n2026-05-14,5,0,0\n2026-05-14,6,5,5\n", "track", "may be hours"),
        ("time,x,y\n202605140500,0,0\n202605140600,5,5\n", "track", "--time-format %Y%m%d%H%M"),
        ("day,time,fix_x,fix_y\n1,06:00,0,0\n2,07:00,5,5\n", "track", "day may count days"),
        ("Tage,time,fix_x,fix_y\n1,16:00,0,0\n2,07:00,5,5\n", "track", "Tage may count days"),
        ("time,x,y\n2026-05-01 10:00 EST,0,0\n", "track", "give --time-format"),
        ("time,x,y\n2026-05-01 10:00Z,0,0\n2026-05-01 11:00,0,0\n", "track", "has no time zone"),
        ("time,x,y\n2026-05-01,0,0\n", "track --time-format %Y/%j", "does not fit --time-format"),
    ],
)
def test_inconsistent_crs_units_or_times_are_rejected(cli, text, command_line, expected_message):
    assert expected_message in get_error_message(cli, text, command_line + " --sigma 2")


@given(
    st.lists(st.datetimes(datetime(1990, 1, 1), datetime(2060, 1, 1)), min_size=2, max_size=5),
    st.sampled_from(
        ["%Y-%m-%dT%H:%M:%S", "%d.%m.%Y %H:%M:%S", "%b %d, %Y %I:%M:%S %p", "%j/%Y %H%M%S"]
    ),
)
def test_timestamps_round_trip(instants, pattern):
    line_by_text = {instant.strftime(pattern): 1 for instant in instants}
    seconds = parse_timestamps(line_by_text, None, pattern if "%j" in pattern else None).seconds
    for instant in instants:
        expected = (instant - datetime(1970, 1, 1)) // timedelta(seconds=1)
        assert seconds[instant.strftime(pattern)] == expected
