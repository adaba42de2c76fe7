import dataclasses
import stat
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import stats

import tiderl as td

ACTIONS = ["wait", "-10%", "call"]
MODEL = td.Model.from_arrays(np.full((2, 3, 2), 0.5), np.zeros((2, 3)), states=["new", "idle"], actions=ACTIONS)
POLICY = dataclasses.replace(
    td.Policy.from_array(MODEL, [[0.2, 0.8, 0], [0.1, 0.3, 0.6]]),
    baseline=td.Policy.from_array(MODEL, [[0.5, 0.25, 0.25]] * 2),
    forbidden={"call": "age < 30"},
    default_probabilities=np.array([1.0, 0, 0]),
)
IDS = np.arange(40_000)
CUSTOMERS = pl.DataFrame({"customer": IDS, "state": np.array(["new", "idle"])[IDS % 2], "age": 20 + IDS // 2 % 3 * 10})


def assign_customers(table=CUSTOMERS, policy=POLICY, **settings):
    return td.assign(policy, table, **{"id_column": "customer", "deployment": "W1", "holdout": 0.2} | settings)


def test_actions_follow_their_propensities_within_each_group():
    rows = assign_customers()
    assert rows.columns == [*CUSTOMERS.columns, "action", "holdout", "deployment", "propensity"]
    assert rows.select(CUSTOMERS.columns).equals(CUSTOMERS)
    assert rows["holdout"].mean() == pytest.approx(0.2, abs=0.006)
    assert rows.filter(pl.col("age") < 30, action="call").is_empty()
    for group in rows.partition_by("state", "age", "holdout"):
        counts = group.group_by("action", "propensity").len()
        assert stats.chisquare(counts["len"], counts["propensity"] * group.height).pvalue > 1e-4
    assert rows.filter(holdout=True, age=40, action="wait")["propensity"].unique().to_list() == [0.5]


def test_draw_depends_only_on_id_deployment_and_seed():
    rows = assign_customers()
    subset = CUSTOMERS.sample(500, shuffle=True, seed=0)
    expected = rows[subset["customer"]]["action"].to_list()
    for table in (subset, subset.cast({"customer": pl.String}), subset.cast({"customer": pl.Float64})):
        assert assign_customers(table)["action"].to_list() == expected
    assert assign_customers(pd.DataFrame(subset.to_dict(as_series=False)))["action"].to_list() == expected
    for other in (assign_customers(deployment="W2"), assign_customers(seed=1)):
        assert other["holdout"].equals(rows["holdout"])
        waits = [(each.filter(state="new", holdout=False)["action"] == "wait").to_numpy() for each in (rows, other)]
        assert abs(np.corrcoef(waits)[0, 1]) < 0.03


def test_draw_is_stable_across_releases():
    """A changed hash would reshuffle every running holdout."""
    rows = assign_customers(CUSTOMERS.head(12))
    assert rows["holdout"].arg_true().to_list() == [4, 5, 7, 10]
    assert [ACTIONS.index(action) for action in rows["action"]] == [1, 0, 1, 2, 1, 2, 1, 1, 1, 1, 1, 1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"table": CUSTOMERS[[1, 7, 7]]}, 'rows 2 and 3 have the duplicate id "7" in the column "customer"'),
        ({"table": CUSTOMERS.head(2).with_columns(customer=pl.Series([1, None]))}, 'row 2: the id "customer" is empty'),
        ({"table": CUSTOMERS.drop("state")}, 'lacks the column "state"'),
        ({"table": CUSTOMERS.drop("age")}, 'lacks the column "age"'),
        ({"table": CUSTOMERS.with_columns(Action=1)}, 'already has "Action"'),
        ({"table": CUSTOMERS.with_columns(pl.col("state").str.to_uppercase())}, '40,000 of 40,000 rows .* "NEW"'),
        ({"id_column": "user"}, 'lacks the column "user"'),
        ({"holdout": 5}, "holdout must be"),
        ({"deployment": ""}, "deployment must"),
        ({"policy": POLICY.baseline}, "needs a baseline"),
    ],
)
def test_invalid_input_is_rejected(arguments, message):
    with pytest.raises(td.InputError, match=message):
        assign_customers(**arguments)


def test_new_state_gets_default_with_warning():
    with pytest.warns(UserWarning, match='1 of 1 rows .* "gold"'):
        assert assign_customers({"customer": [1], "state": ["gold"], "age": [50]}, holdout=0)["propensity"][0] == 1


def test_empty_table_gives_empty_result():
    assert assign_customers(CUSTOMERS.clear()).shape == (0, 7)


def test_command_matches_function_and_keeps_rows_private(tiderl):
    td.save(POLICY, "policy.json")
    CUSTOMERS.head(300).write_csv("customers.csv")
    Path("customers.csv").chmod(0o600)
    command = "assign policy.json customers.csv --id-column customer --deployment W1 --holdout 0.2"
    expected = assign_customers(CUSTOMERS.head(300))
    assert tiderl(command)["action"] == expected["action"].to_list()
    assert tiderl(f"{command} --save rows.csv")["holdout_rows"] == expected["holdout"].sum()
    assert stat.S_IMODE(Path("rows.csv").stat().st_mode) == 0o600
    pl.read_csv("rows.csv").with_columns(reward=1, done=True).write_csv("log.csv")
    assert set(td.read_log("log.csv").spaces.actions) == set(ACTIONS)
    assert "would overwrite" in tiderl(f"{command} --save customers.csv", status=2)
