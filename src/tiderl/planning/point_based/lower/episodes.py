"""Point-based backups along simulated episodes, from the last belief to the first.

As in forward search value iteration (Shani, Brafman and Shimony 2007), an episode tracks a true state. It mixes the
lower bound's greedy action, the upper bound's best action for the true state, and uniformly random actions.
"""

from typing import NamedTuple

import numpy as np

from tiderl._base.arrays import INDEX, Array, Integer
from tiderl._jit.decorators import deferred_kernel, tiered_helper
from tiderl._jit.random_streams import STRIDE, mix_bits
from tiderl._jit.references import pass_by_reference
from tiderl.planning.point_based.blocks import (
    BlockDynamics,
    BlockLayout,
    SuccessorBeliefs,
    average_rows,
    compute_successors,
    find_max,
    get_branches,
    get_outcome_offsets,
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

_MAX_LENGTH = 3  # in effective horizons
_MIN_LENGTH_FRACTION = 0.3  # Lengths are log-uniform from this fraction of the maximum.
_MAX_STATES = 4_000_000  # summed over the beliefs of an episode
_MAX_RANDOM_ACTION_RATE = 0.3
_FULL_BACKUP_RATE = 0.25  # the fraction of backups that try every action


@pass_by_reference
class BeliefTrajectory(NamedTuple):
    """The beliefs and actions of one episode."""

    pending_count: Array  # [1]: the number of steps that are still to be backed up
    blocks: Array  # [step]
    actions: Array  # [step]
    offsets: Array  # into `states` and `masses`, by step
    states: Array
    masses: Array
    stream: Array

    @staticmethod
    def allocate(layout: BlockLayout, effective_horizon: float, stream: Array) -> BeliefTrajectory:
        length = int(_MAX_LENGTH * effective_horizon) + 2
        capacity = min(length * layout.max_width, _MAX_STATES + layout.max_width)
        return BeliefTrajectory(
            pending_count=np.zeros(1, np.int64),
            blocks=np.zeros(length, np.int64),
            actions=np.zeros(length, np.int64),
            offsets=np.zeros(length + 1, np.int64),
            states=np.empty(capacity, INDEX),
            masses=np.empty(capacity),
            stream=stream,
        )


@tiered_helper
def sample_uniform(stream: Array) -> float:
    """Return a random number in [0, 1)."""
    stream[0] += STRIDE
    return np.int64(mix_bits(stream[0]) >> np.uint64(11)) / 2.0**53


@tiered_helper
def sample_index(stream: Array, probabilities: Array) -> Integer:
    remainder = sample_uniform(stream)
    index = 0
    while index < len(probabilities) - 1 and remainder >= probabilities[index]:
        remainder -= probabilities[index]
        index += 1
    return index


@tiered_helper
def _start_episode(dynamics: BlockDynamics, trajectory: BeliefTrajectory) -> Integer:
    """Sample a start state, and write its root belief. Returns the state."""
    block_state = sample_index(trajectory.stream, dynamics.start)
    block = 0
    while dynamics.blocks[block].offset + dynamics.blocks[block].width <= block_state:
        block += 1
    write_start_belief(dynamics, block, trajectory.states, trajectory.masses)
    trajectory.blocks[0] = block
    trajectory.offsets[1] = dynamics.blocks[block].width
    return block_state - dynamics.blocks[block].offset


@tiered_helper
def _sample_transition(
    dynamics: BlockDynamics, block: Integer, state: Integer, action: Integer, stream: Array
) -> tuple[Integer, Integer]:
    """Sample the branch and the next state, given that the episode continues. The branch is −1 if it cannot."""
    branches = get_branches(dynamics, block, action)
    offsets = get_outcome_offsets(dynamics, block, action)
    total = 0.0
    slot: Integer = -1
    for k in range(offsets[state], offsets[state + 1]):
        total += dynamics.weight[k]
        slot = np.int64(dynamics.slot[k]) if sample_uniform(stream) * total <= dynamics.weight[k] else slot
    if slot < 0 or len(branches) == 0:
        return -1, state
    slot += branches[0].slot_start
    branch = 0
    while branches[branch].slot_end <= slot:
        branch += 1
    return branch, np.int64(dynamics.slot_state[slot])


@tiered_helper
def _simulate_episode(
    vectors: AlphaVectorSet,
    dynamics: BlockDynamics,
    successors: SuccessorBeliefs,
    trajectory: BeliefTrajectory,
    min_gain: float,
) -> Integer:
    """Fill `trajectory`, up to the first belief whose bounds are within `min_gain`. Returns its length."""
    stream = trajectory.stream
    upper_bounds = vectors.means[0]
    state = _start_episode(dynamics, trajectory)
    length = 1 + np.int64((len(trajectory.blocks) - 1) * _MIN_LENGTH_FRACTION ** sample_uniform(stream))
    informed_rate = sample_uniform(stream) ** 2
    random_rate = _MAX_RANDOM_ACTION_RATE * sample_uniform(stream) ** 2
    for step in range(length):
        block = trajectory.blocks[step]
        offset = dynamics.blocks[block].offset
        states = trajectory.states[trajectory.offsets[step] : trajectory.offsets[step + 1]]
        masses = trajectory.masses[trajectory.offsets[step] : trajectory.offsets[step + 1]]
        node, value = find_best_node(vectors, block, states, masses)
        average_rows(vectors.q_upper_bound, offset, states, masses, upper_bounds)
        if find_max(upper_bounds) <= value + min_gain:
            return step
        action = np.int64(vectors.nodes[node].action)
        proposal: Integer = action
        if sample_uniform(stream) < random_rate:
            proposal = np.int64(sample_uniform(stream) * len(upper_bounds))
        elif sample_uniform(stream) < informed_rate:
            state_q = vectors.q_upper_bound[offset + state]
            for other in range(len(state_q)):
                proposal = other if state_q[other] > state_q[proposal] else proposal
        action = proposal if upper_bounds[proposal] > value else action
        trajectory.actions[step] = action
        branch, state = _sample_transition(dynamics, block, state, action, stream)
        if branch < 0 or step + 1 == length:
            return step + 1
        work = compute_successors(dynamics, block, action, states, masses, successors)
        vectors.counts[0].work += work + len(states) * len(upper_bounds) // 4
        states, masses = get_successor(successors, branch)
        start = trajectory.offsets[step + 1]
        if len(states) == 0 or start + len(states) > len(trajectory.states):
            return step + 1
        for i in range(len(states)):
            trajectory.states[start + i] = states[i]
            trajectory.masses[start + i] = masses[i]
        trajectory.offsets[step + 2] = start + len(states)
        trajectory.blocks[step + 1] = get_branches(dynamics, block, action)[branch].next_block
    return length


@deferred_kernel
def run_episodes(
    vectors: AlphaVectorSet,
    dynamics: BlockDynamics,
    successors: SuccessorBeliefs,
    trajectory: BeliefTrajectory,
    min_gain: float,
    work: int,
) -> bool:
    """Simulate and back up episodes for `work` more units. Returns False if `vectors` runs out of capacity."""
    counts = vectors.counts[0]
    work_limit = counts.work + work
    while counts.work < work_limit:
        if trajectory.pending_count[0] == 0:
            trajectory.pending_count[0] = _simulate_episode(vectors, dynamics, successors, trajectory, min_gain)
            counts.work += 200 + 2 * len(dynamics.start)
            continue
        step = trajectory.pending_count[0] - 1
        if not has_vector_capacity(vectors, dynamics, trajectory.blocks[step]):
            return False
        trajectory.pending_count[0] = step
        states = trajectory.states[trajectory.offsets[step] : trajectory.offsets[step + 1]]
        masses = trajectory.masses[trajectory.offsets[step] : trajectory.offsets[step + 1]]
        action = ALL_ACTIONS if sample_uniform(trajectory.stream) < _FULL_BACKUP_RATE else trajectory.actions[step]
        back_up_belief(vectors, dynamics, successors, trajectory.blocks[step], states, masses, action, min_gain)
    return True
