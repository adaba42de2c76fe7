"""The result of `optimum`."""

from dataclasses import dataclass
from typing import Any

lazy from matplotlib.axes import Axes

from tiderl._base import plotting
from tiderl._base.layout import format_columns
from tiderl._base.results import Result
from tiderl.core.model.model import Model
from tiderl.core.policy.policy import TablePolicy

_MAX_ROWS = 10


@dataclass(frozen=True, eq=False, repr=False)
class Optimum(Result):
    """The policy with the best performative value that a local search found. Values have the model's sign.

    Attributes:
        policy: That policy.
        model: Its limit model.
        value: Its exact value in that model.
        stable_policy: The stable point, without regularization. None if no such point was found.
        stable_value: The exact value of that in its own limit model.
        rounds: If given, the search was for the best total over so many rounds from the start model.
        total: Then the sum of the policy's values in those rounds' models.
        rivals: The value (or total) of the stable point, the uniform policy and each constant action. With a visible
            state also that of planning once, for the uniform policy's limit model.
        differences: Where the policy differs most from the stable one, the most visited rules first.
        gain_left: To first order, the most that a move in any direction would add to the value (or total).
        unexplained: The fraction of the probed response that this check misses. 0 if every direction was probed.
        starts: The number of local searches.
        starts_agreed: How many reached the best value. If few did, a better local optimum may exist.
        calls: How often the search called `respond`.
        notes: Caveats about these results.
    """

    policy: TablePolicy
    model: Model
    value: float
    stable_policy: TablePolicy | None
    stable_value: float | None
    rounds: int | None
    total: float | None
    rivals: dict[str, float]
    differences: list[dict[str, Any]]
    gain_left: float
    unexplained: float
    starts: int
    starts_agreed: int
    calls: int
    notes: list[str]

    def __repr__(self) -> str:
        stable = "" if self.stable_value is None else f", stable point {self.stable_value:.6g}"
        agreed = f"{self.starts_agreed} of {self.starts} starts agreed"
        return f"Optimum({self._value_name} {self.value:.6g}{stable}, {agreed})"

    def to_dict(self) -> dict[str, Any]:
        metrics = super().to_dict()
        metrics.pop("stable_policy", None)
        return metrics | {"local": True}

    def summary(self) -> str:
        parts = [
            self.policy.text(),
            "",
            f"{self._objective_label}:",
            format_columns(*self._rank_policies()[:_MAX_ROWS]),
        ]
        if self.rounds is not None:
            parts.append(f"In the end its {self._value_name} is {self.value:.6g} a round.")
        if self.differences:
            phased = self.policy.period > 1
            rows = [
                (rule["agent_state"] + phased * f", phase {rule['phase']}", rule["stable"], rule["optimum"])
                for rule in self.differences
            ]
            parts += ["Where it differs most:", format_columns(("agent state", "stable point", "optimum"), *rows)]
        caveat = f" That misses {self.unexplained:.0%} of the probed response." if self.unexplained >= 0.005 else ""
        parts.append(
            f"The search is local: {self.starts_agreed} of {self.starts} starts ended this well, "
            f"and to first order no direction gains more than {self.gain_left:.2g}.{caveat}"
        )
        return "\n".join([*parts, *self.notes])

    def plot(self, axes: Axes | None = None) -> Axes:
        """Plot the value of the optimum and of each baseline."""
        axes = plotting.get_axes(axes)
        names, values = zip(*self._rank_policies()[:_MAX_ROWS], strict=True)
        indices = range(len(names))
        axes.scatter(values, indices, color=[plotting.COLORS[bool(index)] for index in indices], zorder=2)
        axes.set_yticks(indices, names)
        axes.set_ylim(len(names) - 0.5, -0.5)
        axes.grid(axis="y", color="0.9")
        axes.set_xlabel(self._objective_label)
        return plotting.finalize_axes(axes)

    @property
    def _value_name(self) -> str:
        return "cost" if self.model.costs else "value"

    @property
    def _objective_label(self) -> str:
        if self.rounds is None:
            return f"{self._value_name.capitalize()} once the world has got used to the policy"
        return f"Total {self._value_name} of the first {self.rounds:,} rounds"

    def _rank_policies(self) -> list[tuple[str, float]]:
        baselines = sorted(self.rivals.items(), key=lambda item: -self.model.signed(item[1]))
        return [("optimum", self.value if self.total is None else self.total), *baselines]
