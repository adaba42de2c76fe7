import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mdp_oracles import (
    build_haddad_monmege_chain,
    build_lost_sales,
    build_model,
    draw_sparse_transitions,
    enumerate_optimum,
    evaluate_gains,
    evaluate_totals,
)
from operations_models import make_queue
from random_models import solve_dense_mdp
from shaped_models import SHAPES, add_traps

import tiderl as td
from tiderl._linalg import refinement
from tiderl.core.exact.criteria import InfiniteHorizonProblem
from tiderl.core.exact.evaluation import compute_occupancy, evaluate_policy
from tiderl.planning.mdp.solver import solve_mdp

seeds = st.integers(0, 10**6)
shapes = st.sampled_from(sorted(SHAPES))


@pytest.fixture(params=["dense", "sparse"], scope="module")
def each_method(request):
    """Solve small models as usual, and then by the methods for large ones."""
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "sparse":
            patch.setattr(refinement, "_DENSE_STATE_COUNT", 0)
        yield


@given(seeds, st.sampled_from(["costs", "reachability", "rewards"]))
def test_total_reward_matches_enumeration(each_method, seed, kind):
    random = np.random.default_rng(seed)
    transitions = draw_sparse_transitions(random, 6, 2, 0.2)
    rewards = random.integers(0, 4, (6, 2)) * (random.random((6, 2)) < 0.5) * (-1.0 if kind == "costs" else 1.0)
    if kind == "reachability":
        rewards *= 1 - transitions.sum(axis=2)
    expected = enumerate_optimum(evaluate_totals, transitions, rewards)
    start = int(np.isfinite(expected).argmax())
    model = build_model(transitions, rewards, np.eye(6)[start])
    if not np.isfinite(expected[start]):
        with pytest.raises(td.InputError, match="cannot end" if kind == "costs" else "collect rewards for ever"):
            solve_mdp(model)
        return
    solution = solve_mdp(model)
    is_finite = np.isfinite(expected)
    assert solution.state_values == pytest.approx(expected, abs=1e-9)
    assert solution.action_values.max(axis=1) == pytest.approx(expected, abs=1e-9)
    assert evaluate_totals(transitions, rewards, solution.actions[0])[is_finite] == pytest.approx(expected[is_finite])
    assert evaluate_policy(model, solution.probabilities) == pytest.approx(solution.value, abs=1e-9)
    assert solution.value <= solution.upper_bound <= solution.value + 1e-8


@given(seeds, st.sampled_from([0, 0.05]), st.sampled_from([1e-30, 1, 1e30]))
def test_average_reward_matches_enumeration(each_method, seed, end_probability, scale):
    random = np.random.default_rng(seed)
    transitions = draw_sparse_transitions(random, 6, 2, end_probability)
    transitions[[2, 5], 0] = np.eye(6)[[2, 5]] if seed % 2 else np.eye(6)[[1, 4]]
    rewards = random.integers(-3, 4, (6, 2)).astype(float)
    expected = enumerate_optimum(evaluate_gains, transitions, rewards)
    model = build_model(transitions, scale * rewards, discount=0.5)
    solution = solve_mdp(model, average=True)
    actions = solution.actions[0]
    assert solution.gains / scale == pytest.approx(expected, abs=1e-8)
    assert evaluate_gains(transitions, rewards, actions) == pytest.approx(expected, abs=1e-8)
    assert solution.value <= solution.upper_bound <= solution.value + 1e-8 * scale
    assert solution.action_values[range(6), actions] == pytest.approx(solution.state_values, abs=1e-8 * scale)
    policy = random.dirichlet([1, 1], 6)
    chain = np.einsum("sa,sat->st", policy, transitions)[:, None]
    gain = evaluate_gains(chain, (policy * rewards).sum(axis=1)[:, None], np.zeros(6, int)).mean()
    assert evaluate_policy(model, policy, average=True) / scale == pytest.approx(gain, abs=1e-8)
    assert np.vdot(compute_occupancy(model, policy, average=True), rewards) == pytest.approx(gain, abs=1e-8)


@given(seeds, shapes, st.sampled_from([0.5, 0.999]), st.sampled_from([0, 1e12, 1e90]))
def test_discounted_values_are_accurate_beside_penalties(each_method, seed, shape, discount, penalty):
    random = np.random.default_rng(seed)
    transitions = SHAPES[shape](random, 30)
    rewards = random.normal(size=(30, 3))
    expected = solve_dense_mdp(transitions, rewards, discount)
    arrays = add_traps(random, transitions, rewards, penalty) if penalty else (transitions, rewards)
    solution = solve_mdp(td.Model.from_arrays(*arrays, np.eye(len(arrays[1]))[0], discount))
    assert solution.state_values[:30] == pytest.approx(expected, rel=1e-8, abs=1e-9)
    assert solution.upper_bound == pytest.approx(expected[0], rel=1e-8, abs=1e-9)


@given(seeds, shapes)
def test_shortest_path_with_cheap_cycles_matches_a_discount_near_one(each_method, seed, shape):
    random = np.random.default_rng(seed)
    transitions = SHAPES[shape](random, 30)
    transitions[::5, 0] *= 0.5
    rewards = -random.uniform(0.5, 1, (30, 3)) * [100, 1, 0.01]
    transitions[:, 1] *= 0.99
    solution = solve_mdp(build_model(transitions, rewards))
    assert solution.state_values == pytest.approx(solve_dense_mdp(transitions, rewards, 1 - 1e-12), rel=1e-5)


@pytest.mark.parametrize(("lead_time", "published_cost"), [(1, 4.04), (2, 4.40), (3, 4.60)])
def test_lost_sales_has_the_published_average_cost(lead_time, published_cost):
    assert -solve_mdp(build_lost_sales(lead_time), average=True).value == pytest.approx(published_cost, abs=0.005)


def test_admission_queue_matches_relative_value_iteration():
    model = make_queue()
    transitions = model.transitions.toarray().reshape(21, 3, 21)
    relative_values = np.zeros(21)
    for _ in range(2000):
        relative_values = (model.rewards + transitions @ relative_values).max(axis=1)
        relative_values -= relative_values[0]
    solution = solve_mdp(model, average=True)
    assert solution.value == pytest.approx(2.981939, abs=1e-6)
    assert solution.state_values == pytest.approx(relative_values, abs=1e-7)


@pytest.mark.parametrize("complement", [1e-8, 1e-10, 1e-12])
def test_discount_near_one_gives_the_true_cost(each_method, complement):
    discount = 1 - complement
    model = build_lost_sales(2, discount)
    solution = solve_mdp(model)
    assert -solution.value * (1 - discount) == pytest.approx(4.39529514, rel=1e-6)
    assert solution.value <= solution.upper_bound <= solution.value * (1 - 1e-9)
    assert evaluate_policy(model, solution.probabilities) == pytest.approx(-solution.value, rel=1e-9)


@pytest.mark.parametrize("half_length", [20, 40, 45, 100, 200])
def test_haddad_monmege_chain_has_the_true_value(half_length):
    model = build_haddad_monmege_chain(half_length)
    solution = solve_mdp(model)
    assert solution.value == pytest.approx(0.7, abs=1e-9)
    assert solution.upper_bound >= 0.7
    assert evaluate_policy(model) == pytest.approx(0.7, abs=1e-9)


def test_value_beyond_float64_is_a_convergence_error():
    """In the middle state a second action reaches the goal with probability 0.8, but its advantage is about 2⁻¹²⁰."""
    chain = build_haddad_monmege_chain(120)
    transitions = np.repeat(chain.transitions.toarray()[:, None], 2, axis=1)
    transitions[120, 1, [119, 121]] = 0.8, 0.2
    terminal = np.isin(np.arange(241), [0, 240])
    model = td.Model.from_arrays(
        transitions, transitions[:, :, 0] * ~terminal[:, None], chain.start, 1, terminal=terminal
    )
    with pytest.raises(td.ConvergenceError, match="float64"):
        solve_mdp(model)


@pytest.mark.parametrize("state_count", [60, 400])
def test_tied_actions_that_take_exponentially_long_are_avoided(state_count):
    states = np.arange(state_count)
    transitions = np.zeros((state_count, 3, state_count + 1))
    for action, forward in enumerate([0.1, 0.9]):
        transitions[states, action, states + 1] = forward
        transitions[states, action, np.maximum(states - 1, 0)] += 1 - forward
    transitions[:, 2, -1] = 0.5
    solution = solve_mdp(build_model(transitions[..., :-1], transitions[..., -1], np.eye(state_count)[0]))
    assert solution.value == pytest.approx(1, abs=1e-12)
    assert (solution.actions[0, 1:] == 1).all()


@pytest.mark.parametrize("state_count", [30, 300])
def test_rare_event_has_a_small_relative_error(state_count):
    """Gambler's ruin: the probability of winning from the first state is about 1e-12."""
    ratio = 1e12 ** (1 / state_count)
    transitions = (np.eye(state_count, k=1) + ratio * np.eye(state_count, k=-1))[:, None] / (1 + ratio)
    rewards = np.eye(state_count)[-1, :, None] / (1 + ratio)
    solution = solve_mdp(build_model(transitions, rewards, np.eye(state_count)[0]))
    assert solution.value == pytest.approx((ratio - 1) / (ratio ** (state_count + 1) - 1), rel=1e-8, abs=0)


@pytest.mark.parametrize(("return_reward", "expected"), [(-2, 6), (-1, None), (-0.5, None)])
def test_cycle_with_mixed_rewards_is_refused_only_without_a_loss(return_reward, expected):
    transitions = np.array([[[0, 1.0], [0, 0]], [[1, 0], [0, 0]]])
    model = build_model(transitions, np.array([[1, 0], [return_reward, 5]]), [1, 0])
    if expected is None:
        with pytest.raises(td.InputError, match="can collect rewards for ever"):
            solve_mdp(model)
    else:
        assert solve_mdp(model).value == pytest.approx(expected)


def test_avoidable_infinite_cost_has_infinite_action_value():
    transitions = np.array([[[0, 0], [0, 0.5]], [[0, 1], [0, 1]]])
    solution = solve_mdp(build_model(transitions, np.array([[4.0, 1], [1, 1]]), [1, 0], costs=True))
    assert solution.action_values.tolist() == [[-4, -np.inf], [-np.inf, -np.inf]]
    with pytest.raises(td.InputError, match='state "1" it cannot end'):
        solve_mdp(build_model(transitions[:, 1:], np.ones((2, 1)), [1, 0], costs=True))


def test_average_of_a_controller_in_a_pomdp():
    tiger = td.load("tiger")
    policy = td.Policy.from_array(tiger, [[[1, 0, 0]] * 3, [[1, 0, 0], [0, 0, 1], [0, 1, 0]]])
    assert evaluate_policy(tiger, policy, average=True) == pytest.approx((-1 + 8.5 - 15) / 2)
    optimal = td.plan(tiger, effort=0.05).policy
    vanishing_discount = 1e-9 * evaluate_policy(tiger.replace(discount=1 - 1e-9), optimal)
    assert evaluate_policy(tiger, optimal, average=True) == pytest.approx(vanishing_discount, rel=1e-6)


def test_average_is_refused_if_every_episode_ends():
    with pytest.raises(td.InputError, match="every episode ends"):
        solve_mdp(build_model(np.full((1, 1, 1), 0.5), np.ones((1, 1))), average=True)


def test_plan_avoids_a_state_with_infinite_cost(tmp_path):
    path = tmp_path / "routes.csv"
    path.write_text(
        "state,action,next_state,probability,cost,terminated,start\n"
        "dock,detour,goal,1,4,1,1\n"
        "dock,shortcut,goal,0.5,1,1,\n"
        "dock,shortcut,stuck,0.5,1,0,\n"
        "stuck,wait,stuck,1,1,0,\n"
    )
    plan = td.plan(td.load(path, discount=1))
    assert plan.value == pytest.approx(4)
    assert plan.policy.distribution("dock")["detour"] == 1


def test_free_cycle_is_no_option_if_episodes_must_end():
    arrays = np.array([[[1.0], [0]]]), np.array([[0, 3.0]])
    costs = build_model(*arrays, costs=True)
    assert solve_mdp(costs).value == 0
    assert solve_mdp(costs.with_parts(must_terminate=True)).value == -3
    with pytest.raises(td.InputError, match="may never end"):
        evaluate_policy(costs.with_parts(must_terminate=True), [[1, 0]])
    with pytest.raises(td.InputError, match="collect rewards for ever"):
        solve_mdp(build_model(*arrays).with_parts(must_terminate=True))


@given(seeds, shapes, st.sampled_from([1e-4, 1e-7]), st.sampled_from(["discounted", "costs", "mixed"]))
def test_error_bounds_hold_at_a_coarse_tolerance(seed, shape, tolerance, kind):
    random = np.random.default_rng(seed)
    transitions = SHAPES[shape](random, 60)
    rewards = random.normal(size=(60, 3)) - 5 * (kind == "costs")
    discount = 0.99 if kind == "discounted" else 1
    if kind != "discounted":
        transitions *= random.choice([0.8, 0.999], (60, 3, 1), p=[0.1, 0.9])
    problem = InfiniteHorizonProblem.from_model(build_model(transitions, rewards, discount=discount))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(refinement.SolverSettings, "from_mdp", lambda _: refinement.SolverSettings(tolerance, False))
        values, errors, actions, _ = problem.solve_states()
    chosen = np.arange(60), actions
    policy_values = np.linalg.solve(np.eye(60) - discount * transitions[chosen], rewards[chosen])
    for expected in (solve_dense_mdp(transitions, rewards, discount), policy_values):
        assert (np.abs(expected - values) <= errors + 1e-12 * np.abs(values).max()).all()
    assert errors.max() <= 10 * tolerance * np.abs(values).max()


def test_huge_transient_cost_does_not_affect_the_average():
    transitions = [[[0, 1, 0]], [[0, 0.3, 0.7]], [[0, 0.6, 0.4]]]
    model = td.Model.from_arrays(transitions, [[1e12], [1], [2]], [1, 0, 0])
    assert solve_mdp(model, average=True).value == pytest.approx(20 / 13, rel=1e-10)
    assert evaluate_policy(model, average=True) == pytest.approx(20 / 13, rel=1e-10)
