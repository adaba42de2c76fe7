"""Classify the convergence of a run from the second half of its iterates."""

from dataclasses import dataclass
from typing import Literal, Protocol, runtime_checkable

import numpy as np

from tiderl._base.arrays import Array
from tiderl.performative.diagnosis.iterate_history import IterateHistory

Status = Literal["converged", "noise floor", "drifting", "oscillating"]


@dataclass(frozen=True)
class ConvergenceStatus:
    """How a run ended.

    Attributes:
        status: "converged", "noise floor", "drifting" or "oscillating".
        advice: An explanation, and what to try next.
    """

    status: Status
    advice: str

    def __str__(self) -> str:
        headline = {"noise floor": "at its noise floor", "drifting": "still drifting"}.get(self.status, self.status)
        return f"{headline}; {self.advice}"


@runtime_checkable
class SelfDiagnosing(Protocol):
    """A trainer that does not aim at a stable point, and so reports its own status."""

    def diagnose_convergence(self) -> ConvergenceStatus: ...


def diagnose_convergence(
    history: IterateHistory, distances: Array | None, is_sampled: bool, is_pooled: bool
) -> ConvergenceStatus:
    """Classify `history`. `distances` are those of the iterates to the stable point, if one is known."""
    half = history.count // 2
    count = min(history.count - half, 120)
    recent = history.read_range(history.count - count, count)
    scale = max(float(np.linalg.norm(recent[-1])), 1e-300)
    if count < 4:
        return ConvergenceStatus("drifting", "there were too few retrainings to tell more. Run more rounds.")
    distance = None if distances is None else float(distances[-1])
    if np.linalg.norm(recent[-3:] - recent[-1], axis=1).max() <= 1e-7 * scale:
        if distance is None or distance <= 1e-4 * scale:
            return ConvergenceStatus("converged", "retraining no longer changes the policy.")
        if is_sampled:
            return ConvergenceStatus(
                "converged", f"but it is stuck {distance:.2g} from the stable point. Explore more."
            )
    spaced = history.read_iterates(np.linspace(half, history.count - 1, count).astype(int))
    spread, trend = _measure_spread(spaced)
    if distances is None and spread < 1e-3 * scale:  # Local search and softmax policies never converge exactly.
        if not is_sampled:
            return ConvergenceStatus("converged", "retraining moves the occupancy by less than 0.1%.")
        return ConvergenceStatus("noise floor", "only changes of less than 0.1% are left.")
    is_shrinking = (
        _measure_spread(spaced[count // 2 :])[0]
        < (0.5 if is_sampled else 0.9) * _measure_spread(spaced[: count // 2])[0]
    )
    if not is_shrinking and (trend < 0.85) and (not is_sampled or _is_oscillating(recent)):
        alternative = "" if is_pooled else ', or use method "pooled", which averages over the swings'
        return ConvergenceStatus(
            "oscillating", f"each policy undoes what the last one caused. Raise the regularization{alternative}."
        )
    is_approaching = distances is not None and distances[-1] < distances[half] - spread and distances[-1] > 2 * spread
    if not is_sampled or trend >= 0.85 or is_shrinking or is_approaching:
        return ConvergenceStatus("drifting", "the policy is still changing. Run more rounds.")
    if distance is not None and distance > 4 * spread and distance > 0.02 * scale:
        remedy = 'Use method "pooled" with solver "newton", and some exploration.' if not is_pooled else "Sample more."
        return ConvergenceStatus("noise floor", f"but around a point {distance:.2g} from the stable one. {remedy}")
    remedy = "More rounds or more samples will lower it." if is_pooled else 'Sample more, or use method "pooled".'
    return ConvergenceStatus(
        "noise floor", f"only sampling noise of about {spread:.2g} still moves the occupancy. {remedy}"
    )


def _measure_spread(iterates: Array) -> tuple[float, float]:
    """Return the root mean square distance from the mean, and the R² of a linear trend."""
    centered = iterates - iterates.mean(axis=0)
    time = np.linspace(-1, 1, len(iterates))
    total = max(float(np.vdot(centered, centered)), 1e-300)
    return (total / len(iterates)) ** 0.5, float(np.square(time @ centered).sum() / (time @ time) / total)


def _is_oscillating(iterates: Array) -> bool:
    """Return whether the autocorrelation is negative at one lag and positive at a longer one, or swings are large."""
    centered = iterates - iterates.mean(axis=0)
    products = centered @ centered.T
    lags = range(1, max(3, len(iterates) // 3))
    autocorrelation = np.array([products.diagonal(lag).mean() for lag in lags]) / max(
        products.diagonal().mean(), 1e-300
    )
    negative_lags = np.flatnonzero(autocorrelation < -0.3)
    if not len(negative_lags):
        return False
    is_alternating = autocorrelation[0] < -0.4 and np.linalg.norm(centered) > 0.25 * np.linalg.norm(iterates)
    return bool(is_alternating or autocorrelation[negative_lags[0] :].max() > 0.3 + 1.5 / len(iterates) ** 0.5)
