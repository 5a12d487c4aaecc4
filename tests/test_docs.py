"""The manual's examples run, and its links and anchors resolve."""

import re
import runpy
import shlex
import shutil
import sys
from collections import Counter
from pathlib import Path

import pytest
from conftest import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def collect_code_blocks(language):
    """Return a test parameter for each Python block, or each shell block of `ninja-quail` lines."""
    return [
        pytest.param(code, id=f"{page.stem}-{index}")
        for page in PAGES
        for index, code in enumerate(
            re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.S)
        )
        if language == "python" or code.startswith("ninja-quail")
    ]


def read_prose(page):
    """Return the page without fenced code, where `#` starts no heading and `](` no link."""
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.S | re.M)


def collect_anchors(page):
    """Return the anchors that GitHub generates for the page's headings."""
    headings = re.findall(r"^#+ +(.*?) *$", read_prose(page), re.M)
    slug_counts = Counter(
        re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
    )
    return {
        f"{slug}-{index}" if index else slug
        for slug, count in slug_counts.items()
        for index in range(count)
    }


def is_valid_link(page, link):
    relative_path, _, anchor = link.partition("#")
    target = page.parent / relative_path if relative_path else page
    return target.exists() and (not anchor or anchor in collect_anchors(target))


def find_broken_links(page):
    links = re.findall(r"\]\(([^)]+)\)", read_prose(page))
    return [link for link in links if not is_valid_link(page, link)]


@pytest.mark.parametrize("code", collect_code_blocks("python"))
def test_python_example_runs(code, cli, monkeypatch, capsys):
    shutil.copytree(ROOT / "examples", "examples")
    Path("example.py").write_text(code, "utf-8")
    monkeypatch.setattr(sys, "argv", ["example.py"])
    runpy.run_path("example.py", run_name="__main__")
    assert capsys.readouterr().out or "assert " in code or list(Path().glob("*.png"))


@pytest.mark.slow
@pytest.mark.parametrize("code", collect_code_blocks("sh"))
def test_shell_example_succeeds(code, cli):
    shutil.copytree(ROOT / "examples", "examples")
    for line in code.replace("\\\n", "").splitlines():
        if "--live" not in line:
            status, _, stderr = cli("", *shlex.split(line, comments=True)[1:])
            assert status == 0, stderr


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.stem)
def test_links_and_anchors_resolve(page):
    assert find_broken_links(page) == []


def test_link_check_reports_missing_files_and_anchors(tmp_path):
    target_text = "# What `resolved` means (RSSI)\n## Notes\n## Notes\n```sh\n# comment\n```\n"
    (tmp_path / "target.md").write_text(target_text, "utf-8")
    valid = ["#title", "target.md", "target.md#what-resolved-means-rssi", "target.md#notes-1"]
    broken = ["#notes", "missing.md", "missing.md#title", "target.md#comment", "target.md#notes-2"]
    page = tmp_path / "page.md"
    page.write_text("# Title\n" + " ".join(f"[text]({link})" for link in valid + broken), "utf-8")
    assert find_broken_links(page) == broken
