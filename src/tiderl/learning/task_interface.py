"""The interface between a learner and its task. It holds no model, so the learner cannot read one."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tiderl._base.arrays import Array
from tiderl.core.model.criterion import Criterion
from tiderl.core.model.spaces import Spaces
from tiderl.core.policy.memory import Memory
from tiderl.simulation.controller import Controller
from tiderl.simulation.controller_trace import TraceSampler, TruncationRule

_MIN_EFFECTIVE_HORIZON = 100  # at discount 1
_MAX_EFFECTIVE_HORIZON = 1000
_MAX_PILOT_EPISODE_STEPS = 2000


class TaskInterface(NamedTuple):
    """A task that can only be sampled.

    Attributes:
        spaces: The names of the actions and observations.
        criterion: The objective.
        sample_trace: Runs a controller, and returns its observations, rewards and terminations.
        compute_action_mask: Returns the available actions `[phase, agent_state, action]` for a memory and a period.
    """

    spaces: Spaces
    criterion: Criterion
    sample_trace: TraceSampler
    compute_action_mask: Callable[[Memory, int], Array]


def choose_training_discount(task: TaskInterface, pilot_steps: int) -> tuple[float, int]:
    """Return a discount below 1 for the learners, and the number of steps that were sampled to choose it.

    It is the task's own, unless that is 1. Then its effective horizon is a few episodes of the uniform policy.
    """
    criterion = task.criterion
    if criterion.discount < 1:
        return criterion.discount, 0
    if criterion.horizon is not None:
        return 1 - 1 / float(np.clip(2 * criterion.horizon, 10, _MAX_EFFECTIVE_HORIZON)), 0
    terminal = len(task.spaces.observations) + 1
    truncation = TruncationRule(_MAX_PILOT_EPISODE_STEPS, 0.0, np.zeros(terminal, bool))
    trace = task.sample_trace(Controller.from_memory(Memory.latest(task), 1), truncation, pilot_steps).trace
    episode_count = int((trace.next_observation == terminal).sum())
    horizon = 3 * pilot_steps / episode_count if episode_count else 0
    return 1 - 1 / float(np.clip(horizon, _MIN_EFFECTIVE_HORIZON, _MAX_EFFECTIVE_HORIZON)), pilot_steps


def order_by_observation(rows: Array, spaces: Spaces) -> Array:
    """Reorder rows from the agent states of `Memory.latest` to the observations, with "no observation yet" last."""
    return np.vstack([rows, np.ones_like(rows[0])]) if spaces.observes_first else np.roll(rows, -1, axis=0)


def order_by_agent_state(rows: Array, spaces: Spaces) -> Array:
    """Invert `order_by_observation`."""
    return rows[:-1] if spaces.observes_first else np.roll(rows, 1, axis=0)
