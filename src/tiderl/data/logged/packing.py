"""Named arrays as text in a state file. Arrays that an update does not read pass through it without being decoded."""

import base64
from collections.abc import Mapping
from compression import zstd
from functools import cached_property
from typing import Any

import msgspec
import numpy as np

from tiderl._base.arrays import Array
from tiderl.data.logged.columnar import is_constant


class _StoredArray(msgspec.Struct, array_like=True):
    dtype: str
    shape: tuple[int, ...]
    data: bytes  # a single element if the array is constant


class PackedArrays:
    """Named arrays and their encoding (MessagePack, Zstandard, Base64). Each is derived from the other on demand.

    >>> PackedArrays.from_text(PackedArrays({"steps": np.arange(3)}).text).arrays
    {'steps': array([0, 1, 2])}
    """

    def __init__(self, arrays: Mapping[str, Array]) -> None:
        self.arrays = dict(arrays)

    @classmethod
    def from_text(cls, text: str) -> PackedArrays:
        packed = cls.__new__(cls)
        packed.text = text
        return packed

    @cached_property
    def text(self) -> str:
        stored = {name: _encode_array(array) for name, array in self.arrays.items()}
        return base64.b64encode(zstd.compress(msgspec.msgpack.encode(stored), 1)).decode()

    @cached_property
    def arrays(self) -> dict[str, Array]:
        stored = msgspec.msgpack.decode(zstd.decompress(base64.b64decode(self.text)), type=dict[str, _StoredArray])
        return {name: _decode_array(array) for name, array in stored.items()}

    def get_group(self, prefix: str) -> dict[str, Array]:
        """Return the arrays that `prefix_names` named with `prefix`."""
        start = f"{prefix}."
        return {name.removeprefix(start): array for name, array in self.arrays.items() if name.startswith(start)}


def prefix_names(prefix: str, arrays: Mapping[str, Array]) -> dict[str, Array]:
    return {f"{prefix}.{name}": array for name, array in arrays.items()}


def encode_json_array(value: Any) -> Array:
    """Encode `value` as a uint8 array of JSON."""
    return np.frombuffer(msgspec.json.encode(value), np.uint8)


def decode_json_array(array: Array, kind: Any) -> Any:
    return msgspec.json.decode(array.tobytes(), type=kind)


def _encode_array(array: Array) -> _StoredArray:
    """Integers are byte-shuffled, which compresses far better. Floats are not, so that repeated values match."""
    elements = np.ascontiguousarray(array[:1] if is_constant(array) else array).reshape(-1)
    shuffled = elements.view(np.uint8).reshape(-1, array.itemsize).T if array.dtype.kind in "iu" else elements
    return _StoredArray(array.dtype.str, array.shape, shuffled.tobytes())


def _decode_array(stored: _StoredArray) -> Array:
    dtype = np.dtype(stored.dtype)
    data = np.frombuffer(stored.data, np.uint8)
    if len(data) == dtype.itemsize and len(stored.shape) == 1:
        return np.ndarray(stored.shape, dtype, data, strides=(0,))
    elements = data.reshape(dtype.itemsize, -1).T if dtype.kind in "iu" else data
    return elements.copy().view(dtype).reshape(stored.shape)
