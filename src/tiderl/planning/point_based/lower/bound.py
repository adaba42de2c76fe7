"""Manage the memory of the alpha vectors, and extract finite-state controllers from them."""

from typing import NamedTuple

import numpy as np

from tiderl._base.arrays import INDEX, Array, Integer
from tiderl._jit.decorators import deferred_kernel
from tiderl._linalg import linear
from tiderl._linalg.sparse import Sparse
from tiderl.core.model.table import expand_rows
from tiderl.planning.point_based.arrays import reserve_rows
from tiderl.planning.point_based.blocks import (
    BlockDynamics,
    BlockLayout,
    SuccessorBeliefs,
    compute_successors,
    get_branches,
    get_successor,
    write_start_belief,
)
from tiderl.planning.point_based.controller import OCCUPANCY_DISCOUNT, BlockController
from tiderl.planning.point_based.lower.alpha_vectors import (
    MATRIX,
    NODE,
    SIMD_WIDTH,
    VECTOR_COUNTS,
    AlphaVectorSet,
    find_best_node,
    insert_vectors,
)

_MAX_VALUES = 20_000_000  # Each takes up to 50 bytes, including spare capacity.
_MAX_GRAPH_BYTES = 5e8
_SPARE_CAPACITY = 0.5  # the fraction by which the set can grow before it is pruned again
_RETENTION_WINDOW = 0.3  # A vector is pruned if it was unused during this last fraction of the work.


class _Subgraph(NamedTuple):
    """The nodes that are reachable from the roots."""

    controller: BlockController
    nodes: Array  # the index of each in the `AlphaVectorSet`
    edge_probabilities: Array  # at each node's witness belief, if the edges were relinked


class LowerBound:
    """Owns an `AlphaVectorSet`. The initial `controllers` must have a node in every block."""

    def __init__(self, layout: BlockLayout, q_upper_bound: Array, controllers: list[BlockController]) -> None:
        self.layout = layout
        self.vectors = AlphaVectorSet(
            counts=np.zeros(1, VECTOR_COUNTS),
            nodes=np.empty(0, NODE),
            edges=np.empty(0, np.int32),
            values=np.empty(0),
            witnesses=np.empty(0, np.float32),
            matrices=np.zeros(0, MATRIX),
            regrets=np.empty(0, np.float32),
            column_nodes=np.empty(0, np.int32),
            baseline=np.maximum(q_upper_bound.max(axis=1), -1e300),
            reward_scale=layout.reward_scale,
            q_upper_bound=q_upper_bound,
            scores=np.empty(0, np.float32),
            candidate_edges=np.empty((2, layout.max_branches), np.int64),
            means=np.empty((2, q_upper_bound.shape[1])),
        )
        for controller in controllers:
            self.add_initial_controller(controller)

    @property
    def work(self) -> int:
        return int(self.vectors.counts[0].work)

    @property
    def is_full(self) -> bool:
        counts = self.vectors.counts[0]
        return bool(counts.nodes * NODE.itemsize + 4 * counts.edges > _MAX_GRAPH_BYTES)

    def find_root_nodes(self, vectors: AlphaVectorSet | None = None) -> tuple[Array, Array]:
        """Return the best node at the belief of each root block, and its value."""
        layout = self.layout
        nodes = np.empty(layout.root_count, np.int64)
        values = np.empty(layout.root_count)
        _find_root_nodes(vectors or self.vectors, layout.dynamics, *self._allocate_belief(), nodes, values)
        return nodes, values

    def prune_vectors(self) -> None:
        """Drop the least recently used vectors, and restore the spare capacity."""
        vectors = self.vectors
        active = self._list_active_nodes()
        last_used = vectors.nodes["last_used"][active]
        recent_count = np.count_nonzero(last_used >= (1 - _RETENTION_WINDOW) * self.work)
        recent = active[np.argsort(-last_used, kind="stable")[:recent_count]]
        kept = recent[self._get_widths(recent).cumsum() <= _MAX_VALUES]
        # The initial nodes stay, because they may be the only feasible ones at some belief.
        kept = np.union1d(np.union1d(kept, active[active < self._initial_node_count]), self._list_required_nodes())
        self.vectors = self._rebuild_matrices(vectors, kept, vectors.values, vectors.witnesses)

    def add_initial_controller(self, controller: BlockController) -> None:
        """Add a controller whose nodes are never pruned, with uniform witness beliefs."""
        witnesses = np.ones(len(controller.values), np.float32)
        self.add_controller(controller, controller.values, witnesses, np.empty(0, np.int64))
        self._initial_node_count = int(self.vectors.counts[0].nodes)

    def add_controller(self, controller: BlockController, values: Array, witnesses: Array, replaced: Array) -> None:
        """Add a controller's nodes with their exact `values[pair]`, and drop the vectors of the `replaced` nodes."""
        vectors = self.vectors
        counts = vectors.counts[0]
        added = counts.nodes + np.arange(len(controller.block))
        kept = np.concatenate([added, np.setdiff1d(self._list_active_nodes(), replaced)])
        nodes = reserve_rows(vectors.nodes, counts.nodes, len(added))
        nodes["block"][added] = controller.block
        nodes["action"][added] = controller.action
        nodes["edge_offset"][added] = counts.edges + controller.edge_offsets[:-1]
        nodes["value_offset"][added] = counts.values + controller.pair_offsets[:-1]
        nodes["last_used"][added] = counts.work
        edges = reserve_rows(vectors.edges, counts.edges, len(controller.edges))
        edges[counts.edges : counts.edges + len(controller.edges)] = counts.nodes + controller.edges
        counts.nodes += len(added)
        counts.edges += len(controller.edges)
        values = np.concatenate([vectors.values[: counts.values], values])
        witnesses = np.concatenate([vectors.witnesses[: counts.values], witnesses])
        self.vectors = self._rebuild_matrices(vectors._replace(nodes=nodes, edges=edges), kept, values, witnesses)

    def extract_exact_controller(self) -> BlockController:
        """Return the graph below the best root nodes. Its values are exactly their vectors, but it may be huge."""
        return self._collect_subgraph(self.vectors, relink=False).controller

    def extract_relinked_controller(self, max_size: float) -> tuple[BlockController, Array]:
        """Return a controller of about `max_size` transitions at most, and its nodes' indices in `vectors`.

        Each edge is redirected to the best node at the successor of its source's witness belief. That creates cycles
        and leaves far fewer nodes, whose values must then be computed.
        """
        subgraph = self._collect_subgraph(self.vectors, relink=True)
        size = float(subgraph.controller.size)
        # Halving step by step lets the nodes that replace dropped ones gain their occupancy.
        while min(size, subgraph.controller.size) > max_size:
            size = max(size / 2, max_size)
            subgraph = self._shrink_subgraph(subgraph, size)
        return subgraph.controller, subgraph.nodes

    def get_vectors(self, nodes: Array) -> tuple[Array, Array]:
        """Return the values and the witness beliefs of `nodes`, by pair."""
        indices = _concatenate_ranges(self.vectors.nodes["value_offset"][nodes], self._get_widths(nodes))
        return self.vectors.values[indices], self.vectors.witnesses[indices]

    def _shrink_subgraph(self, subgraph: _Subgraph, max_size: float) -> _Subgraph:
        """Relink among the nodes with the highest occupancy."""
        controller, nodes, probabilities = subgraph
        start = np.pad(self.layout.root_probabilities, (0, len(nodes) - self.layout.root_count))
        offsets = controller.edge_offsets.astype(INDEX)
        chain = Sparse(offsets, controller.edges.astype(INDEX), probabilities * OCCUPANCY_DISCOUNT)
        order = np.argsort(-linear.solve_occupancy(chain, start), kind="stable")
        kept = np.union1d(nodes[order[controller.node_sizes[order].cumsum() <= max_size]], self._list_required_nodes())
        subset = self.vectors._replace(counts=self.vectors.counts.copy(), nodes=self.vectors.nodes[kept])
        subset.counts["nodes"] = len(kept)
        subset = self._rebuild_matrices(subset, np.arange(len(kept)), subset.values, subset.witnesses)
        subgraph = self._collect_subgraph(subset, relink=True)
        return subgraph._replace(nodes=kept[subgraph.nodes])

    def _allocate_belief(self) -> tuple[Array, Array]:
        return np.empty(self.layout.max_width, INDEX), np.empty(self.layout.max_width)

    def _get_widths(self, nodes: Array) -> Array:
        return self.layout.dynamics.blocks["width"][self.vectors.nodes["block"][nodes]]

    def _list_active_nodes(self) -> Array:
        matrices = self.vectors.matrices
        columns = _concatenate_ranges(matrices["node_offset"], matrices["column_count"])
        return self.vectors.column_nodes[columns].astype(np.int64)

    def _list_required_nodes(self) -> Array:
        return np.concatenate([self.find_root_nodes()[0], self.vectors.matrices["default_node"]])

    def _collect_subgraph(self, vectors: AlphaVectorSet, relink: bool) -> _Subgraph:
        layout = self.layout
        counts = vectors.counts[0]
        nodes = np.empty(counts.nodes, np.int64)
        edges = np.empty(counts.edges, np.int64)
        probabilities = np.empty(counts.edges)
        buffers = (np.full(counts.nodes, -1), nodes, edges, probabilities, *self._allocate_belief())
        roots = self.find_root_nodes(vectors)[0]
        successors = layout.allocate_successors()
        node_count, edge_count = _traverse_graph(vectors, layout.dynamics, successors, roots, relink, buffers)
        nodes = nodes[:node_count]
        block = vectors.nodes["block"][nodes].astype(np.int64)
        action = vectors.nodes["action"][nodes].astype(np.int64)
        controller = BlockController(layout, block, action, edges[:edge_count], np.arange(layout.root_count))
        return _Subgraph(controller, nodes, probabilities[:edge_count])

    def _rebuild_matrices(
        self, vectors: AlphaVectorSet, kept: Array, values: Array, witnesses: Array
    ) -> AlphaVectorSet:
        """Return `vectors` with new matrices for the `kept` nodes, which point into `values` and `witnesses`."""
        widths = self.layout.dynamics.blocks["width"]
        node_counts = np.bincount(vectors.nodes["block"][kept], minlength=len(widths))
        matrices = np.zeros(len(widths), MATRIX)
        # An odd multiple of SIMD_WIDTH, so that the rows of a matrix do not map to the same cache sets.
        capacity = ((node_counts + _SPARE_CAPACITY * node_counts + SIMD_WIDTH) // (2 * SIMD_WIDTH) * 2 + 1) * SIMD_WIDTH
        matrices["capacity"] = capacity
        sizes = matrices["capacity"] * widths
        matrices["regret_offset"] = sizes.cumsum() - sizes
        matrices["node_offset"] = capacity.cumsum() - capacity
        matrices["default_score"] = -np.inf
        counts = vectors.counts[0]
        counts.regrets = sizes.sum()
        counts.columns = capacity.sum()
        counts.values = 0
        counts.work += 200_000 + 200 * len(kept)
        spare_nodes = 64 + int(_SPARE_CAPACITY * len(kept))
        value_capacity = int((1 + _SPARE_CAPACITY) * (node_counts @ widths)) + 64 * self.layout.max_width
        vectors = vectors._replace(
            nodes=reserve_rows(vectors.nodes, counts.nodes, spare_nodes),
            edges=reserve_rows(vectors.edges, counts.edges, spare_nodes * self.layout.max_branches),
            values=np.empty(value_capacity),
            witnesses=np.empty(value_capacity, np.float32),
            matrices=matrices,
            regrets=np.zeros(3 * counts.regrets, np.float32),
            column_nodes=np.empty(3 * counts.columns, np.int32),
            scores=np.empty(3 * counts.columns, np.float32),
        )
        insert_vectors(vectors, self.layout.dynamics, kept, values, witnesses)
        return vectors


def _concatenate_ranges(starts: Array, lengths: Array) -> Array:
    bounds = np.column_stack([starts, starts + lengths]).ravel()
    return expand_rows(bounds, np.arange(0, len(bounds), 2))[1]


@deferred_kernel
def _find_root_nodes(
    vectors: AlphaVectorSet, dynamics: BlockDynamics, states: Array, masses: Array, nodes: Array, values: Array
) -> None:
    """Fill `nodes` and `values`, by root block. `states` and `masses` are scratch."""
    for block in range(len(nodes)):
        width = dynamics.blocks[block].width
        write_start_belief(dynamics, block, states, masses)
        nodes[block], values[block] = find_best_node(vectors, block, states[:width], masses[:width])


@deferred_kernel
def _traverse_graph(
    vectors: AlphaVectorSet,
    dynamics: BlockDynamics,
    successors: SuccessorBeliefs,
    roots: Array,
    relink: bool,
    buffers: tuple[Array, ...],
) -> tuple[int, int]:
    """Breadth-first search from `roots` into `buffers`. Returns the numbers of nodes and edges reached."""
    new_index, nodes, edges, probabilities, states, masses = buffers
    for index in range(len(roots)):
        nodes[index] = roots[index]
        new_index[roots[index]] = index
    node_count = len(roots)
    edge_count = 0
    current = 0
    while current < node_count:
        node = vectors.nodes[nodes[current]]
        block = np.int64(node.block)
        action = np.int64(node.action)
        branches = get_branches(dynamics, block, action)
        if relink:
            witness = vectors.witnesses[node.value_offset : node.value_offset + dynamics.blocks[block].width]
            total = 0.0
            for i in range(len(witness)):
                total += np.float64(witness[i])
            size = 0
            for i in range(len(witness)):
                states[size] = i
                masses[size] = witness[i] / total
                size += witness[i] > 0
            work = compute_successors(dynamics, block, action, states[:size], masses[:size], successors)
            vectors.counts[0].work += work
        for j in range(len(branches)):
            probabilities[edge_count] = successors.probability[j]
            if not relink:
                next_node: Integer = np.int64(vectors.edges[node.edge_offset + j])
            elif successors.probability[j] > 0:
                next_states, next_masses = get_successor(successors, j)
                next_node = find_best_node(vectors, branches[j].next_block, next_states, next_masses)[0]
            else:
                next_node = vectors.matrices[branches[j].next_block].default_node
            if new_index[next_node] < 0:
                nodes[node_count] = next_node
                new_index[next_node] = node_count
                node_count += 1
            edges[edge_count] = new_index[next_node]
            edge_count += 1
        current += 1
    return node_count, edge_count
