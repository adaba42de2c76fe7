"""The point-based search for a finite horizon, where each step has its own alpha vectors and belief points."""

import contextlib

import numpy as np

from tiderl._base.arrays import Array
from tiderl._base.errors import InputError
from tiderl.core.exact.evaluation import evaluate_policy
from tiderl.core.model.model import Model
from tiderl.core.policy.graph import GraphPolicy
from tiderl.core.policy.policy import Policy
from tiderl.planning.point_based import export
from tiderl.planning.point_based.controller import BlockController
from tiderl.planning.point_based.search import BeliefSearch, EvaluatedController
from tiderl.planning.point_based.upper.sawtooth import NONE

_NEGLIGIBLE_WEIGHT = 1e-15  # If discount^horizon is below this, the horizon changes no digit of a value.
_STATIONARY_START_WORK = 1e8  # A small model is solved before the stationary search starts.
_STATIONARY_FRACTION = 0.35  # of the work
_INDUCTION_WORK_RATIO = 1.3  # between two backward inductions


def create_search(model: Model, seed: int = 0, terminal_values: Array | None = None) -> BeliefSearch:
    """Create the search for the model's criterion. `terminal_values[state]` is the reward at the horizon."""
    if model.horizon is None or (
        model.discount**model.horizon < _NEGLIGIBLE_WEIGHT and terminal_values is None and model.allowed.all()
    ):
        return BeliefSearch(model.unlimited, seed)
    return HorizonSearch(model, seed, terminal_values)


def to_discounted_model(model: Model) -> Model:
    """Replace the horizon by a discount whose effective horizon 1 / (1 − γ) is no longer than it."""
    return model.replace(discount=min(model.discount, 1 - 1 / (model.horizon or 10_000)), horizon=None)


def evaluate_as_reward(model: Model, policy: Policy, terminal_values: Array | None) -> float:
    """Return the exact value as a reward: −∞ if the policy is improper, or can take an unavailable action."""
    signed_values = None if terminal_values is None else model.signed(terminal_values)
    try:
        return model.signed(evaluate_policy(model, policy, terminal_values=signed_values))
    except InputError:
        return -np.inf


class HorizonSearch(BeliefSearch):
    """A finite-horizon search, interleaved with a search for a stationary policy of the discounted model.

    A nonstationary controller needs nodes for each step, so on a hard model a stationary one reaches a higher value
    with the same work. Its controllers are evaluated over the horizon.
    """

    def __init__(self, model: Model, seed: int = 0, terminal_values: Array | None = None) -> None:
        self._stationary: BeliefSearch | None = None
        self._stationary_result: tuple[float, GraphPolicy | None] = (-np.inf, None)
        super().__init__(model, seed, terminal_values)
        self._seed = seed
        self._terminal_values = terminal_values
        self._has_started_stationary = False
        self._last_evaluated: BlockController | None = None
        self._last_induction_work = 0.0
        self._last_induction_trial = 0

    @property
    def work(self) -> float:
        return super().work + (self._stationary.work if self._stationary else 0.0)

    @property
    def policy_value(self) -> float:
        return max(self.best.value, self._stationary_result[0])

    @property
    def pending_work(self) -> float:
        return super().pending_work + (self._stationary.pending_work if self._stationary else 0.0)

    @property
    def best_stationary(self) -> EvaluatedController | None:
        return self._stationary.best if self._stationary else None

    def run_step(self) -> None:
        if not self._has_started_stationary and self.work > _STATIONARY_START_WORK:
            self._has_started_stationary = True
            with contextlib.suppress(InputError):  # No policy may be feasible without the horizon.
                self._stationary = BeliefSearch(to_discounted_model(self.layout.model), self._seed)
        stationary = self._stationary
        if stationary and not stationary.is_done and stationary.work < _STATIONARY_FRACTION * self.work:
            stationary.run_step()
            self._evaluate_stationary(stationary.best.controller)
        else:
            self._schedule_induction()
            super().run_step()

    def run_final_step(self) -> None:
        if self._stationary and not self.is_converged:
            self._evaluate_stationary(self._stationary.extract_controller().controller)
        super().run_final_step()

    def get_result(self) -> tuple[float, GraphPolicy]:
        value, policy = self._stationary_result
        return (value, policy) if policy and value >= self.best.value else super().get_result()

    def _evaluate_stationary(self, controller: BlockController) -> None:
        if controller is not self._last_evaluated:
            self._last_evaluated = controller
            model = self.layout.model
            policy = export.to_minimal_policy(controller)
            value = evaluate_as_reward(model, policy, self._terminal_values)
            self._overhead_work += (30 + (model.horizon or 0)) * controller.size
            if value > self._stationary_result[0]:
                self._stationary_result = (value, policy)

    def _schedule_induction(self) -> None:
        """If it is due, queue a backup of all points from the last step to the first, as a trial's backward pass."""
        counts = self.upper.sawtooth.counts[0]
        if self.work > _INDUCTION_WORK_RATIO * self._last_induction_work and counts.trials > self._last_induction_trial:
            points = self.upper.sawtooth.points[: counts.points]
            points["visits"] += 1
            order = np.argsort(points["block"], kind="stable")
            self._trial = self._trial._replace(path=np.pad(order, (0, len(self._trial.gap_growth))))
            self._trial.cursor["point"] = NONE
            self._trial.cursor["depth"] = len(order)
            counts.trials += 1
            self._last_induction_work = self.work
            self._last_induction_trial = int(counts.trials)
