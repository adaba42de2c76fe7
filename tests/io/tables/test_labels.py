"""States and actions of several columns, their types, bins and costs."""

import numpy as np
import polars as pl
import pytest
from sample_logs import assert_same_state, build_retrainer, generate_panel, list_transitions

import tiderl as td

LOG = generate_panel()


def write_log(tmp_path, text):
    (tmp_path / "log.csv").write_text(text)
    return tmp_path / "log.csv"


def test_numeric_spellings_are_one_label(tmp_path):
    text = "state,action,reward,next_state\n3,1,0,3.0\n3.000e+00,1.0,0,0.50\n.5,-0,1,3\n"
    log = td.read_log(write_log(tmp_path, text))
    assert (log.spaces.observations, log.spaces.actions) == (("0.5", "3"), ("0", "1"))
    action = build_retrainer(log).policy.act(0.5)
    assert type(action) is int


def test_text_column_keeps_each_spelling(tmp_path):
    log = td.read_log(write_log(tmp_path, "state,action,reward,done\n007,1.10,0,1\n7,1.1,0,1\n7.0,beta,0,1\n"))
    assert (set(log.spaces.observations), set(log.spaces.actions)) == ({"007", "7", "7.0"}, {"1.10", "1.1", "beta"})
    retrainer = build_retrainer(log, write_log(tmp_path, "state,action,reward,done\n7.0,1.10,0,1\n"))
    assert (len(retrainer.states), len(retrainer.actions)) == (3, 3)
    assert build_retrainer(LOG.with_columns(action=pl.lit("1"))).policy.act("new") == "1"


def test_states_and_actions_may_have_several_columns(tmp_path):
    log = LOG.with_columns(region=pl.col("episode") % 2 == 0, price=5 + 5 * (pl.col("action") == "offer"))
    columns = {"state": ["state", "region"], "action": ["action", "price"]}
    retrainer = build_retrainer(log, columns=columns)
    probabilities = retrainer.policy.distribution(("new", True))
    assert max(probabilities, key=probabilities.get) == ("offer", 10)
    assert len(retrainer.states) == 4
    log.to_pandas().to_csv(tmp_path / "log.csv")
    assert retrainer.update(tmp_path / "log.csv").skipped
    with pytest.raises(td.InputError, match='has been "state", "region" so far'):
        retrainer.update(log, {"state": ["region", "state"]})
    with pytest.raises(td.InputError, match='row 1: "region" is empty'):
        td.read_log(log.with_columns(region=None), columns)


def test_next_state_columns_are_found_and_binned():
    log = {
        "plan": ["a", "b"],
        "age": [2, 3],
        "action": [0, 0],
        "reward": [1, 1],
        "next_plan": ["b", "b"],
        "next age": [3, 12],
    }
    actual = td.read_log(log, {"state": ["plan", "age"]}, bins={"age": [-np.inf, 3, 12, np.inf]})
    assert [(state, next_state) for state, _, _, next_state in list_transitions(actual)] == [
        ('["a", "under 3"]', '["b", "3 to 12"]'),
        ('["b", "3 to 12"]', '["b", "12 and over"]'),
    ]
    with pytest.raises(td.InputError, match="next state needs as many"):
        td.read_log(log, {"state": ["plan", "age"], "next_state": "next_plan"})


def test_continuous_state_requires_bins(tmp_path):
    log = LOG.with_columns(state=np.random.default_rng(0).normal(size=len(LOG)))
    with pytest.raises(td.InputError, match=r"1,200 values in 1,200 rows.*--bins state=5"):
        td.read_log(log)
    assert len(td.read_log(log, exact_labels=True).spaces.observations) == 1200
    retrainer = build_retrainer(log, bins={"state": 4})
    assert retrainer.state.history.deployments[0].pair_counts.sum(axis=0).sum(axis=1) == pytest.approx([300] * 4, abs=3)
    later = log.with_columns(pl.col("state") + 1, pl.col("episode") + 1000)
    retrainer.update(later, bins={"state": 4})
    assert len(retrainer.states) == 4
    td.save(retrainer.policy, tmp_path / "policy.json")
    assert td.load_policy(tmp_path / "policy.json").distribution(9.9) == retrainer.policy.distribution(5)
    with pytest.raises(td.InputError, match="bins are not those that are held"):
        retrainer.update(td.read_log(later, bins={"state": 4}))


@pytest.mark.parametrize(
    ("bins", "message"),
    [
        ({"state": 3}, 'row 1: "state" has bins, but "new"'),
        ({"stat": 3}, "Did you mean"),
        ({"state": [2, 1]}, "increasing"),
    ],
)
def test_invalid_bins_are_rejected(bins, message):
    with pytest.raises(td.InputError, match=message):
        td.read_log(LOG, bins=bins)


def test_cost_is_negated_and_reported_as_cost():
    costs = LOG.with_columns(cost=-pl.col("reward")).drop("reward")
    assert_same_state(build_retrainer(costs), build_retrainer(LOG))
    update = build_retrainer().update(costs)
    assert update.estimated_value == pytest.approx(-build_retrainer().update(LOG).estimated_value)
    assert "cost" in repr(update)
    assert not td.read_log(LOG.with_columns(cost=1)).costs
    assert td.read_log(LOG.with_columns(cost=1), {"cost": "cost"}).costs
    with pytest.raises(td.InputError, match="earlier ones did not"):
        build_retrainer(costs, LOG)
