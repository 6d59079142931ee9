"""The screening log that `thz predict --watch` and `thz serve` write: an append-only SQLite database.

An entry is a screening, or a run of consecutive rejected requests. An entry that is not clear is a case, which is open
until an outcome closes it. A later view, a corrected outcome or a withdrawal is a new row, and the latest is current.
"""

import itertools
import json
import time
import uuid
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

from tfds_thz.errors import InputError
from thz_jax.inference.result import ALARM, CLEAR
from thz_jax.migrations.screening_log import list_upgrade_statements
from thz_jax.screening import log_csv
from thz_jax.screening.log_database import LogDatabase
from thz_jax.screening.people import ExpectedViews, PersonVerdict, compute_person_verdict, find_missing_views
from thz_jax.screening.records import (
    REJECTED,
    EntryRecord,
    ModelInfo,
    OutcomeRecord,
    RejectionRunRecord,
    Resolution,
    ScreeningRecord,
    ViewRecord,
)
from thz_jax.screening.repeats import RECENT_SCREENING_COUNT, HashedView, describe_view, mark_repeated_views

FORMAT_VERSION = 2
_APPLICATION_ID = int.from_bytes(b"THzL")  # the field of SQLite's header that identifies the file type
_PAGE_SIZE = 500
_WITHDRAWN = "withdrawn"
_RUN_ID_PREFIX = "rejected~"  # a client's id cannot contain a tilde
_TABLES = {
    # `judged_by` is a `ModelInfo` as JSON.
    "models": "judged_by TEXT NOT NULL UNIQUE",
    # `person` is the name by which --watch groups files, and otherwise NULL.
    "screenings": "id TEXT NOT NULL UNIQUE, time_s REAL NOT NULL, digest TEXT NOT NULL, person TEXT",
    "views": """screening INTEGER NOT NULL REFERENCES screenings, time_s REAL NOT NULL,
        model INTEGER NOT NULL REFERENCES models, name TEXT NOT NULL, verdict TEXT NOT NULL, cause TEXT NOT NULL,
        alarms TEXT NOT NULL, speckle_hash BLOB""",
    # --watch receives a person's views one at a time, and adds a verdict row for each.
    "verdicts": """screening INTEGER NOT NULL REFERENCES screenings, model INTEGER NOT NULL REFERENCES models,
        verdict TEXT NOT NULL, missing TEXT NOT NULL""",
    "rejection_runs": "id TEXT NOT NULL UNIQUE, time_s REAL NOT NULL",
    "rejections": """run INTEGER NOT NULL REFERENCES rejection_runs, time_s REAL NOT NULL, status INTEGER NOT NULL,
        detail TEXT NOT NULL""",
    # `entry_id` is the id of a screening or of a rejection run. `resolution` is a `Resolution`, or `_WITHDRAWN`.
    "outcomes": """entry_id TEXT NOT NULL, time_s REAL NOT NULL, resolution TEXT NOT NULL, found INTEGER,
        note TEXT NOT NULL""",
}
_MUTABLE_TABLES = {
    # An index of the tables above, so that the cost of listing the open cases does not grow with the log.
    "open_cases": "entry_id TEXT PRIMARY KEY, time_s REAL NOT NULL, verdict TEXT NOT NULL",
    # Values that a restart keeps, such as the drift monitor's window.
    "state": "name TEXT PRIMARY KEY, value TEXT NOT NULL",
}
_INDEXES = (
    "screenings(time_s)",
    "screenings(person)",
    "views(screening)",
    "verdicts(screening)",
    "rejection_runs(time_s)",
    "rejections(run)",
    "outcomes(entry_id)",
    "open_cases(time_s)",
    "open_cases(verdict)",
)
_OUTCOME_JOIN = "LEFT JOIN outcomes o ON o.number = (SELECT max(number) FROM outcomes WHERE entry_id = {}.id)"
SCREENINGS_JOIN = f"""screenings s
    JOIN verdicts v ON v.number = (SELECT max(number) FROM verdicts WHERE screening = s.number)
    JOIN models m ON m.number = v.model
    {_OUTCOME_JOIN.format("s")}"""
"""A FROM clause that joins each screening `s` with its latest verdict `v`, model `m` and outcome `o`."""
ENTRIES = f"""(
    SELECT s.id AS id, s.number AS number, s.time_s AS time_s, v.verdict AS verdict, o.resolution AS resolution,
        o.found AS found FROM {SCREENINGS_JOIN}
    UNION ALL
    SELECT r.id, r.number, r.time_s, '{REJECTED}', o.resolution, o.found
        FROM rejection_runs r {_OUTCOME_JOIN.format("r")})"""
"""A subquery with a row for each entry, with its latest verdict and outcome."""


class IdempotencyConflictError(InputError):
    """Raised when a screening id is reused with different scans."""


class InvalidResolutionError(InputError):
    """Raised when a resolution does not apply to an entry's verdict."""


class StaleRevisionError(InputError):
    """Raised when another outcome was recorded after the revision that a writer has seen."""

    def __init__(self, current: EntryRecord, expected_revision: int) -> None:
        super().__init__(f"the outcome has revision {current.revision}, but expected_revision is {expected_revision}")
        self.current = current


class _ScreeningRow(NamedTuple):
    """A result row of `ScreeningLog._select_screenings`."""

    number: int
    id: str
    time_s: float
    digest: str
    verdict: PersonVerdict
    missing_json: str
    model_info_json: str


class ScreeningLog(LogDatabase):
    """The log at `path`. A writer creates it if it does not exist, and upgrades an earlier format.

    A write is durable when its method returns. Methods raise `OSError` on a disk failure or if the file was moved, and
    `InputError` if the file is corrupt or is not a screening log.
    """

    def add_screening(
        self,
        views: Sequence[ViewRecord],
        expected_views: ExpectedViews,
        model_info: ModelInfo,
        *,
        id: str | None = None,
        digest: str = "",
        speckle_hashes: Sequence[bytes] = (),
    ) -> tuple[ScreeningRecord, bool]:
        """Records a screening. The call is idempotent for a given `id` and `digest`.

        Args:
          views: the result for each scan.
          expected_views: the views of a complete screening.
          model_info: the model that produced `views`.
          id: the screening's id. Defaults to a random one.
          digest: the result of `compute_scans_digest` for the scans.
          speckle_hashes: the result of `hash_result` for each of `views`. If given, a view that repeats another one of
            this screening or of a recent one is stored as a repeat.

        Returns:
          The screening, and whether it was added. If it was not, it is the one stored earlier under `id`.

        Raises:
          IdempotencyConflictError: if `id` is stored with a different digest.
        """
        with self.transaction():
            if id is not None and (duplicate := self.find_duplicate(id, digest)):
                return duplicate, False
            if speckle_hashes:
                views = mark_repeated_views(views, speckle_hashes, self._list_recent_views())
            time_s = time.time()
            number = self._insert_screening(time_s, id, digest)
            missing_views = find_missing_views([view.name for view in views], expected_views)
            self._insert_views(number, time_s, views, missing_views, model_info, speckle_hashes)
            return self._select_screenings("s.number = ?", number)[0], True

    def find_duplicate(self, id: str, digest: str) -> ScreeningRecord | None:
        """Returns the screening stored under `id`, or None.

        Raises:
          IdempotencyConflictError: if its digest differs from `digest`.
        """
        stored = self.get_screening(id)
        if stored and stored.digest != digest:
            raise IdempotencyConflictError(
                f"the id {id!r} is already used by screening {stored.number}, which has different scans"
            )
        return stored

    def add_rejection(self, time_s: float, status: int, detail: str) -> str:
        """Records a rejected request, and returns the id of its run.

        It extends the latest run if that is still open, and no screening lies between them. Otherwise it starts one.

        Args:
          time_s: the Unix time of the response.
          status: its HTTP status code.
          detail: its error message.
        """
        time_s = _round_to_microseconds(time_s)
        with self.transaction():
            rows = self.execute_sql(
                """SELECT number, id FROM rejection_runs r WHERE number = (SELECT max(number) FROM rejection_runs)
                    AND id IN (SELECT entry_id FROM open_cases)
                    AND NOT EXISTS (SELECT 1 FROM screenings WHERE time_s BETWEEN r.time_s AND ?)""",
                time_s,
            )
            if rows:
                run_number, run_id = rows[0]
            else:
                run_id = _RUN_ID_PREFIX + uuid.uuid4().hex
                run_number = self._insert_row("rejection_runs", id=run_id, time_s=time_s)
                self._update_open_case(run_id)
            self._insert_row("rejections", run=run_number, time_s=time_s, status=status, detail=detail)
            return run_id

    def add_outcome(
        self,
        id: str,
        found: bool | None,
        note: str = "",
        *,
        resolution: Resolution = "searched",
        expected_revision: int | None = None,
    ) -> EntryRecord | None:
        """Records an outcome, which closes the entry's case. Returns the updated entry, or None if `id` is unknown.

        Args:
          id: the id of a screening or of a rejection run.
          found: whether the search found an object. It is stored only for the resolution "searched".
          note: the operator's remark.
          resolution: how the case was closed.
          expected_revision: if given, the entry's revision must have this value.

        Raises:
          StaleRevisionError: if the revision differs.
          InvalidResolutionError: for "rescanned" on an alarm, and for any resolution but "searched" on a clear person.
        """
        with self.transaction():
            entry = self._get_entry_at_revision(id, expected_revision)
            if entry is None:
                return None
            if entry.verdict == ALARM and resolution == "rescanned":
                raise InvalidResolutionError("the resolution 'rescanned' cannot close an ALARM; search the person")
            if entry.verdict == CLEAR and resolution != "searched":
                raise InvalidResolutionError(f"the resolution {resolution!r} requires a case, but the person is clear")
            self._insert_outcome(id, resolution, found if resolution == "searched" else None, note)
            return self.get_entry(id)

    def withdraw_outcome(self, id: str, expected_revision: int | None = None) -> EntryRecord | None:
        """Withdraws the entry's outcome, if it has one, which reopens its case. Otherwise as `add_outcome`."""
        with self.transaction():
            entry = self._get_entry_at_revision(id, expected_revision)
            if entry and entry.outcome:
                self._insert_outcome(id, _WITHDRAWN)
            return self.get_entry(id)

    def close_cases(self, ids: Sequence[str] | None, until_s: float, note: str = "") -> int:
        """Gives open cases the resolution "bulk_closed", and returns their count.

        Args:
          ids: the cases to close, or None for all. Those that are unknown or not open are skipped.
          until_s: only cases before this Unix time are closed.
          note: stored with each outcome.
        """
        with self.transaction():
            rows = self.execute_sql("SELECT entry_id FROM open_cases WHERE time_s < ? ORDER BY time_s", until_s)
            selected_ids = None if ids is None else set(ids)
            case_ids = [case_id for (case_id,) in rows if selected_ids is None or case_id in selected_ids]
            for case_id in case_ids:
                self._insert_outcome(case_id, "bulk_closed", note=note)
            return len(case_ids)

    def save_state(self, name: str, value: str) -> None:
        """Stores `value` under `name`, in place of the previous one."""
        with self.transaction():
            self.execute_sql("REPLACE INTO state VALUES (?, ?)", name, value)

    def load_state(self, name: str) -> str | None:
        """Returns the value that `save_state` stored under `name`, or None."""
        rows = self.execute_sql("SELECT value FROM state WHERE name = ?", name)
        return rows[0][0] if rows else None

    def get_screening(self, id: str) -> ScreeningRecord | None:
        """Returns the screening with this id, or None."""
        screenings = self._select_screenings("s.id = ?", id)
        return screenings[0] if screenings else None

    def get_entry(self, id: str) -> EntryRecord | None:
        """Returns the screening or the rejection run with this id, or None."""
        return self._get_rejection_run(id) if id.startswith(_RUN_ID_PREFIX) else self.get_screening(id)

    def iter_screenings(self) -> Iterator[ScreeningRecord]:
        """Yields all screenings, by number. The lock is released between pages."""
        last_number = 0
        while page := self._select_screenings("s.number > ? ORDER BY s.number LIMIT ?", last_number, _PAGE_SIZE):
            yield from page
            last_number = page[-1].number

    def iter_csv_chunks(self) -> Iterator[str]:
        """Yields all screenings as CSV text, with one row per view and times in UTC."""
        return log_csv.iter_plain_csv(self.iter_screenings())

    def _initialize_schema(self) -> None:
        """Checks the file's type and format version, upgrades it, and creates the tables that do not exist."""
        if not self.execute_sql("SELECT 1 FROM sqlite_master"):
            self.execute_sql(f"PRAGMA application_id = {_APPLICATION_ID}")
            self.execute_sql(f"PRAGMA user_version = {FORMAT_VERSION}")
        if self.execute_sql("PRAGMA application_id") != [(_APPLICATION_ID,)]:
            raise InputError(f"{self.path} is another program's database, not a log of thz-jax")
        version = self.execute_sql("PRAGMA user_version")[0][0]
        if version > FORMAT_VERSION:
            raise InputError(
                f"{self.path} has log format {version}, but this version of thz-jax reads formats up to "
                f"{FORMAT_VERSION}. Upgrade thz-jax."
            )
        if version < FORMAT_VERSION:
            for statement in list_upgrade_statements(version):
                self.execute_sql(statement)
            self.execute_sql(f"PRAGMA user_version = {FORMAT_VERSION}")
        for table, columns in _MUTABLE_TABLES.items():
            self.execute_sql(f"CREATE TABLE IF NOT EXISTS {table} ({columns})")
        self._create_tables(_TABLES, _INDEXES)

    def _create_tables(self, columns_by_table: dict[str, str], indexes: Sequence[str]) -> None:
        """Creates tables with the primary key `number`, and triggers that make them append-only."""
        for table, columns in columns_by_table.items():
            self.execute_sql(f"CREATE TABLE IF NOT EXISTS {table} (number INTEGER PRIMARY KEY, {columns})")
            for statement in ("UPDATE", "DELETE"):
                # The trigger's name and message are part of the stored schema.
                self.execute_sql(
                    f"CREATE TRIGGER IF NOT EXISTS no_{statement.lower()}_of_{table} BEFORE {statement} ON {table} "
                    "BEGIN SELECT RAISE(ABORT, 'this log only grows'); END"
                )
        for index in indexes:
            self.execute_sql(f'CREATE INDEX IF NOT EXISTS "{index}" ON {index}')

    def _insert_row(self, table: str, **row: Any) -> int:
        """Inserts a row and returns its primary key. Must be called within a transaction."""
        columns = ", ".join(row)
        placeholders = ", ".join("?" * len(row))
        self.execute_sql(f"INSERT INTO {table} ({columns}) VALUES ({placeholders})", *row.values())
        return self.execute_sql("SELECT last_insert_rowid()")[0][0]

    def _insert_screening(
        self, time_s: float, id: str | None = None, digest: str = "", person: str | None = None
    ) -> int:
        """Inserts a screening without views, and returns its number."""
        return self._insert_row(
            "screenings", id=id or uuid.uuid4().hex, time_s=_round_to_microseconds(time_s), digest=digest, person=person
        )

    def _insert_views(
        self,
        screening_number: int,
        time_s: float,
        views: Sequence[ViewRecord],
        missing_views: Sequence[str],
        model_info: ModelInfo,
        speckle_hashes: Sequence[bytes] = (),
    ) -> list[int]:
        """Inserts `views` with their hashes, and the screening's updated verdict. Returns the views' primary keys."""
        model_number = self._get_or_insert_model(model_info)
        view_numbers = [
            self._insert_row(
                "views",
                screening=screening_number,
                model=model_number,
                time_s=time_s,
                name=view.name,
                verdict=view.verdict,
                cause=view.cause,
                alarms=json.dumps([alarm.model_dump() for alarm in view.alarms]),
                speckle_hash=speckle_hash or None,
            )
            for view, speckle_hash in itertools.zip_longest(views, speckle_hashes)
        ]
        verdict_rows = self.execute_sql("SELECT verdict FROM views WHERE screening = ?", screening_number)
        self._insert_row(
            "verdicts",
            screening=screening_number,
            model=model_number,
            verdict=compute_person_verdict((verdict for (verdict,) in verdict_rows), missing_views),
            missing=json.dumps(missing_views),
        )
        self._update_open_case(self.execute_sql("SELECT id FROM screenings WHERE number = ?", screening_number)[0][0])
        return view_numbers

    def _insert_outcome(self, entry_id: str, resolution: str, found: bool | None = None, note: str = "") -> None:
        self._insert_row(
            "outcomes", entry_id=entry_id, time_s=time.time(), resolution=resolution, found=found, note=note
        )
        self._update_open_case(entry_id)

    def _update_open_case(self, entry_id: str) -> None:
        """Updates `open_cases` after a change of the entry's verdict or outcome."""
        self.execute_sql("DELETE FROM open_cases WHERE entry_id = ?", entry_id)
        # A watch can add an alarming view to a screening that was already closed as rescanned.
        self.execute_sql(
            f"""INSERT INTO open_cases SELECT id, time_s, verdict FROM {ENTRIES} WHERE id = ? AND verdict != '{CLEAR}'
                AND (resolution IS NULL OR resolution = '{_WITHDRAWN}'
                    OR (resolution = 'rescanned' AND verdict = '{ALARM}'))""",
            entry_id,
        )

    def _get_or_insert_model(self, model_info: ModelInfo) -> int:
        """Returns the primary key of `model_info` in the table `models`."""
        model_info_json = json.dumps(model_info.model_dump())
        if rows := self.execute_sql("SELECT number FROM models WHERE judged_by = ?", model_info_json):
            return rows[0][0]
        return self._insert_row("models", judged_by=model_info_json)

    def _list_recent_views(self) -> list[HashedView]:
        """Returns the hashed views of the last `RECENT_SCREENING_COUNT` screenings, oldest first."""
        rows = self.execute_sql(
            """SELECT speckle_hash, name, screening FROM views WHERE speckle_hash IS NOT NULL
                AND screening > (SELECT max(number) FROM screenings) - ? ORDER BY screening, number""",
            RECENT_SCREENING_COUNT,
        )
        return [HashedView(speckle_hash, describe_view(name, number)) for speckle_hash, name, number in rows]

    def _get_entry_at_revision(self, id: str, expected_revision: int | None) -> EntryRecord | None:
        entry = self.get_entry(id)
        if entry and expected_revision is not None and entry.revision != expected_revision:
            raise StaleRevisionError(entry, expected_revision)
        return entry

    def _get_rejection_run(self, id: str) -> RejectionRunRecord | None:
        with self._lock:
            rows = self.execute_sql(
                """SELECT r.number, r.time_s, (SELECT count(*) FROM rejections WHERE run = r.number),
                        latest.time_s, latest.status, latest.detail
                    FROM rejection_runs r
                    JOIN rejections latest ON latest.number = (SELECT max(number) FROM rejections WHERE run = r.number)
                    WHERE r.id = ?""",
                id,
            )
            if not rows:
                return None
            number, time_s, request_count, last_time_s, status, detail = rows[0]
            return RejectionRunRecord(
                number=number,
                id=id,
                time=to_datetime(time_s),
                request_count=request_count,
                last_time=to_datetime(last_time_s),
                status=status,
                detail=detail,
                **self._load_case_fields(id),
            )

    def _select_screenings(self, where_clause: str, *parameters: Any) -> list[ScreeningRecord]:
        columns = "s.number, s.id, s.time_s, s.digest, v.verdict, v.missing, m.judged_by"
        with self._lock:
            rows = self.execute_sql(f"SELECT {columns} FROM {SCREENINGS_JOIN} WHERE {where_clause}", *parameters)
            return [self._load_screening(_ScreeningRow(*row)) for row in rows]

    def _load_screening(self, row: _ScreeningRow) -> ScreeningRecord:
        """Reads the views and the outcome of the screening in `row`, and returns its complete record."""
        view_rows = self.execute_sql(
            "SELECT name, verdict, cause, alarms FROM views WHERE screening = ? ORDER BY number", row.number
        )
        views = tuple(
            ViewRecord(name=name, verdict=verdict, cause=cause, alarms=json.loads(alarms_json))
            for name, verdict, cause, alarms_json in view_rows
        )
        return ScreeningRecord(
            number=row.number,
            id=row.id,
            time=to_datetime(row.time_s),
            verdict=row.verdict,
            views=views,
            missing=json.loads(row.missing_json),
            model=json.loads(row.model_info_json),
            digest=row.digest,
            **self._load_case_fields(row.id),
        )

    def _load_case_fields(self, entry_id: str) -> dict[str, Any]:
        """Returns the fields `outcome`, `revision` and `is_open` of an entry's record, from one snapshot."""
        ((is_open, revision, time_s, resolution, found, note),) = self.execute_sql(
            f"""SELECT e.id IN (SELECT entry_id FROM open_cases), (SELECT count(*) FROM outcomes WHERE entry_id = e.id),
                    o.time_s, o.resolution, o.found, o.note
                FROM (SELECT ? AS id) e {_OUTCOME_JOIN.format("e")}""",
            entry_id,
        )
        outcome = None
        if resolution not in (None, _WITHDRAWN):
            outcome = OutcomeRecord(time=to_datetime(time_s), resolution=resolution, found=found, note=note)
        return {"outcome": outcome, "revision": revision, "is_open": is_open}


def _round_to_microseconds(time_s: float) -> float:
    """Rounds to the resolution of `datetime`, so that a range that starts at an entry's time includes the entry."""
    return round(time_s, 6)


def to_datetime(time_s: float) -> datetime:
    """Converts a Unix time to a datetime in UTC."""
    return datetime.fromtimestamp(time_s, UTC)


def format_timestamp(time_s: float) -> str:
    """Formats a Unix time as ISO 8601 in UTC, with milliseconds."""
    return log_csv.format_iso_time(to_datetime(time_s))
