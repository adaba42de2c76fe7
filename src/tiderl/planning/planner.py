"""Choose the solver for a model and a policy class, and run it within the budget."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from tiderl._base import limits
from tiderl._base.errors import InputError
from tiderl._base.progress import Progress
from tiderl.core.exact.evaluation import evaluate_policy
from tiderl.core.exact.mdp import compute_policy_value
from tiderl.core.model.model import Model
from tiderl.core.policy.memory import Memory, MemoryLike
from tiderl.core.policy.policy import TablePolicy, require_period
from tiderl.planning.mdp.solver import solve_mdp
from tiderl.planning.point_based.budget import WORK_PER_SECOND, SearchBudget
from tiderl.planning.solution import PlanSettings, Solution
lazy from tiderl.planning.finite_state_controllers.joint import JointSearch
lazy from tiderl.planning.point_based.horizon import create_search
lazy from tiderl.planning.point_based.search import BeliefSearch
lazy from tiderl.planning.point_based.upper.informed import ROUNDING_MARGIN

MAX_CLASSES = 10_000
_INTERRUPT_TIMEOUT = 0.3  # Seconds that Ctrl-C waits for the running step.
_SETUP_SECONDS_PER_OUTCOME = 3e-6  # To build a search, on a slow machine.
_SURROGATE_DISCOUNTS = (0.95, 0.99, 0.998)


def solve_unrestricted(model: Model, settings: PlanSettings) -> Solution:
    """The best policy of any kind: exact if the state is visible, and otherwise by point-based search."""
    if model.fully_observed:
        return _solve_visible(model, settings)
    _reject_constraints(settings)
    if settings.average:
        return _solve_average(model, settings, lambda *arguments: [_search_beliefs(*arguments)])[0]
    return _search_beliefs(model, settings)


def solve_classes(
    model: Model,
    settings: PlanSettings,
    periods: Sequence[int],
    node_counts: Sequence[int],
    memory: MemoryLike = None,
    deterministic: bool = False,
) -> list[Solution]:
    """The best finite-state controller for each period and, within that, for each number of nodes."""
    if not len(periods) or not len(node_counts):
        raise InputError("give at least one period, and at least one number of nodes.")
    limits.require_within("combinations of period and nodes", len(periods) * len(node_counts), MAX_CLASSES)
    _reject_constraints(settings)
    memory = Memory.of(model, memory)
    classes = [(period, node_count) for period in periods for node_count in node_counts]
    for period, node_count in classes:
        require_period(period, memory, node_count)
    if model.fully_observed and memory.table is None and min(periods) >= (model.horizon or 1):
        optimum = _solve_visible(model, settings)
        return [_embed_in_class(optimum, *size) for size in classes]

    def search_classes(model: Model, settings: PlanSettings) -> list[Solution]:
        budget = settings.start_budget()
        settings.progress(0)
        fallback = _make_fallback(model, budget, memory)
        arguments = (model, memory, periods, node_counts, deterministic, settings.seed, settings.terminal_values)
        joint_search = budget.run_setup(functools.partial(JointSearch, *arguments), required=fallback is None)
        if joint_search is not None:
            return _search_controllers(model, settings, budget, joint_search)
        assert fallback is not None
        return [_embed_in_class(fallback, *size) for size in classes]

    return _solve_average(model, settings, search_classes) if settings.average else search_classes(model, settings)


def _reject_constraints(settings: PlanSettings) -> None:
    if settings.constraints:
        raise InputError(
            "constraints need a visible state, and cannot be combined with period, nodes, memory, deterministic or "
            "max_rules. To check a policy against them, pass them to evaluate."
        )


def _solve_visible(model: Model, settings: PlanSettings) -> Solution:
    settings.progress(0)
    constraints = [(constraint.costs, constraint.limit) for constraint in settings.constraints]
    optimum = solve_mdp(
        model, terminal_values=settings.terminal_values, average=settings.average, constraints=constraints
    )
    return Solution(
        TablePolicy(optimum.probabilities, Memory.latest(model), model=model),
        optimum.value,
        optimum.upper_bound,
        is_proved=True,
        deterministic_value=np.nan if optimum.actions is None else None,
        mdp_solution=optimum,
    )


def _search_beliefs(model: Model, settings: PlanSettings) -> Solution:
    budget = settings.start_budget()
    settings.progress(0)
    fallback = _make_fallback(model, budget, Memory.latest(model))
    build_search = functools.partial(create_search, model, settings.seed, settings.terminal_values)
    search = budget.run_setup(build_search, required=fallback is None)
    if search is None:
        assert fallback is not None
        return fallback
    history = [(search.work, search.lower_bound, search.upper_bound)]

    def run_step() -> None:
        search.run_step()
        if search.work > 1.05 * history[-1][0] or search.is_done:
            history.append((search.work, search.lower_bound, search.upper_bound))

    def get_fraction_done() -> float:
        return 1.0 if search.is_done else budget.get_fraction_used(search.work, search.pending_work)

    progress = _add_bounds_to_progress(settings.progress, model, search)
    interrupted = budget.run_steps(run_step, get_fraction_done, progress, finish=search.run_final_step)
    if interrupted and budget.wait_for_step(_INTERRUPT_TIMEOUT):
        search.extract_controller(skip_evaluation=True)
    value, policy = search.get_result()
    if value == -np.inf:
        raise InputError(
            "at discount 1 no policy was found that is sure to end. Give a horizon, a discount below 1, or "
            'criterion="average".'
        )
    is_proved = search.upper_bound - value <= search.tolerance
    work, lower_bounds, upper_bounds = np.array(history).T
    return Solution(
        policy.with_model(model),
        value,
        search.upper_bound,
        is_proved,
        proved_after=budget.elapsed if is_proved and settings.effort is None else None,
        interrupted=interrupted,
        curves={"work": work / WORK_PER_SECOND, "value": lower_bounds, "upper_bound": upper_bounds},
    )


def _search_controllers(
    model: Model, settings: PlanSettings, budget: SearchBudget, search: JointSearch
) -> list[Solution]:
    class_searches = search.controller_search.requested
    proof_times: dict[int, float] = {}

    def run_step() -> None:
        search.run_step()
        for index, class_search in enumerate(class_searches):
            if class_search.is_proved and search.is_exact and settings.effort is None:
                proof_times.setdefault(index, budget.elapsed)

    def get_fraction_done() -> float:
        return 1.0 if search.is_done else budget.get_fraction_used(search.work, search.pending_work)

    progress = _add_bounds_to_progress(settings.progress, model, search.belief_search)
    interrupted = budget.run_steps(run_step, get_fraction_done, progress)
    results = [search.get_result(class_search) for class_search in class_searches]
    best_known = max(search.belief_search.lower_bound, *(value for _, value, _ in results))
    return [
        Solution(
            policy.with_model(model),
            value,
            search.belief_search.upper_bound,
            is_proved=search.is_exact and class_searches[index].is_proved,
            is_restricted=True,
            deterministic_value=deterministic_value,
            best_known=best_known,
            proved_after=proof_times.get(index),
            interrupted=interrupted,
        )
        for index, (policy, value, deterministic_value) in enumerate(results)
    ]


def _solve_average(
    model: Model, settings: PlanSettings, search: Callable[[Model, PlanSettings], list[Solution]]
) -> list[Solution]:
    """Search at discounts that approach 1, and keep the controller with the best exact average in each class.

    The optimal average of a POMDP is not computable in general, so the bound is the optimum with a visible state.
    """
    upper_bound = solve_mdp(model, average=True).upper_bound
    runs = []
    for discount, part in zip(_SURROGATE_DISCOUNTS, settings.split_budget(len(_SURROGATE_DISCOUNTS)), strict=True):
        runs.append(search(model.replace(discount=discount), part))
        if interrupted := runs[-1][0].interrupted:
            break
    solutions = []
    for candidates in zip(*runs, strict=True):
        values = [model.signed(evaluate_policy(model, each.policy, average=True)) for each in candidates]
        best = candidates[int(np.argmax(values))]
        solutions.append(
            Solution(
                best.policy.with_model(model),
                max(values),
                upper_bound,
                is_restricted=best.is_restricted,
                deterministic_value=np.nan if best.is_restricted else None,
                interrupted=interrupted,
            )
        )
    return [replace(solution, best_known=max(each.value for each in solutions)) for solution in solutions]


def _make_fallback(model: Model, budget: SearchBudget, memory: Memory) -> Solution | None:
    """The constant action with the best mean reward, if building a search may exceed the time limit."""
    has_time = budget.effort or budget.time_limit > _SETUP_SECONDS_PER_OUTCOME * len(model.table.target)
    if has_time or not model.criterion.is_infinite_discounted:
        return None
    reward = model.mdp.reward
    mean_rewards = reward.mean(axis=0)
    if mean_rewards.max() == -np.inf:
        return None
    distribution = np.eye(len(mean_rewards))[mean_rewards.argmax()]
    by_state = np.tile(distribution, (len(reward), 1))
    return Solution(
        TablePolicy(np.tile(distribution, (1, len(memory.labels), 1)), memory, model=model),
        compute_policy_value(model.mdp, by_state, model.initial, np.zeros(len(reward))),
        max(float(reward.max()), 0.0) / (1 - model.discount) * (1 + ROUNDING_MARGIN),
    )


def _embed_in_class(solution: Solution, period: int, node_count: int) -> Solution:
    """Express a solution whose policy is a table with one node as a member of a larger class."""
    policy = solution.policy
    assert isinstance(policy, TablePolicy)
    choices = np.zeros((period, node_count, *policy.table.shape[1:], node_count))
    choices[..., 0] = policy.table[np.arange(period) % policy.period, None]
    embedded = replace(TablePolicy.from_choices(choices, policy.memory), model=policy.model)
    return replace(solution, policy=embedded, is_restricted=True)


def _add_bounds_to_progress(progress: Progress, model: Model, search: BeliefSearch) -> Progress:
    """Show the search's two bounds beside the progress bar, if `progress` is one."""

    def report_progress(fraction: float) -> None:
        if hasattr(progress, "set_description"):
            low, high = sorted(model.signed(bound) for bound in (search.lower_bound, search.upper_bound))
            progress.set_description(f"The optimum is between {low:.6g} and {high:.6g}")
        progress(fraction)

    return report_progress
