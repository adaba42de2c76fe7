"""Turn a `Mixture` into policies that meet `forbidden`, `max_share` and `max_rules`."""

import copy
import dataclasses
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array

from tiderl._base.arrays import Array
from tiderl.core.policy.distributions import compute_softmax_policy, reweight_actions
from tiderl.core.policy.rule_list import RulePolicy
from tiderl.offline.contexts import DecisionContexts
from tiderl.offline.learner import Mixture, PolicyLearner
from tiderl.offline.limits import solve_prices, solve_tilt
from tiderl.offline.problem import divide
from tiderl.planning.rule_fitting import fit_conditions, sample_points

# By `is_tabular`. A step costs far more with features, whose refitting noise also hides any further gain.
_MAX_REPLANS = {True: 6, False: 1}
_MAX_SECANT_STEPS = {True: 8, False: 3}
_REPLAN_TOLERANCE = 0.2  # relative to the largest price
_MIN_SLOPE = 0.2  # of a share against its cap, which bounds a secant step
_SHARE_TOLERANCE = 1e-3
_EXCESS_PENALTY = 10  # an excess share counts this many times as much as an unused one
_MAX_PRICED_POINTS = 24_000
_RUNNER_UP_WEIGHT = 1e-6


class _PricedProposal(NamedTuple):
    learner: PolicyLearner[Any]  # as planned under the shadow prices
    policies: Array  # [fold, context, action]
    shadow_prices: Array
    tilt: Array | float  # removes what prices cannot: the uses of an action where no other has support


class CappedMixer:
    """Makes each part of a mixture meet the caps, so that every step between the parts does.

    Args:
        learner: Supplies the parts.
        contexts: The learner's contexts.
        populations: `[population, context]`. The caps hold under each, and under the part's own discounted occupancy.
        caps: `[action]`.
    """

    def __init__(
        self, learner: PolicyLearner[Any], contexts: DecisionContexts, populations: Array, caps: Array
    ) -> None:
        self.learner = learner
        self.contexts = contexts
        self.populations = populations
        self.caps = caps
        self.default = populations[0] @ learner.baseline
        self._proposals: dict[bytes, _PricedProposal] = {}
        self._exploration_tilts: dict[bytes, Array | float] = {}

    def mix_policies(self, mixture: Mixture) -> Array:
        """Return `[fold, context, action]`, as the rows of each context will act on average."""
        policies = self.combine_parts(mixture)
        return self.contexts.apply_masks(policies, self.default) if self.contexts.has_variants else policies

    def combine_parts(self, mixture: Mixture) -> Array:
        """Return `[fold, context, action]`, before the masks that differ within a context."""
        learner, proposal, _, _ = self.get_proposal(mixture)
        return self.limit_mixture(mixture).combine(
            proposal, learner.baseline, learner.exploration_policy, learner.action_mask
        )

    def limit_mixture(self, mixture: Mixture) -> Mixture:
        """Add the prices and tilts that the caps need."""
        proposal = self.get_proposal(mixture)
        key = np.append(mixture.prices, mixture.exploration_tilt).tobytes()
        if mixture.exploration and key not in self._exploration_tilts:
            explorer = self.reweight(proposal.learner.exploration_policy, mixture.exploration_tilt)
            self._exploration_tilts[key] = self._solve_tilt(explorer, self.add_occupancy(proposal.policies), self.caps)
        return mixture._replace(
            prices=mixture.prices + proposal.shadow_prices,
            proposal_tilt=proposal.tilt,
            baseline_tilt=self.baseline_tilt,
            exploration_tilt=mixture.exploration_tilt + self._exploration_tilts.get(key, 0.0),
            default=self.default,
        )

    def get_proposal(self, mixture: Mixture) -> _PricedProposal:
        key = np.asarray(mixture.prices).tobytes()
        if key not in self._proposals:
            self._proposals[key] = self._price_proposal(mixture.prices)
        return self._proposals[key]

    def add_occupancy(self, policies: Array) -> Array:
        """Return `populations`, followed by the normalized discounted occupancy of `policies` if any cap is set."""
        if (self.caps >= 1).all():
            return self.populations
        policies = self.contexts.apply_masks(policies, self.default)
        occupancy = self.learner.compute_occupancy(
            np.broadcast_to(policies, (self._fold_count, *policies.shape[1:]))
        ).clip(0)
        return np.vstack([self.populations, occupancy / occupancy.sum()])

    def compute_shares(self, policies: Array, populations: Array) -> Array:
        """Return `[population, action]` for the mean of `policies[fold, context, action]`."""
        return populations @ self.contexts.apply_masks(policies.mean(axis=0), self.default)

    @cached_property
    def _fold_count(self) -> int:
        return len(self.learner.compute_scores()[0])

    @cached_property
    def baseline_tilt(self) -> Array | float:
        """The log factors that cut the baseline to the caps."""
        populations = self._find_violation(self.reweight(self.learner.baseline, 0.0)[None])
        if populations is None:
            return 0.0

        def cut_baseline(caps: Array) -> tuple[Array | float, Array, Array]:
            tilt = self._solve_tilt(self.learner.baseline, populations, caps)
            return tilt, self.reweight(self.learner.baseline, tilt)[None], np.less(tilt, 0)

        return self._calibrate_caps(cut_baseline)

    def _price_proposal(self, prices: Array | float) -> _PricedProposal:
        learner = copy.copy(self.learner)  # `replan` must not change the proposals for other prices
        policies = self._add_runner_up(learner, learner.propose(prices), prices)
        populations = self._find_violation(policies)
        if populations is None:
            return _PricedProposal(learner, policies, np.zeros(len(self.caps)), 0.0)

        def price_actions(caps: Array) -> tuple[_PricedProposal, Array, Array]:
            proposal = self._solve_proposal(learner, prices, populations, caps)
            return proposal, self.reweight(proposal.policies, proposal.tilt), proposal.shadow_prices > 0

        # The action values depend on the prices that they were planned for. Find the fixed point by the secant method.
        planned_prices = old_prices = old_gaps = np.zeros(len(self.caps))
        proposal = self._calibrate_caps(price_actions)
        for _ in range(_MAX_REPLANS[self.contexts.is_tabular]):
            gaps = proposal.shadow_prices - planned_prices
            if np.abs(gaps).max() <= _REPLAN_TOLERANCE * proposal.shadow_prices.max():
                break
            slopes = np.maximum(divide(old_gaps - gaps, planned_prices - old_prices), 1)
            old_prices, old_gaps, planned_prices = planned_prices, gaps, planned_prices + gaps / slopes
            learner.replan(prices + planned_prices)
            proposal = self._calibrate_caps(price_actions)
        return proposal

    def _find_violation(self, policies: Array) -> Array | None:
        """Return the populations of `policies`, with their occupancy, or None if they meet the caps in all."""
        if (self.caps >= 1).all():
            return None
        populations = self.add_occupancy(policies)
        return None if (self.compute_shares(policies, populations) <= self.caps + 1e-9).all() else populations

    def _calibrate_caps[T](self, solve_part: Callable[[Array], tuple[T, Array, Array]]) -> T:
        """Find the caps under which `solve_part`, which takes the occupancy as fixed, meets `caps` under its own.

        This is the secant method, for each action. `solve_part` returns its result, its policies, and which caps bind.
        """
        caps, old_caps, old_shares = self.caps, np.zeros(len(self.caps)), np.zeros(len(self.caps))
        best_error = np.inf
        for _ in range(_MAX_SECANT_STEPS[self.contexts.is_tabular]):
            result, policies, is_binding = solve_part(caps)
            shares = self.compute_shares(policies, self.add_occupancy(policies)).max(axis=0)
            slopes = divide(shares - old_shares, caps - old_caps)
            is_active = (self.caps < 1) & ((shares > self.caps) | is_binding)
            errors = (shares - self.caps) * is_active
            if (error := np.maximum(-errors, _EXCESS_PENALTY * errors).max()) < best_error:
                best, best_error = result, error
            if error <= _SHARE_TOLERANCE:
                break
            old_caps, old_shares = caps, shares
            caps = np.clip(caps - errors / np.maximum(slopes, _MIN_SLOPE), caps / 4, (1 + caps) / 2)
        return best

    def _solve_proposal(
        self, learner: PolicyLearner[Any], prices: Array | float, populations: Array, caps: Array
    ) -> _PricedProposal:
        scores, temperature = learner.compute_scores()
        contexts = self.contexts
        weights = np.tile(contexts.weigh_variants(populations), len(scores))
        points, counts = sample_points(weights.sum(axis=0), _MAX_PRICED_POINTS)
        weights = weights[:, points] * counts / np.maximum(weights[:, points].sum(axis=0), 1e-300)
        folds, variants = np.divmod(points, len(contexts.variant_contexts))
        point_scores = np.where(
            contexts.variant_masks[variants], scores[folds, contexts.variant_contexts[variants]], -np.inf
        )
        has_action = np.isfinite(point_scores).any(axis=1)
        weights = weights[:, has_action] / weights.sum(axis=1, keepdims=True)
        shadow_prices = solve_prices(point_scores[has_action] - prices, temperature, weights, caps)
        policies = compute_softmax_policy(scores - prices - shadow_prices, self.learner.action_mask, temperature)
        policies = self._add_runner_up(learner, policies, prices + shadow_prices)
        return _PricedProposal(
            learner, policies, shadow_prices, self._solve_tilt(policies.mean(axis=0), populations, caps)
        )

    def _add_runner_up(self, learner: PolicyLearner[Any], policies: Array, prices: Array | float) -> Array:
        """Give each variant's best action a tiny probability, which grows to 1 where the rest is forbidden."""
        contexts = self.contexts
        if not contexts.has_variants:
            return policies
        scores = learner.compute_scores()[0].mean(axis=0)[contexts.variant_contexts] - prices
        scores = np.where(contexts.variant_masks, scores, -np.inf)
        is_masked = (contexts.variant_masks != contexts.action_mask[contexts.variant_contexts]).any(axis=1)
        variants = np.flatnonzero(is_masked & np.isfinite(scores).any(axis=1))
        runners_up = np.zeros(policies.shape[1:])
        runners_up[contexts.variant_contexts[variants], scores[variants].argmax(axis=1)] = _RUNNER_UP_WEIGHT
        return (policies + runners_up) / (1 + runners_up.sum(axis=1, keepdims=True))

    def _solve_tilt(self, policy: Array, populations: Array, caps: Array) -> Array | float:
        if (self.compute_shares(policy[None], populations) <= caps + 1e-6).all():
            return 0.0
        contexts = self.contexts
        weights = contexts.weigh_variants(populations)
        return solve_tilt(policy[contexts.variant_contexts], contexts.variant_masks, self.default, weights, caps)

    def reweight(self, policies: Array, tilt: Array | float) -> Array:
        return reweight_actions(policies, self.learner.action_mask, self.default, tilt)


class RuleMixer:
    """Replaces each fold's proposal by a rule list, and the other parts of a mixture by their means within each rule.

    Args:
        mixer: Supplies the priced action values and the other parts.
        max_rules: The largest number of rules.
    """

    def __init__(self, mixer: CappedMixer, max_rules: int) -> None:
        self._mixer = mixer
        self._frame = mixer.contexts.frame
        self._max_rules = max_rules
        self._populations: dict[bytes, Array] = {}
        self._fold_rules: dict[bytes, list[_FittedRules]] = {}

    def mix_policies(self, mixture: Mixture) -> Array:
        """Return `[fold, context, action]`, with rules that are fitted without each fold."""
        if not (mixture.step or mixture.exploration):  # the risk is judged against the real baseline
            return self._mixer.mix_policies(mixture)
        key = np.asarray(mixture.prices).tobytes()
        if key not in self._fold_rules:
            policies = self._mixer.get_proposal(mixture).policies
            folds = zip(self._compute_scores(mixture), policies, strict=True)
            self._fold_rules[key] = [self._fit_rules(mixture, *fold) for fold in folds]
        policies = np.array([self._mix_table(mixture, rules)[rules.indices] for rules in self._fold_rules[key]])
        return self._mixer.contexts.apply_masks(policies, self._mixer.default)

    def build_policy(self, mixture: Mixture) -> RulePolicy:
        """Fit the rules to deploy to the mean action values of the folds, or to the baseline if `step` is 0."""
        proposal = self._mixer.get_proposal(mixture).policies.mean(axis=0)
        scores = self._compute_scores(mixture).mean(axis=0) if mixture.step else self._mixer.learner.baseline
        rules = self._fit_rules(mixture, scores, proposal)
        if (self._mixer.caps < 1).any():  # allocate again, under the occupancy of the rules themselves
            policies = self._mix_table(mixture, rules)[None, rules.indices]
            rules = self._allocate_caps(rules, scores, self._mixer.add_occupancy(policies))
        return dataclasses.replace(rules.policy, table=self._mix_table(mixture, rules))

    def _get_populations(self, mixture: Mixture) -> Array:
        key = np.asarray(mixture.prices).tobytes()
        if key not in self._populations:
            self._populations[key] = self._mixer.add_occupancy(self._mixer.get_proposal(mixture).policies)
        return self._populations[key]

    def _compute_scores(self, mixture: Mixture) -> Array:
        """Give an action without support the context's worst score, so that a rule may still cover the context."""
        scores = self._mixer.get_proposal(mixture).learner.compute_scores()[0] - mixture.prices
        is_supported = np.isfinite(scores)
        return np.where(is_supported, scores, scores.min(axis=2, keepdims=True, where=is_supported, initial=np.inf))

    def _fit_rules(self, mixture: Mixture, scores: Array, proposal: Array) -> _FittedRules:
        """Partition the contexts under the shadow prices, and then allocate the caps among the rules."""
        mixer = self._mixer
        shadow_prices = mixer.get_proposal(mixture).shadow_prices * bool(mixture.step)
        populations = self._get_populations(mixture)
        weights = populations.mean(axis=0) + 1e-3 / len(scores)
        # The contexts at the margin of a cap need a rule of their own, which a further pseudo-action gives them.
        priced = scores - shadow_prices
        marginal = (priced + priced.max(axis=1, keepdims=True) + shadow_prices * np.minimum(proposal, 1 - proposal)) / 2
        targets = np.hstack([priced, marginal[:, shadow_prices > 0] - 0.01 * shadow_prices[shadow_prices > 0]])
        spaces = mixer.contexts.spaces
        conditions, actions = fit_conditions(self._frame, targets, weights, self._max_rules, spaces)
        policy = RulePolicy(
            spaces if mixer.contexts.is_tabular else dataclasses.replace(spaces, observations=()),
            conditions,
            np.zeros(0),
        )
        indices = policy.match_rules(self._frame)
        shape = (len(actions), len(indices))
        membership = csr_array((np.ones(len(indices)), (indices, np.arange(len(indices)))), shape)
        averaging = (membership * weights / np.maximum(membership @ weights, 1e-300)[:, None]).tocsr()
        return self._allocate_caps(_FittedRules(policy, indices, averaging, np.zeros(0)), scores, populations)

    def _allocate_caps(self, rules: _FittedRules, scores: Array, populations: Array) -> _FittedRules:
        """Give each rule its best action at the prices that meet the caps under `populations[population, context]`."""
        mean_scores = rules.averaging @ scores
        populations = np.array([np.bincount(rules.indices, weights, len(mean_scores)) for weights in populations])
        temperature = 1e-4 * np.ptp(mean_scores, axis=1).max() or 1.0
        mean_scores = np.where(self._mixer.contexts.action_mask.any(axis=0), mean_scores, -np.inf)
        prices = solve_prices(mean_scores, temperature, populations, self._mixer.caps)
        table = compute_softmax_policy(mean_scores - prices, np.array(True), temperature)
        return rules._replace(policy=dataclasses.replace(rules.policy, table=table), populations=populations)

    def _mix_table(self, mixture: Mixture, rules: _FittedRules) -> Array:
        mixer = self._mixer
        limited = mixer.limit_mixture(mixture)
        baseline = rules.averaging @ mixer.reweight(mixer.learner.baseline, limited.baseline_tilt)
        explorer = rules.averaging @ mixer.reweight(
            mixer.get_proposal(mixture).learner.exploration_policy, limited.exploration_tilt
        )
        table = Mixture(mixture.step, mixture.exploration).combine(
            rules.policy.table, baseline, explorer, np.array(True)
        )
        action_mask = np.broadcast_to(mixer.contexts.action_mask.any(axis=0), table.shape)
        tilt = solve_tilt(table, action_mask, mixer.default, rules.populations, mixer.caps)
        return reweight_actions(table, action_mask, mixer.default, tilt)


class _FittedRules(NamedTuple):
    policy: RulePolicy  # with the proposal's probabilities
    indices: Array  # [context]: the rule that applies
    averaging: csr_array  # [rule, context]: takes the weighted mean within each rule
    populations: Array  # [population, rule]
