"""The base class of policies that are functions of a table's raw columns."""

from collections.abc import Mapping
from dataclasses import dataclass, is_dataclass
from typing import Any, Never

import numpy as np

from tiderl._base.errors import InputError, format_names
from tiderl.core.model.model import Model
from tiderl.core.model.spaces import HasSpaces, Spaces, find_policy_indices, freeze_value
from tiderl.core.policy.agent import Agent, RowAgent
from tiderl.core.policy.distributions import mask_actions
from tiderl.core.policy.memory import Memory, UnconstrainedEnvironment
from tiderl.core.policy.policy import Policy, TablePolicy
lazy from tiderl.core.policy import frames


@dataclass(frozen=True, eq=False, repr=False)
class ColumnPolicy(Policy):
    """A policy without memory, given by `compute_probabilities` on the columns `input_columns`.

    It runs on a model through `fitted`, which tabulates it over the model's observations.
    """

    model = None

    def agent(self, seed: int | None = None, model: Model | None = None) -> Agent:
        return RowAgent(self, seed) if model is None else self.fitted(model).agent(seed, model)

    def distribution(self, state: Any) -> dict[Any, float]:
        if self.spaces.observations and not isinstance(state, Mapping):
            state = frames.build_state_row(self.spaces, self.spaces.find_observation(state), state)
        elif not isinstance(state, Mapping):
            state = freeze_value(state) if is_dataclass(state) else state
            values = state if isinstance(state, tuple | list) else (state,)
            columns = self.spaces.columns or frames.name_state_columns(len(values))
            if len(values) != len(columns):
                raise InputError(f"state must give the columns {format_names(columns)}, got {state!r}.")
            state = dict(zip(columns, values, strict=True))
        return self._predict_row(state)

    def to_table(self, spaces: Spaces) -> TablePolicy:
        """Tabulate the policy over the observations of `spaces`, whose columns it must be a function of."""
        if not spaces.observes_first:
            raise InputError("a policy of columns needs a model with an observation before the first action.")
        probabilities = self.predict_array(frames.build_state_frame(spaces))
        table = probabilities[:, find_policy_indices("actions", spaces.actions, self.actions)]
        return TablePolicy(np.ascontiguousarray(table[None]), Memory.latest(UnconstrainedEnvironment(spaces)))

    def fitted(self, model: HasSpaces) -> TablePolicy:  # type: ignore[override]
        """Tabulate the policy for `model`, without the actions that a fully observed state does not allow."""
        policy = self.to_table(model.spaces)
        if isinstance(model, Model) and model.fully_observed:
            return TablePolicy(mask_actions(policy.table[0], model.allowed, None)[None], policy.memory)
        return policy

    def _require_table(self, *arguments: Any, **keywords: Any) -> Never:
        raise InputError("a policy of columns has no observation indices. Tabulate it with policy.fitted(model).")

    begin = decide = advance = _require_table
