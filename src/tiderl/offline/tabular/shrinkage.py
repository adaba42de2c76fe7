"""Replace each pair's noisy action value by its posterior mean (empirical Bayes; Fay and Herriot, 1979).

    mean(s, a) = level(s) + unit(s) · (x(s, a)·β + ε(s, a)) + noise

The levels are free. The coefficients β and the pair effects ε are normal, with variances that are fitted to the data.
The unit is the standard deviation of the state's own targets, so nothing depends on the unit of the reward.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tiderl._base.arrays import Array
from tiderl.offline.hyperparameters import Hyperparameters
from tiderl.offline.problem import divide
from tiderl.offline.tabular.counts import Moments

_MAX_COEFFICIENTS = 600  # each fit inverts a matrix of this size
_REWARD_GROUP = 2  # the groups before it hold the baseline's probability and its logarithm
_EFFECT_SIZES = np.geomspace(0.003, 2, 20)  # the grid of a log-uniform prior on the standard deviation of ε
_MAX_GRID_PAIRS = 10_000  # enough to fit that one variance


class PairFeatures(NamedTuple):
    """A sparse design matrix: pair (s, a) has `amount[s, a, k]` in the column `column[s, a, k]`.

    The coefficients of one group k share a prior variance.
    """

    column: Array
    amount: Array
    group: Array  # [coefficient]

    @staticmethod
    def from_baseline(baseline: Array, column_codes: Array) -> PairFeatures:
        """The baseline's probability, a slot for the reward, the action, and the action × each `[state, column]`."""
        state_count, action_count = baseline.shape
        group = [0, 1, _REWARD_GROUP]
        indices = [np.full(baseline.shape, index) for index in group]
        amounts = [baseline, np.log(baseline + 0.01 / action_count) / 4, np.zeros(baseline.shape)]
        for codes in sorted([np.zeros(state_count, np.intp), *column_codes.T], key=np.max):
            size = (int(codes.max()) + 1) * action_count
            if len(group) + size <= _MAX_COEFFICIENTS:
                indices.append(len(group) + codes[:, None] * action_count + np.arange(action_count))
                amounts.append(np.ones(baseline.shape))
                group += [group[-1] + 1] * size
        return PairFeatures(np.stack(indices, axis=-1), np.stack(amounts, axis=-1), np.array(group))


class QPosterior(NamedTuple):
    """The posterior of the action values. Arrays are `[state, action]`. The mean is linear in the pairs' means:

    mean(s, a) = own_weight(s, a) · m(s, a) + (1 − own_weight(s, a)) · Σ_b level_weight(s, b) · m(s, b) + offset(s, a)
    """

    mean: Array
    std: Array  # about the state's level
    own_weight: Array
    level_weight: Array
    offset: Array
    prior_variances: Array  # refitted: one for each group of coefficients, and last that of ε
    compute_variance: Callable[[Array], float]  # of a weighted sum of Q whose weights sum to 0 in each state


class RewardEffects(NamedTuple):
    """What the rewards alone say, as `[state, action]`. They are often far less noisy than the next state's value."""

    mean: Array
    std: Array
    noise: Array  # the part of each pair's mean reward that is attributed to noise


def pool_variances(visits: Array, squares: Array, pooling: float) -> Array:
    """Return the variance of one transition of each pair, shrunk to its state's, which is shrunk to the whole log's.

    A pair that happened to miss a rare loss would otherwise look both better and more certain than it is.
    """
    freedom = np.maximum(visits - 1, 0)
    overall = squares.sum() / max(freedom.sum(), 1)
    by_state = (squares.sum(axis=1) + overall) / (freedom.sum(axis=1) + 1)
    return (squares + pooling * by_state[:, None]) / np.maximum(freedom + pooling, 1)


def estimate_noise(visits: Array, targets: Moments, settings: Hyperparameters) -> tuple[Array, Array]:
    """Return the variance of one target `[state, action]`, and the standard deviation over all actions `[state, 1]`."""
    state_visits = visits.sum(axis=1, keepdims=True)
    level = divide((visits * targets.mean).sum(axis=1, keepdims=True), state_visits)
    squares = (targets.squares + visits * (targets.mean - level) ** 2).sum(axis=1, keepdims=True)
    rounding = 1e-10 * np.abs(targets.mean).max() + 1e-100
    unit = np.sqrt(pool_variances(state_visits, squares, settings.variance_pooling)) + rounding
    pooled = pool_variances(visits, targets.squares, settings.variance_pooling)
    own = targets.squares / (visits + 1)
    usual = np.maximum(pooled, targets.squares.sum() / max(state_visits.sum(), 1))
    is_outlier = (targets.mean > level) * np.minimum(divide(own / settings.outlier_ratio, usual) ** 2, 1)
    # Pairs with one row show no variance, so the log counts as having one more row with the state's whole variance.
    return np.maximum(pooled, is_outlier * own) + unit**2 / (np.maximum(visits - 1, 0).sum() + 1), unit


def shrink_action_values(
    visits: Array,
    targets: Moments,
    features: PairFeatures,
    settings: Hyperparameters,
    prior_variances: Array | None = None,
    rewards: RewardEffects | None = None,
) -> QPosterior:
    """Return the posterior under `prior_variances`. It carries refitted ones for the next call."""
    if prior_variances is None:
        prior_variances = np.append(np.full(features.group[-1] + 1, settings.coefficient_size**2), 0.1**2)
    effect_variance = prior_variances[-1]
    noise, unit = estimate_noise(visits, targets, settings)
    data_precision = visits * unit**2 / noise
    precision = data_precision / (1 + data_precision * effect_variance)
    level_weight = divide(precision, precision.sum(axis=1, keepdims=True))
    trust = settings.baseline_trust * np.sqrt(prior_variances[_REWARD_GROUP + 1 :].sum())
    prior_mean = trust * (features.group < _REWARD_GROUP)
    mean = targets.mean
    reward_variance: Array | float = 0.0
    if rewards is not None:
        scale = 0.8 * settings.reward_slope / settings.coefficient_size
        amount = features.amount.copy()
        amount[..., _REWARD_GROUP] = scale * (rewards.mean - rewards.mean.mean(axis=1, keepdims=True)) / unit
        features = features._replace(amount=amount)
        prior_mean[_REWARD_GROUP] = settings.reward_slope / scale
        mean = mean - rewards.noise
        reward_variance = (rewards.std / unit) ** 2
    contrast = (mean - (level_weight * mean).sum(axis=1, keepdims=True)) / unit
    regression = _fit_ridge(contrast, precision, features, prior_mean, prior_variances[:-1], settings)

    own_weight = precision * effect_variance
    level = (level_weight * targets.mean).sum(axis=1, keepdims=True)
    values = level + unit * (own_weight * contrast + (1 - own_weight) * regression.fitted)
    variance = (1 - own_weight) * (1 - own_weight * level_weight) * effect_variance
    variance += (1 - own_weight) ** 2 * regression.variance + reward_variance

    def compute_variance(weights: Array) -> float:
        weights = unit * weights
        borrowed = (1 - own_weight) * weights
        of_levels = divide(borrowed.sum(axis=1) ** 2, precision.sum(axis=1)).sum()
        of_pairs = np.vdot(effect_variance * borrowed + reward_variance * weights, weights)
        return float(of_pairs + of_levels + regression.compute_variance(borrowed))

    refitted = _fit_effect_variance(data_precision, contrast - regression.fitted, regression.variance)
    return QPosterior(
        mean=values,
        std=unit * np.sqrt(variance.clip(1e-20)),
        own_weight=own_weight,
        level_weight=level_weight,
        offset=values - level - own_weight * (targets.mean - level),
        prior_variances=np.append(regression.prior_variances, refitted),
        compute_variance=compute_variance,
    )


class _RidgeFit(NamedTuple):
    fitted: Array  # x·β about the state's level, as [state, action]
    variance: Array  # of `fitted`
    prior_variances: Array  # of each group of coefficients, after one fixed-point update (MacKay, 1992)
    compute_variance: Callable[[Array], float]  # of a weighted sum of `fitted`


def _fit_ridge(
    contrast: Array,
    precision: Array,
    features: PairFeatures,
    prior_mean: Array,
    prior_variances: Array,
    settings: Hyperparameters,
) -> _RidgeFit:
    """Ridge regression within states: each state's weighted mean of the features is subtracted."""
    index, amount, group = features
    size = len(group)
    mass = precision.sum(axis=1, keepdims=True)
    state_index = np.arange(len(mass))[:, None, None] * size + index
    weighted = precision[..., None] * amount
    center = divide(np.bincount(state_index.ravel(), weighted.ravel(), len(mass) * size).reshape(-1, size), mass)
    product_index = index[..., :, None] * size + index[..., None, :]
    products = amount[..., :, None] * amount[..., None, :]
    gram = np.bincount(product_index.ravel(), (precision[..., None, None] * products).ravel(), size * size)
    gram = gram.reshape(size, size) - center.T @ (mass * center)
    covariance = np.linalg.inv(gram + np.diag(1 / prior_variances[group]))
    moments = np.bincount(index.ravel(), (contrast[..., None] * weighted).ravel(), size)
    coefficients = covariance @ (moments + prior_mean / prior_variances[group])

    fitted = np.einsum("sak,sak->sa", amount, coefficients[index]) - (center @ coefficients)[:, None]
    cross_covariance = center @ covariance
    variance = np.einsum("sajk,sajk->sa", products, covariance.ravel()[product_index])
    variance -= 2 * np.einsum("sak,sak->sa", amount, cross_covariance.ravel()[state_index])
    variance += np.einsum("sp,sp->s", cross_covariance, center)[:, None]
    # The prior size counts as two more coefficients in each group.
    freedom = np.bincount(group, 1 - np.diag(covariance) / prior_variances[group]).clip(0) + 2
    squares = np.bincount(group, (coefficients - prior_mean) ** 2) + 2 * settings.coefficient_size**2

    def compute_variance(weights: Array) -> float:
        vector = np.bincount(index.ravel(), (weights[..., None] * amount).ravel(), size) - weights.sum(axis=1) @ center
        return float(vector @ covariance @ vector)

    return _RidgeFit(fitted, variance.clip(0), squares / freedom, compute_variance)


def _fit_effect_variance(data_precision: Array, residuals: Array, fit_variance: Array) -> float:
    """Return the squared posterior mean of the standard deviation of ε, by the restricted likelihood on a grid."""
    states = np.flatnonzero(np.count_nonzero(data_precision, axis=1) > 1)
    states = states[:: 1 + len(states) * data_precision.shape[1] // _MAX_GRID_PAIRS]
    residuals = residuals[states]
    inflation = 1 + data_precision[states] * _EFFECT_SIZES[:, None, None] ** 2
    precision = data_precision[states] / inflation
    mass = precision.sum(axis=2)
    misfit = np.einsum("gsa,sa->gs", precision, residuals**2 + fit_variance[states])
    misfit -= np.einsum("gsa,sa->gs", precision, residuals) ** 2 / mass
    deviances = (misfit + np.log(mass) + np.log(inflation).sum(axis=2)).sum(axis=1)
    weights = np.exp((deviances.min() - deviances) / 2)
    return float(weights @ _EFFECT_SIZES / weights.sum()) ** 2
