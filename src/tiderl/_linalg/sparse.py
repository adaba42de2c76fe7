"""The sparse matrix that kernels work on, and the vector operations that they share."""

from typing import NamedTuple

import numpy as np

from tiderl._base.arrays import INDEX, Array
from tiderl._jit.decorators import inline, nonallocating_helper, tiered_kernel


class Sparse(NamedTuple):
    """A square matrix by rows. A column may repeat within a row.

    Attributes:
        offsets: `[rows + 1]`. Row i has the entries `offsets[i]:offsets[i + 1]`.
        target: The column of each entry.
        weight: Its value.
    """

    offsets: Array
    target: Array
    weight: Array


@tiered_kernel
def transpose_matrix(matrix: Sparse) -> tuple[Array, Array, Array]:
    """Return the offsets, targets and weights of the transposed matrix."""
    offsets, target, weight = matrix
    size = len(offsets) - 1
    cursor = np.zeros(size + 2, INDEX)
    for k in range(offsets[size]):
        cursor[target[k] + 2] += 1
    for node in range(size):
        cursor[node + 2] += cursor[node + 1]
    source = np.empty(offsets[size], INDEX)
    transposed_weight = np.empty(offsets[size])
    for node in range(size):
        for k in range(offsets[node], offsets[node + 1]):
            position = cursor[target[k] + 1]
            source[position] = node
            transposed_weight[position] = weight[k]
            cursor[target[k] + 1] = position + 1
    return cursor[: size + 1], source, transposed_weight


@tiered_kernel
def find_reachable(matrix: Sparse, start: Array) -> Array:
    """Return the mask of the nodes reachable by positive weights from those where `start` is not 0."""
    offsets, target, weight = matrix
    is_reached = np.zeros(len(start), np.bool_)
    stack = np.empty(len(start), INDEX)
    count = 0
    for node in range(len(start)):
        if start[node] != 0:
            is_reached[node] = True
            stack[count] = node
            count += 1
    while count:
        count -= 1
        node = stack[count]
        for k in range(offsets[node], offsets[node + 1]):
            if weight[k] > 0 and not is_reached[target[k]]:
                is_reached[target[k]] = True
                stack[count] = target[k]
                count += 1
    return is_reached


@nonallocating_helper
def compute_dot(first: Array, second: Array) -> float:
    """Return the inner product. In a kernel, `np.dot` would need SciPy's BLAS."""
    total = 0.0
    for i in range(len(first)):
        total += first[i] * second[i]
    return total


@nonallocating_helper
def compute_l1_norm(values: Array) -> float:
    total = 0.0
    for i in range(len(values)):
        total += abs(values[i])
    return total


@nonallocating_helper
def compute_max_norm(values: Array) -> float:
    max_bits = np.int64(0)
    for i in range(len(values)):
        max_bits = max(max_bits, to_bits(abs(values[i])))
    return from_bits(max_bits)


@inline
def to_bits(number: float) -> np.int64:
    """Return the bits of a float. Those of non-negative floats keep their order, and an integer maximum vectorises."""
    return np.float64(number).view(np.int64)


@inline
def from_bits(word: np.int64) -> float:
    return np.int64(word).view(np.float64)
