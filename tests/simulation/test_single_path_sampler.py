import numpy as np
import pytest
from random_models import make_random_pomdp

import tiderl as td
from tiderl.core.exact.product import Product
from tiderl.simulation.interleaved_sampler import InterleavedSampler, SamplingTable
from tiderl.simulation.single_path_sampler import SinglePathSampler


@pytest.mark.parametrize("memory", [None, "window:2"])
@pytest.mark.parametrize("ends", [False, True])
def test_the_path_is_unbroken_and_has_the_distribution_of_the_general_simulator(memory, ends):
    model = make_random_pomdp(3, ends=ends)
    memory = td.Memory.of(model, memory)
    product = Product.from_model(model, memory)
    random = np.random.default_rng(0)
    policy = random.dirichlet([1, 1], (3, len(memory.labels)))
    cells = policy.size // 2
    totals = []
    for source in (
        SinglePathSampler(product, random),
        InterleavedSampler(SamplingTable.from_product(product), 0.0, random),
    ):
        source.set_policy(policy)
        parts = [[column.copy() for column in source.sample_steps(50_000)[:4]] for _ in range(4)]
        entry, reward, next_cell, last = map(np.concatenate, zip(*parts, strict=True))
        assert (last == (next_cell == cells)).all()
        assert (entry[1:] // 2 == next_cell[:-1])[~last[:-1]].all()
        move = entry * (cells + 1) + next_cell
        totals.append([np.bincount(move, each, policy.size * (cells + 1)) / len(move) for each in (None, reward)])
    assert np.array(totals[0]) == pytest.approx(np.array(totals[1]), abs=0.005)
