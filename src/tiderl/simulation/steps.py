"""The interfaces through which a learner receives steps from a model or a live environment."""

from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

import numpy as np

from tiderl._base.arrays import INDEX, Array
from tiderl._base.intervals import MeanEstimate
from tiderl.core.model import table
from tiderl.core.model.criterion import Criterion
from tiderl.core.model.spaces import Spaces
from tiderl.core.model.table import OutcomeTable
from tiderl.core.policy.policy import Policy


class Steps(NamedTuple):
    """Step i is followed by step i + stride, unless it is the last of its episode.

    A cell is `phase * agent_states + agent_state`, and an entry is `cell * actions + action`. The step that ends an
    episode leads to one more cell, numbered after all the others.
    """

    entry: Array
    reward: Array
    next_cell: Array
    is_last: Array  # Terminated, truncated or restarted.
    stride: int

    @staticmethod
    def allocate(size: int, stride: int) -> Steps:
        return Steps(np.empty(size, INDEX), np.empty(size), np.empty(size, INDEX), np.empty(size, bool), stride)

    def get_prefix(self, size: int) -> Steps:
        return Steps(self.entry[:size], self.reward[:size], self.next_cell[:size], self.is_last[:size], self.stride)

    def count_transitions(self, cells: int, actions: int) -> OutcomeTable:
        """Aggregate the steps into a table of counts from entries to cells."""
        ends = self.next_cell == cells
        target = np.where(ends, 0, self.next_cell)
        return table.aggregate_transitions(cells * actions, self.entry, target, np.ones(len(ends)), self.reward, ends)


class ActionMasks(NamedTuple):
    """The action masks that an environment returned: `allowed[k, action]` with `observation[k]` in `cell[k]`."""

    cell: Array
    observation: Array
    allowed: Array


class StepSampler(Protocol):
    """Supplies a learner with agent states and rewards, and never with the hidden state."""

    masks: ActionMasks | None  # Those returned with the last steps.

    def set_policy(self, policy: Array) -> None:
        """Start new episodes that follow `policy[phase, agent_state, action]`."""

    def sample_steps(self, size: int) -> Steps:
        """Return the next `size` steps, in a buffer that the next call may overwrite."""


class Session(Protocol):
    """An environment in use. Actions and observations are indices, and a mask is None or a bool for each action."""

    def reset(self) -> tuple[int, Array | None]:
        """Start an episode. Returns the first observation and the mask."""

    def step(self, action: int) -> tuple[int, float, bool, bool, Array | None]:
        """Return the observation, the reward, the flags terminated and truncated, and the mask."""


class Environment(Protocol):
    """A live environment, which can be stepped but has no transition table."""

    @property
    def spaces(self) -> Spaces: ...

    @property
    def discount(self) -> float: ...

    @property
    def horizon(self) -> int | None: ...

    @property
    def criterion(self) -> Criterion: ...

    def open_session(self, random: np.random.Generator) -> AbstractContextManager[Session]:
        """Acquire the environment exclusively, with a seeded reset."""

    def estimate_value(self, policy: Policy, random: np.random.Generator) -> MeanEstimate:
        """Estimate the discounted return of `policy` by simulation."""
