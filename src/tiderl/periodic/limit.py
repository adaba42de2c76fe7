"""The exact limit of PASQL: Theorem 1 of Sinha, Geist and Mahajan (2024)."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tiderl._base import limits
from tiderl._base.arrays import INDEX, Array
from tiderl._base.errors import InputError, format_names, require_number
from tiderl._base.results import Result, to_json_value
from tiderl._jit.decorators import tiered_kernel
from tiderl._linalg import linear
from tiderl._linalg.sparse import Sparse, transpose_matrix
from tiderl.core import chains
from tiderl.core.exact.evaluation import evaluate_on_product
from tiderl.core.exact.product import Product
from tiderl.core.model import table
from tiderl.core.model.model import Model
from tiderl.core.model.spaces import Spaces
from tiderl.core.model.table import OutcomeTable
from tiderl.core.policy.distributions import compute_greedy_policy
from tiderl.core.policy.memory import MemoryLike
from tiderl.core.policy.policy import TablePolicy, require_period
from tiderl.learning.behavior import build_behavior_table, resolve_memory
from tiderl.periodic.upper_bound import compute_quick_bound
from tiderl.periodic.value_report import ValueReport
from tiderl.planning.mdp.q_values import solve_q_values


class QEntry(NamedTuple):
    """One entry of a periodic Q table, by name."""

    phase: int
    agent_state: str
    action: str

    def __str__(self) -> str:
        return f"phase {self.phase}, {self.agent_state}, {self.action}"


@dataclass(frozen=True, eq=False, repr=False)
class PasqlLimit(Result):
    """The limit of PASQL under one behaviour policy.

    Attributes:
        q: `[phase, agent_state, action]`, in the model's own sign. 0 for entries that are not visited infinitely often.
        policy: The greedy policy, uniform where no entry is visited.
        value: Its exact value.
        behavior: The behaviour policy.
        distribution: `[phase, agent_state]`, the limiting distribution of the agent state at each phase.
        unvisited: The entries that some policy can reach, but the behaviour does not visit infinitely often.
            Assumption 2 holds if there are none.
    """

    q: Array
    policy: TablePolicy
    value: float
    behavior: TablePolicy
    distribution: Array
    unvisited: list[QEntry]
    product: Product
    weights: OutcomeTable  # the limiting transition weights from entries to cells
    reachable: Array  # [phase, product state]

    @cached_property
    def upper_bound(self) -> float | None:
        """A bound on the value of every policy."""
        return compute_quick_bound(self.product.model)

    @property
    def visited(self) -> Array:
        """A mask of the entries that the behaviour visits infinitely often."""
        return (np.diff(self.weights.offsets) > 0).reshape(self.q.shape)

    @property
    def induced_models(self) -> list[Model]:
        """The periodic MDP on the agent states whose optimal Q is `q`: one model for each phase."""
        model = self.product.model
        labels = self.product.memory.labels
        period, size, action_count = self.q.shape
        row_count = size * action_count
        outcomes = table.normalize_rows(self.weights)
        unvisited = np.flatnonzero(~self.visited.any(axis=2)) * action_count  # These agent states terminate at once.
        zeros = np.zeros_like(unvisited)
        terminal = (unvisited, zeros, zeros, zeros + 1, zeros, zeros == 0)
        parts = zip((outcomes.rows, *outcomes[1:]), terminal, strict=True)
        rows, cell, _, weight, reward, ends = map(np.concatenate, parts)
        columns = (rows % row_count, cell % size, cell % size, weight, model.signed(reward), ends)
        start = np.bincount(self.product.agent_state, self.product.start, size)
        spaces = Spaces(model.actions, labels, True, model.spaces.action_type)
        identity = np.arange(size, dtype=INDEX)
        tables = (table.from_columns(row_count, *(c[rows // row_count == p] for c in columns)) for p in range(period))
        return [Model.checked(part, start, model.discount, labels, spaces, identity, model.costs) for part in tables]

    def to_dict(self) -> dict[str, Any]:
        return to_json_value({name: getattr(self, name) for name in ("value", "upper_bound", "q", "unvisited")})

    def summary(self) -> str:
        note = f" The behavior never visits {format_names(self.unvisited, 4)}." if self.unvisited else ""
        return f"{self.policy}\n\n{self._report.format_sentence()}{note}"

    @property
    def _report(self) -> ValueReport:
        model = self.product.model
        return ValueReport(self.value, None, self.upper_bound, model.costs, model.estimated)

    def __repr__(self) -> str:
        note = f", {len(self.unvisited)} entries never visited" if self.unvisited else ""
        return f"PasqlLimit(period {len(self.q)}, {self._report.format_brief()}{note})"


def compute_pasql_limit(
    model: Model, period: int, behavior: Any, restart: float | None, memory: MemoryLike, seed: int
) -> PasqlLimit:
    """`tiderl.pasql` documents the arguments."""
    model.require_discounted("PASQL")
    product = Product.from_model(model, resolve_memory(model, memory, behavior))
    require_period(period, product.memory)
    probabilities = build_behavior_table(behavior, product.memory, product.compute_action_mask(period), seed)
    return solve_induced_mdp(product, probabilities, resolve_restart(restart, model.discount))


def resolve_restart(restart: float | None, discount: float) -> float:
    require_number("restart", 0 if restart is None else restart, 0, 1)
    return 1 - discount if restart is None else float(restart)


def solve_induced_mdp(product: Product, behavior: Array, restart: float) -> PasqlLimit:
    """Solve the periodic MDP with P_ℓ(z', r | z, a) = Σ_s ζ_ℓ(s | z) P(z', r | s, z, a).

    ζ_ℓ is the limiting distribution at phase ℓ under `behavior[phase, agent_state, action]`.
    """
    model = product.model
    memory = product.memory
    period, size, action_count = behavior.shape
    distribution = _compute_limiting_distribution(product, behavior, restart)
    phase, state = np.nonzero(distribution)
    cell = phase * size + product.agent_state[state]
    cell_mass = np.bincount(cell, distribution[phase, state], period * size)
    index, action = np.nonzero(behavior.reshape(-1, action_count)[cell])
    rows = product.group[state[index]].astype(np.int64) * action_count + action
    offsets, next_agent_state, _, weight, reward, ends = _aggregate_by_agent_state(product)
    limits.require_within("transitions", np.diff(offsets)[rows].sum(), limits.ENTRIES, "Use a shorter period.")
    parent, k = table.expand_rows(offsets, rows)
    belief = (distribution[phase, state] / cell_mass[cell])[index]
    next_cell = ((phase[index] + 1) % period * size)[parent] + next_agent_state[k]
    entry = (cell[index] * action_count + action)[parent]
    weights = table.aggregate_transitions(
        behavior.size, entry, next_cell * ~ends[k], belief[parent] * weight[k], reward[k], ends[k]
    )
    q = solve_q_values(weights, action_count, model.discount).reshape(behavior.shape)
    action_mask = product.compute_action_mask(period)
    policy = TablePolicy(compute_greedy_policy(q, action_mask), memory)
    reachable = product.find_reachable_states(period, action_mask)
    is_reachable_cell = np.zeros((period, size), bool)
    phase, state = np.nonzero(reachable)
    is_reachable_cell[phase, product.agent_state[state]] = True
    unvisited = np.argwhere(is_reachable_cell[..., None] & action_mask & (q == -np.inf)).tolist()
    marginal = cell_mass.reshape(period, size)
    return PasqlLimit(
        q=np.where(q > -np.inf, model.signed(q), 0.0),
        policy=policy,
        value=model.signed(evaluate_on_product(product, policy)),
        behavior=TablePolicy(behavior, memory),
        distribution=marginal / np.maximum(marginal.sum(axis=1, keepdims=True), 1e-300),
        unvisited=[QEntry(p, memory.labels[z], model.actions[a]) for p, z, a in unvisited],
        product=product,
        weights=weights,
        reachable=reachable,
    )


def _aggregate_by_agent_state(product: Product) -> OutcomeTable:
    """Merge the outcomes of each row that lead to the same agent state."""
    outcomes = product.table
    target = product.agent_state[outcomes.target] * ~outcomes.ends
    row_count = len(outcomes.offsets) - 1
    return table.aggregate_transitions(
        row_count, outcomes.rows, target, outcomes.weight, outcomes.reward, outcomes.ends
    )


def _compute_limiting_distribution(product: Product, behavior: Array, restart: float) -> Array:
    """Return unnormalised probabilities `[phase, product state]`."""
    chain = product.build_chain(behavior[:, None, :, :, None], 1 - restart)
    if restart > 0:
        occupancy = linear.solve_occupancy(chain.matrix, chain.start)
        _refine_occupancy(Sparse(*transpose_matrix(chain.matrix)), chain.start, occupancy)
        return product.scatter_to_decisions(chain, len(behavior), occupancy)
    try:
        occupancy = chains.compute_stationary_distribution(chains.to_scipy(chain.matrix), chain.start)
    except chains.MultichainError as error:
        states = [product.model.states[product.state[chain.flat_index[v] % len(product.state)]] for v in error.examples]
        raise InputError(
            f"Assumption 2 fails: a single path stays in one of {len(states)} closed classes of the model, "
            f"such as those of the states {format_names(states, 4)}, so PASQL has no unique limit. Use restarts."
        ) from None
    return product.scatter_to_decisions(chain, len(behavior), occupancy)


@tiered_kernel
def _refine_occupancy(transposed: Sparse, start: Array, occupancy: Array) -> None:
    """Run Gauss–Seidel on x = start + Pᵀ x until even tiny entries have a small relative error.

    The limit conditions on the agent state, so it divides by these entries.
    """
    offsets, source, weight = transposed
    for _ in range(100):
        is_converged = True
        for i in range(len(occupancy)):
            total = start[i]
            for k in range(offsets[i], offsets[i + 1]):
                total += weight[k] * occupancy[source[k]]
            is_converged &= abs(total - occupancy[i]) <= 1e-8 * total
            occupancy[i] = total
        if is_converged:
            break
