"""Record arrays and growable arrays, for data structures that kernels update in place."""

from operator import itemgetter
from typing import Any

import numpy as np

from tiderl._base.arrays import Array

# mypy cannot type the fields of a structured array.
type Record = Any
type RecordArray = Any


def define_record(**fields: type) -> np.dtype[np.void]:
    """Return an aligned structured dtype whose fields are attributes, both in Numba and in Python."""
    # Properties are several times as fast as the attribute lookup of `np.record`, for kernels that run as Python.
    record_class = type("Record", (np.void,), {name: _define_field(name) for name in fields})
    return np.dtype((record_class, np.dtype(list(fields.items()), align=True)))


def _define_field(name: str) -> property:
    return property(itemgetter(name), lambda record, value: record.__setitem__(name, value))


def reserve_rows(array: Array, used_count: int, extra_count: int) -> Array:
    """Return `array`, or a larger copy of its first `used_count` rows, with capacity for `extra_count` more rows."""
    if used_count + extra_count <= len(array):
        return array
    larger = np.empty((max(used_count + extra_count, 2 * len(array)), *array.shape[1:]), array.dtype)
    larger[:used_count] = array[:used_count]
    return larger
