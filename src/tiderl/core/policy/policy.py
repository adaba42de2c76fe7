"""The interface of every policy, and the tabular policy."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import numpy.typing as npt
lazy import polars as pl

from tiderl._base import limits
from tiderl._base.arrays import Array, Integer, convert_to_floats, make_read_only, normalize_distributions
from tiderl._base.errors import InputError, format_names, require_count
from tiderl._base.layout import render_html
from tiderl._jit.random_streams import sample_cumulative, sample_weighted
from tiderl.core.model.model import Model
from tiderl.core.model.spaces import HasSpaces, Names, Spaces
from tiderl.core.policy import printing, sql
from tiderl.core.policy.agent import Agent, RowAgent
from tiderl.core.policy.distributions import mask_actions, normalize_weights
from tiderl.core.policy.forbidden import compute_action_mask, list_condition_columns
from tiderl.core.policy.memory import Memory, MemoryLike
from tiderl.core.policy.tabulation import UNDEFINED
lazy from tiderl.core.policy import frames
lazy from tiderl.core.policy.conditions import parse_condition

_REQUIRES_NO_MEMORY = "this policy has a memory or a period, so a state does not determine it. Run policy.agent()."


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _DeploymentFields:
    baseline: Policy | None = None
    forbidden: Mapping[str, str] = frozendict()
    default_probabilities: Array | None = None


class Policy(_DeploymentFields, ABC):
    """An immutable policy: a table, a finite-state controller, alpha vectors, rules, or a function of raw columns.

    Every kind can be evaluated, saved, printed and run. `agent` returns the running state of one episode; `reset` and
    `act` drive an agent that the policy owns.

    Attributes:
        baseline: For a policy from `update`, the policy that was in place. `assign` applies it to the holdout.
        forbidden: For each action name, the SQL condition on a row under which that action has probability 0.
        default_probabilities: `[action]`, for a row in an unknown state, or whose actions are all forbidden.

    Examples:
        >>> model = Model.from_arrays([[[1], [1]]], [[0, 1]], states=["home"], actions=["wait", "offer"])
        >>> policy = Policy.from_array(model, [[0, 1]])
        >>> policy.distribution("home")
        {'wait': 0.0, 'offer': 1.0}
        >>> policy.agent(seed=0).act("home")
        'offer'
    """

    model: Model | None  # the model that it was planned for, in which its agents track a belief

    @staticmethod
    def from_array(model: HasSpaces, probabilities: npt.ArrayLike, memory: MemoryLike = None) -> TablePolicy:
        """Build a table for `model` from `probabilities[phase, agent_state, action]` or `[agent_state, action]`."""
        memory = Memory.of(model, memory)
        table = convert_to_floats("the policy's probabilities", probabilities)
        shape = (len(memory.labels), len(memory.spaces.actions))
        if table.ndim not in (2, 3) or table.shape[-2:] != shape or not table.size:
            note = "" if memory.spaces.observes_first else " The first agent state is <start>."
            raise InputError(f"the policy must have shape (period, {shape[0]}, {shape[1]}), not {table.shape}.{note}")
        return TablePolicy(normalize_distributions("probabilities", table.reshape(-1, *shape)), memory)

    @staticmethod
    def from_choices(joint: npt.ArrayLike, memory: Memory) -> TablePolicy:
        """Build a table with memory nodes from the probabilities `joint[phase, node, label, action, next node]`."""
        choices = convert_to_floats("the choices", joint, copy=None)
        label_count = len(memory.labels)
        action_count = len(memory.spaces.actions)
        if choices.ndim != 5 or choices.shape[2:] != (label_count, action_count, choices.shape[1]) or not choices.size:
            expected_shape = f"(period, nodes, {label_count}, {action_count}, nodes)"
            raise InputError(f"the choices must have shape {expected_shape}, not {choices.shape}.")
        period, node_count = choices.shape[:2]
        choices = normalize_distributions("the choices", choices.reshape(period, node_count, label_count, -1))
        choices = choices.reshape(period, node_count * label_count, action_count, node_count)
        next_node = normalize_weights(choices, np.ones(node_count, bool)) if node_count > 1 else None
        return TablePolicy(choices.sum(axis=-1), memory, next_node)

    @property
    @abstractmethod
    def spaces(self) -> Spaces: ...

    @property
    def actions(self) -> Names:
        """The names of the actions."""
        return self.spaces.actions

    @property
    def input_columns(self) -> Names:
        """The columns of a table that the policy reads, apart from those that `forbidden` names."""
        return tuple(column.name for column in frames.split_states(self.spaces))

    def agent(self, seed: int | None = None, model: Model | None = None) -> Agent:
        """Create an agent with its own random stream. It tracks a belief given `model`, or in a policy from `plan`."""
        if model is not None:
            return Agent(self.fitted(model), seed, model)
        return RowAgent(self, seed) if list_condition_columns(self.forbidden) else Agent(self, seed, self.model)

    def distribution(self, state: Any) -> dict[Any, float]:
        """Return the probability of each action in `state`, for a policy without memory.

        A state of several columns is a tuple of their values, or a mapping by column. An unknown state of a tabular
        policy is an `InputError`.
        """
        raise InputError(_REQUIRES_NO_MEMORY)

    def predict_probabilities(self, table: Any) -> pl.DataFrame:
        """Return a Polars frame with a row for each row of `table`, and a column of probabilities for each action.

        Args:
            table: A Polars or pandas frame, an Arrow table or a mapping of columns. Other columns than
                `input_columns` and those that `forbidden` names are ignored.
        """
        return pl.DataFrame(self.predict_array(frames.to_frame(table)), list(self.actions), orient="row")

    def predict_array(self, frame: pl.DataFrame) -> Array:
        """Return `predict_probabilities` of a Polars frame as the array `[row, action]`."""
        inputs = frames.select_columns(frame, self.input_columns)
        action_mask = compute_action_mask(self.forbidden, self.actions, frame)
        return mask_actions(self.compute_probabilities(inputs, action_mask), action_mask, self.default_probabilities)

    def compute_probabilities(self, frame: pl.DataFrame, action_mask: Array) -> Array:
        """Return `[row, action]` for a frame of `input_columns`. The caller applies `action_mask[row, action]`."""
        raise InputError(_REQUIRES_NO_MEMORY)

    def to_sql(self, table_name: str) -> str:
        """Return a SELECT of the columns of `table_name`, and of `predict_probabilities` as a column for each action.

        The statement has no final semicolon, and runs in SQLite, DuckDB and PostgreSQL.
        """
        conditions = {action: parse_condition(text).to_sql() for action, text in self.forbidden.items()}
        forbidden = list(map(conditions.get, self.actions))
        return sql.format_query(
            table_name, self.actions, self._build_sql_lookup(), self.default_probabilities, forbidden
        )

    def _build_sql_lookup(self) -> sql.SqlLookup:
        raise InputError(
            "only rules, or a table without memory, can be written as SQL. To get rules, give --max-rules 12 "
            "(in Python, max_rules=12)."
        )

    def _predict_row(self, row: Mapping[str, Any]) -> dict[Any, float]:
        frame = frames.to_frame({name: [value] for name, value in row.items()} or {"": [None]})
        return self._label_probabilities(self.predict_array(frame)[0])

    def _label_probabilities(self, probabilities: Array) -> dict[Any, float]:
        return {self.spaces.get_action_key(action): value for action, value in enumerate(probabilities.tolist())}

    def _format_forbidden(self) -> str:
        return "".join(f"\nnever {action}{printing.format_where(text)}" for action, text in self.forbidden.items())

    def reset(self, seed: int | None = None) -> None:
        """Start an episode of the policy's own agent. A seed restarts the random stream; without one it goes on."""
        if "_agent" not in vars(self) or seed is not None:
            vars(self)["_agent"] = self.agent(seed)
        vars(self)["_agent"].reset()

    def act(self, observation: Any = None, mask: Any = None) -> Any:
        """Return the next action of the policy's own agent; see `Agent.act`."""
        if "_agent" not in vars(self):
            self.reset()
        return vars(self)["_agent"].act(observation, mask)

    def with_model(self, model: Model) -> Self:
        """Return the same policy, whose agents track a belief in `model`."""
        return dataclasses.replace(self.fitted(model), model=model)  # type: ignore[call-arg]

    @abstractmethod
    def fitted(self, model: HasSpaces) -> Self:
        """Return this policy reordered to the names of `model`. An `InputError` names any difference."""

    # Called by `Agent` and `rollout`. `agent.RunnablePolicy` documents them.

    @abstractmethod
    def begin(self, observation: Integer) -> Any: ...

    @abstractmethod
    def decide(
        self, internal_state: Any, random: np.random.Generator, mask: Array | None = None
    ) -> tuple[Integer, Any]: ...

    @abstractmethod
    def advance(self, internal_state: Any, action: Integer, observation: Integer) -> Any: ...

    def is_lost(self, internal_state: Any) -> Any:
        return internal_state == UNDEFINED

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_agent", "_cumulative", "_edges")}

    def _repr_html_(self) -> str:
        return render_html(self.__str__)


@dataclass(frozen=True, eq=False, repr=False)
class TablePolicy(Policy):
    """`probabilities[phase, agent_state, action]`, with the memory that gives the agent state.

    An ordinary MDP policy has period 1. A controller with memory nodes has one agent state for each node and label of
    its memory, node by node, and draws its next node from `next_node[phase, agent_state, action]`. It starts in node 0.
    """

    table: Array
    memory: Memory
    next_node: Array | None = None
    model: Model | None = None

    def __post_init__(self) -> None:
        if self.next_node is not None:
            vars(self)["next_node"] = make_read_only(self.next_node)

    @property
    def spaces(self) -> Spaces:
        return self.memory.spaces

    @property
    def probabilities(self) -> Array:
        """The probability of each action, as `[phase, agent_state, action]`."""
        return make_read_only(self.table)

    @property
    def period(self) -> int:
        """The number of phases."""
        return len(self.table)

    @property
    def nodes(self) -> int:
        """The number of memory nodes."""
        return 1 if self.next_node is None else self.next_node.shape[-1]

    @property
    def agent_states(self) -> Names:
        """The labels of the agent states."""
        if self.nodes == 1:
            return self.memory.labels
        return tuple(f"node {node}, {label}" for node in range(self.nodes) for label in self.memory.labels)

    @property
    def choices(self) -> Array:
        """The joint distribution `[phase, node, label, action, next node]`."""
        joint = self.probabilities[..., None] if self.next_node is None else self.table[..., None] * self.next_node
        return joint.reshape(self.period, self.nodes, -1, len(self.actions), self.nodes)

    @property
    def memoryless(self) -> bool:
        """Whether the latest observation alone determines the action distribution."""
        return self.memory.table is None and self.period == self.nodes == 1

    def distribution(self, state: Any) -> dict[Any, float]:
        if not self.memoryless:
            return super().distribution(state)
        spaces = self.spaces
        if not spaces.observes_first and (state is None or state == self.memory.labels[0]):
            return self._label_probabilities(self.table[0, 0])
        observation = spaces.find_observation(state)
        if list_condition_columns(self.forbidden):
            return self._predict_row(frames.build_state_row(spaces, observation, state))
        return self._label_probabilities(self._get_observation_table()[observation])

    def _get_observation_table(self) -> Array:
        """Return `[observation, action]`, which omits the agent state `<start>`."""
        if not self.memoryless:
            raise InputError(_REQUIRES_NO_MEMORY)
        return self.table[0, -len(self.spaces.observations) :]

    def compute_probabilities(self, frame: pl.DataFrame, action_mask: Array) -> Array:
        table = self._get_observation_table()
        states = frames.match_states(self.spaces, frame)
        if self.default_probabilities is not None:
            return np.vstack([table, self.default_probabilities])[states]  # UNDEFINED indexes the last row
        if len(unknown_rows := np.flatnonzero(states == UNDEFINED)):
            row = int(unknown_rows[0])
            raise InputError(
                f"row {row + 1}: the policy has no state with {format_names(frame.row(row))} in the columns "
                f"{format_names(frame.columns)}."
            )
        return table[states]

    def _build_sql_lookup(self) -> sql.SqlLookup:
        table = self._get_observation_table()
        columns = frames.split_states(self.spaces)
        if not columns:
            return sql.SqlLookup(["0"], [["0"]], table)
        keys = list(zip(*(column.format_sql_keys() for column in columns), strict=True))
        return sql.SqlLookup([column.format_sql_expression() for column in columns], keys, table)

    def fitted(self, model: HasSpaces) -> Self:
        memory, labels, actions = self.memory.fitted(model.spaces)
        if memory is self.memory:
            return self
        return Policy.from_choices(self.choices[:, :, labels][:, :, :, actions], memory)  # type: ignore[return-value]

    # The internal state is (phase * nodes + node) * label_count + label.

    def begin(self, observation: Integer) -> Integer:
        return self.memory.begin(observation) + 0 * observation

    def decide(
        self, internal_state: Integer, random: np.random.Generator, mask: Array | None = None
    ) -> tuple[Integer, Integer]:
        phase, agent_state = divmod(internal_state, self.table.shape[1])
        if mask is None:
            action = sample_cumulative(random, self._cumulative[phase, agent_state])
        else:
            action = sample_weighted(random, normalize_weights(self.table[phase, agent_state], mask))
        label_count = len(self.memory.labels)
        node = 0 if self.next_node is None else sample_weighted(random, self.next_node[phase, agent_state, action])
        return action, (phase + 1) % self.period * self.table.shape[1] + node * label_count + agent_state % label_count

    def advance(self, internal_state: Integer, action: Integer, observation: Integer) -> Integer:
        label = internal_state % len(self.memory.labels)
        next_label = self.memory.step(label, action, observation)
        return next_label + (internal_state - label) * (next_label != UNDEFINED)

    @cached_property
    def _cumulative(self) -> Array:
        return self.table.cumsum(axis=-1)

    def describe(self, phase: int, agent_state: int) -> str:
        """Format the distribution of the action, and of the next node, at one entry."""
        probabilities = self.table[phase, agent_state]
        choices = self.actions
        if self.next_node is not None:
            probabilities = probabilities[:, None] * self.next_node[phase, agent_state]
            choices = tuple(f"{action} → node {node}" for action in choices for node in range(self.nodes))
        return printing.format_distribution(dict(zip(choices, probabilities.ravel().tolist(), strict=True)))

    def text(self, reached: Array | None = None) -> str:
        """Format the table, omitting the entries where `reached[phase, agent_state]` is False."""
        if reached is None:
            reached = np.ones(self.table.shape[:2], bool)
            if not self.spaces.observes_first:  # <start> occurs only in node 0, at phase 0
                reached[:, :: len(self.memory.labels)] = False
                reached[0, 0] = True
        agent_states = np.flatnonzero(reached.any(axis=0)).tolist()
        labels = self.agent_states
        phases = range(self.period)
        has_long_period = self.period > printing.MAX_PHASE_COLUMNS
        headings = ["action (phases)"] if has_long_period else [f"phase {phase}" for phase in phases]
        columns = self.spaces.columns if labels == self.spaces.observations else ()
        rows = [[*(columns or ["agent state"]), *(headings if self.period > 1 else ["action"])]]
        for z in agent_states[: printing.MAX_ROWS]:
            cells = printing.split_name(labels[z], len(columns))
            if has_long_period:
                rows.append([*cells, self._describe_phase_ranges(z, np.flatnonzero(reached[:, z]))])
            else:
                rows.append([*cells, *(self.describe(phase, z) if reached[phase, z] else "" for phase in phases)])
        return printing.format_table(
            rows, {"states" if columns else "agent states": len(agent_states) - printing.MAX_ROWS}
        )

    def _describe_phase_ranges(self, agent_state: int, phases: Array) -> str:
        """Format one agent state over `phases`, merging consecutive phases with the same distribution."""
        probabilities = self.table[phases, agent_state]
        if self.next_node is not None:
            probabilities = probabilities[..., None] * self.next_node[phases, agent_state]
        is_change = np.diff(probabilities.reshape(len(phases), -1), axis=0).any(axis=1)
        ranges = np.split(phases, np.flatnonzero(is_change) + 1)
        parts = [
            f"{self.describe(run[0], agent_state)} ({run[0]}{f'–{run[-1]}' if len(run) > 1 else ''})"
            for run in ranges[: printing.MAX_PHASE_RANGES]
        ]
        return "; ".join(parts) + ("; ..." if len(ranges) > printing.MAX_PHASE_RANGES else "")

    def __str__(self) -> str:
        return self.text() + self._format_forbidden()

    def __repr__(self) -> str:
        nodes = f", {self.nodes} nodes" if self.nodes > 1 else ""
        return f"Policy(period {self.period}{nodes}, {self.table.shape[1]:,} agent states, {len(self.actions)} actions)"


def require_period(period: int, memory: Memory, nodes: int = 1) -> None:
    require_count("period", period)
    require_count("nodes", nodes)
    entry_count = period * nodes**2 * len(memory.labels) * len(memory.spaces.actions)
    limits.require_within("policy entries", entry_count, limits.ENTRIES, "Use a shorter period or a smaller memory.")
