"""Read a log: decode its rows, sort and link them by deployment, and attach its raw columns."""

import math
import operator
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from functools import reduce
from itertools import pairwise
from typing import Any, get_args

import numpy as np

from tiderl._base import limits
from tiderl._base.errors import InputError, require_choice, require_number
from tiderl._base.progress import Progress, show_progress
from tiderl.data.grouping import find_run_starts, has_duplicates
from tiderl.data.log import Log, ParsedLog, build_log
from tiderl.data.logged.building import build_deployment, compute_digest, convert_to_one_step, drop_positions
from tiderl.data.logged.columnar import RowBuffer, is_constant, take_rows
from tiderl.data.logged.deployment import Deployment, merge_deployments
from tiderl.data.logged.history import MAX_EXACT_ROWS
from tiderl.data.logged.intake import sort_deployments
from tiderl.data.logged.labels import LabelSet, LogSchema, StopReason
from tiderl.data.logged.resets import drop_reset_rows
from tiderl.data.logged.rows import LogRowError, RawRows, sort_rows
from tiderl.io.tables import chunks
from tiderl.io.tables.decoding import roles
from tiderl.io.tables.decoding.bins import BinsLike
from tiderl.io.tables.decoding.decoder import LogDecoder
from tiderl.io.tables.decoding.roles import ColumnsLike
from tiderl.io.tables.feature_sample import attach_raw_columns, find_raw_columns
from tiderl.io.tables.sources import open_tables

MAX_ROWS_IN_MEMORY = 16_000_000
_MAX_UNMERGED_PARTS = 4


def read_log(
    source: Any,
    columns: ColumnsLike | None = None,
    *,
    bins: BinsLike | None = None,
    query: str | None = None,
    exact_labels: bool = False,
    stopped: StopReason | None = None,
    discount: float | None = None,
) -> Log:
    """Read a log with one row for each step.

    Args:
        source: A CSV, Parquet or workbook file, a pattern such as `"week*.csv"`, the URL of a database, a pandas or
            Polars dataframe, anything with the Arrow stream interface, a dict of arrays, or a list of those. It has
            the columns `state` (or `features`), `action` and `reward` (or `cost`), and may have `episode`, `time` (or
            `step`), `next_state`, `terminated`, `truncated`, `deployment`, `propensity` and `holdout`.
        columns: Your own headings by role, such as `{"state": ["plan", "tenure"], "reward": "profit"}`.
        bins: For numeric columns of the state or the action: a number of quantile bins, or their inner edges.
        query: What to select from a database.
        exact_labels: Whether labels are meant as they are. Otherwise "Wait" beside "wait" is refused, and so is a
            column with nearly as many values as rows.
        stopped: "left" if an episode whose rows stop before the log ends has ended there, or "censored" if it went on.
        discount: If it is 0, each row is a complete decision, and `state` is optional. Other values have no effect.

    Examples:
        >>> read_log({"step": [2, 0, 1], "state": ["c", "a", "b"], "action": [0, 1, 1], "cost": [5, 3, 4]}).reward
        array([-3., -4.])
    """
    if discount is not None:
        require_number("discount", discount, 0, 1)
    schema = apply_options(LogSchema(), exact_labels, stopped)
    parsed = parse_log(
        source, columns, bins=bins, query=query, schema=schema, one_step=discount == 0, max_rows=math.inf
    )
    if not exact_labels:
        parsed.labels.reject_near_duplicates()
    return build_log(parsed)


def apply_options(schema: LogSchema, exact_labels: bool, stopped: StopReason | None) -> LogSchema:
    if stopped is not None:
        require_choice("value of stopped called", stopped, get_args(StopReason))
    return schema.replace_fields(exact_labels=exact_labels or schema.exact_labels, stopped=stopped or schema.stopped)


def parse_log(
    source: Any,
    columns: ColumnsLike | None = None,
    *,
    bins: BinsLike | None = None,
    query: str | None = None,
    schema: LogSchema = LogSchema(),  # noqa: B008 (it is frozen)
    one_step: bool = False,
    extra_columns: Collection[str] = (),
    stored_files: Mapping[str, Deployment] | None = None,
    max_rows: float | None = None,
) -> ParsedLog:
    """Parse a log into deployments. The first arguments are as in `read_log`.

    Args:
        schema: How earlier logs were read.
        one_step: Whether each row is a complete decision.
        extra_columns: Raw columns to read beside the features.
        stored_files: Deployments by their `file_digests`. Each is returned in place of the rows of such a file. If it
            is None, no file digests are recorded.
        max_rows: A longer log is summarized chunk by chunk. By default, MAX_ROWS_IN_MEMORY.
    """
    given = roles.normalize_columns(columns)
    tables = open_tables(source, roles.list_expected_headings(roles.merge_columns(schema.columns, given)), query)
    permissions = reduce(operator.and_, (table.permissions for table in tables))
    stored: dict[str, Deployment] = {}
    while tables:
        decoder = LogDecoder(tables, given, bins, schema, one_step)
        with show_progress("Reading the log") as progress:
            parser = _LogParser(decoder, extra_columns, stored_files, progress)
            try:
                parsed = parser.parse_tables(max_rows or MAX_ROWS_IN_MEMORY)
                return parsed._replace(deployments=[*stored.values(), *parsed.deployments], permissions=permissions)
            except LogRowError as error:
                raise decoder.locate_error(error) from None
            except _RepeatedFilesError:
                stored |= {deployment.key: deployment for deployment in parser.list_stored_deployments()}
                tables = [tables[index] for index in parser.list_new_files()]
    return ParsedLog(decoder.schema, list(stored.values()), LabelSet((), ()), {}, permissions)


class _RepeatedFilesError(Exception):
    """A file has the same rows as another or as a stored one, so the log must be read again without it."""


class _ScatteredEpisodeError(Exception):
    """An episode's rows are not adjacent, so consecutive chunks do not hold whole episodes."""


class _LogParser:
    def __init__(
        self,
        decoder: LogDecoder,
        extra_columns: Collection[str],
        stored_files: Mapping[str, Deployment] | None,
        progress: Progress,
    ) -> None:
        self.decoder = decoder
        self.raw_column_indices = find_raw_columns(decoder, extra_columns)
        self.has_raw_columns = bool(self.raw_column_indices[0])
        self.stored_files = None if "deployment" in decoder.role_indices[0] else stored_files
        self.file_digests: dict[int, str] = {}
        self.raw_rows: dict[str | None, RawRows] = {}
        self.progress = progress
        self.row_count = decoder.count_rows() if self.has_raw_columns else 0  # 0 if it is not known yet

    def parse_tables(self, max_rows: float) -> ParsedLog:
        decoder = self.decoder
        deployments = self._read_deployments(max_rows)
        schema = decoder.schema
        if not any(deployment.row_count for deployment in deployments):
            raise InputError("the log holds no action.")
        if not schema.has_ids and not any(deployment.pair_counts[1:].any() for deployment in deployments):
            raise InputError(
                "the log holds no transition: no row has a next state, a next row in its episode, or an end."
            )
        if self.has_raw_columns:
            deployments, schema = attach_raw_columns(
                deployments, decoder, self.raw_column_indices, lambda row: self._report_rows(self.row_count + row)
            )
        if self.stored_files is not None:
            deployments = [deployments[0].replace_fields(file_digests=tuple(self.file_digests.values()))]
        labels = LabelSet(tuple(decoder.states.labels), tuple(decoder.actions.labels))
        return ParsedLog(schema, sort_deployments([], deployments, schema), labels, self.raw_rows)

    def list_new_files(self) -> list[int]:
        first_indices = {digest: index for index, digest in reversed(self.file_digests.items())}
        return sorted(index for digest, index in first_indices.items() if digest not in (self.stored_files or ()))

    def list_stored_deployments(self) -> list[Deployment]:
        stored = self.stored_files or {}
        return [stored[digest] for digest in self.file_digests.values() if digest in stored]

    def _report_rows(self, count: float) -> None:
        """Raw columns take a second pass over the rows."""
        if self.row_count:
            self.progress(count / self.row_count / (1 + self.has_raw_columns))

    def _iter_batches(self) -> Iterator[RawRows]:
        decoder = self.decoder
        digests: dict[int, int] = {}
        for table_index, rows in decoder.iter_rows():
            if len(decoder.tables) > 1 or self.stored_files is not None:
                digests[table_index] = digests.get(table_index, 0) + self._hash_batch(rows)
            self._report_rows(int(rows.position[-1]))
            yield rows
        self.file_digests = {index: f"{digest % 2**64:016x}" for index, digest in digests.items()}
        if len(self.list_new_files()) < len(digests):
            raise _RepeatedFilesError

    def _hash_batch(self, rows: RawRows) -> int:
        """Extend the rows' digest by their deployment labels and propensities."""
        digest = compute_digest(rows, self.decoder.states, self.decoder.actions)[0]
        if self.decoder.deployment_labels[0] is not None:
            counts = zip(np.bincount(rows.deployment).tolist(), self.decoder.deployment_labels, strict=False)
            digest += sum(count * zlib.crc32(str(label).encode()) for count, label in counts)
        return digest if is_constant(rows.propensity) else digest + int(np.nansum(np.round(rows.propensity * 1e6)))

    def _read_deployments(self, max_rows: float) -> list[Deployment]:
        decoder = self.decoder
        estimated_count = sum(table.estimate_row_count() for table in decoder.tables)
        if estimated_count > max_rows:
            self.row_count = decoder.count_rows()
            has_ids = decoder.schema.has_ids
            if self.row_count > max_rows:
                with suppress(_ScatteredEpisodeError, LogRowError):
                    return self._summarize_chunks(chunks.split_between_episodes(self._iter_batches(), has_ids))
                if has_ids:
                    return self._summarize_chunks(chunks.shard_by_episode(self._iter_batches(), self.row_count))
        batches = self._iter_batches()
        buffer = RowBuffer(next(batches), min(estimated_count, limits.LOG_ROWS))
        for rows in batches:
            buffer.append_rows(rows)
        deployments = []
        for part in _split_by_deployment(buffer.rows):
            ordered = self._sort_rows(part)
            deployments.append(self._build_deployment(ordered))
            self.raw_rows[deployments[-1].label] = ordered
        return deployments

    def _summarize_chunks(self, row_chunks: Iterator[RawRows]) -> list[Deployment]:
        decoder = self.decoder
        has_details = self.has_raw_columns or any(
            {"propensity", "holdout"} & one.keys() for one in decoder.role_indices
        )
        fraction = has_details * MAX_EXACT_ROWS / max(self.row_count, 2 * MAX_EXACT_ROWS)
        parts: dict[int, list[Deployment]] = {}
        for chunk in row_chunks:
            for rows in _split_by_deployment(chunk):
                ordered = self._sort_rows(rows)
                if not decoder.schema.has_ids and ordered.position is not rows.position:
                    raise _ScatteredEpisodeError
                summaries = parts.setdefault(int(rows.deployment[0]), [])
                summaries.append(self._build_deployment(ordered).summarize_rows(fraction))
                if len(summaries) >= _MAX_UNMERGED_PARTS:
                    summaries[:] = [_merge_parts(summaries)]
        return [_merge_parts(parts.pop(index)) for index in sorted(parts)]

    def _sort_rows(self, rows: RawRows) -> RawRows:
        decoder = self.decoder
        schema = decoder.schema
        return sort_rows(rows, schema.has_ids, schema.clock, decoder.one_step, np.array(decoder.file_starts))

    def _build_deployment(self, rows: RawRows) -> Deployment:
        decoder = self.decoder
        schema = decoder.schema
        label = decoder.deployment_labels[rows.deployment[0]]
        rows = rows if decoder.one_step else drop_reset_rows(rows)
        deployment = build_deployment(label, rows, decoder.states, decoder.actions, schema.has_ids, schema.clock)
        deployment = deployment if self.has_raw_columns else drop_positions(deployment)
        return convert_to_one_step(deployment, schema.has_ids) if decoder.one_step else deployment


def _merge_parts(parts: list[Deployment]) -> Deployment:
    merged = merge_deployments(parts)
    if has_duplicates(merged.segments.episode):
        raise _ScatteredEpisodeError
    return merged


def _split_by_deployment(rows: RawRows) -> Iterator[RawRows]:
    starts = np.zeros(1, int) if is_constant(rows.deployment) else find_run_starts(rows.deployment)
    if has_duplicates(rows.deployment[starts]):
        narrow = rows.deployment.astype(np.min_scalar_type(rows.deployment.max()))  # 16 bits allow a radix sort.
        rows = take_rows(rows, np.argsort(narrow, kind="stable"))
        starts = find_run_starts(rows.deployment)
    for start, stop in pairwise([*starts.tolist(), len(rows.state)]):
        yield take_rows(rows, slice(start, stop))
