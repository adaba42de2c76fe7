"""States and their values as Polars tables, with the model's labels."""

import polars as pl

from tiderl._base.arrays import Array
from tiderl.core.model.model import Model
from tiderl.core.model.spaces import Spaces
from tiderl.core.policy.frames import build_state_frame


def build_state_columns(model: Model) -> pl.DataFrame:
    """One row for each state: a column for each field of its label, or `state`. A state without the field has null."""
    bins = model.spaces.bins if model.fully_observed else ()
    frame = build_state_frame(Spaces((), model.states, True, columns=model.state_columns, bins=bins))
    if not frame.width:  # A single state needs no column to identify it.
        frame = pl.DataFrame({"state": model.states})
    if frame.width == 1 and frame.dtypes == [pl.String]:  # Numbers and a few names, such as "failed", are numeric.
        numbers = frame.cast(pl.Float64, strict=False)
        values = numbers.to_series()
        if 4 * values.null_count() < frame.height and values.drop_nulls().is_unique().all():  # "007" is not "7".
            frame = numbers
    is_integer = [
        column.dtype.is_float() and ((column == column.round()) & (column.abs() < 2**63)).all() for column in frame
    ]
    return frame.cast({name: pl.Int64 for name, flag in zip(frame.columns, is_integer, strict=True) if flag})


def build_value_table(model: Model, probabilities: Array, state_values: Array, action_values: Array) -> pl.DataFrame:
    """The state's columns, its most probable `action`, its `value`, and `q_<action>`, null where unavailable."""
    values = pl.DataFrame(
        [
            pl.Series("action", model.actions).gather(probabilities.argmax(axis=1)),
            pl.Series("value", state_values),
            *(
                pl.Series(f"q_{name}", column).set(pl.Series(~is_allowed), None)
                for name, column, is_allowed in zip(model.actions, action_values.T, model.allowed.T, strict=True)
            ),
        ]
    )
    states = build_state_columns(model)
    if any(column.has_nulls() for column in states):  # Some states are not records, such as "failed".
        states = states.select(pl.Series("state_name", model.states), pl.all())
    return states.rename({name: f"state_{name}" for name in states.columns if name in values}).hstack(values)
