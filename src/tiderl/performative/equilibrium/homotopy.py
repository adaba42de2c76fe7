"""An interior-point homotopy to a stable policy, for worlds in which iteration cycles or diverges.

The stable point with a logarithmic barrier of weight μ² is unique at μ = 1. For a generic smooth world it lies on a
path that reaches a stable policy as μ → 0, although μ need not fall monotonically on it. The path is followed by
pseudo-arclength continuation (Allgower and Georg, 1990), with a finite-difference Jacobian at each step.

A point `(x, t)` has one x for each allowed action, and t = −log μ. With `r = √(x² + 4 μ²)`, the action has the
probability `(r + x) / 2` and the barrier multiplier `(r − x) / 2`, whose product is μ².
"""

import numpy as np

from tiderl._base.arrays import Array
from tiderl.core.policy.distributions import normalize_weights
from tiderl.performative.equilibrium.advantages import AdvantageMap, SearchProgress, find_explorable_rewards

MAX_VARIABLES = 300  # Each step calls the world once per variable.
_MAX_STALLED_STEPS = 100
_DIFFERENCE_STEP = 1e-7
_MIN_STEP_LENGTH = 1e-7
_MAX_CORRECTIONS = 12
_FINAL_T = 14.0


def follow_homotopy(advantage_map: AdvantageMap) -> tuple[Array, float]:
    """Return the best policy `[s, a]` on the path, and its largest advantage."""
    homotopy = _BarrierHomotopy(advantage_map)
    point = homotopy.initial_point
    tangent = last_unit_vector = np.eye(len(point))[-1]
    step_length = 1.0
    progress = SearchProgress(homotopy.round_policy(point), _MAX_STALLED_STEPS)
    while progress.should_continue() and point[-1] < _FINAL_T:
        residual = homotopy.compute_residual(point)
        differences = [homotopy.compute_residual(point + offset) for offset in _DIFFERENCE_STEP * np.eye(len(point))]
        jacobian = (np.array(differences) - residual).T / _DIFFERENCE_STEP
        tangent = np.linalg.lstsq(np.vstack([jacobian, tangent]), last_unit_vector)[0]
        tangent /= np.linalg.norm(tangent)
        while (corrected := _correct_step(homotopy, point, tangent, jacobian, step_length)) is None:
            step_length /= 2
            if step_length < _MIN_STEP_LENGTH:
                return progress.best_policy, progress.best_error
        point, correction_count = corrected
        step_length *= 2 if correction_count < _MAX_CORRECTIONS / 2 else 1.2
        policy = homotopy.round_policy(point)
        progress.record_error(policy, advantage_map.compute_advantages(policy))
    return progress.best_policy, progress.best_error


class _BarrierHomotopy:
    def __init__(self, advantage_map: AdvantageMap) -> None:
        self.advantage_map = advantage_map
        self.mask = find_explorable_rewards(advantage_map.model) > -np.inf
        action_counts = self.mask.sum(axis=1)[self.mask.nonzero()[0]]
        self.initial_point = np.append(1 / action_counts - action_counts, 0.0)

    def round_policy(self, point: Array) -> Array:
        """Return the policy `[s, a]` of `point` at μ = 0."""
        return normalize_weights(self._scatter_variables(np.maximum(point[:-1], 0)), self.mask)

    def compute_residual(self, point: Array) -> Array:
        """The residual is 0 where each state's probabilities sum to 1, and its `advantage + multiplier` is constant."""
        x, mu = point[:-1], np.exp(-point[-1])
        larger = (np.sqrt(x * x + 4 * mu * mu) + np.abs(x)) / 2
        weights = self._scatter_variables(np.where(x > 0, larger, mu * mu / larger))
        multipliers = self._scatter_variables(np.where(x > 0, mu * mu / larger, larger))
        totals = weights.sum(axis=1, keepdims=True)
        policy = normalize_weights(weights, self.mask)
        # asinh keeps the sign and order of the advantages, and bounds the length of the path if some are large.
        gradient = (1 - mu) * np.arcsinh(self.advantage_map.compute_advantages(policy)) + multipliers
        return (gradient - (policy * gradient).sum(axis=1, keepdims=True) + totals - 1)[self.mask]

    def _scatter_variables(self, variables: Array) -> Array:
        table = np.zeros(self.mask.shape)
        table[self.mask] = variables
        return table


def _correct_step(
    homotopy: _BarrierHomotopy, point: Array, tangent: Array, jacobian: Array, step_length: float
) -> tuple[Array, int] | None:
    """Step along `tangent`, and return to the path by Broyden's method. Return the point and the count, or None."""
    point = point + step_length * tangent
    matrix = np.vstack([jacobian, tangent])
    residual = np.append(homotopy.compute_residual(point), 0.0)
    max_norm = step_length / 2
    for count in range(_MAX_CORRECTIONS):
        correction = -np.linalg.lstsq(matrix, residual)[0]
        norm = float(np.linalg.norm(correction))
        if norm > max_norm:
            break
        point = point + correction
        if norm < 1e-3 * min(step_length, np.exp(-point[-1])):
            return point, count
        residual = np.append(homotopy.compute_residual(point), 0.0)
        matrix += np.outer(residual, correction) / norm**2
        max_norm = norm
    return None
