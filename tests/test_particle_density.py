"""The kernel density estimate of exact samples is close to the density that they came from."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import ninja_quail as nq

GRID = nq.Grid((-2, 12), (1, 11), 0.1)
CENTRE = np.array([5.0, 6.0])
GAUSSIAN_AREA_95 = np.pi * stats.chi2.ppf(0.95, 2)  # of a standard bivariate Gaussian


def sample_ring(radius, sigma, count, rng):
    angles = rng.uniform(0, 2 * np.pi, count)
    radii = rng.normal(radius, sigma, count)
    return CENTRE + radii[:, None] * np.column_stack([np.cos(angles), np.sin(angles)])


def compute_ring_area_95(radius, sigma):
    return 2 * np.pi * radius * 2 * stats.norm.ppf(0.975) * sigma


@given(radius=st.floats(2, 3.5), sigma=st.floats(0.08, 0.3), seed=st.integers(0, 1000))
def test_region_of_a_ring_has_about_the_true_area_and_coverage(radius, sigma, seed):
    rng = np.random.default_rng(seed)
    region = nq.Belief.from_points(GRID, sample_ring(radius, sigma, 2000, rng)).region(0.95)
    assert 0.8 < region.area / compute_ring_area_95(radius, sigma) < 1.5
    assert region.contains(sample_ring(radius, sigma, 2000, rng)).mean() > 0.9


@given(angle=st.floats(0, np.pi), sigma=st.floats(0.03, 0.3), seed=st.integers(0, 1000))
def test_region_of_two_modes_has_about_the_true_area(angle, sigma, seed):
    rng = np.random.default_rng(seed)
    offsets = rng.choice([-2.5, 2.5], (2000, 1)) * [np.cos(angle), np.sin(angle)]
    belief = nq.Belief.from_points(GRID, CENTRE + offsets + rng.normal(0, sigma, (2000, 2)))
    assert 0.8 < belief.region(0.95).area / (2 * GAUSSIAN_AREA_95 * sigma**2) < 1.5


def test_importance_weights_select_the_bandwidth():
    points = np.random.default_rng(0).uniform((1, 2), (9, 10), (20_000, 2))
    weights = stats.norm.pdf(np.linalg.norm(points - CENTRE, axis=1), 3, 0.15)
    area = nq.Belief.from_points(GRID, points, weights).region(0.95).area
    assert area == pytest.approx(compute_ring_area_95(3, 0.15), rel=0.35)


def test_duplicates_from_resampling_do_not_collapse_the_bandwidth():
    rng = np.random.default_rng(0)
    region = nq.Belief.from_points(GRID, sample_ring(3, 0.2, 300, rng).repeat(3, axis=0)).region()
    assert region.contains(sample_ring(3, 0.2, 2000, rng)).mean() > 0.9


@pytest.mark.parametrize("seed", range(3))
def test_isolated_particles_do_not_widen_the_kernel(seed):
    rng = np.random.default_rng(seed)
    points = sample_ring(3, 0.05, 1000, rng)
    points[:50] = rng.uniform((-2, 1), (12, 11), (50, 2))
    area = nq.Belief.from_points(GRID, points).region(0.9).area
    assert area < 1.8 * compute_ring_area_95(3, 0.05)


def test_particles_on_a_few_cells_are_not_smoothed():
    points = np.repeat([(1.05, 2.05), (1.55, 2.05), (1.55, 2.55)], 500, axis=0)
    probability = nq.Belief.from_points(GRID, points).probability
    assert probability[GRID.index(*points[::500].T)] == pytest.approx([1 / 3] * 3)
