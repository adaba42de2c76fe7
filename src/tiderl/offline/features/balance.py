"""Detect a feature that was recorded after the action, from its imbalance under inverse propensity weights."""

from collections.abc import Sequence

import numpy as np
from scipy.special import ndtri

from tiderl._base.arrays import Array
from tiderl._base.errors import InputError, format_names, quote_name
from tiderl.offline.features.encoding import ColumnEncoding

_FALSE_ALARM_RATE = 1e-4  # over all columns, cells and actions of a log
_MIN_RATIO = 1.1  # a smaller imbalance can come from rounded or approximate propensities


def require_balance(
    encodings: Sequence[ColumnEncoding],
    bins: Array,
    actions: Array,
    propensities: Array,
    clusters: Array,
    action_names: Sequence[str],
) -> None:
    """Raise an `InputError` that names the columns of `bins[column, row]` that the propensities do not balance.

    Within any cell of a column known before the action, the mean of `w = 1[action = a] / propensity` is the fraction
    of its rows where a has support. The test is therefore one-sided, and rows without support cannot trigger it: a
    column fails if that mean is significantly above 1 in one level, or on one side of a threshold.
    """
    action_count, weights = len(action_names), 1 / propensities
    # An error in the scale of an action's propensities is no fault of any feature.
    weights = weights / np.maximum(np.bincount(actions, weights, action_count) / len(actions), 1)[actions]
    test_count = 2 * action_count * sum(encoding.bin_count for encoding in encodings)
    critical_value = -ndtri(_FALSE_ALARM_RATE / test_count)
    failures = []
    for encoding, column in zip(encodings, bins, strict=True):
        size = encoding.bin_count
        cells = actions * size + column
        moments = [np.bincount(cells, weights**power, action_count * size).reshape(-1, size) for power in (0, 1, 2)]
        cumulative = np.pad(np.cumsum(moments, axis=2), ((0, 0), (0, 0), (1, 0)))
        starts, stops = _list_cells(encoding)
        counts, sums, squares = cumulative[:, :, stops] - cumulative[:, :, starts]
        counts = counts.sum(axis=0)
        scores = (sums > _MIN_RATIO * counts) * (sums - counts) / np.sqrt(np.maximum(squares - 2 * sums + counts, 1))
        action, cell = np.unravel_index(scores.argmax(), scores.shape)
        if scores[action, cell] > critical_value:
            rows = (column >= starts[cell]) & (column < stops[cell])
            excess = np.bincount(clusters[rows], (actions[rows] == action) * weights[rows] - 1)
            if excess.sum() > critical_value * np.linalg.norm(excess):
                failures.append((scores[action, cell], encoding.name, action, sums[action, cell] / counts[cell]))
    if failures:
        _, name, action, ratio = max(failures)
        raise InputError(
            f"weighting by the logged propensities does not balance {format_names([row[1] for row in failures])} "
            f"across the actions: for some values of {quote_name(name)}, the action {quote_name(action_names[action])} "
            f"is {ratio:.2g} times as frequent as its propensity allows. Remove any column that was recorded after "
            "the action from the features, or correct the propensities."
        )


def _list_cells(encoding: ColumnEncoding) -> tuple[Array, Array]:
    """List the ranges of bins to test, as their starts and stops."""
    size = encoding.bin_count
    ranges = [(0, 1), (1, size)]
    if encoding.kind == "text":
        ranges += [(index, index + 1) for index in range(1, size)]
    else:
        ranges += [(start, stop) for start in range(1, size, 1 + size // 16) for stop in range(start + 1, size + 1)]
    starts, stops = np.array(ranges).T
    return starts, stops
