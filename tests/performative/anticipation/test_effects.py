"""The posterior of the response, against dense algebra, finite differences and made-up records."""

import numpy as np
import pytest
from scipy.linalg import block_diag
from scipy.stats import multivariate_normal

from tiderl.offline.response import compute_moving_average
from tiderl.performative.anticipation.buckets import RoundBuckets
from tiderl.performative.anticipation.effects import ResponsePosterior
from tiderl.performative.anticipation.gaussian_process import ResponseSurface
from tiderl.performative.anticipation.gaussian_tree import GaussianTree
from tiderl.performative.anticipation.residuals import Exposure, ResidualHistory, ValueTerm

STEP_COUNT = 1e4


def test_the_tree_agrees_with_one_dense_gaussian():
    random = np.random.default_rng(0)
    members = [np.eye(2)[:, [0, 0, 1]], np.ones((1, 2)), np.ones((1, 1))]
    roots = random.normal(size=(3, 3, 2))
    priors = roots @ roots.transpose(0, 2, 1)  # singular, and with one entry that is not observed
    precision = random.uniform(1, 5, (3, 2))
    seen = random.normal(size=(3, 2))
    factors = random.normal(size=(3, 3))
    tree = GaussianTree(precision[..., None] * np.eye(2), members, priors[:, :2, :2])

    shared_ancestors = [np.eye(3), members[0].T @ members[0], np.ones((3, 3))]
    prior = sum(map(np.kron, shared_ancestors, priors, strict=False))
    observed = block_diag(*[np.eye(2, 3)] * 3)
    noise = np.diag(1 / precision.ravel())
    covariance = observed @ prior @ observed.T + noise
    gain = prior @ observed.T @ np.linalg.inv(covariance)
    posterior = prior - gain @ observed @ prior
    evidence = [multivariate_normal(cov=each).logpdf(seen.ravel()) for each in (covariance, noise)]
    assert tree.solve_means(precision * seen)[1].ravel() == pytest.approx(observed @ gain @ seen.ravel())
    assert tree.compute_log_evidence(precision * seen) == pytest.approx(evidence[0] - evidence[1])
    assert tree.compute_variance(factors, priors) == pytest.approx(factors.ravel() @ posterior @ factors.ravel())
    assert tree.compute_expected_squares()[2] == pytest.approx(
        np.linalg.inv(covariance).reshape(3, 2, 3, 2).sum(axis=(0, 2))
    )


def simulate_history(random, response, length=20, rate=0.4, drift=0.0):
    """Two states that are visited alike. `response` gives each pair's mean in the long run."""
    first = np.clip(np.linspace(0.3, 0.6, length)[:, None] + 0.1 * random.normal(size=(length, 2)), 0.05, 0.95)
    policies = np.stack([first, 1 - first], axis=2)
    counts = STEP_COUNT * policies
    season = drift * np.sin(np.arange(length) / 4 + 6 * random.random())[:, None, None]
    means = (
        compute_moving_average(response(policies), rate) + season + random.normal(size=counts.shape) / np.sqrt(counts)
    )
    pooled = np.average(means, axis=0, weights=counts)
    return ResidualHistory(policies, policies / 2, counts, means - pooled, (counts - 1).sum(axis=0), pooled, 1.0)


def fit_posterior(record):
    return ResponsePosterior(RoundBuckets(record, is_hidden=False))


def compute_congested_means(policies):
    return [1.0, 0.7] - policies**2 + 0.5 * policies[..., ::-1, :1]


def test_intervals_hold_a_curved_response_near_the_data_and_far_from_them():
    random = np.random.default_rng(0)
    is_covered = []
    for _ in range(8):
        record = simulate_history(random, compute_congested_means, drift=0.02)
        effects = fit_posterior(record)
        assert effects.found
        assert effects.rate == pytest.approx(0.4, abs=0.15)
        errors = []
        for share in (0.5, 0.95):
            policies = np.array([[[share, 1 - share]] * 2, record.policies[0]])
            occupancies = policies * [[[1]], [[-1]]]
            gain = effects.estimate_sum(
                [
                    ValueTerm(occupancy, Exposure.from_occupancy(each, each))
                    for occupancy, each in zip(occupancies, policies, strict=True)
                ]
            )
            is_covered.append(
                abs(gain.mean - np.vdot(occupancies, compute_congested_means(policies) - record.action_values))
                <= 1.96 * gain.standard_error
            )
            errors.append(gain.standard_error)
        assert errors[0] < min(0.1, errors[1] / 2)
    assert sum(is_covered) >= 14


def test_a_season_is_no_response():
    random = np.random.default_rng(1)
    for _ in range(5):
        assert not fit_posterior(simulate_history(random, lambda policies: 0 * policies + [1.0, 0.7], drift=0.3)).found


def test_the_slopes_are_those_of_the_gains_also_when_old_deployments_are_merged():
    random = np.random.default_rng(2)
    record = simulate_history(random, compute_congested_means, length=120)
    surface = ResponseSurface(fit_posterior(record).best, record.residuals, aliased=False)
    occupancy, *parts = random.random((5, 2, 2))
    point, direction = np.reshape(parts, (2, 2, 2, 2))
    ahead, behind = (
        np.vdot(occupancy, surface.predict_gains(Exposure(*(point + step * direction)))) for step in (1e-4, -1e-4)
    )
    assert np.vdot(surface.compute_gradient(Exposure(*point), occupancy), direction) == pytest.approx(
        (ahead - behind) / 2e-4, rel=1e-4
    )
