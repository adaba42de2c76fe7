"""States and actions as the cells of a log's columns, and the schema by which a system's logs are read."""

import json
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np

from tiderl._base.arrays import Array
from tiderl._base.errors import InputError, quote_name
from tiderl.core.model.spaces import ActionType, Names, Spaces, format_name
from tiderl.data.logged.dates import compute_natural_key
from tiderl.data.logged.rows import Clock

Label = tuple[str, ...]  # one cell for each column
ColumnType = Literal["number", "boolean", "date", "text"]
StopReason = Literal["left", "censored"]
ONLY_STATE: Label = ("all",)  # of a log without state columns
_INTEGER = re.compile(r"([-+]?(?:0|[1-9][0-9]{0,30}))(?:[.,]0?|\.0*)?")
_DECIMAL = re.compile(r"[-+]?(?:(?:0|[1-9][0-9]*)?\.[0-9]+(?:[eE][-+]?[0-9]+)?|[1-9][eE][-+][0-9]+)")


def canonicalize_value(cell: str) -> str | None:
    """Return the JSON spelling of a number or a Boolean, or None for text.

    >>> [canonicalize_value(cell) for cell in ("3", "3.0", "3.000e+00", "0.50", "TRUE", "007")]
    ['3', '3', '3', '0.5', 'true', None]
    """
    if integer := _INTEGER.fullmatch(cell):
        return str(int(integer[1]))
    if _DECIMAL.fullmatch(cell) and math.isfinite(number := float(cell)):
        return str(int(number)) if number.is_integer() and abs(number) < 1e18 else repr(number)
    return cell.lower() if cell.lower() in ("true", "false") else None


def sort_labels(labels: Iterable[Label]) -> tuple[Label, ...]:
    """Sort in natural order, with 2 before 10."""
    return tuple(sorted(sorted(labels), key=lambda label: list(map(compute_natural_key, label))))


class LabelSet(NamedTuple):
    """The states and the actions, in index order."""

    states: tuple[Label, ...]
    actions: tuple[Label, ...]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.states), len(self.actions)

    def merge_labels(self, *others: LabelSet) -> LabelSet:
        """Append the new labels of `others`."""
        kinds = zip(self, *others, strict=True)
        return LabelSet(*(tuple(dict.fromkeys(label for labels in kind for label in labels)) for kind in kinds))

    def find_indices(self, other: LabelSet) -> tuple[Array, Array]:
        """Return the index of each of `other`'s states and actions among these, or −1."""
        return self.make_index_finder()(other)

    def make_index_finder(self) -> Callable[[LabelSet], tuple[Array, Array]]:
        """Return `find_indices` with its hash tables built once, for repeated calls."""
        tables = [{label: index for index, label in enumerate(labels)} for labels in self]

        def find_indices(other: LabelSet) -> tuple[Array, Array]:
            states, actions = (
                np.array([table.get(label, -1) for label in labels], np.int64)
                for table, labels in zip(tables, other, strict=True)
            )
            return states, actions

        return find_indices

    def reject_near_duplicates(self) -> None:
        """Refuse labels that differ only in case or a final full stop. Both may be meant, so they are not merged."""
        for kind, labels in zip(self._fields, self, strict=True):
            for cells in zip(*labels, strict=True):
                first_spellings: dict[str, str] = {}
                for cell in dict.fromkeys(cells):
                    words = unicodedata.normalize("NFKC", cell).casefold().rstrip(".").split()
                    first = first_spellings.setdefault(" ".join(words), cell)
                    if first != cell:
                        raise InputError(
                            f"the {kind} {quote_name(first)} and {quote_name(cell)} look like one label in two "
                            "spellings. Make them the same or, if both are meant, give --exact-labels (in Python, "
                            "exact_labels=True)."
                        )


NO_LABELS = LabelSet((), ())


class LogSchema(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """How a system's logs are read. A state stores it, so that every log is read like the first.

    Attributes:
        columns: The headings that the user gave for each role. An empty tuple means that no column has the role.
        state_columns: The headings of the state, whether given or found. There may be none.
        action_columns: The headings of the action.
        feature_names: The headings that the role `features` matched in the first log.
        column_types: The type of each raw column, once a log has shown it.
        bins: The inner edges of each binned state or action column.
        text: The state and action columns that hold text, even where a cell looks like a number.
        exact_labels: Whether labels are taken as they are, however similar or numerous.
        costs: Whether the log holds costs, which are negated to give rewards.
        clock: What orders the rows of an episode, if not their order in the file.
        has_ids: Whether the latest log has an episode column.
        has_end_marks: Whether it has a column that marks the ends of episodes.
        chained: Whether it has neither episodes nor next states.
        day_first: Whether 01/02/2026 is in February, once a log has shown that.
        stopped: What it means that an episode's rows stop before the log ends.
        version_2_ids: Whether ids are hashed as in the version 2 state that this one continues, where 007 is 7.
    """

    columns: dict[str, Names] = {}
    state_columns: Names = ()
    action_columns: Names = ()
    feature_names: Names = ()
    column_types: dict[str, ColumnType] = {}
    bins: dict[str, tuple[float, ...]] = {}
    text: Names = ()
    exact_labels: bool = False
    costs: bool = False
    clock: Clock | None = None
    has_ids: bool = False
    has_end_marks: bool = False
    chained: bool = False
    day_first: bool | None = None
    stopped: StopReason | None = None
    version_2_ids: bool = False

    def replace_fields(self, **fields: Any) -> LogSchema:
        return msgspec.structs.replace(self, **fields)

    def build_spaces(self, labels: LabelSet) -> Spaces:
        """Give labels the names and types that a policy uses.

        >>> schema = LogSchema(state_columns=("plan", "tenure"), action_columns=("price",))
        >>> spaces = schema.build_spaces(LabelSet((("basic", "3"),), (("10",),)))
        >>> spaces.observations, spaces.action_type
        (('["basic", 3]',), 'integer')
        """
        action_type: ActionType = "name"
        if len(self.action_columns) > 1:
            action_type = "tuple"
        elif labels.actions and self._has_values(self.action_columns[0], [cell for (cell,) in labels.actions]):
            action_type = "integer"
        return Spaces(
            self._format_names(self.action_columns, labels.actions),
            self._format_names(self.state_columns, labels.states),
            observes_first=True,
            action_type=action_type,
            columns=self.state_columns,
            bins=tuple(self.bins.items()),
            action_columns=self.action_columns,
        )

    def _format_names(self, columns: Names, labels: Sequence[Label]) -> Names:
        if len(columns) <= 1 or not labels:
            return tuple(label[0] for label in labels)
        values: list[Iterable[Any]] = [
            map(json.loads, cells) if self._has_values(column, cells) else cells
            for column, cells in zip(columns, zip(*labels, strict=True), strict=True)
        ]
        return tuple(map(format_name, zip(*values, strict=True)))

    def _has_values(self, column: str, cells: Sequence[str]) -> bool:
        """Return whether a column's cells are numbers or Booleans rather than text."""
        return column not in self.text and all(canonicalize_value(cell) == cell for cell in set(cells))
