"""Sufficient statistics of transitions: counts and reward moments by outcome and fold."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tiderl._base.arrays import Array
from tiderl.core.model.table import OutcomeTable, compute_offsets
from tiderl.data.merging import merge_moments

FOLD_COUNT = 10


class Transitions(NamedTuple):
    """Equally long columns, in any order. Where a transition `ends` its episode, `next_state` may be any state."""

    state: Array
    action: Array
    reward: Array
    next_state: Array
    ends: Array
    fold: Array


class OutcomeCells(NamedTuple):
    """One entry for each (state, action, next state, termination, fold) that occurred, sorted in that order."""

    state: Array
    action: Array
    next_state: Array
    ends: Array
    fold: Array
    weight: Array
    reward: Array  # the mean
    squares: Array  # the sum of squared deviations from that mean, or NaN if it is unknown


@dataclass(frozen=True, eq=False, repr=False)
class SufficientStatistics:
    """The sums over one deployment or several.

    Attributes:
        shape: The state count and the action count.
        starts: The number of episodes that start in each state, as `[fold, state]`.

    >>> transitions = Transitions(*np.array([[0, 0, 1], [1, 1, 0], [2, 4, 7], [1, 1, 0], [0, 0, 1], [3, 3, 3]]))
    >>> statistics = summarize_transitions(transitions, (2, 2), count_starts(np.array([0]), np.array([3]), 2))
    >>> statistics.cells.reward, statistics.cells.squares, statistics.visits.tolist()
    (array([3., 7.]), array([2., 0.]), [[0.0, 2.0], [1.0, 0.0]])
    """

    shape: tuple[int, int]
    cells: OutcomeCells
    starts: Array
    deployment_count: int = 1

    @property
    def transition_count(self) -> int:
        return round(float(self.cells.weight.sum()))

    @property
    def pairs(self) -> Array:
        """The index `state * action_count + action` of each cell."""
        return self.cells.state.astype(np.int64) * self.shape[1] + self.cells.action

    @property
    def visits(self) -> Array:
        """The number of transitions as `[state, action]`."""
        return np.bincount(self.pairs, self.cells.weight, self.shape[0] * self.shape[1]).reshape(self.shape)

    @property
    def has_variance(self) -> bool:
        """Whether all cells have folds and squares, which the data of a version 1 state lack."""
        return not np.isnan(self.cells.squares).any()

    def merge_folds(self) -> SufficientStatistics:
        cells = self.cells._replace(fold=np.zeros_like(self.cells.fold))
        return dataclasses.replace(self, cells=merge_cells(cells, self.shape))

    def spread_over_folds(self) -> SufficientStatistics:
        """Give each fold an equal part of every cell and of the starts."""
        scaled = self.merge_folds().scale_weights(1 / FOLD_COUNT)
        cells = OutcomeCells(*(np.repeat(column, FOLD_COUNT) for column in scaled.cells))
        cells = cells._replace(fold=np.resize(np.arange(FOLD_COUNT, dtype=np.uint8), len(cells.fold)))
        return dataclasses.replace(self, cells=cells, starts=np.tile(scaled.starts.sum(axis=0), (FOLD_COUNT, 1)))

    def scale_weights(self, factor: float) -> SufficientStatistics:
        cells = self.cells._replace(weight=factor * self.cells.weight, squares=factor * self.cells.squares)
        return dataclasses.replace(self, cells=cells, starts=factor * self.starts)

    def relabel_indices(
        self, shape: tuple[int, int], states: Array | None = None, actions: Array | None = None
    ) -> SufficientStatistics:
        """Embed in `shape`, where `states[s]` is the new index of state s. By default, indices stay."""
        if states is None or actions is None or all((one == np.arange(len(one))).all() for one in (states, actions)):
            starts = (
                self.starts if shape == self.shape else np.pad(self.starts, ((0, 0), (0, shape[0] - self.shape[0])))
            )
            return dataclasses.replace(self, shape=shape, starts=starts)
        cells = self.cells._replace(
            state=states[self.cells.state], action=actions[self.cells.action], next_state=states[self.cells.next_state]
        )
        starts = np.array([np.bincount(states, fold, shape[0]) for fold in self.starts])
        return dataclasses.replace(self, shape=shape, cells=merge_cells(cells, shape), starts=starts)

    def to_table(self) -> OutcomeTable:
        """Return the counts and mean rewards of all folds together."""
        merged = self.merge_folds()
        cells = merged.cells
        offsets = compute_offsets(np.bincount(merged.pairs, minlength=self.shape[0] * self.shape[1]))
        return OutcomeTable(offsets, cells.next_state, cells.next_state, cells.weight, cells.reward, cells.ends)

    def to_arrays(self) -> dict[str, Array]:
        return {"sizes": np.array([*self.shape, self.deployment_count]), "starts": self.starts, **self.cells._asdict()}

    @staticmethod
    def from_arrays(arrays: Mapping[str, Array]) -> SufficientStatistics:
        state_count, action_count, deployment_count = arrays["sizes"].tolist()
        cells = OutcomeCells(*(arrays[name] for name in OutcomeCells._fields))
        shape = (state_count, action_count)
        return SufficientStatistics(shape, cells, arrays["starts"], deployment_count=deployment_count)

    @staticmethod
    def from_table(table: OutcomeTable, action_count: int, starts: Array) -> SufficientStatistics:
        """Convert counts without folds or squares. `starts` holds a count for each state."""
        shape = (len(starts), action_count)
        state, action = np.divmod(table.rows, action_count)
        unknown = np.full(len(state), np.nan)
        cells = OutcomeCells(state, action, table.target, table.ends, 0 * state, table.weight, table.reward, unknown)
        starts_by_fold = np.pad(np.asarray(starts, float)[None], ((0, FOLD_COUNT - 1), (0, 0)))
        return SufficientStatistics(shape, merge_cells(cells, shape), starts_by_fold)


def assign_folds(cluster_keys: Array) -> Array:
    return (cluster_keys % FOLD_COUNT).astype(np.uint8)


def count_starts(state: Array, fold: Array, state_count: int) -> Array:
    """Count the first rows of episodes as `[fold, state]`."""
    keys = fold.astype(np.int64) * state_count + state
    return np.bincount(keys, minlength=FOLD_COUNT * state_count).reshape(FOLD_COUNT, state_count).astype(float)


def summarize_transitions(transitions: Transitions, shape: tuple[int, int], starts: Array) -> SufficientStatistics:
    """Sum the transitions of one deployment, except those with a negative next state."""
    state, action, reward, next_state, ends, fold = transitions
    cells = OutcomeCells(state, action, next_state, ends, fold, next_state >= 0, reward, np.zeros(len(state)))
    return SufficientStatistics(shape, merge_cells(cells, shape), starts)


def sum_statistics(parts: Sequence[SufficientStatistics], deployment_count: int | None = None) -> SufficientStatistics:
    """Add parts with the same label indices. A part may know more labels than another."""
    shape = (max(part.shape[0] for part in parts), max(part.shape[1] for part in parts))
    filled = [part.cells for part in parts if len(part.cells.weight)] or [parts[0].cells]
    cells = filled[0]
    if len(filled) > 1:
        cells = merge_cells(OutcomeCells(*map(np.concatenate, zip(*filled, strict=True))), shape)
    starts = np.sum([part.relabel_indices(shape).starts for part in parts], axis=0)
    count = deployment_count or sum(part.deployment_count for part in parts)
    return SufficientStatistics(shape, cells, starts, deployment_count=count)


def compute_time_buckets(deployment_count: int, single_count: int = 4) -> list[range]:
    """Split n deployments into about 3 log₂ n buckets, which double in length with age (an exponential histogram).

    About the newest `single_count`, an even number, stay apart. Appending a deployment only ever joins neighbouring
    buckets, so a bucket's sums can be reused by the next update.

    >>> [len(bucket) for bucket in compute_time_buckets(26)]
    [4, 4, 4, 4, 2, 2, 2, 1, 1, 1, 1]
    """
    buckets: list[range] = []
    stop = deployment_count
    length = 1
    while stop:
        for _ in range(min((4 if buckets else single_count) - stop // length % 2, stop // length)):
            buckets.append(range(stop - length, stop))
            stop -= length
        length *= 2
    return buckets[::-1]


def merge_cells(cells: OutcomeCells, shape: tuple[int, int]) -> OutcomeCells:
    """Sort cells, merge those with equal indices, and drop those without weight."""
    merged = OutcomeCells(*merge_moments(cells[:5], (shape[0], shape[1], shape[0], 2, FOLD_COUNT), *cells[5:]))
    return merged._replace(ends=merged.ends.astype(bool), fold=merged.fold.astype(np.uint8))
