"""The table of a run: one row per time step, with the estimate, the truth and the measurements."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from ._utils.arrays import Array
from ._utils.output import Row
from .belief import Belief
from .filters.protocol import Step
from .sensors import PositionSensor


def build_step_rows(
    steps: Sequence[Step], beliefs: Iterable[Belief], truth: Array | None, sensor_positions: Array
) -> list[Row]:
    """Build the rows. `truth` is (steps, 2) and `sensor_positions` (steps, mobile sensors, 2)."""
    rows: list[Row] = []
    measurement_rows: list[Row] = []
    time = 0.0
    for index, (step, belief) in enumerate(zip(steps, beliefs, strict=True)):
        time += step.dt if index else 0
        row: Row = {"step": index + 1, "time": time}
        row |= _build_estimate_columns(belief, None if truth is None else truth[index])
        for sensor_number, (x, y) in enumerate(sensor_positions[index].tolist(), start=1):
            row |= {f"ninja{sensor_number}_x": x, f"ninja{sensor_number}_y": y}
        rows.append(row)
        measurement_rows.append(_build_measurement_columns(step))
    # Steps may have different sensors, but all rows get the same columns, in measurement order.
    unique_names = dict.fromkeys(name for columns in measurement_rows for name in columns)
    names = sorted(unique_names, key=_parse_sensor_number)
    return [
        row | {name: columns.get(name) for name in names}
        for row, columns in zip(rows, measurement_rows, strict=True)
    ]


def _build_estimate_columns(belief: Belief, true_position: Array | None) -> Row:
    region = belief.region(0.95)
    x, y = belief.mean.tolist()
    sd_x, sd_y = belief.sd.tolist()
    columns: Row = {
        "x": x,
        "y": y,
        "sd_x": sd_x,
        "sd_y": sd_y,
        "cov_xy": float(belief.cov[0, 1]),
        "area95": region.area,
        "resolved": belief.resolved,
    }
    columns |= {f"chance_{name}": probability for name, probability in belief.behaviours.items()}
    if true_position is not None:
        target = true_position.tolist()
        columns["true_x"], columns["true_y"] = target
        columns["error"] = math.dist((x, y), target)
        columns["inside95"] = region.contains(target)
    return columns


def _build_measurement_columns(step: Step) -> Row:
    """Build a column per measurement component, such as reading1_x, reading1_y and reading2."""
    columns: Row = {}
    for sensor_number, (sensor, measurement) in enumerate(step.readings, start=1):
        if measurement is None:
            continue
        name = f"reading{sensor_number}"
        values = np.ravel(measurement).tolist()
        columns[f"sensor{sensor_number}"] = type(sensor).__name__
        if isinstance(sensor, PositionSensor):
            columns[f"{name}_x"], columns[f"{name}_y"] = values
        elif np.ndim(measurement) == 0:
            columns[name] = values[0]
        else:
            columns |= {f"{name}_{index + 1}": value for index, value in enumerate(values)}
    return columns


def _parse_sensor_number(column: str) -> int:
    """Return the 2 of "sensor2", "reading2" or "reading2_x"."""
    return int(column.removeprefix("reading").removeprefix("sensor").partition("_")[0])
