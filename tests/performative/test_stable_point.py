"""The default stable point is the unregularised equilibrium, mixed or not."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from random_models import make_random_mdp, solve_dense_mdp
from small_worlds import build_congested_world, build_crowded_world, build_roads, build_static_world

import tiderl as td


def assert_is_equilibrium(world, policy):
    """Check against a dense solver, in the limit model that plain iteration reaches."""
    model = world.limit_model(policy)
    transitions = model.transitions.toarray().reshape(*model.rewards.shape, -1)
    optimum = model.start @ solve_dense_mdp(transitions, model.rewards, model.discount)
    assert td.evaluate(model, policy) == pytest.approx(optimum, abs=1e-6)


def build_linear_world(rewards, coupling):
    """The rewards `[s, a]` change by `coupling[s, a, s', a']` times the probabilities."""
    model = make_random_mdp(0, *rewards.shape)[0].replace(rewards=rewards)

    def compute_response(model, policy):
        return model.replace(rewards=rewards + np.tensordot(coupling, policy.probabilities[0], 2))

    return td.World(model, compute_response)


@pytest.mark.parametrize("reward_scale", [1e-12, 0.01, 1, 100, 1e12])
def test_default_stable_point_is_unregularized_equilibrium(reward_scale):
    point = td.stable_point(build_roads(reward_scale))
    assert point.policy.distribution("town")["motorway"] == pytest.approx(0.875, abs=1e-8)
    assert point.value / reward_scale == pytest.approx(3)
    assert point.suboptimality / reward_scale < 1e-8


def test_optimum_reports_unregularized_stable_value():
    assert td.optimum(build_roads(0.01), effort=0.2).stable_value == pytest.approx(0.03)


def test_named_regularization_is_absolute():
    """The marginal rewards 1 − 0.8 u − λ 10 u and 0.3 − λ 10 (1 − u) are equal at u = 1.7 / 2.8."""
    point = td.stable_point(build_roads(1), 0.1)
    assert point.policy.distribution("town")["motorway"] == pytest.approx(1.7 / 2.8)
    assert point.suboptimality == pytest.approx(10 * 1.1 / 2.8 * (0.7 - 0.8 * 1.7 / 2.8))


@settings(max_examples=6)
@given(st.integers(0, 1000))
def test_equilibrium_is_limit_of_regularized_points(seed):
    world = build_congested_world(seed, states=5)
    point = td.stable_point(world)
    assert_is_equilibrium(world, point.policy)
    assert point.occupancy == pytest.approx(td.stable_point(world, 1e-5).occupancy, abs=1e-3)


@settings(max_examples=8)
@given(st.integers(0, 1000))
def test_equilibrium_is_found_under_strong_coupling(seed):
    random = np.random.default_rng(seed)
    world = build_linear_world(random.random((4, 3)), random.normal(size=(4, 3, 4, 3)))
    assert_is_equilibrium(world, td.stable_point(world).policy)


def test_equilibrium_is_found_where_iteration_cycles():
    """Rock-paper-scissors with unequal stakes, in each of four states."""
    stakes = np.array([[0, -1, 2], [1, 0, -3], [-2, 3, 0]])
    world = build_linear_world(np.zeros((4, 3)), np.einsum("st,ab->satb", np.eye(4), stakes))
    assert td.stable_point(world).policy.probabilities[0] == pytest.approx(np.tile([3, 2, 1], (4, 1)) / 6, abs=1e-5)


def test_equilibrium_is_found_in_large_deterministic_network():
    """Too many actions for the homotopy, and so high a discount that steps in the policy overshoot."""
    random = np.random.default_rng(2)
    transitions = np.eye(150)[random.integers(150, size=(150, 3))]
    rewards, slopes = random.random((150, 3)), random.uniform(0.01, 0.1, (150, 3))
    model = td.Model.from_arrays(transitions, rewards, np.eye(150)[0], 0.99)
    world = td.World(model, lambda m, policy: m.replace(rewards=rewards - slopes * td.occupancy(m, policy)))
    assert_is_equilibrium(world, td.stable_point(world).policy)


def test_exploration_is_part_of_deployed_policy():
    point = td.stable_point(build_roads(1), exploration=0.1)
    assert point.policy.distribution("town")["motorway"] == pytest.approx(0.875)
    assert point.occupancy[0, 0] == pytest.approx(10 * (0.875 - 0.05) / 0.9)


def test_tied_actions_are_split_evenly():
    model = td.Model.from_arrays(np.ones((1, 3, 1)), [[1, 1, 0]], discount=0.9)
    assert td.stable_point(build_static_world(model)).occupancy == pytest.approx(np.array([[5, 5, 0]]))


def test_equilibrium_ignores_reward_offset_and_penalty():
    point = td.stable_point(build_crowded_world(free=(1e4 + 0.1, 1e4, -1e15)))
    assert point.policy.probabilities[0, 0] == pytest.approx([0.55, 0.45, 0], abs=1e-7)


def test_guess_selects_among_equilibria():
    world = build_linear_world(np.zeros((1, 2)), np.eye(2).reshape(1, 2, 1, 2))
    for guess in ([[0.8, 0.2]], [[0.2, 0.8]]):
        assert td.stable_point(world, guess=guess).policy.probabilities[0] == pytest.approx(np.round(guess))


def test_discontinuous_world_without_equilibrium_is_reported():
    model = td.Model.from_arrays(np.ones((1, 2, 1)), [[1, 0]], discount=0.5)
    world = td.World(
        model, lambda m, policy: m.replace(rewards=[[1 if policy.probabilities[0, 0, 0] < 0.6 else -1, 0]])
    )
    with pytest.raises(td.ConvergenceError, match="no stable point"):
        td.stable_point(world)
    run = td.retrain(world, "rr", episodes=None, rounds=10)
    assert run.distance_to_stable is None
    assert "no stable point" in run.notes[0]
    assert td.optimum(world, effort=0.1).stable_value is None


def test_antibiotics_separates_planning_retraining_and_optimum():
    best = td.optimum("antibiotics", effort=0.1)
    retrained = td.retrain("antibiotics").limit_value
    assert retrained == pytest.approx(best.stable_value, rel=0.05)
    assert best.value < 0.75 * retrained
    assert retrained < 0.65 * best.rivals["planned once"]
