"""The archives in umb/ are Storm's exports of the PRISM files beside them, and the expected values are Storm's."""

import io
import json
import tarfile
from pathlib import Path

import numpy as np
import pytest

import tiderl as td

MACHINE = Path(__file__).with_name("umb") / "machine.umb"


def write_modified(path, modify, mode="w"):
    """Copy MACHINE after `modify(members, index)` has edited it."""
    with tarfile.open(MACHINE) as archive:
        members = {member.name: archive.extractfile(member).read() for member in archive if member.isfile()}
    index = json.loads(members["index.json"])
    modify(members, index)
    members["index.json"] = json.dumps(index).encode()
    with tarfile.open(path, mode) as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


@pytest.mark.parametrize(
    ("objective", "expected"),
    [
        ({"goal": "broken"}, 0.675),
        ({"goal": "broken", "costs": True}, 0),
        ({"goal": '(wear=2 & shift<0) | !(shift!=1) & !"finished"'}, 7 / 12),
        ({"goal": "wear=0"}, 1),
        ({"goal": "finished", "reward": "time", "costs": True}, 8.554054),
        ({"goal": "done", "reward": "wear", "costs": True}, 3),
    ],
)
def test_values_match_storm(objective, expected):
    assert td.plan(td.load(MACHINE, **objective)).value == pytest.approx(expected, rel=1e-6, abs=1e-12)


def test_variables_become_columns_and_labels_become_actions():
    model = td.load(MACHINE, 0.9, reward="wear")
    assert model.actions == ("<unlabeled>", "repair", "run", "run#2")
    assert model.state_labels[0]._asdict() == {"done": 0, "wear": 0, "shift": -1}
    assert model.rewards.max(axis=1).tolist() == [state.wear * (not state.done) for state in model.state_labels]


def test_a_pomdp_keeps_its_observations():
    assert td.plan(td.load(MACHINE.with_name("guess.umb"), goal="goal"), effort=0.05).value == pytest.approx(0.6)


@pytest.mark.parametrize("mode", ["w", "w:xz"])
def test_labels_and_valuations_are_optional(tmp_path, mode):
    def strip_names(members, index):
        del index["valuations"], members["actions/choices/strings.bin"]

    model = td.load(write_modified(tmp_path / "m.umb", strip_names, mode), goal="broken")
    assert (model.actions, model.states[:2]) == (("0", "1", "2"), ("0", "1"))
    assert td.plan(model).value == pytest.approx(0.675)


def test_a_free_loop_that_avoids_the_goal_is_not_a_minimum(tmp_path):
    def charge_only_for_actions(_, index):
        index["annotations"]["rewards"]["time"]["applies-to"] = ["choices"]

    # Idling in the broken state is now free, but a repair costs 2.5. A run breaks with probability 0.75³.
    path = write_modified(tmp_path / "m.umb", charge_only_for_actions)
    td.save(td.load(path, goal="finished", reward="time", costs=True), tmp_path / "m.npz")
    assert td.plan(tmp_path / "m.npz").value == pytest.approx(2.5 * 0.421875 / (1 - 0.421875))
    with pytest.raises(td.InputError):
        td.plan(td.load(path, goal="finished", reward="wear"))


@pytest.mark.parametrize(
    ("objective", "message"),
    [
        ({}, 'labels are "broken", "deadlock", "finished", and its reward structures "time", "wear"'),
        ({"goal": "finishd"}, 'Did you mean "finished"'),
        ({"reward": "tim"}, 'Did you mean "time"'),
        ({"goal": "wear=9"}, "no state satisfies"),
        ({"goal": "wear=1 &"}, "cannot parse"),
        ({"goal": "print(wear)"}, "cannot parse"),
        ({"gaol": "finished"}, 'Did you mean "goal"'),
    ],
)
def test_a_bad_objective_is_named(objective, message):
    with pytest.raises(td.InputError, match=f"machine.umb: .*{message}"):
        td.load(MACHINE, **objective)


@pytest.mark.parametrize(
    ("system", "members", "message"),
    [
        ({"time": "stochastic"}, {}, "continuous-time"),
        ({"#players": 2}, {}, "game of 2 players"),
        ({"#states": 10**9}, {}, "above the limit"),
        ({"#branches": 55}, {}, "must hold offsets"),
        ({"branch-probability-type": {"type": "rational"}}, {}, 'of type "rational"'),
        ({}, {"branch-to-target.bin": np.full(54, 21, "<u8").tobytes()}, "holds the index 21"),
        ({}, {"branch-to-probability.bin": np.full(54, 0.5).tobytes()}, "sum to"),
        ({}, {"state-is-initial.bin": bytes(8)}, "no initial state"),
    ],
)
def test_an_unsupported_or_damaged_archive_is_named(tmp_path, system, members, message):
    def damage(original_members, index):
        index["transition-system"] |= system
        original_members |= members

    with pytest.raises(td.InputError, match=message):
        td.load(write_modified(tmp_path / "m.umb", damage), goal="broken")


@pytest.mark.parametrize("length", [0, 20, 600])
def test_a_truncated_archive_is_named(tmp_path, length):
    (tmp_path / "m.umb").write_bytes(MACHINE.read_bytes()[:length])
    with pytest.raises(td.InputError, match="not a complete UMB archive"):
        td.load(tmp_path / "m.umb", goal="broken")


def test_a_wrong_checksum_is_named(tmp_path):
    path = write_modified(tmp_path / "m.umb", lambda *_: None, "w:gz")
    content = bytearray(path.read_bytes())
    content[-8] ^= 1
    path.write_bytes(content)
    with pytest.raises(td.InputError, match="CRC check failed"):
        td.load(path, goal="broken")


def test_an_offset_beyond_int64_is_named(tmp_path):
    def damage(_, index):
        index["valuations"]["states"]["classes"][0]["variables"][0]["offset"] = 2**63

    with pytest.raises(td.InputError, match="offset"):
        td.load(write_modified(tmp_path / "m.umb", damage), goal="broken")
