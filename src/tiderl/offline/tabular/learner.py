"""The `PolicyLearner` for discrete states."""

import copy
import dataclasses
from functools import cached_property

import numpy as np
from scipy.special import ndtr

from tiderl._base.arrays import Array
from tiderl.core.model.table import renumber_keys
from tiderl.core.policy.distributions import mask_actions
from tiderl.offline.estimates import ScalarEstimate
from tiderl.offline.learner import Mixture
from tiderl.offline.problem import OfflineProblem, compute_group_means
from tiderl.offline.response import compute_recency_weights
from tiderl.offline.tabular.baseline import Baseline
from tiderl.offline.tabular.counts import Moments, OutcomeCounts, Outcomes, count_outcomes
from tiderl.offline.tabular.model import PolicyValues
from tiderl.offline.tabular.periods import PeriodModel
from tiderl.offline.tabular.proposal import PosteriorFit, compute_standardized_gaps
from tiderl.offline.tabular.shrinkage import PairFeatures, estimate_noise, shrink_action_values

_PERIOD_ITERATIONS = 6
_MIN_BASELINE_PROBABILITY = 0.003  # in the tie-break of `compute_scores`


class TabularLearner:
    """Fits one posterior without each fold, and one on all rows for the exploration policy and the reports.

    Args:
        problem: The rows.
        baseline: The policy that was in place.
        column_codes: `[state, column]`: the index of the state's value in each of its columns.
        action_mask: `[state, action]`: False where an action is forbidden.
        opened: `[state, action]`: the actions that may be taken without data.
        target: `[state, action]`: the policy to assess. With None, the learner proposes one.

    Attributes:
        candidates: `[state, action]`: the actions that a proposal may take.
        empirical: The model of all rows.
        old_data_weight: The weight of the oldest rows, which is below 1 if the actions' effects have changed.
    """

    def __init__(
        self,
        problem: OfflineProblem,
        baseline: Baseline,
        column_codes: Array,
        action_mask: Array,
        opened: Array | bool = False,
        target: Array | None = None,
    ) -> None:
        rows = problem.rows
        self.problem = problem
        self.settings = problem.hyperparameters
        self._neutral_settings = dataclasses.replace(self.settings, baseline_trust=0)
        self.baseline_estimate = baseline
        self.baseline = baseline.policy
        self.action_mask = action_mask
        self._anchor = mask_actions(self.baseline, action_mask, problem.pair_counts.sum(axis=0))
        self.candidates = action_mask & ((problem.pair_counts > 0) | (self._anchor > 1e-9) | opened)
        self.start = np.bincount(rows.state[problem.start_rows], problem.start_probabilities, rows.shape[0])
        self._features = PairFeatures.from_baseline(self.baseline, column_codes)
        self.importance = _compute_importance_weights(problem)
        self.weights = problem.weights * self.importance

        outcomes = Outcomes.from_problem(problem)
        targets = rows.reward
        self.old_data_weight = 1.0
        if problem.periods.any():  # a first fit gives the V by which a change in the transitions counts
            (pooled,) = count_outcomes(problem, outcomes, rows.reward, self.weights, 0)
            values = PosteriorFit(pooled, self._features, self.settings).model.compute_values(self.baseline)
            targets = targets + (outcomes.continuation * values[outcomes.next_state])[outcomes.row_outcome]
            moments = pooled.compute_target_moments(values)
            noise = estimate_noise(pooled.visits, moments, self.settings)[0]
            recency = compute_recency_weights(problem, targets, noise)
            self.old_data_weight = float(recency.min())
            if self.old_data_weight < 1:
                self.weights = self.weights * recency[rows.deployment]
        self.periods = PeriodModel(problem, self.weights, targets)
        if problem.periods.any() and problem.adaptive_fraction > 0:
            self._refit_period_effects(targets, moments.squares)
        self.period_effects = self.periods.effects[self.periods.cells]
        self.rewards = rows.reward - self.period_effects
        self.empirical, *training = count_outcomes(
            problem, outcomes, self.rewards, self.weights, problem.fold_count * (target is None)
        )
        self._fits = [self._fit_fold(each) for each in training]
        focus = self.propose(0.0).mean(axis=0) if target is None else target
        self.fit = PosteriorFit(self.empirical, self._features, self._neutral_settings)
        for _ in range(3):
            self.fit.refit(focus)

    def propose(self, prices: Array | float) -> Array:
        """Return the policies `[fold, state, action]`. A fold with nothing to learn from keeps the baseline."""
        return np.array(
            [
                self._anchor if fit is None else fit.choose_policy(self._anchor, self.candidates, prices)
                for fit in self._fits
            ]
        )

    def compute_scores(self) -> tuple[Array, float]:
        """Return the pessimistic action values `[fold, state, action]`, with near ties broken by the baseline."""
        posteriors = [(fit or self.fit).posterior for fit in self._fits]
        scores = np.array([each.mean - self.settings.pessimism * each.std for each in posteriors])
        typical_std = np.average(self.fit.posterior.std, weights=self.empirical.visits)
        temperature = max(self.settings.tie_gap * typical_std, 1e-4 * np.ptp(scores, axis=2).mean()) or 1.0
        scores += temperature * np.log(self._anchor + _MIN_BASELINE_PROBABILITY)
        return np.where(self.candidates, scores, -np.inf), float(temperature)

    def replan(self, prices: Array | float) -> None:
        """Repeat each fold's policy iteration with `prices[action]` as a cost in every later step."""
        self._fits = list(map(copy.copy, self._fits))  # a copy of this learner keeps its own
        for fit in filter(None, self._fits):
            fit.iterate_policy(self._anchor, self.candidates, prices)

    def compute_occupancy(self, policies: Array) -> Array:
        """Return the expected discounted visits `[state]` under the mean of `policies[fold, state, action]`."""
        return self.fit.model.evaluate_policy(policies.mean(axis=0), self.start).state_occupancy

    def build_policy(self, mixture: Mixture) -> Array:
        """Return the probabilities `[state, action]`."""
        proposal = self.propose(mixture.prices).mean(axis=0)
        policy = mixture.combine(proposal, self.baseline, self.exploration_policy, self.action_mask)
        policy = np.where(policy > 1e-9, policy, 0)
        return policy / policy.sum(axis=1, keepdims=True)

    @cached_property
    def exploration_policy(self) -> Array:
        """In proportion to each action's probability of beating the best one. An untried action has every chance."""
        visits = self.empirical.visits
        weights = (
            np.where(visits == 0, 0.5, self.rival_probabilities + self.settings.min_exploration_weight)
            * self.candidates
        )
        return np.where(visits.any(axis=1, keepdims=True), weights / weights.sum(axis=1, keepdims=True), self._anchor)

    @cached_property
    def rival_probabilities(self) -> Array:
        """The posterior probability that each candidate beats its state's best action, which itself gets 0.5."""
        return ndtr(-compute_standardized_gaps(self.fit.posterior.mean, self.fit.posterior, self.candidates))

    @cached_property
    def baseline_values(self) -> PolicyValues:
        """The baseline in the model of all rows."""
        return self.fit.model.evaluate_policy(self.baseline, self.start)

    def estimate_in_sample_lift(self, policies: Array) -> ScalarEstimate:
        """Return the lift that the posterior itself expects. It is overconfident, since its prior was fitted."""
        policy = policies.mean(axis=0)
        values, _, occupancy = self.fit.model.evaluate_policy(policy, self.start)
        moved = occupancy[:, None] * (policy - self.baseline)
        untried = self.compute_unsupported_errors(moved * (self.baseline == 0))
        variance = self.fit.posterior.compute_variance(moved) + untried @ untried
        return ScalarEstimate(float(self.start @ (values - self.baseline_values.values)), float(np.sqrt(variance)))

    def compute_unsupported_errors(self, occupancy: Array) -> Array:
        """Return `[action]`: the error from visits to pairs without data.

        An action may be bad in all states at once.
        """
        visits = self.empirical.visits
        stakes = np.where(self.baseline > 0, self.fit.posterior.std, self._untried_stake)
        return (occupancy * stakes * (visits == 0)).sum(axis=0)

    @cached_property
    def _untried_stake(self) -> float:
        """What an action that the baseline never takes may cost: the root mean square of the rewards."""
        visits, rewards = self.empirical.visits, self.empirical.rewards
        return float(np.sqrt((visits * rewards.mean**2 + rewards.squares).sum() / visits.sum()))

    def _refit_period_effects(self, targets: Array, squares: Array) -> None:
        """Refit τ against the shrunk action values, by expectation maximization.

        Later periods favor the pairs with high sample means. With free means, their regression would be taken for τ.
        """
        periods = self.periods
        shape = self.baseline.shape
        means = compute_group_means(periods.cells, targets, self.weights)
        visits = np.bincount(periods.pairs, periods.counts, self.baseline.size).reshape(shape)
        variances = None
        for _ in range(_PERIOD_ITERATIONS):
            adjusted = means - periods.effects
            pair_means = compute_group_means(periods.pairs, adjusted, periods.counts, visits.size).reshape(shape)
            posterior = shrink_action_values(
                visits, Moments(pair_means, squares), self._features, self._neutral_settings, variances
            )
            variances = posterior.prior_variances
            residuals = adjusted - posterior.mean.ravel()[periods.pairs]
            periods.effects += compute_group_means(periods.periods, residuals, periods.counts)[periods.periods]
            periods.effects -= np.average(periods.effects, weights=periods.counts)

    def _fit_fold(self, empirical: OutcomeCounts) -> PosteriorFit | None:
        if not empirical.counts[empirical.outcomes.continuation < 1].any():  # its values would be infinite
            return None
        fit = PosteriorFit(empirical, self._features, self.settings)
        fit.iterate_policy(self._anchor, self.candidates)
        return fit


def _compute_importance_weights(problem: OfflineProblem) -> Array:
    """Return `[row]`: the inverse of the logged propensity, normalized within each pair, deployment and holdout group.

    The weights sum to the group's effective sample size. They are 1 if the propensity depends on the state alone.
    """
    rows = problem.rows
    if not problem.has_propensities:
        return np.ones(1)
    group_count = 2 * (int(rows.deployment.max()) + 1)
    keys = problem.pairs * group_count + 2 * rows.deployment + (rows.holdout == 1)
    groups = renumber_keys(keys, rows.shape[0] * rows.shape[1] * group_count)[1]
    inverses = 1 / np.where(rows.propensity > 0, rows.propensity, 1)
    return inverses * (np.bincount(groups, inverses) / np.bincount(groups, inverses**2))[groups]
