"""The result of the `info` command for a model."""

from dataclasses import dataclass
from typing import Any

from tiderl._base.errors import InputError
from tiderl._base.layout import format_columns
from tiderl._base.results import Result
from tiderl.core.exact.evaluation import parse_terminal_values
from tiderl.core.model.model import Model
from tiderl.planning.mdp.optimum import compute_fully_observed_value


@dataclass(frozen=True, eq=False, repr=False)
class ModelOverview(Result):
    """A model's sizes, and its optimum if the state were visible. A live environment has None for the unknown sizes."""

    states: int | None
    actions: int
    observations: int
    outcomes: int | None
    discount: float
    horizon: int | None
    values: str
    fully_observed_value: float | None
    _remark: str

    def summary(self) -> str:
        noun = "cost" if self.values == "costs" else "value"
        labels = {"fully_observed_value": f"fully observed {noun}"}
        rows = ((labels.get(name, name), value) for name, value in self.to_dict().items())
        return f"{format_columns(*rows)}\n{self._remark}"


def describe_model(subject: Any, terminal_values: Any = None) -> ModelOverview:
    has_table = isinstance(subject, Model)
    optimum = None
    remark = "It has no reliable transition table, so pasql, learn, evaluate and rollout step it live."
    if has_table:
        parse_terminal_values(subject, terminal_values)
        try:
            optimum = compute_fully_observed_value(subject, terminal_values=terminal_values)
            remark = "No policy beats one that sees the state."
        except InputError as error:
            remark = f"There is no fully observed value: {error}"
    return ModelOverview(
        states=len(subject.states) if has_table else None,
        actions=len(subject.spaces.actions),
        observations=len(subject.spaces.observations),
        outcomes=len(subject.table.target) if has_table else None,
        discount=subject.discount,
        horizon=subject.horizon,
        values="costs" if has_table and subject.costs else "rewards",
        fully_observed_value=optimum,
        _remark=remark,
    )
