"""Run the search, compare its result with simple baselines, and verify it in the world itself."""

import contextlib
import math
from typing import Any

import numpy as np

from tiderl._base.arrays import Array
from tiderl._base.errors import ConvergenceError, InputError
from tiderl._base.progress import Progress, ignore_progress
from tiderl._jit.random_streams import create_generator
from tiderl.core.exact.evaluation import evaluate_policy
from tiderl.core.exact.product import Product
from tiderl.core.model.model import Model
from tiderl.core.policy.distributions import compute_greedy_policy, normalize_weights
from tiderl.core.policy.memory import Memory
from tiderl.core.policy.policy import TablePolicy
from tiderl.performative.optimum.ascent import AscentResult, maximize_objective
from tiderl.performative.optimum.jacobian import JacobianEstimator
from tiderl.performative.optimum.objective import EvaluatedPolicy, PerformativeObjective
from tiderl.performative.optimum.result import Optimum
from tiderl.performative.optimum.search import MultistartSearch, list_simple_policies
from tiderl.performative.world import TOLERANCE, World, compute_model_distance, compute_reward_scales

_MAX_DIFFERENCES = 8
_MIN_NOTABLE_GAIN = 0.02  # Relative to the total magnitude of the rewards that the policy earns.


def find_optimum(
    world: World,
    memory: Memory,
    period: int,
    stable: TablePolicy | None,
    baselines: dict[str, TablePolicy],
    *,
    rounds: int | None,
    effort: float,
    seed: int,
    progress: Progress = ignore_progress,
) -> Optimum:
    """Implement `tiderl.optimum`. `stable` and the `baselines` have this memory and period, or are memoryless."""
    model = world.model
    objective = _build_objective(world, memory, period, rounds)
    names = ["uniform", *(f"always {action}" for action in model.actions)]
    policies = dict(zip(names, map(objective.to_policy, list_simple_policies(objective.allowed)), strict=True))
    policies |= baselines if stable is None else {"stable point": stable, **baselines}
    scores = {name: _compute_score(world, policy, rounds) for name, policy in policies.items()}
    starts = [_lift_policy(policy, objective) for policy in policies.values()]
    # Warm-started limits are fast, but wrong if the world has several limits for one policy.
    for is_path_dependent in (False, True):
        objective.is_path_dependent = is_path_dependent
        search = MultistartSearch(objective, create_generator(seed), effort, progress)
        best = search.run_search(starts)
        result = best.result
        policy = objective.to_policy(result.point.policy)
        score = _compute_score(world, policy, rounds)
        tolerance = 1e-6 * result.scale + 1e-9 * abs(result.point.value)
        if abs(score - result.point.value) <= tolerance and score >= max(scores.values()) - 100 * tolerance:
            break
    notes = []
    if is_path_dependent:
        notes.append("The world has more than one limit for some policy. These are the limits from its start.")
    best_baseline = max(scores, key=scores.__getitem__)
    if scores[best_baseline] > score:
        policy = policies[best_baseline]
        score = scores[best_baseline]
    if stable is None:
        notes.append("No stable point was found to compare with.")
    elif score - scores["stable point"] <= 1e-3 * result.scale:
        notes.append("The stable point is nearly optimal here, so retraining loses almost nothing.")
    limit = world.limit_model(policy)
    stable_score = scores.get("stable point", -math.inf)
    if rounds is not None and stable is not None:
        stable_score = _compute_score(world, stable, None)
    count = rounds or 1
    return Optimum(
        policy=policy,
        model=limit,
        value=evaluate_policy(limit, policy),
        stable_policy=stable,
        stable_value=model.signed(stable_score) if stable_score > -math.inf else None,
        rounds=rounds,
        total=None if rounds is None else model.signed(count * score),
        rivals={name: model.signed(count * item) for name, item in scores.items() if item > -math.inf},
        differences=[] if stable is None else _list_differences(objective, result, _lift_policy(stable, objective)),
        gain_left=count * result.gain_left,
        unexplained=best.unexplained,
        starts=len(search.runs),
        starts_agreed=search.agreeing_count,
        calls=objective.calls,
        notes=notes,
    )


def probe_better_value(world: World, policy: TablePolicy, calls: int) -> float | None:
    """Return the limit value of a much better policy that exploits the response, if about `calls` calls find one."""
    with contextlib.suppress(ConvergenceError, InputError):  # `respond` may fail on policies that were never deployed.
        objective = _build_objective(world, policy.memory, policy.period, None)
        current = objective.evaluate_policy(policy.table.reshape(objective.allowed.shape))
        if current.value == -math.inf:
            return None
        gradient, by_model = objective.product.compute_derivatives(
            current.policy, objective.vectorizer.pad_vector(current.vectors[0])
        )
        pairs = objective.vectorizer.rewards
        threshold = current.value + _MIN_NOTABLE_GAIN * by_model[pairs] @ np.abs(current.vectors[0][pairs])
        replanned = compute_greedy_policy(
            np.where(objective.allowed, gradient.action_values, -np.inf), objective.allowed
        )
        candidates = [replanned, *list_simple_policies(objective.allowed)[1 : calls // 4]]
        initial_calls = objective.calls
        with objective.relax_tolerance(_MIN_NOTABLE_GAIN, gradient.scale, current.value):
            best = max(
                [current, *(objective.evaluate_policy(item, current) for item in candidates)],
                key=lambda point: point.value,
            )
        estimator = JacobianEstimator(objective, create_generator(0), max_directions=calls)
        jacobian_calls = estimator.probe_count * (objective.calls - initial_calls) / len(candidates)
        if best.value <= threshold and jacobian_calls <= calls / 2:
            linearized = estimator.estimate_jacobian(current)
            budget = objective.calls + calls // 2
            with objective.relax_tolerance(1e-3, gradient.scale, current.value):
                best = maximize_objective(linearized, current, 1e-3, stop=lambda _: objective.calls > budget).point
        has_response = (
            compute_model_distance(current.model, best.model, compute_reward_scales(current.model, best.model))
            > 100 * TOLERANCE
        )
        if best.value > threshold and has_response:
            value = world.performative_value(objective.to_policy(best.policy))
            return value if world.model.signed(value) > threshold else None
    return None


def format_optimum_hint(model: Model, stable_value: float, better_value: float) -> str:
    """Describe the result of `probe_better_value`, and how to get that value."""
    comparison = f"{'costs' if model.costs else 'is worth'} {better_value:.4g}, against {stable_value:.4g}"
    return (
        f"Retraining is far from optimal here: in its own limit model, another policy {comparison}. "
        "Run `tiderl optimum` on this world (in Python, `optimum(world)`), "
        'or retrain with solver "anticipating".'
    )


def _build_objective(world: World, memory: Memory, period: int, rounds: int | None) -> PerformativeObjective:
    return PerformativeObjective(
        world, memory, Product.from_model(world.model, memory).compute_action_mask(period), rounds
    )


def _compute_score(world: World, policy: TablePolicy, rounds: int | None) -> float:
    """Return the objective by plain iteration from the start model, or −∞ if the world does not converge."""
    if rounds is not None:
        return world.model.signed(
            float(np.mean([evaluate_policy(model, policy) for model in world.path(policy, rounds)]))
        )
    try:
        return world.model.signed(world.performative_value(policy))
    except ConvergenceError:
        return -math.inf


def _lift_policy(policy: TablePolicy, objective: PerformativeObjective) -> Array:
    """Return `policy` as `[cell, action]`. A memoryless one acts on an observation that leads to each agent state."""
    memory = objective.memory
    table = policy.table
    if memory.table is not None and policy.memory.table is None:
        label = np.zeros(len(memory.labels), np.int64)
        defined = memory.table >= 0
        label[memory.table[defined]] = policy.memory.step(None, None, np.nonzero(defined)[2])
        if memory.first is not None:
            label[memory.first[memory.first >= 0]] = np.flatnonzero(memory.first >= 0)
        table = table[:, label]
    probabilities = np.broadcast_to(table, (objective.period, *table.shape[1:])).reshape(objective.allowed.shape)
    return normalize_weights(probabilities, objective.allowed)


def _list_differences(
    objective: PerformativeObjective, result: AscentResult[EvaluatedPolicy], stable: Array
) -> list[dict[str, Any]]:
    point = result.point
    vector = objective.vectorizer.pad_vector(point.vectors[-1])
    visits = sum(objective.product.compute_derivatives(item, vector).gradient.visits for item in (point.policy, stable))
    distance = np.abs(point.policy - stable).sum(axis=1) / 2
    weight = np.where(distance > 0.05, visits * distance, 0.0)
    cells = [cell for cell in np.argsort(-weight, kind="stable")[:_MAX_DIFFERENCES].tolist() if weight[cell] > 0]
    old = objective.to_policy(stable)
    new = objective.to_policy(point.policy)
    return [
        {
            "phase": phase,
            "agent_state": new.agent_states[label],
            "stable": old.describe(phase, label),
            "optimum": new.describe(phase, label),
        }
        for phase, label in (divmod(cell, len(new.agent_states)) for cell in cells)
    ]
