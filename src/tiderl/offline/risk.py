"""The risk rule: the expected loss of the mixtures between two policies."""

import math
from typing import NamedTuple

import numpy as np

from tiderl._base.arrays import Array
from tiderl.offline.estimates import ScalarEstimate, compute_expected_loss
from tiderl.offline.evaluation import DoublyRobustEvaluator, PolicyEstimate
from tiderl.offline.forecast import Forecaster
from tiderl.offline.learner import Mixture

FRACTIONS = np.concatenate([[0], np.geomspace(0.005, 0.17, 14), np.linspace(0.2, 1, 17)]).round(4)


class ScoredMixture(NamedTuple):
    """A policy with its held-out estimate, and the posterior of its lift, on which the risk is judged."""

    mixture: Mixture
    estimate: PolicyEstimate
    posterior: ScalarEstimate


class RiskRule:
    """Limits the expected loss against the baseline, with gains counted as 0.

    Args:
        evaluator: Supplies the unit of `risk`, and the error of an estimated baseline.
        forecaster: Supplies the response.
        risk: The tolerated loss, as a fraction of the baseline's value.
        is_anticipating: Whether a loss before the world adapts is accepted, once a response is found.

    Attributes:
        budget: `risk` in the unit of the reward.
        loss_limit: The limit on the expected loss.
    """

    def __init__(
        self, evaluator: DoublyRobustEvaluator, forecaster: Forecaster, risk: float, is_anticipating: bool
    ) -> None:
        self._settings = evaluator.problem.hyperparameters
        self._forecaster = forecaster
        self._baseline_error = evaluator.scorer.baseline_error
        self._trust_radius = self._settings.trust_radius * math.sqrt(risk)
        self._is_long_run = is_anticipating and forecaster.response is not None and forecaster.response.is_responding
        self.budget = risk * evaluator.scale
        self.loss_limit = self._settings.shortfall_fraction * self.budget

    def predict_mixtures(self, start: ScoredMixture, end: ScoredMixture) -> tuple[Array, Array]:
        """Return the lasting lift and the expected loss at each of the `FRACTIONS` of the way from `start` to `end`.

        The loss is infinite where an action's share leaves the trust region around the shares that were tried.
        """
        mix = np.stack([1 - FRACTIONS, FRACTIONS], axis=1)
        means, stds = (mix @ np.array([start.posterior, end.posterior])).T[..., None]
        stds = np.hypot(stds, self._baseline_error)
        weights = np.tensordot(mix, [self._forecaster.sum_weights(each.estimate) for each in (start, end)], 1)
        lasting, immediate = (each.add_independent(means, stds) for each in self._forecaster.predict_changes(weights))
        # A response can never be ruled out, so a small part of the lift offsets the loss that only it would cause.
        allowance = self._settings.response_allowance * lasting.mean.clip(0)
        losses = [
            np.maximum(lift.expected_loss - allowance, compute_expected_loss(lift.mean, stds[:, 0]))
            for lift in ([lasting] if self._is_long_run else [lasting, immediate])
        ]
        distances = self._forecaster.measure_extrapolation(weights)
        is_trusted = distances <= max(self._trust_radius, distances[0])
        return lasting.mean, np.where(is_trusted, np.max(losses, axis=0), np.inf)
