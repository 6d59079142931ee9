"""Formats a table as Markdown or LaTeX. Cells are escaped, so that user-supplied names are never read as markup."""

import dataclasses
import re

from thz_jax.report.page import Table

# An underscore inside a word, as in a config field's name, is not Markdown syntax and needs no escape.
_MARKDOWN_SPECIAL_CHARACTER = re.compile(r"[\\|<>*`\[\]&~$]|(?<![^\W_])_|_(?![^\W_])")
_LATEX_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}"}
    | {"±": r"$\pm$", "Δ": r"$\Delta$", "×": r"$\times$", "–": "--"}
)
_MINUS_SIGN = re.compile(r"(?:^|(?<=[ (]))-(?=\d)")


def _escape_markdown(text: str) -> str:
    return _MARKDOWN_SPECIAL_CHARACTER.sub(r"\\\g<0>", text)


def _escape_latex(text: str) -> str:
    return _MINUS_SIGN.sub("$-$", text.translate(_LATEX_ESCAPES))


def format_markdown(table: Table) -> str:
    """Returns `table` as a Markdown table."""
    header, *rows = ([_escape_markdown(text) for text in row] for row in table.format_cells())
    return dataclasses.replace(table, header=header, rows=rows).to_text() + "\n"


def format_latex(table: Table) -> str:
    """Returns `table` as a LaTeX tabular that needs the booktabs package."""
    header, *rows = (" & ".join(map(_escape_latex, row)) + r" \\" for row in table.format_cells())
    begin = r"\begin{tabular}{l" + "r" * (len(table.header) - 1) + "}"
    return "\n".join([begin, r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}", ""])
