"""Filters limit BLAS to one thread, and restore the caller's thread count afterwards."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from threadpoolctl import threadpool_limits

import ninja_quail as nq
from ninja_quail._utils import execution
from ninja_quail.transitions.operators import BandedOperator


def get_thread_counts():
    return {library.num_threads for library in execution._get_blas_controller().lib_controllers}


@pytest.mark.parametrize("filter_name", ["grid", "plain"])
def test_prediction_uses_one_thread_and_restores_the_count(filter_name, monkeypatch):
    observed_counts = set()
    original_multiply = BandedOperator._multiply

    def record_and_multiply(*args):
        observed_counts.update(get_thread_counts())
        return original_multiply(*args)

    monkeypatch.setattr(BandedOperator, "_multiply", record_and_multiply)
    scenario = nq.Scenario(
        grid=nq.Grid((0, 9), (0, 7), 0.2),
        sensors=[nq.RangeSensor((1, 1), 1)],
        motion=nq.RandomWalk(0.3),
        steps=6,
    )

    def run_and_smooth(seed):
        hunt = nq.run(scenario, rng=seed, filter=filter_name)
        return list(hunt.beliefs(smoothed=True)), hunt.paths(2, rng=0)

    if not get_thread_counts():
        pytest.skip("NumPy's BLAS library has no thread count setting")
    with threadpool_limits(2), ThreadPoolExecutor(3) as pool:
        run_and_smooth(0)
        assert (observed_counts, get_thread_counts()) == ({1}, {2})
        list(pool.map(run_and_smooth, range(3)))
        assert get_thread_counts() == {2}


def test_thread_count_is_restored_after_an_exception():
    with threadpool_limits(2):
        with pytest.raises(ZeroDivisionError):
            execution.limit_blas_threads(lambda: 1 / 0)()
        assert get_thread_counts() <= {2}
