"""Check the Markov assumption against the episodes' own returns, and correct the estimate where it fails.

The n-step estimator weighs a row by the state ratio n steps earlier and the action ratios π/μ since then (Yuan et al.,
2021). n = 0 is the evaluator's own estimate. As n grows it becomes the step-wise doubly robust estimator (Jiang and Li,
2016), which needs no Markov state. If the state is Markov all have the same mean, so they give a Hausman test.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, stdtrit

from tiderl._base.arrays import Array
from tiderl.offline.estimates import Z_95, ScalarEstimate
from tiderl.offline.problem import OfflineProblem, compute_group_means, divide
from tiderl.offline.score import PolicyScore

_MAX_ROWS = 60_000  # more would only find violations too small to matter
_MAX_DOUBLINGS = 9  # of n


class _Difference(NamedTuple):
    """An n-step estimate minus the 0-step one."""

    by_cluster: Array
    is_reliable: bool  # whether enough rows keep a weight


class MultiStepCheck:
    """Runs on a sample of whole clusters.

    Attributes:
        is_staggered: Whether episodes start in several deployments, so that a deployment's mean δ is no effect of age.
        baseline_correction: What the returns add to the baseline's value, or None if they agree with the model.
    """

    def __init__(self, problem: OfflineProblem, period_effects: Array, baseline: PolicyScore) -> None:
        rows = problem.rows
        self._problem = problem
        starts = np.bincount(rows.deployment[problem.start_rows], problem.start_probabilities)
        self.is_staggered = bool(1 - starts.max() > problem.hyperparameters.min_late_start_fraction)
        has_successor = rows.successor >= 0
        linked_clusters = np.flatnonzero(np.bincount(problem.clusters, has_successor))
        # Episodes of one row belong to the sample too, unless they stand for aggregated rows.
        is_eligible = np.bincount(problem.clusters, rows.weight != 1) == 0
        stride = math.ceil(np.count_nonzero(is_eligible[problem.clusters]) / _MAX_ROWS)
        chosen = np.flatnonzero(is_eligible)[:: max(stride, 1)] if len(linked_clusters) else linked_clusters
        numbers = np.full(len(is_eligible), -1)
        numbers[chosen] = np.arange(len(chosen))
        self._rows = np.flatnonzero(numbers[problem.clusters] >= 0)
        self._baseline: list[_Difference] = []
        self.baseline_correction = None
        if len(chosen) < 2:
            return
        self._clusters = numbers[problem.clusters[self._rows]]
        self._weights = problem.weights[self._rows]
        self._pairs = problem.pairs[self._rows]
        self._pair_weights = np.bincount(self._pairs, self._weights)
        self._expansion = float(divide(problem.weights.sum(), self._weights.sum()))
        successors = rows.successor[self._rows]
        sources = np.flatnonzero(successors >= 0)
        sources = sources[self._clusters[sources] == numbers[problem.clusters[successors[sources]]]]
        self._predecessors = np.full(len(self._rows), -1)
        self._predecessors[np.searchsorted(self._rows, successors[sources])] = sources
        self._uncensored_fractions = self._compute_uncensored_fractions()
        self._start_weights = divide(rows.start_weight[self._rows], rows.start_weight[self._rows].sum())
        self._effects = period_effects[self._rows]
        if self.is_staggered:
            deployment_effects = compute_group_means(rows.deployment, period_effects, problem.weights)
            self._effects = self._effects - deployment_effects[rows.deployment[self._rows]]
        self._baseline = list(self._compute_differences(baseline))
        self.baseline_correction = self._select_correction(self._baseline)

    def compute_lift_correction(self, score: PolicyScore) -> ScalarEstimate | None:
        """Return what the returns add to a policy's lift, or None if they agree with the model."""
        if not self._baseline:
            return None
        pairs = zip(self._compute_differences(score), self._baseline, strict=False)
        return self._select_correction(
            [_Difference(new.by_cluster - old.by_cluster, new.is_reliable and old.is_reliable) for new, old in pairs]
        )

    def _compute_uncensored_fractions(self) -> list[float]:
        """List the fraction of the rows whose next n steps are logged, for n = 1, 2, 4, ... while it suffices."""
        successors = np.full(len(self._rows), -1)
        is_linked = (self._predecessors >= 0) & (self._weights > 0)
        successors[self._predecessors[is_linked]] = np.flatnonzero(is_linked)
        is_censored = (successors < 0) & ~self._problem.rows.terminated[self._rows]
        fractions: list[float] = []
        for _ in range(_MAX_DOUBLINGS):
            fraction = 1 - float(divide(self._weights @ is_censored, self._weights.sum()))
            if fraction < self._problem.hyperparameters.min_uncensored_fraction:
                break
            fractions.append(fraction)
            is_censored = is_censored | ((successors >= 0) & is_censored[successors])
            successors = np.where(successors >= 0, successors[successors], -1)
        return fractions

    def _compute_differences(self, score: PolicyScore) -> Iterator[_Difference]:
        """Double n by pointer jumping on `weight[row] = constant[row] + factor[row] · w[ancestor[row]]`."""
        ratios = score.action_ratios[self._rows]
        td_errors = self._subtract_pair_means(score.td_errors[self._rows])
        marginal = self._expansion * score.weights[self._rows]
        # The recursion carries the weight of a whole transition. `_weights` is then applied once, at the end.
        source = divide(marginal, self._weights)
        constant = self._start_weights * ratios
        factor = self._problem.discount * ratios * (self._predecessors >= 0)
        ancestors = self._predecessors
        for uncensored_fraction in self._uncensored_fractions:
            unit_weights = constant + factor * source[ancestors] / uncensored_fraction
            weights = unit_weights * self._weights
            is_reliable = weights.sum() ** 2 > self._problem.hyperparameters.min_effective_rows * (weights @ weights)
            # The Markov estimate stands in for any part of the horizon that is left without weight.
            covered = min(float(divide(weights.sum(), marginal.sum())), 1)
            excess = unit_weights - covered * source
            terms = self._weights * (self._subtract_pair_means(excess) * td_errors + excess * self._effects)
            yield _Difference(np.bincount(self._clusters, terms), is_reliable)
            if not is_reliable or not factor.any():
                return
            constant = constant + factor * constant[ancestors]
            factor = factor * factor[ancestors]
            ancestors = ancestors[ancestors]

    def _subtract_pair_means(self, values: Array) -> Array:
        """An error in Q is shared by all rows of a pair. It is no violation, and no cluster's own noise."""
        return values - divide(np.bincount(self._pairs, self._weights * values), self._pair_weights)[self._pairs]

    def _select_correction(self, differences: list[_Difference]) -> ScalarEstimate | None:
        """If any n contradicts the model, take the largest n whose standard error is small beside the contradiction."""
        reliable = np.array([each.by_cluster for each in differences if each.is_reliable])
        if not len(reliable):
            return None
        freedom = reliable.shape[1] - 1
        means = reliable.sum(axis=1)
        errors = reliable.std(axis=1, ddof=1) * math.sqrt(freedom + 1)
        threshold = stdtrit(freedom, ndtr(self._problem.hyperparameters.markov_threshold))
        # Fitting Q and the weights in the same log biases a difference by about pairs / √rows standard errors.
        threshold += np.count_nonzero(self._pair_weights) / math.sqrt(len(self._rows))
        rounding = 1e-9 * np.abs(self._problem.rows.reward[self._rows]).max()
        is_significant = np.abs(means) > threshold * errors + rounding
        if not is_significant.any():
            return None
        index = np.flatnonzero(errors <= np.abs(means[is_significant]).max() / 2)[-1]
        return ScalarEstimate(float(means[index]), float(errors[index] * stdtrit(freedom, 0.975) / Z_95))
