"""Reads and writes the people table, a CSV file of each scan's person, view, session and carried items.

The table supplies this metadata for sources whose file names do not encode it.
"""

import csv
import dataclasses
import io
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from itertools import zip_longest
from pathlib import PurePosixPath
from typing import NamedTuple

from tfds_thz.annotations.image_index import ImageIndex, index_numeric_ids, parse_path
from tfds_thz.classes import normalize_name
from tfds_thz.errors import ErrorCollector, InputError
from tfds_thz.files.sources import SourceFile
from tfds_thz.names import ScanName, strip_roboflow_suffix
from tfds_thz.records import CarriedItem, ScanRecord

PEOPLE_FILE = "people.csv"
_HEADER_PATTERNS = {
    "scan": r"(scan|image|file)(id|name|file|path)?|path|stem",
    "person": r"(person|subject|participant)(id|name)?",
    "view": r"view|side",
    "session": r"(session|screening|pass)(id)?",
    "carries": r"carries|carrier|carrying",
    "items": r"items?",
    "places": r"places?",
}
"""The accepted headers of each column, after conversion to lower case and removal of punctuation."""
_CARRIES_VALUES: dict[str, bool | None] = {
    **dict.fromkeys(("yes", "y", "true", "1"), True),
    **dict.fromkeys(("no", "n", "false", "0"), False),
    **dict.fromkeys(("", "?", "unknown"), None),
}
_INTEGER_PATTERN = re.compile(r"0*([0-9]{1,100})(?:\.0+)?")
_FORMULA_PREFIXES = ("=", "+", "-", "@")
"""A spreadsheet evaluates a cell that starts with one of these, unless an apostrophe precedes it."""
_MAX_REPORTED_IDS = 10


class _PersonRow(NamedTuple):
    subject: str
    view: str
    session: str
    carries: bool | None
    carried_items: tuple[CarriedItem, ...]


def read_people_table(
    file: SourceFile, images: ImageIndex, names_from_path: Mapping[str, ScanName], errors: ErrorCollector
) -> dict[str, ScanName]:
    """Reads a people table. All comparisons are case-insensitive.

    Args:
      file: the CSV file.
      images: the images that its rows refer to.
      names_from_path: the name parsed from each image's path, which supplies the values of empty cells.
      errors: receives the errors of individual rows, and notes.

    Returns:
      The name of each scan that the table lists, by id.

    Raises:
      InputError: if the file is not a UTF-8 CSV file with a header row.
    """
    resolver = _ScanIdResolver(images)
    rows_by_id: dict[str, _PersonRow] = {}
    canonical_subjects: dict[str, str] = {}  # the first spelling of each normalized name
    unmatched_references = []
    for cells in _read_rows(file):
        reference = cells.get("scan", "")
        with errors.collect_errors():
            image_ids = resolver.resolve_reference(reference, file.path)
            if not image_ids:
                unmatched_references.append(reference)
                continue
            subject = " ".join(cells.get("person", "").split())
            carries, carried_items = _parse_carried_items(cells, f"{file.path}: the row of {reference}", errors)
            row = _PersonRow(
                subject=canonical_subjects.setdefault(normalize_name(subject), subject),
                view=re.sub(r" (view|side)$", "", _normalize_keyword(cells.get("view", ""))),
                session=_normalize_keyword(cells.get("session", "")),
                carries=carries,
                carried_items=carried_items,
            )
            for image_id in image_ids:
                if rows_by_id.setdefault(image_id, row) != row:
                    raise InputError(f"{file.path}: has conflicting rows for {reference}")
    if unmatched_references:
        errors.notes.append(
            f"{file.path}: {len(unmatched_references)} rows match no scan; the first is {unmatched_references[0]!r}"
        )

    names = _merge_carried_items(_assign_sessions(rows_by_id, names_from_path), rows_by_id)
    missing_ids = [image_id for image_id in images.files if not names.get(image_id, names_from_path[image_id]).subject]
    if missing_ids:
        errors.add_error(
            f"{file.path}: has no person for {len(missing_ids)} scans; "
            f"add rows for {', '.join(missing_ids[:_MAX_REPORTED_IDS])}"
        )
    return names


def has_carrier_flags(file: SourceFile) -> bool:
    """Returns True if any row of a people table has a value in the `carries` column."""
    try:
        return any(cells.get("carries") for cells in _read_rows(file))
    except InputError:  # reported later, together with the source's other errors
        return False


def _parse_carried_items(
    cells: Mapping[str, str], location: str, errors: ErrorCollector
) -> tuple[bool | None, tuple[CarriedItem, ...]]:
    """Returns a row's carrier flag and items. Items are read only for a carrier, since `item` may be a row counter."""
    carries_value = _normalize_keyword(cells.get("carries", ""))
    if carries_value not in _CARRIES_VALUES:
        errors.add_error(
            f"{location} must have yes or no in the column carries, not {cells['carries']!r}; "
            "list items in the column items"
        )
    carries = _CARRIES_VALUES.get(carries_value)
    if not carries:
        return carries, ()
    item_names = _split_list_cell(cells.get("items", ""))
    body_regions = _split_list_cell(cells.get("places", ""))
    if any(item_names) and len(body_regions) not in (1, len(item_names)):
        errors.add_error(
            f"{location} has {len(item_names)} items and {len(body_regions)} places; "
            "give one place for each item, or one for all"
        )
    pairs = zip_longest(item_names, body_regions[: len(item_names)], fillvalue=body_regions[0])
    return True, tuple(CarriedItem(item_name, body_region) for item_name, body_region in pairs if item_name)


def _split_list_cell(cell: str) -> list[str]:
    return [" ".join(entry.split()) for entry in re.split(r"[,;+]", cell)]


def _read_rows(file: SourceFile) -> list[dict[str, str]]:
    """Returns the non-blank rows below the header, keyed by column.

    Spreadsheets use different delimiters, and may write a title above the header.
    """
    for delimiter in ",;\t":
        reader = csv.reader(io.StringIO(file.read_text(), newline=None), delimiter=delimiter)
        try:
            rows = [[_unescape_cell(cell) for cell in row] for row in reader]
        except csv.Error as error:
            raise InputError(f"{file.path}: not a CSV file: {error}") from None
        for row_index, row in enumerate(rows):
            columns = [_identify_column(cell) for cell in row]
            if {"scan", "person"} <= set(columns):
                # Reversed, so that the first of two equivalent columns takes precedence.
                return [
                    dict(reversed(list(zip(columns, cells, strict=False))))
                    for cells in rows[row_index + 1 :]
                    if any(cells)
                ]
    raise InputError(f"{file.path}: needs a header row, such as: scan,person,view")


def _escape_cell(cell: str) -> str:
    return f"'{cell}" if cell.startswith(_FORMULA_PREFIXES) else cell


def _unescape_cell(cell: str) -> str:
    """Strips whitespace and the apostrophe that escapes a formula."""
    if cell[1:].startswith(_FORMULA_PREFIXES):
        return cell.strip().removeprefix("'")
    return cell.strip()


def _normalize_keyword(text: str) -> str:
    """Maps variants such as `Front` and `front.`, or `01` and `1.0`, to one form."""
    keyword = normalize_name(unicodedata.normalize("NFKC", text)).removesuffix(".")
    match = _INTEGER_PATTERN.fullmatch(keyword)
    return match[1] if match else keyword


def _identify_column(header: str) -> str:
    """Returns the key of `_HEADER_PATTERNS` that `header` matches, or an empty string."""
    normalized_header = re.sub(r"[\W_]", "", header.lower())
    for column, pattern in _HEADER_PATTERNS.items():
        if re.fullmatch(pattern, normalized_header):
            return column
    return ""


class _ScanIdResolver:
    """Resolves a reference like `ImageIndex`, but also tolerates case, leading zeros and Roboflow's suffixes."""

    def __init__(self, images: ImageIndex) -> None:
        self._images = images
        self._id_by_number = index_numeric_ids(images.files)
        self._ids_by_alias: dict[str, list[str]] = {}
        for image_id in images.files:
            for alias in {image_id.casefold(), strip_roboflow_suffix(image_id).casefold()}:
                self._ids_by_alias.setdefault(alias, []).append(image_id)

    def resolve_reference(self, reference: str, table_path: PurePosixPath) -> list[str]:
        """Returns the ids that `reference` matches. One reference can match several augmented copies."""
        path = parse_path(reference)
        if not path.name:
            return []
        if image_id := self._images.resolve_path(path, table_path):
            return [image_id]
        match = _INTEGER_PATTERN.fullmatch(_normalize_keyword(reference))
        if match and int(match[1]) in self._id_by_number:
            return [self._id_by_number[int(match[1])]]
        for alias in (path, path.with_suffix(""), path.name, path.stem):
            if image_ids := self._ids_by_alias.get(str(alias).casefold()):
                return image_ids
        return []


def _assign_sessions(
    rows_by_id: Mapping[str, _PersonRow], names_from_path: Mapping[str, ScanName]
) -> dict[str, ScanName]:
    """Returns names with the subject, view and session of each row.

    A subject with at most one scan of each view has a single screening, unless the table gives a session.
    """
    subject_and_view_by_id = {
        image_id: (row.subject or names_from_path[image_id].subject, row.view or names_from_path[image_id].view)
        for image_id, row in rows_by_id.items()
    }
    view_counts = Counter(subject_and_view_by_id.values())
    rescanned_subjects = {subject for (subject, _view), count in view_counts.items() if count > 1}
    names = {}
    for image_id, (subject, view) in subject_and_view_by_id.items():
        path_name = names_from_path[image_id]
        table_session = rows_by_id[image_id].session
        if path_name.subject and table_session in ("", normalize_name(path_name.session)):
            session = path_name.session  # a name of the public dataset, whose session is already unique
        elif view and subject not in rescanned_subjects and not table_session:
            session = normalize_name(subject)
        elif table_session or path_name.session:  # prefixed, since each subject's sessions may be numbered from 1
            session = f"{normalize_name(subject)}/{table_session or normalize_name(path_name.session)}"
        else:
            session = ""
        names[image_id] = dataclasses.replace(path_name, subject=subject, view=view, session=session)
    return names


def _merge_carried_items(names: Mapping[str, ScanName], rows_by_id: Mapping[str, _PersonRow]) -> dict[str, ScanName]:
    """Applies each row's carrier flag and items to all views of its screening. A yes takes precedence over a no."""
    ids_by_screening = defaultdict(list)
    for image_id, name in names.items():
        ids_by_screening[name.session or (image_id,)].append(image_id)  # a scan without a session is its own group

    canonical_spellings: dict[str, str] = {}

    def get_canonical_spelling(text: str) -> str:
        return canonical_spellings.setdefault(normalize_name(text), text)

    merged_names = dict(names)
    for image_ids in ids_by_screening.values():
        rows = [rows_by_id[image_id] for image_id in image_ids]
        carrier_flags = [row.carries for row in rows if row.carries is not None]
        if not carrier_flags:
            continue
        all_items = [
            CarriedItem(get_canonical_spelling(item.name), get_canonical_spelling(item.body_region))
            for row in rows
            for item in row.carried_items
        ]
        table_items = list(dict.fromkeys(all_items))
        for image_id in image_ids:
            name = dataclasses.replace(names[image_id], carries=any(carrier_flags))
            path_items = list(zip((item_name for item_name, _orientation in name.items), name.places, strict=False))
            if table_items and table_items != path_items:  # otherwise the orientations from the path are kept
                name = dataclasses.replace(
                    name,
                    items=tuple((item.name, "") for item in table_items),
                    places=tuple(item.body_region for item in table_items),
                )
            merged_names[image_id] = name
    return merged_names


def format_people_table(rows: Iterable[tuple[str, ScanRecord]]) -> str:
    """Returns the CSV text that `read_people_table` reads, given each scan's image path and record."""
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow(_HEADER_PATTERNS)
    for image_path, record in rows:
        name = record.name
        cells = (
            image_path,
            name.subject,
            name.view,
            name.session.removeprefix(f"{normalize_name(name.subject)}/"),
            {True: "yes", False: "no", None: ""}[name.carries],
            "; ".join(item.name for item in record.carried_items),
            "; ".join(item.body_region for item in record.carried_items),
        )
        writer.writerow(map(_escape_cell, cells))
    return buffer.getvalue()
