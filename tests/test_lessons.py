"""The lessons, against closed forms and published values."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import stats

from ninja_quail.lessons import Coin, DiscreteFilter, Joint


@pytest.mark.parametrize(
    ("prior_sd", "sigma", "measurement"), [(1.5, 1.2, 6.5), (2, 0.001, 1), (0.01, 30, -40)]
)
def test_joint_slices_match_gaussian_closed_forms(prior_sd, sigma, measurement):
    joint = Joint(5, prior_sd, sigma, 4, measurement)
    gain = prior_sd**2 / (prior_sd**2 + sigma**2)
    assert joint.likelihood == pytest.approx(stats.norm.pdf(joint.measurements, 4, sigma))
    assert joint.posterior == pytest.approx(
        stats.norm.pdf(joint.positions, 5 + gain * (measurement - 5), sigma * gain**0.5)
    )
    assert joint.evidence == pytest.approx(
        stats.norm.pdf(measurement, 5, np.hypot(prior_sd, sigma))
    )


def test_door_scenario_matches_exact_fractions(cli):
    assert json.loads(cli("run door --json")[1])["p_open"] == pytest.approx(
        [1 / 2, 2 / 3, 5 / 8, 1 / 16]
    )


def test_discrete_filter_matches_thrun_burgard_fox_door_example():
    door = DiscreteFilter(["open", "closed"])
    door.update([0.6, 0.2])
    door.predict([[1, 0], [0.8, 0.2]])
    door.update([0.6, 0.2])
    assert door.summary()["p_open"] == pytest.approx([0.5, 0.75, 0.95, 0.983], abs=5e-4)


@given(st.lists(st.tuples(*[st.floats(1e-6, 1)] * 3), min_size=1, max_size=8), st.randoms())
def test_sequential_updates_equal_batch_update_in_any_order(likelihoods, random):
    expected = np.prod(likelihoods, axis=0) * [0.2, 0.3, 0.5]
    random.shuffle(likelihoods)
    estimator = DiscreteFilter("abc", [0.2, 0.3, 0.5])
    for likelihood in likelihoods:
        estimator.update(likelihood)
    assert estimator.belief == pytest.approx(expected / expected.sum())


@pytest.mark.parametrize("prior", [(1, 1), (0.5, 0.5), (0.05, 3), (5000, 20)])
@pytest.mark.parametrize(
    ("theta", "tosses"), [(0.35, 100), (0, 100), (1, 1), (0.5, 0), (0.35, 10**6), (0, 10**6)]
)
def test_coin_grid_and_metropolis_match_beta_posterior(theta, tosses, prior):
    summary = Coin(theta, tosses, *prior).summary()
    exact = stats.beta(prior[0] + summary["heads"], prior[1] + tosses - summary["heads"])
    assert summary["exact_mean"] == pytest.approx(exact.mean())
    assert summary["grid_mean"] == pytest.approx(exact.mean(), abs=min(1e-4, 0.1 * exact.std()))
    assert summary["metropolis_mean"] == pytest.approx(exact.mean(), abs=4 * exact.std() / 200**0.5)
    assert summary["interval95"] == pytest.approx(exact.interval(0.95), abs=0.15 * exact.std())


def test_coin_accepts_observed_counts(cli):
    summary = json.loads(cli("run coin --heads 140 --tails 110 --json")[1])
    assert (summary["heads"], summary["mle"], round(summary["grid_mean"], 4)) == (140, 0.56, 0.5595)
    with Image.open(summary["output"]) as gif:
        assert gif.n_frames > 100
