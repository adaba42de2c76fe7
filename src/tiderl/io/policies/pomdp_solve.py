"""pomdp-solve's `.alpha` (an action, then a vector) and `.pg` (a node, its action and its successors on each line)."""

import numpy as np

from tiderl._base import limits
from tiderl._base.errors import InputError
from tiderl.core.exact.conversion import add_fallback_node, compute_node_values, to_graph_policy, to_vector_policy
from tiderl.core.model.model import Model
from tiderl.core.policy.belief import BeliefBatch
from tiderl.core.policy.graph import GraphPolicy
from tiderl.core.policy.policy import Policy
from tiderl.core.policy.vectors import VectorPolicy
from tiderl.io.policies.numbers import format_vectors, get_file_vector_length, parse_index, parse_numbers

_NO_SUCCESSOR = ("X", "x", "-")  # after an observation that cannot follow the action


def format_alpha(policy: Policy, model: Model) -> str:
    """Format one vector for each node of `format_graph`, in the same order."""
    vectors = to_vector_policy(model, policy, np.arange(len(model.states))[None])
    return "".join(
        f"{action}\n{line}\n\n" for action, line in zip(vectors.action, format_vectors(vectors), strict=True)
    )


def format_graph(policy: Policy, model: Model) -> str:
    _require_no_horizon(model)
    graph = add_fallback_node(model, to_graph_policy(model, policy))
    limits.require_within("edges of the graph", graph.nodes * len(model.observations), limits.ENTRIES)
    nodes = np.arange(graph.nodes)
    successors = graph.advance(nodes[:, None], None, np.arange(len(model.observations)))
    rows = np.column_stack([nodes, graph.graph.action, successors]).tolist()
    return "".join(" ".join(map(str, row)) + "\n" for row in rows)


def read_alpha(text: str, model: Model) -> VectorPolicy:
    lines = _enumerate_lines(text)
    if len(lines) % 2:
        raise InputError(f"line {lines[-1][0]}: each action needs a line with its vector after it.")
    state_count = len(model.states)
    members = np.arange(state_count)[None]
    action = [parse_index(f"line {number}: the action", line, len(model.actions)) for number, line in lines[::2]]
    values = [
        parse_numbers(f"line {n}", line, state_count, get_file_vector_length(model, members))[:state_count]
        for n, line in lines[1::2]
    ]
    return VectorPolicy(model, members, np.zeros(len(action), np.int64), np.array(action), np.array(values))


def read_graph(text: str, model: Model) -> GraphPolicy:
    """The file names no first node. As in pomdp-solve, it is the node of highest value at the initial belief."""
    lines = _enumerate_lines(text)
    observation_count = len(model.observations)
    action = np.empty(len(lines), np.int64)
    limits.require_within("edges of the graph", len(lines) * observation_count, limits.ENTRIES)
    successors = np.empty((len(lines), observation_count), np.int64)
    for node, (number, line) in enumerate(lines):
        tokens = line.split()
        if len(tokens) != observation_count + 2 or tokens[0] != str(node):
            raise InputError(f"line {number}: expected the node {node}, its action and {observation_count} successors.")
        action[node] = parse_index(f"line {number}: the action", tokens[1], len(model.actions))
        successors[node] = [
            node if token in _NO_SUCCESSOR else parse_index(f"line {number}: a successor", token, len(lines))
            for token in tokens[2:]
        ]
    first = _select_first_nodes(model, GraphPolicy.from_successors(model.spaces, action, successors))
    return GraphPolicy.from_successors(model.spaces, action, successors, first).with_model(model)


def _select_first_nodes(model: Model, policy: GraphPolicy) -> list[int]:
    model.require_discounted("choosing the first node")
    if not model.allowed.all():
        raise InputError("this format is for models in which every action is allowed.")
    start_states = np.flatnonzero(model.initial)
    values = compute_node_values(model, policy, np.arange(policy.nodes), np.tile(start_states, (policy.nodes, 1)))
    beliefs = BeliefBatch.from_first_observation(model, np.arange(len(policy.graph.first)))
    entry_ranges = map(slice, beliefs.offsets[:-1], beliefs.offsets[1:], strict=False)
    return [
        int((values[:, start_states.searchsorted(beliefs.state[entries])] @ beliefs.probability[entries]).argmax())
        for entries in entry_ranges
    ]


def _require_no_horizon(model: Model) -> None:
    if not model.criterion.is_infinite_discounted:
        raise InputError("this format names no first node, so it needs a discount below 1 and no horizon. Save .json.")


def _enumerate_lines(text: str) -> list[tuple[int, str]]:
    lines = [(number, line.strip()) for number, line in enumerate(text.splitlines(), 1) if line.strip()]
    if not lines:
        raise InputError("the file is empty.")
    return lines
