from itertools import product

import numpy as np
import pytest
from matplotlib.figure import Figure
from random_models import make_random_mdp, make_random_pomdp, solve_dense_mdp
from scipy.optimize import minimize, minimize_scalar
from small_worlds import build_congested_world, build_crowded_world, build_static_world

import tiderl as td
from tiderl.performative.optimum.jacobian import FiniteDifferenceObjective, RegressionObjective
from tiderl.performative.optimum.objective import PerformativeObjective
from tiderl.performative.optimum.solver import probe_better_value


def test_optimum_matches_closed_form():
    best = td.optimum(build_crowded_world(0.3, free=(1.0, 0.4)))
    assert best.policy.probabilities[0, 0] == pytest.approx([0.65, 0.35], abs=1e-3)
    assert best.value == pytest.approx(2 * (0.65 * 0.35 + 0.35 * 0.05))
    assert best.stable_value == pytest.approx(td.stable_point(build_crowded_world(0.3, free=(1.0, 0.4))).value)
    assert best.rivals["always 0"] == pytest.approx(0, abs=1e-9)
    assert best.gain_left < 1e-4
    assert best.starts_agreed == best.starts
    assert [rule["optimum"] for rule in best.differences] == ["0 65%, 1 35%"]


@pytest.mark.parametrize(("name", "min_value"), [("pricing", 2.795), ("grid", 0.0275)])
def test_optimum_beats_stable_point_on_built_in_worlds(name, min_value):
    best = td.optimum(name)
    assert best.value == pytest.approx(td.load_world(name).performative_value(best.policy))
    assert best.value >= min_value > best.stable_value
    assert best.gain_left < 1e-3  # On the grid this needs gradients from both sides of a kink.


@pytest.mark.parametrize("costs", [False, True])
def test_optimum_matches_scipy(costs):
    world = build_congested_world(5, costs=costs)
    sign = 1 if costs else -1

    def compute_loss(probabilities):
        return sign * world.instant.performative_value(np.column_stack([probabilities, 1 - probabilities]))

    expected = min(minimize(compute_loss, np.full(3, guess), bounds=[(0, 1)] * 3).fun for guess in (0.1, 0.9))
    best = td.optimum(world)
    assert sign * best.value == pytest.approx(expected, abs=1e-5)
    assert ("Cost" in best.summary()) == costs


def test_static_world_gives_mdp_optimum():
    model, transitions, rewards, start = make_random_mdp(2, ends=True)
    assert td.optimum(build_static_world(model)).value == pytest.approx(
        start @ solve_dense_mdp(transitions, rewards, 0.9)
    )


def test_search_finds_global_optimum():
    model, _, rewards, _ = make_random_mdp(1, 4, 2)

    def compute_response(model, policy):
        return model.replace(rewards=rewards + 3 * policy.probabilities[0] ** 2)

    world = td.World(model, compute_response)
    corners = [world.performative_value(np.eye(2)[list(choice)]) for choice in product(range(2), repeat=4)]
    assert td.optimum(world).value == pytest.approx(max(corners))


def test_unavailable_action_has_probability_zero():
    model = td.Model.from_arrays(np.ones((1, 3, 1)), [[1, 0.4, 9]], discount=0.5, allowed=[[True, True, False]])
    world = td.World(model, lambda model, policy: model.replace(rewards=[1, 0.4, 9] - policy.probabilities[0]))
    assert td.optimum(world).policy.probabilities[0, 0] == pytest.approx([0.65, 0.35, 0], abs=1e-3)


def test_total_objective_includes_transient_rounds():
    def compute_total(probability):
        policy = np.array([probability, 1 - probability])
        return sum(2 * policy @ ([1, 0.4] - (1 - 0.8**t) * policy) for t in range(1, 6))

    expected = minimize_scalar(lambda probability: -compute_total(probability), bounds=(0, 1))
    best = td.optimum(build_crowded_world(0.2, free=(1.0, 0.4)), rounds=5)
    assert best.total == pytest.approx(-expected.fun)
    assert best.policy.probabilities[0, 0, 0] == pytest.approx(expected.x, abs=1e-3)
    assert best.value < 0.49


def test_path_dependent_limit_is_computed_from_start():
    model = td.Model.from_arrays(np.ones((1, 2, 1)), [[1.0, 0.0]], discount=0.5)

    def respond(model, policy):
        """Action 0 has reward 1 until its probability first exceeds 0.7, and −1 from then on."""
        is_depleted = model.rewards[0, 0] < 0 or policy.probabilities[0, 0, 0] > 0.7
        return model.replace(rewards=[[-1.0 if is_depleted else 1.0, 0.0]])

    best = td.optimum(td.World(model, respond))
    assert best.value == pytest.approx(td.World(model, respond).performative_value(best.policy))
    assert 1.35 < best.value <= 1.4 + 1e-9


def test_response_may_add_and_remove_outcomes():
    def build_model(open_probability):
        transitions = [[[1 - open_probability, open_probability], [1, 0]], [[0, 1], [0, 1]]]
        return td.Model.from_arrays(transitions, [[0, 0.1], [1, 1]], [1, 0])

    world = td.World(build_model(0), lambda model, policy: build_model(max(0.0, policy.probabilities[0, 0, 1] - 0.55)))
    expected = minimize_scalar(lambda p: -world.performative_value([[1 - p, p], [1, 0]]), bounds=(0.55, 1))
    assert td.optimum(world).value == pytest.approx(-expected.fun, abs=1e-5)


def test_period_or_memory_never_lowers_value():
    plain, periodic, windowed = (td.optimum("audience", **kind) for kind in ({}, {"period": 2}, {"memory": "window:2"}))
    assert plain.stable_value <= plain.value < windowed.value
    assert periodic.value >= td.load_world("audience").performative_value([[[1, 0]] * 3, [[0, 1]] * 3]) - 1e-9


def build_hidden_world(horizon):
    model = make_random_pomdp(4, ends=True).replace(horizon=horizon)
    rewards = model.rewards

    def respond(model, policy):
        visits = td.occupancy(model, policy)
        start = np.array([1, visits[0, 0], 1, 0])
        return model.replace(rewards=rewards - visits**2 * (np.arange(4) < 3)[:, None], start=start / start.sum())

    return td.World(model, respond)


@pytest.mark.parametrize(
    ("world", "memory", "period", "fitted"),
    [
        (build_congested_world(0), None, 1, False),
        (build_congested_world(0, states=9), None, 1, True),
        (build_hidden_world(None), "window:2", 2, False),
        (build_hidden_world(4), None, 2, False),
    ],
)
def test_gradient_matches_finite_difference(world, memory, period, fitted):
    random = np.random.default_rng(0)
    memory = td.Memory.of(world.model, memory)
    objective = PerformativeObjective(world, memory, np.ones((period, len(memory.labels), 2), bool))
    policy, other_policy = random.dirichlet([3, 3], (2, len(objective.allowed)))
    point = objective.evaluate_policy(policy)
    linearized = (
        RegressionObjective(objective, point, random) if fitted else FiniteDifferenceObjective(objective, point)
    )
    low, high = (
        world.performative_value(objective.to_policy(policy + step * (other_policy - policy))) for step in (-1e-4, 1e-4)
    )
    assert point.value == pytest.approx((low + high) / 2, abs=1e-6)
    assert np.vdot(linearized.compute_gradient(point).by_policy, other_policy - policy) == pytest.approx(
        (high - low) / 2e-4, rel=2e-3
    )
    assert linearized.unexplained < 1e-3


def test_regression_reports_unexplained_response():
    world = td.load_world("grid")
    objective = PerformativeObjective(world, td.Memory.latest(world.model), np.ones((1, 16, 4), bool))
    assert (
        RegressionObjective(
            objective, objective.evaluate_policy(np.full((16, 4), 0.25)), np.random.default_rng(0)
        ).unexplained
        > 0.02
    )


def test_call_count_is_sublinear_in_policy_size():
    best = td.optimum(td.load_world("routing", side=20), effort=0.3)
    assert best.value >= best.stable_value
    assert best.calls < 2 * 400 * 3
    assert best.unexplained < 0.01


def test_probe_finds_gain_across_kinks():
    world = td.load_world("grid8")
    assert probe_better_value(world, td.stable_point(world, 0.1).policy, calls=24) > -0.28


def test_stable_point_plot_shows_occupancy():
    stable = td.stable_point("pricing", 0.1)
    axes = stable.plot(Figure().subplots())
    assert sum(bar.get_width() for bar in axes.patches) == pytest.approx(stable.occupancy.sum())
    assert [text.get_text() for text in axes.get_legend().get_texts()] == ["0.6", "0.8", "1.0"]


def test_retrain_and_advise_report_large_gap_to_optimum():
    assert "tiderl optimum" in td.retrain("antibiotics", rounds=20).notes[0]
    assert td.retrain("routing", rounds=20).notes == []
    assert td.retrain(build_static_world(make_random_mdp(0)[0]), rounds=20, regularization=5).notes == []
    advice = td.advise(build_crowded_world(free=(1.0, 0.0)), rounds=40)
    assert "tiderl optimum" in advice.recommendation
    assert advice.stable_value < advice.better_value <= 0.25 + 1e-9
