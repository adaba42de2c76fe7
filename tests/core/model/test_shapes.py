import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from random_models import make_random_mdp, make_random_pomdp, permute_model, solve_dense_mdp
from scipy.sparse import csr_array

import tiderl as td
from tiderl.planning.mdp.optimum import compute_fully_observed_value

RNG = np.random.default_rng(0)
P = RNG.dirichlet(np.ones(3), (3, 2))
R = RNG.random((3, 2, 3))
MEAN = (P * R).sum(axis=2)
EPISODIC = {"transitions": np.tile([0, 0.5, 0.5], (3, 2, 1)), "start": [1, 0, 0], "terminal": [0, 0, 1]}


def split_by_action(array):
    return [csr_array(array[:, action]) for action in range(array.shape[1])]


@pytest.mark.parametrize("transitions", [P, P.transpose(1, 0, 2), split_by_action(P), csr_array(P.reshape(6, 3))])
@pytest.mark.parametrize(
    "rewards",
    [
        MEAN,
        MEAN.T,
        MEAN.ravel(),
        csr_array(MEAN),
        R,
        R.transpose(1, 0, 2),
        split_by_action(R),
        csr_array(R.reshape(6, 3)),
    ],
)
def test_every_clear_layout_gives_the_same_model(transitions, rewards):
    model = td.Model.from_arrays(transitions, rewards)
    assert model.transitions.toarray() == pytest.approx(P.reshape(6, 3))
    assert model.rewards == pytest.approx(MEAN)


def test_a_list_of_sparse_matrices_sets_the_axis_order_of_cubic_rewards():
    transitions = RNG.dirichlet(np.ones(2), (2, 2))
    rewards = RNG.random((2, 2, 2))
    model = td.Model.from_arrays(split_by_action(transitions), rewards.transpose(1, 0, 2))
    assert model.rewards == pytest.approx((transitions * rewards).sum(axis=2))


def test_an_unclear_layout_is_told_how_to_transpose():
    with pytest.raises(td.InputError, match="transpose"):
        td.Model.from_arrays(P.transpose(0, 2, 1), MEAN)


def test_rewards_for_each_state():
    assert td.Model.from_arrays(P, [1, 2, 3]).rewards == pytest.approx(np.array([[1, 1], [2, 2], [3, 3]]))


@pytest.mark.parametrize(("mark", "costs"), [(-np.inf, False), (np.inf, True)])
@pytest.mark.parametrize("row", [P[0, 1], [0, 0, 0]], ids=["with transitions", "without"])
def test_infinity_marks_an_unavailable_action(mark, costs, row):
    rewards = MEAN.copy()
    rewards[0, 1] = mark
    transitions = P.copy()
    transitions[0, 1] = row
    expected = [[True, False], [True, True], [True, True]]
    assert td.Model.from_arrays(transitions, rewards, costs=costs).allowed.tolist() == expected
    assert td.Model.from_arrays(P, MEAN, costs=costs).replace(rewards=rewards).allowed.tolist() == expected
    with pytest.raises(td.InputError, match="finite"):
        td.Model.from_arrays(P, -rewards, costs=costs)


@pytest.mark.parametrize("costs", [False, True])
def test_entering_a_terminal_state_adds_its_discounted_reward(costs):
    def compute_exact_value(discount):
        middle = (-2 + discount * 5) / (1 - discount / 2)
        return -1 + discount * (middle + 10) / 2

    model = td.Model.from_arrays(rewards=[-1, -2, 10], costs=costs, **EPISODIC)
    assert td.evaluate(model) == pytest.approx(compute_exact_value(0.9))
    assert td.evaluate(td.load(model, 0.5)) == pytest.approx(compute_exact_value(0.5))
    assert td.evaluate(model.replace(transitions=EPISODIC["transitions"], discount=0.5)) == pytest.approx(
        compute_exact_value(0.5)
    )
    assert td.evaluate(model.replace(start=[0, 0, 1])) == pytest.approx(10)
    unrewarded = td.Model.from_arrays(rewards=np.zeros((3, 2)), costs=costs, **EPISODIC)
    assert td.evaluate(unrewarded.replace(rewards=[-1, -2, 10])) == pytest.approx(compute_exact_value(0.9))
    assert td.evaluate(unrewarded.mix(model, 0.5).replace(discount=0.5)) == pytest.approx(compute_exact_value(0.5) / 2)


@pytest.mark.parametrize("shape", [lambda r: r, csr_array, lambda r: np.repeat(r[..., None], 3, axis=2)])
def test_a_terminal_states_reward_is_rejected(shape):
    rewards = shape(np.array([[-1.0, -1], [-1, -1], [10, 10]]))
    with pytest.raises(td.InputError, match='terminal state "2"'):
        td.Model.from_arrays(rewards=rewards, **EPISODIC)
    with pytest.raises(td.InputError, match='terminal state "2"'):
        td.Model.from_arrays(rewards=np.zeros((3, 2)), **EPISODIC).replace(rewards=rewards)


@pytest.mark.parametrize(
    "fill_value", [-0.04, [[-1], [-3]], [0, 0, 5]], ids=["step cost", "by action", "by next state"]
)
def test_a_fill_value_in_a_terminal_state_is_accepted(fill_value):
    rewards = np.broadcast_to(fill_value, (3, 2, 3))
    zeroed = td.Model.from_arrays(rewards=rewards * np.array([1, 1, 0])[:, None, None], **EPISODIC)
    assert td.evaluate(td.Model.from_arrays(rewards=rewards, **EPISODIC)) == td.evaluate(zeroed)


def test_a_model_is_frozen_and_pickles():
    model = td.load("tiger", horizon=5)
    with pytest.raises(AttributeError):
        model.discount = 0.5
    with pytest.raises(ValueError, match="read-only"):
        model.start[0] = 1
    assert td.evaluate(pickle.loads(pickle.dumps(model))) == td.evaluate(model)


@given(st.integers(0, 10**6), st.booleans())
def test_models_are_mixed_by_name(seed, hidden):
    first, second = (make_random_pomdp(s, 5, 3, 3) if hidden else make_random_mdp(s)[0] for s in (seed, seed + 1))
    expected = first.mix(second, 0.3)
    actual = first.mix(permute_model(second, seed), 0.3)
    assert actual.rewards == pytest.approx(expected.rewards)
    assert actual.start == pytest.approx(expected.start)
    policy = np.random.default_rng(seed).dirichlet(np.ones(3), 4 if hidden else 8)
    assert td.evaluate(actual, policy) == pytest.approx(td.evaluate(expected, policy))


def test_other_names_are_refused_but_bare_numbers_are_not():
    named = td.Model.from_arrays(P, MEAN, actions=["go", "stay"])
    assert named.mix(td.Model.from_arrays(P, 3 * MEAN), 0.5).rewards == pytest.approx(2 * MEAN)
    with pytest.raises(td.InputError, match=r'"wait" took the place of "stay"'):
        named.mix(td.Model.from_arrays(P, MEAN, actions=["go", "wait"]), 0.5)


@given(st.integers(0, 10**6), st.sampled_from([1e-9, 1, 1e9]), st.sampled_from([None, 7, 2000]))
def test_a_dominated_action_and_the_unit_change_no_optimum(seed, unit, horizon):
    _, transitions, rewards, start = make_random_mdp(seed)
    with_dominated_action = np.concatenate([transitions, transitions[:, :1]], axis=1)
    model = td.Model.from_arrays(
        with_dominated_action, unit * np.c_[rewards, np.full(8, -1e15)], start, horizon=horizon
    )
    values = solve_dense_mdp(transitions, rewards, 0.9)
    if horizon == 7:
        values = np.zeros(8)
        for _ in range(horizon):
            values = (rewards + 0.9 * transitions @ values).max(axis=1)
    assert compute_fully_observed_value(model) / unit == pytest.approx(start @ values, abs=1e-9)
