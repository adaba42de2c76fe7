import numpy as np
import pytest

from tiderl._base.intervals import compute_mean_and_margin


@pytest.mark.parametrize("seeds", [2, 3, 10])
def test_intervals_over_few_seeds_hold_the_mean_95_times_in_100(seeds):
    mean, margin = compute_mean_and_margin(np.random.default_rng(0).normal(size=(seeds, 20_000)))
    assert (np.abs(mean) <= margin).mean() == pytest.approx(0.95, abs=0.006)
