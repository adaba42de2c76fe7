"""The anytime search that tightens both bounds, and keeps the best controller whose exact value is known.

It interleaves HSVI trials, point-based backups along simulated episodes, and controller evaluation. They are scheduled
by counted work, so the seed determines the sequence of steps, and the clock only where it stops.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tiderl._base.arrays import Array
from tiderl._jit.random_streams import create_generator, create_stream
from tiderl.core.exact.criteria import MIN_FAST_EXIT
from tiderl.core.exact.evaluation import evaluate_policy
from tiderl.core.model.model import Model
from tiderl.core.policy.graph import GraphPolicy
from tiderl.planning.mdp.optimum import compute_optimal_q
from tiderl.planning.point_based import export
from tiderl.planning.point_based.blocks import BlockLayout
from tiderl.planning.point_based.budget import WORK_PER_SECOND
from tiderl.planning.point_based.controller import BlockController
from tiderl.planning.point_based.lower.bound import LowerBound
from tiderl.planning.point_based.lower.episodes import BeliefTrajectory, run_episodes
from tiderl.planning.point_based.lower.initial_controllers import build_initial_controllers
from tiderl.planning.point_based.upper import informed
from tiderl.planning.point_based.upper.bound import UpperBound
from tiderl.planning.point_based.upper.hsvi import TrialState, run_trials

RELATIVE_TOLERANCE = 1e-4  # A policy counts as optimal if the gap is at most this fraction of its value.
_MIN_RELATIVE_GAP = 1e-7  # Alpha vectors are selected in float32, so no smaller gap is requested.
_FINE_WORK = 3e7  # Up to this work, the search aims at _MIN_RELATIVE_GAP.
_MEDIUM_WORK = 3e8  # Up to this work, it aims at a tenth of the tolerance.
_MIN_STEP_WORK = 3e5
_FIRST_EXTRACTION_WORK = 1e6
_DISCOUNTED_EFFORT = 0.03
_UNDISCOUNTED_HORIZON = 200  # the effective horizon at discount 1
_MAX_CONTROLLER_SIZE = 1.2e7  # transitions in its chain, which then takes a second or two to evaluate
_EVALUATION_WORK = 80  # per transition
_EXPORT_WORK = 12  # per transition
_EVALUATION_FRACTION = 0.1  # of the work so far, for one evaluation


class EvaluatedController(NamedTuple):
    """A controller and its exact value, as a reward."""

    value: float
    controller: BlockController


def is_ill_conditioned(model: Model) -> bool:
    """Return whether a small residual can hide a large error, so that only `evaluate_policy` gives an exact value."""
    return model.horizon is None and 1 - model.discount < MIN_FAST_EXIT


def run_search(model: Model, effort: float, seed: int = 0) -> BeliefSearch:
    """Search for `effort` seconds of counted work, or until the bounds converge.

    >>> emissions = [[[0.85, 0.15], [0.15, 0.85]], [[0.5, 0.5]] * 2, [[0.5, 0.5]] * 2]
    >>> transitions = [[[1, 0], [0.5, 0.5], [0.5, 0.5]], [[0, 1], [0.5, 0.5], [0.5, 0.5]]]
    >>> tiger = Model.from_arrays(transitions, [[-1, -100, 10], [-1, 10, -100]], discount=0.95, emissions=emissions)
    >>> round(run_search(tiger, effort=1).extract_controller().value, 2)
    19.37
    """
    search = BeliefSearch(model, seed)
    while search.work < effort * WORK_PER_SECOND and not search.is_converged and not search.is_done:
        search.run_step()
    return search


class BeliefSearch:
    """Call `run_step` until `is_done` or out of time, then `run_final_step` and `get_result`. Values are rewards.

    Attributes:
        vector_value: The value of the best alpha vectors at the start. Their controller may be too large to return.
        best: The best controller that has been extracted.
    """

    def __init__(self, model: Model, seed: int = 0, terminal_values: Array | None = None) -> None:
        q = compute_optimal_q(model, terminal_values).q
        self._scale = informed.compute_value_scale(model, q[0])
        self._rounding_margin = informed.compute_rounding_margin(model)
        # If the informed bound equals the MDP's Q, a known state stays known, so the corner values are exact.
        self._has_loose_corners = informed.apply_informed_bound(model, q)
        self.layout = layout = BlockLayout.from_model(model, terminal_values)
        corners = q[:, layout.state].reshape(-1, q.shape[-1])
        random = create_generator(seed, 3)
        self.lower = LowerBound(layout, corners, build_initial_controllers(layout, corners, random))
        self.upper = UpperBound(layout, corners)
        horizon = min(1 / max(1 - model.discount, 1e-9), model.horizon or _UNDISCOUNTED_HORIZON)
        self._effective_horizon = horizon
        self._trial = TrialState.allocate(layout, horizon, self._has_loose_corners, create_stream(random))
        self._trajectory = BeliefTrajectory.allocate(layout, horizon, create_stream(random))
        self._successors = layout.allocate_successors()
        self._overhead_work = 0.0
        self._trial_deficit = 0.0  # the work by which trials are behind their fraction
        self._episode_fraction = 0.5
        self._last_extraction_work = 0.0
        self._next_extraction_work = _FIRST_EXTRACTION_WORK
        self._relinked_size = math.inf
        self._update_vector_value()
        if model.criterion.is_undiscounted_total and self.vector_value == -np.inf:
            self._add_discounted_controllers(seed)
        self.best = EvaluatedController(self.vector_value, self.lower.extract_exact_controller())
        while self.upper.sawtooth.counts[0].points < layout.root_count:
            self._run_trials(min_gain=0.0, work=0)
        self._previous_bounds = (self.vector_value, self.upper_bound)

    @property
    def work(self) -> float:
        return self.lower.work + self.upper.work + self._overhead_work

    @property
    def upper_bound(self) -> float:
        """A bound on the value of every policy."""
        return self.upper.value + self._rounding_margin * max(self._scale, abs(self.upper.value))

    @property
    def policy_value(self) -> float:
        """The value of the policy that `get_result` returns."""
        return self.best.value

    @property
    def lower_bound(self) -> float:
        """The highest value that some policy is known to have."""
        return max(self.vector_value, self.policy_value)

    @property
    def best_stationary(self) -> EvaluatedController | None:
        """The best controller that does not depend on the time step, with its infinite-horizon value."""
        return self.best

    @property
    def magnitude(self) -> float:
        """The magnitude of the values at the start. A dominated action does not affect it."""
        return max(self._scale, abs(self.upper_bound))

    @property
    def tolerance(self) -> float:
        """The gap between the bounds at which a policy counts as optimal. Its floor applies to values near 0."""
        return max(RELATIVE_TOLERANCE * abs(self.upper_bound), _MIN_RELATIVE_GAP * self.magnitude)

    @property
    def is_converged(self) -> bool:
        return self.upper_bound - self.lower_bound <= self.tolerance

    @property
    def is_done(self) -> bool:
        """Whether `policy_value` meets the target gap, or the memory limit is reached."""
        return self._meets_target(self.policy_value) or self.lower.is_full

    @property
    def pending_work(self) -> float:
        """An estimate of the work of `run_final_step` and `get_result`."""
        size = 0 if self._last_extraction_work == self.work else min(self._max_relinked_size, 3 * self._relinked_size)
        return _EVALUATION_WORK * size + _EXPORT_WORK * self.best.controller.size

    @property
    def _max_relinked_size(self) -> float:
        return min(max(_EVALUATION_FRACTION * self.work / _EVALUATION_WORK, 30_000), _MAX_CONTROLLER_SIZE)

    def run_step(self) -> None:
        """Run some milliseconds of trials or episodes, or extract a controller if that is due."""
        start_work = self.work
        may_finish = start_work > 1.2 * self._last_extraction_work and self._meets_target(self.vector_value)
        if start_work > self._next_extraction_work or may_finish:
            self.extract_controller()
            self._update_episode_fraction()
            return
        chunk = int(min(max(start_work / 20, _MIN_STEP_WORK), 1e7))
        min_gain = 0.1 * min(0.1 * self.tolerance, self.upper_bound - self.vector_value) / self._effective_horizon
        if self._trial_deficit >= 0 and not self.upper.is_full:
            has_capacity = self._run_trials(min_gain, chunk)
            self.upper.sweep_if_due(self._has_loose_corners)
            self._trial_deficit -= (self.work - start_work) * self._episode_fraction
        else:
            has_capacity = run_episodes(
                self.lower.vectors, self.layout.dynamics, self._successors, self._trajectory, min_gain, chunk
            )
            self._trial_deficit += (self.work - start_work) * (1 - self._episode_fraction)
        if not has_capacity:
            self.lower.prune_vectors()
        self._overhead_work += 60_000
        self._update_vector_value()

    def extract_controller(self, skip_evaluation: bool = False) -> EvaluatedController:
        """Update `best` from the alpha vectors, and return it. With `skip_evaluation`, no linear system is solved."""
        if self._last_extraction_work != self.work:
            controller = self.lower.extract_exact_controller()
            if controller.size <= _MAX_CONTROLLER_SIZE and self.vector_value > self.best.value:
                self.best = EvaluatedController(self.vector_value, controller)
            if not skip_evaluation:
                self._evaluate_relinked_controller()
                self._last_extraction_work = self.work
        return self.best

    def run_final_step(self) -> None:
        if not self.is_done or self.lower.is_full:
            self.extract_controller()

    def get_result(self) -> tuple[float, GraphPolicy]:
        """Return the best policy's value and the policy. They are consistent even while a step is running."""
        value, controller = self.best
        policy = export.to_minimal_policy(controller)
        model = self.layout.model
        if value > -np.inf and is_ill_conditioned(model):
            value = model.signed(evaluate_policy(model, policy))
        return value, policy

    def _add_discounted_controllers(self, seed: int) -> None:
        """Belief supports do not find every proper policy. One that is optimal at a high discount often is proper."""
        for discount in (0.9, 0.999):
            search = run_search(self.layout.model.replace(discount=discount), _DISCOUNTED_EFFORT, seed)
            controller = replace(search.extract_controller().controller, layout=self.layout)  # The blocks are the same.
            self.lower.add_initial_controller(controller)
        self._update_vector_value()

    def _meets_target(self, value: float) -> bool:
        fraction = 0.0 if self.work <= _FINE_WORK else 0.1 if self.work <= _MEDIUM_WORK else 1.0
        return self.upper_bound - value <= max(fraction * self.tolerance, _MIN_RELATIVE_GAP * self.magnitude)

    def _run_trials(self, min_gain: float, work: int) -> bool:
        self.upper.reserve_capacity()
        root_count = min(self.layout.root_count, self.upper.sawtooth.counts[0].points)
        self.upper.sawtooth.points["lower"][:root_count] = self._root_values[:root_count]
        bounds = (self.upper.sawtooth, self.lower.vectors)
        return run_trials(*bounds, self.layout.dynamics, self._successors, self._trial, min_gain, work)

    def _evaluate_relinked_controller(self) -> None:
        controller, nodes = self.lower.extract_relinked_controller(self._max_relinked_size)
        self._relinked_size = controller.size
        old_values, witnesses = self.lower.get_vectors(nodes)
        values = controller.compute_values(old_values)
        value = controller.compute_start_value(values)
        cost = 500_000 + _EVALUATION_WORK * controller.size
        self._overhead_work += cost
        # If evaluation gains more than the backups did, as at a discount near 1, repeat it soon: policy iteration.
        repeat_soon = value - self.vector_value > max(self.vector_value - self._previous_bounds[0], self.tolerance)
        is_smaller = controller.size < self.best.controller.size
        if value > self.best.value - is_smaller * 1e-12 * self.magnitude:
            self.best = EvaluatedController(value, controller)
        if value > self.vector_value:
            # Its cycles have values that backups would reach only in the limit.
            has_changed = (witnesses > 0) & (values != old_values)
            gains = np.subtract(values, old_values, out=np.zeros(len(values)), where=has_changed) * witnesses
            with np.errstate(invalid="ignore"):
                is_improved = np.add.reduceat(gains, controller.pair_offsets[:-1]) >= 0
            self.lower.add_controller(controller, values, witnesses, nodes[is_improved])
            self._update_vector_value()
        self._next_extraction_work = min(2.5 * self.work, self.work + 3 * cost if repeat_soon else math.inf)

    def _update_vector_value(self) -> None:
        self._root_values = self.lower.find_root_nodes()[1]
        self.vector_value = float(self.layout.root_probabilities @ self._root_values)

    def _update_episode_fraction(self) -> None:
        """Give episodes less of the work while the lower bound improves less than the upper bound."""
        previous_lower, previous_upper = self._previous_bounds
        lower_gain = min(self.vector_value - previous_lower, 1e100) if self.vector_value > previous_lower else 0.0
        upper_gain = previous_upper - self.upper_bound
        self._episode_fraction = 0.2 + 0.4 * 10 * lower_gain / (10 * lower_gain + upper_gain + 1e-300)
        self._previous_bounds = (self.vector_value, self.upper_bound)
