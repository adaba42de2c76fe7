import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tiderl.data.logged.columnar import make_constant
from tiderl.data.logged.packing import PackedArrays
from tiderl.data.merging import merge_moments


@given(st.integers(0, 1000), st.integers(0, 60), st.sampled_from([3, 2**30]))
def test_merged_moments_match_numpy(seed, size, radix):
    """The larger radix leaves no unused bits in the keys."""
    rng = np.random.default_rng(seed)
    first, second = rng.integers(3, size=(2, size))
    weight = rng.integers(3, size=size)
    reward = 1e6 + rng.normal(size=size)
    actual = merge_moments([first, second], [radix, radix], weight, reward, np.zeros(size))
    cells = sorted(set(zip(first[weight > 0], second[weight > 0], strict=True)))
    assert list(zip(*actual[:2], strict=True)) == cells
    for cell, *moments in zip(cells, *actual[2:], strict=True):
        rows = np.repeat(reward, weight * (first == cell[0]) * (second == cell[1]))
        assert moments == pytest.approx([len(rows), rows.mean(), rows.var() * len(rows)], rel=1e-7, abs=1e-9)


def test_packing_round_trips_all_dtypes():
    rng = np.random.default_rng(0)
    arrays = {
        "money": np.append(rng.integers(99, size=5000) / 100, np.nan),
        "noise": rng.normal(size=(30, 70)).T,
        "flags": rng.random(9) < 0.5,
        "ids": rng.integers(2**62, size=9),
        "constant": make_constant(-1, 7, np.int8),
        "none": np.zeros((0, 3), np.uint8),
    }
    np.testing.assert_equal(PackedArrays.from_text(PackedArrays(arrays).text).arrays, arrays)
