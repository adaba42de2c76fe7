"""The episodes that a learner has collected, from all its policies."""

import numpy as np

from tiderl._base.arrays import Array
from tiderl.core.model.spaces import Spaces
from tiderl.core.model.table import OutcomeTable, aggregate_transitions
from tiderl.data.fitting.sequences import EncodedSequences
from tiderl.data.fitting.split_merge import SegmentFolds
from tiderl.simulation.trace import Trace

_SEGMENT_LENGTH = 500
_MIN_ABSORBING_COUNT = 5  # of each action, before an observation counts as absorbing


class EpisodeBuffer:
    """Traces, and their transition counts between observations.

    Attributes:
        counts: From `observation * actions + action` to the next observation. The last is "no observation yet".
    """

    def __init__(self, spaces: Spaces) -> None:
        self._action_count = len(spaces.actions)
        self._observation_count = len(spaces.observations)
        self._traces: list[Trace] = []
        self._ranks: list[Array] = []
        self._min_reward = np.full(self._observation_count + 1, np.inf)
        self._max_reward = -self._min_reward
        empty = np.empty(0, np.int64)
        self.counts = self._count_transitions(Trace(empty, empty, empty, np.empty(0), empty))

    def add_trace(self, trace: Trace, first_rank: int = 0) -> None:
        """Store a trace, with its steps ranked from `first_rank`. A fit that subsamples takes the lowest ranks."""
        self._traces.append(trace)
        self._ranks.append(first_rank + np.arange(len(trace.step), dtype=np.int32))
        # `combine_tables` would be one more kernel to compile.
        columns = [
            (t.rows, t.target, t.weight, t.reward, t.ends) for t in (self.counts, self._count_transitions(trace))
        ]
        self.counts = aggregate_transitions(
            len(self.counts.offsets) - 1, *map(np.concatenate, zip(*columns, strict=True))
        )
        np.minimum.at(self._min_reward, trace.observation, trace.reward)
        np.maximum.at(self._max_reward, trace.observation, trace.reward)

    def build_folds(self) -> SegmentFolds:
        trace = Trace.concatenate(self._traces)
        sequences = EncodedSequences.from_trace(trace, self._action_count, self._observation_count, _SEGMENT_LENGTH)
        first_steps = sequences.steps.offsets[:-1] - np.arange(len(sequences.lengths))
        return SegmentFolds.from_order(sequences, np.argsort(np.concatenate(self._ranks)[first_steps], kind="stable"))

    def find_absorbing_observations(self, action_mask: Array) -> Array:
        """Return a mask of the observations that no action has ever changed, and whose reward is constant."""
        counts = self.counts
        observation = counts.rows // self._action_count
        visits = np.bincount(counts.rows, counts.weight, action_mask.size).reshape(action_mask.shape)
        is_absorbing = ((visits >= _MIN_ABSORBING_COUNT) | ~action_mask).all(axis=1)
        is_absorbing[observation[counts.ends | (counts.target != observation)]] = False
        return is_absorbing & (self._min_reward == self._max_reward)

    def _count_transitions(self, trace: Trace) -> OutcomeTable:
        ends = trace.next_observation > self._observation_count
        rows = trace.observation * self._action_count + trace.action
        row_count = (self._observation_count + 1) * self._action_count
        target = trace.next_observation * ~ends
        return aggregate_transitions(row_count, rows, target, np.ones(len(rows)), trace.reward, ends)
