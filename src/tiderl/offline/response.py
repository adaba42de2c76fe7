"""How the world changes between deployments, and how it responds to the shares of the actions.

The mean Bellman target of action a in deployment t differs from that of its pairs by

    f(t, a) = own(a) · h_t(a) + Σ_b common(b) · h_t(b) + level(t) + drift(t, a) + shock(t)

h_t is an exponential moving average of the action shares, `level` a trend plus a random walk, and `drift` a random walk
for each action. All coefficients are normal, so this is Bayesian linear regression. The posterior is averaged over the
lag of h and over a spike-and-slab prior on the size of the response.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
from scipy.special import chdtrc, softmax

from tiderl._base.arrays import Array
from tiderl._base.errors import quote_name
from tiderl.offline.estimates import NormalMixture
from tiderl.offline.problem import OfflineProblem, divide

_OWN, _COMMON, _TREND, _LEVEL, _DRIFT, _SHOCK = range(6)  # the groups of coefficients, which share a prior variance
_MAX_ACTION_GROUPS = 10  # the rarer actions share the last group
_VARIANCE_ITERATIONS = 5
_MAX_CHI_SQUARE_TERM = 16
REPORTED_SHARE = 0.1  # the change in an action's share for which its effect is stated


class _Hypothesis(NamedTuple):
    """The posterior under one lag and one prior. `ResponseModel` stacks them along a first axis."""

    rate: Any  # the share of its response that the world makes in one deployment
    design: Array  # [bucket, action, coefficient]
    next_shares: Array  # [action]: h in the next deployment
    mean: Array  # [coefficient]
    covariance: Array
    log_evidence: Any


class ResponseModel:
    """The posterior of f, from two or more deployments. Old deployments are merged into buckets.

    Args:
        problem: The rows.
        targets: `[row]`: `r + γ V(s')` under the baseline, less any function of the state and the action.
        noise_variances: `[row]`: the variance of a target.
        unit: The lift per step and per unit change in the action shares. The prior is scaled by it.

    Attributes:
        shares: `[deployment, action]`: the share of each group of actions.
    """

    def __init__(self, problem: OfflineProblem, targets: Array, noise_variances: Array, unit: float) -> None:
        rows = problem.rows
        settings = problem.hyperparameters
        action_count = rows.shape[1]
        deployments = rows.deployment - rows.deployment.min()
        counts = np.bincount(
            deployments * action_count + rows.action, rows.weight, (deployments.max() + 1) * action_count
        ).reshape(-1, action_count)
        self.action_groups = np.argsort(np.argsort(-counts.sum(axis=0), kind="stable")).clip(max=_MAX_ACTION_GROUPS - 1)
        self._members = np.eye(self.action_groups.max() + 1)[self.action_groups]
        self.shares = divide(counts, counts.sum(axis=1, keepdims=True)) @ self._members
        for deployment in np.flatnonzero(~counts.any(axis=1)):  # merged into a later one, or empty
            self.shares[deployment] = self.shares[deployment + counts[deployment:].any(axis=1).argmax()]
        self._unit = unit
        self._settings = settings
        buckets = _assign_buckets(len(counts))
        self._averaging = np.eye(buckets.max() + 1)[buckets].T / np.bincount(buckets)[:, None]
        self._cells = buckets[deployments] * action_count + rows.action

        precisions = problem.weights / np.maximum(noise_variances / unit**2, 1e-4)
        mass, sums = _sum_by_pair_and_bucket(problem, buckets[deployments], precisions, targets / unit)
        scores, precision = _compute_within_pair_moments(mass, sums)
        self._scores = scores.T @ self._members
        self._precision = np.tensordot(self._members.T, precision, 1)

        # A season may be of any size, so the prior of the terms in time is centered on what the levels show.
        level_variances = divide(1, np.einsum("att->t", self._precision))
        levels = self._scores.sum(axis=1) * level_variances
        self._level_variance = max(np.mean(levels**2 - level_variances), 0) / 10

        spike = self._fit_hypothesis(settings.response_rates[1], is_delayed=True, is_slab=False)
        slabs = [
            self._fit_hypothesis(rate, is_delayed, True)
            for rate in settings.response_rates
            for is_delayed in (False, True)
        ]
        self._hypotheses = _Hypothesis(*map(np.array, zip(spike, *slabs, strict=True)))
        prior = [1 - settings.slab_probability, *[settings.slab_probability / len(slabs)] * len(slabs)]
        self._probabilities = softmax(np.log(prior) + self._hypotheses.log_evidence)

    @property
    def is_responding(self) -> bool:
        """Whether a large response is more probable than not."""
        return bool(self._probabilities[0] < 0.5)

    @property
    def has_changed(self) -> bool:
        """Whether f differs between the deployments, at a Bayes factor of 100."""
        return bool(self._hypotheses.log_evidence.max() > np.log(100))

    def sum_weights(self, weights: Array) -> Array:
        """Sum a score's `weights[row]` into `[bucket, action group]`: the world that the score averages over."""
        size = len(self._averaging) * len(self._members)
        return np.bincount(self._cells, weights, size).reshape(len(self._averaging), -1) @ self._members

    def predict_change(self, terms: Sequence[tuple[Array, Array | None]]) -> NormalMixture:
        """Return what a sum of values gains when each is moved from the world that it was scored in to another.

        A term holds signed `sum_weights` (with any leading axes), and the action shares that its world has
        adapted to: None for today's world.
        """
        hypotheses = self._hypotheses
        count = self.shares.shape[1]
        vectors = np.zeros(())
        for weights, shares in terms:
            vector = -np.tensordot(weights, hypotheses.design, ((-2, -1), (1, 2)))  # [..., hypothesis, coefficient]
            uses = weights.sum(axis=-2)[..., None, :]
            exposure = hypotheses.next_shares if shares is None else shares[..., None, :]
            vector[..., :count] += uses * exposure
            vector[..., count : 2 * count] += uses.sum(axis=-1, keepdims=True) * exposure
            vectors = vectors + vector
        variances = (np.vecmat(vectors, hypotheses.covariance) * vectors).sum(axis=-1)
        means = (vectors * hypotheses.mean).sum(axis=-1)
        return NormalMixture(self._probabilities, self._unit * means, self._unit * np.sqrt(variances.clip(0)))

    def compute_prices(self, shares: Array) -> Array:
        """Return the cost through f of one more use of each action, in a world that has adapted to `shares`."""
        count = len(shares)
        hypotheses = self._hypotheses
        own, common = (self._probabilities @ hypotheses.mean[:, : 2 * count]).reshape(2, count)
        is_specific = np.isin(self._groups, (_OWN, _DRIFT))
        fitted = np.einsum("h,htac,hc->ta", self._probabilities, hypotheses.design, is_specific * hypotheses.mean)
        # The learner's Q holds each action's mean of f, weighted by how well a deployment compares it with the others.
        contrast_weights = self._averaging @ (self.shares * (1 - self.shares)) + 1e-100
        weights = contrast_weights * np.count_nonzero(self._averaging, axis=1)[:, None]
        gains = 2 * own * shares + common - np.average(fitted, axis=0, weights=weights)
        return self._unit * (gains.max() - gains)[self.action_groups]

    def summarize_effects(self, weights: Array, actions: Sequence[str], is_cost: bool) -> dict[str, Any]:
        """Estimate what the value of `weights` gains if the world adapts to each action's share rising by 0.1."""
        shares = self.shares.mean(axis=0)
        effects = {}
        for name, group in zip(actions, self.action_groups, strict=True):
            if 0 < shares[group] < 1 - 1e-3:
                more = shares + REPORTED_SHARE * (np.eye(len(shares))[group] - shares) / (1 - shares[group])
                effect = self.predict_change([(weights, more), (-weights, shares)]).to_estimate().to_log_sign(is_cost)
                effects[name] = {"effect": effect.mean, "interval": list(effect.interval)}
        rate = float(np.exp(self._probabilities @ np.log(self._hypotheses.rate)))
        return {"found": self.is_responding, "rate": rate, "effects": effects}

    def _fit_hypothesis(self, rate: float, is_delayed: bool, is_slab: bool) -> _Hypothesis:
        """Fit the groups' prior variances by MacKay's fixed-point rule. The spike's response variance stays fixed."""
        settings = self._settings
        lagged = compute_moving_average(self.shares, rate)
        exposure = np.vstack([lagged[:1], lagged[:-1]]) if is_delayed else lagged
        design, groups = self._build_design(self._averaging @ exposure)
        self._groups = groups
        by_action = design.transpose(1, 0, 2)
        flat = by_action.reshape(-1, len(groups))
        gram = flat.T @ (self._precision @ by_action).reshape(flat.shape)
        moments = np.tensordot(self._scores, design, 2)
        size = settings.slab_size if is_slab else settings.spike_size
        initial = np.array([size, size, *[settings.drift_size] * 4]) ** 2
        initial[[_TREND, _LEVEL, _SHOCK]] += self._level_variance
        is_fitted = np.arange(len(initial)) >= (0 if is_slab else _TREND)
        variances = initial
        for _ in range(_VARIANCE_ITERATIONS):
            stds = np.sqrt(variances[groups])
            factor, _ = scipy.linalg.lapack.dpotrf(stds[:, None] * gram * stds + np.eye(len(groups)), lower=True)
            root = scipy.linalg.lapack.dtrtri(factor, lower=True)[0]
            whitened = root @ (stds * moments)
            mean = stds * (whitened @ root)
            freedom = np.bincount(groups, 1 - np.square(root).sum(axis=0), len(initial)).clip(0)
            # The initial variance counts as half a coefficient.
            refitted = (np.bincount(groups, mean**2, len(initial)) + initial / 2) / (freedom + 0.5)
            variances = np.where(is_fitted, refitted, initial)
        log_prior = -(np.log(variances / initial) + initial / variances - 1).sum() / 4
        log_evidence = whitened @ whitened / 2 - np.log(np.diag(factor)).sum() + log_prior
        root = root * stds
        return _Hypothesis(rate, design, lagged[-1], mean, root.T @ root, float(log_evidence))

    def _build_design(self, exposure: Array) -> tuple[Array, Array]:
        """Return `[bucket, action, coefficient]` for `exposure[bucket, action]`, and each coefficient's group.

        The terms in time are 0 in the newest bucket, apart from its shock.
        """
        bucket_count, action_count = exposure.shape
        durations = np.count_nonzero(self._averaging, axis=1)
        times = self._averaging @ np.arange(durations.sum())
        walk = np.triu(np.ones((bucket_count, bucket_count - 1))) * np.sqrt(np.diff(times))
        is_action = np.eye(action_count)
        blocks = [
            exposure[:, :, None] * is_action,
            exposure[:, None, :],
            (times - times[-1])[:, None, None] / np.sqrt(durations.sum()),
            walk[:, None, :],
            np.einsum("tk,ab->takb", walk, is_action).reshape(bucket_count, action_count, -1),
            np.diag(durations**-0.5)[:, None, :],
        ]
        design = np.dstack([np.broadcast_to(each, (bucket_count, action_count, each.shape[2])) for each in blocks])
        return design, np.repeat(np.arange(len(blocks)), [each.shape[2] for each in blocks])


def compute_moving_average(series: Array, rate: float) -> Array:
    """Return the exponential moving average along the first axis, which starts at the first entry.

    >>> compute_moving_average(np.array([0.0, 1.0, 1.0]), 0.5)
    array([0.  , 0.5 , 0.75])
    """
    steps = np.arange(len(series))
    ages = steps[:, None] - steps
    weights = np.where(ages >= 0, rate * ((1 - rate) ** steps)[ages], 0.0)
    weights[:, 0] += (1 - rate) ** (steps + 1)
    return np.tensordot(weights, series, 1)


def compute_recency_weights(problem: OfflineProblem, targets: Array, noise_variances: Array) -> Array:
    """Return `[deployment]`: below 1 before a change in the pairs' means that is not common to a state or to an action.

    f cannot describe such a change. Each bucket boundary gets a χ² test. At the most significant one, the older rows
    are weighted by noise / (noise + bias²).
    """
    rows = problem.rows
    buckets = _assign_buckets(int(rows.deployment.max()) + 1)
    weights = np.ones(len(buckets))
    if not buckets.any():
        return weights
    counts, sums = _sum_by_pair_and_bucket(problem, buckets[rows.deployment], problem.weights, targets)
    # Pairs are logged at different times, so f must be removed before their old and new means are compared.
    scores, precision = _compute_within_pair_moments(counts, sums)
    sums -= counts * np.matvec(np.linalg.pinv(precision, hermitian=True, rtol=1e-10), scores)
    counts, sums = np.cumsum(counts, axis=2), np.cumsum(sums, axis=2)
    best_score = 0.0
    for boundary in range(buckets.max()):
        old, new = counts[..., boundary], counts[..., -1] - counts[..., boundary]
        changes = divide(sums[..., -1] - sums[..., boundary], new) - divide(sums[..., boundary], old)
        precisions = divide(old * new, (old + new) * noise_variances)
        # Remove the states' and the actions' common changes by weighted least squares.
        state_weights = divide(precisions, precisions.sum(axis=1, keepdims=True))
        changes -= (state_weights * changes).sum(axis=1, keepdims=True)
        gram = np.diag(precisions.sum(axis=0)) - precisions.T @ state_weights
        effects = np.linalg.lstsq(gram, (precisions * changes).sum(axis=0), rcond=1e-10)[0]
        changes -= effects - (state_weights @ effects)[:, None]
        freedom = np.count_nonzero(precisions) - precisions.any(axis=0).sum() - precisions.any(axis=1).sum() + 1
        # One rare loss in a small pair is no change, so each pair's term is capped.
        dispersion = np.minimum(precisions * changes**2, _MAX_CHI_SQUARE_TERM).sum() / max(freedom, 1)
        is_significant = freedom > 0 and chdtrc(freedom, dispersion * freedom) < problem.hyperparameters.change_level
        # Pairs that were selected for a high sample mean regress, which inflates the dispersion a little.
        if is_significant and dispersion > max(best_score, 2):
            best_score = dispersion
            weights = np.where(buckets > boundary, 1, 1 / (1 + (dispersion - 1) * (1 + old.sum() / new.sum())))
    return weights


def format_effects(summary: dict[str, Any], is_cost: bool) -> str:
    """Return the result of `summarize_effects` in words, with the six most certain effects."""
    if not summary["found"]:
        return "No response to the policy stands out from the noise."
    effects = sorted(summary["effects"].items(), key=lambda item: min(-item[1]["interval"][0], item[1]["interval"][1]))
    parts = [
        "{} {:+.3g} ({:+.3g} to {:+.3g})".format(quote_name(name), each["effect"], *each["interval"])
        for name, each in effects[:6]
    ]
    return (
        f"The world responds, and makes about {summary['rate']:.0%} of its response in each deployment. Through that "
        f"alone, taking an action in {REPORTED_SHARE:.0%} more of all steps changes the "
        f"{'cost' if is_cost else 'value'} by: {', '.join(parts)}."
    )


def _assign_buckets(deployment_count: int) -> Array:
    """Return the bucket of each deployment. The first and the newest stay apart, and the others merge as they age.

    >>> np.bincount(_assign_buckets(26)).tolist()
    [1, 1, 4, 4, 3, 2, 2, 2, 1, 2, 1, 1, 1, 1]
    """
    keys = -np.floor(5 * np.log(np.arange(deployment_count, 0, -1)))
    keys[0] -= 1
    return np.unique(keys, return_inverse=True)[1]


def _sum_by_pair_and_bucket(problem: OfflineProblem, buckets: Array, weights: Array, values: Array) -> Sequence[Array]:
    """Σ weights and Σ weights · values, as `[state, action, bucket]`."""
    shape = (*problem.rows.shape, int(buckets.max()) + 1)
    keys = problem.pairs * shape[2] + buckets
    return [np.bincount(keys, each, np.prod(shape)).reshape(shape) for each in (weights, weights * values)]


def _compute_within_pair_moments(mass: Array, sums: Array) -> tuple[Array, Array]:
    """Return the scores `[action, bucket]` and the precision `[action, bucket, bucket]` of f.

    Each pair's own mean is a free parameter, so only its changes over time inform f.
    """
    relative = divide(mass, mass.sum(axis=2, keepdims=True))
    scores = (sums - relative * sums.sum(axis=2, keepdims=True)).sum(axis=0)
    diagonal = mass.sum(axis=0)[..., None] * np.eye(mass.shape[2])
    return scores, diagonal - mass.transpose(1, 2, 0) @ relative.transpose(1, 0, 2)
