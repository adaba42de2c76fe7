"""Replace each end component of an MDP by a single choice: which action leaves it, or whether to stay in it."""

import numpy as np

from tiderl._base.arrays import INDEX, Array
from tiderl._linalg.bellman import Mdp
from tiderl._linalg.components import NO_ACTION, restrict_actions, route_to_targets


class QuotientMdp:
    """The quotient of an MDP by end components within which moving has no reward (de Alfaro, 1997).

    It has the shape of the original. The states of each end component form a linked list, and every edge into the
    component leads to the head. One internal action of each state becomes the link to the next state. The last link
    stands for staying in the component: it exits with the reward `stay_rewards[state]`, which may be −∞.

    Attributes:
        mdp: The quotient.
        exits: `[states, actions]`, its exit probabilities.
        heads: `[states]`, the head of each state's list, which has the component's value, or the state itself.
        is_stay: `[states, actions]`, the mask of the last links.
    """

    def __init__(self, mdp: Mdp, exits: Array, is_internal: Array, labels: Array, stay_rewards: Array) -> None:
        self._original = mdp
        self._is_internal = is_internal
        action_count = exits.shape[1]
        rows = np.flatnonzero(is_internal)
        rows = rows[np.diff(rows // action_count, prepend=-1) > 0]
        rows = rows[np.argsort(labels[rows // action_count], kind="stable")]
        self._states, self._links = np.divmod(rows, action_count)
        self._is_head = np.diff(labels[self._states].astype(np.int64), prepend=-1) > 0
        is_last = np.roll(self._is_head, -1)
        self.heads = np.arange(len(exits), dtype=INDEX)
        self.heads[self._states] = self._states[self._is_head][self._is_head.cumsum() - 1]
        self.mdp = restrict_actions(mdp, ~is_internal)._replace(target=self.heads[mdp.target])
        first_outcomes = mdp.offsets[rows[~is_last]]
        self.mdp.target[first_outcomes] = self._states[~self._is_head]
        self.mdp.weight[first_outcomes] = 1
        self.mdp.reward.flat[rows] = np.where(is_last, stay_rewards[self._states], 0.0)
        self.is_stay = np.zeros(exits.shape, bool)
        self.is_stay.flat[rows[is_last]] = True
        self.exits = exits + self.is_stay

    def expand_actions(self, actions: Array, stay_actions: Array | None = None) -> tuple[Array, Array]:
        """Convert a policy of the quotient into one of the original MDP.

        In each end component, the first state that does not take its link leaves, and the others move toward it. If
        there is none, each state takes `stay_actions[state]`, by default any internal action. Also returns the mask of
        the states that stay.
        """
        states = self._states
        component = self._is_head.cumsum() - 1
        candidates = np.flatnonzero(actions[states] != self._links)
        leaving = candidates[np.diff(component[candidates], prepend=-1) > 0]
        expanded = actions.copy()
        expanded[states] = self._links if stay_actions is None else stay_actions[states]
        is_leaving = np.isin(component, component[leaving])
        is_staying = np.zeros(len(actions), bool)
        is_staying[states] = ~is_leaving
        if len(leaving):
            expanded[states[is_leaving]] = NO_ACTION
            expanded[states[leaving]] = actions[states[leaving]]
            expanded = route_to_targets(self._original, self._is_internal, np.zeros(self.exits.shape), expanded)
        return expanded, is_staying
