"""Retrain a live system from its logs, with no simulator."""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
lazy from matplotlib.axes import Axes

from tiderl._base.errors import InputError, format_names, require_choice, require_number
from tiderl._base.files import FilePath
from tiderl._base.results import Result, to_json_value
from tiderl.core.model.spaces import Names
from tiderl.core.policy.memory import Memory
from tiderl.core.policy.policy import Policy, TablePolicy
from tiderl.data.log import CHAINED_MESSAGE, ParsedLog
from tiderl.data.logged.history import DeploymentHistory
from tiderl.offline import formatting, rules
from tiderl.offline.limits import LIMIT_SETTINGS
from tiderl.offline.presentation.findings import Findings
from tiderl.performative.algorithms import ScheduleLike, SolverLike, build_algorithms
from tiderl.performative.solvers.cautious import Cautious
from tiderl.performative.solvers.occupancy_solver import OccupancySolver
from tiderl.performative.weekly.cautious_update import CautiousUpdater
from tiderl.performative.weekly.holdings import Holdings, describe_state
from tiderl.performative.weekly.ingest import ingest_log, list_due_retrainings
from tiderl.performative.weekly.state import PolicyRelease, RetrainerState
from tiderl.performative.weekly.stepwise import StepUpdater
lazy from tiderl.io.policies.native import decode_policy
lazy from tiderl.offline.presentation.report import write_report

_RULE_SETTINGS = ("baseline", "allowed")
ADJUSTABLE_SETTINGS = ("risk", "exploration", *_RULE_SETTINGS, *LIMIT_SETTINGS)


@dataclass(frozen=True, eq=False, repr=False)
class Update(Result):
    """The result of one update.

    Attributes:
        policy: The best policy within `risk`. If the decision is "keep", it is the baseline.
        decision: "deploy" if the policy is shown to beat the baseline, "trial" if it is promising and within `risk`,
            and otherwise "keep". It is None for the solvers that give no interval.
        retrained: False if the schedule says to keep the current policy for now.
        transitions: How many transitions the policy rests on, those of earlier logs included.
        estimated_value: Its expected discounted return from the states in which episodes start. It is NaN while there
            are only open episodes. The solvers other than the cautious one overrate it where data are thin.
        value_interval: The 95% confidence interval, which allows for the choice of the policy. This and the next
            three are None unless the cautious solver has made an estimate.
        lift: The gain over the baseline, once the world has adapted. For costs that is the saving.
        lift_interval: As `value_interval`.
        findings: The evidence: the segments that change, what is still open, and whether the world responds.
        uncovered_states: States that were reached, but in which the data hold no action. The cautious solver follows
            the baseline there, or else the states that share its columns. The others are uniform.
        uncovered_pairs: In the other states, the (state, action) pairs without data. Only a given baseline or
            exploration takes them.
        shortfall: The discounted flow that the data could not carry. Above 0, the flow equations were not met.
        regularization: The solver's λ, by default in proportion to the logged rewards. None if it has none.
        regularization_cost: The value that it costs in the estimated model.
        skipped: The deployments in the log that an earlier call has already taken.
        replaced: Those that it corrected.
        new_actions: The actions that no earlier call has seen, if there was one.
        transitions_read: How many transitions the log holds or completes.
        episodes: How many begin in it.
        open_episodes: How many a later log may go on with.
        deployments: How many are held.
        costs: Whether values are costs.
        chained: Whether the log has neither episodes nor next states, so that each row was taken to lead to the next.
    """

    policy: Policy
    decision: str | None
    retrained: bool
    transitions: int
    estimated_value: float
    value_interval: tuple[float, float] | None
    lift: float | None
    lift_interval: tuple[float, float] | None
    findings: Findings | None
    uncovered_states: list[str]
    uncovered_pairs: list[tuple[str, str]]
    shortfall: float
    regularization: float | None
    regularization_cost: float | None
    skipped: list[str]
    replaced: list[str]
    new_actions: list[str]
    transitions_read: int
    episodes: int
    open_episodes: int
    deployments: int
    costs: bool
    chained: bool

    def __repr__(self) -> str:
        value = f"estimated {'cost' if self.costs else 'value'} {self.estimated_value:.6g}"
        if self.lift is not None and self.lift_interval is not None:
            lift = formatting.format_estimate(self.lift, self.lift_interval, "+")
            return f"Update(lift {lift}, {value}, {self.transitions:,} transitions)"
        gaps = f"{len(self.uncovered_states)} states and {len(self.uncovered_pairs)} pairs not covered"
        return f"Update({self.transitions:,} transitions, {value}, {gaps})"

    def to_dict(self) -> dict[str, Any]:
        fields = super().to_dict()
        fields.pop("findings", None)
        return (to_json_value(self.findings) or {}) | fields

    def summary(self) -> str:
        if self.findings is not None:
            return formatting.format_paragraphs(*self.findings.paragraphs(), self._describe_data())
        policy = [] if math.isnan(self.estimated_value) else [str(self.policy), ""]
        return "\n".join([*policy, *self._describe_data()])

    def report(self, path: FilePath) -> None:
        """Write one self-contained HTML page: the decision, its evidence, and promised against realised results."""
        write_report(path, self.policy, self.findings, list(self._describe_data()))

    def plot(self, axes: Axes | None = None) -> Axes:
        """The gain of each of the largest changes, with its interval. Without any, the lift."""
        if self.findings is None:
            raise InputError("there is nothing to plot until the cautious solver has made an estimate.")
        return self.findings.plot(axes)

    def _describe_data(self) -> Iterator[str]:
        if self.findings is None:
            yield from self._describe_policy()
        elif not self.retrained:
            yield "No retraining is due, so the policy rests on the same data as before."
        if self.findings is not None and self.uncovered_states:
            states = format_names(list(map(formatting.format_label, self.uncovered_states)), 4)
            yield f"There are no data in the states {states}. The policy follows the baseline or similar states there."
        yield from self._describe_log()

    def _describe_policy(self) -> Iterator[str]:
        if math.isnan(self.estimated_value):
            incomplete = "No transition is complete yet, since each episode waits for its next row."
            yield f"{'No retraining has been due yet.' if self.transitions_read else incomplete} Keep what is deployed."
            return
        verb = "costs" if self.costs else "is worth"
        yield f"This policy rests on {self.transitions:,} transitions, by which it {verb} {self.estimated_value:.6g}."
        if not self.retrained:
            yield "No retraining is due, so it is the same as before."
        if self.uncovered_states:
            states = format_names(self.uncovered_states)
            yield f"Not covered: no data in the states {states}. The policy is uniform there."
        if self.uncovered_pairs:
            pairs = [f"{state}: {action}" for state, action in self.uncovered_pairs]
            yield f"Not covered: no data for {format_names(pairs)}. Only exploration tries them."
        if not self.uncovered_states and not self.uncovered_pairs:
            yield "The data cover every action in every state that was reached."
        if self.regularization is not None:
            cost = f"{self.regularization_cost or 0:.3g}"
            yield f"The regularization {self.regularization:.3g} costs {cost} in the estimated model."
        if self.shortfall > 1e-9:
            yield f"The data cannot meet the flow equations: a flow of {self.shortfall:.2g} has no way."

    def _describe_log(self) -> Iterator[str]:
        chained = f", and {CHAINED_MESSAGE}" if self.chained and self.transitions_read > self.episodes else ""
        yield f"The log gave {self.transitions_read:,} transitions and {self.episodes:,} new episodes{chained}."
        if self.open_episodes:
            yield f"{self.open_episodes:,} episodes are open, and a later log may go on with them."
        if self.skipped:
            yield f"Deployments already taken, and skipped: {format_names(self.skipped)}."
        if self.replaced:
            yield f"Deployments replaced: {format_names(self.replaced)}."
        if self.new_actions:
            yield f"Actions that no earlier log had: {format_names(self.new_actions)}."


class LiveRetrainer:
    """The schedule and the solver of the simulated loop, fed by logs. States and actions may appear at any time."""

    def __init__(
        self,
        discount: float,
        *,
        method: ScheduleLike = "pooled",
        solver: SolverLike | None = None,
        seed: int = 0,
        **settings: Any,
    ) -> None:
        require_number("discount", discount, 0, 1)
        if solver is None:
            regularized = any(settings.get(name) is not None for name in ("regularization", "overlap"))
            solver = "newton" if regularized else "cautious"
        algorithms = build_algorithms(method, solver, settings)
        self.schedule = algorithms.schedule
        self.settings: dict[str, Any] = {"discount": float(discount), **algorithms.settings, "seed": seed}
        self.state = RetrainerState()
        self.updater: StepUpdater | CautiousUpdater
        if isinstance(algorithms.solver, Cautious):
            self.updater = CautiousUpdater(self.schedule, algorithms.solver, float(discount))
            self.adjust(baseline=algorithms.solver.baseline, allowed=algorithms.solver.allowed)
            return
        if not isinstance(algorithms.solver, OccupancySolver):
            raise InputError("this solver needs a simulated world, and cannot learn from logs.")
        if discount == 1:
            raise InputError('this solver needs a discount below 1. For episodes that end, use solver "cautious".')
        algorithms.solver.check_schedule(algorithms.schedule, sampled=True)
        if self.settings.get("exploration") is None:
            self.settings["exploration"] = algorithms.solver.default_exploration
        self.updater = StepUpdater(
            self.schedule, algorithms.solver, float(discount), self.settings["exploration"], seed
        )

    def adjust(self, **settings: Any) -> None:
        """Change `risk`, `exploration`, `baseline`, `allowed`, `max_share`, `forbidden` or `max_rules` from now on."""
        if not isinstance(self.updater, CautiousUpdater):
            raise InputError("only the cautious solver's settings can be changed.")
        for name in settings:
            require_choice("setting that can be changed, called", name, ADJUSTABLE_SETTINGS)
        settings |= {
            name: self._serialize_rule(name, settings[name])
            for name in _RULE_SETTINGS
            if settings.get(name) is not None
        }
        solver = dataclasses.replace(self.updater.solver, **settings)
        settings |= solver.limits.to_settings()
        self.updater = dataclasses.replace(self.updater, solver=solver)
        self.settings |= {name: None if callable(value) else value for name, value in settings.items()}

    def _serialize_rule(self, name: str, source: Any) -> Any:
        """Convert a rule to the form that a state file holds. A function is kept, and tabulated at each update."""
        return source if callable(source) else rules.serialize_rule(name, source)

    @property
    def deployments(self) -> int:
        """How many deployments it holds."""
        return self.state.history.deployment_count

    @property
    def states(self) -> Names:
        """The names of the states that it has seen."""
        return self.state.history.spaces.observations

    @property
    def actions(self) -> Names:
        """The names of the actions that it has seen."""
        return self.state.history.spaces.actions

    @property
    def policy(self) -> Policy | None:
        """The policy that the last update issued, if there was one."""
        return (
            None if self.state.latest_release is None else _build_policy(self.state.latest_release, self.state.history)
        )

    def holdings(self) -> Holdings:
        """Describe the stored state, deployment by deployment."""
        return describe_state(self.settings, self.state)

    def undo(self) -> Holdings:
        """Revert the last change of data or settings, and describe the state after that."""
        self.state, settings = self.state.undo_update(self.settings)
        if changed := {
            name: settings.get(name) for name in ADJUSTABLE_SETTINGS if settings.get(name) != self.settings.get(name)
        }:
            self.adjust(**changed)
        self.settings = settings
        return self.holdings()

    def apply_log(
        self, parsed_log: ParsedLog, *, force: bool = False, replace: bool = False, accept: bool = False
    ) -> Update:
        """Link a parsed log to the history, compute the release, and store it. A failure changes nothing."""
        ingested = ingest_log(self.state, parsed_log, replace=replace, accept=accept)
        history = ingested.state.history
        due = list_due_retrainings(self.schedule, self.state.history, history, force)
        findings = None
        decision = None
        tabulated_rules: dict[str, rules.SerializedRule] = {}
        if isinstance(self.updater, CautiousUpdater):
            release, covered, findings, tabulated_rules = self.updater.compute_release(ingested.state, due)
            reached = np.ones(len(covered), bool)
            decision = "keep" if findings is None else findings.advice
        else:
            release, covered, reached = self.updater.compute_release(ingested.state, due)
        has_data = covered.sum(axis=1) > 0
        states = history.spaces.observations
        actions = history.spaces.actions
        update = Update(
            policy=_build_policy(release, history),
            decision=decision,
            retrained=bool(due),
            transitions=release.metrics["transitions"],
            estimated_value=release.metrics["estimated_value"],
            value_interval=None if findings is None else findings.value_interval,
            lift=None if findings is None else findings.lift,
            lift_interval=None if findings is None else findings.lift_interval,
            findings=findings,
            uncovered_states=[states[state] for state in np.flatnonzero(reached & ~has_data)],
            uncovered_pairs=[(states[s], actions[a]) for s, a in np.argwhere(has_data[:, None] & ~covered).tolist()],
            shortfall=release.metrics.get("shortfall", 0.0),
            regularization=release.metrics.get("regularization"),
            regularization_cost=release.metrics.get("regularization_cost"),
            skipped=ingested.skipped,
            replaced=ingested.replaced,
            new_actions=ingested.new_actions,
            transitions_read=ingested.transitions,
            episodes=ingested.episodes,
            open_episodes=history.open_episode_count,
            deployments=history.deployment_count,
            costs=history.schema.costs,
            chained=history.schema.chained,
        )
        self.state = self.state.record_update(ingested.intake, release, self.settings | tabulated_rules)
        self.settings |= tabulated_rules
        return update


def _build_policy(release: PolicyRelease, history: DeploymentHistory) -> Policy:
    """The release may know states and actions that only the baseline or `allowed` names."""
    if "encoded_policy" in release.tables.arrays:
        return decode_policy(release.tables.arrays["encoded_policy"].tobytes().decode())
    labels = history.labels.merge_labels(release.labels)
    spaces = history.schema.build_spaces(labels)
    memory = Memory(spaces, spaces.observations)
    table = release.get_table("policy", labels)[None]
    if "baseline" not in release.tables.arrays:
        return TablePolicy(table, memory)
    forbidden = release.metrics["forbidden"]
    default, baseline_default = release.tables.arrays["defaults"][:, labels.find_indices(release.labels)[1].argsort()]
    baseline_table = release.get_table("baseline", labels)[None]
    baseline = TablePolicy(baseline_table, memory, forbidden=forbidden, default_probabilities=baseline_default)
    return TablePolicy(table, memory, baseline=baseline, forbidden=forbidden, default_probabilities=default)
