"""Sample a small model under a fixed policy with one alias draw per step, and no branch.

Each (phase, product state) has an alias table over (action, outcome, restart). One more table covers the first step of
an episode, together with its start state. A *span* locates a table: its offset in the high half of a word, and its size
in the low half.
"""

from typing import NamedTuple

import numpy as np

from tiderl._base.arrays import INDEX, Array
from tiderl._jit.decorators import nonallocating_kernel
from tiderl._jit.random_streams import HALF_BITS, LOW_MASK, STRIDE, build_alias_tables, create_stream, mix_bits
from tiderl.core.exact.product import Product
from tiderl.core.model.table import compute_offsets, expand_rows
from tiderl.simulation.steps import ActionMasks, Steps

_MAX_OUTCOMES = 5_000  # over all phases. A larger table misses the cache.
_EPISODE_COUNT = 64  # that are interleaved, so that no draw waits for the previous one


class _SpanTable(NamedTuple):
    """`threshold` is indexed by slot. The other arrays have entry `2 * slot` for a slot, and the next for its alias."""

    threshold: Array
    next_span: Array
    entry: Array
    reward: Array
    next_cell: Array


class JointSampler:
    """A `StepSampler` for Q-learning: it does not set `Steps.is_last`."""

    masks: ActionMasks | None = None

    def __init__(self, product: Product, restart: float, random: np.random.Generator) -> None:
        self._product = product
        self._restart = restart
        self._stream = create_stream(random)
        self._buffer = Steps.allocate(0, _EPISODE_COUNT)

    @staticmethod
    def is_applicable(product: Product, period: int, restart: float, step_count: int) -> bool:
        """Each interleaved path must hold many episodes, or the unfinished ones would bias the distribution."""
        sizes = np.diff(product.table.offsets[:: len(product.model.actions)])[product.group]
        return bool(period * sizes.sum() <= _MAX_OUTCOMES and step_count * restart >= 100 * _EPISODE_COUNT)

    def set_policy(self, policy: Array) -> None:
        product = self._product
        outcomes = product.table
        period, agent_state_count, action_count = policy.shape
        state_count = len(product.start)
        starts = np.flatnonzero(product.start)
        # The rows are all (phase, state), and then the start states, which share the last alias table.
        phase, state = np.divmod(np.append(np.arange(period * state_count), starts), state_count)
        row, outcome = (
            np.repeat(part, 2) for part in expand_rows(outcomes.offsets[::action_count], product.group[state])
        )
        table = np.minimum(row, period * state_count)
        restarts = np.arange(len(row)) % 2 == 1
        cell = (phase * agent_state_count + product.agent_state[state])[row]
        entry = cell * action_count + outcomes.rows[outcome] % action_count
        weights = (
            policy.ravel()[entry] * outcomes.weight[outcome] * np.where(restarts, self._restart, 1 - self._restart)
        )
        weights *= np.append(np.ones(period * state_count), product.start[starts])[row]
        offsets = compute_offsets(np.bincount(table))
        spans = offsets[:-1].astype(np.uint64) << HALF_BITS | np.diff(offsets)
        next_phase = (phase[row] + 1) % period
        target = outcomes.target[outcome]
        ends = outcomes.ends[outcome]
        next_span = spans[np.where(ends | restarts, -1, next_phase * state_count + target)]
        next_cell = np.where(
            ends, period * agent_state_count, next_phase * agent_state_count + product.agent_state[target]
        )
        slots = build_alias_tables(offsets, weights)
        pairs = np.column_stack([np.arange(len(slots)), (slots & LOW_MASK).astype(np.int64)]).ravel()
        columns = (next_span, entry.astype(INDEX), outcomes.reward[outcome], next_cell.astype(INDEX))
        self._table = _SpanTable((slots >> HALF_BITS).astype(INDEX), *(column[pairs] for column in columns))
        self._spans = np.full(_EPISODE_COUNT, spans[-1])

    def sample_steps(self, size: int) -> Steps:
        if len(self._buffer.entry) < size:
            self._buffer = Steps.allocate(size, _EPISODE_COUNT)
        steps = self._buffer.get_prefix(size)
        _fill_steps(self._table, self._spans, self._stream, steps)
        return steps


@nonallocating_kernel
def _fill_steps(table: _SpanTable, spans: Array, stream: Array, steps: Steps) -> None:
    """The loops are separate so that the first is vectorised, and each keeps its variables in registers."""
    entry, reward, next_cell, _, _ = steps
    size = np.uint64(len(entry))
    random_state = stream[0]
    for i in range(size):  # `entry` holds the random bits, and then the sampled indices.
        entry[i] = mix_bits(random_state + i * STRIDE) >> HALF_BITS
    stream[0] = random_state + size * STRIDE
    for start in range(np.uint64(0), size, np.uint64(len(spans))):
        for episode in range(min(np.uint64(len(spans)), size - start)):
            scaled = entry[start + episode] * (spans[episode] & LOW_MASK)
            slot = (spans[episode] >> HALF_BITS) + (scaled >> HALF_BITS)
            index = slot + slot + np.uint64((scaled & LOW_MASK) >= table.threshold[slot])
            spans[episode] = table.next_span[index]
            entry[start + episode] = index
    for i in range(size):
        index = entry[i]
        entry[i] = table.entry[index]
        reward[i] = table.reward[index]
        next_cell[i] = table.next_cell[index]
