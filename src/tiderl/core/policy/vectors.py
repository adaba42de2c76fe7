"""A policy as alpha vectors, the representation of SARSOP and pomdp-solve."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
lazy from scipy.sparse import csr_array

from tiderl._base.arrays import Array, Integer, make_read_only
from tiderl._base.errors import InputError
from tiderl.core.model import table
from tiderl.core.model.model import Model
from tiderl.core.model.spaces import HasSpaces, Spaces, match_spaces
from tiderl.core.policy import printing
from tiderl.core.policy.belief import BeliefBatch
from tiderl.core.policy.graph import GraphPolicy
from tiderl.core.policy.policy import Policy
from tiderl.core.policy.tabulation import UNDEFINED

_MAX_BELIEFS = 20_000
_MAX_ENTRIES = 5_000_000  # of the beliefs in one step of `as_graph`, or of one matrix product


class BeliefLimitError(InputError):
    """The policy reaches too many beliefs for an exact evaluation."""


@dataclass(frozen=True, eq=False, repr=False)
class VectorPolicy(Policy):
    """At the belief b, take the action of the alpha vector α with the largest `α·b`.

    Attributes:
        model: The model in which the belief is tracked.
        members: `[block, offset]`, the states of each block. The block is always observed.
        block: The block of each vector.
        action: The action of each vector.
        values: `[vector, offset]`, as rewards.
    """

    model: Model
    members: Array
    block: Array
    action: Array
    values: Array

    def __post_init__(self) -> None:
        for name in ("members", "block", "action", "values"):
            vars(self)[name] = make_read_only(getattr(self, name))

    @property
    def spaces(self) -> Spaces:
        return self.model.spaces

    def fitted(self, model: HasSpaces) -> Self:
        if model.spaces == self.spaces:
            return self
        actions, _ = match_spaces(model.spaces, self.spaces)
        reordered_model = self.model.ordered_like(self.model.with_parts(spaces=model.spaces, fully_observed=False))
        return type(self)(reordered_model, self.members, self.block, np.argsort(actions)[self.action], self.values)

    def begin(self, observation: Integer) -> BeliefBatch:
        return BeliefBatch.from_first_observation(self.model, observation)

    def decide(
        self, internal_state: BeliefBatch, random: np.random.Generator, mask: Array | None = None
    ) -> tuple[Array, BeliefBatch]:
        return self._select_actions(internal_state, mask), internal_state

    def advance(self, internal_state: BeliefBatch, action: Integer, observation: Integer) -> BeliefBatch:
        return internal_state.compute_posterior(self.model, action, observation)

    def is_lost(self, internal_state: BeliefBatch) -> Array:
        return internal_state.is_impossible

    @cached_property
    def _state_indices(self) -> tuple[Array, Array]:
        """Each state's block, and its offset within the block."""
        return np.divmod(np.argsort(self.members, axis=None), self.members.shape[1])

    def _select_actions(self, beliefs: BeliefBatch, mask: Array | None = None) -> Array:
        state_blocks, offset = self._state_indices
        belief_matrix = csr_array(
            (beliefs.probability, offset[beliefs.state], beliefs.offsets), (len(beliefs), self.values.shape[1])
        )
        blocks = state_blocks[beliefs.state[beliefs.offsets[:-1]]]
        actions = np.empty(len(beliefs), np.int64)
        for block in np.unique(blocks):
            vectors = np.flatnonzero((self.block == block) & (True if mask is None else mask[self.action]))
            if not len(vectors):
                raise InputError("the policy has no vector for the current observation and action mask.")
            values = self.values if len(vectors) == len(self.values) else self.values[vectors]
            belief_indices = np.flatnonzero(blocks == block)
            for chunk in np.array_split(belief_indices, 1 + len(belief_indices) * len(vectors) // _MAX_ENTRIES):
                actions[chunk] = self.action[vectors[(belief_matrix[chunk].toarray() @ values.T).argmax(axis=1)]]
        return actions

    def as_graph(self, steps: int | None = None) -> GraphPolicy:
        """Convert to a controller with a node for each belief that is reached within `steps`, or ever if None."""
        model = self.model
        observation_count = len(model.observations)
        node_by_belief: dict[bytes, int] = {}
        first = BeliefBatch.from_first_observation(
            model, np.arange(observation_count if self.spaces.observes_first else 1)
        )
        first_nodes, frontier = _index_beliefs(first, node_by_belief)
        actions = [self._select_actions(frontier)]
        edges = [(np.empty(0, np.int64),) * 3]
        while len(frontier) and len(actions) != steps:
            belief_index, outcome, mass = frontier.expand_outcomes(model, actions[-1])
            if len(node_by_belief) > _MAX_BELIEFS or len(mass) > _MAX_ENTRIES:
                raise BeliefLimitError(
                    "this policy keeps reaching new beliefs, so it has no exact value. Simulate it with rollout."
                )
            keys, edge = np.unique(
                belief_index * observation_count + model.table.observation[outcome], return_inverse=True
            )
            nodes = len(node_by_belief) - len(frontier) + keys // observation_count
            reached = BeliefBatch.from_masses(model, len(keys), edge, model.table.target[outcome], mass)
            successors, frontier = _index_beliefs(reached, node_by_belief)
            edges.append((nodes, keys % observation_count, successors))
            actions.append(self._select_actions(frontier))
        node, observation, successor = map(np.concatenate, zip(*edges, strict=True))
        return GraphPolicy.from_edges(self.spaces, np.concatenate(actions), (node, observation, successor), first_nodes)

    def __str__(self) -> str:
        counts = np.bincount(self.action, minlength=len(self.actions))
        rows = [[action, f"{count:,}"] for action, count in zip(self.actions, counts, strict=True) if count]
        return printing.format_table(
            [["action", "vectors"], *rows[: printing.MAX_ROWS]], {"actions": len(rows) - printing.MAX_ROWS}
        )

    def __repr__(self) -> str:
        return f"Policy({len(self.action):,} vectors over beliefs, {len(self.actions)} actions)"


def find_visible_blocks(model: Model) -> Array:
    """`[block, offset]`: the states grouped by their fully observed variables, as in POMDPX, or one block."""
    state_count = len(model.states)
    single_block = np.arange(state_count)[None]
    if model.first_observation is None:
        return single_block
    _, first, label, counts = np.unique(model.first_observation, True, True, True)
    block = np.argsort(np.argsort(first))[label]
    observations = model.table.observation.astype(np.int64)
    pairs, _ = table.renumber_keys(
        observations * len(first) + block[model.table.target], len(model.observations) * len(first)
    )
    if len(np.unique(pairs // len(first))) < len(pairs) or np.ptp(counts):
        return single_block
    return np.argsort(block, kind="stable").reshape(len(first), -1)


def _index_beliefs(beliefs: BeliefBatch, node_by_belief: dict[bytes, int]) -> tuple[Array, BeliefBatch]:
    """Return each belief's node, and the new beliefs. Beliefs that agree to 13 decimals share a node."""
    rounded = beliefs.probability.round(13)
    nodes = np.full(len(beliefs), UNDEFINED)
    new_indices = []
    for index in np.flatnonzero(~beliefs.is_impossible).tolist():
        entries = slice(beliefs.offsets[index], beliefs.offsets[index + 1])
        node_count = len(node_by_belief)
        nodes[index] = node_by_belief.setdefault(
            beliefs.state[entries].tobytes() + rounded[entries].tobytes(), node_count
        )
        if len(node_by_belief) > node_count:
            new_indices.append(index)
    return nodes, beliefs[np.array(new_indices, np.int64)]
