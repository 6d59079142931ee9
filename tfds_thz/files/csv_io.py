"""CSV reading and writing, and the escaping of untrusted text for spreadsheets, terminals and line-based lists."""

import csv
import io
import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from tfds_thz.files.atomic import write_atomic

_FORMULA_PREFIXES = ("=", "+", "-", "@", "'")
"""The apostrophe is included so that `read_csv` can undo the escaping."""
_CONTROL_CHARACTER_PATTERN = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
"""C0 and C1 controls, line and paragraph separators, bidirectional controls, surrogates and noncharacters."""


def escape_control_characters(text: str) -> str:
    """Replaces control characters by backslash escapes, so that a file name cannot forge or erase an output line."""
    return _CONTROL_CHARACTER_PATTERN.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def _format_cell(value: Any) -> Any:
    if isinstance(value, str) and value.lstrip().startswith(_FORMULA_PREFIXES):
        return f"'{value}"
    if isinstance(value, float) and math.isnan(value):
        return None
    return value


def format_csv_rows(rows: Iterable[Sequence[Any]]) -> str:
    """Returns `rows` as CSV text without a header.

    NaN becomes an empty cell. A string that a spreadsheet would evaluate as a formula gets a leading apostrophe.
    """
    buffer = io.StringIO()
    csv.writer(buffer).writerows([_format_cell(value) for value in row] for row in rows)
    return buffer.getvalue()


def format_csv(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """Returns `header` and `rows` as CSV text, escaped as by `format_csv_rows`."""
    return format_csv_rows((header, *rows))


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Writes `format_csv(header, rows)` to `path` atomically."""
    write_atomic(path, format_csv(header, rows))


def read_csv(path: Path) -> list[dict[str, str]]:
    """Returns the rows of a file that `write_csv` wrote, as {column: text}, with the formula escaping removed."""
    with path.open(encoding="utf-8", newline="") as file:
        return [{column: cell.removeprefix("'") for column, cell in row.items()} for row in csv.DictReader(file)]
