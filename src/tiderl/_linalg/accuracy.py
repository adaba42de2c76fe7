"""Componentwise accuracy: find the residuals that are small relative to the largest value, but not to their own.

The two differ where some states have huge penalties that the others can avoid.
"""

from collections.abc import Iterator

import numpy as np

from tiderl._base.arrays import INDEX, Array
from tiderl._base.errors import ConvergenceError
from tiderl._jit.decorators import helper, kernel
from tiderl._linalg.bellman import PRECISION, Mdp
from tiderl._linalg.sparse import compute_max_norm

_INITIAL_TOLERANCE = 1e-9  # values of an ordinary range meet this without a correction
_MAX_CORRECTIONS = 100  # each gains about ten of the 600 orders of magnitude of float64


def iterate_residuals(mdp: Mdp, values: Array) -> Iterator[Array]:
    """Yield the Bellman residuals `[state]` until all are negligible. The caller corrects `values` in place."""
    residuals = np.empty(len(values))
    tolerance = _INITIAL_TOLERANCE
    for _ in range(_MAX_CORRECTIONS):
        if not _find_residuals(mdp, values, tolerance, residuals):
            return
        tolerance = PRECISION
        _find_residuals(mdp, values, tolerance, residuals)
        yield residuals
    raise ConvergenceError("the values span too many orders of magnitude to compute. Make the largest rewards smaller.")


@kernel
def _find_residuals(mdp: Mdp, values: Array, tolerance: float, residuals: Array) -> bool:
    """Fill `residuals[state]` with `max_a Q − V`, or 0 if that is within `tolerance` of the terms of its equation.

    Returns whether any is not 0. All must already be within `PRECISION` of the largest value.
    """
    offsets, target, weight, reward = mdp
    state_count, action_count = reward.shape
    max_value = compute_max_norm(values)
    floor = -1.0
    has_residual = False
    for state in range(state_count):
        residuals[state] = 0.0
        if tolerance * abs(values[state]) >= PRECISION * max_value:
            continue
        best = -np.inf
        magnitude = 0.0
        for action in range(action_count):
            row = INDEX(state * action_count + action)
            total = reward[state, action]
            terms = abs(total)
            for k in range(offsets[row], offsets[row + 1]):
                total += weight[k] * values[target[k]]
                terms += weight[k] * abs(values[target[k]])
            magnitude = terms if total > best else magnitude
            best = max(best, total)
        residual = best - values[state]
        if abs(residual) > tolerance * magnitude:
            floor = _compute_value_floor(reward, max_value) if floor < 0 else floor
            if abs(residual) > tolerance * (magnitude + floor):
                residuals[state] = residual
                has_residual = True
    return has_residual


@helper
def _compute_value_floor(reward: Array, max_value: float) -> float:
    """Return the magnitude below which a value counts as 0, such as one far from any reward. No penalty raises it.

    It is the smallest nonzero reward, at most 1, and no smaller than one correction can resolve.
    """
    min_reward = 1.0
    for state in range(reward.shape[0]):
        for action in range(reward.shape[1]):
            magnitude = abs(reward[state, action])
            min_reward = magnitude if 0 < magnitude < min_reward else min_reward
    return max(min_reward, PRECISION * min(max_value, 1.0))
