"""Move from the baseline towards a learner's proposal, as far as `risk` allows."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tiderl._base.arrays import Array
from tiderl.offline.decision import Advice, choose_advice, compute_start_share
from tiderl.offline.estimates import ScalarEstimate
from tiderl.offline.evaluation import DoublyRobustEvaluator, PolicyEstimate
from tiderl.offline.forecast import Forecaster, PolicyForecast
from tiderl.offline.hyperparameters import Hyperparameters
from tiderl.offline.learner import BayesianLearner, Mixture, PolicyLearner
from tiderl.offline.risk import FRACTIONS, RiskRule, ScoredMixture

_PROBE_TILT = 12.0  # a log weight that gives one action all of the exploration

type MixtureScorer = Callable[[Mixture], ScoredMixture]


class Improvement(NamedTuple):
    """The policy to deploy, as a mixture for the learner, and the evidence for it."""

    mixture: Mixture
    estimate: PolicyEstimate
    forecast: PolicyForecast
    forecaster: Forecaster
    advice: Advice
    explored_share: float  # of the decisions, which exploration changes
    start_share: float | None  # of the traffic, where there is only one deployment
    is_baseline_uncertain: bool  # whether the error of the estimated baseline alone exceeds `risk`
    anchor: PolicyEstimate  # of the mixture without a step or exploration: the baseline, within the user's limits

    def with_advice(self, advice: Advice) -> Improvement:
        """Replace the advice. With "keep", the policy becomes the anchor."""
        if advice != "keep":
            return self._replace(advice=advice)
        return self._replace(
            mixture=self.mixture._replace(step=0.0, exploration=0.0),
            estimate=self.anchor,
            forecast=self.forecaster.forecast_policy(self.anchor),
            advice=advice,
            explored_share=0.0,
            start_share=None,
        )


class _Step(NamedTuple):
    proposed: ScoredMixture  # with a step of 1
    size: float
    gain: float  # over the anchor
    loss: float
    anchor_loss: float


def improve_policy(
    learner: PolicyLearner[Any],
    evaluator: DoublyRobustEvaluator,
    risk: float,
    exploration: float,
    *,
    probe: bool = False,
    mix_policies: Callable[[Mixture], Array] | None = None,
) -> Improvement:
    """Propose, score, choose the step and the exploration, and decide.

    Args:
        learner: Proposes the policy.
        evaluator: Scores it on held-out episodes.
        risk: The tolerated loss, as a fraction of the baseline's value.
        exploration: The largest fraction of the traffic to spend on actions that might still be best.
        probe: Whether to spend the exploration on one action at a time, to reveal a response.
        mix_policies: Returns a mixture's policies `[fold, context, action]`, in place of `Mixture.combine`.
    """
    problem = evaluator.problem
    settings = problem.hyperparameters
    score_mixture = partial(_score_mixture, learner, evaluator, mix_policies)

    proposals = [score_mixture(Mixture())]
    forecaster = Forecaster(evaluator, proposals[0].estimate)
    if np.any(prices := forecaster.compute_prices()):
        proposals.append(score_mixture(Mixture(prices=prices)))
    anchor = score_mixture(Mixture(step=0.0))

    rule = RiskRule(evaluator, forecaster, risk, probe)
    limit = rule.loss_limit * (1 - settings.exploration_reserve * bool(exploration))
    steps = [_choose_step(rule, anchor, each, limit, 1e-9 * evaluator.scale) for each in proposals]
    step = max(steps, key=lambda each: each.gain)
    exploiting = {0.0: anchor, 1.0: step.proposed}.get(step.size)
    chosen = exploiting = exploiting or score_mixture(step.proposed.mixture._replace(step=step.size))

    if exploration:
        mixture = chosen.mixture._replace(exploration=exploration)
        max_cost = settings.exploration_cost * (step.gain + step.proposed.estimate.lift.standard_error)
        if probe:
            actions = np.arange(learner.baseline.shape[1])
            is_probed = actions == problem.deployment_count // settings.probe_duration % len(actions)
            mixture = mixture._replace(exploration_tilt=_PROBE_TILT * is_probed)
            max_cost += settings.exploration_reserve * rule.budget
        chosen = _choose_exploration(rule, score_mixture, chosen, mixture, max_cost, settings)

    # Once an estimate of the baseline has been deployed, keeping the baseline no longer avoids its error.
    is_baseline_uncertain = bool(min(step.anchor_loss, step.loss) > rule.loss_limit and problem.is_baseline_row.all())
    forecast = forecaster.forecast_policy(chosen.estimate)
    advice = choose_advice(
        forecast,
        has_change=chosen is not anchor and chosen.estimate is not evaluator.baseline,
        is_within_risk=not is_baseline_uncertain,
        look_count=problem.deployment_count,
        settings=settings,
    )
    return Improvement(
        mixture=chosen.mixture,
        estimate=chosen.estimate,
        forecast=forecast,
        forecaster=forecaster,
        advice=advice,
        explored_share=0.0
        if chosen is exploiting
        else evaluator.measure_distance(chosen.estimate, exploiting.estimate),
        start_share=compute_start_share(forecast, rule.budget, settings) if problem.deployment_count < 2 else None,
        is_baseline_uncertain=is_baseline_uncertain,
        anchor=anchor.estimate,
    ).with_advice(advice)


def _score_mixture(
    learner: PolicyLearner[Any],
    evaluator: DoublyRobustEvaluator,
    mix_policies: Callable[[Mixture], Array] | None,
    mixture: Mixture,
) -> ScoredMixture:
    """Evaluate a mixture. A Bayesian learner's in-sample estimate, discounted for its choice, gives a wide prior."""
    policies = mix_policies(mixture) if mix_policies else _combine_parts(learner, mixture)
    if np.abs(policies - learner.baseline).max() < 1e-9:
        return ScoredMixture(mixture, evaluator.baseline, evaluator.baseline.lift)
    if not isinstance(learner, BayesianLearner):
        estimate = evaluator.evaluate_policy(policies)
        return ScoredMixture(mixture, estimate, estimate.lift)
    settings = evaluator.problem.hyperparameters
    in_sample = learner.estimate_in_sample_lift(policies)
    discount = settings.selection_discount * in_sample.standard_error
    prior = ScalarEstimate(
        math.copysign(max(abs(in_sample.mean) - discount, 0), in_sample.mean),
        math.hypot(settings.prior_width * in_sample.mean, discount),
    )
    estimate = evaluator.evaluate_policy(policies, prior.mean)
    posterior = estimate.lift if estimate.violates_markov else prior.combine_evidence(estimate.lift)
    return ScoredMixture(mixture, estimate, posterior)


def _combine_parts(learner: PolicyLearner[Any], mixture: Mixture) -> Array:
    proposal = learner.propose(mixture.prices)
    return mixture.combine(proposal, learner.baseline, learner.exploration_policy, learner.action_mask)


def _choose_step(
    rule: RiskRule, anchor: ScoredMixture, proposed: ScoredMixture, limit: float, min_gain: float
) -> _Step:
    """Maximize the lasting lift within `limit`. If the anchor alone exceeds that, a step must not add to its loss."""
    lifts, losses = rule.predict_mixtures(anchor, proposed)
    gains = (lifts - lifts[0]) * (losses <= max(limit, losses[0]))
    index = np.argmax(gains * (gains > min_gain))
    return _Step(proposed, *map(float, (FRACTIONS[index], gains[index], losses[index], losses[0])))


def _choose_exploration(
    rule: RiskRule,
    score_mixture: MixtureScorer,
    exploiting: ScoredMixture,
    mixture: Mixture,
    max_cost: float,
    settings: Hyperparameters,
) -> ScoredMixture:
    """Scale the exploration of `mixture` down until it is within the risk, and its fitted cost within `max_cost`."""
    exploring = score_mixture(mixture)
    costs = FRACTIONS * (exploiting.estimate.model_lift - exploring.estimate.model_lift)
    losses = rule.predict_mixtures(exploiting, exploring)[1]
    limit = max(rule.loss_limit, losses[0] + settings.exploration_reserve * rule.loss_limit)
    fraction = float(np.max(FRACTIONS * ((costs <= max_cost) & (losses <= limit))))
    smaller = mixture._replace(exploration=fraction * mixture.exploration)
    return {0.0: exploiting, 1.0: exploring}.get(fraction) or score_mixture(smaller)
