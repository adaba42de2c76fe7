import numpy as np
import pandas as pd
import pytest

from tiderl.data.linked_rows import compute_cluster_keys
from tiderl.data.sufficient_statistics import (
    FOLD_COUNT,
    SufficientStatistics,
    Transitions,
    assign_folds,
    compute_time_buckets,
    count_starts,
    sum_statistics,
    summarize_transitions,
)

SHAPE = (7, 3)


def generate_transitions(size, seed=0, offset=0.0):
    rng = np.random.default_rng(seed)
    state, action, next_state, fold = (rng.integers(limit, size=size) for limit in (7, 3, 7, FOLD_COUNT))
    return Transitions(state, action, offset + rng.normal(size=size), next_state, rng.random(size) < 0.1, fold)


def summarize_with_starts(transitions):
    return summarize_transitions(transitions, SHAPE, count_starts(transitions.state, transitions.fold, SHAPE[0]))


def assert_same_statistics(first, second):
    for name, array in first.to_arrays().items():
        np.testing.assert_allclose(array, second.to_arrays()[name], atol=1e-9, err_msg=name)


def test_moments_match_pandas_at_large_offset():
    transitions = generate_transitions(5000, offset=1e8)
    groups = pd.DataFrame(transitions._asdict()).groupby(["state", "action", "next_state", "ends", "fold"]).reward
    cells = summarize_with_starts(transitions).cells
    assert list(zip(*cells[:5], strict=True)) == list(groups.size().index)
    np.testing.assert_array_equal(cells.weight, groups.size())
    np.testing.assert_allclose(cells.reward - 1e8, groups.mean() - 1e8, atol=1e-6)
    np.testing.assert_allclose(cells.squares, groups.var(ddof=0) * groups.size(), atol=1e-5)


def test_parts_sum_to_whole():
    transitions = generate_transitions(3000)
    parts = [
        summarize_with_starts(Transitions(*(column[span] for column in transitions)))
        for span in (slice(900), slice(0), slice(900, None))
    ]
    assert_same_statistics(sum_statistics(parts, deployment_count=1), summarize_with_starts(transitions))


def test_relabeling_commutes_with_summarizing():
    transitions = generate_transitions(500)
    states = np.array([8, 0, 3, 2, 1, 6, 5])
    actions = np.array([3, 1, 0])
    relabeled = transitions._replace(
        state=states[transitions.state], action=actions[transitions.action], next_state=states[transitions.next_state]
    )
    expected = summarize_transitions(relabeled, (9, 4), count_starts(relabeled.state, relabeled.fold, 9))
    assert_same_statistics(summarize_with_starts(transitions).relabel_indices((9, 4), states, actions), expected)


def test_arrays_round_trip():
    original = summarize_with_starts(generate_transitions(500))
    assert_same_statistics(SufficientStatistics.from_arrays(original.to_arrays()), original)


def test_table_round_trips_without_variance():
    original = summarize_with_starts(generate_transitions(500))
    converted = SufficientStatistics.from_table(original.to_table(), 3, original.starts.sum(axis=0))
    for column, expected in zip(converted.to_table(), original.to_table(), strict=True):
        np.testing.assert_allclose(column, expected)
    assert original.has_variance
    assert not sum_statistics([converted, original]).has_variance


def test_folds_are_balanced_for_regular_ids():
    for stride in (1, 10, 1000):
        folds = assign_folds(compute_cluster_keys(stride * np.arange(20_000)))
        assert np.bincount(folds) == pytest.approx(np.full(FOLD_COUNT, 2000), rel=0.1)


def test_buckets_cover_all_deployments_and_only_merge():
    for count in range(1, 300):
        assert [index for bucket in compute_time_buckets(count) for index in bucket] == list(range(count))
        assert {bucket.start for bucket in compute_time_buckets(count + 1)} <= {
            bucket.start for bucket in compute_time_buckets(count)
        } | {count}
    assert len(compute_time_buckets(200)) <= 23
