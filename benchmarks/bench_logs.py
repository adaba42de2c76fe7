"""Reading a log beside Polars' bare read, the memory of a very long log, and the cost of a long history.

Arguments: any of read, memory, features, weeks and deployments, and quick for a tenth of the size.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import polars as pl
from logs_written import generate_weeks, write_log
from timing import (
    format_memory,
    format_ratio,
    format_seconds,
    format_target,
    print_header,
    print_row,
    time_best,
    time_once,
    time_process,
)

import tiderl as td

SCALE = 10 if "quick" in sys.argv else 1
PARSE_LOG = "from tiderl.api.logs import resolve_log; resolve_log({!r}, {!r}).build_history().build_rows()"


def print_ratio(job, seconds, reference_seconds, max_ratio):
    ratio = seconds / reference_seconds
    print_row(
        job,
        format_seconds(seconds),
        format_seconds(reference_seconds),
        format_ratio(ratio),
        format_target(format_ratio(max_ratio), ratio <= max_ratio),
    )


def time_reading(directory):
    row_count = 10_000_000 // SCALE
    print_header(f"`td.read_log`, {row_count:,} rows", "Ours", "Polars", "Ratio", "At most")
    for job, suffix, options in (
        ("CSV, 90 states", "csv", {"states": 90}),
        ("CSV, 90 states, sorted by time", "csv", {"states": 90, "interleaved": True}),
        ("CSV, 1,000 states", "csv", {"states": 1000}),
        ("Parquet, 90 states", "parquet", {"states": 90}),
        ("Parquet, 1,000 states", "parquet", {"states": 1000}),
    ):
        path = write_log(directory / f"log.{suffix}", row_count, **options)
        read = getattr(pl, f"read_{suffix}")
        seconds = time_best(lambda path=path: td.read_log(path), budget=3)
        print_ratio(job, seconds, time_best(lambda path=path, read=read: read(path), budget=1), 3)


def measure_memory(directory):
    row_count = 100_000_000 // SCALE
    print_header(f"{row_count:,} Parquet rows, 90 states", "Time", "Peak", "At most")
    for job, interleaved in (("Episode by episode", False), ("Sorted by time", True)):
        path = write_log(directory / "long.parquet", row_count, 90, interleaved)
        cost = time_process("-c", PARSE_LOG.format(str(path), None))
        print_row(job, format_seconds(cost), format_memory(cost), format_target("2 GB", cost.peak <= 2e9))


def measure_features(directory):
    row_count = 10_000_000 // SCALE
    print_header(f"{row_count:,} rows with 30 features", "Time", "Peak", "At most")
    features = {f"x{index}": pl.row_index().hash(index) % 100_000 / 100 for index in range(30)}
    log = pl.scan_parquet(write_log(directory / "core.parquet", row_count, 90)).drop("state").with_columns(**features)
    for suffix in ("parquet", "csv"):
        getattr(log, f"sink_{suffix}")(path := directory / f"wide.{suffix}")
        cost = time_process("-c", PARSE_LOG.format(str(path), {"features": "x*"}))
        print_row(suffix, format_seconds(cost), format_memory(cost), format_target("8 GB", cost.peak <= 8e9))


def time_weekly_updates(directory):
    week_count = 200 // SCALE
    print_header("`Retrainer.open` and `update`", f"The {week_count}th", "The 2nd", "Ratio", "At most")
    for customer_count in (3000, 50_000):
        weeks = list(generate_weeks(customer_count, week_count))
        seconds = [_time_last_update(weeks[:count], directory) for count in (week_count, 2)]
        print_ratio(f"{customer_count:,} customers", *seconds, 2)


def _time_last_update(weeks, directory):
    """The earlier weeks come in one log, except for the last two, which fill the state's cached sums."""
    before, after = directory / f"{len(weeks[0])}-{len(weeks)}.json", directory / "state.json"
    retrainer = td.Retrainer(0.98)
    for log in filter(None, (weeks[:-3], weeks[-3:-2], weeks[-2:-1])):
        retrainer.update(pl.concat(log))
    retrainer.save(before)

    def update_copy():
        with td.Retrainer.open(after) as opened:
            opened.update(weeks[-1])

    return min(shutil.copy(before, after) and time_once(update_copy) for _ in range(3))


def time_many_deployments(directory):
    count = 1000 // SCALE
    print_header("One file of deployments of 1,000 rows", f"{count:,}", f"{count // 10:,}", "Ratio", "At most")
    seconds = []
    for size in (count, count // 10):
        pl.concat(generate_weeks(1000, size)).write_csv(directory / "many.csv")
        seconds.append(time_best(lambda: td.Retrainer(0.98).update(directory / "many.csv")))
    print_ratio("`Retrainer.update`", *seconds, 12)


CASES = {
    "read": time_reading,
    "memory": measure_memory,
    "features": measure_features,
    "weeks": time_weekly_updates,
    "deployments": time_many_deployments,
}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        for name in [name for name in sys.argv[1:] if name != "quick"] or CASES:
            CASES[name](Path(temporary))
