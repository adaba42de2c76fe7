"""Pessimistic rewards for the (state, action) pairs with little data, so that a plan on a fitted model avoids them."""

from typing import NamedTuple

import numpy as np

from tiderl._base.arrays import Array

_MIN_COUNT_FRACTION = 0.25  # of the count of the most frequent action


class PessimismPenalty(NamedTuple):
    """The settings of the penalty.

    Attributes:
        min_count: An action is fully trusted in a state once its count reaches this, or a quarter of the count of that
            state's most frequent action.
        standard_errors: A mean reward is lowered by this multiple of its excess standard error over a frequent action.
        effective_horizon: The approximate number of rewards that a value sums.
    """

    min_count: float
    standard_errors: float
    effective_horizon: float

    def penalize_rewards(self, counts: Array, mean: Array, variance: Array) -> tuple[Array, Array]:
        """Return the trust in each `[state, action]`, from 0 to 1, and its reward.

        With probability 1 − trust the pair is to end the episode, with a reward below the value of any policy.

        >>> counts = np.array([[900.0, 3.0]])
        >>> PessimismPenalty(30, 2, 10).penalize_rewards(counts, mean=np.array([[-1.0, 50.0]]), variance=0 * counts)
        (array([[1., 0.]]), array([[ -1., -20.]]))
        """
        trust = np.minimum(self._compute_trust(counts), self._compute_trust(counts.sum(axis=0)))
        reference_count = np.maximum(counts.max(axis=1, keepdims=True) / 2, 1)
        excess_error = np.maximum(np.maximum(counts, 1) ** -0.5 - reference_count**-0.5, 0)
        reward = mean - self.standard_errors * np.sqrt(variance) * excess_error
        return trust, trust * reward + (1 - trust) * self._compute_value_floor(np.ma.array(reward, mask=trust < 1))

    def _compute_trust(self, counts: Array) -> Array:
        required = np.clip(_MIN_COUNT_FRACTION * counts.max(axis=-1, keepdims=True), 0.25, self.min_count)
        return np.clip(2 * counts / required - 1, 0, 1)

    def _compute_value_floor(self, reward: np.ma.MaskedArray) -> float:
        """Use each state's best action and the maximin action, so that a dominated action does not affect it."""
        if not reward.count():
            return 0.0
        low = min(reward.max(axis=1).min(), reward.min(axis=0).max())
        step_reward = low - (reward.max() - low or abs(low) or 1.0)
        return float(min(step_reward, 0) * self.effective_horizon)
