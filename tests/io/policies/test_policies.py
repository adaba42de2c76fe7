import csv
import json
from pathlib import Path

import numpy as np
import pytest

import tiderl as td
from tiderl._base.errors import InputError
from tiderl.core.exact.evaluation import evaluate_policy
from tiderl.core.model.model import Model
from tiderl.core.policy.memory import Memory
from tiderl.core.policy.policy import Policy
from tiderl.examples import tiger
from tiderl.io.policies.formats import load_policy, save_policy

RELEASED_DIRECTORY = Path(__file__).with_name("released")
MINIMAL_CONTENT = {
    "format_version": 1,
    "actions": ["go", "stay"],
    "agent_states": ["dark", "<start>", "light"],
    "probabilities": [[[1, 0], [0, 1], [0, 1]]],
}


def build_model(emissions=((0.8, 0.2), (0.3, 0.7)), actions=("stay", "go"), observations=("light", "dark")):
    transitions, rewards = [[[1, 0], [0, 1]], [[0, 1], [1, 0]]], [[1, 0], [-1, 0]]
    return Model.from_arrays(transitions, rewards, emissions=emissions, actions=actions, observations=observations)


def build_controller(model, memory, nodes):
    memory = Memory.of(model, memory)
    joint = np.random.default_rng(0).dirichlet(np.ones(2 * nodes), (3, nodes, len(memory.labels)))
    return Policy.from_choices(joint.reshape(3, nodes, -1, 2, nodes), memory)


def load_content(path, content):
    (path / "p.json").write_text(json.dumps(content))
    return load_policy(path / "p.json")


@pytest.mark.parametrize("model", [build_model(), build_model([0, 1])], ids=["acts first", "observes first"])
@pytest.mark.parametrize("memory", ["latest", "window:2+actions"])
@pytest.mark.parametrize("nodes", [1, 2])
def test_policy_round_trips(tmp_path, model, memory, nodes):
    policy = build_controller(model, memory, nodes)
    save_policy(policy, tmp_path / "p.json")
    loaded = load_policy(tmp_path / "p.json")
    assert (loaded.agent_states, loaded.memory.spaces) == (policy.agent_states, model.spaces)
    assert loaded.choices.tolist() == policy.choices.tolist()
    assert evaluate_policy(model, loaded) == pytest.approx(evaluate_policy(model, policy), rel=1e-12)


def test_minimal_file_loads(tmp_path):
    policy = load_content(tmp_path, MINIMAL_CONTENT)
    assert [policy.act(), policy.act("dark"), policy.act("light")] == ["stay", "go", "stay"]
    assert evaluate_policy(build_model(), policy) == pytest.approx(
        evaluate_policy(build_model(), [[1, 0], [1, 0], [0, 1]])
    )
    with pytest.raises(InputError, match=r'lacks the actions "run".*lacks the actions "go"'):
        evaluate_policy(build_model(actions=("stay", "run")), policy)


def test_rounding_below_zero_gives_a_valid_policy(tmp_path):
    assert load_content(tmp_path, MINIMAL_CONTENT | {"probabilities": [[1, -3e-11]] * 3}).probabilities.tolist() == [
        [[1, 0]] * 3
    ]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 4}, "Upgrade"),
        ({"probabilities": [[[1, 0]]]}, "shape"),
        ({"probabilities": [[0.5, 0.4]] * 3}, "sums to 0.9"),
        ({"actions": ["go", "go"]}, "two actions"),
        ({"actions": None}, "actions"),
        ({"action_type": "integer"}, "does not spell"),
        ({"observations": ["dark", "dim"]}, '"dim"'),
        ({"observations": ["dark"], "memory": {"labels": ["a"], "next": [[[0], [5]]]}}, "memory.next"),
    ],
)
def test_invalid_field_is_rejected(tmp_path, change, message):
    with pytest.raises(InputError, match=f"p.json: .*{message}"):
        load_content(tmp_path, MINIMAL_CONTENT | change)


def test_exports_keep_text_as_text(tmp_path):
    policy = build_controller(build_model(actions=("=1+1", "-2"), observations=('a"];b\\', "@x")), "latest", 1)
    save_policy(policy, tmp_path / "p.csv")
    rows = list(csv.reader((tmp_path / "p.csv").read_text().splitlines()))
    assert rows[0] == ["phase", "agent_state", "'=1+1", "-2"]
    assert [row[1] for row in rows[1:4]] == ["<start>", 'a"];b\\', "'@x"]
    assert np.array([row[2:] for row in rows[1:]], float).tolist() == policy.table.reshape(-1, 2).tolist()
    save_policy(policy, tmp_path / "p.dot")
    graph = (tmp_path / "p.dot").read_text(encoding="utf-8")
    assert r'"a\"];b\\ → -2' in graph
    assert "p2n0 -> p0n0" in graph


def test_a_file_of_the_first_release_keeps_its_value_and_its_draws():
    policy = load_policy(RELEASED_DIRECTORY / "controller.json")
    assert evaluate_policy(tiger(), policy) == pytest.approx(-656.5441403789921, rel=1e-12)
    agent = policy.agent(seed=3)
    actions = [agent.act(), *(agent.act("hear-left") for _ in range(5))]
    assert actions == ["listen", "open-right", "listen", "listen", "open-left", "open-left"]


@pytest.mark.parametrize("name", ["version2_graph.json", "version2_vectors.json"])
def test_released_tiger_policy_keeps_its_value(name):
    assert evaluate_policy(tiger(), load_policy(RELEASED_DIRECTORY / name)) == pytest.approx(19.371368)


@pytest.mark.parametrize(
    ("name", "table", "expected"),
    [
        ("version1_states.json", {"state": ["basic", "plus"]}, [0.025, 0.975]),
        ("version2_columns.json", {"plan": ["basic", "plus"], "tenure": [2, 7]}, [0, 1]),
    ],
)
def test_released_table_predicts_and_is_saved_unchanged(tmp_path, name, table, expected):
    policy = load_policy(RELEASED_DIRECTORY / name)
    assert policy.predict_probabilities(table)["offer"].to_list() == expected
    save_policy(policy, tmp_path / name)
    assert (tmp_path / name).read_text() == (RELEASED_DIRECTORY / name).read_text()


@pytest.mark.parametrize(
    ("actions", "states", "bins"),
    [(("-10%", "+10%"), ("=a", "@b", "'-c"), None), (("wait", "=offer"), (-9, -3, 4), {"state": [-5, 0]})],
)
def test_policy_csv_round_trips_formula_like_labels(tmp_path, actions, states, bins):
    random = np.random.default_rng(0)
    state, action = random.integers(3, size=600), random.integers(2, size=600)
    log = {"state": np.array(states)[state], "action": np.array(actions)[action], "reward": action * (state - 0.9)}
    log["done"] = np.ones(600, bool)
    policy = td.Retrainer(discount=0.9).update(log, bins=bins).policy
    save_policy(policy, tmp_path / "policy.csv")
    expected = td.assess(log, policy, 0.9, bins=bins).lift
    assert td.assess(log, tmp_path / "policy.csv", 0.9, bins=bins).lift == pytest.approx(expected)
    assert td.assess(log, policy, 0.9, baseline=tmp_path / "policy.csv", bins=bins).lift == pytest.approx(0, abs=1e-9)
