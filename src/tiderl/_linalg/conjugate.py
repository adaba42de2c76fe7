"""Preconditioned conjugate gradients for the normal equations Aᵀ D A x = b that `cholesky` describes."""

import numpy as np

from tiderl._base.arrays import INDEX, Array
from tiderl._jit.decorators import helper, kernel
from tiderl._linalg import bellman, incomplete
from tiderl._linalg.bellman import Mdp
from tiderl._linalg.sparse import Sparse, compute_dot


@helper
def _pack_weighted_rows(mdp: Mdp, weights: Array) -> tuple[Sparse, Array, Array]:
    """Return the rows of positive weight in contiguous arrays, with the state and the weight of each."""
    offsets, target, weight, reward = mdp
    state_count, action_count = reward.shape
    rows = Sparse(np.zeros(weights.size + 1, INDEX), np.empty(len(target), INDEX), np.empty(len(target)))
    row_state = np.empty(weights.size, INDEX)
    row_weight = np.empty(weights.size)
    count = size = 0
    for state in range(state_count):
        for action in range(action_count + 1):
            if weights[state, action] > 0:
                if action < action_count:
                    for k in range(offsets[state * action_count + action], offsets[state * action_count + action + 1]):
                        rows.target[INDEX(size)] = target[k]
                        rows.weight[INDEX(size)] = weight[k]
                        size += weight[k] > 0
                row_state[count] = state
                row_weight[count] = weights[state, action]
                count += 1
                rows.offsets[count] = size
    return Sparse(rows.offsets, rows.target[:size], rows.weight[:size]), row_state[:count], row_weight[:count]


@kernel
def run_conjugate_gradients(
    mdp: Mdp, weights: Array, rhs: Array, tolerance: float, max_iterations: int
) -> tuple[Array, bool]:
    """Return x `[state]`, and whether the preconditioned residual fell by the factor `tolerance`.

    The preconditioner is Bᵀ K B, where B averages each state's rows by weight and K is their total weight. It is exact
    if each state has one row. B is replaced by its incomplete LU factors.
    """
    state_count, action_count = mdp.reward.shape
    rows, row_state, row_weight = _pack_weighted_rows(mdp, weights)
    policy = np.empty((state_count, action_count))
    inverse_total = np.empty(state_count)
    for state in range(state_count):
        total = 0.0
        for action in range(action_count + 1):
            total += weights[state, action]
        inverse_total[state] = 1 / total
        for action in range(action_count):
            policy[state, action] = weights[state, action] / total
    offsets, target, weight, _ = bellman.build_chain_arrays(mdp, policy)
    lower, upper, inverse, _ = incomplete.factorize_incomplete(Sparse(offsets, target, weight))
    work = np.zeros((5, state_count))
    solution = work[0]
    residual = work[1]
    preconditioned = work[2]
    direction = work[3]
    product = work[4]
    for i in range(state_count):
        residual[i] = rhs[i]
    threshold = -1.0
    previous_error = np.inf
    for _ in range(max_iterations + 1):
        for i in range(state_count):
            preconditioned[i] = residual[i]
            product[i] = 0.0
        incomplete.solve_triangular_transposed(upper, preconditioned)
        incomplete.solve_triangular_transposed(lower, preconditioned)
        for i in range(state_count):
            preconditioned[i] *= inverse[i] * inverse_total[i] * inverse[i]
        incomplete.solve_triangular(lower, preconditioned)
        incomplete.solve_triangular(upper, preconditioned)
        error = compute_dot(residual, preconditioned)
        threshold = tolerance * tolerance * error if threshold < 0 else threshold
        if error <= threshold:
            return solution, True
        for i in range(state_count):
            direction[i] = preconditioned[i] + error / previous_error * direction[i]
        for row in range(len(row_state)):
            row_value = direction[row_state[row]]
            for k in range(rows.offsets[row], rows.offsets[row + 1]):
                row_value -= rows.weight[k] * direction[rows.target[k]]
            row_value *= row_weight[row]
            product[row_state[row]] += row_value
            for k in range(rows.offsets[row], rows.offsets[row + 1]):
                product[rows.target[k]] -= rows.weight[k] * row_value
        step = error / compute_dot(direction, product)
        previous_error = error
        for i in range(state_count):
            solution[i] += step * direction[i]
            residual[i] -= step * product[i]
    return solution, False
