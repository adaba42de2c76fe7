import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tiderl._base.errors import ConvergenceError
from tiderl._linalg import iterations, linear
from tiderl._linalg.sparse import Sparse

seeds = st.integers(0, 10**6)
sizes = st.sampled_from([1, 7, 40, 41, 150])
bandwidths = st.sampled_from([0, 1, 3, 1000])
discounts = st.sampled_from([0.3, 0.9, 0.999])


def to_sparse(dense):
    rows, target = np.nonzero(dense)
    offsets = np.searchsorted(rows, np.arange(len(dense) + 1))
    return Sparse(offsets.astype(np.uint32), target.astype(np.uint32), dense[rows, target])


def make_random_chain(random, size, bandwidth, discount):
    """Each node leads to three within `bandwidth` of it."""
    node = np.arange(size)[:, None]
    bandwidth = min(bandwidth, size)
    target = np.abs(node + random.integers(-bandwidth, bandwidth + 1, (size, 3))) % size
    dense = np.zeros((size, size))
    np.add.at(dense, (node, target), discount * random.dirichlet(np.ones(3), size))
    return dense


def solve_dense(dense, source):
    return np.linalg.solve(np.eye(len(dense)) - dense, source)


@given(seeds, sizes, bandwidths, discounts, st.sampled_from([1e-200, 1, 1e200]))
def test_values_and_visits_match_a_dense_solve_at_any_scale(seed, size, bandwidth, discount, scale):
    random = np.random.default_rng(seed)
    dense = make_random_chain(random, size, bandwidth, discount)
    source = random.random(size)
    assert linear.solve_values(to_sparse(dense), scale * source) / scale == pytest.approx(
        solve_dense(dense, source), rel=1e-8
    )
    assert linear.solve_occupancy(to_sparse(dense), source) == pytest.approx(
        solve_dense(dense.T, source), rel=1e-8, abs=1e-7
    )


@given(seeds, sizes, bandwidths, discounts, st.sampled_from([1e7, 1e12, 1e30, 1e300]), st.sampled_from([1e-8, 1, 1e3]))
def test_unreachable_penalty_does_not_reduce_accuracy(seed, size, bandwidth, discount, penalty, scale):
    random = np.random.default_rng(seed)
    good = make_random_chain(random, size, bandwidth, discount)
    bad = make_random_chain(random, 2 * size, 1000, discount)[size:]
    dense = np.vstack([np.hstack([good, 0 * good]), bad])
    source = np.append(scale * random.random(size), -penalty * random.random(size))
    order = random.permutation(2 * size)
    values = linear.solve_values(to_sparse(dense[order][:, order]), source[order])[np.argsort(order)]
    assert values[:size] == pytest.approx(solve_dense(good, source[:size]), rel=1e-8 / (1 - discount), abs=0)
    assert values[size:] == pytest.approx(solve_dense(dense, source)[size:], rel=1e-6)


def test_improbable_penalty_counts_by_its_probability():
    """Each step continues with probability 1/4, so the last node's 4^50 is worth 1 to the node 50 steps before it."""
    dense = np.eye(51, k=1) / 4
    source = np.append(np.ones(50), -(4.0**50))
    assert linear.solve_values(to_sparse(dense), source)[0] == pytest.approx(4 / 3 - 1, rel=1e-10)


def test_unreachable_nodes_have_exactly_zero_visits():
    dense = 0.9 * np.random.default_rng(0).dirichlet(np.ones(200), 200)
    dense[:150, 150:] = 0
    counts = linear.solve_occupancy(to_sparse(dense), np.eye(200)[0])
    assert not counts[150:].any()
    assert counts == pytest.approx(solve_dense(dense.T, np.eye(200)[0]), abs=1e-11)


@pytest.mark.parametrize("reset", [0, 1e-5])
def test_shuffled_cycle_is_solved_by_lu(reset):
    random = np.random.default_rng(0)
    order = random.permutation(1000)
    dense = np.zeros((1000, 1000))
    dense[order, np.roll(order, 1)] = 0.9999
    dense[:, 0] += reset
    source = random.random(1000)
    assert not iterations.run_bicgstab(to_sparse(dense), source, np.zeros(1000), 0.0, 100)
    assert linear.solve_values(to_sparse(dense), source) == pytest.approx(solve_dense(dense, source), rel=1e-9)
    assert linear.solve_occupancy(to_sparse(dense), source) == pytest.approx(solve_dense(dense.T, source), rel=1e-9)


def test_singular_system_is_refused():
    cycle = np.roll(np.eye(50), 1, axis=1)
    with pytest.raises(ConvergenceError, match="mixes too slowly"):
        linear.solve_values(to_sparse(cycle), np.ones(50))
