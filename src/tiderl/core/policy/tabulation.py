"""Tabulate a memory's update function over the agent states that are reachable in a model."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
lazy from scipy.sparse import csr_array

from tiderl._base import limits
from tiderl._base.arrays import Array
from tiderl._base.errors import InputError
from tiderl.core.model import table
from tiderl.core.model.model import Model
from tiderl.core.model.spaces import HasSpaces, Names

START = "<start>"
UNDEFINED = -1
_HINT = "Use a shorter memory, or memory nodes (plan --nodes)."

MemoryUpdate = Callable[[Any, str | None, str], Hashable]


def find_reachable_pairs(
    model: HasSpaces, states: Array, agent_states: Array, step: Callable[[Array, Array, Array], Array]
) -> tuple[Array, Array]:
    """Return the (state, agent state) pairs that any policy reaches from the given pairs, by breadth-first search."""
    outcomes = _get_outcome_table(model)
    action_count = len(model.spaces.actions)
    state_offsets = outcomes.offsets[::action_count]
    action = outcomes.rows % action_count
    continues = ~outcomes.ends & (outcomes.weight > 0)
    state_count = len(state_offsets) - 1
    frontier = np.unique(agent_states.astype(np.int64) * state_count + states)
    visited = dict.fromkeys(frontier.tolist())
    transition_count = 0
    while len(frontier):
        agent_states, states = np.divmod(frontier, state_count)
        transition_count += int(np.diff(state_offsets)[states].sum()) if len(frontier) > 100 else len(frontier)
        limits.require_within("or more transitions between agent states", transition_count, limits.ENTRIES // 2, _HINT)
        parent, outcome = table.expand_rows(state_offsets, states)
        parent = parent[continues[outcome]]
        outcome = outcome[continues[outcome]]
        reached = step(agent_states[parent], action[outcome], outcomes.observation[outcome]).astype(np.int64)
        new_keys = [
            key for key in np.unique(reached * state_count + outcomes.target[outcome]).tolist() if key not in visited
        ]
        visited.update(dict.fromkeys(new_keys))
        frontier = np.array(new_keys, np.int64)
    agent_states, states = np.divmod(np.array(list(visited), np.int64), state_count)
    return states, agent_states


def _get_outcome_table(model: HasSpaces) -> table.OutcomeTable:
    if isinstance(model, Model):
        return model.table
    actions = len(model.spaces.actions)
    observations = len(model.spaces.observations)
    limits.require_within("pairs of an action and an observation", actions * observations, limits.ENTRIES, _HINT)
    rows, observation = np.divmod(np.arange(actions * observations), observations)
    return table.from_columns(actions, rows, 0 * rows, observation, 1 + 0 * rows, 0 * rows, 0 * rows)


def require_window(model: HasSpaces, length: int, with_actions: bool) -> None:
    limits.require_within("agent states", _count_windows(model, length, with_actions), limits.AGENT_STATES, _HINT)


def _count_windows(model: HasSpaces, length: int, with_actions: bool) -> float:
    """Count the full windows, as walks in the graph of consecutive observations."""
    actions = len(model.spaces.actions)
    observation_count = len(model.spaces.observations)
    if not isinstance(model, Model):
        return float(observation_count * (actions if with_actions else 1)) ** min(length, 20)

    outcomes = model.table
    state_count = len(model.states)
    continues = ~outcomes.ends & (outcomes.weight > 0)
    state, action = np.divmod(outcomes.rows[continues], actions)
    token = outcomes.observation[continues] + (action * observation_count if with_actions else 0)
    shape = (observation_count * actions if with_actions else observation_count, state_count)
    adjacency = csr_array((outcomes.weight[continues], (token, outcomes.target[continues])), shape).sign()
    if length > 1:
        adjacency = (adjacency @ csr_array((outcomes.weight[continues], (token, state)), shape).T).sign()
    walk_counts = np.sign(np.bincount(token, minlength=shape[0])).astype(float)
    for _ in range(length - 1):
        walk_counts = np.minimum(adjacency @ walk_counts, 1e30)
    return float(walk_counts.sum())


def tabulate_memory(
    model: HasSpaces, update: MemoryUpdate, initial: Hashable, format_label: Callable[[Any], str]
) -> tuple[Names, Array, Array | None]:
    """Return the `labels`, `table` and `first` of a `Memory`."""
    spaces = model.spaces
    actions = spaces.actions
    observations = spaces.observations
    row_size = len(actions) * len(observations)
    # <start> is an agent state of its own, even if the function returns to its initial value.
    values: list[Any] = [] if spaces.observes_first else [initial]
    indices: dict[Hashable, int] = {}
    entries: dict[int, int] = {}

    def index_next_value(value: Any, action: str | None, observation: str) -> int:
        try:
            next_value = update(value, action, observation)
            value_index = indices.setdefault(next_value, len(values))
        except Exception as error:
            call = f"update({value!r}, {action!r}, {observation!r})"
            raise InputError(f"the memory's {call} failed: {type(error).__name__}: {error}") from error
        if value_index == len(values):
            values.append(next_value)
            limits.require_within(
                "or more agent states", len(values), min(limits.AGENT_STATES, limits.ENTRIES // row_size), _HINT
            )
        return value_index

    def advance_agent_states(agent_state: Array, action: Array, observation: Array) -> Array:
        keys, inverse = np.unique(
            agent_state * row_size + action * len(observations) + observation, return_inverse=True
        )
        for key in keys.tolist():
            if key not in entries:
                action_index, observation_index = divmod(key % row_size, len(observations))
                value = values[key // row_size]
                entries[key] = index_next_value(value, actions[action_index], observations[observation_index])
        return np.array([entries[key] for key in keys.tolist()], np.int64)[inverse]

    states = np.flatnonzero(model.initial) if isinstance(model, Model) else np.zeros(1, np.int64)
    first = None
    agent_states = np.zeros(len(states), np.int64)
    if spaces.observes_first:
        first_observations = np.arange(len(observations))
        if isinstance(model, Model) and model.first_observation is not None:
            first_observations = model.first_observation[states]
        first = np.full(len(observations), UNDEFINED, np.int32)
        for observation in np.unique(first_observations).tolist():
            first[observation] = index_next_value(initial, None, observations[observation])
        agent_states = first[first_observations].astype(np.int64)
    find_reachable_pairs(model, states, agent_states, advance_agent_states)
    transition_table = np.full(len(values) * row_size, UNDEFINED, np.int32)
    transition_table[list(entries)] = list(entries.values())
    labels = [format_label(value) for value in values]
    if not spaces.observes_first:
        labels[0] = START
    if len(set(labels)) < len(labels):
        labels = [f"{text} #{value_index}" for value_index, text in enumerate(labels)]
    return tuple(labels), transition_table.reshape(len(values), len(actions), -1), first
