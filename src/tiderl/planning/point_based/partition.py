"""Partition the states into blocks, so that the support of every belief after the first step lies within one block.

Two states share a block if one action and observation can lead to both from one block. This finds the fully observed
part of the state, such as the agent's position, whether or not the model declares it.
"""

from typing import NamedTuple

import numpy as np

from tiderl._base.arrays import Array, Integer
from tiderl._jit.decorators import nonallocating_helper, tiered_kernel
from tiderl._linalg.bellman import Mdp
from tiderl.core.model.model import Model

UNREACHABLE = -1
_MAX_PASSES = 30  # over the outcomes. After that, all states go into one block.
_POPPED, _PUSHED, _NEXT_GROUP = range(3)


class _UnionFind(NamedTuple):
    """Disjoint sets of states, and a queue of the sets whose successors must be merged again."""

    parent: Array  # [state]: UNREACHABLE until it is in a set
    next_member: Array  # [state]: a circular list of each set
    is_queued: Array
    queue: Array  # a ring buffer
    counters: Array  # indexed by _POPPED, _PUSHED and _NEXT_GROUP


def group_start_states(model: Model) -> tuple[Array, Array]:
    """Return the start states, sorted by first observation, and the offsets of each observation's group."""
    states = np.flatnonzero(model.initial)
    observation = 0 * states if model.first_observation is None else model.first_observation[states].astype(np.int64)
    order = np.argsort(observation, kind="stable")
    return states[order], np.append(np.unique(observation[order], return_index=True)[1], len(states))


def partition_states(model: Model) -> Array:
    """Return a block label for each state, or UNREACHABLE if no reachable transition enters it."""
    state_count = len(model.states)
    sets = _UnionFind(
        parent=np.full(state_count, UNREACHABLE),
        next_member=np.arange(state_count),
        is_queued=np.zeros(state_count, bool),
        queue=np.empty(state_count, np.int64),
        counters=np.zeros(3, np.int64),
    )
    arguments = (model.mdp, model.table.observation, len(model.observations), *group_start_states(model), sets)
    pass_size = len(model.table.target) + 1000
    for _ in range(_MAX_PASSES + 10**7 // pass_size):
        if _merge_successors(*arguments, pass_size):
            return sets.parent
    return np.zeros(state_count, np.int64)


@nonallocating_helper
def _find_root(parent: Array, state: Integer) -> Integer:
    while parent[state] != state:
        parent[state] = parent[parent[state]]
        state = parent[state]
    return state


@nonallocating_helper
def _merge_sets(sets: _UnionFind, first: Integer, second: Integer) -> None:
    """Merge the sets of two states, and queue the result if it changed. `second` may be new, and may equal `first`."""
    parent, next_member, is_queued, queue, counters = sets
    is_new = parent[second] == UNREACHABLE
    if is_new:
        parent[second] = second
    first = _find_root(parent, first)
    second = _find_root(parent, second)
    if first != second:
        parent[second] = first
        next_member[first], next_member[second] = next_member[second], next_member[first]
    if (is_new or first != second) and not is_queued[first]:
        is_queued[first] = True
        queue[counters[_PUSHED] % len(queue)] = first
        counters[_PUSHED] += 1


@tiered_kernel
def _merge_successors(
    mdp: Mdp,
    observation: Array,
    observation_count: int,
    start_states: Array,
    group_offsets: Array,
    sets: _UnionFind,
    outcome_budget: int,
) -> bool:
    """Merge sets until a fixed point, and set each state's parent to its root.

    Returns False after reading `outcome_budget` outcomes. The next call resumes there.
    """
    parent, next_member, is_queued, queue, counters = sets
    action_count = mdp.reward.shape[1]
    members = np.empty(len(parent), np.int64)
    representative = np.empty(observation_count, np.int64)  # a next state with this observation, in this iteration
    last_iteration = np.zeros(observation_count, np.int64)
    iteration = 0
    while counters[_NEXT_GROUP] < len(group_offsets) - 1 or counters[_POPPED] < counters[_PUSHED]:
        member_count = 0
        group = counters[_NEXT_GROUP]
        if group < len(group_offsets) - 1:
            for index in range(group_offsets[group], group_offsets[group + 1]):
                members[member_count] = start_states[index]
                member_count += 1
            counters[_NEXT_GROUP] += 1
        else:
            root = queue[counters[_POPPED] % len(queue)]
            counters[_POPPED] += 1
            is_queued[root] = False
            state = root
            while parent[root] == root and (member_count == 0 or state != root):
                members[member_count] = state
                member_count += 1
                state = next_member[state]
        for action in range(action_count):
            iteration += 1
            for member in range(member_count):
                row = members[member] * action_count + action
                for k in range(mdp.offsets[row], mdp.offsets[row + 1]):
                    outcome_budget -= 1
                    if mdp.weight[k] > 0:
                        target = np.int64(mdp.target[k])
                        if last_iteration[observation[k]] != iteration:
                            last_iteration[observation[k]] = iteration
                            representative[observation[k]] = target
                        other = representative[observation[k]]
                        if parent[target] == UNREACHABLE or parent[target] != parent[other]:
                            _merge_sets(sets, other, target)
        if outcome_budget < 0:
            return False
    for state in range(len(parent)):
        if parent[state] != UNREACHABLE:
            parent[state] = _find_root(parent, state)
    return True
