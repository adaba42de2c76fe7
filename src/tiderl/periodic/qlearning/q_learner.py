"""One run of PASQL: Q(entry) += α [reward + γ max Q(next cell) − Q(entry)].

A *cell* is (phase, agent state), and an *entry* is (cell, action).
"""

import numpy as np

from tiderl._base.arrays import Array, Integer
from tiderl._jit.decorators import inline, nonallocating_kernel
from tiderl.learning.action_masks import ActionMaskTracker
from tiderl.periodic.qlearning.step_sizes import StepSizeSchedule
from tiderl.simulation.steps import ActionMasks, Steps, StepSampler


class QLearner:
    """The Q table and visit counts of one run."""

    def __init__(self, behavior: Array, discount: float, schedule: StepSizeSchedule, sampler: StepSampler) -> None:
        self._shape = behavior.shape
        self._settings = (behavior.shape[-1], float(discount), schedule.horizon, schedule.decay)
        self._power = schedule.power
        # Each entry holds its value and its visit count. One more cell, of value 0, represents termination.
        self._table = np.zeros((behavior.size + behavior.shape[-1], 2))
        self._table[: behavior.size, 0] = np.where(behavior.ravel() > 0, 0.0, -np.inf)
        self._step_size = schedule.initial
        self._is_explored = behavior.reshape(-1, behavior.shape[-1]) > 0
        self.mask_tracker = ActionMaskTracker(*self._is_explored.shape)
        self._sampler = sampler
        sampler.set_policy(behavior)

    @property
    def q(self) -> Array:
        values = self._table[: -self._shape[-1], 0].reshape(self._shape)
        return np.where(values > -np.inf, values, 0.0)

    @property
    def is_visited(self) -> Array:
        return self._table[: -self._shape[-1], 1].reshape(self._shape) > 0

    def run_steps(self, count: int) -> None:
        steps = self._sampler.sample_steps(count)
        if self._sampler.masks is not None:
            self._apply_masks(self._sampler.masks, steps)
        self._step_size = _update_from_batch(self._table.ravel(), self._settings, self._power, self._step_size, steps)

    def _apply_masks(self, masks: ActionMasks, steps: Steps) -> None:
        """Exclude from the maximum the actions that were always masked, and include those that a mask forced."""
        self.mask_tracker.record_masks(masks.cell, masks.allowed)
        self._is_explored.flat[steps.entry] = True
        allowed = self.mask_tracker.sometimes_allowed
        explored = self._is_explored & allowed
        included = np.where(explored.any(axis=1, keepdims=True), explored, allowed)
        self._table[: included.size, 0] = np.where(included.ravel(), self.q.ravel(), -np.inf)


type _Settings = tuple[int, float, float, float]  # actions, discount, and the schedule's horizon and decay


@inline
def _select_max(first: float, second: float) -> float:
    """One instruction, unlike `max`, which also handles NaN."""
    return first if first > second else second


@inline
def _update_entry(
    table: Array, settings: _Settings, power: float | None, step_size: float, step: tuple[Integer, float, Integer]
) -> float:
    """Apply one `step` (entry, reward, next cell). `step_size` is the last α, and the new one is returned.

    `table` interleaves each entry's value and visit count. If `power` is None, Numba compiles no call of `pow`, which
    would spill the loop's registers.
    """
    action_count, discount, horizon, decay = settings
    entry, reward, next_cell = step
    one, two = np.uint64(1), np.uint64(2)
    last = np.uint64(2 * action_count - 2)
    row = (last + two) * next_cell
    # Up to four actions need no loop, whose setup would cost more than the comparisons.
    next_value = _select_max(
        _select_max(table[row], table[row + last]),
        _select_max(table[row + min(two, last)], table[row + min(two + two, last)]),
    )
    if action_count > 4:
        for action in range(np.uint64(3), np.uint64(action_count - 1)):
            next_value = _select_max(next_value, table[row + two * action])
    value = table[two * entry]
    visits = table[two * entry + one]
    if power is not None:
        step_size = (visits + 1) ** -power
    else:
        step_size = horizon / (horizon + visits) if horizon > 0 else step_size * decay
    # `next_value` often comes from the previous update, so it enters last.
    table[two * entry] = value + step_size * (reward - value) + step_size * discount * next_value
    table[two * entry + one] = visits + 1
    return step_size


@nonallocating_kernel
def _update_from_batch(table: Array, settings: _Settings, power: float | None, step_size: float, steps: Steps) -> float:
    """Each step is loaded before the previous one is applied, so that no load waits for the address of a store."""
    entry, reward, next_cell, _, _ = steps
    previous = (entry[0], reward[0], next_cell[0])
    for i in range(np.uint64(1), np.uint64(len(entry))):
        step = (entry[i], reward[i], next_cell[i])
        step_size = _update_entry(table, settings, power, step_size, previous)
        previous = step
    return _update_entry(table, settings, power, step_size, previous)
