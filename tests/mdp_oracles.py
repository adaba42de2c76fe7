"""Published MDPs, and dense solvers that share no code with the library."""

import itertools

import numpy as np
from scipy.optimize import linprog

import tiderl as td


def build_lost_sales(lead_time, discount=1, max_position=None):
    """Zipkin (2008): Poisson demand of mean 5, holding cost 1, penalty 4. A state is the stock and the open orders."""
    max_position = max_position or 6 * (lead_time + 1)
    demands = np.arange(60)
    demand_pmf = np.exp(-5) * np.cumprod(np.r_[1, 5 / demands[1:]])
    states = [s for s in itertools.product(range(max_position + 1), repeat=lead_time) if sum(s) <= max_position]
    indices = {state: index for index, state in enumerate(states)}
    outcomes = []
    for state, index in indices.items():
        stock = state[0]
        lost_sales = demand_pmf @ np.maximum(demands - stock, 0)
        for order, sold in itertools.product(range(max_position - sum(state) + 1), range(stock + 1)):
            arrival, *pipeline = *state[1:], order
            probability = demand_pmf[sold] if sold < stock else demand_pmf[sold:].sum()
            next_index = indices[stock - sold + arrival, *pipeline]
            outcomes.append((index, order, next_index, probability, stock - sold + 4 * lost_sales))
    names = ["state", "action", "next_state", "probability", "reward"]
    columns = dict(zip(names, map(np.array, zip(*outcomes, strict=True)), strict=True))
    start = np.arange(len(states)) == 0
    return td.Model.from_outcomes(
        **columns, states=len(states), actions=max_position + 1, discount=discount, start=start, costs=True
    )


def build_haddad_monmege_chain(half_length):
    """The probability of absorption in state 0, which has reward 1, is 0.7 for every `half_length`."""
    state_count = 2 * half_length + 1
    transitions = np.zeros((state_count, 1, state_count))
    for state in range(1, state_count - 1):
        if state == half_length:
            transitions[state, 0, [state - 1, state + 1]] = 0.7, 0.3
        else:
            transitions[state, 0, [state + np.sign(state - half_length), half_length]] = 0.5
    terminal = np.isin(np.arange(state_count), [0, state_count - 1])
    return td.Model.from_arrays(
        transitions, transitions[:, :, 0], np.eye(state_count)[half_length], 1, terminal=terminal
    )


def draw_sparse_transitions(random, state_count, action_count, end_probability=0.0):
    """Draw `P[s, a, s']` with one or two successors a row, so that cycles, periods and several classes are common.

    With `end_probability`, a successor is the end of the episode, and the row sums to less than 1.
    """
    transitions = np.zeros((state_count, action_count, state_count))
    for state, action in np.ndindex(state_count, action_count):
        for probability in ([1], [0.5, 0.5], [0.25, 0.75])[random.integers(3)]:
            if random.random() >= end_probability:
                transitions[state, action, np.clip(state + random.integers(-2, 4), 0, state_count - 1)] += probability
    return transitions


def build_model(transitions, rewards, start=None, discount=1, **options):
    """Build a model from substochastic `transitions`: the missing probability ends the episode."""
    columns = np.concatenate([transitions, 1 - transitions.sum(axis=2, keepdims=True)], axis=2)
    state, action, column = np.nonzero(columns > 1e-14)
    return td.Model.from_outcomes(
        state=state,
        action=action,
        next_state=column % len(rewards),
        probability=columns[state, action, column],
        reward=rewards[state, action],
        ends=column == len(rewards),
        states=len(rewards),
        actions=rewards.shape[1],
        discount=discount,
        start=start,
        **options,
    )


def compute_limit_matrix(matrix):
    """Return the Cesàro limit of the powers of `matrix`, by squaring the lazy chain."""
    limit = (np.eye(len(matrix)) + matrix) / 2
    for _ in range(16):
        limit = limit @ limit
    return np.where(limit > 1e-9, limit, 0)


def evaluate_gains(transitions, rewards, actions):
    states = np.arange(len(rewards))
    return compute_limit_matrix(transitions[states, actions]) @ rewards[states, actions]


def evaluate_totals(transitions, rewards, actions):
    """Return the total reward from each state, for rewards of one sign on every cycle."""
    states = np.arange(len(rewards))
    matrix, rewards = transitions[states, actions], rewards[states, actions]
    limit = compute_limit_matrix(matrix)
    gains = limit @ rewards
    is_transient = ~limit.any(axis=0)
    totals = np.linalg.solve(np.eye(len(states)) - matrix * is_transient[:, None], rewards * is_transient)
    return np.where(gains == 0, totals, np.copysign(np.inf, gains))


def enumerate_optimum(evaluate, transitions, rewards):
    """Return each state's best value over all deterministic stationary policies."""
    policies = itertools.product(range(rewards.shape[1]), repeat=len(rewards))
    return np.max([evaluate(transitions, rewards, np.array(actions)) for actions in policies], axis=0)


def solve_occupancy_program(transitions, rewards, start, constraints, discount=1, horizon=None, average=False):
    """Solve the linear program in the occupancies. Under `average` the model must be unichain."""
    state_count, action_count = rewards.shape
    outflow = np.kron(np.eye(state_count), np.ones(action_count))
    inflow = discount * transitions.reshape(-1, state_count).T
    steps = horizon or 1
    if horizon:
        flow = np.kron(np.eye(steps), outflow) - np.kron(np.eye(steps, k=-1), inflow)
        supply = np.pad(start, (0, (steps - 1) * state_count))
    elif average:
        flow, supply = np.vstack([outflow - inflow, np.ones(rewards.size)]), np.eye(state_count + 1)[-1]
    else:
        flow, supply = outflow - inflow, start
    costs = [np.tile(cost.ravel(), steps) for cost, _ in constraints]
    return linprog(-np.tile(rewards.ravel(), steps), costs, [limit for _, limit in constraints], flow, supply)
