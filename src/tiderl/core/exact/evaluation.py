"""Exact policy evaluation: the value and the occupancy of any policy, under the model's criterion or the average."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tiderl._base.arrays import Array, convert_to_floats
from tiderl._base.errors import InputError, quote_name
from tiderl._base.files import prefix_errors
from tiderl._linalg import bellman, linear
from tiderl._linalg.sparse import Sparse
from tiderl.core.chains import compute_long_run_occupancy, to_scipy
from tiderl.core.exact import mdp
from tiderl.core.exact.conversion import to_graph_policy
from tiderl.core.exact.criteria import MIN_FAST_EXIT, InfiniteHorizonProblem, apply_average
from tiderl.core.exact.graph_chain import build_graph_chain
from tiderl.core.exact.product import Product
from tiderl.core.exact.rules import to_policy
from tiderl.core.model.criterion import Horizon, parse_horizon
from tiderl.core.model.model import Model
from tiderl.core.policy.policy import Policy, TablePolicy


class InducedChain(NamedTuple):
    """The Markov chain that a policy induces in a model, over the vertices that it can reach.

    Attributes:
        matrix: The transitions, with the model's discount.
        start: `[vertices]`, the initial distribution.
        rows: `[vertices]`, the model's row `state * actions + action` that each takes, or −1 for a decision vertex.
        vertices_per_step: 2 if a decision vertex, which only draws the action, precedes each step, and otherwise 1.
    """

    matrix: Sparse
    start: Array
    rows: Array
    vertices_per_step: int

    def gather_rows(self, table: Array) -> Array:
        """Return the entry of `table[state, action]` at each vertex, and 0 at a decision vertex."""
        return np.append(table, 0.0)[self.rows]


def evaluate_policy(
    model: Model,
    policy: Any = "uniform",
    horizon: Horizon = None,
    terminal_values: Any = None,
    *,
    average: bool = False,
) -> float:
    """Return a policy's value in the model's own sign: by its discount and horizon, or the long-run `average`."""
    model = apply_horizon(model, horizon)
    model = apply_average(model) if average else model
    terminal_values = parse_terminal_values(model, terminal_values)
    policy = to_policy(model, policy)
    if isinstance(policy, TablePolicy) and _is_stationary(model, policy) and 1 - model.discount >= MIN_FAST_EXIT:
        values = np.zeros(len(model.states))
        return model.signed(mdp.compute_policy_value(model.mdp, policy.table[0], model.initial, values))
    return model.signed(_evaluate_chain(model, build_induced_chain(model, policy), terminal_values, average))


def evaluate_on_product(product: Product, policy: TablePolicy) -> float:
    """Return the value, as a reward, from the linear system on the reachable (phase, node, state, agent state)."""
    return _evaluate_chain(product.model, _build_table_chain(product, policy), None, False)


def compute_occupancy(model: Model, policy: Any = "uniform", *, average: bool = False) -> Array:
    """Return a policy's expected discounted visits `[state, action]`, or with `average` its long-run frequencies."""
    model = apply_average(model) if average else model
    policy = to_policy(model, policy)
    if isinstance(policy, TablePolicy) and _is_stationary(model, policy):
        return mdp.compute_policy_occupancy(model.mdp, policy.table[0], model.initial)
    chain = build_induced_chain(model, policy)
    if model.horizon is not None:
        visits = _count_visits(chain, model.horizon)[0]
    elif model.discount < 1:
        visits = linear.solve_occupancy(chain.matrix, chain.start)
    else:
        visits, frequencies = compute_long_run_occupancy(chain.matrix, chain.start)
        if not average and frequencies.any():
            raise InputError("at discount 1 this policy may never end, so an occupancy needs a discount below 1.")
        visits = chain.vertices_per_step * frequencies if average else visits
    _require_available(model, chain.rows[visits > 0] if model.horizon else chain.rows)
    is_step = chain.rows >= 0
    return np.bincount(chain.rows[is_step], visits[is_step], model.mdp.reward.size).reshape(model.mdp.reward.shape)


def build_induced_chain(model: Model, policy: Policy) -> InducedChain:
    """Return the Markov chain of a policy that fits the model."""
    if isinstance(policy, TablePolicy):
        return _build_table_chain(Product.from_model(model, policy.memory), policy)
    policy = to_graph_policy(model, policy)
    chain = build_graph_chain(model, policy)
    rows = chain.state * len(model.actions) + policy.graph.action[chain.node]
    return InducedChain(chain.matrix, chain.start, rows, vertices_per_step=1)


def find_reachable_rules(model: Model, policy: TablePolicy) -> Array:
    """Return the mask `[phase, agent_state]` of the rules of a table that can apply in a model."""
    policy = policy.fitted(model)
    return Product.from_model(model, policy.memory).find_reachable_rules(policy.choices).reshape(policy.period, -1)


def apply_horizon(model: Model, horizon: Horizon) -> Model:
    """Return the model with a `horizon` argument applied."""
    return model if horizon is None else model.with_parts(horizon=parse_horizon(horizon))


def parse_terminal_values(model: Model, terminal_values: Any) -> Array | None:
    """Return the reward `[state]` paid at the horizon, from a list or from a mapping whose default is 0."""
    if terminal_values is None:
        return None
    if model.horizon is None:
        raise InputError("terminal_values are paid at the horizon, so they cannot apply without one.")
    if isinstance(terminal_values, Mapping):
        with prefix_errors("terminal_values"):
            by_state = {model.find_state(state): value for state, value in terminal_values.items()}
        terminal_values = [by_state.get(state, 0.0) for state in range(len(model.states))]
    values = convert_to_floats("terminal_values", terminal_values, (len(model.states),))
    if not np.isfinite(values).all():
        raise InputError("terminal_values must be finite.")
    return model.signed(values)


def _is_stationary(model: Model, policy: TablePolicy) -> bool:
    """Return whether this is a stationary policy of a discounted MDP, which needs no product."""
    is_plain = model.fully_observed and policy.memoryless and model.criterion.is_infinite_discounted
    return is_plain and not (policy.table[0] > 0)[~model.allowed].any()


def _build_table_chain(product: Product, policy: TablePolicy) -> InducedChain:
    chain = product.build_chain(policy.choices, product.model.discount)
    rows = product.get_model_rows(chain, policy.period * policy.nodes)
    return InducedChain(chain.matrix, chain.start, rows, vertices_per_step=2)


def _evaluate_chain(model: Model, chain: InducedChain, terminal_values: Array | None, is_average: bool) -> float:
    rewards = chain.gather_rows(model.mdp.reward)
    if model.horizon is None:
        _require_available(model, chain.rows)
        if 1 - model.discount >= MIN_FAST_EXIT:
            return float(chain.start @ linear.solve_values(chain.matrix, rewards))
        return _evaluate_certified(model, chain, rewards, is_average)
    visits, last_visits = _count_visits(chain, model.horizon)
    is_visited = visits > 0
    _require_available(model, chain.rows[is_visited])
    value = visits[is_visited] @ rewards[is_visited]
    if terminal_values is not None:
        unrewarded = model.mdp._replace(reward=np.zeros(model.mdp.reward.shape))
        value += last_visits @ chain.gather_rows(bellman.compute_action_values(unrewarded, terminal_values))
    return float(value)


def _evaluate_certified(model: Model, chain: InducedChain, rewards: Array, is_average: bool) -> float:
    """Evaluate a chain whose expected number of steps may be huge, with a bound on the error."""
    problem = InfiniteHorizonProblem.from_model(model, is_average)
    problem = dataclasses.replace(
        problem,
        mdp=bellman.to_single_action_mdp(chain.matrix, rewards * (chain.vertices_per_step if is_average else 1)),
        exits=chain.gather_rows(problem.exits)[:, None],
        start=chain.start,
    )
    optimum = problem.solve_states()
    if np.isinf(optimum.values).any():
        fault = "may never end the episode" if problem.endless_value else "can collect rewards for ever"
        raise InputError(
            f'at discount 1 this policy {fault}. Give a horizon, a discount below 1, or criterion="average".'
        )
    return problem.compute_start_value(optimum)[0]


def _count_visits(chain: InducedChain, horizon: int) -> tuple[Array, Array]:
    """Return the discounted visits to each vertex that takes a step: in all `horizon` steps, and in the last one."""
    transposed = to_scipy(chain.matrix).T
    has_decisions = chain.vertices_per_step == 2
    current = transposed @ chain.start if has_decisions else chain.start
    total = current.copy()
    for step in range(1, horizon):
        previous = current
        current = transposed @ (transposed @ current if has_decisions else current)
        if np.array_equal(current, previous) or (step % 64 == 0 and current.sum() < 1e-200):
            return total + (horizon - step) * current, current
        total += current
    return total, current


def _require_available(model: Model, rows: Array) -> None:
    unavailable = rows[np.append(model.mdp.reward, 0.0)[rows] == -np.inf]
    if len(unavailable):
        state, action = divmod(unavailable[0], len(model.actions))
        action_name = quote_name(model.actions[action])
        raise InputError(
            f"the policy's action {action_name} is not allowed in state {quote_name(model.states[state])}."
        )
