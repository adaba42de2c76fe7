"""Policy iteration for an MDP in which every policy exits with probability 1, for example through a discount.

A large model starts with modified policy iteration (Puterman and Shin, 1978), which is the fastest method where chains
mix quickly. Otherwise it continues with Gauss-Seidel improvement steps and inexact evaluations by `LinearSolver`.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tiderl._base.arrays import INDEX, Array
from tiderl._base.errors import ConvergenceError
from tiderl._jit.decorators import helper, kernel, nonallocating_helper
from tiderl._linalg import linear
from tiderl._linalg.bellman import (
    PRECISION,
    SLOW_MIXING_MESSAGE,
    Mdp,
    compute_expectation,
    find_best_action,
    select_states,
    sweep_greedily,
)
from tiderl._linalg.graph import StateGraph, is_scattered
from tiderl._linalg.sparse import Sparse, compute_l1_norm, compute_max_norm

_ITERATIONS_BEFORE_REORDERING = 20


class _PolicyChain(NamedTuple):
    """The Markov chain of the current policy.

    Attributes:
        actions: `[states]`, the policy.
        matrix: Its discounted transitions, in arrays that can hold those of any policy.
        rewards: `[states]`, its rewards.
    """

    actions: Array
    matrix: Sparse
    rewards: Array


def solve_dense(mdp: Mdp) -> Array:
    """Return the optimal values `[state]` by Howard's policy iteration, with dense LU factorisations."""
    state_count, action_count = mdp.reward.shape
    states = np.arange(state_count)
    rows = np.repeat(np.arange(mdp.reward.size), np.diff(mdp.offsets))
    sources, outcome_actions = np.divmod(rows, action_count)
    cells = sources * state_count + mdp.target
    identity = np.eye(state_count)
    actions = mdp.reward.argmax(axis=1)
    for _ in range(20 + 2 * state_count):
        matrix = np.bincount(cells, mdp.weight * (outcome_actions == actions[sources]), identity.size)
        values = np.linalg.solve(identity - matrix.reshape(identity.shape), mdp.reward[states, actions])
        min_improvement = 1e-14 * np.abs(values).max()
        for lookahead in range(1 + state_count // 32):  # backups are much cheaper than a large factorisation
            expected = np.bincount(rows, mdp.weight * values[mdp.target], mdp.reward.size)
            q = mdp.reward + expected.reshape(mdp.reward.shape)
            greedy = q.argmax(axis=1)
            best = q[states, greedy]
            is_better = best > q[states, actions] + min_improvement
            if lookahead == 0 and not is_better.any():
                return values
            actions = np.where(is_better, greedy, actions)
            values = best
    return values


def solve_sparse(mdp: Mdp, values: Array, precision: float, max_residual: float = 0.0) -> None:
    """Run `iterate_policies` to its end, and renumber the states if their order makes that slow."""
    for iteration in iterate_policies(mdp, values, precision, max_residual):
        if iteration == _ITERATIONS_BEFORE_REORDERING and is_scattered(mdp):
            # One Gauss-Seidel sweep propagates a value along a path only if its states are numbered in order.
            order = StateGraph(mdp).order_breadth_first()
            ordered = values[order]
            for _ in iterate_policies(select_states(mdp, order), ordered, precision, max_residual):
                pass
            values[order] = ordered
            return


def iterate_policies(mdp: Mdp, values: Array, precision: float, max_residual: float = 0.0) -> Iterator[int]:
    """Improve `values` in place until the Bellman residual is within `max_residual`, or `precision × mean |values|`.

    After each evaluation of a chain that mixes slowly, it yields the number of such evaluations.
    """
    state_count = len(values)
    chain = _allocate_chain(mdp)
    goals = (float(precision), float(max_residual))
    if _run_modified_policy_iteration(mdp, values, *goals, False, chain):
        return
    solver = linear.LinearSolver(is_slow_mixing=True)
    tolerance = np.inf
    switch_count = state_count
    is_stalling = False
    for iteration in range(1, 1000 + 10 * state_count):
        previous_count = switch_count
        residual, goal, switch_count = _improve_policy(mdp, values, *goals, chain, iteration % 2 == 1, is_stalling)
        if not residual > goal:
            return
        is_stalling = iteration > 3 and switch_count > 0.8 * previous_count
        accuracy = _choose_accuracy(switch_count, state_count)
        # The tolerance only shrinks, so this becomes exact policy iteration, which cannot cycle.
        tolerance = min(0.8 * tolerance, max(accuracy * residual, goal / 4))
        solver.improve(chain.matrix, chain.rewards, values, tolerance)
        yield iteration
    raise ConvergenceError(SLOW_MIXING_MESSAGE)


def iterate_relative_values(mdp: Mdp, values: Array, precision: float) -> bool:
    """Improve the relative `values` of an MDP without exits, for as long as modified policy iteration is fast.

    Returns whether the span of the Bellman residual got within `precision`, relative to the gain.
    """
    return _run_modified_policy_iteration(mdp, values, precision, 0.0, True, _allocate_chain(mdp))


def _allocate_chain(mdp: Mdp) -> _PolicyChain:
    state_count, action_count = mdp.reward.shape
    matrix = Sparse(np.zeros(state_count + 1, INDEX), np.empty(len(mdp.target), INDEX), np.empty(len(mdp.target)))
    return _PolicyChain(np.full(state_count, action_count, INDEX), matrix, np.empty(state_count))


@nonallocating_helper
def _compute_goal(values: Array, precision: float, max_residual: float) -> float:
    """Return the residual at which to stop. It is never below the rounding error of the largest value."""
    return max(max_residual, precision * compute_l1_norm(values) / len(values), PRECISION * compute_max_norm(values))


@nonallocating_helper
def _choose_accuracy(switch_count: int, state_count: int) -> float:
    """Return the factor by which an evaluation reduces the residual. One digit suffices while actions change."""
    return min(0.1, switch_count / state_count + 1e-4)


@kernel
def _run_modified_policy_iteration(
    mdp: Mdp, values: Array, precision: float, max_residual: float, is_relative: bool, chain: _PolicyChain
) -> bool:
    """Alternate Bellman backups with Jacobi sweeps of the greedy policy. Return False once those are mostly slow."""
    offsets, target, weight, reward = mdp
    state_count = len(reward)
    actions = np.empty(state_count, INDEX)
    updated = np.empty(state_count)
    fast_minus_slow = 0
    for _ in range(30):
        lowest = np.inf
        highest = -np.inf
        for state in range(state_count):
            best, best_action = find_best_action(offsets, target, weight, reward, state, values)
            lowest = min(lowest, best - values[state])
            highest = max(highest, best - values[state])
            updated[state] = best
            actions[state] = best_action
        residual = highest - lowest if is_relative else max(highest, -lowest)
        goal = precision * abs(lowest) if is_relative else _compute_goal(updated, precision, max_residual)
        if not residual > goal:
            return True
        switch_count = _update_chain(mdp, actions, chain)
        tolerance = max(_choose_accuracy(switch_count, state_count) * residual, goal / 4)
        span, mean_change = _sweep_chain(chain, updated, values, tolerance)
        if is_relative:
            for state in range(state_count):
                values[state] = updated[state] - updated[0]
        else:
            span += _extrapolate_values(chain.matrix, updated, mean_change if span <= tolerance else 0.0, values)
        fast_minus_slow += 1 if span <= tolerance else -1
        if fast_minus_slow < 0:
            break
    return False


@nonallocating_helper
def _sweep_chain(chain: _PolicyChain, values: Array, scratch: Array, tolerance: float) -> tuple[float, float]:
    """Run Jacobi sweeps on `values` until the span of the change is within `tolerance`, or shrinks too slowly.

    The span shrinks at the chain's mixing rate, whatever the discount. Returns it, and the mean of the last change.
    """
    offsets, target, weight = chain.matrix
    rewards = chain.rewards
    previous_span = np.inf
    pair_count = 0
    while True:
        for state in range(len(values)):
            scratch[state] = rewards[state] + compute_expectation(offsets, target, weight, INDEX(state), values)
        lowest = np.inf
        highest = -np.inf
        total_change = 0.0
        for state in range(len(values)):
            values[state] = rewards[state] + compute_expectation(offsets, target, weight, INDEX(state), scratch)
            change = values[state] - scratch[state]
            lowest = min(lowest, change)
            highest = max(highest, change)
            total_change += change
        span = highest - lowest
        if not span > tolerance or (pair_count % 4 == 0 and span > 0.35 * previous_span):
            return span, total_change / len(values)
        previous_span = span if pair_count % 4 == 0 else previous_span
        pair_count += 1


@nonallocating_helper
def _extrapolate_values(matrix: Sparse, values: Array, mean_change: float, extrapolated: Array) -> float:
    """Remove the constant error, which sweeps reduce only at the rate of the discount (MacQueen, 1966).

    Returns the residual that this leaves, which is 0 if every state has the same exit probability.
    """
    offsets, _, weight = matrix
    exits = extrapolated
    for state in range(len(values)):
        exit_probability = 1.0
        for k in range(offsets[state], offsets[state + 1]):
            exit_probability -= weight[k]
        exits[state] = exit_probability
    shift = mean_change * len(values) / compute_l1_norm(exits)
    residual = 0.0
    for state in range(len(values)):
        residual = max(residual, abs(shift * exits[state] - mean_change))
        extrapolated[state] = values[state] + shift * (1 - exits[state])
    return residual


@kernel
def _improve_policy(
    mdp: Mdp,
    values: Array,
    precision: float,
    max_residual: float,
    chain: _PolicyChain,
    is_reversed: bool,
    is_stalling: bool,
) -> tuple[float, float, int]:
    """Run a greedy Gauss-Seidel sweep and update `chain`. Return the residual, its goal, and the changed actions."""
    actions = np.empty(len(values), INDEX)
    if is_stalling:
        for _ in range(3):  # an improvement that advances a few states per step spreads more cheaply by sweeps
            sweep_greedily(mdp, values, actions, False)
        residual = _sweep_with_feedback(mdp, values, actions, is_reversed)
    else:
        residual, _ = sweep_greedily(mdp, values, actions, is_reversed)
    return residual, _compute_goal(values, precision, max_residual), _update_chain(mdp, actions, chain)


@helper
def _sweep_with_feedback(mdp: Mdp, values: Array, actions: Array, is_reversed: bool) -> float:
    """As `sweep_greedily`, but each update includes the feedback through the states already swept.

    A swept state passes the fraction `feedback[state]` of a later change at `successor[state]` back to it. On a
    birth-death chain this is Gaussian elimination, so one sweep propagates an improvement along the whole chain.
    """
    offsets, target, weight, reward = mdp
    state_count, action_count = reward.shape
    successor = np.zeros(state_count, INDEX)
    feedback = np.zeros(state_count)
    residual = 0.0
    for step in range(state_count):
        state = INDEX(state_count - 1 - step if is_reversed else step)
        successor[state] = state
        feedback[state] = 1.0
        best_advantage = -np.inf
        pivot = 1.0
        best_action = 0
        for action in range(action_count):
            row = INDEX(state * action_count + action)
            advantage = reward[state, action] - values[state]
            return_probability = 0.0
            for k in range(offsets[row], offsets[row + 1]):
                advantage += weight[k] * values[target[k]]
                return_probability += weight[k] * feedback[target[k]] * (successor[target[k]] == state)
            residual = max(residual, advantage)
            if advantage * pivot > best_advantage * (1 - return_probability):
                best_advantage = advantage
                pivot = 1 - return_probability
                best_action = action
        residual = max(residual, -best_advantage)
        row = INDEX(state * action_count + best_action)
        max_weight = 0.0
        for k in range(offsets[row], offsets[row + 1]):
            if weight[k] > max_weight and (target[k] < state if is_reversed else target[k] > state):
                max_weight = weight[k]
                successor[state] = target[k]
        values[state] += best_advantage / pivot
        actions[state] = best_action
        feedback[state] = max_weight / pivot
    return residual


@nonallocating_helper
def _update_chain(mdp: Mdp, actions: Array, chain: _PolicyChain) -> int:
    """Make `chain` that of `actions[state]`, and return the number of states whose action changed."""
    current_actions, matrix, rewards = chain
    offsets, target, weight, reward = mdp
    size = INDEX(0)
    old_start = INDEX(0)
    switch_count = 0
    for state in range(len(actions)):
        row = INDEX(state * reward.shape[1] + actions[state])
        old_end = matrix.offsets[state + 1]
        if actions[state] == current_actions[state] and size == old_start:
            size = old_end
        else:
            switch_count += actions[state] != current_actions[state]
            current_actions[state] = actions[state]
            rewards[state] = reward[state, actions[state]]
            for k in range(offsets[row], offsets[row + 1]):
                matrix.target[size] = target[k]
                matrix.weight[size] = weight[k]
                size = INDEX(size + 1)
        matrix.offsets[state + 1] = size
        old_start = old_end
    return switch_count
