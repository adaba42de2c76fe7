"""The proximal bundle method (Kiwiel, 1990), for an optimum at which the objective is not differentiable.

The value has a kink where the agents in the world switch plans. No single gradient then gives an ascent direction or
shows stationarity, but a convex combination of the gradients from both sides does.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
lazy from scipy.optimize import minimize

from tiderl._base.arrays import Array
from tiderl.performative.optimum.ascent import (
    AscentResult,
    PolicyGradient,
    compute_policy_advantages,
    project_onto_simplex,
)
from tiderl.performative.optimum.objective import EvaluatedPolicy, PerformativeObjective

_MAX_STEPS = 60
_MAX_CUTS = 15


class _Cut(NamedTuple):
    point: EvaluatedPolicy
    gradient: Array


def run_bundle_method(
    objective: PerformativeObjective,
    result: AscentResult[EvaluatedPolicy],
    gradient: Callable[[EvaluatedPolicy], PolicyGradient],
    precision: float,
    stop: Callable[[], bool],
) -> AscentResult[EvaluatedPolicy]:
    """Improve `result`, with a new `gradient` per trial, until the gain left is below `precision` times its scale."""
    allowed = objective.allowed
    point, gain_left, scale = result
    initial_gradient = gradient(point)
    metric = initial_gradient.metric
    cuts = [_Cut(point, compute_policy_advantages(initial_gradient.by_policy, point.policy, allowed))]
    step_length = 0.1 / max((cuts[0].gradient / metric).max(), 1e-300)
    for _ in range(_MAX_STEPS):
        gradients = np.array([cut.gradient for cut in cuts])
        errors = np.array([_compute_linearization_error(cut, point) for cut in cuts])
        weights = _solve_bundle_dual(
            gradients / scale, errors / scale, point.policy, scale * step_length / metric, allowed
        )
        aggregate = np.tensordot(weights, gradients, 1)
        gain_left = min(
            gain_left,
            float(compute_policy_advantages(aggregate, point.policy, allowed).max(axis=1).sum() + weights @ errors),
        )
        if gain_left <= precision * scale or stop():
            break
        target = project_onto_simplex(point.policy + step_length * aggregate / metric, allowed)
        predicted_gain = np.vdot(aggregate, target - point.policy) + weights @ errors
        trial = objective.evaluate_policy(target, point)
        if trial.value == -np.inf:
            step_length /= 4
            continue
        active_cuts = [cut for cut, weight in zip(cuts, weights, strict=True) if weight > 1e-6 or cut.point is point]
        cuts = cuts if len(cuts) < _MAX_CUTS else active_cuts
        cuts.append(_Cut(trial, compute_policy_advantages(gradient(trial).by_policy, target, allowed)))
        gain = trial.value - point.value
        step_length *= 2 if gain > 0.5 * predicted_gain else 0.7 if gain < -predicted_gain else 1
        if gain > 0:
            point = trial
            gain_left += gain
    return AscentResult(point, max(gain_left, 0.0), scale)


def _compute_linearization_error(cut: _Cut, point: EvaluatedPolicy) -> float:
    """Return the difference between the cutting plane and the value at `point`."""
    return abs(cut.point.value + float(np.vdot(cut.gradient, point.policy - cut.point.policy)) - point.value)


def _solve_bundle_dual(gradients: Array, errors: Array, policy: Array, step_lengths: Array, allowed: Array) -> Array:
    """Return the weights of the cuts that minimise the dual of the proximal step. `step_lengths` is `[cell, 1]`."""

    def evaluate_dual(weights: Array) -> tuple[float, Array]:
        step = project_onto_simplex(policy + step_lengths * np.tensordot(weights, gradients, 1), allowed) - policy
        cut_values = errors + np.tensordot(gradients, step, 2)
        return (weights @ cut_values - np.vdot(step, step / step_lengths) / 2) / normalizer, cut_values / normalizer

    normalizer = 1.0
    uniform = np.full(len(errors), 1 / len(errors))
    normalizer = max(evaluate_dual(uniform)[0], 1e-300)
    constraint = {"type": "eq", "fun": lambda weights: weights.sum() - 1, "jac": np.ones_like}
    weights = minimize(
        evaluate_dual, uniform, jac=True, method="SLSQP", bounds=[(0, 1)] * len(uniform), constraints=constraint
    ).x
    return np.maximum(weights, 0) / np.maximum(weights, 0).sum()
