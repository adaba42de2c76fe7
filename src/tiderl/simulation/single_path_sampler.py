"""Sample one long path through a small product MDP, where each step depends on the previous one.

To shorten that dependency, one draw selects both the action and the outcome, from rows of equal width.
"""

from typing import NamedTuple

import numpy as np

from tiderl._base.arrays import INDEX, Array
from tiderl._jit.decorators import nonallocating_kernel
from tiderl._jit.random_streams import (
    HALF_BITS,
    LOW_MASK,
    STRIDE,
    build_alias_tables,
    create_stream,
    mix_bits,
    sample_alias,
    select_slot,
)
from tiderl.core.exact.product import Product
from tiderl.simulation.steps import ActionMasks, Steps

_MAX_SLOTS = 100_000  # Larger tables exceed the processor cache.
_ENDED = 2**32 - 1


class _JointTable(NamedTuple):
    """Arrays over slots. Phase p and product state x start at slot `(p * state_count + x) * width`.

    Attributes:
        slots: The alias tables. That of the start distribution comes last.
        next_slot: The first slot of the next phase and state, or `_ENDED`. The high half holds that of the slot's
            alias, so that one load serves both.
    """

    slots: Array
    next_slot: Array
    entry: Array
    reward: Array
    next_cell: Array


class SinglePathSampler:
    """A `StepSampler` that restarts only when an episode terminates."""

    masks: ActionMasks | None = None

    def __init__(self, product: Product, random: np.random.Generator) -> None:
        self._product = product
        self._stream = create_stream(random)
        self._width = _compute_row_width(product)
        self._buffer = Steps.allocate(0, 1)

    @staticmethod
    def is_applicable(product: Product, period: int) -> bool:
        return period * len(product.start) * _compute_row_width(product) <= _MAX_SLOTS

    def set_policy(self, policy: Array) -> None:
        product = self._product
        outcomes = product.table
        period, labels, actions = policy.shape
        state_count = len(product.start)
        spans = outcomes.offsets[::actions].astype(np.int64)
        outcome = spans[product.group, None] + np.arange(self._width)
        present = outcome < spans[product.group + 1, None]
        outcome *= present
        phase = np.arange(period)[:, None, None]
        next_phase = (phase + 1) % period
        ends = outcomes.ends[outcome]
        target = outcomes.target[outcome]
        entry = (phase * labels + product.agent_state[:, None]) * actions + outcomes.rows[outcome] % actions
        weights = np.append(policy.ravel()[entry] * outcomes.weight[outcome] * present, product.start)
        offsets = np.append(np.arange(0, entry.size + 1, self._width), len(weights))
        slots = build_alias_tables(offsets.astype(INDEX), weights)
        next_slot = np.where(ends, _ENDED, (next_phase * state_count + target) * self._width)
        next_slot = np.append(next_slot, np.arange(state_count) * self._width).astype(np.uint64)
        next_cell = np.where(ends, period * labels, next_phase * labels + product.agent_state[target])
        self._table = _JointTable(
            slots=slots,
            next_slot=next_slot[slots & LOW_MASK] << HALF_BITS | next_slot,
            entry=entry.astype(INDEX).ravel(),
            reward=np.tile(outcomes.reward[outcome].ravel(), period),
            next_cell=next_cell.astype(INDEX).ravel(),
        )
        self._first = _ENDED

    def sample_steps(self, size: int) -> Steps:
        if len(self._buffer.entry) < size:
            self._buffer = Steps.allocate(size, 1)
        steps = self._buffer.get_prefix(size)
        self._first = _fill_steps(self._table, self._width, self._first, self._stream, steps)
        return steps


def _compute_row_width(product: Product) -> int:
    return int(np.diff(product.table.offsets[:: len(product.model.actions)]).max())


@nonallocating_kernel
def _fill_steps(table: _JointTable, width: int, begin: int, stream: Array, steps: Steps) -> int:
    """Fill `steps` from the state whose first slot is `begin`, and return the first slot of the next state."""
    slots, next_slot, entry, reward, next_cell = table
    start = np.uint64(len(entry))
    first = np.uint64(begin)
    random_state = stream[0]
    for i in range(np.uint64(len(steps.entry))):
        random_state += STRIDE
        if first == _ENDED:
            first = (
                next_slot[
                    sample_alias(slots, start, np.uint64(len(slots)) - start, mix_bits(random_state) >> HALF_BITS)
                ]
                & LOW_MASK
            )
            random_state += STRIDE
        bits = mix_bits(random_state) >> HALF_BITS
        slot = sample_alias(slots, first, np.uint64(width), bits)
        position, aliased = select_slot(slots, first, np.uint64(width), bits)
        first = (next_slot[position] >> (HALF_BITS * np.uint64(aliased))) & LOW_MASK
        steps.entry[i] = entry[slot]
        steps.reward[i] = reward[slot]
        steps.next_cell[i] = next_cell[slot]
        steps.is_last[i] = first == _ENDED
    stream[0] = random_state
    return int(first)
