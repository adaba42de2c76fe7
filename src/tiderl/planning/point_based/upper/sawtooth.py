"""The sawtooth upper bound (Hauskrecht 2000), applied to each action.

Q(·, a) is convex and positively homogeneous. So for a stored belief point p and a `ratio` with ratio · p ≤ b,

    Q(b, a) ≤ ratio · Q(p, a) + (b − ratio · p) · corners[:, a].

The *corner bound* of a belief is b · corners[:, a].
"""

from typing import NamedTuple

import numpy as np

from tiderl._base.arrays import Array, Integer
from tiderl._jit.decorators import deferred_kernel, inline_ir, tiered_helper
from tiderl._jit.random_streams import STRIDE, mix_bits
from tiderl._jit.references import pass_by_reference
from tiderl.planning.point_based.arrays import Record, RecordArray, define_record
from tiderl.planning.point_based.blocks import BlockDynamics, average_rows, find_max

POINT = define_record(
    block=np.int64,
    start=np.int64,  # its range in `states` and `masses`
    end=np.int64,
    key=np.uint64,  # its hash
    filter=np.int64,
    upper=np.float64,
    lower=np.float64,
    corner_bound=np.float64,
    visits=np.int64,
    last_trial=np.int64,  # that backed up its lower bound
)
ACTION_BOUND = define_record(
    upper=np.float64,
    corner_bound=np.float64,
    reward=np.float64,
    edge_offset=np.int64,
    edge_count=np.int32,  # NONE until the action is expanded
    next_refresh=np.int32,  # the point's visit count at which the edges are interpolated again
)
# A successor belief. Its value is at most `remainder + ratio * points[point].upper`.
EDGE = define_record(
    probability=np.float64,
    upper=np.float64,
    lower=np.float64,
    ratio=np.float64,
    remainder=np.float64,
    point=np.int32,
    branch=np.int32,
)
# A compact summary of a point, which rejects most points without reading their beliefs. Filters are stored in buckets,
# with a linked list of buckets for each mode, the point's most probable state.
FILTER = define_record(
    support=np.uint64,  # a Bloom filter of the point's states
    gain=np.float32,  # (corner_bound − upper) / reward_scale
    inverse_mode_mass=np.float32,
    inverse_blocking_mass=np.float32,
    blocking_state=np.uint32,  # the state that last rejected the point
    point=np.int64,
)
SAWTOOTH_COUNTS = define_record(
    points=np.int64, states=np.int64, edges=np.int64, buckets=np.int64, trials=np.int64, work=np.int64
)
BUCKET_SIZE = 16
_MAX_FLOAT32 = 1e38
NONE = -1
EQUAL_RATIO = 1 - 1e-11  # A ratio above this means that two beliefs are equal.
_MIN_GAIN_FRACTION = 0.8  # A point is used if its gain is at least this fraction of the best so far.


@pass_by_reference
class SawtoothBound(NamedTuple):
    """Preallocated flat arrays. `counts[0]` holds the used length of each."""

    counts: RecordArray
    points: RecordArray
    action_bounds: RecordArray  # [point, action]
    edges: RecordArray
    states: Array
    masses: Array
    corners: Array  # [block state, action]: the bound on Q if the state is known
    reward_scale: float
    hash_table: Array  # of point indices, with linear probing
    filters: RecordArray
    last_filter: Array  # [block state]: the newest filter with this mode, or NONE
    previous_filter: Array  # [bucket]: the last filter of the previous bucket in its list, or NONE
    dense_belief: Array  # scratch [state], 0 between uses
    means: Array  # scratch [3, action]: corner bounds, interpolated bounds, and a temporary


@inline_ir
def get_belief(sawtooth: SawtoothBound, index: Integer) -> tuple[Array, Array]:
    """Return the states and masses of a point."""
    point = sawtooth.points[index]
    return sawtooth.states[point.start : point.end], sawtooth.masses[point.start : point.end]


@tiered_helper
def _hash_support(states: Array) -> np.uint64:
    bits = np.uint64(0)
    for i in range(len(states)):
        bits |= np.uint64(1) << (np.uint64(states[i]) * STRIDE >> np.uint64(58))
    return bits


@tiered_helper
def _hash_belief(offset: Integer, states: Array, masses: Array) -> np.uint64:
    """Hash a rounded random projection, which rounding errors in `masses` rarely change."""
    projection = 0.0
    for i in range(len(states)):
        projection += masses[i] * np.int64(mix_bits(np.uint64(offset + states[i] + 1) * STRIDE) >> np.uint64(24))
    return mix_bits(np.uint64(projection / 16) + np.uint64(len(states)) * STRIDE)


@tiered_helper
def _compute_ratio(sawtooth: SawtoothBound, point: Integer, threshold: float) -> float:
    """Return min_s b(s) / p(s) for b = `dense_belief`, or 0 if that is at most `threshold`."""
    states, masses = get_belief(sawtooth, point)
    ratio = 1.0
    for i in range(len(states)):
        if sawtooth.dense_belief[states[i]] < ratio * masses[i]:
            ratio = sawtooth.dense_belief[states[i]] / masses[i]
            if ratio <= threshold:
                summary = sawtooth.filters[sawtooth.points[point].filter]
                summary.blocking_state = states[i]
                summary.inverse_blocking_mass = min(1 / masses[i], _MAX_FLOAT32)
                sawtooth.counts[0].work += 40 + i
                return 0.0
    sawtooth.counts[0].work += 60 + len(states)
    return ratio


@tiered_helper
def _find_equal_point(sawtooth: SawtoothBound, block: Integer, key: np.uint64, size: Integer) -> tuple[Integer, float]:
    """Return the point that equals `dense_belief`, or NONE, and its ratio."""
    mask = len(sawtooth.hash_table) - 1
    slot = np.int64(key >> np.uint64(1)) & mask
    while sawtooth.hash_table[slot] != NONE:
        index = np.int64(sawtooth.hash_table[slot])
        point = sawtooth.points[index]
        if point.key == key and point.block == block and point.end - point.start == size:
            ratio = _compute_ratio(sawtooth, index, EQUAL_RATIO)
            if ratio > 0:
                return index, ratio
        slot = (slot + 1) & mask
    return NONE, 0.0


@tiered_helper
def _scan_points(sawtooth: SawtoothBound, offset: Integer, states: Array) -> tuple[Integer, float]:
    """Lower `means[1]` by the sawtooth rule at `dense_belief`. Returns the point of largest gain, and its ratio."""
    corner_bounds = sawtooth.means[0]
    bounds = sawtooth.means[1]
    belief = sawtooth.dense_belief
    absent_bits = ~_hash_support(states)
    best_gain = 0.0
    best_point = NONE
    best_ratio = 0.0
    bucket_count = 0
    for i in range(len(states)):
        mass = belief[states[i]]
        last = np.int64(sawtooth.last_filter[offset + states[i]])
        while last != NONE:
            bucket = sawtooth.filters[last - last % BUCKET_SIZE : last + 1]
            for k in range(len(bucket)):
                summary = bucket[k]
                blocking_ratio = belief[summary.blocking_state] * summary.inverse_blocking_mass
                max_gain = min(mass * summary.inverse_mode_mass, blocking_ratio) * summary.gain
                if (max_gain > _MIN_GAIN_FRACTION * best_gain) & (summary.support & absent_bits == 0):
                    gain = np.float64(summary.gain)
                    ratio = _compute_ratio(sawtooth, summary.point, _MIN_GAIN_FRACTION * best_gain / gain)
                    if ratio > 0:
                        stored = sawtooth.action_bounds[summary.point]
                        for action in range(len(bounds)):
                            bound = corner_bounds[action] + ratio * (stored[action].upper - stored[action].corner_bound)
                            if bound < bounds[action]:  # false for the NaN of an unavailable action
                                bounds[action] = bound
                        if ratio * gain > best_gain:
                            best_gain = ratio * gain
                            best_point = summary.point
                            best_ratio = ratio
            last = np.int64(sawtooth.previous_filter[last // BUCKET_SIZE])
            bucket_count += 1
    sawtooth.counts[0].work += 32 * bucket_count
    return best_point, best_ratio


@tiered_helper
def interpolate_edge(
    sawtooth: SawtoothBound, dynamics: BlockDynamics, block: Integer, states: Array, masses: Array, edge: Record
) -> None:
    """Link `edge` to the point that gives the best bound at its belief, and lower `edge.upper`.

    Unless that point equals the belief, `means[0]` and `means[1]` then hold each action's corner bound and bound.
    """
    offset = dynamics.blocks[block].offset
    belief = sawtooth.dense_belief
    for i in range(len(states)):
        belief[states[i]] = masses[i]
    point, ratio = _find_equal_point(sawtooth, block, _hash_belief(offset, states, masses), len(states))
    remainder = -np.inf
    if point == NONE:
        average_rows(sawtooth.corners, offset, states, masses, sawtooth.means[0])
        for action in range(sawtooth.means.shape[1]):
            sawtooth.means[1, action] = sawtooth.means[0, action]
        point, ratio = _scan_points(sawtooth, offset, states)
        edge.upper = min(edge.upper, find_max(sawtooth.means[1]))
    if point != NONE:
        point_states, point_masses = get_belief(sawtooth, point)
        for i in range(len(point_states)):
            belief[point_states[i]] = max(belief[point_states[i]] - ratio * point_masses[i], 1e-300)
        remainders = sawtooth.means[2]
        for action in range(len(remainders)):
            remainders[action] = 0.0
        for i in range(len(states)):
            for action in range(len(remainders)):
                remainders[action] += belief[states[i]] * sawtooth.corners[offset + states[i], action]
        remainder = find_max(remainders)
        edge.upper = min(edge.upper, remainder + ratio * sawtooth.points[point].upper)
    edge.point = point
    edge.ratio = ratio
    edge.remainder = remainder
    for i in range(len(states)):
        belief[states[i]] = 0.0
    sawtooth.counts[0].work += 100 + len(states) * (8 + sawtooth.means.shape[1] // 2)


@tiered_helper
def has_point_capacity(sawtooth: SawtoothBound, max_branches: Integer) -> bool:
    """Return whether one more point fits, with `max_branches` edges for each action."""
    counts = sawtooth.counts[0]
    return (
        counts.points < len(sawtooth.points)
        and counts.buckets < len(sawtooth.previous_filter)
        and counts.states + len(sawtooth.dense_belief) <= len(sawtooth.states)
        and counts.edges + max_branches * sawtooth.action_bounds.shape[1] <= len(sawtooth.edges)
    )


@tiered_helper
def find_or_add_point(
    sawtooth: SawtoothBound, dynamics: BlockDynamics, block: Integer, states: Array, masses: Array, edge: Record
) -> Integer:
    """Return the index of the point at a belief, and link `edge` to it."""
    interpolate_edge(sawtooth, dynamics, block, states, masses, edge)
    if edge.ratio > EQUAL_RATIO and len(get_belief(sawtooth, np.int64(edge.point))[0]) == len(states):
        return np.int64(edge.point)
    counts = sawtooth.counts[0]
    index = counts.points
    offset = dynamics.blocks[block].offset
    point = sawtooth.points[index]
    point.block = block
    point.start = counts.states
    point.end = counts.states + len(states)
    point.key = _hash_belief(offset, states, masses)
    point.upper = edge.upper
    point.lower = edge.lower
    point.corner_bound = find_max(sawtooth.means[0])
    point.visits = 0
    point.last_trial = NONE
    average_rows(dynamics.reward, offset, states, masses, sawtooth.means[2])
    for action in range(sawtooth.means.shape[1]):
        bound = sawtooth.action_bounds[index, action]
        bound.corner_bound = sawtooth.means[0, action]
        bound.upper = min(sawtooth.means[1, action], edge.upper)
        bound.reward = sawtooth.means[2, action]
        bound.edge_count = NONE
        bound.next_refresh = 0
    for i in range(len(states)):
        sawtooth.states[point.start + i] = states[i]
        sawtooth.masses[point.start + i] = masses[i]
    counts.points += 1
    counts.states += len(states)
    counts.work += 300 + 10 * len(states)
    _insert_key(sawtooth, index)
    _add_filter(sawtooth, offset, index)
    edge.point = index
    edge.ratio = 1.0
    edge.remainder = 0.0
    return index


@tiered_helper
def _insert_key(sawtooth: SawtoothBound, point: Integer) -> None:
    mask = len(sawtooth.hash_table) - 1
    slot = np.int64(sawtooth.points[point].key >> np.uint64(1)) & mask
    while sawtooth.hash_table[slot] != NONE:
        slot = (slot + 1) & mask
    sawtooth.hash_table[slot] = point


@tiered_helper
def _add_filter(sawtooth: SawtoothBound, offset: Integer, point: Integer) -> None:
    counts = sawtooth.counts[0]
    states, masses = get_belief(sawtooth, point)
    mode = 0
    for i in range(len(states)):
        mode = i if masses[i] > masses[mode] else mode
    index = np.int64(sawtooth.last_filter[offset + states[mode]]) + 1
    if index % BUCKET_SIZE == 0:
        sawtooth.previous_filter[counts.buckets] = index - 1
        index = counts.buckets * BUCKET_SIZE
        counts.buckets += 1
    sawtooth.last_filter[offset + states[mode]] = index
    sawtooth.points[point].filter = index
    summary = sawtooth.filters[index]
    summary.support = _hash_support(states)
    summary.inverse_mode_mass = 1 / masses[mode]
    summary.blocking_state = states[mode]
    summary.inverse_blocking_mass = summary.inverse_mode_mass
    summary.point = point
    tighten_point(sawtooth, point, sawtooth.points[point].upper)


@tiered_helper
def tighten_point(sawtooth: SawtoothBound, index: Integer, upper: float) -> None:
    """Lower a point's bound to `upper`, and update its filter."""
    point = sawtooth.points[index]
    point.upper = min(point.upper, upper)
    gain = (point.corner_bound - point.upper) / sawtooth.reward_scale if point.corner_bound > point.upper else 0.0
    sawtooth.filters[point.filter].gain = min(gain, _MAX_FLOAT32)


@deferred_kernel
def rehash_points(sawtooth: SawtoothBound) -> None:
    """Insert all points into an empty `hash_table`."""
    for point in range(sawtooth.counts[0].points):
        _insert_key(sawtooth, point)


@deferred_kernel
def update_corners(sawtooth: SawtoothBound, dynamics: BlockDynamics) -> None:
    """Lower `corners` to the bounds of the single-state points, and recompute every point's corner bounds."""
    counts = sawtooth.counts[0]
    corner_bounds = sawtooth.means[0]
    for index in range(counts.points):
        point = sawtooth.points[index]
        if point.end - point.start == 1:
            corner = sawtooth.corners[dynamics.blocks[point.block].offset + sawtooth.states[point.start]]
            for action in range(len(corner)):
                corner[action] = min(corner[action], sawtooth.action_bounds[index, action].upper, point.upper)
    for index in range(counts.points):
        point = sawtooth.points[index]
        states, masses = get_belief(sawtooth, index)
        average_rows(sawtooth.corners, dynamics.blocks[point.block].offset, states, masses, corner_bounds)
        for action in range(len(corner_bounds)):
            bound = sawtooth.action_bounds[index, action]
            bound.corner_bound = corner_bounds[action]
            bound.upper = min(bound.upper, bound.corner_bound)
        point.corner_bound = find_max(corner_bounds)
        tighten_point(sawtooth, index, point.corner_bound)
    counts.work += (counts.states // 2 + 10 * counts.points) * len(corner_bounds)
