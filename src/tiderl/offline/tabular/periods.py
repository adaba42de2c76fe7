"""Compare actions within time periods, by the linear mixed model

    y(row) = α(state, action) + τ(period) + u(state, period) + noise

α and τ are fixed effects. u is a random effect, whose variance is estimated by the method of moments.
"""

from typing import NamedTuple

import numpy as np
lazy import scipy.sparse
lazy import scipy.sparse.linalg

from tiderl._base.arrays import Array
from tiderl.core.model.table import renumber_keys
from tiderl.offline.problem import OfflineProblem, divide

_PERIOD_PENALTY = 0.5  # rows. It identifies τ where the periods determine the actions


class BalancingWeights(NamedTuple):
    """The weight of one transition in each cell, and the variance that remains from unbalanced periods."""

    weights: Array  # [fold, cell]
    imbalance: Array  # [effect]: its squared norm times the variance of one transition is that variance


class PeriodModel:
    """The model's normal equations, on the cells (state, action, period) that have rows.

    Attributes:
        cells: `[row]`: each row's cell.
        pairs: `[cell]`, like `periods` and `counts`.
        effects: `[cell]`: the fitted τ + u for the `targets` that it was built with, with mean 0.
    """

    def __init__(self, problem: OfflineProblem, weights: Array, targets: Array) -> None:
        state_count, action_count = problem.rows.shape
        period_count = problem.periods.max() + 1
        keys = problem.pairs * period_count + problem.periods
        keys, self.cells = renumber_keys(keys, state_count * action_count * period_count)
        self.pairs, self.periods = np.divmod(keys, period_count)
        self.counts = np.bincount(self.cells, weights)
        self.effects = np.zeros(len(keys))
        self._shape = problem.rows.shape
        self._visits = np.bincount(self.pairs, self.counts, state_count * action_count)
        self._period_shares = np.bincount(self.periods, self.counts) / self.counts.sum()
        self._is_constant = np.count_nonzero(self._period_shares) < 2
        if self._is_constant:
            return
        targets = targets - np.average(targets, weights=weights)
        means = divide(np.bincount(self.cells, weights * targets), self.counts)
        groups = self.pairs // action_count * period_count + self.periods
        groups = renumber_keys(groups, state_count * period_count)[1]
        self._factorize(None, 0.0)
        residuals = means - self._design @ self._fit_coefficients(means)
        row_squares = weights * ((targets - means[self.cells]) ** 2 + np.nan_to_num(problem.rows.reward_variance))
        squares = np.bincount(self.cells, row_squares) + self.counts * residuals**2
        noise = squares.sum() / max(self.counts.sum() - np.count_nonzero(self._visits), 1)
        # The squared residual sum of a group has the mean `information · noise + information² · Var(u)`.
        information = np.bincount(groups, self.counts * (1 - divide(self.counts, self._visits[self.pairs])))
        pair_noise = divide(np.bincount(self.pairs, squares, len(self._visits)), (self._visits - 1).clip(0))
        expected = self.counts * (1 - divide(self.counts, self._visits[self.pairs])) * pair_noise[self.pairs]
        excess = divide(
            np.bincount(groups, self.counts * residuals) ** 2 - np.bincount(groups, expected), information + 1e-6
        )
        if excess.sum() > 1e-9 * noise > 0:
            self._factorize(groups, noise * information.sum() / excess.sum())
        coefficients = self._fit_coefficients(means)
        coefficients[self._pair_columns] = 0
        self.effects = self._design @ coefficients
        self.effects -= np.average(self.effects, weights=self.counts)

    def compute_weights(self, occupancy: Array) -> BalancingWeights:
        """Return the least-variance weights that sum to `occupancy[fold, pair]` in each pair and balance the periods.

        Without period effects they are `d(s, a) / n(s, a)`: the state ratio times the inverse of the propensity.
        """
        occupancy = occupancy * (self._visits > 0)
        if self._is_constant:
            return BalancingWeights(divide(occupancy, self._visits)[:, self.pairs], np.zeros(0))
        sums = np.zeros((len(self._penalties), len(occupancy)))
        sums[self._pair_columns] = occupancy.T
        sums[self._pair_columns.stop :] = np.outer(self._period_shares, occupancy.sum(axis=1))
        if self._pair_columns.start:
            by_state = occupancy.reshape(len(occupancy), *self._shape).sum(axis=2)
            sums[: self._pair_columns.start] = self._group_shares[:, None] * by_state.T[self._group_states]
        solution = self._solver.solve(sums)
        imbalance = np.sqrt(self._penalties) * solution.mean(axis=1)
        imbalance[self._pair_columns] = 0
        return BalancingWeights((self._design @ solution).T, imbalance)

    def _fit_coefficients(self, means: Array) -> Array:
        return self._solver.solve(self._design.T @ (self.counts * means))

    def _factorize(self, groups: Array | None, group_penalty: float) -> None:
        """Return the columns are u, α and τ. In that order, elimination fills in only within each state."""
        group_count = 0 if groups is None else groups.max() + 1
        self._pair_columns = slice(group_count, group_count + len(self._visits))
        columns = [group_count + self.pairs, self._pair_columns.stop + self.periods]
        if groups is not None:
            columns.insert(0, groups)
            self._group_states = np.zeros(group_count, np.intp)
            self._group_states[groups] = self.pairs // self._shape[1]
            group_counts = np.bincount(groups, self.counts)
            self._group_shares = divide(group_counts, np.bincount(self._group_states, group_counts)[self._group_states])
        self._penalties = np.concatenate(
            [np.full(group_count, group_penalty), self._visits == 0, np.full(len(self._period_shares), _PERIOD_PENALTY)]
        )
        indices = np.stack(columns, axis=1).ravel()
        self._design = scipy.sparse.csr_array(
            (np.ones(len(indices)), indices, np.arange(0, len(indices) + 1, len(columns))),
            (len(self.pairs), len(self._penalties)),
        )
        gram = self._design.T @ (self._design * self.counts[:, None]) + scipy.sparse.diags_array(self._penalties)
        self._solver = scipy.sparse.linalg.splu(gram.tocsc(), permc_spec="NATURAL", diag_pivot_thresh=0)
