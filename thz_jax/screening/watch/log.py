"""The tables that `predict --watch` adds to the screening log: a row for each scan, and the processed file versions."""

import itertools
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tfds_thz.files.csv_io import escape_control_characters
from tfds_thz.files.sources import normalize_scan_id
from thz_jax.quality.speckle_hash import NO_HASH
from thz_jax.screening.log import SCREENINGS_JOIN, ScreeningLog, format_timestamp
from thz_jax.screening.outputs import VerdictRow
from thz_jax.screening.people import ExpectedViews, PersonRow, find_missing_views, list_distinct_views
from thz_jax.screening.records import ModelInfo, ViewRecord
from thz_jax.screening.watch.directory_poller import FileStat
from thz_jax.screening.watch.file_tracker import ProcessedFile
from thz_jax.screening.watch.pairing import LoggedScreening, WatchedScan

VERDICT_COLUMNS = (*VerdictRow._fields, "time", "picture", "model", "screening")
PERSON_COLUMNS = (*PersonRow._fields, "time", "screening")
_TABLES = {
    "scans": """view INTEGER NOT NULL REFERENCES views, path BLOB NOT NULL, modified_s REAL NOT NULL,
        id_key TEXT NOT NULL, image_id TEXT NOT NULL, file TEXT NOT NULL, detail TEXT NOT NULL, time TEXT NOT NULL,
        picture TEXT NOT NULL, model TEXT NOT NULL""",
    # Each scan's entries of detections.json. A separate table, because they are most of the log and are rarely read.
    "boxes": "entries TEXT NOT NULL",
    # The processed file versions. `stamp` is a FileStat as a JSON array.
    "taken": "path BLOB NOT NULL, stamp TEXT NOT NULL, digest TEXT NOT NULL",
}
_INDEXES = ("scans(view)", "scans(id_key)", "taken(path)")
_PAGE_SIZE = 100


class ScanEntry(NamedTuple):
    """The result of one file, as it is written to the log."""

    path: Path
    seen_s: float
    """The Unix time at which the file was read."""
    modified_s: float
    """The file's modification time."""
    view: ViewRecord
    row: VerdictRow
    detections_json: str
    """The scan's comma-separated entries of `detections.json`."""
    timestamp: str = ""
    """The `time` column of `verdicts.csv`."""
    image_path: str = ""
    """The `picture` column: the result image, relative to the output directory."""
    speckle_hash: bytes = NO_HASH


class PersonAssignment(NamedTuple):
    """The screening that a scan belongs to, and the data that determines whether that screening is complete."""

    person: str
    expected_views: ExpectedViews
    screening: LoggedScreening | None
    """The screening that the scan joins, or None if it starts one."""
    buffered_paths: Sequence[Path] = ()
    """The person's files that were read and are not logged yet."""


class _PersonScreening(NamedTuple):
    row: PersonRow
    time_s: float
    number: int


class WatchLog(ScreeningLog):
    """The log of a watch. Adding a scan reads only indexes and recent rows, so its cost is constant."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with self.transaction():
            self._create_tables(_TABLES, _INDEXES)

    def get_last_processed(self, file: Path) -> ProcessedFile | None:
        """Returns the most recently processed version of `file`, or None if there is none."""
        rows = self.execute_sql(
            "SELECT stamp, digest FROM taken WHERE path = ? ORDER BY number DESC LIMIT 1", _make_path_key(file)
        )
        if not rows:
            return None
        stat_json, digest = rows[0]
        return ProcessedFile(FileStat(*json.loads(stat_json)), digest)

    def add_processed_file(self, file: Path, version: ProcessedFile) -> None:
        """Records that this version of `file` was processed."""
        self._insert_row("taken", path=_make_path_key(file), stamp=json.dumps(version.stat), digest=version.digest)

    def has_only_digest(self, file: Path, digest: str) -> bool:
        """Returns whether `file` was processed, and each processed version had the content `digest`."""
        rows = self.execute_sql("SELECT DISTINCT digest FROM taken WHERE path = ? LIMIT 2", _make_path_key(file))
        return rows == [(digest,)]

    def count_screenings(self) -> int:
        """Returns the number of logged screenings."""
        return self.execute_sql("SELECT coalesce(max(number), 0) FROM screenings")[0][0]

    def list_last_screenings(self, count: int) -> list[LoggedScreening]:
        """Returns the last `count` screenings, oldest first."""
        return self._select_logged_screenings("s.number > ?", self.count_screenings() - count)

    def list_person_history(self, person: str, count: int) -> list[LoggedScreening]:
        """Returns the last `count` screenings with the name `person`, oldest first."""
        return self._select_logged_screenings(
            "s.number IN (SELECT number FROM screenings WHERE person = ? ORDER BY number DESC LIMIT ?)", person, count
        )

    def count_scans(self) -> int:
        """Returns the number of logged scans."""
        return self.execute_sql("SELECT coalesce(max(number), 0) FROM scans")[0][0]

    def generate_image_id(self, relative_path: Path) -> str:
        """Returns the first unused id of `stem`, `./path` and `./path#row`, for a path within a watched directory."""
        path_id = normalize_scan_id(f"./{relative_path.as_posix()}")
        numbered_ids = (f"{path_id}#{number}" for number in itertools.count(self.count_scans() + 1))
        candidates = itertools.chain([normalize_scan_id(relative_path.stem), path_id], numbered_ids)
        return next(image_id for image_id in candidates if not self._has_image_id(image_id))

    def add_scan(self, scan: ScanEntry, model: ModelInfo, assignment: PersonAssignment | None) -> PersonRow | None:
        """Appends a scan in one transaction.

        Args:
          scan: the result to store.
          model: the model that produced it.
          assignment: the person's screening. If None, the scan is a separate screening.

        Returns:
          The updated row of the scan's person, or None without `assignment`.
        """
        with self.transaction():
            if assignment and assignment.screening:
                screening_number = assignment.screening.number
            else:
                screening_number = self._insert_screening(scan.seen_s, person=assignment.person if assignment else None)
            missing_views = _list_missing_views(scan, assignment) if assignment else ()
            (view_number,) = self._insert_views(
                screening_number, scan.seen_s, [scan.view], missing_views, model, speckle_hashes=[scan.speckle_hash]
            )
            self._insert_row("boxes", entries=scan.detections_json)
            self._insert_row(
                "scans",
                view=view_number,
                path=_make_path_key(scan.path),
                modified_s=scan.modified_s,
                id_key=scan.row.image_id.casefold(),
                image_id=scan.row.image_id,
                file=scan.row.file,
                detail=scan.row.detail,
                time=scan.timestamp,
                picture=scan.image_path,
                model=escape_control_characters(model.display_name),
            )
            screenings = self._select_person_screenings("s.number = ?", screening_number)
            return screenings[0].row if screenings else None

    def iter_verdict_pages(self, start: int, stop: int) -> Iterator[list[Any]]:
        """Yields pages of the rows of `verdicts.csv` with the zero-based indices `range(start, stop)`."""
        for offset in range(start, stop, _PAGE_SIZE):
            yield self.execute_sql(
                """SELECT image_id, file, verdict, detail, time, picture, scans.model, screening
                    FROM scans JOIN views ON views.number = view WHERE scans.number BETWEEN ? AND ?
                    ORDER BY scans.number""",
                offset + 1,
                min(stop, offset + _PAGE_SIZE),
            )

    def iter_changed_people_pages(self, since_scan_count: int) -> Iterator[tuple[int, list[Any]]]:
        """Yields (page index, rows) for each page of `people.csv` that changed since the log had that many scans."""
        changed_pages = self.execute_sql(
            "SELECT DISTINCT (screening - 1) / ? FROM scans JOIN views ON views.number = view WHERE scans.number > ?",
            _PAGE_SIZE,
            since_scan_count,
        )
        for (page_index,) in changed_pages:
            offset = page_index * _PAGE_SIZE
            screenings = self._select_person_screenings("s.number BETWEEN ? AND ?", offset + 1, offset + _PAGE_SIZE)
            yield page_index, [(*row, format_timestamp(time_s), number) for row, time_s, number in screenings]

    def iter_detections_json(self) -> Iterator[str]:
        """Yields `ScanEntry.detections_json` of every scan, in order."""
        for offset in range(0, self.count_scans(), _PAGE_SIZE):
            page = self.execute_sql(
                "SELECT entries FROM boxes WHERE number BETWEEN ? AND ?", offset + 1, offset + _PAGE_SIZE
            )
            yield from (entries for (entries,) in page)

    def get_last_detections_json(self) -> str:
        """Returns the last non-empty `ScanEntry.detections_json`, or "" if there is none."""
        rows = self.execute_sql("SELECT entries FROM boxes WHERE entries != '' ORDER BY number DESC LIMIT 1")
        return rows[0][0] if rows else ""

    def count_incomplete_people(self, since_scan_count: int) -> int:
        """Returns the number of incomplete screenings that received a scan since the log had that many scans."""
        return self.execute_sql(
            f"""SELECT count(*) FROM {SCREENINGS_JOIN} WHERE v.verdict = 'INCOMPLETE' AND s.number IN
                (SELECT screening FROM scans JOIN views ON views.number = view WHERE scans.number > ?)""",
            since_scan_count,
        )[0][0]

    def _has_image_id(self, image_id: str) -> bool:
        id_key = escape_control_characters(image_id).casefold()
        return bool(self.execute_sql("SELECT 1 FROM scans WHERE id_key = ?", id_key))

    def _select_person_screenings(self, condition: str, *parameters: Any) -> list[_PersonScreening]:
        rows = self.execute_sql(
            f"""SELECT s.person, (SELECT count(*) FROM views WHERE screening = s.number), v.verdict, v.missing,
                    s.time_s, s.number
                FROM {SCREENINGS_JOIN} WHERE s.person IS NOT NULL AND {condition} ORDER BY s.number""",
            *parameters,
        )
        screenings = []
        for person, view_count, verdict, missing_json, time_s, number in rows:
            name = escape_control_characters(person)
            row = PersonRow.from_missing_views(name, view_count, verdict, json.loads(missing_json))
            screenings.append(_PersonScreening(row, time_s, number))
        return screenings

    def _select_logged_screenings(self, condition: str, *parameters: Any) -> list[LoggedScreening]:
        rows = self.execute_sql(
            f"""SELECT s.number, s.person, v.missing, path, views.name, views.time_s, modified_s, speckle_hash
                FROM {SCREENINGS_JOIN} CROSS JOIN views ON views.screening = s.number
                    CROSS JOIN scans ON scans.view = views.number
                WHERE {condition} ORDER BY s.number, views.number""",
            *parameters,
        )
        screenings: dict[int, LoggedScreening] = {}
        for number, person, missing_json, path_key, view_name, seen_s, modified_s, speckle_hash in rows:
            if number not in screenings:
                screenings[number] = LoggedScreening(number, person, is_complete=not json.loads(missing_json), scans=[])
            scan = WatchedScan(Path(os.fsdecode(path_key)), view_name, seen_s, modified_s, speckle_hash or NO_HASH)
            screenings[number].scans.append(scan)
        return list(screenings.values())


def _list_missing_views(scan: ScanEntry, assignment: PersonAssignment) -> tuple[str, ...]:
    """Returns the expected views that the screening does not cover, with `scan` added.

    If it covers all, each buffered file of the person counts as an unnamed missing view.
    """
    logged_scans = assignment.screening.scans if assignment.screening else []
    view_name_by_path = {logged.path: logged.view_name for logged in logged_scans}
    view_name_by_path[make_absolute(scan.path)] = scan.view.name
    if missing_views := find_missing_views(list_distinct_views(view_name_by_path.items()), assignment.expected_views):
        return missing_views
    unlogged_paths = set(map(make_absolute, assignment.buffered_paths)) - view_name_by_path.keys()
    return ("",) * len(unlogged_paths)


def make_absolute(file: Path) -> Path:
    """Returns the path by which the log identifies `file`. Symbolic links are not resolved."""
    return Path(os.path.abspath(file))


def _make_path_key(file: Path) -> bytes:
    return os.fsencode(make_absolute(file))
