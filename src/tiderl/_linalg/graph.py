"""The sparsity graph of the normal equations Aᵀ D A of an MDP, and fill-reducing elimination orders."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
lazy from scipy.sparse import csc_array
lazy from scipy.sparse.linalg import spilu

from tiderl._base.arrays import INDEX, Array, Integer
from tiderl._jit.decorators import helper, kernel
from tiderl._linalg.bellman import Mdp

MAX_SEPARATOR_SIZE = 12_000  # A larger separator needs a factor of several gigabytes.
MAX_DENSE_ROWS = 64
_REGION_COUNT = 4
REGULAR_ROW, DUPLICATE_ROW, DENSE_ROW = range(3)


class RowIncidence(NamedTuple):
    """`rows[offsets[s]:offsets[s + 1]]` are the rows whose source or target is state s."""

    offsets: Array
    rows: Array


class StateGraph:
    """Two states are adjacent if they occur in the same row of the MDP.

    Attributes:
        row_kind: `[rows]`. A `DENSE_ROW`, such as a restart, has so many targets that the graph omits it. A
            `DUPLICATE_ROW` has the same targets as the previous action, and adds no edge.
        incidence: The `REGULAR_ROW`s of each state.
        is_hub: `[states]`, true for a state with a very high in-degree or a dense row. Hubs are eliminated last.
    """

    def __init__(self, mdp: Mdp, max_dense_rows: int = MAX_DENSE_ROWS) -> None:
        self.mdp = mdp
        offsets, rows, self.row_kind, self.is_hub = _build_incidence(mdp, max_dense_rows)
        self.incidence = RowIncidence(offsets, rows)

    @property
    def dense_rows(self) -> Array:
        return (self.row_kind == DENSE_ROW).nonzero()[0]

    @cached_property
    def _regions(self) -> tuple[int, Array, Array]:
        return _grow_regions(self.mdp, self.incidence, self.is_hub)

    def estimate_separator_size(self) -> int:
        """Estimate the size of a vertex separator, which is about that of the largest front of a Cholesky factor."""
        boundary_size = self._regions[0]
        max_length = np.diff(self.mdp.offsets).max(where=self.row_kind != DENSE_ROW, initial=0)
        return int(max(boundary_size, max_length) + np.count_nonzero(self.is_hub))

    def order_breadth_first(self) -> Array:
        """Return the states in breadth-first order, region by region."""
        _, visit_order, region = self._regions
        return np.concatenate(
            [visit_order[np.argsort(region[visit_order], kind="stable")], np.flatnonzero(region == 0)]
        )

    def order_reversed(self) -> Array:
        """Return the states from last to first, which has no fill-in on a path, or a tree that lists parents first."""
        return self._move_hubs_last(np.arange(len(self.is_hub) - 1, -1, -1))

    def order_reverse_breadth_first(self) -> Array:
        """Return an order like reverse Cuthill–McKee, for a path or a tree whose states are numbered arbitrarily."""
        return self._move_hubs_last(self.order_breadth_first()[::-1])

    def order_by_minimum_degree(self) -> Array:
        """Return SuperLU's multiple minimum degree order (Liu, 1985). It is slow if the separator is large."""
        offsets, neighbors = _list_neighbors(self.mdp, self.incidence, self.is_hub)
        entries = np.zeros(len(neighbors))
        entries[offsets[:-1]] = 1
        pattern = csc_array((entries, neighbors, offsets), (len(self.is_hub),) * 2)
        pattern.has_canonical_format = True  # SuperLU does not need sorted columns.
        # SciPy returns the order only with a factorisation, so request one that drops every entry.
        options = {"SymmetricMode": True, "Equil": False, "ILU_DropRule": "basic"}
        rank = spilu(pattern, 1, 1, None, "MMD_AT_PLUS_A", 0, relax=1, panel_size=1, options=options).perm_c
        order = np.empty(len(rank), np.int64)
        order[rank] = np.arange(len(rank))
        return self._move_hubs_last(order)

    def _move_hubs_last(self, order: Array) -> Array:
        return order[self.is_hub[order].argsort(kind="stable")]


def is_scattered(mdp: Mdp) -> bool:
    """Return whether most sampled outcomes have a target index far from the index of their source state."""
    state_count, action_count = mdp.reward.shape
    sample = np.arange(0, len(mdp.target), 1 + len(mdp.target) // 101, dtype=INDEX)
    source = (mdp.offsets.searchsorted(sample, side="right") - 1) // action_count
    return bool(2 * np.count_nonzero(np.abs(mdp.target[sample] - source) > state_count / 20) > len(sample))


def is_expander(mdp: Mdp) -> bool:
    """Guess from a few states whether the graph is an expander: scattered, with more successors than a grid has."""
    state_count, action_count = mdp.reward.shape
    first_rows = range(0, state_count * action_count, (1 + state_count // 5) * action_count)
    successor_counts = [
        len(set(mdp.target[mdp.offsets[row] : mdp.offsets[row + action_count]].tolist())) for row in first_rows
    ]
    return min(successor_counts) > 8 and is_scattered(mdp)


@helper
def _classify_rows(mdp: Mdp, max_dense_rows: int) -> Array:
    offsets, target, _, reward = mdp
    state_count, action_count = reward.shape
    dense_length = 20 * state_count ** (1 / 3)
    row_kind = np.empty(reward.size, INDEX)
    dense_count = 0
    distinct_count = 0
    for state in range(state_count):
        for action in range(action_count):
            row: Integer = INDEX(state * action_count + action)
            length = offsets[row + 1] - offsets[row]
            is_duplicate = action > 0 and length == offsets[row] - offsets[row - 1]
            for k in range(offsets[row], offsets[row + 1] if is_duplicate else offsets[row]):
                is_duplicate &= target[k] == target[k - length]
            row_kind[row] = DENSE_ROW if length > dense_length else DUPLICATE_ROW if is_duplicate else REGULAR_ROW
            dense_count += length > dense_length
            distinct_count += length > dense_length and not is_duplicate
    if dense_count > max_dense_rows or distinct_count > state_count // 128:
        for row in range(len(row_kind)):
            row_kind[row] = REGULAR_ROW if row_kind[row] == DENSE_ROW else row_kind[row]
    return row_kind


@kernel
def _build_incidence(mdp: Mdp, max_dense_rows: int) -> tuple[Array, Array, Array, Array]:
    """Return the fields of `RowIncidence`, then `row_kind` and `is_hub`."""
    offsets, target, _, reward = mdp
    state_count, action_count = reward.shape
    row_kind = _classify_rows(mdp, max_dense_rows)
    cursor = np.zeros(state_count + 2, INDEX)
    for state in range(state_count):
        for row in range(INDEX(state * action_count), INDEX((state + 1) * action_count)):
            if row_kind[row] == REGULAR_ROW:
                cursor[state + 2] += 1
                for k in range(offsets[row], offsets[row + 1]):
                    cursor[target[k] + 2] += target[k] != state
    for state in range(state_count):
        cursor[state + 2] += cursor[state + 1]
    rows = np.empty(cursor[state_count + 1], INDEX)
    in_degree = np.zeros(state_count, INDEX)
    last_predecessor = np.zeros(state_count, INDEX)  # Offset by 1, so that 0 means none.
    is_hub = np.zeros(state_count, np.bool_)
    for state in range(state_count):
        for row in range(INDEX(state * action_count), INDEX((state + 1) * action_count)):
            is_hub[state] |= row_kind[row] == DENSE_ROW
            if row_kind[row] == REGULAR_ROW:
                rows[cursor[state + 1]] = row
                cursor[state + 1] += 1
                for k in range(offsets[row], offsets[row + 1]):
                    successor = target[k]
                    if successor != state:
                        rows[cursor[successor + 1]] = row
                        cursor[successor + 1] += 1
                        in_degree[successor] += last_predecessor[successor] != state + 1
                        last_predecessor[successor] = state + 1
    for state in range(state_count):
        is_hub[state] |= in_degree[state] > 8 * np.sqrt(state_count)
    return cursor[: state_count + 1], rows, row_kind, is_hub


@kernel
def _grow_regions(mdp: Mdp, incidence: RowIncidence, is_hub: Array) -> tuple[int, Array, Array]:
    """Partition the states other than hubs by a breadth-first search from `_REGION_COUNT` seeds.

    Returns the number of states adjacent to another region, the visit order, and each state's region (0 if unreached).
    """
    offsets, target, _, reward = mdp
    state_count, action_count = reward.shape
    region = np.zeros(state_count, INDEX)
    queue = np.empty(state_count, INDEX)
    tail = 0
    for seed in range(_REGION_COUNT):
        state = (2 * seed + 1) * state_count // (2 * _REGION_COUNT)
        if not is_hub[state] and not region[state]:
            region[state] = seed + 1
            queue[tail] = state
            tail += 1
    head = 0
    boundary_size = 0
    while head < tail:
        current = queue[head]
        head += 1
        first = offsets[current * action_count]
        out_degree = offsets[(current + 1) * action_count] - first
        is_boundary = False
        for k in range(out_degree + incidence.offsets[current + 1] - incidence.offsets[current]):
            if k < out_degree:
                neighbor = target[first + k]
            else:
                neighbor = INDEX(incidence.rows[incidence.offsets[current] + k - out_degree] // INDEX(action_count))
            if region[neighbor]:
                is_boundary |= region[neighbor] != region[current]
            elif not is_hub[neighbor]:
                region[neighbor] = region[current]
                queue[tail] = neighbor
                tail += 1
        boundary_size += is_boundary
    return boundary_size, queue[:tail], region


@kernel
def _list_neighbors(mdp: Mdp, incidence: RowIncidence, is_hub: Array) -> tuple[Array, Array]:
    """Return the lower triangle of the adjacency pattern in CSC form, diagonal first, without the edges of hubs."""
    offsets, target, _, reward = mdp
    state_count, action_count = reward.shape
    neighbor_offsets = np.zeros(state_count + 1, np.int32)
    neighbors = np.empty(16 * state_count, np.int32)
    marker = np.zeros(state_count, INDEX)  # 1 + the last state that listed this one.
    size = 0
    for state in range(state_count):
        if size + state_count >= len(neighbors):
            resized = np.empty(2 * len(neighbors), np.int32)
            for k in range(size):
                resized[k] = neighbors[k]
            neighbors = resized
        neighbors[size] = state
        size += 1
        if not is_hub[state]:
            for position in range(incidence.offsets[state], incidence.offsets[state + 1]):
                row = incidence.rows[position]
                for k in range(offsets[row], offsets[row + 1] + 1):
                    neighbor = target[k] if k < offsets[row + 1] else INDEX(row // INDEX(action_count))
                    neighbors[INDEX(size)] = neighbor
                    size += (neighbor > state) & (marker[neighbor] != state + 1) & (not is_hub[neighbor])
                    marker[neighbor] = state + 1
        neighbor_offsets[state + 1] = size
    return neighbor_offsets, neighbors[:size]
