"""Named tuples of equally long arrays. A constant column is a zero-stride view, which takes no memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tiderl._base.arrays import Array, make_read_only


def make_constant(value: Any, size: int, dtype: Any = None) -> Array:
    return np.ndarray(size, (element := np.array([value], dtype)).dtype, make_read_only(element), strides=(0,))


def is_constant(column: Array) -> bool:
    return column.strides == (0,) and len(column) > 0


def to_kernel_column(column: Array) -> Array:
    """Return a contiguous read-only array, so that a kernel compiles once. A constant column has length 1."""
    return make_read_only(np.ascontiguousarray(column[:1] if is_constant(column) else column))


def take_rows[Columns: tuple[Array, ...]](columns: Columns, selection: Array | slice) -> Columns:
    """Select rows by a slice, a mask or indices."""
    if isinstance(selection, slice):
        return type(columns)(*(column[selection] for column in columns))
    indices = np.flatnonzero(selection) if selection.dtype == bool else selection
    return type(columns)(
        *(make_constant(column[0], len(indices)) if is_constant(column) else column.take(indices) for column in columns)
    )


def concatenate_rows[Columns: tuple[Array, ...]](parts: Sequence[Columns]) -> Columns:
    filled = [part for part in parts if len(part[0])] or parts[:1]
    if len(filled) == 1:
        return filled[0]
    return type(parts[0])(*map(_concatenate_column, zip(*filled, strict=True)))


def _concatenate_column(parts: Sequence[Array]) -> Array:
    if _have_same_constant(parts):
        return make_constant(parts[0][0], sum(map(len, parts)))
    return np.concatenate(parts)


class RowBuffer[Columns: tuple[Array, ...]]:
    """Concatenates batches as they come. Each batch's memory is then reused, which halves the page faults."""

    def __init__(self, first: Columns, capacity: int) -> None:
        self.size = 0
        self._type = type(first)
        self._columns = [make_constant(column[0], max(capacity, 1)) for column in first]
        self.append_rows(first)

    def append_rows(self, rows: Columns) -> None:
        start, self.size = self.size, self.size + len(rows[0])
        for index, (stored, column) in enumerate(zip(self._columns, rows, strict=True)):
            capacity = len(stored) if self.size <= len(stored) else 2 * self.size
            if _have_same_constant([stored, column]):
                self._columns[index] = make_constant(stored[0], capacity)
                continue
            if is_constant(stored) or capacity > len(stored):
                self._columns[index] = np.empty(capacity, stored.dtype)
                self._columns[index][:start] = stored[:start]
            self._columns[index][start : self.size] = column

    @property
    def rows(self) -> Columns:
        return self._type(*(column[: self.size] for column in self._columns))


def _have_same_constant(columns: Sequence[Array]) -> bool:
    return all(map(is_constant, columns)) and len({column[:1].tobytes() for column in columns}) == 1


def remap_indices(indices: Array, mapping: Array) -> Array:
    """Return `mapping[indices]` as int32, where −1 stays −1."""
    if (mapping == np.arange(len(mapping))).all():
        return indices
    extended = np.append(mapping, -1).astype(np.int32)
    return make_constant(extended[indices[0]], len(indices)) if is_constant(indices) else extended.take(indices)
