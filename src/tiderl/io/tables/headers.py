"""Find columns by their headings."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Literal, NamedTuple

from tiderl._base.errors import InputError, format_names, quote_name

MAX_HEADER_LINE = 100


class ColumnSpec(NamedTuple):
    """A column that a table may have, under its own name or under an alias."""

    kind: Literal["label", "number"]
    aliases: tuple[str, ...] = ()
    required: bool = False


@lru_cache(maxsize=1 << 13)
def normalize_heading(heading: object) -> str:
    """Remove case, spaces and punctuation.

    >>> normalize_heading("# Next State")
    'nextstate'
    """
    return re.sub(r"[\W_]+", "", str(heading).lower())


def score_header(header: Sequence[str], expected_headings: set[str]) -> tuple[bool, int]:
    """Rank a row as a candidate for the header, given the normalized headings that are expected."""
    headings = {normalize_heading(heading) for heading in header}
    return len(header) > 1, len(expected_headings & (headings | {heading.rstrip("0123456789") for heading in headings}))


def find_column(header: Sequence[str], names: Sequence[str]) -> int | None:
    """Return the index of the first of `names` that is in `header`."""
    normalized = [normalize_heading(heading) for heading in header]
    for name in names:
        expected = normalize_heading(name)
        indices = [index for index, heading in enumerate(normalized) if heading and heading == expected]
        if len(indices) > 1:
            indices = [index for index in indices if header[index].strip() == name and not name.islower()] or indices
        if len(indices) > 1:
            raise InputError(f"two columns are called {quote_name(header[indices[0]])}.")
        if indices:
            return indices[0]
    return None


def build_missing_column_error(header: Sequence[str], name: str, remedy: str = "") -> InputError:
    if header and all(re.fullmatch(r"[-+\d\s.,e]+", heading) for heading in header):
        remedy = "The first row must name the columns."
    elif len(header) == 1:
        remedy = "In a CSV file, cells must be separated by a comma, a semicolon, a tab or |."
    headings = format_names(header, 14) or "missing"
    return InputError(f"there is no column {quote_name(name)}. The columns are {headings}. {remedy}".strip())


def match_columns(header: Sequence[str], columns: Mapping[str, ColumnSpec]) -> dict[str, int]:
    indices = {}
    for name, column in columns.items():
        index = find_column(header, (name, *column.aliases))
        if index is not None:
            indices[name] = index
        elif column.required:
            raise build_missing_column_error(header, name)
    return indices
