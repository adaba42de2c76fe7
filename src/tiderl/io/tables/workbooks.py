"""A sheet of an Excel or OpenDocument workbook as a table."""

import logging
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any

import polars as pl
lazy import fastexcel

from tiderl._base.errors import InputError, describe_unknown_name, format_names, quote_name
from tiderl.io.tables.headers import MAX_HEADER_LINE, score_header
from tiderl.io.tables.table import PolarsTable

SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
logging.getLogger("fastexcel").addHandler(logging.NullHandler())  # It warns about every empty column.


class WorkbookTable(PolarsTable):
    """The rows of a sheet below its header, which is at the index `header_row`."""

    def __init__(self, book: Any, sheet: str, name: str, header_row: int, header: list[str]) -> None:
        load_sheet = partial(book.load_sheet, sheet, header_row=None, skip_rows=header_row + 1, schema_sample_rows=None)
        cells, errors = load_sheet().to_arrow_with_errors()
        self._error_cells = (
            [error.offset_position for error in errors.errors if "Error(" in error.detail] if errors else []
        )
        frame = pl.DataFrame(cells)
        if frame.is_empty():
            frame = pl.DataFrame(schema={str(index): pl.String for index in range(len(header))})
        if nullable := [column for column in frame if column.has_nulls() and column.dtype != pl.String]:
            # Among numbers, the reader takes words such as "None" for nulls. As text it keeps them, but rounds numbers.
            texts = pl.DataFrame(load_sheet(dtypes="string"))
            mixed = [column for column in nullable if texts[column.name].null_count() < column.null_count()]
            frame = frame.with_columns(
                column.cast(pl.String).str.strip_suffix(".0").fill_null(texts[column.name]) for column in mixed
            )
        super().__init__(frame, name, is_untyped=True, first_row=header_row + 2)
        self.header = header

    def require_readable(self, column_indices: Collection[int]) -> None:
        if cells := [cell for cell in self._error_cells if cell[1] in column_indices]:
            row, column = min(cells)
            raise self.build_row_error(row, f"{quote_name(self.header[column])} holds an error value, such as #N/A.")


def open_workbook(path: Path, name: str, sheet: str | None, expected_headings: set[str]) -> WorkbookTable:
    """Open the named sheet, or else the one with the most of `expected_headings`."""
    try:
        book = fastexcel.read_excel(path)
        if sheet is not None and sheet not in book.sheet_names:
            raise InputError(describe_unknown_name("sheet", sheet, book.sheet_names))
        headers = {one: _find_header(book, one, expected_headings) for one in ([sheet] if sheet else book.sheet_names)}
        scores = {one: score_header(header, expected_headings) for one, (_, header) in headers.items()}
        best = [one for one, score in scores.items() if score == max(scores.values())]
        if len(best) > 1 and scores[best[0]][1]:
            example = f"{name}#{best[0]}"
            raise InputError(f"the sheets {format_names(best)} each hold such a table. Name one, as in {example}.")
        return WorkbookTable(book, best[0], name, *headers[best[0]])
    except fastexcel.FastExcelError as error:
        raise InputError(f"the workbook cannot be read: {str(error).splitlines()[0]}") from None


def _find_header(book: Any, sheet: str, expected_headings: set[str]) -> tuple[int, list[str]]:
    """Return the header's row index and its cells."""
    top = book.load_sheet(sheet, header_row=None, skip_rows=0, n_rows=MAX_HEADER_LINE, dtypes="string")
    rows = [[cell or "" for cell in row] for row in pl.DataFrame(top).rows()] if top.width else []
    return max(enumerate(rows), key=lambda item: score_header(item[1], expected_headings), default=(0, []))
