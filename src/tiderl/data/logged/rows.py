"""Sort the rows of one deployment, drop duplicates, and link each row to the next one of its episode."""

from typing import Literal, NamedTuple

import numpy as np

from tiderl._base.arrays import Array
from tiderl._base.errors import InputError
from tiderl._jit.decorators import tiered_kernel
from tiderl.data.grouping import argsort_keys, is_sorted, rank_keys
from tiderl.data.logged.columnar import make_constant, take_rows, to_kernel_column

MISSING = -1
Clock = Literal["step", "number", "date"]

# The bits of `EpisodeRows.flags`.
TERMINATED = 1
CLOSED = 2  # terminated or truncated
CONTINUES = 4  # the episode's next row is the next step
STARTS = 8

_MIN_REGULAR_FRACTION = 0.6  # of a regular clock's intervals are within 15% of their median
_MAX_CONFLICT_FRACTION = 0.02  # of the rows may share an (episode, time) that still identifies a row


class RawRows(NamedTuple):
    """Decoded rows of a log. A column that the log lacks is constant: 0, MISSING, or NaN for `propensity`."""

    position: Array  # among all rows of the source
    deployment: Array
    episode: Array  # a 64-bit key
    time: Array
    state: Array
    action: Array  # MISSING in a row that holds only an episode's last observation
    reward: Array
    next_state: Array
    terminated: Array
    truncated: Array
    propensity: Array
    holdout: Array


class EpisodeRows(NamedTuple):
    """The rows of one deployment, sorted by episode and time. `next_state` is MISSING where it is unknown."""

    episode: Array
    time: Array
    state: Array
    action: Array
    reward: Array
    next_state: Array
    flags: Array
    propensity: Array
    holdout: Array
    position: Array  # joins the rows to their raw columns


NO_ROWS = EpisodeRows(*(np.zeros(0, dtype) for dtype in "qdiidiBdbI"))


class LogRowError(InputError):
    """An error at a `RawRows.position`, which the reader translates into a file and a row number."""

    def __init__(self, message: str, position: int) -> None:
        super().__init__(message)
        self.position = position


def sort_rows(rows: RawRows, has_ids: bool, clock: Clock | None, one_step: bool, file_starts: Array) -> RawRows:
    """Sort by episode and time, and drop repeated rows. A clock that restarts after an end truncates the episode.

    Args:
        has_ids: Whether the log has an episode column.
        one_step: Whether each row is a complete decision, so that the order of simultaneous rows is irrelevant.
        file_starts: The position of each file's first row.
    """
    if has_ids and not is_sorted(rows.episode):
        rows = take_rows(rows, argsort_keys(rows.episode))
    if clock is None or (one_step and not has_ids):
        return rows
    same_episode = rows.episode[1:] == rows.episode[:-1]
    stalls = same_episode & (rows.time[1:] <= rows.time[:-1])
    if not stalls.any():
        return rows
    if clock != "step":
        stalls &= rows.time[1:] != rows.time[:-1]
    restarts = _find_restarts(rows, has_ids)
    is_unordered = bool((stalls & ~restarts).any())
    if has_ids or is_unordered:
        order = np.lexsort((rows.time, rows.episode))
        ordered = take_rows(rows, order)
        ties = np.flatnonzero(same_episode & (ordered.time[1:] == ordered.time[:-1])) + 1
        conflicts = ties[~_find_repeats(ordered, ties)] if has_ids else ties
        if len(ties) > len(conflicts) <= (clock != "step") * _MAX_CONFLICT_FRACTION * len(order):
            repeats = order[np.setdiff1d(ties, conflicts)]
            unique = take_rows(rows, np.delete(np.arange(len(order)), repeats))
            return sort_rows(unique, has_ids, clock, one_step, file_starts)
        if not len(ties):
            return ordered
        files = np.searchsorted(file_starts, [ordered.position[ties - 1], ordered.position[ties]], side="right")
        is_revision = has_ids and clock != "step" and (files[0] != files[1]).all()
        needs_order = not one_step and (has_ids or ((rows.next_state == MISSING) & ~rows.terminated).any())
        if is_revision or (is_unordered and needs_order):
            raise LogRowError(_describe_tie(has_ids, clock), int(ordered.position[conflicts[0]]))
        if one_step:
            return ordered
    return rows._replace(truncated=rows.truncated | np.append(stalls & restarts & ~rows.terminated[:-1], False))


def _find_repeats(rows: RawRows, indices: Array) -> Array:
    """Return whether each indexed row has the state, action, reward, next state and end marks of the one before."""
    columns = (rows.state, rows.action, rows.reward, rows.next_state, rows.terminated, rows.truncated)
    return np.all([column[indices] == column[indices - 1] for column in columns], axis=0)


def _find_restarts(rows: RawRows, has_ids: bool) -> Array:
    """Return whether an episode is over between each row and the next, so that the clock may go back."""
    is_over = (rows.terminated | rows.truncated | (rows.action == MISSING))[:-1]
    if has_ids:
        return is_over
    jumps = (rows.next_state[:-1] != MISSING) & (rows.next_state[:-1] != rows.state[1:])
    at_origin = rows.time == rows.time.min()
    return is_over | jumps | (at_origin[0] & at_origin[1:] & ~at_origin[:-1])


def _describe_tie(has_ids: bool, clock: Clock) -> str:
    role = "step" if clock == "step" else "time"
    if not has_ids:
        return f"another row has the same {role}. Name the column that identifies episodes with --column episode=NAME."
    return (
        f"another row of this episode has the same {role} but other values. Remove one of them, give a finer "
        "column with --column time=NAME, or keep the order of the rows with --column time= and no name."
    )


class ClockPeriod(NamedTuple):
    """Bounds on the interval between consecutive rows of an episode, in the unit of the clock."""

    max_interval: float  # a longer interval skips a step
    timeout: float  # an episode without a row for this long has stopped


def estimate_period(intervals: Array, clock: Clock | None) -> ClockPeriod:
    """Steps count by 1. Any other clock can show a skipped step only if it is regular.

    >>> estimate_period(np.array([7, 7, 14, 7]), "date"), estimate_period(np.array([3, 9, 14, 1]), "date").max_interval
    (ClockPeriod(max_interval=10.5, timeout=7.0), inf)
    """
    if clock == "step":
        return ClockPeriod(1, 1)
    sample = np.sort(intervals[:: 1 + len(intervals) // 10_000])
    if not len(sample) or not sample[-1] > 0:
        return ClockPeriod(np.inf, np.inf)
    median = float(sample[(len(sample) - 1) // 2])
    typical = sample[np.abs(sample - median) <= 0.15 * median]
    if median > 0 and len(typical) >= _MIN_REGULAR_FRACTION * len(sample):
        return ClockPeriod(1.5 * median, float(typical[0]))
    return ClockPeriod(np.inf, float(sample[-1]))


def link_rows(rows: RawRows, has_ids: bool, clock: Clock | None) -> tuple[EpisodeRows, ClockPeriod]:
    """Find the next state and the flags of sorted rows. With `has_ids`, no id's first row is marked as a start yet."""
    size = len(rows.state)
    sample = np.arange(0, size - 1, 1 + size // 20_000) if clock else np.arange(0)
    is_open = ~(rows.terminated[sample] | rows.truncated[sample]) & (rows.action[sample] != MISSING)
    sample = sample[is_open & (rows.episode[sample] == rows.episode[sample + 1])]
    period = estimate_period(rows.time[sample + 1] - rows.time[sample], clock)
    time = rows.time
    if clock == "date" and period.max_interval < np.inf:
        # An interval in which no episode has a row, such as a weekend, skips no step.
        moments, indices = rank_keys(time)
        intervals = np.diff(moments, prepend=moments[0])
        time = np.cumsum(np.minimum(intervals, period.timeout)).take(indices)
    next_state = np.empty(size, np.int32)
    flags = np.empty(size, np.uint8)
    columns = (rows.episode, time, rows.state, rows.action, rows.next_state, rows.terminated, rows.truncated)
    _link_rows(next_state, flags, has_ids, float(period.max_interval), *map(to_kernel_column, columns))
    shared = {name: getattr(rows, name) for name in EpisodeRows._fields if name in RawRows._fields}
    return EpisodeRows(**shared, flags=flags)._replace(next_state=next_state), period


@tiered_kernel
def _link_rows(
    next_state: Array,
    flags: Array,
    has_ids: bool,
    max_interval: float,
    episode: Array,
    time: Array,
    state: Array,
    action: Array,
    logged_next_state: Array,
    terminated: Array,
    truncated: Array,
) -> None:
    """Fill `next_state` and `flags` from columns of `RawRows`. A constant column has length 1."""
    size = len(flags)
    is_start = not has_ids
    for i in range(size):
        j = min(i + 1, size - 1)
        has_next = j > i and episode[min(i, len(episode) - 1)] == episode[min(j, len(episode) - 1)]
        has_action = action[i] != MISSING
        is_terminated = terminated[min(i, len(terminated) - 1)]
        is_closed = is_terminated or truncated[min(i, len(truncated) - 1)] or not (has_ids or has_action)
        following = state[min(j, len(state) - 1)]
        logged = logged_next_state[min(i, len(logged_next_state) - 1)]
        jumps = logged != MISSING and logged != following
        skips = time[min(j, len(time) - 1)] - time[min(i, len(time) - 1)] > max_interval
        continues = has_next and has_action and not (is_closed or jumps or skips)
        next_is_observation = has_next and action[j] == MISSING
        if continues and next_is_observation and terminated[min(j, len(terminated) - 1)]:
            is_terminated = True
        if not has_action:
            next_state[i] = MISSING
        elif logged != MISSING:
            next_state[i] = logged
        elif continues or next_is_observation:
            next_state[i] = following
        else:  # The state after a termination is irrelevant, so the row's own stands in.
            next_state[i] = state[min(i, len(state) - 1)] if is_terminated else MISSING
        bits = (TERMINATED if is_terminated else 0) + (CLOSED if is_closed else 0) + (CONTINUES if continues else 0)
        flags[i] = bits + (STARTS if is_start and has_action else 0)
        # With ids, a jump is a gap in the log. Without them, it separates two episodes.
        is_start = has_next and (is_closed or (jumps and not has_ids))


def mark_one_step(rows: EpisodeRows) -> EpisodeRows:
    """Make each row with an action a complete episode."""
    if rows.action.min() == MISSING:
        rows = take_rows(rows, rows.action != MISSING)
    flags = make_constant(STARTS | TERMINATED | CLOSED, len(rows.state), np.uint8)
    return rows._replace(next_state=rows.state, flags=flags)
