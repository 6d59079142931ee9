"""The CSV exports of the screening log: a plain one for programs, and one for spreadsheets."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime, tzinfo
from typing import Literal

from tfds_thz.files.csv_io import escape_control_characters, format_csv_rows
from thz_jax.screening.records import EntryRecord, RejectionRunRecord, ViewRecord

RowUnit = Literal["views", "people"]
_Row = dict[str, object]
"""The cells by column. An absent cell is empty."""
_PLAIN_COLUMNS = (
    "number",
    "id",
    "time",
    "verdict",
    "missing",
    "view",
    "view_verdict",
    "cause",
    "alarms",
    "model",
    "threshold",
    "found",
    "note",
)
_VIEW_COLUMNS = (*_PLAIN_COLUMNS, "resolution", "outcome_time", "open", "utc_offset")
_PERSON_COLUMNS = tuple(column for column in _VIEW_COLUMNS if column not in ("view", "view_verdict"))
_ROWS_PER_CHUNK = 500
_BYTE_ORDER_MARK = "\ufeff"  # without it, Excel decodes the file with the system's legacy code page
_SPREADSHEET_TIME_FORMAT = "%Y-%m-%d %H:%M:%S"  # Excel parses neither a T nor a UTC offset


def format_iso_time(time: datetime) -> str:
    """Formats `time` as ISO 8601, with milliseconds."""
    return time.isoformat(timespec="milliseconds")


def iter_plain_csv(entries: Iterable[EntryRecord]) -> Iterator[str]:
    """Yields CSV text with one row per view, and ISO 8601 times in UTC."""
    rows = (row | {"time": format_iso_time(entry.time)} for entry in entries for row in _build_view_rows(entry))
    return _iter_chunks(_PLAIN_COLUMNS, rows)


def iter_spreadsheet_csv(entries: Iterable[EntryRecord], row_unit: RowUnit, zone: tzinfo | None) -> Iterator[str]:
    """Yields CSV text with a byte order mark, local times and escaped control characters.

    Args:
      entries: the screenings and rejection runs.
      row_unit: whether a row is a view, or a whole entry.
      zone: the time zone, or None for the system's.
    """

    def generate_rows() -> Iterator[_Row]:
        for entry in entries:
            for row in _build_view_rows(entry) if row_unit == "views" else [_build_person_row(entry)]:
                yield {
                    column: escape_control_characters(cell) if isinstance(cell, str) else cell
                    for column, cell in (row | _format_local_times(entry, zone)).items()
                }

    yield _BYTE_ORDER_MARK
    yield from _iter_chunks(_VIEW_COLUMNS if row_unit == "views" else _PERSON_COLUMNS, generate_rows())


def _iter_chunks(columns: Sequence[str], rows: Iterable[_Row]) -> Iterator[str]:
    yield format_csv_rows([columns])
    for chunk in itertools.batched(rows, _ROWS_PER_CHUNK):
        yield format_csv_rows([row.get(column, "") for column in columns] for row in chunk)


def _format_local_times(entry: EntryRecord, zone: tzinfo | None) -> _Row:
    local_time = entry.time.astimezone(zone)
    cells: _Row = {"time": local_time.strftime(_SPREADSHEET_TIME_FORMAT), "utc_offset": f"UTC{local_time:%:z}"}
    if entry.outcome:
        cells["outcome_time"] = entry.outcome.time.astimezone(zone).strftime(_SPREADSHEET_TIME_FORMAT)
    return cells


def _build_entry_cells(entry: EntryRecord) -> _Row:
    """Returns the cells that all rows of `entry` share, except its times."""
    cells: _Row = {"id": entry.id, "verdict": entry.verdict, "open": _format_boolean(entry.is_open)}
    if isinstance(entry, RejectionRunRecord):
        cells["number"] = entry.display_number
        cells["cause"] = f"{entry.request_count} rejected, the last with status {entry.status}: {entry.detail}"
    else:
        cells["number"] = entry.number
        cells["missing"] = " ".join(name or "?" for name in entry.missing)
        cells["model"] = entry.model.display_name
        cells["threshold"] = entry.model.operating_point.threshold
    if outcome := entry.outcome:
        cells |= {"resolution": outcome.resolution, "found": _format_boolean(outcome.found), "note": outcome.note}
    return cells


def _build_view_rows(entry: EntryRecord) -> list[_Row]:
    """Returns one row per view, or a single row with empty view columns if there is no view."""
    cells = _build_entry_cells(entry)
    rows = [
        cells | {"view": view.name, "view_verdict": view.verdict, "cause": view.cause, "alarms": _format_alarms(view)}
        for view in entry.views
    ]
    return rows or [cells]


def _build_person_row(entry: EntryRecord) -> _Row:
    causes = " | ".join(f"{view.name or '?'}: {view.cause}" for view in entry.views if view.cause)
    alarms = " | ".join(f"{view.name or '?'}: {_format_alarms(view)}" for view in entry.views if view.alarms)
    return {"cause": causes, "alarms": alarms} | _build_entry_cells(entry)


def _format_alarms(view: ViewRecord) -> str:
    return "; ".join(
        f"{alarm.name} {alarm.score:.2f} at {[round(coordinate) for coordinate in alarm.box_xyxy]}"
        for alarm in view.alarms
    )


def _format_boolean(value: bool | None) -> str:
    return {True: "yes", False: "no", None: ""}[value]
