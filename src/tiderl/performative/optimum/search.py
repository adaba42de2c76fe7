"""Multistart local search, which spends the calls to `respond` on the most promising starts."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from tiderl._base.arrays import Array
from tiderl._base.errors import ConvergenceError
from tiderl._base.progress import Progress, ignore_progress
from tiderl.core.policy.distributions import compute_greedy_policy, normalize_weights
from tiderl.performative.optimum.ascent import AscentResult, PolicyGradient, maximize_objective
from tiderl.performative.optimum.bundle import run_bundle_method
from tiderl.performative.optimum.jacobian import JacobianEstimator, LinearizedObjective, sample_weights
from tiderl.performative.optimum.objective import EvaluatedPolicy, PerformativeObjective

_COARSE_PRECISION = 1e-4  # Precisions are relative to a result's scale.
_FINE_PRECISION = 1e-7
_AGREEMENT_TOLERANCE = 1e-3
_MERGE_DISTANCE = 0.2  # In the maximum norm of the probabilities.
_RANDOM_STARTS = (14, 25, 60)  # At effort 1: the minimum, the maximum without improvement, the maximum.
_REQUIRED_AGREEMENTS = 14
_NEIGHBOR_STARTS = 2
_MAX_WORK = 1e8  # Calls times the size of the model, at effort 1.
_MAX_CALLS = 6000


@dataclass
class LocalRun:
    result: AscentResult[EvaluatedPolicy]
    last_gain: float = math.inf  # Of the last ascent with a Jacobian estimated at its own result.
    unexplained: float = 0.0


class MultistartSearch:
    """Every start first ascends with the latest Jacobian. Those that may still become the best then get their own."""

    def __init__(
        self,
        objective: PerformativeObjective,
        random: np.random.Generator,
        effort: float,
        progress: Progress = ignore_progress,
    ) -> None:
        self.objective = objective
        self.random = random
        self.effort = effort
        self.progress = progress
        self.first_call = objective.calls
        self.budget = effort * min(_MAX_CALLS, _MAX_WORK / objective.vectorizer.size) * (objective.rounds or 1) ** 0.5
        self.runs: list[LocalRun] = []
        self._estimator = JacobianEstimator(objective, random)
        self._linearized: LinearizedObjective | None = None

    @property
    def best(self) -> LocalRun:
        return max(self.runs, key=lambda run: run.result.point.value)

    @property
    def agreeing_count(self) -> int:
        """The number of runs that reached the best value."""
        return sum(_has_equal_value(run.result, self.best.result) for run in self.runs)

    def run_search(self, policies: list[Array]) -> LocalRun:
        """Ascend from `policies[i][cell, action]`, from random policies and from neighbours. Return the best run."""
        points = sorted((self.objective.evaluate_policy(policy) for policy in policies), key=lambda point: -point.value)
        if points[0].value == -math.inf:
            raise ConvergenceError("the world does not converge under any of the policies that the search starts from.")
        for point in points:
            self._add_start(point, 0.3)
        self._refine_candidates(0.35)
        self._add_random_starts(0.45)
        self._refine_candidates(0.6)
        while self._search_neighbors():
            pass
        best = self.best
        self._refine_best(best)
        return best

    def _add_random_starts(self, budget_fraction: float) -> None:
        """Add random starts until the local optima are few, or the best is often reached or has long been unchanged."""
        min_count, max_stalled, max_count = (math.ceil(self.effort * count) for count in _RANDOM_STARTS)
        stalled = 0
        for count in range(max_count):
            is_saturated = (
                len(self.runs) >= 6 * self._count_local_optima()
                or self.agreeing_count >= _REQUIRED_AGREEMENTS * self.effort
            )
            if self._is_over_budget(budget_fraction) or (count >= min_count and is_saturated) or stalled >= max_stalled:
                return
            best = self.best.result
            policy = sample_policy(self.random, self.objective.allowed, deterministic=count % 2 == 1)
            with self._relax_tolerance(_COARSE_PRECISION):
                point = self.objective.evaluate_policy(policy, best.point)
            self._add_start(point, budget_fraction)
            stalled = stalled + 1 if _has_equal_value(best, self.best.result) else 0

    def _is_over_budget(self, budget_fraction: float) -> bool:
        used = (self.objective.calls - self.first_call) / self.budget
        self.progress(min(used, 1.0))
        return used > budget_fraction

    def _count_local_optima(self) -> int:
        results = sorted((run.result for run in self.runs), key=lambda result: result.point.value)
        return 1 + sum(not _has_equal_value(low, high) for low, high in pairwise(results))

    def _add_start(self, point: EvaluatedPolicy, budget_fraction: float) -> None:
        if point.value == -math.inf or (self.runs and self._is_over_budget(budget_fraction)):
            return
        if self._linearized is None:
            self._linearized = self._estimator.estimate_jacobian(point)
        result = self._run_ascent(
            point, _COARSE_PRECISION, budget_fraction, until=lambda point: self._find_nearby_result(point) is not None
        )
        self.runs.append(LocalRun(self._find_nearby_result(result.point) or result))

    def _find_nearby_result(self, point: EvaluatedPolicy) -> AscentResult[EvaluatedPolicy] | None:
        """Return a known local optimum so close to `point` that the ascent would end there, if there is one."""
        for run in self.runs:
            known = run.result.point
            if known.value >= point.value and np.abs(known.policy - point.policy).max() <= _MERGE_DISTANCE:
                return run.result
        return None

    def _relax_tolerance(self, precision: float) -> AbstractContextManager[None]:
        if not self.runs:
            return nullcontext()
        best = self.best.result
        return self.objective.relax_tolerance(precision, best.scale, best.point.value)

    def _run_ascent(
        self,
        point: EvaluatedPolicy,
        precision: float,
        budget_fraction: float,
        until: Callable[[EvaluatedPolicy], bool] = lambda _: False,
    ) -> AscentResult[EvaluatedPolicy]:
        assert self._linearized is not None
        with self._relax_tolerance(precision):
            return maximize_objective(
                self._linearized,
                point,
                precision,
                stop=lambda point: until(point) or self._is_over_budget(budget_fraction + 0.15),
            )

    def _reestimate_jacobian(self, run: LocalRun, precision: float, budget_fraction: float) -> None:
        previous = self.objective.evaluate_policy(run.result.point.policy, run.result.point)  # At full accuracy.
        self._linearized = self._estimator.estimate_jacobian(previous)
        run.result = self._run_ascent(previous, precision, budget_fraction)
        run.last_gain = run.result.point.value - previous.value
        run.unexplained = self._linearized.unexplained

    def _refine_candidates(self, budget_fraction: float) -> None:
        """Refine runs from the best down. Drop those that trail by much more than a new Jacobian has ever gained."""
        max_gain = 0.0
        while not self._is_over_budget(budget_fraction):
            best = self.best.result
            converged = [run.result for run in self.runs if run.last_gain <= _COARSE_PRECISION * run.result.scale]
            candidates = [
                run
                for run in self.runs
                if not any(_has_equal_value(run.result, result) for result in converged)
                and best.point.value - run.result.point.value <= 3 * min(run.last_gain, max_gain + 0.01 * best.scale)
            ]
            if not candidates:
                return
            run = max(candidates, key=lambda run: run.result.point.value)
            duplicates = [other for other in candidates if _has_equal_value(other.result, run.result)]
            self._reestimate_jacobian(run, _COARSE_PRECISION, budget_fraction)
            for other in duplicates:
                other.result = run.result
                other.last_gain = run.last_gain
            max_gain = max(max_gain, run.last_gain)

    def _search_neighbors(self) -> bool:
        """Ascend from the best policies that differ by a deterministic action in one cell. Return whether that gained.

        With positive feedback in the world, a direction of descent can lead to a higher optimum.
        """
        best = self.best.result
        point = best.point
        trials = []
        for cell, action in np.argwhere(self.objective.allowed & (point.policy < 1 - _MERGE_DISTANCE)).tolist():
            if self._is_over_budget(0.7):
                break
            policy = point.policy.copy()
            policy[cell] = np.arange(policy.shape[1]) == action
            with self._relax_tolerance(_COARSE_PRECISION):
                trials.append(self.objective.evaluate_policy(policy, point))
        for trial in sorted(trials, key=lambda trial: -trial.value)[:_NEIGHBOR_STARTS]:
            self._add_start(trial, 0.8)
        self._refine_candidates(0.7)
        return self.best.result.point.value > point.value + _AGREEMENT_TOLERANCE * best.scale

    def _refine_best(self, best: LocalRun) -> None:
        for _ in range(3):
            self._reestimate_jacobian(best, _FINE_PRECISION, 1.0)
            if best.last_gain <= 10 * _FINE_PRECISION * best.result.scale or self._is_over_budget(1.0):
                break
        if best.result.gain_left > _COARSE_PRECISION * best.result.scale and not self._is_over_budget(1.0):
            best.result = run_bundle_method(
                self.objective,
                best.result,
                self._estimate_gradient,
                _COARSE_PRECISION,
                lambda: self._is_over_budget(1.0),
            )

    def _estimate_gradient(self, point: EvaluatedPolicy) -> PolicyGradient:
        return self._estimator.estimate_jacobian(point).compute_gradient(point)


def _has_equal_value(first: AscentResult[EvaluatedPolicy], second: AscentResult[EvaluatedPolicy]) -> bool:
    return abs(first.point.value - second.point.value) <= _AGREEMENT_TOLERANCE * min(first.scale, second.scale)


def sample_policy(random: np.random.Generator, allowed: Array, deterministic: bool) -> Array:
    """Sample a policy `[cell, action]` over the allowed actions."""
    weights = sample_weights(random, allowed.shape)
    return (
        compute_greedy_policy(np.where(allowed, weights, -np.inf), allowed)
        if deterministic
        else normalize_weights(weights, allowed)
    )


def list_simple_policies(allowed: Array) -> list[Array]:
    """Return the uniform policy, then each constant action, which is uniform where that action is not allowed."""
    return [normalize_weights(weights * allowed, allowed) for weights in (1.0, *np.eye(allowed.shape[-1]))]
