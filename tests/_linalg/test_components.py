import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from mdp_oracles import build_model, draw_sparse_transitions
from scipy.sparse import csgraph

from tiderl._linalg.components import find_components, find_end_components

seeds = st.integers(0, 10**6)


def label_components(transitions, mask):
    return csgraph.connected_components((transitions * mask[..., None]).any(axis=1), connection="strong")[1]


def is_same_partition(first, second):
    return np.array_equal(first[:, None] == first, second[:, None] == second)


@given(seeds, st.integers(1, 30))
def test_components_match_scipy_in_reverse_topological_order(seed, state_count):
    transitions = draw_sparse_transitions(np.random.default_rng(seed), state_count, 2, 0.3)
    order, offsets, labels = find_components(build_model(transitions, np.zeros((state_count, 2))).mdp)
    assert is_same_partition(labels, label_components(transitions, np.ones((state_count, 2))))
    assert np.array_equal(labels[order], np.repeat(np.arange(len(offsets) - 1), np.diff(offsets)))
    sources, _, targets = np.nonzero(transitions)
    assert (labels[sources] >= labels[targets]).all()


@given(seeds, st.integers(1, 30))
def test_end_components_match_the_plain_fixed_point(seed, state_count):
    transitions = draw_sparse_transitions(np.random.default_rng(seed), state_count, 3, 0.1)
    mdp = build_model(transitions, np.zeros((state_count, 3))).mdp
    is_continuing = transitions.sum(axis=2) == 1
    expected = is_continuing.copy()
    for _ in range(expected.size):
        expected_labels = label_components(transitions, expected)
        is_leaving = expected & (transitions * (expected_labels[:, None] != expected_labels)[:, None]).any(axis=2)
        expected &= ~is_leaving
        if not is_leaving.any():
            break
    is_internal, labels = find_end_components(mdp, is_continuing, find_components(mdp))
    assert np.array_equal(is_internal, expected)
    assert is_same_partition(labels[expected.any(axis=1)], expected_labels[expected.any(axis=1)])
