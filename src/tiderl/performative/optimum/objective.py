"""The performative value as a function of the policy. Its cost is the number of calls to `respond`."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tiderl._base.arrays import Array
from tiderl._base.errors import ConvergenceError
from tiderl._jit.random_streams import create_generator
from tiderl.core.model.model import Model
from tiderl.core.policy.distributions import normalize_weights
from tiderl.core.policy.memory import Memory
from tiderl.core.policy.policy import TablePolicy
from tiderl.performative.anderson import extrapolate_iterates
from tiderl.performative.optimum.derivatives import DifferentiableProduct
from tiderl.performative.optimum.model_vector import ModelVectorizer
from tiderl.performative.world import TOLERANCE, World, compute_model_distance, compute_reward_scales

_MAX_ANDERSON_STEPS = 40  # After these, the limit is found by plain iteration.
_ANDERSON_DEPTH = 8
_ROUNDING = 1e-14


class EvaluatedPolicy(NamedTuple):
    """A policy, the world's response to it, and its value."""

    policy: Array  # [cell, action]
    model: Model  # The last model.
    vectors: list[Array]  # Of the limit model, or of each round's model.
    value: float  # As a reward, averaged over the rounds. −∞ if the world does not converge.


class PerformativeObjective:
    """`V(π, M∞(π))`, or with `rounds` the mean of `V(π, M_t(π))` over that many rounds from the start model."""

    def __init__(self, world: World, memory: Memory, allowed: Array, rounds: int | None = None) -> None:
        """`allowed` is a mask `[phase, agent_state, action]`."""
        self.world = World(world.model, self._call_response)
        self.memory = memory
        self.period = len(allowed)
        self.allowed = allowed.reshape(-1, allowed.shape[-1])
        self.rounds = rounds
        self.vectorizer = ModelVectorizer(world.model)
        self.calls = 0
        self.is_path_dependent = False  # If true, each limit is computed from the start model.
        self.tolerance = TOLERANCE  # Of a limit model.
        self._original = world
        self._instant = world.instant
        self._product: DifferentiableProduct | None = None

    @property
    def product(self) -> DifferentiableProduct:
        if self._product is None or self._product.size != self.vectorizer.size:
            self._product = DifferentiableProduct(self.vectorizer, self.memory, self.period)
        return self._product

    def to_policy(self, probabilities: Array) -> TablePolicy:
        return TablePolicy(probabilities.reshape(self.period, -1, probabilities.shape[-1]), self.memory)

    @contextmanager
    def relax_tolerance(self, precision: float, scale: float, value: float) -> Iterator[None]:
        """Compute limit models only as accurately as a gain of `precision` times `scale` requires."""
        relative_scale = scale / max(abs(value), scale, 1e-300)
        self.tolerance = max(TOLERANCE, precision * relative_scale * (1 - self.world.model.discount))
        try:
            yield
        finally:
            self.tolerance = TOLERANCE

    def evaluate_policy(self, probabilities: Array, warm_start: EvaluatedPolicy | None = None) -> EvaluatedPolicy:
        """Evaluate `probabilities[cell, action]`. `warm_start` is a point with a similar model."""
        try:
            model, vectors = self.compute_response(probabilities, warm_start)
        except ConvergenceError:
            return EvaluatedPolicy(probabilities, self.world.model, [], -math.inf)
        values = [self.product.compute_value(probabilities, self.vectorizer.pad_vector(vector)) for vector in vectors]
        return EvaluatedPolicy(probabilities, model, vectors, sum(values) / len(values))

    def compute_response(
        self, probabilities: Array, warm_start: EvaluatedPolicy | None = None
    ) -> tuple[Model, list[Array]]:
        """Return the last model, and the vectors of the models in the objective."""
        policy = self.to_policy(probabilities)
        if self.rounds is not None:
            models = self.world.path(policy, self.rounds)
            return models[-1], [self.vectorizer.to_vector(model) for model in models]
        fixed_point = (
            None
            if self.is_path_dependent
            else self._find_fixed_point(policy, self.world.model if warm_start is None else warm_start.model)
        )
        model = fixed_point or self.world.limit_model(policy)
        return model, [self.vectorizer.to_vector(model)]

    def _call_response(self, model: Model, policy: TablePolicy) -> Model:
        self.calls += 1
        return self._original.respond(model, policy)

    def _step_instantly(self, model: Model, policy: TablePolicy) -> Model:
        self.calls += 1
        return self._instant.step(model, policy)

    @cached_property
    def _is_memoryless(self) -> bool:
        """Whether the instant response appears to depend on the policy alone, so that one call gives the limit."""
        weights = create_generator(0).exponential(size=(2, *self.allowed.shape))
        first_policy, second_policy = (self.to_policy(normalize_weights(part, self.allowed)) for part in weights)
        start = self.world.model
        first = self._step_instantly(start, first_policy)
        second = self._step_instantly(self._step_instantly(first, second_policy), first_policy)
        return compute_model_distance(first, second, compute_reward_scales(start, first)) <= _ROUNDING

    def _find_fixed_point(self, policy: TablePolicy, model: Model) -> Model | None:
        """Return a fixed point of the response by Anderson acceleration, or None. `find_optimum` verifies it."""
        vectorizer = self.vectorizer
        response = self._step_instantly(model, policy)
        if self._is_memoryless:
            return response
        weights = np.ones(vectorizer.size)
        weights[vectorizer.rewards] = 1 / compute_reward_scales(self.world.model, model, response).ravel()
        point = vectorizer.to_vector(model)
        images: list[Array] = []
        residuals: list[Array] = []
        for step in range(_MAX_ANDERSON_STEPS):
            image = vectorizer.to_vector(response)
            if len(image) != len(point) or len(image) != len(weights):
                return self._find_fixed_point(policy, response)  # The response has a new outcome.
            residual = (image - point) * weights
            size = np.abs(residual).max()
            if size <= self.tolerance:
                return response
            images = [*images[-_ANDERSON_DEPTH:], image]
            residuals = [*residuals[-_ANDERSON_DEPTH:], residual]
            model = response
            point = image
            if step:
                model = vectorizer.to_model(extrapolate_iterates(images, residuals, rcond=1e-12))
                if not np.array_equal(model.allowed, response.allowed):
                    return None
                point = vectorizer.to_vector(model)
            response = self._step_instantly(model, policy)
        return None
