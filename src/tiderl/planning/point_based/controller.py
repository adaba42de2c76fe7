"""A deterministic finite-state controller over blocks, and its exact evaluation."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tiderl._base.arrays import INDEX, Array
from tiderl._jit.decorators import tiered_kernel
from tiderl._linalg import linear
from tiderl._linalg.direct import DIRECT_SIZE
from tiderl._linalg.sparse import Sparse, find_reachable, transpose_matrix
from tiderl.core.model.table import compute_offsets, compute_row_indices, expand_rows
from tiderl.planning.point_based.blocks import BlockDynamics, BlockLayout, get_branches, get_outcome_offsets

OCCUPANCY_DISCOUNT = 1 - 1e-4  # Keeps an occupancy finite where undiscounted episodes never end.
_MAX_DENSE_SIZE = 150  # pairs


@dataclass(frozen=True, eq=False)
class BlockController:
    """Node n takes `action[n]` in `block[n]`, and after branch j moves to node `edges[edge_offsets[n] + j]`.

    `roots` holds the initial node for each root block. A *pair* is a node together with one state of its block.
    """

    layout: BlockLayout
    block: Array
    action: Array
    edges: Array
    roots: Array

    @cached_property
    def _branch_rows(self) -> Array:
        return self.block * self.layout.dynamics.reward.shape[1] + self.action

    @cached_property
    def edge_offsets(self) -> Array:
        return compute_offsets(np.diff(self.layout.dynamics.branch_offsets)[self._branch_rows]).astype(np.int64)

    @cached_property
    def edge_observations(self) -> Array:
        dynamics = self.layout.dynamics
        return dynamics.branches["observation"][expand_rows(dynamics.branch_offsets, self._branch_rows)[1]]

    @cached_property
    def pair_offsets(self) -> Array:
        """The first pair of each node."""
        return compute_offsets(self.layout.dynamics.blocks["width"][self.block]).astype(np.int64)

    @cached_property
    def block_states(self) -> Array:
        """The block state of each pair."""
        node = compute_row_indices(self.pair_offsets)
        return (self.layout.dynamics.blocks["offset"][self.block] - self.pair_offsets[:-1])[node] + np.arange(len(node))

    @cached_property
    def node_sizes(self) -> Array:
        """The number of pairs and transitions that each node adds to `chain`."""
        dynamics = self.layout.dynamics
        widths = dynamics.blocks["width"][self.block]
        rows = dynamics.blocks["first_row"][self.block] + self.action * widths
        return dynamics.outcome_offsets[rows + widths] - dynamics.outcome_offsets[rows] + widths

    @property
    def size(self) -> int:
        return int(self.node_sizes.sum())

    @cached_property
    def chain(self) -> Sparse:
        """The discounted transition matrix on the pairs."""
        chain = Sparse(np.zeros(self.pair_offsets[-1] + 1, INDEX), np.empty(self.size, INDEX), np.empty(self.size))
        slot_pairs = np.empty(self.layout.max_slots, INDEX)
        _fill_chain(self.layout.dynamics, self.block, self.action, self.pair_offsets[self.edges], slot_pairs, chain)
        return Sparse(chain.offsets, chain.target[: chain.offsets[-1]], chain.weight[: chain.offsets[-1]])

    @cached_property
    def start(self) -> Array:
        """The start distribution on the pairs."""
        start = np.zeros(self.pair_offsets[-1])
        start[expand_rows(self.pair_offsets, self.roots)[1]] = self.layout.dynamics.start
        return start

    @cached_property
    def values(self) -> Array:
        return self.compute_values()

    def compute_values(self, guess: Array | None = None) -> Array:
        """Solve V = r + `chain` V for `V[pair]`.

        A pair has value −∞ if it can reach an unavailable action or, at discount 1, if it can collect nonzero rewards
        forever.
        """
        chain = self.chain
        rows = compute_row_indices(chain.offsets)
        reward = self.layout.dynamics.reward[self.block_states, self.action[compute_row_indices(self.pair_offsets)]]
        is_infeasible = reward == -np.inf
        is_rewardless = np.zeros(len(reward), bool)
        if self.layout.model.criterion.is_undiscounted_total:
            is_rewardless = ~self._find_ancestors(reward != 0)
            can_terminate = np.bincount(rows, chain.weight, len(reward)) < 1 - 1e-12
            is_infeasible |= ~self._find_ancestors(is_rewardless | can_terminate)
        if is_infeasible.any():
            is_infeasible = self._find_ancestors(is_infeasible)
        if is_infeasible.any() or is_rewardless.any():
            chain = chain._replace(weight=chain.weight * ~(is_infeasible | is_rewardless)[rows])
        reward[is_infeasible] = 0.0
        guess = None if guess is None or not reward.any() else np.where(is_infeasible | (guess == -np.inf), 0.0, guess)
        return np.where(is_infeasible, -np.inf, _solve_chain(chain, reward, guess))

    def compute_start_value(self, values: Array) -> float:
        """Average `values[pair]` over the start distribution."""
        return float(values[expand_rows(self.pair_offsets, self.roots)[1]] @ self.layout.dynamics.start)

    def find_reachable_edges(self) -> Array:
        """Return a mask of the edges that have positive probability from the start distribution."""
        is_reachable = np.zeros(len(self.edges), bool)
        _mark_edges(self.layout.dynamics, self.block, self.action, find_reachable(self.chain, self.start), is_reachable)
        return is_reachable

    def compute_occupancy(self) -> Array:
        """Return the expected discounted number of visits to each pair."""
        return linear.solve_occupancy(self.chain._replace(weight=self.chain.weight * OCCUPANCY_DISCOUNT), self.start)

    def _find_ancestors(self, is_target: Array) -> Array:
        return find_reachable(Sparse(*transpose_matrix(self.chain)), is_target.astype(float))


def _solve_chain(chain: Sparse, reward: Array, guess: Array | None) -> Array:
    size = len(reward)
    if not DIRECT_SIZE < size <= _MAX_DENSE_SIZE:
        return linear.solve_values(chain, reward, guess)
    # LAPACK spares a small search the compilation of the iterative solvers. The transpose is diagonally dominant by
    # columns, so no rows are exchanged, and a huge reward does not affect the pairs that cannot reach it.
    transposed = np.eye(size)
    transposed[chain.target, compute_row_indices(chain.offsets)] -= chain.weight
    return reward @ np.linalg.inv(transposed)


@tiered_kernel
def _fill_chain(
    dynamics: BlockDynamics, block: Array, action: Array, edge_pairs: Array, slot_pairs: Array, chain: Sparse
) -> None:
    """`edge_pairs[edge]` is the first pair of the edge's target node. `slot_pairs` is scratch."""
    entry_end = np.zeros(len(chain.offsets), INDEX)  # [pair]: 1 + the index of its latest entry in `chain`
    pair = 0
    edge = 0
    size = INDEX(0)
    for node in range(len(block)):
        branches = get_branches(dynamics, block[node], action[node])
        for j in range(len(branches)):
            for slot in range(branches[j].slot_start, branches[j].slot_end):
                slot_pairs[slot - branches[0].slot_start] = edge_pairs[edge] + dynamics.slot_state[slot]
            edge += 1
        offsets = get_outcome_offsets(dynamics, block[node], action[node])
        for i in range(dynamics.blocks[block[node]].width):
            for k in range(offsets[i], offsets[i + 1] if len(branches) else offsets[i]):
                target = slot_pairs[dynamics.slot[k]]
                if entry_end[target] > chain.offsets[pair]:
                    chain.weight[entry_end[target] - INDEX(1)] += dynamics.weight[k]
                else:
                    chain.target[size] = target
                    chain.weight[size] = dynamics.weight[k]
                    size = INDEX(size + 1)
                    entry_end[target] = size
            pair += 1
            chain.offsets[pair] = size


@tiered_kernel
def _mark_edges(dynamics: BlockDynamics, block: Array, action: Array, pair_mask: Array, edge_mask: Array) -> None:
    """Set `edge_mask` for the edges that can follow a pair in `pair_mask`. `block` and `action` are by node."""
    last_node = np.full(len(dynamics.slot_state), -1)  # [slot]: the last node that reached it
    pair = 0
    edge = 0
    for node in range(len(block)):
        branches = get_branches(dynamics, block[node], action[node])
        offsets = get_outcome_offsets(dynamics, block[node], action[node])
        for i in range(dynamics.blocks[block[node]].width):
            if pair_mask[pair] and len(branches):
                for k in range(offsets[i], offsets[i + 1]):
                    last_node[dynamics.slot[k]] = node
            pair += 1
        for j in range(len(branches)):
            for slot in range(branches[j].slot_start, branches[j].slot_end):
                edge_mask[edge] |= last_node[slot - branches[0].slot_start] == node
            edge += 1
