"""Convert weights and scores to action distributions. The last axis of every array is the action."""

import numpy as np

from tiderl._base.arrays import Array

_FALLBACK_WEIGHT = 1e-10
_MIN_PROBABILITY = 1e-8


def normalize_weights(weights: Array, action_mask: Array) -> Array:
    """Return probabilities proportional to `weights` within `action_mask`, or uniform where those weights are all 0."""
    weights = np.where(action_mask, np.maximum(weights, 0), 0)
    weights = np.where(weights.sum(axis=-1, keepdims=True) > 0, weights, action_mask)
    return weights / weights.sum(axis=-1, keepdims=True)


def compute_greedy_policy(scores: Array, action_mask: Array) -> Array:
    """Give probability 1 to the highest score. Where every score is −∞, be uniform within `action_mask`."""
    is_best = scores.argmax(axis=-1)[..., None] == np.arange(scores.shape[-1])
    return normalize_weights(is_best & (scores > -np.inf), action_mask)


def compute_softmax_policy(scores: Array, action_mask: Array, temperature: float) -> Array:
    """Return `softmax(scores / temperature)` within `action_mask`, with negligible probabilities set to 0."""
    scores = np.where(action_mask, scores, -np.inf)
    weights = np.exp((scores - scores.max(axis=-1, keepdims=True)) / temperature)
    weights[weights < _MIN_PROBABILITY] = 0
    return weights / weights.sum(axis=-1, keepdims=True)


def mask_actions(probabilities: Array, action_mask: Array, default: Array | float | None) -> Array:
    """Renormalize within `action_mask`. Where no probability remains, use `default[action]`, and then uniform.

    >>> mask_actions(np.array([[0.5, 0.25, 0.25], [1, 0, 0]]), np.array([False, True, True]), np.array([0, 1, 0]))
    array([[0. , 0.5, 0.5],
           [0. , 1. , 0. ]])
    """
    if np.all(action_mask):
        return probabilities
    if default is not None:
        probabilities = np.where((probabilities * action_mask).any(axis=-1, keepdims=True), probabilities, default)
    return normalize_weights(probabilities, action_mask)


def compute_log_weights(probabilities: Array, action_mask: Array, default: Array | float) -> Array:
    """Return the logarithm of `mask_actions`, smoothed so that every action within `action_mask` is finite."""
    smoothed = mask_actions(probabilities, action_mask, default) + _FALLBACK_WEIGHT * (default + _FALLBACK_WEIGHT)
    return np.where(action_mask, np.log(smoothed), -np.inf)


def reweight_actions(
    probabilities: Array, action_mask: Array, default: Array | float, log_factors: Array | float
) -> Array:
    """Multiply `mask_actions` by `exp(log_factors[action])`. A deterministic row gives way to `default`."""
    if not np.any(log_factors):
        return mask_actions(probabilities, action_mask, default)
    return compute_softmax_policy(
        compute_log_weights(probabilities, action_mask, default) + log_factors, action_mask, 1
    )
