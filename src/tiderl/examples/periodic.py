"""The examples of the periodic paper."""

import numpy as np

from tiderl._base.arrays import Array
from tiderl._base.errors import InputError, require_count
from tiderl.core.model.model import Model
from tiderl.core.policy.policy import TablePolicy


def example1() -> Model:
    """A stand-in for Example 1. It has every property that the paper's text states, but its numbers are ours."""
    successors = [[[5], [2]], [[0], [0]], [[4], [3, 4]], [[5], [4]], [[2, 5], [1]], [[3], [4]]]
    transitions = np.zeros((6, 2, 6))
    for state, by_action in enumerate(successors):
        transitions[state, :, state] = 0.01
        for action, targets in enumerate(by_action):
            transitions[state, action, targets] += 0.99 / len(targets)
    rewards = np.array([[0, 1], [1, 0.5], [1, 0], [0, 0], [0, 1], [0, 0]])
    return Model.from_arrays(transitions, rewards, np.eye(6)[0], 0.9, emissions=[0, 0, 0, 1, 1, 1])


def build_example1_behaviors(period: int) -> dict[str, Array]:
    """The paper's three behaviours for period 1 or 2, as `[phase, agent_state, action]`."""
    if period not in (1, 2):
        raise InputError(f"the paper has behaviors for periods 1 and 2, not {period}.")
    first_action = {f"mu{k}": np.array([[p, 1 - p], [1 - p, p]])[:period] for k, p in enumerate((0.2, 0.5, 0.8), 1)}
    return {name: np.stack([probabilities, 1 - probabilities], axis=-1) for name, probabilities in first_action.items()}


def example2(length: int = 300) -> Model:
    """A chain on which action 0 is right just after each triangular number, and only parity is seen."""
    require_count("length", length, 2, 1_000_000)
    state = np.arange(length)[:, None]
    action = np.arange(2)
    is_correct = action != np.isin(state, np.cumsum(np.arange(length)))
    next_index = np.where(is_correct, np.minimum(state + 1, length - 1), 0)
    return Model.from_outcomes(
        state=state,
        action=action,
        next_state=next_index,
        probability=1,
        reward=np.where(is_correct, 1, -1),
        observation=(next_index + 1) % 2,
        observations=["even", "odd"],
        first_observation=np.arange(1, length + 1) % 2,
        states=range(1, length + 1),
        actions=2,
        start=np.arange(length) == 0,
        discount=0.9,
    )


def example3() -> Model:
    """Three states and nothing to observe: a random choice beats both deterministic ones."""
    by_action = np.array([[[1, 0, 0], [0.5, 0, 0.5], [0, 0, 1]], [[0.5, 0.5, 0], [0, 1, 0], [0, 0.5, 0.5]]])
    rewards = [[-1, -0.5], [0, -0.5], [2, -0.5]]
    return Model.from_arrays(np.swapaxes(by_action, 0, 1), rewards, [1, 0, 0], 0.9, emissions=[0, 0, 0])


def example4(n: int = 3) -> Model:
    """The T-maze with a corridor of 2n cells, at discount 1. The first cell shows which way the goal lies."""
    require_count("n", n, 1, 100_000)
    cells = ["S", *map(str, range(1, 2 * n + 1)), "T"]
    observation_by_state = np.array([[goal, *[0] * (2 * n), 3] for goal in (1, 2)]).ravel()
    outcomes = []
    for goal in range(2):
        first = goal * len(cells)
        junction = (goal + 1) * len(cells) - 1
        for state in range(first, junction):
            outcomes += [(state, action, max(state + move, first), 0) for action, move in enumerate((-1, 1, 0))]
        outcomes += [(junction, 3 + direction, junction, 1 if direction == goal else -1) for direction in range(2)]
    source, action, next_index, reward = np.array(outcomes).T
    return Model.from_outcomes(
        state=source,
        action=action,
        next_state=next_index,
        probability=1,
        reward=reward,
        ends=action >= 3,
        observation=observation_by_state[next_index],
        observations=4,
        first_observation=observation_by_state,
        states=[f"{cell}-G{goal}" for goal in (1, 2) for cell in cells],
        actions=["left", "right", "stay", "up", "down"],
        start=np.isin(observation_by_state, (1, 2)) / 2,
        discount=1,
    )


def build_example4_policy(model: Model) -> TablePolicy:
    """The period-3 policy that reaches the right goal for every n. It keeps the goal in its timing."""
    right, stay, up, down = range(1, 5)
    choices = [[right, right, stay, up], [right, right, right, up], [stay, right, right, down]]
    return TablePolicy.from_array(model, np.eye(5)[choices])
