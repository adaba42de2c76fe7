"""Rows in any order, gaps, and logs that are read in chunks."""

import datetime

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sample_logs import assert_same_state, build_retrainer, generate_panel, list_transitions

import tiderl as td
from tiderl.io.tables import chunks, csv_reader, logs

LOG = generate_panel(count=30, churn=0.1)
TRANSITIONS = list_transitions(td.read_log(LOG))


def shuffle_rows(log):
    return log.sample(fraction=1, shuffle=True, seed=0)


def iter_expected_transitions(rows):
    """The transitions of rows that are in order, where a step is one unit of time."""
    rows = rows.rows(named=True)
    for row, after in zip(rows, [*rows[1:], None], strict=True):
        if after and (after["episode"], after["time"]) == (row["episode"], row["time"] + 1):
            yield row["state"], row["action"], row["reward"], after["state"]


@given(st.integers(0, 1000), st.sampled_from([1, 2, 3]))
def test_only_consecutive_steps_are_linked(seed, weeks_per_deployment):
    log = generate_panel(count=12, seed=seed).filter(np.random.default_rng(seed).random(72) < 0.7)
    given = log.with_columns(deployment=pl.col("time") // weeks_per_deployment).rename({"time": "step"})
    actual = td.read_log(shuffle_rows(given))
    assert list_transitions(actual) == list(iter_expected_transitions(log))
    assert actual.episodes == log["episode"].n_unique()


@pytest.mark.parametrize("heading", ["step", "Time Step", "t", "timestamp", "date", "week"])
def test_default_time_headings_sort_rows(heading):
    assert list_transitions(td.read_log(shuffle_rows(LOG).rename({"time": heading}))) == TRANSITIONS


@pytest.mark.parametrize(
    "date_format",
    [
        *("%Y-%m-%d", "%Y-%m-%dT%H:%M:%SZ", "%Y-%m-%d %H:%M:%S.%f+01:00", "%Y%m%d", "%Y/%m/%d", "%G-W%V"),
        *("%d/%m/%Y", "%m/%d/%y %I:%M %p", "%d.%m.%Y %H:%M", "%d-%b-%y", "%A, %B %d, %Y", "%d %b %Y"),
    ],
)
def test_date_formats_sort_rows(date_format, tmp_path):
    """The weeks cross a new year, and one date alone shows whether the day comes first."""
    dates = [
        (datetime.datetime(2025, 12, 4, 15) + datetime.timedelta(weeks=index)).strftime(date_format)
        for index in range(6)
    ]
    shuffle_rows(LOG).with_columns(pl.col("time").replace_strict(range(6), dates)).write_csv(tmp_path / "log.csv")
    assert list_transitions(td.read_log(tmp_path / "log.csv")) == TRANSITIONS


def test_date_and_time_of_day_are_combined():
    date = pl.format("2026-03-0{}", 1 + pl.col("time") // 2)
    log = LOG.with_columns(
        date=date, time=pl.when(pl.col("time") % 2 == 0).then(pl.lit("9:30")).otherwise(pl.lit("21:30"))
    )
    assert list_transitions(td.read_log(shuffle_rows(log))) == TRANSITIONS


def test_ambiguous_date_uses_stored_convention():
    def build_week(date):
        return generate_panel(weeks=1).with_columns(time=pl.lit(date))

    with pytest.raises(td.InputError, match='"02/03/2026" could be day or month first'):
        td.read_log(build_week("02/03/2026"))
    retrainer = build_retrainer(build_week("23/02/2026"), build_week("09/03/2026"), build_week("02/03/2026"))
    days = [deployment.span[0] / 86400 for deployment in retrainer.state.history.deployments]
    assert np.diff(days).tolist() == [7, 7]


def test_time_ties_require_sorted_input():
    log = LOG.with_columns(pl.col("time") // 2)
    assert list_transitions(td.read_log(log)) == TRANSITIONS
    with pytest.raises(td.InputError, match=r"row \d+: another row of this episode has the same time"):
        td.read_log(shuffle_rows(log))
    with pytest.raises(td.InputError, match="same step"):
        td.read_log(pl.concat([LOG[:1].with_columns(reward=9.0), LOG]).rename({"time": "step"}))


def test_only_regular_clock_shows_gaps():
    log = generate_panel(count=30, weeks=12)
    expected = list_transitions(td.read_log(log))
    irregular = np.random.default_rng(0).integers(1, 9, len(log)).cumsum()
    assert list_transitions(td.read_log(log.with_columns(time=irregular))) == expected
    workdays = np.busday_offset("2026-03-02", log["time"].to_numpy())
    assert list_transitions(td.read_log(log.with_columns(time=workdays))) == expected
    kept = np.arange(len(log)) % 17 != 5
    assert list_transitions(td.read_log(log.with_columns(time=workdays).filter(kept))) == list(
        iter_expected_transitions(log.filter(kept))
    )
    assert list_transitions(td.read_log(log.with_columns(step=4 * pl.col("time")))) == expected


def test_step_restart_starts_episode_without_ids():
    assert list_transitions(td.read_log(LOG.drop("episode").rename({"time": "step"}))) == TRANSITIONS


def test_abbreviated_months_sort_rows():
    months = pl.col("time").replace_strict(range(6), ["Oct-25", "Nov-25", "Dec-25", "Jan-26", "Feb-26", "Mar-26"])
    assert list_transitions(td.read_log(shuffle_rows(LOG).with_columns(months))) == TRANSITIONS


def test_cyclic_counter_is_not_a_clock():
    assert list_transitions(td.read_log(LOG.with_columns(day=(pl.col("time") + 4) % 7).drop("time"))) == TRANSITIONS
    assert (
        list_transitions(td.read_log(LOG.sort("time").with_columns(week=(pl.col("time") + 49) % 52 + 1).drop("time")))
        == TRANSITIONS
    )


def test_time_column_in_state_sorts_rows():
    columns = {"state": ["state", "time"]}
    assert list_transitions(td.read_log(shuffle_rows(LOG), columns)) == list_transitions(
        td.read_log(LOG, columns | {"time": None})
    )


def test_time_role_can_be_disabled():
    assert list_transitions(td.read_log(LOG.drop("time").with_columns(day=pl.lit("Monday")))) == TRANSITIONS
    log = LOG.with_columns(time=-pl.col("time"))
    assert list_transitions(td.read_log(log, {"time": None})) == TRANSITIONS
    with pytest.raises(td.InputError, match='row 1: cannot read "soon" as the time'):
        td.read_log(LOG.with_columns(time=pl.lit("soon")))


@pytest.mark.parametrize(
    "arrange",
    [
        lambda log: log,
        shuffle_rows,
        lambda log: log.sort("time"),
        lambda log: pl.concat([log[1:], log[:1]]),
        lambda log: log.drop("time", "episode"),
        lambda log: log.with_columns(deployment=pl.col("time") // 2, episode=pl.format("c{}", "episode")),
        lambda log: log.with_columns(deployment="time").sort("time"),
    ],
)
def test_chunked_read_equals_whole_read(arrange, tmp_path, monkeypatch):
    path = tmp_path / "log.csv"
    arrange(generate_panel(count=300, churn=0.2)).write_csv(path)
    expected = build_retrainer(path)
    expected_transitions = list_transitions(td.read_log(path))
    monkeypatch.setattr(csv_reader, "BATCH_SIZE", 97)
    monkeypatch.setattr(chunks, "CHUNK_SIZE", 150)
    monkeypatch.setattr(logs, "MAX_ROWS_IN_MEMORY", 300)
    assert_same_state(build_retrainer(path), expected)
    assert list_transitions(td.read_log(path)) == expected_transitions
    assert expected.update(path).skipped
