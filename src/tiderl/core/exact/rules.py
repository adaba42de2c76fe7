"""Convert each accepted form of a policy argument into a `Policy` that fits a model."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tiderl._base import limits
from tiderl._base.arrays import Array, convert_to_floats, normalize_distributions
from tiderl._base.errors import InputError, describe_failure
from tiderl._base.results import Result
from tiderl.core.exact.product import Product
from tiderl.core.model.criterion import Criterion
from tiderl.core.model.model import Model
from tiderl.core.model.spaces import HasSpaces, Spaces
from tiderl.core.policy.memory import Memory
from tiderl.core.policy.policy import Policy, TablePolicy

_RELEVANT_LIFETIMES = 37  # multiples of 1 / (1 − discount), after which the remaining weight is below float64 precision
_MAX_RULE_CALLS = 5_000_000


def to_policy(model: HasSpaces, policy: Any) -> Policy:
    """Convert a `Policy`, an array of probabilities, the word "uniform", a function, or a mapping from observations."""
    if isinstance(policy, Policy):
        return policy.fitted(model)
    if isinstance(policy, str) and policy == "uniform":
        return _build_uniform_policy(model)
    if isinstance(policy, Result):
        raise InputError(f"expected a policy, not the whole {type(policy).__name__}. Pass its .policy.")
    if isinstance(policy, Mapping):
        return _from_mapping(model, policy)
    return from_rule(model, policy) if callable(policy) else Policy.from_array(model, policy)


def to_table_policy(model: HasSpaces, policy: Any, job: str) -> TablePolicy:
    """As `to_policy`, for a job that reads the policy's probabilities."""
    converted = to_policy(model, policy)
    if not isinstance(converted, TablePolicy):
        raise InputError(f"{job} needs a policy that is a table, not {converted!r}. Plan with a period or with nodes.")
    return converted


def from_rule(model: HasSpaces, rule: Callable[..., Any]) -> TablePolicy:
    """Tabulate `rule(observation)` or `rule(step, observation)`, which gives an action or `{action: probability}`.

    The observation is the model's label, and None before the first one. The rule may fail on unreachable observations.
    """
    memory = Memory.latest(model)
    spaces = memory.spaces
    observations = list(spaces.observation_labels)
    observations = observations if spaces.observes_first else [None, *observations]
    takes_step = _has_step_parameter(rule)
    step_count = _count_relevant_steps(model) if takes_step else 1
    limits.require_within(
        "calls of the rule", step_count * len(observations), _MAX_RULE_CALLS, "Give a shorter horizon."
    )
    limits.require_within("policy entries", step_count * len(observations) * len(spaces.actions), limits.ENTRIES)
    table = np.empty((step_count, len(observations), len(spaces.actions)))
    failures: dict[tuple[int, int], str] = {}
    for step, label in np.ndindex(table.shape[:2]):
        arguments = (step, observations[label]) if takes_step else (observations[label],)
        try:
            table[step, label] = _parse_choice(spaces, rule(*arguments))
        except Exception as error:
            failures[step, label] = f"the rule failed on {', '.join(map(repr, arguments))}: {describe_failure(error)}"
            table[step, label] = 1 / len(spaces.actions)
    _raise_reachable_failure(model, TablePolicy(table, memory), failures)
    return TablePolicy(_find_shortest_period(table), memory)


def _build_uniform_policy(model: HasSpaces) -> TablePolicy:
    memory = Memory.latest(model)
    if isinstance(model, Model) and not model.allowed.all():
        return Product.from_model(model, memory).build_uniform_policy()
    actions = len(model.spaces.actions)
    return TablePolicy(np.full((1, len(memory.labels), actions), 1 / actions), memory)


def _from_mapping(model: HasSpaces, choices: Mapping[Any, Any]) -> TablePolicy:
    spaces = model.spaces
    start = Memory.latest(model).labels[0]

    def find_index(observation: Any) -> int:
        is_start = not spaces.observes_first and observation in (None, start)
        return -1 if is_start else spaces.find_observation(observation)

    choice_by_index = {find_index(observation): choice for observation, choice in choices.items()}

    def get_choice(observation: Any) -> Any:
        if find_index(observation) not in choice_by_index:
            raise InputError("the mapping has no entry for it.")
        return choice_by_index[find_index(observation)]

    return from_rule(model, get_choice)


def _has_step_parameter(rule: Callable[..., Any]) -> bool:
    try:
        inspect.signature(rule).bind(None)
    except TypeError:
        return True
    except ValueError:  # a built-in without a signature
        pass
    return False


def _count_relevant_steps(model: Any) -> int:
    criterion = Criterion(getattr(model, "discount", 1.0), getattr(model, "horizon", None))
    if criterion.is_undiscounted_total:
        raise InputError("a rule that takes the step needs a horizon, or a discount below 1.")
    return criterion.compute_episode_length(_RELEVANT_LIFETIMES)


def _parse_choice(spaces: Spaces, choice: Any) -> Array:
    probabilities = np.zeros(len(spaces.actions))
    if not isinstance(choice, Mapping):
        probabilities[spaces.find_action(choice)] = 1
        return probabilities
    for action, probability in choice.items():
        probabilities[spaces.find_action(action)] += convert_to_floats("a probability", probability, ())
    return normalize_distributions("the probabilities", probabilities)


def _raise_reachable_failure(model: HasSpaces, policy: TablePolicy, failures: dict[tuple[int, int], str]) -> None:
    if not failures:
        return
    is_reachable = np.ones(policy.table.shape[:2], bool)
    if isinstance(model, Model):
        is_reachable = Product.from_model(model, policy.memory).find_reachable_rules(policy.choices)[:, 0]
    elif not model.spaces.observes_first:
        is_reachable[1:, 0] = False
    for index, message in failures.items():
        if is_reachable[index]:
            raise InputError(message)


def _find_shortest_period(table: Array) -> Array:
    """Return the shortest prefix of `table[step]` whose repetition equals it."""
    for period in range(1, min(len(table) // 2, 1000) + 1):
        if np.array_equal(table[period], table[0]) and np.array_equal(table[period:], table[:-period]):
            return table[:period].copy()
    return table
