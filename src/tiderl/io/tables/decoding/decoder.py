"""Decode the cells of a log's tables into `RawRows`, one batch at a time."""

import re
from collections.abc import Iterator, Sequence
from functools import partial, reduce

import numpy as np
import polars as pl

from tiderl._base import limits
from tiderl._base.arrays import Array
from tiderl._base.errors import InputError, format_names
from tiderl.core.model.spaces import Names
from tiderl.core.model.validation import require_size
from tiderl.data.grouping import factorize_keys, find_run_starts
from tiderl.data.logged.columnar import make_constant
from tiderl.data.logged.dates import DAY, NO_DATE, parse_date
from tiderl.data.logged.history import require_deployment_limit
from tiderl.data.logged.labels import ONLY_STATE, LogSchema, canonicalize_value
from tiderl.data.logged.rows import MISSING, LogRowError, RawRows
from tiderl.io.tables import cells
from tiderl.io.tables.decoded_table import NO_ROWS_MESSAGE, DecodedTable
from tiderl.io.tables.decoding import roles
from tiderl.io.tables.decoding.bins import BinsLike, resolve_bins
from tiderl.io.tables.decoding.label_columns import LabelDecoder
from tiderl.io.tables.decoding.times import TimeReader, is_cyclic, is_time_of_day
from tiderl.io.tables.headers import normalize_heading
from tiderl.io.tables.table import Batch, SourceTable

_MAX_QUANTILE_ROWS = 4_000_000
_END_ROLES = ("terminated", "truncated", "is_last")
_KEY_MULTIPLIER = np.int64(-0x61C8864680B583EB)


class LogDecoder:
    """Decodes all tables of one log alike, and as `stored` says that earlier logs were decoded.

    Attributes:
        role_indices: For each table, the column indices of each role.
        states: The states met so far, which `RawRows` index. Likewise `actions`.
        deployment_labels: Those met so far, or one None without a deployment column.
        file_starts: The position of the first row of each table that has been reached.
    """

    def __init__(
        self,
        tables: Sequence[SourceTable],
        given: dict[str, Names],
        bins: BinsLike | None,
        stored: LogSchema,
        one_step: bool,
    ) -> None:
        self.tables = tables
        self.one_step = one_step
        self._columns = roles.merge_columns(stored.columns, given)
        is_first = not stored.action_columns
        # Patterns are resolved once, so that every later log has the same features.
        lookup = self._columns | ({"features": stored.feature_names} if "features" not in given else {})
        self.role_indices: list[dict[str, list[int]]] = []
        for table in tables:
            with table.prefix_errors():
                self.role_indices.append(roles.find_roles(table.header, lookup, given, not one_step))
                self._require_same_roles(self.role_indices[-1])
        self._roles = self.role_indices[0]
        self._reward_role = "cost" if "cost" in self._roles else "reward"
        self._schema = self._build_schema(stored, is_first)
        self._schema = self._schema.replace_fields(
            bins=resolve_bins(bins, self._schema, not is_first, self._read_values)
        )
        self._state_decoder = LabelDecoder(self._schema.state_columns, self._schema, not is_first)
        self._action_decoder = LabelDecoder(self._schema.action_columns, self._schema, not is_first)
        self.states = self._state_decoder.index
        self.actions = self._action_decoder.index
        self.deployment_labels: list[str | None] = [] if "deployment" in self._roles else [None]
        self.file_starts: list[int] = []
        self._deployment_indices: dict[object, int] = {}
        self._number_readers: dict[tuple[int, str], cells.NumberReader] = {}
        self._time_readers = {
            role: TimeReader(role == "step", stored.day_first, partial(self._iter_column, role))
            for role in ("step", "time", "date")
            if all(role in indices for indices in self.role_indices)
        }
        self._has_checked_times = False

    @property
    def schema(self) -> LogSchema:
        """It is complete after the first batch."""
        readers = list(self._time_readers.values())
        return self._schema.replace_fields(
            text=self._state_decoder.text_columns + self._action_decoder.text_columns,
            clock=readers[0].clock if readers else None,
            day_first=readers[-1].day_first if readers else self._schema.day_first,
        )

    def count_rows(self) -> int:
        return sum(table.count_rows() for table in self.tables)

    def locate_error(self, error: LogRowError) -> InputError:
        index = int(np.searchsorted(self.file_starts, error.position, side="right")) - 1
        table = self.tables[index]
        located = table.build_row_error(error.position - self.file_starts[index], str(error))
        return located if table.name is None else InputError(f"{table.name}, {located}")

    def iter_rows(self) -> Iterator[tuple[int, RawRows]]:
        """Yield a table's index and a batch of its non-empty rows, in the order of the source."""
        self.file_starts = []
        position = 0
        is_empty = True
        for table_index, (table, role_indices) in enumerate(zip(self.tables, self.role_indices, strict=True)):
            self.file_starts.append(position)
            indices = [index for role, found in role_indices.items() if role != "features" for index in found]
            with table.prefix_errors():
                table.require_readable(indices)
                label_indices = [index for index in self._list_label_indices(role_indices) if indices.count(index) == 1]
                for batch in table.iter_batches(indices, label_indices):
                    size = len(batch[role_indices[self._reward_role][0]])
                    limits.require_within("rows", position + size, limits.LOG_ROWS)
                    start = position - self.file_starts[-1]
                    decoded = self._decode_batch(table_index, batch, np.arange(start, start + size, dtype=np.uint32))
                    position += size
                    if len(decoded.row_indices):
                        is_empty = False
                        yield table_index, self._validate_rows(decoded)
                if is_empty and table is self.tables[-1]:
                    raise InputError(NO_ROWS_MESSAGE)

    def _require_same_roles(self, indices: dict[str, list[int]]) -> None:
        first = self.role_indices[0]
        for role in ("state", "action", "episode", "deployment", "cost", "step", "time"):
            if len(indices.get(role, ())) != len(first.get(role, ())):
                raise InputError(
                    f"its columns for the {role} differ from those of {self.tables[0].name or 'the first'}."
                )

    def _build_schema(self, stored: LogSchema, is_first: bool) -> LogSchema:
        def get_headings(role: str) -> Names:
            return tuple(self.tables[0].header[index].strip("#\t ") for index in self._roles.get(role, ()))

        schema = stored.replace_fields(
            columns=self._columns,
            state_columns=get_headings("state"),
            action_columns=get_headings("action"),
            feature_names=get_headings("features"),
            costs=self._reward_role == "cost",
            has_ids="episode" in self._roles,
            has_end_marks=any(role in self._roles for role in _END_ROLES),
            chained=not (self.one_step or "episode" in self._roles or "next_state" in self._roles),
        )
        headings = (*schema.state_columns, *schema.action_columns)
        if len(set(headings)) < len(headings):
            raise InputError("a column can be part of the state or of the action only once.")
        return schema if is_first else reconcile_schema(schema, stored)

    def _list_label_indices(self, role_indices: dict[str, list[int]]) -> Iterator[int]:
        """Yield the indices of the columns that are read only as labels."""
        yield from role_indices.get("deployment", ())
        for role in ("state", "next_state", "action"):
            columns = self._schema.action_columns if role == "action" else self._schema.state_columns
            pairs = zip(columns, role_indices.get(role, ()), strict=False)
            yield from (index for column, index in pairs if column not in self._schema.bins)

    def _iter_column(self, role: str, element: int = 0) -> Iterator[pl.Series]:
        for table, indices in zip(self.tables, self.role_indices, strict=True):
            for batch in table.iter_batches([indices[role][element]]):
                yield batch[indices[role][element]]

    def _read_values(self, column: str) -> Array:
        """Read a state or action column as numbers, thinned to about _MAX_QUANTILE_ROWS."""
        role = "state" if column in self._schema.state_columns else "action"
        parts = self._iter_column(role, getattr(self._schema, f"{role}_columns").index(column))
        stride = 1 + self.count_rows() // _MAX_QUANTILE_ROWS
        reader = cells.NumberReader(self.tables[0].separator)
        return np.concatenate([[], *(reader.read_numbers(part.gather_every(stride)) for part in parts)])

    def _decode_batch(self, table_index: int, batch: Batch, row_indices: Array) -> DecodedTable:
        table = self.tables[table_index]
        indices = self.role_indices[table_index]
        decoded = DecodedTable({}, {}, table, {role: found[0] for role, found in indices.items()}, row_indices)
        columns = {role: batch[found[0]] for role, found in indices.items() if role != "features"}
        values = decoded.values
        for role in columns.keys() & {self._reward_role, "propensity"}:
            reader = self._number_readers.setdefault((table_index, role), cells.NumberReader(table.separator))
            values[role] = reader.read_numbers(columns[role])
        if state_roles := [role for role in ("state", "next_state") if role in indices]:
            labels = self._state_decoder.decode_labels(batch, decoded, [indices[role] for role in state_roles])
            values |= zip(state_roles, labels, strict=True)
        (values["action"],) = self._action_decoder.decode_labels(batch, decoded, [indices["action"]])
        for role in columns.keys() & {*_END_ROLES, "holdout"}:
            values[role] = cells.parse_flags(columns[role])
        if "episode" in indices:
            keys = (cells.compute_keys(batch[index], self._schema.version_2_ids) for index in indices["episode"])
            values["episode"] = reduce(_combine_keys, keys)
        if "deployment" in indices:
            values["deployment"] = self._decode_deployments(columns["deployment"])
        require_size(max(len(self.states.labels), 1), max(len(self.actions.labels), 1))
        require_deployment_limit(len(self.deployment_labels), len(self.states.labels))
        self._decode_times(columns, decoded)
        if values["action"].min() == MISSING:
            has_state = values.get("state", MISSING) != MISSING
            decoded.filter_rows(has_state | (values["action"] != MISSING) | ~np.isnan(values[self._reward_role]))
        return decoded

    def _validate_rows(self, decoded: DecodedTable) -> RawRows:
        size = len(decoded.row_indices)
        values = decoded.values

        def get_column(role: str, default: float, dtype: type) -> Array:
            if role not in decoded:
                return make_constant(default, size, dtype)
            return decoded.get_flags(role, size) if dtype is bool else values[role]

        if "state" in decoded:
            decoded.get_required_codes("state")
        else:
            self.states.add_label(ONLY_STATE)
        action = values["action"]
        is_observation = decoded.get_flags("is_last", size)
        if action.min() == MISSING:
            is_observation |= (action == MISSING) & np.isnan(values[self._reward_role])
            decoded.check_rows(is_observation | (action != MISSING), "action", "the action is empty.")
        reward = decoded.get_numbers(self._reward_role, optional=is_observation)
        if is_observation.any():
            action = np.where(is_observation, np.int32(MISSING), action)
            reward = np.where(is_observation, 0, reward)
        terminated = get_column("terminated", False, bool)
        truncated = get_column("truncated", False, bool)
        if "truncated" in decoded and "terminated" in decoded:
            heading = decoded.table.header[decoded.column_indices["terminated"]]
            terminated &= ~(truncated & (normalize_heading(heading) in ("done", "dones")))  # "done" stands for both.
        if "episode" in decoded:
            hint = "If this column does not name episodes, give another with --column episode=NAME, or no name."
            decoded.check_rows(values["episode"] != cells.NO_KEY, "episode", f"the episode is empty. {hint}")
        if "deployment" in decoded:
            decoded.get_required_codes("deployment")
        propensity = get_column("propensity", np.nan, float)
        if "propensity" in decoded:
            hint = "If this column is something else, give --column propensity= and no name."
            message = f"the propensity, the probability of the logged action, must be in (0, 1], not {{}}. {hint}"
            decoded.check_rows(is_observation | ~((propensity <= 0) | (propensity > 1 + 1e-6)), "propensity", message)
        return RawRows(
            position=decoded.row_indices + np.uint32(self.file_starts[-1]),
            deployment=get_column("deployment", 0, np.int32),
            episode=get_column("episode", 0, np.int64),
            time=self._validate_times(decoded),
            state=get_column("state", 0, np.int32),
            action=action,
            reward=0.0 - reward if self._reward_role == "cost" else reward,
            next_state=get_column("next_state", MISSING, np.int32),
            terminated=terminated,
            truncated=truncated,
            propensity=propensity,
            holdout=decoded.get_flags("holdout", size).view(np.int8)
            if "holdout" in decoded
            else make_constant(-1, size, np.int8),
        )

    def _validate_times(self, decoded: DecodedTable) -> Array:
        time = make_constant(0.0, len(decoded.row_indices))
        for role in self._time_readers:
            time = decoded.values[role] if role != "date" else time % DAY + decoded.values[role]
            if not np.isfinite(time).all():
                hint = (
                    f"Give another column with --column {role}=NAME, or keep the order of the rows with --column time=."
                )
                decoded.check_rows(~np.isnan(time), role, f"the {role} is empty. {hint}")
                decoded.check_rows(~np.isinf(time), role, f"cannot read {{}} as the {role}. {hint}")
        return time

    def _decode_deployments(self, column: pl.Series) -> Array:
        """Index labels in order of first occurrence. A date or an integer is one label however it is spelled."""
        codes, texts = cells.factorize_cells(column)
        indices = np.full(len(texts), MISSING, np.int32)
        run_codes = codes[find_run_starts(codes)].astype(np.int64)
        for code in run_codes[factorize_keys(run_codes)[1]].tolist():
            if label := re.sub(r"[ T]00:00(:00(\.0+)?)?(Z|\+00(:00)?)?$", "", texts[code]):
                label = value if (value := canonicalize_value(label) or "").isdigit() else label
                key = label if parse_date(label) == NO_DATE else parse_date(label)
                indices[code] = self._deployment_indices.setdefault(key, len(self.deployment_labels))
                if indices[code] == len(self.deployment_labels):
                    self.deployment_labels.append(label)
        return indices.take(codes)

    def _decode_times(self, columns: dict[str, pl.Series], decoded: DecodedTable) -> None:
        """The first batch shows whether a column that was found only by its heading holds times."""
        for role in list(self._time_readers):
            if (reader := self._time_readers.get(role)) is None:
                continue
            times = decoded.values[role] = reader.read_times(columns[role])
            if self._has_checked_times or role in self._columns:
                continue
            heading = decoded.table.header[decoded.column_indices[role]]
            is_ambiguous = normalize_heading(heading) in roles.AMBIGUOUS_TIMES or heading in self._schema.state_columns
            is_other = is_ambiguous and (np.isinf(times).any() or is_cyclic(times, decoded.values.get("episode")))
            lacks_day = reader.clock == "date" and is_time_of_day(times)
            if np.isnan(times).all() or is_other or (lacks_day and "date" not in self._time_readers):
                del self._time_readers[role]
            elif role == "time" and not lacks_day:
                self._time_readers.pop("date", None)
        self._has_checked_times = True


def reconcile_schema(schema: LogSchema, stored: LogSchema) -> LogSchema:
    """Require a log's columns to fit the stored data, and give them their stored names."""
    names = {}
    for role in ("state", "action"):
        current, earlier = getattr(schema, f"{role}_columns"), getattr(stored, f"{role}_columns")
        now, before = (list(map(normalize_heading, columns)) for columns in (current, earlier))
        if len(now) != len(before) or (now != before and set(now) == set(before)):
            earlier_names, current_names = (format_names(columns) or "no column" for columns in (earlier, current))
            raise InputError(f"the {role} has been {earlier_names} so far, but here it is {current_names}.")
        is_unnamed = earlier == (role,) and role not in stored.bins
        names[f"{role}_columns"] = current if is_unnamed else earlier
    if changed := set(map(normalize_heading, schema.feature_names)) ^ set(map(normalize_heading, stored.feature_names)):
        raise InputError(
            f"the features differ from those of the stored data in {format_names(sorted(changed))}. To change them, "
            "start a new state from all the logs."
        )
    if schema.costs != stored.costs:
        raise InputError(
            f"this log has a column of {'costs' if schema.costs else 'rewards'}, but the earlier ones did not."
        )
    return schema.replace_fields(feature_names=stored.feature_names, **names)


def _combine_keys(first: Array, second: Array) -> Array:
    return np.where((first == cells.NO_KEY) | (second == cells.NO_KEY), cells.NO_KEY, first * _KEY_MULTIPLIER + second)
