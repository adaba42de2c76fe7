"""The fields of `Findings` on the limits, the rules, and who gets which action."""

from typing import Any

import numpy as np

from tiderl._base.arrays import Array
from tiderl.core.policy.rule_list import RulePolicy
from tiderl.offline.limited_improvement import LimitedImprovement
from tiderl.offline.limits import ActionLimits, trace_budget_curve
from tiderl.offline.presentation.findings import CapUsage
from tiderl.offline.presentation.profiles import (
    build_action_profiles,
    summarize_as_rules,
    summarize_overlap,
    summarize_rules,
)

_MAX_UNCAPPED_CURVES = 2


def summarize_limits(result: LimitedImprovement, limits: ActionLimits, horizon: float) -> dict[str, Any]:
    """Return keyword arguments for `Findings`. `horizon` is the expected discounted number of steps of an episode."""
    mixer, improvement, policy = result.mixer, result.improvement, result.policy
    contexts = mixer.contexts
    actions = policy.actions
    population = mixer.populations[0]
    caps = limits.get_caps(actions)
    capped_actions = np.flatnonzero((caps > 0) & (caps < 1)).tolist()
    prices = mixer.get_proposal(improvement.mixture).shadow_prices
    shares, baseline_shares = result.shares[0], mixer.default
    score = improvement.estimate.score
    uses_forbidden = population[contexts.variant_contexts] @ (
        mixer.learner.baseline[contexts.variant_contexts] * ~contexts.variant_masks
    )
    fields = {
        "action_shares": dict(zip(actions, zip(baseline_shares.tolist(), shares.tolist(), strict=True), strict=True)),
        "action_profiles": build_action_profiles(contexts.frame, result.probabilities, population, contexts.spaces),
        "overlap": summarize_overlap(score.action_ratios, score.weights, score.support),
        "forbidden": dict(policy.forbidden),
        "baseline_exceeds_limits": bool(np.any(mixer.baseline_tilt) or uses_forbidden.any()),
        "caps": [
            CapUsage(actions[action], *map(float, (caps[action], *result.shares[[0, -1], action], prices[action])))
            for action in capped_actions
        ],
    }
    if improvement.mixture.step:
        growing = [
            action for action in np.argsort(baseline_shares - shares) if shares[action] > baseline_shares[action]
        ]
        fields["budget_curves"] = {
            actions[action]: _build_budget_curve(result, prices, action, horizon)
            for action in capped_actions or growing[:_MAX_UNCAPPED_CURVES]
        }
    if isinstance(policy, RulePolicy):
        fields["rules"] = summarize_rules(policy, contexts.frame, population)
    elif improvement.mixture.step and not contexts.is_tabular:
        fields["rule_summary"] = summarize_as_rules(contexts.frame, result.probabilities, population, contexts.spaces)
    if result.unlimited_rules is not None:
        full_lift = result.unlimited_rules.forecast.lift
        fields |= {"full_lift": full_lift.mean, "full_lift_interval": full_lift.interval}
    return fields


def _build_budget_curve(
    result: LimitedImprovement, prices: Array, action: int, horizon: float
) -> list[tuple[float, float]]:
    """Shift the fitted gains so that the curve passes through the policy's own share and evaluated lift."""
    population = result.mixer.populations[0]
    contexts = np.flatnonzero(population)
    mixture = result.improvement.mixture
    scores = result.mixer.get_proposal(mixture).learner.compute_scores()[0][:, contexts].mean(axis=0) - mixture.prices
    share = result.shares[0, action]
    shares, gains = trace_budget_curve(scores, population[contexts], prices, action, share).T
    gains = horizon * mixture.step * (gains - np.interp(share, shares, gains))
    return list(zip(shares.tolist(), (result.improvement.forecast.lift.mean + gains).tolist(), strict=True))
