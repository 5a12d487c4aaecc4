"""The size-limited cache of axis operators that `RectilinearTransition` uses."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ninja_quail as nq
from ninja_quail.densities.grids import GridAxis
from ninja_quail.transitions import builders

GRID = nq.Grid((1, 9), (-2, 4), 0.5)
MASS = np.random.default_rng(0).random(GRID.shape)
CACHE = builders._get_or_build_axis_operator.cache


@pytest.fixture(autouse=True)
def clear_cache():
    CACHE.clear()
    yield
    CACHE.clear()


def build_transition(sigma):
    axes = GridAxis(np.linspace(*GRID.x, 17)), GridAxis(np.linspace(*GRID.y, 13))
    step = nq.RandomWalk(sigma).plan_step(GRID, 1.0, None)
    return builders.RectilinearTransition(GRID, axes, axes, step, (5, 1), 10)


def test_axes_with_equal_edges_reuse_operators():
    assert build_transition(0.5).operators == build_transition(0.5).operators


def test_operator_larger_than_cache_is_returned_uncached(monkeypatch):
    expected = build_transition(0.5).apply(MASS)
    CACHE.clear()
    monkeypatch.setattr(builders, "CACHE_ENTRY_OVERHEAD", CACHE.maxsize)
    assert (build_transition(0.5).apply(MASS) == expected).all()
    assert len(CACHE) == 0


def test_concurrent_eviction_gives_serial_results(monkeypatch):
    monkeypatch.setattr(builders, "CACHE_ENTRY_OVERHEAD", CACHE.maxsize // 4)
    sigmas = [0.3, 0.5, 0.7, 0.9] * 20
    expected = [build_transition(sigma).apply(MASS) for sigma in sigmas]
    with ThreadPoolExecutor(4) as executor:
        transitions = list(executor.map(build_transition, sigmas))
    assert np.array_equal([transition.apply(MASS) for transition in transitions], expected)
    assert len(CACHE) == 3
