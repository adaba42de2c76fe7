"""The empirical model: each (state, action) pair has the outcomes that were logged, in their proportions."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tiderl._base.arrays import Array
from tiderl.core.model.table import renumber_keys
from tiderl.offline.problem import OfflineProblem, compute_group_means, divide


class Moments(NamedTuple):
    """The moments of a quantity over the transitions of each pair, as `[state, action]`. Both are 0 without data."""

    mean: Array
    squares: Array  # the sum of squared deviations from the mean


class Outcomes(NamedTuple):
    """The distinct (state, action, next state, termination) tuples of a log, sorted in that order."""

    shape: tuple[int, int]
    pair: Array
    state: Array
    next_state: Array
    continuation: Array  # the discount, or 0 for a termination
    row_outcome: Array  # [row]: each row's outcome

    @staticmethod
    def from_problem(problem: OfflineProblem) -> Outcomes:
        """Return a censored row gets the outcome of a termination. Its weight is 0."""
        rows = problem.rows
        state_count, action_count = rows.shape
        targets = np.where(rows.terminated | rows.censored, state_count, rows.next_state)
        keys = problem.pairs * (state_count + 1) + targets
        keys, index = renumber_keys(keys, state_count * action_count * (state_count + 1))
        pair, target = np.divmod(keys, state_count + 1)
        continuation = problem.discount * (target < state_count)
        return Outcomes(rows.shape, pair, pair // action_count, target % state_count, continuation, index)


@dataclass(frozen=True, eq=False, repr=False)
class OutcomeCounts:
    """The count, the mean reward and the rewards' sum of squared deviations of each outcome."""

    outcomes: Outcomes
    counts: Array
    outcome_rewards: Array
    outcome_squares: Array
    frontier_threshold: float

    def sum_by_pair(self, amounts: Array) -> Array:
        """Sum `amounts[outcome]` into `[state, action]`."""
        state_count, action_count = self.outcomes.shape
        return np.bincount(self.outcomes.pair, amounts, state_count * action_count).reshape(state_count, action_count)

    @cached_property
    def visits(self) -> Array:
        """The number of transitions, as `[state, action]`."""
        return self.sum_by_pair(self.counts)

    @cached_property
    def probabilities(self) -> Array:
        """The probability of each outcome, given its pair."""
        return divide(self.counts, self.visits.ravel()[self.outcomes.pair])

    @cached_property
    def discounted_probabilities(self) -> Array:
        """`probabilities` times the factor on the next state's value."""
        return self.probabilities * self.outcomes.continuation

    @cached_property
    def rewards(self) -> Moments:
        """The moments of the reward."""
        return self.compute_target_moments(np.zeros(len(self.visits)))

    @cached_property
    def mean_value(self) -> float:
        """The value of repeating the average transition."""
        return float((self.counts @ self.outcome_rewards) / (self.counts @ (1 - self.outcomes.continuation)))

    @cached_property
    def frontier_loss(self) -> float:
        """How much less than the average state a state at the edge of the log is worth. It is 0 without evidence.

        The rarest states stand for those beyond them. If they earn less than other states do with the same actions, by
        more than `frontier_threshold` standard errors, the rest of that gap is taken to last until the episode ends.
        """
        outcomes = self.outcomes
        actions = outcomes.pair % outcomes.shape[1]
        targets = self.outcome_rewards + outcomes.continuation * self.mean_value
        targets -= compute_group_means(actions, targets, self.counts)[actions]
        row_weights = (1 + self.visits.sum(axis=1)[outcomes.state]) ** -2.0
        row_weights /= row_weights @ self.counts
        weights = row_weights * self.counts
        gap = weights @ targets
        error = np.sqrt(row_weights**2 @ (self.counts * (targets - gap) ** 2 + self.outcome_squares))
        error = max(error, np.sqrt(row_weights @ weights * np.average(targets**2, weights=self.counts)))
        return float(divide(max(-gap - self.frontier_threshold * error, 0), 1 - weights @ outcomes.continuation))

    def compute_next_values(self, values: Array) -> Array:
        """Return the mean of `γ V(s')`, as `[state, action]`."""
        return self.sum_by_pair(self.discounted_probabilities * values[self.outcomes.next_state])

    def compute_target_moments(self, values: Array) -> Moments:
        """Return the moments of the Bellman target `r + γ V(s')`."""
        targets = self.outcome_rewards + self.outcomes.continuation * values[self.outcomes.next_state]
        mean = self.sum_by_pair(self.probabilities * targets)
        targets -= mean.ravel()[self.outcomes.pair]
        return Moments(mean, self.sum_by_pair(self.counts * targets**2 + self.outcome_squares))


def count_outcomes(
    problem: OfflineProblem, outcomes: Outcomes, rewards: Array, weights: Array, fold_count: int
) -> list[OutcomeCounts]:
    """Return the model of all rows, and then the model without each of the first `fold_count` folds."""
    size = len(outcomes.pair)
    center = compute_group_means(outcomes.row_outcome, rewards, weights, size)
    deviations = rewards - center[outcomes.row_outcome]
    squares = deviations**2 + np.nan_to_num(problem.rows.reward_variance)
    keys = problem.folds * size + outcomes.row_outcome if fold_count else outcomes.row_outcome
    length = size * (problem.fold_count if fold_count else 1)
    sums = np.array([np.bincount(keys, each, length) for each in (weights, weights * deviations, weights * squares)])
    sums = sums.reshape(3, -1, size)
    models = []
    for fold in range(-1, fold_count):
        counts, first, second = sums[:, np.arange(sums.shape[1]) != fold].sum(axis=1)
        shift = divide(first, counts)
        moments = (counts, center + shift, np.maximum(second - first * shift, 0))
        models.append(OutcomeCounts(outcomes, *moments, problem.hyperparameters.frontier_threshold))
    return models
