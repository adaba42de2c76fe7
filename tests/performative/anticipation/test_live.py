"""Anticipating on the weekly logs of one state with two lanes."""

import numpy as np
import polars as pl
import pytest

import tiderl as td

BASELINE = 0.5
FREE = np.array([2.0, 1.7])


def run_weekly_updates(solver, crowding, weeks=12, first=BASELINE, **settings):
    """Each update, with its share of the fast lane. Half of the response comes in a week."""
    random = np.random.default_rng(0)
    retrainer = td.Retrainer(0.5, solver=solver, **settings)
    share = first
    used = first
    for week in range(weeks):
        used += 0.5 * (share - used)
        slow = random.random(4000) > share
        reward = (FREE - crowding * np.array([used, 1 - used]))[slow * 1] + 0.05 * random.normal(size=4000)
        log = {"state": "road", "action": np.where(slow, "slow", "fast"), "reward": reward, "next_state": "road"}
        update = retrainer.update(pl.DataFrame(log | {"episode": 4000 * week + np.arange(4000)}))
        share = update.policy.distribution("road").get("fast", 0)
        yield update, share


def compute_limit_value(share, crowding):
    shares = np.array([share, 1 - share])
    return 2 * shares @ (FREE - crowding * shares)


def test_it_finds_the_response_and_stops_short_of_crowding_the_fast_lane():
    *_, (update, share) = run_weekly_updates("anticipating", 0.4)
    response = update.to_dict()["anticipated"]
    assert response["found"]
    assert response["rate"] == pytest.approx(0.5, abs=0.1)
    assert response["effects"]["fast"]["interval"][1] < 0
    assert compute_limit_value(share, 0.4) > 0.999 * compute_limit_value(0.6875, 0.4)
    assert update.lift == pytest.approx(compute_limit_value(share, 0.4) - compute_limit_value(BASELINE, 0.4), abs=0.04)
    assert "The world responds" in update.summary()


def test_its_variation_finds_the_response_from_a_stable_point_that_the_cautious_solver_keeps():
    stable = 0.875  # where both lanes pay alike
    *_, (update, share) = run_weekly_updates("anticipating", 0.4, first=stable)
    assert share == pytest.approx(0.6875, abs=0.06)
    assert (
        update.lift_interval[0]
        < compute_limit_value(share, 0.4) - compute_limit_value(stable, 0.4)
        < update.lift_interval[1]
    )


def test_without_a_response_its_exploration_costs_little():
    for (update, share), (_, cautious) in zip(
        run_weekly_updates("anticipating", 0, 7), run_weekly_updates("cautious", 0, 7), strict=True
    ):
        assert compute_limit_value(share, 0) > 0.99 * compute_limit_value(cautious, 0)
        assert not (update.to_dict()["anticipated"] or {}).get("found")


def test_without_exploration_it_varies_nothing():
    ours, theirs = (
        [share for _, share in run_weekly_updates(name, 0, 3, exploration=0)] for name in ("anticipating", "cautious")
    )
    assert ours == pytest.approx(theirs)
