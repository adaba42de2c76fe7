"""Solve the best response: by the active-set method, and if that stalls by an interior-point or first-order method."""

from typing import NamedTuple

import numpy as np

from tiderl._base.arrays import Array
from tiderl._base.errors import ConvergenceError
from tiderl._jit.decorators import call_interruptibly
from tiderl._linalg import bellman, linear, policy_iteration
from tiderl._linalg.bellman import select_states
from tiderl._linalg.direct import DIRECT_SIZE
from tiderl._linalg.graph import StateGraph, is_expander, is_scattered
from tiderl._linalg.sparse import find_reachable
from tiderl.performative.quadratic import active_set, first_order, interior_point
from tiderl.performative.quadratic.normal_equations import NormalEquations, SolverStrategy
from tiderl.performative.quadratic.problem import (
    BOUND_TOLERANCE,
    FLOW_TOLERANCE,
    GAP_TOLERANCE,
    MAX_GAP,
    OccupancyProgram,
    PrimalDualPoint,
    build_relaxation,
    compute_advantages,
    compute_duality_gap,
    compute_flow_residual,
)
from tiderl.planning.mdp.discounted import solve_discounted

_MAX_NEWTON_STEPS = 25
_MAX_CROSSOVER_STEPS = 7
_MAX_CACHED_STATES = 30_000  # With more states, scattered targets make each step wait for memory.
_INITIAL_TOLERANCE = 1e-3


class ProgramSolution(NamedTuple):
    """The optimal point, the strategy of its linear systems (None if there were none), and their number."""

    point: PrimalDualPoint
    strategy: SolverStrategy | None
    steps: int

    @property
    def shortfall(self) -> float:
        """The total flow through the exits, or 0 if that is within rounding error."""
        exit_flow = float(self.point.flow[:, -1].sum())
        return exit_flow if exit_flow > FLOW_TOLERANCE else 0.0


def solve_program(problem: OccupancyProgram, warm_start: ProgramSolution | None) -> ProgramSolution:
    """Solve `problem`, from the solution of a similar one if `warm_start` is given."""
    mdp = problem.model
    if problem.regularization == 0:
        initial_values = warm_start.point.values.copy() if warm_start else None
        return ProgramSolution(_solve_unregularized(problem, initial_values), None, 1)
    if not warm_start and len(problem.start) > _MAX_CACHED_STATES and is_scattered(mdp) and not is_expander(mdp):
        solution = call_interruptibly(len(mdp.target), _solve_reordered, problem)
    else:
        solution = call_interruptibly(len(mdp.target), _solve_regularized, problem, warm_start)
    if problem.is_shaped:  # A huge reward would amplify the rounding errors in unreachable states.
        flow = solution.point.flow
        flow[~find_reachable(bellman.build_policy_chain(problem.model, flow[:, :-1].copy())[0], problem.start)] = 0
    return solution


def _solve_reordered(problem: OccupancyProgram) -> ProgramSolution:
    """Solve with the states in breadth-first order, for cache locality. The strategy is valid only in that order."""
    order = StateGraph(problem.model).order_breadth_first()
    by_state = {name: getattr(problem, name)[order] for name in ("start", "upper", "exit_reward")}
    point, _, steps = _solve_regularized(problem._replace(model=select_states(problem.model, order), **by_state), None)
    rank = np.argsort(order)
    return ProgramSolution(PrimalDualPoint(*(part[rank] for part in point)), None, steps)


def _solve_regularized(problem: OccupancyProgram, warm_start: ProgramSolution | None) -> ProgramSolution:
    system = NormalEquations(problem.model, warm_start.strategy if warm_start else None)
    steps = 0
    if warm_start:
        point = warm_start.point.copy()
        steps, converged = active_set.run_newton(problem, system, point, _MAX_NEWTON_STEPS)
        if converged:
            return ProgramSolution(point, system.strategy, steps)
    # Interior-point weights slow conjugate gradients down, and a tiny model need not compile that method.
    if not problem.is_strongly_regularized or not system.strategy.is_direct or system.strategy.is_tiny:
        point = PrimalDualPoint(_estimate_values(problem), np.zeros(problem.upper.shape), np.zeros(problem.upper.shape))
        extra_steps, converged = active_set.run_newton(problem, system, point, _MAX_NEWTON_STEPS)
        steps += extra_steps
        if converged:
            return ProgramSolution(point, system.strategy, steps)
    system.prepare_for_interior_point()
    if problem.has_bounds and not system.strategy.is_direct:
        optimum = first_order.run_pdhg(problem, warm_start.point if warm_start else None)
        if optimum is not None:
            return ProgramSolution(optimum, system.strategy, steps)
    optimum, extra_steps = _run_interior_point(problem, system, is_damped=False)
    steps += extra_steps
    if optimum is None:
        system = NormalEquations(problem.model, SolverStrategy(problem.model, is_exact=True))
        optimum, extra_steps = _run_interior_point(problem, system, is_damped=True)
        steps += extra_steps
    if optimum is None:
        raise ConvergenceError("the best response did not converge. Use a larger regularization.")
    return ProgramSolution(optimum, system.strategy, steps)


def _estimate_values(problem: OccupancyProgram) -> Array:
    """Approximate the values of the relaxation, coarsely if the regulariser will change them anyway."""
    model = build_relaxation(problem)
    if len(model.reward) <= DIRECT_SIZE:
        return solve_discounted(model)
    values = np.zeros(len(model.reward))
    for count in policy_iteration.iterate_policies(model, values, _INITIAL_TOLERANCE):
        if problem.is_strongly_regularized and 2 * count >= _MAX_NEWTON_STEPS:
            break
        if count == _MAX_NEWTON_STEPS:
            return solve_discounted(model, values)
    return values


def _run_interior_point(
    problem: OccupancyProgram, system: NormalEquations, is_damped: bool
) -> tuple[PrimalDualPoint | None, int]:
    """Try a crossover to the active-set method from each iterate. Return the optimum or None, and the step count."""
    best = None
    best_gap = MAX_GAP if is_damped else GAP_TOLERANCE
    certified_count = 0
    steps = 0
    crossover_steps = 0
    for point, interior_flow, steps, error in interior_point.iterate_crossover_points(problem, system, is_damped):
        interior = point.copy() if error < interior_point.CONVERGED_ERROR or is_damped else None
        if crossover_steps and not problem.has_bounds and not problem.start.all():
            _solve_unvisited_states(problem, point)
        extra_steps, converged = active_set.run_newton(problem, system, point, _MAX_CROSSOVER_STEPS)
        crossover_steps += extra_steps
        if converged:
            return point, steps + crossover_steps
        if interior:
            # With a tiny regulariser and ties, rounding hides the active set although the point is optimal.
            np.minimum(interior_flow.reshape(interior.flow.shape), problem.upper, out=interior.flow)
            if compute_flow_residual(problem, interior.flow) > 5 * FLOW_TOLERANCE:
                interior = _restore_feasibility(problem, interior)
            gap = (
                compute_duality_gap(problem, interior)
                if (interior.flow <= problem.upper + BOUND_TOLERANCE).all()
                else np.inf
            )
            certified_count += gap < GAP_TOLERANCE
            if gap < best_gap:
                best = interior
                best_gap = gap
        # The gap is quadratic in the error of the flow, so a few more steps are worthwhile.
        if certified_count > 5 or error < (1e-14 if certified_count else 1e-25):
            break
    return best, steps + crossover_steps


def _solve_unvisited_states(problem: OccupancyProgram, point: PrimalDualPoint) -> None:
    """Set the values of the states with almost no flow, where both methods converge slowly.

    The optimal multipliers are the optimal values of the MDP with the marginal rewards `r − λ d`.
    """
    marginal = problem.model.reward - problem.regularization * point.flow[:, :-1]
    solve_discounted(build_relaxation(problem._replace(model=problem.model._replace(reward=marginal))), point.values)
    is_unvisited = point.flow.sum(axis=1) < FLOW_TOLERANCE
    point.flow[is_unvisited] = 0
    point.free[is_unvisited] = 0


def _solve_unregularized(problem: OccupancyProgram, initial_values: Array | None) -> PrimalDualPoint:
    """Return the optimum of the linear program without bounds, by policy iteration."""
    values = solve_discounted(build_relaxation(problem), initial_values)
    free = np.zeros(problem.upper.shape)
    free[np.arange(len(free)), compute_advantages(problem, values).argmax(axis=1)] = 1
    return _restore_feasibility(problem, PrimalDualPoint(values, free, free))


def _restore_feasibility(problem: OccupancyProgram, point: PrimalDualPoint) -> PrimalDualPoint:
    """Replace the flow by the exact occupancy of its policy."""
    policy = np.where(point.flow.sum(axis=1, keepdims=True) > 0, point.flow, point.free)
    policy /= policy.sum(axis=1, keepdims=True)
    chain = bellman.build_policy_chain(problem.model, np.ascontiguousarray(policy[:, :-1]))[0]
    return point._replace(flow=linear.solve_occupancy(chain, problem.start)[:, None] * policy)
