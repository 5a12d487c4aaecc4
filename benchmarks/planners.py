"""Compare the planners of a mobile sensor: steps until the stopping rule, and time per decision.

uv run benchmarks/planners.py
"""

import time
from dataclasses import replace
from functools import partial

import numpy as np
from harness import print_header, print_row
from ninja_quail.scenarios.stalk import stalk

import ninja_quail as nq
from ninja_quail.ninja import MobileSensorState

MAX_STEPS = 400


class SoundLevelSensor(nq.Sensor):
    """Measures the sound level in dB, which falls with distance."""

    def __init__(self, at):
        self.at = at

    def distribution(self, x, y):
        return nq.Normal(-10 * np.log10((x - self.at[0]) ** 2 + (y - self.at[1]) ** 2 + 0.1), 4.0)


class HalfPlaneSensor(nq.Sensor):
    """A noisy test of whether the target is east of `at` or, depending on `at`, north of it."""

    def __init__(self, at):
        self.at = at

    def distribution(self, x, y):
        offset = x - self.at[0] if int(2 * sum(self.at)) % 2 else y - self.at[1]
        # The zero term broadcasts the offset to the shape of x and y together.
        return nq.Bernoulli(0.5 + 0.45 * np.tanh(offset + 0 * (x + y)))


# {label: (sensor factory, number of runs)}
CASES = {
    "bearing, 15°": (partial(nq.BearingSensor, sigma=15), 200),
    "range, 0.5": (partial(nq.RangeSensor, sigma=0.5), 200),
    "detection, reach 1.5": (partial(nq.DetectionSensor, reach=1.5), 60),
    "bearing, 3°": (partial(nq.BearingSensor, sigma=3), 100),
    "bearing, 30°, 20% outliers": (partial(nq.BearingSensor, sigma=30, outliers=0.2), 100),
    "sound level": (SoundLevelSensor, 40),
    "binary: east or north of the sensor": (HalfPlaneSensor, 40),
}


def compare_planners():
    print_header("sensor", "runs", "`stalk`", "`homing`", "hit rate", "predicted", "ms a decision")
    for label, (_, run_count) in CASES.items():
        stalk_row, homing_row = nq.sweep(
            build_scenario, "plan", ["stalk", "homing"], run_count, knobs={"label": label}
        ).rows
        print_row(
            label,
            run_count,
            format_step_count(stalk_row),
            format_step_count(homing_row),
            f"{stalk_row['hit_rate']:.0%}",
            f"{stalk_row['hit_probability']:.0%}",
            f"{1e3 * time_decision(label):.1f}",
        )


def build_scenario(label: str = "", plan: str = "stalk"):
    sensor_factory, _ = CASES[label]
    mobile_sensor = nq.Ninja(sensor_factory, at=(0.5, 0.5), speed=0.4, plan=plan)
    grid = nq.Grid((0, 10), (0, 10), 0.1)
    return replace(stalk(squawks=MAX_STEPS), grid=grid, sensors=[mobile_sensor], rivals={})


def format_step_count(row):
    return f"{row['mean_squawks']:.1f} ± {row['mean_squawks_error']:.1f}"


def time_decision(label):
    """Return the mean seconds that the `stalk` planner takes to choose and make one move."""
    hunt = nq.run(replace(build_scenario(label), grid=stalk().grid, steps=30))
    beliefs = list(hunt.beliefs())
    mobile_sensor = hunt.scenario.sensors[0]
    state = MobileSensorState(mobile_sensor, mobile_sensor.ear, hunt.scenario.grid)
    start_time = time.perf_counter()
    for belief in beliefs:
        state.advance(belief, 1)
    return (time.perf_counter() - start_time) / len(beliefs)


if __name__ == "__main__":
    compare_planners()
