"""Find the rows that a new deployment shares with a stored one, by their episodes and times."""

from typing import NamedTuple

import numpy as np

from tiderl._base.arrays import Array
from tiderl.data.grouping import factorize_keys
from tiderl.data.logged.columnar import take_rows
from tiderl.data.logged.deployment import Deployment, Segments, relabel_rows
from tiderl.data.logged.labels import LabelSet
from tiderl.data.logged.rows import CONTINUES, TERMINATED, EpisodeRows

_MIN_MATCH_COUNT = 16  # without dates, since independent runs share episode numbers and steps by chance
_MULTIPLIER = np.uint64(0xBF58476D1CE4E5B9)


class Overlap(NamedTuple):
    """How a new deployment relates to `stored`.

    Attributes:
        is_repeat: Whether most rows of one are among the other's, perhaps with other values.
        has_conflicts: Whether any such row has other values.
        duplicates: A mask of the new rows that `stored` has already, or None.
    """

    stored: Deployment
    is_repeat: bool
    has_conflicts: bool
    duplicates: Array | None


def find_overlap(new: Deployment, stored: Deployment, has_dates: bool) -> Overlap | None:
    if new.span is None or stored.span is None or new.span[0] > stored.span[1] or stored.span[0] > new.span[1]:
        return None
    labels = stored.labels.merge_labels(new.labels)
    new_hashes, stored_hashes = (_hash_rows(deployment, labels) for deployment in (new, stored))
    same_time, same_decision, same_values = (
        _find_members(*pair) for pair in zip(new_hashes, stored_hashes, strict=True)
    )
    max_count = min(len(new_hashes[0]), len(stored_hashes[0]))
    matches = same_time if has_dates else same_decision
    is_repeat = matches.sum() >= (0.5 * max_count if has_dates else max(0.9 * max_count, _MIN_MATCH_COUNT))
    min_count = 1 if has_dates else min(_MIN_MATCH_COUNT, max_count)
    duplicates = None
    if same_values.sum() >= max(0.9 * same_time.sum(), min_count, 1) and new.sample_fraction == 1:
        duplicates = same_values if stored.sample_fraction == 1 else _find_covered_rows(new.rows, stored.segments)
    has_conflicts = (matches & ~same_values).any() or duplicates is None
    return Overlap(stored, bool(is_repeat and max_count), bool(has_conflicts), duplicates)


def drop_rows(deployment: Deployment, is_dropped: Array) -> Deployment | None:
    """Return the deployment without some rows, or None if none remain. It keeps the digest of the log that was read."""
    if is_dropped.all():
        return None
    rows = deployment.rows
    flags = np.where(np.append(is_dropped[1:], False), rows.flags & ~np.uint8(CONTINUES), rows.flags)
    return deployment.replace_rows(take_rows(rows._replace(flags=flags), ~is_dropped))


def _hash_rows(deployment: Deployment, labels: LabelSet) -> list[Array]:
    """Hash each row's episode and time; those with its state and action; and those with its outcome.

    Of a summarized deployment only the last row of each episode is known.
    """
    indices = labels.find_indices(deployment.labels)
    is_complete = deployment.sample_fraction == 1
    rows = relabel_rows(deployment.rows, *indices) if is_complete else relabel_rows(deployment.segments, *indices)
    bits = np.full(len(rows.state), _MULTIPLIER)
    hashes = []
    for pair in ((rows.episode, rows.time), (rows.state, rows.action), (rows.reward, rows.flags & TERMINATED)):
        for column in pair:
            words = (column + 0.0).view(np.uint64) if column.dtype == float else column.astype(np.uint64)
            bits = (bits ^ words) * _MULTIPLIER
            bits ^= bits >> np.uint64(32)
        hashes.append(bits)
    return hashes


def _find_members(keys: Array, known: Array) -> Array:
    """Return `np.isin(keys, known)` by hashing, in linear time."""
    return factorize_keys(np.append(known, keys))[0][len(known) :] < len(factorize_keys(known)[1])


def _find_covered_rows(rows: EpisodeRows, segments: Segments) -> Array:
    """Return whether each row lies within the time range of its episode's segment."""
    indices = np.minimum(np.searchsorted(segments.episode, rows.episode), len(segments.episode) - 1)
    is_in_range = (segments.first_time[indices] <= rows.time) & (rows.time <= segments.time[indices])
    return (segments.episode[indices] == rows.episode) & is_in_range
