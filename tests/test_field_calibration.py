"""Noise estimation and conformal region scaling by --calibrate, on simulated trials."""

import json

import numpy as np
import pytest
from field_files import build_csv, compute_bearing
from matplotlib.path import Path as Polygon

from ninja_quail import field
from ninja_quail.field.estimation.calibration import calibrate_sigma_factor, count_allowed_misses
from ninja_quail.field.estimation.noise import MeasurementModel

STATIONS = np.array([(0, 0), (900, 50), (400, 800), (950, 700)])


def write_simulated_fixes(path, kind, seed, displacement_sigma=0.0, count=60):
    rng = np.random.default_rng(seed)
    lines = [f"fix,x,y,{kind},true_x,true_y"]
    for fix, true_position in enumerate(rng.uniform(250, 650, (count, 2))):
        offsets = true_position + rng.normal(0, displacement_sigma, 2) - STATIONS
        distance = np.hypot(*offsets.T)
        noise = rng.normal(size=4)
        values = {
            "bearing": (np.degrees(np.arctan2(*offsets.T)) + 4 + 3 * noise) % 360,
            "range": 12 + 1.1 * distance + 8 * noise,
            "arrival": fix + distance / 343 + 0.02 * noise,
        }[kind]
        lines += [
            f"{fix},{x},{y},{value},{true_position[0]},{true_position[1]}"
            for (x, y), value in zip(STATIONS, values, strict=True)
        ]
    path.write_text("\n".join(lines))
    return path


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "bias", "scale", "sigma"),
    [("bearing", 4, 1, 3), ("range", 12, 1.1, 8), ("arrival", 0, 1, 0.02)],
)
def test_calibration_recovers_bias_scale_and_sigma(tmp_path, kind, bias, scale, sigma):
    results = field.locate(
        write_simulated_fixes(tmp_path / "a.csv", kind, 1, count=2),
        calibrate=write_simulated_fixes(tmp_path / "b.csv", kind, 2),
    )
    noise = results.model.calibrated_noise[kind]
    assert noise.sigma == pytest.approx(sigma, rel=0.15)
    assert noise.scale == pytest.approx(scale, abs=0.015)
    assert noise.bias + (noise.scale - scale) * 550 == pytest.approx(bias, abs=sigma / 4)
    assert noise.outliers < 0.03 and results.model.sigma_factor < 1.3


def test_allowed_misses_follow_the_conformal_rank():
    assert [count_allowed_misses(count) for count in (5, 19, 38, 39, 59, 99)] == [0, 0, 0, 1, 2, 4]


@pytest.mark.slow
def test_shared_displacement_is_estimated(tmp_path):
    fixes, trials = (
        write_simulated_fixes(tmp_path / f"{seed}.csv", "bearing", seed, 80, count)
        for seed, count in ((3, 100), (4, 40))
    )
    results = field.locate(fixes, calibrate=trials)
    assert results.model.displacement_sigma == pytest.approx(80, rel=0.35)
    assert sum(estimate.inside95 for estimate in results.estimates) >= 90


def test_few_trials_are_reported_and_inside95_matches_the_geojson_region(tmp_path):
    trials = write_simulated_fixes(tmp_path / "trials.csv", "bearing", 5, 30, 6)
    fixes = write_simulated_fixes(tmp_path / "fixes.csv", "bearing", 6, 60, 30)
    results = field.locate(fixes, calibrate=trials, crs="EPSG:3857")
    expected_note = "6 trials are too few to promise 95%, and vouch for only 86%: at least 19"
    assert expected_note in str(results.notes)
    assert results.model.sigma_factor >= 1
    regions = json.loads(results.save(tmp_path / "a.geojson").read_text())["features"][1::2]
    true_positions = np.array([group[0].true_position for group in results.dataset.groups.values()])
    is_inside = []
    for region, true_position in zip(
        regions, results.dataset.coordinate_system.to_wgs84(true_positions), strict=True
    ):
        geometry = region["geometry"]
        polygons = (
            [geometry["coordinates"]] if geometry["type"] == "Polygon" else geometry["coordinates"]
        )
        is_inside.append(
            sum(
                Polygon(ring).contains_point(true_position)
                for polygon in polygons
                for ring in polygon
            )
            % 2
        )
    assert is_inside == [region["properties"]["inside95"] for region in regions]
    assert 0 < sum(is_inside) < len(is_inside)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shared_sigma", "repeat_sigma", "effective_count"), [(3, 0.5, 1.03), (0, 3, 10), (2, 2, 1.8)]
)
def test_effective_count_of_repeats_is_estimated(
    tmp_path, shared_sigma, repeat_sigma, effective_count
):
    rng = np.random.default_rng(0)
    rows = []
    for fix, true_position in enumerate(rng.uniform(250, 650, (20, 2))):
        for station in STATIONS:
            values = (
                compute_bearing(station, true_position)
                + rng.normal(0, shared_sigma)
                + rng.normal(0, repeat_sigma, 10)
            )
            rows += [(fix, *station, value % 360, *true_position) for value in values]
    for name, file_rows in (("trials.csv", rows), ("fix.csv", rows[:40])):
        (tmp_path / name).write_text(build_csv("fix,x,y,bearing,true_x,true_y", file_rows))
    results = field.locate(tmp_path / "fix.csv", calibrate=tmp_path / "trials.csv")
    noise = results.model.calibrated_noise["bearing"]
    assert noise.sigma == pytest.approx(np.hypot(shared_sigma, repeat_sigma), rel=0.2)
    assert (noise.sigma / noise.compute_sigma_of_mean(10)) ** 2 == pytest.approx(
        effective_count, rel=0.25
    )


@pytest.mark.slow
def test_position_bias_and_sigma_are_calibrated(tmp_path):
    rng = np.random.default_rng(1)
    for name, count in (("trials.csv", 80), ("fixes.csv", 60)):
        true_positions = rng.uniform(200, 900, (count, 2))
        fixes = true_positions + rng.normal((7, -4), 5, (count, 2))
        rows = np.column_stack([range(count), fixes, true_positions])
        (tmp_path / name).write_text(build_csv("fix,fix_x,fix_y,true_x,true_y", rows))
    results = field.locate(tmp_path / "fixes.csv", calibrate=tmp_path / "trials.csv")
    noise = results.model.calibrated_noise["position"]
    assert (*noise.bias, noise.sigma) == pytest.approx((7, -4, 5), abs=1.2)
    assert np.mean([estimate.inside95 for estimate in results.estimates]) >= 0.9


@pytest.mark.slow
def test_track_is_calibrated(tmp_path):
    rng = np.random.default_rng(2)
    for name in ("trials.csv", "run.csv"):
        path = 450 + np.cumsum(rng.normal(0, 6, (100, 2)), axis=0)
        stations = np.tile(STATIONS, (25, 1))
        ranges = 12 + 1.1 * np.hypot(*(path - stations).T) + rng.normal(0, 8, 100)
        rows = np.column_stack([np.arange(100) * 4.0, stations, ranges, path])
        (tmp_path / name).write_text(build_csv("time,x,y,range,true_x,true_y", rows))
    results = field.track(tmp_path / "run.csv", calibrate=tmp_path / "trials.csv")
    noise = results.model.calibrated_noise["range"]
    assert (noise.sigma, noise.bias + noise.scale * 550) == pytest.approx((8, 617), abs=2.5)
    assert np.median([estimate.error for estimate in results.estimates]) < 11
    assert np.mean([estimate.inside95 for estimate in results.estimates]) >= 0.88


@pytest.mark.parametrize(
    ("required_factor", "exponent"), [(0.7, 1), (1.3, 1), (2.5, 0.5), (6, 0.25), (99, 1)]
)
def test_sigma_factor_search_converges_in_five_evaluations(required_factor, exponent):
    evaluated_factors = []

    def compute_scores(model):
        evaluated_factors.append(model.sigma_factor)
        return [(required_factor / model.sigma_factor) ** exponent] * 30

    factor = calibrate_sigma_factor(MeasurementModel(field.Settings()), compute_scores).sigma_factor
    expected = min(max(required_factor, 1), 8)
    assert expected * 0.999 <= factor <= 1.07 * expected and len(evaluated_factors) <= 5
