"""The Markov chain of a controller graph in a model, over the pairs (node, state) that it reaches."""

from typing import NamedTuple

import numpy as np

from tiderl._base import limits
from tiderl._base.arrays import INDEX, Array, Integer
from tiderl._base.errors import InputError, quote_name
from tiderl._jit.decorators import call_interruptibly, inline, tiered_kernel
from tiderl._jit.random_streams import mix_bits
from tiderl._linalg.bellman import Mdp
from tiderl._linalg.sparse import Sparse
from tiderl.core.model.model import Model
from tiderl.core.policy.graph import ControllerGraph, GraphPolicy

_DONE, _VERTICES_FULL, _EDGES_FULL, _MISSING_EDGE = range(4)


class GraphChain(NamedTuple):
    """`node`, `state` and `start` have one entry for each vertex. The matrix holds the discount."""

    matrix: Sparse
    node: Array
    state: Array
    start: Array


class _SearchBuffers(NamedTuple):
    slots: Array  # a hash table of vertex numbers plus 1, twice as long as `keys`, and a power of 2
    keys: Array  # of each vertex: node * states + state
    chain: Sparse


def build_graph_chain(model: Model, policy: GraphPolicy) -> GraphChain:
    """Build the chain from the start. A pair first reached at the last step of the horizon has no successors."""
    starts = np.flatnonzero(model.initial)
    nodes = policy.begin(0 * starts if model.first_observation is None else model.first_observation[starts])
    if policy.is_lost(nodes).any():
        name = quote_name(model.states[starts[policy.is_lost(nodes).argmax()]])
        raise InputError(
            f"the policy does not fit the model: it has no first node for the observation of state {name}."
        )
    matrix, node, state = explore_pairs(model, policy, nodes, starts, model.horizon)
    return GraphChain(matrix, node, state, np.pad(model.initial[starts], (0, len(node) - len(starts))))


def explore_pairs(
    model: Model, policy: GraphPolicy, nodes: Array, states: Array, steps: int | None = None
) -> tuple[Sparse, Array, Array]:
    """Return the chain from distinct pairs, which become its first vertices, and each vertex's node and state."""
    size = len(model.states)
    roots = nodes.astype(np.int64) * size + states
    vertices = 1 << max(len(roots), min(policy.nodes * size, 2**14)).bit_length()
    edges = vertices * (1 + len(model.table.target) // model.mdp.reward.size)
    while True:
        chain = Sparse(np.zeros(vertices + 1, INDEX), np.empty(edges, INDEX), np.empty(edges))
        buffers = _SearchBuffers(np.zeros(2 * vertices, INDEX), np.empty(vertices, np.int64), chain)
        arguments = (model.mdp, model.table.observation, policy.graph, roots, steps or limits.ENTRIES, buffers)
        status, count, observation = call_interruptibly(edges, _search_pairs, *arguments)
        if status == _DONE:
            edge_count = chain.offsets[count]
            matrix = Sparse(chain.offsets[: count + 1], chain.target[:edge_count], chain.weight[:edge_count])
            return matrix, *np.divmod(buffers.keys[:count], size)
        if status == _MISSING_EDGE:
            cause = f"its node {buffers.keys[count] // size} has no edge for the observation"
            raise InputError(
                f"the policy does not fit the model: {cause} {quote_name(model.observations[observation])}."
            )
        limits.require_within("or more steps in the chain", edges + 1, 4 * limits.ENTRIES, "Simulate with rollout.")
        vertices *= 4 if status == _VERTICES_FULL else 1
        edges = min(4 * edges, 4 * limits.ENTRIES)


@inline
def _find_slot(buffers: _SearchBuffers, key: int, is_direct: bool) -> np.uint64:
    """Return the slot of `key` in the hash table, or a free one. If `is_direct`, a key is its own hash."""
    mask = np.uint64(len(buffers.slots) - 1)
    slot = np.uint64(key) if is_direct else mix_bits(np.uint64(key)) & mask
    while buffers.slots[slot] and buffers.keys[buffers.slots[slot] - 1] != key:
        slot = (slot + np.uint64(1)) & mask
    return slot


@tiered_kernel
def _search_pairs(
    mdp: Mdp, observations: Array, graph: ControllerGraph, roots: Array, steps: int, buffers: _SearchBuffers
) -> tuple[int, int, Integer]:
    """Search breadth first into `buffers`. `observations` holds each outcome's observation, and `roots` holds keys.

    Returns a status and the number of vertices or, where an edge is missing, its vertex and its observation.
    """
    slots, keys, chain = buffers
    states, actions = mdp.reward.shape
    is_direct = len(graph.action) * states <= len(slots)
    count = size = current = 0
    for key in roots:
        keys[count] = key
        count += 1
        slots[_find_slot(buffers, key, is_direct)] = count
    level_end = count
    while current < count:
        if current == level_end:
            level_end = count
            steps -= 1
        node = keys[current] // states
        row = keys[current] % states * actions + graph.action[node]
        for k in range(mdp.offsets[row], mdp.offsets[row + (steps > 1)]):
            if mdp.weight[k] == 0:
                continue
            low = graph.offsets[node]
            high = graph.offsets[node + 1]
            while low < high:
                middle = (low + high) // 2
                if graph.observation[middle] < observations[k]:
                    low = middle + 1
                else:
                    high = middle
            is_listed = low < graph.offsets[node + 1] and graph.observation[low] == observations[k]
            next_node = graph.successor[low] if is_listed else graph.fallback[node]
            if next_node < 0:
                return _MISSING_EDGE, current, np.int64(observations[k])
            key = next_node * states + mdp.target[k]
            slot = _find_slot(buffers, key, is_direct)
            if slots[slot] == 0:
                if count == len(keys):
                    return _VERTICES_FULL, count, 0
                keys[count] = key
                count += 1
                slots[slot] = count
            if size == len(chain.target):
                return _EDGES_FULL, count, 0
            chain.target[size] = slots[slot] - 1
            chain.weight[size] = mdp.weight[k]
            size += 1
        current += 1
        chain.offsets[current] = size
    return _DONE, count, 0
