"""Export a policy as CSV for a spreadsheet, as DOT for Graphviz, or as an SQL query."""

import math
from collections import defaultdict

import numpy as np

from tiderl._base.arrays import Array
from tiderl._base.errors import InputError, format_names
from tiderl.core.model.spaces import format_bin_names, parse_name
from tiderl.core.policy.forbidden import list_condition_columns
from tiderl.core.policy.graph import GraphPolicy
from tiderl.core.policy.policy import Policy, TablePolicy
from tiderl.core.policy.rule_list import RulePolicy
from tiderl.core.policy.tabulation import START, UNDEFINED
from tiderl.core.policy.vectors import VectorPolicy
from tiderl.io.tables.csv_writer import format_csv

_FALLBACK_LABEL = "<anything else>"


def format_policy_csv(policy: Policy) -> str:
    """Format a table or rules with a column per action, a graph with a row per edge, vectors with a row per entry."""
    if isinstance(policy, GraphPolicy):
        return _format_graph_csv(policy)
    if isinstance(policy, VectorPolicy):
        vector = np.repeat(np.arange(len(policy.values)), policy.values.shape[1])
        action = _to_object_array(policy.actions)[policy.action[vector]]
        state = _to_object_array(policy.model.states)[policy.members[policy.block].ravel()]
        values = policy.model.signed(policy.values.ravel())
        return format_csv(["vector", "action", "state", "value"], [vector, action, state, values])
    if isinstance(policy, RulePolicy) and not policy.forbidden:
        conditions = _to_object_array([condition for condition, _ in policy.rules])
        return format_csv(["condition", *policy.actions], [conditions, *policy.table.T])
    policy = _require_table(policy)
    if policy.spaces.columns and policy.memoryless:
        keys = _build_key_columns(policy)
        return format_csv([*keys, *policy.actions], [*keys.values(), *policy.table[0].T])
    choices = list(policy.actions)
    if policy.nodes > 1:
        choices = [f"{action} then node {node}" for action in choices for node in range(policy.nodes)]
    labels = _to_object_array(policy.agent_states)
    joint = policy.choices.reshape(-1, len(choices))
    phase, label = np.divmod(np.arange(len(joint)), len(labels))
    return format_csv(["phase", "agent_state", *choices], [phase, labels[label], *joint.T])


def format_dot(policy: Policy) -> str:
    """Format a digraph with a vertex for each node, or for each phase and node of a table."""
    if isinstance(policy, VectorPolicy):
        policy = policy.as_graph()
    if isinstance(policy, GraphPolicy):
        return _format_graph_dot(policy)
    policy = _require_table(policy)
    choices = policy.choices
    edges: dict[str, list[str]] = defaultdict(list, {"start -> p0n0": []})
    for phase, node, label, action, successor in np.argwhere(choices > 0).tolist():
        if label == 0 and (phase or node) and not policy.spaces.observes_first:
            continue  # <start> occurs only at the first step
        probability = choices[phase, node, label, action, successor]
        text = f"{policy.memory.labels[label]} → {policy.actions[action]}" + (
            f" ({probability:.3g})" if probability < 1 else ""
        )
        edges[f"p{phase}n{node} -> p{(phase + 1) % policy.period}n{successor}"].append(text)
    vertices = {}
    for phase, node in np.ndindex(policy.period, policy.nodes):
        parts = [f"phase {phase}"] * (policy.period > 1) + [f"node {node}"] * (policy.nodes > 1)
        vertices[f"p{phase}n{node}"] = ", ".join(parts) or "policy"
    return _format_digraph(vertices, edges)


def format_sql(policy: Policy) -> str:
    """Format the query over a table or view called `customers`."""
    return policy.to_sql("customers") + "\n"


def _require_table(policy: Policy) -> TablePolicy:
    """Reject a policy that a table by state would misrepresent."""
    if not isinstance(policy, TablePolicy):
        raise InputError("this format cannot hold this policy of columns. Save it as .json, or its rules as .sql.")
    exact_columns = set(policy.spaces.columns) - set(dict(policy.spaces.bins))
    if other_columns := [name for name in list_condition_columns(policy.forbidden) if name not in exact_columns]:
        raise InputError(
            f"forbidden depends on the exact value of {format_names(other_columns)}, which a table by state cannot "
            "hold. Save the policy as .sql or .json."
        )
    return policy


def _to_object_array(names: object) -> Array:
    return np.array(names, object)


def _build_key_columns(policy: TablePolicy) -> dict[str, Array]:
    """Return the state's columns. A binned one also gets its edges, to join on `from <= value < to`."""
    spaces = policy.spaces
    has_several_columns = len(spaces.columns) > 1
    states = [parse_name(name) if has_several_columns else (name,) for name in spaces.observations]
    padding = (None,) * (len(spaces.columns) - 1)
    states = [state if isinstance(state, tuple) else (state, *padding) for state in states]  # such as "failed"
    bins = dict(spaces.bins)
    keys = {}
    for column, values in zip(spaces.columns, zip(*states, strict=True), strict=True):
        keys[column] = _to_object_array([str(value) if isinstance(value, tuple) else value for value in values])
        if column in bins:
            names = format_bin_names(bins[column])
            for side, edges in (("from", (-math.inf, *bins[column])), ("to", (*bins[column], math.inf))):
                finite = {name: edge for name, edge in zip(names, edges, strict=True) if math.isfinite(edge)}
                keys[f"{column}_{side}"] = _to_object_array([finite.get(value) for value in values])
    return keys


def _list_edges(policy: GraphPolicy, node: int) -> dict[str, int]:
    fallback = int(policy.graph.fallback[node])
    return policy.edges_of(node) | ({} if fallback == UNDEFINED else {_FALLBACK_LABEL: fallback})


def _format_graph_csv(policy: GraphPolicy) -> str:
    rows: list[tuple[object, ...]] = [
        (START, None, observation, node) for observation, node in policy.first_nodes().items()
    ]
    for node, action in enumerate(policy.graph.action.tolist()):
        edges = _list_edges(policy, node).items() or [(None, None)]
        rows += [(node, policy.actions[action], observation, successor) for observation, successor in edges]
    return format_csv(["node", "action", "observation", "next_node"], list(_to_object_array(rows).T))


def _format_graph_dot(policy: GraphPolicy) -> str:
    edges: dict[str, list[str]] = defaultdict(list)
    for observation, node in policy.first_nodes().items():
        edges[f"start -> n{node}"] += [observation] if observation else []
    for node in range(policy.nodes):
        for observation, successor in _list_edges(policy, node).items():
            edges[f"n{node} -> n{successor}"].append(observation)
    return _format_digraph(
        {f"n{node}": policy.actions[action] for node, action in enumerate(policy.graph.action)}, edges
    )


def _format_digraph(vertices: dict[str, str], edges: dict[str, list[str]]) -> str:
    lines = ["digraph policy {", "  rankdir=LR;", "  start [shape=point];"]
    lines += [f'  {vertex} [label="{_escape_label(label)}"];' for vertex, label in vertices.items()]
    for edge, texts in edges.items():
        # Graphviz limits the length of one string, so each line has its own.
        label = " + ".join(f'"{_escape_label(text)}\\l"' for text in texts)
        lines.append(f"  {edge} [label={label}];" if texts else f"  {edge};")
    return "\n".join([*lines, "}", ""])


def _escape_label(text: str) -> str:
    text = "".join(character if character.isprintable() else " " for character in text)
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")
