"""The data of the rounds that a schedule still needs, and their weighted sum."""

from collections.abc import Sequence

import numpy as np

from tiderl._base.arrays import Array
from tiderl._base.errors import InputError, describe_failure
from tiderl._jit.decorators import nonallocating_kernel
from tiderl._jit.random_streams import HALF_BITS, STRIDE, mix_bits
from tiderl.core.learner import Schedule, TrainingData
from tiderl.core.model import table
from tiderl.performative.schedules import Periodic, Pooled, Published, select_samples

_MAX_REMOVALS_PER_OUTCOME = 40  # Above this, one hypergeometric draw per outcome is faster.
_MAX_HYPERGEOMETRIC_SIZE = 10**9  # The limit of NumPy's multivariate hypergeometric sampler.


class RoundBuffer:
    """Stores the data of each round during a run."""

    def __init__(self, schedule: Schedule, random: np.random.Generator) -> None:
        self.schedule = schedule
        self.random = random
        self.rounds = 0
        self.stored_rounds: list[TrainingData] = []

    def add_round(self, data: TrainingData) -> bool:
        """Store one round's data, and return whether a retraining is due."""
        self.rounds += 1
        if type(self.schedule) is Pooled:
            self.stored_rounds = [
                _update_running_sum(
                    self.stored_rounds[0] if self.stored_rounds else None, self.schedule.fade(self.rounds), data
                )
            ]
        else:
            self.stored_rounds.append(data)
            del self.stored_rounds[: -len(get_schedule_weights(self.schedule, self.rounds))]
        return is_due(self.schedule, self.rounds)

    def sum_rounds(self) -> TrainingData:
        """Return the data to retrain on."""
        if type(self.schedule) is Pooled:
            return self.stored_rounds[0]
        return combine_rounds(self.schedule, self.stored_rounds, self.rounds, self.random)

    def clear(self) -> None:
        self.stored_rounds = []


def is_due(schedule: Schedule, rounds: int) -> bool:
    """Return `schedule.due(rounds)`. An exception in a user's schedule becomes an `InputError`."""
    try:
        return bool(schedule.due(rounds))
    except Exception as error:
        raise InputError(f"round {rounds}: the schedule failed: {describe_failure(error)}") from error


def get_schedule_weights(schedule: Schedule, rounds: int) -> Sequence[float]:
    """Return `schedule.weights(rounds)`, validated and truncated to at most `rounds` entries."""
    if type(schedule).__module__ == Periodic.__module__:
        return schedule.weights(rounds)
    try:
        weights = [float(weight) for weight in schedule.weights(rounds)][-rounds:]
        previous_count = len(schedule.weights(rounds - 1)) if rounds > 1 else 0
    except Exception as error:
        raise InputError(f"round {rounds}: the schedule failed: {describe_failure(error)}") from error
    if not (all(0 <= weight < np.inf for weight in weights) and any(weights)):
        raise InputError(f"round {rounds}: the schedule's weights must be finite, at least 0, and not all 0.")
    if len(weights) > previous_count + 1:
        raise InputError(
            f"round {rounds}: the schedule's weights grew from {previous_count} rounds to {len(weights)}, "
            "but an omitted round is discarded. Give it the weight 0 until it is needed."
        )
    return weights


def combine_rounds(
    schedule: Schedule, stored_rounds: Sequence[TrainingData], rounds: int, random: np.random.Generator
) -> TrainingData:
    """Return the weighted sum of `stored_rounds`, whose last entry is round number `rounds`."""
    weights = get_schedule_weights(schedule, rounds)[-len(stored_rounds) :]
    stored_rounds = stored_rounds[-len(weights) :]
    if isinstance(schedule, Published) and stored_rounds[0].sample_count is not None:
        return _sum_selected_samples(stored_rounds, weights, random)
    return _sum_weighted(stored_rounds, weights)


def _update_running_sum(running_sum: TrainingData | None, decay: float, latest: TrainingData) -> TrainingData:
    if running_sum is None:
        return TrainingData(latest.table, latest.sample_count)
    sample_count = None if running_sum.sample_count is None else running_sum.sample_count + (latest.sample_count or 0)
    return TrainingData(table.combine_tables(running_sum.table, decay, latest.table, 1.0), sample_count)


def _sum_weighted(parts: Sequence[TrainingData], weights: Sequence[float]) -> TrainingData:
    """Solvers normalise each pair by its own weighted count, so a pair with no recent data keeps its estimate."""
    total = parts[0].table
    total_weight = weights[0]
    for part, weight in zip(parts[1:], weights[1:], strict=True):
        total = table.combine_tables(total, total_weight, part.table, weight)
        total_weight = 1.0
    if parts[0].sample_count is None:
        return TrainingData(total)
    return TrainingData(
        total, sum(part.sample_count or 0 for part, weight in zip(parts, weights, strict=True) if weight)
    )


def _sum_selected_samples(
    parts: Sequence[TrainingData], shares: Sequence[float], random: np.random.Generator
) -> TrainingData:
    """Subsample the rounds by Algorithm 3 of Rank et al. (2024), and sum them with importance weights."""
    if len(parts) > 1:
        sizes = select_samples([part.sample_count or 0 for part in parts], shares)
        parts = [_subsample_round(part, size, random) for part, size in zip(parts, sizes, strict=True)]
    return sum_importance_weighted(parts)


def sum_importance_weighted(parts: Sequence[TrainingData]) -> TrainingData:
    """Sum the rounds with the weights of equation 9 of Rank et al. (2024), if they have behaviour occupancies."""
    sample_count = sum([part.sample_count or 0 for part in parts])
    total = None
    min_behavior = None
    for counts, _, behavior, _ in parts:
        if behavior is not None:
            weights = np.empty(len(counts.weight))
            _fill_importance_weights(counts.offsets, counts.weight, behavior.ravel(), sample_count or 1, weights)
            counts = counts.with_weight(weights)
            min_behavior = behavior if min_behavior is None else np.minimum(min_behavior, behavior)
        total = counts if total is None else table.combine_tables(total, 1.0, counts, 1.0)
    assert total is not None
    return TrainingData(total, sample_count, min_behavior)


def _subsample_round(data: TrainingData, size: int, random: np.random.Generator) -> TrainingData:
    """Draw `size` of the samples without replacement."""
    if not data.sample_count or size == data.sample_count:
        return data
    counts = data.table.weight
    if data.sample_count - size < min(size, _MAX_REMOVALS_PER_OUTCOME * len(counts)):
        counts = counts.copy()
        _remove_samples(counts, size, np.zeros(int(counts.sum()), bool), np.uint64(random.bit_generator.random_raw()))
    elif data.sample_count < _MAX_HYPERGEOMETRIC_SIZE:
        counts = random.multivariate_hypergeometric(counts.astype(np.int64), size).astype(float)
    else:  # The size is then accurate to a few parts in 100,000.
        counts = random.binomial(counts.astype(np.int64), size / data.sample_count).astype(float)
    return TrainingData(data.table.with_weight(counts), size, data.behavior_occupancy)


@nonallocating_kernel
def _remove_samples(counts: Array, size: int, is_removed: Array, random_state: np.uint64) -> None:
    """Remove random samples from `counts[outcome]` until `size` remain. `is_removed[sample]` must be all False."""
    remaining = len(is_removed)
    while remaining > size:
        random_state += STRIDE
        sample = (mix_bits(random_state) >> HALF_BITS) * np.uint64(len(is_removed)) >> HALF_BITS
        remaining -= not is_removed[sample]
        is_removed[sample] = True
    first = 0
    for k in range(len(counts)):
        last = first + int(counts[k])
        removed_count = 0
        for i in range(np.uint64(first), np.uint64(last)):
            removed_count += is_removed[i]
        counts[k] -= removed_count
        first = last


@nonallocating_kernel
def _fill_importance_weights(offsets: Array, counts: Array, behavior: Array, sample_count: int, weights: Array) -> None:
    """Fill `weights[outcome]` with `counts · Σ behavior / (sample_count · behavior[row])`."""
    mass = 0.0
    for row in range(len(behavior)):
        mass += behavior[row]
    for row in range(len(behavior)):
        factor = mass / (sample_count * behavior[row]) if behavior[row] > 1e-100 else 0.0
        for k in range(offsets[row], offsets[row + 1]):
            weights[k] = factor * counts[k]
