"""Split–merge EM (Petrov, Barrett, Thibaux and Klein 2006), with model selection by held-out likelihood.

Each round splits every state in two, trains, merges the states whose distinction does not help, and keeps the result if
it predicts the held-out segments better.
"""

from dataclasses import dataclass

import numpy as np

from tiderl._base.arrays import Array
from tiderl.data.fitting.baum_welch import BaumWelchTrainer
from tiderl.data.fitting.counts import ExpectedCounts
from tiderl.data.fitting.sequences import EncodedSequences

MAX_GROUP_SIZE = 160  # states
MAX_TABLE_SIZE = 8_000_000  # transition symbols × states²
MIN_LIKELIHOOD_GAIN = 2.0  # A smaller difference in total log-likelihood is ignored.
_HELD_OUT_PERIOD = 4  # One segment in this many is held out.
_MAX_HELD_OUT_STEPS = 150_000
_MIN_TRAINING_STEPS = 30_000  # if there are that many
_STEPS_PER_PARAMETER = 60
_SLOW_FLIP_PROBABILITY = 0.003  # see `ExpectedCounts.split_states`
_FAST_FLIP_PROBABILITY = 0.3
_RARE_REWARD_FRACTION = 0.2  # of an action's steps
_SPLIT_PASSES = 20
_REFINEMENT_PASSES = 5
_RESIZE_ATTEMPTS = 2


@dataclass(frozen=True, eq=False)
class SegmentFolds:
    """The segments of `sequences` in two folds. A run that needs only part of a fold takes a prefix."""

    sequences: EncodedSequences
    training: Array
    held_out: Array

    @staticmethod
    def from_order(sequences: EncodedSequences, order: Array) -> SegmentFolds:
        """A segment's fold depends only on its index, so it does not change when episodes are appended."""
        is_held_out = order % _HELD_OUT_PERIOD == _HELD_OUT_PERIOD - 1
        held_out = _take_prefix(sequences, order[is_held_out], _MAX_HELD_OUT_STEPS)
        return SegmentFolds(sequences, order[~is_held_out], held_out)


class SplitMergeRun:
    """One sequence of models, with its own random stream.

    Attributes:
        counts: The best model so far.
        segment_scores: Its log-likelihood on each held-out segment.
        last_gain: The change in `score` from the last round.
        failure_count: The number of consecutive rounds without a significant gain.
        history: The number of states and the score of each model that was considered.
    """

    def __init__(self, folds: SegmentFolds, tied: bool, random: np.random.Generator) -> None:
        self.counts = ExpectedCounts.create_empty(folds.sequences, tied)
        self.segment_scores = np.empty(0)
        self.history: list[tuple[int, float]] = []
        self._random = random
        self.set_data(folds)

    @property
    def score(self) -> float:
        return float(self.segment_scores.sum())

    def set_data(self, folds: SegmentFolds) -> None:
        """Continue from the current model on other data."""
        self.folds = folds
        self.trainer = BaumWelchTrainer(folds.sequences)
        self.failure_count = 0
        self.last_gain = np.inf
        self._retrain_model(self.counts.recode_rewards(folds.sequences.coding))

    def run_round(self, max_table_size: float = MAX_TABLE_SIZE) -> None:
        """Split and merge once. After a failure, the next round trains on twice the data."""
        self.last_gain = 0.0
        self.failure_count += 1
        if self.counts.transitions.size >= max_table_size:
            return
        split, likelihood = self._split_states(self.counts, max_table_size)
        if self._is_promising(split, likelihood):
            self._accept_if_better(self._merge_states(self._train_model(split, 40)))
        if len(self._select_segments(self.counts)) > 1.2 * len(self._segments):
            self._retrain_model(self.counts)

    def resize_model(self, state_count: int) -> None:
        """Reach `state_count` states, by splitting well past that number and merging back."""
        self._segments = _take_prefix(self.folds.sequences, self.folds.training, 10 * _MIN_TRAINING_STEPS)
        for attempt in range(_RESIZE_ATTEMPTS):
            counts = self.counts
            previous_size = 0
            while counts.state_count > previous_size and (
                not previous_size or counts.used_state_count < 1.5 * state_count
            ):
                previous_size = counts.state_count
                counts = self._train_model(self._split_states(counts)[0], 40)
            while (excess := counts.used_state_count - state_count) > 0:
                losses = self.trainer.estimate_merge_losses(counts, self._segments)
                if losses.min() == np.inf:
                    break
                counts = self._train_model(counts.merge_states(_match_states(losses, np.inf, -(-excess // 3))), 20)
            counts = self._train_model(counts, 100)
            scores = self._record_candidate(counts)
            if not attempt or scores.sum() > self.score:
                self.counts = counts
                self.segment_scores = scores

    def refine_model(self, counts: ExpectedCounts, segments: Array) -> ExpectedCounts:
        """Re-estimate the parameters on more segments than the structure was selected on."""
        return self.trainer.run_em(counts, segments, 0, _REFINEMENT_PASSES)[0]

    def _split_states(
        self, counts: ExpectedCounts, max_table_size: float = MAX_TABLE_SIZE
    ) -> tuple[ExpectedCounts, float]:
        """Split as many of the most visited states as fit. Returns the best initialisation, and its log-likelihood."""
        group = counts.state_group
        max_states = min(int((max_table_size / len(counts.transitions)) ** 0.5), MAX_GROUP_SIZE * group[-1])
        visits = counts.visits * (group < group[-1])
        visits *= np.diff(counts.group_offsets)[group] < (MAX_GROUP_SIZE / 2 if counts.is_tied else np.inf)
        is_split = np.zeros(counts.state_count, bool)
        is_split[np.argsort(-visits)[: max(max_states - counts.state_count, 0)]] = True
        is_split &= visits > 5
        starts = [counts.split_states(is_split, flip, self._random) for flip in _list_flip_probabilities(counts)]
        results = [self.trainer.run_em(start, self._segments, _SPLIT_PASSES, _SPLIT_PASSES) for start in starts]
        return max(results, key=lambda result: result[1])

    def _merge_states(self, counts: ExpectedCounts) -> ExpectedCounts:
        """Merge with an increasing threshold on the loss per parameter, until the held-out likelihood drops."""
        best = counts
        best_score = self._compute_score(counts)
        threshold = 1.0
        while True:
            losses = self.trainer.estimate_merge_losses(counts, self._segments)
            parameter_counts = np.maximum(counts.parameter_counts, 8)
            losses /= np.minimum.outer(parameter_counts, parameter_counts)
            if losses.min() == np.inf:
                return best
            if losses.min() >= threshold:
                threshold = max(3 * threshold, 1.5 * losses.min())
            counts = self._train_model(counts.merge_states(_match_states(losses, threshold)), 8)
            score = self._compute_score(counts)
            if score > best_score - MIN_LIKELIHOOD_GAIN:
                best = counts
                best_score = max(best_score, score)
            elif threshold > 1:
                return self._train_model(best, 15)

    def _is_promising(self, counts: ExpectedCounts, likelihood: float) -> bool:
        """Overfitting gains about as much in training as it loses on held-out data, so the mean estimates the rest."""
        training_gain = likelihood - self.trainer.compute_likelihoods(self.counts, self._segments).sum()
        lengths = self.trainer.lengths
        size_ratio = lengths[self._segments].sum() / max(lengths[self.folds.held_out].sum(), 1)
        held_out_gain = (self._compute_score(counts) - self.score) * size_ratio
        return bool((training_gain + held_out_gain) / 2 > max(MIN_LIKELIHOOD_GAIN, 0.1 * training_gain))

    def _accept_if_better(self, counts: ExpectedCounts) -> None:
        """Keep a model that predicts significantly better, or no worse without more states."""
        scores = self._record_candidate(counts)
        self.last_gain = scores.sum() - self.score
        growth = counts.state_count - self.counts.state_count
        if self.last_gain > compute_score_error(scores, self.segment_scores):
            self.failure_count = 0
        elif growth > 0 or self.last_gain < -MIN_LIKELIHOOD_GAIN * (growth < 0):
            return
        self.counts = counts
        self.segment_scores = scores

    def _retrain_model(self, counts: ExpectedCounts) -> None:
        self._segments = self._select_segments(counts)
        self.counts = self._train_model(counts, 15)
        self.segment_scores = self._record_candidate(self.counts)

    def _record_candidate(self, counts: ExpectedCounts) -> Array:
        """Add a model to `history`. Returns its log-likelihood on each held-out segment."""
        scores = self.trainer.compute_likelihoods(counts, self.folds.held_out)
        self.history.append((counts.used_state_count, float(scores.sum())))
        return scores

    def _select_segments(self, counts: ExpectedCounts) -> Array:
        min_steps = np.clip(self.trainer.lengths.sum() / 8, _MIN_TRAINING_STEPS, 3 * _MIN_TRAINING_STEPS)
        step_count = max(min_steps, _STEPS_PER_PARAMETER * counts.parameter_counts.sum()) * 2**self.failure_count
        return _take_prefix(self.folds.sequences, self.folds.training, step_count)

    def _train_model(self, counts: ExpectedCounts, max_passes: int) -> ExpectedCounts:
        tolerance = 0.2 + 0.001 * counts.parameter_counts.sum()
        return self.trainer.run_em(counts, self._segments, 3, max_passes, tolerance)[0]

    def _compute_score(self, counts: ExpectedCounts) -> float:
        return float(self.trainer.compute_likelihoods(counts, self.folds.held_out).sum())


def compute_score_error(first: Array, second: Array) -> float:
    """Return the standard error of the difference of two models' total scores, from their scores by segment."""
    error = float(np.std(first - second) * len(first) ** 0.5) if len(first) else 0.0
    return max(MIN_LIKELIHOOD_GAIN, error)


def _list_flip_probabilities(counts: ExpectedCounts) -> list[Array]:
    """Return a slow bit, a fast bit, and a slow bit that a rare reward resets, because that often ends a subtask."""
    totals = counts.transitions.sum(axis=(1, 2))
    is_rare = totals < _RARE_REWARD_FRACTION * counts.sum_by_action(totals)[counts.coding.action]
    probabilities = [np.full(len(totals), _SLOW_FLIP_PROBABILITY), np.full(len(totals), _FAST_FLIP_PROBABILITY)]
    if counts.transitions[is_rare, :, :-1].sum() > 1:
        probabilities.append(np.where(is_rare, 0.5, _SLOW_FLIP_PROBABILITY))
    return probabilities


def _take_prefix(sequences: EncodedSequences, segments: Array, step_count: float) -> Array:
    return segments[: np.searchsorted(sequences.lengths[segments].cumsum(), step_count) + 1]


def _match_states(losses: Array, threshold: float, max_pairs: float = np.inf) -> Array:
    """Return each state's merge target, by greedy matching of the pairs whose loss is below `threshold`."""
    target = np.arange(len(losses))
    matched: set[int] = set()
    pairs = np.argwhere(np.triu(losses < threshold))
    for first, second in pairs[np.argsort(losses[pairs[:, 0], pairs[:, 1]])].tolist():
        if len(matched) < 2 * max_pairs and matched.isdisjoint((first, second)):
            target[second] = first
            matched.update((first, second))
    return target
