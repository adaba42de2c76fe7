"""The projection method for the variational inequality `⟨A(π), π' − π⟩ ≤ 0`, which needs few calls to the world.

Its fixed points `π = project(π + η A(π))` are the stable policies, mixed ones included. Each state adapts its step size
η by the sign rule of Rprop (Riedmiller and Braun, 1993), and Anderson acceleration combines the last iterates.
"""

from collections import deque
from typing import NamedTuple

import numpy as np

from tiderl._base.arrays import Array
from tiderl.core.policy.distributions import normalize_weights
from tiderl.performative.anderson import extrapolate_iterates
from tiderl.performative.equilibrium.advantages import AdvantageMap, SearchProgress
from tiderl.performative.optimum.ascent import project_onto_simplex

_INITIAL_STEP_SIZE = 0.3
_MAX_STEP_SIZE = 1e12


class StepRule(NamedTuple):
    """A state's step size is multiplied by `growth` if its direction persists, and by `decay` if it reverses."""

    growth: float
    decay: float
    anderson_depth: int
    max_stalled_steps: int


def run_projection_method(advantage_map: AdvantageMap, policy: Array, rule: StepRule) -> tuple[Array, float]:
    """Iterate from `policy[s, a]` until convergence or a stall. Return the best policy and its largest advantage."""
    allowed = advantage_map.allowed
    step_sizes = np.full((len(policy), 1), _INITIAL_STEP_SIZE)
    history: deque[tuple[Array, Array]] = deque(maxlen=rule.anderson_depth + 1)
    previous_step = np.zeros(policy.shape)
    progress = SearchProgress(policy, rule.max_stalled_steps)
    while progress.should_continue():
        advantages = advantage_map.compute_advantages(policy, progress.best_error)
        progress.record_error(policy, advantages)
        step = project_onto_simplex(policy + step_sizes * advantages, allowed) - policy
        alignment = (step * previous_step).sum(axis=1, keepdims=True)
        factors = np.select([alignment > 0, alignment < 0], [rule.growth, rule.decay], 1)
        step_sizes = np.minimum(step_sizes * factors, _MAX_STEP_SIZE)
        previous_step = step
        history.append((policy, advantages))
        policies, past_advantages = (np.array(column) for column in zip(*history, strict=True))
        images = project_onto_simplex(policies + step_sizes * past_advantages, allowed).reshape(len(history), -1)
        residuals = images - policies.reshape(images.shape)
        # The map is smooth only among iterates with the same support.
        is_comparable = ((images > 0) == (images[-1] > 0)).all(axis=1)
        if len(history) > 1 and np.linalg.norm(residuals[-1]) > 2 * np.linalg.norm(residuals[-2]):
            history = deque([history[-1]], history.maxlen)
            is_comparable[:-1] = False
        extrapolated = extrapolate_iterates(images[is_comparable], residuals[is_comparable], rcond=1e-9)
        policy = normalize_weights(np.maximum(extrapolated, 0).reshape(policy.shape), allowed)
    return progress.best_policy, progress.best_error
