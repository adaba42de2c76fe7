"""Schedules, the choice of algorithms, and users' own."""

from dataclasses import dataclass

import numpy as np
import pytest
from random_models import make_random_mdp, solve_dense_mdp
from small_worlds import build_static_world

import tiderl as td
from tiderl.api.shifting import resolve_retrain_settings
from tiderl.core.learner import TrainingData
from tiderl.core.model import table
from tiderl.performative.round_buffer import RoundBuffer, combine_rounds
from tiderl.performative.schedules import DRR, MDRR, RR, Pooled


@dataclass(frozen=True)
class Window:
    delay: int = 1

    def due(self, rounds):
        return rounds % self.delay == 0

    def weights(self, rounds):
        return [1, 0, 2]


class Greedy:
    def improve(self, estimate, policy):
        q = estimate.action_values(policy)
        return q == q.max(axis=1, keepdims=True)


def build_round(reward, samples=None, behavior=None):
    """Return a round whose only pair has this `reward`."""
    counts = table.from_columns(1, [0], [0], [0], [samples or 1], [reward], [False])
    return TrainingData(counts, samples, behavior)


def collect_mean_rewards(schedule, rounds, **parts):
    """Return the mean reward in the data of each retraining, by round, if round t has reward t."""
    buffer = RoundBuffer(schedule, np.random.default_rng(0))
    return {
        t: buffer.sum_rounds().table.reward[0]
        for t in range(1, rounds + 1)
        if buffer.add_round(build_round(t, **parts))
    }


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (RR(), {1: 1, 2: 2, 3: 3, 4: 4}),
        (DRR(2), {2: 2, 4: 4}),
        (MDRR(2, 3), {2: 1.75, 4: 3.75}),
        (Pooled(2), {2: 17 / 9, 4: 354 / 100}),
        (Window(), {1: 1, 2: 2, 3: 7 / 3, 4: 10 / 3}),
    ],
)
def test_schedule_retrains_on_expected_rounds(schedule, expected):
    assert collect_mean_rewards(schedule, 4) == pytest.approx(expected)
    assert collect_mean_rewards(schedule, 4, samples=3000) == pytest.approx(expected)


def test_mdrr_discards_previous_cycle():
    assert [len(MDRR(3).weights(rounds)) for rounds in range(1, 8)] == [1, 2, 3, 1, 2, 3, 1]


def test_overlap_bounds_next_occupancy():
    world = build_static_world(td.Model.from_arrays(np.ones((1, 2, 1)), [[1, 0]], discount=0.5))
    run = td.retrain(world, "rr", rounds=1, overlap=1.2, exact_behavior=True)
    assert run.occupancy[0] == pytest.approx([1.2, 0.8])


def test_pooled_weights_match_running_sum():
    total = combine_rounds(Pooled(), [build_round(t, 10) for t in (1, 2, 3, 4)], 4, None)
    assert (total.table.reward[0], total.sample_count) == pytest.approx((3.54, 40))


def test_mdrr_applies_algorithm_3_and_equation_9():
    counts = table.from_columns(2, [0, 1], [0, 0], [0, 0], [300, 0], [0, 0], [False, False])
    early = TrainingData(counts, 300, np.array([[8.0, 2.0]]))
    late = TrainingData(counts.with_weight(np.array([0.0, 300.0])), 300, np.array([[5.0, 5.0]]))
    total = combine_rounds(MDRR(2, 3), [early, late], 2, np.random.default_rng(0))
    assert total.sample_count == 400
    assert total.table.weight == pytest.approx([100 * 10 / (400 * 8), 300 * 10 / (400 * 5)])
    assert total.behavior_occupancy.tolist() == [[5, 2]]


@pytest.mark.parametrize("growth", [1.25, 4])
def test_mdrr_subsample_is_hypergeometric(growth):
    """The last round saw only the fourth pair, so the counts of the others are those of the first round."""
    counts = table.from_columns(4, range(4), [0] * 4, [0] * 4, [10, 0, 30, 0], [0] * 4, [False] * 4)
    rounds = [TrainingData(counts, 40), TrainingData(counts.with_weight(np.array([0, 0, 0, 40.0])), 40)]
    random = np.random.default_rng(0)
    kept = np.array([combine_rounds(MDRR(2, growth), rounds, 2, random).table.weight for _ in range(2000)])
    size = 40 / growth
    assert (kept.sum(axis=1) == size + 40).all()
    assert kept.mean(axis=0) == pytest.approx([size / 4, 0, 3 * size / 4, 40], abs=0.1)
    assert kept[:, 0].var() == pytest.approx(size * 3 / 16 * (40 - size) / 39, rel=0.12)
    assert counts.weight.tolist() == [10, 0, 30, 0]


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"method": "rr", "growth": 3.0}, "growth"),
        ({"method": "rr", "delay": 2}, "delay"),
        ({"step_size": 1.0}, "step_size"),
        ({"overlap": 5}, "overlap"),
        ({"method": "rr", "episodes": 0, "overlap": 5}, "overlap"),
        ({"episodes": 0, "horizon": 9}, "horizon"),
        ({"episodes": 1000, "samples": 10}, "episodes"),
        ({"exact_behavior": True}, "exact_behavior"),
        ({"exact_shares": True}, "exact_shares"),
        ({"period": 2, "regularization": 0.1}, "regularization"),
        ({"period": 2, "horizon": 9}, "horizon"),
        ({"period": 2, "solver": "newton"}, "period"),
        ({"method": MDRR(), "delay": 2}, "delay"),
        ({"solver": Greedy(), "regularization": 1}, "regularization"),
        ({"solver": "anticipating", "exploration": 0.1}, "exploration"),
        ({"solver": "anticipating", "method": "rr"}, "method"),
        ({"method": Greedy()}, "due and weights"),
        ({"solver": Window()}, "improve"),
    ],
)
def test_inapplicable_setting_is_named_in_error(settings, named):
    with pytest.raises(td.InputError, match=named):
        td.retrain("pricing", rounds=2, **settings)


def test_instance_and_name_give_same_run():
    named = td.retrain("grid", "mdrr", delay=2, growth=2, rounds=6)
    assert td.retrain("grid", MDRR(2, 2), rounds=6).value == named.value
    assert resolve_retrain_settings("grid") == resolve_retrain_settings("grid", delay=1, episodes=1000, horizon=50)


def test_custom_policy_iteration_reaches_optimum(tmp_path):
    model, transitions, rewards, start = make_random_mdp(3)
    best = start @ solve_dense_mdp(transitions, rewards, 0.9)
    run = td.retrain(build_static_world(model), Window, solver=Greedy(), delay=2, episodes=0, rounds=20)
    assert (run.value, run.retrainings) == (pytest.approx(best), 10)
    code = "class Best:\n    def improve(self, estimate, policy):\n        q = estimate.action_values()\n"
    (tmp_path / "mine.py").write_text(f"{code}        return q == q.max(axis=1, keepdims=True)\n")
    run = td.retrain(build_static_world(model), solver=f"{tmp_path}/mine.py:Best", episodes=0, rounds=2)
    assert run.value == pytest.approx(best)


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"weights": lambda self, rounds: [0]}, "not all 0"),
        ({"weights": lambda self, rounds: [1] * (rounds if rounds == 3 else 1)}, "round 3: .* discarded"),
        ({"due": lambda self, rounds: 1 / (2 - rounds)}, "round 2: .*ZeroDivisionError"),
        ({"improve": lambda self, estimate, policy: -policy}, "at least 0"),
        ({"improve": lambda self, estimate, policy: policy[0]}, "shape"),
    ],
)
def test_custom_algorithm_failure_is_reported(methods, message):
    faulty = type("Faulty", (Window, Greedy), methods)()
    with pytest.raises(td.InputError, match=message):
        td.retrain("grid", faulty, solver=faulty, rounds=4)


def test_default_horizon_covers_effective_horizon():
    cells = np.arange(61)[:, None]
    corridor = td.Model.from_outcomes(
        state=cells,
        action=np.arange(2),
        next_state=np.minimum(cells + 1, 60),
        probability=1.0,
        reward=(cells == 60) * np.arange(2),
        states=61,
        actions=2,
        start=np.eye(61)[0],
        discount=0.99,
    )
    run = td.retrain(build_static_world(corridor), rounds=10, regularization=0.001)
    assert run.policy.probabilities[0, 60, 1] > 0.9
