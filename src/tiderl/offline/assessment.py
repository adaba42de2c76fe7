"""What a given policy would earn, by a log."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
lazy from matplotlib.axes import Axes

from tiderl._base.blas import limit_blas_threads
from tiderl._base.errors import InputError, format_names
from tiderl._base.results import Result
from tiderl.data.logged.history import DeploymentHistory
from tiderl.offline import hyperparameters
from tiderl.offline.contexts import DecisionContexts
from tiderl.offline.diagnostics import collect_baseline_warnings, collect_markov_warnings, describe_response
from tiderl.offline.estimates import ScalarEstimate
from tiderl.offline.fitting import LabeledRows, build_row_evaluator, fit_tabular
from tiderl.offline.forecast import Forecaster
from tiderl.offline.formatting import format_estimate, format_label, format_lift_and_value, format_paragraphs
from tiderl.offline.limits import ActionLimits
from tiderl.offline.presentation.findings import ASSUMPTION
from tiderl.offline.presentation.gains import plot_gains
from tiderl.offline.problem import OfflineProblem
from tiderl.offline.rules import ActionTable
lazy from tiderl.offline.features.learner import FeatureValueModel

_UNKNOWN = ScalarEstimate(math.nan, math.inf)


@dataclass(frozen=True, eq=False, repr=False)
class Assessment(Result):
    """An off-policy evaluation. If `support` is below 90%, its figures are NaN and its intervals are infinite.

    Attributes:
        value: The expected discounted return from the states in which the log's episodes start.
        value_interval: Its 95% confidence interval.
        lift: The gain over the baseline, once the world has adapted. For costs that is the saving.
        lift_interval: It holds for a policy that was not chosen on this log.
        baseline_value: The baseline's value.
        support: The share of the policy's discounted steps that take an action which the log shows in that state.
        unsupported: The other (state, action) pairs, those with the most traffic first.
        immediate_lift: The lift before the world adapts to the policy. With one deployment it equals `lift`.
        immediate_lift_interval: Its confidence interval.
        effective_sample_size: `(Σw)² / Σw²` of the importance weights.
        propensity_source: "logged" or "estimated".
        transitions: How many the figures rest on.
        response: Whether the world has moved between the log's deployments, in a sentence.
        warnings: What the log itself says against trusting the figures.
        costs: Whether values are costs.
    """

    value: float
    value_interval: tuple[float, float]
    lift: float
    lift_interval: tuple[float, float]
    baseline_value: float
    support: float
    unsupported: list[tuple[str, str]]
    immediate_lift: float
    immediate_lift_interval: tuple[float, float]
    effective_sample_size: float
    propensity_source: str
    transitions: int
    response: str
    warnings: list[str]
    costs: bool

    def __repr__(self) -> str:
        if math.isnan(self.value):
            return f"Assessment(no estimate, support {self.support:.0%})"
        value = f"{'cost' if self.costs else 'value'} {format_estimate(self.value, self.value_interval)}"
        return f"Assessment({value}, lift {format_estimate(self.lift, self.lift_interval)}, support {self.support:.0%})"

    def summary(self) -> str:
        return format_paragraphs(
            [*self._format_estimates(), *self._format_unsupported()], [*self.warnings, self.response, ASSUMPTION]
        )

    def plot(self, axes: Axes | None = None) -> Axes:
        """Return the lift and its interval."""
        if math.isnan(self.value):
            raise InputError("there is nothing to plot, since the log supports too little of this policy.")
        return plot_gains(axes, {"this policy": (self.lift, self.lift_interval)}, self.costs, "over the baseline")

    def _format_estimates(self) -> Iterator[str]:
        if math.isnan(self.value):
            supported = f"the log supports {math.floor(100 * self.support)}% of this policy's traffic"
            yield f"No estimate: {supported}, and one needs {hyperparameters.DEFAULTS.min_support:.0%}."
            return
        low, high = self.lift_interval
        relation = "better than" if low > 0 else "worse than" if high < 0 else "not clearly better or worse than"
        yield f"This policy is {relation} the baseline, by {self.transitions:,} transitions."
        yield from format_lift_and_value(
            self.lift, self.lift_interval, self.value, self.value_interval, self.baseline_value, self.costs
        )
        yield f"The log supports {math.floor(1000 * self.support + 1e-6) / 10:g}% of its traffic."
        sample_size = f"{self.effective_sample_size:,.0f}"
        yield f"With {self.propensity_source} propensities, the effective sample size is {sample_size}."

    def _format_unsupported(self) -> Iterator[str]:
        if self.unsupported:
            pairs = [f"{format_label(action)} in {format_label(state)}" for state, action in self.unsupported]
            yield f"There are no data for {format_names(pairs, 4)}. Deploy the policy on a small share to get some."


@limit_blas_threads()
def assess_policy(
    history: DeploymentHistory, policy: Any, discount: float, given_baseline: Any, limits: ActionLimits
) -> Assessment:
    """Evaluate a policy that was not chosen on these data. By default the baseline is the logging policy.

    `policy` and `given_baseline` are rules that `LabeledRows.evaluate_rule` takes.
    The forbidden actions of `limits` apply to `policy`.
    """
    if not history.usable_entry_count:
        raise InputError("no transition is complete, since each episode waits for its next row.")
    policy_table, baseline_table = (
        rule if isinstance(rule, ActionTable) else None for rule in (policy, given_baseline)
    )
    log = LabeledRows.from_history(history, len(history.entries), [policy_table, baseline_table])
    spaces = log.spaces
    problem = OfflineProblem.from_rows(log.rows, discount)
    baseline = log.estimate_baseline(problem, baseline_table)
    target = baseline.policy if policy_table is None else policy_table.to_probabilities(log.labels)
    uncovered = np.flatnonzero(~target.any(axis=1) & problem.pair_counts.any(axis=1))
    if len(uncovered):
        states = [format_label(spaces.observations[state]) for state in uncovered]
        raise InputError(f"the policy has no rule for the log's states {format_names(states)}.")
    target = np.where(target.any(axis=1, keepdims=True), target, baseline.policy)

    old_data_weight = 1.0
    if log.rows.feature_names:
        target = log.evaluate_rule("policy", policy)
    if limits.forbidden:
        contexts = DecisionContexts.from_log(log.rows, spaces, limits, bool(log.rows.feature_names))
        target = contexts.apply_masks(target, problem.pair_counts.sum(axis=0))
    if log.rows.feature_names:
        given = None if given_baseline is None else log.evaluate_rule("baseline", given_baseline)
        values = FeatureValueModel(problem, spaces)
        values.refine_basis(np.broadcast_to(target, (problem.fold_count, *target.shape)))
        evaluator = build_row_evaluator(values, np.arange(len(target)), given)
        occupancy = np.zeros(log.rows.shape)
        np.add.at(occupancy, log.rows.state, target * (values.behavior == 0))
    else:
        learner, evaluator = fit_tabular(problem, baseline, log.column_codes, target=target)
        old_data_weight = learner.old_data_weight
        occupancy = learner.fit.model.evaluate_policy(target, learner.start).state_occupancy[:, None] * target
        occupancy[learner.empirical.visits > 0] = 0
    estimate = evaluator.evaluate_policy(np.broadcast_to(target, (problem.fold_count, *target.shape)))
    forecaster = Forecaster(evaluator, estimate)
    forecast = forecaster.forecast_policy(estimate)
    is_supported = estimate.score.support >= problem.hyperparameters.min_support
    value, lift, immediate_lift = forecast if is_supported else [_UNKNOWN] * 3

    unsupported = sorted(np.argwhere(occupancy > 1e-9).tolist(), key=lambda pair: -occupancy[*pair])
    return Assessment(
        value=value.to_log_sign(log.is_cost).mean,
        value_interval=value.to_log_sign(log.is_cost).interval,
        lift=lift.mean,
        lift_interval=lift.interval,
        baseline_value=forecast.value.add_independent(-forecast.lift.mean).to_log_sign(log.is_cost).mean,
        support=estimate.score.support,
        unsupported=[(spaces.observations[state], spaces.actions[action]) for state, action in unsupported],
        immediate_lift=immediate_lift.mean,
        immediate_lift_interval=immediate_lift.interval,
        effective_sample_size=estimate.effective_sample_size,
        propensity_source="logged" if problem.has_propensities else "estimated",
        transitions=sum(entry.transition_count for entry in history.entries),
        response=describe_response(forecaster, old_data_weight),
        warnings=[*collect_markov_warnings(estimate), *collect_baseline_warnings(problem, baseline, spaces)],
        costs=log.is_cost,
    )
