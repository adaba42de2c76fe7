"""Drop the reset steps of Gymnasium's vector environments.

By default, the call of `step` after an episode's end only resets. Logging every call gives one extra row: its state
is the episode's last observation, its action was ignored, its reward is 0, and it leads to the next episode's start.
"""

import numpy as np

from tiderl._base.arrays import Array
from tiderl.data.logged.columnar import is_constant, take_rows
from tiderl.data.logged.rows import MISSING, RawRows

_MIN_EVIDENCE = 10  # expected events of which none occurred


def drop_reset_rows(rows: RawRows) -> RawRows:
    """Drop the row after each end in sorted rows, if all such rows look like resets and cannot be real steps."""
    done = (
        rows.terminated if is_constant(rows.truncated) and not rows.truncated[0] else rows.terminated | rows.truncated
    )
    before = np.flatnonzero(done[:-1])
    before = before[rows.episode[before] == rows.episode[before + 1]]
    after = before + 1
    if not len(after) or (rows.reward[after] != 0).any() or done[after].any() or (rows.action[after] == MISSING).any():
        return rows
    is_given = rows.next_state[before] != MISSING
    if (is_given & (rows.next_state[before] != rows.state[after])).any():
        return rows
    is_real = np.ones(len(done), bool)
    is_real[after] = False
    terminal_states = rows.state[after[rows.terminated[before]]]
    # No real step acts in a terminal state. Start states can be as exclusive, but the log's first row is one.
    has_enough = len(terminal_states) >= (1 if is_given.all() else _MIN_EVIDENCE)
    has_repeats = is_given.all() or 2 * len(np.unique(terminal_states)) <= len(terminal_states)
    is_exclusive = has_enough and has_repeats and not np.isin(terminal_states, rows.state[is_real]).any()
    if not is_exclusive and _count_expected_events(rows, is_real, done) < _MIN_EVIDENCE:
        return rows
    next_state = rows.next_state.copy()
    next_state[before] = rows.state[after]
    return take_rows(rows._replace(next_state=next_state), is_real)


def _count_expected_events(rows: RawRows, is_real: Array, done: Array) -> float:
    """Estimate how many suspected resets would have a reward or an end, from the other rows of the same pair."""
    _, pair = np.unique(rows.state.astype(np.int64) << 32 | (rows.action + 1), return_inverse=True)
    is_event = done | (rows.reward != 0)
    rates = np.bincount(pair, is_real & is_event) / np.maximum(np.bincount(pair, is_real), 1)
    # With time limits, or a state that hides the step count, first steps may really have no events. Then neither has
    # the first row of any id.
    is_first = np.append(True, rows.episode[1:] != rows.episode[:-1])
    ends_after_reset = (rows.next_state != MISSING).all() and done[np.roll(~is_real, 1)].any()
    return float(rates[pair[~is_real]].sum()) if is_event[is_first].any() or ends_after_reset else 0.0
