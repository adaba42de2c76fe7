"""Results are invariant to the order of names, to the unit of the reward, and to actions that are never taken."""

import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from random_models import permute_model
from small_worlds import build_congested_world, build_crowded_world

import tiderl as td
from tiderl.examples import WORLDS
from tiderl.performative.sensitivity import estimate_sensitivity

few_examples = settings(max_examples=4)
seeds = st.integers(0, 1000)


def test_response_may_permute_actions():
    def build_model(*actions):
        return td.Model.from_arrays(np.ones((1, 2, 1)), [[action == "fast" for action in actions]], actions=actions)

    world = td.World(build_model("fast", "slow"), lambda model, policy: build_model("slow", "fast"))
    policy = td.retrain(world, rounds=20, episodes=None, regularization=0.001).policy
    assert policy.probabilities[0, 0, policy.actions.index("fast")] > 0.99


@few_examples
@given(seeds)
def test_results_are_invariant_to_permutation(seed):
    world = build_congested_world(seed)
    shuffled = td.World(world.model, lambda model, policy: permute_model(world.respond(model, policy), seed))
    assert td.stable_point(shuffled, 1).occupancy == pytest.approx(td.stable_point(world, 1).occupancy, abs=1e-7)
    one, other = (td.retrain(each, rounds=5, regularization=0.1, find_stable=False) for each in (world, shuffled))
    assert one.value == pytest.approx(other.value)


@few_examples
@given(seeds, st.sampled_from([-1e6, -1e12]))
def test_results_ignore_penalized_extra_action(seed, penalty):
    plain = build_congested_world(seed)
    padded = build_congested_world(seed, penalty=penalty)
    assert padded.performative_value([[0.3, 0.7, 0]] * 3) == pytest.approx(plain.performative_value([[0.3, 0.7]] * 3))
    assert td.stable_point(padded, 1).value == pytest.approx(td.stable_point(plain, 1).value)
    assert td.optimum(padded, effort=0.3).value == pytest.approx(td.optimum(plain, effort=0.3).value, abs=1e-4)


@pytest.mark.parametrize("method", ["pooled", "rr"])
def test_prohibitive_action_is_not_explored(method):
    run = td.retrain(build_congested_world(0, penalty=-1e12), method, regularization=1, rounds=40)
    plain = td.retrain(build_congested_world(0), method, regularization=1, rounds=40)
    assert run.stable.value == pytest.approx(plain.stable.value)
    assert run.limit_value == pytest.approx(plain.limit_value, abs=0.1)


@pytest.mark.parametrize("penalty", [-10, -1e12])
def test_limit_model_follows_slow_reward_response(penalty):
    model = td.Model.from_arrays(np.ones((1, 2, 1)), [[0.0, penalty]], discount=0.5)
    world = td.World(model, lambda m, policy: m.replace(rewards=[[0.8 * m.rewards[0, 0] + 0.2, penalty]]))
    assert world.performative_value([[1, 0]]) == pytest.approx(2)
    assert estimate_sensitivity(world).rewards_to_policy == 0


@few_examples
@given(seeds, st.sampled_from([1e-12, 1e9]))
def test_results_scale_with_rewards(seed, unit):
    plain = build_congested_world(seed)
    scaled = build_congested_world(seed, unit)
    assert td.stable_point(scaled, unit).value / unit == pytest.approx(td.stable_point(plain, 1).value)
    assert td.optimum(scaled, effort=0.3).value / unit == pytest.approx(td.optimum(plain, effort=0.3).value, abs=1e-4)
    actual, expected = estimate_sensitivity(scaled, unit, probes=3), estimate_sensitivity(plain, 1, probes=3)
    assert actual.rewards_to_policy / unit == pytest.approx(expected.rewards_to_policy)
    assert actual.rewards_to_rewards == pytest.approx(expected.rewards_to_rewards)


def test_values_respect_horizon():
    world = build_crowded_world(horizon=2)
    run = td.retrain(world, episodes=0, regularization=1, rounds=60)
    policy = run.policy.probabilities[0, 0]
    expected = 1.5 * policy @ ([0.1, 0] - policy)
    assert (run.value, run.limit_value, run.stable.value) == pytest.approx((expected,) * 3, abs=1e-5)
    assert run.suboptimality == pytest.approx(1.5 * max([0.1, 0] - policy) - expected, abs=1e-5)
    assert td.retrain(world, episodes=10, rounds=3, horizon=50).steps == 60


def test_nonconvergent_world_raises_error():
    model = td.Model.from_arrays([[[1]]], [[1.0]])
    with pytest.raises(td.ConvergenceError, match="does not converge"):
        td.World(model, lambda model, policy: model.replace(rewards=-model.rewards)).limit_model("uniform")


@pytest.mark.parametrize("name", WORLDS)
def test_built_in_worlds_survive_pickle(name):
    world = td.load_world(name)
    assert pickle.loads(pickle.dumps(world)).performative_value("uniform") == world.performative_value("uniform")


def test_verbs_accept_names_and_results_pickle_and_plot():
    assert td.best_response("pricing").occupancy.sum() == pytest.approx(10)
    point = td.stable_point("pricing")
    assert point.occupancy.sum() == pytest.approx(10)
    results = [td.retrain("pricing", rounds=3), td.optimum("pricing", effort=0.1), td.advise("grid", rounds=40)]
    for result in (point, *results):
        assert pickle.loads(pickle.dumps(result)).summary() == result.summary()
    assert all(result.plot().get_xlabel() for result in results)
