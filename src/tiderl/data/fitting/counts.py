"""A hidden Markov model with actions, stored as its expected counts: the M step, and state splitting and merging."""

from dataclasses import dataclass, replace

import numpy as np

from tiderl._base.arrays import INDEX, Array
from tiderl.data.fitting.forward_backward import HmmParameters
from tiderl.data.fitting.sequences import EncodedSequences, RewardCoding
from tiderl.data.fitting.simd import VECTOR_WIDTH

MIN_COUNT = 0.05  # A smaller expected count is negligible.
_TRANSITION_PRIOR = 0.1  # the pseudo-count of the transitions of the state's group
_EMISSION_PRIOR_RANGE = (0.1, 300.0)  # of the pseudo-count of the state's emissions pooled over actions
_MIN_PROBABILITY = 1e-9  # No event is impossible, and no product of three probabilities underflows in float32.


@dataclass(frozen=True, eq=False)
class ExpectedCounts:
    """`P(reward class, s', y | s, a)` is proportional to `transitions[(a, class), s, s'] × emissions[a, y, s']`.

    States and observations are partitioned into groups, and a state emits only its group's observations. In a *tied*
    model each observation has its own group, which suits exact but incomplete observations. Otherwise all share one
    group, which suits noisy ones.

    Attributes:
        transitions: `[transition symbol, state, next state]`. The first symbol of a segment leaves from state 0.
        emissions: `[action, observation, next state]`.
        reward_sums: `[transition symbol, state]`.
        state_group: `[state]`, nondecreasing. The last state is terminal, and has its own group.
        observation_group: `[observation]`.
        coding: The meaning of the transition symbols.
    """

    transitions: Array
    emissions: Array
    reward_sums: Array
    state_group: Array
    observation_group: Array
    coding: RewardCoding

    @staticmethod
    def create_empty(sequences: EncodedSequences, tied: bool) -> ExpectedCounts:
        """Return zero counts, with one state for each group."""
        observations = np.arange(sequences.observation_count + 2)
        observation_group = observations if tied else observations // observations[-1]
        size = observation_group[-1] + 1
        transitions = np.zeros((len(sequences.coding.action), size, size), np.float32)
        emissions = np.zeros((sequences.action_count + 2, len(observations), size), np.float32)
        reward_sums = np.zeros(transitions.shape[:2])
        return ExpectedCounts(transitions, emissions, reward_sums, np.arange(size), observation_group, sequences.coding)

    @property
    def state_count(self) -> int:
        return len(self.state_group)

    @property
    def used_state_count(self) -> int:
        """The number of nonterminal states with visits."""
        return int((self.visits[:-1] > MIN_COUNT).sum())

    @property
    def is_tied(self) -> bool:
        return bool(self.observation_group[-1] == len(self.observation_group) - 1)

    @property
    def is_memoryless(self) -> bool:
        """Whether each observation has exactly one state."""
        return self.is_tied and self.state_count == len(self.observation_group)

    @property
    def group_offsets(self) -> Array:
        """Group g has the states `group_offsets[g]:group_offsets[g + 1]`."""
        return np.searchsorted(self.state_group, np.arange(self.state_group[-1] + 2))

    @property
    def can_emit(self) -> Array:
        """A mask `[observation, state]`."""
        return self.observation_group[:, None] == self.state_group

    @property
    def visits(self) -> Array:
        """The expected number of transitions into each state."""
        return self.emissions.sum(axis=(0, 1), dtype=float)

    @property
    def parameter_counts(self) -> Array:
        """The approximate number of each state's parameters that the data determine."""
        return (self.transitions > 1).sum(axis=(0, 2)) + (self.emissions.sum(axis=0) > 1).sum(axis=0)

    def estimate_parameters(self) -> HmmParameters:
        """The M step, with a Dirichlet prior that shrinks each state's transitions towards its group's."""
        offsets = self.group_offsets
        stride = _round_up((offsets[:-1] + _round_up(np.diff(offsets))).max())
        transitions = np.zeros((*self.transitions.shape[:2], stride), np.float32)
        prior = self._normalize_transitions(np.add.reduceat(self.transitions, offsets[:-1], axis=1) + _MIN_PROBABILITY)
        posterior = self._normalize_transitions(self.transitions + _TRANSITION_PRIOR * prior[:, self.state_group])
        transitions[..., : self.state_count] = posterior + _MIN_PROBABILITY
        emissions = np.zeros((*self.emissions.shape[:2], stride), np.float32)
        emissions[..., : self.state_count] = self.estimate_emissions() + _MIN_PROBABILITY * self.can_emit
        start = np.tile(offsets[self.observation_group], len(emissions)).astype(INDEX)
        end = np.tile(offsets[self.observation_group + 1], len(emissions)).astype(INDEX)
        return HmmParameters(transitions.ravel(), emissions.ravel(), start, end, self.state_count, int(stride))

    def estimate_emissions(self) -> Array:
        """Return `P(y | a, s')` as `[a, y, s']`, shrunk towards the mean over actions by empirical Bayes.

        The prior's strength is a moment estimate for a Dirichlet-multinomial, from Pearson's χ² across the actions.
        """
        if self.is_tied:
            return np.broadcast_to(self.can_emit, self.emissions.shape).astype(np.float32)
        counts = self.emissions[:-2]  # without the two pseudo-actions that begin a segment
        pooled = (counts.sum(axis=0) + 0.01 * self.emissions[-2:].sum(axis=0) + 0.01) * self.can_emit
        pooled /= pooled.sum(axis=0)
        totals = counts.sum(axis=1, keepdims=True)
        expected = totals * pooled
        chi_squared = ((counts - expected) ** 2 / (expected + 0.5)).sum(axis=(0, 1))
        dimension = np.maximum((counts.sum(axis=0) > 1).sum(axis=0) - 1, 0.1)
        degrees_of_freedom = dimension * np.maximum((totals > 1).sum(axis=(0, 1)) - 1, 0)
        dispersion = np.maximum(chi_squared - degrees_of_freedom, 1e-6) / (dimension * totals.sum(axis=(0, 1)) + 1e-6)
        posterior = self.emissions + np.clip(0.3 / dispersion - 1, *_EMISSION_PRIOR_RANGE) * pooled
        posterior[-2:] = self.emissions[-2:] + pooled  # First observations may have a different distribution.
        return posterior / posterior.sum(axis=1, keepdims=True)

    def sum_by_action(self, values: Array) -> Array:
        """Sum `values[transition symbol, ...]` over each action's symbols."""
        return np.add.reduceat(values, self.coding.action_offsets)

    def recode_rewards(self, coding: RewardCoding) -> ExpectedCounts:
        """Approximate the model under other reward classes. One EM step corrects it."""
        old = coding.map_symbols(self.coding)
        return replace(self, transitions=self.transitions[old], reward_sums=self.reward_sums[old], coding=coding)

    def split_states(self, is_split: Array, flip_probability: Array, random: np.random.Generator) -> ExpectedCounts:
        """Replace each state in the mask `is_split` by two randomly perturbed copies.

        The copy's index is one more bit of memory, which flips with `flip_probability[transition symbol]`. At 1/2 the
        past is forgotten at once, so EM has no gradient from events that are many steps apart. Near 0 the bit persists
        for any number of steps, and EM has only to learn where to set it and where to read it.
        """
        copies = 1 + is_split
        parent = np.repeat(np.arange(self.state_count), copies)
        bit = np.diff(parent, prepend=-1) == 0
        flip = flip_probability[:, None, None]
        bit_transition = np.where(bit[:, None] == bit, 1 - flip, flip)
        fraction = np.where(is_split[parent], np.where(is_split[parent, None], bit_transition, 0.5), 1.0)
        fraction[-2:] = 1 / copies[parent]
        transitions = self.transitions[:, parent][:, :, parent] * fraction / copies[parent, None]
        transitions *= random.lognormal(0, 0.7, transitions.shape)
        transitions[-2:, 0] = transitions[-2:].sum(axis=1)
        transitions[-2:, 1:] = 0
        emissions = self.emissions[..., parent] / copies[parent]
        emissions *= random.lognormal(0, 0.3, emissions.shape[1:])
        return replace(
            self,
            transitions=transitions.astype(np.float32),
            emissions=emissions.astype(np.float32),
            reward_sums=self.reward_sums[:, parent] / copies[parent],
            state_group=self.state_group[parent],
        )

    def merge_states(self, target: Array) -> ExpectedCounts:
        """Add each state's counts to those of `target[state]`, which is in its group and has no larger index."""
        kept, new_index = np.unique(target, return_inverse=True)
        membership = np.eye(len(kept), dtype=np.float32)[new_index]
        return replace(
            self,
            transitions=membership.T @ self.transitions @ membership,
            emissions=self.emissions @ membership,
            reward_sums=self.reward_sums @ membership,
            state_group=self.state_group[kept],
        )

    def _normalize_transitions(self, weights: Array) -> Array:
        """Scale `weights[transition symbol, state, next state]` to sum to 1 for each action and state."""
        return weights / self.sum_by_action(weights.sum(axis=2))[self.coding.action, :, None]


def _round_up(sizes: Array) -> Array:
    return -(-sizes // VECTOR_WIDTH) * VECTOR_WIDTH
