"""The regularised best response: the optimal occupancy of one fixed model (equation 6 of Rank et al., 2024)."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import numpy.typing as npt

from tiderl._base.arrays import Array, convert_to_floats
from tiderl._base.errors import InputError, require_number
from tiderl._base.layout import format_columns
from tiderl._base.results import Result, to_json_value
from tiderl._linalg.bellman import Mdp
from tiderl.core.exact.evaluation import evaluate_policy
from tiderl.core.model.model import Model
from tiderl.core.policy.memory import Memory
from tiderl.core.policy.policy import TablePolicy
from tiderl.performative.quadratic.problem import (
    OccupancyProgram,
    PrimalDualPoint,
    build_problem,
    compute_duality_gap,
    compute_flow_residual,
    extract_policy,
)
from tiderl.performative.quadratic.solver import ProgramSolution, solve_program
from tiderl.performative.regularization import compute_default_regularization, compute_regularization_cost

_METRICS = ("value", "flow_residual", "duality_gap", "shortfall", "steps", "regularization", "regularization_cost")


@dataclass(frozen=True, eq=False, repr=False)
class BestResponse(Result):
    """A best response, with the residuals that certify it. Each is computed on first access."""

    model: Model
    problem: OccupancyProgram
    solution: ProgramSolution
    regularization: float

    @property
    def point(self) -> PrimalDualPoint:
        """The solver's flows and multipliers."""
        return self.solution.point

    @property
    def steps(self) -> int:
        """The number of linear systems that the solver needed."""
        return self.solution.steps

    @property
    def occupancy(self) -> Array:
        """The expected discounted visits `[s, a]`, without the model's horizon."""
        return self.point.flow[:, :-1].copy()

    @cached_property
    def policy(self) -> TablePolicy:
        """Actions in proportion to their occupancy. A state that has none takes any action without a huge penalty."""
        return TablePolicy(extract_policy(self.point.flow, self.problem.model.reward, 0.0), Memory.latest(self.model))

    @cached_property
    def value(self) -> float:
        """The expected return or cost by the model's criterion, which counts its horizon. It has no regulariser."""
        if self.model.horizon is not None or (self.problem.is_shaped and not self.shortfall):
            return evaluate_policy(self.model, self.policy)
        return float(np.vdot(self.occupancy, self.model.rewards))

    @cached_property
    def shortfall(self) -> float:
        """The flow that exceeds the upper bounds. If it is not 0, the flow equations are infeasible."""
        return self.solution.shortfall

    @cached_property
    def flow_residual(self) -> float:
        """The 1-norm of the residual of the flow equations. The start distribution has norm 1."""
        flow = self.point.flow.copy()
        flow[:, -1] = 0
        return compute_flow_residual(self.problem, flow)

    @cached_property
    def duality_gap(self) -> float:
        """A bound on the objective's distance from its optimum, relative to the size of its terms."""
        return compute_duality_gap(self.problem, self.point)

    @cached_property
    def regularization_cost(self) -> float:
        """How much better the value is without regularization, under the same bounds and without a horizon."""
        if not self.regularization:
            return 0.0
        upper = self.problem.upper[:, :-1].copy() if self.problem.upper[:, -1].all() else None
        return compute_regularization_cost(
            self.model.mdp, self.model.initial, self.model.discount, self.occupancy, upper
        )

    def to_dict(self) -> dict[str, Any]:
        return {name: to_json_value(getattr(self, name)) for name in _METRICS}

    def summary(self) -> str:
        metrics = format_columns(
            (self._value_name, self.value),
            ("regularization", f"{self.regularization:.3g}"),
            ("lost to the regularization", f"{self.regularization_cost:.3g}"),
            ("flow residual", f"{self.flow_residual:.1e}"),
            ("duality gap", f"{self.duality_gap:.1e}"),
            ("infeasible flow", self.shortfall or None),
        )
        return f"The best response ({self.model.criterion})\n{metrics}"

    def __repr__(self) -> str:
        shortfall = f", shortfall {self.shortfall:.3g}" if self.shortfall else ""
        checks = f"flow residual {self.flow_residual:.1e}, duality gap {self.duality_gap:.1e}{shortfall}"
        return f"BestResponse({self._value_name} {self.value:.6g}, {checks})"

    @property
    def _value_name(self) -> str:
        return "cost" if self.model.costs else "value"


def best_response(
    model: Model,
    regularization: float | None = None,
    *,
    upper: npt.ArrayLike | None = None,
    warm_start: BestResponse | None = None,
) -> BestResponse:
    """Maximise `d·r − regularization/2 ‖d‖²` over the occupancies `0 ≤ d ≤ upper` of an MDP.

    An occupancy meets the flow equations `Σ_a d(s,a) = start(s) + discount Σ d(s',a) P(s|s',a)`. Flow that ends an
    episode leaves the system. The program has no horizon, but the result's `value` counts the model's.

    Args:
        model: A fully observed model with a discount below 1.
        regularization: By default proportional to the rewards, such that the marginal penalty is a tenth of the mean
            gap between the values of the best action and the others. At 0 the result is the MDP's optimum. With finite
            bounds, 0 means 1e-10 (1 − discount) times the largest reward, which selects one optimal solution.
        upper: Bounds `[s, a]`. If they leave no solution, the result has the least `shortfall`, and a valid policy.
        warm_start: The solution for a similar model.

    Two actions have the rewards 1 and 0.9. The regulariser spreads the ten visits over both:

    >>> from tiderl import Model
    >>> model = Model.from_arrays([[[1.0], [1.0]]], [[1.0, 0.9]], discount=0.9)
    >>> best_response(model, 0.1).occupancy.round(6)
    array([[5.5, 4.5]])
    """
    require_visible(model, "the best response")
    mdp = model.mdp
    if regularization is None:
        regularization = compute_default_regularization(mdp, model.initial, model.discount)
    require_number("regularization", regularization)
    bounds = None
    if upper is not None:
        bounds = np.broadcast_to(convert_to_floats("upper", upper, mdp.reward.shape, ()), mdp.reward.shape).copy()
        if not (bounds >= 0).all():
            raise InputError("upper must hold numbers of at least 0.")
    warm = None
    if warm_start is not None:
        if warm_start.problem.model.reward.shape != mdp.reward.shape:
            raise InputError("warm_start comes from a model with other numbers of states and actions.")
        warm = warm_start.solution
    problem = build_problem(mdp, model.initial, regularization, bounds, model.discount)
    solution = solve_program(problem, warm)
    if bounds is not None:
        problem, solution = _minimize_shortfall(model, mdp, regularization, bounds, problem, solution)
    return BestResponse(model, problem, solution, regularization)


def _minimize_shortfall(
    model: Model, mdp: Mdp, regularization: float, bounds: Array, problem: OccupancyProgram, solution: ProgramSolution
) -> tuple[OccupancyProgram, ProgramSolution]:
    """Raise the exit's penalty until only flow with no feasible action uses it."""
    factor = 1.0
    min_shortfall = None
    while solution.shortfall and factor < 1e110:
        factor *= 100
        trial_problem = build_problem(mdp, model.initial, regularization, bounds, model.discount, factor)
        trial = solve_program(trial_problem, None)
        if trial.shortfall <= solution.shortfall * (1 - 1e-6):
            problem = trial_problem
            solution = trial
            continue
        if not problem.is_shaped:
            break
        # A feasible route may have a huge penalty, which only a far larger factor would reveal.
        if min_shortfall is None:
            zero_reward = mdp._replace(reward=np.where(mdp.reward > -np.inf, 0.0, -np.inf))
            zero_problem = build_problem(zero_reward, model.initial, 1.0, bounds, model.discount)
            min_shortfall = _minimize_shortfall(
                model, zero_reward, 1.0, bounds, zero_problem, solve_program(zero_problem, None)
            )[1].shortfall
        if min_shortfall > solution.shortfall * (1 - 1e-6):
            break
    return problem, solution


def require_visible(model: Model, job: str) -> None:
    """Raise an `InputError` that names `job`, unless `model` is discounted and fully observed."""
    if not isinstance(model, Model):
        raise InputError(f"{job} needs a Model, not {type(model).__name__}.")
    if not model.fully_observed:
        raise InputError(
            f"{job} works on occupancies, which needs a visible state, and this model hides its state. "
            'Use plan or learn for a fixed model, and retrain with solver "gradient", "pasql" or "plan" for a world.'
        )
    model.require_discounted(job)
