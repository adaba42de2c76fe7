"""The optimal values of a model if its state were observed. They bound the value of every policy."""

from typing import Any, NamedTuple

import numpy as np

from tiderl._base import limits
from tiderl._base.arrays import Array
from tiderl._linalg.bellman import compute_action_values
from tiderl.core.exact.criteria import MIN_FAST_EXIT, InfiniteHorizonProblem
from tiderl.core.exact.evaluation import apply_horizon, parse_terminal_values
from tiderl.core.model.criterion import Horizon
from tiderl.core.model.model import Model
from tiderl.planning.mdp.discounted import solve_discounted
from tiderl.planning.mdp.planners import InfiniteHorizonPlanner, require_finite_value


class Optimum(NamedTuple):
    """`q[step, state, action]`, as rewards, and a best `action[step, state]`. Without a horizon there is one step."""

    q: Array
    action: Array


def compute_optimal_q(model: Model, terminal_values: Array | None = None) -> Optimum:
    """Return the optimal action values, plus their error bound. `terminal_values[state]` is paid at the horizon.

    They are finite for every available action: an infinite cost is replaced by a large one, which is still a bound.

    >>> model = Model.from_arrays([[[1], [1]]], [[1, 2]], discount=1, horizon=3)
    >>> compute_optimal_q(model).q[:, 0].tolist()
    [[5.0, 6.0], [3.0, 4.0], [1.0, 2.0]]
    """
    if model.horizon is None:
        problem = InfiniteHorizonProblem.from_model(model)
        optimum = problem.solve_states()
        require_finite_value(problem, optimum.values, model.states)
        problem.compute_start_value(optimum)
        bounds = optimum.values + optimum.errors
        large = 1e3 * np.abs(bounds[np.isfinite(bounds)]).max()
        q = compute_action_values(model.mdp, bounds.clip(-large, large))
        return Optimum(q[None], optimum.actions[None])
    size = model.horizon * model.mdp.reward.size
    limits.require_within("choices over the horizon", size, limits.ENTRIES, "Use a shorter horizon, or none.")
    q = np.empty((model.horizon, *model.mdp.reward.shape))
    values = np.zeros(len(model.states)) if terminal_values is None else terminal_values
    for step in reversed(range(model.horizon)):
        q[step] = compute_action_values(model.mdp, values)
        values = q[step].max(axis=1)
    return Optimum(q, q.argmax(axis=-1))


def compute_fully_observed_value(model: Model, horizon: Horizon = None, terminal_values: Any = None) -> float:
    """Return the optimal value if the state were observed, in the model's own sign. The horizon may be long.

    At discount 1 without a horizon, an infinite value is an `InputError`.
    """
    model = apply_horizon(model, horizon)
    values = parse_terminal_values(model, terminal_values)
    if model.horizon is None:
        if 1 - model.discount < MIN_FAST_EXIT:
            return model.signed(InfiniteHorizonPlanner(model, False).optimize_policy(model.mdp.reward).value)
        return model.signed(float(model.initial @ solve_discounted(model.mdp)))
    values = np.zeros(len(model.states)) if values is None else values
    for _ in range(model.horizon):
        previous = values
        values = compute_action_values(model.mdp, values).max(axis=1)
        if (np.abs(values - previous) <= 1e-15 * np.abs(values)).all():
            break
    return model.signed(float(model.initial @ values))
