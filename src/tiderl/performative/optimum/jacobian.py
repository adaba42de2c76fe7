"""The Jacobian of the limit model by the policy, estimated by probing `respond` as a black box.

The gradient of the performative value is `∂V/∂π + (∂M/∂π)ᵀ ∂V/∂M` (Izzo, Ying and Zou, 2021). The Jacobian ∂M/∂π varies
more slowly than the other terms, so one estimate serves many steps and starts.
"""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np

from tiderl._base import limits
from tiderl._base.arrays import Array
from tiderl.core.policy.distributions import normalize_weights
from tiderl.performative.optimum.ascent import PolicyGradient
from tiderl.performative.optimum.objective import EvaluatedPolicy, PerformativeObjective

_PROBE_SIZE = 1e-6  # The probability that one probe moves.
_MAX_DIRECTIONS = 1500  # For finite differences.
_MAX_UNEXPLAINED = 0.003
_VALIDATION_PROBES = 4
_LOCAL_FEATURES = 3
_NOISE_LEVEL = 1e-8  # A relative change within the tolerance of the limit models.
_MAX_EXTERNALITY_STEPS = 30


class LinearizedObjective(ABC):
    """A `PerformativeObjective` with an estimated Jacobian, which makes it an `Objective`."""

    unexplained = 0.0  # The fraction of the probed response that the Jacobian does not explain.

    def __init__(self, objective: PerformativeObjective) -> None:
        self.objective = objective
        self.allowed = objective.allowed

    def evaluate_policy(self, point: EvaluatedPolicy, policy: Array) -> EvaluatedPolicy:
        return self.objective.evaluate_policy(policy, point)

    @abstractmethod
    def compute_gradient(self, point: EvaluatedPolicy, previous: EvaluatedPolicy | None = None) -> PolicyGradient:
        """Return the gradient, including the term of the world's response."""


class JacobianEstimator:
    """Uses regression if that saves calls and explains the response, and otherwise finite differences."""

    def __init__(
        self, objective: PerformativeObjective, random: np.random.Generator, max_directions: int = _MAX_DIRECTIONS
    ) -> None:
        self.objective = objective
        self.random = random
        directions = int(objective.allowed.sum()) - len(objective.allowed)
        entries = objective.allowed.size * objective.vectorizer.size * (objective.rounds or 1)
        self.is_affordable = directions <= max_directions and entries <= limits.ENTRIES
        self.is_exhaustive = self.is_affordable and 2 * directions <= _count_probes(objective)
        self.probe_count = directions if self.is_exhaustive else _count_probes(objective)  # For the first estimate.

    def estimate_jacobian(self, point: EvaluatedPolicy) -> LinearizedObjective:
        if not self.is_exhaustive:
            fitted = RegressionObjective(self.objective, point, self.random)
            self.is_exhaustive = self.is_affordable and fitted.unexplained > _MAX_UNEXPLAINED
            if not self.is_exhaustive:
                return fitted
        return FiniteDifferenceObjective(self.objective, point)


def _count_probes(objective: PerformativeObjective) -> int:
    return 2 * objective.allowed.shape[1] + _LOCAL_FEATURES + _VALIDATION_PROBES


def sample_weights(random: np.random.Generator, shape: tuple[int, ...]) -> Array:
    """Sample the weights of a random policy, with a factor per cell and action, and a common factor per action."""
    return random.exponential(size=shape) * random.exponential(size=shape[-1])


def _average_gradients(parts: list[PolicyGradient]) -> PolicyGradient:
    if len(parts) == 1:
        return parts[0]
    means: list[Any] = [np.mean(column, axis=0) for column in zip(*parts, strict=True)]
    return PolicyGradient(*means)


class FiniteDifferenceObjective(LinearizedObjective):
    """One finite difference per direction, followed by Broyden's rank-one updates."""

    def __init__(self, objective: PerformativeObjective, point: EvaluatedPolicy) -> None:
        super().__init__(objective)
        policy = point.policy
        action_count = policy.shape[1]
        likeliest = policy.argmax(axis=1)
        probed = {}
        for cell, action in np.argwhere(objective.allowed & (np.arange(action_count) != likeliest[:, None])).tolist():
            perturbed = policy.copy()
            perturbed[cell, likeliest[cell]] -= _PROBE_SIZE
            perturbed[cell, action] += _PROBE_SIZE
            probed[cell * action_count + action] = objective.compute_response(perturbed, point)[1]
        self.size = objective.vectorizer.size  # Outcomes that appear later have derivative 0.
        base = self._concatenate_vectors(point.vectors)
        self.matrix = np.zeros((policy.size, base.size))  # [policy entry, model entry]
        for entry, vectors in probed.items():
            self.matrix[entry] = (self._concatenate_vectors(vectors) - base) / _PROBE_SIZE

    def compute_gradient(self, point: EvaluatedPolicy, previous: EvaluatedPolicy | None = None) -> PolicyGradient:
        objective = self.objective
        if previous is not None:
            self._update_jacobian(
                (point.policy - previous.policy).ravel(),
                self._concatenate_vectors(point.vectors) - self._concatenate_vectors(previous.vectors),
            )
        parts = [
            objective.product.compute_derivatives(point.policy, objective.vectorizer.pad_vector(item))
            for item in point.vectors
        ]
        by_model = self._concatenate_vectors([part.by_model for part in parts]) / len(parts)
        direct = _average_gradients([part.gradient for part in parts])
        return direct._replace(by_policy=direct.by_policy + (self.matrix @ by_model).reshape(point.policy.shape))

    def _update_jacobian(self, step: Array, change: Array) -> None:
        if np.linalg.norm(step) > max(_PROBE_SIZE, 100 * self.objective.tolerance):
            self.matrix += np.outer(step / (step @ step), change - step @ self.matrix)

    def _concatenate_vectors(self, vectors: list[Array]) -> Array:
        return np.concatenate([self.objective.vectorizer.pad_vector(vector)[: self.size] for vector in vectors])


class _RegressionFit(NamedTuple):
    """The coefficients of the entries of one model."""

    overall: Array  # `[feature, entry]`, by each action's occupancy, then by its mean probability.
    local: Array  # `[feature, entry]`, by the occupancy of the entry's pair and state, and by its probability.
    externality: Array  # `[pair]`, the value of one more visit through the response. Kept as a warm start.


class RegressionObjective(LinearizedObjective):
    """A fixed number of random probes, whatever the size of the policy.

    Each entry of the model is regressed on the usual causes of a response: the total occupancy of each action, and the
    occupancy of the entry's own state and action. Extra probes measure the unexplained fraction.
    """

    def __init__(self, objective: PerformativeObjective, point: EvaluatedPolicy, random: np.random.Generator) -> None:
        super().__init__(objective)
        vectorizer = objective.vectorizer
        policy = point.policy
        self.cells_are_states = (
            vectorizer.template.fully_observed and objective.memory.table is None and objective.period == 1
        )
        targets = [
            normalize_weights(sample_weights(random, policy.shape), self.allowed)
            for _ in range(_count_probes(objective))
        ]
        shifts = _PROBE_SIZE * (np.array(targets) - policy)
        responses = [objective.compute_response(policy + shift, point)[1] for shift in shifts]
        self.pairs = vectorizer.rewards.stop
        starts = np.full(len(vectorizer.template.states), self.pairs)  # The start distribution belongs to no pair.
        self.pair = np.concatenate([np.arange(self.pairs), starts, vectorizer.pairs])  # The pair of each entry.
        self.fits = []
        residual_sum = 0.0
        total_sum = 0.0
        for vector, probed in zip(point.vectors, zip(*responses, strict=True), strict=True):
            base = vectorizer.pad_vector(vector)
            by_model = objective.product.compute_derivatives(policy, base).by_model
            changes = np.array([vectorizer.pad_vector(item) - base for item in probed])
            moved = [
                objective.product.compute_derivatives(policy + shift, base + change)
                for shift, change in zip(shifts, changes, strict=True)
            ]
            flows = np.array([item.by_model[vectorizer.rewards] for item in moved]) - by_model[vectorizer.rewards]
            fit, residuals = self._fit_regression(changes, flows.reshape(len(flows), -1, policy.shape[1]), shifts)
            self.fits.append(fit)
            residual_sum += np.square(residuals * by_model).sum() * len(shifts) / _VALIDATION_PROBES
            total_sum += np.square(changes * by_model).sum() + np.square(_NOISE_LEVEL * base * by_model).sum()
        self.unexplained = min(1.0, float(residual_sum / total_sum) ** 0.5) if total_sum else 0.0

    def _fit_regression(self, changes: Array, flows: Array, shifts: Array) -> tuple[_RegressionFit, Array]:
        """Regress each probe's `changes` on its changes in occupancy and policy. Also return the residuals."""
        overall = np.concatenate([flows.sum(axis=1), shifts.mean(axis=1)], axis=1)
        sizes = np.maximum(np.linalg.norm(overall, axis=0), _PROBE_SIZE**2)
        inverse = np.linalg.pinv(overall / sizes, rcond=1e-6) / sizes[:, None]
        state_flows = np.broadcast_to(flows.sum(axis=2, keepdims=True), flows.shape)
        features = np.stack([flows, state_flows, shifts if self.cells_are_states else np.zeros(flows.shape)])
        features = np.pad(features.reshape(_LOCAL_FEATURES, len(flows), -1), ((0, 0), (0, 0), (0, 1)))
        norms = np.linalg.norm(features, axis=1)
        is_above_rounding = norms > 1e-7 * norms.max(axis=1, keepdims=True)
        units = np.where(is_above_rounding, norms, np.inf)
        # With the shared features projected out, each pair has its own small regression (Frisch–Waugh).
        projected = (features - overall @ (inverse @ features)) / units[:, None]
        gram = np.einsum("ipr,jpr->rij", projected, projected) + 1e-9 * np.eye(_LOCAL_FEATURES)
        moments = np.stack([(feature[:, self.pair] * changes).sum(axis=0) for feature in projected])
        local = np.einsum("eij,je->ie", np.linalg.inv(gram)[self.pair], moments) / units[:, self.pair]
        remainder = changes - sum(feature[:, self.pair] * slope for feature, slope in zip(features, local, strict=True))
        shared = inverse @ remainder
        return _RegressionFit(shared, local, np.zeros(self.pairs)), remainder - overall @ shared

    def compute_gradient(self, point: EvaluatedPolicy, previous: EvaluatedPolicy | None = None) -> PolicyGradient:
        vectors = map(self.objective.vectorizer.pad_vector, point.vectors)
        return _average_gradients(
            [self._compute_total_gradient(point.policy, *part) for part in zip(vectors, self.fits, strict=True)]
        )

    def _compute_total_gradient(self, policy: Array, vector: Array, fit: _RegressionFit) -> PolicyGradient:
        """Solve for the externality by damped iteration: it changes the derivatives on which it depends."""
        externality = fit.externality
        action_count = policy.shape[1]
        rate = 1.0
        previous_size = np.inf
        for _ in range(_MAX_EXTERNALITY_STEPS):
            gradient, by_model = self.objective.product.compute_derivatives(policy, vector, externality)
            by_model = by_model[: len(self.pair)]
            flow = by_model[: self.pairs]
            by_total, by_mean = (fit.overall @ by_model).reshape(2, action_count)
            sums = [
                np.bincount(self.pair, slope * by_model)[: self.pairs].reshape(-1, action_count) for slope in fit.local
            ]
            by_flow, by_state, by_probability = sums
            change = (by_flow + by_state.sum(axis=1, keepdims=True) + by_total).ravel() - externality
            size = np.abs(change) @ flow
            if size <= 1e-3 * np.abs(externality) @ flow + _NOISE_LEVEL * gradient.scale:
                break
            rate = rate / 2 if size > 0.7 * previous_size else rate
            previous_size = size
            externality += rate * change
        response = by_mean / len(policy) + (by_probability if self.cells_are_states else 0.0)
        return gradient._replace(by_policy=gradient.by_policy + response)
