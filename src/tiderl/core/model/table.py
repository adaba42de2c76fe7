"""The sparse table of outcomes that holds a model, or the transition counts of a sample."""

from typing import NamedTuple

import numpy as np

from tiderl._base.arrays import INDEX, Array, Integer
from tiderl._jit.decorators import helper, inline, kernel, nonallocating_kernel, tiered_kernel
from tiderl._linalg.bellman import Mdp


class OutcomeTable(NamedTuple):
    """Row `state * actions + action` holds the outcomes `offsets[row]:offsets[row + 1]`.

    Within a row they are sorted by (target, observation, ends). `weight` is a probability in a model, and a count
    in a sample.
    """

    offsets: Array
    target: Array
    observation: Array
    weight: Array
    reward: Array
    ends: Array

    @property
    def rows(self) -> Array:
        """The row of each outcome."""
        return compute_row_indices(self.offsets)

    def with_weight(self, weight: Array) -> OutcomeTable:
        return OutcomeTable(self.offsets, self.target, self.observation, weight, self.reward, self.ends)

    def find_decision_states(self, start: Array) -> Array:
        """A mask of the states in which an episode can start, given `start[state]`, or continue."""
        is_decision_state = start > 0
        is_decision_state[self.target[~self.ends & (self.weight > 0)]] = True
        return is_decision_state


def compute_row_indices(offsets: Array) -> Array:
    """The row of each entry of a CSR matrix with these offsets."""
    return np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))


def compute_offsets(sizes: Array) -> Array:
    offsets = np.zeros(len(sizes) + 1, INDEX)
    np.cumsum(sizes, out=offsets[1:])
    return offsets


def expand_rows(offsets: Array, rows: Array) -> tuple[Array, Array]:
    """List the entries of the CSR rows `rows`. Returns each one's index into `rows`, and its index in the matrix."""
    first = offsets[rows].astype(np.int64)
    sizes = offsets[rows + 1] - first
    parent = np.repeat(np.arange(len(rows)), sizes)
    return parent, np.arange(len(parent)) + (first - (np.cumsum(sizes) - sizes))[parent]


def from_columns(
    row_count: int, rows: Array, target: Array, observation: Array, weight: Array, reward: Array, ends: Array
) -> OutcomeTable:
    """Sort outcomes, given in any order, into a table. Equal outcomes are not merged."""
    rows = np.asarray(rows, np.int64)
    target = np.asarray(target, INDEX)
    observation = np.asarray(observation, INDEX)
    columns = (target, observation, np.asarray(weight, float), np.asarray(reward, float), np.asarray(ends, bool))
    major = rows * (int(target.max(initial=0)) + 1) + target
    minor = 2 * observation.astype(np.int64) + columns[-1]
    span = int(minor.max(initial=0)) + 1
    fits_one_key = int(major.max(initial=0)) * span < 2**62
    order = np.argsort(major * span + minor, kind="stable") if fits_one_key else np.lexsort((minor, major))
    return OutcomeTable(compute_offsets(np.bincount(rows, minlength=row_count)), *(column[order] for column in columns))


def renumber_keys(keys: Array, limit: int) -> tuple[Array, Array]:
    """The distinct keys in order, and each key's index among them. Keys that are dense below `limit` need no sort."""
    if limit > 8 * len(keys):
        return np.unique(keys, return_inverse=True)
    is_present = np.zeros(limit, bool)
    is_present[keys] = True
    return np.flatnonzero(is_present), (is_present.cumsum() - 1)[keys]


def aggregate_transitions(
    row_count: int, rows: Array, target: Array, weight: Array, reward: Array, ends: Array
) -> OutcomeTable:
    """Sum transitions into one outcome for each (row, target, ends), with its total weight and mean reward."""
    span = 2 * (int(target.max(initial=0)) + 1)
    keys = rows.astype(np.int64) * span + 2 * target.astype(np.int64) + ends
    distinct, keys = renumber_keys(keys, row_count * span)
    total = np.bincount(keys, weight, len(distinct)).astype(float)
    reward_sum = np.bincount(keys, weight * reward, len(distinct))
    is_positive = total > 0
    rows, rest = np.divmod(distinct[is_positive], span)
    target = (rest // 2).astype(INDEX)
    offsets = compute_offsets(np.bincount(rows, minlength=row_count))
    return OutcomeTable(
        offsets, target, target, total[is_positive], reward_sum[is_positive] / total[is_positive], rest % 2 == 1
    )


@tiered_kernel
def sum_rows(offsets: Array, values: Array) -> Array:
    """The sum of `values`, which has one entry for each outcome, over each row."""
    sums = np.empty(len(offsets) - 1)
    for row in range(len(sums)):
        total = 0.0
        for k in range(offsets[row], offsets[row + 1]):
            total += values[k]
        sums[row] = total
    return sums


@tiered_kernel
def scale_rows(offsets: Array, values: Array, factors: Array) -> Array:
    """`values`, one for each outcome, times the factor of their row."""
    scaled = np.empty(len(values))
    for row in range(len(offsets) - 1):
        for k in range(offsets[row], offsets[row + 1]):
            scaled[k] = values[k] * factors[row]
    return scaled


def normalize_rows(table: OutcomeTable) -> OutcomeTable:
    """Scale each row that has any weight to sum to 1."""
    sums = sum_rows(table.offsets, table.weight)
    return table.with_weight(scale_rows(table.offsets, table.weight, 1 / np.where(sums > 0, sums, 1)))


def combine_tables(
    first: OutcomeTable, first_weight: float, second: OutcomeTable, second_weight: float
) -> OutcomeTable:
    """The weighted sum of two tables. Equal outcomes merge, so repeated sums do not grow.

    Rewards are averaged by weight. Where a row's reward does not depend on the outcome in either table, it still
    does not in the sum.
    """
    if has_same_outcomes(first, second):
        offsets, target, observation, weight_a, reward_a, ends = first
        _, _, _, weight_b, reward_b, _ = second
    else:
        offsets, target, observation, ends, (weight_a, reward_a, weight_b, reward_b) = _align_tables(first, second)
    weight = np.empty(len(target))
    reward = np.empty(len(target))
    _add_aligned_tables(offsets, weight_a, reward_a, first_weight, weight_b, reward_b, second_weight, weight, reward)
    return OutcomeTable(offsets, target, observation, weight, reward, ends)


def subtract_weights(first: OutcomeTable, second: OutcomeTable) -> Array:
    """The first table's weight minus the second's, for each outcome of either."""
    if has_same_outcomes(first, second):
        return first.weight - second.weight
    aligned = _align_tables(first, second)[-1]
    return aligned[0] - aligned[2]


def has_same_outcomes(first: OutcomeTable, second: OutcomeTable) -> bool:
    """Whether two tables are known to list the same outcomes, because they share those columns."""
    return first.target is second.target and first.observation is second.observation and first.ends is second.ends


@nonallocating_kernel
def _add_aligned_tables(
    offsets: Array,
    weight_a: Array,
    reward_a: Array,
    factor_a: float,
    weight_b: Array,
    reward_b: Array,
    factor_b: float,
    weight: Array,
    reward: Array,
) -> None:
    """Fill in the weights and rewards of the sum of two tables, a and b, that list the same outcomes."""
    for row in range(len(offsets) - 1):
        total = reward_sum = 0.0
        low_a = low_b = np.inf
        high_a = high_b = -np.inf
        for k in range(offsets[row], offsets[row + 1]):
            a = factor_a * weight_a[k]
            b = factor_b * weight_b[k]
            if a > 0:
                low_a = min(low_a, reward_a[k])
                high_a = max(high_a, reward_a[k])
            if b > 0:
                low_b = min(low_b, reward_b[k])
                high_b = max(high_b, reward_b[k])
            # A weight that keeps decaying would become a subnormal number, which is slow.
            weight[k] = a + b if a + b > 1e-200 else 0.0
            reward[k] = (a * reward_a[k] + b * reward_b[k]) / (a + b) if a + b > 1e-200 else 0.0
            total += a + b
            reward_sum += a * reward_a[k] + b * reward_b[k]
        if total > 0 and high_a - low_a <= 1e-14 * abs(high_a) and high_b - low_b <= 1e-14 * abs(high_b):
            for k in range(offsets[row], offsets[row + 1]):
                reward[k] = reward_sum / total


@inline
def _pack_key(table: OutcomeTable, k: Integer) -> np.int64:
    return (np.int64(table.target[k]) << 33) | (np.int64(table.observation[k]) << 1) | np.int64(table.ends[k])


@helper
def _accumulate_outcome(aligned: Array, side: int, index: int, weight: float, reward: float) -> None:
    """Add an outcome to one table's total weight `aligned[side]` and mean reward `aligned[side + 1]`."""
    aligned[side, index] += weight
    aligned[side + 1, index] += (reward - aligned[side + 1, index]) * (weight / aligned[side, index])


@kernel
def _align_tables(
    first: OutcomeTable, second: OutcomeTable
) -> tuple[Array, Array, Array, Array, tuple[Array, Array, Array, Array]]:
    """Merge the outcomes that have weight in either table, and give each table's weights and rewards on them."""
    capacity = len(first.target) + len(second.target)
    offsets = np.zeros(len(first.offsets), INDEX)
    keys = np.empty(capacity, np.int64)
    aligned = np.zeros((4, capacity))
    size = 0
    for row in range(len(offsets) - 1):
        i = np.int64(first.offsets[row])
        j = np.int64(second.offsets[row])
        i_end = np.int64(first.offsets[row + 1])
        j_end = np.int64(second.offsets[row + 1])
        while i < i_end or j < j_end:
            if j == j_end or (i < i_end and _pack_key(first, i) <= _pack_key(second, j)):
                side = 0
                key = _pack_key(first, i)
                weight = first.weight[i]
                reward = first.reward[i]
                i += 1
            else:
                side = 2
                key = _pack_key(second, j)
                weight = second.weight[j]
                reward = second.reward[j]
                j += 1
            if weight > 0:
                if size == offsets[row] or keys[size - 1] != key:
                    keys[size] = key
                    size += 1
                _accumulate_outcome(aligned, side, size - 1, weight, reward)
        offsets[row + 1] = size
    target = np.empty(size, INDEX)
    observation = np.empty(size, INDEX)
    ends = np.empty(size, np.bool_)
    for k in range(size):
        target[k] = keys[k] >> 33
        observation[k] = (keys[k] >> 1) & 0xFFFFFFFF
        ends[k] = keys[k] & 1
    return (
        offsets,
        target,
        observation,
        ends,
        (aligned[0, :size], aligned[1, :size], aligned[2, :size], aligned[3, :size]),
    )


def convert_to_mdp(table: OutcomeTable, action_count: int, discount: float) -> Mdp:
    """The solvers' view of a table. Rows are normalised, so counts give the maximum-likelihood model."""
    offsets, target, _, weight, reward, ends = table
    discounted = np.empty(len(weight))
    mean_reward = np.empty(((len(offsets) - 1) // action_count, action_count))
    _fill_mdp_arrays(offsets, weight, reward, ends, discount, discounted, mean_reward)
    return Mdp(offsets, target, discounted, mean_reward)


@tiered_kernel
def _fill_mdp_arrays(
    offsets: Array, weight: Array, reward: Array, ends: Array, discount: float, discounted: Array, mean_reward: Array
) -> None:
    """Fill in each outcome's discounted probability, 0 if it ends the episode, and the mean rewards `[s, a]`."""
    action_count = mean_reward.shape[1]
    for state in range(len(mean_reward)):
        for action in range(action_count):
            row = state * action_count + action
            total = reward_sum = 0.0
            for k in range(offsets[row], offsets[row + 1]):
                total += weight[k]
                reward_sum += weight[k] * reward[k]
            mean_reward[state, action] = reward_sum / total if total > 0 else -np.inf
            factor = discount / total if total > 0 else 0.0
            for k in range(offsets[row], offsets[row + 1]):
                discounted[k] = 0.0 if ends[k] else factor * weight[k]
