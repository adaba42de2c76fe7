"""A log of steps, once it has been read."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tiderl._base.arrays import INDEX, Array
from tiderl._base.errors import InputError
from tiderl._jit.decorators import tiered_kernel
from tiderl.core.model.spaces import Names, Spaces
from tiderl.data.grouping import argsort_keys
from tiderl.data.logged.columnar import concatenate_rows, make_constant, take_rows
from tiderl.data.logged.deployment import Deployment
from tiderl.data.logged.history import DeploymentHistory
from tiderl.data.logged.labels import LabelSet, LogSchema
from tiderl.data.logged.rows import CONTINUES, TERMINATED, RawRows

CHAINED_MESSAGE = "it has no column episode or next_state, so each row leads to the next"


class ParsedLog(NamedTuple):
    """The deployments of one source, before they are linked.

    Attributes:
        deployments: Oldest first.
        labels: The labels that `raw_rows` index.
        raw_rows: The decoded rows by deployment label, from which version 1 computed its digests.
        permissions: The permission bits that all of the source's files share.
    """

    schema: LogSchema
    deployments: list[Deployment]
    labels: LabelSet
    raw_rows: dict[str | None, RawRows]
    permissions: int = 0o777

    def build_history(self) -> DeploymentHistory:
        return DeploymentHistory().with_deployments(self.deployments, self.schema)


@dataclass(frozen=True, eq=False, repr=False)
class Log:
    """Transitions in chronological order, episode by episode. `tiderl.read_log` returns one.

    The arrays from `state` to `deployment` have an entry for each transition.

    Attributes:
        spaces: The names of the actions and of the states, which serve as observations.
        reward: The negated cost, if the log holds `costs`.
        step: The index within an unbroken run of steps: 0 at an episode's start, and after a gap.
        deployment: The index into `deployments`.
        deployments: The labels of the deployments in order, or none if the log has no such column.
        starts: The number of episodes that start in each state, as `[deployment, state]`.
        unused_rows: The number of rows that give no transition, since their next state is unknown.
        chained: Whether it has neither episodes nor next states, so that each row was linked to the next.
        reading: The parsed deployments, which `Retrainer.update` takes.
    """

    spaces: Spaces
    state: Array
    action: Array
    reward: Array
    next_state: Array
    ends: Array
    step: Array
    deployment: Array
    deployments: Names
    starts: Array
    unused_rows: int
    chained: bool
    reading: ParsedLog

    @property
    def costs(self) -> bool:
        """Whether the log has a column of costs instead of rewards."""
        return self.reading.schema.costs

    @property
    def episodes(self) -> int:
        """The number of episodes."""
        return int(np.sum(self.starts))

    def require_transitions(self) -> None:
        """Refuse a log that has only open episodes. Only a retrainer, which will see them continue, can use one."""
        if not len(self):
            raise InputError("the log holds no transition: its episodes have one row each, and no next state.")

    def __len__(self) -> int:
        return len(self.state)

    def __repr__(self) -> str:
        sizes = f"{len(self.spaces.observations):,} states, {len(self.spaces.actions):,} actions"
        unused = f"; {self.unused_rows:,} rows have no next state" if self.unused_rows else ""
        chained = f"; {CHAINED_MESSAGE}" if self.chained else ""
        return f"Log({len(self):,} transitions, {self.episodes:,} episodes, {sizes}{unused}{chained})"


class _LogRows(NamedTuple):
    episode: Array
    deployment: Array
    state: Array
    action: Array
    reward: Array
    next_state: Array
    flags: Array
    is_transition: Array


def build_log(parsed: ParsedLog) -> Log:
    """Link the deployments, and list each episode's transitions across them."""
    history = parsed.build_history()
    parts = []
    for index, entry in enumerate(history.entries):
        part, weights = entry.complete_rows()
        deployment = make_constant(index, len(weights), np.int32)
        columns = (part.state, part.action, part.reward, part.next_state, part.flags)
        parts.append(_LogRows(part.episode, deployment, *columns, weights.astype(bool, copy=False)))
    rows = concatenate_rows(parts)
    if len(parts) > 1 and parsed.deployments[0].has_segments:
        rows = take_rows(rows, argsort_keys(rows.episode))
    steps = np.empty(np.count_nonzero(rows.is_transition), INDEX)
    _count_steps(
        np.require(rows.flags, requirements=["C", "W"]), np.require(rows.is_transition, requirements=["C", "W"]), steps
    )
    if len(steps) < len(rows.state):
        rows = take_rows(rows._replace(episode=make_constant(0, len(rows.state))), rows.is_transition)
    return Log(
        spaces=history.spaces,
        state=np.ascontiguousarray(rows.state).view(INDEX),
        action=np.ascontiguousarray(rows.action).view(INDEX),
        reward=rows.reward,
        next_state=np.ascontiguousarray(rows.next_state).view(INDEX),
        ends=(rows.flags & TERMINATED).view(bool),
        step=steps,
        deployment=rows.deployment.copy() if len(parts) > 1 else np.zeros(len(steps), np.int32),
        deployments=tuple(deployment.label for deployment in parsed.deployments if deployment.label is not None),
        starts=np.array([entry.count_starts(history.shape[0]) for entry in history.entries]),
        unused_rows=sum(deployment.row_count for deployment in parsed.deployments) - len(rows.state),
        chained=parsed.schema.chained,
        reading=parsed,
    )


@tiered_kernel
def _count_steps(flags: Array, is_transition: Array, steps: Array) -> None:
    """Write the index of each transition within its unbroken run to `steps`."""
    count = step = 0
    for i in range(len(flags)):
        if is_transition[i]:
            steps[count] = step
            count += 1
            step += 1
        if not flags[i] & CONTINUES:
            step = 0
