"""The memory layout of a POMDP for belief updates.

A *block* is a set of states that contains the whole support of a belief (see `partition`). A belief is a block index,
an array of states, numbered within the block, and their probability masses. A *block state* is `block.offset + state`.
The *root blocks* come first: they hold copies of the start states, one block for each first observation. With a finite
horizon, every block is repeated for every step.

A *branch* of (block, action) is an observation that can follow. Its *slots* are the next states that it can lead to.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tiderl._base import limits
from tiderl._base.arrays import INDEX, Array, Integer
from tiderl._jit.decorators import inline_ir, tiered_helper, tiered_kernel
from tiderl._jit.references import pass_by_reference
from tiderl._linalg import bellman
from tiderl._linalg.bellman import Mdp
from tiderl.core.model.model import Model
from tiderl.core.model.table import compute_offsets, compute_row_indices
from tiderl.planning.point_based.arrays import RecordArray, define_record
from tiderl.planning.point_based.partition import UNREACHABLE, group_start_states, partition_states

_MIN_MASS = 1e-30  # within the float32 range
_MAX_MASS_ERROR = 1e-15  # of the minimum mass times the largest reward, relative to a typical reward

BLOCK = define_record(offset=np.int64, width=np.int64, first_row=np.int64)  # `width` is its number of states
BRANCH = define_record(observation=np.int64, next_block=np.int64, slot_start=np.int64, slot_end=np.int64)


@pass_by_reference
class BlockDynamics(NamedTuple):
    """The transitions and rewards, by block."""

    blocks: RecordArray
    branch_offsets: Array  # into `branches`, by `block * action_count + action`
    branches: RecordArray
    slot_state: Array  # [slot]: the next state, numbered within the branch's next block
    outcome_offsets: Array  # into `slot` and `weight`, by `block.first_row + action * block.width + state`
    slot: Array  # [outcome]: relative to the first slot of its (block, action)
    weight: Array  # [outcome]: discount × probability
    reward: Array  # [block state, action]: −∞ if the action is unavailable
    start: Array  # [block state of the root blocks]: the start distribution
    min_mass: float  # A floor that keeps a state in the support, so that its unavailable actions stay excluded


@pass_by_reference
class SuccessorBeliefs(NamedTuple):
    """The output buffers of `compute_successors`."""

    slot_values: Array  # [slot]: scratch
    offsets: Array  # into `states` and `masses`, by branch
    probability: Array  # [branch]: discount × probability of its observation
    states: Array
    masses: Array


@dataclass(frozen=True, eq=False)
class BlockLayout:
    """A model's `BlockDynamics`, with the mapping back to the model.

    Attributes:
        state: `[block state of one step]`, the model's state.
        root_count: The number of root blocks.
        reward_scale: The magnitude of a typical reward. Values that are stored in float32 are divided by it.
    """

    model: Model
    dynamics: BlockDynamics
    state: Array
    root_count: int
    reward_scale: float

    @staticmethod
    def from_model(model: Model, terminal_values: Array | None = None) -> BlockLayout:
        """`terminal_values[state]` is the reward at the horizon."""
        start_states, group_offsets = group_start_states(model)
        label = partition_states(model)
        next_states = np.flatnonzero(label != UNREACHABLE)
        next_states = next_states[np.argsort(label[next_states], kind="stable")]
        widths = np.concatenate([np.diff(group_offsets), np.unique(label[next_states], return_counts=True)[1]])
        state = np.concatenate([start_states, next_states])
        blocks = np.empty(len(widths), BLOCK)
        blocks["width"] = widths
        blocks["offset"] = np.cumsum(widths) - widths
        blocks["first_row"] = blocks["offset"] * len(model.actions)
        block_state = np.zeros(len(model.states), np.int64)
        block_state[next_states] = len(start_states) + np.arange(len(next_states))
        dynamics = _build_dynamics(model, blocks, state, block_state, model.initial[start_states])
        if model.horizon is not None:
            dynamics = _unroll_horizon(model, dynamics, state, terminal_values)
        scale = compute_reward_scale(dynamics.reward)
        max_reward = np.abs(dynamics.reward).max(where=dynamics.reward > -np.inf, initial=scale)
        dynamics = dynamics._replace(min_mass=float(min(_MIN_MASS, _MAX_MASS_ERROR * scale / max_reward)))
        return BlockLayout(model, dynamics, state, len(group_offsets) - 1, scale)

    @cached_property
    def root_probabilities(self) -> Array:
        return np.add.reduceat(self.dynamics.start, self.dynamics.blocks["offset"][: self.root_count])

    @cached_property
    def max_width(self) -> int:
        return int(self.dynamics.blocks["width"].max())

    @cached_property
    def max_branches(self) -> int:
        """The maximum number of branches of a (block, action)."""
        return int(np.diff(self.dynamics.branch_offsets).max())

    @cached_property
    def max_slots(self) -> int:
        """The maximum number of slots of a (block, action)."""
        slot_counts = self.dynamics.branches["slot_end"] - self.dynamics.branches["slot_start"]
        return int(np.bincount(compute_row_indices(self.dynamics.branch_offsets), slot_counts, 1).max())

    def allocate_successors(self) -> SuccessorBeliefs:
        return SuccessorBeliefs(
            slot_values=np.zeros(self.max_slots),
            offsets=np.zeros(self.max_branches + 1, np.int64),
            probability=np.zeros(self.max_branches),
            states=np.zeros(self.max_slots, INDEX),
            masses=np.zeros(self.max_slots),
        )


def compute_reward_scale(reward: Array) -> float:
    """Return the magnitude of a typical `reward[state, action]`. Dominated actions count only if all others pay 0."""
    best = np.abs(reward.max(axis=1))
    magnitudes = best[best > 0] if best.any() else -reward[(reward < 0) & (reward > -np.inf)]
    return float(np.quantile(magnitudes, 0.25 if best.any() else 0, method="lower")) if len(magnitudes) else 1.0


def _build_dynamics(model: Model, blocks: Array, state: Array, block_state: Array, start: Array) -> BlockDynamics:
    action_count = len(model.actions)
    outcome_count = int(np.diff(model.table.offsets[::action_count])[state].sum())
    pair_count = len(blocks) * action_count
    dynamics = BlockDynamics(
        blocks=blocks,
        branch_offsets=np.zeros(pair_count + 1, np.int64),
        branches=np.empty(min(outcome_count, pair_count * len(model.observations)), BRANCH),
        slot_state=np.empty(outcome_count, INDEX),
        outcome_offsets=np.zeros(len(state) * action_count + 1, INDEX),
        slot=np.empty(outcome_count, INDEX),
        weight=np.empty(outcome_count),
        reward=model.mdp.reward[state],
        start=start,
        min_mass=_MIN_MASS,
    )
    block_index = compute_row_indices(compute_offsets(blocks["width"]))[block_state]
    local_index = block_state - blocks["offset"][block_index]
    observation = model.table.observation
    _fill_dynamics(model.mdp, observation, len(model.observations), state, block_index, local_index, dynamics)
    return dynamics._replace(branches=dynamics.branches[: dynamics.branch_offsets[-1]].copy())


def _unroll_horizon(
    model: Model, dynamics: BlockDynamics, state: Array, terminal_values: Array | None
) -> BlockDynamics:
    """Repeat the blocks for each step, with shared outcomes. The last step has no branches."""
    horizon = model.horizon
    assert horizon is not None
    size = horizon * (dynamics.reward.size + 4 * len(dynamics.branches))
    limits.require_within("choices over the horizon", size, limits.ENTRIES, "Use a shorter horizon, or none.")
    blocks = np.tile(dynamics.blocks, horizon)
    blocks["offset"] += np.repeat(np.arange(horizon) * len(state), len(dynamics.blocks))
    branches = np.tile(dynamics.branches, horizon - 1)
    branches["next_block"] += np.repeat(np.arange(1, horizon) * len(dynamics.blocks), len(dynamics.branches))
    branch_counts = np.diff(dynamics.branch_offsets)
    branch_offsets = np.concatenate([[0], np.tile(branch_counts, horizon - 1), 0 * branch_counts]).cumsum()
    reward = np.tile(dynamics.reward, (horizon, 1))
    if terminal_values is not None:
        reward[-len(state) :] = bellman.compute_action_values(model.mdp, terminal_values)[state]
    return dynamics._replace(blocks=blocks, branch_offsets=branch_offsets, branches=branches, reward=reward)


@tiered_kernel
def _fill_dynamics(
    mdp: Mdp,
    observation: Array,
    observation_count: int,
    state: Array,
    block_index: Array,
    local_index: Array,
    dynamics: BlockDynamics,
) -> None:
    """Group the outcomes by observation. `block_index` and `local_index` locate each of the model's next states."""
    action_count = mdp.reward.shape[1]
    # The outcomes of a branch form a linked list, whose last element points to itself.
    list_head = np.empty(observation_count, np.int64)
    list_next = np.empty(len(dynamics.slot), INDEX)
    last_pair = np.full(observation_count, -1)
    slot_by_state = np.full(len(local_index), -1)
    outcome_count = 0
    slot_count = 0
    branch_count = 0
    for pair in range(len(dynamics.branch_offsets) - 1):
        block = dynamics.blocks[pair // action_count]
        action = pair % action_count
        for i in range(block.width):
            row = state[block.offset + i] * action_count + action
            for k in range(mdp.offsets[row], mdp.offsets[row + 1]):
                if mdp.weight[k] > 0:
                    y = observation[k]
                    if last_pair[y] != pair:
                        last_pair[y] = pair
                        list_head[y] = outcome_count
                        dynamics.branches[branch_count].observation = y
                        dynamics.branches[branch_count].next_block = block_index[mdp.target[k]]
                        branch_count += 1
                    list_next[outcome_count] = list_head[y]
                    list_head[y] = outcome_count
                    dynamics.slot[outcome_count] = mdp.target[k]
                    dynamics.weight[outcome_count] = mdp.weight[k]
                    outcome_count += 1
            dynamics.outcome_offsets[block.first_row + action * block.width + i + 1] = outcome_count
        first_slot = slot_count
        for j in range(dynamics.branch_offsets[pair], branch_count):
            branch = dynamics.branches[j]
            branch.slot_start = slot_count
            outcome = -1
            next_outcome = list_head[branch.observation]
            while next_outcome != outcome:
                outcome = next_outcome
                next_outcome = list_next[outcome]
                target = dynamics.slot[outcome]
                if slot_by_state[target] < branch.slot_start:
                    slot_by_state[target] = slot_count
                    dynamics.slot_state[slot_count] = local_index[target]
                    slot_count += 1
                dynamics.slot[outcome] = slot_by_state[target] - first_slot
            branch.slot_end = slot_count
        dynamics.branch_offsets[pair + 1] = branch_count


@inline_ir
def get_branches(dynamics: BlockDynamics, block: Integer, action: Integer) -> RecordArray:
    pair = block * dynamics.reward.shape[1] + action
    return dynamics.branches[dynamics.branch_offsets[pair] : dynamics.branch_offsets[pair + 1]]


@inline_ir
def get_outcome_offsets(dynamics: BlockDynamics, block: Integer, action: Integer) -> Array:
    """Return `outcome_offsets`, indexed by the state within `block`."""
    return dynamics.outcome_offsets[dynamics.blocks[block].first_row + action * dynamics.blocks[block].width :]


@tiered_helper
def write_start_belief(dynamics: BlockDynamics, block: Integer, states: Array, masses: Array) -> None:
    """Write the belief of a root block, whose support is the whole block."""
    root = dynamics.blocks[block]
    probability = 0.0
    for i in range(root.width):
        probability += dynamics.start[root.offset + i]
    for i in range(root.width):
        states[i] = i
        masses[i] = max(dynamics.start[root.offset + i] / probability, dynamics.min_mass)


@tiered_helper
def compute_successors(
    dynamics: BlockDynamics, block: Integer, action: Integer, states: Array, masses: Array, successors: SuccessorBeliefs
) -> Integer:
    """Apply Bayes' rule for every branch y: b'(s') ∝ Σ_s b(s) P(s', y | s, action). Returns the work done."""
    branches = get_branches(dynamics, block, action)
    if len(branches) == 0:
        return 0
    first_slot = branches[0].slot_start
    joint = successors.slot_values[: branches[-1].slot_end - first_slot]
    for k in range(len(joint)):
        joint[k] = 0.0
    offsets = get_outcome_offsets(dynamics, block, action)
    outcome_count = np.int64(0)
    for i in range(len(states)):
        mass = masses[i]
        start = offsets[states[i]]
        end = offsets[states[i] + INDEX(1)]
        outcome_count += np.int64(end - start)
        for k in range(start, end):
            joint[dynamics.slot[k]] += mass * dynamics.weight[k]
    size = np.uint64(0)
    for j in range(len(branches)):
        branch_masses = joint[branches[j].slot_start - first_slot : branches[j].slot_end - first_slot]
        branch_states = dynamics.slot_state[branches[j].slot_start : branches[j].slot_end]
        probability = 0.0
        for k in range(len(branch_masses)):
            probability += branch_masses[k]
        if probability > 0:
            scale = 1 / max(probability, 1e-300)
            for k in range(len(branch_masses)):
                if branch_masses[k] > 0:
                    successors.states[size] = branch_states[k]
                    successors.masses[size] = max(branch_masses[k] * scale, dynamics.min_mass)
                    size += np.uint64(1)
        successors.probability[j] = probability
        successors.offsets[j + 1] = size
    return 50 + 10 * len(branches) + outcome_count + 2 * len(states) + len(joint) // 4 + np.int64(size)


@inline_ir
def get_successor(successors: SuccessorBeliefs, branch: Integer) -> tuple[Array, Array]:
    """Return the states and masses of the belief after `branch`."""
    start = successors.offsets[branch]
    end = successors.offsets[branch + 1]
    return successors.states[start:end], successors.masses[start:end]


@tiered_helper
def average_rows(table: Array, offset: Integer, states: Array, masses: Array, means: Array) -> None:
    """Set `means[a] = Σ_i masses[i] table[offset + states[i], a]`."""
    rows = table[offset:]
    for action in range(len(means)):
        means[action] = 0.0
    for i in range(len(states)):
        for action in range(len(means)):
            means[action] += masses[i] * rows[states[i], action]


@tiered_helper
def find_max(values: Array) -> float:
    maximum = -np.inf
    for i in range(len(values)):
        maximum = max(maximum, values[i])
    return maximum
