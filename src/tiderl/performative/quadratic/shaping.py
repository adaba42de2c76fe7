"""Potential-based reward shaping (Ng, Harada and Russell, 1999), so that no tolerance scales with a huge reward."""

import numpy as np

from tiderl._base.arrays import Array
from tiderl._linalg.bellman import Mdp, compute_action_values


def shape_rewards(mdp: Mdp, is_open: Array, optimal_values: Array, exit_penalty: float) -> Array:
    """Return rewards `[s, a]` of the order of `exit_penalty` that have the same best response.

    Adding `γ P φ − φ` changes the return of every occupancy by the same constant. The potential φ is `optimal_values`
    where those are huge, and 0 elsewhere. An action that still loses several times `exit_penalty` gets −∞, since
    neither the regulariser nor the exit can offset that.

    Args:
        mdp: The model.
        is_open: `[s, a]`, whether an action may have flow.
        optimal_values: `[s]`, of the unregularised MDP with those actions.
        exit_penalty: Twice the largest value that the ordinary rewards and the regulariser can produce.
    """
    is_huge = np.abs(optimal_values) > 0.51 * exit_penalty
    potential = np.where(is_huge, optimal_values, 0.0)
    reward = compute_action_values(mdp, potential) - potential[:, None]
    q = compute_action_values(mdp._replace(reward=reward), optimal_values - potential)
    candidates = is_open | ~is_open.any(axis=1, keepdims=True)
    best = np.where(candidates, q, -np.inf).max(axis=1, keepdims=True)
    best[best == -np.inf] = 0
    # Where the value is huge, the best action is now worth 0 up to rounding error. Remove that error.
    reward[is_huge] -= best[is_huge]
    reward[q < best - 4 * exit_penalty] = -np.inf
    return reward
