"""Arrow tables and Parquet files. Only the selected columns are converted, so the others may have any type."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
lazy import pyarrow as pa
lazy import pyarrow.compute as pc
lazy import pyarrow.parquet as pq

from tiderl._base.errors import InputError, quote_name
from tiderl.io.tables.table import BATCH_SIZE, WIDTH_SAMPLE_SIZE, DictionaryCells, SourceTable


class ArrowTable(SourceTable):
    def __init__(self, table: pa.Table, name: str | None = None, is_untyped: bool = False) -> None:
        super().__init__(name, is_untyped)
        self.table = table
        for index, (heading, column) in enumerate(zip(table.column_names, table.columns, strict=True)):
            self.add_column(heading, index, _measure_width(column[:WIDTH_SAMPLE_SIZE]))

    def count_rows(self) -> int:
        return self.table.num_rows

    def _read_columns(self, source_indices: list[int], dictionary_indices: list[int]) -> Iterator[list[pl.Series]]:
        for start in range(0, self.table.num_rows, BATCH_SIZE):
            batch = self.table.slice(start, BATCH_SIZE)
            yield [convert_arrow_column(batch.column(index), batch.field(index)) for index in source_indices]


class ParquetTable(ArrowTable):
    """`table` holds only the first rows, and only if a column has lists."""

    def __init__(self, path: Path, name: str) -> None:
        self.path = path
        with translate_arrow_errors(), pq.ParquetFile(path) as file:
            self.metadata = file.metadata
            head = file.schema_arrow.empty_table()
            if any(pa.types.is_nested(field.type) for field in head.schema):
                head = pa.table(next(file.iter_batches(WIDTH_SAMPLE_SIZE), head))
        super().__init__(head, name)

    def count_rows(self) -> int:
        return self.metadata.num_rows

    def _read_columns(self, source_indices: list[int], dictionary_indices: list[int]) -> Iterator[list[Any]]:
        """Labels stay dictionary-encoded, as they are in the file, which spares hashing every cell."""
        fields = [self.table.field(index) for index in source_indices]
        labels = (self.table.field(index) for index in dictionary_indices)
        encoded = [field.name for field in labels if field.type in (pa.string(), pa.large_string())]
        with (
            translate_arrow_errors(),
            pq.ParquetFile(self.path, metadata=self.metadata, read_dictionary=encoded) as file,
            ThreadPoolExecutor(1) as executor,
        ):
            batches = file.iter_batches(4 * BATCH_SIZE, columns=[field.name for field in fields], use_threads=False)
            pending = executor.submit(next, batches, None)
            while (batch := pending.result()) is not None:
                pending = executor.submit(next, batches, None)  # It is read while this one is decoded.
                yield [
                    _wrap_dictionary(batch[field.name])
                    if field.name in encoded
                    else convert_arrow_column(batch[field.name], field)
                    for field in fields
                ]


@contextmanager
def translate_arrow_errors() -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"the table cannot be read: {str(error).partition('\n')[0]}") from None


def convert_arrow_column(column: pa.Array | pa.ChunkedArray, field: pa.Field) -> pl.Series:
    name = quote_name(field.name)
    if b"money" in (field.metadata or {}).get(b"POSTGRESQL:type", b""):
        raise InputError(f"the column {name} has the type money, whose scale is unknown. Cast it with ::numeric.")
    try:
        dtype = _find_supported_type(column.type)
        converted = pl.Series(column if dtype == column.type else column.cast(dtype))
        return converted.cast(pl.Float64) if pa.types.is_decimal256(column.type) else converted
    except pa.ArrowException, pl.exceptions.PolarsError, pl.exceptions.PanicException:
        raise InputError(f"the column {name} has the type {column.type}. Convert it to numbers or text.") from None


def _find_supported_type(dtype: pa.DataType) -> pa.DataType:
    """Replace the types that Polars cannot import."""
    if isinstance(dtype, pa.BaseExtensionType):
        return dtype.storage_type
    if pa.types.is_timestamp(dtype) and dtype.tz and dtype.tz[0] in "+-":
        return pa.timestamp(dtype.unit, "UTC")
    if pa.types.is_decimal256(dtype):
        return pa.string()
    if pa.types.is_struct(dtype):
        return pa.struct(field.with_type(_find_supported_type(field.type)) for field in dtype)
    if pa.types.is_list(dtype) or pa.types.is_large_list(dtype):
        return pa.large_list(_find_supported_type(dtype.value_type))
    return _find_supported_type(dtype.value_type) if pa.types.is_dictionary(dtype) else dtype


def _wrap_dictionary(column: pa.DictionaryArray) -> DictionaryCells:
    codes = column.indices.fill_null(len(column.dictionary)) if column.null_count else column.indices
    return DictionaryCells(np.from_dlpack(codes), [*column.dictionary.to_pylist(), None])


def _measure_width(column: pa.ChunkedArray) -> int:
    if pa.types.is_struct(column.type):
        return column.type.num_fields
    is_list = isinstance(column.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
    return (pc.max(pc.list_value_length(column)).as_py() or 1) if is_list else 0
