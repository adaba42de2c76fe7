"""Graph algorithms on an MDP: strongly connected components, end components, and paths to a set of states.

An outcome is an edge if its weight is positive. A `mask[state, action]` selects a subset of the actions.
"""

from typing import NamedTuple

import numpy as np

from tiderl._base.arrays import INDEX, Array, Integer
from tiderl._jit.decorators import tiered_kernel
from tiderl._linalg.bellman import Mdp

NO_ACTION = -1


class Components(NamedTuple):
    """Strongly connected components, numbered so that each comes after all those that it leads to.

    Attributes:
        order: `[states]`, the states grouped by component, each group in depth-first postorder.
        offsets: `[components + 1]`. Component c has the states `order[offsets[c]:offsets[c + 1]]`.
        labels: `[states]`, the component of each state.
    """

    order: Array
    offsets: Array
    labels: Array


def find_components(mdp: Mdp) -> Components:
    """Find the strongly connected components by Tarjan's algorithm."""
    return Components(*_run_tarjan(mdp.offsets, mdp.target, mdp.weight, len(mdp.reward)))


def restrict_actions(mdp: Mdp, mask: Array) -> Mdp:
    """Return a copy of `mdp` in which the actions outside `mask` are unavailable and have no edges."""
    weight = mdp.weight.copy()
    _clear_rows(mdp.offsets, mask.ravel(), weight)
    return Mdp(mdp.offsets, mdp.target, weight, np.where(mask, mdp.reward, -np.inf))


def find_end_components(mdp: Mdp, mask: Array, components: Components) -> tuple[Array, Array]:
    """Find the maximal end components within `mask` (de Alfaro, 1997), given the `components` of `mdp`.

    An end component is a strongly connected set of states, with actions that never leave it. `mask` must exclude the
    actions that can end the episode. Returns the mask of those actions, and `labels[state]`, which identifies the end
    component of each state that has such an action.
    """
    mask = mask.copy()
    labels = components.labels
    is_decomposed = np.count_nonzero(mask) == np.count_nonzero(mdp.reward > -np.inf)
    while _drop_leaving_actions(mdp, labels, mask) or not is_decomposed:
        mask = prune_actions(mdp, mask)
        if not mask.any():
            break
        labels = find_components(restrict_actions(mdp, mask)).labels
        is_decomposed = True
    return mask, labels


def prune_actions(mdp: Mdp, mask: Array) -> Array:
    """Return the largest subset of `mask` in which no action can lead to a state that has no action."""
    pruned = mask.copy()
    _prune_actions(*_list_predecessors(mdp, mask), pruned)
    return pruned


def route_to_targets(mdp: Mdp, mask: Array, exits: Array, actions: Array | None = None) -> Array:
    """Choose for each state an action within `mask` that approaches a target, or `NO_ACTION` if there is no path.

    The targets are the end of the episode, whose probability is `exits[state, action]`, and the states that already
    have one of `actions[state]`. In breadth-first order from the targets, each state takes the action that is most
    likely to lead to an earlier state.
    """
    routed = np.full(len(mask), NO_ACTION) if actions is None else actions.copy()
    _route_to_targets(mdp, *_list_predecessors(mdp, mask), mask, exits, routed)
    return routed


def find_active_states(mask: Array) -> Array:
    """Return the mask `[state]` of the states that have an action in `mask`."""
    is_active = np.zeros(len(mask), bool)
    is_active[np.flatnonzero(mask) // mask.shape[1]] = True  # much faster than any() along a short axis
    return is_active


@tiered_kernel
def _run_tarjan(offsets: Array, target: Array, weight: Array, state_count: int) -> tuple[Array, Array, Array]:
    """Return the fields of `Components`. A state is stacked when its search finishes, as in Pearce (2016)."""
    action_count = (len(offsets) - 1) // state_count
    assigned = state_count + 1  # lowlink of a state that has a component, plus the component's number
    lowlink = np.zeros(state_count, INDEX)
    order = np.empty(state_count, INDEX)
    stack = np.empty(state_count, INDEX)
    frames = np.empty((state_count, 3), INDEX)  # state, its preorder number, its next outcome
    component_offsets = np.zeros(state_count + 1, INDEX)
    preorder = stack_size = ordered_count = component_count = 0
    for root in range(state_count):
        depth = 0
        child: Integer = -1 if lowlink[root] else root
        while child >= 0 or depth:
            if child >= 0:
                preorder += 1
                lowlink[child] = preorder
                frames[depth, 0] = child
                frames[depth, 1] = preorder
                frames[depth, 2] = offsets[child * action_count]
                depth += 1
                child = -1
            state = frames[depth - 1, 0]
            lowest = lowlink[state]
            for k in range(frames[depth - 1, 2], offsets[(state + 1) * action_count]):
                if weight[k] > 0:
                    if lowlink[target[k]] == 0:
                        child = np.int64(target[k])
                        frames[depth - 1, 2] = k
                        break
                    lowest = min(lowest, lowlink[target[k]])
            lowlink[state] = lowest
            if child >= 0:
                continue
            depth -= 1
            stack[stack_size] = state
            stack_size += 1
            if lowest == frames[depth, 1]:
                first = stack_size - 1
                while first and lowlink[stack[first - 1]] >= lowest:
                    first -= 1
                for index in range(first, stack_size):
                    lowlink[stack[index]] = assigned + component_count
                    order[ordered_count] = stack[index]
                    ordered_count += 1
                stack_size = first
                component_count += 1
                component_offsets[component_count] = ordered_count
    for index in range(state_count):
        lowlink[index] -= assigned
    return order, component_offsets[: component_count + 1], lowlink


@tiered_kernel
def _clear_rows(offsets: Array, mask: Array, weight: Array) -> None:
    for row in range(len(mask)):
        if not mask[row]:
            for k in range(offsets[row], offsets[row + 1]):
                weight[k] = 0.0


@tiered_kernel
def _drop_leaving_actions(mdp: Mdp, labels: Array, mask: Array) -> bool:
    """Remove from `mask` each action that can lead to another label. Return whether there was one."""
    offsets, target, weight, _ = mdp
    state_count, action_count = mask.shape
    has_dropped = False
    for state in range(state_count):
        for action in range(action_count):
            if mask[state, action]:
                row = state * action_count + action
                for k in range(offsets[row], offsets[row + 1]):
                    if labels[target[k]] != labels[state] and weight[k] > 0:
                        mask[state, action] = False
                        has_dropped = True
                        break
    return has_dropped


@tiered_kernel
def _list_predecessors(mdp: Mdp, mask: Array) -> tuple[Array, Array]:
    """Return `offsets[state]` into a list of the rows within `mask` that lead to each state."""
    offsets, target, weight, _ = mdp
    is_selected = mask.reshape(-1)
    cursor = np.zeros(len(mask) + 2, INDEX)
    for row in range(len(is_selected)):
        if is_selected[row]:
            for k in range(offsets[row], offsets[row + 1]):
                cursor[target[k] + 2] += weight[k] > 0
    for state in range(len(mask)):
        cursor[state + 2] += cursor[state + 1]
    rows = np.empty(cursor[len(mask) + 1], INDEX)
    for row in range(len(is_selected)):
        if is_selected[row]:
            for k in range(offsets[row], offsets[row + 1]):
                if weight[k] > 0:
                    rows[cursor[target[k] + 1]] = row
                    cursor[target[k] + 1] += 1
    return cursor[: len(mask) + 1], rows


@tiered_kernel
def _prune_actions(predecessor_offsets: Array, predecessor_rows: Array, mask: Array) -> None:
    state_count, action_count = mask.shape
    is_selected = mask.reshape(-1)
    remaining = np.zeros(state_count, INDEX)
    queue = np.empty(state_count, INDEX)
    head = tail = 0
    for state in range(state_count):
        for action in range(action_count):
            remaining[state] += mask[state, action]
        if remaining[state] == 0:
            queue[tail] = state
            tail += 1
    while head < tail:
        for k in range(predecessor_offsets[queue[head]], predecessor_offsets[queue[head] + 1]):
            row = predecessor_rows[k]
            if is_selected[row]:
                is_selected[row] = False
                source = row // INDEX(action_count)
                remaining[source] -= 1
                if remaining[source] == 0:
                    queue[tail] = source
                    tail += 1
        head += 1


@tiered_kernel
def _route_to_targets(
    mdp: Mdp, predecessor_offsets: Array, predecessor_rows: Array, mask: Array, exits: Array, actions: Array
) -> None:
    offsets, target, weight, _ = mdp
    state_count, action_count = mask.shape
    is_queued = np.zeros(state_count, np.bool_)
    queue = np.empty(state_count, INDEX)
    head = tail = 0
    for index in range(state_count):
        is_queued[index] = actions[index] != NO_ACTION
        for action in range(action_count):
            is_queued[index] |= mask[index, action] and exits[index, action] > 0
        queue[tail] = index
        tail += 1 if is_queued[index] else 0
    while head < tail:
        state = queue[head]
        head += 1
        if actions[state] == NO_ACTION:
            best_action = NO_ACTION
            best_progress = 0.0
            for action in range(action_count):
                if mask[state, action]:
                    row = state * action_count + action
                    progress = exits[state, action]
                    for k in range(offsets[row], offsets[row + 1]):
                        progress += weight[k] if actions[target[k]] != NO_ACTION else 0.0
                    if progress > best_progress:
                        best_action = action
                        best_progress = progress
            actions[state] = best_action
        for k in range(predecessor_offsets[state], predecessor_offsets[state + 1]):
            source = predecessor_rows[k] // INDEX(action_count)
            if not is_queued[source]:
                is_queued[source] = True
                queue[tail] = source
                tail += 1
