"""Group and sort 64-bit keys."""

import numpy as np

from tiderl._base.arrays import Array, make_read_only
from tiderl._jit.decorators import tiered_kernel

_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def find_run_starts(keys: Array) -> Array:
    """Return the first index of each run of equal keys."""
    is_start = np.ones(len(keys), bool)
    np.not_equal(keys[1:], keys[:-1], out=is_start[1:])
    return np.flatnonzero(is_start)


def is_sorted(keys: Array) -> bool:
    return bool((keys[1:] >= keys[:-1]).all())


def has_duplicates(keys: Array) -> bool:
    ordered = keys if is_sorted(keys) else np.sort(keys)
    return bool((ordered[1:] == ordered[:-1]).any())


def factorize_keys(keys: Array) -> tuple[Array, Array]:
    """Number 64-bit keys in order of first occurrence. Return each key's code and each code's first index.

    >>> [array.tolist() for array in factorize_keys(np.array([9, 4, 9]))]
    [[0, 1, 0], [0, 1]]
    """
    bits = make_read_only(np.ascontiguousarray(keys).view(np.uint64))
    codes = np.empty(len(keys), np.int32)
    first_indices = np.empty(len(keys), np.int64)
    slot_count = 1 << 12
    while (count := _assign_codes(bits, np.zeros(slot_count, np.int32), codes, first_indices)) < 0:
        slot_count = min(slot_count << 4, 2 << len(keys).bit_length())
    return codes, first_indices[:count]


@tiered_kernel
def _assign_codes(keys: Array, slots: Array, codes: Array, first_indices: Array) -> int:
    """Fill `codes` by linear probing. Return the number of codes, or −1 once half of `slots` is in use."""
    mask = np.uint64(len(slots) - 1)
    distinct = np.empty(len(slots) // 2, np.uint64)
    count = 0
    for i in range(len(keys)):
        slot = (keys[i] ^ keys[i] >> np.uint64(32)) * _MULTIPLIER >> np.uint64(32) & mask
        while slots[slot] and distinct[slots[slot] - 1] != keys[i]:
            slot = (slot + np.uint64(1)) & mask
        if not slots[slot]:
            if count == len(distinct):
                return -1
            distinct[count] = keys[i]
            first_indices[count] = i
            count += 1
            slots[slot] = count
        codes[i] = slots[slot] - 1
    return count


def rank_keys(keys: Array) -> tuple[Array, Array]:
    """Return the sorted distinct 64-bit keys and each key's index among them: `np.unique` without sorting all keys."""
    codes, first_indices = factorize_keys(keys)
    distinct, ranks = np.unique(keys[first_indices], return_inverse=True)
    return distinct, ranks.astype(np.int32).take(codes)


def argsort_keys(keys: Array) -> Array:
    """Return the stable sort order of integer keys."""
    if len(keys) and 0 <= keys.min() <= keys.max() < 2**32:
        return sort_keys(keys.astype(np.int64), 2**32)
    return sort_keys(rank_keys(keys.astype(np.int64, copy=False))[1].astype(np.int64), 2**32)


def sort_keys(keys: Array, limit: int) -> Array:
    """Sort int64 `keys` in `range(limit)` in place, and return the stable order.

    Packing each index into its key's unused bits allows a SIMD sort, which is several times as fast as `argsort`.
    """
    index_bits = len(keys).bit_length()
    if limit.bit_length() + index_bits > 63:
        order = np.argsort(keys, kind="stable")
        keys[:] = keys[order]
        return order
    order = np.arange(len(keys))
    keys <<= index_bits
    keys |= order
    keys.sort()
    np.bitwise_and(keys, (1 << index_bits) - 1, out=order)
    keys >>= index_bits
    return order
