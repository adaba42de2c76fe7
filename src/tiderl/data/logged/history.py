"""The deployments of a system in chronological order, with their episodes linked."""

import operator
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise

import msgspec
import numpy as np

from tiderl._base import limits
from tiderl._base.errors import InputError
from tiderl._base.recency import compute_recency_weight
from tiderl.core.model.spaces import Spaces
from tiderl.core.model.validation import require_size
from tiderl.data.grouping import find_run_starts
from tiderl.data.linked_rows import LinkedRows
from tiderl.data.logged.assembly import assemble_rows
from tiderl.data.logged.columnar import take_rows
from tiderl.data.logged.deployment import Deployment
from tiderl.data.logged.entry import HistoryEntry, SegmentLinks
from tiderl.data.logged.labels import NO_LABELS, LabelSet, LogSchema
from tiderl.data.logged.linking import NO_TAILS, Tails, link_deployments
from tiderl.data.logged.packing import PackedArrays, decode_json_array, encode_json_array
from tiderl.data.logged.rows import CLOSED
from tiderl.data.logged.sampling import compute_column_fraction
from tiderl.data.sufficient_statistics import SufficientStatistics, compute_time_buckets, sum_statistics

# `build_rows` keeps the newest _RECENT_ENTRY_COUNT entries as rows, or as many as these bounds on their rows ask for.
MIN_EXACT_ROWS = 50_000
_SEPARATE_ENTRY_COUNT = 52  # Aggregated one by one, since a merged trend would pass for an action's effect.
MAX_EXACT_ROWS = 2_000_000
_RECENT_ENTRY_COUNT = 26
_INITIAL_ENTRY_COUNT = 4  # These are never merged, since they show the baseline.
_MIN_STOPPED_COUNT = 10
_MAX_STOPPED_FRACTION = 0.02
_MAX_STOPPED_FRACTION_WITH_END_MARKS = 0.3


class CachedSum(msgspec.Struct, frozen=True):
    """The statistics of the entries `start` to `stop`, weighted by recency if `is_pooled`."""

    is_pooled: bool
    start: int
    stop: int
    statistics: PackedArrays


class DeploymentHistory(msgspec.Struct, frozen=True, dict=True):
    """An immutable value. Entries are indexed from 0, oldest first.

    Attributes:
        packed_labels: The `labels`. Each keeps its index for as long as deployments are only appended.
        open_tails: The `Tails` of the episodes that may continue.
        cached_sums: They spare the next update from adding up all entries again. See `compact_storage`.
        appended_count: The number of entries that the current update has linked. Up to `max_rows`, they stay rows.
    """

    schema: LogSchema = LogSchema()
    entries: tuple[HistoryEntry, ...] = ()
    packed_labels: PackedArrays = PackedArrays({"labels": encode_json_array(NO_LABELS)})
    open_tails: PackedArrays = PackedArrays(NO_TAILS._asdict())
    cached_sums: tuple[CachedSum, ...] = ()
    appended_count: int = 0

    @cached_property
    def labels(self) -> LabelSet:
        return decode_json_array(self.packed_labels.arrays["labels"], LabelSet)

    @cached_property
    def spaces(self) -> Spaces:
        return self.schema.build_spaces(self.labels)

    @property
    def shape(self) -> tuple[int, int]:
        return self.labels.shape

    @property
    def deployments(self) -> list[Deployment]:
        return [entry.deployment for entry in self.entries]

    @property
    def deployment_count(self) -> int:
        return self.count_deployments_through(len(self.entries) - 1) if self.entries else 0

    @property
    def usable_entry_count(self) -> int:
        """The number of entries up to the last one with a transition."""
        return max((index + 1 for index, entry in enumerate(self.entries) if entry.transition_count), default=0)

    @property
    def open_episode_count(self) -> int:
        tails = Tails(**self.open_tails.arrays)
        return int(
            np.count_nonzero((tails.flags & CLOSED == 0) & ~(tails.is_stopped & (self.schema.stopped == "left")))
        )

    @property
    def column_fraction(self) -> float:
        """The fraction of the episodes whose raw columns fit the bounds on the sample."""
        samples = [deployment.columns for deployment in self.deployments if deployment.columns is not None]
        if not samples:
            return 1.0
        row_count = sum(deployment.row_count for deployment in self.deployments)
        return min(compute_column_fraction(row_count, samples[-1].frame.width - 1), *(one.fraction for one in samples))

    def count_deployments_through(self, index: int) -> int:
        """Count the deployments up to and including an entry. Version 1 data are one entry for several."""
        return index + self.entries[0].deployment.count

    def compute_statistics(self, index: int) -> SufficientStatistics:
        """Sum one entry. Terminations have the weights of `compute_termination_weights`."""
        return self.entries[index].compute_statistics(self.shape)

    def compute_pooled_statistics(self, entry_count: int) -> SufficientStatistics:
        """Sum the first `entry_count` entries without folds, each with its `compute_recency_weight`."""
        settled = range(min(entry_count, len(self.entries) - 1))  # The next deployment completes the newest.
        spans = filter(None, (settled, range(settled.stop, entry_count)))
        parts = [self._sum_entries(span, is_pooled=True) for span in spans]
        scale = compute_recency_weight(1.0, self.count_deployments_through(entry_count - 1))
        return sum_statistics(parts).scale_weights(scale)

    def build_rows(self, start: int = 0, stop: int | None = None, max_rows: int = MAX_EXACT_ROWS) -> LinkedRows:
        """Link the rows of `entries[start:stop]`, with old entries aggregated in time buckets.

        Rows with propensities, holdout flags or raw columns are never aggregated. Beyond `max_rows`, they are sampled
        by episode.
        """
        indices = range(len(self.entries))[start:stop]
        deployments = [self.entries[index].deployment for index in indices]
        sizes = np.array([deployment.row_count for deployment in deployments])
        fraction = 1.0
        buckets: dict[int, range] = {}
        if any(deployment.has_row_details for deployment in deployments):
            stored = (deployment.sample_fraction or 1 for deployment in deployments)
            fraction = min(max_rows / max(sizes.sum(), 1), self.column_fraction, *stored)
        else:
            min_count, max_count = np.searchsorted(np.cumsum(sizes[::-1]), [MIN_EXACT_ROWS, max_rows], side="right")
            exact_count = max(min(max(min_count, _RECENT_ENTRY_COUNT, self.appended_count), max_count), 2)
            old = indices[_INITIAL_ENTRY_COUNT:-exact_count]
            spans = (old[span.start : span.stop] for span in compute_time_buckets(len(old), _SEPARATE_ENTRY_COUNT))
            buckets = {index: span for span in spans for index in span}
        parts: dict[int, HistoryEntry | SufficientStatistics] = {}
        for index in indices:
            if index not in buckets and self.entries[index].deployment.sample_fraction >= fraction:
                parts[index] = self.entries[index]
            elif (span := buckets.get(index, range(index, index + 1)))[-1] == index:
                parts[index] = self._sum_entries(span).scale_weights(fraction)
        return assemble_rows(parts, self.shape, self.schema, fraction)

    def require_explained_stops(self) -> None:
        """Refuse a history in which many episodes stop early, unless `schema.stopped` says why."""
        stopped_count = int(np.count_nonzero(self.open_tails.arrays["is_stopped"]))
        episode_count = sum(entry.start_count for entry in self.entries)
        fraction = _MAX_STOPPED_FRACTION_WITH_END_MARKS if self.schema.has_end_marks else _MAX_STOPPED_FRACTION
        if self.schema.stopped is None and stopped_count >= max(_MIN_STOPPED_COUNT, fraction * episode_count):
            raise InputError(
                f"the rows of {stopped_count:,} of {episode_count:,} episodes stop before the log ends, with no next "
                "state and no end marked. Give --stopped left if they ended there (churn), or --stopped censored if "
                'they went on unobserved (in Python, stopped="left" or stopped="censored").'
            )

    def with_deployments(self, deployments: Sequence[Deployment], schema: LogSchema) -> DeploymentHistory:
        """Return the history of `deployments`. If they only extend this one's, only the new ones are linked."""
        own = self.deployments
        extends = len(own) <= len(deployments) and all(map(operator.is_, own, deployments, strict=False))
        is_reusable = extends and (schema.stopped == "left") == (self.schema.stopped == "left")
        history = msgspec.structs.replace(self, schema=schema) if is_reusable else DeploymentHistory(schema)
        new = deployments[len(history.entries) :]
        return history._append_deployments(new) if new else history

    def compact_storage(self, column_fraction: float) -> DeploymentHistory:
        """Return the history to store after an update, with the sums that were computed from this one.

        A deployment above MAX_EXACT_ROWS is summarized, and raw columns are thinned to `column_fraction`.
        """
        entries = tuple(entry.compact_storage(MAX_EXACT_ROWS, column_fraction) for entry in self.entries)
        computed = [CachedSum(*key, PackedArrays(value.to_arrays())) for key, value in self._computed_sums.items()]
        sums = sorted([*self.cached_sums, *computed], key=lambda one: (one.is_pooled, one.start, -one.stop))
        maximal: list[CachedSum] = []
        for one in sums:
            if not maximal or one.is_pooled != maximal[-1].is_pooled or one.start >= maximal[-1].stop:
                maximal.append(one)
        return msgspec.structs.replace(self, entries=entries, cached_sums=tuple(maximal), appended_count=0)

    def _append_deployments(self, new: Sequence[Deployment]) -> DeploymentHistory:
        labels = self.labels.merge_labels(*(deployment.labels for deployment in new))
        first = len(self.entries)
        require_size(*labels.shape)
        require_deployment_limit(first + len(new), labels.shape[0])
        find_indices = labels.make_index_finder()
        label_indices = [find_indices(deployment.labels) for deployment in new]
        segments = [one.segments.relabel_indices(*indices) for one, indices in zip(new, label_indices, strict=True)]
        result = link_deployments(Tails(**self.open_tails.arrays), new, segments, first, self.schema)
        links = {first + offset: SegmentLinks.from_starts(starts) for offset, starts in enumerate(result.starts)}
        completions = take_rows(result.completions, np.argsort(result.completions.entry, kind="stable"))
        for start, stop in pairwise([*find_run_starts(completions.entry).tolist(), len(completions.entry)]):
            index = int(completions.entry[start])
            current = links[index] if index >= first else self.entries[index].links
            links[index] = current.apply_completions(take_rows(completions, slice(start, stop)))
        entries = [entry.replace_links(links[i]) if i in links else entry for i, entry in enumerate(self.entries)]
        entries += map(
            HistoryEntry.from_links, new, label_indices, (links[first + i] for i in range(len(new))), strict=True
        )
        return DeploymentHistory(
            self.schema,
            tuple(entries),
            PackedArrays({"labels": encode_json_array(labels)}),
            PackedArrays(result.open_tails._asdict()),
            tuple(one for one in self.cached_sums if not any(index in links for index in range(one.start, one.stop))),
            len(new),
        )

    @cached_property
    def _computed_sums(self) -> dict[tuple[bool, int, int], SufficientStatistics]:
        """A memo that is not stored, so that reading a history never changes its value."""
        return {}

    def _sum_entries(self, span: range, is_pooled: bool = False) -> SufficientStatistics:
        key = (is_pooled, span.start, span.stop)
        if key in self._computed_sums:
            return self._computed_sums[key]
        known = {one.start: one for one in self.cached_sums if one.is_pooled == is_pooled and one.stop <= span.stop}
        parts = []
        index = span.start
        while index < span.stop:
            if index in known:
                parts.append(SufficientStatistics.from_arrays(known[index].statistics.arrays))
                index = known[index].stop
                continue
            part = self.compute_statistics(index)
            weight = compute_recency_weight(float(self.count_deployments_through(index)), 1)
            parts.append(part.merge_folds().scale_weights(weight) if is_pooled else part)
            if len(parts) * self.shape[0] > 1_000_000:  # Each part has a dense array of starts.
                parts = [sum_statistics(parts)]
            index += 1
        total = sum_statistics(parts).relabel_indices(self.shape)
        if len(span) > 1:
            self._computed_sums[key] = total
        return total


def require_deployment_limit(deployment_count: int, state_count: int) -> None:
    limits.require_within("pairs of a deployment and a state", deployment_count * state_count, limits.PAIRS)
