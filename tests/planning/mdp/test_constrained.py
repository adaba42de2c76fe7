import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mdp_oracles import build_model, solve_occupancy_program
from operations_models import make_queue

import tiderl as td
from tiderl.core.exact.evaluation import compute_occupancy, evaluate_policy
from tiderl.planning.mdp.solver import solve_mdp

CRITERIA = [{"discount": 0.9}, {"discount": 0.9, "horizon": 4}, {"discount": 1}, {"average": True}]


@given(st.integers(0, 10**6), st.sampled_from(CRITERIA), st.integers(1, 3), st.sampled_from([1e-20, 1, 1e20]))
def test_optimum_and_shadow_prices_match_the_linear_program(seed, criterion, constraint_count, scale):
    random = np.random.default_rng(seed)
    average = criterion.get("average", False)
    transitions = random.dirichlet(np.full(7, 0.5), (7, 3)) * (1 if average else random.uniform(0.7, 1, (7, 3, 1)))
    rewards = random.normal(size=(7, 3))
    start = random.dirichlet(np.ones(7))
    model = build_model(
        transitions, scale * rewards, start, criterion.get("discount", 1), horizon=criterion.get("horizon")
    )
    uniform_occupancy = compute_occupancy(model, average=average)
    costs = random.random((constraint_count, 7, 3))
    constraints = [(cost, random.uniform(0.6, 1.1) * np.vdot(cost, uniform_occupancy)) for cost in costs]
    expected = solve_occupancy_program(transitions, rewards, start, constraints, **criterion)
    if not expected.success:
        with pytest.raises(td.InputError, match="cannot be met"):
            solve_mdp(model, average=average, constraints=constraints)
        return
    solution = solve_mdp(model, average=average, constraints=constraints)
    occupancy = compute_occupancy(model, solution.probabilities, average=average)
    assert solution.value / scale == pytest.approx(-expected.fun, abs=1e-7)
    assert solution.upper_bound / scale == pytest.approx(-expected.fun, abs=1e-7)
    assert evaluate_policy(model, solution.probabilities, average=average) / scale == pytest.approx(-expected.fun)
    assert solution.shadow_prices / scale == pytest.approx(-expected.ineqlin.marginals, abs=1e-5)
    assert solution.constraint_values == pytest.approx(np.tensordot(costs, occupancy))
    assert (solution.constraint_values <= [limit + 1e-8 for _, limit in constraints]).all()


@pytest.mark.parametrize(("max_length", "expected"), [(1, 2.295522), (1.5, 2.534327), (2, 2.673125), (20, 2.981939)])
def test_admission_queue_has_the_known_optimum(max_length, expected):
    lengths = np.repeat(np.arange(21.0)[:, None], 3, axis=1)
    solution = solve_mdp(make_queue(), average=True, constraints=[(lengths, max_length)])
    assert solution.value == pytest.approx(expected, abs=1e-6)
    assert (solution.shadow_prices[0] > 0) == (max_length < 20)


def test_infeasible_constraint_is_named_with_the_least_cost():
    model = td.Model.from_arrays([[[1], [1]]], [[1, 2]], discount=0.5)
    first, second = np.array([[[1.0, 3]], [[3, 1]]])
    with pytest.raises(td.InputError, match=r"constraints\[1\] cannot be met: its limit is 1, .* is 2\."):
        solve_mdp(model, constraints=[(first, 3), (second, 1)])
    with pytest.raises(td.InputError, match=r"constraints\[1\] cannot be met together .* is 5\."):
        solve_mdp(model, constraints=[(first, 3), (second, 4)])
    assert solve_mdp(model, constraints=[(first, 2)]).value == pytest.approx(2)


def test_terminal_values_count_in_the_reward_only():
    model = td.Model.from_arrays(np.tile(np.eye(2), (2, 1, 1)), np.zeros((2, 2)), [1, 0], 1, horizon=3)
    solution = solve_mdp(model, terminal_values=np.array([0, 8.0]), constraints=[(np.tile([0, 1.0], (2, 1)), 0.25)])
    assert (solution.value, *solution.constraint_values, *solution.shadow_prices) == pytest.approx((2, 0.25, 8))


def test_multichain_optimum_is_refused_only_if_it_is_not_stationary():
    """From state 0, action 0 leads to `first_target` and action 1 to state 2, where reward and cost are 1 for ever."""

    def solve_from(first_target):
        transitions = np.eye(3)[[[first_target, 2], [1, 1], [2, 2]]]
        rewards = np.array([[0, 0], [0, 0], [1, 1.0]])
        model = td.Model.from_arrays(transitions, rewards, [1, 0, 0])
        return solve_mdp(model, average=True, constraints=[(rewards, 0.25)])

    assert solve_from(1).probabilities[0, 0] == pytest.approx([0.75, 0.25])
    with pytest.raises(td.InputError, match="multichain"):
        solve_from(0)


def test_free_cycle_does_not_hide_an_infinite_cost():
    """Waiting for ever earns as much as the safe exit, but takes infinitely many steps."""
    transitions = np.array([[[1], [0], [0.5]]])
    solution = solve_mdp(build_model(transitions, np.array([[0, 0, 1.0]])), constraints=[(np.ones((1, 3)), 1.5)])
    assert (solution.value, *solution.constraint_values) == pytest.approx((1, 1.5))


def test_optimum_of_zero_is_not_a_convergence_error():
    transitions = np.array([[[0, 1.0], [1, 0]], [[0, 0], [1, 0]]])
    model = build_model(transitions, np.array([[-1.0, 0], [1, 0]]), [1, 0])
    assert solve_mdp(model, constraints=[(np.array([[5.0, 5], [5, 0]]), 13)]).value == pytest.approx(0, abs=1e-9)
