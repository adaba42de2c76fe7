"""The peers of the feature learner: fitted Q iteration and a T-learner, both with LightGBM."""

import lightgbm
import numpy as np
import polars as pl

BOOSTING = {"num_leaves": 15, "num_threads": 1, "verbose": -1}
TREE_COUNT = 40
MAX_CATEGORY_COUNT = 100  # LightGBM overfits more levels than this, so their codes are passed as numbers


def build_encoder(table):
    """Return a function from a table to a float matrix, and the indices of the categorical columns."""
    levels = {series.name: series.unique().sort() for series in table if series.dtype == pl.String}

    def encode_table(other):
        codes = [pl.col(name).cast(pl.Enum(known), strict=False) for name, known in levels.items()]
        return other.select(table.columns).with_columns(codes).select(pl.all().to_physical().cast(float)).to_numpy()

    return encode_table, [table.columns.index(name) for name in levels if len(levels[name]) <= MAX_CATEGORY_COUNT]


def run_fitted_q_iteration(log, features, actions, discount, round_count=25):
    """Return the greedy policy of fitted Q iteration (Ernst et al., 2005), as a function of a table."""
    encode_table, categorical = build_encoder(log.select(features))
    log = log.sort("customer", "week")
    states, left = encode_table(log), log["left"].to_numpy()
    continues = (log["customer"] == log["customer"].shift(-1)).fill_null(False).to_numpy()
    rows = np.flatnonzero(continues | left)
    next_states = states[np.flatnonzero(continues) + 1]
    inputs = np.column_stack([states, log["action"].cast(pl.Enum(actions)).to_physical()])[rows]
    rewards = log["reward"].to_numpy()[rows]
    dataset = lightgbm.Dataset(inputs, rewards, categorical_feature=[*categorical, len(features)], params=BOOSTING)

    def predict_action_values(matrix):
        candidates = (np.column_stack([matrix, np.full(len(matrix), action)]) for action in range(len(actions)))
        return np.column_stack([booster.predict(candidate, num_threads=1) for candidate in candidates])

    booster = lightgbm.train(BOOSTING, dataset, TREE_COUNT, keep_training_booster=True)
    for _ in range(round_count - 1):
        targets = rewards.copy()
        targets[continues[rows]] += discount * predict_action_values(next_states).max(axis=1)
        booster = lightgbm.train(BOOSTING, dataset.set_label(targets), TREE_COUNT, keep_training_booster=True)
    return lambda table: np.eye(len(actions))[predict_action_values(encode_table(table)).argmax(axis=1)]


def fit_t_learner(table, actions, rewards):
    """Fit one LightGBM regression for each action index, and return a function from a table to greedy indices."""
    encode_table, categorical = build_encoder(table)
    states = encode_table(table)
    boosters = [
        lightgbm.train(
            BOOSTING, lightgbm.Dataset(states[rows], rewards[rows], categorical_feature=categorical), TREE_COUNT
        )
        for rows in (actions == action for action in range(actions.max() + 1))
    ]
    return lambda other: np.argmax([booster.predict(encode_table(other)) for booster in boosters], axis=0)
