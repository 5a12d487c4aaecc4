"""Execution control: progress reporting, the BLAS thread limit, and process pools."""

import multiprocessing
import signal
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager, nullcontext
from functools import cache, wraps
from threading import Lock
from typing import Protocol

from threadpoolctl import ThreadpoolController
lazy import loky

#: One thread per worker process, because the workers already occupy all cores.
WORKER_ENVIRONMENT = {f"{library}_NUM_THREADS": "1" for library in ("OPENBLAS", "OMP", "MKL")}
#: Workers take almost a second to start, so shorter jobs run serially.
MIN_PARALLEL_SECONDS = 2.0

#: The BLAS thread count is process-wide, so only one call at a time may set and restore it.
_blas_limit_lock = Lock()


class Progress(Protocol):
    """A progress reporter that wraps an iterable, with the interface of `tqdm`."""

    def __call__[Item](
        self, items: Iterable[Item], /, *, desc: str, total: int | None = None
    ) -> Iterable[Item]: ...


def no_progress[Item](
    items: Iterable[Item], /, *, desc: str, total: int | None = None
) -> Iterable[Item]:
    """The `Progress` that reports nothing."""
    return items


def limit_blas_threads[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """Decorate `function` to run with one BLAS thread, and then restore the previous count.

    A filter's matrix products are small and numerous, so more threads gain nothing. While other
    programs load the cores, each product waits for its slowest thread, which can make a run 90
    times slower.
    """

    @wraps(function)
    def call_with_limit(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if not _blas_limit_lock.acquire(blocking=False):
            return function(*args, **kwargs)
        try:
            with _get_blas_controller().limit(limits=1):
                return function(*args, **kwargs)
        finally:
            _blas_limit_lock.release()

    return call_with_limit


@cache
def _get_blas_controller() -> ThreadpoolController:
    """Cached: library discovery takes milliseconds, and `threadpool_limits` repeats it per call."""
    return ThreadpoolController().select(user_api="blas")


def is_worth_parallelizing(seconds: float) -> bool:
    """Whether a job that takes `seconds` serially is faster in a process pool."""
    # A daemonic process cannot have child processes.
    if seconds < MIN_PARALLEL_SECONDS or multiprocessing.current_process().daemon:
        return False
    return bool(loky.cpu_count() > 1)


def map_parallel[Task, Result](
    function: Callable[[Task], Result],
    tasks: Sequence[Task],
    executor: Executor | None,
    progress: Progress,
    label: str,
) -> list[Result]:
    """Return `function(task)` for each task, computed on `executor` or else on all cores."""
    # The wrapper makes lambdas, and functions defined in a script or a notebook, picklable.
    picklable_function = loky.wrap_non_picklable_objects(function, keep_wrapper=False)
    with nullcontext(executor) if executor else _open_process_pool(len(tasks)) as pool:
        futures = [pool.submit(_run_task, picklable_function, task) for task in tasks]
        try:
            return [future.result() for future in progress(futures, desc=label)]
        finally:
            if executor:  # an internal pool kills its workers instead
                for future in futures:
                    future.cancel()


@contextmanager
def _open_process_pool(max_workers: int) -> Iterator[Executor]:
    """Start new processes: reused ones would hold stale imports of the user's modules."""
    worker_count = min(max_workers, loky.cpu_count())
    pool = loky.ProcessPoolExecutor(
        worker_count, initializer=_ignore_sigint, env=WORKER_ENVIRONMENT
    )
    try:
        yield pool
    finally:
        pool.shutdown(kill_workers=True)


def _ignore_sigint() -> None:
    """Leave Ctrl-C to the parent process."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def _run_task[Task, Result](function: Callable[[Task], Result], task: Task) -> Result:
    return function(task)
