"""Assemble a table of outcomes from arrays and columns, checking shapes and indices."""

from typing import Any, NamedTuple

import numpy as np
lazy from scipy.sparse import csr_array

from tiderl._base import limits
from tiderl._base.arrays import INDEX, Array, convert_to_floats, normalize_distributions
from tiderl._base.errors import InputError
from tiderl.core.model import table
from tiderl.core.model.shapes import RewardArray, TransitionMatrix, make_terminal_reward_error
from tiderl.core.model.spaces import (
    ActionType,
    LabeledNames,
    Names,
    Spaces,
    get_columns,
    make_numbered_names,
    parse_names,
)
from tiderl.core.model.table import OutcomeTable
from tiderl.core.model.validation import NameList, resolve_names


class ObservationSpec(NamedTuple):
    """The names of the observations and, if one precedes the first action, each start state's index among them."""

    names: Names
    first: Array | None

    @staticmethod
    def from_states(states: Names) -> ObservationSpec:
        return ObservationSpec(states, np.arange(len(states), dtype=INDEX))

    def build_spaces(self, given_actions: NameList | None, actions: Names) -> Spaces:
        """`actions` are the names made from `given_actions`."""
        action_type: ActionType = "name"
        if given_actions is None or isinstance(given_actions, int | np.integer):
            action_type = "integer"
        elif isinstance(actions, LabeledNames) and actions.labels:
            action_type = "integer" if all(type(label) is int for label in actions.labels) else "literal"
        columns = {"columns": get_columns(self.names), "action_columns": get_columns(actions)}
        return Spaces(actions, self.names, self.first is not None, action_type, **columns)  # type: ignore[arg-type]


def parse_mask(name: str, given: Any, shape: tuple[int, ...], default: bool) -> Array:
    return np.full(shape, default) if given is None else convert_to_floats(name, given, shape) != 0


def parse_indices(name: str, given: Any, bound: int) -> Array:
    is_integer = isinstance(given, np.ndarray) and given.dtype.kind in "iu"
    values = given if is_integer else convert_to_floats(name, given)
    is_valid = (values >= 0) & (values < bound) & (is_integer or values == np.floor(values))
    if not is_valid.all():
        raise InputError(f"{name} holds {values[~is_valid][0]:g}, but must hold whole numbers from 0 to {bound - 1}.")
    return values.astype(INDEX)


def build_from_matrices(
    transitions: TransitionMatrix, rewards: RewardArray, terminal: Array, allowed: Array
) -> OutcomeTable:
    """The outcomes of the allowed actions, for an agent that sees the state. A terminal state loops to itself."""
    offsets, target, weight, _, action_count, _ = transitions
    rows = table.compute_row_indices(offsets)
    is_terminal_row = np.repeat(terminal, action_count)
    is_used = allowed.ravel() & ~is_terminal_row
    is_empty = np.diff(offsets) == 0
    reward = rewards.get_values(rows, target)
    if is_used.all() and not is_empty.any():
        return OutcomeTable(offsets, target, target, weight, reward, terminal[target])
    # An empty row gets one outcome of weight 0, so that validation reports its sum.
    is_kept = is_used[rows]
    added = np.flatnonzero(is_terminal_row | (is_used & is_empty))
    added_reward = rewards.get_values(added, added // action_count) if len(added) else np.empty(0)
    keeps_reward = rewards.by_state | ~is_terminal_row[added]
    target = np.concatenate([target[is_kept], added // action_count])
    return table.from_columns(
        len(is_terminal_row),
        rows=np.concatenate([rows[is_kept], added]),
        target=target,
        observation=target,
        weight=np.concatenate([weight[is_kept], is_terminal_row[added]]),
        reward=np.concatenate([reward[is_kept], np.where(keeps_reward, added_reward, 0.0)]),
        ends=terminal[target],
    )


def build_from_columns(row_count: int, action_count: int, columns: list[Array]) -> OutcomeTable:
    """Broadcast the columns state, action, next state, observation, probability, reward and ends."""
    try:
        columns = list(np.broadcast_arrays(*columns))
    except ValueError:
        raise InputError(f"the columns' shapes do not agree: {[column.shape for column in columns]}.") from None
    limits.require_within("outcomes", columns[0].size, limits.OUTCOMES)
    state, action, *rest = (column.ravel() for column in columns)
    return table.from_columns(row_count, state.astype(np.int64) * action_count + action, *rest)


def drop_unavailable_actions(outcomes: OutcomeTable, costs: bool) -> OutcomeTable:
    """Drop each action that can earn −∞ (or cost ∞), which is how many tools mark an unavailable one."""
    is_infinite = outcomes.reward == (np.inf if costs else -np.inf)
    if not is_infinite.any():
        return outcomes
    rows = outcomes.rows
    row_count = len(outcomes.offsets) - 1
    has_weight = np.bincount(rows, outcomes.weight, row_count) > 0
    is_dropped = np.bincount(rows, is_infinite & ((outcomes.weight > 0) | ~has_weight[rows]), row_count) > 0
    is_kept = ~is_dropped[rows] & ~is_infinite
    sizes = np.bincount(rows[is_kept], minlength=row_count)
    return OutcomeTable(table.compute_offsets(sizes), *(column[is_kept] for column in outcomes[1:]))


def add_terminal_rewards(outcomes: OutcomeTable, amounts: Array) -> OutcomeTable:
    """Add `amounts[T]` to each outcome that ends the episode by entering T from another state."""
    action_count = (len(outcomes.offsets) - 1) // len(amounts)
    enters = outcomes.ends & (outcomes.rows // action_count != outcomes.target)
    return outcomes._replace(reward=outcomes.reward + np.where(enters, amounts[outcomes.target], 0.0))


def find_terminal_states(outcomes: OutcomeTable, state_count: int) -> Array:
    """A mask of the states that end the episode when entered. The next state alone must determine that."""
    terminal = np.bincount(outcomes.target[outcomes.ends], minlength=state_count) > 0
    if (terminal[outcomes.target] & ~outcomes.ends).any():
        raise InputError("here the next state does not tell whether an episode ends. Use Model.from_outcomes instead.")
    return terminal


def check_replaced_terminal_rewards(outcomes: OutcomeTable, start: Array, states: Names) -> None:
    """Reject a terminal state's reward that is far larger than all collected ones, since the user expects it to count.

    Smaller ones pass, because a world's response may shift the whole reward array.
    """
    if not outcomes.ends[np.abs(outcomes.reward).argmax()]:
        return
    is_decision_state = outcomes.find_decision_states(start)
    state = outcomes.rows // ((len(outcomes.offsets) - 1) // len(states))
    threshold = 3 * np.abs(outcomes.reward[is_decision_state[state]]).max(initial=0)
    is_entered = np.bincount(outcomes.target, minlength=len(states)) > 0
    for k in np.flatnonzero(is_entered[state] & (np.abs(outcomes.reward) > threshold))[:1]:
        raise make_terminal_reward_error(states[state[k]], outcomes.reward[k])


def apply_emissions(
    outcomes: OutcomeTable, emissions: Any, observations: NameList | None, state_count: int
) -> tuple[OutcomeTable, ObservationSpec]:
    """Replace the observed state by one observation for each state, or by a draw from `O[s', y]` or `O[a, s', y]`."""
    given = convert_to_floats("emissions", emissions)
    if given.ndim == 1:
        first = parse_indices("emissions", convert_to_floats("emissions", given, (state_count,)), limits.STATES)
        count = int(first.max()) + 1
        names = make_numbered_names(count) if observations is None else parse_names("observations", observations)
        parse_indices("emissions", first, len(names))
        return outcomes._replace(observation=first[outcomes.target]), ObservationSpec(names, first)
    action_count = (len(outcomes.offsets) - 1) // state_count
    count = given.shape[-1] if given.ndim else 1
    given = convert_to_floats("emissions", given, (state_count, count), (action_count, state_count, count))
    matrix = normalize_distributions("emissions", given).reshape(-1, count)
    source = outcomes.target if given.ndim == 2 else outcomes.rows % action_count * state_count + outcomes.target
    observed = ObservationSpec(resolve_names("observations", observations, count), None)
    sparse = (table.compute_offsets(np.count_nonzero(matrix, axis=1)), np.nonzero(matrix)[1], matrix[matrix != 0])
    return split_by_observation(outcomes, sparse, source), observed


def copy_emissions(
    outcomes: OutcomeTable, old: OutcomeTable, observed: ObservationSpec, state_count: int
) -> OutcomeTable:
    """Give new transitions the observation distribution of the old ones with the same action and next state."""
    if observed.first is not None and np.array_equal(observed.first[old.target], old.observation):
        return outcomes._replace(observation=observed.first[outcomes.target])
    action_count = (len(old.offsets) - 1) // state_count
    shape = (action_count * state_count, len(observed.names))
    matrix = csr_array((old.weight, (old.rows % action_count * state_count + old.target, old.observation)), shape)
    source = outcomes.rows % action_count * state_count + outcomes.target
    totals = matrix.sum(axis=1)
    if not totals[source].all():
        raise InputError("the model does not say what some of the new transitions emit. Use Model.from_arrays instead.")
    matrix.data /= totals[table.compute_row_indices(matrix.indptr)]
    return split_by_observation(outcomes, (matrix.indptr, matrix.indices, matrix.data), source)


def split_by_observation(outcomes: OutcomeTable, emissions: tuple[Array, Array, Array], source: Array) -> OutcomeTable:
    """Split outcome k by its observation, whose distribution is row `source[k]` of the CSR arrays `emissions`."""
    offsets, observation, probability = emissions
    sizes = np.diff(offsets)[source]
    limits.require_within("outcomes", sizes.sum(), limits.OUTCOMES)
    parent, entry = table.expand_rows(offsets, source)
    return OutcomeTable(
        offsets=table.compute_offsets(sizes)[outcomes.offsets],
        target=outcomes.target[parent],
        observation=observation[entry].astype(INDEX),
        weight=outcomes.weight[parent] * probability[entry],
        reward=outcomes.reward[parent],
        ends=outcomes.ends[parent],
    )
