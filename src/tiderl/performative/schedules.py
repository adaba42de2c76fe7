"""Retraining schedules: when to retrain, and how to weight the rounds. RR, DRR and MDRR differ only in this.

Each class implements the `Schedule` protocol.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from tiderl._base.errors import InputError, require_count, require_number
from tiderl._base.recency import compute_recency_weight

_MAX_DELAY = 100_000


@dataclass(frozen=True)
class Periodic:
    """Retrain every `delay` rounds, on the last round."""

    delay: int = 1

    def __post_init__(self) -> None:
        require_count("delay", self.delay, 1, _MAX_DELAY)

    def due(self, rounds: int) -> bool:
        return rounds % self.delay == 0

    def weights(self, rounds: int) -> Sequence[float]:
        return [1.0]


@dataclass(frozen=True)
class Pooled(Periodic):
    """Retrain every `delay` rounds on all rounds so far, with weight t³ on round t.

    >>> Pooled().weights(2)
    [0.125, 1.0]
    """

    def weights(self, rounds: int) -> Sequence[float]:
        return [compute_recency_weight(round_number, rounds) for round_number in range(1, rounds + 1)]

    def fade(self, rounds: int) -> float:
        """Return the factor by which a running sum decays before round number `rounds` is added to it."""
        return compute_recency_weight(rounds - 1, rounds)


@dataclass(frozen=True)
class Published(Periodic):
    """A schedule of Rank et al. (2024). Algorithm 3 selects its samples, and equation 9 weights them."""


@dataclass(frozen=True)
class RR(Published):
    """Repeated retraining: every round, on that round."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.delay > 1:
            raise InputError('method "rr" retrains every round. For a delay, use "drr", "mdrr" or "pooled".')


@dataclass(frozen=True)
class DRR(Published):
    """Delayed repeated retraining: every `delay` rounds, on the last one."""

    delay: int = 3


@dataclass(frozen=True)
class MDRR(DRR):
    """Mixed delayed repeated retraining: every `delay` rounds, on all of them, in shares that grow by `growth`.

    >>> MDRR(delay=2, growth=3).weights(4)
    (0.25, 0.75)
    """

    growth: float = 1.1

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("growth", self.growth, 1)

    def weights(self, rounds: int) -> Sequence[float]:
        return mdrr_shares((rounds - 1) % self.delay + 1, self.growth)


@lru_cache(maxsize=32)
def mdrr_shares(delay: int, growth: float) -> tuple[float, ...]:
    """Return the share `(v − 1) v^(t−1) / (v^k − 1)` of round t, for k = `delay` and v = `growth` (Algorithm 2)."""
    weights = [growth ** (t - delay + 1.0) for t in range(delay)]
    total = sum(weights)
    return tuple(weight / total for weight in weights)


def select_samples(available: Sequence[int], shares: Sequence[float]) -> list[int]:
    """Return the number of samples to use from each round (Algorithm 3).

    This maximises the total such that, for every t, the rounds from t on contribute at least the sum of their `shares`.
    """
    selected = [0] * len(available)
    max_total = math.inf
    total = 0
    share = 0.0
    for t in reversed(range(len(available))):
        selected[t] = int(min(available[t], max_total - total))
        total = total + selected[t]
        share = share + shares[t]
        max_total = min(max_total, math.floor(total / share * (1 + 1e-14)))
    return selected
