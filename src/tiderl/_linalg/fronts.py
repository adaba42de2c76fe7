"""Symbolic analysis for the multifrontal Cholesky factorisation (Duff and Reid, 1983; Liu, 1992).

The rank of a state is its position in the elimination order.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tiderl._base.arrays import INDEX, Array, Integer
from tiderl._jit.decorators import helper, inline, kernel
from tiderl._linalg.graph import DUPLICATE_ROW, RowIncidence, StateGraph
from tiderl._linalg.tiles import TILE

ROW_BLOCK_SIZE = 32  # Rows of the MDP that one rank-k update adds to a front.
_NONE = 2**32 - 1
_Fields = tuple[Array, Array, Array, Array, Array, Array, int, int, float]


class AssemblyTree(NamedTuple):
    """The fronts in postorder. A front is a dense submatrix in which some states, its pivots, are eliminated together.

    Attributes:
        offsets: `[fronts + 1]`. Front f has the states `variables[offsets[f]:offsets[f + 1]]`.
        variables: In each front the pivots, followed by the states of its update matrix (the Schur complement).
        pivot_counts: `[fronts]`.
        child_counts: `[fronts]`.
        row_offsets: `[fronts + 1]`. Front f assembles the MDP's rows `rows[row_offsets[f]:row_offsets[f + 1]]`.
        rows: Each row is assembled in the front that eliminates the first of its states.
        factor_size: The number of floats in the factor.
        stack_size: The maximum number of floats on the stack of update matrices.
        cost: The estimated time of one factorisation, in nanoseconds.
    """

    offsets: Array
    variables: Array
    pivot_counts: Array
    child_counts: Array
    row_offsets: Array
    rows: Array
    factor_size: int
    stack_size: int
    cost: float


@helper
def pad_to_tiles(size: Integer) -> int:
    """Round `size` up to a multiple of `TILE`."""
    return (size + TILE - 1) // TILE * TILE


@helper
def _estimate_cost(pivot_count: Integer, update_size: Integer) -> float:
    """Estimate a front's time in nanoseconds: overhead, zeroing, copying the update matrix, and elimination."""
    size = float(pivot_count + update_size)
    remaining = float(update_size)
    width = pad_to_tiles(pivot_count + update_size)
    return (
        30
        + 0.1 * width * width
        + 0.5 * remaining * remaining
        + pivot_count * width
        + (size * size * size - remaining * remaining * remaining) / 90
    )


@lru_cache(64)
def build_dense_tree(state_count: int, action_count: int) -> AssemblyTree:
    """Return the tree with a single front, for a dense factorisation."""
    width = pad_to_tiles(state_count)
    return AssemblyTree(
        offsets=np.array([0, state_count], INDEX),
        variables=np.arange(state_count, dtype=INDEX),
        pivot_counts=np.array([state_count], INDEX),
        child_counts=np.zeros(1, INDEX),
        row_offsets=np.array([0, state_count * action_count], INDEX),
        rows=np.arange(state_count * action_count, dtype=INDEX),
        factor_size=(width + ROW_BLOCK_SIZE) * width,
        stack_size=0,
        cost=_estimate_cost(state_count, 0),
    )


def build_assembly_tree(graph: StateGraph, order: Array, max_entries: int) -> AssemblyTree | None:
    """Return the tree for an elimination `order`, or None if the factor would have more than `max_entries` entries."""
    fields = _analyze_pattern(graph.incidence, graph.row_kind, order, max_entries)
    return None if fields is None else AssemblyTree(*fields)


@kernel
def _analyze_pattern(incidence: RowIncidence, row_kind: Array, order: Array, max_entries: int) -> _Fields | None:
    fits, parent, column_counts, first_rank = _build_elimination_tree(incidence, order, len(row_kind), max_entries)
    if not fits:
        return None
    for row in range(len(row_kind)):
        if row_kind[row] == DUPLICATE_ROW:
            first_rank[row] = first_rank[row - 1]
    return _collect_fronts(incidence, order, parent, column_counts, first_rank)


@helper
def _build_elimination_tree(
    incidence: RowIncidence, order: Array, row_count: int, max_entries: int
) -> tuple[bool, Array, Array, Array]:
    """Traverse the row subtrees: row i of the factor is the union of the paths to i from `first_rank` of its rows.

    Returns whether the factor has at most `max_entries` entries; `parent` and `column_counts` (below the diagonal) by
    rank; and `first_rank`, the lowest rank in each row of the MDP.
    """
    size = len(order)
    parent = np.empty(size, INDEX)
    column_counts = np.zeros(size, INDEX)
    marker = np.empty(size, INDEX)
    first_rank = np.empty(row_count, INDEX)
    for row in range(row_count):
        first_rank[row] = _NONE
    entry_count = 0
    for rank in range(INDEX(size)):
        parent[rank] = _NONE
        marker[rank] = rank
        for k in range(incidence.offsets[order[rank]], incidence.offsets[order[rank] + 1]):
            node = min(first_rank[incidence.rows[k]], rank)
            first_rank[incidence.rows[k]] = node
            while marker[node] != rank:
                marker[node] = rank
                column_counts[node] += 1
                entry_count += 1
                parent[node] = min(parent[node], rank)
                node = parent[node]
        if entry_count > max_entries:
            break
    return entry_count <= max_entries, parent, column_counts, first_rank


@helper
def _amalgamate_nodes(parent: Array, column_counts: Array) -> tuple[Array, Array, Array, Array]:
    """Merge a node into its parent if one front is cheaper than two (relaxed supernodes), and number them in postorder.

    Returns the front of each rank, and for each front the number of pivots, the update size and the parent.
    """
    size = len(parent)
    merged_count = np.zeros(size, INDEX)
    descendant_count = np.zeros(size, INDEX)
    is_last_pivot = np.zeros(size, np.bool_)
    front_count = 0
    for node in range(INDEX(size)):
        parent_node = parent[node]
        pivot_count = merged_count[node] + 1
        if parent_node != _NONE:
            separate_cost = _estimate_cost(pivot_count, column_counts[node]) + _estimate_cost(
                merged_count[parent_node] + 1, column_counts[parent_node]
            )
            is_last_pivot[node] = (
                _estimate_cost(pivot_count + merged_count[parent_node] + 1, column_counts[parent_node]) > separate_cost
            )
            merged_count[parent_node] += 0 if is_last_pivot[node] else pivot_count
            descendant_count[parent_node] += descendant_count[node] + is_last_pivot[node]
        else:
            is_last_pivot[node] = True
        front_count += is_last_pivot[node]

    front_index = np.empty(size, INDEX)
    pivot_counts = np.empty(front_count, INDEX)
    update_sizes = np.empty(front_count, INDEX)
    parent_front = np.empty(front_count, INDEX)
    next_index = np.empty(front_count + 1, INDEX)  # The lowest index used below each front. The last is for roots.
    next_index[front_count] = front_count
    for step in range(size):
        rank = INDEX(size - 1 - step)
        ancestor = INDEX(front_count) if parent[rank] == _NONE else front_index[parent[rank]]
        front_index[rank] = ancestor
        if is_last_pivot[rank]:
            front = INDEX(next_index[ancestor] - 1)
            next_index[ancestor] = front - descendant_count[rank]
            next_index[front] = front
            front_index[rank] = front
            pivot_counts[front] = merged_count[rank] + 1
            update_sizes[front] = column_counts[rank]
            parent_front[front] = ancestor
    return front_index, pivot_counts, update_sizes, parent_front


@helper
def _collect_fronts(
    incidence: RowIncidence, order: Array, parent: Array, column_counts: Array, first_rank: Array
) -> _Fields:
    """Return the fields of `AssemblyTree`, with the variables of each front sorted by rank."""
    front_index, pivot_counts, update_sizes, parent_front = _amalgamate_nodes(parent, column_counts)
    front_count = len(pivot_counts)
    child_counts = np.zeros(front_count + 1, INDEX)
    child_update_size = np.zeros(front_count + 1)
    cursor = np.zeros(front_count + 2, INDEX)
    factor_offset: Integer = 0
    factor_size = 0
    stack_top = 0.0
    stack_size = 0.0
    cost = 0.0
    for front in range(front_count):
        width = pad_to_tiles(pivot_counts[front] + update_sizes[front])
        cursor[front + 2] = cursor[front + 1] + pivot_counts[front] + update_sizes[front]
        factor_size = max(factor_size, factor_offset + (width + ROW_BLOCK_SIZE) * width)
        factor_offset += np.int64(pivot_counts[front] * width)
        child_counts[parent_front[front]] += 1
        child_update_size[parent_front[front]] += update_sizes[front] * update_sizes[front]
        stack_top += update_sizes[front] * update_sizes[front] - child_update_size[front]
        stack_size = max(stack_size, stack_top)
        cost += _estimate_cost(pivot_counts[front], update_sizes[front])

    variables = np.empty(cursor[front_count + 1], INDEX)
    marker = np.zeros(front_count, INDEX)  # 1 + the last rank appended to each front.
    for rank in range(INDEX(len(order))):
        _append_item(variables, cursor, front_index[rank], order[rank])
        marker[front_index[rank]] = rank + 1
        for k in range(incidence.offsets[order[rank]], incidence.offsets[order[rank] + 1]):
            node = front_index[first_rank[incidence.rows[k]]]
            while marker[node] != rank + 1:
                _append_item(variables, cursor, node, order[rank])
                marker[node] = rank + 1
                node = parent_front[node]

    row_cursor = np.zeros(front_count + 2, INDEX)
    for row in range(len(first_rank)):
        if first_rank[row] != _NONE:
            row_cursor[front_index[first_rank[row]] + 2] += 1
    for front in range(front_count):
        row_cursor[front + 2] += row_cursor[front + 1]
    rows = np.empty(row_cursor[front_count + 1], INDEX)
    for row in range(len(first_rank)):
        if first_rank[row] != _NONE:
            _append_item(rows, row_cursor, front_index[first_rank[row]], row)
    return (
        cursor[:-1],
        variables,
        pivot_counts,
        child_counts[:-1],
        row_cursor[:-1],
        rows,
        factor_size,
        int(stack_size),
        cost,
    )


@inline
def _append_item(items: Array, cursor: Array, front: Integer, item: Integer) -> None:
    """Write `item` at `cursor[front + 1]` and advance it. After the last item, `cursor` holds the offsets."""
    items[cursor[front + 1]] = item
    cursor[front + 1] += 1
