"""A simulated world's response to the whole policy, as a hierarchical Gaussian process at one lag.

A pair's residual in a round is the sum of a global part, a part for its action, and its own. Each part is a sum of the
kernels below, whose variances are fitted by marginal likelihood.

- Response: linear and Matérn kernels in the lagged action shares and in the lagged policy.
- Local response: the pair's probability and visits, its action's share, and its state's traffic and probabilities.
- Nuisance: time, a shock to one round, and the transient from the initial model.
- Aliasing: the hidden states behind an agent state depend on the policy, with no lag.
- Selection: a pair with a lucky estimate is taken more and then regresses to its mean, which resembles congestion.

A pair's vector has an entry for each bucket of rounds, and then its slopes in the local features.
"""

from collections.abc import Sequence

import numpy as np
from scipy.linalg import block_diag

from tiderl._base.arrays import Array
from tiderl.performative.anticipation.buckets import ResponseLag, RoundBuckets
from tiderl.performative.anticipation.gaussian_tree import GaussianTree
from tiderl.performative.anticipation.residuals import Exposure, ValueTerm

_LENGTH_SCALE = 0.35  # the distance over which a curved term changes its slope. Two policies are at most √2 apart
_TIME_SCALE = 15.0  # deployments, that count as a distance of 1
_PRIOR_WEIGHT = 0.15  # observations that the prior of a variance is worth. It keeps an unseen term just below detection
_TAIL_WEIGHT = 1.5  # and against a variance far above the usual one
_PRIOR_VARIANCES = {
    "shares": 0.3,
    "shares, curved": 0.2,
    "policy": 0.1,
    "policy, curved": 0.1,
    "probability": 0.1,
    "visits": 0.03,
    "share": 1.0,
    "traffic": 0.03,
    "rule": 0.03,
    "time": 0.003,
    "time, curved": 0.003,
    "shock": 0.001,
    "transient": 0.1,
    "aliasing": 0.1,
    "aliasing, curved": 0.1,
    "selection": 10.0,
}  # variances, in the unit of the residuals
PRIOR_VARIANCES = np.tile(list(_PRIOR_VARIANCES.values()), (3, 1))  # [level, cause]
_MAX_VARIANCES = np.where(
    np.array(list(_PRIOR_VARIANCES)) == "selection", PRIOR_VARIANCES, np.inf
)  # or selection could explain any congestion
_EXPOSURE_TERMS = [
    list(_PRIOR_VARIANCES).index(name) for name in ("shares", "shares, curved", "policy", "policy, curved")
]
_ALIASING_TERMS = [list(_PRIOR_VARIANCES).index(name) for name in ("aliasing", "aliasing, curved")]
_TIME_TERMS = [list(_PRIOR_VARIANCES).index(name) for name in ("time", "time, curved")]
IS_RESPONSE_TERM = np.arange(len(_PRIOR_VARIANCES)) < list(_PRIOR_VARIANCES).index("time")


class ResponseProcess:
    """The prior and the data at one lag."""

    def __init__(self, buckets: RoundBuckets, lag: ResponseLag) -> None:
        self.buckets = buckets
        self.lag = lag
        self.memory = buckets.compute_lag_weights(lag)
        self.length = len(buckets.times)
        own = compute_pair_features(Exposure(*(np.tensordot(self.memory, each, 1) for each in buckets.deployed)))
        own = np.dstack([own, own[..., 0] * buckets.errors.reshape(-1, 1) / buckets.unit])  # [pair, bucket, cause]
        centers = np.einsum("pt,ptc->pc", buckets.shares, own)
        self.own = own - centers[:, None]
        self.centers = centers[:, :-1]  # selection has no part in a forecast
        weighted = buckets.weights[..., None] * self.own
        mixed = np.tensordot(buckets.leaves, weighted, 1)
        square = np.tensordot(buckets.leaves, weighted.transpose(0, 2, 1) @ self.own, 1)
        self.precision = np.block([[buckets.precision, mixed], [mixed.transpose(0, 2, 1), square]])
        self.kernels = self.build_kernels([])

    def compute_scores(self, residuals: Array) -> Array:
        """Return `[leaf, entry]`, from the residuals `[deployment, s, a]`."""
        weighted = self.buckets.weights * self.buckets.merge_residuals(residuals)
        return self.buckets.leaves @ np.hstack([weighted, np.einsum("pt,ptc->pc", weighted, self.own)])

    def build_kernels(self, exposures: Sequence[Exposure]) -> Array:
        """`[cause, entry, entry]`, with a further entry for today's world once it has adapted to each exposure."""
        buckets = self.buckets
        length = self.length
        size = length + self.own.shape[2]
        points = np.append(np.arange(length), size + np.arange(len(exposures)))
        today = np.minimum(points, length - 1)
        times = buckets.times[today, None] / _TIME_SCALE
        later = [buckets.compute_coordinates(exposure) for exposure in exposures]
        shares, policy = (np.vstack(view) for view in zip(buckets.seen, *later, strict=True))
        memory = block_diag(self.memory, np.eye(len(exposures)))
        deployed = buckets.is_hidden * policy[today]
        transient = buckets.compute_transient(self.lag)[today] * (points < length)
        between_points = {
            "shares": memory @ (shares @ shares.T) @ memory.T,
            "shares, curved": memory @ compute_matern_kernel(shares, shares) @ memory.T,
            "policy": memory @ (policy @ policy.T) @ memory.T,
            "policy, curved": memory @ compute_matern_kernel(policy, policy) @ memory.T,
            "time": times @ times.T,
            "time, curved": compute_matern_kernel(times, times),
            "shock": np.diag((points < length) / buckets.durations[today]),
            "transient": np.outer(transient, transient),
            "aliasing": deployed @ deployed.T,
            "aliasing, curved": buckets.is_hidden * compute_matern_kernel(deployed, deployed),
        }
        slopes = np.arange(length, size)
        between_slopes = {
            "probability": slopes[:1],
            "visits": slopes[1:2],
            "share": slopes[2:3],
            "traffic": slopes[3:4],
            "rule": slopes[4:-1],
            "selection": slopes[-1:],
        }
        kernels = np.zeros((len(_PRIOR_VARIANCES), size + len(exposures), size + len(exposures)))
        for kernel, name in zip(kernels, _PRIOR_VARIANCES, strict=True):
            if name in between_points:
                kernel[np.ix_(points, points)] = between_points[name]
            else:
                kernel[between_slopes[name], between_slopes[name]] = 1
        return kernels


class ProcessPosterior:
    """The process, given the variances `[level, cause]`. One that is 0 stays so."""

    def __init__(self, process: ResponseProcess, variances: Array) -> None:
        self.process = process
        self.variances = variances
        self.tree = GaussianTree(
            process.precision, process.buckets.members, np.tensordot(variances, process.kernels, 1)
        )

    def refit_variances(self, scores: Array, steps: int) -> ProcessPosterior:
        """After so many of MacKay's updates of the variances."""
        posterior = self
        kernels = self.process.kernels
        for _ in range(steps):
            variances = posterior.variances
            squares = np.array([weights.T @ weights for weights in posterior.tree.solve_means(scores)[0]])
            found, expected = (
                np.maximum(variances * np.tensordot(each, kernels, ((1, 2), (1, 2))), 0)
                for each in (squares, posterior.tree.compute_expected_squares())
            )
            large = variances / (variances + _TAIL_WEIGHT / _PRIOR_WEIGHT * PRIOR_VARIANCES)
            ratio = (found + _PRIOR_WEIGHT * (1 - large)) / np.maximum(expected + _TAIL_WEIGHT * large, 1e-100)
            posterior = ProcessPosterior(
                self.process, np.minimum(variances * np.clip(ratio, 1e-3, 1e3), _MAX_VARIANCES)
            )
        return posterior

    def compute_log_evidence(self, scores: Array) -> float:
        """Return the log of the marginal likelihood. Variances far above the usual ones count against it."""
        excess = np.log1p(_PRIOR_WEIGHT / _TAIL_WEIGHT * self.variances / PRIOR_VARIANCES).sum()
        return self.tree.compute_log_evidence(scores) - _TAIL_WEIGHT * float(excess) / 2

    def compute_variance(self, terms: Sequence[ValueTerm]) -> float:
        """Of their sum."""
        process = self.process
        buckets = process.buckets
        occupancies = np.array([term.occupancy.ravel() for term in terms]).T
        total = occupancies.sum(axis=1, keepdims=True)
        own = sum(
            occupancy[:, None] * compute_pair_features(term.exposure)
            for occupancy, term in zip(occupancies.T, terms, strict=True)
        )
        factors = buckets.leaves @ np.hstack(
            [-total * buckets.shares, own - total * process.centers, 0 * total, occupancies]
        )
        priors = np.tensordot(self.variances, process.build_kernels([term.exposure for term in terms]), 1)
        return buckets.unit**2 * self.tree.compute_variance(factors, priors)


class ResponseSurface:
    """The posterior mean of each pair's residual in today's world, as a function of what that has adapted to.

    `aliased` counts also what agent states come to stand for.
    """

    def __init__(self, posterior: ProcessPosterior, residuals: Array, aliased: bool) -> None:
        process = posterior.process
        buckets = process.buckets
        length = process.length
        weights, means = posterior.tree.solve_means(process.compute_scores(residuals))
        by_leaf = np.array([ancestors.T @ each for ancestors, each in zip(buckets.ancestry, weights, strict=True)])
        factors = buckets.unit * np.tensordot(posterior.variances.T, by_leaf, 1)  # [cause, leaf, entry]
        today = np.einsum("cle,ce->l", factors[_TIME_TERMS], process.kernels[_TIME_TERMS, length - 1])
        means = buckets.unit * means[buckets.leaf]
        self.buckets = buckets
        self.factors = factors[_EXPOSURE_TERMS, :, :length] @ process.memory  # of each view's likeness to each period's
        self.factors[2:] += aliased * factors[_ALIASING_TERMS, :, :length]
        self.by_own = means[:, length:-1]
        pooled = (buckets.shares * means[:, :length]).sum(axis=1) + (self.by_own * process.centers).sum(axis=1)
        self.level = today[buckets.leaf] + buckets.average_residuals(residuals) - pooled

    def predict_gains(self, exposure: Exposure) -> Array:
        """Return `[s, a]`: what each pair's `r + γ V(s')` gains over its pooled estimate."""
        similarities = []
        for seen, view in zip(self.buckets.seen, self.buckets.compute_coordinates(exposure), strict=True):
            similarities += [seen @ view, compute_matern_kernel(view[None], seen)[0]]
        shared = np.einsum("clt,ct->l", self.factors, similarities)[self.buckets.leaf]
        return (self.level + shared + (self.by_own * compute_pair_features(exposure)).sum(axis=1)).reshape(
            exposure.policy.shape
        )

    def compute_gradient(self, exposure: Exposure, occupancy: Array) -> Exposure:
        """Of `occupancy · gains`, in the policy and in the visits."""
        buckets = self.buckets
        factors = (buckets.leaves @ occupancy.ravel() @ self.factors).reshape(2, 2, -1)
        by_shares, by_policy = (
            linear_weights @ seen + kernel_weights @ _compute_matern_gradient(view, seen)
            for (linear_weights, kernel_weights), seen, view in zip(
                factors, buckets.seen, buckets.compute_coordinates(exposure), strict=True
            )
        )
        by_own = occupancy[..., None] * self.by_own.reshape(*occupancy.shape, -1)
        by_policy = by_policy.reshape(occupancy.shape) * np.sqrt(buckets.traffic)
        probability, visits, share, traffic = np.moveaxis(by_own[..., :4], -1, 0)
        return Exposure(
            policy=by_policy + probability + by_own[..., 4:].sum(axis=1),
            visits=by_shares + share.sum(axis=0) + len(occupancy) * (visits + traffic.sum(axis=1, keepdims=True)),
        )


def compute_pair_features(exposure: Exposure) -> Array:
    """Return `[pair, ..., cause]`: its probability and visits, its action's share, and its state's traffic and rule."""
    policy, visits = exposure
    *buckets, states, actions = policy.shape
    share = visits.sum(axis=-2, keepdims=True)
    traffic = visits.sum(axis=-1, keepdims=True)
    single = np.stack(np.broadcast_arrays(policy, states * visits, share, states * traffic), axis=-1)
    features = np.concatenate([single, np.broadcast_to(policy[..., None, :], (*policy.shape, actions))], axis=-1)
    return np.moveaxis(features.reshape(*buckets, states * actions, -1), -2, 0)


def compute_matern_kernel(points: Array, others: Array) -> Array:
    """Matérn's covariance of order 5/2, as `[point, other]`."""
    squares = np.square(points).sum(axis=1)[:, None] + np.square(others).sum(axis=1) - 2 * points @ others.T
    distances = np.sqrt(np.maximum(squares, 0)) / _LENGTH_SCALE
    return (1 + distances + distances**2 / 3) * np.exp(-distances)


def _compute_matern_gradient(point: Array, others: Array) -> Array:
    """Return `[other, coordinate]`: of `compute_matern_kernel`, in the point."""
    distances = np.linalg.norm(others - point, axis=1, keepdims=True) / _LENGTH_SCALE
    return (1 + distances) * np.exp(-distances) * (others - point) / (3 * _LENGTH_SCALE**2)
