"""Logs as RL tools lay them out."""

from collections import Counter

import gymnasium
import numpy as np
import pandas as pd
import polars as pl
import pytest
from sample_logs import list_transitions

import tiderl as td

# An episode that ends, one that is cut, and one that ends at once.
TRANSITIONS = [("0", "1", 0.5, "1"), ("1", "0", 2, None), ("0", "0", -1, "2"), ("2", "1", 3, "1"), ("1", "1", 4, None)]
D4RL = {
    "observations": np.array([0, 1, 0, 2, 1]),
    "actions": np.array([1, 0, 0, 1, 1]),
    "rewards": np.array([0.5, 2, -1, 3, 4], np.float32),
    "next_observations": np.array([1, 3, 2, 1, 3]),
    "terminals": np.array([0, 1, 0, 0, 1.0]),
    "timeouts": np.array([0, 0, 0, 1, 0], bool),
}
WITH_LAST_ROWS = {
    "observations": [0, 1, 3, 0, 2, 1, 1, 3],
    "actions": [1, 0, None, 0, 1, None, 1, None],
    "rewards": [0.5, 2, None, -1, 3, None, 4, None],
    "terminations": [False, True, None, False, False, None, True, None],
    "truncations": [False, False, None, False, True, None, False, None],
}


def assert_expected_transitions(source):
    log = td.read_log(source)
    assert (list_transitions(log), log.episodes) == (TRANSITIONS, 3)


def test_d4rl_and_d3rlpy_arrays_are_read():
    assert_expected_transitions(D4RL)
    assert_expected_transitions({name: array[:, None] for name, array in D4RL.items()})
    assert_expected_transitions(pd.DataFrame({name: list(array[:, None]) for name, array in D4RL.items()}))


def test_done_with_truncated_is_not_termination():
    log = pl.DataFrame(D4RL).with_columns(dones=(pl.col("terminals") > 0) | pl.col("timeouts"))
    assert_expected_transitions(log.drop("terminals"))


def test_savetxt_output_is_read(tmp_path):
    columns = D4RL | {"episode": [0, 0, 1, 1, 2]}
    np.savetxt(tmp_path / "log.csv", np.column_stack(list(columns.values())), delimiter=",", header=",".join(columns))
    assert_expected_transitions(tmp_path / "log.csv")


@pytest.mark.parametrize(
    "extra_columns", [{}, {"episode_id": [0, 0, 0, 1, 1, 1, 2, 2], "step": [0, 1, 2, 0, 1, 2, 0, 1]}]
)
def test_minari_final_observation_row_is_next_state(extra_columns, tmp_path):
    frame = pd.DataFrame(WITH_LAST_ROWS | extra_columns)
    frame.to_csv(tmp_path / "log.csv")
    assert_expected_transitions(frame)
    assert_expected_transitions(tmp_path / "log.csv")
    with pytest.raises(td.InputError, match="observations has 3, actions has 2"):
        td.read_log({"observations": [0, 1, 3], "actions": [1, 0], "rewards": [0.5, 2]})


def test_rlds_is_last_row_is_next_state():
    log = pl.DataFrame(WITH_LAST_ROWS).select(
        "observations",
        pl.col("actions", "rewards").fill_null(0),
        is_last=pl.col("actions").is_null(),
        is_terminal=pl.col("observations") == 3,
    )
    assert_expected_transitions(log)


def test_vector_observations_become_multi_column_states():
    log = D4RL | {name: np.c_[D4RL[name], 0 * D4RL[name] + 7] for name in ("observations", "next_observations")}
    assert list_transitions(td.read_log(log))[0] == ("[0, 7]", "1", 0.5, "[1, 7]")


@pytest.mark.parametrize("name", ["FrozenLake-v1", "Blackjack-v1"])
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize("with_next", [True, False])
def test_vector_environment_reset_rows_are_dropped(name, mode, with_next):
    environments = gymnasium.make_vec(name, 4, "sync", vector_kwargs={"autoreset_mode": mode})
    environments.action_space.seed(0)
    observation, _ = environments.reset(seed=0)
    resetting = np.zeros(4, bool)
    parts = []
    for step in range(200):
        action = environments.action_space.sample()
        next_observation, reward, terminated, truncated, _ = environments.step(action)
        columns = {
            "obs": np.array(observation).T,
            "next_obs": np.array(next_observation).T,
            "action": action,
            "reward": reward,
        }
        flags = {"terminated": terminated, "truncated": truncated, "false": resetting}
        parts.append(pl.DataFrame({"env": range(4), "step": step, **columns, **flags}))
        resetting = (terminated | truncated) & (mode == "NextStep")
        observation = next_observation
    rows = pl.concat(parts) if with_next else pl.concat(parts).drop("next_obs")
    actual = td.read_log(rows)
    real = rows.filter(~pl.col("false"))
    assert Counter(list_transitions(actual)) == Counter(list_transitions(td.read_log(real.drop("step"))))
    assert len(real) - 4 <= len(actual) <= len(real)
