"""Agents, which hold the running state of one episode under a policy."""

from typing import Any, Protocol

import numpy as np

from tiderl._base.arrays import Array, Integer, convert_to_floats
from tiderl._base.errors import InputError, quote_name
from tiderl._jit.random_streams import sample_weighted
from tiderl.core.model.model import Model
from tiderl.core.model.spaces import Spaces, format_name
from tiderl.core.policy.belief import BeliefBatch
from tiderl.core.policy.distributions import normalize_weights
from tiderl.core.policy.tabulation import START


class RunnablePolicy(Protocol):
    """What an agent needs of a policy. Observations and actions are indices, or arrays of one index per episode.

    `internal_state` is the policy's memory. For several episodes it can be indexed by an array.
    """

    @property
    def spaces(self) -> Spaces: ...

    def begin(self, observation: Integer) -> Any:
        """Return the first internal state. `observation` is ignored if none precedes the first action."""

    def decide(
        self, internal_state: Any, random: np.random.Generator, mask: Array | None = None
    ) -> tuple[Integer, Any]:
        """Sample an action within `mask`, and return it with the updated internal state."""

    def advance(self, internal_state: Any, action: Integer, observation: Integer) -> Any:
        """Return the internal state after `action` and `observation`."""

    def is_lost(self, internal_state: Any) -> Any:
        """Return whether the observed history is impossible according to the policy."""

    def distribution(self, state: Any) -> dict[Any, float]:
        """Return the probability of each action in `state`, if the policy has no memory."""


class Agent:
    """Runs a policy through one episode at a time. Many agents can share a policy; `policy.agent` creates one."""

    def __init__(self, rules: RunnablePolicy, seed: int | None, model: Model | None = None) -> None:
        self._policy = rules
        self._spaces = rules.spaces
        self._model = model
        self._random = np.random.default_rng(seed)
        self.reset()

    def reset(self) -> None:
        """Start a new episode, without reseeding the random stream."""
        self._internal_state: Any = None
        self._action: Integer = None
        self._beliefs: BeliefBatch | None = None

    def act(self, observation: Any = None, mask: Any = None) -> Any:
        """Return the next action, given the latest observation. Both are the environment's own names or values.

        If no observation precedes the first action, omit `observation` in the first call. An impossible observation
        raises `InputError` and leaves the agent unchanged. `mask`, such as Gymnasium's `action_mask`, restricts the
        choice to the actions at which it is nonzero.
        """
        if mask is not None:
            mask = self._parse_mask(mask)
        if self._action is None:
            index = self._find_first_observation(observation)
            internal_state = self._policy.begin(index)
        else:
            index = self._spaces.find_observation(observation)
            internal_state = self._policy.advance(self._internal_state, self._action, index)
        beliefs = self._update_belief(index)
        if self._policy.is_lost(internal_state) or (beliefs is not None and beliefs.is_impossible[0]):
            name = quote_name(self._spaces.observations[index])
            raise InputError(f"the observation {name} cannot happen {self._describe_history()}.")
        self._beliefs = beliefs
        self._action, self._internal_state = self._policy.decide(internal_state, self._random, mask)
        return self._spaces.get_action_value(self._get_last_action())

    @property
    def belief(self) -> dict[str, float]:
        """The probability of each possible state, at the time when the last action was chosen."""
        model = self._model
        if model is None:
            raise InputError("a belief needs the model. Make the agent with policy.agent(model=model).")
        states = np.flatnonzero(model.initial) if self._beliefs is None else self._beliefs.state
        probabilities = model.initial[states] if self._beliefs is None else self._beliefs.probability
        return dict(zip((model.states[state] for state in states.tolist()), probabilities.tolist(), strict=True))

    def _parse_mask(self, mask: Any) -> Array:
        action_mask = convert_to_floats("mask", mask, (len(self._spaces.actions),)) != 0
        if not action_mask.any():
            raise InputError("the mask offers no action.")
        return action_mask

    def _find_first_observation(self, observation: Any) -> int:
        if self._spaces.observes_first:
            return self._spaces.find_observation(observation)
        if observation is not None and format_name(observation) != START:
            raise InputError("this policy acts before its first observation: call act() without one after reset().")
        return 0

    def _update_belief(self, observation: int) -> BeliefBatch | None:
        model = self._model
        if model is None:
            return None
        if model.fully_observed:  # so the policy can be looked up in any state, in any order
            return BeliefBatch(np.arange(2), np.array([observation]), np.ones(1))
        if self._beliefs is None:
            beliefs = BeliefBatch.from_first_observation(model, observation)
        else:
            beliefs = self._beliefs.compute_posterior(model, self._action, observation)
        if beliefs.is_impossible[0] and model.estimated:  # a fitted model may have missed a rare transition
            is_match = model.table.observation == observation
            masses = model.table.weight[is_match] + 1e-300
            return BeliefBatch.from_masses(model, 1, np.zeros(len(masses)), model.table.target[is_match], masses)
        return beliefs

    def _get_last_action(self) -> int:
        return self._action if isinstance(self._action, int) else self._action.item()

    def _describe_history(self) -> str:
        if self._action is None:
            return "at the start of an episode"
        action = quote_name(self._spaces.actions[self._get_last_action()])
        return f"after the action {action}, given the earlier observations"


class RowAgent(Agent):
    """Runs a policy without memory whose observation is a table row, and not an index into `spaces.observations`."""

    def act(self, observation: Any = None, mask: Any = None) -> Any:
        probabilities = np.array(list(self._policy.distribution(observation).values()))
        if mask is not None:
            probabilities = normalize_weights(probabilities, self._parse_mask(mask))
        return self._spaces.get_action_value(int(sample_weighted(self._random, probabilities)))
