"""Time `locate` and `track` on typical data sets, and at ten times the size.

uv run benchmarks/field_commands.py [datasets] [scale]

`datasets` includes the public data in the directory NINJA_QUAIL_DATA, if that is set.
"""

import json
import os
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path

import numpy as np
import openpyxl
from harness import (
    format_cost,
    measure_command,
    print_header,
    print_row,
    print_scaling_table,
    run_benchmarks,
)

STATION_POSITIONS = np.array([(0, 0), (900, 50), (400, 800)])
UTM_ORIGIN = np.array([500_000, 5_000_000])
BEARING_FLAGS = "--sigma 4 --crs EPSG:32633"
SPEED_OF_SOUND = 343


def benchmark_datasets():
    command_lines = {
        "`track`: 919 simulated GPS fixes": f"track {write_gps_tracks(919)} --sigma 15",
        "`locate`: 300 fixes at 14 microphones": f"locate {write_arrival_times(300)} --sigma 0.001",
    }
    if data := os.environ.get("NINJA_QUAIL_DATA"):
        command_lines |= {
            "`track`: the petrel's 125 GPS fixes": f"track {data}/petrel/SnowPetrelExample.csv "
            "--sigma 30 --columns fix_lon=LON,fix_lat=LAT --group BIRDID",
            "`track`: the robot's 5,773 ranges, calibrated": f"track {data}/labyrinth/run.csv "
            f"--calibrate {data}/labyrinth/trials.csv",
            "`locate`: the hares' 682 fixes": f"locate {data}/hare/TelemetryPoints_VHF_2019.csv "
            "--sigma 15 --group Frequency,Date --crs EPSG:4326 --max-range 750",
        }
    print_header("workload", "seconds", "MB")
    for label, command_line in command_lines.items():
        print_row(label, *format_cost(measure_command(command_line)))


def benchmark_scaling():
    def build_bearing_command(subcommand, fix_count, flags="", suffix=".csv"):
        return f"{subcommand} {write_fixes(fix_count, 'bearing', suffix)} {BEARING_FLAGS} {flags}"

    def measure_size(build_command, size):
        return measure_command(build_command(size))

    locate = partial(build_bearing_command, "locate")
    track = partial(build_bearing_command, "track")
    # (label, small size, function that writes the input for a size and returns the command line)
    cases = [
        ("`locate`, fixes of three bearings", 300, locate),
        (
            "the same from a workbook, for ctmm",
            300,
            partial(locate, flags="--format movebank", suffix=".xlsx"),
        ),
        ("the same as GeoJSON", 300, partial(locate, flags="--out a.geojson")),
        ("the same as a map", 300, partial(locate, flags="--out a.png")),
        (
            "`locate`, fixes of three RSSI values",
            300,
            lambda size: f"locate {write_fixes(size, 'rssi')} --sigma 1 --level 0",
        ),
        (
            "`locate --area`, 300 fixes; vertices",
            5000,
            lambda size: locate(300, f"--area {write_island(size)}"),
        ),
        ("`track`, epochs of three bearings", 300, track),
        ("`track --area`, epochs", 50, lambda size: track(size, f"--area {write_island(5000)}")),
        (
            "`track`, animals with 60 GPS fixes",
            2,
            lambda size: f"track {write_gps_tracks(60, size)} --sigma 15 --group animal",
        ),
    ]
    print_scaling_table(
        (label, size, 10 * size, partial(measure_size, build_command))
        for label, size, build_command in cases
    )


def write_table(file_name, header, rows):
    """Write a workbook or a CSV file, by the suffix of `file_name`, and return that name."""
    if file_name.endswith(".xlsx"):
        workbook = openpyxl.Workbook()
        for row in [header.split(","), *rows]:
            workbook.active.append(row)
        workbook.save(file_name)
    else:
        lines = [header, *(",".join(map(str, row)) for row in rows)]
        Path(file_name).write_text("\n".join(lines))
    return file_name


def write_fixes(fix_count, kind, suffix=".csv"):
    """Write a "bearing" or an "rssi" measurement from each of three stations, once a minute."""
    rng = np.random.default_rng(0)
    trajectory = 450 + 150 * np.sin(np.cumsum(rng.normal(0, 0.05, (fix_count, 2)), axis=0))
    rows = []
    for index, position in enumerate(trajectory):
        timestamp = datetime(2026, 1, 1) + timedelta(minutes=index)
        dx, dy = (position - STATION_POSITIONS).T
        measurements = {
            "bearing": (np.degrees(np.arctan2(dx, dy)) + rng.normal(0, 4, 3)) % 360,
            "rssi": -20 * np.log10(np.hypot(dx, dy)) + rng.normal(0, 1, 3),
        }[kind]
        station_rows = np.column_stack([UTM_ORIGIN + STATION_POSITIONS, measurements]).tolist()
        rows += [[index, timestamp, *station_row] for station_row in station_rows]
    return write_table(f"{kind}{fix_count}{suffix}", f"fix,time,x,y,{kind}", rows)


def write_island(vertex_count):
    """Write a polygon with an irregular outline, and a hole in the target's path."""
    angles = np.linspace(0, 2 * np.pi, vertex_count // 2)[:, None]
    radii = 1 + sum(np.sin(angles * 3**octave) / 2**octave for octave in range(1, 7)) / 5
    outline = radii * np.hstack([np.cos(angles), np.sin(angles)])
    exterior = UTM_ORIGIN + 450 + 900 * outline
    hole = UTM_ORIGIN + (450, 650) + 40 * outline
    polygon = {"type": "Polygon", "coordinates": [exterior.tolist(), hole.tolist()]}
    Path("island.geojson").write_text(json.dumps(polygon))
    return "island.geojson"


def write_gps_tracks(fix_count, animal_count=1):
    """Write GPS fixes, about 15 minutes apart, of animals that switch between rest and travel."""
    rng = np.random.default_rng(1)
    rows = []
    for animal in range(animal_count):
        position = np.zeros(2)
        time = 0.0
        is_moving = False
        for _ in range(fix_count):
            rows.append([animal, round(time), *rng.normal(UTM_ORIGIN + position, 15).round(1)])
            dt = 900 * rng.choice([1, 1, 1, 1, 2, 3]) + rng.normal(0, 20)
            is_moving ^= rng.random() < 0.15
            displacement = rng.normal(0, (8 if is_moving else 0.2) * dt**0.5, 2)
            position = (0.98 if is_moving else 1) * position + displacement
            time += dt
    return write_table("gps.csv", "animal,time,fix_x,fix_y", rows)


def write_arrival_times(fix_count):
    """Write arrival times at 14 microphones, with 5% outliers."""
    rng = np.random.default_rng(0)
    microphones = rng.uniform(0, 100, (14, 2))
    rows = []
    for index, position in enumerate(rng.uniform(10, 90, (fix_count, 2))):
        is_outlier = rng.random(len(microphones)) < 0.05
        noise = rng.normal(0, np.where(is_outlier, 0.03, 0.001))
        arrival_times = np.hypot(*(microphones - position).T) / SPEED_OF_SOUND + noise
        rows += [[index, *row] for row in np.column_stack([microphones, arrival_times])]
    return write_table("arrivals.csv", "fix,x,y,arrival", rows)


if __name__ == "__main__":
    run_benchmarks({"datasets": benchmark_datasets, "scale": benchmark_scaling})
