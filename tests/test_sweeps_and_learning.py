"""Simulated runs, Monte Carlo sweeps and parameter estimation by marginal likelihood."""

import csv
import importlib
import json
import multiprocessing
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from ninja_quail.scenarios.classic import classic
from ninja_quail.scenarios.overconfident import overconfident
from ninja_quail.scenarios.wandering import wandering
from scipy import special, stats

import ninja_quail as nq


def test_hunt_recomputes_posteriors_and_priors_of_each_step():
    hunt = nq.run(classic(sigma=0.3, squawks=12), rng=5)
    running_means = np.array(hunt.readings)[:, 0].cumsum(axis=0) / np.arange(1, 13)[:, None]
    assert hunt.truth.tolist() == [[3, 5]] * 12
    assert hunt.means == pytest.approx(running_means, abs=1e-3)
    assert list(hunt.beliefs())[-1] is hunt.belief
    assert next(hunt.priors([5])).mean == pytest.approx(hunt.means[4], abs=1e-3)


def test_changing_a_knob_preserves_the_other_random_draws():
    baseline = nq.run(wandering(sigma=1, squawks=9))
    noisier = nq.run(wandering(sigma=3, squawks=20))
    assert np.array_equal(baseline.truth, noisier.truth[:9])
    residuals = [np.array(hunt.readings)[:9, 0] - baseline.truth for hunt in (baseline, noisier)]
    assert residuals[1] == pytest.approx(3 * residuals[0])
    assert not np.array_equal(baseline.truth, nq.run(wandering(squawks=9), rng=1).truth)


def test_run_stops_when_hit_probability_reaches_confidence():
    # 1 - exp(-n r² / 2σ²) first passes 0.8 at n = 13.
    hunt = nq.run(classic(sigma=1, confidence=0.8))
    assert len(hunt.truth) == len(hunt.readings) == len(hunt.means) == 13
    assert hunt.throw.probability >= 0.8


def test_sweep_attains_cramer_rao_bound_with_any_executor():
    settings = {"trials": 120, "knobs": {"squawks": 50}}
    rows = nq.sweep(classic, "sigma", [0.25, 0.5], **settings).rows
    with ThreadPoolExecutor(3) as executor:
        threaded_rows = nq.sweep(
            lambda sigma=1.0: classic(sigma, 50), "sigma", [0.25, 0.5], 120, executor=executor
        ).rows
    for row, threaded_row in zip(rows, threaded_rows, strict=True):
        assert row == threaded_row
        assert row["bound"] == pytest.approx(row["sigma"] / 5)
        assert row["rmse"] == pytest.approx(row["bound"], abs=3 * row["rmse_error"])
        assert row["rmse_error"] == pytest.approx(row["bound"] / 2 / 120**0.5, rel=0.3)


def test_underestimated_noise_reduces_coverage():
    with ThreadPoolExecutor(1) as executor:
        rows = nq.sweep(overconfident, "assumed_sigma", [0.5, 2], 150, executor=executor).rows
    assert rows[0]["coverage95"] == pytest.approx(1 - 0.05 ** (1 / 16), abs=0.09)
    assert rows[1]["coverage95"] > 0.89


def test_trial_failure_reports_value_seed_and_filter():
    def build_detection_scenario(reach: float = 1.0):
        return replace(classic(), sensors=[nq.DetectionSensor((0, 0), reach)])

    with pytest.raises(ValueError, match=r"reach=2, seed \d+ and the kalman filter"):
        nq.sweep(build_detection_scenario, "reach", [2], 3, filters=["kalman"])


def test_cli_runs_sweeps_and_compares_filters(cli):
    command = "run classic --squawks 5 --sweep sigma=1,2"
    status, stdout, _ = cli(
        f"{command} --trials 4 --filters grid,kalman,particle --json --out t.csv"
    )
    rows = json.loads(stdout)
    csv_rows = list(csv.DictReader(Path("t.csv").read_text().splitlines()))
    assert status == 0
    assert [(row["sigma"], row["filter"]) for row in rows][2:4] == [(1, "particle"), (2, "grid")]
    assert float(csv_rows[3]["rmse"]) == pytest.approx(rows[3]["rmse"])
    assert rows[0]["seconds_per_step"] > 0
    assert "coverage95" in cli(f"{command} --trials 4")[1]
    assert [row["sigma"] for row in json.loads(cli(f"{command} --json")[1])] == [1, 2]
    assert {path.name for path in Path("outputs").iterdir()} == {
        "classic_sweep.gif",
        "classic_sweep.png",
    }
    summary = json.loads(cli("run classic --squawks 5 --filters grid,kalman,particle --json")[1])
    assert list(summary["rivals"]) == ["kalman", "particle"]


def test_learned_sigma_matches_chi_square_posterior():
    readings = nq.run(classic(sigma=0.3, squawks=20), rng=2).readings
    learned = nq.learn(classic, "sigma", readings)
    measurements = np.array(readings)[:, 0]
    sum_of_squares = ((measurements - measurements.mean(axis=0)) ** 2).sum()
    assert learned.best == pytest.approx((sum_of_squares / 38) ** 0.5, rel=0.005)
    assert learned.interval(0.9) == pytest.approx(
        (sum_of_squares / stats.chi2.ppf([0.95, 0.05], 38)) ** 0.5, rel=0.005
    )


@pytest.mark.slow
def test_credible_interval_of_process_noise_has_nominal_coverage():
    def build_scenario(step_sigma: float = 0.5):
        grid, motion = nq.Grid((0, 12), (0, 10), 0.25), nq.RandomWalk(step_sigma)
        return nq.Scenario(grid=grid, sensors=[nq.PositionSensor(0.6)], motion=motion, steps=25)

    posteriors = [
        nq.learn(build_scenario, "step_sigma", nq.run(build_scenario(0.7), rng=seed).readings)
        for seed in range(40)
    ]
    covered_count = sum(
        low < 0.7 < high for low, high in (learned.interval(0.9) for learned in posteriors)
    )
    assert covered_count >= stats.binom.ppf(0.005, 40, 0.9)
    assert np.median([learned.best for learned in posteriors]) == pytest.approx(0.7, rel=0.1)


def test_cli_learns_knob_and_plots_posterior(cli):
    summary = json.loads(cli("run classic --sigma 0.7 --learn sigma --json")[1])
    assert summary["interval90"][0] < summary["best"] < summary["interval90"][1] < 0.85
    assert Path(summary["output"]).read_bytes().startswith(b"\x89PNG")


def build_positioned_scenario(target_x: float = 5.0):
    return replace(classic(squawks=2), quail=(target_x, 5))


def test_position_knob_warns_unless_keep_quail_is_set():
    with ThreadPoolExecutor(1) as executor:
        with pytest.warns(UserWarning, match="target_x changes nothing.*keep_quail"):
            nq.sweep(build_positioned_scenario, "target_x", [0, 5], 3, executor=executor)
        edge_row, centre_row = nq.sweep(
            build_positioned_scenario, "target_x", [0, 5], 3, keep_quail=True, executor=executor
        ).rows
    errors = [
        nq.run(build_positioned_scenario(0), rng=seed).error
        for seed in np.random.default_rng(0).choice(2**31, 3, replace=False)
    ]
    assert edge_row["rmse"] == pytest.approx(np.sqrt(np.mean(np.square(errors))))
    assert edge_row["rmse"] != centre_row["rmse"]


def test_cli_reports_ineffective_knob(cli):
    status, _, stderr = cli("run two_rings --squawks 2 --sweep third=50,60 --trials 2 --keep-quail")
    assert (status, stderr.count("\n")) == (0, 1) and "third changes nothing" in stderr
    assert "third changes nothing" in cli("run two_rings --squawks 2 --sweep third=50,60")[2]


MODULE_TEMPLATE = """
import ninja_quail as nq
def custom(sigma: float = 1.0):
    sensors = [nq.PositionSensor(sigma * {})]
    return nq.Scenario(grid=nq.Grid((0, 9), (0, 9), 1), sensors=sensors, steps=1)
"""


def test_second_sweep_uses_reloaded_module(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    errors = []
    for factor in (0.01, 0.001):
        (tmp_path / "edited.py").write_text(MODULE_TEMPLATE.format(factor))
        importlib.invalidate_caches()
        module = importlib.reload(importlib.import_module("edited"))
        errors.append(nq.sweep(module.custom, "sigma", [1], 1).rows[0]["rmse"])
    assert errors[1] == pytest.approx(errors[0] / 10, rel=0.02)


def test_interrupted_sweep_terminates_its_workers():
    def block_in_worker(sigma: float = 1.0):
        if multiprocessing.parent_process():
            time.sleep(1000)
        return classic(sigma)

    workers = []

    def raise_interrupt(tasks, **_):
        workers.extend(multiprocessing.active_children())
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        nq.sweep(block_in_worker, "sigma", [1], 8, progress=raise_interrupt)
    assert workers and not any(worker.is_alive() for worker in workers)


def build_stationary_scenario(sigma: float = 1.0, outliers: float = 0.0, steps: int = 50):
    sensors = [nq.PositionSensor(sigma, outliers=outliers)]
    return nq.Scenario(
        grid=nq.Grid((0, 10), (0, 10), 0.25), sensors=sensors, steps=steps, quail=(5, 5)
    )


@pytest.mark.parametrize("default", [0.003, 1.0])
def test_learn_finds_global_maximum_of_bimodal_evidence(default):
    rng = np.random.default_rng(0)
    axis = np.arange(4.9, 5.1, 0.002)
    measurements = np.array(
        [5 + rng.normal(size=2) * (0.02 if rng.random() < 0.4 else 0.6) for _ in range(60)]
    )
    dx = axis - measurements[:, :1, None]
    dy = axis[:, None] - measurements[:, 1:, None]
    squared_distances = dx**2 + dy**2

    def compute_log_evidence(sigma):
        squared_z_scores = squared_distances / sigma**2
        density = (
            0.7 * np.exp(-squared_z_scores / 2) + 0.3 / 900 / (1 + squared_z_scores / 900) ** 1.5
        )
        return special.logsumexp(np.log(density / sigma**2).sum(axis=0))

    knobs = {"sigma": default, "outliers": 0.3}
    learned = nq.learn(
        build_stationary_scenario, "sigma", measurements[:, None], knobs=knobs, bounds=(0.003, 3)
    )
    assert learned.best == pytest.approx(
        max(np.arange(0.014, 0.024, 0.0005), key=compute_log_evidence), rel=0.03
    )


def test_learn_extends_range_or_reports_boundary_maximum():
    readings = nq.run(build_stationary_scenario(0.5)).readings
    expected = np.sqrt(np.var(np.array(readings)[:, 0], axis=0, ddof=1).mean())
    assert nq.learn(
        build_stationary_scenario, "sigma", readings, knobs={"sigma": 1e-5}
    ).best == pytest.approx(expected, rel=0.01)
    with pytest.raises(ValueError, match=r"still rises towards sigma=0\.3.*widen bounds"):
        nq.learn(build_stationary_scenario, "sigma", readings, bounds=(0.01, 0.3))
    with pytest.raises(ValueError, match="still rises towards outliers"):
        nq.learn(build_stationary_scenario, "outliers", [[(5, 5)]] * 3, knobs={"outliers": 0.1})


@pytest.mark.parametrize("default", [0.0, 0.05])
def test_learn_estimates_signed_parameter(default, tmp_path):
    def build_scenario(drift: float = default):
        grid, motion = nq.Grid((-30, 30), (0, 10), 0.25), nq.RandomWalk(0.3, (drift, 0))
        sensors = [nq.PositionSensor(0.2)]
        return nq.Scenario(grid=grid, quail=(5, 5), sensors=sensors, motion=motion, steps=12)

    readings = nq.run(build_scenario(-0.6)).readings
    increments = np.diff(np.array(readings)[:, 0, 0])
    # Generalized least squares: the increments share measurement noise with their neighbours.
    covariance = 0.17 * np.eye(11) - 0.04 * (np.eye(11, k=1) + np.eye(11, k=-1))
    weights = np.linalg.inv(covariance).sum(axis=0)
    expected = stats.norm(weights @ increments / weights.sum(), weights.sum() ** -0.5)
    learned = nq.learn(build_scenario, "drift", readings)
    assert [learned.best, *learned.interval(0.9)] == pytest.approx(
        [expected.mean(), *expected.interval(0.9)], abs=0.005
    )
    assert learned.save(tmp_path / "a.png").exists()
