"""Random streams (SplitMix64), and sampling from discrete distributions by Walker's alias method."""

import numpy as np

from tiderl._base.arrays import INDEX, Array, Integer
from tiderl._base.errors import require_count
from tiderl._jit.decorators import helper, inline, kernel, tiered_kernel

STRIDE = np.uint64(0x9E3779B97F4A7C15)
LOW_MASK = np.uint64(0xFFFFFFFF)
HALF_BITS = np.uint64(32)


def create_generator(seed: int, *purpose: int) -> np.random.Generator:
    """Return the generator for `seed` and `purpose`, which is the same in every worker."""
    require_count("seed", seed, 0)
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=purpose))


def sample_weighted(random: np.random.Generator, weights: Array) -> Integer:
    """Sample an index in proportion to `weights`, or one for each row. `Generator.choice` is several times slower."""
    return sample_cumulative(random, weights.cumsum(axis=-1))


def sample_cumulative(random: np.random.Generator, cumulative: Array) -> Integer:
    """Like `sample_weighted`, from cumulative weights."""
    if cumulative.ndim == 1:
        return int(cumulative.searchsorted(random.random() * cumulative[-1], side="right"))
    return (cumulative <= random.random((len(cumulative), 1)) * cumulative[:, -1:]).sum(axis=1)


def create_stream(random: np.random.Generator) -> Array:
    """Return the state of a kernel's random stream. Passing a `Generator` costs about 20 µs per call."""
    return random.integers(2**64, size=1, dtype=np.uint64)


@inline
def mix_bits(state: Integer) -> Integer:
    """SplitMix64: the random word for a state, which advances by STRIDE."""
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))


@inline
def fill_bits(stream: Array, bits: Array, count: np.uint64) -> None:
    """Fill at least `count` entries with 32 random bits, two from each word. `bits` needs one extra entry."""
    random_state = stream[0]
    for pair in range((count + np.uint64(1)) >> np.uint64(1)):
        random_state += STRIDE
        word = mix_bits(random_state)
        bits[pair + pair] = word & LOW_MASK
        bits[pair + pair + np.uint64(1)] = word >> HALF_BITS
    stream[0] = random_state


@inline
def select_slot(slots: Array, first: np.uint64, size: np.uint64, bits: np.uint64) -> tuple[np.uint64, bool]:
    """Select a slot in `[first, first + size)` with 32 random `bits`, and return it with whether its alias applies."""
    scaled = bits * size
    position = first + (scaled >> HALF_BITS)
    return position, (scaled & LOW_MASK) >= (slots[position] >> HALF_BITS)


@inline
def sample_alias(slots: Array, first: np.uint64, size: np.uint64, bits: np.uint64) -> np.uint64:
    """Sample an index in `[first, first + size)` from the alias table `slots`."""
    position, aliased = select_slot(slots, first, size, bits)
    alias = slots[position] & LOW_MASK
    return alias if aliased else position


@helper
def fill_alias_table(weights: Array, first: Integer, last: Integer, slots: Array, scaled: Array, stack: Array) -> None:
    """Walker's alias table for `weights[first:last]`, into the same range of `slots`.

    A slot holds a threshold in its high half, and an alias. `scaled` and `stack` are workspaces, as long as the range.
    """
    size = last - first
    total = 0.0
    for k in range(first, last):
        total += weights[k]
    small = 0
    large = size
    factor = size / total
    for i in range(size):
        scaled[i] = weights[first + i] * factor
        slots[first + i] = np.uint64(first + i)
        if scaled[i] < 1:
            stack[small] = i
            small += 1
        else:
            large -= 1
            stack[large] = i
    while small > 0 and large < size:
        small -= 1
        underfull = stack[small]
        overfull = stack[large]
        slots[first + underfull] = (np.uint64(scaled[underfull] * 4294967295.0) << HALF_BITS) | np.uint64(
            first + overfull
        )
        scaled[overfull] -= 1 - scaled[underfull]
        if scaled[overfull] < 1:
            scaled[overfull] = max(scaled[overfull], 0.0)
            stack[small] = overfull
            small += 1
            large += 1


@tiered_kernel
def build_alias_tables(offsets: Array, weights: Array) -> Array:
    """Concatenate the alias tables of the rows `weights[offsets[row]:offsets[row + 1]]`."""
    slots = np.empty(len(weights), np.uint64)
    scaled = np.empty(len(weights))
    stack = np.empty(len(weights), INDEX)
    for row in range(len(offsets) - 1):
        fill_alias_table(weights, np.int64(offsets[row]), np.int64(offsets[row + 1]), slots, scaled, stack)
    return slots


@kernel
def sample_rows(offsets: Array, slots: Array, rows: Array, stream: Array) -> Array:
    """Sample an index in each of `rows` from the alias tables `slots`. `stream` comes from `create_stream`."""
    drawn = np.empty(len(rows), INDEX)
    for i in range(len(rows)):
        stream[0] += STRIDE
        first = np.uint64(offsets[rows[i]])
        drawn[i] = sample_alias(slots, first, np.uint64(offsets[rows[i] + 1]) - first, mix_bits(stream[0]) >> HALF_BITS)
    return drawn
