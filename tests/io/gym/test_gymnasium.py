import dataclasses
import pickle

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.envs.toy_text import FrozenLakeEnv
from gymnasium.utils.env_checker import check_env

import tiderl as td
from tiderl._base.errors import InputError
from tiderl.core.exact.evaluation import evaluate_policy
from tiderl.core.exact.rules import to_policy
from tiderl.core.policy.policy import Policy
from tiderl.io.gym.environment import to_gymnasium
from tiderl.io.gym.live import LiveEnvironment
from tiderl.io.gym.loading import from_gymnasium
from tiderl.io.policies.formats import load_policy, save_policy
from tiderl.planning.mdp.optimum import compute_fully_observed_value


class EchoEnv(gym.Env):
    """Shows the last action."""

    def __init__(self, space):
        self.observation_space = self.action_space = space

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        return action, 1.0, False, False, {}


class OverriddenStepEnv(FrozenLakeEnv):
    def step(self, action):
        return super().step(0)


def make_uniform_policy(subject):
    return to_policy(subject, "uniform")


@pytest.mark.parametrize(
    ("name", "value"), [("FrozenLake-v1", 0.542026), ("CliffWalking-v1", -12.247898), ("Taxi-v4", 6.327464)]
)
def test_optimal_values_match_known_ones(name, value):
    model = from_gymnasium(name)
    assert model.fully_observed
    assert compute_fully_observed_value(model.replace(horizon=None)) == pytest.approx(value, abs=1e-6)


def test_a_policy_that_never_ends_asks_for_a_horizon():
    taxi = from_gymnasium("Taxi-v4", discount=1).replace(horizon=None)
    with pytest.raises(InputError, match="horizon"):
        evaluate_policy(taxi, np.eye(6)[np.zeros(500, int)])


@pytest.mark.parametrize(
    "make",
    [
        lambda: gym.wrappers.TransformReward(gym.make("FrozenLake-v1"), lambda reward: -reward),
        lambda: gym.wrappers.TimeLimit(gym.wrappers.StickyAction(gym.make("FrozenLake-v1"), 0.5), 9),
        lambda: gym.make("Taxi-v4", fickle_passenger=True),
        OverriddenStepEnv,
    ],
)
def test_a_table_that_may_be_wrong_is_not_used(make):
    assert isinstance(from_gymnasium(make()), LiveEnvironment)


def test_live_values_agree_with_the_table():
    model = from_gymnasium(FrozenLakeEnv(desc=["SF", "HG"]), 0.9)
    live = from_gymnasium(gym.Wrapper(FrozenLakeEnv(desc=["SF", "HG"])), 0.9)
    _, low, high = live.estimate_value(make_uniform_policy(live), np.random.default_rng(0))
    assert low - 0.005 < evaluate_policy(model) < high + 0.005 < low + 0.03


def test_truncation_is_not_an_end():
    live = from_gymnasium(gym.wrappers.TimeLimit(EchoEnv(spaces.Discrete(2)), 2))
    with live.open_session(np.random.default_rng(0)) as session:
        session.reset()
        assert [session.step(1), session.step(0)] == [(1, 1.0, False, False, None), (0, 1.0, False, True, None)]


def test_blackjack_is_learned_live(tmp_path):
    result = td.pasql(gym.make("Blackjack-v1"), steps=15_000)
    save_policy(result.policy, tmp_path / "p.json")
    env = gym.make("Blackjack-v1")
    env.reset(seed=1)

    def compute_mean_return(agent):
        total = 0
        agent.reset(seed=0)
        for _ in range(1500):
            observation, terminated = env.reset()[0], False
            agent.reset()
            while not terminated:
                observation, reward, terminated, _, _ = env.step(agent.act(observation))
            total += reward
        return total / 1500

    assert (
        compute_mean_return(load_policy(tmp_path / "p.json"))
        > compute_mean_return(make_uniform_policy(from_gymnasium(env))) + 0.15
    )


@pytest.mark.parametrize(
    ("space", "count"),
    [
        (spaces.Discrete(5, start=-2), 5),
        (spaces.MultiDiscrete([101, 101], dtype=np.int8), 101**2),
        (spaces.MultiDiscrete([[2, 1], [3, 2]], start=[[-1, 4], [0, 0]]), 12),
        (spaces.Tuple([spaces.Discrete(2, start=1), spaces.MultiBinary(2)]), 8),
        (spaces.Tuple([spaces.Discrete(2), spaces.Tuple([spaces.MultiDiscrete([2, 3], dtype=np.int8)])]), 12),
    ],
    ids=str,
)
def test_every_value_round_trips(space, count):
    live = from_gymnasium(EchoEnv(space))
    assert len(live.spaces.observations) == count
    assert all(space.contains(value) for value in live.interface.actions)
    assert [live.interface.encode_observation(live.spaces.get_action_value(i)) for i in range(count)] == list(
        range(count)
    )
    assert space.contains(live.spaces.get_action_value(count - 1))


def test_both_learners_run_live_and_repeat_themselves():
    env = gym.Wrapper(FrozenLakeEnv(desc=["SF", "HG"], is_slippery=False))
    live = from_gymnasium(env, 0.9)
    first, second = (td.pasql(live, steps=2000, seeds=2) for _ in range(2))
    assert first.q.tolist() == second.q.tolist()
    assert [first.value, td.learn(live, steps=20_000).value] == pytest.approx([0.9, 0.9], abs=0.02)


def test_hidden_components_are_ignored(tmp_path):
    live = from_gymnasium("Blackjack-v1", hide=[1])
    assert len(live.spaces.observations) == 64
    hits_below_17 = [[0, 1] if total < 17 else [1, 0] for total in range(32) for _ in range(2)]
    save_policy(Policy.from_array(live, hits_below_17), tmp_path / "p.json")
    agent = load_policy(tmp_path / "p.json")
    assert [agent.act((12, 10, False)), agent.act((20, 3, 1))] == [1, 0]
    rows = from_gymnasium("FrozenLake-v1", observe=lambda cell: cell // 4)
    assert (rows.observations, rows.fully_observed) == (("0", "1", "2", "3"), False)
    assert evaluate_policy(rows) == pytest.approx(evaluate_policy(from_gymnasium("FrozenLake-v1")))


@pytest.mark.parametrize(
    ("subject", "options", "message"),
    [
        ("FrozenLak-v1", {}, "FrozenLake"),
        ("CartPole-v1", {}, "holds a Box.*Pass observe"),
        ("CartPole-v1", {"observe": lambda x: x[0]}, "a new value at nearly every step"),
        ("CartPole-v1", {"observe": lambda x: x[9]}, "observe failed"),
        ("FrozenLake-v1", {"observations": [0]}, "does not apply"),
        ("FrozenLake-v1", {"slippery": False}, "slippery"),
        (FrozenLakeEnv(), {"is_slippery": False}, 'no parameter "is_slippery"'),
        ("Blackjack-v1", {"hide": [3]}, "positions 0 to 2"),
        ("Taxi-v4", {"hide": [0]}, "no positions"),
        (EchoEnv(spaces.MultiDiscrete([1000] * 9)), {}, "above the limit"),
        (gym.make_vec("FrozenLake-v1", 2), {}, "vector"),
    ],
)
def test_errors_name_the_cause(subject, options, message):
    with pytest.raises(InputError, match=message):
        from_gymnasium(subject, **options)


def make_coin_model(**options):
    return td.Model.from_arrays(
        np.full((2, 2, 2), 0.5), [[1, 2], [0, 0] if "terminal" in options else [3, 4]], **options
    )


@pytest.mark.parametrize(
    "model",
    [
        make_coin_model(),
        make_coin_model(emissions=[[0.5, 0.5], [0, 1]]),
        make_coin_model(allowed=[[0, 1], [1, 0]], costs=True),
        make_coin_model(terminal=[0, 1]),
    ],
)
def test_a_model_is_an_environment(model):
    env = to_gymnasium(model)
    check_env(env, skip_render_check=True)
    observation, info = env.reset(seed=0)
    assert env.observation_names[observation] == (info["state"] if model.fully_observed else "<start>")
    action = info["action_mask"].argmax()
    assert env.step(action)[1] == model.signed(model.rewards[int(info["state"]), action])


def test_a_world_shifts_when_a_policy_is_deployed():
    env = to_gymnasium(
        td.World(make_coin_model(), lambda model, policy: model.replace(rewards=-policy.probabilities[0]))
    )
    check_env(env, skip_render_check=True)
    env.deploy([[0.25, 0.75]] * 2)
    env.reset(seed=0)
    assert env.step(1)[1] == -0.75


def test_a_time_limit_is_the_horizon():
    assert evaluate_policy(td.load("gym:Taxi-v4")) == pytest.approx(-336.8, abs=0.1)
    assert evaluate_policy(td.load("gym:Taxi-v4", horizon="none")) == pytest.approx(-384.8, abs=0.1)
    assert compute_fully_observed_value(td.load("gym:FrozenLake-v1")) == pytest.approx(0.522281, abs=1e-6)
    assert td.load(gym.wrappers.TimeLimit(gym.make("FrozenLake-v1"), 7)).horizon == 7


@pytest.mark.parametrize(("horizon", "steps"), [(None, 3), (2, 2), (5, 5), ("none", np.inf)])
def test_a_horizon_overrides_a_live_time_limit_and_restores_it(horizon, steps):
    env = gym.wrappers.TimeLimit(EchoEnv(spaces.Discrete(2)), 3)
    live = td.load(env, 0.5, horizon=horizon)
    assert live.estimate_value(make_uniform_policy(live), np.random.default_rng(0)).mean == pytest.approx(
        2 - 2 * 0.5**steps, abs=1e-5
    )
    env.reset()
    assert [env.step(0)[3] for _ in range(3)] == [False, False, True]


def test_keywords_go_to_gymnasium():
    lake = td.load("gym:FrozenLake-v1", 0.9, is_slippery=False, max_episode_steps=6)
    assert compute_fully_observed_value(lake) == pytest.approx(0.9**5)
    assert compute_fully_observed_value(lake.replace(horizon=5)) == 0


def test_any_observation_space_works_through_observe():
    pole = td.load("gym:CartPole-v1", observe=lambda x: (int(x[2] > 0), int(x[3] > 0)))
    assert pole.spaces.observations == ("[0, 0]", "[0, 1]", "[1, 0]", "[1, 1]", "<other>")
    balancing_policy = Policy.from_array(pole, [[1, 0], [0, 1], [1, 0], [0, 1], [1, 0]])
    assert balancing_policy.act((0, 1)) == 1
    with pole.open_session(np.random.default_rng(0)) as session:
        session.reset()
        assert [session.step(1)[0] for _ in range(5)][-1] == 0  # pushed right, it falls to the left


class RunLengthEnv(gym.Env):
    """Counts the 1s in a row, which a random walk seldom takes far."""

    observation_space = spaces.Dict({"run": spaces.Box(0, np.inf, ())})
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.run = 0
        return {"run": 0}, {}

    def step(self, action):
        self.run = (self.run + 1) * action
        return {"run": self.run}, 0.0, False, False, {}


def test_an_unlisted_value_of_observe_becomes_other():
    def get_last_observation(live):
        with live.open_session(np.random.default_rng(0)) as session:
            session.reset()
            return live.spaces.observations[[session.step(1)[0] for _ in range(50)][-1]]

    def classify_run(observation):
        return "long" if observation["run"] >= 50 else "short"

    with pytest.warns(UserWarning, match='"long"'):
        assert get_last_observation(td.load(RunLengthEnv(), observe=classify_run)) == "<other>"
    assert get_last_observation(td.load(RunLengthEnv(), observe=classify_run, observations=["short", "long"])) == "long"


class MaskedEnv(gym.Env):
    """One door is open, and the mask says which. The observation does not."""

    observation_space = spaces.Discrete(1)

    def __init__(self, space):
        self.action_space = space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.open = int(self.np_random.integers(2))
        mask = np.eye(2, dtype=np.int8)[self.open]
        return 0, {"action_mask": mask if self.action_space.shape == () else (np.ones(3, np.int8), mask)}

    def step(self, action):
        assert np.ravel(action)[-1] == self.open, "a masked action was taken"
        return 0, 1.0, False, False, self.reset()[1]


@pytest.mark.parametrize("space", [spaces.Discrete(2), spaces.MultiDiscrete([3, 2])], ids=str)
def test_an_action_mask_is_obeyed(space, monkeypatch):
    monkeypatch.setattr("tiderl.io.gym.live._ESTIMATE_STEPS", 100)
    assert td.pasql(td.load(MaskedEnv(space), 0.5), steps=500).value == pytest.approx(2, abs=1e-5)


def make_ring_model(states, actions, hidden, action_type):
    """A ring on which one action pays in each state, so that any mix-up of names loses."""
    permutation = np.eye(3)[[1, 2, 0]]
    emissions = np.eye(3) if hidden else None
    names = {"states": states, "actions": actions, "observations": states if hidden else None}
    model = td.Model.from_arrays(
        np.stack([permutation] * 3, axis=1), permutation, [1, 0, 0], emissions=emissions, horizon=6, **names
    )
    model = model.with_parts(spaces=dataclasses.replace(model.spaces, action_type=action_type))
    return model, Policy.from_array(model, [permutation[0], *permutation] if hidden else permutation)


@pytest.mark.parametrize("hidden", [False, True])
@pytest.mark.parametrize("states", [[2, 0, 1], [1, 2, 3], ["x", "y", "z"]], ids=str)
@pytest.mark.parametrize(
    ("actions", "action_type"),
    [([2, 0, 1], "name"), ([2, 0, 1], "integer"), ([1, 2, 7], "integer"), (["[0, 1]", "[1, 0]", "[1, 1]"], "tuple")],
    ids=str,
)
def test_a_policy_acts_by_name_in_the_environment_of_its_own_model(states, actions, hidden, action_type):
    model, policy = make_ring_model(states, actions, hidden, action_type)
    env = pickle.loads(pickle.dumps(to_gymnasium(model)))
    agent = policy.agent(0)
    observation, _ = env.reset(seed=0)
    for step in range(6):
        observation, reward, _, truncated, info = env.step(agent.act(pickle.loads(pickle.dumps(observation))))
        assert (reward, truncated, env.observation_names[observation]) == (1, step == 5, info["observation"])
    live = td.load(env, model.discount)
    assert (live.spaces, live.horizon) == (model.spaces, 6)
    with live.open_session(np.random.default_rng(0)) as session:
        session.reset()
        assert [session.step(action)[:2] for action in (1, 2, 0)] == [(1, 1), (2, 1), (0, 1)]


def test_environments_pickle():
    live = pickle.loads(pickle.dumps(td.load("gym:Blackjack-v1", hide=[1])))
    with live.open_session(np.random.default_rng(0)) as session:
        assert session.reset()[0] < len(live.spaces.observations) == 64


def test_a_live_rollout_logs_the_episodes():
    env = gym.Wrapper(gym.make("FrozenLake-v1", desc=["SFG"], is_slippery=False, max_episode_steps=3))
    live = td.load(env, 0.5)
    right, stuck = (td.rollout(live, np.eye(4)[[move] * 3], episodes=2) for move in (2, 0))
    assert (list(right.returns), list(stuck.returns)) == ([0.5, 0.5], [0, 0])
    assert right.log["terminated"].to_list() == [False, True] * 2
    assert stuck.log["truncated"].to_list() == [False, False, True] * 2
