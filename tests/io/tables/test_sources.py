"""Every kind of source gives the same log."""

import datetime
import decimal
import sqlite3
import traceback
from contextlib import closing

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pytest
from postgresql_server import format_address, run_postgresql
from sample_logs import build_retrainer, generate_panel, list_transitions

import tiderl as td
from tiderl.cli import main

LOG = generate_panel(count=30, churn=0.1).with_columns(pl.col("reward") / 3)
TRANSITIONS = list_transitions(td.read_log(LOG))


def assert_equals_reference(source, **options):
    """The source has the transitions and the digest of LOG."""
    assert list_transitions(td.read_log(source, **options)) == TRANSITIONS
    assert build_retrainer(LOG).update(source, **options).skipped


def test_multiple_files_form_one_log(tmp_path):
    for (week,), part in LOG.group_by("time"):
        (part.write_csv if week % 2 else part.write_parquet)(tmp_path / f"week{week + 7}")
    assert_equals_reference(tmp_path / "week*")
    assert_equals_reference([*tmp_path.iterdir(), tmp_path / "week7"])
    assert list_transitions(td.read_log(tmp_path / "week*", {"time": None})) == TRANSITIONS
    LOG.drop("episode").write_csv(tmp_path / "week13")
    with pytest.raises(td.InputError, match="week13: its columns for the episode differ"):
        td.read_log(tmp_path / "week*")
    with pytest.raises(td.InputError, match="no such file"):
        td.read_log(tmp_path / "month*")


def test_workbook_sheet_and_header_are_detected(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet("Steps")
    for row in ([], [None, "Week 3"], [], *([None, *row] for row in (LOG.columns, *LOG.rows()))):
        sheet.append(row)
    book.save(tmp_path / "log.xlsx")
    assert [step[2] for step in list_transitions(td.read_log(tmp_path / "log.xlsx"))] == pytest.approx(
        [step[2] for step in TRANSITIONS], rel=1e-14
    )
    book.copy_worksheet(sheet)["F7"] = "n.a."
    book.save(tmp_path / "log.xlsx")
    with pytest.raises(td.InputError, match="each hold such a table"):
        td.read_log(tmp_path / "log.xlsx")
    with pytest.raises(td.InputError, match=r'row 7: cannot read "n.a."'):
        td.read_log(f"{tmp_path}/log.xlsx#Steps Copy")
    (tmp_path / "log.xlsx").write_text("state,action,reward")
    with pytest.raises(td.InputError, match="workbook cannot be read"):
        td.read_log(tmp_path / "log.xlsx")


def test_workbook_keeps_null_like_labels(tmp_path):
    frame = pd.DataFrame({"state": ["NA", "EU", "null"], "action": ["None", 10, 20], "reward": 1, "done": True})
    frame.to_excel(tmp_path / "log.xlsx")
    assert [step[:2] for step in list_transitions(td.read_log(tmp_path / "log.xlsx"))] == [
        ("NA", "None"),
        ("EU", "10"),
        ("null", "20"),
    ]


def test_arrow_streams_and_records_are_read():
    class Stream:
        def __arrow_c_stream__(self, requested_schema=None):
            return LOG.__arrow_c_stream__(requested_schema)

    assert_equals_reference(Stream())
    assert_equals_reference(LOG.lazy())
    assert_equals_reference(LOG.to_dicts())
    assert_equals_reference(LOG.to_numpy(structured=True))
    with pytest.raises(td.InputError, match="Series"):
        td.read_log(pd.Series([1, 2]))


@pytest.mark.parametrize(
    "change",
    [
        lambda frame: frame.set_index(["episode", "time"]),
        lambda frame: frame.set_index("episode", drop=False),
        lambda frame: frame.astype(object),
        lambda frame: frame.astype("category"),
        lambda frame: frame.convert_dtypes(),
        lambda frame: frame.astype({"episode": float, "terminated": int}),
        lambda frame: frame.assign(episode=frame.episode.astype(str), reward=frame.reward.map(decimal.Decimal)),
        lambda frame: frame.assign(paid=pd.Period("2026-03"), note=[{"a": 1}] * len(frame), z=1j),
    ],
)
def test_pandas_dtypes_are_converted(change):
    assert_equals_reference(change(pd.DataFrame(LOG.to_dict(as_series=False))))


@pytest.mark.parametrize(
    "time",
    [
        lambda index: pd.Timestamp("2026-03-02", tz="UTC") + pd.Timedelta(days=index),
        lambda index: pd.Period("2025-11") + index,
        lambda index: pd.Period("2025-12-15", "W") + index,
        lambda index: pd.Timedelta(days=index),
        lambda index: datetime.date(2026, 3, 1 + index),
        lambda index: f"week {index + 7}",
    ],
)
def test_pandas_time_types_sort_rows(time):
    frame = pd.DataFrame(LOG.reverse().to_dict(as_series=False))
    assert list_transitions(td.read_log(frame.assign(time=frame.time.map(time)))) == TRANSITIONS


def test_pandas_objects_keep_precision_and_intervals_are_labels():
    rewards = pd.Series([1] * 4999 + [0.4], dtype=object)
    frame = pd.DataFrame({"state": pd.cut(np.arange(5000), 2), "action": "a", "reward": rewards, "terminated": True})
    log = td.read_log(frame)
    assert (log.reward[-1], len(log.spaces.observations)) == (0.4, 2)


def test_sqlite_query_is_read_only(tmp_path):
    path = tmp_path / "shop #1.db"
    with closing(sqlite3.connect(path)) as database, database:
        database.execute(f"create table steps ({', '.join(LOG.columns)})")
        database.executemany("insert into steps values (?, ?, ?, ?, ?, ?)", LOG.rows())
        database.execute("create table late (reward)")
        database.executemany("insert into late values (?)", [(1,)] * 3000 + [(0.5,)])
    assert_equals_reference(f"sqlite:///{path}", query="select * from steps order by reward;")
    late = td.read_log(path, query="select 0 as state, 0 as action, reward, 1 as done from late")
    assert late.reward[-1] == 0.5
    before = path.read_bytes()
    for query, message in (
        (None, "needs a query"),
        ("select * from gone", "no such table"),
        ("drop table steps", "failed"),
    ):
        with pytest.raises(td.InputError, match=message):
            td.read_log(path, query=query)
    assert path.read_bytes() == before
    with pytest.raises(td.InputError, match="no such file"):
        td.read_log(f"sqlite:///{tmp_path}/other.db", query="select 1")
    with pytest.raises(td.InputError, match="only to a database"):
        td.read_log(LOG, query="select 1")


@pytest.fixture(scope="module")
def postgresql():
    """The port of a temporary server with the table `steps`."""
    driver = pytest.importorskip("adbc_driver_postgresql.dbapi")
    with run_postgresql() as port:
        with driver.connect(format_address(port), autocommit=True) as connection, connection.cursor() as cursor:
            cursor.adbc_ingest("steps", LOG.to_arrow())
        yield port


def test_postgresql_money_is_rejected_only_if_selected(postgresql):
    query = "select episode, time, state, action, terminated, reward::numeric::money as {} from steps"
    with pytest.raises(td.InputError, match=r'"reward" has the type money.*::numeric'):
        td.read_log(format_address(postgresql), query=query.format("reward"))
    assert_equals_reference(format_address(postgresql), query=query.format("price, reward, interval '1 day' as term"))


@pytest.mark.parametrize("suffix", [" -- export", "; -- it's weekly", ";\n/* done; */\n"])
def test_postgresql_query_may_end_with_comment(postgresql, suffix):
    assert_equals_reference(format_address(postgresql), query=f"select * from steps{suffix}")


def test_postgresql_types_are_converted(postgresql):
    assert_equals_reference(format_address(postgresql), query="select * from steps")
    query = """
        select md5(episode::text)::uuid as episode, timestamptz '2026-03-02' + time * interval '1 day' as time, state,
            (action = 'offer')::int::numeric(4, 2) as action, round(reward::numeric, 4) as reward, terminated,
            '{}'::jsonb as note, array[1, 2] as tags
        from steps order by random()"""
    log = td.read_log(format_address(postgresql), query=query)
    assert (log.spaces.actions, log.episodes) == (("0", "1"), 30)
    assert sorted(log.reward) == pytest.approx(sorted(step[2] for step in TRANSITIONS), abs=1e-4)
    with pytest.raises(td.InputError, match="read-only"):
        td.read_log(format_address(postgresql), query="delete from steps returning *")


def test_password_is_never_printed_or_stored(postgresql, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    good = format_address(postgresql)
    cases = [
        (good, "select * from steps", 0),
        (good, "select * from gone", 2),
        (good, "select 1 as state", 2),
        (format_address(postgresql, "s3cr3t-wrong"), "select 1", 2),
        (format_address(postgresql, "s3cr3t%zz"), "select 1", 2),
        (f"postgresql://ana@127.0.0.1:{postgresql}/postgres?password=s3cr3t%zz", "select 1", 2),
        (good.replace("postgresql", "mysql"), "select 1", 2),
        (f"host=127.0.0.1 port={postgresql} password=s3cr3t", "select 1", 2),
    ]
    for source, query, status in cases:
        monkeypatch.setattr(
            "sys.argv", ["tiderl", "update", source, "--query", query, "--discount=0.9", "--state=s.json"]
        )
        with pytest.raises(SystemExit) as stop:
            main()
        assert stop.value.code == status
        assert "s3cr3t" not in "".join(capfd.readouterr())
        if status:
            with pytest.raises(td.InputError) as error:
                td.read_log(source, query=query)
            assert "s3cr3t" not in "".join(traceback.format_exception(error.value))
    assert not any(b"s3cr3t" in path.read_bytes() for path in tmp_path.iterdir())
