"""Split a log that is too long for memory into chunks of whole episodes."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack

import numpy as np

from tiderl._base.arrays import Array
from tiderl.data.logged.columnar import concatenate_rows, is_constant, make_constant, take_rows
from tiderl.data.logged.rows import MISSING, RawRows
from tiderl.data.logged.sampling import hash_to_unit_interval

CHUNK_SIZE = 1 << 21  # rows
_MAX_SHARD_COUNT = 128


def split_between_episodes(batches: Iterable[RawRows], has_ids: bool) -> Iterator[RawRows]:
    """Yield consecutive chunks. They hold whole episodes only if each episode's rows are adjacent."""
    pending: list[RawRows] = []
    for rows in batches:
        is_full = sum(len(part.state) for part in pending) > CHUNK_SIZE
        if is_full and (boundary := _find_last_boundary(rows, has_ids)):
            yield concatenate_rows([*pending, take_rows(rows, slice(boundary))])
            pending = [take_rows(rows, slice(boundary, None))]
        else:
            pending.append(rows)
    yield concatenate_rows(pending)


def _find_last_boundary(rows: RawRows, has_ids: bool) -> int:
    """Return the index at which the last episode starts, or 0."""
    if has_ids:
        is_boundary = rows.episode[1:] != rows.episode[:-1]
    else:  # The row after an end may still belong to it: a last observation, or a vector environment's reset.
        is_boundary = (rows.terminated | rows.truncated)[:-1] & (rows.action[1:] != MISSING) & (rows.reward[1:] != 0)
    return len(is_boundary) - int(is_boundary[::-1].argmax()) if is_boundary.any() else 0


def shard_by_episode(batches: Iterable[RawRows], row_count: int) -> Iterator[RawRows]:
    """Partition about `row_count` rows by a hash of their episode, through temporary files. Rows keep their order."""
    shard_count = min(row_count // CHUNK_SIZE + 1, _MAX_SHARD_COUNT)
    with ExitStack() as stack:
        files = [stack.enter_context(tempfile.TemporaryFile()) for _ in range(shard_count)]
        sizes: list[list[int]] = []
        for rows in split_between_episodes(batches, has_ids=True):
            shard = (hash_to_unit_interval(~rows.episode) * shard_count).astype(np.uint8)
            sizes.append(np.bincount(shard, minlength=shard_count).tolist())
            groups = np.split(np.argsort(shard, kind="stable"), np.cumsum(sizes[-1][:-1]))
            for file, indices in zip(files, groups, strict=True):
                for column in take_rows(rows, indices):
                    np.save(file, column[:1] if is_constant(column) else column)
        for file, part_sizes in zip(files, zip(*sizes, strict=True), strict=True):
            with file:
                file.seek(0)
                parts = [
                    RawRows(*(_expand_column(np.load(file), size) for _ in RawRows._fields)) for size in part_sizes
                ]
            if any(part_sizes):
                yield concatenate_rows(parts)


def _expand_column(column: Array, size: int) -> Array:
    return make_constant(column[0], size) if len(column) == 1 else column
