"""Parse the tokens of a model file as numbers, and as members of a declared set."""

import math

from tiderl._base.arrays import SUM_TOLERANCE
from tiderl._base.errors import InputError, quote_name
from tiderl.core.model.spaces import Names, index_names, make_numbered_names, parse_names
from tiderl.core.model.validation import ROUNDING_TOLERANCE


def parse_number(token: str, is_probability: bool = False) -> float:
    try:
        value = math.nan if "_" in token else float(token)
    except ValueError:
        value = math.nan
    if not abs(value) < 1e100:
        raise InputError(f"expected a number, but found {quote_name(token)}.")
    if is_probability and not -ROUNDING_TOLERANCE <= value <= 1 + SUM_TOLERANCE:
        raise InputError(f"{token} is not a probability.")
    return max(value, 0.0) if is_probability else value


def parse_count(token: str) -> int | None:
    """The count or index that a token spells, if it spells one."""
    return int(token) if token.isdecimal() and len(token) < 100 else None


def resolve_discount(stated: float | None, given: float | None) -> float:
    """The user's discount, or else the file's."""
    if given is not None:
        return given
    if stated is None:
        raise InputError("the file gives no discount. Give one with --discount, or discount=....")
    return stated


class NameSet:
    """A set that a file declares by a list of names, or by a count. The names of a count are created lazily.

    >>> rocks = NameSet("values", 5_000_000, prefix="s")
    >>> rocks.find("s12"), rocks.get_name(3)
    (12, 's3')
    """

    def __init__(self, kind: str, given: int | list[str], prefix: str = "") -> None:
        self.listed = () if isinstance(given, int) else parse_names(kind, given)
        self.size = given if isinstance(given, int) else len(given)
        self._prefix = prefix
        self._indices = index_names(self.listed)

    def find(self, token: str) -> int | None:
        """The index of the member with this name, if there is one."""
        if self.listed:
            return self._indices.get(token)
        index = parse_count(token.removeprefix(self._prefix))
        return index if index is not None and index < self.size and token == self.get_name(index) else None

    def get_name(self, index: int) -> str:
        return self.listed[index] if self.listed else f"{self._prefix}{index}"

    def list_names(self) -> Names:
        if self.listed or self._prefix:
            return self.listed or tuple(map(self.get_name, range(self.size)))
        return make_numbered_names(self.size)

    def list_suggestions(self) -> Names:
        """Enough names to suggest one in an error message."""
        return self.listed or tuple(map(self.get_name, range(min(self.size, 1000))))
