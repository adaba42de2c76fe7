"""The per-row terms of the doubly robust estimate, which `evaluation` sums."""

from typing import NamedTuple, Protocol

from tiderl._base.arrays import Array


class PolicyScore(NamedTuple):
    """The terms of Ĵ(π). Arrays are `[row]` unless they say otherwise."""

    start_values: Array  # V(s₀), for each of the problem's `start_rows`
    weights: Array  # w
    td_errors: Array  # δ, without the period's effect
    fold_deviations: Array  # w minus the weight that the mean policy over the folds gives the row
    action_ratios: Array  # π(a|s) / μ(a|s, t)
    model_errors: Array  # independent errors that no row shows, as signed standard deviations: they cancel in a lift
    support: float  # the share of the discounted steps that take an action with data in their state


class PolicyScorer(Protocol):
    """Supplies the nuisance functions.

    Attributes:
        noise_variances: `[row]`: the variance of δ, pooled over similar rows.
        period_effects: `[row]`: what was subtracted from δ.
        baseline_advantages: `[row]`: Q(s, a) − V(s) under the baseline.
        baseline_score: The score of the policy that was in place.
        baseline_error: The standard error of that policy's value that comes from its being estimated.
    """

    noise_variances: Array
    period_effects: Array
    baseline_advantages: Array
    baseline_score: PolicyScore
    baseline_error: float

    def score_policy(self, policies: Array) -> PolicyScore:
        """Score `policies[fold, context, action]`."""
