import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from shaped_models import SHAPES

import tiderl as td
from tiderl._linalg.conjugate import run_conjugate_gradients
from tiderl._linalg.fronts import build_assembly_tree, build_dense_tree
from tiderl._linalg.graph import StateGraph
from tiderl.performative.quadratic.normal_equations import NormalEquations, SolverStrategy


def build_mdp(shape, states, seed=0):
    transitions = SHAPES[shape](np.random.default_rng(seed), states)
    return td.Model.from_arrays(transitions, np.zeros((states, 3)), discount=0.9).mdp, transitions


def build_system(random, transitions):
    """Weights, some of them 0, and Aᵀ D A."""
    states = len(transitions)
    weights = random.random((states, 4)) * (random.random((states, 4)) < 0.6) + [0.1, 0, 0, 0]
    rows = np.repeat(np.eye(states), 3, axis=0) - 0.9 * transitions.reshape(-1, states)
    return weights, rows.T @ (weights[:, :3].reshape(-1, 1) * rows) + np.diag(weights[:, 3])


@settings(max_examples=120)
@example(0, "restart", 220, "reversed")
@example(1, "restart", 200, "minimum degree")
@given(
    st.integers(0, 10**6),
    st.sampled_from(sorted(SHAPES)),
    st.integers(1, 220),
    st.sampled_from(["single", "reversed", "minimum degree", "any"]),
)
def test_factor_solves_normal_equations_in_any_order(seed, shape, states, order):
    random = np.random.default_rng(seed)
    mdp, transitions = build_mdp(shape, states, seed)
    graph = StateGraph(mdp)
    strategy = SolverStrategy(mdp)
    strategy.is_direct = True
    if order == "single":
        strategy.tree = build_dense_tree(states, 3)
        strategy.dense_rows = graph.dense_rows[:0]
    else:
        orders = {"reversed": graph.order_reversed, "minimum degree": graph.order_by_minimum_degree}
        strategy.tree = build_assembly_tree(
            graph, orders[order]() if order in orders else random.permutation(states), 10**9
        )
        strategy.dense_rows = graph.dense_rows
    system = NormalEquations(mdp, strategy)
    for _ in range(2):
        weights, matrix = build_system(random, transitions)
        for refactor in (True, False):
            rhs = random.normal(size=states)
            assert matrix @ system.solve_system(weights, rhs, refactor, 0.0) == pytest.approx(rhs, abs=1e-9)


@given(st.integers(0, 10**6), st.sampled_from(sorted(SHAPES)), st.integers(1, 150))
def test_conjugate_gradients_solve_normal_equations(seed, shape, states):
    random = np.random.default_rng(seed)
    mdp, transitions = build_mdp(shape, states, seed)
    weights, matrix = build_system(random, transitions)
    rhs = random.normal(size=states)
    solution, solved = run_conjugate_gradients(mdp, weights, rhs, 1e-12, 1000)
    assert solved
    assert matrix @ solution == pytest.approx(rhs, abs=1e-8)


@pytest.mark.parametrize("shape", ["line", "tree", "shuffled", "hub", "restart"])
def test_narrow_models_have_sparse_factor(shape):
    strategy = SolverStrategy(build_mdp(shape, 900)[0])
    assert strategy.is_direct
    assert strategy.tree.pivot_counts @ np.diff(strategy.tree.offsets) <= 24 * 900
    assert len(strategy.dense_rows) == (3 if shape == "restart" else 0)


def test_equal_dense_rows_are_merged():
    random = np.random.default_rng(0)
    transitions = SHAPES["line"](random, 400)
    transitions[0] = 1 / 400
    transitions[7, 1] = random.dirichlet(np.ones(400))
    mdp = td.Model.from_arrays(transitions, np.zeros((400, 3)), discount=0.9).mdp
    system = NormalEquations(mdp, None)
    weights, matrix = build_system(random, transitions)
    rhs = random.normal(size=400)
    assert matrix @ system.solve_system(weights, rhs, True, 0.0) == pytest.approx(rhs, abs=1e-9)
    assert len(system._factor.vectors) == 4


def test_expander_is_factorized_only_after_iterations_fail():
    mdp, transitions = build_mdp("scattered", 400)
    system = NormalEquations(mdp, None)
    random = np.random.default_rng(0)
    weights, matrix = build_system(random, transitions)
    rhs = random.normal(size=400)
    system.solve_system(weights, rhs, True, 0.1)
    assert system.strategy.tree is None
    assert matrix @ system.solve_system(weights, rhs, False, 0.0) == pytest.approx(rhs, abs=1e-9)
    assert system.strategy.is_direct


def test_strategy_is_reused_only_for_same_pattern():
    strategy = SolverStrategy(build_mdp("scattered", 100)[0])
    assert NormalEquations(build_mdp("scattered", 100)[0], strategy).strategy is strategy
    assert NormalEquations(build_mdp("scattered", 100, seed=1)[0], strategy).strategy is not strategy


def test_hub_is_eliminated_last():
    graph = StateGraph(build_mdp("hub", 300)[0])
    assert np.flatnonzero(graph.is_hub).tolist() == [150]
    assert graph.order_reversed()[-1] == graph.order_by_minimum_degree()[-1] == 150
    assert graph.estimate_separator_size() < 20
