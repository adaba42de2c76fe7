"""Expose a model, or a world that responds to the policy, as a Gymnasium environment."""

from typing import Any

import gymnasium
import numpy as np

from tiderl._base.errors import InputError
from tiderl._jit.random_streams import sample_weighted
from tiderl.core.exact.rules import to_table_policy
from tiderl.core.model.model import Model
from tiderl.core.model.spaces import NamedIndex, Names, index_names, make_numbered_names
from tiderl.core.policy.memory import Memory

_INTEGER_TYPES = (int, np.integer)


class ModelEnv(gymnasium.Env[int, Any]):
    """A model that can be stepped. A cost comes out as a negative reward, and the model's horizon truncates.

    An observation is an index into `observation_names` that also carries its name, by which a policy looks it up. If
    the model shows nothing before the first action, the first is `<start>`. An action is an index into
    `action_names`, or whatever a policy for the model returns. An unavailable action acts as the first available
    one; `info["action_mask"]` tells which are.
    """

    def __init__(self, model: Model) -> None:
        self.model = model
        self._memory = Memory.latest(model)
        labels = self._memory.labels
        numbers = make_numbered_names(len(labels))
        self.observation_names = numbers if set(labels) == set(numbers) else labels
        is_named = model.spaces.action_type == "name"
        self.action_names = model.actions if is_named else _align_numbered_names(model.actions)
        self.observation_space = gymnasium.spaces.Discrete(len(labels))  # type: ignore[assignment]
        self.action_space = gymnasium.spaces.Discrete(len(model.actions))
        self._name_indices = index_names(self.observation_names)
        self._observations: dict[int, NamedIndex] = {}
        self._actions = [model.spaces.find_action(name) for name in self.action_names]
        self._allowed = model.allowed
        self._masks = model.allowed[:, self._actions].astype(np.int8)
        self._max_episode_steps = model.horizon  # Named as in Gymnasium's TimeLimit.
        self._steps = 0
        self._state: int | None = None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self._steps = 0
        state = sample_weighted(self.np_random, self.model.initial)
        first = self.model.first_observation
        return self._enter_state(state, 0 if first is None else int(first[state]))

    def step(self, action: Any) -> tuple[int, float, bool, bool, dict[str, Any]]:
        if self._state is None:
            raise gymnasium.error.ResetNeeded("call reset() before step().")
        if isinstance(action, np.ndarray) and not action.ndim:
            action = action[()]
        is_index = isinstance(action, _INTEGER_TYPES) and 0 <= action < len(self._actions)
        is_index = is_index and not (isinstance(action, bool) and str(action) in self.action_names)
        index = self._actions[action] if is_index else self.model.spaces.find_action(action)
        allowed = self._allowed[self._state]
        row = self._state * len(allowed) + int(index if allowed[index] else allowed.argmax())
        outcomes = self.model.table
        first, stop = outcomes.offsets[row : row + 2].tolist()
        k = first + sample_weighted(self.np_random, outcomes.weight[first:stop])
        label = self._memory.step(0, 0, int(outcomes.observation[k]))
        observation, info = self._enter_state(int(outcomes.target[k]), label)
        self._steps += 1
        truncated = self._max_episode_steps is not None and self._steps >= self._max_episode_steps
        return observation, float(outcomes.reward[k]), bool(outcomes.ends[k]), truncated, info

    def get_observation(self, index: int) -> NamedIndex:
        """The observation at an index of `observation_names`."""
        observation = NamedIndex(index)
        observation.name = self.observation_names[index]
        return observation

    def _enter_state(self, state: int, label: int) -> tuple[int, dict[str, Any]]:
        self._state = state
        observation = self._observations.get(label)
        if observation is None:
            observation = self._observations[label] = self.get_observation(
                self._name_indices[self._memory.labels[label]]
            )
        mask = self._masks[state].copy()
        return observation, {"state": self.model.states[state], "observation": observation.name, "action_mask": mask}


class WorldEnv(ModelEnv):
    """A world's current model, which shifts each time a policy is deployed, and at no other time."""

    def __init__(self, world: Any) -> None:
        super().__init__(world.model)
        self.world = world

    def deploy(self, policy: Any) -> Model:
        """Let the world respond for one round to a `Policy`, an array of probabilities or "uniform"."""
        self.model = self.world.step(self.model, to_table_policy(self.model, policy, "deploying"))
        return self.model


def to_gymnasium(model_or_world: Any) -> ModelEnv:
    """A Gymnasium environment that follows a model. That of a world also has `deploy(policy)`.

    A policy for the model acts in it as it is: `env.step(agent.act(observation))`.

    >>> env = to_gymnasium(Model.from_arrays([[[1], [1]]], [[0, 3]], states=["home"], actions=["wait", "offer"]))
    >>> observation, info = env.reset(seed=0)
    >>> env.observation_names[observation], env.step("offer")[1], env.step(0)[1]
    ('home', 3.0, 0.0)
    """
    if isinstance(model_or_world, Model):
        return ModelEnv(model_or_world)
    if isinstance(getattr(model_or_world, "model", None), Model) and hasattr(model_or_world, "step"):
        return WorldEnv(model_or_world)
    raise InputError(f"expected a Model or a World, but got {type(model_or_world).__name__}.")


def _align_numbered_names(names: Names) -> Names:
    """The names, reordered so that a name which is a valid index is at that index, and is not ambiguous."""
    present = set(names)
    numbers = set(make_numbered_names(len(names)))
    others = (name for name in names if name not in numbers)
    return tuple(index if index in present else next(others) for index in make_numbered_names(len(names)))
