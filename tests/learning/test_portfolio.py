"""`learn` without a policy class."""

import pickle

import gymnasium
import numpy as np
import pytest
from random_models import make_random_pomdp
from tiny_pomdps import transform_rewards

import tiderl as td
from tiderl._base.progress import ignore_progress
from tiderl.core.model.criterion import Criterion
from tiderl.learning.candidates import CandidatePolicy, compute_episode_returns, rank_candidates
from tiderl.learning.gradient import SampledGradientRun, StepCounter, run_annealed_restarts
from tiderl.learning.model_based import create_belief_planner
from tiderl.learning.portfolio import list_default_classes, run_portfolio
from tiderl.periodic.task import TabularTask, create_task_interface
from tiderl.simulation.controller_trace import TruncationRule
from tiderl.simulation.trace import Trace


class TMazeEnv(gymnasium.Env):
    """The first cell shows which way to turn at the end of a corridor whose cells have the same observation."""

    observation_space = gymnasium.spaces.Discrete(4)
    action_space = gymnasium.spaces.Discrete(4)

    def __init__(self, length):
        self.length = length
        self.steps = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.goal = int(self.np_random.integers(2))
        self.position = 0
        return self.goal, {}

    def step(self, action):
        self.steps += 1
        if self.position > self.length and action < 2:
            return 3, 4.0 if action == self.goal else -0.1, True, False, {}
        self.position = min(max(self.position + (0, 0, 1, -1)[action], 0), self.length + 1)
        return self.goal if self.position == 0 else 2 + (self.position > self.length), 0.0, False, False, {}


class MaskedDoorsEnv(gymnasium.Env):
    """One of the first two doors is open, and the observation says which. The third is always open, and costs more."""

    observation_space = gymnasium.spaces.Discrete(2)
    action_space = gymnasium.spaces.Discrete(3)

    def sample_state(self):
        self.open = int(self.np_random.integers(2))
        return self.open, {"action_mask": np.array([1 - self.open, self.open, 1], np.int8)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.sample_state()

    def step(self, action):
        assert action in (self.open, 2), "a masked action was taken"
        observation, info = self.sample_state()
        return observation, -2.0 if action == 2 else -1.0, False, False, info


@pytest.fixture(scope="module")
def tiger():
    return td.learn("tiger", steps=30_000)


def test_tiger_is_solved_within_step_budget(tiger):
    assert 19 < tiger.value <= tiger.upper_bound < 19.5
    assert 29_900 < tiger.steps == tiger.curves["steps"][-1] <= 30_000
    assert any(candidate.name.startswith("gradient") for candidate in tiger.candidates)


def test_policy_acts_without_model_and_saves(tiger, tmp_path):
    assert tiger.policy.model is None
    td.save(tiger.policy, tmp_path / "tiger.json")
    agent = td.load_policy(tmp_path / "tiger.json").agent()
    assert [agent.act(), agent.act("hear-left"), agent.act("hear-left")] == ["listen", "listen", "open-right"]
    assert pickle.loads(pickle.dumps(tiger)).summary() == tiger.summary()
    assert tiger.plot().lines[1].get_ydata()[0] == tiger.value


def test_learner_uses_only_sampled_traces():
    original = create_task_interface(td.load("tiger"), np.random.default_rng(0))
    sizes = []

    def sample_negated_trace(controller, truncation, size):
        sizes.append(size)
        sample = original.sample_trace(controller, truncation, size)
        return sample._replace(trace=sample.trace._replace(reward=-sample.trace.reward))

    task = original._replace(sample_trace=sample_negated_trace)
    result = run_portfolio(
        task, 10_000, list_default_classes(task, 10_000), create_belief_planner(0.05, 0), 0, ignore_progress
    )
    assert sum(sizes) == result.curve[-1][0]
    assert td.evaluate("tiger", result.candidates[0].policy) < -850  # It maximised the negated rewards.


def test_live_t_maze_is_solved():
    result = td.learn(TMazeEnv(8), discount=0.9, steps=25_000)
    assert result.value == pytest.approx(4 * 0.9**9)


def test_discount_1_requires_termination_or_horizon():
    assert td.learn(TMazeEnv(2), discount=1, steps=10_000).value == pytest.approx(4)
    short = td.load("tiger", 1, horizon=4)
    assert td.learn(short, steps=20_000).value == pytest.approx(td.plan(short).value, abs=0.2)
    with pytest.raises(td.InputError, match="discount 1"):
        td.learn("tiger", discount=1)


def test_nodes_restricts_policy_class():
    result = td.learn("tiger", nodes=4, steps=20_000)
    assert result.policy.nodes <= 4
    assert result.value > 19


def test_costs_with_dominated_penalty_are_learnt():
    tiger = td.load("tiger")
    transitions = tiger.transitions.toarray().reshape(2, 3, 2)[:, [0, 1, 2, 0]]
    emissions = np.array([[[0.85, 0.15], [0.15, 0.85]], *[np.full((2, 2), 0.5)] * 3])
    costs = np.c_[-tiger.rewards, [1e12, 1e12]]
    result = td.learn(
        td.Model.from_arrays(transitions, costs, discount=0.95, emissions=emissions, costs=True), steps=30_000
    )
    assert -19.5 < result.upper_bound <= result.value < -19
    assert "exact cost" in result.summary()


@pytest.mark.parametrize(
    ("verb", "settings"),
    [(td.learn, {}), (td.learn, {"period": 2}), (td.pasql, {}), (td.pasql, {"behavior": [[1, 0, 0]] * 2})],
)
def test_live_action_mask_is_respected(verb, settings):
    result = verb(MaskedDoorsEnv(), steps=2000, discount=0.2, **settings)
    assert result.value == pytest.approx(-1.25, abs=0.1)
    assert not result.policy.probabilities[:, [0, 1], [1, 0]].any()
    if verb is td.pasql:  # An action that is always masked, whose Q stays 0, must not enter the maximum
        assert result.q[0, 0, 0] == pytest.approx(-1.25, abs=0.1)


def test_returns_include_absorbing_rewards():
    trace = Trace(*np.array([[0, 1, 0, 0], [0, 1, 0, 0], [0] * 4, [1, 2, 3, 9], [1, 1, 3, 0]]))
    truncation = TruncationRule(100, 0.0, np.array([False, True, False]))
    assert compute_episode_returns(trace, Criterion(0.5), truncation) == pytest.approx([1 + 2, 3])
    assert compute_episode_returns(trace, Criterion(1, 4), truncation) == pytest.approx([1 + 3 * 2, 3])


def test_ranking_overrides_order_only_when_significant():
    noise = np.tile([-1.0, 1.0], 50)
    candidates = [CandidatePolicy(str(shift), None, noise + shift) for shift in (0, 0.1, 1)]
    assert [candidate.name for candidate in rank_candidates(candidates)] == ["1", "0", "0.1"]


def test_retraining_learns_memory():
    world = td.World(td.load("tiger"), lambda model, policy: model)
    run = td.retrain(world, solver="learn", rounds=3, episodes=500, exploration=0)
    assert run.curves["value"][0] < -600
    assert run.value + run.curves["suboptimality"][-1] == pytest.approx(19.371, abs=1e-3)
    assert run.value > 19
    with pytest.raises(td.InputError, match="period"):
        td.retrain(world, solver="learn", period=2)


def test_heaven_hell_is_solved(shared_models):
    result = td.learn(shared_models / "lamb_heavenhell.POMDP", steps=60_000)
    assert result.value == pytest.approx(result.upper_bound, rel=0.01)


def test_default_budget_stops_early_and_explicit_budget_does_not():
    result = td.learn("tiger")
    assert result.steps < 400_000
    assert result.value == pytest.approx(19.3714, abs=2e-3)
    assert td.learn("tiger", steps=30_000).steps == pytest.approx(30_000, abs=10)


def test_large_chain_is_simulated(monkeypatch):
    monkeypatch.setattr("tiderl.periodic.value_report._MAX_EXACT_CHAIN_SIZE", 0)
    result = td.learn("tiger", steps=10_000)
    low, high = result.interval
    assert high - low < 5
    assert result.value == pytest.approx(td.evaluate("tiger", result.policy), abs=high - low)
    assert "simulated" in result.summary()


@pytest.mark.parametrize("settings", [{"steps": 5000}, {"period": 2, "steps": 50_000}], ids=str)
@pytest.mark.parametrize(("seed", "scale"), [(0, 3e-42), (1, 7e39)])
def test_scaling_rewards_scales_value_and_keeps_policy(settings, seed, scale):
    model = make_random_pomdp(seed, discount=0.8)
    reference = td.learn(model, **settings)
    scaled = td.learn(transform_rewards(model, scale), **settings)
    assert (scaled.value / scale, td.evaluate(model, scaled.policy)) == pytest.approx((reference.value,) * 2, rel=1e-4)
    assert scaled.upper_bound / scale == pytest.approx(reference.upper_bound, rel=1e-3)


def test_annealed_restarts_learn_optimal_table_within_budget():
    model = td.load("maintenance")
    random = np.random.default_rng(0)
    task = TabularTask(model, td.Memory.latest(model), 2)
    counter = StepCounter(400_000, ignore_progress)
    sampler = task.create_sampler(1 - model.discount, random)
    mask = task.action_mask
    runs = [
        SampledGradientRun(sampler, counter, random.normal(size=mask.shape), mask, model.discount) for _ in range(2)
    ]
    table = run_annealed_restarts(runs, 360_000).select_rounding(counter.remaining)
    assert counter.used <= counter.budget
    assert td.evaluate(model, table) == pytest.approx(td.plan(model, 2, effort=0.2).value, rel=0.03)
