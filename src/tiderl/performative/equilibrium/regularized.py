"""Solve `d = best_response(limit_model(policy of d))` by Anderson acceleration, with more damping after each stall."""

import numpy as np

from tiderl._base.arrays import Array
from tiderl._base.errors import ConvergenceError
from tiderl.core.exact.mdp import compute_policy_occupancy
from tiderl.core.policy.memory import Memory
from tiderl.core.policy.policy import TablePolicy
from tiderl.performative.anderson import extrapolate_iterates
from tiderl.performative.best_response import BestResponse, best_response
from tiderl.performative.equilibrium.advantages import AdvantageMap
from tiderl.performative.equilibrium.policy_search import find_stable_policy
from tiderl.performative.quadratic.problem import extract_policy
from tiderl.performative.world import World

_TOLERANCE = 1e-10
_MAX_RESIDUAL = 1e-5  # Accepted after a stall. The rounding error of a best response grows as λ falls.
_DAMPINGS = (0.3, 0.1, 0.02, 0.004, 0.0005)
_ANDERSON_DEPTH = 12
_MAX_STALLED_STEPS = 30
_MAX_UNDAMPED_STALLED_STEPS = 6


class FixedPointSearch:
    """The state of one search: the last limit `model` and best `response`, which are the next warm starts."""

    def __init__(self, world: World, regularization: float, exploration: float) -> None:
        self.world = world
        self.regularization = regularization
        self.exploration = exploration
        self.model = world.model
        self.memory = Memory.latest(world.model)
        self.response: BestResponse | None = None
        self.residual = np.inf
        self.iterations = 0

    def find_occupancy(self, guess: Array) -> Array:
        """Return a fixed point `[s, a]`, starting from the best response to `guess`."""
        point = self._run_anderson(self._apply_map(guess), 1.0, _MAX_UNDAMPED_STALLED_STEPS)
        if not self._is_converged(point, _TOLERANCE):
            # The map is steep where λ is small. The search over policies does not depend on λ in that way.
            advantage_map = AdvantageMap(self.world, self.regularization, self.exploration)
            policy, _ = find_stable_policy(advantage_map, point)
            self.model = advantage_map.model
            self.iterations += advantage_map.calls
            point = compute_policy_occupancy(self.model.mdp, policy, self.model.initial)
            for damping in _DAMPINGS:
                point = self._run_anderson(point, damping, _MAX_STALLED_STEPS)
                if self._is_converged(point, _MAX_RESIDUAL):
                    break
        if self._is_converged(point, _MAX_RESIDUAL):
            return self._apply_map(point)
        raise ConvergenceError(
            f"no stable point was found: a best response still moves the best occupancy by {self.residual:.2g}. "
            "Use a larger regularization, which makes the best response smoother."
        )

    def to_policy(self, occupancy: Array) -> TablePolicy:
        mdp = self.model.mdp if self.response is None else self.response.problem.model  # Huge penalties are −∞ there.
        return TablePolicy(extract_policy(occupancy, mdp.reward, self.exploration), self.memory)

    def _is_converged(self, point: Array, tolerance: float) -> bool:
        return bool(self.residual <= tolerance * np.linalg.norm(point))

    def _apply_map(self, occupancy: Array) -> Array:
        tolerance = np.clip(1e-5 * self.residual, 1e-14, 1e-6)  # The model need not be more accurate than the point.
        self.model = self.world.limit_model(self.to_policy(occupancy), self.model, tolerance)
        self.response = best_response(self.model, self.regularization, warm_start=self.response)
        self.iterations += 1
        return self.response.occupancy

    def _run_anderson(self, point: Array, damping: float, max_stalled: int) -> Array:
        """Iterate until the residual stalls. Return the best point, whose residual is then in `self.residual`."""
        images: list[Array] = []
        residuals: list[Array] = []
        best = point
        best_norm = np.inf
        reference_norm = np.inf
        stalled = 0
        previous_norm = np.inf
        while stalled < max_stalled and best_norm > _TOLERANCE * np.linalg.norm(best):
            residual = (self._apply_map(point) - point).ravel()
            norm = float(np.linalg.norm(residual))
            if norm < best_norm:
                best = point
                best_norm = norm
                self.residual = norm
            reference_norm, stalled = (norm, 0) if norm < 0.9 * reference_norm else (reference_norm, stalled + 1)
            if norm > 2 * previous_norm:  # A kink of the map invalidates the history.
                images = []
                residuals = []
            images = [*images[-_ANDERSON_DEPTH:], point.ravel() + damping * residual]
            residuals = [*residuals[-_ANDERSON_DEPTH:], residual]
            previous_norm = norm
            point = np.maximum(extrapolate_iterates(images, residuals, rcond=1e-9).reshape(point.shape), 0)
        return best
