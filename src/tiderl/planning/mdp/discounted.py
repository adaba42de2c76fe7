"""The optimal values of a discounted MDP, for callers that solve many and need no error bound."""

import numpy as np

from tiderl._base.arrays import Array
from tiderl._jit.decorators import call_interruptibly
from tiderl._linalg import accuracy, direct
from tiderl._linalg.bellman import PRECISION, Mdp, compute_action_values
from tiderl._linalg.direct import DIRECT_SIZE, NO_POLICY, NO_VALUES
from tiderl._linalg.policy_iteration import solve_sparse


def solve_discounted(mdp: Mdp, guess: Array | None = None) -> Array:
    """Solve `V = max_a (r + W V)` for `V[state]` by policy iteration, for a discount below 1. `guess` is overwritten.

    Each residual is small relative to the state's own value, also beside states with huge penalties.

    >>> from tiderl import Model
    >>> solve_discounted(Model.from_arrays([[[1], [1]]], [[1, -1e30]], discount=0.5).mdp)
    array([2.])
    """
    values = np.zeros(len(mdp.reward)) if guess is None else guess
    if len(values) > DIRECT_SIZE:
        call_interruptibly(len(mdp.target), _solve_large, mdp, values)
    else:
        direct.solve_small_mdp(mdp, NO_POLICY, NO_VALUES, values)
    return values


def _solve_large(mdp: Mdp, values: Array) -> None:
    solve_sparse(mdp, values, PRECISION)
    for residuals in accuracy.iterate_residuals(mdp, values):
        # The optimum of the MDP whose rewards are the advantages is the error of the values.
        q = compute_action_values(mdp, values)
        correction = np.zeros(len(values))
        solve_sparse(mdp._replace(reward=q - q.max(axis=1, keepdims=True) + residuals[:, None]), correction, PRECISION)
        values += correction
