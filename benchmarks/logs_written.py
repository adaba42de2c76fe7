"""Long logs for the benchmarks, written a million rows at a time."""

import numpy as np
import polars as pl


def write_log(path, rows, states=1000, interleaved=False):
    """Episodes of 50 steps with 5 actions, as CSV or Parquet. Any state may follow any other.

    Interleaved episodes come step by step, as from a table that is sorted by time, and have a column for the step.
    """
    episodes = max(rows // 50, 1)
    row = pl.col("row")
    step = row // episodes if interleaved else row % 50
    columns = {"episode": row % episodes if interleaved else row // 50} | ({"step": step} if interleaved else {})
    columns |= {
        "state": pl.format("s{}", row.hash(0) % states),
        "action": pl.format("a{}", row.hash(1) % 5),
        "reward": row.hash(2) % 1000 / 100,
        "terminated": step == 49,
    }
    parts = [
        pl.LazyFrame().select(row=pl.int_range(start, min(start + 1_000_000, rows)))
        for start in range(0, rows, 1_000_000)
    ]
    getattr(pl.concat(parts).select(**columns), f"sink_{path.suffix[1:]}")(path)
    return path


def generate_weeks(customer_count, week_count, seed=0):
    """Yield a log for each week, with a row for each customer. 2% churn each week and are replaced."""
    rng = np.random.default_rng(seed)
    ids = np.arange(customer_count)
    state = rng.integers(90, size=customer_count)
    for week in range(week_count):
        action = rng.integers(5, size=customer_count)
        churns = rng.random(customer_count) < 0.02
        reward = np.round(10 + state / 9 - action + rng.normal(size=customer_count), 2)
        yield pl.DataFrame(
            {"deployment": week, "episode": ids, "state": state, "action": action, "reward": reward, "done": churns}
        )
        ids = np.where(churns, (week + 1) * customer_count + np.arange(customer_count), ids)
        state = np.where(churns, 0, np.clip(state + rng.integers(-2, 3, customer_count) + (action > 2), 0, 89))
