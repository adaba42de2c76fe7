"""Link episode ids from one deployment to the next, and find the episodes that stop without an end."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tiderl._base.arrays import Array
from tiderl.data.logged.columnar import concatenate_rows, take_rows
from tiderl.data.logged.deployment import Deployment, Segments
from tiderl.data.logged.labels import LogSchema
from tiderl.data.logged.rows import CLOSED, CONTINUES, MISSING, TERMINATED, estimate_period

_MAX_COHORT_COUNT = 3  # so few distinct lengths suggest cohorts with fixed follow-up times, not churn


class Tails(NamedTuple):
    """The last rows of segments, as the `segment` index within a history's `entry`."""

    episode: Array
    entry: Array
    segment: Array
    time: Array
    state: Array
    next_state: Array
    flags: Array
    is_stopped: Array  # whether it has no end or next state, although the log goes on


NO_TAILS = Tails(*(np.zeros(0, dtype) for dtype in "qiidiiB?"))


class Completions(NamedTuple):
    """What later deployments add to the last rows of segments: a next state or MISSING, and further flags."""

    entry: Array
    segment: Array
    next_state: Array
    flags: Array


class LinkResult(NamedTuple):
    """The outcome of appending deployments.

    Attributes:
        starts: For each new deployment, whether an episode starts at each segment.
        completions: They replace any earlier ones of the same segments.
        open_tails: The tails that a later deployment may continue, sorted by episode.
    """

    starts: list[Array]
    completions: Completions
    open_tails: Tails


def link_deployments(
    open_tails: Tails, deployments: Sequence[Deployment], segments: Sequence[Segments], first: int, schema: LogSchema
) -> LinkResult:
    """Append deployments as the entries from `first` on. One call for many gives the same as one call for each.

    `segments` holds each deployment's, in the history's label indices.
    """
    pairs = list(enumerate(zip(deployments, segments, strict=True), first))
    tails = concatenate_rows([open_tails, *(_build_tails(entry, *pair, schema) for entry, pair in pairs)])
    order = np.argsort(tails.episode, kind="stable")
    repeated = np.flatnonzero(np.diff(tails.episode[order]) == 0)
    previous = np.full(len(order), MISSING)
    previous[order[repeated + 1]] = order[repeated]
    next_state = np.full(len(order), MISSING, np.int32)
    flags = np.zeros(len(order), np.uint8)
    is_continued = np.zeros(len(order), bool)
    starts = []
    last_continuation = 0
    offset = len(open_tails.episode)
    for entry, (deployment, heads) in pairs:
        candidates = previous[offset : offset + len(heads.episode)]
        offset += len(candidates)
        indices, is_adjacent = _match_heads(tails, heads, candidates, entry, deployment.label, schema)
        is_continued[candidates[indices]] = True
        last_continuation = entry if len(indices) else last_continuation
        starts.append(heads.first_has_action.copy())
        starts[-1][indices] = False
        indices = indices[is_adjacent]
        flags[candidates[indices]] = CONTINUES
        indices = indices[tails.next_state[candidates[indices]] == MISSING]
        next_state[candidates[indices]] = heads.first_state[indices]
        flags[candidates[indices[heads.first_is_terminal[indices]]]] |= TERMINATED

    is_open = tails.flags & CLOSED == 0
    is_stopped = is_open & ~is_continued & (tails.next_state == MISSING)
    is_stopped &= tails.is_stopped | (tails.entry < last_continuation)
    is_changed = flags > 0
    if schema.stopped == "left":
        was_stopped = np.append(open_tails.is_stopped, np.zeros(len(order) - len(open_tails.episode), bool))
        is_changed |= is_stopped != was_stopped
        next_state[is_stopped] = tails.state[is_stopped]
        flags[is_stopped] = TERMINATED
    # A truncated episode can resume only in the very next deployment.
    is_kept = is_open | ((tails.entry == pairs[-1][0]) & (tails.flags & TERMINATED == 0))
    is_kept[order[repeated]] = False
    return LinkResult(
        starts,
        take_rows(Completions(tails.entry, tails.segment, next_state, flags), is_changed),
        take_rows(tails._replace(is_stopped=is_stopped), order[is_kept[order]]),
    )


def _build_tails(entry: int, deployment: Deployment, segments: Segments, schema: LogSchema) -> Tails:
    size = len(segments.episode)
    return Tails(
        episode=segments.episode,
        entry=np.full(size, entry, np.int32),
        segment=np.arange(size, dtype=np.int32),
        time=segments.time,
        state=segments.state,
        next_state=segments.next_state,
        flags=segments.flags | (segments.action == MISSING) * np.uint8(TERMINATED),
        is_stopped=_find_early_stops(deployment, segments, schema),
    )


def _find_early_stops(deployment: Deployment, segments: Segments, schema: LogSchema) -> Array:
    """Return whether each segment ends before its deployment does. Without a calendar, that is the longest segment."""
    if schema.clock in ("number", "date") and deployment.span is not None:
        return deployment.span[1] - segments.time >= (deployment.timeout or np.inf)
    ends = segments.time if schema.clock == "step" else segments.length
    is_early = ends < ends.max(initial=0)
    return is_early & (schema.stopped == "left" or len(np.unique(ends[is_early])) > _MAX_COHORT_COUNT)


def _match_heads(
    tails: Tails, heads: Segments, candidates: Array, entry: int, label: str | None, schema: LogSchema
) -> tuple[Array, Array]:
    """Return the indices of the segments that continue an episode, and whether each does so without a gap.

    `candidates` holds the index of the latest earlier tail with each segment's id, or MISSING.
    """
    indices = np.flatnonzero(candidates != MISSING)
    before = take_rows(tails, candidates[indices])
    is_open = before.flags & CLOSED == 0
    is_given = before.next_state != MISSING
    jumps = is_given & (before.next_state != heads.first_state[indices])
    # Files that each number their episodes from 0 show it by next states that do not match.
    if schema.clock is None and label is None and 3 * np.sum(is_open & jumps) > np.sum(is_open & is_given):
        return indices[:0], jumps[:0]
    elapsed = heads.first_time[indices] - before.time
    # An export may mark its last rows as truncated, although the step count goes on in the next deployment.
    resumes = (before.flags & TERMINATED == 0) & (elapsed == 1) & (before.entry == entry - 1)
    # A counter that goes back reuses the id for a new episode. A date that goes back means overlapping exports.
    restarts = elapsed <= 0 if schema.clock == "step" else (elapsed < 0) & (schema.clock != "date")
    continues = (is_open | resumes) & ~restarts
    elapsed = elapsed[continues]
    uses_clock = bool((elapsed > 0).all())
    intervals = elapsed if uses_clock else entry - before.entry[continues]
    skips = intervals > estimate_period(intervals, schema.clock if uses_clock else None).max_interval
    return indices[continues], ~(skips | (elapsed < 0) | jumps[continues])


def compute_termination_weights(censored: Array, continuing: Array, terminated: Array) -> Array:
    """Weight each pair's terminated rows by the fraction of its other rows that are not censored.

    A termination is known at once, but a continuation only with the episode's next row, so counting both in full would
    overstate the hazard. The fraction is shrunk toward the deployment's by one row. Arrays are `[state, action]`.

    >>> compute_termination_weights(np.array([[40, 0]]), np.array([[40, 0]]), np.array([[20, 10]])).tolist()
    [[0.5, 0.5]]
    """
    if not censored.any() or (not continuing.any() and censored.sum() <= 0.05 * terminated.sum()):
        return np.ones(censored.shape)
    others = censored + continuing
    weights = np.minimum((continuing + continuing.sum() / others.sum()) / (others + 1), 1)
    return np.where((continuing == 0) & (others > terminated), 0, weights)
