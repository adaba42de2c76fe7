"""Heuristic search value iteration (HSVI; Smith and Simmons 2005) on a graph of beliefs.

A trial's forward pass follows the upper bound's greedy action, and samples an observation in proportion to its
probability times its excess gap. The backward pass backs up both bounds. A belief that is reached again is the same
point. A trial can be suspended after any step.
"""

from typing import NamedTuple

import numpy as np

from tiderl._base.arrays import Array, Integer
from tiderl._jit.decorators import deferred_kernel, tiered_helper
from tiderl._jit.references import pass_by_reference
from tiderl.planning.point_based.arrays import RecordArray, define_record
from tiderl.planning.point_based.blocks import (
    BlockDynamics,
    BlockLayout,
    SuccessorBeliefs,
    compute_successors,
    get_branches,
    get_successor,
    write_start_belief,
)
from tiderl.planning.point_based.lower.alpha_vectors import (
    ALL_ACTIONS,
    AlphaVectorSet,
    back_up_belief,
    find_best_node,
    has_vector_capacity,
)
from tiderl.planning.point_based.lower.episodes import sample_index, sample_uniform
from tiderl.planning.point_based.upper.sawtooth import (
    EQUAL_RATIO,
    NONE,
    SawtoothBound,
    find_or_add_point,
    get_belief,
    has_point_capacity,
    interpolate_edge,
    tighten_point,
)

_CURSOR = define_record(
    point=np.int64,  # the next point of the forward pass, or NONE in the backward pass
    depth=np.int64,
    target_gap=np.float64,  # A gap below this ends the forward pass.
    may_jump=np.bool_,  # whether the trial can still jump to a corner
)
_NOT_COMPUTED = -np.inf  # an edge's lower bound, until a trial needs it
_REFRESH_GROWTH = 0.15  # Edges are interpolated again once their point's visit count has grown by this fraction.
_MAX_TARGET_RATIO = 0.97  # of a trial's target gap to the root's gap
_TARGET_RATIO_RANGE = 0.35  # The ratio is log-uniform, down to this fraction of the maximum.
_MAX_DEPTH = 20  # in effective horizons
_JUMPING_TRIAL_RATE = 0.6  # if the corner values are not exact
_JUMP_PROBABILITY = 0.2  # per step of such a trial
_FULL_BACKUP_RATE = 0.1  # the fraction of the lower bound's backups that try every action


@pass_by_reference
class TrialState(NamedTuple):
    """The parameters of the trials, and the state of the current one."""

    root_count: int  # The first points are the root beliefs, and the first edges lead to them. The next is scratch.
    gap_growth: Array  # [depth]: the factor by which the target gap grows in that step
    jump_rate: float
    cursor: RecordArray  # [1]
    path: Array  # the points that the backward pass has yet to back up
    stream: Array

    @staticmethod
    def allocate(layout: BlockLayout, effective_horizon: float, use_jumps: bool, stream: Array) -> TrialState:
        model = layout.model
        discount = max(model.discount, 1e-9)
        gap_growth = np.full(min(int(_MAX_DEPTH * effective_horizon), model.horizon or 10**9), 1 / discount)
        if model.horizon:  # The target shrinks with the discounted number of remaining steps.
            remaining = np.cumsum(discount ** np.arange(model.horizon))[::-1]
            gap_growth *= (np.append(remaining[1:], 0.0) / remaining)[: len(gap_growth)]
        cursor = np.zeros(1, _CURSOR)
        cursor["point"] = NONE
        path = np.empty(len(gap_growth), np.int64)
        return TrialState(layout.root_count, gap_growth, _JUMPING_TRIAL_RATE * use_jumps, cursor, path, stream)


@tiered_helper
def _refresh_edges(
    sawtooth: SawtoothBound, dynamics: BlockDynamics, successors: SuccessorBeliefs, point: Integer, action: Integer
) -> None:
    """Interpolate the successor beliefs of (`point`, `action`). The first call creates their edges."""
    counts = sawtooth.counts[0]
    block = sawtooth.points[point].block
    bound = sawtooth.action_bounds[point, action]
    branches = get_branches(dynamics, block, action)
    states, masses = get_belief(sawtooth, point)
    counts.work += compute_successors(dynamics, block, action, states, masses, successors)
    if bound.edge_count == NONE:
        bound.edge_offset = counts.edges
        for j in range(len(branches)):
            if successors.probability[j] > 0:
                edge = sawtooth.edges[counts.edges]
                edge.probability = successors.probability[j]
                edge.upper = np.inf
                edge.ratio = 0.0
                edge.branch = j
                counts.edges += 1
        bound.edge_count = counts.edges - bound.edge_offset
    for k in range(bound.edge_offset, bound.edge_offset + bound.edge_count):
        edge = sawtooth.edges[k]
        edge.lower = _NOT_COMPUTED
        if edge.ratio <= EQUAL_RATIO:
            states, masses = get_successor(successors, edge.branch)
            interpolate_edge(sawtooth, dynamics, branches[edge.branch].next_block, states, masses, edge)


@tiered_helper
def _back_up_action(sawtooth: SawtoothBound, point: Integer, action: Integer) -> bool:
    """Lower an expanded action's bound to r(b, a) + γ Σ_y P(y | b, a) V(b_ay). Returns whether it decreased."""
    bound = sawtooth.action_bounds[point, action]
    value = bound.reward
    for k in range(bound.edge_offset, bound.edge_offset + bound.edge_count):
        edge = sawtooth.edges[k]
        if edge.point != NONE:
            edge.upper = min(edge.upper, edge.remainder + edge.ratio * sawtooth.points[edge.point].upper)
        value += edge.probability * edge.upper
    sawtooth.counts[0].work += 30 + 10 * bound.edge_count
    has_decreased = value < bound.upper
    bound.upper = min(bound.upper, value)
    return has_decreased


@tiered_helper
def _find_greedy_action(sawtooth: SawtoothBound, point: Integer) -> Integer:
    bounds = sawtooth.action_bounds[point]
    best = 0
    for action in range(len(bounds)):
        best = action if bounds[action].upper > bounds[best].upper else best
    return best


@tiered_helper
def _back_up_point(
    sawtooth: SawtoothBound, dynamics: BlockDynamics, successors: SuccessorBeliefs, point: Integer
) -> Integer:
    """Back up the greedy action until its bound stops decreasing. Returns that action."""
    visits = sawtooth.points[point].visits
    while True:
        action = _find_greedy_action(sawtooth, point)
        bound = sawtooth.action_bounds[point, action]
        if bound.next_refresh <= visits:
            _refresh_edges(sawtooth, dynamics, successors, point, action)
            bound.next_refresh = visits + 1 + np.int64(_REFRESH_GROWTH * visits)
        if not _back_up_action(sawtooth, point, action):
            tighten_point(sawtooth, point, bound.upper)
            return action


@tiered_helper
def _sample_edge(sawtooth: SawtoothBound, start: Integer, end: Integer, trial: TrialState) -> Integer:
    """Sample from `edges[start:end]` by probability × (gap − target gap). Returns NONE if no gap exceeds the target."""
    selected = NONE
    total = 0.0
    for k in range(start, end):
        edge = sawtooth.edges[k]
        if edge.ratio > EQUAL_RATIO:
            edge.lower = max(edge.lower, sawtooth.points[edge.point].lower)
        excess = edge.probability * (min(edge.upper - edge.lower, 1e100) - trial.cursor[0].target_gap)
        if excess > 0:
            total += excess
            selected = k if sample_uniform(trial.stream) * total <= excess else selected
    return selected


@tiered_helper
def _start_trial(sawtooth: SawtoothBound, trial: TrialState) -> None:
    cursor = trial.cursor[0]
    gap = 0.0
    for k in range(trial.root_count):
        sawtooth.edges[k].upper = sawtooth.points[k].upper
        gap += sawtooth.edges[k].probability * (sawtooth.points[k].upper - sawtooth.points[k].lower)
    # Short trials tighten the bound near the root, and long ones propagate values from distant beliefs.
    cursor.target_gap = min(gap, 1e100) * _MAX_TARGET_RATIO * _TARGET_RATIO_RANGE ** sample_uniform(trial.stream)
    cursor.point = _sample_edge(sawtooth, np.int64(0), trial.root_count, trial)
    cursor.may_jump = sample_uniform(trial.stream) < trial.jump_rate
    sawtooth.counts[0].trials += 1
    sawtooth.counts[0].work += 200 + 20 * trial.root_count


@tiered_helper
def _run_forward_step(
    sawtooth: SawtoothBound,
    vectors: AlphaVectorSet,
    dynamics: BlockDynamics,
    successors: SuccessorBeliefs,
    trial: TrialState,
) -> None:
    """Back up the cursor's point, and move the cursor to a successor of its greedy action."""
    cursor = trial.cursor[0]
    index = cursor.point
    point = sawtooth.points[index]
    point.visits += 1
    action = _back_up_point(sawtooth, dynamics, successors, index)
    trial.path[cursor.depth] = index
    cursor.target_gap *= trial.gap_growth[cursor.depth]
    cursor.depth += 1
    bound = sawtooth.action_bounds[index, action]
    branches = get_branches(dynamics, point.block, action)
    states, masses = get_belief(sawtooth, index)
    sawtooth.counts[0].work += compute_successors(dynamics, point.block, action, states, masses, successors)
    for k in range(bound.edge_offset, bound.edge_offset + bound.edge_count):
        edge = sawtooth.edges[k]
        if edge.lower == _NOT_COMPUTED:
            next_states, next_masses = get_successor(successors, edge.branch)
            edge.lower = find_best_node(vectors, branches[edge.branch].next_block, next_states, next_masses)[1]
    selected = _sample_edge(sawtooth, bound.edge_offset, bound.edge_offset + bound.edge_count, trial)
    if selected == NONE or cursor.depth == len(trial.gap_growth):
        cursor.point = NONE
        return
    edge = sawtooth.edges[selected]
    block = branches[edge.branch].next_block
    states, masses = get_successor(successors, edge.branch)
    if cursor.may_jump and sample_uniform(trial.stream) < _JUMP_PROBABILITY:
        # Every interpolation uses the corners, even if no reachable belief is near one.
        cursor.may_jump = False
        i = sample_index(trial.stream, masses)
        states = states[i : i + 1]
        masses = masses[i : i + 1]
        masses[0] = 1.0
        edge = sawtooth.edges[trial.root_count]
        edge.upper = np.inf
        edge.lower = -np.inf
        edge.ratio = 0.0
    if edge.ratio > EQUAL_RATIO:
        cursor.point = edge.point
    else:
        cursor.point = find_or_add_point(sawtooth, dynamics, block, states, masses, edge)


@tiered_helper
def _add_root_point(sawtooth: SawtoothBound, dynamics: BlockDynamics) -> None:
    counts = sawtooth.counts[0]
    block = counts.points
    states = sawtooth.states[counts.states : counts.states + dynamics.blocks[block].width]
    masses = sawtooth.masses[counts.states : counts.states + dynamics.blocks[block].width]
    write_start_belief(dynamics, block, states, masses)
    find_or_add_point(sawtooth, dynamics, block, states, masses, sawtooth.edges[block])


@deferred_kernel
def run_trials(
    sawtooth: SawtoothBound,
    vectors: AlphaVectorSet,
    dynamics: BlockDynamics,
    successors: SuccessorBeliefs,
    trial: TrialState,
    min_gain: float,
    work: int,
) -> bool:
    """Add any missing root points, and run trials for `work` more units. False if `vectors` runs out of capacity."""
    counts = sawtooth.counts[0]
    cursor = trial.cursor[0]
    max_branches = len(successors.probability)
    while counts.points < trial.root_count and has_point_capacity(sawtooth, max_branches):
        _add_root_point(sawtooth, dynamics)
    work_limit = counts.work + vectors.counts[0].work + work
    while counts.work + vectors.counts[0].work < work_limit and has_point_capacity(sawtooth, max_branches):
        if cursor.point != NONE:
            _run_forward_step(sawtooth, vectors, dynamics, successors, trial)
        elif cursor.depth == 0:
            _start_trial(sawtooth, trial)
        else:
            index = trial.path[cursor.depth - 1]
            point = sawtooth.points[index]
            if not has_vector_capacity(vectors, dynamics, point.block):
                return False
            cursor.depth -= 1
            action = _back_up_point(sawtooth, dynamics, successors, index)
            if point.last_trial != counts.trials and point.upper - point.lower > min_gain:
                point.last_trial = counts.trials
                states, masses = get_belief(sawtooth, index)
                action = ALL_ACTIONS if sample_uniform(trial.stream) < _FULL_BACKUP_RATE else action
                lower = back_up_belief(vectors, dynamics, successors, point.block, states, masses, action, min_gain)
                point.lower = max(point.lower, lower)
    return True


@deferred_kernel
def sweep_points(sawtooth: SawtoothBound) -> None:
    """Run a Gauss–Seidel sweep over the points and their current edges. On cycles it converges faster than trials."""
    for point in range(sawtooth.counts[0].points - 1, -1, -1):
        bounds = sawtooth.action_bounds[point]
        action = _find_greedy_action(sawtooth, point)
        while bounds[action].edge_count != NONE and _back_up_action(sawtooth, point, action):
            action = _find_greedy_action(sawtooth, point)
        tighten_point(sawtooth, point, bounds[action].upper)
