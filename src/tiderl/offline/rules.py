"""Match a user's rule (a baseline, a policy to assess, or the allowed actions) to the labels of a log."""

import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import product
from math import prod
from typing import Any, NamedTuple

import numpy as np

from tiderl._base.arrays import SUM_TOLERANCE, Array, convert_to_floats
from tiderl._base.errors import InputError, describe_failure, format_names, quote_name
from tiderl._base.results import to_json_value
from tiderl.core.model.spaces import Names, format_bin_names, format_name, parse_name
from tiderl.core.model.validation import require_size
from tiderl.core.policy.policy import Policy, TablePolicy
from tiderl.core.policy.rule_list import RulePolicy
from tiderl.data.logged.history import DeploymentHistory
from tiderl.data.logged.labels import Label, LabelSet, LogSchema, canonicalize_value, sort_labels

DEFAULT_KEYWORDS = {"baseline": "uniform", "policy": "uniform", "allowed": "all"}
_VALUE_HEADINGS = ("probability", "share", "allowed")  # headings of a table with one row for each state and action
_PROBABILITIES_KEY = "shares"
_FORMULA_ESCAPE = re.compile(r"^'(?='*\s*[-+=@])")  # the apostrophe that policy.csv puts before such a label

# JSON data: a keyword, or pairs, which are (heading, cells) for a table, and otherwise (state, choice).
SerializedRule = str | list[list[Any]]


class _Entry(NamedTuple):
    state: tuple[str | None, ...]  # None matches any value
    action: Label
    value: float


class ActionTable(NamedTuple):
    """A sparse table of values by state and action label. `name` is the argument's name, for error messages."""

    name: str
    rows: list[_Entry] | None  # None for the uniform table

    def collect_labels(self) -> LabelSet:
        """Return the fully specified states, and the actions."""
        rows = self.rows or []
        states = dict.fromkeys(row.state for row in rows if None not in row.state)
        return LabelSet(tuple(states), tuple(dict.fromkeys(row.action for row in rows)))  # type: ignore[arg-type]

    def to_array(self, labels: LabelSet) -> Array:
        """Return `[state, action]`, with NaN where the table has no entry."""
        if self.rows is None:
            return np.full(labels.shape, 1 / labels.shape[1])
        is_given_column = [cell is not None for cell in self.rows[0].state] if self.rows else []
        states: dict[tuple[str | None, ...], list[int]] = {}
        for index, label in enumerate(labels.states):
            key = tuple(cell if is_given else None for cell, is_given in zip(label, is_given_column, strict=False))
            states.setdefault(key, []).append(index)
        actions = {label: index for index, label in enumerate(labels.actions)}
        table = np.full(labels.shape, np.nan)
        for state, action, value in self.rows:
            for index in states.get(state, ()):
                if abs(table[index, actions[action]] - value) > SUM_TOLERANCE:
                    pair = f"{quote_label(action)} in {quote_label(labels.states[index])}"
                    raise InputError(f"{self.name} has two entries for {pair}.")
                table[index, actions[action]] = value
        return table

    def to_probabilities(self, labels: LabelSet) -> Array:
        """Return the probabilities `[state, action]`. A state without an entry has a row of zeros."""
        table = self.to_array(labels)
        has_entry = ~np.isnan(table).all(axis=1)
        table = np.nan_to_num(table)
        sums = table.sum(axis=1)
        # The tolerance admits probabilities that were rounded to two decimals.
        invalid_states = np.flatnonzero(
            has_entry & (np.abs(sums - 1) > min(0.005 * labels.shape[1], 0.05) + SUM_TOLERANCE)
        )
        if len(invalid_states):
            state = quote_label(labels.states[invalid_states[0]])
            raise InputError(
                f"the probabilities of {self.name} in the state {state} sum to {sums[invalid_states[0]]:.6g}, not 1."
            )
        return table / np.where(has_entry, sums, 1)[:, None]


def quote_label(label: Label) -> str:
    """Format `label` for an error message."""
    return quote_name(", ".join(label))


def serialize_rule(name: str, source: Any) -> SerializedRule:
    """Convert a keyword, a policy without memory, a mapping or an array `[state, action]` to JSON data."""
    if isinstance(source, str) and source == DEFAULT_KEYWORDS[name]:
        return source
    if isinstance(source, RulePolicy):
        if not source.spaces.observations:
            raise InputError(f"{name} has rules on raw columns. Name those as features, with --column features=NAME.")
        source = dataclasses.replace(source, forbidden={}).to_table(source.spaces)
    if isinstance(source, Policy):
        if not (isinstance(source, TablePolicy) and source.memoryless):
            raise InputError(f"{name} must be a policy without a memory or a period, since a log is read by state.")
        spaces = source.spaces
        rows = source.table[0, -len(spaces.observations) :].tolist()
        actions = [_split_name(action) for action in spaces.actions]
        return [
            [_split_name(state), _serialize_distribution(actions, row)]
            for state, row in zip(spaces.observations, rows, strict=True)
        ]
    if isinstance(source, Mapping):
        return [[to_json_value(key), _serialize_choice(choice)] for key, choice in source.items()]
    if isinstance(source, np.ndarray) and source.ndim == 2:
        rows = convert_to_floats(name, source).tolist()
        return [[state, _serialize_distribution(range(len(row)), row)] for state, row in enumerate(rows)]
    if isinstance(source, list) and all(map(_is_serialized_pair, source)):
        return source
    raise InputError(
        f'{name} must be "{DEFAULT_KEYWORDS[name]}", a policy, a table, a mapping from states or a function of the '
        f"state, not {type(source).__name__}."
    )


def tabulate_rule(
    name: str, function: SerializedRule | Callable[[Any], Any], history: DeploymentHistory
) -> SerializedRule:
    """Call `function`, if it is one, on each state. It may raise on a combination of values that no log has."""
    if not callable(function):
        return function
    logged = history.labels
    labels = complete_labels(logged)
    pairs = []
    for index, text in enumerate(history.schema.build_spaces(labels).observations):
        try:
            pairs.append([list(labels.states[index]), _serialize_choice(function(parse_name(text)))])
        except Exception as error:
            if index < len(logged.states):
                raise InputError(f"{name} failed on {parse_name(text)!r}: {describe_failure(error)}") from error
    return pairs


def parse_rule(name: str, source: SerializedRule, history: DeploymentHistory) -> ActionTable:
    """Convert the states and actions of `source` to the labels of `history`."""
    if isinstance(source, str):
        return ActionTable(name, None)
    logged = history.labels
    schema = history.schema
    parser = _RuleParser(name, logged, schema)
    headings = {
        _normalize_heading(key): key for key, cells in source if isinstance(key, str) and isinstance(cells, list)
    }
    known = map(_normalize_heading, (*schema.state_columns, *schema.action_columns, "state", "agent_state", "action"))
    is_table = len(headings) == len(source) and any(heading in headings for heading in known)
    rule = ActionTable(
        name, list(parser.parse_table(dict(map(tuple, source))) if is_table else parser.parse_pairs(source))
    )
    if np.isnan(rule.to_array(logged.merge_labels(rule.collect_labels()))[: len(logged.states)]).all():
        states = format_names([", ".join(state) for state in logged.states], 3)
        columns = format_names(schema.state_columns)
        raise InputError(f"{name} fits no state of the log, which has {states} in the columns {columns}.")
    return rule


def complete_labels(labels: LabelSet) -> LabelSet:
    """Add every combination of the columns' values, which a live system can reach, unless there are far more."""
    values = [dict.fromkeys(cells) for cells in zip(*labels.states, strict=True)]
    if prod(map(len, values)) > max(1000, 4 * len(labels.states)):
        return labels
    return labels.merge_labels(LabelSet(sort_labels(product(*values)), ()))


def extend_labels(logged: LabelSet, rules: Sequence[ActionTable], schema: LogSchema) -> LabelSet:
    """Return `logged`, followed by the labels that only `rules` name."""
    labels = complete_labels(logged).merge_labels(*(rule.collect_labels() for rule in rules))
    require_size(*labels.shape)
    if rules and not schema.exact_labels:
        labels.reject_near_duplicates()
    return labels


def encode_state_columns(labels: LabelSet) -> Array:
    """Return category codes `[state, column]`, with no columns if the state has only one."""
    columns = [np.unique(cells, return_inverse=True)[1] for cells in zip(*labels.states, strict=True)]
    return np.array(columns).T if len(columns) > 1 else np.zeros((len(labels.states), 0), int)


def _is_serialized_pair(pair: Any) -> bool:
    return isinstance(pair, list) and len(pair) == 2 and isinstance(pair[1], list | dict)


def _split_name(name: str) -> Any:
    return to_json_value(value) if isinstance(value := parse_name(name), tuple) else name


def _serialize_distribution(actions: Any, probabilities: list[float]) -> dict[str, Any]:
    return {_PROBABILITIES_KEY: [[action, value] for action, value in zip(actions, probabilities, strict=True)]}


def _serialize_choice(choice: Any) -> Any:
    if isinstance(choice, Mapping):
        return _serialize_distribution(map(to_json_value, choice), to_json_value(list(choice.values())))
    if isinstance(choice, set | frozenset):
        return to_json_value(sorted(choice, key=str))
    choice = to_json_value(choice)
    return choice if isinstance(choice, list) else [choice]


def _normalize_heading(heading: str) -> str:
    return "_".join(_FORMULA_ESCAPE.sub("", heading).casefold().split())


class _RuleParser:
    """Converts a user's values to the cells of a log's labels."""

    def __init__(self, name: str, logged: LabelSet, schema: LogSchema) -> None:
        self.name = name
        self.schema = schema
        columns = (*zip(*logged.states, strict=True), *zip(*logged.actions, strict=True))
        self.cells = dict(zip((*schema.state_columns, *schema.action_columns), map(set, columns), strict=True))

    def parse_pairs(self, pairs: list[list[Any]]) -> Iterator[_Entry]:
        """Parse pairs of a state and one action, several actions, or their probabilities."""
        columns = self.schema.action_columns
        for state, choice in pairs:
            label = self._parse_label(state, self.schema.state_columns)
            if isinstance(choice, dict):
                distribution = choice[_PROBABILITIES_KEY]
            elif len(columns) > 1 and choice and not isinstance(choice[0], list):
                distribution = [(choice, 1)]
            else:
                distribution = [(action, 1) for action in choice]
            for action, probability in distribution:
                yield _Entry(label, self._parse_label(action, columns), self._parse_probability(probability))

    def parse_table(self, table: dict[str, list[Any]]) -> Iterator[_Entry]:
        """Parse a table with a row per state and action, or a column per action. State columns may be omitted."""
        if len(set(map(len, table.values()))) > 1:
            raise InputError(f"the columns of {self.name} differ in length.")
        remaining = {_normalize_heading(heading): (heading, cells) for heading, cells in table.items()}
        row_count = len(next(iter(table.values())))
        states = self._pop_key_columns(remaining, self.schema.state_columns, ("state", "agent_state"), row_count)
        actions = self._pop_key_columns(remaining, self.schema.action_columns, ("action",), row_count)
        if any(cell is not None for cell in actions[0]):
            if None in actions[0]:
                raise InputError(f"{self.name} needs all the columns {format_names(self.schema.action_columns)}.")
            values = next(
                (remaining[heading][1] for heading in _VALUE_HEADINGS if heading in remaining), [1] * row_count
            )
            yield from map(_Entry, states, actions, map(self._parse_probability, values), strict=False)  # type: ignore[arg-type]
            return
        edges = [f"{_normalize_heading(column)}_{side}" for column in self.schema.bins for side in ("from", "to")]
        for normalized, (heading, cells) in remaining.items():
            if normalized not in ("", "phase", *edges):
                action = self._parse_label(_split_name(heading), self.schema.action_columns)
                yield from (
                    _Entry(state, action, self._parse_probability(cell))
                    for state, cell in zip(states, cells, strict=True)
                )

    def _pop_key_columns(
        self, remaining: dict[str, Any], columns: Names, label_headings: Names, row_count: int
    ) -> list[tuple[str | None, ...]]:
        """Remove the state's or the action's columns from `remaining`, and return their cells by row."""
        if not any(_normalize_heading(column) in remaining for column in columns):
            for heading in label_headings:
                if heading in remaining:
                    cells = remaining.pop(heading)[1]
                    return [
                        self._parse_label(_split_name(cell) if isinstance(cell, str) else cell, columns)
                        for cell in cells
                    ]
        keys = []
        for column in columns:
            cells = remaining.pop(_normalize_heading(column), (None, None))[1]
            keys.append([None] * row_count if cells is None else [self._parse_cell(cell, column) for cell in cells])
        return list(zip(*keys, strict=True))

    def _parse_label(self, value: Any, columns: Names) -> Label:
        values = value if isinstance(value, list) else [value]
        if len(columns) == 1 and len(values) > 1:  # a log of one column may hold the name of a tuple
            values = [format_name(values)]
        if len(values) != len(columns):
            raise InputError(
                f"{self.name} has {quote_name(value)}, which does not fit the columns {format_names(columns)}."
            )
        return tuple(map(self._parse_cell, values, columns, strict=False))

    def _parse_cell(self, value: Any, column: str) -> str:
        if value is None or value == "":
            raise InputError(f"{self.name} has an empty cell for {quote_name(column)}.")
        text = str(value).strip()
        known = self.cells[column]
        if text in known:
            return text
        text = _FORMULA_ESCAPE.sub("", text)
        number = canonicalize_value(text)
        if column in self.schema.bins and number not in (None, "true", "false"):
            edges = self.schema.bins[column]
            return format_bin_names(edges)[np.searchsorted(edges, float(number), "right")]
        if known <= {"true", "false"} and number in ("0", "1"):
            return "true" if number == "1" else "false"
        return text if number is None or (column in self.schema.text and number not in known) else number

    def _parse_probability(self, cell: Any) -> float:
        text = str(cell).strip().lower()
        keyword_value = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0, "": 0.0, "none": 0.0}.get(text)
        try:
            value = (
                float(text.rstrip("% ").replace(",", ".")) / (100 if "%" in text else 1)
                if keyword_value is None
                else keyword_value
            )
        except ValueError:
            value = np.nan
        if not 0 <= value <= 1 + SUM_TOLERANCE:
            raise InputError(f"{self.name} has {quote_name(cell)} where a probability, or yes or no, should be.")
        return value
