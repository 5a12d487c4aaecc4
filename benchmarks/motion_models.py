"""Time Markov switching and trajectory inference, and measure coverage under complex motion.

uv run benchmarks/motion_models.py [modes] [trajectories] [coverage]
"""

import numpy as np
from harness import format_cost, measure_python, print_header, print_row, run_benchmarks
from ninja_quail.scenarios.river import river
from ninja_quail.scenarios.startled import startled

import ninja_quail as nq

LONG_RUN_TEMPLATE = (
    "import ninja_quail as nq; hunt = nq.run(nq.Scenario(grid=nq.Grid((0, 100), (0, 100), 1), "
    "sensors=[nq.PositionSensor(5, outliers=0.05)], motion=nq.RandomWalk(1), steps={})); "
)


def benchmark_mode_count():
    """Time a filter step on 128² cells against the number of modes, each with its own heading."""
    grid = nq.Grid((0, 100), (0, 100), 100 / 128)
    sensors = [nq.BearingSensor(at, 6) for at in [(0, 0), (100, 10), (40, 100)]]
    scenario = nq.Scenario(
        grid=grid, quail=(50, 50), sensors=sensors, motion=nq.RandomWalk(1), steps=200
    )
    steps = nq.run(scenario).filter_input.steps
    print_header("modes", "ms a step", "against one")
    one_mode_seconds = None
    for mode_count in (1, 2, 3, 5, 9):
        modes = {
            heading: nq.RandomWalk(1, (0.5 * np.cos(heading), 0.5 * np.sin(heading)))
            for heading in np.linspace(0, 2 * np.pi, mode_count, endpoint=False)
        }
        motion = nq.Behaviours(modes, duration=10)
        seconds = min(nq.replay(grid, steps, motion=motion).seconds for _ in range(3)) / len(steps)
        one_mode_seconds = one_mode_seconds or seconds
        print_row(mode_count, f"{seconds * 1e3:.2f}", f"{seconds / one_mode_seconds:.1f}×")


def benchmark_trajectories():
    print_header("workload", "1,000 steps: seconds", "MB", "10,000 steps: seconds", "MB")
    snippets = {
        "the filter alone": "",
        "and smoothing": "[belief.mean for belief in hunt.beliefs(smoothed=True)]",
        "and `paths(100)`": "hunt.paths(100)",
        "and `best_path()`": "hunt.best_path()",
    }
    for label, code in snippets.items():
        cells = []
        for step_count in (1000, 10_000):
            cells += format_cost(measure_python("-c", LONG_RUN_TEMPLATE.format(step_count) + code))
        print_row(label, *cells)


def measure_coverage():
    print_header("scenario", "coverage of the 95% region", "nominal", "hit rate", "predicted")
    columns = "coverage95", "mass95", "hit_rate", "hit_probability"
    for scenario_function in (startled, river):
        (row,) = nq.sweep(scenario_function, "squawks", [scenario_function().steps], 400).rows
        print_row(scenario_function.__name__, *(f"{row[column]:.1%}" for column in columns))


if __name__ == "__main__":
    run_benchmarks(
        {
            "modes": benchmark_mode_count,
            "trajectories": benchmark_trajectories,
            "coverage": measure_coverage,
        }
    )
