"""Consistent sampling of episodes: a row is in the sample of fraction f if its priority is below f."""

import numpy as np
lazy import polars as pl

from tiderl._base.arrays import Array
from tiderl.data.grouping import find_run_starts

POSITION = "\0position"  # a heading that no table has
MAX_SAMPLE_ROWS = 1_000_000
MAX_SAMPLE_CELLS = 30_000_000
_BLOCK_LENGTH = 1000  # rows. A longer episode is sampled block by block
_MIN_EPISODE_COUNT = 20
_MULTIPLIER = np.uint64(0xD6E8FEB86659FD93)


class ColumnSample:
    """The raw columns of a deployment's rows whose priority is below `fraction`, in the order of those rows.

    Attributes:
        key: A hash of the columns as they were read, by which a correction is recognized.
        frame: The columns, and the rows' `EpisodeRows.position` under the heading POSITION.
    """

    def __init__(self, key: str, fraction: float, frame: pl.DataFrame) -> None:  # msgspec would encode a dataclass.
        self.key = key
        self.fraction = fraction
        self.frame = frame

    def select_rows(self, positions: Array) -> pl.DataFrame:
        return self.frame.filter(np.isin(self.frame[POSITION].to_numpy(), positions))


def compute_column_fraction(row_count: int, column_count: int) -> float:
    """Return the sample fraction that keeps raw columns within MAX_SAMPLE_ROWS and MAX_SAMPLE_CELLS."""
    return min(1.0, min(MAX_SAMPLE_ROWS, MAX_SAMPLE_CELLS / max(column_count, 1)) / max(row_count, 1))


def compute_priorities(episode: Array, *, whole_episodes: bool = False) -> Array:
    """Hash each row's episode key to [0, 1), so that every deployment samples the same customers.

    Unless `whole_episodes`, each further block of a long episode has its own priority. Then the first block of each of
    a few episodes has priority 0, or a sample might hold no start.
    """
    starts = find_run_starts(episode)
    lengths = np.diff(starts, append=len(episode))
    if whole_episodes or lengths.max(initial=0) <= _BLOCK_LENGTH:
        return np.repeat(hash_to_unit_interval(episode[starts]), lengths)
    block = (np.arange(len(episode)) - np.repeat(starts, lengths)) // _BLOCK_LENGTH
    priorities = hash_to_unit_interval(episode ^ block << 40)
    return priorities * (block > 0) if len(starts) < _MIN_EPISODE_COUNT else priorities


def hash_to_unit_interval(keys: Array) -> Array:
    bits = ~keys.astype(np.uint64)
    for _ in range(2):
        bits = (bits ^ bits >> np.uint64(32)) * _MULTIPLIER
    return (bits >> np.uint64(11)) / 2.0**53
