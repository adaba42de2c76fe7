"""Move the evaluator's estimates from the world that the log shows on average to today's, and to the adapted one."""

from typing import NamedTuple

import numpy as np

from tiderl._base.arrays import Array
from tiderl.offline.estimates import NormalMixture, ScalarEstimate
from tiderl.offline.evaluation import DoublyRobustEvaluator, PolicyEstimate
from tiderl.offline.problem import divide
from tiderl.offline.response import ResponseModel

_MIN_UNIT = 0.02  # of the value of a step: at a stable point the actions are tied, but the world may still respond
_MIN_DISTANCE = 0.1  # in the action shares
_NO_CHANGE = NormalMixture(np.ones(1), np.zeros(1), np.zeros(1))


class PolicyForecast(NamedTuple):
    """What is reported. The lifts are over the user's real rule, so they count the error of an estimated baseline."""

    value: ScalarEstimate  # once the world has adapted to the policy
    lift: ScalarEstimate  # of that, over the baseline in the world that has adapted to the baseline
    immediate_lift: ScalarEstimate  # with both policies in today's world


class Forecaster:
    """Holds the response model, which is None with one deployment.

    Args:
        evaluator: The evaluator.
        focus: The estimate of a policy like those to be forecast. It sets the scale of the response's prior.
    """

    def __init__(self, evaluator: DoublyRobustEvaluator, focus: PolicyEstimate) -> None:
        problem = evaluator.problem
        scorer = evaluator.scorer
        baseline = scorer.baseline_score
        self._evaluator = evaluator
        self.deployment_count = problem.deployment_count
        self.response = None
        deployments = problem.rows.deployment - problem.rows.deployment.min()
        if not deployments.any() or not evaluator.separates_time_from_age or not evaluator.scale:
            return
        uses = [
            np.bincount(problem.rows.action, each.weights, problem.rows.shape[1]) for each in (focus.score, baseline)
        ]
        distance = max(float(np.linalg.norm(_normalize(uses[0]) - _normalize(uses[1]))), _MIN_DISTANCE)
        unit = max(abs(focus.lift.mean) / distance, _MIN_UNIT * evaluator.scale) / evaluator.horizon
        targets = baseline.td_errors + scorer.period_effects
        self.response = ResponseModel(problem, targets, scorer.noise_variances, unit)
        self.baseline_weights = self.response.sum_weights(baseline.weights)
        self._last_complete = np.flatnonzero(np.bincount(deployments, problem.weights))[-1]
        # The world adapts to the shares of the rows, which differ from the discounted ones where episodes age.
        first_weights = (deployments == 0) * problem.rows.weight * baseline.action_ratios
        self._baseline_shares = _normalize(self.response.sum_weights(first_weights).sum(axis=0))

    def sum_weights(self, estimate: PolicyEstimate) -> Array:
        """Reduce a policy to what `predict_changes` needs. It is close to linear in the policy."""
        return np.zeros(0) if self.response is None else self.response.sum_weights(estimate.score.weights)

    def predict_shares(self, weights: Array) -> Array:
        """Return the action shares that the world would adapt to."""
        new, old = (_normalize(each.sum(axis=-2)) for each in (weights, self.baseline_weights))
        return _normalize((self._baseline_shares + new - old).clip(0))

    def measure_extrapolation(self, weights: Array) -> Array:
        """Return how far any action's share lies outside the range of the deployments whose outcomes are known."""
        if self.response is None:
            return np.zeros(len(weights))
        shares = self.predict_shares(weights)
        tried = np.vstack([self._baseline_shares, self.response.shares[: self._last_complete + 1]])
        return np.abs(shares - shares.clip(tried.min(axis=0), tried.max(axis=0))).max(axis=-1)

    def predict_changes(self, weights: Array) -> tuple[NormalMixture, NormalMixture]:
        """Return what the lasting lift and the immediate lift add to the evaluator's."""
        if self.response is None:
            return _NO_CHANGE, _NO_CHANGE
        lasting = [(weights, self.predict_shares(weights)), (-self.baseline_weights, self._baseline_shares)]
        immediate = [(weights - self.baseline_weights, None)]
        return self.response.predict_change(lasting), self.response.predict_change(immediate)

    def compute_prices(self) -> Array | float:
        """Return the response's marginal cost of each action, halfway from the baseline's shares to the newest ones."""
        if self.response is None or not self.response.has_changed:
            return 0.0
        shares = (self._baseline_shares + self.response.shares[-1]) / 2
        return self.response.compute_prices(shares)

    def forecast_policy(self, estimate: PolicyEstimate) -> PolicyForecast:
        """Add the response and the baseline's error to an estimate."""
        weights = self.sum_weights(estimate)
        lift = estimate.lift.add_independent(0, self._evaluator.scorer.baseline_error)
        value = estimate.value
        if self.response is not None:
            change = self.response.predict_change([(weights, self.predict_shares(weights))])
            value = change.add_independent(*value).to_estimate()
        lifts = [change.add_independent(*lift).to_estimate() for change in self.predict_changes(weights)]
        rounding = 1e-8 * self._evaluator.scale
        return PolicyForecast(
            value, *(each if sum(map(abs, each)) > rounding else ScalarEstimate(0.0, 0.0) for each in lifts)
        )


def _normalize(shares: Array) -> Array:
    return divide(shares, shares.sum(axis=-1, keepdims=True))
