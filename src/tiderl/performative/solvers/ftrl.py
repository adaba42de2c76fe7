"""Follow the regularised leader (Algorithm 4 of Rank et al., 2024), with both of its steps in closed form."""

from dataclasses import dataclass

import numpy as np

from tiderl._base.arrays import Array
from tiderl._base.errors import InputError, require_number
from tiderl._jit.decorators import kernel
from tiderl._linalg.sparse import compute_dot
from tiderl.core.learner import Schedule, TrainingData
from tiderl.core.model.table import OutcomeTable
from tiderl.performative.schedules import Published
from tiderl.performative.solvers.occupancy_solver import SolverIterate
from tiderl.performative.solvers.regularized import Newton

STEP_COUNT = 10
_PUBLISHED_REGULARIZATION = 0.1


@dataclass(frozen=True, kw_only=True)
class FTRL(Newton):
    """The published recipe: ten steps towards the saddle point that `Newton` finds, and no exploration."""

    default_exploration = 0.0
    assumes_no_termination = True

    def __post_init__(self) -> None:
        if self.regularization is not None:
            require_number("regularization", self.regularization, above=True)
        super().__post_init__()

    def check_schedule(self, schedule: Schedule, sampled: bool) -> None:
        if not (sampled and isinstance(schedule, Published)):
            raise InputError('solver "ftrl" is the published recipe for samples: use it with "rr", "drr" or "mdrr".')

    def compute_iterate(self, data: TrainingData, start: Array, discount: float, last: SolverIterate) -> SolverIterate:
        upper = self.compute_bounds(data, last.occupancy.shape)
        assert upper is not None
        regularization = weight = self.resolve_regularization(data, start, discount, last)
        samples = data.table
        if self.regularization is None:
            # The bound on h depends on the unit of the reward, so convert to the unit in which λ is the paper's.
            weight = _PUBLISHED_REGULARIZATION
            samples = samples._replace(reward=samples.reward * (weight / regularization))
        occupancy = run_ftrl(samples, start, upper, weight, discount, STEP_COUNT)
        return SolverIterate(occupancy, occupancy, regularization=regularization)


@kernel
def run_ftrl(
    samples: OutcomeTable, start: Array, upper: Array, regularization: float, discount: float, step_count: int
) -> Array:
    """Return the mean `[s, a]` of the best responses d to the multipliers h. It need not satisfy the flow equations.

    Each step minimises the sum of the past Lagrangians plus β ‖h‖² over `‖h‖ ≤ 3 |S| / (1 − γ)²`, with β = λ / 2, and
    sets `d = clip(advantage / λ, 0, upper)`. `samples` has importance weights, and `start` has the shape `[s]`.
    """
    offsets, target, _, weight, reward, ends = samples
    state_count, action_count = upper.shape
    mean = np.zeros((state_count, action_count))
    values = np.empty(state_count)
    gradient = np.zeros(state_count)
    radius = 3 * state_count / (1 - discount) ** 2
    for step in range(step_count):
        # The first h minimises the Lagrangian of d = 0.
        for state in range(state_count):
            values[state] = -(max(step, 1) * start[state] + gradient[state]) / regularization
        shrink = radius / max(np.sqrt(compute_dot(values, values)), radius)
        for state in range(state_count):
            for action in range(action_count):
                row = state * action_count + action
                mass = total_reward = next_value = 0.0
                for k in range(offsets[row], offsets[row + 1]):
                    mass += weight[k]
                    total_reward += weight[k] * reward[k]
                    next_value += 0.0 if ends[k] else weight[k] * values[target[k]]
                advantage = total_reward + shrink * (discount * next_value - mass * values[state])
                flow = min(max(advantage / regularization, 0.0), upper[state, action])
                mean[state, action] += flow / step_count
                gradient[state] -= flow * mass
                if flow > 0:
                    for k in range(offsets[row], offsets[row + 1]):
                        gradient[target[k]] += 0.0 if ends[k] else discount * flow * weight[k]
    return mean
