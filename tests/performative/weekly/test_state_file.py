"""The state's files: undo of settings, checksums, permissions, concurrent writers and the file of features."""

import json
import os
import stat

import numpy as np
import polars as pl
import pytest
from sample_logs import build_retrainer, generate_weeks

import tiderl as td
from tiderl.data.logged import sampling

WEEKS = [week.with_columns(age=pl.col("episode") + 0.5) for week in generate_weeks(count=100)]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.json"


def apply_updates(path, weeks, columns=None, **settings):
    for week in weeks:
        with td.Retrainer.open(path, discount=0.9, **settings) as retrainer:
            retrainer.update(week, columns)


def undo_update(path):
    with td.Retrainer.open(path) as retrainer:
        return retrainer.undo()


def test_undo_restores_settings(path):
    apply_updates(path, WEEKS[:2])
    expected = td.Retrainer.load(path)
    apply_updates(path, WEEKS[2:3], risk=0.5, baseline="uniform", allowed="all")
    retrainer = td.Retrainer.load(path)
    assert retrainer.undo().settings == expected.settings
    assert retrainer.update(WEEKS[2]).lift == expected.update(WEEKS[2]).lift


@pytest.mark.parametrize("repeats_log", [False, True])
def test_undo_of_settings_change_keeps_data(path, repeats_log):
    apply_updates(path, WEEKS[:3])
    expected = td.Retrainer.load(path)
    with td.Retrainer.open(path, risk=0.5) as retrainer:
        if repeats_log:
            retrainer.update(WEEKS[2])
    assert (undo_update(path).deployments, td.Retrainer.load(path).settings) == (3, expected.settings)
    assert td.Retrainer.load(path).policy.distribution("new") == expected.policy.distribution("new")
    assert undo_update(path).deployments == 2


def test_every_bit_flip_is_rejected(path):
    build_retrainer(*WEEKS[:2]).save(path)
    content = path.read_bytes()
    for index in [*range(60), *range(60, len(content), 97)]:
        path.write_bytes(content[:index] + bytes([content[index] ^ 1]) + content[index + 1 :])
        with pytest.raises(td.InputError):
            td.Retrainer.load(path)


def test_indented_file_is_read(path):
    build_retrainer(*WEEKS[:2]).save(path)
    path.write_text(json.dumps(json.loads(path.read_text()), indent=2))
    apply_updates(path, WEEKS[2:3])
    assert td.Retrainer.load(path).deployments == 3


@pytest.mark.skipif(os.name != "posix", reason="requires POSIX file modes")
def test_state_is_no_more_readable_than_its_logs(path, tmp_path):
    log_path = tmp_path / "log.csv"

    def update_with_mode(week, mode):
        week.write_csv(log_path)
        log_path.chmod(mode)
        apply_updates(path, [log_path], {"features": "age"}, solver="newton")
        return {stat.S_IMODE(file.stat().st_mode) for file in tmp_path.glob("state*")}

    assert update_with_mode(WEEKS[0], 0o644) == {0o600}
    path.chmod(0o664)
    assert update_with_mode(WEEKS[1], 0o644) == {0o664}
    assert update_with_mode(WEEKS[2], 0o640) == {0o660}
    assert update_with_mode(WEEKS[3], 0o600) == {0o600}


@pytest.mark.parametrize("change", [{"weeks": WEEKS[1:2]}, {"weeks": WEEKS[:1], "risk": 0.001}])
def test_save_does_not_lose_another_writers_change(path, change):
    creator = td.Retrainer(0.9)
    creator.update(WEEKS[0])
    creator.save(path)
    loader = td.Retrainer.load(path)
    apply_updates(path, **change)
    for stale in (creator, loader):
        with pytest.raises(td.InputError, match="another update"):
            stale.save(path)


def test_save_replaces_unseen_file_only_without_loss(path):
    build_retrainer(*WEEKS[:2]).save(path)
    build_retrainer(*WEEKS[:3]).save(path)
    with pytest.raises(td.InputError, match="would be lost"):
        build_retrainer(*WEEKS[:2]).save(path)
    WEEKS[0].write_csv(path)
    with pytest.raises(td.InputError, match="not a retrainer's state"):
        build_retrainer(*WEEKS[:2]).save(path)


def test_feature_sample_is_bounded_and_restored_by_undo(path, tmp_path, monkeypatch):
    monkeypatch.setattr(sampling, "MAX_SAMPLE_ROWS", 150)
    apply_updates(path, WEEKS[:5], {"features": "age"}, solver="newton")
    expected = td.Retrainer.load(path).state.history.build_rows()
    assert set(np.bincount(expected.cluster)) == {5}
    apply_updates(path, WEEKS[5:])
    (columns_path,) = tmp_path.glob("state.json.*.parquet")
    assert len(pl.read_parquet(columns_path)) < 300
    undo_update(path)
    rows = td.Retrainer.load(path).state.history.build_rows()
    assert (rows.columns.equals(expected.columns), rows.reward.tolist()) == (True, expected.reward.tolist())


def test_damaged_or_missing_feature_file_is_named(path, tmp_path):
    apply_updates(path, WEEKS[:2], {"features": "age"}, solver="newton")
    (columns_path,) = tmp_path.glob("*.parquet")
    columns_path.write_bytes(columns_path.read_bytes()[:-1])
    with pytest.raises(td.InputError, match=f"{columns_path.name} is damaged"):
        td.Retrainer.load(path)
    columns_path.unlink()
    with pytest.raises(td.InputError, match=f"{columns_path.name}, which is missing"):
        td.Retrainer.load(path)


def test_failed_write_keeps_state_and_features(path, monkeypatch):
    apply_updates(path, WEEKS[:2], {"features": "age"}, solver="newton")
    with monkeypatch.context() as patch, pytest.raises(td.InputError, match="limit"):
        patch.setattr("tiderl._base.limits.FILE_BYTES", path.stat().st_size)
        apply_updates(path, WEEKS[2:3])
    assert len(td.Retrainer.load(path).state.history.build_rows().columns) == 200
