"""An environment's actions, and what the agent sees of its observations, by name."""

import contextlib
import copy
import warnings
from collections.abc import Callable, Iterable, Sequence
from itertools import islice, product
from typing import Any

import gymnasium
import numpy as np

from tiderl._base import limits
from tiderl._base.arrays import Array
from tiderl._base.errors import InputError, describe_failure, quote_name
from tiderl.core.model.spaces import OTHER, ActionType, Names, Spaces, format_name, freeze_value, index_names
from tiderl.io.gym.environment import ModelEnv
from tiderl.io.gym.spaces import count_values, flatten_mask, get_dtypes, list_values, parse_hidden_indices, split_space

_PROBE_COUNT = 5000  # Random steps, and as many samples of the space, to find the values of `observe`.
_MAX_DISTINCT_FRACTION = 0.8  # With more distinct values among the probes, `observe` counts as continuous.
_ACTION_TYPES: dict[type, ActionType] = {int: "integer", tuple: "tuple", np.ndarray: "array"}


class SpaceAdapter:
    """Converts an environment's values to indices into the names in `spaces`, and back.

    The environment of a model keeps the model's names, so that a policy for one fits the other.

    Attributes:
        spaces: The names.
        actions: The value that the environment takes for each action.
    """

    def __init__(
        self, env: Any, hide: Sequence[int], observe: Callable[[Any], Any] | None, observations: Iterable[Any] | None
    ) -> None:
        self._hidden = parse_hidden_indices(env.observation_space, hide)
        if self._hidden and observe:
            raise InputError("give hide or observe, not both.")
        if observations is not None and not observe:
            raise InputError("observations lists the values of observe, so it does not apply without that.")
        self._observe = observe
        self._action_space = env.action_space
        self._masks: dict[bytes, Array] = {}
        self._warned = False
        self._index_cache: dict[Any, int] = {}
        model_env = env.unwrapped if isinstance(env.unwrapped, ModelEnv) else None
        self._model_env = model_env if model_env and env.observation_space == model_env.observation_space else None
        self.actions = list_values("action", env.action_space)
        self._mask_order: Any = slice(None)
        if model_env and env.action_space == model_env.action_space:
            self.actions = self._mask_order = [model_env.action_names.index(name) for name in model_env.model.actions]
            action_spaces = model_env.model.spaces
        else:
            action_spaces = _build_action_spaces(self.actions)
        count = count_values(env.observation_space)
        # Where the observations cannot be listed they seldom repeat, but the values of `observe` do.
        self._caches_observed_values = observe is not None and (count is None or count > limits.STATES)
        observation_spaces = self._build_observation_spaces(env, observations)
        self.spaces = Spaces(
            actions=action_spaces.actions,
            action_type=action_spaces.action_type,
            action_dtype=action_spaces.action_dtype,
            action_columns=action_spaces.action_columns,
            action_parts=action_spaces.action_parts,
            observations=observation_spaces.observations,
            observes_first=observation_spaces.observes_first,
            hidden=observation_spaces.hidden,
            columns=observation_spaces.columns,
            bins=observation_spaces.bins,
        )
        self._name_indices = index_names(observation_spaces.observations)

    def encode_observation(self, observation: Any) -> int:
        """The index of what the agent sees."""
        value = self._apply_observe(observation) if self._caches_observed_values else observation
        try:
            return self._index_cache[value]
        except KeyError, TypeError:
            key = freeze_value(value)
        with contextlib.suppress(KeyError, TypeError):
            return self._index_cache[key]
        index = self._find_name(value if self._caches_observed_values else self._apply_observe(observation))
        if len(self._index_cache) < limits.AGENT_STATES:
            with contextlib.suppress(TypeError):
                self._index_cache[key] = index
        return index

    def encode_final_observation(self, observation: Any) -> int:
        """As `encode_observation`, at an episode's end, where environments may return invalid values."""
        try:
            return self.encode_observation(observation)
        except InputError:
            return 0

    def decode_mask(self, given: Any) -> Array:
        """Which of `actions` an `action_mask` allows. The array is cached, so it is read-only."""
        key = given.tobytes() if isinstance(given, np.ndarray) else repr(freeze_value(given)).encode()
        available = self._masks.get(key)
        if available is None:
            available = flatten_mask(self._action_space, given)[self._mask_order]
            available.flags.writeable = False
            if len(self._masks) * len(available) < limits.ENTRIES:
                self._masks[key] = available
        return available

    def _build_observation_spaces(self, env: Any, listed: Iterable[Any] | None) -> Spaces:
        space = env.observation_space
        if self._model_env and not self._observe:
            return self._model_env.model.spaces
        if listed is not None:
            values = list(islice(listed, limits.STATES + 1))
            limits.require_within("observations", len(values), limits.STATES)
            names: Iterable[str] = map(format_name, values)
        elif self._hidden:
            visible = [part for index, part in enumerate(split_space(space)) if index not in self._hidden]
            names = map(format_name, list_values("observation", gymnasium.spaces.Tuple(visible)) if visible else [()])
        elif self._caches_observed_values:
            names = (*self._discover_observations(env), OTHER)
        else:
            values = list_values("observation", space, limits.STATES if self._observe else limits.AGENT_STATES)
            names = (format_name(self._apply_observe(value)) for value in values)
        return Spaces((), tuple(dict.fromkeys(names)), observes_first=True, hidden=self._hidden)

    def _discover_observations(self, env: Any) -> Names:
        """The values of `observe` along random steps and on samples of the space, with the gaps between them filled."""
        walked = [self._apply_observe(observation) for observation in self._sample_random_walk(env)]
        space = copy.deepcopy(env.observation_space)  # Leave the random state of the user's space alone.
        space.seed(0)
        sampled = []
        for _ in range(_PROBE_COUNT):
            with contextlib.suppress(InputError):  # A sample may be unreachable.
                sampled.append(self._apply_observe(space.sample()))
        if _is_mostly_distinct(sampled):
            if _is_mostly_distinct(walked):
                raise InputError("observe gives a new value at nearly every step. Make it round, or list observations.")
            sampled = []
        found = {format_name(value): freeze_value(value) for value in walked + sampled}
        return tuple(sorted({*found, *map(format_name, _fill_gaps(list(found.values())))}, key=lambda n: (len(n), n)))

    def _sample_random_walk(self, env: Any) -> Iterable[Any]:
        rng = np.random.default_rng(0)
        is_done = False
        try:
            observation, info = env.reset(seed=0)
            for _ in range(_PROBE_COUNT):
                yield observation
                if is_done:
                    observation, info = env.reset()
                    is_done = False
                    continue
                given = get_action_mask(observation, info)
                available = range(len(self.actions)) if given is None else np.flatnonzero(self.decode_mask(given))
                action = self.actions[available[rng.integers(len(available))]]
                observation, _, terminated, truncated, info = env.step(action)
                is_done = terminated or truncated
        except Exception as error:
            raise InputError(f"the environment failed: {describe_failure(error)}") from error

    def _apply_observe(self, observation: Any) -> Any:
        if self._model_env:
            observation = self._model_env.get_observation(observation)
        try:
            return observation if self._observe is None else self._observe(observation)
        except Exception as error:
            raise InputError(f"observe failed on {quote_name(repr(observation))}: {describe_failure(error)}") from error

    def _find_name(self, visible: Any) -> int:
        name = format_name(visible, self._hidden)
        if name in self._name_indices:
            return self._name_indices[name]
        if not self.spaces.observes_first and visible == 0:  # A model's <start>, whose index is never used.
            return 0
        if OTHER not in self._name_indices:
            source = "observe" if self._observe else "the environment"
            raise InputError(f"{source} gave {quote_name(name)}, which is not among its observations.")
        if not self._warned:
            self._warned = True
            remedy = "To tell such values apart, list them all as observations."
            warnings.warn(
                f"observe gave the rare value {quote_name(name)}, which counts as {OTHER}. {remedy}", stacklevel=1
            )
        return self._name_indices[OTHER]


def get_action_mask(observation: Any, info: Any) -> Any:
    """The `action_mask` that came with a step, in its info or in an observation that is a dict."""
    if "action_mask" in info:
        return info["action_mask"]
    return observation.get("action_mask") if isinstance(observation, dict) else None


def _build_action_spaces(values: list[Any]) -> Spaces:
    first = values[0]
    dtypes = get_dtypes(first)
    return Spaces(
        actions=tuple(map(format_name, values)),
        observations=(),
        observes_first=True,
        action_type=_ACTION_TYPES[type(first)],
        action_dtype=dtypes if isinstance(first, np.ndarray) else "int64",
        action_parts=dtypes if isinstance(first, tuple) and any(dtypes) else (),
    )


def _is_mostly_distinct(values: list[Any]) -> bool:
    return len(set(map(format_name, values))) > _MAX_DISTINCT_FRACTION * _PROBE_COUNT


def _fill_gaps(values: list[Any]) -> list[Any]:
    """The whole numbers between those found, or all combinations of the parts of tuples, unless they are too many."""
    max_count = min(limits.AGENT_STATES, max(1000, 10 * len(values)))
    if all(isinstance(value, int) for value in values) and max(values) - min(values) < 2 * len(set(values)):
        return list(range(min(values), max(values) + 1))
    if all(isinstance(value, tuple) and len(value) == len(values[0]) for value in values):
        parts = [
            _fill_gaps(list({format_name(part): part for part in column}.values()))
            for column in zip(*values, strict=True)
        ]
        if np.prod([float(len(part)) for part in parts]) <= max_count:
            return list(product(*parts))
    return values
