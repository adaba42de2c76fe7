"""Limits on a policy: forbidden actions, caps on each action's share of the decisions, and the number of rules."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
lazy from scipy import optimize, special

from tiderl._base.arrays import Array
from tiderl._base.errors import InputError, format_names, quote_name, require_count, require_number
from tiderl.core.model.spaces import Names, Spaces, format_name
from tiderl.core.policy.distributions import compute_log_weights
from tiderl.core.policy.forbidden import ALWAYS, list_condition_columns
from tiderl.planning.rule_fitting import MAX_RULES
lazy from tiderl.core.policy.conditions import parse_condition

LIMIT_SETTINGS = ("max_share", "forbidden", "max_rules")
_MAX_SWEEPS = 100
_SHARE_TOLERANCE = 1e-7
_CURVE_POINT_COUNT = 41


@dataclass(frozen=True)
class ActionLimits:
    """The validated settings `max_share`, `forbidden` and `max_rules`. The mappings are keyed by action name.

    Examples:
        >>> limits = ActionLimits.from_settings({"call": 0.05}, {"call": "age < 30", "email": True}, None)
        >>> limits.columns, limits.get_caps(("wait", "call", "email")).tolist()
        (('age',), [1.0, 0.05, 1.0])
    """

    max_share: Mapping[str, float]
    forbidden: Mapping[str, str]
    max_rules: int | None

    @staticmethod
    def from_settings(max_share: Any = None, forbidden: Any = None, max_rules: Any = None) -> ActionLimits:
        """Validate the settings. A `max_share` of 0 forbids its action."""
        caps = _convert_keys("max_share", max_share, '{"call": 0.05}')
        for action, cap in caps.items():
            require_number(f"max_share[{quote_name(action)}]", cap, 0, 1)
        conditions = {}
        for action, condition in _convert_keys("forbidden", forbidden, '{"call": "age < 30", "email": True}').items():
            if isinstance(condition, str) and condition.strip().upper() != ALWAYS:
                conditions[action] = parse_condition(condition).text
            elif not isinstance(condition, bool | np.bool_ | str):
                raise InputError(
                    f"forbidden[{quote_name(action)}] must be True or an SQL condition, got {condition!r}."
                )
            elif condition:
                conditions[action] = ALWAYS
        conditions |= {action: ALWAYS for action, cap in caps.items() if cap == 0}
        if max_rules is not None:
            require_count("max_rules", max_rules, 1, MAX_RULES)
        return ActionLimits(
            {action: float(cap) for action, cap in caps.items()}, conditions, max_rules and int(max_rules)
        )

    def to_settings(self) -> dict[str, Any]:
        """Return the settings as JSON data, with None for each that is not set."""
        forbidden = {
            action: condition == ALWAYS or condition
            for action, condition in self.forbidden.items()
            if self.max_share.get(action) != 0
        }
        return {"max_share": dict(self.max_share) or None, "forbidden": forbidden or None, "max_rules": self.max_rules}

    @property
    def columns(self) -> Names:
        """The columns that the conditions name."""
        return list_condition_columns(self.forbidden)

    def get_caps(self, actions: Names) -> Array:
        """Return each action's cap, which is 1 if it has none."""
        caps = _match_actions("max_share", self.max_share, actions)
        return np.array([caps.get(action, 1.0) for action in actions])

    def get_forbidden(self, actions: Names) -> dict[str, str]:
        """Return the conditions, keyed by the log's spelling of each action."""
        return _match_actions("forbidden", self.forbidden, actions)


def _convert_keys(setting: str, mapping: Any, example: str) -> dict[str, Any]:
    if not isinstance(mapping, Mapping | None):
        raise InputError(f"{setting} must be a mapping from actions, such as {example}, got {mapping!r}.")
    return {format_name(action): value for action, value in (mapping or {}).items()}


def _match_actions[T](setting: str, mapping: Mapping[str, T], actions: Names) -> dict[str, T]:
    spaces = Spaces(actions, (), observes_first=True)
    try:
        return {actions[spaces.find_action(action)]: value for action, value in mapping.items()}
    except InputError as error:
        raise InputError(f"{setting}: {error}") from None


def solve_prices(scores: Array, temperature: float, populations: Array, caps: Array) -> Array:
    """Return the least prices `[action]` at which `softmax((scores − prices) / temperature)` meets the caps.

    The prices are the Lagrange multipliers of maximizing the expected score plus `temperature` times the entropy.
    Sinkhorn's iteration finds them, at decreasing temperatures (Schmitzer, 2019).

    Args:
        scores: `[point, action]`, with −∞ where an action is closed. A point is a state or a row.
        temperature: In the unit of `scores`.
        populations: `[population, point]`, distributions under each of which every cap must hold.
        caps: `[action]`, the largest share of the decisions.
    """
    scores = np.ascontiguousarray((scores - scores.max(axis=1, keepdims=True)).T)
    score_range = -scores[np.isfinite(scores)].min()
    prices = np.zeros(len(caps))
    for exponent in range(int(np.log10(max(score_range / temperature, 1))), -1, -1):
        scale = temperature * 10.0**exponent
        tolerance = _SHARE_TOLERANCE if exponent == 0 else 1e-3
        prices = scale * _run_sinkhorn(scores / scale, populations, caps, prices / scale, tolerance)
    return prices


def solve_tilt(probabilities: Array, action_mask: Array, default: Array, populations: Array, caps: Array) -> Array:
    """Return the `log_factors` of `reweight_actions` that meet the caps with the least KL divergence."""
    logits = compute_log_weights(probabilities, action_mask, default)
    return -_run_sinkhorn(np.ascontiguousarray(logits.T), populations, caps, np.zeros(len(caps)), 2 * _SHARE_TOLERANCE)


def _run_sinkhorn(logits: Array, populations: Array, caps: Array, prices: Array, tolerance: float) -> Array:
    """Solve for one price at a time, starting from `prices`. `logits` is `[action, point]`."""
    max_price = 40 - logits[np.isfinite(logits)].min()  # beyond it, only points without an alternative take an action

    def compute_excesses(prices: Array) -> Array:
        return (special.softmax(logits - prices[:, None], axis=0) @ populations.T).max(axis=1) - caps

    for _ in range(_MAX_SWEEPS):
        excesses = compute_excesses(prices)
        if not ((excesses > tolerance) & (prices < max_price) | (excesses < -tolerance) & (prices > 0)).any():
            break
        previous, prices = prices, prices.copy()
        for action in np.flatnonzero(caps < 1):
            others = np.logaddexp.reduce(np.delete(logits - prices[:, None], action, axis=0), initial=-np.inf)
            prices[action] = _solve_price(logits[action] - others, populations, caps[action], max_price)
        # Actions that compete for the same points outbid each other in tiny steps, so extrapolate the sweep.
        step = prices - previous
        while step.any() and (prices + step).min() >= 0 and (prices + step).max() <= max_price:
            if step @ compute_excesses(prices + step) <= 0:
                break
            prices, step = prices + step, 2 * step
    return prices


def _solve_price(log_odds: Array, populations: Array, cap: float, max_price: float) -> float:
    def compute_excess(price: float) -> float:
        return float((populations @ special.expit(log_odds - price)).max() - cap - _SHARE_TOLERANCE / 2)

    if compute_excess(0) <= 0:
        return 0.0
    return max_price if compute_excess(max_price) >= 0 else optimize.brentq(compute_excess, 0, max_price, xtol=1e-7)


def require_feasible_caps(action_mask: Array, populations: Array, caps: Array, actions: Names) -> None:
    """Raise an `InputError` that names the caps which cannot all be met, by the duals of a linear program."""
    is_constrained = ~action_mask[:, caps >= 1].any(axis=1)
    if not is_constrained.any():
        return
    masks, mask_indices = np.unique(action_mask[is_constrained], axis=0, return_inverse=True)
    pair_masks, pair_actions = np.nonzero(masks)
    constraints = np.vstack(
        [pair_actions == np.arange(len(caps))[:, None], pair_masks == np.arange(len(masks))[:, None]]
    )
    for weights in populations:
        demands = np.bincount(mask_indices, weights[is_constrained])
        result = optimize.linprog(-np.ones(len(pair_masks)), constraints, np.concatenate([caps, demands]))
        if -result.fun < demands.sum() - 1e-7:
            is_binding = result.ineqlin.marginals[: len(caps)] < -0.5
            demand = demands[~masks[:, ~is_binding].any(axis=1)].sum()
            names = [action for action, binds in zip(actions, is_binding, strict=True) if binds]
            raise InputError(
                f"max_share cannot be met for {format_names(names)}: {caps[is_binding].sum():.1%} of the decisions are "
                f"allowed in total, but {demand:.1%} have no other action open. Raise a cap, or forbid less."
            )


def trace_budget_curve(scores: Array, weights: Array, prices: Array, action: int, share: float) -> Array:
    """Return rows (share, gain per decision) of giving `action` to the share of the points that gain most from it.

    The gain is against never taking `action`, with the other actions at their `prices`. `scores` is as in
    `solve_prices`, and `weights` is one population. The curve extends well past `share` and past its own peak.
    """
    gains = scores[:, action] - np.delete(scores - prices, action, axis=1).max(axis=1, initial=-np.inf)
    is_optional = np.isfinite(gains)
    order = np.flatnonzero(is_optional)[np.argsort(-gains[is_optional])]
    shares = weights[gains == np.inf].sum() + np.append(0, np.cumsum(weights[order]))
    totals = np.append(0, np.cumsum(weights[order] * gains[order]))
    grid = np.linspace(shares[0], min(shares[-1], 2 * max(share, shares[totals.argmax()], 0.01)), _CURVE_POINT_COUNT)
    return np.column_stack([grid, np.interp(grid, shares, totals)])
