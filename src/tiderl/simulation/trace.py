"""The observations, actions and rewards of consecutive episodes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tiderl._base.arrays import Array


class Trace(NamedTuple):
    """Arrays over steps. With Y observations, the index Y means that none has occurred yet, and Y + 1 termination.

    Attributes:
        step: The index within the episode.
        observation: The observation before the action.
        action: The action.
        reward: The reward, to be maximised.
        next_observation: The observation after the action.
    """

    step: Array
    observation: Array
    action: Array
    reward: Array
    next_observation: Array

    @staticmethod
    def concatenate(traces: Sequence[Trace]) -> Trace:
        return Trace(*map(np.concatenate, zip(*traces, strict=True)))

    @property
    def is_last(self) -> Array:
        """Whether each step is the last of its episode."""
        return np.append(self.step[1:] == 0, True)

    def copy_prefix(self, size: int) -> Trace:
        """Return a copy of the first `size` steps."""
        return Trace(*(column[:size].copy() for column in self))
