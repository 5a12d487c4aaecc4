"""Builders of input files, and command-line runners, for the tests of `locate` and `track`."""

import csv
from pathlib import Path

import numpy as np

STATIONS = [(0, 0), (800, -100), (100, 900)]
TARGET = (450, 520)


def run_on_file(cli, content, flags="--sigma 2", command="locate"):
    """Run a command on `content`, as text or bytes. Return (output rows, report)."""
    Path("in.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    status, stdout, stderr = cli(f"{command} in.csv {flags}")
    assert status == 0, stderr
    return parse_csv(stdout), stderr


def get_error_message(cli, text, command_line):
    """Run a command that must reject `text`, and return its one-line error."""
    Path("in.csv").write_text(text, "utf-8")
    status, stdout, stderr = cli(command_line, "in.csv")
    assert (status, stdout, stderr.count("\n")) == (2, "", 1), stderr
    return stderr


def build_csv(header, rows):
    return "\n".join([header, *(",".join(map(str, row)) for row in rows)]) + "\n"


def parse_csv(text):
    return list(csv.DictReader(text.splitlines()))


def get_floats(row, columns=("x", "y")):
    return [float(row[column]) for column in columns]


def compute_bearing(station, target):
    return np.degrees(np.arctan2(*np.subtract(target, station))) % 360


def build_bearing_rows(stations=STATIONS, target=TARGET, prefix=()):
    """Return a noise-free row (*prefix, x, y, bearing) per station."""
    return [(*prefix, *station, compute_bearing(station, target)) for station in stations]
