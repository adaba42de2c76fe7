"""The E step: the scaled forward–backward algorithm (Rabiner 1989), with beam pruning."""

from typing import NamedTuple

import numpy as np

from tiderl._base.arrays import INDEX, Array, Integer
from tiderl._jit.decorators import kernel
from tiderl.data.fitting.sequences import EncodedSteps
from tiderl.data.fitting.simd import VECTOR_WIDTH, broadcast_scalar, load_vector, store_vector, sum_vector

FORWARD_ONLY, ACCUMULATE_COUNTS, KEEP_LATTICE = range(3)


class HmmParameters(NamedTuple):
    """Probabilities in float32. Each row is padded to `stride`, so that a vector load can run past its last state.

    Attributes:
        transitions: Flat `[transition symbol, state, next state]`: P(reward class, next state | state, action).
        emissions: Flat `[emission symbol, next state]`: P(observation | action, next state).
        start: `[emission symbol]`, the first state that can emit it.
        end: `[emission symbol]`, one past the last.
    """

    transitions: Array
    emissions: Array
    start: Array
    end: Array
    state_count: int
    stride: int


class CountAccumulators(NamedTuple):
    """Expected counts in the layout of `HmmParameters`, and `reward_sums[transition symbol, state]`.

    `transitions` must still be multiplied by the transition probabilities, which are the same at every step.
    """

    transitions: Array
    emissions: Array
    reward_sums: Array


class Lattice(NamedTuple):
    """The states in the beam. Step t has the entries `offsets[t]:offsets[t + 1]`.

    Attributes:
        state: `[entry]`. Each segment begins with an extra step in state 0.
        forward: `[entry]`, α: the probability of the state, given the steps so far.
        backward: `[entry]`, β: the probability of the later steps given the state, divided by that given the past.
        offsets: `[step]`.
        scale: `[step]`, 1 / P(step | earlier steps).
    """

    state: Array
    forward: Array
    backward: Array
    offsets: Array
    scale: Array

    @staticmethod
    def allocate(step_count: int, width: int) -> Lattice:
        size = step_count * width + 1
        forward, backward, scale = (np.empty(length, np.float32) for length in (size, size, step_count + 1))
        return Lattice(np.empty(size, INDEX), forward, backward, np.zeros(step_count + 2, INDEX), scale)


@kernel
def run_forward_backward(
    parameters: HmmParameters,
    steps: EncodedSteps,
    segments: Array,
    beam_threshold: float,
    mode: int,
    lattice: Lattice,
    totals: CountAccumulators,
    likelihoods: Array,
) -> int:
    """Write each segment's log-likelihood to `likelihoods`. Returns the number of vector operations.

    α_t(s') ∝ Σ_s α_t−1(s) T_t(s, s') O_t(s'), without the states whose α is at most `beam_threshold`. Unless `mode` is
    FORWARD_ONLY, the expected counts are added to `totals`. With KEEP_LATTICE no segment overwrites the previous one.
    """
    transitions, emissions, emitter_start, emitter_end, state_count, stride = parameters
    transition_symbol, emission_symbol, reward, segment_offsets = steps
    state, forward, backward, offsets, scale = lattice
    transition_counts, emission_counts, reward_sums = totals
    one: Integer = np.uint64(1)
    row = np.empty(stride + VECTOR_WIDTH, np.float32)
    column: Integer = np.uint64(0)  # the current step of the lattice
    operation_count: Integer = 0
    for index in range(len(segments)):
        start: Integer = np.uint64(segment_offsets[segments[index]])
        end: Integer = np.uint64(segment_offsets[segments[index] + 1])
        if mode != KEEP_LATTICE:
            column = np.uint64(0)
        size = np.uint64(offsets[column])
        state[size] = 0
        forward[size] = 1
        size += one
        column += one
        offsets[column] = size
        probability = 1.0
        likelihood = 0.0
        for t in range(start, end):
            first_state = np.int64(emitter_start[emission_symbol[t]])
            width = np.int64(emitter_end[emission_symbol[t]]) - first_state
            base = transition_symbol[t] * state_count * stride + first_state
            previous = np.uint64(offsets[column - one])
            mass = np.float32(0)
            for tile in range(0, width, VECTOR_WIDTH):
                alpha = broadcast_scalar(0)
                for k in range(previous, size):
                    transition = load_vector(transitions, base + state[k] * stride + tile)
                    alpha = alpha + broadcast_scalar(forward[k]) * transition
                alpha = alpha * load_vector(emissions, emission_symbol[t] * stride + first_state + tile)
                store_vector(row, tile, alpha)
                mass += sum_vector(alpha)
                operation_count += np.int64(size - previous)
            normalizer = np.float32(1) / mass
            scale[column] = normalizer
            for j in range(np.uint64(width)):
                state[size] = np.uint64(first_state) + j
                forward[size] = row[j] * normalizer
                size += np.uint64(row[j] > beam_threshold * mass)
            column += one
            offsets[column] = size
            probability *= float(mass)
            if probability < 1e-250:
                likelihood += np.log(probability)
                probability = 1.0
        likelihoods[index] = likelihood + np.log(probability)
        if mode == FORWARD_ONLY:
            continue
        for k in range(np.uint64(offsets[column - one]), size):
            backward[k] = 1
        for lag in range(one, end - start + one):
            t = end - lag
            current = column - lag
            first_state = np.int64(emitter_start[emission_symbol[t]])
            width = np.int64(emitter_end[emission_symbol[t]]) - first_state
            for tile in range(0, width, VECTOR_WIDTH):
                store_vector(row, tile, broadcast_scalar(0))
            for k in range(np.uint64(offsets[current]), np.uint64(offsets[current + one])):
                emission = np.uint64(emission_symbol[t] * stride + state[k])
                row[np.uint64(state[k] - first_state)] = backward[k] * emissions[emission] * scale[current]
                emission_counts[emission] += forward[k] * backward[k]
            for k in range(np.uint64(offsets[current - one]), np.uint64(offsets[current])):
                source = transition_symbol[t] * state_count + state[k]
                beta = broadcast_scalar(0)
                for tile in range(0, width, VECTOR_WIDTH):
                    entry = source * stride + first_state + tile
                    message = load_vector(row, tile)
                    beta = beta + message * load_vector(transitions, entry)
                    total = load_vector(transition_counts, entry) + broadcast_scalar(forward[k]) * message
                    store_vector(transition_counts, entry, total)
                backward[k] = sum_vector(beta)
                reward_sums[np.uint64(source)] += forward[k] * backward[k] * reward[t]
    return operation_count
