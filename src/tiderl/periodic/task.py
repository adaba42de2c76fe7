"""Adapt a model or a live environment to the interfaces that the learners sample from."""

from functools import cached_property

import numpy as np

from tiderl._base.arrays import Array
from tiderl.core.exact.product import Product
from tiderl.core.model.model import Model
from tiderl.core.policy.memory import Memory
from tiderl.learning.task_interface import TaskInterface
from tiderl.planning.mdp.optimum import compute_fully_observed_value
from tiderl.simulation.controller import Controller
from tiderl.simulation.controller_trace import ControllerStepSampler
from tiderl.simulation.environment_sampler import create_environment_sampler
from tiderl.simulation.interleaved_sampler import InterleavedSampler, SamplingTable
from tiderl.simulation.model_sampler import create_model_sampler
from tiderl.simulation.single_path_sampler import SinglePathSampler
from tiderl.simulation.steps import Environment, StepSampler


class TabularTask:
    """A task with a given memory and period.

    Attributes:
        product: None for a live environment.
        action_mask: `[phase, agent_state, action]`.
    """

    def __init__(self, subject: Model | Environment, memory: Memory, period: int) -> None:
        self._subject = subject
        self._memory = memory
        self._period = period
        self.product: Product | None = None
        self.action_mask = np.ones((period, len(memory.labels), len(subject.spaces.actions)), bool)
        if isinstance(subject, Model):
            self.product = Product.from_model(subject, memory)
            self.action_mask = self.product.compute_action_mask(period)

    @cached_property
    def _sampling_table(self) -> SamplingTable:
        assert self.product is not None
        return SamplingTable.from_product(self.product)

    def create_sampler(self, restart: float, random: np.random.Generator) -> StepSampler:
        """Return a sampler whose episodes restart after each step with probability `restart`."""
        if restart == 0 and self.product and SinglePathSampler.is_applicable(self.product, self._period):
            return SinglePathSampler(self.product, random)
        if isinstance(self._subject, Model):
            return InterleavedSampler(self._sampling_table, restart, random)
        controller = Controller.from_memory(self._memory, self._period)
        return ControllerStepSampler(create_environment_sampler(self._subject, random), controller, restart)


def create_task_interface(subject: Model | Environment, random: np.random.Generator) -> TaskInterface:
    if isinstance(subject, Model) and subject.criterion.is_undiscounted_total:
        compute_fully_observed_value(subject)  # It raises an error, before any sampling, if the optimum is infinite.

    def compute_action_mask(memory: Memory, period: int) -> Array:
        if isinstance(subject, Model) and not subject.allowed.all():
            return Product.from_model(subject, memory).compute_action_mask(period)
        return np.ones((period, len(memory.labels), len(subject.spaces.actions)), bool)

    if isinstance(subject, Model):
        sample_trace = create_model_sampler(subject, random)
    else:
        sample_trace = create_environment_sampler(subject, random)
    return TaskInterface(subject.spaces, subject.criterion, sample_trace, compute_action_mask)
