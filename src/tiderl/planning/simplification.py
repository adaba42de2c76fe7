"""Policies that a person can read: a short rule list if the state is visible, and otherwise a small controller."""

from dataclasses import replace

import numpy as np

from tiderl._base.arrays import Array
from tiderl._base.errors import InputError, require_count
from tiderl.core.exact.evaluation import compute_occupancy, evaluate_policy
from tiderl.core.model.model import Model
from tiderl.core.policy.policy import Policy
from tiderl.planning.mdp.solver import solve_mdp
from tiderl.planning.planner import solve_classes, solve_unrestricted
from tiderl.planning.solution import PlanSettings, Solution
lazy from tiderl.core.policy.frames import build_state_frame
lazy from tiderl.planning.rule_fitting import fit_rules

_FIT_ROUNDS = 6
_SURROGATE_DISCOUNT = 0.999
_MAX_NODES = 4
_MAX_PERIOD = 12


def solve_with_rules(model: Model, settings: PlanSettings, max_rules: int) -> list[Solution]:
    """Candidates with at most `max_rules` rules. A controller has a rule for each phase, node and observation."""
    require_count("max_rules", max_rules, 1, 1000)
    if model.fully_observed and not settings.constraints:
        return [fit_rule_list(model, settings, solve_unrestricted(model, settings), max_rules)]
    observation_count = len(model.observations)
    if max_rules < observation_count and not settings.constraints:
        raise InputError(
            f"max_rules is {max_rules}, but with a hidden state a policy needs a rule for each of the "
            f"{observation_count:,} observations."
        )
    return search_small_controllers(model, settings, max(max_rules // observation_count, 1))


def search_small_controllers(model: Model, settings: PlanSettings, max_size: int = _MAX_PERIOD) -> list[Solution]:
    """The best deterministic controller for each number of nodes and for each period up to `max_size`, by size."""
    node_counts = range(1, min(max_size, _MAX_NODES) + 1)
    periods = range(2, min(max_size, _MAX_PERIOD, model.horizon or _MAX_PERIOD) + 1)
    classes = [([1], node_counts), (periods, [1])][: 1 + bool(periods)]
    solutions: list[Solution] = []
    for (class_periods, class_nodes), part in zip(classes, settings.split_budget(len(classes)), strict=True):
        solutions += solve_classes(model, part, class_periods, class_nodes, deterministic=True)
        if solutions[-1].interrupted:
            break
    upper_bound = min(solution.upper_bound for solution in solutions)
    best_known = max(solution.value if solution.best_known is None else solution.best_known for solution in solutions)
    solutions.sort(key=lambda solution: solution.policy.period * solution.policy.nodes)  # type: ignore[attr-defined]
    return [replace(solution, upper_bound=upper_bound, best_known=best_known) for solution in solutions]


def fit_rule_list(model: Model, settings: PlanSettings, optimum: Solution, max_rules: int) -> Solution:
    """Fit a decision list to the optimal action values, and evaluate it exactly.

    By the performance difference lemma, a policy π loses `Σ_s d_π(s) (V*(s) − Q*(s, π(s)))`, where `d_π` is its own
    occupancy. So each round weights the states by the sum of the occupancies of the earlier rounds' policies, as in
    DAgger (Ross, Gordon and Bagnell, 2011), and the best round is returned.
    """
    assert optimum.mdp_solution is not None
    values = _fit_rounds(model, settings, optimum, optimum.mdp_solution.action_values, max_rules)
    if model.criterion.is_undiscounted_total and not settings.average and not _has_optimum(values, optimum):
        # Without a discount, an action that only delays can tie with the best one. A discount breaks those ties.
        action_values = solve_mdp(model.replace(discount=_SURROGATE_DISCOUNT)).action_values
        values |= _fit_rounds(model, settings, optimum, action_values, max_rules)
    if not values:
        raise InputError(f"no list of {max_rules} rules was found that has a finite value. Raise max_rules.")
    policy = max(values, key=values.__getitem__)
    return replace(
        optimum, policy=policy, value=values[policy], best_known=optimum.value, is_proved=False, is_restricted=True
    )


def _fit_rounds(
    model: Model, settings: PlanSettings, optimum: Solution, action_values: Array, max_rules: int
) -> dict[Policy, float]:
    """Each round's rule list and its value, if that is finite."""
    best_values = action_values.max(axis=1, keepdims=True)
    advantages = np.where(np.isfinite(best_values), action_values - np.nan_to_num(best_values), 0.0)
    frame = build_state_frame(model.spaces)
    # Only the list of states can map a label such as an enum or "failed" to its row.
    needs_states = any(column.has_nulls() or not column.dtype.is_numeric() for column in frame)
    terminal_values = None if settings.terminal_values is None else model.signed(settings.terminal_values)
    weights = np.full(len(model.states), 1e-6 / len(model.states))
    policy = optimum.policy
    values: dict[Policy, float] = {}
    for _ in range(_FIT_ROUNDS):
        weights += _compute_state_weights(model, policy, settings.average)
        rules = fit_rules(frame, advantages, weights, max_rules, model.spaces)
        policy = replace(rules, _spaces=model.spaces) if needs_states else rules
        try:
            value = evaluate_policy(model, policy, terminal_values=terminal_values, average=settings.average)
        except InputError:  # At discount 1 its episodes may never end.
            continue
        has_converged = model.signed(value) in values.values()
        values[policy] = model.signed(value)
        if has_converged or _has_optimum(values, optimum):
            break
    return values


def _has_optimum(values: dict[Policy, float], optimum: Solution) -> bool:
    return max(values.values(), default=-np.inf) >= optimum.value - 1e-9 * abs(optimum.value)


def _compute_state_weights(model: Model, policy: Policy, average: bool) -> Array:
    """The normalised occupancy. An undiscounted one is replaced by a discounted one, which exists for every policy."""
    if average or model.criterion.is_undiscounted_total:
        model = model.replace(discount=_SURROGATE_DISCOUNT)
    occupancy = compute_occupancy(model, policy).sum(axis=1)
    return occupancy / occupancy.sum()
