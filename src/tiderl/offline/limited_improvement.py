"""Improve a policy within the user's limits, let the holdout revise the advice, and build the policy to deploy."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tiderl._base.arrays import Array
from tiderl.core.model.spaces import Spaces
from tiderl.core.policy.distributions import compute_log_weights
from tiderl.core.policy.memory import Memory
from tiderl.core.policy.policy import Policy, TablePolicy
from tiderl.offline.contexts import DecisionContexts
from tiderl.offline.holdout import HoldoutResult
from tiderl.offline.improvement import Improvement
from tiderl.offline.learner import Mixture, PolicyLearner
from tiderl.offline.limited_mixing import CappedMixer, RuleMixer
from tiderl.offline.limits import ActionLimits, require_feasible_caps

_MAX_ATTEMPTS = 2
_CAP_TOLERANCE = 2.5e-3


class LimitedImprovement(NamedTuple):
    """The policy to deploy and the evidence for it.

    Attributes:
        probabilities: The policy's mean distribution in each context, as `[context, action]`.
        shares: `[population, action]`. With caps, the first population is the next one and the last the long run.
        unlimited_rules: With `max_rules`, the improvement without that limit.
    """

    policy: Policy
    probabilities: Array
    shares: Array
    improvement: Improvement
    unlimited_rules: Improvement | None
    mixer: CappedMixer


def improve_within_limits(
    learner: PolicyLearner[Any],
    improve: Callable[..., Improvement],
    contexts: DecisionContexts,
    limits: ActionLimits,
    holdout: HoldoutResult | None,
) -> LimitedImprovement:
    """Run `improve(mix_policies=...)`, which is `improve_policy` with its other arguments bound, under `limits`."""
    caps = limits.get_caps(contexts.spaces.actions)
    populations = contexts.compute_current_population()[None]
    if limits.max_share:
        populations = np.vstack([contexts.predict_next_population(learner.propose(0.0)), populations])
        _require_feasible_caps(contexts, populations, caps)

    def improve_with_holdout(mixer: CappedMixer | RuleMixer) -> Improvement:
        improvement = improve(mix_policies=mixer.mix_policies)
        return improvement if holdout is None else improvement.with_advice(holdout.revise_decision(improvement.advice))

    # Each part of a mixture meets the caps under its own occupancy, from which the mixture's may differ.
    tightened_caps = caps
    for _ in range(_MAX_ATTEMPTS):
        mixer = CappedMixer(learner, contexts, populations, tightened_caps)
        result = _select_policy(mixer, improve_with_holdout, limits)
        shares = result.shares.max(axis=0)
        if (shares <= caps + _CAP_TOLERANCE).all():
            break
        tightened_caps = tightened_caps * caps / np.maximum(shares, caps + 1e-300)
    return result


def _select_policy(
    mixer: CappedMixer, improve: Callable[[CappedMixer | RuleMixer], Improvement], limits: ActionLimits
) -> LimitedImprovement:
    improvement = full = improve(mixer)
    rule_mixer = None if limits.max_rules is None else RuleMixer(mixer, limits.max_rules)
    if rule_mixer is not None and full.advice != "keep":
        improvement = improve(rule_mixer)
        # Rules only approximate the baseline, so even their best step may be worse than the baseline itself.
        if improvement.advice == "keep" or improvement.estimate.lift.mean <= full.anchor.lift.mean:
            improvement = full.with_advice("keep")
    policy, probabilities = _build_policy(mixer, rule_mixer, improvement.mixture, limits)
    shares = mixer.compute_shares(probabilities[None], mixer.add_occupancy(probabilities[None]))
    unlimited_rules = None if improvement is full or improvement.advice == "keep" else full
    probabilities = mixer.contexts.apply_masks(probabilities, mixer.default)
    return LimitedImprovement(policy, probabilities, shares, improvement, unlimited_rules, mixer)


def limit_baseline(
    baseline: Array, learner: PolicyLearner[Any] | None, contexts: DecisionContexts, limits: ActionLimits
) -> Policy:
    """Return `baseline[context, action]` cut to `limits`, for a log that has no complete transition yet."""
    populations = contexts.compute_current_population()[None]
    caps = limits.get_caps(contexts.spaces.actions)
    _require_feasible_caps(contexts, populations, caps)
    mixer = CappedMixer(_BaselineLearner(baseline, contexts, learner), contexts, populations, caps)
    rule_mixer = None if limits.max_rules is None else RuleMixer(mixer, limits.max_rules)
    return _build_policy(mixer, rule_mixer, Mixture(step=0.0), limits)[0]


class _BaselineLearner:
    """A `PolicyLearner` that has learned nothing. Only a policy of features needs `learner`, to be built."""

    def __init__(self, baseline: Array, contexts: DecisionContexts, learner: Any) -> None:
        self.baseline = self.exploration_policy = baseline
        self.action_mask = contexts.action_mask
        self._population = contexts.compute_current_population()
        self._learner = learner

    def propose(self, prices: Array | float) -> Array:
        return self.baseline[None]

    def compute_scores(self) -> tuple[Array, float]:
        return compute_log_weights(self.baseline, self.action_mask, 0.0)[None], 1.0

    def replan(self, prices: Array | float) -> None:
        pass

    def compute_occupancy(self, policies: Array) -> Array:
        return self._population

    def build_policy(self, mixture: Mixture) -> Any:
        return self._learner.build_policy(mixture)


def _build_policy(
    mixer: CappedMixer, rule_mixer: RuleMixer | None, mixture: Mixture, limits: ActionLimits
) -> tuple[Policy, Array]:
    """Return the policy with its baseline and forbidden actions, and its probabilities `[context, action]`."""
    contexts, learner = mixer.contexts, mixer.get_proposal(mixture).learner
    probabilities = mixer.combine_parts(mixture).mean(axis=0)
    if contexts.is_tabular:
        policy: Policy = _build_table_policy(contexts.spaces, probabilities)
        baseline: Any = _build_table_policy(contexts.spaces, mixer.reweight(learner.baseline, 0.0))
    else:
        policy = learner.build_policy(mixer.limit_mixture(mixture))
        baseline = policy.baseline
    if rule_mixer is not None and (mixture.step or mixture.exploration or not contexts.is_tabular):
        policy = rules = rule_mixer.build_policy(mixture)
        probabilities = rules.table[rules.match_rules(contexts.frame)]
    forbidden = limits.get_forbidden(policy.actions)
    baseline = dataclasses.replace(baseline, forbidden=forbidden, default_probabilities=mixer.default)
    default = mixer.populations[0] @ mixer.reweight(learner.baseline, mixer.baseline_tilt)
    return dataclasses.replace(
        policy, baseline=baseline, forbidden=forbidden, default_probabilities=default
    ), probabilities


def _require_feasible_caps(contexts: DecisionContexts, populations: Array, caps: Array) -> None:
    require_feasible_caps(contexts.variant_masks, contexts.weigh_variants(populations), caps, contexts.spaces.actions)


def _build_table_policy(spaces: Spaces, probabilities: Array) -> TablePolicy:
    table = np.where(probabilities > 1e-9, probabilities, 0)
    return TablePolicy((table / table.sum(axis=1, keepdims=True))[None], Memory(spaces, spaces.observations))
