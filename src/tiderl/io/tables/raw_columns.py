"""Read raw columns, such as features, and infer the types of those that a file holds as text."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import polars as pl

from tiderl._base.arrays import Array
from tiderl._base.errors import InputError, quote_name
from tiderl._base.progress import Progress, ignore_progress
from tiderl.data.logged.labels import ColumnType
from tiderl.io.tables import cells
from tiderl.io.tables.decoded_table import NO_ROWS_MESSAGE
from tiderl.io.tables.decoding.times import parse_dates
from tiderl.io.tables.headers import normalize_heading
from tiderl.io.tables.sources import open_tables
from tiderl.io.tables.table import SourceTable

# These count as empty among numbers, Booleans and dates. In a column of text they are values.
_MISSING_WORDS = ["", "na", "n/a", "n.a.", "#n/a", "nan", "nat", "null", "none", "unknown", "-", "?", "\\n"]
_MISSING_WORDS += ["inf", "-inf", "infinity", "-infinity", "#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"]
_BOOLEANS = {"true": True, "false": False}


def read_frame(source: Any, query: str | None = None, text_columns: Collection[str] = ()) -> pl.DataFrame:
    """Read all columns of anything that `read_log` takes. Typed columns keep their types.

    Text from a source without types becomes numbers, Booleans or dates where a whole column allows it, except in
    `text_columns`.
    """
    if isinstance(source, pl.DataFrame) and query is None:
        return source
    text_headings = set(map(normalize_heading, text_columns))
    tables = open_tables(source, text_headings, query)
    frames = []
    for table in tables:
        with table.prefix_errors():
            headings = [heading.strip() for heading in table.header]
            if repeated := next((one for one in headings if one and headings.count(one) > 1), None):
                raise InputError(f"two columns are called {quote_name(repeated)}.")
            frame = read_columns(table, {heading: index for index, heading in enumerate(headings) if heading})
            if frame.is_empty():
                raise InputError(NO_ROWS_MESSAGE)
            frames.append(frame.filter(~pl.all_horizontal(pl.all().is_null())) if table.is_untyped else frame)
    frame = pl.concat(frames, how="diagonal_relaxed")
    if not any(table.is_untyped for table in tables):
        return frame
    texts = [one for one in frame if one.dtype == pl.String and normalize_heading(one.name) not in text_headings]
    return frame.with_columns(_infer_column(column, tables[0].separator, None).alias(column.name) for column in texts)


def read_columns(
    table: SourceTable, indices: Mapping[str, int], rows: Array | None = None, report_rows: Progress = ignore_progress
) -> pl.DataFrame:
    """Read the columns at `indices` under their keys, for all rows or for the sorted row indices `rows`."""
    parts = []
    start = 0
    for batch in table.iter_batches(indices.values()):
        frame = pl.DataFrame({name: batch[index] for name, index in indices.items()})
        stop = start + len(frame)
        parts.append(frame if rows is None else frame[rows[slice(*np.searchsorted(rows, [start, stop]))] - start])
        start = stop
        report_rows(start)
    frame = pl.concat(parts, how="vertical_relaxed") if parts else pl.DataFrame()
    return frame.with_columns(
        cells.convert_to_text(one).alias(one.name) for one in frame if one.dtype in (pl.Binary, pl.Object)
    )


def convert_columns(
    frame: pl.DataFrame, table: SourceTable, rows: Array, types: dict[str, ColumnType], day_first: bool | None
) -> pl.DataFrame:
    """Give each column its type in `types`, which is extended by the columns that are not in it and not empty."""
    converted = []
    for column in frame:
        expected = types.get(column.name)
        values = _normalize_column(column)
        if expected == "text":
            values = cells.convert_to_text(values)
        elif values.dtype == pl.String and (expected is not None or table.is_untyped):
            text = values
            values = _infer_column(text, table.separator, day_first)
            kind: ColumnType | None = expected or (
                "number" if values.dtype == pl.String and _has_measurements(text) else None
            )
            if kind is not None and _get_column_type(values) not in (kind, None):
                values, is_invalid = _parse_text(text, kind, table.separator, day_first)
                if is_invalid.any():
                    row = int(is_invalid.arg_max() or 0)
                    message = f"{quote_name(column.name)} holds {kind}s, but this cell is {quote_name(text[row])}."
                    raise table.build_row_error(int(rows[row]), f"{message} Correct it, or leave it empty.")
        kind = _get_column_type(values)
        if (
            kind is not None
            and types.setdefault(column.name, kind) != kind
            and {kind, expected} != {"number", "boolean"}
        ):
            raise InputError(f"the column {quote_name(column.name)} holds {kind}s, but until now it held {expected}s.")
        converted.append((values if kind else pl.repeat(None, len(values), eager=True)).alias(column.name))
    return pl.DataFrame(converted)


def _normalize_column(column: pl.Series) -> pl.Series:
    """Convert to a type that can be concatenated across logs."""
    dtype = column.dtype
    if dtype == pl.Duration:
        return column.dt.total_microseconds() / 1e6
    if isinstance(dtype, pl.Datetime):
        return column.dt.epoch("us").cast(pl.Datetime("us"))
    if dtype.is_numeric():
        return column.cast(pl.Int64, strict=False) if dtype.is_integer() else column.cast(pl.Float64).fill_nan(None)
    return column if dtype in (pl.Boolean, pl.Date, pl.Null) else cells.convert_to_text(column)


def _get_column_type(column: pl.Series) -> ColumnType | None:
    if column.null_count() == len(column):
        return None
    if column.dtype == pl.Boolean:
        return "boolean"
    return "number" if column.dtype.is_numeric() else "date" if column.dtype.is_temporal() else "text"


def _infer_column(text: pl.Series, separator: str | None, day_first: bool | None) -> pl.Series:
    """Return the first type that parses all cells, or else the stripped text. Codes such as 007 stay text."""
    text = text.str.strip_chars().str.strip_chars(cells.INVISIBLE)
    if not text.str.contains(r"^(0\d+|-?\d{19,})$").any():
        for kind in ("number", "boolean", "date"):
            if not _parse_text(text.head(20), kind, separator, day_first, is_probe=True)[1].any():
                values, is_invalid = _parse_text(text, kind, separator, day_first)
                if not is_invalid.any():
                    return values
    return text.replace("", None)


def _has_measurements(text: pl.Series) -> bool:
    """Return whether nearly all distinct cells are decimal numbers, so that the others are errors, not categories."""
    distinct = text.unique()
    return len(distinct) > 20 and distinct.str.contains(r"^\s*-?[\d.,]*[.,]\d+\s*$").sum() > 0.8 * len(distinct)


def _parse_text(
    text: pl.Series, kind: ColumnType, separator: str | None, day_first: bool | None, is_probe: bool = False
) -> tuple[pl.Series, pl.Series]:
    """Return the values and a mask of the invalid cells. `is_probe` accepts what further cells may disambiguate."""
    if kind == "number" and (integers := text.cast(pl.Int64, strict=False)).null_count() == text.null_count():
        return integers, pl.repeat(False, len(text), eager=True)
    text = text.str.strip_chars()
    text = text.set(text.str.to_lowercase().is_in(_MISSING_WORDS).fill_null(False), None)
    if kind == "boolean":
        values = text.str.to_lowercase().replace_strict(_BOOLEANS, default=None, return_dtype=pl.Boolean)
    elif is_probe:
        values = text.set(~text.str.contains(r"\d").fill_null(True), None)
    elif kind == "number":
        values = pl.Series(cells.NumberReader(separator).read_numbers(text)).replace([np.nan, np.inf, -np.inf], None)
    else:
        values = parse_dates(text, day_first)
    return values, values.is_null() & text.is_not_null()
