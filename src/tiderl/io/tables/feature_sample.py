"""Attach the raw columns of a sample of rows to each deployment, in a second pass over a log's tables."""

from collections.abc import Collection, Sequence

import numpy as np
import polars as pl

from tiderl._base import limits
from tiderl._base.progress import Progress
from tiderl.data.logged.deployment import Deployment
from tiderl.data.logged.labels import LogSchema
from tiderl.data.logged.sampling import POSITION, ColumnSample, compute_column_fraction, compute_priorities
from tiderl.io.tables.decoding.decoder import LogDecoder
from tiderl.io.tables.headers import build_missing_column_error, find_column
from tiderl.io.tables.raw_columns import convert_columns, read_columns

MAX_FEATURE_COLUMNS = 2_000
MAX_FEATURE_CELLS = 500_000_000


def find_raw_columns(decoder: LogDecoder, extra_columns: Collection[str]) -> list[dict[str, int]]:
    """For each table, map the features, `extra_columns` and, beside any of those, the state columns to indices."""
    schema = decoder.schema
    if schema.feature_names:
        limits.require_within("feature columns", len(schema.feature_names), MAX_FEATURE_COLUMNS)
        cell_count = decoder.count_rows() * len(schema.feature_names)
        remedy = "Name fewer features, or give a sample of the episodes."
        limits.require_within("feature cells (rows × columns)", cell_count, MAX_FEATURE_CELLS, remedy)
    names = (*schema.feature_names, *extra_columns)
    indices = []
    for table, role_indices in zip(decoder.tables, decoder.role_indices, strict=True):
        found = dict(zip(schema.state_columns, role_indices.get("state", ()), strict=True)) if names else {}
        with table.prefix_errors():
            for name in (name for name in names if name not in found):
                index = table.header.index(name) if name in table.header else find_column(table.header, [name])
                if index is None:
                    raise build_missing_column_error(table.header, name)
                found[name] = index
        indices.append(found)
    return indices


def attach_raw_columns(
    deployments: Sequence[Deployment], decoder: LogDecoder, column_indices: Sequence[dict[str, int]], progress: Progress
) -> tuple[list[Deployment], LogSchema]:
    """Return the deployments with their `ColumnSample`, and the schema with the types of the columns."""
    fraction = compute_column_fraction(sum(one.row_count for one in deployments), len(column_indices[0]))
    sampled = [one.rows.position[compute_priorities(one.rows.episode) < fraction] for one in deployments]
    positions = np.sort(np.concatenate(sampled))
    types = dict(decoder.schema.column_types)
    frames = []
    by_table = np.split(positions, np.searchsorted(positions, decoder.file_starts[1:]))
    for table, indices, start, selected in zip(
        decoder.tables, column_indices, decoder.file_starts, by_table, strict=True
    ):
        if len(selected):
            with table.prefix_errors():
                frame = read_columns(table, indices, selected - start, lambda row: progress(start + row))  # noqa: B023
                frames.append(convert_columns(frame, table, selected - start, types, decoder.schema.day_first))
    frame = pl.concat(frames, how="diagonal_relaxed").with_columns(pl.Series(POSITION, positions))
    attached = []
    for deployment, selected in zip(deployments, sampled, strict=True):
        own = frame[np.searchsorted(positions, selected)]
        key = f"{int(own.drop(POSITION).hash_rows().to_numpy().sum()):016x}"
        attached.append(deployment.replace_fields(columns=ColumnSample(key, fraction, own)))
    return attached, decoder.schema.replace_fields(column_types=types)
