"""The roles propensity, holdout and features."""

from datetime import date

import numpy as np
import polars as pl
import pytest
from sample_logs import build_retrainer, generate_panel, generate_weeks

import tiderl as td
from tiderl.api.logs import resolve_log
from tiderl.io.tables import feature_sample

LOG = generate_panel(count=40, weeks=3).with_columns(
    score_a=pl.col("episode") / 8, score_b=pl.col("time") * 2, region=pl.format("0{}", pl.col("episode") % 3)
)


def read_rows(source, columns=None, **options):
    return resolve_log(source, columns, **options).build_history().build_rows()


@pytest.mark.parametrize("heading", ["propensity", "Propensity Score", "pscore", "action_prob"])
def test_propensity_and_holdout_stay_with_their_rows(heading):
    log = LOG.with_columns((1 / (pl.col("reward") + 1)).alias(heading), holdout=pl.col("reward") > 1)
    rows = read_rows(log.sample(fraction=1, shuffle=True, seed=0))
    assert rows.propensity == pytest.approx(1 / (rows.reward + 1))
    assert rows.holdout.tolist() == (rows.reward > 1).tolist()


@pytest.mark.parametrize("value", [0, -0.1, 50])
def test_propensity_outside_unit_interval_is_rejected(value):
    with pytest.raises(td.InputError, match=r"row 1: the propensity.*--column propensity="):
        read_rows(LOG.with_columns(propensity=value))
    assert np.isnan(read_rows(LOG.with_columns(propensity=value), {"propensity": None}).propensity).all()


def test_revised_propensities_require_replace():
    week = generate_weeks()[0].with_columns(propensity=0.5)
    retrainer = build_retrainer(week)
    with pytest.raises(td.InputError, match="other propensities"):
        retrainer.update(week.with_columns(propensity=0.25))
    retrainer.update(week.with_columns(propensity=0.25), replace=True)
    assert set(retrainer.state.history.build_rows().propensity) == {0.25}
    retrainer.undo()
    assert set(retrainer.state.history.build_rows().propensity) == {0.5}


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        (["region", "SCORE_*"], ("region", "score_a", "score_b")),
        ("region,score_a", ("region", "score_a")),
        ("*", ("state", "score_a", "score_b", "region")),
        (["time", "score_?"], ("time", "score_a", "score_b")),
    ],
)
def test_feature_patterns_skip_other_roles(patterns, expected):
    log = LOG.with_columns(next_score=1, cost=2, propensity=0.5, holdout=False)
    assert read_rows(log, {"features": patterns}).feature_names == expected


@pytest.mark.parametrize(
    ("patterns", "message"),
    [("reward", "cannot be a feature"), ("age_*", 'no column "age_\\*"'), ("act*", "only columns with other roles")],
)
def test_invalid_features_are_rejected(patterns, message):
    with pytest.raises(td.InputError, match=message):
        read_rows(LOG, {"features": patterns})


def test_csv_features_are_typed_and_aligned(tmp_path):
    log = LOG.with_columns(
        copy="reward",
        joined=pl.format("{}/01/2026", 1 + pl.col("episode") % 28),
        vip=pl.col("episode") > 9,
        age=pl.when(pl.col("episode") > 0).then(pl.col("episode").cast(pl.String)).otherwise(pl.lit("#DIV/0!")),
        empty=None,
    )
    log.drop("state").sample(fraction=1, shuffle=True, seed=0).write_csv(tmp_path / "log.csv")
    rows = read_rows(tmp_path / "log.csv", {"features": "*"})
    assert rows.shape == (1, 2)
    assert rows.columns["copy"].to_list() == rows.reward.tolist()
    assert rows.columns.row(0) == (0, 0, "00", rows.reward[0], date(2026, 1, 1), False, None, None)
    assert rows.columns["age"][-1] == 39


def test_text_in_numeric_feature_is_rejected_with_its_row(tmp_path):
    scores = pl.when(pl.int_range(pl.len()) == 5).then(pl.lit("high")).otherwise(pl.col("score_a").cast(pl.String))
    LOG.with_columns(score_a=scores).write_csv(tmp_path / "log.csv")
    with pytest.raises(td.InputError, match=r'log.csv, row 7: "score_a" holds numbers, but this cell is "high"'):
        read_rows(tmp_path / "log.csv", {"features": "score_a"})


def test_later_logs_keep_the_features_and_their_types(tmp_path):
    first, second, third = LOG.rename({"time": "deployment"}).partition_by("deployment")
    retrainer = build_retrainer(first, columns={"features": ["score_*", "region"]})
    second.with_columns(score_c=1, region=7).write_csv(tmp_path / "log.csv")
    retrainer.update(tmp_path / "log.csv")
    columns = retrainer.state.history.build_rows().columns
    assert (columns.columns, columns["region"][-1]) == (["state", "score_a", "score_b", "region"], "7")
    with pytest.raises(td.InputError, match='no column "score_b"'):
        retrainer.update(third.drop("score_b"))
    with pytest.raises(td.InputError, match="features differ"):
        retrainer.update(third, {"features": "region"})


def test_feature_cells_above_limit_are_rejected(monkeypatch):
    monkeypatch.setattr(feature_sample, "MAX_FEATURE_CELLS", 200)
    with pytest.raises(td.InputError, match="240 feature cells"):
        read_rows(LOG, {"features": "score_*"})


def test_assignments_with_rewards_need_no_column_options():
    weeks = [week.rename({"episode": "account_id", "deployment": "week"}) for week in generate_weeks(weeks=2)]
    weeks = [week.rename({"action": "treatment"}) for week in weeks]
    retrainer = build_retrainer(
        weeks[0], columns={"episode": "account_id", "deployment": "week", "action": "treatment"}
    )
    log = td.assign(
        build_retrainer(LOG).policy, weeks[1].drop("treatment"), id_column="account_id", deployment="2027-W03"
    )
    assert retrainer.update(log).transitions == 200
    rows = retrainer.state.history.build_rows(1)
    assert np.take(retrainer.actions, rows.action).tolist() == log["action"].to_list()
    assert (rows.propensity.tolist(), retrainer.holdings().held[1]["label"]) == (
        log["propensity"].to_list(),
        "2027-W03",
    )
    assert resolve_log(log).schema.has_ids
