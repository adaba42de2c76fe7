"""Optimal values over an infinite horizon, with error bounds: discounted, total or average. One action is a chain."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tiderl._base.arrays import Array
from tiderl._base.errors import ConvergenceError, InputError
from tiderl._jit.decorators import call_interruptibly
from tiderl._linalg.bellman import Mdp
from tiderl._linalg.refinement import SolverSettings, estimate_magnitude, solve_certified
from tiderl.core.exact.average_reward import AverageRewardSolver
from tiderl.core.exact.total_reward import solve_total_reward
from tiderl.core.model.model import Model

MAX_RELATIVE_ERROR = 1e-6
MIN_FAST_EXIT = 9e-6  # from this `1 − discount` on, a residual at the level of rounding implies such an error


class MdpOptimum(NamedTuple):
    """The optimum of each state and its value under `actions` are within `values ± errors`. All are `[states]`.

    `potentials` is the V of `Q = r + W V`: the values again or, under the average criterion, the relative values.
    """

    values: Array
    errors: Array
    actions: Array
    potentials: Array


@dataclass(frozen=True, eq=False)
class InfiniteHorizonProblem:
    """An MDP and its criterion.

    Attributes:
        mdp: The transitions, and the default rewards.
        exits: `[states, actions]`, the probability of not continuing, through the discount or the episode's end.
        start: `[states]`, the distribution of the first state.
        discount: The discount that `mdp` includes.
        is_average: Whether the criterion is the long-run average reward.
        endless_value: What a path that never ends adds to an undiscounted total: 0, or ±∞ if episodes must end.
    """

    mdp: Mdp
    exits: Array
    start: Array
    discount: float
    is_average: bool
    endless_value: float

    @staticmethod
    def from_model(model: Model, is_average: bool = False) -> InfiniteHorizonProblem:
        model = apply_average(model) if is_average else model
        table = model.table
        exits = np.full(model.mdp.reward.shape, 1 - model.discount)
        endings = np.flatnonzero(table.ends)
        rows = table.offsets.searchsorted(endings.astype(table.offsets.dtype), side="right") - 1
        np.add.at(exits.reshape(-1), rows, model.discount * table.weight[endings])
        endless_value = model.signed(np.inf) if model.must_terminate else 0.0
        return InfiniteHorizonProblem(model.mdp, exits, model.initial, model.discount, is_average, endless_value)

    @cached_property
    def average_solver(self) -> AverageRewardSolver:
        return AverageRewardSolver(self.mdp, self.exits)

    def solve_states(self, reward: Array | None = None, guess: Array | None = None) -> MdpOptimum:
        """Solve for `reward[state, action]`, by default the MDP's own. `guess` holds earlier `potentials`."""
        mdp = self.mdp if reward is None else self.mdp._replace(reward=reward)
        return call_interruptibly(len(mdp.target), self._solve_states, mdp, guess)

    def _solve_states(self, mdp: Mdp, guess: Array | None) -> MdpOptimum:
        if self.is_average:
            gains, relative_values = self.average_solver.solve_gains(mdp.reward, guess)
            # After the episode's end the relative value is 0, which leaves no constant to choose.
            return MdpOptimum(*gains, relative_values - (0 if self.exits.any() else self.start @ relative_values))
        if self.discount == 1:
            solution = solve_total_reward(mdp, self.exits, self.endless_value)
        else:
            solution = solve_certified(mdp, self.exits, SolverSettings.from_mdp(mdp), self.start, guess)
        return MdpOptimum(*solution, solution.values)

    def compute_start_value(self, optimum: MdpOptimum, reward_scale: float | None = None) -> tuple[float, float]:
        """Return the value from `start`, which must be finite, and a bound on its error.

        Raises:
            ConvergenceError: If the bound exceeds `MAX_RELATIVE_ERROR`. A value below a thousandth of `reward_scale`,
                by default a small reward of the MDP, needs only the absolute accuracy of that size.
        """
        is_start = self.start > 0
        probabilities, values = self.start[is_start], optimum.values[is_start]
        magnitude = float(probabilities @ np.abs(values))
        error = float(probabilities @ optimum.errors[is_start]) + 1e-15 * magnitude
        if not error <= MAX_RELATIVE_ERROR * magnitude:
            reward_scale = reward_scale or self.estimate_reward_scale()
            if not error <= MAX_RELATIVE_ERROR * 1e-3 * reward_scale:
                raise ConvergenceError(
                    f"float64 cannot give this value to a relative error of {MAX_RELATIVE_ERROR:g}: the estimate is "
                    f"{magnitude:.6g} in size, and the bound on its error is {error:.2g}. Rounding errors add up over "
                    "too many expected steps. Use a lower discount, or a horizon."
                )
        value = float(probabilities @ values)
        return (value, error) if abs(value) > error else (0.0, error + abs(value))

    def estimate_reward_scale(self) -> float:
        return estimate_magnitude(self.mdp.reward[self.mdp.reward > -np.inf]) or 1.0


def apply_average(model: Model) -> Model:
    """Return the model without its discount, as the average criterion reads it."""
    if model.horizon is not None:
        raise InputError(f'criterion="average" cannot apply with horizon={model.horizon}. Pass horizon="none".')
    return model if model.discount == 1 else model.with_parts(discount=1.0)
