"""The functions of one column from which regression terms are built. Each is a lookup table over the column's bins."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl

from tiderl._base.arrays import Array
from tiderl.offline.features.encoding import ColumnEncoding, convert_to_numbers

_BASIS_DEGREE = 16
_BASIS_LEVEL_COUNT = 12
_MIN_LEVEL_FREQUENCY = 0.005
_HINGE_QUANTILES = (0.1, 0.25, 0.4, 0.6, 0.75, 0.9)


@dataclass(frozen=True, eq=False)
class Factor:
    """A function of one column.

    Attributes:
        values: Its value in each bin.
        penalty: Minus its log prior probability, given the column.
        precision: For fitted random effects, the prior precision of their common coefficient; otherwise 0.
    """

    column: int
    values: Array
    penalty: float
    precision: float = 0.0


class ColumnDictionary(NamedTuple):
    """The candidate factors of one column.

    Attributes:
        factors: For each candidate, its variants that differ by a constant and a sign. The last variant is centred.
        values: `[candidate, bin]`: the centred variants.
        penalties: `[candidate]`: the penalty of each.
        basis: `[function, bin]`: orthonormal functions with mean 0, the smoothest or most frequent first.
        is_ordered: Whether the bins have an order.
    """

    factors: list[tuple[Factor, ...]]
    values: Array
    penalties: Array
    basis: Array
    is_ordered: bool


def build_dictionary(column: int, encoding: ColumnEncoding, bins: Array, series: pl.Series) -> ColumnDictionary:
    """Build the candidates of a column from its logged cells `series` and their `bins`."""
    counts = np.bincount(bins, minlength=encoding.bin_count)
    frequencies = counts / len(bins)
    indices = np.arange(len(counts))
    indicators, curves, raw_basis = [(indices == 0, 1.0)], [], [indices == 0]
    if encoding.kind == "text":
        level_count = int(np.sum(frequencies[1:] > _MIN_LEVEL_FREQUENCY))  # rarer levels get random effects
        indicators += [(indices == level + 1, np.log(len(encoding.levels))) for level in range(level_count)]
        raw_basis += [indices == level + 1 for level in range(min(level_count, _BASIS_LEVEL_COUNT))]
    elif encoding.edges:
        cut_count = len(encoding.edges)
        indicators += [(indices > cut + 1, np.log(min(cut_count, 16))) for cut in range(cut_count)]
        ranks = (np.cumsum(counts[1:]) - counts[1:] / 2) / counts[1:].sum()
        waves = [np.cos(np.pi * degree * ranks) for degree in range(1, min(cut_count, _BASIS_DEGREE) + 1)]
        raw_basis.insert(0, np.append(0, waves[0]))
        raw_basis += [np.append(0, wave) for wave in waves[1:]]
        if cut_count > 1:
            means = np.bincount(bins, np.nan_to_num(convert_to_numbers(series, encoding.kind)), len(counts))[
                1:
            ] / counts[1:].clip(1)
            means = (means - means.min()) / np.ptp(means)
            knots = np.unique(means[np.searchsorted(ranks, _HINGE_QUANTILES).clip(1, cut_count - 1)])
            hinges = [np.maximum(sign * (means - knot), 0) for knot in knots for sign in (1, -1)]
            shapes = [(means, 0.5), (ranks, 1.5), *((wave, 2.5) for wave in waves[:3]), *((h, 3.5) for h in hinges)]
            # An empty cell gets the mean, and its own indicator can add to that.
            curves = [(np.append(np.average(f, weights=counts[1:]), f) / np.ptp(f), cost) for f, cost in shapes]

    def build_variants(penalty: float, *variants: Array) -> tuple[Factor, ...]:
        centred = variants[0] - frequencies @ variants[0]
        return tuple(Factor(column, values.astype(np.float32), penalty) for values in (*variants, centred))

    factors = [build_variants(penalty, curve) for curve, penalty in curves]
    factors += [build_variants(penalty, mask, ~mask) for mask, penalty in indicators if 0 < counts @ mask < len(bins)]
    return ColumnDictionary(
        factors,
        np.array([variants[-1].values for variants in factors], float).reshape(-1, len(counts)),
        np.array([variants[-1].penalty for variants in factors]),
        _orthonormalize(raw_basis, frequencies),
        encoding.kind != "text",
    )


def _orthonormalize(functions: list[Array], frequencies: Array) -> Array:
    """Apply Gram-Schmidt under `frequencies`, dropping the functions that are constant or dependent."""
    basis = np.ones((1, len(frequencies)))
    for function in functions:
        residual = function - (basis @ (frequencies * function)) @ basis
        variance = frequencies @ residual**2
        if variance > 1e-3:
            basis = np.vstack([basis, residual / np.sqrt(variance)])
    return basis[1:].astype(np.float32)
