"""The array form of a finite-state controller, which every sampler of traces runs."""

from typing import NamedTuple

import numpy as np

from tiderl._base import limits
from tiderl._base.arrays import Array
from tiderl.core.policy.graph import GraphPolicy
from tiderl.core.policy.memory import Memory
from tiderl.core.policy.policy import TablePolicy
from tiderl.core.policy.tabulation import UNDEFINED


class Controller(NamedTuple):
    """A stochastic finite-state controller. With Y observations, the index Y means that none has occurred yet.

    Attributes:
        probabilities: `[cell, choice]`. A choice takes the action `choice % action_count`.
        row: `[cell, choice]`, the next row of `successor`. Episodes start with row 0.
        successor: `[row, observation]`, the next cell, or −1 for an observation that the controller excludes.
    """

    probabilities: Array
    row: Array
    successor: Array

    @staticmethod
    def from_arrays(probabilities: Array, row: Array, successor: Array) -> Controller:
        """Convert to the dtypes and layout for which the kernel is compiled. `row` is broadcast."""
        return Controller(
            np.array(probabilities, float, order="C"),
            np.array(np.broadcast_to(row, probabilities.shape), np.int32, order="C"),
            np.array(successor, np.int32, order="C"),
        )

    @staticmethod
    def from_memory(memory: Memory, period: int, nodes: int = 1) -> Controller:
        """Return the uniform controller over cells (phase, node, agent state) and choices (next node, action)."""
        labels = len(memory.labels)
        actions = len(memory.spaces.actions)
        observations = np.arange(len(memory.spaces.observations))
        phase, _, label, node, action = np.indices((period, nodes, labels, nodes, actions), sparse=True)
        layer = (phase + 1) % period * nodes + node
        if memory.table is None:
            steps = memory.step(None, None, observations)[None]
            row = layer
        else:
            limits.require_within("memory entries", period * nodes * memory.table.size, limits.ENTRIES)
            steps = memory.table.reshape(labels * actions, -1)
            row = (layer * labels + label) * actions + action
        bases = labels * np.arange(period * nodes)[:, None, None]
        next_cells = np.where(steps == UNDEFINED, UNDEFINED, bases + steps).reshape(-1, len(observations))
        first = np.broadcast_to(memory.begin(observations), observations.shape)
        successor = np.pad(np.vstack([first, next_cells]), ((0, 0), (0, 1)))
        row = np.broadcast_to(1 + row, (period, nodes, labels, nodes, actions)).reshape(-1, nodes * actions)
        return Controller.from_arrays(np.full(row.shape, 1 / row.shape[1]), row, successor)

    @staticmethod
    def from_policy(policy: TablePolicy | GraphPolicy) -> Controller:
        """Return the controller that is equivalent to `policy`. A graph's cells are its nodes."""
        if isinstance(policy, TablePolicy):
            return Controller.from_memory(policy.memory, policy.period, policy.nodes).replace_probabilities(
                policy.choices.swapaxes(3, 4)
            )
        nodes = np.arange(policy.nodes)[:, None]
        observations = np.arange(len(policy.spaces.observations))
        successor = np.vstack([policy.begin(observations), policy.advance(nodes, None, observations)])
        probabilities = np.eye(len(policy.actions))[policy.graph.action]
        return Controller.from_arrays(probabilities, 1 + nodes, np.pad(successor, ((0, 0), (0, 1)), "edge"))

    def replace_probabilities(self, probabilities: Array) -> Controller:
        """Return a copy with `probabilities`, which may have any shape of the same size."""
        return self._replace(probabilities=np.array(probabilities, float, order="C").reshape(self.probabilities.shape))
