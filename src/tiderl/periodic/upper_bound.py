"""Upper bounds on the value of every policy."""

from tiderl._base.errors import InputError, require_number
from tiderl.core.exact.evaluation import apply_horizon
from tiderl.core.model.criterion import Horizon
from tiderl.core.model.model import Model
from tiderl.planning.mdp.optimum import compute_fully_observed_value, compute_optimal_q
from tiderl.planning.point_based.upper import informed
lazy from tiderl.planning.point_based.budget import SearchBudget
lazy from tiderl.planning.point_based.horizon import create_search


def upper_bound(model: Model, time_limit: float = 10.0, seed: int = 0) -> float:
    """Return a value that no policy exceeds, whatever its memory. For costs, it is a lower bound.

    It is the bound of `plan`'s search, which stops before `time_limit` once some policy attains it.

    >>> model = Model.from_arrays([[[1, 0]] * 2, [[0, 1]] * 2], [[1, 0], [0, 1]], discount=0.9, emissions=[0, 0])
    >>> round(upper_bound(model), 3)  # It would be 10 if the state were observed.
    5.0
    """
    require_number("time_limit", time_limit)
    budget = SearchBudget(max(time_limit, 1e-9))
    if model.fully_observed:
        return model.signed(informed.compute_start_bound(model, compute_optimal_q(model).q[0]))
    search = create_search(model, seed)
    while budget.get_fraction_used(search.work) < 1 and not search.is_done:
        search.run_step()
    return model.signed(search.upper_bound)


def compute_quick_bound(model: Model, horizon: Horizon = None) -> float | None:
    """Return the fast informed bound after a fraction of a second. None at discount 1 if episodes need not end."""
    model = apply_horizon(model, horizon)
    try:
        q = compute_optimal_q(model).q
    except InputError:
        # With a horizon, the only error is that the Q table of all steps is too large.
        return None if model.horizon is None else compute_fully_observed_value(model)
    informed.apply_informed_bound(model, q)
    return model.signed(informed.compute_start_bound(model, q[0]))
