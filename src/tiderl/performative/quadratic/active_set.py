"""Primal-dual active-set method, a semismooth Newton method (Hintermüller, Ito and Kunisch, 2002).

Each step solves the optimality conditions for the free variables. Every state keeps at least one, unless the
interior-point method marked it `SATURATED`. So the system is nonsingular, and the method resembles policy iteration.
"""

from typing import Any

import numpy as np

from tiderl._base.arrays import INDEX, Array
from tiderl._jit.decorators import kernel, nonallocating_helper
from tiderl._linalg import cholesky
from tiderl._linalg.bellman import compute_expectation
from tiderl._linalg.fronts import AssemblyTree
from tiderl._linalg.sparse import compute_l1_norm, compute_max_norm
from tiderl.performative.quadratic.normal_equations import NormalEquations, solve_dense_system
from tiderl.performative.quadratic.problem import (
    FLOW_TOLERANCE,
    SATURATED,
    OccupancyProgram,
    PrimalDualPoint,
    fill_advantages,
    fill_flow_residual,
    restore_program,
)

_Progress = tuple[int, int, int]  # The step count, and the numbers of switches in the last two steps.
_CONVERGED, _STALLED, _NEEDS_SOLVE = range(3)


def run_newton(
    problem: OccupancyProgram, system: NormalEquations, point: PrimalDualPoint, max_steps: int
) -> tuple[int, bool]:
    """Improve `point` in place, starting with its active set. Return the number of steps, and whether it is optimal."""
    progress = (0, 0, 1)
    change = np.empty(len(point.values))
    while True:
        status, progress = _run_steps(
            problem.fields, *point, *system.get_kernel_arguments(), change, progress, max_steps
        )
        step_count, _, switch_count = progress
        if status != _NEEDS_SOLVE:
            return step_count, status == _CONVERGED
        change = system.solve_system(point.free, change, switch_count > 0, 1e-3 if switch_count else 1e-6)


@kernel
def _run_steps(
    fields: tuple[Any, ...],
    values: Array,
    flow: Array,
    free: Array,
    tree: AssemblyTree | None,
    band: Array | None,
    change: Array,
    progress: _Progress,
    max_steps: int,
) -> tuple[int, _Progress]:
    """Resume from the last system's solution `change[s]`, and return the status and the progress.

    With the status `_NEEDS_SOLVE`, `change` holds the right-hand side of a system that the caller must solve.
    """
    step_count, previous_switch_count, switch_count = progress
    problem = restore_program(fields)
    point = PrimalDualPoint(values, flow, free)
    advantage = np.empty(flow.shape)
    flat = (flow.reshape(-1), free.reshape(-1), problem.upper.reshape(-1), advantage.reshape(-1))
    if tree is not None:
        workspace = cholesky.allocate_workspace(tree, len(values))
    is_factorized = False
    while True:
        if step_count:
            _apply_step(problem, point, change)
        fill_advantages(problem, values, advantage)
        # True values are bounded by the exit's penalty, so diverging values cannot loosen the tolerance.
        tolerance = 2e-14 * min(compute_max_norm(values), 2 * compute_max_norm(problem.exit_reward))
        tolerance += 1e-11 * problem.regularization * min(compute_max_norm(flat[0]), problem.max_mass)
        if step_count:
            previous_switch_count = switch_count
            switch_count = _update_active_set(problem, point, advantage, tolerance)
        else:
            _adapt_active_set(problem.upper, point, advantage)
        is_stationary = _update_free_flow(problem.regularization, *flat, tolerance)
        fill_flow_residual(problem, flow, change)
        if is_stationary and compute_l1_norm(change) <= FLOW_TOLERANCE:
            return _CONVERGED, (step_count, previous_switch_count, switch_count)
        # If the switches would need 18 more steps to die out at this rate, the interior-point method is faster.
        has_many_switches = step_count > 1 and switch_count * step_count * step_count > 2500 + len(values) / 12
        if step_count == max_steps or (
            has_many_switches and switch_count > previous_switch_count * float(switch_count) ** (-1 / 18)
        ):
            return _STALLED, (step_count, previous_switch_count, switch_count)
        step_count += 1
        if band is not None:
            solve_dense_system(problem.model, free, band, change)
        elif tree is not None:
            cholesky.solve_normal_equations(
                problem.model, free, tree, workspace, change, switch_count > 0 or not is_factorized
            )
            is_factorized = True
        else:
            return _NEEDS_SOLVE, (step_count, previous_switch_count, switch_count)


@nonallocating_helper
def _adapt_active_set(upper: Array, point: PrimalDualPoint, advantage: Array) -> None:
    """Move variables at their old upper bounds to the new ones, and free the best action of a state with none free."""
    _, flow, free = point
    for state in range(len(flow)):
        free_count = 0.0
        best = 0
        for action in range(flow.shape[1]):
            bound = upper[state, action]
            flow[state, action] = min(flow[state, action], bound)
            if bound == 0:
                free[state, action] = 0.0
            elif free[state, action] == 0 and flow[state, action] > 0:
                if bound < np.inf:
                    flow[state, action] = bound
                else:
                    free[state, action] = 1.0
            free_count += free[state, action]
            best = action if advantage[state, action] > advantage[state, best] else best
        if free_count == 0:
            free[state, best] = 1.0


@nonallocating_helper
def _update_active_set(problem: OccupancyProgram, point: PrimalDualPoint, advantage: Array, tolerance: float) -> int:
    """Update `free`, clip the flow, and return the number of variables that switched.

    Free variables are tested by their flow and the others by their advantage z, since z / λ amplifies rounding errors.
    """
    upper = problem.upper
    regularization = problem.regularization
    _, flow, free = point
    state_count, column_count = flow.shape
    switch_count = 0
    for state in range(state_count):
        free_count = 0
        surplus = 0.0
        leaving = -1
        is_saturated = free[state, column_count - 1] == SATURATED
        for action in range(column_count):
            bound = upper[state, action]
            z = advantage[state, action]
            action_flow = flow[state, action]
            if free[state, action] == 1:
                is_free = 0 <= action_flow <= bound
                leaving = leaving if is_free else action
            else:
                is_free = z > tolerance if action_flow <= 0 else z < regularization * bound - tolerance
            flow[state, action] = min(max(action_flow, 0.0), bound)
            surplus += action_flow - flow[state, action]
            free_count += is_free
            switch_count += is_free != (free[state, action] == 1)
            free[state, action] = 1.0 if is_free else 0.0
        if not free_count:
            # With a surplus, free the best empty variable. Otherwise free the worst full one, if there is one.
            entering = leaving
            best_margin = -np.inf
            worst_full = -1
            worst_margin = np.inf
            for action in range(column_count):
                margin = advantage[state, action] - regularization * flow[state, action]
                if flow[state, action] > 0 and margin < worst_margin:
                    worst_full = action
                    worst_margin = margin
                elif flow[state, action] == 0 and margin > best_margin:
                    entering = action
                    best_margin = margin
            if is_saturated and worst_full >= 0:
                free[state, column_count - 1] = SATURATED
            else:
                chosen = entering if surplus > 0 or worst_full < 0 else worst_full
                free[state, chosen] = 1.0
                switch_count += -1 if chosen == leaving else 1
    return switch_count


@nonallocating_helper
def _update_free_flow(
    regularization: float, flow: Array, free: Array, upper: Array, advantage: Array, tolerance: float
) -> bool:
    """Return whether `flow = clip(advantage / λ, 0, upper)` within `tolerance`. If not, update the free variables."""
    violation_count = 0
    for i in range(len(flow)):
        gap = advantage[i] - regularization * flow[i]
        violation_count += not ((gap <= tolerance) | (flow[i] == upper[i])) & ((gap >= -tolerance) | (flow[i] == 0))
    for i in range(len(flow) if violation_count else 0):
        gap = advantage[i] - regularization * flow[i]
        flow[i] += gap / regularization if free[i] == 1 and abs(gap) > 0.1 * tolerance else 0.0
    return not violation_count


@nonallocating_helper
def _apply_step(problem: OccupancyProgram, point: PrimalDualPoint, change: Array) -> None:
    """Add λ · `change` to the values, and the resulting change of advantage / λ to the free variables."""
    offsets, target, weight, reward = problem.model
    values, flow, free = point
    state_count, action_count = reward.shape
    for state in range(state_count):
        values[state] += problem.regularization * change[state]
        flow[state, action_count] -= change[state] if free[state, action_count] == 1 else 0.0
        for action in range(action_count):
            if free[state, action] > 0:
                next_change = compute_expectation(offsets, target, weight, INDEX(state * action_count + action), change)
                flow[state, action] += next_change - change[state]
