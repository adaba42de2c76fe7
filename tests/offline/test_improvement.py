"""The cautious solver through `Retrainer`, against closed forms and exact values."""

import numpy as np
import polars as pl
import pytest
from matplotlib.figure import Figure

import tiderl as td
from tiderl.examples.subscriptions import Subscriptions
from tiderl.offline.tabular import model as tabular_model

WEEKLY = {"state": ["plan", "tenure", "usage"], "episode": "customer", "deployment": "week", "terminated": "left"}


def generate_choices(means, counts, seed=0, noise=1.0, state="s"):
    """Episodes of one step."""
    random = np.random.default_rng(seed)
    action = np.repeat(list(means), counts)
    reward = np.repeat(list(means.values()), counts) + noise * random.normal(size=len(action))
    return pl.DataFrame({"state": state, "action": action, "reward": reward, "terminated": True})


def generate_random_log(seed, episodes=300, states=6):
    """A random model, and a log of the uniform policy in it."""
    random = np.random.default_rng(seed)
    transitions = random.dirichlet(np.full(states, 0.5), (states, 3))
    model = td.Model.from_arrays(transitions, random.random((states, 3)), discount=0.8)
    log = td.rollout(model.replace(horizon=12), "uniform", episodes=episodes, seed=seed).log
    return model, log.with_columns(pl.col("reward") + random.normal(size=len(log)))


def test_an_action_that_no_log_shows_in_a_state_is_not_taken_there():
    log = pl.concat(
        [
            generate_choices({"wait": 0, "offer": 1}, 200, state="new"),
            generate_choices({"wait": 0}, 200, state="regular"),
        ]
    )
    policy = td.Retrainer(0.9).update(log).policy
    assert policy.distribution("regular") == {"offer": 0, "wait": 1}
    assert policy.distribution("new")["offer"] > 0.99


@pytest.mark.parametrize("outlier", [6, 20])
@pytest.mark.parametrize("offset", [0, 1e6])
def test_one_lucky_row_does_not_outweigh_a_thousand(outlier, offset):
    log = pl.concat(
        [
            generate_choices({"usual": 1.0 + offset}, 1000, noise=3),
            generate_choices({"rare": 0.0 + outlier + offset}, 1, noise=0),
        ]
    )
    assert td.Retrainer(0.9).update(log).policy.distribution("s")["rare"] < 0.2


@pytest.mark.parametrize(("unit", "discount"), [(0.01, 0.9), (1, 0.99), (1e-12, 0.5), (1e12, 0.999)])
def test_a_clear_winner_wins_in_any_unit_and_at_any_discount(unit, discount):
    log = generate_choices({"wait": 0, "offer": unit}, 500, noise=0).with_columns(
        terminated=False, next_state=pl.lit("s")
    )
    update = td.Retrainer(discount).update(log.with_row_index("episode"))
    assert update.policy.distribution("s")["offer"] > 0.99
    assert update.lift == pytest.approx(unit / 2 / (1 - discount), rel=0.02)


def test_the_policy_is_the_same_in_another_unit_and_as_costs():
    _, log = generate_random_log(1, episodes=40)
    plain = td.Retrainer(0.8).update(log)
    cents = td.Retrainer(0.8).update(log.with_columns(cost=-100 * pl.col("reward")).drop("reward"))
    assert cents.policy.probabilities == pytest.approx(plain.policy.probabilities, abs=1e-6)
    assert (cents.lift, cents.estimated_value) == pytest.approx((100 * plain.lift, -100 * plain.estimated_value))
    assert cents.value_interval == pytest.approx([-100 * end for end in plain.value_interval[::-1]])
    assert "Saving" in cents.summary()


def test_intervals_hold_the_truth_and_are_not_much_wider_than_the_errors():
    errors = []
    gains = []
    for seed in range(20):
        model, log = generate_random_log(seed, episodes=100)
        update = td.Retrainer(0.8, baseline="uniform").update(log)
        value = td.evaluate(model, update.policy.probabilities[0])
        gains.append(value - td.evaluate(model, "uniform"))
        pairs = ((update.lift_interval, gains[-1]), (update.value_interval, value))
        errors.append([(2 * truth - low - high) / (high - low) for (low, high), truth in pairs])
    assert (np.mean(np.abs(errors) < 1, axis=0) >= 0.9).all()
    assert (1.96 * np.std(errors, axis=0) > 0.6).all()
    assert min(gains) > 0


def test_the_best_of_many_equal_actions_is_not_promised_as_a_lift():
    logs = (generate_choices(dict.fromkeys("abcdefghijkl", 1.0), 30, seed) for seed in range(20))
    updates = [td.Retrainer(0.9, risk=1).update(log) for log in logs]
    # The best of twelve means of 30 is 0.3 too high.
    assert np.mean([update.lift for update in updates]) < 0.06
    assert np.mean([update.lift_interval[0] > 0 for update in updates]) <= 0.1


def test_a_smaller_risk_takes_a_smaller_step():
    log = generate_choices({"usual": 1.0, "other": 1.5}, [300, 25], seed=2, noise=2)
    retrainers = [
        td.Retrainer(0.9, risk=risk, baseline={"s": {"usual": 0.9, "other": 0.1}}) for risk in (0, 0.001, 0.1)
    ]
    shares = [retrainer.update(log).policy.distribution("s")["other"] for retrainer in retrainers]
    assert shares[0] == pytest.approx(0.1)
    assert shares[0] < shares[1] < shares[2]


def test_columns_lend_strength_to_each_other():
    random = np.random.default_rng(0)
    plan, region, offer = (random.integers(size, size=4000) for size in (2, 150, 2))
    reward = 0.3 * offer * (2 * plan - 1) + random.normal(size=4000)
    log = pl.DataFrame({"plan": plan, "region": region, "action": offer, "reward": reward, "terminated": True})
    policy = td.Retrainer(0.9).update(log, {"state": ["plan", "region"]}).policy
    # With 13 rows each, a segment alone would find its better action 70% of the time.
    assert np.mean([policy.distribution((plan, region))[plan] for plan, region in np.ndindex(2, 150)]) > 0.9


def test_a_combination_without_data_follows_the_states_that_share_its_columns():
    rows = [("basic", "old", "upsell"), ("basic", "old", "wait"), ("basic", "new", "upsell"), ("top", "old", "wait")]
    log = pl.DataFrame([*rows, ("basic", "new", "wait")] * 20, ["plan", "age", "action"], orient="row")
    update = td.Retrainer(0.9).update(log.with_columns(reward=1.0, terminated=True), {"state": ["plan", "age"]})
    assert update.policy.distribution(("top", "new")) == {"upsell": 0, "wait": 1}


def test_a_log_without_variation_says_what_to_deploy_and_allowed_then_learns():
    first = generate_choices({"usual": 1.0}, 2000)
    without_variation = td.Retrainer(0.9).update(first)
    assert (without_variation.lift, without_variation.lift_interval) == (0, (0, 0))
    assert "no variation" in without_variation.summary()

    retrainer = td.Retrainer(0.9, allowed={"s": ["better", "awful"]})
    update = retrainer.update(first)
    assert 0.001 < 1 - update.policy.distribution("s")["usual"] < 0.03
    means = {"usual": 1.0, "better": 1.5, "awful": 0.0}
    for week in range(1, 8):
        shares = update.policy.distribution("s")
        counts = np.random.default_rng(week).multinomial(2000, [shares[action] for action in means])
        assert shares["awful"] < 0.02
        update = retrainer.update(generate_choices(means, counts, week))
    assert update.policy.distribution("s")["better"] > 0.9


def test_exploration_is_a_cap():
    log = generate_choices({"usual": 1.0}, 2000)
    for cap in (0, 0.001):
        policy = td.Retrainer(0.9, allowed={"s": "new"}, exploration=cap, risk=0.5).update(log).policy
        assert cap / 3 <= policy.distribution("s")["new"] <= cap


def test_the_baseline_stays_the_policy_from_before_the_first_change():
    retrainer = td.Retrainer(0.9)
    retrainer.update(generate_choices({"wait": 0, "offer": 1}, [800, 200], noise=0.1))
    update = retrainer.update(generate_choices({"wait": 0, "offer": 1}, [10, 5000], seed=1, noise=0.1))
    assert update.lift == pytest.approx(0.8, abs=0.02)
    first, second = update.findings.history
    assert (first.value, first.realised, second.realised) == (
        pytest.approx(1, abs=0.03),
        pytest.approx(1, abs=0.03),
        None,
    )


def test_a_promise_that_is_not_kept_shows_in_the_history():
    retrainer = td.Retrainer(0.9)
    retrainer.update(generate_choices({"wait": 0, "offer": 1}, 500))
    first = retrainer.update(generate_choices({"wait": 0, "offer": 0.2}, [20, 2000], seed=1)).findings.history[0]
    assert first.realised_interval[0] < 0.2 < first.realised_interval[1] < first.value_interval[0]


def test_one_long_episode_is_folded_by_time():
    model, _ = generate_random_log(3)
    log = td.rollout(model.replace(horizon=4000, discount=1), "uniform", episodes=1, seed=0).log
    policy = td.Retrainer(0.8).update(log).policy.probabilities[0]
    low, high = td.evaluate(model, "uniform"), td.plan(model).value
    assert td.evaluate(model, policy) > low + 0.9 * (high - low)


def test_a_discount_of_1_works_if_episodes_end():
    random = np.random.default_rng(0)
    care = random.random(20_000) < 0.5
    left = random.random(20_000) < np.where(care, 0.1, 0.2)
    log = pl.DataFrame(
        {"episode": np.cumsum(left) - left, "state": "s", "action": care * 1, "reward": 1, "terminated": left}
    )
    update = td.Retrainer(1).update(log)
    assert update.value_interval[0] < 10 < update.value_interval[1]
    assert update.lift_interval[0] < 10 - 1 / 0.15 < update.lift_interval[1]
    with pytest.raises(td.InputError, match="episodes that end"):
        td.Retrainer(1).update(log.with_columns(terminated=False), stopped="censored")


def test_a_long_chain_is_followed_to_its_end():
    state, action = np.indices((12, 2)).reshape(2, -1).repeat(200, axis=1)
    ends = (action == 0) | (state == 11)
    reward = np.where(action == 0, 1.0, 3.0 * (state == 11))
    columns = {"state": state, "action": action, "reward": reward, "next_state": state + ~ends, "terminated": ends}
    policy = td.Retrainer(0.99).update(pl.DataFrame(columns).with_row_index("episode")).policy
    assert min(policy.distribution(state)[1] for state in range(12)) > 0.9


@pytest.mark.parametrize("rows", [1, 2, 7])
def test_a_tiny_log_keeps_what_it_shows(rows):
    log = (
        generate_choices({"a": 1.0, "b": 2.0}, 4)
        .sample(rows, seed=0)
        .with_columns(episode=0, terminated=False, next_state=pl.lit("s"))
    )
    update = td.Retrainer(0.9).update(log)
    assert update.lift == 0
    assert update.summary().startswith("Keep the baseline")


def test_the_sparse_solve_agrees_with_the_dense_one(monkeypatch):
    _, log = generate_random_log(2)
    dense = td.Retrainer(0.8).update(log)
    monkeypatch.setattr(tabular_model, "_MAX_DENSE_STATES", 0)
    assert td.Retrainer(0.8).update(log).lift_interval == pytest.approx(dense.lift_interval)


def test_a_small_business_comes_to_no_harm():
    business = Subscriptions(300, seed=1)
    retrainer = td.Retrainer(0.98)
    for _ in range(6):
        retrainer.update(business.week(retrainer.policy), WEEKLY)
        assert business.value(retrainer.policy) > 0.985 * business.value()


def test_rewards_that_are_clear_count_where_what_follows_them_is_noise():
    random = np.random.default_rng(0)
    margin = random.normal(0, 0.5, (40, 2))
    state, action, after = (random.integers(size, size=80_000) for size in (40, 2, 40))
    reward = 10 + margin[state, action] + random.normal(size=80_000)
    columns = {"state": state, "action": action, "reward": reward, "next_state": after}
    log = pl.DataFrame(columns).with_columns(terminated=random.random(80_000) < 0.05).with_row_index("episode")
    policy = td.Retrainer(0.99).update(log).policy
    # Endings put a noise of 1.2 on each pair's mean, so the action values alone would be right about 63% of the time.
    assert np.mean([policy.distribution(one)[margin[one].argmax()] for one in range(40)]) > 0.85


def test_a_business_with_little_to_win_pays_little_for_trials():
    retrainer = td.Retrainer(0.9)
    means = {"usual": 10.0, "near": 9.8, "far": 8.0}
    shares = {"usual": 0.98, "near": 0.01, "far": 0.01}
    for week in range(8):
        counts = np.random.default_rng(week).multinomial(20_000, [shares[action] for action in means])
        shares = retrainer.update(generate_choices(means, counts, week, noise=5)).policy.distribution("s")
    assert sum(shares[action] * mean for action, mean in means.items()) > 10 - 0.3 * 0.022


def test_plots_show_the_intervals_that_are_reported():
    log = generate_choices({"wait": 0, "offer": 1}, 300).with_columns(cost=-pl.col("reward")).drop("reward")
    update = td.Retrainer(0.9).update(log)
    assessment = td.assess(log, {"s": "offer"}, discount=0.9)
    for result, interval in (
        (update, update.findings.changes[0].gain_interval),
        (assessment, assessment.lift_interval),
    ):
        axes = result.plot(Figure().subplots())
        assert tuple(axes.lines[0].get_xdata()) == interval
        assert axes.get_xlabel().startswith("saving")


def test_the_intervals_of_segments_hold_the_truth():
    is_covered = []
    for seed in range(8):
        model, log = generate_random_log(seed, episodes=200)
        update = td.Retrainer(0.8, baseline="uniform").update(log)
        moves = np.random.default_rng(seed).dirichlet(np.full(6, 0.5), (6, 3))  # as `generate_random_log` draws them
        policy = update.policy.probabilities[0]
        chain = np.eye(6) - 0.8 * np.einsum("sa,sat->st", policy, moves)
        truth = model.rewards + 0.8 * moves @ np.linalg.solve(chain, (policy * model.rewards).sum(axis=1))
        for change in update.findings.changes:
            gain = np.diff(truth[int(change.state), [int(change.less), int(change.more)]])[0]
            is_covered.append(change.gain_interval[0] < gain < change.gain_interval[1])
    assert np.mean(is_covered) >= 0.85


def test_the_unit_has_no_say_in_the_folds_of_a_log_without_episodes():
    log = generate_choices({"usual": 1.0, "other": 1.1}, [900, 100])
    plain, cents = (td.Retrainer(0.9).update(log.with_columns(pl.col("reward") * unit)) for unit in (1, 100))
    assert cents.lift_interval == pytest.approx([100 * end for end in plain.lift_interval])


def test_one_rare_ending_does_not_make_a_costly_action_look_cheap():
    """Each step costs, so an ending is a windfall. The dear action has met one in its three rows."""
    log = generate_choices({"run": -100.0, "overhaul": -360.0}, [1000, 3], noise=60).with_row_index("episode")
    log = log.with_columns(terminated=pl.col("episode") % 125 == 1, next_state=pl.lit("s"))
    assert td.Retrainer(0.97).update(log).policy.distribution("s")["overhaul"] < 0.01


def test_a_rule_that_few_rows_show_is_not_to_be_replaced_by_its_estimate():
    business = Subscriptions(100)
    log = pl.concat([business.week(), business.week()])
    rule = {
        segment: dict(zip(business.design.actions, row, strict=True))
        for segment, row in zip(business.segments, business.design.baseline, strict=True)
    }
    assert "too roughly" in td.Retrainer(0.98).update(log, WEEKLY).findings.decision
    assert "too roughly" not in td.Retrainer(0.98, baseline=rule).update(log, WEEKLY).findings.decision


@pytest.mark.parametrize("deployed", [False, True])
def test_a_rule_that_is_kept_as_advised_goes_on_being_learnt(deployed):
    business = Subscriptions(100)
    retrainer = td.Retrainer(0.98)
    for _ in range(5):
        update = retrainer.update(business.week(retrainer.policy if deployed else None), WEEKLY)
    assert retrainer.state.latest_release.metrics["own"] == (1 if deployed else 5)
    assert (update.decision == "keep" and update.findings.too_rough) != deployed
    assert not update.findings.warnings
