"""Branch and bound over deterministic finite-state controllers (Meuleau, Kim, Kaelbling and Cassandra 1999).

The relaxation of a partial controller lets every unassigned cell observe the state. That is an MDP, and value iteration
from the parent's values stays above its optimum at every sweep.
"""

from collections.abc import Callable, Iterator

import numpy as np

from tiderl._base.arrays import Array
from tiderl._jit.decorators import kernel
from tiderl.planning.finite_state_controllers.controller_class import (
    ControllerClass,
    compute_choice_values,
    propagate_occupancy,
)
from tiderl.planning.finite_state_controllers.problem import ProductMdp

_UNASSIGNED = -1
_PRUNED = -1
_COMPLETE = -2
_RELATIVE_TOLERANCE = 1e-8  # of the incumbent's value, or of the reward scale if that is larger
_MAX_STACK_VALUES = 3e7


def run_branch_and_bound(
    controller_class: ControllerClass, get_incumbent_value: Callable[[], float], submit: Callable[[Array], object]
) -> Iterator[int]:
    """Depth-first search that yields its work. If it ends, no deterministic controller beats the incumbent."""
    problem = controller_class.problem
    choice_mask = controller_class.choice_mask
    choices = np.full(controller_class.shape[:3], _UNASSIGNED)
    q = np.empty(controller_class.q_shape)
    max_sweeps = int(np.clip(2e8 / controller_class.sweep_work, 2, 100 / (1 - problem.discount)))
    settings = (problem.discount, problem.reward_scale, max_sweeps)
    values = np.broadcast_to(problem.mdp_values, controller_class.value_shape).copy()
    stack: list[tuple[int, list[int], Array]] = []
    while True:
        incumbent = max(get_incumbent_value(), -1e300)  # It is −∞ until a feasible controller is known.
        threshold = incumbent + _RELATIVE_TOLERANCE * max(abs(incumbent), problem.reward_scale)
        cell, scores, sweeps = _solve_relaxation(
            problem.product_mdp, choice_mask, choices, values, q, threshold, settings
        )
        yield sweeps * controller_class.sweep_work + 10_000
        if cell == _COMPLETE:
            submit(np.where(choices == _UNASSIGNED, choice_mask.argmax(axis=1), choices))
        elif cell != _PRUNED:
            # A deep stack reuses an ancestor's values, which are looser but still upper bounds.
            stored = values if (len(stack) + 1) * values.size < _MAX_STACK_VALUES or not stack else stack[-1][2]
            stack.append((cell, [choice for choice in np.argsort(scores).tolist() if scores[choice] > -np.inf], stored))
        while stack and not stack[-1][1]:
            choices.flat[stack.pop()[0]] = _UNASSIGNED
        if not stack:
            return
        cell, remaining_choices, parent_values = stack[-1]
        choices.flat[cell] = remaining_choices.pop()
        values = parent_values.copy()


@kernel
def _solve_relaxation(
    product_mdp: ProductMdp,
    choice_mask: Array,
    choices: Array,
    values: Array,
    q: Array,
    threshold: float,
    settings: tuple[float, float, int],
) -> tuple[int, Array, int]:
    """Lower `values[phase, node, product state]` until the bound is below `threshold` or provably stays above it.

    `q` is scratch. Returns the cell to branch on (or _PRUNED or _COMPLETE), its choices' scores, and the sweep count.
    """
    discount, reward_scale, max_sweeps = settings
    mdp, group, agent_state, start, _ = product_mdp
    period, nodes, agent_state_count = choices.shape
    state_count = len(group)
    choice_count = q.shape[2]
    relaxed_policy = np.empty(values.shape, np.int64)
    sweeps = 0
    while True:
        change = 0.0
        bound = 0.0
        for phase in range(period - 1, -1, -1):
            compute_choice_values(mdp, values[(phase + 1) % period], q[phase])
            for node in range(nodes):
                for x in range(state_count):
                    g = group[x]
                    z = agent_state[x]
                    choice = choices[phase, node, z]
                    if choice == _UNASSIGNED:
                        for other in range(choice_count):
                            if choice_mask[z, other] and (choice < 0 or q[phase, g, other] > q[phase, g, choice]):
                                choice = other
                    change = max(change, values[phase, node, x] - q[phase, g, choice])
                    values[phase, node, x] = q[phase, g, choice]
                    relaxed_policy[phase, node, x] = choice
        for x in range(state_count):
            bound += start[x] * values[0, 0, x]
        sweeps = sweeps + 1
        contraction = discount**period
        if bound <= threshold:
            return _PRUNED, q[0, 0], sweeps
        if sweeps >= max_sweeps or change * contraction / (1 - contraction) < bound - threshold:
            break
    # Approximate the relaxed policy's occupancy: iterate until its support has been constant for three sweeps.
    occupancy = np.zeros(values.shape)
    flow = np.zeros(q.shape[1:])
    support_size = 0
    stalled_sweeps = 0
    while stalled_sweeps < 3:
        previous_size = support_size
        support_size = 0
        for phase in range(period):
            flow[:] = 0.0
            for node in range(nodes):
                for x in range(state_count):
                    if occupancy[phase, node, x] > 0:
                        flow[group[x], relaxed_policy[phase, node, x]] += max(occupancy[phase, node, x], 1e-100)
                        support_size += 1
            propagate_occupancy(product_mdp, flow, occupancy[(phase + 1) % period], phase == period - 1)
        sweeps = sweeps + 1
        stalled_sweeps = stalled_sweeps + 1 if support_size == previous_size else 0
    # Branch on the cell where the best common choice loses the most against observing the state.
    best_cell = _COMPLETE
    best_priority = -1.0
    occupancy_bonus = 0.01 * min(bound - threshold, abs(bound) + reward_scale) * (1 - discount)
    scores = np.empty(choice_count)
    losses = np.empty((agent_state_count, choice_count))
    cell_occupancy = np.empty(agent_state_count)
    for phase in range(period):
        for node in range(nodes):
            losses[:] = 0.0
            cell_occupancy[:] = 0.0
            for x in range(state_count):
                mass = occupancy[phase, node, x]
                z = agent_state[x]
                if mass > 0 and choices[phase, node, z] == _UNASSIGNED:
                    cell_occupancy[z] += mass
                    for choice in range(choice_count):
                        losses[z, choice] += mass * (values[phase, node, x] - q[phase, group[x], choice])
            for z in range(agent_state_count):
                if cell_occupancy[z] > 0:
                    min_loss = np.inf
                    for choice in range(choice_count):
                        min_loss = min(min_loss, losses[z, choice]) if choice_mask[z, choice] else min_loss
                    priority = max(min_loss, 0.0) + occupancy_bonus * cell_occupancy[z]
                    if priority > best_priority:
                        best_cell = (phase * nodes + node) * agent_state_count + z
                        best_priority = priority
                        for choice in range(choice_count):
                            scores[choice] = -losses[z, choice] if choice_mask[z, choice] else -np.inf
    # Symmetry breaking: nodes that no assignment refers to are interchangeable, so only the first is tried.
    is_referenced = np.zeros(nodes, np.bool_)
    is_referenced[0] = is_referenced[max(best_cell, 0) // agent_state_count % nodes] = True
    for cell, choice in enumerate(choices.ravel()):
        if choice != _UNASSIGNED:
            is_referenced[cell // agent_state_count % nodes] = is_referenced[choice % nodes] = True
    has_free_node = False
    for node in range(nodes):
        if not is_referenced[node]:
            for choice in range(node, choice_count if has_free_node else 0, nodes):
                scores[choice] = -np.inf
            has_free_node = True
    return best_cell, scores, sweeps
