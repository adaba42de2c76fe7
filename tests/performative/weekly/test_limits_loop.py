"""Limits, rules, the holdout and the report, through `update` and `assign`."""

import re
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from scipy.optimize import linprog

import tiderl as td

ACTIONS = ["wait", "call", "email"]
CALL_GAINS = np.array([3.0, 2.0, 1.0, -1.0])
TABULAR = {"state": "segment"}
FEATURES = {"features": ["segment", "age"]}
BOTH_KINDS = pytest.mark.parametrize("columns", [TABULAR, FEATURES], ids=["tabular", "features"])


def build_customers(count=6000):
    ids = np.arange(count)
    return pl.DataFrame({"customer": ids, "segment": ids % 4, "age": 20 + ids // 4 % 40})


def add_rewards(rows, seed=0, effect=1.0):
    """One-step rewards: a call gains `CALL_GAINS[segment]`, and an email 0.5."""
    gains = (rows["action"] == "call").to_numpy() * CALL_GAINS[rows["segment"]] + 0.5 * (
        rows["action"] == "email"
    ).to_numpy()
    return rows.with_columns(reward=10 + effect * gains + np.random.default_rng(seed).normal(0, 0.5, len(rows)))


def build_log(effect=1.0):
    actions = np.random.default_rng(1).choice(ACTIONS, 6000)
    return add_rewards(build_customers().with_columns(action=actions, deployment=0), effect=effect)


def predict_shares(policy):
    return policy.predict_probabilities(build_customers()).mean().row(0, named=True)


@BOTH_KINDS
@pytest.mark.parametrize("max_rules", [None, 4])
def test_cap_goes_to_best_customers_at_its_shadow_price(columns, max_rules):
    update = td.Retrainer(0, max_share={"call": 0.3}, max_rules=max_rules).update(build_log(), columns)
    calls = update.policy.predict_probabilities(build_customers(4000))["call"].to_numpy().reshape(-1, 4).mean(axis=0)
    assert calls == pytest.approx([1, 0.2, 0, 0], abs=0.02)
    assert update.findings.caps[0].shadow_price == pytest.approx(2 - 0.5, abs=0.15)
    assert update.lift == pytest.approx(0.25 * 3 + 0.05 * 2 + 0.7 * 0.5 - (1.25 + 0.5) / 3, abs=0.07)


@BOTH_KINDS
def test_forbidden_rows_get_next_best_action_and_lift_counts_them(columns):
    update = td.Retrainer(0, forbidden={"call": "age < 40"}).update(build_log(), columns)
    assert update.policy.distribution({"segment": 0, "age": 25})["email"] > 0.99
    assert update.policy.distribution({"segment": 0, "age": 45})["call"] > 0.99
    assert update.lift == pytest.approx((0.5 + 6.5 / 4) / 2 - (1.25 + 0.5) / 3, abs=0.07)
    rows = td.assign(update.policy, build_customers(), id_column="customer", deployment=1, holdout=0.5)
    assert rows.filter(pl.col("age") < 40, action="call").is_empty()


@pytest.mark.parametrize("max_rules", [None, 3])
def test_assess_applies_rules_and_forbidden(max_rules):
    policy = td.Retrainer(0, forbidden={"call": "age < 40"}, max_rules=max_rules).update(build_log(), TABULAR).policy
    values = add_rewards(td.assign(policy, build_customers(), id_column="customer", deployment=1))["reward"]
    assert td.assess(build_log(), policy, 0, TABULAR).value == pytest.approx(values.mean(), abs=0.06)


@BOTH_KINDS
def test_limits_come_before_keep_and_holdout_is_outside_caps(columns):
    retrainer = td.Retrainer(0, risk=0, max_share={"call": 0.05}, forbidden={"email": True})
    update = retrainer.update(build_log(effect=0), columns)
    assert (update.decision, update.findings.baseline_exceeds_limits) == ("keep", True)
    assert predict_shares(update.policy) == pytest.approx({"wait": 0.95, "call": 0.05, "email": 0}, abs=1e-4)
    assert predict_shares(update.policy.baseline) == pytest.approx({"wait": 0.5, "call": 0.5, "email": 0}, abs=0.02)


@BOTH_KINDS
def test_limits_hold_before_any_transition_is_complete(columns):
    update = td.Retrainer(0.9, max_share={"call": 0.05}, forbidden={"email": True}, max_rules=3).update(
        build_log(), columns
    )
    assert predict_shares(update.policy) == pytest.approx({"wait": 0.95, "call": 0.05, "email": 0}, abs=1e-4)


def test_cap_holds_where_log_shows_no_alternative():
    log = add_rewards(build_customers().with_columns(action=pl.Series(["call", "wait"])[np.arange(6000) % 2]))
    assert predict_shares(td.Retrainer(0, max_share={"call": 0.1}).update(log, TABULAR).policy)["call"] <= 0.1001


def test_infeasible_caps_are_named():
    with pytest.raises(td.InputError, match=r'cannot be met for .*"call", "email"'):
        td.Retrainer(0, max_share={"call": 0.1, "email": 0.2}, forbidden={"wait": "age < 40"}).update(
            build_log(), TABULAR
        )


def test_long_run_cap_matches_constrained_mdp():
    """An offer makes a customer need offers, so its share grows far beyond that of the first week."""
    transitions = np.array([[[0.97, 0.03], [0.3, 0.7]], [[0.3, 0.7], [0.0, 1.0]]])
    rewards = np.array([[1.0, 1.3], [1.0, 3.0]])
    model = td.Model.from_arrays(transitions, rewards, start=[1, 0], discount=0.9, actions=["wait", "offer"])
    log = td.rollout(model, [[0.9, 0.1], [0.7, 0.3]], episodes=12_000, horizon=2).log
    policy = td.Retrainer(0.9, max_share={"offer": 0.4}, risk=1).update(log).policy
    flows = np.kron(np.eye(2), np.ones(2)) - 0.9 * transitions.reshape(4, 2).T
    optimum = -linprog(-rewards.ravel(), [[0, 1, 0, 1]], [4], flows, [1, 0]).fun
    assert td.occupancy(model, policy)[:, 1].sum() / 10 == pytest.approx(0.4, abs=0.01)
    assert td.evaluate(model, policy) == pytest.approx(optimum, rel=0.02)


@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_limited_policy_is_independent_of_reward_unit(unit):
    settings = {"max_share": {"call": 0.3}, "max_rules": 4}
    expected, actual = (
        td.Retrainer(0, **settings).update(build_log().with_columns(pl.col("reward") * scale), TABULAR)
        for scale in (1, unit)
    )
    assert predict_shares(actual.policy) == pytest.approx(predict_shares(expected.policy), abs=1e-4)
    assert actual.findings.caps[0].shadow_price == pytest.approx(
        unit * expected.findings.caps[0].shadow_price, rel=1e-3
    )


@BOTH_KINDS
def test_advice_follows_holdout_when_promise_fails(columns):
    """A call still gains, but every customer outside the holdout suffers a loss that no column shows."""
    retrainer = td.Retrainer(0)
    update = retrainer.update(build_log(), columns)
    assert update.decision == "deploy"
    rows = td.assign(update.policy, build_customers(), id_column="customer", deployment=1, holdout=0.1)
    update = retrainer.update(add_rewards(rows, 1).with_columns(pl.col("reward") - 1.5 * ~pl.col("holdout")))
    holdout = update.findings.holdout
    assert holdout.lift == pytest.approx(holdout.promised_lift - 1.5, abs=0.2)
    assert (holdout.contradicts, update.decision) == (True, "keep")
    assert predict_shares(update.policy) == pytest.approx(dict.fromkeys(ACTIONS, 1 / 3), abs=0.03)


def test_command_line_loop_remembers_limits_and_writes_sql_and_report(tiderl):
    label = "<b>call's</b>"
    build_log().with_columns(pl.col("action").replace("call", label)).write_csv("week0.csv")
    limits = f"--max-share {label}=30% --forbidden email=age<30 --max-rules 3"
    tiderl(f"update week0.csv --discount 0 --column state=segment --state state.json --save policy.json {limits}")
    build_customers().write_csv("customers.csv")
    tiderl("assign policy.json customers.csv --id-column customer --deployment 1 --holdout 0.1 --save rows.csv")
    rows = pl.read_csv("rows.csv")
    rewards = add_rewards(rows.with_columns(pl.col("action").replace(label, "call")), 1).select("customer", "reward")
    rows.join(rewards, "customer").write_csv("week1.csv")
    result = tiderl("update week1.csv --state state.json --save policy.sql --report report.html")
    assert (result["caps"][0]["max_share"], result["holdout"]["contradicts"]) == (0.3, False)
    assert len(result["rules"]) <= 3
    assert result["lift"] > 0.85 * result["full_lift"]

    with closing(sqlite3.connect(":memory:")) as connection:
        connection.execute("CREATE TABLE customers (customer, segment, age)")
        connection.executemany("INSERT INTO customers VALUES (?, ?, ?)", build_customers(200).rows())
        actual = np.array(connection.execute(Path("policy.sql").read_text()).fetchall())[:, 3:]
    assert actual == pytest.approx(td.Retrainer.load("state.json").policy.predict_array(build_customers(200)))
    page = Path("report.html").read_text("utf-8")
    assert re.findall("<h2[^>]*>(.*?)</h2>", page)[:5] == [
        "The rules",
        "Promised against measured",
        "Lift against the budget",
        "Who gets what",
        "Overlap",
    ]
    assert not re.search(f"{label[:7]}|<script|http|nan", page)
    assert tiderl("update week1.csv --state state.json --unset max-share")["caps"] == []
    assert "ACTION=SHARE" in tiderl("update week1.csv --state state.json --max-share 0.3", status=2)
