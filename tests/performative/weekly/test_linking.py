"""Linking of episodes across deployments, on logs small enough to list the expected transitions."""

import polars as pl
import pytest
from sample_logs import build_retrainer, generate_panel, generate_weeks, list_transitions

import tiderl as td


def build_log(*rows, columns="deployment episode state next_state"):
    return pl.DataFrame(list(rows), columns.split(), orient="row").with_columns(action=pl.lit("x"), reward=1)


@pytest.mark.parametrize("deployments", [(1, 1, 1), (1, 2, 3)])
def test_next_state_mismatch_with_id_is_a_gap(deployments):
    rows = zip(deployments, [7] * 3, "abd", "bce", strict=True)
    log = td.read_log(build_log(*rows))
    assert (log.step.tolist(), log.episodes) == ([0, 1, 0], 1)


def test_terminal_observation_in_next_deployment_terminates_step():
    log = pl.DataFrame(
        {
            "deployment": [1, 1, 2, 2],
            "episode": [1, 2, 1, 2],
            "state": ["a", "a", "gone", "b"],
            "action": ["x", "x", None, "x"],
            "reward": [1, 2, None, 3],
            "terminated": [0, 0, 1, 0],
        }
    )
    assert list_transitions(td.read_log(log)) == [("a", "x", 1, None), ("a", "x", 2, "b")]
    assert build_retrainer(log).state.history.compute_statistics(0).cells.ends.sum() == 1


def test_terminations_without_linked_rows_have_no_weight():
    log = generate_panel(count=2000, churn=0.1).with_columns(state="time", action=0)
    visits = build_retrainer(log).state.history.compute_statistics(0).visits[:, 0]
    assert visits == pytest.approx([*log["time"].value_counts().sort("time")["count"][:5], 0], rel=1e-3)
    assert len(td.read_log(log)) == (log["time"] < 5).sum()


def test_one_open_episode_does_not_discard_terminations():
    assert (
        build_retrainer()
        .update(generate_panel(count=1001, weeks=1).with_columns(terminated=pl.col("episode") > 0))
        .transitions
        == 1000
    )


@pytest.mark.parametrize("change", [{"next_state": pl.lit("regular")}, {"terminated": True}, {"truncated": True}])
def test_digest_covers_every_column(change):
    week = generate_weeks()[0].with_columns(next_state=pl.lit("new"))
    with pytest.raises(td.InputError, match="--replace"):
        build_retrainer(week, week.with_columns(**change))


def test_unlabelled_correction_is_detected_by_steps():
    with pytest.raises(td.InputError, match="count twice"):
        build_retrainer(generate_panel(), generate_panel().with_columns(pl.col("reward") + 1))


def test_undo_restores_columns_and_bins():
    retrainer = build_retrainer(generate_panel(), columns={"state": "episode"}, bins={"episode": 2})
    retrainer.undo()
    retrainer.update(generate_panel())
    assert retrainer.states == ("new", "regular")


def test_update_reports_default_regularization_in_the_unit_of_the_reward():
    log = generate_panel()
    retrainer = build_retrainer()
    update = retrainer.update(log)
    scaled = build_retrainer().update(log.with_columns(pl.col("reward") * 100))
    assert update.regularization > 0
    expected = (100 * update.regularization, 100 * update.regularization_cost)
    assert (scaled.regularization, scaled.regularization_cost) == pytest.approx(expected, abs=1e-6)
    assert retrainer.update(log).regularization == update.regularization
