"""Learn from, and evaluate in, a Gymnasium environment by stepping it."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from types import EllipsisType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import gymnasium
import numpy as np

from tiderl._base import limits
from tiderl._base.arrays import Array
from tiderl._base.errors import InputError, describe_failure, require_number
from tiderl._base.intervals import MeanEstimate
from tiderl._base.progress import Progress, ignore_progress
from tiderl.core.model.criterion import Criterion, Horizon, parse_horizon
from tiderl.core.model.spaces import Spaces
from tiderl.core.policy.policy import Policy
from tiderl.io.gym.environment import ModelEnv
from tiderl.io.gym.interface import SpaceAdapter, get_action_mask
from tiderl.simulation.trajectories import NO_OBSERVATION, Trajectories, create_nontermination_error, get_max_steps

_MIN_EPISODES = 30  # For one estimate.
_MAX_EPISODES = 20_000
_ESTIMATE_STEPS = 100_000
_MIN_DISCOUNT_WEIGHT = 1e-6  # An episode is truncated when discount^t falls below this.
# The locks are not fields, since a lock cannot be pickled.
_LOCKS: WeakKeyDictionary[SpaceAdapter, threading.Lock] = WeakKeyDictionary()


class _LiveStep(NamedTuple):
    observation: int
    action: int
    reward: float
    next_observation: int
    terminated: bool
    truncated: bool


_STEP_TYPES = np.dtype(list(_LiveStep.__annotations__.items()))


@dataclass(frozen=True, eq=False, repr=False)
class LiveEnvironment:
    """A Gymnasium environment without a table that can be trusted. Its values are simulated.

    Attributes:
        env: The environment itself. It is never copied, so runs use it one at a time.
        interface: Converts its values to indices.
        discount: The discount factor.
        horizon: The number of steps after which an episode is truncated, or None. It overrides the time limit.
        reason: Why it is stepped live.
    """

    env: Any
    interface: SpaceAdapter
    discount: float
    horizon: int | None
    reason: str

    @property
    def spaces(self) -> Spaces:
        """The names of its actions, and of what the agent sees."""
        return self.interface.spaces

    @property
    def criterion(self) -> Criterion:
        return Criterion(self.discount, self.horizon)

    def replace(self, *, discount: float | None = None, horizon: Horizon | EllipsisType = ...) -> LiveEnvironment:
        """The same environment under another criterion. `horizon=None` removes its time limit."""
        discount = self.discount if discount is None else discount
        require_number("discount", discount, 0, 1)
        horizon = self.horizon if horizon is ... else parse_horizon(horizon)
        return replace(self, discount=float(discount), horizon=horizon)

    @contextmanager
    def open_session(self, random: np.random.Generator) -> Iterator[EnvironmentSession]:
        """Lock the environment and seed its next reset, so that no run depends on another."""
        with _LOCKS.setdefault(self.interface, threading.Lock()), _override_time_limit(self.env, self.horizon) as env:
            try:
                yield EnvironmentSession(env, self.interface, int(random.integers(2**31)))
            except InputError:
                raise
            except Exception as error:
                raise InputError(f"the environment failed: {describe_failure(error)}") from error

    def estimate_value(self, policy: Policy, random: np.random.Generator) -> MeanEstimate:
        """The discounted return of a policy, over episodes that last until they end or are truncated."""
        policy = policy.fitted(self)
        policy_rng = np.random.default_rng(int(random.integers(2**31)))
        max_steps = get_max_steps(self.criterion)
        if 0 < self.discount < 1:
            max_steps = math.ceil(math.log(_MIN_DISCOUNT_WEIGHT, self.discount))
        returns: list[float] = []
        steps = 0
        with self.open_session(random) as session:
            while len(returns) < _MIN_EPISODES or (steps < _ESTIMATE_STEPS and len(returns) < _MAX_EPISODES):
                episode = self._run_episode(policy, session, policy_rng, max_steps)
                returns.append(sum(self.discount**time * step.reward for time, step in enumerate(episode)))
                steps += len(episode)
        return MeanEstimate.from_samples(np.array(returns))

    def sample_trajectories(
        self, policy: Policy, episodes: int, random: np.random.Generator, progress: Progress = ignore_progress
    ) -> Trajectories:
        """Whole episodes of a policy."""
        policy = policy.fitted(self)
        policy_rng = np.random.default_rng(int(random.integers(2**31)))
        progress(0)
        parts = []
        step_count = 0
        with self.open_session(random) as session:
            for episode_index in range(episodes):
                episode = self._run_episode(policy, session, policy_rng, get_max_steps(self.criterion))
                parts.append(np.array(episode, _STEP_TYPES))
                step_count += len(episode)
                remedy = "Use fewer episodes, or give a horizon."
                limits.require_within("or more steps", step_count, limits.ENTRIES, remedy)
                progress((episode_index + 1) / episodes)
        steps = np.concatenate(parts)
        return Trajectories(
            episode=np.repeat(np.arange(episodes), [len(part) for part in parts]),
            step=np.concatenate([np.arange(len(part)) for part in parts]),
            **{name: steps[name].copy() for name in _LiveStep._fields},
        )

    def _run_episode(
        self, policy: Policy, session: EnvironmentSession, random: np.random.Generator, max_steps: int
    ) -> list[_LiveStep]:
        """The steps of one episode, which is truncated after `max_steps`."""
        observation, mask = session.reset()
        agent_state = policy.begin(observation)
        observation = observation if self.spaces.observes_first else NO_OBSERVATION
        steps = []
        for remaining in reversed(range(max_steps)):
            if policy.is_lost(agent_state):
                raise InputError("the policy does not fit the environment: it has no rule for an observation.")
            action, agent_state = policy.decide(agent_state, random, mask)
            next_observation, reward, terminated, truncated, mask = session.step(action)
            is_truncated = (truncated or not remaining) and not terminated
            steps.append(_LiveStep(observation, action, reward, next_observation, terminated, is_truncated))
            if terminated or truncated:
                return steps
            agent_state = policy.advance(agent_state, action, next_observation)
            observation = next_observation
        if self.criterion.is_undiscounted_total:
            raise create_nontermination_error()
        return steps

    def __repr__(self) -> str:
        sizes = f"{len(self.spaces.observations):,} observations, {len(self.spaces.actions):,} actions"
        return f"LiveEnvironment({sizes}, {self.criterion}; {self.reason})"


class EnvironmentSession:
    """An environment in use. Actions and observations are indices, and a mask is None or a bool for each action."""

    def __init__(self, env: Any, interface: SpaceAdapter, seed: int) -> None:
        self._env = env
        self._interface = interface
        self._actions = interface.actions
        self._seed: int | None = seed
        self._masks_in_observation = isinstance(env.observation_space, gymnasium.spaces.Dict)

    def reset(self) -> tuple[int, Array | None]:
        """Start an episode. Returns the first observation and the mask."""
        observation, info = self._env.reset(seed=self._seed)
        self._seed = None
        return self._interface.encode_observation(observation), self._read_mask(observation, info, truncated=False)

    def step(self, action: int) -> tuple[int, float, bool, bool, Array | None]:
        """Returns the observation, the reward, terminated, truncated and the action mask.

        This is the hot path: a toy environment steps in microseconds.
        """
        observation, reward, terminated, truncated, info = self._env.step(self._actions[action])
        reward = float(reward)
        if not math.isfinite(reward):
            raise InputError("the environment gave a reward that is not a finite number.")
        if terminated:
            return self._interface.encode_final_observation(observation), reward, True, truncated, None
        masked = "action_mask" in info or self._masks_in_observation
        mask = self._read_mask(observation, info, truncated) if masked else None
        return self._interface.encode_observation(observation), reward, False, truncated, mask

    def _read_mask(self, observation: Any, info: Any, truncated: bool) -> Array | None:
        given = get_action_mask(observation, info)
        available = None if given is None else self._interface.decode_mask(given)
        if available is None or True in available.data:
            return available
        if not truncated:
            raise InputError("the environment's action_mask offers no action, but its episode has not ended.")
        return None


def get_time_limit(env: Any) -> int | None:
    """The steps after which an environment's own wrappers truncate an episode."""
    return min((layer._max_episode_steps for layer in _find_time_limits(env)), default=None)


def _find_time_limits(env: Any) -> list[Any]:
    layers = [env]
    while isinstance(layers[-1], gymnasium.Wrapper):
        layers.append(layers[-1].env)
    kinds = (gymnasium.wrappers.TimeLimit, ModelEnv)
    return [layer for layer in layers if isinstance(layer, kinds) and layer._max_episode_steps]


@contextmanager
def _override_time_limit(env: Any, horizon: int | None) -> Iterator[Any]:
    """The environment with `horizon` as its time limit, until the context exits."""
    if horizon == get_time_limit(env):
        yield env
        return
    original_limits = [(layer, layer._max_episode_steps) for layer in _find_time_limits(env)]
    try:
        for layer, _ in original_limits:
            layer._max_episode_steps = math.inf
        yield env if horizon is None else gymnasium.wrappers.TimeLimit(env, horizon)
    finally:
        for layer, steps in original_limits:
            layer._max_episode_steps = steps
