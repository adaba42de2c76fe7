"""One table of any source, read in batches, with errors that name the row and the cell."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import polars as pl

from tiderl._base.arrays import Array
from tiderl._base.errors import InputError, quote_name
from tiderl._base.files import prefix_errors

BATCH_SIZE = 1 << 17  # rows
WIDTH_SAMPLE_SIZE = 1000  # rows, from which the length of a column of lists is taken


class DictionaryCells(NamedTuple):
    """A dictionary-encoded column of text. Some `values` may be unused."""

    codes: Array
    values: list[str | None]


Batch = dict[int, pl.Series]


class SourceTable(ABC):
    """A column of vectors, as RL tools write them, counts as one column for each element.

    Attributes:
        name: What error messages call it.
        is_untyped: Whether text may spell a number or a date, since the source has no types of its own.
        first_row: The number that error messages give the first row of data.
        separator: That of a CSV file.
        permissions: The permission bits of its file.
    """

    separator: str | None = None
    permissions = 0o777

    def __init__(self, name: str | None = None, is_untyped: bool = False, first_row: int = 1) -> None:
        self.name = name
        self.is_untyped = is_untyped
        self.first_row = first_row
        self.header: list[str] = []
        self._elements: list[tuple[int, int | None]] = []
        self._constants: list[str] = []

    def add_column(self, heading: str, source_index: int, width: int = 0) -> None:
        """Add a column of the source, which holds vectors of length `width` unless that is 0."""
        self.header += [heading] if width <= 1 else [f"{heading}_{element}" for element in range(width)]
        self._elements += [(source_index, element if width else None) for element in range(max(width, 1))]

    def add_constant(self, heading: str, value: str) -> None:
        self.header.append(heading)
        self._constants.append(value)

    @abstractmethod
    def count_rows(self) -> int: ...

    def estimate_row_count(self) -> int:
        """Return about the number of rows, rather too many than too few, without reading them."""
        return self.count_rows()

    @abstractmethod
    def _read_columns(self, source_indices: list[int], dictionary_indices: list[int]) -> Iterator[list[Any]]:
        """Yield batches of the source's columns. Those in `dictionary_indices` may be `DictionaryCells`."""

    def require_readable(self, column_indices: Collection[int]) -> None:  # noqa: B027 (most sources need no check)
        """Refuse cells that the source marks as errors, and which `iter_batches` gives as null."""

    def iter_batches(self, column_indices: Collection[int], label_indices: Collection[int] = ()) -> Iterator[Batch]:
        """Yield the columns by index, some rows at a time. Those in `label_indices` may be `DictionaryCells`."""
        stored = {index: self._elements[index] for index in column_indices if index < len(self._elements)}
        constants = {index: self._constants[index - len(self._elements)] for index in set(column_indices) - set(stored)}
        source_indices = sorted({source for source, _ in stored.values()}) or [0]
        encodable = [stored[index][0] for index in label_indices if index in stored and stored[index][1] is None]
        with self.translate_errors():
            for columns in self._read_columns(source_indices, encodable):
                if size := count_cells(columns[0]):
                    by_source = dict(zip(source_indices, columns, strict=True))
                    batch = {
                        index: _get_element(by_source[source], element) for index, (source, element) in stored.items()
                    }
                    yield batch | {index: pl.repeat(value, size, eager=True) for index, value in constants.items()}

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
            raise self._explain_error(str(error)) from None

    def _explain_error(self, message: str) -> InputError:
        return InputError(f"the table cannot be read: {message.partition('\n')[0]}")

    @contextmanager
    def prefix_errors(self) -> Iterator[None]:
        with nullcontext() if self.name is None else prefix_errors(self.name), self.translate_errors():
            yield

    def build_row_error(self, row: int, message: str, column_index: int | None = None) -> InputError:
        """Build an error about a row of data, counted from 0. In `message`, {} stands for the cell."""
        if column_index is not None and "{}" in message:
            message = message.replace("{}", quote_name(self._read_cell(row, column_index)))
        return InputError(f"row {row + self.first_row}: {message}")

    def _read_cell(self, row: int, column_index: int) -> object:
        for batch in self.iter_batches([column_index]):
            if row < len(batch[column_index]):
                break
            row -= len(batch[column_index])
        return batch[column_index][row]


def count_cells(column: pl.Series | DictionaryCells) -> int:
    return len(column.codes if isinstance(column, DictionaryCells) else column)


def _get_element(column: pl.Series, element: int | None) -> pl.Series:
    if element is None:
        return column.ext.storage() if isinstance(getattr(column, "dtype", None), pl.BaseExtension) else column
    if column.dtype == pl.Struct:
        return column.struct[element]
    return column.arr.get(element) if column.dtype == pl.Array else column.list.get(element, null_on_oob=True)


class PolarsTable(SourceTable):
    def __init__(
        self, frame: pl.DataFrame | pl.LazyFrame, name: str | None = None, is_untyped: bool = False, first_row: int = 1
    ) -> None:
        super().__init__(name, is_untyped, first_row)
        self.frame = frame
        with self.translate_errors():
            for index, (heading, dtype) in enumerate(frame.collect_schema().items()):
                self.add_column(heading, index, self._measure_width(index, dtype))

    def _measure_width(self, index: int, dtype: pl.DataType) -> int:
        if isinstance(dtype, pl.List):
            lengths = self.frame.lazy().head(WIDTH_SAMPLE_SIZE).select(pl.nth(index).list.len().max())
            return lengths.collect().item() or 1
        return len(dtype.fields) if isinstance(dtype, pl.Struct) else dtype.size if isinstance(dtype, pl.Array) else 0

    def count_rows(self) -> int:
        with self.translate_errors():
            return self.frame.lazy().select(pl.len()).collect().item()

    def _read_columns(self, source_indices: list[int], dictionary_indices: list[int]) -> Iterator[list[pl.Series]]:
        selected = self.frame.select(pl.nth(source_indices))
        if isinstance(selected, pl.LazyFrame):
            return (batch.get_columns() for batch in selected.collect_batches(chunk_size=BATCH_SIZE))
        return (batch.get_columns() for batch in selected.iter_slices(BATCH_SIZE))
