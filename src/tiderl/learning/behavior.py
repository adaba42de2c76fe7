"""The behaviour policy that PASQL follows while it learns."""

from typing import Any

import numpy as np

from tiderl._base.arrays import Array
from tiderl._base.errors import InputError, quote_name, require_choice
from tiderl._jit.random_streams import create_generator
from tiderl.core.exact.rules import to_table_policy
from tiderl.core.model.spaces import HasSpaces
from tiderl.core.policy.distributions import normalize_weights
from tiderl.core.policy.memory import Memory, MemoryLike
from tiderl.core.policy.policy import Policy, TablePolicy

BEHAVIOR_NAMES = ("random", "uniform")


def resolve_memory(model: HasSpaces, memory: MemoryLike, behavior: Any) -> Memory:
    """By default, use the memory of `behavior` if that is a table policy."""
    return Memory.of(model, behavior.memory if memory is None and isinstance(behavior, TablePolicy) else memory)


def build_behavior_table(behavior: Any, memory: Memory, action_mask: Array, seed: int) -> Array:
    """Return probabilities `[phase, agent_state, action]`.

    The default is "random", because under a uniform behaviour the limit does not depend on the phase.
    """
    period = len(action_mask)
    if behavior is None or isinstance(behavior, str):
        require_choice("behavior", behavior or "random", BEHAVIOR_NAMES)
        uniform = normalize_weights(np.ones(action_mask.shape), action_mask)
        if behavior == "uniform":
            return uniform
        weights = create_generator(seed, 1).gamma(0.5, size=action_mask.shape)
        return 0.7 * normalize_weights(weights, action_mask) + 0.3 * uniform
    if isinstance(behavior, Policy):
        policy = to_table_policy(memory, behavior, "PASQL's behavior")
    else:
        policy = Policy.from_array(memory, behavior, memory)
    if policy.nodes > 1 or policy.memory.labels != memory.labels:
        raise InputError("the behavior must have the same agent states as the learner.")
    if period % policy.period:
        raise InputError(f"the behavior has period {policy.period}, which does not divide the period {period}.")
    table = np.tile(policy.table, (period // policy.period, 1, 1))
    for _, agent_state, action in np.argwhere((table > 0) & ~action_mask)[:1]:
        raise InputError(
            f"the behavior takes action {quote_name(policy.actions[action])} in agent state "
            f"{quote_name(memory.labels[agent_state])}, where it is not allowed."
        )
    return table
