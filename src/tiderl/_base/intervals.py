"""Confidence intervals for a mean."""

from typing import Any, NamedTuple

import numpy as np
lazy from scipy.special import stdtrit

from tiderl._base.arrays import Array


def compute_mean_and_margin(samples: Any) -> tuple[Array, Array]:
    """Return the mean over axis 0 and its 95% half-width, t(n − 1, 0.975) · s / √n, which is NaN for n = 1."""
    values = np.array(samples, float)
    count = len(values)
    if count == 1:
        return values[0], np.full(values.shape[1:], np.nan)
    return values.mean(axis=0), stdtrit(count - 1, 0.975) * values.std(axis=0, ddof=1) / count**0.5


class MeanEstimate(NamedTuple):
    """A sample mean with its 95% confidence interval."""

    mean: float
    low: float
    high: float

    @staticmethod
    def from_samples(samples: Array) -> MeanEstimate:
        mean, margin = map(float, compute_mean_and_margin(samples))
        return MeanEstimate(mean, mean - margin, mean + margin)
