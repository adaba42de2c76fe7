"""Each part of the interval, on a log that it guards: the interval covers the truth, and does not without that part."""

import dataclasses
import math

import numpy as np
import polars as pl
import pytest

import tiderl as td
from tiderl.data.linked_rows import LinkedRows
from tiderl.offline import hyperparameters
from tiderl.offline.problem import OfflineProblem
from tiderl.offline.tabular.periods import PeriodModel


@pytest.fixture
def set_hyperparameters(monkeypatch):
    def replace_defaults(**values):
        monkeypatch.setattr(hyperparameters, "DEFAULTS", dataclasses.replace(hyperparameters.DEFAULTS, **values))

    return replace_defaults


def generate_panel(rng, customer_count, week_count, offer_probability=0.5):
    """One row per customer and week, in one of two segments, with noise as the reward."""
    customer, week = np.indices((customer_count, week_count)).reshape(2, -1)
    action = (rng.random((customer_count, week_count)) < offer_probability).ravel().astype(int)
    state, reward = rng.integers(2, size=len(week)), rng.normal(size=len(week))
    return pl.DataFrame({"episode": customer, "step": week, "state": state, "action": action, "reward": reward})


def add_reward(log, amounts):
    return log.with_columns(reward=pl.col("reward") + amounts)


def compute_coverage(generate_log, lift=0.0, discount=0.8, seed_count=10):
    """The fraction of logs on which the interval of action 1 against action 0 holds `lift`."""
    logs = (generate_log(np.random.default_rng(seed)) for seed in range(seed_count))
    intervals = [td.assess(log, lambda _: 1, discount, baseline=lambda _: 0).lift_interval for log in logs]
    return np.mean([low <= lift <= high for low, high in intervals])


@pytest.mark.parametrize("affected_states", [[0, 1], [1]])
def test_periods_separate_a_season_from_a_ramp(affected_states, set_hyperparameters):
    def generate_log(rng):
        log = generate_panel(rng, 300, 8, np.linspace(0.1, 0.9, 8))
        return add_reward(
            log, 2 * (pl.col("step") / 3).sin().pow(2) * pl.col("state").is_in(affected_states) + pl.col("step") / 4
        )

    assert compute_coverage(generate_log) >= 0.8
    set_hyperparameters(max_periods=1, markov_threshold=8)
    assert compute_coverage(generate_log, seed_count=4) == 0


def test_clusters_cover_an_action_that_is_assigned_per_customer():
    def generate_log(rng):
        log = generate_panel(rng, 24, 80, np.arange(24)[:, None] % 2)
        return add_reward(log, rng.normal(size=24)[log["episode"]])

    assert compute_coverage(generate_log, discount=0) >= 0.8
    assert (
        compute_coverage(
            lambda rng: generate_log(rng).drop("episode", "step").sample(fraction=1, shuffle=True, seed=0),
            discount=0,
        )
        <= 0.5
    )


def test_the_pooled_variance_covers_a_loss_that_a_rare_action_has_not_shown(set_hyperparameters):
    def generate_log(rng):
        log = generate_panel(rng, 2000, 1, 0.01)
        return add_reward(log, -200 * (rng.random(2000) < 0.02))

    assert compute_coverage(generate_log, discount=0) >= 0.9
    set_hyperparameters(variance_pooling=0)
    assert compute_coverage(generate_log, discount=0) <= 0.6


def test_logged_propensities_remove_hidden_confounding():
    def generate_log(rng):
        probability = rng.choice([0.15, 0.8], 3000)
        log = add_reward(generate_panel(rng, 3000, 1, probability[:, None]), 3 * probability)
        return log.with_columns(propensity=np.where(log["action"], probability, 1 - probability))

    assert compute_coverage(generate_log, discount=0) >= 0.8
    assert compute_coverage(lambda rng: generate_log(rng).drop("propensity"), discount=0, seed_count=3) == 0


def test_a_baseline_that_saw_more_than_the_state_is_worth_what_it_earned():
    rng = np.random.default_rng(0)
    is_responsive = rng.random(6000) < 0.5
    probability = np.where(is_responsive, 0.9, 0.1)
    log = generate_panel(rng, 6000, 1, probability[:, None])
    log = log.with_columns(propensity=np.where(log["action"], probability, 1 - probability))
    log = add_reward(log, pl.col("action") * np.where(is_responsive, 2, -1))
    assert td.assess(log, lambda _: 1, 0).lift == pytest.approx(0.5 - 0.85, abs=0.15)


def test_returns_correct_an_effect_that_the_next_step_takes_back(set_hyperparameters):
    def generate_log(rng):
        previous_action = pl.col("action").shift(fill_value=0).over("episode")
        return add_reward(generate_panel(rng, 600, 8), pl.col("action") - previous_action / 0.8)

    assert compute_coverage(generate_log) >= 0.8
    set_hyperparameters(min_effective_rows=math.inf)
    assert compute_coverage(generate_log, seed_count=3) == 0


def test_a_violation_in_the_value_widens_a_lift_that_the_returns_cannot_correct(set_hyperparameters):
    """The effect is too small to contradict the model, which puts the length of an episode at 2.9 and not 4.1."""
    log = generate_panel(np.random.default_rng(0), 600, 5).with_columns(terminated=pl.col("step") == 4)
    log = add_reward(log, 3 + 0.3 * pl.col("action"))
    result = td.assess(log, lambda _: 1, 0.9)
    assert "The state is not enough" in result.summary()
    set_hyperparameters(min_effective_rows=math.inf)
    assert np.ptp(result.lift_interval) > 1.1 * np.ptp(td.assess(log, lambda _: 1, 0.9).lift_interval)


def test_the_covariance_between_folds_widens_the_interval_of_a_close_choice(set_hyperparameters):
    rng = np.random.default_rng(0)
    log = pl.DataFrame({"state": rng.integers(30, size=3000), "action": rng.integers(4, size=3000)})
    log = log.with_columns(reward=rng.normal(size=3000) + 0.25 * rng.normal(size=(30, 4))[log["state"], log["action"]])
    with_covariance = td.Retrainer(0, risk=1, baseline="uniform").update(log)
    set_hyperparameters(max_fold_covariance=0)
    without = td.Retrainer(0, risk=1, baseline="uniform").update(log)
    assert 1.05 < np.ptp(with_covariance.lift_interval) / np.ptp(without.lift_interval) < 1.42


def test_the_lift_is_corrected_for_rows_that_earlier_updates_chose(set_hyperparameters):
    def compute_final_error():
        rng = np.random.default_rng(0)
        means = rng.normal(0, 0.15, (150, 3))
        policy = np.full(means.shape, 1 / 3)
        retrainer = td.Retrainer(0, baseline="uniform", risk=0.2)
        for _ in range(5):
            state = rng.integers(150, size=4000)
            action = (rng.random((4000, 1)) > policy.cumsum(axis=1)[state, :-1]).sum(axis=1)
            update = retrainer.update({"state": state, "action": action, "reward": rng.normal(means[state, action])})
            policy = np.array([list(update.policy.distribution(each).values()) for each in range(150)])
        return (update.findings.immediate_lift - np.mean(((policy - 1 / 3) * means).sum(axis=1))) / (
            np.ptp(update.findings.immediate_lift_interval) / 2
        )

    corrected = compute_final_error()
    set_hyperparameters(adaptive_correction=0)
    assert abs(corrected) < 1 < compute_final_error()


def test_states_beyond_the_log_count_as_worse_if_the_rarest_ones_are(set_hyperparameters):
    """Wear rises for ever unless a machine is replaced, and so does the cost of running it."""
    rng, wear, months = np.random.default_rng(0), np.zeros(100, int), []
    for month in range(30):
        is_replaced = rng.random(100) < 0.02
        cost = np.where(is_replaced, 5, 0.02 * wear)
        months.append(
            pl.DataFrame({"episode": range(100), "state": wear, "action": is_replaced * 1, "cost": cost}).with_columns(
                step=month
            )
        )
        wear = np.where(is_replaced, 0, wear + (rng.random(100) < 0.5))
    expected = 0.01 * sum(0.97**month * min(month, 50) for month in range(1000))  # if wear stops 25% beyond the log
    set_hyperparameters(min_support=0)
    assert td.assess(pl.concat(months), lambda _: 0, 0.97).value_interval[1] > 0.95 * expected
    set_hyperparameters(frontier_threshold=math.inf)
    assert td.assess(pl.concat(months), lambda _: 0, 0.97).value_interval[1] < 0.95 * expected


def test_the_interval_counts_the_error_of_an_estimated_baseline():
    log = add_reward(generate_panel(np.random.default_rng(0), 400, 1), 10 * pl.col("action"))
    estimated, given = (td.assess(log, lambda _: 1, 0, baseline=each) for each in (None, "uniform"))
    assert np.ptp(estimated.lift_interval) / 3.92 == pytest.approx(np.hypot(10 * 0.025, 0.05), rel=0.15)
    assert np.ptp(given.lift_interval) / 3.92 == pytest.approx(0.05, rel=0.25)


def test_balancing_weights_equal_those_of_a_dense_regression():
    rng = np.random.default_rng(0)
    period = np.sort(rng.integers(4, size=4000))
    action = 1 * (rng.random(4000) < 0.2 + 0.2 * period)
    rows = LinkedRows.from_transitions(
        (1, 2), state=0 * action, action=action, reward=0, next_state=0, time_period=period
    )
    targets = period + rng.normal(size=4000)
    model = PeriodModel(OfflineProblem.from_rows(rows, 0.9), np.ones(4000), targets)
    weights = model.compute_weights(np.array([[-1.0, 1.0]])).weights[0, model.cells]
    expected = np.linalg.pinv(np.column_stack([action, np.eye(4)[period]]))[0]
    assert weights == pytest.approx(expected, abs=2e-6)


@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_scaling_the_rewards_scales_the_figures_and_keeps_the_policy(unit):
    log = generate_panel(np.random.default_rng(0), 200, 6, np.linspace(0.3, 0.6, 6)).rename({"step": "deployment"})
    log = add_reward(log, 2 + 0.3 * pl.col("action") * pl.col("state"))
    logs = (log, log.with_columns(pl.col("reward") * unit))
    plain, scaled = (td.Retrainer(0.8).update(each) for each in logs)
    assert scaled.policy.probabilities == pytest.approx(plain.policy.probabilities, abs=1e-6)
    assert np.divide(scaled.lift_interval, unit) == pytest.approx(plain.lift_interval)
    plain, scaled = (td.assess(each, lambda _: 1, 0.8) for each in logs)
    assert np.divide(scaled.value_interval, unit) == pytest.approx(plain.value_interval)


def test_aggregated_deployments_stay_separate_periods(monkeypatch):
    monkeypatch.setattr("tiderl.data.logged.history.MIN_EXACT_ROWS", 0)
    monkeypatch.setattr("tiderl.data.logged.history._RECENT_ENTRY_COUNT", 2)
    log = generate_panel(np.random.default_rng(0), 2000, 24, np.linspace(0.1, 0.9, 24)).rename({"step": "deployment"})
    log = add_reward(log, 0.2 * pl.col("deployment"))
    retrainer = td.Retrainer(0, risk=1, exploration=0)
    retrainer.update(log.filter(pl.col("deployment") < 23))
    update = retrainer.update(log.filter(deployment=23), accept=True)
    assert retrainer.state.history.build_rows().weight.max() > 1
    assert abs(update.findings.immediate_lift) < 0.02
