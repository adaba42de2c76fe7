"""Write CSV in which no text can act as a spreadsheet formula."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

from tiderl._base.arrays import Array

_FORMULA_START = r"'*(?:\s*[-+=@]|[\t\r])"
FORMULA_ESCAPE = f"^'({_FORMULA_START})"  # matches an escaped cell, with the original start as group 1


def format_csv(headings: Sequence[str], columns: Sequence[Array]) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(_escape_cells(headings))
    cells = (column.tolist() if column.dtype.kind in "fiu" else _escape_cells(column.tolist()) for column in columns)
    writer.writerows(zip(*cells, strict=True))
    return text.getvalue()


def needs_formula_escape(cell: object) -> bool:
    return isinstance(cell, str) and re.match(rf"(?![-+][\d.]+\Z){_FORMULA_START}", cell) is not None


def escape_formulas[Cell](cells: Iterable[Cell]) -> dict[Cell, str]:
    """Map each cell that a spreadsheet would evaluate to the same text after an apostrophe."""
    return {cell: f"'{cell}" for cell in set(cells) if needs_formula_escape(cell)}


def _escape_cells(cells: Sequence[object]) -> list[object]:
    escaped = escape_formulas(cells)
    return [escaped.get(cell, cell) for cell in cells]
