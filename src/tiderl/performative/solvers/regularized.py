"""The solvers that maximise `d·r − λ/2 ‖d‖²` over the occupancies d of the estimated model."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from tiderl._base.arrays import Array
from tiderl._base.errors import require_number
from tiderl._linalg.bellman import Mdp
from tiderl.core.learner import TrainingData
from tiderl.core.model.table import convert_to_mdp
from tiderl.performative.quadratic.problem import build_problem
from tiderl.performative.quadratic.solver import solve_program
from tiderl.performative.regularization import compute_default_regularization, compute_regularization_cost
from tiderl.performative.solvers.occupancy_solver import OccupancySolver, SolverIterate


@dataclass(frozen=True, kw_only=True)
class Newton(OccupancySolver):
    """Deploy the best response to the estimated model.

    Attributes:
        regularization: λ; see `best_response`. By default it is proportional to the rewards of the world, or of the
            logs at each retraining.
        overlap: With samples under RR, DRR or MDRR, the next occupancy is at most this times the behaviour's. Other
            schedules only exclude pairs without data.
    """

    regularization: float | None = None
    overlap: float = 10.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.regularization is not None:
            require_number("regularization", self.regularization)
        require_number("overlap", self.overlap, 1)

    def compute_iterate(self, data: TrainingData, start: Array, discount: float, last: SolverIterate) -> SolverIterate:
        regularization = self.resolve_regularization(data, start, discount, last)
        estimated = convert_to_mdp(data.table, last.occupancy.shape[1], discount)
        mdp, weight = self.build_objective(estimated, start, discount, regularization, last.occupancy)
        upper = self.compute_bounds(data, last.occupancy.shape)
        problem = build_problem(mdp, start, weight, upper, discount)
        solution = solve_program(problem, last.solution)
        occupancy = solution.point.flow[:, :-1].copy()
        prohibitive = None
        if problem.is_shaped:
            has_data = (mdp.reward > -np.inf) & (True if upper is None else upper > 0)
            prohibitive = has_data & (problem.model.reward == -np.inf)
        return SolverIterate(occupancy, occupancy, solution, prohibitive, regularization)

    def resolve_regularization(self, data: TrainingData, start: Array, discount: float, last: SolverIterate) -> float:
        """Return the setting, or else the λ of the `last` iterate, or else the default for `data`."""
        if self.regularization is not None:
            return float(self.regularization)
        if last.regularization is not None:
            return last.regularization
        return compute_default_regularization(
            convert_to_mdp(data.table, last.occupancy.shape[1], discount), start, discount
        )

    def build_objective(
        self, estimated: Mdp, start: Array, discount: float, regularization: float, occupancy: Array
    ) -> tuple[Mdp, float]:
        """Return the MDP and the penalty weight of the best response, given the last `occupancy`."""
        return estimated, regularization

    def compute_bounds(self, data: TrainingData, shape: tuple[int, ...]) -> Array | None:
        """Return the bounds `[s, a]` on the next occupancy. Infinite bounds still exclude pairs without data."""
        if data.behavior_occupancy is not None:
            return self.overlap * data.behavior_occupancy
        return None if data.sample_count is None else _get_infinite_bounds(shape)


@lru_cache(1)
def _get_infinite_bounds(shape: tuple[int, ...]) -> Array:
    return np.full(shape, np.inf)


@dataclass(frozen=True, kw_only=True)
class GradientAscent(Newton):
    """Repeated gradient ascent (Mandal et al., 2023): project `(1 − ηλ) d + η r` onto the occupancies.

    Attributes:
        step_size: η. By default 0.5 / λ, with the default λ if the regularization is 0.
    """

    step_size: float | None = None

    is_incremental = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.step_size is not None:
            require_number("step_size", self.step_size, above=True)

    def build_objective(
        self, estimated: Mdp, start: Array, discount: float, regularization: float, occupancy: Array
    ) -> tuple[Mdp, float]:
        """A projection is a best response with the point as its reward and the penalty weight 1."""
        step_size = self.step_size or 0.5 / (
            regularization or compute_default_regularization(estimated, start, discount)
        )
        return estimated._replace(
            reward=(1 - step_size * regularization) * occupancy + step_size * estimated.reward
        ), 1.0


def measure_regularization(mdp: Mdp, start: Array, discount: float, iterate: SolverIterate) -> dict[str, float]:
    """Return the `regularization` of `iterate` and its `regularization_cost` in `mdp`, or nothing if it has none."""
    if iterate.regularization is None:
        return {}
    solution = solve_program(build_problem(mdp, start, iterate.regularization, None, discount), None)
    cost = compute_regularization_cost(mdp, start, discount, solution.point.flow[:, :-1])
    return {"regularization": iterate.regularization, "regularization_cost": cost}
