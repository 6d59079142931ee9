"""The thread that does the log's background writes: rejected requests, the drift state, and checkpoints."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

from tfds_thz.logs import get_logger
from thz_jax.quality.drift_monitor import DriftState
from thz_jax.screening.log import ScreeningLog
from thz_jax.screening.log_database import LOG_ERRORS

logger = get_logger(__name__)

_INTERVAL_S = 1.0
_MAX_UNSAVED_REJECTIONS = 10_000
_DRIFT_STATE_NAME = "drift"
_WRITE_PROBE_NAME = "write_probe"


class _Rejection(NamedTuple):
    time_s: float
    status: int
    detail: str
    run_id: Future[str]


def load_drift_state(log: ScreeningLog) -> DriftState | None:
    """Returns the drift state that an earlier service saved in `log`, or None."""
    state_json = log.load_state(_DRIFT_STATE_NAME)
    return DriftState.model_validate_json(state_json) if state_json else None


class LogMaintainer:
    """Starts a thread that runs until `close`. It retries failed writes, and so detects when the log has recovered.

    Args:
      log: the service's writer.
      get_drift_state: returns the current state of the drift monitor, or None while there is no model.
    """

    def __init__(self, log: ScreeningLog, get_drift_state: Callable[[], DriftState | None]) -> None:
        self._log = log
        self._get_drift_state = get_drift_state
        self._saved_drift_state: DriftState | None = None
        self._unsaved_rejections: deque[_Rejection] = deque(maxlen=_MAX_UNSAVED_REJECTIONS)
        self._reported_error = ""
        self._wake_event = threading.Event()
        self._is_closing = False
        self._thread = threading.Thread(target=self._run_loop, name="log_maintainer", daemon=True)
        self._thread.start()

    def add_rejection(self, status: int, detail: str) -> Future[str]:
        """Enqueues a rejected request. The future gets the id of its run once it is in the log, and never fails."""
        rejection = _Rejection(time.time(), status, detail, Future())
        self._unsaved_rejections.append(rejection)
        self._wake_event.set()
        return rejection.run_id

    def close(self) -> None:
        """Stops the thread, and attempts the pending writes once more."""
        self._is_closing = True
        self._wake_event.set()
        self._thread.join()
        with contextlib.suppress(*LOG_ERRORS):
            self._save_rejections()
            self._save_drift_state()
        if self._unsaved_rejections:
            logger.error(f"{len(self._unsaved_rejections)} rejected requests could not be written to the log.")

    def _run_loop(self) -> None:
        next_maintenance_s = time.monotonic() + _INTERVAL_S
        while not self._is_closing:
            self._wake_event.wait(max(0, next_maintenance_s - time.monotonic()))
            self._wake_event.clear()
            with contextlib.suppress(*LOG_ERRORS):  # the log keeps the error, as `write_error`
                self._save_rejections()
            if time.monotonic() >= next_maintenance_s:
                self._maintain_log()
                next_maintenance_s = time.monotonic() + _INTERVAL_S

    def _maintain_log(self) -> None:
        with contextlib.suppress(*LOG_ERRORS):
            self._save_drift_state()
            if self._log.write_error:
                self._log.save_state(_WRITE_PROBE_NAME, str(time.time()))
        # The main file is then complete nearly all the time, also if someone moves it to another disk. A failed
        # checkpoint loses nothing, since the rows remain in the WAL.
        with contextlib.suppress(*LOG_ERRORS):
            self._log.checkpoint()
        error = self._log.find_file_error() or self._log.write_error
        if error and error != self._reported_error:
            logger.error(f"No verdict can be stored: {error}")
        self._reported_error = error

    def _save_rejections(self) -> None:
        rejections = list(self._unsaved_rejections)
        if not rejections:
            return
        with self._log.transaction():
            run_ids = [self._log.add_rejection(time_s, status, detail) for time_s, status, detail, _ in rejections]
        for rejection, run_id in zip(rejections, run_ids, strict=True):
            rejection.run_id.set_result(run_id)
        while self._unsaved_rejections and self._unsaved_rejections[0].run_id.done():
            self._unsaved_rejections.popleft()

    def _save_drift_state(self) -> None:
        state = self._get_drift_state()
        if state is not None and state != self._saved_drift_state:
            self._log.save_state(_DRIFT_STATE_NAME, state.model_dump_json())
            self._saved_drift_state = state
