import dataclasses
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest

import tiderl as td
from tiderl.core.model.spaces import Spaces
from tiderl.core.policy.memory import UnconstrainedEnvironment
from tiderl.core.policy.rule_list import RulePolicy

ACTIONS = ("wait", "call", "email")
STATES = ('["basic", "under 6"]', '["basic", "6 and over"]')
SPACES = Spaces(ACTIONS, STATES, True, columns=("plan", "tenure"), bins=(("tenure", (6.0,)),))
POLICY = td.Policy.from_array(UnconstrainedEnvironment(SPACES), [[0, 1, 0], [0.25, 0.5, 0.25]])
LIMITED = dataclasses.replace(
    POLICY, baseline=POLICY, forbidden={"call": "age < 30"}, default_probabilities=np.array([0.9, 0.1, 0])
)
COLUMNS = {"plan": ["basic"] * 3, "tenure": [6, 5, 7], "age": [40, 20, 20]}


@pytest.mark.parametrize(
    "table",
    [
        COLUMNS,
        pd.DataFrame(COLUMNS),
        pl.LazyFrame(COLUMNS),
        pl.DataFrame(COLUMNS).to_arrow(),
        pl.DataFrame(COLUMNS).to_dicts(),
        pl.DataFrame(COLUMNS).cast(pl.String).rename(str.title),
        pl.DataFrame(COLUMNS).cast({"plan": pl.Categorical, "tenure": pl.Float32}),
    ],
)
def test_forbidden_action_is_renormalized_for_any_table_type(table):
    expected = [(0.25, 0.5, 0.25), (1, 0, 0), (0.5, 0, 0.5)]
    assert LIMITED.predict_probabilities(table).rows() == expected


def test_unknown_state_gets_default_or_error():
    table = {"plan": ["basic", "gold", None], "tenure": [1, 1, 1], "age": [40] * 3}
    assert LIMITED.predict_probabilities(table)["wait"].to_list() == [0, 0.9, 0.9]
    with pytest.raises(td.InputError, match=r'row 2: .*"gold"'):
        POLICY.predict_probabilities(table)


def test_agent_and_distribution_apply_forbidden():
    assert LIMITED.agent(0).act({"plan": "basic", "tenure": 1, "age": 20}) == "wait"
    assert LIMITED.distribution({"plan": "basic", "tenure": 1, "age": 40})["call"] == 1
    with pytest.raises(td.InputError, match='lacks the column "age"'):
        LIMITED.act(("basic", 1))
    within_bin = dataclasses.replace(LIMITED, forbidden={"call": "tenure > 8"})
    assert [within_bin.distribution(("basic", tenure))["call"] for tenure in (7, 9)] == [0.5, 0]


def test_row_without_any_action_is_rejected():
    policy = dataclasses.replace(POLICY, forbidden={"wait": "TRUE", "call": "TRUE", "email": "age < 30"})
    with pytest.raises(td.InputError, match="no action where age = 20"):
        policy.predict_probabilities(COLUMNS)


@pytest.mark.parametrize("policy", [LIMITED, RulePolicy(SPACES, ("age < 30",), np.eye(3)[:2], baseline=LIMITED)])
def test_file_and_pickle_keep_baseline_and_forbidden(tmp_path, policy):
    td.save(policy, tmp_path / "policy.json")
    for loaded in (td.load_policy(tmp_path / "policy.json"), pickle.loads(pickle.dumps(policy))):
        assert loaded.predict_probabilities(COLUMNS).equals(policy.predict_probabilities(COLUMNS))
        assert loaded.baseline.predict_probabilities(COLUMNS).equals(policy.baseline.predict_probabilities(COLUMNS))


def test_csv_export_rejects_condition_outside_state(tmp_path):
    with pytest.raises(td.InputError, match=r'"age".*\.sql'):
        td.save(LIMITED, tmp_path / "policy.csv")


def test_policy_with_memory_is_rejected():
    with pytest.raises(td.InputError, match="memory"):
        td.Policy.from_array(td.load("tiger"), np.full((2, 3, 3), 1 / 3)).predict_probabilities(
            {"state": ["hear-left"]}
        )


def test_tuple_labels_work_in_policies_agents_and_rules(tmp_path):
    states, actions = [(0, 0), (1, 2), (3, 4)], [("order", 1), ("wait", 0)]
    transitions = np.repeat(np.eye(3)[:, None], 2, axis=1)
    model = td.Model.from_arrays(transitions, [[1, 0], [1, 0], [0, 1]], discount=0.9, states=states, actions=actions)
    td.save(td.plan(model).policy, tmp_path / "policy.json")
    rules = RulePolicy(model.spaces, ("state_0 + state_1 < 5",), np.eye(2))
    for policy in (td.load_policy(tmp_path / "policy.json"), rules):
        assert [policy.agent().act(state) for state in states] == [actions[0], actions[0], actions[1]]
        assert policy.distribution((3, 4))[actions[1]] == 1
        assert td.evaluate(model, policy) == pytest.approx(10)
    assert td.evaluate(model, lambda state: actions[sum(state) >= 5]) == pytest.approx(10)
