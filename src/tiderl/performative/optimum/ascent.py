"""Projected natural gradient ascent with spectral step lengths (Barzilai and Borwein, 1988).

A long step equals policy iteration, so a deterministic optimum is reached exactly, in a few steps.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from tiderl._base.arrays import Array
from tiderl.core.policy.distributions import compute_greedy_policy

_MAX_BACKTRACKS = 6
_MAX_SLOW_STEPS = 3
_MAX_STEP_LENGTH = 1e3  # Relative to the step that moves one cell to a vertex.
_NEGLIGIBLE = 1e-3
_MIN_VISITS = 1e-3  # Relative to the mean. The world may respond to a cell that is rarely visited.


class PolicyGradient(NamedTuple):
    """The gradient of a value by `policy[cell, action]`, where `cell = phase * agent_states + agent_state`."""

    by_policy: Array  # [cell, action]
    visits: Array  # `[cell]`, discounted.
    action_values: Array  # `[cell, action]`, summed over the cell's states, visited or not.
    scale: float  # The scale of relevant differences in value.

    @property
    def metric(self) -> Array:
        """The diagonal `[cell, 1]` of the metric of the natural gradient."""
        return self.visits[:, None] + _MIN_VISITS * self.visits.mean()


class HasValue(Protocol):
    @property
    def policy(self) -> Array: ...

    @property
    def value(self) -> float: ...


class Objective[P: HasValue](Protocol):
    """A differentiable function of the policy."""

    allowed: Array  # [cell, action]

    def evaluate_policy(self, point: P, policy: Array) -> P:
        """Evaluate `policy`, using the nearby `point` as a warm start."""

    def compute_gradient(self, point: P, previous: P | None = None) -> PolicyGradient:
        """Return the gradient at `point`. `previous` is the point before the last step."""


class AscentResult[P: HasValue](NamedTuple):
    """The last point of an ascent."""

    point: P
    gain_left: float  # The Frank–Wolfe gap: the largest first-order gain in any direction.
    scale: float


def maximize_objective[P: HasValue](
    objective: Objective[P],
    point: P,
    precision: float,
    steps: int = 200,
    stop: Callable[[P], bool] = lambda _: False,
) -> AscentResult[P]:
    """Ascend until a step gains less than `precision` times the scale, the line search fails, or `stop` is true."""
    allowed = objective.allowed
    gradient = objective.compute_gradient(point)
    advantages = compute_policy_advantages(gradient.by_policy, point.policy, allowed)
    step_length = None
    slow_steps = 0
    for _ in range(steps):
        min_gain = precision * gradient.scale
        is_unvisited = (gradient.visits == 0) & (advantages.max(axis=1) <= _NEGLIGIBLE * min_gain)
        base_policy = _improve_unvisited(point.policy, is_unvisited, gradient.action_values, allowed)
        is_stationary = advantages[~is_unvisited].max(axis=1).sum() <= min_gain
        if (is_stationary and base_policy is point.policy) or slow_steps == _MAX_SLOW_STEPS or stop(point):
            break
        metric = gradient.metric
        natural = np.where(is_unvisited[:, None], 0.0, advantages / metric)
        if is_stationary:
            candidate: P | None = objective.evaluate_policy(point, base_policy)
        else:
            unit = 1 / natural.max()
            target = project_onto_simplex(
                base_policy + min(step_length or unit, _MAX_STEP_LENGTH * unit) * natural, allowed
            )
            candidate = _search_line(objective, point, target, advantages)
        if candidate is None or candidate.value < point.value - _NEGLIGIBLE * min_gain:
            break
        gradient = objective.compute_gradient(candidate, point)
        advantages = compute_policy_advantages(gradient.by_policy, candidate.policy, allowed)
        step = np.where(is_unvisited[:, None], 0.0, candidate.policy - point.policy)
        curvature = np.vdot(step * metric, natural - advantages / gradient.metric)
        step_length = np.vdot(step * metric, step) / curvature if curvature > 0 else np.inf
        slow_steps = slow_steps + 1 if candidate.value - point.value <= min_gain else 0
        point = candidate
    return AscentResult(point, max(float(advantages.max(axis=1).sum()), 0.0), gradient.scale)


def compute_policy_advantages(gradient: Array, policy: Array, allowed: Array) -> Array:
    """Return the directional derivative towards each action `[cell, action]`, and 0 for a disallowed one."""
    return np.where(allowed, gradient - (gradient * policy).sum(axis=1, keepdims=True), 0.0)


def compute_value_scale(flow: Array, rewards: Array, discount: float) -> float:
    """Return the total absolute deviation of the rewards under the occupancy `flow`.

    Their magnitude counts in proportion to the probability of termination, since the policy then affects the length.
    """
    spread = np.vdot(flow, np.abs(rewards - np.vdot(flow, rewards) / flow.sum()))
    termination_probability = abs(1 - (1 - discount) * flow.sum())
    return float(spread + (0.02 * termination_probability + 1e-6) * np.vdot(flow, np.abs(rewards)))


def project_onto_simplex(points: Array, allowed: Array) -> Array:
    """Return the Euclidean projection of each row onto the probability simplex of its allowed actions.

    >>> project_onto_simplex(np.array([[0.9, 0.5, -1.0]]), np.ones((1, 3), bool)).round(2)
    array([[0.7, 0.3, 0. ]])
    """
    points = np.where(allowed, points, -np.inf)
    points = np.maximum(points - points.max(axis=-1, keepdims=True), -2.0)
    thresholds = (np.cumsum(-np.sort(-points), axis=-1) - 1) / np.arange(1, points.shape[-1] + 1)
    return np.maximum(points - thresholds.max(axis=-1, keepdims=True), 0.0)


def _improve_unvisited(policy: Array, is_unvisited: Array, action_values: Array, allowed: Array) -> Array:
    """Give unvisited cells, whose gradient is 0, their greedy action. That may make a route through them better."""
    if not is_unvisited.any():
        return policy
    advantages = compute_policy_advantages(action_values, policy, allowed)
    is_improvable = is_unvisited & (advantages.max(axis=1) > 1e-9 * np.abs(action_values * policy).sum(axis=1))
    return (
        np.where(is_improvable[:, None], compute_greedy_policy(advantages, allowed), policy)
        if is_improvable.any()
        else policy
    )


def _search_line[P: HasValue](objective: Objective[P], point: P, target: Array, advantages: Array) -> P | None:
    """Backtrack from `target` by quadratic interpolation. Return a better point, or None."""
    slope = np.vdot(advantages, target - point.policy)
    fraction = 1.0
    for _ in range(_MAX_BACKTRACKS):
        trial = objective.evaluate_policy(point, (1 - fraction) * point.policy + fraction * target)
        gain = trial.value - point.value
        if gain > 0:
            return trial
        if slope <= 0:
            break
        fraction *= max(0.1, 0.5 * fraction * slope / (fraction * slope - gain))
    return None
