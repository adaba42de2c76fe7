import numpy as np
import polars as pl
import pytest

import tiderl as td
from tiderl.examples.subscriptions import Business, BusinessDesign

CROWDED_COLUMNS = {"state": "segment", "episode": "customer", "deployment": "week", "terminated": "left"}


def generate_week(number, means=((0, 1), (0, 1)), share=0.5, churn=0.2, size=1500, seed=0):
    """`means[state][action]`, and the share of action 1."""
    random = np.random.default_rng([number, seed])
    state = random.integers(2, size=size)
    action = 1 * (random.random(size) < share)
    return pl.DataFrame(
        {
            "deployment": number,
            "episode": number * size + np.arange(size),
            "state": state,
            "action": action,
            "reward": np.array(means)[state, action] + random.normal(size=size),
            "next_state": random.integers(2, size=size),
            "terminated": random.random(size) < churn,
        }
    )


def update_on(*weeks):
    return td.Retrainer(0.9).update(pl.concat(weeks))


def test_a_new_policy_in_a_steady_world_is_no_movement():
    runs = [
        update_on(*(generate_week(number, share=0.2 * number + 0.1, size=600, seed=seed) for number in range(5)))
        for seed in range(15)
    ]
    assert sum(run.findings.responds for run in runs) <= 2


@pytest.mark.parametrize("now", [((1, 0), (1, 0)), ((0, 1), (1, 0))], ids=["everywhere", "in one state"])
def test_old_data_give_way_when_the_best_action_changes(now):
    update = update_on(*map(generate_week, range(8)), generate_week(8, now))
    assert "has moved between deployments, but not in step with the policy" in update.findings.response
    assert update.policy.distribution(1)[0] > 0.7


def test_a_shift_of_all_rewards_is_not_credited_to_the_action_that_grew():
    update = update_on(generate_week(0, ((0, 0), (0, 0)), share=0.1), generate_week(1, ((2, 2), (2, 2)), share=0.9))
    assert update.decision != "deploy"
    assert update.lift_interval[0] <= 0 <= update.lift_interval[1]
    assert update.findings.responds


def test_a_change_in_endings_is_one_in_transitions():
    update = update_on(generate_week(0), generate_week(1), generate_week(2, churn=0.4))
    assert update.findings.responds


def build_crowded_business():
    """An offer pays 2.5 more, less 8 times the share of offers that customers have adapted to."""

    def compute_dynamics(adapted_shares):
        return np.full((1, 2, 1), 0.9), np.array([[10, 12.5 - 8 * adapted_shares[1]]])

    baseline = np.array([[0.9, 0.1]])
    return Business(
        BusinessDesign({"segment": ("all",)}, ("wait", "offer"), baseline, np.ones(1), compute_dynamics, 2.0, 0.9),
        20_000,
    )


def test_the_lift_is_the_one_that_lasts_once_a_response_has_shown():
    business = build_crowded_business()
    retrainer = td.Retrainer(0.9)
    for _ in range(12):
        update = retrainer.update(business.week(retrainer.policy), CROWDED_COLUMNS)
    share = update.policy.distribution("all")["offer"]
    lasting_lift = (share * (2.5 - 8 * share) - 0.1 * (2.5 - 0.8)) / (1 - 0.9 * 0.9)
    assert share < 0.3
    assert update.lift_interval[0] < lasting_lift < update.lift_interval[1]
    assert update.findings.anticipated["effects"]["offer"]["effect"] < 0
    assert "moved in step with the policy" in update.findings.response


@pytest.mark.parametrize("risk", [0.001, 0.01])
def test_shares_move_no_further_from_those_tried_than_risk_allows(risk):
    business = build_crowded_business()
    log = pl.concat([business.week() for _ in range(4)])
    update = td.Retrainer(0.9, risk=risk, exploration=0).update(log, CROWDED_COLUMNS)
    assert 0.5 < (update.policy.distribution("all")["offer"] - 0.1) / (3.5 * risk**0.5) < 1.05
    assert np.ptp(update.lift_interval) > np.ptp(update.findings.immediate_lift_interval)
    assert update.findings.start_share is None


def test_one_deployment_names_the_share_of_traffic_to_start_with():
    update = update_on(generate_week(0))
    assert (update.decision, update.findings.start_share) == ("deploy", 0.05)
    assert "Start with 5" in update.summary()


def run_loop(get_means, weeks, size, seed=0):
    """One-step episodes under each week's policy. Yields the update, and its true lift over the first policy."""
    random = np.random.default_rng(seed)
    states, actions = get_means(0).shape
    baseline = shares = np.full((states, actions), 0.3 / actions) + 0.7 * np.eye(actions)[0]
    retrainer = td.Retrainer(0.9)
    for number in range(weeks):
        means = get_means(number)
        state = random.integers(states, size=size)
        action = (random.random((size, 1)) > shares.cumsum(axis=1)[state, :-1]).sum(axis=1)
        reward = means[state, action] + random.normal(size=size)
        update = retrainer.update({"state": state, "action": action, "reward": reward, "terminated": [True] * size})
        shares = np.array([list(update.policy.distribution(one).values()) for one in range(states)])
        yield update, ((shares - baseline) * means).sum() / states


def compute_coverage(weeks):
    return np.mean([update.lift_interval[0] <= lift <= update.lift_interval[1] for update, lift in weeks])


def test_a_season_is_not_credited_to_the_pairs_that_grew_in_it():
    random = np.random.default_rng(1)
    means = 2 + random.normal(0, 0.1, (6, 3))
    levels = random.normal(0, 0.2, 10)
    weeks = list(run_loop(lambda number: means + levels[number], 10, 20_000))
    assert compute_coverage(weeks) >= 0.9
    assert min(lift for _, lift in weeks) > 0


def test_advantages_that_turn_round_are_forgotten():
    before = 2 + np.random.default_rng(0).normal(0, 0.3, (6, 3))
    after = 2 * before.mean(axis=1, keepdims=True) - before
    weeks = list(run_loop(lambda number: before if number < 5 else after, 12, 3000))
    assert weeks[-1][1] > 0.3 * (after.max(axis=1) - 0.7 * after[:, 0] - 0.3 * after.mean(axis=1)).mean()


def test_one_odd_week_is_not_taken_to_last():
    """If steps were to cost for ever, the action that ends an episode would be the better one."""
    weeks = [
        generate_week(number, ((1, 1), (1, 1)) if number < 8 else ((-1, -1), (-1, -1)), size=3000)
        for number in range(9)
    ]
    churn = pl.col("terminated") | (pl.col("action") == 1)
    update = update_on(*(one.with_columns(terminated=churn) for one in weeks))
    assert update.policy.distribution(0)[1] < 0.51


def test_a_log_that_ignores_the_policy_gets_a_warning():
    retrainer = td.Retrainer(0.9)
    shares = retrainer.update(generate_week(0)).policy.distribution(0)
    assert not retrainer.update(generate_week(1, share=shares[1])).findings.warnings
    deviation, withdrawn = retrainer.update(generate_week(2, share=0)).findings.warnings
    assert "does not follow the last policy" in deviation
    assert 'No row of the newest log takes "1"' in withdrawn
