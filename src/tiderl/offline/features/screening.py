"""Propose regression terms, by score tests on histograms of the current residuals."""

from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tiderl._base.arrays import Array
from tiderl._jit.decorators import kernel
from tiderl.offline.features.additive import SHARED, multiply_tables
from tiderl.offline.features.dictionary import ColumnDictionary, Factor
from tiderl.offline.features.encoding import MAX_BIN_COUNT

_PAIR_DEGREE = 3  # basis functions of an ordered column in the screening of pairs
_MAX_PAIR_FUNCTIONS = 320  # in total, since that screening takes time in proportion to their square
_EFFECT_VARIANCE_GRID = np.array([0.03, 0.1, 0.3, 1, 3, 10, 100, 1000])  # relative to a typical level's error variance


class Term(NamedTuple):
    """The product of `factors`, in increasing order of column, on the rows of `action` or on all rows if SHARED."""

    action: int
    factors: tuple[Factor, ...] = ()

    def add_factor(self, factor: Factor) -> Term:
        return Term(self.action, tuple(sorted((*self.factors, factor), key=lambda part: part.column)))

    def evaluate_factors(self, bins: Array) -> Array:
        return multiply_tables((part.column for part in self.factors), (part.values for part in self.factors), bins)


class Proposal(NamedTuple):
    """The variants of a factor by which to multiply `parent`, and the approximate log Bayes factor of doing so."""

    evidence: float
    parent: Term
    variants: tuple[Factor, ...]


class TrainingRows:
    """The `rows` of `bins[column, row]`, sorted by action. `self.rows` holds their original indices."""

    def __init__(
        self, dictionaries: Sequence[ColumnDictionary], bins: Array, rows: Array, actions: Array, action_count: int
    ) -> None:
        self.dictionaries = dictionaries
        self.rows = rows[np.argsort(actions[rows], kind="stable")]
        self.bins = bins.take(self.rows, axis=1)
        offsets = np.searchsorted(actions[self.rows], np.arange(action_count + 1)).tolist()
        self.action_count = action_count
        self.slices = [*(slice(*bounds) for bounds in pairwise(offsets)), slice(0, len(rows))]  # the last is SHARED
        self.bin_offsets = np.cumsum([0, *(dictionary.values.shape[1] for dictionary in dictionaries)])

    @cached_property
    def flat_bins(self) -> Array:
        """`[row, column]`: each cell's index in the concatenated bins of all columns."""
        return np.ascontiguousarray(self.bins.T + self.bin_offsets[:-1].astype(np.uint32))


@kernel
def _accumulate_histogram(flat_bins: Array, parent: Array, scores: Array, variances: Array, histogram: Array) -> None:
    for row in range(len(parent)):
        if parent[row] != 0:
            score, variance = parent[row] * scores[row], parent[row] * parent[row] * variances[row]
            for column in range(flat_bins.shape[1]):
                histogram[flat_bins[row, column], 0] += score
                histogram[flat_bins[row, column], 1] += variance


def propose_factors(data: TrainingRows, parents: Sequence[Term], scores: Array, variances: Array) -> list[Proposal]:
    """For each parent and column, find the factor f with the largest score statistic for the term `parent × f`.

    This is the forward step of MARS (Friedman, 1991) on histograms. `scores[row]` is the derivative of the
    log-likelihood in the prediction, and `variances[row]` its variance. `parents` starts with those that have no
    factor, and only these are tried with a column of high cardinality.
    """
    histograms = np.zeros((len(parents), data.bin_offsets[-1], 2))
    for parent, histogram in zip(parents, histograms, strict=True):
        rows = data.slices[parent.action]
        values = parent.evaluate_factors(data.bins[:, rows])
        _accumulate_histogram(data.flat_bins[rows], values, scores[rows], variances[rows], histogram)
    root_count = sum(not parent.factors for parent in parents)
    proposals = []
    for column, (dictionary, bounds) in enumerate(zip(data.dictionaries, pairwise(data.bin_offsets), strict=True)):
        count = len(parents) if bounds[1] - bounds[0] < 2 * MAX_BIN_COUNT else root_count
        sums, weights = histograms[:count, slice(*bounds)].transpose(2, 0, 1).copy()
        totals = weights.sum(axis=1, keepdims=True) + 1e-300
        sums -= weights * (sums.sum(axis=1, keepdims=True) / totals)
        if not dictionary.is_ordered and sums.shape[1] > 5:
            proposals += _propose_random_effects(column, parents, sums, weights)
        if not dictionary.factors:
            continue
        information = weights @ (dictionary.values**2).T - (weights @ dictionary.values.T) ** 2 / totals
        evidence = (sums @ dictionary.values.T) ** 2 / (2 * information + 1e-9 * totals) - dictionary.penalties
        for parent, best, value in zip(
            parents, evidence.argmax(axis=1).tolist(), evidence.max(axis=1).tolist(), strict=False
        ):
            if value > 0:
                proposals.append(Proposal(value, parent, dictionary.factors[best]))
    return proposals


def _propose_random_effects(column: int, parents: Sequence[Term], sums: Array, weights: Array) -> list[Proposal]:
    """Fit a normal effect for each level by empirical Bayes, for the parents whose `sums[parent, level]` vary."""
    proposals = []
    squares = (weights**2).sum(axis=1) + 1e-300
    dispersion_scores = (sums**2 - weights).sum(axis=1) / np.sqrt(2 * squares)
    for index in np.flatnonzero(dispersion_scores > 2).tolist():
        priors = _EFFECT_VARIANCE_GRID[:, None] * weights[index].sum() / squares[index]
        effects = priors * sums[index] / (1 + priors * weights[index])
        penalties = np.log1p(priors * weights[index]).sum(axis=1) / 2 + 1
        evidence = effects @ sums[index] / 2 - penalties
        best = evidence.argmax()
        scale = np.abs(effects[best]).max()
        values = effects[best] / scale
        factor = Factor(column, values.astype(np.float32), penalties[best], values @ values / priors[best, 0])
        proposals.append(Proposal(evidence[best], parents[index], (factor,)))
    return proposals


def screen_pairs(data: TrainingRows, columns: Sequence[int], scores: Array, variances: Array, count: int) -> list[Term]:
    """Find up to `count` pairs of `columns` that interact, and return one factor of each as a parent to extend.

    A pair needs no main effect. Its statistic is the χ² of the products of the two columns' basis functions.
    """
    bases = [data.dictionaries[c].basis[: _PAIR_DEGREE if data.dictionaries[c].is_ordered else None] for c in columns]
    kept = np.cumsum([len(basis) for basis in bases]) <= _MAX_PAIR_FUNCTIONS
    selected = [
        (column, basis) for column, basis, keep in zip(columns, bases, kept, strict=True) if keep and len(basis)
    ]
    if len(selected) < 2:
        return []
    sizes = np.array([len(basis) for _, basis in selected])
    offsets = np.append(0, np.cumsum(sizes))
    moments = np.zeros((data.action_count + 1, offsets[-1], offsets[-1]))
    for action, rows in enumerate(data.slices[:-1]):
        for start in range(rows.start, rows.stop, 4096):
            chunk = slice(start, min(start + 4096, rows.stop))
            design = np.vstack([basis.take(data.bins[column, chunk], axis=1) for column, basis in selected])
            moments[action] += (design * scores[chunk]) @ design.T
    moments[SHARED] = moments.sum(axis=0)
    moments /= np.sqrt([variances[rows].sum() + 1e-30 for rows in data.slices])[:, None, None]
    squares = np.add.reduceat(np.add.reduceat(moments**2, offsets[:-1], axis=1), offsets[:-1], axis=2)
    excess = np.triu(np.sqrt(squares) - np.sqrt(np.outer(sizes, sizes)), 1)
    probes = []
    for flat_index in np.argsort(-excess, axis=None)[:count]:
        action, first, second = np.unravel_index(flat_index, excess.shape)
        if excess[action, first, second] > 1.5:
            left, _, right = np.linalg.svd(moments[action, *(slice(*offsets[i : i + 2]) for i in (first, second))])
            for (column, basis), vector in ((selected[first], left[:, 0]), (selected[second], right[0])):
                factor = Factor(column, (vector @ basis).astype(np.float32), 0.0)
                probes.append(Term(SHARED if action == data.action_count else int(action), (factor,)))
    # A probe is fitted to the residuals, so it only serves to find the dictionary factor that pairs with it.
    best = {}
    for proposal in sorted(propose_factors(data, probes, scores, variances), key=lambda proposal: proposal.evidence):
        factor = proposal.variants[-1]
        if factor.column in columns and factor.column != proposal.parent.factors[0].column and not factor.precision:
            best[proposal.parent] = Term(proposal.parent.action, proposal.variants[-1:])
    return list(best.values())
