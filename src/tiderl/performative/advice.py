"""Advise on a schedule: apply the theorems to a world, and search for the regularization at which it converges."""

import contextlib
import math
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
lazy from matplotlib.axes import Axes

from tiderl._base import plotting
from tiderl._base.errors import ConvergenceError, require_count, unwrap_interrupts
from tiderl._base.layout import format_columns
from tiderl._base.progress import Progress, ignore_progress
from tiderl._base.results import Result, to_json_value
from tiderl._jit.random_streams import create_generator
from tiderl.core.learner import RunConfig
from tiderl.performative import loop
from tiderl.performative.algorithms import SCHEDULES, build_algorithms
from tiderl.performative.best_response import require_visible
from tiderl.performative.optimum.solver import format_optimum_hint, probe_better_value
from tiderl.performative.regularization import compute_world_regularization
from tiderl.performative.round_buffer import RoundBuffer
from tiderl.performative.schedules import MDRR
from tiderl.performative.sensitivity import estimate_sensitivity
from tiderl.performative.stable import stable_point
from tiderl.performative.theory import Guarantee, Sensitivity, guarantee, regularization_gap
from tiderl.performative.world import World

_MIN_SEARCHED = 1e-4  # With no regularization given, this fraction of 100 times the default.
_SEARCH_DECADES = 8
_CONVERGED_STEP = 1e-7
_FAST_DECAY = 0.1
_PROBE_CALLS = 600  # Calls to `respond`, in search of a policy better than the stable one.


@dataclass(frozen=True, eq=False, repr=False)
class Advice(Result):
    """The guarantees for a world, and the regularization at which each schedule converges on it.

    Attributes:
        sensitivity: Lower bounds on its constants, so the theorems may require more.
        guarantees: Theorems 8 to 12 for those estimates, by a name such as "drr, sampled".
        smallest_regularization: For each method, the smallest at which it converged with the model known. None if it
            never did. The search covers eight decades, from `min_searched` up.
        delay: The rounds after which the world has made 90% of its response. None if it does not converge.
        gap: Theorem 7's bound on the value lost to `regularization`.
        recommendation: The schedule to use, and whether retraining is the right tool at all.
        regularization: The given one, or the default of `retrain`.
        regularization_cost: The value lost to it in the model of its stable point. None if none was found.
        min_searched: The smallest regularization that the search tries.
        stable_value: The value of its stable point. None if none was found.
        better_value: That of a much better policy, if a quick search found one. `optimum` searches in full.
    """

    sensitivity: Sensitivity
    guarantees: dict[str, Guarantee]
    smallest_regularization: dict[str, float | None]
    delay: int | None
    gap: float
    recommendation: str
    regularization: float
    regularization_cost: float | None
    min_searched: float
    stable_value: float | None
    better_value: float | None

    def __repr__(self) -> str:
        return f"Advice({self.recommendation!r})"

    def to_dict(self) -> dict[str, Any]:
        return to_json_value(asdict(self))

    def summary(self) -> str:
        found = self.sensitivity
        estimates = format_columns(
            ("sensitivity to the policy", found.to_policy),
            ("sensitivity to the last model", found.to_model),
            ("largest step", found.largest_step),
            ("overlap", found.overlap),
            ("rounds for 90% of a response", self.delay),
        )
        theorems = [
            (name, f"Theorem {item.theorem}", _format_conditions(item)) for name, item in self.guarantees.items()
        ]
        smallest = [
            (name, f"{minimum:.3g}" if minimum else "none") for name, minimum in self.smallest_regularization.items()
        ]
        cost = (
            "" if self.regularization_cost is None else f" At the stable point it costs {self.regularization_cost:.3g}."
        )
        lines = [
            "Lower estimates, from random probes:",
            estimates,
            "What the theorems require, for these estimates and rewards between 0 and 1:",
            format_columns(*theorems, has_header=False),
            f"The smallest regularization that converged, with the model known (from {self.min_searched:.2g} up):",
            format_columns(*smallest),
            f"By Theorem 7, regularization {self.regularization:.3g} costs at most {self.gap:.3g} in value.{cost}",
            self.recommendation,
        ]
        return "\n".join(lines)

    def plot(self, axes: Axes | None = None) -> Axes:
        """Plot the smallest regularization at which each schedule converged, and the one that its theorem requires."""
        axes = plotting.get_axes(axes)
        methods = list(self.smallest_regularization)
        observed = [minimum or math.nan for minimum in self.smallest_regularization.values()]
        theorems = [
            self.guarantees.get(f"{name}, known") or self.guarantees.get(f"{name}, sampled") for name in methods
        ]
        guaranteed = [(item and not item.failure and item.regularization) or math.nan for item in theorems]
        axes.plot(observed, methods, "o", color=plotting.COLORS[0], label="smallest that converged")
        axes.plot(guaranteed, methods, "s", color=plotting.COLORS[1], label="what the theorem asks for")
        axes.axvline(self.regularization, color=plotting.COLORS[3], linestyle="--", label="asked about")
        axes.set(xscale="log", xlabel="regularization", ylim=(len(methods) - 0.5, -1.5))
        axes.legend(frameon=False, loc="upper right")
        return plotting.finalize_axes(axes)


def _format_conditions(theorem: Guarantee) -> str:
    if theorem.failure:
        return f"does not apply: {theorem.failure}"
    samples = f", {theorem.samples:.2g} samples" if theorem.samples else ""
    schedule = f"delay {theorem.delay}, {theorem.retrainings} retrainings"
    return f"regularization {theorem.regularization:.2g}, {schedule}{samples}"


@unwrap_interrupts()
def advise(
    world: World,
    *,
    regularization: float | None = None,
    delay: int = MDRR.delay,
    growth: float = MDRR.growth,
    radius: float = 0.1,
    risk: float = 0.05,
    rounds: int = 300,
    seed: int = 0,
    progress: Progress = ignore_progress,
) -> Advice:
    """Advise on a schedule for a world whose state is visible.

    Args:
        world: The world.
        regularization: The value to assess. By default that of `retrain`, which is proportional to the rewards.
        delay: The delay with which to search DRR and MDRR.
        growth: MDRR's growth.
        radius: The distance from the stable point that the theorems should promise.
        risk: The probability of failure that they may leave.
        rounds: The length of each run of the search.
        seed: For the probes of the world.
        progress: Called with the share of the work that is done.
    """
    model = world.model
    MDRR(delay, growth)  # Validates both.
    require_visible(model, "the theory")
    min_searched = _MIN_SEARCHED
    if regularization is None:
        regularization = compute_world_regularization(world)
        min_searched *= 100 * regularization
    progress(0)
    estimate = estimate_sensitivity(world, regularization, seed=seed)
    sizes = (len(model.states), len(model.actions), model.discount)
    guarantees = {
        f"{method}, {'sampled' if sampled else 'known'}": guarantee(
            method, estimate, *sizes, sampled=sampled, radius=radius, risk=risk, growth=growth
        )
        for method, sampled in (("rr", False), ("rr", True), ("drr", False), ("drr", True), ("mdrr", True))
    }
    smallest = {}
    for method in SCHEDULES:
        method_delay = delay if method in ("drr", "mdrr") else 1
        smallest[method] = find_min_regularization(
            world,
            method,
            delay=method_delay,
            growth=growth if method == "mdrr" else None,
            rounds=rounds,
            minimum=min_searched,
        )
        progress(len(smallest) / len(SCHEDULES))
    gap = regularization_gap(regularization, model.discount)
    recommendation = _format_recommendation(smallest, regularization)
    stable = None
    better = None
    with contextlib.suppress(ConvergenceError):
        stable = stable_point(world, regularization)
        better = probe_better_value(world, stable.policy, _PROBE_CALLS)
        if better is not None:
            recommendation += f" {format_optimum_hint(model, stable.value, better)}"
    return Advice(
        sensitivity=estimate,
        guarantees=guarantees,
        smallest_regularization=smallest,
        delay=_compute_response_delay(estimate),
        gap=gap,
        recommendation=recommendation,
        regularization=regularization,
        regularization_cost=None if stable is None else stable.suboptimality,
        min_searched=min_searched,
        stable_value=None if stable is None else stable.value,
        better_value=better,
    )


def _compute_response_delay(sensitivity: Sensitivity) -> int | None:
    """Return the rounds for 90% of a response, from a spectral radius, which does not depend on the reward's unit."""
    matrix = [
        [sensitivity.transitions_to_transitions, sensitivity.transitions_to_rewards],
        [sensitivity.rewards_to_transitions, sensitivity.rewards_to_rewards],
    ]
    rate = float(np.abs(np.linalg.eigvals(matrix)).max())
    return max(1, math.ceil(math.log(0.1) / math.log(max(rate, 1e-9)))) if rate < 1 else None


def find_min_regularization(
    world: World,
    method: str = "rr",
    *,
    delay: int | None = None,
    growth: float | None = None,
    rounds: int = 300,
    minimum: float = _MIN_SEARCHED,
) -> float | None:
    """Return the smallest regularization, to 2%, at which a schedule converges with the model known.

    The search descends by decades from 10⁸ times `minimum` to the first failure, and bisects. None if the start fails.
    """
    require_visible(world.model, "the search")
    require_count("rounds", rounds, 40)
    settings = {"delay": delay, "growth": growth}

    def measure_steps(regularization: float, fraction: float) -> tuple[float, float]:
        """Return the largest relative step in each of the last two quarters of a run."""
        random = create_generator(0)
        schedule, solver, resolved = build_algorithms(method, "newton", settings | {"regularization": regularization})
        trainer = solver.create_trainer(RunConfig(world.model, schedule, random))
        length = round(fraction * max(rounds, 40 * resolved.get("delay", 1)))
        result = loop.run_retraining(world, trainer, RoundBuffer(schedule, random), length, find_limit=False)
        _, _, third, last = np.array_split(result.curves["step_size"] / np.linalg.norm(result.occupancy), 4)
        return third.max(), last.max()

    def is_convergent(regularization: float) -> bool:
        third, last = measure_steps(regularization, 0.25)
        if last <= _CONVERGED_STEP or last < _FAST_DECAY * third:  # Most runs are decided early.
            return True
        third, last = measure_steps(regularization, 1)
        return bool(last <= _CONVERGED_STEP or last < 0.8 * third)

    convergent = minimum * 10**_SEARCH_DECADES
    if not is_convergent(convergent):
        return None
    while is_convergent(divergent := convergent / 10):
        convergent = divergent
        if convergent < 2 * minimum:
            return minimum
    while convergent > 1.02 * divergent:
        middle = math.sqrt(convergent * divergent)
        convergent, divergent = (middle, divergent) if is_convergent(middle) else (convergent, middle)
    return convergent


def _format_recommendation(smallest: dict[str, float | None], regularization: float) -> str:
    convergent_methods = [
        method for method, minimum in smallest.items() if minimum is not None and minimum <= regularization
    ]
    if convergent_methods:
        choice = "With samples, use pooled." if "pooled" in convergent_methods else f"Use {convergent_methods[0]}."
        methods = ", ".join(convergent_methods)
        return f"At regularization {regularization:.3g} these converge with the model known: {methods}. {choice}"
    found = {method: minimum for method, minimum in smallest.items() if minimum is not None}
    if not found:
        return "No schedule converged at any regularization. Check that the world converges under a fixed policy."
    method = min(found, key=found.__getitem__)
    return (
        f"Nothing converges at regularization {regularization:.3g}. Use {method} at {1.5 * found[method]:.2g} or more."
    )
