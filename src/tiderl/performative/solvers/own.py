"""Run a user-defined learner, whose one method maps an estimated model to a policy."""

from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np
import numpy.typing as npt

from tiderl._base.arrays import Array, convert_to_floats
from tiderl._base.errors import InputError, describe_failure
from tiderl._linalg import bellman
from tiderl._linalg.bellman import Mdp
from tiderl.core.exact import mdp
from tiderl.core.learner import TrainingData
from tiderl.core.model import table
from tiderl.core.model.table import convert_to_mdp
from tiderl.core.policy.distributions import normalize_weights
from tiderl.performative.solvers.occupancy_solver import OccupancySolver, SolverIterate
from tiderl.planning.mdp.discounted import solve_discounted


@dataclass(frozen=True, eq=False)
class Estimate:
    """The model estimated from the schedule's rounds. Rewards are to be maximised, so costs are negated.

    Attributes:
        counts: The weighted number of samples `[s, a]`. With a known model, only whether it is 0 has a meaning.
        start: The start distribution, `[s]`.
        discount: The discount factor.
    """

    counts: Array
    start: Array
    discount: float
    _mdp: Mdp

    @property
    def rewards(self) -> Array:
        """The mean reward `[s, a]`, and −inf where there are no data."""
        return self._mdp.reward.copy()

    def action_values(self, policy: Array | None = None) -> Array:
        """`Q[s, a]` of a policy `[s, a]`, or of the best one, and −inf where there are no data.

        A policy is restricted to the actions that have data, and a state that has none is worth 0.
        """
        values = np.zeros(len(self.start))
        if policy is None:
            reward = np.where(self.counts.any(axis=1, keepdims=True), self._mdp.reward, 0.0)
            solve_discounted(self._mdp._replace(reward=reward), values)
        else:
            mdp.compute_policy_value(self._mdp, self._restrict_to_data(policy), self.start, values)
        return bellman.compute_action_values(self._mdp, values)

    def occupancy(self, policy: Array) -> Array:
        """The expected discounted visits `[s, a]` of a policy `[s, a]`, restricted to the actions that have data."""
        return mdp.compute_policy_occupancy(self._mdp, self._restrict_to_data(policy), self.start)

    def _restrict_to_data(self, policy: Array) -> Array:
        probabilities = np.where(self.counts > 0, np.asarray(policy, float) + 1e-300, 0.0)
        return probabilities / np.maximum(probabilities.sum(axis=1, keepdims=True), 1e-300)


@runtime_checkable
class Learner(Protocol):
    """A user-defined solver. It must be stateless, so that a deployment can be undone."""

    def improve(self, estimate: Estimate, policy: Array) -> npt.ArrayLike:
        """The policy that follows `policy`. Both are `[s, a]`, before exploration is mixed in.

        Rows are scaled to sum to 1, and a row of zeros means uniform.
        """


@dataclass(frozen=True, kw_only=True)
class CustomLearnerSolver(OccupancySolver):
    """The solver that calls a `Learner`."""

    learner: Learner

    is_incremental = True

    def compute_iterate(self, data: TrainingData, start: Array, discount: float, last: SolverIterate) -> SolverIterate:
        shape = last.occupancy.shape
        counts = table.sum_rows(data.table.offsets, data.table.weight).reshape(shape)
        estimate = Estimate(counts, start.copy(), discount, convert_to_mdp(data.table, shape[1], discount))
        try:
            result = self.learner.improve(estimate, normalize_weights(last.preference, np.ones(shape, bool)))
            preference = np.array(convert_to_floats("its policy", result, shape))
            if not (np.isfinite(preference) & (preference >= 0)).all():
                raise InputError("its policy must hold finite numbers of at least 0.")
        except Exception as error:
            raise InputError(f"the learner failed: {describe_failure(error)}") from error
        return SolverIterate(estimate.occupancy(preference), preference)
