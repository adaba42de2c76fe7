"""The bin edges of numeric state and action columns."""

import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral

import numpy as np

from tiderl._base.arrays import Array, convert_to_floats
from tiderl._base.errors import InputError, describe_unknown_name, quote_name, require_count
from tiderl.data.logged.labels import LogSchema
from tiderl.io.tables.headers import normalize_heading

BinsLike = Mapping[str, int | Sequence[float]]
_MAX_BIN_COUNT = 10_000


def resolve_bins(
    requested: BinsLike | None, schema: LogSchema, is_fixed: bool, read_values: Callable[[str], Array]
) -> dict[str, tuple[float, ...]]:
    """Return the inner edges of each binned column.

    Args:
        requested: For some columns, a number of quantile bins or the edges.
        schema: The columns, and their bins so far.
        is_fixed: Whether stored data were read with those bins, so that they cannot change.
        read_values: Reads a column, for its quantiles.
    """
    if not isinstance(requested, Mapping | None):
        raise InputError('bins must map columns to a number of bins or to edges, as in {"tenure": [3, 12]}.')
    roles = {"state": schema.state_columns, "action": schema.action_columns}
    columns = {role: headings[0] for role, headings in roles.items() if len(headings) == 1}
    columns |= {normalize_heading(heading): heading for headings in roles.values() for heading in headings}
    next_state_names = {f"next{normalize_heading(name)}" for name in requested or ()}
    bins = dict(schema.bins)
    for name, request in (requested or {}).items():
        column = columns.get(normalize_heading(name))
        if column is None and normalize_heading(name) in next_state_names:
            continue  # A next state is binned as the state is.
        if column is None:
            kind = "column of the state or the action to bin"
            raise InputError(describe_unknown_name(kind, name, dict.fromkeys(columns.values())))
        if isinstance(request, Integral):
            require_count(f"the number of bins of {quote_name(name)}", request, 1, _MAX_BIN_COUNT)
            if column not in bins and not is_fixed:
                bins[column] = compute_quantile_edges(read_values(column), int(request))
            edges = bins.get(column) if len(bins.get(column, ())) < int(request) else None
        else:
            edges = _validate_edges(name, request)
        if edges is None or (is_fixed and edges != bins.get(column)):
            stored = f"the edges {list(bins[column])}" if column in bins else "no bins"
            raise InputError(f"the stored data have {stored} for {quote_name(column)}. For others, start a new state.")
        bins[column] = edges
    return bins


def _validate_edges(name: str, request: object) -> tuple[float, ...]:
    edges = convert_to_floats(f"the edges of {quote_name(name)}", request)
    if edges.ndim != 1 or not len(edges) or np.isnan(edges).any() or (edges[1:] <= edges[:-1]).any():
        raise InputError(f"bins[{name!r}] must be an integer or a strictly increasing list of edges, got {request!r}.")
    return tuple(edges[np.isfinite(edges)].tolist())


def compute_quantile_edges(values: Array, bin_count: int) -> tuple[float, ...]:
    """Return edges that fill the bins about equally, with no more digits than needed. Ties give fewer bins.

    >>> compute_quantile_edges(np.linspace(0, 1, 3001), 3), compute_quantile_edges(np.array([0, 0, 0, 0, 5, 7.0]), 2)
    ((0.333, 0.666), (5.0,))
    """
    values = np.sort(values[np.isfinite(values)])
    if not len(values):
        return ()
    first_above_minimum = np.searchsorted(values, values[0], side="right")
    indices = np.maximum(len(values) * np.arange(1, bin_count) // bin_count, first_above_minimum)
    edges = np.unique(values[indices[indices < len(values)]])
    return tuple(map(_round_edge, edges.tolist(), np.diff(edges, prepend=values[0]).tolist(), strict=True))


def _round_edge(edge: float, width: float) -> float:
    """Round down by at most a hundredth of `width`, that of the bin below."""
    digits = 2 - math.floor(math.log10(width))
    rounded = round(edge, digits)
    return rounded if rounded <= edge else round(rounded - 10.0**-digits, digits)
