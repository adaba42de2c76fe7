"""CSV as spreadsheets save it. Polars parses the rows; Python's reader only finds the header and locates errors."""

import csv
import mmap
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TextIO

import polars as pl

from tiderl._base.errors import InputError
from tiderl.io.tables.csv_writer import FORMULA_ESCAPE
from tiderl.io.tables.headers import MAX_HEADER_LINE, score_header
from tiderl.io.tables.table import BATCH_SIZE, SourceTable

_NOT_UTF8 = "this is not UTF-8 text. Save the file as CSV UTF-8."


class CsvTable(SourceTable):
    """Every cell is text, and rows are numbered as in a spreadsheet. `unescape` reverts `escape_formulas`."""

    separator: str

    def __init__(self, path: Path, name: str, expected_headings: set[str], unescape: bool) -> None:
        self.path = path
        with self._open_text() as file:
            start = file.read(1 << 17)
        if not start.strip():
            raise InputError("the file is empty.")
        lines = re.findall(r"[^\r\n]*(?:\r\n?|\n|$)", start)
        if "\0" in lines[0] or lines[0].startswith("\ufffd"):
            raise InputError(_NOT_UTF8)
        candidates = [
            (
                next(csv.reader(islice(lines, index, None), delimiter=separator, skipinitialspace=True), []),
                separator,
                index,
            )
            for index in range(min(len(lines), MAX_HEADER_LINE))
            for separator in ",;\t|"
        ]
        header, self.separator, self._header_line = max(
            candidates, key=lambda one: score_header(one[0], expected_headings)
        )
        super().__init__(name, is_untyped=True, first_row=self._header_line + 2)
        line_end = "\r" if "\r" in start and "\n" not in start else "\n"
        self._scan = partial(
            pl.scan_csv, path, has_header=False, eol_char=line_end, skip_lines=self._header_line, glob=False
        )
        self._line_length = len(start) / len(lines)
        self._width = max(len(header), 1)
        schema = {str(index): pl.String for index in range(self._width)}
        self._frame = self._scan(separator=self.separator, schema=schema).slice(1)
        self._has_escapes = unescape and self._has_apostrophe()
        for index, heading in enumerate(header):
            self.add_column(re.sub(FORMULA_ESCAPE, r"\1", heading) if unescape else heading, index)

    def count_rows(self) -> int:
        with self.translate_errors():
            return self._frame.select(pl.len()).collect().item()

    def estimate_row_count(self) -> int:
        return int(1.1 * self.path.stat().st_size / self._line_length)

    def _read_columns(self, source_indices: list[int], dictionary_indices: list[int]) -> Iterator[list[pl.Series]]:
        """All columns are parsed, or a row with too many cells would pass."""
        is_checked = False
        for batch in self._frame.collect_batches(chunk_size=BATCH_SIZE * 8 // max(self._width, 8)):
            if not is_checked and batch[:, -1].has_nulls():  # Polars pads a short row with nulls.
                self._reject_short_rows()
                is_checked = True
            columns = [batch.to_series(index) for index in source_indices]
            yield [_unescape_cells(column) for column in columns] if self._has_escapes else columns

    def _open_text(self) -> TextIO:
        return self.path.open(encoding="utf-8-sig", errors="replace", newline="")

    def _has_apostrophe(self) -> bool:
        with self.path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return content.find(b"'") >= 0

    def _reject_short_rows(self) -> None:
        """Python's reader is slow, so it runs only if some line has too few separators outside quotation marks."""
        lines = self._scan(schema={"line": pl.String}, separator="\0", quote_char=None, truncate_ragged_lines=True)
        unquoted = pl.col("line").str.replace_all('"[^"]*"', "x")
        is_short = unquoted.str.count_matches(self.separator, literal=True) < self._width - 1
        if not lines.select((is_short & unquoted.str.contains(r"[^\s,;|]")).any()).collect(engine="streaming").item():
            return
        with suppress(csv.Error):
            for row, cells in enumerate(self._iter_records()):
                if len(cells) < self._width and "".join(cells).strip():
                    raise self.build_row_error(row, "this row has fewer cells than the header.")

    def _iter_records(self) -> Iterator[list[str]]:
        with self._open_text() as file:
            lines = islice(file, self._header_line, None)
            next(csv.reader(lines, delimiter=self.separator), None)
            yield from csv.reader(lines, delimiter=self.separator, strict=True)

    def _explain_error(self, message: str) -> InputError:
        row = -1
        stray_quote_row = None
        try:
            for row, cells in enumerate(self._iter_records()):
                if "utf" in message and any("\ufffd" in cell for cell in cells):
                    return self.build_row_error(row, _NOT_UTF8)
                if len(cells) > self._width:
                    return self.build_row_error(row, "this row has more cells than the header.")
                if stray_quote_row is None and any(cell.count('"') % 2 for cell in cells):
                    stray_quote_row = row
        except csv.Error:
            return self.build_row_error(row + 1, "a quotation mark is not closed, or text follows it.")
        if stray_quote_row is not None:
            message = "a cell with a quotation mark must stand in quotation marks, with its own doubled."
            return self.build_row_error(stray_quote_row, message)
        return InputError(_NOT_UTF8) if "utf" in message else super()._explain_error(message)


def _unescape_cells(column: pl.Series) -> pl.Series:
    return column.str.replace(FORMULA_ESCAPE, "$1") if column.str.starts_with("'").any() else column
