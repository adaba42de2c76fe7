"""Open any source of rows as tables."""

import glob
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import polars as pl
lazy import pyarrow as pa

from tiderl._base.errors import InputError
from tiderl._base.files import prefix_errors
from tiderl.data.logged.dates import compute_natural_key
from tiderl.io.tables import databases, workbooks
from tiderl.io.tables.arrow import ArrowTable, ParquetTable
from tiderl.io.tables.csv_reader import CsvTable
from tiderl.io.tables.frames import ArrayTable, is_column
from tiderl.io.tables.headers import find_column
from tiderl.io.tables.table import PolarsTable, SourceTable


def open_tables(source: Any, expected_headings: set[str], query: str | None = None) -> list[SourceTable]:
    """Open a file, a pattern, a directory of Parquet files, a database, a frame, or a list of those.

    Args:
        expected_headings: The normalized headings by which to find the header among a file's first rows.
        query: For a database.
    """
    parts = source if isinstance(source, list | tuple) else [source]
    if not parts:
        raise InputError("the list of logs is empty.")
    if all(isinstance(part, Mapping) for part in parts) and 2 * sum(map(is_column, parts[0].values())) < len(parts[0]):
        _reject_query(query)
        return [ArrayTable.from_rows(parts)]
    tables = []
    opened_paths = set()
    for part in parts:
        if not isinstance(part, str | os.PathLike):
            tables.append(_open_object(part, query))
            continue
        for name in expand_pattern(os.fspath(part)):
            if os.path.realpath(name) not in opened_paths:
                opened_paths.add(os.path.realpath(name))
                with prefix_errors(databases.redact_password(name)):
                    tables.append(_open_name(name, expected_headings, query, unescape=True))
                    _add_partition_columns(tables[-1], name)
    return tables


def open_table(source: Any, expected_headings: set[str]) -> SourceTable:
    """Open one file or frame, with its cells as they are written. Errors do not name the file."""
    is_name = isinstance(source, str | os.PathLike)
    return _open_name(os.fspath(source), expected_headings) if is_name else _open_object(source, None)


def expand_pattern(name: str) -> list[str]:
    """List the files that a pattern matches, with week9 before week10. A file's own name is never a pattern."""
    if databases.is_database_url(name):
        return [name]
    if os.path.isdir(name):  # noqa: PTH112 (Path.is_dir raises for a name that is too long)
        pattern = f"{glob.escape(name)}/**/*.parquet"
    else:
        pattern = glob.escape(name) if os.path.lexists(name) else name
    return sorted(glob.glob(pattern, recursive=True), key=compute_natural_key) or [name]  # noqa: PTH207 (absolute)


def _open_name(name: str, expected_headings: set[str], query: str | None = None, unescape: bool = False) -> SourceTable:
    if databases.is_database_url(name):
        return databases.run_query(name, query)
    book, _, sheet = name.rpartition("#")
    has_sheet = book.lower().endswith(workbooks.SUFFIXES) and not os.path.lexists(name)
    path = Path(book if has_sheet else name).absolute()
    with path.open("rb") as file:
        signature = file.read(16)
    if signature == b"SQLite format 3\0":
        return databases.run_query(name, query)
    _reject_query(query)
    if not path.is_file():
        raise InputError("this is a pipe or a device. Save its rows to a file first.")
    table: SourceTable
    if signature and path.suffix.lower() in workbooks.SUFFIXES:
        table = workbooks.open_workbook(path, name, sheet if has_sheet else None, expected_headings)
    elif signature.startswith(b"PAR1"):
        table = ParquetTable(path, name)
    else:
        table = CsvTable(path, name, expected_headings, unescape)
    table.permissions = path.stat().st_mode
    return table


def _add_partition_columns(table: SourceTable, name: str) -> None:
    """Add a column for each directory named key=value (Hive partitioning), unless the file has that column."""
    if isinstance(table, ParquetTable | CsvTable):
        for directory in reversed(Path(name).parent.parts):
            key, separator, value = map(unquote, directory.partition("="))
            if key and separator and find_column(table.header, [key]) is None:
                table.add_constant(key, "" if value == "__HIVE_DEFAULT_PARTITION__" else value)


def _open_object(source: Any, query: str | None) -> SourceTable:
    _reject_query(query)
    if isinstance(source, pl.DataFrame | pl.LazyFrame):
        return PolarsTable(source)
    if hasattr(source, "iloc") and hasattr(source, "columns"):
        return ArrayTable.from_pandas(source)
    if hasattr(source, "__arrow_c_stream__"):
        try:
            return ArrowTable(pa.table(source))
        except pa.ArrowException as error:
            raise InputError(f"this {type(source).__name__} is no table: {str(error).splitlines()[0]}") from None
    if names := getattr(getattr(source, "dtype", None), "names", None):
        return ArrayTable.from_mapping({name: source[name] for name in names})
    if isinstance(source, Mapping):
        return ArrayTable.from_mapping(source)
    raise InputError(f"expected a file name, a dataframe or an Arrow table, but got {type(source).__name__}.")


def _reject_query(query: str | None) -> None:
    if query is not None:
        raise InputError("query applies only to a database.")
