"""The policy file: versioned JSON. It carries the lowest version whose readers apply all of it."""

import dataclasses
from typing import Any, Literal

import msgspec
import numpy as np

from tiderl._base.arrays import Array, convert_to_floats, normalize_distributions
from tiderl._base.errors import InputError, quote_name, require_choice, require_count
from tiderl._base.files import decode_stored
from tiderl.core.model import table as outcome_table
from tiderl.core.model.assembly import parse_indices
from tiderl.core.model.model import Model
from tiderl.core.model.spaces import ActionType, IntegerType, Names, Spaces, find_policy_indices, parse_names
from tiderl.core.policy.graph import GraphPolicy
from tiderl.core.policy.memory import Memory, UnconstrainedEnvironment
from tiderl.core.policy.policy import Policy, TablePolicy
from tiderl.core.policy.rule_list import RulePolicy
from tiderl.core.policy.tabulation import START, UNDEFINED
from tiderl.core.policy.vectors import VectorPolicy
lazy from tiderl.core.policy.conditions import parse_condition
lazy from tiderl.io.policies.features import decode_feature_policy, encode_feature_policy
lazy from tiderl.offline.features.policy import FeaturePolicy

_VERSIONS = {"table": 1, "graph": 2, "vectors": 2, "rules": 3, "features": 3}

_REQUIRED_SPACE_FIELDS = ("actions", "action_type", "observations", "observes_first", "hidden")
_OPTIONAL_SPACE_FIELDS = ("columns", "bins", "action_columns", "action_parts")


class _PolicyHeader(msgspec.Struct, kw_only=True):
    """The fields that every kind has: those of `Spaces` and of `Policy`."""

    actions: list[str | int]
    kind: Literal["table", "graph", "vectors", "rules", "features"] = "table"
    observations: list[str | int] | None = None
    observes_first: bool | None = None
    action_type: ActionType = "name"
    action_dtype: IntegerType = "int64"
    hidden: tuple[int, ...] = ()
    columns: tuple[str, ...] = ()
    bins: tuple[tuple[str, tuple[float, ...]], ...] = ()
    action_columns: tuple[str, ...] = ()
    action_parts: tuple[Any, ...] = ()
    forbidden: dict[str, str] = {}
    default_probabilities: list[float] | None = None
    baseline: dict[str, Any] | None = None


class _StoredMemory(msgspec.Struct, omit_defaults=True):
    labels: list[str]
    next: list[list[list[int]]]
    first: list[int] | None = None


class _StoredTable(msgspec.Struct):
    agent_states: list[str | int]
    probabilities: list[Any]
    memory: _StoredMemory | None = None
    nodes: int = 1
    next_node: list[Any] | None = None


class _StoredGraph(msgspec.Struct):
    action: list[int]
    first: list[int]
    edges: tuple[list[int], list[int], list[int]]
    fallback: list[int] | int = UNDEFINED


class _StoredRules(msgspec.Struct):
    conditions: tuple[str, ...]
    probabilities: list[list[float]]


class _StoredModel(msgspec.Struct):
    """The arguments of `Model.from_outcomes` that belief tracking needs."""

    states: list[str]
    start: list[float]
    first_observation: list[int] | None
    state: list[int]
    action: list[int]
    next_state: list[int]
    observation: list[int]
    probability: list[float]
    reward: list[float]
    ends: list[bool]
    discount: float
    costs: bool


class _StoredVectors(msgspec.Struct):
    members: list[list[int]]
    block: list[int]
    action: list[int]
    values: list[list[float]]
    model: _StoredModel


def encode_policy(policy: Policy) -> str:
    """Return the file's content, with one top-level key per line."""
    content = _encode_content(policy)
    # An older reader would ignore `forbidden`, so it must reject the file.
    version = 3 if policy.forbidden else _VERSIONS[content.get("kind", "table")]
    lines = (
        f'  "{key}": {msgspec.json.encode(value, enc_hook=lambda array: array.tolist()).decode()}'
        for key, value in ({"format_version": version} | content).items()
    )
    return "{\n" + ",\n".join(lines) + "\n}\n"


def decode_policy(text: str) -> Policy:
    """Return the policy in a file's content. An `InputError` names any invalid field."""
    try:
        return _decode_content(decode_stored(text, dict[str, Any], 1, 2, 3))
    except msgspec.ValidationError as error:
        raise InputError(f"this is not a valid policy file: {error}.") from None


def _encode_content(policy: Policy) -> dict[str, Any]:
    spaces = policy.spaces
    content = {name: getattr(spaces, name) for name in _REQUIRED_SPACE_FIELDS}
    content |= {name: getattr(spaces, name) for name in _OPTIONAL_SPACE_FIELDS if getattr(spaces, name)}
    if spaces.action_type == "array":
        content["action_dtype"] = spaces.action_dtype
    content |= _encode_body(policy)
    if policy.forbidden:
        content["forbidden"] = dict(policy.forbidden)
    if policy.default_probabilities is not None:
        content["default_probabilities"] = policy.default_probabilities
    if policy.baseline is not None:
        content["baseline"] = _encode_content(policy.baseline)
    return content


def _decode_content(content: dict[str, Any]) -> Policy:
    header = msgspec.convert(content, _PolicyHeader)
    policy = _decode_body(header, content)
    fields: dict[str, Any] = {}
    for action in header.forbidden:
        require_choice("action to forbid, called", action, policy.actions)
        fields["forbidden"] = header.forbidden
    if header.default_probabilities is not None:
        default = convert_to_floats("default_probabilities", header.default_probabilities, (len(policy.actions),))
        fields["default_probabilities"] = normalize_distributions("default_probabilities", default)
    if header.baseline is not None:
        fields["baseline"] = _decode_content(header.baseline | {"baseline": None})
        if fields["baseline"].actions != policy.actions:
            raise InputError('the "baseline" must have the same "actions" as the policy.')
    return dataclasses.replace(policy, **fields) if fields else policy


def _decode_body(header: _PolicyHeader, content: dict[str, Any]) -> Policy:
    if header.kind == "table":
        return _decode_table(header, msgspec.convert(content, _StoredTable))
    if header.kind == "rules":
        return _decode_rules(
            _decode_spaces(header, header.observations or [], True), msgspec.convert(content, _StoredRules)
        )
    if header.observations is None or header.observes_first is None:
        raise InputError('this kind of policy must give its "observations" and "observes_first".')
    spaces = _decode_spaces(header, header.observations, header.observes_first)
    if header.kind == "features":
        return decode_feature_policy(spaces, content)
    if header.kind == "vectors":
        return _decode_vectors(spaces, msgspec.convert(content, _StoredVectors))
    graph = msgspec.convert(content, _StoredGraph)
    return GraphPolicy.from_edges(spaces, graph.action, graph.edges, graph.first, graph.fallback)


def _encode_body(policy: Policy) -> dict[str, Any]:
    if isinstance(policy, RulePolicy):
        return {"kind": "rules", "conditions": policy.conditions, "probabilities": policy.table}
    if isinstance(policy, GraphPolicy):
        graph = policy.graph
        edges = (outcome_table.compute_row_indices(graph.offsets), graph.observation, graph.successor)
        fallback = {"fallback": graph.fallback} if (graph.fallback != UNDEFINED).any() else {}
        return {"kind": "graph", "action": graph.action, "first": graph.first, "edges": edges} | fallback
    if isinstance(policy, VectorPolicy):
        arrays = {name: getattr(policy, name) for name in ("members", "block", "action", "values")}
        return {"kind": "vectors"} | arrays | {"model": _encode_model(policy.model)}
    if not isinstance(policy, TablePolicy):
        assert isinstance(policy, FeaturePolicy)
        return {"kind": "features"} | encode_feature_policy(policy)
    body: dict[str, Any] = {"agent_states": policy.agent_states, "probabilities": policy.table, "nodes": policy.nodes}
    if policy.next_node is not None:
        body["next_node"] = policy.next_node
    memory = policy.memory
    if memory.table is not None:
        first = None if memory.first is None else memory.first.tolist()
        body["memory"] = _StoredMemory(list(memory.labels), memory.table.tolist(), first)
    return body


def _encode_model(model: Model) -> dict[str, Any]:
    outcomes = model.table
    state, action = np.divmod(outcomes.rows, len(model.actions))
    return {
        "states": model.states,
        "start": model.initial,
        "first_observation": model.first_observation,
        "state": state,
        "action": action,
        "next_state": outcomes.target,
        "observation": outcomes.observation,
        "probability": outcomes.weight,
        "reward": model.signed(outcomes.reward),
        "ends": outcomes.ends,
        "discount": model.discount,
        "costs": model.costs,
    }


def _decode_spaces(header: _PolicyHeader, observations: list[Any], observes_first: bool) -> Spaces:
    spaces = Spaces(
        parse_names("actions", header.actions),
        parse_names("observations", observations),
        observes_first,
        action_type=header.action_type,
        hidden=header.hidden,
        action_dtype=header.action_dtype,
        columns=header.columns,
        bins=header.bins,
        action_columns=header.action_columns,
        action_parts=_convert_to_tuples(header.action_parts),
    )
    for index, name in enumerate(spaces.actions):
        try:
            spaces.get_action_value(index)
        except ValueError, TypeError, OverflowError, RecursionError:
            raise InputError(
                f"the action {quote_name(name)} does not spell a value of type {spaces.action_type}."
            ) from None
    return spaces


def _convert_to_tuples(parts: Any) -> Any:
    return tuple(map(_convert_to_tuples, parts)) if isinstance(parts, list | tuple) else parts


def _decode_rules(spaces: Spaces, stored: _StoredRules) -> RulePolicy:
    table = convert_to_floats("probabilities", stored.probabilities, (len(stored.conditions) + 1, len(spaces.actions)))
    for text in stored.conditions:
        parse_condition(text)
    return RulePolicy(spaces, stored.conditions, normalize_distributions("probabilities", table))


def _decode_vectors(spaces: Spaces, stored: _StoredVectors) -> VectorPolicy:
    columns = msgspec.structs.asdict(stored.model)
    model = Model.from_outcomes(**columns, actions=spaces.actions, observations=spaces.observations)
    members = parse_indices("members", stored.members, len(model.states)).astype(np.int64)
    if not np.array_equal(np.sort(members, axis=None), np.arange(len(model.states))):
        raise InputError("members must list each state once.")
    values = convert_to_floats("values", stored.values, (len(stored.action), members.shape[1]))
    block = parse_indices("block", convert_to_floats("block", stored.block, values.shape[:1]), len(members))
    action = parse_indices("action", stored.action, len(spaces.actions))
    return VectorPolicy(model.with_parts(spaces=spaces), members, block, action, values)


def _decode_table(header: _PolicyHeader, stored: _StoredTable) -> TablePolicy:
    require_count("nodes", stored.nodes)
    labels = parse_names("agent states", stored.agent_states)
    memory = _decode_memory(header, stored, labels)
    table = convert_to_floats("probabilities", stored.probabilities)
    shape = (stored.nodes * len(memory.labels), len(memory.spaces.actions))
    if table.ndim not in (2, 3) or table.shape[-2:] != shape or len(labels) != shape[0] or not table.size:
        raise InputError(
            f"there must be {shape[0]} agent states, and probabilities of shape (period, {shape[0]}, {shape[1]}). "
            f"Found {len(labels)} and {table.shape}."
        )
    table = normalize_distributions("probabilities", table.reshape(-1, *shape))
    if stored.nodes > 1:
        next_node = convert_to_floats("next_node", stored.next_node, (*table.shape, stored.nodes))
        return TablePolicy(table, memory, normalize_distributions("next_node", next_node))
    return TablePolicy(
        np.ascontiguousarray(table[:, find_policy_indices("agent states", memory.labels, labels)]), memory
    )


def _decode_memory(header: _PolicyHeader, stored: _StoredTable, agent_states: Names) -> Memory:
    stored_memory = stored.memory
    if header.observations is None and (stored_memory or stored.nodes > 1):
        raise InputError('a policy with a memory or nodes must list its "observations".')
    observations = (
        [label for label in agent_states if label != START] if header.observations is None else header.observations
    )
    observes_first = header.observes_first
    if observes_first is None:
        observes_first = (
            stored_memory.first is not None if stored_memory else not {START, f"node 0, {START}"} & set(agent_states)
        )
    spaces = _decode_spaces(header, observations, observes_first)
    if stored_memory is None:
        return Memory.latest(UnconstrainedEnvironment(spaces))
    label_count = len(stored_memory.labels)
    table = _parse_label_indices(
        "memory.next", stored_memory.next, (label_count, len(spaces.actions), len(observations)), label_count
    )
    first = (
        _parse_label_indices("memory.first", stored_memory.first, (len(observations),), label_count)
        if observes_first
        else None
    )
    return Memory(spaces, parse_names("labels", stored_memory.labels), table, first)


def _parse_label_indices(name: str, indices: Any, shape: tuple[int, ...], label_count: int) -> Array:
    values = convert_to_floats(name, indices, shape)
    if ((values < UNDEFINED) | (values >= label_count)).any():
        raise InputError(f"{name} must hold numbers from {UNDEFINED} to {label_count - 1}.")
    return values.astype(np.int32)
