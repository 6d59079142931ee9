"""Tracks the attempts to screen a person, to decide which one the operator's screen shows as live.

The screen follows the newest person, and not the latest verdict. Otherwise one person's "clear" would be visible while
the next person's request is pending, or after it failed. Only this order is in memory; every result is in the log.
"""

import copy
import time
import uuid
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

from thz_jax.inference.result import CLEAR
from thz_jax.screening.records import ScreeningRecord
from thz_jax.screening.service.upload import UploadFingerprint

_MAX_TRACKED_ATTEMPTS = 1024
_UNIDENTIFIED_RETRY_WINDOW_S = 60
"""For this long after an upload that failed before it identified its person, any request may be its retry."""


@dataclass(eq=False)
class Attempt:
    """One request to screen a person. It is pending until `screening` or `error_status` is set."""

    key: str = field(default_factory=lambda: uuid.uuid4().hex)
    start_time_s: float = field(default_factory=time.time)
    updated_s: float = field(default_factory=time.monotonic)
    """The `time.monotonic()` of the last change of status."""
    screening: ScreeningRecord | None = None
    has_clear_ended: bool = False
    error_status: int | None = None
    rejection_run_id: Future[str] | None = None
    """Resolved once the rejection is in the log."""
    fingerprint: UploadFingerprint | None = None
    """Set while a retry of this failed attempt may arrive."""

    @property
    def age_s(self) -> float:
        return time.monotonic() - self.updated_s

    @property
    def is_pending(self) -> bool:
        return self.screening is None and self.error_status is None

    @property
    def is_clear(self) -> bool:
        return self.screening is not None and self.screening.verdict == CLEAR


class LiveAttempts(NamedTuple):
    """A snapshot of the attempts that the screen can show."""

    latest: Attempt | None
    """The newest person's authorized attempt."""
    unauthorized: Attempt | None
    """An attempt after `latest` that did not pass authorization."""
    late_screening_id: str | None
    """A screening whose verdict arrived after a newer person."""


class AttemptTracker:
    """The recent attempts, in order of arrival. It runs only on the server's event loop, and so needs no lock."""

    def __init__(self) -> None:
        self._attempts: deque[Attempt] = deque(maxlen=_MAX_TRACKED_ATTEMPTS)
        self._unauthorized: Attempt | None = None
        self._late_screening_id: str | None = None

    def get_live_attempts(self) -> LiveAttempts:
        """Returns a snapshot, which another thread may read."""
        latest = copy.copy(self._attempts[-1]) if self._attempts else None
        return LiveAttempts(latest, self._unauthorized, self._late_screening_id)

    def end_clear(self) -> None:
        """Ends every clear verdict that has arrived, permanently."""
        for attempt in self._attempts:
            attempt.has_clear_ended |= attempt.is_clear

    def start_attempt(self) -> Attempt:
        """Adds a pending attempt and returns it."""
        self.end_clear()
        self._unauthorized = self._late_screening_id = None
        self._attempts.append(Attempt())
        return self._attempts[-1]

    def mark_unauthorized(self, attempt: Attempt, status: int) -> None:
        """Records that `attempt` was answered without authorization. Earlier attempts can no longer show as clear."""
        self._discard_attempt(attempt)
        attempt.error_status = status
        self._unauthorized = attempt
        for other in self._attempts:
            other.has_clear_ended = True

    def mark_rejected(
        self, attempt: Attempt, status: int, run_id: Future[str], fingerprint: UploadFingerprint | None
    ) -> None:
        """Records the error response to `attempt`. `fingerprint` is None if a retry cannot succeed."""
        attempt.updated_s = time.monotonic()
        attempt.error_status = status
        attempt.rejection_run_id = run_id
        attempt.fingerprint = fingerprint

    def mark_completed(
        self, attempt: Attempt, screening: ScreeningRecord, is_new: bool, files: dict[str, bytes]
    ) -> None:
        """Records the verdict of `attempt`, and discards the attempt if it is a retry that must not become live.

        A retry is not a new person, so it is live only if it directly follows its own failed attempts.

        Args:
          attempt: the result of `start_attempt`.
          screening: the logged screening.
          is_new: False if the log already contained it.
          files: the scans of the request, by view name.
        """
        attempt.updated_s = time.monotonic()
        attempt.screening = screening
        if attempt not in self._attempts:
            return
        preceding = list(self._attempts)[: self._attempts.index(attempt)]
        failures = [
            other for other in preceding if other.fingerprint and other.fingerprint.matches_request(screening.id, files)
        ]
        # After a timeout, the screening can be in the log although its verdict was never shown.
        is_first_verdict = is_new or any(
            failure.start_time_s <= screening.time.timestamp() and _is_identified(failure) for failure in failures
        )
        if not is_first_verdict or _follows_newer_person(attempt, preceding, failures):
            self._discard_attempt(attempt)
        if is_first_verdict and (not self._attempts or self._attempts[-1] is not attempt):
            self._late_screening_id = screening.id
        for failure in filter(_is_identified, failures):
            failure.fingerprint = None

    def _discard_attempt(self, attempt: Attempt) -> None:
        if attempt in self._attempts:
            self._attempts.remove(attempt)


def _is_identified(failure: Attempt) -> bool:
    return failure.fingerprint is not None and failure.fingerprint.is_identifying


def _follows_newer_person(attempt: Attempt, preceding: list[Attempt], failures: list[Attempt]) -> bool:
    """Returns whether another person came between one of `failures` and `attempt`, which may be its retry.

    If the failure did not identify its person, `attempt` is more likely a new person. It then counts as a retry only
    where that error would be dangerous: if it is clear, and the last person is not.
    """
    own_attempts = set(failures)
    other_indices = [index for index, other in enumerate(preceding) if other not in own_attempts]
    if not other_indices:
        return False
    earlier_failures = own_attempts.intersection(preceding[: other_indices[-1]])
    if any(map(_is_identified, earlier_failures)):
        return True
    has_recent_failure = any(failure.age_s < _UNIDENTIFIED_RETRY_WINDOW_S for failure in earlier_failures)
    return has_recent_failure and attempt.is_clear and not preceding[other_indices[-1]].is_clear
