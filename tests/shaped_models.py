"""Dense transitions `[state, 3, state]` in the shapes that the solvers treat differently, and traps to add to them."""

import numpy as np
from random_models import make_random_transitions


def _make_local_transitions(rng, successors):
    """Each action leads to the states `successors[state]`, with random probabilities."""
    states = len(successors)
    transitions = np.zeros((states, 3, states))
    indices = (np.arange(states)[:, None, None], np.arange(3)[:, None], successors[:, None])
    np.add.at(transitions, indices, rng.dirichlet(np.full(successors.shape[1], 0.5), (states, 3)))
    return transitions


def make_line(rng, states):
    return _make_local_transitions(rng, np.clip(np.arange(states)[:, None] + [-1, 0, 1], 0, states - 1))


def make_grid(rng, states):
    side = round(states**0.5)
    return _make_local_transitions(rng, (np.arange(states)[:, None] + [-side, -1, 1, side]) % states)


def make_tree(rng, states):
    node = np.arange(states)[:, None]
    successors = np.hstack([np.maximum(node - 1, 0) // 2, 2 * node + 1, 2 * node + 2])
    return _make_local_transitions(rng, np.where(successors < states, successors, node))


def make_shuffled(rng, states):
    order = rng.permutation(states)
    return make_line(rng, states)[order][..., order]


def make_hub(rng, states):
    """A line on which any step may jump to the middle state."""
    transitions = 0.99 * make_line(rng, states)
    transitions[..., states // 2] += 0.01
    return transitions


def make_restart(rng, states):
    """As `make_hub`, and the middle state leads to every state."""
    transitions = make_hub(rng, states)
    transitions[states // 2] = rng.dirichlet(np.ones(states), 3)
    return transitions


def make_scattered(rng, states):
    return make_random_transitions(rng, states, 3)


_BUILDERS = (make_line, make_grid, make_tree, make_shuffled, make_hub, make_restart, make_scattered)
SHAPES = {builder.__name__.removeprefix("make_"): builder for builder in _BUILDERS}


def add_traps(rng, transitions, rewards, penalty):
    """Add an action that costs the penalty, and a free one that leads to a state where every action does."""
    states, actions = rewards.shape
    extended = np.zeros((2 * states, actions + 2, 2 * states))
    extended[:states, :actions, :states] = transitions
    extended[:states, actions, :states] = transitions[:, 0]
    extended[np.arange(states), actions + 1, states + rng.permutation(states)] = 1
    extended[states:] = make_random_transitions(rng, 2 * states, actions + 2)[states:]
    extended_rewards = -penalty * rng.uniform(1, 2, extended.shape[:2])
    extended_rewards[:states, :actions] = rewards
    extended_rewards[:states, actions + 1] = 0
    return extended, extended_rewards
