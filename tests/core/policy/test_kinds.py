import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from random_models import build_dense_pomdp, make_random_pomdp, permute_model

import tiderl as td
from tiderl.core.model.spaces import Spaces
from tiderl.core.policy.graph import GraphPolicy
from tiderl.core.policy.memory import Memory, UnconstrainedEnvironment

TIGER = td.load("tiger")


def build_random_graph(model, nodes, seed):
    random = np.random.default_rng(seed)
    action = random.integers(len(model.actions), size=nodes)
    successors = random.integers(nodes, size=(nodes, len(model.observations)))
    return GraphPolicy.from_successors(model.spaces, action, successors), action, successors


def compute_backup_value(model, action, successors, steps, final):
    joint = build_dense_pomdp(model)[action]
    values = np.tile(final, (len(action), 1))
    for _ in range(steps):
        values = model.rewards.T[action] + model.discount * np.einsum("nyst,nyt->ns", joint, values[successors])
    return values[0] @ model.start


@given(st.integers(0, 10**6), st.booleans(), st.sampled_from([None, 1, 4]))
def test_graph_value_matches_dense_backups_in_any_name_order(seed, ends, horizon):
    model = make_random_pomdp(seed, 5, 3, 3, ends)
    policy, action, successors = build_random_graph(model, 6, seed)
    final = np.arange(5.0) * (horizon is not None)
    terminal_values = dict(zip(model.states, final, strict=True)) if horizon else None
    expected = pytest.approx(compute_backup_value(model, action, successors, horizon or 150, final))
    assert td.evaluate(model, policy, horizon, terminal_values=terminal_values) == expected
    assert td.evaluate(permute_model(model, seed), policy, horizon, terminal_values=terminal_values) == expected


def test_ten_thousand_nodes_are_evaluated_exactly():
    model = make_random_pomdp(0, 6, 3, 3, discount=0.7)
    policy, action, successors = build_random_graph(model, 10_000, 0)
    assert td.evaluate(model, policy) == pytest.approx(
        compute_backup_value(model, action, successors, 65, np.zeros(6)), abs=1e-9
    )
    assert np.vdot(td.occupancy(model, policy), model.rewards) == pytest.approx(td.evaluate(model, policy))


def test_a_graph_for_a_horizon_needs_no_edges_after_it():
    policy = GraphPolicy.from_successors(TIGER.spaces, [0, 2, 1], [[1, 2], [-1, -1], [-1, -1]])
    assert td.evaluate(TIGER, policy, 2) == pytest.approx(-1 + 0.95 * (8.5 - 15))
    with pytest.raises(td.InputError, match="no edge"):
        td.evaluate(TIGER, policy, 3)


def test_agents_share_a_policy_but_not_an_episode():
    policy = GraphPolicy.from_successors(TIGER.spaces, [0, 2, 1], [[1, 2], [0, 0], [0, 0]])
    first_agent, second_agent = policy.agent(), policy.agent()
    assert (first_agent.act(), second_agent.act()) == ("listen", "listen")
    assert (first_agent.act("hear-left"), second_agent.act("hear-right")) == ("open-right", "open-left")
    policy.act()
    assert pickle.loads(pickle.dumps(policy)).act() == "listen"
    with pytest.raises(td.InputError, match="memory"):
        policy.distribution("hear-left")


def test_agent_reports_belief_by_name():
    agent = td.Policy.from_array(TIGER, [[1, 0, 0]] * 3).agent(model=TIGER)
    agent.act()
    assert agent.belief == {"tiger-left": 0.5, "tiger-right": 0.5}
    agent.act("hear-left")
    agent.act("hear-left")
    assert agent.belief["tiger-left"] == pytest.approx(0.85**2 / (0.85**2 + 0.15**2))


def test_impossible_observation_raises_and_leaves_agent_unchanged():
    machine = td.load("maintenance")
    agent = td.Policy.from_array(machine, [[0, 0, 1]] * 3).agent(model=machine)
    agent.act()
    with pytest.raises(td.InputError, match=r'"faulty" cannot happen after the action "repair"'):
        agent.act("faulty")
    assert (agent.act("fine"), agent.belief) == ("repair", {"good": 1.0})


def test_mask_restricts_sampled_actions():
    agent = td.Policy.from_array(TIGER, [[0.98, 0.02, 0]] * 3).agent(0)
    assert agent.act(mask=[0, 1, 1]) == "open-left"
    assert agent.act("hear-left", mask=[0, 0, 1]) == "open-right"


def test_a_state_of_several_columns_is_binned_and_typed():
    states = ('["basic", "under 6"]', '["basic", "6 and over"]')
    spaces = Spaces(("0", "10"), states, True, "integer", columns=("plan", "tenure"), bins=(("tenure", (6.0,)),))
    policy = td.Policy.from_array(UnconstrainedEnvironment(spaces), [[1, 0], [0.25, 0.75]])
    assert policy.distribution(("basic", 5.9)) == {0: 1, 10: 0}
    assert policy.distribution({"tenure": 6, "plan": "basic"}) == policy.distribution(["basic", "6 and over"])
    assert policy.distribution(("basic", np.int64(6))) == {0: 0.25, 10: 0.75}
    with pytest.raises(td.InputError, match="no state"):
        policy.distribution(("gold", 1))


def test_policy_is_immutable():
    policy = td.Policy.from_choices(np.full((1, 2, 3, 3, 2), 1 / 6), Memory.latest(TIGER))
    with pytest.raises(AttributeError):
        policy.table = policy.table / 2
    for array in (policy.probabilities, policy.next_node):
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 0


@pytest.mark.parametrize(
    ("fill", "shape"), [(1.0, (1, 2, 3, 3, 2)), (np.nan, (1, 1, 3, 3, 1)), (0.25, (1, 2, 3, 2, 2))]
)
def test_choices_must_be_probabilities(fill, shape):
    with pytest.raises(td.InputError, match="the choices"):
        td.Policy.from_choices(np.full(shape, fill), Memory.latest(TIGER))
