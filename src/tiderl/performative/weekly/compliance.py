"""Did the live system follow the last policy, or keep its own rule?"""

from collections.abc import Iterator

import numpy as np

from tiderl._base.arrays import Array
from tiderl._base.errors import format_names
from tiderl.offline.fitting import LabeledRows
from tiderl.offline.formatting import format_percent
from tiderl.performative.weekly.state import PolicyRelease, RetrainerState

_IMPOSSIBLE_ACTION_PROBABILITY = 1e-3  # in the likelihood of a policy
_MIN_LOG_LIKELIHOOD_RATIO = 3.0
_MAX_DEVIATING_FRACTION = 0.05  # of the rows, beyond chance
_MIN_EXPECTED_ROWS = 20  # of an action, before its absence is reported


def count_baseline_entries(state: RetrainerState, log: LabeledRows) -> int:
    """Count the first entries whose actions the user's own rule chose.

    Once our estimate of that rule is deployed, further rows only repeat the estimate's errors. So the count grows only
    while each new log fits the action shares of the earlier ones clearly better than the policy that was issued for it.
    """
    entry_count = len(state.history.entries)
    release = _find_previous_release(state)
    if release is None:
        return entry_count
    count: int = release.metrics.get("own", state.records[0].release.deployment_count)
    if count < release.deployment_count:
        return count
    policy = release.get_table("policy", log.labels)
    old = _count_actions(log, log.rows.deployment < count)
    new = _count_actions(log, log.rows.deployment >= count) * policy.any(axis=1, keepdims=True)
    smoothed = old + old.sum(axis=0) / old.sum()
    likelihoods = [
        np.vdot(new, np.log(each + _IMPOSSIBLE_ACTION_PROBABILITY))
        for each in (smoothed / smoothed.sum(axis=1, keepdims=True), policy)
    ]
    return entry_count if likelihoods[0] - likelihoods[1] > _MIN_LOG_LIKELIHOOD_RATIO else count


def check_policy_compliance(state: RetrainerState, log: LabeledRows) -> Iterator[str]:
    """Yield warnings if the newest deployment's actions are far from the policy that was to be deployed for it."""
    release = _find_previous_release(state)
    if release is None or release.metrics.get("keep", True):
        return
    policy = release.get_table("policy", log.labels)
    counts = _count_actions(log, log.rows.deployment == log.rows.deployment.max()) * policy.any(axis=1, keepdims=True)
    expected = counts.sum(axis=1, keepdims=True) * policy
    row_count = max(counts.sum(), 1)
    deviation = np.abs(counts - expected).sum() / 2
    if deviation > np.sqrt(expected * (1 - policy).clip(0)).sum() + _MAX_DEVIATING_FRACTION * row_count:
        yield (
            f"The newest log does not follow the last policy: about {format_percent(deviation / row_count)} of its "
            "actions differ. The figures hold only if actions are drawn at random."
        )
    missing = np.flatnonzero((expected.sum(axis=0) > _MIN_EXPECTED_ROWS) & ~counts.any(axis=0))
    if len(missing):
        yield (
            f"No row of the newest log takes {format_names([log.spaces.actions[action] for action in missing])}, "
            "though the last policy did. If an action has been withdrawn, close it with --forbidden."
        )


def _find_previous_release(state: RetrainerState) -> PolicyRelease | None:
    """Return the last release from before the newest deployment."""
    releases = reversed(state.releases)
    return next((each for each in releases if each.deployment_count < state.history.deployment_count), None)


def _count_actions(log: LabeledRows, is_selected: Array) -> Array:
    rows = log.rows.state[is_selected].astype(np.intp) * log.labels.shape[1] + log.rows.action[is_selected]
    return np.bincount(rows, log.rows.weight[is_selected], np.prod(log.labels.shape)).reshape(log.labels.shape)
