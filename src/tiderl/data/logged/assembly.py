"""Assemble `LinkedRows` from the entries of a history."""

from collections.abc import Mapping
from typing import Any

import numpy as np
lazy import polars as pl

from tiderl._base.arrays import Array
from tiderl._jit.decorators import tiered_kernel
from tiderl.data.grouping import factorize_keys, rank_keys
from tiderl.data.linked_rows import ROW_DTYPES, LinkedRows, compute_cluster_keys
from tiderl.data.logged.columnar import is_constant, take_rows
from tiderl.data.logged.dates import DAY
from tiderl.data.logged.entry import HistoryEntry
from tiderl.data.logged.labels import LogSchema
from tiderl.data.logged.rows import CONTINUES, MISSING, STARTS, TERMINATED, EpisodeRows
from tiderl.data.logged.sampling import POSITION, compute_priorities
from tiderl.data.sufficient_statistics import FOLD_COUNT, SufficientStatistics

_FOLD_IDS = np.iinfo(np.int64).min + 1 + np.arange(FOLD_COUNT)  # the episode ids of aggregated rows
# "continues" marks a row whose episode's next row is its successor, if both have the same "run".
_DTYPES = {**ROW_DTYPES, "episode": np.int64, "continues": bool, "run": np.int32}


def assemble_rows(
    parts: Mapping[int, HistoryEntry | SufficientStatistics], shape: tuple[int, int], schema: LogSchema, fraction: float
) -> LinkedRows:
    """Concatenate `fraction` of each entry's episodes, and the cells of each sum, under their entry indices."""
    blocks = []
    frames = []
    period_count = run = 0
    for index, part in parts.items():
        if isinstance(part, HistoryEntry):
            block, frame = _convert_entry(part, schema, fraction)
        else:
            block, frame = _convert_statistics(part), None
            run += 1
        block |= {"deployment": index, "run": run, "time_period": block["time_period"] + period_count}
        period_count = int(np.max(block["time_period"], initial=period_count - 1)) + 1
        blocks.append(block)
        frames.append(frame)
    sizes = [len(block["state"]) for block in blocks]
    fields: dict[str, Any] = {name: np.empty(sum(sizes), dtype) for name, dtype in _DTYPES.items()}
    for block, stop, size in zip(blocks, np.cumsum(sizes).tolist(), sizes, strict=True):
        for name, values in block.items():
            fields[name][stop - size : stop] = values
    episode = fields.pop("episode")
    fields["cluster"], first_indices = factorize_keys(episode)
    ids = episode[first_indices]
    cluster_key = np.where(ids <= _FOLD_IDS[-1], ids - _FOLD_IDS[0], compute_cluster_keys(ids))
    _find_successors(fields["cluster"], fields.pop("continues"), fields.pop("run"), len(ids), fields["successor"])
    columns = None
    if any(frame is not None for frame in frames):
        filled = (
            pl.DataFrame({POSITION: np.zeros(size, np.uint32)}) if frame is None else frame
            for frame, size in zip(frames, sizes, strict=True)
        )
        columns = pl.concat(filled, how="diagonal_relaxed").drop(POSITION)
    rows = LinkedRows(
        shape,
        cluster_key=cluster_key,
        columns=columns,
        feature_names=schema.feature_names,
        sample_fraction=fraction,
        **fields,
    )
    return rows.take(rows.action != MISSING) if rows.action.min(initial=0) == MISSING else rows


def _convert_entry(
    entry: HistoryEntry, schema: LogSchema, fraction: float
) -> tuple[dict[str, Any], pl.DataFrame | None]:
    rows, weights = entry.complete_rows()
    sample = entry.deployment.columns
    continues = rows.flags & CONTINUES > 0
    if fraction < 1:
        is_sampled = compute_priorities(rows.episode) < fraction
        if sample is not None:
            is_sampled &= np.isin(rows.position, sample.frame[POSITION].to_numpy())
        # A segment continues in the first block of the next, which is sampled together with its own first block.
        has_next = np.append(is_sampled[1:], False)
        has_next[entry.deployment.segment_ends] = is_sampled[entry.deployment.segment_starts]
        rows, weights, continues = take_rows(rows, is_sampled), weights[is_sampled], (continues & has_next)[is_sampled]
    block = {name: getattr(rows, name) for name in EpisodeRows._fields if name in _DTYPES} | {
        "time": rows.time if entry.deployment.span else np.nan,
        "time_period": 0
        if is_constant(rows.time)
        else rank_keys(rows.time // DAY if schema.clock == "date" else rows.time)[1],
        "terminated": rows.flags & TERMINATED > 0,
        "start_weight": rows.flags & STARTS > 0,
        "weight": 1,
        "transition_weight": weights,
        "reward_variance": 0,
        "continues": continues,
    }
    return block, None if sample is None else sample.select_rows(rows.position)


def _convert_statistics(statistics: SufficientStatistics) -> dict[str, Any]:
    """Return a row for each cell, followed by a row of weight 0 for the starts in each fold and state."""
    if not statistics.has_variance:
        statistics = statistics.spread_over_folds()
    cells = statistics.cells
    start_fold, start_state = np.nonzero(statistics.starts)
    cell_columns = {
        "action": cells.action,
        "reward": cells.reward,
        "terminated": cells.ends,
        "weight": cells.weight,
        "transition_weight": cells.weight,
        "reward_variance": cells.squares / cells.weight,
    }
    return {name: np.pad(column, (0, len(start_fold))) for name, column in cell_columns.items()} | {
        "episode": _FOLD_IDS[np.append(cells.fold, start_fold)],
        "state": np.append(cells.state, start_state),
        "next_state": np.append(cells.next_state, np.full(len(start_fold), MISSING)),
        "start_weight": np.pad(statistics.starts[start_fold, start_state], (len(cells.state), 0)),
        "time": np.nan,
        "time_period": 0,
        "propensity": np.nan,
        "holdout": -1,
        "continues": False,
    }


@tiered_kernel
def _find_successors(cluster: Array, continues: Array, run: Array, cluster_count: int, successor: Array) -> None:
    latest = np.full(cluster_count, -1, np.int32)
    for i in range(len(cluster)):
        successor[i] = -1
        previous = latest[cluster[i]]
        if previous >= 0 and continues[previous] and run[previous] == run[i]:
            successor[previous] = i
        latest[cluster[i]] = i
