"""A write that fails or is terminated leaves the directory as it was, and names the cause."""

import os
import shutil
import signal
import subprocess
import sys

import pytest
from conftest import ROOT

pytestmark = pytest.mark.skipif(os.name != "posix", reason="it needs signals and resource limits")

SETUP = """
import os, resource, signal, sys
import ninja_quail as nq
from ninja_quail import render
from ninja_quail.scenarios.classic import classic
hunt = nq.run(classic(squawks=5))
"""


def run_script(script, path):
    path.write_text("old")
    command = [sys.executable, "-B", "-c", SETUP + script, path]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=60)
    assert list(path.parent.iterdir()) == [path]
    assert path.read_text() == "old"
    return result


def test_sigterm_during_a_save_leaves_no_temporary_directory(tmp_path):
    script = """
def terminate_after_first_frame(frames, **_):
    for frame in frames:
        yield frame
        os.kill(os.getpid(), signal.SIGTERM)
hunt.save(sys.argv[1], progress=terminate_after_first_frame)
"""
    assert run_script(script, tmp_path / "a.gif").returncode == 128 + signal.SIGTERM


def test_a_save_keeps_the_sigterm_handler(cli):
    before = signal.getsignal(signal.SIGTERM)
    assert cli("run classic --squawks 2 --out a.csv")[0] == 0
    assert signal.getsignal(signal.SIGTERM) is before


@pytest.mark.parametrize("name", ["a.gif", "a.csv", "a.mp4"])
def test_failed_write_names_the_path_and_the_reason(tmp_path, name):
    if name.endswith(".mp4") and not shutil.which("ffmpeg"):
        pytest.skip("ffmpeg is not installed")
    script = "resource.setrlimit(resource.RLIMIT_FSIZE, (300, 300)); hunt.save(sys.argv[1])"
    message = run_script(script, tmp_path / name).stderr.splitlines()[-1]
    assert f"cannot write {tmp_path / name}: " in message
    assert "File too large" in message or "File size limit" in message
