"""Primal-dual interior-point method, for strong regularisation and as the fallback of the active-set method.

An active-set step propagates a change by one state, and may cycle. An interior-point step updates all states at once.
An aggressive step may pass the nearest bounds and reflects what crosses them, so that a few variables do not shorten
it. That gains more than Mehrotra's corrector, with one system per step. Only damped steps are certain to converge.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tiderl._base.arrays import INDEX, Array, Integer
from tiderl._jit.decorators import helper, inline, kernel, nonallocating_helper
from tiderl._linalg import cholesky
from tiderl._linalg.bellman import compute_expectation
from tiderl._linalg.fronts import AssemblyTree
from tiderl._linalg.sparse import from_bits, to_bits
from tiderl.performative.quadratic.normal_equations import NormalEquations, solve_dense_system
from tiderl.performative.quadratic.problem import (
    MIN_OBJECTIVE_SCALE,
    SATURATED,
    OccupancyProgram,
    PrimalDualPoint,
    fill_advantages,
    fill_flow_residual,
    restore_program,
)

CONVERGED_ERROR = 3e-8  # Below it, every step yields a point.
_MAX_AGGRESSIVE_STEPS = 80
_MAX_DAMPED_STEPS = 400
_AGGRESSIVE_STEP_RATIO = 3.0  # The primal step, relative to the distance to the nearest bound.
_DAMPED_STEP_RATIO = 0.95
_MIN_SHRINK_FACTOR = 0.03  # Of a slack or a multiplier, in one step.
_MAX_REFLECTED_FACTOR = 0.25
_MIN_CENTERING = 0.07  # The smallest ratio of the target μ to the current one.
_START_PERTURBATION = 1e-11  # Start flow in every state, which keeps the values of unreachable states bounded.
_FIRST_TOLERANCE = 1e-2
_BLOCK_ROWS = 13

# The step count, the target μ, the remaining fraction of the initial infeasibility, the error, and whether
# the caller must solve a system.
_Progress = tuple[int, float, float, float, bool]


class CrossoverPoint(NamedTuple):
    """An iterate rounded for the active-set method. The next one overwrites its arrays.

    Attributes:
        point: The iterate, moved onto its estimated active set.
        interior_flow: Flat, the flow before that move. It is undefined for an unavailable action.
        step_count: The number of systems solved.
        error: The larger of the relative duality gap and the relative infeasibility.
    """

    point: PrimalDualPoint
    interior_flow: Array
    step_count: int
    error: float


class _InteriorState(NamedTuple):
    """Views of the working arrays. An entry is a flat index (s, a). Side 0 is the lower bound, and side 1 the upper.

    Side 1 exists only if a bound is finite. Where there is no bound, the slack stays 1 and the multiplier 0.

    Attributes:
        slack: `[side, entry]`, the distance of the flow from the bound. `slack[0]` is the flow.
        multiplier: `[side, entry]`, the dual variable of the bound.
        slack_factor: `[side, entry]`, the factor by which a full step would change the slack.
        is_active: `[side, entry]`, 1 where the slack last shrank faster than the multiplier (Tapia's indicator).
        advantage: `[entry]`, under `values`.
        weight: `[entry]`, the diagonal D of the normal equations: the derivative of the flow by the advantage.
        predicted_flow: `[entry]`, after a full step at constant values.
        advantage_change: `[entry]`, of a full step.
        values: `[s]`.
        value_change: `[s]`, the right-hand side of the step's system, and then its solution.
    """

    slack: Array
    multiplier: Array
    slack_factor: Array
    is_active: Array
    advantage: Array
    weight: Array
    predicted_flow: Array
    advantage_change: Array
    values: Array
    value_change: Array


@helper
def _unpack_state(block: Array, sides: int, state_count: int) -> _InteriorState:
    """Slice one array, since passing ten from Python would take as long as a step on a small model."""
    return _InteriorState(
        slack=block[0:sides],
        multiplier=block[2 : 2 + sides],
        slack_factor=block[4 : 4 + sides],
        is_active=block[6 : 6 + sides],
        advantage=block[8],
        weight=block[9],
        predicted_flow=block[10],
        advantage_change=block[11],
        values=block[12][:state_count],
        value_change=block[12][state_count : 2 * state_count],
    )


def iterate_crossover_points(
    problem: OccupancyProgram, system: NormalEquations, is_damped: bool
) -> Iterator[CrossoverPoint]:
    """Yield a point once the active set is stable, and then points of decreasing error."""
    shape = problem.upper.shape
    block = np.empty((_BLOCK_ROWS, problem.upper.size))
    max_steps = _MAX_DAMPED_STEPS if is_damped else _MAX_AGGRESSIVE_STEPS
    progress = (0, 0.0, 1.0, np.inf, False)
    tolerance = _FIRST_TOLERANCE
    point = PrimalDualPoint(np.empty(shape[0]), np.empty(shape), np.empty(shape))
    while True:
        progress = _run_steps(
            problem.fields, *point, *system.get_kernel_arguments(), block, progress, is_damped, tolerance, max_steps
        )
        step_count, _, _, error, needs_solve = progress
        if needs_solve:
            iterate = _unpack_state(block, 1, shape[0])
            iterate.value_change[:] = system.solve_system(
                iterate.weight.reshape(shape), iterate.value_change, True, 1e-4
            )
            continue
        if error < np.inf:
            yield CrossoverPoint(point, block[0], step_count, error)
        if step_count == max_steps or not error < np.inf:
            return
        tolerance = error / 30 if error > CONVERGED_ERROR else np.inf


@kernel
def _run_steps(
    fields: tuple[Any, ...],
    values: Array,
    flow: Array,
    free: Array,
    tree: AssemblyTree | None,
    band: Array | None,
    block: Array,
    progress: _Progress,
    is_damped: bool,
    tolerance: float,
    max_steps: int,
) -> _Progress:
    """Step until the error is below `tolerance` with a stable active set, or far below it, and fill in the point.

    Without a `tree` or a `band`, return at each system for the caller to solve.
    """
    step_count, target_mu, infeasibility, error, needs_solve = progress
    problem = restore_program(fields)
    state_count = len(values)
    iterate = _unpack_state(block, 1 + problem.has_bounds, state_count)
    upper = problem.upper.reshape(-1)
    weights = iterate.weight.reshape(flow.shape)
    if tree is not None:
        workspace = cholesky.allocate_workspace(tree, state_count)
    for state in range(0 if step_count else state_count):
        iterate.values[state] = 0.0
    if not needs_solve:  # Recomputed, since the rounding errors of the steps accumulate.
        fill_advantages(problem, iterate.values, iterate.advantage.reshape(flow.shape))
    if not step_count:
        target_mu = _MIN_CENTERING * _initialize_state(problem, upper, iterate)
    while True:
        if not needs_solve:
            _linearize_conditions(problem.regularization, upper, iterate, target_mu)
            fill_flow_residual(problem, iterate.predicted_flow.reshape(flow.shape), iterate.value_change)
            for state in range(state_count):
                iterate.value_change[state] -= _START_PERTURBATION / state_count
            step_count += 1
            if band is not None:
                solve_dense_system(problem.model, weights, band, iterate.value_change)
            elif tree is not None:
                cholesky.solve_normal_equations(problem.model, weights, tree, workspace, iterate.value_change, True)
            else:
                return step_count, target_mu, infeasibility, error, True
        needs_solve = False
        slack_decrease, multiplier_decrease = _compute_direction(problem, upper, iterate, target_mu)
        if is_damped:
            primal = _DAMPED_STEP_RATIO / max(slack_decrease, multiplier_decrease, _DAMPED_STEP_RATIO)
        else:
            primal = _AGGRESSIVE_STEP_RATIO / max(slack_decrease, _AGGRESSIVE_STEP_RATIO)
        mu, gap, switch_count = _apply_step(problem, upper, iterate, target_mu, primal, primal if is_damped else 1.0)
        target_mu = mu * max(_MIN_CENTERING, 0.5 * (1 - primal) * (1 - primal))
        infeasibility *= 1 - primal
        error = max(gap, infeasibility)
        is_stable = step_count > 1 and switch_count <= 6 + np.sqrt(state_count) / 2
        # Advantages are smaller than values by a factor of about `max_mass`.
        if not error >= (tolerance if is_stable else 1e-5 * tolerance / problem.max_mass) or step_count == max_steps:
            _round_to_active_set(problem.upper, iterate, PrimalDualPoint(values, flow, free))
            return step_count, target_mu, infeasibility, error, False


@inline
def _is_bounded(side: Integer, bound: float) -> bool:
    return (bound > 0) & ((side == 0) | (bound < np.inf))


@nonallocating_helper
def _initialize_state(problem: OccupancyProgram, upper: Array, iterate: _InteriorState) -> float:
    """Start from a uniform flow and multipliers of the rewards' magnitude. Return μ, the mean of slack · multiplier."""
    state_count, column_count = problem.upper.shape
    open_count = 0
    scale = 0.0
    for i in range(len(upper)):
        open_count += upper[i] > 0
        scale = max(scale, abs(iterate.advantage[i]) if upper[i] > 0 else 0.0)
    uniform_flow = problem.max_mass / open_count
    initial_multiplier = 1.5 * (problem.regularization * uniform_flow + 0.1 * scale)
    total = 0.0
    for side in range(len(iterate.slack)):
        for state in range(state_count):
            for i in range(INDEX(state * column_count), INDEX((state + 1) * column_count)):
                flow = min(uniform_flow + problem.start[state] / column_count, upper[i] / 2)
                bounded = _is_bounded(side, upper[i])
                iterate.slack[side, i] = (upper[i] - flow if side else flow) if bounded else 1.0
                iterate.multiplier[side, i] = initial_multiplier if bounded else 0.0
                iterate.is_active[side, i] = 0.0
                total += iterate.slack[side, i] * iterate.multiplier[side, i]
    return total / (open_count * len(iterate.slack))


@nonallocating_helper
def _linearize_conditions(regularization: float, upper: Array, iterate: _InteriorState, target_mu: float) -> None:
    """Set `weight` and `predicted_flow` by linearising the conditions slack · multiplier = `target_mu`."""
    slack, multiplier, _, _, advantage, weight, predicted_flow, _, _, _ = iterate
    for i in range(len(upper)):
        inverse = 1 / slack[0, i]
        weight[i] = regularization + multiplier[0, i] * inverse
        predicted_flow[i] = advantage[i] + multiplier[0, i] + target_mu * inverse
    for i in range(len(upper) if len(slack) > 1 else 0):
        if _is_bounded(1, upper[i]):
            inverse = 1 / slack[1, i]
            weight[i] += multiplier[1, i] * inverse
            predicted_flow[i] += (multiplier[1, i] * (upper[i] - slack[1, i]) - target_mu) * inverse
    for i in range(len(upper)):
        inverse = 1 / weight[i]
        flow = predicted_flow[i] * inverse
        weight[i] = inverse if upper[i] > 0 else 0.0
        predicted_flow[i] = flow if upper[i] > 0 else 0.0


@nonallocating_helper
def _compute_direction(
    problem: OccupancyProgram, upper: Array, iterate: _InteriorState, target_mu: float
) -> tuple[float, float]:
    """Set `advantage_change` and `slack_factor`. Return the largest relative decrease of a slack and a multiplier."""
    offsets, target, weight, reward = problem.model
    slack, multiplier, slack_factor, _, _, _, predicted_flow, advantage_change, _, value_change = iterate
    state_count, action_count = reward.shape
    for state in range(state_count):
        first = INDEX(state * (action_count + 1))
        for action in range(INDEX(action_count)):
            next_change = compute_expectation(
                offsets, target, weight, INDEX(state * action_count + action), value_change
            )
            advantage_change[first + action] = next_change - value_change[state]
        advantage_change[first + INDEX(action_count)] = -value_change[state]
    rounding = 1e-15 * problem.max_mass  # Slacks below the error of the linear solve must not shorten the step.
    slack_decrease = np.int64(0)
    multiplier_decrease = np.int64(0)
    for side in range(len(slack)):
        for i in range(len(upper)):
            flow = predicted_flow[i] + iterate.weight[i] * advantage_change[i]
            new_slack = (upper[i] - flow if side else flow) if _is_bounded(side, upper[i]) else 1.0
            slack_factor[side, i] = new_slack / slack[side, i]
            relative_change = (new_slack - slack[side, i]) / (slack[side, i] + rounding)
            slack_decrease = max(slack_decrease, to_bits(-relative_change))
            multiplier_decrease = max(
                multiplier_decrease, to_bits(1 + relative_change - target_mu / (slack[side, i] * multiplier[side, i]))
            )
    return from_bits(slack_decrease), from_bits(multiplier_decrease)


@nonallocating_helper
def _apply_step(
    problem: OccupancyProgram, upper: Array, iterate: _InteriorState, target_mu: float, primal: float, dual: float
) -> tuple[float, float, float]:
    """Step by the lengths `primal` and `dual`. Return μ, the relative gap, and the number of bounds that switched."""
    slack, multiplier, slack_factor, is_active, advantage, _, _, advantage_change, values, value_change = iterate
    gap = 0.0
    count = 0.0
    switch_count = 0.0
    for side in range(len(slack)):  # A single loop over this many arrays would not be vectorised.
        for i in range(len(upper)):
            multiplier_change = (
                target_mu / (slack[side, i] * multiplier[side, i]) - slack_factor[side, i]
                if multiplier[side, i] > 0
                else 0.0
            )
            is_now_active = 1.0 if slack_factor[side, i] - 1 < multiplier_change else 0.0
            switch_count += abs(is_now_active - is_active[side, i])
            is_active[side, i] = is_now_active
            multiplier[side, i] *= _reflect_factor(1 + dual * multiplier_change)
        for i in range(len(upper)):
            slack[side, i] *= _reflect_factor(1 + primal * (slack_factor[side, i] - 1))
            gap += slack[side, i] * multiplier[side, i]
            count += 1.0 if multiplier[side, i] > 0 else 0.0
    objective_scale = MIN_OBJECTIVE_SCALE * problem.reward_scale
    for i in range(len(upper)):
        advantage[i] += dual * advantage_change[i]
        objective_scale += problem.regularization * slack[0, i] * slack[0, i] if upper[i] > 0 else 0.0
    for state in range(len(values)):
        values[state] += dual * value_change[state]
        objective_scale += abs(values[state]) * problem.start[state]
    return gap / count, gap / objective_scale, switch_count


@inline
def _reflect_factor(factor: float) -> float:
    return max(factor, min(2 * _MIN_SHRINK_FACTOR - factor, _MAX_REFLECTED_FACTOR))


@nonallocating_helper
def _round_to_active_set(upper: Array, iterate: _InteriorState, point: PrimalDualPoint) -> None:
    """Move the flow onto the active bounds. Each state frees its variable of largest weight, or is `SATURATED`."""
    state_count, column_count = upper.shape
    for state in range(state_count):
        first = state * column_count
        largest_weight = 0
        free_count = 0.0
        has_full = False
        for action in range(column_count):
            i = INDEX(first + action)
            is_empty = upper[state, action] == 0 or iterate.is_active[0, i] > 0
            is_full = len(iterate.is_active) > 1 and iterate.is_active[1, i] > 0
            point.flow[state, action] = upper[state, action] if is_full else 0.0 if is_empty else iterate.slack[0, i]
            point.free[state, action] = 0.0 if is_empty or is_full else 1.0
            largest_weight = (
                action if iterate.weight[i] > iterate.weight[INDEX(first + largest_weight)] else largest_weight
            )
            free_count += point.free[state, action]
            has_full |= is_full
        if has_full and not free_count:
            point.free[state, column_count - 1] = SATURATED
        else:
            point.free[state, largest_weight] = 1.0
        point.values[state] = iterate.values[state]
