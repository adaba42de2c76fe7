"""The doubly robust evaluator of `update` and `assess` (double reinforcement learning; Kallus and Uehara, 2020).

    Ĵ(π) = Σ_starts p · V(s₀) + Σ_rows w · δ
    δ = r + γ V(s') − Q(s, a)
    w = d^π(s) π(a|s) / (n · d^log(s) μ(a|s, t))

Each row is scored with the policy that was fitted without its fold. docs/methods.md derives the interval.
"""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from tiderl._base.arrays import Array
from tiderl.offline.estimates import Z_95, ScalarEstimate
from tiderl.offline.markov import MultiStepCheck
from tiderl.offline.problem import OfflineProblem, divide
from tiderl.offline.score import PolicyScore, PolicyScorer


class PolicyEstimate(NamedTuple):
    """A policy's value, and its lift over the estimated baseline, in the world that the log shows on average."""

    value: ScalarEstimate
    lift: ScalarEstimate
    model_lift: float  # by the fitted V alone
    score: PolicyScore
    violates_markov: bool  # whether multi-step returns have corrected these figures

    @property
    def effective_sample_size(self) -> float:
        """(Σw)² / Σw²."""
        return float(divide(self.score.weights.sum() ** 2, self.score.weights @ self.score.weights))


class DoublyRobustEvaluator:
    """Estimates the value of policies, and their lift over the baseline on the same rows."""

    def __init__(self, problem: OfflineProblem, scorer: PolicyScorer) -> None:
        self.problem = problem
        self.scorer = scorer
        self._row_variances = divide(scorer.noise_variances, problem.rows.weight)
        self._check = MultiStepCheck(problem, scorer.period_effects, scorer.baseline_score)

    def evaluate_policy(self, policies: Array, posterior_lift: float = math.inf) -> PolicyEstimate:
        """Evaluate `policies[fold, context, action]`.

        Adaptively collected rows bias the score upwards: an action that was dropped after a low sample mean gets no
        rows to correct it. They do not bias a posterior mean, so the lift moves towards a lower `posterior_lift`.
        """
        score = self.scorer.score_policy(policies)
        value = self._estimate_difference(score, None)
        lift = self._estimate_difference(score, self.scorer.baseline_score)
        weight = min(self.problem.hyperparameters.adaptive_correction * self.problem.adaptive_fraction, 1)
        bias = weight * max(lift.mean - posterior_lift, 0)
        value, lift = value.add_independent(-bias), lift.add_independent(-bias)
        model_lift = self.problem.start_probabilities @ (score.start_values - self.scorer.baseline_score.start_values)
        lift_correction = self._check.compute_lift_correction(score)
        value_correction = self._check.baseline_correction
        if lift_correction is not None:
            value = value.add_correlated(*lift_correction)
            lift = lift.add_correlated(*lift_correction)
        elif value_correction is not None:
            # The returns are too noisy to correct the lift, but it may be off in the same proportion as the value.
            error = lift.mean * min(float(divide(abs(value_correction.mean), self.scale)), 1)
            value, lift = value.add_independent(0, error), lift.add_independent(0, error)
        if value_correction is not None:
            value = value.add_correlated(*value_correction)
        is_violated = lift_correction is not None or value_correction is not None
        return PolicyEstimate(value, lift, float(model_lift), score, is_violated)

    def measure_distance(self, first: PolicyEstimate, second: PolicyEstimate) -> float:
        """Return the mean total variation distance between two policies, over the logged states."""
        differences = first.score.action_ratios - second.score.action_ratios
        # Only the probability that leaves logged actions can be seen, so take the larger direction.
        weights = self.problem.rows.weight
        return min(float((weights @ np.abs(differences) + abs(weights @ differences)) / weights.sum() / 2), 1.0)

    @cached_property
    def baseline(self) -> PolicyEstimate:
        """The estimate for the baseline itself."""
        score = self.scorer.baseline_score
        correction = self._check.baseline_correction
        value = self._estimate_difference(score, None).add_correlated(*correction or ())
        return PolicyEstimate(value, ScalarEstimate(0.0, 0.0), 0.0, score, correction is not None)

    @property
    def separates_time_from_age(self) -> bool:
        """Whether differences between deployments can be told from those between young and old episodes."""
        return self._check.is_staggered or not self.baseline.violates_markov

    @cached_property
    def horizon(self) -> float:
        """The baseline's expected discounted number of steps."""
        return max(float(self.scorer.baseline_score.weights.sum()), 1.0)

    @cached_property
    def scale(self) -> float:
        """What `risk` is a share of: the size of the baseline's value, kept in proportion to the return's spread.

        A value near 0 would allow no risk at all, and one that is mostly an arbitrary offset would allow any.
        """
        variances = self.scorer.noise_variances + self.scorer.baseline_advantages**2
        spread = math.sqrt(np.abs(self.scorer.baseline_score.weights) @ variances)
        size = abs(self.baseline.value.mean)
        if spread <= 1e-8 * size:
            return size
        low, high = self.problem.hyperparameters.scale_bounds
        return float(np.clip(size, low * spread, high * spread * math.sqrt(self.horizon)))

    def _estimate_difference(self, score: PolicyScore, reference: PolicyScore | None) -> ScalarEstimate:
        """Estimate Ĵ of `score`, minus that of `reference`."""
        problem = self.problem
        start_values, weights, _, deviations, _, model_errors, _ = score
        terms = weights * score.td_errors
        if reference is not None:
            terms -= reference.weights * reference.td_errors
            start_values = start_values - reference.start_values
            weights = weights - reference.weights
            deviations = deviations - reference.fold_deviations
            model_errors = model_errors - reference.model_errors
        start_mean = problem.start_probabilities @ start_values
        start_terms = problem.start_probabilities * (start_values - start_mean)
        correction = terms.sum()

        # The larger of two variances counts: across clusters, and of independent rows with the pooled noise.
        row_variances = weights**2 * self._row_variances
        cluster_variances = np.bincount(problem.clusters, row_variances)
        independent = cluster_variances.sum()
        influence = np.bincount(problem.clusters, terms) - divide(correction, independent) * cluster_variances
        influence += np.bincount(problem.clusters[problem.start_rows], start_terms, len(influence))
        freedom = float(divide(1, np.square(divide(cluster_variances, independent)).sum())) - 1
        freedom = max(freedom, min(problem.hyperparameters.min_freedom, len(influence) - 1), 1)
        clustered = influence @ influence * (1 + 1 / freedom) * (stdtrit(freedom, 0.975) / Z_95) ** 2
        # A rare pair may have no row in the folds that take it, so the mean policy's weights count too.
        independent = max(independent, (weights - deviations) ** 2 @ self._row_variances)
        variance = max(clustered, independent + start_terms @ divide(start_terms, problem.start_counts))

        # Each fold's noise also moves the fits that the other folds score. The jackknife bounds that covariance
        # (Efron and Stein, 1981), and it can at most double the variance.
        covariance = (problem.fold_count - 1) * (deviations**2 @ self._row_variances)
        variance *= 1 + min(float(divide(covariance, independent)), problem.hyperparameters.max_fold_covariance)
        return ScalarEstimate(float(start_mean + correction), math.sqrt(variance + model_errors @ model_errors))
