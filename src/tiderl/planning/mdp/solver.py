"""Solve a fully observed model under any criterion, with or without constraints."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from tiderl._base.arrays import Array
from tiderl._linalg.bellman import Mdp, compute_action_values
from tiderl._linalg.refinement import estimate_magnitude
from tiderl.core.model.model import Model
from tiderl.planning.mdp.constrained import solve_constrained
from tiderl.planning.mdp.planners import build_planner


@dataclass(frozen=True, eq=False)
class MdpSolution:
    """An optimal policy and its certificate. All values are rewards, whatever the model's sign.

    Attributes:
        value: The policy's value from the start, to a relative error of at most 1e-6.
        upper_bound: No policy that meets the constraints has a greater value.
        policy: `[phase, state]` action indices or, with constraints, `[phase, state, action]` probabilities.
        state_values: `[state]`, at the first step. Under the average criterion these are relative values.
        gains: `[state]`, the long-run average reward from each state, or None under another criterion.
        constraint_values: `[constraint]`, the expected costs.
        shadow_prices: `[constraint]`, the increase in `value` per unit of each limit.
    """

    value: float
    upper_bound: float
    policy: Array
    state_values: Array
    gains: Array | None
    constraint_values: Array
    shadow_prices: Array
    _mdp: Mdp = field(repr=False)
    _next_values: Array = field(repr=False)

    @property
    def actions(self) -> Array | None:
        """The action `[phase, state]`, or None if the policy is given by probabilities."""
        return self.policy if self.policy.ndim == 2 else None

    @cached_property
    def probabilities(self) -> Array:
        """The policy `[phase, state, action]`."""
        if self.actions is None:
            return self.policy
        action_count = self._mdp.reward.shape[1]
        probabilities = np.zeros(self.actions.size * action_count)
        probabilities[np.arange(0, probabilities.size, action_count) + self.actions.ravel()] = 1
        return probabilities.reshape(*self.actions.shape, action_count)

    @cached_property
    def action_values(self) -> Array:
        """`Q[state, action]` at the first step, −∞ for an unavailable action. It is relative where the values are."""
        is_finite = np.isfinite(self._next_values)
        q = compute_action_values(self._mdp, np.where(is_finite, self._next_values, 0.0))
        if not is_finite.all():  # 0 × ∞ must not count
            outcomes = np.flatnonzero(~is_finite[self._mdp.target] & (self._mdp.weight > 0))
            rows = self._mdp.offsets.searchsorted(outcomes, side="right") - 1
            with np.errstate(invalid="ignore"):
                np.add.at(q.reshape(-1), rows, self._next_values[self._mdp.target[outcomes]])
        if self.gains is None:
            return q
        if self.actions is not None:  # an action that lowers the gain loses more than any relative value
            unrewarded = self._mdp._replace(reward=np.zeros(q.shape))
            scale = np.abs(self.gains) + 1e-3 * estimate_magnitude(self._mdp.reward[self._mdp.reward > -np.inf])
            is_lower = compute_action_values(unrewarded, self.gains) < (self.gains - 1e-7 * scale)[:, None]
            is_lower[np.arange(len(q)), self.actions[0]] = False
            q[is_lower] = -np.inf
        return q - self.gains[:, None]


def solve_mdp(
    model: Model,
    *,
    terminal_values: Array | None = None,
    average: bool = False,
    constraints: Sequence[tuple[Array, float]] = (),
) -> MdpSolution:
    """Find an optimal policy, for the long-run `average` or else by the model's discount and horizon.

    Each constraint is `(costs[state, action], limit)`: the costs, summed like the rewards, are at most the limit.

    Raises:
        InputError: If the optimum is infinite, or no stationary policy meets the constraints.
        ConvergenceError: If float64 cannot give the value to a relative error of 1e-6.

    >>> solve_mdp(Model.from_arrays([[[1], [1]]], [[1, 2]], discount=0.5)).action_values
    array([[3., 4.]])
    """
    planner = build_planner(model, terminal_values, average)
    if constraints:
        result, upper_bound, constraint_values, shadow_prices = solve_constrained(planner, constraints)
    else:
        result = planner.optimize_policy(planner.mdp.reward)
        upper_bound = result.value + result.error
        constraint_values = shadow_prices = np.empty(0)
    return MdpSolution(
        result.value,
        upper_bound,
        result.policy,
        result.state_values,
        result.gains,
        constraint_values,
        shadow_prices,
        planner.mdp,
        result.next_values,
    )
