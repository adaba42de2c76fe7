"""Sample episodes of a stationary policy in an MDP, and return only their outcome counts.

All episodes advance together. The alias sampler is the general method. The SIMD sampler is faster on small models, and
the binomial sampler with very many episodes; benchmarks/bench_samplers.py measures both.
"""

from typing import Any

import numpy as np

from tiderl._base import limits
from tiderl._base.arrays import INDEX, Array
from tiderl._jit.decorators import call_interruptibly, kernel, nonallocating_helper, nonallocating_kernel
from tiderl._jit.random_streams import HALF_BITS, LOW_MASK, create_stream, fill_alias_table, fill_bits, sample_alias
from tiderl.core.model.model import Model
from tiderl.core.model.table import OutcomeTable, has_same_outcomes
from tiderl.simulation.count_sampler import CountWorkspace, SlotLayout, count_outcomes

_SPLIT_COST = 60  # Of a binomial draw, in alias draws.
_SIMD_SPEEDUP = 5  # SIMD draws in the time of one alias draw.
_SIMD_MAX_OUTCOMES = 4096  # In the whole model.
_SIMD_MAX_WIDTH = 64  # Mean outcomes per state.
_DRAWS_PER_WORK_UNIT = 50  # For `interruptible`


def resolve_episode_length(model: Model, given: int | None = None) -> int:
    """Return the truncation length: `given`, or the criterion's default, and at most the horizon."""
    return min(given or model.criterion.compute_episode_length(), model.horizon or limits.ROUNDS)


class EpisodeSampler:
    """Draws episodes from one random stream."""

    def __init__(self, random: np.random.Generator) -> None:
        self.random = random
        self._stream = create_stream(random)
        self._prepared: tuple[OutcomeTable, int] | None = None
        self._simd_arguments: tuple[tuple[Array, ...], ...] = ()

    def sample_counts(
        self, model: Model, policy: Array, episodes: int, horizon: int
    ) -> tuple[Array, Array, int, float]:
        """Return `counts[outcome]`, the mean discounted `visits[s, a]`, the step count and the mean return."""
        outcomes = model.table
        size = len(outcomes.target)
        use_simd = size <= min(1.5 * episodes, _SIMD_MAX_OUTCOMES, _SIMD_MAX_WIDTH * len(policy))
        binomial_cost = _SPLIT_COST * size * (_SIMD_SPEEDUP if use_simd else 1)
        visits = np.empty(policy.shape)
        job: tuple[Any, ...]
        if episodes > binomial_cost:
            job = (_sample_by_binomial, outcomes, self.random.multinomial(episodes, model.initial), self.random)
        elif use_simd:
            if not (
                self._prepared and has_same_outcomes(outcomes, self._prepared[0]) and episodes <= self._prepared[1]
            ):
                self._prepared = (outcomes, episodes)
                # Numba takes plain tuples faster than named ones.
                self._simd_arguments = (
                    SlotLayout.from_table(outcomes, len(policy))[:],
                    CountWorkspace.allocate(size, len(policy), episodes)[:],
                )
            columns = (outcomes.offsets, outcomes.weight, outcomes.reward)
            job = (_sample_by_simd, *self._simd_arguments, *columns, model.initial, self._stream)
            policy = policy.ravel()
        else:
            job = (_sample_by_alias, outcomes, model.initial, self._stream)
        counts = np.zeros(size)
        work = min(episodes, binomial_cost) * horizon // _DRAWS_PER_WORK_UNIT
        steps, mean_return = call_interruptibly(work, *job, policy, episodes, horizon, model.discount, counts, visits)
        return counts, visits, steps, mean_return


@nonallocating_helper
def _summarize_counts(
    offsets: Array, reward: Array, counts: Array, discounted: Array, episodes: int, visits: Array
) -> tuple[int, float]:
    """Fill `visits[s, a]` from the `discounted` outcome counts, and return the step count and the mean return."""
    states, actions = visits.shape
    steps = 0.0
    total_return = 0.0
    for state in range(states):
        for action in range(actions):
            row = INDEX(state * actions + action)
            total = 0.0
            for k in range(offsets[row], offsets[row + 1]):
                total += discounted[k]
                total_return += discounted[k] * reward[k]
                steps += counts[k]
            visits[state, action] = total / episodes
    return int(steps), total_return / episodes


@nonallocating_kernel
def _sample_by_simd(
    layout: tuple[Array, ...],
    workspace_arrays: tuple[Array, ...],
    offsets: Array,
    weight: Array,
    reward: Array,
    start: Array,
    stream: Array,
    policy: Array,
    episodes: int,
    horizon: int,
    discount: float,
    counts: Array,
    visits: Array,
) -> tuple[int, float]:
    """Like `_sample_by_alias`, using `count_outcomes`."""
    workspace = CountWorkspace(*workspace_arrays)
    count_outcomes(SlotLayout(*layout), workspace, weight, policy, start, episodes, horizon, discount, stream, counts)
    return _summarize_counts(offsets, reward, counts, workspace.discounted, episodes, visits)


@kernel
def _sample_by_alias(
    outcomes: OutcomeTable,
    start: Array,
    stream: Array,
    policy: Array,
    episodes: int,
    horizon: int,
    discount: float,
    counts: Array,
    visits: Array,
) -> tuple[int, float]:
    """Add to `counts[outcome]` under `policy[s, a]` from the distribution `start[s]`.

    One alias draw per step selects both the action and the outcome. A state is encoded as the span of its slots: the
    first slot in the high half of a word, and the slot count in the low half. The span 0 ends an episode.
    """
    offsets, target, _, weight, reward, ends = outcomes
    states, actions = policy.shape
    size = max(len(target), states)
    joint = np.empty(size)
    scaled = np.empty(size)
    stack = np.empty(size, INDEX)
    slots = np.empty(size, np.uint64)
    spans = np.empty(states, np.uint64)
    next_spans = np.empty(len(target), np.uint64)
    for state in range(states):
        first = np.int64(offsets[state * actions])
        last = np.int64(offsets[(state + 1) * actions])
        spans[state] = (first << 32) | (last - first)
    episode_spans = np.empty(episodes, np.uint64)
    active_count = np.uint64(episodes)
    bits = np.empty(episodes + 1, INDEX)
    fill_alias_table(start, np.int64(0), states, slots, scaled, stack)
    fill_bits(stream, bits, active_count)
    for i in range(active_count):
        episode_spans[i] = spans[sample_alias(slots, np.uint64(0), np.uint64(states), np.uint64(bits[i]))]
    for state in range(states):
        for action in range(actions):
            for k in range(offsets[state * actions + action], offsets[state * actions + action + 1]):
                joint[k] = policy[state, action] * weight[k]
                next_spans[k] = spans[target[k]] * np.uint64(not ends[k])
        first = np.int64(offsets[state * actions])
        last = np.int64(offsets[(state + 1) * actions])
        fill_alias_table(joint, first, last, slots, scaled, stack)
    discounted = np.zeros(len(target))
    factor = 1.0
    for _step in range(horizon):
        fill_bits(stream, bits, active_count)
        kept = np.uint64(0)
        for i in range(active_count):
            drawn = sample_alias(slots, episode_spans[i] >> HALF_BITS, episode_spans[i] & LOW_MASK, np.uint64(bits[i]))
            counts[drawn] += 1.0
            discounted[drawn] += factor
            span = next_spans[drawn]
            episode_spans[kept] = span
            kept += np.uint64(span != 0)
        active_count = kept
        factor *= discount
    return _summarize_counts(offsets, reward, counts, discounted, episodes, visits)


@kernel
def _sample_by_binomial(
    outcomes: OutcomeTable,
    population: Array,
    random: np.random.Generator,
    policy: Array,
    episodes: int,
    horizon: int,
    discount: float,
    counts: Array,
    visits: Array,
) -> tuple[int, float]:
    """Like `_sample_by_alias`, but split `population[s]` by binomial draws, in time independent of its size.

    `population[s]` holds the episodes that start in each state.
    """
    offsets, target, _, weight, reward, ends = outcomes
    states, actions = policy.shape
    discounted = np.zeros(len(target))
    factor = 1.0
    for _step in range(horizon):
        present = population
        population = np.zeros(states, np.int64)
        for state in range(states):
            remaining = present[state]
            unassigned = 1.0
            for action in range(actions):
                for k in range(offsets[state * actions + action], offsets[state * actions + action + 1]):
                    probability = policy[state, action] * weight[k]
                    if remaining > 0 and probability > 0:
                        moved = (
                            remaining
                            if probability > unassigned - 1e-13
                            else random.binomial(remaining, probability / unassigned)
                        )
                        remaining = remaining - moved
                        unassigned = unassigned - probability
                        counts[k] += moved
                        discounted[k] += factor * moved
                        population[target[k]] += 0 if ends[k] else moved
        factor *= discount
    return _summarize_counts(offsets, reward, counts, discounted, episodes, visits)
