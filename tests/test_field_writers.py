"""Output of `locate` and `track`: times, labels, covariances, GeoJSON, Movebank and maps."""

import json
from functools import partial
from pathlib import Path

import loky
import numpy as np
import pyproj
import pytest
import shapely
from field_files import (
    STATIONS,
    TARGET,
    build_bearing_rows,
    build_csv,
    get_error_message,
    get_floats,
    run_on_file,
)

from ninja_quail import field
from ninja_quail.field.writers import maps
from ninja_quail.field.writers.results import split_at_antimeridian
from ninja_quail.render.animation import create_figure
from ninja_quail.render.theme import LIGHT


def test_row_has_the_earliest_time_and_the_constant_columns(cli):
    rows = [
        (1, f"14/05/2026 06:{minute} +02:00", "=Ada", note, minute, "alive", *row)
        for minute, note, row in zip(
            (20, 10, 30), ("", "wet", ""), build_bearing_rows(), strict=True
        )
    ]
    text = build_csv("fix,Timestamp,Animal,Note,Point,status,x,y,bearing", rows)
    ((row,), _) = run_on_file(cli, text)
    assert (row["time"], row["Animal"], row["Note"]) == ("2026-05-14T04:10:00Z", "'=Ada", "wet")
    assert (row["status"], row["status_in"]) == ("ok", "alive") and "Point" not in row


def test_ambiguous_date_is_kept_as_written(cli):
    text = build_csv("Date,x,y,bearing", build_bearing_rows(prefix=["01/02/2026"]))
    ((row,), report) = run_on_file(cli, text)
    assert row["time"] == "01/02/2026" and "say --dates dmy or --dates mdy" in report
    assert run_on_file(cli, text, "--sigma 2 --dates mdy")[0][0]["time"] == "2026-01-02"
    assert "--dates" in get_error_message(
        cli, text, "locate --sigma 2 --crs EPSG:3857 --format movebank"
    )


def compute_linearized_covariance(stations, target, sigma_degrees):
    """Return the inverse Fisher information of the bearings."""
    offsets = np.subtract(target, stations)
    jacobian = offsets[:, ::-1] * (1, -1) / np.square(offsets).sum(axis=1, keepdims=True)
    return np.linalg.inv(jacobian.T @ jacobian) * np.radians(sigma_degrees) ** 2


@pytest.mark.parametrize("target", [(900, 1400), (-900, 1400)])
def test_covariance_and_movebank_ellipse_match_the_linearized_model(cli, target):
    geod = pyproj.Geod(ellps="WGS84")
    stations = [(0, 0), (300, -100), (-200, 250)]
    cov = compute_linearized_covariance(stations, target, 0.1)

    def to_lon_lat(x, y):
        return geod.fwd(20, -30, np.degrees(np.arctan2(x, y)), np.hypot(x, y))[:2]

    rows = [
        ("a", "Ada", "2026-05-14T06:00Z", *position, geod.inv(*position, *to_lon_lat(*target))[0])
        for position in (to_lon_lat(*station) for station in stations)
    ]
    text = build_csv("fix,Animal,time,lon,lat,bearing", [*rows, ("b", *rows[0][1:])])
    ((row, _), _) = run_on_file(cli, text, "--sigma 0.1 --outliers 0")
    values = get_floats(row, ["sd_x", "sd_y", "cov_xy"])
    assert values == pytest.approx([*cov.diagonal() ** 0.5, cov[0, 1]], rel=0.04)

    ((row,), report) = run_on_file(cli, text, "--sigma 0.1 --outliers 0 --format movebank")
    assert list(row.values())[:2] == ["Ada", "2026-05-14 06:00:00.000"]
    assert get_floats(row, ["location-long", "location-lat"]) == pytest.approx(
        to_lon_lat(*target), abs=2e-5
    )
    major, minor, orientation = get_floats(
        row, ["argos:semi-major", "argos:semi-minor", "argos:orientation"]
    )
    major_axis = np.array([np.sin(np.radians(orientation)), np.cos(np.radians(orientation))])
    axis_projector = np.outer(major_axis, major_axis)
    ellipse_cov = (minor**2 * np.eye(2) + (major**2 - minor**2) * axis_projector) / 2
    assert ellipse_cov == pytest.approx(cov, rel=0.05)
    assert "left out b: too_few_readings" in report and "1 written, 1 left out" in report


def test_movebank_axes_are_in_metres_for_a_crs_in_feet(cli):
    text = "time,x,y\n2026-05-14 06:00,1000000,200000\n"
    ((row,), _) = run_on_file(
        cli, text, "--sigma 10 --outliers 0 --crs EPSG:2263 --format movebank"
    )
    assert float(row["argos:semi-major"]) == pytest.approx(2**0.5 * 3.048, rel=0.02)
    assert "add --crs" in get_error_message(cli, text, "locate --sigma 10 --format movebank")


@pytest.mark.parametrize(
    ("lon", "lat", "part_count"), [(179.9999, -17, 2), (-180, 60, 2), (9, 90, None)]
)
def test_regions_are_split_at_the_antimeridian(cli, lon, lat, part_count):
    run_on_file(cli, f"lon,lat\n{lon},{lat}\n", "--sigma 100 --outliers 0 --out a.geojson")
    point_feature, region_feature = json.loads(Path("a.geojson").read_text())["features"]
    kinds = [feature["properties"]["kind"] for feature in (point_feature, region_feature)]
    assert kinds == ["place", "region"]
    geometry = shapely.geometry.shape(region_feature["geometry"])
    assert geometry.is_valid and np.abs(geometry.bounds).max() <= 180
    assert part_count in (None, len(shapely.get_parts(geometry)))
    # The area is positive if the rings are anticlockwise.
    area, _ = pyproj.Geod(ellps="WGS84").geometry_area_perimeter(geometry)
    assert area == pytest.approx(np.pi * 5.99 * 100**2, rel=0.03)


def test_hole_on_the_antimeridian_is_preserved():
    ring = np.array([(178, 0), (-178, 0), (-178, 4), (178, 4), (178, 0)], dtype=float)
    hole = np.array([(-179, 1), (179, 1), (179, 2), (-179, 2), (-179, 1)], dtype=float)
    assert [part.area for part in split_at_antimeridian([ring, hole])] == pytest.approx([7, 7])


@pytest.fixture
def draw_map(cli, monkeypatch):
    """Return a function that locates the fixes of a CSV text, and returns the drawn map view."""

    def draw(text, **settings):
        Path("in.csv").write_text(text)
        monkeypatch.setattr(
            maps, "save_animation", lambda create_view, path: create_view(create_figure(), LIGHT)
        )
        view = field.locate("in.csv", sigma=2, **settings).save("a.png")
        next(view.iter_pages())
        return view

    return draw


def get_legend_labels(view):
    return [text.get_text() for legend in view.figure.legends for text in legend.get_texts()]


def test_map_has_a_true_scale_bar_graticule_and_north_arrow(draw_map):
    origin = np.array([1_000_000, 8_000_000])  # here a Mercator metre is half a true metre
    rows = [
        (name, *(origin + 1000 * np.array(position)))
        for name, position in (("a", (0, 0)), ("b", (3, 1)))
    ]
    ax = draw_map(build_csv("fix,x,y", rows), crs="EPSG:3857").panel.ax
    lines = {line.get_gid(): line for line in ax.lines}
    length = np.ptp(lines["scale bar"].get_xdata()) * np.ptp(ax.get_xlim())
    assert f"{length:.0f} m" in [text.get_text() for text in ax.texts] and "north arrow" in lines
    tick_values = [float(label.get_text()) for label in ax.get_xticklabels()]
    assert np.diff(ax.get_xticks()) / np.diff(tick_values) == pytest.approx(
        1 / np.cosh(8 / 6.378), rel=0.01
    )
    assert np.interp(1_000_000, tick_values, ax.get_xticks()) == pytest.approx(0, abs=1)
    x_scale, y_scale = np.diff(ax.transData.transform([(0, 0), (1, 1)]), axis=0)[0]
    assert x_scale == pytest.approx(y_scale)


def test_map_colours_each_animal_and_marks_outliers(draw_map):
    rows = [
        row
        for index in range(9)
        for row in build_bearing_rows(target=(300 + 40 * index, 500), prefix=(index, f"_{index}$"))
    ]
    view = draw_map(build_csv("fix,Animal,x,y,bearing", [*rows, (0, "_0$", 900, 900, 10)]))
    assert {"_8$", "suspect reading", "has a suspect reading", "reading"} <= set(
        get_legend_labels(view)
    )
    colours = {tuple(colour) for colour in view.panel.ax.collections[-1].get_facecolors()}
    assert len(colours) == 9


def test_fix_option_selects_one_fix_or_epoch(cli, draw_map):
    rows = build_bearing_rows(prefix=("Ada", 1)) + build_bearing_rows(
        [*STATIONS, (900, 900)], prefix=("Bo", 1)
    )
    text = build_csv("Bird,Visit,x,y,bearing", [*rows[:-1], (*rows[-1][:-1], 10)])
    view = draw_map(text, group="Bird,Visit", fix="Bo,1")
    assert view.subtitle == "fix Bo 1: ok" and view.panel.heat_map.raster.mass.sum() > 0.9
    assert view.outlier_markers.get_xydata().tolist() == [[900, 900]]
    assert view.panel.mean.get_xydata()[0] == pytest.approx(TARGET, abs=1)
    assert "such as 'Bo 1'" in get_error_message(
        cli, text, "locate --sigma 2 --group Bird,Visit --fix Bo"
    )
    text = build_csv("time,x,y", [(index, 500 + index, 300) for index in range(5)])
    ((row,), _) = run_on_file(cli, text, "--sigma 2 --step-sigma 1 --fix 3", "track")
    assert row["time"] == "3"


@pytest.mark.parametrize("command", ["locate", "track"])
@pytest.mark.slow
def test_worker_processes_give_the_same_results(cli, command):
    rows = [
        (name, time, *row)
        for name in "ab"
        for time in range(4)
        for row in build_bearing_rows(target=(300 + 9 * time, 500))
    ]
    rows = [(name, time, x / 1e5, y / 1e5, value) for name, time, x, y, value in rows]
    Path("in.csv").write_text(build_csv("Animal,time,lon,lat,bearing", rows))
    run = {
        "locate": partial(field.locate, group="Animal,time"),
        "track": partial(field.track, group="Animal", step_sigma=9),
    }[command]
    with loky.ProcessPoolExecutor(1) as pool:
        parallel_results = run("in.csv", sigma=2, executor=pool)
    assert (
        parallel_results.rows() == run("in.csv", sigma=2).rows()
        and len(parallel_results.rows()) == 8
    )
    assert parallel_results.estimates[-1].belief.resolved
    assert parallel_results.save("a.gif" if command == "track" else "a.png").stat().st_size > 9000
