"""The lift that the holdout measures, beside what the releases that ran had promised."""

import numpy as np

from tiderl.offline.evaluation import DoublyRobustEvaluator
from tiderl.offline.holdout import HoldoutResult, measure_holdout, sum_holdout_rows
from tiderl.offline.improvement import Improvement
from tiderl.performative.weekly.state import RetrainerState

PROMISE_KEY = "lift_per_decision"


def compute_promise(improvement: Improvement, evaluator: DoublyRobustEvaluator) -> list[float]:
    """Return the lift per decision and its interval. Both groups share one world, so it is the immediate lift."""
    lift = improvement.forecast.immediate_lift
    return [value / evaluator.horizon for value in (lift.mean, *lift.interval)]


def measure_logged_holdout(state: RetrainerState, evaluator: DoublyRobustEvaluator) -> HoldoutResult | None:
    """Return None unless the evaluator's rows have a holdout."""
    history, rows, scorer = state.history, evaluator.problem.rows, evaluator.scorer
    if not (rows.holdout == 1).any():
        return None
    has_next_value = rows.terminated | (rows.successor >= 0 if rows.feature_names else ~rows.censored)
    residuals = scorer.baseline_advantages + has_next_value * (scorer.baseline_score.td_errors + scorer.period_effects)
    entry_count = len(history.entries)
    keys = rows.cluster_key[rows.cluster]
    sums = sum_holdout_rows(keys, rows.deployment, rows.reward, rows.holdout, residuals, entry_count)
    promises = np.full((entry_count, 3), np.nan)
    for release in state.releases:
        first_entry = release.deployment_count - history.count_deployments_through(0) + 1
        promises[first_entry:] = release.metrics.get(PROMISE_KEY, np.nan)
    labels = [entry.deployment.label or str(number) for number, entry in enumerate(history.entries, 1)]
    return measure_holdout(sums, labels, promises)
