"""The checks that every model passes, however it was built."""

from collections.abc import Iterable

import numpy as np

from tiderl._base import limits
from tiderl._base.arrays import INDEX, SUM_TOLERANCE, Array
from tiderl._base.errors import InputError, quote_name
from tiderl.core.model import table
from tiderl.core.model.spaces import Names, parse_names
from tiderl.core.model.table import OutcomeTable

NameList = int | Iterable[object]
ROUNDING_TOLERANCE = 1e-9  # A probability this far below 0, such as 1 − 0.55 − 0.45, is 0.


class RowError(InputError):
    """An error in the outcomes of one state and action. A file reader maps `row` to a line of the file."""

    def __init__(self, message: str, row: int = 0) -> None:
        super().__init__(message)
        self.row = row


def require_size(state_count: int, action_count: int) -> None:
    if state_count < 1 or action_count < 1:
        raise InputError("a model needs at least one state and one action.")
    limits.require_within("states", state_count, limits.STATES)
    limits.require_within("actions", action_count, limits.STATES)
    limits.require_within("pairs of a state and an action", int(state_count) * int(action_count), limits.PAIRS)


def resolve_names(kind: str, given: NameList | None, count: int) -> Names:
    """Exactly `count` names: those of the given labels, or numbers."""
    names = parse_names(kind, count if given is None else given)
    if len(names) != count:
        raise InputError(f"there are {len(names)} names for {count} {kind}.")
    return names


def describe_row(row: int, states: Names, actions: Names) -> str:
    state, action = divmod(int(row), len(actions))
    return f"action {quote_name(actions[action])} from state {quote_name(states[state])}"


def validate_outcomes(outcomes: OutcomeTable, initial: Array, states: Names, actions: Names) -> OutcomeTable:
    """Check probabilities and rewards, and return the table with rounding errors removed from the probabilities."""

    def make_error(row: int, subject: str, complaint: str) -> RowError:
        return RowError(f"the {subject} of {describe_row(row, states, actions)} {complaint}.", int(row))

    weight, reward = outcomes.weight, outcomes.reward
    if not weight.min(initial=0) >= 0:
        if not (is_valid := weight >= -ROUNDING_TOLERANCE).all():
            k = is_valid.argmin()
            raise make_error(outcomes.rows[k], "transitions", f"hold {weight[k]:g}, which is not a probability")
        weight = np.maximum(weight, 0)
    if not (is_valid := np.abs(reward) < 1e100).all():
        k = is_valid.argmin()
        raise make_error(outcomes.rows[k], "reward", f"is {reward[k]:g}, but must be finite and below 1e100")
    sums = table.sum_rows(outcomes.offsets, weight)
    is_available = np.diff(outcomes.offsets) > 0
    error = np.where(is_available, np.abs(sums - 1), 0)
    if error.max() > SUM_TOLERANCE:
        row = int(np.argmax(error > SUM_TOLERANCE))
        raise make_error(row, "transitions", f"sum to {sums[row]:.8g}, not 1")
    if error.max() > 1e-13:
        weight = table.scale_rows(outcomes.offsets, weight, 1 / np.where(error > 1e-13, sums, 1))
    outcomes = outcomes.with_weight(weight)
    is_actionless = ~is_available.reshape(len(states), -1).any(axis=1)
    if not is_actionless.any():
        return outcomes
    return _add_terminal_actions(outcomes, is_actionless, initial, states, len(actions))


def _add_terminal_actions(
    outcomes: OutcomeTable, is_actionless: Array, initial: Array, states: Names, action_count: int
) -> OutcomeTable:
    """A state may lack actions if every transition into it ends the episode. It gets self-loops with reward 0."""
    needs_action = outcomes.find_decision_states(initial)
    is_entered = np.bincount(outcomes.target, minlength=len(states)) > 0
    for invalid in np.flatnonzero(is_actionless & (needs_action | ~is_entered))[:1]:
        cause = ", but an episode can start there" if initial[invalid] > 0 else ", but an episode can continue there"
        message = f"state {quote_name(states[invalid])} has no allowed action{cause if needs_action[invalid] else ''}."
        raise RowError(message, int(invalid) * action_count)
    observation = np.zeros(len(states), INDEX)
    observation[outcomes.target] = outcomes.observation
    rows = np.flatnonzero(np.repeat(is_actionless, action_count))
    state = rows // action_count
    ones = np.ones(len(rows))
    added: tuple[Array, ...] = (rows, state, observation[state], ones, 0 * ones, ones > 0)
    columns = (np.concatenate(pair) for pair in zip((outcomes.rows, *outcomes[1:]), added, strict=True))
    return table.from_columns(len(states) * action_count, *columns)
