"""The product of a model and a memory: an MDP on the reachable pairs (state, agent state), the product states."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tiderl._base import limits
from tiderl._base.arrays import INDEX, Array
from tiderl._base.errors import InputError, quote_name
from tiderl._jit.decorators import call_interruptibly, tiered_kernel
from tiderl._linalg.bellman import Mdp
from tiderl._linalg.sparse import Sparse
from tiderl.core.model import table
from tiderl.core.model.model import Model
from tiderl.core.model.table import OutcomeTable, convert_to_mdp
from tiderl.core.policy.distributions import normalize_weights
from tiderl.core.policy.memory import Memory
from tiderl.core.policy.policy import TablePolicy
from tiderl.core.policy.tabulation import UNDEFINED, find_reachable_pairs


class ProductChain(NamedTuple):
    """The Markov chain of a controller, over its reachable vertices.

    Its vertices are decisions (phase, node, product state) and moves (next phase, next node, row). Separating them
    makes the chain's size the sum of the policy's and the model's, not their product.
    """

    matrix: Sparse
    reward: Array
    start: Array
    flat_index: Array  # of each vertex: a decision's flat index, or the number of decisions plus a move's


@dataclass(frozen=True, eq=False)
class Product:
    """Product state x has the outcomes of rows `group[x] * actions + a`, and their targets are product states.

    With the default memory the future does not depend on the agent state, so a group is a state.
    """

    model: Model
    memory: Memory
    table: OutcomeTable
    state: Array
    agent_state: Array
    group: Array
    start: Array

    @staticmethod
    def from_model(model: Model, memory: Memory) -> Product:
        if memory.table is None and model.fully_observed:
            states = np.arange(len(model.states), dtype=INDEX)
            return Product(model, memory, model.table, states, states, states, model.initial)
        size = len(model.states)
        outcomes = model.table
        starts = np.flatnonzero(model.initial)
        first_observations = None if model.first_observation is None else model.first_observation[starts]
        first = _require_defined(np.broadcast_to(memory.begin(first_observations), starts.shape).astype(np.int64))
        if memory.table is None:
            reached = memory.step(None, None, outcomes.observation.astype(np.int64))
        else:
            states, agent_states = find_reachable_pairs(
                model, starts, first, lambda *step: _require_defined(memory.step(*step))
            )
            known = np.sort(agent_states * size + states)
            width = len(model.actions)
            rows = ((known % size)[:, None] * width + np.arange(width)).ravel()
            parent, k = table.expand_rows(outcomes.offsets, rows)
            outcomes = OutcomeTable(
                table.compute_offsets(np.diff(outcomes.offsets)[rows]), *(column[k] for column in outcomes[1:])
            )
            reached = memory.step(known[parent // width] // size, parent % width, outcomes.observation).astype(np.int64)
        first_keys = first * size + starts
        keys = np.where(outcomes.ends | (outcomes.weight == 0), first_keys[0], reached * size + outcomes.target)
        distinct, inverse = table.renumber_keys(np.concatenate([first_keys, keys]), len(memory.labels) * size)
        agent_state, state = (part.astype(INDEX) for part in np.divmod(distinct, size))
        start = np.bincount(inverse[: len(starts)], model.initial[starts], len(distinct))
        group = state if memory.table is None else np.arange(len(distinct), dtype=INDEX)
        outcomes = outcomes._replace(target=inverse[len(starts) :].astype(INDEX))
        return Product(model, memory, outcomes, state, agent_state, group, start)

    @cached_property
    def mdp(self) -> Mdp:
        return self.model.mdp if self.table is self.model.table else self.build_mdp(self.model.discount)

    def build_mdp(self, discount: float) -> Mdp:
        return convert_to_mdp(self.table, len(self.model.actions), discount)

    @cached_property
    def allowed(self) -> Array:
        """A mask `[agent_state, action]`: `compute_action_mask` for period 1."""
        return self.compute_action_mask(1)[0]

    def compute_action_mask(self, period: int) -> Array:
        """A mask `[phase, agent_state, action]` within which no policy ever takes an unavailable action.

        An action must be available in every state that is possible in its phase and agent state. An action that can
        lead to an agent state without such an action is excluded too.
        """
        unrestricted = np.ones((period, len(self.memory.labels), len(self.model.actions)), bool)
        if self.model.allowed.all():
            return unrestricted
        # States that the mask makes unreachable need not restrict it.
        mask = self._intersect_actions(
            self.find_reachable_states(
                period, self._intersect_actions(self.find_reachable_states(period, unrestricted))
            )
        )
        mask &= self._intersect_actions(self.find_reachable_states(period, mask))
        mask = self._remove_dead_ends(mask)
        # An unreachable rule gets the actions that are available in all of its states.
        default_mask = self._intersect_actions(np.ones((1, len(self.state)), bool))
        default_mask[~default_mask.any(axis=2)] = True
        is_reachable = self.find_reachable_rules(_to_choices(period, mask))[:, 0]
        return np.where(is_reachable[..., None], mask, default_mask)

    def _intersect_actions(self, reached: Array) -> Array:
        """Return the actions available in all product states `reached[phase, x]`, by phase and agent state."""
        mask = np.ones((len(reached), len(self.memory.labels), len(self.model.actions)), bool)
        phase, product_state = np.nonzero(reached)
        entry, action = np.nonzero(~self.model.allowed[self.state[product_state]])
        mask[phase[entry], self.agent_state[product_state[entry]], action] = False
        return mask

    def _remove_dead_ends(self, mask: Array) -> Array:
        period, _, actions = mask.shape
        outcomes = self.table
        is_continuing = ~outcomes.ends & (outcomes.weight > 0)
        blocked_label = None
        while True:
            reached = self.find_reachable_states(period, mask)
            is_dead_end = reached & ~mask[:, self.agent_state].any(axis=2)
            if not is_dead_end.any():
                return mask
            blocked_label = blocked_label or quote_name(
                self.memory.labels[self.agent_state[np.nonzero(is_dead_end)[1][0]]]
            )
            if is_dead_end[0, self.start > 0].any():
                raise InputError(
                    f"agent state {blocked_label} has no action that is allowed in all the states that it stands for."
                )
            for phase in range(period):
                enters_dead_end = is_continuing & is_dead_end[(phase + 1) % period, outcomes.target]
                is_unsafe = (
                    np.bincount(outcomes.rows, enters_dead_end, len(outcomes.offsets) - 1).reshape(-1, actions) > 0
                )
                product_state, action = np.nonzero(is_unsafe[self.group] & reached[phase, :, None])
                mask[phase, self.agent_state[product_state], action] = False

    def build_uniform_policy(self, period: int = 1) -> TablePolicy:
        available = self.allowed[None] if period == 1 else self.compute_action_mask(period)
        return TablePolicy(normalize_weights(np.ones(available.shape), available), self.memory)

    def find_reachable_states(self, period: int, allowed: Array) -> Array:
        """Return the mask `[phase, x]` of what a policy can reach within `allowed[(phase,) agent_state, action]`."""
        return self.scatter_to_decisions(self.build_chain(_to_choices(period, allowed), 1.0), period) > 0

    def find_reachable_rules(self, choices: Array) -> Array:
        """A mask `[phase, node, label]` of the rules of a controller that ever apply."""
        period, nodes, labels = choices.shape[:3]
        layer, product_state = np.nonzero(self.scatter_to_decisions(self.build_chain(choices, 1.0), period * nodes))
        cells = np.zeros((period * nodes, labels), bool)
        cells[layer, self.agent_state[product_state]] = True
        return cells.reshape(period, nodes, labels)

    def get_model_rows(self, chain: ProductChain, layer_count: int) -> Array:
        """The model's row that each move of a chain takes, and −1 for a decision. A layer is a phase and a node."""
        actions = len(self.model.actions)
        move = chain.flat_index - layer_count * len(self.state)
        row = move % (len(self.table.offsets) - 1)
        if self.memory.table is not None:
            row = self.state[row // actions].astype(np.int64) * actions + row % actions
        return np.where(move >= 0, row, -1)

    def build_chain(self, choices: Array, discount: float) -> ProductChain:
        """The chain of the controller `choices[phase, node, label, action, next node]`."""
        period, nodes, _, actions, _ = choices.shape
        edges = period * nodes * (len(self.table.target) + len(self.state) * actions * nodes)
        limits.require_within("steps in the chain", edges, 4 * limits.ENTRIES, "Use a shorter period or less memory.")
        mdp = self.mdp if discount == self.model.discount else self.build_mdp(discount)
        buffers = (np.empty(edges, INDEX), np.empty(edges))
        arguments = (mdp, self.group, self.agent_state, self.start, np.require(choices, float, ["C", "W"]), buffers)
        offsets, target, weight, reward, start, flat_index = call_interruptibly(edges, _search_chain, *arguments)
        return ProductChain(Sparse(offsets, target, weight), reward, start, flat_index)

    def scatter_to_decisions(self, chain: ProductChain, layer_count: int, amounts: Array | None = None) -> Array:
        """Rearrange `amounts[vertex]` (1 by default) at the decisions as `[phase and node, product state]`."""
        scattered = np.zeros(layer_count * len(self.state))
        is_decision = chain.flat_index < len(scattered)
        scattered[chain.flat_index[is_decision]] = 1.0 if amounts is None else amounts[is_decision]
        return scattered.reshape(layer_count, -1)


def _to_choices(period: int, allowed: Array) -> Array:
    return np.broadcast_to(allowed, (period, *allowed.shape[-2:]))[:, None, :, :, None].astype(float)


def _require_defined(agent_states: Array) -> Array:
    if (agent_states == UNDEFINED).any():
        raise InputError(
            "the memory does not fit the model: it was made for one in which fewer things can be observed."
        )
    return agent_states


@tiered_kernel
def _search_chain(
    mdp: Mdp, group: Array, agent_state: Array, start: Array, choices: Array, buffers: tuple[Array, Array]
) -> tuple[Array, Array, Array, Array, Array, Array]:
    """Search breadth first. Return the arrays of a `ProductChain`, with the three of its matrix first.

    `group`, `agent_state` and `start` are `[product states]`. `buffers` holds the edges' targets and weights.
    All arrays are sized for the worst case, but untouched pages use no memory.
    """
    period, nodes, _, actions, _ = choices.shape
    product_count = len(group)
    rows = len(mdp.offsets) - 1
    decisions = period * nodes * product_count
    max_vertices = decisions + period * nodes * rows
    vertex = np.zeros(max_vertices, INDEX)  # 1 + the vertex of each flat index
    flat_index = np.empty(max_vertices, np.int64)
    offsets = np.zeros(max_vertices + 1, INDEX)
    target, weight = buffers
    reward = np.zeros(max_vertices)
    initial = np.zeros(max_vertices)
    count = size = current = 0
    for x in range(product_count):
        if start[x] > 0:
            flat_index[count] = x
            initial[count] = start[x]
            vertex[x] = count + 1
            count += 1
    while current < count:
        first = size
        if flat_index[current] < decisions:
            layer, x = divmod(flat_index[current], product_count)
            phase, node = divmod(layer, nodes)
            for action in range(actions):
                for next_node in range(nodes):
                    probability = choices[phase, node, agent_state[x], action, next_node]
                    if probability > 0:
                        layer = (phase + 1) % period * nodes + next_node
                        target[size] = decisions + layer * rows + group[x] * actions + action
                        weight[size] = probability
                        size += 1
        else:
            layer, row = divmod(flat_index[current] - decisions, rows)
            reward[current] = mdp.reward[row // actions, row % actions]
            for k in range(mdp.offsets[row], mdp.offsets[row + 1]):
                if mdp.weight[k] > 0:
                    target[size] = layer * product_count + mdp.target[k]
                    weight[size] = mdp.weight[k]
                    size += 1
        for k in range(first, size):
            if vertex[target[k]] == 0:
                flat_index[count] = target[k]
                vertex[target[k]] = count + 1
                count += 1
            target[k] = vertex[target[k]] - 1
        current += 1
        offsets[current] = size
    return offsets[: count + 1], target[:size], weight[:size], reward[:count], initial[:count], flat_index[:count]
