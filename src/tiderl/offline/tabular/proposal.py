"""Pessimistic policy iteration on the shrunk action values of one empirical model."""

from functools import cached_property

import numpy as np

from tiderl._base.arrays import Array
from tiderl.offline.hyperparameters import Hyperparameters
from tiderl.offline.tabular.counts import OutcomeCounts
from tiderl.offline.tabular.model import SmoothedModel
from tiderl.offline.tabular.shrinkage import PairFeatures, QPosterior, RewardEffects, shrink_action_values

_MIN_ITERATIONS = 3
_MAX_ITERATIONS = 30


class PosteriorFit:
    """The posterior of one policy's action values. V and the posterior depend on each other, so they alternate."""

    def __init__(self, empirical: OutcomeCounts, features: PairFeatures, settings: Hyperparameters) -> None:
        self._empirical = empirical
        self._features = features
        self._settings = settings
        self._reward_posterior = shrink_action_values(empirical.visits, empirical.rewards, features, settings)
        self._reward_weight: float | None = None
        self.posterior = self._reward_posterior

    @property
    def model(self) -> SmoothedModel:
        """The model that the current posterior implies."""
        return SmoothedModel(self._empirical, self.posterior, self._settings.restart_count)

    def refit(self, policy: Array, penalty: Array | float = 0.0) -> None:
        """Evaluate `policy` under the current posterior, and shrink its action values again."""
        empirical = self._empirical
        values = self.model.compute_values(policy, penalty)
        targets = empirical.compute_target_moments(values)
        variances = None if self._reward_weight is None else self.posterior.prior_variances
        if self._reward_weight is None:
            # The rewards tell something new only if little of the targets' noise is theirs.
            reward_share = empirical.rewards.squares.sum() / (targets.squares.sum() + 1e-200)
            self._reward_weight = float(1 - 2 * reward_share) * bool(self._settings.reward_slope)
        rewards = None
        if self._reward_weight > 0:
            rewards = RewardEffects(*(self._reward_weight * part for part in self._reward_effects))
        self.posterior = shrink_action_values(
            empirical.visits, targets, self._features, self._settings, variances, rewards
        )

    def iterate_policy(self, baseline: Array, action_mask: Array, prices: Array | float = 0.0) -> None:
        """Run policy iteration from `baseline`, and leave `posterior` at the last policy's."""
        self.refit(baseline)
        self.refit(baseline)
        policy = self.choose_policy(baseline, action_mask, prices)
        for iteration in range(1, _MAX_ITERATIONS + 1):
            self.refit(policy, (policy * (self._settings.pessimism * self.posterior.std + prices)).sum(axis=1))
            previous, policy = policy, self.choose_policy(baseline, action_mask, prices)
            # Near ties never converge. Continue only while some state makes a clear gain, as along a chain.
            gains = ((policy - previous) * (self.posterior.mean - prices)).sum(axis=1)
            if iteration >= _MIN_ITERATIONS and not (gains > 3 * self.posterior.std.max(axis=1)).any():
                break

    def choose_policy(self, baseline: Array, action_mask: Array, prices: Array | float = 0.0) -> Array:
        """Each action releases a part of its baseline probability that grows with its gap to the best action."""
        settings = self._settings
        scores = self.posterior.mean - settings.pessimism * self.posterior.std - prices
        gaps = compute_standardized_gaps(scores, self.posterior, action_mask)
        has_data = self._empirical.visits.any(axis=1, keepdims=True) | np.any(prices)
        released = baseline * np.minimum(gaps / settings.switch_gap, 1) * has_data
        shares = np.where(gaps < settings.switch_gap, np.exp(-gaps / settings.tie_gap), 0)
        return baseline - released + released.sum(axis=1, keepdims=True) * shares / shares.sum(axis=1, keepdims=True)

    @cached_property
    def _reward_effects(self) -> RewardEffects:
        visits, rewards = self._empirical.visits, self._empirical.rewards
        variances = self._reward_posterior.prior_variances
        posterior = shrink_action_values(visits, rewards, self._features, self._settings, variances)
        return RewardEffects(posterior.mean, posterior.std, rewards.mean - posterior.mean)


def compute_standardized_gaps(scores: Array, posterior: QPosterior, action_mask: Array) -> Array:
    """Return how far each score is below its state's best, in standard deviations of the difference.

    Infinite if masked.
    """
    scores = np.where(action_mask, scores, -np.inf)
    best_std = np.take_along_axis(posterior.std, scores.argmax(axis=1, keepdims=True), axis=1)
    return (scores.max(axis=1, keepdims=True) - scores) / np.hypot(posterior.std, best_std)
