"""States that earlier releases wrote, with the results that those releases gave.

version1/ holds the first five deployments of its steps.csv. version2/ holds all but the last of its own, the newest
after a correction. from_version1.json is version1/mdrr.json after a version 2 update with the sixth.
"""

import json
import shutil
from pathlib import Path

import polars as pl
import pytest
from sample_logs import build_retrainer

import tiderl as td
from tiderl._base.files import is_state_file

FIXTURE_DIRECTORY = Path(__file__).parent / "version1"
VERSION_1_RESULTS = {
    "pooled": [(118, 5.68503624505959, [0.025, 0.975]), (143, 5.117749857861732, [0.975, 0.975])],
    "mdrr": [
        (76, 2.2578539731260987, [0.975, 0.7995624887153946]),
        (62, 3.5928443487361, [0.15271271668888015, 0.912808460368981]),
    ],
}
VERSION_1_LOG = pl.read_csv(FIXTURE_DIRECTORY / "steps.csv")


def assert_version_1_result(update, expected):
    transitions, value, probabilities = expected
    assert (update.transitions, update.estimated_value) == (transitions, pytest.approx(value))
    assert [update.policy.distribution(state)[1] for state in ("new", "regular")] == pytest.approx(probabilities)


@pytest.mark.parametrize("method", VERSION_1_RESULTS)
def test_version_1_state_continues_with_same_results(method, tmp_path):
    path = shutil.copy(FIXTURE_DIRECTORY / f"{method}.json", tmp_path)
    assert is_state_file(path)
    with td.Retrainer.open(path) as retrainer:
        update = retrainer.update(VERSION_1_LOG.filter(pl.col("deployment") < "2026-03-06"))
        assert (len(update.skipped), update.deployments, update.retrained) == (5, 5, False)
        assert update.transitions == VERSION_1_RESULTS[method][0][0]
        assert retrainer.policy.probabilities[0, :, 1] == pytest.approx(VERSION_1_RESULTS[method][0][2])
    with td.Retrainer.open(path) as retrainer:
        assert_version_1_result(retrainer.update(FIXTURE_DIRECTORY / "steps.csv"), VERSION_1_RESULTS[method][1])
        assert [retrainer.state.history.compute_statistics(index).has_variance for index in (0, 1)] == [False, True]


def test_new_state_reproduces_version_1_results():
    weeks = VERSION_1_LOG.partition_by("deployment")
    retrainer = build_retrainer(*weeks[:4], method="pooled")
    for week, expected in zip(weeks[4:], VERSION_1_RESULTS["pooled"], strict=True):
        assert_version_1_result(retrainer.update(week), expected)


def test_mdrr_keeps_version_1_sample_counts():
    """MDRR draws the samples at random, so only their count is compared."""
    weeks = VERSION_1_LOG.partition_by("deployment")
    retrainer = build_retrainer(*weeks[:4], method="mdrr")
    assert [retrainer.update(week).transitions for week in weeks[4:]] == [
        kept for kept, *_ in VERSION_1_RESULTS["mdrr"]
    ]


def test_version_1_data_cannot_be_replaced_or_undone():
    retrainer = td.Retrainer.load(FIXTURE_DIRECTORY / "pooled.json")
    with pytest.raises(td.InputError, match='"2026-03-01" came from a version 1 state'):
        retrainer.update(VERSION_1_LOG.with_columns(pl.col("reward") + 1), replace=True)
    retrainer.update(VERSION_1_LOG.with_columns(pl.col("deployment").str.to_date()))
    assert retrainer.undo().deployments == 5
    with pytest.raises(td.InputError, match="cannot be undone"):
        retrainer.undo()


VERSION_2_DIRECTORY = FIXTURE_DIRECTORY.with_name("version2")


@pytest.mark.parametrize("name", ["weekly", "weekly_newton", "fortnightly"])
def test_version_2_state_continues_with_same_results(name, tmp_path):
    """The ids are zero-padded, which version 2 read as integers."""
    expected = json.loads((VERSION_2_DIRECTORY / "expected.json").read_text())[name]
    path = shutil.copy(VERSION_2_DIRECTORY / f"{name}.json", tmp_path)
    with td.Retrainer.open(path) as retrainer:
        holdings = retrainer.holdings()
        assert (holdings.held, holdings.open_episodes) == (expected["held"], expected["open_episodes"])
        assert retrainer.policy.probabilities[0].tolist() == expected["policy"]
    assert json.loads(Path(path).read_text())["format_version"] == 3
    with td.Retrainer.open(path) as retrainer:
        update = retrainer.update(VERSION_2_DIRECTORY / "steps.csv")
        assert (len(update.skipped), update.episodes) == (len(expected["held"]), 30)
        assert update.transitions == expected["next_transitions"]
        if name != "weekly":  # The default solver's estimator has changed.
            assert update.estimated_value == pytest.approx(expected["next_value"])
        rows = retrainer.state.history.build_rows()
        assert (rows.start_weight.sum(), (rows.weight == 1).all()) == (30, name != "fortnightly")
    with td.Retrainer.open(path) as retrainer:
        assert retrainer.undo().held == expected["held"]
        assert retrainer.undo().held[-1]["mean_reward"] == pytest.approx(expected["held"][-1]["mean_reward"] + 1)


def test_version_2_state_keeps_its_version_1_data():
    retrainer = td.Retrainer.load(VERSION_2_DIRECTORY / "from_version1.json")
    assert len(retrainer.update(VERSION_1_LOG).skipped) == 6
    assert retrainer.undo().deployments == 5
    assert_version_1_result(retrainer.update(VERSION_1_LOG), VERSION_1_RESULTS["mdrr"][1])


@pytest.mark.parametrize("key", ["entries", "records", "estimated_value", "lift_interval", "state_columns", "added"])
def test_version_2_state_with_damaged_key_is_rejected(key, tmp_path):
    text = (VERSION_2_DIRECTORY / "weekly.json").read_text()
    (tmp_path / "state.json").write_text(text.replace(f'"{key}":', f'"x{key[1:]}":', 1))
    with pytest.raises(td.InputError, match="damaged"):
        td.Retrainer.load(tmp_path / "state.json")
