"""Measure the deployed policies against a randomized holdout, with no Markov assumption.

Each customer's rewards are summed from the deployment in which they enter the experiment, so one who leaves counts as
0 from then on. The lift is the difference between the groups' mean sums, per decision, with regression adjustment
(Lin, 2013). Customers are hashed into buckets, whose sums are all that the estimate needs.

A customer's weeks are dependent, so the differences are not a martingale. Look k therefore spends the error
probability `α · (c + 1) / ((k + c) (k + c + 1))`, whose sum over all looks is α under any dependence.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
lazy from scipy import special

from tiderl._base.arrays import Array
from tiderl.offline.formatting import Interval
lazy from tiderl.offline.decision import Advice

_ALPHA = 0.05
_SPENDING_OFFSET = 10  # c: it spreads α over about a year of weekly looks
_BUCKET_COUNT = 127
_MIN_GROUP_BUCKETS = 5
_MAX_SWITCH_FRACTION = 0.1  # of the holdout's rows; if more customers change group, a new experiment starts


class HoldoutSums(NamedTuple):
    """Sums by `[..., group, bucket]`, where group 1 is the holdout."""

    row_count: Array
    reward: Array
    td_residual: Array
    entrant_count: Array
    prior_reward: Array  # of the entrants: their mean reward before the experiment, less that of all customers
    switch_count: Array  # rows whose customer was in the other group on their previous row


@dataclass(frozen=True)
class HoldoutLook:
    """The measurement up to one deployment. Lifts are means per decision over the deployments so far.

    Attributes:
        deployment: The last deployment that is included.
        lift: The measured lift.
        lift_interval: Its confidence interval. All looks together have 95% coverage.
        projected_lift: `lift` plus the estimated value that is still to come, as from customers who were retained.
        projected_interval: Its confidence interval.
        promised_lift: What the updates had estimated for the policies that ran, or None. It compares with
            `projected_lift`.
        promised_interval: The mean of their intervals.
    """

    deployment: str
    lift: float
    lift_interval: Interval
    projected_lift: float
    projected_interval: Interval
    promised_lift: float | None
    promised_interval: Interval | None


@dataclass(frozen=True)
class HoldoutResult(HoldoutLook):
    """The latest look at the holdout, and the earlier ones.

    Attributes:
        customers: How many customers the holdout has had.
        baseline_reward: The holdout's mean reward per decision.
        contradicts: Whether `projected_interval` lies below 0 or outside `promised_interval`.
        looks: The look after each deployment.
    """

    customers: int
    baseline_reward: float
    contradicts: bool
    looks: list[HoldoutLook]

    def revise_decision(self, decision: Advice) -> Advice:
        """Return the advice that follows the measurement, given the advice of the off-policy estimate."""
        low, high = self.lift_interval
        if low > 0:
            return "deploy" if self.contradicts and decision == "trial" else decision
        if self.projected_interval[0] > 0 or not (self.contradicts or high < 0):
            return decision
        return "keep" if decision == "keep" or (self.contradicts and high < 0) else "trial"


def sum_holdout_rows(
    customer_key: Array, deployment: Array, reward: Array, holdout: Array, td_residual: Array, deployment_count: int
) -> HoldoutSums:
    """Reduce a log's rows to sums by `[deployment, group, bucket]`.

    Args:
        customer_key: A stable hash of each row's customer.
        deployment: Each row's deployment index.
        reward: Each row's reward.
        holdout: 1 in the holdout, 0 outside it, and −1 if the row's log has no such column.
        td_residual: `r + γ V(s') − V(s)` under the baseline's value function.
        deployment_count: The length of the first axis.
    """
    order = np.lexsort((deployment, customer_key))
    customer_key, deployment, reward, holdout, td_residual = (
        values[order] for values in (customer_key, deployment, reward, holdout, td_residual)
    )
    shape = (deployment_count, 2, _BUCKET_COUNT)
    cells = np.ravel_multi_index((deployment, holdout == 1, customer_key % _BUCKET_COUNT), shape)

    def sum_by_cell(values: Array) -> Array:
        return np.bincount(cells, values * (holdout >= 0), np.prod(shape)).reshape(shape)

    has_previous = np.append(False, customer_key[1:] == customer_key[:-1])
    row_count = sum_by_cell(np.ones(len(cells)))
    switch_count = sum_by_cell(has_previous & (np.roll(holdout, 1) == 1 - holdout))
    experiment_start = _find_experiment_starts(row_count, switch_count)[deployment]
    is_entry = ~has_previous | (np.roll(deployment, 1) < experiment_start)

    first_row = np.flatnonzero(~has_previous)[np.cumsum(~has_previous) - 1]
    prior_count = np.arange(len(reward)) - first_row
    prior_sum = np.cumsum(reward) - reward
    prior_mean = (prior_sum - prior_sum[first_row]) / np.maximum(prior_count, 1)
    has_prior = is_entry & has_previous
    prior_reward = has_prior * (prior_mean - prior_mean @ has_prior / max(has_prior.sum(), 1))
    values = (reward, td_residual, is_entry, prior_reward)
    return HoldoutSums(row_count, *map(sum_by_cell, values), switch_count)  # type: ignore[call-arg]


def _find_experiment_starts(row_count: Array, switch_count: Array) -> Array:
    """Return for each deployment the first deployment since which the holdout has had the same customers."""
    group_sizes = row_count.sum(axis=2)
    is_active = group_sizes.all(axis=1)
    is_start = np.append(True, ~is_active[:-1]) | ~is_active
    is_start |= switch_count.sum(axis=(1, 2)) > _MAX_SWITCH_FRACTION * group_sizes[:, 1]
    return np.maximum.accumulate(is_start * np.arange(len(is_start)))


def measure_holdout(sums: HoldoutSums, labels: Sequence[str], promises: Array) -> HoldoutResult | None:
    """Measure the latest experiment. Return None if there is none, or it has too few customers for an interval.

    Args:
        sums: From `sum_holdout_rows`.
        labels: The name of each deployment.
        promises: `[deployment, 3]`: the lift per decision of the policy that ran, and its interval, or NaN.
    """
    active = np.flatnonzero(sums.row_count.sum(axis=2).all(axis=1))
    if not len(active):
        return None
    window = slice(_find_experiment_starts(sums.row_count, sums.switch_count)[active[-1]], active[-1] + 1)
    totals = HoldoutSums(*(values[window].cumsum(axis=0) for values in sums))
    exposures = totals.entrant_count.cumsum(axis=0)
    promise_weights = sums.row_count[window].sum(axis=(1, 2)) * ~np.isnan(promises[window, 0])
    looks: list[HoldoutLook] = []
    for index, label in enumerate(labels[window]):
        look_sums = HoldoutSums(*(values[index] for values in totals))
        if np.count_nonzero(look_sums.entrant_count, axis=1).min() < _MIN_GROUP_BUCKETS:
            continue
        measured, projected = _estimate_lifts(look_sums, exposures[index], len(looks) + 1)
        promised: tuple[float | None, Interval | None] = None, None
        if (weights := promise_weights[: index + 1]).any():
            mean, low, high = np.average(np.nan_to_num(promises[window][: index + 1]), 0, weights).tolist()
            promised = mean, (low, high)
        looks.append(HoldoutLook(label, *measured, *projected, *promised))
    if not looks:
        return None
    low, high = looks[-1].projected_interval
    promised_low, promised_high = looks[-1].promised_interval or (0, np.inf)
    return HoldoutResult(
        **vars(looks[-1]),
        customers=round(totals.entrant_count[-1, 1].sum()),
        baseline_reward=float(totals.reward[-1, 1].sum() / totals.row_count[-1, 1].sum()),
        contradicts=bool(high < max(promised_low, 0) or low > promised_high),
        looks=looks,
    )


def _estimate_lifts(sums: HoldoutSums, exposure: Array, look_number: int) -> list[tuple[float, Interval]]:
    """Regress the buckets' mean rewards, and their mean TD residuals, on the group and on pre-treatment covariates."""
    is_filled = sums.entrant_count > 0
    counts = sums.entrant_count[is_filled]
    is_treated = np.nonzero(is_filled)[0] == 0
    covariates = np.column_stack([counts, exposure[is_filled], sums.prior_reward[is_filled]]) / counts[:, None]
    outcomes = np.column_stack([sums.reward[is_filled], sums.td_residual[is_filled]]) / counts[:, None]
    design = np.column_stack([is_treated, covariates]) * np.sqrt(counts)[:, None]
    design[:, 1:] /= np.maximum(np.linalg.norm(design[:, 1:], axis=0), 1e-300)  # removes the unit of the reward
    outcomes *= np.sqrt(counts)[:, None] * counts.sum() / sums.row_count.sum()
    inverse = np.linalg.pinv(design, rtol=1e-8)
    leverage = np.einsum("ij,ji->i", design, inverse)
    squared_residuals = (outcomes - design @ (inverse @ outcomes)) ** 2 / np.maximum(1 - leverage, 1e-6)[:, None]
    # The robust (HC2) variance is too small when a small holdout has not yet had a rare reward; the pooled one is not.
    contrast = inverse[0]
    variances = np.maximum(contrast**2 @ squared_residuals, contrast @ contrast * squared_residuals.mean(axis=0))
    alpha = _ALPHA * (_SPENDING_OFFSET + 1) / ((look_number + _SPENDING_OFFSET) * (look_number + _SPENDING_OFFSET + 1))
    margins = special.stdtrit(is_filled.sum(axis=1).min() - 1, 1 - alpha / 2) * np.sqrt(variances)
    pairs = zip((contrast @ outcomes).tolist(), margins.tolist(), strict=True)
    return [(lift, (lift - margin, lift + margin)) for lift, margin in pairs]
