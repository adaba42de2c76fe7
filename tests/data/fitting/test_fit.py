import pickle

import numpy as np
import pytest

import tiderl as td


def sample_log(model, episodes, length=50, policy="uniform"):
    return td.rollout(td.load(model, horizon=length), policy, episodes=episodes).log


def to_columns(log):
    return {name: np.array(log[name]) for name in ("episode", "observation", "action", "reward", "next_observation")}


@pytest.fixture(scope="module")
def tiger_log():
    return to_columns(sample_log("tiger", 200))


@pytest.fixture(scope="module")
def tiger(tiger_log):
    return td.fit(tiger_log)


def test_tiger_is_recovered_and_summarized(tiger):
    assert (len(tiger.states), tiger.estimated, tiger.likelihoods.has_memory) == (2, True, True)
    assert tiger.likelihoods.fitted - tiger.likelihoods.memoryless > 0.04
    for state in tiger.hidden_states:
        side = next(iter(state.seen)).removeprefix("hear-")
        assert state.earned[f"open-{side}"] == pytest.approx(-100, abs=3)
    plan = td.plan(tiger, effort=0.1)
    assert "estimate" in plan.summary()
    assert td.evaluate("tiger", plan.policy) > 18.5


def test_fitted_model_saves_pickles_and_plots(tiger, tmp_path):
    td.save(tiger, tmp_path / "tiger.npz")
    loaded = td.load(tmp_path / "tiger.npz")
    assert loaded.estimated
    assert td.evaluate(loaded) == pytest.approx(td.evaluate(tiger))
    assert pickle.loads(pickle.dumps(tiger)).to_dict() == tiger.to_dict()
    assert [line.get_label() for line in tiger.plot().lines] == ["tried", "chosen", "without memory"]


@pytest.mark.parametrize("scale", [3e-42, 7e39])
def test_fit_is_independent_of_workers_and_reward_scale(tiger, tiger_log, scale):
    scaled = td.fit({**tiger_log, "reward": scale * tiger_log["reward"]}, workers=1)
    assert scaled.likelihoods == tiger.likelihoods
    assert scaled.rewards / scale == pytest.approx(tiger.rewards)
    values = [td.evaluate(tiger, td.plan(model, effort=0.05).policy) for model in (tiger, scaled)]
    assert values[0] == pytest.approx(values[1], rel=1e-4)


@pytest.mark.parametrize("step_count", [120, 300])
def test_conclusion_agrees_with_gain_interval(step_count):
    """On a short Markov log, the smoothing of the fitted model can give a small but consistent gain over the counts."""
    for seed in range(3):
        random = np.random.default_rng(seed)
        state = np.cumsum(random.random(step_count) < 0.9) % (2 + seed)
        model = td.fit({"state": state, "action": random.integers(2, size=step_count), "reward": 1.0 * (state == 0)})
        assert model.likelihoods.has_memory == (model.likelihoods.gain_interval[0] > 0)
        assert ("no sign of hidden state" in model.summary()) == (model.likelihoods.gain_interval[0] <= 0)


def test_noisy_costs_reveal_state(tiger_log):
    columns = dict(tiger_log)
    columns["cost"] = np.random.default_rng(0).normal(-columns.pop("reward"), 5)
    model = td.fit(columns, hidden_states=2)
    assert (model.costs, len(model.states)) == (True, 2)
    assert np.sort(model.rewards, axis=1) == pytest.approx(np.array([[-10, 1, 100]] * 2), abs=4)
    assert td.evaluate("tiger", td.plan(model, effort=0.1).policy) > 15


@pytest.mark.parametrize("states", [3, 40])
def test_markov_log_has_no_hidden_state(states):
    """With many states and few steps, hidden states predict better than counts, but only by pooling them."""
    random = np.random.default_rng(0)
    transitions = random.dirichlet(np.ones(states), (2, 2))[np.arange(states) % 2]
    model = td.Model.from_arrays(transitions, np.eye(2)[np.arange(states) % 2])
    fitted = td.fit(sample_log(model, 60), discount=0.9)
    assert not fitted.likelihoods.has_memory
    assert fitted.fully_observed
    assert td.evaluate(model, td.plan(fitted, effort=0.1).policy) == pytest.approx(10)


def test_noisy_first_observation_is_informative():
    """The state is a constant coin flip. Every observation is a noisy copy of it, and a correct guess has reward 1."""
    random = np.random.default_rng(0)
    coin = np.repeat(random.integers(2, size=1000), 6)
    guess = random.integers(2, size=6000)
    observation = coin ^ (random.random(6000) < 0.2)
    model = td.fit(
        {"episode": np.arange(6000) // 6, "state": observation, "action": guess, "reward": 1.0 * (guess == coin)}
    )
    assert len(model.hidden_states) == 2
    assert td.plan(model, horizon=1).value == pytest.approx(0.8, abs=0.03)
    assert td.plan(model, horizon=3).value == pytest.approx(0.8 + 0.95 * 0.8 + 0.95**2 * 0.896, abs=0.08)


@pytest.mark.parametrize("visible", [False, True])
def test_plan_avoids_rare_action_with_high_reward(visible):
    columns = to_columns(sample_log("maintenance", 100))
    is_outlier = np.isin(np.arange(5000), [105, 2010, 3020, 4030])
    columns["action"] = np.where(is_outlier, "gamble", columns["action"])
    columns["reward"] = np.where(is_outlier, 500.0, columns["reward"])
    model = td.fit(columns, visible=visible)
    assert "gamble" in {action for _, action in model.hardly_tried}
    visits = td.occupancy(model, td.plan(model, effort=0.1).policy)
    assert visits[:, model.actions.index("gamble")].sum() == 0


def test_visible_fit_is_empirical_model():
    rows = {"state": ["a", "a", "a", "a", "b"] * 50, "action": ["go"] * 250, "reward": [1, 2, 3, 6, 0] * 50}
    model = td.fit(rows, visible=True, discount=0.5)
    assert model.transitions.toarray() == pytest.approx(np.array([[0.75, 0.25], [1, 0]]))
    assert model.rewards.ravel() == pytest.approx([3, 0])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"visible": True, "hidden_states": 2}, "hidden_states cannot apply"),
        ({"hidden_states": 0}, "hidden_states must be"),
        ({"discount": 1.5}, "discount must be"),
        ({}, "at least 100 steps"),
    ],
)
def test_invalid_settings_are_rejected(settings, message):
    with pytest.raises(td.InputError, match=message):
        td.fit({"state": [0, 1] * 5, "action": [0] * 10, "reward": [1] * 10}, **settings)
