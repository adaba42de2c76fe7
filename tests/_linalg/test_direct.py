import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tiderl as td
from tiderl._linalg import direct


@given(st.integers(0, 10**6), st.integers(1, 14), st.integers(0, 14))
def test_a_band_of_any_width_gives_the_values_and_the_optimum(seed, state_count, bandwidth):
    """The grids' kernel uses narrow bands. Called from here, the helpers run as Python."""
    random = np.random.default_rng(seed)
    is_in_band = np.abs(np.arange(state_count)[:, None] - np.arange(state_count)) <= bandwidth
    transitions = random.random((state_count, 2, state_count)) * is_in_band[:, None]
    transitions /= transitions.sum(axis=2, keepdims=True)
    rewards = random.normal(size=(state_count, 2))
    mdp = td.Model.from_arrays(transitions, rewards, discount=0.9).mdp
    policy = random.dirichlet([1, 1], state_count)
    band = direct.allocate_band(state_count, bandwidth)
    values = np.zeros(state_count)
    direct.evaluate_policy(mdp, policy, bandwidth, band, values)
    assert values == pytest.approx((policy * (rewards + 0.9 * transitions @ values)).sum(axis=1), abs=1e-12)
    assert direct.optimize_values(mdp, bandwidth, band, values)
    assert values == pytest.approx((rewards + 0.9 * transitions @ values).max(axis=1), abs=1e-11)
