"""Convert a `BlockController` into a `GraphPolicy`, which runs without the model."""

import numpy as np

from tiderl._base.arrays import Array
from tiderl.core.model.table import compute_row_indices, expand_rows
from tiderl.core.policy.graph import GraphPolicy
from tiderl.planning.point_based.blocks import BlockLayout
from tiderl.planning.point_based.controller import BlockController

_MAX_MINIMIZATION_WORK = 300_000  # edges, summed over all refinement rounds


def to_full_policy(controller: BlockController) -> GraphPolicy:
    """Keep every node, with an edge for each observation that some state of its block can emit."""
    edges = (compute_row_indices(controller.edge_offsets), controller.edge_observations, controller.edges)
    return _build_policy(controller.layout, controller.action, edges, controller.roots)


def to_minimal_policy(controller: BlockController) -> GraphPolicy:
    """Keep the reachable nodes and edges, and merge equivalent nodes."""
    is_reachable = controller.find_reachable_edges()
    node = compute_row_indices(controller.edge_offsets)[is_reachable]
    observation = controller.edge_observations[is_reachable]
    successor = controller.edges[is_reachable]
    reachable_nodes = np.union1d(controller.roots, successor)
    label = _find_equivalent_nodes(controller.action, node, observation, successor)
    representatives = np.sort(reachable_nodes[np.unique(label[reachable_nodes], return_index=True)[1]])
    new_index = np.full(len(label), -1)
    new_index[label[representatives]] = np.arange(len(representatives))
    new_index = new_index[label]
    is_kept = np.isin(node, representatives)
    edges = (new_index[node[is_kept]], observation[is_kept], new_index[successor[is_kept]])
    return _build_policy(controller.layout, controller.action[representatives], edges, new_index[controller.roots])


def scatter_pairs(controller: BlockController, pair_values: Array, fill_value: float, nodes: Array) -> Array:
    """Return `pair_values` as `[node in nodes, model state]`, with `fill_value` outside each node's block."""
    layout = controller.layout
    row, pair = expand_rows(controller.pair_offsets, nodes)
    dense = np.full((len(nodes), len(layout.model.states)), fill_value)
    dense[row, layout.state[controller.block_states[pair] % len(layout.state)]] = pair_values[pair]
    return dense


def _find_equivalent_nodes(action: Array, node: Array, observation: Array, successor: Array) -> Array:
    """Return a class label for each node, by Moore's partition refinement. Past the work limit, all labels differ."""
    edges = np.full((len(action), np.bincount(node).max(initial=0), 2), -1)
    column = np.arange(len(node)) - node.searchsorted(node)
    order = np.lexsort((observation, node))
    edges[node, column, 0] = observation[order]
    label = np.unique(action, return_inverse=True)[1]
    for _ in range(_MAX_MINIMIZATION_WORK // (edges.size + len(action) + 1000)):
        edges[node, column, 1] = label[successor[order]]
        refined = np.unique(np.column_stack([label, edges.reshape(len(action), -1)]), axis=0, return_inverse=True)[1]
        if refined.max() == label.max():
            return label
        label = refined.ravel()
    return np.arange(len(action))


def _build_policy(layout: BlockLayout, action: Array, edges: tuple[Array, Array, Array], roots: Array) -> GraphPolicy:
    model = layout.model
    initial_nodes = roots
    if model.first_observation is not None:
        root_states = layout.state[layout.dynamics.blocks["offset"][: layout.root_count]]
        initial_nodes = np.full(len(model.observations), -1)
        initial_nodes[model.first_observation[root_states]] = roots
    return GraphPolicy.from_edges(model.spaces, action, edges, initial_nodes).with_model(model)
