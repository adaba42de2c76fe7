"""Each update's estimates, beside what the deployments after it earned."""

from typing import Any

import numpy as np

from tiderl.offline.estimates import ScalarEstimate
from tiderl.offline.evaluation import DoublyRobustEvaluator
from tiderl.offline.presentation.findings import Forecast
from tiderl.performative.weekly.state import RetrainerState


def build_track_record(
    state: RetrainerState, evaluator: DoublyRobustEvaluator, metrics: dict[str, Any]
) -> list[Forecast]:
    """List the earlier updates, and last the one with `metrics`.

    A realized value is the baseline's, plus its horizon times the mean of `r + γ V(s') − V(s)` over the later rows
    (the performance difference lemma). Rows count whatever their action, so it also shows if another policy ran.
    """
    history = state.history
    scorer = evaluator.scorer
    rows = evaluator.problem.rows
    residuals = scorer.baseline_score.td_errors + scorer.period_effects + scorer.baseline_advantages
    weights = rows.transition_weight
    terms = (weights, weights * residuals, weights * (scorer.noise_variances + scorer.baseline_advantages**2))
    sums = np.array([np.bincount(rows.deployment, each, len(history.entries)) for each in terms])
    model_value = evaluator.problem.start_probabilities @ scorer.baseline_score.start_values

    updates = [(release.deployment_count, release.metrics) for release in state.releases]
    updates = [*(each for each in updates if each[0] < history.deployment_count), (history.deployment_count, metrics)]
    # Version 1 data are one entry for several deployments.
    entry_counts = [count - history.count_deployments_through(0) + 1 for count, _ in updates]
    forecasts = []
    for (number, promised), start, stop in zip(updates, entry_counts, [*entry_counts[1:], 0], strict=True):
        if "lift" not in promised:
            continue
        count, total, variance = sums[:, start:stop].sum(axis=1).tolist()
        realized = None
        if count:
            realized = ScalarEstimate(
                float(model_value + evaluator.horizon * total / count), evaluator.horizon * variance**0.5 / count
            ).to_log_sign(history.schema.costs)
        forecasts.append(
            Forecast(
                after=history.entries[start - 1].deployment.label or str(number),
                lift=promised["lift"],
                lift_interval=tuple(promised["lift_interval"]),
                value=promised["estimated_value"],
                value_interval=tuple(promised["value_interval"]),
                realised=realized and realized.mean,
                realised_interval=realized and realized.interval,
            )
        )
    return forecasts
