"""Constraints on expected costs: parse them, and evaluate them under a policy."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from tiderl._base.arrays import Array, convert_to_floats
from tiderl._base.errors import InputError, describe_failure, describe_unknown_name
from tiderl._base.layout import format_columns
from tiderl._linalg.refinement import estimate_magnitude
from tiderl.core.exact.evaluation import evaluate_policy
from tiderl.core.model.model import Model
from tiderl.core.model.validation import describe_row
from tiderl.core.policy.policy import Policy
lazy from tiderl.planning.value_table import build_state_columns

_FEASIBILITY_TOLERANCE = 1e-6  # Relative to the limit; the accuracy to which the solver meets a constraint.
_ROUNDING_TOLERANCE = 1e-12  # Relative to a typical cost.


class Constraint(NamedTuple):
    """`costs[state, action]`, summed by the model's criterion, must be at most `limit`."""

    name: str
    costs: Array
    limit: float

    def build_result(self, value: float, shadow_price: float | None = None) -> ConstraintResult:
        """A limit of 0 has no relative tolerance, so against it a rounding error in `value` is reported as 0."""
        is_rounding = self.limit == 0 and abs(value) <= _ROUNDING_TOLERANCE * estimate_magnitude(self.costs.ravel())
        return ConstraintResult(self.name, self.limit, 0.0 if is_rounding else value, shadow_price)


@dataclass(frozen=True)
class ConstraintResult:
    """One constraint under a policy.

    Attributes:
        name: The name of its cost function, action or column, or else its number from 1.
        limit: The largest allowed value.
        value: The expected cost, summed by the same criterion as the rewards.
        shadow_price: In a plan, how much the optimum improves for each unit by which `limit` rises; 0 if it is slack.
    """

    name: str
    limit: float
    value: float
    shadow_price: float | None = None

    @property
    def is_satisfied(self) -> bool:
        """Whether `value` is at most `limit`, up to rounding."""
        return self.value <= self.limit + _FEASIBILITY_TOLERANCE * abs(self.limit)


def parse_constraints(model: Model, given: Any, load_object: Callable[[str], Any]) -> tuple[Constraint, ...]:
    """Validate pairs `(costs, limit)`. See `tiderl.plan` for the forms of `costs`; `load_object` reads a `.py` file."""
    try:
        pairs = [(costs, limit) for costs, limit in (() if given is None else given)]
    except TypeError, ValueError:
        raise InputError("constraints must be a list of pairs (costs, limit).") from None
    constraints = []
    for index, (costs, limit) in enumerate(pairs):
        parameter = f"constraints[{index}]"
        if not isinstance(limit, Real) or not math.isfinite(limit):
            raise InputError(f"the limit of {parameter} must be a finite number, not {limit!r}.")
        name = costs if isinstance(costs, str) else getattr(costs, "__name__", "<lambda>")
        source = costs
        if isinstance(costs, str) and ".py:" in costs:
            name, source = costs.rpartition(":")[2], load_object(costs)
        values = np.where(model.allowed, _tabulate_costs(model, parameter, source), 0.0)
        for row in np.flatnonzero(~np.isfinite(values))[:1]:
            location = describe_row(row, model.states, model.actions)
            raise InputError(f"{parameter}: the cost of {location} is {values.flat[row]}, but must be finite.")
        constraints.append(Constraint(str(index + 1) if name == "<lambda>" else name, values, float(limit)))
    return tuple(constraints)


def _tabulate_costs(model: Model, parameter: str, costs: Any) -> Array:
    """An array that broadcasts to `[state, action]`."""
    state_count, action_count = len(model.states), len(model.actions)
    if callable(costs):
        return _call_cost_function(model, parameter, costs)
    if isinstance(costs, str):
        if costs in model.actions:
            return np.arange(action_count) == model.actions.index(costs)
        columns = {column.name: column for column in build_state_columns(model) if column.dtype.is_numeric()}
        if costs not in columns:
            choices = [*model.actions, *columns]
            raise InputError(f"{parameter}: {describe_unknown_name('action or numeric state column', costs, choices)}")
        costs = columns[costs].fill_null(0).to_numpy()
    shapes = dict.fromkeys([(state_count, action_count), (state_count,), (state_count, 1), (1, action_count)])
    values = convert_to_floats(f"the costs of {parameter}", costs, *shapes)
    return values[:, None] if values.ndim == 1 else values


def _call_cost_function(model: Model, parameter: str, function: Callable[[Any, Any], float]) -> Array:
    states, actions = model.state_labels, model.action_labels
    outcomes = model.table
    # A state that only ends episodes, such as "failed", has placeholder actions on which the function may fail.
    is_decision_state = outcomes.find_decision_states(model.initial)
    is_decision_state |= np.bincount(outcomes.target, minlength=len(states)) == 0
    values = np.zeros((len(states), len(actions)))
    for state, action in np.argwhere(model.allowed & is_decision_state[:, None]).tolist():
        try:
            values[state, action] = float(function(states[state], actions[action]))
        except Exception as error:
            call = f"state {states[state]!r}, action {actions[action]!r}"
            raise InputError(f"{parameter} failed on {call}: {describe_failure(error)}") from error
    return values


def evaluate_constraint(model: Model, policy: Policy, constraint: Constraint, average: bool) -> ConstraintResult:
    """The exact expected cost of `policy`: its value in the model whose rewards are the constraint's costs."""
    outcomes = model.table._replace(reward=constraint.costs.ravel()[model.table.rows])
    value = evaluate_policy(model.with_parts(table=outcomes, costs=False), policy, average=average)
    return constraint.build_result(value)


def format_constraints(results: Iterable[ConstraintResult]) -> str:
    """A table of the constraints, with each one's shadow price or, if it has none, whether it is satisfied."""
    results = list(results)
    has_prices = results[0].shadow_price is not None
    rows = (
        (each.name, each.value, each.limit, each.shadow_price if has_prices else "yes" if each.is_satisfied else "no")
        for each in results
    )
    return format_columns(("constraint", "value", "limit", "shadow price" if has_prices else "satisfied"), *rows)
