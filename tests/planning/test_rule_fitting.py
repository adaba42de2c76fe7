import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tiderl.core.model.spaces import Spaces
from tiderl.planning.rule_fitting import fit_rules

SPACES = Spaces(("wait", "call", "email"), (), True)


def build_frame(seed, row_count=3000):
    random = np.random.default_rng(seed)
    frame = pl.DataFrame(random.normal(size=(row_count, 4)), ["x", "y", "z", "noise"])
    return frame.with_columns(
        region=pl.Series(list("abcdef")).gather(random.integers(6, size=row_count)),
        score=pl.Series(random.random(row_count)).set(pl.Series(random.random(row_count) < 0.2), None),
    )


def compute_action_values(frame, call, email):
    return frame.select(wait=0.0, call=call, email=email).to_numpy()


@pytest.mark.parametrize(
    ("call", "email", "min_fraction"),
    [
        ((pl.col("x") * pl.col("y")).sign(), -1.0, 0.95),
        (pl.col("region").is_in(["b", "e"]) - 0.4, pl.col("score").is_null() - 0.5, 0.999),
        (pl.col("x") + pl.col("y") - 0.5, pl.col("z") - pl.col("x"), 0.9),
        (((pl.col("x") > 0.5) & (pl.col("y") > 0.5) & (pl.col("z") > 0)) * 3 - 1, -1.0, 0.8),
    ],
    ids=["pure_interaction", "categories_and_nulls", "linear", "small_box"],
)
def test_rules_keep_the_gain_on_new_rows(call, email, min_fraction):
    frame, new_frame = build_frame(0), build_frame(1)
    policy = fit_rules(frame, compute_action_values(frame, call, email), np.ones(frame.height), 12, SPACES)
    new_values = compute_action_values(new_frame, call, email)
    assert (policy.predict_array(new_frame) * new_values).sum() >= min_fraction * new_values.max(axis=1).sum()


@settings(max_examples=10)
@given(st.integers(0, 1000), st.integers(1, 6))
def test_rule_count_is_bounded_and_independent_of_reward_unit(seed, max_rules):
    frame = build_frame(seed, 200)
    values = np.random.default_rng(seed).normal(size=(200, 3))
    policy = fit_rules(frame, values, np.ones(200), max_rules, SPACES)
    assert len(policy.rules) <= max_rules
    assert (policy.predict_array(frame) * values).sum() >= values.sum(axis=0).max() - 1e-9
    assert fit_rules(frame, values * 2.0**-40, np.ones(200), max_rules, SPACES).rules == policy.rules


def test_unavailable_action_is_avoided():
    stock = np.arange(20)
    values = np.column_stack([np.zeros(20), np.where(stock < 13, 1, -np.inf), np.full(20, -1)])
    policy = fit_rules(pl.DataFrame({"stock": stock}), values, 1.0 * (stock < 5), 3, SPACES)
    calls = policy.predict_probabilities({"stock": stock})["call"].to_numpy()
    assert calls[:5].all()
    assert not calls[13:].any()
