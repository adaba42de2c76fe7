"""The advice: deploy, trial or keep."""

import math
from typing import Literal

from tiderl.offline.forecast import PolicyForecast
from tiderl.offline.hyperparameters import Hyperparameters

type Advice = Literal["deploy", "trial", "keep"]


def choose_advice(
    forecast: PolicyForecast, *, has_change: bool, is_within_risk: bool, look_count: int, settings: Hyperparameters
) -> Advice:
    """Apply the decision rule.

    "deploy" needs the immediate lift to cross the boundary sqrt(a² + log t) of Robbins and Siegmund (1970), which
    allows for a look after each of t deployments, and the lasting lift's 95% interval to lie above 0.

    Args:
        forecast: The figures of the policy.
        has_change: Whether it differs from the baseline. It does only if it is promising, or explores.
        is_within_risk: Whether its expected loss is within `risk`.
        look_count: The number of deployments so far.
        settings: Holds the boundary a.
    """
    if not has_change:
        return "keep"
    boundary = math.sqrt(settings.look_boundary**2 + math.log(max(look_count, 1)))
    immediate = forecast.immediate_lift
    if immediate.mean > boundary * immediate.standard_error and forecast.lift.interval[0] > 0:
        return "deploy"
    return "trial" if is_within_risk else "keep"


def compute_start_share(forecast: PolicyForecast, budget: float, settings: Hyperparameters) -> float:
    """Return the share of the traffic to start with, where one deployment cannot show a response.

    On that share, a response that turned the lift into a loss of the same size would cost no more than `budget`.
    The lower bound lets the next log show the response.
    """
    low, high = settings.start_share_bounds
    return min(max(budget / max(forecast.lift.interval[1], 1e-200), low), high)
