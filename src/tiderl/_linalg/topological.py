"""Solve an undiscounted MDP one strongly connected component at a time (Dai et al., 2011), with error bounds.

Most components are single states, or converge in a few Gauss-Seidel sweeps. The others go to `refinement`.
"""

from typing import Any, NamedTuple

import numpy as np

from tiderl._base.arrays import INDEX, Array, Integer
from tiderl._jit.decorators import tiered_helper, tiered_kernel
from tiderl._linalg.bellman import EPSILON, Mdp
from tiderl._linalg.components import (
    NO_ACTION,
    Components,
    prune_actions,
    restrict_actions,
    route_to_targets,
)
from tiderl._linalg.refinement import CertifiedValues, SolverSettings, solve_certified

_MAX_SWEEPS = 100  # they cost about as much as policy iteration
_MAX_ELIMINATION_SIZE = 1000
_PREFETCH_SIZE = 64
_CALL_WORK = 200_000  # outcomes that sweeps process in the time that `solve_certified` takes for a tiny component


class _TotalRewardProblem(NamedTuple):
    """The arrays of an `Mdp`, with the exit probabilities and the errors of the rewards, both `[states, actions]`."""

    offsets: Array
    target: Array
    weight: Array
    reward: Array
    exits: Array
    reward_errors: Array


def solve_topologically(
    mdp: Mdp, exits: Array, components: Components, reward_errors: Array | None = None
) -> CertifiedValues:
    """Solve an MDP in which a policy that never exits has the value −∞. So has a state without actions.

    No action may lead to such a state, and every other state must have a policy that exits with probability 1.
    `reward_errors[state, action]` bounds the error of the rewards themselves.
    """
    settings = SolverSettings.from_mdp(mdp)
    problem = _TotalRewardProblem(*mdp, exits, np.empty((0, 0)) if reward_errors is None else reward_errors)
    state_count, action_count = exits.shape
    max_size = int(np.diff(components.offsets).max())
    workspace = _TotalRewardProblem(
        np.zeros(max_size * action_count + 1, INDEX),
        np.empty(len(mdp.target), INDEX),
        np.empty(len(mdp.target)),
        *np.empty((3, max_size, action_count)),
    )
    local = CertifiedValues(np.empty(max_size), np.empty(max_size), np.empty(max_size, np.int64))
    solution = CertifiedValues(np.empty(state_count), np.empty(state_count), np.empty(state_count, np.int64))
    # A path crosses each component once, so tolerances in proportion to the sizes add up to at most the total.
    tolerance_per_state = settings.tolerance / state_count
    sweep_tolerance = 0.0 if settings.is_dense else tolerance_per_state
    component = 0
    while True:
        component = _call_sweeps(problem, components, component, sweep_tolerance, workspace, local, solution)
        if component == len(components.offsets) - 1:
            return solution
        states = components.order[components.offsets[component] : components.offsets[component + 1]]
        own_settings = settings._replace(tolerance=max(tolerance_per_state * len(states), 1e-12))
        for whole, part in zip(solution, _solve_subproblem(workspace, len(states), own_settings), strict=True):
            whole[states] = part
        component += 1


def _solve_subproblem(workspace: _TotalRewardProblem, size: int, settings: SolverSettings) -> CertifiedValues:
    reward, exits, reward_errors = (table[:size] for table in workspace[3:])
    offsets = workspace.offsets[: reward.size + 1]
    mdp = Mdp(offsets, workspace.target[: offsets[-1]], workspace.weight[: offsets[-1]], reward)
    if not np.isfinite(reward_errors).all():
        return CertifiedValues(np.zeros(size), np.full(size, np.inf), reward.argmax(axis=1))
    value, error, actions = _find_saturated_states(mdp, exits, reward_errors)
    is_saturated = actions != NO_ACTION
    if is_saturated.all():
        return CertifiedValues(np.full(size, value), np.full(size, error), actions)
    if is_saturated.any():
        mdp = restrict_actions(mdp, ~is_saturated[:, None] & (reward > -np.inf))
        mdp.reward[is_saturated, 0] = value
        exits[is_saturated, 0] = 1
        reward_errors[is_saturated, 0] = error
    solution = solve_certified(mdp, exits, settings, reward_errors=reward_errors)
    is_chain = np.count_nonzero(mdp.reward > -np.inf) == size
    if is_chain and size <= _MAX_ELIMINATION_SIZE and (solution.errors > 1e-7 * np.abs(solution.values)).any():
        solution = min(solution, _eliminate_states(mdp, exits, reward_errors), key=lambda result: result.errors.max())
    return solution._replace(actions=np.where(is_saturated, actions, solution.actions))


def _eliminate_states(mdp: Mdp, exits: Array, reward_errors: Array) -> CertifiedValues:
    """Solve a chain by elimination without subtraction (Grassmann, Taksar and Heyman, 1985).

    Whatever the condition number, the error relative to the total of `|reward|` is of the order `size³ × EPSILON` at
    most (O'Cinneide, 1993).
    """
    size = len(exits)
    actions = mdp.reward.argmax(axis=1)
    reward, exits, reward_errors = (table[np.arange(size), actions] for table in (mdp.reward, exits, reward_errors))
    # The columns are the states, the exit, and the two right-hand sides.
    system = np.zeros((size, size + 3))
    sources = np.repeat(np.arange(size), np.diff(mdp.offsets[:: mdp.reward.shape[1]]))
    np.add.at(system, (sources, mdp.target), mdp.weight)
    system[:, size:] = np.column_stack([exits, reward, reward_errors + size**3 * EPSILON * np.abs(reward)])
    with np.errstate(all="ignore"):  # a probability may underflow, which gives an infinite error
        for pivot in range(size):
            row = system[pivot, pivot + 1 :]
            row /= row[:-2].sum()
            below = pivot + 1 + np.flatnonzero(system[pivot + 1 :, pivot])
            system[below, pivot + 1 :] += np.outer(system[below, pivot], row)
        for pivot in reversed(range(size)):
            system[pivot, -2:] += system[pivot, pivot + 1 : size] @ system[pivot + 1 :, -2:]
    return CertifiedValues(system[:, -2], np.nan_to_num(system[:, -1], nan=np.inf, posinf=np.inf), actions)


def _find_saturated_states(mdp: Mdp, exits: Array, reward_errors: Array) -> tuple[float, float, Array]:
    """Find by graph search the states that attain the upper bound `max reward / exits` on every value.

    For a reachability problem these have probability 1. Their actions tie, and some take exponentially many steps, so
    no residual could bound their error. Returns the value, its error, and their actions, with `NO_ACTION` elsewhere.
    """
    with np.errstate(divide="ignore", invalid="ignore"):
        ratios = mdp.reward / exits  # NaN for an action without reward or exit, which loses nothing
        value = np.nanmax(ratios)
        mask = ~(ratios < value - 1e-11 * abs(value)) & (value < np.inf)
        mask = prune_actions(mdp, mask) if mask.any() else mask
        if not mask.any():
            return value, np.inf, np.full(len(exits), NO_ACTION)
        upper = np.nanmax((mdp.reward + reward_errors) / exits)
        lower = np.nanmin(((mdp.reward - reward_errors) / exits)[mask])
    return value, max(upper - value, value - lower) + 4 * EPSILON * abs(value), route_to_targets(mdp, mask, exits)


@tiered_kernel
def _call_sweeps(*arguments: Any) -> int:
    """Call `_sweep_components`. Reference counting in its loop would cost more than a single state's backup."""
    return _sweep_components(*arguments)


@tiered_helper
def _sweep_components(
    problem: _TotalRewardProblem,
    components: Components,
    first_component: int,
    tolerance_per_state: float,
    workspace: _TotalRewardProblem,
    local: CertifiedValues,
    solution: CertifiedValues,
) -> int:
    """Fill in `solution` from `first_component` on. Return the first component for which sweeps are too slow.

    That component is left in `workspace`. With a tolerance of 0, only single states are solved.
    """
    order, offsets, _ = components
    for component in range(first_component, len(offsets) - 1):
        first = offsets[component]
        size: Integer = np.int64(offsets[component + 1] - first)
        _extract_component(problem, components, component, solution, workspace)
        max_sweeps: Integer = 0
        if size > 1 and tolerance_per_state > 0:
            max_sweeps = _MAX_SWEEPS + _CALL_WORK // np.int64(workspace.offsets[size * problem.reward.shape[1]])
        # The slower the convergence that is accepted, the more the error exceeds the last change.
        tolerance = max(5 * tolerance_per_state * size / (max_sweeps + 1), 1e-14)
        if size > 1 and not _iterate_values(workspace, size, tolerance, max_sweeps, local):
            return component
        if not _iterate_errors(workspace, size, max_sweeps, local):
            return component
        for index in range(size):
            state = order[first + index]
            solution.values[state] = local.values[index]
            solution.errors[state] = local.errors[index]
            solution.actions[state] = local.actions[index]
    return len(offsets) - 1


@tiered_helper
def _extract_component(
    problem: _TotalRewardProblem,
    components: Components,
    component: int,
    solution: CertifiedValues,
    part: _TotalRewardProblem,
) -> None:
    """Copy a component into `part`. Leaving it becomes an exit, whose reward includes the value of the next state.

    A self-loop is removed by dividing by the sum of the other probabilities, which needs no subtraction.
    """
    offsets, target, weight, reward, exits, reward_errors = problem
    local_indices = solution.actions  # not yet in use for this component
    order, component_offsets, labels = components
    action_count = reward.shape[1]
    first = component_offsets[component]
    size = np.int64(component_offsets[component + 1] - first)
    for index in range(size):
        local_indices[order[first + index]] = index
    count = 0
    for index in range(size):
        if (first + index) % _PREFETCH_SIZE == 0 and len(target):
            part.reward[index, 0] = _prefetch_states(problem, order, first + index)
        state = order[first + index]
        for action in range(action_count):
            row = state * action_count + action
            row_start = count
            total = reward[state, action]
            magnitude = abs(total)
            exit_probability = exits[state, action]
            error = reward_errors[state, action] if len(reward_errors) else 0.0
            inside_probability = 0.0
            for k in range(offsets[row], offsets[row + 1]):
                successor = target[k]
                if weight[k] == 0 or successor == state:
                    continue
                if labels[successor] == component:
                    part.target[count] = local_indices[successor]
                    part.weight[count] = weight[k]
                    inside_probability += weight[k]
                    count += 1
                else:
                    exit_probability += weight[k]
                    total += weight[k] * solution.values[successor]
                    magnitude += weight[k] * abs(solution.values[successor])
                    error += weight[k] * solution.errors[successor]
            part.offsets[index * action_count + action + 1] = count
            if total == -np.inf or exit_probability + inside_probability == 0:
                part.reward[index, action] = -np.inf
                part.exits[index, action] = 1.0
                part.reward_errors[index, action] = 0.0
                continue
            factor = 1 / (exit_probability + inside_probability)
            for k in range(row_start, count):
                part.weight[k] *= factor
            part.reward[index, action] = total * factor
            part.exits[index, action] = exit_probability * factor
            rounding = EPSILON * (offsets[row + 1] - offsets[row] + 2) * magnitude
            part.reward_errors[index, action] = (error + rounding) * factor


@tiered_helper
def _prefetch_states(problem: _TotalRewardProblem, order: Array, first: int) -> float:
    """Load the rows of the next states in `order`. Without branches between them, their cache misses overlap."""
    offsets, target, weight, reward, exits, _ = problem
    checksum = 0.0
    for index in range(first, min(first + _PREFETCH_SIZE, len(order))):
        state = order[index]
        k: Integer = min(np.int64(offsets[state * reward.shape[1]]), len(target) - 1)
        checksum += reward[state, 0] + exits[state, 0] + weight[k] + target[k]
    return checksum


@tiered_helper
def _iterate_values(
    part: _TotalRewardProblem, size: int, tolerance: float, max_sweeps: int, local: CertifiedValues
) -> bool:
    """Run Gauss-Seidel value iteration until no value changes by more than `tolerance`, relative to its size.

    Returns False as soon as the observed rate of convergence would need more than `max_sweeps`.
    """
    offsets, target, weight, reward, exits, _ = part
    values = local.values
    action_count = reward.shape[1]
    lowest = np.inf
    highest = -np.inf
    for state in range(size):
        for action in range(action_count):
            if exits[state, action] > 0 and reward[state, action] > -np.inf:
                lowest = min(lowest, reward[state, action] / exits[state, action])
                highest = max(highest, reward[state, action] / exits[state, action])
    for state in range(size):
        values[state] = min(max(lowest, 0.0), highest)  # the exit value nearest to 0
    previous_change = np.inf
    for sweep in range(1, max_sweeps + 1):
        change = 0.0
        is_converged = True
        for state in range(size):
            best = -np.inf
            for action in range(action_count):
                row = INDEX(state * action_count + action)
                total = reward[state, action]
                for k in range(offsets[row], offsets[row + 1]):
                    total += weight[k] * values[target[k]]
                best = max(best, total)
            change += abs(best - values[state])
            is_converged &= abs(best - values[state]) <= tolerance * abs(best)
            values[state] = best
        if is_converged:
            return True
        if sweep % 8 == 0:
            if change > previous_change * (1 - min(120 / max_sweeps, 0.7)):
                return False
            previous_change = change
    return False


@tiered_helper
def _iterate_errors(part: _TotalRewardProblem, size: int, max_sweeps: int, local: CertifiedValues) -> bool:
    """Raise `local.errors` until a whole sweep confirms the inequalities of `refinement`, and choose the actions.

    Each raise overshoots by a multiple of the state's residual, so that few suffice. A single state needs one sweep,
    which also gives its value.
    """
    offsets, target, weight, reward, _, reward_errors = part
    values, errors, actions = local
    action_count = reward.shape[1]
    for state in range(size):
        errors[state] = 0.0
    for _ in range(max_sweeps + 1):
        is_confirmed = True
        for state in range(size):
            best = upper = -np.inf
            best_error = best_rounding = 0.0
            actions[state] = 0
            for action in range(action_count):
                row = INDEX(state * action_count + action)
                total = reward[state, action]
                if total == -np.inf:
                    continue
                magnitude = abs(total)
                error = reward_errors[state, action]
                for k in range(offsets[row], offsets[row + 1]):
                    total += weight[k] * values[target[k]]
                    magnitude += weight[k] * abs(values[target[k]])
                    error += weight[k] * errors[target[k]]
                rounding = 2 * EPSILON * (offsets[row + 1] - offsets[row] + 1) * (magnitude + error)
                upper = max(upper, total + error + rounding)
                if total > best:
                    best = total
                    best_error = error + rounding
                    best_rounding = rounding
                    actions[state] = action
            if size == 1:
                values[state] = best
                errors[state] = max(upper - best, best_error) if best > -np.inf else 0.0
                return True
            residual = abs(best - values[state])
            required = max(upper - values[state], residual + best_error)
            if required > errors[state]:
                errors[state] = required + 4 * residual + best_rounding
                is_confirmed = False
        if is_confirmed:
            return True
    return False
