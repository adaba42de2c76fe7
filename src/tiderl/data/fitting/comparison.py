"""Test whether hidden states predict held-out episodes better than the latest observation does."""

from typing import NamedTuple

import numpy as np

from tiderl._base.arrays import Array
from tiderl._base.intervals import compute_mean_and_margin
from tiderl.core.model.table import expand_rows
from tiderl.data.fitting.counts import ExpectedCounts
from tiderl.data.fitting.search import ModelSearch
from tiderl.data.fitting.split_merge import SegmentFolds

_SELECTION_BIAS = 5.0  # in total log-likelihood: the best of several models gains up to this by chance


class Likelihoods(NamedTuple):
    """Held-out log-likelihoods per step, of the observations and the reward classes.

    Attributes:
        fitted: Of the model with hidden states.
        memoryless: Of the best model that conditions only on the latest observation.
        gain_interval: The 95% confidence interval of their difference, no narrower than the bias of model selection.
        has_memory: Whether that interval is above 0.
        tried: The number of states and the log-likelihood of each model that the search considered.
    """

    fitted: float
    memoryless: float
    gain_interval: tuple[float, float]
    has_memory: bool
    tried: list[tuple[int, float]]


def compare_with_memoryless(search: ModelSearch) -> tuple[ExpectedCounts, Likelihoods]:
    """Return the best model, trained on the whole training fold, and its paired comparison on the held-out fold."""
    run = search.best_run
    trainer = run.trainer
    folds = run.folds
    counts = run.refine_model(run.counts, folds.training)
    markov_counts, _ = trainer.run_em_step(ExpectedCounts.create_empty(folds.sequences, tied=True), folds.training)
    lengths = trainer.lengths[folds.held_out] - 1
    step_count = max(int(lengths.sum()), 1)
    fitted = trainer.compute_likelihoods(counts, folds.held_out)
    baselines = [trainer.compute_likelihoods(markov_counts, folds.held_out), _score_without_memory(counts, folds)]
    memoryless = max([*baselines, fitted] if counts.is_memoryless else baselines, key=np.sum)
    gain = (fitted - memoryless).sum() / step_count
    # The gain is a ratio of sums over segments, so its standard error comes from the delta method.
    residuals = fitted - memoryless - gain * lengths
    margin = compute_mean_and_margin(residuals)[1] / lengths.mean() if len(lengths) > 1 else np.inf
    margin = max(margin, _SELECTION_BIAS / step_count)
    return counts, Likelihoods(
        fitted=float(fitted.sum() / step_count),
        memoryless=float(memoryless.sum() / step_count),
        gain_interval=(float(gain - margin), float(gain + margin)),
        has_memory=bool(gain > margin),
        tried=sorted({(size, score / step_count) for other in search.runs for size, score in other.history}),
    )


def _score_without_memory(counts: ExpectedCounts, folds: SegmentFolds) -> Array:
    """Return the held-out log-likelihoods of the model when its belief is reset to P(state | latest observation).

    With many observations, hidden states beat plain counts merely by pooling them. This baseline pools them too.
    """
    parameters = counts.estimate_parameters()
    transitions = parameters.transitions.reshape(-1, counts.state_count, parameters.stride)
    emissions = parameters.emissions.reshape(-1, parameters.stride)
    observation_count = len(counts.observation_group)
    joint = counts.emissions.sum(axis=0) + np.float32(1e-6) * counts.can_emit
    beliefs = np.vstack([joint / joint.sum(axis=1, keepdims=True), np.eye(1, counts.state_count, dtype=np.float32)])
    steps = folds.sequences.steps
    segment, step = expand_rows(steps.offsets, folds.held_out)
    is_first = step == steps.offsets[folds.held_out][segment]
    observation = np.where(is_first, observation_count, steps.emission_symbol[step - 1] % observation_count)
    predicted = (beliefs @ transitions)[steps.transition_symbol[step], observation]
    probabilities = np.einsum("ts,ts->t", predicted, emissions[steps.emission_symbol[step]])
    return np.bincount(segment, np.log(probabilities), len(folds.held_out))
