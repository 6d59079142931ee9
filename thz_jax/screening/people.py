"""Groups scan files by person, and combines the verdicts of a person's views into one."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal, NamedTuple, Self

from tfds_thz.errors import InputError
from tfds_thz.names import VIEWS, find_view
from tfds_thz.scans.images import is_image
from thz_jax.inference.input_files import get_common_directory
from thz_jax.inference.result import CLEAR, VERDICTS_BY_SEVERITY, Verdict
from thz_jax.screening.options import Grouping

PersonVerdict = Verdict | Literal["INCOMPLETE"]
INCOMPLETE: PersonVerdict = "INCOMPLETE"
ExpectedViews = tuple[str, ...] | int
"""The views of a complete screening: their names, or their number if any names are accepted."""


def parse_views(text: str) -> ExpectedViews:
    """Parses the value of `--views`, such as `front,back` or `2`. Names are converted to lower case."""
    if text.isdecimal() and len(text) <= 3 and int(text) > 0:
        return int(text)
    names = tuple(name.strip().lower() for name in text.split(","))
    has_duplicates = len(set(names)) < len(names)
    if has_duplicates or not all(re.fullmatch(r"[a-z]+", name) for name in names):
        raise InputError(
            f"views must be a count from 1 to 999, or distinct alphabetic names such as front,back, got {text!r}"
        )
    return names


def find_missing_views(view_names: Sequence[str], expected_views: ExpectedViews) -> tuple[str, ...]:
    """Returns the expected views that are not among `view_names`.

    An unnamed view is "", and matches any one expected view. If there is one, or if `expected_views` is a count, it is
    unknown which views are missing, so each is returned as "".
    """
    if isinstance(expected_views, int):
        return ("",) * (expected_views - len(view_names))
    missing_views = tuple(name for name in expected_views if name not in view_names)
    if "" in view_names:
        return ("",) * (len(missing_views) - view_names.count(""))
    return missing_views


def get_scan_key(file: Path) -> Path:
    """Returns a key that is equal for one scan that was saved in two formats, such as `1.npy` and `1.png`."""
    return file.with_suffix("") if is_image(file) else file


def list_distinct_views(files: Iterable[tuple[Path, str]]) -> list[str]:
    """Returns one view name per distinct `get_scan_key`, given (path, view name) pairs."""
    view_by_scan = {get_scan_key(file): view for file, view in files}
    return list(view_by_scan.values())


def compute_person_verdict(verdicts: Iterable[Verdict], missing_views: Sequence[str]) -> PersonVerdict:
    """Returns the most severe of `verdicts`, or INCOMPLETE in place of clear if a view is missing."""
    most_severe = min(verdicts, key=VERDICTS_BY_SEVERITY.index, default=None)
    if most_severe is None or (most_severe == CLEAR and missing_views):
        return INCOMPLETE
    return most_severe


class PersonRow(NamedTuple):
    """A row of `people.csv`. The field names are its column headers, and `str()` gives the person's verdict line."""

    person: str
    views: int
    """The number of scans."""
    verdict: PersonVerdict
    missing: str
    """The missing views as text, such as "back" or "1 more view"."""

    @classmethod
    def from_missing_views(
        cls, name: str, view_count: int, verdict: PersonVerdict, missing_views: Sequence[str]
    ) -> Self:
        """Builds a row, formatting `missing_views` as returned by `find_missing_views`."""
        if "" in missing_views:
            missing_text = f"{len(missing_views)} more {_pluralize_view(len(missing_views))}"
        else:
            missing_text = " and ".join(missing_views)
        return cls(person=name, views=view_count, verdict=verdict, missing=missing_text)

    def __str__(self) -> str:
        missing_text = f", lacks {self.missing}" if self.missing else ""
        return f"person {self.person} ({self.views} {_pluralize_view(self.views)}{missing_text}): {self.verdict}"


def _pluralize_view(count: int) -> str:
    return "views" if count > 1 else "view"


class PersonGrouper:
    """Derives the person and the view from a file's path. Paths are used only for grouping, never for detection.

    Args:
      grouping: the value of `--people`.
      expected_views: the views required for each person. Their names are recognized in paths, like front and back.
      inputs: the input files and directories. View names are searched only below their common directory.
    """

    def __init__(self, grouping: Grouping, expected_views: ExpectedViews, inputs: Sequence[Path]) -> None:
        self.expected_views = expected_views
        self._grouping = grouping
        expected_names = () if isinstance(expected_views, int) else expected_views
        self._view_names = tuple(dict.fromkeys((*VIEWS, *expected_names)))
        # A view name in a parent directory, as in /srv/back_office/, does not identify a view.
        root = get_common_directory(inputs)
        self._root = root.parent if root.name.lower() in self._view_names else root

    def identify_file(self, file: Path) -> tuple[str, str]:
        """Returns the name of the person that `file` belongs to, and its view name or ""."""
        view, path_without_view = find_view(Path(os.path.relpath(file, self._root)), self._view_names)
        if self._grouping == "one":
            return "all views", view
        if self._grouping == "folders":
            return str(file.parent), view
        person_path = self._root / path_without_view
        person = str(person_path) if file.is_absolute() else os.path.relpath(person_path)
        return person, view

    def aggregate_verdicts(self, file_verdicts: Iterable[tuple[Path, Verdict]]) -> list[PersonRow]:
        """Returns one row per person, in order of first appearance, given (path, verdict) pairs."""
        scans_by_person: dict[str, list[tuple[Path, str, Verdict]]] = {}
        for file, verdict in file_verdicts:
            person, view = self.identify_file(file)
            scans_by_person.setdefault(person, []).append((file, view, verdict))
        rows = []
        for person, scans in scans_by_person.items():
            view_names = list_distinct_views((file, view) for file, view, _ in scans)
            missing_views = find_missing_views(view_names, self.expected_views)
            person_verdict = compute_person_verdict((verdict for _, _, verdict in scans), missing_views)
            rows.append(PersonRow.from_missing_views(person, len(scans), person_verdict, missing_views))
        return rows
