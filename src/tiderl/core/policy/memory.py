"""Finite memories, which map a history of actions and observations to an agent state."""

import re
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

from tiderl._base.arrays import Array, make_read_only
from tiderl._base.errors import InputError, quote_name, require_count
from tiderl.core.model.spaces import HasSpaces, Names, Spaces, match_spaces
from tiderl.core.policy.tabulation import START, MemoryUpdate, require_window, tabulate_memory


@dataclass(frozen=True, eq=False, repr=False)
class Memory:
    """The function `z' = update(z, action, observation)`, as a table.

    Wherever a function takes `memory`, it also takes the text `"latest"`, `"window:3"` or `"window:3+actions"`, or
    a function for `from_function`.

    Attributes:
        spaces: The actions and observations that `update` is defined on.
        labels: The names of the agent states. If no observation precedes the first action, the first name is `<start>`.
        table: `table[z, action, observation]`, or −1 if unreachable. None for the latest observation.
        first: The first agent state for each first observation, if the table needs one.

    Examples:
        >>> sensor = UnconstrainedEnvironment(Spaces(("wait",), ("low", "high"), observes_first=True))
        >>> Memory.window(sensor, 2).labels
        ('low', 'high', 'low | low', 'low | high', 'high | low', 'high | high')
    """

    spaces: Spaces
    labels: Names
    table: Array | None = None
    first: Array | None = None

    def __post_init__(self) -> None:
        for name in ("table", "first"):
            if getattr(self, name) is not None:
                vars(self)[name] = make_read_only(getattr(self, name))

    @staticmethod
    def latest(model: HasSpaces) -> Memory:
        """The default: the agent state is the latest observation."""
        spaces = model.spaces
        return Memory(spaces, spaces.observations if spaces.observes_first else (START, *spaces.observations))

    @staticmethod
    def window(model: HasSpaces, length: int, actions: bool = False) -> Memory:
        """The last `length` observations and, with `actions`, the action that led to each."""
        require_count("the window's length", length, 1, 1000)
        if length == 1 and not actions:
            return Memory.latest(model)
        require_window(model, length, actions)

        def slide_window(window: tuple[str, ...], action: str | None, observation: str) -> tuple[str, ...]:
            return (*window, f"{action}>{observation}" if actions and action is not None else observation)[-length:]

        return Memory(model.spaces, *tabulate_memory(model, slide_window, (), " | ".join))

    @staticmethod
    def from_function(model: HasSpaces, update: MemoryUpdate, initial: Hashable = None) -> Memory:
        """Tabulate `update(agent_state, action, observation)` once, over the values that can be reached.

        Actions and observations are passed by name, and an agent state is any hashable value. If the model shows an
        observation before the first action, the first call is `update(initial, None, observation)`.
        """
        return Memory(model.spaces, *tabulate_memory(model, update, initial, str))

    @staticmethod
    def of(model: HasSpaces, memory: MemoryLike) -> Memory:
        """Resolve a `memory` argument: a `Memory`, its name, a function or None."""
        if isinstance(memory, Memory):
            return memory.fitted(model.spaces)[0]
        if callable(memory):
            return Memory.from_function(model, memory)
        if memory is None or memory == "latest":
            return Memory.latest(model)
        window = re.fullmatch(r"window:(\d{1,9})(\+actions)?", str(memory).lower().replace(" ", ""))
        if not window:
            raise InputError(
                f'there is no memory {quote_name(memory)}. Write "latest", "window:2" or "window:2+actions".'
            )
        return Memory.window(model, int(window[1]), bool(window[2]))

    def begin(self, observation: Any) -> Any:
        """Return the first agent state, given the index (or indices) of the first observation, if there is one."""
        if not self.spaces.observes_first:
            return 0
        return observation if self.first is None else self.first[observation]

    def step(self, agent_state: Any, action: Any, observation: Any) -> Any:
        """Return the index of the next agent state. The arguments are indices or arrays of them."""
        if self.table is None:
            return observation + (not self.spaces.observes_first)
        return self.table[agent_state, action, observation]

    def fitted(self, spaces: Spaces) -> tuple[Memory, Any, Any]:
        """Return this memory reordered to the names of `spaces`, and the permutations of agent states and actions."""
        own_spaces = self.spaces
        if own_spaces is spaces or own_spaces == spaces:
            return self, slice(None), slice(None)
        actions, observations = match_spaces(spaces, own_spaces)
        if self.table is None:
            order = observations if own_spaces.observes_first else [0, *(index + 1 for index in observations)]
            return Memory(spaces, tuple(self.labels[index] for index in order)), order, actions
        first = None if self.first is None else self.first[observations]
        return (
            replace(self, spaces=spaces, table=self.table[:, actions][:, :, observations], first=first),
            slice(None),
            actions,
        )

    def __repr__(self) -> str:
        return f"Memory({len(self.labels):,} agent states{', the latest observation' if self.table is None else ''})"


MemoryLike = Memory | str | MemoryUpdate | None


@dataclass(frozen=True)
class UnconstrainedEnvironment:
    """An environment in which any observation can follow any action."""

    spaces: Spaces
