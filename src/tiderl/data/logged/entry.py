"""One deployment within a history: its own data, and what the other deployments add to it."""

import dataclasses
from functools import cached_property
from typing import NamedTuple

import msgspec
import numpy as np

from tiderl._base.arrays import Array
from tiderl.data.linked_rows import compute_cluster_keys
from tiderl.data.logged.columnar import take_rows
from tiderl.data.logged.deployment import Deployment, relabel_rows
from tiderl.data.logged.linking import Completions, compute_termination_weights
from tiderl.data.logged.packing import PackedArrays
from tiderl.data.logged.rows import MISSING, STARTS, TERMINATED, EpisodeRows
from tiderl.data.logged.sampling import ColumnSample, compute_priorities
from tiderl.data.sufficient_statistics import (
    SufficientStatistics,
    Transitions,
    assign_folds,
    count_starts,
    sum_statistics,
    summarize_transitions,
)


class SegmentLinks(NamedTuple):
    """For each segment: whether an episode starts at it, and its last row's `Completions`."""

    is_start: Array
    next_state: Array
    flags: Array

    @staticmethod
    def from_starts(is_start: Array) -> SegmentLinks:
        return SegmentLinks(is_start, np.full(len(is_start), MISSING, np.int32), np.zeros(len(is_start), np.uint8))

    def apply_completions(self, completions: Completions) -> SegmentLinks:
        links = SegmentLinks(self.is_start, self.next_state.copy(), self.flags.copy())
        links.next_state[completions.segment] = completions.next_state
        links.flags[completions.segment] = completions.flags
        return links


class HistoryEntry(msgspec.Struct, frozen=True, dict=True):
    """A deployment and its links. Its methods return the history's label indices.

    Attributes:
        content: The `links` and the `label_indices`.
        transition_count: The number of rows with a positive weight as transitions.
        start_count: The number of episodes that start in it.
    """

    deployment: Deployment
    content: PackedArrays
    transition_count: int
    start_count: int

    @staticmethod
    def from_links(deployment: Deployment, label_indices: tuple[Array, Array], links: SegmentLinks) -> HistoryEntry:
        content = PackedArrays(links._asdict() | dict(zip(("states", "actions"), label_indices, strict=True)))
        _, continuing, terminated = deployment.pair_counts
        is_counted = HistoryEntry(deployment, content, 0, 0).termination_weights > 0
        transition_count = continuing.sum() + terminated[is_counted].sum() + np.sum(links.next_state != MISSING)
        if deployment.sample_fraction < 1:
            inner_start_count = round(deployment.content.arrays["statistics.starts"].sum())
        else:
            inner_start_count = np.count_nonzero(deployment.rows.flags & STARTS)
        return HistoryEntry(
            deployment,
            content,
            deployment.row_count if deployment.is_version_1 else int(transition_count),
            int(inner_start_count + links.is_start.sum()),
        )

    def replace_links(self, links: SegmentLinks) -> HistoryEntry:
        return HistoryEntry.from_links(self.deployment, self.label_indices, links)

    @property
    def links(self) -> SegmentLinks:
        return SegmentLinks(*map(self.content.arrays.__getitem__, SegmentLinks._fields))

    @property
    def label_indices(self) -> tuple[Array, Array]:
        """The history's index of each of the deployment's states and actions."""
        return self.content.arrays["states"], self.content.arrays["actions"]

    @cached_property
    def termination_weights(self) -> Array:
        """The weight of a logged termination, as `[state, action]` in the deployment's own indices."""
        censored, continuing, terminated = self.deployment.pair_counts
        is_completed = self.links.next_state != MISSING
        completed = np.zeros(censored.shape, np.int64)
        if is_completed.any():
            segments = self.deployment.segments
            pairs = segments.state.astype(np.int64) * censored.shape[1] + segments.action
            completed = np.bincount(pairs[is_completed], minlength=censored.size).reshape(censored.shape)
        return compute_termination_weights(censored - completed, continuing + completed, terminated)

    def complete_rows(self) -> tuple[EpisodeRows, Array]:
        """Return the stored rows with their links applied, and each row's weight as a transition."""
        deployment = self.deployment
        rows = relabel_rows(deployment.rows, *self.label_indices)
        links = self.links
        if deployment.sample_fraction < 1:
            sampled_ids = rows.episode[deployment.segment_starts]
            links = take_rows(links, np.searchsorted(deployment.segments.episode, sampled_ids))
        if deployment.has_segments:
            tails = deployment.segment_ends
            rows = rows._replace(flags=rows.flags.copy())
            rows.flags[deployment.segment_starts] |= links.is_start * np.uint8(STARTS)
            rows.flags[tails] |= links.flags
            if (is_completed := links.next_state != MISSING).any():
                rows = rows._replace(next_state=rows.next_state.copy())
                rows.next_state[tails[is_completed]] = links.next_state[is_completed]
        weights = rows.next_state != MISSING
        if (self.termination_weights < 1).any():
            own = deployment.rows
            terminal = np.flatnonzero(weights & (own.flags & TERMINATED > 0))
            weights = weights.astype(float)
            weights[terminal] = self.termination_weights[own.state[terminal], own.action[terminal]]
        return rows, weights

    def compute_statistics(self, shape: tuple[int, int]) -> SufficientStatistics:
        inner = self.deployment.compute_statistics()
        cells = inner.cells
        if (self.termination_weights < 1).any():
            weights = np.where(cells.ends, self.termination_weights[cells.state, cells.action], 1)
            cells = cells._replace(weight=weights * cells.weight, squares=weights * cells.squares)
            inner = dataclasses.replace(inner, cells=take_rows(cells, weights > 0))
        inner = inner.relabel_indices(shape, *self.label_indices)
        links = self.links
        segments = self.deployment.segments.relabel_indices(*self.label_indices)
        fold = assign_folds(compute_cluster_keys(segments.episode))
        starts = count_starts(segments.first_state[links.is_start], fold[links.is_start], shape[0])
        tails = Transitions(
            segments.state, segments.action, segments.reward, links.next_state, links.flags & TERMINATED, fold
        )
        return sum_statistics([inner, summarize_transitions(tails, shape, starts)], 1)

    def count_starts(self, state_count: int) -> Array:
        """Count the episodes that start in each state, from stored rows."""
        rows = self.deployment.rows
        first = np.append(np.flatnonzero(rows.flags & STARTS > 0), self.deployment.segment_starts[self.links.is_start])
        return np.bincount(self.label_indices[0][rows.state[first]], minlength=state_count).astype(float)

    def compact_storage(self, max_rows: int, column_fraction: float) -> HistoryEntry:
        """Summarize a deployment above `max_rows` if that saves space, and thin its raw columns."""
        deployment = self.deployment
        if deployment.row_count > max_rows and deployment.sample_fraction == 1:
            state_count, action_count = deployment.labels.shape
            if len(self.links.flags) + state_count**2 * action_count * 10 < deployment.row_count / 4:
                deployment = deployment.summarize_rows(deployment.has_row_details * max_rows / deployment.row_count)
        sample = deployment.columns
        if sample is not None and sample.fraction > column_fraction:
            rows = deployment.rows
            frame = sample.select_rows(rows.position[compute_priorities(rows.episode) < column_fraction])
            deployment = deployment.replace_fields(columns=ColumnSample(sample.key, column_fraction, frame))
        return self if deployment is self.deployment else msgspec.structs.replace(self, deployment=deployment)
