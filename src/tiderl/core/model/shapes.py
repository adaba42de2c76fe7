"""Parse transitions and rewards from the array layouts that other tools use, dense or sparse."""

from typing import Any, NamedTuple

import numpy as np
lazy from scipy.sparse import csr_array, vstack

from tiderl._base import limits
from tiderl._base.arrays import INDEX, Array, convert_to_floats
from tiderl._base.errors import InputError, quote_name
from tiderl.core.model import table
from tiderl.core.model.spaces import Names
from tiderl.core.model.validation import require_size


class TransitionMatrix(NamedTuple):
    """Row `s * action_count + a` goes to `target[offsets[row]:offsets[row + 1]]`, with the probabilities `weight`."""

    offsets: Array
    target: Array
    weight: Array
    state_count: int
    action_count: int
    action_first: bool  # The axis order of the input, which also applies to a cubic reward array.


class RewardArray(NamedTuple):
    """`values` is `[s]`, `[s, a]` or, if `by_outcome`, `[s * action_count + a, s']`. Only the last may be sparse."""

    values: Any
    by_outcome: bool
    action_count: int

    @property
    def by_state(self) -> bool:
        return self.values.ndim == 1

    def get_values(self, rows: Array, target: Array) -> Array:
        if self.by_outcome:
            return np.asarray(self.values[rows, target], float)
        return self.values[rows // self.action_count] if self.by_state else self.values.ravel()[rows]


def parse_transitions(given: Any) -> TransitionMatrix:
    """From `P[s, a, s']`, from `P[a, s, s']` if the shape rules out the former, or from sparse matrices."""
    if _is_sparse_list(given):
        return _parse_sparse_transitions(_interleave_actions("transitions", given), action_first=True)
    if _is_sparse(given):
        return _parse_sparse_transitions(given, action_first=False)
    dense = convert_to_floats("transitions", given, copy=None)
    if dense.ndim != 3 or dense.shape[2] not in dense.shape[:2]:
        raise InputError(
            f"transitions must have shape (states, actions, states), not {dense.shape}. "
            "If its axes are in another order, transpose it, as in transitions.transpose(0, 2, 1)."
        )
    action_first = dense.shape[0] != dense.shape[2]
    if action_first:
        dense = dense.transpose(1, 0, 2)
    state_count, action_count, _ = dense.shape
    require_size(state_count, action_count)
    is_nonzero = dense != 0
    sizes = is_nonzero.sum(axis=2).ravel()
    limits.require_within("outcomes", sizes.sum(), limits.OUTCOMES)
    target = np.broadcast_to(np.arange(state_count, dtype=INDEX), dense.shape)[is_nonzero]
    offsets = table.compute_offsets(sizes)
    return TransitionMatrix(offsets, target, dense[is_nonzero], state_count, action_count, action_first)


def parse_rewards(given: Any, state_count: int, action_count: int, action_first: bool = False) -> RewardArray:
    """From `R[s]`, `R[s, a]` or `R[s, a, s']`, dense or sparse, or with the action first where that is unambiguous."""
    pair_shape = (state_count, action_count)
    if _is_sparse_list(given):
        given = _interleave_actions("rewards", given)
    if _is_sparse(given):
        if given.shape == (state_count * action_count, state_count) and given.shape != pair_shape:
            return RewardArray(_convert_to_csr(given), True, action_count)
        limits.require_within("rewards", np.prod(given.shape, dtype=float), limits.PAIRS)
        given = given.toarray()
    values = convert_to_floats("rewards", given, copy=None)
    if values.shape in ((state_count,), pair_shape):
        return RewardArray(values, False, action_count)
    if values.shape == (state_count * action_count,):
        return RewardArray(values.reshape(pair_shape), False, action_count)
    if values.shape == pair_shape[::-1]:
        return RewardArray(np.ascontiguousarray(values.T), False, action_count)
    if values.shape == (action_count, state_count, state_count) and (action_first or action_count != state_count):
        values = values.transpose(1, 0, 2)
    if values.shape != (*pair_shape, state_count):
        shapes = f"{(state_count,)}, {pair_shape} or {(*pair_shape, state_count)}"
        raise InputError(f"rewards must have shape {shapes}, not {values.shape}.")
    return RewardArray(values.reshape(-1, state_count), True, action_count)


def check_terminal_rewards(rewards: RewardArray, terminal: Array, outcomes: table.OutcomeTable, states: Names) -> None:
    """Reject a nonzero reward in a terminal state, where it is never collected, unless it is a fill value."""
    by_state = rewards.values.reshape((len(states), -1))
    if _is_sparse(by_state):
        by_state = _convert_to_csr(by_state)
    row, column = by_state[terminal].nonzero()
    if not len(row):
        return
    state = np.flatnonzero(terminal)[row]
    found = by_state[state, column]
    values, counts = np.unique(outcomes.reward[~terminal[outcomes.rows // rewards.action_count]], return_counts=True)
    fill_values = [-np.inf, np.inf, *values[counts == counts.max(initial=0)]]
    candidates = np.flatnonzero(~np.isin(found, fill_values))
    nonterminal = np.flatnonzero(~terminal)
    for index in candidates[np.unique(np.c_[column, found][candidates], axis=0, return_index=True)[1]]:
        # An action's own cost, or the reward for entering a state, fills its whole column.
        is_equal = by_state[nonterminal, np.full(len(nonterminal), column[index])] == found[index]
        if 2 * is_equal.sum() <= len(nonterminal):
            raise make_terminal_reward_error(states[state[index]], found[index])


def make_terminal_reward_error(state: str, reward: float) -> InputError:
    return InputError(
        f"the terminal state {quote_name(state)} has the reward {reward:g}, which is never paid, since nothing happens "
        "after it is entered. Give it as R[s, a, terminal], give rewards of shape (states,), or set it to 0."
    )


def _is_sparse(given: Any) -> bool:
    return hasattr(given, "tocsr")


def _is_sparse_list(given: Any) -> bool:
    is_object_array = isinstance(given, np.ndarray) and given.dtype == object and given.ndim > 0
    return (is_object_array or isinstance(given, list | tuple)) and any(map(_is_sparse, given))


def _convert_to_csr(matrix: Any) -> Any:
    return csr_array(matrix, dtype=float, copy=True)


def _interleave_actions(name: str, matrices: Any) -> Any:
    """Stack one matrix for each action into one with row `s * action_count + a`."""
    blocks = [_convert_to_csr(matrix) for matrix in matrices]
    state_count = blocks[0].shape[0]
    for action, block in enumerate(blocks):
        if block.shape != (state_count, state_count):
            raise InputError(f"{name}[{action}] must have shape {(state_count, state_count)}, not {block.shape}.")
    return vstack(blocks, format="csr")[np.arange(len(blocks) * state_count).reshape(-1, state_count).T.ravel()]


def _parse_sparse_transitions(given: Any, action_first: bool) -> TransitionMatrix:
    shape = given.shape
    if len(shape) != 2 or not shape[1] or shape[0] % shape[1]:
        raise InputError(f"sparse transitions must have shape (states * actions, states), not {shape}.")
    action_count = shape[0] // shape[1]
    require_size(shape[1], action_count)
    limits.require_within("outcomes", given.nnz, limits.OUTCOMES)
    matrix = _convert_to_csr(given)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    offsets = matrix.indptr.astype(INDEX)
    return TransitionMatrix(offsets, matrix.indices.astype(INDEX), matrix.data, shape[1], action_count, action_first)
