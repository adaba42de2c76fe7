import dataclasses

import numpy as np
import pytest

from tiderl.offline.holdout import HoldoutResult, measure_holdout, sum_holdout_rows

WEEK_COUNT = 12
LABELS = list(map(str, range(WEEK_COUNT)))
NO_PROMISES = np.full((WEEK_COUNT, 3), np.nan)


def simulate_rows(seed, effect=0.0, retention=(0.9, 0.9), holdout_fractions=(0.1,) * WEEK_COUNT):
    """Customers have persistent skewed rewards, and enter in any week. Return the rows and the true running means."""
    random = np.random.default_rng(seed)
    count = 1500
    ages = np.arange(WEEK_COUNT) - random.integers(-WEEK_COUNT, WEEK_COUNT, count).clip(0)[:, None]
    is_holdout = random.random((count, 1)) < holdout_fractions
    levels = random.exponential(size=(count, 1))
    is_present = (ages >= 0) & (random.random((count, 1)) < np.where(is_holdout, *retention[::-1]) ** ages)
    rewards = levels + effect * ~is_holdout + random.normal(size=ages.shape)
    gains = (ages >= 0) * ((1 + effect) * retention[0] ** ages.clip(0) - retention[1] ** ages.clip(0))
    customer, week = np.nonzero(is_present)
    rows = (customer, week, rewards[is_present], is_holdout[is_present].astype(np.int8), rewards[is_present])
    return rows, gains.sum(axis=0).cumsum() / is_present.sum(axis=0).cumsum()


def measure_rows(rows, promises=NO_PROMISES):
    return measure_holdout(sum_holdout_rows(*rows, WEEK_COUNT), LABELS, promises)


def test_interval_covers_running_mean_at_every_look():
    """The policy pays for retention, so the mean reward of the rows that remain has the wrong sign."""
    covered_count = 0
    for seed in range(100):
        rows, expected = simulate_rows(seed, effect=-0.1, retention=(0.97, 0.8))
        result = measure_rows(rows)
        low, high = np.array([look.lift_interval for look in result.looks]).T
        covered_count += ((low <= expected) & (expected <= high)).all()
    assert covered_count >= 93
    assert result.lift > 0


def test_lift_scales_with_reward_unit():
    (customer, week, reward, holdout, _), _ = simulate_rows(0, holdout_fractions=(0,) + (0.1,) * 11)
    results = [measure_rows((customer, week, reward * unit, holdout, reward * unit)) for unit in (1, 1e-12)]
    assert np.array(results[1].lift_interval) * 1e12 == pytest.approx(results[0].lift_interval)


def test_changed_membership_starts_new_experiment():
    rows, _ = simulate_rows(0, holdout_fractions=(0.1,) * 8 + (0.3,) * 4)
    assert [look.deployment for look in measure_rows(rows).looks] == LABELS[8:]
    assert measure_rows(simulate_rows(0, holdout_fractions=(0,) * WEEK_COUNT)[0]) is None


@pytest.mark.parametrize(("effect", "expected"), [(-1, "keep"), (0, "trial"), (1, "deploy")])
def test_advice_follows_measurement(effect, expected):
    result = measure_rows(simulate_rows(0, effect)[0], np.tile([1, 0.8, 1.2], (WEEK_COUNT, 1)))
    assert (result.promised_lift, result.contradicts) == (pytest.approx(1), effect < 1)
    assert result.revise_decision("deploy") == expected


def test_early_cost_of_investment_does_not_change_advice():
    result = HoldoutResult("1", -1, (-2, -0.5), 1, (0.5, 2), 1, (0.5, 1.5), 100, 5, False, [])
    assert result.revise_decision("deploy") == "deploy"
    assert dataclasses.replace(result, projected_interval=(-1, 3)).revise_decision("deploy") == "trial"
