"""Time filtering, smoothing and rendering against baselines and at scale. Prints Markdown tables.

uv run --group benchmark benchmarks/run.py [PART ...]

The parts are steps, probabilities, smoother, contention, views, commands, scale and filters.
"""

import os
import subprocess
import sys
import time
import tracemalloc
from functools import partial
from itertools import product
from pathlib import Path

import baselines
import numpy as np
from harness import (
    measure_command,
    measure_python,
    print_header,
    print_row,
    print_scaling_table,
    run_benchmarks,
)

import ninja_quail as nq
from ninja_quail.scenarios import classic, mockingbird, triangulation, two_rings, wandering

MATPLOTLIB_BASELINE = Path(__file__).resolve().parent / "matplotlib_baseline.py"
GALLERY_SCENARIOS = (
    "classic habitat wandering triangulation two_rings microphones mockingbird maze startled river "
    "stalk search overconfident coin"
)
# A function is repeated within these counts until it has taken MIN_TOTAL_SECONDS.
MIN_REPEATS, MAX_REPEATS = 2, 9
MIN_TOTAL_SECONDS = 1
# A baseline must agree with this package: its mean within this length or half a cell, and its
# probabilities within this total variation distance.
MEAN_TOLERANCE = 0.1
TOTAL_VARIATION_TOLERANCE = 0.05

# (command line template, small size, large size)
SCALING_COMMANDS = [
    ("run classic --squawks {}", 10_000, 100_000),
    ("run classic --cell {}", 0.05, 0.0158),
    ("run classic --size {}", "960x540", "3036x1708"),
    ("run classic --view bayes --squawks {}", 100, 1000),
    ("run classic --view surface --squawks {}", 100, 1000),
    ("run classic --out a.mp4 --squawks {}", 100, 1000),
    ("run classic --filters grid,kalman,particle --squawks {}", 100, 1000),
    ("run classic --sweep sigma=0.5,1,2,4 --squawks {}", 100, 1000),
    ("run classic --sweep sigma=0.5,1,2,4 --trials {}", 500, 5000),
    ("run wandering --smooth --squawks {}", 70, 700),
    ("run wandering --learn step_sigma --squawks {}", 70, 700),
    ("run maze --squawks {}", 70, 700),
    ("run microphones --outliers 0.1 --squawks {}", 30, 300),
    ("run coin --tosses {}", 100, 1_000_000),
    ("run classic --out a.html --squawks {}", 100, 1000),
    ("run classic --cells --theme light --squawks {}", 100, 1000),
    ("run classic --step all --out a.pdf --squawks {}", 10, 100),
    ("run startled --squawks {}", 60, 600),
    ("run river --squawks {}", 40, 400),
    ("run stalk --speed {}", 0.4, 0.04),
    ("run stalk --view information --speed {}", 0.4, 0.04),
]
SCALING_PREAMBLE = (
    "import ninja_quail as nq; from ninja_quail.scenarios.classic import classic; "
    "grid = nq.Grid((0, 100), (0, 100), 100 / 256); "
)
# (label, small size, large size, code template)
SCALING_SNIPPETS = [
    ("`Hunt.means`, steps", 10_000, 100_000, "nq.run(classic(squawks={})).means"),
    (
        "`Hunt.means` with outliers, steps",
        300,
        3000,
        "sensors = [nq.PositionSensor(9, outliers=0.1)]; "
        "nq.run(nq.Scenario(grid=grid, sensors=sensors, steps={})).means",
    ),
    (
        "`nq.run`, bearing sensors",
        4,
        40,
        "sensors = [nq.BearingSensor((index * 7 % 100, index), 9) for index in range({})]; "
        "nq.run(nq.Scenario(grid=grid, sensors=sensors, steps=50)).means",
    ),
    (
        "smoothing ranges on 256² cells, steps",
        1000,
        10_000,
        "sensors = [nq.RangeSensor((9, 9), 20)]; "
        "hunt = nq.run(nq.Scenario(grid=grid, sensors=sensors, motion=nq.RandomWalk(1), steps={}));"
        "[belief.mean for belief in hunt.beliefs(smoothed=True)]",
    ),
    (
        "`replay` with the plain filter, steps",
        100,
        1000,
        "filter_input = nq.run(classic(squawks={})).filter_input; "
        "nq.replay(filter_input.grid, filter_input.steps, filter='plain').means",
    ),
    (
        "`information_map` and `error_map`, cell",
        0.1,
        0.0316,
        "belief = nq.run(classic(cell={})).belief; "
        "create_sensor = lambda at: nq.BearingSensor(at, 9); "
        "nq.information_map(belief, create_sensor); "
        "nq.error_map(belief.grid, [create_sensor((0, 0)), create_sensor((9, 0))])",
    ),
]


def benchmark_filter_step():
    baseline_filters = {
        "NumPy": baselines.run_numpy_filter,
        "bayesloop": baselines.run_bayesloop_filter,
        "FilterPy": baselines.run_filterpy_filter,
        "Stone Soup": baselines.run_stone_soup_filter,
    }
    print_header("sensor", "target", "cells", "ours, µs a step", *baseline_filters)
    warm_allocator()
    for sensor_kind, process_sigma in product(baselines.SENSOR_PARAMETERS, (0, 1)):
        cell_counts = (64, 256, 1024) if sensor_kind in ("position", "bearing") else (256, 1024)
        for cells_per_axis in cell_counts:
            problem = baselines.Problem(sensor_kind, cells_per_axis, process_sigma, 100)
            seconds, means = time_per_step(baselines.run_grid_filter, problem)
            ratios = dict.fromkeys(baseline_filters, "")
            for name in select_baselines(problem):
                baseline_seconds, baseline_means = time_per_step(baseline_filters[name], problem)
                check_means_agree(problem, means, baseline_means)
                ratios[name] = f"{baseline_seconds / seconds:.1f}×"
            print_row(
                sensor_kind,
                describe_target(problem),
                f"{cells_per_axis}²",
                f"{seconds * 1e6:,.0f}",
                *ratios.values(),
            )


def benchmark_probability_array():
    print_header("sensor", "target", "ours, µs a step", "NumPy")
    warm_allocator()
    for sensor_kind, process_sigma in product(("position", "bearing", "range"), (0, 1)):
        problem = baselines.Problem(sensor_kind, 256, process_sigma, 100)
        seconds, mass = time_per_step(baselines.compute_grid_probabilities, problem)
        numpy_seconds, numpy_mass = time_per_step(baselines.compute_numpy_probabilities, problem)
        distance = np.abs(mass - numpy_mass).sum() / 2
        if distance > TOTAL_VARIATION_TOLERANCE:
            raise SystemExit(
                f"total variation from NumPy is {distance} on {problem}; "
                f"the limit is {TOTAL_VARIATION_TOLERANCE}"
            )
        ratio = f"{numpy_seconds / seconds:.1f}×"
        print_row(sensor_kind, describe_target(problem), f"{seconds * 1e6:,.0f}", ratio)


def benchmark_smoother():
    print_header("sensor", "steps", "ours, ms a step", "bayesloop", "our MB", "its MB")
    for sensor_kind, step_count in product(("position", "bearing"), (100, 1000)):
        process_sigma = 1 if step_count < 1000 else 0.5
        problem = baselines.Problem(sensor_kind, 256, process_sigma, step_count)
        seconds, means = time_per_step(baselines.run_grid_smoother, problem)
        megabytes = trace_peak_megabytes(baselines.run_grid_smoother, problem)
        baseline_seconds, baseline_means = time_per_step(baselines.run_bayesloop_smoother, problem)
        baseline_megabytes = trace_peak_megabytes(baselines.run_bayesloop_smoother, problem)
        check_means_agree(problem, means, baseline_means)
        print_row(
            sensor_kind,
            step_count,
            f"{seconds * 1e3:.2f}",
            f"{baseline_seconds / seconds:.1f}×",
            f"{megabytes:.0f}",
            f"{baseline_megabytes:.0f}",
        )


def benchmark_cpu_contention():
    """Compare one BLAS thread with NumPy's default, while a busy loop runs on every core."""
    preamble = "import ninja_quail as nq; from ninja_quail.scenarios import river, wandering; "
    snippets = {
        "positions with outliers": "nq.run(nq.Scenario(grid=nq.Grid((0, 10), (0, 10), 0.04), "
        "sensors=[nq.PositionSensor(1, outliers=0.1)], motion=nq.RandomWalk(0.3), "
        "steps=400)).means",
        "`river`, smoothed": "hunt = nq.run(river.river()); "
        "[belief.mean for belief in hunt.beliefs(smoothed=True)]",
        "the plain filter": "nq.run(wandering.wandering(squawks=900), filter='plain').means",
    }
    print_header("workload", "seconds on one thread", "with NumPy's default threads")
    original_environment = os.environ.copy()
    busy_loop = [sys.executable, "-c", "while True: pass"]
    load_processes = [subprocess.Popen(busy_loop) for _ in range(os.cpu_count())]
    try:
        for label, code in snippets.items():
            os.environ["OPENBLAS_NUM_THREADS"] = "1"
            one_thread_seconds = measure_python("-c", preamble + code, repeats=3).seconds
            del os.environ["OPENBLAS_NUM_THREADS"]
            default_seconds = measure_python("-c", preamble + code, repeats=3).seconds
            ratio = default_seconds / one_thread_seconds
            print_row(label, f"{one_thread_seconds:.1f}", f"{ratio:.2f}× as long")
    finally:
        os.environ.update(original_environment)
        for process in load_processes:
            process.kill()


def benchmark_views():
    print_header("view", "theme", "file", "ours, seconds", "MB", "matplotlib", "its MB")
    cases = [
        *product(("flat", "bayes", "surface"), ("dark", "light"), [".gif"]),
        *product(["flat"], ["dark"], (".mp4", ".html", ".pdf", ".png")),
    ]
    for view, theme, suffix in cases:
        step_flag = " --step all" if suffix == ".pdf" else ""
        command_line = f"run classic --view {view} --theme {theme} --out a{suffix}{step_flag}"
        cost = measure_command(command_line, repeats=3)
        baseline_cost = measure_python(MATPLOTLIB_BASELINE, view, theme, f"a{suffix}")
        print_row(
            view,
            theme,
            f"`{suffix}{step_flag}`",
            f"{cost.seconds:.2f}",
            f"{cost.megabytes:.0f}",
            f"{baseline_cost.seconds / cost.seconds:.1f}×",
            f"{baseline_cost.megabytes:.0f}",
        )


def benchmark_commands():
    def print_cost(label, cost, output_path=None):
        file_megabytes = f"{output_path.stat().st_size / 1e6:.2f}" if output_path else ""
        print_row(label, f"{cost.seconds:.2f}", f"{cost.megabytes:.0f}", file_megabytes)

    print_header("whole process", "seconds", "peak MB", "file MB")
    import_cost = measure_python("-c", "import ninja_quail.render", repeats=3)
    print_cost("importing the package and matplotlib", import_cost)
    for name in GALLERY_SCENARIOS.split():
        cost = measure_command(f"run {name}", repeats=2)
        print_cost(f"`run {name}`", cost, Path(f"outputs/{name}.gif"))
    for command_line in ("--help", "list"):
        print_cost(f"`{command_line}`", measure_command(command_line, repeats=3))


def benchmark_scaling():
    def measure_command_template(template, size):
        return measure_command(template.format(size))

    def measure_code_template(template, size):
        return measure_python("-c", SCALING_PREAMBLE + template.format(size))

    command_cases = [
        (f"`{template.format('N')}`", *sizes, partial(measure_command_template, template))
        for template, *sizes in SCALING_COMMANDS
    ]
    code_cases = [
        (label, *sizes, partial(measure_code_template, template))
        for label, *sizes, template in SCALING_SNIPPETS
    ]
    print_scaling_table(command_cases + code_cases)


def compare_filters():
    scenarios = {
        "classic": classic.classic(),
        "wandering, no drift": wandering.wandering(drift=0),
        "the same, sigma 0.005": wandering.wandering(sigma=0.005, drift=0, squawks=20),
        "triangulation": triangulation.triangulation(),
        "two rings, no third": two_rings.two_rings(sigma=0.1, third=100),
        "mockingbird": mockingbird.mockingbird(),
    }
    print_header(
        "scenario",
        "filter",
        "RMSE",
        "coverage of the 95% region",
        "hit rate",
        "predicted",
        "µs a step",
    )
    for label, scenario in scenarios.items():
        # The Kalman filter does not support outliers.
        filters = ["grid", "particle"] if label == "mockingbird" else ["grid", "kalman", "particle"]
        # A sweep over one value of an unused parameter is a plain Monte Carlo experiment.
        result = nq.sweep(
            lambda unused=0, scenario=scenario: scenario, "unused", [0], 300, filters=filters
        )
        for row in result.rows:
            print_row(
                label,
                row["filter"],
                f"{row['rmse']:.3g}",
                *(f"{row[column]:.0%}" for column in ("coverage95", "hit_rate", "hit_probability")),
                f"{row['seconds_per_step'] * 1e6:,.0f}",
            )


def select_baselines(problem):
    """Return the names of the baselines that are timed on `problem`."""
    if problem.sensor_kind not in ("position", "bearing"):
        return ["NumPy"]
    names = ["NumPy", "bayesloop", "FilterPy"]
    if problem.sensor_kind == "position" and problem.cells_per_axis < 1024:
        names.append("Stone Soup")
    return names


def describe_target(problem):
    return "moving" if problem.process_sigma else "stationary"


def warm_allocator():
    """Free a large array, so that the allocator stops returning memory to the system at every step.

    That would slow the baselines two- to threefold in a fresh process.
    """
    np.ones(4_000_000)


def time_per_step(function, problem):
    """Return the seconds per step of the fastest call of `function(problem)`, and its result."""
    durations = []
    while len(durations) < MIN_REPEATS or (
        len(durations) < MAX_REPEATS and sum(durations) < MIN_TOTAL_SECONDS
    ):
        start_time = time.perf_counter()
        result = function(problem)
        durations.append(time.perf_counter() - start_time)
    return min(durations) / problem.step_count, np.array(result, dtype=float)


def trace_peak_megabytes(function, problem):
    """Return the peak of Python's allocations during `function(problem)`."""
    tracemalloc.start()
    function(problem)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak_bytes / 1e6


def check_means_agree(problem, means, baseline_means):
    """Exit unless the means agree over the second half of the steps.

    The check is loose because the baselines treat the boundary differently and do not refine.
    """
    difference = np.abs(means - baseline_means)[problem.step_count // 2 :].max()
    tolerance = max(problem.grid.cell[0] / 2, MEAN_TOLERANCE)
    if difference > tolerance:
        raise SystemExit(f"the means differ by {difference} on {problem}; the limit is {tolerance}")


if __name__ == "__main__":
    run_benchmarks(
        {
            "steps": benchmark_filter_step,
            "probabilities": benchmark_probability_array,
            "smoother": benchmark_smoother,
            "contention": benchmark_cpu_contention,
            "views": benchmark_views,
            "commands": benchmark_commands,
            "scale": benchmark_scaling,
            "filters": compare_filters,
        }
    )
