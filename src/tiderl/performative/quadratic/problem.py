"""The best response as a quadratic program over occupancies, and the optimality measures of a point.

The optimal flow d satisfies the flow equations and `d = clip(z / λ, 0, upper)`, where `z = r + γ P h − h` is the
advantage under the multipliers h. Arrays over actions have an extra column, the exit: an artificial variable with a
big-M penalty, which keeps the program feasible.
"""

from typing import Any, NamedTuple

import numpy as np

from tiderl._base.arrays import INDEX, Array
from tiderl._jit.decorators import helper, kernel, nonallocating_helper, nonallocating_kernel
from tiderl._linalg.bellman import Mdp, compute_expectation
from tiderl._linalg.sparse import compute_l1_norm
from tiderl.performative.quadratic.shaping import shape_rewards
from tiderl.planning.mdp.discounted import solve_discounted

FLOW_TOLERANCE = 1e-10
BOUND_TOLERANCE = 1e-9
GAP_TOLERANCE = 1e-9
MAX_GAP = 1e-7  # Accepted where `GAP_TOLERANCE` is too expensive. The result reports the gap.
MIN_OBJECTIVE_SCALE = 1e-3  # Times `reward_scale`: the rounding error if no reward is reachable.
SATURATED = 1e-10  # See `PrimalDualPoint.free`.
_HUGE_RATIO = 1e4  # A reward is huge if it is this many times those that are certain to be collected.
_MIN_BOUND = 1e-17  # A smaller bound is below the rounding error of the flows, and is treated as 0.
_NO_BOUNDS = np.empty((0, 0))


class OccupancyProgram(NamedTuple):
    """Maximise `flow · reward − regularization/2 ‖flow‖²` subject to the flow equations and `0 ≤ flow ≤ upper`.

    Attributes:
        start: `[s]`, the start distribution.
        upper: `[s, a + 1]`. The bound of an unavailable action is 0.
        exit_reward: `[s]`.
        max_mass: 1 / (1 − γ), the largest possible sum of the flows.
        reward_scale: The largest magnitude of a state's best reward, huge ones excluded.
        has_bounds: Whether an available action has a finite bound.
        is_shaped: Whether `model` has the rewards of `shape_rewards`.
    """

    model: Mdp
    start: Array
    regularization: float
    upper: Array
    exit_reward: Array
    max_mass: float
    reward_scale: float
    has_bounds: bool
    is_shaped: bool

    @property
    def is_strongly_regularized(self) -> bool:
        """Whether the marginal penalty λ · `max_mass` moves the solution far from the unregularised one."""
        return self.regularization * self.max_mass > max(0.3, 40 / self.max_mass) * self.reward_scale

    @property
    def fields(self) -> tuple[Any, ...]:
        """The fields as plain tuples, which Numba dispatches a microsecond faster. `restore_program` is the inverse."""
        return self.model[:], self[1:]


@helper
def restore_program(fields: tuple[Any, ...]) -> OccupancyProgram:
    return OccupancyProgram(Mdp(*fields[0]), *fields[1])


class PrimalDualPoint(NamedTuple):
    """An iterate, which the solvers modify in place.

    Attributes:
        values: `[s]`, the multipliers h of the flow equations.
        flow: `[s, a + 1]`.
        free: `[s, a + 1]`, 1 for a variable between its bounds and 0 for one in the active set. In a state whose
            variables are all at their bounds, which constrains its inflow, the exit has the weight `SATURATED`.
    """

    values: Array
    flow: Array
    free: Array

    def copy(self) -> PrimalDualPoint:
        return PrimalDualPoint(self.values.copy(), self.flow.copy(), self.free.copy())


def build_problem(
    mdp: Mdp,
    start: Array,
    regularization: float,
    upper: Array | None,
    discount: float,
    exit_penalty_factor: float = 1.0,
) -> OccupancyProgram:
    """Build the program for `mdp`. With bounds `upper[s, a]` every state gets an exit, so that it is feasible.

    The exit is worse than any policy, except in a state with no action, where it earns the lowest reward for ever.
    Huge rewards that the optimum avoids affect neither. An `exit_penalty_factor` above 1 scales every exit.
    """
    max_mass = 1 / (1 - discount)
    arguments = (
        mdp.reward,
        _NO_BOUNDS if upper is None else upper,
        start,
        float(regularization),
        max_mass,
        exit_penalty_factor,
    )
    bounds = np.empty((len(start), mdp.reward.shape[1] + 1))
    exit_reward = np.empty(len(start))
    effective_regularization, reward_scale, has_bounds, limit, _ = _fill_bounds(*arguments, np.inf, bounds, exit_reward)
    if limit == np.inf:
        return OccupancyProgram(
            mdp, start, effective_regularization, bounds, exit_reward, max_mass, reward_scale, has_bounds, False
        )

    def build_with_limit(limit: float) -> tuple[OccupancyProgram, float]:
        effective_regularization, reward_scale, _, _, exit_penalty = _fill_bounds(
            *arguments, limit, bounds, exit_reward
        )
        return OccupancyProgram(
            mdp, start, effective_regularization, bounds, exit_reward, max_mass, reward_scale, has_bounds, True
        ), exit_penalty

    problem, exit_penalty = build_with_limit(limit)
    values = solve_discounted(build_relaxation(problem))
    collected_limit = _HUGE_RATIO * float(start @ np.abs(values)) / max_mass
    if upper is not None and collected_limit > limit:  # The exit must cost more than any forced action.
        problem, exit_penalty = build_with_limit(collected_limit)
        values = solve_discounted(build_relaxation(problem), values)
    reward = shape_rewards(mdp, problem.upper[:, :-1] > 0, values, exit_penalty)
    problem.upper[:, :-1][reward == -np.inf] = 0
    return problem._replace(model=mdp._replace(reward=reward))


def build_relaxation(problem: OccupancyProgram) -> Mdp:
    """Return the MDP without regulariser and finite bounds. In a state with no action, action 0 is the exit."""
    model = problem.model
    if not problem.upper[:, -1].any():
        return model
    is_open = problem.upper[:, :-1] > 0
    has_no_action = ~is_open.any(axis=1)
    reward = np.where(is_open, model.reward, -np.inf)
    reward[has_no_action, 0] = problem.exit_reward[has_no_action]
    outcomes_by_state = np.diff(model.offsets[:: reward.shape[1]])
    return model._replace(weight=model.weight * np.repeat(~has_no_action, outcomes_by_state), reward=reward)


@nonallocating_kernel
def _fill_bounds(
    reward: Array,
    upper: Array,
    start: Array,
    regularization: float,
    max_mass: float,
    exit_penalty_factor: float,
    limit: float,
    bounds: Array,
    exit_reward: Array,
) -> tuple[float, float, bool, float, float]:
    """Fill `bounds` and `exit_reward`, without rewards of magnitude `limit` or more. `upper` may be empty.

    Returns:
        `regularization`, `reward_scale` and `has_bounds`; the magnitude from which a reward is huge, or ∞
        if none is; and the exit's penalty.
    """
    state_count, action_count = reward.shape
    reward_scale = 0.0
    has_bounds = False
    max_magnitude = 0.0
    min_reward = 0.0
    min_magnitude = np.inf
    mean_first_reward = 0.0
    min_first_reward = np.inf
    for state in range(state_count):
        best = -np.inf
        for action in range(action_count):
            magnitude = abs(reward[state, action])
            best = max(best, reward[state, action])
            bound = upper[state, action] if len(upper) else np.inf
            bounds[state, action] = bound if magnitude < np.inf and bound > _MIN_BOUND else 0.0
            has_bounds |= 0 < bounds[state, action] < np.inf
            if magnitude < limit:
                max_magnitude = max(max_magnitude, magnitude)
                min_reward = min(min_reward, reward[state, action])
                min_magnitude = magnitude if 0 < magnitude < min_magnitude else min_magnitude
        reward_scale = max(reward_scale, abs(best) if abs(best) < limit else 0.0)
        if start[state] > 0 and 0 < abs(best) < np.inf:
            mean_first_reward += start[state] * abs(best)
            min_first_reward = min(min_first_reward, abs(best))
        bounds[state, action_count] = 0.0 if best > -np.inf else np.inf
    # A penalty can raise the mean and the minimum, so above 1 only the smallest first reward is a safe reference.
    reference = max(min(max(mean_first_reward, min_magnitude), 1.0), min_first_reward if mean_first_reward > 0 else 0.0)
    huge_threshold = _HUGE_RATIO * max(reference, regularization)
    max_magnitude = max_magnitude if max_magnitude > 0 or regularization > 0 else 1.0
    exit_penalty = exit_penalty_factor * 2 * (max_magnitude + regularization * max_mass) * max_mass
    for state in range(state_count):
        exit_reward[state] = (
            min_reward * max_mass if bounds[state, action_count] > 0 and exit_penalty_factor == 1 else -exit_penalty
        )
        bounds[state, action_count] = np.inf if len(upper) else bounds[state, action_count]
    if has_bounds and regularization == 0:
        regularization = 1e-10 * max_magnitude / max_mass  # Small enough to select a solution of the linear program.
    return (
        regularization,
        reward_scale,
        has_bounds,
        huge_threshold if max_magnitude >= huge_threshold else np.inf,
        exit_penalty,
    )


def compute_advantages(problem: OccupancyProgram, values: Array) -> Array:
    """Return Q − V `[s, a + 1]` under `values`, and −∞ for an unavailable action."""
    advantage = np.empty(problem.upper.shape)
    _run_fill_advantages(problem, values, advantage)
    return advantage


@nonallocating_kernel
def _run_fill_advantages(problem: OccupancyProgram, values: Array, advantage: Array) -> None:
    fill_advantages(problem, values, advantage)


@nonallocating_helper
def fill_advantages(problem: OccupancyProgram, values: Array, advantage: Array) -> None:
    offsets, target, weight, reward = problem.model
    state_count, action_count = reward.shape
    for state in range(state_count):
        for action in range(action_count):
            q = reward[state, action] + compute_expectation(
                offsets, target, weight, INDEX(state * action_count + action), values
            )
            advantage[state, action] = q - values[state] if problem.upper[state, action] > 0 else -np.inf
        is_open = problem.upper[state, action_count] > 0
        advantage[state, action_count] = problem.exit_reward[state] - values[state] if is_open else -np.inf


@nonallocating_helper
def fill_flow_residual(problem: OccupancyProgram, flow: Array, residual: Array) -> None:
    """Fill `residual[s]` with the outflow of `flow[s, a + 1]`, minus the start probability and the inflow."""
    offsets, target, weight, reward = problem.model
    state_count, action_count = reward.shape
    for state in range(state_count):
        residual[state] = -problem.start[state]
    for state in range(state_count):
        outflow = flow[state, action_count]
        for action in range(action_count):
            action_flow = flow[state, action]
            row = INDEX(state * action_count + action)
            outflow += action_flow
            if action_flow != 0:
                for k in range(offsets[row], offsets[row + 1]):
                    residual[target[k]] -= action_flow * weight[k]
        residual[state] += outflow


@kernel
def compute_flow_residual(problem: OccupancyProgram, flow: Array) -> float:
    """Return the 1-norm of the residual of the flow equations."""
    residual = np.empty(len(flow))
    fill_flow_residual(problem, flow, residual)
    return compute_l1_norm(residual)


def compute_duality_gap(problem: OccupancyProgram, point: PrimalDualPoint) -> float:
    """Return the duality gap as a sum of non-negative terms, relative to the magnitude of the objective's terms."""
    is_open = problem.upper > 0
    regularization = problem.regularization
    advantage = compute_advantages(problem, point.values)[is_open]
    flow = point.flow[is_open]
    reward = np.column_stack([problem.model.reward, problem.exit_reward])[is_open]
    objective_scale = max(
        np.abs(reward) @ flow + regularization * flow @ flow / 2, MIN_OBJECTIVE_SCALE * problem.reward_scale
    )
    if regularization == 0:
        gap = max(advantage.max(), 0) * flow.sum() - advantage @ flow
        objective_scale = max(objective_scale, 1e-3 * np.abs(point.values).max())
    else:
        dual_flow = np.clip(advantage / regularization, 0, np.minimum(problem.upper[is_open], problem.max_mass))
        gap = (dual_flow - flow) @ (advantage - regularization * (dual_flow + flow) / 2)
    return float(max(gap, 0) / objective_scale) if objective_scale > 0 else 0.0


def extract_policy(flow: Array, reward: Array, exploration: float) -> Array:
    """Return the policy `[1, s, a]` of an occupancy, mixed with the uniform one over the actions of finite reward."""
    policy = np.zeros((1, *reward.shape))
    _fill_policy(flow, reward, exploration, policy)
    return policy


@nonallocating_kernel
def _fill_policy(flow: Array, reward: Array, exploration: float, policy: Array) -> None:
    state_count, action_count = reward.shape
    for state in range(state_count):
        state_flow = 0.0
        available_count = 0
        for action in range(action_count):
            if reward[state, action] > -np.inf:
                state_flow += max(flow[state, action], 0.0)
                available_count += 1
        for action in range(action_count):
            if reward[state, action] > -np.inf:
                probability = max(flow[state, action], 0.0) / state_flow if state_flow > 1e-15 else 1 / available_count
                policy[0, state, action] = (1 - exploration) * probability + exploration / available_count
