import json
import pickle

import cvxpy as cp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from random_models import make_random_mdp, make_random_transitions
from scipy.optimize import linprog
from shaped_models import SHAPES

import tiderl as td
from tiderl.examples import routing
from tiderl.performative.quadratic import first_order, interior_point, solver
from tiderl.performative.quadratic.problem import PrimalDualPoint, build_problem, compute_duality_gap, extract_policy


def solve_with_cvxpy(transitions, rewards, start, discount, regularization, upper):
    d = cp.Variable(rewards.size, nonneg=True)
    flow_matrix = np.repeat(np.eye(len(start)), rewards.shape[1], axis=0) - discount * transitions.reshape(
        -1, len(start)
    )
    constraints = [flow_matrix.T @ d == start] + ([] if upper is None else [d <= upper.ravel()])
    problem = cp.Problem(cp.Maximize(rewards.ravel() @ d - regularization / 2 * cp.sum_squares(d)), constraints)
    problem.solve(solver="CLARABEL", tol_gap_abs=1e-11, tol_gap_rel=1e-11, tol_feas=1e-11)
    return d.value.reshape(rewards.shape)


@pytest.mark.parametrize("states", [6, 90])
@pytest.mark.parametrize("regularization", [0, 0.01, 1])
@pytest.mark.parametrize("bounded", [False, True])
@pytest.mark.parametrize("ends", [False, True])
def test_occupancy_matches_cvxpy(states, regularization, bounded, ends):
    for seed in range(3):
        model, transitions, rewards, start = make_random_mdp(seed, states, ends=ends)
        upper = 1.5 * td.occupancy(model) if bounded else None
        expected = solve_with_cvxpy(transitions, rewards, start, 0.9, regularization, upper)
        assert td.best_response(model, regularization, upper=upper).occupancy == pytest.approx(expected, abs=2e-5)


@settings(max_examples=400)
@given(
    st.integers(0, 10**6),
    st.sampled_from([1, 3, 12, 80]),
    st.sampled_from([0.1, 0.9, 0.99, 0.999]),
    st.sampled_from([0, 1e-6, 1e-3, 0.1, 10, 1e4]),
    st.sampled_from([1e-6, 1, 1e6]),
    st.booleans(),
    st.sampled_from([1, 3]),
)
def test_solution_satisfies_duality_certificate(seed, states, discount, regularization, scale, ties, successors):
    random = np.random.default_rng(seed)
    transitions, rewards = make_random_transitions(random, states, 3, successors), random.normal(size=(states, 3))
    if ties:
        rewards, transitions[:, 1] = np.sign(rewards), transitions[:, 0]
    start = np.eye(states)[0]  # with one successor, this leaves states unreachable
    result = td.best_response(td.Model.from_arrays(transitions, scale * rewards, start, discount), regularization)
    d, h, rewards = result.occupancy, result.point.values, scale * rewards
    assert d.min() >= 0
    assert np.abs(d.sum(axis=1) - start - discount * np.einsum("sa,sat->t", d, transitions)).sum() < 1e-9
    advantage = rewards + discount * transitions @ h - h[:, None]
    penalty = regularization / 2 * (d * d).sum()
    slack = advantage.max() / (1 - discount)  # shifting h by this makes it feasible for the linear program
    if regularization:
        slack = min(max(slack, 0), np.square(np.maximum(advantage, 0)).sum() / (2 * regularization))
    assert start @ h + slack - ((rewards * d).sum() - penalty) <= 1e-7 * ((np.abs(rewards) * d).sum() + penalty)


@pytest.mark.parametrize(("discount", "regularization"), [(0.9, 10), (0.99, 0.1), (0.999, 1e-3)])
def test_sparse_factor_matches_cvxpy_on_grid(discount, regularization):
    grid_model = routing(side=14).model
    transitions = grid_model.transitions.toarray().reshape(196, 4, 196)
    rewards = np.random.default_rng(0).random((196, 1)).repeat(4, axis=1) ** 9
    model = td.Model.from_arrays(transitions, rewards, discount=discount)
    expected = solve_with_cvxpy(transitions, rewards, model.start, discount, regularization, None)
    assert td.best_response(model, regularization).occupancy == pytest.approx(expected, abs=1e-4 * expected.max())


@pytest.mark.parametrize("shape", sorted(SHAPES))
@pytest.mark.parametrize("discount", [0.9, 0.999])
def test_every_shape_satisfies_kkt_conditions(shape, discount):
    random = np.random.default_rng(0)
    transitions = SHAPES[shape](random, 500)
    rewards = random.random((500, 1)) ** 50 - 0.01 * random.random((500, 3))
    result = td.best_response(td.Model.from_arrays(transitions, rewards, discount=discount), 0.1)
    d = result.occupancy
    h = result.point.values
    assert d.sum(axis=1) == pytest.approx(1 / 500 + discount * np.einsum("sa,sat->t", d, transitions), abs=1e-9)
    assert d == pytest.approx(np.maximum(rewards + discount * transitions @ h - h[:, None], 0) / 0.1, abs=1e-7)
    assert result.steps <= 40


@pytest.mark.parametrize("seed", range(20))
def test_solver_handles_ties_and_badly_scaled_bounds(seed):
    transitions = make_random_transitions(np.random.default_rng(seed), 100, 4, successors=1)
    model = td.Model.from_arrays(transitions, np.ones((100, 4)), np.eye(100)[0], 0.5)
    upper = 3 * td.occupancy(model) + 1e-12
    result = td.best_response(model, 1e-4, upper=upper)
    assert (result.occupancy <= upper + 1e-9).all()
    assert max(result.flow_residual, result.duality_gap) < 1e-9


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("bounded", [False, True])
def test_interior_point_handles_badly_scaled_flows(seed, bounded, monkeypatch):
    monkeypatch.setattr(solver, "_MAX_NEWTON_STEPS", 0)
    random = np.random.default_rng(seed)
    transitions, rewards = make_random_transitions(random, 150, 3, successors=1), 1e-6 * random.normal(size=(150, 3))
    model = td.Model.from_arrays(transitions, rewards, np.eye(150)[0], 0.1)
    result = td.best_response(model, 10, upper=3 * td.occupancy(model) if bounded else None)
    assert max(result.flow_residual, result.duality_gap) < 1e-9


@pytest.mark.parametrize("seed", range(8))
def test_solver_handles_dense_rows_with_tight_bounds(seed):
    """Here Woodbury's identity can lose too many digits, and the second attempt does without it."""
    random = np.random.default_rng(seed)
    model = td.Model.from_arrays(SHAPES["restart"](random, 200), random.normal(size=(200, 3)), np.eye(200)[0], 0.999)
    upper = 1.2 * td.occupancy(model)
    result = td.best_response(model, 1e-6, upper=upper)
    assert (result.occupancy <= upper + 1e-9).all()
    assert max(result.flow_residual, result.duality_gap) < 1e-8


@settings(max_examples=60)
@given(
    st.integers(0, 10**6),
    st.sampled_from(sorted(SHAPES)),
    st.sampled_from([0.1, 0.9, 0.999]),
    st.sampled_from([0, 1e-12]),
    st.booleans(),
    st.booleans(),
)
def test_bounds_without_regularization_match_linprog(seed, shape, discount, regularization, is_sparse, is_aggressive):
    """A flow times the regulariser is then below the rounding of an advantage, and some bounds are next to 0."""
    random = np.random.default_rng(seed)
    transitions = SHAPES[shape](random, 40)
    rewards = np.eye(40)[-1].repeat(3).reshape(40, 3) if is_sparse else random.integers(-1, 2, (40, 3))
    model = td.Model.from_arrays(transitions, rewards, np.eye(40)[0], discount)
    upper = 1.2 * td.occupancy(model)
    flow_matrix = np.repeat(np.eye(40), 3, axis=0) - discount * transitions.reshape(-1, 40)
    bounds = [(0, bound + 1e-12) for bound in upper.ravel()]
    best = -linprog(
        -rewards.ravel(), A_eq=flow_matrix.T, b_eq=model.start, bounds=bounds, options={"presolve": False}
    ).fun
    with pytest.MonkeyPatch.context() as patch:
        if not is_aggressive:
            patch.setattr(interior_point, "_MAX_AGGRESSIVE_STEPS", 1)
        result = td.best_response(model, regularization, upper=upper)
    assert result.value == pytest.approx(best, abs=1e-6 / (1 - discount))
    assert (result.occupancy <= upper + 1e-9).all()
    assert max(result.flow_residual, result.duality_gap) < 1e-8


def test_active_set_rejects_suboptimal_feasible_point():
    model = td.Model.from_arrays(np.ones((1, 3, 1)), [[1, 2, 3]], discount=0.9)
    problem = build_problem(model.mdp, model.start, 1e-16, np.full((1, 3), 6.0), 0.9)
    point = PrimalDualPoint(np.array([20.0]), np.array([[6.0, 4.0, 0.0, 0.0]]), np.array([[0.0, 1.0, 0.0, 0.0]]))
    assert solver.solve_program(problem, solver.ProgramSolution(point, None, 0)).point.flow[0] == pytest.approx(
        [0, 4, 6, 0]
    )


def test_reordered_states_are_restored(monkeypatch):
    random = np.random.default_rng(0)
    start = random.dirichlet(np.ones(200))
    model = td.Model.from_arrays(SHAPES["shuffled"](random, 200), random.normal(size=(200, 3)), start, 0.99)
    upper = 2 * td.occupancy(model)
    expected = td.best_response(model, upper=upper)
    monkeypatch.setattr(solver, "_MAX_CACHED_STATES", 0)
    result = td.best_response(model, upper=upper)
    assert result.solution.strategy is None
    assert result.occupancy == pytest.approx(expected.occupancy, abs=1e-8)
    assert td.best_response(model, upper=upper, warm_start=result).steps == 0


def test_saturated_state_limits_its_inflow():
    """State 1 has high rewards and a total bound of 2, which a flow of 2 / 0.9 from state 0 fills."""
    transitions = np.array([[[1, 0], [0, 1]], [[1, 0], [1, 0]]])
    model = td.Model.from_arrays(transitions, [[0, 0], [50, 40]], [1, 0], 0.9)
    result = td.best_response(model, upper=[[np.inf, np.inf], [1, 1]])
    assert result.occupancy == pytest.approx(np.array([[8 - 2 / 0.9, 2 / 0.9], [1, 1]]), abs=1e-9)
    assert td.best_response(model, upper=[[np.inf, np.inf], [1.01, 1]], warm_start=result).steps <= 2


def test_solver_handles_vanishing_flow_on_long_chain():
    """RiverSwim with 3,000 states, whose values span many orders of magnitude."""
    states = np.arange(3000)
    model = td.Model.from_outcomes(
        state=states[:, None, None],
        action=[[0], [1]],
        next_state=np.clip(states[:, None, None] + [[-1, -1, -1], [-1, 0, 1]], 0, 2999),
        probability=[0.05, 0.6, 0.35],
        reward=np.column_stack([0.005 * (states == 0), states == 2999])[..., None],
        states=3000,
        actions=2,
        start=states == 0,
        discount=0.99,
    )
    result = td.best_response(model)
    assert max(result.flow_residual, result.duality_gap) < 1e-12
    assert result.steps < 40


@pytest.mark.parametrize(("regularization", "ratio", "ends"), [(0.1, 1.5, False), (0, 2, False), (3, 1.2, True)])
def test_first_order_method_matches_cvxpy(regularization, ratio, ends):
    model, transitions, rewards, start = make_random_mdp(4, 60, ends=ends)
    upper = ratio * td.occupancy(model)
    point = first_order.run_pdhg(build_problem(model.mdp, model.start, regularization, upper, 0.9), None)
    expected = solve_with_cvxpy(transitions, rewards, start, 0.9, regularization, upper)
    assert point.flow[:, :-1] == pytest.approx(expected, abs=2e-5)
    assert not point.flow[:, -1].any()


@pytest.mark.parametrize(("ratio", "shortfall"), [(1.5, 0), (0.9, 0.1)])
def test_bounded_expander_is_certified_without_factorization(ratio, shortfall):
    random = np.random.default_rng(0)
    model = td.Model.from_outcomes(
        state=np.arange(2000)[:, None, None],
        action=np.arange(4)[:, None],
        next_state=random.integers(2000, size=(2000, 4, 5)),
        probability=random.dirichlet(np.ones(5), (2000, 4)),
        reward=random.random((2000, 4, 1)),
        states=2000,
        actions=4,
        discount=0.9,
    )
    upper = ratio * td.occupancy(model)
    result = td.best_response(model, 1, upper=upper)
    assert not result.solution.strategy.is_direct
    assert (result.occupancy <= upper + 1e-9).all()
    assert (result.shortfall, result.flow_residual, result.duality_gap) == pytest.approx(
        (shortfall, shortfall, 0), abs=2e-9
    )


def test_warm_start_saves_steps():
    model, _, rewards, _ = make_random_mdp(0, 60)
    shifted = model.replace(rewards=rewards * 1.001)
    cold, warm = td.best_response(shifted, 5), td.best_response(shifted, 5, warm_start=td.best_response(model, 5))
    assert warm.occupancy == pytest.approx(cold.occupancy, abs=1e-9)
    assert warm.steps < cold.steps


def test_infeasible_bounds_report_shortfall():
    result = td.best_response(make_random_mdp(0)[0], upper=0.01)
    assert result.shortfall > 0.5
    assert result.policy.probabilities.sum(axis=-1) == pytest.approx(1)


def test_negative_rounding_error_gives_valid_policy():
    shares = extract_policy(np.array([[-3e-11, 2.0], [-3e-11, 0.0]]), np.zeros((2, 2)), 0.0)
    assert shares[0].tolist() == [[0, 1], [0.5, 0.5]]


def test_state_with_zero_bounds_is_avoided():
    transitions = np.array([[[1, 0], [0, 1]], [[0, 1], [0, 1]]])
    model = td.Model.from_arrays(transitions, [[0, 1e3], [0, 0]], [1, 0], 0.9, allowed=[[True, True], [True, False]])
    result = td.best_response(model, upper=[[np.inf, np.inf], [0, 0]])
    assert result.occupancy == pytest.approx(np.array([[10, 0], [0, 0]]), abs=1e-9)
    assert result.shortfall == pytest.approx(0, abs=1e-12)


@pytest.mark.parametrize("regularization", [0, 0.1])
def test_residuals_detect_wrong_solution(regularization):
    """One state, whose ten visits are split evenly. The best split is 5.5 to 4.5, or without a regulariser 10 to 0."""
    result = td.best_response(td.Model.from_arrays(np.ones((1, 2, 1)), [[1, 0.9]], discount=0.9), regularization)
    even = PrimalDualPoint(result.point.values, np.array([[5.0, 5.0, 0.0]]), result.point.free)
    loss, size = (0.025, 9.5 + 2.5) if regularization else (0.5, 9.5)
    assert compute_duality_gap(result.problem, even) == pytest.approx(loss / size)
    doubled = result.solution._replace(point=even._replace(flow=2 * even.flow))
    assert type(result)(result.model, result.problem, doubled, regularization).flow_residual == pytest.approx(1)


def test_value_respects_horizon_and_costs():
    model = td.Model.from_arrays(np.ones((1, 2, 1)), [[1, 1.1]], discount=0.9, horizon=2, costs=True)
    result = td.best_response(model, 0.1)
    assert result.occupancy == pytest.approx(np.array([[5.5, 4.5]]))
    assert result.value == pytest.approx(1.9 * (0.55 + 0.45 * 1.1))
    assert repr(result).startswith("BestResponse(cost 1.9855,")
    assert "horizon 2" in result.summary()


def test_result_survives_json_and_pickle():
    model = make_random_mdp(0, 150)[0]
    result = td.best_response(model)
    copy = pickle.loads(pickle.dumps(result))
    assert json.loads(json.dumps(copy.to_dict())) == result.to_dict()
    assert set(result.to_dict()) == {
        "value",
        "flow_residual",
        "duality_gap",
        "shortfall",
        "steps",
        "regularization",
        "regularization_cost",
    }
    assert td.best_response(model, warm_start=copy).steps == 0
