import contextlib
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from random_models import make_random_mdp, make_random_pomdp, permute_model, solve_dense_mdp
from tiny_pomdps import make_tiny_pomdp, solve_exhaustively, transform_rewards

import tiderl as td
from tiderl.periodic.upper_bound import compute_quick_bound, upper_bound
from tiderl.planning.point_based import search as belief_search
from tiderl.planning.point_based.budget import SearchBudget
from tiderl.planning.point_based.horizon import create_search
from tiderl.planning.point_based.search import run_search

seeds = st.integers(0, 10**6)


def assert_plan_is_optimal(model, min_value, max_value, **settings):
    """The optimum, as a reward, is known to be between `min_value` and `max_value`."""
    if max_value == -np.inf:
        with pytest.raises(td.InputError, match="unavailable"):
            td.plan(model, effort=1, **settings)
        return
    plan = td.plan(model, effort=1, **settings)
    assert td.evaluate(model, plan.policy, **settings) == pytest.approx(plan.value, abs=1e-9)
    assert model.signed(plan.value) <= max_value + 1e-9
    assert model.signed(plan.upper_bound) >= max(min_value - 1e-12, model.signed(plan.value))
    assert plan.gap <= 1e-4 * max(abs(plan.upper_bound), 0.1)
    assert plan.proved_best_in_class


@pytest.mark.parametrize("first", range(0, 300, 100))
def test_finite_horizon_plan_matches_exhaustive_search(first):
    for seed in range(first, first + 100):
        model = make_tiny_pomdp(seed, discount=(1, 0.9)[seed % 2], horizon=1 + seed % 6)
        terminal_values = np.random.default_rng(seed).normal(size=len(model.states)) if seed % 3 == 0 else None
        best = solve_exhaustively(model, model.horizon, terminal_values)
        assert_plan_is_optimal(
            model, best, best, terminal_values=None if terminal_values is None else model.signed(terminal_values)
        )


@pytest.mark.parametrize("first", range(1000, 1200, 100))
def test_discounted_bounds_contain_optimum(first):
    for seed in range(first, first + 100):
        model = make_tiny_pomdp(seed, discount=0.3)
        best = solve_exhaustively(model, 7)
        tail = 0.3**7 / 0.7 * np.abs(model.rewards).max()
        assert_plan_is_optimal(model, best - tail, best + tail)


@pytest.mark.parametrize("seed", range(12))
def test_bounds_hold_after_every_step(seed):
    model = make_random_pomdp(seed, states=6, discount=0.95).replace(horizon=8)
    best = solve_exhaustively(model, 8)
    search = create_search(model, seed)
    while not search.is_done:
        assert search.best.value <= search.vector_value + 1e-12 <= best + 2e-12 <= search.upper_bound + 2e-12
        search.run_step()
    assert best <= search.upper_bound <= model.signed(compute_quick_bound(model)) + 1e-8


@pytest.mark.parametrize("seed", range(6))
def test_long_horizon_agrees_with_infinite_horizon(seed):
    model = make_random_pomdp(seed, states=5, actions=3, discount=0.7)
    infinite = td.plan(model, effort=0.2)
    finite = td.plan(model, horizon=50, effort=0.2)
    assert infinite.value - 1e-6 <= finite.upper_bound
    assert finite.value - 1e-6 <= infinite.upper_bound


@pytest.mark.parametrize("seed", range(8))
def test_value_matches_simulation(seed):
    model = make_tiny_pomdp(seed, 0.8, horizon=(None, 7)[seed % 2], restricted=False)
    plan = td.plan(model, effort=0.05)
    returns = np.asarray(td.rollout(model, plan.policy, episodes=4000, seed=seed).returns)
    assert returns.mean() == pytest.approx(plan.value, abs=4 * returns.std() / np.sqrt(len(returns)) + 1e-3)


@given(seeds, st.sampled_from([None, 5]))
def test_plan_is_invariant_to_dominated_action_permutation_and_scale(seed, horizon):
    model = make_tiny_pomdp(seed, 0.7, horizon, restricted=False)
    reference = td.plan(model, effort=0.03)
    for scale, other in (
        (1, transform_rewards(model, penalty=1e12)),
        (1, permute_model(model, seed)),
        (1e-7, transform_rewards(model, 1e-7, penalty=1e6)),
        (1e7, transform_rewards(model, 1e7)),
    ):
        plan = td.plan(other, effort=0.03)
        assert plan.gap / scale <= max(reference.gap, 1e-3 * max(1, abs(reference.value))) * 3
        tolerance = reference.gap + plan.gap / scale + 1e-12
        assert (plan.value / scale, plan.upper_bound / scale) == pytest.approx((reference.value,) * 2, abs=tolerance)


def test_tiger_has_five_node_optimum():
    plan = td.plan("tiger")
    assert plan.value == pytest.approx(19.371368, abs=1e-6)
    assert plan.policy.nodes == 5
    assert 19.371368 <= upper_bound(td.load("tiger")) < 19.3714
    assert pickle.loads(pickle.dumps(plan)).summary() == plan.summary()
    agent = plan.policy.agent()
    assert [agent.act(), agent.act("hear-left"), agent.act("hear-left")] == ["listen", "listen", "open-right"]


@pytest.mark.parametrize(
    ("name", "optimum"),
    [("gympomdps_heavenhell_4.pomdp", 4.801), ("gympomdps_shopping_2.pomdp", 229.6), ("solve_4x3.95.POMDP", 1.89)],
)
def test_public_models_converge_to_sarsop_optimum(shared_models, name, optimum):
    plan = td.plan(shared_models / name, effort=1)
    assert (plan.value, plan.upper_bound) == pytest.approx((optimum, optimum), abs=1.5e-3)


def test_fixed_effort_is_reproducible():
    model = make_random_pomdp(3, states=20, actions=3, observations=4, discount=0.95)
    first, second = (td.plan(model, effort=0.05, seed=1) for _ in range(2))
    assert first.gap > 1e-3
    assert first.to_dict() == second.to_dict()


def test_oversized_controller_is_shrunk_and_evaluated_exactly(monkeypatch):
    model = make_random_pomdp(3, states=20, actions=3, observations=4, discount=0.95)
    full = td.plan(model, effort=0.1)
    monkeypatch.setattr(belief_search, "_MAX_CONTROLLER_SIZE", 5000)
    shrunk = td.plan(model, effort=0.1)
    assert shrunk.policy.nodes < min(30, full.policy.nodes)
    assert td.evaluate(model, shrunk.policy) == pytest.approx(shrunk.value, abs=1e-9)
    assert td.plan(model, period=1, effort=0.05).value < shrunk.value <= full.upper_bound


def test_run_search_solves_tiger():
    assert run_search(td.load("tiger"), effort=1).extract_controller().value == pytest.approx(19.371368, abs=1e-3)


def test_interrupt_returns_incumbent_and_progress_shows_bounds():
    model = make_random_pomdp(3, states=20, actions=3, observations=4, discount=0.95)
    notes = []

    def report_progress(fraction):
        if fraction > 0.01:
            raise KeyboardInterrupt

    report_progress.set_description = notes.append
    plan = td.plan(model, effort=3, progress=report_progress)
    low, high = (float(word) for word in notes[-1].split()[-3::2])
    assert plan.interrupted
    assert plan.value == pytest.approx(td.evaluate(model, plan.policy))
    assert (plan.value, plan.upper_bound) == pytest.approx((low, high), rel=1e-5)


def test_mdp_plan_is_optimal_in_unreachable_states():
    _, transitions, rewards, _ = make_random_mdp(0)
    transitions[0] = np.eye(8)[0]
    plan = td.plan(td.Model.from_arrays(transitions, rewards, np.eye(8)[0]))
    values = solve_dense_mdp(transitions, rewards, 0.9)
    assert (
        plan.policy.probabilities[0].argmax(axis=1).tolist()
        == (rewards + 0.9 * transitions @ values).argmax(1).tolist()
    )
    assert (plan.value, plan.upper_bound) == pytest.approx((values[0], values[0]))


@pytest.mark.parametrize("settings", [{}, {"period": 1}])
def test_mdp_optimum_ignores_dominated_action(settings):
    _, transitions, rewards, start = make_random_mdp(1)
    extended = td.Model.from_arrays(
        np.hstack([transitions, transitions[:, :1]]), np.c_[rewards, np.full(8, -1e12)], start
    )
    plan = td.plan(extended, **settings)
    assert (plan.value, plan.upper_bound) == pytest.approx((start @ solve_dense_mdp(transitions, rewards, 0.9),) * 2)


def test_finite_horizon_mdp_policy_has_phase_per_step():
    # Investing pays 3 a step later, so at the last step it is better to take the immediate reward.
    model = td.Model.from_arrays([[[1, 0], [0, 1]], [[1, 0], [1, 0]]], [[1, 0], [3, 3]], [1, 0], discount=1)
    plan = td.plan(model, horizon=3)
    assert (plan.value, td.evaluate(model, plan.policy, 3)) == (4, 4)
    assert td.plan(model, horizon=1, terminal_values={1: 5}).value == 5


@pytest.mark.parametrize("seed", range(10))
def test_termination_probability_is_equivalent_to_discount(seed):
    model = make_random_pomdp(seed, discount=0.75)
    outcomes = model.table
    duplicated = np.tile(np.arange(len(outcomes.target)), 2)
    ends = np.arange(len(duplicated)) >= len(outcomes.target)
    terminating = td.Model.from_outcomes(
        state=outcomes.rows[duplicated] // 2,
        action=outcomes.rows[duplicated] % 2,
        next_state=outcomes.target[duplicated],
        observation=outcomes.observation[duplicated],
        probability=outcomes.weight[duplicated] * np.where(ends, 0.25, 0.75),
        reward=outcomes.reward[duplicated],
        ends=ends,
        states=4,
        actions=2,
        observations=2,
        discount=1,
    )
    discounted = td.plan(model, effort=0.2)
    assert_plan_is_optimal(terminating, discounted.value, discounted.upper_bound)
    assert td.plan(terminating, 2, effort=0.1).value == pytest.approx(td.plan(model, 2, effort=0.1).value, abs=2e-3)


def test_undiscounted_plan_is_proper_when_no_constant_action_is():
    # Each of two aliased states is left by its own action, half of the time. A step costs 1.
    transitions = [[[0.5, 0, 0.5], [1, 0, 0]], [[0, 1, 0], [0, 0.5, 0.5]], [[0, 0, 0]] * 2]
    rewards = [[-1, -1], [-1, -1], [0, 0]]
    model = td.Model.from_arrays(
        transitions, rewards, [0.5, 0.5, 0], 1, emissions=[0, 0, 0], terminal=[False, False, True]
    )
    assert_plan_is_optimal(model, -3.5, -3.5)


def test_undiscounted_model_without_termination_is_rejected():
    with pytest.raises(td.InputError, match="must end"):
        td.plan("tiger", discount=1)


def test_discount_0_maximizes_first_reward():
    assert_plan_is_optimal(td.load("tiger", discount=0), -1, -1)


def test_inapplicable_settings_are_rejected():
    with pytest.raises(td.InputError, match="time_limit"):
        td.plan("tiger", time_limit=1, effort=1)
    with pytest.raises(td.InputError, match="terminal_values"):
        td.plan("tiger", terminal_values=[1, 0])


def test_long_horizon_uses_stationary_policy():
    model = make_random_pomdp(3, states=20, actions=3, observations=4, discount=0.98).replace(horizon=300)
    plan = td.plan(model, effort=0.4)
    infinite = td.plan(model, horizon="none", effort=0.05)
    assert td.evaluate(model, infinite.policy) - 0.05 < plan.value <= plan.upper_bound
    assert td.evaluate(model, plan.policy) == pytest.approx(plan.value, abs=1e-9)


def test_negligible_horizon_adds_no_nodes():
    assert repr(td.plan("tiger", horizon=100_000)) == repr(td.plan("tiger"))


def test_discount_near_1_is_solved():
    plan = td.plan("tiger", discount=0.9999, effort=1)
    assert (plan.policy.nodes, plan.proved_best_in_class) == (5, True)


def test_setup_timeout_returns_constant_action(monkeypatch):
    monkeypatch.setattr(SearchBudget, "run_setup", lambda *_, required: None)
    for size in ({}, {"nodes": 2}):
        plan = td.plan("tiger", time_limit=1e-6, **size)
        assert (plan.value, td.evaluate("tiger", plan.policy), plan.upper_bound) == pytest.approx((-20, -20, 200))


def test_every_step_increases_work():
    """With many actions, adding a controller can cost more than all earlier work, which must not stall the search."""
    random = np.random.default_rng(0)
    transitions = random.dirichlet(np.full(9, 0.2), (9, 3000))
    search = create_search(td.Model.from_arrays(transitions, random.normal(size=(9, 3000)), emissions=np.arange(9) % 2))
    for _ in range(12):
        before = search.work
        search.run_step()
        assert search.work > before


@pytest.mark.parametrize("scale", [1e39, 1e-45, 1e-90, 1e90])
def test_rewards_outside_float32_range_give_same_policy(scale):
    tiger = td.load("tiger")
    plan = td.plan(transform_rewards(tiger, scale), effort=0.2)
    assert (plan.value / scale, plan.upper_bound / scale) == pytest.approx((19.371368,) * 2, rel=1e-6)
    assert plan.policy.graph.action.tolist() == td.plan(tiger).policy.graph.action.tolist()


@given(seeds, st.floats(-30, 30), st.sampled_from([None, 5]))
def test_scaling_rewards_scales_value_and_keeps_policy(seed, exponent, horizon):
    model = make_tiny_pomdp(seed, 0.7, horizon, restricted=False)
    reference = td.plan(model, effort=0.03)
    scaled = td.plan(transform_rewards(model, 10**exponent), effort=0.03)
    assert scaled.proved_best_in_class == reference.proved_best_in_class
    values = (scaled.value / 10**exponent, td.evaluate(model, scaled.policy))
    assert values == pytest.approx((reference.value,) * 2, abs=reference.gap + 1e-9)


def test_bound_holds_where_huge_penalty_meets_tiny_probability():
    """After 12 consistent observations the other state has probability 1e-48, so the penalty 1e45 costs 0.001."""
    reset = np.full((2, 2), 0.5)
    accurate = [[1 - 1e-4, 1e-4], [1e-4, 1 - 1e-4]]
    rewards = [[-1, -1e45, 100], [-1, 100, -1e45]]
    model = td.Model.from_arrays(np.stack([np.eye(2), reset, reset], 1), rewards, emissions=[accurate, reset, reset])
    listens = 12
    attainable = (100 * 0.9**listens - (1 - 0.9**listens) / 0.1) / (1 - 0.9 ** (listens + 1))
    plan = td.plan(model, effort=0.05)
    assert plan.upper_bound >= attainable - 0.1 > 0
    assert plan.value == pytest.approx(td.evaluate(model, plan.policy))


def make_undiscounted_model(outcomes, state_count, start):
    """Each outcome is (state, action, next state, observation, probability, reward, ends)."""
    names = ("state", "action", "next_state", "observation", "probability", "reward", "ends")
    columns = {name: np.array(column) for name, column in zip(names, zip(*outcomes, strict=True), strict=True)}
    return td.Model.from_outcomes(**columns, states=state_count, actions=2, observations=2, discount=1, start=start)


def test_undiscounted_plan_switches_to_zero_reward_action_after_observation():
    outcomes = [
        (0, 0, 0, 1, 1, -1),
        (0, 1, 0, 1, 1, 0),
        (1, 0, 0, 0, 0.5, 1),
        (1, 0, 1, 0, 0.5, 1),
        (1, 1, 1, 1, 1, -1),
    ]
    model = make_undiscounted_model([(*outcome, False) for outcome in outcomes], 2, [0.5, 0.5])
    assert td.plan(model, effort=0.05).value == pytest.approx(0, abs=1e-9)
    assert td.plan(model, period=1, effort=0.05).value == pytest.approx(0, abs=1e-9)


def test_undiscounted_plan_avoids_trap_that_every_blind_policy_enters():
    """Action 0 waits for state 1, which observation 1 reveals. Action 1 ends there, and enters the trap 2 elsewhere."""
    waiting = [(0, 0, 0, 0, 0.75, -1, False), (0, 0, 1, 1, 0.25, -1, False), (1, 0, 0, 0, 1, -1, False)]
    leaving = [(0, 1, 2, 0, 1, -1, False), (1, 1, 1, 0, 1, -1, True)]
    trap = [(2, action, 2, 0, 1, -1, False) for action in range(2)]
    model = make_undiscounted_model(waiting + leaving + trap, 3, [1, 0, 0])
    assert_plan_is_optimal(model, -5, -5)


def test_undiscounted_plan_is_finite_whenever_small_controller_is():
    finite_count = 0
    for seed in range(60):
        random = np.random.default_rng(seed)
        rewards = random.choice([0, -1, -2], (3, 2))
        outcomes = [
            (
                state,
                action,
                random.choice([state, random.integers(3)]),
                random.integers(2),
                0.5,
                rewards[state, action],
                False,
            )
            for state, action, _ in np.ndindex(3, 2, 2)
        ]
        model = make_undiscounted_model(outcomes, 3, np.full(3, 1 / 3))
        values = []
        for actions in np.ndindex(2, 2, 2):
            with contextlib.suppress(td.InputError):
                values.append(td.evaluate(model, np.eye(2)[list(actions)]))
        if values:
            finite_count += 1
            plan = td.plan(model, effort=0.01)
            assert plan.value == pytest.approx(td.evaluate(model, plan.policy))
            assert plan.upper_bound >= max(values) - 1e-9
    assert finite_count > 10


@pytest.mark.parametrize("half_length", [10, 45])
def test_ill_conditioned_hidden_chain_gives_true_value_or_error(half_length):
    """The Haddad-Monmege chain, without observations. It is absorbed in state 0, which pays 1, with probability 0.7."""
    size = 2 * half_length + 1
    transitions = np.zeros((size, 1, size))
    for state in range(1, size - 1):
        transitions[state, 0, [state + np.sign(state - half_length), half_length]] = 0.5
    transitions[half_length, 0, half_length - 1 : half_length + 2] = 0.7, 0, 0.3
    terminal = np.isin(np.arange(size), [0, size - 1])
    start = np.eye(size)[half_length]
    model = td.Model.from_arrays(transitions, transitions[:, :, 0], start, 1, terminal=terminal, emissions=[0] * size)
    try:
        plan = td.plan(model, effort=0.02)
    except td.ConvergenceError:
        assert half_length > 10
    else:
        assert (plan.value, plan.upper_bound) == pytest.approx((0.7, 0.7), abs=1e-6)
