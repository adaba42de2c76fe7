"""Sample the steps of a periodic table policy in a known model, in compiled code."""

from typing import NamedTuple

import numpy as np

from tiderl._base.arrays import INDEX, Array
from tiderl._jit.decorators import kernel
from tiderl._jit.random_streams import (
    HALF_BITS,
    LOW_MASK,
    STRIDE,
    build_alias_tables,
    create_stream,
    mix_bits,
    sample_alias,
)
from tiderl.core.exact.product import Product
from tiderl.simulation.steps import ActionMasks, Steps

ENDED = np.uint64(0xFFFFFFFF)


class SamplingTable(NamedTuple):
    """A product MDP as alias tables. An extra last row holds the start distribution."""

    offsets: Array
    slots: Array
    next_location: Array  # High half: the next group's first row. Low half: the next agent state.
    reward: Array

    @staticmethod
    def from_product(product: Product) -> SamplingTable:
        outcomes = product.table
        starts = np.flatnonzero(product.start)
        first_row = product.group.astype(np.uint64) * np.uint64(len(product.model.actions))
        location = (first_row << HALF_BITS) | product.agent_state
        offsets = np.append(outcomes.offsets, INDEX(len(outcomes.target) + len(starts)))
        slots = build_alias_tables(offsets, np.concatenate([outcomes.weight, product.start[starts]]))
        next_location = np.concatenate([np.where(outcomes.ends, ENDED, location[outcomes.target]), location[starts]])
        return SamplingTable(offsets, slots, next_location, outcomes.reward)


class InterleavedSampler:
    """Interleaves up to 64 episodes, so that their memory accesses overlap.

    After each step an episode restarts with probability `restart`. At 0 there is a single path.
    """

    masks: ActionMasks | None = None  # A model's policies take only available actions.

    def __init__(self, dynamics: SamplingTable, restart: float, random: np.random.Generator) -> None:
        self._dynamics = dynamics
        self._stream = create_stream(random)
        self._buffer = Steps.allocate(0, 1)
        self._lanes = np.empty((2, 0), np.uint64)
        self._restart = restart

    def set_policy(self, policy: Array) -> None:
        self._shape = policy.shape
        # One draw picks the action, and in its lowest bit whether to restart afterwards.
        joint = np.outer(policy, [1 - self._restart, self._restart]).ravel()
        self._choices = build_alias_tables(np.arange(0, joint.size + 1, 2 * policy.shape[-1], dtype=INDEX), joint)
        self._lanes = self._lanes[:, :0]

    def sample_steps(self, size: int) -> Steps:
        if not self._lanes.size:
            # Each lane must hold many episodes, or the unfinished ones would bias the sample.
            count = int(min(64, max(1, size * self._restart / 20)))
            self._lanes = np.full((2, count), ENDED)
        if len(self._buffer.entry) < size:
            self._buffer = Steps.allocate(size, 1)
        steps = self._buffer.get_prefix(size)._replace(stride=self._lanes.shape[1])
        _fill_steps(self._dynamics, self._choices, self._shape, self._stream, self._lanes, steps)
        return steps


@kernel
def _fill_steps(
    dynamics: SamplingTable, choices: Array, shape: tuple[int, int, int], stream: Array, lanes: Array, steps: Steps
) -> None:
    """Fill `steps`. `lanes[0]` holds each episode's location or ENDED, and `lanes[1]` the first cell of its phase."""
    offsets, slots, next_location, reward = dynamics
    labels = np.uint64(shape[1])
    actions = np.uint64(shape[2])
    cells = np.uint64(shape[0]) * labels
    first_start = np.uint64(offsets[-2])
    starts = np.uint64(offsets[-1]) - first_start
    locations = lanes[0]
    bases = lanes[1]
    entry, step_reward, next_cell, last, _ = steps
    random_state = stream[0]
    count = np.uint64(len(locations))
    total = np.uint64(len(entry))
    words = np.empty(count, np.uint64)
    indices = np.empty(count, np.uint64)
    ended = np.empty(count, np.uint64)
    one = np.uint64(1)
    ended_count = np.uint64(0)
    for lane in range(count):
        ended[ended_count] = lane
        ended_count += np.uint64(locations[lane] == ENDED)
    # Each stage is a short loop over the lanes, so that their memory accesses overlap.
    for done in range(np.uint64(0), total, count):
        width = min(count, total - done)
        for i in range(ended_count):
            random_state += STRIDE
            locations[ended[i]] = next_location[
                sample_alias(slots, first_start, starts, mix_bits(random_state) >> HALF_BITS)
            ]
            bases[ended[i]] = 0
        for lane in range(width):
            random_state += STRIDE
            words[lane] = mix_bits(random_state)
        for lane in range(width):
            location = locations[lane]
            first = (bases[lane] + (location & LOW_MASK)) * (actions + actions)
            chosen = sample_alias(choices, first, actions + actions, words[lane] >> HALF_BITS)
            indices[lane] = (location >> HALF_BITS) + ((chosen - first) >> one)
            entry[done + lane] = chosen
        for lane in range(width):
            first = np.uint64(offsets[indices[lane]])
            indices[lane] = sample_alias(
                slots, first, np.uint64(offsets[indices[lane] + one]) - first, words[lane] & LOW_MASK
            )
        for lane in range(width):
            locations[lane] = next_location[indices[lane]]
            step_reward[done + lane] = reward[indices[lane]]
        for lane in range(width):
            base = bases[lane] + labels
            chosen = entry[done + lane]
            label = locations[lane] & LOW_MASK
            base = np.uint64(0) if base == cells else base
            bases[lane] = base
            entry[done + lane] = chosen >> one
            next_cell[done + lane] = cells if label == ENDED else base + label
            last[done + lane] = (chosen & one) | np.uint64(label == ENDED)
        ended_count = np.uint64(0)
        for lane in range(width):
            ended[ended_count] = lane
            ended_count += np.uint64(last[done + lane])
    for i in range(ended_count):
        locations[ended[i]] = ENDED
    stream[0] = random_state
