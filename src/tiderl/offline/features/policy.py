"""A policy that is a function of a table's raw columns."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from tiderl._base.arrays import Array
from tiderl.core.model.spaces import Names, Spaces
from tiderl.core.policy.columnar import ColumnPolicy
from tiderl.core.policy.distributions import compute_softmax_policy
from tiderl.offline.features.action_values import ActionValueModel
from tiderl.offline.features.additive import AdditiveModel
from tiderl.offline.features.encoding import ColumnEncoding, encode_table
from tiderl.offline.features.explanation import FeatureExplanation
from tiderl.offline.features.propensity import predict_propensities
from tiderl.offline.learner import Mixture

_CHUNK_ROWS = 32_768  # so that the intermediate arrays stay in the cache
_EXPLORATION_TEMPERATURE = 10.0  # relative to the proposal's
_UNIFORM_WEIGHT = 0.2  # in the exploration policy, so that every action keeps some support
_TIE_WEIGHT = 0.01  # added to the baseline's probabilities, which break near ties


@dataclass(frozen=True, eq=False, repr=False)
class FeaturePolicy(ColumnPolicy):
    """The mean of the greedy policies of `value_models`, mixed with the baseline and with exploration.

    A row with a category or a range that the log has not shown gets the baseline's probabilities.

    Attributes:
        baseline_model: The log odds of the baseline's actions.
        support_model: The same for all logged rows. The greedy policies choose only actions that it supports.
        opened_actions: `[action]`: those that exploration may try without support.
        temperature: Action values that differ by less than about this are treated as tied.
    """

    action_spaces: Spaces
    encodings: tuple[ColumnEncoding, ...]
    value_models: tuple[ActionValueModel, ...]
    baseline_model: AdditiveModel
    support_model: AdditiveModel
    opened_actions: Array
    temperature: float
    mixture: Mixture
    explanation: FeatureExplanation

    @property
    def spaces(self) -> Spaces:
        return self.action_spaces

    @property
    def input_columns(self) -> Names:
        return tuple(encoding.name for encoding in self.encodings)

    def explain(self) -> FeatureExplanation:
        """Return the columns that drive the decision, and those that are ignored."""
        return self.explanation

    def compute_probabilities(self, frame: pl.DataFrame, action_mask: Array) -> Array:
        bins, unseen = encode_table(self.encodings, frame)
        probabilities = np.empty((len(frame), len(self.actions)))
        action_mask = np.broadcast_to(action_mask, probabilities.shape)
        for start in range(0, len(frame), _CHUNK_ROWS):
            rows = slice(start, start + _CHUNK_ROWS)
            probabilities[rows] = self._compute_chunk(bins[:, rows].astype(np.intp), unseen[rows], action_mask[rows])
        return probabilities

    def _compute_chunk(self, bins: Array, unseen: Array, action_mask: Array) -> Array:
        proposal = exploration = baseline = predict_propensities(self.baseline_model, bins)
        if self.mixture.step or self.mixture.exploration:
            is_supported = predict_propensities(self.support_model, bins) > 0
            allowed = find_allowed_actions(is_supported, action_mask)
            values = np.array([model.predict_values(bins).T for model in self.value_models])
            scores = compute_proposal_scores(values, baseline, allowed, self.temperature)
            proposal = compute_softmax_policy(scores - self.mixture.prices, allowed, self.temperature).mean(axis=0)
            explorable = find_allowed_actions(is_supported | self.opened_actions, action_mask)
            exploration = compute_exploration(values, explorable, self.temperature)
        probabilities = self.mixture.combine(proposal, baseline, exploration, action_mask)
        if unseen.any():
            fallback = self.mixture._replace(step=0.0, exploration=0.0).combine(
                proposal, baseline, exploration, action_mask
            )
            probabilities = np.where(unseen[:, None], fallback, probabilities)
        return probabilities

    def __str__(self) -> str:
        if not self.mixture.step:
            return f"The baseline, as estimated from {len(self.encodings):,} columns.{self._format_forbidden()}"
        return f"{self.explanation}{self._format_forbidden()}"

    def __repr__(self) -> str:
        return f"Policy({len(self.encodings):,} features, {len(self.actions)} actions)"


def find_allowed_actions(is_supported: Array, action_mask: Array) -> Array:
    """Restrict `action_mask[row, action]` to the actions with support, in the rows where that leaves any."""
    allowed = action_mask & is_supported
    return np.where(allowed.any(axis=1, keepdims=True), allowed, action_mask)


def compute_proposal_scores(action_values: Array, baseline: Array, allowed: Array, temperature: float) -> Array:
    """Compute the scores `[fold, row, action]` whose softmax is `∝ baseline · exp(Q / temperature)`."""
    return action_values + np.where(allowed, temperature * np.log(baseline + _TIE_WEIGHT), -np.inf)


def compute_exploration(action_values: Array, allowed: Array, temperature: float) -> Array:
    """Compute the exploration policy `[row, action]`, which favours the actions that might still be best."""
    plausible = compute_softmax_policy(action_values.mean(axis=0), allowed, _EXPLORATION_TEMPERATURE * temperature)
    return (1 - _UNIFORM_WEIGHT) * plausible + _UNIFORM_WEIGHT * allowed / allowed.sum(axis=1, keepdims=True)
