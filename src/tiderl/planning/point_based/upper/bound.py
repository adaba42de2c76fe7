"""Manage the memory of the sawtooth bound, and schedule its value iteration sweeps."""

import numpy as np

from tiderl._base.arrays import INDEX, Array
from tiderl.planning.point_based.arrays import reserve_rows
from tiderl.planning.point_based.blocks import BlockLayout
from tiderl.planning.point_based.upper.hsvi import sweep_points
from tiderl.planning.point_based.upper.sawtooth import (
    ACTION_BOUND,
    BUCKET_SIZE,
    EDGE,
    FILTER,
    NONE,
    POINT,
    SAWTOOTH_COUNTS,
    SawtoothBound,
    rehash_points,
    update_corners,
)

_MAX_BYTES = 1e9
_SPARE_POINTS = 64  # the minimum free capacity after `reserve_capacity`
_SWEEP_FRACTION = 0.1  # of the work


class UpperBound:
    """Owns a `SawtoothBound`. `corners[block state, action]` is the initial bound on Q, and is lowered in place."""

    def __init__(self, layout: BlockLayout, corners: Array) -> None:
        self.layout = layout
        action_count = corners.shape[1]
        self.sawtooth = SawtoothBound(
            counts=np.zeros(1, SAWTOOTH_COUNTS),
            points=np.empty(0, POINT),
            action_bounds=np.empty((0, action_count), ACTION_BOUND),
            edges=np.zeros(layout.root_count + 1, EDGE),
            states=np.empty(0, INDEX),
            masses=np.empty(0),
            corners=corners,
            reward_scale=layout.reward_scale,
            hash_table=np.empty(0, np.int32),
            filters=np.empty(0, FILTER),
            last_filter=np.full(len(corners), NONE, np.int32),
            previous_filter=np.empty(0, np.int32),
            dense_belief=np.zeros(layout.max_width),
            means=np.empty((3, action_count)),
        )
        self.sawtooth.counts["edges"] = layout.root_count + 1
        self.sawtooth.edges["probability"][: layout.root_count] = layout.root_probabilities
        self.sawtooth.edges["upper"] = np.inf
        self.sawtooth.edges["lower"] = -np.inf
        self._next_sweep_work = 0.0

    @property
    def work(self) -> int:
        return int(self.sawtooth.counts[0].work)

    @property
    def value(self) -> float:
        """The bound at the start distribution."""
        return float(self.layout.root_probabilities @ self.sawtooth.points["upper"][: self.layout.root_count])

    @property
    def is_full(self) -> bool:
        counts = self.sawtooth.counts[0]
        point_bytes = counts.points * (POINT.itemsize + self.sawtooth.action_bounds.strides[0]) + 12 * counts.states
        filter_bytes = counts.buckets * BUCKET_SIZE * FILTER.itemsize
        return bool(point_bytes + counts.edges * EDGE.itemsize + filter_bytes > _MAX_BYTES)

    def reserve_capacity(self) -> None:
        old = self.sawtooth
        counts = old.counts[0]
        previous_filter = reserve_rows(old.previous_filter, counts.buckets, _SPARE_POINTS)
        spare_buckets = len(previous_filter) - counts.buckets
        spare_edges = _SPARE_POINTS * old.action_bounds.shape[1] * self.layout.max_branches
        self.sawtooth = old._replace(
            points=reserve_rows(old.points, counts.points, _SPARE_POINTS),
            action_bounds=reserve_rows(old.action_bounds, counts.points, _SPARE_POINTS),
            edges=reserve_rows(old.edges, counts.edges, spare_edges),
            states=reserve_rows(old.states, counts.states, _SPARE_POINTS * self.layout.max_width),
            masses=reserve_rows(old.masses, counts.states, _SPARE_POINTS * self.layout.max_width),
            filters=reserve_rows(old.filters, counts.buckets * BUCKET_SIZE, spare_buckets * BUCKET_SIZE),
            previous_filter=previous_filter,
        )
        if len(old.hash_table) < 2 * len(self.sawtooth.points):
            size = 2 ** (2 * len(self.sawtooth.points)).bit_length()
            self.sawtooth = self.sawtooth._replace(hash_table=np.full(size, NONE, np.int32))
            rehash_points(self.sawtooth)

    def sweep_if_due(self, include_corners: bool) -> None:
        start_work = self.work
        if start_work >= self._next_sweep_work:
            if include_corners:
                update_corners(self.sawtooth, self.layout.dynamics)
            sweep_points(self.sawtooth)
            self._next_sweep_work = start_work + (self.work - start_work) / _SWEEP_FRACTION
