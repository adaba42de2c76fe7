"""Column types and layouts as other tools export them."""

import sqlite3
from contextlib import closing
from datetime import datetime
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tiderl as td
from tiderl.io.log_writer import save_log
from tiderl.io.tables.raw_columns import read_frame

COLUMNS = {
    "episode": [1, 1, 1],
    "state": ["new", "active", "idle"],
    "action": ["mail", "wait", "mail"],
    "reward": [1.0, 2.0, 3.0],
    "terminated": [False, False, True],
}
UNSORTED_COLUMNS = {name: [values[1], values[0], values[2]] for name, values in COLUMNS.items()}
TIMESTAMPS = [datetime(2026, 3, day) for day in (2, 1, 3)]


def read_rewards(source, **options):
    return td.read_log(source, **options).reward.tolist()


def write_workbook(path, columns):
    workbook = openpyxl.Workbook()
    for row in (list(columns), *zip(*columns.values(), strict=True)):
        workbook.active.append(row)
    workbook.save(path)
    return path


@pytest.fixture(params=["arrow", "parquet", "pandas"])
def export_arrow(request, tmp_path):
    def export_columns(columns):
        table = pa.table(columns)
        if request.param == "parquet":
            pq.write_table(table, tmp_path / "log.parquet", row_group_size=2)
            return tmp_path / "log.parquet"
        return table if request.param == "arrow" else table.to_pandas(types_mapper=pd.ArrowDtype)

    return export_columns


@pytest.mark.parametrize("dtype", [pa.timestamp("s"), pa.timestamp("us", "+05:30"), pa.date64()])
def test_arrow_timestamps_sort_rows(export_arrow, dtype):
    assert read_rewards(export_arrow(UNSORTED_COLUMNS | {"time": pa.array(TIMESTAMPS, dtype)})) == [1, 2, 3]


@pytest.mark.parametrize("dtype", [pa.decimal256(76, 38), pa.decimal128(10, 2)])
def test_arrow_decimals_are_rewards(export_arrow, dtype, capfd):
    rewards = pa.array(map(Decimal, ["1.25", "2", "-3"]), dtype)
    assert read_rewards(export_arrow(COLUMNS | {"reward": rewards})) == [1.25, 2, -3]
    assert not capfd.readouterr().err


def test_byte_strings_are_decoded_as_utf8(export_arrow):
    columns = COLUMNS | {"action": ["café".encode(), b"wait", b"wait"], "episode": [b"\xff\x00"] * 3}
    for source in (export_arrow(columns), pd.DataFrame(columns), columns):
        log = td.read_log(source)
        assert (log.spaces.actions, log.episodes) == (("café", "wait"), 1)


def test_unsupported_arrow_type_matters_only_if_selected():
    intervals = pa.array([pa.MonthDayNano([0, 7, 0])] * 3)
    assert read_rewards(pa.table(COLUMNS | {"term": intervals})) == [1, 2, 3]
    with pytest.raises(td.InputError, match='the column "time" has the type month_day_nano_interval'):
        td.read_log(pa.table(COLUMNS | {"time": intervals}))


def test_unused_parquet_categories_are_no_labels(tmp_path):
    frame = pd.DataFrame(COLUMNS | {"action": pd.Categorical(COLUMNS["action"], ["Mail", "mail", "wait"])})
    frame.to_parquet(tmp_path / "log.parquet")
    assert td.read_log(tmp_path / "log.parquet").spaces.actions == ("mail", "wait")


@pytest.mark.parametrize("unit", ["s", "D", "ns"])
def test_numpy_datetimes_sort_rows(unit):
    assert read_rewards(UNSORTED_COLUMNS | {"time": np.array(TIMESTAMPS, f"datetime64[{unit}]")}) == [1, 2, 3]


def test_row_dicts_may_begin_with_any_type():
    frame = pl.DataFrame({"time": TIMESTAMPS, "tags": [["a"], [], ["b"]], **UNSORTED_COLUMNS})
    assert (
        read_rewards(frame.to_dicts()) == read_rewards(frame.select("tags", pl.exclude("tags")).to_dicts()) == [1, 2, 3]
    )


def test_tuple_elements_keep_their_types():
    columns = COLUMNS | {"state": [(1, "a"), (2, "b"), (1, "a")]}
    for source in (columns, pd.DataFrame(columns)):
        assert td.read_log(source).spaces.observations == ('[1, "a"]', '[2, "b"]')


def test_zero_padded_ids_are_distinct(tmp_path):
    frame = pl.DataFrame({"episode": ["007", "007", "7", "7.0"], "state": ["new", "idle"] * 2, "reward": [1, 2, 3, 4]})
    frame.with_columns(action=0).write_csv(tmp_path / "log.csv")
    assert sorted(read_rewards(tmp_path / "log.csv")) == sorted(read_rewards(frame.with_columns(action=0))) == [1, 3]


@pytest.mark.parametrize("pattern", ["", "*/*/*.parquet"])
def test_hive_partition_keys_are_columns(tmp_path, pattern):
    table = pa.table(COLUMNS | {"deployment": [10, 9, 9], "state": ["a b", "c", "c"], "terminated": [True] * 3})
    pq.write_to_dataset(table, tmp_path, partition_cols=["deployment", "state"])
    log = td.read_log(tmp_path / pattern)
    assert (log.deployments, set(log.spaces.observations), len(log)) == (("9", "10"), {"a b", "c"}, 3)


def test_csv_header_may_contain_a_newline(tmp_path):
    path = tmp_path / "log.csv"
    path.write_text('episode,"agent\nnotes",state,action,reward,terminated\n1,,new,mail,1,0\n1,,active,wait,2,1\n')
    assert read_rewards(path) == [1, 2]
    path.write_text(path.read_text() + "1,,new\n")
    with pytest.raises(td.InputError, match="row 4: this row has fewer cells"):
        td.read_log(path)


def test_formula_escapes_round_trip(tmp_path):
    frame = pl.DataFrame(COLUMNS | {"action": ["-10%", "=1+1", "'@home"], "+note": ["it's", "-5", "'x"]})
    save_log(frame, tmp_path / "log.csv")
    assert set(td.read_log(tmp_path / "log.csv").spaces.actions) == set(frame["action"])
    assert read_frame(tmp_path / "log.csv").equals(frame)


@pytest.mark.parametrize("name", list(COLUMNS))
@pytest.mark.parametrize("error", ["#N/A", "#DIV/0!"])
def test_workbook_error_cell_is_rejected(tmp_path, name, error):
    columns = COLUMNS | {name: [COLUMNS[name][0], error, COLUMNS[name][2]]}
    with pytest.raises(td.InputError, match=f'row 3: "{name}" holds an error value'):
        td.read_log(write_workbook(tmp_path / "log.xlsx", columns))


def test_workbook_ignores_errors_in_unused_columns(tmp_path):
    assert read_rewards(write_workbook(tmp_path / "log.xlsx", COLUMNS | {"note": ["#N/A"] * 3})) == [1, 2, 3]


def test_sqlite_column_of_mixed_types_keeps_precision(tmp_path):
    with closing(sqlite3.connect(tmp_path / "log.db")) as connection, connection:
        connection.execute(f"create table steps({', '.join(COLUMNS)})")
        rows = zip(*(COLUMNS | {"reward": [1234567.89, "2.5", 3]}).values(), strict=True)
        connection.executemany("insert into steps values (?, ?, ?, ?, ?)", rows)
    assert read_rewards(tmp_path / "log.db", query="select * from steps; -- all") == [1234567.89, 2.5, 3]


@pytest.mark.parametrize("name", ["log.csv", "log.xlsx", "log.parquet"])
def test_empty_file_is_named_as_empty(tmp_path, name):
    (tmp_path / name).touch()
    with pytest.raises(td.InputError, match="the file is empty"):
        td.read_log(tmp_path / name)


def test_deployments_times_states_above_limit_is_rejected():
    index = np.arange(100_000)
    log = {"deployment": index % 501, "state": index, "action": index % 2, "reward": index, "done": index >= 0}
    with pytest.raises(td.InputError, match="limit of 50,000,000"):
        td.read_log(log, exact_labels=True)
