from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tiderl.data.fitting.baum_welch import BaumWelchTrainer
from tiderl.data.fitting.counts import ExpectedCounts
from tiderl.data.fitting.sequences import EncodedSequences
from tiderl.simulation.trace import Trace


def make_random_sequences(random, episodes, length, rewards=2, segment_length=1000):
    observations = random.integers(3, size=(episodes, length + 1))
    observations[::2, -1] = 4  # every other episode ends
    size = episodes * length
    reward = random.integers(rewards, size=size).astype(float)
    step = np.tile(np.arange(length), episodes)
    trace = Trace(
        step, observations[:, :-1].ravel(), random.integers(2, size=size), reward, observations[:, 1:].ravel()
    )
    return EncodedSequences.from_trace(trace, 2, 3, segment_length)


def make_random_counts(trainer, tied, splits, random):
    counts, _ = trainer.run_em_step(
        ExpectedCounts.create_empty(trainer.sequences, tied), np.arange(len(trainer.lengths))
    )
    for _ in range(splits):
        counts = counts.split_states(
            counts.state_group < counts.state_group[-1], np.full(len(counts.transitions), 0.4), random
        )
    return counts


def to_dense_parameters(counts):
    parameters = counts.estimate_parameters()
    transitions = parameters.transitions.reshape(-1, counts.state_count, parameters.stride)[..., : counts.state_count]
    return transitions.astype(float), parameters.emissions.reshape(-1, parameters.stride)[
        :, : counts.state_count
    ].astype(float)


def get_segment(sequences, segment):
    span = slice(*sequences.steps.offsets[segment : segment + 2])
    return sequences.steps.transition_symbol[span], sequences.steps.emission_symbol[span], sequences.steps.reward[span]


@pytest.mark.parametrize("tied", [False, True])
def test_em_step_matches_sum_over_paths(tied):
    random = np.random.default_rng(0)
    trainer = BaumWelchTrainer(make_random_sequences(random, 4, 3))
    counts = make_random_counts(trainer, tied, 1, random)
    transitions, emissions = to_dense_parameters(counts)
    expected = [np.zeros_like(transitions), np.zeros_like(emissions), np.zeros(transitions.shape[:2])]
    likelihood = 0.0
    paths = np.array([(0, *path) for path in product(range(counts.state_count), repeat=4)])
    for segment in range(4):
        transition_symbol, emission_symbol, reward = get_segment(trainer.sequences, segment)
        probabilities = (
            transitions[transition_symbol, paths[:, :-1], paths[:, 1:]] * emissions[emission_symbol, paths[:, 1:]]
        ).prod(axis=1)
        likelihood += np.log(probabilities.sum())
        posterior = (probabilities / probabilities.sum())[:, None]
        np.add.at(expected[0], (transition_symbol, paths[:, :-1], paths[:, 1:]), posterior)
        np.add.at(expected[1], (emission_symbol, paths[:, 1:]), posterior)
        np.add.at(expected[2], (transition_symbol, paths[:, :-1]), posterior * reward)
    actual, actual_likelihood = trainer.run_em_step(counts, np.arange(4))
    assert actual_likelihood == pytest.approx(likelihood, abs=1e-3)
    for actual_counts, expected_counts in zip(
        (actual.transitions, actual.emissions, actual.reward_sums), expected, strict=True
    ):
        assert actual_counts.ravel() == pytest.approx(expected_counts.ravel(), abs=1e-3)


@given(st.integers(0, 10**6), st.booleans(), st.integers(0, 5))
def test_likelihoods_match_matrix_products(seed, tied, splits):
    random = np.random.default_rng(seed)
    trainer = BaumWelchTrainer(make_random_sequences(random, 2, 40, segment_length=25))
    counts = make_random_counts(trainer, tied, splits, random)
    transitions, emissions = to_dense_parameters(counts)
    for segment, actual_likelihood in enumerate(trainer.compute_likelihoods(counts, np.arange(4))):
        weights = np.eye(counts.state_count)[0]
        for transition_symbol, emission_symbol, _ in zip(*get_segment(trainer.sequences, segment), strict=True):
            weights = weights @ transitions[transition_symbol] * emissions[emission_symbol]
        assert actual_likelihood == pytest.approx(np.log(weights.sum()), abs=1e-3)
    assert counts.sum_by_action(transitions.sum(axis=2)) == pytest.approx(1, abs=1e-4)
    assert trainer.run_em_step(counts, np.arange(4))[0].transitions.sum() == pytest.approx(84, rel=1e-3)


def test_reward_classes_split_at_wide_gaps():
    random = np.random.default_rng(0)
    reward = random.normal(size=1000) + 100 * (np.arange(1000) < 30)
    zeros = np.zeros(1000, int)
    coding = EncodedSequences.from_trace(Trace(np.arange(1000), zeros, zeros, reward, zeros), 1, 1, 1000).coding
    assert coding.mean[-3] == pytest.approx(reward[:30].mean())
    assert len(coding.mean) == 5 + 2
