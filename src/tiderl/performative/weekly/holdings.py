"""The description of a state, for `tiderl info` and `undo`."""

from dataclasses import dataclass
from typing import Any

from tiderl._base.errors import format_names
from tiderl._base.files import FilePath, prefix_errors
from tiderl._base.layout import format_columns
from tiderl._base.results import Result
from tiderl.data.logged.entry import HistoryEntry
from tiderl.performative.weekly import files
from tiderl.performative.weekly.state import RetrainerState

_MAX_LINES = 30


@dataclass(frozen=True, eq=False, repr=False)
class Holdings(Result):
    """The contents of a retrainer's state.

    Attributes:
        held: For each deployment, oldest first: its `label`, `rows`, `transitions`, and mean reward or cost.
        open_episodes: The number that a later log may continue.
        updates: For each update, the number of deployments then, and its estimates.
        columns: The headings that it stores, by role.
        stopped: What it means that an episode's rows stop early, if that was given.
        bins: The inner edges of the columns that are binned.
    """

    settings: dict[str, Any]
    deployments: int
    transitions: int
    states: int
    actions: int
    open_episodes: int
    columns: dict[str, list[str]]
    stopped: str | None
    bins: dict[str, list[float]]
    held: list[dict[str, Any]]
    updates: list[dict[str, Any]]

    def __repr__(self) -> str:
        sizes = f"{self.states:,} states, {self.actions:,} actions, {self.open_episodes:,} open episodes"
        return f"Holdings({self.deployments:,} deployments, {self.transitions:,} transitions, {sizes})"

    def summary(self) -> str:
        scalars = {name: value for name, value in self.settings.items() if isinstance(value, str | int | float)}
        lines = [repr(self), "Settings: " + ", ".join(f"{name} {value}" for name, value in scalars.items()) + "."]
        lines += [
            f"The {role} is read from {format_names(names) or 'no column'}." for role, names in self.columns.items()
        ]
        lines += [
            f"The bins of {column} meet at {', '.join(f'{edge:g}' for edge in edges)}."
            for column, edges in self.bins.items()
        ]
        if self.stopped is not None:
            lines.append(f"An episode whose rows stop early counts as {self.stopped}.")
        if self.held:
            headings = ("deployment", *(name.replace("_", " ") for name in list(self.held[0])[1:]))
            rows = [(entry["label"] or "(no label)", *list(entry.values())[1:]) for entry in self.held]
            if len(rows) > _MAX_LINES:
                rows[3 : -_MAX_LINES + 3] = [(f"... {len(rows) - _MAX_LINES:,} more", "", "", "")]
            lines += ["", format_columns(headings, *rows)]
        return "\n".join(lines)


def describe_state(settings: dict[str, Any], state: RetrainerState) -> Holdings:
    history = state.history
    return Holdings(
        settings=dict(settings),
        deployments=history.deployment_count,
        transitions=sum(entry.transition_count for entry in history.entries),
        states=history.shape[0],
        actions=history.shape[1],
        open_episodes=history.open_episode_count,
        columns={role: list(headings) for role, headings in history.schema.columns.items()},
        stopped=history.schema.stopped,
        bins={column: list(edges) for column, edges in history.schema.bins.items()},
        held=[_describe_entry(entry, state) for entry in history.entries],
        updates=[
            {"deployments": record.release.deployment_count, **record.release.metrics} for record in state.records
        ],
    )


def _describe_entry(entry: HistoryEntry, state: RetrainerState) -> dict[str, Any]:
    deployment = entry.deployment
    label = deployment.label
    if deployment.is_version_1 and state.version_1 is not None:
        label = f"{deployment.count:,} from version 1 {format_names(state.version_1.digests, 3)}".strip()
    mean = (
        {"mean_cost": -deployment.mean_reward}
        if state.history.schema.costs
        else {"mean_reward": deployment.mean_reward}
    )
    return {"label": label, "rows": deployment.row_count, "transitions": entry.transition_count, **mean}


def read_holdings(path: FilePath) -> Holdings:
    """Describe a state file. Unlike loading it, this needs none of the user's own schedules or solvers."""
    stored = files.load_state(path)
    with prefix_errors(path):
        return describe_state(stored.settings, stored.state)
