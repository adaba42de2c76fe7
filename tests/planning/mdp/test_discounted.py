import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from random_models import make_random_transitions, solve_dense_mdp
from shaped_models import SHAPES, add_traps

import tiderl as td
from tiderl._linalg import policy_iteration
from tiderl.planning.mdp.discounted import solve_discounted

seeds = st.integers(0, 10**6)
shapes = st.sampled_from(sorted(SHAPES))
sizes = st.sampled_from([4, 30, 41, 120])
discounts = st.sampled_from([0.5, 0.9, 0.999])


def solve_arrays(transitions, rewards, discount):
    return solve_discounted(td.Model.from_arrays(transitions, rewards, discount=discount).mdp)


@given(seeds, shapes, sizes, discounts, st.sampled_from([1e-9, 1, 1e9]))
def test_optimum_is_invariant_to_permutation_and_scale(seed, shape, state_count, discount, scale):
    random = np.random.default_rng(seed)
    transitions = SHAPES[shape](random, state_count)
    rewards = random.normal(size=(state_count, 3))
    order = random.permutation(state_count)
    values = solve_arrays(transitions[order][:, ::-1][..., order], scale * rewards[order, ::-1], discount)
    expected = solve_dense_mdp(transitions, rewards, discount)[order]
    assert values / scale == pytest.approx(expected, abs=1e-10 / (1 - discount) ** 2)


@given(seeds, shapes, sizes, discounts, st.sampled_from([1e12, 1e30, 1e90]), st.sampled_from([1e-6, 1]))
def test_penalties_that_can_be_avoided_change_no_value(seed, shape, state_count, discount, penalty, scale):
    random = np.random.default_rng(seed)
    transitions = SHAPES[shape](random, state_count)
    rewards = random.normal(size=(state_count, 3))
    values = solve_arrays(*add_traps(random, transitions, scale * rewards, penalty), discount)
    expected = solve_dense_mdp(transitions, rewards, discount)
    assert values[:state_count] / scale == pytest.approx(expected, abs=1e-9 / (1 - discount) ** 2)
    assert (values[state_count:] <= -penalty / 2).all()


@pytest.mark.parametrize("state_count", [20, 300])
def test_tied_actions_do_not_prevent_convergence(state_count):
    transitions = make_random_transitions(np.random.default_rng(0), state_count, 5)
    assert solve_arrays(transitions, np.full((state_count, 5), 0.1), 0.99) == pytest.approx(10, rel=1e-10)


def test_shuffled_line_is_reordered(monkeypatch):
    monkeypatch.setattr(policy_iteration, "_ITERATIONS_BEFORE_REORDERING", 1)
    order = np.random.default_rng(0).permutation(400)
    transitions = np.zeros((400, 2, 400))
    transitions[order, 0, order] = 1
    transitions[order, 1, np.append(order[1:], order[-1])] = 1
    rewards = np.zeros((400, 2))
    rewards[order[-1]] = 1
    assert solve_arrays(transitions, rewards, 0.999)[order] == pytest.approx(
        1000 * 0.999 ** np.arange(400)[::-1], rel=1e-9
    )
