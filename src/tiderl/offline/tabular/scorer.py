"""The doubly robust score for discrete states."""

import numpy as np

from tiderl._base.arrays import Array
from tiderl.offline.problem import compute_group_means, divide
from tiderl.offline.score import PolicyScore
from tiderl.offline.tabular.learner import TabularLearner
from tiderl.offline.tabular.model import SmoothedModel
from tiderl.offline.tabular.shrinkage import estimate_noise


class TabularScorer:
    """A `PolicyScorer` on the model of a `TabularLearner`."""

    def __init__(self, learner: TabularLearner) -> None:
        problem = learner.problem
        rows = problem.rows
        empirical = learner.empirical
        self._learner = learner
        self._model = _build_scoring_model(learner)
        self._fold_pairs = problem.folds * learner.baseline.size + problem.pairs
        self._fold_outcomes = problem.folds * len(empirical.counts) + empirical.outcomes.row_outcome
        self._fold_cells = problem.folds * len(learner.periods.counts) + learner.periods.cells
        self._propensities = np.where(rows.propensity > 0, rows.propensity, _estimate_propensities(learner))
        values, action_values, occupancy = learner.baseline_values
        self._noise = estimate_noise(empirical.visits, empirical.compute_target_moments(values), learner.settings)[0]
        # What a visit to each state may be off by, because of where the log ends.
        is_logged = empirical.visits.any(axis=1)
        self._frontier_errors = self._model.restart_probabilities * empirical.frontier_loss / 2
        self._frontier_errors += ~is_logged * values[is_logged].std()
        self.noise_variances = self._noise.ravel()[problem.pairs]
        self.period_effects = learner.period_effects
        self.baseline_advantages = (action_values - values[:, None]).ravel()[problem.pairs]

        _, expected, sample_sizes, is_given = learner.baseline_estimate
        advantages = action_values - (expected * action_values).sum(axis=1, keepdims=True)
        variances = (expected * (advantages**2 + (1 - expected) * learner.fit.posterior.std**2)).sum(axis=1)
        self.baseline_error = float(np.sqrt(occupancy**2 @ (variances / np.maximum(sample_sizes, 1))))
        shape = (problem.fold_count, *rows.shape)
        self.baseline_score = self.score_policy(np.broadcast_to(learner.baseline, shape))
        if problem.has_propensities:
            # The user's rule may have seen more than the state. Its own, unweighted rows show what that earned.
            weights = problem.weights * problem.is_baseline_row * ~is_given[rows.state]
            per_row = divide(occupancy, np.bincount(rows.state, weights, len(occupancy)))[rows.state]
            importance = divide(
                learner.importance, compute_group_means(problem.pairs, learner.importance, weights)[problem.pairs]
            )
            score = self.baseline_score
            self.baseline_score = score._replace(
                weights=score.weights + per_row * weights * (1 - importance),
                action_ratios=np.where(weights > 0, 1, score.action_ratios),
            )

    def score_policy(self, policies: Array) -> PolicyScore:
        """Score `policies[fold, state, action]`."""
        learner = self._learner
        problem = learner.problem
        outcomes = learner.empirical.outcomes
        distinct = policies[:1] if (policies == policies[0]).all() else policies
        solved = [self._model.evaluate_policy(policy, learner.start) for policy in distinct]
        solved *= len(policies) // len(distinct)
        values, action_values, state_occupancy = map(np.array, zip(*solved, strict=True))
        occupancy = state_occupancy[..., None] * policies
        weights, imbalance = learner.periods.compute_weights(occupancy.reshape(len(policies), -1))
        changes = outcomes.continuation * values[:, outcomes.next_state]
        changes -= action_values.reshape(len(policies), -1)[:, outcomes.pair]
        mean_occupancy = occupancy.mean(axis=0)
        visits = learner.empirical.visits
        model_errors = (
            learner.compute_unsupported_errors(mean_occupancy),
            [mean_occupancy.sum(axis=1) @ self._frontier_errors],
            imbalance * np.sqrt(np.average(self._noise, weights=visits)),
        )
        return PolicyScore(
            start_values=values.mean(axis=0)[problem.rows.state[problem.start_rows]],
            weights=learner.weights * weights.ravel()[self._fold_cells],
            td_errors=learner.rewards + changes.ravel()[self._fold_outcomes],
            fold_deviations=learner.weights * (weights - weights.mean(axis=0)).ravel()[self._fold_cells],
            action_ratios=policies.ravel()[self._fold_pairs] / self._propensities,
            model_errors=np.concatenate(model_errors),
            support=float(1 - mean_occupancy[visits == 0].sum() / mean_occupancy.sum()),
        )


def _build_scoring_model(learner: TabularLearner) -> SmoothedModel:
    """Keep a rare pair's value near its state's level, since held-out rows seldom correct it."""
    empirical, posterior, restart_count = learner.fit.model
    checked = divide(empirical.visits**2, empirical.visits**2 + learner.settings.min_checked_count**2)
    levels = posterior.level_weight * checked
    posterior = posterior._replace(
        own_weight=checked * posterior.own_weight,
        level_weight=divide(levels, levels.sum(axis=1, keepdims=True)),
        offset=checked * posterior.offset,
    )
    return SmoothedModel(empirical, posterior, restart_count)


def _estimate_propensities(learner: TabularLearner) -> Array:
    """Estimate μ(a | s, t) for each row: the action's share in the state and period, shrunk to its overall share."""
    periods = learner.periods
    state_count, action_count = learner.baseline.shape
    counts = np.bincount(periods.cells, learner.problem.rows.weight) + 1e-12
    states = periods.pairs // action_count
    overall = np.bincount(periods.pairs, counts)[periods.pairs] / np.bincount(states, counts)[states]
    groups = periods.periods * state_count + states
    pooling = learner.settings.propensity_pooling
    return ((counts + pooling * overall) / (np.bincount(groups, counts)[groups] + pooling))[periods.cells]
