"""Convert a model to an equivalent one that Cassandra's format can express."""

from typing import NamedTuple

import numpy as np

from tiderl._base.arrays import Array
from tiderl.core.model import table
from tiderl.core.model.model import Model
from tiderl.core.model.spaces import Names
from tiderl.core.model.table import OutcomeTable

_END_NAME = "episode-end"


class TransitionGroups(NamedTuple):
    """A table's outcomes, grouped by (state, action, next state).

    Attributes:
        first: The first outcome of each group.
        group: The group of each outcome.
        weight: The probability of each group.
        emission: The probability of each outcome's observation, given its group.
        arrival: For each group, `next_state * actions + action`.
    """

    first: Array
    group: Array
    weight: Array
    emission: Array
    arrival: Array


def group_by_transition(model: Model) -> TransitionGroups:
    outcomes = model.table
    rows = outcomes.rows
    action_count = len(model.actions)
    first, group = _find_runs(rows, outcomes.target)
    weight = np.bincount(group, outcomes.weight)
    arrival = outcomes.target[first].astype(np.int64) * action_count + rows[first] % action_count
    return TransitionGroups(first, group, weight, outcomes.weight / weight[group], arrival)


def make_expressible(model: Model) -> Model:
    """The model itself if the format can hold its outcomes, and otherwise one with the same values.

    In that one no episode ends, every action is available, a reward follows from the next state and the observation,
    and the observation's distribution from the action and the next state. The model's own states come first.
    """
    outcomes = model.table
    is_distinct = len(_find_runs(outcomes.rows, outcomes.target, outcomes.observation)[0]) == len(outcomes.target)
    is_expressible = is_distinct and not outcomes.ends.any() and model.allowed.all() and outcomes.weight.all()
    return _split_states(model if is_expressible else _remove_terminations(model))


def _find_runs(*columns: Array) -> tuple[Array, Array]:
    """For runs of equal values: where each begins, and the run of each entry."""
    begins = np.any([np.diff(column.astype(np.int64), prepend=-1) != 0 for column in columns], axis=0)
    return np.flatnonzero(begins), np.cumsum(begins) - 1


def _remove_terminations(model: Model) -> Model:
    """An unavailable action acts as an available one, and an episode ends by entering an added absorbing state."""
    outcomes = model.table
    state_count = len(model.states)
    action_count = len(model.actions)
    substitute = np.where(model.allowed, np.arange(action_count), model.allowed.argmax(axis=1)[:, None])
    rows, k = table.expand_rows(outcomes.offsets, (np.arange(state_count)[:, None] * action_count + substitute).ravel())
    ends = outcomes.ends[k]
    added_count = int(outcomes.ends.any())
    ones = np.ones(action_count * added_count, np.int64)
    merged = table.from_columns(
        (state_count + added_count) * action_count,
        rows=np.append(rows, state_count * action_count + np.arange(len(ones))),
        target=np.append(np.where(ends, state_count, outcomes.target[k]), state_count * ones),
        observation=np.append(
            np.where(ends, len(model.observations), outcomes.observation[k]), len(model.observations) * ones
        ),
        weight=np.append(outcomes.weight[k], ones),
        reward=np.append(outcomes.reward[k], 0 * ones),
        ends=np.zeros(len(k) + len(ones), bool),
    )
    first, group = _find_runs(merged.rows, merged.target, merged.observation)
    weight = np.bincount(group, merged.weight)
    reward_sum = np.bincount(group, merged.weight * merged.reward)
    first, reward_sum, weight = first[weight > 0], reward_sum[weight > 0], weight[weight > 0]
    offsets = table.compute_offsets(np.bincount(merged.rows[first]))
    compact = OutcomeTable(
        offsets, merged.target[first], merged.observation[first], weight, reward_sum / weight, merged.ends[first]
    )
    added = [_END_NAME] * added_count
    return _rebuild_model(model, compact, _extend_names(model.states, added), _extend_names(model.observations, added))


def _split_states(model: Model) -> Model:
    """Where the observation's distribution depends on the previous state, copy the next state for each variant."""
    outcomes = model.table
    groups = group_by_transition(model)
    _, example, inverse = np.unique(groups.arrival, return_index=True, return_inverse=True)
    example = example[inverse]
    sizes = np.bincount(groups.group)
    last = len(groups.group) - 1
    reference = np.minimum(np.arange(last + 1) + (groups.first[example] - groups.first)[groups.group], last)
    differs = (outcomes.observation != outcomes.observation[reference]) | (
        np.abs(groups.emission / groups.emission[reference] - 1) > 1e-12
    )
    deviating = np.flatnonzero((np.bincount(groups.group, differs) > 0) | (sizes != sizes[example]))
    if not len(deviating):
        return model
    state_count = len(model.states)
    action_count = len(model.actions)
    target = outcomes.target[groups.first].astype(np.int64)
    variants: dict[int, dict[bytes, int]] = {}  # For each arrival, its deviating distributions, numbered.
    copies: dict[tuple[int, int], int] = {}  # The new state for each (state, variant).
    for group in deviating.tolist():
        span = slice(groups.first[group], groups.first[group] + sizes[group])
        known = variants.setdefault(int(groups.arrival[group]), {})
        number = known.setdefault(
            outcomes.observation[span].tobytes() + groups.emission[span].round(14).tobytes(), len(known)
        )
        target[group] = copies.setdefault((int(target[group]), number), state_count + len(copies))
    original = np.append(np.arange(state_count), [state for state, _ in copies])
    rows, k = table.expand_rows(outcomes.offsets, (original[:, None] * action_count + np.arange(action_count)).ravel())
    copied = table.from_columns(
        len(original) * action_count, rows, target[groups.group[k]], *(part[k] for part in outcomes[2:])
    )
    names = [f"{model.states[state]}-{number + 2}" for state, number in copies]
    return _rebuild_model(model, copied, _extend_names(model.states, names), model.observations)


def _extend_names(names: Names, added: list[str]) -> Names | int:
    joined = (*names, *added)
    return joined if len(set(joined)) == len(joined) else len(joined)


def _rebuild_model(model: Model, outcomes: OutcomeTable, states: Names | int, observations: Names | int) -> Model:
    """A model of rewards with these outcomes, in which no new state is a start."""
    state, action = np.divmod(outcomes.rows, len(model.actions))
    return Model.from_outcomes(
        state=state,
        action=action,
        next_state=outcomes.target,
        observation=outcomes.observation,
        probability=outcomes.weight,
        reward=outcomes.reward,
        states=states,
        actions=model.actions,
        observations=observations,
        start=np.pad(model.initial, (0, state[-1] + 1 - len(model.initial))),
        discount=model.discount,
    )
