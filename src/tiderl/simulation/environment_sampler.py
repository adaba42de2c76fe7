"""Sample a controller's trace in a live environment, in Python."""

from bisect import bisect_right
from typing import Any

import numpy as np

from tiderl._base.arrays import Array
from tiderl._base.errors import InputError
from tiderl.core.policy.distributions import normalize_weights
from tiderl.simulation.controller import Controller
from tiderl.simulation.controller_trace import (
    ABSORBING_CHECK_PERIOD,
    ABSORBING_STEPS,
    ControllerTrace,
    TraceSampler,
    TruncationRule,
)
from tiderl.simulation.steps import ActionMasks, Environment
from tiderl.simulation.trace import Trace


def create_environment_sampler(environment: Environment, random: np.random.Generator) -> TraceSampler:
    """Return a sampler that renormalises the controller's probabilities over each action mask."""
    return lambda controller, truncation, size: _sample_trace(environment, random, controller, truncation, size)


def _sample_trace(
    environment: Environment, random: np.random.Generator, controller: Controller, truncation: TruncationRule, size: int
) -> ControllerTrace:
    """The loop avoids NumPy calls, since a small environment steps in microseconds."""
    spaces = environment.spaces
    actions = len(spaces.actions)
    choices = controller.probabilities.shape[1]
    no_observation = len(spaces.observations)
    end = no_observation + 1
    cumulative = _compute_cumulative(controller.probabilities)
    rows = controller.row.ravel().data
    successor = controller.successor.ravel().data
    is_absorbing = truncation.is_absorbing.tolist()
    max_steps = truncation.max_steps
    masked: dict[tuple[int, int, bytes], list[float]] = {}

    def get_masked_cumulative(cell: int, seen: int, mask: Any) -> list[float]:
        """Return the cumulative probabilities of `cell` over the actions in `mask`."""
        if cell < 0:
            raise InputError("the memory does not fit the environment: it excludes an observation that occurred.")
        if mask is None:
            return cumulative[cell]
        key = (cell, seen, mask.tobytes())
        if key not in masked:
            masked[key] = _compute_cumulative(
                normalize_weights(controller.probabilities[cell], np.tile(mask, choices // actions))
            )
        return masked[key]

    restarts = (random.random(size) < truncation.restart_probability).tolist()
    record: list[int] = []
    rewards = []
    step = 0
    episodes = 0
    with environment.open_session(random) as session:
        advance = session.step
        for uniform, restart in zip(random.random(size).tolist(), restarts, strict=True):
            if not step:
                observation, mask = session.reset()
                observation = observation if spaces.observes_first else no_observation
                cell = successor[observation]
                thresholds = get_masked_cumulative(cell, observation, mask)
                absorbed_steps = 0
                episodes += 1
            choice = bisect_right(thresholds, uniform)
            entry = cell * choices + choice
            next_observation, reward, ended, truncated, mask = advance(choice % actions)
            if ended:
                next_observation = end
                cell = -1
            else:
                cell = successor[rows[entry] * end + next_observation]
                thresholds = (
                    cumulative[cell]
                    if mask is None and cell >= 0
                    else get_masked_cumulative(cell, next_observation, mask)
                )
            record += step, observation, next_observation, entry, cell
            rewards.append(reward)
            step += 1
            absorbed_steps = absorbed_steps + 1 if next_observation == observation and is_absorbing[observation] else 0
            if (
                ended
                or truncated
                or restart
                or step >= max_steps
                or (absorbed_steps >= ABSORBING_STEPS and episodes % ABSORBING_CHECK_PERIOD)
            ):
                step = 0
            observation = next_observation
    steps, observations, outcomes, entries, next_cells = np.array(record, np.int32).reshape(size, 5).T
    trace = Trace(steps, observations, entries % actions, np.array(rewards, float), outcomes)
    return ControllerTrace(trace, entries, next_cells, _stack_masks(list(masked)))


def _compute_cumulative(probabilities: Array) -> Any:
    running = probabilities.cumsum(axis=-1)
    return (running / running[..., -1:]).tolist()


def _stack_masks(keys: list[tuple[int, int, bytes]]) -> ActionMasks | None:
    if not keys:
        return None
    cells, observations, masks = zip(*keys, strict=True)
    return ActionMasks(
        np.array(cells), np.array(observations), np.frombuffer(b"".join(masks), bool).reshape(len(keys), -1)
    )
