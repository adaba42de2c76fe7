"""Candidate policies, ranked by their returns on fresh episodes."""

from dataclasses import dataclass, field

import numpy as np

from tiderl._base.arrays import Array
from tiderl.core.model.criterion import Criterion
from tiderl.core.policy.distributions import normalize_weights
from tiderl.core.policy.graph import GraphPolicy
from tiderl.core.policy.policy import Policy, TablePolicy
from tiderl.core.policy.tabulation import UNDEFINED
from tiderl.learning.task_interface import order_by_agent_state
from tiderl.simulation.controller import Controller
from tiderl.simulation.controller_trace import TruncationRule
from tiderl.simulation.trace import Trace

_CRITICAL_VALUE = 2.0  # standard errors


@dataclass(eq=False)
class CandidatePolicy:
    """A named policy, and the returns of episodes that were not used to train it."""

    name: str
    policy: TablePolicy | GraphPolicy
    returns: Array = field(default_factory=lambda: np.empty(0))

    @property
    def mean_return(self) -> float:
        return float(self.returns.mean())

    @property
    def standard_error(self) -> float:
        return float(self.returns.std(ddof=1) / len(self.returns) ** 0.5) if len(self.returns) > 1 else np.inf

    def is_significantly_better(self, other: CandidatePolicy) -> bool:
        margin = _CRITICAL_VALUE * np.hypot(self.standard_error, other.standard_error)
        return self.mean_return - other.mean_return > margin + 1e-9 * abs(other.mean_return)


def rank_candidates(candidates: list[CandidatePolicy]) -> list[CandidatePolicy]:
    """Sort from best to worst. The input order is a prior preference, which only significant differences override."""
    remaining = list(candidates)
    ranking = []
    while remaining:
        ranking.append(next(c for c in remaining if not any(other.is_significantly_better(c) for other in remaining)))
        remaining.remove(ranking[-1])
    return ranking


def compute_episode_returns(trace: Trace, criterion: Criterion, truncation: TruncationRule) -> Array:
    """Return the return of each episode but the unfinished last one.

    An episode that was truncated at an absorbing observation continues to receive its last reward.
    """
    discount = criterion.discount
    returns = np.add.reduceat(trace.reward * discount ** trace.step.astype(float), np.flatnonzero(trace.step == 0))
    last = np.flatnonzero(trace.is_last)
    observation = trace.observation[last]
    is_absorbed = truncation.is_absorbing[observation] & (trace.next_observation[last] == observation)
    length = trace.step[last] + 1.0
    horizon = criterion.horizon or (np.inf if discount < 1 else truncation.max_steps)
    tail_weight = horizon - length if discount == 1 else (discount**length - discount**horizon) / (1 - discount)
    returns += is_absorbed * trace.reward[last] * tail_weight
    return returns[: max(1, len(returns) - 1)]


def restrict_policy(policy: Policy, action_mask: Array) -> TablePolicy | GraphPolicy:
    """Make a planned policy defined for every observation, and keep it within `action_mask[observation, action]`."""
    if isinstance(policy, GraphPolicy):
        return _restrict_graph(policy, action_mask)
    assert isinstance(policy, TablePolicy)
    if policy.memory.table is not None:
        return TablePolicy(policy.table, policy.memory, policy.next_node)
    agent_state_mask = np.tile(order_by_agent_state(action_mask, policy.spaces), (policy.nodes, 1))
    return TablePolicy(normalize_weights(policy.table, agent_state_mask), policy.memory, policy.next_node)


def _restrict_graph(policy: GraphPolicy, action_mask: Array) -> GraphPolicy:
    """Redirect each missing or disallowed edge to the most common valid successor for its observation."""
    spaces = policy.spaces
    action = policy.graph.action
    successor = Controller.from_policy(policy).successor
    is_valid = (successor != UNDEFINED) & action_mask[np.arange(len(action_mask)), action[successor]]
    is_valid[1:, -1] = False
    fallback = np.empty(len(action_mask), np.int64)
    for observation, is_allowed in enumerate(action_mask):
        if not is_allowed[action].any():  # Add a node that has only fallback edges.
            action = np.append(action, is_allowed.argmax())
        counts = np.bincount(successor[is_valid[:, observation], observation], minlength=len(action))
        fallback[observation] = np.where(is_allowed[action], counts, -1).argmax()
    successor = np.vstack([np.where(is_valid, successor, fallback), np.tile(fallback, (len(action) - policy.nodes, 1))])
    initial_nodes = successor[0, :-1] if spaces.observes_first else successor[0, -1]
    return GraphPolicy.from_successors(spaces, action, successor[1:, :-1], initial_nodes)
