"""The doubly robust score from a `ValueModel`, which predicts row by row from raw feature columns."""

import numpy as np

from tiderl._base.arrays import Array
from tiderl.offline.learner import ValueModel
from tiderl.offline.problem import OfflineProblem, compute_group_means, divide
from tiderl.offline.score import PolicyScore

_MIN_PROPENSITY = 1e-3  # an action that is estimated to be rarer than this has no support


class RowScorer:
    """A `PolicyScorer`. `contexts[row]` indexes the context axis of the policies. `baseline` is `[row, action]`.

    `is_baseline_given` says whether `baseline` is exact. Otherwise the baseline is the rule that logged the baseline
    rows, and it is scored on those rows with an action ratio of 1.
    """

    def __init__(
        self, problem: OfflineProblem, model: ValueModel, contexts: Array, baseline: Array, is_baseline_given: bool
    ) -> None:
        rows = problem.rows
        self._problem = problem
        self._model = model
        self._contexts = contexts
        self._rows = np.arange(len(contexts))
        self._weights = problem.weights * (rows.terminated | (rows.successor >= 0))
        self._weights = self._weights / self._weights.sum()
        estimated = np.maximum(model.behavior[self._rows, rows.action], _MIN_PROPENSITY)
        self._propensities = np.where(rows.propensity > 0, rows.propensity, estimated)
        self.baseline_error = 0.0
        policies = np.broadcast_to(baseline, (problem.fold_count, *baseline.shape))
        score, self.period_effects, self.baseline_advantages, state_ratios = self._compute_score(policies)
        squares = compute_group_means(rows.action, score.td_errors**2, self._weights, rows.shape[1])
        self.noise_variances = np.maximum(squares, np.median(squares))[rows.action]
        if not is_baseline_given:
            is_own = problem.is_baseline_row
            own_weights = self._weights * is_own * state_ratios / (self._weights @ is_own)
            error = float(np.linalg.norm(own_weights * self.baseline_advantages))
            if is_own.all():
                # The logged actions' advantages are what the real rule earns above its estimate.
                score = score._replace(
                    start_values=score.start_values + own_weights @ self.baseline_advantages,
                    weights=own_weights,
                    action_ratios=np.ones(len(is_own)),
                    model_errors=np.append(score.model_errors[:-1], error),
                )
            else:
                self.baseline_error = error
        self.baseline_score = score

    def score_policy(self, policies: Array) -> PolicyScore:
        """Score `policies[fold, context, action]`."""
        return self._compute_score(policies.take(self._contexts, axis=1))[0]

    def _compute_score(self, policies: Array) -> tuple[PolicyScore, Array, Array, Array]:
        """The score, and each row's period effect, advantage and state ratio."""
        problem = self._problem
        rows = problem.rows
        action_values, state_ratios = self._model.predict(policies)
        policy = policies[self._model.folds, self._rows]
        values = (policy * action_values).sum(axis=1)
        logged_values = action_values[self._rows, rows.action]
        td_errors = rows.reward + problem.continuation * values[rows.successor] - logged_values
        effects = compute_group_means(problem.periods, td_errors, self._weights)[problem.periods]
        effects -= self._weights @ td_errors
        ratios = policy[self._rows, rows.action] / self._propensities
        mean_ratios = policies[:, self._rows, rows.action].mean(axis=0) / self._propensities
        visits = self._weights * state_ratios
        unsupported = visits @ (policy * (self._model.behavior < _MIN_PROPENSITY))
        stake = max(float(np.std(rows.reward)), abs(float(np.mean(rows.reward))))
        score = PolicyScore(
            start_values=values[problem.start_rows],
            weights=visits * ratios,
            td_errors=td_errors - effects,
            fold_deviations=visits * (ratios - mean_ratios),
            action_ratios=ratios,
            model_errors=np.append(stake * unsupported, 0),  # the last entry is that of the estimated baseline
            support=float(1 - divide(unsupported.sum(), visits.sum())),
        )
        return score, effects, logged_values - values, state_ratios
