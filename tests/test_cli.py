"""The command line: bundled scenarios, user scripts, flags and error reporting."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import ROOT
from PIL import Image

SCENARIO_NAMES = [path.stem for path in sorted((ROOT / "scenarios").glob("[!_]*.py"))]
USER_SCRIPT = """
from typing import Annotated, Literal
import ninja_quail as nq

def custom(
    noise_level: Annotated[float, "up to 100% louder"] = 1,
    far: bool = True,
    side: Literal["left", "right"] = "left",
):
    print("unrelated output")
    quail = (1 if side == "left" else 3, 2 if far else 1)
    sensors = [nq.PositionSensor(noise_level)]
    return nq.Scenario(grid=nq.Grid((0, 4), (0, 3), 0.1), quail=quail, sensors=sensors, steps=2)
"""


@pytest.mark.parametrize("name", SCENARIO_NAMES)
@pytest.mark.slow
def test_every_bundled_scenario_is_listed_and_runs(cli, name):
    assert f"\n{name} " in "\n" + cli("list")[1]
    status, stdout, stderr = cli(f"run {name} --json --out a.png")
    assert (status, stderr, json.loads(stdout)["output"]) == (0, "", "a.png")
    with Image.open("a.png") as image:
        assert image.size == (960, 540)


def test_scenario_script_runs_as_standalone_program(tmp_path):
    command = [
        sys.executable,
        ROOT / "scenarios" / "classic.py",
        "--squawks",
        "4",
        "--sigma",
        "0.001",
        "--json",
    ]
    summary = json.loads(
        subprocess.run(command, cwd=tmp_path, capture_output=True, check=True).stdout
    )
    assert summary["truth"] == [3, 5] and summary["error"] < 0.002 and summary["hit"]
    assert summary["cov"][0][0] == pytest.approx(1e-6 / 4, rel=0.02)
    assert Path(summary["output"]) == Path("outputs/classic.gif")
    assert (tmp_path / summary["output"]).is_file()


@pytest.mark.parametrize(
    "script_suffix", ["", "nq.main(custom)", 'if __name__ == "__main__":\n    nq.main(custom)']
)
def test_user_script_parameters_become_flags(cli, script_suffix):
    Path("custom.py").write_text(USER_SCRIPT + script_suffix)
    assert "up to 100% louder (default 1)" in cli("run custom.py --help")[1]
    summary = json.loads(cli("run custom.py --noise-level 0.01 --no-far --side right --json")[1])
    assert summary["mean"] == pytest.approx([3, 1], abs=0.03)
    assert Path("outputs/custom.gif").is_file()


def test_knob_with_reserved_name_is_rejected(cli):
    Path("custom.py").write_text(USER_SCRIPT.replace("noise_level", "seed"))
    assert "'seed' is named like the built-in flag" in cli("run custom.py")[2]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run classic --sigma 0", "sigma must be"),
        ("run classic --sigma -1", "sigma must be"),
        ("run classic --sigma nan", "sigma must be"),
        ("run classic --sigma loud", "sigma must be a number, got 'loud'"),
        ("run classic --squawks 2.5", "squawks must be an integer"),
        ("run classic --squawks 1e9", "1,000,000"),
        ("run classic --cell 0.00001", "limit"),
        ("run classic --loudness 3", "--loudness"),
        ("run classic --out a.bmp", ".bmp"),
        ("run classic --out existing_file/a.gif", "cannot write"),
        ("run classic --fps 0", "fps"),
        ("run classic --size 3", "--size"),
        ("run classic --seed -1", "--seed"),
        ("run classic --filters grid,magic", "magic"),
        ("run classic --sweep loudness=1,2", "unknown knob 'loudness'"),
        ("run classic --sweep sigma=1,,2", "--sweep"),
        ("run classic --sweep sigma=1,-2 --trials 3", "sigma=-2"),
        ("run classic --trials 3", "--sweep"),
        ("run classic --learn radius", "does not change the evidence"),
        ("run habitat --correlation 1", "positive definite"),
        ("run maze --filters kalman", "walls"),
        ("run door --prior 1.2", "sum to 1"),
        ("run door --first 0,0", "impossible in every state"),
        ("run coin --view bayes", "does not apply"),
        ("run partridge", "unknown scenario"),
    ],
)
def test_invalid_input_prints_one_error_line_and_writes_no_file(cli, command, message):
    Path("existing_file").write_text("")
    status, stdout, stderr = cli(command)
    assert (status, stdout, stderr.count("\n")) == (2, "", 1)
    assert message in stderr
    assert [path.name for path in Path().rglob("*") if path.is_file()] == ["existing_file"]


def test_mp4_output_without_ffmpeg_reports_error(cli, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "needs ffmpeg" in cli("run classic --out a.mp4")[2]


def test_live_window_without_display_reports_error(tmp_path):
    command = [sys.executable, "-m", "ninja_quail", "run", "classic", "--live"]
    process = subprocess.run(
        command,
        cwd=tmp_path,
        capture_output=True,
        text=True,
        env=os.environ | {"MPLBACKEND": "agg"},
    )
    assert (process.returncode, process.stderr.count("\n")) == (2, 1)
    assert "display" in process.stderr


def test_package_import_loads_no_heavy_dependency():
    code = "import sys, ninja_quail; print({'matplotlib', 'scipy', 'pyproj'} & set(sys.modules))"
    assert (
        subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
        == "set()\n"
    )
