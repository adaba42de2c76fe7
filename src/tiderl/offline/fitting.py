"""From a history's rows and the user's rules to a learner and an evaluator. `update` and `assess` both start here."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tiderl._base.arrays import Array
from tiderl._base.progress import show_progress
from tiderl.core.model.spaces import Spaces
from tiderl.core.policy.columnar import ColumnPolicy
from tiderl.data.linked_rows import LinkedRows
from tiderl.data.logged.history import DeploymentHistory
from tiderl.data.logged.labels import LabelSet
from tiderl.offline.evaluation import DoublyRobustEvaluator
from tiderl.offline.problem import OfflineProblem
from tiderl.offline.row_scorer import RowScorer
from tiderl.offline.rules import ActionTable, encode_state_columns, extend_labels
from tiderl.offline.tabular.baseline import Baseline, estimate_baseline
from tiderl.offline.tabular.learner import TabularLearner
from tiderl.offline.tabular.scorer import TabularScorer
lazy from tiderl.offline.features.learner import FeatureLearner, FeatureValueModel
lazy from tiderl.offline.features.propensity import predict_propensities
lazy from tiderl.offline.features.table_rules import evaluate_table_rule


class LabeledRows(NamedTuple):
    """A history's rows, among labels that also hold the states and actions which only the user's rules name."""

    rows: LinkedRows
    labels: LabelSet
    spaces: Spaces
    column_codes: Array  # [state, column]: the index of the state's value in each of its columns
    is_cost: bool

    @staticmethod
    def from_history(history: DeploymentHistory, entry_count: int, rules: Sequence[ActionTable | None]) -> LabeledRows:
        """Link the rows of the first `entry_count` entries."""
        labels = extend_labels(history.labels, [rule for rule in rules if rule is not None], history.schema)
        rows = dataclasses.replace(history.build_rows(0, entry_count), shape=labels.shape)
        spaces = history.schema.build_spaces(labels)
        return LabeledRows(rows, labels, spaces, encode_state_columns(labels), history.schema.costs)

    @property
    def is_row_policy(self) -> bool:
        """Whether the policy is a function of the features, since the log has no state."""
        return bool(self.rows.feature_names) and not self.spaces.columns

    def evaluate_rule(self, name: str, rule: Any) -> Array:
        """Return the probabilities `[row, action]` of an `ActionTable`, or of a rule that passes `is_table_rule`."""
        if isinstance(rule, ActionTable):
            return rule.to_probabilities(self.labels)[self.rows.state]
        assert self.rows.columns is not None
        return evaluate_table_rule(name, rule, self.rows.columns, self.spaces)

    def estimate_baseline(self, problem: OfflineProblem, given: ActionTable | None) -> Baseline:
        """Return the given baseline, and the logged one where that has no rule."""
        probabilities = np.zeros(self.labels.shape) if given is None else given.to_probabilities(self.labels)
        return estimate_baseline(problem, probabilities, self.column_codes)


def is_table_rule(rule: Any, history: DeploymentHistory) -> bool:
    """Return whether `rule` is a function of the raw table, and not of the state."""
    schema = history.schema
    return bool(schema.feature_names) and (
        isinstance(rule, ColumnPolicy) or (callable(rule) and not schema.state_columns)
    )


def fit_tabular(
    problem: OfflineProblem,
    baseline: Baseline,
    column_codes: Array,
    *,
    action_mask: Array | bool = True,
    opened: Array | bool = False,
    target: Array | None = None,
) -> tuple[TabularLearner, DoublyRobustEvaluator]:
    """Cross-fit the tabular model. The arguments are those of `TabularLearner`."""
    action_mask = np.broadcast_to(action_mask, problem.rows.shape)
    learner = TabularLearner(problem, baseline, column_codes, action_mask, opened, target)
    return learner, DoublyRobustEvaluator(problem, TabularScorer(learner))


def build_row_evaluator(values: FeatureValueModel, contexts: Array, given: Array | None) -> DoublyRobustEvaluator:
    """Evaluate on the features. The baseline is estimated where `given[row, action]` is None or a row of zeros."""
    baseline = predict_propensities(values.baseline_model, values.log.bins)
    is_given = np.zeros(len(baseline), bool)
    if given is not None:
        is_given = given.any(axis=1)
        baseline[is_given] = given[is_given]
    return DoublyRobustEvaluator(
        values.problem, RowScorer(values.problem, values, contexts, baseline, bool(is_given.all()))
    )


class LearnerFit(NamedTuple):
    """A learner and its evaluator. Without a complete transition there is no evaluator, and no tabular learner."""

    learner: TabularLearner | FeatureLearner | None
    evaluator: DoublyRobustEvaluator | None
    baseline: Baseline


def fit_learner(
    problem: OfflineProblem, log: LabeledRows, given_baseline: Any, opened: Array, action_mask: Array | bool = True
) -> LearnerFit:
    """Cross-fit a policy of the state or, without one, of the features. Any features serve the evaluation.

    Args:
        given_baseline: None, or a rule that `LabeledRows.evaluate_rule` takes.
        opened: `[state, action]`: the actions that may be tried without data.
        action_mask: `[context, action]`: False where an action is forbidden.
    """
    baseline = log.estimate_baseline(problem, given_baseline if isinstance(given_baseline, ActionTable) else None)
    has_transitions = problem.weights.any()
    learner: TabularLearner | FeatureLearner | None = None
    evaluator = None
    if has_transitions and not log.is_row_policy:
        learner, evaluator = fit_tabular(problem, baseline, log.column_codes, action_mask=action_mask, opened=opened)
    if log.rows.feature_names:
        given = None if given_baseline is None else log.evaluate_rule("baseline", given_baseline)
        contexts = log.rows.state
        with show_progress("Fitting the features") as progress:
            values = FeatureValueModel(problem, log.spaces, lambda fraction: progress(0.6 * fraction))
            if log.is_row_policy:
                contexts = np.arange(len(log.rows))
                learner = FeatureLearner(
                    values, log.spaces, given, opened[0], action_mask, lambda fraction: progress(0.6 + 0.4 * fraction)
                )
            elif learner is not None:
                values.refine_basis(learner.propose(0.0)[:, contexts])
        evaluator = build_row_evaluator(values, contexts, given) if has_transitions else None
    return LearnerFit(learner, evaluator, baseline)
