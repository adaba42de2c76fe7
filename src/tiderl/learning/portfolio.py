"""Learn a policy and its memory by a portfolio: rounds of fitting and planning, and natural policy gradient.

Fresh episodes select among the candidates. The steps of all of them also go into the fit.
"""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tiderl._base.arrays import Array
from tiderl._base.errors import InputError
from tiderl._base.progress import Progress
from tiderl._jit.random_streams import create_generator
from tiderl.core.model.criterion import Criterion
from tiderl.core.policy.memory import Memory, UnconstrainedEnvironment
from tiderl.core.policy.policy import Policy
from tiderl.learning.action_masks import ActionMaskTracker
from tiderl.learning.candidates import CandidatePolicy, compute_episode_returns, rank_candidates
from tiderl.learning.episode_buffer import EpisodeBuffer
from tiderl.learning.exploration import (
    add_random_actions,
    build_goal_controller,
    build_novelty_policy,
    find_resume_cells,
)
from tiderl.learning.gradient import SampledGradientRun, StepCounter, run_annealed_restarts, run_successive_halving
from tiderl.learning.model_based import ModelBasedLearner, Planner
from tiderl.learning.task_interface import (
    TaskInterface,
    choose_training_discount,
    order_by_agent_state,
    order_by_observation,
)
from tiderl.simulation.controller import Controller
from tiderl.simulation.controller_trace import ControllerStepSampler, ControllerTrace, TruncationRule
from tiderl.simulation.trace import Trace

_ROUND_COUNT = 4
_PILOT_ROUND_FRACTION = 0.15  # of a full round
_PILOT_EFFORT_FRACTION = 0.004  # of the planner's, for a first attempt that a tiny model finishes without compiling
# Fractions of the steps. The remainder goes to policy gradient.
_EXPLORATION_FRACTION = 0.14  # per round
_EVALUATION_FRACTION = 0.025  # per new candidate
_SELECTION_FRACTION = 0.14  # for the final comparison
_MAX_EXPLORATION_STEPS = 500_000  # per round. More would cost memory and time, and improve the fit little.
_EXPLORATION_BATCHES = 6  # per round, for the exploration policies that depend on the counts
_MAX_GOAL_TABLE_SIZE = 10_000  # observations × actions. Above it, planning for goals takes longer than sampling.
_MIN_STEPS_PER_PARAMETER = 50  # for policy gradient to be tried on a class
_STEPS_PER_RESTART = 2_500_000  # at least, with entropy annealing
_MAX_RESTARTS = 8


class PolicyClass(NamedTuple):
    """A class of policies for the gradient learner."""

    name: str
    memory: Memory
    period: int = 1
    nodes: int = 1


class PortfolioResult(NamedTuple):
    """The candidates from best to worst, and after each round the steps used and the best mean return."""

    candidates: list[CandidatePolicy]
    curve: list[tuple[int, float]]


def run_portfolio(
    task: TaskInterface,
    steps: int,
    classes: list[PolicyClass],
    planner: Planner,
    seed: int,
    progress: Progress,
    is_optimal: Callable[[Policy], bool] | None = None,
) -> PortfolioResult:
    """Divide `steps` between model-based learning and policy gradient on the `classes`.

    With `is_optimal`, a short pilot round comes first, and learning stops at the first plan that it accepts.
    """
    counter = StepCounter(steps, progress)
    collector = _DataCollector(task, counter, create_generator(seed, 6))
    learner = ModelBasedLearner(task.spaces, task.criterion, collector.discount, planner, seed, None)
    capped_steps = min(steps, _MAX_EXPLORATION_STEPS / _EXPLORATION_FRACTION)
    exploration_steps = int(_EXPLORATION_FRACTION * capped_steps)
    evaluation_steps = int(_EVALUATION_FRACTION * capped_steps)
    fit_work = _compute_fit_work(steps) / _ROUND_COUNT
    plans: list[CandidatePolicy] = []  # the newest first
    gradient_results: list[CandidatePolicy] = []
    curve: list[tuple[int, float]] = []
    for round_number in range(0 if is_optimal else 1, _ROUND_COUNT + 1):
        size = 1 if round_number else _PILOT_ROUND_FRACTION
        collector.explore_task(int(size * exploration_steps), [plans[0], rank_candidates(plans)[0]] if plans else [])
        if round_number == _ROUND_COUNT // 2:
            later_rounds = (_ROUND_COUNT - round_number) * (exploration_steps + evaluation_steps)
            reserved = later_rounds + 2 * evaluation_steps + int(_SELECTION_FRACTION * capped_steps)
            gradient_results = collector.train_gradient_candidates(classes, counter.remaining - reserved)
            collector.evaluate_candidates(gradient_results, evaluation_steps)
        learner.fit_model(collector.buffer, size * fit_work, 2 if round_number in (1, _ROUND_COUNT) else 1)
        for effort_fraction in (1.0,) if round_number else (_PILOT_EFFORT_FRACTION, 1.0):
            plan = learner.compute_plan(collector.action_mask, effort_fraction)
            if is_finished := is_optimal is not None and is_optimal(plan.policy):
                break
        plan.name += f", round {round_number}"
        plans.insert(0, plan)
        collector.evaluate_candidates([plan], int(size * evaluation_steps))
        if is_finished:
            return PortfolioResult(plans + gradient_results, [*curve, (counter.used, plan.mean_return)])
        curve.append((counter.used, rank_candidates(plans + gradient_results)[0].mean_return))
    for stages_left in (2, 1):
        rivals = sorted(plans[1:] + gradient_results, key=lambda candidate: -candidate.mean_return)[:stages_left]
        collector.evaluate_candidates([plans[0], *rivals], counter.remaining // stages_left, store=False)
    candidates = rank_candidates(plans + gradient_results)
    return PortfolioResult(candidates, [*curve, (counter.used, candidates[0].mean_return)])


def _compute_fit_work(steps: int) -> float:
    """Return the work of all fits: 4.6 s for 100,000 steps, 9 s for a million and 78 s for 20 million."""
    return 4e9 * min(steps / 1e5, 1) ** 0.7 + 5e9 * (min(steps, 1e8) / 1e6) ** 0.9


def list_default_classes(task: TaskInterface, steps: int) -> list[PolicyClass]:
    """Return short periods, a few nodes and short windows, as far as `steps` suffices for their parameters."""
    environment = UnconstrainedEnvironment(task.spaces)
    latest = Memory.latest(environment)
    observation_count = len(latest.labels)
    max_parameters = min(steps / _MIN_STEPS_PER_PARAMETER, 1e6 / observation_count)
    max_factor = max_parameters / (observation_count * len(task.spaces.actions))
    classes = [PolicyClass("period 1", latest)]
    classes += [PolicyClass(f"period {period}", latest, period) for period in (2, 3) if period <= max_factor]
    classes += [PolicyClass(f"{nodes} nodes", latest, 1, nodes) for nodes in (2, 3) if nodes**2 <= max_factor]
    if observation_count <= max_factor:
        classes.append(PolicyClass("window 2", Memory.window(environment, 2)))
    if steps > _MAX_EXPLORATION_STEPS / _EXPLORATION_FRACTION and len(task.spaces.actions) <= max_factor:
        classes.append(PolicyClass("window 1 with actions", Memory.window(environment, 1, actions=True)))
    return classes


class _DataCollector:
    """All sampling goes through this class, so that every step is counted and can be stored for the fit."""

    def __init__(self, task: TaskInterface, counter: StepCounter, random: np.random.Generator) -> None:
        self.buffer = EpisodeBuffer(task.spaces)
        self._task = task
        self._counter = counter
        self._random = random
        self._action_count = len(task.spaces.actions)
        self._latest = Memory.latest(task)
        self._declared_mask = order_by_observation(task.compute_action_mask(self._latest, 1)[0], task.spaces)
        self._mask_tracker = ActionMaskTracker(*self._declared_mask.shape)
        self._resume_cells: dict[CandidatePolicy, Array] = {}
        self.discount, pilot_steps = choose_training_discount(task, counter.budget // 50)
        counter.add_steps(pilot_steps)

    @property
    def action_mask(self) -> Array:
        """`[observation, action]`."""
        return self._declared_mask & self._mask_tracker.always_allowed

    @property
    def _is_absorbing(self) -> Array:
        return self.buffer.find_absorbing_observations(self.action_mask)

    def explore_task(self, steps: int, plans: list[CandidatePolicy]) -> None:
        """Divide `steps` among random actions, the novelty policy, goal sequences, and perturbations of the `plans`."""
        steps_each = steps // (3 + len(plans))
        uniform = Controller.from_memory(self._latest, 1)
        cells = uniform.successor[1]
        for repeat_probability in (0.0, 0.8):
            controller = add_random_actions(uniform, cells, self._action_count, 1, 0, repeat_probability)
            self._store_episodes(controller, steps_each // 2)
        use_goals = self.action_mask.size <= _MAX_GOAL_TABLE_SIZE
        batch_count = _EXPLORATION_BATCHES if use_goals else 2
        batch_size = steps_each // batch_count
        for batch in range(batch_count):
            policy = build_novelty_policy(self.buffer.counts, self.action_mask, min(self.discount, 0.97))
            controller = uniform.replace_probabilities(order_by_agent_state(policy, self._task.spaces))
            controller = add_random_actions(controller, cells, self._action_count, 0.1, 0.4, 0.5)
            self._store_episodes(controller, batch_size, batch * batch_size)
            if use_goals:
                counts = self.buffer.counts
                controller = build_goal_controller(
                    counts, self.action_mask, self._latest, self._is_absorbing, self._random
                )
            self._store_episodes(controller, batch_size, batch * batch_size)
        for plan, epsilon in zip(plans, (0.2, 0.05), strict=False):
            controller = Controller.from_policy(plan.policy)
            controller = add_random_actions(controller, self._resume_cells[plan], self._action_count, epsilon, 0.5, 0.3)
            self._store_episodes(controller, steps_each)

    def evaluate_candidates(self, candidates: list[CandidatePolicy], steps: int, store: bool = True) -> None:
        """Divide `steps` among the candidates, and append their returns by the task's own criterion."""
        criterion = self._task.criterion
        max_steps = Criterion(self.discount).compute_episode_length(4 if criterion.discount < 1 else 10)
        truncation = TruncationRule(min(max_steps, criterion.horizon or max_steps), 0.0, self._is_absorbing)
        for candidate in candidates:
            controller = Controller.from_policy(candidate.policy)
            self._counter.add_steps(steps // len(candidates))
            sample = self._sample_trace(controller, truncation, steps // len(candidates))
            returns = compute_episode_returns(sample.trace, criterion, truncation)
            candidate.returns = np.append(candidate.returns, returns)
            if store:
                self._resume_cells[candidate] = find_resume_cells(controller, sample)
                self.buffer.add_trace(sample.trace)

    def train_gradient_candidates(self, classes: list[PolicyClass], steps: int) -> list[CandidatePolicy]:
        """Run successive halving over `classes`. A large budget goes mostly to annealed restarts of the last one."""
        restart_count = min(int(0.85 * steps) // _STEPS_PER_RESTART, _MAX_RESTARTS)
        restart_steps = int(0.85 * steps) if restart_count else 0
        candidates = [self._run_policy_gradient(classes, steps - restart_steps, run_successive_halving)]
        if restart_count:
            with contextlib.suppress(InputError):
                restarts = [classes[-1]] * restart_count
                candidates.append(self._run_policy_gradient(restarts, restart_steps, run_annealed_restarts))
        return candidates

    def _run_policy_gradient(
        self,
        classes: list[PolicyClass],
        steps: int,
        train_runs: Callable[[list[SampledGradientRun], float], SampledGradientRun],
    ) -> CandidatePolicy:
        """Create a run for each of the `classes`, and return the best policy. The last steps are stored."""
        end = self._counter.used + steps
        traces: list[Trace] = []

        def sample_trace(controller: Controller, truncation: TruncationRule, step_count: int) -> ControllerTrace:
            sample = self._sample_trace(controller, truncation, step_count)
            if end - self._counter.used < _MAX_EXPLORATION_STEPS // 2:
                traces.append(sample.trace)
            return sample

        runs = {}
        for policy_class in classes:
            _, memory, period, nodes = policy_class
            try:
                mask = np.tile(self._task.compute_action_mask(memory, period), (1, nodes, nodes))
            except InputError:  # Every policy of this class can take an unavailable action.
                continue
            controller = Controller.from_memory(memory, period, nodes)
            sampler = ControllerStepSampler(sample_trace, controller, 1 - self.discount)
            logits = self._random.normal(0, 0.3 + (nodes > 1), mask.shape)
            runs[SampledGradientRun(sampler, self._counter, logits, mask, self.discount)] = policy_class
        if not runs:
            raise InputError("every policy of the requested class can take an unavailable action.")
        best = train_runs(list(runs), 0.9 * steps)
        name, memory, period, nodes = runs[best]
        table = best.select_rounding(end - self._counter.used).reshape(period, nodes, -1, nodes, self._action_count)
        self.buffer.add_trace(Trace.concatenate(traces))
        return CandidatePolicy(f"gradient, {name}", Policy.from_choices(table.swapaxes(3, 4), memory))

    def _store_episodes(self, controller: Controller, steps: int, first_rank: int = 0) -> None:
        truncation = TruncationRule(int(np.clip(2 / (1 - self.discount), 50, 500)), 0.0, self._is_absorbing)
        self._counter.add_steps(steps)
        self.buffer.add_trace(self._sample_trace(controller, truncation, steps).trace, first_rank)

    def _sample_trace(self, controller: Controller, truncation: TruncationRule, steps: int) -> ControllerTrace:
        sample = self._task.sample_trace(controller, truncation, steps)
        if sample.masks is not None:
            self._mask_tracker.record_masks(sample.masks.observation, sample.masks.allowed)
        return sample
