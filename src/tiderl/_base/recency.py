"""The weight of each round when all rounds are pooled."""

from tiderl._base.arrays import Array


def compute_recency_weight[Number: (float, Array)](round_number: Number, round_count: float) -> Number:
    """Return `(round_number / round_count)³`, the polynomial-decay averaging weight of a round, counted from 1.

    A running sum keeps these ratios if it is multiplied by `compute_recency_weight(n - 1, n)` before round n is added.

    >>> compute_recency_weight(1, 2)
    0.125
    """
    return (round_number / round_count) ** 3
