"""Parse cells as people write them: labels, numbers, Booleans and episode ids."""

import unicodedata
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import polars as pl

from tiderl._base.arrays import Array
from tiderl._jit.decorators import tiered_kernel
from tiderl.data.grouping import factorize_keys
from tiderl.data.logged.dates import compute_natural_key
from tiderl.data.logged.labels import canonicalize_value
from tiderl.data.logged.rows import MISSING
from tiderl.io.tables.table import DictionaryCells

NO_KEY = np.iinfo(np.int64).min
INVALID_FLAG = 2
_FLAGS = dict.fromkeys(["1", "true", "t", "yes", "y"], 1) | dict.fromkeys(["", "0", "false", "f", "no", "n"], 0)
INVISIBLE = "\0\u200b\ufeff"
_PROBE_SIZE = 100
_MIN_INTEGER_BY_LENGTH = np.array([0, 0, *(10**power for power in range(1, 19)), 2**63 - 1])  # without padding
_FIRST_GROUP = r"^[-+]?[1-9]\d{0,2}"


def is_text(cells: pl.Series | DictionaryCells) -> bool:
    return isinstance(cells, DictionaryCells) or cells.dtype in (pl.String, pl.Categorical, pl.Enum, pl.Binary)


def convert_to_text(cells: pl.Series) -> pl.Series:
    """Byte strings are decoded as UTF-8. Those that are no text, such as UUIDs, are written in hexadecimal."""
    if cells.dtype == pl.Binary:
        return pl.Series([None if cell is None else _decode_bytes(cell) for cell in cells.to_list()], dtype=pl.String)
    if cells.dtype in (pl.Object, pl.Duration) or cells.dtype.is_nested():
        return pl.Series([None if cell is None else str(cell) for cell in cells.to_list()], dtype=pl.String)
    return (cells.fill_nan(None) if cells.dtype.is_float() else cells).cast(pl.String)


def _fill_nulls(cells: pl.Series, value: object) -> pl.Series:
    return cells.fill_null(value) if cells.has_nulls() else cells


def _decode_bytes(cell: bytes) -> str:
    try:
        return cell.decode()
    except UnicodeDecodeError:
        return cell.hex()


def factorize_cells(cells: pl.Series | DictionaryCells) -> tuple[Array, list[str]]:
    """Return a code for each cell, and the stripped text of each code. An empty cell has the text "".

    Cells are compared by their 64-bit hashes, which is several times as fast as a cast to categories.
    """
    if isinstance(cells, DictionaryCells):
        codes, values = cells
    else:
        cells = convert_to_text(cells) if cells.dtype == pl.Object or cells.dtype.is_nested() else cells
        codes, first_indices = factorize_keys(cells.hash().to_numpy())
        values = convert_to_text(cells.gather(first_indices)).to_list()
    return codes, [_strip_cell(text or "") for text in values]


@lru_cache(maxsize=1 << 16)
def _strip_cell(text: str) -> str:
    stripped = text.strip().strip(INVISIBLE).strip()
    is_quoted_after_space = text.startswith(" ") and len(stripped) > 1 and stripped[0] == stripped[-1] == '"'
    return stripped[1:-1].strip() if is_quoted_after_space else stripped


class LabelReader:
    """Indexes the labels of columns that share them, batch after batch.

    Attributes:
        labels: Those met so far. Spellings that look identical on screen are one label.
        as_values: Whether 3, 3.0 and 3e+00 are one label. None until the first cells show whether all are numbers.
        normalize: Whether labels are put in Unicode NFC, so that files from any system give the same ones.
    """

    def __init__(self, as_values: bool | None, normalize: bool = False) -> None:
        self.normalize = normalize
        self.labels: list[str] = []
        self.as_values = as_values
        self._by_appearance: dict[str, int] = {}
        self._by_text = {"": MISSING}

    def read_labels(self, columns: Sequence[pl.Series | DictionaryCells]) -> list[Array]:
        """Return the label index of each cell, or MISSING."""
        factorized = [factorize_cells(cells) for cells in columns]
        new = {
            texts[code]
            for codes, texts in factorized
            if not all(map(self._by_text.__contains__, texts))
            for code in np.flatnonzero(np.bincount(codes)).tolist()
        } - self._by_text.keys()
        if self.as_values is None and new:
            self.as_values = all(canonicalize_value(text) or text.lower() == "nan" for text in new)
        for text in sorted(sorted(new), key=compute_natural_key):
            self._by_text[text] = self._add_label(text)
        get_index = self._by_text.get
        return [
            np.array([get_index(text, MISSING) for text in texts], np.int32).take(codes) for codes, texts in factorized
        ]

    def _add_label(self, text: str) -> int:
        if self.as_values and text.lower() == "nan":
            return MISSING
        label = (self.as_values and canonicalize_value(text)) or text
        appearance = unicodedata.normalize("NFC", label.replace("\u00a0", " "))
        index = self._by_appearance.setdefault(appearance, len(self.labels))
        if index == len(self.labels):
            self.labels.append(unicodedata.normalize("NFC", label) if self.normalize else label)
        return index


def parse_flag(text: str) -> int:
    """Return 1 for yes, 0 for no or an empty cell, and INVALID_FLAG otherwise."""
    return _FLAGS.get(canonicalize_value(text) or text.lower().replace("nan", ""), INVALID_FLAG)


def parse_flags(cells: pl.Series) -> Array:
    if cells.dtype == pl.Boolean:
        return _fill_nulls(cells, False).to_numpy().view(np.int8)
    codes, texts = factorize_cells(cells)
    return np.array([parse_flag(text) for text in texts], np.int8).take(codes)


class NumberReader:
    """Parses a column of numbers, batch after batch. An empty cell gives NaN, and an invalid one gives infinity.

    A cell such as 1,234 is ambiguous. It is invalid unless another cell of its column shows the convention.

    >>> NumberReader().read_numbers(pl.Series(["1,234", "1,234.5", "25%", None])).tolist()
    [1234.0, 1234.5, 0.25, nan]
    >>> NumberReader().read_numbers(pl.Series(["1,234", "5"])).tolist()
    [inf, 5.0]
    """

    def __init__(self, separator: str | None = None) -> None:
        self.prefers_comma = separator == ";"  # Spreadsheets use semicolons where the decimal mark is a comma.
        self.decimal_comma = False
        self.decimal_point = False
        self.group_marks: set[str] = set()

    def read_numbers(self, cells: pl.Series) -> Array:
        if cells.dtype.is_numeric() or cells.dtype in (pl.Boolean, pl.Null):
            return cells.cast(pl.Float64).to_numpy()
        cells = convert_to_text(cells)
        parsed = cells.cast(pl.Float64, strict=False)
        uses_comma = self.decimal_comma or (self.prefers_comma and not self.decimal_point)
        if parsed.null_count() == cells.null_count() and not uses_comma:
            return parsed.to_numpy()
        values = cells.unique()
        return cells.replace_strict(values, self._parse_formatted(values), return_dtype=pl.Float64).to_numpy()

    def _parse_formatted(self, cells: pl.Series) -> pl.Series:
        text = cells.str.strip_chars().str.strip_chars('"').str.replace("\u2212", "-", literal=True)
        is_percent = text.str.ends_with("%")
        text = text.str.strip_suffix("%").str.strip_chars_end()
        has_spaces = text.str.contains(_FIRST_GROUP + r"([\s'\u2019]\d{3})+([.,]\d+)?$").fill_null(False)
        text = text.str.replace_all(r"[\s'\u2019]", "").zip_with(has_spaces, text)
        is_ambiguous = {mark: text.str.contains(_FIRST_GROUP + rf"[{mark}]\d{{3}}$").fill_null(False) for mark in ",."}
        grouped = {
            mark: text.str.contains(
                _FIRST_GROUP + rf"(([{mark}]\d{{3}})+[{point}]\d+|([{mark}]\d{{3}}){{2,}})$"
            ).fill_null(False)
            for mark, point in (",.", ".,")
        }
        self.group_marks |= {mark for mark in ",." if grouped[mark].any()}
        decimal = {
            mark: (text.str.contains(rf"^[-+]?\d*[{mark}]\d") & ~is_ambiguous[mark] & ~grouped[mark]) for mark in ",."
        }
        self.decimal_point |= bool(decimal["."].any()) or "," in self.group_marks
        self.decimal_comma |= bool(decimal[","].any()) or "." in self.group_marks
        uses_comma = self.decimal_comma or (self.prefers_comma and not self.decimal_point)
        group = "." if uses_comma else ","
        ungroup = grouped[group] | (is_ambiguous[group] & (group in self.group_marks))
        digits = text.str.replace_all(group, "", literal=True).zip_with(ungroup, text)
        numbers = (digits.str.replace(",", ".", literal=True) if uses_comma else digits).cast(pl.Float64, strict=False)
        numbers = numbers.zip_with(~is_percent.fill_null(False), numbers / 100)
        is_invalid = (numbers.is_null() | (is_ambiguous[group] & ~ungroup)) & (cells.str.strip_chars() != "").fill_null(
            False
        )
        return numbers.set(is_invalid, np.inf)


def compute_keys(cells: pl.Series, version_2: bool = False) -> Array:
    """Map each id to a 64-bit key that is the same in every file and run, or to NO_KEY if it is empty.

    An integer is its own key, also as 7.0, but 007 is text. With `version_2`, 007 is 7 and bytes are hexadecimal.

    >>> keys = compute_keys(pl.Series(["7", " 7.0", "007"]))
    >>> (keys == 7).tolist()
    [True, True, False]
    """
    if cells.dtype.is_integer():
        return _fill_nulls(cells.cast(pl.Int64, wrap_numerical=True), NO_KEY).to_numpy()
    cells = convert_to_text(cells) if cells.dtype == pl.Object else cells
    if len(cells) > _PROBE_SIZE and 2 * cells.head(_PROBE_SIZE).n_unique() < _PROBE_SIZE:
        runs = cells.rle().struct.unnest()  # An id is then parsed once for all of its adjacent rows.
        return np.repeat(_compute_text_keys(runs["value"], version_2), runs["len"].to_numpy())
    return _compute_text_keys(cells, version_2)


def _compute_text_keys(cells: pl.Series, version_2: bool) -> Array:
    text = cells.bin.encode("hex") if version_2 and cells.dtype == pl.Binary else convert_to_text(cells)
    integers = text.cast(pl.Int64, strict=False)
    if not integers.has_nulls():
        keys = integers.to_numpy()
        if (keys >= _MIN_INTEGER_BY_LENGTH.take(text.str.len_bytes().to_numpy(), mode="clip")).all():
            return keys
    text = text.fill_null("").str.strip_chars()
    content = np.frombuffer(bytearray(text.str.join("").cast(pl.Binary).item()), np.uint8)
    hashes = _hash_texts(content, text.str.len_bytes().cast(pl.Int64).to_numpy(writable=True))
    return _parse_integer_ids(text, version_2).fill_null(pl.Series(hashes)).to_numpy()


def _parse_integer_ids(text: pl.Series, allows_padding: bool) -> pl.Series:
    is_float = text.str.contains(r"^-?\d+[.,]0+$|^-?\d\.\d+e\+\d\d$")
    floats = text.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
    integers = text.cast(pl.Int64, strict=False)
    integers = floats.cast(pl.Int64, strict=False).zip_with(is_float & (floats == floats.round()), integers)
    return integers if allows_padding else integers.set(text.str.contains(r"^(\+|-?0\d)"), None)


@tiered_kernel
def _hash_texts(content: Array, lengths: Array) -> Array:
    """Return the 64-bit FNV-1a hash of each text, or NO_KEY if it is empty. `content` concatenates their bytes."""
    hashes = np.empty(len(lengths), np.int64)
    start = 0
    for i in range(len(lengths)):
        bits = np.uint64(0xCBF29CE484222325)
        for k in range(start, start + lengths[i]):
            bits = (bits ^ np.uint64(content[k])) * np.uint64(0x100000001B3)
        hashes[i] = np.uint64(bits).view(np.int64) if lengths[i] else NO_KEY
        start += lengths[i]
    return hashes
