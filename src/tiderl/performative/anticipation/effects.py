"""The posterior of a simulated world's response, averaged over its lag, and the test of whether there is one."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import logsumexp, softmax

from tiderl._base.arrays import Array
from tiderl.offline.estimates import ScalarEstimate
from tiderl.offline.response import REPORTED_SHARE
from tiderl.performative.anticipation.buckets import ResponseLag, RoundBuckets
from tiderl.performative.anticipation.gaussian_process import (
    IS_RESPONSE_TERM,
    PRIOR_VARIANCES,
    ProcessPosterior,
    ResponseProcess,
    ResponseSurface,
)
from tiderl.performative.anticipation.residuals import Exposure, ValueTerm

_RATES = (0.75 ** np.arange(11)).tolist()
_RATE_FACTOR = 0.85  # of a rate, from one fit to the next
_FIRST_RATE = 4  # its index among those
_FIRST_STEPS = 8  # of the updates of the variances
_LATER_STEPS = 2  # at each further lag, which starts from its neighbour's
_MAX_EVIDENCE_GAP = 7.0  # a lag whose log evidence is so far behind ends the search in its direction
_LAG_QUANTILES = np.array([0, 0.08, 0.3, 0.7, 0.92, 1])  # of the posterior of the lag. One lag stands for each
_MIN_LOG_ODDS = 2.0  # the log of the odds for a response


class ResponsePosterior:
    """The posterior of the response, from two or more deployments.

    `last` is that of a few deployments ago. The search then only looks around its lag.

    Attributes:
        rate: The share of its response that the world makes in a deployment.
    """

    def __init__(self, buckets: RoundBuckets, last: ResponsePosterior | None = None) -> None:
        self.buckets = buckets
        self.record = buckets.record
        posteriors, self._evidence = zip(*(self._refine_lag(last.best) if last else self._search_lags()), strict=True)
        self.best: ProcessPosterior = posteriors[np.argmax(self._evidence)]
        rates = np.log([posterior.process.lag.rate for posterior in posteriors])
        self.rate = float(np.exp(softmax(self._evidence) @ rates))
        kept, self.probabilities = _select_representatives(softmax(self._evidence), rates)
        self.posteriors = [posteriors[index] for index in kept]

    @cached_property
    def log_odds(self) -> float:
        """The log of the odds that the world responds, against drift and shocks alone.

        With hidden state, whatever comes at once may be aliasing, so only a response that lags counts.
        """
        if self.buckets.is_hidden:
            _, without = self._fit_lag(ResponseLag(1.0, delayed=False), self.best.variances, _FIRST_STEPS)
        else:
            _, without = self._fit_lag(self.best.process.lag, self.best.variances * ~IS_RESPONSE_TERM, _FIRST_STEPS)
        return float(logsumexp(self._evidence) - np.log(2 * len(_RATES)) - without)

    @property
    def found(self) -> bool:
        """Whether chance, drift and shocks are unlikely explanations."""
        return self.log_odds > _MIN_LOG_ODDS

    def estimate_sum(self, terms: Sequence[ValueTerm]) -> ScalarEstimate:
        """Return the sum of the terms, averaged over the representative lags."""
        surfaces = [ResponseSurface(each, self.record.residuals, aliased=False) for each in self.posteriors]
        means = np.array(
            [sum(np.vdot(term.occupancy, each.predict_gains(term.exposure)) for term in terms) for each in surfaces]
        )
        mean = float(self.probabilities @ means)
        variances = np.array([posterior.compute_variance(terms) for posterior in self.posteriors])
        return ScalarEstimate(mean, float(np.sqrt(self.probabilities @ (variances + (means - mean) ** 2))))

    def summarize_effects(self, occupancy: Array, actions: Sequence[str], costs: bool = False) -> dict[str, Any]:
        """Each action's effect on the value of `occupancy[s, a]`: that of a tenth more of all steps taking it."""
        mean_exposure = Exposure(self.record.policies.mean(axis=0), self.record.visits.mean(axis=0))
        taken = self.record.counts.sum(axis=0) > 0
        effects = {}
        for action, name in enumerate(actions):
            change = taken[:, [action]] * ((np.arange(len(actions)) == action) - mean_exposure.policy)
            moved = self.buckets.traffic * change
            movable_share = moved[:, action].sum()
            if movable_share > 1e-3:
                more = Exposure(
                    mean_exposure.policy + REPORTED_SHARE * change, mean_exposure.visits + REPORTED_SHARE * moved
                )
                effect = self.estimate_sum(
                    [ValueTerm(occupancy / movable_share, more), ValueTerm(-occupancy / movable_share, mean_exposure)]
                ).to_log_sign(costs)
                effects[name] = {"effect": effect.mean, "interval": list(effect.interval)}
        return {"found": self.found, "rate": self.rate, "effects": effects}

    def _search_lags(self) -> list[tuple[ProcessPosterior, float]]:
        """Walk from a middling rate to faster and to slower ones, with and without a delay."""
        found = [self._fit_lag(ResponseLag(_RATES[_FIRST_RATE], delayed=False), PRIOR_VARIANCES, _FIRST_STEPS)]
        for delayed in (False, True):
            best_fit = max(found, key=lambda fit: fit[1])[0]
            point = _RATES.index(best_fit.process.lag.rate)
            for rates in (_RATES[: point + delayed][::-1], _RATES[point + 1 :]):
                variances = best_fit.variances
                for rate in rates:
                    found.append(self._fit_lag(ResponseLag(rate, delayed), variances, _LATER_STEPS))
                    variances = found[-1][0].variances
                    if found[-1][1] < max(evidence for _, evidence in found) - _MAX_EVIDENCE_GAP:
                        break
        for ratio in (_RATES[1] ** 0.5, _RATES[1] ** 0.25):  # plentiful data tell finer rates apart
            probabilities = softmax([evidence for _, evidence in found])
            best_fit = found[probabilities.argmax()][0]
            rate, delayed = best_fit.process.lag
            if probabilities.max() > 0.6:
                lags = [ResponseLag(each, delayed) for each in (rate * ratio, rate / ratio) if each <= 1]
                found += [self._fit_lag(lag, best_fit.variances, _LATER_STEPS) for lag in lags]
        return found

    def _refine_lag(self, last: ProcessPosterior) -> list[tuple[ProcessPosterior, float]]:
        rate, delayed = last.process.lag
        rates = np.unique(np.clip([rate * _RATE_FACTOR, rate, rate / _RATE_FACTOR], _RATES[-1], 1)).tolist()
        return [self._fit_lag(ResponseLag(each, delayed), last.variances, 1) for each in rates]

    def _fit_lag(self, lag: ResponseLag, variances: Array, steps: int) -> tuple[ProcessPosterior, float]:
        process = ResponseProcess(self.buckets, lag)
        scores = process.compute_scores(self.record.residuals)
        posterior = ProcessPosterior(process, variances).refit_variances(scores, steps)
        return posterior, posterior.compute_log_evidence(scores)


def _select_representatives(probabilities: Array, rates: Array) -> tuple[Array, Array]:
    """Return a few lags that are spread as all are, and the probabilities that they stand for."""
    order = np.argsort(rates)
    picks = order[np.searchsorted(np.cumsum(probabilities[order]), (_LAG_QUANTILES[:-1] + _LAG_QUANTILES[1:]) / 2)]
    kept, point = np.unique(picks, return_inverse=True)
    return kept, np.bincount(point, np.diff(_LAG_QUANTILES))
