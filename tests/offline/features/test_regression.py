"""The sparse regression and its parts, against enumeration and known functions."""

from itertools import product

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, softmax

from tiderl.offline.features.dictionary import build_dictionary
from tiderl.offline.features.encoding import encode_table, fit_encoding
from tiderl.offline.features.regression import SparseRegression
from tiderl.offline.features.screening import TrainingRows
from tiderl.offline.features.selection import SubsetSearch
from tiderl.offline.features.settings import FeatureSettings

ROW_COUNT = 6000


def draw_table(random):
    columns = {f"x{index}": random.normal(size=ROW_COUNT) for index in range(8)}
    labels = {name: random.integers(0, count, ROW_COUNT) for name, count in (("region", 10), ("shop", 300))}
    return pl.DataFrame(columns | labels).with_columns(pl.col("region", "shop").cast(pl.String))


def fit_regression(table, actions, targets):
    """Fit on `table`, and return the model and its predictions `[action, row]`."""
    encodings = [fit_encoding(series) for series in table]
    bins, _ = encode_table(encodings, table)
    dictionaries = [
        build_dictionary(index, encodings[index], bins[index], table[:, index]) for index in range(len(bins))
    ]
    data = TrainingRows(dictionaries, bins, np.arange(len(table)), actions, 2)
    model = SparseRegression(data, FeatureSettings()).fit(targets[data.rows], 6)
    return model, model.predict_values(bins)


def test_the_model_average_matches_enumeration():
    random = np.random.default_rng(0)
    design = random.normal(size=(40, 6)) + random.normal(size=(40, 1))
    gram, moments = design.T @ design, design.T @ (design[:, 0] * 0.4 + random.normal(size=40))
    subsets = np.array(list(product([False, True], repeat=6)))
    solutions = np.zeros(subsets.shape)
    for subset, solution in zip(subsets, solutions, strict=True):
        solution[subset] = np.linalg.solve(gram[np.ix_(subset, subset)], moments[subset])
    posterior = softmax(solutions @ moments / 2 - 1.5 * subsets.sum(axis=1))

    search = SubsetSearch(gram, moments, np.full(6, 1.5), np.ones(6), np.ones(6, bool))
    search.maximize_posterior()
    assert search.coefficients == pytest.approx(solutions[posterior.argmax()])
    coefficients, inclusion = search.average_models(random, 5000)
    assert coefficients == pytest.approx(posterior @ solutions, abs=0.02)
    assert inclusion == pytest.approx(posterior @ subsets, abs=0.04)


EFFECTS = {
    "smooth": lambda x: np.sin(2 * x["x0"]),
    "box": lambda x: 2.0 * ((x["x1"] > 0.4) & (x["x2"] < 0.2)),
    "exclusive or": lambda x: np.sign(x["x3"] * x["x4"]),
    "product": lambda x: x["x3"] * x["x4"],
    "three columns": lambda x: 3.0 * ((x["x1"] > 0) & (x["x2"] < 0.5) & (x["x5"] > -0.5)),
    "category and threshold": lambda x: np.sign(x["x6"]) * (x["region"] % 2 * 2 - 1),
    "many levels": lambda x: 2 * np.sin(x["shop"] ** 2),
}


@pytest.mark.parametrize("name", EFFECTS)
def test_an_action_effect_is_recovered(name):
    random = np.random.default_rng(1)
    table, actions = draw_table(random), random.integers(0, 2, ROW_COUNT)
    columns = {series.name: series.cast(pl.Float64).to_numpy() for series in table}
    effects = EFFECTS[name](columns)
    _, predictions = fit_regression(table, actions, random.normal(columns["x7"] + actions * effects))
    assert np.mean((predictions[1] - predictions[0] - effects) ** 2) < 0.1 * effects.var()


def test_log_odds_are_recovered():
    random = np.random.default_rng(2)
    table, actions = draw_table(random), random.integers(0, 2, ROW_COUNT)
    logits = table["x0"].to_numpy() - 1 - np.outer([0, 2], table["x1"] > 0)
    _, predictions = fit_regression(table, actions, random.random(ROW_COUNT) < expit(actions.choose(logits)))
    assert np.abs(expit(predictions) - expit(logits)).mean() < 0.015


def test_heavy_tailed_noise_is_not_fitted():
    random = np.random.default_rng(3)
    table, actions = draw_table(random), random.integers(0, 2, ROW_COUNT)
    targets = (random.random(ROW_COUNT) < 0.01) * random.lognormal(4, 1, ROW_COUNT)
    _, predictions = fit_regression(table, actions, targets)
    assert predictions.std() < 0.015 * targets.std()


@given(st.lists(st.none() | st.floats(width=32), min_size=1, max_size=200))
def test_bins_keep_the_order_and_every_logged_value_is_seen(values):
    series = pl.Series("x", values, pl.Float64)
    bins, unseen = fit_encoding(series).encode_column(series)
    numbers = series.to_numpy()
    is_finite = np.isfinite(numbers)
    assert not unseen.any()
    assert ((bins > 0) == is_finite).all()
    assert (np.diff(bins[is_finite][np.argsort(numbers[is_finite])].astype(int)) >= 0).all()
