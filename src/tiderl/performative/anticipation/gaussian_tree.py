"""A Gaussian model on a tree: each node's vector is its parent's plus a deviation, and the data are at the leaves.

The cost is in proportion to the number of nodes. Priors may be singular, since none is ever inverted.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tiderl._base.arrays import Array


class _TreeLevel(NamedTuple):
    members: Array  # [parent, node]: 1 where the node is that parent's
    prior: Array  # [entry, entry]: the covariance of a deviation
    passed: Array  # [node, entry, entry]: turns what the data say of a node into what they say of its parent
    precision: Array  # [node, entry, entry]: of the latter


class GaussianTree:
    """The log-likelihood of a leaf's vector v is `scores · v − v · precision · v / 2`.

    Args:
        precision: `[leaf, entry, entry]`.
        members: For each level from the leaves up, `[parent, node]`. The last level has one parent, whose vector is 0.
        priors: `[level, entry, entry]`.

    >>> tree = GaussianTree(np.ones((2, 1, 1)), [np.ones((1, 2)), np.ones((1, 1))], np.ones((2, 1, 1)))
    >>> tree.solve_means(np.array([[4.0], [0.0]]))[1].ravel()
    array([2.5, 0.5])
    """

    def __init__(self, precision: Array, members: Sequence[Array], priors: Array) -> None:
        self.levels = []
        for member, prior in zip(members, priors, strict=True):
            passed = np.linalg.inv(np.eye(len(prior)) + precision @ prior)
            self.levels.append(_TreeLevel(member, prior, passed, passed @ precision))
            precision = np.tensordot(member, self.levels[-1].precision, 1)

    def solve_means(self, scores: Array) -> tuple[list[Array], Array]:
        """Each level's weights `[node, entry]`, which the prior turns into mean deviations; the leaves' means."""
        weights: list[Array] = []
        means = np.zeros((1, scores.shape[1]))
        for level, (_, passed) in zip(self.levels[::-1], list(self._pass_scores_up(scores))[::-1], strict=True):
            means = level.members.T @ means
            weights.insert(0, passed - _multiply_batched(level.precision, means))
            means += weights[0] @ level.prior
        return weights, means

    def compute_log_evidence(self, scores: Array) -> float:
        """Return the log of the marginal likelihood, less that of a tree whose vectors are all 0."""
        total = 0.0
        for level, (own, passed) in zip(self.levels, self._pass_scores_up(scores), strict=True):
            total += np.vdot(own @ level.prior, passed) + np.linalg.slogdet(level.passed)[1].sum()
        return float(total / 2)

    def compute_expected_squares(self) -> Array:
        """Return `[level, entry, entry]`: what the prior expects of `weights.T @ weights`.

        At the best prior, that holds.
        """
        found = []
        covariance = np.zeros((1, *self.levels[0].prior.shape))  # the posterior covariance of each parent
        for level in self.levels[::-1]:
            covariance = covariance[level.members.argmax(axis=0)]
            found.append((level.precision - level.precision @ covariance @ level.precision).sum(axis=0))
            if level is not self.levels[0]:
                covariance = (level.prior + level.passed.transpose(0, 2, 1) @ covariance) @ level.passed
        return np.array(found[::-1])

    def compute_variance(self, factors: Array, priors: Array) -> float:
        """Of `Σ factors[leaf] · v[leaf]`. The vectors and their `priors` may go on with entries that no data touch."""
        size = len(self.levels[0].prior)
        total = 0.0
        for level, prior in zip(self.levels, priors, strict=True):
            unseen = factors[:, size:]
            seen = _multiply_batched(level.passed, factors[:, :size]) - _multiply_batched(
                level.precision, unseen @ prior[size:, :size]
            )
            passed = np.hstack([seen, unseen])
            total += np.vdot(factors @ prior, passed)
            factors = level.members @ passed
        return max(float(total), 0.0)

    def _pass_scores_up(self, scores: Array) -> Iterator[tuple[Array, Array]]:
        """From the leaves up: the scores of each node, and what it passes on to its parent."""
        for level in self.levels:
            passed = _multiply_batched(level.passed, scores)
            yield scores, passed
            scores = level.members @ passed


def _multiply_batched(matrices: Array, vectors: Array) -> Array:
    return (matrices @ vectors[..., None])[..., 0]
