import pickle

import numpy as np
import polars as pl
import pytest
from random_models import make_random_mdp, make_random_pomdp

import tiderl as td
from tiderl.core.policy.graph import GraphPolicy
from tiderl.core.policy.memory import Memory


def make_policies(model):
    rng = np.random.default_rng(1)
    memory = Memory.of(model, "window:2+actions")
    joint = rng.dirichlet(np.full(4, 0.3), (2, 2, len(memory.labels))).reshape(2, 2, -1, 2, 2)
    graph = GraphPolicy.from_successors(model.spaces, [0, 1, 1, 0], rng.integers(4, size=(4, 2)))
    return (
        td.Policy.from_choices(joint, memory),
        graph,
        lambda step, observation: int(step % 3 == 0 or observation == 1),
    )


@pytest.mark.parametrize("ends", [False, True])
@pytest.mark.parametrize("horizon", [None, 3])
def test_returns_agree_with_the_exact_value(ends, horizon):
    model = make_random_pomdp(3, ends=ends)
    for policy in make_policies(model):
        result = td.rollout(model, policy, episodes=5000, horizon=horizon)
        low, high = result.interval
        assert abs(result.value - td.evaluate(model, policy, horizon)) < high - low < 0.2


def test_the_log_holds_the_episodes():
    model = make_random_mdp(0, ends=True)[0]
    result = td.rollout(model, episodes=200, horizon=6, seed=1)
    log = result.log
    returns = log.group_by("episode", maintain_order=True).agg((pl.col("reward") * 0.9 ** pl.col("step")).sum())
    assert returns["reward"].to_numpy() == pytest.approx(result.returns)
    is_last = (log["terminated"] | log["truncated"]).to_numpy()
    assert is_last.sum() == 200
    assert (log["next_state"].to_numpy()[:-1] == log["state"].to_numpy()[1:])[~is_last[:-1]].all()
    assert len(td.read_log(log)) == result.steps
    assert pickle.loads(pickle.dumps(td.rollout(model, episodes=200, horizon=6, seed=1))).log.equals(log)


def test_costs_are_called_costs():
    result = td.rollout(td.Model.from_arrays([[[1]]], [[2]], discount=1, costs=True, horizon=3), episodes=5)
    assert (result.quantiles[0.5], result.log["cost"].sum()) == (6, 30)
    assert "mean cost" in result.summary()
    assert "cost" in result.plot().get_xlabel()


def test_an_episode_that_never_ends_at_discount_one_gets_a_message():
    with pytest.raises(td.InputError, match="horizon"):
        td.rollout(td.load("tiger", 1))


def test_the_command_writes_a_log_in_which_names_stay_text(tiderl):
    td.save(td.Model.from_arrays([[[1]]], [[1]], actions=["=1+1"]), "one.npz")
    assert tiderl("rollout one.npz --episodes 3 --horizon 2 --log log.csv --plot returns.png")[
        "value"
    ] == pytest.approx(1.9)
    assert pl.read_csv("log.csv")["action"].to_list() == ["'=1+1"] * 6
