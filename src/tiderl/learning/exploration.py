"""Exploration policies that collect data for a fit: sticky random actions, count-based bonuses and goal sequences."""

import numpy as np

from tiderl._base.arrays import Array
from tiderl.core.model.table import OutcomeTable
from tiderl.core.policy.distributions import normalize_weights
from tiderl.core.policy.memory import Memory
from tiderl.learning.task_interface import order_by_agent_state
from tiderl.simulation.controller import Controller
from tiderl.simulation.controller_trace import ControllerTrace

_VALUE_ITERATION_SWEEPS = 100
_MAX_GOALS = 6
_MAX_STICKY_ACTIONS = 200  # Remembering the last action takes a table of their number squared.
_RANDOM_ACTION_RATE = 0.1  # on the way to a goal
_GOAL_SWITCH_PROBABILITY = 0.02  # per step


def add_random_actions(
    controller: Controller,
    resume_cells: Array,
    action_count: int,
    start_probability: float,
    stop_probability: float,
    repeat_probability: float,
) -> Controller:
    """Add temporally extended ε-greedy exploration: runs of random actions that interrupt `controller`.

    Args:
        controller: The controller to interrupt.
        resume_cells: `[observation]`, the cell in which it resumes.
        action_count: The number of actions.
        start_probability: Of starting a run, at each step.
        stop_probability: Of ending the run, after each random action.
        repeat_probability: Of repeating the last random action. That crosses corridors faster than a random walk.
    """
    cell_count, choice_count = controller.probabilities.shape
    row_count = len(controller.successor)
    next_action = np.full((1, action_count), 1 / action_count)
    if action_count <= _MAX_STICKY_ACTIONS:
        next_action = repeat_probability * np.eye(action_count) + (1 - repeat_probability) / action_count
    added_count = len(next_action)
    # The added choices are each action followed by resuming, and then each action followed by more random actions.
    stop_or_continue = [stop_probability, 1 - stop_probability]
    probabilities = np.zeros((cell_count + added_count, choice_count + 2 * action_count))
    probabilities[:cell_count, :choice_count] = (1 - start_probability) * controller.probabilities
    probabilities[:cell_count, choice_count:] = (
        start_probability / action_count * np.repeat(stop_or_continue, action_count)
    )
    probabilities[cell_count:, choice_count:] = np.kron(stop_or_continue, next_action)
    row = np.full(probabilities.shape, row_count)
    row[:cell_count, :choice_count] = controller.row
    row[:, -action_count:] = row_count + 1 + np.arange(action_count) % added_count
    added_cells = np.broadcast_to(cell_count + np.arange(added_count)[:, None], (added_count, len(resume_cells)))
    return Controller.from_arrays(probabilities, row, np.vstack([controller.successor, resume_cells, added_cells]))


def find_resume_cells(controller: Controller, sample: ControllerTrace) -> Array:
    """Return for each observation the controller's most frequent cell with it in `sample`, or else its initial cell."""
    cell_count, choice_count = controller.probabilities.shape
    keys = sample.trace.observation.astype(np.int64) * cell_count + sample.entry // choice_count
    keys, counts = np.unique(keys, return_counts=True)
    observation, cell = np.divmod(keys[np.argsort(counts, kind="stable")], cell_count)
    resume_cells = np.maximum(controller.successor[0], 0)
    resume_cells[observation] = cell
    return resume_cells


def build_novelty_policy(counts: OutcomeTable, action_mask: Array, discount: float) -> Array:
    """Return a policy `[observation, action]` that maximises the count-based bonus 1 / √N(observation, action)."""
    visits = np.bincount(counts.rows, counts.weight, action_mask.size).reshape(action_mask.shape)
    bonus = np.where(visits > 0, np.maximum(visits, 1) ** -0.5, 1 / (1 - discount))
    return _compute_soft_greedy_policy(bonus, counts, action_mask, discount)


def build_goal_controller(
    counts: OutcomeTable, action_mask: Array, memory: Memory, is_absorbing: Array, random: np.random.Generator
) -> Controller:
    """Return a controller that moves from one rare observation to another. Its node is its current goal.

    A cue and the reward that it predicts may be far apart, and only an episode that visits both shows the dependence.
    """
    observation_count, action_count = action_mask.shape
    visits = np.bincount(counts.rows // action_count, counts.weight, observation_count)[:-1] * ~is_absorbing[:-1]
    weights = (visits > 0) / np.maximum(visits, 1)
    weights = weights / weights.sum() if weights.any() else np.full(len(weights), 1 / len(weights))
    goals = random.choice(len(weights), min(_MAX_GOALS, int(np.count_nonzero(weights))), replace=False, p=weights)
    uniform = normalize_weights(action_mask, action_mask)
    probabilities = []
    for node, goal in enumerate(goals):
        is_goal = np.arange(observation_count)[:, None] == goal
        greedy = _compute_soft_greedy_policy(is_goal * action_mask, counts, action_mask, 0.9)
        action = (1 - _RANDOM_ACTION_RATE) * greedy + _RANDOM_ACTION_RATE * uniform
        switch = np.where(is_goal, 1.0, _GOAL_SWITCH_PROBABILITY)
        next_node = switch / len(goals) + (1 - switch) * (np.arange(len(goals)) == node)
        probabilities.append(order_by_agent_state(next_node[:, :, None] * action[:, None], memory.spaces))
    return Controller.from_memory(memory, 1, len(goals)).replace_probabilities(np.array(probabilities))


def _compute_soft_greedy_policy(reward: Array, counts: OutcomeTable, action_mask: Array, discount: float) -> Array:
    """Run value iteration for a nonnegative `reward[observation, action]`, as if the observations were states."""
    rows = counts.rows
    weight = discount * counts.weight / np.bincount(rows, counts.weight)[rows] * ~counts.ends
    values = np.zeros(len(action_mask))
    for _ in range(_VALUE_ITERATION_SWEEPS):
        continuation = np.bincount(rows, weight * values[counts.target], action_mask.size)
        q = action_mask * (reward + continuation.reshape(action_mask.shape))
        values = q.max(axis=1)
    return normalize_weights((q / np.maximum(values, 1e-300)[:, None]) ** (3 / (1 - discount)), action_mask)
