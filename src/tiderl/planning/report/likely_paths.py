"""The most likely sequence of observations under a policy, and the most likely deviations from it."""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from tiderl._base.arrays import Array
from tiderl.core.model import table
from tiderl.core.model.model import Model
from tiderl.core.policy.policy import Policy, TablePolicy

_MAX_PATHS = 8
_MAX_CANDIDATES = 40
_MIN_PROBABILITY = 1e-3
_ACTION_SAMPLES = 51  # To find the most frequent choice of a stochastic policy.


class LikelyPath(NamedTuple):
    """The actions along one sequence of observations.

    Attributes:
        actions: The action at each step, from step 0.
        observations: What follows each action, unless the episode ends.
        branch_step: The number of actions before the first observation that differs from the main path, or None for
            the main path.
        branch_observation: That observation.
        probability: Of following the main path up to that observation or, for the main path, to its end.
    """

    actions: tuple[int, ...]
    observations: tuple[int, ...]
    branch_step: int | None
    branch_observation: int
    probability: float


class _History(NamedTuple):
    """A history up to an observation. `mass` is the joint probability of the history and each of `states`."""

    actions: tuple[int, ...]
    observations: tuple[int, ...]
    observation: int
    internal_state: Any
    states: Array
    mass: Array


def find_likely_paths(model: Model, policy: Policy, step_count: int) -> list[LikelyPath]:
    """The main path, then the likeliest deviations that change the actions, in order of time."""
    states = np.flatnonzero(model.initial)
    first = 0 * states if model.first_observation is None else model.first_observation[states]
    starts = [
        _History((), (), observation, policy.begin(observation), states[is_seen], model.initial[states[is_seen]])
        for observation, is_seen in _rank_observations(first, model.initial[states])
    ]
    main, deviations = _follow_likeliest(model, policy, starts[0], step_count)
    paths = [LikelyPath(main.actions, main.observations, None, starts[0].observation, float(main.mass.sum()))]
    for branch in sorted(starts[1:] + deviations, key=lambda history: -history.mass.sum())[:_MAX_CANDIDATES]:
        probability = float(branch.mass.sum())
        if len(paths) == _MAX_PATHS or (probability < _MIN_PROBABILITY and len(paths) > 1):
            break
        end, _ = _follow_likeliest(model, policy, branch, step_count)
        if all(end.actions != path.actions for path in paths):
            paths.append(
                LikelyPath(end.actions, end.observations, len(branch.actions), branch.observation, probability)
            )
    return sorted(paths, key=lambda path: -1 if path.branch_step is None else path.branch_step)


def _follow_likeliest(
    model: Model, policy: Policy, history: _History, step_count: int
) -> tuple[_History, list[_History]]:
    """Extend `history` by the likeliest observation at each step. Also returns the alternatives that were passed."""
    outcomes = model.table
    rng = np.random.default_rng(0)
    alternatives: list[_History] = []
    while len(history.actions) < step_count:
        draw_count = _ACTION_SAMPLES if isinstance(policy, TablePolicy) else 1
        choices = Counter(tuple(map(int, policy.decide(history.internal_state, rng))) for _ in range(draw_count))
        action, internal_state = choices.most_common(1)[0][0]
        actions = (*history.actions, action)
        parent, k = table.expand_rows(outcomes.offsets, history.states.astype(np.int64) * len(model.actions) + action)
        mass = history.mass[parent] * outcomes.weight[k]
        continues = ~outcomes.ends[k] & (mass > 0)
        if len(actions) == step_count or 2 * mass[continues].sum() <= mass.sum():
            return history._replace(actions=actions), alternatives
        k, mass = k[continues], mass[continues]
        children = []
        for observation, is_seen in _rank_observations(outcomes.observation[k], mass):
            states, inverse = np.unique(outcomes.target[k[is_seen]], return_inverse=True)
            next_state = policy.advance(internal_state, action, observation)
            observations = (*history.observations, observation)
            children.append(
                _History(actions, observations, observation, next_state, states, np.bincount(inverse, mass[is_seen]))
            )
        history, *others = children
        alternatives += others
    return history, alternatives


def _rank_observations(observations: Array, mass: Array) -> list[tuple[int, Array]]:
    """The likeliest few observations, each with a mask of its entries."""
    distinct, inverse = np.unique(observations, return_inverse=True)
    order = np.argsort(-np.bincount(inverse, mass), kind="stable")[:_MAX_PATHS]
    return [(int(distinct[index]), inverse == index) for index in order]
