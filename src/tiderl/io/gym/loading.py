"""Load a Gymnasium environment: as a model where its table can be trusted, and live otherwise."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import gymnasium
import numpy as np

from tiderl._base.errors import InputError, describe_failure, quote_name, require_number
from tiderl.core.model.model import Model
from tiderl.io.gym.interface import SpaceAdapter
from tiderl.io.gym.live import LiveEnvironment, get_time_limit

_TRANSPARENT_WRAPPERS = {
    "HumanRendering",
    "OrderEnforcing",
    "PassiveEnvChecker",
    "RecordEpisodeStatistics",
    "RecordVideo",
    "RenderCollection",
    "TimeLimit",
}


def from_gymnasium(
    env_or_id: Any,
    discount: float = 0.99,
    hide: Sequence[int] = (),
    observe: Callable[[Any], Any] | None = None,
    observations: Iterable[Any] | None = None,
    **keywords: Any,
) -> Model | LiveEnvironment:
    """A `Model` from the environment's own table if nothing can have made that wrong, or else a `LiveEnvironment`.

    The environment's time limit becomes the horizon.

    Args:
        env_or_id: An environment with a finite action space, or its registered ID.
        discount: The discount factor.
        hide: Indices into a tuple or multi-discrete observation that the agent does not see. The policy still takes
            the whole observation.
        observe: A function from an observation of any space to what the agent sees. The policy takes its values.
        observations: All values of `observe`. Where the space cannot be listed, they are by default found by sampling.
        **keywords: For `gymnasium.make`.

    >>> from_gymnasium("FrozenLake-v1", map_name="8x8")
    Model(64 states, 4 actions, fully observed, discount 0.99, horizon 100)
    """
    require_number("discount", discount, 0, 1)
    if observe is not None and not callable(observe):
        raise InputError(f"observe must be a function of the observation, not {type(observe).__name__}.")
    env = _make_environment(env_or_id, keywords)
    interface = SpaceAdapter(env, hide, observe, observations)
    if reason := _find_table_problem(env):
        return LiveEnvironment(env, interface, float(discount), get_time_limit(env), reason)
    table = env.unwrapped.P
    state_count = int(env.observation_space.n)
    rows = [(s, a, *outcome) for s in table for a in table[s] for outcome in table[s][a] if outcome[0] != 0]
    state, action, probability, next_state, reward, ends = np.array(rows, float).T
    observation = np.array([interface.encode_observation(value) for value in range(state_count)])
    model = Model.from_outcomes(
        state=state,
        action=action,
        next_state=next_state,
        probability=probability,
        reward=reward,
        ends=ends,
        observation=observation[next_state.astype(int)],
        first_observation=observation,
        states=state_count,
        actions=len(interface.actions),
        observations=interface.spaces.observations,
        start=env.unwrapped.initial_state_distrib,
        discount=discount,
        horizon=get_time_limit(env),
    )
    return model.with_parts(spaces=interface.spaces)


def _make_environment(env_or_id: Any, keywords: dict[str, Any]) -> Any:
    if isinstance(env_or_id, str):
        try:
            return gymnasium.make(env_or_id.removeprefix("gym:"), **keywords)
        except Exception as error:
            raise InputError(f"Gymnasium cannot make {quote_name(env_or_id)}: {describe_failure(error)}") from error
    if keywords:
        raise InputError(f"an environment that is already made has no parameter {quote_name(next(iter(keywords)))}.")
    if isinstance(env_or_id, gymnasium.vector.VectorEnv):
        raise InputError("a vector environment emits a false transition after each episode. Pass a single one.")
    if not isinstance(env_or_id, gymnasium.Env):
        raise InputError(f"expected a Gymnasium environment or its ID, but got {type(env_or_id).__name__}.")
    return env_or_id


def _find_table_problem(env: Any) -> str:
    """Why the table cannot be used, if it cannot. Only code that is known to follow its table is trusted."""
    inner = env.unwrapped
    if not hasattr(inner, "P") or not hasattr(inner, "initial_state_distrib"):
        return "it has no table"
    while env is not inner:
        kind = type(env)
        if kind.__name__ not in _TRANSPARENT_WRAPPERS or not _is_defined_in(
            env, "gymnasium.wrappers.", "gymnasium.core"
        ):
            return f"the wrapper {kind.__name__} may make its table wrong"
        env = env.env
    if not _is_defined_in(inner, "gymnasium.envs.toy_text."):
        return "its own step or reset may not follow its table"
    if getattr(inner, "fickle_passenger", False):
        return "its table leaves out the fickle passenger"
    return ""


def _is_defined_in(env: Any, *modules: str) -> bool:
    return all((getattr(method, "__module__", None) or "").startswith(modules) for method in (env.step, env.reset))
