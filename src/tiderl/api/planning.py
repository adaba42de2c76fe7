"""Plan on a known model."""

from collections.abc import Iterable
from itertools import islice
from typing import Any

from tiderl._base.errors import InputError
from tiderl._base.progress import Progress, ignore_progress
from tiderl.api.sources import load_for_criterion, load_model, resolve_constraints
from tiderl.core.exact.evaluation import parse_terminal_values
from tiderl.core.model.criterion import Horizon
from tiderl.core.policy.memory import MemoryLike
from tiderl.periodic.plan import Plan, select_best_plan
from tiderl.planning.planner import MAX_CLASSES, solve_classes, solve_unrestricted
from tiderl.planning.solution import PlanSettings
lazy from tiderl.planning.simplification import solve_with_rules


def plan(
    model: Any,
    period: int | Iterable[int] | None = None,
    *,
    nodes: int | Iterable[int] | None = None,
    memory: MemoryLike = None,
    deterministic: bool = False,
    max_rules: int | None = None,
    criterion: str | None = None,
    constraints: Iterable[tuple[Any, float]] | None = None,
    discount: float | None = None,
    horizon: Horizon = None,
    terminal_values: Any = None,
    time_limit: float | None = None,
    effort: float | None = None,
    seed: int = 0,
    progress: Progress = ignore_progress,
) -> Plan:
    """The best policy that can be found for a known model, with its exact value and a bound on every policy.

    With a visible state it returns the optimum. With a hidden state it searches policies of any kind, until the value
    meets the bound or the time is up; Ctrl-C keeps the best so far. `period`, `nodes`, `memory`, `deterministic` and
    `max_rules` each restrict the search to a class of small policies.

    Args:
        model: Anything that `load` takes and that has a table.
        period: The number of phases. Given several, it returns the best, with all of them in `compared`.
        nodes: The number of memory nodes, or several. The action and the next node depend on the node and the agent
            state.
        memory: The agent state; see `Memory`.
        deterministic: Whether to leave out stochastic controllers.
        max_rules: Return a list of at most this many rules on the state's columns. With a hidden state, a controller
            with at most this many rules: one for each phase or node, and observation.
        criterion: "average" for the long-run average per step, "total" for discount 1, or "discounted". By default the
            model's discount decides between the last two.
        constraints: Pairs `(costs, limit)`, for a visible state: the expected costs, summed by the same criterion as
            the rewards, must be at most `limit`. `costs` is an array `[state, action]` or `[state]`, a function of
            `(state, action)`, the name of an action (1 for each use), or the name of a numeric state column.
        discount: Overrides the model's. At 1, episodes must end, or have a horizon.
        horizon: Counts only so many steps. "none" removes the model's own limit.
        terminal_values: What each state is worth at the horizon, as a list or a dict.
        time_limit: In seconds, after compilation; 10 by default.
        effort: A fixed amount of work, roughly in seconds, in place of the clock. The result then depends on the seed
            alone.
        seed: The seed.
        progress: Called with the fraction of the work that is done.

    Examples:
        >>> plan("tiger")
        Plan(5 nodes, value 19.3714, bound 19.3714, optimal)
    """
    subject = load_model(load_for_criterion(model, criterion, discount, horizon), "planning")
    settings = PlanSettings(
        average=criterion == "average",
        terminal_values=parse_terminal_values(subject, terminal_values),
        constraints=resolve_constraints(subject, constraints),
        time_limit=time_limit,
        effort=effort,
        seed=seed,
        progress=progress,
    )
    if period is not None or nodes is not None or memory is not None or deterministic:
        if max_rules is not None:
            raise InputError("max_rules cannot be combined with period, nodes, memory or deterministic.")
        solutions = solve_classes(subject, settings, _list_counts(period), _list_counts(nodes), memory, deterministic)
    elif max_rules is not None:
        solutions = solve_with_rules(subject, settings, max_rules)
    else:
        return Plan.from_solution(subject, settings, solve_unrestricted(subject, settings))
    return select_best_plan([Plan.from_solution(subject, settings, solution) for solution in solutions])


def _list_counts(counts: int | Iterable[int] | None) -> list[Any]:
    if isinstance(counts, Iterable) and not isinstance(counts, str):
        return list(dict.fromkeys(islice(counts, MAX_CLASSES + 1)))
    return [1 if counts is None else counts]
