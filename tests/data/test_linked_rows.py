"""`DeploymentHistory.build_rows`: links, aggregation, sampling, one-step logs and episodes that stop."""

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sample_logs import assert_same_state, build_retrainer, generate_panel, generate_weeks, list_transitions

import tiderl as td
from tiderl.api.logs import resolve_log


def build_history(log, columns=None, **options):
    return resolve_log(log, columns, **options).build_history()


def sum_outcomes(rows):
    known = ~rows.censored
    outcomes = np.zeros((2, *rows.shape, rows.shape[0], 2))
    index = tuple(column[known].astype(int) for column in (rows.state, rows.action, rows.next_state, rows.terminated))
    np.add.at(outcomes[0], index, rows.transition_weight[known])
    np.add.at(outcomes[1], index, (rows.transition_weight * (rows.reward**2 + rows.reward_variance))[known])
    return np.append(outcomes, np.bincount(rows.state, rows.start_weight))


@given(st.integers(0, 1000), st.sampled_from([1, 2, 6]), st.sampled_from([30, 1000]))
def test_successor_is_the_next_step_of_the_same_episode(seed, steps_per_deployment, max_rows):
    log = generate_panel(count=12, seed=seed).filter(np.random.default_rng(seed).random(72) < 0.8)
    log = log.with_columns(
        deployment=pl.col("time") // steps_per_deployment, reward=100 * pl.col("episode") + pl.col("time")
    )
    rows = build_history(log.rename({"time": "step"}).with_columns(propensity=0.5)).build_rows(max_rows=max_rows)
    indices = {reward: index for index, reward in enumerate(rows.reward.tolist())}
    assert rows.successor.tolist() == [indices.get(reward + 1, -1) for reward in rows.reward.tolist()]
    assert (rows.censored == (rows.successor < 0)).all()
    assert rows.start_weight.sum() == rows.cluster_count == len(set(rows.reward // 100))
    assert len(rows) == log["episode"].is_in((rows.reward // 100).astype(int).tolist()).sum()


def test_aggregated_rows_keep_all_sums():
    history = build_history(pl.concat(generate_weeks(count=300, weeks=20, churn=0.03)))
    exact, aggregated = history.build_rows(), history.build_rows(max_rows=500)
    assert len(aggregated) < 0.6 * len(exact)
    assert sum_outcomes(aggregated) == pytest.approx(sum_outcomes(exact))
    linked = np.flatnonzero(aggregated.successor >= 0)
    assert (aggregated.deployment[aggregated.successor[linked]] == aggregated.deployment[linked] + 1).all()
    for rows in (exact, aggregated):
        folds = np.bincount(rows.cluster_key[rows.cluster] % 10, rows.transition_weight)
        assert folds == pytest.approx(np.bincount(exact.cluster_key[exact.cluster] % 10, exact.transition_weight))


def test_long_episode_is_sampled_in_blocks():
    rows = build_history(generate_panel(count=1, weeks=20_000).with_columns(propensity=0.5)).build_rows(max_rows=8000)
    linked = np.flatnonzero(rows.successor >= 0)
    assert (2000 < len(rows) < 14_000, rows.start_weight.sum()) == (True, 1)
    assert (rows.time[rows.successor[linked]] == rows.time[linked] + 1).all()


@pytest.mark.parametrize("details", [{}, {"propensity": 0.5}])
def test_large_deployment_is_stored_as_summary(monkeypatch, details):
    parts = generate_panel(weeks=40).with_columns(deployment=pl.col("time") // 20, **details).partition_by("deployment")
    expected = build_retrainer(*parts)
    monkeypatch.setattr("tiderl.data.logged.history.MAX_EXACT_ROWS", 1000)
    retrainer = build_retrainer(*parts)
    assert_same_state(retrainer, expected)
    assert len(retrainer.state.history.deployments[0].rows.state) < 1500
    rows = retrainer.state.history.build_rows()
    assert rows.weight.sum() == pytest.approx(8000 * rows.sample_fraction, rel=0.3)
    assert rows.transition_weight.sum() == pytest.approx(39 * rows.start_weight.sum())


@pytest.mark.parametrize("columns", [["state"], ["state", "episode"], ["episode", "time"], []])
def test_each_row_is_a_decision_at_discount_zero(columns):
    log = generate_panel(count=20).select(*columns, "action", "reward").reverse()
    sources = [log, td.read_log(log, discount=0), *([td.read_log(log)] if "state" in columns else [])]
    for source in sources:
        rows = build_history(source, discount=0).build_rows()
        assert (rows.terminated.sum(), rows.start_weight.sum(), rows.transition_weight.sum()) == (120, 120, 120)
        assert rows.cluster_count == (20 if "episode" in columns else 120)


@pytest.mark.parametrize("time_role", ["time", "step", "deployment", "unused"])
def test_stopped_episodes_require_an_explanation(time_role):
    log = generate_panel(count=400, weeks=8, churn=0.1)
    unmarked = log.drop("terminated").rename({"time": time_role})
    with pytest.raises(td.InputError, match=r"stop before the log ends.*--stopped left.*--stopped censored"):
        build_retrainer(unmarked)
    assert not build_history(unmarked, stopped="censored").build_rows().terminated.any()
    expected = td.read_log(log.with_columns(pl.col("terminated") & (pl.col("time") < 7)))
    assert list_transitions(td.read_log(unmarked, stopped="left")) == list_transitions(expected)
    rows = build_retrainer(unmarked, stopped="left").state.history.build_rows()
    hazard = rows.transition_weight @ rows.terminated / rows.transition_weight.sum()
    assert hazard == pytest.approx(log.filter(pl.col("time") < 7)["terminated"].mean())


def test_weekly_updates_remember_stopped_and_revive_returning_episodes():
    weeks = [week.drop("terminated").sample(fraction=0.9, seed=0) for week in generate_weeks(churn=0.1)]
    retrainer = build_retrainer(weeks[0], stopped="left")
    for week in weeks[1:]:
        retrainer.update(week)
    assert_same_state(retrainer, build_retrainer(pl.concat(weeks), stopped="left"))
    ids = set(pl.concat(weeks)["episode"])
    assert retrainer.state.history.build_rows().terminated.sum() == len(ids - set(weeks[-1]["episode"]))
    retrainer.update(weeks[-1], stopped="censored")
    assert_same_state(retrainer, build_retrainer(pl.concat(weeks), stopped="censored"))
    assert (retrainer.undo().deployments, retrainer.state.history.schema.stopped) == (6, "left")
