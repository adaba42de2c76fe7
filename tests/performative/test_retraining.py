import json
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from random_models import make_random_mdp
from small_worlds import build_crowded_world

import tiderl as td
from tiderl.core.learner import TrainingData
from tiderl.core.model import table
from tiderl.examples import grid
from tiderl.performative import theory
from tiderl.performative.advice import find_min_regularization
from tiderl.performative.round_buffer import sum_importance_weighted
from tiderl.performative.schedules import mdrr_shares, select_samples
from tiderl.performative.sensitivity import estimate_sensitivity
from tiderl.performative.solvers.ftrl import run_ftrl


def load_reference(name):
    return json.loads((Path(__file__).parents[1] / "reference" / f"{name}.json").read_text())


@pytest.fixture(scope="module")
def reference_grid():
    data = load_reference("grid-response")
    return grid(rate=data["rate"], layout=data["layout"], followers=[data["follower_layout"]])


def test_grid_response_matches_reference(reference_grid):
    data, model = load_reference("grid-response"), reference_grid.model
    policy = td.Policy.from_array(model, [*data["policy"], [0.25] * 4])
    for number in (1, 2, 3):
        model = reference_grid.step(model, policy)
        if expected := data["after_rounds"].get(str(number)):
            transitions = np.zeros((15, 4, 16))
            for state, action in np.ndindex(15, 4):
                for target, probability in expected["transitions"][state][action]:
                    transitions[state, action, target] = probability
            assert model.rewards[:15] == pytest.approx(np.array(expected["rewards"]), abs=1e-4)
            assert model.transitions.toarray().reshape(16, 4, 16)[:15] == pytest.approx(transitions, abs=1e-4)


def test_two_ftrl_steps_match_reference():
    data = load_reference("ftrl-two-steps")
    rounds = []
    for part in data["rounds"]:
        state, action, target, reward, count = np.array(part["samples"]).T
        counts = table.from_columns(64, 4 * state + action, target, target, count, reward, 0 * count)
        rounds.append(TrainingData(counts, int(count.sum()), np.array(part["behavior_occupancy"])))
    combined = sum_importance_weighted(rounds)
    result = run_ftrl(combined.table, np.array(data["start"]), 10 * combined.behavior_occupancy, 0.1, 0.9, 2)
    assert result == pytest.approx(np.array(data["occupancy"]), abs=1e-4)


def test_stable_point_matches_reference(reference_grid):
    data, point = load_reference("grid-stable-point"), td.stable_point(reference_grid, 0.1, 0)
    assert point.occupancy[:15] == pytest.approx(np.array(data["occupancy"]), abs=1e-6)
    assert point.value == pytest.approx(data["value"], abs=1e-6)
    assert reference_grid.performative_value(point.policy) == pytest.approx(data["value"], abs=1e-6)


@pytest.mark.parametrize(("method", "solver"), [("rr", None), ("drr", None), ("mdrr", None), ("rr", "rga")])
def test_known_model_reaches_stable_point(reference_grid, method, solver):
    run = td.retrain(reference_grid, method, solver=solver, episodes=None, regularization=0.1)
    assert np.linalg.norm(run.occupancy - td.stable_point(reference_grid, 0.1).occupancy) < 1e-6
    assert run.verdict.status == "converged"


@given(st.lists(st.integers(0, 7), min_size=1, max_size=4), st.sampled_from([1, 1.1, 1.8, 4]))
def test_algorithm_3_maximizes_sample_count(available, growth):
    shares = mdrr_shares(len(available), growth)

    def is_valid(selected):
        return all(sum(selected[t:]) >= sum(shares[t:]) * sum(selected) - 1e-9 for t in range(len(selected)))

    selected = select_samples(available, shares)
    assert is_valid(selected)
    assert all(0 <= some <= every for some, every in zip(selected, available, strict=True))
    assert sum(selected) == max(
        sum(option) for option in product(*(range(n + 1) for n in available)) if is_valid(option)
    )


def test_exact_shares_match_algorithm_2():
    run = td.retrain("grid", "mdrr", samples=7000, growth=2, rounds=3, exact_shares=True, exact_behavior=True)
    assert run.curves["samples"].tolist() == [3000, 9000, 21000]


@pytest.mark.parametrize("world", ["grid", "routing", "pricing"])
def test_pooling_ends_closer_than_mdrr(world):
    runs = [
        [td.retrain(world, method, rounds=1000, regularization=0.1, seed=seed) for seed in range(6)]
        for method in ("pooled", "mdrr")
    ]
    pooled, mdrr = (np.mean([run.distance_to_stable for run in part]) for part in runs)
    assert pooled < min(0.02, mdrr / 5)
    assert {run.verdict.status for run in runs[1]} == {"noise floor"}


@pytest.mark.parametrize("data", ["episodes", "samples"])
def test_error_decreases_with_sample_count(data):
    runs = [td.retrain("grid", "rr", rounds=80, regularization=0.1, **{data: size}) for size in (10**4, 10**6, 10**8)]
    few, more, most = (run.curves["distance_to_stable"][-20:].mean() for run in runs)
    assert most < more / 4 < few / 16


def test_rr_converges_only_above_threshold():
    above, below = (
        td.retrain(build_crowded_world(), "rr", episodes=None, regularization=value) for value in (0.55, 0.45)
    )
    assert (above.verdict.status, below.verdict.status) == ("converged", "oscillating")
    assert td.retrain(build_crowded_world(), "rr", regularization=0.3).verdict.status == "oscillating"
    assert (
        td.retrain(build_crowded_world(0.01), "rr", episodes=None, rounds=20, regularization=0.1).verdict.status
        == "drifting"
    )
    assert find_min_regularization(build_crowded_world(), "rr") == pytest.approx(0.5, rel=0.05)


@pytest.mark.parametrize("regularization", [0.45, 0.01, 0.001])
def test_stable_point_is_found_where_retraining_oscillates(regularization):
    lead = 0.1 / (regularization + 0.5)
    assert td.stable_point(build_crowded_world(), regularization).occupancy[0] == pytest.approx(
        [1 + lead / 2, 1 - lead / 2]
    )


def test_response_error_names_round():
    model, calls = make_random_mdp(0)[0], iter([1, 1, np.nan])
    with pytest.raises(td.InputError, match=r"round 3: .* is nan"):
        td.retrain(td.World(model, lambda m, policy: m.replace(rewards=m.rewards * next(calls))), regularization=1)
    with pytest.raises(td.InputError, match=r"round 1: .*expected a Model"):
        td.retrain(td.World(model, lambda m, policy: None))


def test_sensitivity_matches_closed_form():
    sensitivity = estimate_sensitivity(build_crowded_world(0.3))
    assert (sensitivity.rewards_to_policy, sensitivity.rewards_to_rewards) == pytest.approx((0.15, 0.7))
    assert sensitivity.transitions_to_policy == 0


def test_theorems_hold_on_analytic_world():
    world, sensitivity = build_crowded_world(0.3), estimate_sensitivity(build_crowded_world(0.3))
    assert theory.constants(1, 0.5) == pytest.approx((3**0.5 + 4 * 7**0.5, 152 * 7**0.5 + 12 * 6**0.5))
    for method in ("rr", "drr"):
        guarantee = theory.guarantee(method, sensitivity, 1, 2, 0.5, radius=1e-6)
        run = td.retrain(
            world,
            method,
            episodes=None,
            regularization=guarantee.regularization,
            delay=guarantee.delay,
            rounds=guarantee.delay * guarantee.retrainings,
        )
        assert run.distance_to_stable <= 1e-6
    assert "growth" in theory.guarantee("mdrr", sensitivity, 1, 2, 0.5, sampled=True, growth=1.1).failure
    for method in ("rr", "drr", "mdrr"):
        wide, narrow = (
            theory.guarantee(method, sensitivity, 1, 2, 0.5, sampled=True, growth=2, radius=r) for r in (1, 0.1)
        )
        assert narrow.samples > 1e4 * wide.samples
    point = td.stable_point(grid(), 0.01)
    assert 0 <= td.best_response(point.model, 0).value - point.value <= theory.regularization_gap(0.01, 0.9)
