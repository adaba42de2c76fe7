"""A table as arrays of numbers and label indices, with errors that name the row and the cell."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tiderl._base import limits
from tiderl._base.arrays import Array
from tiderl._base.errors import InputError
from tiderl.core.model.spaces import Names, index_names
from tiderl.data.logged.rows import MISSING
from tiderl.io.tables import cells
from tiderl.io.tables.headers import ColumnSpec, match_columns, normalize_heading
from tiderl.io.tables.sources import open_table
from tiderl.io.tables.table import SourceTable

__all__ = ["MISSING", "DecodedTable", "decode_table", "has_columns"]

NO_ROWS_MESSAGE = "there are no rows below the header."


@dataclass
class DecodedTable:
    """The non-empty rows of a table or of one batch.

    Attributes:
        values: By column name. An empty number is NaN, an invalid one is infinite, and an empty label is MISSING.
        labels: By name, for the columns of labels.
        column_indices: Each column's index in `table`.
        row_indices: Each row's index in `table`.
    """

    values: dict[str, Array]
    labels: dict[str, list[str]]
    table: SourceTable
    column_indices: dict[str, int]
    row_indices: Array

    def __contains__(self, name: str) -> bool:
        return name in self.values

    def check_rows(self, is_valid: Array, name: str, message: str) -> None:
        """Raise for the first invalid row. In `message`, {} stands for its cell in the column `name`."""
        if not is_valid.all():
            raise self.build_row_error(int(is_valid.argmin()), message, name)

    def build_row_error(self, row: int, message: str, name: str | None = None) -> InputError:
        column_index = None if name is None else self.column_indices[name]
        return self.table.build_row_error(int(self.row_indices[row]), message, column_index)

    def get_numbers(self, name: str, optional: bool | Array = False) -> Array:
        """Return a column of finite numbers, with NaN for an empty cell where it is `optional`."""
        values = self.values[name]
        if len(values) and not max(-values.min(), values.max()) < 1e100:
            self.check_rows(optional | ~np.isnan(values), name, f"the {name} is empty.")
            hint = "Write a finite number, without units or thousands separators."
            self.check_rows(~(np.abs(values) >= 1e100), name, f"cannot read {{}} as the {name}. {hint}")
        return values

    def get_required_codes(self, name: str) -> Array:
        self.check_rows(self.values[name] != MISSING, name, f"the {name} is empty.")
        return self.values[name]

    def get_label_indices(self, name: str, names: Names, optional: bool = False) -> Array:
        """Return a column of labels as indices into `names`."""
        indices = index_names(names)
        mapping = np.array([*(indices[label] for label in self.labels[name]), MISSING], np.int32)
        return mapping[self.values[name] if optional else self.get_required_codes(name)]

    def get_flags(self, name: str, size: int) -> Array:
        """Return a Boolean column. An empty cell or a missing column is false."""
        if name not in self:
            return np.zeros(size, bool)
        flags = self.values[name]
        if name in self.labels:
            flags = np.array([*map(cells.parse_flag, self.labels[name]), 0], np.int8)[flags]
        self.check_rows(flags != cells.INVALID_FLAG, name, f"{name} must be TRUE, FALSE, 1 or 0, not {{}}.")
        return flags > 0

    def list_labels(self, name: str) -> Names:
        """List a column's labels in order of first occurrence."""
        codes = self.values[name]
        run_codes = codes[np.diff(codes, prepend=MISSING) != 0]
        distinct, first_indices = np.unique(run_codes[run_codes != MISSING], return_index=True)
        return tuple(self.labels[name][code] for code in distinct[np.argsort(first_indices)])

    def filter_rows(self, mask: Array) -> None:
        if not mask.all():
            self.values = {name: column[mask] for name, column in self.values.items()}
            self.row_indices = self.row_indices[mask]


def _open_with_columns(source: Any, columns: Mapping[str, ColumnSpec]) -> SourceTable:
    aliases = (alias for name, column in columns.items() for alias in (name, *column.aliases))
    return open_table(source, set(map(normalize_heading, aliases)))


def has_columns(source: Any, columns: Mapping[str, ColumnSpec]) -> bool:
    """Return whether a table can be opened and has the required columns. Only its header is read."""
    try:
        match_columns(_open_with_columns(source, columns).header, columns)
    except InputError, OSError:
        return False
    return True


def decode_table(source: Any, columns: Mapping[str, ColumnSpec]) -> DecodedTable:
    """Read these columns of one file or frame. Labels keep their spelling."""
    table = _open_with_columns(source, columns)
    indices = match_columns(table.header, columns)
    table.require_readable(indices.values())
    numbers = {name: cells.NumberReader(table.separator) for name in indices if columns[name].kind == "number"}
    labels = {name: cells.LabelReader(as_values=False) for name in indices if name not in numbers}
    parts: dict[str, list[Array]] = {name: [] for name in indices}
    row_count = 0
    for batch in table.iter_batches(indices.values()):
        for name, index in indices.items():
            column = batch[index]
            if name in numbers:
                parts[name].append(numbers[name].read_numbers(column))
            else:  # pandas turns integers into floats as soon as one is missing.
                text = cells.convert_to_text(column).str.strip_suffix(".0") if column.dtype.is_float() else column
                parts[name] += labels[name].read_labels([text])
        row_count += len(column)
        limits.require_within("rows", row_count, limits.LOG_ROWS)
    if not row_count:
        raise InputError(NO_ROWS_MESSAGE)
    values = {name: np.concatenate(part) for name, part in parts.items()}
    label_lists = {name: reader.labels for name, reader in labels.items()}
    decoded = DecodedTable(values, label_lists, table, indices, np.arange(row_count))
    is_filled = [~np.isnan(column) if name in numbers else column != MISSING for name, column in values.items()]
    decoded.filter_rows(np.any(is_filled, axis=0))
    if not len(decoded.row_indices):
        raise InputError(NO_ROWS_MESSAGE)
    return decoded
