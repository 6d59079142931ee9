"""Decides when a run saves, writes in a background thread, and defers SIGINT and SIGTERM until it has saved."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import jax

from thz_jax.devices import distributed
from thz_jax.devices.shutdown import PENDING_WRITES, get_claimed_signals

_SYNC_INTERVAL_STEPS = 16


@contextlib.contextmanager
def defer_interrupts() -> Iterator[threading.Event]:
    """Defers SIGINT and SIGTERM until the block exits, and then raises `KeyboardInterrupt` on every process.

    This applies only within `claim_stop_signals`. Otherwise the handlers belong to the API's caller, and are unchanged.

    Yields:
      An event that is set when this process receives a signal.
    """
    interrupt_event = threading.Event()
    signal_numbers = get_claimed_signals()
    previous_handlers = {number: signal.signal(number, lambda *_: interrupt_event.set()) for number in signal_numbers}
    try:
        yield interrupt_event
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
    if any(distributed.all_gather_object(interrupt_event.is_set())):
        raise KeyboardInterrupt


def should_save_checkpoint(step: int, must_stop: bool, deadline_s: float) -> bool:
    """Returns True if any process must stop or has passed its `time.monotonic()` deadline.

    All processes must stop at the same step. That requires a blocking collective, so a distributed job checks only
    every `_SYNC_INTERVAL_STEPS` steps.
    """
    if jax.process_count() > 1 and step % _SYNC_INTERVAL_STEPS != 0:
        return False
    return any(distributed.all_gather_object(must_stop or time.monotonic() > deadline_s))


class AsyncWriter:
    """Runs write tasks in order in one thread. After a task fails no other runs, and the next call raises its error.

    Orbax's asynchronous checkpointing is not sufficient: it covers one checkpoint, whereas a save also writes the best
    checkpoint, the model file and the history, which must be complete before the checkpoint that a run resumes from.
    """

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(max_workers=1, thread_name_prefix="writer")
        self._last_future: Future[None] | None = None
        self._pending_token = object()

    def mark_pending(self) -> None:
        """Marks the state as unsaved, so that the exit watchdog waits until the next submitted task has finished."""
        PENDING_WRITES.add(self._pending_token)

    def submit(self, task: Callable[[], None]) -> None:
        """Starts `task` after waiting for the previous one, so that copies of the weights do not accumulate."""
        self.wait()
        token = self._pending_token
        self._last_future = self._executor.submit(task)
        self._pending_token = object()
        self._last_future.add_done_callback(lambda _: PENDING_WRITES.discard(token))

    @property
    def has_failed(self) -> bool:
        return bool(self._last_future and self._last_future.done() and self._last_future.exception())

    def wait(self) -> None:
        """Blocks until the last task has finished, and raises its exception if it failed."""
        if self._last_future:
            self._last_future.result()
