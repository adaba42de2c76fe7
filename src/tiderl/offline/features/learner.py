"""Cross-fit the feature models on a log, as the evaluator's `ValueModel` and as a `PolicyLearner`."""

import dataclasses
import math
from functools import cached_property
from typing import Any

import msgspec
import numpy as np
import polars as pl
from scipy.special import logit

from tiderl._base.arrays import Array
from tiderl._base.progress import Progress, ignore_progress
from tiderl._jit.random_streams import sample_weighted
from tiderl.core.model.spaces import Names, Spaces
from tiderl.core.policy.distributions import compute_softmax_policy
from tiderl.offline.estimates import ScalarEstimate
from tiderl.offline.features import settings
from tiderl.offline.features.action_values import ActionValueModel
from tiderl.offline.features.additive import AdditiveModel
from tiderl.offline.features.balance import require_balance
from tiderl.offline.features.dictionary import build_dictionary
from tiderl.offline.features.encoding import MAX_BIN_COUNT, ColumnEncoding, fit_encoding
from tiderl.offline.features.explanation import FeatureExplanation, explain_decisions
from tiderl.offline.features.fold import BinnedLog, FoldModel
from tiderl.offline.features.policy import (
    FeaturePolicy,
    compute_exploration,
    compute_proposal_scores,
    find_allowed_actions,
)
from tiderl.offline.features.propensity import fit_propensities, predict_propensities
from tiderl.offline.learner import Mixture, RowPredictions
from tiderl.offline.problem import OfflineProblem


class FeatureValueModel:
    """The `ValueModel` of a log with features. Each fold's rows are predicted by models fitted on the other folds."""

    def __init__(self, problem: OfflineProblem, spaces: Spaces, progress: Progress = ignore_progress) -> None:
        self.problem, self.settings, self.folds = problem, settings.DEFAULTS, problem.folds
        self.encodings, self.log = _encode_log(problem, (*problem.rows.feature_names, *spaces.columns))
        _check_leaks(problem, self.encodings, self.log, spaces.actions)
        self.behavior = self._estimate_behavior()
        self.fold_models: list[FoldModel] = []
        if not self.log.weights.any():
            return
        stride = math.ceil(len(self.folds) / self.settings.max_training_rows)
        for fold in range(problem.fold_count):
            progress(fold / problem.fold_count)
            rows = np.flatnonzero((problem.clusters % stride == 0) & (self.folds != fold))
            self.fold_models.append(FoldModel(self.log, rows, self.settings))

    @cached_property
    def pooled_model(self) -> AdditiveModel:
        """The log odds of the logged actions, over all periods."""
        return self.fit_actions(np.arange(len(self.folds)))

    @cached_property
    def baseline_model(self) -> AdditiveModel:
        """The log odds of the actions that the user's own rule chose."""
        rows = np.flatnonzero(self.problem.is_baseline_row)
        return self.fit_actions(rows) if 0 < len(rows) < len(self.folds) else self.pooled_model

    def _estimate_behavior(self) -> Array:
        """Estimate the propensities `[row, action]`. They depend on the period only if some are not logged."""
        if self.problem.periods.any() and np.isnan(self.problem.rows.propensity).any():
            return predict_propensities(self.fit_actions(np.arange(len(self.folds)), by_period=True), self.log.bins)
        return predict_propensities(self.pooled_model, self.log.bins)

    def fit_actions(self, rows: Array, actions: Array | None = None, by_period: bool = False) -> AdditiveModel:
        """Fit the log odds of `actions[rows]`, by default the logged ones."""
        log = self.log
        dictionaries = log.dictionaries if by_period else log.dictionaries[:-1]
        actions = log.actions if actions is None else actions
        return fit_propensities(dictionaries, log.bins, rows, actions, log.action_count, self.settings)

    def refine_basis(self, policies: Array) -> None:
        """Adapt each fold's basis to `policies[fold, row, action]`, before policies like them are evaluated."""
        for model, policy in zip(self.fold_models, policies, strict=True):
            model.refine_basis(policy)

    def predict(self, policies: Array) -> RowPredictions:
        """Fit Q and the state ratio of `policies[fold, row, action]` without each fold, and predict on that fold."""
        action_values, state_ratios = np.empty(policies.shape[1:]), np.empty(len(self.folds))
        for fold, model in enumerate(self.fold_models):
            rows = np.flatnonzero(self.folds == fold)
            action_values[rows], state_ratios[rows] = model.evaluate_policy(policies[fold], rows)
        return RowPredictions(action_values, state_ratios)


class FeatureLearner:
    """The `PolicyLearner` of a log with features and no state. Its contexts are the log's rows.

    Args:
        given_baseline: `[row, action]`, or None to estimate it. The policy holds a model that is fitted to it.
        opened: `[action]`: the actions that exploration may try even where the log has no support.
    """

    old_data_weight = 1.0  # old rows keep their weight; each period has its own level

    def __init__(
        self,
        values: FeatureValueModel,
        spaces: Spaces,
        given_baseline: Array | None,
        opened: Array,
        action_mask: Array | bool = True,
        progress: Progress = ignore_progress,
    ) -> None:
        self._values, self._spaces, self._opened = values, spaces, opened
        self._baseline_model = self._fit_baseline(given_baseline)
        self.baseline = self._pooled = predict_propensities(values.pooled_model, values.log.bins)
        if self._baseline_model is not values.pooled_model:
            self.baseline = predict_propensities(self._baseline_model, values.log.bins)
        self.action_mask = np.broadcast_to(action_mask, self.baseline.shape)
        self._allowed = find_allowed_actions(self._pooled > 0, self.action_mask)
        self._models: list[ActionValueModel] = []
        self._temperature = 1.0
        if values.fold_models:
            self.replan(0.0, progress)

    def _fit_baseline(self, given: Array | None) -> AdditiveModel:
        values = self._values
        if given is None:
            return values.baseline_model
        if (given == given[0]).all():
            return AdditiveModel(logit(given[0]).clip(-30, 30))
        return values.fit_actions(np.arange(len(given)), sample_weighted(np.random.default_rng(0), given))

    def replan(self, prices: Array | float, progress: Progress = ignore_progress) -> None:
        """Run policy iteration in each fold, with `prices[action]` as a cost in every step after the current one."""
        self._models = []
        for fold, model in enumerate(self._values.fold_models):
            self._models.append(model.improve_policy(self.baseline, self._allowed, prices))
            progress((fold + 1) / len(self._values.fold_models))
        self.action_values = np.array([model.predict_values(self._values.log.bins).T for model in self._models])
        self._temperature = self._values.settings.temperature * self._estimate_standard_error()
        self._scores = compute_proposal_scores(self.action_values, self.baseline, self._allowed, self._temperature)
        explorable = find_allowed_actions((self._pooled > 0) | self._opened, self.action_mask)
        self.exploration_policy = compute_exploration(self.action_values, explorable, self._temperature)

    def _estimate_standard_error(self) -> float:
        """Estimate the standard error of the mean TD error, which sets the scale of a near tie."""
        log, action_values = self._values.log, self.action_values.mean(axis=0, dtype=float)
        next_values = np.where(log.terminated, 0, action_values.max(axis=1)[log.successors])
        errors = log.rewards + log.discount * next_values - action_values[np.arange(len(log.actions)), log.actions]
        errors = errors[log.weights > 0]
        return max(float(errors.std() / np.sqrt(len(errors))), 1e-6 * float(np.abs(action_values).mean())) or 1.0

    def propose(self, prices: Array | float) -> Array:
        """The cross-fitted greedy policy for Q − `prices`, among the permitted actions with support."""
        return compute_softmax_policy(self._scores - prices, self._allowed, self._temperature)

    def compute_scores(self) -> tuple[Array, float]:
        """Return the scores `[fold, row, action]` and the temperature of which `propose` is the softmax."""
        return self._scores, self._temperature

    def estimate_in_sample_lift(self, policies: Array) -> ScalarEstimate:
        """The lift that the fitted Q expects, by the performance difference lemma.

        Each fold's policy is judged by the other folds' Q. The standard error is half of what its own Q adds.
        """
        log = self._values.log
        horizon = 1 / (1 - log.discount * np.average(~log.terminated, weights=log.weights))
        changes = (policies - self.baseline).reshape(len(policies), -1)
        lifts = horizon * changes @ self.action_values.reshape(len(policies), -1).T / len(self.baseline)
        others = float(lifts[~np.eye(len(lifts), dtype=bool)].mean())
        return ScalarEstimate(others, abs(float(lifts.diagonal().mean()) - others) / 2)

    def compute_occupancy(self, policies: Array) -> Array:
        """Compute the expected discounted visits to each row under `policies[fold, row, action]`."""
        return self._values.predict(policies).state_ratios / len(self.baseline)

    @cached_property
    def explanation(self) -> FeatureExplanation:
        names = [encoding.name for encoding in self._values.encodings]
        if not self._models:
            return FeatureExplanation({}, ())
        return explain_decisions(names, self._models, self._values.log.bins, self._allowed, 0.02 * self._temperature)

    def build_policy(self, mixture: Mixture) -> FeaturePolicy:
        """The policy to deploy. Its `baseline` is the estimated baseline."""
        policy = FeaturePolicy(
            self._spaces,
            self._policy_encodings,
            tuple(self._models),
            self._baseline_model,
            self._values.pooled_model,
            self._opened,
            self._temperature,
            mixture,
            self.explanation,
        )
        baseline = dataclasses.replace(policy, value_models=(), mixture=Mixture(step=0.0, default=mixture.default))
        return dataclasses.replace(policy, baseline=baseline)

    def list_used_columns(self) -> list[str]:
        """Return the features on which the proposal depends or, if there are none, those of the baseline."""
        names = [encoding.name for encoding in self._values.encodings]
        used = [name for name in names if name not in self.explanation.ignored_columns]
        return used or [names[column] for column in sorted(self._baseline_model.columns) if column < len(names)]

    def summarize_policy(self, probabilities: Array) -> dict[str, Any]:
        """Return the fields of `Findings` that describe the policy `probabilities[row, action]`."""
        moved = float(np.abs(probabilities - self.baseline).sum(axis=1).mean() / 2)
        return {
            "columns": ", ".join(self._values.problem.rows.feature_names),
            "moved": moved,
            "changed_segments": 0,
            "changes": [],
            "unsettled_segments": 0,
            "unsettled_traffic": 0.0,
            "data_factor": None,
            "varied": bool((np.count_nonzero(self._pooled, axis=1) > 1).mean() > 0.01),
            "important_columns": list(self.explanation.important_columns) if moved > 1e-9 else [],
            "ignored_columns": list(self.explanation.ignored_columns) if moved > 1e-9 else [],
        }

    @cached_property
    def _policy_encodings(self) -> tuple[ColumnEncoding, ...]:
        """The encodings, without the check for unseen values where new values are routine and change no decision."""
        log, encodings = self._values.log, []
        is_latest = (log.bins[-1] == log.bins[-1, self._values.problem.periods.argmax()]) & (np.ptp(log.bins[-1]) > 0)
        used = self._baseline_model.columns.union(self._values.pooled_model.columns, *(m.columns for m in self._models))
        for column, encoding in enumerate(self._values.encodings):
            is_new = np.bincount(log.bins[column, ~is_latest], minlength=encoding.bin_count) == 0
            is_trending = is_new[log.bins[column, is_latest]].sum() > 0.01 * is_latest.sum()
            if encoding.name not in self.explanation.important_columns:
                if is_trending or encoding.kind == "date" or len(encoding.levels) > MAX_BIN_COUNT:
                    levels = encoding.levels if column in used else ()
                    encoding = msgspec.structs.replace(encoding, is_checked=False, levels=levels)
            elif is_trending and encoding.bounds:
                low, high = encoding.bounds
                encoding = msgspec.structs.replace(encoding, bounds=(2 * low - high, 2 * high - low))
            encodings.append(encoding)
        return tuple(encodings)


def _encode_log(problem: OfflineProblem, names: Names) -> tuple[list[ColumnEncoding], BinnedLog]:
    """Bin the features, and the time period as a last column."""
    rows = problem.rows
    assert rows.columns is not None
    columns = [*map(rows.columns.get_column, dict.fromkeys(names)), pl.Series(problem.periods).cast(pl.String)]
    encodings = [fit_encoding(series) for series in columns]
    bins = np.array([encoding.encode_column(series)[0] for encoding, series in zip(encodings, columns, strict=True)])
    dictionaries = [
        build_dictionary(index, encoding, bins[index], series)
        for index, (encoding, series) in enumerate(zip(encodings, columns, strict=True))
    ]
    return encodings[:-1], BinnedLog(
        dictionaries,
        bins,
        rows.action.astype(np.intp),
        rows.shape[1],
        rows.reward,
        rows.terminated,
        rows.successor,
        problem.weights,
        rows.start_weight > 0,
        problem.discount,
    )


def _check_leaks(problem: OfflineProblem, encodings: list[ColumnEncoding], log: BinnedLog, action_names: Names) -> None:
    is_checked = problem.rows.propensity > 0
    linked = np.flatnonzero(log.successors >= 0)
    if len(linked) and np.mean(log.actions[linked] == log.actions[log.successors[linked]]) > 0.999:
        is_checked &= log.is_start  # the action is drawn once for each episode, so it may affect later rows' features
    if is_checked.any():
        propensities, clusters = problem.rows.propensity[is_checked], problem.clusters[is_checked]
        bins = log.bins[:-1].compress(is_checked, axis=1)
        require_balance(encodings, bins, log.actions[is_checked], propensities, clusters, action_names)
