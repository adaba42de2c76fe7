"""The map from a policy to its advantages in its own limit model. A stable policy has no positive advantage."""

import numpy as np

from tiderl._base.arrays import Array
from tiderl._linalg.bellman import compute_action_values
from tiderl.core.exact.mdp import compute_policy_occupancy, compute_policy_value
from tiderl.core.model.model import Model
from tiderl.core.policy.memory import Memory
from tiderl.core.policy.policy import TablePolicy
from tiderl.performative.quadratic.problem import build_problem, extract_policy
from tiderl.performative.world import World, compute_reward_scales

TOLERANCE = 1e-10  # Of the largest advantage, relative to `AdvantageMap.scale`.
MAX_ERROR = 1e-6  # Accepted if the search stalls.
_ROUNDING_ERROR = 1e-13  # Of an advantage, relative to the state's value.


class AdvantageMap:
    """`A(π)[s, a] = Q(s, a) − V(s)` of the policy π in the limit model of π mixed with `exploration`.

    With a `regularization` λ, they are for the marginal rewards `r − λ d`, where d is the occupancy of π.

    Attributes:
        allowed: `[s, a]`, the available actions. The others have advantage 0.
        model: The last limit model, from which the next one is computed.
        scale: The unit of the returned advantages: the mean magnitude of the first, or the typical reward if smaller.
        calls: The number of evaluations.
    """

    def __init__(self, world: World, regularization: float, exploration: float) -> None:
        self.world = world
        self.regularization = regularization
        self.exploration = exploration
        self.allowed = world.model.allowed
        self.model = world.model
        self.scale = 0.0
        self.calls = 0
        self._memory = Memory.latest(world.model)
        self._values = np.zeros(len(self.allowed))

    def add_exploration(self, policy: Array) -> TablePolicy:
        """Return the policy to deploy, which does not explore actions with a huge penalty."""
        reward = find_explorable_rewards(self.model) if self.exploration else self.model.mdp.reward
        return TablePolicy(extract_policy(policy, reward, self.exploration), self._memory)

    def compute_advantages(self, policy: Array, error: float = 0.0) -> Array:
        """Return `A(policy) / scale`. The limit model is only as accurate as the current `error` requires."""
        self.calls += 1
        self.model = self.world.limit_model(
            self.add_exploration(policy), self.model, np.clip(1e-5 * error, 1e-13, 1e-6)
        )
        mdp = self.model.mdp
        if self.regularization:
            occupancy = compute_policy_occupancy(mdp, policy, self.model.initial)
            mdp = mdp._replace(reward=mdp.reward - self.regularization * occupancy)
        compute_policy_value(mdp, policy, self.model.initial, self._values)
        values = self._values[:, None]
        advantages = compute_action_values(mdp, self._values) - values
        advantages[~self.allowed | (np.abs(advantages) <= _ROUNDING_ERROR * np.abs(values))] = 0
        if not self.scale:
            typical_reward = compute_reward_scales(self.world.model, self.model).min()
            self.scale = min(np.abs(advantages).mean(), typical_reward) or typical_reward
        return advantages / self.scale


class SearchProgress:
    """The policy with the smallest error so far, and the stopping rule. The error is the largest advantage."""

    def __init__(self, policy: Array, max_stalled_steps: int) -> None:
        self.best_policy = policy
        self.best_error = np.inf
        self._reference_error = np.inf
        self._max_stalled_steps = max_stalled_steps
        self._stalled_steps = 0

    def record_error(self, policy: Array, advantages: Array) -> None:
        error = float(advantages.max())
        if error < self.best_error:
            self.best_policy, self.best_error = policy, error
        self._stalled_steps += 1
        if error < 0.7 * self._reference_error:
            self._reference_error, self._stalled_steps = error, 0

    def should_continue(self) -> bool:
        return self.best_error > TOLERANCE and self._stalled_steps < self._max_stalled_steps


def find_explorable_rewards(model: Model) -> Array:
    """Return an array `[s, a]` that is −∞ where an action is unavailable or has a huge penalty."""
    return build_problem(model.mdp, model.initial, 0.0, None, model.discount).model.reward
