"""Constrained MDPs (Altman, 1999), by Dantzig-Wolfe column generation.

The problem is a linear program in the occupancy x: maximise `x · r` subject to `x · c_k ≤ limit_k`. Its feasible set
is the convex hull of the occupancies of deterministic policies, the columns. A small master program finds the best
mixture of the known columns and its shadow prices λ. The unconstrained optimum for the rewards `r − Σ λ_k c_k` is the
next column, and its value plus `Σ λ_k limit_k` is an upper bound on the optimum.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
lazy import highspy

from tiderl._base.arrays import Array
from tiderl._base.errors import ConvergenceError, InputError
from tiderl._linalg.refinement import SolverSettings, estimate_magnitude
from tiderl.core.exact.criteria import MAX_RELATIVE_ERROR
from tiderl.planning.mdp.planners import MdpPlanner, PolicyValues

_MAX_COLUMNS = 2000
_MIN_WEIGHT = 1e-9  # of each objective, where a policy could otherwise make it infinite
_FEASIBILITY_TOLERANCE = 1e-9


class _Column(NamedTuple):
    """A deterministic policy `actions[phase, state]`, and `totals[objective]`: its reward and its negated costs."""

    actions: Array
    totals: Array


class _Mixture(NamedTuple):
    """A solution of the master program: `probabilities[column]`, and the dual `weights[objective]`."""

    probabilities: Array
    totals: Array
    weights: Array


def solve_constrained(
    planner: MdpPlanner, constraints: Sequence[tuple[Array, float]]
) -> tuple[PolicyValues, float, Array, Array]:
    """Return the optimal policy, an upper bound, and each constraint's expected cost and shadow price."""
    generator = _ColumnGenerator(planner, constraints)
    for objective in range(1, len(constraints) + 1):
        generator.require_feasible(objective)
    mixture, upper_bound = generator.maximize_objective(0, range(1, len(constraints) + 1))
    policy = generator.build_policy(mixture.probabilities)
    result = planner.evaluate_policy(policy, planner.mdp.reward, 1, generator.units[0])
    totals = np.full(len(generator.rewards), result.value)
    for objective, (_, limit) in enumerate(constraints, 1):
        total = planner.evaluate_policy(policy, generator.rewards[objective], 0, generator.units[objective])
        totals[objective] = np.clip(-limit, total.value, total.value + total.error)  # a rounding error is no violation
    if (totals < mixture.totals - MAX_RELATIVE_ERROR * generator.estimate_scales(mixture.totals)).any():
        raise InputError(
            "no stationary policy was found that is optimal under these constraints: the model is multichain, and the "
            "optimum chooses at random, once, which set of states to stay in. Give a horizon, or a discount below 1."
        )
    return result, max(upper_bound, result.value), 0.0 - totals[1:], mixture.weights[1:]


class _ColumnGenerator:
    """Objective 0 is the reward and objective k the negated cost of constraint k − 1, so that all are maximised."""

    def __init__(self, planner: MdpPlanner, constraints: Sequence[tuple[Array, float]]) -> None:
        self._planner = planner
        self._is_available = planner.mdp.reward > -np.inf
        self._tolerance = SolverSettings.from_mdp(planner.mdp).tolerance
        self.rewards = np.where(self._is_available, [planner.mdp.reward, *(-costs for costs, _ in constraints)], 0.0)
        self.units = np.array([estimate_magnitude(reward) or 1.0 for reward in self.rewards])
        self._minimums = np.array([0.0, *(-limit for _, limit in constraints)])
        self._columns: list[_Column] = []

    def estimate_scales(self, totals: Array) -> Array:
        """Return the magnitudes `[objective]` to which the tolerances are relative."""
        return np.maximum(np.abs(totals), 1e-3 * self.units)

    def require_feasible(self, objective: int) -> None:
        """Add columns until a mixture meets the constraints up to `objective`, or raise an `InputError`."""
        minimum = self._minimums[objective]
        total = self.maximize_objective(objective, range(1, objective), minimum)[0].totals[objective]
        lowest = minimum - _FEASIBILITY_TOLERANCE * self.estimate_scales(self._minimums)[objective]
        if total >= lowest:
            self._minimums[objective] = min(minimum, total)
            return
        alone = self.maximize_objective(objective, range(0))[0].totals[objective]
        context = "" if alone < lowest else f" together with constraints[:{objective - 1}]"
        raise InputError(
            f"constraints[{objective - 1}] cannot be met{context}: its limit is {0 - minimum:.8g}, but the least "
            f"expected cost that can be reached is {0 - (alone if alone < lowest else total):.8g}."
        )

    def maximize_objective(self, objective: int, bounded: range, enough: float = np.inf) -> tuple[_Mixture, float]:
        """Maximise one objective, up to `enough`, while the `bounded` ones meet their limits. Also return a bound."""
        if not self._columns:
            self._generate_column(np.eye(len(self.rewards))[objective])
        upper_bound = np.inf
        best_weights = np.zeros(len(self.rewards))
        while len(self._columns) < _MAX_COLUMNS:
            mixture = self._solve_master(objective, bounded)
            if mixture.totals[objective] >= enough:
                return mixture, upper_bound
            weights, bound = self._generate_column(mixture.weights)
            bound -= weights[bounded] @ self._minimums[bounded]
            if bound <= upper_bound:
                upper_bound, best_weights = bound, mixture.weights
            totals = self._columns[-1].totals
            gap = min(upper_bound - mixture.totals[objective], mixture.weights @ (totals - mixture.totals))
            is_repeated = any(np.array_equal(totals, column.totals) for column in self._columns[:-1])
            if gap <= self._tolerance * self.estimate_scales(mixture.totals)[objective] or is_repeated:
                # The master's prices oscillate, so those of the best bound are nearer the optimal ones.
                return mixture._replace(weights=best_weights * (mixture.weights > 0)), upper_bound
        raise ConvergenceError(f"the constrained optimum was not found among {_MAX_COLUMNS:,} policies.")

    def build_policy(self, probabilities: Array) -> Array:
        """Return the Markov policy `[phase, state, action]` with the occupancy of a mixture of the columns.

        A state without occupancy is decided by the visits that carry no reward, and otherwise by the newest column.
        """
        action_indices = np.arange(self.rewards.shape[2])
        flows = fallback_flows = np.zeros(1)
        for index in np.flatnonzero(probabilities > 0):
            actions = self._columns[index].actions
            occupancy, other_visits, _ = self._planner.compute_occupancy(actions)
            choices = probabilities[index] * (actions[..., None] == action_indices)
            flows = flows + occupancy[..., None] * choices
            fallback_flows = fallback_flows + other_visits[..., None] * choices
        for fallback in (fallback_flows, self._columns[-1].actions[..., None] == action_indices):
            flows = np.where(flows.any(axis=2, keepdims=True), flows, fallback)
        return flows / flows.sum(axis=2, keepdims=True)

    def _generate_column(self, weights: Array) -> tuple[Array, float]:
        """Add the best policy for a weighted sum of the objectives. Return the weights used and a bound on that sum."""
        if self._planner.needs_positive_weights:
            weights = np.maximum(weights, _MIN_WEIGHT * (weights @ self.units) / self.units)
        reward = np.where(self._is_available, np.tensordot(weights, self.rewards, 1), -np.inf)
        result = self._planner.optimize_policy(reward, weights[0], weights @ self.units)
        occupancy, _, terminal_value = self._planner.compute_occupancy(result.policy)
        rows = np.broadcast_to(np.arange(0, reward.size, reward.shape[1]) + result.policy, occupancy.shape)
        totals = self.rewards.reshape(len(weights), -1) @ np.bincount(rows.ravel(), occupancy.ravel(), reward.size)
        totals[0] += terminal_value
        self._columns.append(_Column(result.policy, totals))
        return weights, result.value + result.error

    def _solve_master(self, objective: int, bounded: range) -> _Mixture:
        """Find the best mixture of the columns, with every row scaled to about 1."""
        totals = np.array([column.totals for column in self._columns])
        scales = self.estimate_scales(np.abs(totals).min(axis=0))
        scales[bounded] = self.estimate_scales(self._minimums)[bounded]
        column_count = len(totals)
        indices = np.arange(column_count, dtype=np.int32)
        program = highspy.Highs()
        program.silent()
        for option in ("primal_feasibility_tolerance", "dual_feasibility_tolerance"):
            program.setOptionValue(option, 1e-10)
        program.setOptionValue("presolve", "off")
        program.addVars(column_count, np.zeros(column_count), np.full(column_count, np.inf))
        program.changeColsCost(column_count, indices, -totals[:, objective] / scales[objective])
        program.addRow(1, 1, column_count, indices, np.ones(column_count))
        for row in bounded:
            program.addRow(0, np.inf, column_count, indices, (totals[:, row] - self._minimums[row]) / scales[row])
        program.run()
        if program.getModelStatus() != highspy.HighsModelStatus.kOptimal:
            raise ConvergenceError(
                "the constraints' linear program is ill-conditioned. Make the largest costs smaller."
            )
        solution = program.getSolution()
        probabilities = np.array(solution.col_value)
        probabilities[probabilities < 1e-14] = 0
        weights = np.eye(len(scales))[objective]
        weights[bounded] = np.maximum(solution.row_dual[1:], 0) * scales[objective] / scales[bounded]
        return _Mixture(probabilities, probabilities @ totals, weights)
