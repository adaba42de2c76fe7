"""Sentences on what the log itself says against the figures, and on how the world has changed."""

from collections.abc import Iterator

import numpy as np

from tiderl._base.errors import format_names
from tiderl.core.model.spaces import Spaces
from tiderl.offline.evaluation import PolicyEstimate
from tiderl.offline.forecast import Forecaster
from tiderl.offline.formatting import format_label, format_percent
from tiderl.offline.problem import OfflineProblem
from tiderl.offline.tabular.baseline import Baseline

_MIN_EXPECTED_ROWS = 10  # of an action, before its absence is reported


def collect_markov_warnings(estimate: PolicyEstimate) -> Iterator[str]:
    """Yield a warning if the episodes' returns have corrected the figures."""
    if estimate.violates_markov:
        yield (
            "The state is not enough: the episodes' own returns contradict a Markov model, so the figures follow the "
            "returns. If what is missing also drove the logged actions, they are still biased, unless the log has "
            "propensities. Add the columns that were known when the action was chosen."
        )


def collect_baseline_warnings(problem: OfflineProblem, baseline: Baseline, spaces: Spaces) -> Iterator[str]:
    """Yield a warning for each way in which a given baseline does not fit the log."""
    visits = problem.pair_counts
    is_missing = (visits.sum(axis=1) @ baseline.policy > _MIN_EXPECTED_ROWS) & ~visits.any(axis=0)
    if is_missing.any():
        actions = format_names([spaces.actions[action] for action in np.flatnonzero(is_missing)])
        yield f"The baseline takes {actions}, which no log has shown."
    uncovered = np.flatnonzero(~baseline.is_given & visits.any(axis=1))
    if baseline.is_given.any() and len(uncovered):
        states = format_names([format_label(spaces.observations[state]) for state in uncovered], 4)
        yield f"The given baseline has no rule for {states}, so the log's own is taken there."


def describe_response(forecaster: Forecaster, old_data_weight: float = 1.0) -> str:
    """Say whether the world has changed between deployments, and what follows for the figures."""
    response = forecaster.response
    if forecaster.deployment_count < 2:
        return "One deployment cannot show whether the world responds."
    if response is None:
        return "These deployments cannot show whether the world responds: their differences may be the episodes' age."
    if response.is_responding:
        sentence = "The world has moved in step with the policy. The figures are those once it has adapted."
    elif response.has_changed or old_data_weight < 1:
        sentence = "The world has moved between deployments, but not in step with the policy. The figures are today's."
    else:
        return (
            "There is no clear sign that the world has moved between deployments. "
            "The figures allow for a response too small to see."
        )
    if old_data_weight < 1:
        sentence += f" Old data count for less: the oldest for {format_percent(old_data_weight)}."
    return sentence
