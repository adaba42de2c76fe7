"""Actions and observations by name.

A *label* is any hashable value by which a user denotes a state, an action or an observation. Its *name* is the text
that stands for it in output and in files. Models and policies are matched by name.
"""

import ast
import bisect
import dataclasses
import json
import math
import unicodedata
from collections import Counter, namedtuple
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property, lru_cache
from itertools import chain, islice, pairwise
from numbers import Real
from typing import Any, Literal, Protocol, Self

import numpy as np

from tiderl._base import limits
from tiderl._base.arrays import Array
from tiderl._base.errors import InputError, describe_unknown_name, format_names, quote_name

Names = tuple[str, ...]
ActionType = Literal["name", "integer", "tuple", "array", "literal"]
IntegerType = Literal["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
OTHER = "<other>"  # The observation that stands for all unlisted ones.
_CONSTANTS = frozendict({"None": None, "True": True, "False": False})


class NamedIndex(int):
    """An observation of `to_gymnasium`: an index that carries its name, by which agents look it up."""

    name: str


class LabeledNames(tuple[str, ...]):
    """Names that keep the labels they were made from. They compare and serialise as a plain tuple.

    Attributes:
        labels: The user's values, or None if they must be parsed from the names.
        columns: The field names, if the labels are named tuples or dataclasses.
    """

    labels: Sequence[Any] | None
    columns: Names

    def __new__(cls, names: Iterable[str], labels: Sequence[Any] | None = None, columns: Names = ()) -> Self:
        instance = super().__new__(cls, names)
        instance.labels = labels
        instance.columns = columns
        return instance

    def __getstate__(self) -> dict[str, Any]:
        return {"columns": self.columns}  # A worker process may be unable to import the labels' classes.


@dataclass(frozen=True)
class Spaces:
    """The interface between an agent and its environment.

    Attributes:
        actions: The names of the actions.
        observations: The names of the observations.
        observes_first: Whether an observation comes before the first action.
        action_type: What the environment takes: an action's name, or the value that the name spells.
        hidden: The indices of the components of the environment's observation that the agent does not see.
        action_dtype: The element type of an action that is an array. Gymnasium rejects a wider one.
        columns: The user's columns that make up an observation. With several, its name is the JSON list of their
            values.
        bins: For each binned column, its name and its inner edges. Its values are then from `format_bin_names`.
        action_columns: The same as `columns`, for an action.
        action_parts: For an action that is a tuple: None for each scalar, and the element type of each array.
    """

    actions: Names
    observations: Names
    observes_first: bool
    action_type: ActionType = "name"
    hidden: tuple[int, ...] = ()
    action_dtype: IntegerType = "int64"
    columns: Names = ()
    bins: tuple[tuple[str, tuple[float, ...]], ...] = ()
    action_columns: Names = ()
    action_parts: tuple[Any, ...] = ()

    @property
    def observation_labels(self) -> Sequence[Any]:
        """The label of each observation."""
        return self._observation_index.labels

    @property
    def action_labels(self) -> Sequence[Any]:
        """The label of each action."""
        return [self.get_action_key(action) for action in range(len(self.actions))]

    def find_observation(self, observation: Any) -> int:
        """The index of an observation, given as its name, its label, or a mapping from columns to values."""
        if self.columns and not isinstance(observation, NamedIndex):
            observation = self._apply_bins(observation)
        return self._observation_index.find(observation, self.hidden)

    def find_action(self, action: Any) -> int:
        """The index of an action, given as its name or its label."""
        return self._action_index.find(action)

    @cached_property
    def _observation_index(self) -> NameIndex:
        return NameIndex("state" if self.columns else "observation", self.observations, self.columns)

    @cached_property
    def _action_index(self) -> NameIndex:
        return NameIndex("action", self.actions)

    def _apply_bins(self, observation: Any) -> Any:
        if isinstance(observation, Mapping):
            missing = [column for column in self.columns if column not in observation]
            if missing:
                raise InputError(f"the state lacks the columns {format_names(missing)}.")
            observation = tuple(observation[column] for column in self.columns)
        values = freeze_value(observation)
        if not isinstance(values, tuple):
            values = (values,)
        if len(values) != len(self.columns):
            return observation
        edges = dict(self.bins)
        parts = [_find_bin_name(value, edges.get(column)) for column, value in zip(self.columns, values, strict=True)]
        return parts[0] if len(parts) == 1 else tuple(parts)

    def get_action_key(self, action: int) -> Any:
        """An action's value in hashable form."""
        value = self.get_action_value(action)
        return freeze_value(value) if self.action_type == "array" or self.action_parts else value

    def get_action_value(self, action: int) -> Any:
        """An action as the environment takes it."""
        name = self.actions[action]
        if self.action_type == "name":
            return name
        if isinstance(self.actions, LabeledNames) and self.actions.labels:
            return self.actions.labels[action]
        if self.action_type == "literal":
            return _CONSTANTS.get(name, parse_name(name))
        value = json.loads(name)
        if self.action_parts:
            return _cast_parts(value, self.action_parts)
        return np.array(value, self.action_dtype) if self.action_type == "array" else freeze_value(value)


class HasSpaces(Protocol):
    @property
    def spaces(self) -> Spaces: ...


def _cast_parts(value: Any, dtypes: Any) -> Any:
    if isinstance(dtypes, tuple | list):
        return tuple(map(_cast_parts, value, dtypes, strict=False))
    return value if dtypes is None else np.array(value, dtypes)


class NameIndex:
    """Finds a name exactly, or else by the text of its components, so that 3, 3.0 and "3" match."""

    def __init__(self, kind: str, names: Names, columns: Names = ()) -> None:
        self._kind = kind
        self._names = names
        self._columns = columns

    def __reduce__(self) -> tuple[Any, ...]:
        return NameIndex, (self._kind, self._names, self._columns)  # Without the cached labels.

    @cached_property
    def labels(self) -> Sequence[Any]:
        """The user's own labels or, if those are not kept, the numbers and tuples that the names spell."""
        if isinstance(self._names, LabeledNames) and self._names.labels:
            return self._names.labels
        values = list(map(parse_name, self._names))
        width = len(self._columns)
        if width > 1:
            record = namedtuple("State", self._columns, rename=True)  # type: ignore[misc]
            return [record(*value) if isinstance(value, tuple) and len(value) == width else value for value in values]
        if not width:
            values = [_CONSTANTS.get(name, value) for name, value in zip(self._names, values, strict=True)]
        if any(isinstance(value, str) for value in values):  # Among text, a name such as "7" stays text.
            return [value if name.startswith("(") else name for name, value in zip(self._names, values, strict=True)]
        return values

    @cached_property
    def _by_name(self) -> dict[str, int]:
        return index_names(self._names)

    @cached_property
    def _by_components(self) -> dict[Names, int]:
        return {_normalize_parts(parse_name(name)): index for name, index in reversed(self._by_name.items())}

    def find(self, value: Any, hidden: tuple[int, ...] = ()) -> int:
        name = format_name(value, hidden)
        index = self._by_name.get(name)
        if index is None and not hidden and not isinstance(value, NamedIndex):
            index = self._by_name.get(_spell_label(value))
            if index is None:
                is_tuple_text = isinstance(value, str) and value.startswith(("(", "["))  # Such as "(1,2)".
                parsed = parse_name(value) if is_tuple_text else freeze_value(value)
                index = self._by_components.get(_normalize_parts(parsed))
        if index is None:
            index = self._by_name.get(OTHER)
        if index is None:
            raise InputError(describe_unknown_name(self._kind, name, self._by_name))
        return index


def _normalize_parts(value: Any) -> Names:
    parts = value if isinstance(value, tuple) else (value,)
    texts = (str(int(part) if isinstance(part, float) and part.is_integer() else part) for part in parts)
    return tuple(
        {"true": "1", "false": "0"}.get(text.lower(), unicodedata.normalize("NFC", text.strip())) for text in texts
    )


def format_bin_names(edges: tuple[float, ...]) -> Names:
    """The names of the bins between inner edges. A bin includes its lower edge.

    >>> format_bin_names((3, 12.5))
    ('under 3', '3 to 12.5', '12.5 and over')
    """
    texts = [np.format_float_positional(edge, trim="-") for edge in map(float, edges)]
    if not texts:
        return ("any",)
    return (f"under {texts[0]}", *(f"{low} to {high}" for low, high in pairwise(texts)), f"{texts[-1]} and over")


def _find_bin_name(value: Any, edges: tuple[float, ...] | None) -> Any:
    if edges is None or not isinstance(value, Real) or math.isnan(value):
        return value
    return format_bin_names(edges)[bisect.bisect_right(edges, float(value))]


def parse_name(name: str) -> Any:
    """The number or tuple that a name spells, in JSON or as a Python tuple. Any other name is returned as it is.

    >>> [parse_name(name) for name in ("7", "[1, 2]", "(1, 'a')", "(none)")]
    [7, (1, 2), (1, 'a'), '(none)']
    """
    try:
        is_tuple = name.startswith("(") and ("," in name or name == "()")
        value = freeze_value(ast.literal_eval(name) if is_tuple else json.loads(name))
    except ValueError, TypeError, SyntaxError, RecursionError, MemoryError:
        return name
    return value if isinstance(value, int | float | tuple) and name not in ("true", "false", "NaN") else name


@lru_cache(maxsize=16)
def make_numbered_names(count: int) -> Names:
    return tuple(map(str, range(count)))


def parse_names(kind: str, given: int | Iterable[object]) -> Names:
    """Distinct names from a count or from labels. `kind` is the plural noun for error messages."""
    if isinstance(given, int | np.integer):
        limits.require_within(kind, int(given), limits.STATES)
        return make_numbered_names(int(given))
    if isinstance(given, LabeledNames):
        return given
    if not isinstance(given, Iterable):
        raise InputError(f"{kind} must be a count or a list of labels, not {given!r}.")
    if isinstance(given, range):
        limits.require_within(kind, max(0, (given.stop - given.start) // given.step), limits.STATES)
    is_matrix = isinstance(given, np.ndarray) and given.ndim > 1
    labels = freeze_value(given) if is_matrix else tuple(islice(given, limits.STATES + 1))
    limits.require_within(kind, len(labels), limits.STATES)
    names = _name_labels(labels)
    if len(set(names)) < len(names):
        raise InputError(f"two {kind} are called {quote_name(Counter(names).most_common(1)[0][0])}.")
    return names


def _name_labels(labels: tuple[Any, ...]) -> Names:
    """Records of one class get columns and JSON names, as a log's states do. Other labels are named as they print."""
    types = set(map(type, labels))
    if types <= {str, np.str_}:
        return tuple(map(str, labels))
    if types == {int}:
        return LabeledNames(map(str, labels), labels)
    if any(issubclass(kind, list | np.ndarray) for kind in types):  # These print like labels, but are not hashable.
        return tuple(map(str, labels))
    records = [kind for kind in types if issubclass(kind, tuple) or dataclasses.is_dataclass(kind)]
    columns = _get_field_names(records[0]) if len(records) == 1 else ()
    is_flat = all(issubclass(kind, tuple) for kind in types) and set(map(type, chain.from_iterable(labels))) == {int}
    if len(columns) > 1:
        names = map(str, map(list, labels)) if is_flat else map(format_name, labels)
    elif columns:
        names = (format_name(freeze_value(label)[0] if type(label) in records else label) for label in labels)  # type: ignore[assignment]
    else:
        names = map(tuple.__repr__ if is_flat else _spell_label, labels)
    return LabeledNames(names, labels, columns)


def _get_field_names(record: type) -> Names:
    if dataclasses.is_dataclass(record):
        return tuple(field.name for field in dataclasses.fields(record))
    return getattr(record, "_fields", ())


def _spell_label(label: Any, is_nested: bool = False) -> str:
    """`str(label)`, but independent of NumPy's scalar types, of a tuple's class and of a set's order.

    Within a tuple, a label that is not a literal is quoted, so that `parse_name` can split the tuple into columns.
    """
    if isinstance(label, np.generic):
        label = label.item()
    if isinstance(label, tuple):
        parts = [_spell_label(part, True) for part in label]
        return f"({', '.join(parts)}{',' * (len(parts) == 1)})"
    if isinstance(label, frozenset):
        label = f"{{{', '.join(sorted(_spell_label(part, True) for part in label))}}}"
    is_literal = label is None or type(label) in (bool, int, float, bytes) or isinstance(label, IntEnum)
    return repr(str(label)) if is_nested and not is_literal else str(label)


def get_columns(names: Names) -> Names:
    """The field names of the labels behind `names`, if they have any."""
    return names.columns if isinstance(names, LabeledNames) else ()


def index_names(names: Names) -> dict[str, int]:
    return {name: index for index, name in enumerate(names)}


def freeze_value(value: Any) -> Any:
    """Convert arrays, lists and records to plain tuples, and NumPy scalars and Booleans to plain numbers."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return tuple(freeze_value(part) for part in value)
    if isinstance(value, float):
        return value + 0.0  # −0.0 becomes 0.0.
    if isinstance(value, int | str):
        return int(value) if isinstance(value, bool) else value
    if dataclasses.is_dataclass(type(value)):
        return tuple(freeze_value(getattr(value, name)) for name in _get_field_names(type(value)))
    return value


def format_name(value: Any, hidden: tuple[int, ...] = ()) -> str:
    """The name of a Gymnasium value or of a record: its JSON spelling, without the components at `hidden`."""
    if isinstance(value, str):
        return value
    if isinstance(value, NamedIndex):
        return value.name
    value = freeze_value(value)
    if hidden and isinstance(value, tuple):
        value = tuple(part for index, part in enumerate(value) if index not in hidden)
    return json.dumps(value, default=_spell_label, ensure_ascii=False, skipkeys=True)


def find_policy_indices(kind: str, model_names: Names, policy_names: Names) -> list[int]:
    """The index of each of a model's names among a policy's. The two sets must be equal."""
    indices: dict[Any, int] = index_names(policy_names)
    if len(model_names) == len(indices):
        if all(name in indices for name in model_names):
            return [indices[name] for name in model_names]
        by_value = {parse_name(name): index for name, index in indices.items()}  # "(1, 2)" matches "[1, 2]".
        order = [by_value.get(parse_name(name), -1) for name in model_names]
        if sorted(order) == list(range(len(order))):
            return order
    missing = [name for name in model_names if name not in indices]
    extra = sorted(set(policy_names) - set(model_names))
    parts = [f"the policy lacks the {kind} {format_names(missing)}"] if missing else []
    parts += [f"the model lacks the {kind} {format_names(extra)}"] if extra else []
    raise InputError(f"the policy does not fit the model: {', and '.join(parts)}.")


def match_spaces(model: Spaces, policy: Spaces) -> tuple[list[int], list[int]]:
    """The indices of a model's actions, and of its observations, among a policy's."""
    actions = find_policy_indices("actions", model.actions, policy.actions)
    observations = find_policy_indices("observations", model.observations, policy.observations)
    if model.observes_first != policy.observes_first:
        observer, other = ("policy", "model") if policy.observes_first else ("model", "policy")
        raise InputError(
            f"the policy does not fit the model: the {observer} has an observation before the first action, "
            f"and the {other} has none."
        )
    return actions, observations


def find_permutation(kind: str, names: Names, expected: Names) -> Array:
    """The index of each of `names` in `expected`. If either holds only the default numbers, they match by index."""
    if len(names) != len(expected):
        raise InputError(f"the number of {kind} changed from {len(expected)} to {len(names)}.")
    indices = index_names(expected)
    unknown = [name for name in names if name not in indices]
    if not unknown:
        return np.array([indices[name] for name in names])
    if make_numbered_names(len(names)) in (names, expected):
        return np.arange(len(names))
    removed = sorted(set(expected) - set(names))
    raise InputError(f"the {kind} changed: {format_names(unknown)} took the place of {format_names(removed)}.")
