"""Add a parsed log to a state, and decide which retrainings are due."""

from typing import NamedTuple

from tiderl.core.learner import Schedule
from tiderl.data.log import ParsedLog
from tiderl.data.logged.history import DeploymentHistory
from tiderl.data.logged.intake import Intake, add_deployments
from tiderl.performative.round_buffer import is_due
from tiderl.performative.weekly.state import RetrainerState
from tiderl.performative.weekly.version_1 import split_off_version_1

_NO_LABEL = "(no label)"


class IngestResult(NamedTuple):
    """The outcome of adding a log.

    Attributes:
        state: The state with the log's data, but without a record of this update.
        skipped: The labels of the deployments that were stored already.
        replaced: The labels of the deployments that it corrected.
        new_actions: The actions that no earlier log had, if there was one.
        transitions: The number that the log holds or completes.
        episodes: The number that start in the log.
    """

    intake: Intake
    state: RetrainerState
    skipped: list[str]
    replaced: list[str]
    new_actions: list[str]
    transitions: int
    episodes: int


def ingest_log(
    state: RetrainerState, parsed: ParsedLog, *, replace: bool = False, accept: bool = False
) -> IngestResult:
    """Validate and link a log. `state.record_update(result.intake, release, settings)` is the next state."""
    before = state.history
    offered, version_1_labels = split_off_version_1(parsed, state)
    intake = add_deployments(before, offered, parsed.schema, replace=replace, accept=accept)
    history = intake.history
    history.require_explained_stops()
    log_keys = {deployment.key for deployment in (*intake.added, *intake.skipped)}
    touched_keys = log_keys | {deployment.key for deployment in intake.replaced}
    other_count = sum(entry.transition_count for entry in before.entries if entry.deployment.key not in touched_keys)
    known_actions = set(before.labels.actions)
    actions = zip(history.labels.actions, history.spaces.actions, strict=True)
    return IngestResult(
        intake=intake._replace(permissions=parsed.permissions),
        state=state.replace_fields(history=history),
        skipped=version_1_labels + [deployment.label or _NO_LABEL for deployment in intake.skipped],
        replaced=[deployment.label or _NO_LABEL for deployment in intake.replaced],
        new_actions=[name for label, name in actions if known_actions and label not in known_actions],
        transitions=max(sum(entry.transition_count for entry in history.entries) - other_count, 0),
        episodes=sum(entry.start_count for entry in history.entries if entry.deployment.key in log_keys),
    )


def list_due_retrainings(
    schedule: Schedule, before: DeploymentHistory, after: DeploymentHistory, force: bool
) -> list[int]:
    """List the entry counts of `after` at which to retrain, in increasing order.

    A deployment with only open episodes is due once the next one completes them. If a correction or a late arrival has
    changed the data of an earlier retraining, that one is repeated.
    """
    pairs = enumerate(zip(before.deployments, after.deployments, strict=False))
    # A changed deployment also changes the transitions of the one before it.
    unchanged_count = min(
        [before.usable_entry_count, *(max(index - 1, 0) for index, (old, new) in pairs if old is not new)]
    )
    if before.schema.stopped != after.schema.stopped:
        unchanged_count = 0
    usable_count = after.usable_entry_count
    due = [
        index + 1
        for index in range(unchanged_count, usable_count)
        if is_due(schedule, after.count_deployments_through(index))
        and any(entry.transition_count for entry in after.entries[: index + 1])
    ]
    if force and usable_count and usable_count not in due:
        due.append(usable_count)
    return due
