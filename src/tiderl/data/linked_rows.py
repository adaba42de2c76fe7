"""The rows of a log, each linked to its successor: the input of off-policy evaluation."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np
lazy import polars as pl

from tiderl._base.arrays import Array


@dataclass(frozen=True, eq=False, repr=False)
class LinkedRows:
    """One entry per decision, ordered by deployment. Within a deployment, an episode's rows are adjacent and in order.

    An *aggregated* row stands for `weight` transitions of which only sufficient statistics are stored. It has no
    successor, time or propensity, and its cluster is one of 10 folds of whole episodes.

    Attributes:
        shape: The state count and the action count.
        cluster: The dense index of the row's episode id, which is the same across deployments and restarts.
        cluster_key: `[cluster]`: a non-negative hash of the id that is stable across logs. Modulo 10 it is the fold.
        deployment: The index of the history's entry.
        time: NaN without a clock. A date is in seconds since 1970.
        time_period: The dense chronological index of (deployment, time), where dates count by the day.
        reward: The negated cost, if the log holds costs.
        next_state: −1 where the row is censored. Where it is terminated, any valid state.
        successor: The index of the episode's next row, or −1. It may be −1 although `next_state` is known.
        start_weight: The number of episodes that start at the row.
        weight: The number of decisions that the row stands for. It may be 0 in a row that only carries starts.
        transition_weight: Its weight as a transition: 0 if censored, and reduced if terminated, to the fraction of
            the other rows whose next state is known.
        reward_variance: Of an aggregated row's rewards, NaN if unknown. Otherwise 0.
        propensity: The logged probability of the action, or NaN.
        holdout: 1, 0, or −1 if the row's log has no such column.
        columns: The raw feature, state and condition columns, aligned with the rows.
        feature_names: The headings of `columns` that are features.
        sample_fraction: The fraction of the clusters that these rows sample.

    >>> rows = LinkedRows.from_transitions((2, 1), state=[0, 1, 0], action=0, reward=1.0, next_state=[1, 0, -1],
    ...                                    successor=[1, 2, -1], cluster=7)
    >>> rows.start_weight.tolist(), rows.take([1, 2]).successor.tolist()
    ([1.0, 0.0, 0.0], [1, -1])
    """

    shape: tuple[int, int]
    cluster: Array
    cluster_key: Array
    deployment: Array
    time: Array
    time_period: Array
    state: Array
    action: Array
    reward: Array
    next_state: Array
    successor: Array
    terminated: Array
    start_weight: Array
    weight: Array
    transition_weight: Array
    reward_variance: Array
    propensity: Array
    holdout: Array
    columns: pl.DataFrame | None = None
    feature_names: tuple[str, ...] = ()
    sample_fraction: float = 1.0

    def __len__(self) -> int:
        return len(self.state)

    @property
    def censored(self) -> Array:
        """Whether the episode did not terminate and the next state is unknown."""
        return self.next_state < 0

    @property
    def cluster_count(self) -> int:
        return len(self.cluster_key)

    def take(self, selection: Any) -> LinkedRows:
        """Select rows by a mask or by increasing indices. Cluster and period indices keep their meaning."""
        indices = np.arange(len(self))[selection]
        new_indices = np.full(len(self) + 1, -1, np.int32)
        new_indices[indices] = np.arange(len(indices))
        arrays = {name: getattr(self, name)[indices] for name in ROW_DTYPES}
        arrays["successor"] = new_indices[arrays["successor"]]
        return dataclasses.replace(self, columns=None if self.columns is None else self.columns[indices], **arrays)

    @staticmethod
    def from_transitions(shape: tuple[int, int], **fields: Any) -> LinkedRows:
        """Build rows from arrays or scalars for `state`, `action`, `reward`, `next_state` and any other fields.

        By default each row is its own cluster, and an episode starts at every row that is no row's successor.
        Without `cluster_key`, `cluster` may hold any integer ids.
        """
        size = len(fields["state"])
        fields = {**_DEFAULTS, "cluster": np.arange(size), "time_period": fields.get("deployment", 0), **fields}
        if "cluster_key" not in fields:
            ids, fields["cluster"] = np.unique(np.broadcast_to(fields["cluster"], size), return_inverse=True)
            fields["cluster_key"] = compute_cluster_keys(ids)
        if "start_weight" not in fields:
            fields["start_weight"] = ~np.isin(np.arange(size), fields["successor"])
        if "transition_weight" not in fields:
            fields["transition_weight"] = fields["weight"] * (np.asarray(fields["next_state"]) >= 0)
        for name, dtype in ROW_DTYPES.items():
            fields[name] = np.full(size, fields[name], dtype)
        return LinkedRows(shape, **fields)


ROW_DTYPES: dict[str, type] = {
    **dict.fromkeys(("cluster", "deployment", "time_period", "state", "action", "next_state", "successor"), np.int32),
    **dict.fromkeys(("time", "reward", "reward_variance", "propensity"), float),
    **dict.fromkeys(("start_weight", "weight", "transition_weight"), float),
    "terminated": bool,
    "holdout": np.int8,
}
_DEFAULTS = {
    "deployment": 0,
    "time": np.nan,
    "successor": -1,
    "terminated": False,
    "weight": 1.0,
    "reward_variance": 0.0,
    "propensity": np.nan,
    "holdout": -1,
}
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def compute_cluster_keys(ids: Array) -> Array:
    """Hash 64-bit episode ids to 24 bits. Stored sums depend on this function through their folds."""
    bits = ids.astype(np.uint64) * _MULTIPLIER
    bits ^= bits >> np.uint64(32)
    bits *= _MULTIPLIER
    return (bits >> np.uint64(40)).astype(np.int64)
