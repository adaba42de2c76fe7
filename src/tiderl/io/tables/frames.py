"""pandas frames, mappings of arrays and lists of rows as tables. Only the selected columns are converted."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import date
from decimal import Decimal
from numbers import Integral, Real
from typing import Any

import numpy as np
import polars as pl
lazy import pyarrow as pa

from tiderl._base.errors import InputError, quote_name
from tiderl.io.tables.arrow import convert_arrow_column
from tiderl.io.tables.table import BATCH_SIZE, SourceTable

_VECTOR = (list, tuple, np.ndarray, pl.Series)


class ArrayTable(SourceTable):
    """Named columns, each a pandas or Polars series, an array or a list."""

    def __init__(self, columns: Sequence[tuple[str, Any]]) -> None:
        super().__init__()
        if len({len(column) for _, column in columns}) > 1:
            sizes = ", ".join(f"{heading} has {len(column):,}" for heading, column in columns)
            raise InputError(f"the columns differ in length: {sizes}. Give an episode's last observation its own row.")
        self._sources: list[tuple[Any, int | None]] = []
        for heading, column in columns:
            width = _measure_width(column)
            for element in range(width) or [None]:  # Each element is converted apart, since their types may differ.
                self.add_column(f"{heading}_{element}" if width > 1 else heading, len(self._sources))
                self._sources.append((column, element))

    @staticmethod
    def from_pandas(frame: Any) -> ArrayTable:
        """The named levels of the index count as columns."""
        levels = [(level, name) for level, name in enumerate(frame.index.names) if name is not None]
        index = [(name, frame.index.get_level_values(level)) for level, name in levels if name not in frame.columns]
        columns = [*index, *frame.items()]
        return ArrayTable(
            [(" ".join(map(str, key)) if isinstance(key, tuple) else str(key), one) for key, one in columns]
        )

    @staticmethod
    def from_mapping(arrays: Mapping[Any, Any]) -> ArrayTable:
        """Columns by name, as D4RL and d3rlpy hold a data set. Scalars, mappings and images are skipped."""
        return ArrayTable([(str(key), array) for key, array in arrays.items() if is_column(array)])

    @staticmethod
    def from_rows(rows: Sequence[Mapping[Any, Any]]) -> ArrayTable:
        keys = dict.fromkeys(key for row in rows for key in row)
        return ArrayTable([(str(key), [row.get(key) for row in rows]) for key in keys])

    def count_rows(self) -> int:
        return len(self._sources[0][0]) if self._sources else 0

    def _read_columns(self, source_indices: list[int], dictionary_indices: list[int]) -> Iterator[list[pl.Series]]:
        columns = [_convert_column(self.header[index], *self._sources[index]) for index in source_indices]
        for start in range(0, self.count_rows(), BATCH_SIZE):
            yield [column.slice(start, BATCH_SIZE) for column in columns]


def is_column(value: Any) -> bool:
    is_sized = hasattr(value, "__len__") and not isinstance(value, str | bytes | Mapping)
    return is_sized and getattr(value, "ndim", 1) in (1, 2)


def _measure_width(column: Any) -> int:
    first = next(iter(column), None)
    return len(first) if isinstance(first, _VECTOR) and getattr(first, "ndim", 1) == 1 else 0


def _convert_column(heading: str, column: Any, element: int | None) -> pl.Series:
    try:
        if element is not None and getattr(column, "ndim", 1) == 2:
            column = column[:, element]
        elif element is not None:
            column = [cell[element] if isinstance(cell, _VECTOR) and element < len(cell) else None for cell in column]
        if isinstance(column, pl.Series):
            return column
        if hasattr(getattr(column, "dtype", None), "pyarrow_dtype") or hasattr(column, "null_count"):
            array = column if hasattr(column, "null_count") else pa.array(column)
            return convert_arrow_column(array, pa.field(heading, array.type))
        if hasattr(column, "factorize") and not (isinstance(column.dtype, np.dtype) and column.dtype.kind in "biuf"):
            return _convert_pandas_column(column)
        return _convert_array(np.asarray(column) if hasattr(column, "dtype") else list(column))
    except InputError:
        raise
    except (TypeError, ValueError, OverflowError, pl.exceptions.PolarsError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"the column {quote_name(heading)} cannot be read as numbers or text: {cause}") from None


def _convert_array(array: Any) -> pl.Series:
    if isinstance(array, list) and array and isinstance(array[0], np.datetime64 | np.timedelta64):
        array = np.array(array)
    if isinstance(array, list) or array.dtype == object:
        return pl.Series(list(array), strict=False)
    return pl.Series(array.astype(f"{array.dtype.kind}8[us]") if array.dtype.kind in "mM" else array)


def _convert_pandas_column(column: Any) -> pl.Series:
    """Convert the distinct values, which works for every pandas type."""
    try:
        codes, distinct = column.factorize()
    except TypeError:  # The cells cannot be hashed.
        codes, distinct = column.map(str).factorize()
    if distinct.dtype.kind == "M":
        values = pl.Series((distinct.tz_convert(None) if distinct.tz else distinct).to_numpy("datetime64[us]"))
    elif distinct.dtype.kind == "m":
        values = pl.Series(distinct.total_seconds().to_numpy())
    else:
        values = _convert_objects(list(distinct))
    return values.gather(pl.Series(codes).replace(-1, None))


def _convert_objects(values: list[Any]) -> pl.Series:
    if all(isinstance(value, bool | np.bool_) for value in values):
        return pl.Series([bool(value) for value in values], dtype=pl.Boolean)
    if all(isinstance(value, Integral) and abs(int(value)) < 2**63 for value in values):
        return pl.Series([int(value) for value in values])
    if all(isinstance(value, Real | Decimal) and abs(float(value)) < 2**53 for value in values):
        return pl.Series([float(value) for value in values])
    if all(isinstance(value, bytes) for value in values) or all(type(value) is date for value in values):
        return pl.Series(values)
    return pl.Series([str(value) for value in values])
