"""Put an improvement into the user's names and sign."""

from collections.abc import Sequence
from typing import Any

from tiderl.offline.diagnostics import collect_markov_warnings, describe_response
from tiderl.offline.evaluation import DoublyRobustEvaluator
from tiderl.offline.fitting import LabeledRows
from tiderl.offline.improvement import Improvement
from tiderl.offline.presentation.findings import Findings
from tiderl.offline.response import format_effects


def build_findings(
    improvement: Improvement,
    evaluator: DoublyRobustEvaluator,
    log: LabeledRows,
    warnings: Sequence[str],
    old_data_weight: float,
    **fields: Any,
) -> Findings:
    """`fields` are those of `Findings` that depend on the learner or on the weekly state."""
    value, lift, immediate_lift = improvement.forecast
    estimate = improvement.estimate
    response = improvement.forecaster.response
    actions = log.spaces.actions
    effects = None
    if response is not None:
        effects = response.summarize_effects(improvement.forecaster.sum_weights(estimate), actions, log.is_cost)
    return Findings(
        advice=improvement.advice,
        start_share=improvement.start_share,
        lift=lift.mean,
        lift_interval=lift.interval,
        immediate_lift=immediate_lift.mean,
        immediate_lift_interval=immediate_lift.interval,
        estimated_value=value.to_log_sign(log.is_cost).mean,
        value_interval=value.to_log_sign(log.is_cost).interval,
        baseline_value=value.add_independent(-lift.mean).to_log_sign(log.is_cost).mean,
        costs=log.is_cost,
        step=improvement.mixture.step,
        exploration=improvement.explored_share,
        too_rough=improvement.is_baseline_uncertain,
        propensity_source="logged" if evaluator.problem.has_propensities else "estimated",
        support=estimate.score.support,
        effective_sample_size=estimate.effective_sample_size,
        responds=old_data_weight < 1 or (response is not None and (response.has_changed or response.is_responding)),
        response=describe_response(improvement.forecaster, old_data_weight),
        anticipated=effects,
        notes=[format_effects(effects, log.is_cost)] if effects and effects["found"] else [],
        warnings=[*collect_markov_warnings(estimate), *warnings],
        **fields,
    )
