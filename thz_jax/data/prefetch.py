"""A prefetching `map` that overlaps host work with the device, optionally backed by worker processes.

Worker processes import this module, so it must not import JAX.
"""

import contextlib
import itertools
import os
import pickle
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.connection import Connection, Pipe
from pathlib import PurePath
from typing import Any

import numpy as np

_MAX_WORKERS = 12
_PREFETCHED_ITEMS_PER_THREAD = 4
_STARTUP_CALL_COUNT = 256
_STARTUP_BUSY_FRACTION = 0.8
"""Processes start when the last `_STARTUP_CALL_COUNT` calls took this fraction of their time span, or more.

Below it, the consumer is the bottleneck and the GIL is often idle.
"""
_LIVENESS_CHECK_INTERVAL_S = 1.0
_TRANSFERABLE_TYPES = str | PurePath | bytes | np.ndarray
"""The item types that pickling preserves. It does not preserve an open file or a Pillow image."""
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def prefetch_map[T, R](
    function: Callable[[T], R], items: Iterable[T], thread_count: int = 0
) -> Generator[R, None, None]:
    """Yields `function(item)` for each item in order, computing a bounded number of results ahead in threads.

    Closing the generator cancels the pending calls.

    Args:
      function: should release the GIL, as decoding and copying pixels do.
      items: consumed lazily, so it can be infinite.
      thread_count: 0 uses one thread for each core, up to 12.
    """
    thread_count = thread_count or _get_default_worker_count()
    executor = ThreadPoolExecutor(thread_count, "prefetch")
    futures = (executor.submit(function, item) for item in items)
    try:
        pending = deque(itertools.islice(futures, thread_count * _PREFETCHED_ITEMS_PER_THREAD))
        while pending:
            pending.extend(itertools.islice(futures, 1))
            yield pending.popleft().result()
    finally:
        executor.shutdown(cancel_futures=True)


def prefetch_map_in_processes[T, R](
    function: Callable[[T], R], items: Iterable[T], is_failure: Callable[[R], bool] = lambda _: False
) -> Generator[R, None, None]:
    """Runs `prefetch_map` for a function that holds the GIL, moving it to worker processes if it is the bottleneck.

    The workers are loky processes: they are not forks, which would deadlock JAX, and they do not re-run `__main__`, so
    notebooks and scripts without a main guard work. They exit with the generator, or when the caller is killed.

    A worker does not have the state that the caller's script set up, such as a Pillow plugin. So if a worker raises,
    dies or returns a failure, the item is computed again in this process, as it is where no process can be started.

    Args:
      function: a picklable function without side effects.
      items: only paths, strings, bytes and NumPy arrays are sent to the workers.
      is_failure: returns whether a worker's result must be computed again in this process.
    """
    with contextlib.closing(_ProcessOffloader(function, is_failure, _get_default_worker_count())) as offloader:
        yield from prefetch_map(offloader, items)


def _get_default_worker_count() -> int:
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(_MAX_WORKERS, core_count)


class _ProcessOffloader[T, R]:
    """A thread-safe wrapper of `function` that calls it in a loky pool once it keeps the threads busy."""

    def __init__(self, function: Callable[[T], R], is_failure: Callable[[R], bool], worker_count: int) -> None:
        self._function = function
        self._is_failure = is_failure
        self._worker_count = worker_count
        is_frozen = getattr(sys, "frozen", False)  # a frozen application would start copies of itself
        self._can_start = worker_count > 1 and not is_frozen and os.path.isfile(sys.executable or "")
        self._call_intervals_s: deque[tuple[float, float]] = deque(maxlen=_STARTUP_CALL_COUNT)
        self._lock = threading.Lock()
        self._cleanup = contextlib.ExitStack()
        self._executor: Any = None
        self._readiness_probe: Future[int] | None = None

    def __call__(self, item: T) -> R:
        if isinstance(item, _TRANSFERABLE_TYPES):
            with contextlib.suppress(Exception):  # the pool cannot start or is broken, or `function` raised in it
                if self._should_start_pool():
                    self._start_pool()
                # The threads do the work until a worker has finished its imports.
                if self._readiness_probe is not None and self._readiness_probe.done():
                    result = self._wait_for_result(self._executor.submit(_call_worker_function, item))
                    if not self._is_failure(result):
                        return result
        start_s = time.perf_counter()
        result = self._function(item)
        with self._lock:
            self._call_intervals_s.append((start_s, time.perf_counter()))
        return result

    def close(self) -> None:
        """Kills the workers and waits for them to exit."""
        self._cleanup.close()

    def _should_start_pool(self) -> bool:
        """Returns True at most once, when the recent calls in this process reach `_STARTUP_BUSY_FRACTION`."""
        with self._lock:
            if not self._can_start or len(self._call_intervals_s) < _STARTUP_CALL_COUNT:
                return False
            busy_s = sum(end_s - start_s for start_s, end_s in self._call_intervals_s)
            span_s = self._call_intervals_s[-1][1] - self._call_intervals_s[0][0]
            self._can_start = busy_s < _STARTUP_BUSY_FRACTION * span_s
            return not self._can_start

    def _start_pool(self) -> None:
        from loky import ProcessPoolExecutor  # most calls never start a pool
        from loky.backend import get_context

        # Only this process holds the write end, so the workers read EOF when it exits.
        parent_sentinel, write_end = Pipe(duplex=False)
        self._cleanup.callback(parent_sentinel.close)
        self._cleanup.callback(write_end.close)
        self._executor = ProcessPoolExecutor(
            max_workers=self._worker_count,
            context=get_context("loky"),
            initializer=_initialize_worker,
            initargs=(pickle.dumps(self._function), parent_sentinel),
            env={
                "OMP_NUM_THREADS": "1",
                "OPENBLAS_NUM_THREADS": "1",
                # The workers search this process's path, and not the working directory.
                "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
                "PYTHONSAFEPATH": "1",
            },
        )
        self._cleanup.callback(self._executor.shutdown, kill_workers=True)
        with _block_stop_signals():
            self._readiness_probe = self._executor.submit(os.getpid)  # the first task starts all workers

    def _wait_for_result(self, future: Future[R]) -> R:
        while True:
            try:
                future.exception(timeout=_LIVENESS_CHECK_INTERVAL_S)
            except TimeoutError:
                self._break_pool_if_worker_died()
            else:
                return future.result()

    def _break_pool_if_worker_died(self) -> None:
        """Makes the pending futures fail if a worker was killed while it was sending a result.

        loky detects a dead worker only between results. Otherwise it waits for the rest of the message until all write
        ends of the result pipe are closed, and it has no public API to close them.
        """
        with self._lock:
            workers = list(self._executor._processes.values())
            if not all(worker.is_alive() for worker in workers):
                for worker in workers:
                    if worker.is_alive():
                        os.kill(worker.pid, getattr(signal, "SIGKILL", signal.SIGTERM))
                self._executor._result_queue._writer.close()


@contextlib.contextmanager
def _block_stop_signals() -> Iterator[None]:
    """Blocks SIGINT and SIGTERM in this thread. A new worker inherits the mask, which covers its imports."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


_worker_function: Callable[[Any], Any]
"""Set in each worker process by `_initialize_worker`."""


def _initialize_worker(pickled_function: bytes, parent_sentinel: Connection) -> None:
    """Silences this worker, ties its lifetime to the parent's, and loads the function."""
    global _worker_function
    for stop_signal in _STOP_SIGNALS:  # a signal to the process group is for the parent, which stops the workers
        signal.signal(stop_signal, signal.SIG_IGN)
    with open(os.devnull, "wb") as null_device:  # the parent repeats a failed call and reports its error
        os.dup2(null_device.fileno(), 1)
        os.dup2(null_device.fileno(), 2)
    threading.Thread(target=_exit_with_parent, args=(parent_sentinel,), daemon=True).start()
    _worker_function = pickle.loads(pickled_function)


def _exit_with_parent(parent_sentinel: Connection) -> None:
    with contextlib.suppress(EOFError, OSError):
        parent_sentinel.recv_bytes()
    os._exit(1)


def _call_worker_function(item: Any) -> Any:
    return _worker_function(item)
