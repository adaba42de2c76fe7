"""Episodes encoded as symbol sequences for Baum–Welch.

A *transition symbol* is an action with the class of its reward, and an *emission symbol* is an action with the next
observation. Rewards are informative about the hidden state, so the fit uses them, although no policy observes them.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tiderl._base.arrays import INDEX, Array
from tiderl.core.model.table import compute_offsets
from tiderl.simulation.trace import Trace

_MAX_EXACT_CLASSES = 8  # An action with at most this many distinct rewards has a class for each.
_MIN_GAP_FRACTION = 0.15  # A gap in an action's rewards of this fraction of their range separates two classes.


class EncodedSteps(NamedTuple):
    """Segment i has the steps `offsets[i]:offsets[i + 1]`, and starts in state 0."""

    transition_symbol: Array
    emission_symbol: Array
    reward: Array
    offsets: Array


@dataclass(frozen=True, eq=False)
class RewardCoding:
    """The reward classes of each action. Two pseudo-actions with one symbol each come last: start, and resume.

    Attributes:
        edges: For each action, the boundaries between its classes.
        action: `[transition symbol]`.
        mean: `[transition symbol]`, of the reward.
        variance: `[transition symbol]`, of the reward.
    """

    edges: list[Array]
    action: Array
    mean: Array
    variance: Array

    @property
    def action_offsets(self) -> Array:
        """The first symbol of each action."""
        return np.flatnonzero(np.diff(self.action, prepend=-1))

    def map_symbols(self, other: RewardCoding) -> Array:
        """Return for each symbol the symbol of `other` that contains its mean reward."""
        symbols = _encode_rewards(other.edges, self.action[:-2], self.mean[:-2])
        return np.append(symbols, len(other.action) - np.array([2, 1]))


@dataclass(frozen=True, eq=False)
class EncodedSequences:
    """Episodes in segments. Each begins with the pseudo-action start, or with resume if it continues an episode.

    Attributes:
        steps: The symbols.
        coding: The meaning of the transition symbols.
        observation_count: Two more indices follow the observations: no observation yet, and termination.
    """

    steps: EncodedSteps
    coding: RewardCoding
    observation_count: int

    @staticmethod
    def from_trace(trace: Trace, action_count: int, observation_count: int, segment_length: int) -> EncodedSequences:
        """Episodes are cut every `segment_length` steps, so that even a single one can be divided into folds."""
        edges = [_find_class_edges(trace.reward[trace.action == action]) for action in range(action_count)]
        action = np.repeat(np.arange(action_count + 2), [*(len(part) + 1 for part in edges), 1, 1])
        symbol = _encode_rewards(edges, trace.action, trace.reward)
        counts = np.maximum(np.bincount(symbol, minlength=len(action)), 1)
        mean = np.bincount(symbol, trace.reward, len(action)) / counts
        variance = np.bincount(symbol, (trace.reward - mean[symbol]) ** 2, len(action)) / counts
        starts = np.flatnonzero(trace.step % segment_length == 0)
        width = observation_count + 2
        is_resumed = trace.step[starts] > 0
        first_emission = (action_count + is_resumed) * width + trace.observation[starts]
        steps = EncodedSteps(
            np.insert(symbol, starts, len(action) - 2 + is_resumed).astype(INDEX),
            np.insert(trace.action * width + trace.next_observation, starts, first_emission).astype(INDEX),
            np.insert(trace.reward, starts, 0.0),
            compute_offsets(np.diff(starts, append=len(symbol)) + 1),
        )
        return EncodedSequences(steps, RewardCoding(edges, action, mean, variance), observation_count)

    @property
    def action_count(self) -> int:
        return len(self.coding.edges)

    @property
    def lengths(self) -> Array:
        """The number of steps of each segment, including its pseudo-action."""
        return np.diff(self.steps.offsets).astype(np.int64)


def _find_class_edges(rewards: Array) -> Array:
    """Separate every distinct reward if there are few, and otherwise split at the quartiles and at wide gaps."""
    values = np.unique(rewards)
    midpoints = values[:-1] / 2 + values[1:] / 2
    if len(values) <= _MAX_EXACT_CLASSES:
        return midpoints
    quartiles = np.searchsorted(values, np.quantile(rewards, [0.25, 0.5, 0.75], method="lower"))
    gaps = np.flatnonzero(np.diff(values) > _MIN_GAP_FRACTION * np.ptp(values))
    return midpoints[np.union1d(np.minimum(quartiles, len(midpoints) - 1), gaps)]


def _encode_rewards(edges: list[Array], action: Array, reward: Array) -> Array:
    symbol = np.empty(len(action), np.int64)
    offset = 0
    for index, action_edges in enumerate(edges):
        mask = action == index
        symbol[mask] = offset + np.searchsorted(action_edges, reward[mask])
        offset += len(action_edges) + 1
    return symbol
