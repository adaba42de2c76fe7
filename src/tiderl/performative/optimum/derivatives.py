"""A policy's value, and its exact derivatives by the policy (the policy gradient theorem) and by the model."""

from typing import NamedTuple

import numpy as np

from tiderl._base import limits
from tiderl._base.arrays import INDEX, Array
from tiderl._linalg import bellman, linear
from tiderl._linalg.bellman import Mdp
from tiderl.core.exact import mdp
from tiderl.core.exact.product import Product
from tiderl.core.model import table
from tiderl.core.policy.memory import Memory
from tiderl.performative.optimum.ascent import PolicyGradient, compute_value_scale
from tiderl.performative.optimum.model_vector import ModelVectorizer


class ValueDerivatives(NamedTuple):
    gradient: PolicyGradient  # With the model held fixed.
    by_model: Array  # In the layout of the model's vector. The first part is the occupancy `[s, a]`.


class DifferentiableProduct:
    """The product MDP on (phase, state, agent state), with every outcome that `vectorizer` has seen."""

    def __init__(self, vectorizer: ModelVectorizer, memory: Memory, period: int) -> None:
        template = vectorizer.template
        action_count = len(template.actions)
        # Store each outcome's vector index as its reward, which the product preserves.
        indexed = vectorizer.table._replace(reward=(vectorizer.order + vectorizer.start.stop).astype(float))
        uniform_start = template.with_parts(
            table=indexed, initial=np.full(len(template.states), 1 / len(template.states))
        )
        product = Product.from_model(uniform_start, memory)
        product_state_count = len(product.state)
        phase, product_state = np.divmod(np.arange(period * product_state_count), product_state_count)
        rows = (product.group[product_state].astype(np.int64)[:, None] * action_count + np.arange(action_count)).ravel()
        sizes = np.diff(product.table.offsets)[rows]
        limits.require_within("steps in the chain", int(sizes.sum()), limits.ENTRIES, "Use less period or memory.")
        self.row, outcome = table.expand_rows(product.table.offsets, rows)
        next_phase_offset = (phase[self.row // action_count] + 1) % period * product_state_count
        start_state = np.flatnonzero(product.start)
        self.vectorizer = vectorizer
        self.size = vectorizer.size
        self.horizon = template.horizon
        self.cell_count = period * len(memory.labels)
        self.offsets = table.compute_offsets(sizes)
        self.target = (next_phase_offset + product.table.target[outcome]).astype(INDEX)
        self.vector_index = product.table.reward[outcome].astype(np.int64)
        self.outcome_discount = template.discount * ~product.table.ends[outcome]
        self.start_state = start_state[np.argsort(product.state[start_state])]  # Of each state of the model.
        self.cell = phase * len(memory.labels) + product.agent_state[product_state]
        self.pair = product.state[product_state].astype(np.int64)[:, None] * action_count + np.arange(action_count)
        self.entry = self.cell[:, None] * action_count + np.arange(action_count)

    def compute_value(self, policy: Array, vector: Array) -> float:
        """Return the value, as a reward, of `policy[cell, action]` in the model `vector`."""
        mdp_view, start = self._build_mdp(vector)
        if self.horizon is None:
            return mdp.compute_policy_value(mdp_view, policy[self.cell], start, np.zeros(len(start)))
        return float(start @ self._run_backward(mdp_view, policy[self.cell])[0])

    def compute_derivatives(self, policy: Array, vector: Array, reward_offset: Array | None = None) -> ValueDerivatives:
        """Differentiate the value, with `reward_offset[s * actions + a]` added to each reward."""
        mdp_view, start = self._build_mdp(vector, reward_offset)
        probabilities = policy[self.cell]
        if self.horizon is None:
            chain, chain_reward = bellman.build_policy_chain(mdp_view, probabilities)
            values = linear.solve_values(chain, chain_reward)
            visits = linear.solve_occupancy(chain, start)
            q = bellman.compute_action_values(mdp_view, values)
            weighted_q = visits[:, None] * q
            by_weight = (visits[:, None] * probabilities).ravel()[self.row] * values[self.target]
        else:
            step_values = self._run_backward(mdp_view, probabilities)
            values = step_values[0]
            q = bellman.compute_action_values(mdp_view, step_values[1])
            visits, weighted_q, by_weight = self._run_forward(mdp_view, probabilities, start, step_values)
        by_model = np.bincount(self.vector_index, by_weight * self.outcome_discount, self.size)
        flow = visits[:, None] * probabilities
        by_model[self.vectorizer.rewards] = np.bincount(self.pair.ravel(), flow.ravel(), self.vectorizer.rewards.stop)
        by_model[self.vectorizer.start] = values[self.start_state]
        cell_visits = np.bincount(self.cell, visits, self.cell_count)
        scale = compute_value_scale(
            by_model[self.vectorizer.rewards], vector[self.vectorizer.rewards], self.vectorizer.template.discount
        )
        return ValueDerivatives(
            PolicyGradient(self._sum_by_cell(weighted_q), cell_visits, self._sum_by_cell(q), scale), by_model
        )

    def _build_mdp(self, vector: Array, reward_offset: Array | None = None) -> tuple[Mdp, Array]:
        start = np.zeros(len(self.cell))
        start[self.start_state] = vector[self.vectorizer.start]
        rewards = vector[self.pair] if reward_offset is None else vector[self.pair] + reward_offset[self.pair]
        return Mdp(self.offsets, self.target, self.outcome_discount * vector[self.vector_index], rewards), start

    def _sum_by_cell(self, values: Array) -> Array:
        action_count = values.shape[1]
        return np.bincount(self.entry.ravel(), values.ravel(), self.cell_count * action_count).reshape(-1, action_count)

    def _run_backward(self, mdp_view: Mdp, probabilities: Array) -> Array:
        """Return the finite-horizon values `[step, product state]` by backward induction."""
        assert self.horizon is not None
        limits.require_within(
            "values over the horizon",
            self.horizon * len(probabilities),
            limits.ENTRIES,
            "Use a shorter horizon, or none.",
        )
        step_values = np.zeros((self.horizon + 1, len(probabilities)))
        for step in reversed(range(self.horizon)):
            step_values[step] = (bellman.compute_action_values(mdp_view, step_values[step + 1]) * probabilities).sum(
                axis=1
            )
        return step_values

    def _run_forward(
        self, mdp_view: Mdp, probabilities: Array, start: Array, step_values: Array
    ) -> tuple[Array, Array, Array]:
        """Return the sums over the horizon of the visits, visits · Q, and each outcome's flow · its target's value."""
        visits = np.zeros(len(start))
        weighted_q = np.zeros(probabilities.shape)
        by_weight = np.zeros(len(self.target))
        distribution = start
        for values in step_values[1:]:
            flow = (distribution[:, None] * probabilities).ravel()[self.row]
            visits += distribution
            weighted_q += distribution[:, None] * bellman.compute_action_values(mdp_view, values)
            by_weight += flow * values[self.target]
            distribution = np.bincount(self.target, flow * mdp_view.weight, len(start))
        return visits, weighted_q, by_weight
