"""Sample many episodes of a small model, keeping only the number of episodes in each state.

Each episode draws one random number per step. Counting the numbers below each cumulative probability of a state gives
the number of episodes that took each outcome, and SIMD registers count for 16 outcomes at once.
"""

from typing import NamedTuple

import numpy as np

from tiderl._base.arrays import INDEX, Array, Integer
from tiderl._jit.decorators import nonallocating_helper
from tiderl._jit.random_streams import STRIDE, mix_bits
from tiderl.core.model.table import OutcomeTable
from tiderl.simulation.simd import LANES, RANDOM_RANGE, compute_ranks

_TWO_NUMBERS = np.uint64((RANDOM_RANGE - 1) << 32 | (RANDOM_RANGE - 1))


class SlotLayout(NamedTuple):
    """A table's outcomes sorted into slots, so that those with the same state and next state form one edge.

    Two states follow the model's: an initial state with a slot for each of the model's states, and a terminal state.

    Attributes:
        outcome: `[slot]`, the outcome's index in the table.
        row: `[slot]`, the outcome's row.
        spans: `[states + 2]`, the first slot of each state.
        edges: `[edges + 1]`, the first slot of each edge.
        edge_target: `[edges]`, the next state.
    """

    outcome: Array
    row: Array
    spans: Array
    edges: Array
    edge_target: Array

    @staticmethod
    def from_table(outcomes: OutcomeTable, states: int) -> SlotLayout:
        actions = (len(outcomes.offsets) - 1) // states
        rows = outcomes.rows
        width = states + 2
        keys = rows // actions * width + np.where(outcomes.ends, states + 1, outcomes.target)
        order = keys.argsort(kind="stable")
        keys = np.append(keys[order], states * width + np.arange(states))
        edges = np.append(0, np.flatnonzero(keys[1:] != keys[:-1]) + 1)
        spans = np.append(outcomes.offsets[::actions], len(keys))
        parts = (order, rows[order], spans, np.append(edges, len(keys)), keys[edges] % width)
        return SlotLayout(*(part.astype(INDEX) for part in parts))


class CountWorkspace(NamedTuple):
    """The preallocated arrays of `count_outcomes`.

    Attributes:
        words: Two random numbers in each.
        thresholds: `[slot]`, the cumulative probability within the slot's state.
        cumulative_counts: `[slot]`, the episodes that took an earlier slot in the last step.
        population: `[state]`, the number of episodes.
        slot_counts: `[slot]`, the count over all steps.
        discounted_slot_counts: `[slot]`, the discounted count.
        discounted: `[outcome]`, the discounted count.
    """

    words: Array
    thresholds: Array
    cumulative_counts: Array
    population: Array
    slot_counts: Array
    discounted_slot_counts: Array
    discounted: Array

    @staticmethod
    def allocate(outcomes: int, states: int, episodes: int) -> CountWorkspace:
        words = np.zeros(episodes // 2 + 2 * LANES, np.uint64)
        by_slot = np.zeros((2, outcomes + states + LANES + 1), INDEX)
        return CountWorkspace(words, by_slot[0], by_slot[1], np.zeros(states + 2, INDEX), *np.zeros((3, outcomes)))


@nonallocating_helper
def count_outcomes(
    layout: SlotLayout,
    workspace: CountWorkspace,
    weight: Array,
    policy: Array,
    start: Array,
    episodes: int,
    horizon: int,
    discount: float,
    stream: Array,
    counts: Array,
) -> None:
    """Fill `counts[outcome]` and `workspace.discounted` under the flat `policy[row]`, from `start[state]`."""
    outcome, _, spans, edges, edge_target = layout
    words, thresholds, cumulative_counts, population, slot_counts, discounted_slot_counts, discounted = workspace
    states = len(start)
    slots = INDEX(len(outcome))
    _fill_thresholds(layout, weight, policy, start, thresholds)
    ranks = cumulative_counts[1:]
    for state in range(states + 2):
        population[state] = episodes if state == states else 0
    for k in range(slots):
        slot_counts[k] = 0.0
        discounted_slot_counts[k] = 0.0
    factor = 1.0
    for step in range(horizon + 1):
        starting = step == 0
        active_count = episodes - population[states + 1]
        random_state = stream[0]
        for i in range(np.uint64((active_count // LANES + 1) * (LANES // 2))):  # Whole vectors.
            words[i] = mix_bits(random_state + i * STRIDE) & _TWO_NUMBERS
        stream[0] = random_state + np.uint64(active_count + LANES) * STRIDE
        consumed = 0
        for state in range(INDEX(states + starting)):
            slot: Integer = np.int64(spans[state])
            while slot < spans[INDEX(state + 1)]:
                # Numbers are taken from the back, so that only used ones are overwritten.
                compute_ranks(
                    words,
                    active_count - consumed - population[state],
                    active_count - consumed,
                    thresholds,
                    ranks,
                    slot,
                    consumed,
                )
                slot += LANES
            consumed += population[state]
            population[state] = 0
        for edge in range(INDEX(len(edge_target) - (0 if starting else states))):
            population[edge_target[edge]] += cumulative_counts[edges[INDEX(edge + 1)]] - cumulative_counts[edges[edge]]
        for k in range(slots):
            taken = INDEX(ranks[k] - cumulative_counts[k])
            slot_counts[k] += taken
            discounted_slot_counts[k] += factor * taken
        factor *= 1.0 if starting else discount
        if population[states + 1] == episodes:
            break
    for k in range(slots):
        counts[outcome[k]] = slot_counts[k]
        discounted[outcome[k]] = discounted_slot_counts[k]


@nonallocating_helper
def _fill_thresholds(layout: SlotLayout, weight: Array, policy: Array, start: Array, thresholds: Array) -> None:
    """Accumulate each state's probabilities, scaled so that its last nonzero one reaches `RANDOM_RANGE`."""
    outcome, row, spans, _, _ = layout
    slots = INDEX(len(outcome))
    for state in range(INDEX(len(start) + 1)):
        total = 0.0
        last = spans[state]
        for k in range(spans[state], spans[INDEX(state + 1)]):
            probability = policy[row[k]] * weight[outcome[k]] if k < slots else start[k - slots]
            total += probability
            thresholds[k] = min(total * RANDOM_RANGE + 0.5, RANDOM_RANGE)
            last = k if probability > 0 else last
        for k in range(last, spans[INDEX(state + 1)]):
            thresholds[k] = RANDOM_RANGE
