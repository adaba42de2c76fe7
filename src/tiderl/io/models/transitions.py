"""Read and write a table of transitions: one row for each outcome, with named states and actions."""

import dataclasses
import unicodedata
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from tiderl._base.arrays import SUM_TOLERANCE, Array
from tiderl._base.errors import InputError, quote_name
from tiderl._base.files import FilePath
from tiderl.core.model.model import Model
from tiderl.core.model.spaces import Names, parse_name
from tiderl.core.model.validation import ROUNDING_TOLERANCE, RowError
from tiderl.io.models.native import get_outcome_columns
from tiderl.io.models.tokens import resolve_discount
from tiderl.io.tables import databases, workbooks
from tiderl.io.tables.csv_writer import format_csv, needs_formula_escape
from tiderl.io.tables.decoded_table import MISSING, DecodedTable, decode_table, has_columns
from tiderl.io.tables.headers import ColumnSpec
from tiderl.io.tables.sources import expand_pattern

SUFFIXES = (".csv", ".tsv", ".parquet", *workbooks.SUFFIXES)
_COLUMNS = {
    "state": ColumnSpec("label", ("from", "from_state"), required=True),
    "action": ColumnSpec("label", required=True),
    "next_state": ColumnSpec("label", ("to", "to_state"), required=True),
    "probability": ColumnSpec("number", ("prob", "p"), required=True),
    "reward": ColumnSpec("number"),
    "cost": ColumnSpec("number"),
    "terminated": ColumnSpec("label", ("terminal", "done", "ends")),
    "start": ColumnSpec("number"),
    "observation": ColumnSpec("label"),
    "first_observation": ColumnSpec("label"),
    "discount": ColumnSpec("number"),
}


def is_log(source: str) -> bool:
    """Logs use the same file types, but only a table of transitions has the probability of a next state."""
    if databases.is_database_url(source) or expand_pattern(source) != [source]:
        return True
    required = {
        name: ColumnSpec("label", _COLUMNS[name].aliases, required=True) for name in ("probability", "next_state")
    }
    return Path(source).suffix.lower() in (*SUFFIXES, ".txt") and not has_columns(source, required)


def read_transitions(path: FilePath, discount: float | None) -> Model:
    """The model of a CSV file, a Parquet file or a workbook. `discount`, if given, overrides the file's."""
    sheet = decode_table(path, _COLUMNS)
    if ("reward" in sheet) == ("cost" in sheet):
        raise InputError('the table needs a column "reward" or a column "cost", but not both.')
    states = _collect_names(sheet, "state", "next_state")
    actions = _collect_names(sheet, "action")
    state = sheet.get_label_indices("state", states)
    action = sheet.get_label_indices("action", actions)
    observed: dict[str, Any] = {}
    if "observation" in sheet:
        observations = _collect_names(sheet, "first_observation", "observation")
        observed = {
            "observation": sheet.get_label_indices("observation", observations),
            "observations": _unescape_names(observations),
        }
        if "first_observation" in sheet:
            first = sheet.get_label_indices("first_observation", observations, optional=True)
            first = np.where(first == MISSING, np.nan, first)
            observed["first_observation"] = _get_group_values(sheet, "first_observation", first, state, len(states))
            given = np.bincount(state, ~np.isnan(first))[state] > 0
            sheet.check_rows(given, "state", "state {} has no first_observation.")
    has_rows = np.bincount(state, minlength=len(states)) > 0
    start = has_rows / has_rows.sum()
    if "start" in sheet:
        start = _get_group_values(sheet, "start", sheet.get_numbers("start", optional=True), state, len(states))
    stated = None
    if "discount" in sheet and not np.isnan(column := sheet.get_numbers("discount", optional=True)).all():
        stated = float(_get_group_values(sheet, "discount", column, 0 * state, 1)[0])
    probability = sheet.get_numbers("probability")
    next_state = sheet.get_label_indices("next_state", states)
    is_probability = (probability >= -ROUNDING_TOLERANCE) & (probability <= 1 + SUM_TOLERANCE)
    sheet.check_rows(is_probability, "probability", "{} is not a probability.")
    _reject_misspelled_states(sheet, states, state, next_state)
    reward = sheet.get_numbers("cost" if "cost" in sheet else "reward")
    ends = sheet.get_flags("terminated", len(state))
    is_terminal_row = _find_terminal_rows(state, next_state, ends, start if "start" in sheet else None)
    _check_terminal_rewards(sheet, is_terminal_row, action, reward)
    try:
        model = Model.from_outcomes(
            state=state,
            action=action,
            next_state=next_state,
            probability=probability,
            reward=reward,
            ends=ends,
            states=_unescape_names(states),
            actions=_unescape_names(actions),
            start=start,
            discount=resolve_discount(stated, discount),
            costs="cost" in sheet,
            **observed,
        )
    except RowError as error:
        row_state, action_index = divmod(error.row, len(actions))
        if row_state in state:
            first_row = int(np.argmax((state == row_state) & (action == action_index)))
            raise sheet.build_row_error(first_row, str(error)) from None
        remedy = 'Give it rows, or mark the rows that lead to it in a column "terminated".'
        raise sheet.build_row_error(int(np.argmax(next_state == row_state)), f"{error} {remedy}") from None
    if any(isinstance(parse_name(name), tuple) for name in actions):
        return model.with_parts(spaces=dataclasses.replace(model.spaces, action_type="literal"))
    return model


def _reject_misspelled_states(sheet: DecodedTable, states: Names, state: Array, next_state: Array) -> None:
    """Reject an unreachable state whose name differs from another's only in case or a final period."""
    is_intended = np.bincount(next_state, minlength=len(states)) > 0
    if "start" in sheet:
        is_intended[state[~np.isnan(sheet.get_numbers("start", optional=True))]] = True
    if not is_intended.all():
        folded = [unicodedata.normalize("NFKC", name).casefold().rstrip(".") for name in states]
        spellings = Counter(folded)
        is_intended |= [spellings[name] == 1 for name in folded]
        complaint = "nothing leads to the state {}, and another is spelt nearly alike. Correct it, or give it a start."
        sheet.check_rows(is_intended[state], "state", complaint)


def _find_terminal_rows(state: Array, next_state: Array, ends: Array, start: Array | None) -> Array:
    """The rows of terminal states: entering one ends the episode, and no episode continues from it."""
    size = max(state.max(), next_state.max()) + 1

    def make_mask(states: Array) -> Array:
        return np.bincount(states, minlength=size) > 0

    leaves = state != next_state
    terminal = make_mask(next_state[leaves]) & ~make_mask(next_state[leaves & ~ends])
    if start is None:
        return (terminal & ~make_mask(state[leaves]))[state]
    return (terminal & (start[:size] == 0) & ~make_mask(state[leaves & ~ends]))[state]


def _check_terminal_rewards(sheet: DecodedTable, is_terminal_row: Array, action: Array, reward: Array) -> None:
    """A terminal state's reward is never collected, so it must be 0 or the most common one of the table or action."""
    is_valid = ~is_terminal_row | (reward == 0)
    if is_valid.all():
        return
    for rows in (
        np.ones(len(reward), bool),
        *(action == action_index for action_index in np.unique(action[~is_valid])),
    ):
        values, counts = np.unique(reward[rows & ~is_terminal_row], return_counts=True)
        is_valid |= rows & np.isin(reward, values[2 * counts >= counts.sum()])
    noun = "cost" if "cost" in sheet else "reward"
    remedy = "Add it to the rows that lead here, and set it to 0."
    sheet.check_rows(is_valid, noun, f"the {noun} {{}} is never paid: this state is terminal once entered. {remedy}")


def format_transitions(model: Model) -> tuple[str, list[str]]:
    """The text of a CSV file, and a warning for each part of the model that it loses."""
    for name in (*model.states, *model.actions, *model.observations):
        if not name or name != name.strip():
            raise InputError(f"a table cannot keep the spaces of the name {quote_name(name)}. Save the model as .npz.")
    outcomes = get_outcome_columns(model)
    states = np.array(model.states, object)
    observations = np.array(model.observations, object)
    state = outcomes["state"]
    is_terminal_row = _find_terminal_rows(state, outcomes["next_state"], outcomes["ends"], model.initial)
    columns = {
        "state": states[state],
        "action": np.array(model.actions, object)[outcomes["action"]],
        "next_state": states[outcomes["next_state"]],
        "probability": outcomes["probability"],
        "cost" if model.costs else "reward": np.where(is_terminal_row, 0.0, outcomes["reward"]),
        "terminated": outcomes["ends"].astype(int),
        "start": np.where(np.diff(state, prepend=-1) > 0, model.initial[state].astype(object), ""),
        "discount": np.array([model.discount] + [""] * (len(state) - 1), object),
    }
    if not (model.fully_observed and model.observations == model.states):
        columns["observation"] = observations[outcomes["observation"]]
        if model.first_observation is not None:
            columns["first_observation"] = observations[model.first_observation[state]]
    warnings = []
    if model.horizon is not None:
        warnings.append(f"A table does not keep the horizon. To read it as it was, give --horizon {model.horizon}.")
    if model.estimated:
        warnings.append("A table does not keep that the model is an estimate. A .npz file does.")
    if model.must_terminate:
        warnings.append("A table does not keep that episodes must reach the goal. A .npz file does.")
    if model.final_rewards is not None:
        warnings.append("A table holds a terminal state's reward times this discount, so it is wrong at any other.")
    return format_csv(list(columns), list(columns.values())), warnings


def _collect_names(sheet: DecodedTable, *columns: str) -> Names:
    return tuple(dict.fromkeys(name for column in columns if column in sheet for name in sheet.list_labels(column)))


def _unescape_names(names: Names) -> Names:
    return tuple(name[1:] if name[0] == "'" and needs_formula_escape(name[1:]) else name for name in names)


def _get_group_values(sheet: DecodedTable, name: str, values: Array, group: Array, size: int) -> Array:
    """The one value that the rows of each group give, or 0 if they are all empty."""
    given = ~np.isnan(values)
    result = np.zeros(size)
    result[group[given]] = values[given]
    sheet.check_rows(
        ~given | (result[group] == values), name, f"the {name} is {{}} here, but a later row gives another."
    )
    return result
