import math
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest

import tiderl as td

COLUMNS = {"state": ["plan", "months"]}


def generate_segments(size=4000):
    """An offer pays 1 on the basic plan and costs 1 on the other. The log offers to a quarter."""
    random = np.random.default_rng(0)
    plan = random.choice(["basic", "top"], size)
    offer = random.random(size) < 0.25
    reward = offer * np.where(plan == "basic", 1.0, -1.0)
    columns = {"plan": plan, "months": random.integers(2, size=size), "action": np.where(offer, "offer", "wait")}
    return pl.DataFrame(columns | {"reward": reward, "terminated": True})


def test_intervals_hold_the_exact_value_of_a_policy():
    random = np.random.default_rng(0)
    model = td.Model.from_arrays(random.dirichlet(np.ones(4), (4, 2)), random.random((4, 2)), discount=0.8)
    policy = td.Policy.from_array(model, random.dirichlet(np.ones(2), 4))
    value = td.evaluate(model, policy)
    errors = []
    for seed in range(60):
        log = td.rollout(model.replace(horizon=10), "uniform", episodes=60, seed=seed).log
        result = td.assess(
            log.with_columns(pl.col("reward") + random.normal(size=len(log))), policy, discount=0.8, baseline="uniform"
        )
        pairs = ((result.value_interval, value), (result.lift_interval, value - td.evaluate(model, "uniform")))
        errors.append([1.96 * (2 * truth - low - high) / (high - low) for (low, high), truth in pairs])
    assert np.mean(errors, axis=0) == pytest.approx([0, 0], abs=0.35)
    assert np.std(errors, axis=0) == pytest.approx([1, 1], abs=0.25)


@pytest.mark.parametrize(
    "policy",
    [
        {(plan, months): action for plan, action in (("basic", "offer"), ("top", "wait")) for months in (0, 1.0)},
        lambda state: {"offer": 1.0} if state[0] == "basic" else "wait",
        {"plan": ["basic", "top"], "action": ["offer", "wait"]},
        pd.DataFrame({"Plan": ["basic", "top"], "offer": ["100%", ""], "wait": [0, 1]}),
        pl.DataFrame({"plan": ["basic", "top", "top"], "action": ["offer", "wait", "offer"], "probability": [1, 1, 0]}),
    ],
    ids=["mapping", "function", "long", "wide", "long with shares"],
)
def test_a_policy_in_each_form_gives_the_same(policy):
    log = generate_segments()
    result = td.assess(log, policy, 0.9, COLUMNS)
    assert result.value == pytest.approx((log["plan"] == "basic").mean(), abs=1e-3)
    assert result.lift == pytest.approx(result.value - log["reward"].mean(), abs=1e-3)
    assert result.support == 1


@pytest.mark.parametrize("suffix", ["json", "csv"])
def test_a_saved_policy_with_bins_is_read_back(suffix, tmp_path):
    log = generate_segments().with_columns(months=pl.col("months") * 10 + 0.5)
    update = td.Retrainer(0.9).update(log, COLUMNS, bins={"months": [6]})
    td.save(update.policy, tmp_path / f"policy.{suffix}")
    reading = {"columns": COLUMNS, "bins": {"months": [6]}} if suffix == "csv" else {}
    assert td.assess(log, tmp_path / f"policy.{suffix}", 0.9, **reading).value == pytest.approx(0.5, abs=0.02)


def test_it_refuses_to_guess_about_actions_without_data():
    result = td.assess(generate_segments(), {"plan": ["basic", "top"], "action": ["call", "wait"]}, 0.9, COLUMNS)
    assert result.support == pytest.approx(0.5, abs=0.03)
    assert math.isnan(result.value)
    assert result.lift_interval == (-math.inf, math.inf)
    assert pickle.loads(pickle.dumps(result)).summary().startswith("No estimate")
    assert result.to_dict()["value"] is None


def test_a_little_unsupported_traffic_widens_the_interval():
    widths = [
        np.ptp(
            td.assess(generate_segments(), lambda _, one=one: {"wait": 0.95, one: 0.05}, 0.9, COLUMNS).value_interval
        )
        for one in ("offer", "call")
    ]
    assert widths[1] > 5 * widths[0]


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        ({"plan": ["basic"], "action": ["wait"]}, "no rule for the log's states"),
        ({"plan": ["gold"], "action": ["wait"]}, "fits no state"),
        ({"plan": ["basic", "top"], "offer": [0.5, 0.5], "wait": [0.2, 0.5]}, "sum to 0.7"),
        ({"plan": ["basic", "top"], "offer": ["often", 0]}, '"often" where a probability'),
        ({"plan": ["basic", "top"], "action": ["Wait", "wait"]}, "two spellings"),
        ({"plan": ["top", "top"], "wait": [1, 0], "offer": [0, 1]}, "two entries"),
        ({"basic": "wait"}, "does not fit the columns"),
        (lambda state: 1 / 0, "ZeroDivisionError"),
        ("best", "name of a file"),
        (3, "not int"),
    ],
)
def test_a_bad_policy_gets_a_message(policy, message):
    with pytest.raises(td.InputError, match=message):
        td.assess(generate_segments(200), policy, 0.9, COLUMNS)


@pytest.mark.parametrize("hidden", [0, 1])
def test_it_warns_if_and_only_if_the_state_is_not_enough(hidden):
    random = np.random.default_rng(0)
    customer, step = np.indices((400, 8)).reshape(2, -1)
    rich = hidden * (customer % 2)
    action = 1 * (random.random(3200) < 0.3 + 0.4 * rich)
    log = pl.DataFrame(
        {"episode": customer, "step": step, "state": "s", "action": action, "reward": rich + random.normal(size=3200)}
    )
    for result in (td.assess(log, "uniform", 0.9), td.Retrainer(0.9).update(log)):
        assert ("The state is not enough" in result.summary()) == hidden
        assert "logged state holds whatever drove" in result.summary()
