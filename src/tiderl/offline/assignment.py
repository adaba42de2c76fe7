"""Draw each customer's action from a policy, by a hash of the customer's id, the deployment and a seed."""

import dataclasses
import warnings
from hashlib import blake2b
from typing import Any

import numpy as np
import polars as pl

from tiderl._base.arrays import Array
from tiderl._base.errors import InputError, format_names, require_count, require_number
from tiderl._jit.random_streams import STRIDE, mix_bits
from tiderl.core.model.spaces import Spaces, parse_name
from tiderl.core.policy import frames
from tiderl.core.policy.policy import Policy, TablePolicy
from tiderl.core.policy.tabulation import UNDEFINED

_OUTPUT_COLUMNS = ("action", "holdout", "deployment", "propensity")
_MIN_ROWS_TO_REJECT = 100  # a smaller table may well hold only new states


def assign_actions(
    policy: Policy, frame: pl.DataFrame, id_keys: Array, deployment: Any, holdout: float, seed: int
) -> pl.DataFrame:
    """Add `_OUTPUT_COLUMNS` to `frame`, as `tiderl.assign` documents. `id_keys[row]` are distinct integers."""
    require_number("holdout", holdout, 0, 1)
    require_count("seed", seed, 0)
    if deployment is None or not str(deployment).strip():
        raise InputError(f"deployment must name this period, such as '2027-W03', got {deployment!r}.")
    if holdout and policy.baseline is None:
        raise InputError("holdout needs a baseline, which only a policy from update has. Give baseline (--baseline).")
    added_columns = (*_OUTPUT_COLUMNS, *policy.spaces.action_columns)
    if existing := [heading for name in added_columns if (heading := frames.find_heading(frame.columns, name))]:
        raise InputError(f"the table already has {format_names(set(existing))}, which assign adds. Drop or rename it.")

    id_hashes = mix_bits((id_keys.astype(np.uint64) + 1) * STRIDE)
    probabilities = np.array(policy.predict_array(frame))
    _check_unknown_states(policy, frame)
    # The seed and the deployment are left out, so that the holdout is the same every week.
    is_holdout = _convert_to_uniform(id_hashes) < holdout
    if policy.baseline is not None and is_holdout.any():
        baseline = dataclasses.replace(policy.baseline, forbidden=policy.forbidden)
        probabilities[is_holdout] = baseline.predict_array(frame.filter(is_holdout))

    salt = np.frombuffer(blake2b(f"{seed}:{str(deployment).strip()}".encode(), digest_size=8).digest(), "<u8")
    cumulative = probabilities.cumsum(axis=1)
    actions = (cumulative <= _convert_to_uniform(id_hashes ^ salt)[:, None] * cumulative[:, -1:]).sum(axis=1)
    return frame.with_columns(
        *(column.gather(actions) for column in _build_action_columns(policy.spaces)),
        holdout=is_holdout,
        deployment=pl.Series([deployment]).new_from_index(0, frame.height),
        propensity=probabilities[np.arange(frame.height), actions],
    )


def _convert_to_uniform(hashes: Array) -> Array:
    """Map 64-bit integers to [0, 1) through the SplitMix64 finalizer."""
    return (mix_bits(hashes) >> 12) / 2.0**52


def _check_unknown_states(policy: Policy, frame: pl.DataFrame) -> None:
    """Warn of rows that get `default_probabilities`, or reject the table if most rows do."""
    if not isinstance(policy, TablePolicy):
        return
    states = frames.select_columns(frame, policy.input_columns)
    unknown_rows = np.flatnonzero(frames.match_states(policy.spaces, states) == UNDEFINED).tolist()
    if not unknown_rows:
        return
    message = (
        f"{len(unknown_rows):,} of {frame.height:,} rows have a state that the policy does not know, such as "
        f"{format_names(states.row(unknown_rows[0]))} in row {unknown_rows[0] + 1}."
    )
    if frame.height >= _MIN_ROWS_TO_REJECT and 2 * len(unknown_rows) > frame.height:
        raise InputError(f"{message} Check the labels in the columns {format_names(states.columns)}.")
    warnings.warn(f"{message} They get the baseline's overall action shares.", stacklevel=4)


def _build_action_columns(spaces: Spaces) -> list[pl.Series]:
    """Return the column `action` with a row for each action, and the log's own columns if an action has several."""
    values = [parse_name(name) for name in spaces.actions]
    columns = [pl.Series("action", values if spaces.action_type == "integer" else spaces.actions, strict=False)]
    if len(spaces.action_columns) > 1:
        parts = zip(spaces.action_columns, zip(*values, strict=True), strict=True)
        columns += [pl.Series(name, cells, strict=False) for name, cells in parts]
    return columns
