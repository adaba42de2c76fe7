"""Search the policies for one without a positive advantage: by methods of increasing cost, until one succeeds."""

from collections.abc import Callable
from functools import partial

import numpy as np

from tiderl._base.arrays import Array
from tiderl.performative.equilibrium.advantages import MAX_ERROR, AdvantageMap
from tiderl.performative.equilibrium.homotopy import MAX_VARIABLES, follow_homotopy
from tiderl.performative.equilibrium.projection import StepRule, run_projection_method
from tiderl.performative.equilibrium.proximal import run_proximal_method
from tiderl.performative.quadratic.problem import extract_policy

_FAST_RULE = StepRule(growth=1.5, decay=0.5, anderson_depth=10, max_stalled_steps=40)
# Slower growth damps the oscillation between states whose rewards depend on each other.
_SAFE_RULE = StepRule(growth=1.1, decay=0.7, anderson_depth=0, max_stalled_steps=100)


def find_stable_policy(advantage_map: AdvantageMap, guess: Array) -> tuple[Array, float]:
    """Return the best policy `[s, a]` found from the occupancy `guess[s, a]`, and its largest advantage."""
    methods: list[Callable[[Array], tuple[Array, float]]] = [
        partial(run_projection_method, advantage_map, rule=_FAST_RULE),
        partial(run_proximal_method, advantage_map),
        partial(run_projection_method, advantage_map, rule=_SAFE_RULE),
    ]
    if advantage_map.allowed.sum() <= MAX_VARIABLES:
        methods.append(lambda _: follow_homotopy(advantage_map))
    best = (extract_policy(guess, advantage_map.model.mdp.reward, 0.0)[0], np.inf)
    for method in methods:
        best = min(best, method(best[0]), key=lambda pair: pair[1])
        if best[1] <= MAX_ERROR:
            break
    return best
