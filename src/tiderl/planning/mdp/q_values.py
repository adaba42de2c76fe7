"""Optimal action values of the MDP that a table of weights or counts describes."""

import numpy as np

from tiderl._base.arrays import Array
from tiderl._linalg import bellman
from tiderl.core.model.table import OutcomeTable, convert_to_mdp
from tiderl.planning.mdp.discounted import solve_discounted


def solve_q_values(weights: OutcomeTable, action_count: int, discount: float, unknown_value: float = 0.0) -> Array:
    """Return the optimal `Q[state, action]` of the MDP given by `weights`, and −∞ for a row without weight.

    A state without any weight has the value `unknown_value`.
    """
    mdp = convert_to_mdp(weights, action_count, discount)
    reward = mdp.reward.copy()
    reward[(reward == -np.inf).all(axis=1), 0] = unknown_value
    return bellman.compute_action_values(mdp, solve_discounted(mdp._replace(reward=reward)))


def compute_replay_q(counts: OutcomeTable, action_count: int, discount: float) -> Array:
    """Return the fixed point `Q[state, action]` of Q-learning that replays the transition `counts` indefinitely.

    A state without data gets a lower bound on the others' values: the least of their best rewards, at every step.
    """
    best_rewards = convert_to_mdp(counts, action_count, discount).reward.max(axis=1)
    min_reward = float(best_rewards[best_rewards > -np.inf].min(initial=0))
    return solve_q_values(counts, action_count, discount, min_reward / (1 - discount))
