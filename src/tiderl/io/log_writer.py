"""Write a log or a table of assignments."""

from pathlib import Path

import polars as pl

from tiderl._base.files import FilePath, write_atomically
from tiderl.io.tables.csv_writer import escape_formulas


def save_log(log: pl.DataFrame, path: FilePath, mode: int = 0o666) -> None:
    """Write Parquet, or CSV in which text that a spreadsheet would evaluate follows an apostrophe."""
    with write_atomically(path, mode=mode) as temporary:
        if Path(path).suffix.lower() == ".parquet":
            log.write_parquet(temporary)
        else:
            escape_frame(log).write_csv(temporary)


def escape_frame(frame: pl.DataFrame) -> pl.DataFrame:
    """Apply `escape_formulas` to the headings and the text cells."""
    texts = (column for column in frame if column.dtype in (pl.String, pl.Categorical, pl.Enum))
    return frame.with_columns(map(_escape_column, texts)).rename(escape_formulas(frame.columns))


def _escape_column(column: pl.Series) -> pl.Series:
    distinct = column.unique().cast(pl.String)
    escaped = escape_formulas(distinct.filter(distinct.str.contains(r"^[-+=@'\s]")))
    return column.cast(pl.String).replace(escaped) if escaped else column
