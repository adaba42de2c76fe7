import numpy as np
import pytest
from random_models import make_random_mdp
from small_worlds import build_congested_world, build_crowded_world, build_static_world

import tiderl as td


def run_anticipating(world, rounds=100, **settings):
    return td.retrain(world, solver="anticipating", rounds=rounds, **settings)


@pytest.mark.parametrize(
    "world", [td.load_world("pricing"), build_crowded_world(0.3, free=(1.0, 0.4)), build_congested_world(1, costs=True)]
)
def test_it_goes_most_of_the_way_from_pooled_retraining_to_the_optimum(world):
    pooled = td.retrain(world, rounds=200, regularization=0.1).limit_value
    assert (run_anticipating(world, 200).limit_value - pooled) / (td.optimum(world).value - pooled) > 0.8


def test_it_sees_the_world_only_through_its_deployments():
    world = build_crowded_world(0.5)
    calls = []
    counted = td.World(world.model, lambda model, policy: calls.append(policy) or world.respond(model, policy))
    run_anticipating(counted, rounds=30, delay=2, find_stable=False)
    assert len(calls) == 30


def test_it_reports_the_response_and_its_lag():
    note = run_anticipating(build_crowded_world(0.25, free=(1.0, 0.4), actions=["fast", "slow"])).notes[0]
    assert float(note.partition("about ")[2].partition("%")[0]) == pytest.approx(25, abs=4)
    effect = float(note.partition('"fast" ')[2].split()[0])
    assert effect == pytest.approx(2 * 0.1 * (0.35 - 0.65), abs=0.003)


def test_a_world_that_does_not_respond_loses_nothing():
    world = build_static_world(make_random_mdp(0)[0])
    run = run_anticipating(world)
    assert run.limit_value >= td.retrain(world, rounds=100).limit_value
    assert run.notes[0].startswith("No response")
    assert run.verdict.status == "noise floor"


def test_a_ruinous_action_or_a_large_offset_does_not_distract_it():
    assert run_anticipating(build_congested_world(1, penalty=-1e12), 40).limit_value > 6.9
    assert run_anticipating(build_crowded_world(free=(1e6 + 1, 1e6 + 0.4)), 40).limit_value - 2e6 == pytest.approx(
        0.49, abs=0.005
    )


def test_a_summit_that_promises_too_much_does_not_feed_on_itself():
    assert run_anticipating("routing", 200, seed=4).limit_value > -0.27


def test_it_works_with_hidden_state():
    assert run_anticipating("audience", period=2).limit_value > 4.89


@pytest.mark.parametrize("fatigue", [0, 1])
def test_with_hidden_state_it_tells_a_response_from_what_agent_states_stand_for(fatigue):
    world = td.load_world("audience")
    if not fatigue:
        world = build_static_world(world.limit_model("uniform"))
    assert (
        run_anticipating(world, episodes=5000).notes[0].startswith("The world responds" if fatigue else "No response")
    )


@pytest.mark.parametrize("rounds", [1, 2, 5])
def test_a_short_run_gives_a_policy(rounds):
    assert np.isfinite(run_anticipating("grid", rounds=rounds, episodes=3).limit_value)
