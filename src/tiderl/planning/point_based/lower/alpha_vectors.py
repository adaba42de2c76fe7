"""Alpha vectors and the point-based backup (Pineau, Gordon and Thrun 2003).

Each vector belongs to a node of one growing graph. A node has an action and, for each branch, an older node. So a
vector is exactly the value of the graph from its node, even after the vectors of its successors have been pruned.
"""

from typing import NamedTuple

import numpy as np

from tiderl._base.arrays import Array, Integer
from tiderl._jit.decorators import deferred_kernel, tiered_helper
from tiderl._jit.references import pass_by_reference
from tiderl.planning.point_based.arrays import Record, RecordArray, define_record
from tiderl.planning.point_based.blocks import (
    BlockDynamics,
    SuccessorBeliefs,
    average_rows,
    compute_successors,
    get_branches,
    get_outcome_offsets,
    get_successor,
)

NODE = define_record(
    block=np.int32,
    action=np.int32,
    edge_offset=np.int64,
    value_offset=np.int64,  # into `values` and `witnesses`, until its vector is pruned
    column=np.int64,  # in its block's matrix
    last_used=np.int64,  # the work counter when it was last the best at a belief
)
# The vectors of one block, as a matrix [state, column].
MATRIX = define_record(
    regret_offset=np.int64,
    node_offset=np.int64,  # into `column_nodes`
    column_count=np.int64,
    capacity=np.int64,
    default_node=np.int64,  # the best on average over the states. It follows observations of probability 0.
    default_score=np.float64,
)
VECTOR_COUNTS = define_record(
    nodes=np.int64, edges=np.int64, values=np.int64, regrets=np.int64, columns=np.int64, work=np.int64
)
ALL_ACTIONS = -1
_MIN_REGRET = -1e38  # A finite value must not overflow to −∞, which marks an infeasible one.
SIMD_WIDTH = 16  # divides each matrix's capacity, so that vectorised loops have no remainder


@pass_by_reference
class AlphaVectorSet(NamedTuple):
    """Preallocated flat arrays. `counts[0]` holds the used length of each."""

    counts: RecordArray
    nodes: RecordArray
    edges: Array
    values: Array
    witnesses: Array  # the belief at which each vector was computed
    matrices: RecordArray  # [block]
    regrets: Array  # (values − baseline) / reward_scale in float32, for selecting a vector
    column_nodes: Array
    baseline: Array  # [block state]: an upper bound on the value. Subtracting it reduces rounding errors.
    reward_scale: float
    q_upper_bound: Array  # [block state, action], for pruning actions
    scores: Array  # scratch [column]
    candidate_edges: Array  # scratch [2, branch]: for the current action, and for the best so far
    means: Array  # scratch [2, action]


@tiered_helper
def find_best_node(vectors: AlphaVectorSet, block: Integer, states: Array, masses: Array) -> tuple[Integer, float]:
    """Return the node that maximises b · α at the belief b, and that value."""
    matrix = vectors.matrices[block]
    width = (matrix.column_count + SIMD_WIDTH - 1) // SIMD_WIDTH * SIMD_WIDTH
    scores = vectors.scores[:width]
    regrets = vectors.regrets[matrix.regret_offset :]
    for j in range(width):
        scores[j] = 0.0
    # Unrolled over four states, because storing the scores costs more than the additions.
    for i in range(0, len(states) - 3, 4):
        row_0 = regrets[states[i] * matrix.capacity :]
        row_1 = regrets[states[i + 1] * matrix.capacity :]
        row_2 = regrets[states[i + 2] * matrix.capacity :]
        row_3 = regrets[states[i + 3] * matrix.capacity :]
        mass_0 = np.float32(masses[i])
        mass_1 = np.float32(masses[i + 1])
        mass_2 = np.float32(masses[i + 2])
        mass_3 = np.float32(masses[i + 3])
        for j in range(width):
            scores[j] += mass_0 * row_0[j] + mass_1 * row_1[j] + mass_2 * row_2[j] + mass_3 * row_3[j]
    for i in range(len(states) // 4 * 4, len(states)):
        row = regrets[states[i] * matrix.capacity :]
        mass = np.float32(masses[i])
        for j in range(width):
            scores[j] += mass * row[j]
    # No score is positive, so the best has the smallest bit pattern. LLVM vectorises an integer minimum.
    min_key = np.int64(2**63 - 1)
    for j in range(matrix.column_count):
        min_key = min(min_key, np.int64(np.float32(abs(scores[j])).view(np.int32)) << 32 | j)
    node = np.int64(vectors.column_nodes[matrix.node_offset + (min_key & 0xFFFFFFFF)])
    vector = vectors.values[vectors.nodes[node].value_offset :]
    value = 0.0
    for i in range(len(states)):
        value += masses[i] * vector[states[i]]
    vectors.counts[0].work += 40 + (len(states) + 6) * (width + 48) // 20
    return node, value


@tiered_helper
def has_vector_capacity(vectors: AlphaVectorSet, dynamics: BlockDynamics, block: Integer) -> bool:
    """Return whether one more vector of `block` fits."""
    counts = vectors.counts[0]
    matrix = vectors.matrices[block]
    width = dynamics.blocks[block].width
    new_columns = 2 * matrix.capacity if matrix.column_count == matrix.capacity else 0
    return (
        counts.nodes < len(vectors.nodes)
        and counts.edges + vectors.candidate_edges.shape[1] <= len(vectors.edges)
        and counts.values + width <= len(vectors.values)
        and counts.regrets + new_columns * width <= len(vectors.regrets)
        and counts.columns + new_columns <= len(vectors.column_nodes)
    )


@tiered_helper
def back_up_belief(
    vectors: AlphaVectorSet,
    dynamics: BlockDynamics,
    successors: SuccessorBeliefs,
    block: Integer,
    states: Array,
    masses: Array,
    extra_action: Integer,
    min_gain: float,
) -> float:
    """Point-based backup: V(b) = max_a [b · r_a + γ Σ_y P(y | b, a) max_α b_ay · α]. Returns the lower bound at b.

    The maximum is over the current best action and `extra_action`, which may be ALL_ACTIONS. A new vector is added if
    it improves V(b) by `min_gain`. The caller must check `has_vector_capacity`.
    """
    counts = vectors.counts[0]
    incumbent, incumbent_value = find_best_node(vectors, block, states, masses)
    vectors.nodes[incumbent].last_used = counts.work
    upper_bounds = vectors.means[0]
    rewards = vectors.means[1]
    average_rows(vectors.q_upper_bound, dynamics.blocks[block].offset, states, masses, upper_bounds)
    average_rows(dynamics.reward, dynamics.blocks[block].offset, states, masses, rewards)
    counts.work += len(states) * len(rewards) // 2
    best_value = incumbent_value + min_gain
    best_action = np.int64(-1)
    for shift in range(len(rewards)):
        action = (vectors.nodes[incumbent].action + shift) % len(rewards)
        if upper_bounds[action] <= best_value or (shift > 0 and extra_action != ALL_ACTIONS and action != extra_action):
            continue
        counts.work += compute_successors(dynamics, block, action, states, masses, successors)
        branches = get_branches(dynamics, block, action)
        action_value = rewards[action]
        for j in range(len(branches)):
            if successors.probability[j] > 0:
                next_states, next_masses = get_successor(successors, j)
                next_node, next_value = find_best_node(vectors, branches[j].next_block, next_states, next_masses)
                action_value += successors.probability[j] * next_value
                if shift == 0:
                    vectors.nodes[next_node].last_used = counts.work
            else:
                next_node = vectors.matrices[branches[j].next_block].default_node
            vectors.candidate_edges[0, j] = next_node
        if action_value > best_value:
            best_value = action_value
            best_action = action
            for j in range(len(branches)):
                vectors.candidate_edges[1, j] = vectors.candidate_edges[0, j]
    if best_action < 0:
        return incumbent_value
    node = _add_node(vectors, dynamics, successors.slot_values, block, best_action)
    witness = vectors.witnesses[vectors.nodes[node].value_offset :]
    for i in range(dynamics.blocks[block].width):
        witness[i] = 0.0
    for i in range(len(states)):
        witness[states[i]] = masses[i]
    _insert_column(vectors, dynamics, node, incumbent)
    return best_value


@tiered_helper
def _add_node(
    vectors: AlphaVectorSet, dynamics: BlockDynamics, slot_values: Array, block: Integer, action: Integer
) -> Integer:
    """Add a node with the edges `candidate_edges[1]` and α(s) = r(s, a) + γ Σ P(s', y | s, a) α_y(s')."""
    counts = vectors.counts[0]
    width = dynamics.blocks[block].width
    branches = get_branches(dynamics, block, action)
    node = vectors.nodes[counts.nodes]
    node.block = block
    node.action = action
    node.edge_offset = counts.edges
    node.value_offset = counts.values
    node.last_used = counts.work
    for j in range(len(branches)):
        vectors.edges[node.edge_offset + j] = vectors.candidate_edges[1, j]
        next_node = vectors.nodes[vectors.candidate_edges[1, j]]
        next_node.last_used = counts.work
        next_vector = vectors.values[next_node.value_offset :]
        branch_values = slot_values[branches[j].slot_start - branches[0].slot_start :]
        branch_states = dynamics.slot_state[branches[j].slot_start : branches[j].slot_end]
        for k in range(len(branch_states)):
            branch_values[k] = next_vector[branch_states[k]]
    offsets = get_outcome_offsets(dynamics, block, action)
    rewards = dynamics.reward[dynamics.blocks[block].offset :]
    for i in range(width):
        value = rewards[i, action]
        if len(branches):
            for k in range(offsets[i], offsets[i + 1]):
                value += dynamics.weight[k] * slot_values[dynamics.slot[k]]
        vectors.values[node.value_offset + i] = value
    counts.work += 100 + 15 * width + np.int64(offsets[width] - offsets[0])
    counts.edges += len(branches)
    counts.values += width
    counts.nodes += 1
    return counts.nodes - 1


@tiered_helper
def _insert_column(vectors: AlphaVectorSet, dynamics: BlockDynamics, index: Integer, incumbent: Integer) -> None:
    """Write node `index` to its block's matrix. It replaces another node `incumbent` that it dominates pointwise."""
    node = vectors.nodes[index]
    block = dynamics.blocks[node.block]
    matrix = vectors.matrices[node.block]
    vector = vectors.values[node.value_offset : node.value_offset + block.width]
    incumbent_vector = vectors.values[vectors.nodes[incumbent].value_offset :]
    worse_count = 0
    for i in range(len(vector)):
        worse_count += vector[i] < incumbent_vector[i]
    if worse_count == 0 and incumbent != index:
        node.column = vectors.nodes[incumbent].column
    else:
        if matrix.column_count == matrix.capacity:
            _grow_matrix(vectors, matrix, block.width)
        node.column = matrix.column_count
        matrix.column_count += 1
    vectors.column_nodes[matrix.node_offset + node.column] = index
    score = 0.0
    inverse_scale = 1 / vectors.reward_scale
    for i in range(len(vector)):
        regret = min(vector[i] - vectors.baseline[block.offset + i], 0.0) * inverse_scale
        regret = max(regret, _MIN_REGRET) if regret > -np.inf else regret
        vectors.regrets[matrix.regret_offset + i * matrix.capacity + node.column] = regret
        score += max(regret, -1e100)
    if score >= matrix.default_score:
        matrix.default_node = index
        matrix.default_score = score


@tiered_helper
def _grow_matrix(vectors: AlphaVectorSet, matrix: Record, width: Integer) -> None:
    """Move a matrix to the end of `regrets`, with twice the capacity."""
    counts = vectors.counts[0]
    for i in range(width):
        old_row = vectors.regrets[matrix.regret_offset + i * matrix.capacity :]
        new_row = vectors.regrets[counts.regrets + 2 * i * matrix.capacity :]
        for j in range(matrix.capacity):
            new_row[j] = old_row[j]
    for j in range(matrix.capacity):
        vectors.column_nodes[counts.columns + j] = vectors.column_nodes[matrix.node_offset + j]
    counts.work += width * matrix.capacity
    matrix.regret_offset = counts.regrets
    matrix.node_offset = counts.columns
    matrix.capacity *= 2
    counts.regrets += width * matrix.capacity
    counts.columns += matrix.capacity


@deferred_kernel
def insert_vectors(
    vectors: AlphaVectorSet, dynamics: BlockDynamics, nodes: Array, values: Array, witnesses: Array
) -> None:
    """Fill empty matrices with `nodes`, whose `value_offset` still points into `values` and `witnesses`."""
    counts = vectors.counts[0]
    for index in nodes:
        node = vectors.nodes[index]
        width = dynamics.blocks[node.block].width
        for i in range(width):
            vectors.values[counts.values + i] = values[node.value_offset + i]
            vectors.witnesses[counts.values + i] = witnesses[node.value_offset + i]
        node.value_offset = counts.values
        counts.values += width
        _insert_column(vectors, dynamics, index, index)
    counts.work += 8 * counts.values
