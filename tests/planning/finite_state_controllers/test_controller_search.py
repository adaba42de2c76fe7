from itertools import permutations, product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from random_models import make_random_pomdp, permute_model
from tiny_pomdps import make_tiny_pomdp, transform_rewards

import tiderl as td
from tiderl.core.exact.product import Product
from tiderl.periodic.plan import plan_periods
from tiderl.planning.finite_state_controllers.class_search import ClassSearch
from tiderl.planning.finite_state_controllers.problem import ControllerProblem
from tiderl.planning.mdp.optimum import compute_fully_observed_value

seeds = st.integers(0, 10**6)


def solve_by_brute_force(model, period, nodes, terminal_values=None):
    """Return the best value of all deterministic controllers, or −∞ if each can take an unavailable action."""
    memory = td.Memory.latest(model)
    shape = (period, nodes, len(memory.labels))
    cells = np.ones(shape, bool)
    if model.first_observation is None:  # <start> occurs only once
        cells[:, :, 0] = False
        cells[0, 0, 0] = True
    choices = np.zeros(shape, int)
    best = -np.inf
    for combination in product(range(2 * nodes), repeat=cells.sum()):
        choices[cells] = combination
        policy = td.Policy.from_choices(np.eye(2 * nodes)[choices].reshape(*shape, 2, nodes), memory)
        try:
            best = max(best, model.signed(td.evaluate(model, policy, terminal_values=terminal_values)))
        except td.InputError:
            continue
    return best


def solve_by_branch_and_bound(model, period, nodes, terminal_values=None):
    """Run branch and bound without any other search that could supply the optimum."""
    problem = ControllerProblem.from_product(Product.from_model(model, td.Memory.latest(model)), None, terminal_values)
    search = ClassSearch(problem, period, nodes, deterministic=True, seed=0)
    for _ in search.prove_optimality():
        pass
    return search.deterministic_value


def test_example_2_optima_are_found_and_proved():
    plans = plan_periods(td.load("example2"), range(1, 11), deterministic=True, effort=200)
    expected = [4.022140, 4.022140, 7.479549, 6.184356, 8.810356, 7.479549, 9.340830, 8.488350, 9.607552, 8.810356]
    assert [plan.value for plan in plans] == pytest.approx(expected, abs=1e-6)
    assert all(plan.proved_best_in_class for plan in plans)


def test_example_3_needs_stochastic_policy():
    plan = td.plan("example3", period=1, effort=1)
    assert (plan.policy.probabilities[0, 0, 1], plan.value) == pytest.approx((0.387, -2.8703), abs=1e-3)
    assert [td.evaluate("example3", [probabilities]) for probabilities in np.eye(2)] == pytest.approx([-10, -5])
    assert plan.deterministic_value == pytest.approx(-5)


@pytest.mark.parametrize(("period", "nodes", "count"), [(1, 1, 60), (2, 1, 40), (1, 2, 10)])
def test_branch_and_bound_and_plan_match_brute_force(period, nodes, count):
    for seed in range(count):
        model = make_tiny_pomdp(seed, 0.8, horizon=(None, None, 4)[seed % 3], restricted=seed % 2 == 0)
        terminal_values = np.arange(len(model.states), dtype=float) if seed % 6 == 5 else None
        signed_values = None if terminal_values is None else model.signed(terminal_values)
        best = solve_by_brute_force(model, period, nodes, signed_values)
        assert solve_by_branch_and_bound(model, period, nodes, terminal_values) == pytest.approx(best, abs=1e-7)
        arguments = {"nodes": nodes, "deterministic": True, "terminal_values": signed_values, "effort": 5}
        if best == -np.inf:
            with pytest.raises(td.InputError, match="unavailable"):
                td.plan(model, period, **arguments)
            continue
        plan = td.plan(model, period, **arguments)
        assert plan.proved_best_in_class
        values = (plan.value, td.evaluate(model, plan.policy, terminal_values=signed_values))
        assert values == pytest.approx((model.signed(best),) * 2, abs=1e-6)


def test_branch_and_bound_resolves_sixth_digit():
    for seed in range(10):
        model = make_random_pomdp(seed)
        close = model.replace(rewards=1 + 1e-5 * model.rewards)
        best = solve_by_brute_force(close, 2, 1)
        assert solve_by_branch_and_bound(close, 2, 1) == pytest.approx(best, abs=1e-7)
        assert td.plan(close, 2, deterministic=True, effort=1).value == pytest.approx(best, abs=1e-6)


def test_branch_and_bound_uses_every_node():
    # Only the cycle 0, 0, 0, 1 pays, and nothing is observed.
    transitions = np.eye(4)[[[1, 0], [2, 0], [3, 0], [3, 0]]]
    transitions[3, 0] = [1, 0, 0, 0]
    lock = td.Model.from_arrays(transitions, [[0, 0], [0, 0], [0, 0], [0, 1]], [1, 0, 0, 0], emissions=[0] * 4)
    assert solve_by_branch_and_bound(lock, 1, 3) == pytest.approx(0)
    assert solve_by_branch_and_bound(lock, 1, 4) == pytest.approx(0.9**3 / (1 - 0.9**4))


def test_branch_and_bound_adds_two_successor_nodes():
    # One of three cues is shown, and then hidden. Naming it pays 1.
    transitions = np.tile(np.eye(7)[[3, 4, 5, 6, 6, 6, 6], None], (1, 3, 1))
    rewards = np.vstack([np.zeros((3, 3)), np.eye(3), np.zeros(3)])
    for start in permutations([0.34, 0.335, 0.325]):
        cues = td.Model.from_arrays(transitions, rewards, np.pad(start, (0, 4)), emissions=[0, 1, 2, 3, 3, 3, 4])
        assert [solve_by_branch_and_bound(cues, 1, nodes) for nodes in (2, 3)] == pytest.approx([0.9 * 0.675, 0.9])


def test_symmetry_breaking_keeps_referenced_node():
    model = make_tiny_pomdp(13, 0.6, restricted=False)
    result = td.plan(model, nodes=3, deterministic=True, effort=1)
    assert solve_by_branch_and_bound(model, 1, 3) == pytest.approx(
        model.signed(td.evaluate(model, result.policy)), abs=1e-7
    )


def test_recoverable_cost_is_not_dominated():
    transitions = np.eye(3)[[[0, 1], [2, 2], [1, 1]]]
    invest = td.Model.from_arrays(transitions, [[0, -5], [1, 1], [1, 1]], [1, 0, 0], emissions=[0, 1, 1])
    assert td.plan(invest, period=1, effort=1).value == pytest.approx(4)


def test_availability_depends_on_phase_and_node():
    swap = np.stack([[[0, 1.0], [1, 0]]] * 3, axis=1)
    allowed = [[True, True, False], [True, False, True]]
    model = td.Model.from_arrays(swap, [[0, 1, 0], [0, 0, 1]], [1, 0], emissions=[0, 0], allowed=allowed)
    result = [td.plan(model, effort=0.2, **size).value for size in ({"period": 1}, {"period": 2}, {"nodes": 2}, {})]
    assert result == pytest.approx([0, 10, 10, 10])


@pytest.mark.parametrize("seed", range(12))
def test_stochastic_plan_avoids_unavailable_actions(seed):
    model = make_tiny_pomdp(seed, 0.8, restricted=True)
    best = solve_by_brute_force(model, 2, 1)
    if best > -np.inf:
        plan = td.plan(model, period=2, effort=0.03)
        assert td.evaluate(model, plan.policy) == pytest.approx(plan.value)
        assert model.signed(plan.value) >= best - 1e-7


@settings(max_examples=15)
@given(seeds, st.booleans())
def test_plan_is_invariant_to_dominated_action_permutation_and_scale(seed, deterministic):
    model = make_tiny_pomdp(seed, 0.8, restricted=False)
    reference = td.plan(model, period=1 + deterministic, deterministic=deterministic, effort=0.1)
    for scale, other in (
        (1, permute_model(model, seed)),
        (1e-6, transform_rewards(model, 1e-6, 1e9)),
        (1e6, transform_rewards(model, 1e6)),
    ):
        plan = td.plan(other, period=1 + deterministic, deterministic=deterministic, effort=0.1)
        assert plan.proved_best_in_class
        assert plan.deterministic_value / scale == pytest.approx(reference.deterministic_value, abs=1e-6)
        assert plan.value / scale == pytest.approx(reference.value, abs=2e-3)


@pytest.mark.parametrize("seed", range(6))
def test_controller_value_is_below_bounds(seed):
    model = make_random_pomdp(seed, 6, ends=seed % 2 == 1)
    plan = td.plan(model, nodes=3, effort=0.05)
    assert plan.value <= plan.best_known <= plan.upper_bound <= compute_fully_observed_value(model) + 1e-6


def test_tiger_needs_four_nodes():
    plan = td.plan("tiger", nodes=range(1, 7), deterministic=True, effort=0.5)
    values = [result.value for result in plan.compared]
    assert values[:2] == pytest.approx([-20, -20])
    assert values == sorted(values)
    assert plan.value == pytest.approx(19.371368, abs=1e-5)
    assert plan.policy.nodes <= 4
    assert plan.curves["nodes"].tolist() == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(("name", "min_value"), [("lamb_heavenhell.POMDP", 0.9), ("gympomdps_heavenhell_4.pomdp", 4.8)])
def test_compression_finds_long_term_memory(shared_models, name, min_value):
    assert td.plan(shared_models / name, nodes=3, effort=2).value >= min_value


def test_summary_shows_reachable_rules_and_bounds():
    text = td.plan("tiger", nodes=2, deterministic=True, effort=1).summary()
    assert "node 1, <start>" not in text
    assert "is 19.3714, so this one is 39.4 away" in text
    open_gap = td.plan(make_random_pomdp(3, states=20, actions=3, observations=4, discount=0.95), period=1, effort=0.05)
    assert f"between {open_gap.best_known:.6g} and {open_gap.upper_bound:.6g}" in open_gap.summary()


def test_estimated_model_gives_estimated_value():
    plan = td.plan(td.load("tiger").with_parts(estimated=True))
    assert plan.to_dict()["estimated"]
    assert "The estimated value is" in plan.summary()


def test_interrupt_returns_incumbent():
    def raise_interrupt(fraction):
        if fraction > 0.01:
            raise KeyboardInterrupt

    plan = td.plan("tiger", nodes=3, effort=5, progress=raise_interrupt)
    assert plan.interrupted
    assert plan.value == pytest.approx(td.evaluate("tiger", plan.policy))
