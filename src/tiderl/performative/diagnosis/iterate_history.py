"""The iterates of a run. Two metrics need all of them afterwards, so a long history spills to a temporary file."""

import tempfile
from collections.abc import Iterator

import numpy as np

from tiderl._base.arrays import Array


class IterateHistory:
    def __init__(self, first: Array) -> None:
        self._file = tempfile.SpooledTemporaryFile(max_size=64_000_000)  # noqa: SIM115
        self._size = first.size
        self.count = 0
        self.append(first)

    def append(self, iterate: Array) -> None:
        self._file.write(iterate.tobytes())
        self.count += 1

    def close(self) -> None:
        self._file.close()

    def read_range(self, first: int, count: int) -> Array:
        self._file.seek(8 * self._size * first)
        return np.frombuffer(self._file.read(8 * self._size * count)).reshape(-1, self._size)

    def read_iterates(self, indices: Array) -> Array:
        return np.concatenate([self.read_range(index, 1) for index in indices.tolist()])

    def compute_distances(self, point: Array) -> Array:
        """Return the distance from each iterate to `point`."""
        return np.concatenate([np.linalg.norm(block[:-1] - point.ravel(), axis=1) for block in self._iterate_blocks()])

    def compute_step_sizes(self) -> Array:
        """Return the distance from each iterate to the previous one, and 0 for the first."""
        step_sizes = [np.linalg.norm(np.diff(block, axis=0), axis=1) for block in self._iterate_blocks()]
        return np.concatenate([[0.0], *step_sizes])[:-1]

    def _iterate_blocks(self) -> Iterator[Array]:
        """Yield blocks that overlap by one iterate. The last block repeats its last iterate."""
        length = max(1, 15_000 // self._size)  # Small enough for the allocator to reuse its memory.
        for first in range(0, self.count, length):
            block = self.read_range(first, length + 1)
            yield block if len(block) > length else np.concatenate([block, block[-1:]])
