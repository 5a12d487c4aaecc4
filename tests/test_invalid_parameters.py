"""Distributions and move tables reject invalid parameters, by name."""

import numpy as np
import pytest

import ninja_quail as nq

X = np.array([1.0, 2.0])
DISTRIBUTIONS = {
    "normal": lambda sigma=1.0, **options: nq.Normal(X, sigma, **options),
    "von_mises": lambda sigma=1.0, **options: nq.VonMises(X, X, sigma, **options),
    "normal_2d": lambda **options: nq.Normal2D(X, X, np.eye(2), **options),
}


@pytest.mark.parametrize("name", DISTRIBUTIONS)
@pytest.mark.parametrize("outliers", [2, 1, -0.5, np.nan, None])
def test_outlier_probability_is_validated(name, outliers):
    with pytest.raises(ValueError, match=r"^outliers must be .* got"):
        DISTRIBUTIONS[name](outliers=outliers)


@pytest.mark.parametrize("name", ["normal", "normal_2d"])
@pytest.mark.parametrize("scale", [0, -30, np.inf, np.nan])
def test_outlier_scale_is_validated(name, scale):
    with pytest.raises(ValueError, match=r"^outlier_scale must be"):
        DISTRIBUTIONS[name](outliers=0.1, outlier_scale=scale)


@pytest.mark.parametrize("name", ["normal", "von_mises"])
@pytest.mark.parametrize("sigma", [0, -3.0, np.inf, np.nan, np.array([1, np.inf]), "wide"])
def test_sigma_is_validated(name, sigma):
    with pytest.raises(ValueError, match=r"^sigma must be"):
        DISTRIBUTIONS[name](sigma=sigma)


@pytest.mark.parametrize("cov", [[[1, 2], [2, 1]], [[1, 0.5], [0, 1]], np.zeros((2, 2)), 1, [1, 1]])
def test_covariance_is_validated(cov):
    with pytest.raises(ValueError, match=r"^cov must be"):
        nq.Normal2D(X, X, cov)


@pytest.mark.parametrize("offset", [np.inf, -np.inf, np.nan, 1e30, 0.5])
def test_move_offsets_are_validated(offset):
    with pytest.raises(ValueError, match=r"^moves must be"):
        nq.Moves({(offset, 0): 1})
    estimator = nq.GridFilter(nq.Grid((0, 3), (0, 2), 1), motion=nq.Moves(lambda move: {move: 1}))
    with pytest.raises(ValueError, match=r"^moves must be"):
        estimator.predict(control=(0, offset))


def test_wrap_is_validated():
    with pytest.raises(ValueError, match=r"^wrap must be"):
        nq.Moves({(1, 0): 1}, wrap="no")
