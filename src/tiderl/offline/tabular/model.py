"""The empirical model after shrinkage, in which every state and every pair has a value."""

from typing import NamedTuple

import numpy as np
import scipy.linalg

from tiderl._base.arrays import INDEX, Array
from tiderl._linalg import linear
from tiderl._linalg.sparse import Sparse
from tiderl.core.model.table import compute_offsets
from tiderl.offline.tabular.counts import OutcomeCounts
from tiderl.offline.tabular.shrinkage import QPosterior

_MAX_DENSE_STATES = 400  # a dense solve is the faster one up to here, and further if there are many outcomes


class PolicyValues(NamedTuple):
    """A policy's exact values in a `SmoothedModel`."""

    values: Array  # [state]
    action_values: Array  # [state, action]
    state_occupancy: Array  # [state]: the expected discounted number of visits


class SmoothedModel(NamedTuple):
    """Each pair moves partly as it was logged to, and partly as all actions of its state do.

    Each state also has `restart_count` pseudo-transitions to a random logged state. So a loop that was seen once does
    not last for ever, values are finite at a discount of 1, and a state without data has the mean value. If the log has
    a `frontier_loss`, a restart would be an escape from it. Only the rarest states then restart, and that is final.
    """

    empirical: OutcomeCounts
    posterior: QPosterior
    restart_count: float

    @property
    def restart_probabilities(self) -> Array:
        """`[state]`."""
        probabilities = self.restart_count / (self.empirical.visits.sum(axis=1) + self.restart_count)
        return probabilities**2 if self.empirical.frontier_loss else probabilities

    def compute_values(self, policy: Array, penalty: Array | float = 0.0) -> Array:
        """Return the values `[state]` of a policy `[state, action]`.

        `penalty[state]` is subtracted from the rewards.
        """
        chain, rewards = self.build_chain(policy)
        return chain.solve_values(rewards - penalty)

    def evaluate_policy(self, policy: Array, start: Array) -> PolicyValues:
        """Solve for V, Q and the occupancy from the distribution `start[state]`."""
        empirical, posterior, _ = self
        chain, rewards = self.build_chain(policy)
        values = chain.solve_values(rewards)
        means = empirical.rewards.mean + empirical.compute_next_values(values)
        level = (posterior.level_weight * means).sum(axis=1, keepdims=True)
        action_values = level + posterior.own_weight * (means - level) + posterior.offset
        frontier_value = empirical.mean_value - empirical.frontier_loss
        restart_value = frontier_value if empirical.frontier_loss else chain.state_shares @ values
        action_values += self.restart_probabilities[:, None] * (restart_value - action_values)
        return PolicyValues(values, action_values, chain.solve_occupancy(start))

    def build_chain(self, policy: Array) -> tuple[RestartChain, Array]:
        """Return the policy's discounted Markov chain, and its reward in each state."""
        empirical, posterior, _ = self
        restarts = self.restart_probabilities
        weights = policy * posterior.own_weight
        weights += (1 - weights.sum(axis=1, keepdims=True)) * posterior.level_weight
        rewards = (1 - restarts) * (weights * empirical.rewards.mean + policy * posterior.offset).sum(axis=1)
        weights *= 1 - restarts[:, None]
        probabilities = weights.ravel()[empirical.outcomes.pair] * empirical.discounted_probabilities
        if empirical.frontier_loss:
            rewards += restarts * (empirical.mean_value - empirical.frontier_loss)
            restarts = np.zeros_like(restarts)
        return RestartChain(empirical, probabilities, restarts), rewards


class RestartChain:
    """A chain with `probabilities[outcome]`, and one more node through which restarts go to a random logged state."""

    def __init__(self, empirical: OutcomeCounts, probabilities: Array, restarts: Array) -> None:
        size = len(restarts)
        outcomes = empirical.outcomes
        self.state_shares = empirical.visits.sum(axis=1) / empirical.visits.sum()
        self._sparse = None
        if size <= _MAX_DENSE_STATES * (2.5 if len(probabilities) > size**2 / 30 else 1):
            entries = outcomes.state * (size + 1) + outcomes.next_state
            matrix = np.eye(size + 1) - np.bincount(entries, probabilities, (size + 1) ** 2).reshape(size + 1, -1)
            matrix[:size, size] = -restarts
            matrix[size, :size] = -self.state_shares
            self._factors = scipy.linalg.lu_factor(matrix.T, overwrite_a=True, check_finite=False)
        else:
            sizes = np.bincount(outcomes.state, minlength=size)
            ends = np.cumsum(sizes)
            targets = np.append(np.insert(outcomes.next_state, ends, size), np.arange(size))
            weights = np.append(np.insert(probabilities, ends, restarts), self.state_shares)
            self._sparse = Sparse(compute_offsets(np.append(sizes + 1, size)), targets.astype(INDEX), weights)

    def solve_values(self, rewards: Array) -> Array:
        """V = r + P V."""
        rewards = np.append(rewards, 0.0)
        if self._sparse is None:
            return scipy.linalg.lu_solve(self._factors, rewards, trans=1, check_finite=False)[:-1]
        return linear.solve_values(self._sparse, rewards)[:-1]

    def solve_occupancy(self, start: Array) -> Array:
        """d = start + Pᵀ d."""
        start = np.append(start, 0.0)
        if self._sparse is None:
            return scipy.linalg.lu_solve(self._factors, start, check_finite=False)[:-1]
        return linear.solve_occupancy(self._sparse, start)[:-1]
