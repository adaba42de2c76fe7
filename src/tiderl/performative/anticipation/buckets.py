"""A residual history, reduced so that the cost of a fit is bounded: rounds are merged, and so are rare pairs."""

import math
from typing import NamedTuple

import numpy as np

from tiderl._base import limits
from tiderl._base.arrays import Array
from tiderl.offline.response import compute_moving_average
from tiderl.performative.anticipation.residuals import Exposure, ResidualHistory

_MAX_BUCKETS = 100  # consecutive rounds are merged evenly
_MAX_LEAF_PAIRS = 48  # the most visited pairs have a leaf each; the others share one for each action
_POOLED_STEPS = 200.0  # that the variance of all pairs counts for in each one's
_MIN_ERROR = 1e-3  # of a residual, in its unit. It keeps the equations regular when the data are exact


class ResponseLag(NamedTuple):
    rate: float  # the share of its response that the world makes in a deployment
    delayed: bool  # whether that begins only in the next one


class RoundBuckets:
    """Arrays are `[pair, bucket]` unless they say otherwise.

    Args:
        record: Of at least two deployments.
        hidden: Whether the states are agent states. What those stand for changes with the policy, at once.

    Attributes:
        unit: Of the residuals: by how much the actions of a state typically differ.
        shares: Of a pair's steps.
        noise: `[s, a]`: the variance of one step.
        errors: `[s, a]`: the standard error of the pooled estimate.
        weights: The precision of each residual.
        leaves: `[leaf, pair]`: 1 where the pair belongs to the leaf.
        precision: `[leaf, bucket, bucket]`, of what the residuals say beyond each pair's mean.
    """

    def __init__(self, record: ResidualHistory, is_hidden: bool) -> None:
        length, states, actions = record.counts.shape
        period = np.arange(length) // math.ceil(length / _MAX_BUCKETS)
        require_fit_size(period[-1] + 1, states, actions)
        self.record = record
        self.is_hidden = is_hidden
        self.grouping = _build_membership(period)  # [bucket, deployment]
        self.durations = self.grouping.sum(axis=1)
        self.times = self._average_rounds(np.arange(1.0 - length, 1))
        self.deployed = Exposure(
            self._average_rounds(record.policies), self._average_rounds(record.visits)
        )  # [bucket, s, a]
        self.traffic = record.visits.mean(axis=0).sum(axis=1, keepdims=True)  # [s, 1]
        self.seen = self.compute_coordinates(self.deployed)

        self.counts = (self.grouping @ record.counts.reshape(length, -1)).T
        steps = self.counts.sum(axis=1)
        self.shares = self.counts / np.maximum(steps, 1e-100)[:, None]
        self.noise = _estimate_noise(record)
        self.errors = np.sqrt(self.noise / np.maximum(steps.reshape(states, actions), 1))
        self.unit = _estimate_unit(record, self.noise)
        minimum = _MIN_ERROR**2 * np.maximum(self.counts.max(axis=1, keepdims=True), 1)
        self.weights = self.counts / np.maximum(self.noise.reshape(-1, 1) / self.unit**2, minimum)

        rank = np.argsort(np.argsort(-steps, kind="stable")).clip(max=_MAX_LEAF_PAIRS)
        keys, self.leaf = np.unique(rank * actions + np.arange(len(steps)) % actions, return_inverse=True)
        self.leaves = _build_membership(self.leaf)
        self.members = [_build_membership(keys % actions), np.ones((1, actions)), np.ones((1, 1))]
        self.ancestry = [np.eye(len(keys)), self.members[0], np.ones((1, len(keys)))]  # [node, leaf] of each level
        parts = [(self.weights[pairs], self.shares[pairs]) for pairs in self.leaves > 0]
        self.precision = np.array([np.diag(weights.sum(axis=0)) - weights.T @ shares for weights, shares in parts])

    def compute_lag_weights(self, lag: ResponseLag) -> Array:
        """Return `[bucket, bucket]`: how much of each period's world is due to what was deployed in each."""
        deployments = np.arange(self.grouping.shape[1])
        return self._average_rounds(
            compute_moving_average(self.grouping.T, lag.rate)[np.maximum(deployments - lag.delayed, 0)]
        )

    def compute_coordinates(self, exposure: Exposure) -> tuple[Array, Array]:
        """Return the shares and the policy, as points `[..., coordinate]` between which distances are taken."""
        policy = (exposure.policy - self.deployed.policy[-1]) * np.sqrt(self.traffic)
        shares = (exposure.visits - self.deployed.visits[-1]).sum(axis=-2)
        return shares, policy.reshape(*shares.shape[:-1], -1)

    def compute_transient(self, lag: ResponseLag) -> Array:
        """Return `[bucket]`: what is left of the state in which the world began."""
        return self._average_rounds((1 - lag.rate) ** np.arange(self.grouping.shape[1]))

    def average_residuals(self, residuals: Array) -> Array:
        """Return `[pair]`: the mean over all steps of the residuals `[deployment, s, a]`."""
        return (self.record.counts * residuals).sum(axis=0).ravel() / np.maximum(self.counts.sum(axis=1), 1e-100)

    def merge_residuals(self, residuals: Array) -> Array:
        """Return the residuals by pair and bucket, in their unit and about each pair's mean."""
        sums = self.grouping @ (self.record.counts * residuals).reshape(len(residuals), -1)
        return (sums.T / np.maximum(self.counts, 1e-100) - self.average_residuals(residuals)[:, None]) / self.unit

    def _average_rounds(self, series: Array) -> Array:
        return np.tensordot(self.grouping / self.durations[:, None], series, 1)


def require_fit_size(buckets: int, states: int, actions: int) -> None:
    """Refuse a table whose fit would not go into memory."""
    size = min(buckets, _MAX_BUCKETS) * states * actions * (actions + 5)
    limits.require_within("features to fit", size, limits.ENTRIES // 4, "Use fewer states, or another solver.")


def _build_membership(groups: Array) -> Array:
    """Return `[group, member]`: 1 where the member is in the group."""
    return (groups == np.arange(groups.max() + 1)[:, None]).astype(float)


def _estimate_noise(record: ResidualHistory) -> Array:
    """Return the variance of one step within a deployment. A pair that has not yet seen a rare loss is not certain."""
    freedom = np.maximum(record.counts - 1, 0).sum(axis=0)
    typical = record.squares.sum() / freedom.sum() if freedom.any() else record.action_values.var()
    return (record.squares + _POOLED_STEPS * typical) / (freedom + _POOLED_STEPS)


def _estimate_unit(record: ResidualHistory, noise: Array) -> float:
    """By how much a state's actions differ, or a pair's deployments, beyond the noise. Huge penalties do not count.

    At a stable point the actions may be tied, so a small share of what a step earns is the least.
    """
    steps = record.counts.sum(axis=0)
    covered = steps > 0
    best = np.where(covered, record.action_values, -np.inf).max(axis=1, keepdims=True)
    gaps = np.where(covered, best - record.action_values, 0.0)
    if gaps.any():
        gaps = np.minimum(gaps, 10 * np.quantile(gaps[gaps > 0], 0.25, method="lower"))
    shares = steps / np.maximum(steps.sum(axis=1, keepdims=True), 1e-100)
    gaps -= (shares * gaps).sum(axis=1, keepdims=True)
    between_actions = (steps * gaps**2 - covered * (1 - shares) * noise).sum()
    freedom = (record.counts > 0).sum(axis=0) - covered
    between_deployments = (record.counts * record.residuals**2).sum() - np.vdot(freedom, noise)
    seen = np.sqrt(max(between_actions, between_deployments, 0) / steps.sum())
    minimum = 0.1 * min(abs(record.earned), 2 * np.sqrt(np.average(noise, weights=steps)))
    return float(max(seen, minimum, 1e-9 * abs(record.earned), 1e-100))
