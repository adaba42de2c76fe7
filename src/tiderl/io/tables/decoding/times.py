"""Parse the column that orders a log's rows, and columns of dates."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

import numpy as np
import polars as pl

from tiderl._base.arrays import Array
from tiderl._base.errors import InputError, quote_name
from tiderl.data.logged.dates import DAY, NO_DATE, parse_date
from tiderl.data.logged.rows import Clock
from tiderl.io.tables import cells

_ISO_TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d")
_NUMBERED_PERIOD = re.compile(r"([^\W\d_]+[\s_#-]*)[0-9]{1,15}")


class TimeReader:
    """Parses times as numbers, and dates as seconds since 1970. An empty cell gives NaN, and an invalid one infinity.

    Attributes:
        clock: The kind of time that the first cells turned out to be.
        day_first: The date convention, once it is known.
    """

    def __init__(self, is_step: bool, day_first: bool | None, iter_column: Callable[[], Iterator[pl.Series]]) -> None:
        self.is_step = is_step
        self.clock: Clock | None = None
        self.day_first = day_first
        self._iter_column = iter_column
        self._numbers = cells.NumberReader()

    def read_times(self, column: pl.Series) -> Array:
        if column.dtype == pl.Duration:
            column = column.dt.total_microseconds()
        if column.dtype in (pl.Date, pl.Datetime):
            self.clock = "date"
            return column.dt.epoch("us").cast(pl.Float64).to_numpy() / 1e6
        if not column.dtype.is_numeric():
            column = cells.convert_to_text(column)
        first = _get_first_cell(column)
        is_date = parse_date(first) != NO_DATE and (not first.isdigit() or re.fullmatch(r"(19|20)\d{6}", first))
        if is_date and self.clock in (None, "date"):
            times = self.read_dates(column)
            if not (first.isdigit() and self.clock is None and np.isinf(times).any()):
                self.clock = "date"
                return times
        if period := _NUMBERED_PERIOD.fullmatch(first):
            column = column.str.strip_chars().str.strip_prefix(period[1])
        times = self._numbers.read_numbers(column)
        self.clock = self.clock or ("step" if self.is_step and _has_unit_steps(times) else "number")
        return times

    def read_dates(self, column: pl.Series) -> Array:
        first = _get_first_cell(column)
        if _ISO_TIMESTAMP.match(first) and not first[-1].isalpha():  # All may differ, so Python would be slow.
            timestamps = column.str.to_datetime(time_unit="us", time_zone="UTC", strict=False)
            if timestamps.null_count() == column.null_count():
                return self.read_times(timestamps)
        codes, texts = cells.factorize_cells(column)
        readings = np.array([parse_date(text) for text in texts], float)
        if self.day_first is None and not np.array_equal(readings[:, 0], readings[:, 1], equal_nan=True):
            example = texts[int(np.argmax(np.abs(readings[:, 0] - readings[:, 1]) > 0))]
            self.day_first = _infer_day_first(self._iter_column(), example)
        seconds = np.nan_to_num(readings[:, int(self.day_first is False)], nan=np.inf)
        seconds[[not text for text in texts]] = np.nan
        return seconds.take(codes)


def parse_dates(text: pl.Series, day_first: bool | None) -> pl.Series:
    """Parse a column as dates or timestamps. Invalid and ambiguous cells give null."""
    seconds = np.full(len(text), np.nan)
    if parse_date(_get_first_cell(text.drop_nulls())) != NO_DATE:
        with suppress(InputError):
            seconds = TimeReader(False, day_first, lambda: iter([text])).read_dates(text)
    timestamps = pl.Series(np.round(seconds * 1e6)).cast(pl.Int64, strict=False).cast(pl.Datetime("us"))
    return timestamps if (seconds[np.isfinite(seconds)] % DAY).any() else timestamps.cast(pl.Date)


def _get_first_cell(column: pl.Series) -> str:
    return str(next((cell for cell in column.head(1000) if cell is not None and str(cell).strip()), "")).strip()


def _infer_day_first(columns: Iterable[pl.Series], example: str) -> bool:
    """One date that is valid under only one convention decides for the column."""
    for column in columns:
        for day_first, month_first in map(parse_date, cells.factorize_cells(column)[1]):
            if (day_first is None) != (month_first is None):
                return month_first is None
    raise InputError(
        f"the date {quote_name(example)} could be day or month first. Write dates as 2024-01-31, or keep the order of "
        "the rows with --column time= and no name."
    )


def _has_unit_steps(times: Array) -> bool:
    """Steps that are all multiples of 4 apart, as with skipped frames, count as a numeric clock instead."""
    steps = np.unique(times[:50_000])
    steps = steps[np.isfinite(steps) & (np.abs(steps) < 2**53)]
    return bool((steps == steps.round()).all()) and (len(steps) < 3 or np.gcd.reduce(np.diff(steps).astype(int)) == 1)


def is_cyclic(times: Array, episodes: Array | None) -> bool:
    """Return whether the times of sorted rows wrap around, as days of the week or weeks of the year do.

    >>> is_cyclic(np.array([5, 6, 0, 1]), np.zeros(4)), is_cyclic(np.array([2, 3, 0, 1]), np.array([7, 8, 7, 8]))
    (True, False)
    """
    values = np.unique(times[np.isfinite(times)])
    if len(values) < 3 or values[0] not in (0, 1) or values[-1] > 366:
        return False
    decreases = np.flatnonzero(times[1:] < times[:-1])
    if len(decreases) == 1 and len(values) < values[-1] - values[0]:  # Sorted by time, as in 51, 52, 1, 2.
        return bool(times[decreases[0]] == values[-1] and times[decreases[0] + 1] == values[0])
    if episodes is None:
        return False
    decreases = decreases[episodes[decreases] == episodes[decreases + 1]]
    return len(decreases) > 0 and bool((times[decreases + 1] == values[0]).all())


def is_time_of_day(seconds: Array) -> bool:
    """Return whether these dates have no day. A workbook counts times of day from the last day of 1899."""
    known = seconds[np.isfinite(seconds)]
    return bool(((np.abs(known) < DAY) | (known < -25_566 * DAY)).all())
