"""One interface to every criterion: optimise, evaluate, and convert between policies and occupancies."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tiderl._base import limits
from tiderl._base.arrays import Array
from tiderl._base.errors import InputError, quote_name
from tiderl._linalg import linear
from tiderl._linalg.bellman import EPSILON, build_policy_chain, compute_action_values, to_single_action_mdp
from tiderl._linalg.components import find_components
from tiderl._linalg.sparse import Sparse, find_reachable
from tiderl.core.chains import compute_long_run_occupancy, to_scipy
from tiderl.core.exact.criteria import InfiniteHorizonProblem, MdpOptimum
from tiderl.core.model.model import Model


class PolicyValues(NamedTuple):
    """A policy and its values.

    Attributes:
        policy: `[phase, state]` action indices, or `[phase, state, action]` probabilities.
        value: From the start.
        error: A bound on the error of `value`.
        state_values: `[state]`, at the first step. Relative values under the average criterion.
        next_values: `[state]`, the same at the second step.
        gains: `[state]`, the long-run average, or None under another criterion.
    """

    policy: Array
    value: float
    error: float
    state_values: Array
    next_values: Array
    gains: Array | None = None


class FiniteHorizonPlanner:
    """Backward induction. The reward of a call is `[state, action]`, with −∞ for an unavailable action.

    `terminal_weight` multiplies the terminal values, which belong to the model's rewards and not to a constraint.
    `scale` is the size of a typical reward, which sets the absolute accuracy that a value near 0 needs.
    """

    needs_positive_weights = False

    def __init__(self, model: Model, horizon: int, terminal_values: Array | None) -> None:
        size = horizon * model.mdp.reward.size
        limits.require_within("choices over the horizon", size, limits.ENTRIES, "Use a shorter horizon, or none.")
        self.mdp = model.mdp
        self._start = model.initial
        self._horizon = horizon
        self._terminal_values = np.zeros(len(model.initial)) if terminal_values is None else terminal_values

    def optimize_policy(self, reward: Array, terminal_weight: float = 1.0, scale: float | None = None) -> PolicyValues:
        mdp = self.mdp._replace(reward=reward)
        states = np.arange(len(reward))
        actions = np.empty((self._horizon, len(reward)), np.int64)
        values = next_values = terminal_weight * self._terminal_values
        for step in reversed(range(self._horizon)):
            q = compute_action_values(mdp, values)
            actions[step] = q.argmax(axis=1)
            values, next_values = q[states, actions[step]], values
        return self._summarize_values(actions if (actions != actions[0]).any() else actions[:1], values, next_values)

    def evaluate_policy(
        self, policy: Array, reward: Array, terminal_weight: float = 1.0, scale: float | None = None
    ) -> PolicyValues:
        mdp = self.mdp._replace(reward=np.where(reward > -np.inf, reward, 0.0))
        values = next_values = terminal_weight * self._terminal_values
        for step in reversed(range(self._horizon)):
            values, next_values = np.vecdot(policy[step], compute_action_values(mdp, values)), values
        return self._summarize_values(policy, values, next_values)

    def compute_occupancy(self, actions: Array) -> tuple[Array, Array, float]:
        """Return the discounted visits `[step, state]` twice, and the expected terminal value."""
        transposed = to_scipy(Sparse(*self.mdp[:3]), len(self._start)).T
        first_rows = np.arange(0, self.mdp.reward.size, self.mdp.reward.shape[1])
        visits = np.empty((self._horizon + 1, len(self._start)))
        visits[0] = self._start
        for step in range(self._horizon):
            flow = np.zeros(self.mdp.reward.size)
            flow[first_rows + actions[step % len(actions)]] = visits[step]
            visits[step + 1] = transposed @ flow
        return visits[:-1], visits[:-1], float(visits[-1] @ self._terminal_values)

    def _summarize_values(self, policy: Array, values: Array, next_values: Array) -> PolicyValues:
        rounding = EPSILON * self._horizon * (int(np.diff(self.mdp.offsets).max()) + 2)
        error = rounding * float(self._start @ np.abs(values))
        return PolicyValues(policy, float(self._start @ values), error, values, next_values)


class InfiniteHorizonPlanner:
    """The discounted, total and average criteria, with the methods of `FiniteHorizonPlanner`.

    Attributes:
        needs_positive_weights: Whether a quantity that a weighted sum of rewards ignores can be infinite.
    """

    def __init__(self, model: Model, is_average: bool) -> None:
        self._problem = InfiniteHorizonProblem.from_model(model, is_average)
        self._state_names = model.states
        self._guess: Array | None = None
        self.mdp = self._problem.mdp
        self.needs_positive_weights = model.discount == 1 and not is_average
        if is_average and self._problem.exits.any() and not self._problem.average_solver.end_components[0].any():
            raise InputError(
                'criterion="average" gives 0 for this model, since every episode ends. Use discount=1 for the total.'
            )

    def optimize_policy(self, reward: Array, terminal_weight: float = 1.0, scale: float | None = None) -> PolicyValues:
        unit = scale or 1.0  # successive rewards can have unrelated units
        optimum = self._problem.solve_states(reward, None if self._guess is None else unit * self._guess)
        self._guess = optimum.potentials / unit
        return self._summarize_values(self._problem, scale, optimum, optimum.actions[None])

    def evaluate_policy(
        self, policy: Array, reward: Array, terminal_weight: float = 1.0, scale: float | None = None
    ) -> PolicyValues:
        chain = to_single_action_mdp(*build_policy_chain(self.mdp._replace(reward=reward), policy[0]))
        problem = dataclasses.replace(
            self._problem, mdp=chain, exits=np.vecdot(policy[0], self._problem.exits)[:, None]
        )
        return self._summarize_values(problem, scale, problem.solve_states(), policy)

    def compute_occupancy(self, actions: Array) -> tuple[Array, Array, float]:
        """Return the weight `[1, state]` of each state's reward in the value, the visits that have no weight, and 0."""
        problem = self._problem
        matrix, _ = build_policy_chain(self.mdp, np.eye(self.mdp.reward.shape[1])[actions[0]])
        if problem.discount < 1:
            visits = linear.solve_occupancy(matrix, problem.start)[None]
            return visits, visits, 0.0
        visits, frequencies = compute_long_run_occupancy(matrix, problem.start)
        return (frequencies[None], visits[None], 0.0) if problem.is_average else (visits[None], frequencies[None], 0.0)

    def _summarize_values(
        self, problem: InfiniteHorizonProblem, scale: float | None, optimum: MdpOptimum, policy: Array
    ) -> PolicyValues:
        require_finite_value(problem, optimum.values, self._state_names)
        value, error = problem.compute_start_value(optimum, scale)
        # The start does not depend on a state whose value is this uncertain.
        is_unknown = optimum.errors > 1e-3 * np.abs(optimum.values)
        if is_unknown.any():
            is_unknown &= optimum.errors > 1e-3 * problem.estimate_reward_scale()
        values = np.where(is_unknown, np.nan, optimum.potentials)
        return PolicyValues(policy, value, error, values, values, optimum.values if problem.is_average else None)


type MdpPlanner = FiniteHorizonPlanner | InfiniteHorizonPlanner


def build_planner(model: Model, terminal_values: Array | None, is_average: bool) -> MdpPlanner:
    if model.horizon is None or is_average:
        return InfiniteHorizonPlanner(model, is_average)
    return FiniteHorizonPlanner(model, model.horizon, terminal_values)


def require_finite_value(problem: InfiniteHorizonProblem, values: Array, state_names: Sequence[str]) -> None:
    """Raise an `InputError` if the total reward from the start is infinite, and name a state that causes it."""
    start_values = values[problem.start > 0]
    if not np.isinf(start_values).any():
        return
    infinity = np.inf if (start_values == np.inf).any() else -np.inf
    mdp = problem.mdp
    graph = Sparse(mdp.offsets[:: mdp.reward.shape[1]].copy(), mdp.target, mdp.weight)
    # The first such state in this order leads to no other component with that value.
    order = find_components(mdp).order
    state = order[(find_reachable(graph, problem.start) & (values == infinity))[order].argmax()]
    fault = "can collect rewards for ever" if infinity > 0 else "cannot end"
    raise InputError(
        f"at discount 1 an episode must end, but from the state {quote_name(state_names[state])} it {fault}. "
        'Give a horizon, a discount below 1, or criterion="average".'
    )
