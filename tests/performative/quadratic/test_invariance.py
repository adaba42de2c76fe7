"""A best response is invariant to avoidable penalties, to permutations, and to the unit of the reward."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from shaped_models import SHAPES, add_traps

import tiderl as td
from tiderl.performative.quadratic import solver
from tiderl.performative.quadratic.problem import build_problem

seeds = st.integers(0, 10**6)
shapes = st.sampled_from(sorted(SHAPES))
sizes = st.sampled_from([3, 20, 70, 140])
discounts = st.sampled_from([0.5, 0.9, 0.99])
regularizations = st.sampled_from([0, 1e-3, 0.1, 10])
penalties = st.sampled_from([1e6, 1e12, 1e30, 1e90])


def build_instance(seed, shape, states, discount, bounded):
    random = np.random.default_rng(seed)
    transitions = SHAPES[shape](random, states)
    rewards = random.normal(size=(states, 3))
    model = td.Model.from_arrays(transitions, rewards, random.dirichlet(np.ones(states)), discount)
    return random, transitions, model, 2 * td.occupancy(model) if bounded else None


def check_traps(seed, shape, states, discount, regularization, bounded, penalty):
    random, transitions, model, upper = build_instance(seed, shape, states, discount, bounded)
    trapped = td.Model.from_arrays(
        *add_traps(random, transitions, model.rewards, penalty), np.append(model.start, np.zeros(states)), discount
    )
    padded_upper = np.pad(upper, ((0, states), (0, 2)), constant_values=1) if bounded else None
    plain = td.best_response(model, regularization, upper=upper)
    result = td.best_response(trapped, regularization, upper=padded_upper)
    assert result.occupancy[:states, :3] == pytest.approx(plain.occupancy, abs=1e-5)
    assert not result.occupancy[states:].any()
    assert not result.occupancy[:, 3:].any()
    assert result.value == pytest.approx(plain.value, abs=1e-6)
    assert td.evaluate(trapped, result.policy) == pytest.approx(plain.value, abs=1e-6)
    assert max(result.duality_gap, result.flow_residual, result.shortfall) < 1e-8


@settings(max_examples=100)
@given(seeds, shapes, sizes, discounts, regularizations, st.booleans(), penalties)
def test_avoidable_penalties_do_not_change_solution(seed, shape, states, discount, regularization, bounded, penalty):
    check_traps(seed, shape, states, discount, regularization, bounded, penalty)


@pytest.mark.parametrize("bounded", [False, True])
@pytest.mark.parametrize("shape", ["line", "scattered"])
def test_interior_point_ignores_avoidable_penalties(shape, bounded, monkeypatch):
    run_newton = solver.active_set.run_newton
    monkeypatch.setattr(
        solver.active_set, "run_newton", lambda *arguments: run_newton(*arguments) if arguments[-1] < 10 else (0, False)
    )
    check_traps(0, shape, 50, 0.99, 0.1, bounded, 1e30)


@given(seeds, shapes, sizes, discounts, regularizations, st.booleans(), st.sampled_from([1e-8, 1, 1e8]))
def test_solution_is_invariant_to_permutation_and_reward_scale(
    seed, shape, states, discount, regularization, bounded, scale
):
    random, transitions, model, upper = build_instance(seed, shape, states, discount, bounded)
    order = random.permutation(states)
    other = td.Model.from_arrays(
        transitions[order][:, ::-1][..., order], scale * model.rewards[order, ::-1], model.start[order], discount
    )
    expected = td.best_response(model, regularization, upper=upper).occupancy[order, ::-1]
    result = td.best_response(other, scale * regularization, upper=upper[order, ::-1] if bounded else None)
    assert result.occupancy == pytest.approx(expected, abs=1e-5)


def build_single_state_model(rewards):
    return td.Model.from_arrays(np.ones((1, len(rewards), 1)), [rewards], discount=0.9)


@pytest.mark.parametrize("regularization", [0, 0.1])
def test_bounds_force_smallest_penalty(regularization):
    result = td.best_response(build_single_state_model([1, -1e12, -1e30]), regularization, upper=[[4, 10, 10]])
    assert result.occupancy == pytest.approx(np.array([[4, 6, 0]]), abs=1e-6)
    assert result.value == pytest.approx(-6e12)
    assert result.shortfall < 1e-9


def test_shortfall_ignores_unavailable_penalty():
    plain = td.best_response(build_single_state_model([1, 2]), upper=[[3, 4]])
    result = td.best_response(build_single_state_model([1, 2, -1e30]), upper=[[3, 4, 0]])
    assert (plain.value, plain.shortfall) == pytest.approx((11, 0.3))
    assert (result.value, result.shortfall) == pytest.approx((11, 0.3))


def test_exit_reward_ignores_penalty():
    """The second state has no action, as in a model that is estimated from few samples."""

    def compute_exit_rewards(penalty):
        mdp = td.Model.from_arrays(np.full((2, 3, 2), 0.5), np.zeros((2, 3)), discount=0.9).mdp
        mdp = mdp._replace(reward=np.array([[1.0, -2.0, penalty], [-np.inf] * 3]))
        return build_problem(mdp, np.array([1.0, 0.0]), 0.1, np.ones((2, 3)), 0.9).exit_reward

    assert compute_exit_rewards(-1e12) == pytest.approx(compute_exit_rewards(-np.inf))
    assert compute_exit_rewards(-1e12) == pytest.approx([-60, -20])


def test_exit_costs_more_than_forced_actions():
    mdp = td.Model.from_arrays(np.tile([0.0, 1.0], (2, 2, 1)), [[0, 0], [-1e6, -2e6]], discount=0.9).mdp
    solution = solver.solve_program(build_problem(mdp, np.array([1.0, 0.0]), 0.1, np.full((2, 2), 5.0), 0.9), None)
    assert solution.point.flow[1] == pytest.approx([5, 4, 0], abs=1e-6)


def test_unavoidable_penalty_keeps_later_flows_exact():
    transitions = np.zeros((3, 2, 3))
    transitions[0, :, 1] = 1
    transitions[1:, :, 2] = 1
    rewards = [[0, 0], [-1e15, -1e30], [1, 0.9]]
    result = td.best_response(td.Model.from_arrays(transitions, rewards, [1, 0, 0], 0.9), 0.1)
    assert result.occupancy[1] == pytest.approx([0.9, 0], abs=1e-12)
    assert result.value == pytest.approx(-0.9e15)
    assert result.occupancy[2] == pytest.approx([4.55, 3.55])


def test_rarely_visited_state_avoids_penalty():
    """The flow along this line halves at each step, so the far states have next to none."""
    transitions = np.repeat(np.eye(100, k=1)[:, None], 2, axis=1)
    transitions[-1, :, -1] = 1
    model = td.Model.from_arrays(transitions, np.tile([1, -1e30], (100, 1)), np.eye(100)[0], 0.5)
    assert td.evaluate(model, td.best_response(model).policy) == pytest.approx(2)
