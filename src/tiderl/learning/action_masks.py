"""Track the action masks that a live environment has returned."""

import numpy as np

from tiderl._base.arrays import Array


class ActionMaskTracker:
    """For each row, such as a cell or an observation, the actions that were ever allowed and ever masked."""

    def __init__(self, row_count: int, action_count: int) -> None:
        self._was_allowed = np.zeros((row_count, action_count), bool)
        self._was_masked = np.zeros((row_count, action_count), bool)

    def record_masks(self, rows: Array, allowed: Array) -> None:
        """Record that the mask `allowed[k]` was returned at `rows[k]`."""
        np.logical_or.at(self._was_allowed, rows, allowed)
        np.logical_or.at(self._was_masked, rows, ~allowed)

    @property
    def sometimes_allowed(self) -> Array:
        """A mask of the actions that were not always masked."""
        return self._was_allowed | ~self._was_masked

    @property
    def always_allowed(self) -> Array:
        """A mask of the actions that were never masked or, in rows without any, `sometimes_allowed`."""
        return np.where(self._was_masked.all(axis=1, keepdims=True), self.sometimes_allowed, ~self._was_masked)
