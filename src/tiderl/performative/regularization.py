"""The default weight λ of the penalty `λ/2 ‖d‖²`, and the value that the penalty costs."""

import contextlib

import numpy as np

from tiderl._base.arrays import Array
from tiderl._base.errors import ConvergenceError, InputError
from tiderl._linalg.bellman import Mdp
from tiderl.core.exact.mdp import compute_policy_occupancy
from tiderl.core.learner import DEFAULT_EXPLORATION
from tiderl.core.policy.memory import Memory
from tiderl.core.policy.policy import TablePolicy
from tiderl.performative.quadratic.problem import build_problem, build_relaxation, compute_advantages, extract_policy
from tiderl.performative.quadratic.solver import solve_program
from tiderl.performative.world import World
from tiderl.planning.mdp.discounted import solve_discounted

_PENALTY_RATIO = 0.1  # Of the marginal penalty λ d to the action gap. `bench_quality.py regularization` varies it.
_TIE_TOLERANCE = 1e-9


def compute_default_regularization(mdp: Mdp, start: Array, discount: float) -> float:
    """Return the λ at which the marginal penalty λ d is a tenth of the mean action gap V*(s) − Q*(s, a).

    Both are averages under the optimal occupancy, so λ is proportional to the rewards. It is 1 if they are all 0.

    >>> from tiderl import Model
    >>> model = Model.from_arrays([[[1], [1]]], [[1.0, 0.6]], discount=0.9)  # The mean gap is 0.2, and d is 10.
    >>> round(compute_default_regularization(model.mdp, model.start, 0.9), 9)
    0.002
    """
    return _analyze_optimum(mdp, start, discount)[0] or 1.0


def compute_world_regularization(world: World) -> float:
    """Return the larger default λ of the start model and of the limit model of its optimal policy.

    The second counts how far the world can move the action values, which is what makes retraining oscillate.
    """
    model = world.model
    regularization, greedy = _analyze_optimum(model.mdp, model.initial, model.discount)
    policy = TablePolicy(extract_policy(greedy, model.mdp.reward, DEFAULT_EXPLORATION), Memory.latest(model))
    # A faulty response is reported by the run itself, with its round.
    with contextlib.suppress(ConvergenceError, InputError):
        limit = world.limit_model(policy, tolerance=1e-3)
        regularization = max(regularization, _analyze_optimum(limit.mdp, limit.initial, model.discount)[0])
    return regularization or 1.0


def compute_regularization_cost(
    mdp: Mdp, start: Array, discount: float, occupancy: Array, upper: Array | None = None
) -> float:
    """Return how much more the unregularised optimum within the bounds `upper[s, a]` earns than `occupancy[s, a]`."""
    optimum = solve_program(build_problem(mdp, start, 0.0, upper, discount), None).point.flow[:, :-1]
    is_available = mdp.reward > -np.inf
    return max(float((optimum - occupancy)[is_available] @ mdp.reward[is_available]), 0.0)


def _analyze_optimum(mdp: Mdp, start: Array, discount: float) -> tuple[float, Array]:
    """Return the default λ, or 0 if the rewards have no scale, and the optimal policy `[s, a]` that splits ties."""
    problem = build_problem(mdp, start, 0.0, None, discount)
    relaxation = build_relaxation(problem)
    values = solve_discounted(relaxation)
    advantages = compute_advantages(problem, values)[:, :-1]
    is_available = advantages > -np.inf
    rewards = np.where(is_available, relaxation.reward, 0.0)
    gaps = np.where(is_available, -advantages, 0.0)
    gaps[gaps <= _TIE_TOLERANCE * (np.abs(values)[:, None] + np.abs(rewards))] = 0
    greedy = extract_policy(1.0 * (gaps == 0), advantages, 0.0)[0]
    flow = compute_policy_occupancy(relaxation, greedy, start)
    visits = flow.sum(axis=1)
    if not visits.any():
        return 0.0, greedy
    # A penalty on a bad action must not raise λ, so no gap counts for more than the mean reward or the smallest gap.
    scale = np.vdot(flow, np.abs(rewards)) / visits.sum()
    positive_gaps = gaps[(gaps > 0) & (visits > 0)[:, None]]
    if len(positive_gaps):
        clipped_gaps = np.minimum(gaps, max(scale, positive_gaps.min()))
        scale = visits @ (clipped_gaps.sum(axis=1) / np.maximum(is_available.sum(axis=1), 1)) / visits.sum()
    return float(_PENALTY_RATIO * scale * visits.sum() / np.vdot(flow, flow)), greedy
