"""Sample logs and comparisons for the tests of the readers and of the weekly state."""

import numpy as np
import polars as pl
import pytest

import tiderl as td


def generate_panel(count=200, weeks=6, churn=0.0, seed=0):
    """A row for each customer and week. An offer pays 0.5, and makes a regular, who pays 1.25 more."""
    rng = np.random.default_rng(seed)
    offer = rng.random((count, weeks)) < 0.5
    regular = np.c_[np.zeros(count, bool), offer[:, :-1]]
    leaves = rng.random((count, weeks)) < churn
    customer, week = np.indices(offer.shape)
    rows = pl.DataFrame(
        {
            "episode": customer.ravel(),
            "time": week.ravel(),
            "state": np.where(regular, "regular", "new").ravel(),
            "action": np.where(offer, "offer", "wait").ravel(),
            "reward": (1.25 * regular + 0.5 * offer + rng.integers(0, 4, offer.shape) / 8).ravel(),
            "terminated": leaves.ravel(),
        }
    )
    return rows.filter((np.cumsum(leaves, axis=1) - leaves == 0).ravel())


def generate_weeks(**options):
    """Split `generate_panel` into one log per week."""
    return generate_panel(**options).rename({"time": "deployment"}).sort("deployment").partition_by("deployment")


def build_retrainer(*logs, method="pooled", **options):
    retrainer = td.Retrainer(0.9, solver="newton", method=method)
    for log in logs:
        retrainer.update(log, **options)
    return retrainer


def collect_statistics(retrainer):
    """Map each deployment's cells and starts, by name and without folds, to their sums."""
    history = retrainer.state.history
    states = retrainer.states
    statistics_by_cell = {}
    for index in range(len(history.entries)):
        statistics = history.compute_statistics(index)
        counts = statistics.to_table()
        for row, target, ends, weight, reward in zip(
            counts.rows, counts.target, counts.ends, counts.weight, counts.reward, strict=True
        ):
            state, action = divmod(int(row), len(retrainer.actions))
            cell = (index, states[state], retrainer.actions[action], states[target], bool(ends))
            statistics_by_cell[*cell, "steps"] = weight
            statistics_by_cell[*cell, "reward"] = reward
        statistics_by_cell |= {
            (index, name): count for name, count in zip(states, statistics.starts.sum(0), strict=True) if count
        }
    return statistics_by_cell


def assert_same_state(actual, expected):
    """Two retrainers hold the same sums, and have released the same policy."""
    assert collect_statistics(actual) == pytest.approx(collect_statistics(expected))
    assert set(actual.states) == set(expected.states)
    for state in expected.states:
        assert actual.policy.distribution(state) == pytest.approx(expected.policy.distribution(state), abs=1e-6)


def list_transitions(log):
    """A `Log`'s transitions as (state, action, reward, next state), with None after an end."""
    states = log.spaces.observations
    columns = zip(log.state, log.action, log.reward, log.next_state, log.ends, strict=True)
    return [
        (states[state], log.spaces.actions[action], reward, None if ends else states[next_state])
        for state, action, reward, next_state, ends in columns
    ]
