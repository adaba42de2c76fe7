"""With default settings, scaling the rewards scales the values and leaves the policy unchanged."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from random_models import make_random_mdp
from small_worlds import build_congested_world, build_crowded_world, build_roads

import tiderl as td

seeds = st.integers(0, 1000)
scales = st.sampled_from([1e-9, 0.01, 300, 1e9])


def assert_is_scaled(actual, expected, scale, *names, tolerance=1e-6):
    assert actual.policy.probabilities == pytest.approx(expected.policy.probabilities, abs=tolerance)
    for name in names:
        assert getattr(actual, name) / scale == pytest.approx(getattr(expected, name), abs=tolerance), name


def scale_world(world, scale):
    def scale_model(model, factor):
        return model.with_table(model.table._replace(reward=factor * model.table.reward))

    def compute_response(model, policy):
        return scale_model(world.respond(scale_model(model, 1 / scale), policy), scale)

    return td.World(scale_model(world.model, scale), compute_response)


@given(seeds, scales, st.booleans())
def test_best_response_scales(seed, scale, is_bounded):
    model, _, rewards, _ = make_random_mdp(seed, 8)
    upper = 2 * td.occupancy(model) if is_bounded else None
    actual, expected = (td.best_response(model.replace(rewards=unit * rewards), upper=upper) for unit in (scale, 1))
    assert_is_scaled(actual, expected, scale, "value", "regularization", "regularization_cost")


@settings(max_examples=5)
@given(seeds, scales)
def test_stable_point_scales(seed, scale):
    assert_is_scaled(
        td.stable_point(build_congested_world(seed, scale)),
        td.stable_point(build_congested_world(seed)),
        scale,
        "value",
    )


@settings(max_examples=2)
@given(seeds, scales)
def test_optimum_scales(seed, scale):
    actual, expected = (td.optimum(build_congested_world(seed, unit), effort=0.1) for unit in (scale, 1))
    assert_is_scaled(actual, expected, scale, "value", "stable_value", tolerance=2e-3)


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"method": "mdrr"},
        {"method": "rr", "solver": "ftrl"},
        {"solver": "rga", "episodes": 0},
        {"solver": "rga", "episodes": 0, "regularization": 0},
    ],
)
@settings(max_examples=3)
@given(seeds, scales)
def test_retrain_scales(arguments, seed, scale):
    actual, expected = (
        td.retrain(build_congested_world(seed, unit), rounds=6, find_stable=False, **arguments) for unit in (scale, 1)
    )
    assert_is_scaled(actual, expected, scale, "value", "regularization", "regularization_cost")


@pytest.mark.parametrize("arguments", [{}, {"solver": "pasql"}, {"episodes": 0}])
@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_hidden_state_retrain_scales(arguments, scale):
    world = td.load_world("audience")
    actual, expected = (
        td.retrain(scale_world(world, unit), rounds=3, find_stable=False, **arguments) for unit in (scale, 1)
    )
    assert_is_scaled(actual, expected, scale, "value", tolerance=1e-3)


def test_advise_scales():
    actual, expected = (td.advise(build_roads(unit), rounds=40) for unit in (1e-6, 1))
    for name in ("regularization", "regularization_cost", "gap", "stable_value", "better_value"):
        assert getattr(actual, name) / 1e-6 == pytest.approx(getattr(expected, name), rel=1e-3)
    assert actual.smallest_regularization["rr"] / 1e-6 == pytest.approx(expected.smallest_regularization["rr"])
    assert actual.delay == expected.delay
    assert f"it costs {expected.regularization_cost:.3g}" in expected.summary()


@pytest.mark.parametrize("arguments", [{"solver": "newton"}, {"solver": "rga"}, {"solver": "ftrl", "method": "rr"}])
@settings(max_examples=2)
@given(seeds, scales)
def test_retrainer_scales(arguments, seed, scale):
    random = np.random.default_rng(seed)
    state, action, next_state = random.integers(3, size=(3, 300))
    rewards = random.random((3, 3))[state, action]
    log = {"state": state, "action": action, "next_state": next_state, "done": random.random(300) < 0.2}
    actual, expected = (td.Retrainer(0.9, **arguments).update(log | {"reward": unit * rewards}) for unit in (scale, 1))
    assert_is_scaled(actual, expected, scale, "estimated_value")


def test_retrain_prints_default_regularization_and_cost():
    """The mean gap is 0.35 and the occupancy 10. The marginal rewards are equal at u = 0.735 / 0.87."""
    run = td.retrain(build_roads(1), episodes=0)
    usage = 0.735 / 0.87
    assert (run.regularization, run.policy.distribution("town")["motorway"]) == pytest.approx((0.0035, usage))
    assert run.to_dict()["regularization_cost"] == pytest.approx(10 * (1 - usage) * (0.7 - 0.8 * usage), rel=1e-4)
    assert "0.0035" in run.summary()
    assert "lost to the regularization" in run.summary()


@pytest.mark.parametrize(("rewards", "expected"), [((1, 0.6), 0.002), ((1001, 1000.6), 0.002), ((0, -0.4), 0.002)])
def test_default_regularization_ignores_offset(rewards, expected):
    model = td.Model.from_arrays(np.ones((1, 2, 1)), [rewards], discount=0.9)
    assert td.best_response(model).regularization == pytest.approx(expected)


@pytest.mark.parametrize("penalty", [-100, -1e12])
def test_default_regularization_ignores_penalties(penalty):
    model = td.Model.from_arrays(np.ones((1, 5, 1)), [[1, 0.6, penalty, penalty, penalty]], discount=0.9)
    assert td.best_response(model).occupancy == pytest.approx(np.array([[10, 0, 0, 0, 0]]))


@pytest.mark.parametrize("rewards", [(0.0, 0.0), (1.0, 0.99)])
def test_default_regularization_counts_response(rewards):
    """The start model's gap is tiny beside the response, so its own default would leave retraining oscillating."""
    run = td.retrain(build_crowded_world(0.5, free=rewards), episodes=0)
    assert run.distance_to_stable < 1e-3
