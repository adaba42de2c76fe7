"""Sample a controller's trace in a known model, in compiled code."""

import numpy as np

from tiderl._base.arrays import Array, Integer
from tiderl._jit.decorators import kernel
from tiderl._jit.random_streams import HALF_BITS, LOW_MASK, STRIDE, create_stream, mix_bits, sample_alias
from tiderl.core.exact.product import Product
from tiderl.core.model.model import Model
from tiderl.core.policy.memory import Memory
from tiderl.simulation.controller import Controller
from tiderl.simulation.controller_trace import (
    ABSORBING_CHECK_PERIOD,
    ABSORBING_STEPS,
    ControllerTrace,
    TraceSampler,
    TruncationRule,
)
from tiderl.simulation.interleaved_sampler import ENDED, SamplingTable
from tiderl.simulation.trace import Trace


def create_model_sampler(model: Model, random: np.random.Generator) -> TraceSampler:
    """Return a sampler that replaces a choice of an unavailable action by a uniform choice."""
    dynamics = SamplingTable.from_product(Product.from_model(model, Memory.latest(model)))
    count = len(model.observations)
    observation_by_label = np.arange(count) if model.spaces.observes_first else np.roll(np.arange(count + 1), 1)
    actions = len(model.actions)
    stream = create_stream(random)

    def sample_trace(controller: Controller, truncation: TruncationRule, size: int) -> ControllerTrace:
        columns = np.empty((6, size), np.int32)
        reward = np.empty(size)
        cumulative = controller.probabilities.cumsum(axis=1)
        _fill_trace(
            dynamics,
            observation_by_label,
            actions,
            controller._replace(probabilities=cumulative),
            truncation,
            stream,
            columns,
            reward,
        )
        step, seen, action, outcome, entry, next_cell = columns
        return ControllerTrace(Trace(step, seen, action, reward, outcome), entry, next_cell)

    return sample_trace


@kernel
def _fill_trace(
    dynamics: SamplingTable,
    observation_by_label: Array,
    actions: int,
    controller: Controller,
    truncation: TruncationRule,
    stream: Array,
    columns: Array,
    reward: Array,
) -> None:
    """Fill `reward[step]` and `columns[6, step]`. The probabilities of `controller` must be cumulative.

    The rows of `columns` are the step index, observation, action, next observation, entry and next cell.
    """
    offsets, slots, next_location, outcome_reward = dynamics
    cumulative, row, successor = controller
    choices = cumulative.shape[1]
    random_state = stream[0]
    location = ENDED
    step = 0
    episodes = 0
    absorbed_steps = 0
    cell = 0
    for i in range(len(reward)):
        if location == ENDED:
            random_state += STRIDE
            first = np.uint64(offsets[-2])
            location = next_location[
                sample_alias(slots, first, np.uint64(offsets[-1]) - first, mix_bits(random_state) >> HALF_BITS)
            ]
            cell = successor[0, observation_by_label[location & LOW_MASK]]
            step = 0
            absorbed_steps = 0
            episodes += 1
        observation = observation_by_label[location & LOW_MASK]
        random_state += STRIDE
        word = mix_bits(random_state)
        uniform = (word >> HALF_BITS) / 2.0**32 * cumulative[cell, -1]
        choice: Integer = 0
        while cumulative[cell, choice] <= uniform:
            choice += 1
        random_state += STRIDE
        pair = np.int64(location >> HALF_BITS) + choice % actions
        while offsets[pair] == offsets[pair + 1]:
            choice = np.int64((mix_bits(random_state) >> HALF_BITS) % np.uint64(choices))
            pair = np.int64(location >> HALF_BITS) + choice % actions
            random_state += STRIDE
        first = np.uint64(offsets[pair])
        drawn = sample_alias(slots, first, np.uint64(offsets[pair + 1]) - first, word & LOW_MASK)
        location = next_location[drawn]
        next_observation = successor.shape[1] if location == ENDED else observation_by_label[location & LOW_MASK]
        columns[0, i] = step
        columns[1, i] = observation
        columns[2, i] = choice % actions
        columns[3, i] = next_observation
        columns[4, i] = cell * choices + choice
        cell = -1 if location == ENDED else successor[row[cell, choice], next_observation]
        columns[5, i] = cell
        reward[i] = outcome_reward[drawn]
        step += 1
        absorbed_steps = (
            absorbed_steps + 1 if truncation.is_absorbing[observation] and next_observation == observation else 0
        )
        is_absorbed = absorbed_steps >= ABSORBING_STEPS and episodes % ABSORBING_CHECK_PERIOD > 0
        if (
            is_absorbed
            or step >= truncation.max_steps
            or (mix_bits(random_state) >> HALF_BITS) / 2.0**32 < truncation.restart_probability
        ):
            location = ENDED
    stream[0] = random_state
