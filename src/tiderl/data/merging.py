"""Merge weighted means and sums of squares by key, with the pairwise update of Chan, Golub and LeVeque (1979)."""

import math
from collections.abc import Sequence

import numpy as np

from tiderl._base.arrays import Array, make_read_only
from tiderl._jit.decorators import call_interruptibly, tiered_kernel
from tiderl.data.grouping import sort_keys


def merge_moments(
    index_columns: Sequence[Array], radices: Sequence[int], weight: Array, mean: Array, squares: Array
) -> list[Array]:
    """Return one cell for each index with a positive weight, in increasing order.

    Args:
        index_columns: Each cell's index, as one column for each of `radices`.
        squares: The sum of squared deviations from `mean`.

    Returns:
        The index columns, followed by the weights, the means and the sums of squares.

    >>> merge_moments([np.array([1, 0, 1])], [2], np.ones(3), np.array([2.0, 7, 4]), np.zeros(3))[1:]
    [array([1., 2.]), array([7., 3.]), array([0., 2.])]
    """
    keys = np.zeros(len(weight), np.int64)
    for column, radix in zip(index_columns, radices, strict=True):
        keys *= radix
        np.add(keys, column, out=keys, casting="unsafe")
    key_count = math.prod(radices)
    inputs = [make_read_only(np.ascontiguousarray(column, float)) for column in (weight, mean, squares)]
    if key_count <= len(keys):
        slots, distinct = keys, np.arange(key_count)
    else:
        order = sort_keys(keys, key_count)
        is_first = np.diff(keys, prepend=keys[:1] - 1) > 0
        slots, distinct = np.empty_like(keys), keys[is_first]
        slots[order] = np.cumsum(is_first) - 1
    moments = np.zeros((len(distinct), 3))
    call_interruptibly(len(keys), _accumulate_moments, slots, *inputs, moments)
    used = np.flatnonzero(moments[:, 0])
    indices = np.array(np.unravel_index(distinct[used], radices), np.uint32)
    return [*indices, *(column.take(used) for column in moments.T)]


@tiered_kernel
def _accumulate_moments(slots: Array, weight: Array, mean: Array, squares: Array, moments: Array) -> None:
    """Merge cell i into `moments[slots[i]]`, which holds a weight, a mean and a sum of squares."""
    for i in range(len(slots)):
        if weight[i] > 0:
            slot = slots[i]
            fraction = weight[i] / (moments[slot, 0] + weight[i])
            deviation = mean[i] - moments[slot, 1]
            moments[slot, 2] += squares[i] + deviation * deviation * fraction * moments[slot, 0]
            moments[slot, 1] += deviation * fraction
            moments[slot, 0] += weight[i]
