"""Files and rows that are given more than once."""

import polars as pl
import pytest
from sample_logs import assert_same_state, build_retrainer, generate_panel, list_transitions

import tiderl as td

LOG = generate_panel(count=50, weeks=4)
LAYOUTS = {
    "weeks": LOG,
    "dates": LOG.with_columns(time=pl.date(2026, 3, 2) + pl.duration(weeks="time")),
    "steps": LOG.rename({"time": "step"}),
    "labels": LOG.rename({"time": "deployment"}),
    "anonymous": LOG.drop("episode", "time").with_columns(terminated=True),
}


def select_weeks(log, start, stop):
    return log.filter(LOG["time"].is_between(start, stop, closed="left"))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_copied_file_counts_once(layout, tmp_path):
    log = LAYOUTS[layout]
    log.write_csv(tmp_path / "export.csv")
    log.reverse().write_parquet(tmp_path / "export (1).parquet")
    assert_same_state(build_retrainer(tmp_path / "export*"), build_retrainer(log))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_growing_pattern_adds_only_new_files(layout, tmp_path):
    retrainer = build_retrainer()
    weeks = [select_weeks(LAYOUTS[layout], week, week + 1) for week in range(4)]
    for index, week in enumerate(weeks):
        week.write_csv(tmp_path / f"week{index}.csv")
        assert len(retrainer.update(tmp_path / "week*.csv").skipped) == index
    assert len(retrainer.update(tmp_path / "week*.csv").skipped) == 4
    assert_same_state(retrainer, build_retrainer(*weeks))


@pytest.mark.parametrize("layout", ["weeks", "dates", "steps"])
def test_overlapping_exports_count_each_row_once(layout):
    log = LAYOUTS[layout]
    first, second = select_weeks(log, 0, 3), select_weeks(log, 1, 4)
    assert list_transitions(td.read_log([first, second])) == list_transitions(td.read_log(log))
    retrainer = build_retrainer(first, second, log, second)
    assert_same_state(retrainer, build_retrainer(first, select_weeks(log, 3, 4)))
    assert retrainer.undo().transitions == 100


def test_repeated_row_counts_once():
    assert list_transitions(td.read_log(pl.concat([LOG[:7], LOG]))) == list_transitions(td.read_log(LOG))


def test_revised_copy_within_one_log_is_rejected():
    week = select_weeks(LOG, 0, 1)
    with pytest.raises(td.InputError, match="same time but other values"):
        td.read_log([week, week.with_columns(pl.col("reward") + 1)])
