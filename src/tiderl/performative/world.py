"""A world: a model, and its response to the deployed policy."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tiderl._base.arrays import Array
from tiderl._base.errors import ConvergenceError, InputError, describe_failure, require_number
from tiderl.core.exact.evaluation import evaluate_policy
from tiderl.core.exact.rules import to_table_policy
from tiderl.core.model import table
from tiderl.core.model.model import Model
from tiderl.core.policy.policy import TablePolicy

Response = Callable[[Model, TablePolicy], Model]
TOLERANCE = 1e-11  # The world has converged if the model changes by less in one round.
_MAX_STALLED_ROUNDS = 100


@dataclass(frozen=True)
class World:
    """A start model and a function `respond(model, policy) -> Model` that gives the next round's model.

    The function may depend on the current model in any way, but must be stateless: tiderl also calls it
    to find limits and stable points.

    Attributes:
        model: The model before anything is deployed.
        respond: The response. It must keep the discount, and the states, actions and observations, in any order.
        layout: The rows of a grid whose cells are the states, if reports should draw policies on one.

    >>> lanes = Model.from_arrays([[[1], [1]]], [[1.0, 0.8]], discount=0.5)
    >>> world = World(lanes, lambda model, policy: model.replace(rewards=[1.0, 0.8] - policy.probabilities[0]))
    >>> round(world.performative_value("uniform"), 6)
    0.8
    """

    model: Model
    respond: Response
    layout: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.model, Model):
            raise InputError(f"a world starts from a Model, not {type(self.model).__name__}.")
        if not callable(self.respond):
            raise InputError(f"respond must be a function of (model, policy), not {type(self.respond).__name__}.")

    @property
    def instant(self) -> World:
        """This world without the lag of `gradual`. It has the same fixed points."""
        return World(self.model, self.respond.response) if isinstance(self.respond, GradualResponse) else self

    def step(self, model: Model, policy: TablePolicy, round_number: int | None = None) -> Model:
        """Return the validated response to one deployment, with its names in the order of `model`."""
        try:
            return model.require_like(self.respond(model, policy))
        except Exception as error:
            location = "the world's response" if round_number is None else f"round {round_number}: the world's response"
            raise InputError(f"{location} failed: {describe_failure(error)}") from error

    def path(self, policy: Any, rounds: int) -> list[Model]:
        """Return the model of each of the first `rounds` rounds under a fixed `policy`."""
        policy = to_table_policy(self.model, policy, "a world")
        models = [self.step(self.model, policy, 1)]
        reward_scales = compute_reward_scales(self.model, models[0])
        while len(models) < rounds:
            models.append(self.step(models[-1], policy, len(models) + 1))
            if compute_model_distance(models[-2], models[-1], reward_scales) <= 1e-3 * TOLERANCE:
                break
        return models + models[-1:] * (rounds - len(models))

    def limit_model(self, policy: Any, start: Model | None = None, tolerance: float = TOLERANCE) -> Model:
        """Return the model to which the world converges under a fixed `policy`, from `start` or `self.model`."""
        policy = to_table_policy(self.model, policy, "a world")
        previous = start or self.model
        instant = self.instant
        model = instant.step(previous, policy)
        reward_scales = compute_reward_scales(self.model, previous, model)
        if instant is not self:  # One instant response often reaches the limit.
            if compute_model_distance(model, instant.step(model, policy), reward_scales) <= tolerance:
                return model
            model = self.step(previous, policy)
        min_change = math.inf
        stalled_rounds = 0
        while (change := compute_model_distance(previous, model, reward_scales)) > tolerance:
            stalled_rounds = 0 if change < 0.95 * min_change else stalled_rounds + 1
            min_change = min_change if stalled_rounds else change
            if stalled_rounds == _MAX_STALLED_ROUNDS:
                raise ConvergenceError(
                    f"the world does not converge under a fixed policy: it still changes by {change:.2g} per round."
                )
            previous = model
            model = self.step(model, policy)
        return model

    def performative_value(self, policy: Any) -> float:
        """Return the exact value of `policy` in its own limit model."""
        return evaluate_policy(self.limit_model(policy), policy)


@dataclass(frozen=True)
class GradualResponse:
    response: Response
    rate: float

    def __call__(self, model: Model, policy: TablePolicy) -> Model:
        return model.mix(self.response(model, policy), self.rate)


def gradual(response: Response, rate: float) -> Response:
    """Add a lag to a response: each round the model M becomes `(1 − rate) M + rate · response(M, policy)`.

    >>> model = Model.from_arrays([[[1]]], [[0.0]])
    >>> gradual(lambda model, policy: model.replace(rewards=[[1.0]]), 0.25)(model, None).rewards
    array([[0.25]])
    """
    require_number("rate", rate, 0, 1, above=True)
    if not callable(response):
        raise InputError(f"the response must be a function of (model, policy), not {type(response).__name__}.")
    return GradualResponse(response, float(rate))


def compute_reward_scales(*models: Model) -> Array:
    """Return the scale `[s, a]` of each reward: its own magnitude, or that of the median best reward if larger.

    A large penalty on one action therefore affects the scale of no other.
    """
    rewards = np.array([model.mdp.reward for model in models])
    magnitudes = np.abs(np.where(rewards > -np.inf, rewards, 0.0)).max(axis=0)
    best = np.abs(rewards.max(axis=2))
    best = best[(best > 0) & (best < np.inf)]
    if len(best):
        typical = np.partition(best, (len(best) - 1) // 2)[(len(best) - 1) // 2]
    else:
        typical = magnitudes[magnitudes > 0].min() if magnitudes.any() else 1.0
    return np.maximum(magnitudes, typical)


def compute_model_distance(first: Model, second: Model, reward_scales: Array) -> float:
    """Return the largest difference in a probability, or in a reward relative to `reward_scales`."""
    probability_change = table.subtract_weights(first.table, second.table)
    rewards = second.rewards
    reward_change = np.abs(rewards - first.rewards) / np.maximum(reward_scales, np.abs(rewards))
    return float(
        max(np.abs(probability_change).max(), np.abs(first.initial - second.initial).max(), reward_change.max())
    )
