"""Tiny random POMDPs with every feature, and their optimum by exhaustive search, independent of the planner."""

import numpy as np
from random_models import build_dense_pomdp

import tiderl as td


def make_tiny_pomdp(seed, discount, horizon=None, restricted=None):
    """Up to four states and two observations. Costs, termination and unavailable actions are random too."""
    random = np.random.default_rng(seed)
    states = random.integers(2, 5)
    costs, has_ends, has_restrictions, observes_first = random.random(4) < 0.4
    allowed = random.random((states, 2)) < 0.75 if (has_restrictions if restricted is None else restricted) else True
    allowed |= np.eye(2, dtype=bool)[random.integers(2, size=states)]
    state, action = np.repeat(np.nonzero(allowed), random.choice([1, 2, 3]), axis=1)
    weight = random.random(len(state)) + 0.05
    start = random.random(states) * (random.random(states) < 0.6) + np.eye(states)[0]
    return td.Model.from_outcomes(
        state=state,
        action=action,
        next_state=random.integers(states, size=len(state)),
        observation=random.integers(2, size=len(state)),
        probability=weight / np.bincount(2 * state + action, weight)[2 * state + action],
        reward=random.normal(size=len(state)),
        ends=has_ends & (random.random(len(state)) < 0.25),
        states=states,
        actions=2,
        observations=2,
        first_observation=random.integers(2, size=states) if observes_first else None,
        start=start / start.sum(),
        discount=discount,
        costs=bool(costs),
        horizon=horizon,
    )


def solve_exhaustively(model, steps, terminal_values=None):
    """Return the optimal reward over `steps`, plus `terminal_values`. −∞ if no policy is feasible."""
    joint = model.discount * build_dense_pomdp(model)
    rewards = model.signed(model.rewards)
    first_observation = np.zeros(len(model.states), int) if model.first_observation is None else model.first_observation
    levels = [np.array([model.start * (first_observation == y) for y in np.unique(first_observation)])]
    for _ in range(steps):
        levels.append(np.einsum("bs,ayst->bayt", levels[-1], joint).reshape(-1, len(model.states)))
    values = levels.pop() @ (np.zeros(len(model.states)) if terminal_values is None else terminal_values)
    for beliefs in reversed(levels):
        q = beliefs @ rewards + values.reshape(len(beliefs), *joint.shape[:2]).sum(axis=2)
        values = np.where(beliefs @ ~model.allowed > 0, -np.inf, q).max(axis=1)
    return values.sum()


def transform_rewards(model, scale=1.0, penalty=None):
    """Scale the rewards and, with `penalty`, add a copy of the first action whose reward is that much lower."""
    outcomes = model.table
    state, action = np.divmod(outcomes.rows, len(model.actions))
    copied = np.flatnonzero((action == 0) & (penalty is not None))
    indices = np.concatenate([np.arange(len(state)), copied])
    is_copy = np.arange(len(indices)) >= len(state)
    return td.Model.from_outcomes(
        state=state[indices],
        action=np.where(is_copy, len(model.actions), action[indices]),
        next_state=outcomes.target[indices],
        observation=outcomes.observation[indices],
        probability=outcomes.weight[indices],
        reward=model.signed(scale * outcomes.reward[indices] - is_copy * (penalty or 0)),
        ends=outcomes.ends[indices],
        states=model.states,
        actions=len(model.actions) + (penalty is not None),
        observations=model.observations,
        first_observation=model.first_observation,
        start=model.start,
        discount=model.discount,
        costs=model.costs,
        horizon=model.horizon,
    )
