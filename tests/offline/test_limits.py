import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linprog

import tiderl as td
from tiderl.core.policy.distributions import compute_softmax_policy, reweight_actions
from tiderl.offline.limits import ActionLimits, require_feasible_caps, solve_prices, solve_tilt, trace_budget_curve

ACTIONS = ("wait", "call", "email", "discount")


def solve_linear_program(values, action_mask, weights, caps):
    point_count, action_count = values.shape
    return linprog(
        -(weights[:, None] * values).ravel(),
        np.kron(weights, np.eye(action_count)),
        caps,
        np.kron(np.eye(point_count), np.ones(action_count)),
        np.ones(point_count),
        np.column_stack([np.zeros(values.size), action_mask.ravel()]),
    )


@given(st.integers(0, 10**6), st.sampled_from([1, 3, 40]), st.sampled_from([1e-9, 1, 1e9]))
def test_allocation_matches_linear_program(seed, point_count, unit):
    random = np.random.default_rng(seed)
    values = random.normal(size=(point_count, 4)) + np.array([0, 1, 1, 2])
    action_mask = random.random((point_count, 4)) < [1, 0.8, 0.8, 1]
    weights = random.dirichlet(np.ones(point_count))
    caps = np.array([1, *random.uniform(0.01, 0.3, 3)])
    prices = solve_prices(np.where(action_mask, values * unit, -np.inf), 1e-3 * unit, weights[None], caps)
    probabilities = compute_softmax_policy(values - prices / unit, action_mask, 1e-3)
    expected = solve_linear_program(values, action_mask, weights, caps)
    assert not probabilities[~action_mask].any()
    assert (weights @ probabilities <= caps + 1e-6).all()
    assert weights @ (probabilities * values).sum(axis=1) == pytest.approx(-expected.fun, abs=3e-3)
    assert prices / unit == pytest.approx(-expected.ineqlin.marginals, abs=0.03)


def test_caps_hold_in_every_population():
    values = np.array([[0, 2.0], [0, 1.0]])
    populations = np.array([[0.1, 0.9], [0.5, 0.5]])
    prices = solve_prices(values, 1e-3, populations, np.array([1, 0.2]))
    assert compute_softmax_policy(values - prices, True, 1e-3)[:, 1] == pytest.approx([0.4, 0], abs=1e-6)


def test_deterministic_baseline_gives_way_to_default():
    baseline = np.array([[0, 1.0, 0, 0], [1, 0, 0, 0]])
    caps = np.array([1, 0.1, 1, 1])
    arguments = (baseline, np.ones((2, 4), bool), baseline.mean(axis=0))
    probabilities = reweight_actions(*arguments, solve_tilt(*arguments, np.full((1, 2), 0.5), caps))
    assert probabilities == pytest.approx(np.array([[0.8, 0.2, 0, 0], [1, 0, 0, 0]]), abs=1e-6)
    assert not probabilities[:, 2:].any()


def test_infeasible_caps_are_named():
    action_mask = np.array([[0, 1, 1, 0], [1, 1, 1, 1]], bool)
    with pytest.raises(td.InputError, match=r'for "call", "email": 30.0% .* but 50.0%'):
        require_feasible_caps(action_mask, np.full((1, 2), 0.5), np.array([1, 0.1, 0.2, 0.01]), ACTIONS)


def test_budget_curve_takes_best_points_first():
    values = np.array([[0, -1.0], [0, 3]])
    curve = dict(trace_budget_curve(values, np.full(2, 0.5), np.zeros(2), 1, 0.5).tolist())
    assert (curve[0], curve[0.5], curve[1]) == (0, 1.5, 1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_share": {"call": 5}}, r'max_share\["call"\] must be'),
        ({"max_share": 0.05}, "mapping"),
        ({"max_share": {"cal": 0.05}}, 'max_share: .*Did you mean "call"'),
        ({"forbidden": {"call": 3}}, "True or an SQL condition"),
        ({"max_rules": 0}, "max_rules"),
    ],
)
def test_invalid_setting_is_rejected(settings, message):
    with pytest.raises(td.InputError, match=message):
        ActionLimits.from_settings(**settings).get_caps(ACTIONS)
