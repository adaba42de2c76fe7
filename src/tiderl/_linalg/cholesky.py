"""Multifrontal Cholesky factorisation of Aᵀ D A (Duff and Reid, 1983), assembled directly from the rows of A.

A has the row `e_s − γ P(· | s, a)` for each state and action, and the row `e_s` for each state. The diagonal D is
`weights[state, action + 1]`, whose last column weights the rows `e_s`.

A frontal matrix is a dense upper triangle, flat and padded to whole tiles. Its pivot rows become rows of the factor.
"""

from typing import NamedTuple

import numpy as np

from tiderl._base.arrays import INDEX, Array, Integer
from tiderl._jit.decorators import helper, nonallocating_helper
from tiderl._linalg.bellman import Mdp
from tiderl._linalg.fronts import ROW_BLOCK_SIZE, AssemblyTree, pad_to_tiles
from tiderl._linalg.tiles import (
    TILE,
    add_half_tile,
    eliminate_tile,
    subtract_half_tile,
    subtract_tile_row,
)

_unsigned = np.uint64  # Numba omits the check for negative indices on unsigned ones.


class CholeskyWorkspace(NamedTuple):
    """A factor and its scratch arrays.

    Attributes:
        factor: The pivot rows of each front in turn.
        stack: The update matrices of `stacked_fronts`, until their parents assemble them.
        work: `[states]`, floats.
        local_index: `[states]`, the index of each state in the current front.
        child_index: That index for each variable of a child's update matrix.
    """

    factor: Array
    stack: Array
    work: Array
    stacked_fronts: Array
    local_index: Array
    child_index: Array


@helper
def allocate_workspace(tree: AssemblyTree, state_count: int) -> CholeskyWorkspace:
    return CholeskyWorkspace(
        np.empty(tree.factor_size),
        np.empty(tree.stack_size),
        np.empty(state_count),
        np.empty(state_count, INDEX),
        np.empty(state_count, INDEX),
        np.empty(state_count, INDEX),
    )


@nonallocating_helper
def solve_normal_equations(
    mdp: Mdp, weights: Array, tree: AssemblyTree, workspace: CholeskyWorkspace, vector: Array, refactor: bool
) -> None:
    """Overwrite `vector[state]` with the solution x of Aᵀ D A x = vector. Unless `refactor`, reuse the last factor."""
    if refactor:
        _factorize_fronts(mdp, weights, tree, workspace)
    _solve_triangular(workspace.factor, tree, vector, workspace.work)


@nonallocating_helper
def _factorize_fronts(mdp: Mdp, weights: Array, tree: AssemblyTree, workspace: CholeskyWorkspace) -> None:
    factor, stack, min_pivots, stacked_fronts, local_index, child_index = workspace
    variables = tree.variables
    factor_offset: Integer = 0
    stack_top: Integer = 0
    stacked_count = 0
    for front in range(len(tree.pivot_counts)):
        first = _unsigned(tree.offsets[front])
        size = np.int64(tree.offsets[front + 1] - first)
        pivot_count = np.int64(tree.pivot_counts[front])
        width = pad_to_tiles(size)
        frontal = factor[factor_offset:]
        for i in range(_unsigned(width * width)):
            frontal[i] = 0.0
        for i in range(_unsigned(size)):
            local_index[variables[first + i]] = i
        for i in range(_unsigned(pivot_count)):
            frontal[i * _unsigned(width + 1)] = weights[variables[first + i], -1]
        _assemble_rows(
            mdp, weights, tree.rows[tree.row_offsets[front] : tree.row_offsets[front + 1]], local_index, frontal, width
        )
        for _ in range(tree.child_counts[front]):
            stacked_count -= 1
            child = stacked_fronts[stacked_count]
            update_variables = variables[tree.offsets[child] + tree.pivot_counts[child] : tree.offsets[child + 1]]
            update_size = _unsigned(len(update_variables))
            stack_top -= len(update_variables) * len(update_variables)
            for i in range(update_size):
                child_index[i] = local_index[update_variables[i]]
            for i in range(update_size):
                row_start = child_index[i] * _unsigned(width)
                for j in range(i, update_size):
                    frontal[row_start + child_index[j]] += stack[_unsigned(stack_top) + i * update_size + j]
        _eliminate_pivots(frontal, width, pivot_count, min_pivots)
        update_size = _unsigned(size - pivot_count)
        update_start = _unsigned(pivot_count * width + pivot_count)
        for i in range(update_size):
            for j in range(i, update_size):
                stack[_unsigned(stack_top) + i * update_size + j] = frontal[update_start + i * _unsigned(width) + j]
        stacked_fronts[stacked_count] = front
        stacked_count += 1
        stack_top += (size - pivot_count) * (size - pivot_count)
        factor_offset += pivot_count * width


@nonallocating_helper
def _assemble_rows(mdp: Mdp, weights: Array, rows: Array, local_index: Array, frontal: Array, width: int) -> None:
    """Add weight · aᵀ a to the frontal matrix for each row a in `rows`.

    Rows that are dense in the front are copied below it and added by a rank-k update. The others are scattered.
    """
    offsets, target, weight, reward = mdp
    action_count = INDEX(reward.shape[1])
    stride = _unsigned(width)
    block_end = width
    for position in range(len(rows)):
        row = rows[position]
        state = INDEX(row // action_count)
        scale = weights[state, INDEX(row - state * action_count)]
        source_index = local_index[state]
        if scale > 0 and width <= 6 * (1 + offsets[row + 1] - offsets[row]):
            row_start = _unsigned(block_end * width)
            root = np.sqrt(scale)
            for i in range(_unsigned(min(ROW_BLOCK_SIZE, len(rows) - position) * width if block_end == width else 0)):
                frontal[row_start + i] = 0.0
            frontal[row_start + source_index] = root
            for k in range(offsets[row], offsets[row + 1]):
                frontal[row_start + local_index[target[k]]] -= root * weight[k]
            block_end += 1
        elif scale > 0:
            frontal[source_index * stride + source_index] += scale
            for k in range(offsets[row], offsets[row + 1]):
                target_index = local_index[target[k]]
                product = scale * weight[k]
                frontal[target_index * stride + target_index] += product * weight[k]
                _add_symmetric(frontal, stride, target_index, source_index, -product)
                for other in range(offsets[row], k):
                    _add_symmetric(frontal, stride, target_index, local_index[target[other]], product * weight[other])
        if block_end == width + ROW_BLOCK_SIZE or (position == len(rows) - 1 and block_end > width):
            for tile_row in range(0, width, TILE // 2):
                for column in range(tile_row // TILE * TILE, width, TILE):
                    add_half_tile(frontal, width, tile_row, column, width, block_end)
            block_end = width


@nonallocating_helper
def _add_symmetric(frontal: Array, stride: Integer, i: Integer, j: Integer, product: float) -> None:
    """Add `product` to the entries (i, j) and (j, i), of which only the upper one is stored."""
    frontal[min(i, j) * stride + max(i, j)] += 2 * product if i == j else product


@nonallocating_helper
def _eliminate_pivots(frontal: Array, width: int, pivot_count: Integer, min_pivots: Array) -> None:
    """Factorise the first `pivot_count` rows, with the diagonal inverted, and form the Schur complement.

    `min_pivots` is scratch for the lower bounds that keep rounding from making a pivot 0.
    """
    for i in range(_unsigned(pivot_count)):
        min_pivots[i] = 1e-15 * frontal[i * _unsigned(width + 1)]
    for tile_row in range(0, width, TILE):
        for column in range(tile_row, width if tile_row else 0, TILE):
            for row in range(tile_row, tile_row + TILE, TILE // 2):
                subtract_half_tile(frontal, width, row, column, 0, min(tile_row, pivot_count))
        if tile_row < pivot_count:
            eliminate_tile(frontal, width, tile_row, pivot_count - tile_row, min_pivots)
            for i in range(tile_row, tile_row + TILE if tile_row + TILE < width else tile_row):
                inverse = frontal[_unsigned(i * width + i)] if i < pivot_count else 1.0
                for column in range(tile_row + TILE, width, TILE):
                    subtract_tile_row(frontal, width, i, column, tile_row, min(i, pivot_count))
                    for j in range(_unsigned(TILE)):
                        frontal[_unsigned(i * width + column) + j] *= inverse


@nonallocating_helper
def _solve_triangular(factor: Array, tree: AssemblyTree, vector: Array, work: Array) -> None:
    """Overwrite `vector` by forward and then backward substitution. `work` holds the entries of one front."""
    variables = tree.variables
    one = _unsigned(1)
    row = _unsigned(0)
    for front in range(len(tree.pivot_counts)):
        first = _unsigned(tree.offsets[front])
        size = _unsigned(tree.offsets[front + 1] - first)
        for i in range(size):
            work[i] = vector[variables[first + i]]
        for i in range(_unsigned(tree.pivot_counts[front])):
            solved = work[i] * factor[row + i]
            work[i] = solved
            for j in range(i + one, size):
                work[j] -= solved * factor[row + j]
            row += _unsigned(pad_to_tiles(np.int64(size)))
        for i in range(size):
            vector[variables[first + i]] = work[i]
    for front in range(len(tree.pivot_counts) - 1, -1, -1):
        first = _unsigned(tree.offsets[front])
        size = _unsigned(tree.offsets[front + 1] - first)
        for i in range(size):
            work[i] = vector[variables[first + i]]
        for step in range(_unsigned(tree.pivot_counts[front])):
            i = tree.pivot_counts[front] - one - step
            row -= _unsigned(pad_to_tiles(np.int64(size)))
            total = 0.0
            for j in range(i + one, size):
                total += factor[row + j] * work[j]
            work[i] = (work[i] - total) * factor[row + i]
            vector[variables[first + i]] = work[i]
