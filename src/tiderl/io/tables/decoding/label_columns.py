"""Decode the columns of a state or an action, whose cells together form a label."""

from collections.abc import Sequence

import numpy as np

from tiderl._base.arrays import Array
from tiderl._base.errors import InputError, quote_name
from tiderl.core.model.spaces import Names, format_bin_names
from tiderl.core.model.table import renumber_keys
from tiderl.data.logged.building import LabelIndex
from tiderl.data.logged.labels import LogSchema, canonicalize_value
from tiderl.data.logged.rows import MISSING
from tiderl.io.tables import cells
from tiderl.io.tables.decoded_table import DecodedTable
from tiderl.io.tables.table import Batch

_MIN_CARDINALITY_ROWS = 100  # from which a column of nearly unique values is refused


class LabelDecoder:
    """Indexes the labels that `columns` form, batch after batch.

    Args:
        columns: Their headings in `schema`.
        is_known: Whether an earlier log has shown which of them hold text.
    """

    def __init__(self, columns: Names, schema: LogSchema, is_known: bool) -> None:
        self.columns = columns
        self.schema = schema
        self.index = LabelIndex()
        self._readers = [cells.LabelReader(one not in schema.text if is_known else None, True) for one in columns]
        self._number_readers: dict[tuple[int, int], cells.NumberReader] = {}

    @property
    def text_columns(self) -> Names:
        return tuple(name for name, one in zip(self.columns, self._readers, strict=True) if one.as_values is False)

    def decode_labels(self, batch: Batch, decoded: DecodedTable, groups: Sequence[Sequence[int]]) -> list[Array]:
        """Return the label indices for each group of column indices: the state's, and perhaps the next state's."""
        codes = []
        texts: list[Sequence[str]] = []
        for column, reader, indices in zip(self.columns, self._readers, zip(*groups, strict=True), strict=True):
            if column in self.schema.bins:
                codes.append([self._assign_bins(batch, decoded, column, index) for index in indices])
                texts.append(format_bin_names(self.schema.bins[column]))
                continue
            is_first = reader.as_values is None
            if is_first and not decoded.table.is_untyped and cells.is_text(batch[indices[0]]):
                reader.as_values = False
            codes.append(reader.read_labels([batch[index] for index in indices]))
            texts.append(reader.labels)
            if is_first and not self.schema.exact_labels:
                _reject_high_cardinality(column, codes[-1][0], reader.labels)
        if len(self.columns) > 1:
            has_label = np.any([column_codes[0] != MISSING for column_codes in codes], axis=0)
            for column, column_codes in zip(self.columns, codes, strict=True):
                if (is_missing := has_label & (column_codes[0] == MISSING)).any():
                    raise decoded.build_row_error(int(is_missing.argmax()), f"{quote_name(column)} is empty.")
        return [self._combine_codes(group, texts) for group in zip(*codes, strict=True)]

    def _assign_bins(self, batch: Batch, decoded: DecodedTable, column: str, index: int) -> Array:
        reader = self._number_readers.setdefault(
            (id(decoded.table), index), cells.NumberReader(decoded.table.separator)
        )
        values = reader.read_numbers(batch[index])
        if (is_invalid := np.isinf(values)).any():
            message = f"{quote_name(column)} has bins, but {{}} is no finite number."
            raise decoded.table.build_row_error(int(decoded.row_indices[is_invalid.argmax()]), message, index)
        return np.where(np.isnan(values), MISSING, np.searchsorted(self.schema.bins[column], values, side="right"))

    def _combine_codes(self, codes: Sequence[Array], texts: Sequence[Sequence[str]]) -> Array:
        """Return each row's label index from the codes of its cells, or MISSING if any of them is."""
        if len(codes) == 1:
            for text in texts[0][len(self.index.labels) :]:
                self.index.add_label((text,))
            return codes[0].astype(np.int32, copy=False)
        keys = np.zeros(len(codes[0]), np.int64)
        key_count = 1
        for column, names in zip(codes, texts, strict=True):
            if key_count > 2**32:
                distinct, keys = renumber_keys(keys, key_count)
                key_count = len(distinct)
            keys = keys * (len(names) + 1) + (column + 1)
            key_count *= len(names) + 1
        distinct, keys = renumber_keys(keys, key_count)
        example_rows = np.empty(len(distinct), np.int64)
        example_rows[keys] = np.arange(len(keys))
        indices = np.full(len(distinct), MISSING, np.int32)
        for key, row in enumerate(zip(*(column[example_rows].tolist() for column in codes), strict=True)):
            if MISSING not in row:
                indices[key] = self.index.add_label(tuple(names[code] for names, code in zip(texts, row, strict=True)))
        return indices.take(keys)


def _reject_high_cardinality(column: str, codes: Array, labels: Sequence[str]) -> None:
    row_count = int(np.count_nonzero(codes != MISSING))
    if row_count < _MIN_CARDINALITY_ROWS or 2 * len(labels) <= row_count:
        return
    value_count = int(np.count_nonzero(np.bincount(codes[codes != MISSING])))
    has_decimals = any("." in (canonicalize_value(label) or "") for label in labels[:1000])
    if value_count > (0.5 if has_decimals else 0.8) * row_count:
        raise InputError(
            f"the column {quote_name(column)} has {value_count:,} values in {row_count:,} rows, so hardly any occurs "
            f"twice. If they are numbers, group them with --bins {column}=5 (in Python, bins={{{quote_name(column)}: "
            f"5}}), or give the column the role features. If they are meant as they are, give --exact-labels."
        )
