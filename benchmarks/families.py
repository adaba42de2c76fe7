"""Inputs of any size: families of MDPs, as (sparse transitions, rewards, start). Each has four actions."""

import numpy as np
from scipy import sparse


def _assemble_mdp(targets, probabilities, rewards):
    states, actions, outcomes = targets.shape
    rows = np.repeat(np.arange(states * actions), outcomes)
    weights = np.broadcast_to(probabilities, targets.shape).ravel()
    transitions = sparse.csr_array((weights, (rows, targets.ravel())), shape=(states * actions, states))
    return transitions, rewards, np.full(states, 1 / states)


def build_grid(states, seed=2):
    """A slippery square with a cost for each cell and a few cells that pay."""
    side = round(states**0.5)
    row, column = np.divmod(np.arange(side * side), side)
    moves = [(0, -1), (0, 1), (-1, 0), (1, 0)]
    neighbors = np.stack([np.clip(row + r, 0, side - 1) * side + np.clip(column + c, 0, side - 1) for r, c in moves], 1)
    return _build_slippery_mdp(neighbors, np.random.default_rng(seed))


def build_random(states, seed=2):
    """Five successors, anywhere."""
    random = np.random.default_rng(seed)
    targets = random.integers(states, size=(states, 4, 5))
    return _assemble_mdp(targets, random.dirichlet(np.ones(5), (states, 4)), random.random((states, 4)))


def build_dense(states, seed=2):
    """Every state follows every other."""
    random = np.random.default_rng(seed)
    targets = np.broadcast_to(np.arange(states), (states, 4, states))
    return _assemble_mdp(targets, random.dirichlet(np.full(states, 0.3), (states, 4)), random.random((states, 4)))


def build_chain(states, seed=2):
    """A line with four drifts, a small cost for each, and a prize at the far end."""
    random = np.random.default_rng(seed)
    neighbors = np.clip(np.arange(states)[:, None] + [-1, 0, 1], 0, states - 1)
    drift = np.array([[0.8, 0.1, 0.1], [0.4, 0.4, 0.2], [0.2, 0.4, 0.4], [0.1, 0.1, 0.8]])
    rewards = -0.01 * random.random((states, 4))
    rewards[-1] = 1
    return _assemble_mdp(np.repeat(neighbors[:, None], 4, axis=1), drift, rewards)


def build_tree(states, seed=2):
    """A binary tree. An action heads for the parent, for a child or nowhere, and may slip. A few nodes pay."""
    random = np.random.default_rng(seed)
    node = np.arange(states)[:, None]
    neighbors = np.hstack([np.maximum(node - 1, 0) // 2, 2 * node + 1, 2 * node + 2, node])
    return _build_slippery_mdp(np.where(neighbors < states, neighbors, node), random)


def _build_slippery_mdp(neighbors, random):
    """Four moves to the states `near[state]`, a cost for entering each state, and a few states that pay."""
    state_rewards = -0.1 * random.random(len(neighbors))
    state_rewards[random.choice(len(neighbors), 1 + round(len(neighbors) ** 0.5) // 10, replace=False)] = 1
    slip = 0.8 * np.eye(4) + 0.05
    return _assemble_mdp(np.repeat(neighbors[:, None], 4, axis=1), slip, state_rewards[neighbors] @ slip.T)


def _add_resets(family):
    def build_family(states, seed=2):
        """Any step falls back to the first state with a chance of 0.1%."""
        transitions, rewards, start = family(states, seed)
        rows = np.arange(transitions.shape[0])
        reset = sparse.csr_array((np.full(len(rows), 1e-3), (rows, 0 * rows)), shape=transitions.shape)
        return 0.999 * transitions + reset, rewards, start

    return build_family


def build_repair(states, seed=2):
    """A machine wears by up to two steps, faster the harder it runs. The last action makes it new."""
    random = np.random.default_rng(seed)
    wear = np.arange(states)[:, None]
    targets = np.repeat(np.minimum(wear + np.arange(3), states - 1)[:, None], 4, axis=1)
    targets[:, 3] = 0
    probabilities = np.array([[0.8, 0.15, 0.05], [0.5, 0.3, 0.2], [0.2, 0.4, 0.4], [1, 0, 0]])
    rewards = np.array([0.5, 0.8, 1, 0]) * (1 - wear / states) - [0, 0, 0, 20] + 0.01 * random.random((states, 4))
    return _assemble_mdp(targets, probabilities, rewards)


def build_restart(states, seed=2):
    """A grid whose first cell leads to any other, as when a finished job is followed by a new one."""
    transitions, rewards, start = build_grid(states, seed)
    return sparse.vstack([sparse.csr_array(np.tile(start, (4, 1))), transitions[4:]], format="csr"), rewards, start


def build_ring(states, seed=2):
    """A circle whose states come in no order. An action moves by -1, 0, 1 or 2 places."""
    random = np.random.default_rng(seed)
    names = random.permutation(states)
    return _build_slippery_mdp(names[(np.argsort(names)[:, None] + [-1, 0, 1, 2]) % states], random)


def build_ladders(states, seed=2):
    """A line on which one state in fifty has a short cut to anywhere."""
    random = np.random.default_rng(seed)
    neighbors = np.clip(np.arange(states)[:, None] + [-1, 0, 1, 2], 0, states - 1)
    neighbors[::50, 3] = random.integers(states, size=len(neighbors[::50]))
    return _build_slippery_mdp(neighbors, random)


def build_random_tree(states, seed=2):
    """A tree in which each node hangs from any earlier one, so that a few have many children."""
    random = np.random.default_rng(seed)
    node = np.arange(states)
    parent = (random.random(states) * node).astype(int)
    neighbors = np.column_stack([parent, node, node, parent[parent]])
    for column in (1, 2):
        children = random.permutation(states)
        neighbors[parent[children], column] = children
    return _build_slippery_mdp(neighbors, random)


def build_queues(states, seed=2):
    """Two queues in a row. An action sets the effort at each server, and waiting costs."""
    side = round(states**0.5)
    first, second = np.divmod(np.arange(side * side), side)
    index = first * side + second
    arrival = np.where(first < side - 1, index + side, index)
    transfer = np.where((first > 0) & (second < side - 1), index - side + 1, index)
    neighbors = np.column_stack([arrival, transfer, index - (second > 0), index])
    probabilities = np.array(
        [[0.25, 0.2, 0.2, 0.35], [0.25, 0.35, 0.2, 0.2], [0.25, 0.2, 0.35, 0.2], [0.25, 0.35, 0.35, 0.05]]
    )
    effort = np.array([0, 1, 1, 2]) * np.random.default_rng(seed).uniform(0.04, 0.06, (side * side, 1))
    return _assemble_mdp(
        np.repeat(neighbors[:, None], 4, axis=1), probabilities, -(first + 2 * second)[:, None] / side - effort
    )


def build_inventory(states, seed=2):
    """An inventory with four sizes of order, and a demand of up to nine."""
    random = np.random.default_rng(seed)
    orders = np.array([0, 5, 10, 20])
    on_hand = np.minimum(np.arange(states)[:, None] + orders, states - 1)
    remaining = np.maximum(on_hand[..., None] - np.arange(10), 0)
    demand = random.dirichlet(np.full(10, 5.0))
    rewards = (
        0.2 * (on_hand[..., None] - remaining) @ demand - 0.05 * orders - 0.2 * (orders > 0) - 0.5 * on_hand / states
    )
    return _assemble_mdp(remaining, demand, rewards)


FAMILIES = {
    "grid": build_grid,
    "random": build_random,
    "dense": build_dense,
    "chain": build_chain,
    "tree": build_tree,
    "grid with resets": _add_resets(build_grid),
    "chain with resets": _add_resets(build_chain),
    "repair": build_repair,
    "restart": build_restart,
    "ring": build_ring,
    "ladders": build_ladders,
    "thicket": build_random_tree,
    "queues": build_queues,
    "stock": build_inventory,
}
