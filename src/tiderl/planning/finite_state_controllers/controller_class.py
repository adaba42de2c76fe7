"""The class of finite-state controllers with a given period and number of nodes, and its Bellman operators.

A *cell* is (phase, node, agent state). A *choice* is `action * nodes + next node`, so N nodes are the same problem as
one node with N times the actions. A stochastic controller is an array of probabilities `[*cell, choice]`, and a
deterministic one an array of choices `[*cell]`.
"""

import numpy as np

from tiderl._base.arrays import INDEX, Array
from tiderl._jit.decorators import helper
from tiderl._linalg.bellman import Mdp, compute_expectation
from tiderl.core.policy.policy import TablePolicy
from tiderl.planning.finite_state_controllers.problem import ControllerProblem, ProductMdp


class ControllerClass:
    """The array shapes of one class, and conversions between its representations.

    Attributes:
        choice_mask: `[agent_state, choice]`.
        shape: Of a stochastic controller.
        value_shape: `(period, nodes, product states)`.
        q_shape: `(period, groups, choices)`.
        sweep_work: The work of one Bellman sweep.
    """

    def __init__(self, problem: ControllerProblem, period: int, nodes: int) -> None:
        self.problem = problem
        self.period = period
        self.nodes = nodes
        self.choice_mask = np.repeat(problem.action_mask, nodes, axis=1)
        self.shape = (period, nodes, *self.choice_mask.shape)
        mdp = problem.product_mdp.mdp
        state_count = len(problem.product_mdp.group)
        self.value_shape = (period, nodes, state_count)
        self.q_shape = (period, len(mdp.reward), self.shape[-1])
        self.sweep_work = period * nodes * (len(mdp.target) + state_count * (4 + self.shape[-1] // 4))

    def to_one_hot(self, choices: Array) -> Array:
        return (choices[..., None] == np.arange(self.shape[-1])).astype(float)

    def to_policy(self, controller: Array) -> TablePolicy:
        return TablePolicy.from_choices(self.split_choices(controller), self.problem.product.memory)

    def split_choices(self, controller: Array) -> Array:
        """Return a view `[phase, node, agent_state, action, next node]`."""
        return controller.reshape(*self.shape[:3], -1, self.nodes)

    def broadcast_choices(self, choices: Array) -> Array:
        return np.broadcast_to(choices, self.shape[:3]).copy()

    def embed_controller(self, subclass: ControllerClass, controller: Array) -> Array:
        """Extend a controller with fewer nodes, or a period that divides this one. The added nodes are unreachable."""
        padded = np.pad(subclass.split_choices(controller), [(0, 0)] * 4 + [(0, self.nodes - subclass.nodes)])
        phases = np.arange(self.period) % subclass.period
        return padded[phases][:, np.arange(self.nodes) % subclass.nodes].reshape(self.shape)


@helper
def compute_choice_values(mdp: Mdp, next_values: Array, q: Array) -> None:
    """Set `q[group, choice]` from the next phase's `next_values[node, product state]`."""
    offsets, target, weight, reward = mdp
    group_count, action_count = reward.shape
    nodes = len(next_values)
    for node in range(nodes):
        values = next_values[node]
        for group in range(group_count):
            for action in range(action_count):
                expectation = compute_expectation(offsets, target, weight, INDEX(group * action_count + action), values)
                q[group, np.uint64(action * nodes + node)] = reward[group, action] + expectation


@helper
def propagate_occupancy(product_mdp: ProductMdp, flow: Array, next_occupancy: Array, add_start: bool) -> None:
    """Set the next phase's `next_occupancy[node, product state]` from the occupancy `flow[group, choice]`."""
    offsets, target, weight, reward = product_mdp.mdp
    group_count, action_count = reward.shape
    nodes = len(next_occupancy)
    for node in range(nodes):
        occupancy = next_occupancy[node]
        for x in range(len(occupancy)):
            occupancy[x] = product_mdp.start[x] if add_start and node == 0 else 0.0
        for group in range(group_count):
            for action in range(action_count):
                row = np.uint64(group * action_count + action)
                mass = flow[group, np.uint64(action * nodes + node)]
                if mass > 0:
                    for k in range(offsets[row], offsets[row + np.uint64(1)]):
                        occupancy[target[k]] += mass * weight[k]
