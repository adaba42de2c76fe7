"""Build a `Model` from counts."""

from typing import NamedTuple

import numpy as np

from tiderl._base.arrays import INDEX, Array
from tiderl.core.model import table
from tiderl.core.model.model import Model
from tiderl.core.model.spaces import Spaces
from tiderl.core.model.table import OutcomeTable
from tiderl.data.fitting.counts import MIN_COUNT, ExpectedCounts
from tiderl.data.fitting.pessimism import PessimismPenalty
lazy from tiderl.data.sufficient_statistics import SufficientStatistics

_MIN_EPISODE_STARTS = 10


class ModelEstimate(NamedTuple):
    """A model, and the statistics of its first states. Any further states only represent the start of an episode.

    Attributes:
        model: The model.
        counts: `[state, action]`, the expected number of steps.
        mean_rewards: `[state, action]`, before any penalty.
        trust: `[state, action]`; see `PessimismPenalty`.
        emission_counts: `[state, observation]`. None if the state is visible.
    """

    model: Model
    counts: Array
    mean_rewards: Array
    trust: Array
    emission_counts: Array | None


def build_hidden_model(
    counts: ExpectedCounts, spaces: Spaces, discount: float, penalty: PessimismPenalty
) -> ModelEstimate:
    """Build the POMDP without its negligible outcomes, with the states ordered by decreasing visits."""
    action_count = len(spaces.actions)
    observation_count = len(spaces.observations)
    order = np.argsort(-counts.visits[:-1], kind="stable")[: max(1, counts.used_state_count)]
    transition_counts = counts.sum_by_action(counts.transitions.astype(float))[:action_count, order]
    pair_counts, mean_rewards, variance = (moment[order] for moment in _compute_reward_moments(counts))
    trust, reward = penalty.penalize_rewards(pair_counts, mean_rewards, variance)
    transitions = _normalize_counts(transition_counts[..., np.append(order, -1)].swapaxes(0, 1)) * trust[..., None]
    transitions[..., -1] += 1 - trust
    emission_counts = counts.emissions[:action_count, :observation_count, order].astype(float)
    totals = emission_counts.sum(axis=1, keepdims=True) + 1
    smoothed_counts = counts.estimate_emissions()[:action_count, :observation_count, order] * totals
    emissions = _normalize_counts(smoothed_counts.swapaxes(1, 2) + 1e-30)
    start_counts, resume_counts = counts.emissions[action_count:][..., order].astype(float)
    if start_counts.sum() < _MIN_EPISODE_STARTS:  # The segment boundaries of long episodes serve as more starts.
        start_counts = resume_counts + start_counts * max(resume_counts.sum(), 1)
    joint_start = _normalize_counts(start_counts.ravel()).reshape(start_counts.shape)
    names = [f"state {number}" for number in range(1, len(order) + 1)]
    start = joint_start.sum(axis=0)
    first_observation = None
    if spaces.observes_first:
        start, first_observation, mixtures = _add_start_states(joint_start[:observation_count])
        names += [f"start at {spaces.observations[y]}" for y in first_observation[len(order) :]]
        transitions = np.concatenate([transitions, np.tensordot(mixtures, transitions, 1)])
        reward = np.concatenate([reward, mixtures @ reward])
    outcomes = _build_outcomes(transitions, emissions, reward)
    model = Model.checked(outcomes, start, discount, tuple(names), spaces, first_observation, estimated=True)
    return ModelEstimate(model, pair_counts, mean_rewards, trust, emission_counts.sum(axis=0).T)


def build_visible_model(
    statistics: SufficientStatistics, start_counts: Array, spaces: Spaces, discount: float, penalty: PessimismPenalty
) -> ModelEstimate:
    """Build the MDP whose states are the observations."""
    cells, rows, counts = statistics.cells, statistics.pairs, statistics.visits
    probabilities = cells.weight / counts.flat[rows]
    mean_rewards = np.bincount(rows, probabilities * cells.reward, counts.size).reshape(counts.shape)
    squares = cells.squares + cells.weight * (cells.reward - mean_rewards.flat[rows]) ** 2
    variance = np.bincount(rows, squares, counts.size).reshape(counts.shape) / np.maximum(counts, 1)
    trust, reward = penalty.penalize_rewards(counts, mean_rewards, variance)
    rare_rows = np.flatnonzero(trust < 1)
    target = np.concatenate([cells.next_state, rare_rows // counts.shape[1]])
    outcomes = table.from_columns(
        trust.size,
        np.concatenate([rows, rare_rows]),
        target,
        target,
        np.concatenate([probabilities * trust.flat[rows], 1 - trust.flat[rare_rows]]),
        np.concatenate([cells.reward + (reward - mean_rewards).flat[rows], reward.flat[rare_rows]]),
        np.concatenate([cells.ends, np.ones(len(rare_rows), bool)]),
    )
    identity = np.arange(len(start_counts), dtype=INDEX)
    start = start_counts / start_counts.sum()
    model = Model.checked(outcomes, start, discount, spaces.observations, spaces, identity, estimated=True)
    return ModelEstimate(model, counts, mean_rewards, trust, None)


def _compute_reward_moments(counts: ExpectedCounts) -> tuple[Array, Array, Array]:
    """Return the count, the mean reward and the reward's variance, each `[state, action]`."""
    coding = counts.coding
    symbol_counts = counts.transitions.sum(axis=2, dtype=float)
    totals = counts.sum_by_action(symbol_counts)
    mean = counts.sum_by_action(counts.reward_sums) / np.maximum(totals, 1e-12)
    squares = symbol_counts * (coding.variance[:, None] + (coding.mean[:, None] - mean[coding.action]) ** 2)
    variance = counts.sum_by_action(squares) / np.maximum(totals, 1e-12)
    return totals[:-2].T, mean[:-2].T, variance[:-2].T


def _normalize_counts(counts: Array) -> Array:
    """Return probabilities along the last axis, with 0 for the negligible counts."""
    kept = counts * (counts >= np.minimum(MIN_COUNT, counts.max(axis=-1, keepdims=True) / 2))
    return kept / np.maximum(kept.sum(axis=-1, keepdims=True), 1e-300)


def _add_start_states(joint: Array) -> tuple[Array, Array, Array]:
    """Return the start distribution, each state's first observation, and mixture weights `[added state, state]`.

    In a `Model` each state has one first observation. So an observation that shares states with another in the start
    distribution `joint[observation, state]` gets an added state, which acts as their mixture for one step.
    """
    first_observation = joint.argmax(axis=0)
    is_shared = ((joint > 0) & (first_observation != np.arange(len(joint))[:, None])).any(axis=1)
    weights = joint[is_shared].sum(axis=1)
    start = np.concatenate([joint[~is_shared].sum(axis=0), weights])
    first_observation = np.concatenate([first_observation, np.flatnonzero(is_shared)]).astype(INDEX)
    return start, first_observation, joint[is_shared] / weights[:, None]


def _build_outcomes(transitions: Array, emissions: Array, reward: Array) -> OutcomeTable:
    """Combine `transitions[s, a, s']`, whose last column is termination, `emissions[a, s', y]` and `reward[s, a]`."""
    action_count, state_count, _ = emissions.shape
    state, action, target = np.nonzero(transitions[..., :-1])
    support = np.nonzero(emissions)
    emission_offsets = table.compute_offsets((emissions > 0).sum(axis=2).ravel())
    parent, k = table.expand_rows(emission_offsets, action * state_count + target)
    terminal_rows = np.flatnonzero(transitions[..., -1])
    rows = np.concatenate([(state * action_count + action)[parent], terminal_rows])
    weight = transitions[state, action, target][parent] * emissions[support][k]
    return table.from_columns(
        reward.size,
        rows,
        np.concatenate([target[parent], 0 * terminal_rows]),
        np.concatenate([support[2][k], 0 * terminal_rows]),
        np.concatenate([weight, transitions[..., -1].flat[terminal_rows]]),
        reward.flat[rows],
        np.arange(len(rows)) >= len(k),
    )
