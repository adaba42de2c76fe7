"""The optimal expected total reward, without a discount or a horizon. A Markov chain is the case of one action."""

import numpy as np

from tiderl._base.arrays import Array
from tiderl._linalg.bellman import Mdp
from tiderl._linalg.components import (
    NO_ACTION,
    Components,
    find_active_states,
    find_components,
    find_end_components,
    prune_actions,
    restrict_actions,
    route_to_targets,
)
from tiderl._linalg.refinement import CertifiedValues
from tiderl._linalg.topological import solve_topologically
from tiderl.core.exact.average_reward import solve_end_components
from tiderl.core.exact.end_components import QuotientMdp


def solve_total_reward(mdp: Mdp, exits: Array, endless_value: float = 0.0) -> CertifiedValues:
    """Maximise `E Σ reward_t` from every state. `exits[state, action]` is the probability that the episode ends.

    A path that never ends, and collects no reward from some step on, adds `endless_value`: 0, −∞ or +∞. A value is +∞
    where a policy can reach a cycle that has a positive reward and whose mean reward is not negative. It is −∞ where
    every policy risks a cycle whose mean reward is negative.
    """
    components = find_components(mdp)
    is_internal, labels = find_end_components(mdp, (exits == 0) & (mdp.reward > -np.inf), components)
    if not is_internal.any():
        return solve_topologically(mdp, exits, components)
    if endless_value == np.inf:
        return _solve_finite_states(mdp, exits, find_active_states(is_internal))
    has_rewards = mdp.reward[is_internal].any()
    if has_rewards:
        is_internal, labels = find_end_components(mdp, is_internal & (mdp.reward == 0), components)
    quotient = QuotientMdp(mdp, exits, is_internal, labels, np.full(len(exits), endless_value))
    if (quotient.heads != np.arange(len(exits))).any():  # otherwise only self-loops have changed
        components = find_components(quotient.mdp)
    if has_rewards or endless_value < 0:
        is_gaining = _find_gaining_cycles(quotient.mdp, quotient.exits, components)
        values, errors, actions = _solve_finite_states(quotient.mdp, quotient.exits, is_gaining)
    else:
        values, errors, actions = solve_topologically(quotient.mdp, quotient.exits, components)
    values = values[quotient.heads]
    actions, _ = quotient.expand_actions(actions)
    is_infinite = np.isinf(values)
    actions[is_infinite] = mdp.reward[is_infinite].argmax(axis=1)
    return CertifiedValues(values, errors[quotient.heads], actions)


def _find_gaining_cycles(mdp: Mdp, exits: Array, components: Components) -> Array:
    """Return the mask `[state]` of the end components with a positive reward and no provably negative gain."""
    is_internal, labels = find_end_components(mdp, (exits == 0) & (mdp.reward > -np.inf), components)
    is_positive = np.isin(labels, labels[find_active_states(is_internal & (mdp.reward > 0))])
    is_mixed = is_positive & np.isin(labels, labels[find_active_states(is_internal & (mdp.reward < 0))])
    if is_mixed.any():
        gains, errors, _ = solve_end_components(mdp, is_internal & is_mixed[:, None], labels)[0]
        is_positive &= gains + errors >= 0
    return is_positive & find_active_states(is_internal)


def _solve_finite_states(mdp: Mdp, exits: Array, is_gaining: Array) -> CertifiedValues:
    """Set aside the states that can reach `is_gaining[state]`, and those that cannot exit with probability 1."""
    mask = mdp.reward > -np.inf
    is_unbounded = is_gaining
    if is_gaining.any():
        targets = np.where(is_gaining, 0, NO_ACTION)
        is_unbounded = route_to_targets(mdp, mask, np.zeros(exits.shape), targets) != NO_ACTION
        mask[is_unbounded] = False
    while True:
        cannot_exit = route_to_targets(mdp, mask, exits) == NO_ACTION
        mask[cannot_exit] = False
        pruned = prune_actions(mdp, mask) if cannot_exit.any() else mask
        if np.array_equal(pruned, mask):
            break
        mask = pruned
    finite = restrict_actions(mdp, mask)
    solution = solve_topologically(finite, exits, find_components(finite))
    solution.values[is_unbounded] = np.inf
    solution.actions[cannot_exit] = mdp.reward[cannot_exit].argmax(axis=1)
    return solution
