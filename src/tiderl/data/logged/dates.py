"""Dates as people write them, and the order of labels that name a time."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import Any, NamedTuple

lazy import dateutil.parser

from tiderl._base.errors import InputError, format_names

DAY = 86_400.0
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_TIME_OF_DAY = re.compile(r"(?:^|[,\sT]+)(\d\d?:\d\d.*)")
_QUARTER_OR_WEEK = re.compile(r"(?:(\d{4})\W*)?(q|w|week)\W*(\d\d?)(?:\W+(\d{4}|\d\d))?", re.IGNORECASE)
_NUMBER = re.compile(r"([0-9]+)")


class ParsedDate(NamedTuple):
    """Seconds since 1970 under each convention, or None where the text is no date under it."""

    day_first: float | None
    month_first: float | None


NO_DATE = ParsedDate(None, None)


@lru_cache(maxsize=1 << 14)
def parse_date(text: str) -> ParsedDate:
    """Parse a date, a time of day, or both. Without an offset it is UTC.

    >>> parse_date("2 Jan 1970") == parse_date("1970-01-02 00:00:00") == (DAY, DAY)
    True
    >>> parse_date("13/01/1970 1:00 PM")
    ParsedDate(day_first=1083600.0, month_first=None)
    """
    with suppress(ValueError):
        seconds = _convert_to_seconds(
            datetime.fromisoformat(text.partition("/")[0])
        )  # An interval counts as its start.
        return ParsedDate(seconds, seconds)
    # The two parts are cached apart, since each repeats far more often than a timestamp does.
    time = _TIME_OF_DAY.search(text)
    try:
        offset = 0.0 if time is None else _parse_time_of_day(time[1])
        day = text if time is None else text[: time.start()]
        midnights = _parse_day(day) if day or time is None else ParsedDate(0.0, 0.0)
    except ValueError, OverflowError:
        return NO_DATE
    return ParsedDate(*(None if midnight is None else midnight + offset for midnight in midnights))


def _convert_to_seconds(moment: datetime) -> float:
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()


@lru_cache(maxsize=1 << 17)
def _parse_time_of_day(text: str) -> float:
    text = re.sub("UTC|GMT", "", text)  # dateutil gives "UTC+2" the opposite sign, as POSIX does.
    return dateutil.parser.parse(text, default=_EPOCH, tzinfos=lambda _, offset: offset or UTC).timestamp()


@lru_cache(maxsize=1 << 14)
def _parse_day(text: str) -> ParsedDate:
    if (period := _QUARTER_OR_WEEK.fullmatch(text)) and (year_text := period[1] or period[4]):
        year, number = int(year_text) + 2000 * (len(year_text) == 2), int(period[3])
        if period[2] in "qQ":
            seconds = _convert_to_seconds(datetime(year, 3 * number - 2, 1))
        else:
            seconds = _convert_to_seconds(datetime.fromisocalendar(year, 1, 1) + timedelta(weeks=number - 1))
        return ParsedDate(seconds, seconds) if number <= 53 else NO_DATE
    text = re.sub(r"^([A-Za-z]{3})-(\d\d)$", r"1 \1 \2", text.replace("_", "-"))  # a month as spreadsheets show it
    if not re.search(r"\d{4}|\w\W+\w+\W+\d\d$", text) or re.fullmatch(r"[-+]?[\d]*\.?\d*|\d\d?\W+\d\d", text):
        return NO_DATE  # It has no year, which dateutil would supply.
    leading = re.match(
        r"(?:[A-Za-z]{3,}day\W+|(?:mon|tue|wed|thu|fri|sat|sun)\W+)?(\d\d?)([-/. ])\d\d?\2\d", text, re.IGNORECASE
    )
    readings = []
    for day_first in (True, False):
        is_day = leading is not None and (day_first or leading[2] == ".")
        date = dateutil.parser.parse(text, dayfirst=is_day, default=datetime.min, ignoretz=True)
        # dateutil swaps the day and the month where the requested order is impossible.
        is_valid = date.year > 1000 and (leading is None or int(leading[1]) == (date.day if is_day else date.month))
        readings.append(_convert_to_seconds(date) if is_valid else None)
    return ParsedDate(*readings)


@lru_cache(maxsize=1 << 14)
def compute_natural_key(label: str) -> tuple[Any, ...]:
    """Return a sort key under which 2 comes before 10."""
    parts = _NUMBER.split(label)
    return tuple((len(part.lstrip("0")), part.lstrip("0")) if i % 2 else part for i, part in enumerate(parts))


def list_date_readings(labels: Sequence[str]) -> list[dict[str, float]]:
    """Map the labels to seconds, once for each convention under which all of them are dates."""
    dates = [parse_date(label) for label in labels]
    return [dict(zip(labels, seconds, strict=True)) for seconds in zip(*dates, strict=True) if None not in seconds]


def sort_chronologically(labels: Sequence[str]) -> list[str] | None:
    """Sort numbers and dates by value, and labels such as "week 9" by their number. Return None for other labels.

    >>> sort_chronologically(["week 10", "week 9"]), sort_chronologically(["spring", "autumn"])
    (['week 9', 'week 10'], None)
    """
    with suppress(ValueError):
        return sorted(labels, key=float)
    orders = [sorted(labels, key=seconds.__getitem__) for seconds in list_date_readings(labels)]
    if list(labels) in orders:
        return list(labels)
    if orders and orders[0] != orders[-1]:
        raise InputError(
            f"the deployments {format_names(labels)} could be day or month first. Write them as 2024-01-31."
        )
    if orders:
        return orders[0]
    templates = {tuple(_NUMBER.split(label)[::2]) for label in labels}
    starts_with_year = all(re.match(r"\d{4}\D", label) for label in labels)
    is_numbered = len(templates) == 1 and (len(templates.pop()) == 2 or starts_with_year)
    return sorted(labels, key=compute_natural_key) if is_numbered else None
