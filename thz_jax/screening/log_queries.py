"""Read-only queries of the screening log: the open cases, and the lists and counts of a time range."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple

from thz_jax.screening.log import ENTRIES, ScreeningLog
from thz_jax.screening.records import EntryRecord

CaseState = Literal["open", "closed", "all"]
_IS_OPEN = "id IN (SELECT entry_id FROM open_cases)"
COUNT_CONDITIONS = {
    "people": "verdict != 'REJECTED'",
    "alarms": "verdict = 'ALARM'",
    "not_judged": "verdict NOT IN ('ALARM', 'clear', 'REJECTED')",
    "rejected": "verdict = 'REJECTED'",
    "searches": "resolution = 'searched'",
    "nothing_found": "found = 0",
    "found": "found = 1",
    "missed_threats": "found = 1 AND verdict = 'clear'",
    "rescanned": "resolution = 'rescanned'",
    "bulk_closed": "resolution = 'bulk_closed'",
    "open": _IS_OPEN,
}
"""The SQL condition on `ENTRIES` for each count of `GET /overview`. Lists use the same, and so agree with counts."""
_CASE_CONDITIONS = {"closed": f"verdict != 'clear' AND NOT {_IS_OPEN}", "all": "verdict != 'clear'"}
_IN_RANGE = "time_s >= ? AND time_s < ?"


class TimeRange(NamedTuple):
    """The half-open interval [since_s, until_s) of Unix times."""

    since_s: float = -math.inf
    until_s: float = math.inf


class EntryPage(NamedTuple):
    total: int
    """The number of matching entries on all pages."""
    entries: list[EntryRecord]


class OpenCaseCounts(NamedTuple):
    total: int
    alarms: int


def get_log_version(log: ScreeningLog) -> str:
    """Returns a value that changes with every verdict, rejection and outcome."""
    tables = ("verdicts", "rejections", "outcomes")
    (numbers,) = log.execute_sql("SELECT " + ", ".join(f"(SELECT max(number) FROM {table})" for table in tables))
    return "-".join(str(number or 0) for number in numbers)


def count_open_cases(log: ScreeningLog) -> OpenCaseCounts:
    """Counts the open cases, from an index that contains nothing else."""
    return OpenCaseCounts(
        *log.execute_sql(
            "SELECT (SELECT count(*) FROM open_cases), (SELECT count(*) FROM open_cases WHERE verdict = 'ALARM')"
        )[0]
    )


def list_cases(log: ScreeningLog, state: CaseState, limit: int, offset: int = 0) -> EntryPage:
    """Returns a page of the cases in `state`, oldest first."""
    if state == "open":
        return _select_page(log, "entry_id", "open_cases", (), "time_s, rowid", limit, offset)
    return _select_page(log, "id", f"{ENTRIES} WHERE {_CASE_CONDITIONS[state]}", (), "time_s, number", limit, offset)


def list_entries(
    log: ScreeningLog, time_range: TimeRange, count_name: str | None, limit: int, offset: int = 0
) -> EntryPage:
    """Returns a page of the entries in `time_range`, newest first.

    `count_name` is a key of `COUNT_CONDITIONS` to list only the entries that it counts, or None for all.
    """
    source = f"{ENTRIES} WHERE {_IN_RANGE} AND {COUNT_CONDITIONS[count_name] if count_name else 'TRUE'}"
    return _select_page(log, "id", source, time_range, "time_s DESC, number DESC", limit, offset)


def iter_entries(log: ScreeningLog, time_range: TimeRange) -> Iterator[EntryRecord]:
    """Returns an iterator over the entries in `time_range`, oldest first. It holds no lock between entries."""
    id_rows = log.execute_sql(f"SELECT id FROM {ENTRIES} WHERE {_IN_RANGE} ORDER BY time_s, number", *time_range)
    return _load_entries(log, id_rows)


def count_entries(log: ScreeningLog, time_range: TimeRange) -> dict[str, int]:
    """Returns each count of `COUNT_CONDITIONS` for the entries in `time_range`."""
    columns = ", ".join(f"count(*) FILTER (WHERE {condition})" for condition in COUNT_CONDITIONS.values())
    (counts,) = log.execute_sql(f"SELECT {columns} FROM {ENTRIES} WHERE {_IN_RANGE}", *time_range)
    return dict(zip(COUNT_CONDITIONS, counts, strict=True))


def find_first_entry_time_s(log: ScreeningLog) -> float | None:
    """Returns the Unix time of the oldest entry, or None if the log is empty."""
    return log.execute_sql(
        """SELECT min(time_s) FROM
            (SELECT min(time_s) AS time_s FROM screenings UNION ALL SELECT min(time_s) FROM rejection_runs)"""
    )[0][0]


def _select_page(
    log: ScreeningLog, id_column: str, source: str, parameters: tuple[Any, ...], order: str, limit: int, offset: int
) -> EntryPage:
    """Returns a page of the entries that the FROM and WHERE clauses in `source` select, from one snapshot."""
    with log.transaction():
        ((total,),) = log.execute_sql(f"SELECT count(*) FROM {source}", *parameters)
        id_rows = log.execute_sql(
            f"SELECT {id_column} FROM {source} ORDER BY {order} LIMIT ? OFFSET ?", *parameters, limit, offset
        )
        return EntryPage(total, list(_load_entries(log, id_rows)))


def _load_entries(log: ScreeningLog, id_rows: Iterable[tuple[str]]) -> Iterator[EntryRecord]:
    return filter(None, (log.get_entry(entry_id) for (entry_id,) in id_rows))
