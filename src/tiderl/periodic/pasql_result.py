"""The result of a run of PASQL."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
lazy from matplotlib.axes import Axes

from tiderl._base import plotting
from tiderl._base.arrays import Array
from tiderl._base.errors import InputError, format_names, unwrap_interrupts
from tiderl._base.results import Result, to_json_value
from tiderl.core.exact.evaluation import evaluate_on_product
from tiderl.core.exact.product import Product
from tiderl.core.policy.policy import TablePolicy
from tiderl.periodic.limit import PasqlLimit, solve_induced_mdp
from tiderl.periodic.upper_bound import compute_quick_bound
from tiderl.periodic.value_report import ValueReport
lazy from tiderl.periodic.gap import gap_bound

_MAX_PLOTTED_ENTRIES = 16


class SampledAnalysis(NamedTuple):
    """The evaluation of a run on a live environment or a log."""

    report: ValueReport
    notes: list[str]
    limit: None = None

    @property
    def value(self) -> float:
        return self.report.value


@dataclass(frozen=True, eq=False)
class ExactAnalysis:
    """The evaluation of a run on a model. Each part is computed lazily, because it can take longer than the run."""

    product: Product
    policy: TablePolicy
    behavior: Array
    restart: float

    @cached_property
    @unwrap_interrupts()
    def value(self) -> float:
        return self.product.model.signed(evaluate_on_product(self.product, self.policy))

    @cached_property
    @unwrap_interrupts()
    def report(self) -> ValueReport:
        model = self.product.model
        return ValueReport(self.value, None, compute_quick_bound(model), model.costs, model.estimated)

    @property
    def limit(self) -> PasqlLimit | None:
        return self._limit_or_error if isinstance(self._limit_or_error, PasqlLimit) else None

    @property
    def notes(self) -> list[str]:
        if self.limit is None:
            return [f"There is no exact limit to compare with. {self._limit_or_error}"]
        if not self.limit.unvisited:
            return []
        remedy = "Use restarts." if self.restart == 0 else "Give every action some probability."
        unvisited = format_names(self.limit.unvisited, 4)
        return [f"Assumption 2 fails: in the long run the behavior never visits {unvisited}. {remedy}"]

    @cached_property
    @unwrap_interrupts()
    def _limit_or_error(self) -> PasqlLimit | str:
        try:
            return solve_induced_mdp(self.product, self.behavior, self.restart)
        except InputError as error:
            return str(error)


@dataclass(frozen=True, eq=False, repr=False)
class PasqlResult(Result):
    """The result of `pasql`. Values are in the model's own sign. The exact ones are computed on first access.

    Attributes:
        q: `[phase, agent_state, action]`, the median over seeds. 0 for entries that no run visited.
        policy: The greedy policy for `q`, uniform where no entry was visited.
        iterates: `[seed, checkpoint, phase, agent_state, action]`. A large table gets fewer checkpoints.
        checkpoints: The number of steps at each checkpoint.
        gap_bound: Theorem 2's bound on the suboptimality of the limit's policy, after `with_gap`.
    """

    q: Array
    policy: TablePolicy
    iterates: Array
    checkpoints: Array
    _analysis: SampledAnalysis | ExactAnalysis
    gap_bound: float | None = None

    @property
    def value(self) -> float:
        """The policy's exact value on a model. It is simulated on a live environment, and estimated for a log."""
        return self._analysis.value

    @property
    def interval(self) -> tuple[float, float] | None:
        """The 95% confidence interval of a simulated value."""
        return self._analysis.report.interval

    @property
    def upper_bound(self) -> float | None:
        """On a model, a bound on the value of every policy."""
        return self._analysis.report.upper_bound

    @property
    def limit(self) -> PasqlLimit | None:
        """On a model, the exact limit, unless Assumption 2 fails so that there is none."""
        return self._analysis.limit

    @property
    def notes(self) -> list[str]:
        """Warnings about the result."""
        return self._analysis.notes

    @property
    def distance_to_limit(self) -> float | None:
        """The largest error of `q`, over the entries that the behaviour visits infinitely often."""
        return None if self.limit is None else float(np.abs(self.q - self.limit.q)[self.limit.visited].max())

    @property
    def curves(self) -> dict[str, Array]:
        """The first few entries of Q over time, in long form: `steps`, `entry`, the median `q`, and its `limit`."""
        names, iterates, limits = self._select_entries()
        return {
            "steps": np.repeat(self.checkpoints, len(names)),
            "entry": np.tile(names, len(self.checkpoints)),
            "q": np.median(iterates, axis=0).ravel(),
            "limit": np.tile(limits, len(self.checkpoints)),
        }

    def with_gap(self) -> PasqlResult:
        """Return the same result with `gap_bound`."""
        if self.limit is None:
            raise InputError(" ".join(["the gap bound needs a model, and PASQL's limit on it.", *self.notes]))
        return replace(self, gap_bound=gap_bound(self.limit).bound)

    def to_dict(self) -> dict[str, Any]:
        limit = self.limit
        metrics = {
            "value": self.value,
            "interval": self.interval,
            "upper_bound": self.upper_bound,
            "q": self.q,
            "limit": limit and limit.q,
            "limit_value": limit and limit.value,
            "distance_to_limit": self.distance_to_limit,
            "agent_states": self.policy.agent_states,
            "actions": self.policy.actions,
            "behavior": limit and limit.behavior.table,
            "unvisited": limit and limit.unvisited,
            "notes": self.notes,
        }
        return to_json_value(metrics if self.gap_bound is None else {**metrics, "gap_bound": self.gap_bound})

    def summary(self) -> str:
        report = self._analysis.report
        lines = [str(self.policy), "", report.format_sentence()]
        if self.limit is not None:
            limit_value = f"{'costs' if report.costs else 'is worth'} {self.limit.value:.6g}"
            lines.append(f"Q is within {self.distance_to_limit:.3g} of its exact limit, whose policy {limit_value}.")
            lines.append("The limit depends on the behavior. The commands learn and plan often find better policies.")
        if self.gap_bound is not None:
            lines.append(f"By Theorem 2, that policy is within {self.gap_bound:.4g} of the optimum.")
        return "\n".join([*lines, *self.notes])

    def plot(self, axes: Axes | None = None) -> Axes:
        """Plot the first few entries of Q over time: the median over seeds, its quartiles, and the limit."""
        axes = plotting.get_axes(axes)
        names, iterates, limits = self._select_entries()
        low, median, high = np.quantile(iterates, [0.25, 0.5, 0.75], axis=0).swapaxes(1, 2)
        for index, name in enumerate(names):
            color = plotting.COLORS[index % len(plotting.COLORS)]
            dashes = plotting.DASHES[index // len(plotting.COLORS)]
            plotting.plot_band(axes, self.checkpoints, median[index], low[index], high[index], color, dashes, name)
            axes.plot(self.checkpoints[-1], median[index, -1], ".", color=color)
            if self.limit is not None:
                axes.axhline(limits[index], color=color, linewidth=0.6, linestyle=":")
        axes.set(xlabel="steps", ylabel="Q, as a cost" if self._analysis.report.costs else "Q")
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.locator_params(axis="x", nbins=3)
        if names:
            axes.legend(frameon=False, fontsize="small", loc="center left", bbox_to_anchor=(1, 0.5))
        return plotting.finalize_axes(axes)

    def _select_entries(self) -> tuple[list[str], Array, Array]:
        """Return the names of the first entries, their iterates `[seed, checkpoint, entry]`, and their limits."""
        entries = np.argwhere(self.q != 0 if self.limit is None else self.limit.visited)[:_MAX_PLOTTED_ENTRIES]
        labels = self.policy.agent_states
        names = [
            f"phase {phase}, " * (len(self.q) > 1)
            + f"{plotting.truncate_label(labels[z], 12)}: {plotting.truncate_label(self.policy.actions[a], 12)}"
            for phase, z, a in entries.tolist()
        ]
        limits = np.full(len(entries), np.nan) if self.limit is None else self.limit.q[*entries.T]
        return names, self.iterates[:, :, *entries.T], limits

    def __repr__(self) -> str:
        distance = "" if self.limit is None else f", {self.distance_to_limit:.3g} from the limit"
        return f"PasqlResult(period {len(self.q)}, {self._analysis.report.format_brief()}{distance})"
