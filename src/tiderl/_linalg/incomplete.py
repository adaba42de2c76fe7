"""The diagonal incomplete LU factorisation (D-ILU) of I − W. It is exact for a tridiagonal matrix."""

from typing import NamedTuple

import numpy as np

from tiderl._base.arrays import INDEX, Array
from tiderl._jit.decorators import helper
from tiderl._linalg.sparse import Sparse

_BLOCK_SIZE = 4096  # rows are reordered only within a block, so that their data stay in the cache


class Triangle(NamedTuple):
    """A triangular matrix as entries in substitution order, so that applying them needs no branch per row."""

    row: Array
    column: Array
    weight: Array


class IncompleteFactors(NamedTuple):
    """I − W ≈ D (I − L)(I − U), where D L and D U are the parts of W below and above its diagonal."""

    lower: Triangle
    upper: Triangle
    inverse: Array  # of D
    diagonal: Array  # of D⁻¹ (I − W)


@helper
def _order_by_level(matrix: Sparse) -> Array:
    """Order the rows by level scheduling: rows of equal depth in the elimination are independent."""
    offsets, target, _ = matrix
    size = len(offsets) - 1
    depth = np.zeros(size, INDEX)
    order = np.empty(size, INDEX)
    for first in range(0, size, _BLOCK_SIZE):
        last = min(first + _BLOCK_SIZE, size)
        cursor = np.zeros(last - first + 2, INDEX)
        for i in range(INDEX(first), INDEX(last)):
            row_depth = depth[i]
            for k in range(offsets[i], offsets[i + 1]):
                if first <= target[k] < i:
                    row_depth = max(row_depth, INDEX(depth[target[k]] + 1))
            for k in range(offsets[i], offsets[i + 1]):
                if i < target[k] < last:
                    depth[target[k]] = max(depth[target[k]], INDEX(row_depth + 1))
            depth[i] = row_depth
            cursor[row_depth + 1] += 1
        for level in range(last - first):
            cursor[level + 1] += cursor[level]
        for i in range(INDEX(first), INDEX(last)):
            order[first + cursor[depth[i]]] = i
            cursor[depth[i]] += 1
    return order


@helper
def factorize_incomplete(matrix: Sparse) -> IncompleteFactors:
    """Return the factors of I − W, whose product has the same diagonal as I − W."""
    offsets, target, weight = matrix
    size = len(offsets) - 1
    capacity = offsets[size]
    row = np.empty(capacity, INDEX)
    column = np.empty(capacity, INDEX)
    scaled = np.empty(capacity)
    inverse = np.empty(size)
    diagonal = np.empty(size)
    below = INDEX(0)
    above = capacity  # the lower triangle fills the arrays from the front, and the upper from the back
    for i in _order_by_level(matrix):
        entry = 1.0
        fill = 0.0  # the probability of returning in two steps through an earlier state
        for k in range(offsets[i], offsets[i + 1]):
            j = target[k]
            if j == i:
                entry -= weight[k]
            elif j < i and offsets[j + 1] - offsets[j] <= 32:  # in a long row, one entry matters little
                return_weight = 0.0
                for other in range(offsets[j], offsets[j + 1]):
                    return_weight += weight[other] if target[other] == i else 0.0
                fill += weight[k] * return_weight * inverse[j]
        factor = 1 / (entry - fill)
        inverse[i] = factor
        diagonal[i] = entry * factor
        for k in range(offsets[i], offsets[i + 1]):
            if target[k] < i:
                row[below] = i
                column[below] = target[k]
                scaled[below] = weight[k] * factor
                below = INDEX(below + 1)
            elif target[k] > i:
                above = INDEX(above - 1)
                row[above] = i
                column[above] = target[k]
                scaled[above] = weight[k] * factor
    lower = Triangle(row[:below], column[:below], scaled[:below])
    return IncompleteFactors(lower, Triangle(row[above:], column[above:], scaled[above:]), inverse, diagonal)


@helper
def solve_triangular(triangle: Triangle, vector: Array) -> None:
    """Solve (I − triangle) x = vector in place."""
    row, column, weight = triangle
    for k in range(len(row)):
        vector[row[k]] += weight[k] * vector[column[k]]


@helper
def solve_triangular_transposed(triangle: Triangle, vector: Array) -> None:
    """Solve (I − triangle)ᵀ x = vector in place."""
    row, column, weight = triangle
    for step in range(len(row)):
        k = np.uint64(len(row) - 1 - step)
        vector[column[k]] += weight[k] * vector[row[k]]
