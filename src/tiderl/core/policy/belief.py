"""The Bayes filter over a model's states, vectorized over episodes."""

from dataclasses import dataclass

import numpy as np

from tiderl._base.arrays import Array, Integer
from tiderl.core.model import table
from tiderl.core.model.model import Model


@dataclass(frozen=True, eq=False)
class BeliefBatch:
    """Sparse beliefs in CSR form: `state` and `probability` over `offsets[i]:offsets[i + 1]`, empty if impossible."""

    offsets: Array
    state: Array
    probability: Array

    @staticmethod
    def from_first_observation(model: Model, observation: Integer) -> BeliefBatch:
        """Return one belief for each `observation`, which is ignored if the model has no first observation."""
        observations = np.atleast_1d(observation)
        start_states = np.flatnonzero(model.initial)
        if model.first_observation is None:
            start_observations = np.zeros(len(start_states), np.int64)
            observations = np.zeros(len(observations), np.int64)
        else:
            start_observations = model.first_observation[start_states]
        return BeliefBatch.from_masses(
            model, len(model.observations), start_observations, start_states, model.initial[start_states]
        )[observations]

    @staticmethod
    def from_masses(model: Model, belief_count: int, belief_index: Array, state: Array, mass: Array) -> BeliefBatch:
        """Normalize the unordered entries (`belief_index`, `state`, `mass`) into `belief_count` beliefs."""
        state_count = len(model.states)
        keys, inverse = table.renumber_keys(
            belief_index.astype(np.int64) * state_count + state, belief_count * state_count
        )
        mass = np.bincount(inverse, mass, len(keys))
        belief_index, state = np.divmod(keys, state_count)
        probability = mass / np.bincount(belief_index, mass, belief_count)[belief_index]
        return BeliefBatch(table.compute_offsets(np.bincount(belief_index, minlength=belief_count)), state, probability)

    def expand_outcomes(self, model: Model, action: Integer) -> tuple[Array, Array, Array]:
        """Return the belief index, outcome index and probability of each non-terminal outcome of `action`."""
        belief_index = table.compute_row_indices(self.offsets)
        rows = self.state * len(model.actions) + np.atleast_1d(action)[belief_index]
        entry, outcome = table.expand_rows(model.table.offsets, rows)
        mass = self.probability[entry] * model.table.weight[outcome]
        continues = (mass > 0) & ~model.table.ends[outcome]
        return belief_index[entry[continues]], outcome[continues], mass[continues]

    def compute_posterior(self, model: Model, action: Integer, observation: Integer) -> BeliefBatch:
        """Return `b'(s') ∝ Σ_s b(s) P(s', observation | s, action)`, given that the episode continues."""
        belief_index, outcome, mass = self.expand_outcomes(model, action)
        is_match = model.table.observation[outcome] == np.atleast_1d(observation)[belief_index]
        return BeliefBatch.from_masses(
            model, len(self), belief_index[is_match], model.table.target[outcome[is_match]], mass[is_match]
        )

    @property
    def is_impossible(self) -> Array:
        return np.diff(self.offsets) == 0

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, indices: Array) -> BeliefBatch:
        _, entry = table.expand_rows(self.offsets, indices)
        return BeliefBatch(
            table.compute_offsets(np.diff(self.offsets)[indices]), self.state[entry], self.probability[entry]
        )
