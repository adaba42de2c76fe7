"""Repeated gradient ascent on the occupancy (Mandal et al., 2023), for congestion in large, slowly mixing worlds.

There a small change of the policy moves much occupancy, so a step must be short in the occupancy rather than in the
policy. Each step maximises `r·d' − λ/2 ‖d'‖² − μ/2 ‖d' − d‖²`, whose fixed points do not depend on the weight μ.
"""

import numpy as np

from tiderl._base.arrays import Array
from tiderl.core.exact.mdp import compute_policy_occupancy
from tiderl.core.policy.distributions import compute_greedy_policy, normalize_weights
from tiderl.performative.equilibrium.advantages import AdvantageMap, SearchProgress
from tiderl.performative.quadratic.problem import build_problem, compute_advantages
from tiderl.performative.quadratic.solver import solve_program

_MAX_STALLED_STEPS = 100


def run_proximal_method(advantage_map: AdvantageMap, policy: Array) -> tuple[Array, float]:
    """Iterate from `policy[s, a]` until convergence or a stall. Return the best policy and its largest advantage."""
    allowed = advantage_map.allowed
    occupancy = compute_policy_occupancy(advantage_map.model.mdp, policy, advantage_map.model.initial)
    initial_weight = weight = advantage_map.scale / occupancy.max()
    previous_step = np.zeros(policy.shape)
    solution = None
    progress = SearchProgress(policy, _MAX_STALLED_STEPS)
    while progress.should_continue():
        progress.record_error(policy, advantage_map.compute_advantages(policy, progress.best_error))
        model = advantage_map.model
        mdp = model.mdp._replace(reward=model.mdp.reward + weight * occupancy)
        problem = build_problem(mdp, model.initial, weight + advantage_map.regularization, None, model.discount)
        solution = solve_program(problem, solution)
        step = solution.point.flow[:, :-1] - occupancy
        occupancy = occupancy + step
        weight = min(2 * weight, 1e4 * initial_weight) if np.vdot(step, previous_step) < 0 else 0.9 * weight
        previous_step = step
        greedy = compute_greedy_policy(compute_advantages(problem, solution.point.values)[:, :-1], allowed)
        is_visited = occupancy.sum(axis=1, keepdims=True) > 1e-12
        policy = normalize_weights(np.where(is_visited, np.maximum(occupancy, 0), greedy), allowed)
    return progress.best_policy, progress.best_error
