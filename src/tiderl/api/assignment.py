"""Turn a policy and this week's customers into actions and propensities."""

import dataclasses
import os
from typing import Any

lazy import polars as pl

from tiderl._base.arrays import Array
from tiderl._base.errors import InputError, quote_name
from tiderl.api.sources import load_policy
from tiderl.core.policy.policy import Policy, TablePolicy
lazy from tiderl.core.policy.frames import select_columns, split_states
lazy from tiderl.io.tables.cells import NO_KEY, compute_keys
lazy from tiderl.io.tables.raw_columns import read_frame
lazy from tiderl.offline.assignment import assign_actions


def assign(
    policy: Any,
    table: Any,
    *,
    id_column: str,
    deployment: Any,
    holdout: float = 0.0,
    seed: int = 0,
    baseline: Any = None,
    query: str | None = None,
) -> pl.DataFrame:
    """Draw an action for each row of `table`. Joined with the rewards, the result is the next log for `update`.

    The draw depends only on the id, `deployment` and `seed`, so a rerun, another row order or a subset of the rows
    gives the same actions.

    Args:
        policy: A policy without memory, or the path of its `.json` file.
        table: One row for each customer: a dataframe, a mapping of columns, a file or a database.
        id_column: The column that identifies a customer.
        deployment: The name of this period, such as "2027-W03". Use a new one each time.
        holdout: The fraction of the customers that follow the baseline. Membership depends on the id alone.
        seed: The seed of the draw.
        baseline: The policy for the holdout, or its file. By default it is `policy.baseline`.
        query: What to select, if `table` is a database.

    Returns:
        A Polars frame: `table` in its order, with the columns `action`, `holdout`, `deployment` and `propensity`. The
        propensity is the action's probability within the row's own group.

    Examples:
        >>> import tiderl as td
        >>> log = {"state": ["new"] * 80, "action": ["wait", "offer"] * 40, "reward": [0, 1] * 40, "done": [True] * 80}
        >>> policy = td.Retrainer(discount=0.9).update(log).policy
        >>> assign(policy, {"customer": [7], "state": ["new"]}, id_column="customer", deployment="2027-W03").columns
        ['customer', 'state', 'action', 'holdout', 'deployment', 'propensity']
    """
    policy = _resolve_policy("policy", policy)
    if baseline is not None:
        policy = dataclasses.replace(policy, baseline=_resolve_policy("baseline", baseline))
    # A label such as 01/02 or 1.10 must not be read as a date or a number.
    state_columns = split_states(policy.spaces) if isinstance(policy, TablePolicy) else ()
    frame = read_frame(table, query, [column.name for column in state_columns if column.is_text])
    return assign_actions(policy, frame, _compute_id_keys(frame, id_column), deployment, holdout, seed)


def _compute_id_keys(frame: pl.DataFrame, id_column: str) -> Array:
    """Return the keys by which the log reader will link these customers. Reject an empty or a duplicate id."""
    ids = select_columns(frame, [id_column]).to_series()
    keys = pl.Series(compute_keys(ids))
    if (keys == NO_KEY).any():
        raise InputError(f"row {(keys == NO_KEY).arg_true()[0] + 1}: the id {quote_name(id_column)} is empty.")
    if keys.n_unique() < len(keys):
        first, second = (keys == keys.filter(keys.is_duplicated())[0]).arg_true()[:2]
        raise InputError(
            f"rows {first + 1} and {second + 1} have the duplicate id {quote_name(ids[first])} in the column "
            f"{quote_name(id_column)}. Give one row for each id."
        )
    return keys.to_numpy()


def _resolve_policy(name: str, source: Any) -> Policy:
    if isinstance(source, Policy):
        return source
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"{name} must be a Policy or its file, got {type(source).__name__}. Try its .policy.")
    return load_policy(source)
