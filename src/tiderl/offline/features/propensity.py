"""Estimate the probabilities of the logged actions from the columns."""

from collections.abc import Sequence

import numpy as np
from scipy.special import expit

from tiderl._base.arrays import Array
from tiderl.offline.features.additive import AdditiveModel
from tiderl.offline.features.dictionary import ColumnDictionary
from tiderl.offline.features.regression import SparseRegression
from tiderl.offline.features.screening import TrainingRows
from tiderl.offline.features.settings import FeatureSettings

_MIN_PROPENSITY = 0.002  # a lower estimate means no support, unless the action is this rare everywhere
_MAX_ROW_COUNT = 60_000


def fit_propensities(
    dictionaries: Sequence[ColumnDictionary],
    bins: Array,
    rows: Array,
    actions: Array,
    action_count: int,
    settings: FeatureSettings,
) -> AdditiveModel:
    """Fit the log odds of each action against the others, on `rows` and the columns that have `dictionaries`."""
    if len(rows) > _MAX_ROW_COUNT:
        rows = np.sort(np.random.default_rng(0).choice(rows, _MAX_ROW_COUNT, replace=False))
    data = TrainingRows(dictionaries, bins[: len(dictionaries)], rows, np.zeros_like(actions), 1)
    intercepts, terms, used_columns = [], [], set[int]()
    for action in range(action_count):
        model = SparseRegression(data, settings, set(used_columns)).fit(actions[rows] == action, settings.round_count)
        intercepts.append(model.intercepts[0])
        terms += [term._replace(action=action) for term in model.terms]
        used_columns |= model.columns
    return AdditiveModel(np.array(intercepts), tuple(terms))


def predict_propensities(model: AdditiveModel, bins: Array) -> Array:
    """Return the probabilities `[row, action]`, with 0 for the actions that have no support."""
    weights = expit(model.predict_values(bins).astype(float)) + 1e-300
    weights /= weights.sum(axis=0)
    is_constant = ~np.isin(np.arange(len(weights)), [term.action for term in model.terms])
    weights *= weights >= np.where(is_constant, 1e-9, min(_MIN_PROPENSITY, 0.02 / len(weights)))[:, None]
    return np.ascontiguousarray((weights / weights.sum(axis=0)).T)
