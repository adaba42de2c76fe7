"""Models as vectors, so that they can be subtracted and extrapolated."""

import numpy as np

from tiderl._base.arrays import Array
from tiderl.core.model import table
from tiderl.core.model.model import Model
from tiderl.core.model.table import OutcomeTable


class ModelVectorizer:
    """A vector holds the expected rewards `[s, a]`, the start distribution, and the probability of each outcome.

    An outcome that no earlier model had is appended, so `pad_vector` extends an older vector with zeros.
    """

    def __init__(self, model: Model) -> None:
        self.template = model
        self.allowed = model.allowed.ravel()
        self.rewards = slice(0, self.allowed.size)
        self.start = slice(self.rewards.stop, self.rewards.stop + len(model.states))
        self.outcomes = slice(self.start.stop, None)
        self._dimensions = (self.allowed.size, len(model.states), len(model.observations), 2)
        self._keys = np.empty(0, np.int64)
        self._index_outcomes(model.table)

    @property
    def size(self) -> int:
        return self.start.stop + len(self._keys)

    def to_vector(self, model: Model) -> Array:
        outcomes = model.table
        if not _has_same_outcomes(outcomes, self._last):
            self._index_outcomes(outcomes)
        rewards = np.where(self.allowed, model.mdp.reward.ravel(), 0.0)
        return np.concatenate([rewards, model.initial, np.bincount(self._indices, outcomes.weight, len(self._keys))])

    def pad_vector(self, vector: Array) -> Array:
        return vector if len(vector) == self.size else np.pad(vector, (0, self.size - len(vector)))

    def to_model(self, vector: Array) -> Model:
        """Return the model of `vector`, with its probabilities clipped and normalised."""
        weight = np.maximum(vector[self.outcomes][self.order], 0.0)
        outcomes = self.table._replace(weight=weight, reward=vector[self.pairs[self.order]])
        start = np.maximum(vector[self.start], 0.0)
        return self.template.with_parts(table=table.normalize_rows(outcomes), initial=start / start.sum())

    def _index_outcomes(self, outcomes: OutcomeTable) -> None:
        """Find the vector index of each outcome in `outcomes`, and append the new ones."""
        keys = np.ravel_multi_index(
            (outcomes.rows, outcomes.target, outcomes.observation, outcomes.ends), self._dimensions
        )
        new_keys = np.setdiff1d(keys, self._keys)
        if len(new_keys):
            self._keys = np.concatenate([self._keys, new_keys])
            self.order = np.argsort(self._keys)  # Maps the order of a table to the order of a vector.
            self.pairs, target, observation, ends = np.unravel_index(self._keys, self._dimensions)
            ones = np.ones(len(self._keys))
            self.table = table.from_columns(self.allowed.size, self.pairs, target, observation, ones, ones, ends)
        self._last = outcomes
        self._indices = self.order[np.searchsorted(self._keys, keys, sorter=self.order)]


def _has_same_outcomes(first: OutcomeTable, second: OutcomeTable) -> bool:
    columns = zip(
        (first.offsets, first.target, first.observation, first.ends),
        (second.offsets, second.target, second.observation, second.ends),
        strict=True,
    )
    return all(
        first_column is second_column or first_column.tobytes() == second_column.tobytes()
        for first_column, second_column in columns
    )
