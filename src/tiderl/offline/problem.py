"""The logged rows, with the weights, folds, clusters and time periods that the estimator gives them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tiderl._base.arrays import Array
from tiderl._base.errors import InputError
from tiderl.data.linked_rows import LinkedRows
from tiderl.offline import hyperparameters
from tiderl.offline.hyperparameters import Hyperparameters

_BLOCK_COUNT = 20  # clusters into which a log of a single episode is cut
_MIN_PERIOD_ROWS = 50  # on average: each period costs a degree of freedom
_MANY_ROWS = 30_000
_FEW_CLUSTERS = 500  # up to here a hash would make the folds uneven


@dataclass(frozen=True, eq=False, repr=False)
class OfflineProblem:
    """All arrays are `[row]`.

    Attributes:
        weights: How many transitions a row stands for: 0 if it is censored, less if it is out of date.
        is_baseline_row: Whether the user's own rule chose the action, and not a policy that `update` issued.
    """

    rows: LinkedRows
    discount: float
    weights: Array
    is_baseline_row: Array
    hyperparameters: Hyperparameters

    @staticmethod
    def from_rows(
        rows: LinkedRows, discount: float, is_baseline_row: Array | bool = True, row_weights: Array | float = 1.0
    ) -> OfflineProblem:
        """Raises InputError if the discount is 1 and no episode ends."""
        weights = (_compute_linked_weights(rows) if rows.feature_names else rows.transition_weight) * row_weights
        if discount == 1 and weights.any() and not weights[rows.terminated].any():
            raise InputError(
                "a discount of 1 needs episodes that end, and no row of the log is marked as terminated. "
                "Mark the endings, or give a discount below 1."
            )
        is_baseline_row = np.broadcast_to(is_baseline_row, weights.shape)
        return OfflineProblem(rows, discount, weights, is_baseline_row, hyperparameters.DEFAULTS)

    @cached_property
    def clusters(self) -> Array:
        """The independent units: customers or episodes. A log of one episode is cut into consecutive blocks."""
        if len(self.rows.cluster_key) > 1:
            return self.rows.cluster.astype(np.intp)
        row_count = len(self.weights)
        return np.arange(row_count) * min(_BLOCK_COUNT, row_count) // row_count

    @cached_property
    def fold_count(self) -> int:
        """A large log loses little by training on fewer of its rows, so it gets half the folds."""
        if self.rows.feature_names:
            return self.hyperparameters.feature_fold_count
        count = self.hyperparameters.fold_count
        return count if self.rows.weight.sum() <= _MANY_ROWS else max(count // 2, 2)

    @cached_property
    def folds(self) -> Array:
        """A fold holds whole clusters."""
        keys = self.rows.cluster_key
        if len(keys) == 1:
            return self.clusters % self.fold_count
        if len(keys) <= _FEW_CLUSTERS:
            keys = np.argsort(np.argsort(keys))
        return (keys % self.fold_count).astype(np.intp)[self.clusters]

    @cached_property
    def periods(self) -> Array:
        """The time periods within which actions are compared, in chronological order."""
        max_count = min(self.hyperparameters.max_periods, int(self.rows.weight.sum() // _MIN_PERIOD_ROWS))
        return merge_periods(self.rows.time_period, max(max_count, 1))

    @cached_property
    def pairs(self) -> Array:
        """`state * action_count + action`."""
        return self.rows.state.astype(np.intp) * self.rows.shape[1] + self.rows.action

    @cached_property
    def pair_counts(self) -> Array:
        """`[state, action]`: the number of decisions, the censored ones included."""
        return np.bincount(self.pairs, self.rows.weight, np.prod(self.rows.shape)).reshape(self.rows.shape)

    @cached_property
    def continuation(self) -> Array:
        """The factor on the next state's value: the discount, or 0 after a termination."""
        return self.discount * ~self.rows.terminated

    @cached_property
    def start_rows(self) -> Array:
        """The indices of the rows at which episodes start."""
        return np.flatnonzero(self.rows.start_weight)

    @cached_property
    def start_counts(self) -> Array:
        """How many episodes each of `start_rows` stands for."""
        return self.rows.start_weight[self.start_rows]

    @cached_property
    def start_probabilities(self) -> Array:
        """`start_counts`, normalized."""
        return self.start_counts / self.start_counts.sum()

    @cached_property
    def adaptive_fraction(self) -> float:
        """The fraction of the transitions whose actions were chosen by a policy that was fitted to earlier ones."""
        return float(1 - self.weights @ self.is_baseline_row / self.weights.sum())

    @cached_property
    def has_propensities(self) -> bool:
        """Whether any row has a logged propensity."""
        return not np.isnan(self.rows.propensity).all()

    @cached_property
    def deployment_count(self) -> int:
        """How many deployments have a complete transition."""
        return int(np.count_nonzero(np.bincount(self.rows.deployment, self.weights)))


def _compute_linked_weights(rows: LinkedRows) -> Array:
    """Weigh a row by 1 if it has a successor, and a termination by the fraction of its period's other rows that do.

    The terminations of a log's last period thus get no weight, where they would look like a hazard of 1.
    """
    is_linked = (rows.successor >= 0) & ~rows.terminated
    open_fractions = compute_group_means(rows.time_period, ~is_linked, ~rows.terminated)
    return np.where(rows.terminated, 1 - open_fractions[rows.time_period], is_linked)


def merge_periods(periods: Array, max_count: int) -> Array:
    """Number the periods from 0, and merge neighbors until there are at most `max_count` of similar size.

    >>> merge_periods(np.array([3, 5, 6, 9]), 2).tolist()
    [0, 0, 1, 1]
    """
    sizes = np.bincount(periods)
    merged = np.cumsum(sizes > 0) - 1
    if merged[-1] >= max_count:
        merged = np.unique((np.cumsum(sizes) - sizes) * max_count // len(periods), return_inverse=True)[1]
    return merged[periods]


def compute_group_means(groups: Array, values: Array, weights: Array, size: int = 0) -> Array:
    """Return the weighted mean of `values` for each index in `groups`, and 0 for a group without weight."""
    return divide(np.bincount(groups, weights * values, size), np.bincount(groups, weights, size))


def divide(numerator: Array | float, denominator: Array | float) -> Array:
    """Return the quotient, and 0 where the denominator is 0."""
    return numerator / np.where(denominator != 0, denominator, np.inf)
