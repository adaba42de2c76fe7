"""Format a policy as one SELECT statement in the SQL that SQLite, DuckDB and PostgreSQL share."""

from collections.abc import Sequence
from typing import NamedTuple

from tiderl._base.arrays import Array
from tiderl._base.errors import InputError, quote_name

ROW_ALIAS = "input_row"
_LOOKUP_ALIAS = "tiderl_policy"


class SqlLookup(NamedTuple):
    """A policy as a join: the input row whose `key_expressions` equal `keys[i]` gets `probabilities[i]`."""

    key_expressions: list[str]
    keys: Sequence[Sequence[str]]  # SQL literals
    probabilities: Array


def quote_identifier(name: str) -> str:
    return _quote(name, '"')


def quote_text(text: str) -> str:
    return _quote(text, "'")


def _quote(text: str, delimiter: str) -> str:
    if "\0" in text:
        raise InputError(f"{quote_name(text)} contains a NUL character, which SQL cannot represent.")
    return delimiter + text.replace(delimiter, 2 * delimiter) + delimiter


def format_column(name: str) -> str:
    """Qualify the name, because SQLite reads an unqualified missing column as a string."""
    return f"{ROW_ALIAS}.{quote_identifier(name)}"


def format_double(number: float) -> str:
    """Append an exponent, without which DuckDB reads a DECIMAL of limited precision."""
    text = repr(float(number))
    return text if "e" in text else f"{text}e0"


def format_text_key(column: str) -> str:
    return f"TRIM(CAST({column} AS TEXT))"


def format_numeric_key(column: str) -> str:
    """Return SQL for the shortest spelling of a number or Boolean. No cell can make it fail, unlike a numeric cast."""
    text = format_text_key(column)
    return (
        f"CASE WHEN LOWER({text}) = 'true' THEN '1' WHEN LOWER({text}) = 'false' THEN '0' "
        f"WHEN {text} LIKE '%.%' THEN RTRIM(RTRIM({text}, '0'), '.') ELSE {text} END"
    )


def format_first_match(conditions: Sequence[str]) -> str:
    """Return SQL for the index of the first condition that holds, or NULL."""
    cases = "".join(f"\n    WHEN {condition} THEN {index}" for index, condition in enumerate(conditions))
    return f"CASE{cases}\n  END"


def format_query(
    table_name: str, actions: Sequence[str], lookup: SqlLookup, default: Array | None, forbidden: Sequence[str | None]
) -> str:
    """Return the SELECT of all columns of `table_name`, and a probability column for each action.

    Args:
        table_name: The table or view, optionally after its schema and a dot.
        actions: The names of the probability columns.
        lookup: The probabilities before any action is forbidden.
        default: The probabilities `[action]` of a row without a key in `lookup`. If None, they are NULL.
        forbidden: For each action, the SQL condition under which it is forbidden, or None.
    """
    if not isinstance(table_name, str) or not all(table_name.split(".")):
        raise InputError(f"table_name must be the name of a table or view, got {table_name!r}.")
    key_names = [f"key{index}" for index in range(len(lookup.key_expressions))]
    value_names = [f"probability{index}" for index in range(len(actions))]
    rows = [
        f"  ({', '.join([*keys, *map(format_double, probabilities)])})"
        for keys, probabilities in zip(lookup.keys, lookup.probabilities.tolist(), strict=True)
    ]
    values = [f"{_LOOKUP_ALIAS}.{name}" for name in value_names]
    if default is not None:
        values = [f"COALESCE({value}, {format_double(other)})" for value, other in zip(values, default, strict=True)]
    if any(forbidden):
        values = _format_masked_probabilities(values, default, forbidden)
    columns = [
        f"  CAST({value} AS DOUBLE PRECISION) AS {quote_identifier(action)}"
        for value, action in zip(values, actions, strict=True)
    ]
    joins = [f"{_LOOKUP_ALIAS}.{name} = {key}" for name, key in zip(key_names, lookup.key_expressions, strict=True)]
    return "\n".join(
        [
            f"WITH {_LOOKUP_ALIAS} ({', '.join(key_names + value_names)}) AS (VALUES",
            ",\n".join(rows),
            ")",
            ",\n".join([f"SELECT {ROW_ALIAS}.*", *columns]),
            f"FROM {'.'.join(map(quote_identifier, table_name.split('.')))} AS {ROW_ALIAS}",
            f"LEFT JOIN {_LOOKUP_ALIAS}",
            "  ON " + "\n  AND ".join(joins),
        ]
    )


def _format_masked_probabilities(
    values: list[str], default: Array | None, forbidden: Sequence[str | None]
) -> list[str]:
    """Return the SQL of `distributions.mask_actions`: renormalize the first weights that leave an action open."""

    def format_normalized(weights: list[str]) -> list[str]:
        masked = [
            weight if condition is None else f"CASE WHEN {condition} THEN 0 ELSE {weight} END"
            for weight, condition in zip(weights, forbidden, strict=True)
        ]
        return [f"{weight} / NULLIF({' + '.join(masked)}, 0)" for weight in masked]

    fallbacks = [] if default is None else [list(map(format_double, default))]
    alternatives = map(format_normalized, [values, *fallbacks, [format_double(1)] * len(values)])
    return ["COALESCE(\n    " + ",\n    ".join(choices) + ")" for choices in zip(*alternatives, strict=True)]
