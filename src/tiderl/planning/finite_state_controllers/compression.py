"""Compress a large finite-state controller into one with a few nodes, by clustering its nodes.

Each node of the large controller represents the states that follow its action, and each small node a cluster of large
nodes. After an observation, a small node acts like the large node that is best for its whole cluster. The clusters are
found by Lloyd's algorithm, with the first-order loss of value as the distance.
"""

from dataclasses import dataclass

import numpy as np
lazy from scipy.sparse import csr_array, vstack

from tiderl._base.arrays import Array
from tiderl._jit.random_streams import sample_weighted
from tiderl.planning.finite_state_controllers.problem import ControllerProblem
from tiderl.planning.point_based.controller import BlockController
from tiderl.planning.point_based.export import scatter_pairs

_MAX_NODES = 400  # of the large controller, by decreasing occupancy
_MAX_ENTRIES = 1e7  # nodes × product states
_LLOYD_ITERATIONS = 8


@dataclass(frozen=True, eq=False)
class ControllerCompressor:
    """An *edge* is a large node with an agent state that can follow it. The start counts as one more node, the last.

    Attributes:
        action: `[node]`.
        edge_node: `[edge]`, in increasing order.
        edge_agent_state: `[edge]`.
        regret: `[edge, node]`, the value lost by directing the edge to that node instead of the best one.
        action_mask: `[agent_state, action]`.
    """

    action: Array
    edge_node: Array
    edge_agent_state: Array
    regret: Array
    action_mask: Array

    @staticmethod
    def from_controller(problem: ControllerProblem, controller: BlockController) -> ControllerCompressor:
        """The agent state must be the latest observation, and `controller` must be stationary."""
        product = problem.product
        state_count = len(product.state)
        occupancy = controller.compute_occupancy()
        node_occupancy = np.add.reduceat(occupancy, controller.pair_offsets[:-1])
        node_count = max(1, min(_MAX_NODES, int(_MAX_ENTRIES / state_count), np.count_nonzero(node_occupancy)))
        nodes = np.argsort(-node_occupancy, kind="stable")[:node_count]
        action = controller.action[nodes]
        values = scatter_pairs(controller, controller.values, -np.inf, nodes)
        # Outside its block a node has no value, so there it gets one well below all others.
        finite = values[values > -np.inf]
        values = np.maximum(values, finite.min() - max(np.ptp(finite), problem.reward_scale))
        visits = csr_array(scatter_pairs(controller, occupancy, 0.0, nodes)).tocoo()
        mdp = product.mdp
        transitions = csr_array((mdp.weight, mdp.target, mdp.offsets), (mdp.reward.size, state_count))
        rows = visits.col * mdp.reward.shape[1] + action[visits.row]
        row_visits = csr_array((visits.data, (visits.row, rows)), (node_count, mdp.reward.size))
        inflow = vstack([row_visits @ transitions, csr_array(product.start[None])]).tocoo()  # [node, product state]
        agent_state_count = len(problem.action_mask)
        keys = inflow.row.astype(np.int64) * agent_state_count + product.agent_state[inflow.col]
        edges, edge = np.unique(keys, return_inverse=True)
        beliefs = csr_array((inflow.data, (edge, product.state[inflow.col])), (len(edges), values.shape[1]))
        edge_values = beliefs @ values.T
        regret = edge_values.max(axis=1, keepdims=True) - edge_values
        return ControllerCompressor(action, *np.divmod(edges, agent_state_count), regret, problem.action_mask)

    def compress_controller(self, nodes: int, random: np.random.Generator) -> tuple[Array, int]:
        """Return choices `[node, agent_state]` from a random initialisation, and the work done."""
        large_nodes = np.arange(len(self.action) + 1)
        cluster = np.zeros(len(large_nodes), np.int64)
        cluster_counts = [*range(1, nodes), *[nodes] * _LLOYD_ITERATIONS]
        for cluster_count in cluster_counts:
            losses = self._compute_losses(*self._select_successors(cluster, cluster_count))
            # Only a random subset moves, or all nodes that fit an empty cell would move there at once.
            moves = (losses[large_nodes, cluster] > losses.min(axis=1)) & (random.random(len(cluster)) < 0.7)
            cluster = np.where(moves, (losses * random.uniform(1, 1.001, losses.shape)).argmin(axis=1), cluster)
            current_loss = losses[large_nodes, cluster]
            if cluster_count < nodes and current_loss.any():
                cluster[sample_weighted(random, current_loss)] = cluster_count  # as in k-means++
        cluster = (cluster - cluster[-1]) % nodes  # The start is in node 0.
        successor, has_edges = self._select_successors(cluster, nodes)
        successor = np.where(has_edges, successor, self._select_successors(0 * cluster, 1)[0])
        action = self.action[successor]
        is_allowed = self.action_mask[np.arange(len(self.action_mask)), action]
        choices = np.where(is_allowed, action, self.action_mask.argmax(axis=1)) * nodes + cluster[successor]
        return choices, len(cluster_counts) * (250_000 + self.regret.size // 2 + 8 * len(self.edge_node) * nodes)

    def _select_successors(self, cluster: Array, cluster_count: int) -> tuple[Array, Array]:
        """Return the best large node for each `[cluster, agent_state]`, and a mask of the cells that have edges."""
        agent_state_count = len(self.action_mask)
        keys = cluster[self.edge_node] * agent_state_count + self.edge_agent_state
        cells, cell = np.unique(keys, return_inverse=True)
        cell_regret = csr_array((np.ones(len(cell)), (cell, np.arange(len(cell))))) @ self.regret
        successor = np.full((cluster_count, agent_state_count), -1)
        successor.flat[cells] = cell_regret.argmin(axis=1)
        return np.maximum(successor, 0), successor >= 0

    def _compute_losses(self, successor: Array, has_edges: Array) -> Array:
        """Return the regret `[large node, cluster]` of each assignment."""
        regret = np.take_along_axis(self.regret, successor.T[self.edge_agent_state], axis=1)
        losses = np.zeros((len(self.action) + 1, len(successor)))
        nodes, starts = np.unique(self.edge_node, return_index=True)
        losses[nodes] = np.add.reduceat(regret * has_edges.T[self.edge_agent_state], starts)
        return losses
