"""An estimate with its uncertainty."""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from tiderl._base.arrays import Array

Z_95 = 1.959964


class ScalarEstimate(NamedTuple):
    """A normal estimate. With few clusters the standard error includes the ratio of the t to the normal quantile."""

    mean: float
    standard_error: float

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% confidence interval."""
        if self.standard_error == math.inf:
            return -math.inf, math.inf
        return self.mean - Z_95 * self.standard_error, self.mean + Z_95 * self.standard_error

    def add_independent(self, mean: float = 0.0, standard_error: float = 0.0) -> ScalarEstimate:
        """Return the sum with an independent estimate."""
        return ScalarEstimate(float(self.mean + mean), math.hypot(self.standard_error, standard_error))

    def add_correlated(self, mean: float = 0.0, standard_error: float = 0.0) -> ScalarEstimate:
        """Return the sum with an estimate from the same rows. The standard errors add, which bounds any correlation."""
        return ScalarEstimate(self.mean + mean, self.standard_error + standard_error)

    def combine_evidence(self, observation: ScalarEstimate) -> ScalarEstimate:
        """Return the normal posterior, with this as the prior."""
        weight = (self.standard_error**2 + 1e-200) / (self.standard_error**2 + observation.standard_error**2 + 1e-200)
        mean = weight * observation.mean + (1 - weight) * self.mean
        return ScalarEstimate(mean, observation.standard_error * math.sqrt(weight))

    def to_log_sign(self, is_cost: bool) -> ScalarEstimate:
        """As a cost, if the rewards are negated costs."""
        return ScalarEstimate(0.0 - self.mean, self.standard_error) if is_cost else self


def compute_expected_loss(mean: Array | float, std: Array | float) -> Array:
    """E[max(−X, 0)] for a normal X: the expected loss, with gains counted as 0.

    >>> float(compute_expected_loss(0.0, 1.0).round(3)), float(compute_expected_loss(-2.0, 0.0))
    (0.399, 2.0)
    """
    z = np.clip(mean / np.maximum(std, 1e-200), -30, 30)
    return std * np.exp(-z * z / 2) / math.sqrt(2 * math.pi) - mean * ndtr(-z)


class NormalMixture(NamedTuple):
    """A mixture of normal distributions. The components are the last axis, and any others index separate mixtures."""

    probabilities: Array
    means: Array
    stds: Array

    @property
    def mean(self) -> Array:
        return self.means @ self.probabilities

    @property
    def expected_loss(self) -> Array:
        """With gains counted as 0."""
        return compute_expected_loss(self.means, self.stds) @ self.probabilities

    def add_independent(self, mean: Array | float, std: Array | float) -> NormalMixture:
        """Return the sum with an independent normal variable."""
        return self._replace(means=self.means + mean, stds=np.hypot(self.stds, std))

    def to_estimate(self) -> ScalarEstimate:
        """Return the mean of a single mixture, with the standard error whose interval holds 95% of the probability."""
        offsets = (self.means - self.mean)[:, None]
        widths = np.linspace(0, np.max(np.abs(offsets[:, 0]) + Z_95 * self.stds), 400)
        stds = np.maximum(self.stds, 1e-100)[:, None]
        inside = self.probabilities @ (ndtr((widths - offsets) / stds) - ndtr((-widths - offsets) / stds))
        return ScalarEstimate(float(self.mean), float(np.interp(0.95, inside, widths)) / Z_95)
