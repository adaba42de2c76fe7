"""The base of the solvers that observe the state, and compute the next occupancy from summed data."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from tiderl._base.arrays import Array
from tiderl._base.errors import InputError, require_number
from tiderl.core.exact import mdp
from tiderl.core.learner import DEFAULT_EXPLORATION, RunConfig, Schedule, TrainingData
from tiderl.core.model.model import Model
from tiderl.core.policy.policy import TablePolicy
from tiderl.performative.best_response import require_visible
from tiderl.performative.quadratic.problem import extract_policy
from tiderl.performative.quadratic.solver import ProgramSolution
from tiderl.performative.solvers.round_sampler import RoundSampler


class SolverIterate(NamedTuple):
    """The output of one retraining."""

    occupancy: Array  # [s, a]
    preference: Array  # `[s, a]`, proportional to the policy before exploration. A row of zeros is uniform.
    solution: ProgramSolution | None = None  # The warm start of the next best response.
    prohibitive: Array | None = None  # `[s, a]`, true where the penalty is too large to explore.
    regularization: float | None = None  # The λ that was used, and the default of the next retraining.

    @property
    def shortfall(self) -> float:
        """The flow for which the data have no feasible action."""
        return 0.0 if self.solution is None else self.solution.shortfall


@dataclass(frozen=True, kw_only=True)
class OccupancySolver(ABC):
    """A solver whose `compute_iterate` serves both simulated runs and logs.

    Attributes:
        exploration: The weight of the uniform policy in the deployed one.
    """

    exploration: float | None = None

    default_exploration: ClassVar[float] = DEFAULT_EXPLORATION  # For sampled data.
    assumes_no_termination: ClassVar[bool] = False  # In its estimate of the behaviour occupancy.
    is_incremental: ClassVar[bool] = False  # If false, only the last of several retrainings is needed.

    def __post_init__(self) -> None:
        if self.exploration is not None:
            require_number("exploration", self.exploration, 0, 1)

    def check_schedule(self, schedule: Schedule, sampled: bool) -> None:  # noqa: B027
        """Raise `InputError` if this solver does not support the schedule or the kind of data."""

    @abstractmethod
    def compute_iterate(self, data: TrainingData, start: Array, discount: float, last: SolverIterate) -> SolverIterate:
        """Return the iterate that follows `last`. `start[s]` is the start distribution."""

    def create_trainer(self, config: RunConfig) -> OccupancyTrainer:
        require_plain_mdp(config)
        self.check_schedule(config.schedule, config.is_sampled)
        return OccupancyTrainer(self, config)


def require_plain_mdp(config: RunConfig) -> None:
    """Raise `InputError` for hidden state, a period or a memory."""
    require_visible(config.model, "this solver")
    if not config.is_memoryless:
        raise InputError('this solver has no period or memory. Use solver "gradient", "pasql" or "plan".')


class OccupancyTrainer:
    """The state of an `OccupancySolver` in one run."""

    on_policy = False

    def __init__(self, solver: OccupancySolver, config: RunConfig) -> None:
        model = config.model
        self.solver = solver
        self.sampler = RoundSampler(config, solver.assumes_no_termination)
        self.exploration = config.resolve_exploration(solver.exploration, solver.default_exploration)
        self.model = model
        no_preference = np.zeros(model.mdp.reward.shape)
        self.explorable_reward = model.mdp.reward  # −∞ for an action that must not be explored.
        self.policy = self._build_policy(no_preference)
        self.iterate = mdp.compute_policy_occupancy(model.mdp, self.policy.table[0], model.initial)
        self.solver_iterate = SolverIterate(self.iterate, no_preference, regularization=config.default_regularization)

    def collect_data(self, model: Model, sample_factor: float) -> TrainingData:
        self.model = model
        return self.sampler.collect_data(model, self.policy, sample_factor)

    def update_policy(self, data: TrainingData) -> None:
        self.solver_iterate = self.solver.compute_iterate(
            data, self.model.initial, self.model.discount, self.solver_iterate
        )
        self.iterate = self.solver_iterate.occupancy
        if self.solver_iterate.prohibitive is not None:  # Persistent, since later data will not contain these actions.
            remaining = np.where(self.solver_iterate.prohibitive, -np.inf, self.explorable_reward)
            self.explorable_reward = np.where(
                (remaining > -np.inf).any(axis=1, keepdims=True), remaining, self.explorable_reward
            )
        self.policy = self._build_policy(self.solver_iterate.preference)

    def evaluate_policy(self, model: Model) -> tuple[float, float]:
        return self.sampler.evaluate_policy(model, self.policy)

    def get_notes(self) -> list[str]:
        if not self.solver_iterate.shortfall:
            return []
        return [
            f"The flow equations are infeasible in the last data, by a flow of {self.solver_iterate.shortfall:.2g}."
        ]

    def _build_policy(self, preference: Array) -> TablePolicy:
        return TablePolicy(extract_policy(preference, self.explorable_reward, self.exploration), self.sampler.memory)
