"""Migrate states of version 2, which hold each deployment's sums and each episode's first and last row.

The structs mirror that format, so their fields keep its names.
"""

import base64
import zlib
from typing import Any

import msgspec
import numpy as np

from tiderl._base.arrays import Array
from tiderl._base.errors import InputError
from tiderl.data.logged.building import convert_to_one_step
from tiderl.data.logged.columnar import make_constant
from tiderl.data.logged.deployment import Deployment, RewardSample, Segments, Summary, pack_content
from tiderl.data.logged.history import DeploymentHistory
from tiderl.data.logged.labels import LabelSet, LogSchema
from tiderl.data.logged.packing import PackedArrays, decode_json_array
from tiderl.data.logged.rows import CLOSED, NO_ROWS, TERMINATED, EpisodeRows
from tiderl.data.sufficient_statistics import SufficientStatistics
from tiderl.performative.weekly.state import PolicyRelease, RetrainerState, Settings, UpdateRecord, Version1Data

_METRIC_GROUPS = ({"lift", "lift_interval", "value_interval"}, {"entries", "held"})  # Each is whole or absent.


class _Version2Array(msgspec.Struct, array_like=True):
    dtype: str
    shape: tuple[int, ...]
    planes: bytes  # byte-shuffled
    values: _Version2Array | None = None  # if given, the elements are indices into these


class _Version2Deployment(msgspec.Struct):
    label: str | None
    digest: str
    rows: int
    mean_reward: float
    span: tuple[float, float] | None
    content: str
    count: int


class _Version2Entry(msgspec.Struct):
    deployment: _Version2Deployment


class _Version2Ledger(msgspec.Struct):
    layout: LogSchema
    entries: list[_Version2Entry]


class _Version2Issue(msgspec.Struct):
    deployments: int
    tables: str
    figures: dict[str, Any]


class _Version2Record(msgspec.Struct):
    issue: _Version2Issue
    added: tuple[str, ...]
    replaced: dict[int, _Version2Deployment]
    layout: LogSchema


class _Version2State(msgspec.Struct):
    ledger: _Version2Ledger
    records: list[_Version2Record]
    inherited: dict[str, Any] | None


class _Version2File(msgspec.Struct):
    settings: dict[str, Any]
    state: _Version2State


def migrate_version_2(content: bytes) -> tuple[Settings, RetrainerState]:
    """The format has no checksum, so every key is required, and every array is decoded now."""
    old = msgspec.json.decode(content, type=_Version2File)
    one_step = old.settings.get("discount") == 0
    try:
        deployments = [_convert_deployment(entry.deployment, one_step) for entry in old.state.ledger.entries]
        history = DeploymentHistory().with_deployments(deployments, _convert_schema(old.state.ledger.layout))
        records = tuple(_convert_record(record, one_step) for record in old.state.records)
        version_1 = None
        if inherited := old.state.inherited:
            rounds = tuple(PackedArrays(_rename_counts(_unpack_arrays(text))) for text in inherited["rounds"])
            states, actions = map(tuple, inherited["spellings"])
            version_1 = Version1Data(inherited["digests"], (states, actions), rounds)
    except (ValueError, TypeError, LookupError, zlib.error) as error:
        raise InputError(f"the state is damaged: {error!r}. Restore it from a copy.") from None
    return old.settings, RetrainerState(history, records, version_1)


def _convert_schema(schema: LogSchema) -> LogSchema:
    return schema.replace_fields(version_2_ids=bool(schema.action_columns))


def _convert_record(record: _Version2Record, one_step: bool) -> UpdateRecord:
    metrics = record.issue.figures
    required = {"transitions", *(["estimated_value"] if record.added else [])}
    if missing := required.union(*(keys for keys in _METRIC_GROUPS if keys & metrics.keys())) - metrics.keys():
        raise KeyError(*missing)
    release = PolicyRelease(record.issue.deployments, PackedArrays(_unpack_arrays(record.issue.tables)), metrics)
    replaced = {index: _convert_deployment(deployment, one_step) for index, deployment in record.replaced.items()}
    return UpdateRecord(release, record.added, replaced, _convert_schema(record.layout))


def _convert_deployment(old: _Version2Deployment, one_step: bool) -> Deployment:
    """Recover the rows if each episode has only one. Otherwise keep the sums."""
    packed = PackedArrays(_unpack_arrays(old.content))
    labels = decode_json_array(packed.arrays["labels"], LabelSet)
    edges = packed.get_group("edges")
    size = len(edges["episode"])
    segments = Segments(
        length=np.ones(size, np.int64),
        first_time=np.nan_to_num(edges["first_time"]),
        first_has_action=edges["first_acts"],
        first_is_terminal=edges["first_is_final"],
        time=np.nan_to_num(edges["time"]),
        flags=(TERMINATED * edges["ends"] + CLOSED * edges["closes"]).astype(np.uint8),
        **{name: edges[name] for name in ("episode", "first_state", "state", "action", "reward", "next_state")},
    )
    has_rows = bool(size and edges["alone"].all())
    if has_rows:
        absent = {"propensity": np.float64("nan"), "holdout": np.int8(-1), "position": np.uint32(0)}
        columns = segments._asdict() | {name: make_constant(value, size) for name, value in absent.items()}
        content = pack_content(labels, EpisodeRows(*map(columns.__getitem__, EpisodeRows._fields)))
    else:
        statistics = SufficientStatistics.from_arrays(_rename_counts(packed.get_group("inner")))
        cells = statistics.cells
        counts = np.zeros((3, *labels.shape))
        np.add.at(counts, (1 + cells.ends, cells.state, cells.action), cells.weight)
        counts[0] = (packed.arrays["visits"] - counts.sum(axis=0)) * bool(old.digest)
        summary = Summary(
            statistics, np.ceil(counts).astype(np.int32), segments, RewardSample(**packed.get_group("sample"))
        )
        content = pack_content(labels, NO_ROWS, summary)
    fields = (old.label, old.digest, old.rows, old.mean_reward, old.span, content, old.count)
    deployment = Deployment(*fields, has_segments=size > 0, sample_fraction=float(has_rows))
    return convert_to_one_step(deployment, has_ids=True) if one_step and has_rows else deployment


def _rename_counts(arrays: dict[str, Array]) -> dict[str, Array]:
    return {"weight" if name == "steps" else name: array for name, array in arrays.items()}


def _unpack_arrays(text: str) -> dict[str, Array]:
    stored = msgspec.msgpack.decode(zlib.decompress(base64.b64decode(text)), type=dict[str, _Version2Array])
    return {name: _decode_array(array) for name, array in stored.items()}


def _decode_array(stored: _Version2Array) -> Array:
    dtype = np.dtype(stored.dtype)
    array = (
        np.frombuffer(stored.planes, np.uint8).reshape(dtype.itemsize, -1).T.copy().view(dtype).reshape(stored.shape)
    )
    return array if stored.values is None else _decode_array(stored.values)[array]
