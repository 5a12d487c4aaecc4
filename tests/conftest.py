"""Settings and fixtures shared by all tests."""

import os
from pathlib import Path

# The pytest-xdist workers already use every core.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import pytest
from hypothesis import settings

from ninja_quail.cli import run_command

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")

ROOT = Path(__file__).parent.parent


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Return a function that runs `ninja-quail` in an empty working directory.

    It takes a command line, which is split at whitespace, and further arguments, which are not.
    It returns (exit status, stdout, stderr).
    """
    monkeypatch.chdir(tmp_path)

    def run_cli(command_line, *extra_arguments):
        status = 0
        try:
            run_command([*command_line.split(), *map(str, extra_arguments)])
        except SystemExit as system_exit:
            status = system_exit.code
        return status, *capsys.readouterr()

    return run_cli


@pytest.fixture
def data():
    """Return the directory of public field data, which is not part of this project."""
    directory = Path(os.environ.get("NINJA_QUAIL_DATA", ROOT.parent / "shared" / "data"))
    if not directory.is_dir():
        pytest.skip(f"no public field data in {directory}; set NINJA_QUAIL_DATA to its directory")
    return directory


def pytest_collection_modifyitems(items):
    """Schedule the longest test first, so that the other workers run the rest in parallel."""
    items.sort(key=lambda item: "labyrinth" not in item.name)
