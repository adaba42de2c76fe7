"""Estimate the policy that was in place, where the user does not give it."""

from typing import NamedTuple

import numpy as np
from scipy.special import gammaln

from tiderl._base.arrays import Array
from tiderl.offline.problem import OfflineProblem, compute_group_means, divide


class Baseline(NamedTuple):
    """The baseline of a tabular problem.

    Attributes:
        policy: `[state, action]`. Where it is estimated, it takes no action that the state has never shown.
        posterior_mean: The same without that restriction.
        sample_sizes: `[state]`: the number of choices that it rests on. It is infinite where it is known.
        is_given: `[state]`: whether the user gave it.
    """

    policy: Array
    posterior_mean: Array
    sample_sizes: Array
    is_given: Array


def estimate_baseline(problem: OfflineProblem, given: Array, column_codes: Array) -> Baseline:
    """Use `given[state, action]` where its row is not 0, then logged propensities, then the pooled action counts."""
    rows = problem.rows
    shape = given.shape
    # In a state's first deployment no policy of ours can have left the baseline, since it had no data there.
    first_deployments = np.full(shape[0], rows.deployment.max())
    np.minimum.at(first_deployments, rows.state, rows.deployment)
    weights = rows.weight * (problem.is_baseline_row | (rows.deployment == first_deployments[rows.state]))
    all_counts = problem.pair_counts
    counts, own_counts = (
        np.bincount(problem.pairs, each, given.size).reshape(shape)
        for each in (weights, rows.weight * problem.is_baseline_row)
    )
    prior = impute_propensities(counts, column_codes)
    mean = _normalize(counts + _fit_concentration(counts, prior, problem.hyperparameters.baseline_pooling) * prior)
    sample_sizes = own_counts.sum(axis=1)
    if problem.has_propensities:
        is_logged = (rows.propensity > 0) & (weights > 0)
        inverses = compute_group_means(
            problem.pairs[is_logged], 1 / rows.propensity[is_logged], weights[is_logged], given.size
        ).reshape(shape)
        logged = divide(1, inverses)  # the harmonic mean is the pair's share if propensities vary within the state
        missing = 1 - logged.sum(axis=1, keepdims=True)
        mean = _normalize(logged + missing.clip(0) * _normalize(mean * (logged == 0)))
        sample_sizes = np.where(np.abs(missing[:, 0]) < 1e-3, np.inf, sample_sizes)
    policy = _normalize(np.where(all_counts.any(axis=1, keepdims=True), (all_counts > 0) * (mean + 1e-15), mean))
    is_given = given.any(axis=1)
    policy, mean = (np.where(is_given[:, None], given, each) for each in (policy, mean))
    return Baseline(policy, mean, np.where(is_given, np.inf, sample_sizes), is_given)


def impute_propensities(counts: Array, column_codes: Array) -> Array:
    """Predict each state's action shares from the states that share a column's value with it (naive Bayes).

    An action that is never taken with one of the state's values gets probability 0, unless that leaves no action.

    >>> counts = np.array([[9, 1, 0], [5, 0, 5], [2, 2, 0], [0, 0, 0]])
    >>> impute_propensities(counts, np.array([[0, 0], [0, 1], [1, 0], [1, 1]]))[-1]
    array([1., 0., 0.])
    """
    overall = counts.sum(axis=0) / counts.sum()
    product = np.tile(overall, (len(counts), 1))
    total = 1e-9 * product
    for codes in column_codes.T:
        by_value = np.zeros((codes.max() + 1, len(overall)))
        np.add.at(by_value, codes, counts)
        shares = np.where(by_value.any(axis=1, keepdims=True), _normalize(by_value), overall)[codes]
        product *= divide(shares, overall)
        total += shares
    return _normalize(np.where(product.any(axis=1, keepdims=True), product, total))


def _fit_concentration(counts: Array, prior: Array, maximum: float) -> float:
    """Return the number of rows that `prior` is worth in each state, by the Dirichlet-multinomial likelihood."""
    grid = maximum / 2.0 ** np.arange(7) + 1e-9
    is_shown = counts > 0
    by_pair = np.outer(grid, prior[is_shown])
    likelihoods = (gammaln(by_pair + counts[is_shown]) - gammaln(by_pair)).sum(axis=1)
    likelihoods -= (gammaln(grid[:, None] + counts.sum(axis=1)) - gammaln(grid[:, None])).sum(axis=1)
    return float(grid[likelihoods.argmax()])


def _normalize(weights: Array) -> Array:
    return divide(weights, weights.sum(axis=1, keepdims=True))
