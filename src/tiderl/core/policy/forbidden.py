"""Forbidden actions: a mapping from action names to the SQL conditions under which they may not be taken."""

from collections.abc import Mapping

import numpy as np
lazy import polars as pl

from tiderl._base.arrays import Array
from tiderl._base.errors import InputError, quote_name
from tiderl.core.model.spaces import Names
lazy from tiderl.core.policy.conditions import parse_condition

ALWAYS = "TRUE"


def list_condition_columns(forbidden: Mapping[str, str]) -> Names:
    """Return the columns that the conditions name."""
    conditions = (parse_condition(text) for text in forbidden.values() if text != ALWAYS)
    return tuple(dict.fromkeys(name for condition in conditions for name in condition.columns))


def compute_action_mask(forbidden: Mapping[str, str], actions: Names, frame: pl.DataFrame) -> Array:
    """Return `[row, action]`, which is False where the action is forbidden. Every row must keep an action."""
    action_mask = np.ones((frame.height, len(actions)), bool)
    for action, text in forbidden.items():
        try:
            action_mask[:, actions.index(action)] = text != ALWAYS and ~parse_condition(text).evaluate(frame)
        except InputError as error:
            raise InputError(f"forbidden[{quote_name(action)}]: {error}") from None
    if len(forbidden) == len(actions) and not (has_action := action_mask.any(axis=1)).all():
        row = frame.row(int(has_action.argmin()), named=True)
        values = "".join(f" {name} = {row.get(name)!r}" for name in list_condition_columns(forbidden))
        raise InputError(f"forbidden leaves no action{values and f' where{values}'}.")
    return action_mask
