"""The state after logs that arrive in parts, late, twice, corrected or corrupt."""

import datetime
import json
import pickle
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sample_logs import assert_same_state, build_retrainer, collect_statistics, generate_panel, generate_weeks

import tiderl as td
from tiderl._base.files import is_state_file
from tiderl.data.sufficient_statistics import sum_statistics


def test_episodes_are_linked_across_deployments():
    weeks = generate_weeks()
    retrainer = build_retrainer()
    first = retrainer.update(weeks[0])
    assert (first.transitions, first.open_episodes, first.to_dict()["estimated_value"]) == (0, 200, None)
    updates = [retrainer.update(week) for week in weeks[1:]]
    assert [(item.transitions, item.episodes) for item in updates] == [(200 * week, 0) for week in range(1, 6)]
    assert_same_state(retrainer, build_retrainer(pl.concat(weeks)))
    assert_same_state(retrainer, build_retrainer(*(week.drop("deployment") for week in weeks)))
    assert_same_state(retrainer, build_retrainer(*map(td.read_log, weeks)))


@pytest.mark.parametrize("method", ["pooled", "rr", "mdrr"])
@pytest.mark.parametrize("as_deployments", [True, False])
def test_terminations_are_weighted_by_linked_fraction(method, as_deployments):
    """Everyone pays 1 a week and leaves with probability 0.1, which is worth 1 / (1 − 0.9 · 0.9)."""
    log = generate_panel(count=20_000, weeks=2, churn=0.1).with_columns(state=0, action=0, reward=1)
    logs = log.rename({"time": "deployment"}).sort("deployment").partition_by("deployment") if as_deployments else [log]
    update = build_retrainer(*logs[:-1], method=method).update(logs[-1], force=True)
    assert update.estimated_value == pytest.approx(1 / 0.19, rel=0.03)


def test_first_week_without_next_states_gives_no_estimate():
    update = build_retrainer().update(generate_weeks(churn=0.1)[0])
    assert update.transitions == 0
    assert np.isnan(update.estimated_value)
    assert "Keep what is deployed" in update.summary()


@given(st.permutations(range(5)), st.integers(0, 3), st.sampled_from(["pooled", "rr"]))
def test_arrival_order_does_not_matter(order, seed, method):
    weeks = [
        week.sample(fraction=0.9, shuffle=True, seed=seed) for week in generate_weeks(count=60, weeks=5, churn=0.1)
    ]
    assert_same_state(
        build_retrainer(*(weeks[index] for index in order), method=method),
        build_retrainer(pl.concat(weeks), method=method),
    )


def test_unlabelled_logs_are_sorted_by_date():
    log = generate_panel().with_columns(time=pl.date(2026, 3, 2) + pl.duration(weeks="time"))
    weeks = log.partition_by("time")
    assert_same_state(build_retrainer(*(weeks[index] for index in (0, 2, 1, 5, 3, 4))), build_retrainer(*weeks))


def test_missed_week_is_neither_transition_nor_start():
    weeks = generate_weeks()
    weeks[2] = weeks[2].filter(pl.col("episode") >= 20)
    retrainer = build_retrainer(*weeks)
    assert retrainer.holdings().transitions == 1000 - 2 * 20
    assert {key: count for key, count in collect_statistics(retrainer).items() if len(key) == 2} == {(0, "new"): 200}


def test_truncated_episode_resumes_in_next_deployment():
    parts = generate_panel().with_columns(part=pl.col("time") // 2).partition_by("part")
    assert_same_state(
        build_retrainer(*(part.with_columns(truncated=pl.col("time") % 2) for part in parts)), build_retrainer(*parts)
    )


def test_regrouped_rows_count_once():
    log = pl.concat(generate_weeks())
    assert (
        build_retrainer(
            log, log.drop("deployment"), log.filter(pl.col("deployment") > 3).drop("deployment")
        ).deployments
        == 6
    )
    assert build_retrainer(log.drop("deployment"), log).deployments == 1


@pytest.mark.parametrize(
    ("labels", "message"),
    [(["2026-02-03", "02/03/2026"], "day or month first"), (["week 51", "week 52", "week 1"], "new year")],
)
def test_ambiguous_label_order_is_rejected(labels, message):
    weeks = [week.with_columns(deployment=pl.lit(label)) for week, label in zip(generate_weeks(), labels, strict=False)]
    with pytest.raises(td.InputError, match=message):
        build_retrainer(*weeks[:-1]).update(weeks[-1], replace=True)


def test_reused_episode_numbers_start_new_episodes():
    first, second = (generate_panel(seed=seed) for seed in range(2))
    update = build_retrainer(first).update(second)
    assert (update.episodes, update.transitions) == (200, 2000)


def test_reordered_or_reformatted_rows_count_once(tmp_path):
    log = generate_panel()
    dated = log.with_columns(deployment=datetime.date(2026, 3, 16))
    log.reverse().with_columns(deployment=pl.lit("16/03/2026")).write_csv(tmp_path / "again.csv")
    retrainer = build_retrainer(dated)
    for again in (tmp_path / "again.csv", log, log.with_columns(deployment=datetime.datetime(2026, 3, 16))):
        update = retrainer.update(again)
        assert (update.skipped, update.transitions, update.retrained) == (["2026-03-16"], 1000, False)
    assert build_retrainer(log, log.reverse()).deployments == build_retrainer(log, dated).deployments == 1
    assert retrainer.undo().deployments == 0


@pytest.mark.parametrize("change", [{"reward": 1}, {"state": pl.lit("new")}, {"terminated": True}])
@pytest.mark.parametrize("index", [0, 2, 5])
def test_correction_requires_replace_and_can_be_undone(change, index):
    weeks = generate_weeks(churn=0.05)
    retrainer = build_retrainer(*weeks)
    chosen = pl.col("episode") % 7 == 0
    corrected = weeks[index].with_columns(
        pl.when(chosen).then(new).otherwise(name).alias(name) for name, new in change.items()
    )
    corrected = corrected.filter(pl.col("episode") != weeks[index]["episode"][0])
    with pytest.raises(td.InputError, match="--replace"):
        retrainer.update(corrected)
    assert retrainer.update(corrected, replace=True).replaced == [str(index)]
    assert_same_state(retrainer, build_retrainer(*weeks[:index], corrected, *weeks[index + 1 :]))
    retrainer.undo()
    assert_same_state(retrainer, build_retrainer(*weeks))
    retrainer.undo()
    assert_same_state(retrainer, build_retrainer(*weeks[:-1]))


def test_unlabelled_correction_is_detected_by_episode_and_time():
    log = generate_panel().with_columns(time=pl.date(2026, 3, 2) + pl.duration(days="time"))
    later = log.with_columns(time=pl.col("time") + pl.duration(days=6))
    corrected = log.with_columns(pl.col("reward") + 1)
    retrainer = build_retrainer(log, later)
    with pytest.raises(td.InputError, match=r"count twice.*--replace"):
        retrainer.update(corrected)
    with pytest.raises(td.InputError, match=r"2 deployments.*only the new rows"):
        retrainer.update([corrected, later.with_columns(pl.col("reward") + 1)])
    retrainer.update(corrected, replace=True)
    assert_same_state(retrainer, build_retrainer(corrected, later))


def replace_labels(week, column, **spellings):
    return week.with_columns(pl.col(column).replace(spellings))


@pytest.mark.parametrize(
    ("corrupt", "evidence"),
    [
        (lambda week: week.with_columns(pl.col("reward") * 100), r"about \d+ times as large"),
        (lambda week: week.with_columns(pl.col("reward") / 1000), "times as small"),
        (lambda week: week.with_columns(reward=0), "all its rewards are 0"),
        (lambda week: week.with_columns(-pl.col("reward")), "changed sign"),
        (lambda week: replace_labels(week, "action", offer="ofer"), '"ofer" looks like a misspelling of "offer"'),
        (lambda week: replace_labels(week, "action", wait="wiat"), '"wiat" looks like a misspelling of "wait"'),
        (lambda week: replace_labels(week, "state", regular="reguler"), '"regular" is gone'),
        (lambda week: week.with_columns(state="action", action="state"), "until now they were"),
    ],
)
def test_corrupt_deployment_is_rejected_with_evidence(corrupt, evidence):
    weeks = generate_weeks()
    retrainer = build_retrainer(*weeks[:3])
    with pytest.raises(td.InputError, match=f'deployment "3" looks broken.*{evidence}.*--accept'):
        retrainer.update(corrupt(weeks[3]))
    assert_same_state(retrainer, build_retrainer(*weeks[:3]))
    assert retrainer.update(corrupt(weeks[3]), accept=True).deployments == 4
    retrainer.update(weeks[3], replace=True)
    assert_same_state(retrainer, build_retrainer(*weeks[:4]))
    assert retrainer.actions == ("offer", "wait")


def test_noisy_deployments_are_accepted():
    rng = np.random.default_rng(0)
    retrainer = build_retrainer()
    for week in range(60):
        size = int(rng.choice([5, 30, 300]))
        reward = rng.lognormal(0, 2, size) * (rng.random(size) < 0.3) * rng.choice([1, 3])
        action = rng.choice(["wait", f"offer {week // 10}", "walk"], size)
        retrainer.update({"state": rng.integers(3, size=size), "action": action, "reward": reward, "done": [1] * size})
    assert retrainer.deployments == 60


def test_folds_hold_whole_episodes():
    log = generate_panel().with_columns(state="episode")
    history = build_retrainer(log.with_columns(deployment=pl.col("time") // 2)).state.history
    cells = sum_statistics([history.compute_statistics(index) for index in range(3)]).cells
    assert len(set(zip(cells.state, cells.fold, strict=True))) == 200
    assert len(set(cells.fold)) == 10


def test_cached_sums_equal_recomputed_sums(tmp_path):
    path = tmp_path / "state.json"
    for week in generate_weeks(count=50, weeks=9, churn=0.03):
        with td.Retrainer.open(path, discount=0.9, solver="newton") as retrainer:
            retrainer.update(week)
            history = retrainer.state.history
            size = len(history.entries)
            stored_sums = history.cached_sums
            expected = sum(
                ((index + 1) / size) ** 3 * history.compute_statistics(index).visits for index in range(size)
            )
            assert history.compute_pooled_statistics(size).visits == pytest.approx(expected)
            assert history.cached_sums is stored_sums
    assert [(item.start, item.stop) for item in stored_sums] == [(0, 8)]


def test_file_stores_columns_bins_and_updates(tmp_path):
    path = tmp_path / "state.json"
    weeks = [
        week.rename({"episode": "who"}).with_columns(spend=pl.col("who") * (1.5 + index))
        for index, week in enumerate(generate_weeks())
    ]
    options = {"columns": {"episode": "who", "state": ["state", "spend"]}, "bins": {"spend": 2}}
    for index, week in enumerate(weeks):
        with td.Retrainer.open(path, discount=0.9, solver="newton") as retrainer:
            retrainer.update(week, **({} if index else options))
    loaded = td.Retrainer.load(path)
    assert_same_state(loaded, build_retrainer(*weeks, columns=options["columns"], bins={"spend": [150]}))
    assert_same_state(pickle.loads(pickle.dumps(loaded)), loaded)
    assert loaded.policy.distribution(("new", 149.9)) == loaded.policy.distribution(("new", "under 150"))
    with pytest.raises(td.InputError, match=r"the edges \[150.0\]"):
        loaded.update(weeks[0], bins={"spend": [100]})
    holdings = loaded.holdings()
    assert [update["transitions"] for update in holdings.updates] == [0, 200, 400, 600, 800, 1000]
    assert (holdings.bins, holdings.columns["episode"], holdings.open_episodes) == ({"spend": [150]}, ["who"], 200)
    loaded.undo()
    assert_same_state(loaded, build_retrainer(*weeks[:-1], **options))
    assert is_state_file(path)


def test_concurrent_updates_are_serialized(tmp_path):
    def apply_update(week):
        with td.Retrainer.open(tmp_path / "state.json", discount=0.9, solver="newton") as retrainer:
            retrainer.update(week)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(apply_update, generate_weeks()))
    assert_same_state(td.Retrainer.load(tmp_path / "state.json"), build_retrainer(*generate_weeks()))


def test_stale_save_is_rejected(tmp_path):
    path = tmp_path / "state.json"
    weeks = generate_weeks()
    build_retrainer(weeks[0]).save(path)
    first, second = td.Retrainer.load(path), td.Retrainer.load(path)
    for week in weeks[1:3]:
        first.update(week)
        first.save(path)
    with pytest.raises(td.InputError, match="another update"):
        second.save(path)
    assert td.Retrainer.load(path).deployments == 3


def test_kill_during_write_keeps_old_state(tmp_path):
    path = tmp_path / "state.json"
    weeks = generate_weeks()
    build_retrainer(*weeks[:2]).save(path)
    code = f"""
import os, tiderl as td
os.fsync = lambda _: os.kill(os.getpid(), {signal.SIGKILL})
with td.Retrainer.open({str(path)!r}) as retrainer:
    retrainer.undo()
"""
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == -signal.SIGKILL
    assert list(tmp_path.glob(".*partial*"))
    with td.Retrainer.open(path) as retrainer:
        assert retrainer.update(weeks[2]).deployments == 3
    assert not list(tmp_path.glob(".*partial*"))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[: len(text) // 2], "damaged"),
        (lambda text: text.replace('"format_version":3', '"format_version":4'), "Upgrade"),
        (lambda text: text.replace('"open_tails":"K', '"open_tails":"A'), "damaged"),
        (lambda text: json.dumps({"format_version": 1, "actions": []}), "not a retrainer's state"),
    ],
)
def test_damaged_file_is_rejected_and_kept(tmp_path, damage, message):
    path = tmp_path / "state.json"
    build_retrainer(generate_weeks()[0]).save(path)
    text = damage(path.read_text())
    path.write_text(text)
    with pytest.raises(td.InputError, match=message), td.Retrainer.open(path) as retrainer:
        retrainer.update(generate_weeks()[1])
    assert path.read_text() == text
