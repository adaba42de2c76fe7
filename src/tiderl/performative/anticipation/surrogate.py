"""The surrogate objective: the pooled model estimate plus the fitted response."""

from typing import NamedTuple

import numpy as np

from tiderl._base.arrays import Array
from tiderl._linalg import bellman, linear
from tiderl._linalg.bellman import Mdp
from tiderl.core.exact import mdp
from tiderl.performative.anticipation.gaussian_process import ResponseSurface
from tiderl.performative.anticipation.residuals import Exposure, ValueTerm
from tiderl.performative.optimum.ascent import PolicyGradient, compute_value_scale


class SurrogatePoint(NamedTuple):
    """What a policy would earn once the world has adapted to it. Arrays are `[s, a]`."""

    policy: Array
    occupancy: Array
    rewards: Array  # with the response in the transitions turned into reward
    value: float

    @property
    def shares(self) -> Array:
        """How often each action is taken."""
        return self.occupancy.sum(axis=0) / self.occupancy.sum()

    def to_term(self, sign: int = 1) -> ValueTerm:
        """Return what the response adds to the value."""
        return ValueTerm(sign * self.occupancy, Exposure.from_occupancy(self.policy, self.occupancy))

    def measure_change(self, change: Array) -> float:
        """Return the share of the decisions that a change in the policy alters."""
        return float(self.occupancy.sum(axis=1) @ change.clip(0).sum(axis=1) / self.occupancy.sum())


class SurrogateObjective:
    """`view` is the pooled estimate, with finite rewards. A pair without data leads nowhere."""

    def __init__(self, view: Mdp, start: Array, allowed: Array, response: ResponseSurface, discount: float) -> None:
        self.discount = discount
        self.view = view
        self.start = start
        self.allowed = allowed
        self.response = response

    def predict_point(self, policy: Array) -> SurrogatePoint:
        occupancy = mdp.compute_policy_occupancy(self.view, policy, self.start)
        rewards = self.view.reward + self.response.predict_gains(Exposure.from_occupancy(policy, occupancy))
        return SurrogatePoint(policy, occupancy, rewards, float(np.vdot(occupancy, rewards)))

    def evaluate_policy(self, point: SurrogatePoint, policy: Array) -> SurrogatePoint:
        return self.predict_point(policy)

    def compute_gradient(self, point: SurrogatePoint, before: SurrogatePoint | None = None) -> PolicyGradient:
        policy, occupancy, rewards, _ = point
        slopes = self.response.compute_gradient(Exposure.from_occupancy(policy, occupancy), occupancy)
        priced = self._build_priced_mdp(point, slopes)
        q = bellman.compute_action_values(priced, linear.solve_values(*bellman.build_policy_chain(priced, policy)))
        visits = occupancy.sum(axis=1)
        return PolicyGradient(
            visits[:, None] * q + slopes.policy, visits, q, compute_value_scale(occupancy, rewards, self.discount)
        )

    def compute_state_values(self, point: SurrogatePoint) -> Array:
        """Return what it is worth to be in each state, with the effect of the visits that follow on the world."""
        slopes = self.response.compute_gradient(Exposure.from_occupancy(point.policy, point.occupancy), point.occupancy)
        return linear.solve_values(*bellman.build_policy_chain(self._build_priced_mdp(point, slopes), point.policy))

    def _build_priced_mdp(self, point: SurrogatePoint, slopes: Exposure) -> Mdp:
        """Return the model in which each visit is also paid what it changes in the world."""
        occupancy = point.occupancy
        prices = (slopes.visits - np.vdot(slopes.visits, occupancy) / occupancy.sum()) / occupancy.sum()
        return self.view._replace(reward=point.rewards + prices)
