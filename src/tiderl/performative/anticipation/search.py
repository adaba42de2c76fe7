"""The search of solver "anticipating" in a simulation: vary the policy, fit a surrogate, and ascend it.

A run first samples policies globally, then deploys the surrogate's local optima that might be the best, and last
varies the incumbent less and less.
"""

from collections import deque

import numpy as np

from tiderl._base.arrays import Array
from tiderl._linalg.bellman import Mdp
from tiderl.core.exact import mdp
from tiderl.core.model.table import OutcomeTable
from tiderl.core.policy.distributions import normalize_weights
from tiderl.performative.anticipation.buckets import RoundBuckets, require_fit_size
from tiderl.performative.anticipation.effects import ResponsePosterior
from tiderl.performative.anticipation.gaussian_process import ResponseSurface
from tiderl.performative.anticipation.residuals import DeployedRound, ResidualHistory, build_pooled_mdp
from tiderl.performative.anticipation.surrogate import SurrogateObjective, SurrogatePoint
from tiderl.performative.optimum.ascent import compute_value_scale, maximize_objective, project_onto_simplex
from tiderl.performative.optimum.search import list_simple_policies, sample_policy
from tiderl.performative.quadratic.problem import build_problem

_MAX_FITTED_ROUNDS = 300  # the most deployments that are fitted
_FIT_COUNT = 25  # in a run, or in a window
_GLOBAL_PHASE_END = 0.2  # the share of the run, or of the window, until which policies are sampled globally
_CANDIDATE_PHASE_END = 0.65  # until which several local optima are visited
_AVERAGING_START = 0.8  # after which steps are shorter, to average out the noise of the fits
_VARIATION_END = 0.98  # and after which nothing is varied
_VARIATION_STDS = (
    0.7,
    0.2,
    0.2,
    0.04,
)  # of the variation in a probability: in the global phase, after it, after the candidates, at the end
_SHARED_VARIATION = (
    0.8  # the part of the variation that all states share, which is what moves the shares of the actions
)
_VARIATION_DURATION = 0.7  # lags, for which a variation stays deployed
_RANDOM_STARTS = 10
_UPPER_BOUND_Z = 2.0  # standard errors, by which an optimum may yet prove higher
_MIN_CANDIDATE_DISTANCE = 0.1  # the least share of the decisions in which two local optima differ
_LATE_STEP = 0.6  # of the way to the fitted optimum
_CONVERGENCE_GAIN = 0.02  # a gain, relative to how much the rewards vary
_MIN_PROBABILITY = 0.02  # what is left of an action that the optimum does not take is dropped below this


class SurrogateSearch:
    """`incumbent[s, a]` is the best policy so far. Each round deploys a variation of it, or of a candidate."""

    def __init__(
        self, allowed: Array, discount: float, rounds: int, is_hidden: bool, random: np.random.Generator
    ) -> None:
        require_fit_size(min(rounds, _MAX_FITTED_ROUNDS), *allowed.shape)
        self.allowed = allowed
        self.discount = discount
        self.rounds = rounds
        self.is_hidden = is_hidden
        self.random = random
        self.incumbent = normalize_weights(np.ones(allowed.shape), allowed)
        self.occupancy = np.zeros(allowed.shape)  # the incumbent's occupancy
        self.effects: ResponsePosterior | None = None
        self.is_converged = False  # whether the end of the run has gained next to nothing, by the latest fit
        self._deployments: deque[tuple[Array, OutcomeTable]] = deque(maxlen=_MAX_FITTED_ROUNDS)
        self._fit_every = 2 * max(1, round(min(rounds, _MAX_FITTED_ROUNDS) / (2 * _FIT_COUNT)))
        self._next_fit = max(2, _GLOBAL_PHASE_END * min(rounds, _MAX_FITTED_ROUNDS))
        self._round_count = 0
        self._values = np.zeros(len(allowed))
        self._previous_incumbent = self.incumbent
        self._candidates: list[Array] = []  # local optima that are still to be visited
        self._variation = self.incumbent
        self._variation_end = 0

    def add_rounds(self, policy: Array, counts: list[OutcomeTable], pooled: OutcomeTable, start: Array) -> None:
        """Take the counts of each round since `policy` was deployed, and the weighted sum of all rounds."""
        view, covered = build_pooled_mdp(pooled, self.allowed.shape[1], self.discount)
        self._deployments.extend((policy, each) for each in counts)
        self._round_count += len(counts)
        self._mask_penalized_actions(view, covered, start)
        if self._round_count >= self._next_fit:
            self._next_fit = self._round_count + self._fit_every
            known = covered & self.allowed
            self._refit_and_ascend(view, start, np.where(known.any(axis=1, keepdims=True), known, self.allowed))
        self.occupancy = mdp.compute_policy_occupancy(view, self.incumbent, start)

    def choose_next_policy(self, duration: int) -> Array:
        """To deploy for so many rounds. A variation is held long enough for the world to follow it."""
        if self._round_count + duration > _VARIATION_END * self.rounds:
            return self.incumbent
        if self._round_count >= self._variation_end:
            rate = self.effects.rate if self.effects else 0.5
            self._variation_end = self._round_count + 2 * min(max(round(_VARIATION_DURATION / rate / 2), 1), 3)
            center = self._candidates.pop(0) if self._candidates else self.incumbent
            spread = (
                np.interp(self._round_count / self.rounds, (0, _CANDIDATE_PHASE_END, 1), _VARIATION_STDS[1:])
                if self.effects
                else _VARIATION_STDS[0]
            )
            common = _SHARED_VARIATION * self.random.normal(size=self.allowed.shape[1])
            self._variation = center + spread * (self.random.normal(size=self.allowed.shape) + common)
        return project_onto_simplex(self._variation, self.allowed)

    def _mask_penalized_actions(self, view: Mdp, covered: Array, start: Array) -> None:
        """Stop trying an action once its penalty has proved huge."""
        problem = build_problem(view, start, 0.0, None, self.discount)
        if problem.is_shaped:
            left = self.allowed & ~(covered & (problem.model.reward == -np.inf))
            self.allowed = np.where(left.any(axis=1, keepdims=True), left, self.allowed)
            self.incumbent = normalize_weights(self.incumbent, self.allowed)

    def _refit_and_ascend(self, view: Mdp, start: Array, allowed: Array) -> None:
        self.incumbent = normalize_weights(self.incumbent, allowed)
        if self.effects is None:
            mdp.compute_policy_value(view, self.incumbent, start, self._values)
        seen = [
            DeployedRound(policy, mdp.compute_policy_occupancy(view, policy, start), counts)
            for policy, counts in self._deployments
        ]
        record = ResidualHistory.from_rounds(seen, view, self._values, self.discount)
        self.effects = ResponsePosterior(RoundBuckets(record, is_hidden=self.is_hidden), self.effects)
        surface = ResponseSurface(self.effects.best, record.residuals, aliased=self.is_hidden)
        world = SurrogateObjective(view, start, allowed, surface, self.discount)
        starts = [self.incumbent]
        if self._round_count <= _CANDIDATE_PHASE_END * self.rounds + self._fit_every:
            starts += list_simple_policies(allowed)
            starts += [sample_policy(self.random, allowed, deterministic=True) for _ in range(_RANDOM_STARTS)]
        optima = [maximize_objective(world, world.predict_point(policy), 1e-4, steps=10).point for policy in starts]
        if self._round_count < _CANDIDATE_PHASE_END * self.rounds:
            best = max(optima, key=lambda optimum: optimum.value)
            self._candidates = self._select_candidates([*optima, *map(world.predict_point, starts[1:])], best)
        else:  # an optimum that disappoints could no longer be left
            best = max(optima, key=lambda optimum: optimum.value - self._compute_difference_error(optimum, optima[0]))
            self._candidates = []
        self._values = np.clip(world.compute_state_values(best), *self._compute_value_bounds())
        if self._round_count <= _AVERAGING_START * self.rounds:
            self.incumbent = best.policy
            self._previous_incumbent = best.policy
            return
        incumbent = self.incumbent + _LATE_STEP * (best.policy - self.incumbent)
        self.incumbent = normalize_weights(incumbent, allowed & ((best.policy > 0) | (incumbent > _MIN_PROBABILITY)))
        gain = best.value - world.predict_point(self._previous_incumbent).value
        self.is_converged = gain <= _CONVERGENCE_GAIN * compute_value_scale(best.occupancy, best.rewards, self.discount)

    def _compute_value_bounds(self) -> tuple[float, float]:
        """Of any value. An optimum far from the data may promise more, which would then inflate the next residuals."""
        rewards = np.concatenate([[0.0], *(counts.reward[counts.weight > 0] for _, counts in self._deployments)])
        return rewards.min() / (1 - self.discount), rewards.max() / (1 - self.discount)

    def _compute_difference_error(self, point: SurrogatePoint, other: SurrogatePoint) -> float:
        """Return the standard error of the difference in their values."""
        assert self.effects is not None
        return (
            0.0 if point is other else self.effects.best.compute_variance([point.to_term(), other.to_term(-1)]) ** 0.5
        )

    def _select_candidates(self, points: list[SurrogatePoint], best: SurrogatePoint) -> list[Array]:
        """Return the policies that may prove better than the best one, the most promising first, and no two alike."""
        distinct = [best]
        for point in sorted(points, key=lambda point: -point.value):
            if all(other.measure_change(point.policy - other.policy) > _MIN_CANDIDATE_DISTANCE for other in distinct):
                distinct.append(point)
        upper_bounds = [
            point.value + _UPPER_BOUND_Z * self._compute_difference_error(point, best) for point in distinct
        ]
        return [distinct[index].policy for index in np.argsort(upper_bounds)[::-1] if upper_bounds[index] >= best.value]
