"""Linear value functions and state ratios of any policy, by model-based least-squares temporal differences."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from tiderl._base.arrays import Array
from tiderl.offline.features.action_values import StepPredictions
from tiderl.offline.features.additive import SHARED, AdditiveModel, ProductTerm
from tiderl.offline.features.dictionary import ColumnDictionary, Factor
from tiderl.offline.features.screening import TrainingRows

_CHUNK_ROWS = 2048
_MAX_BASIS_SIZE = 140
_ROWS_PER_FUNCTION = 20
_MAX_SOLVE_ROWS = 16_384  # the fitted models have removed the noise, so a sample of the states is enough


class _FunctionGroup(NamedTuple):
    """ψ[indices] = ψ[multiplier] · tables[:, bin of column]."""

    indices: slice
    column: int
    multiplier: int
    tables: Array


class ValueBasis:
    """The functions ψ(x): the multipliers, the `summaries`, and each multiplier times the columns' basis functions.

    The multipliers are 1, the perpetuity, and the one-column `factors`, of which the first is static. Columns outside
    `primary_columns` get one function. A column that `is_dynamic` gets most, since a policy shifts its distribution.
    """

    def __init__(
        self,
        dictionaries: Sequence[ColumnDictionary],
        bins: Array,
        perpetuities: Array,
        factors: Sequence[Factor],
        summaries: Sequence[Array],
        primary_columns: Collection[int],
        is_dynamic: Array,
        row_count: int,
    ) -> None:
        self._bins, self._factors = bins, factors
        factor_values = [factor.values.take(bins[factor.column]) for factor in factors]
        self._leading = np.array([np.ones(len(perpetuities)), perpetuities, *factor_values, *summaries], np.float32)
        sample = self._leading[:, :: 1 + len(perpetuities) // _MAX_SOLVE_ROWS].astype(float)
        means, deviations = sample.mean(axis=1), sample.std(axis=1)
        self._scales = np.divide(1, deviations, np.zeros(len(sample)), where=deviations > 1e-5 * np.abs(means))
        self._shifts = np.append(1, -(means * self._scales)[1:])
        self._leading *= self._scales[:, None].astype(np.float32)
        self._leading += self._shifts[:, None].astype(np.float32)

        candidates = []  # (priority, column, degree, multiplier)
        for column, dictionary in enumerate(dictionaries):
            size = len(dictionary.basis)
            cost = 0.3 if is_dynamic[column] or not dictionary.is_ordered else 1
            offsets = [0, 2.5, 1 if is_dynamic[column] else 3.5, *[3.5] * len(factors)][: 2 + len(factors)]
            if column not in primary_columns:
                size, offsets = min(size, 1), [2.5]
            for degree, (multiplier, offset) in product(range(size), enumerate(offsets)):
                if offset + cost * degree < 5:
                    candidates.append((offset + cost * degree, column, degree, multiplier))
        chosen = sorted(candidates)[: min(_MAX_BASIS_SIZE, row_count // _ROWS_PER_FUNCTION)]
        counts = {(column, multiplier): degree + 1 for _, column, degree, multiplier in chosen}
        self._groups: list[_FunctionGroup] = []
        self.size = len(self._leading)
        for (column, multiplier), count in counts.items():
            tables = dictionaries[column].basis[:count]
            self._groups.append(_FunctionGroup(slice(self.size, self.size + count), column, multiplier, tables))
            self.size += count

    def evaluate_functions(self, rows: Array) -> Array:
        """Evaluate ψ as `[function, row]`."""
        design = np.empty((self.size, len(rows)), np.float32)
        design[: len(self._leading)] = self._leading.take(rows, axis=1)
        bins = self._bins.take(rows, axis=1).astype(np.intp)
        for indices, column, multiplier, tables in self._groups:
            tables.take(bins[column], axis=1, out=design[indices], mode="clip")
            if multiplier:
                design[indices] *= design[multiplier]
        return design

    def predict_values(self, weights: Array, rows: Array) -> Array:
        """Evaluate `weights[k, function] · ψ` as `[k, row]`."""
        weights = weights.astype(np.float32)
        tables = [(group.tables.T @ weights[:, group.indices].T) for group in self._groups]
        values = np.empty((len(rows), len(weights)), np.float32)
        for start in range(0, len(rows), 4 * _CHUNK_ROWS):
            chunk = slice(start, start + 4 * _CHUNK_ROWS)
            leading, bins = (
                self._leading.take(rows[chunk], axis=1),
                self._bins.take(rows[chunk], axis=1).astype(np.intp),
            )
            sums = np.zeros((2 + len(self._factors), *values[chunk].shape), np.float32)
            for group, table in zip(self._groups, tables, strict=True):
                sums[group.multiplier] += table.take(bins[group.column], axis=0, mode="clip")
            values[chunk] = (weights[:, : len(leading)] @ leading).T + (sums * leading[: len(sums), :, None]).sum(
                axis=0
            )
        return values.T

    def project_function(
        self, weights: Array, gram: Array, columns: Collection[int]
    ) -> tuple[AdditiveModel, AdditiveModel]:
        """Approximate `weights · ψ` by `level(x) + perpetuity(x) · slope(x)`, with `columns` and without summaries."""
        groups = [group for group in self._groups if group.column in columns]
        kept = np.r_[: 2 + len(self._factors), *(group.indices for group in groups)]
        projected = np.zeros(self.size)
        projected[kept] = np.linalg.solve(gram[np.ix_(kept, kept)], gram[kept] @ weights)
        level, slope, sums = [], [], defaultdict[int, Any](float)
        tables = {}
        for index, factor in enumerate(self._factors, 2):
            tables[index] = np.asarray(factor.values * self._scales[index] + self._shifts[index], np.float32)
            sums[factor.column] += projected[index] * tables[index]
        for indices, column, multiplier, functions in groups:
            table = np.asarray(projected[indices] @ functions, np.float32)
            if multiplier in tables:
                level.append(
                    ProductTerm(SHARED, (self._factors[multiplier - 2].column, column), (tables[multiplier], table))
                )
            else:
                sums[column] += self._shifts[multiplier] * table
            if multiplier == 1:
                slope.append(ProductTerm(SHARED, (column,), (np.asarray(self._scales[1] * table, np.float32),)))
        level += [ProductTerm(SHARED, (column,), (np.asarray(table, np.float32),)) for column, table in sums.items()]
        level_model = AdditiveModel(projected[None, :2] @ self._shifts[:2], tuple(level))
        return level_model, AdditiveModel(self._scales[1] * projected[1:2], tuple(slope))


class LinearSolution(NamedTuple):
    """Coefficients of ψ for one policy.

    Attributes:
        values: `[function]`: V.
        next_values: `[action, function]`: the expected V of the next row, given that there is one.
        state_ratios: `[function]`: the discounted occupancy of the policy over the distribution of the rows.
    """

    values: Array
    next_values: Array
    state_ratios: Array


class LinearDynamics:
    """The regression ψ(x') − ψ(x) ≈ B_aᵀ ψ(x) for each action a, and the LSTD equations that follow from it.

    For a policy π, with d_a(x) = π(a|x) γ (1 − hazard(x, a)) and M = mean of ψ (ψ − Σ_a d_a (I + B_aᵀ) ψ)ᵀ, the value
    solves M w = mean of ψ r_π (Bradtke and Barto, 1996), and the state ratio solves Mᵀ α = the mean of ψ over the start
    states (Uehara, Huang and Jiang, 2020).
    """

    def __init__(
        self,
        basis: ValueBasis,
        step: StepPredictions,
        continuing: TrainingRows,
        successors: Array,
        rows: Array,
        starts: Array,
    ) -> None:
        self._step = step
        grams, crosses = np.zeros((2, continuing.action_count, basis.size, basis.size))
        for action, bounds in enumerate(continuing.slices[:-1]):
            for start in range(bounds.start, bounds.stop, _CHUNK_ROWS):
                chunk = continuing.rows[start : min(start + _CHUNK_ROWS, bounds.stop)]
                design = basis.evaluate_functions(chunk)
                grams[action] += design @ design.T
                crosses[action] += design @ (basis.evaluate_functions(successors[chunk]) - design).T
        ridge = np.diag(np.append(1e-6, np.ones(basis.size - 1)))
        self.gram = grams.sum(axis=0) + ridge * (1 + 1e-6 * len(rows))
        pooled = np.linalg.solve(self.gram, crosses.sum(axis=0))
        # Each action's regression is shrunk to the pooled one, by a few pseudo-rows.
        prior = self.gram * (_ROWS_PER_FUNCTION / max(len(continuing.rows), 1))
        self._changes = pooled + np.linalg.solve(grams + prior, crosses - grams @ pooled)
        self.rows = _sample_rows(rows)
        self._design = basis.evaluate_functions(self.rows)
        self._ridge = ridge * (1 / len(rows) + 1e-6)
        self._start_mean = basis.evaluate_functions(starts[:: 1 + len(starts) // _MAX_SOLVE_ROWS]).mean(
            axis=1, dtype=float
        )

    def solve_policy(self, probabilities: Array, prices: Array | float = 0.0) -> LinearSolution:
        """Solve for the policy with `probabilities[action, row]` on `self.rows`, with `prices[action]` as costs."""
        design, count = self._design, len(self.rows)
        discounts = (probabilities * self._step.discounts[:, self.rows]).astype(np.float32)
        rewards = (probabilities.T * (self._step.rewards[:, self.rows].T - prices)).sum(axis=1)
        scaled = design * np.sqrt(np.maximum(1 - discounts.sum(axis=0), 1e-5))
        matrix = (scaled @ scaled.T).astype(float)
        for weights, change in zip(discounts, self._changes, strict=True):
            support = weights > 1e-4
            scaled = design.compress(support, axis=1) * np.sqrt(weights[support])
            matrix -= (scaled @ scaled.T) @ change
        matrix = matrix / count + self._ridge
        values = np.linalg.solve(matrix, design @ rewards.astype(np.float32) / count)
        return LinearSolution(values, values + self._changes @ values, np.linalg.solve(matrix.T, self._start_mean))


def _sample_rows(rows: Array) -> Array:
    count = min(len(rows), max(len(rows) // 4, _MAX_SOLVE_ROWS // 4), _MAX_SOLVE_ROWS)
    return np.sort(np.random.default_rng(0).choice(rows, count, replace=False))
