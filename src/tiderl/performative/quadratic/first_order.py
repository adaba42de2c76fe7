"""Restarted Halpern PDHG (Chambolle and Pock, 2011; Lu and Yang, 2024), for bounded programs too large to factorise.

With bounds, the optimal basis is not a policy, so the normal equations have no good preconditioner. This method needs
only products with the constraint matrix A. One step from the flow d and the values h is

    d⁺ = clip((d + τ (r − A h)) / (1 + τ λ), 0, upper),    h⁺ = h + σ (Aᵀ (2 d⁺ − d) − start),

with the diagonal step sizes of Pock and Chambolle (2011). Step k of an epoch reflects that point, and averages it with
the epoch's first point, which gets the weight 1 / (k + 2). Variables that are firmly at a bound are skipped.
"""

import numpy as np
lazy from scipy import sparse

from tiderl._base.arrays import INDEX, Array
from tiderl._jit.decorators import tiered_kernel
from tiderl._linalg import bellman, linear
from tiderl._linalg.sparse import Sparse, transpose_matrix
from tiderl.performative.quadratic.problem import (
    BOUND_TOLERANCE,
    FLOW_TOLERANCE,
    GAP_TOLERANCE,
    MAX_GAP,
    OccupancyProgram,
    PrimalDualPoint,
    compute_advantages,
    compute_duality_gap,
)

_FIRST_EPOCH_LENGTH = 50
_EPOCH_GROWTH = 1.3
_SCREENING_PERIOD = 150  # Steps between two selections of the variables to update.
_SCREENING_MARGIN = 3.0  # Times the root mean square change of the advantages in the last epoch.
_TARGET_WORK = 1.2e8  # Steps times states, after which `MAX_GAP` suffices.
_MAX_TARGET_STEPS = 25_000
_MAX_STEPS = 200_000
_SUM_COLUMN_WEIGHT = 0.1
_FEASIBILITY_BIAS = 0.5  # Below 1, since the certified gap is linear in the infeasibility but quadratic in the rest.


def run_pdhg(problem: OccupancyProgram, warm_start: PrimalDualPoint | None) -> PrimalDualPoint | None:
    """Return a feasible point with a certified duality gap, or None if `_MAX_STEPS` do not suffice."""
    solver = _PdhgSolver(problem, warm_start)
    target_steps = min(_TARGET_WORK / len(problem.start), _MAX_TARGET_STEPS)
    step_count = 0
    epoch_length = _FIRST_EPOCH_LENGTH
    while step_count < _MAX_STEPS:
        solver.run_epoch(epoch_length)
        step_count += epoch_length
        epoch_length = round(_EPOCH_GROWTH * epoch_length)
        tolerance = GAP_TOLERANCE if step_count < target_steps else MAX_GAP
        point = solver.get_point()
        if compute_duality_gap(problem, point) <= tolerance:
            feasible = _absorb_residual(problem, point, solver.matrix)
            if feasible and compute_duality_gap(problem, feasible) <= tolerance:
                return feasible
    return None


class _PdhgSolver:
    """The flat iterate, and the adaptive parameters that each epoch passes to the next.

    `matrix` is A with one more column, a multiple of the sum of the others. That redundant constraint removes the
    slowest mode of the values, a constant, whose singular value is 1 − γ.
    """

    def __init__(self, problem: OccupancyProgram, warm_start: PrimalDualPoint | None) -> None:
        self.problem = problem
        mdp = problem.model
        state_count, column_count = problem.upper.shape
        row_lengths = np.pad(np.diff(mdp.offsets).reshape(mdp.reward.shape), ((0, 0), (0, 1)))
        shape = (problem.upper.size, state_count)
        self.states = np.arange(state_count).repeat(column_count)
        matrix = sparse.csr_array((np.ones(shape[0]), self.states, np.arange(shape[0] + 1)), shape)
        matrix -= sparse.csr_array((mdp.weight, mdp.target.astype(int), np.append(0, row_lengths.cumsum())), shape)
        row_sums = matrix.sum(axis=1)
        self.upper = problem.upper.ravel()
        self.reward = np.where(self.upper > 0, np.column_stack([mdp.reward, problem.exit_reward]).ravel(), 0.0)

        policy = np.minimum(problem.upper, problem.max_mass)
        policy[policy[:, :-1].any(axis=1), -1] = 0
        policy /= policy.sum(axis=1, keepdims=True)
        chain, _ = bellman.build_policy_chain(mdp, policy[:, :-1].copy())
        visits = linear.solve_occupancy(chain, problem.start)
        flow = np.minimum(visits[:, None] * policy, problem.upper)
        values = linear.solve_values(chain, (policy * self.reward.reshape(policy.shape)).sum(axis=1))
        self.typical_visits = visits + 1e-3 * visits.mean()
        advantages = self.reward - matrix @ values
        self.primal_weight = 0.3 * flow.sum() / (flow.ravel() @ np.abs(advantages) + 1e-9 * problem.reward_scale or 1)
        self.margin = np.inf

        self.sum_weight = _SUM_COLUMN_WEIGHT * flow.sum() / max(flow.ravel() @ row_sums, 1e-300)
        self.matrix = sparse.hstack([matrix, sparse.csr_array(self.sum_weight * row_sums[:, None])], format="csr")
        self.rhs = np.append(problem.start, self.sum_weight * problem.start.sum())
        self.row_norms = abs(self.matrix).sum(axis=1)
        self.flow = (flow if warm_start is None else np.minimum(warm_start.flow, problem.upper)).ravel()
        self.values = np.append(values if warm_start is None else warm_start.values, 0.0)

    def get_point(self) -> PrimalDualPoint:
        flow = np.clip(self.flow, 0, self.upper).reshape(self.problem.upper.shape)
        values = self.values[:-1] + self.sum_weight * self.values[-1]
        return PrimalDualPoint(values, flow, 1.0 * ((flow > 0) & (flow < self.problem.upper)))

    def run_epoch(self, length: int) -> None:
        """Take `length` steps, and then adapt the primal weight and the screening margin."""
        regularization = self.problem.regularization
        anchor_flow, anchor_values = self.flow.copy(), self.values.copy()
        visits = (self.typical_visits + np.bincount(self.states, np.maximum(self.flow, 0))) / 2
        primal_steps = visits[self.states] / self.row_norms
        dual_steps = np.full(len(self.values), np.inf)
        for first_step in range(0, length, _SCREENING_PERIOD):
            gradient = self.reward - self.matrix @ self.values - regularization * self.flow
            bound = np.where(gradient > 0, self.upper, 0.0)
            is_at_bound = np.isclose(self.flow, bound, 1e-12, 0) & np.isclose(anchor_flow, bound, 1e-12, 0)
            is_fixed = (self.upper == 0) | (is_at_bound & (np.abs(gradient) > self.margin))
            active = np.flatnonzero(~is_fixed)
            rows = self.matrix[active]
            column_norms = abs(rows).T @ visits[self.states[active]] + 0.3 * np.append(visits, visits.mean())
            dual_steps = np.minimum(dual_steps, 1 / column_norms)
            flow = self.flow[active]
            _run_steps(
                Sparse(rows.indptr.astype(INDEX), rows.indices.astype(INDEX), rows.data),
                (self.reward[active], self.upper[active], self.rhs - self.matrix.T @ (is_fixed * self.flow)),
                (flow, anchor_flow[active], self.primal_weight * primal_steps[active]),
                (self.values, anchor_values, dual_steps / self.primal_weight),
                regularization,
                (first_step, min(first_step + _SCREENING_PERIOD, length), length),
            )
            self.flow[active] = flow
        primal_distance = np.sqrt(np.square(self.flow - anchor_flow) @ (1 / primal_steps))
        dual_distance = np.sqrt(np.square(self.values - anchor_values) @ (1 / dual_steps))
        if dual_distance:
            ratio = _FEASIBILITY_BIAS * primal_distance / (dual_distance * self.primal_weight)
            self.primal_weight *= np.clip(np.sqrt(ratio), 0.1, 10)
        self.margin = _SCREENING_MARGIN * np.sqrt(np.square(self.matrix @ (self.values - anchor_values)).mean())


@tiered_kernel  # Without reassociation, which would vectorise the short rows at a loss.
def _run_steps(
    matrix: Sparse,
    data: tuple[Array, Array, Array],
    primal: tuple[Array, Array, Array],
    dual: tuple[Array, Array, Array],
    regularization: float,
    steps: tuple[int, int, int],
) -> None:
    """Update the iterates in place. `primal` and `dual` each hold an iterate, its anchor and its step sizes."""
    offsets, column, entry = matrix
    reward, upper, rhs = data
    flow, anchor_flow, primal_steps = primal
    values, anchor_values, dual_steps = dual
    first_step, last_step, epoch_length = steps
    shrinkage = 1 / (1 + regularization * primal_steps)
    residual = np.empty(len(values))
    for step in range(first_step, last_step):
        # An epoch ends with a plain step, which is within the bounds.
        relaxation, anchor_weight = (1.0, 0.0) if step == epoch_length - 1 else (2.0, 1 / (step + 2))
        for j in range(len(values)):
            residual[j] = -rhs[j]
        for i in range(len(flow)):
            advantage = reward[i]
            for k in range(offsets[i], offsets[i + 1]):
                advantage -= entry[k] * values[column[k]]
            updated = min(max((flow[i] + primal_steps[i] * advantage) * shrinkage[i], 0.0), upper[i])
            extrapolated = 2 * updated - flow[i]
            for k in range(offsets[i], offsets[i + 1]):
                residual[column[k]] += entry[k] * extrapolated
            reflected = relaxation * updated + (1 - relaxation) * flow[i]
            flow[i] = reflected + anchor_weight * (anchor_flow[i] - reflected)
        for j in range(len(values)):
            reflected = values[j] + relaxation * dual_steps[j] * residual[j]
            values[j] = reflected + anchor_weight * (anchor_values[j] - reflected)


def _absorb_residual(
    problem: OccupancyProgram, point: PrimalDualPoint, matrix: sparse.csr_array
) -> PrimalDualPoint | None:
    """Satisfy the flow equations by changing the cheapest variable of each state. Return None if that fails.

    A state whose actions are all at their bounds exceeds them, by at most `BOUND_TOLERANCE`, before it uses the exit.
    """
    flow = point.flow
    gradient = compute_advantages(problem, point.values) - problem.regularization * flow
    is_usable = problem.upper > 0
    is_usable[:, -1] &= (flow[:, -1] > 0) | ~is_usable[:, :-1].any(axis=1)
    for _ in range(20):
        deficit = problem.start - (matrix.T @ flow.ravel())[:-1]
        if np.abs(deficit).sum() <= FLOW_TOLERANCE:
            return point._replace(flow=flow) if (flow <= problem.upper + BOUND_TOLERANCE).all() else None
        can_change = np.where(deficit[:, None] > 0, is_usable & (flow < problem.upper), flow > 0)
        choice = np.where(can_change, np.sign(deficit + 1e-300)[:, None] * gradient, -np.inf).argmax(axis=1)
        is_full = ~can_change.any(axis=1, keepdims=True)
        policy = np.where(is_full, is_usable / is_usable.sum(axis=1, keepdims=True), np.eye(flow.shape[1])[choice])
        chain, _ = bellman.build_policy_chain(problem.model, policy[:, :-1].copy())
        change = linear.solve_values(Sparse(*transpose_matrix(chain)), deficit)[:, None] * policy
        flow = np.clip(flow + change, 0, np.where(is_full, np.inf, np.maximum(problem.upper, flow)))
    return None
