"""Fit a short decision list to action values: maximize `Σ_i weights[i] · Q[i, action of the first rule that holds]`.

Rules are added greedily (Zhang, Laber, Tsiatis and Davidian, 2015). Each is a box, started from the best pair of
coarse conditions, so that pure interactions are found, and improved by coordinate ascent. All rules are refitted after
each addition.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
lazy import polars as pl

from tiderl._base.arrays import Array
from tiderl._base.errors import require_count
from tiderl.core.model.spaces import Spaces
from tiderl.core.policy.rule_list import RulePolicy
lazy from tiderl.planning.rule_columns import BinnedColumn, bin_column

MAX_RULES = 100
_MAX_COLUMNS_PER_RULE = 4
_MAX_POINTS = 20_000
_MAX_PAIR_SEARCH_POINTS = 4_000
_MAX_PAIR_SEARCH_CONDITIONS = 128
_CONDITION_COST = 0.002  # as a fraction of the best policy's gain over the best constant action
_LOSS_WEIGHTS = (1.0, 0.1)  # the second finds boxes that only gain with a third condition

type Box = dict[int, Array]  # for each column in the rule, which of its bins pass


class _Rule(NamedTuple):
    box: Box
    action: int
    covers: Array  # [point]


def fit_rules(frame: pl.DataFrame, action_values: Array, weights: Array, max_rules: int, spaces: Spaces) -> RulePolicy:
    """Return a deterministic policy of at most `max_rules` rules, the final "otherwise" included.

    Args:
        frame: The columns that the conditions may use, with a row for each point.
        action_values: `[point, action]`. An action whose value is −∞ is avoided wherever a rule can avoid it.
        weights: `[point]`, such as the discounted state occupancy.
        max_rules: The largest number of rules.
        spaces: The policy's actions, and the bins of any binned column.
    """
    conditions, actions = fit_conditions(frame, action_values, weights, max_rules, spaces)
    return RulePolicy(replace(spaces, observations=()), conditions, np.eye(len(spaces.actions))[actions])


def fit_conditions(
    frame: pl.DataFrame, action_values: Array, weights: Array, max_rules: int, spaces: Spaces
) -> tuple[tuple[str, ...], list[int]]:
    """Return the conditions of `fit_rules`, and each rule's column of `action_values`."""
    require_count("max_rules", max_rules, 1, MAX_RULES)
    points, weights = sample_points(weights, _MAX_POINTS)
    scores, attainable_gain = _compute_scores(action_values[points], weights)
    binned_names = dict(spaces.bins)
    columns = [bin_column(column.gather(points), weights, column.name in binned_names) for column in frame]
    search = _BoxSearch(columns, len(points), _CONDITION_COST * attainable_gain)
    rules = [search.build_rule({}, int(scores.sum(axis=0).argmax()))]
    for _ in range(2 * max_rules if columns else 0):  # refitting may drop rules
        if len(rules) == max_rules or not _insert_rule(rules, scores, search):
            break
        _refit_rules(rules, scores, search)
    conditions = tuple(
        " AND ".join(columns[index].format_condition(bins) for index, bins in sorted(rule.box.items()))
        for rule in rules[:-1]
    )
    return conditions, [rule.action for rule in rules]


def sample_points(weights: Array, max_count: int) -> tuple[Array, Array]:
    """Return all points, or a sample of `max_count` in proportion to `weights`, with their new weights."""
    weights = np.maximum(weights, 0)
    if len(weights) <= max_count:
        return np.arange(len(weights)), weights
    counts = np.random.default_rng(0).multinomial(max_count, weights / weights.sum())
    return np.flatnonzero(counts), counts[counts > 0].astype(float)


def _compute_scores(action_values: Array, weights: Array) -> tuple[Array, float]:
    """Return the weighted advantages `[point, action]`, and the loss of the best constant action."""
    is_open = np.isfinite(action_values)
    values = np.ma.masked_array(action_values, ~is_open)
    advantages = values - values.max(axis=1, keepdims=True)
    scores = weights[:, None] * np.where(is_open, advantages.filled(0), advantages.min(axis=1, keepdims=True).filled(0))
    total_range = -scores.min(axis=1).sum() or 1.0
    attainable_gain = max(-scores.sum(axis=0).max(), 1e-6 * total_range)
    return np.where(is_open, scores, -total_range), attainable_gain


def _compute_gains(rules: list[_Rule], index: int, scores: Array) -> Array:
    """Return `[point, action]`: the gain if a rule that is inserted before `rules[index]` covers the point."""
    actions = np.empty(len(scores), int)
    for rule in reversed(rules[index:]):
        actions[rule.covers] = rule.action
    gains = scores - np.take_along_axis(scores, actions[:, None], axis=1)
    for rule in rules[:index]:
        gains[rule.covers] = 0
    return gains


def _insert_rule(rules: list[_Rule], scores: Array, search: _BoxSearch) -> bool:
    """Insert the best new rule first or before the default. Return whether any rule gains more than it costs."""
    for loss_weight in _LOSS_WEIGHTS:
        candidates = list(_propose_rules(rules, scores, search, loss_weight))
        gain, index, box, action = max(candidates, key=lambda candidate: candidate[0], default=(0, 0, {}, 0))
        if box and gain > search.condition_cost:
            rules.insert(index, search.build_rule(box, action))
            return True
    return False


def _propose_rules(
    rules: list[_Rule], scores: Array, search: _BoxSearch, loss_weight: float
) -> Iterator[tuple[float, int, Box, int]]:
    for index in sorted({0, len(rules) - 1}, reverse=True):
        gains = _compute_gains(rules, index, scores)
        upper_bounds = gains.clip(0).sum(axis=0)
        for action in np.argsort(-upper_bounds)[:8].tolist():
            if upper_bounds[action] > 2 * search.condition_cost:
                start = search.find_best_pair(np.maximum(gains[:, action], loss_weight * gains[:, action]))
                box, gain = search.improve_box(start, gains[:, action])
                yield gain, index, box, action


def _refit_rules(rules: list[_Rule], scores: Array, search: _BoxSearch) -> None:
    """Improve each rule given the others, and drop those that no longer gain."""
    for index in reversed(range(len(rules) - 1)):
        rule = rules.pop(index)
        gains = _compute_gains(rules, index, scores)
        action = int(gains[rule.covers].sum(axis=0).argmax())
        box, gain = search.improve_box(rule.box, gains[:, action])
        if gain > 0:
            rules.insert(index, search.build_rule(box, action))
        if gain > 0 and not box:  # it covers every point, so it becomes the default
            del rules[index + 1 :]
    default_gains = _compute_gains(rules, len(rules) - 1, scores).sum(axis=0)
    if default_gains.max() > 0:
        rules[-1] = rules[-1]._replace(action=int(default_gains.argmax()))


class _BoxSearch:
    """Finds the box of points with the largest total gain, less `condition_cost` for each condition."""

    def __init__(self, columns: list[BinnedColumn], point_count: int, condition_cost: float) -> None:
        self.columns = columns
        self.point_count = point_count
        self.condition_cost = condition_cost
        per_column = max(1, _MAX_PAIR_SEARCH_CONDITIONS // max(len(columns), 1))
        self.splits = [
            (index, bins) for index, column in enumerate(columns) for bins in column.list_coarse_splits(per_column)
        ]
        self.pair_points = sample_points(np.ones(point_count), _MAX_PAIR_SEARCH_POINTS)[0]
        indicators = [bins[columns[index].codes[self.pair_points]] for index, bins in self.splits]
        self.indicators = np.array(indicators, np.float32)

    def build_rule(self, box: Box, action: int) -> _Rule:
        return _Rule(box, action, self._count_failures(box) == 0)

    def find_best_pair(self, gains: Array) -> Box:
        """Search all pairs of coarse splits and of their complements, by one matrix product."""
        if not self.splits:
            return {}
        gains = (gains[self.pair_points] / np.abs(gains).max()).astype(np.float32)
        both = (self.indicators * gains) @ self.indicators.T
        single = both.diagonal()
        first_only = single[:, None] - both
        totals = np.array([[both, first_only], [first_only.T, gains.sum() - single - first_only]])
        *is_complement, first, second = np.unravel_index(totals.argmax(), totals.shape)
        box: Box = {}
        for split, negate in zip((first, second), is_complement, strict=True):
            index, bins = self.splits[split]
            box[index] = box.get(index, True) & (bins != negate)
        return box

    def improve_box(self, box: Box, gains: Array) -> tuple[Box, float]:
        """Replace, add or remove one column's condition at a time. Return the box and its net gain."""
        box = dict(box)
        for index in list(box):  # makes every starting condition one that `format_condition` can express
            self._set_condition(box, index, self._optimize_column(box, index, self._count_failures(box), gains)[0])
        while True:
            failures = self._count_failures(box)
            costs = {index: self.condition_cost * self.columns[index].count_terms(bins) for index, bins in box.items()}
            covered_gain = gains[failures == 0].sum()
            indices = list(box) if len(box) == _MAX_COLUMNS_PER_RULE else range(len(self.columns))
            options = {index: self._optimize_column(box, index, failures, gains) for index in indices}
            best = max(options, key=lambda index: options[index][1] + costs.get(index, 0))
            if options[best][1] + costs.get(best, 0) <= covered_gain + 0.1 * self.condition_cost:
                return box, float(covered_gain - sum(costs.values()))
            self._set_condition(box, best, options[best][0])

    def _count_failures(self, box: Box) -> Array:
        """Return for each point how many of the conditions it fails."""
        failures = np.zeros(self.point_count, np.int8)
        for index, bins in box.items():
            failures += ~bins[self.columns[index].codes]
        return failures

    def _optimize_column(self, box: Box, index: int, failures: Array, gains: Array) -> tuple[Array | None, float]:
        """Return the best bins of one column given the other conditions, or None for no condition, and the gain."""
        column = self.columns[index]
        passes_others = failures == (~box[index][column.codes] if index in box else 0)
        histogram = np.bincount(column.codes, gains * passes_others, column.bin_count)
        bins = column.select_bins(histogram, self.condition_cost)
        gain = histogram @ bins - self.condition_cost * column.count_terms(bins)
        return (bins, gain) if gain > histogram.sum() else (None, histogram.sum())

    @staticmethod
    def _set_condition(box: Box, index: int, bins: Array | None) -> None:
        box.pop(index, None)
        if bins is not None:
            box[index] = bins
