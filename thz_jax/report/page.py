"""The building blocks of a report (cells, tables, figures, sections) and their rendering as HTML, text and CSV."""

import base64
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import jinja2

from tfds_thz.classes import get_display_names
from tfds_thz.files.csv_io import format_csv
from tfds_thz.files.output import OutputDirectory
from thz_jax.metrics.bootstrap import Estimate

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("thz_jax.report", "."),
    autoescape=True,
    trim_blocks=True,
    undefined=jinja2.StrictUndefined,
)
_UNDEFINED_TEXT = "–"


class Difference(Estimate):
    """An estimate that is displayed with its sign."""


class DisplayText(str):
    """A table cell or header whose displayed text differs from its CSV key.

    The string's value is the key, which programs depend on. Pages, the terminal, Markdown and LaTeX show `display`.
    """

    display: str

    def __new__(cls, key: str, display: str) -> Self:
        text = super().__new__(cls, key)
        text.display = display
        return text


def make_class_cells(classes: Sequence[str]) -> dict[str, DisplayText]:
    """Returns a cell for each class: the annotated name ("KK") in CSV, the full one ("kitchen knife (KK)") on pages."""
    display_names = get_display_names(classes)
    return {name: DisplayText(name, display) for name, display in zip(classes, display_names, strict=True)}


def format_cell_parts(cell: object) -> tuple[str, str]:
    """Returns the text of a cell and the text of its confidence interval, which is empty if it has none.

    Floats and estimates are fractions, and are formatted in percent.
    """
    if isinstance(cell, Estimate):
        if math.isnan(cell.value):
            return _UNDEFINED_TEXT, ""
        low, high = cell.interval
        if isinstance(cell, Difference):
            return f"{100 * cell.value:+.1f}", f"{100 * low:+.1f} to {100 * high:+.1f}"
        return f"{100 * cell.value:.1f}", f"{100 * low:.1f}–{100 * high:.1f}"
    if isinstance(cell, float):
        return (_UNDEFINED_TEXT if math.isnan(cell) else f"{100 * cell:.1f}"), ""
    if isinstance(cell, DisplayText):
        return cell.display, ""
    return str(cell), ""


def format_cell(cell: object) -> str:
    """Returns the text of a cell, followed by its confidence interval in parentheses if it has one."""
    text, interval = format_cell_parts(cell)
    return f"{text} ({interval})" if interval else text


@dataclass(frozen=True)
class Table:
    """A table whose cells are formatted by `format_cell_parts`."""

    name: str
    """The stem of its files under tables/."""
    header: Sequence[str]
    rows: Sequence[Sequence[Any]]
    caption: str = ""
    is_prose: bool = False
    """Whether the cells are mostly text, and so left-aligned."""
    is_matrix: bool = False
    """Whether it is a square matrix of counts, with a marked diagonal, and rotated headers on a narrow screen."""

    @property
    def csv_path(self) -> str:
        """The path of the CSV file, relative to the output directory."""
        return f"tables/{self.name}.csv"

    def format_cells(self) -> list[list[str]]:
        """Returns the displayed text of the header and of each row."""
        return [[format_cell(cell) for cell in row] for row in (self.header, *self.rows)]

    def to_text(self) -> str:
        """Returns a Markdown table with aligned columns, for a terminal. Cells are not escaped."""
        header, *rows = self.format_cells()
        widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
        separator = ["-" * width for width in widths]
        return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in (header, separator, *rows))

    def to_csv(self) -> str:
        """Returns CSV with rates in percent. A column NAME of estimates is followed by "NAME low" and "NAME high"."""
        has_intervals = [
            any(isinstance(row[index], Estimate) for row in self.rows) for index in range(len(self.header))
        ]
        header = []
        for name, has_interval in zip(self.header, has_intervals, strict=True):
            header += [name, f"{name} low", f"{name} high"] if has_interval else [name]
        rows = []
        for row in self.rows:
            values: list[Any] = []
            for cell, has_interval in zip(row, has_intervals, strict=False):
                if isinstance(cell, Estimate):
                    values += [cell.value, *cell.interval]
                else:
                    values += [cell, None, None] if has_interval else [cell]
            rows.append([round(100 * value, 3) if isinstance(value, float) else value for value in values])
        return format_csv(header, rows)


class Figure(NamedTuple):
    """An encoded chart or image with its caption."""

    name: str
    """The stem of its file under figures/."""
    content: bytes
    caption: str
    media_type: str = "image/svg+xml"

    @property
    def data_uri(self) -> str:
        return f"data:{self.media_type};base64,{base64.b64encode(self.content).decode()}"


@dataclass(frozen=True)
class Section:
    title: str
    paragraphs: Sequence[str] = ()
    tables: Sequence[Table] = ()
    figures: Sequence[Figure] = ()


@dataclass(frozen=True)
class Page:
    """A self-contained HTML page. From the top: warning, title, summary, tiles, description, sections."""

    title: str
    description: str
    sections: Sequence[Section]
    warning: str = ""
    summary: Sequence[str] = ()
    """The main results, as paragraphs of plain text."""
    tiles: Sequence[tuple[str, Estimate]] = ()
    """The title and value of each metric that is displayed in large type."""
    has_thumbnails: bool = False
    """Whether the figures are laid out as a grid of small images."""

    @property
    def tables(self) -> list[Table]:
        return [table for section in self.sections for table in section.tables]

    def render_html(self) -> str:
        return _TEMPLATES.get_template("page.html").render(page=self, format_cell_parts=format_cell_parts)

    def save(self, output: OutputDirectory, file_name: str) -> Path:
        """Writes the page, its tables as tables/NAME.csv and its figures as figures/NAME.svg. Returns its path."""
        for section in self.sections:
            for table in section.tables:
                output.write(table.csv_path, table.to_csv())
            for figure in section.figures:
                output.write(f"figures/{figure.name}.svg", figure.content)
        return output.write(file_name, self.render_html())
