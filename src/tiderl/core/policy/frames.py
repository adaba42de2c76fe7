"""Read the columns of a user's table as a policy needs them, and match its rows to the states of a `Spaces`."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from numbers import Real
from typing import Any

import numpy as np
import polars as pl

from tiderl._base.arrays import Array
from tiderl._base.errors import InputError, format_names, quote_name
from tiderl.core.model.spaces import OTHER, Names, Spaces, format_bin_names, parse_name
from tiderl.core.policy import sql
from tiderl.core.policy.tabulation import UNDEFINED

_BOOLEAN_TEXTS = {"true": "1", "false": "0"}


def to_frame(table: Any) -> pl.DataFrame:
    """Convert a Polars or pandas frame, an Arrow table, a mapping of columns or a list of row mappings."""
    if isinstance(table, pl.DataFrame | pl.LazyFrame):
        return table.lazy().collect()
    if not isinstance(table, Mapping | list) and not hasattr(table, "__arrow_c_stream__"):
        raise InputError(f"table must be a dataframe or a mapping of columns, got {type(table).__name__}.")
    try:
        return pl.DataFrame(table, strict=False, infer_schema_length=None)
    except (pl.exceptions.PolarsError, TypeError, ValueError) as error:
        raise InputError(f"table cannot be converted to a dataframe: {str(error).splitlines()[0]}") from None


def find_heading(headings: list[str], name: str) -> str | None:
    """Return `name`, or else the only heading that differs from it in case, spaces and punctuation alone."""
    if name in headings:
        return name
    matches = [heading for heading in headings if _normalize_heading(heading) == _normalize_heading(name)]
    return matches[0] if len(matches) == 1 else None


def _normalize_heading(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.casefold())


def select_columns(frame: pl.DataFrame, names: Iterable[str]) -> pl.DataFrame:
    """Return the columns `names` under those names. An `InputError` lists the missing ones."""
    headings = {name: find_heading(frame.columns, name) for name in names}
    if missing := [name for name, heading in headings.items() if heading is None]:
        noun = "columns" if len(missing) > 1 else "column"
        raise InputError(f"the table lacks the {noun} {format_names(missing)}. It has {format_names(frame.columns)}.")
    columns = [frame[heading].alias(name) for name, heading in headings.items() if heading is not None]
    return pl.DataFrame(columns or None, height=frame.height)


def parse_numbers(column: pl.Series, *, strict: bool = True) -> pl.Series:
    """Cast to Float64, with Booleans as 0 and 1 and NaN as null. Other text is an error if `strict`, else null."""
    if column.dtype.is_numeric() or column.dtype == pl.Boolean:
        return column.cast(pl.Float64).fill_nan(None)
    texts = column.cast(pl.String).str.strip_chars().str.to_lowercase().replace(_BOOLEAN_TEXTS | {"": None})
    numbers = texts.cast(pl.Float64, strict=False)
    if strict:
        require_parsed(column, texts.is_not_null() & numbers.is_null(), "a number")
    return numbers.fill_nan(None)


def require_parsed(column: pl.Series, is_invalid: pl.Series, expected: str) -> None:
    """Raise an `InputError` for the first invalid cell. A column without a name is a literal."""
    if is_invalid.any():
        row = is_invalid.arg_true()[0]
        location = f"row {row + 1}, column {quote_name(column.name)}: " if column.name else ""
        raise InputError(f"{location}expected {expected}, got {quote_name(column[row])}.")


class StateColumn:
    """One column of a tabular state, with the key by which a table's cells are matched to the states.

    The key is the bin index if the column is binned, a number if every label is one, and otherwise the trimmed text.

    Attributes:
        name: The column's heading.
        labels: Each state's value in this column as text, or null for a state such as "failed" among tuples.
        edges: The inner bin edges, or None if the column is not binned.
        is_numeric: Whether the key is a number.
        keys: Each state's key.
    """

    def __init__(self, name: str, labels: list[str | None], edges: tuple[float, ...] | None) -> None:
        self.name = name
        self.labels = pl.Series(name, labels, pl.String)
        self.edges = edges
        numbers = parse_numbers(self.labels, strict=False)
        is_canonical = numbers.cast(pl.String).str.strip_suffix(".0") == self.labels.replace(_BOOLEAN_TEXTS)
        self.is_numeric = bool(is_canonical.sum() == self.labels.count())
        self.keys = self.compute_keys(self.labels)

    @property
    def is_text(self) -> bool:
        return self.edges is None and not self.is_numeric

    def compute_keys(self, cells: pl.Series) -> pl.Series:
        """Return each cell's key, or null. A binned column takes numbers and the names of its bins."""
        if self.edges is not None:
            if not cells.dtype.is_numeric():
                cells = cells.cast(pl.String).replace(
                    format_bin_names(self.edges), list(map(str, self._list_bin_values()))
                )
            numbers = parse_numbers(cells)
            indices = pl.Series(self.name, np.searchsorted(self.edges, numbers.to_numpy(), "right"))
            return indices.set(numbers.is_null(), None)
        if self.is_numeric:
            return parse_numbers(cells, strict=False)
        return cells.cast(pl.String).str.strip_chars().str.replace_all("\u00a0", " ").str.normalize("NFC")

    def format_sql_expression(self) -> str:
        """Return the SQL counterpart of `compute_keys`."""
        column = sql.format_column(self.name)
        if self.edges is None:
            return sql.format_numeric_key(column) if self.is_numeric else sql.format_text_key(column)
        number = f"CAST({column} AS DOUBLE PRECISION)"
        upper_edges = (*self.edges, np.finfo(float).max / 2)  # excludes NaN, which databases sort above all numbers
        return sql.format_first_match([f"{number} < {sql.format_double(edge)}" for edge in upper_edges])

    def format_sql_keys(self) -> list[str]:
        """Return each state's key as an SQL literal."""
        if self.edges is not None:
            return list(map(str, self.keys))
        labels = self.labels.replace(_BOOLEAN_TEXTS) if self.is_numeric else self.labels
        return ["NULL" if label is None else sql.quote_text(label) for label in labels]

    def list_values(self) -> pl.Series:
        """Return a typed value for each state. A bin is represented by its lower edge."""
        if self.edges is not None:
            return pl.Series(self.name, self._list_bin_values()).gather(self.keys)
        return self.keys if self.is_numeric else self.labels

    def _list_bin_values(self) -> list[float]:
        first_edge = self.edges[0] if self.edges else 0
        return [float(first_edge - max(1, abs(first_edge))), *map(float, self.edges or ())]


def name_state_columns(width: int) -> Names:
    """Name the columns of a state that has no column names: `state`, or `state_0`, `state_1`... for a tuple."""
    return ("state",) if width == 1 else tuple(f"state_{index}" for index in range(width))


@lru_cache(maxsize=4)
def split_states(spaces: Spaces) -> Sequence[StateColumn]:
    """Return the columns of the observations."""
    if len(spaces.observations) == 1 and not spaces.columns:  # as from a log without a state
        return []
    states: list[Any] = [(name,) for name in spaces.observations]
    names = spaces.columns or name_state_columns(1)
    if len(spaces.columns) != 1:
        values = list(map(parse_name, spaces.observations))
        width = len(spaces.columns) or max((len(value) for value in values if isinstance(value, tuple)), default=0)
        if width > 1:
            names = spaces.columns or name_state_columns(width)
            states = [value if isinstance(value, tuple) and len(value) == width else [None] * width for value in values]
    edges = dict(spaces.bins)
    return [
        StateColumn(name, [None if cell is None else str(cell) for cell in cells], edges.get(name))
        for name, cells in zip(names, zip(*states, strict=True), strict=True)
    ]


def build_state_frame(spaces: Spaces) -> pl.DataFrame:
    """Return a frame with one row for each observation, and its columns as numbers or text."""
    columns = [column.list_values() for column in split_states(spaces)]
    return pl.DataFrame(columns or None, height=len(spaces.observations))


def build_state_row(spaces: Spaces, observation: int, state: Any) -> dict[str, Any]:
    """Return the row of `state`, whose index is `observation`, with its other columns and its unbinned numbers."""
    columns = split_states(spaces)
    if not isinstance(state, Mapping):
        state = dict(zip(spaces.columns, state if isinstance(state, tuple | list) else (state,), strict=False))
    typed_values = {
        column.name: column.list_values()[observation]
        for column in columns
        if not isinstance(state.get(column.name), Real)
    }
    return {**state, **typed_values}


def match_states(spaces: Spaces, frame: pl.DataFrame) -> Array:
    """Return the observation index of each row of `frame`, or `UNDEFINED`."""
    columns = split_states(spaces)
    if not columns:
        return np.zeros(frame.height, int)
    key_names = [f"key{index}" for index in range(len(columns))]
    states = pl.DataFrame([column.keys.alias(key) for key, column in zip(key_names, columns, strict=True)])
    rows = pl.DataFrame(
        [column.compute_keys(frame[column.name]).alias(key) for key, column in zip(key_names, columns, strict=True)]
    )
    states = states.with_row_index().unique(key_names, keep="first")
    indices = rows.join(states, key_names, how="left", maintain_order="left")["index"].cast(pl.Int64)
    return indices.fill_null(spaces.observations.index(OTHER) if OTHER in spaces.observations else UNDEFINED).to_numpy()
