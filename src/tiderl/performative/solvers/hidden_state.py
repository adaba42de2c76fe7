"""The solvers that the retraining loop uses when the state is hidden."""

from dataclasses import dataclass, replace
from itertools import islice
from typing import ClassVar

import numpy as np

from tiderl._base.arrays import Array
from tiderl._base.errors import InputError
from tiderl._jit.random_streams import create_generator
from tiderl.core.exact.evaluation import evaluate_on_product
from tiderl.core.exact.product import Product
from tiderl.core.learner import DEFAULT_EXPLORATION, RunConfig, Solver, TrainingData
from tiderl.core.model import table
from tiderl.core.model.model import Model
from tiderl.core.policy.distributions import compute_greedy_policy
from tiderl.core.policy.memory import Memory, UnconstrainedEnvironment
from tiderl.core.policy.policy import TablePolicy, require_period
from tiderl.learning.behavior import build_behavior_table
from tiderl.learning.softmax import SoftmaxLearner
from tiderl.performative.solvers.refitting import ExploringSolver, RefittingSolver, compute_steps_per_round
from tiderl.planning.finite_state_controllers.controller_class import ControllerClass
from tiderl.planning.finite_state_controllers.policy_gradient import ExactGradientRun
from tiderl.planning.finite_state_controllers.problem import ControllerProblem
from tiderl.planning.finite_state_controllers.search import ControllerSearch
from tiderl.planning.mdp.q_values import compute_replay_q
from tiderl.simulation.interleaved_sampler import InterleavedSampler, SamplingTable
from tiderl.simulation.steps import Steps

_INITIAL_SEARCH_WORK = 5e7
_RESTART_PERIOD = 10  # replannings


class HiddenStateTrainer:
    """The policy, its sampling, and its exact evaluation, whose results never reach a sampling learner."""

    on_policy = False

    def __init__(self, model: Model, memory: Memory, period: int, exploration: float, steps: int, seed: int) -> None:
        self._memory = memory
        self._period = period
        self._exploration = exploration
        self._seed = seed
        self._steps_per_round = steps
        self._random = create_generator(seed)
        self._planning_random = create_generator(seed, 4)
        self._product = Product.from_model(model, memory)
        self._action_mask = self._product.compute_action_mask(period)
        self._uniform = self._product.build_uniform_policy(period).table
        self._best_controller: Array | None = None  # from replanning
        self._replan_count = 0
        self._deploy_policy(self._create_initial_policy())

    def evaluate_policy(self, model: Model) -> tuple[float, float]:
        value = evaluate_on_product(self._product, self.policy)
        best_value, best_table = self._replan_policy(self._product)
        if model.horizon is not None:
            best_value = evaluate_on_product(self._product, TablePolicy(best_table, self._memory))
        return value, max(best_value - value, 0.0)

    def get_notes(self) -> list[str]:
        return []

    def _create_initial_policy(self) -> Array:
        return self._uniform

    def _deploy_policy(self, probabilities: Array) -> None:
        mixture = (1 - self._exploration) * probabilities + self._exploration * self._uniform
        self.policy = TablePolicy(mixture, self._memory)
        run = ExactGradientRun.from_controller(self._create_class(self._product), probabilities[:, None], 1e-12)
        run.evaluate_logits(1e-8)
        self.iterate = run.cell_occupancy[:, 0, :, None] * probabilities

    def _create_class(self, product: Product) -> ControllerClass:
        """Return the class of memoryless tables over the actions that are available to every policy."""
        problem = ControllerProblem.from_product(_remove_horizon(product), product.allowed)
        return ControllerClass(problem, self._period, 1)

    def _replan_policy(self, product: Product) -> tuple[float, Array]:
        """Search fully the first time. Then ascend from the best controller, and periodically from other starts."""
        controller_class = self._create_class(product)
        if self._best_controller is None:
            search = ControllerSearch(_remove_horizon(product), [self._period], [1], False, self._seed)
            search.run_until(_INITIAL_SEARCH_WORK)
            self._best_controller = search.requested[0].best[1]
        runs = [ExactGradientRun.from_controller(controller_class, self._best_controller, 1e-9)]
        if self._replan_count % _RESTART_PERIOD == 0:
            runs.append(ExactGradientRun.from_controller(controller_class, self.policy.table[:, None], 0.05))
            runs.append(ExactGradientRun(controller_class, self._planning_random.normal(size=controller_class.shape)))
        for run in runs:
            list(islice(run.maximize_value(60), 8 if run is runs[0] else None))
        switching_cost = 1e-6 * controller_class.problem.reward_scale
        best = max(runs, key=lambda run: run.value - switching_cost * (run is not runs[0]))
        self._best_controller = best.controller
        self._replan_count += 1
        return best.value, best.controller[:, 0]

    def _sample_steps(self, model: Model) -> Steps:
        self._product = Product.from_model(model, self._memory)
        sampler = InterleavedSampler(SamplingTable.from_product(self._product), 1 - model.discount, self._random)
        sampler.set_policy(self.policy.table)
        return sampler.sample_steps(self._steps_per_round)


def _remove_horizon(product: Product) -> Product:
    return product if product.model.horizon is None else replace(product, model=product.model.unlimited)


class PlanningTrainer(HiddenStateTrainer):
    """Plans in the weighted mean of the rounds' known models."""

    def collect_data(self, model: Model, sample_factor: float) -> TrainingData:
        self._product = Product.from_model(model, self._memory)
        return TrainingData(model.table)

    def update_policy(self, data: TrainingData) -> None:
        pooled = self._product.model.with_table(table.normalize_rows(data.table))
        self._deploy_policy(self._replan_policy(Product.from_model(pooled, self._memory))[1])


class PasqlTrainer(HiddenStateTrainer):
    """Deploys the greedy policy of PASQL's fixed point on the transition counts."""

    def _create_initial_policy(self) -> Array:
        return build_behavior_table("random", self._memory, self._action_mask, self._seed)

    def collect_data(self, model: Model, sample_factor: float) -> TrainingData:
        steps = self._sample_steps(model)
        counts = steps.count_transitions(self._uniform[..., 0].size, len(model.actions))
        mean_return = float(steps.reward.sum() / max(steps.is_last.sum(), 1))
        return TrainingData(counts, self._steps_per_round, None, mean_return)

    def update_policy(self, data: TrainingData) -> None:
        q = compute_replay_q(data.table, self._uniform.shape[-1], self._product.model.discount)
        self._deploy_policy(compute_greedy_policy(q.reshape(self._uniform.shape), self._action_mask))


class PolicyGradientTrainer(HiddenStateTrainer):
    """Takes one natural gradient step per update. The logits sum all steps, so they pool the rounds by themselves."""

    on_policy = True

    def _create_initial_policy(self) -> Array:
        logits = self._random.normal(0, 0.5, self._uniform.shape)
        self._learner = SoftmaxLearner(logits, self._action_mask, self._product.model.discount)
        self._update_count = 0
        return self._learner.policy

    def collect_data(self, model: Model, sample_factor: float) -> TrainingData:
        """Store each entry's visits and mean return as the weight and the reward of a one-outcome row."""
        visits, returns, value = self._learner.estimate_returns(self._sample_steps(model))
        rows = np.arange(len(visits))
        means = table.from_columns(
            len(rows), rows, 0 * rows, 0 * rows, visits, returns / np.maximum(visits, 1), rows < 0
        )
        return TrainingData(means, self._steps_per_round, None, value)

    def update_policy(self, data: TrainingData) -> None:
        offsets, _, _, visits, means, _ = data.table
        self._update_count += 1
        step_size = 1 / (1 + self._update_count / 100)  # The decay damps noise and oscillation.
        self._learner.update_logits(table.sum_rows(offsets, visits), table.sum_rows(offsets, visits * means), step_size)
        self._deploy_policy(self._learner.policy)


type _TableTrainer = PlanningTrainer | PasqlTrainer | PolicyGradientTrainer


@dataclass(frozen=True, kw_only=True)
class HiddenStateSolver(ExploringSolver):
    """A solver whose policy is a table over a given period and memory."""

    trainer_class: ClassVar[type[_TableTrainer]]
    is_sampled: ClassVar[bool] = True
    default_exploration: ClassVar[float] = DEFAULT_EXPLORATION

    def create_trainer(self, config: RunConfig) -> _TableTrainer:
        steps = compute_steps_per_round(config)
        if config.samples or config.is_sampled != self.is_sampled:
            raise InputError(
                'solver "plan" needs a known model (episodes 0), and "gradient" and "pasql" need episodes.'
            )
        # The possible observations can change as the world shifts, so the memory must allow all of them.
        memory = Memory.of(UnconstrainedEnvironment(config.model.spaces), config.memory)
        require_period(config.period, memory)
        exploration = config.resolve_exploration(self.exploration, self.default_exploration)
        return self.trainer_class(config.model, memory, config.period, exploration, steps, config.seed)


class PolicyGradientSolver(HiddenStateSolver):
    """One natural gradient step per retraining. The softmax policy explores by itself."""

    trainer_class = PolicyGradientTrainer
    default_exploration = 0.0


class PasqlSolver(HiddenStateSolver):
    """The greedy policy of PASQL's fixed point on the transition counts."""

    trainer_class = PasqlTrainer


class PlanningSolver(HiddenStateSolver):
    """The best controller that local search finds in the known model."""

    trainer_class = PlanningTrainer
    is_sampled = False


HIDDEN_STATE_SOLVERS: dict[str, type[Solver]] = {
    "gradient": PolicyGradientSolver,
    "learn": RefittingSolver,
    "pasql": PasqlSolver,
    "plan": PlanningSolver,
}
