"""The result of planning on a known model, and `plan_periods`. The solvers are in `tiderl.planning`."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
lazy import polars as pl
lazy from matplotlib.axes import Axes

from tiderl._base.arrays import Array, make_read_only
from tiderl._base.errors import InputError
from tiderl._base.files import FilePath
from tiderl._base.progress import Progress, ignore_progress
from tiderl._base.results import Result, to_json_value
from tiderl.core.exact.evaluation import parse_terminal_values
from tiderl.core.model.model import Model
from tiderl.core.policy.memory import MemoryLike
from tiderl.planning import summary
from tiderl.planning.constraints import ConstraintResult
from tiderl.planning.mdp.solver import MdpSolution
from tiderl.planning.planner import solve_classes
from tiderl.planning.solution import PlanSettings, Solution
lazy from tiderl.planning.convergence_plot import plot_plan
lazy from tiderl.planning.report.page import write_plan_report
lazy from tiderl.planning.value_table import build_value_table

_VALUE_FIELDS = ("value", "upper_bound", "gap", "best_known", "deterministic_value")
_STATUS_FIELDS = ("proved_best_in_class", "proved_after", "interrupted")


@dataclass(frozen=True, eq=False, repr=False)
class Plan(Result):
    """A policy and its certificate. Values are in the model's own sign.

    The optimum over all policies lies between `best_known` and `upper_bound`.

    Attributes:
        policy: The best one found: a graph, a table if a class was named or the state is visible, or a rule list.
        value: Its exact value.
        upper_bound: No policy of any kind does better, within the constraints. For costs this is a lower bound.
        deterministic_value: The value of the best deterministic policy found in the class, or NaN.
        proved_best_in_class: Whether no deterministic controller of this period and size beats that one. With no class
            named: whether the gap is closed.
        proved_after: The seconds that the proof took, if it ended and the effort was not fixed.
        interrupted: Whether Ctrl-C stopped the search.
        best_known: The value of the best policy of any kind that the search found.
        restricted: Whether a class was named.
        estimated: Whether the model was estimated from data, so that all these values are estimates too.
        model: The model that was solved.
        criterion: "average", "total" at discount 1, or "discounted".
        constraints: The limit, the value and the shadow price of each constraint.
        compared: Where several periods or sizes were searched, the plan for each.
        curves: With no class named, both bounds against the counted work. Otherwise the value of each class.
    """

    policy: Any
    value: float
    upper_bound: float
    deterministic_value: float
    proved_best_in_class: bool
    proved_after: float | None
    interrupted: bool
    best_known: float
    restricted: bool
    estimated: bool
    model: Model
    criterion: str
    _solution: Solution
    _settings: PlanSettings
    constraints: tuple[ConstraintResult, ...] = ()
    compared: tuple[Plan, ...] = ()
    curves: dict[str, Array] = field(default_factory=dict)

    @staticmethod
    def from_solution(model: Model, settings: PlanSettings, solution: Solution) -> Plan:
        def apply_sign(value: Any) -> Any:
            return model.signed(solution.value if value is None else value)

        constraints: tuple[ConstraintResult, ...] = ()
        if settings.constraints and (optimum := solution.mdp_solution):
            rows = zip(settings.constraints, optimum.constraint_values, optimum.shadow_prices, strict=True)
            constraints = tuple(each.build_result(float(value), float(price)) for each, value, price in rows)
        return Plan(
            policy=solution.policy,
            value=apply_sign(solution.value),
            upper_bound=apply_sign(solution.upper_bound),
            deterministic_value=apply_sign(solution.deterministic_value),
            proved_best_in_class=solution.is_proved,
            proved_after=solution.proved_after,
            interrupted=solution.interrupted,
            best_known=apply_sign(solution.best_known),
            restricted=solution.is_restricted,
            estimated=model.estimated,
            model=model,
            criterion="average" if settings.average else "total" if model.discount == 1 else "discounted",
            _solution=solution,
            _settings=dataclasses.replace(settings, progress=ignore_progress),
            constraints=constraints,
            curves={name: curve if name == "work" else apply_sign(curve) for name, curve in solution.curves.items()},
        )

    @property
    def gap(self) -> float:
        """At most this much is lost against the best policy of any kind."""
        return abs(self.upper_bound - self.value)

    @property
    def constraint_values(self) -> Array:
        """The expected cost of each constraint under the policy."""
        return np.array([constraint.value for constraint in self.constraints])

    @property
    def shadow_prices(self) -> Array:
        """For each constraint, how much the optimum improves for each unit by which its limit rises."""
        return np.array([constraint.shadow_price for constraint in self.constraints])

    @cached_property
    def state_values(self) -> Array:
        """The optimal value `V[state]` at the first step, also of states that the start never reaches.

        Under the average criterion these are relative values (the bias); see `state_averages`. With constraints they
        are the values of `policy`. The state must be visible.
        """
        return make_read_only(self.model.signed(self._get_mdp_solution().state_values))

    @cached_property
    def action_values(self) -> Array:
        """`Q[state, action]`, like `state_values`. An unavailable action has −∞, or +∞ in a model of costs."""
        return make_read_only(self.model.signed(self._get_mdp_solution().action_values))

    @property
    def state_averages(self) -> Array | None:
        """Under the average criterion, the long-run average from each state (the gain). Otherwise None."""
        gains = self._get_mdp_solution().gains
        return None if gains is None else make_read_only(self.model.signed(gains))

    def tabulate_values(self) -> pl.DataFrame:
        """A row for each state: its label's columns, the optimal `action`, the `value`, and `q_<action>` for each."""
        probabilities = self._get_mdp_solution().probabilities[0]
        return build_value_table(self.model, probabilities, self.state_values, self.action_values)

    def _get_mdp_solution(self) -> MdpSolution:
        if self._solution.mdp_solution is None:
            cause = "the plan is restricted to a class" if self.model.fully_observed else "this model hides its state"
            raise InputError(f"state and action values need the optimum for a visible state, but {cause}.")
        return self._solution.mdp_solution

    def report(self, path: FilePath) -> None:
        """Write one self-contained HTML page: what the policy does over time, and what a simpler one would lose."""
        write_plan_report(path, self, self._settings, self._solution)

    def to_dict(self) -> dict[str, Any]:
        return self._collect_metrics() | {
            "estimated": self.estimated,
            "criterion": self.criterion,
            "constraints": to_json_value(self.constraints),
            "periods": [plan._collect_metrics() for plan in self.compared or (self,)],
        }

    def _collect_metrics(self) -> dict[str, Any]:
        size = {name: getattr(self.policy, name, 1) for name in ("period", "nodes")}
        return size | {name: to_json_value(getattr(self, name)) for name in _VALUE_FIELDS + _STATUS_FIELDS}

    def summary(self) -> str:
        return summary.format_summary(self)

    def plot(self, axes: Axes | None = None) -> Axes:
        """Value against size beside the optimum or, with no class named, the two bounds against the work."""
        return plot_plan(self, axes)

    def __repr__(self) -> str:
        return summary.format_repr(self)


def plan_periods(
    model: Model,
    periods: Sequence[int],
    *,
    nodes: int | Sequence[int] = 1,
    memory: MemoryLike = None,
    deterministic: bool = False,
    terminal_values: Any = None,
    time_limit: float | None = None,
    effort: float | None = None,
    seed: int = 0,
    progress: Progress = ignore_progress,
) -> list[Plan]:
    """`plan` for several classes within one time limit: one plan for each period and, within that, each size.

    No class does worse than one with fewer nodes, or with a period that divides its own.
    """
    settings = PlanSettings(
        False, parse_terminal_values(model, terminal_values), (), time_limit, effort, seed, progress
    )
    node_counts = nodes if isinstance(nodes, Sequence) else [nodes]
    solutions = solve_classes(model, settings, periods, node_counts, memory, deterministic)
    return [Plan.from_solution(model, settings, solution) for solution in solutions]


def select_best_plan(plans: Sequence[Plan]) -> Plan:
    """The first plan with the best value, with all of them in `compared`."""
    model = plans[0].model
    values = model.signed(np.array([plan.value for plan in plans]))
    best = plans[int(np.argmax(values >= values.max() - 1e-9 * abs(values.max())))]
    sizes = {name: np.array([getattr(plan.policy, name, 1) for plan in plans]) for name in ("nodes", "period")}
    varying_first = sorted(sizes, key=lambda name: np.ptp(sizes[name]) == 0)
    curves = {name: sizes[name] for name in varying_first} | {"value": model.signed(values)}
    return dataclasses.replace(best, compared=tuple(plans) if len(plans) > 1 else (), curves=curves)
