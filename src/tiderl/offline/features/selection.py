"""Bayesian subset selection in a linear model, given its Gram matrix."""

import numpy as np
from scipy.linalg.blas import dger
from scipy.special import expit

from tiderl._base.arrays import Array

_MIN_PIVOT = 1e-4  # a feature of which the included ones explain all but this fraction cannot be added


class SubsetSearch:
    """A subset S of the features, with log posterior `½ b_Sᵀ G_SS⁻¹ b_S − Σ_{j∈S} penalties[j]`.

    The matrix `[[G, b], [bᵀ, 0]]` is kept swept on S (Goodnight, 1979), so that its last row gives the coefficients
    and the change from adding or removing any one feature. A feature whose statistic is overdispersed has its
    penalty multiplied by its entry of `dispersions`.
    """

    def __init__(self, gram: Array, moments: Array, penalties: Array, dispersions: Array, start: Array) -> None:
        self._scales = 1 / np.sqrt(gram.diagonal())
        self._penalties, self._dispersions = penalties * dispersions, dispersions
        border = (moments * self._scales)[:, None]
        correlations = gram * np.outer(self._scales, self._scales)
        self._matrix = np.asfortranarray(np.block([[correlations, border], [border.T, np.zeros((1, 1))]]))
        self.included = np.zeros(len(gram), bool)
        for index in np.flatnonzero(start).tolist():
            if self._matrix[index, index] > _MIN_PIVOT:
                self._flip_feature(index)

    @property
    def coefficients(self) -> Array:
        return self.included * self._matrix[:-1, -1] * self._scales

    def maximize_posterior(self) -> float:
        """Add, remove and swap features until no move improves the log posterior, and return the improvement."""
        total = 0.0
        for _ in range(4 * len(self.included)):
            gains = self._compute_gains()
            best = int(gains.argmax())
            moves, gain = ([best], gains[best]) if gains[best] > 1e-6 else self._find_swap(gains)
            if gain <= 1e-6:
                break
            total += gain
            for index in moves:
                self._flip_feature(index)
        return total

    def average_models(self, random: np.random.Generator, step_count: int) -> tuple[Array, Array]:
        """Return the posterior mean of the coefficients, and the inclusion probabilities.

        This is a rejection-free sampler with Barker's rates (Zanella, 2020): each visited subset is weighted by its
        expected holding time.
        """
        sums, total_time = np.zeros((2, len(self.included))), 0.0
        for draw in random.random(step_count):
            rates = np.cumsum(expit(self._compute_gains() / self._dispersions) + 1e-100)
            sums += np.array([self.coefficients, self.included]) / rates[-1]
            total_time += 1 / rates[-1]
            if rates[-1] < 1e-3:
                break
            self._flip_feature(int(rates.searchsorted(draw * rates[-1])))
        return sums[0] / total_time, sums[1] / total_time

    def _compute_gains(self) -> Array:
        """Compute the change in the log posterior from flipping each feature."""
        pivots = np.abs(self._matrix.diagonal()[:-1]) + 1e-300
        evidence = self._matrix[:-1, -1] ** 2 / (2 * pivots) - self._penalties
        return np.where(self.included, -evidence, np.where(pivots > _MIN_PIVOT, evidence, -np.inf))

    def _find_swap(self, gains: Array) -> tuple[list[int], float]:
        """Find the best pair of one feature to remove and one to add, and its gain."""
        inside, outside = np.flatnonzero(self.included), np.flatnonzero(~self.included)
        if not len(inside) or not len(outside):
            return [], 0.0
        matrix = self._matrix
        cross = matrix[np.ix_(inside, outside)]
        ratios = cross / matrix[inside, inside, None]
        pivots = matrix[outside, outside] - ratios * cross
        moments = matrix[outside, -1] - ratios * matrix[inside, -1, None]
        removed = matrix[inside, -1, None] ** 2 / -matrix[inside, inside, None]
        swap_gains = (moments**2 / pivots.clip(_MIN_PIVOT) - removed) / 2
        swap_gains += self._penalties[inside, None] - self._penalties[outside]
        swap_gains[pivots <= _MIN_PIVOT] = -np.inf
        row, column = np.unravel_index(swap_gains.argmax(), swap_gains.shape)
        return [int(inside[row]), int(outside[column])], swap_gains[row, column]

    def _flip_feature(self, index: int) -> None:
        column = self._matrix[:, index].copy()
        pivot = column[index]
        dger(-1 / pivot, column, column, a=self._matrix, overwrite_a=True)
        self._matrix[:, index] = self._matrix[index] = column / abs(pivot)
        self._matrix[index, index] = -1 / pivot
        self.included[index] ^= True
