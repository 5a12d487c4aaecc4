"""Views and their options: themes, selected steps, hidden ground truth, and what markers show."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from ninja_quail.scenarios.classic import classic
from ninja_quail.scenarios.habitat import habitat
from ninja_quail.scenarios.overconfident import overconfident
from ninja_quail.scenarios.startled import startled
from pictures import find_heat_pixels, read_frames, read_pixels

import ninja_quail as nq
from ninja_quail import render
from ninja_quail.render.animation import create_figure
from ninja_quail.render.frame_data import build_frame_data, describe_models
from ninja_quail.render.options import ViewOptions
from ninja_quail.render.sensor_geometry import compute_likelihood_region
from ninja_quail.render.theme import DARK, LIGHT, LUMA_WEIGHTS, THEMES

VIEW_NAMES = "flat", "bayes", "surface"  # the views that need no mobile sensor


def build_view(hunt, frame_index, view_name="flat", **options):
    """Return the view with its artists updated for one frame."""
    runs = build_frame_data(hunt, None, ViewOptions(**options))
    view = render.VIEWS[view_name](create_figure(), DARK, runs)
    next(view.iter_frames(frame_index))
    return view


@pytest.mark.parametrize("theme", THEMES.values(), ids=list(THEMES))
def test_theme_has_monotonic_heat_map_and_sufficient_contrast(theme):
    def compute_luminance(colour):  # with the offset of the WCAG contrast ratio
        return np.array([0.2126, 0.7152, 0.0722]) @ np.array(to_rgb(colour)) ** 2.2 + 0.05

    background_luma = to_rgb(theme.axes_background) @ LUMA_WEIGHTS
    luma_contrast = abs(theme.heat_colours / 255 @ LUMA_WEIGHTS - background_luma)
    assert (np.diff(luma_contrast) > 0).all()
    for colour in (theme.text, theme.muted, *theme.series_colours):
        contrast_ratio = compute_luminance(colour) / compute_luminance(theme.figure_background)
        assert abs(np.log(contrast_ratio)) > np.log(4.5)


@pytest.mark.parametrize(
    "command",
    [
        *(f"run classic --squawks 3 --view {view_name}" for view_name in VIEW_NAMES),
        "run classic --squawks 3 --sweep sigma=1,2,3,4",
        "run classic --learn sigma",
        *(f"run {lesson}" for lesson in ("joint", "door", "coin")),
        f"locate {Path(__file__).parent.parent / 'examples' / 'bearings.csv'} --sigma 4",
    ],
    ids=lambda command: command[4:30],
)
def test_every_figure_supports_light_theme(cli, command):
    assert cli(f"{command} --theme light --out a.png")[0] == 0
    luma = read_pixels("a.png") @ LUMA_WEIGHTS
    assert np.median(luma) == 255 and 0.002 < (luma < 90).mean() < 0.1


@pytest.mark.parametrize(
    ("background", "expected_theme"), [("white", LIGHT), ("none", LIGHT), ("#203040", DARK)]
)
def test_draw_hunt_infers_theme_from_axes_background(background, expected_theme):
    ax = Figure().add_subplot(facecolor=background)
    original_background = ax.get_facecolor()
    artists = render.draw_hunt(ax, nq.run(classic(squawks=3)))
    (region,) = (artist for artist in artists if artist.get_label() == "95% region")
    assert region.get_color() == expected_theme.foreground
    assert ax.get_facecolor() == original_background


def test_step_selects_that_animation_frame_and_step_zero_is_the_prior(tmp_path):
    hunt = nq.run(habitat(squawks=6))
    frames, _ = read_frames(hunt.save(tmp_path / "a.gif", theme="light"))
    for step in (0, 3, 6):
        png = read_pixels(hunt.save(tmp_path / "a.png", step=step, theme="light"))
        assert np.argmin([abs(png - frame).mean() for frame in frames]) == step
    prior = nq.GridFilter(hunt.filter_input.grid, hunt.filter_input.prior).belief
    for frame_index, mean in enumerate([prior.mean, *hunt.means]):
        assert build_view(hunt, frame_index).field.mean.get_xydata()[0] == pytest.approx(mean)


def test_any_step_of_long_run_can_be_selected():
    hunt = nq.run(classic(squawks=5000))
    view = build_view(hunt, 0, step=[4321])
    next(view.iter_pages())
    assert view.counter == "squawk 4,321 of 5,000" and not view.field.throw_circle.get_visible()
    expected_mean = np.mean(hunt.readings[:4321], axis=0)[0]
    assert view.field.mean.get_xydata()[0] == pytest.approx(expected_mean, abs=1e-3)


@pytest.mark.parametrize(
    ("flags", "stem", "expected_page_count"),
    [
        ("--step all", "classic_steps", 5),
        ("--step 3,0,3 --sweep sigma=1,2", "classic_sweep_steps", 2),
    ],
)
def test_pdf_has_one_page_per_distinct_step(cli, flags, stem, expected_page_count):
    assert cli(f"run classic --squawks 4 {flags}")[0] == 0
    pdf = Path("outputs", f"{stem}.pdf").read_bytes()
    assert len(re.findall(rb"/Type /Page\b", pdf)) == expected_page_count


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        ("--step 101", "from 0 to 100, got 101"),
        ("--step=-1", "from 0 to 100, got -1"),
        ("--step five", "like 5"),
        ("--step 1,2 --out a.png", ".pdf"),
        ("--step 0 --out a.gif", ".png, .svg, .pdf"),
        ("--step 0 --out a.csv", "--step does not apply"),
        ("--step all --squawks 5000", "1,000"),
        ("--theme sepia", "dark or light, got 'sepia'"),
        ("--theme sepia --sweep sigma=1 --trials 100000", "dark or light"),
        ("--cells --view surface", "cannot show cells"),
    ],
)
def test_invalid_figure_option_prints_one_line_and_writes_no_file(cli, flags, expected_message):
    status, _, stderr = cli(f"run classic {flags}")
    assert status == 2 and expected_message in stderr and stderr.count("\n") == 1
    assert not [path for path in Path().rglob("*") if path.is_file()]


def test_knob_shadows_figure_flag_of_same_name(cli):
    script = "from ninja_quail.scenarios.classic import classic\n"
    script += "def custom(step: float = 1.0, cells: int = 9):\n    return classic(step, cells)\n"
    Path("custom.py").write_text(script)
    assert '"squawks": 3' in cli("run custom.py --step 0.5 --cells 3 --json")[1]
    assert Path("outputs/custom.gif").exists()


@pytest.mark.parametrize("view_name", VIEW_NAMES)
def test_hide_quail_makes_frames_independent_of_truth_until_throw(tmp_path, view_name):
    hunt = nq.run(startled(squawks=6))
    hunt = replace(hunt, scenario=replace(hunt.scenario, rivals={}))
    # Reflecting the truth in the means preserves the beliefs, the errors and so the axis limits.
    reflected = replace(hunt, truth=2 * hunt.means - hunt.truth, true_behaviours=["bolting"] * 6)
    frames, reflected_frames = (
        next(read_frames(variant.save(tmp_path / "a.gif", view=view_name, hide_quail=True)))
        for variant in (hunt, reflected)
    )
    # The y limits of the surface view's charts depend on the truth.
    crop = np.s_[:, :560] if view_name == "surface" else np.s_[:]
    is_equal = [
        np.array_equal(frame[crop], reflected_frame[crop])
        for frame, reflected_frame in zip(frames, reflected_frames, strict=True)
    ]
    assert is_equal == [True] * 7 + [False]


@pytest.mark.parametrize("sigma", [0.001, 2])
def test_markers_do_not_occlude_posterior_in_last_frame(sigma):
    view = build_view(nq.run(classic(sigma)), 101)

    def count_heat_pixels():
        view.figure.canvas.draw()
        return find_heat_pixels(np.asarray(view.figure.canvas.buffer_rgba())[:, :440]).sum()

    count_with_markers = count_heat_pixels()
    for line in view.field.lines:
        line.set_visible(False)
    assert count_with_markers > 0.75 * count_heat_pixels() > 2000


def test_surface_height_matches_z_axis():
    for step_count in (4, 100):
        view = build_view(nq.run(classic(0.5)), step_count, "surface")
        axis_max = float(view.ax.get_zticklabels()[-1].get_text())
        peak_density = step_count / (2 * np.pi * 0.5**2)
        x, y = view.runs[0].means[step_count, :, None]
        expected_y = view._project_points(x, y, np.array([peak_density / axis_max]))[0, 1]
        base_y = view._project_points(x, y, np.zeros(1))[0, 1]
        brightest_facet = view.facets.get_facecolor()[:, :3].sum(axis=1).argmax()
        row, column = divmod(brightest_facet, 56)
        actual_y = view.facets.get_coordinates()[row : row + 2, column : column + 2, 1].mean()
        assert actual_y - base_y == pytest.approx(expected_y - base_y, rel=0.15)


def test_particle_marker_area_follows_weight():
    hunt = nq.run(replace(classic(squawks=2), motion=nq.RandomWalk(1)), filter="particle")
    scatter = build_view(hunt, 2).field.particles.scatter
    belief = hunt.belief
    weights = [
        belief.weights[(belief.points == point).all(axis=1)][0] for point in scatter.get_offsets()
    ]
    assert max(weights) == belief.weights.max()
    assert np.corrcoef(weights, scatter.get_sizes())[0, 1] > 0.95


def test_cell_borders_match_filter_grid():
    hunt = nq.run(replace(classic(), grid=nq.Grid((1, 9), (2, 8), (2, 1.5))), filter="plain")
    lines = build_view(hunt, 0, cells=True).field.cell_borders.lines
    segments = np.vstack([line.get_xydata() for line in lines]).reshape(-1, 3, 2)[:, :2]
    is_vertical = segments[:, 0, 0] == segments[:, 1, 0]
    assert segments[is_vertical, 0, 0].tolist() == [1, 3, 5, 7, 9]
    assert segments[~is_vertical, 0, 1].tolist() == [2, 3.5, 5, 6.5, 8]


@pytest.mark.parametrize("sigma", [0.5, 0.001])
def test_custom_sensor_is_drawn_as_two_sigma_likelihood_region(sigma):
    class LinearSensor(nq.Sensor):
        def distribution(self, x, y):
            return nq.Normal(x + 0.37 * y, sigma)

    grid = nq.Grid((0, 12), (0, 8), 0.1)
    contour, stipple = compute_likelihood_region(LinearSensor(), 7.0, grid, grid.extent)
    residuals = abs(contour[np.isfinite(contour[:, 0])] @ (1, 0.37) - 7)
    assert np.ptp(contour[:, 1][np.isfinite(contour[:, 1])]) > 7.5
    assert residuals == pytest.approx(2 * sigma, abs=0.02 if sigma > 0.1 else 0.25)
    assert len(stipple) and (abs(stipple @ (1, 0.37) - 7) <= residuals.max() + 0.01).all()


def test_subtitle_describes_true_and_assumed_noise():
    expected = ["position σ = 2", "he assumes position σ = 0.5"]
    assert describe_models(nq.run(overconfident())) == expected
    steps = [nq.Step([(nq.BearingSensor((0, 0), sigma), 45)]) for sigma in (3, 8, 5)]
    assert describe_models(nq.replay(classic().grid, steps)) == ["bearing σ = 3 to 8°"]
