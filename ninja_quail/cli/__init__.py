"""The command line: the only code that prints or exits."""

from .commands import run_command
from .run import main

__all__ = ["main", "run_command"]
