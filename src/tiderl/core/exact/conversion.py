"""Convert between finite-state controllers and alpha vectors, for file formats that hold only one of them."""

import numpy as np

from tiderl._base import limits
from tiderl._base.arrays import Array
from tiderl._base.errors import InputError
from tiderl._linalg import linear
from tiderl.core.exact.graph_chain import build_graph_chain, explore_pairs
from tiderl.core.exact.product import Product
from tiderl.core.model.model import Model
from tiderl.core.policy.graph import GraphPolicy
from tiderl.core.policy.policy import Policy, TablePolicy
from tiderl.core.policy.tabulation import UNDEFINED
from tiderl.core.policy.vectors import VectorPolicy


def to_graph_policy(model: Model, policy: Policy) -> GraphPolicy:
    """Return a finite-state controller that acts like a deterministic `policy` in the model."""
    if isinstance(policy, GraphPolicy):
        return policy
    if isinstance(policy, VectorPolicy):
        return policy.as_graph(model.horizon)
    assert isinstance(policy, TablePolicy)
    choices = policy.choices
    reached = Product.from_model(model, policy.memory).find_reachable_rules(choices)
    if (choices[reached].max(axis=(1, 2)) < 1 - 1e-12).any():
        raise InputError("this format holds only deterministic policies. Plan with deterministic=True, or save .json.")
    internal_states = np.flatnonzero(reached)
    observations = np.arange(len(model.observations))
    limits.require_within("edges of the graph", len(internal_states) * len(observations), limits.ENTRIES)
    node = np.full(reached.size + 1, UNDEFINED)  # the extra entry maps the internal state −1 to no node
    node[internal_states] = np.arange(len(internal_states))
    action, next_states = policy.decide(internal_states, np.random.default_rng(0))
    successors = node[policy.advance(next_states[:, None], action[:, None], observations)]
    first = node[policy.begin(observations if model.spaces.observes_first else observations[:1])]
    return GraphPolicy.from_successors(model.spaces, action, successors, first)


def add_fallback_node(model: Model, policy: GraphPolicy) -> GraphPolicy:
    """Add a node for every undefined successor. It repeats the action with the best worst-case reward."""
    graph = policy.graph
    fallback_node = policy.nodes
    fallback = np.where(graph.fallback == UNDEFINED, fallback_node, graph.fallback)
    extended = graph._replace(
        action=np.append(graph.action, model.mdp.reward.min(axis=0).argmax()),
        offsets=np.append(graph.offsets, graph.offsets[-1]),
        successor=np.where(graph.successor == UNDEFINED, fallback_node, graph.successor),
        fallback=np.append(fallback, fallback_node),
    )
    return GraphPolicy(policy.spaces, extended)


def to_vector_policy(model: Model, policy: Policy, members: Array) -> VectorPolicy:
    """Return each node's alpha vector over a block of states `members[block]`. Their greedy policy earns no less."""
    if isinstance(policy, VectorPolicy) and np.array_equal(policy.members, members):
        return policy
    if not model.criterion.is_infinite_discounted or not model.allowed.all():
        raise InputError("this format needs a discount below 1, no horizon, and every action allowed. Save .json.")
    graph = to_graph_policy(model, policy)
    block_count = len(members)
    if block_count == 1:
        pairs = np.arange(graph.nodes)
    else:
        chain = build_graph_chain(model, graph)
        pairs = np.unique(chain.node * block_count + np.argsort(members, axis=None)[chain.state] // members.shape[1])
    node, block = np.divmod(np.append(pairs, graph.nodes * block_count + np.arange(block_count)), block_count)
    graph = add_fallback_node(model, graph)
    return VectorPolicy(
        model, members, block, graph.graph.action[node], compute_node_values(model, graph, node, members[block])
    )


def compute_node_values(model: Model, policy: GraphPolicy, nodes: Array, states: Array) -> Array:
    """Return the discounted value, as a reward, of starting at `nodes[i]` in `states[i, j]`."""
    limits.require_within("values of a node in a state", states.size, limits.ENTRIES, "Plan with fewer nodes.")
    matrix, node, state = explore_pairs(model, policy, np.repeat(nodes, states.shape[1]), states.ravel())
    values = linear.solve_values(matrix, model.mdp.reward[state, policy.graph.action[node]])
    return values[: states.size].reshape(states.shape)
