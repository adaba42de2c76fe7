"""Evaluate a user's policy, or function of the table, on the logged rows."""

from typing import Any

import numpy as np
import polars as pl

from tiderl._base.arrays import SUM_TOLERANCE, Array, convert_to_floats
from tiderl._base.errors import InputError, describe_failure, format_names
from tiderl.core.model.spaces import Spaces
from tiderl.core.policy.frames import to_frame
from tiderl.core.policy.policy import Policy


def evaluate_table_rule(name: str, rule: Any, table: pl.DataFrame, spaces: Spaces) -> Array:
    """Return the probabilities `[row, action]` of `rule`, the argument called `name`.

    A function gets `table`. It returns an action for each row, one action for all rows, a Polars expression for the
    action, a frame with a column of probabilities for each action, or those probabilities in the log's action order.
    """
    result: Any
    if isinstance(rule, Policy):
        result = rule.predict_probabilities(table)
    else:
        try:
            result = rule(table)
            result = table.select(result).to_series() if isinstance(result, pl.Expr) else result
        except Exception as error:
            raise InputError(f"{name} failed on the table of features: {describe_failure(error)}") from error
    shape = (len(table), len(spaces.actions))
    if hasattr(result, "columns") or isinstance(result, dict):
        frame = to_frame(result)
        columns = {series.name: convert_to_floats(name, series, (len(table),)) for series in frame}
    elif np.ndim(result) == 2:
        columns = dict(zip(spaces.actions, convert_to_floats(name, result, shape).T, strict=True))
    elif np.size(result) in (1, len(table)):
        labels = np.asarray(result, object)
        columns = {label: labels == label for label in set(labels.flat)}
    else:
        raise InputError(f"{name} must return one action for each of the {len(table):,} rows, not {len(result):,}.")
    probabilities = np.zeros(shape)
    for label, column in columns.items():
        if column.any():
            try:
                probabilities[:, spaces.find_action(label)] += column
            except InputError:
                actions = format_names(spaces.actions)
                raise InputError(f"{name} takes the action {label!r}, but the log has only {actions}.") from None
    is_valid = (probabilities >= 0).all(axis=1) & (np.abs(probabilities.sum(axis=1) - 1) <= SUM_TOLERANCE)
    if not is_valid.all():
        raise InputError(f"{name} must give probabilities that sum to 1, not {probabilities[~is_valid][0].tolist()}.")
    return probabilities
