"""The domain of --area: the prior of a fix, and the walls of a track."""

import json
from pathlib import Path

import numpy as np
import pyproj
import pytest
import shapely
from field_files import build_bearing_rows, build_csv, get_error_message, get_floats, run_on_file
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage, stats

from ninja_quail import field
from ninja_quail.field.geometry import domain
from ninja_quail.field.geometry.domain import ClippedDomain
from ninja_quail.field.geometry.projection import CoordinateSystem, LocalProjection


def write_area(geometry, **extra_members):
    """Write a FeatureCollection with any extra members, and return the flag that selects it."""
    feature = {"type": "Feature", "properties": {}, "geometry": shapely.geometry.mapping(geometry)}
    features = [feature, {"type": "Feature", "properties": {}, "geometry": None}]
    Path("a.geojson").write_text(
        json.dumps({"type": "FeatureCollection", "features": features} | extra_members)
    )
    return "--area a.geojson"


def test_posterior_is_a_gaussian_truncated_by_the_hole(cli):
    write_area(shapely.box(0, 0, 900, 900) - shapely.box(503, 100, 800, 800))
    Path("in.csv").write_text("x,y\n500,400\n")
    (fix,) = field.locate("in.csv", sigma=10, outliers=0, area="a.geojson").estimates
    truncated = stats.truncnorm(-np.inf, 0.3, 500, 10)
    assert fix.belief.mean == pytest.approx([truncated.mean(), 400], abs=0.1)
    assert fix.belief.sd == pytest.approx([truncated.std(), 10], rel=0.02)
    assert fix.status == "ok" and max(polygon[0][:, 0].max() for polygon in fix.polygons) <= 503


def test_subcell_strip_determines_a_fix_from_one_bearing(cli):
    write_area(shapely.LineString([(-3000, -2700), (3000, 3300)]).buffer(0.05))
    Path("in.csv").write_text("x,y,bearing\n200,0,0\n")
    (fix,) = field.locate("in.csv", sigma=2, outliers=0, area="a.geojson").estimates
    xs = np.linspace(-800, 700, 30_001)
    weights = stats.vonmises.pdf(np.arctan2(xs - 200, xs + 300), np.radians(2) ** -2)
    assert fix.belief.mean[0] == pytest.approx(xs @ weights / weights.sum(), abs=2)
    assert abs(fix.point[1] - fix.point[0] - 300) < 0.1


def test_polygon_between_quadrature_nodes_keeps_its_probability(cli):
    strip = shapely.LineString([(-900, -900), (-900, 317), (900, 317), (900, 900)]).buffer(0.001)
    write_area(strip | shapely.box(260, 500, 262, 502))
    Path("in.csv").write_text("x,y,bearing\n200,0,0\n")
    (fix,) = field.locate("in.csv", sigma=2, outliers=0, area="a.geojson").estimates
    distribution = stats.vonmises(np.radians(2) ** -2)
    strip_mass = 0.002 * distribution.pdf(np.arctan2(np.arange(-200, 200), 317)).sum()
    square_mass = 4 * distribution.pdf(np.arctan2(61, 501))
    probability = fix.belief.probability_in(lambda x, y: y > 400)
    assert probability == pytest.approx(square_mass / (square_mass + strip_mass), abs=0.03)


@pytest.mark.parametrize("lon", [179.9, 179.97, -179.8, -179.95])
def test_polygons_split_at_the_antimeridian_are_joined(cli, lon):
    write_area(shapely.box(179.7, 50, 180, 50.13) | shapely.box(-180, 50.021, -179.7, 50.2))
    projection = LocalProjection(CoordinateSystem("EPSG:4326"), np.array([lon, 50.1]))
    geometry = domain.read_domain("a.geojson", projection, projection.centre[None]).geometry
    assert ClippedDomain(geometry).polygon_count == 1


def test_domain_selects_one_of_two_peaks_or_excludes_both(cli):
    text = "x,y,range\n0,0,100\n120,0,100\n"
    flags = write_area(shapely.box(-500, -500, 500, -10))
    ((row,), _) = run_on_file(cli, text, f"--sigma 1 --outliers 0 {flags}")
    assert get_floats(row) == pytest.approx([60, -80], abs=0.1) and row["status"] == "ok"
    flags = write_area(shapely.box(1000, 0, 1500, 500))
    ((row,), _) = run_on_file(cli, text, f"--sigma 1 --max-range 200 {flags}")
    assert row["status"] == "outside_area"


@pytest.mark.parametrize("system", ["degrees", "declared", "dataset"])
def test_polygon_crs_may_be_wgs84_declared_or_that_of_the_dataset(cli, system):
    origin = np.array([500_000, 5_000_000])
    geometry = shapely.box(*(origin - 500), *(np.add(origin, (500, -10))))
    codes = {"degrees": 4326, "declared": 3857, "dataset": 32633}
    transform = pyproj.Transformer.from_crs(32633, codes[system], always_xy=True).transform
    crs_member = {"crs": {"type": "name", "properties": {"name": "urn:ogc:def:crs:EPSG::3857"}}}
    geometry = shapely.transform(geometry, lambda vertices: np.transpose(transform(*vertices.T)))
    flags = write_area(geometry, **(crs_member if system == "declared" else {}))
    text = build_csv("x,y,range", [(*origin, 100), (*np.add(origin, (120, 0)), 100)])
    ((row,), _) = run_on_file(cli, text, f"--sigma 1 --outliers 0 --crs EPSG:32633 {flags}")
    assert get_floats(row) == pytest.approx(np.add(origin, (60, -80)), abs=0.2)


def test_track_crosses_the_antimeridian_seam(cli):
    flags = write_area(shapely.box(179.99, 0, 180, 0.01) | shapely.box(-180, 0, -179.99, 0.01))
    rows = [(60 * index, (179.998 + index / 2000 + 180) % 360 - 180, 0.005) for index in range(9)]
    output_rows, _ = run_on_file(
        cli, build_csv("time,lon,lat", rows), f"--sigma 5 --step-sigma 8 {flags}", "track"
    )
    assert [row["status"] for row in output_rows] == ["ok"] * 9


def test_track_does_not_cross_a_subcell_barrier(cli):
    """The barrier is much thinner than a cell, and its end is far beyond the measurements."""
    flags = write_area(shapely.box(-1000, -1000, 1000, 1000) - shapely.box(3, -1001, 5, 700))
    rows = [
        (60 * index, 35 if index == 4 else -30, 0, 30 if index == 4 else 5) for index in range(9)
    ]
    text = build_csv("time,x,y,sigma", rows)
    unconstrained, _ = run_on_file(cli, text, "--step-sigma 6 --crs local", "track")
    constrained, _ = run_on_file(cli, text, f"--step-sigma 6 --crs local {flags}", "track")
    assert float(unconstrained[4]["x"]) > 3 >= float(constrained[4]["x"])
    # With enough time between epochs, the track passes around it.
    text = build_csv(
        "time,x,y",
        [(index + 9000 * (index > 2), 40 if index > 2 else -40, 0) for index in range(6)],
    )
    rows, _ = run_on_file(cli, text, f"--sigma 5 --step-sigma 6 --crs local {flags}", "track")
    assert [float(row["x"]) for row in rows] == pytest.approx([-40] * 3 + [40] * 3, abs=3)
    assert [row["status"] for row in rows] == ["ok"] * 6


def test_epoch_outside_the_domain_is_flagged(cli):
    flags = write_area(shapely.box(0, 0, 6400, 6400) - shapely.box(3205, 3000, 3400, 3400))
    text = build_csv("time,x,y", [(0, 10, 10), (9e4, 3240, 3200), (18e4, 6000, 6000)])
    rows, _ = run_on_file(cli, text, f"--sigma 2 --step-sigma 9 --outliers 0 {flags}", "track")
    assert "outside_area" in rows[1]["status"] and float(rows[1]["x"]) <= 3205


@given(st.floats(0, 3.14), st.floats(-20, 20), st.sampled_from([0.01, 0.5, 4]))
def test_walls_separate_the_two_sides_of_any_barrier(angle, offset, width):
    tangent = np.array([np.cos(angle), np.sin(angle)])
    normal = tangent[::-1] * (-1, 1)
    centre_line = shapely.LineString([offset * normal + end * tangent for end in (-99, 99)])
    barrier = centre_line.buffer(width)
    grid = ClippedDomain(shapely.box(-32, -32, 32, 32) - barrier).build_walled_grid()
    labels, _ = ndimage.label(~grid.walls)
    left_label, right_label = (labels[grid.index(*((offset + side) * normal))] for side in (-8, 8))
    assert 0 != left_label != right_label != 0


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("POLYGON ((0 0, 1 0, 0 1, 0 0))", "is not GeoJSON"),
        ("[1, 2]", "is not GeoJSON"),
        ('{"type": "Polygon", "coordinates": [[[0, 0], [1]]]}', "is not GeoJSON"),
        ('{"type": "Point", "coordinates": [1, 2]}', "contains no Polygon"),
        (shapely.to_geojson(shapely.box(15, 45, 15.01, 45.01)), "give the --crs"),
        (
            shapely.to_geojson(shapely.Point(0, 0).buffer(900, quad_segs=99)),
            "vertices, over the limit of 200",
        ),
    ],
)
def test_invalid_area_file_is_rejected(cli, monkeypatch, content, expected_message):
    monkeypatch.setattr(domain, "MAX_VERTICES", 200)
    Path("a.geojson").write_text(content)
    text = build_csv("x,y,bearing", build_bearing_rows())
    assert expected_message in get_error_message(cli, text, "locate --sigma 2 --area a.geojson")


def test_consistent_fix_outside_the_domain_is_flagged(cli):
    flags = write_area(shapely.box(0, 0, 900, 900) - shapely.box(350, 400, 600, 650))
    ((row,), _) = run_on_file(
        cli, build_csv("x,y,bearing", build_bearing_rows()), f"--sigma 2 {flags}"
    )
    assert row["status"].startswith("outside_area")


def test_disconnected_domain_is_noted_in_the_report(cli):
    flags = write_area(shapely.box(0, 0, 900, 900) | shapely.box(1000, 0, 1900, 900))
    text = build_csv(
        "time,x,y", [(60 * index, 800 if index < 5 else 1100, 400) for index in range(8)]
    )
    _, report = run_on_file(cli, text, f"--sigma 5 --step-sigma 20 {flags}", "track")
    assert "cannot cross between the parts of --area" in report
