"""Turn the sorted rows of a log into a `Deployment`."""

import hashlib
from concurrent.futures import ThreadPoolExecutor

import msgspec
import numpy as np

from tiderl._base.arrays import Array
from tiderl._jit.decorators import inline, tiered_kernel
from tiderl.data.logged.columnar import make_constant, to_kernel_column
from tiderl.data.logged.deployment import Deployment, describe_rows, pack_content, relabel_rows
from tiderl.data.logged.labels import Label, LabelSet, sort_labels
from tiderl.data.logged.packing import PackedArrays
from tiderl.data.logged.rows import STARTS, Clock, EpisodeRows, RawRows, link_rows, mark_one_step

_MULTIPLIER = np.uint64(0xBF58476D1CE4E5B9)


class LabelIndex:
    """The labels that a reader has met so far, each with a hash that is the same in every run."""

    def __init__(self) -> None:
        self.labels: list[Label] = []
        self._indices: dict[Label, int] = {}
        self._hashes = np.zeros(1, np.uint64)

    def add_label(self, label: Label) -> int:
        index = self._indices.setdefault(label, len(self.labels))
        if index == len(self.labels):
            self.labels.append(label)
        return index

    @property
    def hashes(self) -> Array:
        """One for each label, followed by 0 for MISSING."""
        if new := self.labels[len(self._hashes) - 1 :]:
            digests = b"".join(hashlib.blake2b(msgspec.json.encode(label), digest_size=8).digest() for label in new)
            self._hashes = np.concatenate([self._hashes[:-1], np.frombuffer(digests, "<u8"), self._hashes[-1:]])
        return self._hashes

    def select_labels(self, is_used: Array) -> tuple[tuple[Label, ...], Array]:
        """Return the used labels in natural order, and the new index of each old one."""
        used = sort_labels(self.labels[index] for index in np.flatnonzero(is_used[:-1]).tolist())
        indices = np.zeros(len(self.labels), np.int32)
        indices[[self._indices[label] for label in used]] = np.arange(len(used))
        return used, indices


def compute_digest(rows: RawRows, states: LabelIndex, actions: LabelIndex) -> tuple[int, Array, Array]:
    """Return the sum of the rows' hashes modulo 2⁶⁴, and masks of the states and the actions that occur."""
    used_states, used_actions = (np.zeros(len(index.hashes), bool) for index in (states, actions))
    columns = rows[RawRows._fields.index("episode") : RawRows._fields.index("propensity")]
    digest = _hash_rows(states.hashes, actions.hashes, used_states, used_actions, *map(to_kernel_column, columns))
    return int(digest), used_states, used_actions


def build_deployment(
    label: str | None, raw_rows: RawRows, states: LabelIndex, actions: LabelIndex, has_ids: bool, clock: Clock | None
) -> Deployment:
    """Link sorted rows, which `states` and `actions` index."""
    with ThreadPoolExecutor(1) as executor:
        pending = executor.submit(compute_digest, raw_rows, states, actions)
        rows, period = link_rows(raw_rows, has_ids, clock)
    digest, used_states, used_actions = pending.result()
    state_labels, state_indices = states.select_labels(used_states)
    action_labels, action_indices = actions.select_labels(used_actions)
    labels = LabelSet(state_labels, action_labels)
    if not has_ids:
        rows = rows._replace(episode=_compute_salt(rows) + np.cumsum(rows.flags & STARTS > 0))
    return Deployment(
        label=label,
        digest=f"{digest:016x}",
        content=pack_content(labels, relabel_rows(rows, state_indices, action_indices)),
        has_segments=has_ids,
        timeout=period.timeout if period.timeout < np.inf else None,
        **describe_rows(rows, clock),
    )


def convert_to_one_step(deployment: Deployment, has_ids: bool) -> Deployment:
    """Make each row a complete episode. Without ids, each is also its own cluster."""
    if not deployment.row_count:
        return deployment
    rows = mark_one_step(deployment.rows)
    if not has_ids:
        rows = rows._replace(episode=rows.episode[0] + np.arange(len(rows.state)))
    return deployment.replace_rows(rows, has_segments=False)


def drop_positions(deployment: Deployment) -> Deployment:
    """Drop the source positions, which only raw columns need."""
    position = make_constant(0, len(deployment.rows.state), np.uint32)
    return deployment.replace_fields(content=PackedArrays(deployment.content.arrays | {"rows.position": position}))


def _compute_salt(rows: EpisodeRows) -> int:
    """Derive a first episode key that differs between deployments, and does not depend on the unit of the reward."""
    columns = (rows.state, rows.action, rows.time, rows.position)
    sample = b"".join(column[:: 1 + len(column) // 1000].tobytes() for column in columns)
    return int.from_bytes(hashlib.blake2b(sample, digest_size=7).digest())


@inline
def _mix_bits(bits: np.uint64, more: np.uint64) -> np.uint64:
    bits = (bits ^ more) * _MULTIPLIER
    return bits ^ (bits >> np.uint64(32))


@tiered_kernel
def _hash_rows(
    state_hashes: Array,
    action_hashes: Array,
    used_states: Array,
    used_actions: Array,
    episode: Array,
    time: Array,
    state: Array,
    action: Array,
    reward: Array,
    next_state: Array,
    terminated: Array,
    truncated: Array,
) -> np.uint64:
    """Sum a hash of each row. Stored digests depend on this function. A constant column has length 1."""
    digest = np.uint64(0)
    for i in range(len(action)):
        current = state[min(i, len(state) - 1)]
        following = next_state[min(i, len(next_state) - 1)]
        used_states[current] = used_states[following] = used_actions[action[i]] = True
        marks = 2 * int(terminated[min(i, len(terminated) - 1)]) + int(truncated[min(i, len(truncated) - 1)])
        bits = _mix_bits(_MULTIPLIER, np.int64(episode[min(i, len(episode) - 1)]).view(np.uint64))
        bits = _mix_bits(bits, np.float64(time[min(i, len(time) - 1)] + 0.0).view(np.uint64))
        bits = _mix_bits(_mix_bits(bits, state_hashes[current]), action_hashes[action[i]])
        bits = _mix_bits(bits, np.float64(reward[i] + 0.0).view(np.uint64))
        bits = _mix_bits(bits, state_hashes[following] + np.uint64(marks))
        digest += _mix_bits(bits, _MULTIPLIER)
    return digest
