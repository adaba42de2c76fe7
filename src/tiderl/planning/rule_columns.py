"""Bin a table's columns for the rule search, and format a subset of the bins as an SQL condition.

A subset is a Boolean array over the bins. The last bin holds the nulls.
"""

import re
from abc import ABC, abstractmethod
from contextlib import suppress

import numpy as np
import polars as pl

from tiderl._base.arrays import Array
from tiderl._base.errors import InputError
from tiderl.core.policy import sql
from tiderl.core.policy.conditions import parse_condition

_MAX_BINS = 48
_MAX_CATEGORIES = 250
_MAX_LISTED_CATEGORIES = 12


class BinnedColumn(ABC):
    """A column as `codes[point]`, the index of each point's bin."""

    def __init__(self, name: str, codes: Array, bin_count: int, weights: Array) -> None:
        self.identifier = _format_identifier(name)
        self.codes = codes.astype(np.intp)
        self.bin_count = bin_count
        self.bin_weights = np.bincount(self.codes, weights, bin_count)

    @abstractmethod
    def list_coarse_splits(self, max_count: int) -> list[Array]:
        """Return at most `max_count` subsets from which to start the search."""

    @abstractmethod
    def _select_values(self, gains: Array, term_cost: float) -> Array: ...

    @abstractmethod
    def _format_terms(self, is_selected: Array) -> list[str]: ...

    def select_bins(self, gains: Array, term_cost: float) -> Array:
        """Return the expressible subset with the largest total of `gains[bin]`, less `term_cost` per comparison."""
        return np.append(self._select_values(gains[:-1], term_cost), gains[-1] > term_cost)

    def count_terms(self, bins: Array) -> float:
        return 1 + bins[-1]

    def format_condition(self, bins: Array) -> str:
        if not bins[:-1].any():
            return f"{self.identifier} IS NULL"
        if bins[:-1].all():
            return f"{self.identifier} IS NOT NULL"
        condition = " AND ".join(self._format_terms(bins[:-1]))
        return f"({condition} OR {self.identifier} IS NULL)" if bins[-1] else condition


class _OrderedColumn(BinnedColumn):
    """Numbers or dates. Bin i holds `edges[i − 1] <= value < edges[i]`, and a subset is one range."""

    def __init__(self, column: pl.Series, weights: Array, is_prebinned: bool) -> None:
        is_date = column.dtype in (pl.Date, pl.Datetime)
        values = (column.cast(pl.Date).to_physical() if is_date else column).cast(pl.Float64).to_numpy()
        is_finite = np.isfinite(values)
        distinct = np.unique(values[is_finite])
        edges = distinct[1:]
        if len(distinct) > _MAX_BINS:
            levels = np.arange(1, _MAX_BINS) / _MAX_BINS
            edges = np.quantile(values[is_finite], levels, weights=weights[is_finite] + 1e-12, method="inverted_cdf")
            edges = np.unique(edges) if is_date or is_prebinned else _round_edges(np.unique(edges))
        self.flag_literals = None
        if distinct.tolist() == [0, 1] and not is_prebinned:
            self.flag_literals = ("FALSE", "TRUE") if column.dtype == pl.Boolean else ("0", "1")
        self.literals = [
            f"'{np.datetime64(int(edge), 'D')}'" if is_date else repr(edge).removesuffix(".0")
            for edge in edges.tolist()
        ]
        codes = np.where(np.isnan(values), len(edges) + 1, np.searchsorted(edges, values, "right"))
        super().__init__(column.name, codes, len(edges) + 2, weights)
        bounds = np.arange(len(edges) + 2)
        self.range_terms = np.where(
            bounds[:, None] < bounds, (bounds[:, None] > 0) + 1.0 * (bounds < bounds[-1]), np.inf
        )

    def list_coarse_splits(self, max_count: int) -> list[Array]:
        cumulative = self.bin_weights.cumsum()
        cuts = np.unique(cumulative.searchsorted(cumulative[-1] * np.arange(1, max_count + 1) / (max_count + 1)))
        return [np.arange(self.bin_count) <= min(cut, max(self.bin_count - 3, 0)) for cut in cuts]

    def _select_values(self, gains: Array, term_cost: float) -> Array:
        cumulative = np.append(0, gains.cumsum())
        totals = cumulative - cumulative[:, None] - term_cost * self.range_terms
        start, stop = divmod(totals.argmax(), len(cumulative))
        is_selected = np.zeros(len(gains), bool)
        is_selected[start:stop] = totals[start, stop] > 0
        return is_selected

    def count_terms(self, bins: Array) -> float:
        return super().count_terms(bins) + (not bins[0] and not bins[-2] and bins[:-1].any())

    def _format_terms(self, is_selected: Array) -> list[str]:
        first, last = np.flatnonzero(is_selected)[[0, -1]]
        if self.flag_literals:
            return [f"{self.identifier} = {self.flag_literals[first]}"]
        lower = [f"{self.identifier} >= {self.literals[first - 1]}"] if first else []
        return lower + [f"{self.identifier} < {literal}" for literal in self.literals[last : last + 1]]


class _CategoricalColumn(BinnedColumn):
    """Text. There is a bin for each frequent label and one for all others, and a subset is an IN or a NOT IN list."""

    def __init__(self, column: pl.Series, weights: Array) -> None:
        texts = column.cast(pl.String)
        totals = pl.DataFrame({"label": texts, "weight": weights}).drop_nulls().group_by("label").sum()
        self.labels = totals.sort("weight", "label", descending=[True, False])["label"].head(_MAX_CATEGORIES).to_list()
        other = len(self.labels)
        codes = texts.replace_strict([*self.labels, None], [*range(other), other + 1], default=other).to_numpy()
        super().__init__(column.name, codes, other + 2, weights)

    def list_coarse_splits(self, max_count: int) -> list[Array]:
        return [np.arange(self.bin_count) == index for index in range(min(max_count, len(self.labels)))]

    def _select_values(self, gains: Array, term_cost: float) -> Array:
        subsets = []
        for sign in (1, -1):
            listed = np.argsort(-sign * gains[:-1])[:_MAX_LISTED_CATEGORIES]
            is_selected = np.full(len(gains), sign < 0)
            is_selected[listed[sign * gains[listed] > 0.1 * term_cost]] = sign > 0
            subsets.append(is_selected)
        return max(subsets, key=lambda subset: gains @ subset - 0.1 * term_cost * (subset != subset[-1]).sum())

    def _format_terms(self, is_selected: Array) -> list[str]:
        is_negated = is_selected[-1]
        literals = sorted(sql.quote_text(self.labels[index]) for index in np.flatnonzero(is_selected != is_negated))
        if len(literals) == 1:
            return [f"{self.identifier} {'<>' if is_negated else '='} {literals[0]}"]
        return [f"{self.identifier} {'NOT IN' if is_negated else 'IN'} ({', '.join(literals)})"]


def bin_column(column: pl.Series, weights: Array, is_prebinned: bool) -> BinnedColumn:
    """Bin `column` by its type. If `is_prebinned`, its values are bin edges, and the only valid thresholds."""
    if column.dtype.is_numeric() or column.dtype in (pl.Boolean, pl.Date, pl.Datetime):
        return _OrderedColumn(column, weights, is_prebinned)
    return _CategoricalColumn(column, weights)


def _round_edges(edges: Array) -> Array:
    """Round each edge to the fewest digits that move it by less than the gap to its nearest neighbor."""
    if len(edges) < 2:
        return edges
    gaps = np.minimum(np.diff(edges, prepend=-np.inf), np.diff(edges, append=np.inf))
    decimals = -np.floor(np.log10(gaps)).astype(int)
    return np.unique([round(edge, count) + 0.0 for edge, count in zip(edges.tolist(), decimals.tolist(), strict=True)])


def _format_identifier(name: str) -> str:
    """Quote `name` unless it parses as a bare column, which a keyword does not."""
    with suppress(InputError):
        if re.fullmatch(r"[A-Za-z_]\w*", name) and parse_condition(f"{name} >= 1").columns == (name,):
            return name
    return sql.quote_identifier(name)
