"""`plan` and `evaluate` under each criterion, with constraints, and the values that a plan carries."""

import json
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from operations_models import Stock, make_inspection, make_inventory, make_queue
from random_models import make_random_mdp, solve_dense_mdp

import tiderl as td
from tiderl.planning.constraints import Constraint


@pytest.fixture(scope="module")
def inventory():
    return make_inventory()


def test_lost_sales_inventory_has_its_published_average_cost(inventory):
    plan = td.plan(inventory, criterion="average")
    assert (plan.value, plan.upper_bound) == pytest.approx((4.395295, 4.395295))
    assert td.evaluate(inventory, plan.policy, criterion="average") == pytest.approx(plan.value)
    assert plan.state_averages == pytest.approx(plan.value)
    assert plan.action_values.min(axis=1) == pytest.approx(plan.state_values, abs=1e-4)
    assert plan.policy.act(Stock(12, 6)) == 0
    assert "exact average cost is 4.3953 per step" in plan.summary()


@pytest.mark.parametrize(("limit", "expected"), [(1, 2.295522), (1.5, 2.534327), (2, 2.673125), (30, 2.981939)])
def test_queue_admission_has_its_known_constrained_optimum(limit, expected):
    queue = make_queue()
    plan = td.plan(queue, criterion="average", constraints=[("state", limit)])
    relaxed = td.plan(queue, criterion="average", constraints=[("state", limit + 1e-3)])
    assert plan.value == pytest.approx(expected)
    assert plan.shadow_prices == pytest.approx([(relaxed.value - plan.value) / 1e-3], abs=1e-3)
    check = td.evaluate(queue, plan.policy, criterion="average", constraints=[("state", limit), ("state", 0.9)])
    assert [check.value, check.constraints[0].value] == pytest.approx([plan.value, *plan.constraint_values])
    frequencies = td.occupancy(queue, plan.policy, criterion="average").sum(axis=1)
    assert frequencies @ np.arange(21) == pytest.approx(plan.constraint_values[0])
    assert [constraint.is_satisfied for constraint in check.constraints] == [True, False]
    assert json.loads(json.dumps(plan.to_dict(), allow_nan=False))["constraints"][0]["limit"] == limit


def test_every_form_of_costs_gives_the_same_constraint():
    queue, lengths = make_queue(discount=0.9), np.arange(21.0)
    forms = ["state", lengths, lengths[:, None], np.tile(lengths[:, None], 3), lambda length, _: length]
    values = [td.plan(queue, constraints=[(costs, 5)]).value for costs in forms]
    assert values == pytest.approx([values[0]] * 5)
    assert values[0] < td.plan(queue).value
    assert td.occupancy(queue, td.plan(queue, constraints=[("all", 2)]).policy)[:, 2].sum() == pytest.approx(2)


@given(st.integers(0, 10**6), st.booleans())
def test_state_and_action_values_match_dense_algebra_in_unreachable_states(seed, costs):
    _, transitions, rewards, _ = make_random_mdp(seed)
    transitions[:, :, 1] += transitions[:, :, 7]
    transitions[:, :, 7] = 0
    sign = -1 if costs else 1
    allowed = np.arange(24).reshape(8, 3) != 4
    plan = td.plan(td.Model.from_arrays(transitions, sign * rewards, np.eye(8)[0], allowed=allowed, costs=costs))
    rewards = np.where(allowed, rewards, -np.inf)
    values = solve_dense_mdp(transitions, rewards, 0.9)
    assert sign * plan.state_values == pytest.approx(values, abs=1e-4)
    assert sign * plan.action_values == pytest.approx(rewards + 0.9 * transitions @ values, abs=1e-4)


def test_the_value_table_has_the_labels(inventory):
    plan = pickle.loads(pickle.dumps(td.plan(inventory, discount=0.9)))
    table, index = plan.tabulate_values(), inventory.find_state((15, 2))
    assert table.columns[:6] == ["on_hand", "in_transit", "action", "value", "q_0", "q_1"]
    assert table.row(index)[:7] == (15, 2, "0", plan.state_values[index], *plan.action_values[index, :2], None)


@pytest.mark.parametrize("unit", [1e-9, 1e9])
@pytest.mark.parametrize(
    "options",
    [{"discount": 0.9}, {"horizon": 9}, {"criterion": "average", "constraints": [("state", 1.5)]}],
    ids=["discounted", "horizon", "constrained average"],
)
def test_scaling_the_rewards_scales_the_values_and_keeps_the_policy(unit, options):
    expected, scaled = (td.plan(make_queue(scale), **options) for scale in (1, unit))
    assert scaled.value / unit == pytest.approx(expected.value)
    assert scaled.shadow_prices / unit == pytest.approx(expected.shadow_prices)
    # In the full queue all actions are equal.
    assert scaled.policy.probabilities[:, :4] == pytest.approx(expected.policy.probabilities[:, :4], abs=1e-5)


def test_a_controller_has_its_exact_average():
    # Opening a door after a lead of two growls is a gambler's ruin: it is right with probability p² / (p² + q²).
    p, q = 0.85, 0.15
    listens, is_right = 2 / (p**2 + q**2), p**2 / (p**2 + q**2)
    expected = (110 * is_right - 100 - listens) / (listens + 1)
    assert td.evaluate("tiger", td.plan("tiger").policy, criterion="average") == pytest.approx(expected)
    plan = td.plan("tiger", criterion="average", effort=0.1)
    assert (plan.value, plan.upper_bound) == pytest.approx((expected, 10), rel=1e-5)


def test_a_rule_list_has_its_exact_value(inventory):
    thresholds = td.plan(make_queue(), criterion="average", max_rules=3)
    assert thresholds.value == pytest.approx(2.981939)
    plan = td.plan(inventory, criterion="average", max_rules=4)
    assert len(plan.policy.rules) <= 4
    assert plan.best_known == pytest.approx(4.395295)
    assert plan.best_known < td.evaluate(inventory, plan.policy, criterion="average") == pytest.approx(plan.value)
    assert plan.value < 1.1 * plan.best_known


def test_rules_reach_a_goal_although_waiting_is_free():
    def list_outcomes(cell, move):
        target = tuple(np.clip(np.add(cell, move), 0, 4).tolist())
        yield 1, target, target == (4, 4), target == (4, 4)

    grid = td.Model.from_function(list_outcomes, (0, 0), [(-1, 0), (0, -1), (1, 0), (0, 1)])
    assert td.plan(grid, max_rules=2).value == pytest.approx(1)


def test_a_rule_that_names_an_unavailable_action_is_reported():
    model = td.Model.from_function(lambda state, _: [(1, 1 - state, 1)], 0, lambda state: [state], 0.5)
    assert "In 1 reachable state the rules name an unavailable action" in td.plan(model, max_rules=1).summary()
    assert "unavailable" not in td.plan(model, max_rules=2).summary()


def test_an_action_that_lowers_the_average_has_no_finite_value():
    model = td.Model.from_arrays([[[1, 0], [0, 1]], [[0, 1], [0, 1]]], [[1, 100], [0, 0]], [1, 0])
    assert td.plan(model, criterion="average").action_values[0, 1] == -np.inf
    assert td.plan(model, criterion="average", max_rules=1).value == pytest.approx(1)


@pytest.mark.parametrize(("value", "is_satisfied"), [(1e-17, True), (1e-9, False)])
@pytest.mark.parametrize("unit", [1e-12, 1e12])
def test_a_limit_of_zero_allows_only_rounding(value, is_satisfied, unit):
    assert Constraint("c", np.array([[0, unit]]), 0).build_result(value * unit).is_satisfied == is_satisfied


def test_a_model_of_one_state_has_rules_values_and_a_report(tmp_path):
    plan = td.plan(td.Model.from_arrays([[[1], [1]]], [[1, 2]], discount=0.5), max_rules=2)
    assert plan.tabulate_values().rows() == [(0, "1", *map(pytest.approx, (4, 3, 4)))]
    plan.report(tmp_path / "plan.html")
    assert "otherwise" in (tmp_path / "plan.html").read_text()


def test_max_rules_bounds_the_size_of_a_controller():
    plan = td.plan("tiger", max_rules=8, effort=0.5)
    assert (plan.policy.period, plan.policy.nodes, plan.value) == (1, 4, pytest.approx(19.371368))


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (make_queue, {}, 'criterion="average"'),
        (make_queue, {"criterion": "avg"}, "there is no criterion"),
        (make_queue, {"criterion": "average", "discount": 0.9}, "discount=0.9 cannot apply"),
        (make_queue, {"criterion": "average", "horizon": 5}, "the horizon is 5"),
        (make_queue, {"criterion": "discounted"}, "needs a discount below 1"),
        (make_queue, {"constraints": ("state", 1)}, r"list of pairs \(costs, limit\)"),
        (make_queue, {"constraints": [([1, 2], 1)]}, r"constraints\[0\] must have shape \(21, 3\)"),
        (make_queue, {"constraints": [("state", np.nan)]}, r"limit of constraints\[0\]"),
        (make_queue, {"constraints": [("premum", 1)]}, 'Did you mean "premium"'),
        (make_queue, {"constraints": [(lambda length, _: 1 / length, 1)]}, "failed on state 0, action 'none'"),
        (make_queue, {"constraints": [(np.full(21, np.inf), 1)]}, 'action "none" from state "0" is inf'),
        (make_queue, {"criterion": "average", "constraints": [("state", -1)]}, "constraint"),
        (make_queue, {"horizon": 5, "constraints": [("state", 1)], "max_rules": 2}, "cannot be combined"),
        (make_inspection, {"constraints": [("inspect", 2)]}, "need a visible state"),
        (make_inspection, {"period": range(1, 10**12)}, "above the limit of 10,000"),
        (make_inspection, {"max_rules": 2}, "each of the 4 observations"),
    ],
)
def test_bad_arguments_are_named(model, options, message):
    with pytest.raises(td.InputError, match=message):
        td.plan(model(), **options)


def test_a_hidden_state_has_no_state_values():
    with pytest.raises(td.InputError, match="hides its state"):
        _ = td.plan("tiger", horizon=1).state_values
