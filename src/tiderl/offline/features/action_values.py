"""The action values of one fold, composed from separate models of the reward, the hazard and the next value."""

from typing import NamedTuple

import numpy as np
from scipy.special import expit

from tiderl._base.arrays import Array
from tiderl.offline.features.additive import AdditiveModel


class StepPredictions(NamedTuple):
    """One step's predictions, as `[action, row]`.

    Attributes:
        rewards: The expected reward.
        discounts: The discount times the probability that the episode continues.
    """

    rewards: Array
    discounts: Array

    def compute_perpetuities(self) -> Array:
        """Compute the value of each `[action, row]` if its step repeated until the episode ends."""
        return self.rewards / np.maximum(1 - self.discounts, 0.01)


class StepModel(NamedTuple):
    """The log odds that the episode ends, and the reward given that it continues or ends."""

    discount: float
    hazard: AdditiveModel
    reward: AdditiveModel
    terminal_reward: AdditiveModel

    @property
    def columns(self) -> set[int]:
        return self.hazard.columns | self.reward.columns | self.terminal_reward.columns

    def predict_step(self, bins: Array) -> StepPredictions:
        hazards = expit(self.hazard.predict_values(bins))
        rewards = hazards * self.terminal_reward.predict_values(bins) + (1 - hazards) * self.reward.predict_values(bins)
        return StepPredictions(rewards, self.discount * (1 - hazards))


class EffectScale(NamedTuple):
    """The size of the next value's variation, as a linear function of the perpetuity with a lower bound."""

    intercept: float
    slope: float
    minimum: float

    @classmethod
    def from_residuals(cls, perpetuities: Array, residuals: Array) -> EffectScale:
        sizes, mean = np.abs(residuals, dtype=float), float(perpetuities.mean())
        centred = perpetuities - mean
        slope = float(centred @ sizes / (centred @ centred + 1e-6 * len(sizes) * mean**2 + 1e-300))
        return cls(float(sizes.mean()) - slope * mean, slope, 0.3 * float(sizes.mean()) or 1.0)

    def predict_scales(self, perpetuities: Array) -> Array:
        return np.maximum(self.intercept + self.slope * perpetuities, self.minimum)


class ActionValueModel(NamedTuple):
    """Q(x, a) = r(x, a) + γ (1 − hazard(x, a)) N(x, a), where N is the expected value of the next row:

        N(x, a) = level(x) + m(x) slope(x) + scale(m(x)) effects(x, a)

    m is the perpetuity, averaged over the actions by `action_weights`. It carries the product of reward and lifetime
    that an additive model cannot express.
    """

    step: StepModel
    action_weights: Array
    level: AdditiveModel
    slope: AdditiveModel
    scale: EffectScale
    effects: AdditiveModel

    @property
    def columns(self) -> set[int]:
        return self.step.columns | self.level.columns | self.effects.columns

    def predict_values(self, bins: Array) -> Array:
        """Evaluate Q on `bins[column, row]`, as `[action, row]`."""
        step = self.step.predict_step(bins)
        perpetuities = self.action_weights.astype(np.float32) @ step.compute_perpetuities()
        shared = self.level.predict_values(bins) + perpetuities * self.slope.predict_values(bins)
        effects = self.scale.predict_scales(perpetuities) * self.effects.predict_values(bins)
        return step.rewards + step.discounts * (shared + effects)
