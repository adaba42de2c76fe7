"""Banded Gaussian elimination for small or narrow models: policy evaluation, and exact policy iteration.

No outcome leads further than `bandwidth` from its own state. Entry (i, j) of a band is at `i * stride + j`.
"""

import numpy as np

from tiderl._base.arrays import INDEX, Array, Integer
from tiderl._base.errors import ConvergenceError
from tiderl._jit.decorators import helper, kernel, tiered_helper, tiered_kernel
from tiderl._linalg.bellman import PRECISION, SLOW_MIXING_MESSAGE, Mdp, sweep_greedily
from tiderl._linalg.sparse import compute_max_norm

DIRECT_SIZE = 40  # the number of states up to which elimination is the fastest method
NO_POLICY = np.empty((0, 0))
NO_VALUES = np.empty(0)
_unsigned: Integer = np.uint64  # Numba does not test such an index for a negative sign


def solve_small_mdp(mdp: Mdp, policy: Array, values: Array, optimal_values: Array) -> None:
    """Fill `values` by `evaluate_policy` and `optimal_values` by `optimize_values`. Either may be `NO_VALUES`.

    One kernel does both, since a call costs as much as the work. Evaluation alone starts without compilation.
    """
    policy = policy if policy.flags.carray else policy.copy()
    if not len(optimal_values):
        _evaluate_only(*mdp, policy, np.empty(len(values) * (len(values) + 1)), values)
    elif not _evaluate_and_optimize(*mdp, policy, values, optimal_values):
        raise ConvergenceError(SLOW_MIXING_MESSAGE)


@tiered_kernel
def _evaluate_only(
    offsets: Array, target: Array, weight: Array, reward: Array, policy: Array, band: Array, values: Array
) -> None:
    evaluate_policy(Mdp(offsets, target, weight, reward), policy, len(reward), band, values)


@kernel
def _evaluate_and_optimize(
    offsets: Array, target: Array, weight: Array, reward: Array, policy: Array, values: Array, optimal_values: Array
) -> bool:
    mdp = Mdp(offsets, target, weight, reward)
    band = allocate_band(len(reward), len(reward))
    if len(values):
        evaluate_policy(mdp, policy, len(reward), band, values)
    return optimize_values(mdp, len(reward), band, optimal_values)


@helper
def allocate_band(size: int, bandwidth: int) -> Array:
    return np.empty(size * (min(size, 2 * bandwidth) + 1))


@helper
def optimize_values(mdp: Mdp, bandwidth: int, band: Array, values: Array) -> bool:
    """Run Howard's policy iteration from the guess in `values`. Return whether it converged."""
    state_count, action_count = mdp.reward.shape
    actions = np.empty(state_count, INDEX)
    policy = np.empty((state_count, action_count))
    negligible_steps = 0
    for step in range(1000 + 10 * state_count):
        change, has_changed = sweep_greedily(mdp, values, actions, step % 2 == 0)
        # Rounding errors can switch between tied actions indefinitely, and dominate a value near 0.
        negligible_steps += change <= PRECISION * compute_max_norm(values)
        has_switched = step == 0
        for state in range(state_count):
            has_switched |= policy[state, actions[state]] == 0
            for action in range(action_count):
                policy[state, action] = action == actions[state]
        if not (has_changed and has_switched) or negligible_steps > 10 + state_count:
            return True
        evaluate_policy(mdp, policy, bandwidth, band, values)
    return False


@tiered_helper
def evaluate_policy(mdp: Mdp, policy: Array, bandwidth: int, band: Array, values: Array) -> None:
    """Fill in the values of `policy[state, action]`, or with `NO_POLICY` those of the only action.

    I − W is an M-matrix, so it needs no pivoting, and an unreachable reward adds no rounding error to a value.
    """
    offsets, target, weight, reward = mdp
    state_count, action_count = reward.shape
    stride = min(state_count, 2 * bandwidth)
    for i in range(len(band)):
        band[i] = 0.0
    for state in range(state_count):
        row_start = _unsigned(state * stride)
        band[row_start + _unsigned(state)] = 1.0
        expected_reward = 0.0
        for action in range(action_count):
            probability = policy[state, action] if len(policy) else 1.0
            if probability > 0:
                row = INDEX(state * action_count + action)
                expected_reward += probability * reward[state, action]
                for k in range(offsets[row], offsets[row + 1]):
                    band[row_start + target[k]] -= probability * weight[k]
        values[state] = expected_reward
    solve_banded(band, bandwidth, values)


@tiered_helper
def solve_banded(band: Array, bandwidth: int, vector: Array) -> None:
    """Replace `vector` by the solution of the system, without pivoting."""
    size = len(vector)
    stride = _unsigned(min(size, 2 * bandwidth))
    one = _unsigned(1)
    for pivot in range(_unsigned(size)):
        diagonal = pivot * stride + pivot
        inverse = 1 / band[diagonal]
        band[diagonal] = inverse
        span: Integer = min(_unsigned(size) - pivot, _unsigned(bandwidth + 1))
        length = span
        while length > one and band[diagonal + length - one] == 0:
            length -= one
        for i in range(one, span):
            entry = diagonal + i * stride
            if band[entry] != 0:
                factor = band[entry] * inverse
                vector[pivot + i] -= factor * vector[pivot]
                for j in range(one, length):
                    band[entry + j] -= factor * band[diagonal + j]
    for step in range(_unsigned(size)):
        pivot = _unsigned(size) - one - step
        diagonal = pivot * stride + pivot
        total = vector[pivot]
        for j in range(one, min(step, _unsigned(bandwidth)) + one):
            total -= band[diagonal + j] * vector[pivot + j]
        vector[pivot] = total * band[diagonal]
