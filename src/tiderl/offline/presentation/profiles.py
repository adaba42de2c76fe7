"""Summaries of who gets which action, of the overlap with the log, and of the lift against an action's budget."""

from itertools import pairwise

import numpy as np
import polars as pl

from tiderl._base.arrays import Array
from tiderl.core.model.spaces import Spaces, format_bin_names
from tiderl.core.policy.rule_list import RulePolicy
from tiderl.offline.presentation.findings import SegmentActions
from tiderl.planning.rule_fitting import fit_rules, sample_points

_MAX_PROFILES = 5
_MAX_GROUPS = 6
_MAX_CONTEXTS = 20_000
_MAX_SUMMARY_CONTEXTS = 2_000
_SUMMARY_RULE_COUNT = 6
_RATIO_EDGES = (100, 20, 5, 2)


def _summarize_groups(
    conditions: list[str], indices: Array, probabilities: Array, weights: Array, actions: tuple[str, ...]
) -> list[SegmentActions]:
    """Average `probabilities[context, action]` by `indices[context]`, which select among `conditions`."""
    totals = np.column_stack([np.bincount(indices, weights * column, len(conditions)) for column in probabilities.T])
    return [
        SegmentActions(condition, traffic, dict(zip(actions, (row / traffic).tolist(), strict=True)))
        for condition, row, traffic in zip(conditions, totals, totals.sum(axis=1).tolist(), strict=True)
        if traffic > 0
    ]


def summarize_rules(policy: RulePolicy, frame: pl.DataFrame, weights: Array) -> list[SegmentActions]:
    """Return each rule with the share of `weights[context]` to which it applies."""
    traffic = np.bincount(policy.match_rules(frame), weights, len(policy.table)).tolist()
    return [
        SegmentActions(condition, share, probabilities)
        for (condition, probabilities), share in zip(policy.rules, traffic, strict=True)
    ]


def summarize_as_rules(
    frame: pl.DataFrame, probabilities: Array, weights: Array, spaces: Spaces
) -> list[SegmentActions]:
    """Fit a few rules to the policy `probabilities[context, action]`, and return its mean within each."""
    contexts, weights = sample_points(weights, _MAX_SUMMARY_CONTEXTS)
    frame, probabilities = frame[contexts], probabilities[contexts]
    policy = fit_rules(frame, probabilities, weights, _SUMMARY_RULE_COUNT, spaces)
    conditions = [condition for condition, _ in policy.rules]
    return _summarize_groups(
        conditions, policy.match_rules(frame), probabilities, weights / weights.sum(), spaces.actions
    )


def build_action_profiles(
    frame: pl.DataFrame, probabilities: Array, weights: Array, spaces: Spaces
) -> dict[str, list[SegmentActions]]:
    """Return the action shares by range or category, for the columns of `frame` across which they vary most."""
    contexts = np.flatnonzero(weights)
    contexts = contexts[:: 1 + len(contexts) // _MAX_CONTEXTS]
    probabilities, weights = probabilities[contexts], weights[contexts] / weights[contexts].sum()
    edges = dict(spaces.bins)
    profiles = {
        column.name: _summarize_groups(
            *_group_column(column.gather(contexts), weights, edges.get(column.name)),
            probabilities,
            weights,
            spaces.actions,
        )
        for column in frame
    }

    def compute_concentration(name: str) -> float:
        return sum(each.traffic * sum(value**2 for value in each.probabilities.values()) for each in profiles[name])

    names = sorted((name for name in profiles if len(profiles[name]) > 1), key=compute_concentration, reverse=True)
    return {name: profiles[name] for name in names[:_MAX_PROFILES]}


def _group_column(column: pl.Series, weights: Array, edges: tuple[float, ...] | None) -> tuple[list[str], Array]:
    """Return the names of at most `_MAX_GROUPS` ranges or categories, then of the rest, and each cell's group."""
    if edges is None and column.dtype.is_numeric() and column.n_unique() > _MAX_GROUPS:
        quantiles = column.fill_nan(None).quantile([0.2, 0.4, 0.6, 0.8], "lower")
        edges = tuple(sorted({float(f"{value:.3g}") for value in quantiles if value is not None}))
    if edges is not None:
        values = column.cast(pl.Float64).to_numpy()
        indices = np.where(np.isnan(values), len(edges) + 1, np.searchsorted(edges, values, "right"))
        return [*format_bin_names(edges), "empty"], indices
    if column.dtype in (pl.Date, pl.Datetime):
        column = column.dt.strftime("%Y-%m" if column.dt.year().n_unique() < 3 else "%Y")
    values, indices = np.unique(column.drop_nulls().to_numpy(), return_inverse=True)
    is_filled = column.is_not_null().to_numpy()
    largest = np.sort(np.argsort(-np.bincount(indices, weights[is_filled]), kind="stable")[:_MAX_GROUPS])
    group_by_value = np.full(len(values), len(largest))
    group_by_value[largest] = np.arange(len(largest))
    groups = np.full(len(column), len(largest) + 1)
    groups[is_filled] = group_by_value[indices]
    return [*(str(value).removesuffix(".0") for value in values[largest]), "other", "empty"], groups


def summarize_overlap(action_ratios: Array, weights: Array, support: float) -> dict[str, float]:
    """Return the share of the policy's decisions in each range of the importance ratio π / μ.

    Args:
        action_ratios: `[row]`: the policy's probability of the logged action, over its propensity.
        weights: `[row]`: the row's weight in the policy's value.
        support: The share of the policy's decisions that have any data.
    """
    names = [f"over {_RATIO_EDGES[0]}×", *(f"{low} to {high}×" for high, low in pairwise(_RATIO_EDGES)), "under 2×"]
    totals = np.bincount(np.digitize(action_ratios, _RATIO_EDGES), weights.clip(0), len(names))
    shares = support * totals / max(totals.sum(), 1e-300)
    return {"never logged": max(1 - support, 0)} | dict(zip(names, shares.tolist(), strict=True))
