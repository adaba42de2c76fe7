"""Retraining that ascends towards the performative optimum from deployments alone. It never calls `respond`."""

import math
from dataclasses import dataclass, fields
from typing import ClassVar

import numpy as np

from tiderl._base import limits
from tiderl._base.arrays import Array
from tiderl._base.errors import InputError
from tiderl.core.exact.evaluation import evaluate_on_product
from tiderl.core.exact.product import Product
from tiderl.core.learner import RunConfig, TrainingData
from tiderl.core.model.model import Model
from tiderl.core.model.table import OutcomeTable
from tiderl.core.policy.memory import Memory, UnconstrainedEnvironment
from tiderl.core.policy.policy import TablePolicy, require_period
from tiderl.offline.response import format_effects
from tiderl.performative.anticipation.effects import ResponsePosterior
from tiderl.performative.anticipation.search import SurrogateSearch
from tiderl.performative.diagnosis.convergence import ConvergenceStatus
from tiderl.performative.schedules import Pooled
from tiderl.performative.solvers.cautious import Cautious
from tiderl.performative.solvers.round_sampler import RoundSampler
from tiderl.simulation.interleaved_sampler import InterleavedSampler, SamplingTable


@dataclass(frozen=True, kw_only=True)
class Anticipating(Cautious):
    """Vary the policy, estimate how the world responds and with what lag, and ascend the fitted value.

    On logs it is the cautious solver, with its exploration spent on one action at a time to reveal the response. In a
    simulation nothing is at risk: it varies the policy widely, until the last rounds deploy the policy itself.
    """

    probes_response: ClassVar[bool] = True

    def create_trainer(self, config: RunConfig) -> AnticipatingTrainer:  # type: ignore[override]
        config.model.require_discounted("retraining")
        if not isinstance(config.schedule, Pooled):
            raise InputError('solver "anticipating" learns the response from all rounds, so it needs method "pooled".')
        for field in fields(self):
            if getattr(self, field.name) is not field.default:
                raise InputError(f'{field.name} applies to solver "anticipating" on logs, but not in a simulation.')
        return AnticipatingTrainer(config, config.schedule.delay)


class AnticipatingTrainer:
    on_policy = False

    def __init__(self, config: RunConfig, delay: int) -> None:
        is_hidden = not (config.model.fully_observed and config.is_memoryless)
        self.sampler = _AgentStateSampler(config) if is_hidden else RoundSampler(config)
        self.model = config.model
        self.delay = delay
        allowed = self.sampler.allowed
        self.shape = allowed.shape
        cells = allowed.reshape(-1, self.shape[-1])
        self.search = SurrogateSearch(cells, config.model.discount, config.rounds, is_hidden, config.random)
        self.counts: list[OutcomeTable] = []  # of each round since the last retraining
        self._deploy_policy()

    def collect_data(self, model: Model, share: float) -> TrainingData:
        self.model = model
        data = self.sampler.collect_data(model, self.policy, share)
        self.counts.append(data.table)
        return data

    def update_policy(self, data: TrainingData) -> None:
        deployed = self.policy.table.reshape(self.search.incumbent.shape)
        self.search.add_rounds(deployed, self.counts, data.table, self.sampler.get_start_distribution(self.model))
        self.counts = []
        self._deploy_policy()

    def evaluate_policy(self, model: Model) -> tuple[float, float]:
        return self.sampler.evaluate_policy(model, self.policy)

    def get_notes(self) -> list[str]:
        if self.search.effects is None:
            return ["There were too few rounds to measure how the world responds."]
        effects = ResponsePosterior(self.search.effects.buckets)  # at all lags
        return [
            format_effects(
                effects.summarize_effects(self.search.occupancy, self.model.actions, self.model.costs), self.model.costs
            )
        ]

    def diagnose_convergence(self) -> ConvergenceStatus:
        if self.search.is_converged:
            return ConvergenceStatus("noise floor", "by the response that it has found, little is left to gain nearby.")
        return ConvergenceStatus(
            "drifting", "by the response that it has found, the policy is still improving. Run more rounds."
        )

    def _deploy_policy(self) -> None:
        self.policy = TablePolicy(self.search.choose_next_policy(self.delay).reshape(self.shape), self.sampler.memory)
        self.iterate = self.search.occupancy.reshape(self.shape) if self.search.is_hidden else self.search.occupancy


class _AgentStateSampler:
    """Sees phases, agent states and rewards, and treats the first two as the state."""

    def __init__(self, config: RunConfig) -> None:
        model = config.model
        if not config.episodes or config.horizon is not None:
            raise InputError(
                'with a hidden state, a period or a memory, solver "anticipating" needs episodes, and takes no horizon.'
            )
        self.steps = round(config.episodes / (1 - model.discount))  # an episode goes on with probability γ
        limits.require_within("steps a round", self.steps, limits.ENTRIES, "Use fewer episodes.")
        self.memory = Memory.of(UnconstrainedEnvironment(model.spaces), config.memory)
        require_period(config.period, self.memory)
        self.random = config.random
        self.product = Product.from_model(model, self.memory)
        self.allowed = self.product.compute_action_mask(config.period)
        self.cells = config.period * len(self.memory.labels)

    def collect_data(self, model: Model, policy: TablePolicy, share: float) -> TrainingData:
        self.product = Product.from_model(model, self.memory)
        simulator = InterleavedSampler(SamplingTable.from_product(self.product), 1 - model.discount, self.random)
        simulator.set_policy(policy.table)
        steps = simulator.sample_steps(self.steps)
        earned = float(steps.reward.sum() / max(steps.is_last.sum(), 1))
        return TrainingData(steps.count_transitions(self.cells, len(model.actions)), self.steps, None, earned)

    def get_start_distribution(self, model: Model) -> Array:
        return np.bincount(self.product.agent_state, self.product.start, self.cells)

    def evaluate_policy(self, model: Model, policy: TablePolicy) -> tuple[float, float]:
        return evaluate_on_product(self.product, policy), math.nan
