"""`update` with the cautious solver, its report, and `assess`."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest

HOSTILE = "<script>alert(1)</script>"


def write_week(name, seed, actions=("wait", "offer")):
    random = np.random.default_rng(seed)
    action = random.choice(actions, 1000)
    columns = {"state": random.choice(["new", HOSTILE], 1000), "action": action, "terminated": True}
    pl.DataFrame(columns | {"reward": 1 + (action == "offer") + random.normal(size=1000)}).write_csv(name)


def test_an_update_is_reported_and_then_assessed_on_fresh_data(tiderl):
    for week in range(3):
        write_week(f"{week}.csv", week)
    tiderl("update 0.csv --discount 0.9 --state state.json")
    update = tiderl("update 1.csv --state state.json --save policy.csv --report report.html")
    share = pl.read_csv("policy.csv")["offer"].mean()
    assert share > 0.75
    assert update["lift_interval"][0] < share - 0.5 < update["lift_interval"][1]
    assert update["changes"][0]["more"] == "offer"
    page = Path("report.html").read_text("utf-8")
    assert "&lt;script&gt;" in page
    assert not any(text in page for text in ("<script", "http", "src="))
    assert "Promised against realised" in page
    means = dict(pl.read_csv("2.csv").group_by("action").agg(pl.col("reward").mean()).rows())
    expected = share * means["offer"] + (1 - share) * means["wait"]
    assert tiderl("assess 2.csv policy.csv --discount 0.9")["value"] == pytest.approx(expected, abs=0.03)


def test_actions_can_be_opened_on_a_state_that_exists(tiderl):
    write_week("log.csv", 0, ["wait"])
    assert not tiderl("update log.csv --discount 0.9 --state state.json")["varied"]
    Path("allowed.csv").write_text("state,action\nnew,offer\n")
    tiderl("update log.csv --state state.json --allowed allowed.csv --save policy.csv")
    offers = dict(pl.read_csv("policy.csv").select("state", "offer").rows())
    assert offers["new"] > offers[HOSTILE] == 0
    assert "would overwrite" in tiderl("update log.csv --state state.json --allowed allowed.csv --save allowed.csv", 2)
