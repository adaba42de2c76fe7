"""The weekly routine on the command line."""

import json
import subprocess
import sys
from pathlib import Path

import polars as pl
from sample_logs import assert_same_state, build_retrainer, generate_weeks

import tiderl as td

WEEKS = [week.rename({"state": "tier"}).with_columns(age=pl.col("episode") % 30) for week in generate_weeks()]
FIRST = "--discount 0.9 --solver newton --column state=tier --column state=age --bins age=10,20"


def write_weeks():
    for number, week in enumerate(WEEKS):
        week.write_csv(f"week{number}.csv")


def test_later_calls_need_only_log_and_state(tiderl):
    write_weeks()
    assert tiderl(f"update week0.csv --state s.json {FIRST}")["transitions"] == 0
    assert tiderl("update week1.csv week2.csv --state s.json --save before.json")["transitions"] == 400
    assert len(json.loads(Path("before.json").read_text())["agent_states"]) == 6
    WEEKS[3].with_columns(pl.col("reward") * 100).write_csv("cents.csv")
    assert "--accept" in tiderl("update cents.csv --state s.json", 2)
    assert tiderl("update cents.csv --state s.json --accept")["deployments"] == 4
    assert "--replace" in tiderl("update week*.csv --state s.json", 2)
    assert tiderl("update --undo --state s.json --save after.json")["deployments"] == 3
    assert Path("after.json").read_text() == Path("before.json").read_text()
    assert tiderl("update week*.csv --state s.json")["skipped"] == ["0", "1", "2"]
    assert_same_state(
        td.Retrainer.load("s.json"), build_retrainer(*WEEKS, columns={"state": ["tier", "age"]}, bins={"age": [10, 20]})
    )


def test_incompatible_options_are_rejected(tiderl):
    write_weeks()
    assert "needs --state" in tiderl("update --undo", 2)
    assert "takes no log" in tiderl("update week0.csv --undo --state s.json", 2)
    assert "only with --state" in tiderl(f"update week0.csv --replace {FIRST}", 2)
    assert "would overwrite" in tiderl(f"update week*.csv --save week1.csv {FIRST}", 2)
    assert "--bins needs" in tiderl("update week0.csv --discount 0.9 --bins age=many", 2)
    assert not Path("s.json").exists()


def test_concurrent_processes_lose_no_log(tiderl):
    write_weeks()
    tiderl(f"update week0.csv week1.csv --state s.json {FIRST}")
    command = [sys.executable, "-m", "tiderl", "update", "--state", "s.json"]
    running = [subprocess.Popen([*command, f"week{number}.csv"], stdout=subprocess.DEVNULL) for number in (2, 3, 4)]
    assert [process.wait() for process in running] == [0, 0, 0]
    assert td.Retrainer.load("s.json").holdings().transitions == 800
