"""Theorem 2 of Sinha, Geist and Mahajan (2024): a bound on the suboptimality of PASQL's limit."""

from dataclasses import dataclass
from typing import Any

import numpy as np
lazy from scipy import sparse
lazy from scipy.optimize import linprog

from tiderl._base import limits
from tiderl._base.arrays import Array, convert_to_floats
from tiderl._base.errors import InputError, format_names, require_choice
from tiderl._base.layout import format_columns
from tiderl._base.results import Result
from tiderl.core.model import table
from tiderl.periodic.limit import PasqlLimit, QEntry


@dataclass(frozen=True, eq=False, repr=False)
class GapBound(Result):
    """`bound = 2 / (1 − γ^L) Σ_ℓ γ^ℓ [reward_error[ℓ] + γ transition_error[ℓ] smoothness[ℓ]]`.

    Attributes:
        bound: The optimum minus the value of the limit's greedy policy is at most this. With a horizon, it includes
            the most that the steps beyond the horizon can change.
        reward_error: `[phase]`, the largest error of the induced model's reward.
        transition_error: `[phase]`, the largest distance between its distribution of the next agent state and the
            true one.
        smoothness: `[phase]`, the span, or the Lipschitz constant, of the next phase's value function.
    """

    bound: float
    reward_error: Array
    transition_error: Array
    smoothness: Array

    def summary(self) -> str:
        rows = zip(range(len(self.smoothness)), self.reward_error, self.transition_error, self.smoothness, strict=True)
        errors = format_columns(("phase", "reward error", "transition error", "smoothness"), *rows)
        return f"By Theorem 2, the limit's policy is within {self.bound:.4g} of the optimum.\n{errors}"

    def __repr__(self) -> str:
        return f"GapBound({self.bound:.6g})"


def gap_bound(limit: PasqlLimit, distance: str = "total_variation", metric: Any = None) -> GapBound:
    """Compute Theorem 2's bound, with the errors maximised over every reachable pair of state and agent state.

    Args:
        limit: From `pasql_limit`.
        distance: "total_variation" or "wasserstein".
        metric: For Wasserstein, the position of each agent state on a line, or a matrix of their distances. By
            default, their indices. Termination counts as one more agent state, of value 0: on a line it is one mean
            spacing past the last, and otherwise at the largest distance from all.
    """
    require_choice("distance", distance, ("total_variation", "wasserstein"))
    if limit.unvisited:
        raise InputError(
            f"Theorem 2 needs Assumption 2, but the behavior never visits {format_names(limit.unvisited, 4)}."
        )
    product = limit.product
    model = product.model
    period, agent_state_count, action_count = limit.q.shape
    ground_metric = None if distance == "total_variation" else _parse_metric(metric, agent_state_count)
    induced = table.normalize_rows(limit.weights)
    induced_matrix = _build_transition_matrix(induced, induced.target % agent_state_count, agent_state_count)
    true_matrix = _build_transition_matrix(product.table, product.agent_state[product.table.target], agent_state_count)
    induced_reward = table.sum_rows(induced.offsets, induced.weight * induced.reward)
    values = np.where(limit.visited, model.signed(limit.q), -np.inf).max(axis=2)
    low, high = _compute_value_range(limit)
    is_undominated = _find_undominated_entries(limit, low, high)
    errors = np.zeros((3, period))
    for phase in range(period):
        states = np.flatnonzero(limit.reachable[phase])
        index, action = np.nonzero(is_undominated[phase, product.agent_state[states]])
        rows = product.group[states[index]].astype(np.int64) * action_count + action
        cells = phase * agent_state_count + product.agent_state[states[index]].astype(np.int64)
        entries = cells * action_count + action
        if len(rows):
            difference = true_matrix[rows] - induced_matrix[entries]
            support = np.flatnonzero((true_matrix[rows] + induced_matrix[entries]).sum(axis=0))
            next_values = np.append(values[(phase + 1) % period], 0.0)[support]
            errors[0, phase] = np.abs(product.mdp.reward.ravel()[rows] - induced_reward[entries]).max()
            errors[1:, phase] = _compute_distance(difference[:, support], next_values, ground_metric, support)
    weights = model.discount ** np.arange(period)
    bound = 2 / (1 - model.discount**period) * weights @ (errors[0] + model.discount * errors[1] * errors[2])
    if model.horizon is not None:
        bound += model.discount**model.horizon * (high - low)
    return GapBound(float(bound), *errors)


def _compute_value_range(limit: PasqlLimit) -> tuple[float, float]:
    """Return a lower bound on the limit policy's value from any state, and an upper bound on any policy's."""
    product = limit.product
    phase, state = np.nonzero(limit.reachable)
    reward = product.mdp.reward[product.group[state]]
    is_taken = limit.policy.table[phase, product.agent_state[state]] > 0
    horizon = 1 / (1 - product.model.discount)
    return horizon * reward[is_taken].min(initial=0), horizon * reward.max(initial=0)


def _find_undominated_entries(limit: PasqlLimit, low: float, high: float) -> Array:
    """Return a mask of the entries that can be optimal after some history. The errors of the others are irrelevant."""
    product = limit.product
    phase, state = np.nonzero(limit.reachable)
    max_reward = np.full(limit.q.shape, -np.inf)
    np.maximum.at(max_reward, (phase, product.agent_state[state]), product.mdp.reward[product.group[state]])
    is_undominated = max_reward + product.model.discount * high >= low - 1e-9 * (high - low)
    for phase, agent_state, action in np.argwhere(is_undominated & ~limit.visited)[:1]:
        entry = QEntry(phase, product.memory.labels[agent_state], product.model.actions[action])
        raise InputError(
            f"Theorem 2 needs the same actions in all states with the same agent state, but ({entry}) is available in "
            "only some. Try another period or memory."
        )
    return is_undominated


def _build_transition_matrix(outcomes: table.OutcomeTable, next_agent_state: Array, agent_state_count: int) -> Any:
    """Return a sparse matrix `[row, next agent state]`, whose last column is termination."""
    columns = np.where(outcomes.ends, agent_state_count, next_agent_state)
    shape = (len(outcomes.offsets) - 1, agent_state_count + 1)
    return sparse.csr_array((outcomes.weight, (outcomes.rows, columns)), shape)


def _parse_metric(metric: Any, size: int) -> Array:
    """Validate `metric`, and append the terminal agent state."""
    array = (
        np.arange(size, dtype=float) if metric is None else convert_to_floats("metric", metric, (size,), (size, size))
    )
    if not np.isfinite(array).all():
        raise InputError("the metric must hold finite numbers.")
    if array.ndim == 1:
        if len(np.unique(array)) < size:
            raise InputError("the metric must give each agent state its own position.")
        return np.append(array, array.max() + (np.ptp(array) / (size - 1) if size > 1 else 1))
    if not np.array_equal(array, array.T) or not np.array_equal(array > 0, ~np.eye(size, dtype=bool)):
        raise InputError("the metric must be symmetric, 0 on its diagonal and positive elsewhere.")
    padded = np.pad(array, (0, 1), constant_values=array.max() or 1)
    padded[-1, -1] = 0
    return padded


def _compute_distance(difference: Any, values: Array, metric: Array | None, support: Array) -> tuple[float, float]:
    """Return the largest distance among the rows of `difference`, and the matching seminorm of `values`."""
    if metric is None:
        return abs(difference).sum(axis=1).max() / 2, np.ptp(values)
    if len(support) == 1:
        return 0.0, 0.0
    size = np.prod(difference.shape, dtype=float)
    limits.require_within("probabilities to compare", size, 2 * limits.ENTRIES, "Use total variation.")
    if metric.ndim == 1:
        order = np.argsort(metric[support])
        spacing = np.diff(metric[support][order])
        distances = np.abs(difference[:, order].toarray().cumsum(axis=1)[:, :-1]) @ spacing
        return distances.max(), (np.abs(np.diff(values[order])) / spacing).max()
    costs = metric[np.ix_(support, support)]
    slopes = np.abs(values[:, None] - values) / np.where(costs > 0, costs, 1)
    return max(_solve_transport(row, costs) for row in np.unique(difference.toarray(), axis=0)), slopes.max()


def _solve_transport(difference: Array, costs: Array) -> float:
    """Return the optimal transport cost from the positive part of `difference` to its negative part."""
    sources = np.flatnonzero(difference > 1e-14)
    sinks = np.flatnonzero(difference < -1e-14)
    if not len(sources) or not len(sinks):
        return 0.0
    outflow = sparse.kron(sparse.eye_array(len(sources)), np.ones((1, len(sinks))))
    inflow = sparse.kron(np.ones((1, len(sources))), sparse.eye_array(len(sinks)))
    marginals = np.concatenate([difference[side] / difference[side].sum() for side in (sources, sinks)])
    solution = linprog(costs[np.ix_(sources, sinks)].ravel(), A_eq=sparse.vstack([outflow, inflow]), b_eq=marginals)
    return float(solution.fun * difference[sources].sum())
