"""Read Cassandra's `.pomdp` and `.mdp` format."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np

from tiderl._base import limits
from tiderl._base.arrays import INDEX, Array, normalize_distributions
from tiderl._base.errors import InputError, describe_unknown_name, quote_name, require_number
from tiderl.core.model import table
from tiderl.core.model.assembly import split_by_observation
from tiderl.core.model.model import Model
from tiderl.core.model.spaces import Spaces, index_names
from tiderl.core.model.table import OutcomeTable
from tiderl.core.model.validation import require_size
from tiderl.io.models.tokens import NameSet, parse_count, parse_number, resolve_discount
from tiderl.io.models.wildcard_array import (
    ANY,
    IndexSample,
    SparseRows,
    WildcardArray,
    encode_diagonal,
    is_unnormalized,
    list_representative_rows,
)

_SETS = ("states", "actions", "observations")
_AXES = {
    "T": ("actions", "states", "states"),
    "O": ("actions", "states", "observations"),
    "OO": ("actions", "states", "states", "observations"),
    "R": ("actions", "states", "states", "observations"),
}
KEYWORDS = frozenset({*_SETS, *_AXES, "discount", "values", "start", "include", "exclude"})
_ROW_NAMES = {"T": "the transitions of action {0} from state {1}", "OO": "the observations of action {0} in state {2}"}


def read_cassandra(text: str, discount: float | None) -> Model:
    """The model that a file's entries describe. `discount`, if given, overrides the file's."""
    return _CassandraParser(text).parse_model(discount)


class _CassandraParser:
    """`cursor` is an index into the tokens. It is converted to a line number only for an error message."""

    def __init__(self, text: str) -> None:
        self.text = re.sub(r"#[^\r\n]*", "", text).replace(":", " : ")
        self.tokens = self.text.split()
        self.cursor = 0
        self.header: dict[str, tuple[int, list[str]]] = {}
        self.sets: dict[str, NameSet] = {}
        self.indices: dict[str, dict[str, int]] = {}

    def parse_model(self, discount: float | None) -> Model:
        with self._locate_errors():
            entries = self._split_statements()
            self._parse_sets()
            stated = self._parse_discount()
            costs = self._parse_value_type()
            self.start = self._parse_start()
            self.sizes = {key: [self.sets[kind].size for kind in axes] for key, axes in _AXES.items()}
            self.cells = {key: WildcardArray(self.sizes[key]) for key in ("T", "OO", "R")}
            self.lookups = {key: [self.indices[kind] for kind in axes] for key, axes in _AXES.items()}
            for self.cursor, end in entries.items():
                self._parse_entry(self.tokens[self.cursor], self.tokens[self.cursor + 2 : end])
            uses_previous_state = any(self.tokens[cursor] == "OO" for cursor in entries)
            self._validate_sample(uses_previous_state)
        discount = resolve_discount(stated, discount)
        with self._locate_errors():
            outcomes = self._build_outcomes(uses_previous_state)
        is_hidden = "observations" in self.header
        states = self.sets["states"].list_names()
        spaces = Spaces(
            self.sets["actions"].list_names(),
            self.sets["observations"].list_names() if is_hidden else states,
            observes_first=not is_hidden,
            action_type="name" if self.sets["actions"].listed else "integer",
        )
        first = None if is_hidden else np.arange(len(states), dtype=INDEX)
        return Model.checked(outcomes, self.start, discount, states, spaces, first, costs)

    @contextmanager
    def _locate_errors(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            counts = np.cumsum([len(line.split()) for line in re.split(r"\r\n?|\n", self.text)])
            line = counts.searchsorted(min(self.cursor, len(self.tokens) - 1), side="right") + 1
            raise InputError(f"line {line}: {error}") from None

    def _split_statements(self) -> dict[int, int]:
        """Store the header statements, and return the token range of each T, O and R entry."""
        tokens = self.tokens
        if "\ufffd" in self.text:
            self.cursor = next(cursor for cursor, token in enumerate(tokens) if "\ufffd" in token)
            raise InputError("this is not UTF-8 text. Save the file as UTF-8.")
        # A keyword after a colon is a name: an action may well be called R.
        begins = [
            cursor - (token in ("include", "exclude") and cursor > 0 and tokens[cursor - 1] == "start")
            for cursor, token in enumerate(tokens[:-1])
            if token in KEYWORDS and tokens[cursor + 1] == ":" and (not cursor or tokens[cursor - 1] != ":")
        ]
        if not begins or begins[0]:
            found = f"found {quote_name(tokens[0])}" if tokens else "the file is empty"
            raise InputError(f'expected a header such as "discount: 0.95" or "states: 4", but {found}.')
        entries = {}
        for self.cursor, end in zip(begins, [*begins[1:], len(tokens)], strict=True):
            key = tokens[self.cursor]
            if key in _AXES:
                entries[self.cursor] = end
                continue
            first = tokens.index(":", self.cursor) + 1
            body = tokens[first:end]
            if key in ("include", "exclude"):
                raise InputError(f'write "start {key}:".')
            if key in self.header:
                raise InputError(f"{quote_name(key)} is given twice.")
            if not body or (body[0] in KEYWORDS and body[1:2] == [":"]):
                raise InputError(f"{quote_name(key)} has no value.")
            self._reject_colon(body, first)
            self.header[key] = self.cursor, body
        return entries

    def _reject_colon(self, body: list[str], first: int) -> None:
        if ":" in body:
            self.cursor = first + body.index(":") - 1
            raise InputError(describe_unknown_name("keyword", self.tokens[self.cursor], sorted(KEYWORDS)))

    def _parse_sets(self) -> None:
        given: dict[str, int | list[str]] = {"observations": 1}
        for kind in _SETS:
            if kind in self.header:
                self.cursor, body = self.header[kind]
                count = _parse_set_size(body)
                given[kind] = body if count is None else count
                limits.require_within(kind, len(body) if count is None else count, limits.STATES)
                if count == 0 or "*" in body or (count is None and re.fullmatch(r"[-+.\d][-+.\deE]*", " ".join(body))):
                    raise InputError(f"{kind} must be a count of at least 1, or a list of names.")
            elif kind not in given:
                self.cursor = 0
                raise InputError(f'the header has no "{kind}:".')
        self.cursor = self.header["states"][0]
        require_size(*(n if isinstance(n, int) else len(n) for n in (given["states"], given["actions"])))
        for kind, members in given.items():
            self.cursor = self.header.get(kind, (0,))[0]
            self.sets[kind] = NameSet(kind, members)
            self.indices[kind] = {"*": ANY} | index_names(self.sets[kind].listed)

    def _parse_discount(self) -> float | None:
        if "discount" not in self.header:
            return None
        self.cursor, body = self.header["discount"]
        value = parse_number(" ".join(body))
        require_number("discount", value, 0, 1)
        return value

    def _parse_value_type(self) -> bool:
        self.cursor, body = self.header.get("values", (0, ["reward"]))
        token = " ".join(body).lower().removesuffix("s")
        if token not in ("reward", "cost"):
            raise InputError(f'values must be "reward" or "cost", not {quote_name(" ".join(body))}.')
        return token == "cost"

    def _parse_start(self) -> Array:
        size = self.sets["states"].size
        indices = self.indices["states"]
        if "start" not in self.header:
            return np.full(size, 1 / size)
        self.cursor, body = self.header["start"]
        mode = self.tokens[self.cursor + 1]
        if body == ["uniform"] and "uniform" not in indices:
            return np.full(size, 1 / size)
        is_single_state = len(body) == 1 and (size > 1 or body == ["0"] or body[0] in indices)
        if (
            mode == ":"
            and not is_single_state
            and re.match(r"[-+.\d]", body[0])
            and (len(body) == size or body[0] not in indices)
        ):
            if len(body) != size:
                raise InputError(f"the start has {len(body):,} numbers, but there are {size:,} states.")
            return normalize_distributions("the start", np.array([parse_number(token) for token in body]))
        is_start = np.zeros(size, bool)
        for index in {self._parse_index("states", token) for token in body}:
            is_start[slice(None) if index == ANY else index] = True
        is_start ^= mode == "exclude"
        if not is_start.any():
            raise InputError("the start excludes every state.")
        return is_start / is_start.sum()

    def _parse_index(self, kind: str, token: str) -> int:
        index = self.indices[kind].get(token)
        if index is None:
            index = parse_count(token)
            members = self.sets[kind]
            if index is None and members.listed:
                raise InputError(describe_unknown_name(kind[:-1], token, members.listed))
            if index is None or index >= members.size:
                shown = quote_name(token) if index is None else token
                raise InputError(f"there is no {kind[:-1]} {shown}: they are numbered from 0 to {members.size - 1}.")
            self.indices[kind][token] = index
        return index

    def _parse_entry(self, key: str, body: list[str]) -> None:
        axes = _AXES[key]
        sequence = 2 * self.cursor  # Odd numbers are for cells that are written after their row is cleared.
        if key[0] == "O" and "observations" not in self.header:
            raise InputError(f'there is an {key} entry, but the header has no "observations:".')
        end = 1
        while end < len(body) and body[end] == ":":
            end += 2
        fields = body[:end:2]
        values = body[end:]
        if not values and end == len(body) > 1:  # A colon precedes the number.
            values = [fields.pop()]
        if not values or len(fields) > len(axes):
            raise InputError(f"{key} takes up to {len(axes)} fields with colons between them, and then its numbers.")
        index: list[Any] = list(map(dict.get, self.lookups[key], fields, strict=False))
        if None in index:
            index = [self._parse_index(kind, token) for kind, token in zip(axes, fields, strict=False)]
        shape = self.sizes[key][len(index) :]
        cells = self.cells["OO" if key == "O" else key]
        if key == "O":  # It is an OO entry for any previous state.
            index.insert(1, ANY)
        block = index + [ANY] * len(shape)
        if not shape and len(values) == 1:
            cells.write(index, parse_number(values[0], key != "R"), sequence)
        elif values == ["uniform"] and key != "R":
            cells.write(block, 1 / shape[-1], sequence)
        elif values == ["identity"] and key != "R" and len(shape) == 2 and shape[0] == shape[1]:
            cells.write(block, 0.0, sequence)
            cells.write([*block[:-1], encode_diagonal(len(index))], 1.0, sequence + 1)
        elif values == ["reset"] and key == "T" and len(shape) == 1:
            fill_value, others = self._sparse_start
            cells.write(block, fill_value, sequence)
            cells.write_many([*index, others], self.start[others], sequence + 1)
        else:
            numbers = self._parse_numbers(key, shape, values, self.cursor + 2 + end)
            cells.write(block, 0.0, sequence)
            cells.write_many([*index, *np.nonzero(numbers.reshape(shape))], numbers[numbers != 0], sequence + 1)

    @cached_property
    def _sparse_start(self) -> tuple[float, Array]:
        """The probability that most states have at the start, and the states that have another."""
        highest = float(self.start.max())
        fill_value = highest if 2 * np.count_nonzero(self.start == highest) > len(self.start) else 0.0
        return fill_value, np.flatnonzero(self.start != fill_value)

    def _parse_numbers(self, key: str, shape: list[int], values: list[str], first: int) -> Array:
        """The numbers of a row or matrix, which begin at token `first`."""
        self._reject_colon(values, first)
        cursor = self.cursor
        numbers = np.empty(len(values))
        for self.cursor, token in enumerate(values, first):
            numbers[self.cursor - first] = parse_number(token, key != "R")
        self.cursor = cursor
        if len(values) != math.prod(shape):
            raise InputError(f"this {key} entry needs {math.prod(shape):,} number(s), but has {len(values):,}.")
        return numbers

    def _validate_sample(self, uses_previous_state: bool) -> None:
        """Check the sums and count the outcomes on representative rows, before memory is allocated."""
        self.cursor = self.header["states"][0]
        named = np.union1d(self.cells["T"].named_indices, self.cells["OO"].named_indices)
        states, actions, observed = (IndexSample.from_named(self.sets[kind].size, named) for kind in _SETS)
        if all(2 * len(sample.members) > sample.multiplicities.sum() for sample in (states, actions, observed)):
            return  # The sample would be most of the model.
        (state, action), multiplicities = list_representative_rows([states, actions])
        transitions, repeats = self._sample_distributions("T", [action, state], states)
        rows = table.compute_row_indices(transitions.indptr)
        counts = multiplicities[rows] * repeats
        if "observations" in self.header:
            if not uses_previous_state:
                self._sample_distributions("OO", [action, state, state], observed)
            emissions, repeats = self._sample_distributions(
                "OO", [action[rows], state[rows], states.select_members(transitions.indices).representatives], observed
            )
            counts *= emissions.sum_rows(repeats)
        limits.require_within("outcomes", counts.sum(), limits.OUTCOMES)

    def _build_outcomes(self, uses_previous_state: bool) -> OutcomeTable:
        action_count, size, _ = self.sizes["T"]
        state, action = np.divmod(np.arange(size * action_count), action_count)
        transitions = self._get_distributions("T", [action, state])
        target = transitions.indices.astype(INDEX)
        count = len(transitions.data)
        outcomes = OutcomeTable(
            transitions.indptr, target, target, transitions.data, np.zeros(count), np.zeros(count, bool)
        )
        observed = np.zeros(count, INDEX)
        if "observations" in self.header:
            rows = table.compute_row_indices(transitions.indptr)
            if uses_previous_state:
                emissions = self._get_distributions("OO", [action[rows], state[rows], transitions.indices])
                source = np.arange(count)
            else:
                emissions = self._get_distributions("OO", [action, state, state])
                source = transitions.indices * action_count + action[rows]
            outcomes = split_by_observation(outcomes, emissions, source)
            observed = outcomes.observation
        rows = outcomes.rows
        index = [action[rows], state[rows], outcomes.target.astype(np.int32), observed.astype(np.int32)]
        return outcomes._replace(reward=self.cells["R"].get_values(index))

    def _get_distributions(self, key: str, prefix: list[Array]) -> SparseRows:
        rows, sums = self.cells[key].get_rows(prefix, len(prefix[0])).normalize_rows()
        self._require_sums(key, prefix, sums)
        return rows

    def _sample_distributions(self, key: str, prefix: list[Array], columns: IndexSample) -> tuple[SparseRows, Array]:
        """Rows at a sample of their columns, and how many cells each cell represents."""
        rows = self.cells[key].get_rows(prefix, len(prefix[0]), columns)
        repeats = columns.select_members(rows.indices).multiplicities
        self._require_sums(key, prefix, rows.sum_rows(rows.data * repeats))
        return rows, repeats

    def _require_sums(self, key: str, prefix: list[Array], sums: Array) -> None:
        for row in np.flatnonzero(is_unnormalized(sums))[:1]:
            index = [int(axis[row]) for axis in prefix]
            names = (self.sets[kind].get_name(entry) for kind, entry in zip(_AXES[key], index, strict=False))
            subject = _ROW_NAMES[key].format(*map(quote_name, names))
            sequence = self.cells[key].find_last_write(index)
            self.cursor = len(self.tokens) if sequence < 0 else sequence // 2
            raise InputError(
                f"the file ends without {subject}." if sequence < 0 else f"{subject} sum to {sums[row]:.8g}, not 1."
            )


def _parse_set_size(body: list[str]) -> int | None:
    return parse_count(body[0]) if len(body) == 1 else None
