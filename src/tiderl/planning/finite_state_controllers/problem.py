"""The data that the searches of all controller classes share: the product of model and memory, and the action mask."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tiderl._base.arrays import INDEX, Array
from tiderl._base.errors import InputError
from tiderl._linalg import bellman
from tiderl._linalg.bellman import Mdp
from tiderl.core.exact.evaluation import evaluate_on_product
from tiderl.core.exact.product import Product
from tiderl.core.model.table import compute_offsets
from tiderl.core.policy.policy import TablePolicy
from tiderl.planning.mdp.optimum import compute_optimal_q
from tiderl.planning.point_based.blocks import compute_reward_scale
from tiderl.planning.point_based.horizon import evaluate_as_reward

_PENALTY_FACTOR = 100  # An unavailable action costs this many times a typical discounted return.


class ProductMdp(NamedTuple):
    """A `Product`, for kernels. Product states in one group share their rows of `mdp`."""

    mdp: Mdp  # An unavailable action ends the episode with a finite penalty.
    group: Array  # [product state]
    agent_state: Array  # [product state]
    start: Array  # [product state]
    is_unavailable: Array  # [group, action]


@dataclass(frozen=True, eq=False)
class ControllerProblem:
    """With a finite horizon, `product_mdp` has a copy of each product state for each step.

    Attributes:
        clipped_mdp: `product_mdp` with the rewards clipped at the penalty, so that no huge one dominates a gradient.
        action_mask: `[agent_state, action]`, the actions to search.
        discount: The model's, or one whose effective horizon is the horizon. It only limits the number of sweeps.
        reward_scale: The unit of all tolerances.
        terminal_values: `[state]`, the reward at the horizon.
    """

    product: Product
    product_mdp: ProductMdp
    clipped_mdp: ProductMdp
    action_mask: Array
    discount: float
    reward_scale: float
    terminal_values: Array | None

    @staticmethod
    def from_product(
        product: Product, action_mask: Array | None = None, terminal_values: Array | None = None
    ) -> ControllerProblem:
        """By default, `action_mask` has every action that an optimal controller may need."""
        model = product.model
        discount = min(model.discount, 1 - 1 / (model.horizon + 1)) if model.horizon else model.discount
        reward = product.mdp.reward
        is_unavailable = reward == -np.inf
        scale = compute_reward_scale(reward)
        penalty = -_PENALTY_FACTOR * max(scale, reward.max()) / (1 - discount)
        unavailable_reward = min(penalty, reward.max(axis=1).min() / (1 - discount))
        mdp = product.mdp._replace(reward=np.where(is_unavailable, unavailable_reward, reward))
        exact = ProductMdp(mdp, product.group, product.agent_state, product.start, is_unavailable)
        if model.horizon:
            final_rewards = None if terminal_values is None else terminal_values[product.state]
            exact = _unroll_horizon(exact, model.horizon, final_rewards)
        clipped = exact._replace(mdp=exact.mdp._replace(reward=np.maximum(exact.mdp.reward, penalty)))
        if action_mask is None:
            action_mask = _find_undominated_actions(product, terminal_values)
        return ControllerProblem(product, exact, clipped, action_mask, discount, scale, terminal_values)

    @cached_property
    def _mdp_q(self) -> Array:
        return compute_optimal_q(self.product.model, self.terminal_values).q[:, self.product.state]

    @property
    def mdp_values(self) -> Array:
        """The optimal value of each state of `product_mdp`, if the state were observed."""
        return self._mdp_q.max(axis=-1).ravel()

    @property
    def qmdp_actions(self) -> Array:
        """For each agent state, the action with the highest fully observed Q, averaged over its states."""
        q = _reduce_by_agent_state(self.product, np.add, np.maximum(self._mdp_q[0], -1e100 * self.reward_scale), 0.0)
        return np.where(self.action_mask, q, -np.inf).argmax(axis=1)

    @cached_property
    def myopic_actions(self) -> Array:
        """For each agent state, the action with the highest reward, averaged over all states."""
        return np.where(self.action_mask, self.product_mdp.mdp.reward.mean(axis=0), -np.inf).argmax(axis=1)

    def compute_value(self, policy: TablePolicy) -> float:
        """Return the exact value as a reward, or −∞ if the policy can take an unavailable action."""
        if self.terminal_values is not None:
            return evaluate_as_reward(self.product.model, policy, self.terminal_values)
        try:
            return evaluate_on_product(self.product, policy)
        except InputError:
            return -np.inf


def _reduce_by_agent_state(product: Product, reduction: np.ufunc, table: Array, fill_value: float) -> Array:
    """Reduce `table[product state, action]` over the product states of each agent state, which are contiguous."""
    starts = np.flatnonzero(np.diff(product.agent_state.astype(np.int64), prepend=-1))
    reduced = np.full((len(product.memory.labels), table.shape[1]), fill_value)
    reduced[product.agent_state[starts]] = reduction.reduceat(table, starts)
    return reduced


def _find_undominated_actions(product: Product, terminal_values: Array | None) -> Array:
    """Return a mask `[agent_state, action]` of the actions that are available somewhere, and not dominated."""
    model = product.model
    rewards = model.mdp.reward[product.state]
    max_reward = _reduce_by_agent_state(product, np.maximum, rewards, np.nan)
    is_available = max_reward > -np.inf
    threshold = -np.inf
    if terminal_values is None:
        # A reward is dominated if it is below all others by more than their range times the effective horizon.
        horizon = min(model.horizon or np.inf, 1 / max(1 - model.discount, 1e-300))
        order = np.argsort(max_reward[is_available])
        candidates = max_reward[is_available][order][:-1]
        min_reward = _reduce_by_agent_state(product, np.minimum, rewards, np.nan)[is_available][order][1:]
        reward_range = max(rewards.max(), 0.0) - np.minimum(np.minimum.accumulate(min_reward[::-1])[::-1], 0.0)
        max_threshold = np.nanmin(max_reward.max(axis=1))  # Every agent state keeps an action.
        is_dominated = (candidates < -horizon * reward_range) & (candidates < max_threshold)
        threshold = candidates[is_dominated].max(initial=threshold)
    return np.isnan(max_reward) | (max_reward > threshold)


def _unroll_horizon(product_mdp: ProductMdp, horizon: int, terminal_values: Array | None) -> ProductMdp:
    """`terminal_values` is indexed by product state."""
    mdp = product_mdp.mdp
    state_count = len(product_mdp.group)
    step = np.arange(horizon, dtype=INDEX)[:, None]
    last_reward = mdp.reward if terminal_values is None else bellman.compute_action_values(mdp, terminal_values)
    row_sizes = np.diff(mdp.offsets)
    unrolled = Mdp(
        offsets=compute_offsets(np.concatenate([np.tile(row_sizes, horizon - 1), 0 * row_sizes])),
        target=(mdp.target + state_count * step[1:]).ravel(),
        weight=np.tile(mdp.weight, horizon - 1),
        reward=np.vstack([np.tile(mdp.reward, (horizon - 1, 1)), last_reward]),
    )
    return ProductMdp(
        mdp=unrolled,
        group=(product_mdp.group + len(mdp.reward) * step).ravel(),
        agent_state=np.tile(product_mdp.agent_state, horizon),
        start=np.pad(product_mdp.start, (0, state_count * (horizon - 1))),
        is_unavailable=np.tile(product_mdp.is_unavailable, (horizon, 1)),
    )
