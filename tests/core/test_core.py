import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from random_models import make_random_mdp, make_random_pomdp, solve_dense_mdp
from scipy import sparse

import tiderl as td
from tiderl.core.chains import cyclic_limit
from tiderl.core.exact.product import Product
from tiderl.planning.mdp.optimum import compute_fully_observed_value
from tiderl.simulation.episodes import EpisodeSampler
from tiderl.simulation.interleaved_sampler import InterleavedSampler, SamplingTable

P = np.full((2, 2, 2), 0.5)
seeds = st.integers(0, 10**6)


@given(seeds, st.sampled_from([2, 9, 70, 200]), st.sampled_from([0, 0.5, 0.9, 0.999]), st.booleans())
def test_values_match_dense_algebra(seed, states, discount, ends):
    model, transitions, rewards, start = make_random_mdp(seed, states, 3, discount, ends)
    visits = np.linalg.solve(np.eye(states) - discount * transitions.mean(axis=1).T, start)
    assert td.evaluate(model) == pytest.approx(visits @ rewards.mean(axis=1), abs=1e-7)
    assert td.occupancy(model).sum(axis=1) == pytest.approx(visits, abs=1e-7)
    assert compute_fully_observed_value(model) == pytest.approx(
        start @ solve_dense_mdp(transitions, rewards, discount), abs=1e-6
    )


@pytest.mark.parametrize("discount", [0.9, 0.999])
@pytest.mark.parametrize("reward_state", [0, 150, 399])
def test_the_optimum_of_a_long_chain_matches_dense_algebra(discount, reward_state):
    line, transitions = np.arange(400), np.zeros((400, 2, 400))
    for offset, probabilities in ((-1, [0.8, 0.1]), (0, [0.1, 0.1]), (1, [0.1, 0.8])):
        transitions[line, :, np.clip(line + offset, 0, 399)] += probabilities
    rewards = -0.01 * np.random.default_rng(0).random((400, 2)) + (line == reward_state)[:, None]
    expected = solve_dense_mdp(transitions, rewards, discount).mean()
    assert compute_fully_observed_value(td.Model.from_arrays(transitions, rewards, None, discount)) == pytest.approx(
        expected
    )


@pytest.mark.parametrize("ends", [False, True])
@pytest.mark.parametrize("size", [999, 400_001])
def test_simulated_steps_with_restarts_follow_the_occupancy(ends, size):
    model, rng = make_random_mdp(0, ends=ends)[0], np.random.default_rng(0)
    probabilities = rng.dirichlet(np.ones(3), (1, 8))
    simulator = InterleavedSampler(
        SamplingTable.from_product(Product.from_model(model, td.Memory.latest(model))), 1 - model.discount, rng
    )
    simulator.set_policy(probabilities)
    counts = sum(np.bincount(simulator.sample_steps(size).entry, minlength=24) for _ in range(400_001 // size))
    expected = td.occupancy(model, probabilities).ravel()
    assert counts / counts.sum() == pytest.approx(expected / expected.sum(), abs=3e-3)


def test_a_long_shuffled_cycle_has_its_closed_form():
    size, discount = 3000, 0.999
    order = np.random.default_rng(0).permutation(size)
    transitions = sparse.csr_array((np.ones(size), (order, np.roll(order, -1))))
    first = np.arange(size) == order[0]
    model = td.Model.from_arrays(transitions, first[:, None], first, discount)
    assert td.evaluate(model) == pytest.approx(1 / (1 - discount**size), abs=1e-9)


@pytest.mark.parametrize(("reward", "value"), [(0, 0), (1, 10)])
def test_constant_rewards(reward, value):
    model = td.Model.from_arrays(P, np.full((2, 2), reward))
    assert (td.evaluate(model), td.best_response(model).value) == pytest.approx((value, value))


def test_dense_and_sparse_agree_and_sparse_stays_sparse():
    model, transitions, rewards, start = make_random_mdp(1)
    same = td.Model.from_arrays(sparse.csr_matrix(transitions.reshape(-1, 8)), rewards, start)
    assert td.evaluate(same) == td.evaluate(model)
    assert td.evaluate(td.Model.from_arrays(sparse.eye_array(300_000), np.ones((300_000, 1)))) == pytest.approx(10)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"transitions": P * [[[1], [1]], [[0.9], [1]]]}, 'action "0" from state "1" sum to 0.9, not 1'),
        ({"transitions": 0 * P}, "sum to 0, not 1"),
        ({"transitions": P * np.nan}, "not a probability"),
        ({"transitions": P[0]}, "must have shape"),
        ({"rewards": np.zeros(3)}, "rewards must have shape"),
        ({"rewards": [[0, np.nan], [0, 0]]}, 'reward of action "1" from state "0" is nan'),
        ({"start": [0, 0]}, "start sums to 0"),
        ({"discount": 1.5}, "discount must be"),
        ({"allowed": [[1, 1], [0, 0]]}, 'state "1" has no allowed action'),
        ({"states": ["a", "a"]}, 'two states are called "a"'),
    ],
)
def test_bad_arrays_are_named(change, message):
    with pytest.raises(td.InputError, match=message):
        td.Model.from_arrays(**{"transitions": P, "rewards": np.zeros((2, 2))} | change)


def test_mixing_is_linear_and_does_not_grow():
    one, other = make_random_mdp(1)[0], make_random_mdp(2)[0]
    mixed = one.mix(other, 0.3)
    assert mixed.transitions.toarray() == pytest.approx((0.7 * one.transitions + 0.3 * other.transitions).toarray())
    assert mixed.rewards == pytest.approx(0.7 * one.rewards + 0.3 * other.rewards)
    assert len(mixed.mix(other, 0.3).mix(one, 0.5).table.target) == len(mixed.table.target)


def test_replace_keeps_what_states_emit():
    model = make_random_pomdp(3, states=3)
    same = model.replace(transitions=model.transitions, rewards=model.rewards + 1)
    policy = np.random.default_rng(0).dirichlet([1, 1], (2, 3))
    assert td.evaluate(same, policy) == pytest.approx(td.evaluate(model, policy) + 5)


@pytest.mark.parametrize("episodes", [1001, 10**7])
def test_sampled_episodes_estimate_the_occupancy(episodes):
    model = make_random_mdp(4, ends=True)[0]
    policy = np.random.default_rng(0).dirichlet(np.ones(3), 8)
    sampler = EpisodeSampler(np.random.default_rng(0))
    visits = np.mean([sampler.sample_counts(model, policy, episodes, 150)[1] for _ in range(100)], axis=0)
    assert visits == pytest.approx(td.occupancy(model, policy), abs=0.5 / episodes**0.5)


@pytest.mark.parametrize("memory", [None, "window:2", "window:2+actions", lambda z, a, y: ((z or 0) + int(y)) % 3])
@pytest.mark.parametrize("ends", [False, True])
def test_exact_values_agree_with_running_the_agent(memory, ends):
    model, rng = make_random_pomdp(5, ends=ends, discount=0.6), np.random.default_rng(0)
    memory = td.Memory.of(model, memory)
    joint = rng.dirichlet(np.full(4, 0.2), (2, 2, len(memory.labels))).reshape(2, 2, -1, 2, 2)
    policy, table, returns = td.Policy.from_choices(joint, memory), model.table, []
    assert policy.choices == pytest.approx(joint)
    policy.reset(seed=1)
    for state in rng.choice(4, 4000, p=model.start):
        policy.reset()
        observation, total, continues = None, 0.0, True
        while continues:
            row = state * 2 + policy.act(observation)
            first = table.offsets[row]
            k = first + table.weight[first : table.offsets[row + 1]].cumsum().searchsorted(rng.random())
            state, observation, total = table.target[k], int(table.observation[k]), total + table.reward[k]
            continues = not table.ends[k] and rng.random() < 0.6
        returns.append(total)
    assert td.evaluate(model, policy) == pytest.approx(np.mean(returns), abs=4 * np.std(returns) / 4000**0.5)


def test_discount_one_needs_an_end_or_a_horizon():
    model = td.Model.from_arrays(P, np.ones((2, 2)), discount=1)
    with pytest.raises(td.InputError, match="horizon"):
        td.evaluate(model)
    assert td.evaluate(model, horizon=7) == pytest.approx(7)


def test_a_huge_memory_is_refused_with_its_size():
    with pytest.raises(td.InputError, match=r"1,073,741,824 agent states.*shorter memory"):
        td.pasql("tiger", memory="window:30")


def test_cyclic_limit_is_the_limit_of_the_products():
    matrices = np.random.default_rng(0).dirichlet(np.ones(4), (3, 4))
    distribution = np.linalg.matrix_power(matrices[0] @ matrices[1] @ matrices[2], 200)[0]
    assert cyclic_limit(matrices) == pytest.approx(
        np.array([distribution, distribution @ matrices[0], distribution @ matrices[0] @ matrices[1]])
    )
    with pytest.raises(td.InputError, match="2 separate classes"):
        cyclic_limit([np.eye(2)])


def test_every_export_is_documented():
    assert all(getattr(td, name).__doc__ for name in td.__all__)
