"""Retraining with a learnt memory: fit a POMDP to the episodes of the latest rounds, and plan in it."""

from dataclasses import dataclass

import numpy as np

from tiderl._base import limits
from tiderl._base.arrays import Array
from tiderl._base.errors import InputError, require_number
from tiderl.core.exact.evaluation import compute_occupancy, evaluate_policy
from tiderl.core.exact.product import Product
from tiderl.core.learner import RunConfig, TrainingData
from tiderl.core.model.criterion import Criterion
from tiderl.core.model.model import Model
from tiderl.core.policy.distributions import normalize_weights
from tiderl.core.policy.graph import GraphPolicy
from tiderl.core.policy.memory import Memory
from tiderl.core.policy.policy import Policy, TablePolicy
from tiderl.core.policy.tabulation import START
from tiderl.learning.exploration import find_resume_cells
from tiderl.learning.task_interface import order_by_agent_state, order_by_observation
from tiderl.simulation.controller import Controller
from tiderl.simulation.controller_trace import TruncationRule
from tiderl.simulation.model_sampler import create_model_sampler
from tiderl.simulation.trace import Trace
lazy from tiderl.learning.episode_buffer import EpisodeBuffer
lazy from tiderl.learning.model_based import ModelBasedLearner, create_belief_planner

_REFIT_RATIO = 1.15  # of the round count, between two fits
_MAX_FIT_STEPS = 400_000
_FIT_WORK = 5e8
_PLANNING_EFFORT = 0.03
_SIMULATED_STEPS = 20_000  # in the fitted model, to find the usual node for each observation
_MIN_IMPROVEMENT = 0.005  # of a plan's gain over the uniform policy. Smaller changes would prevent convergence.


@dataclass(frozen=True, kw_only=True)
class ExploringSolver:
    """The setting that all solvers for hidden state share.

    Attributes:
        exploration: The weight of the uniform policy in the deployed mixture.
    """

    exploration: float | None = None

    def __post_init__(self) -> None:
        if self.exploration is not None:
            require_number("exploration", self.exploration, 0, 1)


class RefittingSolver(ExploringSolver):
    """Fit hidden states and plan, as `learn` does. A fit is slow, so it runs when the round count has grown by 15%."""

    def create_trainer(self, config: RunConfig) -> RefittingTrainer:
        if not config.is_memoryless:
            raise InputError('period and memory do not apply to solver "learn", which finds its own memory.')
        if not config.episodes:
            raise InputError('solver "learn" needs episodes.')
        return RefittingTrainer(config, config.resolve_exploration(self.exploration))


class RefittingTrainer:
    """One run. A round's true model is used for sampling and for exact evaluation, and never reaches the fit."""

    on_policy = False

    def __init__(self, config: RunConfig, exploration: float) -> None:
        model = config.model
        self._config = config
        self._exploration = exploration
        self._steps_per_round = compute_steps_per_round(config)
        self._model = model
        self._latest = Memory.latest(model)
        self._action_mask = order_by_observation(Product.from_model(model, self._latest).allowed, model.spaces)
        self._truncation = TruncationRule(limits.ROUNDS, 1 - model.discount, np.zeros(len(self._action_mask), bool))
        self._planner = create_belief_planner(_PLANNING_EFFORT, config.seed)
        criterion = Criterion(model.discount)
        self._learner = ModelBasedLearner(model.spaces, criterion, model.discount, self._planner, config.seed, 1)
        self._traces: list[Trace] = []  # of the latest rounds
        self._round_count = 0
        self._last_fit_round = 0
        self._plan: TablePolicy | GraphPolicy | None = None
        self._reference_policy: Policy | None = None  # planned in the true model
        uniform = order_by_agent_state(normalize_weights(self._action_mask, self._action_mask), model.spaces)
        self._deploy_policy(TablePolicy(uniform[None], self._latest))

    def collect_data(self, model: Model, sample_factor: float) -> TrainingData:
        self._model = model
        self._round_count += 1
        steps = self._steps_per_round
        trace = create_model_sampler(model, self._config.random)(self._controller, self._truncation, steps).trace
        self._traces.append(trace.copy_prefix(_MAX_FIT_STEPS))
        del self._traces[: -max(1, 8 * _MAX_FIT_STEPS // steps)]
        buffer = EpisodeBuffer(model.spaces)
        buffer.add_trace(trace)
        return TrainingData(buffer.counts, steps, None, float(trace.reward.sum() / trace.is_last.sum()))

    def update_policy(self, data: TrainingData) -> None:
        """The counts in `data` have lost the order of the steps, so each round's trace is subsampled by its weight."""
        if self._round_count < _REFIT_RATIO * self._last_fit_round:
            return
        self._last_fit_round = self._round_count
        self._reference_policy = None
        weights = np.array(self._config.schedule.weights(self._round_count), float)[-len(self._traces) :]
        sizes = weights * min(self._steps_per_round / weights.max(), _MAX_FIT_STEPS / weights.sum())
        prefixes = [
            trace.copy_prefix(round(size)) for trace, size in zip(self._traces[::-1], sizes[::-1], strict=False)
        ]
        buffer = EpisodeBuffer(self._model.spaces)
        buffer.add_trace(Trace.concatenate(prefixes))
        self._learner.fit_model(buffer, _FIT_WORK, 1)
        plan = self._learner.compute_plan(self._action_mask).policy
        fitted = self._learner.model
        if fitted is None:
            self._plan = None
            assert isinstance(plan, TablePolicy)
            mask = order_by_agent_state(self._action_mask, plan.spaces)
            self._deploy_policy(self._add_exploration(plan.table, mask, self._latest))
        elif self._plan is None or _is_improvement(fitted, plan, self._plan):
            self._plan = plan
            self._deploy_policy(self._convert_to_table(plan, fitted))

    def evaluate_policy(self, model: Model) -> tuple[float, float]:
        self._reference_policy = self._reference_policy or self._planner(model.unlimited, 1.0)
        value = model.signed(evaluate_policy(model, self.policy))
        return value, max(model.signed(evaluate_policy(model, self._reference_policy)) - value, 0.0)

    def get_notes(self) -> list[str]:
        return []

    def _deploy_policy(self, policy: TablePolicy) -> None:
        self.policy = policy
        self._controller = Controller.from_policy(policy)
        self.iterate = compute_occupancy(self._model, policy)

    def _add_exploration(self, table: Array, action_mask: Array, memory: Memory) -> TablePolicy:
        uniform = normalize_weights(action_mask, action_mask)
        return TablePolicy((1 - self._exploration) * table + self._exploration * uniform, memory)

    def _convert_to_table(self, plan: TablePolicy | GraphPolicy, fitted: Model) -> TablePolicy:
        """Use the nodes as agent states. After an exploratory action, move to the observation's most frequent node."""
        spaces = plan.spaces
        controller = Controller.from_policy(plan)
        sample = create_model_sampler(fitted, self._config.random)(controller, self._truncation, _SIMULATED_STEPS)
        resume_cells = find_resume_cells(controller, sample)
        # Agent state 0 is a copy of the initial node.
        nodes = np.append(controller.successor[0, -1], np.arange(len(controller.probabilities)))
        table = controller.probabilities[nodes]
        update = 1 + np.where(table[..., None] > 0, controller.successor[controller.row[nodes], :-1], resume_cells[:-1])
        initial = 1 + controller.successor[0, :-1] if spaces.observes_first else None
        mask = np.tile(self._action_mask[-1], (len(nodes), 1)) | (np.arange(len(nodes)) > 0)[:, None]
        for observation, is_allowed in enumerate(self._action_mask[:-1]):
            mask[update[..., observation]] &= is_allowed
            if initial is not None:
                mask[initial[observation]] &= is_allowed
        labels = (START, *(f"node {node}" for node in nodes[1:]))
        return self._add_exploration(table[None], mask | (table > 0), Memory(spaces, labels, update, initial))


def compute_steps_per_round(config: RunConfig) -> int:
    """Convert `config.episodes` to steps, for episodes that continue with probability `discount`."""
    config.model.require_discounted("retraining")
    if config.horizon is not None:
        raise InputError("horizon does not apply to this solver: its episodes continue with probability `discount`.")
    steps = config.episodes / (1 - config.model.discount)
    limits.require_within("steps per round", steps, limits.ENTRIES, "Use fewer episodes.")
    return round(steps)


def _is_improvement(model: Model, new: Policy, old: Policy) -> bool:
    value = evaluate_policy(model, new)
    return value - evaluate_policy(model, old) > _MIN_IMPROVEMENT * (value - evaluate_policy(model, "uniform"))
