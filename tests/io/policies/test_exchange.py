import csv
import json
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from random_models import make_random_pomdp, permute_model

import tiderl as td
from tiderl.core.model.spaces import Spaces
from tiderl.core.policy.graph import GraphPolicy
from tiderl.core.policy.memory import UnconstrainedEnvironment

TIGER = td.load("tiger")
OPTIMAL_VALUE = 19.371368
# Listen until one side leads by two.
COUNTER = GraphPolicy.from_successors(TIGER.spaces, [0, 0, 0, 2, 1], [[1, 2], [3, 0], [0, 4], [0, 0], [0, 0]])


@pytest.fixture(autouse=True)
def use_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", ["p.json", "p.policy", "p.alpha", "p.pg"])
def test_optimal_tiger_policy_round_trips_in_each_format(name):
    td.save(COUNTER, name, TIGER)
    assert td.evaluate(TIGER, name) == pytest.approx(OPTIMAL_VALUE)
    loaded = td.load_policy(name, TIGER)
    td.save(loaded, "again.json")
    assert json.loads(Path("again.json").read_text())["format_version"] == 2
    assert td.evaluate(permute_model(TIGER, 1), "again.json") == pytest.approx(OPTIMAL_VALUE)
    agent = td.load_policy("again.json").agent()
    assert [agent.act(), agent.act("hear-left"), agent.act("hear-left")] == ["listen", "listen", "open-right"]


@pytest.mark.parametrize("seed", range(4))
def test_greedy_policy_of_exported_vectors_is_no_worse(seed):
    model = make_random_pomdp(seed, ends=seed % 2 == 1)
    table = td.Policy.from_array(model, np.eye(2)[np.random.default_rng(seed).integers(2, size=(2, 3))])
    td.save(table, "p.alpha", model)
    vectors = td.load_policy("p.alpha", model)
    assert vectors.values[0] @ model.start == pytest.approx(td.evaluate(model, table))
    simulated = td.rollout(model, vectors, episodes=2000)
    assert simulated.value + np.ptp(simulated.interval) > td.evaluate(model, table)


def test_a_graph_file_starts_at_its_best_node():
    Path("p.pg").write_text("0 1  2 2\n1 0  2 0\n2 0  3 1\n3 0  4 2\n4 2  2 2\n")
    assert td.evaluate(TIGER, "p.pg") == pytest.approx(OPTIMAL_VALUE)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("p.alpha", "0\n1 2 3\n", "line 2: expected 2"),
        ("p.alpha", "7\n1 2\n", "line 1: the action"),
        ("p.pg", "0 0 0 5\n", "line 1: a successor"),
        ("p.policy", '<Policy><AlphaVector vectorLength="9"><Vector/></AlphaVector></Policy>', "1 × 9 states"),
        ("p.policy", '<!DOCTYPE p [<!ENTITY a "b">]><Policy>&a;</Policy>', "XML"),
    ],
)
def test_invalid_file_is_rejected(name, text, message):
    Path(name).write_text(text)
    with pytest.raises(td.InputError, match=f"{name}.*{message}"):
        td.load_policy(name, TIGER)


def test_unrepresentable_policy_is_rejected():
    with pytest.raises(td.InputError, match="needs its model"):
        td.save(COUNTER, "p.policy")
    with pytest.raises(td.InputError, match="deterministic"):
        td.save(td.Policy.from_array(TIGER, np.full((3, 3), 1 / 3)), "p.pg", TIGER)
    with pytest.raises(td.InputError, match="horizon"):
        td.save(COUNTER, "p.alpha", TIGER.replace(horizon=4))


def test_graph_exports_as_csv_and_dot():
    td.save(COUNTER, "p.csv")
    assert "1,listen,hear-left,3" in Path("p.csv").read_text()
    td.save(COUNTER, "p.dot")
    assert r'n1 -> n3 [label="hear-left\l"]' in Path("p.dot").read_text()


def test_a_table_is_keyed_by_the_users_columns():
    states = ('["=basic", "under 6"]', '["=basic", "6 and over"]')
    spaces = Spaces(("wait", "offer"), states, True, columns=("plan", "tenure"), bins=(("tenure", (6.0,)),))
    policy = td.Policy.from_array(UnconstrainedEnvironment(spaces), [[1, 0], [0.25, 0.75]])
    td.save(policy, "p.csv")
    assert list(csv.reader(Path("p.csv").read_text().splitlines())) == [
        ["plan", "tenure", "tenure_from", "tenure_to", "wait", "offer"],
        ["'=basic", "under 6", "", "6.0", "1.0", "0.0"],
        ["'=basic", "6 and over", "6.0", "", "0.25", "0.75"],
    ]
    td.save(policy, "p.json")
    assert td.load_policy("p.json").spaces == spaces


@pytest.mark.parametrize("name", ["sarsop_Tiger.pomdp", "solve_4x3.95.POMDP", "sarsop_RockSample_7_8.pomdpx"])
def test_policies_interoperate_with_sarsop(sarsop, shared_models, name):
    path = shared_models / name
    model = td.load(path)
    solved = subprocess.run(
        [sarsop / "pomdpsol", path, "--timeout", "0.2", "-o", "sarsop.policy"], capture_output=True, text=True
    )
    lower_bound = float(re.findall(r"^ *[\d.]+ +\d+ +\d+ +(\S+) ", solved.stdout, re.MULTILINE)[-1])
    rollout_result = td.rollout(model, "sarsop.policy", episodes=300, horizon=120)
    assert rollout_result.value + np.ptp(rollout_result.interval) > lower_bound
    plan = td.plan(model, effort=0.3)
    td.save(plan.policy, "tiderl.policy", model)
    command = [
        sarsop / "pomdpeval",
        path,
        "--policy-file",
        "tiderl.policy",
        "--simLen",
        "150",
        "--simNum",
        "400",
        "--srand",
        "1",
    ]
    evaluation = subprocess.run(command, capture_output=True, text=True)
    mean, low, high = map(float, re.findall(r"(\S+) +\((\S+), (\S+)\)", evaluation.stdout)[-1])
    assert mean + (high - low) + 0.02 > plan.value
