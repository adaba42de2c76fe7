"""The findings of an update, and their text: the decision first, and then its evidence."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

lazy from matplotlib.axes import Axes

from tiderl._base.errors import format_names
from tiderl._base.layout import format_columns
from tiderl.core.policy import printing
from tiderl.offline.formatting import (
    Interval,
    format_count,
    format_estimate,
    format_label,
    format_lift_and_value,
    format_percent,
)
from tiderl.offline.holdout import HoldoutResult
from tiderl.offline.presentation.gains import plot_gains

_MAX_PLOTTED_CHANGES = 12
_MAX_PRINTED_CHANGES = 8
ASSUMPTION = "All figures assume that the logged state holds whatever drove the logged action."
NO_VARIATION = (
    "The log holds no variation to learn from: in each state, one action was always taken. To get some, run this again "
    "with --allowed (in Python, allowed=) and deploy that policy. Give a table of the actions that you would accept, "
    'or "all" for those that the log shows anywhere. They are tried on as much traffic as the risk allows.'
)


@dataclass(frozen=True)
class SegmentChange:
    """The largest change of probability in one segment.

    Attributes:
        traffic: The segment's share of the discounted decisions.
        less: The action whose probability falls most.
        more: The action whose probability rises most.
        before: The baseline's probability of `more`.
        after: The new policy's probability of `more`.
        gain: The difference of their action values, `Q(more) − Q(less)`, estimated with similar segments.
        steps: The segment's numbers of transitions with `less` and with `more`.
    """

    state: str
    traffic: float
    less: str
    more: str
    before: float
    after: float
    gain: float
    gain_interval: Interval
    steps: tuple[int, int]


@dataclass(frozen=True)
class Forecast:
    """An update's estimates, and the value of an episode as estimated from the deployments that followed it."""

    after: str  # the last deployment before the update
    lift: float
    lift_interval: Interval
    value: float
    value_interval: Interval
    realised: float | None = None
    realised_interval: Interval | None = None


@dataclass(frozen=True)
class CapUsage:
    """One entry of `max_share` under the new policy.

    Attributes:
        share: The action's expected share of the next deployment's decisions.
        long_run_share: Its share of the discounted decisions.
        shadow_price: The estimated gain from one more use of the action. It is 0 if the cap does not bind.
    """

    action: str
    max_share: float
    share: float
    long_run_share: float
    shadow_price: float


@dataclass(frozen=True)
class SegmentActions:
    """The rows that meet `condition`: their share of the decisions, and the new policy's action shares among them."""

    condition: str
    traffic: float
    probabilities: dict[str, float]

    def format_actions(self) -> str:
        """List the actions, the most likely first."""
        ranked = sorted(self.probabilities.items(), key=lambda pair: -pair[1])
        return printing.format_distribution({format_label(action): value for action, value in ranked})


@dataclass(frozen=True)
class Findings:
    """The evidence behind an update. Values have the log's own sign, and a lift or a gain above 0 is good.

    Attributes:
        columns: The columns that name a segment.
        step: The weight of the best candidate against the baseline, from 0 to 1.
        exploration: The share of the traffic that tries actions which might still be best.
        moved: The share of the decisions that differ from the baseline's.
        changed_segments: How many segments change. `changes` holds the 100 that move the most traffic.
        unsettled_segments: In how many segments the best action is uncertain.
        data_factor: The multiple of the data that would resolve half of the traffic of those segments.
        too_rough: Whether the estimation error of the baseline alone exceeds `risk`.
        varied: Whether any state has data on two actions.
        responds: Whether rewards or transitions have changed between deployments. `response` is the same as text.
        warnings: Evidence in the log against the estimates.
        history: Each update so far, this one last.
        anticipated: The measured response of the world to the policy.
        advice: "deploy", "trial" or "keep".
        start_share: With only one deployment, the share of the traffic on which to start the new policy.
        immediate_lift: The lift before the world adapts to the policy.
        propensity_source: "logged" or "estimated".
        support: The share of the policy's decisions for which the log has data.
        effective_sample_size: `(Σw)² / Σw²` of the importance weights.
        overlap: The share of the policy's decisions in each range of the logged propensity of the same action.
        action_shares: Each action's share of the decisions under the baseline and under the new policy.
        action_profiles: For the columns that matter most, the action shares in each of their ranges or categories.
        important_columns: The feature columns that drive the decision, most important first.
        ignored_columns: The feature columns that the policy does not use.
        forbidden: The condition under which each action is forbidden.
        caps: Each entry of `max_share`, with its shadow price.
        baseline_exceeds_limits: Whether the baseline itself breaks `max_share` or `forbidden`.
        budget_curves: For some actions, points (share of the decisions, estimated lift).
        rules: With `max_rules`, the policy's rules in order.
        rule_summary: For a policy of features, rules that summarize it, each with the policy's mean probabilities.
        full_lift: With `max_rules`, the lift of the policy without that limit.
        holdout: The lift as measured against the holdout, if the logs have one.
    """

    lift: float
    lift_interval: Interval
    estimated_value: float
    value_interval: Interval
    baseline_value: float
    costs: bool
    columns: str
    transitions: int
    risk: float
    step: float
    exploration: float
    moved: float
    changed_segments: int
    changes: list[SegmentChange]
    unsettled_segments: int
    unsettled_traffic: float
    data_factor: float | None
    too_rough: bool
    varied: bool
    responds: bool
    response: str
    warnings: list[str]
    notes: list[str]
    history: list[Forecast]
    anticipated: dict[str, Any] | None = None
    advice: str = "keep"
    start_share: float | None = None
    immediate_lift: float | None = None
    immediate_lift_interval: Interval | None = None
    propensity_source: str | None = None
    support: float | None = None
    effective_sample_size: float | None = None
    overlap: dict[str, float] = field(default_factory=dict)
    action_shares: dict[str, tuple[float, float]] = field(default_factory=dict)
    action_profiles: dict[str, list[SegmentActions]] = field(default_factory=dict)
    important_columns: list[str] = field(default_factory=list)
    ignored_columns: list[str] = field(default_factory=list)
    forbidden: dict[str, str] = field(default_factory=dict)
    caps: list[CapUsage] = field(default_factory=list)
    baseline_exceeds_limits: bool = False
    budget_curves: dict[str, list[tuple[float, float]]] = field(default_factory=dict)
    rules: list[SegmentActions] = field(default_factory=list)
    rule_summary: list[SegmentActions] = field(default_factory=list)
    full_lift: float | None = None
    full_lift_interval: Interval | None = None
    holdout: HoldoutResult | None = None

    @property
    def keep(self) -> bool:
        """Whether the advice is anything but "deploy"."""
        return self.advice != "deploy"

    @property
    def decision(self) -> str:
        """The advice as one sentence."""
        follows_holdout = self.holdout is not None and self.holdout.contradicts
        if self.advice == "deploy":
            evidence = "the holdout shows that it beats the baseline" if follows_holdout else "it beats the baseline"
            start = f" Start with {format_percent(self.start_share)} of the traffic." if self.start_share else ""
            return f"Deploy the new policy: {evidence}.{start}"
        if self.advice == "trial" and follows_holdout:
            return "Trial the new policy only: the holdout does not confirm the promised lift."
        if self.advice == "trial" and self.step:
            return "Trial the new policy: it is promising and within the risk, but not proven."
        if self.advice == "trial":
            return "Trial the new policy to learn more: it is the baseline, with some exploration of other actions."
        if self.baseline_exceeds_limits:
            return (
                "Keep the baseline, cut to your limits: the new policy is that, and the data support no other change."
            )
        if follows_holdout:
            return "Keep the baseline: the holdout contradicts the promised lift."
        if self.too_rough:
            return "Keep the baseline, or give it with --baseline: the log shows it too roughly to build on it safely."
        return "Keep the baseline: the data support no change."

    def paragraphs(self) -> list[list[str]]:
        """Return the text for a terminal, as groups of lines."""
        estimates = (self.lift, self.lift_interval, self.estimated_value, self.value_interval, self.baseline_value)
        return [
            [self.decision, *format_lift_and_value(*estimates, self.costs)],
            list(self.describe_holdout()),
            self.warnings,
            list(self._format_rules() if self.rules or self.rule_summary else self._format_changes()),
            [*self.describe_columns(), *self.describe_limits()],
            [*self.outlook(), *self.describe_overlap(), *self.describe_response(), ASSUMPTION],
        ]

    def outlook(self) -> Iterator[str]:
        """Yield sentences on what is still uncertain, and on how much data would resolve it."""
        if self.exploration:
            yield f"{format_percent(self.exploration)} of the traffic tries actions that might still be best."
        elif not self.varied:
            yield NO_VARIATION
        if not self.unsettled_segments:
            return
        segment_count = format_count(self.unsettled_segments, "segment")
        traffic = format_percent(self.unsettled_traffic)
        text = f"The best action is unclear in {segment_count}, with {traffic} of the traffic."
        if self.data_factor is None:
            yield f"{text} There the actions are too alike for more data to tell apart."
        else:
            factor = float(f"{self.data_factor:.2g}")
            yield f"{text} About {factor:,g} times these {self.transitions:,} transitions would settle half of that."

    def describe_holdout(self) -> Iterator[str]:
        """Yield sentences on the measured lift and the promised one."""
        if (holdout := self.holdout) is None:
            return
        yield (
            f"Measured against a holdout of {format_count(holdout.customers, 'customer')}, the "
            f"{'saving' if self.costs else 'lift'} so far is "
            f"{format_estimate(holdout.lift, holdout.lift_interval, '+')} a decision. "
            "This interval is valid at every look."
        )
        if holdout.promised_lift is not None and holdout.promised_interval is not None:
            yield (
                "With the estimated value that is still to come it is "
                f"{format_estimate(holdout.projected_lift, holdout.projected_interval, '+')}, "
                f"{'which contradicts' if holdout.contradicts else 'against'} the promised "
                f"{format_estimate(holdout.promised_lift, holdout.promised_interval, '+')}."
            )

    def describe_rule_loss(self) -> Iterator[str]:
        """Yield the sentence that compares the rules with the policy without `max_rules`."""
        if self.full_lift is None or self.full_lift_interval is None:
            return
        text = (
            f"Without the limit on rules, the lift is {format_estimate(self.full_lift, self.full_lift_interval, '+')}"
        )
        if self.full_lift <= max(self.lift, 0):
            yield f"{text}: the rules lose {'nothing' if self.lift >= self.full_lift else 'the difference'}."
        else:
            yield f"{text}: the rules lose an estimated {format_percent(1 - self.lift / self.full_lift)} of that."

    def describe_columns(self) -> Iterator[str]:
        """Yield sentences on the feature columns that the policy uses and ignores."""
        if self.important_columns:
            yield f"The columns that drive the decision: {format_names(self.important_columns)}."
        if self.ignored_columns:
            yield f"Ignored: {format_names(self.ignored_columns)}."

    def describe_limits(self) -> Iterator[str]:
        """Yield a sentence for each forbidden action and each cap."""
        for action, condition in self.forbidden.items():
            yield f"{format_label(action)} is forbidden{printing.format_where(condition)}."
        for cap in self.caps:
            price = f"{cap.shadow_price:.3g}, the gain from one more use" if cap.shadow_price else "0"
            yield (
                f"{format_label(cap.action)} is capped at {cap.max_share:.1%}, and gets {cap.share:.1%} of the next "
                f"decisions and {cap.long_run_share:.1%} in the long run. Its shadow price is {price}."
            )

    def describe_overlap(self) -> Iterator[str]:
        """Yield the sentence on the propensities, the support and the effective sample size."""
        if self.support is not None and self.effective_sample_size is not None:
            yield (
                f"The log supports {format_percent(self.support)} of the policy's decisions. With "
                f"{self.propensity_source} propensities, the effective sample size is "
                f"{self.effective_sample_size:,.0f}."
            )

    def describe_response(self) -> Iterator[str]:
        """Yield sentences on how the world responds to the policy."""
        yield self.response
        if self.immediate_lift not in (None, self.lift) and self.immediate_lift_interval is not None:
            estimate = format_estimate(self.immediate_lift or 0, self.immediate_lift_interval, "+")
            yield f"Before the world adapts, the lift is {estimate}."
        yield from self.notes

    def plot(self, axes: Axes | None = None) -> Axes:
        """As `Update.plot`."""
        gains = {
            f"{format_label(change.state)}: {format_label(change.more)}": (change.gain, change.gain_interval)
            for change in self.changes[:_MAX_PLOTTED_CHANGES]
        }
        if gains:
            return plot_gains(axes, gains, self.costs, "a decision")
        return plot_gains(axes, {"new policy": (self.lift, self.lift_interval)}, self.costs, "over the baseline")

    def _format_rules(self) -> Iterator[str]:
        yield "The first rule that holds applies:" if self.rules else "In short, by the first condition that holds:"
        rows = [
            (number, rule.condition, format_percent(rule.traffic), rule.format_actions())
            for number, rule in enumerate(self.rules or self.rule_summary, 1)
        ]
        yield format_columns(("rule", "condition", "traffic", "action"), *rows)
        yield from self.describe_rule_loss()

    def _format_changes(self) -> Iterator[str]:
        if not self.changes:
            return
        segment_count = format_count(self.changed_segments, "segment")
        yield f"It changes {format_percent(self.moved)} of the decisions, in {segment_count}. The largest changes:"
        rows = [
            (
                format_label(change.state),
                format_percent(change.traffic),
                f"{format_label(change.less)} -> {format_label(change.more)}",
                f"{change.before:.0%} -> {change.after:.0%}",
                format_estimate(change.gain, change.gain_interval, "+"),
                "{:,} and {:,}".format(*change.steps),
            )
            for change in self.changes[:_MAX_PRINTED_CHANGES]
        ]
        headings = (self.columns, "traffic", "action", "its new share", "gain a decision", "rows of each")
        yield format_columns(headings, *rows)
