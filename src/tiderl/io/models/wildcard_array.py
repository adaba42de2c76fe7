"""An array as model files describe one: a list of writes with wildcards, of which the last to a cell wins."""

import math
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tiderl._base import limits
from tiderl._base.arrays import SUM_TOLERANCE, Array
from tiderl._base.errors import InputError
from tiderl.core.model import table

ANY = -1
_MAX_PATTERNS = 256
_MAX_DENSE_CELLS = 2**24  # For an array that is expanded for faster lookups, at up to four bytes a cell.


def encode_diagonal(axis: int) -> int:
    """The last index of a write to a diagonal: the cells whose last index equals their index on `axis`."""
    return -2 - axis


class SparseRows(NamedTuple):
    """A matrix in SciPy's CSR layout."""

    indptr: Array
    indices: Array
    data: Array

    def sum_rows(self, weights: Array) -> Array:
        """The sum over each row of `weights`, which has one number for each stored cell."""
        return np.bincount(table.compute_row_indices(self.indptr), weights, len(self.indptr) - 1)

    def normalize_rows(self) -> tuple[SparseRows, Array]:
        """The rows scaled to sum to 1, and their sums before."""
        sums = self.sum_rows(self.data)
        needs_scaling = (np.abs(sums - 1) > 1e-13) & (sums > 0)
        if not needs_scaling.any():
            return self, sums
        return self._replace(
            data=self.data / np.where(needs_scaling, sums, 1)[table.compute_row_indices(self.indptr)]
        ), sums


def is_unnormalized(sums: Array) -> Array:
    """Which sums of probabilities are too far from 1."""
    return np.abs(sums - 1) > SUM_TOLERANCE


class IndexSample(NamedTuple):
    """Representative indices of an axis, to validate a short file without allocating the sizes that it declares.

    Indices that no write names are equivalent. Two are kept, to distinguish diagonal from off-diagonal cells.

    Attributes:
        members: The named indices and those two, sorted.
        multiplicities: How many indices each member represents.
        representatives: The index whose row to look up for each member. The two unnamed members share one.
    """

    members: Array
    multiplicities: Array
    representatives: Array

    @staticmethod
    def from_named(size: int, named_indices: Array) -> IndexSample:
        named_indices = named_indices[named_indices < size]
        unnamed = np.setdiff1d(np.arange(min(size, len(named_indices) + 2)), named_indices)[:2]
        members = np.union1d(named_indices, unnamed)
        multiplicities = np.ones(len(members))
        representatives = members.copy()
        if len(unnamed) == 2:
            second = members.searchsorted(unnamed[1])
            multiplicities[second] += size - len(members)
            representatives[second] = unnamed[0]
        return IndexSample(members, multiplicities, representatives)

    def select_members(self, members: Array) -> IndexSample:
        """The entries of these members."""
        found = self.members.searchsorted(members)
        return IndexSample(members, self.multiplicities[found], self.representatives[found])


def list_representative_rows(samples: Sequence[IndexSample]) -> tuple[list[Array], Array]:
    """The representative rows of an array with these axes: their indices on each axis, and their multiplicities."""
    prefix: list[Array] = []
    multiplicities = np.ones(1)
    for sample in samples:
        prefix = [axis.repeat(len(sample.members)) for axis in prefix] + [
            np.tile(sample.representatives, len(multiplicities))
        ]
        multiplicities = np.outer(multiplicities, sample.multiplicities).ravel()
    return prefix, multiplicities


class _WritePattern(NamedTuple):
    """The writes that fix the same axes, sorted by cell. Only the last write to each cell is kept."""

    axes: list[int]
    diagonal_axis: int | None  # For diagonals: the axis that the last one equals.
    keys: Array
    writes: Array  # Their numbers in the `_WriteLog`.


class _WriteLog(NamedTuple):
    """All writes, numbered in the order of the file. Number 0 is the initial value, 0."""

    values: Array
    sequences: Array
    patterns: list[_WritePattern]
    named_indices: Array


class WildcardArray:
    """Wildcards are not expanded: a cell is resolved on lookup. All writes must precede the first lookup.

    A write's `sequence` is any number that increases through the file.
    """

    def __init__(self, shape: Sequence[int]) -> None:
        self.shape = tuple(shape)
        self._single: list[float] = []  # Flat, since millions of tuples would slow the garbage collector.
        self._blocks: list[Array] = []
        self._written_count = 0
        self._dense: Array | None = None

    def write(self, index: Sequence[Any], value: float, sequence: int) -> None:
        self._single += (*index, value, sequence)

    def write_many(self, index: Sequence[Any], values: Array, sequence: int) -> None:
        """Write cells whose indices on each axis are an array, one number or ANY."""
        self._written_count += len(values)
        limits.require_within("or more written cells", self._written_count, limits.OUTCOMES)
        self._blocks.append(np.column_stack(np.broadcast_arrays(*index, values, sequence)))

    @property
    def named_indices(self) -> Array:
        """The indices that some write names, on any axis."""
        return self._writes.named_indices

    def prepare_lookups(self, lookup_count: int) -> None:
        """Expand the wildcards into a dense array, if that is cheaper than `lookup_count` sparse lookups."""
        writes = self._writes
        diagonal = any(pattern.diagonal_axis is not None for pattern in writes.patterns)
        if diagonal or len(self.shape) > 32 or math.prod(self.shape) > min(_MAX_DENSE_CELLS, 4 * lookup_count):
            return
        dense = np.zeros(self.shape, np.min_scalar_type(len(writes.values)))
        for axes, _, keys, numbers in writes.patterns:
            view = np.moveaxis(dense, axes, range(len(axes)))
            cells = np.unravel_index(keys, view.shape[: len(axes)]) if axes else np.newaxis
            broadcast = numbers.astype(dense.dtype).reshape(-1, *[1] * (dense.ndim - len(axes)))
            view[cells] = np.maximum(view[cells], broadcast)
        self._dense = dense.reshape(-1, self.shape[-1])

    def get_values(self, index: Sequence[Array]) -> Array:
        """The value of each given cell."""
        if self._dense is None:
            return self._writes.values[self._find_latest_writes(index, self._writes.patterns)]
        return self._writes.values[self._dense.ravel()[self._compute_keys(index, range(len(index)), len(index[-1]))]]

    def find_last_write(self, row: Sequence[int]) -> int:
        """The sequence number of the last write to one row, or −1."""
        columns = IndexSample.from_named(self.shape[-1], np.union1d(self.named_indices, row)).members
        index = [*(np.full(len(columns), entry) for entry in row), columns]
        return int(self._writes.sequences[self._find_latest_writes(index, self._writes.patterns).max()])

    def get_rows(self, prefix: Sequence[Array], count: int, sample: IndexSample | None = None) -> SparseRows:
        """The cells that are not 0 along the last axis, for `count` rows given by their other indices.

        With a sample of the last axis, only the cells of its members are listed.
        """
        size = self.shape[-1]
        if self._dense is not None and sample is None and count * size <= _MAX_DENSE_CELLS:
            keys = self._compute_keys(prefix, range(len(prefix)), count)
            values = self._writes.values[self._dense.take(keys, axis=0).ravel()]
            cells = np.flatnonzero(values)
            row, column = np.divmod(cells, size)
            return SparseRows(table.compute_offsets(np.bincount(row, minlength=count)), column, values[cells])
        cells = np.sort(np.concatenate(self._find_candidates(prefix, count, sample)))
        row, column = np.divmod(cells[np.diff(cells, prepend=-1) > 0], size)
        values = self.get_values([*(axis[row] for axis in prefix), column])
        is_nonzero = values != 0
        return SparseRows(
            table.compute_offsets(np.bincount(row[is_nonzero], minlength=count)), column[is_nonzero], values[is_nonzero]
        )

    def _find_candidates(self, prefix: Sequence[Array], count: int, sample: IndexSample | None) -> list[Array]:
        """The cells, as `row * size + column`, to which some write gave a value other than 0."""
        last = len(self.shape) - 1
        size = self.shape[-1]
        writes = self._writes
        index = [*prefix, np.empty(count)]
        fills = [pattern for pattern in writes.patterns if last not in pattern.axes and pattern.diagonal_axis is None]
        filled = np.flatnonzero(writes.values[self._find_latest_writes(index, fills)])
        total = len(filled) * (size if sample is None else len(sample.members))
        limits.require_within("outcomes", total, limits.OUTCOMES)
        found = [filled]
        if total:
            found = [(filled[:, None] * size + (np.arange(size) if sample is None else sample.members)).ravel()]
        for pattern in writes.patterns:
            if pattern.diagonal_axis is not None:
                row = np.flatnonzero(self._find_latest_writes(index, [pattern._replace(diagonal_axis=None)]))
                found.append(row * size + prefix[pattern.diagonal_axis][row])
            elif last in pattern.axes:
                keys = pattern.keys[writes.values[pattern.writes] != 0]
                queries = self._compute_keys(prefix, pattern.axes[:-1], count).astype(np.int64) * size
                first = keys.searchsorted(queries)
                sizes = keys.searchsorted(queries + size) - first
                total += int(sizes.sum())
                limits.require_within("outcomes", total, limits.OUTCOMES)
                row, entry = table.expand_rows(table.compute_offsets(sizes), np.arange(count))
                entry += (first - (np.cumsum(sizes) - sizes))[row]
                found.append(row * size + keys[entry] % size)
        return found

    @cached_property
    def _writes(self) -> _WriteLog:
        writes = np.concatenate([np.array(self._single).reshape(-1, len(self.shape) + 2), *self._blocks])
        writes = writes[np.argsort(writes[:, -1], kind="stable")]
        index = writes[:, :-2].astype(np.int64).T
        kinds = (1 << np.arange(len(self.shape))) @ (index >= 0)
        ends = np.minimum(index[-1], ANY)
        groups = [(kind, end) for kind in np.unique(kinds).tolist() for end in np.unique(ends[kinds == kind]).tolist()]
        limits.require_within("patterns of wildcards in one table", len(groups), _MAX_PATTERNS)
        patterns = []
        for kind, end in groups:
            axes = [axis for axis in range(len(self.shape)) if kind >> axis & 1]
            if math.prod(self.shape[axis] for axis in axes) >= 2**62:
                raise InputError("a table has more than 2^62 cells, which is above the limit.")
            selected = np.flatnonzero((kinds == kind) & (ends == end))
            keys = self._compute_keys(list(index[:, selected]), axes, len(selected)).astype(np.int64)
            order = np.argsort(keys, kind="stable")
            order = order[np.diff(keys[order], append=-1) != 0]
            patterns.append(
                _WritePattern(axes, None if end == ANY else encode_diagonal(end), keys[order], selected[order] + 1)
            )
        named_indices = np.flatnonzero(np.bincount(index[index >= 0]))
        return _WriteLog(np.append(0.0, writes[:, -2]), np.append(-1, writes[:, -1]), patterns, named_indices)

    def _compute_keys(self, index: Sequence[Array], axes: Sequence[int], count: int) -> Array:
        return ravel_indices([index[axis] for axis in axes], [self.shape[axis] for axis in axes], count)

    def _find_latest_writes(self, index: Sequence[Array], patterns: Iterable[_WritePattern]) -> Array:
        """The number of the last write to each given cell."""
        count = len(index[-1])
        latest = np.zeros(count, np.int64)
        for pattern in patterns:
            queries = self._compute_keys(index, pattern.axes, count)
            found = np.minimum(pattern.keys.searchsorted(queries), len(pattern.keys) - 1)
            is_match = pattern.keys[found] == queries
            if pattern.diagonal_axis is not None:
                is_match &= index[pattern.diagonal_axis] == index[-1]
            np.maximum(latest, pattern.writes[found] * is_match, out=latest)
        return latest


def ravel_indices(columns: Sequence[Array], shape: Sequence[int], count: int) -> Array:
    """The flat index of `count` cells in an array of this shape, from a column of indices for each axis."""
    keys: Array = np.zeros(count, np.int32 if math.prod(shape) < 2**31 else np.int64)
    for column, size in zip(columns, shape, strict=True):
        keys *= size
        keys += column
    return keys
