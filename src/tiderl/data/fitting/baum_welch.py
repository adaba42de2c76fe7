"""Baum–Welch (EM) for a hidden Markov model with actions, and the likelihood loss of merging two states."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tiderl._base.arrays import Array
from tiderl.data.fitting.counts import ExpectedCounts
from tiderl.data.fitting.forward_backward import (
    ACCUMULATE_COUNTS,
    FORWARD_ONLY,
    KEEP_LATTICE,
    CountAccumulators,
    HmmParameters,
    Lattice,
    run_forward_backward,
)
from tiderl.data.fitting.sequences import EncodedSequences

# Beam pruning: states whose filtered probability is at most this are dropped.
_BEAM_THRESHOLDS = {FORWARD_ONLY: 1e-12, ACCUMULATE_COUNTS: 1e-5, KEEP_LATTICE: -1.0}
_CHUNK_STEPS = 50_000  # few enough for float32 sums, and for a prompt Ctrl-C
_MAX_LATTICE_ENTRIES = 1_000_000
_MAX_MOMENTUM = 0.9


class BaumWelchTrainer:
    """Runs EM on subsets of the segments of `sequences`.

    Attributes:
        work: The cost so far, in units of about a nanosecond.
        check_cancelled: Called before each pass. It may raise an exception to stop training.
    """

    def __init__(self, sequences: EncodedSequences) -> None:
        self.sequences = sequences
        self.lengths = sequences.lengths
        self.work = 0.0
        self.check_cancelled: Callable[[], None] = lambda: None
        self._max_length = int(self.lengths.max()) + 1

    def compute_likelihoods(self, counts: ExpectedCounts, segments: Array) -> Array:
        """Return the log-likelihood of each segment."""
        return self._run_pass(counts.estimate_parameters(), segments, FORWARD_ONLY)[1]

    def run_em_step(self, counts: ExpectedCounts, segments: Array) -> tuple[ExpectedCounts, float]:
        """Return the expected counts in `segments` under the model `counts`, and their log-likelihood."""
        parameters = counts.estimate_parameters()
        size = counts.state_count
        ends = self.lengths[segments].cumsum()
        splits = np.searchsorted(ends, np.arange(_CHUNK_STEPS, self.lengths[segments].sum(), _CHUNK_STEPS))
        first_chunk, *other_chunks = np.split(segments, splits)
        totals, likelihoods = self._run_pass(parameters, first_chunk, ACCUMULATE_COUNTS)
        likelihood = likelihoods.sum()
        for chunk in other_chunks:
            chunk_totals, likelihoods = self._run_pass(parameters, chunk, ACCUMULATE_COUNTS)
            totals = CountAccumulators(*map(np.add, totals, chunk_totals, strict=True))
            likelihood += likelihoods.sum()
        expected = replace(
            counts,
            transitions=(totals.transitions * parameters.transitions).reshape(-1, size, parameters.stride)[..., :size],
            emissions=totals.emissions.reshape(*counts.emissions.shape[:2], -1)[..., :size],
            reward_sums=totals.reward_sums.reshape(-1, size),
        )
        return expected, float(likelihood)

    def run_em(
        self, counts: ExpectedCounts, segments: Array, min_passes: int, max_passes: int, tolerance: float = 0.1
    ) -> tuple[ExpectedCounts, float]:
        """Run EM with momentum on the log counts, until a pass gains less than `tolerance` in log-likelihood."""
        counts, _ = self.run_em_step(counts, segments)
        extrapolated = counts
        likelihood = -np.inf
        streak = 0  # passes since the momentum was restarted
        for index in range(1, max_passes):
            new_counts, new_likelihood = self.run_em_step(extrapolated, segments)
            if new_likelihood < likelihood and streak > 1:
                extrapolated = counts
                streak = 0
                continue
            is_converged = new_likelihood - likelihood < tolerance and streak > 1
            streak += 1
            extrapolated = _extrapolate_counts(counts, new_counts, min(_MAX_MOMENTUM, streak / (streak + 2)))
            counts = new_counts
            likelihood = new_likelihood
            if is_converged and index >= min_passes:
                break
        return counts, likelihood

    def estimate_merge_losses(self, counts: ExpectedCounts, segments: Array) -> Array:
        """Approximate the log-likelihood lost by merging each pair `[state, state]`. It is infinite across groups.

        As in Petrov, Barrett, Thibaux and Klein (2006), the loss is summed over the steps, as if the states were merged
        at one step only. It is 0 if they predict the same future, or if the past cannot distinguish them.
        """
        offsets = counts.group_offsets
        width = int(np.diff(offsets).max())
        lengths = self.lengths[segments] + 1
        sample_size = max(1, int(np.searchsorted(lengths.cumsum(), _MAX_LATTICE_ENTRIES // width)))
        sample_lengths = lengths[:sample_size]
        step_count = int(sample_lengths.sum())
        lattice = Lattice.allocate(step_count, width)
        self._run_pass(counts.estimate_parameters(), segments[:sample_size], KEEP_LATTICE, lattice)
        starts = np.delete(lattice.offsets[:step_count].astype(np.int64), sample_lengths.cumsum() - sample_lengths)
        visits = counts.visits + 1e-9
        losses = np.full((counts.state_count, counts.state_count), np.inf)
        for group in np.flatnonzero(np.diff(offsets) > 1):
            states = slice(offsets[group], offsets[group + 1])
            entries = starts[lattice.state[starts] == states.start, None] + np.arange(states.stop - states.start)
            losses[states, states] = _sum_losses(lattice.forward[entries], lattice.backward[entries], visits[states])
        np.fill_diagonal(losses, np.inf)
        self.work += 60.0 * step_count * width
        return losses * lengths.sum() / step_count

    def _run_pass(
        self, parameters: HmmParameters, segments: Array, mode: int, lattice: Lattice | None = None
    ) -> tuple[CountAccumulators, Array]:
        self.check_cancelled()
        transitions = parameters.transitions
        lattice = lattice or Lattice.allocate(self._max_length, int((parameters.end - parameters.start).max()))
        reward_sums = np.zeros(len(transitions) // parameters.stride)
        totals = CountAccumulators(np.zeros_like(transitions), np.zeros_like(parameters.emissions), reward_sums)
        likelihoods = np.empty(len(segments))
        vector_operations = run_forward_backward(
            parameters, self.sequences.steps, segments, _BEAM_THRESHOLDS[mode], mode, lattice, totals, likelihoods
        )
        forward_work = 15 * self.lengths[segments].sum() + vector_operations
        self.work += forward_work * (1 if mode == FORWARD_ONLY else 2) + 15 * transitions.size + 200_000
        return totals, likelihoods


def _extrapolate_counts(old: ExpectedCounts, new: ExpectedCounts, momentum: float) -> ExpectedCounts:
    transitions, emissions = (
        after * np.clip((after + 1e-3) / (before + 1e-3), 0.25, 4) ** np.float32(momentum)
        for before, after in ((old.transitions, new.transitions), (old.emissions, new.emissions))
    )
    return replace(new, transitions=transitions, emissions=emissions)


def _sum_losses(forward: Array, backward: Array, visits: Array) -> Array:
    """Sum the merge losses of one group from its messages `[step, state]`, over the steps where a state is likely."""
    losses = np.zeros((len(visits), len(visits)))
    is_likely = forward * np.maximum(backward, 1) > 0.2 / len(visits)
    for state, state_visits in enumerate(visits):
        steps = np.flatnonzero(is_likely[:, state])
        alpha = forward[steps]
        beta = backward[steps]
        weight = (state_visits / (state_visits + visits)).astype(np.float32)
        imbalance = weight * alpha - (1 - weight) * alpha[:, state, None]
        change = np.clip(imbalance * (beta[:, state, None] - beta), -0.9999, 3)  # The upper limit removes outliers.
        loss = change - np.log1p(change)  # `change` has mean 0 under the model, so it is a control variate.
        losses[state] = (loss * np.where(is_likely[steps], np.float32(0.5), np.float32(1))).sum(axis=0)
    return losses + losses.T
