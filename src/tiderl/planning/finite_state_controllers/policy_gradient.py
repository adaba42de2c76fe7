"""Natural policy gradient (Kakade 2001) on a softmax controller, with advantages computed from the model.

The update is logits[cell, choice] += step size × A(cell, choice), where A averages Q − V over the product states of the
cell, weighted by their discounted occupancy.
"""

from collections.abc import Iterator

import numpy as np

from tiderl._base.arrays import Array
from tiderl._jit.decorators import kernel
from tiderl.planning.finite_state_controllers.controller_class import (
    ControllerClass,
    compute_choice_values,
    propagate_occupancy,
)
from tiderl.planning.finite_state_controllers.problem import ProductMdp

_LOGIT_RANGE = 14.0  # No logit falls further below the largest, so every choice can recover.


class ExactGradientRun:
    """One run of gradient ascent. Its generators yield the work of each step, so that callers can interleave them."""

    def __init__(self, controller_class: ControllerClass, logits: Array) -> None:
        self.controller_class = controller_class
        self.logits = np.where(controller_class.choice_mask, logits, -np.inf)
        self.value = -np.inf
        self._values = np.zeros(controller_class.value_shape)
        self._occupancy = np.zeros(controller_class.value_shape)
        self._q = np.zeros(controller_class.q_shape)

    @staticmethod
    def from_controller(controller_class: ControllerClass, controller: Array, smoothing: float) -> ExactGradientRun:
        """Start at `controller` plus `smoothing` times the uniform controller."""
        return ExactGradientRun(controller_class, np.log(controller + smoothing / controller_class.shape[-1]))

    def evaluate_logits(self, tolerance: float) -> int:
        """Set `controller`, `value`, `advantage` and `cell_occupancy` from `logits`. Returns the work done."""
        shape = self.controller_class.shape
        problem = self.controller_class.problem
        sweep_work = self.controller_class.sweep_work
        self.controller = _compute_softmax(self.logits.reshape(-1, shape[-1])).reshape(shape)
        max_sweeps = int(np.clip(2e8 / sweep_work, 3, 30 / (1 - problem.discount)))
        self.value, self.advantage, self.cell_occupancy, self._advantage_rms, sweeps = _compute_advantages(
            problem.clipped_mdp, self.controller, self._values, self._occupancy, self._q, tolerance, max_sweeps
        )
        return sweeps * sweep_work + 30_000

    def anneal_entropy(self, initial_weight: float, step_count: int) -> Iterator[int]:
        """Ascend with entropy regularisation that decays to 0, so that the nodes specialise before choices saturate."""
        for step in range(step_count):
            yield self.evaluate_logits(3e-2)
            if self._advantage_rms > 0:
                self._update_logits(0.5 / self._advantage_rms, decay=1 - initial_weight * (1 - step / step_count) / 2)

    def maximize_value(self, max_steps: int) -> Iterator[int]:
        """Ascend with a step size that grows after an improvement, and shrinks after a rejected step."""
        scale = self.controller_class.problem.reward_scale
        yield self.evaluate_logits(1e-4)
        step_size = 0.5 / max(self._advantage_rms, 1e-9 * scale)
        stalled_steps = 0
        for _ in range(max_steps):
            previous = (self.value, self.logits, self.controller, self.advantage, self.cell_occupancy)
            self._update_logits(step_size)
            work = self.evaluate_logits(1e-3)
            gain = self.value - previous[0]
            if gain < 0:
                self.value, self.logits, self.controller, self.advantage, self.cell_occupancy = previous
            step_size *= 1.3 if gain > 0 else 0.4
            stalled_steps = stalled_steps + 1 if gain < 1e-6 * max(abs(self.value), 1e-3 * scale) else 0
            yield work
            if stalled_steps > 6:
                return

    def _update_logits(self, step_size: float, decay: float = 1.0) -> None:
        logits = decay * self.logits + np.clip(step_size * self.advantage, -4, 4)
        logits -= logits.max(axis=-1, keepdims=True)
        self.logits = np.where(self.logits > -np.inf, np.maximum(logits, -_LOGIT_RANGE), -np.inf)


@kernel
def _compute_softmax(logits: Array) -> Array:
    probabilities = np.empty(logits.shape)
    for cell in range(len(logits)):
        max_logit = -np.inf
        total = 0.0
        for choice in range(logits.shape[1]):
            max_logit = max(max_logit, logits[cell, choice])
        for choice in range(logits.shape[1]):
            probabilities[cell, choice] = np.exp(logits[cell, choice] - max_logit)
            total += probabilities[cell, choice]
        for choice in range(logits.shape[1]):
            probabilities[cell, choice] /= total
    return probabilities


@kernel
def _compute_advantages(
    product_mdp: ProductMdp,
    controller: Array,
    values: Array,
    occupancy: Array,
    q: Array,
    tolerance: float,
    max_sweeps: int,
) -> tuple[float, Array, Array, float, int]:
    """Iterate `occupancy` and `values`, both `[phase, node, product state]`, in place from their previous contents.

    Returns the value, the advantages `[*cell, choice]`, the cell occupancies, the root mean square advantage and the
    number of sweeps.
    """
    mdp, group, agent_state, start, _ = product_mdp
    period, nodes, agent_state_count, choice_count = controller.shape
    state_count = len(group)
    flow = np.empty(q.shape[1:])
    previous = np.empty(occupancy.shape[1:])
    sweeps = 0
    correction = 0.0  # the first-order error of the start value, from the last sweep's residuals
    for _ in range(max_sweeps):
        for phase in range(period):
            flow[:] = 0.0
            for node in range(nodes):
                for x in range(state_count):
                    mass = occupancy[phase, node, x]
                    g = group[x]
                    z = agent_state[x]
                    if mass > 0:
                        for choice in range(choice_count):
                            flow[g, choice] += mass * controller[phase, node, z, choice]
            if phase == period - 1:
                for node in range(nodes):
                    for x in range(state_count):
                        previous[node, x] = occupancy[0, node, x]
            propagate_occupancy(product_mdp, flow, occupancy[(phase + 1) % period], phase == period - 1)
        sweeps = sweeps + 1
        change = 0.0
        for node in range(nodes):
            for x in range(state_count):
                change += abs(occupancy[0, node, x] - previous[node, x])
        if change <= tolerance:
            break
    for _ in range(max_sweeps):
        total_mass = residual_sum = residual_squares = value_sum = value_squares = correction = 0.0
        for phase in range(period - 1, -1, -1):
            compute_choice_values(mdp, values[(phase + 1) % period], q[phase])
            for node in range(nodes):
                for x in range(state_count):
                    value = 0.0
                    g = group[x]
                    z = agent_state[x]
                    for choice in range(choice_count):
                        value += controller[phase, node, z, choice] * q[phase, g, choice]
                    if phase == 0:
                        mass = occupancy[0, node, x]
                        residual = value - values[0, node, x]
                        total_mass = total_mass + mass
                        residual_sum = residual_sum + mass * residual
                        residual_squares = residual_squares + mass * residual * residual
                        value_sum = value_sum + mass * value
                        value_squares = value_squares + mass * value * value
                        correction += (mass - (start[x] if node == 0 else 0.0)) * residual
                    values[phase, node, x] = value
        sweeps += 1
        # A constant shift of the values does not change the advantages, so only the residuals' variance counts.
        residual_variance = residual_squares - residual_sum * residual_sum / total_mass
        value_variance = value_squares - value_sum * value_sum / total_mass
        if residual_variance <= (0.03 * tolerance) ** 2 * value_variance + 1e-24 * value_squares:
            break
    advantage = np.zeros(controller.shape)
    cell_occupancy = np.zeros((period, nodes, agent_state_count))
    start_value = correction
    total_occupancy = 0.0
    squares = 0.0
    for x in range(state_count):
        start_value += start[x] * values[0, 0, x]
    for phase in range(period):
        for node in range(nodes):
            for x in range(state_count):
                mass = occupancy[phase, node, x]
                g = group[x]
                z = agent_state[x]
                value = values[phase, node, x]
                cell_occupancy[phase, node, z] += mass
                for choice in range(choice_count):
                    advantage[phase, node, z, choice] += mass * (q[phase, g, choice] - value)
            for z in range(agent_state_count):
                mass = cell_occupancy[phase, node, z]
                total_occupancy += mass
                for choice in range(choice_count):
                    advantage[phase, node, z, choice] /= max(mass, 1e-300)
                    squares += mass * controller[phase, node, z, choice] * advantage[phase, node, z, choice] ** 2
    return start_value, advantage, cell_occupancy, np.sqrt(squares / total_occupancy), sweeps
