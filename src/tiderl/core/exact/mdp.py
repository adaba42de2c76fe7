"""The value and the occupancy of a stationary policy in a discounted MDP."""

from tiderl._base.arrays import Array
from tiderl._linalg import direct, linear
from tiderl._linalg.bellman import Mdp, build_policy_chain
from tiderl._linalg.direct import DIRECT_SIZE, NO_VALUES


def compute_policy_value(mdp: Mdp, policy: Array, start: Array, values: Array) -> float:
    """Return the value of `policy[state, action]` from `start`. The guess in `values[state]` is overwritten."""
    if len(values) > DIRECT_SIZE:
        linear.solve_values(*build_policy_chain(mdp, policy), values)
    else:
        direct.solve_small_mdp(mdp, policy, values, NO_VALUES)
    return float(start.dot(values))


def compute_policy_occupancy(mdp: Mdp, policy: Array, start: Array) -> Array:
    """Return the expected discounted visits `[state, action]` of `policy[state, action]`."""
    return linear.solve_occupancy(build_policy_chain(mdp, policy)[0], start)[:, None] * policy
