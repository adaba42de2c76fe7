from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from random_models import make_random_mdp, make_random_transitions

import tiderl as td
from tiderl.core.exact.evaluation import find_reachable_rules
from tiderl.core.exact.product import Product
from tiderl.core.policy.memory import Memory

SWAP = np.stack([[[0, 1.0], [1, 0]]] * 3, axis=1)


@given(st.integers(0, 10**6), st.sampled_from([0.9, 1]), st.integers(1, 6), st.booleans())
def test_a_horizon_matches_backward_induction(seed, discount, horizon, ends):
    model, transitions, rewards, start = make_random_mdp(seed, discount=discount, ends=ends)
    policy = np.random.default_rng(seed).dirichlet(np.ones(3), (2, 8))
    values = final = np.linspace(-3, 5, 8)
    for step in reversed(range(horizon)):
        values = (policy[step % 2] * (rewards + discount * transitions @ values)).sum(axis=1)
    limited = model.replace(horizon=horizon)
    assert td.evaluate(limited, policy, terminal_values=final) == pytest.approx(start @ values)
    assert np.vdot(td.occupancy(limited, policy), rewards) == pytest.approx(td.evaluate(model, policy, horizon))


def test_the_horizon_is_kept_overridden_and_lifted():
    model = td.Model.from_arrays([[[1]]], [[1]], discount=0.5, horizon=2)
    assert [td.evaluate(model, horizon=horizon) for horizon in (None, 1, "none")] == [1.5, 1, 2]
    assert td.evaluate(model.replace(discount=1, horizon=10**7)) == 10**7
    with pytest.raises(td.InputError, match="terminal_values"):
        td.evaluate(model, horizon="none", terminal_values=[1])


def test_an_action_past_the_horizon_need_not_be_available():
    model = td.Model.from_arrays(SWAP, np.ones((2, 3)), [1, 0], emissions=[0, 0], allowed=[[1, 1, 0], [1, 0, 1]])
    assert td.evaluate(model, [[0, 1, 0]], horizon=1) == 1
    with pytest.raises(td.InputError, match='not allowed in state "1"'):
        td.evaluate(model, [[0, 1, 0]], horizon=2)


def test_availability_is_per_phase():
    model = td.Model.from_arrays(SWAP, np.ones((2, 3)), [1, 0], emissions=[0, 0], allowed=[[1, 1, 0], [1, 0, 1]])
    product_model = Product.from_model(model, Memory.latest(model))
    assert product_model.compute_action_mask(2).tolist() == [[[True, True, False]], [[True, False, True]]]
    assert product_model.allowed.tolist() == [[True, False, False]]


@given(st.integers(0, 10**6), st.integers(1, 2))
def test_nothing_within_the_mask_takes_an_unavailable_action(seed, period):
    random = np.random.default_rng(seed)
    allowed = (random.random((5, 3)) < 0.6) | np.eye(3, dtype=bool)[random.integers(3, size=5)]
    transitions = make_random_transitions(random, 5, 3, 1)
    model = td.Model.from_arrays(transitions, np.ones((5, 3)), np.eye(5)[0], emissions=[0, 0, 1, 1, 2], allowed=allowed)
    try:
        policy = Product.from_model(model, Memory.latest(model)).build_uniform_policy(period)
    except td.InputError as error:
        assert "has no action that is allowed" in str(error)
    else:
        assert td.evaluate(model, policy) == pytest.approx(10)


def test_a_rule_may_be_a_function_or_a_mapping():
    tiger = td.load("tiger")

    def select_action(step, heard):
        if step % 2 == 0:
            return "listen"
        return {"hear-left": "open-right", "hear-right": "open-left"}[heard]

    assert td.evaluate(tiger, select_action) == pytest.approx((-1 + 0.95 * (8.5 - 15)) / (1 - 0.95**2))
    uniform = dict.fromkeys(tiger.actions, 1 / 3)
    assert td.evaluate(tiger, lambda heard: uniform) == pytest.approx(td.evaluate(tiger))
    assert td.evaluate(tiger, dict.fromkeys([None, *tiger.observations], "listen")) == pytest.approx(-20)
    with pytest.raises(td.InputError, match=r"rule failed on None: there is no action \"lisen\""):
        td.evaluate(tiger, lambda heard: "lisen")


@pytest.mark.parametrize(("first", "second"), list(product(range(3), repeat=2))[::4])
def test_numbered_observations_reach_a_rule_as_numbers(first, second):
    model = make_random_mdp(0)[0]
    table = np.eye(3)[[first] * 4 + [second] * 4]
    assert td.evaluate(model, lambda state: first if state < 4 else second) == td.evaluate(model, table)


def test_only_rules_that_apply_are_printed():
    machine = td.load("maintenance")
    policy = td.Policy.from_array(machine, [[0, 0, 1]] * 3)
    assert "faulty" in str(policy)
    assert "faulty" not in policy.text(find_reachable_rules(machine, policy))


def test_phases_that_do_the_same_are_printed_together():
    model = td.Model.from_arrays([[[1], [1]]], [[0, 1]], states=["pump"], actions=["run", "retire"])
    policy = td.Policy.from_array(model, [[[1, 0]]] * 27 + [[[0.25, 0.75]]] + [[[0, 1]]] * 2)
    assert str(policy).splitlines()[1].split(None, 1)[1] == "run (0–26); run 25%, retire 75% (27); retire (28–29)"


def test_a_rule_may_be_pasqls_behavior():
    def select_action(step, heard):
        return {"listen": 0.5, "open-left": 0.5} if step % 2 else {"listen": 0.2, "open-right": 0.8}

    table = [[[0.2, 0, 0.8]] * 3, [[0.5, 0.5, 0]] * 3]
    assert td.pasql_limit("tiger", 2, behavior=select_action).q == pytest.approx(
        td.pasql_limit("tiger", 2, behavior=table).q
    )


def test_a_whole_result_is_not_taken_for_its_policy():
    with pytest.raises(td.InputError, match=r"Pass its \.policy"):
        td.evaluate("tiger", td.pasql_limit("tiger"))


def test_a_rule_receives_tuple_states():
    states = [(0, 0), (0, 1), (3, 4)]
    model = td.Model.from_arrays(np.eye(3)[:, None], np.ones((3, 1)), states=states, actions=["wait"])
    received_states = set()

    def select_action(state):
        received_states.add(state)
        return "wait"

    td.evaluate(model, select_action)
    assert received_states == set(states)
    assert td.evaluate(model, horizon=1, terminal_values={(3, 4): 30}) == pytest.approx(1 + 0.9 * 10)
