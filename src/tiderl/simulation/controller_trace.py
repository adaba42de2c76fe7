"""Run controllers as a learner sees them: only observations, rewards and terminations are returned."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tiderl._base.arrays import INDEX, Array
from tiderl.simulation.controller import Controller
from tiderl.simulation.steps import ActionMasks, Steps
from tiderl.simulation.trace import Trace

ABSORBING_STEPS = 2  # Steps with an absorbing observation before truncation.
ABSORBING_CHECK_PERIOD = 13  # One episode in this many continues, to detect an exit.
NO_STEP_LIMIT = 2**30


class TruncationRule(NamedTuple):
    """When to truncate an episode that has not terminated.

    Attributes:
        max_steps: After this many steps.
        restart_probability: With this probability after each step.
        is_absorbing: `[observation]`. After `ABSORBING_STEPS` repeats of an observation that appears to be absorbing.
    """

    max_steps: int
    restart_probability: float
    is_absorbing: Array


class ControllerTrace(NamedTuple):
    """A trace with the controller's internal state.

    Attributes:
        trace: The steps.
        entry: `[step]`, the controller's `cell * choice_count + choice`.
        next_cell: `[step]`, the next cell, or −1 after a termination.
        masks: The action masks that a live environment returned, if any.
    """

    trace: Trace
    entry: Array
    next_cell: Array
    masks: ActionMasks | None = None


TraceSampler = Callable[[Controller, TruncationRule, int], ControllerTrace]
"""Samples the given number of steps, starting with a new episode."""


class ControllerStepSampler:
    """A `StepSampler` that runs a controller's memory with the probabilities given to `set_policy`."""

    def __init__(self, sample_trace: TraceSampler, controller: Controller, restart: float) -> None:
        self._sample_trace = sample_trace
        self._controller = controller
        self._truncation = TruncationRule(NO_STEP_LIMIT, restart, np.zeros(controller.successor.shape[1], bool))
        self.masks: ActionMasks | None = None

    def set_policy(self, policy: Array) -> None:
        self._controller = self._controller.replace_probabilities(policy)

    def sample_steps(self, size: int) -> Steps:
        trace, entry, next_cell, self.masks = self._sample_trace(self._controller, self._truncation, size)
        next_cell = np.where(next_cell < 0, len(self._controller.probabilities), next_cell)
        return Steps(entry.astype(INDEX), trace.reward, next_cell.astype(INDEX), trace.is_last, 1)
