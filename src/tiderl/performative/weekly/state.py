"""Everything that a live retrainer stores, as an immutable value that each update replaces."""

from typing import Any

import msgspec
import numpy as np

from tiderl._base.arrays import Array
from tiderl._base.errors import InputError
from tiderl.data.logged.deployment import Deployment
from tiderl.data.logged.history import DeploymentHistory
from tiderl.data.logged.intake import Intake
from tiderl.data.logged.labels import LabelSet, LogSchema
from tiderl.data.logged.packing import PackedArrays, decode_json_array, encode_json_array

Settings = dict[str, Any]


class PolicyRelease(msgspec.Struct, frozen=True):
    """What an update published.

    Attributes:
        deployment_count: The number of deployments at that time.
        tables: The `labels`, the `policy` as `[state, action]`, and any arrays that the solver needs next time.
        metrics: Its estimates, as JSON values.
    """

    deployment_count: int
    tables: PackedArrays
    metrics: dict[str, Any]

    @staticmethod
    def from_history(history: DeploymentHistory, metrics: dict[str, Any], **tables: Array) -> PolicyRelease:
        """`tables` use the label indices of `history`."""
        arrays = PackedArrays({"labels": encode_json_array(history.labels), **tables})
        return PolicyRelease(history.deployment_count, arrays, metrics)

    @property
    def labels(self) -> LabelSet:
        return decode_json_array(self.tables.arrays["labels"], LabelSet)

    def get_table(self, name: str, labels: LabelSet) -> Array:
        """Return a `[state, action]` table indexed by `labels`, with 0 for those that were unknown at the time."""
        table = np.zeros((labels.shape[0] + 1, labels.shape[1] + 1))  # Index −1 takes the labels that are gone.
        table[np.ix_(*labels.find_indices(self.labels))] = self.tables.arrays[name]
        return table[:-1, :-1].copy()


class UpdateRecord(msgspec.Struct, frozen=True):
    """One change of data or settings, with what is needed to undo it.

    Attributes:
        added: The `key` of each deployment that it added.
        replaced: The deployments that it removed, by their entry indices at the time.
        previous_schema: How logs were read before it.
        settings: Those in force after it, or None if they did not change.
    """

    release: PolicyRelease
    added: tuple[str, ...] = ()
    replaced: dict[int, Deployment] = {}
    previous_schema: LogSchema = LogSchema()
    settings: Settings | None = None


class Version1Data(msgspec.Struct, frozen=True):
    """What a version 1 state held beside the sums that are now the history's first entry.

    Attributes:
        digests: Of its deployments, by label.
        spellings: Its names for the states and the actions, in the order of that entry's labels.
        rounds: The statistics of its last deployments, as far as its schedule had kept them apart.
    """

    digests: dict[str, str]
    spellings: tuple[tuple[str, ...], tuple[str, ...]]
    rounds: tuple[PackedArrays, ...]


class RetrainerState(msgspec.Struct, frozen=True):
    """The deployments, and a record of each update, oldest first.

    Attributes:
        permissions: The permission bits shared by the logs that were read since it was loaded. They are not stored.
    """

    history: DeploymentHistory = msgspec.field(default_factory=DeploymentHistory)
    records: tuple[UpdateRecord, ...] = ()
    version_1: Version1Data | None = None
    permissions: int = 0o777

    @property
    def latest_release(self) -> PolicyRelease | None:
        return self.records[-1].release if self.records else None

    @property
    def releases(self) -> list[PolicyRelease]:
        """The last release for each deployment count. A change of settings alone supersedes the one before it."""
        return list({record.release.deployment_count: record.release for record in self.records}.values())

    @property
    def recorded_settings(self) -> Settings | None:
        return next((record.settings for record in reversed(self.records) if record.settings is not None), None)

    def replace_fields(self, **fields: Any) -> RetrainerState:
        return msgspec.structs.replace(self, **fields)

    def record_update(self, intake: Intake, release: PolicyRelease, settings: Settings) -> RetrainerState:
        """Return the state after an update. One that changes neither data nor settings gets no record of its own."""
        before = self.history
        # Raw columns are thinned one update late, so that undoing this update restores the sample exactly.
        history = intake.history.compact_storage(before.column_fraction)
        changed_settings = self._find_changed_settings(settings)
        has_new_options = (before.schema.columns, before.schema.stopped) != (
            history.schema.columns,
            history.schema.stopped,
        )
        if self.records and not (intake.added or changed_settings or has_new_options):
            records = (*self.records[:-1], msgspec.structs.replace(self.records[-1], release=release))
        else:
            removed = {deployment.key for deployment in intake.replaced}
            replaced = {index: one for index, one in enumerate(before.deployments) if one.key in removed}
            added = tuple(deployment.key for deployment in intake.added)
            records = (*self.records, UpdateRecord(release, added, replaced, before.schema, changed_settings))
        return self.replace_fields(history=history, records=records, permissions=self.permissions & intake.permissions)

    def record_settings(self, settings: Settings) -> RetrainerState:
        """Record a change of settings without an update, so that undoing it removes no data."""
        changed_settings = self._find_changed_settings(settings)
        if not self.records or changed_settings is None:
            return self
        if self.recorded_settings is None:  # Versions 1 and 2 recorded none.
            records = (msgspec.structs.replace(self.records[0], settings=changed_settings), *self.records[1:])
        else:
            records = (
                *self.records,
                UpdateRecord(self.records[-1].release, (), {}, self.history.schema, changed_settings),
            )
        return self.replace_fields(records=records)

    def undo_update(self, settings: Settings) -> tuple[RetrainerState, Settings]:
        """Return the state and the settings before the last change of data or of `settings`."""
        state = self.record_settings(settings)
        if not state.records:
            raise InputError("there is no update to undo.")
        if state.version_1 is not None and len(state.records) == 1:
            raise InputError("what is left came from a version 1 state as one block, and cannot be undone.")
        last = state.records[-1]
        deployments = [deployment for deployment in state.history.deployments if deployment.key not in last.added]
        for index, deployment in sorted(last.replaced.items()):
            deployments.insert(index, deployment)
        history = state.history.with_deployments(deployments, last.previous_schema)
        history = history.compact_storage(1.0)
        state = state.replace_fields(history=history, records=state.records[:-1])
        return state, dict(state.recorded_settings or settings)

    def _find_changed_settings(self, settings: Settings) -> Settings | None:
        """Return `settings` as a file would give them back, or None if they are the recorded ones."""
        stored = msgspec.json.decode(msgspec.json.encode(settings, enc_hook=np.generic.item))
        return None if stored == self.recorded_settings else stored
