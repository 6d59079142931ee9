"""Builds the part of `GET /screen` that describes the live attempt and the open cases. Its entries are from the log."""

from datetime import UTC, datetime
from typing import Any, Literal

from thz_jax.inference.result import ALARM
from thz_jax.screening import log_queries
from thz_jax.screening.log import ScreeningLog
from thz_jax.screening.service import schemas
from thz_jax.screening.service.attempts import Attempt, LiveAttempts
from thz_jax.screening.service.operator_causes import describe_rejection

LaneStatus = Literal["standby", "pending", "clear", "alarm", "rescan"]


def build_lane_state(
    attempts: LiveAttempts, log: ScreeningLog, selected_id: str | None, clear_s: float
) -> dict[str, Any]:
    """Returns the live status with its entry, and the counts of open cases, from one snapshot of `log`.

    Args:
      attempts: the attempts that the screen can show.
      log: a read-only connection.
      selected_id: the id of the entry that the operator has called up, if any.
      clear_s: how many seconds a clear verdict is shown.
    """

    def load_entry(entry_id: str | None) -> schemas.Entry | None:
        record = log.get_entry(entry_id) if entry_id else None
        return schemas.build_entry(record) if record else None

    now = datetime.now(UTC)
    attempt = attempts.latest
    with log.transaction():
        entry = load_entry(_get_entry_id(attempt))
        selected_entry = load_entry(selected_id)
        late_entry = load_entry(attempts.late_screening_id)
        open_counts = log_queries.count_open_cases(log)
        log_version = log_queries.get_log_version(log)
    status = _get_status(attempt, clear_s)
    # A request without the token must not be able to hide an alarm that nobody has handled.
    is_unhandled = status == "pending" or (status == "alarm" and entry is not None and entry.is_open)
    if attempts.unauthorized and not is_unhandled:
        attempt, entry, status = attempts.unauthorized, None, "rescan"
    newest_attempt = attempts.unauthorized or attempt
    error_status = newest_attempt.error_status if newest_attempt else None
    return {
        "now": now,
        "status": status,
        "arrival": attempt.key if attempt else None,
        "age_s": attempt.age_s if attempt else None,
        "screening": None if status == "standby" else entry,
        "message": describe_rejection(error_status) if error_status else None,
        "last_label": entry.label if entry and status == "standby" else None,
        "late": None if late_entry == entry else late_entry,
        "selected": selected_entry,
        "open_count": open_counts.total,
        "open_alarm_count": open_counts.alarms,
        "version": log_version,
    }


def _get_entry_id(attempt: Attempt | None) -> str | None:
    """Returns the id of the attempt's screening or rejection run, or None if that is not in the log yet."""
    if attempt and attempt.screening:
        return attempt.screening.id
    if attempt and attempt.rejection_run_id and attempt.rejection_run_id.done():
        return attempt.rejection_run_id.result()
    return None


def _get_status(attempt: Attempt | None, clear_s: float) -> LaneStatus:
    if attempt is None:
        return "standby"
    if attempt.is_pending:
        return "pending"
    if attempt.is_clear:
        return "standby" if attempt.has_clear_ended or attempt.age_s >= clear_s else "clear"
    return "alarm" if attempt.screening and attempt.screening.verdict == ALARM else "rescan"
