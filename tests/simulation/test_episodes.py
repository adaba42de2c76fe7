import numpy as np
import pytest
from random_models import make_random_mdp

import tiderl as td
from tiderl.simulation import episodes as sampling
from tiderl.simulation.episodes import EpisodeSampler

METHODS = {"alias": {"_SIMD_MAX_OUTCOMES": 0}, "simd": {}, "binomial": {"_SPLIT_COST": 0}}


@pytest.fixture(params=METHODS)
def sampler(request, monkeypatch):
    for name, value in METHODS[request.param].items():
        monkeypatch.setattr(sampling, name, value)
    return EpisodeSampler(np.random.default_rng(0))


def test_counts_have_the_exact_mean_and_what_cannot_happen_never_does(sampler):
    """One sampler serves models with other outcomes in turn."""
    random = np.random.default_rng(0)
    for seed, states in enumerate([8, 8, 21]):
        model = make_random_mdp(seed, states, ends=True)[0]
        policy = random.dirichlet(np.ones(3), states) * (np.arange(3) != random.integers(3, size=(states, 1)))
        policy /= policy.sum(axis=1, keepdims=True)
        table = model.table
        distribution = model.start
        expected = np.zeros(len(table.target))
        for _ in range(6):
            taken = (distribution[:, None] * policy).ravel()[table.rows] * table.weight
            expected += 300 * 1001 * taken
            distribution = np.bincount(table.target, taken * ~table.ends, states)
        runs = [sampler.sample_counts(model, policy, 1001, 6) for _ in range(300)]
        counts = sum(run[0] for run in runs)
        assert (np.abs(counts - expected) <= 6 * np.sqrt(expected)).all()
        assert sum(run[2] for run in runs) == counts.sum()


def test_episodes_are_independent(sampler):
    """Each stays for good in the first state that it draws, so a count is binomial, and the same at every step."""
    model = td.Model.from_arrays(np.eye(2)[:, None], [[0], [1]], [0.7, 0.3], 0.5)
    runs = [sampler.sample_counts(model, np.ones((2, 1)), 100, 3) for _ in range(2000)]
    stayed = np.array([counts[1] for counts, *_ in runs]) / 3
    assert [mean_return for *_, mean_return in runs] == pytest.approx(1.75 * stayed / 100)
    assert stayed.mean() == pytest.approx(30, abs=0.4)
    assert stayed.var() == pytest.approx(21, rel=0.12)
