import enum
import pickle
import warnings
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl
import pytest

import tiderl as td

Mode = enum.Enum("Mode", "OFF LOW HIGH")


class Cell(NamedTuple):
    row: int
    kind: str


@dataclass(frozen=True)
class Level:
    stock: int
    is_open: bool


LITERALS = {
    "tuples": [(0, 0), (0, 1), (3, 4)],
    "nested": [(1,), (1, (2, "a, b")), ()],
    "numpy": [tuple(row) for row in np.arange(6).reshape(3, 2)],
    "integers": [2, 0, 7],
    "floats": [0.5, -1.25, 3.0],
    "constants": [True, False, 2],
    "sentinel": [(0, 1), (1, 0), "end"],
    "named tuples": [Cell(0, "a"), Cell(0, "=b"), Cell(1, "a")],
}
OBJECTS = {
    "enums": list(Mode),
    "sets": [frozenset(), frozenset("ab"), frozenset({1})],
    "dataclasses": [Level(0, False), Level(0, True), Level(2, True)],
    "tuples of enums": [(mode, 1) for mode in Mode],
}
ALL_LABELS = pytest.mark.parametrize("labels", (LITERALS | OBJECTS).values(), ids=LITERALS | OBJECTS)


def make_cycle(labels):
    """States and actions have the same labels. Only the action with the next state's label earns 1."""
    shift = np.eye(3)[[1, 2, 0]]
    return td.Model.from_arrays(np.stack([shift] * 3, axis=1), shift, None, 0.5, states=labels, actions=labels)


def get_successors(labels):
    return dict(zip(labels, labels[1:] + labels[:1], strict=True))


@ALL_LABELS
def test_labels_go_in_and_come_out_unchanged(labels):
    model, successors = make_cycle(labels), get_successors(labels)
    policy = td.plan(model).policy
    assert {label: policy.agent().act(label) for label in labels} == successors
    assert all(policy.distribution(label)[successor] == 1 for label, successor in successors.items())
    assert td.evaluate(model, successors) == td.evaluate(model, successors.__getitem__) == pytest.approx(2)
    assert td.evaluate(model, successors, 1, terminal_values={labels[1]: 6}) == pytest.approx(2)
    assert [model.find_state(label) for label in labels] == [0, 1, 2]


@ALL_LABELS
def test_a_policy_acts_in_the_gymnasium_environment_of_its_model(labels):
    model = make_cycle(labels)
    env, agent = td.to_gymnasium(model), td.plan(model).policy.agent()
    observation, _ = env.reset(seed=0)
    for _ in range(3):
        observation, reward, *_ = env.step(agent.act(observation))
        assert reward == 1


@ALL_LABELS
def test_labels_are_found_after_a_policy_or_a_model_is_stored(labels, tmp_path):
    model, successors = make_cycle(labels), get_successors(labels)
    policy = td.plan(model).policy
    td.save(policy, tmp_path / "policy.json")
    copies = [pickle.loads(pickle.dumps(model))]
    for name in ("model.npz", "model.mdp", "model.pomdp", "model.csv"):
        with warnings.catch_warnings(action="ignore"):
            td.save(model, tmp_path / name)
        copies.append(td.load(tmp_path / name))
    for copy in copies:
        assert td.evaluate(copy, tmp_path / "policy.json") == td.evaluate(copy, successors) == pytest.approx(2)
        assert [copy.find_state(label) for label in labels] == [0, 1, 2]
    stored = td.load_policy(tmp_path / "policy.json")
    assert [model.spaces.find_action(stored.agent().act(label)) for label in labels] == [1, 2, 0]


@pytest.mark.parametrize("labels", LITERALS.values(), ids=LITERALS)
def test_literal_labels_are_restored_from_files(labels, tmp_path):
    model, successors = make_cycle(labels), get_successors(labels)
    td.save(model, tmp_path / "model.npz")
    td.save(td.plan(model).policy, tmp_path / "policy.json")
    assert list(td.load(tmp_path / "model.npz").state_labels) == labels
    assert td.evaluate(tmp_path / "model.npz", successors.__getitem__) == pytest.approx(2)
    assert {label: td.load_policy(tmp_path / "policy.json").act(label) for label in labels} == successors


def test_fields_of_named_tuples_become_columns(tmp_path):
    labels = [Cell(0, "a"), Cell(1, "b"), "failed"]
    model = td.Model.from_arrays(np.full((3, 2, 3), 1 / 3), np.eye(2)[[0, 1, 0]], states=labels, actions=["go", "stop"])
    td.save(td.plan(model).policy, tmp_path / "policy.csv")
    assert pl.read_csv(tmp_path / "policy.csv").select("row", "kind").rows()[:2] == [("0", "a"), ("1", "b")]
    td.save(model, tmp_path / "model.npz")
    assert td.load(tmp_path / "model.npz").state_labels[1].kind == "b"


def test_a_policy_matches_a_model_that_spells_its_tuples_differently():
    named = LITERALS["named tuples"]
    assert make_cycle(named).find_state("(1,'a')") == 2
    assert td.evaluate(make_cycle(list(map(tuple, named))), td.plan(make_cycle(named)).policy) == pytest.approx(2)


@pytest.mark.parametrize("kind", ["states", "actions", "observations"])
@pytest.mark.parametrize("count", [5_000_001, np.int64(10**12), range(10**12)], ids=["int", "numpy", "range"])
def test_every_count_is_checked_against_its_limit(kind, count):
    columns = {"state": 0, "action": 0, "next_state": 0, "observation": 0, "probability": 1, "reward": 1}
    counts = {"states": 1, "actions": 1, "observations": 1, kind: count}
    with pytest.raises(td.InputError, match=f"{kind} are above the limit"):
        td.Model.from_outcomes(**columns, **counts, discount=0.9)
    with pytest.raises(td.InputError, match=f"{kind} are above the limit"):
        td.Model.from_arrays([[[1]]], [1], emissions=[0], **counts)


@pytest.mark.parametrize(
    "labels",
    [*OBJECTS.values(), [0, 1, "failed"], [Cell(0, "a"), Cell(1, "a"), "failed"], [(), (1,), (1, 2)]],
    ids=[*OBJECTS, "numbers and text", "records and text", "queues"],
)
def test_a_rule_list_acts_on_the_labels(labels, tmp_path):
    model = td.Model.from_arrays([[[1, 0, 0]] * 2] * 3, [[1, 0], [1, 0], [0, 1]], states=labels, actions=["a", "b"])
    plan = td.plan(model, max_rules=3)
    td.save(plan.policy, tmp_path / "rules.json")
    for policy in (plan.policy, td.load_policy(tmp_path / "rules.json")):
        assert [policy.act(label) for label in labels] == ["a", "a", "b"]


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["007", "7", "1"], [("007",), ("7",), ("1",)]),
        ([0.0, 1.0, np.inf], [(0,), (1,), (np.inf,)]),
        ([(mode, 1) for mode in Mode], [("Mode.OFF", 1), ("Mode.LOW", 1), ("Mode.HIGH", 1)]),
    ],
)
def test_the_value_table_keeps_the_labels(labels, expected):
    table = td.plan(make_cycle(labels)).tabulate_values()
    assert table.drop("action", "value", "^q_.*$").rows() == expected


def test_a_policy_is_printed_and_exported_by_its_columns(tmp_path):
    policy = td.plan(make_cycle([Cell((0, 1), "a"), Cell((0, 2), "a"), "failed"])).policy
    assert str(policy).split()[:6] == ["row", "kind", "action", "(0,", "1)", "a"]
    td.save(policy, tmp_path / "policy.csv")
    assert pl.read_csv(tmp_path / "policy.csv")["row"].to_list() == ["(0, 1)", "(0, 2)", "failed"]
