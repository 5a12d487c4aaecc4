"""Output files (GIF, MP4, PNG, SVG, PDF): content, timing, reproducibility and failures."""

import os
import shutil
import subprocess

import matplotlib
import numpy as np
import pytest
from ninja_quail.scenarios.classic import classic
from ninja_quail.scenarios.maze import maze
from ninja_quail.scenarios.river import river
from ninja_quail.scenarios.startled import startled
from ninja_quail.scenarios.two_rings import two_rings
from pictures import find_heat_pixels, read_frames, read_pixels

import ninja_quail as nq
from ninja_quail import render
from ninja_quail.densities.queries import Raster
from ninja_quail.render.animation import create_figure
from ninja_quail.render.frame_data import build_frame_data
from ninja_quail.render.options import ViewOptions, select_frame_steps
from ninja_quail.render.theme import DARK, find_font_families
from ninja_quail.render.views.hunt import FlatView

matplotlib.use("agg")

requires_ffmpeg = pytest.mark.skipif(not shutil.which("ffprobe"), reason="ffmpeg is not installed")


def run_ffprobe(path, entries):
    command = ["ffprobe", "-v", "error", "-show_entries", entries, "-of", "csv=p=0", path]
    return subprocess.run(command, capture_output=True).stdout


def test_gif_is_reproducible_with_exact_frame_rate_and_constant_background(tmp_path):
    paths = [
        nq.run(classic(squawks=12)).save(tmp_path / name, fps=30) for name in ("a.gif", "b.gif")
    ]
    frames, durations = read_frames(paths[0])
    assert paths[0].read_bytes() == paths[1].read_bytes()
    assert len(frames) == 14 and frames[0].shape == (540, 960, 3)
    assert sum(durations[:12]) == 400 and durations[-1] == 2500
    for frame in frames[1:]:
        assert np.array_equal(frame[:60, :600], frames[0][:60, :600])  # the title
        assert np.array_equal(frame[495:], frames[0][495:])  # the legend
    png = read_pixels(nq.run(classic(squawks=12)).save(tmp_path / "a.png"))
    assert np.abs(png - frames[-1]).mean() < 0.5


@pytest.mark.parametrize("sigma", [0.001, 100])
def test_posterior_stays_visible_at_extreme_sigma(tmp_path, sigma):
    frames, _ = read_frames(nq.run(classic(sigma, squawks=30)).save(tmp_path / "a.gif"))
    assert all(find_heat_pixels(frame[:, :480]).sum() > 150 for frame in frames[::6])


def test_heat_map_centroid_equals_posterior_mean():
    estimator = nq.GridFilter(nq.Grid(x=(10, 22), y=(-3, 5), cell=0.1))
    estimator.update(nq.PositionSensor(0.6), (13, 3))
    figure = create_figure()
    ax = figure.add_subplot(facecolor=DARK.axes_background)
    assert render.draw_belief(ax, estimator.belief)
    figure.canvas.draw()
    rows, columns = np.nonzero(find_heat_pixels(np.asarray(figure.canvas.buffer_rgba())[::-1]))
    centroid = ax.transData.inverted().transform((columns.mean(), rows.mean()))
    assert centroid == pytest.approx([13, 3], abs=0.05)


@pytest.mark.parametrize(
    "options", [{"view": "bayes"}, {"view": "surface"}, {"smooth": True, "size": (501, 333)}]
)
@pytest.mark.parametrize(
    "scenario", [maze(squawks=3), two_rings(0.005, 3, 2)], ids=["maze", "rings"]
)
def test_every_view_changes_between_frames(tmp_path, scenario, options):
    frames, _ = read_frames(nq.run(scenario).save(tmp_path / "a.gif", **options))
    assert len(frames) == 5 and frames[0].shape[1::-1] == options.get("size", (960, 540))
    assert (frames[0] != frames[2]).any(axis=-1).sum() > 300


@pytest.mark.parametrize("has_motion", [False, True])
@pytest.mark.parametrize("step_count", [201, 1234, 1_000_000])
def test_long_run_has_bounded_frame_count(step_count, has_motion):
    steps = select_frame_steps(step_count, has_motion)
    assert (len(steps), steps[0], steps[-1]) == (201, 0, step_count)
    assert (np.diff(steps) > 0).all()


def test_interrupted_save_preserves_existing_file(tmp_path):
    def interrupt_after_first_item(items, **_):
        yield next(items)
        raise KeyboardInterrupt

    (tmp_path / "a.gif").write_text("existing")
    with pytest.raises(KeyboardInterrupt):
        nq.run(classic(squawks=3)).save(tmp_path / "a.gif", progress=interrupt_after_first_item)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["existing"]


def test_unknown_keyword_raises_type_error(tmp_path):
    hunt, path = nq.run(classic(squawks=1)), tmp_path / "a.html"
    with pytest.raises(TypeError, match="colour"):
        render.save_hunt(hunt, path, colour="red")
    for save in (render.save_with_slider, render.save_side_by_side):
        with pytest.raises(TypeError, match="colour"):
            save({"label": hunt}, path, colour="red")
    assert not path.exists()


def test_title_is_not_parsed_as_mathtext_and_rc_params_are_restored(tmp_path):
    original_rc_params = dict(matplotlib.rcParams)
    title = r"$5 or \nope{ $6"
    assert title in nq.run(classic(squawks=2)).save(tmp_path / "a.svg", title=title).read_text()
    assert dict(matplotlib.rcParams) == original_rc_params


def test_chinese_title_uses_fallback_font(tmp_path):
    if len(find_font_families("忍者")) == 1:
        pytest.skip("no Chinese font is installed")
    hunt = nq.run(classic(squawks=2))  # a missing glyph would warn, which fails the test
    images = [hunt.save(tmp_path / "a.png", title=title).read_bytes() for title in ("忍者", "鹌鹑")]
    assert images[0] != images[1]


@requires_ffmpeg
def test_mp4_with_odd_size_has_expected_duration(tmp_path):
    path = nq.run(classic(squawks=5)).save(tmp_path / "a.mp4", size=(481, 271))
    assert float(run_ffprobe(path, "format=duration")) == pytest.approx(3.1)


@requires_ffmpeg
def test_mp4_is_tagged_bt709_and_preserves_colours(tmp_path):
    hunt = nq.run(classic(squawks=1))
    path = hunt.save(tmp_path / "a.mp4")
    tags = run_ffprobe(path, "stream=color_space,color_primaries,color_transfer")
    assert tags.count(b"bt709") == 3
    subprocess.run(["ffmpeg", "-v", "error", "-i", path, "-update", "1", tmp_path / "last.png"])
    actual = read_pixels(tmp_path / "last.png")
    expected = read_pixels(hunt.save(tmp_path / "a.png"))
    assert np.abs(np.median((actual - expected)[find_heat_pixels(expected)], axis=0)).max() <= 3


@pytest.mark.skipif(os.name != "posix", reason="the ffmpeg stub is a shell script")
def test_large_ffmpeg_stderr_does_not_deadlock_and_is_truncated(tmp_path, monkeypatch):
    stub = tmp_path / "ffmpeg"
    stub.write_text("#!/bin/sh\nyes warning | head -n 100000 >&2\necho no codec >&2\nexit 1\n")
    stub.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    with pytest.raises(ValueError, match=r"ffmpeg failed: .{,500} no codec$"):
        nq.run(classic(squawks=1)).save(tmp_path / "a.mp4")


@pytest.mark.parametrize("suffix", [".svg", ".pdf"])
def test_vector_output_is_independent_of_date(tmp_path, monkeypatch, suffix):
    contents = []
    for timestamp in ("0", "86400"):
        monkeypatch.setenv("SOURCE_DATE_EPOCH", timestamp)
        contents.append(nq.run(maze(squawks=2)).save(tmp_path / f"a{suffix}").read_bytes())
    assert contents[0] == contents[1]


@pytest.mark.skipif(os.name != "posix", reason="requires POSIX permissions")
@pytest.mark.parametrize("name", ["a.png", "a.csv"])
def test_overwriting_preserves_file_permissions(tmp_path, name):
    (tmp_path / name).touch(0o600)
    path = nq.run(classic(squawks=1)).save(tmp_path / name)
    assert path.stat().st_size > 0 and path.stat().st_mode & 0o777 == 0o600


def test_mode_probabilities_drift_arrows_and_sample_paths_match_the_run():
    def build_flat_view(scenario, frame_index, **options):
        hunt = nq.run(scenario)
        view = FlatView(create_figure(), DARK, build_frame_data(hunt, None, ViewOptions(**options)))
        next(view.iter_frames(frame_index))
        return hunt, view

    hunt, view = build_flat_view(startled(squawks=5), 5, smooth=False)
    resting_bar = view.mode_panel.animated_artists[0].get_paths()[-2].vertices
    assert resting_bar[:, 1].max() == pytest.approx(hunt.belief.behaviours["resting"])
    assert not view.field.drift_arrows.get_visible()

    _, view = build_flat_view(river(squawks=4), 2, smooth=False)
    assert not view.field.sample_paths.get_visible()

    hunt, view = build_flat_view(river(squawks=4), 3, smooth=True, paths=5)
    assert np.isfinite(view.field.sample_paths.get_xdata()).sum() == 5 * 3
    tails, tips = view.field.drift_arrows.get_xydata().reshape(-1, 6, 2).swapaxes(0, 1)[:2]
    drift = np.transpose(hunt.scenario.motion.drift(*((tails + tips) / 2).T))
    assert (tips - tails) / np.ptp(tips - tails) == pytest.approx(drift / np.ptp(drift))


def test_region_outline_is_correct_when_viewport_clips_belief():
    estimator = nq.GridFilter(nq.Grid(x=(0, 10), y=(0, 8), cell=0.05))
    estimator.update(nq.PositionSensor(0.5), (5, 4))
    outline = Raster(estimator.belief.point_mass, (0, 5, 0, 8), 400).trace_outline()
    radii = np.hypot(*(outline[outline[:, 0] < 5] - (5, 4)).T)
    assert radii == pytest.approx(0.5 * 5.9915**0.5, rel=0.01)
