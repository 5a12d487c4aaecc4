"""Process timing, Markdown output and the command line shared by the benchmarks."""

import contextlib
import subprocess
import sys
import tempfile
from typing import NamedTuple

# A child inherits its parent's peak memory, so this small process starts the measured one.
LAUNCHER = """
import os, subprocess, sys, time
start_time = time.perf_counter()
child = subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL)
_, status, usage = os.wait4(child.pid, 0)
print(time.perf_counter() - start_time, usage.ru_maxrss / 1024, status)
"""


class ProcessCost(NamedTuple):
    """The wall-clock time and the peak resident memory of a process."""

    seconds: float
    megabytes: float


def run_benchmarks(benchmarks):
    """Run those of {name: function} that `sys.argv` names, or all, in a temporary directory."""
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        for name in sys.argv[1:] or benchmarks:
            print(f"\n{name}\n")
            benchmarks[name]()


def measure_python(*arguments, repeats=1):
    """Return the cost of the fastest of `repeats` Python processes with these arguments."""
    command = [sys.executable, "-c", LAUNCHER, sys.executable, *map(str, arguments)]
    costs = []
    for _ in range(repeats):
        result = subprocess.run(command, capture_output=True, text=True, check=True)
        seconds, megabytes, status = map(float, result.stdout.split())
        if status:
            raise SystemExit(result.stderr)
        costs.append(ProcessCost(seconds, megabytes))
    return min(costs)


def measure_command(command_line, repeats=1):
    """Return the cost of the fastest of `repeats` runs of `ninja-quail COMMAND_LINE`."""
    return measure_python("-m", "ninja_quail", *command_line.split(), repeats=repeats)


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*titles):
    print_row(*titles)
    print("|" + "---|" * len(titles), flush=True)


def format_cost(cost):
    """Return the table cells for the seconds and the megabytes."""
    return f"{cost.seconds:.1f}", f"{cost.megabytes:.0f}"


def print_scaling_table(cases):
    """Print the cost of each (label, small size, large size, measure) at both sizes.

    `measure(size)` returns a `ProcessCost`.
    """
    print_header("workload", "small", "seconds", "MB", "large", "seconds", "MB")
    for label, small_size, large_size, measure in cases:
        small_cells = format_cost(measure(small_size))
        large_cells = format_cost(measure(large_size))
        print_row(label, small_size, *small_cells, large_size, *large_cells)
