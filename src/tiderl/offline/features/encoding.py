"""Map each raw column to integer bins: quantiles for numbers and dates, levels for text. Bin 0 is an empty cell."""

from collections.abc import Sequence
from typing import Literal

import msgspec
import numpy as np
import polars as pl

from tiderl._base.arrays import Array
from tiderl._base.errors import InputError, quote_name
from tiderl.core.policy.frames import parse_numbers, require_parsed

MAX_BIN_COUNT = 64  # of a numeric column; a column with more levels has high cardinality
_TAILS = 0.5 ** np.arange(1, 5) / MAX_BIN_COUNT  # finer bins, since a skewed column varies most in its tail
_QUANTILES = np.concatenate([_TAILS, np.arange(1, MAX_BIN_COUNT) / MAX_BIN_COUNT, 1 - _TAILS])
_MAX_LEVEL_COUNT = 50_000  # rarer levels share the last bin
_RANGE_MARGIN = 0.1  # the fraction of the logged range by which a value may exceed it and still count as seen
_MICROSECONDS_PER_DAY = 86_400e6


class ColumnEncoding(msgspec.Struct, frozen=True):
    """The bins of one column.

    Attributes:
        edges: For numbers and dates (as days), the inner edges. A bin includes its lower edge.
        levels: For text, the levels by decreasing frequency. Any other level gets the last bin.
        bounds: For numbers and dates, the range that counts as seen, or None if the log has no value.
        has_missing: Whether the log has an empty cell.
        is_checked: Whether a value that the log has not shown is reported as unseen.
    """

    name: str
    kind: Literal["number", "date", "text"]
    edges: tuple[float, ...] = ()
    levels: tuple[str, ...] = ()
    bounds: tuple[float, float] | None = None
    has_missing: bool = False
    is_checked: bool = True

    @property
    def bin_count(self) -> int:
        return len(self.edges) + len(self.levels) + 2

    def encode_column(self, series: pl.Series) -> tuple[Array, Array]:
        """Return the bin of each cell, and whether its value is unseen."""
        if self.kind == "text":
            texts = _convert_to_text(series)
            codes = texts.cast(pl.Enum(self.levels), strict=False).to_physical().cast(pl.UInt16)
            missing = texts.is_null().to_numpy()
            bins = codes.fill_null(len(self.levels)).to_numpy() + 1
            unseen = bins > len(self.levels)
        else:
            values = convert_to_numbers(series, self.kind)
            missing = np.isnan(values)
            bins = np.searchsorted(self.edges, values, "right") + 1
            low, high = self.bounds or (np.inf, -np.inf)
            unseen = (values < low) | (values > high)
        bins[missing], unseen[missing] = 0, not self.has_missing
        return bins.astype(np.uint16), unseen & self.is_checked


def fit_encoding(series: pl.Series) -> ColumnEncoding:
    """Choose the bins of a logged column."""
    if not (series.dtype.is_numeric() or series.dtype.is_temporal() or series.dtype == pl.Boolean):
        texts = _convert_to_text(series)
        counts = texts.drop_nulls().rename("level").value_counts().sort("count", "level", descending=[True, False])
        levels = tuple(counts["level"].head(_MAX_LEVEL_COUNT))
        is_complete = len(levels) == len(counts)
        return ColumnEncoding(series.name, "text", levels=levels, has_missing=texts.has_nulls(), is_checked=is_complete)
    kind: Literal["number", "date"] = "date" if series.dtype in (pl.Date, pl.Datetime) else "number"
    numbers = convert_to_numbers(series, kind)
    values = np.sort(numbers[~np.isnan(numbers)])
    if not len(values):
        return ColumnEncoding(series.name, kind, has_missing=True)
    distinct = values[np.append(True, values[1:] > values[:-1])]
    last_indices = np.arange(len(distinct))
    if len(distinct) > MAX_BIN_COUNT:
        quantiles = values[(_QUANTILES * len(values)).astype(int)]
        last_indices = np.unique(np.searchsorted(distinct, quantiles))
    last_indices = last_indices[last_indices < len(distinct) - 1]
    edges = distinct[last_indices] / 2 + distinct[last_indices + 1] / 2
    margin = _RANGE_MARGIN * (values[-1] - values[0])
    bounds = (float(values[0] - margin), float(values[-1] + margin))
    return ColumnEncoding(
        series.name, kind, tuple(edges.tolist()), bounds=bounds, has_missing=len(values) < len(series)
    )


def encode_table(encodings: Sequence[ColumnEncoding], table: pl.DataFrame) -> tuple[Array, Array]:
    """Return `bins[column, row]`, and whether each row has an unseen value."""
    bins = np.empty((len(encodings), len(table)), np.uint16)
    unseen = np.zeros(len(table), bool)
    for index, encoding in enumerate(encodings):
        bins[index], column_unseen = encoding.encode_column(table[encoding.name])
        unseen |= column_unseen
    return bins, unseen


def convert_to_numbers(series: pl.Series, kind: str) -> Array:
    """Convert a column to floats, with dates as days since 1970, and NaN for an empty or non-finite cell."""
    if kind == "date" and series.dtype not in (pl.Date, pl.Datetime):
        texts = _convert_to_text(series)
        series = texts.str.to_datetime("%F %T%.f", strict=False)
        for pattern in ("%FT%T%.f", "%F"):
            series = series.fill_null(texts.str.to_datetime(pattern, strict=False))
        require_parsed(texts, texts.is_not_null() & series.is_null(), "a date such as 2027-01-31")
    if series.dtype in (pl.Date, pl.Datetime):
        series = series.dt.epoch("us") / _MICROSECONDS_PER_DAY
    elif series.dtype == pl.Duration:
        series = series.dt.total_microseconds() / _MICROSECONDS_PER_DAY
    values = parse_numbers(series.to_physical() if series.dtype == pl.Time else series).to_numpy()
    return np.where(np.isfinite(values), values, np.nan)


def _convert_to_text(series: pl.Series) -> pl.Series:
    try:
        texts = series.cast(pl.String)
    except pl.exceptions.PolarsError:
        raise InputError(
            f"column {quote_name(series.name)} has type {series.dtype}, which cannot be a feature."
        ) from None
    if series.dtype.is_float():  # a table without the column's non-numeric levels is read as numbers
        texts = texts.str.strip_suffix(".0")
    return texts.str.strip_chars().replace("", None)
