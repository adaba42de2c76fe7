"""Fit the models of one cross-fitting fold, and improve the policy by approximate policy iteration."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tiderl._base.arrays import Array
from tiderl.offline.features.action_values import ActionValueModel, EffectScale, StepModel
from tiderl.offline.features.additive import AdditiveModel
from tiderl.offline.features.dictionary import ColumnDictionary, Factor
from tiderl.offline.features.encoding import MAX_BIN_COUNT
from tiderl.offline.features.lstd import LinearDynamics, ValueBasis
from tiderl.offline.features.regression import SparseRegression
from tiderl.offline.features.screening import TrainingRows
from tiderl.offline.features.settings import FeatureSettings

_MAX_DYNAMIC_MULTIPLIERS = 3
_MAX_SUMMARIZED_ACTIONS = 6  # the most frequent ones get basis functions of their own


class BinnedLog(NamedTuple):
    """A log as the regressions take it. The last column of `bins[column, row]` is the time period.

    Attributes:
        successors: The next row of each row's episode, or -1.
        weights: 0 where the row is censored; below 1 where terminations would otherwise be over-represented.
    """

    dictionaries: Sequence[ColumnDictionary]
    bins: Array
    actions: Array
    action_count: int
    rewards: Array
    terminated: Array
    successors: Array
    weights: Array
    is_start: Array
    discount: float

    def select_rows(self, rows: Array, with_period: bool = True) -> TrainingRows:
        columns = slice(None if with_period else -1)
        return TrainingRows(self.dictionaries[columns], self.bins[columns], rows, self.actions, self.action_count)


class FoldModel:
    """The step model and the linear dynamics, fitted on `rows` of the log."""

    def __init__(self, log: BinnedLog, rows: Array, settings: FeatureSettings) -> None:
        self._log, self._rows, self._settings = log, rows, settings
        self._used_columns: set[int] = set()
        linked = rows[log.weights[rows] > 0]
        self._continuing = log.select_rows(linked[~log.terminated[linked]])
        reward = self._fit_target(self._continuing, log.rewards)
        terminal_reward = self._fit_target(log.select_rows(rows[log.terminated[rows]]), log.rewards)
        # A period in which every episode ends is their horizon, and not a season to average out.
        has_horizon = len(np.unique(log.bins[-1, linked])) > len(np.unique(self._continuing.bins[-1]))
        hazard = self._fit_target(log.select_rows(linked, with_period=not has_horizon), log.terminated, log.weights)
        self._step_model = StepModel(log.discount, hazard, reward, terminal_reward)
        self._step = self._step_model.predict_step(log.bins)
        self._action_weights = (np.bincount(log.actions[rows], minlength=log.action_count) + 1e-9) / max(len(rows), 1)
        if not len(self._continuing.rows):
            return  # Every row is a complete decision, so Q is the reward.
        self._perpetuities = self._action_weights @ self._step.compute_perpetuities()
        sample = self._continuing.rows[:: 1 + len(self._continuing.rows) // 2000]
        change_counts = (log.bins[:, sample] != log.bins[:, log.successors[sample]]).sum(axis=1)
        self._is_dynamic = change_counts > 0.05 * len(sample)
        self._effects = self._create_regression(self._continuing)
        self._fit_dynamics([])

    def _create_regression(self, data: TrainingRows) -> SparseRegression:
        return SparseRegression(data, self._settings, set(self._used_columns), nuisance_column=len(self._log.bins) - 1)

    def _fit_target(self, data: TrainingRows, targets: Array, weights: Array | None = None) -> AdditiveModel:
        regression = self._create_regression(data)
        weights = None if weights is None else weights[data.rows]
        model = regression.fit(targets[data.rows], self._settings.round_count, weights)
        self._used_columns |= regression.columns
        return model

    def _fit_dynamics(self, extra_summaries: list[Array]) -> None:
        """Build the basis, with functions of the step's predictions and `extra_summaries[k][row]`, and fit on it."""
        log, step, weights = self._log, self._step, self._action_weights
        columns = self._used_columns | self._effects.columns
        perpetuities = step.compute_perpetuities()
        summaries = [weights @ step.rewards, weights @ step.discounts, perpetuities.max(axis=0)]
        summaries += [*perpetuities[self._list_common_actions()[1:]], *extra_summaries]
        factors = self._choose_multipliers(sorted(columns - {len(log.bins) - 1}))
        self._basis = ValueBasis(
            log.dictionaries[:-1],
            log.bins,
            self._perpetuities,
            factors,
            summaries,
            columns,
            self._is_dynamic,
            len(self._rows),
        )
        starts = np.flatnonzero(log.is_start)
        self._dynamics = LinearDynamics(self._basis, step, self._continuing, log.successors, self._rows, starts)

    def _list_common_actions(self) -> Array:
        return np.argsort(-self._action_weights, kind="stable")[:_MAX_SUMMARIZED_ACTIONS]

    def evaluate_policy(self, policy: Array, rows: Array) -> tuple[Array, Array]:
        """Return Q `[row, action]` and the state ratios of `policy[row, action]`, on `rows`."""
        if not len(self._continuing.rows):
            return self._step.rewards[:, rows].T, np.ones(len(rows))
        solution = self._dynamics.solve_policy(policy[self._dynamics.rows].T)
        values = self._basis.predict_values(np.vstack([solution.state_ratios, solution.next_values]), rows)
        action_values = self._step.rewards[:, rows] + self._step.discounts[:, rows] * values[1:]
        return action_values.T, values[0].clip(0)

    def refine_basis(self, policy: Array, action_values: Array | None = None) -> None:
        """Add `policy[row, action]` and its `action_values[action, row]`, by default fitted here, to the basis.

        They hold the thresholds and interactions that the linear model misses, as Bellman error basis functions do
        (Parr et al., 2007).
        """
        if not len(self._continuing.rows):
            return
        if action_values is None:
            action_values = self._fit_action_values(policy[self._dynamics.rows], 0.0).predict_values(self._log.bins)
        actions, values = self._list_common_actions(), (policy.T * action_values).sum(axis=0)
        next_values = (action_values - self._step.rewards) / np.maximum(self._step.discounts, 1e-3)
        rewards = (policy.T * self._step.rewards).sum(axis=0)
        self._fit_dynamics([values, rewards, *(next_values[actions] - values), *policy.T[actions[1:]]])

    def improve_policy(self, start: Array, allowed: Array, prices: Array | float) -> ActionValueModel:
        """Run policy iteration from `start[row, action]`, among the actions that are `allowed[row, action]`.

        The result's Q pays `prices[action]` in every step after the current one.
        """
        if not len(self._continuing.rows):
            zero = AdditiveModel(np.zeros(1))
            effects = AdditiveModel(np.zeros(self._log.action_count))
            return ActionValueModel(self._step_model, self._action_weights, zero, zero, EffectScale(1, 0, 1), effects)
        log, states = self._log, self._dynamics.rows
        model = self._fit_action_values(start[states], prices)
        for remaining in reversed(range(self._settings.policy_iteration_count - 1)):
            rows = states if remaining else slice(None)
            action_values = model.predict_values(log.bins[:, rows])
            policy = np.eye(log.action_count)[np.where(allowed[rows], action_values.T - prices, -np.inf).argmax(axis=1)]
            if not remaining:
                self.refine_basis(policy, action_values)
                policy = policy[states]
            model = self._fit_action_values(policy, prices)
        return model

    def _fit_action_values(self, policy: Array, prices: Array | float) -> ActionValueModel:
        """Fit the Q of `policy[row, action]`, which is given on the rows of the linear dynamics.

        LSTD supplies V. Its action effects are too noisy to maximise over, so they come from a sparse regression of
        the next row's V instead.
        """
        data = self._continuing
        solution = self._dynamics.solve_policy(policy.T, prices)
        targets = self._basis.predict_values(solution.values[None], self._log.successors[data.rows])[0]
        columns = self._used_columns | self._effects.columns
        level, slope = self._basis.project_function(
            self._action_weights @ solution.next_values, self._dynamics.gram, columns
        )
        perpetuities = self._perpetuities[data.rows]
        residuals = targets - level.predict_values(data.bins)[0] - perpetuities * slope.predict_values(data.bins)[0]
        scale = EffectScale.from_residuals(perpetuities, residuals)
        effects = self._effects.fit(residuals / scale.predict_scales(perpetuities), self._settings.round_count // 3)
        return ActionValueModel(self._step_model, self._action_weights, level, slope, scale, effects)

    def _choose_multipliers(self, columns: list[int]) -> list[Factor]:
        """Choose the static column that best predicts the perpetuity, and the smoothest function of dynamic columns."""
        log, centred = self._log, self._perpetuities - self._perpetuities.mean()
        candidates = []
        for column in columns:
            dictionary = log.dictionaries[column]
            if not self._is_dynamic[column] and dictionary.values.shape[1] < 2 * MAX_BIN_COUNT:
                sums = np.bincount(log.bins[column], centred, dictionary.values.shape[1])
                means = sums / (np.bincount(log.bins[column], minlength=len(sums)) + 1)
                candidates.append((means @ sums, Factor(column, means.astype(np.float32), 0.0)))
        static = [max(candidates, key=lambda candidate: candidate[0])[1]] if candidates else []
        dynamic = [
            Factor(column, function, 0.0)
            for column in columns
            for function in log.dictionaries[column].basis[: int(self._is_dynamic[column])]
        ]
        return static + dynamic[:_MAX_DYNAMIC_MULTIPLIERS]
