"""Migrate states of version 1, which hold one sum over their deployments, without folds, squares or open episodes."""

import hashlib
import unicodedata
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from tiderl._base.arrays import Array, convert_to_floats
from tiderl._base.errors import InputError, quote_name
from tiderl.core.model import table
from tiderl.core.model.validation import require_size
from tiderl.core.policy.distributions import normalize_weights
from tiderl.data.log import ParsedLog
from tiderl.data.logged.columnar import take_rows
from tiderl.data.logged.dates import NO_DATE, parse_date
from tiderl.data.logged.deployment import NO_SEGMENTS, Deployment, RewardSample, Summary, pack_content
from tiderl.data.logged.history import DeploymentHistory
from tiderl.data.logged.labels import Label, LabelSet, LogSchema, canonicalize_value
from tiderl.data.logged.packing import PackedArrays
from tiderl.data.logged.rows import MISSING, NO_ROWS, RawRows
from tiderl.data.sufficient_statistics import SufficientStatistics, sum_statistics
from tiderl.performative.weekly.state import PolicyRelease, RetrainerState, Settings, UpdateRecord, Version1Data


class _Version1Counts(msgspec.Struct):
    row: list[int]
    next_state: list[int]
    weight: list[float]
    reward: list[float]
    ends: list[bool]
    samples: int
    behavior: list[list[float]] | None


class _Version1File(msgspec.Struct, kw_only=True):
    settings: dict[str, Any]
    states: tuple[str, ...]
    actions: tuple[str, ...]
    deployments: int
    transitions: int
    digests: dict[str, str] = msgspec.field(name="taken")
    starts: list[float]
    occupancy: list[list[float]]
    preference: list[list[float]]
    evidence: list[_Version1Counts]


def migrate_version_1(content: bytes) -> tuple[Settings, RetrainerState]:
    """Return the settings, and a state whose first entry holds all of the file's data."""
    old = msgspec.json.decode(content, type=_Version1File)
    if old.deployments < 1:
        return old.settings, RetrainerState()
    shape = (len(old.states), len(old.actions))
    require_size(*shape)
    starts = convert_to_floats("starts", old.starts, shape[:1])
    if not old.evidence or not (starts >= 0).all() or not starts.any():
        raise InputError("its evidence is damaged: it is empty, or no episode starts.")
    parts = [_convert_counts(counts, shape, starts / len(old.evidence)) for counts in old.evidence]
    rounds = tuple(
        PackedArrays({**part.to_arrays(), "behavior": convert_to_floats("behavior", counts.behavior, shape)})
        for counts, part in zip(old.evidence, parts, strict=True)
        if counts.behavior is not None and old.settings.get("method") != "pooled"
    )
    labels = LabelSet(_convert_labels(old.states), _convert_labels(old.actions))
    statistics = sum_statistics(parts, old.deployments)
    cells = statistics.cells
    pair_counts = np.zeros((3, *shape), np.int32)
    pair_counts[1] = np.ceil(statistics.visits)
    summary = Summary(statistics, pair_counts, NO_SEGMENTS, RewardSample(NO_ROWS.state, NO_ROWS.action, NO_ROWS.reward))
    deployment = Deployment(
        label=None,
        digest="",
        row_count=sum(counts.samples for counts in old.evidence),
        mean_reward=float(cells.weight @ cells.reward / max(cells.weight.sum(), 1e-300)),
        span=None,
        content=pack_content(labels, NO_ROWS, summary),
        count=old.deployments,
        sample_fraction=0,
    )
    columns = {"state": labels.states, "action": labels.actions}
    text = tuple(role for role, names in columns.items() if any(canonicalize_value(name) != name for (name,) in names))
    schema = LogSchema(state_columns=("state",), action_columns=("action",), text=text)
    history = DeploymentHistory().with_deployments([deployment], schema)
    preference = convert_to_floats("preference", old.preference, shape)
    exploration = float(convert_to_floats("exploration", old.settings.get("exploration") or 0, ()))
    release = PolicyRelease.from_history(
        history,
        {"transitions": old.transitions},
        policy=(1 - exploration) * normalize_weights(preference, np.ones(shape, bool)) + exploration / shape[1],
        occupancy=convert_to_floats("occupancy", old.occupancy, shape),
        preference=preference,
    )
    version_1 = Version1Data(old.digests, (old.states, old.actions), rounds)
    return old.settings, RetrainerState(history, (UpdateRecord(release),), version_1)


def _convert_labels(names: Sequence[str]) -> tuple[Label, ...]:
    """Spell labels as the log reader does: in NFC, and a column of numbers canonically."""
    if len(set(names)) < len(names):
        raise InputError("its labels are damaged: one occurs twice.")
    normalized = [unicodedata.normalize("NFC", name) for name in names]
    names = normalized if len(set(normalized)) == len(names) else names
    values = [canonicalize_value(name) for name in names]
    as_values = None not in values and len(set(values)) == len(values)
    return tuple(((as_values and value) or name,) for name, value in zip(names, values, strict=True))


def _convert_counts(counts: _Version1Counts, shape: tuple[int, int], starts: Array) -> SufficientStatistics:
    row, target, weight, reward, ends = convert_to_floats("evidence", msgspec.structs.astuple(counts)[:5])
    if not ((row >= 0) & (row < shape[0] * shape[1]) & (target >= 0) & (target < shape[0]) & (weight >= 0)).all():
        raise InputError("its evidence is damaged: a state, an action or a weight is out of range.")
    outcomes = table.from_columns(shape[0] * shape[1], row, target, target, weight, reward, ends)
    return SufficientStatistics.from_table(outcomes, shape[1], starts)


def split_off_version_1(parsed: ParsedLog, state: RetrainerState) -> tuple[list[Deployment], list[str]]:
    """Return the deployments that a state's version 1 data do not include, and the labels of those that they do."""
    if state.version_1 is None:
        return parsed.deployments, []
    digests = {_normalize_label(label): digest for label, digest in state.version_1.digests.items()}
    label_indices = state.history.entries[0].deployment.labels.find_indices(parsed.labels)
    spellings = [
        [(*names, "")[index] for index in indices]
        for names, indices in zip(state.version_1.spellings, label_indices, strict=True)
    ]
    new = []
    included = []
    for deployment in parsed.deployments:
        digest = None if deployment.label is None else digests.get(_normalize_label(deployment.label))
        if deployment.label is None or digest is None:
            new.append(deployment)
            continue
        rows = parsed.raw_rows.get(deployment.label)
        # Version 1 knew fewer headings for the episode, so it may have read the log without any.
        readings = () if rows is None else (rows, rows._replace(episode=0 * rows.episode))
        if digest not in (_compute_version_1_digest(reading, spellings) for reading in readings):
            raise InputError(
                f"deployment {quote_name(deployment.label)} came from a version 1 state, with other rows or in another "
                "order. Those data are one block, in which nothing can be replaced. Leave this deployment out, or "
                "start a new state from all the logs."
            )
        included.append(deployment.label)
    return new, included


def _normalize_label(label: str) -> object:
    return (canonicalize_value(label) or label) if parse_date(label) == NO_DATE else parse_date(label)


def _compute_version_1_digest(rows: RawRows, spellings: Sequence[Sequence[str]]) -> str:
    """Hash the rewards of the transitions, with episodes in order of first occurrence, and the count of each label."""
    rows = take_rows(rows, np.argsort(rows.position))
    _, first_indices, episode = np.unique(rows.episode, return_index=True, return_inverse=True)
    rows = take_rows(rows, np.argsort(first_indices[episode], kind="stable"))
    is_last = rows.truncated | np.append(rows.episode[1:] != rows.episode[:-1], True)
    rows = take_rows(rows, (~is_last | rows.terminated | (rows.next_state != MISSING)) & (rows.action != MISSING))
    digest = hashlib.sha256(rows.reward.tobytes())
    for names, column in zip(spellings, (rows.state, rows.action), strict=True):
        counts = np.bincount(column, minlength=len(names)).tolist()
        digest.update(repr(sorted((name, count) for name, count in zip(names, counts, strict=True) if count)).encode())
    return digest.hexdigest()[:16]
