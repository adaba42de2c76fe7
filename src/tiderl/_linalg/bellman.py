"""The Bellman backup and the Markov chain of a policy, on the sparse rows of an MDP."""

from typing import NamedTuple

import numpy as np

from tiderl._base.arrays import INDEX, Array, Integer
from tiderl._jit.decorators import inline, nonallocating_helper, tiered_kernel
from tiderl._linalg.sparse import Sparse

EPSILON = 2.0**-52
PRECISION = 1e-12  # of a Bellman residual, relative to the value
SLOW_MIXING_MESSAGE = "the model mixes too slowly to solve. Lower the discount, or give a horizon."


class Mdp(NamedTuple):
    """An MDP in compressed sparse rows: Q(s, a) = reward[s, a] + Σ weight · V(target).

    `weight` includes the discount, and is 0 where the episode ends. An unavailable action has the reward −∞.

    Attributes:
        offsets: `[states × actions + 1]`. Row `state * actions + action` has the outcomes from its offset to the next.
        target: `[outcomes]`, the next state.
        weight: `[outcomes]`, the discount times the probability.
        reward: `[states, actions]`, the expected reward.
    """

    offsets: Array
    target: Array
    weight: Array
    reward: Array


@inline
def compute_expectation(offsets: Array, target: Array, weight: Array, row: Integer, values: Array) -> float:
    """Return Σ weight · values[target] over one row."""
    total = 0.0
    for k in range(offsets[row], offsets[row + 1]):
        total += weight[k] * values[target[k]]
    return total


@inline
def find_best_action(
    offsets: Array, target: Array, weight: Array, reward: Array, state: Integer, values: Array
) -> tuple[float, int]:
    """Return the Bellman backup of `values` at one state, and the first action that attains it."""
    action_count = reward.shape[1]
    best = -np.inf
    best_action = 0
    for action in range(action_count):
        row = INDEX(state * action_count + action)
        total = reward[state, action] + compute_expectation(offsets, target, weight, row, values)
        best_action = action if total > best else best_action
        best = max(best, total)
    return best, best_action


@tiered_kernel
def compute_action_values(mdp: Mdp, values: Array) -> Array:
    """Return the Bellman backup `Q[state, action]` of `values[state]`."""
    offsets, target, weight, reward = mdp
    state_count, action_count = reward.shape
    q = np.empty((state_count, action_count))
    for state in range(state_count):
        for action in range(action_count):
            row = INDEX(state * action_count + action)
            total = 0.0  # `compute_expectation` may reorder its sum, which a tiered kernel must not
            for k in range(offsets[row], offsets[row + 1]):
                total += weight[k] * values[target[k]]
            q[state, action] = reward[state, action] + total
    return q


@nonallocating_helper
def sweep_greedily(mdp: Mdp, values: Array, actions: Array, is_reversed: bool) -> tuple[float, bool]:
    """Run one Gauss-Seidel sweep of value iteration on `values`, and store the greedy policy in `actions`.

    Returns the largest change, and whether any value changed by more than `PRECISION` relative to its own size.
    """
    offsets, target, weight, reward = mdp
    state_count = len(reward)
    max_change = 0.0
    has_changed = False
    for step in range(state_count):
        state = INDEX(state_count - 1 - step if is_reversed else step)
        best, best_action = find_best_action(offsets, target, weight, reward, state, values)
        max_change = max(max_change, abs(best - values[state]))
        has_changed |= abs(best - values[state]) > PRECISION * abs(best)
        values[state] = best
        actions[state] = best_action
    return max_change, has_changed


def to_single_action_mdp(matrix: Sparse, rewards: Array) -> Mdp:
    """Return a Markov chain with `rewards[state]` as an MDP with one action."""
    return Mdp(*matrix, rewards.reshape(-1, 1))


def select_states(mdp: Mdp, states: Array) -> Mdp:
    """Return the MDP whose state i is `states[i]`. Every outcome of positive weight must stay within `states`."""
    action_count = mdp.reward.shape[1]
    rows = (action_count * states.astype(np.int64)[:, None] + np.arange(action_count)).ravel()
    sizes = np.diff(mdp.offsets)[rows]
    offsets = np.append(0, sizes.cumsum(dtype=np.int64))
    outcomes = np.arange(offsets[-1]) + np.repeat(mdp.offsets[rows] - offsets[:-1], sizes)
    new_indices = np.zeros(len(mdp.reward), INDEX)
    new_indices[states] = np.arange(len(states))
    return Mdp(offsets.astype(INDEX), new_indices[mdp.target[outcomes]], mdp.weight[outcomes], mdp.reward[states])


def build_policy_chain(mdp: Mdp, policy: Array) -> tuple[Sparse, Array]:
    """Return the Markov chain of `policy[state, action]` and its rewards. Each column appears once in a row."""
    offsets, target, weight, rewards = build_chain_arrays(mdp, policy)
    return Sparse(offsets, target, weight), rewards


@tiered_kernel
def build_chain_arrays(mdp: Mdp, policy: Array) -> tuple[Array, Array, Array, Array]:
    """As `build_policy_chain`, for kernels: the chain's offsets, targets and weights, and its rewards."""
    offsets, target, weight, reward = mdp
    state_count, action_count = reward.shape
    chain = Sparse(np.zeros(state_count + 1, INDEX), np.empty(len(target), INDEX), np.empty(len(target)))
    rewards = np.zeros(state_count)
    last_entry = np.zeros(state_count, INDEX)  # 1 + the index at which each target was last written
    size = 0
    for state in range(state_count):
        for action in range(action_count):
            probability = policy[state, action]
            row = state * action_count + action
            if probability > 0:
                rewards[state] += probability * reward[state, action]
                for k in range(offsets[row], offsets[row + 1]):
                    if last_entry[target[k]] > chain.offsets[state]:
                        chain.weight[last_entry[target[k]] - 1] += probability * weight[k]
                    elif weight[k] > 0:
                        chain.target[size] = target[k]
                        chain.weight[size] = probability * weight[k]
                        size += 1
                        last_entry[target[k]] = size
        chain.offsets[state + 1] = size
    return chain.offsets, chain.target[:size], chain.weight[:size], rewards
