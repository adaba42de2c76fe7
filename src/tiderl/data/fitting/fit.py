"""Estimate a model from a log."""

from dataclasses import replace

import numpy as np

from tiderl._base import limits
from tiderl._base.errors import InputError, require_count
from tiderl._base.progress import Progress, ignore_progress
from tiderl._jit.random_streams import create_generator
from tiderl.core.model.spaces import Spaces
from tiderl.core.policy.tabulation import START
from tiderl.data.fitting.comparison import Likelihoods, compare_with_memoryless
from tiderl.data.fitting.fitted import FittedModel
from tiderl.data.fitting.models import build_hidden_model, build_visible_model
from tiderl.data.fitting.pessimism import PessimismPenalty
from tiderl.data.fitting.search import ModelSearch
from tiderl.data.fitting.sequences import EncodedSequences
from tiderl.data.fitting.split_merge import MAX_GROUP_SIZE, SegmentFolds
from tiderl.data.log import Log
from tiderl.data.sufficient_statistics import sum_statistics
from tiderl.simulation.trace import Trace

_MIN_ACTION_COUNT = 30
_PENALTY_STANDARD_ERRORS = 2.0
_MAX_FAILURES = 2
_MIN_STEPS = 100
_MAX_STEPS = 5_000_000  # A longer log is subsampled.
_MIN_SEGMENT_LENGTH = 20
_MAX_SEGMENT_LENGTH = 1000
_MIN_SEGMENTS = 60  # if the log is long enough
_MAX_MEMORYLESS_SIZE = 40_000_000  # transition symbols × observations²


def fit_visible(log: Log, discount: float, likelihoods: Likelihoods | None = None) -> FittedModel:
    """Fit the empirical MDP, whose states are the logged states."""
    history = log.reading.build_history()
    statistics = sum_statistics([history.compute_statistics(index) for index in range(len(history.deployments))])
    penalty = _create_penalty(log, discount)
    estimate = build_visible_model(statistics.merge_folds(), log.starts.sum(axis=0), log.spaces, discount, penalty)
    return FittedModel.from_estimate(estimate, len(log), likelihoods, log.costs)


def fit_hidden(
    log: Log,
    discount: float,
    state_count: int | None,
    seed: int,
    workers: int | None,
    progress: Progress = ignore_progress,
) -> FittedModel:
    """Fit a POMDP with `state_count` states, or with the number that maximises the held-out likelihood."""
    if state_count is not None:
        require_count("hidden_states", state_count, 1, MAX_GROUP_SIZE)
    if len(log) < _MIN_STEPS:
        raise InputError(f"hidden states need at least {_MIN_STEPS} steps, and the log has {len(log)}.")
    random = create_generator(seed)
    segment_length = int(np.clip(len(log) // _MIN_SEGMENTS, _MIN_SEGMENT_LENGTH, _MAX_SEGMENT_LENGTH))
    spaces, trace = _convert_to_trace(log, segment_length)
    sequences = EncodedSequences.from_trace(
        _subsample_trace(trace, random), len(spaces.actions), len(spaces.observations), segment_length
    )
    size = len(sequences.coding.action) * len(spaces.observations) ** 2
    remedy = "Use fewer observations, or visible=True."
    limits.require_within("parameters in the memoryless model", size, _MAX_MEMORYLESS_SIZE, remedy)
    segment_count = len(sequences.lengths)
    folds = SegmentFolds.from_order(sequences, random.permutation(segment_count))
    progress(0)
    tied = state_count is None or state_count > len(np.union1d(trace.observation, trace.next_observation[~log.ends]))
    search = ModelSearch(folds, [tied, False, tied, False], seed, workers)
    step_count = int(sequences.lengths.sum())
    if state_count is None:
        work = 8e9 * min(step_count / 1e5, 1) ** 0.5 + 12e9 * (step_count / 1e6) ** 0.9
        search.grow_models(work, _MAX_FAILURES, progress)
    else:
        search.resize_models(state_count, progress)
    counts, likelihoods = compare_with_memoryless(search)
    if state_count is None and not likelihoods.has_memory and spaces.observes_first:
        return fit_visible(log, discount, likelihoods)
    counts = search.best_run.refine_model(counts, np.arange(segment_count))
    estimate = build_hidden_model(counts, spaces, discount, _create_penalty(log, discount))
    return FittedModel.from_estimate(estimate, step_count - segment_count, likelihoods, log.costs)


def _create_penalty(log: Log, discount: float) -> PessimismPenalty:
    effective_horizon = 1 / (1 - discount) if discount < 1 else log.step.max() + 1.0
    return PessimismPenalty(_MIN_ACTION_COUNT, _PENALTY_STANDARD_ERRORS, effective_horizon)


def _convert_to_trace(log: Log, segment_length: int) -> tuple[Spaces, Trace]:
    """If the episodes begin in `<start>`, the system has no observation before the first action."""
    spaces = log.spaces
    names = spaces.observations
    step = log.step.astype(np.int64)
    new_index = np.arange(len(names))
    if START in names and len(names) > 1:
        start = names.index(START)
        if not (log.next_state[~log.ends] == start).any():
            spaces = replace(spaces, observations=names[:start] + names[start + 1 :], observes_first=False)
            new_index = np.insert(new_index[:-1], start, len(names) - 1)
            is_resumed = log.state[step == 0] != start  # It is encoded like a later segment of a long episode.
            step += segment_length * is_resumed[np.cumsum(step == 0) - 1]
    next_observation = np.where(log.ends, len(spaces.observations) + 1, new_index[log.next_state])
    return spaces, Trace(step, new_index[log.state], log.action.astype(np.int64), log.reward, next_observation)


def _subsample_trace(trace: Trace, random: np.random.Generator) -> Trace:
    """Keep whole segments at random, with about `_MAX_STEPS` steps at most."""
    if len(trace.step) <= _MAX_STEPS:
        return trace
    segment = np.cumsum(trace.step % _MAX_SEGMENT_LENGTH == 0) - 1
    is_kept = (random.random(segment[-1] + 1) < _MAX_STEPS / len(segment))[segment]
    return Trace(*(column[is_kept] for column in trace))
