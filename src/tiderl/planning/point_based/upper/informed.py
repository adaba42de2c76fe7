"""The fast informed bound (Hauskrecht 2000): the optimal Q of an agent that observes each state one step late."""

import numpy as np

from tiderl._base.arrays import Array
from tiderl._jit.decorators import call_interruptibly, deferred_kernel
from tiderl._linalg.bellman import Mdp
from tiderl.core.model.model import Model

ROUNDING_MARGIN = 1e-9  # Every bound is raised by at least this fraction of the values, to cover rounding errors.
_MAX_BACKUP_DEPTH = 1e8  # No search performs a longer sequence of backups.
_MAX_WORK = 3e8  # multiplications
_RELATIVE_TOLERANCE = 1e-9  # of the change in one sweep


def apply_informed_bound(model: Model, q: Array) -> bool:
    """Lower the MDP's optimal `q[step, state, action]` in place. Returns whether any entry decreased.

    Q(s, a) = r(s, a) + γ Σ_y max_b Σ_s' P(s', y | s, a) Q(s', b). Every iterate is an upper bound, so the sweeps may
    stop at the work limit.
    """
    sweep_work = len(model.table.target) * (4 + len(model.actions))
    max_sweeps = 0 if model.fully_observed else int(_MAX_WORK // sweep_work)
    count = len(model.observations)
    scratch = (np.zeros((count, q.shape[-1])), np.empty(count, np.int64), np.zeros(count, bool))
    arguments = (model.mdp, model.table.observation, scratch)
    has_decreased = False
    if model.horizon is None:
        has_decreased = call_interruptibly(max_sweeps * sweep_work // 100, _sweep_q, *arguments, q[0], q[0], max_sweeps)
    elif max_sweeps >= model.horizon:
        for step in reversed(range(model.horizon - 1)):
            has_decreased |= _sweep_q(*arguments, q[step + 1], q[step], 1)
    return has_decreased


def compute_start_bound(model: Model, q: Array) -> float:
    """Return Σ_y max_a Σ_s start(s, y) q[s, a] over the first observations y, plus the rounding margin."""
    starts = np.flatnonzero(model.initial)
    groups = 0 * starts if model.first_observation is None else model.first_observation[starts]
    weighted = q[starts] * model.initial[starts, None]
    bound = np.max([np.bincount(groups, column) for column in weighted.T], axis=0).sum()
    return float(bound + compute_rounding_margin(model) * compute_value_scale(model, q))


def compute_rounding_margin(model: Model) -> float:
    """Return the relative error that backups can accumulate: two roundings for each step of the effective horizon."""
    depth = min(1 / max(1 - model.discount, 1 / _MAX_BACKUP_DEPTH), model.horizon or np.inf)
    return max(ROUNDING_MARGIN, 2 * float(np.finfo(float).eps) * depth)


def compute_value_scale(model: Model, q: Array) -> float:
    """Return the mean of |max_a q[s, a]| over the start distribution."""
    starts = np.flatnonzero(model.initial)
    return float(np.abs(q[starts].max(axis=1)) @ model.initial[starts])


@deferred_kernel
def _sweep_q(
    mdp: Mdp, observation: Array, scratch: tuple[Array, Array, Array], next_q: Array, q: Array, max_sweeps: int
) -> bool:
    """Lower `q[state, action]` by backups of `next_q`, which may be the same array. Returns whether it decreased."""
    offsets, target, weight, reward = mdp
    state_count, action_count = q.shape
    sums, row_observations, is_listed = scratch  # `sums` is [observation, next action]
    has_decreased = False
    for _ in range(max_sweeps):
        is_converged = True
        for state in range(state_count - 1, -1, -1):
            for action in range(action_count):
                count = 0
                value = reward[state, action]
                for k in range(offsets[state * action_count + action], offsets[state * action_count + action + 1]):
                    if weight[k] > 0:
                        if not is_listed[observation[k]]:
                            is_listed[observation[k]] = True
                            row_observations[count] = observation[k]
                            count += 1
                        for next_action in range(action_count):
                            sums[observation[k], next_action] += weight[k] * next_q[target[k], next_action]
                for i in range(count):
                    y = row_observations[i]
                    best = -np.inf
                    is_listed[y] = False
                    for next_action in range(action_count):
                        best = max(best, sums[y, next_action])
                        sums[y, next_action] = 0.0
                    value += best
                if -np.inf < value < q[state, action]:
                    is_converged = is_converged and q[state, action] - value <= _RELATIVE_TOLERANCE * abs(value)
                    q[state, action] = value
        if is_converged:
            break
        has_decreased = True
    return has_decreased
