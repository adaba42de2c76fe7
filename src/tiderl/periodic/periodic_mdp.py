"""Periodic MDPs (Appendix C): plain MDPs whose state includes the phase."""

from collections.abc import Sequence

import numpy as np

from tiderl._base.arrays import Array
from tiderl._base.errors import InputError
from tiderl.core.model import table
from tiderl.core.model.model import Model
from tiderl.planning.mdp.q_values import solve_q_values


def solve_periodic(models: Sequence[Model]) -> Array:
    """Return the optimal `Q[phase, s, a]` of the MDP that is `models[t % period]` at step t.

    The values have the models' own sign. An unavailable action gets NaN.
    """
    if not models or not all(isinstance(model, Model) and model.fully_observed for model in models):
        raise InputError("a periodic MDP is a list of one or more fully observed models.")
    first = models[0]
    period = len(models)
    first.require_discounted("a periodic MDP")
    state_count, action_count = first.allowed.shape
    parts = []
    for phase, model in enumerate(models):
        if (model.allowed.shape, model.discount, model.costs) != (
            (state_count, action_count),
            first.discount,
            first.costs,
        ):
            raise InputError(f"the model of phase {phase} differs from the first in its sizes, discount or sign.")
        _, target, _, weight, reward, ends = model.table
        target = target + (phase + 1) % period * state_count
        parts.append((model.table.rows + phase * state_count * action_count, target, target, weight, reward, ends))
    combined = table.from_columns(period * state_count * action_count, *map(np.concatenate, zip(*parts, strict=True)))
    q = solve_q_values(combined, action_count, first.discount).reshape(period, state_count, action_count)
    return np.where(q > -np.inf, first.signed(q), np.nan)
