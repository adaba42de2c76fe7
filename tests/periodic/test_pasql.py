import pickle
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from random_models import make_random_mdp, make_random_pomdp
from tiny_pomdps import transform_rewards

import tiderl as td
from tiderl.examples import audience, example4
from tiderl.examples.periodic import build_example1_behaviors, build_example4_policy
from tiderl.periodic.gap import gap_bound
from tiderl.periodic.periodic_mdp import solve_periodic
from tiderl.planning.mdp.optimum import compute_fully_observed_value

seeds = st.integers(0, 10**6)


@pytest.mark.parametrize(
    ("period", "values", "best"),
    [(2, [9.558155, 4.470146, 3.870738], 9.558155), (1, [4.470146, 4.470146, 5.617267], 5.617267)],
)
def test_example_1_limits_match_reference(period, values, best):
    limits = [
        td.pasql_limit("example1", period, behavior=b, restart=0) for b in build_example1_behaviors(period).values()
    ]
    assert [limit.value for limit in limits] == pytest.approx(values, abs=1e-6)
    assert td.plan("example1", period, deterministic=True, effort=5).value == pytest.approx(best, abs=1e-6)


def test_example_1_limit_solves_induced_model():
    limit = td.pasql_limit("example1", 2, behavior=build_example1_behaviors(2)["mu1"], restart=0)
    expected = [[[6.9660, 7.9916], [6.7994, 7.9025]], [[8.0572, 7.3360], [7.1163, 7.2227]]]
    assert limit.q == pytest.approx(np.array(expected), abs=1e-4)
    assert solve_periodic(limit.induced_models) == pytest.approx(limit.q)


@pytest.mark.parametrize("n", [1, 2, 7])
def test_example_4_reaches_both_goals_on_time(n):
    model = example4(n)
    # The paper counts from time 1, so reaching a goal at time 3n + 3 takes 3n + 2 steps.
    values = [
        td.evaluate(model, build_example4_policy(model), horizon) for horizon in (3 * n + 1, 3 * n + 2, 3 * n + 3, None)
    ]
    assert values == pytest.approx([0, 0.5, 1, 1])


def test_unavailable_actions_are_never_taken():
    model = example4(1).replace(discount=0.95)
    for result in (td.pasql(model, 3, steps=10**4), td.learn(model, 3, steps=10**6), td.plan(model, 3, effort=1)):
        assert not result.policy.probabilities[:, :3, 3:].any()
        assert not result.policy.probabilities[:, 3, :3].any()
    with pytest.raises(td.InputError, match=r'action "up" .* not allowed'):
        td.evaluate(model, np.eye(5)[[3] * 4])


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"restart": 0},
        {"memory": "window:2+actions"},
        {"step_size": "polynomial:0.7"},
        {"step_size": "exponential"},
        {"step_size": "constant:0.001"},
    ],
    ids=str,
)
def test_iterates_converge_to_limit(settings):
    result = td.pasql(make_random_pomdp(0, ends=True), 2, steps=10**6, seeds=5, **settings)
    errors = np.abs(np.median(result.iterates, axis=0) - result.limit.q).max(axis=-1)
    early, *_, last = (errors * result.limit.distribution).sum(axis=-1).max(axis=-1)
    assert last < min(0.05, early / 2)


def test_pasql_is_independent_of_workers():
    one, two = (td.pasql("tiger", 2, steps=10**5, seeds=4, workers=workers) for workers in (1, 2))
    assert np.array_equal(one.iterates, two.iterates)


def test_single_path_reports_unvisited_entries():
    assert {entry.agent_state for entry in td.pasql_limit("tiger", 2, restart=0).unvisited} == {"<start>"}
    assert td.pasql_limit("tiger", 2).unvisited == []


@given(seeds, st.booleans(), st.integers(1, 3))
def test_gap_bound_exceeds_true_gap(seed, ends, period):
    model = make_random_pomdp(seed, ends=ends)
    limit = td.pasql_limit(model, period, seed=seed)
    wasserstein, gap = gap_bound(limit, "wasserstein"), limit.upper_bound - limit.value
    assert min(gap_bound(limit).bound, wasserstein.bound) >= gap >= -1e-9


def test_wasserstein_transport_matches_closed_form():
    limit, positions = td.pasql_limit(make_random_pomdp(0, observations=3), 2), np.array([0, 1, 3, 7.0])
    by_matrix = gap_bound(limit, "wasserstein", np.abs(positions[:, None] - positions))
    assert by_matrix.bound == pytest.approx(gap_bound(limit, "wasserstein", positions).bound)


@pytest.mark.parametrize("ends", [False, True])
def test_mdp_limit_is_optimal_with_zero_gap_bound(ends):
    model = make_random_mdp(0, ends=ends)[0]
    limit = td.pasql_limit(model, 2)
    assert (limit.value, gap_bound(limit).bound) == pytest.approx((compute_fully_observed_value(model), 0), abs=1e-9)


@pytest.mark.parametrize(
    ("name", "period", "min_value"),
    [("solve_cheese.95", 2, 2.7), ("solve_4x3.95", 4, 1.0), ("solve_shuttle.95", 1, 18.9), ("lamb_tmaze5", 2, 1.8)],
)
def test_learn_finds_good_periodic_policies(shared_models, name, period, min_value):
    results = [td.learn(shared_models / f"{name}.POMDP", period, seed=seed) for seed in range(5)]
    assert np.median([result.value for result in results]) >= min_value
    assert max(result.steps for result in results) <= 20_000_000


@pytest.mark.parametrize(("solver", "episodes"), [("plan", None), ("gradient", 1000)])
def test_retraining_in_static_world_matches_planner(solver, episodes):
    model = td.load("maintenance")
    run = td.retrain(td.World(model, lambda m, policy: m), solver=solver, episodes=episodes, period=2, rounds=150)
    assert run.value == pytest.approx(td.plan(model, 2, effort=1).value, rel=0.02 if episodes else 1e-4)


def test_pasql_retraining_in_static_world_matches_limit():
    model = td.load("maintenance")
    run = td.retrain(td.World(model, lambda m, policy: m), solver="pasql", exploration=0.5, rounds=60)
    limit = td.pasql_limit(model, behavior=run.policy)
    assert np.array_equal(run.policy.probabilities.argmax(axis=-1), limit.policy.probabilities.argmax(axis=-1))


def test_period_and_retraining_improve_audience_value():
    world = audience()
    one, two = (td.retrain(world, period=period) for period in (1, 2))
    assert two.limit_value > 1.05 * one.limit_value
    assert one.limit_value > world.performative_value(td.plan(world.model, 2, effort=1).policy)
    with pytest.raises(td.InputError, match=r'hides its state.*"gradient"'):
        td.retrain(world, solver="newton")


def make_alternating_model():
    """Two aliased states alternate. Each has its own action with reward 1, and they share one with reward 0."""
    transitions = np.stack([[[0, 1.0], [1, 0]]] * 3, axis=1)
    allowed = [[True, True, False], [True, False, True]]
    return td.Model.from_arrays(transitions, [[0, 1, 0], [0, 0, 1]], [1, 0], emissions=[0, 0], allowed=allowed)


def test_phase_specific_action_is_used():
    model = make_alternating_model()
    limit = td.pasql_limit(model, 2)
    results = [limit, td.pasql(model, 2, steps=10**4), td.learn(model, 2, steps=10**5), td.learn(model, steps=50_000)]
    assert [result.value for result in results] == pytest.approx([10] * 4)
    assert gap_bound(limit).bound == pytest.approx(0, abs=1e-9)
    with pytest.raises(td.InputError, match="available in only some"):
        gap_bound(td.pasql_limit(model, 1))  # its errors are all 0, and yet it loses 10


def make_penalized_model(seed, penalty):
    random = np.random.default_rng(seed)
    transitions = random.dirichlet(np.ones(4), (4, 3))
    rewards = np.c_[random.random((4, 2)), -penalty * random.uniform(1, 2, 4)]
    return td.Model.from_arrays(transitions, rewards, discount=0.8, emissions=[0, 0, 1, 1])


@given(seeds)
def test_limit_and_gap_bound_ignore_dominated_penalty(seed):
    small, huge = (td.pasql_limit(make_penalized_model(seed, penalty), 2) for penalty in (100, 1e12))
    assert (huge.value, gap_bound(huge).bound) == pytest.approx((small.value, gap_bound(small).bound))
    assert huge.q[..., :2] == pytest.approx(small.q[..., :2])


@pytest.mark.parametrize("penalty", [1e3, 1e12])
def test_gradient_learner_ignores_dominated_penalty(penalty):
    best = td.plan(make_penalized_model(3, 100), 2, effort=0.2).value
    assert td.learn(make_penalized_model(3, penalty), 2, steps=10**6).value == pytest.approx(best, rel=0.005)


def test_logged_penalty_does_not_affect_state_without_data():
    rows = {"state": ["a"] * 3, "action": ["go", "rest", "jump"], "next_state": ["new", "a", "a"]}
    result = td.pasql({**rows, "cost": [-5, -0.1, 1e12]}, discount=0.9)
    assert result.value == pytest.approx(-5)
    assert "estimated cost" in result.summary()


def test_values_and_bounds_include_horizon():
    unlimited = td.pasql("example1", 2, steps=10**4)
    limited = td.pasql("example1", 2, steps=10**4, horizon=3)
    assert np.array_equal(unlimited.q, limited.q)
    for result in (limited, limited.limit, td.learn("example1", 2, steps=10**4, horizon=3)):
        assert result.value == pytest.approx(td.evaluate("example1", result.policy, horizon=3))
        assert result.value <= result.upper_bound <= 3


@given(seeds, st.integers(1, 4))
def test_gap_bound_holds_with_horizon(seed, horizon):
    limit = td.pasql_limit(make_random_mdp(seed)[0].replace(horizon=horizon))
    assert gap_bound(limit).bound >= limit.upper_bound - limit.value - 1e-9


@pytest.mark.parametrize("setting", [{"steps": 10}, {"seeds": 3}, {"restart": 0}, {"behavior": "uniform"}], ids=str)
def test_sampling_setting_is_rejected_for_log(setting):
    with pytest.raises(td.InputError, match=f"{next(iter(setting))} cannot apply"):
        td.pasql({"state": [0, 1, 0], "action": [0] * 3, "reward": [1] * 3}, discount=0.9, **setting)


def test_starts_requires_table_class():
    with pytest.raises(td.InputError, match="starts"):
        td.learn("tiger", starts=2)


def test_pasql_result_pickles_and_plots():
    result = td.pasql("example1", 2, steps=1000, seeds=3)
    assert pickle.loads(pickle.dumps(result)).to_dict() == result.to_dict()
    assert len(result.plot().get_legend().texts) == 8
    assert result.curves["q"][-8:] == pytest.approx(result.q.ravel())


@given(seeds, st.floats(-40, 40))
def test_scaling_rewards_scales_q_and_keeps_policy(seed, exponent):
    model = make_random_pomdp(seed, ends=seed % 2 == 0)
    scaled_model = transform_rewards(model, 10**exponent)
    for run in (td.pasql_limit, partial(td.pasql, steps=2000)):
        reference, scaled = run(model, 2), run(scaled_model, 2)
        assert scaled.q / 10**exponent == pytest.approx(reference.q)
        assert scaled.value / 10**exponent == pytest.approx(reference.value)
        assert np.array_equal(scaled.policy.probabilities, reference.policy.probabilities)


@pytest.mark.parametrize("action_count", [1, 3, 4, 7])
def test_iterates_converge_for_any_action_count(action_count):
    result = td.pasql(make_random_pomdp(1, actions=action_count, ends=True), 2, steps=10**6, behavior="uniform")
    errors = np.abs(result.q - result.limit.q).max(axis=-1)
    assert (errors * result.limit.distribution).sum(axis=-1).max() < 0.05
