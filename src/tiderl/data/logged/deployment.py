"""The stored data of one deployment, which depend on no other deployment."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import msgspec
import numpy as np

from tiderl._base.arrays import Array
from tiderl._jit.decorators import tiered_kernel
from tiderl.core.model.validation import require_size
from tiderl.data.grouping import find_run_starts
from tiderl.data.linked_rows import compute_cluster_keys
from tiderl.data.logged.columnar import concatenate_rows, remap_indices, take_rows, to_kernel_column
from tiderl.data.logged.labels import NO_LABELS, LabelSet, sort_labels
from tiderl.data.logged.packing import PackedArrays, decode_json_array, encode_json_array, prefix_names
from tiderl.data.logged.rows import CLOSED, MISSING, STARTS, TERMINATED, EpisodeRows
from tiderl.data.logged.sampling import ColumnSample, compute_priorities
from tiderl.data.sufficient_statistics import (
    SufficientStatistics,
    Transitions,
    assign_folds,
    count_starts,
    sum_statistics,
    summarize_transitions,
)

_REWARD_SAMPLE_SIZE = 1000


class Segments(NamedTuple):
    """The first and the last row of each episode id in a deployment, sorted by id. They link deployments."""

    episode: Array
    length: Array
    first_time: Array
    first_state: Array
    first_has_action: Array
    first_is_terminal: Array  # whether the first row holds only the observation after a termination
    time: Array
    state: Array
    action: Array
    reward: Array
    next_state: Array
    flags: Array

    def relabel_indices(self, states: Array, actions: Array) -> Segments:
        relabeled = relabel_rows(self, states, actions)
        return relabeled._replace(first_state=remap_indices(self.first_state, states))


NO_SEGMENTS = Segments(*(np.zeros(0, dtype) for dtype in "qqdi??diidiB"))


class RewardSample(NamedTuple):
    """Evenly spaced rows, whose rewards are compared with those of the next deployment."""

    state: Array
    action: Array
    reward: Array


class Summary(NamedTuple):
    """What replaces the rows of a deployment that is too large to store. See the properties of `Deployment`."""

    statistics: SufficientStatistics
    pair_counts: Array
    segments: Segments
    reward_sample: RewardSample


class Deployment(msgspec.Struct, frozen=True, dict=True):
    """One deployment's rows, or their `Summary` and a sample of them, indexed by its own sorted labels.

    Attributes:
        label: As the log spells it, or None without a deployment column.
        digest: An order-independent hash of its rows. It is empty for the data of a version 1 state.
        span: The earliest and the latest time, if it has a clock.
        count: The number of deployments that it stands for, which exceeds 1 only for version 1 data.
        has_segments: Whether its episodes can continue in other deployments.
        has_assignments: Whether any row has a propensity or a holdout flag.
        timeout: The `ClockPeriod.timeout` of its rows, if it is known.
        sample_fraction: The fraction of its episodes whose rows are stored. Below 1, it has a summary.
        file_digests: Of the files that it came from, if it has no label.
        columns: The raw columns of a sample of its rows.
    """

    label: str | None
    digest: str
    row_count: int
    mean_reward: float
    span: tuple[float, float] | None
    content: PackedArrays
    count: int = 1
    has_segments: bool = False
    has_assignments: bool = False
    timeout: float | None = None
    sample_fraction: float = 1.0
    file_digests: tuple[str, ...] = ()
    columns: ColumnSample | None = None

    @property
    def is_version_1(self) -> bool:
        return not self.digest

    @property
    def key(self) -> str:
        """An identifier that is unique within a history."""
        return f"{self.digest} {self.label or ''}"

    @cached_property
    def labels(self) -> LabelSet:
        return decode_json_array(self.content.arrays["labels"], LabelSet)

    @cached_property
    def rows(self) -> EpisodeRows:
        return EpisodeRows(**self.content.get_group("rows"))

    @property
    def has_row_details(self) -> bool:
        """Whether its rows have propensities, holdout flags or raw columns, which sufficient statistics lack."""
        return self.columns is not None or self.has_assignments

    @cached_property
    def segment_starts(self) -> Array:
        """The index of the first stored row of each segment."""
        return find_run_starts(self.rows.episode) if self.has_segments else np.arange(0)

    @property
    def segment_ends(self) -> Array:
        """The index of the last stored row of each segment."""
        return np.append(self.segment_starts, len(self.rows.state))[1:] - 1

    @property
    def segments(self) -> Segments:
        if self.sample_fraction < 1:
            return Segments(**self.content.get_group("segments"))
        rows = self.rows
        heads = self.segment_starts
        tails = self.segment_ends
        has_action = rows.action[heads] != MISSING
        action = rows.action[tails]
        return Segments(
            episode=rows.episode[heads],
            length=tails - heads + 1,
            first_time=rows.time[heads],
            first_state=rows.state[heads],
            first_has_action=has_action,
            first_is_terminal=~has_action & (rows.flags[heads] & TERMINATED > 0),
            time=rows.time[tails],
            state=rows.state[tails],
            action=action,
            reward=rows.reward[tails],
            next_state=rows.next_state[tails],
            flags=rows.flags[tails] | (action == MISSING) * np.uint8(CLOSED),
        )

    @cached_property
    def pair_counts(self) -> Array:
        """The rows as `[kind, state, action]`, where the kinds are censored, continuing and terminated."""
        if self.sample_fraction < 1:
            return self.content.arrays["pair_counts"]
        rows = self.rows
        counts = np.zeros((3, *self.labels.shape), np.int32)
        _count_pairs(counts, *map(to_kernel_column, (rows.state, rows.action, rows.next_state, rows.flags)))
        return counts

    @property
    def reward_sample(self) -> RewardSample:
        if self.sample_fraction < 1:
            return RewardSample(**self.content.get_group("reward_sample"))
        return _thin_sample(RewardSample(self.rows.state, self.rows.action, self.rows.reward))

    def compute_statistics(self) -> SufficientStatistics:
        """Sum the transitions and the starts that are known without any other deployment."""
        if self.sample_fraction < 1:
            return SufficientStatistics.from_arrays(self.content.get_group("statistics"))
        rows = self.rows
        run_starts = find_run_starts(rows.episode)
        folds = assign_folds(compute_cluster_keys(rows.episode[run_starts]))
        fold = np.repeat(folds, np.diff(run_starts, append=len(rows.state)))
        transitions = Transitions(rows.state, rows.action, rows.reward, rows.next_state, rows.flags & TERMINATED, fold)
        first = np.flatnonzero(rows.flags & STARTS)
        starts = count_starts(rows.state[first], fold[first], self.labels.shape[0])
        return summarize_transitions(transitions, self.labels.shape, starts)

    def summarize_rows(self, fraction: float) -> Deployment:
        """Keep a summary, and only the rows of `fraction` of the episodes."""
        summary = Summary(self.compute_statistics(), self.pair_counts, self.segments, self.reward_sample)
        rows = take_rows(self.rows, compute_priorities(self.rows.episode, whole_episodes=True) < fraction)
        return self.replace_fields(content=pack_content(self.labels, rows, summary), sample_fraction=fraction)

    def replace_rows(self, rows: EpisodeRows, **fields: Any) -> Deployment:
        return self.replace_fields(content=pack_content(self.labels, rows), **describe_rows(rows, self.span), **fields)

    def replace_fields(self, **fields: Any) -> Deployment:
        return msgspec.structs.replace(self, **fields)


def pack_content(labels: LabelSet, rows: EpisodeRows, summary: Summary | None = None) -> PackedArrays:
    require_size(*(max(size, 1) for size in labels.shape))
    arrays = {"labels": encode_json_array(labels)} | prefix_names("rows", rows._asdict())
    if summary is not None:
        arrays |= {"pair_counts": summary.pair_counts} | prefix_names("statistics", summary.statistics.to_arrays())
        arrays |= prefix_names("segments", summary.segments._asdict())
        arrays |= prefix_names("reward_sample", summary.reward_sample._asdict())
    return PackedArrays(arrays)


def describe_rows(rows: EpisodeRows, has_clock: object) -> dict[str, Any]:
    """Compute the fields of a deployment that summarize its rows."""
    row_count = int(np.count_nonzero(rows.action != MISSING))
    span = (float(rows.time.min()), float(rows.time.max())) if has_clock else None
    return {
        "row_count": row_count,
        "mean_reward": float(rows.reward.sum()) / max(row_count, 1),
        "span": span,
        "has_assignments": any((to_kernel_column(column) >= 0).any() for column in (rows.propensity, rows.holdout)),
    }


def relabel_rows[Rows: (EpisodeRows, Segments)](rows: Rows, states: Array, actions: Array) -> Rows:
    """Renumber the labels: `states[s]` is the new index of state s."""
    return rows._replace(
        state=remap_indices(rows.state, states),
        action=remap_indices(rows.action, actions),
        next_state=remap_indices(rows.next_state, states),
    )


def merge_deployments(parts: Sequence[Deployment]) -> Deployment:
    """Merge the summarized parts of one deployment, which are meant to have no episode in common."""
    labels = LabelSet(*map(sort_labels, NO_LABELS.merge_labels(*(part.labels for part in parts))))
    pair_counts = np.zeros((3, *labels.shape), np.int32)
    rows, statistics, segments, samples = [], [], [], []
    for part in parts:
        states, actions = labels.find_indices(part.labels)
        pair_counts[np.ix_(range(3), states, actions)] += part.pair_counts
        rows.append(relabel_rows(part.rows, states, actions))
        statistics.append(part.compute_statistics().relabel_indices(labels.shape, states, actions))
        segments.append(part.segments.relabel_indices(states, actions))
        sample = part.reward_sample
        samples.append(RewardSample(states[sample.state], actions[sample.action], sample.reward))
    summary = Summary(
        sum_statistics(statistics, 1), pair_counts, _sort_by_episode(segments), _thin_sample(concatenate_rows(samples))
    )
    row_count = sum(part.row_count for part in parts)
    times = [time for part in parts for time in part.span or ()]
    return parts[0].replace_fields(
        digest=f"{sum(int(part.digest, 16) for part in parts) % 2**64:016x}",
        row_count=row_count,
        mean_reward=sum(part.mean_reward * part.row_count for part in parts) / max(row_count, 1),
        span=(min(times), max(times)) if times else None,
        content=pack_content(labels, _sort_by_episode(rows), summary),
        has_assignments=any(part.has_assignments for part in parts),
        sample_fraction=min(part.sample_fraction for part in parts),
    )


def _sort_by_episode[Rows: (EpisodeRows, Segments)](parts: Sequence[Rows]) -> Rows:
    rows = concatenate_rows(parts)
    return take_rows(rows, np.argsort(rows.episode, kind="stable"))


def _thin_sample(sample: RewardSample) -> RewardSample:
    sample = take_rows(sample, slice(None, None, 1 + len(sample.state) // _REWARD_SAMPLE_SIZE))
    return take_rows(sample, sample.action != MISSING)


@tiered_kernel
def _count_pairs(counts: Array, state: Array, action: Array, next_state: Array, flags: Array) -> None:
    """Add each row to `Deployment.pair_counts`. A constant column has length 1."""
    for i in range(len(action)):
        if action[i] != MISSING:
            is_known = next_state[min(i, len(next_state) - 1)] != MISSING
            kind = 2 if flags[min(i, len(flags) - 1)] & TERMINATED else int(is_known)
            counts[kind, state[min(i, len(state) - 1)], action[i]] += 1
